"""Gibbs draws of which rows use each factor and of their values: factor by factor, all rows at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ops.noise import bulk_normal, uniform
from pyro_shuffle.ops.ridge import Basis, shrink


class Observations(NamedTuple):
    """What the factors have to explain, by input row."""

    x: Tensor  # (N, d), or (B, N, d) with phantoms
    y: Tensor  # (B or 1, q, N), complete
    observed: Tensor | None  # (B, N): 0 for a row with no observed output, else 1; None if there is no such row
    means: Tensor  # (B, W, N): `factor_means` at `x`, which the updates keep current
    projections: Tensor  # (B, W, N): what `project` gives for the loadings, likewise

    @staticmethod
    def of(params: Parameters, x: Tensor, y: Tensor, observed: Tensor | None) -> Observations:
        return Observations(x, y, observed, params.factor_means(x), project(params, params.loadings, x, y))

    @property
    def fusable(self) -> bool:
        """Whether the compiled loops can take these rows."""
        return self.x.is_cpu and self.observed is None

    def whitened(self, params: Parameters, some: Tensor | slice = slice(None)) -> Tensor:
        """(B, q, n): the outputs less their linear part, over sigma."""
        return (self.y[..., some] - params.linear_part(self.x[..., some, :])).div_(params.sigma[..., None])


def project(params: Parameters, loadings: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`q_kᵀ Ψy⁻¹ (y_n − linear part)`, for each of `loadings` and each row."""
    # Term by term, which is cheaper than forming the difference.
    weights = loadings / params.sigma.square()[:, None]
    projections = weights @ (y[0] if len(y) == 1 else y)
    projections.sub_((weights @ params.direct) @ x.mT)
    return projections.sub_(weights @ params.baseline[..., None])


class Regression(NamedTuple):
    """The prior of the factors' means: `offset` (B, W, N) plus a function with `prior` (B, 1, r + 1) in `basis`."""

    basis: Basis
    prior: Tensor
    offset: Tensor | None
    augmented: Tensor | None  # (B, W, r + 1): that function's current values at the basis's augmented rows

    def draw_augmented(self, noise: Tensor, generator: Generator, which: slice = slice(None)) -> Tensor | None:
        """Targets of variance `noise` for the augmented rows."""
        if self.augmented is None:
            return None
        means = self.augmented[:, which]
        return means.addcmul(noise.sqrt(), bulk_normal(means, generator))


def draw_columns(
    params: Parameters,
    rows: Observations,
    sparse: bool,
    generator: Generator,
    regression: Regression | None = None,
    nonempty: bool = True,
    order: Sequence[int] | None = None,
) -> None:
    """Update `params.factors`.

    A factor's switches are drawn with its values integrated out. With a `regression` so are its means: the caller
    must then use `rows.means` in place of `params.slopes` and `params.factor_mean`. With `nonempty`, as in a buffet,
    a draw that leaves a factor with no row is rejected. The slots are visited in `order`, by default from the first.

    With r_n the residual without factor k, row n's `estimate` of it has the `precision` a:

        a = q_kᵀ Ψy⁻¹ q_k,    e_n = q_kᵀ Ψy⁻¹ r_n / a
        e_n ~ Normal(0, 1/a) if it is off,    e_n ~ Normal(μ_nk, v) if it is on, where v = ψ_k + 1/a
    """
    factors = params.factors
    observed = rows.observed
    gram = params.gram()
    precisions = gram.diagonal(0, 1, 2).clamp(min=1e-12)[..., None]
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    overlaps = gram * (identity - 1)  # times the factors, these take the others out of a projection
    prior_log_odds = params.log_odds(rows.x)
    order = order or range(factors.shape[1])
    if sparse and nonempty and regression is not None and regression.offset is None and rows.fusable:
        _draw_fused(params, rows, overlaps, precisions[..., 0], prior_log_odds, regression, order, generator)
        return

    variances = params.factor_variance[..., None]
    on_variances = variances + 1 / precisions
    on_deviations = on_variances.sqrt()
    penalties = (on_variances * precisions).log()
    reliabilities = variances / on_variances
    for k in order:
        estimate = rows.projections[:, k, None].baddbmm(overlaps[:, k, None], factors)[:, 0].div_(precisions[:, k])
        mean = rows.means[:, k]
        noise = bulk_normal(estimate, generator)
        on = None
        if sparse:
            # The log odds of s_nk = 1 are the prior's plus (a e_n² − (e_n − μ_nk)² / v − log(a v)) / 2.
            evidence = estimate.square().mul_(precisions[:, k])
            evidence.addcmul_((estimate - mean).square_(), on_variances[:, k].reciprocal(), value=-1)
            evidence.sub_(penalties[:, k])
            if observed is not None:
                evidence.mul_(observed)
            probability = torch.add(prior_log_odds[:, k], evidence, alpha=0.5).sigmoid_()
            on = (probability > uniform(evidence, generator)).to(evidence.dtype)
            if nonempty:
                rejected = 1 - on.amax(1, keepdim=True)
                on.addcmul_(factors[:, k].sign().abs_(), rejected)

        if regression is not None:
            # Rows that say nothing of the factor get an imputed e_n, so that every factor shares one design.
            targets = estimate
            informative = _both(on, observed)
            if informative is not None:
                # A row that is off needs no noise for its value, so that can serve here.
                imputing = noise if observed is None else bulk_normal(mean, generator)
                targets = mean.addcmul(on_deviations[:, k], imputing).lerp_(estimate, informative)
            mean = _draw_mean(targets, slice(k, k + 1), on_variances[:, k, None], regression, generator)
            rows.means[:, k] = mean

        # z_nk ~ Normal(μ_nk + w (e_n − μ_nk), (1 − w) ψ_k), with w = ψ_k / v, or 0 for a row with no output.
        weight = reliabilities[:, k] if observed is None else reliabilities[:, k] * observed
        values = mean.lerp(estimate, weight).addcmul_((variances[:, k] * (1 - weight)).sqrt(), noise)
        factors[:, k] = values if on is None else values.mul_(on)


