"""From a file to a frame of cells. Libraries do the decoding and the splitting."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import limits
from pyro_shuffle.tables.cells import number
from pyro_shuffle.tables.notes import Notes, listed

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_FORMATS = "Save the table as CSV, TSV, Excel (.xlsx) or Parquet (.parquet)."
_TOP = 50


class Reading(NamedTuple):
    """What a file cannot say for itself."""

    encoding: str | None = None
    sep: str | None = None
    decimal: str | None = None
    skip_rows: int | None = None
    sheet: str | int | None = None
    row_names: bool = False


class Sheet(NamedTuple):
    """A table's cells, and what lets an error point at a line of its file."""

    frame: pd.DataFrame
    top: tuple[str, ...] = ()  # the first lines
    lines: Callable[[], list[bytes]] = list  # reads a text file again


def read(path: Path, options: Reading, notes: Notes) -> Sheet:
    """The frame's index counts the rows under the header from 0. Only a Parquet file brings its own."""
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            raise DataError(f"{path} is a folder. Name a file in it.")
        if path.is_file() and not path.stat().st_size:
            raise DataError(f"{path} is empty. It needs a header and at least one row.")
        if suffix in (".parquet", ".pq"):
            return _parquet(path)
        if suffix in (".arff", ".gz", ".zip", ".json", ".rds", ".rdata", ".sav", ".dta", ".sas7bdat", ".npy", ".nc"):
            raise DataError(f"{path} is a {suffix} file, which cannot be read as a table. {_FORMATS}")
        reader, most = (
            (_workbook, limits.MAX_WORKBOOK_BYTES) if suffix in _WORKBOOKS else (_text, limits.MAX_TEXT_BYTES)
        )
        if (size := path.stat().st_size) > most:
            raise DataError(
                f"{path} has {size / 1e6:,.0f} MB, above the limit of {most / 1e6:,.0f} MB for its format. Save the "
                "columns that you need as Parquet."
            )
        sheet = reader(path, options, notes)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}. Check the path.") from error
    return sheet._replace(frame=_under_header(sheet.frame, path))


def _text(path: Path, options: Reading, notes: Notes) -> Sheet:
    lines = _lines(path, options.encoding, notes)
    if damaged := next((place for place, line in enumerate(lines, 1) if b"\0" in line), 0):
        raise DataError(f"{path} has a NUL character in line {damaged:,}, which text cannot hold. Remove it.")
    top = tuple(line.decode() for line in lines[:_TOP])
    # DuckDB takes one kind of line end in a file, and skips an empty line but not one of spaces.
    lines = [line if line.strip(b" ") else b"" for line in lines[options.skip_rows :]]
    first, *rest = [line.decode() for line in lines[:_TOP] if line] or [""]
    one_column = "," not in first and "," in "".join(rest) and all(re.fullmatch(number(","), one) for one in rest)
    if one_column and options.sep is None:  # DuckDB would take the name for a title, and split the numbers
        raise DataError(f"{path} looks like one column with decimal commas. If so pass sep=';', or else skip_rows=1.")
    if not options.row_names:
        cells = _split(lines, path, options.sep)
        if cells.shape[1] in (1, 2) and cells.iloc[:_TOP, 0].str.contains(r"\S {2,}\S", na=False).mean() > 0.9:
            raise DataError(f"{path} has its columns aligned with spaces, which cannot be read. {_FORMATS}")
        return Sheet(cells, top, lambda: _lines(path, options.encoding, Notes()))
    header, body = (_split(part, path, options.sep) for part in (lines[:1], lines[1:]))
    if not body.empty and body.shape[1] - header.shape[1] not in (0, 1):
        raise DataError(
            f"{path} has {header.shape[1]} cells in its header and {body.shape[1]} in its rows. Check sep=... "
            "and skip_rows=..., or leave out row_names=True."
        )
    header.columns = body.columns[-header.shape[1] :] if not body.empty else header.columns
    header = header.drop(columns=body.columns[:1], errors="ignore").reindex(columns=body.columns)
    return Sheet(pd.concat([header, body]), top)


def _lines(path: Path, encoding: str | None, notes: Notes) -> list[bytes]:
    return _decode(path, encoding, notes).removeprefix("\ufeff").encode().splitlines()


