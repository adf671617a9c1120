"""Keys that are dates, spelt in more than one way."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from pyro_shuffle.tables.spellings import Labels
from pyro_shuffle.tables.table import Table

_PLAIN = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d.%m.%Y", "%d.%m.%y")
_NAMED = ("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%d%b%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y")
_WITH_WEEKDAY = ("%A, %B %d, %Y", "%A, %d %B %Y", "%A %d %B %Y", "%a, %d %b %Y")
_MONTHS = ("%Y-%m", "%Y/%m", "%m/%Y", "%m.%Y", "%b %Y", "%B %Y", "%b-%Y", "%YM%m")
_BY_ORDER = {
    "dmy": ("%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y", "%d-%m-%y"),
    "mdy": ("%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y", "%m-%d-%y"),
}
_TIME = r"^(.*?)(?:[ T]([0-9]{1,2}):([0-9]{2})(:[0-9]{2})?(?:[.]0+)?(?: ?([AP]M))?(?:Z| UTC|[+]00:?00)?)?$"


def in_one_spelling(tables: Sequence[Table], names: Sequence[Hashable], keys: list[Labels]) -> list[Labels]:
    """Each table's key in ISO form, if all are dates and their spellings differ. Otherwise, the keys as they are."""
    if months := _as_months(keys):
        return months
    if not any(table.kind(name) == "dates" for table, name in zip(tables, names, strict=True)):
        return keys
    readings = [_readings(key.labels, table.options.date_order) for table, key in zip(tables, keys, strict=True)]
    if not all(readings):
        return keys
    shapes = {re.sub("[A-Za-z]+", "a", re.sub("[0-9]{1,2}", "9", label)) for key in keys for label in key.labels}
    if len(shapes) == 1 and set.intersection(*map(set, readings)):
        return keys
    dates = [_certain(*parts) for parts in zip(tables, names, keys, readings, strict=True)]
    # A year of two digits is read as 1969 to 2068, but a date of birth may be earlier.
    known = {date for own in dates for date in own}
    for key, own in zip(keys, dates, strict=True):
        for place, date in enumerate(own):
            if date[:4] not in key.labels[place] and f"19{date[2:]}" in known:
                own[place] = f"19{date[2:]}"
    return [key.renamed(own) for key, own in zip(keys, dates, strict=True)]


def _as_months(keys: list[Labels]) -> list[Labels] | None:
    """The keys as 2021-03, if two tables spell months differently. A workbook holds a month as its first day."""
    if len(keys) < 2 or set(keys[0].labels) & set(keys[1].labels):
        return None
    found = []
    for key in keys:
        readings = (pd.to_datetime(key.labels, format=form, errors="coerce") for form in (*_MONTHS, "%Y-%m-01"))
        months = next((one for one in readings if not one.hasnans), None)
        if months is None:
            return None
        found.append(key.renamed(months.strftime("%Y-%m")))
    return found


def _readings(labels: np.ndarray, order: str | None) -> dict[str, np.ndarray]:
    """The labels in ISO form, for each order of day and month under which they all are dates."""
    parts = pd.Series(labels, dtype=object).str.extract(_TIME)
    hours = parts[1].fillna("0").astype(int)
    hours = hours.where(parts[4].isna(), hours % 12 + 12 * (parts[4] == "PM"))
    times = " " + hours.astype(str).str.zfill(2) + ":" + parts[2].fillna("00") + parts[3].fillna(":00")
    times = times.replace(" 00:00:00", "")
    found = {}
    for one in [order] if order else _BY_ORDER:
        days = pd.Series(None, index=parts.index, dtype=object)
        for form in (*_PLAIN, *_NAMED, *_WITH_WEEKDAY, *_BY_ORDER[one]):
            left = days.isna()
            days[left] = pd.to_datetime(parts[0][left], format=form, errors="coerce").dt.strftime("%Y-%m-%d")
        if not days.hasnans:
            found[one] = np.array([day + time for day, time in zip(days, times, strict=True)], object)
    return found


def _certain(table: Table, name: Hashable, key: Labels, readings: dict[str, np.ndarray]) -> np.ndarray:
    first, *others = readings.values()
    for other in others:
        advice = "Pass date_order='dmy' if the day comes first, or date_order='mdy' if the month does."
        table.refuse((first != other)[key.codes], name, "the date {cell}, which can be read in two ways,", advice)
    return first
