"""The levels of a formula's group effects, in the fitted rows and in new ones."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import cells, encoding, spellings
from pyro_shuffle.tables.formulas.design import Design, GroupEffect, Variables, learn_matrix, left_unexplained
from pyro_shuffle.tables.formulas.syntax import Formula
from pyro_shuffle.tables.notes import counted, listed
from pyro_shuffle.tables.table import Table

_MOST_COLUMNS = 12  # of one group effect

Groupings = Mapping[str, pd.Categorical]


def read_fitted(table: Table, formula: Formula, categorical: Collection[Hashable]) -> dict[str, pd.Categorical]:
    """The grouping columns. They hold labels, even if those are numbers."""
    found = {}
    for name in formula.groupings:
        own = table.find(name)
        known = encoding.categories(table, own, own not in categorical and not table.is_as_written(own))
        found[name] = _labels(table, own, known)
    return found


def read_new(table: Table, design: Design) -> dict[str, pd.Categorical]:
    known: dict[str, dict[str, None]] = {}
    for group in design.groups:
        for place, name in enumerate(group.by):
            known.setdefault(name, {}).update(dict.fromkeys(level[place] for level in group.levels))
    role = "a fitted grouping; for a level in general, fill it with a label that was not fitted"
    own = {name: table.require([name], role)[0] for name in known}
    return {name: _labels(table, own[name], list(labels)) for name, labels in known.items()}


def _labels(table: Table, name: Hashable, known: list[str]) -> pd.Categorical:
    """A column's labels, spelt as the `known` ones where they are such. Those come first among its categories."""
    written = spellings.written(table, name, markers=not any(label.lower() in cells.MISSING for label in known))
    places = spellings.places(written.labels, known)
    new = list(written.labels[places < 0])
    places[places < 0] = len(known) + np.arange(len(new))
    return pd.Categorical.from_codes(np.append(places, -1)[written.codes], pd.Index([*known, *new], dtype=object))


def learn(table: Table, formula: Formula, groupings: Groupings, variables: Variables, rows: int) -> list[GroupEffect]:
    groups: list[GroupEffect] = []
    for term in formula.groups:
        name = ":".join(term.by)
        distinct = np.unique(np.column_stack([groupings[column].codes for column in term.by]), axis=0)
        labels = [groupings[column].categories[distinct[:, place]] for place, column in enumerate(term.by)]
        levels = [list(level) for level in zip(*labels, strict=True)]
        earlier = [group for group in groups if set(group.by) == set(term.by)]
        matrix = learn_matrix(term.terms, variables, rows)
        own_name = f"{name}_{len(earlier) + 1}" if earlier else name
        group = GroupEffect(own_name, list(term.by), levels, matrix, term.correlated, [])
        if twice := [column for other in earlier for column in other.columns if column in group.columns]:
            raise DataError(
                f"The formula gives {twice[0]!r} an effect for each {name} twice. Put all in one bracket, or begin "
                f"the later one with 0, as in (1 | {name}) + (0 + age | {name})."
            )
        if any(other.name == own_name for other in groups):
            raise DataError(f"Two group effects would be named {own_name!r}. Rename that column.")
        if len(levels) < 2:
            raise DataError(f"The grouping {name!r} of {table.name} has one level. Leave its effect out.")
        if not 0 < len(group.columns) <= _MOST_COLUMNS:
            raise DataError(
                f"The formula gives each {name} {len(group.columns):,} effects, and there must be 1 to "
                f"{_MOST_COLUMNS}. For a column of many categories, write (1 | {name}:column)."
            )
        spreads = left_unexplained(group.values(variables, rows))
        groups.append(group._replace(spreads=np.where(spreads > 0, spreads, 1).tolist()))
        table.notes.add(f"Each of the {len(levels):,} levels of {name} has its own {listed(group.columns, 12)}.")
    return groups


def note_single_rows(table: Table, design: Design, rows: int) -> None:
    for group in design.groups:
        if len(group.levels) == rows:
            line = (
                f"Each level of {':'.join(group.by)} has one row. Its effect can be told from the noise only under a "
                "likelihood with no spread of its own, such as the Poisson."
            )
            table.notes.add(line, urgent=True)


def codes(group: GroupEffect, groupings: Groupings) -> np.ndarray:
    """Each row's level, as its place among the fitted ones. New levels follow those, in order of first appearance."""
    known = [tuple(level) for level in group.levels]
    rows = list(zip(*(np.asarray(groupings[name]) for name in group.by), strict=True))
    return pd.factorize(pd.Series([*known, *rows]))[0][len(known) :].astype(np.int64)


def note_new_levels(table: Table, design: Design, groupings: Groupings, extras: Mapping[str, np.ndarray]) -> None:
    for group in design.groups:
        new = extras[group.level_extra] >= len(group.levels)
        if new.any():
            levels = zip(*(np.asarray(groupings[name])[new] for name in group.by), strict=True)
            line = (
                f"In {counted(new.sum(), 'row')} of {table.name}, {':'.join(group.by)} has a level that was not "
                f"fitted: {listed(dict.fromkeys(map(':'.join, levels)), 3)}. Its effects come from their population."
            )
            table.notes.add(line, urgent=True)
