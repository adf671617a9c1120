"""Outputs with many zeros, whose chance has a predictor of its own. They serve the linking model."""

from __future__ import annotations

from typing import NamedTuple

import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.nn.functional import softplus

from pyro_shuffle.distributions.amounts import HurdleGamma, standard_gamma
from pyro_shuffle.distributions.family import FamilyDistribution, count_below
from pyro_shuffle.distributions.ranked import RankedOutputs


class Margin(NamedTuple):
    """The distribution of an output whose input is unknown."""

    values: Tensor  # (V,) rising
    log_shares: Tensor  # (V,)


class ExtraZeros(FamilyDistribution):
    """An output is 0 with the chance sigmoid(eta), and otherwise comes from the rest of the distribution."""

    def __init__(self, eta: Tensor, margin: Margin) -> None:
        self._margin = margin
        super().__init__(eta, eta.shape)

    def _sample_rest(self, sample_shape: tuple[int, ...]) -> Tensor:
        raise NotImplementedError

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self._sample_rest(sample_shape).detach() * (self._uniform(sample_shape) >= self.eta.sigmoid())

    def marginal_log_prob(self, value: Tensor) -> Tensor:
        return self._margin.log_shares.to(value)[count_below(self._margin.values[:-1], value)]


class ZerosAndRanks(ExtraZeros):
    """The rest are `amounts`, which are all above 0."""

    support = HurdleGamma.support

    def __init__(self, eta: Tensor, amounts: RankedOutputs, margin: Margin) -> None:
        self._amounts = amounts
        super().__init__(eta, margin)

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.where(value > 0, self._amounts.log_prob(value), self.eta) - softplus(self.eta, threshold=40)

    def _sample_rest(self, sample_shape: tuple[int, ...]) -> Tensor:
        return self._amounts.expand(self.batch_shape).sample(sample_shape)

    @property
    def mean(self) -> Tensor:
        return self._spread((-self.eta).sigmoid() * self._amounts.mean)


class ZerosAndCounts(ExtraZeros):
    """The rest are negative binomial, with the mean exp(`log_mean`), and may be 0 too."""

    support = constraints.nonnegative_integer

    def __init__(self, eta: Tensor, log_mean: Tensor, concentration: Tensor, margin: Margin) -> None:
        self._log_mean = log_mean
        self._concentration = concentration
        super().__init__(eta, margin)

    def log_prob(self, value: Tensor) -> Tensor:
        size = self._concentration
        logits = self._log_mean - size.log()
        log_failure = -softplus(logits, threshold=40)
        counted_zero = size * log_failure
        log_ways = (value + size).lgamma() - size.lgamma() - (value + 1).lgamma()
        positive = counted_zero + value * (logits + log_failure) + log_ways
        any_zero = torch.logaddexp(self.eta, counted_zero)
        return torch.where(value > 0, positive, any_zero) - softplus(self.eta, threshold=40)

    def _sample_rest(self, sample_shape: tuple[int, ...]) -> Tensor:
        factors = standard_gamma(self._spread(self._concentration, sample_shape)) / self._concentration
        return torch.poisson((factors * self._log_mean.exp()).detach())

    @property
    def mean(self) -> Tensor:
        return self._spread((-self.eta).sigmoid() * self._log_mean.exp())
