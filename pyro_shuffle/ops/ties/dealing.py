"""From the value that each input is to hold, to a matching."""

import numpy as np

from pyro_shuffle.ops._jit import cached_njit


@cached_njit(nogil=True)
def deal(
    values: np.ndarray,
    inputs: np.ndarray,
    outputs: np.ndarray,
    counts: np.ndarray,
    random: np.random.Generator,
    matchings: np.ndarray,
) -> None:
    """Fill `matchings` (B, N). `values` (B, N) are by position. Equal outputs are dealt in random order."""
    kinds = counts.shape[1]
    deck = np.empty(len(outputs), np.int64)
    tops = np.empty(kinds, np.int64)  # of each value's part of the deck, the first place that is not yet dealt
    ends = np.empty(kinds, np.int64)
    for b in range(len(values)):
        end = 0
        for g in range(len(counts)):
            start = end
            for j in range(kinds):
                tops[j] = end
                end += counts[g, j]
                ends[j] = end
            for position in range(start, end):
                deck[position] = outputs[position]
            for position in range(start, end):
                j = values[b, position]
                place = tops[j] + int(random.random() * (ends[j] - tops[j]))
                matchings[b, inputs[position]] = deck[place]
                deck[place] = deck[tops[j]]
                tops[j] += 1
