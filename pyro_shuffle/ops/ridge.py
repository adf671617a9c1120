"""Ridge regressions of many targets on one matrix of inputs, which its singular vectors make diagonal."""

from __future__ import annotations

import copy

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from pyro_shuffle.ops.noise import bulk_normal

_RANK_TOLERANCE = 1e-7  # singular values below this share of the largest count as 0


class Basis:
    """An orthonormal basis of the columns of centred inputs `x` (N, d), followed by the constant.

    A linear function of the inputs has one coordinate for each of these r + 1 vectors. If its slopes are independent
    with one variance, so are its coordinates, with variances in proportion to `eigenvalues`.

    Attributes:
        vectors: (N, r + 1), or (B, n, r + 1) after `for_rows`.
        singular_values, eigenvalues: (r,): those of `x`, and of `xᵀx`.
        rows: N, the squared length of the constant.
        augmented: (B, r + 1, r + 1): the rows that `for_rows` adds to `vectors`, which have no data. Otherwise None.
    """

    def __init__(self, x: Tensor) -> None:
        left, singular_values, right = torch.linalg.svd(x, full_matrices=False)
        rank = int((singular_values > _RANK_TOLERANCE * singular_values[:1]).sum())
        constant = x.new_full((1, len(x)), len(x) ** -0.5)
        # Products with a tall matrix are several times as fast when it is stored by columns.
        self.vectors = torch.cat([left[:, :rank].T, constant]).T
        self.singular_values = singular_values[:rank]
        self.eigenvalues = self.singular_values.square()
        self.rows = float(len(x))
        self.augmented: Tensor | None = None
        self._right = right[:rank]

    def for_rows(self, rows: Tensor) -> Basis:
        """The basis for each chain's `rows` (B, n) of the inputs, among which some may repeat and some be absent.

        Those rows V of the vectors are no longer orthonormal. With κ the largest eigenvalue of `VᵀV`, augmented rows A
        with `AᵀA = κI − VᵀV` make them so again, once both are divided by √κ. This is orthogonal data augmentation
        (Ghosh and Clyde, 2011). An update first draws the augmented rows' targets, as it would any missing ones.
        """
        vectors = self.vectors[rows].mT.contiguous().mT
        values, axes = torch.linalg.eigh(vectors.mT @ vectors)
        kappa = float(values.max())
        basis = copy.copy(self)
        basis.vectors = vectors.div_(kappa**0.5)
        basis.augmented = (1 - values / kappa).sqrt()[..., None] * axes.mT
        basis.singular_values = self.singular_values * kappa**0.5
        basis.eigenvalues = self.eigenvalues * kappa
        basis.rows = self.rows * kappa
        return basis

    def project(self, values: Tensor, augmented: Tensor | None = None) -> Tensor:
        """The coordinates (B, M, r + 1) of `values` (B, M, N), with those at the `augmented` rows (B, M, r + 1)."""
        coordinates = values @ self.vectors
        if augmented is None or self.augmented is None:
            return coordinates
        return coordinates + augmented @ self.augmented

    def prior(self, slope_variance: Tensor, mean_variance: float) -> Tensor:
        """(..., 1, r + 1): the coordinates' prior variances, given the slopes' (...,) and that of the mean."""
        slopes = slope_variance[..., None, None] * self.eigenvalues
        return pad(slopes, (0, 1), value=mean_variance * self.rows)

    def coordinates(self, slopes: Tensor, means: Tensor) -> Tensor:
        """(..., r + 1), from slopes (..., d) and means (...)."""
        return torch.cat([slopes @ self._right.T * self.singular_values, means[..., None] * self.rows**0.5], -1)

    def weights(
        self, coordinates: Tensor, variance: Tensor | None, generator: Generator | None
    ) -> tuple[Tensor, Tensor]:
        """Slopes (chains, M, d) and means (chains, M). In the inputs' null space the slopes are prior draws, or 0."""
        slopes = coordinates[..., :-1] / self.singular_values
        means = coordinates[..., -1] / self.rows**0.5
        rank, inputs = self._right.shape
        if generator is None or variance is None or rank == inputs:
            return slopes @ self._right, means
        noise = bulk_normal(slopes, generator, *slopes.shape[:2], inputs)
        from_prior = variance.sqrt().reshape(len(slopes), -1, 1) * noise
        return from_prior + (slopes - from_prior @ self._right.T) @ self._right, means


def shrink(observed: Tensor, prior: Tensor, noise: Tensor, generator: Generator) -> Tensor:
    """Posterior draws of θ ~ Normal(0, `prior`), given `observed` ~ Normal(θ, `noise`). Both are variances.

    θ | observed ~ Normal(w · observed, w · noise), with w = prior / (prior + noise).
    """
    weight = prior / (prior + noise)
    return weight * observed + (weight * noise).sqrt() * bulk_normal(observed, generator)


def log_evidence(squares: Tensor, variance: Tensor) -> Tensor:
    """The log density, up to a constant, of centred Normal values along the last dimension."""
    return -(variance.log() + squares / variance).sum(-1) / 2