def _both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The product of two masks, for which None stands for all ones."""
    if first is None:
        return second
    return first if second is None else first * second


def _draw_mean(targets: Tensor, which: slice, noise: Tensor, regression: Regression, generator: Generator) -> Tensor:
    """(B, N): a posterior draw of one factor's means, given `targets` that differ from them with variance `noise`."""
    basis, prior, offset, augmented = regression
    targets = targets[:, None]
    if offset is not None:
        targets = targets - offset[:, which]
    projected = basis.project(targets, regression.draw_augmented(noise, generator, which))
    coordinates = shrink(projected, prior, noise, generator)
    if augmented is not None and basis.augmented is not None:
        augmented[:, which] = coordinates @ basis.augmented.mT
    mean = coordinates @ basis.vectors.mT
    if offset is not None:
        mean = mean + offset[:, which]
    return mean[:, 0]


def _draw_fused(
    params: Parameters,
    rows: Observations,
    overlaps: Tensor,
    precisions: Tensor,
    prior_log_odds: Tensor,
    regression: Regression,
    order: Sequence[int],
    generator: Generator,
) -> None:
    """The loop of `draw_columns`, compiled. It gives the same draws, but skips slots that no chain uses."""
    from pyro_shuffle.ops.factors.columns import draw_column

    basis = regression.basis
    prior = regression.prior[:, 0]
    vectors = basis.vectors.mT.reshape(-1, *basis.vectors.mT.shape[-2:])
    on_variances = params.factor_variance + 1 / precisions
    written = [params.factors.numpy(), rows.means.numpy()]
    fixed = (rows.projections, overlaps, precisions, params.factor_variance, prior_log_odds, vectors, prior)
    read = [part.contiguous().numpy() for part in fixed]
    column = rows.means[:, 0]
    used = params.usage.any(0).tolist()
    for k in order:
        if not used[k]:
            continue
        noise = bulk_normal(column, generator)
        uniforms = uniform(column, generator)
        coordinates = torch.zeros_like(prior)
        targets = regression.draw_augmented(on_variances[:, k, None, None], generator, slice(k, k + 1))
        if targets is not None and basis.augmented is not None:
            coordinates = (targets @ basis.augmented)[:, 0]
        coordinate_noise = bulk_normal(prior, generator)
        draw_column(k, *written, *read, uniforms.numpy(), noise.numpy(), coordinate_noise.numpy(), coordinates.numpy())
        if regression.augmented is not None and basis.augmented is not None:
            regression.augmented[:, k] = (coordinates[:, None] @ basis.augmented.mT)[:, 0]
