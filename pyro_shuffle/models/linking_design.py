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
from pyro_shuffle.errors import DataError
from pyro_shuffle.models.linking_terms import Grouping, build_terms

_DESIGNS: weakref.WeakKeyDictionary[Scaling, Design] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Design:
    """For the N inputs of the fitted data, fillers included, in G groups. Those of a linked table are its blocks."""

    levels: Levels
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
    has_strangers: bool  # whether some outputs may have no partner

    @property
    def num_groups(self) -> int:
        return len(self.known_group)


def can_link(rows: Rows) -> bool:
    """Whether the built-in linking model describes outputs of this shape."""
    return rows.scaling.fitted_y is not None and rows.scaling.fitted_y.dim() == 1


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
    if y is None or not can_link(data.rows):
        found = "no outputs" if y is None else f"outputs of shape {tuple(y.shape)}"
        raise DataError(
            f"The linking model needs one output for each row, as y of shape (N,), but the data have {found}. For "
            "several outputs, fit with linking='joint' or with a linking model of your own."
        )
    groups = scaling.fitted_groups
    links = scaling.mismatch
    codes = groups.of_input if links is None or links.blocks is None else links.blocks.unique(return_inverse=True)[1]
    count = len(scaling.fitted_x)
    grouping = Grouping(codes[:count].cpu().numpy(), int(codes.max()) + 1)

    ranks = pd.Series(y.double().cpu().numpy()).rank(pct=True)
    means = (ranks - ranks.mean()).groupby(groups.of_output.cpu().numpy()).mean().fillna(0).to_numpy()
    guide = means[groups.of_input[:count].cpu().numpy()]
    x = scaling.fitted_x.reshape(count, -1).double().cpu().numpy()
    terms = build_terms(x, _other_variables(data), grouping, guide)

    def tensor(columns: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(columns), dtype=torch.float64, device=y.device)

    def with_fillers(columns: np.ndarray) -> Tensor:
        return tensor(np.pad(columns, ((0, groups.rows - count), (0, 0))))

    every = [*terms.of_rows, *terms.of_groups]
    of_groups = [np.empty((len(grouping.sizes), 0)), *(term.columns for term in terms.of_groups)]
    return Design(
        levels=Levels.of(y[groups.any_matching], codes),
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
        has_strangers=links is not None or count < groups.rows,
    )


def _other_variables(data: Data) -> pd.DataFrame:
    """The key, the columns of the inputs' table that are no features, and each extra that is one value a row."""
    scaling = data.rows.scaling
    variables = {} if data.rows.auxiliary is None else dict(data.rows.auxiliary.items())
    for name, values in scaling.fitted_extras.items():
        if values.dim() == 1 and name not in variables:
            numbers = pd.Series(values.double().cpu().numpy())
            variables[name] = numbers.astype("category") if name in data.categories else numbers
    return pd.DataFrame(variables, index=range(len(scaling.fitted_x)))
