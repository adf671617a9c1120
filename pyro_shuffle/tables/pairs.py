"""A linker's table of scored pairs: which rows each one names, and its log odds."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import cells, numbers
from pyro_shuffle.tables.notes import Notes, and_more, counted, listed
from pyro_shuffle.tables.options import Values, names
from pyro_shuffle.tables.reading import open_tables
from pyro_shuffle.tables.table import Table

_PROBABILITIES = ("match_probability", "posterior", "probability")
_IN_BITS = "match_weight"  # Splink's
_FROM_ONE = {"inds.a", "inds.b", "inds_a", "inds_b"}  # fastLink's row numbers
_SHARED_OPTIONS = ("encoding", "sep", "decimal")
_ROUNDING = 1e-9  # by which a probability may exceed 1
_INFINITIES = {"inf": 1, "+inf": 1, "infinity": 1, "-inf": -1, "-infinity": -1}


class Pairs(NamedTuple):
    table: Table
    link: tuple[Hashable, Hashable]  # the columns that name an input, and an output
    log_odds: np.ndarray  # natural ones, which may be infinite
    levels: tuple[Hashable, ...] = ()  # their own names, if `link` stands for the levels of an index

    @property
    def counts_from_one(self) -> bool:
        return set(self.link) <= _FROM_ONE


def read_pairs(
    source: Any, link: Any, probability: Any, log_odds: Any, notes: Notes, options: Mapping[str, Any]
) -> Pairs:
    """`options` are those for reading the two tables. A few hold for this one too, if they have one value for both."""
    if probability is not None and log_odds is not None:
        raise DataError("probability=... and log_odds=... both name the pairs' scores. Leave one out.")
    if hasattr(source, "as_pandas_dataframe"):  # what Splink's predict() returns
        source = source.as_pandas_dataframe()
    if isinstance(source, pd.MultiIndex):
        raise DataError(
            "pairs has no scores. Pass a Series of probabilities on that index, as classifier.prob() gives."
        )
    if isinstance(source, pd.Series):
        source = source.to_frame(next(name for name in (probability, log_odds, "probability") if name is not None))
    levels: tuple[Hashable, ...] = ()
    if link is None:
        levels = _levels(source)
        link = ["first level", "second level"]
        source = source.rename_axis(link).reset_index()
    link = names(link)
    if len(link) != 2 or link[0] == link[1]:
        raise DataError("link=... names two columns of the pairs: that of the inputs' rows, and that of the outputs'.")
    shared = {name: options[name] for name in _SHARED_OPTIONS if len(names(options.get(name))) == 1}
    (table,) = open_tables({"pairs": source}, Values(), shared, [link])
    if not len(table):
        raise DataError(f"{table.name} is empty. It needs at least one pair.")
    for line, is_urgent in table.notes.lines.items():
        notes.add(line, is_urgent)
    table.notes = notes
    left, right = table.require(link, "named in link=...")
    if probability is None and log_odds is None:
        probability, log_odds = _usual_scores(table, (left, right))
    scores = _logits(table, probability) if log_odds is None else _log_odds(table, log_odds)
    return Pairs(table, (left, right), scores, levels)


def _levels(source: Any) -> tuple[Hashable, ...]:
    """recordlinkage names a pair by the two levels of an index."""
    if not isinstance(source, pd.DataFrame) or source.index.nlevels != 2:
        raise DataError(
            "Say which columns of the pairs name an input and an output, in that order, with link=.... Splink's are "
            "unique_id_l and unique_id_r, and fastLink's are inds.a and inds.b."
        )
    return tuple(source.index.names)


def _usual_scores(table: Table, link: tuple[Hashable, Hashable]) -> tuple[Hashable | None, Hashable | None]:
    """The column of probabilities, or else that of log odds."""
    for name in _PROBABILITIES:
        if table.find(name) is not None:
            return name, None
    if table.find(_IN_BITS) is not None:
        return None, _IN_BITS
    if [str(name) for name in table.frame if name not in link] == ["0"]:  # pandas' name for recordlinkage's Series
        return "0", None
    raise DataError(
        f"Name the pairs' scores with probability=... or log_odds=.... {table.name} has {listed(table.frame, 12)}."
    )


def _logits(table: Table, column: Hashable) -> np.ndarray:
    (name,) = table.require([column], "the probabilities")
    values = numbers.read(table, name).values
    table.refuse(np.isnan(values), name, "a missing probability ({cell})", "Fill it in, or remove the pair.")
    advice = "Give shares, not percentages; or name a column of log odds with log_odds=...."
    table.refuse((values < 0) | (values > 1 + _ROUNDING), name, "{cell}, which is no probability,", advice)
    values = values.clip(max=1)
    with np.errstate(divide="ignore"):
        return np.log(values) - np.log1p(-values)


def _log_odds(table: Table, column: Hashable) -> np.ndarray:
    (name,) = table.require([column], "the log odds")
    if str(name).lower() in _PROBABILITIES:
        raise DataError(
            f"Column {name!r} of {table.name} holds probabilities, not log odds. Pass probability={name!r}."
        )
    if table.column(name).dtype.kind in "iuf":
        values = table.column(name).to_numpy(float, na_value=np.nan)
    else:
        signs = table.text(name).str.lower().map(_INFINITIES).to_numpy(float, na_value=np.nan)
        values = np.where(np.isnan(signs), numbers.readable(table, name).values, signs * np.inf)
    table.refuse(np.isnan(values), name, "{cell}, which is not a number,", "Fill it in, or remove the pair.")
    if str(name).lower() != _IN_BITS:
        return values
    table.notes.add(f"Column {name!r} holds logarithms to the base 2, as Splink's does.")
    return values * math.log(2)


def label_columns(pairs: Pairs, inputs: Table, outputs: Table) -> list[Hashable] | None:
    """The tables' columns that the link's names point to, such as unique_id for unique_id_l. None if there are none."""
    left, right = map(str, pairs.levels or pairs.link)
    stems = [name.rpartition("_")[0] for name in (left, right)]
    for first, second in ((left, right), (right, left), stems):
        if first and inputs.find(first) is not None and outputs.find(second) is not None:
            return list(dict.fromkeys([first, second]))
    return None


class Side(NamedTuple):
    """A table's rows, as the pairs may name them."""

    table: Table
    labels: pd.Index

    def find(self, pairs: Pairs, column: Hashable) -> np.ndarray:
        """The row that each cell of a column of the pairs names, or -1."""
        labels = pd.Index(self.table.positions + 1) if pairs.counts_from_one else self.labels
        cell_codes, distinct = pd.factorize(pairs.table.column(column))
        if labels.dtype.kind in "iuf" and distinct.dtype.kind not in "iuf":
            distinct = _as_numbers(distinct)
        if labels.dtype.kind in "iuf" and distinct.dtype.kind in "iuf":
            found = labels.get_indexer(distinct)
        else:
            known = _spelt(labels)
            rows = pd.Series(np.arange(len(known)), known)[~known.duplicated(keep=False)]
            found = rows.reindex(_spelt(distinct), fill_value=-1).to_numpy()
        return np.append(found, -1)[cell_codes]


