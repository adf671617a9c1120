"""What a result of MCMC offers, and what `ps.fit` promises of it."""

import itertools
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from quadrature import REAL, Exact, assert_frequencies, assert_means, matchings, sample, updates
from reference import array, enumerate_group, fit, frequency_p_value, members, on_device, simulate
from scipy import signal, special, stats

import pyro_shuffle as ps
from pyro_shuffle.diagnostics.chains import chain_findings
from pyro_shuffle.infer.estimate import Estimate
from pyro_shuffle.infer.mcmc import convergence, record
from pyro_shuffle.infer.mcmc.kernels.summed import SummedHMC
from pyro_shuffle.matching import probabilities

GROUPS = np.array(list("abaacbab"))
X = np.array([-1.2, 0.3, 0.1, 0.8, -0.7, 0.9, 1.4, 1.1])
Y = np.array([1.6, 0.2, -0.3, 1.9, 0.1, 0.9, 0.2, 1.7])
INPUTS, OUTPUTS = pd.Index([f"x{i}" for i in range(8)]), pd.Index([f"y{i}" for i in range(8)])
NEW = np.array([[-2.0], [0.0], [3.0]])
MODEL = ps.ShuffledRegression(priors={"coef": dist.Normal(0.5, 0.5), "intercept": dist.Normal(0.0, 1.0), "sigma": 0.7})
normal = stats.norm.logpdf


def program(coef, intercept):
    return normal(coef, 0.5, 0.5) + normal(intercept), lambda i, j: normal(Y[j], intercept + coef * X[i], 0.7)


@pytest.fixture(scope="module")
def exact():
    return Exact(program, GROUPS, 41, coef=REAL, intercept=REAL)


@pytest.fixture(scope="module")
def result(device):
    data = ps.Data(pd.DataFrame({"dose": X}, INPUTS), pd.Series(Y, OUTPUTS), GROUPS)
    return sample(MODEL, data, device, draws=150)


@pytest.fixture(scope="module")
def paired(device):
    """A fit whose draws are independent, and the mean and deviation of its posterior at NEW."""
    design, new = np.c_[X, np.ones(8)], np.c_[NEW, np.ones(3)]
    covariance = np.linalg.inv(design.T @ design / 0.49 + np.diag([4, 1]))
    mean = covariance @ (design.T @ Y / 0.49 + [2, 0])
    return sample(MODEL, ps.Data.paired(X[:, None], Y), device, warmup=5), new @ mean, new @ covariance @ new.T


def test_the_posterior_the_summary_and_the_history(result, exact):
    assert {name: value.shape for name, value in result.posterior.items()} == {
        "coef": (32, 150, 1),
        "intercept": (32, 150),
        "sigma": (32, 150),
    }
    summary = result.summary(prob=0.8)
    assert list(summary.index) == ["coef[dose]", "intercept", "sigma"]
    assert list(summary.columns) == ["mean", "sd", "lower", "upper", "ess", "r_hat"]
    for row, name in zip(summary.itertuples(), exact.sites, strict=False):
        moments, draws = exact.moments(name), result.posterior[name]
        assert abs(row.mean - moments.mean) < 4.5 * moments.sd / np.sqrt(row.ess) and row.r_hat < 1.05
        assert row.sd == pytest.approx(moments.sd, rel=4.5 / np.sqrt(row.ess))
        assert [(draws < end).mean() for end in (row.lower, row.upper)] == pytest.approx([0.1, 0.9], abs=1e-3)
    assert summary.loc["sigma", ["ess", "r_hat"]].isna().all()
    assert result.history.index.names == ["chain", "draw"] and len(result.history) == 32 * 150


@pytest.mark.parametrize("rho", [-0.3, 0.0, 0.5, 0.9])
def test_ess_and_rhat_of_autoregressive_draws(rho):
    draws = signal.lfilter([1], [1, -rho], np.random.default_rng(0).normal(size=(4, 2200, 20)), axis=1)[:, 200:]
    rhat, ess = convergence.rhat_and_ess(np.exp(draws))
    assert ess.mean() == pytest.approx(8000 * (1 - rho) / (1 + rho), rel=4.5 * ess.std() / ess.mean() / 20**0.5 + 0.02)
    assert abs(rhat - 1).max() < 0.05 and chain_findings(["w"] * 20, draws) == []


