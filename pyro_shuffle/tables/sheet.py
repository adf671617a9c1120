"""What the readers of files share."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables.notes import listed

FORMATS = "Save the table as CSV, TSV, Excel (.xlsx) or Parquet (.parquet)."


class Sheet(NamedTuple):
    """A table's cells, and what lets an error point at a line of its file."""

    frame: pd.DataFrame
    lines: np.ndarray | None = None  # each row's line in a text file or a workbook, from 1
    header_line: int = 0
    top: tuple[str, ...] = ()  # the first lines
    sep: str | None = None
    guessed_encoding: bool = False
    labelled: Mapping[str, Collection[float]] = {}  # for a column of numbers, the values that have labels


@contextmanager
def reading_as(path: Path, kind: str) -> Iterator[None]:
    """Name the file in a reader's error. A damaged file fails in whatever way its parser does."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"{path} cannot be read as {kind} ({error}). {FORMATS}") from error


def choose(path: Path, parts: Sequence[str], sheet: str | int | None, noun: str) -> str:
    """The part of a file that `sheet` names, by name or by place. With None there must be only one."""
    if sheet in parts:
        return str(sheet)
    if str(sheet).isdecimal() and int(str(sheet)) < len(parts):
        return parts[int(str(sheet))]
    if sheet is None and len(parts) == 1:
        return parts[0]
    if not parts:
        raise DataError(f"{path} holds no {noun}. {FORMATS}")
    problem = f"more than one {noun}" if sheet is None else f"no {noun} {sheet!r}"
    raise DataError(f"{path} has {problem}. It has {listed(parts, 20)}; choose with sheet=....")
