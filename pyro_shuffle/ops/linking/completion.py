"""Whole sweeps of one chain of the completion model, and its start.

Given the pairs, the missing cells and which pairs are false, each step is a regression on paired rows. The linking
model's own sampler updates it, once its columns have been filled in.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._steps_numba import Sweeps
from pyro_shuffle.ops.linking import pairs
from pyro_shuffle.ops.linking.arrays import (
    CORE,
    FAR,
    LOCALITY,
    NEAR,
    Values,
)
from pyro_shuffle.ops.linking.completion_moves import Cells, Sides, Weigher, invert, redraw, swap
from pyro_shuffle.ops.linking.completion_step import StepSampler
from pyro_shuffle.ops.linking.records import Layout, Regressions, columns_at
from pyro_shuffle.ops.linking.settling import settle_noise
from pyro_shuffle.ops.linking.sweep import SETTLING_STEPS, START_ROUNDS, Sampler

ROUNDS = 4
"""Of swaps in a sweep."""

_CHOOSING_SWEEPS = 100  # in which a chain takes one sign, so that its mirror image has the other
_LARGEST = 1e150  # ratio of a true pair over an output at large


class CompletionValues(NamedTuple):
    """The state of one chain."""

    steps: list[Values]
    false_pairs: Values  # of which only the rate, its coefficients and the locality are used
    scores: np.ndarray  # of the missing cells
    holder: np.ndarray  # (N,) each output's input


class CompletionSampler:
    """Updates `CompletionValues` in place. It keeps nothing from one call to the next.

    Args:
        levels: (N, C), with any level in the missing cells.
        false_pairs: has the links' scores and the priors on false pairs, and no terms.
    """

    def __init__(
        self,
        layout: Layout,
        sides: Sides,
        levels: np.ndarray,
        cells: list[Cells],
        steps: list[StepSampler],
        false_pairs: Sampler,
        at_large: Regressions | None,
    ) -> None:
        self.layout = layout
        self.sides = sides
        self.levels = levels
        self.cells = cells
        self.steps = steps
        self.false_pairs = false_pairs
        self.at_large = at_large
        self._regressions = Regressions.empty(layout)
        self._inputs = np.arange(len(levels))
        self._compute_odds = Sweeps(pairs.odds_steps)
        self._draw_sources = Sweeps(pairs.source_steps)

    def run(self, values: CompletionValues, sweeps: int, random: Generator) -> None:
        for _ in range(sweeps):
            weigher = self.weigher(values)
            self.draw_cells(weigher, values, random)
            swap(weigher, values.holder, ROUNDS, random)
            self.draw_regressions(values, self._sources(weigher, values, random), random)

    def draw_cells(self, weigher: Weigher, values: CompletionValues, random: Generator) -> None:
        for cells in self.cells:
            redraw(weigher, cells, values.scores, values.holder, random)

    def draw_regressions(self, values: CompletionValues, sources: np.ndarray, random: Generator) -> None:
        """Given each input's source: CORE for a true pair, NEAR or FAR."""
        self._fill(values, sources)
        for step, own in zip(self.steps, values.steps, strict=True):
            step.filled.run(own, 1, random)

    def settle_noise(self, values: CompletionValues) -> None:
        for step, own in zip(self.steps, values.steps, strict=True):
            settle_noise(step.filled.chain(own))

    def weigher(self, values: CompletionValues) -> Weigher:
        for place, (step, own) in enumerate(zip(self.steps, values.steps, strict=True)):
            step.describe(own, self.layout, self._regressions, place)
        self._set_levels(values)
        self._compute_odds(1, self.false_pairs.chain(values.false_pairs))
        odds = self.false_pairs.work.odds * self.false_pairs.inputs.doubtful
        locality = values.false_pairs.scalars[LOCALITY]
        return Weigher(self.layout, self.sides, self._regressions, self.at_large, odds, locality, self.levels)

    def score(self, values: CompletionValues) -> tuple[np.ndarray, np.ndarray]:
        """By input: the log ratio of its variables and its output, and the chance that the pair is a true one."""
        weigher = self.weigher(values)
        inputs = self._inputs
        outputs = invert(values.holder)
        background = weigher.background(inputs, outputs)
        true = np.where(self.sides.real, weigher.if_true(inputs, outputs), background)
        odds = self.false_pairs.work.odds * self.false_pairs.inputs.doubtful
        total = true + odds * background
        return np.log(weigher.of_inputs(inputs)) + np.log(total / (1 + odds)), true / total

    def start(self, values: CompletionValues, random: Generator) -> dict[int, np.ndarray] | None:
        """Draw the outputs' regressions from the groups' means alone, as the linking model does, and settle.

        It gives the centre of such draws for each step whose sign they leave open, if there is one.
        """
        values.scores[:] = random.standard_normal(len(values.scores))
        self._set_levels(values)
        self._fill(values, np.where(self.sides.real, CORE, FAR))
        centres: dict[int, np.ndarray] = {}
        for place, (step, own) in enumerate(zip(self.steps, values.steps, strict=True)):
            if self.sides.orders.size and self.layout.variable[place] >= self.layout.num_inputs:
                centre, is_open = step.draw_from_group_means(own, random)
                centres |= {place: centre} if is_open else {}
            else:
                step.filled.draw_from_group_means(own, random)
        self._settle(values, random)
        self.run(values, _CHOOSING_SWEEPS if centres else 0, random)
        return centres or None

    def start_from_matching(self, values: CompletionValues, random: Generator) -> None:
        """Fit all else to the matching that `values` have."""
        for _ in range(SETTLING_STEPS):
            weigher = self.weigher(values)
            self.draw_cells(weigher, values, random)
            self.draw_regressions(values, self._sources(weigher, values, random), random)
            self.settle_noise(values)

    def mirror(self, values: CompletionValues, centres: dict[int, np.ndarray], random: Generator) -> None:
        """Turn one start into another, by reflecting coefficients through the `centres` that `start` gave."""
        for place, centre in centres.items():
            self.steps[place].mirror(values.steps[place], centre)
        self._settle(values, random)

    def _settle(self, values: CompletionValues, random: Generator) -> None:
        swap(self.weigher(values), values.holder, 2 * START_ROUNDS, random)
        for _ in range(SETTLING_STEPS):
            self.run(values, 1, random)
            self.settle_noise(values)

    def _set_levels(self, values: CompletionValues) -> None:
        for cells in self.cells:
            self.levels[cells.rows, cells.variable] = np.searchsorted(cells.cuts, values.scores[cells.scores])

    def _sources(self, weigher: Weigher, values: CompletionValues, random: Generator) -> np.ndarray:
        """Draw the shares of false pairs, and then for each input whether its output is CORE, NEAR or FAR."""
        if self.at_large is None:
            return np.full(len(self._inputs), CORE)
        outputs = invert(values.holder)
        locality, near, far = weigher.if_false(self._inputs, outputs)
        links = self.false_pairs.chain(values.false_pairs)
        ratios = links.work.ratios
        ratios[:, CORE] = weigher.if_true(self._inputs, outputs).clip(far / _LARGEST, far * _LARGEST) / far
        ratios[:, NEAR] = locality * near.clip(max=far * _LARGEST) / far
        ratios[:, FAR] = 1 - locality + 1 / _LARGEST
        self._draw_sources(1, links, Stream(random))
        return links.work.source

    def _fill(self, values: CompletionValues, sources: np.ndarray) -> None:
        layout = self.layout
        inputs = self._inputs
        outputs = invert(values.holder)
        own = columns = columns_at(layout, self.levels, inputs, outputs)
        near = sources == NEAR
        if near.any():
            columns = own.copy()
            columns[near] = columns_at(layout, self.levels, len(inputs) + self.sides.group[near], outputs[near])
        for step, variable, first in zip(self.steps, layout.variable, layout.first_entry, strict=False):
            if variable < layout.num_inputs:
                step.fill(layout, first + self.levels[:, variable], own, self.sides.real, np.zeros_like(near))
            else:
                step.fill(layout, first + self.levels[outputs, variable], columns, sources != FAR, near)


