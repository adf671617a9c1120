"""The state of a user's own kernels, which need not declare it: it is read from their attributes.

A resumed fit repeats its set-up, which makes the same objects in the same order. A snapshot names those by number, and
gives the tensors, numbers and random states that they hold by now. Nothing is imported, called or unpickled for it.
"""

from __future__ import annotations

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
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.density import Density
from pyro_shuffle.program.target import Target
from pyro_shuffle.runtime.packing import (
    GENERATORS,
    Packer,
    Unpacker,
    address,
    memory_of,
    random_state,
    set_random_state,
    view_of,
)

_FIXED = (Density, Compiled, Target, Data, Rows, Groups, type, ModuleType, Enum)
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, deque)}


class NotYetMade(Exception):
    """The snapshot holds an object that the kernel makes only after its set-up, and that nothing else can make."""


class Snapshots:
    """Of `root` and all that it holds. Make it when the set-up ends. The tensor `fixed` is never saved."""

    def __init__(self, root: Any, fixed: Tensor) -> None:
        self._root = root
        self._fixed = fixed
        reader = _Reader([], fixed, Packer())
        reader.node(root)
        self._known = reader.objects

    @property
    def layout(self) -> list[str]:
        return [type(thing).__name__ for thing in self._known if _has_attributes(thing)]

    def take(self, packer: Packer) -> Any:
        return _Reader(self._known, self._fixed, packer).node(self._root)

    def restorer(self, snapshot: Any, unpacker: Unpacker) -> Callable[[], None]:
        """What puts the objects in that state. Until it is called, nothing changes."""
        writer = _Writer(self._known, unpacker)
        writer.value(snapshot, self._root)
        return writer.finish


class _Reader:
    """Turns objects into nodes of JSON values. The `known` objects are those that the set-up made."""

    def __init__(self, known: list[Any], fixed: Tensor, packer: Packer) -> None:
        self._fixed = address(fixed)
        self._packer = packer
        self._known = {id(thing): place for place, thing in enumerate(known)}
        self._owners = {address(thing): place for place, thing in enumerate(known) if isinstance(thing, Tensor)}
        self._numbers: dict[int, int] = {}
        self.objects: list[Any] = []

    def node(self, thing: Any) -> Any:
        if isinstance(thing, np.generic):
            return {"scalar": np.asarray(thing)}
        if thing is None or type(thing) in (bool, int, float, str):
            return thing
        if isinstance(thing, tuple):
            return {"tuple": [self.node(item) for item in thing], "class": _name(thing)}
        if id(thing) in self._numbers:
            return {"again": self._numbers[id(thing)]}
        number = self._numbers[id(thing)] = len(self.objects)
        self.objects.append(thing)
        return {"number": number, "known": self._known.get(id(thing)), "class": _name(thing), **self._content(thing)}

    def _content(self, thing: Any) -> dict[str, Any]:
        if isinstance(thing, Tensor):
            entry = self._packer.add(thing, with_memory=address(thing) != self._fixed)
            return {"tensor": entry, "owner": self._owners.get(address(thing))}
        if isinstance(thing, np.ndarray) and thing.dtype.kind in "biuf":
            return {"array": thing, "order": "F" if thing.flags.f_contiguous else "C"}
        if isinstance(thing, GENERATORS):
            return {"random": self.node(random_state(thing))}
        if isinstance(thing, dict):
            return {"items": [[self.node(key), self.node(item)] for key, item in thing.items()]}
        if isinstance(thing, list | set | deque):
            return {"items": [self.node(item) for item in thing], "most": getattr(thing, "maxlen", None)}
        if isinstance(thing, Iterator) and not hasattr(thing, "write"):
            raise TypeError(f"A kernel holds {thing!r}, which a checkpoint cannot save. Keep a number in its place.")
        if _has_attributes(thing):
            return {"attributes": {key: self.node(item) for key, item in vars(thing).items()}}
        return {}


