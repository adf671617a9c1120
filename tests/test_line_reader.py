"""Users' own linear models in the fused sweep, against a closed form, and those that only look linear."""

import itertools
from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from quadrature import Mismatch, assert_frequencies, assert_means, matchings, sample, updates
from reference import members, on_device
from scipy import special, stats

import pyro_shuffle as ps
from pyro_shuffle.engines.general import GeneralEngine
from pyro_shuffle.infer.mcmc.kernels.fused_linear import LineSweep
from pyro_shuffle.infer.mcmc.kernels.repeats import Repeats
from pyro_shuffle.ops import _line_numba
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.target import Target

GROUPS = np.array([0, 1, 0, 2, 1, 0, 3, 1, 3])
CROSSING = np.array([0, 0, 1, 1, 2, 2, 0, 1, 2])  # the fourth level has no row
X = np.array([0.3, 1.8, 1.6, 2.3, 0.8, 2.4, 2.9, 2.6, 1.1])
Y = 3 * np.array([1.6, 0.2, -0.3, 2.9, 1.2, 0.9, 0.2, 0.6, -1.8])
SHIFT = np.roll(X, 1)


def data_on(device):
    return on_device(device, X[:, None], Y, GROUPS, crossing=CROSSING, shift=SHIFT)


def line(data):
    slope = pyro.sample("slope", dist.Normal(0.5, 1.5))
    return slope * data.x[:, 0] + data.extras["shift"], pyro.sample("level", dist.Normal(-1.0, 2.0))


def noise():
    return pyro.sample("precision", dist.Gamma(4.0, 20.0)).rsqrt()


def plain(data):
    mean, level = line(data)
    ps.shuffled("y", dist.Normal(mean + level, noise()), data)


def scaled_intercepts(data):
    mean, level = line(data)
    tau = pyro.sample("tau", dist.HalfNormal(2.0))
    with pyro.plate("groups", 4):  # the name of the plate that `shuffled` makes
        effect = pyro.deterministic("effect", tau * pyro.sample("z", dist.Normal(0.0, 1.0)), event_dim=0)
    ps.shuffled("y", dist.Normal(mean + level + effect[data.groups], noise()), data)


def centred_slopes(data):
    mean, level = line(data)
    tau = pyro.deterministic("tau", pyro.sample("variance", dist.InverseGamma(3.0, 2.0)).sqrt())
    own = pyro.sample("own", dist.Normal(0.3 + level / 2, tau).expand([4]).to_event(1))
    pyro.deterministic("effect", own - 0.3 - level / 2)
    mean = mean + level + own[data.extras["crossing"].long()] * (data.x[:, 0] - 1)
    ps.shuffled("y", dist.Normal(mean, noise()), data)


# The mean is offset + slope x + level a + effects b. Each case gives the offset, a, b, and the log prior of τ.
CASES = {
    plain: (SHIFT, np.ones(9), np.zeros((9, 4)), stats.halfnorm.logpdf),
    scaled_intercepts: (SHIFT, np.ones(9), np.eye(4)[GROUPS], stats.halfnorm(scale=2).logpdf),
    centred_slopes: (
        SHIFT + 0.3 * (X - 1),
        1 + (X - 1) / 2,
        np.eye(4)[CROSSING] * (X - 1)[:, None],
        lambda tau: stats.invgamma(3, scale=2).logpdf(tau**2) + np.log(tau),
    ),
}


