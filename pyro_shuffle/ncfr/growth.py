"""Factors of single outputs, which warm-up adds where an output's residuals are plainly a mixture.

A restart finds only the directions that stand out in variance. An output that is mostly 0 and otherwise large does not,
yet the posterior much prefers to give it a factor. Births find those so seldom that each chain would get its own few.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.ncfr.parameters import Parameters

_FIRST_SHARE = 0.15  # of the rows, which start as those that are on
_EM_STEPS = 20
_LEAST_DEVIATION = 0.2  # of a component, as a share of sigma
_ABOVE_FLOOR = 1.05


class _Mixture(NamedTuple):
    """Two Normal components for each output. The second is that of the rows that are on."""

    chances: Tensor  # (B, q, N): each row's, of the second
    means: Tensor  # (2, B, q, 1)
    variances: Tensor  # (2, B, q, 1)
    gain: Tensor  # (B, q): its log-likelihood, less that of one Normal


def _fit_mixture(residuals: Tensor, least_variance: Tensor) -> _Mixture:
    """By EM, from the tail on the side of the skew."""
    centred = residuals - residuals.mean(2, keepdim=True)
    towards_tail = centred * centred.pow(3).sum(2, keepdim=True).sign()
    cut = towards_tail.kthvalue(math.ceil((1 - _FIRST_SHARE) * residuals.shape[2]), 2, keepdim=True).values
    chances = (towards_tail > cut).double()
    for _ in range(_EM_STEPS):
        weights = torch.stack([1 - chances, chances]) + 1e-9
        counts = weights.sum(3, keepdim=True)
        means = (weights * residuals).sum(3, keepdim=True) / counts
        squares = (residuals - means).square()
        variances = ((weights * squares).sum(3, keepdim=True) / counts).maximum(least_variance)
        off, on = (counts / residuals.shape[2]).log() - (squares / variances + variances.log()) / 2
        chances = (on - off).sigmoid()
    variance = centred.square().mean(2, keepdim=True).maximum(least_variance)
    gain = off.logaddexp(on) + (centred.square() / variance + variance.log()) / 2
    return _Mixture(chances, means, variances, gain.sum(2))


def add_factors(params: Parameters, x: Tensor, y: Tensor, floor: Tensor) -> None:
    """Fill empty slots with a factor for each output whose mixture gains more than the BIC's price of a factor.

    The slots' other sites keep their draws from the priors. `floor` (q,) is that of sigma.
    """
    outputs, rows = y.shape[1:]
    residuals = y - params.linear_part(x) - params.factor_part()
    least = (_LEAST_DEVIATION * params.sigma).maximum(_ABOVE_FLOOR * floor)
    mixture = _fit_mixture(residuals, least.square()[..., None])
    price = (outputs + 4) / 2 * math.log(rows)
    for chain, output in (mixture.gain > price).nonzero().tolist():
        empty = (params.usage[chain] == 0).nonzero()
        on = mixture.chances[chain, output] > 0.5
        if len(empty) < 2 or not 0 < on.sum() < rows:  # one slot is left, lest the cap seem to bind
            continue
        slot = int(empty[0])
        level = mixture.means[0, chain, output, 0]
        values = (residuals[chain, output] - level) * on
        scale = values[on].square().mean().sqrt()
        params.factors[chain, slot] = values / scale
        params.usage[chain, slot] = on.double().mean()
        params.factor_mean[chain, slot] = values[on].mean() / scale
        params.factor_variance[chain, slot] = mixture.variances[1, chain, output, 0] / scale**2
        params.slopes[chain, slot] = 0.0
        params.gate_slopes[chain, slot] = 0.0
        params.gate_variance[chain, slot] = 1 / x.shape[1]
        params.loadings[chain, slot] = 0.0
        params.loadings[chain, slot, output] = scale
        params.loading_variance[chain, slot] = scale**2 / outputs
        params.baseline[chain, output] += level
        params.sigma[chain, output] = mixture.variances[0, chain, output, 0].sqrt()
