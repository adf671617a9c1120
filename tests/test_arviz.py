"""`to_arviz`, under whichever ArviZ is first on the path. `make test` runs this file under 0.23 and 1.x."""

import itertools

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from reference import fit, members, simulate
from scipy import special, stats

import pyro_shuffle as ps

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning", "ignore::UserWarning")
plt.switch_backend("agg")
OLD, QUICK = az.__version__.startswith("0."), ps.MCMC(20, 20, 2, thin=1)
ALL = {
    "posterior",
    "log_likelihood",
    "observed_data",
    "constant_data",
    "posterior_predictive",
    "prior",
    "prior_predictive",
}


def groups_of(tree):
    return set(tree.groups() if OLD else tree.children)


def loo(result):
    return az.loo(result.to_arviz("log_likelihood"), pointwise=True)


def pointwise(found):
    return np.asarray(found.loo_i if OLD else found.elpd_i)


@pytest.fixture(scope="module")
def named(device):
    x, y, groups = simulate([3, 2, 1] * 10)
    y[4] = np.nan
    rows = pd.Index([f"person {i}" for i in range(len(y))])
    data = ps.Data(pd.DataFrame(x, rows, ["age", "a/b"]), pd.Series(y, name="pay"), [f"site {g}" for g in groups])
    result = fit(ps.ShuffledRegression(), data, ps.MCMC(200, 60, thin=1), device)
    return x, y, groups, result, result.to_arviz()


def test_names_carry_through(named, tmp_path):
    x, y, groups, result, tree = named
    assert groups_of(tree) == ALL | {"sample_stats"}
    assert tree.posterior["coef"].dims == ("chain", "draw", "feature")
    np.testing.assert_array_equal(tree.posterior["coef"].sel(feature="a/b"), result.posterior["coef"][..., 1])
    np.testing.assert_array_equal(tree.constant_data["x"].sel(input="person 3"), x[3])
    np.testing.assert_array_equal(tree.observed_data["y"], y)
    assert list(tree.constant_data["output_group"].values) == [f"site {g}" for g in groups]
    assert tree.sample_stats["diverging"].dtype == bool
    summary = az.summary(tree, round_to=8)
    np.testing.assert_allclose(summary.loc["coef[age]", "mean"], result.summary().loc["coef[age]", "mean"], rtol=1e-5)
    np.testing.assert_allclose(summary["ess_bulk"].astype(float), result.summary()["ess"], rtol=0.05)
    tree.to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    assert groups_of(az.from_netcdf(tmp_path / "fit.nc")) == groups_of(tree)


def test_the_log_likelihood_is_by_group_with_the_matching_summed_out(named):
    x, y, groups, result, tree = named
    coef, intercept, sigma = (result.posterior[name][1, 7] for name in ("coef", "intercept", "sigma"))
    for rows in members(groups):
        orders = [
            stats.norm.logpdf(y[list(order)], intercept + x[rows] @ coef, sigma)
            for order in itertools.permutations(rows)
        ]
        found = tree.log_likelihood["y"].sel(chain=1, draw=7, group=f"site {groups[rows[0]]}")
        assert float(found) == pytest.approx(special.logsumexp(np.nansum(orders, 1), b=1 / len(orders)))
    assert tree.log_likelihood.attrs["method"].endswith("exact")


def test_predictive_draws_are_exchangeable_within_groups(named):
    x, _, groups, result, tree = named
    expected = pd.Series(result.predict(x)).groupby(groups).transform("mean")
    draws = tree.posterior_predictive["y"].values.reshape(800, -1)
    assert (abs(draws.mean(0) - expected) < 4.5 * draws.std(0) / 800**0.5).all()
    assert tree.prior["coef"].std() > 5 * tree.posterior["coef"].std("draw").max()


def test_arvizs_plots_take_it_as_it_is(named):
    tree = named[-1]
    az.plot_trace(tree)
    az.plot_ppc(tree, num_pp_samples=5) if OLD else az.plot_ppc_dist(tree, num_samples=5)
    assert len(plt.get_fignums()) == 2 and all(
        any(axes.lines for axes in plt.figure(number).axes) for number in plt.get_fignums()
    )
    plt.close("all")


