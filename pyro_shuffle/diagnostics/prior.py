"""Draws from a model's prior, and of the data that it would give. Use all inside `isolated`.

The prior is the density that a fit multiplies by the likelihood. Running the model forwards draws from it only if it is
the plain product of the sites' distributions. A `pyro.factor` calls for weights, and a flat, scaled or truncated site
for MCMC.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Generator, Tensor

from pyro_shuffle.compat import is_masked_out
from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.diagnostics.chains import MAX_RHAT, MIN_ESS
from pyro_shuffle.distributions.bounds import base_of
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.engines.general import GeneralEngine
from pyro_shuffle.errors import Finding, FitError
from pyro_shuffle.infer.engine import Job
from pyro_shuffle.infer.fallback import run_method
from pyro_shuffle.infer.mcmc.convergence import rhat_and_ess
from pyro_shuffle.infer.mcmc.driver import MCMC
from pyro_shuffle.models.primitive import Capture, shuffled
from pyro_shuffle.posterior.values import evenly, site_values
from pyro_shuffle.program.failures import unless_undefined
from pyro_shuffle.program.handlers import Substitute
from pyro_shuffle.program.points import concatenated, over_points
from pyro_shuffle.program.target import Target
from pyro_shuffle.runtime.checkpoint import Loop

_LEAST_SHARE = 0.1  # of effective draws among the weighted ones, below which MCMC takes over
_SPARE = 4  # effective weighted draws for each one kept, so that few are kept twice
_PILOT = 500  # draws that show that share
_MOST_TRIES = 50  # for each draw at which the model is defined
_CHAINS = 4
_HOPELESS = 1.2  # an R-hat


class NoPrior(ValueError):
    """The model's prior cannot be drawn from."""


class PriorDraws(NamedTuple):
    values: dict[str, Tensor]  # (draws, ...) of the shared sites and derived values
    outputs: Tensor | None  # (draws, N, ...) each input's; None if the likelihood cannot be sampled
    observed: dict[str, Tensor]  # (draws, ...) of the further likelihoods that can be
    method: str
    findings: list[Finding]


def prior_draws(target: Target, count: int, generator: Generator) -> PriorDraws:
    for name, site in target.sites.items():
        if site.parameter and not site.network:
            raise NoPrior(f"pyro.param({name!r}) has no prior to draw from. Make it a pyro.sample site.")
    try:
        given = _resampled(target, count, generator)
        if given is not None:
            method = "weighted by the model's factors, and resampled" if given else "independent draws"
            return _simulated(target, given, count, method)
    except _NotForwards as error:
        if error.is_flat and not _factors(target):
            message = f"The site {error.site!r} has a flat prior, so there are no draws. Give it a proper one."
            raise NoPrior(message) from None
    given, findings = _by_mcmc(target, count, generator)
    try:
        return _simulated(target, given, count, "MCMC on the prior")._replace(findings=findings)
    except _NotForwards as error:
        raise NoPrior(
            f"The site {error.site!r} has a value for each row, and its distribution does not draw from its own "
            "density. Give it one that is not masked, scaled or cut short."
        ) from None


class _NotForwards(Exception):
    """A site's `sample` does not give the density that the site has in a fit."""

    def __init__(self, site: str, is_flat: bool = False) -> None:
        self.site = site
        self.is_flat = is_flat


class _Forwards(Substitute):
    """Draws each site from its prior, unless it is `given`. A module's parameters are Normal(0, 1), as under MCMC."""

    def __init__(self, target: Target, given: Mapping[str, Tensor], checks_bounds: bool = True) -> None:
        raws = {
            name: given[name] if name in given else torch.randn(target.sites[name].shape) for name in target.modules
        }
        super().__init__(target.sites, raws, target.modules, target.sites.keys() - raws.keys())
        self._given = given
        self._checks_bounds = checks_bounds

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        super()._pyro_sample(msg)
        name = msg["name"]
        if name not in self.from_prior:
            return
        msg["value"] = self.values[name] = self._given[name] if name in self._given else self._drawn(msg)
        if self._checks_bounds and self.sites[name].bounded and _is_outside(msg["value"], base_of(msg["fn"].support)):
            raise _NotForwards(name)

    def _drawn(self, msg: dict[str, Any]) -> Tensor:
        name = msg["name"]
        fn = cells(msg["fn"])
        is_scaled = isinstance(msg["scale"], Tensor) or msg["scale"] != 1
        is_masked = msg["mask"] is not None and not self.imputes(name)
        if is_scaled or is_masked or isinstance(fn, dist.MaskedDistribution):
            raise _NotForwards(name, is_flat=msg["mask"] is False or is_masked_out(fn))
        try:
            return msg["fn"](*msg["args"], **msg["kwargs"])
        except NotImplementedError:
            raise _NotForwards(name, is_flat=isinstance(fn, dist.ImproperUniform)) from None


def _is_outside(value: Tensor, support: Any) -> bool:
    """A common way to truncate a distribution is to give a subclass of it a narrower support."""
    if support in (dist.constraints.ordered_vector, dist.constraints.positive_ordered_vector):
        return not support.check(value).all()
    below = value < getattr(support, "lower_bound", -math.inf)
    return bool((below | (value > getattr(support, "upper_bound", math.inf))).any())


def _few(target: Target) -> Rows:
    """Enough rows to draw the shared sites. Without outputs, it is not known which those are."""
    rows = target.rows
    return rows if rows.y is None else rows.head(2)


def _shared(target: Target, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: values[name] for name in target.sites if name not in target.per_row}


