"""A model's sites and data as labelled arrays. Only this file knows that ArviZ 0.23 and 1.x differ."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pyro_shuffle.data.completions import what_is_unknown
from pyro_shuffle.posterior import names
from pyro_shuffle.posterior.plates import plates_of
from pyro_shuffle.program.target import Target

Axes = dict[str, Sequence[Any]]
"""Each dimension's name, and its entries' labels."""

_TAKEN = {"chain", "draw", "input", "output", "target", "feature"}
_OF_BUILT_IN_SITES = {"factor", "score", "category", "cut"}


def tree(groups: dict[str, Any]) -> Any:
    """An `InferenceData` under ArviZ 0.23, or a `DataTree` under 1.x."""
    import xarray

    arviz = _import_arviz()
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xarray.DataTree.from_dict(groups)


def _import_arviz() -> Any:
    """As it is imported, ArviZ 0.23 writes the date to the user's cache folder, and fails if it cannot."""
    try:
        return import_module("arviz")
    except OSError:
        from unittest.mock import patch

        with tempfile.TemporaryDirectory() as folder, patch("platformdirs.user_cache_dir", return_value=folder):
            return import_module("arviz")


class Datasets:
    """Builds an `xarray.Dataset` from values of one model on its data. Make it inside `isolated`."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._plates = plates_of(target)
        rows = target.rows
        labels = rows.names.y.rows
        self._outputs = range(rows.num_outputs) if labels is None else labels
        # Each row of a linked table is a group of its own.
        self.group_labels = coordinate(rows.names.groups if rows.names.blocks is None else self._outputs)
        self.group_of_output = rows.groups.of_output[: rows.num_outputs].cpu().numpy()

    def axes(self, name: str, shape: Sequence[int]) -> Axes:
        """Those of one value of a site. For the site of `shuffled`, they are those of y."""
        if name == self._target.name:
            columns = names.axes(self._target, "intercept", shape[1:]) if len(shape) > 1 else {}
            return {"output": self._outputs} | columns
        plates = self._plates.of_sites.get(name, {})
        found: Axes = {}
        for place, (dim, labels) in enumerate(names.axes(self._target, name, shape).items()):
            if place in plates and dim == f"{name}_dim_{place}":
                dim, labels = self._plate_axis(name, plates[place], len(labels))
            found[dim] = labels
        return found

    def _plate_axis(self, name: str, plate: str, size: int) -> tuple[str, Sequence[Any]]:
        """A plate keeps its name, unless another dimension in the same dataset may have that."""
        features = names.axes(self._target, "coef", [size]).get("feature")
        if plate in ("feature", "features") and features is not None:
            return plate, features
        taken = _TAKEN | ({"group"} if name in self._target.observed else set())
        if any(site.labels for site in self._target.sites.values()):
            taken |= _OF_BUILT_IN_SITES
        return f"{plate}_plate" if plate in taken else plate, self._plates.labels.get(plate, range(size))

    def of(self, values: Mapping[str, Any], draws: Axes | None = None) -> Any:
        """Of sites' values. With `draws`, each begins with those dimensions."""
        lead = tuple(map(len, (draws or {}).values()))
        arrays = {}
        for name, value in values.items():
            value = value.cpu().numpy() if isinstance(value, Tensor) else value
            arrays[name] = value, (draws or {}) | self.axes(name, value.shape[len(lead) :])
        return dataset(arrays)

    def observed(self, others: Mapping[str, Tensor]) -> dict[str, Any]:
        """ArviZ's `observed_data`, if there are any: the outputs, and the values of the `others` that are observed."""
        rows = self._target.rows
        values = ({} if rows.y is None else {self._target.name: rows.y[: rows.num_outputs]}) | dict(others)
        return {"observed_data": self.of(values)} if values else {}

    def constants(self) -> Any:
        """ArviZ's `constant_data`."""
        target = self._target
        rows = target.rows
        count, given, links = rows.num_inputs, rows.names.x.rows, rows.mismatch
        axis = {"input": range(count) if given is None else given}
        arrays = {"x": (rows.x, axis | names.axes(target, "x" if rows.x.dim() > 2 else "coef", rows.x.shape[1:]))}
        for name, value in rows.extras.items():
            arrays[f"extra_{name}"] = value, axis | names.axes(target, f"extra_{name}", value.shape[1:])
        if links is not None and links.blocks is not None:
            arrays["certain"] = ~links.doubtful, axis
            arrays |= {"scores": (links.scores, axis | {"score": rows.names.scores})} if rows.names.scores else {}
        constant: dict = {name: (value[:count].cpu().numpy(), axes) for name, (value, axes) in arrays.items()}
        constant["input_group"] = self.group_labels[rows.groups.of_input[:count].cpu().numpy()], axis
        if links is not None and links.blocks is not None and rows.names.blocks is not None:
            constant["block"] = coordinate(rows.names.blocks)[links.blocks.cpu().numpy()], axis
        constant["output_group"] = self.group_labels[self.group_of_output], {"output": self._outputs}
        found = dataset(constant)
        if (unknown := what_is_unknown(rows)) is not None:
            found.attrs["note"] = f"x is one drawn table, since {unknown}. The predictive draws take that one."
        return found


def draw_axes(chains: int, draws: int, step: int = 1) -> Axes:
    return {"chain": range(chains), "draw": range(0, draws, step)}


def coordinate(labels: Any) -> np.ndarray:
    """Numbers stay numbers, and all else becomes text, which netCDF can hold. Repeated labels give way to positions."""
    index = pd.Index(labels, tupleize_cols=False).to_flat_index()
    if not index.is_unique:
        return np.arange(len(index))
    return index.to_numpy() if index.dtype.kind in "iuf" else np.array(list(map(str, index)), dtype=object)


def variable(name: str) -> str:
    """A site's name in a dataset. To netCDF, "/" would mean a group."""
    return name.replace("/", "|")


def dataset(arrays: Mapping[str, tuple[np.ndarray, Mapping[str, Any]]]) -> Any:
    import xarray

    coordinates = {dim: coordinate(labels) for _, axes in arrays.values() for dim, labels in axes.items()}
    # A site may have the name of a dimension, which then gives way.
    dims = {dim: variable(f"{dim}_" if dim in arrays else dim) for dim in coordinates}
    variables = {variable(name): ([dims[dim] for dim in axes], value) for name, (value, axes) in arrays.items()}
    return xarray.Dataset(variables, {dims[dim]: labels for dim, labels in coordinates.items()})
