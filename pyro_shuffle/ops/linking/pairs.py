"""The pairs: where each input's output comes from, the rate of false pairs, and swaps within groups."""

import math

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import compiled, dot, inlined, slice_step
from pyro_shuffle.ops.linking.arrays import (
    CORE,
    FAR,
    LOCALITY,
    NEAR,
    RATE,
    TAIL,
    TAIL_SCALE,
    TAIL_SHARE,
    Inputs,
    Outputs,
    Priors,
    Values,
    Work,
)
from pyro_shuffle.ops.linking.draws import draw_share, log_odds_of, normal_mass, share_at, tabulated
from pyro_shuffle.ops.linking.scores import source_normals, warp_lines, warped

_TINY = 1e-300


@compiled
def source_ratios(inputs: Inputs, outputs: Outputs, values: Values, work: Work, intervals: bool) -> np.ndarray:
    """(N, 4), by input: each source's share among true, or false, pairs times its likelihood over that of FAR.

    With `intervals`, a tied output counts by its interval's probability. Otherwise it counts by its present score.
    """
    ratios = np.empty((len(work.score), 4))
    lines = warp_lines(values.warp)
    tail_share = values.scalars[TAIL_SHARE]
    narrowing = 1 / values.scalars[TAIL_SCALE]
    for position in range(len(ratios)):
        row = values.holder[position]
        group = inputs.group[row]
        may_be_false = inputs.doubtful[row] or not inputs.real[row]
        locality = values.scalars[LOCALITY] if may_be_false and inputs.known_group[group] else 0.0
        mean = work.mean[row]
        inverse_sd = work.inverse_sd[row]
        stranger_mean = work.stranger_mean[group]
        stranger_inverse_sd = work.stranger_inverse_sd[group]
        core = tail = near = 1.0
        if intervals and outputs.lower[position] < outputs.upper[position]:
            mass = normal_mass(outputs.lower[position], outputs.upper[position])
            low = warped(outputs.lower[position], lines)
            high = warped(outputs.upper[position], lines)
            core = _interval(low, high, mean, inverse_sd) / mass
            if tail_share:
                tail = _interval(low, high, mean, inverse_sd * narrowing) / mass
            if locality:
                near = _interval(low, high, stranger_mean, stranger_inverse_sd) / mass
        elif outputs.seen[position]:
            value = work.warped[position]
            stretch = work.stretch[position]
            core = _density(value, stretch, mean, inverse_sd)
            if tail_share:
                tail = _density(value, stretch, mean, inverse_sd * narrowing)
            if locality:
                near = _density(value, stretch, stranger_mean, stranger_inverse_sd)
        ratios[row, CORE] = (1 - tail_share) * core + _TINY
        ratios[row, TAIL] = tail_share * tail
        ratios[row, NEAR] = locality * near
        ratios[row, FAR] = 1 - locality + _TINY
    return ratios


@compiled
def _interval(low: float, high: float, mean: float, inverse_sd: float) -> float:
    return normal_mass((low - mean) * inverse_sd, (high - mean) * inverse_sd)


@compiled
def _density(value: float, stretch: float, mean: float, inverse_sd: float) -> float:
    return inverse_sd * math.exp(stretch - ((value - mean) * inverse_sd) ** 2 / 2)


@compiled
def _odds_ratios(scores: np.ndarray, coef: np.ndarray) -> np.ndarray:
    ratios = np.ones(len(scores))
    if len(coef):
        for row in range(len(scores)):
            ratios[row] = math.exp(dot(scores[row], coef))
    return ratios


@compiled
def _base_odds(rate: float, reference: np.ndarray, variance: float) -> float:
    """The odds of a false pair at the mean score, by the Newton steps of `models.mismatch`."""
    if variance == 0:
        return rate / (1 - rate)
    wanted = math.log(rate / (1 - rate))
    width = math.sqrt(1 + 0.39 * variance)
    level = wanted * width
    for _ in range(4):
        odds = math.exp(level)
        total = 0.0
        spread = 0.0
        for row in range(len(reference)):
            right = 1 / (1 + odds * reference[row])
            total += odds * reference[row] * right
            spread += odds * reference[row] * right**2
        mean = min(max(total / len(reference), 1e-12), 1 - 1e-6)
        slope = spread / len(reference) / (mean * (1 - mean))
        level += (wanted - math.log(mean / (1 - mean))) / max(slope, 0.5 / width)
    return math.exp(level)


@compiled
def _mean_square(scores: np.ndarray, coef: np.ndarray) -> float:
    total = 0.0
    for row in range(len(scores)):
        total += dot(scores[row], coef) ** 2
    return total / max(len(scores), 1)


