"""Make `Rows` from tables, and find its columns again in new ones."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_shuffle.data import convert
from pyro_shuffle.data.candidates import Candidates
from pyro_shuffle.data.layout import Storage, lay_out
from pyro_shuffle.data.mismatch import Mismatch
from pyro_shuffle.data.names import Labels, Names
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import encoding, formula_columns, keys, links, records
from pyro_shuffle.tables.encoding import Column, Encoding
from pyro_shuffle.tables.notes import counted
from pyro_shuffle.tables.options import Values, names
from pyro_shuffle.tables.reading import note_totals, open_new
from pyro_shuffle.tables.records import Records
from pyro_shuffle.tables.roles import Roles
from pyro_shuffle.tables.table import Table, to_pandas


def shuffled_rows(tables: list[Table], roles: Roles, overlap: str | None, loose: bool) -> Rows:
    found, groups, partial = records.shuffled(tables[0], tables[-1], roles, overlap, loose)
    mismatch = Mismatch.of_every_pair(len(found.x)) if partial else None
    return table_rows(tables[0], found, groups, mismatch)


def paired_rows(tables: list[Table], roles: Roles) -> Rows:
    chosen = records.prepare(tables[0], tables[-1], roles)
    found = records.paired(tables[0], tables[-1], roles, chosen)
    return table_rows(tables[0], found, _singles(found), None)


def linked_rows(table: Table, roles: Roles, certain: Any, scores: Any, loose: bool) -> Rows:
    chosen = records.prepare(table, table, roles)
    marker, sure = links.certainty(table, certain)
    scores = table.require(names(scores), "a score")
    found = records.paired(table, table, roles, chosen, [*marker, *scores])
    blocks = keys.shared([table], chosen.key, loose).of(found.kept)
    doubtful = ~sure & found.kept
    if not doubtful.any():
        raise DataError(f"certain={certain!r} marks every link as certain. Leave it out, or fit the rows as paired.")
    values = links.scores(table, scores, doubtful, names(roles.categorical))
    table.notes.add(
        f"{counted(doubtful.sum(), 'link')} of {found.kept.sum():,} may be wrong, at the rate mismatch_rate."
    )
    parts = doubtful[found.kept], values.to_numpy(float)[found.kept], blocks.codes[0]
    rows = table_rows(table, found, _singles(found), Mismatch(*map(torch.tensor, parts)))
    return replace(rows, names=replace(rows.names, scores=[str(name) for name in values.columns], blocks=blocks.labels))


def _singles(found: Records) -> keys.Keys:
    return keys.Keys([np.arange(len(found.x))] * 2, pd.RangeIndex(len(found.x)))


def table_rows(
    table: Table, found: Records, groups: keys.Keys, mismatch: Mismatch | None, candidates: Candidates | None = None
) -> Rows:
    x = convert.wrap(np.ascontiguousarray(found.x.to_numpy()))
    y = convert.outputs(found.y)
    labels = Names(Labels.of(found.x), Labels.of(found.y), groups.labels, encoding=found.encoding)
    labels = replace(labels, weights=found.weights, tables=found.sources, predictors=found.predictors)
    of_input, of_output = groups.codes
    notes = list(table.notes.lines)
    rows = lay_out(x, y, of_input, of_output, labels, Storage(), found.extras, mismatch, notes, candidates)
    table.notes.warn(stacklevel=4)
    return replace(rows, auxiliary=found.auxiliary, key_columns=found.key_columns)


def input_view(rows: Rows, x: Any, extras: Mapping[str, Any] | None) -> Rows:
    """A view of the user's new inputs. A table's columns, and any extras in it, are found by name."""
    x, extras = _new_inputs(rows, x, extras)
    inputs = convert.features(x) if rows.x.shape[1] else torch.empty(len(x), 0)
    if inputs.shape[1:] != rows.x.shape[1:]:
        expected = ", ".join(["N", *map(str, rows.x.shape[1:])])
        raise DataError(
            f"x has shape {tuple(np.shape(x))}, but the model was fitted to inputs of shape ({expected}). "
            "Pass the same columns, with one row for each prediction."
        )
    return rows.with_inputs(inputs, convert.extras(extras, len(inputs)))


def paired_view(rows: Rows, x: Any, y: Any, extras: Mapping[str, Any] | None) -> Rows:
    """A view of the user's new inputs, each with its own output."""
    assert rows.y is not None
    view = input_view(rows, x, extras)
    y = _new_outputs(rows, y)
    outputs = convert.outputs(y)
    expected = (len(view), *rows.y.shape[1:])
    if outputs.shape != expected:
        raise DataError(f"y has shape {tuple(outputs.shape)}. Give one output for each row of x: {expected}.")
    return view.with_outputs(outputs, Labels.of(y))


