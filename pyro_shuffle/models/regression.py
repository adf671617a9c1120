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
from pyro_shuffle.models.likelihoods import BUILT_IN, Likelihood
from pyro_shuffle.models.primitive import shuffled
from pyro_shuffle.models.priors import Sites, check_priors, describe
from pyro_shuffle.models.regressors import MLP, Linear, Module, Regressor


class ShuffledRegression:
    """A Pyro program, `model(data)`, for outputs that are shuffled within groups. Print it to see its priors.

    Args:
        regressor: "linear", "mlp", a `ps.MLP`, or a `torch.nn.Module` from (N, ...) to (N,) or (N, q). A
            module is copied, and runs in evaluation mode.
        likelihood: "normal", "student_t", "bernoulli", "poisson", "negative_binomial", "gamma", or a
            `ps.Likelihood`.
        priors: replacements by site name, in the data's own units. Each is a distribution, which is broadcast
            to the site's shape; a number, which fixes the site; or a function that samples it and returns
            its value. The function may take arguments called `name`, `shape` and `data`.
        offset: the name of an extra that is added to the regressor's output, such as a log exposure.
    """

    def __init__(
        self,
        regressor: str | MLP | torch.nn.Module = "linear",
        likelihood: str | Likelihood = "normal",
        priors: Mapping[str, Any] | None = None,
        offset: str | None = None,
    ) -> None:
        self.regressor = _regressor(regressor)
        if not isinstance(likelihood, Likelihood) and not (isinstance(likelihood, str) and likelihood in BUILT_IN):
            raise ValueError(f"likelihood is {likelihood!r}. Choose from {list(BUILT_IN)}, or a ps.Likelihood.")
        self.likelihood = BUILT_IN[likelihood] if isinstance(likelihood, str) else likelihood
        regression, noise = self.regressor.describe(), self.likelihood.describe()
        if shared := regression.keys() & noise.keys():
            raise ValueError(f"The regressor already has sites named {sorted(shared)}. Rename the likelihood's.")
        self.defaults = regression | noise
        self.priors = check_priors(priors, self.defaults | mismatch.DEFAULTS)
        if offset is not None and not isinstance(offset, str):
            raise TypeError("offset is the name of an extra. Pass its values as Data(..., extras={name: values}).")
        self.offset = offset

    def __call__(self, data: Data) -> Tensor | None:
        x, sites = data.x, Sites(self.likelihood.priors | self.priors, data)
        outputs = data.rows.scaling.y.like(x)
        eta = self.likelihood.eta_moments(outputs, data.rows.num_outputs)
        if self.offset is None:
            predictor = self.regressor.predict(sites, x, data.rows.scaling.x.like(x), eta)
        else:
            offset = self._offsets(data, self.offset, outputs.mean.shape)
            eta = Moments(eta.mean - data.rows.scaling.extras[self.offset].mean.to(x), eta.sd)
            predictor = self.regressor.predict(sites, x, data.rows.scaling.x.like(x), eta) + offset
        rates = {name: prior for name, prior in self.priors.items() if name in mismatch.DEFAULTS}
        return shuffled("y", self.likelihood.distribution(sites, predictor, outputs), data, priors=rates)

    def __repr__(self) -> str:
        priors = self.defaults | mismatch.DEFAULTS | {name: describe(prior) for name, prior in self.priors.items()}
        width = max(map(len, [*priors, "y_matching"]))
        link = self.likelihood.link
        centre = "mean(y)" if link == "identity" else f"{link}(mean(y))"
        if self.offset is not None:
            centre += f" - mean({self.offset})"
        lines = {
            "y": f"~ {self.likelihood.text}, shuffled within groups",
            "eta": f"= {self.regressor!r}" + ("" if self.offset is None else f" + {self.offset}"),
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
