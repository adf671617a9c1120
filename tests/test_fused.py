"""The fused CPU sweeps against the exact posterior, and the models that they must leave to the general kernels."""

import re

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from factor_prior import assert_agree, weighted
from quadrature import POSITIVE, REAL, Exact, Mismatch, matchings, sample, updates
from reference import on_device, placed, seeded
from scipy import linalg, special, stats

import pyro_shuffle as ps
from pyro_shuffle.infer.mcmc.convergence import rhat_and_ess
from pyro_shuffle.infer.mcmc.kernels import fused, fused_linear, fused_network
from pyro_shuffle.infer.mcmc.kernels.repeats import Repeats
from pyro_shuffle.models.regressors import Linear
from pyro_shuffle.ops import _line_numba, _network_numba, _trajectory_numba
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.target import Target

GROUPS = np.array([0, 1, 0, 2, 1, 0, 3, 1, 4, 3, 0, 0])  # of 5, 3, 1, 2 and 1 rows
X = np.array([-1.2, 0.3, 0.1, 0.8, -0.7, 0.9, 1.4, 1.1, 1.8, -0.4, -1.0, 0.5]) + 1.5
Y = np.array([1.6, 0.2, -0.3, 1.9, 1.7, 0.9, 0.2, 0.6, 2.8, 2.5, -0.6, 2.1])
ROWS = np.arange(len(X))
normal = stats.norm.logpdf


def assert_fused(result, device, expected=True):
    """A GPU has no fused kernels, so there these tests check the general ones."""
    assert ("fused" in updates(result)["coef"]) == (expected and device.type == "cpu")


def check_line(device, groups=GROUPS, sigma=0.8, log_prior=None, is_fused=True, kind=POSITIVE):
    """Normal priors in the data's units, which tie the standardised intercept to the slope."""

    def program(coef, level, sigma=sigma):
        prior = normal(coef, 0.5, 0.4) + normal(level - coef * X.mean(), -0.5, 0.6)
        prior = prior + (0 if log_prior is None else log_prior(sigma))
        return prior, lambda i, j: normal(Y[j], level + coef * (X[i] - X.mean()), sigma)

    priors = {"coef": dist.Normal(0.5, 0.4), "intercept": dist.Normal(-0.5, 0.6), "sigma": sigma}
    result = sample(ps.ShuffledRegression(priors=priors), on_device(device, X[:, None], Y, groups), device, draws=200)
    result.posterior["level"] = result.posterior["intercept"] + X.mean() * result.posterior["coef"][..., 0]
    assert_fused(result, device, is_fused)
    Exact(program, groups, coef=REAL, level=REAL, **({} if log_prior is None else {"sigma": kind})).check(result)


