"""Expectation propagation for a linear regression of several signals whose rows are shuffled within groups.

Signal k is `z = x @ b + Normal(0, ψ)`, with `b ~ Normal(0, r / d)`. The groups' means give an exact Normal factor in b.
The rows' deviations from those means give a second one, which is approximated, in turn with the pairs' probabilities.

A sampler fits b to its current matching, which then seems right to it. Here each row is scored by a prediction that
leaves its own message out, so that only what the other rows confirm can grow.
"""

from __future__ import annotations

import torch
from torch import Tensor

_ITERATIONS = 40
_BEFORE_LEARNING = 10  # iterations at the first guess of r and ψ, since the means alone say little of them
_FIRST_SHARE = 0.5  # that guess, as the share of a signal's variance that the inputs explain
_SHARES = (0.02, 0.95)  # the least and the most that are learned
_DAMPING = 0.5
_SCALINGS = 10  # rounds of Sinkhorn's in each iteration
_LOWEST = -60.0  # log weight below a row's best


def propagate(x: Tensor, z: Tensor, real: Tensor) -> Tensor:
    """(G, n, n): about the probability that each input of a group has each of its outputs.

    Args:
        x: (G, n, d) inputs, whose columns have a mean variance of 1.
        z: (G, n, K) signals in any order within the groups. They are uncorrelated, with variance 1.
        real: (G, n): False for the rows that pad a smaller group, in which x and z are 0.
    """
    mask = real[..., None].to(x)
    sizes = mask.sum(1, keepdim=True)
    freedom = (sizes - 1).sum()
    allowed = real[..., None] == real[:, None]

    def deviations(values: Tensor) -> Tensor:
        return (values - values.sum(1, keepdim=True) / sizes) * mask

    x_means, z_means = (values.sum(1) / sizes[:, 0].sqrt() for values in (x, z))
    inputs = deviations(x).flatten(0, 1)
    signals = deviations(z)
    within = inputs.T @ inputs
    between = x_means.T @ x_means
    identity = torch.eye(x.shape[2], dtype=x.dtype, device=x.device)

    prior = z.new_full(z.shape[2:], _FIRST_SHARE)
    noise = 1 - prior
    # The approximate factor is exp(Σ_i information_i u_i − precision u_i² / 2), where u_i = inputs_i @ b.
    precision = torch.zeros_like(prior)
    information = torch.zeros_like(signals).flatten(0, 1)
    columns = torch.ones_like(mask)
    for iteration in range(_ITERATIONS):
        terms = (len(identity) / prior, identity), (precision, within), (1 / noise, between)
        covariance = torch.linalg.inv(sum(weight[:, None, None] * matrix for weight, matrix in terms))
        slopes = torch.einsum("kij,jk->ik", covariance, inputs.T @ information + x_means.T @ z_means / noise)
        means = inputs @ slopes
        variances = torch.stack([(inputs @ one * inputs).sum(1) for one in covariance], 1)

        remaining = (1 - variances * precision).clamp(min=1e-3)
        predicted = deviations(((means - variances * information) / remaining).view_as(z))
        doubt = (variances / remaining).sum(0) / freedom
        pairs, columns = _probabilities(predicted, signals, doubt + noise, allowed, columns)

        # The mean square of a log-likelihood's gradient is its curvature, and is never negative.
        gradient = (pairs @ signals - predicted) / (doubt + noise)
        curvature = (gradient.square().sum((0, 1)) / freedom).minimum(1 / (doubt + noise))
        gain = 1 / (1 - curvature * doubt)
        precision = precision.lerp(curvature * gain, _DAMPING)
        information = information.lerp(((curvature * predicted + gradient) * gain).flatten(0, 1), _DAMPING)
        if iteration >= _BEFORE_LEARNING:
            prior = slopes.square().sum(0) + covariance.diagonal(0, 1, 2).sum(1)
            noise = 1 - ((means.square() + variances).sum(0) / freedom).clamp(*_SHARES)
    return pairs


def _probabilities(
    predicted: Tensor, signals: Tensor, variance: Tensor, allowed: Tensor, columns: Tensor
) -> tuple[Tensor, Tensor]:
    """The pairs' Normal densities, scaled to be doubly stochastic, and the columns' scales for the next call.

    That errs on the side of doubt. Bethe's sharper marginals run away where the model is wrong.
    """
    distances = torch.cdist(predicted / variance.sqrt(), signals / variance.sqrt())
    logits = (-distances.square() / 2).masked_fill(~allowed, -torch.inf)
    weights = (logits - logits.amax(2, keepdim=True)).clamp(min=_LOWEST).exp() * allowed
    for _ in range(_SCALINGS):
        rows = (weights @ columns).reciprocal()
        columns = (weights.mT @ rows).reciprocal()
    return weights * rows * columns.mT, columns
