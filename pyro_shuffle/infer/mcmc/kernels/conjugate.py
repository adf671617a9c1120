"""Gibbs draws for sites whose traced priors are conjugate. Each draw's form is checked against the model."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Generator, Tensor, distributions

from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.base import RELAXATION, checking, continuous_sites, is_normal
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC, HMCState
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.noise import gamma, normal
from pyro_shuffle.program.batching import batched
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.fast_paths import Disqualified, disqualify, is_allowed
from pyro_shuffle.program.isolation import side_stream
from pyro_shuffle.program.target import Run

_MAX_PROBES = 4_000_000  # coefficients times rows times chains
_SPREAD = 4.0  # how much wider than the conditional the trial draws of a check are
_REACH = 8.0  # between a gamma site's two gradients: far, so that a tiny rate is not lost in their rounding


class Block(Protocol):
    """Sites of one conjugate family, which are drawn together."""

    text: str  # its name in the plan, and as a fast path
    sites: tuple[str, ...]
    index: Tensor

    def draw(
        self, state: State, generator: Generator, spread: float = 1, relaxation: float = 0
    ) -> tuple[Tensor, Tensor]:
        """New values, and the gain in log density that conjugacy predicts for them. A `spread` is for checks."""


class _NormalBlock:
    """Sites with Normal priors that enter every Normal site, and the Normal outputs, linearly."""

    text = "conjugate Gibbs (Normal)"

    def __init__(self, density: Density, sites: Sequence[str]) -> None:
        self.sites = tuple(sites)
        self.index = density.indices(sites)
        self._target = density.target
        self._linearise = density.compile(self._normal_equations, (0, 0))

    def _residuals(self, point: Tensor, matching: Tensor) -> Tensor:
        run = self._target.run(point)
        outputs = run.rows.outputs
        assert outputs is not None
        fn = cells(run.fn)
        residual = (outputs.values[matching] - fn.mean) / fn.stddev
        if outputs.observed is not None:
            residual = residual * outputs.observed[matching]
        if run.rows.real is not None:
            residual = residual * run.rows.real.reshape(-1, *(1,) * (residual.dim() - 1))
        if run.rows.weights is not None and run.rows.is_paired:
            residual = residual * run.rows.weights.sqrt().reshape(-1, *(1,) * (residual.dim() - 1))
        priors = [
            (run.values[name] - prior.mean) / prior.stddev
            for name, prior in run.fns.items()
            if name in run.values and is_normal(prior)
        ]
        return torch.cat([part.reshape(-1) for part in (residual, *priors)])

    def _normal_equations(self, point: Tensor, matching: Tensor) -> tuple[Tensor, Tensor]:
        """The conditional's precision, and the gradient of the log density."""
        # The residuals are linear in these sites, so a unit step in each gives its column of the design.
        steps = torch.nn.functional.one_hot(self.index, len(point)).to(point.dtype)
        probes = point + torch.cat([torch.zeros_like(steps[:1]), steps])
        residuals = batched(self._residuals, (0, None))(probes, matching).double()
        design = residuals[1:] - residuals[0]
        return design @ design.T, -(design @ residuals[0])

    def draw(
        self, state: State, generator: Generator, spread: float = 1, relaxation: float = 0
    ) -> tuple[Tensor, Tensor]:
        # In whitened coordinates about the conditional's mean, the point moves from u to r u + √(1 - r²) ε.
        precision, gradient = self._linearise(*state)
        factor = torch.linalg.cholesky_ex(precision).L
        old = -torch.linalg.solve_triangular(factor, gradient[..., None], upper=False)
        new = spread * (1 - relaxation**2) ** 0.5 * normal(old, generator) + relaxation * old
        move = torch.linalg.solve_triangular(factor.mT, new - old, upper=True)[..., 0]
        gain = (old.square() - new.square()).sum((1, 2)) / 2
        return state.point[:, self.index] + move.to(state.point.dtype), gain


