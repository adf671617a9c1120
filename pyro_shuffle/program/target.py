"""A Pyro program as a function of one flat vector of unconstrained numbers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.outputs import pair_log_prob, right_probability
from pyro_shuffle.models.buffets import with_usage
from pyro_shuffle.models.latent import by_input
from pyro_shuffle.models.primitive import Capture
from pyro_shuffle.ops.batches import spread_rows
from pyro_shuffle.program.handlers import Site, Start, Substitute

Model = Callable[[Data], Any]
CHUNK = 16_384
"""The rows on which a model is run at a time, where it need not see them all."""


class Run(NamedTuple):
    """One execution of the model."""

    data: Data
    name: str
    fn: Distribution  # what the model passed to `shuffled`
    values: dict[str, Tensor]  # the latent sites, parameters and deterministic sites
    log_prior: Tensor  # in the data's units, with all other observed sites
    log_spread: Tensor | float  # the sum of the log prior deviations of a network's weights
    log_jacobian: Tensor | float  # from the point to the data's units, up to a constant
    fns: dict[str, Distribution]  # the distribution at each other site
    terms: dict[str, Tensor]  # and its log density, not summed over plates
    inverses: dict[str, Callable[[Tensor], Tensor]]  # from a continuous site's value to its part of the point

    @property
    def mode_prior(self) -> Tensor:
        """The log prior that a point estimate maximises.

        A network's weights count in units of their prior deviation. In their own units the joint mode would
        shrink weights and variances to zero together, and leave a linear model.
        """
        return self.log_prior + self.log_spread

    def pairs(self, table: Tensor) -> Tensor:
        """The log-likelihood of output `table[..., k]` at each input k."""
        return pair_log_prob(self.fn, self.data, table)

    def right(self, table: Tensor) -> Tensor:
        """The probability that each of those pairs is a true one. It is 1 unless the data allow false ones."""
        return right_probability(self.fn, self.data, table)


class Target:
    """A model and its data. A *point* is a (P,) vector that fixes every site but the matching.

    It holds the unconstrained values of the continuous sites, and the values of the discrete ones. Use a target
    inside `isolated`.
    """

    def __init__(self, model: Model, data: Data) -> None:
        self.program, self.model, self.data = model, with_usage(by_input(model)), data
        start = Start(data._x, 0.0)
        self._sampled: Tensor | None = None
        self._can_sample = len(data) > 4 * CHUNK and self._ignores_rows()
        self.name = self.execute(start, self.sample()[0].data).name
        self.sites: dict[str, Site] = start.sites
        self._all_sites, self.modules = start.sites, start.modules
        self.per_row: dict[str, int] = {}  # values with an entry for each row, and in which dimension
        self.over_rows: list[str] = []  # deterministic values that summarise all the rows, such as an R²
        self._from_prior: Collection[str] = ()
        self._means = False

    def _ignores_rows(self) -> bool:
        """Whether the model has the same sites, whatever rows it is given."""
        starts = [Start(self.data._x, 0.0) for _ in range(2)]
        try:
            for size, start in enumerate(starts, 100):
                self.execute(start, self.data._take(torch.arange(size, device=self.data._x.device)))
        except (RuntimeError, ValueError, IndexError):  # the checks on the whole will say why
            return False
        return starts[0].sites == starts[1].sites

    def sample(self) -> tuple[Target, Tensor]:
        """The target on a view of some rows of a large data set, or else itself; and those rows."""
        x = self.data._x
        if not self._can_sample:
            return self, torch.arange(len(x), device=x.device)
        if self._sampled is None:
            # Each column's extremes keep a rare category from being constant in the sample.
            extremes = [x.argmin(0), x.argmax(0)] if x.dim() == 2 else []
            self._sampled = torch.cat([spread_rows(CHUNK, len(x), x.device), *extremes]).unique()
        other = copy.copy(self)
        other.data, other._can_sample = self.data._take(self._sampled), False
        return other, self._sampled

    def pairs(self, point: Tensor, table: Tensor) -> Tensor:
        """`run(point).pairs(table)`, a chunk of rows at a time."""
        if not self._can_sample:
            return self.run(point).pairs(table)
        found = point.new_empty(table.shape)
        for rows in torch.arange(len(self.data), device=table.device).split(CHUNK):
            found[..., rows] = self.run_rows(point, rows).pairs(table[..., rows]).to(found.dtype)
        return found

    @property
    def sizes(self) -> list[int]:
        return [site.shape.numel() for site in self.sites.values()]

    @property
    def is_network(self) -> bool:
        return any(site.network for site in self.sites.values())

    @property
    def is_unlabelled(self) -> bool:
        """Whether many values of the sites give one function, so that convergence is judged on predictions."""
        return any(site.network or site.unlabelled for site in self.sites.values())

    @property
    def is_factor_model(self) -> bool:
        return "factors" in self.sites and self.sites["factors"].linear

    @property
    def has_row_sites(self) -> bool:
        """Whether some latent site has a value for each row."""
        return any(name in self.per_row for name in self.sites)

    @property
    def width(self) -> int:
        """About how many numbers the model computes for each row."""
        per_row = sum(site.shape[1:].numel() for name, site in self._all_sites.items() if name in self.per_row)
        return max(self.data._y_moments.mean.numel(), per_row)

    def indices(self, names: Collection[str]) -> Tensor:
        """The places of some sites in a point, in the model's order."""
        places = torch.arange(sum(self.sizes), device=self.data._x.device)
        pieces = zip(self.sites, places.split(self.sizes), strict=True)
        return torch.cat([places[:0], *(piece for name, piece in pieces if name in names)])

    def on(self, data: Data) -> Target:
        """The same model, with the same coordinates and default priors, on other data."""
        other = copy.copy(self)
        other.data = data._to(self.data._x.device, self.data._x.dtype)
        other._can_sample, other._sampled = self._can_sample and len(data) > 4 * CHUNK, None
        for name in ("_x_moments", "_y_moments", "_extras_moments", "_all_links"):
            setattr(other.data, name, getattr(self.data, name))
        return other

    def for_new_rows(self, means: bool = False) -> Target:
        """The target whose points leave out the per-row sites, which it samples from their priors.

        With `means`, those in which the outputs' mean is linear take their own means.
        """
        other = copy.copy(self)
        other.sites = {name: site for name, site in self.sites.items() if name not in self.per_row}
        other._from_prior, other._means = self.per_row.keys(), means
        return other

    def first_point(self, jitter: float) -> Tensor:
        """Fresh weights for a network, and the middle of each other prior, moved at random by `jitter`."""
        start = Start(self.data._x, jitter)
        self.execute(start, self.sample()[0].data)
        return torch.cat([self.data._x.new_zeros(0), *(start.raws[name].reshape(-1) for name in self.sites)])

    def split(self, point: Tensor) -> dict[str, Tensor]:
        """The unconstrained value of each site."""
        pieces = zip(self.sites.items(), point.split(self.sizes), strict=True)
        return {name: piece.reshape(site.shape) for (name, site), piece in pieces}

    def substitute(self, point: Tensor) -> Substitute:
        """A handler that fixes the model's sites at `point`."""
        return Substitute(self.sites, self.split(point), self.modules, self._from_prior, self._means)

    def run(self, point: Tensor, data: Data | None = None) -> Run:
        """Execute the model at `point`, on its own data or on a view of other rows."""
        return self.execute(self.substitute(point), self.data if data is None else data)

    def run_rows(self, point: Tensor, rows: Tensor) -> Run:
        """Execute the model on some of its rows, with their own entries of the per-row sites."""
        handler = self.substitute(point)
        for name in self.per_row.keys() & self.sites.keys():
            handler.raws[name] = handler.raws[name].index_select(self.per_row[name], rows)
        return self.execute(handler, self.data._take(rows))

    def execute(self, handler: Substitute, data: Data) -> Run:
        with handler, Capture() as capture:
            self.model(data)
        name, fn = capture.call(data)
        sums = [term.sum() for term in handler.terms.values()] or [data._x.new_zeros(())]
        return Run(
            data,
            name,
            fn,
            handler.values,
            sum(sums[1:], sums[0]),
            handler.log_spread,
            handler.log_jacobian,
            handler.fns,
            handler.terms,
            handler.inverses,
        )
