"""The features' raw columns, for data in which some inputs' values are not known.

A column is *carried* if it travels with the outputs, so that the pairing decides which input has which value. A column
of either side may also have missing cells. A *completion* gives every input a value in each such column, by naming a
*donor*: the row of that column whose cell it takes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables.encoding import Encoding, for_formula
from pyro_shuffle.tables.formulas.expressions import Values
from pyro_shuffle.tables.formulas.functions import as_columns
from pyro_shuffle.tables.notes import listed

Donors = Mapping[Any, np.ndarray]
"""For each uncertain column, by name, a donor for each input."""


class Predictors(NamedTuple):
    """`values` has an entry for each of `Encoding.features`, and `carried` and `donors` go by their names."""

    values: list[np.ndarray]  # a number, or a level's place, for each fitted row of the column's side; NaN if missing
    carried: list[Any]
    donors: Donors | None = None  # the completion that x holds. None before a fit, when x holds arbitrary values

    def incomplete(self, encoding: Encoding) -> list[Any]:
        """The columns that have missing cells."""
        both = zip(encoding.features, self.values, strict=True)
        return list(dict.fromkeys(column.name for column, values in both if np.isnan(values).any()))

    def uncertain(self, encoding: Encoding) -> list[Any]:
        """The columns that a completion fills."""
        return list(dict.fromkeys([*self.carried, *self.incomplete(encoding)]))

    def describe(self, encoding: Encoding) -> str:
        """Such as "'dose' travels with the outputs"."""
        parts = []
        if self.carried:
            parts.append(f"{listed(self.carried)} travel{'s' * (len(self.carried) == 1)} with the outputs")
        if incomplete := self.incomplete(encoding):
            parts.append(f"{listed(incomplete)} {'has' if len(incomplete) == 1 else 'have'} missing values")
        return ", and ".join(parts)

    def any_donors(self, encoding: Encoding, count: int) -> Donors:
        """An arbitrary completion for so many inputs."""
        both = zip(encoding.features, self.values, strict=True)
        present = {column.name: np.flatnonzero(~np.isnan(values)) for column, values in both}
        return {name: np.resize(present[name], count) for name in self.uncertain(encoding)}

    def raw(self, encoding: Encoding, donors: Donors) -> Values:
        """Each input's values under a completion, as a formula takes them."""
        return for_formula(encoding.features, self._by_input(encoding, donors))

    def encoded(self, encoding: Encoding, donors: Donors) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Under a completion: x, and the formula's offset by the name of its extra."""
        design = encoding.design
        if design is None:
            both = zip(encoding.features, self._by_input(encoding, donors), strict=True)
            return np.column_stack([column.encoded(values) for column, values in both]).astype(float), {}

        raw = self.raw(encoding, donors)
        variables = {expression.text: expression.evaluate(raw, design.states) for expression in design.expressions}
        for text, value in variables.items():
            if not isinstance(value, pd.Categorical) and not np.isfinite(as_columns(value)).all():
                raise DataError(
                    f"In the formula, {text} is not a finite number for some values that its columns may take "
                    f"together, since {self.describe(encoding)}. Use a term that is defined for all of them."
                )
        x = design.matrix.values(variables, len(next(iter(donors.values()))))
        return x, design.offset(variables)

    def _by_input(self, encoding: Encoding, donors: Donors) -> list[np.ndarray]:
        both = zip(encoding.features, self.values, strict=True)
        return [values[donors[column.name]] if column.name in donors else values for column, values in both]