@pytest.mark.parametrize("groups", [GROUPS, ROWS // 2, ROWS], ids=["mixed", "pairs", "paired"])
def test_a_line_with_fixed_noise(groups, device):
    check_line(device, groups)


SIGMAS = {
    "half-Cauchy": (dist.HalfCauchy(0.5), stats.halfcauchy(scale=0.5)),
    "stronger than the data": (dist.LogNormal(-0.5, 0.12), stats.lognorm(0.12, scale=np.exp(-0.5))),
}
SMALLER = np.minimum(GROUPS + 5 * (ROWS > 9), 5)


@pytest.mark.parametrize("case", SIGMAS)
def test_a_swapped_prior_on_sigma(case, device):
    check_line(device, SMALLER, SIGMAS[case][0], SIGMAS[case][1].logpdf)


def test_a_bounded_prior_on_sigma_takes_the_general_kernels(device):
    between = (
        lambda u: 0.5 + special.expit(u) / 2,
        lambda u: stats.logistic.pdf(u),
        lambda s: special.logit(2 * s - 1),
    )
    check_line(device, SMALLER, dist.Uniform(0.5, 1.0), np.zeros_like, is_fused=False, kind=between)


def test_two_correlated_inputs_in_single_precision(device):
    x = np.c_[X, 100 * (X + np.roll(X, 2))]

    def program(coef_0, coef_1, level):
        coef = np.c_[coef_0, coef_1 / 100]
        prior = normal(coef, 0, 2.5 * Y.std() / x.std(0)).sum(1) + normal(level, Y.mean(), 2.5 * Y.std())
        return prior, lambda i, j: normal(Y[j], level + coef @ (x[i] - x.mean(0)), 1.2)

    data = on_device(device, x.astype("float32"), Y.astype("float32"), ROWS // 2)
    result = sample(ps.ShuffledRegression(priors={"sigma": 1.2}), data, device, draws=200)
    draws = result.posterior
    draws["level"], draws["coef"] = draws["intercept"] + draws["coef"] @ x.mean(0), draws["coef"] * [1, 100]
    assert_fused(result, device)
    Exact(program, ROWS // 2, 35, coef_0=REAL, coef_1=REAL, level=REAL).check(result)


def test_a_drawn_pairing_may_give_one_output_to_several_inputs(cpu):
    data = placed(ps.Data.paired(X[:, None], Y), cpu)
    model = ps.ShuffledRegression(priors={"coef": dist.Normal(0.0, 1e3), "sigma": 1e-3})
    table = ROWS // 3 * 2
    with isolated(data.rows, 0):
        target = Target.unchecked(model, data.rows)
        state = ps.kernels.State(target.first_point(0.0)[None], torch.tensor(table)[None])
        kernel = fused_linear.LineSweep.qualifying(ps.kernels.Density(target), state)
        kernel.setup(kernel.density, state, 0)
        drawn = target.run(kernel(state, torch.Generator())[0].point[0]).values
    assert float(drawn["coef"]) == pytest.approx(np.polyfit(X, Y[table], 1)[0], abs=2e-3)


def repeating(monkeypatch, count):
    monkeypatch.setattr(Repeats, "_best", lambda *_: count)


def test_many_sweeps_in_a_call(cpu, monkeypatch):
    repeating(monkeypatch, 9)
    check_line(cpu, SMALLER, dist.HalfCauchy(0.5), SIGMAS["half-Cauchy"][1].logpdf)


def with_a_fault(monkeypatch, fault):
    """The compiled sweep gets the arguments that `fault` makes of its design, levels and layout."""
    sweep = _line_numba.sweep
    monkeypatch.setattr(_line_numba, "sweep", lambda *given: sweep(*given[:2], *fault(*given[2:5]), *given[5:]))


FAULTS = {
    "outputs": lambda design, levels, layout: (design, levels, layout._replace(values=1.2 * layout.values)),
    "sigma": lambda design, *rest: (design._replace(sigma_prior=3 * design.sigma_prior), *rest),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_linear_sweep_is_noticed(fault, cpu, monkeypatch):
    with_a_fault(monkeypatch, FAULTS[fault])
    with pytest.raises(Mismatch):
        check_line(cpu, SMALLER, dist.HalfCauchy(0.5), SIGMAS["half-Cauchy"][1].logpdf)


def test_calls_grow_longer_only_where_the_matching_drags(cpu):
    rng = np.random.default_rng(seeded(0))
    x = rng.normal(size=(600, 2))
    y = rng.normal(x.sum(1), 1.5)
    turns = {}
    for size in (2, 50):
        data = ps.Data(x, rng.permuted(y.reshape(-1, size), axis=1).ravel(), np.arange(600) // size)
        result = sample(ps.ShuffledRegression(), data, cpu, chains=4, draws=200, warmup=200)
        turns[size] = int(re.search(r"\d+", updates(result)["y_matching"])[0])
        assert rhat_and_ess(result.posterior["coef"])[1].min() > 120
    assert turns[2] < 20 < turns[50]


def test_calls_grow_shorter_again_once_the_chains_have_arrived():
    draws = np.random.default_rng(seeded(0)).normal(size=(200, 4, 6))
    draws[:12] += np.linspace(20, 0, 12)[:, None, None]
    repeats, counts = Repeats(), []
    for calls, values in enumerate(draws, 1):
        repeats.observe(values, 2000, calls, len(draws))
        counts.append(repeats.count)
    assert counts[12] > 7 and counts[-1] <= 3


BENT_X = np.array([[-1.5, 2.0], [-0.6, 5.0], [0.1, 1.0], [0.7, 4.0], [1.6, 3.0]])
BENT_WARP = np.array([[0.0, 1.0], [-2.5, 0.0], [0.8, 0.0], [-1.5, 0.0], [0.1, 1.0]])  # of the first column only
BENT_Y, BENT_GROUPS = np.array([-1.0, 1.2, 2.0, 1.5, -0.4]), np.array([0, 1, 1, 2, 3])


def check_network(device, monkeypatch):
    monkeypatch.setattr("pyro_shuffle.engines.network._START_STEPS", 10)
    u, y = stats.zscore(BENT_X), stats.zscore(BENT_Y)
    bent = stats.zmap(np.c_[0.8 * np.arcsinh(10 * BENT_X[:, 0] + 15) - 2.5, BENT_X[:, 1]], BENT_X)

    def curve(weight, bias, out, coef, level):
        return (np.tanh(bent @ weight + bias[..., None, :]) @ out[..., None])[..., 0] + coef @ u.T + level[..., None]

    def features(weight, bias, out, coef, level, first, last, sigma, swapped):
        means = curve(weight, bias, out, coef, level)
        found = {f"mean {i}": np.tanh(means[..., i]) for i in range(5)} | {"swapped": swapped}
        sizes = {"bias": bias, "out": out, "coef": coef, "level": level[..., None], "last variance": last[..., None]}
        sizes |= {f"weight {i}": weight[..., i, :] for i in (0, 1)} | {f"variance {i}": first[..., [i]] for i in (0, 1)}
        sizes |= {"sigma": sigma[..., None], "scaled out": out / np.sqrt(last)[..., None]}
        sizes |= {"scaled weight": weight[..., 0] / np.sqrt(first), "bend": weight[..., 0, :] * bias * out}
        found |= {name: (1 / (1 + value**2)).mean(-1) for name, value in sizes.items()}
        return list(found), np.stack(list(found.values()), -1)

    rng, n = np.random.default_rng(0), 400_000
    first, last, sigma = (
        4 / rng.gamma(3, size=(n, 2)),
        2 / rng.gamma(3, size=n),
        rng.lognormal(-0.4, 0.3, n) / BENT_Y.std(),
    )
    weight, out = (
        np.sqrt(first)[..., None] * rng.normal(size=(n, 2, 2)),
        np.sqrt(last)[:, None] * rng.normal(size=(n, 2)),
    )
    coef = rng.normal(0.1, 0.3, (n, 2)) * BENT_X.std(0) / BENT_Y.std()
    sites, swapped = (weight, rng.normal(size=(n, 2)), out, coef, rng.normal(0, 2.5, n)), rng.random(n) < 0.5
    left = np.where(swapped[:, None], y[[0, 2, 1, 3, 4]], y) - curve(*sites)
    logs = -np.square(left).sum(1) / sigma**2 / 2 - 5 * np.log(sigma)
    kept = logs > logs.max() - 15
    names, values = features(*(part[kept] for part in (*sites, first, last, sigma, swapped)))

    priors = {"variance_1": dist.InverseGamma(3.0, 4.0), "variance_out": dist.InverseGamma(3.0, 2.0)}
    priors |= {"sigma": dist.LogNormal(-0.4, 0.3), "coef": dist.Normal(0.1, 0.3), "warp": BENT_WARP}
    data = on_device(device, BENT_X, BENT_Y, BENT_GROUPS)
    draws = 40 if device.type == "cpu" else 120  # a fused sweep is long
    result = sample(ps.ShuffledRegression(ps.MLP(2), priors=priors), data, device, chains=24, draws=draws, warmup=40)
    p, centre, unit = result.posterior, BENT_X.mean(0), BENT_Y.std()
    found = features(
        p["weight_1"] * BENT_X.std(0)[:, None],
        p["bias_1"] + centre @ p["weight_1"],
        p["weight_out"] / unit,
        p["coef"] * BENT_X.std(0) / unit,
        (p["intercept"] + p["coef"] @ centre - BENT_Y.mean()) / unit,
        p["variance_1"],
        p["variance_out"],
        p["sigma"] / unit,
        matchings(result)[..., 1] == 2,
    )[1]
    assert_fused(result, device)
    assert_agree(names, found.mean(1), weighted(values, logs[kept]), precision=0.03)
    return result


def test_a_network_against_importance_sampling(device, monkeypatch):
    assert check_network(device, monkeypatch).history["accept"].mean() > 0.5


def test_a_network_whose_steps_must_often_be_halved(cpu, monkeypatch):
    monkeypatch.setattr(fused_network, "_ACCEPT", 0.3)
    assert check_network(cpu, monkeypatch).history["accept"].mean() < 0.5


def test_a_fault_in_the_networks_sweep_is_noticed(cpu, monkeypatch):
    sweep = _network_numba.sweep

    def with_other_priors(values, matching, design, *rest):
        return sweep(values, matching, design._replace(shapes=design.shapes * 4 / 3), *rest)

    monkeypatch.setattr(_network_numba, "sweep", with_other_priors)
    with pytest.raises(Mismatch):
        check_network(cpu, monkeypatch)


class Legs:
    """Five units on several tiles of rows, with their energy in NumPy."""

    def __init__(self, rng, rows=150):
        x, self.y = np.r_[rng.normal(size=(2, rows)), np.ones((1, rows))], rng.normal(size=rows)
        solver, mass = np.linalg.inv(x @ x.T + np.eye(3)), np.array([[1.0, 2.0], [2.0, 5.0], [0.5, 1.0], [3.0, 0.0]])
        axes = linalg.block_diag(rng.normal(size=(3, 3)), 0.7)
        self.inputs = np.arcsinh(x)
        tiles = [_network_numba.in_tiles(part, np.float32) for part in (self.inputs, x, self.y[None])]
        self.field = _trajectory_numba.Field(*tiles, _network_numba.room(rows, 5), solver, 0.5, axes, mass)
        unused, exact = np.zeros(3), _network_numba.in_tiles(self.inputs, np.float64)
        self.design = _network_numba.Design(x, tiles[1], tiles[0], exact, x @ x.T, unused, np.eye(3), *[unused] * 4)

    def outputs(self, position):
        weights = self.field.axes @ position
        return weights[-1] @ np.tanh(weights[:-1].T @ self.inputs)

    def energy(self, phase):
        field, left = self.field, self.y - self.outputs(phase.position)
        moments, masses = self.design.x @ left, field.mass[:, :1] + field.mass[:, 1:] * phase.position[-1] ** 2
        misfit = left @ left - moments @ field.solver @ moments
        return (misfit / field.noise + (phase.position**2 + phase.momentum**2 + np.log(masses)).sum()) / 2

    def start(self, rng):
        position = 0.5 * rng.normal(size=(4, 5))
        return _network_numba._Phase(position, rng.normal(size=(4, 5)), self.outputs(position))

    def go(self, start, size, stages):
        return _network_numba._stable_leg(self.design, self.field, self.y, start, size, stages)


def test_a_leg_of_short_steps_keeps_the_energy():
    rng = np.random.default_rng(0)
    legs = Legs(rng)
    start = legs.start(rng)
    end, first_error, error, _ = legs.go(start, 1e-3, 210)
    assert abs(end.position - start.position).max() > 0.1 and abs(first_error) < 0.02
    assert error == pytest.approx(legs.energy(end) - legs.energy(start), abs=1e-9)


def test_a_leg_may_be_accepted_only_if_it_is_its_own_inverse():
    rng = np.random.default_rng(0)
    legs = Legs(rng)
    halved = []
    for size in np.geomspace(0.3, 2.0, 200):
        start = legs.start(rng)
        end, first_error, error, is_reversible = legs.go(start, size, 3)
        back = legs.go(end, -size, 3)[0]
        assert is_reversible == np.allclose(back.position, start.position, atol=1e-3)
        halved += [is_reversible] * (error != first_error)
    assert 5 < sum(halved) < len(halved) - 5


class Clamped(ps.ShuffledRegression):
    """The built-in sites, with a cap on the outputs' mean."""

    def __init__(self, cap):
        class Capped(Linear):
            def predict(self, *arguments):
                predictor = super().predict(*arguments)
                return predictor._replace(eta=predictor.eta.clamp(max=cap))

        super().__init__(priors={"coef": dist.Normal(0.0, 1.0), "intercept": dist.Normal(0.0, 1.0), "sigma": 1.0})
        self.regressor = Capped()


GENERAL = {
    "a Laplace prior": ps.ShuffledRegression(priors={"coef": dist.Laplace(0.0, 1.0)}),
    "a hyperprior": ps.ShuffledRegression(
        priors={"sigma": lambda: dist.Exponential(pyro.sample("rate", dist.Gamma(2.0, 1.0)))}
    ),
    "a clamp": Clamped(2.0),
    "relu": ps.ShuffledRegression(ps.MLP(2, activation="relu")),
    "a bias in the data's units": ps.ShuffledRegression(ps.MLP(2), priors={"bias_1": dist.Normal(0.0, 1.0)}),
    "another family of variances": ps.ShuffledRegression(ps.MLP(2), priors={"variance_1": dist.Gamma(2.0, 2.0)}),
}


@pytest.mark.parametrize("case", [*GENERAL, "a missing output"])
def test_other_models_take_the_general_kernels(case, device, monkeypatch):
    monkeypatch.setattr("pyro_shuffle.engines.network._START_STEPS", 10)
    y = Y if case in GENERAL else np.where(ROWS == 2, np.nan, Y)
    data = on_device(device, X[:, None], y, GROUPS, shift=np.roll(X, 1))
    result = sample(GENERAL.get(case, ps.ShuffledRegression()), data, device, chains=4, draws=1, warmup=0)
    assert "fused" not in str(result.plan)


def test_a_repeated_column_under_a_vague_prior_takes_the_general_kernels(cpu):
    x = np.random.default_rng(0).normal(size=(200, 1))
    data = placed(ps.Data.paired(np.c_[x, x], x[:, 0] + np.sin(np.arange(200))), cpu)
    for scale, expected in ((1.0, True), (1e9, False)):
        with isolated(data.rows, 0):
            target = Target.unchecked(ps.ShuffledRegression(priors={"coef": dist.Normal(0.0, scale)}), data.rows)
            state = ps.kernels.State(target.first_point(0.0)[None], data.rows.groups.any_matching[None])
            kernel = fused_linear.LineSweep.qualifying(ps.kernels.Density(target), state)
            assert (kernel is not None) == expected


def test_a_clamp_that_is_met_after_set_up(cpu, monkeypatch):
    sweep = fused.FusedSweep.__call__

    def run(jump):
        def stray(self, state, generator):
            if self.kernel_state.calls == jump:
                state = state._replace(point=torch.full_like(state.point, 10.0))
            return sweep(self, state, generator)

        monkeypatch.setattr(fused.FusedSweep, "__call__", stray)
        return sample(Clamped(15.0), on_device(cpu, X[:, None], Y, ROWS), cpu, draws=100)

    def program(coef, intercept):
        return normal(coef) + normal(intercept), lambda i, j: normal(Y[j], intercept + coef * X[i])

    for jump in (10, 100):  # in warm-up, and after it
        result = run(jump)
        assert_fused(result, cpu, False)
        assert "begun again without the fused sweep" in str(result.plan)
        Exact(program, ROWS, 41, coef=REAL, intercept=REAL).check(result)
