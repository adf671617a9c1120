"""Which columns serve as features when the user names none."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable

import numpy as np
import pandas as pd

from pyro_shuffle.tables import cells, headings, numbers
from pyro_shuffle.tables.notes import listed
from pyro_shuffle.tables.table import Table

MAX_LEVELS = 50
"""The most categories of a column that the user did not name."""

IDENTIFIERS = "identifiers or free text"

# Patterns for a column's name, as `headings.words` spells it.
_UNITS = "person|subj|subject|patient|pat|participant|respondent|resp|case|record|rec|obs|user|customer|cust|client"
_UNITS += "|member|student|pupil|employee|emp|household|hh|family|fam|account|order|form|serial|sample|study|row"
_IDENTIFIER = re.compile(
    rf".*\b(id|uid|uuid|guid|ident|identifier)\b.*|index|idx|row|row ?names?|key|ssn|mrn|seqn|#|unnamed \d+"
    rf"|(p|{_UNITS}|school|firm|site)id|({_UNITS}) ?(no|nr|num|number|code|key)"
)
_NUMBERING = re.compile(
    rf"(.* )?(no|nr|num|number|code|key|row|record|serial|\w*nummer)|{_UNITS}|(?!.*[ai]id$)\w{{1,4}}id"
)
_CODE = re.compile(r"(.* )?(code|zip|zipcode|postcode|plz|fips|naics|isco|phone|telephone)")
_YEAR = re.compile(r".*(year|\byr\b|\byob\b|jahr|année|annee|\baño|\banno\b).*")
_SEASON = r"(?:[A-Z]{2} ?)?[12][0-9]{3}(?:[-/–][0-9]{2,4})?"  # 2019/20 or FY2019
_AMOUNT = re.compile(
    r"(.* )?(age|time|day|week|month|quarter|period|hour|minute|dose|trend|temp|temperature|income|salary|price"
    r"|revenue|sales|cost|budget|pop|population|gdp|amount|value)s?( .*)?"
)
_LINKER = re.compile(
    r"(.* )?(match|link|linkage|linker) ?(prob|probability|weight|score|key|quality|confidence|rank|pass)( .*)?"
    r"|(p|prob|probability|is) (match|link)|(.* )?(jaro|winkler|levenshtein|jw)( .*)?"
)
_LINKER_IF_LINKED = re.compile(
    r"(.* )?(similarity|sim)( .*)?|(gamma|bf|tf) .+|(match|link|linkage) (type|status|method)"
)
_LINKER_IF_SHARE = re.compile(r"score|prob|probability|confidence|posterior")


def usable(
    table: Table, taken: Collection[Hashable], categorical: Collection[Hashable], linked: bool
) -> list[Hashable]:
    """The columns that are not `taken` and have no flaw. A note lists those left out."""
    left = [name for name in dict.fromkeys(table.frame.columns) if name not in taken]
    flaws = {name: found for name in left if name not in categorical and (found := flaw(table, name, linked))}
    for reason in dict.fromkeys(flaws.values()):
        found_names = [name for name in flaws if flaws[name] == reason]
        table.notes.add(
            f"Left out of the features as {reason}: {listed(found_names, 10)} of {table.name}. To choose the features "
            "yourself, pass features=....",
            urgent=reason != "empty",
        )
    return [name for name in left if name not in flaws]


def flaw(table: Table, name: Hashable, linked: bool = False) -> str | None:
    """Why a column is no feature, if it is none. A `linked` table is likelier to hold a linker's scores."""
    if name == "":
        return "unnamed"
    kind = table.kind(name)
    words = headings.words(name)
    if kind == "dates":
        return "dates or times"
    column = table.column(name)
    column = (column if column.dtype.kind in "biuf" else table.text(name)).dropna()
    if not len(column):
        return "empty"
    if _LINKER.fullmatch(words) or (linked and _LINKER_IF_LINKED.fullmatch(words)):
        return "a linker's scores"
    if kind != "numbers":
        if _YEAR.fullmatch(words) and cells.fits(cells.sample(column.astype("string[pyarrow]")), _SEASON).all():
            return None
        distinct = column.nunique()
        if distinct > max(len(column) / 2, 10) or (distinct == len(column) > 3) or _IDENTIFIER.fullmatch(words):
            return IDENTIFIERS
        return f"having over {MAX_LEVELS} categories" if distinct > MAX_LEVELS else None
    values, unit = numbers.readable(table, name)
    values = values[~np.isnan(values)]
    if not len(values):  # every cell is one of the user's codes, or is no number, for which an error follows
        return "empty" if table.column(name).dtype.kind in "biuf" else None
    if linked and _LINKER_IF_SHARE.fullmatch(words) and 0 <= values.min() <= values.max() <= 1:
        return "a linker's scores"
    if _identifies(words, values, bool(unit)):
        return IDENTIFIERS
    if unit or (values % 1).any():
        return None
    if _are_dates(values):
        return "dates or times"
    is_code = _CODE.fullmatch(words) and len(pd.unique(values)) > 2
    return "codes, which categorical=... turns into categories" if is_code else None


def _are_dates(values: np.ndarray) -> bool:
    """Whether whole numbers are days such as 20210304."""
    months = values // 100 % 100
    days = values % 100
    is_day = (values // 10_000 >= 1900) & (values // 10_000 <= 2100) & (months >= 1) & (months <= 12)
    return bool((is_day & (days >= 1) & (days <= 31)).all())


def has_identifier_name(name: Hashable) -> bool:
    return bool(_IDENTIFIER.fullmatch(headings.words(name)))


def _identifies(words: str, values: np.ndarray, has_unit: bool) -> bool:
    """Whether numbers name the rows, rather than measure something."""
    if (values % 1).any():
        return False
    low = values.min()
    high = values.max()
    if _YEAR.fullmatch(words) and high <= 2200:
        return False
    if _IDENTIFIER.fullmatch(words):
        return True
    distinct = len(pd.unique(values))
    if has_unit or len(values) <= 3 or distinct < 0.95 * len(values):
        return False
    if _NUMBERING.fullmatch(words):
        return True
    if _AMOUNT.fullmatch(words) or 1700 <= low <= high <= 2100:
        return False
    numbered = high - low < 1.25 * len(values) and len(values) >= 10
    serial = low >= 1e6 and len(f"{low:.0f}") == len(f"{high:.0f}")
    return bool(numbered or serial)
