"""Exact sums over the matchings of a square matrix of logits, at a cost of K 2^K.

``logits`` is (..., K, K). A matching gives row ``a`` the column ``value[..., a]``, and has the weight
``exp(sum_a logits[..., a, value[..., a]])``. The arithmetic is float64, and results have the input's dtype.

A logit of -inf forbids a pair. A matrix with no feasible matching has a log permanent of -inf and marginals
of 0. One that holds NaN or +inf gives NaN. Neither affects the rest of its batch.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyro_shuffle.ops import _subsets_torch
from pyro_shuffle.ops._backends import accelerated
from pyro_shuffle.ops._operators import define_operator

MAX_EXACT = 20


def check_square(logits: Tensor) -> int:
    """Return K, or raise ``ValueError`` unless the shape is (..., K, K)."""
    if logits.dim() < 2 or logits.shape[-1] != logits.shape[-2] or logits.shape[-1] == 0:
        raise ValueError(f"logits must be square, (..., K, K) with K >= 1, but has shape {tuple(logits.shape)}.")
    return logits.shape[-1]


def log_permanent(logits: Tensor) -> Tensor:
    """The log of the total weight of all matchings, (...). Its gradient is the marginals.

    Twice differentiable, and usable under ``torch.func`` transforms and ``make_fx``.
    """
    return differentiable(logits)[0]


def differentiable(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The log permanent, and the probability that row ``a`` is matched to column ``b``, (..., K, K)."""
    return _Permanent.apply(_checked(logits))


def log_permanent_and_marginals(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Both from one pass, with no gradient."""
    return differentiable(logits.detach())


def sample_matchings(
    logits: Tensor, sample_shape: Sequence[int] = (), generator: torch.Generator | None = None
) -> Tensor:
    """Exact, independent draws: long (*sample_shape, ..., K).

    A matrix whose log permanent is not finite gets the identity, since raising would need a host sync.
    """
    groups = _flat(_checked(logits).detach())
    uniforms = torch.rand(
        (math.prod(sample_shape), *groups.shape[:-1]),
        generator=generator,
        dtype=torch.float64,
        device=logits.device if generator is None else generator.device,
    ).to(logits.device)
    return _sample(groups, uniforms).reshape(*sample_shape, *logits.shape[:-1])


def _checked(logits: Tensor) -> Tensor:
    if (size := check_square(logits)) > MAX_EXACT:
        raise ValueError(f"Exact sums over matchings need K <= {MAX_EXACT}, but logits has K = {size}.")
    return logits if logits.is_floating_point() else logits.to(torch.get_default_dtype())


def _flat(matrices: Tensor) -> Tensor:
    return matrices.reshape(-1, *matrices.shape[-2:]).double().contiguous()


def _run_solve(logits: Tensor) -> tuple[Tensor, Tensor]:
    if logits.is_cpu:
        from pyro_shuffle.ops import _subsets_numba  # numba is slow to import

        arrays = _subsets_numba.log_permanent_and_marginals(_flat(logits).numpy(force=True))
        log_z, probs = map(torch.from_numpy, arrays)
    else:
        log_z, probs = accelerated(logits.device).log_permanent_and_marginals(_flat(logits))
    return log_z.reshape(logits.shape[:-2]).to(logits.dtype), probs.reshape(logits.shape).to(logits.dtype)


def _run_sample(logits: Tensor, uniforms: Tensor) -> Tensor:
    if logits.is_cpu:
        from pyro_shuffle.ops import _subsets_numba

        return torch.from_numpy(_subsets_numba.sample_matchings(logits.numpy(), uniforms.numpy()))
    return accelerated(logits.device).sample_matchings(logits, uniforms)


_solve = define_operator(
    "log_permanent_and_marginals", _run_solve, lambda x: (x.new_empty(x.shape[:-2]), x.new_empty(x.shape))
)
_sample = define_operator("sample_matchings", _run_sample, lambda _, u: u.new_empty(u.shape, dtype=torch.long))


def _hessian_product(logits: Tensor, direction: Tensor) -> Tensor:
    return _subsets_torch.hessian_product(_flat(logits), _flat(direction)).reshape(logits.shape).to(logits.dtype)


class _Permanent(torch.autograd.Function):
    """Logits to (log permanent, marginals). Only second derivatives run the recursion again."""

    @staticmethod
    def forward(logits: Tensor) -> tuple[Tensor, Tensor]:
        return _solve(logits)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs[0], output[1])
        ctx.save_for_forward(inputs[0], output[1])

    @staticmethod
    def backward(ctx: Any, grad_log_z: Tensor | None, grad_probs: Tensor | None) -> Tensor | None:
        logits, probs = ctx.saved_tensors
        first = None if grad_log_z is None else grad_log_z[..., None, None] * probs
        if grad_probs is None:
            return first
        second = _hessian_product(logits, grad_probs)
        return second if first is None else first + second

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> tuple[Tensor, Tensor]:
        logits, probs = ctx.saved_tensors
        return (tangent * probs).sum((-2, -1)), _hessian_product(logits, tangent)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int], logits: Tensor) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
        return _Permanent.apply(logits.movedim(in_dims[0], 0)), (0, 0)
