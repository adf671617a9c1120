"""A stand-in for a GPU, on which the package takes its CUDA paths with the CPU's tensors.

    with simulated_gpu() as gpu:
        ...  # set up, and warm up
        with gpu.counting() as counts:
            ...  # one sweep
    counts.launches, counts.kernels, counts.waits

Its `CUDAGraph` records torch's operations on their very tensors, and replays only those. So a Python value is frozen
into it just as into a real one. It refuses what CUDA refuses, and is left in the same mess by a failed capture.
An operator of `torch.library`, such as one that stands for a Triton kernel, counts as one operation.
"""

import gc
import itertools
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from torch import Generator, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from pyro_shuffle.compat import DispatchMode, writes_in_place, written_arguments
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.tiled_swaps import TiledSwaps
from pyro_shuffle.program import cuda_graphs

aten = torch.ops.aten
_WAITS = {
    *(aten._local_scalar_dense, aten.equal, aten.allclose, aten.is_nonzero),
    *(aten.nonzero, aten.masked_select, aten.bincount, aten._unique2, aten.unique_dim, aten.unique_consecutive),
    *(aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd, aten.linalg_lstsq, aten.linalg_matrix_exp),
    *(aten.cholesky_solve, aten.cholesky_inverse),  # batches of these go to MAGMA, which cannot be captured
}
_TO_HOST = {Tensor.cpu, Tensor.numpy, Tensor.tolist, Tensor.__array__}
_FROM_HOST = {torch.tensor: 0, torch.as_tensor: 0, Tensor.new_tensor: 1}  # and which argument holds the data
_FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def waits_for_host(func, args, kwargs):
    """Whether one of torch's operations would, on a GPU."""
    packet = func.overloadpacket
    if packet in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if packet is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    if packet is aten.lift_fresh:  # a list, as an index or as data
        return args[0].dim() > 0
    return packet in _WAITS or func in (aten.normal.Tensor_Tensor, aten.normal.float_Tensor)


def _is_launch(func):
    return not (func.is_view or torch.Tag.inplace_view in func.tags or func.overloadpacket in _FREE)


class Operations(DispatchMode):
    """Tells `on_wait` of each wait for the host, and has `run` make each operation."""

    def __init__(self, on_wait, run=lambda func, args, kwargs: func(*args, **kwargs)):
        super().__init__()
        self._on_wait = on_wait
        self._run = run
        self._copies = _Copies(on_wait)

    def __enter__(self):
        self._copies.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._copies.__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if waits_for_host(func, args, kwargs or {}):
            self._on_wait(func)
        return self._run(func, args, kwargs or {})


class _Copies(TorchFunctionMode):
    """Copies between the host and the device do nothing on a CPU, so they never reach the dispatcher."""

    def __init__(self, on_wait):
        super().__init__()
        self._on_wait = on_wait

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in _TO_HOST or (func in _FROM_HOST and isinstance(args[_FROM_HOST[func]], int | float)):
            self._on_wait(func)
        return func(*args, **(kwargs or {}))


@dataclass
class Counts:
    launches: int = 0  # by the host: each operation outside a graph, and each replay
    replays: int = 0
    waits: int = 0  # of the host for the device
    operations: Counter = field(default_factory=Counter)  # all that the device runs, in graphs or not, by name

    @property
    def kernels(self):
        return self.operations.total()


