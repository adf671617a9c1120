"""The fitted inputs by the user's own columns, and the same rows with one of those columns changed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.tables import formula_columns
from pyro_shuffle.tables.encoding import Column
from pyro_shuffle.tables.formulas.expressions import Use
from pyro_shuffle.tables.notes import listed
from pyro_shuffle.tables.options import Values
from pyro_shuffle.tables.reading import open_new

_CHUNK = 16_384  # rows in one view


class RawColumn(NamedTuple):
    """One of the user's columns, over the real fitted inputs."""

    name: Any
    values: np.ndarray  # (N,) numbers, or places among the `levels`
    levels: list[str] | None = None  # the first is the baseline
    has_steps: bool = False  # whether a formula cuts it, as I(age > 60) does

    @property
    def is_binary(self) -> bool:
        """Whether it holds numbers, and only 0 and 1."""
        return self.levels is None and bool(np.isin(self.values, (0, 1)).all())

    @property
    def labels(self) -> list[str] | None:
        """The name of each value from 0, or None if the column is a measure."""
        return ["0", "1"] if self.is_binary else self.levels

    @property
    def varies(self) -> bool:
        return bool(self.values.min() < self.values.max())


class PlainInputs:
    """Each column is one of x, or a set of 0/1 columns of x."""

    def __init__(self, rows: Rows) -> None:
        if rows.x.dim() != 2:
            raise ValueError(
                f"An effect is that of one column of x, but each input has shape {tuple(rows.x.shape[1:])}. Compare "
                "predict() at the inputs that interest you."
            )
        self._rows = rows
        self._extras = {} if rows.names.encoding is None else {one.name: one for one in rows.names.encoding.extras}
        self._features = _features(rows)
        self._starts = np.cumsum([0, *(len(feature.headings) for feature in self._features)])
        self.names = [feature.name for feature in self._features]

    def column(self, place: int) -> RawColumn:
        feature = self._features[place]
        held = self._rows.x[: self._rows.num_inputs, self._span(place)].double().cpu().numpy()
        if feature.levels is None:
            return RawColumn(feature.name, held[:, 0])
        return RawColumn(feature.name, held @ np.arange(1, len(feature.levels)), feature.levels)

    def changed(self, place: int, values: np.ndarray) -> Iterator[Rows]:
        """Views of all the real inputs in turn, in which one column holds `values`. So does an extra of its name."""
        rows = self._rows
        feature = self._features[place]
        for part in _parts(rows):
            own = values[part.cpu().numpy()]
            x = rows.x[part]
            x[:, self._span(place)] = torch.as_tensor(feature.encoded(own)).to(x)
            extras = {name: value[part] for name, value in rows.extras.items()}
            if feature.name in self._extras:
                extras[feature.name] = _as_extra(feature, self._extras[feature.name], own, extras[feature.name])
            yield _view(rows, part, x, extras)

    def _span(self, place: int) -> slice:
        return slice(int(self._starts[place]), int(self._starts[place + 1]))


