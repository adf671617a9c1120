"""The user's two tables, joined by each of several drawn pairings."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.errors import DataError
from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.pooling.completions import Completion, completions_of
from pyro_shuffle.pooling.imputations import imputed_pairings
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.matches import labelled
from pyro_shuffle.posterior.rubin import UNSEEN
from pyro_shuffle.tables.notes import DataWarning, counted, listed
from pyro_shuffle.tables.options import names
from pyro_shuffle.tables.sources import Sources
from pyro_shuffle.threads import TURN

_JOINS = ("inner", "left", "outer")


def linked_tables(fit: Fit, n: int, how: str | None = None, output_columns: Any = None) -> list[pd.DataFrame]:
    """`n` frames with every column of both tables, in the inputs' order and under their labels.

    Args:
        how: for rows with no partner. "inner" leaves them out, "left" keeps such inputs, and "outer" such outputs
            too. None is "inner", with a warning if any row is left out.
        output_columns: if one table held both sides, its other columns that came with the target.
    """
    if n is None:
        raise ValueError("n is None. Give the number of tables, such as 20.")
    require_counts(n=n)
    if how is not None and how not in _JOINS:
        raise ValueError(f"how is {how!r}. Give one of {listed(_JOINS)}.")
    rows = fit.rows
    sides = _sides(rows, names(output_columns))
    drawn = _completions(fit, n)
    tables = np.stack([completion.table[: rows.num_inputs] for completion in drawn])
    _warn_of_limits(fit, tables, how)

    of_inputs, of_outputs = _new_names(sides)
    unseen = [] if rows.is_paired else _unseen(fit, of_inputs, of_outputs)
    frames = []
    for table, completion in zip(tables, drawn, strict=True):
        inputs, outputs = _joined_rows(table, rows.num_outputs, how or "inner")
        left = _rows_of(sides.inputs, inputs)
        right = _rows_of(sides.outputs, outputs)
        for name, donors in completion.donors.items():
            is_carried = rows.names.predictors is not None and name in rows.names.predictors.carried
            frame, source, own = (right, sides.outputs, outputs) if is_carried else (left, sides.inputs, inputs)
            is_drawn = (inputs < rows.num_inputs) & (own < len(source))
            places = np.where(is_drawn, donors[inputs % rows.num_inputs], own)
            frame[_spelt(name, source)] = _rows_of(source[_spelt(name, source)], places)
        if (inputs == rows.num_inputs).any():
            for name, other in sides.key:
                left[name] = left[name].astype(object).where(inputs < rows.num_inputs, right[other]).infer_objects()
        frame = pd.concat([left.rename(columns=of_inputs), right[list(of_outputs)].rename(columns=of_outputs)], axis=1)
        frame.index = pd.Index(labelled(inputs, rows.names.x.rows, rows.num_inputs), tupleize_cols=False).rename(None)
        frame.attrs = {UNSEEN: unseen} if unseen else {}
        frames.append(frame)
    return frames


def _completions(fit: Fit, n: int) -> list[Completion]:
    if fit.rows.names.predictors is None:
        return [Completion(table, {}) for table in imputed_pairings(fit, n).cpu().numpy()]
    if fit.linking is None:
        raise ValueError("This is the fit of the linking model. Ask your own model's fit for the linked tables.")
    return completions_of(fit, n)


def _warn_of_limits(fit: Fit, tables: np.ndarray, how: str | None) -> None:
    rows = fit.rows
    messages = []
    pairs = (tables < rows.num_outputs).sum(1).mean()
    if how is None and pairs < max(rows.num_inputs, rows.num_outputs):
        messages.append(
            f"A linked table has only the rows with a partner: on average {pairs:,.0f} of the {rows.num_inputs:,} "
            f"inputs and {rows.num_outputs:,} outputs. To keep the others, ask linked_tables for how='outer'."
        )
    if fit.is_mode and not rows.is_paired:
        messages.append(
            "A point estimate draws every table at the same parameters, so pooled intervals will be too narrow. Fit "
            "by ps.MCMC() for proper imputations."
        )
    if rows.names.tables is None and rows.names.encoding is not None:
        messages.append("The fit was saved without its tables, so the linked ones have only its encoded columns.")
    if rows.names.tables is not None and rows.names.tables.left_out:
        messages.append(
            f"The linked tables lack {counted(rows.names.tables.left_out, 'column')} that the fit did not read, and "
            "so did not save. To keep every column, use result.save(path, all_columns=True)."
        )
    with TURN:
        for message in messages:
            warnings.warn(message, DataWarning, stacklevel=4)


def _sides(rows: Rows, output_columns: list[Hashable]) -> Sources:
    """The columns that go with each input, and those that go with each output."""
    sources = rows.names.tables
    encoding = rows.names.encoding
    if output_columns and (sources is None or not sources.shared):
        raise DataError("output_columns is for data that came in one table. Here each column's side is known.")
    if sources is None or encoding is None:
        return _of_arrays(rows)
    sources = sources.as_fitted(encoding)
    if not sources.shared:
        return sources
    targets = [_spelt(column.name, sources.outputs) for column in encoding.targets]
    for name in output_columns:
        if name not in sources.outputs:
            raise DataError(f"output_columns names {name!r}, but the table has {listed(sources.outputs.columns, 20)}.")
        if name not in (*sources.unused_inputs, *sources.output_columns, *targets):
            raise DataError(f"output_columns names {name!r}, which the fit took as an input's. Leave it out.")
    moving = list(dict.fromkeys([*targets, *sources.output_columns, *output_columns]))
    return Sources(sources.inputs.drop(columns=moving), sources.outputs[moving], [], False)


def _spelt(name: Hashable, frame: pd.DataFrame) -> Hashable:
    """The frame's own name for a column that a formula may have written in another letter case."""
    return name if name in frame else next(own for own in frame if str(own).casefold() == str(name).casefold())


