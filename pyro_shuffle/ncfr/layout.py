"""`Reader.read` and `Reader.write` in a few operations, where a point already holds the sites in standard units."""

from __future__ import annotations

import math
from dataclasses import fields

import torch
from torch import Tensor

from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader

_PER_ROW = ("factors", "phantom")
_TOLERANCE = 1e-3  # far above the rounding of float32, and below any other choice of coordinates


class Layout:
    """The places of the shared fields in a point. A positive one is held as its logarithm, and sigma above `floor`.

    `params` gives the fields that are not sites. Ask `is_right` before any other use.
    """

    def __init__(self, model: Reader, params: Parameters, floor: Tensor) -> None:
        self._model = model
        self._floor = floor
        sites = model.target.sites
        shared = [field.name for field in fields(Parameters) if field.name not in _PER_ROW]
        self._fixed = {name: getattr(params, name)[:1].clone() for name in shared if name not in sites}
        positive = [name for name in shared if name in sites and sites[name].bounded]
        names = positive + [name for name in shared if name in sites and name not in positive]
        places = {name: model.target.indices([name]).view(sites[name].shape) for name in names}
        places["direct"] = places["direct"].T
        self._shapes = {name: place.shape for name, place in places.items()}
        self._index = torch.cat([place.flatten() for place in places.values()])
        self._positive = slice(sum(places[name].numel() for name in positive))

    def is_right(self) -> bool:
        """Whether it reads a random point as the model does."""
        point = self._model.target.first_point(0.5)[None]
        found = vars(self.read(point))
        expected = vars(self._model.read(point))
        return all(
            found[name].shape == value.shape and torch.allclose(found[name], value, _TOLERANCE, _TOLERANCE)
            for name, value in expected.items()
        )

    def read(self, points: Tensor) -> Parameters:
        chains = len(points)
        values = points.index_select(1, self._index).double()
        values[:, self._positive].exp_()
        parts = values.split([math.prod(shape) for shape in self._shapes.values()], 1)
        found = {
            name: part.view(chains, *shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }
        found["sigma"] = found["sigma"] + self._floor
        found |= {name: value.expand(chains, *value.shape[1:]) for name, value in self._fixed.items()}
        return Parameters(
            **found, factors=self._model.factors_in(points).mT.double(), phantom=self._index[:0].view(chains, 0)
        )

    def write(self, points: Tensor, new: Parameters, slots: Tensor) -> Tensor:
        """A copy of `points` with the `new` fields, whose factors go to `slots` (B, W)."""
        found = vars(new) | {"sigma": new.sigma - self._floor}
        values = torch.cat([found[name].reshape(len(points), -1) for name in self._shapes], 1)
        values[:, self._positive].clamp_(min=1e-30).log_()
        points = points.index_copy(1, self._index, values.to(points.dtype))
        self._model.write_factors(points, new.factors, slots)
        return points
