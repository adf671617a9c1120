"""The fused sweep of a linear regression with Normal outputs, and perhaps one site of group effects."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.infer.mcmc.kernels.fused import (
    FusedState,
    FusedSweep,
    built_in_sigma,
    has_normal_outputs,
    rounding_slack,
    standardised_outputs,
)
from pyro_shuffle.infer.mcmc.kernels.line import Levels, Line
from pyro_shuffle.infer.mcmc.kernels.line_reader import read_line
from pyro_shuffle.infer.mcmc.kernels.repeats import Repeats
from pyro_shuffle.infer.mcmc.kernels.scales import Scale
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.ops.swap_layout import Layout
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.failures import unless_undefined

_LEFT = 0.3  # of a draw's distance from its mean, which the relaxed draws of a long call leave
_MOST_RELAXATION = 0.92
_MANY_COEFFICIENTS = 150  # from which a joint draw costs more than the rest of a sweep


@dataclass(kw_only=True)
class LineState(FusedState):
    repeats: Repeats = field(default_factory=Repeats)


class LineSweep(FusedSweep):
    """Conjugate draws of the Normal sites, Metropolis steps for the scales, and swaps.

    Given the matching, the coefficients may be far more certain than they are in the posterior. They then creep, so one
    call makes as many sweeps as warm-up finds best.
    """

    kernel_state: LineState

    @classmethod
    def qualifying(cls, density: Density, state: State) -> LineSweep | None:
        """The sweep, if it describes the model."""
        return cls.built_in(density, state) or cls._of_trace(density, state)

    @classmethod
    def built_in(cls, density: Density, state: State) -> LineSweep | None:
        """The sweep, if the model is the built-in line."""
        target = density.target
        point = state.point[0]
        run = target.sample()[0].run(point)
        sigma = built_in_sigma(target, run, point, Line.normal_sites)
        line = None if sigma is None else Line.read(target, run, point, standardised_outputs(target))
        return None if sigma is None or line is None else cls(density, line, sigma).if_it_agrees(state)

    @classmethod
    def _of_trace(cls, density: Density, state: State) -> LineSweep | None:
        """The sweep, if the model is such a regression in any form."""
        target = density.target
        if not has_normal_outputs(target, target.sample()[0].run(state.point[0])):
            return None
        found = None
        with unless_undefined():
            found = read_line(target, standardised_outputs(target))
        if found is None:
            return None
        kernel = cls(density, *found)
        return kernel.if_it_agrees(state, kernel._from_the_prior(state.point))

    def __init__(self, density: Density, line: Line, sigma: Scale) -> None:
        super().__init__(density, sigma, line.y)
        self.line = line
        self._drawn = line  # as the compiled loop has it
        self._there: np.ndarray | None = None
        self._back: np.ndarray | None = None
        if whitened := line.whitened():
            self._drawn, self._there, self._back = whitened

    def _from_the_prior(self, point: Tensor) -> list[Tensor]:
        """Points on opposite sides of the prior. A user's coordinates do not tell what is far."""
        line = self.line
        root = torch.linalg.cholesky_ex(line.precision).L
        noise = self._check_noise(point, 0)[:, line.index].double()
        away = torch.linalg.solve_triangular(root, 2 * noise, upper=False, left=False)
        return [point.index_copy(1, line.index, (line.centre + side * away).to(point)) for side in (-1, 1)]

    def if_it_agrees(self, state: State, far: Sequence[Tensor] = ()) -> Self | None:
        """The priors are also compared alone. In single precision, the rounding of many rows would hide them."""
        first = state.point[:1]
        noise = self._check_noise(first, 0)
        points = torch.cat([first, first + noise, first - noise, *(point[:1] for point in far)])
        some = self.density.target.sample()[0]
        with unless_undefined(), np.errstate(all="ignore"):
            model = torch.stack([self.density.log_prior(some.run(point)) for point in points]).double()
            gap = self._log_prior(points.double()) + torch.from_numpy(self._sigma.log_prior(points.double().numpy()))
            gap -= model
            slack = rounding_slack(model, 100, points.dtype)
            if ((gap - gap[0]).abs() <= slack).all():
                return super().if_it_agrees(state, far)
        return None

    def warms_up_quickly(self) -> bool:
        return True

    def _first_state(self, chains: int) -> LineState:
        return LineState(random=np.random.default_rng())

    def _means(self, point: Tensor) -> Tensor:
        return self.line.means(point)

    def _log_prior(self, point: Tensor) -> Tensor:
        return self.line.log_prior(point)

    @cached_property
    def _arrays(self) -> tuple[Any, Any, Layout]:
        """The design, the levels and the outputs, as the compiled loop takes them."""
        from pyro_shuffle.ops._line_numba import Design, LevelDesign
        from pyro_shuffle.ops._sparse_numba import SparseColumns

        line = self._drawn
        x = line.x.T
        of_levels = None
        if (levels := line.levels) is not None:
            sizes = levels.sums(levels.weights)
            centres = levels.means(x)
            x = x - levels.weights * centres[:, levels.level]
            tensors = (levels.level.int(), levels.weights, sizes, centres, x @ x.T, line.precision)
            arrays = (part.contiguous().numpy() for part in (*tensors, line.precision @ line.centre))
            of_levels = LevelDesign._make([*arrays, levels.spread.prior, self._keep_their_outputs(levels)])
        offset = np.empty(0) if line.offset is None else line.offset.numpy()
        columns = x.contiguous().numpy()
        diagonal = np.ascontiguousarray(line.diagonal_form)
        sparse = SparseColumns.of(columns)
        own_priors = self._own_priors() if len(sparse.usual) else np.empty((2, 0))
        design = Design(columns, sparse, own_priors, offset, diagonal, self._sigma.prior)
        return design, of_levels, Layout.of(self._groups, line.y)

    def _own_priors(self) -> np.ndarray:
        """Each coefficient's precision and pull, if they are many and independent under the prior. Or else none."""
        line = self._drawn
        own = line.precision.diagonal()
        is_independent = ((line.precision - own.diag()).abs() <= 1e-9 * own.outer(own).sqrt()).all()
        if len(own) < _MANY_COEFFICIENTS or not is_independent or line.offset is not None:
            return np.empty((2, 0))
        return torch.stack([own, own * line.centre]).numpy()

    def _keep_their_outputs(self, levels: Levels) -> bool:
        """Whether the inputs of each group are alike in level and in weight."""
        groups = self._groups
        first = groups.inputs[groups.starts][groups.of_position]
        return all(torch.equal(part[groups.inputs], part[first]) for part in (levels.level, levels.weights))

    def _sweep(
        self, point: np.ndarray, matching: Tensor, pace: tuple[int, int, float, int], random: np.random.Generator
    ) -> tuple[Any, Any, float]:
        """Update `point`. Gives the loop's `Values` and `Outcome`, and the share of sigma's steps that it refused."""
        from pyro_shuffle.ops._line_numba import Outcome, Pace, Values, sweep

        chains = len(point)
        index = self.line.index.numpy()
        levels = self.line.levels
        coefficients = point.take(index, 1)
        values = Values(
            coefficients=coefficients if self._there is None else coefficients @ self._there,
            log_sigma=self._sigma.read(point),
            effects=np.empty((chains, 0 if levels is None else len(levels.index))),
            log_spread=np.empty(chains) if levels is None else levels.spread.read(point),
        )
        before = matching.contiguous().numpy()
        outcome = Outcome(np.empty_like(before), np.empty(chains, np.float32), np.empty(chains))
        work = np.empty((3, len(self._arrays[2].values)))  # NumPy's large arrays take huge pages, and numba's do not
        refused = sweep(values, before, *self._arrays, Pace(*pace), work, outcome, random)
        coefficients = values.coefficients if self._back is None else values.coefficients @ self._back
        point[:, index] = coefficients
        self._sigma.write(point, values.log_sigma)
        if levels is not None:
            levels.write(point, coefficients, values.effects, values.log_spread)
        return values, outcome, refused

    def settled(self, state: State, generator: Generator) -> State:
        """Nearly a draw of the sites given the matching, from anywhere. It needs no set-up."""
        point = state.point.numpy().astype(float)
        sweeps = 4 if self.line.levels is None else 40
        self._sweep(point, state.matching, (sweeps, 0, 0.0, sweeps), np.random.default_rng(host_seed(generator)))
        return State(torch.from_numpy(point).to(state.point.dtype), state.matching)

    def _move(
        self, point: np.ndarray, matching: Tensor, relaxation: float, generator: Generator
    ) -> tuple[Tensor, np.ndarray, Info]:
        own = self.kernel_state
        sweeps = own.repeats.count
        if relaxation:
            relaxation = max(min(relaxation, -math.pow(_LEFT, 1 / sweeps)), -_MOST_RELAXATION)
        pace = (sweeps, self._rounds, relaxation, self._fresh_draws(sweeps, relaxation))
        values, outcome, refused = self._sweep(point, matching, pace, own.random)
        self._count_refusals(refused, relaxation)
        if not self._rounds:
            return matching, outcome.squares, Info()
        if own.calls < self.warmup:
            watched = np.column_stack([values.coefficients, values.log_sigma])
            own.repeats.observe(watched, matching.shape[1], own.calls + 1, self.warmup)
        return torch.from_numpy(outcome.matching), outcome.squares, Info(rematched=torch.from_numpy(outcome.rematched))

    def _own_steps(self) -> list[Step]:
        line = self.line
        if line.levels is None:
            return [Step(line.sites, "conjugate Gibbs (Normal), fused", True)]
        return [
            Step((*line.sites, line.levels.site), "conjugate Gibbs (Normal), in one block, fused", True),
            Step(line.levels.spread.sites, f"slice sampling with {line.levels.site} summed out, fused", True),
        ]

    def _swaps_text(self) -> str:
        sweeps = self.kernel_state.repeats.count
        if sweeps == 1:
            return super()._swaps_text()
        return f"Metropolis swaps, {sweeps} turns with the others a sweep, fused"
