"""What a fit returns."""

from __future__ import annotations

import os
import pickle
import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyro_shuffle.data.completions import what_is_unknown
from pyro_shuffle.data.records import paired_view
from pyro_shuffle.diagnostics import cost
from pyro_shuffle.diagnostics.diagnosis import Diagnosis
from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.estimate import Draws
from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.infer.plan import Plan
from pyro_shuffle.ncfr.aligned import Aligned, Loadings
from pyro_shuffle.ncfr.engine import FactorEngine
from pyro_shuffle.pooling.linked_tables import linked_tables
from pyro_shuffle.posterior import effects, linkages, outcomes, outputs, ratios, rubin, summary
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.matches import match_table
from pyro_shuffle.presentation import export, factor_tables, report, units
from pyro_shuffle.program.validation import check_support
from pyro_shuffle.progress import working
from pyro_shuffle.saved import fit as saved

if TYPE_CHECKING:
    from xarray import Dataset


class Result:
    """A fitted model, as `ps.fit` and `ps.load` return it. Print it to see its estimates and findings.

    Methods that take `x` find a frame's columns by name, and any extras in it, if the model was fitted to a frame.
    Those that draw give the same draws each time.

    Attributes:
        posterior: `{site: array (chain, draw, ...)}`, in the data's units. A point estimate is (1, 1, ...).
        plan: which update ran on which site, and whether it is free of approximation. Print it.
        history: a frame of the `objective` by iteration or step, which for SSEM is each epoch's log-likelihood at the
            drawn matchings. For MCMC it has a row for each draw, with the kernels' statistics and the `log_likelihood`
            given the matching and any per-row sites. After two stages it also has each draw's `pairing`.
        linking: the linking model's own `Result` if the fit has two stages, and otherwise None.
        progress: whether a call that takes over two seconds says what it is doing. It starts as in `ps.fit`.

    Example:
        >>> result.posterior["coef"].mean(axis=(0, 1))
    """

    def __init__(
        self,
        fit: Fit,
        posterior: dict[str, np.ndarray] | None = None,
        linking: Result | None = None,
        *,
        progress: bool = True,
    ) -> None:
        self.progress = progress
        self.posterior: dict[str, np.ndarray] = fit.posterior() if posterior is None else posterior
        self.plan: Plan = fit.estimate.plan
        self.history: pd.DataFrame = fit.estimate.history
        if linking is None and fit.linking is not None:
            linking = Result(fit.linking, progress=progress)
        self.linking: Result | None = linking
        # These two are for the package's own pictures, reports and files. They are not part of the public API.
        self.fit = fit
        self.diagnosis: Diagnosis = Diagnosis(fit, self.posterior, self.linking.diagnosis if self.linking else None)

    def __repr__(self) -> str:
        findings = [textwrap.fill(str(finding), 100, subsequent_indent="  ") for finding in self.diagnose()]
        table = self.summary().to_string(max_rows=40, float_format="{:.4g}".format)
        return "\n".join([self.plan.method, table, *(findings or ["No findings."])])

    def _repr_html_(self) -> str:
        return report.fragment(self)

    def predict(self, x: Any, extras: Mapping[str, Any] | None = None, *, best_draw: bool = False) -> np.ndarray:
        """The posterior mean of the output for each row of `x`, in its own units.

        For categories with no order, it is each one's probability. For a censored time, it is the restricted mean time
        and the risk of the event, both up to the end of the fitted follow-up.

        Args:
            x: the new rows: an array, or a frame or a file with the raw columns.
            extras: the values for those rows of any extras that the model needs, by name.
            best_draw: give the mean under the one MCMC draw of highest likelihood, which is usually worse.

        Returns:
            An array (N,), or (N, q) for several outputs.

        Raises:
            DataError: if `x` lacks a column or an extra, has the wrong width, or holds a new category.

        Example:
            >>> result.predict(pd.DataFrame({"age": [0.0, 1.0], "dose": [0.5, 0.5]}))
        """
        points = self.fit.estimate.predictors
        if best_draw:
            if "log_likelihood" not in self.history:
                raise ValueError("best_draw needs draws from ps.MCMC(). Leave it out.")
            points = points[self.history["log_likelihood"].argmax(), None]
        with working("Predicting", self.progress):
            return np.concatenate([part.mean(0) for part in self.fit.row_draws(x, extras, False, points=points)])

    def predict_interval(
        self, x: Any, prob: float = 0.9, noise: bool = True, extras: Mapping[str, Any] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """A central interval for a new output at each row of `x`, or for its mean.

        For a point estimate, the interval for a new output takes the parameters as known.

        Args:
            x: the new rows, as for `result.predict`.
            prob: the probability that each interval holds.
            noise: with False, the interval is for the mean, and so leaves out the noise of a single output.
            extras: the values for those rows of any extras that the model needs, by name.

        Returns:
            The arrays `(lower, upper)`, each (N,) or (N, q).

        Raises:
            ValueError: for the mean under a point estimate, or for a new output among categories with no order.

        Example:
            >>> lower, upper = result.predict_interval(x[:3], prob=0.95)
        """
        tails = summary.tails(prob)
        if self.fit.is_mode and not noise:
            raise ValueError("A point estimate has no interval for the mean. Fit by ps.MCMC() to get one.")
        if noise and outcomes.kind(self.fit) == "categories":
            raise ValueError(
                "Categories with no order have no interval. Pass noise=False for that of each one's probability, or "
                "use predict_draws()."
            )
        count = self.fit.engine.predictive_draws
        parts = self.fit.row_draws(x, extras, noise, count if noise else None)
        with working("Predicting", self.progress):
            lower, upper = np.concatenate([np.quantile(part, tails, 0, method="inverted_cdf") for part in parts], 1)
        return lower, upper

    def predict_draws(
        self, x: Any, n: int = 1000, extras: Mapping[str, Any] | None = None, *, noise: bool = True
    ) -> np.ndarray:
        """`n` draws of a new output for each row of `x`, or of its mean if not `noise`: (n, N) or (n, N, q).

        Each draw has the same parameters for all the rows and in every call, so differences between rows are draws too.
        A new level of a group effect is drawn from its population, once for all of its rows in this call.

        Args:
            x: the new rows, as for `result.predict`.
            n: the number of draws.
            extras: the values for those rows of any extras that the model needs, by name.
            noise: with False, draw the mean in place of a new output.

        Returns:
            An array (n, N), or (n, N, q) for several outputs.

        Raises:
            ValueError: for draws of the mean under a point estimate.

        Example:
            >>> means = result.predict_draws(x[:2], noise=False)
            >>> (means[:, 0] > means[:, 1]).mean()  # the probability that the first row has the higher mean
        """
        require_counts(n=n)
        if self.fit.is_mode and not noise:
            raise ValueError("A point estimate has no draws of the mean. Use predict(), or fit by ps.MCMC().")
        with working("Predicting", self.progress):
            return np.concatenate(list(self.fit.row_draws(x, extras, noise, n, jointly=True)), 1)

    def predict_categories(self, x: Any, extras: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """The probability of each category of an ordinal or categorical output, with columns such as health=good.

        Args:
            x: the new rows, as for `result.predict`.
            extras: the values for those rows of any extras that the model needs, by name.

        Returns:
            A frame with a row for each row of `x`, and a column for each category.

        Raises:
            ValueError: if the likelihood is not one over categories.
        """
        if outcomes.categories(self.fit) is None:
            raise ValueError(
                "The likelihood is not one over categories. Use predict(), or for NCFR count those of predict_draws()."
            )
        with working("Predicting", self.progress):
            means = np.concatenate([part.mean(0) for part in outcomes.category_draws(self.fit, x, extras)])
        return pd.DataFrame(means, x.index if isinstance(x, pd.DataFrame) else None, outcomes.response_names(self.fit))

    def predict_log_density(self, x: Any, y: Any, extras: Mapping[str, Any] | None = None) -> np.ndarray:
        """The log posterior predictive density of new, paired rows. Use it to compare models on held-out data.

        A model's per-row sites are summed out by Monte Carlo, which errs on the low side.

        Args:
            x: the new rows, as for `result.predict`.
            y: each row's own output. NaN cells are left out.
            extras: the values for those rows of any extras that the model needs, by name.

        Returns:
            An array (N,), with the log density of each row of `y` at its own row of `x`.
        """
        fit = self.fit
        view = paired_view(fit.rows, x, y, extras)
        points = fit.estimate.predictors
        with working("Predicting", self.progress), fit.isolated():
            check_support(fit.target.for_new_rows().run(points[0], view), "y")
            found = fit.engine.log_densities(fit.target, points, view, fit.generator())
        return (found.logsumexp(0) - np.log(len(found))).cpu().numpy()

    def impute(self, n: int | None = None) -> np.ndarray:
        """The fitted `y`, with its missing cells filled in.

        Args:
            n: how many copies to make, each with draws in those cells. The draws come from the whole states that were
                kept, which for a large model are few. By default there is one copy, with the posterior means.

        Returns:
            An array in the shape of `y`, or with `n`, one of shape (n, ...).

        Raises:
            ValueError: if some features are themselves drawn. Use `result.linked_tables` then.
        """
        require_counts(n=n)
        rows = self.fit.rows
        filling = self.fit.estimate.imputed if isinstance(self.fit.estimate, Draws) else None
        assert rows.y is not None
        if (unknown := what_is_unknown(rows)) is not None:
            raise ValueError(
                f"impute() fills missing outputs from known inputs, but {unknown}. For the features' drawn values use "
                "linked_tables(), and for the outputs pass each of those tables to predict_draws()."
            )
        if n is not None or filling is None:
            with working("Imputing", self.progress), self.fit.isolated():
                filling = outputs.missing_cells(self.fit.target, self.fit.estimate.states, n)
        y = rows.y.expand(n or 1, *rows.y.shape)
        filled = y.masked_scatter(y.isnan(), filling)[:, : rows.num_outputs].cpu().numpy()
        return filled[0] if n is None else filled

    def factors(self, prob: float = 0.9, *, rows: bool = True, rotation: str = "principal") -> Dataset:
        """The factors of `NCFR`, aligned over all the chains, as a Dataset by `factor`, `target`, `feature` and `row`.

        The factor that explains most comes first. Each one's scores have variance 1 over the rows, and its largest
        standardised loading is positive. Every variable has a `description` among its attributes.

        Args:
            prob: the share of the posterior between the ends of each interval, such as `loading_lower` and
                `loading_upper`. A point estimate has NaN there.
            rows: with False, leave out each input row's `score`, `score_sd` and `chance`, which take the most time.
            rotation: for factors that nearly every row uses, whose rotation the data do not fix. "principal" gives
                their principal axes, as `loadings()` and the pictures do. "varimax" gives each a few large loadings.

        Returns:
            `loading` by factor and target; `slope`, `gate` and their joint `effect` by factor and feature;
            `variance_explained` by factor, with `variance_explained_by_target` and `variance_explained_total`; and
            by factor, `usage`, `predictable`, `rotated`, `presence`, `stability`, `stability_within` and
            `stability_across`. Read only those factors whose `stability_across` is near 1.
        """
        if rotation not in ("principal", "varimax"):
            raise ValueError(f"rotation is {rotation!r}. Choose 'principal' or 'varimax'.")
        with working("Aligning the factors", self.progress):
            aligned = self._aligned
            if rotation == "varimax" and aligned.consensus.rotated.any():
                aligned = Aligned.of(self.fit, self.posterior["num_factors"], varimax=True)
            return factor_tables.dataset(self.fit, aligned, prob, rows)

    def loadings(self) -> Loadings:
        """The means of `factors()` as plain arrays: `.response`, `.input`, `.usage`, `.gate` and `.stability`.

        Here each factor is scaled to have standard deviation 1 among the rows that use it.
        """
        with working("Aligning the factors", self.progress):
            return self._aligned.means()

    @cached_property
    def _aligned(self) -> Aligned:
        if not isinstance(self.fit.engine, FactorEngine):
            raise ValueError("Only ps.NCFR has loadings and factors. For this model, see summary() or posterior.")
        return Aligned.of(self.fit, self.posterior["num_factors"])

    def summary(
        self, prob: float = 0.9, sites: str | Sequence[str] | None = None, *, exponentiate: bool = False
    ) -> pd.DataFrame:
        """A row for each parameter, such as `coef[age]`, of all the sites or of those named.

        The columns are `mean`, `sd`, the ends `lower` and `upper` of a central interval, the bulk `ess` and
        `r_hat`. A point estimate has `mean` alone. SVI's last two are NaN.
        A network's weights are not identified, nor is its `coef`, which is only its linear skip.
        The effects of a grouping's single levels, helper sites such as `z_clinic`, and sites that depend on the order
        of latent factors are left out unless they are named.

        Args:
            prob: the probability that each interval holds.
            sites: the name of a site, or several.
            exponentiate: summarise the exponentials of the draws of `coef`, which are odds, rate or hazard ratios.
                What is no ratio is left out. For a program of your own, name the `sites` that are on a log scale.

        Returns:
            A frame whose index is the parameters' names.

        Raises:
            ValueError: if a site is unknown, or if `exponentiate` finds no ratio.

        Example:
            >>> result.summary(prob=0.95, sites="coef")
        """
        chosen = [sites] if isinstance(sites, str) else sites
        if unknown := [name for name in chosen or () if name not in self.posterior]:
            raise ValueError(f"sites names {unknown[0]!r}, but the posterior has {list(self.posterior)}.")
        if exponentiate:
            return ratios.summarise_ratios(self.fit, self.posterior, chosen, prob)
        if chosen is None:
            hidden = summary.left_out(self.fit.target)
            chosen = [name for name in self.posterior if name not in hidden]
        with working("Summarising", self.progress):
            return summary.summarise_sites(self.fit.estimate, {name: self.posterior[name] for name in chosen}, prob)

    def effects(self, prob: float = 0.9, columns: Any = None, *, draws: int | None = None) -> pd.DataFrame:
        """Average marginal effects on the scale of `predict`, by raw column: `mean`, `sd`, `lower` and `upper`.

        A number, such as `age`, has its average slope. A category, such as `region=South`, has its average difference
        from the baseline, and a 0/1 column that of 1 from 0. The averages are over the fitted inputs, with any survey
        weights. With several outputs, or an output's categories, the index is (`column`, `output`). A point estimate
        has `mean` alone.

        Args:
            prob: the probability that each interval holds.
            columns: a name, or several. By default, every column of the model's terms that varies.
            draws: how many to use. By default all, or for over 1,000 rows fewer, but at least 1,000.

        Returns:
            A frame with a row for each number, and for each category but the baseline.

        Example:
            >>> result.effects(columns="age")
        """
        require_counts(draws=draws)
        with working("Averaging the effects", self.progress):
            return effects.effects_table(effects.Averages(self.fit, draws), columns, prob)

    def matches(self, top: int = 64) -> pd.DataFrame:
        """The `top` likeliest inputs of each observed output: `group`, `output`, `input` and `probability`.

        Rows go by their pandas labels, or else by position. `input` is missing for "no partner". The
        probabilities are averaged over the posterior. For a point estimate they take the parameters as known.
        In a linked table, the probability of a row's own input is the probability that its link is right.

        Args:
            top: the most inputs to list for one output.

        Returns:
            A frame with a row for each pair that is listed.

        Example:
            >>> result.matches(top=1).query("probability > 0.9")  # the pairs that are nearly sure
        """
        require_counts(top=top)
        with working("Listing the matches", self.progress):
            return match_table(self.fit.rows, self.fit.pairs, top)

    def linkages(self, n: int | None = None) -> pd.DataFrame:
        """Whole one-to-one linkages, with columns `draw`, `output` and `input`, labelled as in `matches`.

        Args:
            n: how many to draw from the posterior; repeat an analysis on each, and pool the results. By default,
                the one linkage with the most correct links in expectation. An analysis of that one alone
                overstates how strongly the outputs depend on the inputs.

        Returns:
            A frame with a row for each output in each linkage. `input` is missing for "no partner".

        Example:
            >>> result.linkages(n=5)
        """
        require_counts(n=n)
        if self.linking is not None:
            return self.linking.linkages(n)
        states = self.fit.estimate.states
        with working("Drawing the linkages", self.progress):
            if n is None:
                holders = linkages.best_linkage(self.fit.rows, self.fit.pairs, states.matching[0])[None]
            else:
                with self.fit.isolated():
                    holders = linkages.draw_linkages(
                        self.fit.target, self.fit.engine, states, n, self.fit.is_mode, self.fit.generator()
                    )
        return linkages.linkage_table(self.fit.rows, holders)

    def linked_tables(self, n: int, how: str | None = None, output_columns: Any = None) -> list[pd.DataFrame]:
        """`n` joins of the two tables, drawn from the posterior, with every column of both. See also `pool`.

        Args:
            n: the number of joins.
            how: for rows with no partner. "inner" leaves them out, "left" keeps such inputs, and "outer" such outputs
                too. None is "inner", with a warning if any row is left out.
            output_columns: if one table held both sides, its other columns that came with the target.

        Returns:
            A list of `n` frames.
        """
        with working("Linking the tables", self.progress):
            return linked_tables(self.fit, n, how, output_columns)

    def pool(
        self,
        analysis: Callable[[pd.DataFrame], Any],
        n: int = 20,
        prob: float = 0.9,
        *,
        how: str | None = None,
        output_columns: Any = None,
    ) -> pd.DataFrame:
        """Run an analysis on each of several drawn joins of the tables, and pool the answers by Rubin's rules.

        Args:
            analysis: a function that takes a frame. It returns a statsmodels fit, a lifelines fit,
                `(estimates, covariance)` or `(estimates, covariance, df)`.
            n: the number of joins.
            prob: the probability that each interval holds.
            how: as for `result.linked_tables`.
            output_columns: as for `result.linked_tables`.

        Returns:
            A frame with a row for each term. Its columns are `mean`, `sd`, `lower`, `upper`, the degrees of freedom
            `df`, a two-sided `p` for a value of 0, and the fraction of missing information `fmi`.

        Example:
            >>> import statsmodels.formula.api as smf
            >>> result.pool(lambda table: smf.ols("y ~ age + dose", table).fit())
        """
        with working("Pooling the analysis", self.progress):
            return rubin.pool(linked_tables(self.fit, n, how, output_columns), analysis, prob)

    def diagnose(self) -> list[Finding]:
        """The reasons to doubt this fit, gravest first, each with a `.code` and a `.message`.

        Returns:
            A list of `Finding`, which is empty if no check found anything.

        Example:
            >>> [finding.code for finding in result.diagnose()]
        """
        with working("Checking the fit", self.progress):
            return list(self.diagnosis.findings)

    def shuffle_cost(self) -> cost.ShuffleCost:
        """Each parameter's spread against what paired data would give, and how many rows can be re-identified.

        Returns:
            A `ShuffleCost`. Print it.
        """
        with working("Measuring the shuffle's cost", self.progress):
            spread = None if self.fit.is_mode else self.diagnosis.spread.copy()
            return cost.ShuffleCost(spread, *cost.reidentification(self.fit.rows, self.fit.pairs))

    def to_arviz(
        self,
        groups: Sequence[str] | None = None,
        *,
        statistic: str | None = None,
        joined: bool = False,
        thin: int | None = None,
    ) -> Any:
        """The fit as an `InferenceData` under ArviZ 0.23, or a `DataTree` under 1.x.

        The log-likelihood is by group, with the matching and any per-row sites summed out.

        Args:
            groups: which of the costly ones to add: "log_likelihood", "log_prior", "posterior_predictive", and "prior",
                which brings "prior_predictive". By default, all that the fit can have. The posterior, the sample
                statistics and the data are always there.
            statistic: "mean", "median", "sd", "min" or "max". The observed and simulated outputs are replaced by that
                statistic of each group, as ArviZ's `loo_pit` needs for shuffled data.
            joined: make the log-likelihoods of all the observed sites one variable, for one LOO over all the data.
            thin: keep one draw in so many, in every group. By default all are kept, unless the log-likelihood would
                take too long.
        """
        groups = [groups] if isinstance(groups, str) else groups
        if unknown := [name for name in groups or () if name not in export.GROUPS]:
            raise ValueError(f"groups names {unknown[0]!r}. Choose among {export.GROUPS}.")
        if statistic is not None and statistic not in units.STATISTICS:
            raise ValueError(f"statistic is {statistic!r}. Choose among {tuple(units.STATISTICS)}.")
        require_counts(thin=thin)
        findings = self.diagnosis.findings
        with working("Exporting to ArviZ", self.progress), self.fit.isolated():
            return export.Export(self.fit).tree(self.posterior, groups, findings, thin, statistic, joined)

    def report(self, path: str | os.PathLike[str], rows: bool = False, prob: float = 0.9) -> Path:
        """Write one self-contained HTML page: findings, estimates, effects, the shuffle's cost, pictures and priors.

        Args:
            path: the file to write.
            rows: add what shows single rows, keys or labels, such as likely matches. By default the page has none.
            prob: the share of the posterior in each interval.

        Returns:
            The path of the page.
        """
        with working("Writing the report", self.progress):
            return report.write(self, path, rows, prob=prob)

    def save(self, path: str | os.PathLike[str], *, all_columns: bool = False) -> Path:
        """Write one netCDF file for `ps.load` and `arviz.from_netcdf`. It holds the fitted data, with their labels.

        A file that is already there is replaced in one step. Your own functions and modules are not saved.

        Args:
            path: the file to write.
            all_columns: add the tables' columns that the fit did not read, such as names, for `linked_tables`.

        Returns:
            The path of the file.
        """
        with working("Saving the fit", self.progress):
            saved.write(self, path, all_columns)
        return Path(path)


# Between processes torch would share each tensor through an open file, and a few dozen results use those up.
ForkingPickler.register(Result, lambda result: (pickle.loads, (pickle.dumps(result),)))
