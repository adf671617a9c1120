"""Whole sweeps of a linear regression with Normal outputs, which do not run the model. They serve on a CPU.

A fused kernel reads the priors from the trace, and works in the sampler's standardised coordinates. It is used only
while its own log density moves as the model's does.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.density import Density, State
from pyro_shuffle.infer.kernels.base import Disqualified, Info, Kernel, checking, is_normal
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.infer.target import Run
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.noise import gamma, normal, uniform

_MAX_INPUTS = 1000
_RELAXATION = -0.7  # Adler's (1981): a draw lands across its mean from the last, which offsets the matching's drag


class FusedLinear(Kernel):
    """Swaps, a conjugate draw of the coefficients, and Metropolis steps for sigma under any prior on (0, ∞)."""

    _normal: tuple[str, ...] = ("coef", "intercept")
    _others: tuple[str, ...] = ()
    _calls = 0

    @classmethod
    def qualifying(cls, density: Density, state: State) -> FusedLinear | None:
        """The kernel, if it describes the model."""
        target, kernel = density._target, cls()
        data, run = target.data, target.run(state.point[0])
        assert data._outputs is not None
        plain = data._outputs.observed is None and data._real is None and data._outputs.values.dim() == 1
        if not (
            plain
            and data._x.is_cpu
            and data._x.dim() == 2
            and data._x.shape[1] <= _MAX_INPUTS
            and target.sites.keys() - {"sigma"} == {*cls._normal, *cls._others}
            and all(is_normal(fn) for fn in (run.fn, *(run.fns[name] for name in cls._normal)))
        ):
            return None
        kernel.density = density
        return kernel if kernel._read(run, state) and kernel._agrees(state, state) else None

    def _read(self, run: Run, state: State) -> bool:
        """Take the data and the priors from the model. False if its sites do not have the expected form."""
        target, data = self.density._target, run.data
        assert data._outputs is not None
        self._linear = torch.cat([target.indices(["coef"]), target.indices(["intercept"])])
        self._sigma, self._groups = target.indices(["sigma"]), data._groups
        if len(self._linear) != data._x.shape[1] + 1 or run.values.get("sigma", state.point).dim():
            return False
        if len(self._sigma) and not (target.sites["sigma"].positive and "sigma" in run.fns):
            return False
        x = (data._x.double() - data._x_moments.mean) / data._x_moments.sd
        self._x, self._unit = torch.cat([x, x.new_ones(len(x), 1)], 1), data._y_moments.sd.double()
        self._y = (data._outputs.values.double() - data._y_moments.mean) / self._unit
        self._gram, self._sorted = self._x.T @ self._x, self._y[self._groups.outputs].numpy()
        self._fixed, self._sigma_prior = (run.values["sigma"] / self._unit).log(), run.fns.get("sigma")
        self.sites = (*target.sites, matching_site(run.name))

        def residuals(point: Tensor) -> Tensor:
            probe = target.run(point, data._take(self._groups.inputs[:1]))
            parts = [(probe.values[n] - probe.fns[n].mean) / probe.fns[n].stddev for n in ("coef", "intercept")]
            return torch.cat([part.reshape(-1) for part in parts]).double()

        # The priors' standardised residuals are linear in the point, so unit steps give their precision.
        origin = state.point[0].index_fill(0, self._linear, 0.0)
        found = torch.stack([residuals(origin), *(residuals(origin.index_fill(0, i, 1.0)) for i in self._linear)])
        design = found[1:] - found[0]
        self._precision = design @ design.T
        self._centre = torch.linalg.solve_ex(design.T, -found[0]).result
        return True

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        largest = self._groups.largest
        self._calls, self._rounds = 0, min(largest.bit_length() + largest // 4, 24) if largest > 2 else 1

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        point, y = state.point.to(torch.float64, copy=True), self._y[state.matching]
        means, info = self._draw_means(point, y, generator)
        if len(self._sigma):
            point[:, self._sigma] = self._draw_sigma(self._log_sigma(point), (y - means).square().sum(1), generator)
        matching = state.matching
        if self._groups.largest > 1:
            matching = self._swap(means * (-2 * self._log_sigma(point)[:, None]).exp(), matching, generator)
            info["rematched"] = (matching != state.matching).float().mean(1)
        moved = State(point.to(state.point.dtype), matching)
        if checking(self._calls, self.warmup) and not self._agrees(state, moved):
            raise Disqualified
        self._calls += 1
        return moved, info

    def _log_sigma(self, point: Tensor) -> Tensor:
        return point[:, self._sigma][:, 0] if len(self._sigma) else self._fixed.expand(len(point))

    def _means(self, point: Tensor) -> Tensor:
        return point[:, self._linear] @ self._x.T

    def _draw_means(self, point: Tensor, y: Tensor, generator: Generator) -> tuple[Tensor, Info]:
        """Update the regressor's sites in `point`, and give each input's new mean."""
        weight = (-2 * self._log_sigma(point)[:, None]).exp()
        precision = self._gram * weight[..., None] + self._precision
        pull = y @ self._x * weight + self._precision @ self._centre
        relaxation = _RELAXATION if self._groups.largest > 2 else 0.0
        point[:, self._linear] = draw_normal(precision, pull, point[:, self._linear], relaxation, generator)
        return self._means(point), {}

    def _sigma_log_prior(self, log_sigma: Tensor) -> Tensor:
        assert self._sigma_prior is not None
        return self._sigma_prior.log_prob(self._unit * log_sigma.exp()) + log_sigma

    def _draw_sigma(self, current: Tensor, squares: Tensor, generator: Generator) -> Tensor:
        """A proposal from the likelihood, then a random step, which serves where the prior outweighs the data."""
        rows = len(self._y)
        drawn = gamma(torch.full_like(squares, rows / 2), generator)
        proposal, thresholds = (squares / (2 * drawn)).log() / 2, uniform(squares, generator, 3, len(squares))
        step = normal(squares, generator) * 2 / rows**0.5 * 0.03 ** thresholds[2].square()
        options = torch.stack([current, proposal, current + step, proposal + step])
        prior = self._sigma_log_prior(options)
        whole = prior - rows * options - squares / 2 * (-2 * options).exp()
        jumped = thresholds[0].log() < prior[1] - prior[0]
        gain = torch.where(jumped, whole[3] - whole[1], whole[2] - whole[0])
        return (torch.where(jumped, proposal, current) + step * (thresholds[1].log() < gain))[:, None]

    def _swap(self, means: Tensor, matching: Tensor, generator: Generator) -> Tensor:
        from pyro_shuffle.ops._swaps_numba import swap_normal

        groups, seed = self._groups, int(torch.randint(2**62, (), generator=generator))
        holders, random = invert(matching).index_select(1, groups.outputs), np.random.Generator(np.random.SFC64(seed))
        layout = groups.starts.numpy(), groups.sizes.numpy()
        swap_normal(means.numpy(), self._sorted, holders.numpy(), *layout, self._rounds, random)
        return groups.pair(holders)

    def _log_prob(self, state: State) -> Tensor:
        point = state.point.double()
        log_sigma, away = self._log_sigma(point), point[:, self._linear] - self._centre
        squares = (self._y[state.matching] - self._means(point)).square().sum(1)
        total = (
            -len(self._y) * log_sigma - (squares * (-2 * log_sigma).exp() + (away @ self._precision * away).sum(1)) / 2
        )
        return total + self._sigma_log_prior(log_sigma) if len(self._sigma) else total

    def _agrees(self, before: State, after: State) -> bool:
        """Whether the two densities change alike between the states, and out in the tails on either side."""
        noise = normal(after.point, torch.Generator().manual_seed(self._calls))
        states = [before, after, *(State(after.point + reach * noise, after.matching) for reach in (-0.1, 1.0))]
        densities: list[Callable[[State], Tensor]] = [self._log_prob, self.density.log_prob]
        own, model = (torch.stack([density(state) for state in states]) for density in densities)
        slack = max(torch.finfo(after.point.dtype).eps ** 0.7, 1e-8) * (len(self._y) + model.abs() + model[0].abs())
        if self._calls and self._calls >= 0.9 * self.warmup:  # rounding that only just passed must not end the fit
            slack = 10 * slack
        return bool((((own - model) - (own - model)[0]).abs() <= slack).all())

    def _steps(self) -> list[Step]:
        swaps = [Step(self.sites[-1:], f"Metropolis swaps, {self._rounds} round(s) a sweep, fused", True)]
        sigma = [Step(("sigma",), "Metropolis steps, fused", True)]
        return self._mean_steps() + sigma * len(self._sigma) + swaps * (self._groups.largest > 1)

    def _mean_steps(self) -> list[Step]:
        return [Step(("coef", "intercept"), "conjugate Gibbs (Normal), fused", True)]


def draw_normal(precision: Tensor, pull: Tensor, current: Tensor, relaxation: float, generator: Generator) -> Tensor:
    """A move that keeps `exp(pull @ v - v @ precision @ v / 2)` invariant. With no relaxation it is a fresh draw."""
    factor = torch.linalg.cholesky_ex(precision).L
    centre = torch.linalg.solve_triangular(factor, pull[..., None], upper=False)
    white = (1 - relaxation) * centre + (1 - relaxation**2) ** 0.5 * normal(centre, generator)
    return torch.linalg.solve_triangular(factor.mT, white, upper=True)[..., 0] + relaxation * current
