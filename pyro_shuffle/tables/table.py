"""One table of a user's: its columns by name, its cells as text, and errors that point at a cell."""

from __future__ import annotations

import copy
import os
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import cells, files, headings, hints, limits, units
from pyro_shuffle.tables.notes import Notes, and_more, listed
from pyro_shuffle.tables.options import Reading, Values
from pyro_shuffle.tables.sheet import Sheet

AS_WRITTEN = "pyro_shuffle.as_written"
"""The entry of a frame's `attrs` in which `read_table` passes on its option of that name."""


def to_pandas(value: Any) -> Any:
    """A polars or Arrow frame or column as its pandas twin. Anything else is left as it is."""
    if type(value).__module__.split(".")[0] not in ("polars", "pyarrow"):
        return value
    if not hasattr(value, "to_pandas"):
        raise DataError(f"A {type(value).__name__} holds no rows yet. Collect it into a frame.")
    return value.to_pandas()


class Table:
    """A frame or a file. `name` is what messages call it, and `labels` is what the user calls its rows."""

    def __init__(
        self, source: Any, argument: str, notes: Notes, options: Reading, values: Values, wanted: Sequence[str] = ()
    ) -> None:
        options.check()
        self.name = argument
        self.notes = notes
        self.options = options
        self.related_mark: str | None = None  # the decimal mark of the other table, or of the fitted ones
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            self.name = str(path)
            self.sheet = files.read(path, options, values, wanted, notes)
        else:
            self.sheet = Sheet(_frame(source, argument))
        frame = self.sheet.frame
        limits.check_size(self.name, len(frame), 0, "")
        self.values = values._replace(as_written=(*values.as_written, *frame.attrs.get(AS_WRITTEN, ())))
        self.labels = frame.index
        self.frame = frame.reset_index(drop=True)
        self.frame.columns = [cells.tidy(name) if isinstance(name, str) else name for name in frame.columns]
        self._positions = np.arange(len(frame))  # in the source
        self._kinds: dict[Hashable, str] = {}
        self.parsed: dict[Hashable, Any] = {}  # so that each column's text is turned into numbers only once
        if self.frame.columns[:1].tolist() == [""] and len(self.frame.columns) > 1:  # R's row names, or a saved index
            first = cells.text(self.frame.iloc[:, 0])
            if first.is_unique and not first.hasnans:
                self.labels = as_index(first)
                self.frame = self.frame.iloc[:, 1:]
                notes.add(f"The unnamed first column of {self.name} labels its rows.")

    def __len__(self) -> int:
        return len(self.frame)

    def keep(self, rows: np.ndarray) -> None:
        """Leave out all but the rows marked. Those keep their labels, and their places in messages."""
        self.frame = self.frame[rows].reset_index(drop=True)
        self.labels = self.labels[rows]
        self._positions = self._positions[rows]
        self._kinds = {}
        self.parsed = {}

    def with_column(self, name: Hashable, values: np.ndarray | pd.Categorical) -> Table:
        """The same table, with a column that has been read and checked already."""
        marks = self.marks
        table = copy.copy(self)
        table.frame = self.frame.copy(deep=False)
        table.frame[name] = values
        table.values = self.values._replace(as_written=(*self.values.as_written, name))
        vars(table).update(marks=marks, parsed={}, _kinds={}, _spellings=self._spellings | {str(name): name})
        return table

    @property
    def positions(self) -> np.ndarray:
        """Each row's place in the source, from 0."""
        return self._positions

    def silent(self) -> Table:
        """The same table, with notes that nobody reads."""
        table = copy.copy(self)
        table.notes = Notes()
        return table

    def find(self, name: Hashable) -> Hashable | None:
        """The column that `name` means, if there is one. 2000 is "2000", and case matters only where it must."""
        spelling = cells.tidy(str(name))
        if spelling in self._spellings:
            return self._spellings[spelling]
        alike = [own for text, own in self._spellings.items() if text.casefold() == spelling.casefold()]
        return alike[0] if len(alike) == 1 else None

    @cached_property
    def _spellings(self) -> dict[str, Hashable]:
        levels = [level for level in self.sheet.frame.index.names if level is not None]
        return {str(name): name for name in [*levels, *self.frame.columns] if name != ""}

    def require(self, wanted: Iterable[Hashable], role: str) -> list[Hashable]:
        """The table's own spelling of each name."""
        for name in (wanted := list(wanted)):
            if self.find(name) is None:
                raise DataError(f"{self.name} has no column {name!r} ({role}). {self.hint(name)}")
        return list(dict.fromkeys(map(self.find, wanted)))

    def hint(self, name: Hashable) -> str:
        about_file = [line for line in self.notes.urgent if line.startswith(f"{self.name} ")]  # its encoding or sheets
        reason = hints.hint(str(name), list(self.frame.columns), self.sheet.top, self.sheet.header_line)
        return " ".join([reason, *about_file])

    def is_as_written(self, name: Hashable) -> bool:
        """Whether the user vouches for the odd cells of a column."""
        return any(self.find(one) == name for one in self.values.as_written)

    def column(self, name: Hashable) -> pd.Series:
        if name not in self.frame.columns:
            return pd.Series(self.sheet.frame.index.get_level_values(name)[self._positions])
        if isinstance(column := self.frame[name], pd.DataFrame):
            raise DataError(f"{self.name} has {column.shape[1]} columns named {name!r}. Rename all but one.")
        return column

    def place(self, row: int) -> str:
        """Where the user finds a row."""
        position = self._positions[row]
        if self.sheet.lines is not None:
            line = self.sheet.lines[position]
            if not self.sheet.header_line:
                return f"line {line}"
            return f"row {line - self.sheet.header_line} under the header (line {line})"
        index = self.sheet.frame.index
        if index.equals(pd.RangeIndex(len(index))):
            return f"row {position}"
        return f"row {position} (label {listed(index[position : position + 1])})"

    def refuse(self, bad: np.ndarray, name: Hashable, problem: str, advice: str) -> None:
        """Raise for the first cell that `bad` marks. "{cell}" in `problem` stands for its content."""
        if bad.any():
            self.fail(int(bad.argmax()), name, problem, f"{and_more(bad.sum())}. {advice}")

    def fail(self, row: int, name: Hashable, problem: str, rest: str) -> NoReturn:
        cell = self.column(name).iloc[row]
        shown = "empty" if cells.text(pd.Series([cell], dtype=object)).hasnans else listed([cell])
        raise DataError(
            f"{self.name} has {problem.replace('{cell}', shown)} at {self.place(row)}, column {name!r}{rest}"
        )

    def text(self, name: Hashable, markers: bool = True) -> pd.Series:
        """A column as text. The user's codes are missing, and so are the usual `markers`, such as NA and ?."""
        return cells.text(self.column(name), self.values.codes(name), markers)

    def kind(self, name: Hashable) -> str:
        """What the column is meant to hold: "numbers", "dates", "codes" such as 02134, or "text"."""
        if name not in self._kinds:
            self._kinds[name] = self._kind(name)
        return self._kinds[name]

    def _kind(self, name: Hashable) -> str:
        dtype = self.column(name).dtype
        if isinstance(dtype, pd.CategoricalDtype):
            return "text"
        if dtype.kind in "biufmM":
            return "dates" if dtype.kind in "mM" else "numbers"
        whole = self.text(name).dropna()
        column = cells.sample(whole).str.replace("−", "-")
        if cells.fits(whole, "-?(?:0|[1-9][0-9]*)(?:[.][0-9]+)?").all():  # most columns, so it comes first
            return "numbers"
        if column.str.lower().isin(cells.TRUTHS).mean() > 0.5:
            return "numbers"
        if cells.fits(column, cells.DATE).mean() > 0.5:
            return "dates"
        if all(cells.fits(one, "[0-9]+").all() for one in (column, whole)) and cells.fits(whole, cells.PADDED).any():
            return "numbers" if headings.is_measure(name) else "codes"
        distinct = column.drop_duplicates()
        if len(distinct) <= 10 and cells.are_bands(distinct):
            return "text"
        if any(cells.fits(one, cells.NUMBERLIKE).mean() > 0.5 for one in (column, distinct)):
            return "numbers"
        return "numbers" if units.are_amounts(column) else "text"

    @cached_property
    def marks(self) -> set[str]:
        """The decimal marks that the user gave, or that some cells leave beyond doubt."""
        if self.options.decimal:
            return {self.options.decimal}
        found = set()
        for _, column in self.frame.items():
            if column.dtype.kind not in "biufmM":
                votes = cells.votes(cells.text(cells.sample(column)))
                found |= {mark for mark in votes if votes[mark].any()}
        return found


def _frame(source: Any, argument: str) -> pd.DataFrame:
    frame = to_pandas(source)
    if isinstance(frame, pd.Series):
        return frame.to_frame()
    if not isinstance(frame, pd.DataFrame):
        raise DataError(
            f"{argument} must be a path, or a pandas, polars or Arrow frame, not {type(frame).__name__}. For "
            "arrays, use ps.Data(x, y, groups)."
        )
    return frame


def as_index(labels: Any) -> pd.Index:
    """Labels as integers if they all are such, or else as text."""
    labels = pd.Series(labels, dtype="string[pyarrow]")
    whole = cells.fits(labels, "0|-?[1-9][0-9]{0,17}").all()
    return pd.Index(labels.astype("int64").to_numpy() if whole else labels.to_numpy(object))
