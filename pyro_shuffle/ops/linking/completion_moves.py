"""The completion model's moves of the pairs and of the missing cells, given its regressions.

Input i with output j has the weight `f(j | i) + odds_i g(j)`, or `g(j)` if it is a filler. Here f is the ratio of a true
pair, g that of an output with no partner, and the odds are those of a false pair. Whether a pair is false is summed out.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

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


class Sides(NamedTuple):
    """Who can match whom, and how a pair may be false."""

    group: np.ndarray  # (N,) by input: the group in the model, which in a linked table is the block
    real: np.ndarray  # (N,) by input
    known_group: np.ndarray  # (G,)
    outputs: np.ndarray  # those that can be swapped, sorted by their set
    sets: np.ndarray  # the set of each of those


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
        self._first = int((layout.variable < layout.num_inputs).sum())
        self._last = len(layout.variable)

    def of_inputs(self, inputs: np.ndarray) -> np.ndarray:
        """The ratio of the inputs' own variables."""
        return ratios_at(self.layout, self.regressions, self.levels, inputs, inputs, 0, self._first)

    def if_true(self, owners: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return ratios_at(self.layout, self.regressions, self.levels, owners, outputs, self._first, self._last)

    def if_false(self, inputs: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The chance that a false pair's output is like those of its group; its ratio if so; and its ratio if not."""
        assert self.at_large is not None
        far = ratios_at(self.layout, self.at_large, self.levels, inputs, outputs, self._first, self._last)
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
    """Metropolis swaps of `holder` (N,), each output's input. A round pairs each set's outputs off, whoever holds them."""
    outputs = weigher.sides.outputs
    sets = weigher.sides.sets
    if not len(outputs):
        return
    holders = holder[outputs]
    background = weigher.background(holders, outputs)
    now = weigher.log_weights(holders, outputs, background)
    starts = np.searchsorted(sets, sets)
    places = np.arange(len(sets)) - starts
    firsts = np.flatnonzero((places[:-1] % 2 == 0) & (sets[:-1] == sets[1:]))
    is_large = np.bincount(starts)[starts] > _SMALL_GROUP
    for turn in range(rounds):
        keys = random.random(len(outputs))
        if turn % 2 and is_large.any():  # favour outputs that are near each other in one variable
            own = weigher.levels[outputs, random.integers(weigher.layout.num_inputs, weigher.levels.shape[1])]
            blur = np.where(is_large, 10 ** random.uniform(-1.5, 0), 1e3)
            keys = (own / (own.max() + 1) + blur * keys) / (1 + blur)
        order = np.argsort(sets + keys)
        left = np.concatenate([order[firsts], order[firsts + 1]])
        right = np.roll(left, len(firsts))
        offered = weigher.log_weights(holders[right], outputs[left], background[left])

        # Accept with the chance _BOLDNESS · min(1, product of the two new weights / product of the two old ones).
        gain = (offered - now[left]).reshape(2, -1).sum(0)
        accepted = np.tile(random.random(len(gain)) < _BOLDNESS * np.exp(np.minimum(gain, 0)), 2)
        holders[left[accepted]] = holders[right[accepted]]
        now[left[accepted]] = offered[accepted]
    holder[outputs] = holders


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
