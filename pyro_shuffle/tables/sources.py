"""The user's tables with all their columns, for the analyses that follow a fit."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.tables import cells, spellings
from pyro_shuffle.tables.encoding import Column, Encoding
from pyro_shuffle.tables.reading import typed
from pyro_shuffle.tables.table import Table


class Sources(NamedTuple):
    """A row for each fitted input, and one for each fitted output, in their order."""

    inputs: pd.DataFrame
    outputs: pd.DataFrame
    key: list[tuple[Hashable, Hashable]]  # each column's name among the inputs, and among the outputs
    shared: bool  # whether one table held both, so that both frames have all its columns
    unused_inputs: Sequence[Hashable] = ()  # the columns that the user gave no role
    unused_outputs: Sequence[Hashable] = ()
    left_out: int = 0  # how many such columns a saved fit did without
    output_columns: Sequence[Hashable] = ()  # of a shared table: those that the user says came with the target

    @classmethod
    def of(
        cls,
        inputs: Table,
        outputs: Table,
        key: Sequence[tuple[Hashable, Hashable]],
        kept: np.ndarray,
        predictors: Sequence[Hashable],
        targets: Sequence[Hashable],
    ) -> Sources:
        """With the inputs that are `kept`, and all the outputs. `predictors` are the features, extras and weights."""
        shared = inputs is outputs
        left = _frame(inputs)
        right = left if shared else _frame(outputs)
        of_inputs = {*predictors, *(name for name, _ in key)}
        of_outputs = {*targets, *(name for _, name in key), *(name for name in predictors if name not in left)}
        if shared:
            of_inputs = of_outputs = of_inputs | of_outputs
        unused_inputs = [name for name in left if name not in of_inputs]
        unused_outputs = [name for name in right if name not in of_outputs]
        return cls(left[kept].reset_index(drop=True), right, list(key), shared, unused_inputs, unused_outputs)

    def without_unused(self, but: Collection[Hashable]) -> Sources:
        """The columns that have a role, and those of the inputs that `but` names."""
        dropped = [name for name in self.unused_inputs if name not in but]
        return self._replace(
            inputs=self.inputs.drop(columns=dropped),
            outputs=self.outputs.drop(columns=list(self.unused_outputs)),
            unused_inputs=[name for name in self.unused_inputs if name in but],
            unused_outputs=[],
            output_columns=[name for name in self.output_columns if name not in dropped],
            left_out=self.left_out + len(dropped) + (0 if self.shared else len(self.unused_outputs)),
        )

    def as_fitted(self, encoding: Encoding) -> Sources:
        """The same, with the text in each column that the fit used read as the fit read it."""
        inputs = _as_fitted(self.inputs, [*encoding.features, *encoding.extras])
        carried = [column for column in encoding.features if self.shared or column.name not in self.inputs]
        return self._replace(inputs=inputs, outputs=_as_fitted(self.outputs, [*encoding.targets, *carried]))


def _frame(table: Table) -> pd.DataFrame:
    """A named index counts as a column. Of columns that share a name, which no fit can use, none is taken."""
    table = table.silent()
    levels = [name for name in table.sheet.frame.index.names if name is not None and name not in table.frame]
    names = [*levels, *table.frame.columns.drop_duplicates(keep=False)]
    return pd.DataFrame({name: _column(table, name) for name in names}, index=pd.RangeIndex(len(table)))


def _column(table: Table, name: Hashable) -> pd.Series:
    """Text becomes objects with NaN, since other libraries' formulas stop at pandas' own type for it."""
    try:
        column = pd.Series(typed(table, name))
    except (TypeError, ValueError):  # a frame's cells may be any object
        return table.column(name)
    if isinstance(column.dtype, pd.StringDtype):
        return pd.Series(column.to_numpy(object, na_value=np.nan), dtype=object)
    return column


def _as_fitted(frame: pd.DataFrame, columns: Sequence[Column]) -> pd.DataFrame:
    """Spellings that the fit merged are one, and what it took as missing is NaN."""
    frame = frame.copy(deep=False)
    for column in columns:
        if column.name not in frame or pd.api.types.infer_dtype(frame[column.name]) != "string":
            continue
        text = frame[column.name]
        if column.levels is None:  # such as 1.1 beside 1.10, which might have been two labels
            frame[column.name] = pd.to_numeric(text, errors="coerce")
        else:
            labels = text.dropna().unique()
            places = spellings.places([cells.tidy(label) for label in labels], column.levels)
            levels = {label: column.levels[place] for label, place in zip(labels, places, strict=True) if place >= 0}
            frame[column.name] = text.map(levels)
    return frame
