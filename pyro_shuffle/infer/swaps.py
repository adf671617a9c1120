"""Swaps for a batch of chains or starts: the model, compiled for one of the back ends in `matching/swaps.py`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import partial

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.matching import limits
from pyro_shuffle.matching.starts import random_matchings
from pyro_shuffle.matching.swaps import ProductSwaps, product_terms, swap_in_torch, swap_on_table
from pyro_shuffle.ops.batches import CHUNK
from pyro_shuffle.ops.exchange import default_rounds, host_seed
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.swaps import swap_noise
from pyro_shuffle.ops.tiled_swaps import TiledSwaps
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.target import Target

_SETTLING = 30  # sweeps of swaps


class Swapper(ABC):
    """Moves each chain's matching by swaps, under that chain's own point."""

    compiled: Compiled
    launches = ""  # what the plan adds to the number of rounds

    def __init__(self, target: Target) -> None:
        self._target = target
        self._groups = target.rows.groups

    @property
    def default_rounds(self) -> int:
        """How many times a sweep of MCMC offers each row a swap."""
        largest = self._groups.largest
        return min(largest.bit_length() + largest // 16, 12)

    @abstractmethod
    def __call__(self, points: Tensor, matchings: Tensor, rounds: int, generator: Generator) -> tuple[Tensor, Tensor]:
        """New matchings (chains, N), and the share of each that changed."""


def swapper(target: Target, points: Tensor, sparing: bool = False) -> Swapper:
    """The one that suits the model.

    A `sparing` one is for a few rounds at a time on large data. It builds no table of all pairs, and reads
    memory-mapped inputs a chunk at a time.
    """
    back_end = limits.swap_back_end(target.sample()[0].run(points[0]).pairs, len(points))
    if not points.is_cpu:
        return _on_a_gpu(target, points[0], back_end, sparing)
    if back_end == "product":
        return _ByProduct(target, points[0])
    if back_end == "table" and not sparing:
        return _ByTable(target)
    return _InTorch(target, is_chunked=sparing and target.rows.mapped)


def _on_a_gpu(target: Target, point: Tensor, back_end: str, sparing: bool) -> Swapper:
    rows = target.rows
    tiles = None
    if back_end == "product":
        product = target.sample()[0].run(point).pairs.as_product()
        assert product is not None and rows.outputs is not None
        tiles = TiledSwaps.checked(rows.groups, point.dtype, rows.outputs.values.double() - product.centre)
    elif back_end == "table" and not sparing:
        tiles = TiledSwaps.checked(rows.groups, point.dtype)
    if tiles is None:
        return _InTorch(target, is_chunked=False)
    return _InTiles(target, tiles, by_product=back_end == "product")


def suited_matchings(target: Target, points: Tensor, generator: Generator) -> Tensor:
    """(chains, N): nearly a draw of the matching under each of `points`, by many swaps from a random one."""
    matchings = random_matchings(target.rows, len(points), generator)
    if target.rows.groups.largest == 1:
        return matchings
    swap = swapper(target, points, sparing=target.is_large)
    for _ in range(_SETTLING):
        matchings = swap(points, matchings, swap.default_rounds, generator)[0]
    return matchings


def changed_share(before: Tensor, after: Tensor) -> Tensor:
    """(chains,): the share of the inputs whose output has changed."""
    return (after != before).float().mean(1)


class _InTorch(Swapper):
    def __init__(self, target: Target, is_chunked: bool) -> None:
        super().__init__(target)
        self._is_chunked = is_chunked
        self.compiled = Compiled(self._swap, (0, 0, None, 0))

    def _swap(self, point: Tensor, matching: Tensor, pairing: Tensor, uniforms: Tensor) -> tuple[Tensor]:
        return (swap_in_torch(self._target.run(point).pairs, self._groups, matching, pairing, uniforms),)

    def __call__(self, points: Tensor, matchings: Tensor, rounds: int, generator: Generator) -> tuple[Tensor, Tensor]:
        pairing, uniforms = swap_noise(self._groups, len(points), rounds, points.dtype, generator)
        if self._is_chunked:
            each = [
                swap_in_torch(partial(self._target.pairs, point), self._groups, matching, pairing, own_uniforms)
                for point, matching, own_uniforms in zip(points, matchings, uniforms, strict=True)
            ]
            moved = torch.stack(each)
        else:
            (moved,) = self.compiled(points, matchings, pairing, uniforms)
        return moved, changed_share(matchings, moved)


class _InTiles(Swapper):
    launches = ", all in one Triton kernel"

    def __init__(self, target: Target, tiles: TiledSwaps, by_product: bool) -> None:
        super().__init__(target)
        self._tiles = tiles
        self._by_product = by_product
        self.compiled = Compiled(self._scores, (0,))

    @property
    def default_rounds(self) -> int:
        return 2 * super().default_rounds  # they cost little beside the scores

    def _scores(self, point: Tensor) -> tuple[Tensor]:
        pairs = self._target.run(point).pairs
        if not self._by_product:
            return (pairs(self._groups.all_pairs()),)
        product = pairs.as_product()
        assert product is not None
        return (product.slopes.expand(self._groups.rows),)

    def __call__(self, points: Tensor, matchings: Tensor, rounds: int, generator: Generator) -> tuple[Tensor, Tensor]:
        (scores,) = self.compiled(points)
        moved = self._tiles(scores, matchings, *swap_noise(self._groups, len(points), rounds, points.dtype, generator))
        return moved, changed_share(matchings, moved)


class _ByTable(Swapper):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.compiled = Compiled(self._table, (0,))

    def _table(self, point: Tensor) -> tuple[Tensor]:
        return (self._target.run(point).pairs(self._groups.all_pairs()),)

    def __call__(self, points: Tensor, matchings: Tensor, rounds: int, generator: Generator) -> tuple[Tensor, Tensor]:
        (table,) = self.compiled(points)
        holders = invert(matchings)[:, self._groups.outputs]
        bits = np.random.SFC64(host_seed(generator))
        moved = self._groups.pair(swap_on_table(self._groups, table, holders, rounds, bits))
        return moved, changed_share(matchings, moved)


class _ByProduct(Swapper):
    """The model runs on a bounded number of rows at a time, if it has no per-row sites."""

    def __init__(self, target: Target, point: Tensor) -> None:
        super().__init__(target)
        self._swaps = ProductSwaps(target.sample()[0].run(point).pairs, target.rows.real)
        self._is_chunked = len(target.rows) > CHUNK and not target.has_row_sites
        self.compiled = Compiled(self._terms, (0, 0, None) if self._is_chunked else (0, 0))

    @property
    def default_rounds(self) -> int:
        return default_rounds(self._groups.largest)  # more, since they cost far less

    def _terms(self, point: Tensor, matching: Tensor, inputs: Tensor | None = None) -> tuple[Tensor, ...]:
        view = None if inputs is None else self._target.rows.take(inputs)
        return product_terms(self._target.run(point, view).pairs, matching)

    def _terms_in_chunks(self, points: Tensor, matchings: Tensor) -> tuple[Tensor, ...]:
        last = matchings.shape[1] - CHUNK  # that chunk overlaps the one before, so that one graph takes them all
        wholes: tuple[Tensor, ...] = ()
        for start in (*range(0, last, CHUNK), last):
            chunk = slice(start, start + CHUNK)
            parts = self.compiled(points, matchings[:, chunk], torch.arange(start, start + CHUNK))
            wholes = wholes or tuple(part.new_empty(matchings.shape) for part in parts)
            for whole, part in zip(wholes, parts, strict=True):
                whole[:, chunk] = part
        return wholes

    def __call__(self, points: Tensor, matchings: Tensor, rounds: int, generator: Generator) -> tuple[Tensor, Tensor]:
        terms = self._terms_in_chunks(points, matchings) if self._is_chunked else self.compiled(points, matchings)
        return self._swaps(terms, matchings, rounds, generator)
