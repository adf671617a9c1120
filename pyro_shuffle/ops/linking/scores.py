"""The outputs' side: the warp of their normal scores, and the scores of tied outputs within their intervals."""

import math

import numpy as np

from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._draws_numba import compiled, slice_step
from pyro_shuffle.ops.linking.arrays import FAR, NEAR, TAIL, TAIL_SCALE, Chain, Work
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
def source_normal(chain: Chain, row: int) -> tuple[float, float]:
    """The mean and 1 / sd of the warped score at an input, given its source. The latter is 0 for FAR."""
    work = chain.work
    source = work.source[row]
    if source == NEAR:
        group = chain.inputs.group[row]
        return work.stranger_mean[group], work.stranger_inverse_sd[group]
    narrowing = 1 / chain.values.scalars[TAIL_SCALE] if source == TAIL else 1.0
    return work.mean[row], 0.0 if source == FAR else narrowing * work.inverse_sd[row]


@compiled
def hold(chain: Chain, keeps_scores: bool) -> None:
    """Give each input its output, after a change of the matching. The scores must then be warped.

    Those are the `seated_scores` if it `keeps_scores`. Otherwise the tied ones are still to be drawn.
    """
    outputs = chain.outputs
    work = chain.work
    scores = work.seated_scores if keeps_scores else outputs.lower
    for position in range(len(scores)):
        work.position[chain.values.holder[position]] = position
    for row in range(len(scores)):
        position = work.position[row]
        work.seen[row] = outputs.seen[position]
        work.lower[row] = outputs.lower[position]
        work.upper[row] = outputs.upper[position]
        work.score[row] = scores[position]


@compiled
def _set_score(work: Work, row: int, score: float, lines: np.ndarray) -> None:
    piece = piece_of(score)
    work.score[row] = score
    work.warped[row] = lines[0, piece] + lines[1, piece] * score
    work.stretch[row] = lines[2, piece] + score**2 / 2


@compiled
def apply_warp(chain: Chain) -> None:
    work = chain.work
    lines = warp_lines(chain.values.warp)
    for row in range(len(work.score)):
        _set_score(work, row, work.score[row], lines)


@compiled
def draw_tied_scores(chain: Chain, random: Stream) -> None:
    """Draw each tied output's score within its interval, given its input and that input's source."""
    work = chain.work
    lines = warp_lines(chain.values.warp)
    for row in range(len(work.score)):
        lower = work.lower[row]
        upper = work.upper[row]
        if lower == upper:
            continue
        mean, inverse_sd = source_normal(chain, row)
        low = (warped(lower, lines) - mean) * inverse_sd if inverse_sd else lower
        high = (warped(upper, lines) - mean) * inverse_sd if inverse_sd else upper
        score = truncated_normal(low, high, random)
        if inverse_sd:
            value = mean + score / inverse_sd
            piece = piece_of(lower)
            while piece < _LAST_PIECE and value > lines[0, piece] + lines[1, piece] * KNOTS[piece]:
                piece += 1
            score = (value - lines[0, piece]) / lines[1, piece]
        _set_score(work, row, score, lines)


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
def draw_warp(chain: Chain, random: Stream) -> None:
    """Slice steps on Σ log T'(s) - w (T(s) - mean)² / 2, which six sums over each piece of T determine.

    The scores must then be warped again.
    """
    work = chain.work
    warp = chain.values.warp
    sums = np.zeros((len(WARP_BASIS), 6))
    for row in range(len(work.score)):
        mean, inverse_sd = source_normal(chain, row)
        if inverse_sd == 0 or not work.seen[row]:
            continue
        score = work.score[row]
        weight = inverse_sd**2
        piece = piece_of(score)
        sums[piece, 0] += 1
        sums[piece, 1] += weight
        sums[piece, 2] += weight * score
        sums[piece, 3] += weight * score**2
        sums[piece, 4] += weight * mean
        sums[piece, 5] += weight * mean * score
    width = 10 / math.sqrt(len(work.score))
    for index in range(len(warp)):
        given = (warp, index, chain.priors.warp, sums)
        warp[index] = slice_step(_warp_density, given, warp[index], width, random)
