"""Leapfrog trajectories for a network with one tanh layer and Normal outputs, as a compiled loop for the CPU.

The force is in float32, with a rational tanh. Any force that depends on the position alone gives a reversible map
that keeps volume, so the draws are exact as long as the caller accepts them by the exact energy.
"""

import numpy as np

from pyro_shuffle.ops._jit import cached_njit

BLOCK = 128  # rows at a time, which keeps the hidden layer in the first cache
_FAST = {"nogil": True, "fastmath": {"contract", "reassoc", "arcp", "nsz"}, "error_model": "numpy"}
_F = np.float32


@cached_njit(inline="always", **_FAST)
def _tanh(x: np.float32) -> np.float32:
    """Lambert's continued fraction, cut at nine terms. It is within 1e-5 of tanh."""
    x = min(max(x, _F(-6.3)), _F(6.3))
    s = x * x
    above = _F(34459425) + s * (_F(4729725) + s * (_F(135135) + s * (_F(990) + s)))
    return x * above / (_F(34459425) + s * (_F(16216200) + s * (_F(945945) + s * (_F(13860) + s * _F(45)))))


@cached_njit(inline="always", **_FAST)  # as a call, it rounds differently once it is loaded from the cache
def _pull(
    x: np.ndarray,
    y: np.ndarray,
    solver: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    hidden: np.ndarray,
    residual: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The log-likelihood's gradient times the noise variance, with the linear terms integrated out."""
    units, width = weights.shape
    blocks = len(x)
    moments = np.zeros(width, _F)
    for block in range(blocks):
        np.dot(weights, x[block], hidden[block])
        for n in range(BLOCK):
            residual[block, n] = y[block, n]
        for unit in range(units):
            gain = out[unit]
            for n in range(BLOCK):
                value = _tanh(hidden[block, unit, n])
                hidden[block, unit, n] = value
                residual[block, n] -= gain * value
        for j in range(width):
            total = _F(0)
            for n in range(BLOCK):
                total += x[block, j, n] * residual[block, n]
            moments[j] += total
    linear = (solver @ moments.astype(np.float64)).astype(_F)
    on_weights = np.zeros_like(weights)
    on_out = np.zeros_like(out)
    part = np.empty_like(weights)
    for block in range(blocks):
        for j in range(width):
            slope = linear[j]
            for n in range(BLOCK):
                residual[block, n] -= slope * x[block, j, n]
        for unit in range(units):
            total = _F(0)
            gain = out[unit]
            for n in range(BLOCK):
                value = hidden[block, unit, n]
                total += value * residual[block, n]
                hidden[block, unit, n] = gain * (_F(1) - value * value) * residual[block, n]
            on_out[unit] += total
        np.dot(hidden[block], x[block].T, part)
        on_weights += part
    return on_weights, on_out


@cached_njit(**_FAST)
def leapfrog(
    x: np.ndarray,
    y: np.ndarray,
    solver: np.ndarray,
    noise: np.ndarray,
    position: np.ndarray,
    momentum: np.ndarray,
    prior: np.ndarray,
    inverse_mass: np.ndarray,
    size: np.ndarray,
    steps: int,
) -> None:
    """Move `position` and `momentum`, both (chains, units, p + 1): a unit's p weights in, then its weight out.

    Args:
        x: (blocks, p, BLOCK) inputs, and `y` (chains, blocks, BLOCK) outputs, in float32 and padded with zeros.
        solver: (chains, p, p), from `x @ residual` to the posterior mean of the linear terms.
        noise: (chains,) variances.
        prior: (chains, p + 1) precisions, and `inverse_mass` (chains, p + 1, p + 1), which the units share.
        size: (chains,) step sizes.
    """
    units = position.shape[1]
    width = x.shape[1]
    hidden = np.empty((len(x), units, BLOCK), _F)
    residual = np.empty((len(x), BLOCK), _F)
    weights = np.empty((units, width), _F)
    out = np.empty(units, _F)
    for chain in range(len(position)):
        here = position[chain]
        push = momentum[chain]
        for step in range(steps + 1):
            for unit in range(units):
                out[unit] = here[unit, width]
                for j in range(width):
                    weights[unit, j] = here[unit, j]
            on_weights, on_out = _pull(x, y[chain], solver[chain], weights, out, hidden, residual)
            kick = size[chain] * (1.0 if 0 < step < steps else 0.5)
            precision = 1 / noise[chain]
            for unit in range(units):
                for j in range(width + 1):
                    pull = on_weights[unit, j] if j < width else on_out[unit]
                    push[unit, j] += kick * (pull * precision - prior[chain, j] * here[unit, j])
            if step < steps:
                here += size[chain] * (push @ inverse_mass[chain])
