"""Families for binary outputs and counts."""

from __future__ import annotations

from numbers import Real
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data, convert
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.distributions import amounts, measures, products
from pyro_shuffle.distributions import trials as of_trials
from pyro_shuffle.distributions.family import is_count
from pyro_shuffle.errors import DataError
from pyro_shuffle.models.families import base
from pyro_shuffle.models.families.base import Family, Predictor
from pyro_shuffle.models.priors import Sites


class Bernoulli(Family):
    name = "bernoulli"
    text = "Bernoulli(logits = eta)"
    link = "logit"
    ratio = "odds ratio"

    def check_targets(self, rows: Rows) -> None:
        base.refuse_words(rows, most=2)

    def distribution(self, sites: Sites, predictor: Predictor, data: Data) -> Distribution:
        return dist.Bernoulli(logits=predictor.eta)


class _LogPoisson(dist.Poisson):
    """Keeps the log of its rate, which saves taking it again."""

    def __init__(self, log_rate: Tensor, validate_args: bool | None = None) -> None:
        self.log_rate = log_rate
        super().__init__(log_rate.exp(), validate_args=validate_args)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> _LogPoisson:
        return _LogPoisson(self.log_rate.expand(batch_shape), self._validate_args)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return value * self.log_rate - self.rate - (value + 1).lgamma()

    def product(self, mean: Tensor) -> products.Product:
        return products.Product(self.log_rate.double(), -self.rate.double(), 0 * mean)


products.register(_LogPoisson, _LogPoisson.product)
measures.register_plain(_LogPoisson)


class Poisson(Family):
    name = "poisson"
    text = "Poisson(exp(eta))"
    link = "log"
    ratio = "rate ratio"

    def distribution(self, sites: Sites, predictor: Predictor, data: Data) -> Distribution:
        return _LogPoisson(predictor.eta)


class NegativeBinomial(Family):
    name = "negative_binomial"
    text = "NegativeBinomial(mean = exp(eta), concentration)"
    link = "log"
    ratio = "rate ratio"
    defaults = {"concentration": "LogNormal(log 3, 2)"}

    def distribution(self, sites: Sites, predictor: Predictor, data: Data) -> Distribution:
        concentration = base.concentration(sites, data, 3)
        return dist.NegativeBinomial(concentration, logits=predictor.eta - concentration.log())


class ZeroInflatedPoisson(Family):
    name = "zero_inflated_poisson"
    text = "0 with the chance zero_share, else Poisson(exp(eta))"
    link = "log"
    ratio = "rate ratio"
    defaults = {"zero_share": "Beta(1, 1)"}

    def distribution(self, sites: Sites, predictor: Predictor, data: Data) -> Distribution:
        return amounts.ZeroInflatedPoisson(predictor.eta, base.zero_share(sites, data))


def _fitted_trials(rows: Rows) -> Tensor:
    y = base.observed_outputs(rows)
    assert y is not None
    return y[:, 1]


