"""Each finding fires on a case built to deserve it, and stays silent on its sound twin."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from reference import fit, simulate
from scipy import stats

import pyro_shuffle as ps
from pyro_shuffle.diagnostics.chains import chain_findings

SHORT = ps.MCMC(300, 100, thin=1)


def codes(model, data, method, device, linking=None, seed=0):
    """The fit's findings, each of which must have been raised once."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = fit(model, data, method, device, seed, linking=linking)
    raised = [warning.message for warning in caught if warning.category is ps.FitWarning]
    assert [(warning.code, str(warning)) for warning in raised] == [(one.code, str(one)) for one in result.diagnose()]
    assert all(one.code in repr(result) for one in result.diagnose())
    return {finding.code: finding.message for finding in result.diagnose()}


def grouped(x, y, size, seed=0):
    y = np.random.default_rng(seed).permuted(y.reshape(-1, size), axis=1).ravel()
    return ps.Data(x.reshape(len(y), -1), y, np.arange(len(y)) // size)


@pytest.mark.parametrize(("linking", "method"), [(None, ps.MCMC()), ("joint", SHORT)], ids=["default", "joint"])
@pytest.mark.parametrize("likelihood", ["normal", "poisson", "bernoulli"])
def test_a_sound_fit_has_no_finding(likelihood, linking, method, device):
    x, y, groups = simulate([3, 4, 1] * 25, likelihood)
    y = np.where(np.arange(len(y)) % 17 == 0, np.nan, y)
    assert codes(ps.ShuffledRegression(likelihood=likelihood), ps.Data(x, y, groups), method, device, linking) == {}


@pytest.mark.parametrize("size", [120, 3])
def test_one_group_with_symmetric_inputs_is_unidentified(size, device):
    rng = np.random.default_rng(0)
    x = stats.norm.ppf((rng.permutation(120) + 0.5) / 120)
    data = grouped(x, rng.normal(2 * x, 0.4), size)
    for linking, method in ((None, ps.MCMC(50, 30, thin=1)), ("joint", SHORT)):
        found = codes(ps.ShuffledRegression(), data, method, device, linking)
        assert ("coef[0]" in found.get("unidentified", "")) == (size == 120), linking
    assert ("modes" in codes(ps.ShuffledRegression(), data, ps.SSEM(), device)) == (size == 120)


@pytest.mark.parametrize("method", [SHORT, ps.SSEM()], ids=["MCMC", "SSEM"])
def test_a_line_through_a_curve_in_large_groups_is_a_misfit(method, device):
    rng = np.random.default_rng(0)
    x = rng.gamma(5, size=480)
    data = grouped(x, 40 * np.exp(-x / 4) * rng.lognormal(0, 0.1, 480), 16)
    assert "whatever their matching" in codes(ps.ShuffledRegression(), data, method, device, "joint")["misfit"]


def test_a_slope_that_the_group_means_deny_is_a_misfit(device):
    """The wrong sign reproduces the outputs' distribution, so only the means can tell."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    model = ps.ShuffledRegression(priors={"coef": -1.0, "sigma": 0.5})
    assert "group means" in codes(model, grouped(x, rng.normal(x, 0.5), 4), ps.MCMC(60, 40), device, "joint")["misfit"]


def test_overdispersed_counts_are_a_misfit_but_rounding_is_not(device):
    x, y, groups = simulate([4] * 80, "negative_binomial", concentration=0.7)
    assert "misfit" in codes(ps.ShuffledRegression(likelihood="poisson"), ps.Data(x, y, groups), ps.EM("exact"), device)
    x, y, groups = simulate([4] * 80)
    assert codes(ps.ShuffledRegression(), ps.Data(x, y.round(1), groups), ps.EM("exact"), device) == {}


@pytest.mark.parametrize("size", [2, 16, 32])
@pytest.mark.parametrize("method", [ps.EM("sparse"), ps.SSEM(candidates="adjacent", epochs=20)], ids=["EM", "SSEM"])
def test_the_papers_candidates_hold_too_little_in_large_groups(size, method, device):
    data = ps.Data(*simulate([size] * (512 // size)))
    assert ("candidates" in codes(ps.ShuffledRegression(), data, method, device)) == (size > 2)


def test_far_too_few_draws(device):
    data = ps.Data(*simulate([8] * 20))
    found = codes(ps.ShuffledRegression(), data, ps.MCMC(12, 10), device, "joint")
    assert "Raise `draws`" in found["ess"] and "rhat" in found and "modes" not in found
    assert "Raise `draws`" in codes(ps.ShuffledRegression(), data, ps.MCMC(12, 10), device)["ess"]


class Stuck(ps.kernels.HMC):
    """Leaves the first chain's sites away from the others'."""

    def __call__(self, state, generator):
        moved, info = super().__call__(state, generator)
        return moved._replace(point=torch.cat([0 * state.point[:1], moved.point[1:]])), info


class Frozen(ps.kernels.Swaps):
    def __call__(self, state, generator):
        return state, {}


def test_a_stuck_chain(device):
    method = ps.MCMC(100, 60, kernels=[ps.kernels.Swaps(), Stuck()], thin=1)
    assert {"modes", "rhat"} <= codes(ps.ShuffledRegression(), ps.Data(*simulate([2] * 60)), method, device).keys()


def test_matchings_that_do_not_mix_are_seen_when_the_parameters_do(device):
    model = ps.ShuffledRegression(priors={"coef": 0.0})  # so that the matching affects nothing else
    method = ps.MCMC(80, 20, kernels=[Frozen(), ps.kernels.Conjugate()], thin=1)
    for seed in range(6):  # the sums that show it are random, and none may be blind
        assert "matching" in codes(model, ps.Data(*simulate([4] * 30)), method, device, seed=seed)["rhat"]


def test_divergences(device):
    def funnel(data):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 4.0))
        w = pyro.sample("w", dist.Normal(0.0, scale).expand([2]).to_event(1))
        ps.shuffled("y", dist.Normal(1e-3 * data.x @ w, 1.0), data)

    x, y, _ = simulate([1] * 5)
    method = ps.MCMC(100, 60, kernels=[ps.kernels.HMC(target_accept=0.3, max_steps=8)], thin=1)
    assert "target_accept" in codes(funnel, ps.Data.paired(x, y), method, device)["divergences"]


def test_limits_that_shaped_the_result(device):
    data = ps.Data(*simulate([12] * 16))
    assert "too narrow" in codes(ps.ShuffledRegression(), data, ps.SVI(steps=50), device)["approximate"]
    assert "iterations" in codes(ps.ShuffledRegression(), data, ps.EM("exact", iterations=2), device)["truncation"]


def test_drifting_chains_are_not_called_modes():
    noise = np.random.default_rng(0).normal(size=(4, 200, 1))
    apart, drift = 10.0 * np.arange(4)[:, None, None], np.linspace(0, 9, 200)[:, None]
    assert [finding.code for finding in chain_findings(["w"], noise + apart)][:2] == ["modes", "rhat"]
    assert chain_findings(["w"], noise + 2 * apart + drift)[0].code == "rhat"


def test_the_paired_spread_is_the_closed_form(device):
    x, y, groups = simulate([8] * 30)
    model = ps.ShuffledRegression(priors={"coef": dist.Normal(0.0, 1.0), "intercept": 0.5, "sigma": 0.5})
    result = fit(model, ps.Data(x, y, groups), ps.MCMC(400, 100), device, linking="joint")
    spread = result.shuffle_cost().spread
    assert list(spread.index) == ["coef[0]", "coef[1]"] and spread["ratio"].max() > 1.1
    exact = np.sqrt(np.linalg.inv(x.T @ x / 0.25 + np.eye(2)).diagonal())
    np.testing.assert_allclose(spread["paired_sd"], exact, rtol=4.5 / np.sqrt(2 * 960))


def test_the_count_of_reidentified_rows_is_what_an_attempt_achieves(device):
    rng = np.random.default_rng(0)
    x = rng.normal(size=1200)
    y = rng.normal(3 * x).round()  # with ties
    data = grouped(x, y, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        result = ps.fit(ps.ShuffledRegression(), data, ps.EM("exact"), 0, device, progress=False)
    table, cost = result.matches(), result.shuffle_cost()
    table["value"] = data.y.numpy()[table["output"]]
    guesses = table.groupby(["input", "value"])["probability"].sum().unstack().idxmax(axis=1)
    assert abs(cost.reidentified - (guesses == y).sum()) < 4.5 * np.sqrt(1200 / 2)
    assert cost.by_chance == pytest.approx(stats.mode(y.reshape(-1, 4), axis=1).count.sum())
    assert cost.spread is None and cost.by_chance < cost.reidentified and 0 < cost.sure < cost.reidentified
    assert "of 1,200 rows" in repr(cost)


def test_svi_that_stopped_early_says_so(device):
    x, y, groups = simulate([2] * 60)
    found = [codes(ps.ShuffledRegression(), ps.Data(x, y, groups), ps.SVI(steps=steps), device) for steps in (20, 300)]
    assert "has not reached its optimum" in found[0]["truncation"] and found[1] == {}
