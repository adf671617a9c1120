"""The container for inputs, outputs and the groups in which their pairing is lost."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.data import convert, records
from pyro_shuffle.data.background import background_log_density
from pyro_shuffle.data.convert import Labels
from pyro_shuffle.data.locality import local_log_ratio
from pyro_shuffle.data.parts import Mismatch, Outputs
from pyro_shuffle.data.statistics import Moments, noise_floor, value_ranks
from pyro_shuffle.errors import DataError
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.tables import limits
from pyro_shuffle.tables.encoding import Encoding
from pyro_shuffle.tables.reading import open_tables
from pyro_shuffle.tables.records import Roles
from pyro_shuffle.tables.table import to_pandas

Names = str | Sequence[str] | None


class _Extras(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise DataError(
            f"The model needs extras[{name!r}], but the extras given are {list(self)}. Pass "
            f"extras={{{name!r}: ...}}, with one value for each row of x, to Data and to predict."
        )


class Data:
    """Inputs and outputs whose pairing is lost within groups.

    Args:
        x: (N, d) inputs, or (N, ...) for a user's module. An array, tensor or frame of numbers.
        y: (N,) or (N, q) outputs, where NaN is missing. With None, a model simulates them.
        groups: N labels. Rows with one label are shuffled among themselves.
        extras: named values for each input row, such as an exposure. Integers stay integers.

    The data are copied, and rows keep their order. A float tensor keeps its precision. Arrays and frames
    are fitted in float64; outside `fit` they show in torch's default dtype, as a Pyro program expects.
    A memory-mapped `x` of float32 or float64 is not copied, and keeps its precision.
    """

    def __init__(self, x: Any, y: Any, groups: Any, extras: Mapping[str, Any] | None = None) -> None:
        x, y, groups = map(to_pandas, (x, y, groups))
        inputs = convert.features(x)
        outputs = None if y is None else convert.outputs(y)
        if outputs is not None:
            convert.same_length("y", len(outputs), len(inputs))
        codes, names = convert.group_codes(groups, len(inputs))
        self._build(x, y, inputs, outputs, codes, codes, names, extras)

    @classmethod
    def paired(cls, x: Any, y: Any, extras: Mapping[str, Any] | None = None) -> Data:
        """Ordinary data: row i of `y` belongs to row i of `x`."""
        return cls(x, y, np.arange(len(x if hasattr(x, "__len__") else convert.features(x))), extras)

    @classmethod
    def from_sets(cls, xs: Any, ys: Any, extras: Mapping[str, Any] | None = None) -> Data:
        """One group for each pair of sets: arrays (n, K, d) and (n, K), or lists of sets of any sizes.

        Each of `extras` is laid out like `xs`. A set's two sizes may differ: every row of its smaller side
        then has a partner. Filler rows, placed after all the real ones, make the sizes equal.
        """
        (x, input_sizes), (y, output_sizes) = convert.join_sets(xs, "xs"), convert.join_sets(ys, "ys")
        if len(input_sizes) != len(output_sizes):
            raise DataError(f"xs has {len(input_sizes)} sets but ys has {len(output_sizes)}. Give each a pair.")
        flat = {}
        for name, sets in (extras or {}).items():
            flat[name], sizes = convert.join_sets(sets, f"extras[{name!r}]")
            if not np.array_equal(sizes, input_sizes):
                raise DataError(f"The sets of extras[{name!r}] differ in size from those of xs. Make them equal.")
            convert.checked_sets(convert.inputs, flat[name], sizes, f"extras[{name!r}]")
        names = np.flatnonzero(input_sizes + output_sizes)
        codes = [np.repeat(np.arange(len(names)), sizes[names]) for sizes in (input_sizes, output_sizes)]
        inputs = convert.checked_sets(convert.features, x, input_sizes, "xs")
        outputs = convert.checked_sets(convert.outputs, y, output_sizes, "ys")
        data = cls.__new__(cls)
        data._build(x, y, inputs, outputs, codes[0], codes[1], pd.Index(names), flat)
        return data

    @classmethod
    def from_tables(
        cls,
        inputs: Any,
        outputs: Any = None,
        by: Names = None,
        target: Names = None,
        features: Names = None,
        overlap: str | None = None,
        *,
        extras: Names = None,
        paired: bool = False,
        categorical: Names = None,
        row_labels: Names = None,
        drop_incomplete: bool = False,
        loose_keys: bool = False,
        na_values: Any = None,
        **reading: Any,
    ) -> Data:
        """A table of inputs and a table of outputs that share only a coarse key.

        What was assumed shows in `print(data)` and in the plan. What needs checking is also a `ps.DataWarning`.

        Args:
            inputs: a pandas, polars or Arrow frame, or the path of a CSV, TSV, Excel or Parquet file.
            outputs: the table that holds the target. With None, that is `inputs` too.
            by: the key's columns. Rows with one key are shuffled among themselves; with None, all rows are.
            target: a column, for y of shape (N,), or a list of them, for (N, q).
            features: columns of `inputs`. By default, all that have no other use, except identifiers and dates.
            overlap: "full" if every row of a group's smaller side has a partner, or "partial" to learn
                `mismatch_rate`. None takes "partial" when each table has rows that the other cannot match.
            extras: columns of `inputs` for `data.extras`. Text, and columns named in `categorical`, become codes
                from 0, which `data.categories` explains.
            paired: row i of `outputs` belongs to row i of `inputs`, and there is no key.
            categorical: columns to take as categories whatever they hold.
            row_labels: the column that names the rows in `matches()`, or one for each table.
            drop_incomplete: leave out rows of `inputs` that lack a value. Their outputs stay, with no partner.
            loose_keys: let keys match in spite of letter case, accents, spaces and leading zeros.
            na_values: further codes for a missing value, or a mapping from columns to their codes.
            reading: `encoding`, `sep`, `decimal`, `skip_rows`, `sheet` and `row_names`, as in `ps.read_table`.
                Each is one value, or a pair for the two tables.
        """
        if paired and (by is not None or overlap == "partial"):
            raise DataError(
                "With paired=True rows go by position, so leave out by=... and overlap=.... For pairs that may be "
                "wrong, use Data.from_linked."
            )
        sources = {"inputs": inputs} | ({} if outputs is None else {"outputs": outputs})
        tables, data = open_tables(sources, na_values, reading), cls.__new__(cls)
        roles = Roles(target, features, by, extras, categorical, row_labels, drop_incomplete)
        if paired:
            records.fill_paired(data, tables, roles)
        else:
            records.fill_shuffled(data, tables, roles, overlap, loose_keys)
        return data

    @classmethod
    def from_linked(
        cls,
        table: Any,
        target: Names = None,
        features: Names = None,
        by: Names = None,
        certain: str | None = None,
        scores: Names = None,
        *,
        extras: Names = None,
        categorical: Names = None,
        row_labels: Names = None,
        drop_incomplete: bool = False,
        loose_keys: bool = False,
        na_values: Any = None,
        **reading: Any,
    ) -> Data:
        """One linked table, in which most rows hold the right output. The fit learns `mismatch_rate`.

        Args:
            table: a frame or a path.
            by: the columns of the blocks within which links go wrong. With None, the table is one block.
            certain: a column that is true where a link is known to be right, or "column=text".
            scores: columns that predict a wrong link. They may be missing where a link is certain.

        The other arguments are those of `from_tables`. A row that is dropped takes its output along.
        """
        (found,), data = open_tables({"table": table}, na_values, reading), cls.__new__(cls)
        roles = Roles(target, features, by, extras, categorical, row_labels, drop_incomplete)
        records.fill_linked(data, found, roles, certain, scores, loose_keys)
        return data

    @property
    def x(self) -> Tensor:
        """The inputs, (N, ...)."""
        return self._cast(self._x)

    @property
    def y(self) -> Tensor | None:
        """The outputs in the order given, with NaN where one is missing."""
        return None if self._y is None else self._cast(self._y)

    @property
    def extras(self) -> Mapping[str, Tensor]:
        """The named values of each input row."""
        return _Extras({name: self._cast(value) for name, value in self._extras.items()})

    @property
    def categories(self) -> dict[str, list[str]]:
        """The categories of each feature or extra that a table held as text. An extra's code is a place in its list."""
        columns = [*self._encoding.features, *self._encoding.extras] if self._encoding else []
        return {str(name): list(levels) for name, levels in columns if levels is not None}

    @property
    def groups(self) -> Tensor:
        """Each input's group, as a code from 0 in order of first appearance."""
        if self._codes is None:
            raise DataError("New rows have no data.groups. Give the model its group codes through extras.")
        return self._codes

    @property
    def num_groups(self) -> int:
        return self._groups.count

    @cached_property
    def _y_floor(self) -> Tensor:
        assert self._y is not None
        return noise_floor(self._y)

    def __len__(self) -> int:
        return len(self._x)

    def __repr__(self) -> str:
        smallest, largest = int(self._groups.sizes.min()), self._groups.largest
        sizes = f"{largest}" if smallest == largest else f"{smallest} to {largest}"
        outputs = None if self._y is None else (self._num_outputs, *self._y.shape[1:])
        return (
            f"Data(x={(self._num_inputs, *self._x.shape[1:])}, y={outputs}, "
            f"{self.num_groups} groups of {sizes}, extras={list(self._extras)})"
        )

    def __str__(self) -> str:
        return "\n  ".join([repr(self), *self._notes])

    def _build(
        self,
        given_x: Any,
        given_y: Any,
        x: Tensor,
        y: Tensor | None,
        of_input: np.ndarray,
        of_output: np.ndarray,
        group_names: pd.Index,
        extras: Mapping[str, Any] | None,
        mismatch: Mismatch | None = None,
    ) -> None:
        if not len(x) or not len(of_output):
            raise DataError(f"{'y' if len(x) else 'x'} is empty. Pass at least one row.")
        self._x_labels, self._y_labels = Labels.of(given_x), Labels.of(given_y)
        self._group_names = group_names
        self._notes: list[str] = []  # for the plan: what was assumed of the user's tables
        self._score_names: list[str] = []
        self._block_names: pd.Index | None = None
        self._encoding: Encoding | None = None  # how the columns of a table became x, y and the extras
        self._mapped = convert.is_mapped(given_x)
        self._num_inputs, self._num_outputs = len(x), len(of_output)
        tensors = [x] if self._mapped else [v for v, given in ((x, given_x), (y, given_y)) if isinstance(given, Tensor)]
        floats = [value.dtype for value in tensors if value is not None and value.is_floating_point()]
        self._follows_default = not floats
        dtype = floats[0] if floats else torch.float64
        device = x.device if y is None or self._mapped or isinstance(given_x, Tensor) else y.device
        x = x.to(device, dtype)
        checked = {
            name: value.to(device, dtype if value.is_floating_point() else value.dtype)
            for name, value in convert.extras(extras, len(x)).items()
        }
        self._x_moments = Moments.of(x)
        self._extras_moments = {name: Moments.of(value) for name, value in checked.items()}

        # Square each group up: filler inputs repeat row 0, and filler outputs are missing.
        input_sizes, output_sizes = (np.bincount(c, minlength=len(group_names)) for c in (of_input, of_output))
        spare = output_sizes - input_sizes
        if filler := int(spare.clip(min=0).sum()):
            what = f"With a filler row for each of the {filler:,} outputs that have no input, x"
            limits.check_size(what, len(x) + filler, x[0].numel(), "Remove the outputs of groups that have no inputs.")
            if self._mapped:
                raise DataError(
                    f"{filler:,} outputs have no input, and filler rows for them would copy the memory-mapped x. Pass "
                    "numpy.array(xs) to allow the copy."
                )
        of_input = np.concatenate([of_input, np.repeat(np.arange(len(spare)), spare.clip(min=0))])
        of_output = np.concatenate([of_output, np.repeat(np.arange(len(spare)), (-spare).clip(min=0))])
        rows = torch.arange(len(of_input), device=device)
        self._real = None if len(rows) == len(x) else rows < len(x)
        rows = rows * (rows < len(x))
        self._x, self._extras = x[rows] if filler else x, {name: value[rows] for name, value in checked.items()}
        self._fitted_x = self._x[: len(x)]  # the real inputs, which a view keeps
        self._mismatch: Mismatch | None = None
        if mismatch is not None:
            doubtful, scores, blocks = (None if part is None else part.to(device)[rows] for part in mismatch)
            assert doubtful is not None and scores is not None
            self._mismatch = Mismatch(doubtful, scores.to(dtype), blocks)
        self._all_links = self._mismatch  # a view keeps those of the whole

        self._y: Tensor | None = None
        self._outputs: Outputs | None = None
        self._y_moments = Moments(x.new_zeros(()), x.new_ones(()))
        ranks = np.arange(len(rows))
        if y is not None:
            y = y.to(device, dtype)
            self._y = torch.cat([y, y.new_full((len(rows) - len(y), *y.shape[1:]), torch.nan)])
            self._outputs, self._y_moments = self._fill(self._y), Moments.of(y)
            self._outputs = self._localised(self._outputs, of_input, of_output)
            ranks = value_ranks(self._y.cpu().numpy())
        self._groups = Groups.build(*map(torch.from_numpy, (of_input, of_output, ranks))).to(device)
        self._codes: Tensor | None = self._groups.of_input
        self._whole = True  # False in a view of some rows, or of new ones

    def _check_word_targets(self, binary: bool) -> None:
        """A target of two words is coded as 0 and 1, which suits only a `binary` likelihood."""
        for name, levels in self._encoding.targets if self._encoding and not binary else ():
            if levels:
                raise DataError(
                    f"The target {name!r} holds the words {levels[0]!r} and {levels[1]!r}, but the likelihood needs "
                    "numbers. Pass likelihood='bernoulli', or recode the column."
                )

    def _fill(self, y: Tensor) -> Outputs:
        observed = ~y.isnan()
        empty = (~observed.any(0)).reshape(-1).nonzero()
        if len(empty):
            columns = self._y_labels.columns
            which = f"Column {int(empty[0]) if columns is None else columns[int(empty[0])]!r} of y"
            raise DataError(
                f"{which if y.dim() == 2 else 'y'} has no observed value. Pass some; to simulate, pass y=None."
            )
        background = None
        if self._real is not None or self._mismatch is not None:
            background = torch.from_numpy(background_log_density(y.double().cpu().numpy())).to(y)
        if observed.all():
            return Outputs(y, None, background, False)
        filler = y.gather(0, observed.byte().argmax(0, keepdim=True))
        partial = y.dim() == 2 and bool((observed.any(1) & ~observed.all(1)).any())
        return Outputs(torch.where(observed, y, filler), observed, background, partial)

    def _localised(self, outputs: Outputs, of_input: np.ndarray, of_output: np.ndarray) -> Outputs:
        """A spare output resembles its group. Whether a false pair's does is for the model to learn."""
        if outputs.background is None or self._y is None:
            return outputs
        if self._mismatch is not None and self._mismatch.blocks is not None:
            of_input = of_output = self._mismatch.blocks.cpu().numpy()
        x, y = (part.double().cpu().numpy() for part in (self._fitted_x, self._y))
        if (ratio := local_log_ratio(x, y, of_input[: len(x)], of_output)) is None:
            return outputs
        local = torch.from_numpy(ratio).to(outputs.background)
        if self._mismatch is None:
            return outputs._replace(background=outputs.background + local)
        return outputs._replace(local=local)

    def _cast(self, value: Tensor) -> Tensor:
        if self._follows_default and value.is_floating_point():
            return value.to(torch.get_default_dtype())
        return value

    def _to(self, device: torch.device, dtype: torch.dtype | None = None) -> Data:
        """A copy on `device` whose precision is fixed."""
        dtype = dtype or self._x.dtype

        def move(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.to(device, dtype if value.is_floating_point() else value.dtype)
            if isinstance(value, Moments | Outputs | Mismatch):
                return type(value)(*map(move, value))
            if isinstance(value, dict):
                return {name: move(item) for name, item in value.items()}
            return value.to(device) if isinstance(value, Groups) else value

        moved = copy.copy(self)
        vars(moved).update(move(vars(self) | {"_fitted_x": None}), _follows_default=False)
        moved._fitted_x = moved._x[: self._num_inputs] if self._whole else move(self._fitted_x)
        moved._mapped = self._mapped and moved._x is self._x
        return moved

    def _take(self, rows: Tensor) -> Data:
        """A view of some input rows. The outputs and the moments stay those of the whole."""
        view = copy.copy(self)
        view._whole = view._mapped = False
        view._x, view._extras = self._x[rows], {name: value[rows] for name, value in self._extras.items()}
        view._codes, view._real = (None if part is None else part[rows] for part in (self._codes, self._real))
        if self._mismatch is not None:
            view._mismatch = Mismatch._make(None if part is None else part[rows] for part in self._mismatch)
        return view

    def _paired_by(self, matching: Tensor) -> Data:
        """The same rows, in groups of one that `matching` makes."""
        paired, rows = copy.copy(self), torch.arange(len(self), device=matching.device)
        paired._groups = Groups.build(rows, matching.argsort(), rows)
        return paired

    def _with_pairs(self, x: Any, y: Any, extras: Mapping[str, Any] | None) -> Data:
        """A view of new inputs, each with its own output. A frame's columns are found by name."""
        view, y = self._with_inputs(x, extras), records.new_outputs(self, y)
        assert self._y is not None and self._outputs is not None
        view._y_labels, view._y = Labels.of(y), convert.outputs(y).to(self._x)
        if view._y.shape != (expected := (len(view), *self._y.shape[1:])):
            raise DataError(f"y has shape {tuple(view._y.shape)}. Give one output for each row of x: {expected}.")
        observed = ~view._y.isnan()
        partial = observed.dim() == 2 and bool((observed.any(1) & ~observed.all(1)).any())
        view._outputs = Outputs(torch.where(observed, view._y, self._outputs.values[0]), observed, None, partial)
        return view

    def _with_inputs(self, x: Any, extras: Mapping[str, Any] | None) -> Data:
        """A view of new input rows. A table's columns, and any extras in it, are found by name."""
        x, extras = records.new_inputs(self, x, extras)
        inputs = convert.features(x)
        if inputs.shape[1:] != self._x.shape[1:]:
            expected = ", ".join(["N", *map(str, self._x.shape[1:])])
            raise DataError(
                f"x has shape {tuple(np.shape(x))}, but the model was fitted to inputs of shape ({expected}). "
                "Pass the same columns, with one row for each prediction."
            )
        view = copy.copy(self)
        view._whole = view._mapped = False
        view._x, view._codes, view._real, view._mismatch = inputs.to(self._x), None, None, None
        view._extras = {
            name: value.to(self._x.device, self._x.dtype if value.is_floating_point() else value.dtype)
            for name, value in convert.extras(extras, len(inputs)).items()
        }
        return view
