"""Kernels for the matching."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.matching.families import FamilySwaps
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.ops.candidates import adjacent_gains
from pyro_shuffle.ops.exchange import default_rounds, host_seed
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.noise import gumbel, uniform
from pyro_shuffle.ops.permanent import MAX_EXACT, sample_matchings
from pyro_shuffle.ops.swaps import pairings, swap, swap_noise
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Run

_TABLE_WIDTH, _TABLE_SIZE = 64, 20_000_000


class _MatchingKernel(Kernel):
    _text: str

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        name = matching_site(density.target.name)
        if self.sites not in ((), (name,)):
            raise ValueError(f"{type(self).__name__} updates the site {name!r}, not {list(self.sites)}.")
        self.sites, self._groups = (name,), density.target.rows.groups
        self._table = density.compile(self._all_pairs, (0,))

    def _all_pairs(self, point: Tensor) -> tuple[Tensor]:
        return (self.density.target.run(point).pairs(self._groups.all_pairs()),)

    def _moved(self, state: State, matching: Tensor) -> tuple[State, Info]:
        return State(state.point, matching), {"rematched": (matching != state.matching).float().mean(1)}

    def plan_steps(self) -> list[Step]:
        return [Step(self.sites, self._text, True)]


class ExactMatchings(_MatchingKernel):
    """Gibbs draws of each group's matching from its exact conditional, for groups of up to 20 rows."""

    _text = "exact Gibbs draws"

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        if self._groups.largest > MAX_EXACT:
            raise ValueError(
                f"ExactMatchings takes groups of up to {MAX_EXACT} rows, and the largest has "
                f"{self._groups.largest}. Use Swaps, which takes any size."
            )

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        (pairs,), matching = self._table(state.point), state.matching.clone()
        for size, block in self._groups.blocks.items():
            if size > 1:
                draws = sample_matchings(block.logits(pairs), generator=generator)
                matching[:, block.inputs] = block.outputs_at(draws)
        return self._moved(state, matching)


class Swaps(_MatchingKernel):
    """Metropolis swaps of pairs of outputs, near and far in sorted order, for groups of any size.

    Args:
        sites: the matching's name, which is found by default.
        rounds: how many times each row is offered a swap in a sweep. By default it grows with the largest group.
    """

    def __init__(self, sites: str | Sequence[str] | None = None, *, rounds: int | None = None) -> None:
        super().__init__(sites)
        require_counts(rounds=rounds)
        self.rounds = rounds

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        largest, groups = self._groups.largest, self._groups
        # On a CPU it is cheaper to score all pairs of small groups once than to ask the model in each round.
        even = largest * groups.rows <= 4 * int(groups.sizes.square().sum())
        small = largest <= _TABLE_WIDTH and largest * state.matching.numel() <= _TABLE_SIZE
        self._by_table = state.point.device.type == "cpu" and small and even
        self._family = FamilySwaps.qualifying(density.target, state.point[0])
        self._rounds = self.rounds or min(largest.bit_length() + largest // 16, 12)
        if self._family is not None:  # its rounds cost far less
            self._rounds = self.rounds or default_rounds(largest)
            density.compiled.append(self._family.compiled)
        self._text = f"Metropolis swaps, {self._rounds} rounds a sweep"
        self._swap = density.compile(self._swap_once, (0, 0, None, 0))

    def _swap_once(self, point: Tensor, matching: Tensor, pairing: Tensor, uniforms: Tensor) -> tuple[Tensor]:
        return (swap(self.density.target.run(point).pairs, matching, pairings(self._groups, pairing), uniforms),)

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        groups = self._groups
        if self._family is not None:
            matching, changed = self._family(*state, self._rounds, generator)
            return State(state.point, matching), {"rematched": changed}
        if not self._by_table:
            noise = swap_noise(groups, len(state.point), self._rounds, state.point.dtype, generator)
            return self._moved(state, self._swap(*state, *noise)[0])
        from pyro_shuffle.ops._swaps_numba import swap_table

        pairs = self._table(state.point)[0].double().contiguous()
        holders = invert(state.matching)[:, groups.outputs].contiguous()
        bits = np.random.SFC64(host_seed(generator)).random_raw((*holders.shape, self._rounds))
        swap_table(pairs.numpy(), holders.numpy(), groups.starts.numpy(), groups.sizes.numpy(), bits)
        return self._moved(state, groups.pair(holders))


class CandidateMoves(_MatchingKernel):
    """Draws from a sparse candidate set, corrected so that the true posterior is invariant.

    Each group's candidates are its current matching and the K - 1 swaps of outputs that are adjacent in sorted
    order. One is drawn in favour of the likelier, and accepted by comparing the masses of the two matchings' sets.

    Args:
        sites: the matching's name, which is found by default.
        rounds: the number of moves of each group in a sweep.
    """

    _text = "Metropolis draws from the adjacent-swap candidates"

    def __init__(self, sites: str | Sequence[str] | None = None, *, rounds: int = 4) -> None:
        super().__init__(sites)
        require_counts(rounds=rounds)
        self.rounds = rounds

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        groups = self._groups
        self._last = groups.ranks == groups.sizes[groups.of_position] - 1
        self._move = density.compile(self._moves, (0, 0, 0, 0))

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        shape = (len(state.point), self.rounds)
        noise = gumbel(state.point, generator, *shape, self._groups.rows)
        return self._moved(
            state, self._move(*state, noise, uniform(state.point, generator, *shape, self._groups.count))[0]
        )

    def _log_weights(self, run: Run, holders: Tensor) -> tuple[Tensor, Tensor]:
        """Barker's weight of swapping each position with the next, and each group's log total.

        A group's last position stands for no swap.
        """
        groups = self._groups
        gains = torch.where(self._last, 0.0, adjacent_gains(groups, holders, run.pairs))
        weights = -torch.logaddexp(torch.zeros_like(gains), -gains)
        return weights, groups.sum(weights.exp()[invert(groups.inputs)]).log()

    def _moves(self, point: Tensor, matching: Tensor, noise: Tensor, uniforms: Tensor) -> tuple[Tensor]:
        run, groups = self.density.target.run(point), self._groups
        group, holders = groups.of_position, invert(matching)[groups.outputs]
        weights, totals = self._log_weights(run, holders)
        ends = groups.starts + groups.sizes - 1
        for jitter, threshold in zip(noise, uniforms.log(), strict=True):
            drawn = groups.sort_inputs((weights + jitter)[invert(groups.inputs)])[ends]
            chosen = (groups.inputs == drawn[group]) & ~self._last
            proposal = torch.where(chosen, holders.roll(-1), torch.where(chosen.roll(1), holders.roll(1), holders))
            new_weights, new_totals = self._log_weights(run, proposal)
            accept = threshold < totals - new_totals
            holders, weights = (
                torch.where(accept[group], proposal, holders),
                torch.where(accept[group], new_weights, weights),
            )
            totals = torch.where(accept, new_totals, totals)
        return (groups.pair(holders),)
