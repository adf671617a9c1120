"""A formula's group effects, such as `(1 + age | clinic)`, as part of a Pyro program.

Each level's effects are `effect = root @ z`, with z ~ Normal(0, 1), where `root @ root.T` is their covariance.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.models.priors import Coordinates, Sites, describe
from pyro_shuffle.tables.formulas.design import GroupEffect

PRIOR = re.compile(r"(sd|corr)_.+", re.DOTALL)
"""The form of the name of a group effect's prior."""

_LKJ = 2.0


class GroupSites(NamedTuple):
    """The names of one group effect's sites. It has J levels and k columns, and eta may have q of its own."""

    sd: str  # (q, k)
    corr: str  # (k (k - 1) / 2,): the correlation of each pair of columns, which follows from `partial`
    partial: str  # the same pairs' partial correlations given the earlier columns, mapped to (0, 1)
    z: str  # (J, q, k)
    effect: str  # (J, q, k), which follows from the others

    @classmethod
    def of(cls, group: GroupEffect) -> GroupSites:
        return cls(*(f"{part}_{group.name}" for part in cls._fields))


def groups_of(rows: Rows) -> list[GroupEffect]:
    return [] if rows.names.design is None else rows.names.design.groups


def level_effects(rows: Rows) -> list[str]:
    """The names of the sites that hold each level's effects."""
    return [GroupSites.of(group).effect for group in groups_of(rows)]


def column_pairs(group: GroupEffect) -> list[tuple[int, int]]:
    """The pairs of columns whose effects are correlated."""
    return list(itertools.combinations(range(len(group.columns)), 2)) if group.correlated else []


def default_priors(rows: Rows) -> dict[str, str]:
    lines = {}
    for group in groups_of(rows):
        names = GroupSites.of(group)
        lines[names.sd] = f"~ Exponential(mean = s / size of the column), for {', '.join(group.columns)}"
        if column_pairs(group):
            lines[names.corr] = f"~ LKJ({_LKJ:g})"
    return lines


def described(priors: Mapping[str, Any], rows: Rows) -> dict[str, str]:
    """Each prior in words, by the name under which it can be replaced."""
    return {name: describe(priors[name]) if name in priors else text for name, text in default_priors(rows).items()}


def by_row(priors: Mapping[str, Any], data: Data, eta: Moments) -> list[Tensor]:
    """Sample every group effect's sites, and give what each adds to each row's eta."""
    known = default_priors(data.rows)
    if unknown := [name for name in priors if PRIOR.fullmatch(name) and name not in known]:
        raise ValueError(f"priors names {unknown[0]!r}, but the priors of the formula's groups are {list(known)}.")
    return [_effects(group, priors, data, eta) for group in groups_of(data.rows)]


def _effects(group: GroupEffect, priors: Mapping[str, Any], data: Data, eta: Moments) -> Tensor:
    names = GroupSites.of(group)
    sites = Sites(priors, data)
    size = eta.sd[..., None] / data.x.new_tensor(group.spreads)
    shape = (len(group.levels), *size.shape)
    sd = sites(names.sd, tuple(size.shape), dist.Exponential(1 / size), Coordinates(scale=size / 2))
    root = _correlation_root(group, priors, data) if column_pairs(group) else None
    z = sites(names.z, shape, dist.Normal(data.x.new_zeros(()), 1.0), Coordinates(helper=True))

    def scaled(standard: Tensor) -> Tensor:
        if root is not None:
            standard = (standard.flatten(-len(shape), -2) @ root.mT).unflatten(-2, (-1, *size.shape[:-1]))
        return standard * sd.unsqueeze(-len(shape))

    effect = pyro.deterministic(names.effect, scaled(z), event_dim=len(shape))
    level = data.extras[group.level_extra]
    if data.rows.group_codes is None and (new := int(level.max()) + 1 - len(group.levels)) > 0:
        fresh = torch.randn(*z.shape[: -len(shape)], new, *size.shape, dtype=z.dtype, device=z.device)
        effect = torch.cat([effect, scaled(fresh)], -len(shape))
    if effect.dim() > len(shape):  # under an outer plate, a dimension of 1 stands for the rows
        effect = effect.squeeze(-len(shape) - 1)
    columns = data.extras[group.columns_extra]
    return (effect.index_select(-len(shape), level) * (columns[:, None] if eta.sd.dim() else columns)).sum(-1)


def _correlation_root(group: GroupEffect, priors: Mapping[str, Any], data: Data) -> Tensor:
    """The LKJ distribution is that of independent Beta partial correlations (Lewandowski and others, 2009)."""
    names = GroupSites.of(group)
    pairs = column_pairs(group)
    size = len(group.columns)
    concentration = _LKJ
    if names.corr in priors:
        prior = getattr(priors[names.corr], "base_dist", priors[names.corr])
        if not isinstance(prior, torch.distributions.LKJCholesky) or prior.dim != size or prior.batch_shape:
            raise ValueError(
                f"priors[{names.corr!r}] must be dist.LKJCholesky({size}, concentration). For no correlation, write "
                "the group effect with ||."
            )
        concentration = float(prior.concentration)
    shapes = data.x.new_tensor([concentration + (size - 2 - first) / 2 for first, _ in pairs])
    partial = Sites({}, data)(names.partial, (len(pairs),), dist.Beta(shapes, shapes), Coordinates(helper=True))
    root = correlation_root(partial, size)
    correlations = [(root[..., first, :] * root[..., second, :]).sum(-1) for first, second in pairs]
    pyro.deterministic(names.corr, torch.stack(correlations, -1), event_dim=1)
    return root


def correlation_root(partial: Tensor, size: int) -> Tensor:
    """(..., size, size): the Cholesky factor of the correlations, from the value of the site `partial`."""
    places = dict(zip(itertools.combinations(range(size), 2), (2 * partial - 1).unbind(-1), strict=True))
    one = torch.ones_like(partial[..., 0])
    rows = []
    for row in range(size):
        left = one  # the part of the row's unit length that its later entries share
        entries = []
        for column in range(row):
            entries.append(places[column, row] * left)
            left = left * (1 - places[column, row].square()).sqrt()
        rows.append(torch.stack([*entries, left, *[0 * one] * (size - 1 - row)], -1))
    return torch.stack(rows, -2)
