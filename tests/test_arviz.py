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
from reference import fit, members, seeded, simulate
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
    assert groups_of(tree) == ALL | {"sample_stats", "log_prior"}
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


def loo_pit(tree):
    return np.asarray(az.loo_pit(tree, y="y") if OLD else az.loo_pit(tree)["y"])


def sensitivity(tree, component):
    return az.psens(tree, component=component) if OLD else az.psense(tree, group=component)


def assert_draws_follow(draws, cdf):
    assert stats.kstest(np.ravel(draws), cdf).pvalue > 1e-4


def prior_predictive(model, data, draws=200):
    return ps.prior_predictive(model, data, draws, seeded(0))


def test_prior_predictive_has_the_priors_of_the_fit():
    x, y, groups = simulate([3] * 10)
    y = 100 + 40 * y
    tree = prior_predictive(ps.ShuffledRegression(), ps.Data(x, y, groups))
    assert groups_of(tree) == {"prior", "prior_predictive", "observed_data", "constant_data"}
    coef, intercept, sigma = (tree.prior[name].values[0] for name in ("coef", "intercept", "sigma"))
    assert_draws_follow(coef * x.std(0) / (2.5 * y.std()), "norm")
    assert_draws_follow((intercept + coef @ x.mean(0) - y.mean()) / (2.5 * y.std()), "norm")
    assert_draws_follow(sigma / y.std(), "expon")
    noise = (tree.prior_predictive["y"].values[0] - intercept[:, None] - coef @ x.T) / sigma[:, None]
    assert_draws_follow([noise[:, rows].sum(1) / 3**0.5 for rows in members(groups)], "norm")
    twice = [prior_predictive(ps.ShuffledRegression(), ps.Data(x, y, groups), 2).prior_predictive for _ in range(2)]
    assert twice[0].equals(twice[1])


def test_prior_predictive_takes_formulas_and_factor_models():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(30, 3)), columns=["x", "a", "b"]).assign(ward=list("uvw") * 10)
    data = ps.Data.from_tables(table, formula="a ~ x + (1 | ward)", paired=True)
    prior = prior_predictive(ps.ShuffledRegression(priors={"coef[x]": dist.Normal(5.0, 0.1)}), data, 50).prior
    assert_draws_follow(prior["coef"], stats.norm(5, 0.1).cdf)
    assert list(prior["ward_level"].values) == list("uvw")
    tree = prior_predictive(ps.NCFR(ps.IBP(max_factors=3)), ps.Data.paired(table[["x"]], table[["a", "b"]]), 50)
    assert_draws_follow((tree.prior["baseline"].sel(target="b") - table.b.mean()) / (2.5 * table.b.std(ddof=0)), "norm")
    assert tree.prior_predictive["y"].shape == (1, 50, 30, 2)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_built_in_model_does_not_simulate_from_another_prior(parallel):
    blank = ps.Data(simulate([3] * 2)[0], None, np.arange(6) // 3)
    for model in (ps.ShuffledRegression(), ps.ShuffledRegression(priors={"coef": 1.0, "sigma": 1.0})):
        with pytest.raises(ps.DataError, match=r"ps\.prior_predictive"):
            pyro.infer.Predictive(model, num_samples=2, parallel=parallel)(blank)
        with pytest.raises(ps.DataError, match="y is None"):
            prior_predictive(model, blank)
    own = ps.ShuffledRegression(priors={"coef": 0.0, "sigma": 1e-6, "intercept": dist.Normal(7.0, 1e-6)})
    np.testing.assert_allclose(pyro.infer.Predictive(own, num_samples=2, parallel=parallel)(blank)["y"], 7, atol=1e-4)
    np.testing.assert_allclose(prior_predictive(own, blank, 2).prior_predictive["y"], 7, atol=1e-4)


class Positive(dist.Normal):
    support = dist.constraints.positive


PRIORS = {
    "a mild factor": (dist.Normal(0.0, 1.0), lambda w: -((w - 1) ** 2) / 2, stats.norm(0.5, 0.5**0.5), "resampled"),
    "a strong factor": (dist.Normal(0.0, 1.0), lambda w: -1.5 * (w - 8) ** 2, stats.norm(6, 0.5), "MCMC"),
    "flat": (dist.ImproperUniform(dist.constraints.real, (), ()), lambda w: -(w**2) / 8, stats.norm(0, 2), "MCMC"),
    "cut short": (Positive(0.0, 1.0), lambda w: 0 * w, stats.halfnorm(), "MCMC"),
}


@pytest.mark.parametrize("case", PRIORS)
def test_the_prior_respects_factors_and_ignores_data(case):
    prior, factor, expected, method = PRIORS[case]

    def model(data):
        w = pyro.sample("w", prior)
        pyro.factor("lean", factor(w))
        pyro.sample("audit", dist.Normal(w, 0.01), obs=torch.tensor(-3.0))
        ps.shuffled("y", dist.Normal(w + 0 * data.x[:, 0], 0.01), data)

    tree = prior_predictive(model, ps.Data(*simulate([2] * 3)), 100)
    assert method in tree.prior.attrs["method"] and list(tree.prior.data_vars) == ["w"]
    assert_draws_follow(tree.prior["w"], expected.cdf)
    for name in ("y", "audit"):
        assert abs(tree.prior_predictive[name] - tree.prior["w"]).max() < 0.1


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (lambda: pyro.param("w", torch.tensor(0.0)), "has no prior"),
        (lambda: pyro.sample("w", dist.ImproperUniform(dist.constraints.real, (), ())), "flat prior"),
        (lambda: pyro.sample("w", dist.Normal(0.0, 1.0).mask(False)), "flat prior"),
    ],
)
def test_a_prior_that_has_no_draws_is_refused(site, message):
    with pytest.raises(ValueError, match=message):
        prior_predictive(lambda data: ps.shuffled("y", dist.Normal(site(), 1.0), data), ps.Data(*simulate([2] * 3)))


