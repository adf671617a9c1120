"""Run a step of a sampler on a GPU as a CUDA graph, which is checked against the step itself."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Generator, Tensor

from pyro_shuffle.compat import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from pyro_shuffle.program.cuda_graphs import Graph, HasSideEffects, NotCapturable, rewinding
from pyro_shuffle.program.fast_paths import disqualify, is_supervised, why_avoided

Results = TypeVar("Results")

CHECKED_CALLS = frozenset({1, 2, *(4**power for power in range(3, 16))})
"""The calls at which a graph is compared with the code that it stands for."""

_PATH = "CUDA graphs"
_MOST_GRAPHS = 64  # of one function


@dataclass
class Enclosure:
    """What the code inside a `Captured` step is told, while that step is being recorded or checked."""

    is_recording: bool  # if so, nothing may wait for the host, or change what a later call would do
    checked: set[object] = field(default_factory=set)  # the fast paths that have checked themselves in this run


_enclosure: ContextVar[Enclosure | None] = ContextVar("enclosure", default=None)


def enclosure() -> Enclosure | None:
    return _enclosure.get()


@contextmanager
def _enclosed(is_recording: bool) -> Iterator[None]:
    token = _enclosure.set(Enclosure(is_recording))
    try:
        yield
    finally:
        _enclosure.reset(token)


class Captured(Generic[Results]):
    """`function`, replayed as a CUDA graph if its tensors are on a GPU. On a CPU it is just called.

    A graph repeats the function's operations, and none of its Python. So **all that changes between calls must be an
    argument, and all that the function changes must be a result.** Arguments and results may be nested in tuples,
    named tuples, lists and dictionaries. Each argument is one of these:

    - A tensor, which is copied into the graph. The function must not write to it.
    - A `torch.Generator`. A replay draws from it just what the function would have drawn.
    - Any other hashable value, such as a number of leapfrog steps. Each combination of those and of the tensors' shapes
      gets its own graph, so they should take few values.

    The function may read other tensors if they stay the same objects, and may call a `Compiled`. It must not count,
    make random choices on the host, assign to attributes, or wait for the host, as `.item()`, `torch.tensor` and
    indexing by a mask or a list do. The results are the caller's to keep.

    The first call with some arguments runs eagerly, and the second records the graph. If that fails, the function
    runs eagerly from then on, and `refusal` says why. Each graph's first replay is compared with the function, as are
    replays 2, 64, 256 and so on. If they differ, the fit begins again with no CUDA graphs.

    Args:
        function: the step.
        name: what the plan calls it, such as "each sweep".
    """

    def __init__(self, function: Callable[..., Results], name: str) -> None:
        self.name = name
        self.refusal = why_avoided(_PATH)
        self.calls = 0  # on a GPU, and not as a part of another step's graph
        self.replays = 0
        self._function = function
        self._graphs: dict[Hashable, Graph | None] = {}  # None after the first call
        self._slots: dict[Hashable, list[Tensor]] = {}  # where the graphs read their arguments, by the shapes of those
        self._pool: Any = None

    def __call__(self, *arguments: Any) -> Results:
        leaves, layout = tree_flatten(arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not tensors[0].is_cuda:
            return self._function(*arguments)
        if enclosure() is not None:
            return self._eager(arguments)
        self.calls += 1
        shapes = tuple([(tensor.shape, tensor.dtype) for tensor in tensors])
        key = (layout, shapes, *[Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        if self.refusal is not None or key not in self._graphs:
            if len(self._graphs) < _MOST_GRAPHS:
                self._graphs[key] = None
            return self._eager(arguments)

        slots = self._filled_slots(shapes, tensors)
        graph = self._graphs[key]
        if graph is not None and not graph.is_stale and self.replays + 1 not in CHECKED_CALLS:
            return self._replay(graph)
        unused = iter(slots)
        in_slots = tree_unflatten([next(unused) if isinstance(leaf, Tensor) else leaf for leaf in leaves], layout)
        return self._checked(key, in_slots)

    def note(self) -> str | None:
        """For the plan: how it ran, if that was on a GPU."""
        if not self.calls:
            return None
        if self.refusal is not None:
            return f"{self.name} was not captured as a CUDA graph, which is slower, since {self.refusal}"
        return f"{self.name} was replayed as a checked CUDA graph, in {self.replays:,} of {self.calls:,} calls"

    def _eager(self, arguments: tuple[Any, ...]) -> Results:
        """With the strides that a graph sees, so that both round alike."""
        return self._function(*tree_map_only(Tensor, Tensor.contiguous, arguments))

    def _filled_slots(self, shapes: Hashable, tensors: list[Tensor]) -> list[Tensor]:
        if shapes not in self._slots:
            self._slots[shapes] = [tensor.new_empty(tensor.shape) for tensor in tensors]
        for slot, tensor in zip(self._slots[shapes], tensors, strict=True):
            slot.copy_(tensor.detach())
        return self._slots[shapes]

    def _replay(self, graph: Graph) -> Results:
        graph.replay()
        self.replays += 1
        return _copied(graph.results)

    def _checked(self, key: Hashable, arguments: tuple[Any, ...]) -> Results:
        """The function's own results. Its graph, which is recorded if need be, must give the same."""
        generators = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Generator)]
        with rewinding(generators), _enclosed(is_recording=False):
            expected = _copied(self._function(*arguments))
            states = [generator.get_state() for generator in generators]
        try:
            graph = self._graphs[key] = self._graphs[key] or self._record(arguments, generators)
        except HasSideEffects as error:
            self._fail(f"{self.name} cannot be replayed: {error}")
        except NotCapturable as error:
            self._give_up(str(error))
        else:
            if graph.is_stale:
                self._fail(f"a tensor that {self.name} reads was replaced")
            elif not _same((self._replay(graph), [each.get_state() for each in generators]), (expected, states)):
                self._fail(f"a replay of {self.name} differed from its code")
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        return expected

    def _record(self, arguments: tuple[Any, ...], generators: list[Generator]) -> Graph:
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        device = next(leaf.device for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
        with _enclosed(is_recording=True):
            return Graph(lambda: self._function(*arguments), device, generators, self._pool)

    def _give_up(self, reason: str) -> None:
        self.refusal = reason
        self._graphs.clear()
        self._slots.clear()

    def _fail(self, reason: str) -> None:
        """Earlier replays may have been wrong, and the function's extra runs may have changed something."""
        has_served = self.replays > 1
        self._give_up(reason)
        if has_served or is_supervised():
            disqualify(_PATH, reason)


def _copied(results: Results) -> Results:
    return tree_map_only(Tensor, Tensor.clone, results)


def _same(found: Any, expected: Any) -> bool:
    """The same kernels ran on the same numbers, but one of a user's model may add them in any order."""
    leaves, layout = tree_flatten(found)
    expected_leaves, expected_layout = tree_flatten(expected)
    return layout == expected_layout and all(map(_same_leaf, leaves, expected_leaves))


def _same_leaf(found: Any, expected: Any) -> bool:
    if not isinstance(found, Tensor):
        return found == expected
    if found.shape != expected.shape:
        return False
    if not found.is_floating_point():
        return torch.equal(found, expected)
    tolerance = torch.finfo(found.dtype).eps ** 0.6
    return torch.allclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
