"""Whole sweeps of a regression with Normal outputs, which do not run the model. They serve on a CPU.

A fused sweep reads the priors from the trace, and works in the sampler's standardised coordinates. It is used only
while its own log density moves as the model's does. Its arrays are small, and NumPy takes a fifth of torch's time to
start on one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.base import RELAXATION, checking, is_normal
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.matching.starts import well_grouped
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.ops.exchange import Exchange, default_rounds, host_seed
from pyro_shuffle.ops.noise import normal
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.fast_paths import disqualify, is_allowed
from pyro_shuffle.program.isolation import side_stream
from pyro_shuffle.program.target import Run, Target

_PATH = "the fused sweep"
_MAX_INPUTS = 1000
_SMALL = 20_000  # entries of the matchings, up to which a check's four states go to the model as one batch


class Regressor(Protocol):
    """The part of a fused sweep that knows the outputs' mean. Its points are float64."""

    normal_sites: ClassVar[tuple[str, ...]]  # those that must have Normal priors
    other_sites: ClassVar[tuple[str, ...]]

    @classmethod
    def read(cls, target: Target, run: Run, point: Tensor, y: Tensor) -> Regressor | None:
        """The regressor with the priors of `run`, the model at `point`; or None if its sites have another form."""

    def setup(self, chains: int, warmup: int) -> Any:
        """Its declared state, or None if it has nothing to tune."""

    def draw(
        self,
        point: np.ndarray,
        matching: np.ndarray,
        log_sigma: np.ndarray,
        relaxation: float,
        random: np.random.Generator,
        generator: Generator,
    ) -> tuple[np.ndarray, np.ndarray, Info]:
        """Update its sites in `point`. Gives each input's new mean, and each chain's sum of squared residuals."""

    def means(self, point: Tensor) -> Tensor:
        """(chains, N), by input."""

    def log_prior(self, point: Tensor) -> Tensor:
        """(chains,), up to a constant."""

    def plan_steps(self) -> list[Step]: ...


@dataclass
class FusedState:
    regressor: Any
    random: np.random.Generator  # seeded from the sweep's generator at the first call
    refused: float = 0.0  # the share of warm-up's relaxed proposals for sigma that were refused
    calls: int = 0


