"""The factors of any rows, given the shared sites: draws of them, and the rows' likelihood with them summed out."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Generator, Tensor

from pyro_shuffle.ncfr.moves.columns import Rows, draw_columns
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ops.noise import uniform

_PASSES, _SAMPLES = 3, 32


def dense_means(at: Parameters, x: Tensor, y: Tensor) -> Tensor:
    """(B, W, n): the factors' posterior means if they were Normal. `y` (q, n) is standardised, with NaN if missing."""
    loadings, rates, means = at.loadings / at.sigma[:, None], at.log_odds(x).sigmoid(), at.factor_means(x)
    spread, means = (rates * (at.factor_variance[..., None] + (1 - rates) * means.square())).mean(2), rates * means
    left = ((y - at.linear_part(x)) / at.sigma[..., None] - loadings.mT @ means).nan_to_num()
    precision = loadings @ loadings.mT + spread.clamp(min=1e-12).reciprocal().diag_embed()
    return means + torch.linalg.solve_ex(precision, loadings @ left).result


def draw_factors(at: Parameters, x: Tensor, y: Tensor, sparse: bool, passes: int, generator: Generator) -> Tensor:
    """Gibbs passes over `at.factors`, which they leave at the last. Gives how often each was on."""
    missing, on, rows = y.isnan(), torch.zeros_like(at.factors), Rows.of(at, x, y[None], None)
    complete = not bool(missing.any())
    for _ in range(passes):
        if not complete:
            live = (~missing.all(0)).double().expand(len(on), -1)
            rows = Rows.of(at, x, torch.where(missing, at.draw_outputs(x, generator), y), live)
        draw_columns(at, rows, sparse, generator, nonempty=False)
        on += at.factors != 0
    return on / passes


def with_factors(at: Parameters, x: Tensor, y: Tensor, sparse: bool, generator: Generator) -> Parameters:
    """`at` with nearly a posterior draw of these rows' factors."""
    at = replace(at, factors=dense_means(at, x, y))
    draw_factors(at, x, y, sparse, _PASSES * (3 if y.isnan().any() else 1), generator)
    return at


def log_likelihood(at: Parameters, x: Tensor, y: Tensor, sparse: bool, generator: Generator) -> Tensor:
    """(B, n): each row's log density in standardised units. The switches are summed by importance sampling."""
    seen, loadings = (~y.isnan()).double(), at.loadings / at.sigma[:, None]
    target = ((y - at.linear_part(x)) / at.sigma[..., None]).nan_to_num()
    base = -(target.square() + seen * (2 * at.sigma.log()[..., None] + math.log(2 * math.pi))).sum(1) / 2
    gram = (seen.T @ (loadings[:, :, None] * loadings[:, None]).flatten(1, 2).mT).unflatten(2, (loadings.shape[1],) * 2)
    means, variances = at.factor_means(x).mT, at.factor_variance[:, None]
    pulls, costs = (loadings @ target).mT + means / variances, means.square() / variances + variances.log()

    def given(on: Tensor) -> Tensor:
        precision = gram * (on[..., None] * on[..., None, :]) + (on / variances + (1 - on)).diag_embed()
        root = torch.linalg.cholesky_ex(precision).L
        white = torch.linalg.solve_triangular(root, (on * pulls)[..., None], upper=False)[..., 0]
        return base + ((white.square() - on * costs) / 2 - root.diagonal(0, 2, 3).log()).sum(2)

    if not sparse:
        return given(torch.ones_like(means))
    usage = at.log_odds(x).sigmoid().mT
    rates = draw_factors(with_factors(at, x, y, True, generator), x, y, True, 16, generator).mT
    rates = rates.lerp(((at.usage[:, None] > 0) * (usage + 0.5) / 2).expand_as(rates), min(1 / means.shape[2], 0.2))
    terms = []
    for _ in range(_SAMPLES):
        on = uniform(rates, generator) < rates
        ratios = torch.where(on, usage / rates, (1 - usage) / (1 - rates))
        terms.append(given(on.double()) + ratios.log().sum(2))
    return torch.stack(terms).logsumexp(0) - math.log(_SAMPLES)


def used_slots(at: Parameters) -> Parameters:
    """The shared fields, with as few empty slots as the batch allows."""
    order = (at.usage == 0).byte().argsort(dim=1, stable=True)[:, : max(int((at.usage > 0).sum(1).max()), 1)]
    return replace(at, factors=at.usage[..., None]).take(order)


def rows_log_likelihood(at: Parameters, x: Tensor, y: Tensor, sparse: bool, generator: Generator) -> Tensor:
    """As `log_likelihood`, without the empty slots and in pieces of bounded size."""
    at = used_slots(at)
    size = max(1, 2_000_000 // (at.usage.numel() * at.usage.shape[1] + len(at.usage) * len(y)))
    parts = zip(x.split(size), y.split(size, 1), strict=True)
    return torch.cat([log_likelihood(at, *part, sparse, generator) for part in parts], 1)
