"""One table of a user's, whose columns are asked for as numbers or as labels."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import cells, files, header, limits
from pyro_shuffle.tables.notes import Notes, listed


def to_pandas(value: Any) -> Any:
    """A polars or Arrow frame or column as its pandas twin. Anything else is left as it is."""
    if type(value).__module__.split(".")[0] not in ("polars", "pyarrow"):
        return value
    if not hasattr(value, "to_pandas"):
        raise DataError(f"A {type(value).__name__} holds no rows yet. Collect it into a frame.")
    return value.to_pandas()


def names(value: Any) -> list[Any]:
    """One name or several, as a list."""
    return [] if value is None else list(value) if pd.api.types.is_list_like(value) else [value]


def missing_codes(na_values: Any) -> list[str]:
    """The user's codes for a missing value, as text. "age=99" holds for one column."""
    if isinstance(na_values, Mapping):
        return [f"{column}={code}" for column, codes in na_values.items() for code in names(codes)]
    return [str(code).strip() for code in names(na_values)]


class Table:
    """A frame or a file. `name` is what messages call it, and `labels` is what the user calls its rows."""

    def __init__(
        self, source: Any, argument: str, notes: Notes, options: files.Reading, na_values: Sequence[str] = ()
    ) -> None:
        self.notes, self.na_values, self._decimal = notes, na_values, options.decimal
        if options.decimal not in (None, ".", ","):
            raise DataError(f"decimal={options.decimal!r} is not a decimal mark. Give a point or a comma.")
        if options.skip_rows is not None and not (isinstance(options.skip_rows, int) and options.skip_rows >= 0):
            raise DataError(f"skip_rows={options.skip_rows!r} is not a count of lines. Give a whole number from 0.")
        self.name, self.expects_commas = argument, False  # as decimal marks, because a related table has them
        self._top: tuple[str, ...] = ()
        self._lines: Callable[[], list[bytes]] = list
        if isinstance(source, str | os.PathLike):
            self.name = str(path := Path(source).expanduser())
            source, self._top, self._lines = files.read(path, options, notes)
        frame = to_pandas(source)
        frame = frame.to_frame() if isinstance(frame, pd.Series) else frame
        if not isinstance(frame, pd.DataFrame):
            raise DataError(
                f"{argument} must be a path, or a pandas, polars or Arrow frame, not {type(frame).__name__}. For "
                "arrays, use ps.Data(x, y, groups)."
            )
        limits.check_size(self.name, len(frame), 0, "")
        self._rows = frame.index
        self.labels = pd.RangeIndex(len(frame)) if self._top else frame.index
        self.frame = frame.reset_index(drop=True)
        self.frame.columns = [cells.tidy(name) if isinstance(name, str) else name for name in frame.columns]
        if self.frame.columns[:1].tolist() == [""] and len(self.frame.columns) > 1:  # R's row names, or a saved index
            first = cells.text(self.frame.iloc[:, 0])
            if first.is_unique and not first.hasnans:
                self.labels, self.frame = as_index(first), self.frame.iloc[:, 1:]
                notes.add(f"The unnamed first column of {self.name} labels its rows.")

    def __len__(self) -> int:
        return len(self.frame)

    def find(self, name: Hashable) -> Hashable | None:
        """The column that `name` means, if there is one. 2000 is "2000", and case matters only where it must."""
        spelling = cells.tidy(str(name))
        if spelling in self._spellings:
            return self._spellings[spelling]
        alike = [own for text, own in self._spellings.items() if text.casefold() == spelling.casefold()]
        return alike[0] if len(alike) == 1 else None

    @cached_property
    def _spellings(self) -> dict[str, Hashable]:
        found = [*(level for level in self._rows.names if level is not None), *self.frame.columns]
        return {str(name): name for name in found if name != ""}

    def require(self, wanted: Iterable[Hashable], role: str) -> list[Hashable]:
        """The table's own spelling of each name."""
        for name in (wanted := list(wanted)):
            if self.find(name) is None:
                raise DataError(f"{self.name} has no column {name!r} ({role}). {self.hint(name)}")
        return list(dict.fromkeys(map(self.find, wanted)))

    def hint(self, name: Hashable) -> str:
        own = [line for line in self.notes.urgent if line.startswith(f"{self.name} ")]  # its encoding, or its sheets
        return " ".join([header.hint(str(name), list(self.frame.columns), self._top, self._lines), *own])

    def column(self, name: Hashable) -> pd.Series:
        if name not in self.frame.columns:
            return pd.Series(self._rows.get_level_values(name))
        if isinstance(column := self.frame[name], pd.DataFrame):
            raise DataError(f"{self.name} has {column.shape[1]} columns named {name!r}. Rename all but one.")
        return column

    def refuse(self, bad: np.ndarray, name: Hashable, problem: str, advice: str) -> None:
        """Raise for the first cell that `bad` marks. "{cell}" in `problem` stands for its content."""
        if bad.any():
            more = f" (and {bad.sum() - 1:,} more)" if bad.sum() > 1 else ""
            self._fail(int(bad.argmax()), name, problem, f"{more}. {advice}")

    def _fail(self, row: int, name: Hashable, problem: str, rest: str) -> NoReturn:
        cell, place = self.column(name).iloc[row], f"row {row}"
        if self._top:
            place = f"row {self._rows[row] + 1} under the header"
        elif not self._rows.equals(pd.RangeIndex(len(self))):
            place += f" (label {listed(self._rows[row : row + 1])})"
        shown = "empty" if pd.isna(cell) else listed([cell])
        raise DataError(f"{self.name} has {problem.replace('{cell}', shown)} at {place}, column {name!r}{rest}")

    def _codes(self, name: Hashable) -> list[str]:
        return [code.removeprefix(f"{name}=") for code in self.na_values]

    def text(self, name: Hashable, markers: bool = True) -> pd.Series:
        """A column as text. The user's codes are missing, and so are the usual `markers`, such as NA and ?."""
        column = cells.text(self.column(name))
        if codes := self._codes(name):
            column = column.mask(column.isin(codes))
        return column.mask(column.str.lower().isin(cells.MISSING)) if markers else column

    def kind(self, name: Hashable) -> str:
        """What the column is meant to hold: "numbers", "dates", "codes" such as 02134, or "text"."""
        dtype = self.column(name).dtype
        if isinstance(dtype, pd.CategoricalDtype):
            return "text"
        if dtype.kind in "biufmM":
            return "dates" if dtype.kind in "mM" else "numbers"
        whole = self.text(name).dropna()
        column = cells.sample(whole).str.replace("−", "-")
        if not len(column) or column.str.lower().isin(cells.TRUTHS).mean() > 0.5:
            return "numbers"
        if cells.fits(column, cells.DATE).mean() > 0.5:
            return "dates"
        if all(cells.fits(one, "[0-9]+").all() for one in (column, whole)) and cells.fits(whole, cells.PADDED).any():
            return "codes"
        samples = (column, column.drop_duplicates())
        return "numbers" if any(cells.fits(one, cells.NUMBERLIKE).mean() > 0.5 for one in samples) else "text"

    def numbers(self, name: Hashable, words: Mapping[str, float] = cells.TRUTHS, advice: str = "") -> np.ndarray:
        """A column in float64, with NaN where it is missing. `words` stand for numbers if most cells are such."""
        column = self.column(name)
        if column.dtype.kind in "biuf":
            values = column.to_numpy(float, na_value=np.nan)
        else:
            column = self.text(name).str.replace("−", "-")
            mark = self._decimal
            if cells.sample(column).str.lower().isin(words).sum() > len(cells.sample(column)) / 2:
                values = column.str.lower().map(words).to_numpy(float, na_value=np.nan)
            else:
                values = cells.parse(column, mark := mark or self._mark(name, column))
            if (stray := np.isnan(values) & column.notna().to_numpy()).any():
                cell = column[stray].iloc[0]
                way = f"Correct it, or pass na_values={cell!r} if it marks a missing value."
                if mark and re.fullmatch(cells.number(cells.OTHER_MARK[mark]), cell):
                    way = f"The column's decimal mark was taken as {mark!r}. Correct the cell, or pass decimal=...."
                elif self.kind(name) == "dates":
                    way = "Convert dates to numbers, such as days since the start."
                elif re.fullmatch(cells.NUMBERLIKE, cell):
                    way = "Write it as a plain number, without a unit or a sign such as %."
                self.refuse(stray, name, "{cell}, which is not a number,", f"{way} {advice}".strip())
        codes = pd.to_numeric(pd.Series([code.replace(",", ".") for code in self._codes(name)]), errors="coerce")
        values = np.where(np.isin(values, codes), np.nan, values) if len(codes) else values
        self.refuse(np.isinf(values), name, "the infinite value {cell}", "Replace it with a finite number.")
        return values

    def _mark(self, name: Hashable, column: pd.Series) -> str:
        """The column's decimal mark. A cell such as 1.100 is read only if the rest leaves no doubt."""
        for mark, votes_for in cells.votes(cells.sample(column)).items():
            if votes_for.any() and not column.str.contains(cells.OTHER_MARK[mark], regex=False).any():
                return mark
        votes, either = cells.votes(column), cells.fits(column, cells.EITHER)
        mark = "," if votes[","].sum() > votes["."].sum() else "."
        if not either.any():
            return mark
        used = {one for one in ".," if column[either].str.contains(one, regex=False).any()}
        if votes[mark].any():  # 1.100 is beyond doubt beside 1.5, and also beside 2.100,5
            if used == {mark} or column[votes[mark]].str.contains(cells.OTHER_MARK[mark], regex=False).any():
                return mark
            either = either & ~column.str.contains(mark, regex=False).to_numpy(bool, na_value=False)
        elif len(used) == 1 and used == self._marks:
            return used.pop()
        advice = "Pass decimal=',' if the decimal mark is a comma, or decimal='.' if it is a point."
        self._fail(int(either.argmax()), name, "{cell}, whose mark may set off decimals or thousands,", f". {advice}")

    @cached_property
    def _shown(self) -> set[str]:
        """The decimal marks that some cells leave beyond doubt."""
        found = set()
        for _, column in self.frame.items():
            if column.dtype.kind not in "biufmM":
                votes = cells.votes(cells.text(cells.sample(column)))
                found |= {mark for mark in votes if votes[mark].any()}
        return found

    @property
    def has_commas(self) -> bool:
        return self._decimal == "," if self._decimal else "," in self._shown

    @property
    def _marks(self) -> set[str]:
        """The marks that a doubtful cell may have. With no sign, it is a point, unless semicolons hint at a comma."""
        semicolons = self._top and sum(";" in line for line in self._top) > len(self._top) / 2
        if self.expects_commas and not self._shown:  # a comma in a file that commas separate may set off thousands
            return {","} if semicolons else set()
        return self._shown or (set() if semicolons else {"."})

    def labelled(self, name: Hashable, markers: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Each row's code, which is -1 where it is missing, and the codes' labels in order of first appearance."""
        column = self.column(name)
        if column.dtype.kind not in "iu" or self.na_values:
            column = self.text(name, markers)
        codes, spellings = pd.factorize(column)
        spellings = np.array([str(one) for one in spellings.tolist()], object)
        labels = np.array([cells.label(one) for one in spellings], object)
        labels[pd.Index(labels, object).isin([cells.label(code) for code in self._codes(name)])] = None
        merged, labels = pd.factorize(labels)
        if len(labels) < len(spellings):
            plain = pd.Series([cells.tidy(re.sub(r"[.,]0{0,2}$", "", one)) for one in spellings])[merged >= 0]
            counts = plain.groupby(merged[merged >= 0]).nunique()
            if len(several := counts.index[counts > 1]):
                self.notes.add(
                    f"In column {name!r} of {self.name}, {listed(spellings[merged == several[0]])} were taken as one, "
                    "being the same number. If they differ, put a letter before them.",
                    urgent=True,
                )
        return np.append(merged, -1)[codes], labels


def as_index(labels: Any) -> pd.Index:
    """Labels as integers if they all are such, or else as text."""
    labels = pd.Series(labels, dtype="string[pyarrow]")
    whole = cells.fits(labels, "0|-?[1-9][0-9]{0,17}").all()
    return pd.Index(labels.astype("int64").to_numpy() if whole else labels.to_numpy(object))
