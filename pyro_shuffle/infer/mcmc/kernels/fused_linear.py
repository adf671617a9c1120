"""A straight line, as the regressor of a fused sweep."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.infer.mcmc.kernels.fused import loops
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.program.target import Run, Target


@dataclass(frozen=True, eq=False)
class Line:
    """D coefficients, of which the intercept is the last, with a Normal prior. They get a conjugate draw."""

    normal_sites: ClassVar[tuple[str, ...]] = ("coef", "intercept")
    other_sites: ClassVar[tuple[str, ...]] = ()

    index: Tensor  # (D,): their places in a point
    x: Tensor  # (N, D), standardised, with a column of ones
    y: Tensor  # (N,), standardised
    gram: Tensor  # (D, D): xᵀx
    precision: Tensor  # (D, D), of the prior
    centre: Tensor  # (D,), of the prior
    diagonal_form: np.ndarray

    @classmethod
    def read(cls, target: Target, run: Run, point: Tensor, y: Tensor) -> Line | None:
        rows = target.rows
        index = torch.cat([target.indices(["coef"]), target.indices(["intercept"])])
        if len(index) != rows.x.shape[1] + 1:
            return None
        x = y.new_ones(len(index), len(rows)).T  # columns are contiguous, which suits few of them
        x[:, :-1].copy_(rows.x).sub_(rows.scaling.x.mean).div_(rows.scaling.x.sd)
        gram = x.T @ x
        precision, centre = _normal_prior(target, point, index)
        form = _diagonal_form(gram, precision, centre)
        return None if form is None else cls(index, x, y, gram, precision, centre, form)

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.index.numpy(), self.x.T.numpy(), self.y.numpy()

    def setup(self, chains: int, warmup: int) -> None:
        return None

    def draw(
        self,
        point: np.ndarray,
        matching: np.ndarray,
        log_sigma: np.ndarray,
        relaxation: float,
        random: np.random.Generator,
        generator: Generator,
    ) -> tuple[np.ndarray, np.ndarray, Info]:
        index, x, y = self._arrays
        noise = random.standard_normal((len(point), len(index)))
        means = np.empty(matching.shape)  # NumPy's large arrays take huge pages, and numba's fault on each small one
        form = self.diagonal_form
        squares = loops().draw_coefficients(means, point, index, x, y, matching, log_sigma, form, relaxation, noise)
        return means, squares, Info()

    def means(self, point: Tensor) -> Tensor:
        return point[:, self.index] @ self.x.T

    def log_prior(self, point: Tensor) -> Tensor:
        away = point[:, self.index] - self.centre
        return (away @ self.precision * away).sum(1) / -2

    def plan_steps(self) -> list[Step]:
        return [Step(self.normal_sites, "conjugate Gibbs (Normal), fused", True)]


def _normal_prior(target: Target, point: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """The precision and the mean of the coefficients' prior, in the point's coordinates."""
    one_row = target.rows.take(target.rows.groups.inputs[:1])

    def residuals(at: Tensor) -> Tensor:
        run = target.run(at, one_row)
        parts = [(run.values[name] - run.fns[name].mean) / run.fns[name].stddev for name in Line.normal_sites]
        return torch.cat([part.reshape(-1) for part in parts]).double()

    # The priors' standardised residuals are linear in the point, so unit steps give their design.
    origin = point.index_fill(0, index, 0.0)
    at_origin = residuals(origin)
    design = torch.stack([residuals(origin.index_fill(0, place, 1.0)) for place in index]) - at_origin
    return design @ design.T, torch.linalg.solve_ex(design.T, -at_origin).result


def _diagonal_form(gram: Tensor, precision: Tensor, centre: Tensor) -> np.ndarray | None:
    """Axes along which both the data's precision and the prior's are diagonal, so that no draw needs a factorisation.

    The rows are: the axes (D), their inverse (D), the data's share of the precision along each, and the prior's pull.
    It is None if the inputs are collinear under a vague prior.
    """
    total = gram + precision
    root, failed = torch.linalg.cholesky_ex(total)
    if failed or (root.diagonal().square() / total.diagonal()).min() < 1e-13:
        return None
    whitening = torch.linalg.solve_triangular(root, torch.eye(len(root), dtype=root.dtype), upper=False)
    shares, rotation = torch.linalg.eigh((whitening @ gram @ whitening.T).nan_to_num())
    pulls = precision @ centre @ whitening.T @ rotation
    return torch.cat([rotation.T @ whitening, (root @ rotation).T, shares.clamp(0, 1)[None], pulls[None]]).numpy()
