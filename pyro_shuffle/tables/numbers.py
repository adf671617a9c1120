"""A column as numbers: its decimal mark, its unit, and the cells that are neither."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.tables import cells, units
from pyro_shuffle.tables.table import Table


class Numbers(NamedTuple):
    values: np.ndarray  # in float64, with NaN where a cell is missing
    unit: str = ""


def read(table: Table, name: Hashable, words: Mapping[str, float] = cells.TRUTHS, advice: str = "") -> Numbers:
    """The column's numbers, or an error for a cell that is none. `words` stand for numbers if most cells are such."""
    (values, unit), stray, mark = _parse(table, name, words)
    if stray.any():
        way = _way_out(table, name, table.text(name).iloc[int(stray.argmax())], unit, mark)
        problem = f"a number in {unit!r}" if unit else "a number"
        table.refuse(stray, name, f"{{cell}}, which is not {problem},", f"{way} {advice}".strip())
    table.refuse(np.isinf(values), name, "the infinite value {cell}", "Replace it with a finite number.")
    return Numbers(values, unit)


def readable(table: Table, name: Hashable) -> Numbers:
    """The column's numbers, with NaN for any cell that is none. A doubtful decimal mark is still an error."""
    values, unit = _parse(table, name, cells.TRUTHS)[0]
    return Numbers(np.where(np.isinf(values), np.nan, values), unit)


def _parse(table: Table, name: Hashable, words: Mapping[str, float]) -> tuple[Numbers, np.ndarray, str | None]:
    """The numbers, the cells that are neither a number nor missing, and the decimal mark."""
    entry = (name, tuple(words))
    if entry not in table.parsed:
        table.parsed[entry] = _parse_afresh(table, name, words)
    return table.parsed[entry]


def _parse_afresh(table: Table, name: Hashable, words: Mapping[str, float]) -> tuple[Numbers, np.ndarray, str | None]:
    column = table.column(name)
    unit = ""
    mark = None
    if column.dtype.kind in "biuf":
        values = column.to_numpy(float, na_value=np.nan)
        stray = np.zeros(len(values), bool)
    else:
        column = table.text(name).str.replace("−", "-")
        sample = cells.sample(column)
        if sample.str.lower().isin(words).sum() > len(sample) / 2:
            values = column.str.lower().map(words).to_numpy(float, na_value=np.nan)
        else:
            digits, unit = _without_unit(column, table.is_as_written(name))
            mark = table.options.decimal or _mark(table, name, digits, unit)
            values = cells.parse(digits, mark)
        stray = np.isnan(values) & column.notna().to_numpy()
    if codes := [code.replace(",", ".") for code in table.values.codes(name)]:
        values = np.where(np.isin(values, pd.to_numeric(pd.Series(codes), errors="coerce")), np.nan, values)
    return Numbers(values, unit), stray, mark


def _without_unit(column: pd.Series, as_written: bool) -> tuple[pd.Series, str]:
    """The cells without the unit that most have. One with another unit or none is left out, unless it is 0."""
    sample = cells.sample(column)
    if not as_written and cells.fits(sample, "[-+0-9.,eE]+").all():
        return column, ""
    numbers, found = units.split(column)
    counted = found[(found != "") if as_written else (numbers != "0")]
    unit = str(counted.mode().iloc[0]) if counted.count() else ""
    if not unit:
        return column, ""
    bare = (found == "") & ((numbers == "0") | as_written)
    return numbers.where(((found == unit) | bare).fillna(False)), unit


def _mark(table: Table, name: Hashable, column: pd.Series, unit: str) -> str:
    """The column's decimal mark. A cell such as 1.100 is read only if the rest leaves no doubt."""
    for mark, votes_for in cells.votes(cells.sample(column)).items():
        if votes_for.any() and not column.str.contains(cells.OTHER_MARK[mark], regex=False).any():
            return mark
    votes = cells.votes(column)
    either = cells.fits(column, cells.EITHER)
    mark = "," if votes[","].sum() > votes["."].sum() else "."
    if not either.any():
        return mark
    used = {one for one in ".," if column[either].str.contains(one, regex=False).any()}
    if mark == "." and used == {","} and unit in units.POINT_CURRENCIES:
        return mark
    if votes[mark].any():  # 1.100 is beyond doubt beside 1.5, and also beside 2.100,5
        if used == {mark} or column[votes[mark]].str.contains(cells.OTHER_MARK[mark], regex=False).any():
            return mark
        either = either & ~column.str.contains(mark, regex=False).to_numpy(bool, na_value=False)
    elif len(used) == 1 and used == _likely_marks(table, column):
        return used.pop()
    advice = "Pass decimal=',' if the decimal mark is a comma, or decimal='.' if it is a point."
    table.fail(int(either.argmax()), name, "{cell}, whose mark may set off decimals or thousands,", f". {advice}")


def _likely_marks(table: Table, column: pd.Series) -> set[str]:
    """The decimal marks that the table's other cells, its separator or a related table speak for."""
    sep = table.sheet.sep
    if table.marks:
        return table.marks
    if table.related_mark == ",":  # a comma in a file that commas separate may set off thousands
        return {","} if sep == ";" else set()
    if sep == ",":
        return {"."}
    beside_hundreds = cells.fits(column, "[+-]?[0-9]{3}").any()  # as in 950 and 1.200
    if sep == ";" or beside_hundreds or (sep in ("\t", "|") and table.related_mark is None):
        return set()
    return {"."}


def _way_out(table: Table, name: Hashable, cell: str, unit: str, mark: str | None) -> str:
    missing = f"pass na_values={cell!r} if it marks a missing value"
    found = units.split(pd.Series([cell], dtype="string[pyarrow]")).units.iloc[0]
    if table.kind(name) == "dates":
        return "Convert dates to numbers, such as days since the start."
    if pd.notna(found) and found != unit and not (found and unit):
        return f"If the numbers with and without a unit are on one scale, pass as_written={name!r}. Or {missing}."
    if pd.notna(found) and found != unit:
        return f"Convert the column to one unit, or {missing}."
    if mark and (pd.notna(found) or re.fullmatch(cells.number(cells.OTHER_MARK[mark]), cell)):
        return f"The column's decimal mark was taken as {mark!r}. Correct the cell, or pass decimal=...."
    if re.fullmatch(cells.NUMBERLIKE, cell) or re.fullmatch(units.COMPOUND, cell):
        return f"Write it as a plain number, or {missing}."
    return f"Correct it, or {missing}. If its row holds units or a note, remove the row."
