"""What a kernel is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Generator, Tensor

from pyro_shuffle.infer.plan import Step
from pyro_shuffle.program.density import Density, State

Info = dict[str, Tensor]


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

    def plan_steps(self) -> list[Step]:
        """How `result.plan` describes this kernel, once the run is over."""
        return [Step(self.sites, type(self).__name__, True)]
