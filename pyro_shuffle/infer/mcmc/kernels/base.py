"""What several kernels share."""

from __future__ import annotations

from dataclasses import dataclass

from torch import distributions

from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.program.density import Density

RELAXATION = -0.7
"""Adler's (1981): a Normal draw lands across its mean from the last, which offsets the matching's drag."""

DIVERGENT = 1000.0
"""The rise in energy from which a trajectory counts as divergent."""


@dataclass
class Counter:
    """The state of a kernel that tunes nothing."""

    calls: int = 0


def continuous_sites(kernel: Kernel, density: Density) -> tuple[str, ...]:
    """The kernel's sites, or all the continuous ones, in the model's order."""
    density.indices(kernel.sites)
    sites = density.target.sites
    for name in kernel.sites:
        if sites[name].discrete is not None:
            raise ValueError(f"{type(kernel).__name__} cannot update the discrete site {name!r}. Use DiscreteGibbs.")
    wanted = kernel.sites or sites
    return tuple(name for name, site in sites.items() if site.discrete is None and name in wanted)


def is_normal(fn: distributions.Distribution) -> bool:
    return type(cells(fn)).log_prob is distributions.Normal.log_prob


def checking(calls: int, warmup: int) -> bool:
    """Whether a fast path compares itself with the model at this call: densely in warm-up, then now and then."""
    return calls < 4 or (calls % 10 == 0 if calls < warmup else calls % 100 == 0)
