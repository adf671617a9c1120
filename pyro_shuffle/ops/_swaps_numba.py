"""Many Metropolis swaps on a table of pair likelihoods, as a compiled loop for the CPU."""

import numpy as np

from pyro_shuffle.ops._jit import cached_njit


@cached_njit(nogil=True)
def swap_table(pairs: np.ndarray, holders: np.ndarray, starts: np.ndarray, sizes: np.ndarray, bits: np.ndarray) -> None:
    """Update `holders` (chains, N), the input at each position, under `pairs` (chains, K, N).

    `pairs[c, j, k]` is the log-likelihood of its group's j-th output at input k. `bits` (chains, N, rounds) holds
    a random uint64 for each proposal. Half of them pick any partner, and half one of the next three outputs.
    """
    for chain in range(len(holders)):
        table = pairs[chain]
        holder = holders[chain]
        for group in range(len(sizes)):
            start = starts[group]
            size = sizes[group]
            for turn in range(bits.shape[2] if size > 1 else 0):
                for a in range(size):
                    draw = bits[chain, start + a, turn]
                    pick = np.int64(draw & np.uint64(0x7FFF))
                    b = pick * size >> 15 if draw & np.uint64(0x8000) else a + 1 + (pick * 3 >> 15)
                    b = b if b < size else a
                    i = holder[start + a]
                    k = holder[start + b]
                    gain = table[a, k] + table[b, i] - table[a, i] - table[b, k]
                    accept = np.int64(draw >> np.uint64(16)) * 2.0**-48 < np.exp(min(max(gain, -50.0), 0.0))
                    accept &= gain > -50
                    holder[start + a], holder[start + b] = (k if accept else i), (i if accept else k)
