"""What the fused sweep reads and writes. There are N rows, q outputs and C slots, and the inputs have rank r."""

from typing import NamedTuple

import numpy as np

SLOPE_VARIANCE, DIRECT_VARIANCE, GATE_MEDIAN, ALPHA = range(4)
"""Places in `Chain.scalars`. The first three are also the rows of `Priors.scalars`."""

SHORTEST = 1e-6
"""The least of `Design.lengths`. A row at that length is at the inputs' mean, where no gate's slopes can reach it."""


class Design(NamedTuple):
    """The inputs."""

    vectors: np.ndarray  # (r + 1, N): their orthonormal basis, and last the constant
    rounded: np.ndarray  # (r, N): that basis in float32
    eigenvalues: np.ndarray  # (r,)
    lengths: np.ndarray  # (N,): of each row's inputs
    inputs: float  # d


class Priors(NamedTuple):
    """The priors' parameters. A *curve* (a, b, c) is the log density `a u + b u² + c exp(u)` of a logarithm u."""

    scalars: np.ndarray  # (3, 3): the curve of each variance in `Chain.scalars`. Constant gates lack the last.
    sigma: np.ndarray  # (q, 3): the curve of each sigma's height above its floor
    floor: np.ndarray  # (q,). Both are empty if sigma stays as it is.
    alpha_shape: float  # 0 if alpha is fixed
    alpha_rate: float
    concentration: float  # β
    harmonic: float  # H
    factor_shape: float  # with the next, of the inverse gamma prior of ψ_k
    factor_rate: float
    loading_shape: float  # the same for the loadings' variance ω_k
    loading_rate: float
    mean_variance: float  # of `factor_mean`
    baseline_variance: float
    gate_spread: float


class Chain(NamedTuple):
    """One chain's state. Its K factors fill the first slots, and the others have no rate and no values.

    In a batch of chains, each field has one more dimension in front.
    """

    num_factors: np.ndarray  # (1,): K
    scalars: np.ndarray  # (4,)
    usage: np.ndarray  # (C,), like the next three
    factor_variance: np.ndarray
    loading_variance: np.ndarray
    gate_variance: np.ndarray
    loadings: np.ndarray  # (C, q)
    slopes: np.ndarray  # (C, r + 1): the coordinates of each factor's mean
    gates: np.ndarray  # (C, r): those of its gate
    factors: np.ndarray  # (C, N)
    means: np.ndarray  # (C, N): `slopes` at each row
    shifts: np.ndarray  # (C, N): `gates` at each row
    direct: np.ndarray  # (q, r + 1): the coordinates of the direct term and the baseline
    sigma: np.ndarray  # (q,)
    y: np.ndarray  # (q, N), by input row, with draws in the missing cells
    missing: np.ndarray  # (M,): the places of those cells in the flattened `y`
