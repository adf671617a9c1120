"""A formula on the user's tables: read its raw columns, learn its design from the fitted rows, and apply it."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import encoding, formula_groups
from pyro_shuffle.tables.encoding import Column, Encoding
from pyro_shuffle.tables.formulas.design import Design, Variables, learn_matrix
from pyro_shuffle.tables.formulas.expressions import Expression, Use, Values
from pyro_shuffle.tables.formulas.functions import Basis, State, as_columns
from pyro_shuffle.tables.formulas.syntax import Formula
from pyro_shuffle.tables.notes import counted, listed
from pyro_shuffle.tables.table import Table


class Inputs(NamedTuple):
    """Some rows, as the model sees them."""

    x: pd.DataFrame
    extras: dict[str, np.ndarray]


class Raw(NamedTuple):
    """The columns of a formula's right side, for all the rows of a table."""

    values: Values
    groupings: dict[str, pd.Categorical]

    @property
    def numbers(self) -> dict[str, np.ndarray]:
        """Each column, with NaN where it is missing. A category is its code."""
        found = self.groupings | {use.name: value for use, value in self.values.items()}
        return {name: _codes(value) for name, value in found.items()}

    def take(self, rows: np.ndarray) -> Raw:
        """Those rows, without the categories that only the others have."""

        def taken(value: np.ndarray | pd.Categorical) -> np.ndarray | pd.Categorical:
            return value[rows].remove_unused_categories() if isinstance(value, pd.Categorical) else value[rows]

        values = {use: taken(value) for use, value in self.values.items()}
        return Raw(values, {name: taken(value) for name, value in self.groupings.items()})


def _codes(value: np.ndarray | pd.Categorical) -> np.ndarray:
    return np.where(value.isna(), np.nan, value.codes) if isinstance(value, pd.Categorical) else value


def learn_features(
    table: Table, formula: Formula, categorical: Collection[Hashable], reference: Mapping[Hashable, object]
) -> list[Column]:
    """A column for each use, under the formula's spelling of its name. Those taken as categories by C() come last."""
    columns = []
    for use in sorted(formula.uses, key=lambda use: use.as_categories):
        own = table.find(use.name)
        if use.as_categories:
            column = Column(
                own, encoding.categories(table, own, own not in categorical and not table.is_as_written(own))
            )
        else:
            column = encoding.learn(table, own, categorical, quiet=True)
        if own in reference and (column.levels is not None or Use(use.name, True) not in formula.uses):
            column = encoding.with_baseline(column, reference[own])
        if (column := column._replace(name=use.name)) not in columns:
            columns.append(column)
    return columns


def learn_targets(
    table: Table, formula: Formula, orders: Mapping[Hashable, Sequence[object]], reference: Mapping[Hashable, object]
) -> list[Column]:
    """A column that is a target as it stands is read as a target. One that is computed with may hold any text."""
    whole = [target.column for target in formula.targets]
    if any(use.as_categories for target in formula.targets for use in target.uses):
        raise DataError(
            f"The left side of the formula {formula.text!r} takes no factor(). Name the column alone: the likelihood "
            "decides whether it holds categories. To choose the first, pass reference=...."
        )
    columns = []
    for name in formula.outputs:
        own = table.find(name)
        if name in whole:
            column = encoding.learn_target(table, own, orders[own], reference.get(own))
        else:
            column = encoding.learn(table, own, quiet=True)
        columns.append(column._replace(name=name))
    return columns


def with_event(table: Table, formula: Formula, columns: Sequence[Column]) -> Formula:
    """As in R, an event of Surv(time, event) that is coded 1 and 2 happened where it is 2."""
    event = formula.targets[-1]
    column = next((one for one in columns if one.name == event.column), None)
    if not formula.is_survival or column is None or column.span != (1, 2):
        return formula
    values = column.values(table)
    if (values % 1 > 0).any():
        return formula
    line = (
        f"The event {column.name!r} holds 1 and 2. As in R, 2 is taken for the event and 1 for a censored time. To say "
        f"which it is, write {event.text} == 2 or {event.text} == 1 in Surv()."
    )
    table.notes.add(line, urgent=True)
    return formula._replace(targets=[formula.targets[0], Expression(f"{event.text} == 2")])


def read_fitted(table: Table, formula: Formula, columns: Sequence[Column], categorical: Collection[Hashable]) -> Raw:
    return Raw(_read(table, columns), formula_groups.read_fitted(table, formula, categorical))


def read_new(table: Table, design: Design, columns: Sequence[Column]) -> Raw:
    return Raw(_read(table, columns), formula_groups.read_new(table, design))


def _read(table: Table, columns: Sequence[Column]) -> Values:
    return encoding.for_formula(columns, (column.values(table, encoding.advice(column.name)) for column in columns))


