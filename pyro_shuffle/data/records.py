"""Fill a `Data` from tables, and find its columns again in new ones."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from pyro_shuffle.data import convert
from pyro_shuffle.data.parts import Mismatch
from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import encoding, keys, links, records
from pyro_shuffle.tables.encoding import Column, Encoding
from pyro_shuffle.tables.notes import counted
from pyro_shuffle.tables.reading import open_tables
from pyro_shuffle.tables.records import Records, Roles
from pyro_shuffle.tables.table import Table, names, to_pandas

if TYPE_CHECKING:
    from pyro_shuffle.data.data import Data


def fill_shuffled(data: Data, tables: list[Table], roles: Roles, overlap: str | None, loose: bool) -> None:
    found, groups, partial = records.shuffled(tables[0], tables[-1], roles, overlap, loose)
    rows = len(found.x)
    mismatch = Mismatch(torch.ones(rows, dtype=torch.bool), torch.zeros(rows, 0), None) if partial else None
    _fill(data, tables[0], found, groups, mismatch)


def fill_paired(data: Data, tables: list[Table], roles: Roles) -> None:
    found = records.paired(tables[0], tables[-1], roles)
    _fill(data, tables[0], found, _singles(found), None)


def fill_linked(data: Data, table: Table, roles: Roles, certain: Any, scores: Any, loose: bool) -> None:
    (marker, sure), scores = links.certainty(table, certain), table.require(names(scores), "a score")
    found = records.paired(table, table, roles, [*marker, *scores])
    blocks = keys.shared([table], names(roles.by), loose).of(found.kept)
    doubtful = ~sure & found.kept
    if not doubtful.any():
        raise DataError(f"certain={certain!r} marks every link as certain. Leave it out, or fit the rows as paired.")
    values = links.scores(table, scores, doubtful, names(roles.categorical))
    table.notes.add(
        f"{counted(doubtful.sum(), 'link')} of {found.kept.sum():,} may be wrong, at the rate mismatch_rate."
    )
    parts = doubtful[found.kept], values.to_numpy(float)[found.kept], blocks.codes[0]
    _fill(data, table, found, _singles(found), Mismatch(*map(torch.tensor, parts)))
    data._score_names, data._block_names = [str(name) for name in values.columns], blocks.labels


def _singles(found: Records) -> keys.Keys:
    return keys.Keys([np.arange(len(found.x))] * 2, pd.RangeIndex(len(found.x)))


def _fill(data: Data, table: Table, found: Records, groups: keys.Keys, mismatch: Mismatch | None) -> None:
    x, y = convert.wrap(np.ascontiguousarray(found.x.to_numpy())), convert.outputs(found.y)
    data._build(found.x, found.y, x, y, groups.codes[0], groups.codes[1], groups.labels, found.extras, mismatch)
    data._encoding, data._notes = found.encoding, list(table.notes.lines)
    table.notes.warn(stacklevel=4)


def new_inputs(data: Data, x: Any, extras: Mapping[str, Any] | None) -> tuple[Any, Mapping[str, Any] | None]:
    """Encode a table as the fitted one was, and take the extras that it holds. An array is left as it is."""
    x, recipe = to_pandas(x), _recipe(data)
    if not isinstance(x, str | os.PathLike | Table) and not (isinstance(x, pd.DataFrame) and recipe.features):
        return x, extras
    (table,) = [x] if isinstance(x, Table) else open_tables({"x": x}, recipe.na_values, {}, recipe.commas)
    columns = recipe.features or [Column(name) for name in table.frame.columns]
    _require(table, columns)
    given = {name: to_pandas(value) for name, value in convert.named(extras).items()}
    held = [column for column in recipe.extras if column.name not in given and table.find(column.name) is not None]
    found, values = encoding.matrix(table, columns), records.extra_values(table, held)
    records.complete(table, found, columns, values, "A prediction needs every input. Fill it in, or remove the row.")
    for column in recipe.extras:
        if column.levels is not None and column.name in given:
            (own,) = open_tables({"extras": pd.DataFrame({column.name: given[column.name]})}, None, {})
            given |= records.extra_values(own, [column])
    table.notes.warn(stacklevel=5)
    return found, values | given


def new_outputs(data: Data, y: Any) -> Any:
    """Encode the targets of a table as the fitted ones were."""
    assert data._y is not None
    y, recipe = to_pandas(y), _recipe(data)
    if recipe.targets and recipe.targets[0].levels and data._y.dim() == 1 and np.ndim(y) == 1:
        y = y if pd.api.types.is_numeric_dtype(pd.Series(y)) else pd.DataFrame({recipe.targets[0].name: y})
    if not recipe.targets or not isinstance(y, str | os.PathLike | pd.DataFrame):
        return y
    (table,) = open_tables({"y": y}, recipe.na_values, {}, recipe.commas)
    _require(table, recipe.targets)
    return records.target_values(table, recipe.targets, data._y.dim() == 1).set_axis(table.labels)


def _recipe(data: Data) -> Encoding:
    if data._encoding is not None:
        return data._encoding
    found = (data._x_labels.columns, data._y_labels.columns, data._extras)
    features, targets, extras = ([Column(name) for name in names(part)] for part in found)
    return Encoding(features, targets, extras, [])


def _require(table: Table, columns: list[Column]) -> None:
    found = Counter(table.find(column.name) for column in columns)
    # Of two names that differ only in case, each needs a column of its own.
    shared = {own for own in found if found[own] > 1 and own is not None}
    if absent := [name for name, _ in columns if (own := table.find(name)) is None or (own in shared and own != name)]:
        raise DataError(f"{table.name} lacks the fitted columns {absent}. {table.hint(absent[0])}")
