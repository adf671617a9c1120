"""Choose a file's reader by the ending of its name."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import delimited, limits, typed, workbooks
from pyro_shuffle.tables.notes import Notes
from pyro_shuffle.tables.options import Reading, Values
from pyro_shuffle.tables.sheet import FORMATS, Sheet

_NO_TABLES = (".json", ".jsonl", ".npy", ".npz", ".nc", ".pkl", ".pdf", ".tar", ".tgz", ".7z", ".rar")


def read(path: Path, options: Reading, values: Values, wanted: Sequence[str], notes: Notes) -> Sheet:
    """The file's table. The names in `wanted` tell its header from any titles."""
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            raise DataError(f"{path} is a folder. Name a file in it.")
        if not path.stat().st_size and path.is_file():
            raise DataError(f"{path} is empty. It needs a header and at least one row.")
        if suffix in _NO_TABLES:
            raise DataError(f"{path} is a {suffix} file, which cannot be read as a table. {FORMATS}")
        if suffix in typed.FORMATS:
            return typed.read(path, options, values)
        if suffix in workbooks.SUFFIXES:
            limits.check_file(str(path), path.stat().st_size, limits.MAX_WORKBOOK_BYTES)
            return workbooks.read(path, options, wanted, notes)
        limits.check_file(str(path), path.stat().st_size, limits.MAX_TEXT_BYTES)
        return delimited.read(path, options, wanted, notes)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}. Check the path.") from error
