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

from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._draws_numba import compiled
from pyro_shuffle.ops._steps_numba import Steps, Sweeps, run
from pyro_shuffle.ops.linking import pairs, scores
from pyro_shuffle.ops.linking.arrays import CORE, FAR, NEAR, RATE, TAIL, Chain, Effects, Values
from pyro_shuffle.ops.linking.draws import normal_mass
from pyro_shuffle.ops.linking.effects import effect_steps
from pyro_shuffle.ops.linking.settling import settle_noise
from pyro_shuffle.ops.linking.swaps import partner
from pyro_shuffle.ops.linking.sweep import (
    SETTLING_STEPS,
    START_ROUNDS,
    Sampler,
    choosing_sweeps,
    has_swaps,
    pair_scores,
    reflect,
    regression_steps,
)

ROUNDS = 2
"""Of swaps in a sweep."""

_FLOOR = 1e-70  # of one time's likelihood ratio in a swap, so that a product of four cannot underflow
_TINY = 1e-300
# Columns of the seats. The output's warped interval, and what turns its likelihood into a ratio to FAR's, come first.
_LOW, _HIGH, _LOG_FACTOR, _FACTOR, _MEAN, _INVERSE_SD = range(6)


class BothValues(NamedTuple):
    """The state of one chain. The two share their `holder`."""

    event: Values
    censoring: Values


@compiled
def _join_ratios(event: Chain, censoring: Chain) -> None:
    """Turn the event's ratios into those of both times."""
    ratios = event.work.ratios
    of_censoring = censoring.work.ratios
    at_random = censoring.values.scalars[RATE]
    for row in range(len(ratios)):
        if_true = (1 - at_random) * of_censoring[row, CORE] + at_random
        ratios[row, CORE] = ratios[row, CORE] * if_true + _TINY
        ratios[row, TAIL] *= if_true
        ratios[row, NEAR] *= of_censoring[row, NEAR]


@compiled
def _evidence_at_random(event: Chain, censoring: Chain) -> None:
    """With the sources summed out, a row's likelihood is a mixture of those at the shares 0 and 1."""
    of_event = event.work.ratios
    of_censoring = censoring.work.ratios
    evidence = censoring.work.evidence
    for row in range(len(evidence)):
        evidence[row] = 0.5  # says nothing
        if event.inputs.real[row]:
            true = of_event[row, CORE] + of_event[row, TAIL]
            false = of_event[row, NEAR] * of_censoring[row, NEAR] + of_event[row, FAR]
            false *= event.work.odds[row] * event.inputs.doubtful[row]
            at_zero = true * of_censoring[row, CORE] + false
            evidence[row] = at_zero / (at_zero + true + false)


@compiled
def _draw_censorings_sources(event: Chain, censoring: Chain, random: Stream) -> None:
    at_random = censoring.values.scalars[RATE]
    for row in range(len(event.work.source)):
        source = event.work.source[row]
        if source < NEAR:
            total = (1 - at_random) * censoring.work.ratios[row, CORE] + at_random
            source = FAR if random.random() * total < at_random else CORE
        censoring.work.source[row] = source


def source_steps(event: Chain, censoring: Chain, random: Stream) -> Steps:
    """The shares of all the sources, and then both of each input's."""
    yield pairs.compute_ratios, event, False
    yield pairs.compute_ratios, censoring, False
    if censoring.priors.free[RATE]:
        yield _evidence_at_random, event, censoring
        yield pairs.draw_mixture_share, censoring, RATE, random
    yield _join_ratios, event, censoring
    yield from pairs.source_steps(event, random)
    yield _draw_censorings_sources, event, censoring, random


@compiled
def _seat(time: Chain) -> None:
    work = time.work
    seats = work.seats
    lines = scores.warp_lines(time.values.warp)
    for row in range(len(seats)):
        position = work.position[row]
        lower = work.lower[row]
        upper = work.upper[row]
        seats[position, _LOW] = scores.warped(lower, lines)
        seats[position, _HIGH] = scores.warped(upper, lines)
        seats[position, _LOG_FACTOR] = lines[2, scores.piece_of(lower)] + lower**2 / 2
        seats[position, _FACTOR] = 1 / normal_mass(lower, upper) if lower < upper else 0.0
        seats[position, _MEAN], seats[position, _INVERSE_SD] = scores.source_normal(time, row)


