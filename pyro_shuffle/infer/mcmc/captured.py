"""A sweep on a GPU, where launching its hundreds of small operations one by one would set the time."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from torch import Generator

from pyro_shuffle.infer.kernel import Info, Kernel, can_capture, merged
from pyro_shuffle.program.capture import Captured
from pyro_shuffle.program.density import State
from pyro_shuffle.program.isolation import outside_the_model

_Moves = list[tuple[int, Any]]  # the numbers of some kernels in a row, each with its `next_choice`


class CapturedSweep:
    """Runs `kernels` in turn, as one CUDA graph for each choice that the host makes, such as a number of steps.

    A kernel that needs an ordinary call runs between two graphs. So that their number is the sum and not the product
    of the kernels' choices, a second kernel with a choice begins another graph.
    """

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._kernels = kernels
        self._graphs = Captured(self._repeatable_moves, "the sweep")
        self._sweeps = 0
        self._whole = 0  # sweeps in which no kernel had an ordinary call

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        info = Info()
        parts = self._parts()
        for part in parts:
            # A user's kernel may count on the default device.
            is_built_in = not isinstance(part, Kernel) or can_capture(part) or part.captured is not None
            with outside_the_model() if is_built_in else nullcontext():
                if isinstance(part, Kernel):
                    state, latest = part(state, generator)
                else:
                    state, latest = self._graphs(state, part, generator)
            info = merged(info, latest)
        self._sweeps += 1
        self._whole += not any(isinstance(part, Kernel) for part in parts)
        return state, info

    def _parts(self) -> list[Kernel | _Moves]:
        """The ordinary calls and the graphs of the next sweep."""
        parts: list[Kernel | _Moves] = []
        for number, kernel in enumerate(self._kernels):
            choice = kernel.next_choice() if can_capture(kernel) else None
            last = parts[-1] if parts else None
            if choice is None:
                parts.append(kernel)
            elif isinstance(last, list) and (choice == () or all(other == () for _, other in last)):
                last.append((number, choice))
            else:
                parts.append([(number, choice)])
        return parts

    def _repeatable_moves(self, state: State, moves: _Moves, generator: Generator) -> tuple[State, Info]:
        info = Info()
        for number, choice in moves:
            state, latest = self._kernels[number].repeatable_move(state, choice, generator)
            info = merged(info, latest)
        return state, info

    def notes(self) -> list[str]:
        """For the plan: what was captured, and what was not."""
        notes = [kernel.captured.note() for kernel in self._kernels if kernel.captured is not None]
        inside = _names([kernel for kernel in self._kernels if can_capture(kernel)])
        outside = _names([kernel for kernel in self._kernels if not can_capture(kernel) and kernel.captured is None])
        if self._graphs.refusal is not None:
            notes.append(self._graphs.note())
        elif self._graphs.replays:
            whole = f", which made up {self._whole:,} of the {self._sweeps:,} sweeps" if self._whole else ""
            notes.append(f"{inside} ran in checked CUDA graphs{whole}")
        elif inside:
            notes.append(f"{inside} ran too few times to be captured as CUDA graphs")
        if outside:
            notes.append(f"{outside} cannot be captured as a CUDA graph, and ran one operation at a time")
        return [note for note in notes if note is not None]


def _names(kernels: list[Kernel]) -> str:
    return ", ".join(dict.fromkeys(type(kernel).__name__ for kernel in kernels))
