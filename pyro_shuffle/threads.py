"""Calls from several threads take turns.

Pyro's handlers, torch's default dtype and random state, Python's warning filters and matplotlib's style each belong to
the whole process. Whatever changes one of them, or issues a warning, holds `TURN`.
"""

from __future__ import annotations

import os
import threading
from functools import cached_property
from typing import Any, TypeVar

TURN = threading.RLock()
Value = TypeVar("Value")

if hasattr(os, "register_at_fork"):  # or a child would inherit another thread's half-finished turn
    os.register_at_fork(before=TURN.acquire, after_in_parent=TURN.release, after_in_child=TURN.release)


class cached_in_turn(cached_property[Value]):
    """A `cached_property` whose function runs a model.

    Python 3.11 holds a lock of its own while that function runs. Taking `TURN` first rules out a deadlock between them.
    """

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        with TURN:
            return super().__get__(instance, owner)