def _of_arrays(rows: Rows) -> Sources:
    assert rows.y is not None
    count = rows.num_inputs
    inputs = _columns(rows.x[:count], "x", rows.names.x.columns)
    outputs = _columns(rows.y[: rows.num_outputs], "y", rows.names.y.columns)
    for name, values in rows.extras.items():
        for own, column in _columns(values[:count], name, None).items():
            inputs[_free(own, inputs.columns)] = column
    key = _free("group", [*inputs, *outputs])
    labels = rows.names.groups.to_flat_index()
    inputs[key] = labels[rows.groups.of_input[:count].cpu().numpy()]
    outputs[key] = labels[rows.groups.of_output[: rows.num_outputs].cpu().numpy()]
    return Sources(inputs, outputs, [(key, key)], False)


def _columns(values: Tensor, stem: str, labels: pd.Index | None) -> pd.DataFrame:
    """With no labels, a vector is called `stem`, and the columns of a matrix are numbered from 0 after it."""
    array = values.cpu().numpy().reshape(len(values), values[0].numel())
    if labels is not None and labels.is_unique:
        return pd.DataFrame(array, columns=labels.to_flat_index())
    numbered = [f"{stem}{place}" for place in range(array.shape[1])]
    return pd.DataFrame(array, columns=[stem] if values.dim() == 1 else numbered)


def _free(name: Hashable, taken: Collection[Hashable]) -> Hashable:
    while name in taken:
        name = f"{name}_"
    return name


def _new_names(sides: Sources) -> tuple[dict[Hashable, Hashable], dict[Hashable, Hashable]]:
    """The name in a joined frame of each column of the inputs, and of each of the outputs' but the key's."""
    of_inputs: dict[Hashable, Hashable] = {name: name for name in sides.inputs}
    key = dict(sides.key)
    of_outputs: dict[Hashable, Hashable] = {name: name for name in sides.outputs if name not in key.values()}
    taken = {*of_inputs, *of_outputs}
    for name in of_inputs.keys() & of_outputs.keys():
        of_outputs[name] = _free(f"{name}_output", taken)
        if name not in key:
            of_inputs[name] = _free(f"{name}_input", taken)
    return of_inputs, of_outputs


def _unseen(fit: Fit, of_inputs: dict[Hashable, Hashable], of_outputs: dict[Hashable, Hashable]) -> list[str]:
    """The columns that the model which drew the pairs is sure not to have read."""
    rows = fit.rows
    sources = rows.names.tables
    if sources is None or rows.names.encoding is None:
        return []
    unread = set(sources.unused_inputs)
    if rows.is_linked:  # unlike a shuffle, a new output need not come from the row's own block
        unread |= set(rows.key_columns) - {column.name for column in rows.names.encoding.features}
    unseen = [new for name, new in of_inputs.items() if name in unread - set(fit.spare_columns)]
    unused_outputs = sources.unused_inputs if sources.shared else sources.unused_outputs
    return [str(name) for name in unseen + [new for name, new in of_outputs.items() if name in unused_outputs]]


def _joined_rows(table: np.ndarray, num_outputs: int, how: str) -> tuple[np.ndarray, np.ndarray]:
    """The input and the output of each joined row. A number past the last stands for none."""
    inputs = np.arange(len(table))
    if how == "inner":
        return inputs[table < num_outputs], table[table < num_outputs]
    if how == "left":
        return inputs, table
    spare = np.setdiff1d(np.arange(num_outputs), table)
    return np.concatenate([inputs, np.full(len(spare), len(table))]), np.concatenate([table, spare])


def _rows_of(frame: pd.DataFrame, places: np.ndarray) -> pd.DataFrame:
    return frame.reindex(places).reset_index(drop=True)