class _GammaBlock:
    """Inverse-gamma variances and gamma precisions or rates, which are independent given the other sites.

    On its logarithm u, such a site has log density `a v - b exp(v)` with v = -u or u. Two gradients give a and b.
    """

    text = "conjugate Gibbs (gamma)"

    def __init__(self, density: Density, run: Run, sites: Sequence[str]) -> None:
        self.sites = tuple(sites)
        self.index = density.indices(sites)
        self._density = density
        known = density.target.sites
        signs = [_gamma_sign(run.fns[name]) for name in sites for _ in range(known[name].shape.numel())]
        self._signs = run.log_prior.new_tensor(signs)

    def _gradient(self, point: Tensor, matching: Tensor) -> Tensor:
        """a - b exp(v)."""
        return self._signs * self._density.gradient(State(point, matching))[1][:, self.index]

    def draw(
        self, state: State, generator: Generator, spread: float = 1, relaxation: float = 0
    ) -> tuple[Tensor, Tensor]:
        shifted = state.point.index_add(1, self.index, self._signs.expand(len(state.point), -1), alpha=_REACH)
        here = self._gradient(state.point, state.matching)
        there = self._gradient(shifted, state.matching)
        rate = (here - there) / math.expm1(_REACH)  # b exp(v), at the current v
        shape = (here + rate).nan_to_num(1.0).clamp(min=1e-6)
        drawn = gamma(shape, generator)
        move = (drawn / rate).log()
        if spread != 1:
            move = move + ((spread - 1) * (drawn / shape).log()).clamp(-3, 3)
        gain = (shape * move - rate * move.expm1()).sum(1)
        return state.point[:, self.index] + self._signs * move, gain


def _gamma_sign(fn: distributions.Distribution) -> float:
    """1 for a gamma prior, -1 for an inverse-gamma one, and else 0."""
    fn = cells(fn)
    if type(fn).__name__ == "InverseGamma":
        return -1.0
    return float(isinstance(fn, distributions.Gamma | distributions.Exponential))


def _agrees(density: Density, block: Block, state: State, values: Tensor, gain: Tensor, leeway: float = 1) -> bool:
    """Whether the model's own change in log density is the one that conjugacy predicts."""
    before = density.log_prob(state)
    after = density.log_prob(State(state.point.index_copy(1, block.index, values), state.matching))
    slack = torch.finfo(values.dtype).eps ** 0.6 * (10 + before.abs() + gain.abs())
    return bool(((after - before - gain).abs() <= leeway * slack.clamp(max=0.05 + 1e-6 * gain.abs())).all())


def _agrees_widely(density: Density, block: Block, state: State, generator: Generator) -> bool:
    """Whether that holds in the tails too. Draws seldom reach a clamp there, yet most mass can lie beyond it."""
    return _agrees(density, block, state, *block.draw(state, generator, _SPREAD))


def conjugate_blocks(density: Density, state: State, names: Sequence[str]) -> list[Block]:
    """Blocks of those of `names` whose priors have a conjugate family, and whose draws agree with the model."""
    target = density.target
    run = target.run(state.point[0])
    generator = side_stream(state.point.device)
    names = [name for name in names if name in run.fns and not target.sites[name].network]

    def qualifies(block: Block) -> bool:
        try:
            return all(_agrees_widely(density, block, state, generator) for _ in range(2))
        except (torch.OutOfMemoryError, Disqualified):
            raise
        except RuntimeError:  # the probes are batched, which a model that branches on its sites does not allow
            return False

    def largest(build: Callable[[list[str]], Block], sites: list[str]) -> list[Block]:
        """The block of all the sites if it qualifies, or else of those that can join one by one."""
        if not sites:
            return []
        if qualifies(block := build(sites)):
            return [block]
        found: list[Block] = []
        if len(sites) > 1:
            for name in sites:
                joined = found[0].sites if found else ()
                if qualifies(block := build([*joined, name])):
                    found = [block]
        return found

    blocks = []
    linear = [name for name in names if is_normal(run.fn) and is_normal(run.fns[name])]
    if is_allowed(_NormalBlock.text) and len(target.indices(linear)) * state.matching.numel() <= _MAX_PROBES:
        blocks += largest(partial(_NormalBlock, density), linear)
    if is_allowed(_GammaBlock.text):
        blocks += largest(partial(_GammaBlock, density, run), [name for name in names if _gamma_sign(run.fns[name])])
    return blocks


