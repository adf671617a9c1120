"""Numbers that stand for a missing value, such as 999 or -9. They look like a code, and lie apart from the rest."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from pyro_shuffle.tables.notes import listed
from pyro_shuffle.tables.table import Table

_LONG = re.compile(r"9{2,}[0-9]|9{2,}\.9+|9{3,}0+|8{4,}|7{4,}|6{4,}|3276[78]|65535|214748364[78]|4294967295")
_SHORT = re.compile(r"9[6-9]|888?|777?|666")
_ROUND = re.compile(r"[1-9]00+|9\.9+")  # a code only if it is negative
_HUGE = 1e30  # netCDF and instruments fill gaps with such
_TAIL = 10  # the rows at the end of a column that show how fast it thins out

PROBLEM = "{cell}, which lies far from the other values and looks like a code,"


class _Run(NamedTuple):
    """The values at one end of a column that look like codes, without their sign."""

    form: str  # that of the nearest
    nearest: float
    farthest: float
    rows: int
    negative: bool


def find(values: np.ndarray) -> list[float]:
    """The codes in a column."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    low = _at_end(-distinct[::-1], counts[::-1], -1)
    high = _at_end(distinct[low:], counts[low:], 1)
    if high and not low:  # a code at one end can hide those at the other
        low = _at_end(-distinct[:-high][::-1], counts[:-high][::-1], -1)
    return [*distinct[:low], *distinct[len(distinct) - high :]]


def beyond(values: np.ndarray, low: float, high: float) -> list[float]:
    """The codes among new values, for a column whose fitted values lie between `low` and `high`."""
    found = []
    for value in np.unique(values[(values < low) | (values > high)]):
        gap = max(low - value, value - high)
        form = _form(value)
        far = gap > (high - low) * (1 if form in ("long", "round") else 3)
        if form and (far or (value < 0 <= low and (value <= -7 or low >= 10))):
            found.append(value)
    return found


def _form(value: float) -> str | None:
    """What kind of code a value may be. The longer, the less likely it is to arise by chance."""
    digits = f"{abs(value):.7g}" if value % 1 else f"{abs(value):.0f}"
    if abs(value) >= _HUGE or _LONG.fullmatch(digits) or value == -99:
        return "long"
    if value < 0 and _ROUND.fullmatch(digits):
        return "round"
    if _SHORT.fullmatch(digits):
        return "short"
    return "digit" if digits in ("7", "8", "9") or (value < 0 and len(digits) == 1) else None


def _at_end(distinct: np.ndarray, counts: np.ndarray, sign: int) -> int:
    """How many of the last of the ascending values are codes. The values have been multiplied by `sign`."""
    end = len(distinct)
    for start in range(end - 1, max(end - 12, 1), -1):
        form = _form(sign * distinct[start])
        if form is None or distinct[start] < 0:
            break
        run = _Run(form, distinct[start], distinct[-1], counts[start:].sum(), negative=sign < 0)
        if _lies_apart(run, distinct[:start], counts[:start]):
            end = start
    return len(distinct) - end


def _lies_apart(run: _Run, rest: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the gap from the `rest` to the run is too wide for the way in which the rest thins out."""
    rows = counts.sum()
    if rows < 5:
        return False
    gap = run.nearest - rest[-1]
    spread = rest[-1] - rest[0]
    steps = np.searchsorted(np.cumsum(counts[::-1]), min(_TAIL, rows))
    tail = rest[-1] - rest[-1 - max(steps, 1)]
    only_negatives = run.negative and rest[-1] <= 0
    repeated = run.rows > 1
    if run.form == "long":
        return only_negatives or gap > (1 if repeated else 2) * tail
    if run.form == "round":
        return (only_negatives and repeated) or gap > 3 * tail
    if only_negatives:
        return rows >= 20 and (gap > 3 * tail or (run.nearest >= 7 and (repeated or gap > tail)))
    if run.form == "short" and run.rows > 2:
        return gap > 3 * tail and gap > spread / 4
    if run.form == "short":
        return rows >= 20 and gap > 3 * spread
    # 9 after a scale such as 1 to 5, whose last point is well used
    is_scale = not (rest % 1).any() and steps == 0 and (run.negative or rest[0] >= 0)
    return is_scale and run.farthest == 9 and gap >= max(3 * tail, spread)


def check(table: Table, columns: Mapping[Hashable, np.ndarray], needed: Collection[Hashable] = ()) -> None:
    """Stop at the first code in `columns`, and name the ways out for all. No row may lack a `needed` column."""
    found = {name: codes for name in columns if not table.is_as_written(name) and (codes := find(columns[name]))}
    if not found:
        return
    first, *others = found
    missing = _argument([f"{name}={code:.15g}" for name, codes in found.items() for code in codes])
    if any(name in needed for name in found):
        missing += " and drop_incomplete=True"
    advice = (
        f"If it marks a missing value, pass na_values={missing}. If it is real, pass "
        f"as_written={_argument([str(name) for name in found])}."
    )
    if others:
        advice = f"There are such values in {listed(others)} too. {advice}"
    table.refuse(np.isin(columns[first], found[first]), first, PROBLEM, advice)


def _argument(values: list[str]) -> str:
    return repr(values[0] if len(values) == 1 else values)