def test_psis_loo_agrees_with_leaving_each_group_out(device):
    x, y, groups = simulate([3] * 20)
    x, y = x[:, :1], y + 0.6 * x[:, 1]
    model = ps.ShuffledRegression(
        priors={"coef": dist.Normal(0.0, 2.0), "intercept": dist.Normal(0.0, 2.0), "sigma": 0.5}
    )
    found = pointwise(loo(fit(model, ps.Data(x, y, groups), ps.MCMC(1000, 100), device, linking="joint")))
    coef, intercept = (axis.ravel() for axis in np.meshgrid(np.linspace(0, 2, 81), np.linspace(-0.5, 1.5, 81)))
    terms = []
    for label in pd.unique(groups):
        rows = np.flatnonzero(groups == label)
        means = intercept + x[rows] * coef
        orders = [stats.norm.logpdf(y[list(o), None], means, 0.5).sum(0) for o in itertools.permutations(rows)]
        terms.append(special.logsumexp(orders, 0, b=1 / 6))
    joint = np.sum(terms, 0) + stats.norm.logpdf([coef, intercept], 0, 2).sum(0)
    exact = special.logsumexp(joint) - special.logsumexp(joint - np.array(terms), 1)
    in_sample = special.logsumexp(joint + np.array(terms), 1) - special.logsumexp(joint)
    # A term's Monte Carlo error is about its posterior deviation over the root of the effective draws.
    weights = special.softmax(joint)
    errors = np.sqrt((np.square(terms) @ weights - np.square(terms @ weights)) / 1000)
    assert (abs(found - exact) < 4.5 * errors * np.exp(in_sample - exact) + 1e-3).all()
    assert abs(found.sum() - exact.sum()) < (in_sample - exact).sum() / 4


