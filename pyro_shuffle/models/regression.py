"""The built-in shuffled regression."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.errors import DataError
from pyro_shuffle.models import mismatch
from pyro_shuffle.models.families.base import Predictor, learned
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
            its value. The function may take arguments called `name`, `shape` and `data`.
        offset: the name of an extra that is added to the regressor's output, such as a log exposure.
        trials: for "binomial", the number of trials, or the name of an extra that holds each input's. Without it, y
            has the columns (successes, trials).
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
        self.priors = check_priors(priors, self.defaults | mismatch.DEFAULTS)
        self.likelihood.check_priors(self.priors)
        if offset is not None and not isinstance(offset, str):
            raise TypeError("offset is the name of an extra. Pass its values as Data(..., extras={name: values}).")
        self.offset = offset

    def __call__(self, data: Data) -> Tensor | None:
        learned(data.rows, self.likelihood.check_targets)
        sites = Sites(self.likelihood.priors | self.priors, data)
        fn = self.likelihood.distribution(sites, self._predictor(sites, data), data)
        rates = {name: prior for name, prior in self.priors.items() if name in mismatch.DEFAULTS}
        return shuffled("y", fn, data, priors=rates)

    def _predictor(self, sites: Sites, data: Data) -> Predictor:
        x = data.x
        inputs = data.rows.scaling.x.like(x)
        eta = self.likelihood.eta_moments(data.rows).like(x)
        if self.offset is None:
            return self.regressor.predict(sites, x, inputs, eta, self.likelihood.has_intercept)
        offsets = self._offsets(data, self.offset, eta.mean.shape)
        typical = data.rows.scaling.extras[self.offset].mean.to(x)
        eta = Moments(eta.mean - typical, eta.sd)
        predictor = self.regressor.predict(sites, x, inputs, eta, self.likelihood.has_intercept)
        return Predictor(predictor.eta + offsets, predictor.centre + typical)

    def __repr__(self) -> str:
        priors = self.defaults | mismatch.DEFAULTS | {name: describe(prior) for name, prior in self.priors.items()}
        width = max(map(len, [*priors, "y_matching"]))
        link = self.likelihood.link
        centre = self.likelihood.describe_centre()
        regressor = repr(self.regressor)
        if not self.likelihood.has_intercept:
            regressor = regressor.removeprefix("intercept + ")
        if self.offset is not None:
            centre += f" - mean({self.offset})"
        lines = {
            "y": f"~ {self.likelihood.text}, shuffled within groups",
            "eta": f"= {regressor}" + ("" if self.offset is None else f" + {self.offset}"),
            **priors,
            "y_matching": "~ uniform within each group",
        }
        body = "".join(f"  {name:<{width}} {text}\n" for name, text in lines.items())
        return f"ShuffledRegression\n{body}  where m = {centre} and s = {'sd(y)' if link == 'identity' else 1}"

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
