"""Updates of input-dependent gates: a logistic regression of each factor's switches, all factors at once.

Given the switches, the factors' gates are independent. Their coordinates in the inputs' singular basis are scaled by a
guess at their posterior deviations, so that one step size serves those that the data fix and those that they do not.

Row n uses factor k with probability `p_nk = sigmoid(g_k logit π_k + w_k·x_n)`. w_k are the `gate_slopes`, τ_k their
variance, τ the `gate_median`, and g_k the gain.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad, softplus

from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.buffet import gate_gain, inside, log_any, log_used
from pyro_shuffle.ops.lattice import lattice_draw
from pyro_shuffle.ops.noise import accepted, normal, uniform
from pyro_shuffle.ops.ridge import log_evidence

LEAPFROG_STEPS = 5
# Each size is log-uniform, from its largest down to this share of that.
SMALLEST_LEAPFROG = 0.15
SMALLEST_STRETCH = 0.1
MEDIAN_SPACING = 0.3  # the finest of the lattice for log τ
INTERCEPT_PRECISION = 0.3  # a guess at what the prior adds to the data's


class _Gates:
    """Each gate as a `point` (B, W, r + 1): the coordinates of w_k, and last the intercept `g_k logit π_k`."""

    def __init__(self, model: Reader, params: Parameters) -> None:
        basis = model.basis
        on = (params.factors != 0).double()
        self._model = model
        self._used = params.usage > 0
        self._concentration = params.concentration[:, None]
        self._log_median = params.gate_median.log()[:, None]
        if "gate_slopes" in model.updated:
            self._rank = len(basis.eigenvalues)
            self._offset = None
        else:
            self._rank = 0
            self._offset = params.gate_slopes @ model.x.mT
        self._eigenvalues = basis.eigenvalues[: self._rank]
        self._design = pad(basis.vectors[..., : self._rank], (0, 1), value=1.0)
        self._statistics = on @ self._design
        self._rate = (on.sum(2) + 1) / (model.num_rows + 2)

        coordinates = basis.coordinates(params.gate_slopes, params.usage)[..., : self._rank]
        intercepts = torch.where(self._used, params.usage.logit() * params.gate_gains, 0.0)
        self.point = torch.cat([coordinates, intercepts[..., None]], 2)
        self.log_variance = params.gate_variance.log()
        self._log_density = self._log_likelihood(self.point) + self._log_prior(self.point, self.log_variance)

    def _log_odds(self, point: Tensor, design: Tensor) -> Tensor:
        log_odds = point.to(design) @ design.mT
        return log_odds if self._offset is None else log_odds.add_(self._offset)

    def _log_likelihood(self, point: Tensor) -> Tensor:
        """`Σ_n (s_nk logit p_nk + log(1 − p_nk)) − log(1 − Π_n (1 − p_nk))`, less a constant."""
        log_odds = self._log_odds(point, self._design)
        log_none = -softplus(log_odds, threshold=40).sum(2)
        return (point * self._statistics).sum(2) + log_none - log_any(log_odds, log_none)

    def _log_prior(self, point: Tensor, log_variance: Tensor) -> Tensor:
        """That of the point, and of log τ_k if that is being updated.

        The rate's density is ∝ `λ(π) (1 − (1 − π)^N)`, and `dπ / d intercept = π (1 − π) / g`. So the intercept's
        is ∝ `(1 − (1 − π)^N) (1 − π)^β / g`.
        """
        model = self._model
        variance = log_variance.exp()
        gain = gate_gain(variance * len(model.x_unit))
        usage = (point[..., -1] / gain).sigmoid()
        total = log_used(usage, model.num_rows) + self._concentration * torch.log1p(-usage) - gain.log()
        total = total + log_evidence(point[..., :-1].square(), variance[..., None] * self._eigenvalues)
        if "gate_variance" in model.updated:
            total = total - ((log_variance - self._log_median) / model.gate_spread).square() / 2
        return torch.where(usage == inside(usage), total, -torch.inf)

    def _scales(self, log_variance: Tensor) -> Tensor:
        """A guess at the point's posterior deviations. It sets the speed of the moves, and not what they keep.

        The steeper a gate, the fewer rows lie near its edge, and the less they say of it.
        """
        rows = self._model.num_rows
        prior = log_variance.exp()[..., None] * self._eigenvalues
        steepness = prior.sum(2, keepdim=True) / rows
        curvature = (self._rate * (1 - self._rate))[..., None] * (1 + 0.4 * steepness).rsqrt()
        return torch.cat([1 / prior + curvature, INTERCEPT_PRECISION + rows * curvature], 2).rsqrt()

    def _accept(self, point: Tensor, log_variance: Tensor, log_ratio: Tensor, generator: Generator) -> Tensor:
        """Accept each gate with the ratio `exp(log_ratio) · density(new) / density(old)`."""
        proposed = self._log_likelihood(point) + self._log_prior(point, log_variance)
        accept = self._used & accepted(log_ratio + proposed - self._log_density, generator)
        self.point = torch.where(accept[..., None], point, self.point)
        self.log_variance = torch.where(accept, log_variance, self.log_variance)
        self._log_density = torch.where(accept, proposed, self._log_density)
        return accept

    def hmc_step(self, generator: Generator) -> Tensor:
        """Hamiltonian Monte Carlo. The force need not be exact, so it is in float32 and leaves out small terms."""
        scales = self._scales(self.log_variance)
        design = self._design.float()
        prior_precision = pad(1 / (self.log_variance.exp()[..., None] * self._eigenvalues), (0, 1))
        largest_step = (self._rank + 1) ** -0.25 * 2
        step = largest_step * SMALLEST_LEAPFROG ** uniform(self._rate, generator)[..., None]

        def impulse(point: Tensor) -> Tensor:
            score = self._statistics - self._log_odds(point, design).sigmoid_() @ design
            return step * scales * (score - prior_precision * point)

        point = self.point
        first_momentum = normal(point, generator)
        momentum = first_momentum + impulse(point) / 2
        for _ in range(LEAPFROG_STEPS - 1):
            point = point + step * scales * momentum
            momentum = momentum + impulse(point)
        point = point + step * scales * momentum
        momentum = momentum + impulse(point) / 2
        kinetic_energy_lost = (first_momentum.square() - momentum.square()).sum(2) / 2
        return self._accept(point, self.log_variance, kinetic_energy_lost, generator)

    def stretch(self, generator: Generator, *, whole: bool) -> None:
        """A random step of log τ_k, which scales the `whole` point, or else the coordinates that the data leave free.

        The opposite step undoes it, so the ratio needs only the Jacobian, which is the product of the multipliers.
        """
        step = 2 * normal(self._rate, generator) * SMALLEST_STRETCH ** uniform(self._rate, generator)
        log_variance = self.log_variance + step
        if whole:
            multipliers = (step[..., None] / 2).exp().expand_as(self.point)
        else:
            ratios = self._scales(log_variance) / self._scales(self.log_variance)
            multipliers = pad(ratios[..., :-1], (0, 1), value=1.0)
        self._accept(self.point * multipliers, log_variance, multipliers.log().sum(2), generator)

    def draw_variance(self, generator: Generator) -> None:
        """τ_k given the point. This must be the last update, since it leaves the stored density behind."""
        finest = (2 / max(self._rank, 1)) ** 0.5
        drawn = lattice_draw(partial(self._log_prior, self.point), self.log_variance, finest, generator)
        self.log_variance = torch.where(self._used, drawn, self.log_variance)  # the density is that of used slots


def draw_gate_median(model: Reader, params: Parameters, generator: Generator) -> None:
    """τ, from `prior(log τ) Π_k Normal(log τ_k | log τ, gate_spread²)`.

    The empty slots are integrated out, so they must be refreshed next.
    """
    used = params.usage > 0
    log_variances = params.gate_variance.log()

    def log_density(log_median: Tensor) -> Tensor:
        squares = (used * (log_variances - log_median[..., None]).square()).sum(-1) / model.gate_spread**2
        return model.log_prior("gate_median", log_median) - squares / 2

    params.gate_median = lattice_draw(log_density, params.gate_median.log(), MEDIAN_SPACING, generator).exp()


def draw_gates(model: Reader, params: Parameters, generator: Generator) -> Tensor:
    """Update the rates, the gates and their variances. Gives the share of the factors whose gates moved."""
    used = params.usage > 0
    gates = _Gates(model, params)
    moved = gates.hmc_step(generator)
    if "gate_variance" in model.updated:
        gates.stretch(generator, whole=True)
        gates.stretch(generator, whole=False)
        gates.draw_variance(generator)
        params.gate_variance = gates.log_variance.exp()
    params.usage = used * (gates.point[..., -1] / params.gate_gains).sigmoid()
    if "gate_slopes" in model.updated:
        params.gate_slopes, _ = model.basis.weights(gates.point, params.gate_variance, generator)
    return moved.sum(1).double() / used.sum(1).clamp(min=1)
