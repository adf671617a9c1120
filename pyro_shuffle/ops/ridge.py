"""Ridge regressions of many targets on one matrix of inputs, which its singular vectors make diagonal."""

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
        self.x, self.rows, self._singular, self._right = x, len(x), singular[:rank], right[:rank]
        self.vectors = torch.cat([left[:, :rank], x.new_full((len(x), 1), len(x) ** -0.5)], 1)
        self.energy = self._singular.square()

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
        if generator is None or variance is None or len(self._right) == self.x.shape[1]:
            return seen @ self._right, means
        prior = variance.sqrt()[:, None, None] * bulk_normal(seen, generator, *seen.shape[:2], self.x.shape[1])
        return prior + (seen - prior @ self._right.T) @ self._right, means


def shrink(seen: Tensor, prior: Tensor, noise: Tensor, generator: Generator) -> Tensor:
    """Posterior draws of coordinates of variance `prior` that were `seen` with variance `noise`."""
    weight = prior / (prior + noise)
    return weight * seen + (weight * noise).sqrt() * bulk_normal(seen, generator)


def log_evidence(squares: Tensor, variance: Tensor) -> Tensor:
    """The log density, up to a constant, of centred Normal values along the last dimension."""
    return -(variance.log() + squares / variance).sum(-1) / 2
