"""A distribution of outputs that also says what an output with no partner looks like."""

from __future__ import annotations

from abc import abstractmethod

from pyro.distributions import TorchDistribution
from torch import Tensor


class WithBackground(TorchDistribution):
    """Given to `shuffled`, its background replaces the density that is estimated from the outputs.

    The background has the distribution's batch shape, so it may differ between groups and depend on the model's sites.
    It must be the same for all the inputs of a group.
    """

    @abstractmethod
    def background_log_prob(self, value: Tensor) -> Tensor:
        """The log density of an output with no partner, on the measure of `log_prob`."""

    @abstractmethod
    def sample_background(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        """Outputs with no partner."""
