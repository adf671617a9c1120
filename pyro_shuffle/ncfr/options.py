"""The settings of the kernel for NCFR."""

from __future__ import annotations

from typing import NamedTuple

BIRTHS = {
    "data": "births aimed at the residuals, deaths, splits and merges",
    "prior": "single-row births from the prior",
    "spike_and_slab": "single-row births from a spike-and-slab proposal",
    "annealed": "single-row births from the prior, annealed in warm-up",
    "none": "no births or deaths, so the number of factors is that of the start",
}
"""How the plan describes each choice."""

SINGLE_ROW_BIRTHS = ("prior", "spike_and_slab", "annealed")
"""The paper's, which need constant gates."""


class Options(NamedTuple):
    """The arguments of `Factors`, and the number of sweeps in its warm-up."""

    births: str
    start: int | None
    restarts: int
    rotations: int
    warmup: int
