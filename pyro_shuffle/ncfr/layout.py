"""The shared fields in a few operations, where a point already holds them in standard units."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyro_shuffle.models import mismatch
from pyro_shuffle.ncfr.parameters import SHARED
from pyro_shuffle.program.target import Target

_TOLERANCE = 1e-3  # far above the rounding of float32, and below any other choice of coordinates


class Layout:
    """The places of the shared fields in a point. Make one by `qualifying`.

    A positive field is held as its logarithm, and sigma as that of its height above `floor`.

    Attributes:
        sites: the fields that are in the point. The others are constants.
    """

    def __init__(self, target: Target, fields: dict[str, Tensor], floor: Tensor) -> None:
        sites = target.sites
        self.sites = {name for name in SHARED if name in sites}
        self._floor = floor
        self._constants = {name: fields[name] for name in SHARED if name not in sites}
        positive = [name for name in SHARED if name in sites and sites[name].bounded]
        names = positive + [name for name in SHARED if name in sites and name not in positive]
        shared = target.for_new_rows()
        places = {name: shared.indices([name]).view(sites[name].shape) for name in names}
        if "direct" in places:
            places["direct"] = places["direct"].T
        self._shapes = {name: place.shape for name, place in places.items()}
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]
        self._positive = slice(sum(self._sizes[: len(positive)]))
        self._in_shared_point = torch.cat([place.flatten() for place in places.values()])
        self._in_whole_point = target.shared_indices[self._in_shared_point]

    @staticmethod
    def qualifying(target: Target, point: Tensor, fields: dict[str, Tensor], floor: Tensor) -> Layout | None:
        """The layout, if it reads the model's `fields` from this random `point`."""
        # A field that is not a site could follow a site of the user's.
        if "sigma" not in target.sites or target.sites.keys() - {*SHARED, "factors", "phantom", *mismatch.SITES}:
            return None
        layout = Layout(target, fields, floor)
        found = layout.read(point[None], is_whole=True)
        is_right = all(
            found[name].shape[1:] == value.shape and torch.allclose(found[name], value, _TOLERANCE, _TOLERANCE)
            for name, value in fields.items()
        )
        return layout if is_right else None

    def read(self, points: Tensor, is_whole: bool) -> dict[str, Tensor]:
        """Unless `is_whole`, the points lack the per-row sites."""
        chains = len(points)
        values = points.index_select(1, self._in_whole_point if is_whole else self._in_shared_point).double()
        values[:, self._positive].exp_()
        parts = zip(self._shapes.items(), values.split(self._sizes, 1), strict=True)
        found = {name: part.view(chains, *shape) for (name, shape), part in parts}
        found["sigma"] = found["sigma"] + self._floor
        return found | {name: value.expand(chains, *value.shape) for name, value in self._constants.items()}

    def write(self, points: Tensor, fields: dict[str, Tensor]) -> Tensor:
        """A copy of the whole `points`, with these fields."""
        fields = fields | {"sigma": fields["sigma"] - self._floor}
        values = torch.cat([fields[name].reshape(len(points), -1) for name in self._shapes], 1)
        values[:, self._positive].clamp_(min=1e-30).log_()
        return points.index_copy(1, self._in_whole_point, values.to(points.dtype))
