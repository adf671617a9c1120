"""Tensors and random generators in the form in which a checkpoint holds them."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Packer:
    """Gathers the memory of many tensors into one array.

    A tensor is kept as a view of its memory, so that views stay views. The strides matter too: they decide in which
    order a product adds its terms, and a resumed run must round as the first would have.
    """

    def __init__(self) -> None:
        self._places: dict[Any, int] = {}
        self._blocks: list[Tensor] = []

    def add(self, tensor: Tensor, with_memory: bool = True) -> dict[str, Any]:
        """JSON values that describe the tensor."""
        where = address(tensor)
        if with_memory and where not in self._places:
            self._places[where] = len(self._blocks)
            self._blocks.append(memory_of(tensor))
        return {
            "block": self._places[where] if with_memory else None,
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "view": [tensor.storage_offset(), tensor.shape, tensor.stride()],
            "cpu": tensor.is_cpu,
        }

    def packed(self) -> dict[str, Any]:
        blocks = [block.cpu() for block in self._blocks]
        joined = torch.cat(blocks).numpy() if blocks else np.empty(0, np.uint8)
        return {"sizes": [len(block) for block in blocks], "bytes": joined}


class Unpacker:
    """The tensors that a `Packer` gathered. Those that were not on the CPU go to `device`."""

    def __init__(self, packed: dict[str, Any], device: torch.device) -> None:
        self.device = device
        self._saved = torch.from_numpy(packed["bytes"]).split(packed["sizes"])
        self._blocks: dict[int, Tensor] = {}

    def memory(self, entry: dict[str, Any]) -> Tensor:
        place = entry["block"]
        if place not in self._blocks:
            self._blocks[place] = self._saved[place].to("cpu" if entry["cpu"] else self.device, copy=True)
        return self._blocks[place]

    def tensor(self, entry: dict[str, Any]) -> Tensor:
        return view_of(self.memory(entry), entry)


def address(tensor: Tensor) -> tuple[torch.device, int, int]:
    """What the tensors that share memory have in common."""
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes()


def memory_of(tensor: Tensor) -> Tensor:
    """The bytes of which `tensor` is a view."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def view_of(memory: Tensor, entry: dict[str, Any]) -> Tensor:
    empty = memory.new_empty(0, dtype=getattr(torch, entry["dtype"]))
    return empty.set_(memory.untyped_storage(), *entry["view"])


def random_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state()


def set_random_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
