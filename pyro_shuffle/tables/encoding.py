"""How columns become numbers. The recipe is plain data, which a fit keeps and applies to new rows."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import cells, limits
from pyro_shuffle.tables.notes import listed
from pyro_shuffle.tables.table import Table

MAX_LEVELS = 50
"""The most categories of a column that the user did not name."""

_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|uid|uuid|ident|identifier)([\W_]|$)|^(index|idx|row|key|ssn|#|unnamed: \d+)$)|[a-z](Id|ID)$"
)
_NUMBERING = re.compile(r"(?i)(^|[\W_])(no|nr|num|number|code|key|row|record|serial)([\W_]|$)|(id|nummer)$")


class Column(NamedTuple):
    """A column of numbers, or of categories if it has `levels`. The first level is the baseline."""

    name: Any
    levels: list[str] | None = None

    @property
    def headings(self) -> list[Any]:
        return [self.name] if self.levels is None else [f"{self.name}={level}" for level in self.levels[1:]]

    def values(self, table: Table, advice: str = "") -> np.ndarray:
        """Each row's number, or its level's place among the levels. NaN is missing."""
        (name,) = table.require([self.name], "a fitted column")
        if self.levels is None:
            return table.numbers(name, cells.TRUTHS, advice)
        codes, labels = table.labelled(name, markers=not any(level.lower() in cells.MISSING for level in self.levels))
        places = np.append(pd.Index(self.levels, object).get_indexer(pd.Index(labels, object)), np.nan)[codes]
        if (new := places < 0).any():
            near = difflib.get_close_matches(labels[codes[new.argmax()]], self.levels, 1)
            way = f"Did you mean {near[0]!r}?" if near else "Use one of those, or fit again with such rows."
            table.refuse(new, name, "the new category {cell}", f"The fit knows {listed(self.levels, 10)}. {way}")
        return places


class Encoding(NamedTuple):
    """The columns behind x, y and the extras, the user's codes for a missing value, and their decimal mark."""

    features: list[Column]
    targets: list[Column]
    extras: list[Column]
    na_values: list[str]
    commas: bool = False


def learn(table: Table, name: Hashable, categorical: Collection[Hashable] = (), quiet: bool = False) -> Column:
    """Take a column as numbers, or find its categories."""
    kind, name = table.kind(name), name.item() if isinstance(name, np.generic) else name
    if kind in ("numbers", "dates") and name not in categorical:
        return Column(name)
    column = table.column(name)
    levels = list(table.labelled(name, markers=name not in categorical)[1])
    if isinstance(column.dtype, pd.CategoricalDtype):
        order = [cells.label(str(level).strip()) for level in column.cat.categories]
        levels = list(pd.Index(order, object).unique().intersection(levels, sort=False))
    else:
        levels.sort(key=lambda level: (re.sub("[0-9]+", lambda digits: digits[0].zfill(20), level), level))
    if name not in categorical and len(levels) > max(len(table) / 2, 10):
        raise DataError(
            f"Column {name!r} of {table.name} has {len(levels):,} different texts in {len(table):,} rows, such as "
            f"{listed(levels, 3)}, so it is no use as categories. Leave it out, convert it to numbers, or insist with "
            f"categorical={name!r}."
        )
    alike = pd.Series(levels, dtype=object).groupby([cells.loose(level) for level in levels]).agg(list)
    if twins := [group for group in alike if len(group) > 1]:
        line = f"Column {name!r} has the categories {listed(twins[0])}, kept apart. If they are one, respell them."
        table.notes.add(line, urgent=True)
    if kind == "codes" and name not in categorical:
        line = f"Column {name!r} was taken as categories, for its leading zeros. If it holds amounts, remove them."
        table.notes.add(line, urgent=True)
    if not quiet and len(levels) == 1:
        table.notes.add(f"Column {name!r} has the one category {levels[0]!r}, so it gets no effect.", urgent=True)
    elif not quiet:
        table.notes.add(f"Column {name!r} has the categories {listed(levels, 8)}. The first is the baseline.")
    return Column(name, levels)


