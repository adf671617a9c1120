"""Sweeps for right-censored outputs: one regression for the event's time and one for that of censoring.

They share the matching, and whether each pair is false. Given those, each is updated as a single one is. An output
shows one time and only a bound on the other. A score drawn above that bound would suit its present input so well that
no swap was accepted, so the sources and the swaps always sum the scores out.

The censoring's `RATE` is the share of true pairs whose source is FAR for that time alone. Its `LOCALITY` is 1 or 0.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import compiled
from pyro_shuffle.ops.linking import means, pairs, scores
from pyro_shuffle.ops.linking.arrays import (
    CORE,
    FAR,
    NEAR,
    RATE,
    TAIL,
    Effects,
    Inputs,
    Outputs,
    Priors,
    Values,
    Work,
)
from pyro_shuffle.ops.linking.draws import normal_mass
from pyro_shuffle.ops.linking.effects import SHIFTS, draw_effects
from pyro_shuffle.ops.linking.settling import settle_noise
from pyro_shuffle.ops.linking.sweep import (
    CHOOSING_SWEEPS,
    SETTLING_STEPS,
    START_ROUNDS,
    Sampler,
    draw_regression,
    pair_scores,
    reflect,
)

ROUNDS = 2
"""Of swaps in a sweep."""

_FLOOR = 1e-70  # of one time's likelihood ratio in a swap, so that a product of four cannot underflow
_TINY = 1e-300
# Columns of the table of outputs.
_LOW, _HIGH, _LOG_FACTOR, _FACTOR = range(4)


class Time(NamedTuple):
    """All that belongs to one of the two regressions."""

    outputs: Outputs
    priors: Priors
    values: Values
    work: Work


class BothValues(NamedTuple):
    """The state of one chain. The two share their `holder`."""

    event: Values
    censoring: Values


@compiled
def _joint_ratios(of_event: np.ndarray, of_censoring: np.ndarray, at_random: float) -> np.ndarray:
    """`source_ratios` for both times, by the event's source."""
    ratios = of_event.copy()
    for row in range(len(ratios)):
        if_true = (1 - at_random) * of_censoring[row, CORE] + at_random
        ratios[row, CORE] = of_event[row, CORE] * if_true + _TINY
        ratios[row, TAIL] *= if_true
        ratios[row, NEAR] *= of_censoring[row, NEAR]
    return ratios


@compiled
def _draw_share_at_random(
    inputs: Inputs, event: Time, censoring: Time, of_event: np.ndarray, of_censoring: np.ndarray, random: Generator
) -> None:
    """A slice step with the sources summed out. A row's likelihood is a mixture of those at the shares 0 and 1."""
    odds = pairs.false_odds(inputs, event.values)
    evidence = np.full(len(odds), 0.5)  # says nothing
    for row in range(len(odds)):
        if inputs.real[row]:
            true = of_event[row, CORE] + of_event[row, TAIL]
            false = of_event[row, NEAR] * of_censoring[row, NEAR] + of_event[row, FAR]
            false *= odds[row] * inputs.doubtful[row]
            at_zero = true * of_censoring[row, CORE] + false
            evidence[row] = at_zero / (at_zero + true + false)
    pairs.draw_mixture_share(censoring.priors, censoring.values, np.int64(RATE), evidence, random)


@compiled
def _draw_sources(inputs: Inputs, event: Time, censoring: Time, random: Generator) -> None:
    """The shares of all the sources, and then both of each input's."""
    of_event = pairs.source_ratios(inputs, event.outputs, event.values, event.work, np.bool_(True))
    of_censoring = pairs.source_ratios(inputs, censoring.outputs, censoring.values, censoring.work, np.bool_(True))
    if censoring.priors.free[RATE]:
        _draw_share_at_random(inputs, event, censoring, of_event, of_censoring, random)
    at_random = censoring.values.scalars[RATE]
    ratios = _joint_ratios(of_event, of_censoring, at_random)
    pairs.draw_shares_and_sources(inputs, event.priors, event.values, event.work, ratios, random)
    for row in range(len(ratios)):
        source = event.work.source[row]
        if source < NEAR:
            total = (1 - at_random) * of_censoring[row, CORE] + at_random
            source = FAR if random.random() * total < at_random else CORE
        censoring.work.source[row] = source


@compiled
def _output_table(time: Time) -> np.ndarray:
    """(N, 4), by position: the warped ends of its interval, and what turns its likelihood into a ratio to FAR's."""
    outputs = time.outputs
    lines = scores.warp_lines(time.values.warp)
    table = np.zeros((len(outputs.seen), 4))
    for position in range(len(table)):
        lower = outputs.lower[position]
        upper = outputs.upper[position]
        table[position, _LOW] = scores.warped(lower, lines)
        table[position, _HIGH] = scores.warped(upper, lines)
        if lower < upper:
            table[position, _FACTOR] = 1 / normal_mass(lower, upper)
        else:
            table[position, _LOG_FACTOR] = lines[2, scores.piece_of(lower)] + lower**2 / 2
    return table


