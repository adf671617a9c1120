"""NCFR's likelihoods and sparse loadings, as a user meets them. `test_geweke_likelihoods.py` tests their kernel."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from factor_fits import fit
from reference import array
from scipy import integrate, special, stats

import pyro_shuffle as ps
from pyro_shuffle.distributions.noises import Counts

KINDS = {
    "visits": "negative_binomial",
    "height": "normal",
    "grade": "ordinal",
    "events": "poisson",
    "smoker": "bernoulli",
    "lab": "student_t",
}
GRADES = np.array([1.0, 2.0, 5.0, 6.0])
TINY = ps.MCMC(3, 4, 1)


def observe(kind, eta, rng):
    if kind in ("bernoulli", "ordinal"):
        return GRADES[np.searchsorted([-0.7, 0, 1], rng.normal(eta))] if kind == "ordinal" else rng.normal(eta) > 0
    if kind in ("poisson", "negative_binomial"):
        return rng.poisson(np.exp(1 + eta) * (1 if kind == "poisson" else rng.gamma(3, 1 / 3, eta.shape)))
    return 10 * (eta + 0.4 * (rng.normal(size=eta.shape) if kind == "normal" else rng.standard_t(3, eta.shape)))


def survey(rows=150):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 2))
    factor = (rng.logistic(size=rows) < x[:, 0]) * rng.normal(1.5, 0.4, rows)
    y = pd.DataFrame(
        {name: observe(kind, factor - 0.7 + 0.2 * x[:, 1], rng) for name, kind in KINDS.items()}, dtype=float
    )
    return x, y.mask(rng.random(y.shape) < 0.05)


X, Y = survey()


@pytest.fixture(scope="module")
def fitted(device):
    model = ps.NCFR(ps.IBP(max_factors=3), likelihood=KINDS)
    return fit(model, ps.Data.paired(X, Y), ps.MCMC(10, 42, 2, thin=1), device)


def by_simulation(result, x, y, samples=1500):
    """From the documented model: for each draw and row, the outputs' means and the likelihood of `y`."""
    rng = np.random.default_rng(1)
    u = x - X.mean(0)
    means, likelihoods = [], []
    for chain, draw in np.ndindex(result.posterior["alpha"].shape):
        p = {name: value[chain, draw] for name, value in result.posterior.items()}
        log_odds = special.logit(p["usage"]) * np.sqrt(1 + 0.39 * 2 * p["gate_variance"]) + u @ p["gate_slopes"].T
        shape = (samples, *log_odds.shape)
        values = rng.normal(p["factor_mean"] + u @ p["slopes"].T, np.sqrt(p["factor_variance"]), shape)
        eta = p["baseline"] + u @ p["direct"] + (values * (rng.logistic(size=shape) < log_odds)) @ p["loadings"]
        visits, height, grade, events, smoker, lab = np.moveaxis(eta, 2, 0)
        (of_height, of_events, of_lab), (dispersion,) = p["sigma"], p["dispersion"]
        visits = np.exp(rng.normal(visits, np.sqrt(0.2 * np.log(1 + dispersion + 1 / (1 + Y["visits"].mean())))))
        events = np.exp(rng.normal(events, of_events))
        cutpoints = np.r_[-np.inf, 0, p["category_width"].cumsum(), np.inf]
        grades, smoker = np.diff(special.ndtr(cutpoints - grade[..., None])), special.ndtr(smoker)
        means.append(np.stack([visits, height, grades @ GRADES, events, smoker, lab], 2).mean(0))
        cells = [
            stats.nbinom.pmf(y["visits"], 1 / dispersion, 1 / (1 + dispersion * visits)),
            stats.norm.pdf(y["height"], height, of_height),
            (grades * (y["grade"].to_numpy()[:, None] == GRADES)).sum(2),
            stats.poisson.pmf(y["events"], events),
            np.where(y["smoker"] == 1, smoker, 1 - smoker),
            stats.t.pdf(y["lab"].to_numpy(), p["df"], lab, of_lab),
        ]
        likelihoods.append(np.where(y.isna(), 1, np.stack(cells, 2)).prod(2).mean(0))
    return np.array(means), np.array(likelihoods)


def test_means_and_densities_are_those_of_the_documented_model(fitted):
    x, y = X[:25], Y[:25]
    assert y.isna().any(axis=None)
    means, likelihoods = by_simulation(fitted, x, y)
    spread = Y.std().to_numpy()
    np.testing.assert_allclose(fitted.predict(x) / spread, np.median(means, 0) / spread, atol=0.15)
    # Draw by draw. The median leaves out any in which a rare factor meets the ceiling on a count's mean.
    errors = (fitted.predict_draws(x, len(means), noise=False) - means) / spread
    assert np.median(abs(errors), (0, 1)).max() < 0.025 and abs(np.median(errors, (0, 1))).max() < 0.01

    errors = fitted.predict_log_density(x, y) - np.log(likelihoods.mean(0))
    assert abs(errors.mean()) < 0.03 and np.median(abs(errors)) < 0.05
    pointwise = fitted.to_arviz(["log_likelihood"]).log_likelihood["y"].to_numpy()
    assert abs(np.mean(np.log(np.exp(pointwise[..., :25]).mean((0, 1)) / likelihoods.mean(0)))) < 0.03


