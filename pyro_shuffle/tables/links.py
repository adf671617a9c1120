"""What a linked table says of its own links."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import cells, codes, encoding, numbers, spellings
from pyro_shuffle.tables.notes import counted, listed
from pyro_shuffle.tables.table import Table

_SQUASHED = 5.0  # a score's deviation over that of its bulk, from which a line in it cannot tell the bulk apart
_MIDDLE_THIRD = 0.86  # of a standard Normal
_NEITHER = "{cell}, which is neither true nor false,"


def certainty(table: Table, certain: Any) -> tuple[list[Hashable], np.ndarray]:
    """The column that `certain` names, and the rows that it marks. "checked=by hand" marks those with that text."""
    if certain is None:
        return [], np.zeros(len(table), bool)
    if pd.api.types.is_list_like(certain):
        raise DataError("certain is the name of one column of true and false. Add the values to the table.")
    if table.find(certain) is None and "=" in str(certain):
        name, level = str(certain).split("=", 1)
        (own,) = table.require([name], "the certain links")
        rows, labels = spellings.read(table, own, True, table.values.loose_categories, "loose_categories")
        (place,) = spellings.places([cells.tidy(level)], list(labels))
        if place < 0:
            raise DataError(f"Column {own!r} of {table.name} never holds {level!r}. It has {listed(labels)}.")
        return [own], rows == place
    (own,) = table.require([certain], "the certain links")
    advice = f"Use true and false, 1 and 0, or yes and no; or name the text of a certain link: certain='{own}=TEXT'."
    if table.kind(own) == "text":
        words = table.text(own).str.lower()
        table.refuse((words.notna() & ~words.isin([*cells.ANSWERS, "0", "1"])).to_numpy(), own, _NEITHER, advice)
    values = numbers.read(table, own, cells.ANSWERS).values
    table.refuse(~np.isin(values, (0, 1)) & ~np.isnan(values), own, _NEITHER, advice)
    if blank := np.isnan(values).sum():
        table.notes.add(f"Column {own!r} is missing in {counted(blank, 'row')}, whose links were taken as doubtful.")
    return [own], values == 1


def scores(table: Table, names: Sequence[Hashable], doubtful: np.ndarray, categorical: Sequence[Any]) -> pd.DataFrame:
    """The match scores. A certain link needs none, and a missing one there is set to the doubtful links' mean."""
    columns = [encoding.learn(table, name, [table.find(one) for one in categorical]) for name in names]
    found = encoding.matrix(table, columns)
    # A certain link's score is not used, so it may be a code.
    codes.check(table, {one.name: found[one.name].where(doubtful).to_numpy() for one in columns if one.levels is None})
    for column in columns:
        missing = found[column.headings].isna().any(axis=1).to_numpy() & doubtful
        table.refuse(missing, column.name, "a missing score ({cell})", "Only a certain link may lack one. Fill it in.")
    for name in [column.name for column in columns if column.levels is None]:
        values = found[name].to_numpy()[doubtful]
        bulk = _bulk_spread(values)
        if values.std() > _SQUASHED * bulk:
            ranked = np.full(len(table), np.nan)
            ranked[doubtful] = bulk * _normal_scores(values)
            found[name] = ranked
            table.notes.add(f"The score {name!r} counts by its ranks, since its extreme values would drown the others.")
    return found.fillna(found[doubtful].mean()).fillna(0.0)


def _normal_scores(values: np.ndarray) -> np.ndarray:
    from scipy.special import ndtri  # slow to import

    return ndtri((pd.Series(values).rank().to_numpy() - 0.5) / len(values))


def _bulk_spread(values: np.ndarray) -> float:
    """The deviation of a Normal whose middle third is as wide as the densest third of the distinct values."""
    distinct = np.unique(values)
    steps = max(len(distinct) // 3, 1)
    return float(np.min(distinct[steps:] - distinct[:-steps], initial=np.inf)) / _MIDDLE_THIRD