@pytest.mark.parametrize("truth", ["student_t", "mlp"])
def test_compare_picks_the_true_likelihood_and_the_true_regressor(truth, device):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(240, 1))
    y = x[:, 0] + 0.3 * rng.standard_t(2, 240) if truth == "student_t" else rng.normal(np.abs(2 * x[:, 0]), 0.4)
    data = ps.Data(x, rng.permuted(y.reshape(-1, 3), axis=1).ravel(), np.arange(240) // 3)
    models = {
        "plain": ps.ShuffledRegression(),
        truth: ps.ShuffledRegression(*[("linear", truth), (truth,)][truth == "mlp"]),
    }
    trees = {
        name: fit(model, data, ps.MCMC(80, 60, thin=1), device).to_arviz("log_likelihood")
        for name, model in models.items()
    }
    table = az.compare(trees)
    assert table.index[0] == truth and abs(table.loc["plain", "elpd_diff"]) > 10


def test_a_linked_row_with_no_output_adds_nothing_to_loo(device):
    rng = np.random.default_rng(2)
    table = pd.DataFrame({"x": rng.normal(size=60), "score": rng.normal(size=60)})
    table["y"] = np.where(np.arange(60) % 4, rng.normal(2 * table["x"]), np.nan)
    data = ps.Data.from_linked(table, "y", scores="score")
    result = fit(ps.ShuffledRegression(), data, ps.MCMC(50, 30, 2, thin=1), device, linking="joint")
    values = result.to_arviz("log_likelihood").log_likelihood["y"].to_numpy()
    assert (values[..., ::4] == 0).all() and (values[..., 1::4] < 0).all()


def mixture(data):
    w = pyro.sample("w", dist.Normal(1.0, 1.0))
    with pyro.plate("rows", len(data)):
        sign = pyro.sample("sign", dist.Bernoulli(0.3))
    ps.shuffled("y", dist.Normal((1 - 2 * sign) * w * data.x[:, 0], 1.0), data)


def test_a_models_own_row_sites_are_summed_out_and_it_says_so(device):
    x, y, groups = simulate([2] * 6)
    result = fit(mixture, ps.Data(x, y, groups), ps.MCMC(5, 5, 2, thin=1), device)
    with pytest.warns(ps.FitWarning, match="per-row sites are summed out"):
        tree = result.to_arviz()
    mean, rows = result.posterior["w"][..., None, None] * x[:, :1], np.flatnonzero(groups == groups[0])
    pairs = (0.7 * stats.norm.pdf(y, mean) + 0.3 * stats.norm.pdf(y, -mean))[..., rows[:, None], rows]
    exact = np.log((pairs[..., 0, 0] * pairs[..., 1, 1] + pairs[..., 0, 1] * pairs[..., 1, 0]) / 2)
    errors = (tree.log_likelihood["y"].values[..., 0] - exact).ravel()
    assert abs(errors.mean()) < 4.5 * errors.std() / 10**0.5 + 0.01 and tree.posterior["sign"].dims[2] == "input"


@pytest.mark.parametrize(("size", "message"), [(24, "Bethe"), (300, "too large to sum")])
def test_large_groups_say_what_became_of_the_log_likelihood(size, message, device):
    result = fit(ps.ShuffledRegression(), ps.Data(*simulate([size] * 2)), ps.SSEM(epochs=2, starts=1), device)
    with pytest.warns(ps.FitWarning, match=message):
        assert ("log_likelihood" in groups_of(result.to_arviz())) == (size == 24)
    with pytest.raises(ValueError, match="groups names 'priors'"):
        result.to_arviz(["priors"])


CASES = {
    "mlp by SSEM": (ps.ShuffledRegression(ps.MLP(3)), ps.SSEM(epochs=3)),
    "module": (ps.ShuffledRegression(torch.nn.Linear(2, 4)), ps.SSEM(epochs=3)),
    "EM": (ps.ShuffledRegression(), ps.EM(iterations=3)),
    "SVI": (ps.ShuffledRegression(), ps.SVI(steps=10, draws=30)),
    "NCFR": (ps.NCFR(ps.IBP(max_factors=3)), QUICK),
    "NCFR by SVI": (ps.NCFR(ps.IBP(max_factors=3)), ps.SVI(steps=5, draws=30)),
    "CFR by EM": (ps.NCFR(2, noise="isotropic"), ps.EM(iterations=25)),
}


@pytest.mark.parametrize("case", CASES)
def test_every_model_and_method(case, device):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 2))
    y = pd.DataFrame(rng.normal(x @ rng.normal(size=(2, 4))), columns=list("abcd"))
    data = ps.Data(x, y, np.arange(40) // (1 if "CFR by" in case else 2))
    result = fit(CASES[case][0], data, CASES[case][1], device)
    tree = result.to_arviz()
    assert groups_of(tree) >= ALL and set(tree.posterior.data_vars) == set(result.posterior)
    assert list(tree.posterior["intercept"]["target"].values) == list("abcd")
    assert tree.posterior_predictive["y"].shape[2:] == tree.prior_predictive["y"].shape[2:] == (40, 4)
    terms = tree.log_likelihood["y"].values
    assert terms.shape[2] == data.num_groups and np.isfinite(terms).all()
    if data.num_groups == 40:
        held_out = result.predict_log_density(x, y)
        np.testing.assert_allclose(special.logsumexp(terms, (0, 1), b=1 / terms[..., 0].size), held_out, atol=0.1)


def test_unequal_sets(device):
    rng = np.random.default_rng(0)
    xs, ys = ([rng.normal(size=size) for size in sizes] for sizes in ([(2, 1), (3, 1)] * 5, [3, 2] * 5))
    tree = fit(ps.ShuffledRegression(), ps.Data.from_sets(xs, ys), QUICK, device).to_arviz()
    assert tree.observed_data["y"].shape == (25,) and tree.log_likelihood["y"].shape == (2, 20, 10)
    assert (np.isnan(tree.posterior_predictive["y"].values).sum(2) == 5).all()
