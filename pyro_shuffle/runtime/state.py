"""Declared state: all that a loop carries from one step to the next, apart from its fixed set-up.

It is a dataclass. Each field is one of these:

- a tensor, a number, a string or None;
- a random generator, or another such dataclass, which is there from the set-up on and is never replaced;
- a list, tuple or dictionary of those. One that grows holds no generators or dataclasses.

A resumed fit repeats its set-up, and the saved values are then written into the dataclasses that it made.
"""

from __future__ import annotations

from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

from pyro_shuffle.runtime.packing import GENERATORS, Packer, Unpacker, random_state, set_random_state


def layout(state: Any) -> list[str]:
    """The names of the dataclasses in a state. Runs that agree on these can take each other's state."""
    if is_dataclass(state):
        return [type(state).__name__, *layout([getattr(state, field.name) for field in fields(state)])]
    if isinstance(state, list | tuple):
        return [name for item in state for name in layout(item)]
    return []


def saved(state: Any, packer: Packer) -> Any:
    """The state as JSON values, with its tensors in `packer`."""
    if state is None or isinstance(state, bool | int | float | str):
        return state
    if isinstance(state, Tensor):
        return {"tensor": packer.add(state)}
    if isinstance(state, GENERATORS):
        return {"random": saved(random_state(state), packer)}
    if is_dataclass(state):
        return {"fields": {field.name: saved(getattr(state, field.name), packer) for field in fields(state)}}
    if isinstance(state, dict):
        return {"dict": [[key, saved(item, packer)] for key, item in state.items()]}
    if isinstance(state, list | tuple):
        kind = "list" if isinstance(state, list) else "tuple"
        return {kind: [saved(item, packer) for item in state]}
    raise TypeError(
        f"A declared state holds {state!r}, which a checkpoint cannot save. Keep tensors, numbers and random "
        "generators in it, or dataclasses, lists, tuples and dictionaries of those."
    )


def restored(live: Any, entry: Any, unpacker: Unpacker) -> Any:
    """What `saved` made into `entry`. The dataclasses and generators of `live` are filled in place."""
    if not isinstance(entry, dict):
        return entry
    ((kind, content),) = entry.items()
    if kind == "tensor":
        return unpacker.tensor(content)
    if kind == "random":
        set_random_state(live, restored(None, content, unpacker))
        return live
    if kind == "fields":
        for name, item in content.items():
            setattr(live, name, restored(getattr(live, name), item, unpacker))
        return live
    if kind == "dict":
        present = live if isinstance(live, dict) else {}
        return {key: restored(present.get(key), item, unpacker) for key, item in content}
    present = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
    items = [restored(present.get(place), item, unpacker) for place, item in enumerate(content)]
    return items if kind == "list" else _same_tuple(live, items)


def _same_tuple(live: Any, items: list[Any]) -> tuple[Any, ...]:
    """A named tuple keeps its class, if one was there from the set-up on."""
    return tuple.__new__(type(live), items) if hasattr(live, "_fields") else tuple(items)
