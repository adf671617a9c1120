"""From a formula's variables to columns of numbers. The recipe is plain data, which a fit keeps for new rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import limits
from pyro_shuffle.tables.formulas.expressions import Expression, Values
from pyro_shuffle.tables.formulas.functions import Basis, State, as_columns
from pyro_shuffle.tables.formulas.syntax import Terms

_ALIASED = 1e-7  # the share of a column's spread below which the other columns are taken to determine it

Variables = Mapping[str, np.ndarray | pd.Categorical | Basis]
"""The value of each expression, by its text."""


class Block(NamedTuple):
    """All the products of one column from each variable. A term has one block, or rarely several."""

    term: str
    variables: list[str]
    baselines: list[bool]  # for each variable, whether its first category is left out


class Matrix(NamedTuple):
    """The columns that a sum of terms makes. The intercept is none of them."""

    blocks: list[Block]
    intercept: bool
    headings: list[str]
    terms: list[str]  # the term of each column
    spreads: list[float]  # what the default priors take as each column's standard deviation

    def values(self, variables: Variables, rows: int) -> np.ndarray:
        return _columns(self.blocks, variables, rows)


class GroupEffect(NamedTuple):
    """Effects for each level of a grouping, which come from one Normal population."""

    name: str  # in the names of its sites
    by: list[str]
    levels: list[list[str]]  # each level's label in each of the columns `by`
    matrix: Matrix
    correlated: bool
    spreads: list[float]  # for each of `columns`, what the default priors take as its size

    @property
    def columns(self) -> list[str]:
        """What has an effect for each level."""
        return ["intercept", *self.matrix.headings] if self.matrix.intercept else self.matrix.headings

    @property
    def labels(self) -> list[str]:
        return [":".join(level) for level in self.levels]

    @property
    def level_extra(self) -> str:
        """The name of the extra that holds each row's level, as a code from 0."""
        return f"level_{self.name}"

    @property
    def columns_extra(self) -> str:
        """The name of the extra that holds each row's `columns`."""
        return f"columns_{self.name}"

    def values(self, variables: Variables, rows: int) -> np.ndarray:
        return np.column_stack([np.ones((rows, int(self.matrix.intercept))), self.matrix.values(variables, rows)])


class Design(NamedTuple):
    """What a formula learned from the fitted rows."""

    formula: str
    targets: list[str]
    is_survival: bool  # whether the targets were given as Surv(time, event)
    matrix: Matrix
    offsets: list[str]
    groups: list[GroupEffect]
    states: dict[str, State]  # of the functions that learn, by the text of each call
    is_binomial: bool = False  # whether the targets are successes and trials, as cbind(successes, failures) gives

    @property
    def offset_extra(self) -> str | None:
        """The name of the extra that holds the sum of the offsets."""
        return f"offset({' + '.join(self.offsets)})" if self.offsets else None

    @property
    def extras(self) -> list[str]:
        """The names of all the extras that the formula makes."""
        of_groups = [name for group in self.groups for name in (group.level_extra, group.columns_extra)]
        return [*filter(None, [self.offset_extra]), *of_groups]

    @property
    def predictors(self) -> list[str]:
        """The raw columns of the terms: not those that only group, or only enter an offset."""
        texts = [text for matrix in self._matrices for block in matrix.blocks for text in block.variables]
        return list(dict.fromkeys(use.name for text in texts for use in Expression(text).uses))

    @property
    def expressions(self) -> list[Expression]:
        """All those of the right side."""
        texts = [text for matrix in self._matrices for block in matrix.blocks for text in block.variables]
        return [Expression(text) for text in dict.fromkeys([*texts, *self.offsets])]

    def offset(self, variables: Variables) -> dict[str, np.ndarray]:
        """The sum of the offsets, by the name of its extra. Empty if there are none."""
        if self.offset_extra is None:
            return {}
        if odd := [text for text in self.offsets if not isinstance(variables[text], np.ndarray)]:
            raise DataError(f"In the formula, offset({odd[0]}) must be one number for each row.")
        return {self.offset_extra: np.sum([np.asarray(variables[text]) for text in self.offsets], 0)}

    def relearned(self, values: Values, rows: int, columns: Collection[str]) -> Design:
        """With what it learned of how the raw `columns` go with others learned again, from `values`."""
        uses = {call: {use.name for use in Expression(call).uses} for call in self.states}
        states = {
            call: state for call, state in self.states.items() if len(uses[call]) < 2 or uses[call].isdisjoint(columns)
        }
        variables = {expression.text: expression.evaluate(values, states) for expression in self.expressions}
        blocks = self.matrix.blocks
        x = _columns(blocks, variables, rows)
        if not np.isfinite(x).all():  # whoever encodes these values says which term is at fault
            return self
        of_column = [block for block in blocks for _ in _headings(block, variables)]
        spreads = _spreads(x, of_column, self.matrix.intercept)
        return self._replace(matrix=self.matrix._replace(spreads=spreads.tolist()), states=states)

    @property
    def _matrices(self) -> list[Matrix]:
        return [self.matrix, *(group.matrix for group in self.groups)]


