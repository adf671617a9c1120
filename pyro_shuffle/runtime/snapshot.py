"""The state of a driver, read and restored from outside, so that no kernel needs code for it.

A resumed fit repeats its set-up, which makes the same objects in the same order. A snapshot names those by number, and
gives the tensors, numbers and random states that they hold by now. Nothing is imported, called or unpickled for it.
"""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.program.target import Target

_FIXED = (Target, Data, Rows, Groups, type, ModuleType, Enum)
_CACHES = ("_graphs",)  # attributes that fill again by themselves
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, deque)}
_RANDOM = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Unlike(Exception):
    """The snapshot holds an object that the driver has yet to make, such as the kernel of a fall-back."""


class Snapshots:
    """Of `root` and all that it holds. Make it when the set-up ends. The tensor `fixed` is never saved."""

    def __init__(self, root: Any, fixed: Tensor) -> None:
        self._root, self._fixed, self._known = root, _address(fixed), list[Any]()
        self._known = _Reading(self).seen(root)

    @property
    def layout(self) -> list[str]:
        return [type(thing).__name__ for thing in self._known if _has_attributes(thing)]

    def take(self) -> dict[str, Any]:
        reading = _Reading(self)
        root = reading.node(self._root)
        blocks = [block.cpu() for _, block in reading.blocks.values()]
        return {"root": root, "sizes": list(map(len, blocks)), "bytes": torch.cat(blocks).numpy()}

    def restorer(self, snapshot: dict[str, Any]) -> Callable[[], None]:
        """What puts the driver in that state. Until it is called, nothing changes."""
        writing = _Writing(self, snapshot)
        writing.value(snapshot["root"], self._root)
        return writing.finish


class _Reading:
    def __init__(self, owner: Snapshots) -> None:
        self._fixed, self._known = owner._fixed, {id(thing): place for place, thing in enumerate(owner._known)}
        self._owners = {_address(t): place for place, t in enumerate(owner._known) if isinstance(t, Tensor)}
        self._seen: dict[int, tuple[int, Any]] = {}
        self.blocks: dict[Any, tuple[int, Tensor]] = {}  # of memory, so that views stay views

    def seen(self, root: Any) -> list[Any]:
        self.node(root)
        return [thing for _, thing in self._seen.values()]

    def node(self, thing: Any) -> Any:
        if isinstance(thing, np.generic):
            return {"scalar": np.asarray(thing)}
        if thing is None or type(thing) in (bool, int, float, str):
            return thing
        if isinstance(thing, tuple):
            return {"tuple": [self.node(item) for item in thing], "class": _name(thing)}
        if id(thing) in self._seen:
            return {"again": self._seen[id(thing)][0]}
        self._seen[id(thing)] = (number := len(self._seen)), thing
        return {"number": number, "known": self._known.get(id(thing)), "class": _name(thing), **self._content(thing)}

    def _content(self, thing: Any) -> dict[str, Any]:
        if isinstance(thing, Tensor):
            view = [str(thing.dtype).removeprefix("torch."), thing.storage_offset(), thing.shape, thing.stride()]
            block = None if _address(thing) == self._fixed else self._block(_address(thing), _memory(thing))
            return {"view": view, "block": block, "owner": self._owners.get(_address(thing)), "cpu": thing.is_cpu}
        if isinstance(thing, np.ndarray) and thing.dtype.kind in "biuf":
            return {"array": thing, "order": "F" if thing.flags.f_contiguous else "C"}
        if isinstance(thing, _RANDOM):
            return {"random": self.node(_random_state(thing))}
        if isinstance(thing, dict):
            return {"items": [[self.node(key), self.node(item)] for key, item in thing.items()]}
        if isinstance(thing, list | set | deque):
            return {"items": [self.node(item) for item in thing], "most": getattr(thing, "maxlen", None)}
        if isinstance(thing, Iterator) and not hasattr(thing, "write"):
            raise TypeError(f"A kernel holds {thing!r}, which a checkpoint cannot save. Keep a number in its place.")
        if _has_attributes(thing):
            return {"attributes": {key: self.node(item) for key, item in vars(thing).items() if key not in _CACHES}}
        return {}

    def _block(self, address: Any, memory: Tensor) -> int:
        return self.blocks.setdefault(address, (len(self.blocks), memory))[0]


