"""One-to-one links among sparse candidate pairs, whose weight is the product of their pairs' weights.

The outputs fall into *blocks* of up to `BLOCK` that compete for inputs. Given the links of all the other blocks, a
block's own can be summed out or drawn exactly, by a recursion over the subsets of its outputs.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._jit import cached_njit

BLOCK = 4

_SUBSETS = 2**BLOCK
_compiled = cached_njit(nogil=True, error_model="numpy")


class Edges(NamedTuple):
    """Pairs, sorted by their output's block and then by input."""

    inputs: np.ndarray
    outputs: np.ndarray
    blocks: np.ndarray
    slots: np.ndarray  # each output's place in its block
    starts: np.ndarray  # each block's first pair, and then their number


class Holdings(NamedTuple):
    """Each record's link, as a place in `Edges`, or -1."""

    of_input: np.ndarray
    of_output: np.ndarray


@_compiled
def join_blocks(first: np.ndarray, second: np.ndarray, count: int) -> tuple[np.ndarray, bool]:
    """Join the blocks of the outputs `first[k]` and `second[k]` in turn, wherever there is room.

    Gives one output of each output's block, and whether there always was room.
    """
    parents = np.arange(count)
    sizes = np.ones(count, np.int64)
    had_room = True
    for k in range(len(first)):
        one = _root(parents, first[k])
        other = _root(parents, second[k])
        if one == other:
            continue
        if sizes[one] + sizes[other] > BLOCK:
            had_room = False
            continue
        parents[other] = one
        sizes[one] += sizes[other]
    for output in range(count):
        parents[output] = _root(parents, output)
    return parents, had_room


@_compiled
def _root(parents: np.ndarray, output: int) -> int:
    while parents[output] != output:
        output = parents[output]
    return output


@_compiled
def subset(edges: Edges, places: np.ndarray) -> Edges:
    """The pairs at those rising `places`."""
    blocks = edges.blocks[places]
    starts = np.zeros(len(edges.starts), np.int64)
    for block in blocks:
        starts[block + 1] += 1
    return Edges(edges.inputs[places], edges.outputs[places], blocks, edges.slots[places], np.cumsum(starts))


@_compiled
def thinned(is_link: np.ndarray, levels: np.ndarray, chances: np.ndarray, random: Generator) -> np.ndarray:
    """The places of all the links, and of each other pair with the chance of its level."""
    places = np.empty(len(levels), np.int64)
    count = 0
    for edge in range(len(levels)):
        places[count] = edge
        count += is_link[edge] | (random.random() < chances[levels[edge]])
    return places[:count].copy()


@_compiled
def open_places(edges: Edges, holdings: Holdings) -> np.ndarray:
    """Those of the pairs whose input no other block holds."""
    places = np.empty(len(edges.inputs), np.int64)
    count = 0
    for edge in range(len(places)):
        held = holdings.of_input[edges.inputs[edge]]
        places[count] = edge
        count += held < 0 or edges.blocks[held] == edges.blocks[edge]
    return places[:count].copy()


@_compiled
def log_block_sums(edges: Edges, weights: np.ndarray) -> float:
    """The sum over the blocks of the log of the total weight of all the sets of links that each could have alone."""
    inputs = edges.inputs
    slots = edges.slots
    sums = np.empty(_SUBSETS)  # over the inputs that several outputs share: the weight of linking just these outputs
    alone = np.empty(BLOCK)  # the weight of an output's having no link, or an input that is its alone
    total = 0.0
    for block in range(len(edges.starts) - 1):
        edge = edges.starts[block]
        end = edges.starts[block + 1]
        if edge == end:
            continue
        alone[:] = 1.0
        is_shared = False
        while edge < end:
            stop = edge + 1
            while stop < end and inputs[stop] == inputs[edge]:
                stop += 1
            if stop == edge + 1:
                alone[slots[edge]] += weights[edge]
            else:
                if not is_shared:
                    sums[:] = 0.0
                    sums[0] = 1.0
                    is_shared = True
                for outputs in range(_SUBSETS - 1, 0, -1):  # downwards, so that the input is used once
                    for own in range(edge, stop):
                        if outputs >> slots[own] & 1:
                            sums[outputs] += sums[outputs ^ (1 << slots[own])] * weights[own]
            edge = stop
        if not is_shared:
            total += math.log(alone.prod())
            continue
        for slot in range(BLOCK - 1, -1, -1):
            for outputs in range(1 << slot):
                sums[outputs] = sums[outputs] * alone[slot] + sums[outputs + (1 << slot)]
        total += math.log(sums[0])
    return total


