"""A factor model, read from its trace for the updates."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.mixed import NOISE_SITES, Mixed
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.ncfr.assumptions import Assumptions
from pyro_shuffle.ncfr.points import Points
from pyro_shuffle.ncfr.standardised import Standardised
from pyro_shuffle.program.target import Target

_HELD = 2_000_000  # of the rows' factors and outputs, for a batch of points


class Reader(Standardised):
    """A factor model's data, with its sites and their priors.

    Attributes:
        sparse: whether it has a buffet.
        points: turns its points into `Parameters`, and back.
        priors, gate_spread: those of its `assumptions`.
    """

    def __init__(self, target: Target) -> None:
        point = target.first_point(0.5)
        run = target.run(point)
        fn = cells(of_true_pairs(run.fn))
        super().__init__(target.rows, fn.columns if isinstance(fn, Mixed) else None, "phantom" in target.sites)
        self.target = target
        self.sparse = "usage" in target.sites
        self.slots = target.sites["factors"].shape[1]
        self.points = Points(target, self, point, run)
        self.assumptions = Assumptions(target, self, self.points, run)
        self.priors = self.assumptions.priors
        self.gate_spread = self.assumptions.gate_spread
        self._shapes = {name: value.shape for name, value in run.values.items()}

    @cached_property
    def updated(self) -> set[str]:
        """The shared sites whose priors are as the sweep assumes. It leaves the others as they are."""
        return self.assumptions.met - self.noise_sites

    @cached_property
    def noise_sites(self) -> set[str]:
        """The same for the updates of `ncfr/likelihoods/`."""
        return set() if self.columns is None else self.assumptions.met & NOISE_SITES.keys()

    def has(self, name: str) -> bool:
        return name in self._shapes

    def is_shared(self, name: str) -> bool:
        """Whether a variance is one number for all outputs or all factors."""
        return not self._shapes[name]

    def mean_variance(self, name: str) -> float:
        """The standardised prior variance of `baseline` or `factor_mean`, or 0 if it is not among `updated`."""
        return self.assumptions.mean_variances[name] if name in self.updated else 0.0

    def floor(self, name: str) -> Tensor | float:
        """The lower bound of a site in `priors`, in the data's units."""
        return getattr(self.priors[name].support, "lower_bound", 0.0)

    def log_prior(self, name: str, log_value: Tensor) -> Tensor:
        """The log density of the logarithm of a positive site in `priors`, in the data's units, cell by cell."""
        fn = self.priors[name]
        value = log_value.exp()
        return torch.where(fn.support.check(value), fn.log_prob(value) + log_value, -torch.inf)

    def at_once(self, rows: int) -> int:
        """How many points a batch may have, for work on so many rows."""
        return max(1, _HELD // (max(rows, 1) * (self.slots + len(self.y_unit))))
