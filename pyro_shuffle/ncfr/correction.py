"""A second stage for data in which the inputs decide which factors a row uses.

With constant gates, a factor's regression is learned from the rows that use it and applied to all rows at one rate.
If its use depends on the inputs, the implied regression is biased, however many rows there are. The bias shows as a
linear trend in the residuals. A ridge regression of each draw's residuals then removes it.
"""

from __future__ import annotations

import math

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.noise import bulk_normal, uniform
from pyro_shuffle.ops.ridge import Basis
from pyro_shuffle.posterior.values import site_values

_PROBES = 8  # posterior draws whose residuals are tested
_FLIPS = 8  # of the rows' signs, for each
_EVIDENT = 2.0  # standard deviations
_ROWS = 5000  # that judge the leave-one-out error
_ENTRIES = 2_000_000  # of the draws that are corrected at once

TREND_FOUND = (
    "The residuals have a linear trend ({score:.0f} standard deviations), so the inputs seem to decide which factors a "
    "row uses, which constant gates do not allow. `coef`, `intercept` and predictions include a ridge regression of "
    "those residuals, and their intervals are approximate. NCFR(gates='input') models this; NCFR(correct=False) "
    "gives the uncorrected posterior."
)


def correct(model: Reader, shared: Tensor, y: Tensor, generator: Generator) -> tuple[Tensor, float] | None:
    """Draws (chain, draw, P) with `direct` and `baseline` corrected, and the trend's score. None if there is none.

    `y` (q, N) holds the standardised outputs, by input row and complete.
    """
    basis = model.basis
    if not len(basis.eigenvalues):
        return None
    flat = shared.flatten(0, 1).clone()

    def fitted(points: Tensor) -> Tensor:
        """The coordinates of each point's regression."""
        values = site_values(model.target, points[None], with_rows=False)
        return basis.coordinates(*model.standardised(values["coef"][0], values["intercept"][0]))

    probes = flat[torch.linspace(0, len(flat) - 1, _PROBES, device=flat.device).long()]
    trends = []
    shares = []
    covariance = y.new_zeros(len(y), len(y))  # of the outputs, about the ridge regression
    for coordinates in fitted(probes):
        residual = y - coordinates @ basis.vectors.T
        trends.append(_trend(basis, residual, generator))
        share = _shares(basis, residual)
        shares.append(share)
        unexplained = residual - (residual @ basis.vectors * share) @ basis.vectors.T
        degrees_of_freedom = (basis.rows - share.sum()).clamp(min=1)
        covariance += unexplained @ residual.T / (_PROBES * degrees_of_freedom)
    real = torch.stack(trends)[:, 0]
    flipped = torch.stack(trends)[:, 1:]
    score = float((real.mean() - flipped.mean()) / flipped.var(1).mean().sqrt())
    if not score > _EVIDENT:
        return None

    share = torch.stack(shares).mean(0)
    y_coordinates = y @ basis.vectors
    values, vectors = torch.linalg.eigh(covariance)
    root = vectors * values.clamp(min=0).sqrt()
    target = model.target.for_new_rows()
    direct = target.indices(["direct"])
    baseline = target.indices(["baseline"])
    for part in flat.split(max(1, _ENTRIES // flat.shape[1])):
        # The correction's coordinate j is Normal(share_j · the residuals' coordinate j, share_j · covariance).
        residual = y_coordinates - fitted(part)
        drawn = share * residual + share.sqrt() * (root @ bulk_normal(residual, generator))
        slopes, means = basis.weights(drawn, None, None)
        part[:, direct] += slopes.mT.flatten(1).to(part)
        part[:, baseline] += means.to(part)
    return flat.view_as(shared), score


def _trend(basis: Basis, residual: Tensor, generator: Generator) -> Tensor:
    """How much of the residuals the inputs explain; then the same with the rows' signs flipped at random."""
    weights = pad(basis.eigenvalues / (basis.eigenvalues + basis.eigenvalues.mean()), (0, 1), value=1.0)
    signs = torch.where(uniform(residual, generator, _FLIPS + 1, residual.shape[1]) < 0.5, 1.0, -1.0)
    signs[0] = 1
    return torch.stack([((residual @ (sign[:, None] * basis.vectors)).square() * weights).sum() for sign in signs])


def _shares(basis: Basis, residual: Tensor) -> Tensor:
    """The share of each coordinate that the ridge regression keeps.

    Its penalty is the weaker of those chosen by marginal likelihood and by leave-one-out error. The first misses a
    trend in the inputs' minor directions, and the second one that rows of high leverage hide.
    """
    signal_to_noise = torch.logspace(-4, 4, 33, dtype=residual.dtype, device=residual.device)
    inverse_penalties = signal_to_noise * basis.rows / basis.eigenvalues.sum()
    variances = 1 + inverse_penalties[:, None] * basis.eigenvalues  # of the coordinates, over that of the noise
    shares = pad(1 - 1 / variances, (0, 1), value=1.0)

    # Minus twice the log marginal likelihood for one output, at the best variance of the noise.
    coordinates = residual @ basis.vectors
    squares = coordinates.square().sum(0)
    outside = (residual.square().sum() - squares.sum()).clamp(min=0)
    deviances = variances.log().sum(1) + (basis.rows - 1) * (outside + (squares[:-1] / variances).sum(1)).log()

    # A row's leave-one-out error is its residual over 1 − its leverage.
    stride = math.ceil(residual.shape[1] / _ROWS)
    vectors = basis.vectors[::stride]
    errors = []
    for share in shares:
        leverages = vectors.square() @ share
        unexplained = residual[:, ::stride] - (coordinates * share) @ vectors.T
        errors.append((unexplained / (1 - leverages)).square().sum())
    return shares[deviances.argmin().maximum(torch.stack(errors).argmin())]
