"""What the methods, and the questions to a fit, need to know of a kind of model.

An engine is chosen once for a fit, from marks in the model's trace. It holds no state. `engines/general.py` serves any
Pyro program, and the others change only what their kind of model needs.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from torch import Generator, Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.infer.estimate import Estimate
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target
from pyro_shuffle.runtime.checkpoint import Loop


class Job(NamedTuple):
    """One call of a method."""

    target: Target
    engine: Engine
    generator: Generator
    progress: bool
    loop: Loop
    pairings: int = 0  # how many from each chain a second stage will take, if these chains are a linking model's


class Method(Protocol):
    """`MCMC`, `SVI`, `SSEM` or `EM`."""

    def run(self, job: Job) -> Estimate: ...


class Lengths(NamedTuple):
    """The default size of a run of MCMC."""

    draws: int
    warmup: int
    thin: int | None  # None where warm-up can choose it from the sites' autocorrelation


class Engine(ABC):
    """The attributes' values are those for a general model."""

    is_identified = True
    """Whether the data can pin the sites down. If not, a search cannot use their curvature, chains can agree only on
    predictions, and the starts of a search are averaged."""

    takes_init = True
    """Whether chains can start from a user's values. If not, the kernels build the state themselves."""

    keeps_few_states = False
    """Whether a state is so large that MCMC sums the missing cells as it goes. No shared value then needs its rows."""

    sums_row_sites_closely = False
    """Whether `pair_tables` is close enough, for a model with per-row sites, to need no warning."""

    predictive_draws = 4000
    """How many draws give a predictive interval."""

    check_points = 100
    """At how many points the predictive checks simulate."""

    details: tuple[str, ...] = ()
    """Watched values on which chains may differ while their `readings` agree. They raise `ess`, and not `rhat`."""

    def fit(self, method: Method, job: Job) -> Estimate:
        """Run a method. An engine may have a form of it of its own."""
        return method.run(job)

    def may_have_modes(self, target: Target) -> bool:
        """Whether the methods should search for modes other than the one that their own starts lead to."""
        return False

    # MCMC

    @abstractmethod
    def first_state(self, density: Density, chains: int, generator: Generator, fused: bool = False) -> State:
        """Where the chains start. With `fused`, the default kernels will run, and may help."""

    @abstractmethod
    def kernels(self, density: Density, state: State) -> list[Kernel]:
        """The default kernels."""

    @abstractmethod
    def lengths(self, target: Target, fused: bool, quick: bool) -> Lengths:
        """For a sweep that may be `fused`, and may be `quick` to warm up."""

    # Stochastic EM

    @abstractmethod
    def search_starts(self, target: Target) -> int:
        """How many starts SSEM runs side by side."""

    def sweeps_sums(self, target: Target) -> bool:
        """Whether, given the pairs, a sweep works on sums over the rows, and so costs the same for any number."""
        return False

    @abstractmethod
    def step_share(self, batches: int) -> float:
        """The share of Adam's step that suits an epoch of so many mini-batches. Above 1 counts as 1."""

    # Questions to a finished fit

    @abstractmethod
    def log_densities(self, target: Target, points: Tensor, view: Rows, generator: Generator) -> Tensor:
        """(E, N): the log density of each output of the paired `view`, under E of the shared `points`."""

    @abstractmethod
    def pair_tables(self, target: Target, points: Tensor, table: Tensor, generator: Generator) -> Iterator[Tensor]:
        """Stacks (e, M, N) of the log-likelihoods of the pairs in `table` (M, N), with per-row sites summed out."""

    @abstractmethod
    def pair_table_cost(self, target: Target, offers: int) -> float:
        """About how many nanoseconds one of those tables takes on one core, if M is `offers`."""

    @abstractmethod
    def pair_table_limits(self, target: Target) -> list[str]:
        """In what ways those tables are approximate."""

    @abstractmethod
    def owner_scores(self, target: Target) -> OwnerScores:
        """For a linked table."""

    def quick_matchings(self, target: Target, state: State) -> Matchings | None:
        """A faster way to more matchings than by running the model, if there is one. `state` is any one chain's."""
        return None

    # Diagnostics

    @abstractmethod
    def watched(self, target: Target, values: Mapping[str, Tensor], generator: Generator) -> dict[str, Tensor]:
        """Those of the shared `values` (chain, draw, ...) on which chains must agree."""

    def readings(self, target: Target, points: Tensor, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What users read in place of unlabelled sites, beside predictions, at the shared `points` (chain, draw, P)."""
        return {}

    @abstractmethod
    def comparable(self, target: Target, names: list[str]) -> list[str]:
        """Those of the values `names` whose spread can be compared with that of paired data."""

    @abstractmethod
    def hidden(self, target: Target) -> set[str]:
        """The values that mean nothing one entry at a time, and so stay out of a report."""

    @abstractmethod
    def misfit_advice(self, target: Target) -> str:
        """What to try if the model does not reproduce the outputs."""


class OwnerScores(Protocol):
    def __call__(self, point: Tensor, inputs: Tensor, table: Tensor, generator: Generator) -> Tensor:
        """The log of how much likelier output `table[j, k]` is at `inputs[k]` than with no partner."""


class Matchings(Protocol):
    def __call__(self, state: State, count: int, generator: Generator) -> Tensor:
        """(count, N) draws of the matching at the point of a posterior `state` (1, ...)."""
