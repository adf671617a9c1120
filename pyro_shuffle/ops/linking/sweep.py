"""Whole sweeps of one chain, its start, and its density.

The sampler is Gibbs with two kinds of auxiliary variable: each input's source, and each tied output's score. Every run
of sweeps draws them afresh given the `Values`, so those are the chain's whole state.

A sweep is a list of steps. So each step's loop is compiled once for all models, and only if a model has that step.
"""

from functools import cached_property, partial

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops import _lanes
from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._steps_numba import SWEEP, Steps, Sweeps, run
from pyro_shuffle.ops.linking import means, noise, pairs, repeats, scores, singles
from pyro_shuffle.ops.linking.arrays import (
    CORE,
    FAR,
    FIRST_TERM,
    GROUP_SCALE,
    NEAR,
    SIGMA,
    TAIL,
    Chain,
    Effects,
    Inputs,
    Outputs,
    Priors,
    Values,
    Work,
)
from pyro_shuffle.ops.linking.effects import compute_effects, effect_steps
from pyro_shuffle.ops.linking.products import padded
from pyro_shuffle.ops.linking.settling import settle_noise
from pyro_shuffle.ops.linking.swaps import swap_steps

ROUNDS = 4
"""Of swaps in a sweep."""

_START_DRAWS = 10
_DOUBTING_DRAWS = 40
_START_PASSES = 5  # over the single coefficients, for each of those draws
START_ROUNDS = 20
SETTLING_STEPS = 25
_OPEN = 0.35  # share of opposed draws from which a sign is open; it is 0.5 if the groups' means say nothing
_CHOOSING_SWEEPS = 400
_CHOOSING_ROWS = 10_000  # above which there are fewer
_FEWEST_CHOOSING = 40


