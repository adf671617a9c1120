"""A record of what ran."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.program.capture import Captured
from pyro_shuffle.program.compiled import Compiled

# The compute capabilities whose float64 has half the speed of their float32: P100, V100, A100, H100 and B200.
_QUICK_IN_FLOAT64 = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}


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


def precision_notes(x: Tensor) -> list[str]:
    """A note if the data are in a precision that their GPU is slow at."""
    if not x.is_cuda or x.dtype != torch.float64:
        return []
    card = torch.cuda.get_device_properties(x.device)
    if (card.major, card.minor) in _QUICK_IN_FLOAT64:
        return []
    return [
        f"the {card.name} computes in float64 at a 32nd or less of its speed in float32: for a quicker fit of large "
        "data, give ps.Data float32 tensors"
    ]
