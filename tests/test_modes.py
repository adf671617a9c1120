"""Posteriors with several modes, against quadrature."""

import itertools
import signal
import warnings

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from quadrature import Mismatch, assert_means, sample
from reference import fit, members, shuffle
from scipy import special, stats

import pyro_shuffle as ps
from pyro_shuffle.infer.mcmc.sampler import Sampler
from pyro_shuffle.infer.search.modes import Modes

NOISE = 0.5
GRID = np.linspace(-3, 4, 1401)
SHORT = ps.MCMC(100, 80, thin=1)


def grouped(x, y, size):
    groups = np.arange(len(y)) // size
    return ps.Data(x.reshape(len(y), -1), shuffle(y, groups, np.random.default_rng(1)), groups)


def line(rows, size, slope=2.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=rows)
    return grouped(x, rng.normal(slope * x, NOISE), size)


def with_slope(slope, centre=0.0):
    def model(data):
        ps.shuffled("y", dist.Normal(slope(pyro.sample("w", dist.Normal(centre, 1.0))) * data.x[:, 0], NOISE), data)

    return model


def lopsided(w):
    """It is 2 on either side of 0, and is five times as steep on the left."""
    return (w / 2).exp() / 2 + (-2.5 * w).exp() / 2


def log_permanents(scores):
    """Of (..., K, K), by sums over the subsets of the outputs."""
    size = scores.shape[-1]
    sums = {(): 0.0}
    for row in range(size):
        sums = {
            used: np.logaddexp.reduce(
                [sums[used[:k] + used[k + 1 :]] + scores[..., row, j] for k, j in enumerate(used)]
            )
            for used in itertools.combinations(range(size), row + 1)
        }
    return sums[tuple(range(size))]


def exact_weights(data, slope, centre=0.0, grid=GRID):
    x, y = np.asarray(data.x)[:, 0], np.asarray(data.y)
    slopes = slope(torch.tensor(grid)).numpy()[:, None, None]
    total = stats.norm.logpdf(grid, centre)
    for rows in members(np.asarray(data.groups)):
        total = total + log_permanents(stats.norm.logpdf(y[rows], slopes * x[rows, None], NOISE))
    return special.softmax(total)


def check(result, weights, border=0.0, grid=GRID):
    """Each mode has its share, and within each the draws have their place and spread."""
    sides = [grid < border, grid >= border]
    means = [np.average(grid, weights=weights * side) for side in sides]
    sds = [
        np.average((grid - mean) ** 2, weights=weights * side) ** 0.5 for mean, side in zip(means, sides, strict=True)
    ]

    def features(w):
        bumps = [
            np.exp(-(((w - mean) / sd - shift) ** 2) / 2)
            for mean, sd in zip(means, sds, strict=True)
            for shift in (-1, 1)
        ]
        return np.stack([w < border, *bumps], -1)

    assert_means(features(result.posterior["w"]), weights @ features(grid))


def codes(result):
    return {finding.code for finding in result.diagnose()}