class FormulaInputs:
    """The columns of a formula's terms. Each row keeps its level of every group effect."""

    def __init__(self, rows: Rows) -> None:
        recipe = rows.names.encoding
        assert recipe is not None and recipe.design is not None
        if rows.names.tables is None:
            raise ValueError("Effects through a formula need the fitted table, which this fit lacks. Fit it again.")
        self._rows = rows
        self._design = recipe.design
        vouched = Values.of(as_written=[feature.name for feature in recipe.features])  # the fit has checked the cells
        self._table = open_new("the fitted inputs", rows.names.tables.inputs, recipe, vouched, {})
        predictors = rows.names.predictors
        self._raw = formula_columns.read_new(self._table, recipe.design, [] if predictors else recipe.features)
        if predictors is not None:
            donors = predictors.donors or predictors.any_donors(recipe, rows.num_inputs)
            self._raw = self._raw._replace(values=predictors.raw(recipe, donors))
        self._extras = {one.name: one for one in recipe.extras}
        self.names = list(recipe.design.predictors)

    def column(self, place: int) -> RawColumn:
        name = self.names[place]
        values = self._raw.values
        categories = values.get(Use(name, as_categories=True))
        if isinstance(categories, pd.Categorical):
            return RawColumn(name, categories.codes.astype(float), list(categories.categories))
        using = [expression for expression in self._design.expressions if Use(name) in expression.uses]
        return RawColumn(name, np.asarray(values[Use(name)]), None, any(_has_steps(one.text) for one in using))

    def changed(self, place: int, values: np.ndarray) -> Iterator[Rows]:
        """Views of all the real inputs in turn, in which one column holds `values`. So does an extra of its name."""
        rows = self._rows
        raw = self._raw._replace(values={**self._raw.values, **self._uses(place, values)})
        found = formula_columns.new_inputs(self._table.silent(), self._design, raw)
        x = torch.tensor(found.x.to_numpy(), device=rows.x.device)
        made = {name: torch.tensor(value, device=rows.x.device) for name, value in found.extras.items()}
        if (name := self.names[place]) in self._extras:
            feature = Column(name, self.column(place).levels)
            made[name] = _as_extra(feature, self._extras[name], values, rows.extras[name]).to(rows.x.device)
        for part in _parts(rows):
            extras = {name: value[part] for name, value in {**rows.extras, **made}.items()}
            yield _view(rows, part, x[part], extras)

    def _uses(self, place: int, values: np.ndarray) -> dict[Use, Any]:
        """A column of categories may serve as numbers too, as in dose:sex + C(dose)."""
        column = self.column(place)
        plain = Use(column.name)
        if column.levels is None:
            return {plain: values}
        categories = pd.Categorical.from_codes(values.astype(int), column.levels)
        found: dict[Use, Any] = {Use(column.name, as_categories=True): categories, plain: categories}
        numbers = self._raw.values[plain]
        if isinstance(numbers, np.ndarray):
            found[plain] = pd.Series(numbers).groupby(column.values).first().loc[values].to_numpy()
        return found


Inputs = PlainInputs | FormulaInputs


def inputs_of(rows: Rows) -> Inputs:
    return PlainInputs(rows) if rows.names.design is None else FormulaInputs(rows)


def places_of(inputs: Inputs, columns: Any) -> list[int]:
    """Those of the named columns, or else of all that vary."""
    names = inputs.names
    if columns is None:
        return [place for place in range(len(names)) if inputs.column(place).varies]
    found = []
    for name in columns if pd.api.types.is_list_like(columns) else [columns]:
        if name not in names and not (pd.api.types.is_integer(name) and 0 <= name < len(names)):
            raise ValueError(f"The column {name!r} has no effect in this model. Give one of {listed(names, 12)}.")
        found.append(names.index(name) if name in names else int(name))
        if not inputs.column(found[-1]).varies:
            raise ValueError(f"The column {name!r} has one value in all the fitted rows, so it has no effect.")
    return found


def _features(rows: Rows) -> list[Column]:
    if rows.names.encoding is not None:
        return rows.names.encoding.features
    columns = rows.names.x.columns
    return [Column(name) for name in ([f"x[{i}]" for i in range(rows.x.shape[1])] if columns is None else columns)]


def _has_steps(expression: str) -> bool:
    return any(sign in expression for sign in ("<", ">", "==", "!", "&", "|", "%in%", "floor(", "ifelse("))


def _as_extra(feature: Column, extra: Column, values: np.ndarray, fitted: Tensor) -> Tensor:
    """An extra's codes may be in another order than the feature's. Integers stay so while the values are whole."""
    if feature.levels is not None and extra.levels is not None:
        values = pd.Index(extra.levels).get_indexer(feature.levels)[values.astype(int)]
    elif feature.levels is not None:  # numbers, which a formula takes as categories
        values = np.array(feature.levels, float)[values.astype(int)]
    return torch.as_tensor(values) if (values % 1).any() else torch.as_tensor(values).to(fitted)


def _parts(rows: Rows) -> tuple[Tensor, ...]:
    return torch.arange(rows.num_inputs, device=rows.x.device).split(_CHUNK)


def _view(rows: Rows, part: Tensor, x: Tensor, extras: dict[str, Tensor]) -> Rows:
    """New inputs, which still lie in the groups of the fitted ones."""
    assert rows.group_codes is not None
    return replace(rows.with_inputs(x, extras), group_codes=rows.group_codes[part])
