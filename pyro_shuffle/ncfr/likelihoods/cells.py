"""The cells of y with their predictors, for a batch of chains: by input row, and on the scale of the predictors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_shuffle.distributions.mixed import Columns
from pyro_shuffle.distributions.noises import Expansion, Noise
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader


def rows_at(values: Tensor, rows: Tensor) -> Tensor:
    """(B, N, m): each chain's `rows` (B, N) of `values`, which are (N, m) or (B, N, m)."""
    if values.dim() == 2:
        return values[rows]
    return values[torch.arange(len(rows), device=rows.device)[:, None], rows]


def predictors(model: Reader, params: Parameters, x: Tensor) -> Tensor:
    """(B, N, q), at the inputs `x`."""
    return model.in_units((params.linear_part(x) + params.factor_part()).mT)


@dataclass
class Block:
    """The m columns that have one likelihood. A missing cell scores 0."""

    likelihood: str
    places: Tensor  # (m,) in y
    noise: Noise  # whose parameters are (B, 1, m)
    y: Tensor  # (B, N, m), as the noise takes it
    seen: Tensor | None  # (B, N, m): which cells are observed; None if all are
    eta: Tensor  # (B, N, m)
    offsets: Tensor | None = None  # for counts, each log rate less its predictor. It stays as the predictor moves.

    def masked(self, values: Tensor) -> Tensor:
        return values if self.seen is None else torch.where(self.seen, values, 0.0)

    def counts(self) -> Tensor:
        """(B, m): how many cells of each column are observed."""
        return self.masked(torch.ones_like(self.eta)).sum(1)

    def _centres(self, eta: Tensor) -> Tensor:
        return eta if self.offsets is None else eta + self.offsets

    def log_prob(self) -> Tensor:
        return self.masked(self.noise.log_prob(self._centres(self.eta), self.y))

    def kernel(self, eta: Tensor) -> Tensor:
        """`log_prob` at other predictors, up to a term that is free of them."""
        return self.masked(self.noise.kernel(self._centres(eta), self.y))

    def expansion(self, eta: Tensor) -> Expansion:
        return Expansion(*map(self.masked, self.noise.expansion(self._centres(eta), self.y)))

    def with_noise(self, noise: Noise) -> Block:
        """The same cells, whose offsets keep their size against the noise's."""
        offsets = None if self.offsets is None else self.offsets * (noise.sigma / self.noise.sigma)
        return replace(self, noise=noise, offsets=offsets)

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> None:
        self.y = function(self.y)
        self.eta = function(self.eta)
        self.seen = None if self.seen is None else function(self.seen)
        self.offsets = None if self.offsets is None else function(self.offsets)


@dataclass
class Cells:
    """What the step before a sweep changes. Its updates keep the blocks in step with `params` and `sites`."""

    model: Reader
    columns: Columns
    params: Parameters
    matching: Tensor  # (B, N)
    sites: dict[str, Tensor]  # (B, size): the likelihoods' shared sites, in the data's units
    blocks: list[Block]

    @property
    def x(self) -> Tensor:
        return self.model.inputs_at(self.params.phantom)

    def noise(self, likelihood: str, sites: dict[str, Tensor]) -> Noise:
        return self.columns.noise(likelihood, {name: value[:, None] for name, value in sites.items()})

    def predictors(self, x: Tensor) -> list[Tensor]:
        """Each block's eta, if the rows had these inputs."""
        eta = predictors(self.model, self.params, x)
        return [self.columns.part(likelihood, eta).contiguous() for likelihood in self.columns.places]

    def log_prior_ratio(self, name: str, new: Tensor) -> Tensor:
        """(B, size): that of the logarithms of a site's entries, at `new` values against the present ones."""
        return self.model.log_prior(name, new.log()) - self.model.log_prior(name, self.sites[name].log())
