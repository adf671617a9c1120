"""From text to rows of cells. Every line becomes a row, the header or a title, or is named in an error."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import cells, header, text
from pyro_shuffle.tables.header import Header, Row
from pyro_shuffle.tables.notes import Notes, counted
from pyro_shuffle.tables.options import Reading
from pyro_shuffle.tables.sheet import Sheet

SEPARATORS = ("\t", ";", "|", ",")  # a tie goes to the earlier, since commas are also found in numbers and names
_ONE_COLUMN = "\x1f"  # a separator that no text holds
_BATCH = 200_000  # cells held as Python objects at a time


def read(path: Path, options: Reading, wanted: Sequence[str], notes: Notes) -> Sheet:
    content, guessed = text.read(path, options, notes)
    lines = content.split("\n")
    del content
    top = tuple(lines[: header.TOP])
    if options.skip_footer:
        _drop_footer(lines, options.skip_footer)
        header.note_footer(path, options.skip_footer, notes)
    skipped = options.skip_rows or 0
    del lines[:skipped]
    sep = _separator(path, lines, options)
    if sep == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    rows = _rows(path, lines, skipped, sep, options.quote)
    first = [Row(line, [cell.strip() for cell in row]) for line, row in islice(filter(_has_text, rows), header.TOP)]
    if options.row_names:
        first = _with_row_names(first)
    found = header.find(path, first, options, wanted, notes)
    body = dropwhile(lambda row: row[0] <= found.line, _rows(path, lines, skipped, sep, options.quote))
    frame, numbers = _frame(path, body, found, _width(found, first[found.start :]))
    frame, numbers = header.named(path, frame, numbers, found, notes)
    return Sheet(frame, numbers, found.line, top, sep, guessed)


def _drop_footer(lines: list[str], count: int) -> None:
    """Remove the last `count` lines that have anything in them."""
    while lines and count:
        if lines.pop().strip(" \t;,|"):
            count -= 1


def _has_text(row: tuple[int, list[str]]) -> bool:
    return any(map(str.strip, row[1]))


def _reader(lines: Sequence[str], sep: str, quote: str | None, strict: bool = False) -> Any:
    quoting: dict[str, Any] = {"quoting": csv.QUOTE_NONE} if quote == "none" else {"quotechar": quote or '"'}
    return csv.reader((line + "\n" for line in lines), delimiter=sep, skipinitialspace=True, strict=strict, **quoting)


def _separator(path: Path, lines: list[str], options: Reading) -> str:
    """The separator under which the most lines have one number of cells.

    csv.Sniffer would give up on a short file with a title, and take decimal commas for separators.
    """
    if options.sep is not None:
        sep = {"tab": "\t", r"\t": "\t", "space": " ", r"\s+": " "}.get(options.sep, options.sep)
        if len(sep) != 1 or sep in '\n\r"':
            raise DataError(f"sep={options.sep!r} is not a separator. Give one character, or 'tab' or 'space'.")
        return sep
    sample = list(islice(filter(str.strip, lines), 2 * header.TOP))
    widths = {sep: _widths(sample, sep, options.quote) for sep in SEPARATORS}
    counts = {sep: Counter(width for width in widths[sep] if width > 1) for sep in SEPARATORS}
    sep = max(SEPARATORS, key=lambda sep: max(counts[sep].values(), default=0))
    aligned = sum(bool(re.search(r"\S {2,}\S", line.split("\t")[0])) for line in sample) > 0.9 * len(sample)
    if aligned and (not counts[sep] or (sep == "\t" and max(counts[sep]) == 2)):
        return " "
    if not counts[sep]:
        return _ONE_COLUMN
    if widths[sep][0] > 1:
        return sep
    if sep == "," and all(re.fullmatch(cells.number(","), line.strip()) for line in sample[1:]):
        raise DataError(
            f"{path} looks like one column with decimal commas. If so pass sep=';'. If its first line is a title, "
            "pass skip_rows=1."
        )
    return sep if counts[sep].total() > 1 else _ONE_COLUMN


def _widths(lines: list[str], sep: str, quote: str | None) -> list[int]:
    widths = []
    with suppress(csv.Error):  # a quote that is never closed, which `_rows` names
        for row in _reader(lines, sep, quote):
            widths.append(len(row))
    return widths


def _rows(path: Path, lines: list[str], skipped: int, sep: str, quote: str | None) -> Iterator[tuple[int, list[str]]]:
    """Each row with the number of its first line. Quotes may hold line breaks, but must not swallow rows."""
    reader = _reader(lines, sep, quote)
    start = 0
    try:
        for row in reader:
            if reader.line_num > start + 1:
                spanned = lines[start : reader.line_num]
                list(_reader(spanned, sep, quote, strict=True))
                if quote is None and len(row) > 1 and all(line.count(sep) == len(row) - 1 for line in spanned):
                    raise DataError(
                        f"{path} has a quote in line {skipped + start + 1} that joins it to line "
                        f"{skipped + reader.line_num}, though each line looks like a row. If quotes are part of the "
                        "text, pass quote='none'. If the cell has line breaks, pass quote='\"'."
                    )
            yield skipped + start + 1, row
            start = reader.line_num
    except csv.Error as error:
        raise DataError(
            f"{path} has a quote in line {skipped + start + 1} that is never closed ({error}). Mend that line, or "
            "pass quote='none' if quotes are part of the text."
        ) from error


def _with_row_names(rows: list[Row]) -> list[Row]:
    """Give the header an empty cell above the rows' names. A header with a cell for each column needs none."""
    if len(rows) < 2 or len(rows[0].cells) >= len(rows[1].cells):
        return rows
    return [Row(rows[0].line, ["", *rows[0].cells]), *rows[1:]]


