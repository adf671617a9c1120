"""A factor model's data in float64, and in units that standardise x and y."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Self

import torch
from torch import Generator, Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.mixed import Columns
from pyro_shuffle.distributions.phantoms import NO_PHANTOM
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ops.ridge import Basis


class Standardised:
    """The rows as the updates see them.

    Attributes:
        columns: the outputs' likelihoods, or None if all are Normal.
        x, y: the inputs (N, d) and outputs (q, N), with 0 in the `missing` cells. Outputs that are not Normal have only
            a rough guess at their predictors here, until `with_outputs`.
        unobserved: which outputs are wholly missing, if any is.
        num_rows, num_inputs: N, and how many of those rows are not fillers.
    """

    def __init__(self, rows: Rows, columns: Columns | None, has_phantoms: bool) -> None:
        assert rows.outputs is not None
        self.num_rows = len(rows)
        self.num_inputs = rows.num_inputs
        self.columns = columns
        self._groups = rows.groups
        self._has_phantoms = has_phantoms
        outputs = rows.scaling.y if columns is None else columns.moments
        y = rows.outputs.values.double()
        if columns is not None:
            y = columns.rough_predictors(y)

        self.x_unit = rows.scaling.x.sd.double()
        self.y_unit = outputs.sd.double()
        self._x_centre = rows.scaling.x.mean.double()
        self._y_centre = outputs.mean.double()
        self.x = self.inputs(rows.x)
        self.y = self.in_standard_units(y).T.contiguous()
        self.missing: Tensor | None = None
        self.unobserved: Tensor | None = None
        if rows.outputs.observed is not None:
            self.missing = ~rows.outputs.observed.T.contiguous()
            self.y = self.y.masked_fill(self.missing, 0.0)
            if self.missing.all(0).any():
                self.unobserved = self.missing.all(0)

    @cached_property
    def basis(self) -> Basis:
        return Basis(self.x[: self.num_inputs])

    @cached_property
    def fixed_y(self) -> Tensor | None:
        """(1, q, N): the outputs by input row, if no sweep changes them or their inputs."""
        groups = self._groups
        if groups.largest > 1 or self.missing is not None or self._has_phantoms:
            return None
        return self.y[..., groups.any_matching].view(-1, *self.y.shape[-2:])

    @cached_property
    def summary(self) -> tuple[Tensor, Tensor]:
        assert self.fixed_y is not None
        return summary(self.basis, self.fixed_y, None)

    def outputs(self, params: Parameters, matching: Tensor, generator: Generator) -> tuple[Tensor, Tensor | None]:
        """Each input's outputs, with draws in the missing cells, and `Observations.observed`."""
        if self.fixed_y is not None:
            return self.fixed_y, None
        y = self.by_input(self.y, matching)
        if self.missing is None:
            return y, None
        missing = self.by_input(self.missing, matching)
        observed = None if self.unobserved is None else (~self.unobserved[matching]).double()
        return torch.where(missing, params.draw_outputs(self.x, generator), y), observed

    @staticmethod
    def by_input(values: Tensor, matching: Tensor) -> Tensor:
        """(B, q, N): each input's part of `values`, which are (q, N) or (B, q, N) by output."""
        index = matching[:, None].expand(-1, values.shape[-2], -1)
        return values.expand_as(index).gather(2, index)

    def _sources(self, phantom: Tensor) -> Tensor:
        """(B, N): the input from which each row's output comes."""
        return torch.where(phantom == NO_PHANTOM, torch.arange(self.num_rows, device=phantom.device), phantom)

    def inputs_at(self, phantom: Tensor) -> Tensor:
        return self.x[self._sources(phantom)] if phantom.numel() else self.x

    def with_phantoms(self, phantom: Tensor) -> Self:
        """The rows as each chain sees it, with its phantoms in `x` and in `basis`."""
        if not phantom.numel():
            return self
        basis = self.basis.for_rows(self._sources(phantom))
        other = copy.copy(self)
        other.x = self.inputs_at(phantom)
        other.basis = basis
        return other

    def with_outputs(self, y: Tensor) -> Self:
        """The rows with each chain's own standardised outputs (B, q, N)."""
        other = copy.copy(self)
        other.basis = self.basis
        other.y = y if self.missing is None else y.masked_fill(self.missing, 0.0)
        for name in ("fixed_y", "summary"):
            vars(other).pop(name, None)
        return other

    @property
    def y_or_nan(self) -> Tensor:
        return self.y if self.missing is None else self.y.masked_fill(self.missing, torch.nan)

    def inputs(self, x: Tensor) -> Tensor:
        """Standardised, and stored by columns."""
        return ((x.double() - self._x_centre) / self.x_unit).T.contiguous().T

    def in_standard_units(self, y: Tensor) -> Tensor:
        return (y - self._y_centre) / self.y_unit

    def in_units(self, y: Tensor) -> Tensor:
        return self._y_centre + y * self.y_unit


def summary(basis: Basis, y: Tensor, augmented: Tensor | None) -> tuple[Tensor, Tensor]:
    """The coordinates of each output, and its sum of squares, with its values at any `augmented` rows."""
    squares = torch.linalg.vector_norm(y, dim=2).square()
    if augmented is not None:
        squares = squares + augmented.square().sum(2)
    return basis.project(y, augmented), squares
