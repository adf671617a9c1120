"""Ridge regressions of many targets on one matrix of inputs, which its singular vectors make diagonal."""

from __future__ import annotations

import copy

import torch
from torch import Generator, Tensor

from pyro_shuffle.ops.noise import bulk_normal


class Basis:
    """An orthonormal basis of the columns of centred inputs `x` (N, d), followed by the constant.

    A linear function of the inputs has one coordinate for each of these r + 1 vectors. If its slopes are independent
    with one variance, so are its coordinates, with variances in proportion to `energy`.
    """

    def __init__(self, x: Tensor) -> None:
        left, singular, right = torch.linalg.svd(x, full_matrices=False)
        rank = int((singular > 1e-7 * singular[:1]).sum())
        self.rows, self._singular, self._right = float(len(x)), singular[:rank], right[:rank]
        # Products with a tall matrix are several times as fast when it is stored by columns.
        self.vectors = torch.cat([left[:, :rank].T, x.new_full((1, len(x)), len(x) ** -0.5)]).T
        self.energy = self._singular.square()
        self.ghosts: Tensor | None = None  # (B, r + 1, r + 1): more rows of `vectors`, which have no data

    def at(self, rows: Tensor) -> Basis:
        """The basis for each chain's `rows` (B, n) of the inputs, among which some may repeat and some be absent.

        Those rows of the vectors are no longer orthonormal. Ghost rows make them so again, after one common scaling
        (Ghosh and Clyde, 2011). An update first draws the ghosts' targets, as it would any missing ones.
        """
        moved, vectors = copy.copy(self), self.vectors[rows].mT.contiguous().mT
        values, axes = torch.linalg.eigh(vectors.mT @ vectors)
        gain = float(values.max())
        moved.vectors, moved.ghosts = vectors.div_(gain**0.5), (1 - values / gain).sqrt()[..., None] * axes.mT
        moved.rows, moved._singular, moved.energy = self.rows * gain, self._singular * gain**0.5, self.energy * gain
        return moved

    def project(self, values: Tensor, ghosts: Tensor | None = None) -> Tensor:
        """The coordinates (B, M, r + 1) of `values` (B, M, N), and of those at the `ghosts` (B, M, r + 1)."""
        seen = values @ self.vectors
        return seen if ghosts is None or self.ghosts is None else seen + ghosts @ self.ghosts

    def prior(self, slope_variance: Tensor, mean_variance: float) -> Tensor:
        """(..., 1, r + 1): the coordinates' prior variances, given the slopes' (...,) and that of the mean."""
        slopes = slope_variance[..., None, None] * self.energy
        return torch.nn.functional.pad(slopes, (0, 1), value=mean_variance * self.rows)

    def coordinates(self, slopes: Tensor, means: Tensor) -> Tensor:
        """(..., r + 1), from slopes (..., d) and means (...)."""
        return torch.cat([slopes @ self._right.T * self._singular, means[..., None] * self.rows**0.5], -1)

    def weights(
        self, coordinates: Tensor, variance: Tensor | None, generator: Generator | None
    ) -> tuple[Tensor, Tensor]:
        """Slopes (chains, M, d) and means (chains, M). Slopes that the inputs cannot see are prior draws, or 0."""
        seen, means = coordinates[..., :-1] / self._singular, coordinates[..., -1] / self.rows**0.5
        if generator is None or variance is None or len(self._right) == self._right.shape[1]:
            return seen @ self._right, means
        prior = variance.sqrt().reshape(len(seen), -1, 1) * bulk_normal(
            seen, generator, *seen.shape[:2], self._right.shape[1]
        )
        return prior + (seen - prior @ self._right.T) @ self._right, means


def shrink(seen: Tensor, prior: Tensor, noise: Tensor, generator: Generator) -> Tensor:
    """Posterior draws of coordinates of variance `prior` that were `seen` with variance `noise`."""
    weight = prior / (prior + noise)
    return weight * seen + (weight * noise).sqrt() * bulk_normal(seen, generator)


def log_evidence(squares: Tensor, variance: Tensor) -> Tensor:
    """The log density, up to a constant, of centred Normal values along the last dimension."""
    return -(variance.log() + squares / variance).sum(-1) / 2
