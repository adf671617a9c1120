"""The container for inputs, outputs and the groups in which their pairing is lost."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pyro_shuffle.data import convert, records
from pyro_shuffle.data.layout import Storage, lay_out
from pyro_shuffle.data.names import Labels, Names
from pyro_shuffle.data.pairs import candidate_rows
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.errors import DataError
from pyro_shuffle.tables.options import Values
from pyro_shuffle.tables.pairs import read_pairs
from pyro_shuffle.tables.roles import Roles, open_for
from pyro_shuffle.tables.table import to_pandas

Columns = str | Sequence[str] | None


class _Extras(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise DataError(
            f"The model needs extras[{name!r}], but the extras given are {list(self)}. Pass "
            f"extras={{{name!r}: ...}}, with one value for each row of x, to Data and to predict."
        )


class Data:
    """Inputs and outputs whose pairing is lost within groups.

    Call it on arrays, or build it from tables by `Data.from_tables`, `Data.from_linked` or `Data.from_pairs`.
    Print it to see what was assumed.

    The data are copied, and rows keep their order. A float tensor keeps its precision. Arrays and frames
    are fitted in float64; outside `fit` they show in torch's default dtype, as a Pyro program expects.
    A memory-mapped `x` of float32 or float64 is not copied, and keeps its precision.

    Args:
        x: (N, d) inputs, or (N, ...) for a user's module. An array, tensor or frame of numbers.
        y: (N,) or (N, q) outputs, where NaN is missing. With None, a model simulates them.
        groups: N labels. Rows with one label are shuffled among themselves.
        extras: named values for each input row, such as an exposure. Integers stay integers.

    Raises:
        DataError: if the lengths differ, or a value cannot be used, such as text, a missing input or a missing label.

    Example:
        >>> ps.Data(x=[31, 42, 23, 54], y=[4.0, 3.0, 5.0, 1.5], groups=["north", "north", "south", "south"])
    """

    rows: Rows  # the same data as inference sees them; not part of the public API
    _cast_y: Tensor | None = None

    def __init__(self, x: Any, y: Any, groups: Any, extras: Mapping[str, Any] | None = None) -> None:
        x, y, groups = map(to_pandas, (x, y, groups))
        inputs = convert.features(x)
        outputs = None if y is None else convert.outputs(y)
        if outputs is not None:
            convert.same_length("y", len(outputs), len(inputs))
        codes, names = convert.group_codes(groups, len(inputs))
        labels = Names(Labels.of(x), Labels.of(y), names)
        self.rows = lay_out(inputs, outputs, codes, codes, labels, Storage.of(x, y, inputs, outputs), extras)

    @classmethod
    def from_rows(cls, rows: Rows) -> Data:
        """What a model is given, for rows that are already laid out. This is for the package's own use."""
        data = cls.__new__(cls)
        data.rows = rows
        return data

    @classmethod
    def paired(cls, x: Any, y: Any, extras: Mapping[str, Any] | None = None) -> Data:
        """Ordinary data: row i of `y` belongs to row i of `x`.

        Args:
            x: the inputs, as for `ps.Data`.
            y: their outputs, where NaN is missing.
            extras: named values for each row, such as an exposure.

        Returns:
            Data in which each row is a group of its own.
        """
        return cls(x, y, np.arange(len(x if hasattr(x, "__len__") else convert.features(x))), extras)

    @classmethod
    def from_sets(cls, xs: Any, ys: Any, extras: Mapping[str, Any] | None = None) -> Data:
        """Sets of inputs and sets of outputs, in which each pair of sets is one group.

        A set's two sizes may differ: every row of its smaller side then has a partner. Filler rows, placed after all
        the real ones, make the sizes equal.

        Args:
            xs: the sets of inputs: an array (n, K, d), or a list of n sets of any sizes.
            ys: the sets of outputs: an array (n, K), or such a list.
            extras: named values for each input row, each laid out like `xs`.

        Returns:
            Data with one group for each pair of sets.

        Raises:
            DataError: if the numbers of sets differ, or a value cannot be used.

        Example:
            >>> ps.Data.from_sets([[31, 42], [23, 54, 60]], [[4.0, 3.0], [5.0, 1.5]])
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
        labels = Names(Labels.of(x), Labels.of(y), pd.Index(names))
        storage = Storage.of(x, y, inputs, outputs)
        return cls.from_rows(lay_out(inputs, outputs, codes[0], codes[1], labels, storage, flat))

    @classmethod
    def from_tables(
        cls,
        inputs: Any,
        outputs: Any = None,
        by: Columns | Mapping[str, str] = None,
        target: Columns = None,
        features: Columns = None,
        overlap: str | None = None,
        *,
        formula: str | None = None,
        weights: str | None = None,
        reference: Mapping[str, Any] | None = None,
        levels: Sequence[Any] | None = None,
        impute: bool = False,
        output_columns: Columns = None,
        extras: Columns = None,
        repeats: int | str | None = None,
        paired: bool = False,
        categorical: Columns = None,
        row_labels: Columns = None,
        drop_incomplete: bool = False,
        loose_keys: bool = False,
        loose_categories: bool = False,
        na_values: Any = None,
        as_written: Columns = None,
        **reading: Any,
    ) -> Data:
        """A table of inputs and a table of outputs that share only a coarse key.

        What was assumed shows in `print(data)` and in the plan. What needs checking is also a `ps.DataWarning`.

        Args:
            inputs: a pandas, polars or Arrow frame, or the path of a file that `ps.read_table` reads.
            outputs: the table that holds the target. With None, that is `inputs` too.
            by: the key's columns. Rows with one key are shuffled among themselves; with None, all rows are.
                {"site": "site_id"} gives a column's name in `inputs` and its name in `outputs`.
            target: a column, for y of shape (N,), or a list of them, for (N, q).
            features: columns of either table. Those of `outputs` travel with their output. By default, all those of
                `inputs` that have no other use, except identifiers, dates and a linker's scores.
            overlap: "full" if every row of a group's smaller side has a partner, or "partial" to learn
                `mismatch_rate`. None takes "partial" when each table has rows that the other cannot match.
            formula: in place of `target` and `features`, such as "log(income) ~ age + sex * region + (1 | clinic)".
            weights: the column of `inputs` that holds survey weights.
            reference: the baseline category of some columns, such as {"region": "North"}.
            levels: the target's categories from lowest to highest, for an ordinal likelihood. Of several targets, each
                that holds words takes the order of those that it has.
            impute: draw the features' missing values with the rest of the fit, taking them as missing at random.
            output_columns: if one table holds both sides, its columns that came with the target, and travel with it.
            extras: columns of `inputs` for `data.extras`. Text, and columns named in `categorical`, become codes
                from 0, which `data.categories` explains.
            repeats: how many outputs each input has, such as 2 for two samples a person, or the column of `inputs` that
                says. Each input then has that many rows in `data.x`, and `data.extras["repeat_of"]` numbers them.
            paired: row i of `outputs` belongs to row i of `inputs`, and there is no key.
            categorical: columns to take as categories whatever they hold.
            row_labels: the column that names the rows in `matches()`, or one for each table.
            drop_incomplete: leave out rows of `inputs` that lack a value, and rows of either table that lack a key.
                The outputs of those inputs stay, with no partner.
            loose_keys: merge a table's keys that differ only in letter case, accents, spaces, zeros or a final stop.
            loose_categories: merge such categories.
            na_values: further codes for a missing value, or a mapping from columns to their codes.
            as_written: columns whose odd cells are real: a far-out 999, labels that look alike, or the key NA.
            reading: the other options of `ps.read_table`, and `date_order`, "dmy" or "mdy", for a key of dates.
                Each is one value, or a pair for the two tables.

        Returns:
            Data with one group for each value of the key.

        Raises:
            DataError: if a file or a column cannot be read, or a cell looks like a mistake, such as an age of 999.
                The message names the cell and the ways out.

        Example:
            >>> people = pd.DataFrame({"site": [1, 1, 2, 2], "age": [31, 42, 23, 54]})
            >>> answers = pd.DataFrame({"site": [2, 1, 1, 2], "income": [3.0, 1.5, 2.5, 4.0]})
            >>> ps.Data.from_tables(people, answers, by="site", formula="income ~ age")
        """
        if paired and (by is not None or overlap == "partial"):
            raise DataError(
                "With paired=True rows go by position, so leave out by=... and overlap=.... For pairs that may be "
                "wrong, use Data.from_linked."
            )
        if paired and repeats is not None:
            raise DataError("With paired=True each row has one output. For repeats, name the key with by=... instead.")
        sources = {"inputs": inputs} | ({} if outputs is None else {"outputs": outputs})
        roles = Roles(
            target, features, by, extras, categorical, row_labels, drop_incomplete, weights, reference, levels
        )
        roles = roles._replace(repeats=repeats).with_formula(formula)
        roles = roles._replace(impute=impute, output_columns=output_columns)
        tables = open_for(roles, sources, Values.of(na_values, as_written, loose_categories), reading)
        if paired:
            return cls.from_rows(records.paired_rows(tables, roles))
        return cls.from_rows(records.shuffled_rows(tables, roles, overlap, loose_keys))

    @classmethod
    def from_linked(
        cls,
        table: Any,
        target: Columns = None,
        features: Columns = None,
        by: Columns = None,
        certain: str | None = None,
        scores: Columns = None,
        *,
        formula: str | None = None,
        weights: str | None = None,
        reference: Mapping[str, Any] | None = None,
        levels: Sequence[Any] | None = None,
        impute: bool = False,
        output_columns: Columns = None,
        extras: Columns = None,
        categorical: Columns = None,
        row_labels: Columns = None,
        drop_incomplete: bool = False,
        loose_keys: bool = False,
        loose_categories: bool = False,
        na_values: Any = None,
        as_written: Columns = None,
        **reading: Any,
    ) -> Data:
        """One linked table, in which most rows hold the right output. The fit learns `mismatch_rate`.

        The arguments that are not listed here are those of `Data.from_tables`. A row that is dropped takes its output
        along.

        Args:
            table: a frame or a path.
            target: the output's column, or a list of them.
            features: the predictors' columns. By default, all the usable ones that have no other use.
            by: the columns of the blocks within which links go wrong. With None, the table is one block.
            certain: a column that is true where a link is known to be right, or "column=text".
            scores: columns that predict a wrong link. They may be missing where a link is certain.
            output_columns: the columns that came with the target, and so are wrong whenever it is.

        Returns:
            Data in which any link that is not certain may be wrong.

        Raises:
            DataError: as `Data.from_tables` does.

        Example:
            >>> table = pd.DataFrame({"age": [31, 42, 23, 54], "income": [3.0, 1.5, 2.5, 4.0], "seen": [1, 0, 0, 1]})
            >>> ps.Data.from_linked(table, formula="income ~ age", certain="seen")
        """
        roles = Roles(
            target, features, by, extras, categorical, row_labels, drop_incomplete, weights, reference, levels
        )
        roles = roles.with_formula(formula)._replace(impute=impute, output_columns=output_columns)
        (found,) = open_for(roles, {"table": table}, Values.of(na_values, as_written, loose_categories), reading)
        return cls.from_rows(records.linked_rows(found, roles, certain, scores, loose_keys))

    @classmethod
    def from_pairs(
        cls,
        inputs: Any,
        outputs: Any,
        pairs: Any,
        link: Sequence[str] | None = None,
        probability: str | None = None,
        *,
        log_odds: str | None = None,
        row_labels: Columns = None,
        target: Columns = None,
        features: Columns = None,
        formula: str | None = None,
        weights: str | None = None,
        reference: Mapping[str, Any] | None = None,
        levels: Sequence[Any] | None = None,
        impute: bool = False,
        extras: Columns = None,
        categorical: Columns = None,
        drop_incomplete: bool = False,
        loose_categories: bool = False,
        na_values: Any = None,
        as_written: Columns = None,
        **reading: Any,
    ) -> Data:
        """Two tables, and the pairs of their rows that a record linker has scored. Pass them all, with no threshold.

        The linker's odds are the prior on one-to-one links, and any row may lack a partner. The fit learns how far to
        trust them, by `odds_shift`, `odds_power` and `mismatch_rate`.

        The arguments that are not listed here are those of `Data.from_tables`. The pairs of a dropped input go with it.

        Args:
            inputs: the table of inputs, as a frame or a path.
            outputs: the table that holds the target.
            pairs: a frame or a path, with a row for each pair; what Splink's `predict()` returns; or recordlinkage's
                Series of probabilities.
            link: the columns of `pairs` that name an input and an output, in that order. By default, the two levels
                of its index. fastLink's `inds.a` and `inds.b` count rows from 1.
            probability: the column of `pairs` with each one's probability of being a match. By default
                `match_probability`, `posterior` or `probability`, or else the log odds in `match_weight`.
            log_odds: in its place, a column of natural log odds, or Splink's `match_weight`, whose base is 2.
            row_labels: the column by which `pairs` names the rows, or one for each table. By default, the one that
                `link` points to, as `unique_id_l` does to `unique_id`; or else the tables' index.

        Returns:
            Data in which only the scored pairs can be links.

        Raises:
            DataError: if a pair names an unknown row or comes twice, or if the two sides seem to be swapped. Also as
                `Data.from_tables` does.

        Example:
            >>> people = pd.DataFrame({"id": ["a", "b", "c"], "age": [31, 42, 23]})
            >>> answers = pd.DataFrame({"id": ["p", "q", "r"], "income": [3.0, 1.5, 2.5]})
            >>> pairs = pd.DataFrame({"id_l": ["a", "b", "b"], "id_r": ["p", "q", "r"], "probability": [0.9, 0.6, 0.3]})
            >>> ps.Data.from_pairs(people, answers, pairs, link=("id_l", "id_r"), formula="income ~ age")
        """
        roles = Roles(
            target, features, None, extras, categorical, row_labels, drop_incomplete, weights, reference, levels
        )
        roles = roles.with_formula(formula)._replace(impute=impute)
        sources = {"inputs": inputs, "outputs": outputs}
        first, second = open_for(roles, sources, Values.of(na_values, as_written, loose_categories), reading)
        scored = read_pairs(pairs, link, probability, log_odds, first.notes, reading)
        return cls.from_rows(candidate_rows(first, second, scored, roles))

    @property
    def x(self) -> Tensor:
        """The inputs, (N, ...)."""
        return self.rows.cast(self.rows.x)

    @property
    def y(self) -> Tensor | None:
        """The outputs in the order given, with NaN where one is missing."""
        y = self.rows.y
        if y is None or y.dtype == self.rows.dtype:
            return y
        if self._cast_y is None or self._cast_y.dtype != self.rows.dtype:  # handlers know the outputs by identity
            self._cast_y = self.rows.cast(y)
        return self._cast_y

    @property
    def extras(self) -> Mapping[str, Tensor]:
        """The named values of each input row."""
        return _Extras({name: self.rows.cast(value) for name, value in self.rows.extras.items()})

    @property
    def categories(self) -> dict[str, list[str]]:
        """The categories of each feature or extra that a table held as text. An extra's code is a place in its list."""
        encoding = self.rows.names.encoding
        columns = [*encoding.features, *encoding.extras] if encoding else []
        return {str(column.name): list(column.levels) for column in columns if column.levels is not None}

    @property
    def groups(self) -> Tensor:
        """Each input's group, as a code from 0 in order of first appearance."""
        if self.rows.group_codes is None:
            raise DataError("New rows have no data.groups. Give the model its group codes through extras.")
        return self.rows.group_codes

    @property
    def num_groups(self) -> int:
        """The number of groups in the fitted data. It stays the same when the model runs on other rows."""
        return self.rows.num_group_codes

    def __len__(self) -> int:
        return len(self.rows.x)

    def __repr__(self) -> str:
        return repr(self.rows)

    def __str__(self) -> str:
        return "\n  ".join([repr(self), *self.rows.notes])
