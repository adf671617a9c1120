"""A Pyro program as a function of one flat vector of unconstrained numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.matching import limits
from pyro_shuffle.models.buffets import with_usage
from pyro_shuffle.models.latent import by_input
from pyro_shuffle.models.primitive import Capture
from pyro_shuffle.ops.batches import CHUNK, spread_rows
from pyro_shuffle.program.constants import WithOwnConstants
from pyro_shuffle.program.handlers import Observation, Site, Start, Substitute
from pyro_shuffle.program.isolation import inside_the_model, isolated
from pyro_shuffle.program.layers import Layers

Model = Callable[[Data], Any]


class Run(NamedTuple):
    """One execution of the model."""

    name: str  # of the observed site of `shuffled`
    pairs: PairScores
    values: dict[str, Tensor]  # the latent sites, parameters and deterministic sites
    log_prior: Tensor  # in the data's units, with all other observed sites
    log_spread: Tensor | float  # the sum of the log prior deviations of a network's weights
    log_jacobian: Tensor | float  # from the point to the data's units, up to a constant
    fns: dict[str, Distribution]  # the distribution at each other site
    terms: dict[str, Tensor]  # and its log density, not summed over plates
    inverses: dict[str, Callable[[Tensor], Tensor]]  # from a continuous site's value to its part of the point
    observed: dict[str, Observation]  # the further likelihoods

    @property
    def rows(self) -> Rows:
        return self.pairs.rows

    @property
    def fn(self) -> Distribution:
        """The distribution of each input's output. To score a pair, use `pairs`."""
        return self.pairs.fn

    @property
    def mode_prior(self) -> Tensor:
        """The log prior that a point estimate maximises.

        A network's weights count in units of their prior deviation. In their own units the joint mode would
        shrink weights and variances to zero together, and leave a linear model.
        """
        return self.log_prior + self.log_spread

    def simulated_observations(self) -> dict[str, Tensor]:
        """A draw of each further observed site, if its distribution can give one."""
        found = {}
        for name, observation in self.observed.items():
            with suppress(NotImplementedError):
                found[name] = observation.simulated()
        return found


