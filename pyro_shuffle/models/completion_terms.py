"""The terms by which the completion model's regressions see the variables whose values are drawn.

Their columns change with the pairing and the missing cells, so each is kept as a product of up to three *factors*. A
factor is a function of one variable, which is a table over its distinct values.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables.formulas.design import Design
from pyro_shuffle.tables.formulas.expressions import Expression, Use
from pyro_shuffle.tables.formulas.functions import as_columns

_WAVES = 4  # columns of a curve
_CLIP = 2.5  # standard deviations, for a variable in a product or in the noise
_NEW = 0.05  # share of a function's spread that the earlier ones must leave, for it to count
_MOST_SHAPES = 8
_MOST_DRAWN_FACTORS = 5  # of the products that no formula asks for
_MOST_KNOWN_FACTORS = 4
_MOST_NOISE = 6
_MOST_IN_A_PRODUCT = 60  # columns of one of the formula's interactions, above which only the lines enter it

MOST_FACTORS = 3


class Factor(NamedTuple):
    variable: int  # a place among the profiles
    part: str  # a key of `Profile.parts`
    column: int


STRANGER = Factor(-1, "stranger", 0)
"""It is 1 for the stand-in that owns a group's outputs with no partner, and 0 for an input."""

Product = tuple[Factor, ...]


class Term(NamedTuple):
    """Columns whose coefficients share a scale."""

    name: str
    products: list[Product]
    expected_size: float  # the mean of the scale's prior


class Profile(NamedTuple):
    """One variable, over the rows of its own side."""

    name: Any
    values: np.ndarray  # (V,) distinct and rising
    level: np.ndarray  # each row's place among them, or V
    shares: np.ndarray  # (V,)
    is_category: bool
    parts: dict[str, np.ndarray]  # centred functions (V, ...): "line", "tame", "shape" and "curve"

    @classmethod
    def of(cls, name: Any, cells: np.ndarray, is_category: bool, formula: Design | None) -> Profile:
        """For `cells` in which NaN is missing. The "shape" holds what the `formula` makes of this variable alone."""
        from scipy.special import ndtri  # slow to import

        values, counts = np.unique(cells[~np.isnan(cells)], return_counts=True)
        level = np.searchsorted(values, cells)
        shares = counts / counts.sum()
        if is_category or len(values) <= 2:
            kept = np.delete(np.arange(len(values)), counts.argmax())
            line = 2 * ((np.arange(len(values))[:, None] == kept) - shares[kept])
            parts = {"line": line, "tame": line, "shape": line[:, :0], "curve": line[:, :0]}
            return cls(name, values, level, shares, True, parts)

        ones = np.ones((len(values), 1))
        line = _new_directions(values[:, None] - shares @ values, ones, shares)
        known = np.column_stack([ones, line])
        shape = _new_directions(_functions(name, values, formula), known, shares)[:, :_MOST_SHAPES]
        ranks = shares.cumsum() - shares / 2
        orders = np.arange(1, _WAVES + 1)
        waves = np.column_stack([ndtri(ranks), np.cos(np.pi * np.outer(ranks, orders))])
        curve = _new_directions(waves, np.column_stack([known, shape]), shares)
        curve = curve / np.arange(1, curve.shape[1] + 1)
        tame = _new_directions(line.clip(-_CLIP, _CLIP), ones, shares)
        return cls(name, values, level, shares, False, {"line": line, "tame": tame, "shape": shape, "curve": curve})

    def by_row(self, part: str) -> np.ndarray:
        """(rows, ...), with zeros where the cell is missing."""
        return np.pad(self.parts[part], ((0, 1), (0, 0)))[self.level]


def _functions(name: Any, values: np.ndarray, formula: Design | None) -> np.ndarray:
    found = [np.empty((len(values), 0))]
    for expression in [] if formula is None else formula.expressions:
        if formula is not None and expression.uses == [Use(name)]:
            found.append(as_columns(expression.evaluate({Use(name): values}, formula.states)))
    return np.column_stack(found)


