"""Distributions over a few categories, with an order or without."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint
from torch.nn.functional import pad, softplus

from pyro_shuffle.distributions.family import Allowed, FamilyDistribution, count_below, pick

_END = 1e30  # stands for an infinite cutpoint, whose gradient would be NaN


class Categories(NamedTuple):
    """The K categories that the fitted outputs have."""

    values: Tensor  # (K,) rising
    shares: Tensor  # (K,)
    labels: list[str]

    def place(self, value: Tensor) -> Tensor:
        return count_below(self.values[:-1], value)


class OverCategories(FamilyDistribution):
    categories: Categories

    @property
    def probabilities(self) -> Tensor:
        """(..., K)."""
        raise NotImplementedError

    @property
    def support(self) -> Constraint:
        values = self.categories.values
        listed = ", ".join(f"{value:g}" for value in values.tolist())
        return Allowed(f"among the fitted categories, {listed}", lambda value: torch.isin(value, values.to(value)))

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        index = (self.probabilities.cumsum(-1)[..., :-1] < self._uniform(sample_shape)[..., None]).sum(-1)
        return self.categories.values.to(self.eta)[index]

    def marginal_log_prob(self, value: Tensor) -> Tensor:
        return self.categories.shares.log().to(value)[self.categories.place(value)]


class Ordinal(OverCategories):
    """The chance of the k-th category or a lower one is sigmoid(cutpoints[k] - eta)."""

    separated = "the lowest or the highest outputs from the others"

    def __init__(self, eta: Tensor, cutpoints: Tensor, categories: Categories) -> None:
        self.categories = categories
        self._lower = pad(cutpoints, (1, 0), value=-_END)
        self._upper = pad(cutpoints, (0, 1), value=_END)
        super().__init__(eta, eta.shape, cutpoints.shape[:-1])

    def log_prob(self, value: Tensor) -> Tensor:
        """For b > a, sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), in which nothing cancels."""
        index = self.categories.place(value)
        log_width = (-(self._lower - self._upper).expm1()).log()
        too_high = softplus(self.eta - pick(self._upper, index), threshold=40)
        too_low = softplus(pick(self._lower, index) - self.eta, threshold=40)
        return pick(log_width, index) - too_high - too_low

    @property
    def probabilities(self) -> Tensor:
        eta = self._spread(self.eta)[..., None]
        return (self._upper - eta).sigmoid() - (self._lower - eta).sigmoid()

    @property
    def mean(self) -> Tensor:
        return self.probabilities @ self.categories.values.to(self.eta)

    def checked(self, value: Tensor) -> dict[str, Tensor]:
        return {"category's place": self.categories.place(value).to(value.dtype)}

    def extremity(self, value: Tensor) -> Tensor:
        values = self.categories.values.to(value)
        return ((value > values[0]).double() + (value == values[-1]).double())[:, None] / 2


class Categorical(OverCategories):
    """`eta` (..., K - 1) holds the log odds of each later category against the first."""

    separated = "one category of the output from the others"

    def __init__(self, eta: Tensor, categories: Categories) -> None:
        self.categories = categories
        super().__init__(eta, eta.shape[:-1])

    def log_prob(self, value: Tensor) -> Tensor:
        is_chosen = (value[..., None] == self.categories.values[1:].to(value)).to(self.eta.dtype)
        return (is_chosen * self.eta).sum(-1) - pad(self.eta, (1, 0)).logsumexp(-1)

    @property
    def probabilities(self) -> Tensor:
        return pad(self.eta, (1, 0)).softmax(-1).expand(*self.batch_shape, -1)

    @property
    def prediction(self) -> Tensor:
        return self.probabilities

    @property
    def mean(self) -> Tensor:
        raise ValueError("Categories with no order have no mean. Ask for draws, as in impute(n=20).")

    def checked(self, value: Tensor) -> dict[str, Tensor]:
        codes = self.categories.values.to(value)
        return {
            f"output's category number {place}": (value == code).to(value.dtype) for place, code in enumerate(codes, 1)
        }

    def extremity(self, value: Tensor) -> Tensor:
        """Each category against all the others."""
        return (value[:, None] == self.categories.values.to(value)).double()
