"""The mean of a linear regression, and its Normal priors, as the fused sweeps hold them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.infer.mcmc.kernels.scales import Scale
from pyro_shuffle.program.points import concatenated, over_points
from pyro_shuffle.program.target import Run, Target

# Of a column's sum of squares, the share that the earlier columns leave unexplained
_COLLINEAR = 1e-13
_NEARLY_COLLINEAR = 1e-6


@dataclass(frozen=True, eq=False)
class Levels:
    """A site of J group effects u ~ Normal(0, τ²), which add `weights * u[level]` to the mean.

    A point holds `centre + coefficients @ lean + u / gain`. So the site may be centred on a line of the other sites, or
    be standard Normal and multiplied by τ.
    """

    site: str
    index: Tensor  # (J,): the site's places in a point
    level: Tensor  # (N,)
    weights: Tensor  # (N,)
    centre: Tensor  # (J,)
    lean: Tensor  # (D, J)
    spread: Scale  # τ
    first_gain: float  # where τ's site is 0 in a point
    growth: float  # of the gain's logarithm with that entry

    def sums(self, values: Tensor) -> Tensor:
        """(..., J): the weighted sums of `values` (..., N)."""
        return values.new_zeros(*values.shape[:-1], len(self.index)).index_add_(-1, self.level, values * self.weights)

    def means(self, values: Tensor) -> Tensor:
        """(..., J): the weighted means of `values` (..., N), which are 0 for a level with no weight."""
        return (self.sums(values) / self.sums(self.weights)).nan_to_num()

    def _log_gains(self, points: np.ndarray) -> np.ndarray:
        return np.log(self.first_gain) + self.growth * points[:, self.spread.place, None]

    def read(self, points: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """u, as (chains, J)."""
        centres = self.centre.numpy() + coefficients @ self.lean.numpy()
        return (points[:, self.index.numpy()] - centres) * np.exp(self._log_gains(points))

    def write(self, points: np.ndarray, coefficients: np.ndarray, effects: np.ndarray, log_spread: np.ndarray) -> None:
        self.spread.write(points, log_spread)
        centres = self.centre.numpy() + coefficients @ self.lean.numpy()
        points[:, self.index.numpy()] = centres + effects * np.exp(-self._log_gains(points))

    def log_prior(self, points: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """That of the point's own entries, up to a constant."""
        log_spread = self.spread.read(points)
        log_jacobian = len(self.index) * (self._log_gains(points)[:, 0] - log_spread)
        return self.spread.log_prior(points) + log_jacobian - np.square(effects).sum(1) * np.exp(-2 * log_spread) / 2