def choosing_sweeps(rows: int) -> int:
    """In which a chain takes one of two open signs, so that its mirror image has the other.

    Until then chance can carry it across 0. The variance of its steps falls as 1 / rows, and so does the wait.
    """
    return min(max(_CHOOSING_SWEEPS * _CHOOSING_ROWS // rows, _FEWEST_CHOOSING), _CHOOSING_SWEEPS)


def has_swaps(outputs: Outputs) -> bool:
    return len(outputs.starts) <= len(outputs.seen)


def regression_steps(chain: Chain, random: Stream) -> Steps:
    """The warp, the mean and the noise, given the matching, the sources and the scores."""
    if len(chain.values.warp):
        yield scores.draw_warp, chain, random
    yield scores.apply_warp, chain
    yield from singles.single_steps(chain, True, random)
    yield from means.mean_steps(chain, True, True, random)
    yield from noise.noise_steps(chain, random)


def _sweep_steps(chain: Chain, effects: Effects | None, random: Stream, swaps: bool) -> Steps:
    # In the first sweep there are no scores for the tied outputs, so the sources are drawn with those integrated out.
    yield pairs.compute_ratios, chain, SWEEP
    yield from pairs.source_steps(chain, random)
    yield scores.draw_tied_scores, chain, random
    if swaps:
        yield from swap_steps(chain, ROUNDS, random)
    yield from regression_steps(chain, random)
    if swaps and effects is not None and effects.repeated >= 0:
        yield from repeats.trade_steps(chain, effects, random)
    yield from effect_steps(chain, effects, random)


def _preparing_steps(chain: Chain, effects: Effects | None) -> Steps:
    if effects is not None:
        yield compute_effects, chain, effects
    yield from pairs.odds_steps(chain)
    yield noise.compute_noise, chain
    yield means.compute_means, chain
    yield scores.hold, chain, False
    yield scores.apply_warp, chain


def pair_scores(chain: Chain) -> tuple[np.ndarray, np.ndarray]:
    """By input, from the ratios: its output's log-likelihood less that of FAR, and the chance that the pair is true."""
    inputs = chain.inputs
    ratios = chain.work.ratios
    odds = chain.work.odds * inputs.doubtful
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
    """Updates `Values` in place. No call depends on an earlier one, so one serves all the chains."""

    def __init__(self, inputs: Inputs, outputs: Outputs, priors: Priors, effects: Effects | None = None) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.priors = priors
        self.effects = effects
        rows = len(inputs.row_terms)
        groups = len(inputs.group_terms)
        size = 1 + priors.coef.shape[1]
        self.has_swaps = has_swaps(outputs)
        self._chain: Chain | None = None  # the last, which is slow to make
        self._sweeps = Sweeps(partial(_sweep_steps, swaps=self.has_swaps))
        self._prepare = Sweeps(_preparing_steps)
        self._compute_ratios = Sweeps(lambda chain: [(pairs.compute_ratios, chain, False)])
        self.work = Work(
            position=np.zeros(rows, np.int64),
            seen=np.zeros(rows, bool),
            lower=np.zeros(rows),
            upper=np.zeros(rows),
            score=np.zeros(rows),
            warped=np.zeros(rows),
            stretch=np.zeros(rows),
            source=np.zeros(rows, np.int64),
            ratios=np.zeros((rows, 4)),
            odds=np.zeros(rows),
            odds_ratios=np.ones(rows),
            reference_ratios=np.ones(len(inputs.reference_scores)),
            mean=np.zeros(rows),
            inverse_sd=np.zeros(rows),
            row_offset=np.zeros(rows),
            group_offset=np.zeros(groups),
            single_parts=np.zeros((len(priors.single_starts) - 1, rows + groups)),
            single_total=np.zeros(rows + groups),
            spread=np.ones(groups),
            stranger_mean=np.zeros(groups),
            stranger_inverse_sd=np.zeros(groups),
            group_weights=np.zeros(groups),
            group_means=np.zeros((groups, size)),
            products=np.zeros((padded(size), padded(size))),
            evidence=np.zeros(rows),
            weights=np.zeros(rows + groups),
            residuals=np.zeros(rows + groups),
            seated_scores=np.zeros(rows),
            seats=_lanes.empty(rows),
        )

    def run(self, values: Values, sweeps: int, random: Generator) -> None:
        self._sweeps(sweeps, self.prepare(values), self.effects, Stream(random))

    def start(self, values: Values, random: Generator) -> np.ndarray | None:
        """Draw the mean from the groups' means alone, and a matching and noise to suit it.

        That spreads wider than the posterior, and avoids modes in which the slopes within groups have the wrong sign.
        If the groups' means leave that sign open, it gives the centre of such draws of the coefficients.
        """
        centre, is_open = self.draw_from_group_means(values, random)
        self._settle(self.chain(values), random)
        if not is_open:
            return None
        self.run(values, choosing_sweeps(len(values.holder)), random)
        return centre

    def start_from_matching(self, values: Values, random: Generator) -> None:
        """Fit all else to the matching that `values` have."""
        sweeps = Sweeps(partial(_sweep_steps, swaps=False))
        for _ in range(SETTLING_STEPS):
            sweeps(1, self.prepare(values), self.effects, Stream(random))
            settle_noise(self.chain(values))

    def draw_from_group_means(self, values: Values, random: Generator) -> tuple[np.ndarray, bool]:
        """Draw the sources and the mean. Gives the centre of such coefficients, and whether their sign is open."""
        chain = self.prepare(values)
        stream = Stream(random)
        self._compute_ratios(1, chain)
        run([(pairs.draw_sources, chain, stream)])
        if self.has_swaps:  # a group's means depend on the matching unless its true pairs weigh alike
            work = self.work
            work.source[work.source == TAIL] = CORE
            work.inverse_sd[:] = 1 / (values.scalars[SIGMA] * work.spread[self.inputs.group])
        draws = self._draw_coef(chain, _START_DRAWS, stream)
        if self.has_swaps and self._share_opposed(draws) > 0:
            draws = self._draw_coef(chain, _DOUBTING_DRAWS, stream)
        return draws.mean(0), self.has_swaps and self._share_opposed(draws) >= _OPEN

    def _draw_coef(self, chain: Chain, count: int, random: Stream) -> np.ndarray:
        """(count, C + P), without regard to the matching."""
        values = chain.values
        draws = np.empty((count, len(values.single_coef) + len(values.coef)))
        for draw in draws:
            run([(scores.draw_tied_scores, chain, random)])
            if len(values.single_coef):
                self._draw_singles(chain, random)
            run(means.mean_steps(chain, False, not self.has_swaps, random))
            draw[:] = np.append(values.single_coef, values.coef)
        return draws

    def _draw_singles(self, chain: Chain, random: Stream) -> None:
        """Likewise. If there is a matching, they are fitted to the groups' means, with those effects summed out."""
        priors = self.priors
        values = chain.values
        if not self.has_swaps:
            run(singles.single_steps(chain, False, random))
            return
        run(means.weighing_steps(chain, False))
        work = chain.work
        weights = work.group_weights / (1 + values.scalars[GROUP_SCALE] ** 2 * work.group_weights)
        residuals = work.group_means[:, 0] - work.group_means[:, 1:] @ values.coef
        counts = np.diff(priors.single_starts)
        sds = priors.single_sd * np.repeat(values.scalars[FIRST_TERM:][: len(counts)], counts)
        for _ in range(_START_PASSES):
            singles.draw_in_turn(self._single_means, weights, residuals, values.single_coef, sds, 0.0, random)
        singles.compute_singles(chain)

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
        self._settle(self.prepare(values), random)

    def _settle(self, chain: Chain, random: Generator) -> None:
        if self.has_swaps:
            run(swap_steps(chain, START_ROUNDS, Stream(random)))
        for _ in range(SETTLING_STEPS):
            self.run(chain.values, 1, random)
            settle_noise(chain)

    def score(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """The `pair_scores` of the present matching."""
        chain = self.prepare(values)
        self._compute_ratios(1, chain)
        return pair_scores(chain)

    def chain(self, values: Values) -> Chain:
        if self._chain is None or self._chain.values is not values:
            self._chain = Chain(self.inputs, self.outputs, self.priors, values, self.work)
        return self._chain

    def prepare(self, values: Values) -> Chain:
        """Their chain, with `work` filled with all that they determine."""
        chain = self.chain(values)
        if len(values.single_coef):
            singles.compute_singles(chain)
        self._prepare(1, chain, self.effects)
        return chain
