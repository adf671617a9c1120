"""The Metropolis-Hastings step that births, deaths, splits, merges and rotations share.

A move's own kernel fills a `Pair`, whose four *places* hold the old first and second slots and then the new ones. So a
chain has two *sides*: 0 before the move, and 1 after it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Generator, Tensor
from triton.language import tensor as T

from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.triton_moves.arrays import TILE, Fields, Sizes, kernel
from pyro_shuffle.ncfr.triton_moves.numerics import (
    accepted,
    at_lane,
    gate_intercept,
    load_odds,
    load_row,
    log_any,
    log_used,
    logaddexp,
    program,
    sigmoid,
    softplus,
    store_odds,
    store_row,
    tile_rows,
)
from pyro_shuffle.ncfr.triton_moves.setting import Setting
from pyro_shuffle.ops.noise import normal, uniform


class Pair(NamedTuple):
    """A proposal for two slots of each chain."""

    slots: Tensor  # (B, 2), of integers
    usage: Tensor  # (B, 4)
    loadings: Tensor  # (B, 4, q)
    weighted: Tensor  # (B, 4, q): those over sigma²
    slopes: Tensor  # (B, 4, d + 1), with the mean last
    log_ratio: Tensor  # (B,): log R, or −∞ if the move is not possible


class _Rows(NamedTuple):
    """What each row's likelihood depends on."""

    gram: Tensor  # (B, 4, 4)
    projections: Tensor  # (B, 4, N), of the residuals without the two slots
    means: Tensor  # (B, 4, N)
    shifts: Tensor | None  # (B, W, N): what the inputs add to the gates' log odds
    observed: Tensor | None  # (B, N)


class _Work(NamedTuple):
    """What passes from one kernel to the next."""

    totals: Tensor  # (B, 2, tiles): each side's log-likelihood
    odds: Tensor  # (B, 2, 3, 2, tiles): see `store_odds`. They are the two priors, and the second's posterior.
    passed: Tensor  # (B,), of integers: whether the move passed the Metropolis-Hastings test
    first_user: Tensor  # (B,), of integers: that of the new second factor, under gates
    factors: Tensor  # (B, 2, N)
    users: Tensor  # (B, 2, tiles)
    accepted: Tensor  # (B,), of booleans


# For the moves' own kernels, in which a program takes one chain


@triton.jit
def count_factors(state: Fields, sizes: Sizes) -> T:
    return tl.sum((load_row(state.usage, program(), tl.arange(0, sizes.CAP), sizes.slots) > 0).to(tl.int32), 0)


@triton.jit
def load_sigma(state: Fields, sizes: Sizes) -> T:
    i = tl.arange(0, sizes.OUTPUTS)
    return tl.load(state.sigma + program() * sizes.outputs + i, i < sizes.outputs, 1.0)


@triton.jit
def load_slot(state: Fields, slot: T, sizes: Sizes) -> tuple:
    """Its rate, loadings, slopes and mean."""
    at = program() * sizes.slots + slot
    loadings = load_row(state.loadings, at, tl.arange(0, sizes.OUTPUTS), sizes.outputs)
    slopes = load_row(state.slopes, at, tl.arange(0, sizes.INPUTS), sizes.inputs)
    return tl.load(state.usage + at), loadings, slopes, tl.load(state.factor_mean + at)


@triton.jit
def offer(state: Fields, pair: Pair, place: T, weights: tl.tuple, sizes: Sizes) -> None:
    """Fill a place with `weights`, which are like those of `load_slot`."""
    usage, loadings, slopes, mean = weights
    at = 4 * program() + place
    i = tl.arange(0, sizes.OUTPUTS)
    j = tl.arange(0, sizes.INPUTS)
    sigma = load_sigma(state, sizes)
    tl.store(pair.usage + at, usage)
    store_row(pair.loadings, at, i, sizes.outputs, loadings)
    store_row(pair.weighted, at, i, sizes.outputs, loadings / (sigma * sigma))
    tl.store(pair.slopes + at * (sizes.inputs + 1) + j, slopes, j < sizes.inputs)
    tl.store(pair.slopes + at * (sizes.inputs + 1) + sizes.inputs, mean)


@triton.jit
def take_slots(state: Fields, pair: Pair, first: T, second: T, sizes: Sizes) -> tuple:
    """Fill the old side. Gives the slots, which are changed if they are not two, as in `PairMove`."""
    second = tl.minimum(tl.maximum(second, 0), sizes.slots - 1).to(tl.int64)
    first = tl.where((first == second) | (first >= sizes.slots), (second + 1) % sizes.slots, first.to(tl.int64))
    tl.store(pair.slots + 2 * program(), first)
    tl.store(pair.slots + 2 * program() + 1, second)
    offer(state, pair, 0, load_slot(state, first, sizes), sizes)
    offer(state, pair, 1, load_slot(state, second, sizes), sizes)
    return first, second