@cache
def exact(model):
    """The posterior means of the Normal sites, of their squares and of the log scales; and the pairs' chances."""
    offset, of_level, of_effects, log_prior = CASES[model]
    design = np.c_[X, of_level, of_effects]
    centre = np.array([0.5, -1, 0, 0, 0, 0])
    inputs = np.concatenate(members(GROUPS))
    orders = itertools.product(*map(itertools.permutations, members(GROUPS)))
    tables = np.array([np.concatenate(order) for order in orders])[:, inputs.argsort()]
    residuals = Y[tables] - offset - design @ centre
    log_weights, moments = [], []
    for log_precision, log_tau in itertools.product(np.linspace(-5, 0.5, 23), np.linspace(-9, 2.5, 47)):
        prior = np.diag([1.5**2, 2.0**2, *[np.exp(2 * log_tau)] * 4])
        covariance = design @ prior @ design.T + np.exp(-log_precision) * np.eye(9)
        gain = np.linalg.solve(covariance, design @ prior)
        means = centre + residuals @ gain
        scales = np.tile([log_precision, log_tau], (len(means), 1))
        moments.append(np.c_[means, means**2 + np.diag(prior - prior @ design.T @ gain), scales])
        of_scales = stats.gamma.logpdf(np.exp(log_precision), 4, scale=1 / 20) + log_precision
        of_scales += log_prior(np.exp(log_tau)) + log_tau
        log_weights.append(stats.multivariate_normal.logpdf(residuals, cov=covariance) + of_scales)
    weights = special.softmax(log_weights)
    links = np.tensordot(weights.sum(0), tables[..., None] == np.arange(9), 1)
    return np.tensordot(weights, moments, 2), links


def check(model, device):
    result = sample(model, data_on(device), device, draws=200)
    draws = result.posterior
    normals = np.dstack([draws["slope"], draws["level"], draws.get("effect", np.zeros((32, 200, 4)))])
    features = np.dstack(
        [normals, normals**2, np.log(draws["precision"]), np.log(draws.get("tau", draws["precision"]))]
    )
    expected, links = exact(model)
    kept = [0, 1, 6, 7, 12] if model is plain else slice(None)
    units = np.repeat([3, 9, 1], [6, 6, 2])
    assert_means((features / units)[..., kept], (expected / units)[kept], precision=0.1)
    assert_frequencies(matchings(result)[..., None] == np.arange(9), links.ravel())
    assert ("fused" in updates(result)["slope"]) == (device.type == "cpu")


@pytest.mark.parametrize("turns", [1, 11])
@pytest.mark.parametrize("model", CASES, ids=lambda model: model.__name__)
def test_a_users_line_follows_its_closed_form(model, turns, device, monkeypatch):
    monkeypatch.setattr(Repeats, "_best", lambda *_: turns)
    check(model, device)


@pytest.mark.parametrize("fault", ["within", "sizes", "keep_their_outputs"])
def test_a_fault_in_the_effects_draws_is_noticed(fault, cpu, monkeypatch):
    sweep = _line_numba.sweep

    def faulty(values, before, design, levels, layout, pace, *rest):
        if fault == "keep_their_outputs":
            levels, pace = levels._replace(keep_their_outputs=True), pace._replace(sweeps=11)
        else:
            levels = levels._replace(**{fault: 1.5 * getattr(levels, fault)})
        return sweep(values, before, design, levels, layout, pace, *rest)

    monkeypatch.setattr(_line_numba, "sweep", faulty)
    with pytest.raises(Mismatch):
        check(centred_slopes, cpu)


def almost_linear(change):
    def model(data):
        slope = pyro.sample("slope", dist.Normal(0.0, 30.0))
        tau = pyro.sample("tau", dist.HalfNormal(2.0))
        sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
        effects = pyro.sample("effects", dist.Normal(0.0, tau).expand([4]).to_event(1))
        parts = {"slope": slope, "effect": effects[data.groups], "sigma": sigma}
        parts |= change(parts | {"effects": effects, "tau": tau, "data": data})
        ps.shuffled("y", dist.Normal(parts["slope"] * data.x[:, 0] + parts["effect"], parts["sigma"]), data)

    return model


def penalty(parts):
    pyro.factor("penalty", -parts["effects"].sum().square())
    return {}


CHANGES = {
    "a size": lambda parts: {"slope": parts["slope"].abs()},
    "a far cap": lambda parts: {"slope": parts["slope"].clamp(max=20.0)},
    "a product": lambda parts: {"slope": parts["slope"] * (1 + parts["effect"])},
    "two effects in a row": lambda parts: {"effect": parts["effect"] + parts["effects"].roll(1)[parts["data"].groups]},
    "effects that sum to zero": lambda parts: {"effect": parts["effect"] - parts["effects"].mean()},
    "a floor on the noise": lambda parts: {"sigma": parts["sigma"] + 0.1},
    "noise that follows the effects": lambda parts: {"sigma": parts["sigma"] * parts["tau"]},
    "a factor": penalty,
}


