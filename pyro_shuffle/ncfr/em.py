"""The mode of a dense factor model (CFR), with its factors and both of its wide regressions integrated out.

In the inputs' singular basis, the outputs' coordinates are independent Normal vectors. The i-th has covariance
`loadings' diag(v_i) loadings + diag(w_i)`, where v and w add the regressions' prior variances to the two noises.
"""

from __future__ import annotations

import math

import pandas as pd
import torch
from torch import Generator, Tensor

from pyro_shuffle.errors import DataError
from pyro_shuffle.infer.estimate import Mode
from pyro_shuffle.infer.guards import require_finite
from pyro_shuffle.infer.mode.outcome import unfinished
from pyro_shuffle.infer.plan import Plan, Step
from pyro_shuffle.ncfr import start
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.row_likelihood import dense_means
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_INTEGRATED = ("factors", "slopes", "factor_mean", "direct", "baseline")
_STRIDE = 25  # iterations between checks for convergence


class _Marginal:
    def __init__(self, model: Reader) -> None:
        self._model, y = model, model.y[:, model.target.rows.groups.any_matching]
        self.y, self._seen = y, (y @ model.basis.vectors).T
        self._scatter, self._rest = y @ y.T - self._seen.T @ self._seen, len(model.x) - len(self._seen)

    def __call__(self, at: Parameters) -> tuple[Tensor, Tensor, Tensor]:
        """The log-likelihood, and the posterior means of the two regressions' coordinates."""
        model, basis, loadings = self._model, self._model.basis, at.loadings[0]
        slopes = basis.prior(at.slope_variance[0], model.mean_variance("factor_mean")).T
        direct = basis.prior(at.direct_variance[0] * ("direct" in model.own), model.mean_variance("baseline")).T
        # A last row stands for all the directions that the inputs do not span.
        inner, outer = (
            torch.nn.functional.pad(prior, (0, 0, 0, 1)) + noise
            for prior, noise in ((slopes, at.factor_variance), (direct, at.sigma.square()))
        )
        weighted = loadings / outer[:, None]
        root = torch.linalg.cholesky_ex(weighted @ loadings.T + inner.reciprocal().diag_embed()).L
        log_dets = 2 * root.diagonal(0, 1, 2).log().sum(1) + inner.log().sum(1) + outer.log().sum(1)
        factors = torch.cholesky_solve(weighted[:-1] @ self._seen[..., None], root[:-1])[..., 0]
        left = self._seen - factors @ loadings
        explained = torch.cholesky_solve(weighted[-1], root[-1]) * (weighted[-1] @ self._scatter)
        total = (self._seen * left / outer[:-1]).sum() + (self._scatter.diagonal() / outer[-1]).sum() - explained.sum()
        total = total + log_dets[:-1].sum() + self._rest * log_dets[-1] + self.y.numel() * math.log(2 * math.pi)
        total = total + 2 * basis.rows * model.y_unit.log().sum()
        return -total / 2, (factors * slopes / inner[:-1]).T[None], (left * direct / outer[:-1]).T[None]


def fit_dense(target: Target, iterations: int, tolerance: float, use_priors: bool, generator: Generator) -> Mode:
    model = _supported(target)
    marginal, point = _Marginal(model), target.first_point(0.0)[None]
    at = model.read(point)
    if "sigma" in model.own:
        at.sigma = start.first_sigma(model, marginal.y[None])
    start.restart(model, at, marginal.y[None], generator)
    matching = target.rows.groups.any_matching[None]
    point = start.settle(model, Density(target), State(model.write(point, at, model.own), matching)).point[0]

    names = [name for name in target.sites if name not in _INTEGRATED]
    shared = target.for_new_rows(means=True)
    fixed, index, row = point[target.indices(shared.sites)], shared.indices(names), target.rows.take(matching[0, :1])
    free = fixed[index].clone().requires_grad_()
    objectives: list[float] = []

    def objective() -> Tensor:
        run = shared.run(fixed.index_copy(0, index, free), row)
        prior = sum(term.sum() for name, term in run.terms.items() if name not in _INTEGRATED) + run.log_jacobian
        return marginal(model.at(run))[0] + prior * use_priors

    def closure() -> Tensor:
        loss = -objective() / len(model.x)
        (free.grad,) = torch.autograd.grad(loss, free)
        return loss.detach().nan_to_num(math.inf)

    optimiser = torch.optim.LBFGS([free], 1, _STRIDE, None, 0, 1e-12, 30, "strong_wolfe")
    converged = not names
    while not objectives or (not converged and len(objectives) * _STRIDE <= iterations):
        if objectives:
            optimiser.step(closure)
        objectives.append(float(objective()))
        slack = max(tolerance * marginal.y.numel(), 10 * torch.finfo(point.dtype).eps * abs(objectives[-1]))
        converged = converged or (len(objectives) > 1 and objectives[-1] - objectives[-2] < slack)
    point = point.index_copy(0, target.indices(names), free.detach())[None]
    at = model.read(point)
    slopes, direct = marginal(at)[1:]
    (at.slopes, at.factor_mean), (at.direct, at.baseline) = (
        model.basis.weights(c, None, None) for c in (slopes, direct)
    )
    at.factors = dense_means(at, model.x, marginal.y)
    point = model.write(point, at, set(_INTEGRATED))
    require_finite("during EM", point)

    plan = Plan(f"EM: a {'posterior mode' if use_priors else 'maximum of the marginal likelihood'}")
    plan.steps = [
        Step(tuple(n for n in _INTEGRATED if n in target.sites), "integrated out; their means are reported", True),
        Step(tuple(names), "L-BFGS on the marginal density, positive sites by their logarithms", True),
    ]
    findings = unfinished(iterations) * (not converged)
    history = pd.DataFrame(
        {"objective": objectives}, pd.RangeIndex(0, len(objectives) * _STRIDE, _STRIDE, name="iteration")
    )
    return Mode(
        target=target,
        points=point[None],
        predictors=point[:, target.shared_indices],
        states=State(point, matching),
        plan=plan,
        history=history,
        findings=findings,
    )


def _supported(target: Target) -> Reader:
    if "usage" in target.sites:
        raise ValueError("EM cannot learn the number of factors. Use ps.MCMC(), or fix it: ps.NCFR(factors=5).")
    model = Reader(target)
    if model.missing is not None or target.rows.groups.largest > 1 or "phantom" in target.sites:
        raise DataError("EM fits a factor model only to paired rows with no missing output. Use ps.MCMC().")
    run = target.run(target.first_point(0.0))
    if swapped := [name for name in _INTEGRATED[1:] if name in run.values and name not in model.own]:
        raise ValueError(f"EM integrates {swapped[0]!r} out, which needs its default prior. Use ps.MCMC().")
    if discrete := [name for name, site in target.sites.items() if site.discrete is not None]:
        raise ValueError(f"The site {discrete[0]!r} is discrete, which EM cannot update. Use ps.MCMC().")
    return model
