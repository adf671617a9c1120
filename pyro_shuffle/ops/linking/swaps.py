"""Metropolis swaps of two outputs within a group, given the sources.

Given a seen output of warped score z, an input scores `level + pull z - weight z² / 2`, and `stretch` more unless its
source is FAR. Each position's *seat* holds those numbers, so a swap reads one cache line that is not next in memory.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._draws_numba import compiled
from pyro_shuffle.ops._lanes import WIDTH, row_address
from pyro_shuffle.ops._steps_numba import Steps
from pyro_shuffle.ops.linking.arrays import Chain
from pyro_shuffle.ops.linking.scores import hold, source_normal

# Columns of the seats. The first four move with the input, and the others are what they multiply.
_LEVEL, _PULL, _WEIGHT, _ROW = range(4)
_OUTPUT = 4

BATCH = 64
"""Offers that are drawn before any is judged, so that in a large group their seats have time to arrive from memory."""


def swap_steps(chain: Chain, rounds: int, random: Stream) -> Steps:
    """Each round offers every output the input of another of its group. The scores must then be warped again.

    A small group has forgotten its matching sooner, and so gets at most one round for every two outputs.
    """
    yield _seat, chain
    yield _swap, chain, rounds, BATCH, random
    yield hold, chain, True


@compiled
def partner(position: int, start: int, end: int, turn: int, reach: float) -> int:
    """The position to swap with, for a uniform `reach`. Even turns pick any, and odd turns favour a near one."""
    size = end - start
    other = position + (1 + int(reach**3 * (size - 1)) if turn % 2 else int(reach * size))
    return other - size * (other >= end)


@intrinsic
def _fetch(typing: Any, seats: Any, position: Any) -> Any:
    """Start to bring a seat into the processor's cache."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        seat = row_address(context, builder, seats, values[0], values[1], ir.VectorType(ir.DoubleType(), WIDTH))
        address = builder.bitcast(seat, ir.IntType(8).as_pointer())
        options = [ir.IntType(32)(option) for option in (0, 3, 1)]  # to read; to keep near; as data
        kind = ir.FunctionType(ir.VoidType(), [one.type for one in (address, *options)])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind), [address, *options])

    return types.void(seats, types.int64), build


@compiled
def _seat(chain: Chain) -> None:
    work = chain.work
    seats = work.seats
    missing = 0
    for row in range(len(seats)):
        missing += not work.seen[row]
    for row in range(len(seats)):
        position = work.position[row]
        mean, inverse_sd = source_normal(chain, row)
        level = 0.0  # which cancels if every output is seen
        if missing and inverse_sd:
            level = math.log(inverse_sd) - (mean * inverse_sd) ** 2 / 2
        seen = 1.0 if work.seen[row] else 0.0
        seats[position, _LEVEL] = level
        seats[position, _PULL] = mean * inverse_sd**2
        seats[position, _WEIGHT] = inverse_sd**2
        seats[position, _ROW] = row
        seats[position, _OUTPUT + _LEVEL] = seen
        seats[position, _OUTPUT + _PULL] = seen * work.warped[row]
        seats[position, _OUTPUT + _WEIGHT] = -seen * work.warped[row] ** 2 / 2
        seats[position, _OUTPUT + _ROW] = seen * work.stretch[row]
        work.seated_scores[position] = work.score[row]


@compiled
def _swap(chain: Chain, rounds: int, batch: int, random: Stream) -> None:
    seats = chain.work.seats
    starts = chain.outputs.starts
    partners = np.empty(batch, np.int64)
    limits = np.empty(batch)
    for index in range(len(starts) - 1):
        start = starts[index]
        end = starts[index + 1]
        for turn in range(min(rounds, (end - start + 1) // 2) if end - start > 1 else 0):
            for first in range(start, end, batch):
                count = min(batch, end - first)
                for n in range(count):
                    partners[n] = partner(first + n, start, end, turn, random.random())
                    _fetch(seats, partners[n])
                    limits[n] = -random.standard_exponential()
                for n in range(count):
                    a = np.uint64(first + n)  # unsigned, or each index would be tested for its sign
                    b = np.uint64(partners[n])
                    counted = int(seats[a, _WEIGHT] > 0) - int(seats[b, _WEIGHT] > 0)
                    gain = counted * (seats[b, _OUTPUT + _ROW] - seats[a, _OUTPUT + _ROW])
                    for k in range(_ROW):
                        gain += (seats[a, k] - seats[b, k]) * (seats[b, _OUTPUT + k] - seats[a, _OUTPUT + k])
                    accepted = 1.0 * (gain > limits[n])  # a branch would often be mispredicted
                    for k in range(_OUTPUT):
                        change = accepted * (seats[b, k] - seats[a, k])
                        seats[a, k] += change
                        seats[b, k] -= change
    for position in range(len(seats)):
        chain.values.holder[position] = int(seats[position, _ROW])
