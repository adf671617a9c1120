"""Updates of input-dependent gates: a logistic regression of each factor's switches, all factors at once.

Given the switches, the factors' gates are independent. Their coordinates in the inputs' singular basis are scaled by a
guess at their posterior deviations, so that one step size serves those that the data fix and those that they do not.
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
from pyro_shuffle.ops.noise import normal, uniform
from pyro_shuffle.ops.ridge import log_evidence

_LEAPS = 5


class _Gates:
    """Each gate as a `point` (B, W, r + 1): its coordinates, and last its log odds at the mean input."""

    def __init__(self, model: Reader, at: Parameters) -> None:
        basis = model.basis
        self._model, self._used, self._on = model, at.usage > 0, (at.factors != 0).double()
        self.rank = len(basis.energy) * ("gate_slopes" in model.own)
        self._energy, self._concentration = basis.energy[: self.rank], at.concentration[:, None]
        self._design = pad(basis.vectors[..., : self.rank], (0, 1), value=1.0)
        self._offset = None if "gate_slopes" in model.own else at.gate_slopes @ model.x.mT
        self._rows, self._pull = model.rows, self._on @ self._design
        self._rate = (self._on.sum(2) + 1) / (self._rows + 2)
        coordinates = basis.coordinates(at.gate_slopes, at.usage)[..., : self.rank]
        odds = torch.where(self._used, at.usage.logit() * at.gate_gains, 0.0)
        self.point = torch.cat([coordinates, odds[..., None]], 2)
        self.log_variance, self._centre = at.gate_variance.log(), at.gate_median.log()[:, None]
        self._current = self._log_density(self.point) + self._log_prior(self.point, self.log_variance)

    def _log_odds(self, point: Tensor, design: Tensor) -> Tensor:
        odds = point.to(design) @ design.mT
        return odds if self._offset is None else odds.add_(self._offset)

    def _log_density(self, point: Tensor) -> Tensor:
        """That of the switches, less a constant."""
        odds = self._log_odds(point, self._design)
        none = -softplus(odds, threshold=40).sum(2)
        return (point * self._pull).sum(2) + none - log_any(odds, none)

    def _log_prior(self, point: Tensor, log_variance: Tensor) -> Tensor:
        """That of the point, and of the logarithm of the variance if that is being updated."""
        variance = log_variance.exp()
        gain = gate_gain(variance * len(self._model.x_unit))
        usage = (point[..., -1] / gain).sigmoid()
        total = log_used(usage, self._rows) + self._concentration * torch.log1p(-usage) - gain.log()
        total = total + log_evidence(point[..., :-1].square(), variance[..., None] * self._energy)
        if "gate_variance" in self._model.own:
            total = total - ((log_variance - self._centre) / self._model.gate_spread).square() / 2
        return torch.where(usage == inside(usage), total, -torch.inf)

    def _scales(self, log_variance: Tensor) -> Tensor:
        """The steeper a gate, the fewer rows lie near its edge, and the less they say of it."""
        prior = log_variance.exp()[..., None] * self._energy
        steepness = prior.sum(2, keepdim=True) / self._rows
        curvature = (self._rate * (1 - self._rate))[..., None] * (1 + 0.4 * steepness).rsqrt()
        return torch.cat([1 / prior + curvature, 0.3 + self._rows * curvature], 2).rsqrt()

    def _accept(self, point: Tensor, log_variance: Tensor, log_ratio: Tensor, generator: Generator) -> Tensor:
        proposed = self._log_density(point) + self._log_prior(point, log_variance)
        accept = self._used & (uniform(proposed, generator).log() < log_ratio + proposed - self._current)
        self.point = torch.where(accept[..., None], point, self.point)
        self.log_variance = torch.where(accept, log_variance, self.log_variance)
        self._current = torch.where(accept, proposed, self._current)
        return accept

    def glide(self, generator: Generator) -> Tensor:
        """Hamiltonian Monte Carlo. The force need not be exact, so it is in float32 and leaves out small terms."""
        scales, design = self._scales(self.log_variance), self._design.float()
        precision = pad(1 / (self.log_variance.exp()[..., None] * self._energy), (0, 1))
        step = (self.rank + 1) ** -0.25 * 2 * 0.15 ** uniform(self._rate, generator)[..., None]

        def kick(point: Tensor) -> Tensor:
            pushed = self._pull - self._log_odds(point, design).sigmoid_() @ design
            return step * scales * (pushed - precision * point)

        first, point = normal(self.point, generator), self.point
        momentum = first + kick(point) / 2
        for leap in range(_LEAPS):
            point = point + step * scales * momentum
            momentum = momentum + kick(point) / (2 if leap == _LEAPS - 1 else 1)
        return self._accept(point, self.log_variance, (first.square() - momentum.square()).sum(2) / 2, generator)

    def stretch(self, whole: bool, generator: Generator) -> None:
        """Move the variance with the `whole` gate, or with the coordinates that the data leave free."""
        step = 2 * normal(self._rate, generator) * 0.1 ** uniform(self._rate, generator)
        old, new = self.log_variance, self.log_variance + step
        gains = (step[..., None] / 2).exp().expand_as(self.point)
        if not whole:
            gains = pad((self._scales(new) / self._scales(old))[..., :-1], (0, 1), value=1.0)
        self._accept(self.point * gains, new, gains.log().sum(2), generator)

    def draw_variance(self, generator: Generator) -> None:
        """The last update, since it leaves the stored density behind."""
        fine = (2 / max(self.rank, 1)) ** 0.5
        drawn = lattice_draw(partial(self._log_prior, self.point), self.log_variance, fine, generator)
        self.log_variance = torch.where(self._used, drawn, self.log_variance)  # the density is that of used slots


def draw_gate_median(model: Reader, at: Parameters, generator: Generator) -> None:
    """With the empty slots integrated out, so they must be refreshed next."""
    used, own = at.usage > 0, at.gate_variance.log()

    def log_density(logs: Tensor) -> Tensor:
        squares = (used * (own - logs[..., None]).square()).sum(-1) / model.gate_spread**2
        return model.log_prior("gate_median", logs) - squares / 2

    at.gate_median = lattice_draw(log_density, at.gate_median.log(), 0.3, generator).exp()


def draw_gates(model: Reader, at: Parameters, generator: Generator) -> Tensor:
    """Update the rates, the gates and their variances. Gives the share of the factors whose gates moved."""
    gates, used = _Gates(model, at), at.usage > 0
    moved = gates.glide(generator)
    if "gate_variance" in model.own:
        gates.stretch(True, generator)
        gates.stretch(False, generator)
        gates.draw_variance(generator)
        at.gate_variance = gates.log_variance.exp()
    at.usage = used * (gates.point[..., -1] / at.gate_gains).sigmoid()
    if "gate_slopes" in model.own:
        at.gate_slopes = model.basis.weights(gates.point, at.gate_variance, generator)[0]
    return moved.sum(1).double() / used.sum(1).clamp(min=1)
