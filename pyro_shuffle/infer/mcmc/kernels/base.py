"""What a kernel is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Generator, Tensor, distributions

from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.program.density import Density, State

Info = dict[str, Tensor]
RELAXATION = -0.7
"""Adler's (1981): a Normal draw lands across its mean from the last, which offsets the matching's drag."""


class Disqualified(Exception):
    """A kernel that keeps its own form of the density found that the model's differs."""


class Kernel(ABC):
    """An update of some sites that leaves the posterior invariant. Subclass it to write your own.

    `ps.MCMC` copies each kernel, calls `setup` once, and then calls it at every sweep.

    Args:
        sites: the names of the sites to update. By default, all that the kernel can.
    """

    def __init__(self, sites: str | Sequence[str] | None = None) -> None:
        self.sites: tuple[str, ...] = (sites,) if isinstance(sites, str) else tuple(sites or ())

    def setup(self, density: Density, state: State, warmup: int) -> None:
        """Meet the model. The kernel may tune itself during its first `warmup` calls, and not after."""
        self.density, self.warmup = density, warmup

    @abstractmethod
    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        """The next state, and statistics of the move, each of shape (chains,). Draw only from `generator`."""

    def _steps(self) -> list[Step]:
        return [Step(self.sites, type(self).__name__, True)]


def continuous_sites(kernel: Kernel, density: Density) -> tuple[str, ...]:
    """The kernel's sites, or all the continuous ones, in the model's order."""
    density.indices(kernel.sites)
    sites = density._target.sites
    for name in kernel.sites:
        if sites[name].discrete is not None:
            raise ValueError(f"{type(kernel).__name__} cannot update the discrete site {name!r}. Use DiscreteGibbs.")
    return tuple(n for n, site in sites.items() if site.discrete is None and (n in kernel.sites or not kernel.sites))


def is_normal(fn: distributions.Distribution) -> bool:
    return type(cells(fn)).log_prob is distributions.Normal.log_prob


def checking(calls: int, warmup: int) -> bool:
    """Whether a fast path compares itself with the model at this call: densely in warm-up, then now and then."""
    return calls < 4 or (calls % 10 == 0 if calls < warmup else calls % 100 == 0)
