"""Whether a linker's pairs name the outputs where they should name the inputs.

If both tables number their rows alike, no label gives that away, and the fit would find no relation at all. Splink's
left side is the table whose name sorts first, so the slip is a common one.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables.notes import listed
from pyro_shuffle.tables.pairs import Pairs, Side, swapped
from pyro_shuffle.tables.records import Records
from pyro_shuffle.tables.table import Table

_SOURCE = "source_dataset"  # Splink's name for the table that a record is from
_FEWEST = 10  # pairs, to judge by
_MOST = 20_000
_MOST_FEATURES = 50
_CHANCE = 1e-7  # that unrelated rows seem as related as swapped ones must
_AGREEMENT = 0.4  # by which the share of equal cells must be higher if swapped


def check_sources(pairs: Pairs, inputs: Table, outputs: Table) -> None:
    """By the names that Splink gives the two tables."""
    columns = [pairs.table.find(_SOURCE + str(column)[-2:]) for column in pairs.link]
    if None in columns or columns[0] == columns[1]:
        return
    sources = [pd.unique(pairs.table.column(column)) for column in columns]
    if max(map(len, sources)) > 1:
        raise DataError(
            f"{pairs.table.name} mixes pairs of several tables: {columns[0]!r} holds {listed(sources[0])}, and "
            f"{columns[1]!r} holds {listed(sources[1])}. Keep those that join the inputs to the outputs."
        )
    first, second = (str(source[0]) for source in sources)
    is_as_given = _is_called(inputs, first) or _is_called(outputs, second)
    if not is_as_given and _is_called(inputs, second) and _is_called(outputs, first):
        raise swapped(pairs, f"{pairs.link[0]!r} names rows of {first!r}, which is the outputs' table")


def _is_called(table: Table, source: str) -> bool:
    if (column := table.find(_SOURCE)) is not None:
        return bool((table.text(column) == source).all())
    return source.casefold() in Path(table.name).stem.casefold()


def check_contents(pairs: Pairs, inputs: Side, outputs: Side, found: Records) -> None:
    """By the rows of the likeliest pairs: whether they agree in the columns that both tables have, and are related."""
    left, right = pairs.link
    best = np.argsort(-pairs.log_odds, kind="stable")[: min(len(inputs.labels) // 2, len(outputs.labels) // 2, _MOST)]
    given = inputs.find(pairs, left)[best], outputs.find(pairs, right)[best]
    other = inputs.find(pairs, right)[best], outputs.find(pairs, left)[best]
    if len(best) < _FEWEST or min(rows.min() for rows in other) < 0:
        return
    for name in inputs.table.frame.columns.drop_duplicates(keep=False):
        if list(outputs.table.frame.columns).count(name) == 1:
            texts = [side.table.text(name).to_numpy(object, na_value=np.nan) for side in (inputs, outputs)]
            as_given, if_swapped = (np.mean(texts[0][rows[0]] == texts[1][rows[1]]) for rows in (given, other))
            if if_swapped > as_given + _AGREEMENT:
                shares = f"in {as_given:.0%} of the likeliest pairs, and the other way round in {if_swapped:.0%}"
                raise swapped(pairs, f"the two tables agree on {name!r} {shares}")
    if_swapped = _surprise(found, *other)
    if if_swapped > -np.log(_CHANCE) and _surprise(found, *given) < if_swapped / 4:
        raise swapped(pairs, "the target follows the features only if the likeliest pairs are read the other way round")


def _surprise(found: Records, inputs: np.ndarray, outputs: np.ndarray) -> float:
    """Minus the log p-value, roughly, of a regression of the target's ranks on the features, in those rows."""
    from scipy.special import gammaincc

    y = pd.DataFrame(found.y).iloc[outputs, 0].to_numpy()
    usable = found.kept[inputs] & ~np.isnan(y)
    x = found.x.iloc[(found.kept.cumsum() - 1)[inputs[usable]], :_MOST_FEATURES]
    x = x.rank().fillna(len(x) / 2).to_numpy() - (len(x) + 1) / 2
    y = pd.Series(y[usable]).rank().to_numpy() - (len(x) + 1) / 2
    if not x.size or not y.any():
        return 0.0
    statistic = len(y) * np.square(x @ np.linalg.lstsq(x, y, rcond=None)[0]).sum() / np.square(y).sum()
    p_value = gammaincc(x.shape[1] / 2, statistic / 2)
    return float(-np.log(p_value) if p_value > 0 else statistic / 2)