class _Writer:
    """Finds the object for each node, and lists the changes that would give them their saved values."""

    def __init__(self, known: list[Any], unpacker: Unpacker) -> None:
        self._known = known
        self._unpacker = unpacker
        # New objects are made only of this package's classes, and of those beside a kernel's own.
        self._modules = {type(thing).__module__ for thing in known if _has_attributes(thing) and callable(thing)}
        self._made: dict[int, Any] = {}
        self._taken: set[int] = set()
        self._changes: list[Callable[[], Any]] = []

    def finish(self) -> None:
        for change in self._changes:
            change()

    def value(self, node: Any, live: Any) -> Any:
        """What `node` stands for. `live` is what the kernel now has in its place."""
        if not isinstance(node, dict):
            return node
        if "scalar" in node:
            return node["scalar"][()]
        if "again" in node:
            return self._made[node["again"]]
        if "tuple" in node:
            items = self._items(node["tuple"], live)
            kind = _loaded(node["class"], lambda kind: issubclass(kind, tuple))
            return torch.Size(items) if kind is torch.Size else tuple.__new__(kind, items)
        thing: Any = self._tensor(node) if "tensor" in node else self._object(node, live)
        self._made[node["number"]] = thing
        if "array" in node and not np.array_equal(thing, node["array"], equal_nan=True):
            self._changes.append(partial(np.copyto, thing, node["array"]))
        elif "random" in node:
            self._changes.append(partial(set_random_state, thing, self.value(node["random"], None)))
        elif "items" in node:
            self._changes.append(partial(_refill, thing, self._entries(node["items"], thing, live)))
        elif "attributes" in node:
            present = vars(thing)
            found = {key: self.value(item, present.get(key)) for key, item in node["attributes"].items()}
            self._changes.append(partial(_refill, present, found))
        return thing

    def _items(self, nodes: list[Any], live: Any) -> list[Any]:
        present = dict(enumerate(live)) if isinstance(live, list | tuple | deque) else {}
        return [self.value(node, present.get(place)) for place, node in enumerate(nodes)]

    def _entries(self, nodes: list[Any], thing: Any, live: Any) -> Any:
        if not isinstance(thing, dict):
            return self._items(nodes, live)
        present = live if isinstance(live, dict) else {}
        return {(name := self.value(key, None)): self.value(item, present.get(name)) for key, item in nodes}

    def _object(self, node: dict[str, Any], live: Any) -> Any:
        """The object itself, still to be filled: that of the set-up, a new one, or the kernel's present one."""
        module, class_name, _ = node["class"]
        if node["known"] is not None:
            thing = self._known[node["known"]]
        elif "array" in node:
            return node["array"].copy(node["order"])
        elif "items" in node and class_name in _CONTAINERS:
            return deque(maxlen=node["most"]) if class_name == "deque" else _CONTAINERS[class_name]()
        elif _name(live) == node["class"] and id(live) not in self._taken:
            thing = live
        elif "attributes" in node and (module.startswith("pyro_shuffle.") or module in self._modules):
            return object.__new__(_loaded(node["class"], lambda kind: kind.__new__ is object.__new__))
        else:
            raise NotYetMade
        if id(thing) in self._taken:
            raise NotYetMade
        self._taken.add(id(thing))
        return thing

    def _tensor(self, node: dict[str, Any]) -> Tensor:
        """Memory that the set-up made is written in place, since compiled graphs and other views may hold it."""
        entry = node["tensor"]
        if node["owner"] is None:
            if entry["block"] is None:
                raise NotYetMade
            return self._unpacker.tensor(entry)
        memory = memory_of(self._known[node["owner"]])
        if entry["block"] is not None:
            saved = self._unpacker.memory(entry)
            if len(memory) != len(saved):
                raise NotYetMade
            if not torch.equal(memory, saved):
                self._changes.insert(0, partial(memory.copy_, saved))
        return view_of(memory, entry) if node["known"] is None else self._known[node["known"]]


def _name(thing: Any) -> list[str]:
    """Its class; and its own name, if it is a function or a constant, for which no other can stand in."""
    own = str(thing) if isinstance(thing, Enum | torch.dtype) else getattr(thing, "__qualname__", "")
    return [type(thing).__module__, type(thing).__qualname__, own]


def _loaded(name: list[str], is_plain: Callable[[type], bool]) -> Any:
    """A class of plain data that this process has already imported."""
    module, class_name, _ = name
    kind = vars(sys.modules[module]).get(class_name) if module in sys.modules else None
    if not (isinstance(kind, type) and is_plain(kind)):
        raise NotYetMade
    return kind


def _has_attributes(thing: Any) -> bool:
    """Whether to look inside. Functions, loggers and the like hold no state of a fit."""
    standard = type(thing).__module__.partition(".")[0] in (*sys.stdlib_module_names, "numba", "tqdm", "pandas")
    plain = hasattr(thing, "__dict__") and not isinstance(thing, (*_FIXED, Tensor)) and not standard
    return plain or isinstance(thing, SimpleNamespace)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, dict | set):
        container.update(content)
    else:
        container.extend(content)
