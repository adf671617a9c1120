"""Whole sweeps of one chain, its start, and its density.

The sampler is Gibbs with two kinds of auxiliary variable: each input's source, and each tied output's score. Every run
of sweeps draws them afresh given the `Values`, so those are the chain's whole state.
"""

from functools import cached_property

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import compiled, inlined
from pyro_shuffle.ops.linking import means, noise, pairs, repeats, scores, singles
from pyro_shuffle.ops.linking.arrays import (
    CORE,
    FAR,
    FIRST_TERM,
    GROUP_NOISE_SCALE,
    GROUP_SCALE,
    NEAR,
    TAIL,
    Effects,
    Inputs,
    Outputs,
    Priors,
    Values,
    Work,
)
from pyro_shuffle.ops.linking.effects import SHIFTS, compute_effects, draw_effects
from pyro_shuffle.ops.linking.settling import settle_noise

ROUNDS = 4
"""Of swaps in a sweep."""

_RELAXATION = -0.8  # a draw lands across its conditional mean from the last, which speeds up the slow directions
_START_DRAWS = 10
_DOUBTING_DRAWS = 40
_START_PASSES = 5  # over the single coefficients, for each of those draws
START_ROUNDS = 20
SETTLING_STEPS = 25
_OPEN = 0.35  # share of opposed draws from which a sign is open; it is 0.5 if the groups' means say nothing
CHOOSING_SWEEPS = 400  # in which a chain then takes one sign, so that its mirror image has the other


@inlined
def draw_regression(
    inputs: Inputs, outputs: Outputs, priors: Priors, values: Values, work: Work, random: Generator
) -> None:
    """The warp, the mean and the noise, given the matching, the sources and the scores."""
    if len(values.warp):
        scores.draw_warp(inputs, outputs, priors, values, work, random)
    if len(values.single_coef):
        singles.draw_singles(inputs, outputs, priors, values, work, _RELAXATION, random)
    means.draw_means(inputs, outputs, priors, values, work, _RELAXATION, np.bool_(True), random)
    if values.scalars[GROUP_NOISE_SCALE]:
        noise.draw_group_noise(inputs, outputs, priors, values, work, random)
        means.compute_means(inputs, values, work)
        noise.compute_noise(inputs, values, work)
    noise.draw_noise(inputs, outputs, priors, values, work, _RELAXATION, random)
    noise.compute_noise(inputs, values, work)


@compiled
def _sweeps(
    inputs: Inputs,
    outputs: Outputs,
    effects: Effects | None,
    priors: Priors,
    values: Values,
    work: Work,
    count: int,
    rounds: int,
    random: Generator,
) -> None:
    for sweep in range(count):
        # At first there are no scores for the tied outputs, so the sources are drawn with those integrated out.
        ratios = pairs.source_ratios(inputs, outputs, values, work, sweep == 0)
        pairs.draw_shares_and_sources(inputs, priors, values, work, ratios, random)
        scores.draw_tied_scores(inputs, outputs, values, work, random)
        if rounds:
            pairs.swap(inputs, outputs, values, work, rounds, random)
        draw_regression(inputs, outputs, priors, values, work, random)
        if effects is not None:
            if rounds and effects.repeated >= 0:
                repeats.trade(inputs, outputs, effects, priors, values, work, random)
            draw_effects(inputs, outputs, effects, priors, values, work, sweep % SHIFTS == 0, random)
            means.compute_means(inputs, values, work)


