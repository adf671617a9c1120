"""Open what a user passes as a table."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables.files import Reading
from pyro_shuffle.tables.notes import Notes, counted
from pyro_shuffle.tables.table import Table, missing_codes


def read_table(
    path: str | os.PathLike[str],
    *,
    encoding: str | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    na_values: Any = None,
    skip_rows: int | None = None,
    sheet: str | int | None = None,
    row_names: bool = False,
) -> pd.DataFrame:
    """Read a CSV, TSV, Excel or Parquet file as `Data.from_tables` does, to edit it or to predict from it.

    A column is numeric if all its cells are numbers or missing. Any other stays text, as do codes such as 02134.

    Args:
        encoding: by default UTF-8, UTF-16 or Windows-1252, whichever fits.
        sep: what separates the cells, such as ";" or "tab".
        decimal: "." or ",". It is needed only where a cell such as 1.100 could mean either.
        na_values: further codes for a missing value, or a mapping from columns to their codes.
        skip_rows: how many lines stand above the header.
        sheet: a workbook's sheet, by name or by place from 0.
        row_names: each row starts with a name that has no cell in the header, as R's write.table has it.
    """
    options = Reading(encoding, sep, decimal, skip_rows, sheet, row_names)
    table = Table(path, "path", Notes(), options, missing_codes(na_values))
    frame = pd.DataFrame({name: _typed(table, name) for name in table.frame if name != ""}).set_axis(table.labels)
    table.notes.warn(stacklevel=2)
    return frame


def _typed(table: Table, name: Hashable) -> Any:
    column = table.column(name)
    if table.kind(name) == "numbers":
        try:
            values = table.numbers(name)
        except DataError as error:
            table.notes.add(f"Column {name!r} stays text. {error}", urgent=True)
        else:
            if not (np.abs(values) >= 2**53).any():  # or a long identifier would lose digits
                return values if column.dtype.kind == "f" or (values % 1).any() else values.astype(np.int64)
    return table.text(name, markers=False) if pd.api.types.is_string_dtype(column.dtype) else column


def open_tables(
    sources: Mapping[str, Any], na_values: Any, options: Mapping[str, Any], commas: bool = False
) -> list[Table]:
    """A table for each source. An option is one value for all, or a list with one for each.

    `commas` says that the fitted tables had decimal commas.
    """
    if unknown := [name for name in options if name not in Reading._fields]:
        raise TypeError(f"There is no option {unknown[0]!r}. The options for reading are {list(Reading._fields)}.")
    each = {name: _for_each(name, value, len(sources)) for name, value in options.items()}
    notes, codes = Notes(), missing_codes(na_values)
    tables = [
        Table(source, argument, notes, Reading(**{name: values[place] for name, values in each.items()}), codes)
        for place, (argument, source) in enumerate(sources.items())
    ]
    for table in tables:
        table.expects_commas = commas or any(other.has_commas for other in tables if other is not table)
    return tables


def _for_each(option: str, value: Any, count: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, count):
        raise DataError(f"{option}=... has {len(values)} values for {counted(count, 'table')}. Give one, or one each.")
    return values * (count // len(values))