# `PairPosterior`, at the rows n


@triton.jit
def _factor(state: Fields, pair: Pair, rows: _Rows, chain: T, place: T, n: T, seen: T, sizes: Sizes) -> tuple:
    """A value's precision and information, its prior's terms, and its switch's prior log odds."""
    at = 4 * chain + place
    slot = chain * sizes.slots + tl.load(pair.slots + 2 * chain + place % 2)
    variance = tl.load(state.factor_variance + slot)
    mean = load_row(rows.means, at, n, sizes.rows)
    precision = seen * tl.load(rows.gram + 4 * at + place) + 1 / variance
    information = seen * load_row(rows.projections, at, n, sizes.rows) + mean / variance
    log_odds = tl.zeros((TILE,), tl.float64)
    if rows.shifts is not None:
        log_odds = load_row(rows.shifts, slot, n, sizes.rows)
    log_odds += gate_intercept(tl.load(pair.usage + at), tl.load(state.gate_variance + slot), sizes.inputs)
    return precision, information, mean * mean / variance + tl.log(variance), log_odds


@triton.jit
def _log_gain(precision: T, information: T, prior_terms: T) -> T:
    return (information * information / precision - tl.log(precision) - prior_terms) / 2


@triton.jit
def _posterior(state: Fields, pair: Pair, rows: _Rows, chain: T, side: T, n: T, sizes: Sizes) -> tuple:
    """The four settings' scores, the two prior log odds, and what the values' draws need."""
    seen = tl.full((TILE,), 1.0, tl.float64)
    if rows.observed is not None:
        seen = load_row(rows.observed, chain, n, sizes.rows)
    precision_1, information_1, terms_1, log_odds_1 = _factor(state, pair, rows, chain, 2 * side, n, seen, sizes)
    precision_2, information_2, terms_2, log_odds_2 = _factor(state, pair, rows, chain, 2 * side + 1, n, seen, sizes)
    overlap = seen * tl.load(rows.gram + 4 * (4 * chain + 2 * side) + 2 * side + 1)
    precision_given_first = precision_2 - overlap * overlap / precision_1
    information_given_first = information_2 - overlap * information_1 / precision_1

    first_off = -softplus(log_odds_1)
    second_off = -softplus(log_odds_2)
    first_on = _log_gain(precision_1, information_1, terms_1) - softplus(-log_odds_1)
    second_on = -softplus(-log_odds_2)
    only_second = first_off + second_on + _log_gain(precision_2, information_2, terms_2)
    both = first_on + second_on + _log_gain(precision_given_first, information_given_first, terms_2)
    scores = (first_off + second_off, only_second, first_on + second_off, both)
    first = (precision_1, information_1, overlap)
    second = (precision_2, information_2, precision_given_first, information_given_first)
    return scores, (log_odds_1, log_odds_2), first, second


@triton.jit
def _by_second(scores: tl.tuple) -> tuple:
    """The scores of the second factor's being off and on, with the first summed out."""
    neither, only_second, only_first, both = scores
    return logaddexp(neither, only_first), logaddexp(only_second, both)


