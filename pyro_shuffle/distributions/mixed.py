"""The outputs of a factor model in which each column has a likelihood of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint
from torch.nn.functional import pad

from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.distributions import factor_means
from pyro_shuffle.distributions.family import Allowed, FamilyDistribution, is_count, pick
from pyro_shuffle.distributions.noises import FAR, Counts, Noise, NormalNoise, StudentNoise, Thresholds

LOG_RATES = "log_rates"
COUNTS = ("poisson", "negative_binomial")
CATEGORIES = ("bernoulli", "ordinal")
NOISE_SITES = {
    "sigma": ("normal", "student_t", "poisson"),
    "df": ("student_t",),
    "dispersion": ("negative_binomial",),
    "category_width": ("ordinal",),
}
"""The sites that all rows share, with the likelihoods that have each."""
NORMAL_SHARE = 0.2  # the variance of a count's log rate is at least about this share of what the count leaves unsure


@dataclass(frozen=True, eq=False)
class Scores:
    """The categories of some columns, and where they would lie on a standard Normal whose first cutpoint is at 0."""

    values: Tensor  # (columns, L), padded with the last
    middles: Tensor  # (columns, L)
    inner: Tensor  # (columns, L − 2): whether a category lies between two others, and so has a width
    widths: Tensor  # those widths, column by column
    counts: Tensor  # (columns, L): of each category's cells, padded with the last

    @cached_property
    def _inner_places(self) -> Tensor:
        return self.inner.flatten().nonzero()[:, 0]

    @cached_property
    def inner_places(self) -> list[list[int]]:
        """The column and the place in `inner` of each width."""
        return self.inner.nonzero().tolist()

    def ranks(self, y: Tensor) -> Tensor:
        return (y[..., None] > self.values.to(y)[:, :-1]).sum(-1)

    def table(self, widths: Tensor) -> Tensor:
        """(..., columns, L − 2) with padding, from a value for each inner category."""
        return widths[..., (self.inner.flatten().cumsum(0) - 1).clamp(min=0).view_as(self.inner)]

    def flat(self, table: Tensor) -> Tensor:
        """The inverse of `table`."""
        return table.flatten(-2).index_select(-1, self._inner_places)

    def cutpoints(self, widths: Tensor | None) -> Tensor:
        """(..., columns, L − 1)."""
        if widths is None:
            return torch.zeros_like(self.values[:, :1])
        return pad(torch.where(self.inner, self.table(widths).cumsum(-1), FAR), (1, 0))


@dataclass(frozen=True, eq=False)
class Columns:
    """Each output's likelihood, and what the fitted data fix of it. Tensors (q,) are in the order of y."""

    likelihoods: tuple[str, ...]
    places: Mapping[str, Tensor]  # the columns that have each likelihood
    order: Tensor  # takes the columns of `places`, side by side, back to that of y
    moments: Moments  # where each predictor lies, and its unit
    means: Tensor  # of y
    lowest: Tensor  # the ends of y, or for Student-t outputs those of all but the outliers
    highest: Tensor
    scores: Mapping[str, Scores]  # for each likelihood of categories
    _indices: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    def having(self, likelihoods: tuple[str, ...]) -> list[int]:
        return [place for place, name in enumerate(self.likelihoods) if name in likelihoods]

    def index(self, places: list[int]) -> Tensor:
        """As a tensor, which is copied to the device only once."""
        if tuple(places) not in self._indices:
            self._indices[tuple(places)] = self.order.new_tensor(places)
        return self._indices[tuple(places)]

    def entries(self, among: tuple[str, ...], likelihood: str) -> Tensor:
        """The places of a likelihood's columns in a site that has an entry for each column `among` some."""
        names = [name for name in self.likelihoods if name in among]
        return self.index([entry for entry, name in enumerate(names) if name == likelihood])

    def joined(self, parts: list[Tensor]) -> Tensor:
        """(..., q), from a part for each of `places`."""
        if len(parts) == 1:
            return parts[0]
        lead = torch.broadcast_tensors(*(part[..., :1] for part in parts))[0].shape[:-1]
        return torch.cat([part.expand(*lead, -1) for part in parts], -1).index_select(-1, self.order)

    def part(self, likelihood: str, values: Tensor) -> Tensor:
        """A likelihood's columns of `values` (..., q)."""
        return values if len(self.places) == 1 else values.index_select(-1, self.places[likelihood])

    def coded(self, likelihood: str, y: Tensor) -> Tensor:
        """A likelihood's columns of y, as its `Noise` takes them."""
        part = self.part(likelihood, y)
        return self.scores[likelihood].ranks(part) if likelihood in CATEGORIES else part

    def noise(self, likelihood: str, sites: Mapping[str, Tensor]) -> Noise:
        """That of a likelihood's columns, given the values of the `NOISE_SITES`."""
        if likelihood in CATEGORIES:
            scores = self.scores[likelihood]
            widths = sites["category_width"] if len(scores.widths) else None
            return Thresholds(scores.cutpoints(widths), scores.values)
        if likelihood == "negative_binomial":
            dispersion = sites["dispersion"]
            doubt = dispersion + 1 / (1 + self.part(likelihood, self.means).to(dispersion))
            return self._counts(likelihood, (NORMAL_SHARE * doubt.log1p()).sqrt(), dispersion)
        sigma = sites["sigma"].index_select(-1, self.entries(NOISE_SITES["sigma"], likelihood))
        if likelihood == "poisson":
            return self._counts(likelihood, sigma, None)
        return NormalNoise(sigma) if likelihood == "normal" else StudentNoise(sigma, sites["df"])

    def _counts(self, likelihood: str, sigma: Tensor, dispersion: Tensor | None) -> Counts:
        ceiling = factor_means.CEILING * (1 + self.part(likelihood, self.highest))
        return Counts(sigma, dispersion, ceiling.log().to(sigma))

    def sigma(self, noises: Mapping[str, Noise], like: Tensor) -> Tensor:
        """(..., q): the scale of each column's noise, on that of its predictor."""
        return self.joined([noise.sigma.to(like) for noise in noises.values()])

    def log_prob(self, noises: Mapping[str, Noise], eta: Tensor, log_rates: Tensor | None, y: Tensor) -> Tensor:
        """Of each cell of y, given its predictor or its log rate."""
        parts = [
            noise.log_prob(self.centres(name, eta, log_rates), self.coded(name, y)) for name, noise in noises.items()
        ]
        return self.joined(parts)

    def centres(self, likelihood: str, eta: Tensor, log_rates: Tensor | None) -> Tensor:
        if likelihood not in COUNTS:
            return self.part(likelihood, eta)
        assert log_rates is not None
        return log_rates.index_select(-1, self.entries(COUNTS, likelihood))

    def rough_predictors(self, y: Tensor) -> Tensor:
        """Each cell's guess at its own predictor, for a start. A missing cell stays NaN."""
        parts = []
        for likelihood in self.places:
            part = self.coded(likelihood, y)
            if likelihood in CATEGORIES:
                part = pick(self.scores[likelihood].middles, part)
            elif likelihood in COUNTS:
                part = (part + 0.5).log()
            elif likelihood == "student_t":
                part = part.clamp(self.part(likelihood, self.lowest), self.part(likelihood, self.highest))
            parts.append(part.to(y))
        return torch.where(y.isnan(), y, self.joined(parts))

    def allows(self, y: Tensor) -> Tensor:
        """Whether each cell has a value that its likelihood can give."""
        parts = []
        for likelihood in self.places:
            part = self.part(likelihood, y)
            if likelihood in CATEGORIES:
                parts.append((part[..., None] == self.scores[likelihood].values.to(y)).any(-1))
            else:
                parts.append(is_count(part) if likelihood in COUNTS else part.isfinite())
        return self.joined(parts)


