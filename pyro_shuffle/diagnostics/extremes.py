"""Values that lie far from the rest of their column. No model enters here."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import Moments, chunks
from pyro_shuffle.ops.batches import spread_rows

_FAR = 5.0  # standard deviations of the other rows
_DOMINANT = 0.99  # of a column's variance
_ORDINARY = 5  # rows that must differ from a column's median, or else the column only marks a rare category
_SAMPLE = 20_000  # rows that stand for the rest of a column


class Cell(NamedTuple):
    """An extreme value."""

    is_output: bool
    row: int
    column: Any  # its name
    value: float
    distance: float  # from the other rows, in their standard deviations

    def describe(self, rows: Rows) -> str:
        side, labels = ("output", rows.names.y) if self.is_output else ("input", rows.names.x)
        return f"{self.column!r} is {self.value:.10g} in {side} {labels.place([self.row])}"


class _Table(NamedTuple):
    is_output: bool
    values: Tensor  # (real rows, columns)
    moments: Moments
    names: list[Any]

    def cell(self, row: int, column: int, distance: float) -> Cell:
        return Cell(self.is_output, row, self.names[column], float(self.values[row, column]), distance)


def few(rows: Rows) -> int:
    """The most rows that count as a few."""
    return int(np.clip(rows.num_inputs // 20, 1, 10))


def _tables(rows: Rows) -> Iterator[_Table]:
    """The features, the extras that are measurements, and the outputs."""
    assert rows.y is not None
    parts = [(False, "x", rows.x, rows.scaling.x, rows.names.x.columns)]
    for name, values in rows.extras.items():
        if values.is_floating_point() and name in rows.scaling.extras:
            parts.append((False, name, values, rows.scaling.extras[name], None))
    parts.append((True, "y", rows.y, rows.scaling.y, rows.names.y.columns))
    for is_output, name, values, moments, columns in parts:
        if values.dim() > 2:  # such as images
            continue
        if columns is None:
            columns = [name] if values.dim() == 1 else [f"{name}[{place}]" for place in range(values.shape[1])]
        real = values[: rows.num_outputs if is_output else rows.num_inputs]
        yield _Table(is_output, real.reshape(len(real), -1), moments, list(columns))


def _sizes(table: _Table) -> Iterator[Tensor]:
    """Each value's distance from its column's mean, in standard deviations, for some rows at a time."""
    for part in chunks(table.values):
        yield ((part - table.moments.mean) / table.moments.sd).abs().nan_to_num()


def most_extreme(rows: Rows, matching: Tensor, count: int) -> Tensor:
    """The inputs with the `count` most extreme rows of each table, those of the outputs by `matching`."""
    found = []
    for table in _tables(rows):
        sizes = torch.cat([part.amax(1) for part in _sizes(table)])
        top = sizes.topk(min(count, len(sizes))).indices
        found.append(torch.isin(matching, top).nonzero()[:, 0] if table.is_output else top)
    return torch.cat(found).unique()


def _distances(values: Tensor, chosen: Tensor) -> Tensor:
    """(chosen, columns): how far those rows lie from the others, in the others' standard deviations."""
    sample = torch.arange(len(values), device=values.device)
    if len(values) > _SAMPLE:
        sample = spread_rows(_SAMPLE, len(values), values.device)
    others = values[sample[~torch.isin(sample, chosen)]].double()
    if len(others) < _ORDINARY:
        return values.new_zeros(len(chosen), values.shape[1])
    moments = Moments.of(others)
    varies = ((others - others.nanmedian(0).values).abs() > 0).sum(0) >= _ORDINARY
    return ((values[chosen] - moments.mean) / moments.sd).abs().nan_to_num() * varies


def cells_of(rows: Rows, inputs: np.ndarray, matching: Tensor) -> list[Cell]:
    """The most extreme value of each of these inputs and its output, where it is far out. The furthest is first."""
    found: dict[int, Cell] = {}
    for table in _tables(rows):
        owners = torch.as_tensor(inputs, device=matching.device)
        chosen = matching[owners] if table.is_output else owners
        is_real = chosen < len(table.values)
        distances, columns = _distances(table.values, chosen[is_real]).max(1)
        for owner, row, column, distance in zip(
            owners[is_real].tolist(), chosen[is_real].tolist(), columns.tolist(), distances.tolist(), strict=True
        ):
            if distance > (found[owner].distance if owner in found else _FAR):
                found[owner] = table.cell(row, column, distance)
    ordered = sorted(found.values(), key=lambda cell: -cell.distance)
    return [cell for cell in ordered if cell.distance > ordered[0].distance / 20]


def dominant_cells(rows: Rows, with_outputs: bool) -> list[Cell]:
    """A few values that hold nearly all of their column's variance, of the first column that has any."""
    for table in _tables(rows):
        if table.is_output and not with_outputs:
            continue
        seen = sum((~part.isnan()).sum(0) for part in chunks(table.values))
        tops = torch.cat([part.topk(min(few(rows), len(part)), 0).values for part in _sizes(table)])
        held = tops.topk(min(few(rows), len(tops)), 0).values.square().sum(0) / seen
        # The mean lies towards those values, which leaves the other rows a share of about few / rows.
        for column in (held > _DOMINANT - few(rows) / seen).nonzero()[:, 0].tolist():
            values = table.values[:, column, None].contiguous()
            away = (values[:, 0] - values.nanmedian()).abs().nan_to_num()
            sizes, chosen = away.topk(min(few(rows), len(values)))
            chosen = chosen[sizes > sizes[0] / 20]
            if away.count_nonzero() < len(chosen) + _ORDINARY:
                continue
            distances = _distances(values, chosen)[:, 0]
            if distances.square().sum() > len(values) * _DOMINANT / (1 - _DOMINANT):
                pairs = zip(chosen.tolist(), distances.tolist(), strict=True)
                return [table.cell(row, column, distance) for row, distance in pairs]
    return []
