"""The linking model's columns as tensors, built once for each data set and found again from any view of its rows."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import Scaling
from pyro_shuffle.distributions.ranked import Levels
from pyro_shuffle.distributions.ranked_survival import SurvivalLevels
from pyro_shuffle.errors import DataError
from pyro_shuffle.models.group_effects import groups_of
from pyro_shuffle.models.linking_effects import Effect, Lean, build_effects, large_categories
from pyro_shuffle.models.linking_terms import Grouping, build_terms
from pyro_shuffle.tables import repeats

_WEIGHTS = "weights("  # begins the name of their extra, which `Rows.unweighted` no longer points to
_DESIGNS: weakref.WeakKeyDictionary[Scaling, Design] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Design:
    """For the N inputs of the fitted data, fillers included, in G groups. Those of a linked table are its blocks."""

    levels: Levels  # of the outputs' first column, or of a censored output's event
    survival: SurvivalLevels | None  # if the outputs have the form (time, event)
    group: Tensor  # (N,)
    known_group: Tensor  # (G,) whether the group has a real input
    row_terms: Tensor  # (N, R)
    typical_terms: Tensor  # (G, R) what a new row of the group is expected to have
    group_terms: Tensor  # (G, K)
    context: Tensor  # (G, C)
    noise_terms: Tensor  # (N, Q)
    term: Tensor  # (R + K,) the term that each column belongs to
    term_names: tuple[str, ...]
    term_sizes: Tensor  # the mean of each term's prior scale
    slopes: Tensor  # (d, d) turns the first d coefficients into slopes on the standardised features
    effects: tuple[Effect, ...]  # of a formula's levels, and of large categories, whose columns are no terms
    leans: tuple[Lean, ...]
    has_strangers: bool  # whether some outputs may have no partner

    @property
    def num_groups(self) -> int:
        return len(self.known_group)

    @property
    def is_binary(self) -> bool:
        return self.survival is None and len(self.levels.values) <= 2


def can_link(rows: Rows) -> bool:
    """Whether each row has one output, which the built-in linking model describes whatever its likelihood."""
    return rows.scaling.fitted_y is not None and rows.scaling.fitted_y.dim() == 1


def may_be_censored(rows: Rows) -> bool:
    """Whether the outputs have the form (time, event): two columns, of which the second holds only 0 and 1."""
    y = rows.scaling.fitted_y
    return y is not None and y.shape[1:] == (2,) and bool(((y[:, 1] == 0) | (y[:, 1] == 1) | y[:, 1].isnan()).all())


def linking_design(data: Data) -> Design:
    """The design of the fitted data, of which `data` may be a view."""
    scaling = data.rows.scaling
    if scaling not in _DESIGNS:
        _DESIGNS[scaling] = _build(data)
    return _DESIGNS[scaling]


def fitted_rows(data: Data) -> Tensor | slice:
    """The index that picks the rows of `data` from a `Design`."""
    if data.rows.whole:
        return slice(None)
    if data.rows.fitted_rows is None:
        raise DataError(
            "The linking model describes only the rows that it was fitted to, so it cannot predict for new ones. "
            "Predict from the fit of your own model."
        )
    return data.rows.fitted_rows


def _build(data: Data) -> Design:
    scaling = data.rows.scaling
    y = scaling.fitted_y
    if y is None:
        raise DataError("The linking model needs one output for each row, but the data have no outputs. Pass y.")
    groups = scaling.fitted_groups
    links = scaling.mismatch
    codes = groups.of_input if links is None or links.blocks is None else links.blocks.unique(return_inverse=True)[1]
    count = len(scaling.fitted_x)
    grouping = Grouping(codes[:count].cpu().numpy(), int(codes.max()) + 1)

    first = y.reshape(len(y), -1)[:, 0]
    survival = SurvivalLevels.of(y[groups.any_matching], codes) if may_be_censored(data.rows) else None
    ranks = pd.Series(first.double().cpu().numpy()).rank(pct=True) if survival is None else _event_ranks(survival, y)
    means = (ranks - ranks.mean()).groupby(groups.of_output.cpu().numpy()).mean().fillna(0).to_numpy()
    guide = means[groups.of_input[:count].cpu().numpy()]
    x = scaling.fitted_x.reshape(count, -1).double().cpu().numpy()
    runs = large_categories(x)
    categories = {f"features {run[0]} to {run[-1]}": x[:, run.start : run.stop] for run in runs}
    if runs:
        x = np.delete(x, np.concatenate(runs), 1)
    terms = build_terms(x, _other_variables(data), grouping, guide, _survey_weights(data.rows))
    effects, leans = build_effects(data.rows, grouping, categories)

    def tensor(columns: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(columns), dtype=torch.float64, device=y.device)

    def with_fillers(columns: np.ndarray) -> Tensor:
        return tensor(np.pad(columns, ((0, groups.rows - count), (0, 0))))

    every = [*terms.of_rows, *terms.of_groups]
    of_groups = [np.empty((len(grouping.sizes), 0)), *(term.columns for term in terms.of_groups)]
    return Design(
        levels=Levels.of(first[groups.any_matching], codes) if survival is None else survival.of_event,
        survival=survival,
        group=codes,
        known_group=tensor(grouping.sizes) > 0,
        row_terms=with_fillers(np.column_stack([term.columns for term in terms.of_rows])),
        typical_terms=tensor(terms.typical),
        group_terms=tensor(np.column_stack(of_groups)),
        context=tensor(terms.context),
        noise_terms=with_fillers(terms.noise),
        term=tensor(np.repeat(np.arange(len(every)), [term.columns.shape[1] for term in every])).long(),
        term_names=tuple(term.name for term in every),
        term_sizes=tensor(np.array([term.expected_size for term in every])),
        slopes=tensor(terms.slopes),
        effects=effects,
        leans=leans,
        has_strangers=links is not None or count < groups.rows,
    )


def _event_ranks(survival: SurvivalLevels, y: Tensor) -> pd.Series:
    """The expected rank of each output's event, from 0 to 1. NaN if it is missing."""
    levels = survival.of_event
    middles = (torch.special.ndtr(levels.lower) + torch.special.ndtr(levels.upper)) / 2
    ranks = middles[survival.code(y.nan_to_num()).long()].masked_fill(y.isnan().any(1), torch.nan)
    return pd.Series(ranks.cpu().numpy())


def _survey_weights(rows: Rows) -> np.ndarray | None:
    found = (values for name, values in rows.scaling.fitted_extras.items() if name.startswith(_WEIGHTS))
    return next((values.double().cpu().numpy() for values in found), None)


def _other_variables(data: Data) -> pd.DataFrame:
    """The key, the columns of the inputs' table that are no features, and each extra that is one value a row.

    A formula's groupings are left to its `Effect`s. Survey weights enter by their logarithms.
    """
    rows = data.rows
    left_out = {name for group in groups_of(rows) for name in (*group.by, group.level_extra)} | {repeats.EXTRA}
    variables = {} if rows.auxiliary is None else dict(rows.auxiliary.items())
    for name, values in rows.scaling.fitted_extras.items():
        if values.dim() != 1 or name in variables:
            continue
        numbers = pd.Series(values.double().cpu().numpy())
        if name.startswith(_WEIGHTS):
            numbers = np.log(numbers.where(numbers > 0))  # a weight of 0 counts as missing, which has its own column
        variables[name] = numbers.astype("category") if name in data.categories else numbers
    kept = {name: variable for name, variable in variables.items() if name not in left_out}
    return pd.DataFrame(kept, index=range(len(rows.scaling.fitted_x)))
