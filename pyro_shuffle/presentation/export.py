"""A fit, or a model's prior, as the groups that ArviZ takes. Use all inside `isolated`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.data.completions import what_is_unknown
from pyro_shuffle.diagnostics.prior import NoPrior, prior_draws
from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.estimate import Mode, Pooled
from pyro_shuffle.matching.limits import BETHE, ON_REQUEST
from pyro_shuffle.matching.prior import MatchingPrior
from pyro_shuffle.matching.starts import likeliest_links, random_matchings
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.posterior import pointwise
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.predictions import simulations
from pyro_shuffle.presentation import units
from pyro_shuffle.presentation.datasets import Datasets, dataset, draw_axes, tree, variable
from pyro_shuffle.program.target import Target

GROUPS = ("log_likelihood", "log_prior", "posterior_predictive", "prior")
_STATISTICS = {"divergent": "diverging", "accept": "acceptance_rate", "log_likelihood": "conditional_log_likelihood"}
_CELLS, _NANOSECONDS, _PRIOR_DRAWS, _FEWEST = 20_000_000, 20e9, 200, 400
_TWO_STAGES = (
    "The draws are pooled over a linking model's pairings. LOO then scores the fitted model's predictions of a group "
    "that is left out, roughly, since the linking model has seen every group."
)
_GIVEN_PAIRINGS = (
    "Each term is centred within the draws of each pairing, so that scaling it moves the fit to each pairing, and not "
    "the pairings' shares. The linking model's own priors are in result.linking.to_arviz()."
)


class Export:
    """Builds the groups of one fit."""

    def __init__(self, fit: Fit) -> None:
        self._target = target = fit.target
        self._estimate = estimate = fit.estimate
        self._rows = fit.rows
        self._engine = fit.engine
        self._generator = fit.generator()
        self._datasets = Datasets(target)
        self._chains, self._draws = lead = estimate.points.shape[:2]
        is_mode = isinstance(estimate, Mode)
        self._points = (estimate.points.flatten(0, 1) if is_mode else estimate.predictors).unflatten(0, lead)
        if is_mode:
            self._points = self._points[..., target.shared_indices]

    def tree(
        self,
        posterior: dict[str, np.ndarray],
        wanted: Collection[str] | None,
        findings: list[Finding],
        thin: int | None = None,
        statistic: str | None = None,
        joined: bool = False,
    ) -> Any:
        """The arguments after `findings` are those of `Result.to_arviz`."""
        reason = self._why_no_log_prior()
        if reason is not None and "log_prior" in (wanted or ()):
            raise ValueError(f"This fit has no log_prior: {reason}")
        if wanted is None:
            wanted = [name for name in GROUPS if name != "log_prior" or reason is None]
        if statistic is not None and thin is None:  # LOO-PIT needs a prediction at every draw
            thin = max(self._likelihood_step(), self._predictive_step())
        groups = self.groups(posterior, wanted, findings, thin, by_output=statistic is None)
        if reason is not None:
            groups["posterior"].attrs["no_log_prior"] = reason
        if statistic is not None:
            labels = self._datasets.group_of_output, self._datasets.group_labels
            if lost := units.summarise_groups(groups, variable(self._target.name), statistic, *labels):
                _tell(
                    f"{lost:,} group(s) are left out of the data and the log-likelihood, since they have too few "
                    f"outputs for their {statistic}, or more outputs than inputs. For LOO, leave out statistic=."
                )
        if joined and "log_likelihood" in groups:
            units.join_likelihoods(groups)
        return tree(groups)

    def groups(
        self,
        posterior: dict[str, np.ndarray],
        wanted: Collection[str],
        findings: list[Finding],
        thin: int | None = None,
        by_output: bool = True,
    ) -> dict[str, Any]:
        """An `xarray.Dataset` for each of ArviZ's groups."""
        datasets = self._datasets
        target = self._target
        has_likelihood = "log_likelihood" in wanted and self._has_log_likelihood()
        # ArviZ takes LOO's relative efficiency from the posterior, so the two must have the same draws.
        step = thin or (self._likelihood_step() if has_likelihood else 1)
        if thin is None and step > 1:
            _tell(f"Every group keeps one draw in {step}, since the log-likelihood is costly. For all, pass thin=1.")
        draws = draw_axes(self._chains, self._draws, step)
        groups = {
            "posterior": datasets.of({name: value[:, ::step] for name, value in posterior.items()}, draws),
            **datasets.observed(pointwise.observed_values(target)),
            "constant_data": datasets.constants(),
        }
        history = self._estimate.history
        if history.index.names == ["chain", "draw"]:
            columns = {key: history[key].to_numpy().reshape(self._chains, -1)[:, ::step] for key in history}
            groups["sample_stats"] = dataset({_STATISTICS.get(key, key): (columns[key], draws) for key in columns})
        if has_likelihood:
            groups["log_likelihood"] = self._log_likelihood(step, by_output)
        if "log_prior" in wanted:
            groups["log_prior"] = self._log_prior(step)
        if "posterior_predictive" in wanted:
            groups |= self._predictive(thin or step * math.ceil(self._predictive_step() / step))
        if "prior" in wanted:
            groups |= self._prior()
        groups["posterior"].attrs |= {
            "inference_library": "pyro-shuffle",
            "plan": str(self._estimate.plan),
            "findings": "\n".join(map(str, findings)),
        }
        return groups

    def _step(self, affordable: float) -> int:
        """The step between draws that leaves about so many."""
        return min(max(int(self._chains * self._draws / max(affordable, 1)), 1), self._draws)

    def _likelihood_step(self) -> int:
        in_time = max(_NANOSECONDS / pointwise.cost(self._target, self._engine), _FEWEST)
        return self._step(min(in_time, 10 * _CELLS / self._rows.groups.count))

    def _predictive_step(self) -> int:
        return self._step(_CELLS / (len(self._rows) * self._rows.scaling.y.mean.numel()))

    def _by_chain(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: value.unflatten(0, (self._chains, -1)) for name, value in values.items()}

    def _has_log_likelihood(self) -> bool:
        largest = self._rows.groups.largest
        if (unknown := what_is_unknown(self._rows)) is not None:
            reason = (
                f"{unknown}, and the model says nothing of those columns. Compare models on new, complete rows, by "
                "predict_log_density."
            )
        elif self._rows.candidates is not None:
            reason = "a linker's pairs have no groups to leave out."
        elif largest > BETHE and not pointwise.is_exact(self._target):
            reason = (
                f"a group of {largest:,} rows is too large to sum its matchings out (the limit is {BETHE}). Compare "
                "models by their findings instead."
            )
        else:
            return True
        _tell(f"There is no log_likelihood group, so no LOO: {reason}")
        return False

    def _log_likelihood(self, step: int, by_output: bool) -> Any:
        target = self._target
        datasets = self._datasets
        groups = self._rows.groups
        points = self._points[:, ::step].flatten(0, 1)
        draws = draw_axes(self._chains, self._draws, step)
        values = pointwise.group_log_likelihoods(target, self._engine, points, self._generator)
        values = values.unflatten(0, (self._chains, -1)).cpu().numpy()
        if by_output and (np.bincount(datasets.group_of_output, minlength=groups.count) == 1).all():
            # Each group has one output, and under that name ArviZ can lay the two side by side.
            found = datasets.of({target.name: values[..., datasets.group_of_output]}, draws)
            found = found.assign_coords(group=("output", datasets.group_labels[datasets.group_of_output]))
        else:
            found = dataset({target.name: (values, draws | {"group": datasets.group_labels})})
        if target.observed:
            others = datasets.of(self._by_chain(pointwise.other_log_likelihoods(target, points)), draws)
            found = found.assign(others.data_vars)
        limits = pointwise.limits(target, self._engine)
        found.attrs["method"] = "; ".join(["by group, with the matching summed out", *(limits or ["exact"])])
        if isinstance(self._estimate, Pooled):
            found.attrs["stages"] = _TWO_STAGES
        if limits and not (pointwise.is_exact(target) and self._engine.sums_row_sites_closely):
            _tell(f"The log-likelihood is approximate: {'; '.join(limits)}. Trust only large differences in LOO.")
        return found

    def _pairings(self) -> Tensor | None:
        """(draws,) the pairing to which each draw of a chain was fitted, if the fit has two stages."""
        if not isinstance(self._estimate, Pooled):
            return None
        return torch.tensor(self._estimate.history["pairing"].to_numpy()[: self._draws], device=self._points.device)

    def _why_no_log_prior(self) -> str | None:
        """Power-scaling reweights the draws, which is right only if they follow the prior times a likelihood."""
        pairings = self._pairings()
        if isinstance(self._estimate, Mode):
            return "a point estimate has no draws to reweight. Fit by ps.MCMC()."
        if not self._points.shape[-1]:
            return "the model has no site that its rows share."
        if self._rows.weights is not None:
            return "with survey weights, the draws are spread by the design. Fit again under another prior instead."
        if pairings is not None and pairings.unique(return_counts=True)[1].min() < 2:
            return "it has too few draws for each pairing. Keep the default draws, or fit with linking='joint'."
        return None

    def _log_prior(self, step: int) -> Any:
        terms = self._by_chain(pointwise.log_priors(self._target, self._points.flatten(0, 1)))
        pairings = self._pairings()
        if pairings is not None:
            terms = {name: pointwise.centred_within(term, pairings) for name, term in terms.items()}
        draws = draw_axes(self._chains, self._draws, step)
        found = dataset({name: (term[:, ::step].cpu().numpy(), draws) for name, term in terms.items()})
        return found if pairings is None else found.assign_attrs(stages=_GIVEN_PAIRINGS)

    def _predictive(self, step: int) -> dict[str, Any]:
        target = self._target
        if (reason := _why_not_dealt(target)) is not None:
            _tell(f"There is no posterior_predictive group. {reason}")
            return {}
        points = self._points[:, ::step].flatten(0, 1)
        view = self._rows.take(torch.arange(len(self._rows), device=points.device))
        try:
            outputs = _dealt(target, simulations(target.for_new_rows(), points, view), self._generator)
        except NotImplementedError:
            _tell("There is no posterior_predictive group, since the likelihood has no `sample` method.")
            return {}
        values = self._by_chain({target.name: outputs} | pointwise.other_simulations(target, points))
        return {"posterior_predictive": self._datasets.of(values, draw_axes(self._chains, self._draws, step))}

    def _prior(self) -> dict[str, Any]:
        size = len(self._rows) * self._rows.scaling.y.mean.numel() + sum(self._target.for_new_rows().sizes)
        count = max(min(_PRIOR_DRAWS, _CELLS // size), 1)
        try:
            return _prior_groups(self._target, self._datasets, count, self._generator)
        except NoPrior as error:
            _tell(f"There is no prior group. {error}")
        except (RuntimeError, ValueError, IndexError) as error:
            _tell(f"There is no prior group, since the model could not be simulated from its priors ({error!r}).")
        return {}


def prior_tree(target: Target, count: int, generator: Generator) -> Any:
    """What `prior_predictive` returns."""
    datasets = Datasets(target)
    groups = _prior_groups(target, datasets, count, generator)
    return tree(groups | datasets.observed(pointwise.observed_values(target)) | {"constant_data": datasets.constants()})


def _prior_groups(target: Target, datasets: Datasets, count: int, generator: Generator) -> dict[str, Any]:
    if (reason := _why_not_dealt(target)) is not None:
        raise NoPrior(reason)
    drawn = prior_draws(target, count, generator)
    for finding in drawn.findings:
        _tell(finding.message)
    draws = draw_axes(1, count)
    prior = datasets.of({name: value[None] for name, value in drawn.values.items()}, draws)
    groups = {"prior": prior.assign_attrs(inference_library="pyro-shuffle", method=drawn.method)}
    if drawn.outputs is None:
        _tell("There is no prior_predictive group, since the likelihood has no `sample` method.")
        return groups
    simulated = {target.name: _dealt(target, drawn.outputs, generator)} | drawn.observed
    return groups | {"prior_predictive": datasets.of({name: value[None] for name, value in simulated.items()}, draws)}


def _why_not_dealt(target: Target) -> str | None:
    if target.weighs_pairs and target.rows.groups.largest > ON_REQUEST:
        return f"A prior with log_weight is drawn in groups of up to {ON_REQUEST}."
    return None


def _dealt(target: Target, by_input: Tensor, generator: Generator) -> Tensor:
    """Simulated outputs (E, N, ...), shuffled afresh as the model says, with NaN where they have no input."""
    rows = target.rows
    if rows.real is not None:
        by_input = by_input.masked_fill(~rows.real.view(-1, *(1,) * (by_input.dim() - 2)), torch.nan)
    if rows.candidates is not None:
        matchings = likeliest_links(rows).expand(len(by_input), -1)
    elif target.weighs_pairs:
        matchings = MatchingPrior(target.run(target.first_point(0.0)).pairs).sample((len(by_input),), generator)
    else:
        matchings = random_matchings(rows, len(by_input), generator)
    held = invert(matchings)[:, : rows.num_outputs]
    return by_input[torch.arange(len(held), device=held.device)[:, None], held]


def _tell(message: str) -> None:
    warnings.warn(Finding("approximate", message).warning(), stacklevel=5)
