"""Whole sweeps of a linear regression with Normal outputs, which do not run the model. They serve on a CPU.

A fused kernel reads the priors from the trace, and works in the sampler's standardised coordinates. It is used only
while its own log density moves as the model's does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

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
from pyro_shuffle.program.target import Run

_PATH = "the fused sweep"
_MAX_INPUTS, _SMALL = 1000, 20_000


class FusedLinear(Kernel):
    """Swaps, a conjugate draw of the coefficients, and Metropolis steps for sigma under any prior on (0, ∞)."""

    _normal: tuple[str, ...] = ("coef", "intercept")
    _others: tuple[str, ...] = ()
    _calls = 0
    is_fused = True

    @classmethod
    def qualifying(cls, density: Density, state: State) -> FusedLinear | None:
        """The kernel, if it describes the model."""
        target, kernel = density.target, cls()
        rows, run = target.rows, target.sample()[0].run(state.point[0])
        plain = run.pairs.as_product() is not None and not run.pairs.has_gaps
        if not (
            plain
            and is_allowed(_PATH)
            and rows.x.is_cpu
            and rows.x.dim() == 2
            and rows.x.shape[1] <= _MAX_INPUTS
            and target.sites.keys() - {"sigma"} == {*cls._normal, *cls._others}
            and all(is_normal(fn) for fn in (run.fn, *(run.fns[name] for name in cls._normal)))
        ):
            return None
        kernel.density = density
        return kernel if kernel._read(run, state) and kernel._agrees(state, state) else None

    def _read(self, run: Run, state: State) -> bool:
        """Take the data and the priors from the model. False if its sites do not have the expected form."""
        target, rows = self.density.target, self.density.target.rows
        assert rows.outputs is not None
        self._linear = torch.cat([target.indices(["coef"]), target.indices(["intercept"])])
        self._sigma, self._groups = target.indices(["sigma"]), rows.groups
        if len(self._linear) != rows.x.shape[1] + 1 or run.values.get("sigma", state.point).dim():
            return False
        if len(self._sigma) and not (target.sites["sigma"].positive and "sigma" in run.fns):
            return False
        self._unit = rows.scaling.y.sd.double()
        self._x = self._unit.new_ones(len(self._linear), len(rows)).T  # columns are contiguous, which suits few of them
        self._x[:, :-1].copy_(rows.x).sub_(rows.scaling.x.mean).div_(rows.scaling.x.sd)
        self._y = (rows.outputs.values.double() - rows.scaling.y.mean) / self._unit
        self._gram = self._x.T @ self._x
        self._fixed, self._sigma_prior = (run.values["sigma"] / self._unit).log(), run.fns.get("sigma")
        self.sites = (*target.sites, matching_site(run.name))

        def residuals(point: Tensor) -> Tensor:
            probe = target.run(point, rows.take(self._groups.inputs[:1]))
            parts = [(probe.values[n] - probe.fns[n].mean) / probe.fns[n].stddev for n in ("coef", "intercept")]
            return torch.cat([part.reshape(-1) for part in parts]).double()

        # The priors' standardised residuals are linear in the point, so unit steps give their precision.
        origin = state.point[0].index_fill(0, self._linear, 0.0)
        found = torch.stack([residuals(origin), *(residuals(origin.index_fill(0, i, 1.0)) for i in self._linear)])
        design = found[1:] - found[0]
        self._precision = design @ design.T
        self._centre = torch.linalg.solve_ex(design.T, -found[0]).result
        # Along these axes both the data's precision and the prior's are diagonal: `shares` and 1 less them.
        root, failed = torch.linalg.cholesky_ex(total := self._gram + self._precision)
        if failed or (root.diagonal().square() / total.diagonal()).min() < 1e-13:  # collinear, under a vague prior
            return False
        white = torch.linalg.solve_triangular(root, torch.eye(len(root), dtype=root.dtype), upper=False)
        shares, turn = torch.linalg.eigh((white @ self._gram @ white.T).nan_to_num())
        pulls = self._precision @ self._centre @ white.T @ turn
        self._diagonal = torch.cat([turn.T @ white, (root @ turn).T, shares.clamp(0, 1)[None], pulls[None]]).numpy()
        if self._sigma_prior is not None and len(self._sigma):  # as a table, any prior can enter a compiled loop
            nodes = _loops().LOWEST + _loops().STEP * torch.arange(_loops().NODES, dtype=torch.float64)
            self._table = (self._sigma_prior.log_prob(self._unit * nodes.exp()) + nodes).numpy()
        # These arrays are small, and NumPy takes a fifth of torch's time to start on one.
        self._arrays, self._sigma_at = (self._linear.numpy(), self._x.T.numpy(), self._y.numpy()), self._sigma.tolist()
        self._log_unit = math.log(float(self._unit) * math.sqrt(2 * math.pi))
        return True

    def warms_up_quickly(self) -> bool:
        return not self._others and self._groups.largest <= 16 and well_grouped(self.density.target.rows)

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self._exchange, self._rounds = Exchange(self._groups, self._y), default_rounds(self._groups.largest)
        self._dtype = state.point.numpy().dtype.name
        self._calls, self._refused, self._random = 0, 0.0, np.random.default_rng(0)

    def settled(self, state: State, generator: Generator) -> State:
        """Nearly a draw of the sites given the matching, from anywhere."""
        point, random = state.point.numpy().astype(float), np.random.default_rng(host_seed(generator))
        for _ in range(4):
            self._update(point, state.matching.contiguous().numpy(), 0.0, True, random, generator)
        return State(torch.from_numpy(point).to(state.point.dtype), state.matching)

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        point, matching, random = state.point.numpy().astype(float), state.matching.contiguous(), self._random
        if not self._calls:  # once only, since seeding costs a tenth of a small sweep
            random.bit_generator.state = np.random.PCG64(host_seed(generator)).state
        relaxation, y = RELAXATION * (self._groups.largest > 2 and self._calls > 3), self._arrays[2]
        # Fresh draws of sigma undo its relaxation, so they are rare unless warm-up refused many relaxed ones.
        fresh = not (relaxation and self._calls >= self.warmup > 20 and self._refused < 0.15 and self._calls % 8)
        means, log_sigma, info = self._update(point, matching.numpy(), relaxation, fresh, random, generator)
        if self._groups.largest > 1:
            seed, weights = random.bit_generator.random_raw() >> 2, np.exp(-2 * log_sigma)
            matching, info["rematched"] = self._exchange(means, matching, self._rounds, seed, weights=weights)
        total = _loops().log_likelihood(y, matching.numpy(), means, log_sigma, self._log_unit)
        info["log_likelihood"] = torch.from_numpy(total)
        moved = State(torch.from_numpy(point.astype(self._dtype, copy=False)), matching)
        if checking(self._calls, self.warmup) and not self._agrees(state, moved):
            disqualify(_PATH, "its density differed from the model's in part of the posterior")
        self._calls += 1
        return moved, info

    def _update(
        self,
        point: np.ndarray,
        matching: np.ndarray,
        relaxation: float,
        fresh: bool,
        random: np.random.Generator,
        generator: Generator,
    ) -> tuple[np.ndarray, np.ndarray, Info]:
        """Redraw `point` in place, and give each input's new mean, and log sigma."""
        (chains, rows), log_sigma = matching.shape, self._log_sigma(point)
        means, sums, info = self._draw_means(point, matching, log_sigma, relaxation, random, generator)
        if self._sigma_at:
            draws = random.standard_normal((2, chains)), random.random((4, chains)), random.chisquare(rows, (1, chains))
            refused = _loops().draw_sigma(log_sigma, sums, rows, self._table, relaxation, fresh, np.concatenate(draws))
            point[:, self._sigma_at[0]] = log_sigma
            if relaxation and self._calls < self.warmup:
                self._refused += refused / self.warmup
        return means, log_sigma, info

    def _log_sigma(self, point: np.ndarray) -> np.ndarray:
        return point[:, self._sigma_at[0]].copy() if self._sigma_at else np.full(len(point), float(self._fixed))

    def _means(self, point: Tensor) -> Tensor:
        return point[:, self._linear] @ self._x.T

    def _draw_means(
        self,
        point: np.ndarray,
        matching: np.ndarray,
        log_sigma: np.ndarray,
        relaxation: float,
        random: np.random.Generator,
        generator: Generator,
    ) -> tuple[np.ndarray, np.ndarray, Info]:
        """Update the regressor's sites in `point`. Gives each input's new mean, and each chain's sum of squares."""
        noise = random.standard_normal((len(point), len(self._arrays[0])))
        means = np.empty(matching.shape)  # NumPy's large arrays take huge pages, and numba's fault on each small one
        given = *self._arrays, matching, log_sigma, self._diagonal, relaxation, noise
        return means, _loops().draw_coefficients(means, point, *given), {}

    def _log_prob(self, state: State) -> Tensor:
        point = state.point.double()
        log_sigma, away = torch.from_numpy(self._log_sigma(point.numpy())), point[:, self._linear] - self._centre
        squares = _loops().squares(self._arrays[2], state.matching.contiguous().numpy(), self._means(point).numpy())
        misfit = torch.from_numpy(squares) * (-2 * log_sigma).exp() + (away @ self._precision * away).sum(1)
        prior = [_loops().log_prior(self._table, value) if self._sigma_at else 0.0 for value in log_sigma.tolist()]
        return misfit.new_tensor(prior) - len(self._y) * log_sigma - misfit / 2

    def _agrees(self, before: State, after: State) -> bool:
        """Whether the two densities change alike between the states, and out in the tails on either side."""
        noise = normal(after.point, torch.Generator().manual_seed(self._calls))
        states = [before, after, *(State(after.point + reach * noise, after.matching) for reach in (-0.1, 1.0))]
        if after.matching.numel() <= _SMALL:  # one call then costs little more than each of four would
            states = [State(*map(torch.cat, zip(*states, strict=True)))]
        densities: list[Callable[[State], Tensor]] = [self._log_prob, self.density.log_prob]
        own, model = (torch.cat([density(state) for state in states]).view(4, -1) for density in densities)
        slack = max(torch.finfo(after.point.dtype).eps ** 0.7, 1e-8) * (len(self._y) + model.abs() + model[0].abs())
        if self._calls and self._calls >= 0.9 * self.warmup:  # rounding that only just passed must not end the fit
            slack = 10 * slack
        return bool((((own - model) - (own - model)[0]).abs() <= slack).all())

    def plan_steps(self) -> list[Step]:
        swaps = [Step(self.sites[-1:], f"Metropolis swaps, {self._rounds} round(s) a sweep, fused", True)]
        sigma = [Step(("sigma",), "Metropolis steps, fused", True)]
        return self._mean_steps() + sigma * len(self._sigma) + swaps * (self._groups.largest > 1)

    def _mean_steps(self) -> list[Step]:
        return [Step(("coef", "intercept"), "conjugate Gibbs (Normal), fused", True)]


@cache
def _loops() -> Any:
    from pyro_shuffle.ops import _linear_numba  # numba is slow to import

    return _linear_numba