@pytest.mark.parametrize("fault", ["location", "scale", "trend", "stuck"])
def test_rhat_notices_chains_that_disagree(fault):
    draws, odd = np.random.default_rng(0).normal(size=(4, 500)), np.array([[1], [0], [0], [0]])
    faulty = {"location": draws + odd, "scale": draws * 4.0**odd, "trend": draws + np.linspace(0, 2, 500)}
    found = chain_findings(["fine", "bad"], np.stack([draws, faulty.get(fault, odd + 0 * draws)], 2))
    assert any(finding.code == "rhat" and "for bad" in finding.message for finding in found)


def test_predictions_equal_the_closed_form(paired):
    result, mean, covariance = paired
    assert (abs(result.predict(NEW) - mean) < 4.5 * np.sqrt(covariance.diagonal() / 3200)).all()
    for noise, prob in itertools.product([False, True], [0.5, 0.9]):
        ends = stats.norm.cdf(
            result.predict_interval(NEW, prob, noise), mean, np.sqrt(covariance.diagonal() + 0.49 * noise)
        )
        tail = (1 - prob) / 2
        assert abs(ends - [[tail], [1 - tail]]).max() < 4.5 * np.sqrt(tail * (1 - tail) / 2500)


@pytest.mark.parametrize("n", [1000, 5000])
def test_predictive_draws_are_joint_over_the_rows(n, paired):
    result, mean, covariance = paired
    draws = result.predict_draws(NEW, n)
    white = np.linalg.solve(np.linalg.cholesky(covariance + 0.49 * np.eye(3)), (draws - mean).T)
    assert draws.shape == (n, 3) and len(np.unique(draws)) == draws.size
    assert abs(white.mean(1)).max() < 4.5 / np.sqrt(min(n, 2500))
    assert abs(np.cov(white) - np.eye(3)).max() < 4.5 * np.sqrt(2 / min(n, 2500))
    np.testing.assert_array_equal(result.predict_draws(NEW, n), draws)


def test_prediction_for_no_rows_and_bad_settings(paired):
    result = paired[0]
    assert result.predict(NEW[:0]).shape == result.predict_interval(NEW[:0])[0].shape == (0,)
    assert result.predict_draws(NEW[:0], 3).shape == (3, 0)
    with pytest.raises(ValueError, match="prob is 90"):
        result.predict_interval(NEW, 90)
    with pytest.raises(ValueError, match="n is 0"):
        result.linkages(0)


def test_matches_are_averaged_over_the_posterior(result, exact):
    table, drawn = result.matches(), matchings(result)
    inputs, outputs = INPUTS.get_indexer(table["input"]), OUTPUTS.get_indexer(table["output"])
    assert len(table) == 16 + 9 + 1 and (table["group"] == GROUPS[outputs]).all()
    np.testing.assert_allclose(table["probability"], (drawn[..., inputs] == outputs).mean((0, 1)))
    assert_frequencies(drawn[..., inputs] == outputs, exact.links()[inputs, outputs])
    assert result.matches(top=1).equals(table.groupby("output").head(1).reset_index(drop=True))


def as_matchings(table):
    """(n, N): each input's output."""
    return np.argsort(INPUTS.get_indexer(table["input"]).reshape(-1, 8), 1)


