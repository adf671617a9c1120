"""The built-in shuffled regression."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.errors import DataError
from pyro_shuffle.models import group_effects, mismatch, terms
from pyro_shuffle.models.families.base import Predictor, learned
from pyro_shuffle.models.families.categories import Categorical, Ordinal
from pyro_shuffle.models.likelihoods import Likelihood, chosen_likelihood
from pyro_shuffle.models.primitive import shuffled
from pyro_shuffle.models.priors import Sites, check_priors, describe
from pyro_shuffle.models.regressors import MLP, Linear, Module, Regressor


class ShuffledRegression:
    """A Pyro program, `model(data)`, for outputs that are shuffled within groups. Print it to see its priors.

    Args:
        regressor: "linear", "mlp", a `ps.MLP`, or a `torch.nn.Module` from (N, ...) to (N,) or (N, q). A
            module is copied, and runs in evaluation mode.
        likelihood: "normal", "student_t", "bernoulli", "poisson", "negative_binomial", "gamma", "binomial",
            "ordinal", "categorical", "beta", "zero_inflated_poisson", "hurdle_gamma", "weibull", "cox", or a
            `ps.Likelihood`. For "weibull" and "cox", y has the columns (time, event).
        priors: replacements by site name, in the data's own units. Each is a distribution, which is broadcast
            to the site's shape; a number, which fixes the site; or a function that samples it and returns
            its value. The function may take arguments called `name`, `shape` and `data`. One term's
            prior is called "coef[term]", and those of a formula's group effect "sd_clinic" and "corr_clinic".
        offset: the name of an extra that is added to the regressor's output, such as a log exposure.
        trials: for "binomial", the number of trials, or the name of an extra that holds each input's. Without it, y
            has the columns (successes, trials).

    Example:
        >>> model = ps.ShuffledRegression(likelihood="student_t", priors={"coef": dist.Laplace(0.0, 1.0)})
        >>> print(model.describe(data))
    """

    def __init__(
        self,
        regressor: str | MLP | torch.nn.Module = "linear",
        likelihood: str | Likelihood = "normal",
        priors: Mapping[str, Any] | None = None,
        offset: str | None = None,
        *,
        trials: int | str | None = None,
    ) -> None:
        self.regressor = _regressor(regressor)
        self.likelihood = chosen_likelihood(likelihood, trials)
        regression, noise = self.regressor.describe(), self.likelihood.describe()
        if not self.likelihood.has_intercept:
            del regression["intercept"]
        if shared := regression.keys() & noise.keys():
            raise ValueError(f"The regressor already has sites named {sorted(shared)}. Rename the likelihood's.")
        self.defaults = regression | noise
        # Only the data can say whether such a name is that of a term or a group effect.
        forms = [terms.TERM, group_effects.PRIOR] if "coef" in self.defaults else [group_effects.PRIOR]
        given = list(priors) if isinstance(priors, Mapping) else []
        of_formula = [name for name in given if any(form.fullmatch(str(name)) for form in forms)]
        self.priors = check_priors(priors, [*self.defaults, *mismatch.DEFAULTS, *of_formula])
        self.likelihood.check_priors(self.priors)
        if offset is not None and not isinstance(offset, str):
            raise TypeError("offset is the name of an extra. Pass its values as Data(..., extras={name: values}).")
        self.offset = offset

    def __call__(self, data: Data) -> Tensor | None:
        terms.check_outcome(data.rows, self.likelihood)
        learned(data.rows, self.likelihood.check_targets)
        sites = Sites(self.likelihood.priors | self.priors, data)
        fn = self.likelihood.distribution(sites, self._predictor(data), data)
        rates = {name: prior for name, prior in self.priors.items() if name in mismatch.DEFAULTS}
        return shuffled("y", fn, data, priors=rates)

    def _predictor(self, data: Data) -> Predictor:
        x = data.x
        scaling = data.rows.scaling
        moments = self.likelihood.eta_moments(data.rows).like(x)
        offsets = self._offset_names(data.rows)
        typical = sum(scaling.extras[name].mean.to(x) for name in offsets if name in scaling.extras)
        added = [self._offsets(data, name, moments.mean.shape) for name in offsets]
        if offsets:
            moments = Moments(moments.mean - typical, moments.sd)
        sites = terms.TermSites(self.priors, data, moments)
        eta, centre = self.regressor.predict(sites, x, scaling.x.like(x), moments, self.likelihood.has_intercept)
        own = {name: prior for name, prior in self.priors.items() if name not in self.defaults}
        added += group_effects.by_row(own, data, moments)
        return Predictor(sum(added, eta), centre + typical if offsets else centre)

    def _offset_names(self, rows: Rows | None) -> list[str]:
        design = None if rows is None else rows.names.design
        return [name for name in (self.offset, design and design.offset_extra) if isinstance(name, str)]

    def __repr__(self) -> str:
        return self.describe()

    def describe(self, data: Data | None = None) -> str:
        """The model and its priors. With `data`, each term and group effect is listed under its prior's name."""
        rows = None if data is None else data.rows
        priors = (
            self.defaults
            | self._false_pair_priors(rows)
            | {name: describe(prior) for name, prior in self.priors.items()}
        )
        offsets = self._offset_names(rows)
        regressor = repr(self.regressor)
        effects = []
        if rows is not None:
            priors = self.term_priors(rows) | {name: text for name, text in priors.items() if name != "coef"}
            effects = group_effects.level_effects(rows)
        if not self.likelihood.has_intercept or (rows is not None and not terms.has_intercept(rows)):
            regressor = regressor.removeprefix("intercept + ")
            priors.pop("intercept", None)
        lines = {
            "y": f"~ {self.likelihood.text}, shuffled within groups",
            "eta": f"= {' + '.join([regressor, *offsets, *effects])}",
            **priors,
            "y_matching": "~ uniform within each group",
        }
        width = max(map(len, lines))
        body = "".join(f"  {name:<{width}} {text}\n" for name, text in lines.items())
        centre = " - ".join([self.likelihood.describe_centre(), *(f"mean({name})" for name in offsets)])
        scale = "sd(y)" if self.likelihood.link == "identity" else 1
        return f"ShuffledRegression\n{body}  where m = {centre} and s = {scale}"

    def _false_pair_priors(self, rows: Rows | None) -> dict[str, str]:
        if rows is not None and rows.mismatch is None:
            return {}
        return mismatch.DEFAULTS | (
            mismatch.OF_CATEGORIES if isinstance(self.likelihood, Ordinal | Categorical) else {}
        )

    def term_priors(self, rows: Rows) -> dict[str, str]:
        """The prior of each term and group effect in words, by the name under which it can be replaced."""
        of_terms = terms.term_priors(self.priors, self.defaults["coef"], rows) if "coef" in self.defaults else {}
        return of_terms | group_effects.described(self.priors, rows)

    @staticmethod
    def _offsets(data: Data, name: str, output: torch.Size) -> Tensor:
        offset = data.extras[name].to(data.x.dtype)
        if offset.shape[1:] not in ((), output):
            raise DataError(
                f"The offset extras[{name!r}] has shape {tuple(offset.shape)}. Give one value for each row of "
                "x, or for each row and column of y."
            )
        return offset[:, None] if offset.dim() == len(output) else offset


def _regressor(choice: str | MLP | torch.nn.Module) -> Regressor:
    if isinstance(choice, torch.nn.Module):
        return Module(choice)
    if isinstance(choice, MLP):
        return choice
    if choice not in ("linear", "mlp"):
        raise ValueError(f"regressor is {choice!r}. Choose 'linear', 'mlp', a ps.MLP or a torch.nn.Module.")
    return Linear() if choice == "linear" else MLP()