def test_a_prior_that_is_cut_to_ordered_values_gives_ordered_draws():
    class Ordered(dist.Independent):
        support = dist.constraints.ordered_vector

    def model(data):
        cuts = pyro.sample("cuts", Ordered(dist.Normal(torch.tensor([0.0, 1e-3]), 1.0), 1))
        ps.shuffled("y", dist.Normal(cuts[0], 1.0), data)

    cuts = prior_predictive(model, ps.Data(*simulate([2] * 3)), 100).prior["cuts"].values
    assert_draws_follow(np.diff(cuts), stats.halfnorm(scale=2**0.5).cdf)


@pytest.mark.parametrize("validate", [False, True])
def test_prior_draws_at_which_the_model_is_undefined_are_rejected(validate):
    def model(data):
        ps.shuffled("y", dist.Normal(data.x[:, 0], pyro.sample("s", dist.Normal(0.5, 1.0)), validate), data)

    prior = prior_predictive(model, ps.Data(*simulate([2] * 3)), 100).prior
    assert_draws_follow(prior["s"], stats.truncnorm(-0.5, np.inf, 0.5).cdf)
    assert "undefined" in prior.attrs["method"]


def test_a_second_observed_site_is_a_likelihood(device, tmp_path):
    audit = np.linspace(0, 2, 5)

    def model(data):
        w = pyro.sample("w", dist.Normal(0.0, 2.0))
        pyro.sample("audit", dist.Normal(w, 0.7).expand([5]).to_event(1), obs=torch.tensor(audit))
        ps.shuffled("y", dist.Normal(w * data.x[:, 0], 1.2), data)

    result = fit(model, ps.Data(*simulate([3] * 10)), ps.MCMC(100, 50, thin=1), device)
    result.save(tmp_path / "fit.nc")
    tree = ps.load(tmp_path / "fit.nc", model).to_arviz()
    w = result.posterior["w"]
    assert list(result.summary().index) == list(tree.posterior.data_vars) == list(tree.log_prior.data_vars) == ["w"]
    np.testing.assert_allclose(tree.observed_data["audit"], audit)
    np.testing.assert_allclose(tree.log_likelihood["audit"], stats.norm.logpdf(audit, w[..., None], 0.7))
    np.testing.assert_allclose(tree.log_prior["w"], stats.norm.logpdf(w, 0, 2))
    assert_draws_follow((tree.posterior_predictive["audit"].values - w[..., None]) / 0.7, "norm")
    apart = [pointwise(az.loo(tree, var_name=name, pointwise=True)) for name in ("y", "audit")]
    together = az.loo(result.to_arviz("log_likelihood", joined=True), pointwise=True)
    np.testing.assert_allclose(pointwise(together), np.concatenate(apart))