@pytest.mark.parametrize(("stored", "n"), [("all", 1500), ("few", 4000), ("few, by swaps", 100)])
def test_linkages_follow_the_posterior(n, stored, result, exact, monkeypatch):
    if stored != "all":  # ten draws, each of which gives many linkages
        states = ps.kernels.State(*(part[-10:] for part in result.fit.estimate.states))
        monkeypatch.setattr(result.fit, "estimate", replace(result.fit.estimate, states=states))
        monkeypatch.setattr("pyro_shuffle.matching.limits.REPEATEDLY", 12 if stored == "few" else 0)
    table = result.linkages(n)
    assert list(table.columns) == ["draw", "output", "input"] and list(table["output"]) == list(OUTPUTS) * n
    assert list(table["draw"]) == list(np.repeat(np.arange(n), 8))
    coef, intercept = (result.posterior[name][-10:, -1].ravel() for name in ("coef", "intercept"))
    weights = np.full(10, 0.1)
    if stored == "all":
        coef, intercept, weights = exact.values["coef"], exact.values["intercept"], exact.weights
    pair = program(coef, intercept)[1]
    pairs = np.array([[pair(i, j) for j in range(8)] for i in range(8)])
    for rows in members(GROUPS)[:2]:
        support, scores = enumerate_group(pairs, rows)
        assert frequency_p_value(as_matchings(table)[:, rows], support, special.softmax(scores, 0) @ weights) > 1e-4


def test_the_best_linkage_has_the_most_correct_links(result):
    table, probabilities = result.matches(), np.zeros((8, 8))
    probabilities[INPUTS.get_indexer(table["input"]), OUTPUTS.get_indexer(table["output"])] = table["probability"]
    (best,) = as_matchings(result.linkages())
    for rows in members(GROUPS):
        support, scores = enumerate_group(probabilities, rows)
        assert list(best[rows]) == list(support[scores.argmax()])


def test_the_best_linkage_counts_no_partner_as_one_answer_and_missing_outputs_as_none(device):
    rng = np.random.default_rng(0)
    sizes = [(2, 5), (5, 2), (3, 4), (4, 3)] * 20
    xs, ys = ([rng.normal(size=(size[side], 1)) for size in sizes] for side in (0, 1))
    model = ps.ShuffledRegression(priors={"coef": 1.0, "intercept": 0.0, "sigma": 0.7})
    result = sample(model, ps.Data.from_sets(xs, [y[:, 0] for y in ys]), device, chains=4, warmup=0)
    table, best = result.matches().fillna(-1), result.linkages().fillna(-1)
    assert list(best["output"]) == list(range(280)) and best["input"][best["input"] >= 0].is_unique
    found = table.merge(best).groupby("group")["probability"].sum()
    for group, part in table.groupby("group"):
        gains = part.pivot(index="output", columns="input", values="probability").fillna(-np.inf)
        inputs = [*gains.columns.drop(-1, errors="ignore"), *[-1] * (sizes[group][1] - sizes[group][0])]
        orders = np.array(list(itertools.permutations(gains.columns.get_indexer(inputs), len(gains))))
        assert found[group] >= gains.to_numpy()[np.arange(len(gains)), orders].sum(1).max() - 1e-5


def test_linkages_and_intervals_of_a_point_estimate(device):
    result = fit(MODEL, ps.Data(pd.DataFrame(X, INPUTS), pd.Series(Y, OUTPUTS), GROUPS), ps.EM("exact"), device)
    coef, intercept = (result.posterior[name].item() for name in ("coef", "intercept"))
    rows = members(GROUPS)[0]
    support, scores = enumerate_group(normal(Y, intercept + coef * X[:, None], 0.7), rows)
    assert frequency_p_value(as_matchings(result.linkages(3000))[:, rows], support, special.softmax(scores)) > 1e-4
    ends = stats.norm.cdf(result.predict_interval(NEW), intercept + coef * NEW[:, 0], 0.7)
    assert abs(ends - [[0.05], [0.95]]).max() < 4.5 * np.sqrt(0.05 * 0.95 / 4000)
    with pytest.raises(ValueError, match="no interval for the mean"):
        result.predict_interval(NEW, noise=False)


