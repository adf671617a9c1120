"""Whole sweeps of a network with one tanh layer, a linear skip and Normal outputs, as compiled loops for the CPU.

A sweep is one long trajectory of HMC, cut into *legs*. Between legs the line, sigma, the matching and the variances are
redrawn. The momentum is kept as standard Normals, which are independent of all those, so it carries on.

There are p inputs, of which the last is a column of ones. Weights are (p + 1, units): each unit's p weights in, and
then its weight out.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops import _lanes, _single_lanes
from pyro_shuffle.ops._draws_numba import dot
from pyro_shuffle.ops._exchange_numba import new_stream, swap_positions, write_matching
from pyro_shuffle.ops._jit import cached_njit
from pyro_shuffle.ops._lanes import exp, full, load, store
from pyro_shuffle.ops._scales_numba import next_log_sigma
from pyro_shuffle.ops._trajectory_numba import UNITS_AT_ONCE, Field, trajectory
from pyro_shuffle.ops.swap_layout import Layout

_compiled = cached_njit(nogil=True, error_model="numpy")
u64 = np.uint64

_SATURATED = 40.0  # twice a number whose tanh rounds to 1
_UNSTABLE = 4.0  # a change of energy from which a leg is tried again with half the step
_TRIES = 4
_BETWEEN_VARIANCES = 2  # legs. New variances need new axes
_CURVATURE_IN = 0.05  # the mean square of a unit's slope, less its linear part
_CURVATURE_OUT = 0.15  # and of its value
_IDLE = 0.1  # the share of a typical unit's mass that is left when its weight out is 0


class Design(NamedTuple):
    """The data and the priors."""

    x: np.ndarray  # (p, N): the line's inputs
    line_tiles: np.ndarray  # x, from `in_tiles` in float32
    tiles: np.ndarray  # likewise, the units' inputs, which may be warped
    exact_tiles: np.ndarray  # and those in float64
    gram: np.ndarray  # (p, p): about their products, which set only the mass
    offset: np.ndarray  # (N,): the line at its prior's mean
    line_axes: np.ndarray  # (p, p): rows along which the data's precision and the prior's are diagonal, and sum to 1
    line_shares: np.ndarray  # (p,): the data's part of that
    shapes: np.ndarray  # (p + 1,), of the variances' inverse-gamma priors. It is 0 for a variance that is fixed
    rates: np.ndarray
    sigma_prior: np.ndarray  # a table for `log_prior`, or empty if sigma is fixed


class Values(NamedTuple):
    """Each has a row for each chain, which a sweep updates."""

    weights: np.ndarray
    variances: np.ndarray  # of each row of the weights
    coefficients: np.ndarray  # of the line, less their prior's mean. They are only written
    log_sigma: np.ndarray


class Pace(NamedTuple):
    sizes: np.ndarray  # each chain's step
    legs: int
    stages: int  # in a leg
    rounds: int  # of swaps after a leg
    relaxation: float  # of sigma
    fresh: int  # after how many legs sigma also gets a draw that is not relaxed


class Outcome(NamedTuple):
    """What a sweep leaves, by chain. The last three start at 0."""

    matching: np.ndarray
    rematched: np.ndarray
    squares: np.ndarray  # of the residuals
    accept: np.ndarray  # the mean chance of a leg at its first try
    error: np.ndarray  # the largest rise in energy of a leg at its last try


class _Phase(NamedTuple):
    """A place on a trajectory."""

    position: np.ndarray  # the weights, in the coordinates of `Field.axes`
    momentum: np.ndarray  # over the root of its mass
    outputs: np.ndarray  # (N,): the hidden layer's sum


def in_tiles(x: np.ndarray, dtype: type) -> np.ndarray:
    """(p, N) as (tiles * p, lanes): each tile of rows of each input in turn, with zeros after the last row."""
    lanes = _lanes if dtype is np.float64 else _single_lanes
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % lanes.WIDTH))).reshape(len(x), -1, lanes.WIDTH)
    tiles = lanes.empty(padded.size // lanes.WIDTH)
    tiles.reshape(-1, len(x), lanes.WIDTH)[:] = padded.swapaxes(0, 1)
    return tiles


def room(rows: int, units: int) -> np.ndarray:
    """For the hidden layer of a `Field`."""
    return _single_lanes.empty(-(-rows // _single_lanes.WIDTH) * (units + -units % UNITS_AT_ONCE))


@_compiled
def _outputs(design: Design, weights: np.ndarray) -> np.ndarray:
    """The hidden layer's sum for each row, in float64. tanh(a) is (e - c) / (e + c), if e = c exp(2 a)."""
    width, rows = design.x.shape
    units = weights.shape[1]
    found = np.empty((len(design.exact_tiles) // width, _lanes.WIDTH))
    inner = np.empty((units, _lanes.WIDTH))
    zero = full(0.0)
    least = full(math.exp(-_SATURATED))
    for tile in range(len(found)):
        for unit in range(units):
            total = full(_SATURATED / 2)
            for j in range(width):
                total = total - load(design.exact_tiles, tile * width + j) * full(weights[u64(j), u64(unit)])
            store(inner, unit, max(zero, total) * full(-2.0))
        total = zero
        for unit in range(units):
            grown = exp(load(inner, unit))
            total = total + (grown - least) / (grown + least) * full(weights[width, u64(unit)])
        store(found, tile, total)
    return found.reshape(-1)[:rows]


@_compiled
def _mass(curvatures: np.ndarray, rows: int, out_variance: float, noise: float) -> np.ndarray:
    """For a `Field`: the prior's curvature, which is 1, plus a guess at the likelihood's.

    A unit's weights in matter in proportion to its weight out, so weak units are light, and roam.
    """
    mass = np.ones((len(curvatures) + 1, 2))
    for j in range(len(curvatures)):
        typical = _CURVATURE_IN * max(curvatures[j], 0.0) * out_variance / noise
        mass[j, 0] += _IDLE * typical
        mass[j, 1] = (1 - _IDLE) * typical
    mass[-1, 0] += _CURVATURE_OUT * rows * out_variance / noise
    mass[-1, 1] = 0.0
    return mass


@_compiled
def _scale_by_mass(momentum: np.ndarray, position: np.ndarray, mass: np.ndarray, divide: bool) -> float:
    """Multiply or divide `momentum` by the root of its mass. Gives half the log determinant of the mass."""
    total = 0.0
    for unit in range(position.shape[1]):
        product = 1.0
        for j in range(len(position)):
            root = math.sqrt(mass[j, 0] + mass[j, 1] * position[-1, unit] ** 2)
            momentum[j, unit] *= 1 / root if divide else root
            product *= root
            if product > 1e100:
                total += math.log(product)
                product = 1.0
        total += math.log(product)
    return total


@_compiled
def _square(values: np.ndarray) -> float:
    flat = values.reshape(-1)
    return dot(flat, flat)


@_compiled
def _difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    found = np.empty(len(first))
    for n in range(len(first)):
        found[n] = first[n] - second[n]
    return found


@_compiled
def _moments(x: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """`x @ residual`, for which BLAS would wake its threads."""
    found = np.empty(len(x))
    for j in range(len(x)):
        found[j] = dot(x[j], residual)
    return found


@_compiled
def _line(x: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    found = np.zeros(x.shape[1])
    for j in range(len(x)):
        coefficient = coefficients[j]
        for n in range(len(found)):
            found[n] += coefficient * x[j, n]
    return found


@_compiled
def _energy(design: Design, field: Field, y: np.ndarray, phase: _Phase) -> float:
    """But for the mass's determinant. With the line integrated out, residuals r misfit by rᵀr - rᵀxᵀ solver x r."""
    residual = _difference(y, phase.outputs)
    moments = _moments(design.x, residual)
    misfit = _square(residual) - dot(moments, np.dot(field.solver, moments))
    return (misfit / field.noise + _square(phase.position) + _square(phase.momentum)) / 2


@_compiled
def _leg(design: Design, field: Field, y: np.ndarray, start: _Phase, size: float, stages: int) -> tuple[_Phase, float]:
    """Its end, and the rise in energy. A negative `size` goes back."""
    position = start.position.copy()
    momentum = start.momentum.copy()
    error = -_scale_by_mass(momentum, position, field.mass, False)
    trajectory(field, position, momentum, size, stages)
    error += _scale_by_mass(momentum, position, field.mass, True)
    end = _Phase(position, momentum, _outputs(design, np.dot(field.axes, position)))
    error += _energy(design, field, y, end) - _energy(design, field, y, start)
    return end, error if math.isfinite(error) else math.inf


@_compiled
def _stable_leg(
    design: Design, field: Field, y: np.ndarray, start: _Phase, size: float, stages: int
) -> tuple[_Phase, float, float, bool]:
    """A leg whose step is halved until it is stable, since the curvature varies from place to place.

    Gives its end, the rise in energy at the first try and at the last, and whether the way back would take the same
    step. Only then is the move its own inverse, and may be accepted.
    """
    end, first_error = _leg(design, field, y, start, size, stages)
    error = first_error
    halvings = 0
    while abs(error) > _UNSTABLE and halvings < _TRIES - 1:
        halvings += 1
        end, error = _leg(design, field, y, start, size / 2**halvings, stages)
    for fewer in range(halvings):
        if abs(_leg(design, field, y, end, -size / 2**fewer, stages)[1]) <= _UNSTABLE:
            return end, first_error, error, False
    return end, first_error, error, True


@_compiled
def _axes(gram: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Axes along which a unit's prior is a standard Normal, and the inputs' `gram` is diagonal.

    Gives the rotation to them from the weights in prior deviations, the `Field.axes`, and that diagonal.
    """
    width = len(gram)
    scaled = np.empty_like(gram)
    for j in range(width):
        for k in range(width):
            scaled[j, k] = gram[j, k] * math.sqrt(variances[j] * variances[k])
    curvatures, vectors = np.linalg.eigh(scaled)
    rotation = np.zeros((width + 1, width + 1))
    rotation[width, width] = 1.0
    axes = np.empty_like(rotation)
    for j in range(width + 1):
        for k in range(width + 1):
            if j < width and k < width:
                rotation[k, j] = vectors[j, k]
            axes[j, k] = math.sqrt(variances[j]) * rotation[k, j]
    return rotation, axes, curvatures


@_compiled
def _line_root(design: Design, noise: float) -> np.ndarray:
    """R such that RᵀR is the `Field.solver`. Times the `noise`, that is the line's covariance given all else."""
    root = design.line_axes.copy()
    for j in range(len(root)):
        share = design.line_shares[j]
        scale = 1 / math.sqrt(share + noise * (1 - share))
        for k in range(len(root)):
            root[j, k] *= scale
    return root


@_compiled
def _draw_line(x: np.ndarray, residual: np.ndarray, root: np.ndarray, noise: float, random: Generator) -> np.ndarray:
    along = np.dot(root, _moments(x, residual))
    for j in range(len(along)):
        along[j] += math.sqrt(noise) * random.standard_normal()
    return np.dot(along, root)


@_compiled
def _draw_variances(design: Design, weights: np.ndarray, variances: np.ndarray, random: Generator) -> None:
    """Each is InverseGamma(shape + units / 2, rate + Σ w² / 2), over the weights w that it governs."""
    for j in range(len(weights)):
        if design.shapes[j]:
            shape = design.shapes[j] + weights.shape[1] / 2
            variances[j] = (design.rates[j] + _square(weights[j]) / 2) / random.standard_gamma(shape)


@_compiled
def _assign(target: np.ndarray, source: np.ndarray) -> None:
    """numba takes seconds to compile `target[:] = source`."""
    into = target.reshape(-1)
    flat = source.reshape(-1)
    for n in range(len(flat)):
        into[n] = flat[n]


@_compiled
def _in_deviations(weights: np.ndarray, variances: np.ndarray) -> np.ndarray:
    found = np.empty_like(weights)
    for j in range(len(weights)):
        for unit in range(weights.shape[1]):
            found[j, unit] = weights[j, unit] / math.sqrt(variances[j])
    return found


@_compiled
def _normals(like: np.ndarray, random: Generator) -> np.ndarray:
    found = np.empty(like.size)
    for n in range(len(found)):
        found[n] = random.standard_normal()
    return found.reshape(like.shape)


@_compiled
def sweep(
    values: Values,
    before: np.ndarray,
    design: Design,
    layout: Layout,
    pace: Pace,
    hidden: np.ndarray,
    outcome: Outcome,
    random: Generator,
) -> float:
    """Sweep each chain from its matching `before`. Gives the share of the relaxed steps of sigma that were refused.

    A leg is accepted if its rise in energy is below an Exponential(1) *allowance*, so with chance min(1, exp(H - H')).
    The allowance then pays for the rise, and is kept. A refusal turns the trajectory round, and this way refusals come
    in runs, between long stretches with none (Neal, 2020). `hidden` is from `room`.
    """
    width, rows = design.x.shape
    y = np.empty(rows)
    y_tiles = np.zeros((len(design.tiles) // width, _single_lanes.WIDTH), np.float32)
    holder = np.empty(len(layout.values), np.int32)
    slope = np.zeros(len(layout.values))
    stream = new_stream(random.integers(0, 2**62))
    refused = 0
    for chain in range(len(before)):
        weights = values.weights[chain]
        variances = values.variances[chain]
        for row in range(rows):
            holder[u64(layout.places[u64(before[chain, row])])] = row
        outputs = _outputs(design, weights)
        momentum = _normals(weights, random)
        allowance = random.standard_exponential()
        direction = 1.0
        for leg in range(pace.legs):
            if leg % _BETWEEN_VARIANCES == 0:
                _draw_variances(design, weights, variances, random)
                rotation, axes, curvatures = _axes(design.gram, variances)
            for position in range(rows):
                y[u64(holder[position])] = layout.values[position] - design.offset[u64(holder[position])]
            _assign(y_tiles, y)
            noise = math.exp(2 * values.log_sigma[chain])
            root = _line_root(design, noise)
            mass = _mass(curvatures, rows, variances[-1], noise)
            field = Field(design.tiles, design.line_tiles, y_tiles, hidden, np.dot(root.T, root), noise, axes, mass)

            start = _Phase(np.dot(rotation, _in_deviations(weights, variances)), np.dot(rotation, momentum), outputs)
            size = direction * pace.sizes[chain] * (0.8 + 0.4 * random.random())
            end, first_error, error, is_reversible = _stable_leg(design, field, y, start, size, pace.stages)
            outcome.accept[chain] += math.exp(-max(first_error, 0.0)) / pace.legs
            outcome.error[chain] = max(outcome.error[chain], error)
            if is_reversible and error < allowance:
                allowance -= error
                _assign(weights, np.dot(axes, end.position))
                momentum = np.dot(rotation.T, end.momentum)
                outputs = end.outputs
            else:
                direction = -direction

            residual = _difference(y, outputs)
            _assign(values.coefficients[chain], _draw_line(design.x, residual, root, noise, random))
            line = _line(design.x, values.coefficients[chain])
            squares = _square(_difference(residual, line))
            if len(design.sigma_prior):
                values.log_sigma[chain], was_refused = next_log_sigma(
                    values.log_sigma[chain],
                    squares,
                    rows,
                    design.sigma_prior,
                    pace.relaxation,
                    leg < pace.fresh,
                    random,
                )
                refused += was_refused

            precision = math.exp(-2 * values.log_sigma[chain])
            for position in range(rows):
                holding = u64(holder[position])
                slope[position] = precision * (design.offset[holding] + line[holding] + outputs[holding])
            swap_positions(holder, slope, layout.values, layout.tiles, pace.rounds, 0.0, stream)
        for position in range(rows):
            outcome.squares[chain] += (layout.values[position] - slope[position] / precision) ** 2
        outcome.rematched[chain] = write_matching(holder, layout.outputs, before[chain], outcome.matching[chain])
    return refused / (len(before) * pace.legs)
