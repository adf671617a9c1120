"""Which of a file's first rows is its header. What stands above it is titles."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import cells
from pyro_shuffle.tables.notes import Notes, counted, listed
from pyro_shuffle.tables.options import Reading

TOP = 100
"""How many rows are searched."""

_NUMBERED_TITLES = 10  # how far down a header may stand under titles that look like rows, such as "Year,2021"
_NUMBER = re.compile(f"{cells.number('.')}|{cells.number(',')}")


class Row(NamedTuple):
    """A row that has something in it."""

    line: int
    cells: list[str]


class Header(NamedTuple):
    names: list[str]
    line: int  # 0 if the file has no header
    start: int  # the place of the first row of data among the rows searched


def find(path: Path, rows: Sequence[Row], options: Reading, wanted: Sequence[str], notes: Notes) -> Header:
    """The row that holds the `wanted` names, or else the first that is no title."""
    if len(rows) < (1 if options.header is False else 2):
        found = f"only the line {listed([cell for cell in rows[0].cells if cell])}" if rows else "no cells to read"
        raise DataError(f"{path} is empty: it has {found}. It needs a header and at least one row.")
    unnamed = Header([f"V{place + 1}" for place in range(len(rows[0].cells))], 0, 0)
    if options.header is False:
        return unnamed
    searched = rows[:1] if options.skip_rows is not None or options.row_names else _above_data(rows)
    place = _holding(wanted, searched, rows)
    if place is None and options.skip_rows is None and not options.row_names:
        place = _holding_all(wanted, rows[:-1][:_NUMBERED_TITLES])
    if place is None:
        place = _after_titles(searched, rows)
        if place == 0 and options.header is None and _is_data(rows, 0):
            notes.add(
                f"{path} starts with {listed(rows[0].cells, 3)}, which was read as a row, so its columns are named "
                "V1, V2 and so on. If that is its header, pass header=True.",
                urgent=True,
            )
            return unnamed
    if place:
        titles = [" ".join(filter(None, row.cells)) for row in rows[:place]]
        notes.add(
            f"{path} has its header on line {rows[place].line}, under {counted(place, 'title')}: {listed(titles, 3)}."
        )
    return Header(rows[place].cells, rows[place].line, place + 1)


def _count(row: Row) -> int:
    return sum(map(bool, row.cells))


def _above_data(rows: Sequence[Row]) -> Sequence[Row]:
    """The rows that may be the header: up to the first of numbers alone, or the first full one with a number in it."""
    usual = np.median([_count(row) for row in rows])
    for place, row in enumerate(rows[:-1]):
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in row.cells)
        if numbers and (_count(row) >= usual or 1 < numbers == _count(row)):
            return rows[: place + 1]
    return rows[:-1]


def _holding(wanted: Sequence[str], searched: Sequence[Row], rows: Sequence[Row]) -> int | None:
    """The place of the row with the most of the wanted names. A title may hold one too, so the fuller row wins."""
    names = _folded(wanted)
    scores = {}
    for place, row in enumerate(searched):
        found = len(names & _folded(row.cells))
        if found and not (place and _is_data(rows, place)):
            scores[place] = (found, _count(row))
    return max(scores, key=scores.__getitem__, default=None)


def _holding_all(wanted: Sequence[str], rows: Sequence[Row]) -> int | None:
    if len(_folded(wanted)) < 2:
        return None
    return next((place for place, row in enumerate(rows) if holds(row.cells, wanted)), None)


def holds(row: Sequence[str], wanted: Sequence[str]) -> bool:
    return _folded(wanted) <= _folded(row)


def _folded(names: Sequence[str]) -> set[str]:
    return {cells.tidy(name).casefold() for name in names}


def _after_titles(searched: Sequence[Row], rows: Sequence[Row]) -> int:
    """The place of the first row that is no title, if it can be a header. Otherwise the first row is the header."""
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    usual = np.median([_count(row) for row in rows[len(rows) // 2 :]])
    for place, row in enumerate(searched):
        over_row_names = len(row.cells) == width == 2 and not row.cells[0]
        short = len(row.cells) < usual or (len(row.cells) < width and _count(row) < usual)
        if not over_row_names and (short or _count(row) <= usual / 2):
            continue
        plain_titles = all(_count(title) == 1 for title in rows[:place])
        if not _is_data(rows, place) and (plain_titles or _numeric_columns(rows[place + 1 :])):
            return place
        break
    return 0


def _numeric_columns(rows: Sequence[Row]) -> dict[int, list[str]]:
    """For each column that is mostly numbers, those numbers."""
    found = {}
    for place in range(max(len(row.cells) for row in rows)):
        column = [row.cells[place] for row in rows if place < len(row.cells) and not _is_missing(row.cells[place])]
        numbers = [cell for cell in column if _NUMBER.fullmatch(cell)]
        if len(numbers) > len(column) / 2:
            found[place] = numbers
    return found


def _is_missing(cell: str) -> bool:
    return not cell or cell.lower() in cells.MISSING


def _is_data(rows: Sequence[Row], place: int) -> bool:
    """Whether a row is like those below it. Names may be numbers too: years, codes, wavelengths, or 0, 1, 2."""
    row = rows[place].cells
    columns = {
        column: below
        for column, below in _numeric_columns(rows[place + 1 :]).items()
        if column < len(row) and not _is_missing(row[column])
    }
    if not columns or not all(_NUMBER.fullmatch(row[column]) for column in columns):
        return False
    own = np.array([_rough(row[column]) for column in columns])
    steps = np.diff(own)
    counts_up = len(own) > 1 and (steps == 1).all() and (own[0] == 0 or len(own) > 3)
    if counts_up or (len(own) > 7 and ((steps > 0).all() or (steps < 0).all())):
        return False
    unlike = 0
    for value, below in zip(own, columns.values(), strict=True):
        values = [_rough(cell) for cell in below]
        spread = 10 * max(max(values) - min(values), 1)
        is_year = value in range(1900, 2100) and not min(values) <= value <= max(values) and len(set(values)) > 1
        unlike += is_year or not min(values) - spread <= value <= max(values) + spread
    return unlike <= len(own) / 2


def _rough(number: str) -> float:
    """A number's value, with its last mark taken as the decimal one."""
    return float(re.sub(r"[^\w+.-]|\.(?=.*\.)", "", number.replace(",", ".")))


