"""Where a formula's group effects lie in a point, and their covariances there."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.models.group_effects import GroupSites, column_pairs, correlation_root, groups_of
from pyro_shuffle.ops.arrow import Arrow
from pyro_shuffle.ops.sums import index_add
from pyro_shuffle.program.target import Run, Target
from pyro_shuffle.tables.formulas.design import GroupEffect

_MOST_OTHERS = 400  # numbers in an arrow's dense corner
_MOST_CELLS = 30_000_000  # rows times those


class Grouping(NamedTuple):
    """One group effect, with m numbers for each of its J levels."""

    group: GroupEffect
    names: GroupSites
    places: Tensor  # (J, m): those of z in a point
    level: Tensor  # (N,) each row's

    def root(self, run: Run) -> Tensor:
        """(m, m): the lower triangular matrix that turns a level's z into its effects."""
        sd = run.values[self.names.sd]
        if not column_pairs(self.group):
            return sd.reshape(-1).diag_embed()
        root = correlation_root(run.values[self.names.partial], sd.shape[-1])
        return sd.reshape(-1, 1) * _repeated(root, sd.numel() // sd.shape[-1])


def groupings(target: Target) -> list[Grouping]:
    """Those that the model has sites for, the largest first."""
    found = []
    for group in groups_of(target.rows):
        names = GroupSites.of(group)
        if names.z in target.sites and target.sites[names.z].helper:
            index = target.indices([names.z]).view(len(group.levels), -1)
            found.append(Grouping(group, names, index, target.rows.extras[group.level_extra]))
    return sorted(found, key=lambda grouping: -grouping.places.numel())


def variance_sites(target: Target) -> list[str]:
    """The continuous sites that the effects' covariances follow from. A prior that is a function may name its own."""
    found = groupings(target)
    if not found:
        return []
    continuous = target.continuous
    one_row = target.rows.take(target.rows.groups.inputs[:1])
    start = target.first_point(0.0).index_fill(0, target.indices(continuous), 0.25)  # at 0, a factor would hide others

    def roots(point: Tensor) -> Tensor:
        run = target.run(point, one_row)
        return torch.cat([grouping.root(run).flatten() for grouping in found])

    before = roots(start)
    return [name for name in continuous if (roots(start.index_fill(0, target.indices([name]), 0.5)) != before).any()]


class Layout:
    """The sites `plain` and the groupings' z, in the order of an `Arrow`. The largest grouping gives its blocks."""

    def __init__(self, target: Target, plain: list[str]) -> None:
        self.groupings = groupings(target)
        self.plain = target.indices(plain)
        self.deviations = target.indices([grouping.names.sd for grouping in self.groupings])
        self._smaller = self.groupings[1:]
        self._rows = target.rows
        others = torch.cat([self.plain, *(grouping.places.flatten() for grouping in self._smaller)])
        self.num_others = len(others)
        self.index = torch.cat([self.groupings[0].places.T.flatten(), others])

    @property
    def is_affordable(self) -> bool:
        return self.num_others <= _MOST_OTHERS and self.num_others * len(self._rows) <= _MOST_CELLS

    def gram(self, plain: Tensor, by_grouping: list[Tensor]) -> Arrow:
        """AᵀA, if each row of A has `plain` (N, ...) and, at its level of each grouping, that one's (N, m)."""
        others = [plain]
        for grouping, columns in zip(self._smaller, by_grouping[1:], strict=True):
            is_own = torch.nn.functional.one_hot(grouping.level, len(grouping.places))
            others.append((is_own[:, :, None] * columns[:, None]).flatten(1))
        largest = self.groupings[0]
        return Arrow.gram(largest.level, len(largest.places), by_grouping[0], torch.cat(others, 1))

    def sums(self, plain: Tensor, by_grouping: list[Tensor], values: Tensor) -> Tensor:
        """Aᵀ `values` (chains, N), for the same A."""
        parts = [values @ plain]
        for grouping, columns in zip(self.groupings, by_grouping, strict=True):
            totals = values.new_zeros(len(values), *grouping.places.shape)
            parts.append(index_add(totals, 1, grouping.level, values[..., None] * columns))
        return torch.cat([parts[1].mT.flatten(1), parts[0], *(part.flatten(1) for part in parts[2:])], 1)

    def roots(self, run: Run) -> tuple[Tensor, ...]:
        return tuple(grouping.root(run) for grouping in self.groupings)

    def scales(self, run: Run) -> tuple[Tensor, Tensor]:
        """For `Arrow.scaled`: the maps from z to the effects."""
        roots = self.roots(run)
        corner = torch.eye(len(self.plain), dtype=roots[0].dtype, device=roots[0].device)
        for grouping, root in zip(self._smaller, roots[1:], strict=True):
            added = _repeated(root, len(grouping.places))
            corner = _padded(corner, 0, len(added)) + _padded(added, len(corner), 0)
        return roots[0], corner


def _repeated(block: Tensor, count: int) -> Tensor:
    """`count` copies of a square block along a diagonal."""
    identity = torch.eye(count, dtype=block.dtype, device=block.device)
    return (identity[:, None, :, None] * block[None, :, None, :]).reshape(count * len(block), -1)


def _padded(block: Tensor, before: int, after: int) -> Tensor:
    return torch.nn.functional.pad(block, (before, after, before, after))
