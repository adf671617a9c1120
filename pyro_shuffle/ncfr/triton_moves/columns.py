"""The column update, with all the slots in one launch.

A slot's turn has two halves. The first draws the rows' switches, and sums what the regression needs. The second draws
the regression from those sums, and then the values. One program takes all of a chain's rows through every turn.

That would leave a GPU idle on many rows, so those are cut into parts, with a program for each. Only the end of a launch
lets them see each other's sums, so each launch then makes the second half of one turn and the first half of the next.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Generator, Tensor
from triton.language import tensor as T

from pyro_shuffle.ncfr.moves.columns import Observations, Regression
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.triton_moves.arrays import Fields, Sizes, block, kernel
from pyro_shuffle.ncfr.triton_moves.numerics import gate_intercept, load_row, program, sigmoid, store_row
from pyro_shuffle.ops.noise import normal, uniform

_MOST_IN_ONE_PART = 2048  # rows
_MOST_PARTS = 128
_ROWS = tl.constexpr(256)  # that a program takes at once
_LINES = tl.constexpr(16)  # the same for slots and basis vectors


class _Given(NamedTuple):
    order: Tensor  # (W,), of integers
    gram: Tensor  # (B, W, W)
    projections: Tensor  # (B, W, N)
    means: Tensor  # (B, W, N), which are written
    shifts: Tensor | None  # (B, W, N): what the inputs add to the gates' log odds
    observed: Tensor | None  # (B, N)
    vectors: Tensor  # (r + 1, N)
    prior: Tensor  # (B, 1, r + 1)
    uniforms: Tensor  # (W, B, N), by turn
    normals: Tensor  # by turn: (B, N) for the values, (B, N) for the targets if `observed`, and (B, r + 1)
    normals_per_turn: int


class _Parts(NamedTuple):
    """How the rows are cut, and what passes from a turn's first half to its second."""

    number: int
    rows: int  # of each
    NUMBER: tl.constexpr
    estimates: Tensor  # (B, N)
    switches: Tensor  # (B, N): those that are proposed
    targets: Tensor  # (B, 2, N): the regression's, under the old switches and under those
    sums: Tensor  # (2, B, 2, parts, r + 1): the coordinates of both, for even and odd turns
    users: Tensor  # (2, B, parts)
    coordinates: Tensor  # (B, parts, r + 1): each program's copy of the regression's draw


@triton.jit
def _precision(given: _Given, at: T, k: T, sizes: Sizes) -> T:
    precision = tl.load(given.gram + at * sizes.slots + k)
    return tl.where(precision < 1e-12, 1e-12, precision)


@triton.jit
def _noise(given: _Given, turn: T, which: T, n: T, sizes: Sizes) -> T:
    return load_row(given.normals + turn * given.normals_per_turn, which * sizes.chains + program(), n, sizes.rows)


@triton.jit
def _vectors(given: _Given, j: T, n: T, sizes: Sizes) -> T:
    mask = (j <= sizes.rank)[:, None] & (n < sizes.rows)[None, :]
    return tl.load(given.vectors + j.to(tl.int64)[:, None] * sizes.rows + n[None, :], mask, 0.0)


@triton.jit
def _own_rows(parts: _Parts, sizes: Sizes) -> tuple:
    first = tl.program_id(1) * parts.rows
    return first, tl.minimum(first + parts.rows, sizes.rows)


