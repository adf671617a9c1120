"""The arrays that the sampler reads and updates.

There are N inputs and N outputs, in G groups. Outputs are indexed by position: sorted by group, and then by value.
"""

from dataclasses import dataclass

import numpy as np

from pyro_shuffle.ops.bundles import Bundle, Flags, IndexMatrix, Indices, Matrix, Vector

# Places in `Values.scalars`. The scales of the terms come last, and after them those of the `Effects`.
SIGMA, GROUP_SCALE, GROUP_NOISE_SCALE, TAIL_SCALE, STRANGER_SCALE, TAIL_SHARE, LOCALITY, RATE, FIRST_TERM = range(9)

# Where an input's output comes from: the two parts of a true pair's noise, its group's strangers, or all outputs.
CORE, TAIL, NEAR, FAR = range(4)

NODES = np.arange(-30.0, 16.0, 2.0**-5)
"""The logarithms, or log odds, at which the priors of the scalars are tabulated."""


@dataclass(frozen=True, eq=False)
class Inputs(Bundle):
    """What is known of the inputs. The mean's P coefficients are those of `row_terms`, and then of `group_terms`.

    Those are drawn jointly. A wide design has C more, which `singles` draws one at a time.
    """

    group: Indices  # (N,)
    real: Flags  # (N,) False for a filler
    doubtful: Flags  # (N,) whether its pair may be false
    row_terms: Matrix  # (N, R)
    typical_terms: Matrix  # (G, R) the row terms expected of a group's stranger
    group_terms: Matrix  # (G, P - R)
    single_terms: Matrix  # (C, N + G) each a row term, and then its typical values
    known_group: Flags  # (G,) whether anything is known of a group's strangers
    noise_terms: Matrix  # (Q, N)
    noise_gram: Matrix  # (Q + 1, Q + 1) mean products of a column of ones and the noise terms
    link_scores: Matrix  # (N, S) what predicts a wrong link, centred
    reference_scores: Matrix  # (M, S) those over which the chances of a wrong link average to the rate


@dataclass(frozen=True, eq=False)
class Effects(Bundle):
    """E sets of effects. Each adds to an input's mean the effect of its level, times its entry in a column.

    An effect is its own part, which `Values` holds, plus a multiple of each effect that it leans on. The groups' own
    effects count as set E there.
    """

    levels: IndexMatrix  # (E, N)
    columns: Matrix  # (E, N)
    starts: Indices  # (E + 1,) where each set lies in `Values.level_effect`
    of_groups: Flags  # (E,) whether it is the same for all the inputs of a group, and for its strangers too
    followers: Indices  # (L,) the set that leans
    leaders: Indices  # (L,) the later set that it leans on, in falling order
    repeated: int  # the set that has a level for each input with several outputs, and no lean; or -1


@dataclass(frozen=True, eq=False)
class Outputs(Bundle):
    """The outputs' normal scores."""

    starts: Indices  # the first position of each set of outputs that can be swapped, and then N
    seen: Flags  # (N,) False where missing
    lower: Vector  # (N,) the ends of a tied output's interval; equal for other outputs
    upper: Vector


@dataclass(frozen=True, eq=False)
class Priors(Bundle):
    """Each vector's prior is Normal, given by a row of means and a row of standard deviations."""

    coef: Matrix  # (2, P) the deviations are multiplied by the scale of the coefficient's term
    term: Indices  # (P,) the place of that scale among the scalars, or -1
    single_sd: Vector  # (C,) likewise multiplied; the means are 0
    single_starts: Indices  # where each term's single coefficients begin, and then C; or just 0 if there are none
    level_lean: Matrix  # (2, L)
    noise_coef: Matrix  # (2, Q)
    warp: Matrix  # (2, W)
    mismatch_coef: Matrix  # (2, S)
    free: Flags  # for each scalar, whether it is sampled
    bounds: Matrix  # (scalars, 2) the ends of a share's support
    tables: Matrix  # (scalars, nodes) the log density of each scalar's logarithm, or of its log odds within bounds
    first_effect: int  # the place among the scalars at which the terms' scales end


@dataclass(frozen=True, eq=False)
class Values(Bundle):
    """The state of one chain. Coefficients and effects are already multiplied by their scales."""

    scalars: Vector
    coef: Vector  # (P,)
    single_coef: Vector  # (C,)
    group_effect: Vector  # (G,)
    group_noise: Vector  # (G,)
    level_effect: Vector  # of all the `Effects`, one set after another
    level_lean: Vector  # (L,)
    noise_coef: Vector  # (Q,)
    warp: Vector  # (W,)
    mismatch_coef: Vector  # (S,)
    holder: Indices  # (N,) the input at each position


@dataclass(frozen=True, eq=False)
class Work(Bundle):
    """What a run of sweeps keeps between its steps. Each run draws or computes it afresh.

    All that the steps read goes by input, so that in a large group they do not leap about in memory.
    """

    position: Indices  # (N,) of the output that the input holds
    seen: Flags  # (N,) that output's entries in `Outputs`
    lower: Vector
    upper: Vector
    score: Vector  # (N,) its normal score, drawn within its interval
    warped: Vector
    stretch: Vector  # (N,) log(warp's slope / standard Normal density), up to a constant
    source: Indices  # (N,) CORE, TAIL, NEAR or FAR
    ratios: Matrix  # (N, 4) each source's share among true, or false, pairs times its likelihood over that of FAR
    odds: Vector  # (N,) the prior odds that a doubtful pair is false
    odds_ratios: Vector  # (N,) those over the odds at the mean score
    reference_ratios: Vector  # (M,) likewise
    mean: Vector  # (N,)
    inverse_sd: Vector  # (N,) of the CORE noise
    row_offset: Vector  # (N,) what the `Effects` add to a true pair's mean
    group_offset: Vector  # (G,) what they add to a group's level
    single_parts: Matrix  # (terms, N + G) each term's `single_terms` times their coefficients
    single_total: Vector  # (N + G,) the sum of those
    spread: Vector  # (G,) exp(group_noise)
    stranger_mean: Vector  # (G,)
    stranger_inverse_sd: Vector  # (G,)
    group_weights: Vector  # (G,) in the regression of the warped scores
    group_means: Matrix  # (G, 1 + P) weighted: of those scores less the offsets and the single terms, and of the terms
    products: Matrix  # of the same columns, with the groups' effects summed out; padded
    # Room for what one step hands to the next.
    evidence: Vector  # (N,) each row's likelihood at a share of 0, over its sum with that at 1
    weights: Vector  # (N + G,)
    residuals: Vector  # (N + G,)
    seated_scores: Vector  # (N,) by position, while the matching changes
    seats: Matrix  # (N, 8) by position: all that a swap reads of one pair, in one cache line


@dataclass(frozen=True, eq=False)
class Chain(Bundle):
    """All that a step reads and updates."""

    inputs: Inputs
    outputs: Outputs
    priors: Priors
    values: Values
    work: Work

    def has(self, place: int) -> bool:
        """Whether the model has that scalar: whether it is sampled, or fixed at anything but 0."""
        return bool(self.priors.free[place] or self.values.scalars[place])