def _new_directions(candidates: np.ndarray, known: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """What each candidate adds to the orthonormal columns `known` and to those before it, with a variance of 1."""
    width = known.shape[1]
    for column in candidates.T:
        centred = column - shares @ column
        rest = centred - known @ (known.T @ (shares * centred))
        spread = math.sqrt(shares @ rest**2)
        if spread > _NEW * math.sqrt(shares @ centred**2) and np.ptp(column) > 0:
            known = np.column_stack([known, rest / spread])
    return known[:, width:]


class TermBuilder:
    """The first `drawn` of the `profiles` have regressions, in that order. The others are known for every input."""

    def __init__(self, profiles: Sequence[Profile], drawn: int, formula: Design | None) -> None:
        self._profiles = profiles
        self._known = list(range(drawn, len(profiles)))
        self._formula = formula

    def terms(self, place: int, is_target: bool) -> list[Term]:
        """For the regressions of one variable. A target's have the formula's own terms too."""
        terms = []
        for variable in range(place):
            name = self._profiles[variable].name
            terms.append(Term(f"line in {name}", self._singles([variable], "line"), 0.45))
            terms.append(Term(f"the formula's functions of {name}", self._singles([variable], "shape"), 0.25))
            terms.append(Term(f"curve in {name}", self._singles([variable], "curve"), 0.12))
        asked = self._of_the_formula() if is_target else []
        taken = {frozenset(factor.variable for factor in product) for term in asked for product in term.products}

        drawn = self.factors(range(place), "tame", 2)[:_MOST_DRAWN_FACTORS]
        known = self.factors(self._known, "tame", 2)[:_MOST_KNOWN_FACTORS]
        pairs = [*itertools.combinations(drawn, 2), *itertools.product(drawn, known)]
        of_pairs = [frozenset(factor.variable for factor in pair) for pair in pairs]
        products: list[Product] = [
            pair for pair, of in zip(pairs, of_pairs, strict=True) if len(of) == 2 and of not in taken
        ]
        return [term for term in [*terms, *asked, Term("products", products, 0.08)] if term.products]

    def noise(self, place: int) -> list[Product]:
        """The columns that move the noise. The nearest variables come first."""
        return [(factor,) for factor in self.factors(range(place)[::-1], "tame", 2)[:_MOST_NOISE]]

    def factors(self, variables: Sequence[int], part: str, most: int | None = None) -> list[Factor]:
        widths = [self._profiles[variable].parts[part][:, :most].shape[1] for variable in variables]
        both = zip(variables, widths, strict=True)
        return [Factor(variable, part, column) for variable, width in both for column in range(width)]

    def weight(self, term: Term) -> float:
        """What gives the term's columns variances that sum to about 1."""
        return 1 / math.sqrt(sum(math.prod(map(self._mean_square, product)) for product in term.products))

    def _mean_square(self, factor: Factor) -> float:
        if factor == STRANGER:
            return 1.0
        profile = self._profiles[factor.variable]
        return float(profile.shares @ profile.parts[factor.part][:, factor.column] ** 2)

    def _singles(self, variables: Sequence[int], part: str) -> list[Product]:
        return [(factor,) for factor in self.factors(variables, part)]

    def _of_the_formula(self) -> list[Term]:
        """Its functions of the known variables, and its interactions with all those of lower order."""
        formula = self._formula
        if formula is None:
            return []
        places = {profile.name: place for place, profile in enumerate(self._profiles) if profile.name is not None}
        joined: dict[tuple[int, ...], None] = {}
        for texts in [*(block.variables for block in formula.matrix.blocks), *([text] for text in formula.offsets)]:
            variables = sorted({places[use.name] for text in texts for use in Expression(text).uses})
            if len(variables) > MOST_FACTORS:
                raise DataError(
                    f"The formula's term {':'.join(texts)} joins {len(variables)} columns. Where a feature is imputed "
                    f"or travels with the outputs, a term may join up to {MOST_FACTORS}. Leave it out, or compute a "
                    "column from those that lie complete in one table."
                )
            for order in range(2, len(variables) + 1):
                joined |= dict.fromkeys(itertools.combinations(variables, order))

        terms = [Term("the formula's other functions", self._singles(self._known, "shape"), 0.25)]
        for members in joined:
            each = [self.factors([one], "line") + self.factors([one], "shape") for one in members]
            if math.prod(map(len, each)) > _MOST_IN_A_PRODUCT:
                each = [self.factors([one], "line") for one in members]
            name = ":".join(str(self._profiles[one].name) for one in members)
            terms.append(Term(name, list(itertools.product(*each)), 0.3))
        return terms