@triton.jit
def _draw_switches(state: Fields, given: _Given, parts: _Parts, turn: T, k: T, sizes: Sizes) -> None:
    chain = program()
    at = chain * sizes.slots + k
    precision = _precision(given, at, k, sizes)
    on_variance = tl.load(state.factor_variance + at) + 1 / precision
    intercept = gate_intercept(tl.load(state.usage + at), tl.load(state.gate_variance + at), sizes.inputs)
    first, end = _own_rows(parts, sizes)
    users = tl.zeros((_ROWS,), tl.float64)
    for start in range(first, end, _ROWS):
        n = start + tl.arange(0, _ROWS)
        explained = tl.zeros((_LINES, _ROWS), tl.float64)
        for line in range(0, sizes.slots, _LINES):
            j = line + tl.arange(0, _LINES)
            others = (j < sizes.slots) & (j != k)
            places = (chain * sizes.slots + j)[:, None] * sizes.rows + n[None, :]
            values = tl.load(state.factors + places, others[:, None] & (n < sizes.rows)[None, :], 0.0)
            explained += load_row(given.gram, at, j, sizes.slots)[:, None] * values
        estimate = (load_row(given.projections, at, n, sizes.rows) - tl.sum(explained, 0)) / precision
        mean = load_row(given.means, at, n, sizes.rows)
        gap = estimate - mean
        evidence = precision * estimate * estimate - gap * gap / on_variance - tl.log(on_variance * precision)
        informative = n < sizes.rows
        if given.observed is None:
            imputing = _noise(given, turn, 0, n, sizes)
        else:
            imputing = _noise(given, turn, 1, n, sizes)
            informative = load_row(given.observed, chain, n, sizes.rows) > 0
        log_odds = intercept + tl.where(informative, evidence / 2, 0.0)
        if given.shifts is not None:
            log_odds += load_row(given.shifts, at, n, sizes.rows)
        on = sigmoid(log_odds) > load_row(given.uniforms, turn * sizes.chains + chain, n, sizes.rows)
        was_on = load_row(state.factors, at, n, sizes.rows) != 0
        imputed = mean + tl.sqrt(on_variance) * imputing
        store_row(parts.estimates, chain, n, sizes.rows, estimate)
        store_row(parts.switches, chain, n, sizes.rows, on.to(tl.float64))
        store_row(parts.targets, 2 * chain, n, sizes.rows, tl.where(was_on & informative, estimate, imputed))
        store_row(parts.targets, 2 * chain + 1, n, sizes.rows, tl.where(on & informative, estimate, imputed))
        users += (on & (n < sizes.rows)).to(tl.float64)
    tl.store(parts.users + (turn % 2 * sizes.chains + chain) * parts.number + tl.program_id(1), tl.sum(users, 0))


@triton.jit
def _project_targets(given: _Given, parts: _Parts, turn: T, sizes: Sizes) -> None:
    """Both kinds, since this part cannot know whether the new switches will be rejected."""
    chain = program()
    first, end = _own_rows(parts, sizes)
    place = 2 * (turn % 2 * sizes.chains + chain) * parts.number + tl.program_id(1)
    for line in range(0, sizes.rank + 1, _LINES):
        j = line + tl.arange(0, _LINES)
        under_old = tl.zeros((_LINES,), tl.float64)
        under_new = tl.zeros((_LINES,), tl.float64)
        for start in range(first, end, _ROWS):
            n = start + tl.arange(0, _ROWS)
            vectors = _vectors(given, j, n, sizes)
            under_old += tl.sum(vectors * load_row(parts.targets, 2 * chain, n, sizes.rows)[None, :], 1)
            under_new += tl.sum(vectors * load_row(parts.targets, 2 * chain + 1, n, sizes.rows)[None, :], 1)
        store_row(parts.sums, place, j, sizes.rank + 1, under_old)
        store_row(parts.sums, place + parts.number, j, sizes.rank + 1, under_new)


@triton.jit
def _draw_values(state: Fields, given: _Given, parts: _Parts, turn: T, k: T, sizes: Sizes) -> None:
    chain = program()
    at = chain * sizes.slots + k
    variance = tl.load(state.factor_variance + at)
    on_variance = variance + 1 / _precision(given, at, k, sizes)
    each = tl.arange(0, parts.NUMBER)
    has_row = tl.sum(load_row(parts.users, turn % 2 * sizes.chains + chain, each, parts.number), 0) > 0

    size = sizes.rank + 1
    own = chain * parts.number + tl.program_id(1)
    sums = parts.sums + (2 * (turn % 2 * sizes.chains + chain) + has_row.to(tl.int64)) * parts.number * size
    normals = given.normals + (turn + 1) * given.normals_per_turn - sizes.chains * size
    for line in range(0, size, _LINES):
        j = line + tl.arange(0, _LINES)
        mask = (each < parts.number)[:, None] & (j < size)[None, :]
        projected = tl.sum(tl.load(sums + each[:, None] * size + j[None, :], mask, 0.0), 0)
        prior = load_row(given.prior, chain, j, size)
        share = prior / (prior + on_variance)
        drawn = share * projected + tl.sqrt(share * on_variance) * load_row(normals, chain, j, size)
        store_row(parts.coordinates, own, j, size, drawn)
    tl.debug_barrier()

    first, end = _own_rows(parts, sizes)
    for start in range(first, end, _ROWS):
        n = start + tl.arange(0, _ROWS)
        terms = tl.zeros((_LINES, _ROWS), tl.float64)
        for line in range(0, size, _LINES):
            j = line + tl.arange(0, _LINES)
            terms += load_row(parts.coordinates, own, j, size)[:, None] * _vectors(given, j, n, sizes)
        mean = tl.sum(terms, 0)
        weight = variance / on_variance
        if given.observed is not None:
            weight = weight * load_row(given.observed, chain, n, sizes.rows)
        values = mean + weight * (load_row(parts.estimates, chain, n, sizes.rows) - mean)
        values += tl.sqrt(variance * (1 - weight)) * _noise(given, turn, 0, n, sizes)
        switches = load_row(parts.switches, chain, n, sizes.rows)
        on = tl.where(has_row, switches, load_row(state.factors, at, n, sizes.rows)) != 0
        tl.debug_barrier()
        store_row(given.means, at, n, sizes.rows, mean)
        store_row(state.factors, at, n, sizes.rows, tl.where(on, values, 0.0))