@_compiled
def draw_blocks(edges: Edges, weights: np.ndarray, holdings: Holdings, random: Generator) -> None:
    """A Gibbs draw of each block's links in turn, given all the others."""
    of_input, of_output = holdings
    widest = np.diff(edges.starts).max()
    usable = np.empty(widest, np.int64)
    # sums[k, S] is the weight of linking just the outputs S by the first k usable pairs, with no input used twice.
    sums = np.zeros((widest + 1, _SUBSETS))
    sums[0, 0] = 1.0
    earlier = np.empty(widest, np.int64)  # how many usable pairs come before the first that has this one's input
    for block in range(len(edges.starts) - 1):
        count = 0
        size = 1
        for edge in range(edges.starts[block], edges.starts[block + 1]):
            held = of_input[edges.inputs[edge]]
            if held < 0 or edges.blocks[held] == block:
                is_same = count > 0 and edges.inputs[usable[count - 1]] == edges.inputs[edge]
                earlier[count] = earlier[count - 1] if is_same else count
                usable[count] = edge
                size = max(size, 2 << edges.slots[edge])
                count += 1
        for k in range(count):
            edge = usable[k]
            of_input[edges.inputs[edge]] = -1
            of_output[edges.outputs[edge]] = -1
            bit = 1 << edges.slots[edge]
            for outputs in range(size):
                sums[k + 1, outputs] = sums[k, outputs]
                if outputs & bit:
                    sums[k + 1, outputs] += sums[earlier[k], outputs ^ bit] * weights[edge]

        rest = random.random() * sums[count, :size].sum()
        outputs = size - 1
        while outputs and rest >= sums[count, outputs]:
            rest -= sums[count, outputs]
            outputs -= 1
        while outputs:
            # The last pair in use is the one at which the running sum passes a uniform share of its total.
            rest = random.random() * sums[count, outputs]
            while sums[count - 1, outputs] > rest:
                count -= 1
            edge = usable[count - 1]
            of_input[edges.inputs[edge]] = edge
            of_output[edges.outputs[edge]] = edge
            outputs ^= 1 << edges.slots[edge]
            count = earlier[count - 1]


@_compiled
def metropolis(edges: Edges, weights: np.ndarray, holdings: Holdings, count: int, random: Generator) -> None:
    """`count` moves, each by a pair picked at random. The proposals are symmetric, so the ratio is that of the weights.

    If the pair is a link, it is dropped. If neither of its records has a link, it is added. If one has, that link
    shifts to it. If both have, the two links swap their outputs, provided that the fourth pair is a candidate.
    """
    of_input, of_output = holdings
    for _ in range(count):
        edge = int(random.random() * len(weights))
        first = of_input[edges.inputs[edge]]
        second = of_output[edges.outputs[edge]]
        added = -1 if first == edge else edge
        crossed = -1
        if first == edge:
            second = -1
        elif first >= 0 and second >= 0:
            crossed = _find(edges, edges.blocks[first], edges.inputs[second], edges.outputs[first])
            if crossed < 0:
                continue
        gained = (weights[added] if added >= 0 else 1.0) * (weights[crossed] if crossed >= 0 else 1.0)
        lost = (weights[first] if first >= 0 else 1.0) * (weights[second] if second >= 0 else 1.0)
        if gained <= random.random() * lost:
            continue
        for old in (first, second):
            if old >= 0:
                of_input[edges.inputs[old]] = -1
                of_output[edges.outputs[old]] = -1
        for new in (added, crossed):
            if new >= 0:
                of_input[edges.inputs[new]] = new
                of_output[edges.outputs[new]] = new


@_compiled
def _find(edges: Edges, block: int, row: int, output: int) -> int:
    """The place of a pair of that block, or -1."""
    edge = edges.starts[block]
    end = edges.starts[block + 1]
    above = end
    while edge < above:
        middle = (edge + above) // 2
        if edges.inputs[middle] < row:
            edge = middle + 1
        else:
            above = middle
    while edge < end and edges.inputs[edge] == row:
        if edges.outputs[edge] == output:
            return edge
        edge += 1
    return -1
