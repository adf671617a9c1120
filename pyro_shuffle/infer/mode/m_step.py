"""The full M-step: maximise the prior times a weighted paired likelihood."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.target import Target

_MAX_DENSE = 400  # the most parameters for which the Hessian is formed
_LEAP = 10.0  # the furthest that one search takes the log of a bounded site; rounding makes false modes far out
_REACHES = (1e-2, 1e-4, 1e-6, 1e-9)  # how far to look for a kink, in whitened units


class MStep:
    """Maximises `log prior + sum(weights * log f(y[table] | x))` by L-BFGS, whitened by the Hessian.

    For a linear Normal model the objective is quadratic in the coefficients: this is weighted least squares.
    """

    def __init__(self, target: Target, use_priors: bool, use_curvature: bool = True) -> None:
        self.use_curvature = use_curvature
        self._target = target
        self._use_priors = use_priors
        self.compiled = Compiled(self._loss, (0, None, None, None), gradient=True)
        self._bounded = target.indices([name for name, site in target.sites.items() if site.bounded])
        self._barrier = target.rows.x.new_zeros(())
        self.axes: Tensor | None = None  # (P, P): columns along which the loss per row has unit curvature

    def _loss(self, point: Tensor, table: Tensor, weights: Tensor, barrier: Tensor) -> tuple[Tensor]:
        run = self._target.run(point)
        total = (weights * torch.where(weights > 0, run.pairs(table), 0.0)).sum()
        total = total + barrier * run.log_jacobian
        return (-(total + run.mode_prior if self._use_priors else total) / len(run.rows),)

    def solve(self, point: Tensor, table: Tensor, weights: Tensor) -> Tensor:
        """Come near the maximum from afar, whitening again on the way.

        The Jacobian keeps bounded sites off their bounds, where no gradient could move them again.
        """
        self._barrier = torch.ones_like(self._barrier)
        for _ in range(20):
            self.whiten(point, table, weights)
            point, gain = self.improve(point, table, weights, 50)
            if gain < 0.01:
                break
        self._barrier = torch.zeros_like(self._barrier)
        return point

    def improve(self, point: Tensor, table: Tensor, weights: Tensor, iterations: int) -> tuple[Tensor, float]:
        """A point that is no worse, and the gain in log density."""
        if not len(point):
            return point, 0.0
        point, gain, level = self._descend(point, table, weights, iterations, self.axes)
        if level or not self.use_curvature or len(point) > _MAX_DENSE:
            return point, gain
        # L-BFGS stalls at a kink, such as a Laplace prior's. Hold the coordinates that sit at one.
        axes = point.new_ones(len(point)).diag() if self.axes is None else self.axes
        for reach in _REACHES:
            step = reach * axes.norm(dim=1)
            below, above = (
                self.compiled(at[None], table, weights, self._barrier)[1][0] for at in (point - step, point + step)
            )
            held = (below < 0) & (above > 0)
            if held.any() and not held.all():
                point, more, _ = self._descend(point, table, weights, iterations, axes * ~held[:, None])
                gain += more
        return point, gain

    def _descend(
        self, point: Tensor, table: Tensor, weights: Tensor, iterations: int, axes: Tensor | None
    ) -> tuple[Tensor, float, bool]:
        """L-BFGS along `axes`: the best point, its gain, and whether the loss is level there."""
        from scipy.optimize import minimize

        seen: list[tuple[float, float, Tensor]] = []

        def objective(move: np.ndarray) -> tuple[float, np.ndarray]:
            step = torch.from_numpy(move).to(point)
            trial = point + (step if axes is None else axes @ step)
            loss, gradient = (value[0] for value in self.compiled(trial[None], table, weights, self._barrier))
            slope = (gradient if axes is None else gradient @ axes).double().cpu().numpy()
            value = float(loss)
            leaps = bool(((trial - point)[self._bounded].abs() > _LEAP).any())
            if leaps or not (np.isfinite(value) and np.isfinite(slope).all()):
                # A steep wall sends the line search back towards the last good point.
                return (seen[0][0] if seen else 0.0) + 1e3, 1e3 * move / max(move @ move, 1e-300)
            seen.append((value, np.abs(slope).max(), trial))
            return value, slope

        precision = torch.finfo(point.dtype).eps
        options = {"maxiter": iterations, "ftol": 4 * precision, "gtol": precision**0.55}
        minimize(objective, np.zeros(len(point)), jac=True, method="L-BFGS-B", options=options)
        if not seen:
            return point, 0.0, True
        loss, steepest, best = min(seen, key=lambda trial: trial[0])
        return best, (seen[0][0] - loss) * len(self._target.rows), bool(steepest < precision**0.3)

    def whiten(self, point: Tensor, table: Tensor, weights: Tensor) -> None:
        if not self.use_curvature or not 0 < len(point) <= _MAX_DENSE:
            return
        try:
            with torch.enable_grad():
                hessian = torch.autograd.functional.hessian(
                    lambda at: self._loss(at, table, weights, self._barrier)[0], point
                )
        except (RuntimeError, NotImplementedError):  # no second derivative; the search is slower, not wrong
            return
        hessian = hessian.double().nan_to_num(0.0, 0.0, 0.0)
        scale = hessian.diagonal().abs().rsqrt().nan_to_num(posinf=1.0)
        curvatures, axes = torch.linalg.eigh(hessian * scale * scale[:, None])
        curvatures = curvatures.abs()
        flat = curvatures < 100 * torch.finfo(point.dtype).eps
        # The symmetric root is unique, where the eigenvectors alone depend on rounding.
        self.axes = (scale[:, None] * (axes * torch.where(flat, 1.0, curvatures).rsqrt() @ axes.T)).to(point)
