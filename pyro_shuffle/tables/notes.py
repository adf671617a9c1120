"""What was assumed of a user's tables, and the wording that the messages share."""

import warnings
from collections.abc import Iterable, Sized
from itertools import islice
from typing import Any

from pyro_shuffle.threads import TURN


class DataWarning(UserWarning):
    """The tables were read, under an assumption that needs checking."""


class Notes:
    """Lines for the plan. Those that must not be missed are also warnings."""

    def __init__(self) -> None:
        self.lines: dict[str, bool] = {}

    def add(self, line: str, urgent: bool = False) -> None:
        self.lines[line] = urgent

    def warn(self, stacklevel: int) -> None:
        for line in self.urgent:
            self.lines[line] = False
            with TURN:
                warnings.warn(line, DataWarning, stacklevel=stacklevel + 1)

    @property
    def urgent(self) -> list[str]:
        return [line for line, urgent in self.lines.items() if urgent]


def listed(values: Iterable[Any], most: int = 5) -> str:
    """The first few values, quoted. Those of a frame are its columns' names."""
    values = getattr(values, "columns", values)
    shown = [repr(value.item() if hasattr(value, "item") else value) for value in islice(values, most)]
    more = len(values) - most if isinstance(values, Sized) else 0
    text = ", ".join(one if len(one) <= 70 else f"{one[:66]}..." for one in shown)
    return text + (f" and {more:,} more" if more > 0 else "")


def and_more(count: int) -> str:
    """What follows the first of `count` faults."""
    return f" (and {count - 1:,} more)" if count > 1 else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
