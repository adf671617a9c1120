"""A second stage for data in which the inputs decide which factors a row uses.

With constant gates, a factor's regression is learned from the rows that use it and applied to all rows at one rate.
If its use depends on the inputs, the implied regression is biased, however many rows there are. The bias shows as a
linear trend in the residuals. A ridge regression of each draw's residuals then removes it.
"""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.noise import bulk_normal, uniform
from pyro_shuffle.ops.ridge import Basis
from pyro_shuffle.posterior.values import site_values

_PROBES, _FLIPS = 8, 8
_EVIDENT = 2.0  # standard deviations
_ROWS = 5000  # that judge the leave-one-out error

DOUBT = (
    "The residuals have a linear trend ({score:.0f} standard deviations), so the inputs seem to decide which factors a "
    "row uses, which constant gates do not allow. `coef`, `intercept` and predictions include a ridge regression of "
    "those residuals, and their intervals are approximate. NCFR(gates='input') models this; NCFR(correct=False) "
    "gives the uncorrected posterior."
)


def correct(model: Reader, shared: Tensor, y: Tensor, generator: Generator) -> tuple[Tensor, float] | None:
    """Draws (chain, draw, P) with `direct` and `baseline` corrected, and the trend's score. None if there is none.

    `y` (q, N) holds the standardised outputs, by input row and complete.
    """
    basis, target = model.basis, model.target.for_new_rows()
    if not len(basis.energy):
        return None
    flat = shared.flatten(0, 1).clone()

    def fitted(points: Tensor) -> Tensor:
        values = site_values(model.target, points[None], with_rows=False)
        return basis.coordinates(*model.standardised(values["coef"][0], values["intercept"][0]))

    probes = flat[torch.linspace(0, len(flat) - 1, _PROBES, device=flat.device).long()]
    scores, shares, covariance = [], [], y.new_zeros(len(y), len(y))
    for coordinates in fitted(probes):
        residual = y - coordinates @ basis.vectors.T
        scores.append(_trend(basis, residual, generator))
        shares.append(_shares(basis, residual))
        left = residual - (residual @ basis.vectors * shares[-1]) @ basis.vectors.T
        covariance += left @ residual.T / (_PROBES * (basis.rows - shares[-1].sum()).clamp(min=1))
    real, flipped = torch.stack(scores)[:, 0], torch.stack(scores)[:, 1:]
    score = float((real.mean() - flipped.mean()) / flipped.var(1).mean().sqrt())
    if not score > _EVIDENT:
        return None
    share, seen = torch.stack(shares).mean(0), y @ basis.vectors
    values, vectors = torch.linalg.eigh(covariance)
    root, direct, baseline = (
        vectors * values.clamp(min=0).sqrt(),
        target.indices(["direct"]),
        target.indices(["baseline"]),
    )
    for part in flat.split(max(1, 2_000_000 // flat.shape[1])):
        away = seen - fitted(part)
        slopes, means = basis.weights(share * away + share.sqrt() * (root @ bulk_normal(away, generator)), None, None)
        part[:, direct] += slopes.mT.flatten(1).to(part)
        part[:, baseline] += means.to(part)
    return flat.view_as(shared), score


def _trend(basis: Basis, residual: Tensor, generator: Generator) -> Tensor:
    """How much of the residuals the inputs explain; then the same with the rows' signs flipped at random."""
    weights = torch.nn.functional.pad(basis.energy / (basis.energy + basis.energy.mean()), (0, 1), value=1.0)
    signs = (uniform(residual, generator, _FLIPS + 1, residual.shape[1]) < 0.5) * 2.0 - 1
    signs[0] = 1
    return torch.stack([((residual @ (sign[:, None] * basis.vectors)).square() * weights).sum() for sign in signs])


def _shares(basis: Basis, residual: Tensor) -> Tensor:
    """The share of each coordinate that the ridge regression keeps.

    Its penalty is the weaker of those chosen by marginal likelihood and by leave-one-out error. The first misses a
    trend in the inputs' minor directions, and the second one that rows of high leverage hide.
    """
    ratios = torch.logspace(-4, 4, 33, dtype=residual.dtype, device=residual.device) * basis.rows / basis.energy.sum()
    spreads, seen = 1 + ratios[:, None] * basis.energy, residual @ basis.vectors
    squares = seen.square().sum(0)
    rest = (residual.square().sum() - squares.sum()).clamp(min=0)
    cost = spreads.log().sum(1) + (basis.rows - 1) * (rest + (squares[:-1] / spreads).sum(1)).log()
    shares, step = torch.nn.functional.pad(1 - 1 / spreads, (0, 1), value=1.0), -(-residual.shape[1] // _ROWS)
    vectors, some = basis.vectors[::step], residual[:, ::step]
    errors = [((some - (seen * share) @ vectors.T) / (1 - vectors.square() @ share)).square().sum() for share in shares]
    return shares[cost.argmin().maximum(torch.stack(errors).argmin())]