def _width(found: Header, body: list[Row]) -> int:
    """How many cells each row must have. The header, or every row, may end in spare separators."""
    widths = {len(row.cells) for row in body}
    if len(widths) == 1:
        width = widths.pop()
        if not any(found.names[width:]) and not any(any(row.cells[len(found.names) :]) for row in body):
            return width
    return len(found.names)


def _frame(
    path: Path, rows: Iterator[tuple[int, list[str]]], found: Header, width: int
) -> tuple[pd.DataFrame, np.ndarray]:
    """The rows' cells as text, and their lines."""
    parts = []
    numbers = []
    while batch := list(islice(rows, _BATCH // width + 1)):
        for place, (line, row) in enumerate(batch):
            if len(row) != width:
                if _has_text((line, row)):
                    raise _ragged(path, found, width, [*batch[place:], *islice(rows, header.TOP)])
                batch[place] = line, [""] * width
        columns = zip(*(row for _, row in batch), strict=True)
        parts.append(pd.DataFrame({place: pd.array(one, "string[pyarrow]") for place, one in enumerate(columns)}))
        numbers.append(np.array([line for line, _ in batch]))
    return pd.concat(parts, ignore_index=True), np.concatenate(numbers)


def _ragged(path: Path, found: Header, width: int, rest: list[tuple[int, list[str]]]) -> DataError:
    """The error for the first row of `rest`, which has the wrong number of cells."""
    line, row = rest[0]
    widths = [len(row) for _, row in filter(_has_text, rest)]
    if max(widths) < width and len(widths) < header.TOP:
        way = f"Mend that line. If it starts the notes under the table, pass skip_footer={len(widths)}."
    elif line > found.line + 2 or len(set(widths)) > 1 or len(widths) == 1:
        way = "Mend that line: every row needs a cell for each column, and quotes around a cell with a separator in it."
    else:
        way = f"If the header is on line {line}, pass skip_rows={line - 1}. Otherwise mend it, or name the separator "
        way += "with sep=...."
        if len(row) == width + 1:
            way = f"If the rows start with R's row names, pass row_names=True. {way}"
    if any(cell.startswith("'") for cell in row) and any(cell.endswith("'") for cell in row):
        way += ' If single quotes enclose the cells, pass quote="\'".'
    above = f"the names on line {found.line} have" if found.line else "the first row has"
    return DataError(
        f"{path} has rows of unequal length. Line {line} has {counted(len(row), 'cell')}, but {above} {width}. {way}"
    )