def quietly(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        return fit(*arguments, **options)


@pytest.mark.parametrize(("rows", "size"), [(30, 1), (3, 1), (60, 3), (12, 12)])
def test_modes_of_unequal_mass_and_width(device, rows, size):
    """On three rows their tails meet. A group of 12 is too large to be summed out."""
    data = line(rows, size, slope=2.0 if rows > 3 else 3.0)
    grid = GRID if size < 12 else GRID[::4]
    weights = exact_weights(data, lopsided, 1.5, grid)
    assert 0.03 < weights[grid < 0.5].sum() < 0.4
    result = sample(with_slope(lopsided, 1.5), data, device, chains=16, draws=120)
    assert "jumps between 2 peaks" in str(result.plan) and "modes" not in codes(result)
    check(result, weights, 0.5, grid)
    assert np.array_equal(result.history["mode"] == 1, result.posterior["w"].ravel() < 0.5) or rows == 3


def test_jumps_that_ignore_the_widths_are_caught(device, monkeypatch):
    monkeypatch.setattr(Modes, "log_volumes", property(lambda modes: 0 * modes.log_masses))
    data = line(30, 1)
    with pytest.raises(Mismatch):
        result = sample(with_slope(lopsided, 1.5), data, device, chains=16, draws=120)
        check(result, exact_weights(data, lopsided, 1.5), 0.5)


def test_a_sign_that_one_large_group_leaves_open(device):
    """With kernels that cannot cross by themselves."""
    data = line(12, 12)
    weights = exact_weights(data, torch.clone, 0.2, GRID[::4])
    assert 0.05 < weights[GRID[::4] < 0].sum() < 0.95
    kernels = [ps.kernels.HMC(), ps.kernels.Swaps()]
    result = sample(with_slope(torch.clone, 0.2), data, device, kernels, chains=16, draws=200)
    assert "carry the matching" in str(result.plan)
    check(result, weights, grid=GRID[::4])


def test_modes_that_a_discrete_site_parts(device):
    def model(data):
        sign = 2 * pyro.sample("sign", dist.Bernoulli(0.3)) - 1
        ps.shuffled("y", dist.Normal(sign * pyro.sample("w", dist.Normal(0.3, 1.0)) * data.x[:, 0], NOISE), data)

    data = line(30, 1)
    x, y = np.asarray(data.x)[:, 0], np.asarray(data.y)
    fits = stats.norm.logpdf(y, abs(GRID)[:, None] * x, NOISE).sum(1)
    weights = special.softmax(fits + stats.norm.logpdf(GRID, 0.3) + np.log(np.where(GRID > 0, 0.3, 0.7)))
    check(sample(model, data, device, chains=16), weights)


def test_a_funnel_is_no_mode_and_hides_none(device):
    def model(data):
        tau = pyro.sample("tau", dist.HalfCauchy(1.0))
        levels = pyro.sample("levels", dist.Normal(0.0, tau).expand([6]).to_event(1))
        slope = pyro.sample("w", dist.Normal(0.2, 1.0)) ** 2
        ps.shuffled("y", dist.Normal(levels[data.x[:, 1].long()] + slope * data.x[:, 0], NOISE), data)

    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=60), np.arange(60) % 6]
    result = sample(model, grouped(x, rng.normal(2 * x[:, 0] + x[:, 1] / 2 - 1, NOISE), 1), device, chains=16)
    w = result.posterior["w"]
    assert "found 2 modes" in str(result.plan) and "modes" not in codes(result)
    assert_means(w > 0, special.expit(2 * 0.2 * abs(w)).mean())  # the two signs differ only in their prior


@pytest.mark.parametrize(("level", "centre"), [(4.0, -1.5), (-1.3, -1.0)])
def test_each_mode_is_weighed_at_a_scale_of_its_own(device, level, centre):
    """The effects are far larger in one mode than in the other, so at any one `tau` a mode seems to be empty."""
    rng = np.random.default_rng(0)
    group = np.arange(48) % 8
    x, side = rng.normal(size=48), 2.0 * (group % 2) - 1
    y = rng.normal(2 * x + (level + 2**0.5) * side, NOISE)
    prior = stats.halfcauchy(scale=1.0 if level > 0 else 0.1)

    def model(data):
        tau = pyro.sample("tau", dist.HalfCauchy(prior.kwds["scale"]))
        effects = pyro.sample("effects", dist.Normal(0.0, tau).expand([8]).to_event(1))
        w = pyro.sample("w", dist.Normal(centre, 1.0))
        ps.shuffled(
            "y", dist.Normal(w**2 * data.x[:, 0] + w * data.x[:, 1] + effects[data.x[:, 2].long()], NOISE), data
        )

    residuals = y - GRID[:, None] ** 2 * x - GRID[:, None] * side
    scores = [
        stats.multivariate_normal(cov=NOISE**2 * np.eye(48) + tau**2 * (group[:, None] == group)).logpdf(residuals)
        + np.log(tau * prior.pdf(tau))
        for tau in np.exp(np.linspace(-6, 4, 60))
    ]
    exact = special.softmax(scores + stats.norm.logpdf(GRID, centre))[:, GRID < 0].sum()
    assert 0.1 < exact < 0.9
    result = sample(model, grouped(np.c_[x, side, group], y, 1), device, chains=16, draws=150)
    assert_means(result.posterior["w"] < 0, exact, precision=0.05)


