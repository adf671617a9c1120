"""Two inputs that have several outputs each trade all of them at once.

An input's outputs share its effect. If that makes them much alike, a swap of one alone is nearly always refused.
"""

import math

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import compiled
from pyro_shuffle.ops.linking.arrays import NEAR, Effects, Inputs, Outputs, Priors, Values, Work
from pyro_shuffle.ops.linking.pairs import partner
from pyro_shuffle.ops.linking.scores import source_normals


@compiled
def _score(position: int, mean: float, inverse_sd: float, outputs: Outputs, work: Work) -> float:
    """Of the output at `position`, under an input's source, less its score among the outputs at large."""
    if not (inverse_sd and outputs.seen[position]):
        return 0.0
    residual = (work.warped[position] - mean) * inverse_sd
    return math.log(inverse_sd) + work.stretch[position] - residual**2 / 2


@compiled
def trade(
    inputs: Inputs, outputs: Outputs, effects: Effects, priors: Priors, values: Values, work: Work, random: Generator
) -> None:
    """Metropolis steps in which two inputs trade their outputs, and their effects change so that they trade means too.

    With the means m and m′, the effects become u + m′ - m and u′ + m - m′. That map undoes itself and keeps volume, so
    the ratio is that of the densities. The effects' sums in `work` must then be computed again.
    """
    level = effects.levels[effects.repeated]
    own = values.level_effect[effects.starts[effects.repeated] : effects.starts[effects.repeated + 1]]
    scale = values.scalars[priors.first_effect + effects.repeated]
    means, inverse_sds = source_normals(inputs, values, work)
    holder = values.holder
    position_of = np.empty_like(holder)
    counts = np.zeros(len(own), np.int64)
    first = np.zeros(len(own), np.int64)  # of each input's rows
    for row in range(len(holder)):
        position_of[holder[row]] = row
        if inputs.real[row]:
            counts[level[row]] += 1
            first[level[row]] = row + 1 - counts[level[row]]

    members = np.empty(len(own), np.int64)
    for index in range(len(outputs.starts) - 1):
        size = 0
        for position in range(outputs.starts[index], outputs.starts[index + 1]):
            row = holder[position]
            if inputs.real[row] and row == first[level[row]]:
                members[size] = level[row]
                size += 1
        members[:size].sort()  # the order of the offers must not depend on the matching
        for place in range(size if size > 1 else 0):
            a = members[place]
            b = members[partner(place, 0, size, 0, random.random())]
            if a == b or counts[a] != counts[b]:
                continue
            change = work.mean[first[b]] - work.mean[first[a]]
            gain = (own[a] ** 2 + own[b] ** 2 - (own[a] + change) ** 2 - (own[b] - change) ** 2) / (2 * scale**2)
            for k in range(counts[a]):
                for row, other, shift in ((first[a] + k, first[b] + k, change), (first[b] + k, first[a] + k, -change)):
                    moved = means[row] + shift * (work.source[row] != NEAR)
                    gain += _score(position_of[other], moved, inverse_sds[row], outputs, work)
                    gain -= _score(position_of[row], means[row], inverse_sds[row], outputs, work)
            if gain > -random.standard_exponential():
                own[a] += change
                own[b] -= change
                for k in range(counts[a]):
                    one = first[a] + k
                    two = first[b] + k
                    position_of[one], position_of[two] = position_of[two], position_of[one]
                    for row, shift in ((one, change), (two, -change)):
                        holder[position_of[row]] = row
                        work.mean[row] += shift
                        means[row] += shift * (work.source[row] != NEAR)