def _decode(path: Path, encoding: str | None, notes: Notes) -> str:
    import charset_normalizer

    if encoding is not None:
        try:
            return path.read_bytes().decode(encoding)
        except (LookupError, UnicodeError) as error:
            raise DataError(f"{path} cannot be read with encoding={encoding!r}: {error}. Name another.") from error
    # The library's score is made for prose. On tables it rejects sound files, and ranks cp1252 above valid UTF-8.
    matches = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1e9)
    found = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    if found is None or "\0" in (text := str(found))[:4]:
        raise DataError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. If it is text, name its encoding with "
            f"encoding=..., such as cp1250 or shift_jis. Otherwise: {_FORMATS}"
        )
    if not found.encoding.startswith("utf") and (letter := re.search(r"[^\x00-\x7f]", text)):
        before = re.split(r'[,;\t"\r\n]', text[max(0, letter.start() - 20) : letter.start()])[-1]
        after = re.split(r'[,;\t"\r\n]', text[letter.start() : letter.start() + 20])[0]
        notes.add(
            f"{path} is not UTF-8 and was read as {found.encoding}, which gives {before + after!r}. If those letters "
            "are wrong, pass encoding=..., such as mac_roman or cp1250.",
            urgent=True,
        )
    return text


def _split(lines: list[bytes], path: Path, sep: str | None) -> pd.DataFrame:
    import duckdb

    if not any(lines):
        return pd.DataFrame()
    given: dict[str, Any] = {} if sep is None else {"sep": {"tab": "\t", r"\t": "\t"}.get(sep, sep)}
    try:
        with duckdb.connect(config={"temp_directory": ""}) as database:
            # The header is read as a row, since DuckDB would rename its empty and repeated cells.
            rows = database.read_csv(
                io.BytesIO(b"\n".join(lines)), header=False, all_varchar=True, comment="", sample_size=-1, **given
            )
            return rows.to_arrow_table().to_pandas()
    except duckdb.Error as error:
        raise DataError(
            f"{path} cannot be split into rows of equal length. Look for a line with too few or too many cells, or "
            "a quote that is never closed. Name the separator with sep=..., and pass skip_rows=... for lines above "
            "the header."
        ) from error


def _workbook(path: Path, options: Reading, notes: Notes) -> Sheet:
    with _opened(path, "a workbook", lambda: pd.ExcelFile(path, engine="calamine")) as book:
        names, sheet = book.sheet_names, options.sheet
        if sheet is None and len(names) > 1:
            notes.add(f"{path} has the sheets {listed(names)}. The first was read; choose with sheet=....", urgent=True)
        if sheet is not None and sheet not in names and sheet not in range(len(names)):
            raise DataError(f"{path} has no sheet {sheet!r}. It has {listed(names, 20)}; choose with sheet=....")
        # As objects, numbers stay numbers and the text 02020 stays text.
        cells = _opened(
            path, "a workbook", lambda: pd.read_excel(book, sheet or 0, header=None, dtype=object, na_filter=False)
        )
    top = tuple("\t".join(map(str, row)) for row in cells.head(_TOP).to_numpy())
    return Sheet(cells.iloc[options.skip_rows :], top)


def _parquet(path: Path) -> Sheet:
    import pyarrow.parquet

    with path.open("rb") as handle:
        file = _opened(path, "Parquet", lambda: pyarrow.parquet.ParquetFile(handle))
        limits.check_size(str(path), file.metadata.num_rows, file.metadata.num_columns, "Save fewer columns.")
        return Sheet(_opened(path, "Parquet", lambda: file.read().to_pandas()))


def _opened(path: Path, kind: str, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:  # a damaged file fails in whatever way its parser does
        raise DataError(f"{path} cannot be read as {kind} ({error}). {_FORMATS}") from error


def _under_header(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Name the columns by the first row that has anything in it, and leave out empty rows and unnamed empty columns."""
    filled = pd.DataFrame(
        {name: column.astype("string").str.strip().fillna("") != "" for name, column in cells.items()}
    )
    used = filled.to_numpy(bool)
    rows = used.any(1).nonzero()[0]
    if len(rows) < 2:
        found = f"only the line {listed(cells.iloc[rows[0]].dropna().tolist())}" if len(rows) else "no cells to read"
        raise DataError(f"{path} is empty: it has {found}. It needs a header and at least one row.")
    header, columns = rows[0], used.any(0).nonzero()[0]
    if len(columns) == 1:  # an empty line is then a missing value
        rows = np.arange(header, rows[-1] + 1)
    frame = cells.iloc[rows[1:], columns]
    if (frame.dtypes == "object").any():  # a workbook's numbers
        frame = frame.where(used[np.ix_(rows[1:], columns)]).infer_objects()
    frame.columns = [str(cells.iat[header, column]) if used[header, column] else "" for column in columns]
    frame.index = pd.Index(rows[1:]) - header - 1
    return frame
