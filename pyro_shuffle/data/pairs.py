"""Make `Rows` from two tables and a linker's scored pairs."""

from __future__ import annotations

import numpy as np
import pandas as pd

from pyro_shuffle.data.candidates import Candidates
from pyro_shuffle.data.mismatch import Mismatch
from pyro_shuffle.data.records import table_rows
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import keys, records, sides
from pyro_shuffle.tables.notes import counted, listed
from pyro_shuffle.tables.options import names
from pyro_shuffle.tables.pairs import Pairs, Side, label_columns, rows_named
from pyro_shuffle.tables.roles import Roles
from pyro_shuffle.tables.table import Table


def candidate_rows(inputs: Table, outputs: Table, pairs: Pairs, roles: Roles) -> Rows:
    """All the records form one group, within which only the candidates can be linked."""
    sides.check_sources(pairs, inputs, outputs)
    if pairs.counts_from_one:
        inputs.notes.add(f"{listed(pairs.link)} count the tables' rows from 1, as fastLink does.")
    elif roles.row_labels is None:
        roles = roles._replace(row_labels=label_columns(pairs, inputs, outputs))
        called = "their index, or else by position from 0" if roles.row_labels is None else listed(roles.row_labels)
        inputs.notes.add(f"The pairs name the tables' rows by {called}. For another column, pass row_labels=....")
    chosen = records.prepare(inputs, outputs, roles)
    found = records.encode(inputs, outputs, roles, chosen, None)
    both = [
        Side(*side)
        for side in zip((inputs, outputs), records.row_labels(inputs, outputs, roles.row_labels), strict=True)
    ]
    for column, side in zip(pairs.link, both, strict=True):
        if all(side.table.find(name) is None for name in names(roles.row_labels)):
            sides.check_labels(pairs, column, side)
    of_inputs, of_outputs = rows_named(pairs, *both)
    sides.check_contents(pairs, both[0], both[1], found)

    is_possible = pairs.log_odds > -np.inf
    is_usable = is_possible & found.kept[of_inputs]
    if not is_usable.any():
        raise DataError(f"No pair of {pairs.table.name} has a probability above 0 and a complete input. Add some.")
    shape = (len(found.x), len(found.y))
    kept_inputs = (found.kept.cumsum() - 1)[of_inputs[is_usable]]
    candidates = Candidates.of(kept_inputs, of_outputs[is_usable], pairs.log_odds[is_usable], shape)
    _note(inputs, candidates, impossible=int((~is_possible).sum()), lost=int((is_possible & ~is_usable).sum()))

    group = keys.Keys([np.zeros(count, np.int64) for count in shape], pd.RangeIndex(1))
    return table_rows(inputs, found, group, Mismatch.of_every_pair(shape[0]), candidates)


def _note(table: Table, candidates: Candidates, impossible: int, lost: int) -> None:
    inputs, outputs = (np.count_nonzero(np.bincount(side)) for side in (candidates.inputs, candidates.outputs))
    table.notes.add(
        f"The {counted(len(candidates), 'candidate pair')} name {inputs:,} of "
        f"{counted(candidates.num_inputs, 'input')} and {outputs:,} of {counted(candidates.num_outputs, 'output')}. "
        "No other pair can be a link."
    )
    if impossible:
        table.notes.add(f"Left out as impossible: {counted(impossible, 'pair')} with a probability of 0.")
    if lost:
        table.notes.add(f"Left out with their incomplete inputs: {counted(lost, 'pair')}.")
