"""The state of a batch of chains, and the posterior density that they share."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.target import Run, Target


class State(NamedTuple):
    """Where the chains are. Kernels return a new state, and never write to the one that they are given.

    Attributes:
        point: (chains, P): the continuous sites, unconstrained and standardised, and the discrete ones.
        matching: (chains, N): each input's output.
    """

    point: Tensor
    matching: Tensor


class Density:
    """The joint log density of a model's sites, for all chains at once. It is what a kernel sees of a model."""

    def __init__(self, target: Target) -> None:
        for name, site in target.sites.items():
            if site.parameter and not site.network:
                raise ValueError(
                    f"pyro.param({name!r}) has no prior, so it has no posterior. Make it a pyro.sample site, or "
                    "fit by ps.SSEM()."
                )
        self.target = target
        self._log_prob = Compiled(self.joint, (0, 0))
        self._gradient = Compiled(self.joint, (0, 0), gradient=True)
        self._gradient_alone = Compiled(self.joint, (0, 0), gradient=True, value=False)
        self.compiled = [self._log_prob, self._gradient, self._gradient_alone]
        self.axes: Tensor | None = None  # (P, P): columns that whiten the point given the matching, if known

    @property
    def groups(self) -> Groups:
        """Which inputs and outputs can be matched."""
        return self.target.rows.groups

    def pair_scores(self, point: Tensor) -> PairScores:
        """The scores of the pairs under one chain's point, (P,)."""
        return self.target.run(point).pairs

    def given(self, matching: Tensor) -> tuple[Target, Tensor]:
        """The target, and the table of each input's output, that one chain's `State.matching` stands for."""
        return self.target, matching

    def indices(self, sites: Collection[str]) -> Tensor:
        """The columns of `state.point` that hold `sites`, in the model's order."""
        if unknown := [name for name in sites if name not in self.target.sites]:
            raise ValueError(f"The model has no latent site {unknown[0]!r}. It has {list(self.target.sites)}.")
        return self.target.indices(sites)

    def log_prob(self, state: State) -> Tensor:
        """(chains,): the log density of `state`, Jacobians included, up to a constant."""
        return self._log_prob(*state)[0]

    def gradient(self, state: State) -> tuple[Tensor, Tensor]:
        """The log density, and its gradient with respect to `state.point`."""
        log_prob, gradient = self._gradient(*state)
        return log_prob, gradient

    def gradient_alone(self, state: State) -> Tensor:
        """That gradient, without the work that only the log density needs."""
        return self._gradient_alone(*state)[0]

    def log_prior(self, run: Run) -> Tensor:
        """The log prior of the point. A user's module, which has no prior of its own, gets Normal(0, 1)."""
        weights = sum(run.values[name].square().sum() for name in self.target.modules)
        return run.log_prior + run.log_jacobian - weights / 2

    def joint(self, point: Tensor, matching: Tensor) -> tuple[Tensor]:
        run = self.target.run(point)
        # Differences of this sum decide acceptance, so it is taken in float64 whatever the data's precision.
        return (run.pairs(matching).sum(dtype=torch.float64) + self.log_prior(run),)

    def compile(
        self, function: Callable[..., tuple[Tensor, ...]], in_dims: tuple[int | None, ...], gradient: bool = False
    ) -> Compiled:
        """A `Compiled` whose fate the plan reports."""
        self.compiled.append(Compiled(function, in_dims, gradient))
        return self.compiled[-1]