def test_peaks_that_no_valley_parts_are_one_mode(device):
    """The slope wavers about 2, so each sign has two peaks."""
    model = with_slope(lambda w: 2 + (w**2 - 2) ** 3 - 0.3 * (w**2 - 2) + 0.2 * (w**2 - 2).abs())
    result = quietly(model, line(30, 1), ps.MCMC(60, 60, thin=1), device)
    assert "found 2 modes" in str(result.plan) and "modes" not in codes(result)


def test_a_change_point_that_has_no_gradient(device):
    """Chains that start in the middle settle on the later step, which holds a thousandth of the posterior."""

    def model(data):
        before, after = pyro.sample("levels", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
        is_after = data.x[:, 0] > pyro.sample("change", dist.Uniform(0.0, 1.0))
        ps.shuffled("y", dist.Normal(torch.where(is_after, after, before), 0.3), data)

    x = np.linspace(0, 1, 60)
    y = np.random.default_rng(0).normal(1.0 * (x > 0.25) + (x > 0.76), 0.3)
    change = quietly(model, grouped(x, y, 1), SHORT, device).posterior["change"]
    assert (change < 0.5).mean() > 0.4 and (change < 0.3).mean(1).max() > 0.9


@pytest.mark.parametrize(("prior", "size"), [(dist.Normal(0.0, 0.7), 1), (dist.Laplace(0.0, 0.1), 2)])
def test_a_line_whose_prior_conflicts_with_its_data(device, prior, size):
    """The mode near the prior, where the noise explains all, is over 100 nats lighter than the one near the data."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 3))
    data = grouped(x, rng.normal(x @ [8, -9, 5], 0.01), size)
    result = quietly(ps.ShuffledRegression(priors={"coef": prior}), data, SHORT, device, linking="joint")
    assert np.allclose(result.posterior["coef"], [8, -9, 5], atol=0.05)


def test_a_mixture_as_the_built_in_lines_prior(device):
    spreads = np.array([0.01, 2.0])
    prior = dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Normal(0.0, torch.tensor(spreads)))
    data = line(30, 1, slope=0.35)
    grid = np.linspace(-1, 1.5, 2501)
    fits = stats.norm.logpdf(np.asarray(data.y), grid[:, None] * np.asarray(data.x)[:, 0], NOISE).sum(1)
    weights = special.softmax(fits + np.log(stats.norm.pdf(grid[:, None], 0, spreads).sum(1)))
    model = ps.ShuffledRegression(priors={"coef": prior, "intercept": 0.0, "sigma": NOISE})
    coef = sample(model, data, device, chains=16, draws=200).posterior["coef"]
    assert_means(abs(coef) < 0.04, weights[abs(grid) < 0.04].sum(), precision=0.05)


def test_nuts_across_the_border_of_two_modes(device):
    data = line(3, 1, slope=3.0)
    result = sample(with_slope(lopsided, 1.5), data, device, [ps.kernels.NUTS()], chains=16, draws=120)
    assert "scaled to each mode" in str(result.plan)
    check(result, exact_weights(data, lopsided, 1.5), 0.5)


def wave(data):
    frequency = pyro.sample("frequency", dist.Uniform(0.0, 10.0))
    height = pyro.sample("height", dist.Normal(0.0, 1000.0)).exp()
    noise = pyro.sample("precision", dist.Gamma(0.001, 0.001)).rsqrt()
    ps.shuffled("y", dist.Normal(height * (frequency * data.x[:, 0]).sin(), noise), data)


def wave_data(size=1):
    rng = np.random.default_rng(0)
    times = rng.uniform(0, 6, 80)
    return grouped(times, rng.normal(1.5 * np.sin(8.3 * times), 0.3), size)


@pytest.mark.parametrize("method", [SHORT, ps.EM("exact"), ps.SSEM(epochs=40), ps.SVI(steps=60, draws=40)])
def test_lesser_modes_trap_nothing_and_raise_nothing(device, method):
    result = quietly(wave, wave_data(2), method, device)
    assert np.allclose(result.posterior["frequency"], 8.3, atol=0.1) and "modes" not in codes(result)


def test_chains_leave_a_lesser_mode_that_they_are_started_in(device):
    method = ps.MCMC(50, 80, thin=1, init={"frequency": 2.0, "height": -2.0, "precision": 1.0})
    assert np.allclose(quietly(wave, wave_data(), method, device).posterior["frequency"], 8.3, atol=0.1)


@pytest.mark.parametrize("method", [ps.EM("exact"), ps.SSEM(epochs=20), ps.SVI(steps=40, draws=40)])
def test_a_method_that_describes_one_mode_takes_the_best_and_names_the_other(device, method):
    result = quietly(with_slope(torch.square, -0.1), line(40, 2), method, device)
    (message,) = [finding.message for finding in result.diagnose() if finding.code == "modes"]
    assert result.posterior["w"].mean() < -1 and "2 modes, with w near -1.4" in message


def test_modes_that_no_jump_joins_raise_a_finding(device, monkeypatch):
    monkeypatch.setattr("pyro_shuffle.infer.mcmc.kernels.modes.ModeJumps._mapped", lambda self, points, *peaks: points)
    for chains in (1, 4):
        result = quietly(with_slope(torch.square), line(30, 1), ps.MCMC(60, 40, chains, thin=1), device)
        assert ["never moved" in found.message for found in result.diagnose() if found.code == "modes"] == [True]


def test_pyros_driver_jumps_and_warns_if_it_cannot(monkeypatch):
    def signs():
        driver = pyro.infer.MCMC(ps.kernels.PyroKernel(with_slope(torch.square)), 60, 30, disable_progbar=True)
        driver.run(line(30, 1))
        return set(driver.get_samples()["w"].sign().tolist())

    with warnings.catch_warnings(action="error", category=ps.FitWarning):
        assert signs() == {-1, 1}
    monkeypatch.setattr("pyro_shuffle.infer.mcmc.kernels.modes.ModeJumps._mapped", lambda self, points, *peaks: points)
    with pytest.warns(ps.FitWarning, match="never moved"):
        signs()


def test_chains_start_apart_where_the_sites_are_too_large_to_search(device):
    def model(data):
        v = pyro.sample("v", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(data.x)):
            z = pyro.sample("z", dist.Normal(v * data.x[:, 0], 0.2))
        ps.shuffled("y", dist.Normal(pyro.sample("w", dist.Normal(0.0, 1.0)) * z, NOISE), data)

    result = quietly(model, line(40, 1), ps.MCMC(60, 60, thin=1), device)
    assert set(np.sign(result.posterior["w"].mean(1))) == {-1, 1} and {"modes", "rhat"} & codes(result)


def test_modes_beyond_counting_raise_a_finding_and_get_no_jumps(device):
    def network(data):
        a, b, c = (pyro.sample(name, dist.Normal(0.0, 1.0).expand([5]).to_event(1)) for name in "abc")
        ps.shuffled("y", dist.Normal((data.x * a + b).tanh() @ c, 0.1), data)

    x = np.linspace(-2, 2, 60)
    result = quietly(network, grouped(x, np.sin(2 * x), 1), ps.MCMC(4, 4), device)
    assert "jumps" not in str(result.plan)
    assert any("too many to weigh" in found.message for found in result.diagnose() if found.code == "modes")


def test_the_second_stage_weighs_them(device):
    result = quietly(with_slope(torch.square, 0.3), line(60, 2), ps.MCMC(400), device, linking="flexible")
    w = result.posterior["w"]
    assert abs((w > 0).mean() - special.expit(2 * 0.3 * abs(w)).mean()) < 0.07
    assert abs(w).std() < 0.06 and "modes" not in codes(result)


def test_the_second_stage_keeps_a_mode_that_its_first_pairing_rules_out(device):
    """Either input may matter. Each group has a twin in which they trade places, so the odds are even."""

    def model(data):
        w = pyro.sample("w", dist.Normal(0.0, 2.0))
        ps.shuffled("y", dist.Normal(w.relu() * data.x[:, 0] + (-w).relu() * data.x[:, 1], 0.5), data)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 2))
    data = grouped(np.r_[x, x[:, ::-1]], np.tile(rng.normal(x.sum(1)), 2), 4)
    result = quietly(model, data, ps.MCMC(400), device, linking="flexible")
    assert abs((result.posterior["w"] > 0).mean() - 0.5) < 0.15


def test_each_mode_is_spread_as_survey_weights_require(device):
    """The rows are noisier than the model says, so its own spread is half of the sandwich's."""
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=400), rng.uniform(1, 3, 400)
    y = rng.normal(2 * x, 2 * NOISE)
    table = pd.DataFrame({"x": x, "y": y, "weight": weights})
    data = ps.Data.from_tables(table, target="y", features="x", weights="weight", paired=True)
    w = quietly(with_slope(torch.square, 0.1), data, ps.MCMC(400, 80, thin=1), device).posterior["w"]
    information = weights @ x**2
    slope = weights @ (x * y) / information
    spread = np.linalg.norm(weights * x * (y - slope * x)) / information
    assert np.allclose([(w[w > 0] ** 2).std(), (w[w < 0] ** 2).std()], spread, rtol=0.2)


