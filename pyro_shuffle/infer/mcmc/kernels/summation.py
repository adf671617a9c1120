"""What kernels need in order to move the sites with the matching summed out."""

from __future__ import annotations

from torch import Generator, Tensor

from pyro_shuffle.matching.exact import Matrices, cheapest_sums
from pyro_shuffle.matching.tied import Tied
from pyro_shuffle.program.density import Density


class Summation:
    """The density of the points (chains, P) alone, and exact draws of the matching given them."""

    def __init__(self, density: Density) -> None:
        self._density = density
        self._is_tied = density.target.can_sum_ties()
        self._log_prob = density.compile(self._joint, (0,))
        self._gradient = density.compile(self._joint, (0,), gradient=True)
        self._tables = density.compile(self._scores, (0,))

    def _joint(self, point: Tensor) -> tuple[Tensor]:
        run = self._density.target.run(point)
        sums, remainder = cheapest_sums(run.pairs)
        return (sums.log_total(self._density.log_prior(run) + remainder),)

    def _scores(self, point: Tensor) -> tuple[Tensor, ...]:
        sums = cheapest_sums(self._density.pair_scores(point))[0]
        return (sums.table,) if isinstance(sums, Tied) else tuple(sums.by_size.values())

    def log_prob(self, points: Tensor) -> Tensor:
        return self._log_prob(points)[0]

    def gradient(self, points: Tensor) -> tuple[Tensor, ...]:
        """The log density, and its gradient."""
        return self._gradient(points)

    def draw(self, points: Tensor, generator: Generator) -> Tensor:
        groups = self._density.groups
        tables = self._tables(points)
        if self._is_tied:
            return Tied(groups, *tables).draw(generator)
        return Matrices(groups, dict(zip(groups.blocks, tables, strict=True))).draw(generator)
