"""A sheet of a workbook as a table."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_shuffle.tables import header
from pyro_shuffle.tables.notes import Notes, listed
from pyro_shuffle.tables.options import Reading
from pyro_shuffle.tables.sheet import Sheet, choose, reading_as

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read(path: Path, options: Reading, wanted: Sequence[str], notes: Notes) -> Sheet:
    with reading_as(path, "a workbook"), pd.ExcelFile(path, engine="calamine") as book:
        if options.sheet is None and len(book.sheet_names) > 1:
            sheet = _likeliest(path, book, wanted, notes)
        else:
            sheet = choose(path, book.sheet_names, options.sheet, "sheet")
        # As objects, numbers stay numbers and the text 02020 stays text.
        cells = pd.read_excel(book, sheet, header=None, dtype=object, na_filter=False)
    top = tuple("\t".join(map(str, row)) for row in cells.head(header.TOP).to_numpy())
    cells = cells.iloc[options.skip_rows :]
    filled = header.filled(cells)
    rows = np.flatnonzero(filled.any(axis=1))
    if options.skip_footer:
        header.note_footer(path, options.skip_footer, notes)
        rows = rows[: -options.skip_footer]
    first = [
        header.Row(cells.index[row] + 1, ["" if pd.isna(cell) else str(cell).strip() for cell in cells.iloc[row]])
        for row in rows[: header.TOP]
    ]
    found = header.find(path, first, options, wanted, notes)
    body = cells.where(filled).loc[found.line : cells.index[rows[-1]]]
    frame, lines = header.named(path, body, body.index.to_numpy() + 1, found, notes)
    return Sheet(frame.infer_objects(), lines, found.line, top)


def _likeliest(path: Path, book: pd.ExcelFile, wanted: Sequence[str], notes: Notes) -> str:
    """The only sheet that has the `wanted` names in a row, or else the first, with a warning."""
    sheets = book.sheet_names
    holding = []
    for sheet in sheets if wanted else ():
        top = pd.read_excel(book, sheet, header=None, dtype=str, na_filter=False, nrows=header.TOP)
        if any(header.holds(row, wanted) for row in top.to_numpy()):
            holding.append(sheet)
    if len(holding) == 1:
        notes.add(f"Of {path}, the sheet {holding[0]!r} was read, since no other has {listed(wanted)}.")
        return holding[0]
    notes.add(f"{path} has the sheets {listed(sheets)}. The first was read; choose with sheet=....", urgent=True)
    return sheets[0]