def learn(table: Table, formula: Formula, recipe: Encoding, raw: Raw, kept: np.ndarray) -> tuple[Encoding, Inputs]:
    """`recipe` with the formula's design, and the fitted inputs. `raw` holds the rows of `table` that are `kept`."""
    count = int(kept.sum())
    states: dict[str, State] = {}
    every = [formula.terms, *(group.terms for group in formula.groups)]
    expressions = [variable for terms in every for product in terms.products for variable in product]
    variables = _variables(table, [*expressions, *formula.offsets], raw.values, states, kept)
    for expression in expressions:
        value = variables[expression.text]
        if isinstance(value, pd.Categorical):
            encoding.note_categories(table, expression.uses[0].name, list(value.categories))
    matrix = learn_matrix(formula.terms, variables, count)
    groups = formula_groups.learn(table, formula, raw.groupings, variables, count)
    targets = [target.text for target in formula.targets]
    offsets = [offset.text for offset in formula.offsets]
    design = Design(formula.text, targets, formula.is_survival, matrix, offsets, groups, states, formula.is_binomial)
    if (headings := pd.Index(matrix.headings)).has_duplicates:
        raise DataError(f"Two features would be named {headings[headings.duplicated()][0]!r}. Rename a column.")
    if clashes := [column.name for column in recipe.extras if str(column.name) in design.extras]:
        raise DataError(f"The formula makes an extra of its own called {clashes[0]!r}. Rename that column.")
    terms = listed(dict.fromkeys([*["intercept"][: matrix.intercept], *matrix.terms]), 20) or "none"
    table.notes.add(f"The formula is {formula.text}. Its terms are {terms}.")

    def fitted(column: Column) -> Column:
        found = raw.values[Use(column.name, column.levels is not None)]
        return column._replace(levels=list(found.categories)) if isinstance(found, pd.Categorical) else column

    recipe = recipe._replace(features=[fitted(column) for column in recipe.features], design=design)
    return recipe, _inputs(design, raw, variables, count)


def new_inputs(table: Table, design: Design, raw: Raw) -> Inputs:
    """For rows that are complete."""
    variables = _variables(table, design.expressions, raw.values, design.states, np.ones(len(table), bool))
    for text, value in variables.items():
        if isinstance(value, Basis) and value.bounds is not None and value.beyond:
            line = (
                f"In {counted(value.beyond, 'row')} of {table.name}, {text} goes beyond the fitted range of "
                f"{value.bounds[0]:g} to {value.bounds[1]:g}. A spline is a poor guide there."
            )
            table.notes.add(line, urgent=True)
    found = _inputs(design, raw, variables, len(table))
    formula_groups.note_new_levels(table, design, raw.groupings, found.extras)
    return found


def _inputs(design: Design, raw: Raw, variables: Variables, count: int) -> Inputs:
    x = pd.DataFrame(design.matrix.values(variables, count), columns=pd.Index(design.matrix.headings), copy=False)
    extras = design.offset(variables)
    for group in design.groups:
        extras[group.level_extra] = formula_groups.codes(group, raw.groupings)
        extras[group.columns_extra] = group.values(variables, count)
    return Inputs(x, extras)


def _variables(
    table: Table, expressions: Sequence[Expression], values: Values, states: dict[str, State], kept: np.ndarray
) -> Variables:
    found = {}
    for expression in expressions:
        if expression.text not in found:
            found[expression.text] = value = expression.evaluate(values, states)
            if not isinstance(value, pd.Categorical):
                bad = np.zeros(len(table), bool)
                bad[kept] = ~np.isfinite(as_columns(value)).all(1)
                _refuse_undefined(table, expression, bad)
    return found


def _refuse_undefined(table: Table, expression: Expression, bad: np.ndarray) -> None:
    advice = "No row is dropped unasked. Change the formula, as with log1p(x) for log(x), or mend or remove the rows."
    problem = f"{{cell}}, for which {expression.text} is not a finite number,"
    table.refuse(bad, table.find(expression.uses[0].name), problem, advice)


def targets(table: Table, recipe: Encoding) -> pd.DataFrame | pd.Series:
    """The left side. It is missing where one of its columns is."""
    assert recipe.design is not None
    values = _read(table, recipe.targets)
    found = {}
    for expression in map(Expression, recipe.design.targets):
        value = expression.evaluate(values, recipe.design.states)
        if isinstance(value, Basis):
            raise DataError(f"In the formula, the target {expression.text} is several columns. Move it to the right.")
        missing = np.any([np.isnan(_codes(values[use])) for use in expression.uses], 0)
        _refuse_undefined(table, expression, ~np.isfinite(_codes(value)) & ~missing)
        found[expression.column or expression.text] = _codes(value)
    y = pd.DataFrame(found)
    return y.iloc[:, 0] if len(found) == 1 else y
