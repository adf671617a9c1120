"""What a fit returns."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.diagnostics import cost
from pyro_shuffle.diagnostics.diagnosis import Diagnosis
from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.estimate import Estimate
from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.infer.plan import Plan
from pyro_shuffle.matching import probabilities
from pyro_shuffle.ncfr.alignment import Loadings, align
from pyro_shuffle.posterior import linkages, outputs, owners, predictions
from pyro_shuffle.posterior.matches import match_table
from pyro_shuffle.posterior.names import entries
from pyro_shuffle.posterior.values import evenly, site_values
from pyro_shuffle.presentation import export, report, summaries
from pyro_shuffle.program.isolation import isolated, own_stream
from pyro_shuffle.program.target import Target
from pyro_shuffle.program.validation import check_support
from pyro_shuffle.saved import fit as saved

_PREDICTIVE_DRAWS = 4000


class Result:
    """A fitted model.

    Attributes:
        posterior: `{site: array (chain, draw, ...)}`, in the data's units. A point estimate is (1, 1, ...).
        plan: which update ran on which site, and whether it is exact. Print it.
        history: the objective at each epoch, iteration or step; for MCMC, the kernels' statistics at each draw.

    Methods that take `x` find a frame's columns by name, and any extras in it, if the model was fitted to a frame.
    Those that draw give the same draws each time.
    """

    def __init__(
        self, target: Target, estimate: Estimate, seed: int, posterior: dict[str, np.ndarray] | None = None
    ) -> None:
        self._target, self._estimate, self._seed = target, estimate, seed
        self._is_mode = estimate.pairs is None
        self.plan: Plan = estimate.plan
        self.history: pd.DataFrame = estimate.history
        if posterior is None:
            with isolated(target.data, seed):
                values = site_values(target, estimate.points, estimate.with_rows) | (estimate.derived or {})
            posterior = {name: value.cpu().numpy() for name, value in values.items()}
        self.posterior: dict[str, np.ndarray] = posterior

    def __repr__(self) -> str:
        findings = [textwrap.fill(str(finding), 100, subsequent_indent="  ") for finding in self.diagnose()]
        table = self.summary().to_string(max_rows=40, float_format="{:.4g}".format)
        return "\n".join([self.plan.method, table, *(findings or ["No findings."])])

    def _repr_html_(self) -> str:
        return report.fragment(self)

    def predict(self, x: Any, extras: Mapping[str, Any] | None = None, *, best_draw: bool = False) -> np.ndarray:
        """The posterior mean of the output for each row of `x`, in its own units: (N,) or (N, q).

        With `best_draw`, it is the mean under the one MCMC draw of highest likelihood, which is usually worse.
        """
        points = self._estimate.predictors
        if best_draw:
            if "log_likelihood" not in self.history:
                raise ValueError("best_draw needs draws from ps.MCMC(). Leave it out.")
            points = points[self.history["log_likelihood"].argmax(), None]
        return np.concatenate([part.mean(0) for part in self._draws(x, extras, False, points=points)])

    def predict_interval(
        self, x: Any, prob: float = 0.9, noise: bool = True, extras: Mapping[str, Any] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of a central interval for a new output, or for its mean if not `noise`.

        For a point estimate, the interval for a new output takes the parameters as known.
        """
        tails = summaries.tails(prob)
        if self._is_mode and not noise:
            raise ValueError("A point estimate has no interval for the mean. Fit by ps.MCMC() to get one.")
        count = _PREDICTIVE_DRAWS // (4 if self._target.is_factor_model else 1)  # each of whose draws costs far more
        parts = self._draws(x, extras, noise, count if noise else None)
        lower, upper = np.concatenate([np.quantile(part, tails, 0, method="inverted_cdf") for part in parts], 1)
        return lower, upper

    def predict_draws(self, x: Any, n: int = 1000, extras: Mapping[str, Any] | None = None) -> np.ndarray:
        """`n` draws from the posterior predictive distribution of the rows of `x`: (n, N) or (n, N, q)."""
        require_counts(n=n)
        return np.concatenate(list(self._draws(x, extras, True, n)), 1)

    def predict_log_density(self, x: Any, y: Any, extras: Mapping[str, Any] | None = None) -> np.ndarray:
        """(N,): the log posterior predictive density of each row of `y` at its own row of `x`. NaN cells are left out.

        A model's per-row sites are summed out by Monte Carlo, which errs on the low side.
        """
        data = self._target.data._with_pairs(x, y, extras)
        with isolated(data, self._seed):
            points = self._estimate.predictors
            if not self._target.is_factor_model and self._target.has_row_sites:
                points = points.repeat(-(-_PREDICTIVE_DRAWS // len(points)), 1)
            shared = self._target.for_new_rows()
            check_support(shared.run(points[0], data), "y")
            found = outputs.log_densities(self._target, points, data, self._generator())
        return (found.logsumexp(0) - np.log(len(found))).cpu().numpy()

    def impute(self, n: int | None = None) -> np.ndarray:
        """The fitted `y`, with each missing cell at its posterior mean; or `n` copies with draws in those cells.

        The draws come from the whole states that were kept, which for a large model are few.
        """
        require_counts(n=n)
        data, filling = self._target.data, self._estimate.imputed
        assert data._y is not None
        if n is not None or filling is None:
            with isolated(data, self._seed):
                filling = outputs.missing_cells(self._target, self._estimate.states, n)
        y = data._y.expand(n or 1, *data._y.shape)
        filled = y.masked_scatter(y.isnan(), filling)[:, : data._num_outputs].cpu().numpy()
        return filled[0] if n is None else filled

    def loadings(self) -> Loadings:
        """The factors of `NCFR`, aligned over draws: `.response`, `.input`, `.usage`, `.gate` and `.stability`."""
        if not self._target.is_factor_model:
            raise ValueError("Only ps.NCFR has loadings. For this model, see summary() or posterior.")
        data = self._target.data
        centred = data._fitted_x.double() - data._x_moments.mean
        root = torch.linalg.qr(centred, mode="r").R.T / len(centred) ** 0.5
        return align(self.posterior, *(part.cpu().numpy() for part in (root, data._y_moments.sd, centred)))

    def _draws(
        self,
        x: Any,
        extras: Mapping[str, Any] | None,
        noise: bool,
        count: int | None = None,
        points: Tensor | None = None,
    ) -> Iterator[np.ndarray]:
        """For some rows at a time, `count` draws that are spread evenly over the points, or one for each."""
        data, target = self._target.data._with_inputs(x, extras), self._target.for_new_rows(means=not noise)
        points = self._estimate.predictors if points is None else points
        count = count or len(points)
        if count < len(points):
            points = evenly(points, count)
        elif self._target.has_row_sites:  # each draw needs its own per-row sites
            points = points.repeat(-(-count // len(points)), 1)
        for index, part in enumerate(predictions.row_chunks(data, count)):
            with isolated(data, self._seed + index):
                found = predictions.row_draws(target, points, part, noise, -(-count // len(points)))
            yield found[np.linspace(0, len(found) - 1, count).round().astype(int)].cpu().numpy()

    def summary(self, prob: float = 0.9, sites: str | Sequence[str] | None = None) -> pd.DataFrame:
        """A row for each parameter, such as `coef[age]`, of all the sites or of those named.

        The columns are `mean`, `sd`, the ends `lower` and `upper` of a central interval, the bulk `ess` and
        `r_hat`. A point estimate has `mean` alone. SVI's last two are NaN.
        A network's weights are not identified, nor is its `coef`, which is only its linear skip.
        Sites that depend on the order of latent factors are left out unless they are named.
        """
        chosen = [sites] if isinstance(sites, str) else sites
        if chosen is None:
            hidden = {name for name, site in self._target.sites.items() if site.unlabelled}
            chosen = [name for name in self.posterior if name not in hidden]
        if unknown := [name for name in chosen if name not in self.posterior]:
            raise ValueError(f"sites names {unknown[0]!r}, but the posterior has {list(self.posterior)}.")
        posterior = {name: self.posterior[name] for name in chosen}
        names = [label for name, value in posterior.items() for label in entries(self._target, name, value.shape[2:])]
        return summaries.summarise(self._estimate, list(posterior.values()), names, prob)

    def matches(self, top: int = 64) -> pd.DataFrame:
        """The `top` likeliest inputs of each observed output: `group`, `output`, `input` and `probability`.

        Rows go by their pandas labels, or else by position. `input` is missing for "no partner". The
        probabilities are averaged over the posterior. For a point estimate they take the parameters as known.
        In a linked table, the probability of a row's own input is the probability that its link is right.
        """
        require_counts(top=top)
        return match_table(self._target.data, self._pairs, top)

    def linkages(self, n: int | None = None) -> pd.DataFrame:
        """Whole one-to-one linkages, with columns `draw`, `output` and `input`, labelled as in `matches`.

        Args:
            n: how many to draw from the posterior; repeat an analysis on each, and pool the results. By default,
                the one linkage with the most correct links in expectation. An analysis of that one alone
                overstates how strongly the outputs depend on the inputs.
        """
        require_counts(n=n)
        states = self._estimate.states
        if n is None:
            holders = linkages.best_linkage(self._target.data, self._pairs, states.matching[0])[None]
        else:
            with isolated(self._target.data, self._seed):
                holders = linkages.draw_linkages(self._target, states, n, self._is_mode, self._generator())
        return linkages.linkage_table(self._target.data, holders)

    def diagnose(self) -> list[Finding]:
        """The reasons to doubt this fit, gravest first, each with a `.code` and a `.message`."""
        return list(self._diagnosis.findings)

    def shuffle_cost(self) -> cost.ShuffleCost:
        """Each parameter's spread against what paired data would give, and how many rows can be re-identified."""
        spread = None if self._is_mode else self._diagnosis.spread.copy()
        return cost.ShuffleCost(spread, *cost.reidentification(self._target.data, self._pairs))

    def to_arviz(self, groups: Sequence[str] = export.GROUPS) -> Any:
        """The fit as an `InferenceData` under ArviZ 0.23, or a `DataTree` under 1.x.

        The log-likelihood is by group, with the matching and any per-row sites summed out. It and the predictive
        draws take evenly spaced draws if all would take too long or too much memory.

        Args:
            groups: which of the costly ones to add: "log_likelihood", "posterior_predictive", and "prior", which
                brings "prior_predictive". The posterior, the sample statistics and the data are always there.
        """
        groups = [groups] if isinstance(groups, str) else groups
        if unknown := [name for name in groups if name not in export.GROUPS]:
            raise ValueError(f"groups names {unknown[0]!r}. Choose among {export.GROUPS}.")
        with isolated(self._target.data, self._seed):
            return export.Export(self._target, self._estimate, self._generator()).tree(
                self.posterior, groups, self._diagnosis.findings
            )

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write one self-contained HTML page: findings, estimates, the shuffle's cost, pictures, priors and plan."""
        return report.write(self, path)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one netCDF file for `ps.load` and `arviz.from_netcdf`. It holds the fitted data, with their labels.

        A file that is already there is replaced in one step. Your own functions and modules are not saved.
        """
        saved.write(self, path)
        return Path(path)

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        identified = cost.identified_sites(self._target, self.posterior)
        return Diagnosis(self._target, self._estimate, self._seed, identified, lambda sites: self.summary(sites=sites))

    @cached_property
    def _pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        target, states, generator = self._target, self._estimate.states, self._generator()
        with isolated(target.data, self._seed):
            pairs = self._estimate.pairs or probabilities.pairs_at(
                target.run(states.point[0]), states.matching[0], generator
            )
            return owners.with_owners(target, states.point, pairs, generator) if owners.is_linked(target) else pairs

    def _generator(self) -> torch.Generator:
        return own_stream(self._target.data, self._seed)