@pytest.mark.parametrize("dispersion", [None, 0.5])
def test_the_quadrature_over_a_log_rate(dispersion, device):
    y, eta, sigma = np.array([[0, -3, 1.5], [0, 2, 0.3], [1, 0, 1], [7, 0, 0.2], [40, 1, 0.6], [2000, 7, 0.5]]).T

    def joint(log_rate, y, eta, sigma):
        rate = np.exp(log_rate)
        count = stats.poisson(rate) if dispersion is None else stats.nbinom(1 / dispersion, 1 / (1 + dispersion * rate))
        return count.pmf(y) * stats.norm.pdf(log_rate, eta, sigma)

    grid = np.linspace(-14, 12, 20_001)
    expected = np.log(integrate.trapezoid(joint(grid[:, None], y, eta, sigma), grid, axis=0))
    y, eta, sigma = (torch.tensor(values, device=device) for values in (y, eta, sigma))
    noise = Counts(sigma, None if dispersion is None else torch.full_like(y, dispersion), y)
    np.testing.assert_allclose(array(noise.given_predictor().log_prob(eta, y)), expected, atol=1e-3)


def test_draws_and_imputed_cells_are_on_the_outputs_scale(fitted):
    missing = Y.isna().to_numpy()
    for draws in (fitted.predict_draws(X, 40), fitted.impute(5)):
        visits, _, grade, events, smoker, _ = np.moveaxis(draws, 2, 0)
        assert set(grade.ravel()) == set(GRADES) and set(smoker.ravel()) == {0, 1}
        assert min(visits.min(), events.min()) == 0 and not (visits % 1).any() and not (events % 1).any()
    filled = pd.DataFrame(np.where(missing, fitted.impute(), np.nan), columns=Y.columns)
    assert (filled.min() > Y.min()).all() and (filled.max() < Y.max()).all()
    lower, upper = fitted.predict_interval(X, 0.8)
    inside = (np.sum((lower <= Y) & (upper >= Y), 0) / Y.count())[["height", "lab"]]
    np.testing.assert_allclose(inside, 0.8, atol=0.13)  # four standard errors
    assert {"sigma[events]", "df[lab]", "dispersion[visits]", "category_width[grade, category 3]"} < {
        *fitted.summary().index
    }
    assert fitted.factors()["loading"].shape[1] == len(KINDS)
    with pytest.raises(ps.DataError, match=r"impossible value 3.*'grade'|'grade'.*impossible value 3"):
        fitted.predict_log_density(X[:2], Y[:2].assign(grade=3.0))


def test_a_saved_fit_keeps_its_likelihoods(fitted, tmp_path, device):
    loaded = ps.load(fitted.save(tmp_path / "fit.nc"), device=device)
    assert loaded.fit.target.program.likelihood == KINDS
    np.testing.assert_array_equal(loaded.predict_draws(X[:3], 5), fitted.predict_draws(X[:3], 5))
    with pytest.raises(ValueError, match="was fitted with"):
        ps.load(tmp_path / "fit.nc", ps.NCFR(ps.IBP(max_factors=3)))


def test_a_normal_fit_of_counts_misfits_and_a_poisson_one_does_not(device):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    data = ps.Data.paired(x, rng.poisson(np.exp(rng.normal(x @ rng.normal(0, 0.3, (2, 3)) - 0.5, 0.4))))
    for likelihood, fits in (("normal", False), ("poisson", True)):
        result = fit(ps.NCFR(1, likelihood=likelihood), data, ps.MCMC(30, 30, 2, thin=1), device)
        assert ("misfit" not in {finding.code for finding in result.diagnose()}) == fits


