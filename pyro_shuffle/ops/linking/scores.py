"""The outputs' side: the warp of their normal scores, and the scores of tied outputs within their intervals."""

import math

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import compiled, slice_step
from pyro_shuffle.ops.linking.arrays import FAR, NEAR, TAIL, TAIL_SCALE, Inputs, Outputs, Priors, Values, Work
from pyro_shuffle.ops.linking.draws import truncated_normal
from pyro_shuffle.ops.linking.warp import KNOTS, PIECE_MOMENTS, WARP_BASIS

_FIRST_KNOT = KNOTS[0]
_KNOT_STEP = KNOTS[1] - KNOTS[0]
_LAST_PIECE = len(KNOTS)


@compiled
def warp_lines(warp: np.ndarray) -> np.ndarray:
    """(3, K): each piece's intercept, slope and log slope. A warped standard Normal has mean 0 and variance 1."""
    pieces = len(WARP_BASIS)
    lines = np.zeros((3, pieces))
    mean = 0.0
    square = 0.0
    for k in range(pieces):
        for m in range(len(warp)):
            lines[2, k] += WARP_BASIS[k, m] * warp[m]
        slope = math.exp(lines[2, k])
        level = lines[0, k - 1] + (lines[1, k - 1] - slope) * KNOTS[k - 1] if k else 0.0
        lines[0, k] = level
        lines[1, k] = slope
        moments = PIECE_MOMENTS[k]
        mean += level * moments[0] + slope * moments[1]
        square += level**2 * moments[0] + 2 * level * slope * moments[1] + slope**2 * moments[2]
    sd = math.sqrt(square - mean**2)
    for k in range(pieces):
        lines[0, k] = (lines[0, k] - mean) / sd
        lines[1, k] /= sd
        lines[2, k] -= math.log(sd)
    return lines


@compiled
def piece_of(score: float) -> int:
    return int(min(max((score - _FIRST_KNOT) / _KNOT_STEP + 1, 0.0), _LAST_PIECE))


@compiled
def warped(score: float, lines: np.ndarray) -> float:
    piece = piece_of(score)
    return lines[0, piece] + lines[1, piece] * score


@compiled
def source_normals(inputs: Inputs, values: Values, work: Work) -> tuple[np.ndarray, np.ndarray]:
    """The mean and 1 / sd of the warped score at each input, given its source. The latter is 0 for FAR."""
    means = work.mean.copy()
    inverse_sds = work.inverse_sd.copy()
    narrowing = 1 / values.scalars[TAIL_SCALE]
    for row in range(len(means)):
        source = work.source[row]
        inverse_sds[row] *= narrowing if source == TAIL else 1.0
        if source == NEAR:
            means[row] = work.stranger_mean[inputs.group[row]]
            inverse_sds[row] = work.stranger_inverse_sd[inputs.group[row]]
        elif source == FAR:
            inverse_sds[row] = 0.0
    return means, inverse_sds


@compiled
def apply_warp(outputs: Outputs, values: Values, work: Work) -> None:
    lines = warp_lines(values.warp)
    for position in range(len(work.score)):
        score = work.score[position]
        piece = piece_of(score)
        work.warped[position] = lines[0, piece] + lines[1, piece] * score
        work.stretch[position] = lines[2, piece] + score**2 / 2


@compiled
def draw_tied_scores(inputs: Inputs, outputs: Outputs, values: Values, work: Work, random: Generator) -> None:
    """Draw each tied output's score within its interval, given its input and that input's source."""
    lines = warp_lines(values.warp)
    means, inverse_sds = source_normals(inputs, values, work)
    for position in range(len(work.score)):
        lower = outputs.lower[position]
        upper = outputs.upper[position]
        if lower == upper:
            work.score[position] = lower
            continue
        mean = means[values.holder[position]]
        inverse_sd = inverse_sds[values.holder[position]]
        if inverse_sd == 0:
            work.score[position] = truncated_normal(lower, upper, random)
            continue
        low = (warped(lower, lines) - mean) * inverse_sd
        high = (warped(upper, lines) - mean) * inverse_sd
        value = mean + truncated_normal(low, high, random) / inverse_sd
        piece = piece_of(lower)
        while piece < _LAST_PIECE and value > lines[0, piece] + lines[1, piece] * KNOTS[piece]:
            piece += 1
        work.score[position] = (value - lines[0, piece]) / lines[1, piece]
    apply_warp(outputs, values, work)


@compiled
def _warp_density(value: float, given: tuple) -> float:
    warp, index, prior, sums = given
    warp[index] = value
    lines = warp_lines(warp)
    total = -(((value - prior[0, index]) / prior[1, index]) ** 2) / 2
    for k in range(len(sums)):
        level = lines[0, k]
        slope = lines[1, k]
        squares = level**2 * sums[k, 1] + 2 * level * slope * sums[k, 2] + slope**2 * sums[k, 3]
        total += sums[k, 0] * lines[2, k] - squares / 2 + level * sums[k, 4] + slope * sums[k, 5]
    return total


@compiled
def draw_warp(inputs: Inputs, outputs: Outputs, priors: Priors, values: Values, work: Work, random: Generator) -> None:
    """Slice steps on Σ log T'(s) - w (T(s) - mean)² / 2, which six sums over each piece of T determine."""
    sums = np.zeros((len(WARP_BASIS), 6))
    means, inverse_sds = source_normals(inputs, values, work)
    for position in range(len(work.score)):
        mean = means[values.holder[position]]
        inverse_sd = inverse_sds[values.holder[position]]
        if inverse_sd == 0 or not outputs.seen[position]:
            continue
        score = work.score[position]
        weight = inverse_sd**2
        piece = piece_of(score)
        sums[piece, 0] += 1
        sums[piece, 1] += weight
        sums[piece, 2] += weight * score
        sums[piece, 3] += weight * score**2
        sums[piece, 4] += weight * mean
        sums[piece, 5] += weight * mean * score
    width = 10 / math.sqrt(len(work.score))
    for index in range(len(values.warp)):
        given = (values.warp, index, priors.warp, sums)
        values.warp[index] = slice_step(_warp_density, given, values.warp[index], width, random)
    apply_warp(outputs, values, work)
