"""Gibbs draws of which rows use each factor and of their values: factor by factor, all rows at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ops.noise import bulk_normal, uniform
from pyro_shuffle.ops.ridge import Basis, shrink


class Rows(NamedTuple):
    """What the factors have to explain, by input row."""

    x: Tensor  # (N, d), or (B, N, d) with phantoms
    y: Tensor  # (B or 1, q, N), complete
    live: Tensor | None  # (B, N): 0 for a row with no observed output, else 1; None if there is no such row
    means: Tensor  # (B, W, N): `factor_means` at `x`, which the updates keep current
    pulls: Tensor  # (B, W, N): `pulls_of` the loadings, likewise

    @staticmethod
    def of(at: Parameters, x: Tensor, y: Tensor, live: Tensor | None) -> Rows:
        rows = Rows(x, y, live, at.factor_means(x), at.factors)
        return rows._replace(pulls=rows.pulls_of(at, at.loadings))

    @property
    def fusable(self) -> bool:
        """Whether the compiled loops can take these rows."""
        return self.x.is_cpu and self.live is None

    def target(self, at: Parameters, some: Tensor | slice = slice(None)) -> Tensor:
        """(B, q, n): the outputs less their linear part, over sigma."""
        return (self.y[..., some] - at.linear_part(self.x[..., some, :])).div_(at.sigma[..., None])

    def pulls_of(self, at: Parameters, loadings: Tensor) -> Tensor:
        """`(loadings / sigma) @ target`, which is cheaper without forming that."""
        weights = loadings / at.sigma.square()[:, None]
        y = self.y[0] if len(self.y) == 1 else self.y
        return (weights @ y).sub_((weights @ at.direct) @ self.x.mT).sub_(weights @ at.baseline[..., None])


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
    nonempty: bool = True,
    order: Sequence[int] | None = None,
) -> None:
    """Update `at.factors`.

    A factor's switches are drawn with its values integrated out. With a `regression` so are its means: the caller
    must then use `rows.means` in place of `at.slopes` and `at.factor_mean`. With `nonempty`, as in a buffet, a
    draw that leaves a factor with no row is rejected. The slots are visited in `order`, by default their own.
    """
    factors, means, loadings = at.factors, rows.means, at.loadings / at.sigma[:, None]
    gram = loadings @ loadings.mT
    strengths = gram.diagonal(0, 1, 2).clamp(min=1e-12)[..., None]
    others = gram * (torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device) - 1)
    order, priors = order or range(factors.shape[1]), at.log_odds(rows.x)
    if sparse and nonempty and regression is not None and regression.offset is None and rows.fusable:
        fixed = others, strengths[..., 0], at.factor_variance, priors
        return _draw_fused(at, rows, fixed, regression, order, generator)
    variances, live = at.factor_variance[..., None], rows.live
    # Row n sees factor k as `seen`, with variance `1 / strength` if it is off and `wide` if it is on.
    wide = variances + 1 / strengths
    penalties, widths, trust = (wide * strengths).log(), wide.sqrt(), variances / wide
    for k in order:
        seen = rows.pulls[:, k, None].baddbmm(others[:, k, None], factors)[:, 0].div_(strengths[:, k])
        mean, on, noise = means[:, k], None, bulk_normal(seen, generator)
        if sparse:
            odds = (
                seen.square().mul_(strengths[:, k]).addcmul_((seen - mean).square_(), wide[:, k].reciprocal(), value=-1)
            )
            odds = odds.sub_(penalties[:, k]) if live is None else odds.sub_(penalties[:, k]).mul_(live)
            on = (torch.add(priors[:, k], odds, alpha=0.5).sigmoid_() > uniform(odds, generator)).to(odds.dtype)
            if nonempty:
                on = on.addcmul_(factors[:, k].sign().abs_(), 1 - on.amax(1, keepdim=True))
        if regression is not None:
            # Rows that do not see the factor get a made-up sighting, so that every factor shares one design.
            sighted, sightings = on if live is None else live if on is None else on * live, seen
            if sighted is not None:
                fresh = noise if live is None else bulk_normal(mean, generator)  # off rows need none below
                sightings = mean.addcmul(widths[:, k], fresh).lerp_(seen, sighted)
            mean = means[:, k] = _draw_mean(sightings, slice(k, k + 1), wide[:, k, None], regression, generator)
        weight = trust[:, k] if live is None else trust[:, k] * live
        values = mean.lerp(seen, weight).addcmul_((variances[:, k] * (1 - weight)).sqrt(), noise)
        factors[:, k] = values if on is None else values.mul_(on)


def _draw_fused(
    at: Parameters,
    rows: Rows,
    fixed: tuple[Tensor, ...],
    regression: Regression,
    order: Sequence[int],
    generator: Generator,
) -> None:
    """The loop of `draw_columns`, compiled. It gives the same draws, but skips slots that no chain uses."""
    from pyro_shuffle.ops._factors_numba import draw_column

    basis, prior, _, ghosts = regression
    column, prior = rows.means[:, 0], prior[:, 0]
    vectors, wide = basis.vectors.mT.reshape(-1, *basis.vectors.mT.shape[-2:]), at.factor_variance + 1 / fixed[1]
    arrays = [
        at.factors.numpy(),
        rows.means.numpy(),
        *(part.contiguous().numpy() for part in (rows.pulls, *fixed, vectors, prior)),
    ]
    used = at.usage.any(0).tolist()
    for k in (k for k in order if used[k]):
        noise, coins = bulk_normal(column, generator), uniform(column, generator)
        coordinates = torch.zeros_like(prior)
        targets = regression.draw_ghosts(wide[:, k, None, None], generator, slice(k, k + 1))
        if targets is not None and basis.ghosts is not None:
            coordinates = (targets @ basis.ghosts)[:, 0]
        draw_column(k, *arrays, *(part.numpy() for part in (coins, noise, bulk_normal(prior, generator), coordinates)))
        if ghosts is not None and basis.ghosts is not None:
            ghosts[:, k] = (coordinates[:, None] @ basis.ghosts.mT)[:, 0]


def _draw_mean(seen: Tensor, which: slice, noise: Tensor, regression: Regression, generator: Generator) -> Tensor:
    basis, prior, offset, ghosts = regression
    seen = seen[:, None] if offset is None else seen[:, None] - offset[:, which]
    coordinates = shrink(basis.project(seen, regression.draw_ghosts(noise, generator, which)), prior, noise, generator)
    if ghosts is not None and basis.ghosts is not None:
        ghosts[:, which] = coordinates @ basis.ghosts.mT
    mean = coordinates @ basis.vectors.mT
    return (mean if offset is None else mean + offset[:, which])[:, 0]
