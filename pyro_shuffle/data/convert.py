"""Turn what users pass into checked tensors, with errors that name the argument and the row."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.data.names import Labels
from pyro_shuffle.data.scaling import chunks
from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import limits
from pyro_shuffle.tables.notes import DataWarning, and_more
from pyro_shuffle.tables.table import to_pandas
from pyro_shuffle.threads import TURN


def is_mapped(value: Any) -> bool:
    """Whether `value` lies in a file, in a form that torch can read where it is."""
    in_file = isinstance(value, np.memmap) and value.filename is not None
    return in_file and value.dtype in (np.float32, np.float64) and min(value.strides, default=-1) >= 0


def wrap(array: np.ndarray) -> Tensor:
    """A tensor on the memory of an array that may be read-only."""
    with TURN, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def numbers(value: Any, argument: str) -> Tensor:
    """A copy of `value` with at least one dimension, in float64, int64 or bool unless it was a float tensor."""
    if shape := getattr(value, "shape", None):
        limits.check_size(argument, shape[0], math.prod(shape[1:]), limits.MAP_IT)
    if isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value):
        if len({item.shape for item in value}) > 1:
            raise DataError(f"{argument} has rows of different lengths. Give every row the same shape.")
        value = torch.stack(list(value))
    tensor = value.detach().clone() if isinstance(value, Tensor) else torch.from_numpy(_array(value, argument))
    if tensor.is_complex():
        raise DataError(f"{argument} holds complex numbers. Pass its real and imaginary parts as columns.")
    if tensor.dim() == 0:
        raise DataError(f"{argument} is a single value. Pass one value for each row.")
    if tensor.is_floating_point():
        return tensor if tensor.dtype == torch.float64 else tensor.float()
    return tensor if tensor.dtype == torch.bool else tensor.long()


def _array(value: Any, argument: str) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(object), np.nan)
    if isinstance(value, pd.DataFrame):
        for name, column in value.items():
            if column.dtype.kind in "mM":
                raise DataError(f"{argument} has dates in column {name!r}. Convert them to numbers.")
        if len(set(value.dtypes)) > 1 and all(dtype.kind in "biuf" for dtype in value.dtypes):
            value = value.to_numpy(float, na_value=np.nan)  # and not by way of Python objects
    try:
        array = np.array(value, order="C")
    except ValueError as error:
        raise DataError(f"{argument} has rows of different lengths. Give every row the same shape.") from error
    if array.dtype.kind in "bc":
        return array
    if array.dtype.kind in "iuf":
        return array.astype(np.float64 if array.dtype.kind == "f" else np.int64, copy=False)
    if array.dtype.kind in "mM" or array.ndim == 0:
        raise DataError(
            f"{argument} must be an array, tensor or frame of numbers, not {type(value).__name__} "
            f"of {array.dtype}. Convert it to numbers."
        )
    array = np.array(value, dtype=object)  # afresh, since one string in a list turns its numbers to text
    array = np.where(pd.isna(array), np.nan, array)
    for index, cell in np.ndenumerate(array):
        if isinstance(cell, str | bytes) or not hasattr(cell, "__float__"):
            raise DataError(
                f"{argument} has {cell!r} at {Labels.of(value).place(index)}, which is not a number. Convert "
                "the column to numbers; for categories, use Data.from_tables."
            )
    return array.astype(np.float64)


def refuse(bad: Tensor, argument: str, labels: Labels, problem: str, advice: str, start: int = 0) -> None:
    """Raise for the first cell that `bad` marks. Its rows count from `start`."""
    if bad.any():
        cells = bad.nonzero()
        cells[:, 0] += start
        more = and_more(len(cells))
        raise DataError(f"{argument} has {problem} at {labels.place(cells[0].tolist())}{more}. {advice}")


def inputs(value: Any, argument: str) -> Tensor:
    """Numbers with none missing or infinite."""
    return _finite(numbers(value, argument), argument, Labels.of(value))


def _finite(tensor: Tensor, argument: str, labels: Labels) -> Tensor:
    start = 0
    for part in chunks(tensor):
        if not part.isfinite().all():
            advice = (
                "Inputs must be complete: impute it, as Data.from_tables does for features with impute=True. Dropping "
                "the row would leave its output in the group."
            )
            refuse(part.isnan(), argument, labels, "a missing value", advice, start)
            refuse(part.isinf(), argument, labels, "an infinite value", "Replace it with a finite number.", start)
        start += len(part)
    return tensor


def features(value: Any, argument: str = "x") -> Tensor:
    """The inputs x as (N, ...); a vector is one column. A memory-mapped array stays in its file."""
    if is_mapped(value):
        limits.check_size(argument, len(value), 0, "")
        x = _finite(wrap(value), argument, Labels())
    else:
        x = inputs(value, argument)
        if isinstance(value, np.memmap) and value.filename is not None:
            message = f"{argument} was copied into memory. To stay in its file it must be float32 or float64, in order."
            with TURN:
                warnings.warn(message, DataWarning, stacklevel=3)
    columns = Labels.of(value).columns
    if columns is not None and columns.has_duplicates:
        raise DataError(f"{argument} has two columns named {columns[columns.duplicated()][0]!r}. Rename one.")
    return x[:, None] if x.dim() == 1 else x


def outputs(value: Any, argument: str = "y") -> Tensor:
    """The outputs y as (N,) or (N, q), where NaN is a missing output."""
    y, labels = numbers(value, argument), Labels.of(value)
    if y.dim() > 2 or (y.dim() == 2 and y.shape[1] == 0):
        raise DataError(f"{argument} has shape {tuple(y.shape)}. Pass (N,) or (N, q); for sets, use Data.from_sets.")
    refuse(y.isinf(), argument, labels, "an infinite value", "Replace it; NaN marks a missing output.")
    return y


def named(values: Any) -> dict[str, Any]:
    values = to_pandas(values)
    if values is not None and not isinstance(values, Mapping | pd.DataFrame):
        raise DataError("extras must map names to values, such as extras={'years': years}.")
    return {} if values is None else {name: to_pandas(value) for name, value in values.items()}


def extras(values: Mapping[str, Any] | None, rows: int) -> dict[str, Tensor]:
    """Named tensors with one entry for each of `rows` inputs."""
    checked = {}
    for name, value in named(values).items():
        checked[name] = inputs(value, f"extras[{name!r}]")
        same_length(f"extras[{name!r}]", len(checked[name]), rows)
    return checked


def group_codes(labels: Any, rows: int) -> tuple[np.ndarray, pd.Index]:
    """Each row's group as a code from 0, in order of first appearance, and the codes' labels."""
    if isinstance(labels, Tensor):
        labels = labels.detach().cpu().numpy()
    if isinstance(labels, pd.MultiIndex):
        labels = labels.to_flat_index()
    if isinstance(labels, pd.DataFrame):
        labels = labels.iloc[:, 0] if labels.shape[1] == 1 else labels.to_numpy()
    if not pd.api.types.is_list_like(labels) or getattr(labels, "ndim", 1) != 1:
        raise DataError("groups must hold one label for each row, such as a column of site names.")
    same_length("groups", len(labels), rows)
    codes, names = pd.factorize(pd.Series(labels))
    advice = "Give each row a label; a label that no other row has makes a paired row."
    refuse(torch.from_numpy(codes < 0), "groups", Labels.of(labels), "a missing label", advice)
    return codes, names


def same_length(argument: str, length: int, rows: int) -> None:
    if length != rows:
        raise DataError(
            f"{argument} has {length:,} rows but x has {rows:,}. Give one for each row of x"
            + (", or use Data.from_sets for sets whose two sizes differ." if argument == "y" else ".")
        )


def join_sets(sets: Any, argument: str) -> tuple[Any, np.ndarray]:
    """Concatenate a sequence of sets, and give their sizes."""
    if isinstance(sets, np.ndarray | Tensor) and sets.ndim >= 2:
        count, size, *cell = sets.shape
        return sets.reshape(count * size, *cell), np.full(count, size)
    if isinstance(sets := to_pandas(sets), pd.DataFrame):
        return join_sets(sets.to_numpy(), argument)
    if not pd.api.types.is_list_like(sets) or not all(pd.api.types.is_list_like(to_pandas(s)) for s in sets):
        raise DataError(f"{argument} must be an array of shape (n, K, ...) or a list of sets.")
    sizes = np.array([len(one) for one in sets], dtype=np.int64)
    filled = {index: to_pandas(one) for index, one in enumerate(sets) if len(one)}
    if not filled:
        raise DataError(f"{argument} is empty. Pass at least one set that has rows.")
    if all(isinstance(one, pd.DataFrame | pd.Series) for one in filled.values()):
        columns = {i: list(one.columns) for i, one in filled.items() if isinstance(one, pd.DataFrame)}
        for index, names in columns.items():
            if set(names) != set(first := next(iter(columns.values()))):
                raise DataError(
                    f"{argument}[{index}] has the columns {names}, but the first set has {first}. Give every "
                    "set the same columns."
                )
        joined = pd.concat(filled.values())
        return (joined if joined.index.is_unique else joined.reset_index(drop=True)), sizes
    parts = {index: numbers(one, f"{argument}[{index}]") for index, one in filled.items()}
    cell = next(iter(parts.values())).shape[1:]
    for index, part in parts.items():
        if part.shape[1:] != cell:
            raise DataError(
                f"{argument}[{index}] has rows of shape {tuple(part.shape[1:])}, but the first set's are "
                f"{tuple(cell)}. Give every set the same columns."
            )
    tensor = torch.cat(list(parts.values()))
    return (tensor if any(isinstance(one, Tensor) for one in sets) else tensor.numpy()), sizes


def checked_sets(check: Callable[[Any, str], Tensor], joined: Any, sizes: np.ndarray, argument: str) -> Tensor:
    """`check` on the result of `join_sets`. An error names the set, and the row within it."""
    try:
        return check(joined, argument)
    except DataError:
        rows = getattr(joined, "iloc", joined)
        for index, end in enumerate(sizes.cumsum()):
            check(rows[end - sizes[index] : end], f"{argument}[{index}]")
        raise