class CompletionGivenLinks:
    """As `SamplerGivenLinks`, for a linker's pairs. Its matchings hold only true links, so no pair in them is false."""

    _weigher: Weigher

    def __init__(self, whole: CompletionSampler) -> None:
        self._whole = whole
        self._each = np.arange(len(whole.levels))
        self.holder = self._each.copy()

    def start(self, values: CompletionValues, matching: np.ndarray, random: Generator) -> None:
        values.scores[:] = random.standard_normal(len(values.scores))
        self.prepare(values)
        for _ in range(SETTLING_STEPS):
            self._draw(values, matching, random)
            self._whole.settle_noise(values)
            self.prepare(values)

    def sweep(self, values: CompletionValues, matching: np.ndarray, random: Generator) -> None:
        self._draw(values, matching, random)
        self.prepare(values)

    def prepare(self, values: CompletionValues) -> None:
        self._weigher = self._whole.weigher(values)
        _, _, self._at_large = self._weigher.if_false(self._each, self._each)

    def ratios(self, values: CompletionValues, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """f / g for some pairs, at the `values` that were prepared."""
        return self._weigher.if_true(inputs, outputs) / self._at_large[outputs]

    def _draw(self, values: CompletionValues, matching: np.ndarray, random: Generator) -> None:
        self.holder[:] = invert(matching)
        self._whole.draw_cells(self._weigher, values, random)
        self._whole.draw_regressions(values, np.where(self._whole.sides.real, CORE, FAR), random)
