"""The precision of group effects, which has the shape of an arrow, and its Cholesky factor.

The J levels of one grouping have m numbers each, and meet only through the R other numbers. So the precision is J small
blocks, a border and a dense corner, and its factor takes a time that is linear in J. A vector holds the levels' first
numbers, then their second ones and so on, and then the R others. Leading dimensions are batches.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.ops.sums import index_add


class Arrow(NamedTuple):
    """A symmetric matrix."""

    blocks: Tensor  # (..., m, m, J)
    border: Tensor  # (..., m, R, J)
    corner: Tensor  # (..., R, R)

    @classmethod
    def gram(cls, level: Tensor, count: int, own: Tensor, others: Tensor) -> Arrow:
        """AᵀA, if row i of A has `own[i]` (m,) at its `level[i]` among `count`, and `others[i]` (R,) after those."""

        def by_level(products: Tensor) -> Tensor:
            return index_add(products.new_zeros(count, *products.shape[1:]), 0, level, products).movedim(0, -1)

        blocks = by_level(own[:, :, None] * own[:, None])
        border = by_level(own[:, :, None] * others[:, None])
        return cls(blocks.contiguous(), border.contiguous(), others.T @ others)

    def scaled(self, own: Tensor, others: Tensor) -> Arrow:
        """TᵀMT, where T multiplies each level's numbers by `own` (..., m, m), and the rest by `others` (..., R, R)."""
        left = own.mT[..., None, :, :]
        blocks = _mixed(own, left @ self.blocks)
        border = _mixed(own, others.mT[..., None, :, :] @ self.border)
        return Arrow(blocks, border, others.mT @ self.corner @ others)

    def factor(self, ridge: Tensor) -> Factor:
        """That of this matrix, with 1 added to the blocks' diagonals and `ridge` (R,) to the corner's."""
        size = self.blocks.shape[-2]
        columns: list[Tensor] = []
        rows: list[Tensor] = []
        corner = self.corner + ridge.diag()
        for place in range(size):
            column = self.blocks[..., place, :].clone()
            column[..., place, :] += 1
            row = self.border[..., place, :, :]
            for earlier_column, earlier_row in zip(columns, rows, strict=True):
                entry = earlier_column[..., place, None, :]
                column = column - entry * earlier_column
                row = row - entry * earlier_row
            pivot = column[..., place, None, :].rsqrt()
            columns.append(column * pivot)
            rows.append(row * pivot)
            corner = corner - rows[-1] @ rows[-1].mT
        root, failed = torch.linalg.cholesky_ex(corner)
        root = root.masked_fill(failed[..., None, None] > 0, torch.nan)
        return Factor(torch.stack(columns, -3), torch.stack(rows, -3), root)


def scaled_vector(vector: Tensor, own: Tensor, others: Tensor) -> Tensor:
    """Tᵀ `vector`, for the T of `Arrow.scaled`."""
    count = others.shape[-1]
    of_levels, of_others = vector.split([vector.shape[-1] - count, count], -1)
    of_levels = own.mT @ of_levels.unflatten(-1, (own.shape[-1], -1))
    of_others = of_others[..., None, :] @ others
    return torch.cat([of_levels.flatten(-2), of_others[..., 0, :]], -1)


def _mixed(matrix: Tensor, parts: Tensor) -> Tensor:
    """`matrixᵀ` (..., m, m) times `parts` (..., m, A, J), along their first dimension of m."""
    return (matrix.mT @ parts.flatten(-2)).unflatten(-1, parts.shape[-2:])


class Factor(NamedTuple):
    """The lower triangular L of a precision LLᵀ. It is NaN where that was not positive definite."""

    columns: Tensor  # (..., m, m, J): entry [c, r] is that of row r and column c of each block, if r ≥ c
    border: Tensor  # (..., m, R, J)
    corner: Tensor  # (..., R, R)

    @property
    def log_determinant(self) -> Tensor:
        """Of L."""
        of_blocks = self.columns.diagonal(0, -3, -2).log().sum((-2, -1))
        return of_blocks + self.corner.diagonal(0, -2, -1).log().sum(-1)

    def backward(self, gradient: Tensor) -> Tensor:
        """L⁻¹ `gradient`: the gradient with respect to whitened coordinates."""
        own, others = self._split(gradient)
        solved: list[Tensor] = []
        for place, part in enumerate(own):
            for earlier, known in enumerate(solved):
                part = part - self.columns[..., earlier, place, :] * known
            solved.append(part / self.columns[..., place, place, :])
            others = others - self.border[..., place, :, :] @ solved[-1][..., None]
        others = torch.linalg.solve_triangular(self.corner, others, upper=False)
        return torch.cat([*solved, others[..., 0]], -1)

    def forward(self, whitened: Tensor) -> Tensor:
        """L⁻ᵀ `whitened`: the step that it stands for."""
        own, others = self._split(whitened)
        others = torch.linalg.solve_triangular(self.corner.mT, others, upper=True)
        solved: dict[int, Tensor] = {}
        for place in reversed(range(len(own))):
            part = own[place] - (others.mT @ self.border[..., place, :, :])[..., 0, :]
            for later, known in solved.items():
                part = part - self.columns[..., place, later, :] * known
            solved[place] = part / self.columns[..., place, place, :]
        return torch.cat([*reversed(solved.values()), others[..., 0]], -1)

    def whitened(self, step: Tensor) -> Tensor:
        """Lᵀ `step`, which undoes `forward`."""
        own, others = self._split(step)
        parts = []
        for place in range(len(own)):
            part = (others.mT @ self.border[..., place, :, :])[..., 0, :]
            for later in range(place, len(own)):
                part = part + self.columns[..., place, later, :] * own[later]
            parts.append(part)
        return torch.cat([*parts, (self.corner.mT @ others)[..., 0]], -1)

    def _split(self, vector: Tensor) -> tuple[list[Tensor], Tensor]:
        size, others, count = self.border.shape[-3:]
        *own, rest = vector.split([*[count] * size, others], -1)
        return own, rest[..., None]
