"""Likelihoods: how the regressor's output becomes a distribution over y."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.distributions import measures, products
from pyro_shuffle.models.priors import Coordinates, Sites, check_priors, describe

_LINKS = ("identity", "log", "logit")


class _Default(NamedTuple):
    """The default prior of a positive parameter, which is built from the parameter's typical size."""

    text: str
    prior: Callable[[Tensor], Distribution]
    size: Callable[[Moments], Tensor]


class Likelihood:
    """A user's own likelihood.

    Args:
        fn: `fn(eta, **parameters)` gives the distribution of y. `eta` is the regressor's output, offset
            included, with shape (N,) or (N, q).
        priors: a prior for each parameter, by name, in any form that `ShuffledRegression` takes. Each
            becomes a site, with one value for each column of y.
        link: "identity", "log" or "logit": how `eta` relates to the mean of y. It only places and scales
            the regressor's default priors; `fn` applies the inverse link itself.

    Example:
        ps.Likelihood(lambda eta, scale: dist.Laplace(eta, scale), priors={"scale": dist.HalfNormal(5.0)})
    """

    def __init__(
        self, fn: Callable[..., Distribution], priors: Mapping[str, Any] | None = None, link: str = "identity"
    ) -> None:
        if not callable(fn):
            raise TypeError("Likelihood takes a function from the regressor's output to a distribution.")
        if link not in _LINKS:
            raise ValueError(f"link is {link!r}. Choose from {_LINKS}.")
        self.fn, self.link = fn, link
        self.priors = check_priors(priors, list(priors or ()))
        self.defaults: dict[str, _Default] = {}
        self.text = f"{getattr(fn, '__name__', type(fn).__name__)}({', '.join(['eta', *self.priors])})"

    def __repr__(self) -> str:
        return f"Likelihood({self.text})"

    def describe(self) -> dict[str, str]:
        defaults = {name: f"~ {default.text}" for name, default in self.defaults.items()}
        return defaults | {name: describe(prior) for name, prior in self.priors.items()}

    def eta_moments(self, y: Moments, rows: int) -> Moments:
        """Where `eta` lies, and how far it may be expected to vary."""
        if self.link == "identity":
            return y
        floor = 0.5 / rows  # for outputs that are all 0, or all 1
        if self.link == "log":
            return Moments(torch.where(y.mean > 0, y.mean, floor).log(), torch.ones_like(y.sd))
        return Moments(y.mean.clamp(floor, 1 - floor).logit(), torch.ones_like(y.sd))

    def distribution(self, sites: Sites, eta: Tensor, y: Moments) -> Distribution:
        shape, labels = tuple(y.mean.shape), ("y",) * y.mean.dim()
        values = {name: sites(name, shape, None) for name in self.priors}
        for name, default in self.defaults.items():
            size = default.size(y)
            values[name] = sites(name, shape, default.prior(size), Coordinates(scale=size, labels=labels))
        return self.fn(eta, **values)


class _CentredStudentT(dist.StudentT):
    """Predicts its centre, which is its mean wherever it has one."""

    @property
    def mean(self) -> Tensor:
        return self.loc

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        # torch fills a tensor in place, which cannot be batched over posterior draws.
        normal = torch.randn(self._extended_shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + self.scale * normal * (self._chi2.rsample(sample_shape) / self.df).rsqrt()


class _PositiveGamma(dist.Gamma):
    """Leaves 0 out of the support, since the density there is 0 or infinite."""

    support = constraints.positive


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


def _log_poisson_product(fn: _LogPoisson, mean: Tensor) -> products.Product:
    return products.Product(fn.log_rate.double(), -fn.rate.double(), 0 * mean)


products.register(_LogPoisson, _log_poisson_product)
measures.register_plain(_LogPoisson)


def _built_in(text: str, fn: Callable[..., Distribution], link: str, **defaults: _Default) -> Likelihood:
    likelihood = Likelihood(fn, link=link)
    likelihood.text, likelihood.defaults = text, defaults
    return likelihood


def _normal(eta: Tensor, sigma: Tensor) -> Distribution:
    return dist.Normal(eta, sigma)


def _student_t(eta: Tensor, sigma: Tensor, df: Tensor) -> Distribution:
    return _CentredStudentT(df, eta, sigma)


def _bernoulli(eta: Tensor) -> Distribution:
    return dist.Bernoulli(logits=eta)


def _poisson(eta: Tensor) -> Distribution:
    return _LogPoisson(eta)


def _negative_binomial(eta: Tensor, concentration: Tensor) -> Distribution:
    return dist.NegativeBinomial(concentration, logits=eta - concentration.log())


def _gamma(eta: Tensor, concentration: Tensor) -> Distribution:
    return _PositiveGamma(concentration, concentration * (-eta).exp())


def _sigma_prior(size: Tensor) -> Distribution:
    return dist.Exponential(1 / size)


def _df_prior(size: Tensor) -> Distribution:
    return dist.Gamma(2.0, 1 / size)


def _concentration_prior(size: Tensor) -> Distribution:
    return dist.LogNormal(size.log(), 2.0)


def _spread(y: Moments) -> Tensor:
    return y.sd


def _constant(value: float, y: Moments) -> Tensor:
    return torch.full_like(y.sd, value)


# No lambdas here: a model must pickle.
_SIGMA = _Default("Exponential(mean = sd(y))", _sigma_prior, _spread)
_DF = _Default("Gamma(2, 0.1)", _df_prior, partial(_constant, 10))
_CONCENTRATION = _Default("LogNormal(log 3, 2)", _concentration_prior, partial(_constant, 3))

BUILT_IN = {
    "normal": _built_in("Normal(eta, sigma)", _normal, "identity", sigma=_SIGMA),
    "student_t": _built_in("StudentT(df, eta, sigma)", _student_t, "identity", sigma=_SIGMA, df=_DF),
    "bernoulli": _built_in("Bernoulli(logits = eta)", _bernoulli, "logit"),
    "poisson": _built_in("Poisson(exp(eta))", _poisson, "log"),
    "negative_binomial": _built_in(
        "NegativeBinomial(mean = exp(eta), concentration)",
        _negative_binomial,
        "log",
        concentration=_CONCENTRATION,
    ),
    "gamma": _built_in("Gamma(mean = exp(eta), concentration)", _gamma, "log", concentration=_CONCENTRATION),
}