def _new_inputs(rows: Rows, x: Any, extras: Mapping[str, Any] | None) -> tuple[Any, Mapping[str, Any] | None]:
    """Encode a table as the fitted one was, and take the extras that it holds. An array is left as it is."""
    x, recipe = to_pandas(x), _recipe(rows)
    if recipe.design is not None and not isinstance(x, str | os.PathLike | Table | pd.DataFrame):
        raise DataError(
            f"The fit has a formula, so x must be a frame or a file with its columns, not {type(x).__name__}."
        )
    by_name = isinstance(x, pd.DataFrame) and (recipe.features or recipe.design)
    if not isinstance(x, str | os.PathLike | Table) and not by_name:
        return x, extras
    table = x if isinstance(x, Table) else open_new("x", x, recipe, Values(), {})
    columns = recipe.features if recipe.features or recipe.design else list(map(Column, table.frame.columns))
    _require(table, columns)
    if not isinstance(x, Table):  # whoever opened it has looked
        note_totals(table, [table.find(column.name) for column in columns])
    given = {name: to_pandas(value) for name, value in convert.named(extras).items()}
    held = [column for column in recipe.extras if column.name not in given and table.find(column.name) is not None]
    values = records.extra_values(table, held)
    advice = "A prediction needs every input. Fill it in, or remove the row."
    if recipe.design is None:
        found = encoding.matrix(table, columns)
        records.complete(table, found, columns, values, advice)
    else:
        raw = formula_columns.read_new(table, recipe.design, columns)
        records.complete(table, pd.DataFrame(), [], raw.numbers | values, advice)
        found, made = formula_columns.new_inputs(table, recipe.design, raw)
        values |= made
    for column in recipe.extras:
        if column.levels is not None and column.name in given:
            own = open_new("extras", pd.DataFrame({column.name: given[column.name]}), recipe, Values(), {})
            given |= records.extra_values(own, [column])
    table.notes.warn(stacklevel=5)
    return found, values | given


def _new_outputs(rows: Rows, y: Any) -> Any:
    """Encode the targets of a table as the fitted ones were."""
    assert rows.y is not None
    y, recipe = to_pandas(y), _recipe(rows)
    if len(recipe.targets) == 1 and recipe.targets[0].levels and rows.y.dim() == 1 and np.ndim(y) == 1:
        y = y if pd.api.types.is_numeric_dtype(pd.Series(y)) else pd.DataFrame({recipe.targets[0].name: y})
    if not recipe.targets or not isinstance(y, str | os.PathLike | pd.DataFrame):
        return y
    table = open_new("y", y, recipe, Values(), {})
    _require(table, recipe.targets)
    if recipe.design is not None:
        return formula_columns.targets(table, recipe).set_axis(table.labels)
    return records.target_values(table, recipe.targets, rows.y.dim() == 1).set_axis(table.labels)


def _recipe(rows: Rows) -> Encoding:
    if rows.names.encoding is not None:
        return rows.names.encoding
    found = (rows.names.x.columns, rows.names.y.columns, rows.extras)
    features, targets, extras = ([Column(name) for name in names(part)] for part in found)
    return Encoding(features, targets, extras, [])


def _require(table: Table, columns: list[Column]) -> None:
    found = Counter(map(table.find, {column.name for column in columns}))
    # Of two names that differ only in case, each needs a column of its own.
    shared = {own for own in found if found[own] > 1 and own is not None}
    fitted = [column.name for column in columns]
    if absent := [name for name in fitted if (own := table.find(name)) is None or (own in shared and own != name)]:
        raise DataError(f"{table.name} lacks the fitted columns {absent}. {table.hint(absent[0])}")
