"""Runs the checks of one fit, each at most once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from pyro_shuffle.data.weighting import self_weighting
from pyro_shuffle.diagnostics import chains, columns, cost, design, ecological, influence, misfit
from pyro_shuffle.errors import CODES, Finding, FitError
from pyro_shuffle.infer.estimate import Chains, Mode, Pooled
from pyro_shuffle.models.mismatch import RATE
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.summary import summarise_sites
from pyro_shuffle.progress import working
from pyro_shuffle.threads import cached_in_turn

_FEWEST_ROWS = 20  # for a predictive check of weighted rows


class Diagnosis:
    """The findings on a fit, and the tables behind them. A loaded fit sets the cached properties from its file."""

    def __init__(self, fit: Fit, posterior: Mapping[str, np.ndarray], linking: Diagnosis | None = None) -> None:
        self.fit = fit
        self.posterior = posterior
        self.linking = linking  # that of the linking model, if the fit has two stages

    @cached_in_turn
    def findings(self) -> list[Finding]:
        """Gravest first. A check that breaks down becomes a finding itself, so that it cannot cost the fit."""
        found = list(self.fit.estimate.findings)
        for subject, check in CHECKS.items():
            try:
                with working(f"looking at {subject}"), self.fit.isolated():
                    found += check(self)
            except Exception as error:
                found.append(_unchecked(subject, error))
        return sorted(found, key=lambda finding: CODES.index(finding.code))

    @cached_in_turn
    def identified(self) -> list[str]:
        """The sites whose spread means something."""
        return cost.identified_sites(self.fit.target, self.fit.engine, self.posterior)

    def summary(self, sites: list[str]) -> pd.DataFrame:
        return summarise_sites(self.fit.estimate, {name: self.posterior[name] for name in sites})

    @cached_in_turn
    def identified_summary(self) -> pd.DataFrame:
        return self.summary(self.identified)

    def replicates(self) -> misfit.Replicates | None:
        """A weighted fit describes the population, so it is set beside a part of the sample that resembles that."""
        fit = self.fit
        target = fit.target
        points = fit.estimate.predictors
        matching = fit.estimate.states.matching[-1]
        with fit.isolated():
            generator = fit.generator()
            if fit.rows.weights is not None:
                rows = self_weighting(fit.rows, matching, uniform(points, generator, len(matching)))
                if len(rows) < _FEWEST_ROWS:
                    return None
                target = replace(target, rows=rows)
                matching = rows.groups.any_matching
            elif fit.rows.candidates is not None:  # the links of one draw, as paired rows
                inputs = (matching[: fit.rows.num_inputs] < fit.rows.num_outputs).nonzero()[:, 0]
                if len(inputs) < _FEWEST_ROWS:
                    return None
                target = replace(target, rows=fit.rows.paired_by(matching).shard(inputs, matching[inputs]))
                matching = target.rows.groups.any_matching
            return misfit.replicate(target, fit.engine, points, matching, generator)

    @cached_in_turn
    def checks(self) -> pd.DataFrame | None:
        """The predictive checks. None if the outputs cannot be simulated."""
        replicates = self.replicates()
        return None if replicates is None else misfit.checks(replicates)

    @cached_in_turn
    def spread(self) -> pd.DataFrame:
        """Each parameter's posterior deviation, beside what the true pairs would give."""
        fit = self.fit
        paired = sd = self.identified_summary["sd"]
        if not fit.rows.is_paired and self.identified:
            found = self._paired_sds()
            paired = pd.Series(np.concatenate([value.ravel() for value in found.values()]), sd.index)
        return pd.DataFrame({"sd": sd, "paired_sd": paired, "ratio": sd / paired})

    @cached_in_turn
    def between_groups(self) -> pd.DataFrame | None:
        """How the effects move with what is assumed of the groups. None unless a linking model assumes something.

        Beside each one's `mean` and `sd` are its mean `if_alike`, with the same slopes between groups as within them,
        and its `lowest` and `highest` mean if the prior of their difference is moved by two of its deviations.
        """
        if not isinstance(self.fit.estimate, Pooled):
            return None
        sites = ["coef"] if "coef" in self.identified else self.identified
        return ecological.between_groups(self.fit.estimate, {name: self.posterior[name] for name in sites})

    def _paired_sds(self) -> dict[str, np.ndarray]:
        fit = self.fit
        if isinstance(fit.estimate, Pooled):
            return {name: fit.estimate.paired_sds[name].cpu().numpy() for name in self.identified}
        with fit.isolated():
            return cost.paired_sds(fit.target, fit.engine, fit.estimate.states, self.identified, fit.generator())


