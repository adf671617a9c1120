"""Run a function of the model for many chains at once, as one flat graph that is checked against the model."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from pyro_shuffle.program.batching import batched
from pyro_shuffle.program.capture import CHECKED_CALLS, Captured, enclosure
from pyro_shuffle.program.cuda_graphs import NotCapturable
from pyro_shuffle.program.failures import first_line, is_rejection, why_not_compiled
from pyro_shuffle.program.fast_paths import disqualify, is_supervised, warn_of_slowness, why_avoided
from pyro_shuffle.program.isolation import inside_the_model
from pyro_shuffle.program.replay import Tensors, replayable

_Key = tuple[tuple[torch.Size, torch.dtype], ...]  # a graph serves arguments of one shape and dtype each

_PATH = "compiled graphs"  # they all run one model, so if one goes wrong then none is trusted
_DIFFERS = "a traced graph gave different values from the model"
_LARGE = 2_000_000  # numbers in an argument, above which a CPU takes one chain at a time, to save memory


class Compiled:
    """`function(point, *arguments)`, which returns tensors for one chain, applied to a batch of chains.

    Args:
        function: a pure function that runs the model. Whatever changes between calls must be an argument.
        in_dims: for each argument, 0 if it has a leading dimension of chains and None if they share it.
        gradient: append the gradient of the first result, a scalar, with respect to the point.
        value: with `gradient`, keep that first result. Leaving it out saves the work that only it needs.

    A model that cannot be traced, or whose graph disagrees with it, runs eagerly, and `refusal` says why. If a graph
    disagrees after a fit has used its results, the fit begins again with no graphs. A chain at whose point the model
    has no density gets NaN, which every kernel rejects.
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
        self._graphs: dict[_Key, Callable[..., Tensors]] = {}
        self._calls: dict[_Key, int] = {}
        self._shapes: dict[tuple[torch.Size, ...], list[tuple[torch.Size, torch.dtype]]] = {}  # of a chain's results
        self._has_served = False  # whether a graph's results have been handed out
        self.refusal = why_avoided(_PATH)
        self.is_batched = False  # whether, with no graph, it still runs all the chains at once
        self.rejection: str | None = None  # the first error that was taken as a density of zero

    def __call__(self, *arguments: Tensor) -> Tensors:
        key = tuple([(argument.shape, argument.dtype) for argument in arguments])
        if (step := enclosure()) is not None and step.is_recording:
            if self.refusal is not None or key not in self._graphs:
                raise NotCapturable("the model is not compiled")
            return self._graphs[key](*arguments)
        count = arguments[0].shape[0]
        if key not in self._graphs and count > 1 and arguments[0].is_cpu:
            pairs = list(zip(arguments, self._in_dims, strict=True))
            if any(dim == 0 and a.numel() > _LARGE for a, dim in pairs):
                each = [self(*(a if dim is None else a[chain, None] for a, dim in pairs)) for chain in range(count)]
                return tuple(torch.cat(parts) for parts in zip(*each, strict=True))
        if self.refusal is not None and not (self.is_batched and count > 1):
            return self._chain_by_chain(arguments)[0]
        failure = None
        try:
            if (results := self._from_graph(key, arguments)) is not None:
                self._has_served = True
                return results
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # an error of the model's own is raised again below
            failure = error
        results, has_rejected = self._chain_by_chain(arguments)
        # What goes wrong at a wild point says nothing of the graph, which is checked again at the next call.
        if not has_rejected and (failure is not None or not any(result.isnan().any() for result in results)):
            self._fall_back(failure, arguments)
        return results

    @property
    def captured(self) -> list[Captured[Tensors]]:
        """Its graphs for a GPU."""
        return [graph for graph in self._graphs.values() if isinstance(graph, Captured)]

    def _fall_back(self, failure: Exception | None, arguments: Tensors) -> None:
        """Give up the present way of running, which has raised `failure`, or else has given wrong values."""
        had_graph = self.refusal is None
        self.refusal = self.refusal or (_DIFFERS if failure is None else why_not_compiled(failure))
        self._graphs.clear()
        self.is_batched = had_graph and failure is not None and self._can_batch(arguments)
        if failure is None and self._has_served and is_supervised():
            disqualify(_PATH, _DIFFERS)
        how = "for all the chains at once" if self.is_batched else "one chain at a time"
        warn_of_slowness(f"The model cannot be compiled: {self.refusal}. It runs eagerly, {how}, which is much slower.")

    def _can_batch(self, arguments: Tensors) -> bool:
        try:
            return self._matches(self._batched(*arguments), arguments)
        except Exception:  # the model has just run without `vmap`, so that is the cause
            return False

    def _batched(self, *arguments: Tensor) -> Tensors:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return self._apply(batched(self._function, self._in_dims), *arguments)

    def _chain_by_chain(self, arguments: Tensors) -> tuple[Tensors, bool]:
        """The eager model's results, and whether it had no density at some chain's point."""
        found: dict[int, Tensors] = {}
        errors = []
        for chain, point in enumerate(arguments[0]):
            try:
                found[chain] = self._eager(arguments, chain)
            except Exception as error:
                if not is_rejection(error, point):
                    raise
                errors.append(error)
        rejected: Tensors = ()
        if errors:
            self.rejection = self.rejection or first_line(errors[0])
            rejected = self._rejected(arguments, errors[0])
        chains = [found.get(chain, rejected) for chain in range(len(arguments[0]))]
        return tuple(torch.stack(parts) for parts in zip(*chains, strict=True)), bool(errors)

    def _rejected(self, arguments: Tensors, error: Exception) -> Tensors:
        """NaN in the shapes of one chain's results. If the model fails even at the origin, `error` is a bug."""
        key = tuple(argument.shape for argument in arguments)
        if key not in self._shapes:
            with suppress(Exception):
                self._eager((torch.zeros_like(arguments[0]), *arguments[1:]), 0)
        if key not in self._shapes or not all(dtype.is_floating_point for _, dtype in self._shapes[key]):
            raise error
        return tuple(arguments[0].new_full(shape, torch.nan, dtype=dtype) for shape, dtype in self._shapes[key])

    def _from_graph(self, key: _Key, arguments: Tensors) -> Tensors | None:
        """The graph's results, or None if it was checked at this call and failed."""
        if key not in self._graphs:
            # Tracing elsewhere makes the first check one at a fresh point.
            elsewhere = (arguments[0] + 0.01, *arguments[1:])
            self._graphs[key] = self._batched if self.is_batched else self._trace(elsewhere)
            self._calls[key] = 0
        results = self._graphs[key](*arguments)
        if self._is_check_due(key) and not self._matches(results, arguments):
            # A mode often lies on a kink, where rounding decides the gradient. Zeros stay zeros in this nudge.
            nudged = (arguments[0] * (1 + torch.finfo(arguments[0].dtype).eps ** 0.5), *arguments[1:])
            if not self._matches(self._graphs[key](*nudged), nudged):
                return None
        self._calls[key] += 1
        return results

    def _is_check_due(self, key: _Key) -> bool:
        """Calls inside a CUDA graph are not counted, so it is also due whenever that graph is checked."""
        if (step := enclosure()) is not None and self not in step.checked:
            step.checked.add(self)
            return True
        return self._calls[key] + 1 in CHECKED_CALLS

    def _matches(self, results: Tensors, arguments: Tensors) -> bool:
        expected = self._eager(arguments, -1)
        return all(_agree(result[-1], other) for result, other in zip(results, expected, strict=True))

    def _eager(self, arguments: Tensors, chain: int) -> Tensors:
        own = [a if dim is None else a[chain] for a, dim in zip(arguments, self._in_dims, strict=True)]
        results = self._apply(self._function, *own)
        self._shapes[tuple(argument.shape for argument in arguments)] = [(part.shape, part.dtype) for part in results]
        return results

    def _apply(self, function: Callable[..., Tensors], point: Tensor, *rest: Tensor) -> Tensors:
        if not self._gradient:
            with inside_the_model():
                return function(point, *rest)
        with inside_the_model(), torch.enable_grad():
            point = point.detach().requires_grad_()
            results = function(point, *rest)
            if not results[0].requires_grad:  # the model has no free sites
                return (*results[self._first :], torch.zeros_like(point))
            (gradient,) = torch.autograd.grad(results[0].sum(), point, materialize_grads=True)
        return (*(result.detach() for result in results[self._first :]), gradient)

    def _trace(self, arguments: Tensors) -> Callable[..., Tensors]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's notes on tracing; the model's own came in its eager runs
            return replayable(partial(self._apply, batched(self._function, self._in_dims)), arguments)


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