class _Address:
    """Where a tensor from outside lay when it was recorded. A graph does not keep alive what it did not allocate."""

    def __init__(self, tensor):
        self._storage = weakref.ref(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        assert self._storage() is not None, "a graph was replayed on memory that had been freed"
        return torch.empty(0, dtype=self._dtype, device="cpu").set_(self._storage(), *self._layout)


def _each(kind, function, values):
    """The arguments of an operation, with `function` applied to those of one kind."""
    if isinstance(values, list | tuple):
        return [_each(kind, function, value) for value in values]
    return function(values) if isinstance(values, kind) else values


class _Graph:
    """In place of `torch.cuda.CUDAGraph`."""

    def __init__(self, gpu):
        self._gpu = gpu
        self._generators = [torch.default_generator]
        self._steps = []
        self._own = {}  # its pool: the memory of all that it made, by identity
        self._overwritten = []  # tensors from outside, with their values before the capture
        self._is_spoilt = False
        self._is_ready = False

    def register_generator_state(self, generator):
        self._generators.append(generator)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        gpu = self._gpu
        if gpu.stream == "default" or gpu.capture is not None:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream, one at a time.")
        assert pool not in gpu.open_pools
        assert not gc.isenabled(), "an old graph could be destroyed during this capture"
        gpu.capture = self
        gpu.open_pools.add(pool)
        gpu.capturing_generators |= set(self._generators)
        self._pool = pool
        self._states = [generator.get_state() for generator in self._generators]
        self._mode = Operations(self.spoil, self._record)
        self._mode.__enter__()

    def spoil(self, cause):
        self._is_spoilt = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")

    def _record(self, func, args, kwargs):
        if func.overloadpacket in self._gpu.uncapturable:
            self.spoil(func)
        # The dispatcher hands over a new Python object for a generator, so they are told apart by their seeds.
        seeds = [generator.initial_seed() for generator in self._generators]
        if any(isinstance(each, Generator) and each.initial_seed() not in seeds for each in (*args, *kwargs.values())):
            raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")
        written = _tensors(written_arguments(func, args, kwargs)) if writes_in_place(func) else []
        self._overwritten += [(each, each.clone()) for each in written if id(each.untyped_storage()) not in self._own]
        result = func(*args, **kwargs)
        is_new = func is aten.lift_fresh.default or not (func.is_view or written or func is aten._unsafe_view.default)
        made = _tensors(result) if is_new else []
        self._own |= {id(each.untyped_storage()): each.untyped_storage() for each in made}
        if _is_launch(func):
            inputs = _each(Tensor, self._frozen, [args, list(kwargs.values())])
            self._steps.append((func, *inputs, list(kwargs), [each.detach() for each in made]))
        return result

    def _frozen(self, tensor):
        return tensor.detach() if id(tensor.untyped_storage()) in self._own else _Address(tensor)

    def capture_end(self):
        """A capture runs nothing, so all that this one ran is undone."""
        gpu = self._gpu
        self._mode.__exit__(None, None, None)
        gpu.capture = None
        with _disable_current_modes():
            for tensor, value in reversed(self._overwritten):
                tensor.copy_(value)
            for storage in (made.untyped_storage() for step in self._steps for made in step[-1]):
                storage.fill_(0)
        self._overwritten = []
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
        if self._is_spoilt:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        gpu.open_pools.remove(self._pool)
        gpu.capturing_generators -= set(self._generators)
        self._is_ready = True

    def replay(self):
        gpu = self._gpu
        if not self._is_ready or gpu.capture is not None:
            raise RuntimeError("Cannot replay a graph without a successful capture, or during one.")
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            for func, args, options, names, made in self._steps:
                args, options = _each(_Address, _Address.tensor, [args, options])
                result = func(*args, **dict(zip(names, options, strict=True)))
                for place, value in zip(made, _tensors(result), strict=False):
                    place.copy_(value)
        if gpu.counts is not None:
            gpu.counts.launches += 1
            gpu.counts.replays += 1
            gpu.counts.operations.update(str(func.overloadpacket) for func, *_ in self._steps)


def _tensors(values):
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


_TILES = weakref.WeakValueDictionary()
torch.library.define("simulated::swap_rounds", "(int tiles, Tensor[] arguments) -> Tensor")
torch.library.impl("simulated::swap_rounds", "default", lambda tiles, arguments: _TILES[tiles].reference(*arguments))


def _tiled_swaps(tiles, scores, matchings, *noise):
    """The reference as one operation, after the work that is done before the kernel."""
    _TILES[id(tiles)] = tiles
    invert(matchings)
    return torch.ops.simulated.swap_rounds(id(tiles), [scores, matchings, *noise])


class SimulatedGPU:
    def __init__(self):
        self.stream = "default"
        self.capture = None  # the graph that is being captured
        self.open_pools = set()  # into which the allocator believes a capture to be going on
        self.capturing_generators = set()  # which raise if they are used outside a capture
        self.uncapturable = set()  # operations that spoil a capture, though no rehearsal shows it
        self.major, self.minor = 9, 0
        self.counts = None
        self._strict = None

    @contextmanager
    def counting(self):
        counts = Counts()

        def on_wait(_):
            counts.waits += 1

        def run(func, args, kwargs):
            if _is_launch(func) and self.capture is None:
                counts.launches += 1
                counts.operations[str(func.overloadpacket)] += 1
            return func(*args, **kwargs)

        self.counts = counts
        try:
            with Operations(on_wait, run):
                yield counts
        finally:
            self.counts = None

    @contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def set_sync_debug_mode(self, mode):
        def refuse(cause):
            raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")

        if mode == "error":
            self._strict = Operations(refuse).__enter__()
        else:
            self._strict.__exit__(None, None, None)

    def synchronize(self, device=None):
        if self.capture is not None:
            self.capture.spoil("synchronize")

    def abandon_pool(self, device, pool):
        if pool not in self.open_pools:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.open_pools.remove(pool)


@contextmanager
def simulated_gpu(graphs=True):
    """Inside, every tensor says that it is on a GPU. Without `graphs`, nothing is captured and all runs eagerly."""
    gpu = SimulatedGPU()
    pools = itertools.count(1)
    memory = 80 << 30
    stand_ins = {
        "CUDAGraph": lambda: _Graph(gpu),
        "stream": gpu.on_stream,
        "synchronize": gpu.synchronize,
        "is_current_stream_capturing": lambda: gpu.capture is not None,
        "graph_pool_handle": lambda: (0, next(pools)),
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": gpu.set_sync_debug_mode,
        "mem_get_info": lambda device: (memory, memory),
        "get_device_properties": lambda device: SimpleNamespace(
            total_memory=memory, name="simulated GPU", major=gpu.major, minor=gpu.minor
        ),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in stand_ins.items():
            patch.setattr(torch.cuda, name, stand_in)
        patch.setattr(cuda_graphs, "_side_stream", lambda device: "side")
        patch.setattr(cuda_graphs, "abandon_pool", gpu.abandon_pool)
        patch.setattr(Tensor, "is_cpu", property(lambda tensor: False), raising=False)
        patch.setattr(Tensor, "is_cuda", property(lambda tensor: True), raising=False)
        patch.setattr(TiledSwaps, "__call__", _tiled_swaps)
        if not graphs:
            patch.setattr("pyro_shuffle.program.capture._MOST_GRAPHS", 0)
        yield gpu
    assert gpu.stream == "default" and gpu.capture is None, "a capture left the stream in disorder"
    assert not gpu.open_pools and not gpu.capturing_generators, "a failed capture was not undone"


def real_or_simulated_gpu(device):
    """The stand-in, unless the tests' `device` is a GPU."""
    return nullcontext() if device.type == "cuda" else simulated_gpu()
