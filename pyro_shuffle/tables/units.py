"""Numbers written with a unit: 12%, $1,200 or 70 kg. Only the unit is split off here, and nothing is converted."""

from __future__ import annotations

from typing import NamedTuple

import pandas as pd
import pyarrow
import pyarrow.compute

_SPACE = "[ \u00a0\u202f\u2009]?"
_DIGITS = "[.,]?[0-9](?:(?:[0-9.,'’]|[ \u00a0\u202f\u2009][0-9]{3})*[0-9])?(?:[eE][+-]?[0-9]+)?"
_CURRENCY = r"[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|BRL|MXN|ZAR|Rs\.?|kr\.?|Fr\."
_IN_UNIT = r"[\pL\p{Sc}%°/⁻¹²³·^.() ]|(?:/|\^|per )[0-9][0-9.,]*|\pL\^?-[123]"  # as in g/100ml and m s-1
_UNIT = rf"[\pL\p{{Sc}}%‰°℃℉㎡](?:{_IN_UNIT})*?(?:-[123]|[23])?"
_AMOUNT = f"^(?P<sign>[+-]?)(?:(?P<before>{_CURRENCY}){_SPACE})?(?P<digits>[+-]?{_DIGITS}){_SPACE}(?P<after>{_UNIT})?$"
_ACCOUNTING = {  # a spreadsheet's format for money: ($12) and $ (12) are negative, and $ - is zero
    r"^(?:\((\p{Sc}) *|(\p{Sc}) *\()([0-9.,]+)\)$": r"-\1\2\3",
    r"^(\p{Sc}) *-$": r"\10",
    r"^- *(\p{Sc})$": r"0\1",
    r"^(-?\p{Sc}) +": r"\1",
}
_LONGEST_UNIT = 40
_ORDINALS = ("st", "nd", "rd", "th")

COMPOUND = """(?i)[0-9]+ ?(?:ft|'|h|hr|st|lbs?|min|m|y|yrs?) ?[0-9.]+ ?(?:in|"|''|m|min|lbs?|oz|s|sec|cm|mo)?"""
"""5 ft 10 in, which is meant as a number but cannot be read as one."""

POINT_CURRENCIES = ("$", "£", "¥", "us$", "usd", "gbp")
"""After these, a comma sets off thousands."""


class Amounts(NamedTuple):
    numbers: pd.Series  # each cell without its unit, or missing if it is no amount
    units: pd.Series  # "" for a bare number


def split(cells: pd.Series) -> Amounts:
    text = pyarrow.array(cells)
    for pattern, plain in _ACCOUNTING.items():
        text = pyarrow.compute.replace_substring_regex(text, pattern, plain)
    found = pyarrow.compute.extract_regex(text, _AMOUNT)
    sign, before, digits, after = (
        pyarrow.compute.struct_field(found, part).to_pandas().astype("string[pyarrow]").set_axis(cells.index)
        for part in ("sign", "before", "digits", "after")
    )
    written = (before + after).mask(after.isin(_ORDINALS) | (after.str.len() > _LONGEST_UNIT))
    units = written.map({unit: _one_spelling(unit) for unit in written.dropna().unique()}).astype("string[pyarrow]")
    return Amounts((sign + digits).where(units.notna()), units)


def _one_spelling(unit: str) -> str:
    """KG is kg and years is year, but mW is not MW."""
    unit = unit.rstrip(". ")
    if len(unit) <= 3 and unit[:1] in ("m", "M"):
        return unit[0] + unit[1:].lower()
    return unit.lower().removesuffix("s") if len(unit) > 2 else unit.lower()


def are_amounts(cells: pd.Series) -> bool:
    """Whether text is numbers with units, though perhaps not all with the same one.

    A few values with several units, such as 6 months and 1 year, or 2A and 2B, are categories.
    """
    distinct = cells.drop_duplicates()
    if distinct.str.contains("[0-9]").mean() <= 0.5:
        return False
    counts = split(distinct).units.value_counts()
    if counts.iloc[:1].sum() > 0.8 * len(distinct):
        return True
    many = len(distinct) > min(max(len(cells) / 2, 10), 50) or len(distinct) == len(cells) > 3
    compound = distinct.str.fullmatch(COMPOUND).sum()
    letters = all(len(unit) == 1 and unit.isalpha() and unit not in "gkm" for unit in counts.index[:2])
    return many and (compound > len(distinct) / 2 or (counts.iloc[:3].sum() > 0.8 * len(distinct) and not letters))