@dataclass(frozen=True, eq=False)
class Target:
    """A model and its data. A *point* is a (P,) vector that fixes every site but the matching.

    It holds the unconstrained values of the continuous sites, and the values of the discrete ones. Make a target by
    `validation.checked_target`, and use it inside `isolated`.
    """

    program: Model  # as the user gave it
    model: Model  # the same joint distribution, with its rows independent given the shared sites
    rows: Rows
    name: str  # of the observed site of `shuffled`
    sites: dict[str, Site]  # those in a point, in the model's order
    modules: dict[str, Tensor]  # the parameters of a user's modules, by site name
    per_row: Mapping[str, int]  # values with an entry for each row, and in which dimension
    over_rows: tuple[str, ...]  # deterministic values that summarise all the rows, such as an R²
    is_large: bool  # whether set-up runs on a sample of the rows, and the rest in chunks
    weighs_pairs: bool = False  # whether the model gives `shuffled` a prior weight on pairs
    from_prior: dict[str, Site] = field(default_factory=dict)  # sites that are sampled, and not in a point
    means: bool = False  # whether those take their means, where they enter linearly
    observed: tuple[str, ...] = ()  # the sites, beside that of `shuffled`, that hold data

    @classmethod
    def unchecked(
        cls, program: Model, rows: Rows, per_row: Mapping[str, int] | None = None, over_rows: Sequence[str] = ()
    ) -> Target:
        """For a model that is known to be sound on these rows, such as that of a saved fit."""
        model = WithOwnConstants(with_usage(by_input(program)))
        blank = cls(program, model, rows, "", {}, {}, per_row or {}, tuple(over_rows), is_large=False)
        blank = replace(blank, is_large=len(rows) > 4 * CHUNK and blank._ignores_rows())
        start = Start(rows.x, 0.0)
        run = blank.execute(start, blank.sample()[0].rows)
        weighs_pairs = run.pairs.log_weight is not None
        target = replace(blank, name=run.name, sites=start.sites, modules=start.modules, weighs_pairs=weighs_pairs)
        target = replace(target, model=model if model.is_needed else model.model)
        return replace(target, sites=_with_networks(target, start), observed=_with_data(target, start))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle all but `model`, which is a closure, and `modules`, which are known by their identity."""
        kept = {part.name: getattr(self, part.name) for part in fields(self) if part.name not in ("model", "modules")}
        return _unpickled, (kept,)

    def _ignores_rows(self) -> bool:
        """Whether the model has the same sites, whatever rows it is given."""
        starts = [Start(self.rows.x, 0.0) for _ in range(2)]
        try:
            for size, start in enumerate(starts, 100):
                self.execute(start, self.rows.head(size))
        except (RuntimeError, ValueError, IndexError):  # the checks on the whole will say why
            return False
        return starts[0].sites == starts[1].sites

    def sample(self) -> tuple[Target, Tensor]:
        """The target on a view of some rows of a large data set, or else itself; and those rows."""
        if not self.is_large:
            return self, torch.arange(len(self.rows), device=self.rows.x.device)
        return replace(self, rows=self.rows.take(self._sampled), is_large=False), self._sampled

    @cached_property
    def _sampled(self) -> Tensor:
        x = self.rows.x
        # Each column's extremes keep a rare category from being constant in the sample.
        columns = [value for value in (x, *self.rows.extras.values()) if value.dim() <= 2 and value.dtype != torch.bool]
        extremes = [end.reshape(-1) for value in columns for end in (value.argmin(0), value.argmax(0))]
        return torch.cat([spread_rows(CHUNK, len(x), x.device), *extremes]).unique()

    def pairs(self, point: Tensor, table: Tensor) -> Tensor:
        """`run(point).pairs(table)`, a chunk of rows at a time."""
        if not self.is_large:
            return self.run(point).pairs(table)
        found = point.new_empty(table.shape)
        for rows in torch.arange(len(self.rows), device=table.device).split(CHUNK):
            found[..., rows] = self.run_rows(point, rows).pairs(table[..., rows]).to(found.dtype)
        return found

    @property
    def sizes(self) -> list[int]:
        return [site.shape.numel() for site in self.sites.values()]

    @property
    def continuous(self) -> list[str]:
        """The names of the continuous sites."""
        return [name for name, site in self.sites.items() if site.discrete is None]

    @property
    def is_unlabelled(self) -> bool:
        """Whether many values of the sites give one function, so that convergence is judged on predictions."""
        return any(site.network or site.unlabelled for site in self.sites.values())

    @property
    def has_built_in_network(self) -> bool:
        """Whether a built-in regressor made its network, so that the sites beside it are known by their names."""
        return any(site.network and not (site.parameter or site.own_layer) for site in self.sites.values())

    @property
    def has_row_sites(self) -> bool:
        """Whether some latent site has a value for each row."""
        return any(name in self.per_row for name in self.sites)

    @property
    def width(self) -> int:
        """About how many numbers the model computes for each row."""
        per_row = sum(
            site.shape[1:].numel() for name, site in (self.sites | self.from_prior).items() if name in self.per_row
        )
        return max(self.rows.scaling.y.mean.numel(), per_row)

    def can_sum_ties(self, budget: float = math.inf) -> bool:
        """As `limits.can_sum_ties`. A prior on pairs tells equal outputs apart, and so do a linker's candidates."""
        is_uniform = not self.weighs_pairs and self.rows.candidates is None
        return is_uniform and limits.can_sum_ties(self.rows.groups, budget)

    def indices(self, names: Collection[str]) -> Tensor:
        """The places of some sites in a point, in the model's order."""
        places = torch.arange(sum(self.sizes), device=self.rows.x.device)
        pieces = zip(self.sites, places.split(self.sizes), strict=True)
        return torch.cat([places[:0], *(piece for name, piece in pieces if name in names)])

    def on(self, rows: Rows) -> Target:
        """The same model, with the same coordinates and default priors, on other rows."""
        if self.weighs_pairs and rows.names is not self.rows.names:
            raise ValueError(
                "The model's log_weight knows outputs by their rows in the fitted data, so it cannot weigh the pairs "
                "of other data. Leave out validation=."
            )
        moved = replace(rows.to(self.rows.x.device, self.rows.x.dtype), scaling=self.rows.scaling)
        return replace(self, rows=moved, is_large=self.is_large and len(rows) > 4 * CHUNK)

    def for_new_rows(self, means: bool = False) -> Target:
        """The target whose points leave out the per-row sites, which it samples from their priors.

        With `means`, those in which the outputs' mean is linear take their own means.
        """
        shared = {name: site for name, site in self.sites.items() if name not in self.per_row}
        of_rows = {name: site for name, site in self.sites.items() if name in self.per_row}
        return replace(self, sites=shared, from_prior=self.from_prior | of_rows, means=means)

    @property
    def shared_indices(self) -> Tensor:
        """The places in a point of the sites that do not have a value for each row."""
        return self.indices([name for name in self.sites if name not in self.per_row])

    def first_point(self, jitter: float) -> Tensor:
        """Fresh weights for a network, and the middle of each other prior, moved at random by `jitter`."""
        start = Start(self.rows.x, jitter, bool(self.modules))
        self.execute(start, self.sample()[0].rows)
        return _point_of(self, start)

    def split(self, point: Tensor) -> dict[str, Tensor]:
        """The unconstrained value of each site."""
        pieces = zip(self.sites.items(), point.split(self.sizes), strict=True)
        return {name: piece.reshape(site.shape) for (name, site), piece in pieces}

    def substitute(self, point: Tensor) -> Substitute:
        """A handler that fixes the model's sites at `point`."""
        return Substitute(self.sites, self.split(point), self.modules, self.from_prior, self.means)

    def run(self, point: Tensor, rows: Rows | None = None) -> Run:
        """Execute the model at `point`, on its own data or on a view of other rows."""
        return self.execute(self.substitute(point), self.rows if rows is None else rows)

    def run_rows(self, point: Tensor, inputs: Tensor) -> Run:
        """Execute the model on some of its rows, with their own entries of the per-row sites."""
        handler = self.substitute(point)
        for name in self.per_row.keys() & self.sites.keys():
            handler.raws[name] = handler.raws[name].index_select(self.per_row[name], inputs)
        return self.execute(handler, self.rows.take(inputs))

    def execute(self, handler: Substitute, rows: Rows) -> Run:
        data = Data.from_rows(rows)
        with inside_the_model(), handler, Capture() as capture:
            self.model(data)
        name, pairs = capture.call(data)
        sums = [term.sum() for term in handler.terms.values()] or [rows.x.new_zeros(())]
        return Run(
            name,
            pairs,
            {name: value for name, value in handler.values.items() if name not in self.observed},
            sum(sums[1:], sums[0]),
            handler.log_spread,
            handler.log_jacobian,
            handler.fns,
            handler.terms,
            handler.inverses,
            {name: handler.observed[name] for name in self.observed},
        )


