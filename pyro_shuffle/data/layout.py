"""Lay checked numbers out as `Rows`: square the groups up, and estimate what a false pair's output looks like."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.data import convert
from pyro_shuffle.data.background import background_log_density
from pyro_shuffle.data.candidates import Candidates
from pyro_shuffle.data.locality import local_log_ratio
from pyro_shuffle.data.mismatch import Mismatch
from pyro_shuffle.data.names import Labels, Names
from pyro_shuffle.data.rows import Outputs, Rows
from pyro_shuffle.data.scaling import Moments, Scaling, value_ranks
from pyro_shuffle.errors import DataError
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.tables import limits


class Storage(NamedTuple):
    """Where the numbers are kept, and how. By default in float64 on the CPU."""

    dtype: torch.dtype | None = None  # None: in float64, and shown in torch's default dtype outside `fit`
    device: torch.device = torch.device("cpu")
    mapped: bool = False

    @classmethod
    def of(cls, given_x: Any, given_y: Any, x: Tensor, y: Tensor | None) -> Storage:
        """That of the first of the user's arguments that is a tensor, or of a memory-mapped x."""
        if convert.is_mapped(given_x):
            return cls(x.dtype, x.device, mapped=True)
        tensors = [value for value, given in ((x, given_x), (y, given_y)) if isinstance(given, Tensor)]
        floats = [value.dtype for value in tensors if value is not None and value.is_floating_point()]
        device = x.device if y is None or isinstance(given_x, Tensor) else y.device
        return cls(floats[0] if floats else None, device)


def lay_out(
    x: Tensor,
    y: Tensor | None,
    of_input: np.ndarray,
    of_output: np.ndarray,
    names: Names,
    storage: Storage,
    extras: Mapping[str, Any] | None = None,
    mismatch: Mismatch | None = None,
    notes: Sequence[str] = (),
    candidates: Candidates | None = None,
) -> Rows:
    """`of_input` and `of_output` give each row's group, as a place in `names.groups`."""
    if not len(x) or not len(of_output):
        raise DataError(f"{'y' if len(x) else 'x'} is empty. Pass at least one row.")
    dtype = storage.dtype or torch.float64

    def store(value: Tensor) -> Tensor:
        return value.to(storage.device, dtype if value.is_floating_point() else value.dtype)

    x = x.to(storage.device, dtype)
    checked = {name: store(value) for name, value in convert.extras(extras, len(x)).items()}
    num_inputs = len(x)
    num_outputs = len(of_output)
    if candidates is not None:  # in their one group, each record has a filler of its own
        of_input = of_output = np.zeros(num_inputs + num_outputs, np.int64)
    of_input, of_output = _with_fillers(of_input, of_output, len(names.groups))
    total = len(of_input)
    if total > num_inputs:
        _check_fillers(x, total, storage)
    source = torch.arange(total, device=storage.device)
    real = source < num_inputs
    source = source * real  # a filler repeats row 0
    padded_x = x[source] if total > num_inputs else x
    mismatch = mismatch and mismatch.map(lambda value: store(value)[source])

    padded_y = None
    outputs = None
    y_moments = Moments(x.new_zeros(()), x.new_ones(()))
    ranks = np.arange(total)
    if y is not None:
        y = y.to(storage.device, dtype)
        padded_y = torch.cat([y, y.new_full((total - num_outputs, *y.shape[1:]), torch.nan)])
        outputs = _outputs(padded_y, names.y, with_background=total > num_inputs or mismatch is not None)
        outputs = _localised(outputs, x, padded_y, of_input, of_output, mismatch)
        y_moments = Moments.of(y)
        ranks = value_ranks(padded_y.cpu().numpy())
    groups = Groups.build(*map(torch.from_numpy, (of_input, of_output, ranks))).to(storage.device)
    extras_moments = {name: Moments.of(value) for name, value in checked.items()}
    return Rows(
        x=padded_x,
        extras={name: value[source] for name, value in checked.items()},
        group_codes=groups.of_input,
        real=real if total > num_inputs else None,
        mismatch=mismatch,
        y=padded_y,
        outputs=outputs,
        groups=groups,
        num_group_codes=groups.count,
        num_inputs=num_inputs,
        num_outputs=num_outputs,
        scaling=Scaling(
            Moments.of(x), y_moments, extras_moments, padded_x[:num_inputs], padded_y, mismatch, checked, groups
        ),
        names=names,
        notes=tuple(notes),
        candidates=candidates,
        mapped=storage.mapped,
        follows_default_dtype=storage.dtype is None,
    )


def _with_fillers(of_input: np.ndarray, of_output: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Both sides' groups, each followed by those of the fillers that make it as large as the other."""
    spare = np.bincount(of_output, minlength=count) - np.bincount(of_input, minlength=count)
    filler_inputs = np.repeat(np.arange(count), spare.clip(min=0))
    filler_outputs = np.repeat(np.arange(count), (-spare).clip(min=0))
    return np.concatenate([of_input, filler_inputs]), np.concatenate([of_output, filler_outputs])


def _check_fillers(x: Tensor, total: int, storage: Storage) -> None:
    fillers = total - len(x)
    what = f"With a filler row for each of the {fillers:,} outputs that have no input, x"
    limits.check_size(what, total, x[0].numel(), "Remove the outputs of groups that have no inputs.")
    if storage.mapped:
        raise DataError(
            f"{fillers:,} outputs have no input, and filler rows for them would copy the memory-mapped x. Pass "
            "numpy.array(xs) to allow the copy."
        )


def _outputs(y: Tensor, labels: Labels, with_background: bool) -> Outputs:
    observed = ~y.isnan()
    empty = (~observed.any(0)).reshape(-1).nonzero()
    if len(empty):
        column = int(empty[0]) if labels.columns is None else labels.columns[int(empty[0])]
        which = f"Column {column!r} of y" if y.dim() == 2 else "y"
        raise DataError(f"{which} has no observed value. Pass some; to simulate, pass y=None.")
    background = None
    if with_background:
        background = torch.from_numpy(background_log_density(y.double().cpu().numpy())).to(y)
    first_observed = y.gather(0, observed.byte().argmax(0, keepdim=True))
    return Outputs.of(y, first_observed, background)


def _localised(
    outputs: Outputs, x: Tensor, y: Tensor, of_input: np.ndarray, of_output: np.ndarray, mismatch: Mismatch | None
) -> Outputs:
    """With what its group says of an output that has no partner, if the groups differ."""
    if outputs.background is None:
        return outputs
    if mismatch is not None and mismatch.blocks is not None:
        of_input = of_output = mismatch.blocks.cpu().numpy()
    ratio = local_log_ratio(x.double().cpu().numpy(), y.double().cpu().numpy(), of_input[: len(x)], of_output)
    if ratio is None:
        return outputs
    return outputs._replace(local=torch.from_numpy(ratio).to(outputs.background))