@kernel(warps=8)
def _score(state: Fields, pair: Pair, rows: _Rows, work: _Work, sizes: Sizes) -> None:
    """A program takes a tile of one side."""
    at = program()
    n = tile_rows(tl.program_id(1))
    mask = n < sizes.rows
    scores, log_odds, _first, _second = _posterior(state, pair, rows, at // 2, at % 2, n, sizes)
    off, on = _by_second(scores)
    tl.store(work.totals + at * sizes.tiles + tl.program_id(1), tl.sum(tl.where(mask, logaddexp(off, on), 0.0), 0))
    if rows.shifts is not None:
        store_odds(work.odds, 3 * at, sizes.tiles, log_odds[0], mask)
        store_odds(work.odds, 3 * at + 1, sizes.tiles, log_odds[1], mask)
        store_odds(work.odds, 3 * at + 2, sizes.tiles, on - off, mask)


@triton.jit
def _log_likelihood(pair: Pair, rows: _Rows, work: _Work, side: T, sizes: Sizes) -> T:
    at = 2 * program() + side
    total = tl.sum(load_row(work.totals, at, tl.arange(0, sizes.TILES), sizes.tiles), 0)
    if rows.shifts is not None:
        for k in range(2):
            usage = tl.load(pair.usage + 2 * at + k)
            if usage > 0:
                total += log_used(usage, sizes.rows) - load_odds(work.odds, 3 * at + k, sizes)[1]
                if k == 1:
                    total += load_odds(work.odds, 3 * at + 2, sizes)[1]
    return total


@triton.jit
def _first_on(log_none: T, log_some: T, lanes: T, size: T, uniform: T) -> tuple:
    """The first of some rows or tiles that is on, given that one is. Also a uniform draw for a choice within it."""
    log_none = tl.where(lanes < size, log_none, 0.0)
    log_first = tl.where(lanes < size, tl.cumsum(log_none, 0) - log_none + log_some, -math.inf)
    chances = tl.exp(log_first - tl.max(log_first, 0))
    cumulative = tl.cumsum(chances, 0)
    wanted = uniform * tl.sum(chances, 0)
    first = tl.minimum(tl.sum((cumulative <= wanted).to(tl.int32), 0), size - 1)
    return first, 1 - at_lane((cumulative - wanted) / chances, lanes, first)


@kernel(warps=8)
def _decide(state: Fields, pair: Pair, rows: _Rows, work: _Work, uniforms: T, sizes: Sizes) -> None:
    """`uniforms` are (B,) for the test, and under gates (B,) more for `draw_nonempty`'s first row."""
    chain = program()
    log_ratio = tl.load(pair.log_ratio + chain) + _log_likelihood(pair, rows, work, 1, sizes)
    passed = accepted(log_ratio - _log_likelihood(pair, rows, work, 0, sizes), tl.load(uniforms + chain))
    tl.store(work.passed + chain, passed.to(tl.int32))
    if rows.shifts is not None:
        first_user = tl.zeros((), tl.int32) + sizes.rows
        if passed & (tl.load(pair.usage + 4 * chain + 3) > 0):
            tiles = tl.arange(0, sizes.TILES)
            at = 3 * (2 * chain + 1) + 2
            log_none = load_row(work.odds, 2 * at, tiles, sizes.tiles)
            log_some = log_any(log_none, load_row(work.odds, 2 * at + 1, tiles, sizes.tiles))
            tile, within = _first_on(log_none, log_some, tiles, sizes.tiles, tl.load(uniforms + sizes.chains + chain))
            off, on = _by_second(_posterior(state, pair, rows, chain, 1, tile_rows(tile), sizes)[0])
            size = tl.minimum(sizes.rows - tile * TILE, TILE)
            row = _first_on(-softplus(on - off), -softplus(off - on), tl.arange(0, TILE), size, within)[0]
            first_user = tile * TILE + row
        tl.store(work.first_user + chain, first_user)


@kernel(warps=8)
def _draw(state: Fields, pair: Pair, rows: _Rows, work: _Work, uniforms: T, normals: T, sizes: Sizes) -> None:
    """A tile of the new switches and values. `uniforms` are (B, N), and under gates twice that."""
    chain = program()
    if tl.load(work.passed + chain) != 0:
        n = tile_rows(tl.program_id(1))
        scores, _log_odds, first, second = _posterior(state, pair, rows, chain, 1, n, sizes)
        neither, only_second, only_first, both = scores
        off, on = _by_second(scores)
        coin = load_row(uniforms, chain, n, sizes.rows)
        if rows.shifts is None:
            total = logaddexp(off, on)
            first_is_off = tl.exp(neither - total) + tl.exp(only_second - total)
            not_both = first_is_off + tl.exp(only_first - total)
            coin *= not_both + tl.exp(both - total)
            first_on = coin >= first_is_off
            second_on = coin >= tl.where(first_on, not_both, tl.exp(neither - total))
        else:
            first_user = tl.load(work.first_user + chain)
            second_on = (n == first_user) | ((n > first_user) & (coin < sigmoid(on - off)))
            log_odds = tl.where(second_on, both - only_second, only_first - neither)
            first_on = load_row(uniforms, sizes.chains + chain, n, sizes.rows) < sigmoid(log_odds)

        precision, information, precision_given_first, information_given_first = second
        precision = tl.where(first_on, precision_given_first, precision)
        information = tl.where(first_on, information_given_first, information)
        value = _store_value(work, normals, 1, second_on, precision, information, sizes)
        precision, information, overlap = first
        _store_value(work, normals, 0, first_on, precision, information - overlap * value, sizes)


@triton.jit
def _store_value(work: _Work, normals: T, k: T, on: T, precision: T, information: T, sizes: Sizes) -> T:
    at = 2 * program() + k
    n = tile_rows(tl.program_id(1))
    on = on & (n < sizes.rows)
    value = tl.where(on, information / precision + load_row(normals, at, n, sizes.rows) / tl.sqrt(precision), 0.0)
    store_row(work.factors, at, n, sizes.rows, value)
    tl.store(work.users + at * sizes.tiles + tl.program_id(1), tl.sum(on.to(tl.float64), 0))
    return value


@kernel()
def _commit(state: Fields, pair: Pair, work: _Work, sizes: Sizes) -> None:
    """Write a tile of the new slots, if each that has a rate has a row. The first tile's program writes the rest."""
    chain = program()
    is_first = tl.program_id(1) == 0
    accept = tl.load(work.passed + chain) != 0
    if accept:
        for k in range(2):
            users = tl.sum(load_row(work.users, 2 * chain + k, tl.arange(0, sizes.TILES), sizes.tiles), 0)
            accept &= (users > 0) == (tl.load(pair.usage + 4 * chain + 2 + k) > 0)
    tl.store(work.accepted + chain, accept, is_first)
    if accept:
        for k in range(2):
            slot = chain * sizes.slots + tl.load(pair.slots + 2 * chain + k)
            n = tile_rows(tl.program_id(1))
            store_row(state.factors, slot, n, sizes.rows, load_row(work.factors, 2 * chain + k, n, sizes.rows))
            if is_first:
                at = 4 * chain + 2 + k
                i = tl.arange(0, sizes.OUTPUTS)
                j = tl.arange(0, sizes.INPUTS)
                tl.store(state.usage + slot, tl.load(pair.usage + at))
                store_row(state.loadings, slot, i, sizes.outputs, load_row(pair.loadings, at, i, sizes.outputs))
                store_row(state.slopes, slot, j, sizes.inputs, load_row(pair.slopes, at, j, sizes.inputs + 1))
                tl.store(state.factor_mean + slot, tl.load(pair.slopes + at * (sizes.inputs + 1) + sizes.inputs))


class PairMoves:
    """What the moves of one sweep share. None of them changes the gates' slopes or the direct term.

    Attributes:
        y: (B or 1, q, N), and `observed`: as in `Observations`.
        direct: (B, q, d + 1), with the baseline last.
        shifts: (B, W, N): the gates' slopes at the rows, or None if they are constant.
        pair: the proposal, which each move fills anew.
    """

    def __init__(self, setting: Setting, params: Parameters, y: Tensor, observed: Tensor | None) -> None:
        self.setting = setting
        self.sizes = sizes = Sizes.of(setting.model, params)
        self.state = Fields.of(params)
        self.y = y
        self.observed = observed
        self.direct = torch.cat([params.direct, params.baseline[..., None]], 2)
        self.shifts = params.gate_slopes @ setting.model.x.mT if params.gated else None
        chains = sizes.chains
        self.pair = Pair(
            slots=y.new_empty(chains, 2, dtype=torch.long),
            usage=y.new_empty(chains, 4),
            loadings=y.new_empty(chains, 4, sizes.outputs),
            weighted=y.new_empty(chains, 4, sizes.outputs),
            slopes=y.new_empty(chains, 4, sizes.inputs + 1),
            log_ratio=y.new_empty(chains),
        )

    def _rows(self) -> _Rows:
        pair = self.pair
        x = self.setting.x
        overlaps = pair.weighted @ self.state.loadings.mT
        overlaps.scatter_(2, pair.slots[:, None].expand(-1, 4, -1), 0.0)
        projections = pair.weighted @ (self.y[0] if len(self.y) == 1 else self.y)
        projections.flatten(0, 1).addmm_((pair.weighted @ self.direct).flatten(0, 1), x, alpha=-1)
        projections.baddbmm_(overlaps, self.state.factors, alpha=-1)
        return _Rows(pair.weighted @ pair.loadings.mT, projections, pair.slopes @ x, self.shifts, self.observed)

    def accept_or_reject(self, generator: Generator) -> Tensor:
        """Gives the chains that accepted the `pair`."""
        state = self.state
        pair = self.pair
        sizes = self.sizes
        like = self.y
        chains = sizes.chains
        rows = self._rows()
        work = _Work(
            totals=like.new_empty(chains, 2, sizes.tiles),
            odds=like.new_empty(chains, 2, 3, 2, sizes.tiles),
            passed=like.new_empty(chains, dtype=torch.int32),
            first_user=like.new_empty(chains, dtype=torch.int32),
            factors=like.new_empty(chains, 2, sizes.rows),
            users=like.new_empty(chains, 2, sizes.tiles),
            accepted=like.new_empty(chains, dtype=torch.bool),
        )
        coins = 1 if self.shifts is None else 2
        _score[2 * chains, sizes.tiles](state, pair, rows, work, sizes)
        _decide[(chains,)](state, pair, rows, work, uniform(like, generator, coins, chains), sizes)
        uniforms = uniform(like, generator, coins, chains, sizes.rows)
        normals = normal(work.factors, generator)
        _draw[chains, sizes.tiles](state, pair, rows, work, uniforms, normals, sizes)
        _commit[chains, sizes.tiles](state, pair, work, sizes)
        return work.accepted