def test_running_counts_keep_each_outputs_likeliest_inputs(device):
    groups, rng = (
        on_device(device, np.zeros((300, 1)), np.arange(300.0), np.zeros(300)).rows.groups,
        np.random.default_rng(0),
    )
    counts = probabilities.PairCounts(groups)
    counts._kept = 16
    # Half of the draws are the identity, a quarter a rotation, and the rest anything.
    drawn = np.array([np.roll(np.arange(300), i % 4 // 2) if i % 4 < 3 else rng.permutation(300) for i in range(400)])
    for part in torch.as_tensor(drawn, device=device).split(4):
        counts.add(part)
        assert len(counts.state.codes) + 300 * len(counts.state.waiting) <= 2 * 16 * 300
    outputs, inputs, frequencies = map(array, counts.pairs())
    true = (drawn[:, inputs] == outputs).mean(0)
    assert (frequencies <= true + 1e-12).all() and (true > 0.2).sum() == 600
    np.testing.assert_array_equal(frequencies[true > 0.2], true[true > 0.2])


def with_row_values(data):
    w = pyro.sample("w", dist.Normal(0.0, 1.0))
    mean = pyro.deterministic("mean", w * data.x[:, 0])
    pyro.deterministic("signal", mean.var())
    ps.shuffled("y", dist.Normal(mean, 1.0), data)


def with_a_summary(data):
    mean = pyro.sample("w", dist.Normal(0.0, 1.0)) * data.x[:, 0]
    pyro.deterministic("signal", mean.var())
    ps.shuffled("y", dist.Normal(mean, 1.0), data)


@pytest.mark.parametrize("model", [with_row_values, with_a_summary])
@pytest.mark.parametrize("method", ["MCMC", "EM"])
@pytest.mark.filterwarnings(r"ignore:\[candidates\]")
def test_a_deterministic_site_sees_all_the_rows(model, method, device):
    data = ps.Data(X[:, None], Y, GROUPS)
    result = (
        fit(model, data, ps.EM("wta"), device) if method == "EM" else sample(model, data, device, chains=2, draws=5)
    )
    np.testing.assert_allclose(result.posterior["signal"], result.posterior["w"] ** 2 * X.var(ddof=1))


def stored_numbers(value):
    if isinstance(value, torch.Tensor):
        return value.numel()
    if isinstance(value, Estimate):
        value = tuple(vars(value).values())
    return sum(map(stored_numbers, value)) if isinstance(value, tuple) else 0


def test_what_is_stored_does_not_grow_with_draws_times_rows(device, monkeypatch):
    monkeypatch.setattr(record, "_KEPT_ENTRIES", 5000)
    x, y, groups = simulate([2] * 200)
    few, many = (sample(with_row_values, ps.Data(x, y, groups), device, chains=2, draws=n, warmup=5) for n in (40, 200))
    assert stored_numbers(many.fit.estimate) - stored_numbers(few.fit.estimate) < 160 * 2 * 3 + 400
    assert list(many.posterior) == ["w"] and "leaves out mean, signal" in str(many.plan)
    assert many.linkages(30)["draw"].nunique() == 30 and many.predict(x).shape == (400,)


def test_a_few_sweeps_of_one_group_of_100_000_rows(device):
    rng = np.random.default_rng(0)
    x = rng.exponential(size=100_000)
    y = rng.permutation(2 * x + 0.1 * rng.normal(size=len(x)))
    model = ps.ShuffledRegression(priors={"coef": dist.Normal(2.0, 1.0), "intercept": 0.0, "sigma": 0.1})
    result = sample(model, ps.Data(x[:, None], y, np.zeros(len(x))), device, chains=1, draws=3, warmup=2)
    assert "swaps" in updates(result)["y_matching"] and "compiled graph" in str(result.plan)
    assert 1.5 < result.posterior["coef"].mean() < 2.1
    assert result.linkages(1)["input"].is_unique and len(result.matches(top=1)) == len(x)


class Interrupt(ps.kernels.Swaps):
    calls = 0

    def __call__(self, state, generator):
        self.calls += 1
        if self.calls > 17:
            raise KeyboardInterrupt
        return super().__call__(state, generator)


def test_ctrl_c_returns_the_draws_so_far(device):
    data, kernels = ps.Data(X[:, None], Y, GROUPS), [ps.kernels.Conjugate(), Interrupt()]
    with pytest.warns(ps.FitWarning) as caught:
        cut = fit(MODEL, data, ps.MCMC(100, 5, 2, kernels, thin=1), device)
    assert "holds 12 of 100 draws" in str(caught[0].message)
    whole = sample(MODEL, data, device, kernels, chains=2, draws=12, warmup=5)
    np.testing.assert_array_equal(cut.posterior["coef"], whole.posterior["coef"])
    assert cut.matches().equals(whole.matches()) and cut.history.equals(whole.history)
    with pytest.raises(KeyboardInterrupt):
        fit(MODEL, data, ps.MCMC(100, 50, 2, kernels), device)


@pytest.mark.parametrize(("draws", "message"), [(1, "too few draws"), (20, "effective sample size")])
def test_too_few_draws_are_warned_of(draws, message, device):
    with pytest.warns(ps.FitWarning) as caught:
        result = fit(MODEL, ps.Data(X[:, None], Y, GROUPS), ps.MCMC(draws, 0, 1), device)
    assert any(message in str(warning.message) for warning in caught) and len(result.summary()) == 3


@pytest.mark.parametrize(("linking", "name"), [(None, "MCMC in two stages"), ("joint", "MCMC")])
def test_the_default_method_is_mcmc_and_raises_no_warning(linking, name, device):
    x, y, groups = simulate([3] * 15)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ps.FitWarning)
        result = fit(MODEL, ps.Data(x[:, :1], y, groups), None, device, linking=linking)
    assert result.plan.method.startswith(f"{name}: 4 chain(s) of 1000 draws")
    assert result.summary()["ess"].min() > 400


@pytest.mark.parametrize("kernels", ["fused", "general", "summed"])
def test_units_and_precision_do_not_matter(kernels, device, monkeypatch, request):
    if kernels != "fused":
        request.getfixturevalue("unfused")
    if kernels == "general":
        monkeypatch.setattr(SummedHMC, "suits", lambda target: False)
    x, y, groups = simulate([4, 1, 3, 2] * 10)
    scale, shift = np.array([1e6, 1e-3]), np.array([0.0, 2.0])
    cases = [(x, y), (x * scale + shift, 1e3 * y - 5e3), (torch.tensor(x).float(), torch.tensor(y).float())]
    results = [sample(ps.ShuffledRegression(), ps.Data(*case, groups), device, chains=16, draws=60) for case in cases]
    plain, other, single = (np.dstack([r.posterior[name] for name in ("coef", "intercept", "sigma")]) for r in results)
    other[..., 2] += other[..., :2] @ shift + 5e3
    assert_means(other * np.r_[scale, 1, 1] / 1e3 - plain, 0.0, floor=1e-6)
    assert_means(single - plain, 0.0)
    expected = "summed out" if kernels == "summed" and device.type == "cpu" else "conjugate"
    assert single.dtype == np.float32 and all(expected in updates(result)["coef"] for result in results)


def test_a_value_derived_from_per_row_sites_outlives_them(device, monkeypatch):
    def model(data):
        with pyro.plate("rows", len(data)):
            on = pyro.sample("on", dist.Bernoulli(1e-3))
        pyro.deterministic("any", on.amax())  # which is 0 on any rows at the start
        ps.shuffled("y", dist.Normal(9 * on, 1.0), data)

    monkeypatch.setattr(record, "_KEPT_ENTRIES", 100)
    result = sample(model, ps.Data.paired(X[:, None], np.r_[9.0, Y[1:]]), device, chains=2, draws=20, warmup=5)
    assert list(result.posterior) == ["any"] and result.posterior["any"].shape == (2, 20)
    assert result.posterior["any"].all() and "leaves out on:" in str(result.plan)
    with pytest.raises(TypeError, match=r"summary\(sites="):
        result.summary("any")