def share_rematched(kind, device):
    """Where the direct term tells the rows apart, and a group's first guess at the pairs is often wrong."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(180, 3))
    y = observe(kind, x @ rng.normal(0, 0.5, (3, 12)), rng).astype(float)
    owners = (np.arange(180) // 3 + rng.random(180)).argsort()
    model = ps.NCFR(ps.IBP(alpha=1e-6, max_factors=2), gates="constant", likelihood=kind)
    method = ps.MCMC(30, 50, 2, [ps.kernels.Factors(restarts=0)], thin=1)
    result = fit(model, ps.Data(x, y[owners], np.arange(180) // 3), method, device)
    best = result.matches(1).sort_values("output")
    return (best["input"].to_numpy() == owners).mean(), best["probability"].mean()


@pytest.mark.parametrize("kind", ["student_t", "negative_binomial"])
def test_shuffled_rows_are_rematched_as_often_as_the_fit_expects(kind, device):
    right, expected = share_rematched(kind, device)
    assert right > 0.85 and abs(right - expected) < 4 * np.sqrt(2 * max(expected * (1 - expected), 0.01) / 180)


def test_wrong_links_are_found_among_counts(device):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 3))
    x[:4] = 1.5 * np.array([[1, 1, 1], [-1, -1, -1], [1, -1, 1], [-1, 1, -1]])
    y = observe("poisson", x @ rng.normal(0, 0.5, (3, 20)), rng)[np.r_[1, 0, 3, 2, 4:120]]
    table = pd.DataFrame(x).add_prefix("x").join(pd.DataFrame(y).add_prefix("y"))
    data = ps.Data.from_linked(table, list(table.columns[3:]))
    result = fit(ps.NCFR(1, likelihood="poisson"), data, ps.MCMC(20, 42, 4, thin=1), device)
    best = result.matches(1).sort_values("output")["input"].to_numpy()
    assert list(best[:4]) == [1, 0, 3, 2] and (best[4:] == np.arange(4, 120)).mean() > 0.97


@pytest.mark.parametrize("kind", ["normal", "poisson"])
def test_any_output_can_be_scored_at_any_input_of_a_linked_table(kind, device):
    # linked_tables() asks for that, where an input has to borrow an output.
    table = pd.DataFrame(np.random.default_rng(0).poisson(3, (12, 4)), columns=list("abcd"))
    data = ps.Data.from_linked(table, ["c", "d"])
    found = fit(ps.NCFR(1, likelihood=kind), data, TINY, device).fit

    def scores(inputs, outputs):
        inputs, outputs = (torch.tensor(rows, device=device) for rows in (inputs, outputs))
        pairs = outputs[:, None].expand(-1, len(inputs))
        owner_scores = found.engine.owner_scores(found.target)
        return array(owner_scores(found.estimate.states.point[0], inputs, pairs, found.generator()))

    with found.isolated():
        every = scores([*range(12)], [*range(12)])
        np.testing.assert_allclose(scores([5, 2], [11, 0, 3]), every[np.ix_([11, 0, 3], [5, 2])], atol=1e-6)


def test_priors_on_the_new_sites(device):
    def pooled(shape):
        return dist.LogNormal(pyro.sample("typical", dist.Normal(0.0, 1.0)), 0.5)

    priors = {"df": 4.0, "dispersion": dist.Uniform(2.0, 3.0), "category_width": pooled}
    model = ps.NCFR(ps.IBP(max_factors=2), priors=priors, likelihood=KINDS)
    assert "df               = 4.0 (fixed)" in repr(model) and "y[smoker]        ~ Bernoulli(Phi(eta))" in repr(model)
    result = fit(model, ps.Data.paired(X[:40], Y[:40]), ps.MCMC(4, 6, 1, thin=1), device)
    dispersion = result.posterior["dispersion"]
    assert (result.posterior["df"] == 4).all() and dispersion.min() > 2 and dispersion.max() < 3
    assert [set(step.sites) for step in result.plan.steps if "typical" in step.sites] == [{"typical", "category_width"}]


WORDS = pd.DataFrame({"x": X[:30, 0], "a": ["low", "mid", "high"] * 10, "b": X[:30, 1]})
REFUSED = {
    "NCFR does not take": lambda: ps.NCFR(likelihood="gamma"),
    "isotropic' is for Normal": lambda: ps.NCFR(noise="isotropic", likelihood="poisson"),
    "priors names 'df'": lambda: ps.NCFR(likelihood="poisson", priors={"df": 3.0}),
    "Give one or the other": lambda: ps.NCFR(loadings="sparse", priors={"loadings": dist.Laplace(0.0, 1.0)}),
    "between 0 and 1": lambda: ps.NCFR(loadings="sparse", priors={"loading_share": 2.0}),
    "names the column 'vists'": lambda: attempt({"vists": "poisson"}),
    "'height'.*whole numbers from 0": lambda: attempt({"height": "poisson"}),
    "'grade'.*must be 0 or 1": lambda: attempt({"grade": "bernoulli"}),
    "'height' has 1.. distinct": lambda: attempt({"height": "ordinal"}),
    "'a' holds the words": lambda: attempt({"a": "ordinal"}, data=ps.Data.from_linked(WORDS, ["a", "b"])),
    "SVI.* only to Normal": lambda: attempt(KINDS, ps.SVI()),
    "EM.* only to Normal": lambda: attempt(KINDS, ps.EM()),
    "cannot fit sparse": lambda: attempt("normal", ps.EM(), loadings="sparse"),
}


def attempt(likelihood, method=TINY, data=None, **options):
    ps.fit(ps.NCFR(2, likelihood=likelihood, **options), data or ps.Data.paired(X, Y), method, 0, progress=False)


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_fitted_is_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()


def test_births_find_the_factors_under_sparse_loadings(device):
    rng = np.random.default_rng(0)
    loadings = np.kron(np.eye(4), [1.5, -1.0, 1.0])
    y = rng.normal((rng.random((200, 4)) < 0.12) * rng.normal(2, 0.5, (200, 4)) @ loadings, 0.3)
    model = ps.NCFR(ps.IBP(max_factors=8), gates="constant", loadings="sparse")
    method = ps.MCMC(20, 300, 4, [ps.kernels.Factors(restarts=0)], thin=1)  # by the moves alone
    result = fit(model, ps.Data.paired(rng.normal(size=(200, 2)), y), method, device)
    assert 3 <= np.median(result.posterior["num_factors"]) <= 5
