"""Points by site name, and the check that a rebuilt model is the one that was fitted. Use all inside `isolated`.

A point is saved twice. Its sampler's coordinates give the same predictions to the last bit. Its values in the data's
units take over in a release whose coordinates differ.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.posterior.values import site_values
from pyro_shuffle.program.density import State
from pyro_shuffle.program.points import over_points
from pyro_shuffle.program.target import Target
from pyro_shuffle.saved.models import WrongModel, default_sites

_PROBES = 2


def points_entry(target: Target, points: Tensor, with_rows: bool, values: Any = None) -> dict[str, Any]:
    """`points` are (a, b, P), and `values` are their sites' if those are at hand."""
    owner = target if with_rows else target.for_new_rows()
    values = site_values(target, points, with_rows) if values is None else values
    parts = zip(owner.sites.items(), points.split(owner.sizes, 2), strict=True)
    sites = {
        name: {"coordinates": part.reshape(*points.shape[:2], *site.shape), "values": values[name]}
        for (name, site), part in parts
    }
    return {"shape": list(points.shape[:2]), "with_rows": with_rows, "sites": sites}


def points_from(entry: dict[str, Any], target: Target, moved: bool) -> Tensor:
    """(a, b, P). If the coordinates have `moved` since the file was written, they are found from the sites' values."""
    like, lead, owner = target.rows.x, entry["shape"], target if entry["with_rows"] else target.for_new_rows()

    def joined(key: str) -> Tensor:
        parts = [torch.as_tensor(entry["sites"][name][key]).to(like) for name in owner.sites]
        return torch.cat([like.new_zeros(*lead, 0), *(part.reshape(*lead, -1) for part in parts)], 2)

    if not moved:
        return joined("coordinates")
    shapes = {name: torch.Size(entry["sites"][name]["values"].shape[2:]) for name in owner.sites}
    rows = target.rows if entry["with_rows"] else target.rows.head(2)

    def convert(both: Tensor) -> dict[str, Tensor]:
        point, *values = both.split([sum(owner.sizes), *(shape.numel() for shape in shapes.values())])
        for (name, shape), value in zip(shapes.items(), values, strict=True):  # each may depend on those before it
            if (inverse := owner.run(point, rows).inverses.get(name)) is not None:
                point = point.index_copy(0, owner.indices([name]), inverse(value.reshape(shape)).reshape(-1))
        return {"point": point}

    both = torch.cat([joined("coordinates"), joined("values")], 2).flatten(0, 1)
    parts = over_points(convert, both, len(rows) + sum(owner.sizes) // 4)
    converted = torch.cat([part["point"] for part in parts])
    if converted.isnan().any():
        raise WrongModel("has draws that this model's priors do not allow")
    return converted.unflatten(0, lead)


def check_sites(entry: dict[str, Any], target: Target) -> None:
    saved = {name: site["coordinates"].shape[2:] for name, site in entry["sites"].items()}
    if saved.keys() != target.sites.keys():
        raise WrongModel(f"was fitted with the sites {list(saved)}, but this model has {list(target.sites)}")
    for name, site in target.sites.items():
        if saved[name] != site.shape:
            raise WrongModel(f"has {name!r} of shape {saved[name]}, but in this model it is {tuple(site.shape)}")


def has_moved(entry: dict[str, Any], target: Target) -> bool:
    """Whether the first point's coordinates no longer give its values."""
    values = target.run(points_from(entry, target, False)[0, 0]).values
    return not all(_close(values[name], site["values"][0, 0], 0.7) for name, site in entry["sites"].items())


def probes(target: Target, states: State) -> list[dict[str, Any]]:
    """What the model computes at its first states, apart from what this package supplies and may improve."""
    found = []
    for point, matching in zip(*(part[:_PROBES] for part in states), strict=True):
        run, default = target.run(point), default_sites(target.program)
        priors = {name: term.sum() for name, term in run.terms.items() if name not in default}
        if target.weighs_pairs:
            priors[matching_site(run.name)] = run.pairs.log_prior_weight(matching)
        others = {name: value for name, value in run.values.items() if name not in (*target.sites, *default)}
        again = target.run(point).values if others else {}
        others = {name: value for name, value in others.items() if torch.equal(value, again[name])}  # not drawn
        rows = PairScores(of_true_pairs(run.fn), run.rows).if_true(matching)
        found.append({"log_likelihood": rows, "log_priors": priors, "derived": others})
    return found


def check_probes(saved: list[dict[str, Any]], target: Target, states: State) -> None:
    for before, now in zip(saved, probes(target, states), strict=False):
        if not _close(now["log_likelihood"], before["log_likelihood"], 0.35):
            raise WrongModel("does not match this model, which gives the fitted rows another likelihood")
        for name, term in before["log_priors"].items():
            if name not in now["log_priors"] or not _close(now["log_priors"][name], term, 0.35):
                raise WrongModel(f"does not match this model, which gives {name!r} another prior")
        for name, value in before["derived"].items():
            if name in now["derived"] and not _close(now["derived"][name], value, 0.35):
                raise WrongModel(f"does not match this model, which gives {name!r} other values")


def _close(found: Tensor, saved: Any, power: float) -> bool:
    """Whether they agree to that `power` of the working precision."""
    found, saved = found.double(), torch.as_tensor(saved, device=found.device).double()
    if found.shape != saved.shape or not torch.equal(finite := saved.isfinite(), found.isfinite()):
        return False
    size = saved[finite].norm() + (power < 0.5)  # a log density near 0 is no more precise than any other
    return bool((found - saved)[finite].norm() <= torch.finfo(torch.get_default_dtype()).eps ** power * size)
