"""A column of survey weights."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import numbers
from pyro_shuffle.tables.table import Table


def column(inputs: Table, outputs: Table, name: Any) -> list[Hashable]:
    """The column called `name`, as the inputs' table spells it. Empty if that is None."""
    if name is None:
        return []
    if inputs.find(name) is None and outputs.find(name) is not None:
        raise DataError(
            f"The weights {name!r} are in the outputs' table, {outputs.name}, so which input each belongs to is "
            f"unknown. Weights must be a column of {inputs.name}. If the key decides them, add them to it by the key."
        )
    return inputs.require([name], "the weights")


def read(table: Table, name: Hashable) -> np.ndarray:
    """NaN is missing."""
    values = numbers.read(table, name, advice="Weights must be numbers.").values
    table.refuse(values < 0, name, "the negative weight {cell}", "If it marks a missing value, pass na_values=....")
    return values


def as_extra(table: Table, fitted: Mapping[Hashable, np.ndarray]) -> dict[str, np.ndarray]:
    """The fitted rows' weights, if there are any, with a mean of 1 and under the name of their extra."""
    extras = {}
    for name, values in fitted.items():
        if not values.any():
            raise DataError(f"The weights {name!r} of {table.name} are all 0. Name another column.")
        extras[f"weights({name})"] = values / values.mean()
        worth = values.sum() ** 2 / np.square(values).sum()
        table.notes.add(f"With the survey weights {name!r}, the {len(values):,} rows are worth about {worth:,.0f}.")
    return extras