@pytest.mark.parametrize("change", [None, *CHANGES])
def test_a_model_that_is_not_quite_linear_takes_the_general_kernels(change, device, monkeypatch):
    monkeypatch.setattr(GeneralEngine, "may_have_modes", lambda *_: False)
    result = sample(almost_linear(CHANGES.get(change, lambda _: {})), data_on(device), device, draws=1, warmup=0)
    assert ("fused" in str(result.plan)) == (change is None and device.type == "cpu")
    assert "begun again" not in str(result.plan)


def test_a_line_in_awkward_units_and_single_precision(device):
    rng = np.random.default_rng(0)
    x = 2000 + 10 * rng.normal(size=200)
    y = 3e4 * (x - 2000) + 1e5 * rng.normal(size=200)
    design = np.c_[x, np.ones(200)]
    covariance = np.linalg.inv(design.T @ design / 1e10 + np.diag([1e-12, 1e-18]))

    def model(data):
        weights = pyro.sample("weights", dist.Normal(0.0, torch.tensor([1e6, 1e9])).to_event(1))
        ps.shuffled("y", dist.Normal(weights[0] * data.x[:, 0] + weights[1], 1e5), data)

    for dtype in ("float64", "float32"):
        data = on_device(device, x[:, None].astype(dtype), y.astype(dtype), np.arange(200))
        draws = sample(model, data, device, chains=16, warmup=200).posterior["weights"]
        scores = (draws - covariance @ design.T @ y / 1e10) / np.sqrt(np.diag(covariance))
        assert_means(np.dstack([scores, scores**2]), np.array([0, 0, 1, 1]), precision=0.15)


@pytest.mark.parametrize("has_levels", [False, True])
def test_a_timestamp_beside_an_intercept(has_levels, cpu, monkeypatch):
    rng = np.random.default_rng(0)
    x, error = rng.normal(size=(2, 2000))
    level = np.arange(2000) % 10
    y = x + 0.01 * (error + has_levels * rng.normal(size=10)[level])
    design = np.c_[x, np.eye(10)[level] if has_levels else np.ones(2000)]

    def model(data):
        mean = pyro.sample("slope", dist.Normal(0.0, 1e3)) * data.x[:, 0] + pyro.sample("a", dist.Normal(0.0, 1e10))
        if has_levels:
            tau = pyro.sample("tau", dist.HalfNormal(1.0))
            mean = mean + pyro.sample("u", dist.Normal(0.0, tau).expand([10]).to_event(1))[data.extras["level"].long()]
        ps.shuffled("y", dist.Normal(mean, 0.01), data)

    data = on_device(cpu, 1.7e9 + 3000 * x[:, None], y, np.arange(2000), level=level)
    monkeypatch.setattr(GeneralEngine, "may_have_modes", lambda *_: False)
    result = sample(model, data, cpu, chains=16, warmup=20)
    scores = (3000 * result.posterior["slope"] - np.linalg.lstsq(design, y)[0][0]) * np.sqrt(2000 * x.var()) / 0.01
    assert "fused" in updates(result)["slope"]
    assert_means(np.dstack([scores, scores**2]), np.array([0, 1]), precision=0.15)


@pytest.mark.parametrize("change", [None, "a factor", "a prior that follows the noise"])
def test_many_rows_in_single_precision_do_not_hide_the_priors(change, cpu):
    x, error = np.random.default_rng(0).normal(size=(2, 50_000)).astype("float32")

    def model(data):
        sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
        spare = pyro.sample("spare", dist.Normal(0.0, sigma if change == "a prior that follows the noise" else 1.0))
        if change == "a factor":
            pyro.factor("tilt", spare / 4)
        ps.shuffled("y", dist.Normal(pyro.sample("slope", dist.Normal(0.0, 2.0)) * data.x[:, 0], sigma), data)

    rows = on_device(cpu, x[:, None], x + error, np.arange(len(x))).rows
    with isolated(rows, 0):
        target = Target.unchecked(model, rows)
        state = State(target.first_point(0.0)[None], rows.groups.any_matching[None])
        assert (LineSweep.qualifying(Density(target), state) is None) == (change is not None)