def _point_of(target: Target, start: Start) -> Tensor:
    return torch.cat([target.rows.x.new_zeros(0), *(start.raws[name].reshape(-1) for name in target.sites)])


def _nudged(target: Target, start: Start, names: Collection[str]) -> Substitute:
    """The handler after a run at the point of `start`, in which the sites in `names` have moved a little."""
    point = _point_of(target, start)
    places = target.indices(names)
    handler = target.substitute(point.index_add(0, places, 0.01 * (places + 1).to(point).sin()))
    target.execute(handler, target.sample()[0].rows)
    return handler


def _with_networks(target: Target, start: Start) -> dict[str, Site]:
    """The sites, with marks on those that the model uses as the weights of a network, and on their own scales."""
    sites = dict(target.sites)
    if target.is_unlabelled or not any(len(site.shape) > 1 and not site.labels for site in sites.values()):
        return sites
    rows = target.sample()[0].rows
    handler = target.substitute(_point_of(target, start))
    with Layers(handler.values, len(rows)) as layers:
        target.execute(handler, rows)
    weights = {name for name in layers.weights & sites.keys() if not sites[name].parameter}
    shapes = {sites[name].shape for name in weights if sites[name].shape}
    for name, site in target.sites.items():
        if name in weights:
            sites[name] = site._replace(network=True, own_layer=True)
        elif site.shape in shapes and site.discrete is None:
            terms = _nudged(target, start, [name]).terms
            if any(not torch.equal(terms[weight], start.terms[weight]) for weight in weights):
                sites[name] = site._replace(unlabelled=True)
    return sites


def _with_data(target: Target, start: Start) -> tuple[str, ...]:
    """The observed sites of `start` that hold data.

    One whose density no site moves is a parameter, held fixed. One whose value moves is a part of the prior, like a
    factor: `obs=cuts` is how Pyro gives a density to a site that was declared flat.
    """
    if not start.observed:
        return ()
    continuous = target.continuous
    moved = _nudged(target, start, continuous)
    has_discrete = len(continuous) < len(target.sites)  # which may be all that moves a density
    return tuple(
        name
        for name, observation in start.observed.items()
        if torch.allclose(moved.observed[name].value, observation.value, 0, 0, equal_nan=True)
        and (has_discrete or not torch.equal(moved.terms[name], start.terms[name]))
    )


def _unpickled(kept: dict[str, Any]) -> Target:
    with isolated(kept["rows"], 0):
        return replace(Target.unchecked(kept["program"], kept["rows"]), **kept)
