"""The data as inference sees them, and the few views that it takes of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.data.candidates import Candidates
from pyro_shuffle.data.mismatch import Mismatch
from pyro_shuffle.data.names import Labels, Names
from pyro_shuffle.data.scaling import Moments, Scaling
from pyro_shuffle.ops.groups import Groups


class Outputs(NamedTuple):
    """The outputs as a likelihood needs them."""

    values: Tensor  # (N,) or (N, q); a missing cell holds another output's value, never NaN
    observed: Tensor | None  # shaped like values; None when nothing is missing
    background: Tensor | None  # (N,) log density without a partner; None when every output has one
    partial: bool  # whether some row is missing in part
    local: Tensor | None = None  # (N,) what its group adds to `background`; None if the groups are alike
    numbers: Tensor | None = (
        None  # (N,) each output's row in the user's y; None unless a shard has numbered them afresh
    )

    @classmethod
    def of(cls, y: Tensor, filler: Tensor, background: Tensor | None = None) -> Outputs:
        """From `y`, in which NaN is missing. The one row `filler` stands in the missing cells."""
        observed = ~y.isnan()
        if observed.all():
            return cls(y, None, background, False)
        partial = y.dim() == 2 and bool((observed.any(1) & ~observed.all(1)).any())
        return cls(torch.where(observed, y, filler), observed, background, partial)

    def map(self, function: Callable[[Tensor], Tensor]) -> Outputs:
        """The same, with `function` applied to each tensor."""
        return Outputs._make(function(part) if isinstance(part, Tensor) else part for part in self)


@dataclass(frozen=True, eq=False, repr=False)
class Rows:
    """N inputs, and the outputs that they may have.

    Each group has as many inputs as outputs. Where the user's had not, *filler* rows follow the real ones: a filler
    input repeats row 0, and a filler output is missing.
    """

    # An entry for each input row
    x: Tensor
    extras: Mapping[str, Tensor]
    group_codes: Tensor | None  # `data.groups` as a model sees it, which no view changes; None for new rows
    real: Tensor | None  # False for a filler; None if there is none
    mismatch: Mismatch | None  # None if every pair is a true one

    # An entry for each output row. A view of some inputs keeps them all.
    y: Tensor | None  # with NaN where missing; None if the model is to simulate them
    outputs: Outputs | None

    groups: Groups  # who can match whom
    num_group_codes: int  # `data.num_groups` as a model sees it
    num_inputs: int  # real ones, in the whole data set
    num_outputs: int
    scaling: Scaling
    names: Names
    notes: tuple[str, ...] = ()  # for the plan: what was assumed of the user's tables
    # A row for each real fitted input, in every view: the key's columns, and other usable ones that are no features.
    auxiliary: pd.DataFrame | None = None  # floats with NaN, or categoricals; None for arrays
    key_columns: tuple[Hashable, ...] = ()  # those of `auxiliary` that are the key's
    candidates: Candidates | None = None  # a linker's, among the fitted rows, in every view; no other pair can be true
    whole: bool = True  # False in a view of some rows, or of new ones
    mapped: bool = False  # whether x lies in a file, and so must not be read all at once
    follows_default_dtype: bool = False  # whether a model sees the numbers in torch's default dtype
    fitted_rows: Tensor | None = None  # in a view of some of the fitted inputs, the number of each

    def __len__(self) -> int:
        return len(self.x)

    def __repr__(self) -> str:
        smallest = int(self.groups.sizes.min())
        largest = self.groups.largest
        sizes = f"{largest}" if smallest == largest else f"{smallest} to {largest}"
        outputs = None if self.y is None else (self.num_outputs, *self.y.shape[1:])
        layout = f"{self.num_group_codes} groups of {sizes}"
        if self.candidates is not None:
            layout = f"{len(self.candidates)} candidate pairs"
        return f"Data(x={(self.num_inputs, *self.x.shape[1:])}, y={outputs}, {layout}, extras={list(self.extras)})"

    @property
    def is_paired(self) -> bool:
        """Whether every output's input is known."""
        return self.groups.largest == 1 and self.mismatch is None

    @property
    def is_linked(self) -> bool:
        """Whether the rows come from one linked table, some of whose links may be wrong."""
        return self.mismatch is not None and self.mismatch.blocks is not None

    @property
    def weights(self) -> Tensor | None:
        """(N,) each input's survey weight, if there are any. Their mean over the fitted inputs is 1."""
        return None if self.names.weights is None else self.extras.get(self.names.weights)

    def unweighted(self) -> Rows:
        """The same rows, whose weights are now only an extra."""
        return replace(self, names=replace(self.names, weights=None))

    @property
    def dtype(self) -> torch.dtype:
        """That of the numbers as a model sees them."""
        return torch.get_default_dtype() if self.follows_default_dtype else self.x.dtype

    def cast(self, value: Tensor) -> Tensor:
        """One of these rows' tensors as a model sees it."""
        if self.follows_default_dtype and value.is_floating_point():
            return value.to(torch.get_default_dtype())
        return value

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> Rows:
        """The same rows on `device`, in a precision that no longer follows torch's default."""
        precision = dtype or self.x.dtype

        def move(value: Tensor) -> Tensor:
            return value.to(device, precision if value.is_floating_point() else value.dtype)

        def move_moments(moments: Moments) -> Moments:
            return Moments(move(moments.mean), move(moments.sd))

        x = move(self.x)
        y = _maybe(move, self.y)
        groups = self.groups.to(device)
        old = self.scaling
        scaling = Scaling(
            x=move_moments(old.x),
            y=move_moments(old.y),
            extras={name: move_moments(moments) for name, moments in old.extras.items()},
            fitted_x=x[: self.num_inputs] if self.whole else move(old.fitted_x),
            fitted_y=y if self.whole else _maybe(move, old.fitted_y),
            mismatch=old.mismatch and old.mismatch.map(move),
            fitted_extras={name: move(value) for name, value in old.fitted_extras.items()},
            fitted_groups=groups if old.fitted_groups is self.groups else old.fitted_groups.to(device),
        )
        return replace(
            self._map_inputs(move, x),
            y=y,
            outputs=self.outputs and self.outputs.map(move),
            groups=groups,
            scaling=scaling,
            mapped=self.mapped and x is self.x,
            follows_default_dtype=False,
        )

    def take(self, inputs: Tensor) -> Rows:
        """A view of some input rows."""
        view = self._map_inputs(lambda value: value[inputs], self.x[inputs], whole=False, mapped=False)
        return replace(view, fitted_rows=inputs) if self.whole else view

    def head(self, count: int) -> Rows:
        """A view of the first input rows, at most `count` of them."""
        return self.take(torch.arange(min(len(self), count), device=self.x.device))

    def paired_by(self, matching: Tensor) -> Rows:
        """The same rows, in groups of one that `matching` makes."""
        inputs = torch.arange(len(self), device=matching.device)
        return replace(self, groups=Groups.build(inputs, matching.argsort(), inputs))

    def with_flat_outputs(self) -> Rows:
        """The same whole rows, with outputs of shape (N, 1) as (N,). Any others stay as they are."""
        if self.y is None or self.outputs is None or self.y.shape[1:] != (1,):
            return self
        y = self.y[:, 0]
        scaling = replace(self.scaling, y=Moments(self.scaling.y.mean[0], self.scaling.y.sd[0]), fitted_y=y)
        return replace(self, y=y, outputs=self.outputs.map(torch.flatten), scaling=scaling)

    def shard(self, inputs: Tensor, outputs: Tensor) -> Rows:
        """The `inputs` and `outputs` of some whole groups, as data of their own with the rows numbered afresh."""
        assert self.y is not None and self.outputs is not None
        of_input = self.groups.of_input[inputs].unique(return_inverse=True)[1]
        of_output = self.groups.of_output[outputs].unique(return_inverse=True)[1]
        return replace(
            self.take(inputs),
            y=self.y[outputs],
            outputs=self.outputs.map(lambda value: value[outputs])._replace(numbers=outputs),
            groups=Groups.build(of_input, of_output, self.groups.ties[outputs]),
        )

    def with_inputs(self, x: Tensor, extras: Mapping[str, Tensor]) -> Rows:
        """A view of new input rows."""
        moved = {
            name: value.to(self.x.device, self.x.dtype if value.is_floating_point() else value.dtype)
            for name, value in extras.items()
        }
        view = replace(self, group_codes=None, real=None, mismatch=None, fitted_rows=None)
        return replace(view, x=x.to(self.x), extras=moved, whole=False, mapped=False)

    def with_outputs(self, y: Tensor, labels: Labels) -> Rows:
        """A view of new inputs, now each with its own output."""
        assert self.outputs is not None
        y = y.to(self.x)
        return replace(self, y=y, outputs=Outputs.of(y, self.outputs.values[0]), names=replace(self.names, y=labels))

    def _map_inputs(self, function: Callable[[Tensor], Tensor], x: Tensor, **changes: Any) -> Rows:
        return replace(
            self,
            x=x,
            extras={name: function(value) for name, value in self.extras.items()},
            group_codes=_maybe(function, self.group_codes),
            real=_maybe(function, self.real),
            mismatch=self.mismatch and self.mismatch.map(function),
            fitted_rows=_maybe(function, self.fitted_rows),
            **changes,
        )


def _maybe(function: Callable[[Tensor], Tensor], value: Tensor | None) -> Tensor | None:
    return None if value is None else function(value)
