"""The models of `posteriors.py`, each written once for Pyro and NumPyro, with the data that it is fitted to.

A model takes a `Library` and the inputs' columns, and returns the distribution of each row's output. The rows of a
group lie together.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special


class Library(NamedTuple):
    """Pyro and torch, or NumPyro and JAX."""

    ppl: Any
    dist: Any
    math: Any

    def sample(self, name: str, prior: Any, *shape: int) -> Any:
        return self.ppl.sample(name, prior.expand(shape).to_event(len(shape)) if shape else prior)

    def normal(self, name: str, scale: float, *shape: int) -> Any:
        return self.sample(name, self.dist.Normal(0.0, scale), *shape)

    def scale(self, name: str, scale: float, *shape: int) -> Any:
        return self.sample(name, self.dist.HalfNormal(scale), *shape)

    def ordered(self, name: str, scale: float, size: int) -> Any:
        base = self.dist.Normal(0.0, scale).expand([size]).to_event(1)
        return self.sample(name, self.dist.TransformedDistribution(base, self.dist.transforms.OrderedTransform()))


class Table(NamedTuple):
    x: np.ndarray  # (N, d)
    y: np.ndarray
    level: np.ndarray | None = None  # each row's school, county or period
    group_size: int = 4


Model = Callable[[Library, Any, Any], Any]


class Case(NamedTuple):
    model: Model
    simulate: Callable[[np.random.Generator], Table]
    folded: Model | None = None  # a form with one mode and the same posterior, which NumPyro takes
    reference: str | None = None  # the case whose draws are right, if NumPyro's own on this one are not


def schools_table(rng):
    """Rubin's (1981) coaching effects, and their standard errors."""
    errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    return Table(errors[:, None], np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.arange(8), 2)


def eight_schools(lib, x, school):
    mu = lib.normal("mu", 5.0)
    tau = lib.sample("tau", lib.dist.HalfCauchy(5.0))
    return lib.dist.Normal(mu + tau * lib.normal("z", 1.0, 8)[school], x[:, 0])


def funnel(lib, x, school):
    mu = lib.normal("mu", 5.0)
    tau = lib.sample("tau", lib.dist.HalfCauchy(5.0))
    return lib.dist.Normal(lib.sample("theta", lib.dist.Normal(mu, tau), 8)[school], x[:, 0])


