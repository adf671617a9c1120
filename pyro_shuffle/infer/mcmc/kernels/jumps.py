"""Moves that change the parameters and the matching together, and so cross between modes."""

from __future__ import annotations

import math
import random

import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.base import continuous_sites
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.noise import normal, uniform
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Run

# A move sorts the rows, which costs many sweeps. With k times this many rows, it is made in one sweep of k.
_ROWS, _RAREST = 5000, 12


class Jumps(Kernel):
    """Sign flips, reflections, rotations and long steps of the parameters, which carry the matching along.

    Given a matching, the parameters cannot go far. Here each output stays with the same *rank* of prediction
    in its group, so a proposal is judged by the distribution of its predictions. That crosses between the modes of
    a few large groups. It supplements the other kernels and does not replace them.

    Args:
        sites: the sites to move. By default, all the continuous ones.
    """

    is_supplement = True

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self.sites = continuous_sites(self, density)
        sites = density.target.sites
        self._all = density.indices(self.sites)
        self._signed = [density.indices([name]) for name in self.sites if not sites[name].positive]
        self._carry = density.compile(self._carried, (0, 0, 0))
        self._choices, self._calls = random.Random(0), 0
        self._period = min(-(-state.matching.shape[1] // _ROWS), _RAREST)

    def _order(self, run: Run) -> Tensor:
        """The input at each position, by rising prediction. Any fixed rule would be valid."""
        outputs = run.rows.outputs
        assert outputs is not None
        # The log-odds of a high output against a low one rise with the prediction, and need no `mean`.
        flat = outputs.values.reshape(len(outputs.values), -1)[:, 0]
        fn = of_true_pairs(run.fn)
        high, low = (fn.log_prob(outputs.values[end.reshape(1)]) for end in (flat.argmax(), flat.argmin()))
        key = fn.loc if isinstance(fn, torch.distributions.StudentT) else high - low
        return run.rows.groups.sort_inputs(key.nan_to_num())

    def _carried(self, proposal: Tensor, point: Tensor, matching: Tensor) -> tuple[Tensor]:
        before, after = (self._order(self.density.target.run(at)) for at in (point, proposal))
        return (matching[before][invert(after)],)

    def _propose(self, point: Tensor, kind: int, generator: Generator) -> Tensor:
        """A symmetric proposal of one of four kinds."""
        index = self._all
        if kind < 3 and self._signed:
            index = self._choices.choices(self._signed, [len(index) ** 2 for index in self._signed])[0]
        values, size = point[:, index], len(index)
        if kind == 3 or not self._signed:
            scale = (uniform(point, generator, len(point), 1) * math.log(1e-2)).exp() / math.sqrt(size)
            values = values + scale * normal(values, generator)
        elif kind == 0:  # flip one sign, or all
            flipped = self._choices.randrange(-size, size)
            values = -values if flipped < 0 else torch.where(index == index[flipped], -values, values)
        else:  # one reflection goes anywhere on the sphere; two in nearby mirrors make a small rotation
            mirror = torch.nn.functional.normalize(normal(values, generator), dim=1)
            values = values - 2 * mirror * (mirror * values).sum(1, keepdim=True)
            if kind == 2:
                tilt = (uniform(point, generator, len(point), 1) * math.log(1e-2)).exp()
                mirror = torch.nn.functional.normalize(mirror + tilt * normal(values, generator), dim=1)
                values = values - 2 * mirror * (mirror * values).sum(1, keepdim=True)
        return point.index_copy(1, index, values)

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        if not len(self._all):
            return state, {}
        self._calls += 1
        if self._calls % self._period:
            return state, {"jumped": torch.full_like(state.point[:, 0], torch.nan, dtype=torch.float64)}
        log_prob = self.density.log_prob(state)
        jumped = torch.zeros_like(log_prob)
        for kind in (self._choices.randrange(3), 3):
            point = self._propose(state.point, kind, generator)
            proposal = State(point, self._carry(point, *state)[0])
            proposed = self.density.log_prob(proposal)
            accept = proposed.isfinite() & (uniform(log_prob, generator).log() < proposed - log_prob)
            state = State(*(torch.where(accept[:, None], new, old) for new, old in zip(proposal, state, strict=True)))
            log_prob, jumped = torch.where(accept, proposed, log_prob), jumped + accept / 2
        return state, {"jumped": jumped}

    def plan_steps(self) -> list[Step]:
        return [Step(self.sites, "flips, rotations and long steps that carry the matching along", True)]