class Binomial(Family):
    """`trials` is one number, the name of an extra, or None if the outputs are (successes, trials)."""

    name = "binomial"
    link = "logit"
    ratio = "odds ratio"

    def __init__(self, trials: float | str | None = None) -> None:
        super().__init__()
        if not (trials is None or isinstance(trials, str)):
            if isinstance(trials, bool) or not isinstance(trials, Real) or not (trials >= 1 and trials % 1 == 0):
                raise ValueError(
                    f"trials is {trials!r}. Give a whole number from 1, or the name of an extra that holds each "
                    "row's, as in Data(..., extras={name: values})."
                )
            trials = int(trials)
        self.trials = trials
        self.outputs = "numbers" if isinstance(trials, int) else "trials"
        self.text = f"Binomial(trials = {'the second column of y' if trials is None else trials}, logits = eta)"

    def describe_centre(self) -> str:
        return "logit(successes / trials)"

    def check_targets(self, rows: Rows) -> None:
        super().check_targets(rows)
        y = rows.scaling.fitted_y
        if isinstance(self.trials, str):
            self._check_extra(rows, self.trials)
        if y is None:
            if self.trials is None:
                raise DataError("To simulate a binomial model, give it trials=: a number, or the name of an extra.")
            return
        if self.trials is None:
            other_way = (
                ". In a formula, write cbind(successes, failures). If the inputs hold the trials, pass trials=: a "
                "number, or the name of an extra. For a target of 0 and 1, pass likelihood='bernoulli'"
            )
            base.require_two_columns(rows, self.name, "successes, trials", other_way)
        advice = "Successes and trials are whole numbers from 0. If it is a share, multiply it by its trials."
        base.refuse_values(rows, ~is_count(y), advice)
        advice = "That is more successes than trials. Correct it, or mark it as missing."
        if self.trials is None and not (rows.names.design and rows.names.design.is_binomial):
            advice += " The second column must hold all the trials, not the failures."
        elif isinstance(self.trials, str):
            advice = f"No input that it could belong to has so many {self.trials!r}. Correct it, or mark it as missing."
        base.refuse_values(rows, y > self._most_trials(rows, y), advice)

    @staticmethod
    def _check_extra(rows: Rows, name: str) -> None:
        trials = rows.scaling.fitted_extras.get(name)
        if trials is None:
            raise DataError(
                f"trials={name!r} names an extra, but the extras are {list(rows.scaling.fitted_extras)}. Pass "
                f"extras={name!r} with a table, or extras={{{name!r}: values}} with arrays."
            )
        if trials.dim() != 1 or name in Data.from_rows(rows).categories:
            raise DataError(f"The trials, extras[{name!r}], must be one number for each row of x.")
        advice = "Trials are whole numbers from 0. Correct it."
        convert.refuse(~is_count(trials), f"extras[{name!r}]", rows.names.x, "an impossible value", advice)

    def _most_trials(self, rows: Rows, y: Tensor) -> Tensor | float:
        """For each output, among the inputs that it could belong to. One that may have no partner has no limit."""
        if not isinstance(self.trials, str):
            return y[:, 1:] if self.trials is None else self.trials
        if rows.scaling.mismatch is not None:
            return torch.inf
        groups = rows.scaling.fitted_groups
        trials = rows.scaling.fitted_extras[self.trials].to(y)
        with_fillers = torch.cat([trials, y.new_full((groups.rows - len(trials),), torch.inf)])
        most = y.new_zeros(groups.count).scatter_reduce(0, groups.of_input, with_fillers, "amax")[groups.of_output]
        return most.reshape(-1, *(1,) * (y.dim() - 1))

    def eta_moments(self, rows: Rows) -> Moments:
        successes = rows.scaling.y.mean
        if self.trials is None:
            successes, trials = successes.unbind()
        elif isinstance(self.trials, str):
            trials = rows.scaling.extras[self.trials].mean
        else:
            trials = successes.new_full((), self.trials)
        if rows.scaling.fitted_y is None:
            return base.unit_moments(torch.zeros_like(successes))
        total = rows.num_outputs * trials
        return base.unit_moments((((rows.num_outputs * successes).minimum(total) + 0.5) / (total + 1)).logit())

    def distribution(self, sites: Sites, predictor: Predictor, data: Data) -> Distribution:
        return self.of_trials(predictor.eta, data)

    def of_trials(self, eta: Tensor, data: Data, concentration: Tensor | None = None) -> Distribution:
        """With a `concentration`, the beta-binomial."""
        if self.trials is None:
            return of_trials.SuccessesAndTrials(eta, base.learned(data.rows, _fitted_trials), concentration)
        if isinstance(self.trials, int):
            if concentration is None:
                return of_trials.EqualTrialsBinomial(eta, self.trials)
            return of_trials.Binomial(eta, eta.new_full((), self.trials), concentration)
        trials = data.extras[self.trials].to(eta.dtype)
        if data.rows.group_codes is None:  # new rows
            self._check_new(trials)
        return of_trials.Binomial(eta, trials[:, None] if data.rows.scaling.y.mean.dim() else trials, concentration)

    def _check_new(self, trials: Tensor) -> None:
        if not is_count(trials).all():
            raise DataError(f"The trials, extras[{self.trials!r}], must be whole numbers from 0. Correct them.")
