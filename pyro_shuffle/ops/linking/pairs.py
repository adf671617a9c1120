"""The pairs: where each input's output comes from, and the shares of those sources."""

import math

import numpy as np

from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._draws_numba import compiled, dot, slice_step
from pyro_shuffle.ops._steps_numba import Steps
from pyro_shuffle.ops.linking.arrays import CORE, FAR, LOCALITY, NEAR, RATE, TAIL, TAIL_SCALE, TAIL_SHARE, Chain
from pyro_shuffle.ops.linking.draws import draw_share, log_odds_of, normal_mass, share_at, tabulated
from pyro_shuffle.ops.linking.scores import warp_lines, warped

_TINY = 1e-300


@compiled
def compute_ratios(chain: Chain, has_scores: int) -> None:
    """A tied output counts by its present score if it has one, and otherwise by its interval's probability."""
    inputs = chain.inputs
    values = chain.values
    work = chain.work
    ratios = work.ratios
    lines = warp_lines(values.warp)
    tail_share = values.scalars[TAIL_SHARE]
    narrowing = 1 / values.scalars[TAIL_SCALE]
    for row in range(len(ratios)):
        group = inputs.group[row]
        locality = values.scalars[LOCALITY] if _may_be_near(chain, row) else 0.0
        mean = work.mean[row]
        inverse_sd = work.inverse_sd[row]
        stranger_mean = work.stranger_mean[group]
        stranger_inverse_sd = work.stranger_inverse_sd[group]
        core = tail = near = 1.0
        if not has_scores and work.lower[row] < work.upper[row]:
            mass = normal_mass(work.lower[row], work.upper[row])
            low = warped(work.lower[row], lines)
            high = warped(work.upper[row], lines)
            core = _interval(low, high, mean, inverse_sd) / mass
            if tail_share:
                tail = _interval(low, high, mean, inverse_sd * narrowing) / mass
            if locality:
                near = _interval(low, high, stranger_mean, stranger_inverse_sd) / mass
        elif work.seen[row]:
            value = work.warped[row]
            stretch = work.stretch[row]
            core = _density(value, stretch, mean, inverse_sd)
            if tail_share:
                tail = _density(value, stretch, mean, inverse_sd * narrowing)
            if locality:
                near = _density(value, stretch, stranger_mean, stranger_inverse_sd)
        ratios[row, CORE] = (1 - tail_share) * core + _TINY
        ratios[row, TAIL] = tail_share * tail
        ratios[row, NEAR] = locality * near
        ratios[row, FAR] = 1 - locality + _TINY


@compiled
def _interval(low: float, high: float, mean: float, inverse_sd: float) -> float:
    return normal_mass((low - mean) * inverse_sd, (high - mean) * inverse_sd)


@compiled
def _density(value: float, stretch: float, mean: float, inverse_sd: float) -> float:
    return inverse_sd * math.exp(stretch - ((value - mean) * inverse_sd) ** 2 / 2)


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
def compute_odds(chain: Chain) -> None:
    inputs = chain.inputs
    work = chain.work
    coef = chain.values.mismatch_coef
    if len(coef):
        for row in range(len(work.odds_ratios)):
            work.odds_ratios[row] = math.exp(dot(inputs.link_scores[row], coef))
        for row in range(len(work.reference_ratios)):
            work.reference_ratios[row] = math.exp(dot(inputs.reference_scores[row], coef))
    base = _base_odds(chain.values.scalars[RATE], work.reference_ratios, _mean_square(inputs.reference_scores, coef))
    for row in range(len(work.odds)):
        work.odds[row] = base * work.odds_ratios[row]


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
def draw_mixture_share(chain: Chain, place: int, random: Stream) -> None:
    """A slice step for a share, given the `evidence`."""
    evidence = chain.work.evidence
    scalars = chain.values.scalars
    bounds = chain.priors.bounds[place]
    # Only the rate differs from row to row.
    odds_ratios = chain.work.odds_ratios if place == RATE else np.ones(len(evidence))
    variance = _mean_square(chain.inputs.reference_scores, chain.values.mismatch_coef) if place == RATE else 0.0
    given = (chain.priors.tables[place], bounds, chain.work.reference_ratios, variance, odds_ratios, evidence)
    now = log_odds_of(scalars[place], bounds)
    scalars[place] = share_at(slice_step(_rate_density, given, now, 3.0 if place == RATE else 4.0, random), bounds)