def _factors(target: Target) -> list[str]:
    """The terms of the log prior that belong to no latent site."""
    some = target.sample()[0]
    return [name for name in some.run(some.first_point(0.0)).terms if name not in (*target.sites, *target.observed)]


def _resampled(target: Target, count: int, generator: Generator) -> dict[str, Tensor] | None:
    """Draws of the shared sites that allow for the factors. Empty if those change nothing; None if too much."""
    factors = _factors(target)
    if not factors:
        return {}
    rows = _few(target)
    size = len(rows) + sum(target.for_new_rows().sizes)

    def draw(_: Tensor) -> dict[str, Tensor]:
        run = target.execute(_Forwards(target, {}, checks_bounds=False), rows)
        return _shared(target, run.values) | {"": torch.stack([run.terms[name].sum() for name in factors]).sum()}

    def weighted(number: int) -> tuple[dict[str, Tensor], Tensor]:
        with unless_undefined():
            values = concatenated(over_points(draw, rows.x.new_zeros(number), size))
            return values, values.pop("").double().nan_to_num(-math.inf, neginf=-math.inf).softmax(0)
        raise _NotForwards(factors[0])  # MCMC rejects such points

    weights = weighted(_PILOT)[1]
    if (weights == weights[0]).all():
        return {}
    share = float(1 / weights.square().sum()) / _PILOT
    if not share >= _LEAST_SHARE:
        return None
    values, weights = weighted(math.ceil(_SPARE * count / share))
    if 1 / weights.square().sum() < _SPARE * count / 2:  # a rare, heavy weight that the pilot missed
        return None
    # Systematic resampling. The candidates are independent, so those kept are in no order.
    steps = torch.arange(count, device=weights.device) + torch.rand((), generator=generator, device=weights.device)
    kept = torch.searchsorted(weights.cumsum(0), steps / count).clamp(max=len(weights) - 1)
    return {name: value[kept] for name, value in values.items()}


def _by_mcmc(target: Target, count: int, generator: Generator) -> tuple[dict[str, Tensor], list[Finding]]:
    """The shared sites, from a fit to data that say nothing of them."""
    few = Data.from_rows(_few(target))

    def prior_alone(data: Data) -> None:
        with poutine.block(hide_fn=lambda msg: msg["name"] in target.observed), Capture():
            target.model(few)
        shuffled(target.name, dist.Laplace(data.x[:, 0], 1.0), data)

    blank = torch.arange(2).to(few.x)
    alone = Target.unchecked(prior_alone, Data.paired(blank, blank).rows)
    method = MCMC(draws=max(math.ceil(count / _CHAINS), 500), chains=_CHAINS)
    advice = "The prior may be improper. Give each site a proper distribution."
    try:
        chains = run_method(method, Job(alone, GeneralEngine(), generator, False, Loop()))
    except FitError as error:
        raise NoPrior(f"MCMC on the prior broke down. {advice}") from error
    values = _shared(target, site_values(alone, chains.points, with_rows=True))
    flat = torch.cat([value.reshape(*value.shape[:2], -1)[..., :500].double() for value in values.values()], 2)
    rhats, sizes = (torch.as_tensor(part) for part in rhat_and_ess(flat.cpu().numpy()))
    rhat = float(rhats.nan_to_num(1.0).max())
    ess = float(sizes.nan_to_num(math.inf).min())
    if rhat > _HOPELESS or flat.abs().max() > 1e30:
        raise NoPrior(f"MCMC on the prior did not settle: R-hat is {rhat:.2f}. {advice}")
    findings = []
    if rhat > MAX_RHAT or ess < MIN_ESS or chains.findings:
        seen = ", ".join([f"R-hat {rhat:.2f}", f"{ess:.0f} effective draws", *(one.code for one in chains.findings)])
        message = f"The prior had to be drawn by MCMC, which mixed poorly ({seen}). Its tails may be missing."
        findings.append(Finding("approximate", message))
    return {name: evenly(value.flatten(0, 1), count) for name, value in values.items()}, findings


def _simulated(target: Target, given: Mapping[str, Tensor], count: int, method: str) -> PriorDraws:
    """A site that is not `given` is drawn. A draw at which the model has no density is rejected, as in a fit."""
    draws: list[_Draw] = []
    tries = 0
    while len(draws) < count:
        if tries == (count if given else _MOST_TRIES * (len(draws) + 10)):
            raise NoPrior(
                f"The model is undefined at {tries - len(draws)} of {tries} draws from its prior. Give its sites "
                "priors under which it always is, such as a positive one for a scale."
            )
        draws += filter(None, [_one_draw(target, {name: value[tries] for name, value in given.items()})])
        tries += 1
    if tries > count:
        method += f", less the {1 - count / tries:.0%} at which the model is undefined"
    values, outputs, observed = zip(*draws, strict=True)
    stacked = None if outputs[0] is None else torch.stack(outputs)
    return PriorDraws(_stacked(values), stacked, _stacked(observed), method, [])


class _Draw(NamedTuple):
    values: dict[str, Tensor]
    outputs: Tensor | None
    observed: dict[str, Tensor]


def _one_draw(target: Target, given: Mapping[str, Tensor]) -> _Draw | None:
    """None if the model has no density there."""
    rows = target.rows
    run = None
    with unless_undefined():
        run = target.execute(_Forwards(target, given), rows)
    if run is None or run.log_prior.isnan():
        return None
    if rows.y is not None and run.pairs(rows.groups.any_matching).isnan().any():
        return None
    try:
        outputs = run.fn.sample().to(rows.x.dtype)
    except NotImplementedError:
        outputs = None
    values = {name: value for name, value in run.values.items() if name not in target.per_row}
    return _Draw(values, outputs, run.simulated_observations())


def _stacked(draws: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]}
