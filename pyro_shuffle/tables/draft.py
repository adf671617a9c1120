"""A complete table of inputs, with arbitrary values wherever an input's own are not known.

It is encoded as any other table is. That gives the columns of x, a formula's knots and the priors' scales, all of which
rest on the columns' distributions and hardly on who has which value. A fit then draws the values themselves.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import codes, encoding
from pyro_shuffle.tables.encoding import Column, Encoding
from pyro_shuffle.tables.formulas.expressions import Use
from pyro_shuffle.tables.formulas.functions import as_columns
from pyro_shuffle.tables.formulas.syntax import Formula
from pyro_shuffle.tables.notes import counted, listed
from pyro_shuffle.tables.options import names
from pyro_shuffle.tables.predictors import Predictors
from pyro_shuffle.tables.roles import Roles
from pyro_shuffle.tables.table import Table

MOST_CATEGORIES = 20
"""Of a column whose values are drawn. Each category costs a regression."""

_FEW_VALUES = 50  # of which the draft shows every one, since a formula may take them as categories


class _Read(NamedTuple):
    """One column, from its own table."""

    column: Column
    values: np.ndarray

    def cells(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray | pd.Categorical:
        return self.column.cells(self.values[rows])


def in_outputs_alone(inputs: Table, outputs: Table, wanted: Sequence[Hashable]) -> list[Hashable]:
    """Those of the `wanted` columns that only the outputs' table has, as it spells them."""
    found = [outputs.find(name) for name in wanted if inputs.find(name) is None]
    return list(dict.fromkeys(name for name in found if name is not None))


class Draft:
    """`inputs` and `outputs` are the tables to encode, and `originals` those to keep.

    Args:
        categorical: the columns that the user named as such.
        by_position: whether each row of the outputs stands beside its row of the inputs, as in a linked table.
        is_paired: whether that is sure to be right.
    """

    def __init__(
        self,
        inputs: Table,
        outputs: Table,
        roles: Roles,
        categorical: Collection[Hashable],
        by_position: bool,
        is_paired: bool,
    ) -> None:
        self._roles = roles
        self._categorical = categorical
        self._by_position = by_position and len(inputs) == len(outputs)
        self._read: dict[Hashable, _Read] = {}
        self._carried: list[Hashable] = []
        self.inputs = inputs
        self.outputs = outputs
        self.originals = (inputs, outputs)
        self.output_columns = [] if is_paired else outputs.require(names(roles.output_columns), "an output column")
        if is_paired:
            self._join()
        for name in in_outputs_alone(*self.originals, names(roles.features)):
            self._refuse_fixed_roles(name, roles.formula, "is in the outputs' table")
            self._carry(name)

    def fill(self, features: Sequence[Hashable], formula: Formula | None) -> None:
        """Stand in for the rest of what is unknown, now that the features are known."""
        for name in self.output_columns:
            self._refuse_fixed_roles(name, formula, "came with the output")
            if name in features:
                self._carry(name)
        if not self._roles.impute:
            return
        inputs = self.originals[0]
        for name in features:
            if name in self._carried:
                continue
            if self._fixed_role(name, formula) is None:
                self._impute(name)
            elif not self._roles.drop_incomplete and inputs.text(name, name not in self._categorical).hasnans:
                self._refuse_fixed_roles(name, formula, "has missing values", " Or pass drop_incomplete=True.")

    def finish(self, recipe: Encoding, kept: np.ndarray) -> tuple[Encoding, Predictors | None]:
        """`recipe`, with what each column's own table showed of it; and the raw columns, if any are uncertain."""
        if not self._read:
            return recipe, None
        inputs = self.inputs.silent()
        outputs = self.originals[1].silent()
        for name, read in self._read.items():
            if name in self._carried:
                outputs = outputs.with_column(name, read.cells())
            else:
                inputs = inputs.with_column(name, read.cells())
        inputs.keep(kept)
        if self._by_position:
            outputs.keep(kept)

        features = []
        values = []
        carried = []
        for column in recipe.features:
            own = inputs.find(column.name)
            values.append(column.values(outputs if own in self._carried else inputs))
            if own in self._carried and column.name not in carried:
                carried.append(column.name)
            if own in self._read and column.levels is None:
                column = column._replace(unit=self._read[own].column.unit, span=self._read[own].column.span)
            features.append(column)
        recipe = recipe._replace(features=features)
        predictors = Predictors(values, carried)
        self._check_and_note(recipe, predictors)
        return recipe, predictors if predictors.uncertain(recipe) else None

    def _check_and_note(self, recipe: Encoding, predictors: Predictors) -> None:
        notes = self.inputs.notes
        uncertain = predictors.uncertain(recipe)
        for column, values in zip(recipe.features, predictors.values, strict=True):
            if column.name in uncertain and len(column.levels or ()) > MOST_CATEGORIES:
                raise DataError(
                    f"Column {column.name!r} has {len(column.levels or ()):,} categories, but one that travels with "
                    f"the outputs or is imputed may have up to {MOST_CATEGORIES}. Merge the rare ones."
                )
            if np.isnan(values).all():
                raise DataError(f"Column {column.name!r} is missing in every fitted row. Leave it out.")
            if count := int(np.isnan(values).sum()):
                rows = counted(count, "row")
                notes.add(f"Column {column.name!r} is missing in {rows}, taken as missing at random, and imputed.")
        if predictors.carried:
            notes.add(f"These features travel with the outputs: {listed(predictors.carried, 20)}.")

    def _join(self) -> None:
        """Between paired tables, a column's side makes no difference."""
        inputs, outputs = self.originals
        if not self._by_position:
            return
        for name in in_outputs_alone(inputs, outputs, names(self._roles.features)):
            inputs = inputs.with_column(name, self._checked(outputs, name).cells())
            outputs = outputs.silent()
            outputs.notes = inputs.notes
            outputs.frame = outputs.frame.drop(columns=name, errors="ignore")
        self.originals = (inputs, outputs)
        self.inputs = inputs
        self.outputs = outputs

    def _carry(self, name: Hashable) -> None:
        read = self._checked(self.originals[1], name)
        self._carried.append(name)
        if not self._by_position:
            self._stand_in(name, read, _spread_over(read.values, len(self.inputs)))
        elif self._roles.impute:
            self._stand_in(name, read, _gaps_filled(read.values))
        else:  # a row with a gap is to be dropped
            self._stand_in(name, read, np.arange(len(read.values)))

    def _impute(self, name: Hashable) -> None:
        table = self.originals[0]
        column = self._learn(table.silent(), name)
        if np.isnan(column.values(table.silent(), encoding.advice(name))).any():
            read = self._checked(table, name)
            self._stand_in(name, read, _gaps_filled(read.values))

    def _stand_in(self, name: Hashable, read: _Read, donors: np.ndarray) -> None:
        self._read[name] = read
        is_shared = self.inputs is self.outputs
        self.inputs = self.inputs.with_column(name, read.cells(donors))
        if is_shared:
            self.outputs = self.inputs

    def _learn(self, table: Table, name: Hashable) -> Column:
        formula = self._roles.formula
        uses = [] if formula is None else [use for use in formula.uses if table.find(use.name) == name]
        if table.kind(name) != "numbers" and any(use.as_categories for use in uses):
            markers = name not in self._categorical and not table.is_as_written(name)
            return Column(name, encoding.categories(table, name, markers))
        return encoding.learn(table, name, self._categorical, quiet=True)

    def _checked(self, table: Table, name: Hashable) -> _Read:
        """An error about a cell must point at the user's own table, so each is raised here."""
        roles = self._roles
        column = self._learn(table, name)
        values = column.values(table, encoding.advice(name))
        if column.levels is None:
            codes.check(table, {name: values})
            _refuse_undefined(table, name, values, roles.formula)
        missing = np.isnan(values)
        if missing.all():
            raise DataError(f"Column {name!r} of {table.name} is missing in every row. Leave it out.")
        if not (roles.impute or (roles.drop_incomplete and self._by_position)):
            advice = "A feature must be complete. Fill it in, leave the column out, or pass impute=True to draw it."
            table.refuse(missing, name, "a missing value ({cell})", advice)
        return _Read(column, values)

    def _fixed_role(self, name: Hashable, formula: Formula | None) -> str | None:
        """A use of the column for which each input's value must be known."""
        inputs, outputs = self.originals
        groups = [] if formula is None else formula.groups
        uses = {
            "an extra": names(self._roles.extras),
            "the weights": names(self._roles.weights),
            "a grouping of the formula": [] if formula is None else formula.groupings,
            "a slope that varies by group": [use.name for group in groups for use in group.terms.uses],
        }
        for role, columns in uses.items():
            if any(name in (inputs.find(one), outputs.find(one)) for one in columns):
                return role
        return None

    def _refuse_fixed_roles(self, name: Hashable, formula: Formula | None, reason: str, more: str = "") -> None:
        if (role := self._fixed_role(name, formula)) is not None:
            raise DataError(
                f"Column {name!r} {reason}, so not every input's value is known, and it cannot be {role}. Use it only "
                f"as a feature, or in the formula's ordinary terms and offsets.{more}"
            )


