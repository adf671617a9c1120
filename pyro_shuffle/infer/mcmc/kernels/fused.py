"""Whole sweeps of a regression with Normal outputs, which do not run the model. They serve on a CPU.

A fused sweep reads the priors from the trace, and works in the sampler's standardised coordinates. It is used only
while its own log density moves as the model's does. Its arrays are small, and NumPy takes a fifth of torch's time to
start on one.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.base import RELAXATION, checking, is_normal
from pyro_shuffle.infer.mcmc.kernels.scales import Scale, loops
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.ops.exchange import default_rounds, host_seed
from pyro_shuffle.ops.noise import normal
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.fast_paths import disqualify, is_allowed
from pyro_shuffle.program.isolation import side_stream
from pyro_shuffle.program.target import Run, Target

_PATH = "the fused sweep"
_MAX_INPUTS = 1000
_SMALL = 20_000  # entries of the matchings, up to which a check's states go to the model as one batch
_TRIAL = 20  # calls, after which the relaxed steps of sigma may stand alone
_MOST_REFUSED = 0.15  # of those steps, if so


@dataclass(kw_only=True)
class FusedState:
    random: np.random.Generator  # seeded from the sweep's generator at the first call
    refused: float = 0.0  # the sum, over warm-up's calls, of the share of sigma's relaxed steps that were refused
    calls: int = 0


class FusedSweep(Kernel):
    """What the fused sweeps share: sigma under any prior on (0, ∞), and the checks against the model.

    Their points are float64, and their outputs `y` are standardised.
    """

    kernel_state: FusedState

    is_fused = True

    def __init__(self, density: Density, sigma: Scale, y: Tensor) -> None:
        target = density.target
        super().__init__([*target.sites, matching_site(target.name)])
        self.density = density
        self._sigma = sigma
        self._groups = target.rows.groups
        self._rounds = default_rounds(self._groups.largest) if self._groups.largest > 1 else 0
        self._y = y.numpy()
        self._log_unit = math.log(float(target.rows.scaling.y.sd) * math.sqrt(2 * math.pi))

    @abstractmethod
    def _first_state(self, chains: int) -> FusedState: ...

    @abstractmethod
    def _move(
        self, point: np.ndarray, matching: Tensor, relaxation: float, generator: Generator
    ) -> tuple[Tensor, np.ndarray, Info]:
        """Update `point`. Gives the new matching, and each chain's sum of squared residuals under it."""

    @abstractmethod
    def _means(self, point: Tensor) -> Tensor:
        """(chains, N), by input."""

    @abstractmethod
    def _log_prior(self, point: Tensor) -> Tensor:
        """(chains,): that of all but sigma, up to a constant."""

    @abstractmethod
    def _own_steps(self) -> list[Step]:
        """The plan's steps for all but sigma and the matching."""

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self._dtype = state.point.numpy().dtype
        self.kernel_state = self._first_state(len(state.point))

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        own = self.kernel_state
        calls = own.calls
        if not calls:  # once only, since seeding costs a tenth of a small sweep
            own.random.bit_generator.state = np.random.PCG64(host_seed(generator)).state
        point = state.point.numpy().astype(float)
        relaxation = RELAXATION if self._groups.largest > 2 and calls > 3 else 0.0
        matching, squares, info = self._move(point, state.matching, relaxation, generator)
        info["log_likelihood"] = torch.from_numpy(self._log_likelihood(point, squares))
        moved = State(torch.from_numpy(point.astype(self._dtype, copy=False)), matching)
        if checking(calls, self.warmup) and not self._agrees(state, moved, calls):
            disqualify(_PATH, "its density differed from the model's in part of the posterior")
        own.calls += 1
        return moved, info

    def _fresh_draws(self, sweeps: int, relaxation: float) -> int:
        """In how many of a call's `sweeps` sigma gets one. They undo its relaxation, so they are rare if that works."""
        own = self.kernel_state
        tried = min(own.calls, self.warmup)
        if relaxation and tried > _TRIAL and own.refused < _MOST_REFUSED * tried:
            return int(own.calls % 8 == 0)
        return sweeps

    def _count_refusals(self, share: float, relaxation: float) -> None:
        if relaxation and self.kernel_state.calls < self.warmup:
            self.kernel_state.refused += share

    def _log_likelihood(self, point: np.ndarray, squares: np.ndarray) -> np.ndarray:
        log_sigma = self._sigma.read(point)
        return -len(self._y) * (log_sigma + self._log_unit) - squares * np.exp(-2 * log_sigma) / 2

    def _log_prob(self, state: State) -> Tensor:
        """The density that this sweep keeps, up to a constant."""
        point = state.point.double()
        squares = loops().squares(self._y, state.matching.contiguous().numpy(), self._means(point).numpy())
        total = self._log_likelihood(point.numpy(), squares) + self._sigma.log_prior(point.numpy())
        return torch.from_numpy(total) + self._log_prior(point)

    def if_it_agrees(self, state: State, far: Sequence[Tensor] = ()) -> Self | None:
        """The sweep, if it describes the model around `state`, and at the `far` points."""
        with np.errstate(all="ignore"):
            return self if self._agrees(state, state, 0, far) else None

    def _check_noise(self, point: Tensor, calls: int) -> Tensor:
        return normal(point, side_stream(point.device, calls))

    def _agrees(self, before: State, after: State, calls: int, far: Sequence[Tensor] = ()) -> bool:
        """Whether the two densities change alike between the states, and out in the tails on either side."""
        noise = self._check_noise(after.point, calls)
        points = [after.point - 0.1 * noise, after.point + noise, *far]
        states = [before, after, *(State(point, after.matching) for point in points)]
        shape = (len(states), -1)
        if after.matching.numel() <= _SMALL:
            states = [State(*map(torch.cat, zip(*states, strict=True)))]
        fused = torch.cat([self._log_prob(state) for state in states]).view(shape)
        model = torch.cat([self.density.log_prob(state) for state in states]).view(shape)
        slack = rounding_slack(model, len(self._y), after.point.dtype)
        if calls and calls >= 0.9 * self.warmup:  # rounding that only just passed must not cost the run
            slack = 10 * slack
        gap = fused - model
        return bool(((gap - gap[0]).abs() <= slack).all())

    def _swaps_text(self) -> str:
        return f"Metropolis swaps, {self._rounds} round(s) a sweep, fused"

    def plan_steps(self) -> list[Step]:
        steps = self._own_steps()
        if self._sigma.sites:
            steps.append(Step(self._sigma.sites, "Metropolis steps, fused", True))
        if self._rounds:
            steps.append(Step(self.sites[-1:], self._swaps_text(), True))
        return steps


