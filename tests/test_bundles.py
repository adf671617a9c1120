"""Arrays that a loop takes as one pointer, and lists of loops that run with no Python between them."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import pytest
from numba import njit

from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._steps_numba import SWEEP, Sweeps, run
from pyro_shuffle.ops.bundles import Bundle, Matrix


@dataclass(frozen=True, eq=False)
class Table(Bundle):
    cells: Matrix
    column: int


@njit
def draw(table, row, factor, random):
    if row >= len(table.cells):
        raise IndexError("no such row")
    table.cells[row, table.column] += factor * random.standard_normal() + random.random()


def test_steps_see_each_calls_arguments_and_draw_as_numpy_does():
    sweeps = Sweeps(lambda table, random: [(draw, table, SWEEP, 2, random), (draw, table, 0, -1, random)])
    first = Table(np.zeros((2, 3)), 1)
    sweeps(1, first, Stream(np.random.default_rng(0)))
    before = first.cells.copy()
    second = copy.deepcopy(first)
    random, twin = np.random.default_rng(1), np.random.default_rng(1)
    sweeps(2, second, Stream(random))

    expected = before.copy()
    for row, factor in ((0, 2), (0, -1), (1, 2), (0, -1)):
        expected[row, 1] += factor * twin.standard_normal() + twin.random()
    np.testing.assert_allclose(second.cells, expected)
    assert np.array_equal(first.cells, before) and random.random() == twin.random()
    with pytest.raises(IndexError, match="no such row"):
        sweeps(3, second, Stream(random))


@pytest.mark.parametrize("cells", [np.zeros((2, 3), np.float32), np.zeros((3, 2)).T, np.zeros((2, 6))[:, ::2]])
def test_an_array_that_a_loop_would_misread_is_refused_or_converted(cells):
    random = Stream(np.random.default_rng(0))
    converted = Table.converted(cells, 2)
    run([(draw, converted, 1, 0, random)])
    assert np.flatnonzero(converted.cells).tolist() == [5]
    with pytest.raises(TypeError, match="cells must be a contiguous array of float64"):
        run([(draw, replace(converted, cells=cells), 1, 0, random)])