class _Writing:
    def __init__(self, owner: Snapshots, snapshot: dict[str, Any]) -> None:
        self._known, self._device = owner._known, owner._fixed[0]
        self._saved = torch.from_numpy(snapshot["bytes"]).split(snapshot["sizes"])
        self._homes = {type(thing).__module__ for thing in self._known if isinstance(thing, Kernel)}
        self._blocks: dict[int, Tensor] = {}
        self._made: dict[int, Any] = {}
        self._taken: set[int] = set()
        self._changes: list[Callable[[], Any]] = []

    def finish(self) -> None:
        for change in self._changes:
            change()

    def value(self, node: Any, live: Any) -> Any:
        """What `node` stands for. `live` is what the driver now has in its place."""
        if not isinstance(node, dict):
            return node
        if "scalar" in node:
            return node["scalar"][()]
        if "again" in node:
            return self._made[node["again"]]
        if "tuple" in node:
            items, kind = self._items(node["tuple"], live), _loaded(node["class"], lambda k: issubclass(k, tuple))
            return torch.Size(items) if kind is torch.Size else tuple.__new__(kind, items)
        thing = self._made[node["number"]] = self._thing(node, live)
        if "array" in node and not np.array_equal(thing, node["array"], equal_nan=True):
            self._changes.append(partial(np.copyto, thing, node["array"]))
        elif "random" in node:
            self._changes.append(partial(_set_random_state, thing, self.value(node["random"], None)))
        elif "items" in node:
            self._changes.append(partial(_refill, thing, self._entries(node["items"], thing, live)))
        elif "attributes" in node:
            now = vars(thing)
            found = {key: self.value(item, now.get(key)) for key, item in node["attributes"].items()}
            self._changes.append(partial(_refill, now, found | {key: now[key] for key in _CACHES if key in now}))
        return thing

    def _items(self, nodes: list[Any], live: Any) -> list[Any]:
        live = list(live) if isinstance(live, list | tuple | deque) else []
        return [self.value(node, live[place] if place < len(live) else None) for place, node in enumerate(nodes)]

    def _entries(self, nodes: list[Any], thing: Any, live: Any) -> Any:
        if not isinstance(thing, dict):
            return self._items(nodes, live)
        live = live if isinstance(live, dict) else {}
        return {(name := self.value(key, None)): self.value(item, live.get(name)) for key, item in nodes}

    def _thing(self, node: dict[str, Any], live: Any) -> Any:
        """The object itself, still to be filled: that of the set-up, a new one, or the driver's own."""
        name, known = node["class"], node["known"]
        if "view" in node:
            memory, (dtype, *view) = self._block(node), node["view"]
            if known is not None:
                return self._known[known]
            return memory.new_empty(0, dtype=getattr(torch, dtype)).set_(memory.untyped_storage(), *view)
        if known is not None:
            thing = self._known[known]
        elif "array" in node:
            return node["array"].copy(node["order"])
        elif (kind := _CONTAINERS.get(name[1])) is not None and "items" in node:
            return deque(maxlen=node["most"]) if kind is deque else kind()
        elif _name(live) == name and id(live) not in self._taken:
            thing = live
        elif "attributes" in node and (name[0].startswith("pyro_shuffle.") or name[0] in self._homes):
            return object.__new__(_loaded(name, lambda kind: kind.__new__ is object.__new__))
        else:
            raise Unlike
        if id(thing) in self._taken:
            raise Unlike
        self._taken.add(id(thing))
        return thing

    def _block(self, node: dict[str, Any]) -> Tensor:
        place, owner = node["block"], node["owner"]
        if place is None:
            if owner is None:
                raise Unlike
            return _memory(self._known[owner])
        if place not in self._blocks:
            self._blocks[place] = saved = self._saved[place].to("cpu" if node["cpu"] else self._device, copy=True)
            if owner is not None:
                self._blocks[place] = memory = _memory(self._known[owner])
                if len(memory) != len(saved):
                    raise Unlike
                if not torch.equal(memory, saved):
                    self._changes.insert(0, partial(memory.copy_, saved))
        return self._blocks[place]


def _name(thing: Any) -> list[str]:
    """Its class; and its own name, if it is a function or a constant, for which no other can stand in."""
    own = str(thing) if isinstance(thing, Enum | torch.dtype) else getattr(thing, "__qualname__", "")
    return [type(thing).__module__, type(thing).__qualname__, own]


def _loaded(name: list[str], is_plain: Callable[[type], bool]) -> Any:
    """A class of plain data that this process has already imported."""
    kind = vars(sys.modules[name[0]]).get(name[1]) if name[0] in sys.modules else None
    if not (isinstance(kind, type) and is_plain(kind)):
        raise Unlike
    return kind


def _has_attributes(thing: Any) -> bool:
    """Whether to look inside. Functions, loggers and the like hold no state of a fit."""
    standard = type(thing).__module__.partition(".")[0] in (*sys.stdlib_module_names, "numba", "tqdm", "pandas")
    plain = hasattr(thing, "__dict__") and not isinstance(thing, (*_FIXED, Tensor)) and not standard
    return plain or isinstance(thing, SimpleNamespace)


def _address(tensor: Tensor) -> tuple[torch.device, int, int]:
    return tensor.device, tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()


def _memory(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(content)


def _random_state(source: Any) -> Any:
    if isinstance(source, random.Random):
        return source.getstate()
    return source.bit_generator.state if isinstance(source, np.random.Generator) else source.get_state()


def _set_random_state(source: Any, state: Any) -> None:
    if isinstance(source, np.random.Generator):
        source.bit_generator.state = state
    else:
        (source.setstate if isinstance(source, random.Random) else source.set_state)(state)