@kernel(warps=8, varying=["first", "end"])
def _take_turns(state: Fields, given: _Given, parts: _Parts, first: T, end: T, sizes: Sizes) -> None:
    """Step s is the second half of turn s − 1 and the first half of turn s. Empty slots are passed over."""
    usage = state.usage + program() * sizes.slots
    for step in range(first, end):
        turn = tl.zeros((), tl.int64) + step
        k = tl.load(given.order + turn - 1, turn > 0, 0)
        if (turn > 0) & (tl.load(usage + k) > 0):
            _draw_values(state, given, parts, turn - 1, k, sizes)
        tl.debug_barrier()
        k = tl.load(given.order + turn, turn < sizes.slots, 0)
        if (turn < sizes.slots) & (tl.load(usage + k) > 0):
            _draw_switches(state, given, parts, turn, k, sizes)
            tl.debug_barrier()
            _project_targets(given, parts, turn, sizes)
        tl.debug_barrier()


def draw_columns(
    model: Reader,
    params: Parameters,
    rows: Observations,
    regression: Regression,
    order: Tensor,
    generator: Generator,
    shifts: Tensor | None = None,
) -> None:
    """For a buffet, and a `regression` with no offset and no augmented rows. The means of empty slots stay as they are.

    `shifts` are `gate_slopes` at the rows, if they are at hand.
    """
    sizes = Sizes.of(model, params)
    chains = sizes.chains
    like = rows.means
    if shifts is None and params.gated:
        shifts = params.gate_slopes @ rows.x.mT
    per_turn = chains * (sizes.rows * (1 if rows.observed is None else 2) + sizes.rank + 1)
    given = _Given(
        order=order,
        gram=params.gram().contiguous(),
        projections=rows.projections,
        means=rows.means,
        shifts=shifts,
        observed=rows.observed,
        vectors=regression.basis.vectors.T,
        prior=regression.prior,
        uniforms=uniform(like, generator, sizes.slots, chains, sizes.rows),
        normals=normal(like, generator, sizes.slots, per_turn),
        normals_per_turn=per_turn,
    )
    parts = _cut(like, sizes)
    state = Fields.of(params)
    steps = sizes.slots + 1
    at_once = steps if parts.number == 1 else 1
    for first in range(0, steps, at_once):
        _take_turns[chains, parts.number](state, given, parts, first, first + at_once, sizes)


def _cut(like: Tensor, sizes: Sizes) -> _Parts:
    chains = sizes.chains
    most = 1 if sizes.rows <= _MOST_IN_ONE_PART else _MOST_PARTS
    rows = triton.cdiv(sizes.rows, most * _ROWS.value) * _ROWS.value
    number = triton.cdiv(sizes.rows, rows)
    return _Parts(
        number=number,
        rows=rows,
        NUMBER=block(number),
        estimates=like.new_empty(chains, sizes.rows),
        switches=like.new_empty(chains, sizes.rows),
        targets=like.new_empty(chains, 2, sizes.rows),
        sums=like.new_empty(2, chains, 2, number, sizes.rank + 1),
        users=like.new_empty(2, chains, number),
        coordinates=like.new_empty(chains, number, sizes.rank + 1),
    )
