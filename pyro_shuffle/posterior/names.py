"""Names for the dimensions and entries of a fit's sites."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from pyro_shuffle.models.families.categories import fitted_categories
from pyro_shuffle.models.group_effects import GroupSites, column_pairs, groups_of
from pyro_shuffle.program.target import Target
from pyro_shuffle.tables.formulas.design import GroupEffect

_USUAL = {"coef": ("x", "y"), "intercept": ("y",), "sigma": ("y",), "prediction": ("", "y")}
_DIMENSIONS = {"x": "feature", "y": "target", "factor": "factor", "row": "input", "score": "score"}
_DIMENSIONS |= {"category": "category", "cut": "cut"}


def axes(target: Target, name: str, shape: Sequence[int]) -> dict[str, Sequence[Any]]:
    """Each dimension of a site's value, with its entries' labels: the user's own, where there are any."""
    rows = target.rows
    for group in groups_of(rows):
        if name in GroupSites.of(group):
            return _group_axes(target, group, name, shape)
    site = target.sites.get(name)
    kinds = list(site.labels if site is not None and site.labels else _USUAL.get(name, ()))
    kinds += [""] * len(shape)
    known: dict[str, Any] = {"x": rows.names.x.columns, "y": rows.names.y.columns, "row": input_labels(target)}
    sizes = {"x": rows.x[0].numel(), "y": rows.scaling.y.mean.numel(), "row": len(rows)}
    known["score"] = rows.names.scores
    sizes["score"] = len(rows.names.scores)
    if "factor" in kinds[: len(shape)]:
        sizes["factor"] = shape[kinds.index("factor")]
    if name in target.per_row:
        kinds[target.per_row[name]] = "row"
    if "cut" in kinds:
        known["cut"] = [f"{below}|{above}" for below, above in itertools.pairwise(fitted_categories(rows).labels)]
        sizes["cut"] = len(known["cut"])
    if "y" in kinds[: len(shape)] and _has_a_predictor_for_each_category(target):
        kinds[kinds.index("y")] = "category"
        known["category"] = fitted_categories(rows).labels[1:]
        sizes["category"] = len(known["category"])
    found = {}
    for place, (kind, size) in enumerate(zip(kinds, shape, strict=False)):
        if sizes.get(kind) == size:
            found[_DIMENSIONS[kind]] = range(size) if known.get(kind) is None else known[kind]
        elif kind == "entry" and site is not None and len(site.entries) == size:
            found[f"{name}_entry"] = list(site.entries)
        else:
            found[f"{name}_dim_{place}"] = range(size)
    return found


def _group_axes(target: Target, group: GroupEffect, name: str, shape: Sequence[int]) -> dict[str, Sequence[Any]]:
    """A group effect's sites run over its levels, then any columns of eta, and then its own columns or their pairs."""
    names = GroupSites.of(group)
    if name in (names.corr, names.partial):
        return {f"{group.name}_pair": [f"{group.columns[a]}, {group.columns[b]}" for a, b in column_pairs(group)]}
    levels = {} if name == names.sd else {f"{group.name}_level": group.labels}
    return levels | axes(target, "intercept", shape[len(levels) : -1]) | {f"{group.name}_column": group.columns}


def _has_a_predictor_for_each_category(target: Target) -> bool:
    """Whether a built-in site runs over the columns of eta although y has none, as only for a categorical output."""
    is_built_in = any("y" in site.labels for site in target.sites.values())
    return is_built_in and target.rows.scaling.y.mean.dim() == 0


def input_labels(target: Target) -> Sequence[Any]:
    """The inputs' own labels, or their positions if they have none or there are filler rows."""
    labels = target.rows.names.x.rows
    rows = len(target.rows)
    return labels if labels is not None and len(labels) == rows else range(rows)


def entry(name: str, labels: Sequence[Any]) -> str:
    """A name such as `coef[age]`."""
    return f"{name}[{', '.join(map(str, labels))}]" if labels else name


def entries(target: Target, name: str, shape: Sequence[int], most: int | None = None) -> list[str]:
    """The names of a site's entries, in the order of the flattened value."""
    indices = itertools.islice(itertools.product(*axes(target, name, shape).values()), most)
    return [entry(name, labels) for labels in indices]