@compiled
def false_odds(inputs: Inputs, values: Values) -> np.ndarray:
    """(N,): the prior odds that each doubtful pair is false."""
    coef = values.mismatch_coef
    odds = _odds_ratios(inputs.link_scores, coef)
    reference = inputs.reference_scores
    rate = values.scalars[RATE]
    base = _base_odds(rate, _odds_ratios(reference, coef), _mean_square(reference, coef)) if rate else 0.0
    for row in range(len(odds)):
        odds[row] *= base
    return odds


@compiled
def _links_log_likelihood(base: float, odds_ratios: np.ndarray, evidence: np.ndarray) -> float:
    """Σ log((1 - ρ) e + ρ), less a constant. `evidence` is e / (1 + e), for the likelihood ratio e of a true pair."""
    total = 0.0
    for start in range(0, len(evidence), 16):  # a product of 16 factors saves logarithms, and cannot underflow
        product = 1.0
        for row in range(start, min(start + 16, len(evidence))):
            odds = base * odds_ratios[row]
            product *= (evidence[row] + odds * (1 - evidence[row])) / (1 + odds)
        total += math.log(product)
    return total


@compiled
def _rate_density(log_odds: float, given: tuple) -> float:
    table, bounds, reference, variance, odds_ratios, evidence = given
    base = _base_odds(share_at(log_odds, bounds), reference, variance)
    return tabulated(table, log_odds) + _links_log_likelihood(base, odds_ratios, evidence)


@compiled
def _mismatch_coef_density(value: float, given: tuple) -> float:
    index, prior, inputs, values, evidence = given
    values.mismatch_coef[index] = value
    log_prior = -(((value - prior[0, index]) / prior[1, index]) ** 2) / 2
    return log_prior + _links_log_likelihood(1.0, false_odds(inputs, values), evidence)


@compiled
def draw_rate(inputs: Inputs, priors: Priors, values: Values, ratios: np.ndarray, random: Generator) -> None:
    """Slice steps for the rate of false pairs and for one score's effect on it, with the sources summed out."""
    evidence = np.full(len(ratios), 0.5)  # says nothing
    for row in range(len(ratios)):
        if inputs.doubtful[row] and inputs.real[row]:
            true = ratios[row, CORE] + ratios[row, TAIL]
            evidence[row] = true / (true + ratios[row, NEAR] + ratios[row, FAR])
    coef = values.mismatch_coef
    if priors.free[RATE]:
        bounds = priors.bounds[RATE]
        reference = _odds_ratios(inputs.reference_scores, coef)
        variance = _mean_square(inputs.reference_scores, coef)
        given = (priors.tables[RATE], bounds, reference, variance, _odds_ratios(inputs.link_scores, coef), evidence)
        now = log_odds_of(values.scalars[RATE], bounds)
        values.scalars[RATE] = share_at(slice_step(_rate_density, given, now, 3.0, random), bounds)
    if len(coef):
        index = int(random.random() * len(coef))
        others = (index, priors.mismatch_coef, inputs, values, evidence)
        coef[index] = slice_step(_mismatch_coef_density, others, coef[index], priors.mismatch_coef[1, index], random)


@compiled
def draw_mixture_share(priors: Priors, values: Values, place: int, evidence: np.ndarray, random: Generator) -> None:
    """A slice step for a share. `evidence` is each row's likelihood at the share 0, over its sum with that at 1."""
    bounds = priors.bounds[place]
    given = (priors.tables[place], bounds, np.ones(0), 0.0, np.ones(len(evidence)), evidence)
    now = log_odds_of(values.scalars[place], bounds)
    values.scalars[place] = share_at(slice_step(_rate_density, given, now, 4.0, random), bounds)


@compiled
def draw_locality(inputs: Inputs, priors: Priors, values: Values, ratios: np.ndarray, random: Generator) -> None:
    """A slice step for the share of false pairs that resemble their group, with the sources summed out.

    A row's likelihood is a mixture of those at the shares 0 and 1, as it is for the rate. `ratios` follow the step.
    """
    old = values.scalars[LOCALITY]
    odds = false_odds(inputs, values)
    evidence = np.full(len(ratios), 0.5)  # says nothing
    counted = np.zeros(len(ratios), np.bool_)
    for row in range(len(ratios)):
        counted[row] = inputs.known_group[inputs.group[row]] and (inputs.doubtful[row] or not inputs.real[row])
        if counted[row]:
            true = ratios[row, CORE] + ratios[row, TAIL] if inputs.real[row] else 0.0
            false = odds[row] if inputs.real[row] else 1.0
            evidence[row] = (true + false) / (2 * true + false * (1 + ratios[row, NEAR] / old))
    draw_mixture_share(priors, values, np.int64(LOCALITY), evidence, random)
    new = values.scalars[LOCALITY]
    for row in range(len(ratios)):
        if counted[row]:
            ratios[row, NEAR] *= new / old
            ratios[row, FAR] = 1 - new + _TINY


