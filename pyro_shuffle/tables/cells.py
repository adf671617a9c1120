"""What a cell of text means: a number, a truth value, a missing value or a label."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute

MISSING: tuple[str, ...] = (
    "na",
    "n/a",
    "#n/a",
    "#na",
    "#nv",
    "nan",
    "<na>",
    "null",
    "?",
    ".",
    "..",
    "-",
    "–",
    "—",
    "\\n",
)
MISSING += ("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")  # a workbook's errors, saved as text
TRUTHS = {"true": 1.0, "false": 0.0, "wahr": 1.0, "falsch": 0.0, "vrai": 1.0, "faux": 0.0}
ANSWERS = (
    TRUTHS | dict.fromkeys(["yes", "y", "t", "ja", "oui"], 1.0) | dict.fromkeys(["no", "n", "f", "nein", "non"], 0.0)
)
OTHER_MARK = {".": ",", ",": "."}

_GAP = "[ \u00a0\u202f\u2009'’]"
_LAKHS = "[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"  # 12,34,567
_UNIT = "[ \u00a0\u202f%$€£¥<>≤≥~*()+'=\"-]*"
# Digits with any punctuation and a sign of a unit: meant as a number, whether or not it can be read as one.
NUMBERLIKE = f"(?:{_UNIT}[.,]?[0-9](?:[0-9.,]|{_GAP})*(?:[eE][+-]?[0-9]+)?{_UNIT}|[+-]?[iI]nf)"
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
DATE = (
    r"(?:[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}|[0-9]{1,2}[-/.](?:[0-9]{1,2}|[A-Za-z]{3})[-/.][0-9]{2,4}"
    rf"|[0-9]{{1,2}} {_MONTH},? [0-9]{{4}}|{_MONTH} [0-9]{{1,2}},? [0-9]{{4}}|[0-9]{{1,2}}:[0-9]{{2}})(?:[ T:].*)?"
)
_BAND = r"[<>≤≥]=? ?[0-9.,]+|[0-9.,]+ ?(?:\+|[-–] ?[0-9.,]*)"  # <20, 20-40, 40- or 65+
PADDED = "0[0-9]+"
EITHER = "[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"  # 1.100 is a little over one, or eleven hundred

_PLAIN = re.compile(r"[+-]?(?:0|[1-9][0-9]*)(?:[.,][0-9]*)?|[1-9](?:[.,][0-9]+)?[eE][+-][0-9]{2}", re.ASCII)
_ACCENTS = re.compile("[\u0300-\u036f]")
_TYPOGRAPHY = str.maketrans("‘’´“”–—‐‑", "'''\"\"----")
_ZEROS_AND_SPACES = re.compile(r"(?<![0-9])(?<![0-9][.,])(?<!^[.,])0+(?=[0-9])|(?<![0-9]) | (?![0-9])")


def text(column: pd.Series, codes: Sequence[str] = (), markers: bool = False) -> pd.Series:
    """Cells as text without the spaces around them. An empty one is missing, as are `codes` and `markers` like NA."""
    if pd.api.types.infer_dtype(column) == "bytes":
        column = column.map(lambda cell: cell.decode(errors="backslashreplace"), na_action="ignore")
    cells = pyarrow.compute.utf8_trim_whitespace(pyarrow.array(column.astype("string[pyarrow]")))
    missing = pyarrow.compute.is_in(cells, pyarrow.array(["", *codes]))
    if markers:
        is_marker = pyarrow.compute.is_in(pyarrow.compute.ascii_lower(cells), pyarrow.array(MISSING))
        missing = pyarrow.compute.or_(missing, is_marker)
    cells = pyarrow.compute.if_else(missing, None, cells)
    return pd.Series(pd.arrays.ArrowStringArray(cells), column.index, name=column.name)


def fits(cells: pd.Series, pattern: str) -> np.ndarray:
    return cells.str.fullmatch(pattern).to_numpy(bool, na_value=False)


def are_bands(cells: pd.Series) -> bool:
    """Whether the cells are ranges, or counts whose last is open, such as 0, 1, 2 and 3+."""
    is_band = fits(cells, _BAND)
    return bool(is_band.all() or (is_band.any() and fits(cells, "[0-9][+]?").all()))


def number(mark: str) -> str:
    """The pattern of a number whose decimal mark is `mark`, with or without its thousands set apart."""
    thousands = f"[1-9][0-9]{{0,2}}(?:(?:[{OTHER_MARK[mark]}]|{_GAP})[0-9]{{3}})+"
    whole = f"(?:[0-9]+|{thousands}|{_LAKHS})" if mark == "." else f"(?:[0-9]+|{thousands})"
    return f"[+-]?(?:(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?|[iI]nf)"


def votes(cells: pd.Series) -> dict[str, np.ndarray]:
    """For each decimal mark, the cells that are numbers under it alone."""
    point, comma = fits(cells, number(".")), fits(cells, number(","))
    return {".": point & ~comma, ",": comma & ~point}


def parse(cells: pd.Series, mark: str) -> np.ndarray:
    """The cells as numbers, with NaN for any that is not one."""
    if not cells.str.contains(OTHER_MARK[mark], regex=False).any():
        with suppress(ValueError):  # most columns need no patterns, which are ten times as slow
            return _floats(cells, mark)
    cells = cells.where(fits(cells, number(mark))).str.replace(f"[{OTHER_MARK[mark]}]|{_GAP}", "", regex=True)
    return _floats(cells, mark)


def _floats(cells: pd.Series, mark: str) -> np.ndarray:
    cells = cells.str.replace(",", ".", regex=False) if mark == "," else cells
    return cells.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)


def sample(cells: pd.Series) -> pd.Series:
    """Evenly spaced cells, enough to tell what most of them are."""
    return cells.dropna().iloc[:: cells.count() // 10_007 + 1]


def label(cell: str) -> str:
    """One spelling for what people take as one key or category: 7, 7.0 and 7,0; an accent, composed or not."""
    if _PLAIN.fullmatch(cell):
        if cell.isdigit():
            return cell
        digits = f"{Decimal(cell.replace(',', '.')):f}"
        digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
        return "0" if digits == "-0" else digits
    return tidy(cell).removesuffix(" 00:00:00")  # a workbook gives every date a time


def tidy(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).replace("\u200b", "").replace("\ufeff", "").split())


def loose(cell: str) -> str:
    """A label without its letter case, accents, spaces, leading zeros and final stop."""
    if cell.isdigit() and cell.isascii():
        return cell.lstrip("0") or "0"
    if not cell.isascii():
        cell = _ACCENTS.sub("", unicodedata.normalize("NFKD", cell.translate(_TYPOGRAPHY)))
    return _ZEROS_AND_SPACES.sub("", label(cell).casefold()).rstrip(".,;:") or cell
