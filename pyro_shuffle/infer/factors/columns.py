"""Gibbs draws of which rows use each factor and of their values: factor by factor, all rows at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.factors.parameters import Parameters
from pyro_shuffle.ops.noise import bulk_normal, uniform
from pyro_shuffle.ops.ridge import Basis, shrink


class Rows(NamedTuple):
    """What the factors have to explain, by input row."""

    x: Tensor  # (N, d), or (B, N, d) with phantoms
    target: Tensor  # (B, q, N): the outputs less their linear part, over sigma
    live: Tensor | None  # (B, N): 0 for a row with no observed output, else 1; None if there is no such row
    means: Tensor  # (B, W, N): `factor_means` at `x`, which the updates keep current


class Regression(NamedTuple):
    """The prior of the factors' means: `offset` (B, W, N) plus a function with `prior` (B, 1, r + 1) in `basis`."""

    basis: Basis
    prior: Tensor
    offset: Tensor | None
    ghosts: Tensor | None  # (B, W, r + 1): that function's current values at the basis's ghost rows

    def draw_ghosts(self, noise: Tensor, generator: Generator, which: slice = slice(None)) -> Tensor | None:
        """Targets of variance `noise` for the ghost rows."""
        if self.ghosts is None:
            return None
        return self.ghosts[:, which].addcmul(noise.sqrt(), bulk_normal(self.ghosts[:, which], generator))


def draw_columns(
    at: Parameters,
    rows: Rows,
    sparse: bool,
    generator: Generator,
    regression: Regression | None = None,
    tasted: bool = True,
    order: Sequence[int] | None = None,
) -> None:
    """Update `at.factors`.

    A factor's switches are drawn with its values integrated out. With a `regression` so are its means: the caller
    must then use `rows.means` in place of `at.slopes` and `at.factor_mean`. With `tasted`, as in a buffet's own rows, a
    draw that leaves a factor with no row is rejected. The slots are visited in `order`, by default their own.
    """
    factors, means, loadings = at.factors, rows.means, at.loadings / at.sigma[:, None]
    gram, pulls = loadings @ loadings.mT, loadings @ rows.target
    strengths = gram.diagonal(0, 1, 2).clamp(min=1e-12)[..., None]
    gram = gram * (1 - torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device))
    variances, noise = at.factor_variance[..., None], bulk_normal(factors, generator)
    live = None if rows.live is None else rows.live > 0
    # Row n sees factor k as `pull / strength`, with variance `1 / strength` if it is off and `wide` if it is on.
    wide = variances + 1 / strengths
    trust = variances / wide
    if sparse:
        thresholds = uniform(factors, generator).logit_().sub_(at.log_odds(rows.x)).mul_(2)
        penalties = (wide * strengths).log()
    for k in order or range(factors.shape[1]):
        seen = torch.baddbmm(pulls[:, k, None], gram[:, k, None], factors, alpha=-1)[:, 0].div_(strengths[:, k])
        mean, on = means[:, k], None
        if sparse:
            odds = (
                (seen.square() * strengths[:, k]).sub_((seen - mean).square_().div_(wide[:, k])).sub_(penalties[:, k])
            )
            on = (odds if live is None else odds * live) > thresholds[:, k]
            if tasted:
                on = torch.where(on.any(1, keepdim=True), on, factors[:, k] != 0)
        if regression is not None:
            # Rows that do not see the factor get a made-up sighting, so that every factor shares one design.
            sighted = on if live is None else live if on is None else on & live
            if sighted is not None:
                fresh = noise[:, k] if live is None else bulk_normal(mean, generator)  # off rows need none below
                sightings = torch.where(sighted, seen, mean.addcmul(wide[:, k].sqrt(), fresh))
            else:
                sightings = seen
            mean = means[:, k] = _draw_mean(sightings, slice(k, k + 1), wide[:, k, None], regression, generator)
        weight = trust[:, k] if live is None else trust[:, k] * live
        values = mean.lerp(seen, weight).addcmul_((variances[:, k] * (1 - weight)).sqrt(), noise[:, k])
        factors[:, k] = values if on is None else values.mul_(on)


def _draw_mean(seen: Tensor, which: slice, noise: Tensor, regression: Regression, generator: Generator) -> Tensor:
    basis, prior, offset, ghosts = regression
    seen = seen[:, None] if offset is None else seen[:, None] - offset[:, which]
    coordinates = shrink(basis.project(seen, regression.draw_ghosts(noise, generator, which)), prior, noise, generator)
    if ghosts is not None and basis.ghosts is not None:
        ghosts[:, which] = coordinates @ basis.ghosts.mT
    mean = coordinates @ basis.vectors.mT
    return (mean if offset is None else mean + offset[:, which])[:, 0]
