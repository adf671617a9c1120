"""Metropolis swaps of two outputs of a group, in three forms. `limits.swap_back_end` chooses among them.

If inputs i and k hold outputs a and b, their swap is accepted with probability

    min(1, exp(score[i, b] + score[k, a] - score[i, a] - score[k, b])),

since the choice of a and b does not depend on the matching.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.ops.exchange import Exchange, Gaps, host_seed
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.ops.swaps import pairings, swap, swap_noise

Score = Callable[[Tensor], Tensor]


def swap_in_torch(score: Score, groups: Groups, matching: Tensor, pairing: Tensor, uniforms: Tensor) -> Tensor:
    """One matching after some rounds, on any device. It takes one chain's `swap_noise`, so it can be compiled."""
    return swap(score, matching, pairings(groups, pairing), uniforms)


def swapped(scores: PairScores, matching: Tensor, rounds: int, generator: Generator) -> Tensor:
    """`swap_in_torch`, with noise of its own."""
    pairing, uniforms = swap_noise(scores.groups, 1, rounds, scores.rows.dtype, generator)
    return swap_in_torch(scores, scores.groups, matching, pairing, uniforms[0])


def swap_on_table(groups: Groups, table: Tensor, holders: Tensor, rounds: int, bits: np.random.BitGenerator) -> Tensor:
    """`holders` (chains, N), the input at each position, after some rounds on a CPU.

    `table` (chains, K, N) holds the scores of `groups.all_pairs()`.
    """
    from pyro_shuffle.ops._swaps_numba import swap_table  # numba is slow to import

    moved = holders.numpy().copy()
    noise = bits.random_raw((*moved.shape, rounds))
    swap_table(table.double().contiguous().numpy(), moved, groups.starts.numpy(), groups.sizes.numpy(), noise)
    return torch.from_numpy(moved)


def product_terms(scores: PairScores, matching: Tensor) -> tuple[Tensor, ...]:
    """What `ProductSwaps` needs of one chain, by input.

    That is each slope. With gaps, it is also each level, the chance that the input's pair counts, and what its output
    would score at a filler input.
    """
    product = scores.as_product()
    outputs = scores.rows.outputs
    assert product is not None and outputs is not None
    if not scores.has_gaps:
        return (product.slopes,)
    chances = scores.right(matching)
    if outputs.observed is not None:
        chances = chances * outputs.observed[matching]
    at_filler = torch.zeros_like(product.levels)
    if scores.rows.real is not None:
        values = outputs.values[matching]
        log_likelihood = of_true_pairs(scores.fn).log_prob(values)
        of_output_alone = log_likelihood - (values.double() - product.centre) * product.slopes - product.levels
        at_filler = scores.background(matching) - of_output_alone
    return product.slopes, product.levels, chances, at_filler


class ProductSwaps:
    """Swaps on a CPU for scores that are a product. The log ratio is then `(slope[i] - slope[k]) * (y[b] - y[a])`.

    Where pairs may be false, each is first drawn to be true or not, and only the true ones weigh on the swaps.
    """

    def __init__(self, scores: PairScores, real: Tensor | None) -> None:
        """`scores` may be those of a view of some inputs. `real` is that of the whole data's `Rows`."""
        product = scores.as_product()
        outputs = scores.rows.outputs
        assert product is not None and outputs is not None
        self._exchange = Exchange(scores.groups, outputs.values.double() - product.centre)
        self._real = real

    def __call__(
        self, terms: Sequence[Tensor], matchings: Tensor, rounds: int, generator: Generator
    ) -> tuple[Tensor, Tensor]:
        """New matchings (chains, N), and the share of each that changed, given each chain's `product_terms`."""
        slopes, *gap_terms = terms
        gaps = None
        if gap_terms:
            levels, chances, at_filler = gap_terms
            if self._real is not None:
                levels = levels.masked_fill(~self._real, torch.nan)
            counts = (uniform(chances, generator) < chances).double()
            gaps = Gaps(levels, counts, at_filler)
        return self._exchange(slopes.contiguous().numpy(), matchings, rounds, host_seed(generator), gaps)