def rounding_slack(log_probs: Tensor, terms: int, dtype: torch.dtype) -> Tensor:
    """How far rounding may move each of `log_probs` against the first, if they are sums of so many `terms`."""
    return max(torch.finfo(dtype).eps ** 0.7, 1e-8) * (terms + log_probs.abs() + log_probs[0].abs())


def has_normal_outputs(target: Target, run: Run) -> bool:
    """Whether a fused sweep may serve, and each input has one Normal output, all with one variance."""
    if not (is_allowed(_PATH) and target.rows.x.is_cpu and is_normal(run.fn)):
        return False
    return run.pairs.as_product() is not None and not run.pairs.has_gaps


def standardised_outputs(target: Target) -> Tensor:
    rows = target.rows
    assert rows.outputs is not None
    return (rows.outputs.values.double() - rows.scaling.y.mean) / rows.scaling.y.sd.double()


def built_in_sigma(
    target: Target, run: Run, point: Tensor, normal_sites: Sequence[str], other_sites: Sequence[str] = ()
) -> Scale | None:
    """Sigma, if the data, the sites and their families are those of a built-in regression with those other sites."""
    x = target.rows.x
    if not (x.dim() == 2 and x.shape[1] <= _MAX_INPUTS and has_normal_outputs(target, run)):
        return None
    if target.sites.keys() - {"sigma"} != {*normal_sites, *other_sites}:
        return None
    if not all(is_normal(run.fns[name]) for name in normal_sites):
        return None
    if "sigma" not in run.values or run.values["sigma"].dim():
        return None
    log_sigma = float((run.values["sigma"].double() / target.rows.scaling.y.sd).log())
    if "sigma" not in target.sites:
        return Scale.fixed(log_sigma)
    if not (target.sites["sigma"].positive and "sigma" in run.fns):
        return None
    return Scale.of_site(target, "sigma", run, point, log_sigma, 1.0)
