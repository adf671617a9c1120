"""One regression of the completion model, whose columns change with the pairs and the missing cells."""

from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import compiled
from pyro_shuffle.ops.bundles import Bundle, Indices, Vector
from pyro_shuffle.ops.linking.arrays import SIGMA, TAIL_SCALE, TAIL_SHARE, Chain, Inputs, Outputs, Values
from pyro_shuffle.ops.linking.records import Layout, Regressions, set_warp
from pyro_shuffle.ops.linking.scores import warp_lines
from pyro_shuffle.ops.linking.sweep import Sampler


@dataclass(frozen=True, eq=False)
class _Chosen(Bundle):
    """Which of the model's columns fill the last of a step's terms."""

    columns: Indices
    weights: Vector  # that multiply them
    noise: Indices


class StepSampler:
    """One step's regression. `blank` has zeros at the end of its terms, where the `columns` and the `noise` go."""

    def __init__(self, blank: Sampler, columns: np.ndarray, weights: np.ndarray, noise: np.ndarray) -> None:
        self.blank = blank
        inputs = blank.inputs
        self._chosen = _Chosen.converted(columns, weights, noise if len(inputs.noise_terms) else noise[:0])
        own = {name: getattr(inputs, name).copy() for name in ("row_terms", "noise_terms", "noise_gram")}
        outputs = deepcopy(blank.outputs)
        effects = blank.effects and replace(blank.effects, columns=blank.effects.columns.copy())
        self.filled = Sampler(replace(inputs, **own), outputs, blank.priors, effects)

    def describe(self, values: Values, layout: Layout, regressions: Regressions, step: int) -> None:
        """Write what `values` determine into one step of `regressions`."""
        set_warp(layout, regressions, step, _describe(self.blank.prepare(values), self._chosen, regressions, step))

    def fill(
        self, layout: Layout, entries: np.ndarray, columns: np.ndarray, counted: np.ndarray, near: np.ndarray
    ) -> None:
        """By input: the step's `entries`, all the `columns`, whether the row counts, and whether a stand-in owns it."""
        blank = self.blank
        filled = self.filled
        _fill_terms(filled.inputs, blank.inputs, self._chosen, columns, near)
        _fill_outputs(filled.outputs, filled.inputs, layout, entries, counted)
        if blank.effects is not None and filled.effects is not None:
            filled.effects.columns[:] = blank.effects.columns * (blank.effects.of_groups[:, None] | ~near)

    def draw_from_group_means(self, values: Values, random: Generator) -> tuple[np.ndarray, bool]:
        """As for a `Sampler` whose outputs are shuffled."""
        filled = self.filled
        shuffled = replace(filled.outputs, starts=filled.outputs.starts[[0, -1]])
        return Sampler(filled.inputs, shuffled, filled.priors, filled.effects).draw_from_group_means(values, random)

    def mirror(self, values: Values, centre: np.ndarray) -> None:
        values.coef[:] = 2 * centre - values.coef


@compiled
def _describe(chain: Chain, chosen: _Chosen, regressions: Regressions, step: int) -> np.ndarray:
    """All but the warp, whose lines it gives."""
    inputs = chain.inputs
    values = chain.values
    work = chain.work
    rows, width = inputs.row_terms.shape
    known = width - len(chosen.columns)
    for row in range(rows):
        regressions.mean[step, row] = work.mean[row]
        regressions.spread[step, row] = work.spread[inputs.group[row]]
        regressions.inverse_sd[step, row] = work.inverse_sd[row]
    for group in range(len(work.spread)):
        typical = 0.0
        for k in range(known, width):
            typical += inputs.typical_terms[group, k] * values.coef[k]
        regressions.mean[step, rows + group] = work.stranger_mean[group] - work.spread[group] * typical
        regressions.spread[step, rows + group] = work.spread[group]
        regressions.inverse_sd[step, rows + group] = 1 / (values.scalars[SIGMA] * work.spread[group])
    regressions.coef[step].fill(0.0)
    for k in range(len(chosen.columns)):
        regressions.coef[step, chosen.columns[k]] += values.coef[known + k] * chosen.weights[k]
    for k in range(len(chosen.noise)):
        regressions.noise_coef[step, chosen.noise[k]] = values.noise_coef[k - len(chosen.noise)]
    regressions.tail[step, 0] = values.scalars[TAIL_SHARE]
    regressions.tail[step, 1] = values.scalars[TAIL_SCALE]
    return warp_lines(values.warp)


@compiled
def _fill_terms(inputs: Inputs, blank: Inputs, chosen: _Chosen, columns: np.ndarray, near: np.ndarray) -> None:
    """A row that is `near` has its group's typical terms."""
    known = inputs.row_terms.shape[1] - len(chosen.columns)
    known_noise = len(inputs.noise_terms) - len(chosen.noise)
    for row in range(len(columns)):
        terms = blank.typical_terms[blank.group[row]] if near[row] else blank.row_terms[row]
        for k in range(known):
            inputs.row_terms[row, k] = terms[k]
        for k in range(len(chosen.columns)):
            inputs.row_terms[row, known + k] = columns[row, chosen.columns[k]] * chosen.weights[k]
        for k in range(known_noise):
            inputs.noise_terms[k, row] = 0.0 if near[row] else blank.noise_terms[k, row]
        for k in range(len(chosen.noise)):
            inputs.noise_terms[known_noise + k, row] = columns[row, chosen.noise[k]]


@compiled
def _fill_outputs(outputs: Outputs, inputs: Inputs, layout: Layout, entries: np.ndarray, counted: np.ndarray) -> None:
    """And the noise terms' products over the rows that are then seen."""
    seen = outputs.seen
    count = 0
    for row in range(len(entries)):
        seen[row] = layout.seen[entries[row]] and counted[row]
        outputs.lower[row] = layout.lower[entries[row]] * seen[row]
        outputs.upper[row] = layout.upper[entries[row]] * seen[row]
        count += seen[row]
    terms = inputs.noise_terms
    for i in range(len(terms) + 1):
        for j in range(i + 1):
            total = 0.0
            for row in range(len(entries)):
                total += seen[row] * (terms[i - 1, row] if i else 1.0) * (terms[j - 1, row] if j else 1.0)
            inputs.noise_gram[i, j] = inputs.noise_gram[j, i] = total / max(count, 1)
