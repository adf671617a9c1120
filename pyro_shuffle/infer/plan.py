"""A record of what ran."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from pyro_shuffle.program.capture import Captured
from pyro_shuffle.program.compiled import Compiled


class Step(NamedTuple):
    """One update, the sites that it ran on, and whether it is free of any approximation."""

    sites: tuple[str, ...]
    update: str
    exact: bool


@dataclass
class Plan:
    """Which update ran on which site, and whether it is exact. Print it."""

    method: str
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        steps = [
            f"  {', '.join(step.sites)}: {step.update} [{'exact' if step.exact else 'approximate'}]"
            for step in self.steps
            if step.sites
        ]
        return "\n".join([self.method, *steps, *(f"  - {note}" for note in self.notes)])


def back_end(*functions: Compiled | None) -> str:
    """A note on how the model was run."""
    used = [function for function in functions if function is not None]
    refusal = next((function.refusal for function in used if function.refusal is not None), None)
    rejection = next((function.rejection for function in used if function.rejection is not None), None)
    note = "the model ran as a compiled graph, checked against the eager model"
    if refusal is not None:
        note = f"the model ran eagerly, which is slower, because it could not be compiled: {refusal}"
    elif graphs := [graph for function in used for graph in function.captured]:
        note += _on_a_gpu(graphs)
    return note if rejection is None else f"{note}; points at which it raised were rejected ({rejection})"


def _on_a_gpu(graphs: list[Captured]) -> str:
    refusal = next((graph.refusal for graph in graphs if graph.refusal is not None), None)
    if refusal is not None:
        return f", but not as a CUDA graph, which is slower, since {refusal}"
    return ", and replayed as a CUDA graph" if any(graph.replays for graph in graphs) else ""
