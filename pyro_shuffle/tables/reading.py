"""Open what a user passes as a table."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import cells, codes, numbers, totals
from pyro_shuffle.tables.encoding import Encoding
from pyro_shuffle.tables.notes import Notes, counted
from pyro_shuffle.tables.options import Reading, Values
from pyro_shuffle.tables.table import AS_WRITTEN, Table


def read_table(
    path: Any,
    *,
    encoding: str | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    na_values: Any = None,
    skip_rows: int | None = None,
    sheet: str | int | None = None,
    row_names: bool = False,
    skip_footer: int | None = None,
    header: bool | None = None,
    quote: str | None = None,
    totals: str | None = None,
    as_written: Any = None,
) -> pd.DataFrame:
    """Read a file as `Data.from_tables` does, to edit it or to predict from it. A frame is read in the same way.

    A column is numeric if all its cells are numbers or missing. Any other stays text, as do codes such as 02134.
    Totals and codes such as 999 stay in the frame, with a warning, so that they can be mended there.

    Args:
        path: delimited text, which may be compressed; a workbook; Parquet, Feather, Stata, SPSS, SAS, R or ARFF.
        encoding: by default UTF-8, UTF-16 or Windows-1252, whichever fits.
        sep: what separates the cells, such as ";", "tab" or "space".
        decimal: "." or ",". It is needed only where a cell such as 1.100 could mean either.
        na_values: further codes for a missing value, or a mapping from columns to their codes.
        skip_rows: how many lines stand above the header.
        sheet: a workbook's sheet, a zip archive's file or an .RData file's frame, by name or by place from 0.
        row_names: each row starts with a name that has no cell in the header, as R's write.table has it.
        skip_footer: how many lines of notes stand under the table, not counting empty ones.
        header: whether there is one. Without it the columns are V1, V2 and so on.
        quote: the character around quoted cells, or "none".
        totals: "drop" to leave rows of totals out, or "keep" if such rows are real.
        as_written: columns whose odd cells are real. The frame passes this on to a fit or a prediction.

    Returns:
        A pandas frame.

    Raises:
        DataError: if the file cannot be read as one table. The message names the option that is needed.

    Example:
        >>> x.to_csv("people.csv", sep=";", decimal=",", index=False)
        >>> ps.read_table("people.csv", na_values={"age": 999})
    """
    options = Reading(encoding, sep, decimal, skip_rows, sheet, row_names, skip_footer, header, quote, totals=totals)
    table = Table(path, "the table", Notes(), options, Values.of(na_values, as_written))
    check_columns([table], table.values)
    table.frame.columns = [f"Unnamed: {place}" if name == "" else name for place, name in enumerate(table.frame)]
    note_totals(table, list(table.frame))
    frame = pd.DataFrame({name: typed(table, name) for name in table.frame}).set_axis(table.labels)
    _note_codes(table, frame)
    if table.values.as_written:
        frame.attrs[AS_WRITTEN] = list(table.values.as_written)
    table.notes.warn(stacklevel=2)
    return frame


def typed(table: Table, name: Hashable) -> Any:
    """A column as numbers if it holds only those, and otherwise as it is."""
    column = table.column(name)
    if table.kind(name) == "numbers":
        try:
            values, unit = numbers.read(table, name)
        except DataError as error:
            table.notes.add(f"Column {name!r} stays text. {error}", urgent=True)
        else:
            if twins := _twins(table, name):
                line = f"Column {name!r} stays text, since {twins} may be two labels. A fit reads it as it needs to."
                table.notes.add(line, urgent=True)
            elif column.dtype.kind == "f" or not (np.abs(values) >= 2**53).any():  # a long identifier has more digits
                if unit:
                    table.notes.add(f"Column {name!r} was read as numbers in {unit!r}.", urgent=True)
                return values if column.dtype.kind == "f" or (values % 1).any() else values.astype(np.int64)
    return table.text(name, markers=False) if pd.api.types.is_string_dtype(column.dtype) else column


def _twins(table: Table, name: Hashable) -> str | None:
    """Two cells such as 1.1 and 1.10, which would be one number. Among 9.0 and 12.5, though, 9.50 is a measure."""
    if table.column(name).dtype.kind in "biuf":
        return None
    distinct = table.text(name).dropna().drop_duplicates()
    if cells.fits(distinct, "[0-9]+[.]0").any() and not cells.fits(distinct, "[0-9]+[.][0-9]+[1-9]0*").any():
        return None
    padded = distinct[cells.fits(distinct, "[0-9]+[.][0-9]*[1-9]0+")]
    twins = padded[padded.str.rstrip("0").isin(distinct)]
    return f"{twins.iloc[0].rstrip('0')} and {twins.iloc[0]}" if len(twins) else None


def _note_codes(table: Table, frame: pd.DataFrame) -> None:
    numeric = [name for name in frame if frame[name].dtype.kind in "iuf" and not table.is_as_written(name)]
    try:
        codes.check(table, {name: frame[name].to_numpy(float, na_value=np.nan) for name in numeric})
    except DataError as error:
        table.notes.add(str(error), urgent=True)


def note_totals(table: Table, used: Sequence[Hashable]) -> None:
    """Warn of totals where they spoil no other row, or drop them if the user said to."""
    try:
        totals.settle(table, used)
    except DataError as error:
        table.notes.add(str(error), urgent=True)


def open_tables(
    sources: Mapping[str, Any], values: Values, options: Mapping[str, Any], wanted: Sequence[Sequence[Any]]
) -> list[Table]:
    """A table for each source, whose header holds its `wanted` names. An option is one value, or one for each."""
    if unknown := [name for name in options if name not in Reading._fields]:
        raise TypeError(f"There is no option {unknown[0]!r}. The options for reading are {list(Reading._fields)}.")
    each = {name: _for_each(name, value, len(sources)) for name, value in options.items()}
    notes = Notes()
    tables = []
    for place, (argument, source) in enumerate(sources.items()):
        reading = Reading(**{name: given[place] for name, given in each.items()})
        try:
            tables.append(Table(source, argument, notes, reading, values, [str(name) for name in wanted[place]]))
        except DataError as error:
            if len(sources) == 2:
                error.args = (_for_one_of_two(str(error), place),)
            raise
    for table in tables:
        marks = set().union(*(other.marks for other in tables if other is not table))
        table.related_mark = min(marks, default=None)  # the comma, if there are both
    return tables


def _for_one_of_two(message: str, place: int) -> str:
    """Advise skipping lines of the file at fault alone, since the other would lose rows."""
    pair = r"(\1, 0)" if place == 0 else r"(0, \1)"
    return re.sub(r"pass skip_footer=([0-9]+)", f"pass skip_footer={pair}", message)


def open_new(argument: str, source: Any, fitted: Encoding, values: Values, options: Mapping[str, Any]) -> Table:
    """A table of new rows, with the fitted tables' codes for a missing value and their decimal mark."""
    wanted = [column.name for column in (*fitted.features, *fitted.targets)]
    values = values._replace(na_values=(*values.na_values, *fitted.na_values))
    (table,) = open_tables({argument: source}, values, options, [wanted])
    table.related_mark = "," if fitted.commas else "."
    return table


def check_columns(tables: Sequence[Table], values: Values) -> None:
    """Refuse an option that names a column which no table has, since it would do nothing."""
    for name in values.as_written:
        if all(table.find(name) is None for table in tables):
            tables[0].require([name], "named as written")
    for code in values.na_values:
        name = code.rpartition("=")[0]
        if re.match(r"\w", name) and all(table.find(name) is None for table in tables):
            tables[0].require([name], f"named in the code {code!r} for a missing value")


def _for_each(option: str, value: Any, count: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, count):
        raise DataError(f"{option}=... has {len(values)} values for {counted(count, 'table')}. Give one, or one each.")
    if option == "skip_footer" and len(values) < count and values[0]:
        raise DataError(
            "A footer is skipped unread, so give its length for each table: pass "
            f"skip_footer=({values[0]}, 0) if only the first has one."
        )
    return values * (count // len(values))