@compiled
def _ratio(table: np.ndarray, position: int, mean: float, inverse_sd: float) -> float:
    """The likelihood of one time of a seen output at an input, over that of FAR."""
    if inverse_sd == 0:
        return 1.0
    low = (table[position, _LOW] - mean) * inverse_sd
    if table[position, _FACTOR] == 0:
        return inverse_sd * math.exp(table[position, _LOG_FACTOR] - low**2 / 2) + _FLOOR
    return table[position, _FACTOR] * normal_mass(low, (table[position, _HIGH] - mean) * inverse_sd) + _FLOOR


@compiled
def _swap(inputs: Inputs, event: Time, censoring: Time, rounds: int, random: Generator) -> None:
    """Metropolis swaps given the sources, with the proposals of `pairs.swap`."""
    holder = event.values.holder
    seen = event.outputs.seen
    starts = event.outputs.starts
    event_table = _output_table(event)
    censoring_table = _output_table(censoring)
    event_means, event_inverse_sds = scores.source_normals(inputs, event.values, event.work)
    censoring_means, censoring_inverse_sds = scores.source_normals(inputs, censoring.values, censoring.work)

    def likelihood(position: int, row: int) -> float:
        if not seen[position]:
            return 1.0
        of_event = _ratio(event_table, position, event_means[row], event_inverse_sds[row])
        return of_event * _ratio(censoring_table, position, censoring_means[row], censoring_inverse_sds[row])

    now = np.empty(len(holder))
    for position in range(len(holder)):
        now[position] = likelihood(position, holder[position])
    for index in range(len(starts) - 1):
        start = starts[index]
        end = starts[index + 1]
        for turn in range(rounds if end - start > 1 else 0):
            for a in range(start, end):
                b = pairs.partner(a, start, end, turn, random.random())
                if a == b:
                    continue
                at_a = likelihood(a, holder[b])
                at_b = likelihood(b, holder[a])
                if at_a * at_b > random.random() * now[a] * now[b]:
                    holder[a], holder[b] = holder[b], holder[a]
                    now[a] = at_a
                    now[b] = at_b


@compiled
def _sweeps(
    inputs: Inputs, effects: Effects | None, event: Time, censoring: Time, count: int, rounds: int, random: Generator
) -> None:
    for sweep in range(count):
        _draw_sources(inputs, event, censoring, random)
        if rounds:
            _swap(inputs, event, censoring, rounds, random)
        for time in (event, censoring):
            outputs, priors, values, work = time
            scores.draw_tied_scores(inputs, outputs, values, work, random)
            draw_regression(inputs, outputs, priors, values, work, random)
            if effects is not None:
                draw_effects(inputs, outputs, effects, priors, values, work, sweep % SHIFTS == 0, random)
                means.compute_means(inputs, values, work)


class CensoredSampler:
    """As `Sampler`, given one for each time. Those have the same inputs and effects."""

    def __init__(self, event: Sampler, censoring: Sampler) -> None:
        self.event = event
        self.censoring = censoring
        self.inputs = event.inputs

    def run(self, values: BothValues, sweeps: int, random: Generator) -> None:
        rounds = ROUNDS if self.event.has_swaps else 0
        _sweeps(self.inputs, self.event.effects, *self._prepared(values), sweeps, rounds, random)

    def start(self, values: BothValues, random: Generator) -> np.ndarray | None:
        event_centre, is_open = self.event.draw_from_group_means(values.event, random)
        censoring_centre = self.censoring.draw_from_group_means(values.censoring, random)[0]
        self._settle(values, random)
        if not is_open:
            return None
        self.run(values, CHOOSING_SWEEPS, random)
        return np.stack([event_centre, censoring_centre])

    def mirror(self, values: BothValues, centres: np.ndarray, random: Generator) -> None:
        for own, centre in zip(values, centres, strict=True):
            reflect(own, centre)
        self._settle(values, random)

    def score(self, values: BothValues) -> tuple[np.ndarray, np.ndarray]:
        of_event, of_censoring = (
            pairs.source_ratios(self.inputs, time.outputs, time.values, time.work, True)
            for time in self._prepared(values)
        )
        ratios = _joint_ratios(of_event, of_censoring, values.censoring.scalars[RATE])
        return pair_scores(self.inputs, values.event, ratios)

    def _settle(self, values: BothValues, random: Generator) -> None:
        times = self._prepared(values)
        _swap(self.inputs, *times, START_ROUNDS, random)
        for _ in range(SETTLING_STEPS):
            self.run(values, 1, random)
            for time in times:
                settle_noise(self.inputs, *time)

    def _prepared(self, values: BothValues) -> tuple[Time, Time]:
        times = []
        for sampler, own in ((self.event, values.event), (self.censoring, values.censoring)):
            sampler.prepare(own)
            times.append(Time(sampler.outputs, sampler.priors, own, sampler.work))
        return times[0], times[1]
