"""The completion model's density for pairs of an input and an output. `distributions/sequential.py` has the words.

There are C variables with K steps in all, N rows, G groups and D columns. The *owner* of an output is an input, or
N + g for the stand-in of group g.
"""

import math
from dataclasses import dataclass

import numpy as np

from pyro_shuffle.ops._draws_numba import compiled
from pyro_shuffle.ops.bundles import Bundle, Flags, IndexMatrix, Indices, Matrix, Vector
from pyro_shuffle.ops.linking.draws import normal_mass
from pyro_shuffle.ops.linking.scores import piece_of

_TINY = 1e-300


@dataclass(frozen=True, eq=False)
class Layout(Bundle):
    """What does not change. A step's *entries* are one for each level of its variable."""

    base: Matrix  # (N + G, R) each owner's, apart from what its levels decide
    tables: Vector  # for each place in the base that a variable fills, its value at each level
    table_starts: Indices  # (R,)
    filled_by: Indices  # (R,) that variable, or -1
    factors: IndexMatrix  # (D, 3)
    num_inputs: int  # variables, which come first
    variable: Indices  # (K,)
    first_entry: Indices  # (K + 1,)
    seen: Flags  # by entry: whether the step applies
    lower: Vector  # by entry: the ends of a tied level's interval of normal scores; equal for other levels
    upper: Vector
    at_large: Vector  # by entry: that interval's probability, or else exp(-score² / 2)


@dataclass(frozen=True, eq=False)
class Regressions(Bundle):
    """The parameters of every step."""

    mean: Matrix  # (K, N + G) by owner
    spread: Matrix
    inverse_sd: Matrix
    coef: Matrix  # (K, D)
    noise_coef: Matrix
    tail: Matrix  # (K, 2) its share, and the factor by which it is wider
    warped: Matrix  # (entries, 3) the two ends, and what turns a mass or a density there into a ratio

    @classmethod
    def empty(cls, layout: Layout) -> "Regressions":
        steps = len(layout.variable)
        by_owner = [np.zeros((steps, len(layout.base))) for _ in range(3)]
        by_column = [np.zeros((steps, len(layout.factors))) for _ in range(2)]
        return cls(*[*by_owner, *by_column, np.zeros((steps, 2)), np.zeros((len(layout.seen), 3))])


@compiled
def set_warp(layout: Layout, regressions: Regressions, step: int, lines: np.ndarray) -> None:
    """The first two rows of `lines` hold the intercept and the slope of each piece of one step's warp."""
    warped = regressions.warped
    for entry in range(layout.first_entry[step], layout.first_entry[step + 1]):
        lower = layout.lower[entry]
        upper = layout.upper[entry]
        piece = piece_of(lower)
        warped[entry, 0] = lines[0, piece] + lines[1, piece] * lower
        warped[entry, 2] = (1.0 if lower < upper else lines[1, piece]) / layout.at_large[entry]
        piece = piece_of(upper)
        warped[entry, 1] = lines[0, piece] + lines[1, piece] * upper


@compiled
def columns_at(layout: Layout, levels: np.ndarray, owners: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """(pairs, D). `levels` (N, C) go by input for the inputs' variables, and by output for the others."""
    factors = layout.factors
    columns = np.empty((len(owners), len(factors)))
    record = np.empty(layout.base.shape[1])
    for pair in range(len(owners)):
        owner = owners[pair]
        for place in range(len(record)):
            variable = layout.filled_by[place]
            if variable >= layout.num_inputs:
                record[place] = layout.tables[layout.table_starts[place] + levels[outputs[pair], variable]]
            elif variable >= 0 and owner < len(levels):
                record[place] = layout.tables[layout.table_starts[place] + levels[owner, variable]]
            else:
                record[place] = layout.base[owner, place]
        for k in range(len(factors)):
            columns[pair, k] = record[factors[k, 0]] * record[factors[k, 1]] * record[factors[k, 2]]
    return columns


@compiled
def ratios_at(
    layout: Layout,
    regressions: Regressions,
    levels: np.ndarray,
    owners: np.ndarray,
    outputs: np.ndarray,
    first: int,
    last: int,
) -> np.ndarray:
    """For each pair, the product of the ratios of the steps from `first` up to `last`."""
    columns = columns_at(layout, levels, owners, outputs)
    warped = regressions.warped
    seen = layout.seen
    ratios = np.ones(len(owners))
    for step in range(first, last):
        variable = layout.variable[step]
        rows = owners if variable < layout.num_inputs else outputs
        first_entry = layout.first_entry[step]
        share = regressions.tail[step, 0]
        narrowing = 1 / regressions.tail[step, 1]
        for pair in range(len(owners)):
            entry = first_entry + levels[rows[pair], variable]
            if not seen[entry]:
                continue
            shift = 0.0
            widening = 0.0
            for k in range(columns.shape[1]):
                shift += regressions.coef[step, k] * columns[pair, k]
                widening += regressions.noise_coef[step, k] * columns[pair, k]
            owner = owners[pair]
            mean = regressions.mean[step, owner] + regressions.spread[step, owner] * shift
            inverse_sd = regressions.inverse_sd[step, owner] * (math.exp(-widening) if widening else 1.0)
            low = (warped[entry, 0] - mean) * inverse_sd
            high = (warped[entry, 1] - mean) * inverse_sd
            if warped[entry, 0] < warped[entry, 1]:
                core = normal_mass(low, high)
                tail = normal_mass(low * narrowing, high * narrowing) if share else 0.0
            else:
                core = inverse_sd * math.exp(-(low**2) / 2)
                tail = inverse_sd * narrowing * math.exp(-((low * narrowing) ** 2) / 2)
            ratios[pair] *= ((1 - share) * core + share * tail) * warped[entry, 2]
    for pair in range(len(ratios)):
        ratios[pair] += _TINY
    return ratios