@compiled
def _ratio(seats: np.ndarray, position: int, other: int) -> float:
    """The likelihood of one time of a seen output, at the input of an `other` position, over that of FAR."""
    mean = seats[other, _MEAN]
    inverse_sd = seats[other, _INVERSE_SD]
    if inverse_sd == 0:
        return 1.0
    low = (seats[position, _LOW] - mean) * inverse_sd
    if seats[position, _FACTOR] == 0:
        return inverse_sd * math.exp(seats[position, _LOG_FACTOR] - low**2 / 2) + _FLOOR
    return seats[position, _FACTOR] * normal_mass(low, (seats[position, _HIGH] - mean) * inverse_sd) + _FLOOR


@compiled
def _likelihood(event: Chain, censoring: Chain, position: int, other: int) -> float:
    if not event.outputs.seen[position]:
        return 1.0
    return _ratio(event.work.seats, position, other) * _ratio(censoring.work.seats, position, other)


@compiled
def _swap(event: Chain, censoring: Chain, rounds: int, random: Stream) -> None:
    holder = event.values.holder
    starts = event.outputs.starts
    now = np.empty(len(holder))
    for position in range(len(holder)):
        now[position] = _likelihood(event, censoring, position, position)
    for index in range(len(starts) - 1):
        start = starts[index]
        end = starts[index + 1]
        for turn in range(rounds if end - start > 1 else 0):
            for a in range(start, end):
                b = partner(a, start, end, turn, random.random())
                if a == b:
                    continue
                at_a = _likelihood(event, censoring, a, b)
                at_b = _likelihood(event, censoring, b, a)
                if at_a * at_b > random.random() * now[a] * now[b]:
                    holder[a], holder[b] = holder[b], holder[a]
                    now[a] = at_a
                    now[b] = at_b
                    for time in (event, censoring):
                        seats = time.work.seats
                        for k in range(_MEAN, _INVERSE_SD + 1):
                            seats[a, k], seats[b, k] = seats[b, k], seats[a, k]


def swap_steps(event: Chain, censoring: Chain, rounds: int, random: Stream) -> Steps:
    """Metropolis swaps given the sources, with the proposals of `swaps`. The tied scores must then be drawn again."""
    if has_swaps(event.outputs):
        yield _seat, event
        yield _seat, censoring
        yield _swap, event, censoring, rounds, random
        yield scores.hold, event, False
        yield scores.hold, censoring, False


def _sweep_steps(event: Chain, censoring: Chain, effects: Effects | None, random: Stream) -> Steps:
    yield from source_steps(event, censoring, random)
    yield from swap_steps(event, censoring, ROUNDS, random)
    for time in (event, censoring):
        yield scores.draw_tied_scores, time, random
        yield from regression_steps(time, random)
        yield from effect_steps(time, effects, random)


def _ratio_steps(event: Chain, censoring: Chain) -> Steps:
    yield pairs.compute_ratios, event, False
    yield pairs.compute_ratios, censoring, False
    yield _join_ratios, event, censoring


class CensoredSampler:
    """As `Sampler`, given one for each time. Those have the same inputs and effects."""

    def __init__(self, event: Sampler, censoring: Sampler) -> None:
        self.event = event
        self.censoring = censoring
        self.inputs = event.inputs
        self._sweeps = Sweeps(_sweep_steps)
        self._compute_ratios = Sweeps(_ratio_steps)

    def run(self, values: BothValues, sweeps: int, random: Generator) -> None:
        self._sweeps(sweeps, *self._prepared(values), self.event.effects, Stream(random))

    def start(self, values: BothValues, random: Generator) -> np.ndarray | None:
        event_centre, is_open = self.event.draw_from_group_means(values.event, random)
        censoring_centre = self.censoring.draw_from_group_means(values.censoring, random)[0]
        self._settle(values, random)
        if not is_open:
            return None
        self.run(values, choosing_sweeps(len(values.event.holder)), random)
        return np.stack([event_centre, censoring_centre])

    def mirror(self, values: BothValues, centres: np.ndarray, random: Generator) -> None:
        for own, centre in zip(values, centres, strict=True):
            reflect(own, centre)
        self._settle(values, random)

    def score(self, values: BothValues) -> tuple[np.ndarray, np.ndarray]:
        event, censoring = self._prepared(values)
        self._compute_ratios(1, event, censoring)
        return pair_scores(event)

    def _settle(self, values: BothValues, random: Generator) -> None:
        times = self._prepared(values)
        run(swap_steps(*times, START_ROUNDS, Stream(random)))
        for _ in range(SETTLING_STEPS):
            self.run(values, 1, random)
            for time in times:
                settle_noise(time)

    def _prepared(self, values: BothValues) -> tuple[Chain, Chain]:
        return self.event.prepare(values.event), self.censoring.prepare(values.censoring)
