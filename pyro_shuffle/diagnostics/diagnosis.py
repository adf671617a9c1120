"""Runs the checks of one fit, each at most once."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from pyro_shuffle.diagnostics import chains, cost, misfit
from pyro_shuffle.errors import CODES, Finding, FitError
from pyro_shuffle.infer.estimate import Estimate
from pyro_shuffle.matching.probabilities import is_paired
from pyro_shuffle.models.mismatch import RATE
from pyro_shuffle.program.isolation import isolated, own_stream
from pyro_shuffle.program.target import Target


class Diagnosis:
    """`summarise` gives `Result.summary` of some sites, and `identified` names those whose spread means something."""

    def __init__(
        self,
        target: Target,
        estimate: Estimate,
        seed: int,
        identified: list[str],
        summarise: Callable[[list[str]], pd.DataFrame],
    ) -> None:
        self._target, self._estimate, self._seed = target, estimate, seed
        self.identified, self._summarise = identified, summarise

    def _generator(self) -> torch.Generator:
        return own_stream(self._target.data, self._seed)

    @cached_property
    def findings(self) -> list[Finding]:
        target, estimate = self._target, self._estimate
        found = list(estimate.findings)
        with isolated(target.data, self._seed):
            if estimate.traces is not None:
                found += chains.chain_findings(*chains.watched(target, estimate))
            found += chains.start_findings(target, estimate)
            if target.data._mismatch is not None:
                found += misfit.impossible_findings(target, *(part[-1] for part in estimate.states))
            vague = estimate.pairs is not None and cost.may_be_unidentified(target, estimate)
        if vague and target.is_network:
            found.append(cost.VAGUE_NETWORK)
        elif vague:
            try:
                found += cost.unidentified_findings(self.spread, self._summarise(self.identified))
            except (ValueError, FitError) as error:  # such as a site that only the user's own kernel can update
                estimate.plan.notes.append(f"the fit was not checked for what the shuffle left undetermined: {error}")
        if RATE in target.sites:
            found += misfit.rate_findings(float(self._summarise([RATE])["mean"].iloc[0]))
        if self.checks is None:
            estimate.plan.notes.append("the fit was not checked for misfit, since its outputs cannot be simulated")
        else:
            found += misfit.misfit_findings(target, self.checks)
        return sorted(found, key=lambda finding: CODES.index(finding.code))

    def replicates(self) -> misfit.Replicates | None:
        with isolated(self._target.data, self._seed):
            return misfit.replicate(
                self._target, self._estimate.predictors, self._estimate.states.matching[-1], self._generator()
            )

    @cached_property
    def checks(self) -> pd.DataFrame | None:
        replicates = self.replicates()
        return None if replicates is None else misfit.checks(replicates)

    @cached_property
    def spread(self) -> pd.DataFrame:
        paired = sd = self._summarise(self.identified)["sd"]
        if not is_paired(self._target.data) and self.identified:
            with isolated(self._target.data, self._seed):
                found = cost.paired_sds(self._target, self._estimate.states, self.identified, self._generator())
            paired = pd.Series(np.concatenate([value.ravel() for value in found.values()]), sd.index)
        return pd.DataFrame({"sd": sd, "paired_sd": paired, "ratio": sd / paired})