@dataclass
class ConjugateState:
    hmc: HMCState | None  # that of the kernel for the sites that are in no block, if there are any
    calls: int = 0


class Conjugate(Kernel):
    """Exact Gibbs draws for sites whose priors, as traced, are conjugate.

    Two cases qualify: Normal priors on sites that enter a Normal likelihood linearly, and gamma or inverse-gamma
    priors on precisions, rates and variances. The kernel compares its own log density with the model's at set-up
    and as it runs. A site that fails the comparison gets HMC, and `result.plan` says so. Sites of
    one family are drawn as one block, so give those that depend on each other non-linearly separate kernels.

    Args:
        sites: by default, all the continuous ones.
    """

    kernel_state: ConjugateState

    is_capturable = True

    _given: list[Block] | None = None

    @classmethod
    def of_blocks(cls, blocks: list[Block]) -> Conjugate:
        """For blocks that `conjugate_blocks` has already found."""
        kernel = cls([name for block in blocks for name in block.sites])
        kernel._given = blocks
        return kernel

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self.sites = continuous_sites(self, density)
        self._blocks = conjugate_blocks(density, state, self.sites) if self._given is None else self._given
        self._relaxation = RELAXATION if density.target.rows.groups.largest > 2 else 0.0
        self._hmc = None
        if rest := [name for name in self.sites if all(name not in block.sites for block in self._blocks)]:
            self._hmc = HMC(rest)
            self._hmc.setup(density, state, warmup)
        self.kernel_state = ConjugateState(None if self._hmc is None else self._hmc.kernel_state)

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        calls = self.kernel_state.calls
        relaxation = self._relaxation if calls > 3 else 0.0
        for block in self._blocks:
            values, gain = block.draw(state, generator, relaxation=relaxation)
            if checking(calls, self.warmup) and not self._passes(block, state, values, gain, generator):
                disqualify(block.text, f"the sites {list(block.sites)} are not conjugate in part of the posterior")
                continue
            state = State(state.point.index_copy(1, block.index, values), state.matching)
        self.kernel_state.calls += 1
        if self._hmc is None:
            return state, Info()
        return self._hmc(state, generator)

    def next_choice(self) -> Any:
        if checking(self.kernel_state.calls, self.warmup):
            return None
        choice = () if self._hmc is None else self._hmc.next_choice()
        if choice is not None:
            self.kernel_state.calls += 1
        return choice

    def repeatable_move(self, state: State, choice: Any, generator: Generator) -> tuple[State, Info]:
        for block in self._blocks:
            values, _ = block.draw(state, generator, relaxation=self._relaxation)
            state = State(state.point.index_copy(1, block.index, values), state.matching)
        if self._hmc is None:
            return state, Info()
        return self._hmc.repeatable_move(state, choice, generator)

    def _passes(self, block: Block, state: State, values: Tensor, gain: Tensor, generator: Generator) -> bool:
        if self.kernel_state.calls >= 0.9 * self.warmup:  # rounding that only just passed must not cost the run
            return _agrees(self.density, block, state, values, gain, leeway=5)
        if not _agrees(self.density, block, state, values, gain):
            return False
        return _agrees_widely(self.density, block, state, generator)

    def plan_steps(self) -> list[Step]:
        steps = [Step(block.sites, block.text, True) for block in self._blocks]
        if self._hmc is not None:
            (step,) = self._hmc.plan_steps()
            steps.append(step._replace(update=f"{step.update}, since the model's density has no closed form in them"))
        return steps
