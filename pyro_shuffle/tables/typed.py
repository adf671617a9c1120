"""Files whose columns bring their own names and types: Parquet, Feather, Stata, SPSS, SAS, R and ARFF."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import limits
from pyro_shuffle.tables.options import Reading, Values
from pyro_shuffle.tables.sheet import Sheet, choose, reading_as

FORMATS = {
    ".parquet": "Parquet",
    ".pq": "Parquet",
    ".feather": "Feather",
    ".arrow": "Feather",
    ".dta": "Stata",
    ".sav": "SPSS",
    ".zsav": "SPSS",
    ".sas7bdat": "SAS",
    ".xpt": "SAS",
    ".rds": "R",
    ".rda": "R",
    ".rdata": "R",
    ".arff": "ARFF",
}
_FEWER = "Save fewer columns."


def read(path: Path, options: Reading, values: Values) -> Sheet:
    kind = FORMATS[path.suffix.lower()]
    with reading_as(path, kind):
        if kind == "Parquet":
            return Sheet(_parquet(path))
        if kind == "Feather":
            return Sheet(_feather(path))
        if kind == "R":
            return Sheet(_r(path, options))
        if kind == "ARFF":
            return Sheet(_arff(path, options))
        return _labelled(path, options, values)


def _parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    with path.open("rb") as handle:
        file = pyarrow.parquet.ParquetFile(handle)
        limits.check_size(str(path), file.metadata.num_rows, file.metadata.num_columns, _FEWER)
        return file.read().to_pandas()


def _feather(path: Path) -> pd.DataFrame:
    import pyarrow.ipc

    with path.open("rb") as handle:
        table = pyarrow.ipc.open_file(handle).read_all()
    limits.check_size(str(path), table.num_rows, table.num_columns, _FEWER)
    return table.to_pandas()


def _arff(path: Path, options: Reading) -> pd.DataFrame:
    from scipy.io import arff

    limits.check_file(str(path), path.stat().st_size, limits.MAX_TEXT_BYTES)
    with path.open(encoding=options.encoding or "utf-8-sig") as handle:
        rows, about = arff.loadarff(handle)
    frame = pd.DataFrame(rows)
    for name in about.names():
        kind, levels = about[name]
        if kind == "nominal":
            cells = frame[name].str.decode("ascii")
            frame[name] = pd.Categorical(cells.where(cells.isin(levels)), levels)
    return frame


def _labelled(path: Path, options: Reading, values: Values) -> Sheet:
    """Stata, SPSS and SAS. The library makes the declared missing values NaN."""
    import pyreadstat

    readers: dict[str, Any] = {
        ".dta": pyreadstat.read_dta,
        ".sav": pyreadstat.read_sav,
        ".zsav": pyreadstat.read_sav,
        ".sas7bdat": pyreadstat.read_sas7bdat,
        ".xpt": pyreadstat.read_xport,
    }
    reader = readers[path.suffix.lower()]
    _, about = reader(str(path), metadataonly=True, encoding=options.encoding)
    limits.check_size(str(path), about.number_rows or 0, about.number_columns, _FEWER)
    frame, about = reader(str(path), encoding=options.encoding, dates_as_pandas_datetime=True)
    as_written = {str(name).casefold() for name in values.as_written}
    for name, labels in about.variable_value_labels.items():
        if name.casefold() not in as_written:
            codes = pd.to_numeric(pd.Series(values.codes(name), dtype=object), errors="coerce")
            frame[name] = _categories(frame[name].mask(frame[name].isin(codes)), labels)
    numeric = {
        name: [code for code in labels if not isinstance(code, str)]  # Stata's .a to .z have labels too
        for name, labels in about.variable_value_labels.items()
    }
    return Sheet(frame, labelled=numeric)


def _categories(column: pd.Series, labels: Mapping[Any, str]) -> pd.Series:
    """Value labels as categories, in the order of their codes.

    A column in which only some values have labels, such as an age with 999 for "refused", stays numbers.
    """
    used = sorted(column.dropna().unique())
    if not used or any(code not in labels for code in used):
        return column
    levels = [labels[code] for code in used]
    if len(set(levels)) < len(levels):  # two districts may have one name
        levels = [f"{labels[code]} ({code})" for code in used]
    return pd.Series(pd.Categorical(column, used).rename_categories(levels))


def _r(path: Path, options: Reading) -> pd.DataFrame:
    import rdata

    classes = dict(rdata.conversion.DEFAULT_CLASS_MAP)
    classes["Date"] = lambda days, _: pd.to_datetime(np.ma.filled(days.astype(float), np.nan), unit="D")
    classes["POSIXct"] = lambda seconds, _: pd.to_datetime(np.ma.filled(seconds.astype(float), np.nan), unit="s")
    single = path.suffix.lower() == ".rds"
    reader = rdata.read_rds if single else rdata.read_rda
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Missing constructor|Unknown encoding")  # a tibble is read as a data frame
        found = reader(path, constructor_dict=classes, default_encoding=options.encoding or "utf-8")
    if not single:
        frames = [str(name) for name, value in found.items() if isinstance(value, pd.DataFrame)]
        found = found[choose(path, frames, options.sheet, "data frame")]
    if not isinstance(found, pd.DataFrame):
        raise DataError(f"{path} holds no data frame. In R, save as.data.frame(...) of it.")
    return found.rename(columns=str)
