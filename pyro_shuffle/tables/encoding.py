"""How columns become numbers. The recipe is plain data, which a fit keeps and applies to new rows."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Hashable, Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import cells, codes, limits, numbers, spellings
from pyro_shuffle.tables.formulas.design import Design
from pyro_shuffle.tables.formulas.expressions import Use, Values
from pyro_shuffle.tables.notes import listed
from pyro_shuffle.tables.table import Table

_MOST_OUTCOMES = 30  # categories of a target


class Column(NamedTuple):
    """A column of numbers, or of categories if it has `levels`. The first level is the baseline."""

    name: Any
    levels: list[str] | None = None
    unit: str = ""  # what the numbers were written with, such as % or kg
    span: tuple[float, float] | None = None  # the least and the greatest of the fitted numbers
    ordered: bool = False  # whether the order of a target's levels means something

    @property
    def headings(self) -> list[Any]:
        return [self.name] if self.levels is None else [f"{self.name}={level}" for level in self.levels[1:]]

    def encoded(self, values: np.ndarray) -> np.ndarray:
        """What `values` puts under the `headings`: the numbers, or an indicator for each level. NaN stays NaN."""
        values = values[:, None]
        if self.levels is None:
            return values
        return np.where(np.isnan(values), np.nan, values == np.arange(1, len(self.levels)))

    def cells(self, values: np.ndarray) -> np.ndarray | pd.Categorical:
        """`values` as the numbers, or the categories, that they stand for."""
        if self.levels is None:
            return values
        return pd.Categorical.from_codes(np.nan_to_num(values, nan=-1).astype(int), self.levels)

    def values(self, table: Table, advice: str = "") -> np.ndarray:
        """Each row's number, or its level's place among the levels. NaN is missing."""
        (name,) = table.require([self.name], "a fitted column")
        if self.levels is None:
            found = numbers.read(table, name, advice=advice)
            if not table.is_as_written(name):
                self._check_new(table, name, found)
            return found.values
        markers = not any(level.lower() in cells.MISSING for level in self.levels)
        rows, labels = spellings.written(table, name, markers)
        places = np.append(spellings.places(labels, self.levels), np.nan)[rows]
        if (new := places < 0).any():
            near = difflib.get_close_matches(labels[rows[new.argmax()]], self.levels, 1)
            way = f"Did you mean {near[0]!r}?" if near else "Use one of those, or fit again with such rows."
            table.refuse(new, name, "the new category {cell}", f"The fit knows {listed(self.levels, 10)}. {way}")
        return places

    def _check_new(self, table: Table, name: Hashable, found: numbers.Numbers) -> None:
        """Stop at another unit than the fitted one, and at a code that the fitted rows lacked."""
        present = ~np.isnan(found.values)
        way = f"read the rows with ps.read_table(..., as_written={name!r})"
        if found.unit and found.unit != self.unit:
            fitted = f"were in {self.unit!r}" if self.unit else "had no unit"
            advice = f"The fitted values {fitted}. Convert it, or if the scale is the same, {way}."
            table.refuse(present, name, "{cell}", advice)
        if self.span is None:
            return
        fractions = np.abs(found.values[present]).max(initial=0) <= 1 < self.span[1]
        if self.unit == "%" and not found.unit and fractions:  # a workbook holds 12% as 0.12
            advice = f"The fitted values were percentages. Write 12% as 12 or 12%, or if it is one already, {way}."
            table.refuse(present & (found.values != 0), name, "{cell}, which may be a fraction,", advice)
        advice = (
            f"The fitted values lie between {self.span[0]:g} and {self.span[1]:g}. If it marks a missing value, fill "
            f"it in or remove the row. If it is real, {way}."
        )
        table.refuse(np.isin(found.values, codes.beyond(found.values, *self.span)), name, codes.PROBLEM, advice)


class Encoding(NamedTuple):
    """The columns behind x, y and the extras, the user's codes for a missing value, and their decimal mark."""

    features: list[Column]
    targets: list[Column]
    extras: list[Column]
    na_values: list[str]
    commas: bool = False
    design: Design | None = None  # with a formula, how the features and targets, which are then raw, become x and y


def for_formula(columns: Sequence[Column], values: Iterable[np.ndarray]) -> Values:
    """The `values` of `columns`, as `Column.values` gives them, in the form that a formula evaluates."""
    found: dict[Use, np.ndarray | pd.Categorical] = {}
    for column, own in zip(columns, values, strict=True):
        if column.levels is None:
            found[Use(column.name)] = own
        else:
            categories = column.cells(own)
            found[Use(column.name, as_categories=True)] = categories
            found.setdefault(Use(column.name), categories)
    return found


def learn(
    table: Table, name: Hashable, categorical: Collection[Hashable] = (), baseline: object = None, quiet: bool = False
) -> Column:
    """Take a column as numbers, or find its categories. `baseline` is the one to put first."""
    kind = table.kind(name)
    name = name.item() if isinstance(name, np.generic) else name
    if kind in ("numbers", "dates") and name not in categorical:
        return with_baseline(_learn_numbers(table, name, advice(name)), baseline)
    markers = name not in categorical and not table.is_as_written(name)
    distinct = spellings.written(table, name, markers).labels
    if name not in categorical and len(distinct) > max(len(table) / 2, 10):
        raise DataError(
            f"Column {name!r} of {table.name} has {len(distinct):,} different texts in {len(table):,} rows, such as "
            f"{listed(distinct, 3)}, so it is no use as categories. Leave it out, convert it to numbers, or insist "
            f"with categorical={name!r}."
        )
    column = with_baseline(Column(name, categories(table, name, markers)), baseline)
    if kind == "codes" and name not in categorical:
        line = f"Column {name!r} was taken as categories, for its leading zeros. If it holds amounts, remove them."
        table.notes.add(line, urgent=True)
    if not quiet:
        note_categories(table, name, column.levels or [])
    return column