def _as_numbers(labels: pd.Index) -> pd.Index:
    """Text as numbers, if all of it is such: R writes 100000 as 1e+05, and pandas may write 35 as 35.0."""
    text = cells.text(pd.Series(labels.to_flat_index()))
    if not cells.fits(text, r"-?(0|[1-9][0-9]{0,14})([.][0-9]+)?(e[+][0-9]+)?").all():
        return labels
    return pd.Index(text.to_numpy(float))


def _spelt(labels: pd.Index) -> pd.Index:
    if labels.dtype.kind == "f" and not (labels % 1).any():
        labels = labels.astype(np.int64)
    return pd.Index(cells.text(pd.Series(labels.to_flat_index())).to_numpy(object, na_value=""))


def rows_named(pairs: Pairs, inputs: Side, outputs: Side) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's row in either table. An unknown label and a repeated pair are errors."""
    table = pairs.table
    left, right = pairs.link
    found = inputs.find(pairs, left), outputs.find(pairs, right)
    if (found[0] < 0).any() or (found[1] < 0).any():
        unknown = np.mean([rows < 0 for rows in found])
        if np.mean([inputs.find(pairs, right) < 0, outputs.find(pairs, left) < 0]) < unknown / 10:
            raise swapped(pairs, f"the labels in {left!r} are those of {outputs.table.name}, the outputs' table")
    for column, side, rows in zip(pairs.link, (inputs, outputs), found, strict=True):
        if (rows < 0).any():
            advice = _advice(pairs, side, table.text(column).iloc[rows.argmin()])
            table.refuse(rows < 0, column, f"{{cell}}, which is no row of {side.table.name},", advice)

    repeated = pd.Index(found[0] * len(outputs.labels) + found[1]).duplicated()
    if repeated.any():
        row = int(repeated.argmax())
        first = int(((found[0] == found[0][row]) & (found[1] == found[1][row])).argmax())
        pair = listed([table.column(column).iloc[row] for column in pairs.link])
        more = and_more(repeated.sum())
        raise DataError(
            f"{table.name} repeats the pair ({pair}) of {table.place(first)} at {table.place(row)}{more}. Keep one "
            "score for each pair, such as its highest."
        )
    return found


def _advice(pairs: Pairs, side: Side, unknown: Any) -> str:
    if pairs.counts_from_one:
        return f"fastLink counts its {counted(len(side.labels), 'row')} from 1. Pass the table that was linked."
    called = f"Its rows are called {listed(side.labels, 3)}."
    if isinstance(unknown, str) and unknown.lstrip("0") in _spelt(side.labels).str.lstrip("0"):
        return f"{called} One side has lost its leading zeros: read the labels as text in every table."
    return f"{called} Remove such pairs if you left those rows out, or name the rows with row_labels=...."


def swapped(pairs: Pairs, reason: str) -> DataError:
    left, right = map(str, pairs.link)
    way = f"Name the inputs' column first: pass link={[right, left]!r}."
    if pairs.levels:
        way = "The first level of the index must name the inputs: pass pairs.swaplevel()."
    return DataError(f"The sides of {pairs.table.name} are swapped: {reason}. {way}")
