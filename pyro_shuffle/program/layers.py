"""Find a neural network among a user's own sites.

Its hidden units can change places and signs, so chains can never agree on its weights. Marked as a network's, they get
the starts, the lengths and the checks that suit one.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_shuffle.program.batching import tensors_among

_LAYERS = {"linear", "conv1d", "conv2d", "conv3d", "matmul", "mm"}
_ACTIVATIONS = {"elu", "gelu", "leaky_relu", "relu", "selu", "sigmoid", "silu", "softplus", "tanh"}
_PICKS = {"chunk", "gather", "getitem", "index_select", "narrow", "select"}


class _Source(NamedTuple):
    tensor: Tensor  # kept, so that no other takes its id
    sites: frozenset[str]  # the weights and biases that it comes from
    is_hidden: bool  # whether it has been through an activation since


class Layers(TorchFunctionMode):
    """Watches one run of a model, whose sites' `values` fill in as it goes, on so many `rows`.

    Units cannot change places once the model has picked some out, or has paired each with a column of the data. A layer
    counts only if nothing of that kind comes between it and the next, since a network's weights escape R-hat.

    Attributes:
        weights: the sites of each layer whose output goes through an activation into another layer, and of that one.
    """

    def __init__(self, values: Mapping[str, Tensor], rows: int) -> None:
        super().__init__()
        self._rows = rows
        self._values = values
        self._sources: dict[int, _Source] = {}
        self.weights: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor):
            return result
        name = getattr(func, "__name__", "").strip("_")
        given = {id(tensor): tensor for tensor in tensors_among(args, kwargs or {})}
        own = {site: value for site, value in self._values.items() if id(value) in given}
        sources = [self._sources[key] for key in given if key in self._sources]
        sites = frozenset().union(*(source.sites for source in sources))
        is_hidden = any(source.is_hidden for source in sources)
        if name in _LAYERS:
            if own and is_hidden:
                self.weights |= sites | own.keys()
            if own and self._has_columns(result):
                self._sources[id(result)] = _Source(result, sites.union(own), False)
        elif sources and name not in _PICKS:
            others = [tensor for key, tensor in given.items() if key not in self._sources]
            if name == "cat" or not any(map(self._has_columns, others)):
                biases = own if name == "add" and not is_hidden else ()
                self._sources[id(result)] = _Source(result, sites.union(biases), is_hidden or name in _ACTIVATIONS)
        return result

    def _has_columns(self, tensor: Tensor) -> bool:
        """Whether it has several values for each row."""
        return tensor.dim() > 1 and len(tensor) == self._rows and tensor.shape[1] > 1
