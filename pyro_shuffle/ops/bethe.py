"""The Bethe approximation to the permanent, by belief propagation, at a cost of K^2 an iteration."""

import math

import torch
from torch import Tensor

from pyro_shuffle.ops.permanent import check_square

_STAGES = 16  # temperatures on the way from the logits' span down to 1
_MASKED = -1e12  # a logit this far below its row's and column's best does not count towards the span
_FLOOR = -200.0  # rescaled logits are raised to this, which keeps zeros and denormals out of the sums
_LEAK = 1e-12  # bounds the messages of pairs that are certain


def bethe_log_permanent_and_marginals(logits: Tensor, iterations: int = 30) -> tuple[Tensor, Tensor]:
    """Approximate log permanent (...) and marginals (..., K, K) of ``logits`` (..., K, K), for any K.

    At convergence the value is below the exact one by at most ``K log(2) / 2``, and the marginals are its
    gradient. ``iterations`` rounds of belief propagation follow about three times as many, cheaper, rounds of
    annealed Sinkhorn scaling. There is no test of convergence, no host sync and no autograd graph. The
    marginals' rows sum to 1; their columns show how far the iteration has converged.

    A row or column of -inf gives -inf and marginals of 0. Other infeasible patterns give a finite value.
    NaN or +inf gives NaN.
    """
    check_square(logits)
    if iterations < 1:
        raise ValueError(f"iterations must be at least 1, but is {iterations}.")
    dtype = logits.dtype if logits.is_floating_point() else torch.get_default_dtype()
    reduced, shift = _balance(logits.detach().double(), math.ceil(3 * iterations / _STAGES))

    weights = reduced.clamp_(min=_FLOOR).exp()
    to_rows = torch.ones_like(weights)
    for _ in range(iterations):
        to_columns = weights / _sum_of_others(weights * to_rows, -1)
        to_rows = _sum_of_others(to_columns, -2).reciprocal_()
    probs = weights * to_rows
    probs /= probs.sum(-1, keepdim=True)

    entropy = torch.xlogy(1 - probs, 1 - probs) - torch.xlogy(probs, probs)
    log_z = shift + (probs * reduced + entropy).sum((-2, -1))
    return log_z.to(dtype), probs.masked_fill((log_z == -math.inf)[..., None, None], 0.0).to(dtype)


def _sum_of_others(values: Tensor, dim: int) -> Tensor:
    return (values.sum(dim, keepdim=True) - values).add_(_LEAK)


def _balance(logits: Tensor, rounds: int) -> tuple[Tensor, Tensor]:
    """Shift rows and columns until the weights are nearly doubly stochastic. Also return the total shift.

    Messages move by a few nats an iteration, so from a cold start they would never cross a span of thousands.
    """
    shift = logits.new_zeros(logits.shape[:-2])
    for dim in (-1, -2):
        top = logits.amax(dim, keepdim=True)
        logits = logits - top.masked_fill(top == -math.inf, 0.0)
        shift += top.sum((-2, -1))
    span = -logits.masked_fill(logits < _MASKED, 0.0).amin((-2, -1), keepdim=True).clamp(max=-1.0)
    for stage in reversed(range(_STAGES)):
        temperature = span ** (stage / _STAGES)
        top = logits.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
        weights = (logits - top).div_(temperature).clamp_(min=_FLOOR).exp_()
        columns = torch.ones_like(top).mT
        for _ in range(rounds):
            rows = (columns @ weights.mT).reciprocal_()
            columns = (rows @ weights).reciprocal_()
        row_shift = top - temperature * rows.mT.log()
        column_shift = -temperature * columns.log()
        logits.sub_(row_shift).sub_(column_shift)
        shift += row_shift.sum((-2, -1)) + column_shift.sum((-2, -1))
    return logits, shift