def _unchecked(subject: str, error: Exception) -> Finding:
    """An error's text may quote the data."""
    opening = f"The fit could not be checked for {subject} ({type(error).__name__}"
    advice = "Its draws are unharmed, but check that yourself."
    return Finding("unchecked", f"{opening}: {error}). {advice}", f"{opening}). {advice}")


def _convergence(diagnosis: Diagnosis) -> list[Finding]:
    fit = diagnosis.fit
    found = []
    if isinstance(fit.estimate, Chains):
        found = chains.chain_findings(*chains.watched(fit.estimate, fit.engine), fit.engine.details)
    if isinstance(fit.estimate, Mode):
        found = chains.start_findings(fit.estimate, fit.engine)
    if any(finding.code == "modes" for finding in fit.estimate.findings):  # the search has said more of them
        return [finding for finding in found if finding.code != "modes"]
    return found


def _false_pairs(diagnosis: Diagnosis) -> list[Finding]:
    diagnosis = diagnosis.linking or diagnosis
    fit = diagnosis.fit
    states = fit.estimate.states
    found = []
    if fit.rows.mismatch is not None:
        found += misfit.impossible_findings(fit.target, states.point[-1], states.matching[-1])
    if RATE in fit.target.sites:
        found += misfit.rate_findings(diagnosis.posterior[RATE])
    return found


def _identification(diagnosis: Diagnosis) -> list[Finding]:
    fit = diagnosis.fit
    if fit.is_mode or not cost.may_be_unidentified(fit.estimate, fit.engine):
        return []
    if not fit.engine.is_identified:
        return [cost.VAGUE_NETWORK]
    try:
        return cost.unidentified_findings(diagnosis.spread, diagnosis.identified_summary)
    except (ValueError, FitError) as error:  # such as a site that only the user's own kernel can update
        fit.estimate.plan.notes.append(f"the fit was not checked for what the shuffle left undetermined: {error}")
        return []


def _misfit(diagnosis: Diagnosis) -> list[Finding]:
    """Of the model that finds the pairs. Given them, any other is only a summary."""
    diagnosis = diagnosis.linking or diagnosis
    fit = diagnosis.fit
    if diagnosis.checks is None:
        reason = "its outputs cannot be simulated"
        if fit.rows.weights is not None:
            reason += ", or a few rows hold nearly all the survey weight"
        elif fit.rows.candidates is not None:
            reason += ", or there are too few links"
        fit.estimate.plan.notes.append(f"the fit was not checked for misfit, since {reason}")
        return []
    return misfit.misfit_findings(fit.target, fit.engine, diagnosis.checks)


def _survey_weights(diagnosis: Diagnosis) -> list[Finding]:
    fit = diagnosis.fit
    found = design.weight_findings(fit.rows)
    linking = diagnosis.linking
    if fit.rows.weights is not None and linking is not None and linking.fit.target.program is fit.target.program:
        sites = [name for name in diagnosis.identified if name in linking.posterior]
        if fit.rows.groups.largest > 1 or linking.posterior["mismatch_rate"].any():
            found += design.unweighted_pairs_findings(fit.rows, diagnosis.summary(sites), linking.summary(sites))
    return found


CHECKS: dict[str, Callable[[Diagnosis], list[Finding]]] = {
    "convergence": _convergence,
    "too many false pairs": _false_pairs,
    "what the shuffle left undetermined": _identification,
    "misfit": _misfit,
    "what the survey weights assume": _survey_weights,
    "ecological bias": lambda diagnosis: ecological.ecological_findings(diagnosis.between_groups),
    "influential rows": lambda diagnosis: influence.influence_findings(diagnosis.fit),
    "collinear columns": lambda diagnosis: columns.collinearity_findings(diagnosis.fit),
    "separation": lambda diagnosis: columns.separation_findings(diagnosis.fit),
}
"""Each check, by what it looks for. It runs inside `isolated`."""