@dataclass(frozen=True, eq=False)
class Line:
    """D coefficients with a Normal prior, in a point's coordinates and for standardised outputs."""

    normal_sites: ClassVar[tuple[str, ...]] = ("coef", "intercept")  # those of the built-in model

    sites: tuple[str, ...]
    index: Tensor  # (D,): their places in a point
    x: Tensor  # (N, D). Its columns are contiguous, which suits few of them
    y: Tensor  # (N,)
    gram: Tensor  # (D, D): xᵀx
    precision: Tensor  # (D, D), of the prior
    centre: Tensor  # (D,), of the prior
    diagonal_form: np.ndarray
    offset: Tensor | None = None  # (N,)
    levels: Levels | None = None

    @classmethod
    def read(cls, target: Target, run: Run, point: Tensor, y: Tensor) -> Line | None:
        """The built-in model's line, on standardised inputs and then a column of ones."""
        rows = target.rows
        index = torch.cat([target.indices(["coef"]), target.indices(["intercept"])])
        if len(index) != rows.x.shape[1] + 1:
            return None
        x = y.new_ones(len(index), len(rows)).T
        x[:, :-1].copy_(rows.x).sub_(rows.scaling.x.mean).div_(rows.scaling.x.sd)
        return cls.of(cls.normal_sites, index, x, y, *_built_in_prior(target, point, index))

    @classmethod
    def of(
        cls,
        sites: tuple[str, ...],
        index: Tensor,
        x: Tensor,
        y: Tensor,
        precision: Tensor,
        centre: Tensor,
        offset: Tensor | None = None,
    ) -> Line | None:
        gram = x.T @ x
        form = _diagonal_form(gram, precision, centre)
        return None if form is None else cls(sites, index, x, y, gram, precision, centre, form, offset)

    @staticmethod
    def prior_of(at_origin: Tensor, at_steps: Tensor) -> tuple[Tensor, Tensor]:
        """The prior's precision and mean, from its standardised residuals at 0 and at each unit step."""
        design = at_steps - at_origin
        return design @ design.T, torch.linalg.solve_ex(design.T, -at_origin).result

    def whitened(self) -> tuple[Line, np.ndarray, np.ndarray] | None:
        """The line in other coordinates, and the matrices that take coefficients there and back; or None if needless.

        The products of nearly collinear columns, such as a timestamp and an intercept, lose digits that a draw needs.
        """
        root = torch.linalg.cholesky(self.gram + self.precision)
        if _least_share(root) > _NEARLY_COLLINEAR:
            return None
        back = torch.linalg.solve_triangular(root, torch.eye(len(root), dtype=root.dtype), upper=False)
        x = (back @ self.x.T).T
        line = self.of(
            self.sites, self.index, x, self.y, back @ self.precision @ back.T, self.centre @ root, self.offset
        )
        assert line is not None
        return replace(line, levels=self.levels), root.numpy(), back.numpy()

    def means(self, point: Tensor) -> Tensor:
        """(chains, N), by input."""
        coefficients = point[:, self.index]
        means = coefficients @ self.x.T
        if self.offset is not None:
            means += self.offset
        if self.levels is not None:
            effects = torch.from_numpy(self.levels.read(point.numpy(), coefficients.numpy()))
            means += self.levels.weights * effects[:, self.levels.level]
        return means

    def log_prior(self, point: Tensor) -> Tensor:
        """(chains,), up to a constant."""
        coefficients = point[:, self.index]
        away = coefficients - self.centre
        total = (away @ self.precision * away).sum(1) / -2
        if self.levels is not None:
            effects = self.levels.read(point.numpy(), coefficients.numpy())
            total += torch.from_numpy(self.levels.log_prior(point.numpy(), effects))
        return total


def _built_in_prior(target: Target, point: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    one_row = target.rows.take(target.rows.groups.inputs[:1])

    def residuals(at: Tensor) -> dict[str, Tensor]:
        run = target.run(at, one_row)
        parts = [(run.values[name] - run.fns[name].mean) / run.fns[name].stddev for name in Line.normal_sites]
        return {"": torch.cat([part.reshape(-1) for part in parts]).double()}

    origin = point.index_fill(0, index, 0.0)
    steps = origin.repeat(len(index), 1).scatter(1, index[:, None], 1.0)
    found = concatenated(over_points(residuals, torch.cat([origin[None], steps]), 1))[""]
    return Line.prior_of(found[0], found[1:])


def _least_share(root: Tensor) -> Tensor:
    """From the Cholesky factor of the columns' products."""
    return (root.diagonal() / root.norm(dim=1)).square().min()


def _diagonal_form(gram: Tensor, precision: Tensor, centre: Tensor) -> np.ndarray | None:
    """Axes along which both the data's precision and the prior's are diagonal, so that no draw needs a factorisation.

    The rows are: the axes (D), the data's share of the precision along each, and the prior's pull.
    It is None if the inputs are collinear under a vague prior.
    """
    total = gram + precision
    root, failed = torch.linalg.cholesky_ex(total)
    if failed or _least_share(root) < _COLLINEAR:
        return None
    whitening = torch.linalg.solve_triangular(root, torch.eye(len(root), dtype=root.dtype), upper=False)
    shares, rotation = torch.linalg.eigh((whitening @ gram @ whitening.T).nan_to_num())
    pulls = precision @ centre @ whitening.T @ rotation
    return torch.cat([rotation.T @ whitening, shares.clamp(0, 1)[None], pulls[None]]).numpy()
