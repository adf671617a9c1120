"""Families for measurements, positive amounts and shares."""

from __future__ import annotations

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.distributions import amounts
from pyro_shuffle.models.families import base
from pyro_shuffle.models.families.base import Family, Predictor
from pyro_shuffle.models.priors import Sites


def _sigma(sites: Sites, data: Data) -> Tensor:
    size = data.rows.scaling.y.sd.to(data.x)
    return base.by_column(sites, "sigma", dist.Exponential(1 / size), size)


class Normal(Family):
    name = "normal"
    text = "Normal(eta, sigma)"
    link = "identity"
    ratio = None
    defaults = {"sigma": "Exponential(mean = sd(y))"}

    def distribution(self, sites: Sites, predictor: Predictor, data: Data) -> Distribution:
        return dist.Normal(predictor.eta, _sigma(sites, data))


class _CentredStudentT(dist.StudentT):
    """Predicts its centre, which is its mean wherever it has one."""

    @property
    def mean(self) -> Tensor:
        return self.loc

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        # torch fills a tensor in place, which cannot be batched over posterior draws.
        normal = torch.randn(self._extended_shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + self.scale * normal * (self._chi2.rsample(sample_shape) / self.df).rsqrt()


class StudentT(Family):
    name = "student_t"
    text = "StudentT(df, eta, sigma)"
    link = "identity"
    ratio = None
    defaults = {"sigma": "Exponential(mean = sd(y))", "df": "Gamma(2, 0.1)"}

    def distribution(self, sites: Sites, predictor: Predictor, data: Data) -> Distribution:
        sigma = _sigma(sites, data)
        size = base.constant(data, 10)
        return _CentredStudentT(base.by_column(sites, "df", dist.Gamma(2.0, 1 / size), size), predictor.eta, sigma)


class _PositiveGamma(dist.Gamma):
    """Leaves 0 out of the support, since the density there is 0 or infinite."""

    support = constraints.positive


class Gamma(Family):
    name = "gamma"
    text = "Gamma(mean = exp(eta), concentration)"
    link = "log"
    ratio = "ratio of means"
    defaults = {"concentration": "LogNormal(log 3, 2)"}

    def distribution(self, sites: Sites, predictor: Predictor, data: Data) -> Distribution:
        concentration = base.concentration(sites, data, 3)
        return _PositiveGamma(concentration, concentration * (-predictor.eta).exp())


def _log_mean_of_positives(rows: Rows) -> Tensor:
    y = rows.scaling.fitted_y
    if y is None:
        return torch.zeros_like(rows.scaling.y.mean)
    return y.double().masked_fill(y <= 0, torch.nan).nanmean(0).log()


class HurdleGamma(Family):
    name = "hurdle_gamma"
    text = "0 with the chance zero_share, else Gamma(mean = exp(eta), concentration)"
    link = "log"
    ratio = "ratio of means"
    defaults = {"concentration": "LogNormal(log 3, 2)", "zero_share": "Beta(1, 1)"}

    def describe_centre(self) -> str:
        return "log(mean(y above 0))"

    def check_targets(self, rows: Rows) -> None:
        super().check_targets(rows)
        if (y := rows.scaling.fitted_y) is None:
            return
        base.refuse_values(rows, y < 0, "Amounts must be 0 or more. Correct it, or mark it as missing.")
        base.refuse_values(rows, ~(y > 0).any(0).expand_as(y), "Its whole column is 0, so there is no amount to fit.")

    def eta_moments(self, rows: Rows) -> Moments:
        return base.unit_moments(base.learned(rows, _log_mean_of_positives))

    def distribution(self, sites: Sites, predictor: Predictor, data: Data) -> Distribution:
        return amounts.HurdleGamma(predictor.eta, base.concentration(sites, data, 3), base.zero_share(sites, data))


class Beta(Family):
    name = "beta"
    text = "Beta(mean = sigmoid(eta), concentration)"
    link = "logit"
    ratio = "odds ratio"
    defaults = {"concentration": "LogNormal(log 10, 2)"}

    def check_targets(self, rows: Rows) -> None:
        super().check_targets(rows)
        if (y := rows.scaling.fitted_y) is None:
            return
        base.refuse_values(rows, (y < 0) | (y > 1), "Shares must lie between 0 and 1. Divide percentages by 100.")
        advice = (
            "A beta distribution never gives exactly 0 or 1. If the shares come from counts, use "
            "likelihood='binomial'. Otherwise move them inwards, as by (y * (N - 1) + 0.5) / N."
        )
        base.refuse_values(rows, (y == 0) | (y == 1), advice)

    def distribution(self, sites: Sites, predictor: Predictor, data: Data) -> Distribution:
        return amounts.Beta(predictor.eta, base.concentration(sites, data, 10))
