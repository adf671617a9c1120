"""A saved fit's program, as the release that fitted it ran it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pyro.poutine.messenger import Messenger

from pyro_shuffle.data import Data
from pyro_shuffle.program.target import Model


@dataclass(frozen=True, eq=False, repr=False)
class Migrated:
    """`program`, run inside a `handler` that undoes a later change."""

    program: Model
    handler: type[Messenger]

    def __call__(self, data: Data) -> Any:
        with self.handler():
            return self.program(data)

    def __repr__(self) -> str:
        return repr(self.program)
