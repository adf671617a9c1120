"""Two inputs that have several outputs each trade all of them at once.

An input's outputs share its effect. If that makes them much alike, a swap of one alone is nearly always refused.
"""

import math

import numpy as np

from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._draws_numba import compiled
from pyro_shuffle.ops._steps_numba import Steps
from pyro_shuffle.ops.linking.arrays import NEAR, Chain, Effects
from pyro_shuffle.ops.linking.scores import apply_warp, hold, source_normal
from pyro_shuffle.ops.linking.swaps import partner


def trade_steps(chain: Chain, effects: Effects, random: Stream) -> Steps:
    """Metropolis steps in which two inputs trade their outputs, and their effects change so that they trade means too.

    With the means m and m′, the effects become u + m′ - m and u′ + m - m′. That map undoes itself and keeps volume, so
    the ratio is that of the densities. The effects' sums in `work` must then be computed again.
    """
    yield _trade, chain, effects, random
    yield hold, chain, True
    yield apply_warp, chain


@compiled
def _gain(chain: Chain, row: int, other: int, shift: float, held_at_first: np.ndarray) -> float:
    """In the log-likelihood, if one input takes the output of another and its mean moves by `shift`."""
    work = chain.work
    mean, inverse_sd = source_normal(chain, row)
    moved = mean + shift * (work.source[row] != NEAR)
    gain = 0.0
    for sign, owner, centre in ((1, other, moved), (-1, row, mean)):
        output = held_at_first[work.position[owner]]
        if inverse_sd and work.seen[output]:
            residual = (work.warped[output] - centre) * inverse_sd
            gain += sign * (math.log(inverse_sd) + work.stretch[output] - residual**2 / 2)
    return gain


@compiled
def _trade(chain: Chain, effects: Effects, random: Stream) -> None:
    """The outputs' entries in `work` stay with the inputs that held them at first."""
    work = chain.work
    holder = chain.values.holder
    starts = chain.outputs.starts
    level = effects.levels[effects.repeated]
    own = chain.values.level_effect[effects.starts[effects.repeated] : effects.starts[effects.repeated + 1]]
    scale = chain.values.scalars[chain.priors.first_effect + effects.repeated]
    counts = np.zeros(len(own), np.int64)
    first = np.zeros(len(own), np.int64)  # of each input's rows
    held_at_first = np.zeros(len(holder), np.int64)
    for row in range(len(holder)):
        held_at_first[work.position[row]] = row
        work.seated_scores[work.position[row]] = work.score[row]
        if chain.inputs.real[row]:
            counts[level[row]] += 1
            first[level[row]] = row + 1 - counts[level[row]]

    # Each set's members, in rising order: the order of the offers must not depend on the matching.
    set_of = np.zeros(len(holder), np.int64)
    for index in range(len(starts) - 1):
        for position in range(starts[index], starts[index + 1]):
            set_of[holder[position]] = index
    members = np.zeros(len(holder), np.int64)
    sizes = np.zeros(len(starts) - 1, np.int64)
    for code in range(len(own)):
        if counts[code]:
            index = set_of[first[code]]
            members[starts[index] + sizes[index]] = code
            sizes[index] += 1

    for index in range(len(sizes)):
        start = starts[index]
        end = start + sizes[index]
        for place in range(start, end if sizes[index] > 1 else start):
            a = members[place]
            b = members[partner(place, start, end, np.int64(0), random.random())]
            if a == b or counts[a] != counts[b]:
                continue
            change = work.mean[first[b]] - work.mean[first[a]]
            gain = (own[a] ** 2 + own[b] ** 2 - (own[a] + change) ** 2 - (own[b] - change) ** 2) / (2 * scale**2)
            for k in range(counts[a]):
                gain += _gain(chain, first[a] + k, first[b] + k, change, held_at_first)
                gain += _gain(chain, first[b] + k, first[a] + k, -change, held_at_first)
            if gain > -random.standard_exponential():
                own[a] += change
                own[b] -= change
                for k in range(counts[a]):
                    one = first[a] + k
                    two = first[b] + k
                    work.position[one], work.position[two] = work.position[two], work.position[one]
                    holder[work.position[one]] = one
                    holder[work.position[two]] = two
                    work.mean[one] += change
                    work.mean[two] -= change
