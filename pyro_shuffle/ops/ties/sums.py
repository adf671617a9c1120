"""Sums, marginals and draws, from each input's score for each distinct value among its group's outputs.

`scores` is (..., D, N), laid out like `Groups.distinct_pairs()`. The arithmetic is float64 on the host, and results
have the scores' dtype and device. As in `ops/permanent.py`, a score of -inf forbids a pair, a group with no feasible
matching has a log sum of -inf and marginals of 0, and one that holds NaN or +inf gives NaN.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.ops._operators import define_operator
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.ops.permanent import MAX_EXACT

_MOST_STATES = 2**MAX_EXACT
_MOST_LOG_TERMS = 300  # of a sum in `few_values.py`, which could otherwise overflow


def cost(groups: Groups) -> float:
    """About how many nanoseconds the sums and marginals take for one chain. It is infinite if they cannot be had."""
    if groups.most_distinct > MAX_EXACT:
        return math.inf
    counts = groups.value_counts.double()
    kinds = (counts > 0).sum(1)
    states = (counts + 1).prod(1)
    log_terms = (groups.sizes.double() + 1).lgamma() - (counts + 1).lgamma().sum(1)
    is_possible = (states <= _MOST_STATES) & (log_terms <= _MOST_LOG_TERMS)
    recursion = torch.where(is_possible, kinds * (0.5 * states + 25 * groups.sizes), math.inf)
    return float(torch.where(kinds <= 2, 40 * groups.sizes, recursion).sum())


def log_sums_and_marginals(groups: Groups, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The log of each group's total weight, (..., G); and its gradient, the chance that each input has each value.

    It has first derivatives, also under `vmap` and in a recorded graph.
    """
    counts = groups.value_counts
    log_sums, marginals = _Sums.apply(scores, groups.inputs, groups.starts, counts, groups.of_input)
    return log_sums + (counts + 1).to(scores.dtype).lgamma().sum(1), marginals  # equal outputs can be in any order


def sample_matchings(groups: Groups, scores: Tensor, generator: Generator) -> Tensor:
    """Exact, independent draws, (..., N). A group whose log sum is not finite gets any matching."""
    from pyro_shuffle.ops.ties.dealing import deal  # numba is slow to import

    layout = (groups.inputs, groups.outputs, groups.starts, groups.value_counts)
    inputs, outputs, starts, counts = (part.numpy(force=True) for part in layout)
    flat = _flat(scores)
    random = np.random.Generator(np.random.SFC64(host_seed(generator)))
    values = np.empty((len(flat), groups.rows), np.int64)
    for method, members in _methods(counts):
        method.draw(flat, inputs, starts, counts, members, random, values)
    matchings = np.empty_like(values)
    deal(values, inputs, outputs, counts, random, matchings)
    return torch.from_numpy(matchings).reshape(*scores.shape[:-2], -1).to(scores.device)


def _flat(scores: Tensor) -> np.ndarray:
    return np.ascontiguousarray(scores.numpy(force=True), np.float64).reshape(-1, *scores.shape[-2:])


def _methods(counts: np.ndarray) -> Iterator[tuple[ModuleType, np.ndarray]]:
    """Each module of loops that is needed, with the groups that it serves."""
    has_more = counts[:, 2:3].any(1)
    for name, is_member in (("two_values", ~has_more), ("few_values", has_more)):
        if is_member.any():
            yield import_module(f"pyro_shuffle.ops.ties.{name}"), np.flatnonzero(is_member)


def _run_solve(scores: Tensor, inputs: Tensor, starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    flat = _flat(scores)
    layout = [part.numpy(force=True) for part in (inputs, starts, counts)]
    log_sums = np.zeros((len(flat), len(counts)))
    marginals = np.zeros_like(flat)
    for method, members in _methods(layout[2]):
        method.solve(flat, *layout, members, log_sums, marginals)
    return (
        torch.from_numpy(log_sums.reshape(*scores.shape[:-2], -1)).to(scores),
        torch.from_numpy(marginals.reshape(scores.shape)).to(scores),
    )


def _shapes(scores: Tensor, inputs: Tensor, starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    return scores.new_empty((*scores.shape[:-2], len(counts))), scores.new_empty(scores.shape)


_solve = define_operator("tied_log_sums_and_marginals", _run_solve, _shapes)


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(scores: Tensor, inputs: Tensor, starts: Tensor, counts: Tensor, of_input: Tensor) -> tuple[Tensor, ...]:
        return _solve(scores, inputs, starts, counts)

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Tensor, ...], results: tuple[Tensor, Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(arguments[-1], results[1])

    @staticmethod
    def backward(ctx: Any, grad_log_sums: Tensor, grad_marginals: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_marginals is not None:
            raise NotImplementedError(
                f"The sum over the matchings of groups of more than {MAX_EXACT} rows has no second derivative. Use a "
                "method that needs only gradients, such as NUTS or AutoMultivariateNormal."
            )
        of_input, marginals = ctx.saved_tensors
        return grad_log_sums[..., None, of_input] * marginals, None, None, None, None

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int, ...], scores: Tensor, *layout: Tensor) -> tuple[Any, tuple[int, int]]:
        return _Sums.apply(scores.movedim(in_dims[0], 0), *layout), (0, 0)
