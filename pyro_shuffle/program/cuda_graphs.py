"""Record one CUDA graph, in such a way that a failure leaves the streams, generators and allocator usable."""

from __future__ import annotations

import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Generator, Tensor

from pyro_shuffle.compat import DispatchMode, abandon_pool, writes_in_place, written_arguments
from pyro_shuffle.program.failures import first_line

_Memory = set[weakref.ref[torch.UntypedStorage]]


class NotCapturable(Exception):
    """The function cannot be a CUDA graph. The message says why, as in "it waits for the host"."""


class HasSideEffects(NotCapturable):
    """That was found out by running it, so the effect has by now happened too often."""


class Graph:
    """The device work of `function()`, which `replay` repeats with one launch, writing to the same `results`.

    Building it does none of that work for good: the `generators` are left as they were.

    Args:
        function: it must write only to tensors that it has made.
        device: a GPU.
        generators: all that it draws from.
        pool: from `torch.cuda.graph_pool_handle`. A replay overwrites the results of other graphs in that pool.

    Raises:
        NotCapturable: if the function breaks those rules or waits for the host, or if CUDA refuses it.
    """

    def __init__(
        self, function: Callable[[], Any], device: torch.device, generators: Sequence[Generator], pool: Any
    ) -> None:
        try:
            with _on_side_stream(device), rewinding(generators):
                self._read = _rehearse(function, generators)
                self._graph, self.results = _record(function, device, generators, pool)
        except RuntimeError as error:  # also for want of memory, since a graph needs room of its own
            raise NotCapturable(_reason(error)) from error

    @property
    def is_stale(self) -> bool:
        """Whether a tensor that it reads is gone, as when an attribute has been given a new one."""
        return any(storage() is None for storage in self._read)

    def replay(self) -> None:
        self._graph.replay()


@contextmanager
def rewinding(generators: Sequence[Generator]) -> Iterator[None]:
    """What is drawn inside will be drawn again."""
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured. One other serves all graphs, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """`torch.cuda.graph` would stay on that stream if the end of a capture failed."""
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.stream(_side_stream(device)):
            yield
    finally:
        torch.cuda.synchronize(device)


class _Rehearsal(DispatchMode):
    """Notes the memory that a function reads and did not make, and stops it before it changes any."""

    def __init__(self, generators: Sequence[Generator]) -> None:
        super().__init__()
        self.read: _Memory = set()
        self._made: _Memory = set()
        self._may_draw = bool(generators)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = _flat([*args, *kwargs.values()])
        if writes_in_place(func) and not _storages(_flat(written_arguments(func, args, kwargs))) <= self._made:
            raise HasSideEffects(f"it writes to a tensor that it did not make (in {func})")
        if torch.Tag.nondeterministic_seeded in func.tags:
            has_generator = any(isinstance(argument, Generator) for argument in arguments)
            if not (has_generator and self._may_draw):
                raise NotCapturable(f"it draws from a generator that it was not given (in {func})")
        result = func(*args, **kwargs)
        if func is not torch.ops.aten.lift_fresh.default:  # which takes a tensor just made from a Python number
            self.read |= _storages(arguments) - self._made
        self._made |= _storages(_flat([result])) - self.read
        return result


def _flat(values: list[Any]) -> list[Any]:
    return [part for value in values for part in (value if isinstance(value, list | tuple) else (value,))]


def _storages(values: list[Any]) -> _Memory:
    return {weakref.ref(value.untyped_storage()) for value in values if isinstance(value, Tensor) and value.is_cuda}


def _rehearse(function: Callable[[], Any], generators: Sequence[Generator]) -> _Memory:
    """Run the function where a wait for the host is a plain error. In a capture it would spoil the stream.

    It also lets cuBLAS set up its workspace for this stream.
    """
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            with _Rehearsal(generators) as rehearsal:
                function()
        finally:
            torch.cuda.set_sync_debug_mode(usual)
    return rehearsal.read


def _record(
    function: Callable[[], Any], device: torch.device, generators: Sequence[Generator], pool: Any
) -> tuple[torch.cuda.CUDAGraph, Any]:
    _make_room(device)
    graph = torch.cuda.CUDAGraph()
    with _without_collection():
        try:
            _begin(graph, generators, pool)
            results = function()
            graph.capture_end()
        except BaseException:
            _recover(graph, device, generators, pool)
            raise
    return graph, results


def _begin(graph: torch.cuda.CUDAGraph, generators: Sequence[Generator], pool: Any) -> None:
    for generator in generators:
        graph.register_generator_state(generator)
    graph.capture_begin(pool, "thread_local")  # other threads, such as NCCL's watchdog, may use CUDA meanwhile


def _recover(graph: torch.cuda.CUDAGraph, device: torch.device, generators: Sequence[Generator], pool: Any) -> None:
    """Undo a capture that failed. Torch leaves the allocator and the generators as if it were still going on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        if torch.cuda.is_current_stream_capturing():
            with suppress(RuntimeError):
                graph.capture_end()
        with suppress(RuntimeError):  # if the capture did end, there is nothing to abandon
            abandon_pool(device, pool)
        # Only the end of a capture frees the generators, torch's global one among them.
        empty = torch.cuda.CUDAGraph()
        _begin(empty, generators, None)
        empty.capture_end()


def _make_room(device: torch.device) -> None:
    """During a capture the allocator cannot give back its cache, and the graphs of earlier fits may be in cycles."""
    free, total = torch.cuda.mem_get_info(device)
    if free < total / 2:
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def _without_collection() -> Iterator[None]:
    """An old graph that is destroyed during a capture breaks it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _reason(error: RuntimeError) -> str:
    line = first_line(error)
    return "it waits for the host" if "synchronizing CUDA operation" in line else f"CUDA refused it ({line})"