def note_categories(table: Table, name: Hashable, levels: Sequence[str]) -> None:
    if len(levels) == 1:
        table.notes.add(f"Column {name!r} has the one category {levels[0]!r}, so it gets no effect.", urgent=True)
    else:
        table.notes.add(f"Column {name!r} has the categories {listed(levels, 8)}. The first is the baseline.")


def _learn_numbers(table: Table, name: Hashable, advice: str) -> Column:
    values, unit = numbers.read(table, name, advice=advice)
    if unit:
        table.notes.add(f"Column {name!r} was read as numbers in {unit!r}.")
    values = values[~np.isnan(values)]
    return Column(name, None, unit, (float(values.min()), float(values.max())) if len(values) else None)


def categories(table: Table, name: Hashable, markers: bool) -> list[str]:
    """A column's categories, in the order of a categorical dtype, by value, or else alphabetical with A2 before A10."""
    levels = list(spellings.read(table, name, markers, table.values.loose_categories, "loose_categories").labels)
    column = table.column(name)
    if isinstance(column.dtype, pd.CategoricalDtype):
        places = spellings.places([cells.tidy(str(level)) for level in column.cat.categories], levels)
        return [levels[place] for place in dict.fromkeys([*places, *range(len(levels))]) if place >= 0]
    if all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", level) for level in levels):
        return sorted(levels, key=lambda level: (Decimal(level), level))
    return sorted(levels, key=lambda level: (re.sub("[0-9]+", lambda digits: digits[0].zfill(20), level), level))


def with_baseline(column: Column, level: object) -> Column:
    """The same column, with the category `level` first, unless that is None."""
    if level is None:
        return column
    if column.levels is None:
        raise DataError(f"reference names {column.name!r}, which holds numbers. {advice(column.name)}")
    first = _level(column, level, "reference")
    return column._replace(levels=[first, *(other for other in column.levels if other != first)], ordered=False)


def _level(column: Column, level: object, argument: str) -> str:
    assert column.levels is not None
    (place,) = spellings.places([cells.label(cells.tidy(str(level)))], column.levels)
    if place < 0:
        raise DataError(f"{argument} names {level!r}, but {column.name!r} has {listed(column.levels, 20)}.")
    return column.levels[place]


def _in_order(column: Column, order: Sequence[object]) -> Column:
    assert column.levels is not None
    levels = [_level(column, level, "levels") for level in order]
    if sorted(levels) != sorted(column.levels):
        raise DataError(f"levels must name each category of {column.name!r} once: {listed(column.levels, 20)}.")
    return column._replace(levels=levels, ordered=True)


def orders(table: Table, targets: Sequence[Hashable], order: Sequence[object]) -> dict[Hashable, Sequence[object]]:
    """Each target's part of `order`. Of several, a target of words takes those that it has, and one of numbers none."""
    if len(targets) == 1 or not order:
        return dict.fromkeys(targets, order)
    labels = [cells.label(cells.tidy(str(level))) for level in order]
    found: dict[Hashable, Sequence[object]] = {}
    for name in targets:
        words = categories(table, name, markers=True) if table.kind(name) == "text" else []
        found[name] = [level for level, place in zip(order, spellings.places(labels, words), strict=True) if place >= 0]
    if unused := [level for level in order if not any(level in own for own in found.values())]:
        raise DataError(
            f"levels names {unused[0]!r}, but none of the targets {listed(targets, 8)} has that word. Correct it or "
            "leave it out. Among several targets, numbers are ordered by value."
        )
    return found


def learn_target(table: Table, name: Hashable, order: Sequence[object] = (), baseline: object = None) -> Column:
    """Numbers, or categories that stand for 0, 1 and so on. The user may give their `order`, or the first."""
    numeric = pd.api.types.is_numeric_dtype(getattr(table.column(name).dtype, "categories", object))
    name = name.item() if isinstance(name, np.generic) else name
    if (numeric or table.kind(name) != "text") and not order and baseline is None:
        return _learn_numbers(table, name, "")
    levels = categories(table, name, markers=True)
    if not 2 <= len(levels) <= _MOST_OUTCOMES:
        raise DataError(
            f"The target {name!r} of {table.name} holds text: {listed(levels)}. A target must hold numbers, or 2 to "
            f"{_MOST_OUTCOMES} categories. Recode it, or pass na_values=... for words that mean missing. For the "
            f"numbers behind a Stata or SPSS file's labels, pass as_written={name!r}."
        )
    if len(levels) == 2 and {cells.ANSWERS.get(level.lower()) for level in levels} == {0, 1}:
        levels.sort(key=lambda level: cells.ANSWERS[level.lower()])
    column = Column(name, levels, ordered=bool(getattr(table.column(name).dtype, "ordered", False)))
    if order:
        column = _in_order(column, order)
    column = with_baseline(column, baseline)
    assert column.levels is not None
    if len(levels) == 2:
        table.notes.add(f"The target {name!r} is 1 for {column.levels[1]!r} and 0 for {column.levels[0]!r}.")
    else:
        table.notes.add(f"The target {name!r} holds codes from 0 for {listed(column.levels, _MOST_OUTCOMES)}.")
    return column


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
    values = np.empty((len(table), len(headings)))
    start = 0
    for column in columns:
        stop = start + len(column.headings)
        values[:, start:stop] = column.encoded(column.values(table, advice(column.name)))
        start = stop
    return pd.DataFrame(values, columns=headings, copy=False)
