"""First points, and the check that the model allows their matchings."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_shuffle.errors import DataError
from pyro_shuffle.matching.candidates import CandidateRule
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.program.target import Run, Target
from pyro_shuffle.program.validation import general_point


def first_points(target: Target, matchings: Tensor, shrink_jitter: bool = True) -> tuple[Tensor, Tensor]:
    """A point for each starting matching. A matching that the model rules out is replaced."""
    centre = target.first_point(0.0)
    if not target.pairs(centre, matchings).isfinite().all():
        middle = target.run(centre)
        possible = CandidateRule(1).build(middle.pairs)
        matchings = possible.repeat(len(matchings), 1)
        require_possible(middle, possible[0])
    target, rows = target.sample()
    middle = target.run(centre)
    points = []
    for matching in matchings[:, rows]:
        # The jitter breaks symmetries. It shrinks where the inputs' units would make it overflow.
        worst = 2 * middle.pairs(matching).mean().abs() + 10
        for jitter in (0.1, 1e-3, 1e-5, 1e-8, 0.0):
            point = target.first_point(jitter)
            if not shrink_jitter or -target.run(point).pairs(matching).mean() < worst:
                break
        points.append(point)
    return torch.stack(points), matchings


def seen_sites(target: Target) -> list[str]:
    """The continuous sites on which the likelihood depends directly."""
    some, rows = target.sample()
    matching = target.rows.groups.any_matching[rows]
    with torch.enable_grad():
        point = general_point(some, matching).requires_grad_()
        total = some.run(point).pairs(matching).sum() + 0 * point.sum()
        gradient = torch.autograd.grad(total, point)[0]
    return [name for name, part in target.split(gradient).items() if (part != 0).any()]


def has_tight_prior(target: Target) -> bool:
    """Whether a built-in line's prior can hold its coefficients away from the data, while the noise grows to suit.

    That gives one mode near the prior and one near the data. It takes a prior that loses about a nat for each row,
    within the range of the standardised coefficients.
    """
    some = target.sample()[0]
    middle = target.first_point(0.0)
    places = target.indices(["coef", "intercept"])
    log_priors = torch.stack([some.run(middle.index_fill(0, places, value)).log_prior for value in (-1.0, 0.0, 1.0)])
    return bool(log_priors.max() - log_priors.min() > len(target.rows) / 2)


def require_possible(run: Run, matching: Tensor) -> None:
    """Raise if the best matching of some group has no finite likelihood."""
    bad = (~run.pairs(matching).isfinite())[invert(matching)]
    if bad.any():
        row = int(bad.nonzero()[0])
        rows = run.rows
        assert rows.y is not None
        group = rows.names.groups.tolist()[int(rows.groups.of_output[row])]
        raise DataError(
            f"y has {rows.y[row].tolist()} at {rows.names.y.place([row])}, and no matching of its group "
            f"{group!r} gives it a finite likelihood at the model's starting values. Correct it, mark it "
            "missing with NaN, or change the likelihood or the priors."
        )