def test_only_real_data_are_exported_as_observed(device):
    def model(data):
        w = pyro.sample("w", dist.ImproperUniform(dist.constraints.real, (), ()))
        pyro.sample("w_prior", dist.Normal(0.0, 2.0), obs=w)
        with pyro.plate("labs", 2), pyro.poutine.mask(mask=torch.tensor([True, False])):
            pyro.sample("audit", dist.Normal(w, 1.0), obs=torch.tensor([0.5, -99.0]))
        ps.shuffled("y", dist.Normal(w * data.x[:, 0], 1.2), data)

    result = fit(model, ps.Data.paired(*simulate([1] * 10)[:2]), QUICK, device)
    tree = result.to_arviz(["log_likelihood", "log_prior"])
    assert set(tree.observed_data.data_vars) == set(tree.log_likelihood.data_vars) == {"y", "audit"}
    np.testing.assert_array_equal(tree.observed_data["audit"], [0.5, np.nan])
    np.testing.assert_allclose(tree.log_prior["w_prior"], stats.norm.logpdf(result.posterior["w"], 0, 2))
    assert result.to_arviz("log_likelihood", joined=True).log_likelihood.sizes["observation"] == 10 + 1


def test_the_log_likelihood_follows_the_outputs_if_each_group_has_one(device):
    table = pd.DataFrame({"x": [0.0, 1, 2, 3, 4, 5], "key": list("aabbcc")})
    data = ps.Data.from_tables(table, pd.DataFrame({"y": [4.5, 0.5, 30], "key": list("cab")}), "key", "y")
    terms = fit(known_noise(0.1), data, QUICK, device, linking="joint").to_arviz("log_likelihood").log_likelihood["y"]
    assert terms.dims[2] == "output" and list(terms["group"].values) == list("cab")
    assert terms.mean(["chain", "draw"]).values.argmin() == 2


def test_plates_keep_their_names_and_labels(device):
    def model(data):
        with pyro.plate("counties", len(data.categories["county"])):
            level = pyro.deterministic("level", 2 * pyro.sample("z", dist.Normal(0.0, 1.0)))
            with pyro.plate("components", 3):  # as many as the counties, by chance
                pyro.sample("spare", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        with pyro.plate("wards", data.num_groups):
            shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        ps.shuffled("y", dist.Normal(level[data.extras["county"]] + shift[data.groups], 1.0), data)

    table = pd.DataFrame({"x": np.arange(12.0) % 5, "y": np.arange(12.0), "county": ["Kent", "Avon", "Fife"] * 4})
    data = ps.Data.from_tables(table.assign(ward=list("ppqqrrssttuu")), None, "ward", "y", "x", extras="county")
    exported = fit(model, data, ps.EM(iterations=2, starts=1), device).to_arviz(())
    for sites in (exported.posterior, prior_predictive(model, data, 2).prior):
        assert sites["z"].dims[2:] == sites["level"].dims[2:] == ("counties",)
        assert sites["spare"].dims[2:] == ("components", "counties", "spare_dim_2")
        assert list(sites["counties"].values) == data.categories["county"]
        assert list(sites["components"].values) == [0, 1, 2] and list(sites["wards"].values) == list("pqrstu")


def known_noise(scale):
    return ps.ShuffledRegression(priors={"coef": dist.Normal(0.0, scale), "intercept": 0.0, "sigma": 0.8})


@pytest.mark.parametrize("size", [1, 3])
def test_loo_pit_is_that_of_leaving_each_group_out(size, device):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12, size)) + 2 * rng.normal(size=(12, 1))
    y = rng.permuted(rng.normal(x, 0.8), axis=1)
    result = fit(known_noise(2.0), ps.Data.from_sets(x[..., None], y), ps.MCMC(600, 50), device, linking="joint")
    tree = result.to_arviz(["log_likelihood", "posterior_predictive"], statistic="mean" if size > 1 else None)
    grid = np.linspace(0, 2, 401)[:, None]
    orders = itertools.permutations(range(size))
    terms = special.logsumexp([stats.norm.logpdf(y[:, o], grid[..., None] * x, 0.8).sum(2) for o in orders], 0)
    weights = special.softmax(terms.sum(1, keepdims=True) - terms + stats.norm.logpdf(grid, 0, 2), 0)
    exact = (weights * stats.norm.cdf(y.mean(1), grid * x.mean(1), 0.8 / size**0.5)).sum(0)
    # The error of a share among about 600 effective, weighted draws
    assert (abs(loo_pit(tree) - exact) < 4.5 * np.sqrt(exact * (1 - exact) / 600) + 0.005).all()


