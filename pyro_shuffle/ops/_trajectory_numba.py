"""Trajectories for the weights of a network with one tanh layer and Normal outputs, as compiled loops for the CPU.

The force is in float32, with a rational tanh. Any force that depends on the position alone gives a reversible map
that keeps volume, so the draws are exact as long as the caller accepts them by the exact energy.

Rows go through in *tiles*, one row in each lane, and units go four at a time, which fills the registers.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from pyro_shuffle.ops._jit import cached_njit
from pyro_shuffle.ops._single_lanes import HALF, add_product, load, store, zeros

_compiled = cached_njit(nogil=True, error_model="numpy")
_inlined = njit(inline="always", error_model="numpy")
u64 = np.uint64

UNITS_AT_ONCE = 4

# The three-stage integrator of Blanes, Casas and Sanz-Serna (2014). Each stage is a drift and then a kick.
_EDGE = 3 * 0.11888010966548  # the first drift, and the last
_DRIFTS = (2 * _EDGE, 1.5 - _EDGE, 1.5 - _EDGE)
_KICK = 3 * 0.29619504261126
_KICKS = (_KICK, 3 - 2 * _KICK, _KICK)


class Field(NamedTuple):
    """What holds still along a trajectory, for p inputs. The linear terms are integrated out."""

    x: np.ndarray  # (tiles * p, lanes), in float32: each tile of each input in turn, with zeros after the last row
    line_x: np.ndarray  # likewise, for the linear terms, whose inputs are not warped
    y: np.ndarray  # (tiles, lanes), likewise
    hidden: np.ndarray  # (tiles * units, lanes): room for the hidden layer, with units rounded up to UNITS_AT_ONCE
    solver: np.ndarray  # (p, p), from `line_x @ residual` to the posterior mean of the linear terms
    noise: float  # its variance
    axes: np.ndarray  # (p + 1, p + 1), from a unit's position, whose prior is a standard Normal, to its weights
    mass: np.ndarray  # (p + 1, 2): each coordinate's is the first number, plus the second times the last one's square


@_compiled
def _tanh(x: Any) -> Any:
    """A minimax rational function, which is within 2e-5 of tanh."""
    x = min(max(x, -6.0), 6.0)
    s = x * x
    above = (s + 76.5429017) * s + 668.638929
    return x * above / (((s * 0.0368997018 + 11.6930131) * s + 299.367473) * s + 668.65822)


@_compiled
def _forward(field: Field, weights: np.ndarray, residual: np.ndarray, sums: np.ndarray) -> None:
    """Fill the hidden layer and `residual`, which leaves out the line. Add the line's inputs times that to `sums`."""
    x, line_x, y, hidden = field[:4]
    width = len(weights) - 1
    units = weights.shape[1]
    for tile in range(len(y)):
        for unit in range(0, units, UNITS_AT_ONCE):
            a = b = c = d = zeros()
            for j in range(width):
                column = load(x, tile * width + j)
                a += column * weights[u64(j), u64(unit)]
                b += column * weights[u64(j), u64(unit + 1)]
                c += column * weights[u64(j), u64(unit + 2)]
                d += column * weights[u64(j), u64(unit + 3)]
            store(hidden, tile * units + unit, a)
            store(hidden, tile * units + unit + 1, b)
            store(hidden, tile * units + unit + 2, c)
            store(hidden, tile * units + unit + 3, d)
        left = load(y, tile)
        for unit in range(units):
            value = _tanh(load(hidden, tile * units + unit))
            store(hidden, tile * units + unit, value)
            left -= value * weights[u64(width), u64(unit)]
        store(residual, tile, left)
        for j in range(width):
            add_product(sums, j, load(line_x, tile * width + j), left)