class FusedSweep(Kernel):
    """The regressor's own update, Metropolis steps for sigma under any prior on (0, ∞), and swaps."""

    kernel_state: FusedState

    is_fused = True

    @classmethod
    def qualifying(cls, density: Density, state: State, kind: type[Regressor]) -> FusedSweep | None:
        """The sweep for that kind of regressor, if it describes the model."""
        target = density.target
        rows = target.rows
        run = target.sample()[0].run(state.point[0])
        if not (is_allowed(_PATH) and _has_the_form(target, run, kind)):
            return None
        assert rows.outputs is not None
        y = (rows.outputs.values.double() - rows.scaling.y.mean) / rows.scaling.y.sd.double()
        regressor = kind.read(target, run, state.point[0], y)
        if regressor is None:
            return None
        kernel = cls(density, run, regressor, y)
        return kernel if kernel._agrees(state, state, calls=0) else None

    def __init__(self, density: Density, run: Run, regressor: Regressor, y: Tensor) -> None:
        target = density.target
        super().__init__([*target.sites, matching_site(run.name)])
        self.density = density
        self._regressor = regressor
        self._groups = target.rows.groups
        self._y = y.numpy()
        unit = target.rows.scaling.y.sd.double()
        self._log_unit = math.log(float(unit) * math.sqrt(2 * math.pi))
        self._fixed_log_sigma = float((run.values["sigma"] / unit).log())
        self._sigma_at: int | None = None  # its place in a point, unless it is fixed
        if "sigma" in target.sites:
            self._sigma_at = int(target.indices(["sigma"]))
            # As a table of the log density of log sigma, any prior can enter a compiled loop.
            nodes = loops().LOWEST + loops().STEP * torch.arange(loops().NODES, dtype=torch.float64)
            self._sigma_prior = (run.fns["sigma"].log_prob(unit * nodes.exp()) + nodes).numpy()

    def warms_up_quickly(self) -> bool:
        """If it has nothing to tune, and many small groups."""
        is_line = not self._regressor.other_sites
        return is_line and self._groups.largest <= 16 and well_grouped(self.density.target.rows)

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self._exchange = Exchange(self._groups, torch.from_numpy(self._y))
        self._rounds = default_rounds(self._groups.largest)
        self._dtype = state.point.numpy().dtype
        self.kernel_state = FusedState(self._regressor.setup(len(state.point), warmup), np.random.default_rng())

    def settled(self, state: State, generator: Generator) -> State:
        """Nearly a draw of a line's sites given the matching, from anywhere. It needs no set-up."""
        point = state.point.numpy().astype(float)
        matching = state.matching.contiguous().numpy()
        random = np.random.default_rng(host_seed(generator))
        for _ in range(4):
            log_sigma = self._log_sigma(point)
            squares = self._regressor.draw(point, matching, log_sigma, 0.0, random, generator)[1]
            self._draw_sigma(point, log_sigma, squares, 0.0, True, random)
        return State(torch.from_numpy(point).to(state.point.dtype), state.matching)

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        own = self.kernel_state
        calls = own.calls
        random = own.random
        if not calls:  # once only, since seeding costs a tenth of a small sweep
            random.bit_generator.state = np.random.PCG64(host_seed(generator)).state
        point = state.point.numpy().astype(float)
        matching = state.matching.contiguous()
        log_sigma = self._log_sigma(point)
        relaxation = RELAXATION if self._groups.largest > 2 and calls > 3 else 0.0

        means, squares, info = self._regressor.draw(point, matching.numpy(), log_sigma, relaxation, random, generator)

        # Fresh draws of sigma undo its relaxation, so they are rare unless warm-up refused many relaxed ones.
        relaxes_well = relaxation != 0 and calls >= self.warmup > 20 and own.refused < 0.15
        fresh = not relaxes_well or calls % 8 == 0
        refused = self._draw_sigma(point, log_sigma, squares, relaxation, fresh, random)
        if relaxation and calls < self.warmup:
            own.refused += refused / self.warmup

        if self._groups.largest > 1:
            seed = random.bit_generator.random_raw() >> 2
            precisions = np.exp(-2 * log_sigma)
            matching, info["rematched"] = self._exchange(means, matching, self._rounds, seed, weights=precisions)

        total = loops().log_likelihood(self._y, matching.numpy(), means, log_sigma, self._log_unit)
        info["log_likelihood"] = torch.from_numpy(total)
        moved = State(torch.from_numpy(point.astype(self._dtype, copy=False)), matching)
        if checking(calls, self.warmup) and not self._agrees(state, moved, calls):
            disqualify(_PATH, "its density differed from the model's in part of the posterior")
        own.calls += 1
        return moved, info

    def _log_sigma(self, point: np.ndarray) -> np.ndarray:
        if self._sigma_at is None:
            return np.full(len(point), self._fixed_log_sigma)
        return point[:, self._sigma_at].copy()

    def _draw_sigma(
        self,
        point: np.ndarray,
        log_sigma: np.ndarray,
        squares: np.ndarray,
        relaxation: float,
        fresh: bool,
        random: np.random.Generator,
    ) -> float:
        """Redraw `log_sigma`, there and in `point`. Gives the share of the relaxed proposals that were refused."""
        if self._sigma_at is None:
            return 0.0
        chains = len(point)
        rows = len(self._y)
        noise = [random.standard_normal((2, chains)), random.random((4, chains)), random.chisquare(rows, (1, chains))]
        prior = self._sigma_prior
        refused = loops().draw_sigma(log_sigma, squares, rows, prior, relaxation, fresh, np.concatenate(noise))
        point[:, self._sigma_at] = log_sigma
        return refused

    def _log_prob(self, state: State) -> Tensor:
        """The density that this sweep keeps, up to a constant."""
        point = state.point.double()
        log_sigma = self._log_sigma(point.numpy())
        squares = loops().squares(self._y, state.matching.contiguous().numpy(), self._regressor.means(point).numpy())
        total = -len(self._y) * log_sigma - squares * np.exp(-2 * log_sigma) / 2
        if self._sigma_at is not None:
            total += [loops().log_prior(self._sigma_prior, value) for value in log_sigma.tolist()]
        return torch.from_numpy(total) + self._regressor.log_prior(point)

    def _agrees(self, before: State, after: State, calls: int) -> bool:
        """Whether the two densities change alike between the states, and out in the tails on either side."""
        noise = normal(after.point, side_stream(after.point.device, calls))
        states = [before, after, *(State(after.point + reach * noise, after.matching) for reach in (-0.1, 1.0))]
        if after.matching.numel() <= _SMALL:
            states = [State(*map(torch.cat, zip(*states, strict=True)))]
        fused = torch.cat([self._log_prob(state) for state in states]).view(4, -1)
        model = torch.cat([self.density.log_prob(state) for state in states]).view(4, -1)
        slack = max(torch.finfo(after.point.dtype).eps ** 0.7, 1e-8) * (len(self._y) + model.abs() + model[0].abs())
        if calls and calls >= 0.9 * self.warmup:  # rounding that only just passed must not cost the run
            slack = 10 * slack
        gap = fused - model
        return bool(((gap - gap[0]).abs() <= slack).all())

    def plan_steps(self) -> list[Step]:
        steps = self._regressor.plan_steps()
        if self._sigma_at is not None:
            steps.append(Step(("sigma",), "Metropolis steps, fused", True))
        if self._groups.largest > 1:
            steps.append(Step(self.sites[-1:], f"Metropolis swaps, {self._rounds} round(s) a sweep, fused", True))
        return steps


def _has_the_form(target: Target, run: Run, kind: type[Regressor]) -> bool:
    """Whether the data, the sites and their families are those of such a regression."""
    x = target.rows.x
    if not (x.is_cpu and x.dim() == 2 and x.shape[1] <= _MAX_INPUTS):
        return False
    if run.pairs.as_product() is None or run.pairs.has_gaps:
        return False
    if target.sites.keys() - {"sigma"} != {*kind.normal_sites, *kind.other_sites}:
        return False
    if not all(is_normal(fn) for fn in (run.fn, *(run.fns[name] for name in kind.normal_sites))):
        return False
    if "sigma" not in run.values or run.values["sigma"].dim():
        return False
    return "sigma" not in target.sites or (target.sites["sigma"].positive and "sigma" in run.fns)


@cache
def loops() -> Any:
    """The compiled loops. numba is slow to import."""
    from pyro_shuffle.ops import _linear_numba

    return _linear_numba
