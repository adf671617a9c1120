"""Rows that sum up other rows. A word such as Total points at them, or the arithmetic does."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import cells, numbers
from pyro_shuffle.tables.notes import and_more, counted
from pyro_shuffle.tables.table import Table

_SUM = "(?:grand |sub-? ?|sous-)?total(?:s|e|en|es)?|totaal|totaux|totalt|(?:gesamt|zwischen)?summe|(?:ins)?gesamt"
_SUM += "|gesamtergebnis|somme|suma|summa|razem|итого|всего|合计|合計|总计|합계"
_SURE = rf"(?i)\W*(?:{_SUM})\W*"
_MAYBE = rf"(?i)(?:.*[ _])?(?:{_SUM}|sum|ergebnis|all|overall|mean|average|avg|median|mittelwert|moyenne)(?:[ _.:(].*)?"


def settle(table: Table, used: Sequence[Hashable]) -> None:
    """Stop at a row of totals in the `used` columns, or drop it if the user said to."""
    if table.options.totals == "keep":
        return
    rows, reason = find(table, used)
    if not rows.any():
        return
    if table.options.totals is None:
        raise DataError(describe(table, rows, reason))
    places = "; ".join(table.place(row) for row in np.flatnonzero(rows)[:3])
    table.notes.add(f"Left out of {table.name} as totals: {counted(rows.sum(), 'row')}, first {places}.")
    table.keep(~rows)
    settle(table, used)  # a grand total can hide subtotals


def describe(table: Table, rows: np.ndarray, reason: str) -> str:
    more = and_more(rows.sum())
    return (
        f"{table.name} seems to have totals at {table.place(int(rows.argmax()))}{more}: {reason}. To leave such rows "
        "out, pass totals='drop'. If they are real rows, pass totals='keep'."
    )


def find(table: Table, used: Sequence[Hashable]) -> tuple[np.ndarray, str]:
    """The rows of totals, and what shows them to be such."""
    none = np.zeros(len(table), bool)
    if len(table) < 3:
        return none, ""
    amounts = {}
    for name in used:
        with suppress(DataError):  # the column's own error comes later
            if table.kind(name) == "numbers":
                values = np.nan_to_num(numbers.readable(table, name).values)
                if len(pd.unique(values)) > 2 or values.max() > 1:
                    amounts[name] = values
    texts = [(f"column {name!r}", column, name in used) for name, column in table.frame.items()]
    texts.insert(0, ("its label", table.labels.to_flat_index().to_series(), True))
    for place, (where, column, is_used) in enumerate(texts):
        if column.dtype.kind not in "biufmM":
            column = cells.text(column)
            rows = _labelled(column, amounts, trusted=is_used or place == 1)
            if rows.any():
                return rows, f"{where} holds {column.iloc[int(rows.argmax())]!r}"
    return _unlabelled(amounts) or (none, "")


def _labelled(column: pd.Series, amounts: dict[Hashable, np.ndarray], trusted: bool) -> np.ndarray:
    """The rows that a word marks as totals. A category may have such a name too, so the numbers must agree."""
    maybe = cells.fits(column, _MAYBE) | cells.fits(column, _SURE)
    if not maybe.any():
        return maybe
    sure = cells.fits(column, _SURE)
    found = np.zeros_like(sure)
    if trusted and sure.sum() == 1:  # a total that is out of date no longer adds up
        row = int(sure.argmax())
        found[row] = row in (0, len(sure) - 1) or any(_times_the_next(one, row) > 2 for one in amounts.values())
    for rows in (maybe, cells.fits(column, f"(?i).*(?:{_SUM}).*") & maybe, sure):
        if 0 < rows.sum() < len(rows) / 2 and any(_add_up(values, rows) for values in amounts.values()):
            return found | rows
    if maybe.sum() <= 4:
        for row in np.flatnonzero(maybe).tolist():
            if (column == column.iloc[row]).sum() == 1:
                found[row] |= _sums_up(row, ~maybe, list(amounts.values()))
    return found


def _add_up(values: np.ndarray, rows: np.ndarray) -> bool:
    """Whether `rows` hold the sum of the others once, or twice as subtotals and a grand total do."""
    rest = values[~rows].sum()
    large = np.abs(values[rows]).mean() > 1.4 * np.abs(values[~rows]).mean()
    return bool(
        large and rest != 0 and any(abs(values[rows].sum() - times * rest) <= 1e-3 * abs(rest) for times in (1, 2))
    )


def _sums_up(row: int, others: np.ndarray, columns: list[np.ndarray]) -> bool:
    """Whether a row holds the sum, the mean or the median of the others in half of the columns that it fills."""
    agree = []
    for values in columns:
        rest = values[others]
        if values[row] != 0 and len(rest) > 1:
            near = 0.03 * rest.std()
            is_sum = abs(values[row] - rest.sum()) <= 1e-3 * abs(rest.sum())
            agree.append(is_sum or min(abs(values[row] - rest.mean()), abs(values[row] - np.median(rest))) <= near)
    return bool(agree) and sum(agree) > len(agree) / 2


def _times_the_next(values: np.ndarray, row: int) -> float:
    """How many times as large a row's value is as the largest of the others."""
    largest = np.abs(np.delete(values, row)).max()
    return abs(values[row]) / largest if largest else 0.0


def _unlabelled(amounts: dict[Hashable, np.ndarray]) -> tuple[np.ndarray, str] | None:
    """A row that holds the sum of all the others, where that can hardly be chance."""
    found: dict[int, list[Hashable]] = {}
    for name, values in amounts.items():
        row = int(np.abs(values).argmax())
        rest = values.sum() - values[row]
        is_sum = np.count_nonzero(values) >= 6 and abs(values[row] - rest) <= 2e-4 * abs(rest)
        if is_sum and _times_the_next(values, row) > 1.2:
            found.setdefault(row, []).append(name)
    for row, names in found.items():
        values = amounts[names[0]]
        # One large count among small ones may equal their sum by chance.
        if len(names) > 1 or _times_the_next(values, row) > 4 or row in (0, len(values) - 1):
            rows = np.arange(len(values)) == row
            return rows, f"column {names[0]!r} holds {values[row]:.10g}, the sum of all its other rows"
    return None
