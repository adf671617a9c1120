"""What the built-in families' own distributions tell the rest of the package, beyond a density."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions.constraints import Constraint


class Allowed(Constraint):
    """The values that pass `test`. `text` completes "outputs must be ..."."""

    def __init__(self, text: str, test: Callable[[Tensor], Tensor], event_dim: int = 0, has_atoms: bool = True) -> None:
        self.text = text
        self.event_dim = event_dim
        self.is_discrete = has_atoms  # some values have a probability, so `log_prob` says nothing of a noise's scale
        self._test = test

    def __repr__(self) -> str:
        return f"Allowed({self.text})"

    def check(self, value: Tensor) -> Tensor:
        return self._test(value)


class FamilyDistribution(TorchDistribution):
    """A distribution of outputs given a linear predictor `eta`, and other parameters that broadcast with it."""

    arg_constraints: dict[str, Any] = {}
    separated = ""  # completes "a column separates ...", if it has an `extremity`

    def __init__(self, eta: Tensor, *shapes: tuple[int, ...], event_shape: tuple[int, ...] = ()) -> None:
        """`shapes` are the batch shapes of all the parameters."""
        self.eta = eta
        super().__init__(torch.Size(np.broadcast_shapes(*shapes)), torch.Size(event_shape), validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> Self:
        expanded = copy.copy(self)
        FamilyDistribution.__init__(expanded, self.eta, batch_shape, event_shape=self.event_shape)
        return expanded

    @property
    def prediction(self) -> Tensor:
        """What `predict` averages over the posterior."""
        return self.mean

    def sample_prediction(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        """What `predict_draws` gives. Unlike `sample`, it need not imitate how the fitted outputs were observed."""
        return self.sample(sample_shape)

    def marginal_log_prob(self, value: Tensor) -> Tensor | None:
        """The density of an output whose input is unknown, on the measure of `log_prob`. None if it must be fitted."""
        return None

    def checked(self, value: Tensor) -> dict[str, Tensor] | None:
        """Named numbers for each output, on which to check for misfit. None if the outputs themselves serve."""
        return None

    def extremity(self, value: Tensor) -> Tensor:
        """For the check of separation, (N, m) for the outputs (N, ...) of the inputs, and m linear predictors.

        It is 0 where the likelihood rises for ever as the predictor falls, 1 where it does so as the predictor rises,
        and 0.5 elsewhere.
        """
        raise NotImplementedError

    def _uniform(self, sample_shape: tuple[int, ...]) -> Tensor:
        """One number for each draw of each row. Nothing is filled in place, which could not be batched."""
        return torch.rand((*sample_shape, *self.batch_shape), dtype=self.eta.dtype, device=self.eta.device)

    def _spread(self, parameter: Tensor, sample_shape: tuple[int, ...] = ()) -> Tensor:
        """A parameter, for each draw of each row."""
        return parameter.expand((*sample_shape, *self.batch_shape))


def pick(table: Tensor, index: Tensor) -> Tensor:
    """`table[..., index]`, where any leading dimensions of the table broadcast with those of the index."""
    if table.dim() == 1:
        return table[index]
    shape = np.broadcast_shapes(table.shape[:-1], index.shape)
    return table.expand(*shape, -1).gather(-1, index.expand(shape)[..., None])[..., 0]


def count_below(rising: Tensor, value: Tensor) -> Tensor:
    """How many entries of the last dimension of `rising` are below each value."""
    if rising.dim() == 1:
        return torch.searchsorted(rising.to(value).contiguous(), value.contiguous())
    return (rising < value[..., None]).sum(-1)


def is_count(value: Tensor) -> Tensor:
    return (value >= 0) & (value % 1 == 0)