@compiled
def draw_sources(inputs: Inputs, values: Values, work: Work, ratios: np.ndarray, random: Generator) -> None:
    odds = false_odds(inputs, values)
    for row in range(len(ratios)):
        true = 1.0 if inputs.real[row] else 0.0
        false = odds[row] * inputs.doubtful[row] if inputs.real[row] else 1.0
        core = true * ratios[row, CORE]
        up_to_tail = core + true * ratios[row, TAIL]
        up_to_near = up_to_tail + false * ratios[row, NEAR]
        place = random.random() * (up_to_near + false * ratios[row, FAR])
        work.source[row] = int(place >= core) + int(place >= up_to_tail) + int(place >= up_to_near)


@compiled
def draw_tail_share(priors: Priors, values: Values, work: Work, random: Generator) -> None:
    """The share of true pairs in the tail, given the sources."""
    counts = np.zeros(4, np.int64)
    for row in range(len(work.source)):
        counts[work.source[row]] += 1
    now = values.scalars[TAIL_SHARE]
    table = priors.tables[TAIL_SHARE]
    values.scalars[TAIL_SHARE] = draw_share(now, table, priors.bounds[TAIL_SHARE], counts[TAIL], counts[CORE], random)


@inlined
def draw_shares_and_sources(
    inputs: Inputs, priors: Priors, values: Values, work: Work, ratios: np.ndarray, random: Generator
) -> None:
    """All the steps that rest on `source_ratios`."""
    if values.scalars[RATE]:
        draw_rate(inputs, priors, values, ratios, random)
    if priors.free[LOCALITY]:
        draw_locality(inputs, priors, values, ratios, random)
    draw_sources(inputs, values, work, ratios, random)
    if priors.free[TAIL_SHARE]:
        draw_tail_share(priors, values, work, random)


@inlined
def partner(position: int, start: int, end: int, turn: int, reach: float) -> int:
    """The position to swap with, for a uniform `reach`. Even turns pick any, and odd turns favour a near one."""
    size = end - start
    other = position + (1 + int(reach**3 * (size - 1)) if turn % 2 else int(reach * size))
    return other - size * (other >= end)


@compiled
def swap(inputs: Inputs, outputs: Outputs, values: Values, work: Work, rounds: int, random: Generator) -> None:
    """Metropolis swaps given the sources. Each round offers every output the input of another of its group.

    A small group has forgotten its matching sooner, and so gets at most one round for every two outputs.
    """
    # Given a seen output of warped score z, an input scores level + pull z - weight z² / 2 + counted · stretch.
    holder = values.holder
    of_input = np.zeros((len(holder), 4))
    of_output = np.zeros((len(holder), 4))
    means, inverse_sds = source_normals(inputs, values, work)
    for n in range(len(holder)):
        mean = means[n]
        inverse_sd = inverse_sds[n]
        if inverse_sd:
            of_input[n, 0] = -((mean * inverse_sd) ** 2) / 2
            of_input[n, 1] = mean * inverse_sd**2
            of_input[n, 2] = inverse_sd**2
            of_input[n, 3] = 1.0
        if outputs.seen[n]:
            of_output[n, 0] = 1.0
            of_output[n, 1] = work.warped[n]
            of_output[n, 2] = -(work.warped[n] ** 2) / 2
            of_output[n, 3] = work.stretch[n]
    if not outputs.seen.all():  # or else an input's own constant cancels
        for n in range(len(holder)):
            if of_input[n, 3]:
                of_input[n, 0] += math.log(of_input[n, 2]) / 2

    for index in range(len(outputs.starts) - 1):
        start = outputs.starts[index]
        end = outputs.starts[index + 1]
        for turn in range(min(rounds, (end - start + 1) // 2) if end - start > 1 else 0):
            for a in range(start, end):
                b = partner(a, start, end, turn, random.random())
                first = holder[a]
                second = holder[b]
                gain = 0.0
                for k in range(4):
                    gain += (of_input[first, k] - of_input[second, k]) * (of_output[b, k] - of_output[a, k])
                change = (second - first) * (gain > -random.standard_exponential())
                holder[a] = first + change
                holder[b] = second - change
