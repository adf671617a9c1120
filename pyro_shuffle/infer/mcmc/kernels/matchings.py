"""Kernels for the matching."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.infer.swaps import changed_share, swapper
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.exact import Matrices
from pyro_shuffle.matching.tied import Tied
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.ops.candidates import adjacent_gains
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.noise import gumbel, uniform
from pyro_shuffle.program.density import Density, State


class _MatchingKernel(Kernel):
    _text: str

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        name = matching_site(density.target.name)
        if self.sites not in ((), (name,)):
            raise ValueError(f"{type(self).__name__} updates the site {name!r}, not {list(self.sites)}.")
        self.sites = (name,)

    def _moved(self, state: State, matching: Tensor) -> tuple[State, Info]:
        return State(state.point, matching), {"rematched": changed_share(state.matching, matching)}

    def plan_steps(self) -> list[Step]:
        return [Step(self.sites, self._text, True)]


class ExactMatchings(_MatchingKernel):
    """Gibbs draws of each group's matching from its exact conditional.

    It takes groups of up to 20 rows, and larger ones if their outputs have very few distinct values.
    """

    kernel_state: None
    is_capturable = True
    _text = "exact Gibbs draws"

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self._is_tied = density.target.can_sum_ties()
        if not self._is_tied:
            limits.require_exact(density.target.rows, "ExactMatchings", "Use Swaps, which takes any size.")
        self._sizes = [size for size in density.groups.blocks if size > 1]
        self._table = density.compile(self._scores, (0,))

    def _scores(self, point: Tensor) -> tuple[Tensor]:
        groups = self.density.groups
        return (self.density.pair_scores(point)(groups.distinct_pairs() if self._is_tied else groups.all_pairs()),)

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        if not self._sizes:
            return self._moved(state, state.matching)
        groups = self.density.groups
        (table,) = self._table(state.point)
        sums = Tied(groups, table) if self._is_tied else Matrices.cut(groups, table, self._sizes)
        return self._moved(state, sums.draw(generator))


class Swaps(_MatchingKernel):
    """Metropolis swaps of pairs of outputs, near and far in sorted order, for groups of any size.

    Args:
        sites: the matching's name, which is found by default.
        rounds: how many times each row is offered a swap in a sweep. By default it grows with the largest group.
    """

    kernel_state: None
    is_capturable = True

    def __init__(self, sites: str | Sequence[str] | None = None, *, rounds: int | None = None) -> None:
        super().__init__(sites)
        require_counts(rounds=rounds)
        self.rounds = rounds

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self._swapper = swapper(density.target, state.point)
        density.compiled.append(self._swapper.compiled)
        self._rounds = self.rounds or self._swapper.default_rounds
        self._text = f"Metropolis swaps, {self._rounds} rounds a sweep{self._swapper.launches}"

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        matching, changed = self._swapper(state.point, state.matching, self._rounds, generator)
        return State(state.point, matching), {"rematched": changed}


class CandidateMoves(_MatchingKernel):
    """Draws from a sparse candidate set, corrected so that the true posterior is invariant.

    Each group's candidates are its current matching and the K - 1 swaps of outputs that are adjacent in sorted
    order. One is drawn in favour of the likelier, and accepted by comparing the masses of the two matchings' sets.

    Args:
        sites: the matching's name, which is found by default.
        rounds: the number of moves of each group in a sweep.
    """

    kernel_state: None
    is_capturable = True
    _text = "Metropolis draws from the adjacent-swap candidates"

    def __init__(self, sites: str | Sequence[str] | None = None, *, rounds: int = 4) -> None:
        super().__init__(sites)
        require_counts(rounds=rounds)
        self.rounds = rounds

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        groups = density.groups
        self._is_last = groups.ranks == groups.sizes[groups.of_position] - 1
        self._move = density.compile(self._moves, (0, 0, 0, 0))

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        groups = self.density.groups
        shape = (len(state.point), self.rounds)
        gumbels = gumbel(state.point, generator, *shape, groups.rows)
        uniforms = uniform(state.point, generator, *shape, groups.count)
        (matching,) = self._move(state.point, state.matching, gumbels, uniforms)
        return self._moved(state, matching)

    def _log_weights(self, scores: PairScores, holders: Tensor) -> tuple[Tensor, Tensor]:
        """The log weight of swapping each position with the next, and each group's log total.

        The weight is Barker's, `r / (1 + r)`, where r is the ratio of the two matchings' probabilities. A group's last
        position stands for no swap.
        """
        groups = self.density.groups
        log_ratios = torch.where(self._is_last, 0.0, adjacent_gains(groups, holders, scores))
        log_weights = -torch.logaddexp(torch.zeros_like(log_ratios), -log_ratios)
        return log_weights, groups.sum(log_weights.exp()[invert(groups.inputs)]).log()

    def _propose(self, holders: Tensor, keys: Tensor) -> Tensor:
        """Swap the position that has its group's largest key with the next one."""
        groups = self.density.groups
        ends = groups.starts + groups.sizes - 1
        drawn = groups.sort_inputs(keys[invert(groups.inputs)])[ends]
        is_first = (groups.inputs == drawn[groups.of_position]) & ~self._is_last
        is_second = is_first.roll(1)
        return torch.where(is_first, holders.roll(-1), torch.where(is_second, holders.roll(1), holders))

    def _moves(self, point: Tensor, matching: Tensor, gumbels: Tensor, uniforms: Tensor) -> tuple[Tensor]:
        scores = self.density.pair_scores(point)
        groups = self.density.groups
        holders = invert(matching)[groups.outputs]  # the input at each position
        log_weights, log_totals = self._log_weights(scores, holders)
        for noise, threshold in zip(gumbels, uniforms.log(), strict=True):
            proposal = self._propose(holders, log_weights + noise)
            new_log_weights, new_log_totals = self._log_weights(scores, proposal)
            # A swap is proposed with probability w(r) / Z, and its reverse with w(1 / r) / Z'. Since w(r) = r w(1 / r),
            # the acceptance ratio r (w(1 / r) / Z') / (w(r) / Z) is Z / Z'.
            accept = threshold < log_totals - new_log_totals
            holders = torch.where(accept[groups.of_position], proposal, holders)
            log_weights = torch.where(accept[groups.of_position], new_log_weights, log_weights)
            log_totals = torch.where(accept, new_log_totals, log_totals)
        return (groups.pair(holders),)
