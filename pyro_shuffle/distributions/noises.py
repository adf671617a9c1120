"""How single cells of y vary about their predictors, for the columns that share one likelihood.

The last dimension of every tensor runs over those columns, and a parameter broadcasts with the cells.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from pyro_shuffle.distributions.family import pick
from pyro_shuffle.ops.noise import gamma, normal

FAR = 1e4  # stands for an infinite cutpoint, whose gradient would be NaN
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_LARGEST_LOG_RATE = 36.0  # of a simulated count, which must be a whole number in float64
_NEWTON_STEPS = 3
_NODES = 10  # of the quadrature over a log rate


class Expansion(NamedTuple):
    """Each cell's log density as a function of its centre."""

    value: Tensor  # up to a term that is free of the centre
    slope: Tensor
    curvature: Tensor  # minus the second derivative, or something positive that is like it


class Noise(ABC):
    """A cell's distribution given its `centre`: its predictor, or for a count its log rate."""

    sigma: Tensor  # the scale of the noise, on that of the predictor

    @abstractmethod
    def log_prob(self, centre: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def expansion(self, centre: Tensor, y: Tensor) -> Expansion: ...

    def kernel(self, centre: Tensor, y: Tensor) -> Tensor:
        """`log_prob`, up to a term that is free of the centre."""
        return self.log_prob(centre, y)

    def sample(self, centre: Tensor) -> Tensor:
        raise NotImplementedError

    def mean(self, eta: Tensor) -> Tensor:
        """That of the cell, given its predictor."""
        return eta

    def given_predictor(self) -> Noise:
        """The same with the predictor as its centre, and so with any log rate summed out."""
        return self


@dataclass(frozen=True)
class NormalNoise(Noise):
    sigma: Tensor

    def log_prob(self, centre: Tensor, y: Tensor) -> Tensor:
        return -((y - centre) / self.sigma).square() / 2 - (self.sigma.log() + _LOG_ROOT_TWO_PI)

    def expansion(self, centre: Tensor, y: Tensor) -> Expansion:
        residuals = y - centre
        precision = self.sigma.square().reciprocal()
        slope = residuals * precision
        return Expansion(residuals * slope / -2, slope, precision.expand_as(slope))

    def sample(self, centre: Tensor) -> Tensor:
        return centre + self.sigma * normal(centre, None)


@dataclass(frozen=True)
class StudentNoise(Noise):
    sigma: Tensor
    df: Tensor

    def log_prob(self, centre: Tensor, y: Tensor) -> Tensor:
        power = (self.df + 1) / 2
        width = self.df * self.sigma.square()
        log_normaliser = power.lgamma() - (self.df / 2).lgamma() - (math.pi * width).log() / 2
        return log_normaliser - power * torch.log1p((y - centre).square() / width)

    def expansion(self, centre: Tensor, y: Tensor) -> Expansion:
        """The curvature is the cell's expected precision, as in iteratively reweighted least squares."""
        residuals = y - centre
        widened = torch.addcmul(self.df * self.sigma.square(), residuals, residuals)
        precision = (self.df + 1) / widened
        return Expansion(widened.log() * ((self.df + 1) / -2), residuals * precision, precision)

    def sample(self, centre: Tensor) -> Tensor:
        half = (self.df / 2).expand_as(centre)
        return centre + self.sigma * normal(centre, None) * (half / gamma(half, None)).sqrt()


def normal_cdf(value: Tensor) -> Tensor:
    """Unlike torch's own, it keeps its digits in the lower tail."""
    return torch.erfc(value * -(0.5**0.5)) / 2


def normal_mass(lower: Tensor, upper: Tensor) -> Tensor:
    """The standard Normal probability of an interval, worked out in whichever tail it is nearer to."""
    return (normal_cdf(upper.minimum(-lower)) - normal_cdf(lower.minimum(-upper))).clamp(min=1e-300)


def interval_expansion(lower: Tensor, upper: Tensor) -> Expansion:
    """That of `log normal_mass(lower − centre, upper − centre)`, at a centre of 0."""
    mass = normal_mass(lower, upper)
    # An exponential that underflows is slow.
    at_lower, at_upper = ((end.square().clamp(max=1400) / -2 - _LOG_ROOT_TWO_PI).exp() for end in (lower, upper))
    slope = (at_lower - at_upper) / mass
    curvature = slope.square() + (upper * at_upper - lower * at_lower) / mass
    return Expansion(mass.log(), slope, curvature.clamp(1e-12, 1))


@dataclass(frozen=True)
class Thresholds(Noise):
    """The category is the number of `cutpoints` below the centre plus standard Normal noise, as in a probit model.

    `log_prob` and `expansion` take each cell's rank among its column's categories, from 0.
    """

    cutpoints: Tensor  # (..., columns, L − 1), padded with `FAR`
    values: Tensor  # (columns, L): the categories, padded with the last

    @property
    def sigma(self) -> Tensor:  # type: ignore[override]
        return torch.ones_like(self.cutpoints[..., 0])

    def bounds(self, centre: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor]:
        """The interval in which each cell's noise lies."""
        ranks = ranks.long()
        lower = pick(pad(self.cutpoints, (1, 0), value=-FAR), ranks)
        upper = pick(pad(self.cutpoints, (0, 1), value=FAR), ranks)
        return lower - centre, upper - centre

    def log_prob(self, centre: Tensor, y: Tensor) -> Tensor:
        return normal_mass(*self.bounds(centre.double(), y)).log().to(centre.dtype)

    def expansion(self, centre: Tensor, y: Tensor) -> Expansion:
        return interval_expansion(*self.bounds(centre, y))

    def sample(self, centre: Tensor) -> Tensor:
        latent = centre + normal(centre, None)
        return pick(self.values.to(centre), (latent[..., None] > self.cutpoints).sum(-1))

    def mean(self, eta: Tensor, deviation: Tensor | float = 1.0) -> Tensor:
        """`deviation` is that of the noise, with any doubt about the predictor."""
        values = self.values.to(eta)
        total = values[:, 0]
        for cutpoint, rise in zip(self.cutpoints.unbind(-1), values.diff().unbind(-1), strict=True):
            total = total + rise * normal_cdf((eta - cutpoint) / deviation)
        return total


@dataclass(frozen=True)
class Counts(Noise):
    """Poisson counts, or with a `dispersion` negative binomial ones, whose log rate is Normal(predictor, `sigma`)."""

    sigma: Tensor
    dispersion: Tensor | None  # given its rate λ, a count's variance is λ + dispersion λ²
    log_ceiling: Tensor  # above which a rate adds nothing more to a mean

    def log_prob(self, centre: Tensor, y: Tensor) -> Tensor:
        return self.kernel(centre, y) + self.log_constant(y)

    def kernel(self, centre: Tensor, y: Tensor) -> Tensor:
        if self.dispersion is None:
            return y * centre - centre.exp()
        log_odds = centre + self.dispersion.log()
        return y * log_odds - (y + 1 / self.dispersion) * softplus(log_odds, threshold=40)

    def log_constant(self, y: Tensor) -> Tensor:
        if self.dispersion is None:
            return -(y + 1).lgamma()
        shape = 1 / self.dispersion
        return (y + shape).lgamma() - shape.lgamma() - (y + 1).lgamma()

    def _derivatives(self, centre: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if self.dispersion is None:
            rate = centre.exp()
            return y - rate, rate
        share = (centre + self.dispersion.log()).sigmoid()
        expected = (y + 1 / self.dispersion) * share
        return y - expected, expected * (1 - share)

    def expansion(self, centre: Tensor, y: Tensor) -> Expansion:
        return Expansion(self.kernel(centre, y), *self._derivatives(centre, y))

    def laplace(self, eta: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """About the mode of each log rate given its predictor and its count, and the count's curvature there."""
        precision = self.sigma.square().reciprocal()
        raised = y + 0.5
        own = raised.log()
        weight = raised if self.dispersion is None else raised / (1 + self.dispersion * raised)
        mode = eta.lerp(own, weight / (weight + precision))
        if self.dispersion is None:  # the mode t has exp(t) = y + (eta − t) / σ², and Newton is slow from far above
            mode = mode.minimum((raised + (eta - own).clamp(min=0) * precision).log())
        for _ in range(_NEWTON_STEPS):
            slope, curvature = self._derivatives(mode, y)
            mode = mode + ((slope + (eta - mode) * precision) / (curvature + precision)).clamp(-2, 2)
        return mode, curvature

    def sample(self, centre: Tensor) -> Tensor:
        rate = centre.clamp(max=_LARGEST_LOG_RATE).exp()
        if self.dispersion is not None:
            rate = rate * self.dispersion * gamma((1 / self.dispersion).expand_as(centre), None)
        return torch.poisson(rate)

    def mean(self, eta: Tensor) -> Tensor:
        return (eta + self.sigma.square() / 2).minimum(self.log_ceiling).exp()

    def given_predictor(self) -> Noise:
        return _SummedCounts(self)


@cache
def _hermite() -> list[tuple[float, float]]:
    """Nodes t and log weights, with `∫ f(t) dt / √(2π) ≈ Σ weight f(t)` for an f that is about standard Normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
    return list(zip(nodes.tolist(), (np.log(weights) + nodes**2 / 2 - _LOG_ROOT_TWO_PI).tolist(), strict=True))


class _SummedCounts(Noise):
    """By Gauss-Hermite quadrature about the mode of each log rate."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self.sigma = counts.sigma

    def _log_joint(self, log_rate: Tensor, centre: Tensor, y: Tensor) -> Tensor:
        return self._counts.kernel(log_rate, y) - ((log_rate - centre) / self.sigma).square() / 2

    def log_prob(self, centre: Tensor, y: Tensor) -> Tensor:
        mode, curvature = self._counts.laplace(centre, y)
        deviation = (curvature + self.sigma.square().reciprocal()).rsqrt()
        terms = [self._log_joint(mode + node * deviation, centre, y) + log_weight for node, log_weight in _hermite()]
        return torch.stack(terms).logsumexp(0) + (deviation / self.sigma).log() + self._counts.log_constant(y)

    def expansion(self, centre: Tensor, y: Tensor) -> Expansion:
        """By Laplace's approximation."""
        mode, curvature = self._counts.laplace(centre, y)
        variance = self.sigma.square()
        slope = (mode - centre) / variance
        widening = 1 + variance * curvature
        return Expansion(self._log_joint(mode, centre, y) - widening.log() / 2, slope, curvature / widening)

    def kernel(self, centre: Tensor, y: Tensor) -> Tensor:
        """By Laplace's approximation too, which is quicker than `log_prob`."""
        return self.expansion(centre, y).value
