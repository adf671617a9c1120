"""What a kernel is."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypedDict

from torch import Generator, Tensor

from pyro_shuffle.infer.plan import Step
from pyro_shuffle.program.capture import Captured
from pyro_shuffle.program.density import Density, State


class Info(TypedDict, total=False):
    """The statistics of a move, each of shape (chains,). They become the columns of `result.history`.

    A kernel gives the same fields at every call after warm-up. It is a plain dictionary, so that a user's kernel can
    add statistics of its own.
    """

    accept: Tensor  # the chance with which a proposal for the continuous sites was accepted
    divergent: Tensor  # whether a trajectory's energy blew up; a draw has it if any of its moves does
    energy: Tensor  # at the new state of a Hamiltonian move: the momentum's, less the log density
    step_size: Tensor  # of its leapfrog steps, in whitened coordinates
    n_steps: Tensor  # their number
    tree_depth: Tensor  # how often a trajectory of NUTS doubled
    log_likelihood: Tensor  # of the new state; the record takes it only from a kernel that `is_fused`
    right: Tensor  # (chains, N), with it: the chance that each pair is a true one, which is no column of the history
    rematched: Tensor  # the share of the inputs that now hold another output
    carried: Tensor  # the same, for swaps that carry a latent layer along
    jumped: Tensor  # the share of the jumps between modes that were accepted
    mode: Tensor  # which of the modes that a search found the chain is in, from 0 for the heaviest
    born_or_died: Tensor  # whether latent features came or went
    split_or_merged: Tensor  # whether a factor was split, or two were merged
    rotated: Tensor  # how many rotations of two factors were accepted
    gates_moved: Tensor  # the share of the factors whose gates moved


def merged(earlier: Info, later: Info) -> Info:
    """The statistics of two moves in a row: the later ones, but divergent if either move was."""
    both = earlier | later
    if "divergent" in earlier and "divergent" in later:
        both["divergent"] = earlier["divergent"] | later["divergent"]
    return both


class Kernel(ABC):
    """An update of some sites that leaves the posterior invariant. Subclass it to write your own.

    `ps.MCMC` copies each kernel, calls `setup` once, and then calls it at every sweep.

    A checkpoint searches a kernel's attributes for whatever has changed. A class can spare it that by declaring
    `kernel_state: SomeDataclass`, or `kernel_state: None`, as the built-in ones do. `setup` then makes that dataclass,
    calls change nothing else, and only it is saved.

    Args:
        sites: the names of the sites to update. By default, all that the kernel can.
    """

    kernel_state: Any = None
    """All that passes from one call to the next: tuning, counters and random state. See `runtime/state.py`."""

    is_fused = False
    """Whether it makes a whole sweep without running the model, and so gives the `log_likelihood` itself."""

    is_supplement = False
    """Whether it mixes too slowly to count as the update of its sites."""

    is_capturable = False
    """Whether its `repeatable_move` may be a part of a sweep's CUDA graph. A subclass does not inherit this."""

    captured: Captured | None = None
    """The step that it replays as a CUDA graph on a GPU, if it does that itself. The plan reports its fate."""

    def __init__(self, sites: str | Sequence[str] | None = None) -> None:
        self.sites: tuple[str, ...] = (sites,) if isinstance(sites, str) else tuple(sites or ())

    def setup(self, density: Density, state: State, warmup: int) -> None:
        """Meet the model. The kernel may tune itself during its first `warmup` calls, and not after."""
        self.density = density
        self.warmup = warmup

    @abstractmethod
    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        """The next state, and statistics of the move, each of shape (chains,). Draw only from `generator`."""

    def next_choice(self) -> Any:
        """For a kernel that `is_capturable`: do the host's share of the next call, and return what it chose.

        That share is all counting, and all random choices that are not tensors. `()` says that there was nothing to
        choose. None says that this call has to be an ordinary one, as in warm-up, and then nothing may have changed.
        """
        return ()

    def repeatable_move(self, state: State, choice: Any, generator: Generator) -> tuple[State, Info]:
        """The rest of that call, which keeps to the rules of `Captured`."""
        return self(state, generator)

    def warms_up_quickly(self) -> bool:
        """Whether half of the usual warm-up is enough for a sweep with this kernel. It is asked before `setup`."""
        return False

    def plan_steps(self) -> list[Step]:
        """How `result.plan` describes this kernel, once the run is over."""
        return [Step(self.sites, type(self).__name__, True)]


def declares_state(kernel: Kernel) -> bool:
    """Whether the kernel's own class does. A subclass may keep more than its parent declared."""
    return "kernel_state" in inspect.get_annotations(type(kernel))


def can_capture(kernel: Kernel) -> bool:
    """Whether the kernel's own class says so. A subclass may keep counters, or wait for the host."""
    return "is_capturable" in vars(type(kernel)) and kernel.is_capturable