def learn_target(table: Table, name: Hashable) -> Column:
    """Numbers, or two words that stand for 0 and 1."""
    numeric = pd.api.types.is_numeric_dtype(getattr(table.column(name).dtype, "categories", object))
    name = name.item() if isinstance(name, np.generic) else name
    if numeric or table.kind(name) != "text":
        return Column(name)
    found = list(table.labelled(name)[1])
    if len(found) != 2:
        raise DataError(
            f"The target {name!r} of {table.name} holds text: {listed(found)}. A target must hold numbers, or exactly "
            "two words for a bernoulli likelihood. Recode it, or pass na_values=... for words that mean missing."
        )
    levels = learn(table, name, quiet=True).levels or []
    if {cells.ANSWERS.get(level.lower()) for level in levels} == {0, 1}:
        levels.sort(key=lambda level: cells.ANSWERS[level.lower()])
    table.notes.add(f"The target {name!r} is 1 for {levels[1]!r} and 0 for {levels[0]!r}.")
    return Column(name, levels)


def usable(table: Table, taken: Collection[Hashable], categorical: Collection[Hashable]) -> list[Hashable]:
    """The columns that serve as features when the user names none."""
    left = [name for name in dict.fromkeys(table.frame.columns) if name not in taken]
    flaws = {name: flaw for name in left if name not in categorical and (flaw := _flaw(table, name))}
    for flaw in dict.fromkeys(flaws.values()):
        found = [name for name in flaws if flaws[name] == flaw]
        table.notes.add(
            f"Left out of the features as {flaw}: {listed(found, 10)} of {table.name}. To choose the features "
            "yourself, pass features=....",
            urgent=flaw != "empty",
        )
    return [name for name in left if name not in flaws]


def _flaw(table: Table, name: Hashable) -> str | None:
    if name == "":
        return "unnamed"
    kind, column = table.kind(name), table.column(name)
    if kind == "dates":
        return "dates or times"
    column = (column if column.dtype.kind in "biuf" else table.text(name)).dropna()
    if not len(column):
        return "empty"
    if kind != "numbers":
        distinct = column.nunique()
        if distinct > max(len(column) / 2, 10) or (distinct == len(column) > 3) or _IDENTIFIER.search(str(name)):
            return "identifiers or free text"
        return f"having over {MAX_LEVELS} categories" if distinct > MAX_LEVELS else None
    values = table.numbers(name, advice=advice(name))
    values = values[~np.isnan(values)]
    if not len(values) or (values % 1).any():
        return None if len(values) else "empty"
    low, high, distinct = values.min(), values.max(), len(pd.unique(values)) == len(values) > 3
    numbered = high - low < 1.25 * len(values) and len(values) >= 10
    serial = low >= 1e6 and len(f"{low:.0f}") == len(f"{high:.0f}")
    if _IDENTIFIER.search(str(name)) or (distinct and (numbered or serial or _NUMBERING.search(str(name)))):
        return "identifiers or free text"
    return None


def advice(name: Hashable) -> str:
    return f"If the column holds categories, pass categorical={name!r}."


def matrix(table: Table, columns: Sequence[Column]) -> pd.DataFrame:
    """The columns side by side, with a 0/1 column for each level but the first, and NaN where a cell is missing."""
    headings = pd.Index([heading for column in columns for heading in column.headings])
    if headings.has_duplicates:
        raise DataError(f"Two features would be named {headings[headings.duplicated()][0]!r}. Rename a column.")
    widest = max(columns, key=lambda column: len(column.headings), default=Column(None))
    way = f"Column {widest.name!r} makes {len(widest.headings):,} of each row's: leave it out, or merge its categories."
    limits.check_size(f"Once encoded, {table.name}", len(table), len(headings), way if widest.levels else limits.MAP_IT)
    values, start = np.empty((len(table), len(headings))), 0
    for column in columns:
        found, part = column.values(table, advice(column.name))[:, None], slice(start, start + len(column.headings))
        values[:, part] = found if column.levels is None else found == np.arange(1, len(column.levels))
        values[np.isnan(found[:, 0]), part], start = np.nan, part.stop
    return pd.DataFrame(values, columns=headings, copy=False)
