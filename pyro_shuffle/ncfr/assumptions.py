"""The densities that the updates assume of a factor model's sites, and which sites have those in its trace."""

from __future__ import annotations

import copy
import math
from functools import cached_property
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.distributions.buffet import BuffetUsage
from pyro_shuffle.distributions.mixed import COUNTS, LOG_RATES, NOISE_SITES, Columns
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.distributions.spiked import GatedSwitches, SpikeAndSlab, Switches
from pyro_shuffle.models.ncfr import VARIANCES
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.points import Points
from pyro_shuffle.ncfr.standardised import Standardised
from pyro_shuffle.program.target import Run, Target

_ANY_PRIOR = (*NOISE_SITES, "loading_share", "slope_variance", "direct_variance", "gate_median", "concentration")
_CONJUGATE_PRIORS = {
    "alpha": "Gamma",
    "factor_variance": "InverseGamma",
    "loading_variance": "InverseGamma",
    "factor_mean": "Normal",
    "baseline": "Normal",
}
_PROBES = 2  # random points at which the priors are compared with what the updates assume


class Assumptions:
    """They take their numbers from one `run` of the model.

    Attributes:
        priors: the float64 distribution, cell by cell, of each site whose prior the updates take as it is in that run.
        mean_variances: the standardised prior variances of `baseline` and `factor_mean`, if they are among those.
        gate_spread: the prior standard deviation of the logarithms of the gates' variances.
    """

    def __init__(self, target: Target, data: Standardised, points: Points, run: Run) -> None:
        self._target = target
        self._data = data
        self._points = points
        sampled = [name for name in (*_ANY_PRIOR, *_CONJUGATE_PRIORS) if name in target.sites and name in run.fns]
        priors = {name: cells(run.fns[name]) for name in sampled}
        self.priors = {name: _in_double(fn) for name, fn in priors.items() if _suits(name, fn)}
        units = {"factor_mean": 1.0, "baseline": data.y_unit}
        self.mean_variances = {
            name: float((self.priors[name].stddev / unit)[0]) ** 2
            for name, unit in units.items()
            if name in self.priors
        }
        weights = [name for name, variance in VARIANCES.items() if name in target.sites and variance in run.values]
        self._candidates = {*self.priors, *weights}
        self.gate_spread = 1.0
        if "gate_median" in run.values:
            self._candidates.add("gate_variance")
            self.gate_spread = float(cells(run.fns["gate_variance"]).scale[0])

    @cached_property
    def met(self) -> set[str]:
        """The shared sites that have the assumed priors at other points too."""
        names = self._candidates
        for _ in range(_PROBES):
            run = self._target.run(self._target.first_point(0.5))
            assumed = self._of_shared_sites(run, self._points.read_run(run))
            names = names - self._differing(run, {name: assumed[name] for name in names}, run.terms)
        return names

    def differences(self, run: Run) -> set[str]:
        """The sites that are updated, and whose density in `run` is not as assumed. "y" stands for the outputs."""
        data = self._data
        params = self._points.read_run(run)
        x = data.inputs_at(params.phantom).view_as(data.x)
        matching = run.rows.groups.any_matching
        assumed = {name: value for name, value in self._of_shared_sites(run, params).items() if name in self.met}
        assumed |= self._of_factors(params, x)
        if data.columns is None:
            assumed["y"] = self._of_outputs(params, x, matching)
        else:
            assumed |= self._of_likelihoods(data.columns, run, params, x)
        return self._differing(run, assumed, run.terms | {"y": run.pairs(matching)})

    def _differing(self, run: Run, assumed: dict[str, Tensor], traced: dict[str, Tensor]) -> set[str]:
        tolerance = torch.finfo(run.rows.x.dtype).eps ** 0.5
        different = set()
        for name in assumed:
            size = run.values.get(name, self._data.y).numel()
            gap = (assumed[name] - traced[name].sum(dtype=torch.float64)).abs()
            if not gap <= tolerance * (size + assumed[name].abs()):  # so that NaN counts as different
                different.add(name)
        return different

    def _of_shared_sites(self, run: Run, params: Parameters) -> dict[str, Tensor]:
        assumed = {name: fn.log_prob(run.values[name]).sum() for name, fn in self.priors.items()}
        if "gate_variance" in self._candidates:
            prior = dist.LogNormal(params.gate_median.log(), self.gate_spread)
            assumed["gate_variance"] = prior.log_prob(params.gate_variance).sum()
        return assumed | self._of_weights(params)

    def _of_weights(self, params: Parameters) -> dict[str, Tensor]:
        """In standard units the weights and means are centred Normals."""
        log_x_unit = self._data.x_unit.log()
        log_y_unit = self._data.y_unit.log()
        log_units = {
            "loadings": log_y_unit,
            "slopes": -log_x_unit,
            "gate_slopes": -log_x_unit[: params.gate_slopes.shape[2]],
            "direct": log_y_unit[:, None] - log_x_unit,
            "baseline": log_y_unit,
            "factor_mean": torch.zeros_like(params.factor_mean),
        }
        variances = {name: getattr(params, variance)[0][..., None] for name, variance in VARIANCES.items()}
        variances |= {name: params.alpha.new_tensor(value) for name, value in self.mean_variances.items()}
        assumed = {
            name: (_log_normal(getattr(params, name), variance) - log_units[name]).sum()
            for name, variance in variances.items()
        }
        loadings = params.loading_prior.log_prob(params.loadings) - math.log(2 * math.pi) / 2
        assumed["loadings"] = (loadings - log_y_unit).sum()
        return assumed

    def _of_factors(self, params: Parameters, x: Tensor) -> dict[str, Tensor]:
        loc = params.factor_means(x)[0].T
        scale = params.factor_variance[0].sqrt()
        factors = params.factors[0].T
        if "usage" not in self._target.sites:
            return {"factors": dist.Normal(loc, scale).log_prob(factors).sum()}
        usage = params.usage[0]
        sticks = not self._target.sites["usage"].spiked
        switches = Switches(usage, self._data.num_rows, nonempty=not sticks)
        if params.gated:
            switches = GatedSwitches(usage, params.gate_gains[0], x @ params.gate_slopes[0].T, nonempty=not sticks)
        assumed = {"factors": SpikeAndSlab(switches, loc, scale).log_prob(factors).sum()}
        if not sticks:
            buffet = BuffetUsage(params.alpha[0], self._data.num_rows, len(usage), params.concentration[0])
            assumed["usage"] = buffet.log_prob(usage)
        return assumed

    def _of_outputs(self, params: Parameters, x: Tensor, matching: Tensor) -> Tensor:
        residuals = self._data.y[:, matching] - params.linear_part(x) - params.factor_part()
        terms = _log_normal(residuals, params.sigma[..., None].square()) - self._data.y_unit.log()[:, None]
        if self._data.missing is not None:
            terms = terms * ~self._data.missing[:, matching]
        return terms.sum()

    def _of_likelihoods(self, columns: Columns, run: Run, params: Parameters, x: Tensor) -> dict[str, Tensor]:
        assert run.rows.outputs is not None
        matching = run.rows.groups.any_matching
        eta = self._data.in_units((params.linear_part(x) + params.factor_part())[0].T)
        sites = {name: run.values[name].double() for name in NOISE_SITES if name in run.values}
        noises = {name: columns.noise(name, sites) for name in columns.places}
        assumed = {}
        log_rates = run.values.get(LOG_RATES)
        if log_rates is not None:
            log_rates = log_rates.double()
            counts = columns.index(columns.having(COUNTS))
            variances = columns.sigma(noises, eta)[counts].square()
            assumed[LOG_RATES] = _log_normal(log_rates - eta[:, counts], variances).sum()
        terms = columns.log_prob(noises, eta, log_rates, run.rows.outputs.values.double()[matching])
        if self._data.missing is not None:
            terms = terms.masked_fill(self._data.missing.T[matching], 0.0)
        return assumed | {"y": terms.sum()}


def _suits(name: str, fn: Distribution) -> bool:
    """Whether the updates can take this prior. A variance's must be the same in every slot, since they reorder them."""
    if fn.event_shape:
        return False
    if name in _ANY_PRIOR:
        return True
    family = _CONJUGATE_PRIORS[name]
    if type(fn).__name__ != family:
        return False
    if family == "InverseGamma":
        parameters = (getattr(fn, key) for key in ("concentration", "rate"))
        return all(bool(value.min() == value.max()) for value in parameters)
    return True


def _in_double(fn: Distribution) -> Any:
    """A copy with float64 parameters. Torch's gamma distribution would round its values to its parameters' dtype."""
    other = copy.copy(fn)
    for name, value in vars(fn).items():
        if isinstance(value, Distribution):
            vars(other)[name] = _in_double(value)
        elif isinstance(value, Tensor) and value.is_floating_point():
            vars(other)[name] = value.double()
    return other


def _log_normal(values: Tensor, variance: Tensor) -> Tensor:
    return -(values.square() / variance + variance.log() + math.log(2 * math.pi)) / 2