@_compiled
def _backward(field: Field, line: np.ndarray, residual: np.ndarray, sums: np.ndarray) -> None:
    """Add to `sums` ((p + 1) * units, HALF) each weight's pull, but for the factor of its unit's weight out."""
    x, line_x, _, hidden = field[:4]
    width = len(line)
    units = len(sums) // (width + 1)
    for tile in range(len(residual)):
        left = load(residual, tile)
        for j in range(width):
            left -= load(line_x, tile * width + j) * line[u64(j)]
        for unit in range(0, units, UNITS_AT_ONCE):
            a = load(hidden, tile * units + unit)
            b = load(hidden, tile * units + unit + 1)
            c = load(hidden, tile * units + unit + 2)
            d = load(hidden, tile * units + unit + 3)
            _add_products(sums, width * units + unit, left, a, b, c, d)
            a = left - a * a * left
            b = left - b * b * left
            c = left - c * c * left
            d = left - d * d * left
            for j in range(width):
                _add_products(sums, j * units + unit, load(x, tile * width + j), a, b, c, d)


@_inlined
def _add_products(sums: np.ndarray, row: int, factor: Any, a: Any, b: Any, c: Any, d: Any) -> None:
    add_product(sums, row, factor, a)
    add_product(sums, row + 1, factor, b)
    add_product(sums, row + 2, factor, c)
    add_product(sums, row + 3, factor, d)


@_compiled
def _take_totals(sums: np.ndarray, totals: np.ndarray) -> None:
    """Add up the first rows of `sums`, one for each of `totals`, and leave zeros in them."""
    flat = sums.reshape(-1)
    for row in range(len(totals)):
        total = np.float32(0)
        for lane in range(HALF):
            total += flat[u64(row * HALF + lane)]
        totals[row] = total
    for place in range(len(totals) * HALF):
        flat[place] = 0


@_compiled
def _drift(position: np.ndarray, momentum: np.ndarray, mass: np.ndarray, time: float) -> None:
    """Follow the kinetic energy for `time`: that of the weights out for each half, and that of the rest between them.

    A weight in has the energy (momentum² / m + log m) / 2, where m = a + b v² and v is its unit's weight out. That
    moves neither v nor its own momentum, so its flow is exact.
    """
    width = len(position) - 1
    out = position[width]
    push = momentum[width]
    half = time / 2 / mass[width, 0]
    for unit in range(len(out)):
        out[unit] += half * push[unit]
    for j in range(width):
        constant = mass[j, 0]
        growth = mass[j, 1]
        weight = position[j]
        own = momentum[j]
        for unit in range(len(out)):
            inverse = 1 / (constant + growth * out[unit] * out[unit])
            velocity = own[unit] * inverse
            weight[unit] += time * velocity
            push[unit] += time * growth * out[unit] * (velocity * velocity - inverse)
    for unit in range(len(out)):
        out[unit] += half * push[unit]


@_compiled
def trajectory(field: Field, position: np.ndarray, momentum: np.ndarray, size: float, stages: int) -> None:
    """Move `position` and `momentum`, both (p + 1, units), for a multiple of three `stages` of that mean `size`.

    A unit's last coordinate is that of its weight out.
    """
    width = len(field.solver)
    units = position.shape[1]
    padded = units + -units % UNITS_AT_ONCE
    weights = np.zeros((width + 1, padded), np.float32)
    residual = np.empty_like(field.y)
    sums = np.zeros((weights.size, HALF), np.float32)
    moments = np.empty(width, np.float32)
    line = np.empty(width, np.float32)
    pulls = np.empty(weights.size, np.float32)
    plain = np.empty_like(position)
    force = np.empty_like(position)
    precision = 1 / field.noise
    for stage in range(stages):
        _drift(position, momentum, field.mass, size * (_DRIFTS[stage % 3] if stage else _EDGE))
        np.dot(field.axes, position, plain)
        for j in range(width + 1):
            for unit in range(units):
                weights[j, unit] = plain[j, unit]
        _forward(field, weights, residual, sums)
        _take_totals(sums, moments)
        for j in range(width):
            total = 0.0
            for k in range(width):
                total += field.solver[j, k] * moments[k]
            line[j] = total
        _backward(field, line, residual, sums)
        _take_totals(sums, pulls)
        for j in range(width + 1):
            for unit in range(units):
                plain[j, unit] = pulls[u64(j * padded + unit)] * (weights[width, unit] if j < width else 1.0)
        np.dot(field.axes.T, plain, force)
        kick = size * _KICKS[stage % 3]
        for j in range(width + 1):
            for unit in range(units):
                momentum[j, unit] += kick * (force[j, unit] * precision - position[j, unit])
    _drift(position, momentum, field.mass, size * _EDGE)
