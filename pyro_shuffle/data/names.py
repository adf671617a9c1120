"""The user's own names for rows, columns and groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from pyro_shuffle.tables.encoding import Encoding
from pyro_shuffle.tables.formulas.design import Design
from pyro_shuffle.tables.predictors import Predictors
from pyro_shuffle.tables.sources import Sources


class Labels(NamedTuple):
    """The names that a pandas object came with, if any."""

    rows: pd.Index | None = None
    columns: pd.Index | None = None

    @classmethod
    def of(cls, value: Any) -> Labels:
        if isinstance(value, pd.DataFrame):
            return cls(value.index, value.columns)
        if isinstance(value, pd.Series):
            return cls(value.index, None if value.name is None else pd.Index([value.name]))
        return cls()

    def place(self, index: Sequence[int]) -> str:
        """Name a cell, such as "row 3, column 'age'"."""
        text = f"row {index[0]}"
        if self.rows is not None and not self.rows.equals(pd.RangeIndex(len(self.rows))):
            text += f" (label {self.rows[index[0] : index[0] + 1].tolist()[0]!r})"
        if len(index) == 2:
            text += f", column {index[1] if self.columns is None else self.columns.tolist()[index[1]]!r}"
        return text


@dataclass(frozen=True, eq=False)
class Names:
    """All that turns positions back into the user's own terms."""

    x: Labels
    y: Labels
    groups: pd.Index
    blocks: pd.Index | None = None  # of a linked table
    scores: Sequence[str] = ()  # the columns that predict a wrong link
    encoding: Encoding | None = None  # how the columns of a table became x, y and the extras
    weights: str | None = None  # the extra that holds the survey weights
    tables: Sources | None = None  # None for arrays
    predictors: Predictors | None = None  # if some features travel with the outputs, or have missing values

    @property
    def design(self) -> Design | None:
        """What the formula made of the columns, if there is one."""
        return None if self.encoding is None else self.encoding.design
