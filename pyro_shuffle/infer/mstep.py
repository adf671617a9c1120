"""The full M-step: maximise the prior times a weighted paired likelihood."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.infer.compiled import Compiled
from pyro_shuffle.infer.target import Target

_MAX_DENSE = 400  # the most parameters for which the Hessian is formed


class MStep:
    """Maximises `log prior + sum(weights * log f(y[table] | x))` by L-BFGS, whitened by the Hessian.

    For a linear Normal model the objective is quadratic in the coefficients, so this is weighted least squares.
    """

    def __init__(self, target: Target, use_priors: bool) -> None:
        self._target, self._use_priors = target, use_priors
        self.compiled = Compiled(self._loss, (0, None, None), gradient=True)
        self.axes: Tensor | None = None  # (P, P): columns along which the loss per row has unit curvature

    def _loss(self, point: Tensor, table: Tensor, weights: Tensor) -> tuple[Tensor]:
        run = self._target.run(point)
        total = (weights * torch.where(weights > 0, run.pairs(table), 0.0)).sum()
        return (-(total + run.mode_prior if self._use_priors else total) / len(run.data),)

    def solve(self, point: Tensor, table: Tensor, weights: Tensor) -> Tensor:
        """Maximise from afar, whitening again on the way."""
        for _ in range(20):
            self.whiten(point, table, weights)
            point, gain = self.improve(point, table, weights, 50)
            if gain < 0.01:
                break
        return point

    def improve(self, point: Tensor, table: Tensor, weights: Tensor, iterations: int) -> tuple[Tensor, float]:
        """A point that is no worse, and the gain in log density."""
        from scipy.optimize import minimize

        if not len(point):
            return point, 0.0
        seen: list[tuple[float, Tensor]] = []

        def objective(move: np.ndarray) -> tuple[float, np.ndarray]:
            step = torch.from_numpy(move).to(point)
            trial = point + (step if self.axes is None else self.axes @ step)
            loss, gradient = (value[0] for value in self.compiled(trial[None], table, weights))
            slope = (gradient if self.axes is None else gradient @ self.axes).double().cpu().numpy()
            value = float(loss)
            if not (np.isfinite(value) and np.isfinite(slope).all()):
                # A steep wall sends the line search back towards the last good point.
                return (seen[0][0] if seen else 0.0) + 1e3, 1e3 * move / max(move @ move, 1e-300)
            seen.append((value, trial))
            return value, slope

        precision = torch.finfo(point.dtype).eps
        options = {"maxiter": iterations, "ftol": 4 * precision, "gtol": precision**0.55}
        minimize(objective, np.zeros(len(point)), jac=True, method="L-BFGS-B", options=options)
        if not seen:
            return point, 0.0
        loss, best = min(seen, key=lambda trial: trial[0])
        return best, (seen[0][0] - loss) * len(self._target.data)

    def whiten(self, point: Tensor, table: Tensor, weights: Tensor) -> None:
        if self._target.is_network or not 0 < len(point) <= _MAX_DENSE:
            return
        try:
            with torch.enable_grad():
                hessian = torch.autograd.functional.hessian(
                    lambda at: self._loss(at, table, weights)[0], point
                )
        except (RuntimeError, NotImplementedError):  # no second derivative; the search is slower, not wrong
            return
        hessian = hessian.double().nan_to_num(0.0, 0.0, 0.0)
        scale = hessian.diagonal().abs().rsqrt().nan_to_num(posinf=1.0)
        curvatures, axes = torch.linalg.eigh(hessian * scale * scale[:, None])
        curvatures = curvatures.abs()
        flat = curvatures < 100 * torch.finfo(point.dtype).eps
        self.axes = (scale[:, None] * axes * torch.where(flat, 1.0, curvatures).rsqrt()).to(point)
