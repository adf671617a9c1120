"""The arrays that the sampler reads and updates.

There are N inputs and N outputs, in G groups. Outputs are indexed by position: sorted by group, and then by value.
"""

from typing import NamedTuple

import numpy as np

# Places in `Values.scalars`. The scales of the terms come last, and after them those of the `Effects`.
SIGMA, GROUP_SCALE, GROUP_NOISE_SCALE, TAIL_SCALE, STRANGER_SCALE, TAIL_SHARE, LOCALITY, RATE, FIRST_TERM = range(9)

# Where an input's output comes from: the two parts of a true pair's noise, its group's strangers, or all outputs.
CORE, TAIL, NEAR, FAR = range(4)

NODES = np.arange(-30.0, 16.0, 2.0**-5)
"""The logarithms, or log odds, at which the priors of the scalars are tabulated."""


class Inputs(NamedTuple):
    """What is known of the inputs. The mean's P coefficients are those of `row_terms`, and then of `group_terms`.

    Those are drawn jointly. A wide design has C more, which `singles` draws one at a time.
    """

    group: np.ndarray  # (N,)
    real: np.ndarray  # (N,) False for a filler
    doubtful: np.ndarray  # (N,) whether its pair may be false
    row_terms: np.ndarray  # (N, R)
    typical_terms: np.ndarray  # (G, R) the row terms expected of a group's stranger
    group_terms: np.ndarray  # (G, P - R)
    single_terms: np.ndarray  # (C, N + G) each a row term, and then its typical values
    known_group: np.ndarray  # (G,) whether anything is known of a group's strangers
    noise_terms: np.ndarray  # (Q, N)
    noise_gram: np.ndarray  # (Q + 1, Q + 1) mean products of a column of ones and the noise terms
    link_scores: np.ndarray  # (N, S) what predicts a wrong link, centred
    reference_scores: np.ndarray  # (M, S) those over which the chances of a wrong link average to the rate


class Effects(NamedTuple):
    """E sets of effects. Each adds to an input's mean the effect of its level, times its entry in a column.

    An effect is its own part, which `Values` holds, plus a multiple of each effect that it leans on. The groups' own
    effects count as set E there.
    """

    levels: np.ndarray  # (E, N)
    columns: np.ndarray  # (E, N)
    starts: np.ndarray  # (E + 1,) where each set lies in `Values.level_effect`
    of_groups: np.ndarray  # (E,) whether it is the same for all the inputs of a group, and for its strangers too
    followers: np.ndarray  # (L,) the set that leans
    leaders: np.ndarray  # (L,) the later set that it leans on, in falling order
    repeated: int  # the set that has a level for each input with several outputs, and no lean; or -1


class Outputs(NamedTuple):
    """The outputs' normal scores."""

    starts: np.ndarray  # the first position of each set of outputs that can be swapped, and then N
    seen: np.ndarray  # (N,) False where missing
    lower: np.ndarray  # (N,) the ends of a tied output's interval; equal for other outputs
    upper: np.ndarray


class Priors(NamedTuple):
    """Each vector's prior is Normal, given by a row of means and a row of standard deviations."""

    coef: np.ndarray  # (2, P) the deviations are multiplied by the scale of the coefficient's term
    term: np.ndarray  # (P,) the place of that scale among the scalars, or -1
    single_sd: np.ndarray  # (C,) likewise multiplied; the means are 0
    single_starts: np.ndarray  # where each term's single coefficients begin, and then C; or just 0 if there are none
    level_lean: np.ndarray  # (2, L)
    noise_coef: np.ndarray  # (2, Q)
    warp: np.ndarray  # (2, W)
    mismatch_coef: np.ndarray  # (2, S)
    free: np.ndarray  # for each scalar, whether it is sampled
    bounds: np.ndarray  # (scalars, 2) the ends of a share's support
    tables: np.ndarray  # (scalars, nodes) the log density of each scalar's logarithm, or of its log odds within bounds
    first_effect: int  # the place among the scalars at which the terms' scales end


class Values(NamedTuple):
    """The state of one chain. Coefficients and effects are already multiplied by their scales."""

    scalars: np.ndarray
    coef: np.ndarray  # (P,)
    single_coef: np.ndarray  # (C,)
    group_effect: np.ndarray  # (G,)
    group_noise: np.ndarray  # (G,)
    level_effect: np.ndarray  # of all the `Effects`, one set after another
    level_lean: np.ndarray  # (L,)
    noise_coef: np.ndarray  # (Q,)
    warp: np.ndarray  # (W,)
    mismatch_coef: np.ndarray  # (S,)
    holder: np.ndarray  # (N,) the input at each position


class Work(NamedTuple):
    """What a run of sweeps keeps between its steps. Each run draws or computes it afresh."""

    source: np.ndarray  # (N,) by input: CORE, TAIL, NEAR or FAR
    mean: np.ndarray  # (N,) by input
    inverse_sd: np.ndarray  # (N,) by input: of the CORE noise
    row_offset: np.ndarray  # (N,) by input: what the `Effects` add to a true pair's mean
    group_offset: np.ndarray  # (G,) what they add to a group's level
    single_parts: np.ndarray  # (terms, N + G) each term's `single_terms` times their coefficients
    single_total: np.ndarray  # (N + G,) the sum of those
    stranger_mean: np.ndarray  # (G,)
    stranger_inverse_sd: np.ndarray  # (G,)
    score: np.ndarray  # (N,) by position: the normal score, drawn within its interval
    warped: np.ndarray  # (N,) by position
    stretch: np.ndarray  # (N,) by position: log(warp's slope / standard Normal density), up to a constant
    scaled_terms: np.ndarray  # (N + G, R + 1) room for the weighted regression
