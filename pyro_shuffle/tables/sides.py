"""Whether a linker's pairs name the outputs where they should name the inputs, or other rows than they seem to.

If both tables number their rows alike, no label gives that away, and the fit would find no relation at all. Splink's
left side is the table whose name sorts first, so the slip is a common one.
"""

from __future__ import annotations

from collections.abc import Hashable
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables.notes import listed
from pyro_shuffle.tables.pairs import Pairs, Side, swapped
from pyro_shuffle.tables.records import Records
from pyro_shuffle.tables.table import Table, as_index

_SOURCE = "source_dataset"  # Splink's name for the table that a record is from
_FEWEST = 10  # pairs, to judge by
_MOST = 20_000
_MOST_FEATURES = 50
_CHANCE = 1e-7  # that unrelated rows seem as related as swapped ones must
_AGREEMENT = 0.4  # by which the share of equal cells must be higher if swapped
_UNNAMED_LEVELS = ("level_0", "level_1")  # what reset_index() makes of recordlinkage's pairs

_Rows = tuple[np.ndarray, np.ndarray]  # of the inputs, and of the outputs


def check_sources(pairs: Pairs, inputs: Table, outputs: Table) -> None:
    """By the names that Splink gives the two tables."""
    columns = [pairs.table.find(_SOURCE + str(column)[-2:]) for column in pairs.link]
    if None in columns or columns[0] == columns[1]:
        return
    sources = [pd.unique(pairs.table.column(column)) for column in columns]
    if max(map(len, sources)) > 1:
        raise DataError(
            f"{pairs.table.name} mixes pairs of several tables: {columns[0]!r} holds {listed(sources[0])}, and "
            f"{columns[1]!r} holds {listed(sources[1])}. Keep those that join the inputs to the outputs."
        )
    first, second = (str(source[0]) for source in sources)
    is_as_given = _is_called(inputs, first) or _is_called(outputs, second)
    if not is_as_given and _is_called(inputs, second) and _is_called(outputs, first):
        raise swapped(pairs, f"{pairs.link[0]!r} names rows of {first!r}, which is the outputs' table")


def _is_called(table: Table, source: str) -> bool:
    if (column := table.find(_SOURCE)) is not None:
        return bool((table.text(column) == source).all())
    return source.casefold() in Path(table.name).stem.casefold()


def check_labels(pairs: Pairs, column: Hashable, side: Side) -> None:
    """Rows that go by their index, for want of a named column, must have no column that the pairs may mean instead."""
    if pairs.counts_from_one or pairs.levels or column in _UNNAMED_LEVELS:
        return
    table = side.table
    by_index = side.find(pairs, column)
    for name in table.frame.columns.drop_duplicates(keep=False):
        cells = table.column(name)
        if cells.dtype.kind == "f" and (cells % 1).any():
            continue
        labels = table.text(name, markers=False)
        if labels.hasnans or not labels.is_unique:
            continue
        by_column = Side(table, as_index(labels)).find(pairs, column)
        if by_column.min() >= 0 and (by_column != by_index).any():
            raise DataError(
                f"Column {column!r} of {pairs.table.name} seems to hold the labels in {name!r} of {table.name}. If so, "
                f"name that in row_labels=..., with the other table's. If it holds the rows' index, or positions from "
                "0, put those in a column and name that."
            )


def check_contents(pairs: Pairs, inputs: Side, outputs: Side, found: Records) -> None:
    """By the rows of the likeliest pairs: whether they agree in the columns that both tables have, and are related."""
    left, right = pairs.link
    best = np.argsort(-pairs.log_odds, kind="stable")[: min(len(inputs.labels) // 2, len(outputs.labels) // 2, _MOST)]
    named = inputs.find(pairs, left), outputs.find(pairs, right)
    given = named[0][best], named[1][best]
    other = inputs.find(pairs, right)[best], outputs.find(pairs, left)[best]
    if reason := _reason_to_prefer(other, "the other way round", given, inputs, outputs, found):
        raise swapped(pairs, reason)

    if pairs.levels and inputs.table.labels.is_unique and outputs.table.labels.is_unique:
        indexed = [Side(side.table, side.table.labels) for side in (inputs, outputs)]
        other = indexed[0].find(pairs, left)[best], indexed[1].find(pairs, right)[best]
        if reason := _reason_to_prefer(other, "by the tables' index", given, inputs, outputs, found):
            raise DataError(f"{pairs.table.name} does not go by the rows' labels: {reason}. Leave out row_labels=....")

    by_position = all(isinstance(side.labels, pd.RangeIndex) for side in (inputs, outputs))
    if pairs.counts_from_one or pairs.levels or not by_position or min(rows.min() for rows in named) == 0:
        return
    advice = "If they count the rows from 1, as R does, call those columns inds.a and inds.b."
    other = given[0] - 1, given[1] - 1
    if reason := _reason_to_prefer(other, "one row earlier", given, inputs, outputs, found):
        raise DataError(f"{listed(pairs.link)} of {pairs.table.name} are no positions from 0: {reason}. {advice}")
    line = f"{listed(pairs.link)} were taken as positions from 0, but no pair names a first row. {advice}"
    inputs.table.notes.add(line, urgent=True)


def _reason_to_prefer(other: _Rows, how: str, given: _Rows, inputs: Side, outputs: Side, found: Records) -> str | None:
    """Why the pairs must mean the `other` rows, if they plainly do."""
    if len(other[0]) < _FEWEST or min(rows.min() for rows in other) < 0:
        return None
    for name in inputs.table.frame.columns.drop_duplicates(keep=False):
        if list(outputs.table.frame.columns).count(name) == 1:
            texts = [side.table.text(name).to_numpy(object, na_value=np.nan) for side in (inputs, outputs)]
            as_given, if_other = (np.mean(texts[0][rows[0]] == texts[1][rows[1]]) for rows in (given, other))
            if if_other > as_given + _AGREEMENT:
                shares = f"in {as_given:.0%} of the likeliest pairs, and {how} in {if_other:.0%}"
                return f"the two tables agree on {name!r} {shares}"
    if_other = _surprise(found, *other)
    if if_other > -np.log(_CHANCE) and _surprise(found, *given) < if_other / 4:
        return f"the target follows the features only if the likeliest pairs are read {how}"
    return None


def _surprise(found: Records, inputs: np.ndarray, outputs: np.ndarray) -> float:
    """Minus the log p-value, roughly, of a regression of the target's ranks on the features, in those rows."""
    from scipy.special import gammaincc

    y = pd.DataFrame(found.y).iloc[outputs, 0].to_numpy()
    usable = found.kept[inputs] & ~np.isnan(y)
    x = found.x.iloc[(found.kept.cumsum() - 1)[inputs[usable]], :_MOST_FEATURES]
    x = x.rank().fillna(len(x) / 2).to_numpy() - (len(x) + 1) / 2
    y = pd.Series(y[usable]).rank().to_numpy() - (len(x) + 1) / 2
    if not x.size or not y.any():
        return 0.0
    statistic = len(y) * np.square(x @ np.linalg.lstsq(x, y, rcond=None)[0]).sum() / np.square(y).sum()
    p_value = gammaincc(x.shape[1] / 2, statistic / 2)
    return float(-np.log(p_value) if p_value > 0 else statistic / 2)