def learn_matrix(terms: Terms, variables: Variables, rows: int) -> Matrix:
    blocks = _blocks(terms, variables)
    widths = [math.prod(len(_labels(*part, variables)) for part in _parts(block)) for block in blocks]
    if blocks:
        way = f"The term {blocks[int(np.argmax(widths))].term!r} makes {max(widths):,} of each row's: leave it out."
        limits.check_size("The formula's design matrix", rows, sum(widths), way)
    headings = [heading for block in blocks for heading in _headings(block, variables)]
    of_column = [block for block, width in zip(blocks, widths, strict=True) for _ in range(width)]
    spreads = _spreads(_columns(blocks, variables, rows), of_column, terms.intercept)
    return Matrix(blocks, terms.intercept, headings, [block.term for block in of_column], spreads.tolist())


def _blocks(terms: Terms, variables: Variables) -> list[Block]:
    """formulaic decides which categories keep their baseline. That depends on the variables' kinds alone."""
    from formulaic import model_matrix  # slow to import

    texts = list(dict.fromkeys(variable.text for product in terms.products for variable in product))
    if not texts:
        return []
    kinds = {
        f"v{place}": pd.Categorical(["a", "b"]) if isinstance(variables[text], pd.Categorical) else [0.0, 1.0]
        for place, text in enumerate(texts)
    }
    products = [":".join(f"v{texts.index(variable.text)}" for variable in product) for product in terms.products]
    found: Any = model_matrix(" + ".join([str(int(terms.intercept)), *products]), pd.DataFrame(kinds), context={})
    blocks = []
    for term, parts, _ in found.model_spec.structure:
        for part in parts:
            if part.factors:
                name = ":".join(_name(texts[int(factor.expr[1:])]) for factor in term.factors)
                names = [texts[int(factor.factor.expr[1:])] for factor in part.factors]
                blocks.append(Block(name, names, [factor.reduced for factor in part.factors]))
    return blocks


def _name(text: str) -> str:
    return Expression(text).column or text


def _parts(block: Block) -> list[tuple[str, bool]]:
    return list(zip(block.variables, block.baselines, strict=True))


def _labels(text: str, baseline: bool, variables: Variables) -> list[str]:
    value = variables[text]
    if isinstance(value, pd.Categorical):
        return [f"{_name(text)}={level}" for level in value.categories[int(baseline) :]]
    if isinstance(value, Basis):
        return [f"{text}[{place + 1}]" for place in range(value.columns.shape[1])]
    return [_name(text)]


def _headings(block: Block, variables: Variables) -> list[str]:
    """The first variable changes fastest, as in R."""
    labels = [_labels(*part, variables) for part in _parts(block)]
    return [":".join(product[::-1]) for product in itertools.product(*labels[::-1])]


def _columns(blocks: Sequence[Block], variables: Variables, rows: int) -> np.ndarray:
    found = [np.empty((rows, 0))]
    for block in blocks:
        product = np.ones((rows, 1))
        for text, baseline in _parts(block):
            value = variables[text]
            if isinstance(value, pd.Categorical):
                columns = value.codes[:, None] == np.arange(int(baseline), len(value.categories))
            else:
                columns = as_columns(value)
            product = (columns[:, :, None] * product[:, None, :]).reshape(rows, columns.shape[1] * product.shape[1])
        found.append(product)
    return np.concatenate(found, 1)


def _spreads(x: np.ndarray, blocks: Sequence[Block], intercept: bool) -> np.ndarray:
    """Each column's standard deviation, once the columns made of the same raw ones have explained what they can.

    `year` and `I(year^2)` are nearly collinear, and so are `sex` and `sex:year`. A curve of ordinary size then needs
    huge coefficients, which a prior scaled to each column's own deviation would rule out. Without an intercept nothing
    is centred, and all the columns count as related.
    """
    centred = x - x.mean(0) if intercept else x
    spreads = np.sqrt(np.square(centred).mean(0))
    for related in _related(blocks) if intercept else [list(range(len(blocks)))]:
        spreads[related] = left_unexplained(centred[:, related])
    return np.where(spreads > 1e-13 * np.abs(x).max(0, initial=0), spreads, np.abs(x).max(0, initial=0).clip(min=1))


def _related(blocks: Sequence[Block]) -> list[list[int]]:
    """The sets of columns that raw columns join. A lone raw column, or its categories, makes no set."""
    sets: list[tuple[set[str], list[int]]] = []
    uses = {text: {use.name for use in Expression(text).uses} for block in blocks for text in block.variables}
    for place, block in enumerate(blocks):
        names = set().union(*(uses[text] for text in block.variables))
        joined = [one for one in sets if one[0] & names]
        places = sorted([place, *(other for _, others in joined for other in others)])
        sets = [one for one in sets if one not in joined] + [(names.union(*(one[0] for one in joined)), places)]
    return [places for names, places in sets if {blocks[place].term for place in places} != names or len(names) > 1]


def left_unexplained(columns: np.ndarray) -> np.ndarray:
    """The root mean square of each column's residual on the others. One that the earlier ones determine stays whole."""
    sizes = np.sqrt(np.square(columns).mean(0))
    triangle: Any = np.linalg.qr(columns / np.where(sizes > 0, sizes, 1) / math.sqrt(len(columns)), mode="r")
    free: list[int] = []
    basis = np.empty((len(triangle), 0))
    for place, column in enumerate(triangle.T):
        for _ in range(2):  # once more, for the rounding
            column = column - basis @ (basis.T @ column)
        if np.linalg.norm(column) > _ALIASED:
            free.append(place)
            basis = np.column_stack([basis, column / np.linalg.norm(column)])
    if free:
        sizes[free] /= np.linalg.norm(np.linalg.inv(basis.T @ triangle[:, free]), axis=1)
    return sizes
