"""The user's tables with all their columns, for the analyses that follow a fit."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.tables.reading import typed
from pyro_shuffle.tables.table import Table


class Sources(NamedTuple):
    """A row for each fitted input, and one for each fitted output, in their order."""

    inputs: pd.DataFrame
    outputs: pd.DataFrame
    key: list[tuple[Hashable, Hashable]]  # each column's name among the inputs, and among the outputs
    shared: bool  # whether one table held both, so that both frames have all its columns

    @classmethod
    def of(cls, inputs: Table, outputs: Table, key: Sequence[tuple[Hashable, Hashable]], kept: np.ndarray) -> Sources:
        """With the inputs that are `kept`, and all the outputs."""
        frame = _frame(inputs)
        shared = inputs is outputs
        return cls(frame[kept].reset_index(drop=True), frame if shared else _frame(outputs), list(key), shared)


def _frame(table: Table) -> pd.DataFrame:
    """Of columns that share a name, which no fit can use, none is taken."""
    table = table.silent()
    names = table.frame.columns.drop_duplicates(keep=False)
    return pd.DataFrame({name: typed(table, name) for name in names}, index=pd.RangeIndex(len(table)))
