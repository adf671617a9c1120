"""The completion model's moves of the pairs and of the missing cells, given its regressions.

Input i with output j has the weight `f(j | i) + odds_i g(j)`, or `g(j)` if it is a filler. Here f is the ratio of a
true pair, g that of an output with no partner, and the odds are those of a false pair. So whether a pair is false is
summed out.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._draws_numba import compiled
from pyro_shuffle.ops.bundles import Bundle, Flags, IndexMatrix, Indices
from pyro_shuffle.ops.linking.records import Layout, Regressions, ratios_at

_BOLDNESS = 0.9  # the chance of a swap that costs nothing; at 1, two equal outputs would only alternate
_SMALL_GROUP = 8  # rows, up to which any two outputs are offered for a swap alike
_PERSISTENCE = (0.0, 0.8, 0.98)  # of a missing cell's score, in its tries


class Cells(NamedTuple):
    """The missing cells of one variable."""

    variable: int
    rows: np.ndarray
    scores: slice  # where theirs lie among all the scores
    cuts: np.ndarray


@dataclass(frozen=True, eq=False)
class Sides(Bundle):
    """Who can match whom, and how a pair may be false."""

    group: Indices  # (N,) by input: the group in the model, which in a linked table is the block
    real: Flags  # (N,) by input
    known_group: Flags  # (G,)
    orders: IndexMatrix  # the outputs that can be swapped, sorted by their set and then by each variable in turn
    starts: Indices  # where each set begins among those, and then their number


class Weigher:
    """The weights of pairs, at one value of the parameters. `levels` (N, C) may change between calls."""

    def __init__(
        self,
        layout: Layout,
        sides: Sides,
        regressions: Regressions,
        at_large: Regressions | None,
        odds: np.ndarray,
        locality: float,
        levels: np.ndarray,
    ) -> None:
        self.layout = layout
        self.sides = sides
        self.regressions = regressions
        self.at_large = at_large  # None if every output has a partner
        self.odds = np.where(sides.real, odds, 1.0)
        self.locality = locality
        self.levels = levels
        self.first_output = int((layout.variable < layout.num_inputs).sum())
        self._last = len(layout.variable)

    def of_inputs(self, inputs: np.ndarray) -> np.ndarray:
        """The ratio of the inputs' own variables."""
        return ratios_at(self.layout, self.regressions, self.levels, inputs, inputs, 0, self.first_output)

    def if_true(self, owners: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return ratios_at(self.layout, self.regressions, self.levels, owners, outputs, self.first_output, self._last)

    def if_false(self, inputs: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The chance that a false pair's output is like those of its group; its ratio if so; and its ratio if not."""
        assert self.at_large is not None
        far = ratios_at(self.layout, self.at_large, self.levels, inputs, outputs, self.first_output, self._last)
        group = self.sides.group[inputs]
        near = self.if_true(len(self.levels) + group, outputs) if self.locality else far
        return self.locality * self.sides.known_group[group], near, far

    def background(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """g, which is the same at every input of a group."""
        if self.at_large is None:
            return np.zeros(len(outputs))
        locality, near, far = self.if_false(inputs, outputs)
        return locality * near + (1 - locality) * far

    def log_weights(self, inputs: np.ndarray, outputs: np.ndarray, background: np.ndarray | None = None) -> np.ndarray:
        true = self.if_true(inputs, outputs)
        if self.at_large is None:
            return np.log(true)
        background = self.background(inputs, outputs) if background is None else background
        return np.log(self.sides.real[inputs] * true + self.odds[inputs] * background)


def swap(weigher: Weigher, holder: np.ndarray, rounds: int, random: Generator) -> None:
    """Metropolis swaps of `holder` (N,), which is each output's input."""
    sides = weigher.sides
    if not sides.orders.size:
        return
    outputs = sides.orders[0]
    background = np.zeros(len(holder))
    background[outputs] = weigher.background(holder[outputs], outputs)
    given = (weigher.layout, weigher.regressions, weigher.levels, weigher.first_output)
    _swap(*given, sides, weigher.odds, background, holder, rounds, Stream(random))


@compiled
def _swap(
    layout: Layout,
    regressions: Regressions,
    levels: np.ndarray,
    first: int,
    sides: Sides,
    odds: np.ndarray,
    background: np.ndarray,
    holder: np.ndarray,
    rounds: int,
    random: Stream,
) -> None:
    last = len(layout.variable)
    real = sides.real
    now = np.empty(len(holder))  # by output
    for turn in range(-1, rounds):  # the first only weighs the present pairs
        outputs = sides.orders[0] if turn < 0 else _paired_off(sides, turn % 2 == 1, random)
        inputs = np.empty(len(outputs), np.int64)
        for k in range(len(outputs)):
            inputs[k] = holder[outputs[k if turn < 0 else k ^ 1]]
        offered = ratios_at(layout, regressions, levels, inputs, outputs, first, last)
        for k in range(len(outputs)):
            offered[k] = real[inputs[k]] * offered[k] + odds[inputs[k]] * background[outputs[k]]
            if turn < 0:
                now[outputs[k]] = offered[k]
            elif k % 2:
                # Accept with the chance _BOLDNESS · min(1, the two new weights' product over the two old ones').
                gain = offered[k - 1] / now[outputs[k - 1]] * (offered[k] / now[outputs[k]])
                if random.random() < _BOLDNESS * min(gain, 1.0):
                    for one in range(k - 1, k + 1):
                        holder[outputs[one]] = inputs[one]
                        now[outputs[one]] = offered[one]


@compiled
def _paired_off(sides: Sides, favours_near: bool, random: Stream) -> np.ndarray:
    """Disjoint couples of outputs, side by side. They do not depend on the state, so the proposal is symmetric."""
    order = sides.orders[int(random.random() * len(sides.orders))].copy()
    couples = np.empty(len(order), np.int64)
    count = 0
    for index in range(len(sides.starts) - 1):
        start = sides.starts[index]
        size = sides.starts[index + 1] - start
        reach = 1
        if favours_near and size > _SMALL_GROUP:
            reach += int(random.random() ** 3 * size / 2)
        else:
            for k in range(size - 1, 0, -1):
                other = start + int(random.random() * (k + 1))
                order[start + k], order[other] = order[other], order[start + k]
        shift = int(random.random() * 2 * reach) if size > _SMALL_GROUP else 0
        for k in range(size - reach):
            if (k + shift) // reach % 2 == 0:
                couples[count] = order[start + k]
                couples[count + 1] = order[start + k + reach]
                count += 2
    return couples[:count]


def redraw(weigher: Weigher, cells: Cells, scores: np.ndarray, holder: np.ndarray, random: Generator) -> None:
    """Metropolis steps for the `scores` of one variable's missing cells, and so for their levels."""
    levels = weigher.levels
    is_input = cells.variable < weigher.layout.num_inputs
    inputs = cells.rows if is_input else holder[cells.rows]
    outputs = invert(holder)[cells.rows] if is_input else cells.rows
    background = weigher.background(inputs, outputs) if is_input else None

    def log_density(values: np.ndarray) -> np.ndarray:
        levels[cells.rows, cells.variable] = np.searchsorted(cells.cuts, values)
        found = weigher.log_weights(inputs, outputs, background)
        return found + np.log(weigher.of_inputs(inputs)) if is_input else found

    own = scores[cells.scores]
    now = log_density(own)
    for persistence in _PERSISTENCE:
        # The proposal keeps the scores' standard Normal prior, so the chance is min(1, new ratio / old ratio).
        offered = persistence * own + np.sqrt(1 - persistence**2) * random.standard_normal(len(own))
        new = log_density(offered)
        accepted = new - now > -random.standard_exponential(len(own))
        own[accepted] = offered[accepted]
        now[accepted] = new[accepted]
    levels[cells.rows, cells.variable] = np.searchsorted(cells.cuts, own)


def invert(permutation: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse
