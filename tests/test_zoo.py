import ast
import dataclasses
import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyro
import pytest
import torch
from scipy import optimize, special, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression

import pyro_shuffle as ps

FOLDER = Path(__file__).parents[1] / "models"


def load(name):
    return SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py")))


@pytest.fixture
def run_script(device, monkeypatch, capsys):
    """Runs a model as a script, with some settings of its MCMC replaced. Gives its names, data and result."""
    fit = ps.fit

    def run(name, **settings):
        fits = []

        def short_fit(model, data, method=None, **options):
            assert options["device"] == str(device)
            fits.append((data, fit(model, data, dataclasses.replace(method or ps.MCMC(), **settings), **options)))
            return fits[-1][1]

        monkeypatch.setattr(ps, "fit", short_fit)
        monkeypatch.setattr("sys.argv", [name, "--device", str(device)])
        names = runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
        printed = capsys.readouterr().out
        assert all(word in printed for word in ("mean", "lower", "upper", "truth"))
        return SimpleNamespace(**names), *fits[0]

    return run


SHORT = {"draws": 200, "warmup": 100}


def weibull(y, eta, theta, x, extras):
    arguments = y[..., 0], theta[3], 0, np.exp(eta)
    return np.where(y[..., 1], stats.weibull_min.logpdf(*arguments), stats.weibull_min.logsf(*arguments))


def ordinal(y, eta, theta, x, extras):
    edges = np.r_[-np.inf, 0, theta[3:].cumsum(), np.inf]
    return np.log(special.expit(edges[y.astype(int) + 1] - eta) - special.expit(edges[y.astype(int)] - eta))


def mixed(y, eta, theta, x, extras):
    level, log_odds, log_rate = np.moveaxis(theta[:3] + x @ theta[3:9].reshape(2, 3), -1, 0)
    discrete = special.log_expit((2 * y[..., 1] - 1) * log_odds) + stats.poisson.logpmf(y[..., 2], np.exp(log_rate))
    return stats.norm.logpdf(y[..., 0], level, theta[9]) + discrete


# Each regression again, in SciPy: log p(y | eta) and the log prior, with theta in the order of the model's TRUTH.
REFERENCES = {
    "linear": (
        lambda y, eta, theta, x, extras: stats.norm.logpdf(y, eta, theta[4]),
        lambda theta: stats.norm.logpdf(theta, 0, 5).sum(),
    ),
    "logistic": (
        lambda y, eta, theta, x, extras: special.log_expit((2 * y - 1) * eta),
        lambda theta: stats.norm.logpdf(theta, 0, 2.5).sum(),
    ),
    "ordinal": (
        ordinal,
        lambda theta: stats.norm.logpdf(theta[:3], 0, [5, 2.5, 2.5]).sum() + stats.lognorm.logpdf(theta[3:], 1).sum(),
    ),
    "poisson_exposure": (
        lambda y, eta, theta, x, extras: stats.poisson.logpmf(y, extras["years"] * np.exp(eta)),
        lambda theta: stats.norm.logpdf(theta, 0, [2.5, 1, 1]).sum(),
    ),
    "robust": (
        lambda y, eta, theta, x, extras: stats.t.logpdf(y, 1 + theta[4], eta, theta[3]),
        lambda theta: stats.norm.logpdf(theta[:4], 0, 5).sum() + stats.gamma.logpdf(theta[4], 2, scale=10),
    ),
    "varying_noise": (
        lambda y, eta, theta, x, extras: stats.norm.logpdf(y, eta, theta[3] * np.exp(x @ theta[4:])),
        lambda theta: stats.norm.logpdf(theta, 0, [5, 5, 5, 5, 1, 1]).sum(),
    ),
    "censored": (
        weibull,
        lambda theta: stats.norm.logpdf(theta[:3], 0, [2.5, 1, 1]).sum() + stats.lognorm.logpdf(theta[3], 1),
    ),
    "mixed_outputs": (mixed, lambda theta: stats.norm.logpdf(theta, 0, [2.5] * 9 + [5]).sum()),
}


def posterior_by_enumeration(name, data, start, count=300):
    """Means, standard deviations and their effective sample size, by importance sampling over every matching."""
    log_likelihood, log_prior = REFERENCES[name]
    groups, size = data.num_groups, len(data) // data.num_groups
    x = data.x.double().numpy().reshape(groups, size, 1, -1)
    y = data.y.double().numpy().reshape(groups, 1, size, *data.y.shape[1:])
    extras = {key: value.double().numpy().reshape(groups, size, 1) for key, value in data.extras.items()}
    inputs = np.arange(size)
    matchings = np.array(list(itertools.permutations(inputs)))

    def loss(theta):
        pairs = log_likelihood(y, theta[0] + x @ theta[1 : 1 + x.shape[-1]], theta, x, extras)
        total = special.logsumexp(pairs[:, inputs, matchings].sum(-1), axis=1).sum() + log_prior(theta)
        return np.nan_to_num(-total, nan=np.inf)  # NaN where a scale is negative

    mode = optimize.minimize(loss, start, method="L-BFGS-B", bounds=np.sort(np.outer(start, [0.3, 3]))).x
    hessian = optimize.approx_fprime(mode, lambda theta: optimize.approx_fprime(theta, loss, 1e-4), 1e-4)
    proposal = stats.multivariate_t(mode, np.linalg.inv((hessian + hessian.T) / 2), df=10, seed=0)
    thetas = proposal.rvs(count)
    weights = special.softmax([-loss(theta) for theta in thetas] - proposal.logpdf(thetas))
    mean = weights @ thetas
    return mean, np.sqrt(weights @ (thetas - mean) ** 2), 1 / (weights @ weights)


@pytest.mark.parametrize("name", REFERENCES)
def test_a_regression_agrees_with_enumeration_and_with_the_truth(name, run_script):
    # Yes-or-no outputs say the least about the matching, so they mix the most slowly.
    program, data, result = run_script(name, **SHORT, thin=4 if name == "logistic" else 1)
    summary, truth = result.summary(), np.hstack([np.ravel(value) for value in program.TRUTH.values()])
    mean, sd, ess = posterior_by_enumeration(name, data, truth)
    assert ess > 100
    error = np.sqrt(1 / summary["ess"] + 1 / ess)  # of the two means' difference, in standard deviations
    np.testing.assert_array_less(sd, abs(truth) / 3)  # so that the data say something about each parameter
    np.testing.assert_array_less(abs(summary["mean"] - mean), 4 * error * sd)
    np.testing.assert_array_less(abs(np.log(summary["sd"] / sd)), 4 * error)
    np.testing.assert_array_less(abs(summary["mean"] - truth), 4 * sd)


def test_the_censored_distribution_predicts_whole_lifetimes(defaults):
    fn, reference = load("censored").CensoredWeibull(torch.tensor([3.0]), 1.5), stats.weibull_min(1.5, scale=3)
    scores = fn.log_prob(torch.tensor([[2.0, 1.0], [2.0, 0.0]]))
    np.testing.assert_allclose(scores.cpu(), [reference.logpdf(2), reference.logsf(2)])
    np.testing.assert_allclose(fn.mean.cpu(), [[reference.mean(), 1]])
    time, failed = fn.sample([2000])[:, 0].cpu().numpy().T
    assert failed.all() and stats.kstest(time, reference.cdf).pvalue > 1e-4


def test_wrong_links_recover_the_truth_with_calibrated_doubts(run_script):
    program, _, result = run_script("wrong_links", **SHORT, thin=1)
    summary, truth = result.summary(), np.hstack(list(program.TRUTH.values()))
    np.testing.assert_array_less(abs(summary["mean"] - truth), 4 * summary["sd"])
    np.testing.assert_array_less(summary["sd"][:4], abs(truth[:4]) / 25)  # so that a fifth too flat would fail
    table, owner = program.simulate()
    right, is_right = program.link_probabilities(result, table).to_numpy(), owner == table.index
    np.testing.assert_allclose(right[table["checked"]], 1)
    bins = np.digitize(right, [0.1, 0.5, 0.9])
    gaps, variances = np.bincount(bins, is_right - right), np.bincount(bins, right * (1 - right))
    np.testing.assert_array_less(abs(gaps), 4 * np.sqrt(variances))


def test_a_linkers_pairs_recover_the_truth_and_the_sharpness_of_the_odds(run_script):
    program, _, result = run_script("linker_pairs", **SHORT, thin=2)
    summary = result.summary(sites=[*program.TRUTH, "odds_power"])
    truth = np.hstack([*program.TRUTH.values(), 1 / 3])
    np.testing.assert_array_less(abs(summary["mean"] - truth), 4 * summary["sd"])
    np.testing.assert_array_less(summary["sd"], [0.04, 0.04, 0.04, 0.04, 0.1])


def test_cox_regression_with_wrong_links_gives_the_hazard_ratios_of_the_true_pairs(run_script):
    from lifelines import CoxPHFitter

    program, _, result = run_script("survival")
    summary = result.summary(sites="coef")
    paired, naive = (CoxPHFitter().fit(program.simulate(wrong=wrong), "days", "died") for wrong in (0, program.WRONG))
    np.testing.assert_array_less(abs(summary["mean"] - paired.params_.to_numpy()), 2.5 * summary["sd"])
    np.testing.assert_array_less(summary["sd"], abs(paired.params_.to_numpy()) / 4)
    truth = paired.params_["age"]
    assert abs(naive.params_["age"] - truth) > 4 * naive.standard_errors_["age"]
    assert abs(summary.loc["coef[age]", "mean"] - truth) < abs(naive.params_["age"] - truth)


def test_a_predictor_in_each_file_recovers_the_truth(run_script):
    program, _, result = run_script("both_files", draws=100, chains=2)
    summary = result.summary()
    np.testing.assert_array_less(abs(summary["mean"] - np.hstack(list(program.TRUTH.values()))), 4 * summary["sd"])
    assert summary["sd"].max() < 0.12


def test_a_linking_model_of_ones_own_gives_the_regression_of_the_true_pairs(run_script):
    program, data, result = run_script("own_linking", **SHORT, thin=1)
    owner = program.simulate()[1]
    price, takings = data.x[:, 0].double().numpy()[owner], data.y.double().numpy()
    paired, slope = stats.linregress(price, takings), result.summary().loc["coef[0]"]
    assert abs(slope["mean"] - paired.slope) < paired.stderr  # the pairs leave far less doubt than the sample does
    assert slope["sd"] == pytest.approx(paired.stderr, rel=0.3)
    best = result.matches().drop_duplicates("output")
    chances, is_right = best["probability"], owner[best["output"]] == best["input"]
    assert is_right.mean() > 0.7  # the price alone gives about 0.4
    assert abs((is_right - chances).sum()) < 4 * np.sqrt(2 * (chances * (1 - chances)).sum())  # errors come in twos


def test_random_features_recover_the_curve_and_approach_the_exact_process(run_script, device):
    program, _, result = run_script("gaussian_process", **SHORT, thin=1)
    x = np.linspace([-3], [3], 13)

    def moments(result):
        curves = result.posterior["weights"] @ program.features(torch.tensor(x)).numpy().T
        np.testing.assert_allclose(result.predict(x), curves.mean((0, 1)), atol=1e-6)
        return curves.mean((0, 1)), curves.std((0, 1))

    mean, sd = moments(result)
    np.testing.assert_array_less(abs(mean - program.curve(x)), 4 * sd)
    assert sd.max() < program.SIGMA / 2

    paired = program.simulate(group_size=1)
    result = program.fit(paired, str(device))
    exact = GaussianProcessRegressor(
        program.AMPLITUDE**2 * RBF(program.LENGTH), alpha=np.mean(result.posterior["sigma"] ** 2), optimizer=None
    )
    (mean, sd), expected = moments(result), exact.fit(paired.x.double(), paired.y).predict(x, return_std=True)
    # 800 draws leave standard errors of about 0.04 sd and 3%. The rest allows for the finite sum.
    np.testing.assert_array_less(abs(mean - expected[0]), sd / 2)
    np.testing.assert_allclose(sd, expected[1], rtol=0.2)


def test_random_effects_recover_the_truth_and_each_area(run_script):
    program, _, result = run_script("random_effects", **SHORT, thin=1)
    summary, effects = result.summary(), program.true_effects()
    np.testing.assert_array_less(abs(summary["mean"] - np.hstack([*program.TRUTH.values(), effects])), 4 * summary.sd)
    # An area's level is known far better than the intercept and the effect that add up to it.
    levels = result.posterior["intercept"][..., None] + result.posterior["effect"]
    predicted = result.predict(np.zeros((program.AREAS, 2)), extras={"area": np.arange(program.AREAS)})
    np.testing.assert_allclose(predicted, levels.mean((0, 1)), atol=1e-6)
    assert levels.std((0, 1)).max() < program.TRUTH["area_sd"] / 3
    scores = (predicted - program.TRUTH["intercept"] - effects) / levels.std((0, 1))
    assert 1e-4 < stats.chi2.cdf(scores @ scores, program.AREAS) < 1 - 1e-4


def test_the_horseshoe_keeps_large_coefficients_and_shrinks_the_rest(run_script):
    program, data, result = run_script("sparse", draws=500, warmup=100, thin=3)
    assert not any("HMC" in step.update for step in result.plan.steps)
    for site, truth in program.TRUTH.items():
        draws = result.posterior[site]
        np.testing.assert_array_less(abs(draws.mean((0, 1)) - truth), 4 * draws.std((0, 1)))
    # Where the truth is zero, its error is below the standard error of least squares with the true pairs.
    truth, x = np.array(program.TRUTH["coef"]), data.x.numpy()
    variances = program.TRUTH["sigma"] ** 2 * np.linalg.inv(x.T @ x).diagonal()
    assert np.mean(result.posterior["coef"].mean((0, 1))[truth == 0] ** 2) < variances[truth == 0].mean() / 2


def test_two_gamma_sites_make_a_half_cauchy(defaults):
    with pyro.plate("draws", 2000):
        draws = load("sparse").half_cauchy("scale", 0.05)
    assert stats.kstest(draws.cpu(), stats.halfcauchy(scale=0.05).cdf).pvalue > 1e-4


def test_the_network_classifies_as_well_as_a_linear_classifier_with_the_true_labels(device):
    program = load("digits_cnn")
    data, images, digits = program.load()
    with torch.random.fork_rng():
        probabilities = program.fit(data, device).predict(images)
    assert probabilities.shape == (len(digits), 10)
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)

    def hits(train):
        classifier = LogisticRegression(max_iter=1000).fit(train.x.flatten(1), train.y.argmax(1))
        return classifier.predict(images.flatten(1)) == digits

    paired = program.load(group_size=1)[0]
    assert torch.equal(paired.x, data.x)
    right = (probabilities.argmax(1) == digits).astype(float)
    over_paired, over_ignored = right - hits(paired), right - hits(data)
    assert over_paired.mean() >= -4 * stats.sem(over_paired)
    assert over_ignored.mean() > 4 * stats.sem(over_ignored)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_a_model_is_listed_and_uses_only_public_names(path):
    assert f"({path.name})" in (FOLDER / "README.md").read_text(encoding="utf-8")
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("pyro_shuffle")
        if isinstance(node, ast.Attribute):
            assert node.attr == "__init__" or not node.attr.startswith("_")
            assert getattr(node.value, "id", None) != "ps" or node.attr in ps.__all__


def test_a_formula_recovers_the_slope_and_the_clinics_spreads(run_script):
    program, _, result = run_script("formula", **SHORT)
    found = result.summary().loc[list(program.TRUTH)]
    np.testing.assert_array_less(abs(found["mean"] - list(program.TRUTH.values())), 3 * found["sd"])
    assert found["sd"].max() < 0.25
