"""The mode of a dense factor model (CFR), with its factors and both of its wide regressions integrated out.

In the inputs' singular basis, the outputs' coordinates are independent Normal vectors. The i-th has covariance
`loadings' diag(v_i) loadings + diag(w_i)`, where v and w add the regressions' prior variances to the two noises.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import pandas as pd
import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from pyro_shuffle.errors import DataError
from pyro_shuffle.infer.estimate import Mode
from pyro_shuffle.infer.guards import require_finite
from pyro_shuffle.infer.mode.outcome import unfinished
from pyro_shuffle.infer.plan import Plan, Step, back_end
from pyro_shuffle.ncfr import start
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.row_likelihood import dense_means
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_WEIGHTS = ("slopes", "factor_mean", "direct", "baseline")
_INTEGRATED = ("factors", *_WEIGHTS)
_STRIDE = 25  # iterations between checks for convergence


class _Integrated(NamedTuple):
    log_likelihood: Tensor
    slopes: Tensor  # (1, W, r + 1): the posterior means of the coordinates of the factors' regression
    direct: Tensor  # (1, q, r + 1): the same for the direct term


class _Marginal:
    """The outputs' density. Woodbury's identity inverts each covariance through `Q diag(1/w) Qᵀ + diag(1/v)`."""

    def __init__(self, model: Reader) -> None:
        self._model = model
        self.y = model.y[:, model.target.rows.groups.any_matching]
        self._coordinates = (self.y @ model.basis.vectors).T
        # The directions that the inputs do not span share one covariance, so their number and scatter are enough.
        self._spare = len(model.x) - len(self._coordinates)
        self._spare_scatter = self.y @ self.y.T - self._coordinates.T @ self._coordinates

    def __call__(self, params: Parameters) -> _Integrated:
        model = self._model
        basis = model.basis
        loadings = params.loadings[0]
        direct_variance = params.direct_variance[0]
        if "direct" not in model.updated:
            direct_variance = torch.zeros_like(direct_variance)
        slope_prior = basis.prior(params.slope_variance[0], model.mean_variance("factor_mean")).T
        direct_prior = basis.prior(direct_variance, model.mean_variance("baseline")).T
        # A last row stands for all the spare directions.
        v = pad(slope_prior, (0, 0, 0, 1)) + params.factor_variance
        w = pad(direct_prior, (0, 0, 0, 1)) + params.sigma.square()
        weighted = loadings / w[:, None]
        root = torch.linalg.cholesky_ex(weighted @ loadings.T + v.reciprocal().diag_embed()).L
        log_dets = 2 * root.diagonal(0, 1, 2).log().sum(1) + v.log().sum(1) + w.log().sum(1)

        factors = torch.cholesky_solve(weighted[:-1] @ self._coordinates[..., None], root[:-1])[..., 0]
        residuals = self._coordinates - factors @ loadings
        spare_explained = torch.cholesky_solve(weighted[-1], root[-1]) * (weighted[-1] @ self._spare_scatter)
        deviance = (self._coordinates * residuals / w[:-1]).sum()
        deviance = deviance + (self._spare_scatter.diagonal() / w[-1]).sum() - spare_explained.sum()
        deviance = deviance + log_dets[:-1].sum() + self._spare * log_dets[-1] + self.y.numel() * math.log(2 * math.pi)
        deviance = deviance + 2 * basis.rows * model.y_unit.log().sum()
        return _Integrated(
            log_likelihood=-deviance / 2,
            slopes=(factors * slope_prior / v[:-1]).T[None],
            direct=(residuals * direct_prior / w[:-1]).T[None],
        )


def fit_dense(target: Target, iterations: int, tolerance: float, use_priors: bool, generator: Generator) -> Mode:
    model = _supported(target)
    marginal = _Marginal(model)
    matching = target.rows.groups.any_matching[None]
    point = target.first_point(0.0)[None]
    params = model.points.read(point)
    if "sigma" in model.updated:
        params.sigma = start.first_sigma(model, marginal.y[None])
    start.restart(model, params, marginal.y[None], generator)
    state = State(model.points.write(point, params, model.updated), matching)
    point = start.fit_other_sites(model, Density(target), state).point[0]

    names = [name for name in target.sites if name not in _INTEGRATED]
    shared = target.for_new_rows(means=True)
    shared_point = point[target.indices(shared.sites)]
    index = shared.indices(names)
    one_row = target.rows.take(matching[0, :1])
    free = shared_point[index].clone().requires_grad_()

    def log_density(values: Tensor) -> tuple[Tensor]:
        run = shared.run(shared_point.index_copy(0, index, values), one_row)
        log_prior = sum(term.sum() for name, term in run.terms.items() if name not in _INTEGRATED) + run.log_jacobian
        log_likelihood = marginal(model.points.read_run(run)).log_likelihood
        return (log_likelihood + log_prior if use_priors else log_likelihood,)

    compiled = Compiled(log_density, (0,), gradient=True)

    def objective() -> float:
        return float(compiled(free.detach()[None])[0])

    def closure() -> Tensor:
        loss, free.grad = (-part[0] / len(model.x) for part in compiled(free.detach()[None]))
        return loss.nan_to_num(math.inf)

    optimiser = torch.optim.LBFGS(
        [free],
        max_iter=_STRIDE,
        tolerance_grad=0,
        tolerance_change=1e-12,
        history_size=30,
        line_search_fn="strong_wolfe",
    )
    objectives = [objective()]
    converged = not names
    while not converged and len(objectives) * _STRIDE <= iterations:
        optimiser.step(closure)
        objectives.append(objective())
        rounding = 10 * torch.finfo(point.dtype).eps * abs(objectives[-1])
        converged = objectives[-1] - objectives[-2] < max(tolerance * marginal.y.numel(), rounding)

    point = point.index_copy(0, target.indices(names), free.detach())[None]
    params = model.points.read(point)
    integrated = marginal(params)
    params.slopes, params.factor_mean = model.basis.weights(integrated.slopes, None, None)
    params.direct, params.baseline = model.basis.weights(integrated.direct, None, None)
    params.factors = dense_means(params, model.x, marginal.y)
    point = model.points.write(point, params, set(_INTEGRATED))
    require_finite("during EM", point)

    plan = Plan(f"EM: a {'posterior mode' if use_priors else 'maximum of the marginal likelihood'}")
    plan.steps = [
        Step(tuple(n for n in _INTEGRATED if n in target.sites), "integrated out; their means are reported", True),
        Step(tuple(names), "L-BFGS on the marginal density, positive sites by their logarithms", True),
    ]
    plan.notes.append(back_end(compiled))
    findings = [] if converged else unfinished(iterations)
    steps = pd.RangeIndex(0, len(objectives) * _STRIDE, _STRIDE, name="iteration")
    history = pd.DataFrame({"objective": objectives}, steps)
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
    if swapped := [name for name in _WEIGHTS if name in run.values and name not in model.updated]:
        raise ValueError(f"EM integrates {swapped[0]!r} out, which needs its default prior. Use ps.MCMC().")
    if discrete := [name for name, site in target.sites.items() if site.discrete is not None]:
        raise ValueError(f"The site {discrete[0]!r} is discrete, which EM cannot update. Use ps.MCMC().")
    return model