class Mixed(FamilyDistribution):
    """Independent cells (N, q), whose predictors `eta` are `linear + factors @ loadings`.

    `log_prob` and `sample` are given the counts' `log_rates`. `mean` is given the factors alone, and `prediction` is
    the mean over `factor_prior` too.
    """

    def __init__(
        self,
        columns: Columns,
        noises: Mapping[str, Noise],
        eta: Tensor,
        log_rates: Tensor | None,
        linear: Tensor,
        loadings: Tensor,
        factor_prior: Distribution,
    ) -> None:
        self.columns = columns
        self.noises = noises
        self._log_rates = log_rates
        self._linear = linear
        self._loadings = loadings
        self._factor_prior = factor_prior
        super().__init__(eta, eta.shape)

    @property
    def support(self) -> Constraint:
        return Allowed("what each column's likelihood allows: a count, or a fitted category", self.columns.allows)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.columns.log_prob(self.noises, self.eta, self._log_rates, value)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        shape = (*sample_shape, *self.batch_shape[:-1], -1)
        centres = {name: self.columns.centres(name, self.eta, self._log_rates) for name in self.noises}
        return self.columns.joined([noise.sample(centres[name].expand(shape)) for name, noise in self.noises.items()])

    @property
    def mean(self) -> Tensor:
        columns = self.columns
        return columns.joined([noise.mean(columns.part(name, self.eta)) for name, noise in self.noises.items()])

    @property
    def prediction(self) -> Tensor:
        factors = factor_means.UsedFactors.of(self._factor_prior, self._loadings)
        parts = []
        for name, noise in self.noises.items():
            own = factors._replace(loadings=self.columns.part(name, factors.loadings))
            parts.append(factor_means.output_means(noise, self.columns.part(name, self._linear), own))
        return self.columns.joined(parts)