def filled(frame: pd.DataFrame) -> np.ndarray:
    """Which cells have anything in them."""
    columns = [cells.text(column).notna().to_numpy() for _, column in frame.items()]
    return np.array(columns, bool).T.reshape(frame.shape)


def note_footer(path: Path, count: int, notes: Notes) -> None:
    notes.add(f"Left out of {path} as notes: the last {counted(count, 'line')}.")


def _repeats(path: Path, body: pd.DataFrame, lines: np.ndarray, header: Header, notes: Notes) -> np.ndarray:
    """The rows that are the header again, as where files were joined."""
    names = {place: name for place, name in enumerate(header.names[: body.shape[1]]) if name}
    words = [place for place, name in names.items() if not _NUMBER.fullmatch(name)]
    same = np.full(len(body), bool(header.line and words and len(names) > 1))
    for place, name in names.items():
        if same.any():
            same &= (cells.text(body.iloc[:, place]).str.lstrip("\ufeff") == name).to_numpy(bool, na_value=False)
    if not same.any():
        return same
    line = lines[same.argmax()]
    others = (cells.text(body.iloc[~same, place], markers=True).dropna() for place in words)
    if not any(len(column) and cells.fits(column, _NUMBER.pattern).all() for column in others):
        raise DataError(f"{path} repeats its header on line {line}. Remove that line. If it is a row, rename a column.")
    notes.add(f"{path} repeats its header in {counted(same.sum(), 'line')}, first on line {line}. Those are no rows.")
    return same


def named(
    path: Path, body: pd.DataFrame, lines: np.ndarray, header: Header, notes: Notes
) -> tuple[pd.DataFrame, np.ndarray]:
    """The rows under their names, and their lines. Empty rows go, and so do empty columns with no name."""
    used = filled(body)
    used[_repeats(path, body, lines, header, notes)] = False
    names = [*header.names, *[""] * body.shape[1]][: body.shape[1]]
    columns = np.flatnonzero(used.any(axis=0) | np.array([bool(name) for name in names]))
    rows = np.flatnonzero(used.any(axis=1))
    if len(columns) == 1:  # an empty line is then a missing value
        rows = np.arange(rows[-1] + 1)
    frame = body.iloc[rows, columns].reset_index(drop=True)
    return frame.set_axis([names[column] for column in columns], axis=1), lines[rows]
