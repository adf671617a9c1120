"""Run a function of the model for many chains at once, as one flat graph that is checked against the model."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pyro_shuffle.program.fast_paths import disqualify, is_supervised, why_avoided
from pyro_shuffle.program.replay import replayable

Tensors = tuple[Tensor, ...]

_PATH = "compiled graphs"  # they all run one model, so if one goes wrong then none is trusted
_DIFFERS = "a traced graph gave different values from the model"
_CHECKED_CALLS = frozenset({1, 2, *(4**power for power in range(3, 16))})
_LARGE = 2_000_000  # numbers in an argument, above which a CPU takes one chain at a time, to save memory


class Compiled:
    """`function(point, *arguments)`, which returns tensors for one chain, applied to a batch of chains.

    Args:
        function: a pure function that runs the model. Whatever changes between calls must be an argument.
        in_dims: for each argument, 0 if it has a leading dimension of chains and None if they share it.
        gradient: append the gradient of the first result, a scalar, with respect to the point.
        value: with `gradient`, keep that first result. Leaving it out saves the work that only it needs.

    A model that cannot be traced, or whose graph disagrees with it, runs chain by chain, and `refusal` says why. If a
    graph disagrees after a fit has used its results, the fit begins again with no graphs.
    """

    def __init__(
        self,
        function: Callable[..., Tensors],
        in_dims: tuple[int | None, ...],
        gradient: bool = False,
        value: bool = True,
    ):
        self._function = function
        self._in_dims = in_dims
        self._gradient = gradient
        self._first = 0 if value else 1
        self._graphs: dict[tuple[torch.Size, ...], Callable[..., Tensors]] = {}
        self._calls: dict[tuple[torch.Size, ...], int] = {}
        self._has_served = False  # whether a graph's results have been handed out
        self.refusal = why_avoided(_PATH)

    def __call__(self, *arguments: Tensor) -> Tensors:
        pairs = list(zip(arguments, self._in_dims, strict=True))
        count = arguments[0].shape[0]
        if count > 1 and arguments[0].is_cpu and any(dim == 0 and a.numel() > _LARGE for a, dim in pairs):
            each = [self(*(a if dim is None else a[chain, None] for a, dim in pairs)) for chain in range(count)]
            return tuple(torch.cat(parts) for parts in zip(*each, strict=True))
        if self.refusal is None:
            try:
                results = self._from_graph(arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # an error of the model's own is raised again below
                self.refusal = str(error).strip().split("\n")[0][:160] or type(error).__name__
            else:
                if results is not None:
                    self._has_served = True
                    return results
                self.refusal = _DIFFERS
                if self._has_served and is_supervised():
                    disqualify(_PATH, _DIFFERS)
        chains = [self._eager(arguments, chain) for chain in range(count)]
        return tuple(torch.stack(parts) for parts in zip(*chains, strict=True))

    def _from_graph(self, arguments: Tensors) -> Tensors | None:
        """The graph's results, or None if it was checked at this call and failed."""
        key = tuple(argument.shape for argument in arguments)
        if key not in self._graphs:
            # Tracing elsewhere makes the first check one at a fresh point.
            self._graphs[key] = self._trace((arguments[0] + 0.01, *arguments[1:]))
            self._calls[key] = 0
        results = self._graphs[key](*arguments)
        self._calls[key] += 1
        if self._calls[key] in _CHECKED_CALLS and not self._matches(results, arguments):
            # A mode often lies on a kink, where rounding decides the gradient. Zeros stay zeros in this nudge.
            nudged = (arguments[0] * (1 + torch.finfo(arguments[0].dtype).eps ** 0.5), *arguments[1:])
            if not self._matches(self._graphs[key](*nudged), nudged):
                return None
        return results

    def _matches(self, results: Tensors, arguments: Tensors) -> bool:
        expected = self._eager(arguments, -1)
        return all(_agree(result[-1], other) for result, other in zip(results, expected, strict=True))

    def _eager(self, arguments: Tensors, chain: int) -> Tensors:
        own = [a if dim is None else a[chain] for a, dim in zip(arguments, self._in_dims, strict=True)]
        return self._apply(self._function, *own)

    def _apply(self, function: Callable[..., Tensors], point: Tensor, *rest: Tensor) -> Tensors:
        if not self._gradient:
            return function(point, *rest)
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            results = function(point, *rest)
            if not results[0].requires_grad:  # the model has no free sites
                return (*results[self._first :], torch.zeros_like(point))
            (gradient,) = torch.autograd.grad(results[0].sum(), point, materialize_grads=True)
        return (*(result.detach() for result in results[self._first :]), gradient)

    def _trace(self, arguments: Tensors) -> Callable[..., Tensors]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's notes on tracing; the model's own came in its eager runs
            return replayable(partial(self._apply, torch.vmap(self._function, self._in_dims)), arguments)


def _agree(result: Tensor, expected: Tensor) -> bool:
    if result.shape != expected.shape:
        return False
    if not result.is_floating_point():  # rounding can tip the odd accept-or-reject decision
        return int((result != expected).sum()) <= result.numel() // 100
    finite = expected.isfinite()
    if not torch.equal(finite, result.isfinite()):
        return False
    error, size = (torch.where(finite, value, 0).norm() for value in (result - expected, expected))
    return bool(error <= torch.finfo(result.dtype).eps ** 0.4 * (size + 1e-2))
