"""Numbers that stand for a missing value, such as 999 or -9. They look like a code, and lie apart from the rest."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from pyro_shuffle.tables.notes import listed
from pyro_shuffle.tables.table import Table

_LONG = re.compile(r"9{2,}[0-9]|9{2,}\.9+|999\.25|9{3,}0+|8{4,}|7{4,}|6{4,}|3276[78]|65535|214748364[78]|4294967295")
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
    repeated: bool  # whether one of them is found twice
    negative: bool


def find(values: np.ndarray) -> list[float]:
    """The codes in a column."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    low = _at_end(-distinct[::-1], counts[::-1], -1)
    high = _at_end(distinct[low:], counts[low:], 1)
    if high and not low:  # a code at one end can hide those at the other
        low = _at_end(-distinct[:-high][::-1], counts[:-high][::-1], -1)
    found = [*distinct[:low], *distinct[len(distinct) - high :]]
    distinct = distinct[low : len(distinct) - high]
    counts = counts[low : low + len(distinct)]
    return sorted([*found, *_hidden(-distinct[::-1], counts[::-1], -1), *_hidden(distinct, counts, 1)])


def _hidden(distinct: np.ndarray, counts: np.ndarray, sign: int) -> list[float]:
    """Repeated long codes that a stray value or two lie beyond, such as 999 and 999 under a mistyped 7050."""
    for end in (len(distinct) - 1, len(distinct) - 2):
        if end > 2 and _form(sign * distinct[end - 1]) == "long" and counts[end - 1] > counts[end:].sum():
            return list(sign * distinct[end - _at_end(distinct[:end], counts[:end], sign) : end])
    return []


def declared(values: np.ndarray, labelled: Collection[float]) -> list[float]:
    """The codes among the few values to which a Stata or SPSS file gives labels, such as 99 for "refused"."""
    present = np.isin(values, list(labelled))
    rest = values[~present & ~np.isnan(values)]
    if not len(rest):
        return []
    outside = (values > rest.max() + 1) | (values < rest.min() - 1) | ((values < 0) & (rest.min() >= 0))
    return [value for value in np.unique(values[present & outside]) if _form(value)]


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
    for start in range(end - 1, max(end - 12, 0), -1):
        form = _form(sign * distinct[start])
        if form is None or distinct[start] < 0:
            break
        own = counts[start:]
        run = _Run(form, distinct[start], distinct[-1], own.sum(), repeated=own.max() > 1, negative=sign < 0)
        if _lies_apart(run, distinct[:start], counts[:start]):
            end = start
    return len(distinct) - end


def _lies_apart(run: _Run, rest: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the gap from the `rest` to the run is too wide for the way in which the rest thins out."""
    rows = counts.sum()
    gap = run.nearest - rest[-1]
    if rows < 5:  # a question that was put to almost nobody
        return run.form == "long" and run.rows >= 10 and gap > 5 * np.abs(rest).max()
    if len(rest) == 1:  # a tick box, with 1 for a tick and a code for none
        return run.form == "long" and abs(rest[0]) <= 1
    spread = rest[-1] - rest[0]
    steps = np.searchsorted(np.cumsum(counts[::-1]), min(_TAIL, rows))
    tail = rest[-1] - rest[-1 - max(steps, 1)]
    only_negatives = run.negative and rest[-1] <= 0
    if run.form == "long":
        return only_negatives or gap > (1 if run.repeated else 2) * tail
    if run.form == "round":
        return (only_negatives and run.rows > 1) or gap > 3 * tail
    if only_negatives:
        return rows >= 20 and (gap > 3 * tail or (run.nearest >= 7 and (run.rows > 1 or gap > tail)))
    if run.form == "short" and run.rows > 2:
        return gap > 3 * tail and gap > spread / 4
    if run.form == "short":
        return rows >= 20 and gap > 3 * spread
    # 9 after a scale such as 1 to 5, whose last point is well used; or a rare 7 or 8 after a shorter one
    is_scale = not (rest % 1).any() and steps == 0 and (run.negative or rest[0] >= 0)
    is_rare_after_steps_of_one = run.rows < rows / 10 and spread == len(rest) - 1
    return is_scale and (run.farthest == 9 or is_rare_after_steps_of_one) and gap >= max(3 * tail, spread)


def in_column(table: Table, name: Hashable, values: np.ndarray) -> list[float]:
    """The codes that a column's values show, or its file's labels do."""
    labelled = table.sheet.labelled.get(str(name))
    return sorted({*find(values), *(declared(values, labelled) if labelled else ())})


def check(table: Table, columns: Mapping[Hashable, np.ndarray], needed: Collection[Hashable] = ()) -> None:
    """Stop at the first code in `columns`, and name the ways out for all. No row may lack a `needed` column."""
    found = {}
    for name, values in columns.items():
        if not table.is_as_written(name) and (codes := in_column(table, name, values)):
            found[name] = codes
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


def check_key(table: Table, name: Hashable, values: np.ndarray, may_drop: bool) -> None:
    """Stop at a key such as 999 or -9, which would gather strangers in one group. Short keys have gaps by chance."""
    if any(code < 0 or _form(code) == "long" for code in in_column(table, name, values)):
        check(table, {name: values}, () if may_drop else [name])


def _argument(values: list[str]) -> str:
    return repr(values[0] if len(values) == 1 else values)