def _levels(rng, rows, count):
    """Levels of uneven size, each of whole groups."""
    shares = rng.dirichlet(np.full(count, 2.0))
    return np.r_[np.arange(count), rng.choice(count, rows // 4 - count, p=shares)].repeat(4)


def counties_table(rng):
    county = _levels(rng, 240, 30)
    x = rng.normal(size=(240, 1))
    return Table(x, rng.normal(1.4 + rng.normal(0, 0.35, 30)[county] - 0.7 * x[:, 0], 0.75), county)


def varying_intercepts(lib, x, county):
    effects = lib.scale("tau", 1.0) * lib.normal("z", 1.0, 30)
    mean = lib.normal("mu", 10.0) + effects[county] + lib.normal("slope", 10.0) * x[:, 0]
    return lib.dist.Normal(mean, lib.scale("sigma", 1.0))


def sites_table(rng):
    site = np.arange(160) // 16
    x = rng.normal(size=(160, 1))
    return Table(x, rng.poisson(np.exp(rng.normal(1.5, 0.7, 10)[site] + 0.4 * x[:, 0])), site)


def centred_poisson(lib, x, site):
    effects = lib.sample("effects", lib.dist.Normal(lib.normal("mu", 3.0), lib.scale("tau", 1.0)), 10)
    return lib.dist.Poisson(lib.math.exp(effects[site] + lib.normal("slope", 1.0) * x[:, 0]))


def subjects_table(rng):
    subject = np.arange(144) // 12
    x = rng.normal(size=(144, 1))
    effects = rng.multivariate_normal([1.0, 1.0], [[0.5, 0.15], [0.15, 0.15]], 12)[subject]
    return Table(x, rng.normal(effects[:, 0] + effects[:, 1] * x[:, 0], 0.7), subject)


def correlated_slopes(lib, x, subject):
    root = lib.scale("tau", 1.0, 2)[:, None] * lib.sample("root", lib.dist.LKJCholesky(2, 2.0))
    effects = (lib.normal("mu", 3.0, 2) + lib.normal("z", 1.0, 12, 2) @ root.T)[subject]
    return lib.dist.Normal(effects[:, 0] + effects[:, 1] * x[:, 0], lib.scale("sigma", 1.0))


def sparse_table(rng):
    x = rng.normal(size=(160, 12))
    return Table(x, rng.normal(1.5 * x[:, 0] - x[:, 1] + 0.4 * x[:, 2], 1.0))


def horseshoe(lib, x, level):
    """The regularised one of Piironen and Vehtari (2017), with a slab of deviation 2."""
    scales = lib.sample("tau", lib.dist.HalfCauchy(0.1)) * lib.sample("local", lib.dist.HalfCauchy(1.0), 12)
    coef = lib.normal("z", 1.0, 12) * scales / lib.math.sqrt(1 + (scales / 2) ** 2)
    return lib.dist.Normal(x @ coef, lib.scale("sigma", 2.0))


def two_lines_table(rng):
    x = rng.normal(size=(200, 1))
    return Table(x, rng.normal(np.where(rng.random(200) < 0.35, -2.0, 1.5) + x[:, 0], 0.7))


def mixture(lib, x, level):
    shares = lib.sample("shares", lib.dist.Dirichlet(3 * lib.math.ones(2)))
    means = lib.ordered("levels", 2.0, 2) + lib.normal("slope", 2.0) * x
    parts = lib.dist.Normal(means, lib.sample("sigma", lib.dist.LogNormal(0.0, 0.5), 2))
    return lib.dist.MixtureSameFamily(lib.dist.Categorical(probs=shares + 0 * x), parts)


def grades_table(rng):
    x = rng.normal(size=(240, 2))
    return Table(x, np.digitize(x @ [1.5, -0.8] + rng.logistic(size=240), [-1.5, 0, 1.5]))


def ordinal(lib, x, level):
    return lib.dist.OrderedLogistic(x @ lib.normal("coef", 2.0, 2), lib.ordered("cuts", 2.0, 3))


def periods_table(rng):
    period = np.arange(160) // 4
    x = rng.normal(size=(160, 1))
    state = np.tril(0.7 ** np.subtract.outer(np.arange(40), np.arange(40))) @ rng.normal(0, 0.4, 40)
    return Table(x, rng.normal(state[period] + x[:, 0], 0.8), period)


def autoregressive(lib, x, period):
    """A latent AR(1) series, written in its innovations."""
    lags = lib.math.arange(40)[:, None] - lib.math.arange(40)
    weights = lib.math.tril(lib.math.exp(abs(lags) * lib.math.log(lib.sample("rho", lib.dist.Beta(2.0, 2.0)))))
    state = weights @ (lib.scale("tau", 1.0) * lib.normal("z", 1.0, 40))
    return lib.dist.Normal(state[period] + lib.normal("slope", 2.0) * x[:, 0], lib.scale("sigma", 1.0))


def doses_table(rng):
    dose = rng.integers(0, 15, 120)
    return Table(dose[:, None] / 14, rng.poisson(np.exp(1.5 + 0.8 * np.sin(dose / 2.2))), dose)


def gaussian_process(lib, x, dose):
    grid = lib.math.linspace(0.0, 1.0, 15)
    distances = (grid[:, None] - grid) / lib.sample("length", lib.dist.InverseGamma(5.0, 1.0))
    root = lib.math.linalg.cholesky(lib.math.exp(-(distances**2) / 2) + 1e-4 * lib.math.eye(15))
    curve = lib.normal("mu", 2.0) + lib.scale("amplitude", 1.0) * (root @ lib.normal("z", 1.0, 15))
    return lib.dist.Poisson(lib.math.exp(curve[dose]))


def ages_table(rng):
    age = rng.uniform(1, 30, 60)
    return Table(age[:, None], rng.normal(2.65 - 0.97 * 0.87**age, 0.1))


def growth_curve(lib, x, level):
    left = lib.math.exp(x[:, 0] * lib.math.log(lib.sample("rate", lib.dist.Uniform(0.5, 1.0))))
    return lib.dist.Normal(lib.normal("limit", 10.0) - lib.normal("gap", 10.0) * left, lib.scale("sigma", 1.0))


def outliers_table(rng):
    x = rng.normal(size=(200, 3))
    return Table(x, 1 + x @ [1.0, -0.5, 0.2] + 0.5 * rng.standard_t(4, 200))


def student_t(lib, x, level):
    mean = lib.normal("intercept", 5.0) + x @ lib.normal("coef", 2.0, 3)
    return lib.dist.StudentT(lib.sample("df", lib.dist.Gamma(2.0, 0.1)), mean, lib.scale("sigma", 2.0))


def wells_table(rng):
    distance = rng.gamma(2.0, 25.0, 400)
    arsenic = 0.5 + rng.gamma(1.2, 1.0, 400)
    x = np.c_[distance, arsenic, distance * arsenic]
    return Table(x, rng.binomial(1, special.expit(x @ [-0.02, 0.9, -0.002])))


def logistic(lib, x, level):
    """With an interaction, in raw units."""
    return lib.dist.Bernoulli(logits=lib.normal("intercept", 5.0) + x @ lib.normal("coef", 2.0, 3))


def items_table(rng):
    """Each of 30 persons answers 8 items. The inputs mark the item."""
    person = np.arange(240) // 8
    x = np.eye(8)[np.arange(240) % 8]
    logits = (x @ rng.lognormal(0.2, 0.3, 8)) * (rng.normal(size=30)[person] - x @ rng.normal(size=8))
    return Table(x, rng.binomial(1, special.expit(logits)), person)


def item_response(lib, x, person):
    sharpness = x @ lib.sample("sharpness", lib.dist.LogNormal(0.0, 0.5), 8)
    gaps = lib.normal("ability", 1.0, 30)[person] - x @ lib.normal("difficulty", 1.5, 8)
    return lib.dist.Bernoulli(logits=sharpness * gaps)


def slope_table(rng):
    x = rng.normal(size=(120, 1))
    return Table(x, rng.normal(2 * x[:, 0], 0.5))


def two_signs(lib, x, level):
    """The likelihood cannot tell w from -w, and the prior gives the modes a third and two thirds."""
    return lib.dist.Normal(lib.sample("w", lib.dist.Normal(1.0, 2.0)) ** 2 * x[:, 0], lib.scale("sigma", 1.0))


def _either(lib, here, mirrored):
    """Gives a folded model the log priors of both images of a point, and draws whether it stands for the first."""
    lib.ppl.factor("images", lib.math.logaddexp(here, mirrored))
    return lib.sample("_image", lib.dist.Uniform(0.0, 1.0)) < 1 / (1 + lib.math.exp(mirrored - here))


def two_signs_folded(lib, x, level):
    size = lib.sample("_size", lib.dist.LogNormal(0.0, 1.0).mask(False))
    prior = lib.dist.Normal(1.0, 2.0)
    lib.ppl.deterministic("w", lib.math.where(_either(lib, prior.log_prob(size), prior.log_prob(-size)), size, -size))
    return lib.dist.Normal(size**2 * x[:, 0], lib.scale("sigma", 1.0))


def _concentration(math, hours, absorption, elimination, volume):
    decay = math.exp(-elimination * hours) - math.exp(-absorption * hours)
    return 10 / volume * absorption / (absorption - elimination) * decay


def blood_table(rng):
    hours = rng.uniform(0.2, 12, 120)
    return Table(hours[:, None], rng.normal(_concentration(np, hours, 1.2, 0.2, 1.0), 0.4))


_LOG_PRIORS = {"absorption": (-0.5, 1.5), "elimination": (-1.0, 1.5), "volume": (-0.5, 1.0)}


def pharmacokinetic(lib, x, level):
    """Absorption and elimination can trade places, with another volume, at the same likelihood."""
    values = [lib.sample(name, lib.dist.LogNormal(*prior)) for name, prior in _LOG_PRIORS.items()]
    return lib.dist.Normal(_concentration(lib.math, x[:, 0], *values), lib.scale("sigma", 1.0))


def pharmacokinetic_folded(lib, x, level):
    """In the logs, where that trade keeps volumes."""
    slow = lib.sample("_slow", lib.dist.Normal(-1.0, 1.0).mask(False))
    fast = slow + lib.sample("_gap", lib.dist.HalfNormal(1.0).mask(False))
    volume = lib.sample("_volume", lib.dist.Normal(0.0, 1.0).mask(False))
    here = lib.math.stack([fast, slow, volume])
    mirrored = lib.math.stack([slow, fast, volume + slow - fast])
    prior = lib.dist.Normal(*np.array(list(_LOG_PRIORS.values())).T).to_event(1)
    drawn = lib.math.where(_either(lib, prior.log_prob(here), prior.log_prob(mirrored)), here, mirrored)
    for name, value in zip(_LOG_PRIORS, lib.math.exp(drawn), strict=True):
        lib.ppl.deterministic(name, value)
    return lib.dist.Normal(_concentration(lib.math, x[:, 0], *lib.math.exp(here)), lib.scale("sigma", 1.0))


CASES = {
    "eight_schools": Case(eight_schools, schools_table),
    "funnel": Case(funnel, schools_table, reference="eight_schools"),
    "varying_intercepts": Case(varying_intercepts, counties_table),
    "centred_poisson": Case(centred_poisson, sites_table),
    "correlated_slopes": Case(correlated_slopes, subjects_table),
    "horseshoe": Case(horseshoe, sparse_table),
    "mixture": Case(mixture, two_lines_table),
    "ordinal": Case(ordinal, grades_table),
    "autoregressive": Case(autoregressive, periods_table),
    "gaussian_process": Case(gaussian_process, doses_table),
    "growth_curve": Case(growth_curve, ages_table),
    "student_t": Case(student_t, outliers_table),
    "logistic": Case(logistic, wells_table),
    "item_response": Case(item_response, items_table),
    "two_signs": Case(two_signs, slope_table, folded=two_signs_folded),
    "pharmacokinetic": Case(pharmacokinetic, blood_table, folded=pharmacokinetic_folded),
}
