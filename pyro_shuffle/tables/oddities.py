"""Cells that read as numbers but may be no data. They are pointed out, and left as they are."""

import numpy as np
import pandas as pd

from pyro_shuffle.tables.notes import listed
from pyro_shuffle.tables.table import Table

_TOTALS = ("total", "totals", "grand total", "sum", "mean", "average", "summe", "gesamt", "somme")


def note(table: Table, values: pd.DataFrame) -> None:
    """Warn of a last row of totals, and of codes for a missing value. Either would pull a fit far off."""
    totals = any(str(cell).strip(" :").lower() in _TOTALS for cell in table.frame.iloc[-1])
    coded: dict[float, list] = {}
    for name, series in values.items():
        column = np.ascontiguousarray(series)
        last, column = column[-1], column[~np.isnan(column)]
        if np.count_nonzero(column) >= 8:
            totals |= last != 0 and abs(column.sum() - 2 * last) < 1e-4 * abs(last) and column.min() >= 0
            for code in (column.min(), column.max()):
                if _is_code(code, column):
                    coded.setdefault(code, []).append(name)
    if totals:
        line = f"The last row of {table.name} looks like totals, but was read as data. If it is, remove it."
        table.notes.add(line, urgent=True)
    for code, names in coded.items():
        table.notes.add(
            f"In {listed(names)} of {table.name}, {code:.0f} lies far from all other values, and was read as a number. "
            f"If it marks a missing value, pass na_values='{code:.0f}'.",
            urgent=True,
        )


def _is_code(value: float, column: np.ndarray) -> bool:
    """Whether `value` is like 999 or a repeated -200, and three times as far out as any other."""
    nines = set(f"{abs(value):.0f}") == {"9"} and abs(value) >= 99
    if value % 1 or not (nines or value <= -9):
        return False
    others = column[column != value]
    return (nines or len(column) - len(others) > 1) and len(others) > 0 and bool((others / value).max() < 1 / 3)
