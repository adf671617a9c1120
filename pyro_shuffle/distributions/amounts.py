"""Distributions of shares, and of counts and amounts that are often 0."""

from __future__ import annotations

import torch
from pyro.distributions import Gamma, constraints
from torch import Tensor

from pyro_shuffle.distributions.family import Allowed, FamilyDistribution


def _is_share(value: Tensor) -> Tensor:
    return (value > 0) & (value < 1)


def _is_amount(value: Tensor) -> Tensor:
    return value >= 0


def standard_gamma(concentration: Tensor) -> Tensor:
    return Gamma(concentration, torch.ones_like(concentration), validate_args=False).sample()


def beta_draws(first: Tensor, second: Tensor) -> Tensor:
    """Draws from Beta(first, second) that are never exactly 0 or 1."""
    above = standard_gamma(first)
    precision = torch.finfo(above.dtype)
    return (above / (above + standard_gamma(second))).clamp(precision.tiny, 1 - precision.eps)


class Beta(FamilyDistribution):
    """With the mean m = sigmoid(eta), and the variance m (1 - m) / (1 + concentration)."""

    support = Allowed("above 0 and below 1", _is_share, has_atoms=False)

    def __init__(self, eta: Tensor, concentration: Tensor) -> None:
        self.concentration = concentration
        super().__init__(eta, eta.shape, concentration.shape)

    def _shapes(self) -> tuple[Tensor, Tensor]:
        return self.concentration * self.eta.sigmoid(), self.concentration * (-self.eta).sigmoid()

    def log_prob(self, value: Tensor) -> Tensor:
        first, second = self._shapes()
        log_norm = self.concentration.lgamma() - first.lgamma() - second.lgamma()
        return (first - 1) * value.log() + (second - 1) * (-value).log1p() + log_norm

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return beta_draws(*(self._spread(shape, sample_shape) for shape in self._shapes()))

    @property
    def mean(self) -> Tensor:
        return self._spread(self.eta.sigmoid())


class ZeroInflatedPoisson(FamilyDistribution):
    """A share `zero_share` of the counts is 0 whatever the inputs, and the others are Poisson(exp(eta))."""

    support = constraints.nonnegative_integer

    def __init__(self, eta: Tensor, zero_share: Tensor) -> None:
        self.zero_share = zero_share
        super().__init__(eta, eta.shape, zero_share.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        counted_zero = (-self.zero_share).log1p() - self.eta.exp()
        any_zero = torch.logaddexp(self.zero_share.log(), counted_zero)
        return torch.where(value > 0, counted_zero + value * self.eta - (value + 1).lgamma(), any_zero)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        counts = torch.poisson(self._spread(self.eta.detach().exp(), sample_shape))
        return counts * (self._uniform(sample_shape) >= self.zero_share)

    @property
    def mean(self) -> Tensor:
        return self._spread((1 - self.zero_share) * self.eta.exp())


class HurdleGamma(FamilyDistribution):
    """A share `zero_share` of the amounts is 0, and the others are gamma with the mean exp(eta)."""

    support = Allowed("0 or more", _is_amount)

    def __init__(self, eta: Tensor, concentration: Tensor, zero_share: Tensor) -> None:
        self.concentration = concentration
        self.zero_share = zero_share
        super().__init__(eta, eta.shape, concentration.shape, zero_share.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        shape = self.concentration
        log_rate = shape.log() - self.eta
        level = (-self.zero_share).log1p() + shape * log_rate - shape.lgamma()
        log_value = torch.where(value > 0, value, 1.0).log()
        return torch.where(value > 0, level + (shape - 1) * log_value - log_rate.exp() * value, self.zero_share.log())

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        amounts = standard_gamma(self._spread(self.concentration, sample_shape)) * self.eta.exp() / self.concentration
        return amounts.detach() * (self._uniform(sample_shape) >= self.zero_share)

    @property
    def mean(self) -> Tensor:
        return self._spread((1 - self.zero_share) * self.eta.exp())
