"""The rows as the completion model sees them: an output is a whole row of the columns that travel together."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_shuffle.data.names import Labels
from pyro_shuffle.data.rows import Outputs, Rows
from pyro_shuffle.data.scaling import Moments, value_ranks
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.tables.encoding import Column


def raw_features(rows: Rows) -> dict[Any, tuple[Column, np.ndarray]]:
    """Each raw column once, with its values. One that a formula also takes as categories counts as such."""
    names = rows.names
    assert names.encoding is not None and names.predictors is not None
    found: dict[Any, tuple[Column, np.ndarray]] = {}
    for column, values in zip(names.encoding.features, names.predictors.values, strict=True):
        if column.name not in found or column.levels is not None:
            found[column.name] = (column, values)
    return found


def entries(cells: np.ndarray, count: int, is_drawn: bool) -> tuple[np.ndarray, np.ndarray]:
    """`Variable.entry` for `count` rows, of which fillers follow the `cells`; and `Variable.marks`."""
    values = np.unique(cells[~np.isnan(cells)])
    entry = np.pad(np.searchsorted(values, cells), (0, count - len(cells)), constant_values=len(values))
    drawn = np.flatnonzero(np.isnan(cells) & is_drawn)
    entry[drawn] += 1 + np.arange(len(drawn))
    return entry, np.append(values, values[-1] + (1 + abs(values[-1])) * np.arange(1, len(drawn) + 2))


def completion_rows(rows: Rows, categories: bool) -> Rows:
    """y holds the carried columns and then the targets, and x the inputs' own columns, with their means in any gaps.

    With `categories`, the target's numbers have no order.
    """
    names = rows.names
    assert names.encoding is not None and names.predictors is not None and rows.y is not None
    features = raw_features(rows)
    carried = [features.pop(name) for name in names.predictors.carried]
    carried = [(column._replace(ordered=False), values) for column, values in carried]
    # A column with few values, such as an event beside its time, serves better as a predictor than as an outcome.
    columns = [*sorted(carried, key=_distinct), *sorted(_targets(rows, categories), key=_distinct)]

    count = len(rows)
    cells = np.column_stack([values for _, values in columns])
    marked = []
    for place, own in enumerate(cells.T):
        entry, marks = entries(own, count, is_drawn=place < len(columns) - 1)
        marked.append(marks[entry])
    y = rows.x.new_tensor(np.pad(cells, ((0, count - len(cells)), (0, 0)), constant_values=np.nan))
    values = np.column_stack(marked)
    ranks = torch.as_tensor(value_ranks(values), device=y.device)
    groups = Groups.build(rows.groups.of_input, rows.groups.of_output, ranks)

    inputs = _inputs(list(features.values()), rows.num_inputs)
    x = rows.x.new_tensor(np.pad(inputs.to_numpy(), ((0, count - len(inputs)), (0, 0)), mode="edge"))
    fitted_x = x[: rows.num_inputs]
    scaling = replace(rows.scaling, x=Moments.of(fitted_x), y=Moments.of(y), fitted_x=fitted_x, fitted_y=y)
    names = replace(
        names,
        x=Labels(names.x.rows, inputs.columns),
        y=Labels(names.y.rows, pd.Index([column.name for column, _ in columns])),
        encoding=names.encoding._replace(targets=[column for column, _ in columns]),
        predictors=names.predictors._replace(donors=None),
    )
    # The model has its own background, so only the first matchings see this flat one.
    outputs = Outputs(rows.x.new_tensor(values), None, y.new_zeros(count), False)
    scaling = replace(scaling, fitted_groups=groups)
    return replace(rows, x=x, y=y, outputs=outputs, groups=groups, scaling=scaling, names=names)


def _distinct(column: tuple[Column, np.ndarray]) -> int:
    return pd.Series(column[1]).nunique()


def _targets(rows: Rows, categories: bool) -> list[tuple[Column, np.ndarray]]:
    assert rows.y is not None and rows.names.encoding is not None and rows.names.y.columns is not None
    y = rows.y[: rows.num_outputs].reshape(rows.num_outputs, -1).double().cpu().numpy()
    read = {column.name: column for column in rows.names.encoding.targets}
    found = []
    for name, values in zip(rows.names.y.columns, y.T, strict=True):
        column = read.get(name, Column(name))
        if categories and column.levels is None:
            codes, distinct = pd.factorize(values, sort=True)
            column = Column(name, [f"{value:g}" for value in distinct])
            values = np.where(codes < 0, np.nan, codes)
        found.append((column._replace(ordered=column.ordered and not categories), values))
    return found


def _inputs(features: list[tuple[Column, np.ndarray]], count: int) -> pd.DataFrame:
    found: dict[Any, np.ndarray] = {}
    for column, values in features:
        found |= dict(zip(column.headings, column.encoded(values).T, strict=True))
    frame = pd.DataFrame(found or {"none": np.zeros(count)})
    return frame.fillna(frame.mean())