def _refuse_undefined(table: Table, name: Hashable, values: np.ndarray, formula: Formula | None) -> None:
    """Stop at a number for which one of the formula's functions of this column alone has no value."""
    if formula is None:
        return
    for expression in [*(one for product in formula.terms.products for one in product), *formula.offsets]:
        use = expression.uses[0]
        if expression.uses == [Use(use.name)] and table.find(use.name) == name:
            numbers = as_columns(expression.evaluate({use: values}, {}))
            problem = f"{{cell}}, for which {expression.text} is not a finite number,"
            advice = "Change the formula, as with log1p(x) for log(x), or mend or remove the rows."
            table.refuse(~np.isfinite(numbers).all(1) & ~np.isnan(values), name, problem, advice)


def _gaps_filled(values: np.ndarray) -> np.ndarray:
    """Each row as its own donor, or else a row at random that has a value."""
    missing = np.isnan(values)
    donors = np.arange(len(values))
    donors[missing] = np.random.default_rng(0).choice(donors[~missing], missing.sum())
    return donors


def _spread_over(values: np.ndarray, count: int) -> np.ndarray:
    """`count` donors, the same for every column of one table. They show its ends, or all of a few values."""
    filled = _gaps_filled(values)
    donors = np.resize(filled[np.random.default_rng(0).permutation(len(values))], count)
    if count >= len(values):
        return donors
    distinct, first = np.unique(values[filled], return_index=True)
    shown = filled[first if len(distinct) <= _FEW_VALUES else first[[0, -1]]]
    if len(shown) > count:
        raise DataError(f"A column of the outputs has {len(shown)} values, but there are only {count} inputs.")
    return np.concatenate([shown, donors[len(shown) :]])