def pair_scores(inputs: Inputs, values: Values, ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By input: the log-likelihood of its output less that of FAR, and the chance that the pair is a true one."""
    odds = pairs.false_odds(inputs, values) * inputs.doubtful
    if_false = ratios[:, NEAR] + ratios[:, FAR]
    if_true = np.where(inputs.real, ratios[:, CORE] + ratios[:, TAIL], if_false)
    total = if_true + odds * if_false
    return np.log(total / (1 + odds)), if_true / total


def reflect(values: Values, centre: np.ndarray) -> None:
    """Reflect the coefficients through the `centre` that `Sampler.draw_from_group_means` gave."""
    single, joint = np.split(centre, [len(values.single_coef)])
    values.single_coef[:] = 2 * single - values.single_coef
    values.coef[:] = 2 * joint - values.coef


class Sampler:
    """Updates `Values` in place. It keeps nothing from one call to the next, so one serves all the chains."""

    def __init__(self, inputs: Inputs, outputs: Outputs, priors: Priors, effects: Effects | None = None) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.priors = priors
        self.effects = effects  # with None, numba does not even compile their steps
        rows, width = inputs.row_terms.shape
        groups = len(inputs.group_terms)
        self.has_swaps = len(outputs.starts) <= rows
        self.work = Work(
            source=np.zeros(rows, np.int64),
            mean=np.zeros(rows),
            inverse_sd=np.zeros(rows),
            row_offset=np.zeros(rows),
            group_offset=np.zeros(groups),
            single_parts=np.zeros((len(priors.single_starts) - 1, rows + groups)),
            single_total=np.zeros(rows + groups),
            stranger_mean=np.zeros(groups),
            stranger_inverse_sd=np.zeros(groups),
            score=np.zeros(rows),
            warped=np.zeros(rows),
            stretch=np.zeros(rows),
            scaled_terms=np.zeros((rows + groups, width + 1)),
        )

    def run(self, values: Values, sweeps: int, random: Generator) -> None:
        self.prepare(values)
        rounds = ROUNDS if self.has_swaps else 0
        _sweeps(self.inputs, self.outputs, self.effects, self.priors, values, self.work, sweeps, rounds, random)

    def start(self, values: Values, random: Generator) -> np.ndarray | None:
        """Draw the mean from the groups' means alone, and a matching and noise to suit it.

        That spreads wider than the posterior, and avoids modes in which the slopes within groups have the wrong sign.
        If the groups' means leave that sign open, it gives the centre of such draws of the coefficients.
        """
        centre, is_open = self.draw_from_group_means(values, random)
        self._settle(values, random)
        if not is_open:
            return None
        self.run(values, CHOOSING_SWEEPS, random)
        return centre

    def draw_from_group_means(self, values: Values, random: Generator) -> tuple[np.ndarray, bool]:
        """Draw the sources and the mean. Gives the centre of such coefficients, and whether their sign is open."""
        self.prepare(values)
        ratios = pairs.source_ratios(self.inputs, self.outputs, values, self.work, True)
        pairs.draw_sources(self.inputs, values, self.work, ratios, random)
        draws = self._draw_coef(values, _START_DRAWS, random)
        if self.has_swaps and self._share_opposed(draws) > 0:
            draws = self._draw_coef(values, _DOUBTING_DRAWS, random)
        return draws.mean(0), self.has_swaps and self._share_opposed(draws) >= _OPEN

    def _draw_coef(self, values: Values, count: int, random: Generator) -> np.ndarray:
        """(count, C + P), without regard to the matching."""
        draws = np.empty((count, len(values.single_coef) + len(values.coef)))
        for draw in draws:
            scores.draw_tied_scores(self.inputs, self.outputs, values, self.work, random)
            if len(values.single_coef):
                self._draw_singles(values, random)
            means.draw_means(self.inputs, self.outputs, self.priors, values, self.work, 0.0, not self.has_swaps, random)
            draw[:] = np.append(values.single_coef, values.coef)
        return draws

    def _draw_singles(self, values: Values, random: Generator) -> None:
        """Likewise. If there is a matching, they are fitted to the groups' means, with those effects summed out."""
        priors = self.priors
        if not self.has_swaps:
            singles.draw_singles(self.inputs, self.outputs, priors, values, self.work, 0.0, random)
            return
        weights, of_groups, _ = means.weighted_sums(self.inputs, self.outputs, values, self.work)
        weights /= 1 + values.scalars[GROUP_SCALE] ** 2 * weights
        residuals = of_groups[:, -1] - of_groups[:, :-1] @ values.coef
        counts = np.diff(priors.single_starts)
        sds = priors.single_sd * np.repeat(values.scalars[FIRST_TERM:][: len(counts)], counts)
        for _ in range(_START_PASSES):
            singles.draw_in_turn(self._single_means, weights, residuals, values.single_coef, sds, 0.0, random)
        singles.compute_singles(self.inputs, priors, values, self.work)

    @cached_property
    def _single_means(self) -> np.ndarray:
        """(C, G), over each group's real inputs."""
        inputs = self.inputs
        groups = len(inputs.group_terms)
        sums = [np.bincount(inputs.group, column[:-groups], groups) for column in inputs.single_terms]
        return np.array(sums) / np.bincount(inputs.group, inputs.real, groups).clip(min=1)

    def _share_opposed(self, draws: np.ndarray) -> float:
        """Of all pairs of `draws`, the share whose effects on the inputs are negatively related."""
        rows, width = self.inputs.row_terms.shape
        single, joint = np.split(draws, [len(self.inputs.single_terms)], 1)
        effects = joint[:, :width] @ self.inputs.row_terms.T
        if single.size:
            effects += single @ self.inputs.single_terms[:, :rows]
        return float((effects @ effects.T < 0).mean())

    def mirror(self, values: Values, centre: np.ndarray, random: Generator) -> None:
        """Turn one start into another, by reflecting its coefficients through the `centre` that `start` gave."""
        reflect(values, centre)
        self.prepare(values)
        self._settle(values, random)

    def _settle(self, values: Values, random: Generator) -> None:
        pairs.swap(self.inputs, self.outputs, values, self.work, START_ROUNDS, random)
        for _ in range(SETTLING_STEPS):
            self.run(values, 1, random)
            settle_noise(self.inputs, self.outputs, self.priors, values, self.work)

    def score(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """The `pair_scores` of the present matching."""
        self.prepare(values)
        return pair_scores(self.inputs, values, pairs.source_ratios(self.inputs, self.outputs, values, self.work, True))

    def prepare(self, values: Values) -> None:
        """Fill `work` with all that `values` determine."""
        if self.effects is not None:
            compute_effects(self.inputs, self.effects, values, self.work)
        if len(values.single_coef):
            singles.compute_singles(self.inputs, self.priors, values, self.work)
        means.compute_means(self.inputs, values, self.work)
        noise.compute_noise(self.inputs, values, self.work)
        self.work.score[:] = self.outputs.lower
        scores.apply_warp(self.outputs, values, self.work)