def test_the_sweep_on_a_linkers_pairs_weighs_them(device):
    data = line(40, 1)
    people, answers = pd.DataFrame({"x": np.asarray(data.x)[:, 0]}), pd.DataFrame({"y": np.asarray(data.y)})
    pairs = pd.Series(0.95, pd.MultiIndex.from_arrays([people.index, answers.index]))
    data = ps.Data.from_pairs(people, answers, pairs, target="y", features="x")
    w = quietly(with_slope(torch.square, 0.3), data, SHORT, device, linking="joint").posterior["w"]
    assert abs((w > 0).mean() - special.expit(2 * 0.3 * abs(w)).mean()) < 0.12


def test_jumps_resume_from_a_checkpoint_and_are_saved(device, tmp_path, monkeypatch):
    model = with_slope(torch.square)

    def run(**options):
        return quietly(model, line(30, 3), ps.MCMC(30, 30, thin=1), device, **options)

    def until_stopped(sampler, step, advance=Sampler.advance):
        if step == 20:
            signal.raise_signal(signal.SIGINT)
        advance(sampler, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sampler, "advance", until_stopped)
        run(checkpoint=tmp_path / "run")
    resumed = run(checkpoint=tmp_path / "run")
    assert "resumed" in str(resumed.plan) and np.array_equal(resumed.posterior["w"], run().posterior["w"])
    resumed.save(tmp_path / "fit.nc")
    assert set(ps.load(tmp_path / "fit.nc", model).history["mode"]) == {0, 1}


def test_the_built_in_line_and_its_kin_are_not_searched(device):
    data = line(30, 1)
    plain = ps.ShuffledRegression(priors={"coef": dist.Laplace(0.0, 1.0)})
    heavy = ps.ShuffledRegression(priors={"coef": dist.Cauchy(0.0, 0.01)})
    for model, is_searched in [(plain, False), (heavy, True)]:
        assert ("searches from the prior" in str(quietly(model, data, ps.EM(), device).plan)) == is_searched
