"""The columns of the inputs' table that are no features, but may help to tell which rows belong together."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import codes, features, numbers, spellings
from pyro_shuffle.tables.table import Table


def frame(
    table: Table, key: Sequence[Hashable], others: Sequence[Hashable], categorical: Collection[Hashable]
) -> pd.DataFrame:
    """The key's columns, and those of `others` that could be features: floats with NaN, or pandas categoricals.

    The user did not ask for these, so nothing here stops or warns. A doubtful cell is missing, spellings that look
    alike are one, and a column that cannot be read is left out.
    """
    table = table.silent()
    found = {}
    for name in key:
        found[name] = _categories(table, name, markers=False)
        if table.kind(name) == "numbers" and name not in categorical and not features.has_identifier_name(name):
            with suppress(DataError):
                values = _amounts(table, name, numbers.read(table, name).values)
                if not table.is_as_written(name) or len(pd.unique(values)) == len(found[name].categories):
                    found[name] = values
    for name in others:
        with suppress(DataError, TypeError, ValueError):  # a frame's cells may be any object
            if name in categorical or not features.flaw(table, name, linked=True):
                if table.kind(name) == "numbers" and name not in categorical:
                    column = _amounts(table, name, numbers.readable(table, name).values)
                else:
                    column = _categories(table, name, markers=name not in categorical)
                if pd.Series(column).nunique() > 1:
                    found[name] = column
    return pd.DataFrame(found, index=pd.RangeIndex(len(table)))


def _amounts(table: Table, name: Hashable, values: np.ndarray) -> np.ndarray:
    if table.is_as_written(name):
        return values
    return np.where(np.isin(values, codes.in_column(table, name, values)), np.nan, values)


def _categories(table: Table, name: Hashable, markers: bool) -> pd.Categorical:
    found = spellings.read(table, name, markers, loose=True, option="")
    return pd.Categorical.from_codes(found.codes, pd.Index(found.labels, dtype=object))
