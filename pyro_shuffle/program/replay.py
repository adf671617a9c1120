"""Turn a pure function of tensors into one that replays its recorded operations, at far less cost for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from pyro_shuffle.ops.sums import index_add, scatter_add
from pyro_shuffle.program.capture import Captured
from pyro_shuffle.program.graph import Recording, record

Tensors = tuple[Tensor, ...]

_aten = torch.ops.aten
# The recorder gives an operation in place a copy to write to, and uses only its result.
_IN_FIXED_ORDER = {
    _aten.index_add.default: index_add,
    _aten.index_add_.default: index_add,
    _aten.scatter_add.default: scatter_add,
    _aten.scatter_add_.default: scatter_add,
}


def replayable(function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor]) -> Callable[..., Tensors]:
    """A quick form of `function`, for arguments with the shapes, dtypes and device of `examples`.

    It runs in the package's interpreter on a CPU, and as a CUDA graph on a GPU. Its results are the caller's to keep,
    but one may be a view of an argument or of a constant. Nothing compares them with the function's: `Compiled` does.

    Args:
        function: takes tensors and returns a tuple of them. It must not write to its arguments or draw random
            numbers. Any other tensor that it reads is taken as a constant.
        examples: the arguments on which it runs once, to be recorded.

    Raises:
        RuntimeError: if its shapes or its control flow depend on its arguments' values.
    """
    arguments = tuple(example.detach().clone(memory_format=torch.contiguous_format) for example in examples)
    recording = record(function, arguments)
    if arguments[0].is_cuda:
        return Captured(_without_atomics(recording), "the model")
    from pyro_shuffle.program.lowering import lowered  # it imports numba

    # Freeing one large block stops glibc from handing the graph's temporaries back to the system after
    # each call, and faulting their pages in again costs more than the arithmetic.
    torch.empty(30 << 20, dtype=torch.uint8, device="cpu")
    return lowered(recording)


def _without_atomics(recording: Recording) -> fx.GraphModule:
    """So that one seed gives one result. The gradients of `gather` and `index_select` hold these sums too."""
    for node in recording.graph.nodes:
        node.target = _IN_FIXED_ORDER.get(node.target, node.target)
    return recording.in_torch