@compiled
def _mismatch_coef_density(value: float, given: tuple) -> float:
    chain, index = given
    prior = chain.priors.mismatch_coef
    chain.values.mismatch_coef[index] = value
    compute_odds(chain)
    log_prior = -(((value - prior[0, index]) / prior[1, index]) ** 2) / 2
    return log_prior + _links_log_likelihood(1.0, chain.work.odds, chain.work.evidence)


@compiled
def _draw_mismatch_coef(chain: Chain, random: Stream) -> None:
    coef = chain.values.mismatch_coef
    index = int(random.random() * len(coef))
    width = chain.priors.mismatch_coef[1, index]
    coef[index] = slice_step(_mismatch_coef_density, (chain, index), coef[index], width, random)


@compiled
def _rate_evidence(chain: Chain) -> None:
    evidence = chain.work.evidence
    ratios = chain.work.ratios
    for row in range(len(ratios)):
        evidence[row] = 0.5  # says nothing
        if chain.inputs.doubtful[row] and chain.inputs.real[row]:
            true = ratios[row, CORE] + ratios[row, TAIL]
            evidence[row] = true / (true + ratios[row, NEAR] + ratios[row, FAR])


@compiled
def _may_be_near(chain: Chain, row: int) -> bool:
    inputs = chain.inputs
    return inputs.known_group[inputs.group[row]] and (inputs.doubtful[row] or not inputs.real[row])


@compiled
def _locality_evidence(chain: Chain) -> None:
    """It takes the share out of the ratios, and `_follow_locality` puts the new one in."""
    evidence = chain.work.evidence
    ratios = chain.work.ratios
    real = chain.inputs.real
    for row in range(len(ratios)):
        evidence[row] = 0.5  # says nothing
        if _may_be_near(chain, row):
            true = ratios[row, CORE] + ratios[row, TAIL] if real[row] else 0.0
            false = chain.work.odds[row] if real[row] else 1.0
            ratios[row, NEAR] /= chain.values.scalars[LOCALITY]
            evidence[row] = (true + false) / (2 * true + false * (1 + ratios[row, NEAR]))


@compiled
def _follow_locality(chain: Chain) -> None:
    ratios = chain.work.ratios
    new = chain.values.scalars[LOCALITY]
    for row in range(len(ratios)):
        if _may_be_near(chain, row):
            ratios[row, NEAR] *= new
            ratios[row, FAR] = 1 - new + _TINY


@compiled
def draw_sources(chain: Chain, random: Stream) -> None:
    inputs = chain.inputs
    ratios = chain.work.ratios
    for row in range(len(ratios)):
        true = 1.0 if inputs.real[row] else 0.0
        false = chain.work.odds[row] * inputs.doubtful[row] if inputs.real[row] else 1.0
        core = true * ratios[row, CORE]
        up_to_tail = core + true * ratios[row, TAIL]
        up_to_near = up_to_tail + false * ratios[row, NEAR]
        place = random.random() * (up_to_near + false * ratios[row, FAR])
        chain.work.source[row] = int(place >= core) + int(place >= up_to_tail) + int(place >= up_to_near)


@compiled
def _draw_tail_share(chain: Chain, random: Stream) -> None:
    """The share of true pairs in the tail, given the sources."""
    source = chain.work.source
    hits = 0
    misses = 0
    for row in range(len(source)):
        hits += source[row] == TAIL
        misses += source[row] == CORE
    scalars = chain.values.scalars
    table = chain.priors.tables[TAIL_SHARE]
    scalars[TAIL_SHARE] = draw_share(scalars[TAIL_SHARE], table, chain.priors.bounds[TAIL_SHARE], hits, misses, random)


def odds_steps(chain: Chain) -> Steps:
    if chain.has(RATE):
        yield compute_odds, chain


def source_steps(chain: Chain, random: Stream) -> Steps:
    """Given the ratios: the sources, and the shares of each kind.

    The rate of false pairs, one score's effect on it and the locality are drawn with the sources summed out.
    """
    free = chain.priors.free
    if chain.has(RATE):
        yield _rate_evidence, chain
        if free[RATE]:
            yield draw_mixture_share, chain, RATE, random
        if len(chain.values.mismatch_coef):
            yield _draw_mismatch_coef, chain, random
        yield compute_odds, chain
    if free[LOCALITY]:
        yield _locality_evidence, chain
        yield draw_mixture_share, chain, LOCALITY, random
        yield _follow_locality, chain
    yield draw_sources, chain, random
    if free[TAIL_SHARE]:
        yield _draw_tail_share, chain, random