def test_a_statistic_leaves_out_missing_outputs_and_groups_that_have_none(named):
    _, y, groups, result, _ = named
    with pytest.warns(ps.FitWarning, match=r"group\(s\) are left out"):
        tree = result.to_arviz(statistic="sd")
    expected = pd.Series(y).groupby([f"site {g}" for g in groups], sort=False).std().dropna()
    pd.testing.assert_series_equal(tree.observed_data["y"].to_series(), expected, check_names=False)
    assert loo_pit(tree).shape == expected.shape and tree.prior_predictive["y"].dims == ("chain", "draw", "group")


def test_every_group_is_thinned_alike(named, monkeypatch):
    result = named[3]
    monkeypatch.setattr("pyro_shuffle.presentation.export._NANOSECONDS", 1)
    with pytest.warns(ps.FitWarning, match="one draw in 2"):
        tree = result.to_arviz(["log_likelihood", "log_prior", "posterior_predictive"])
    for name in ("posterior", "sample_stats", "log_likelihood", "log_prior", "posterior_predictive"):
        assert list(tree[name]["draw"].values) == list(range(0, 200, 2))
    np.testing.assert_allclose(tree.log_likelihood["y"], named[4].log_likelihood["y"][:, ::2])
    assert result.to_arviz("log_likelihood", thin=1).posterior.sizes["draw"] == 200


@pytest.mark.parametrize("linking", ["joint", "flexible"])
def test_power_scaling_finds_a_prior_that_matters(linking, device):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 2))
    y = rng.permuted(rng.normal(x @ [1.0, 1.0], 0.8).reshape(-1, 3), axis=1).ravel()
    scales = np.array([0.15, 10.0])
    data = ps.Data(x, y, np.arange(120) // 3)
    result = fit(known_noise(torch.tensor(scales)), data, ps.MCMC(400, 100), device, linking=linking)
    tree = result.to_arviz(["log_likelihood", "log_prior"])
    tight, loose = sensitivity(tree, "prior")["coef"].values
    assert tight > 0.2 and tight > 2 * loose and (sensitivity(tree, "likelihood")["coef"] > 0.05).all()
    if linking == "flexible":
        # Given a pairing the posterior is Normal, and the prior's power moves its mean by -V Λ m.
        coef = result.posterior["coef"]
        variance = np.linalg.inv(x.T @ x / 0.64 + np.diag(scales**-2))
        exact = -(variance @ (coef.mean((0, 1)) / scales**2))[0]
        terms = tree.log_prior["coef"].values
        moves = (coef[..., 0] - coef[..., 0].mean()) * (terms - terms.mean())
        stretch = float(result.fit.estimate.paired_sds["coef"][0]) ** 2 / variance[0, 0]  # by the sandwich
        assert abs(moves.mean() - stretch * exact) < 4.5 * moves.std() / 800**0.5


def test_a_fit_whose_draws_cannot_be_reweighted_has_no_log_prior(device):
    result = fit(ps.ShuffledRegression(), ps.Data(*simulate([2] * 10)), ps.EM(iterations=2, starts=1), device)
    with pytest.raises(ValueError, match="no log_prior: a point estimate"):
        result.to_arviz("log_prior")
