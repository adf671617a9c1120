"""NUTS against exact posteriors and against the recursive algorithm; divergences; and the statistics of a draw."""

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from quadrature import Mismatch, assert_means, sample
from reference import fit, on_device, seeded, simulate
from test_kernels import GROUPS, ROWS, X, Y, exact_line, line

import pyro_shuffle as ps
from pyro_shuffle.infer.mcmc.kernels import nuts
from pyro_shuffle.infer.mcmc.kernels.adaptation import Metric
from pyro_shuffle.infer.mcmc.kernels.newton import Place
from pyro_shuffle.kernels import HMC, NUTS, ExactMatchings


def check_line(paired, device):
    kernels = [NUTS(target_accept=0.6), *[ExactMatchings()] * (not paired)]  # long steps, so that the weights matter
    result = sample(line, on_device(device, X[:, None], Y, ROWS if paired else GROUPS), device, kernels, chains=64)
    exact_line(paired).check(result)


@pytest.mark.parametrize("paired", [True, False], ids=["paired", "shuffled"])
def test_the_posterior_of_a_line(paired, device):
    check_line(paired, device)


def test_a_draw_that_ignores_the_weights_is_noticed(device, monkeypatch):
    monkeypatch.setattr(nuts, "_chosen", lambda log_weights, coins: coins.argmax(0))
    with pytest.raises(Mismatch):
        check_line(True, device)


def walled(position, value=True):
    """Normal with deviations 1 and 0.2, and undefined where the first number is above 1.5."""
    scaled = position * position.new_tensor([1.0, 25.0])
    undefined = torch.where(position[:, 0] > 1.5, torch.nan, 0.0)
    return undefined - (position * scaled).sum(1) / 2, undefined[:, None] - scaled


def by_recursion(position, momentum, size, turns):
    """The steps that Hoffman and Gelman's recursion makes under `walled`, with Stan's tests; and if it diverges."""
    made = []

    def has_turned(older, newer):
        spans = [older + newer, older + newer[:1], older[-1:] + newer]
        return any(sum(p for _, p in span) @ span[end][1] <= 0 for span in spans for end in (0, -1))

    def build(q, p, size, depth):
        if depth == 0:
            p = p - size / 2 * q * [1, 25]
            q = q + size * p
            made.append(q[0] > 1.5)
            return None if made[-1] else [(q, p - size / 2 * q * [1, 25])]
        older = build(q, p, size, depth - 1)
        newer = older and build(*older[-1], size, depth - 1)
        return older + newer if newer and not has_turned(older, newer) else None

    points = [(position, momentum)]
    for depth, turn in enumerate(turns):
        newer = build(*points[-1], size, depth)
        if newer is None or has_turned(points, newer):
            break
        points += newer
        if turn:
            points, size = points[::-1], -size
    return len(made), any(made)


def test_trajectories_end_where_the_recursion_ends_them(device, monkeypatch):
    rng = np.random.default_rng(seeded(0))
    chains, depth = 300, 6
    position, momentum = rng.normal(size=(2, chains, 2))
    position = position.clip(max=1.4) * [1, 0.2]
    size, turns = rng.uniform(0.03, 0.35, chains), rng.random((depth, chains))
    start, *rest = (torch.tensor(value, device=device) for value in (position, momentum, size))
    thrown = iter(torch.tensor(turns, device=device))
    monkeypatch.setattr(nuts, "uniform", lambda like, generator, *shape: next(thrown).repeat(shape[0], 1))
    trajectory = nuts.Trajectory.starting(Place(start, *walled(start)), *rest)
    end, info = nuts.Doublings().grown(trajectory, walled, Metric(torch.ones_like(start)), depth, None).outcome()

    expected = [by_recursion(position[c], momentum[c], size[c], turns[:, c] < 0.5) for c in range(chains)]
    assert list(zip(info["n_steps"].tolist(), info["divergent"].tolist(), strict=True)) == expected
    assert 10 < info["divergent"].sum() < chains / 2 and len(set(info["n_steps"].tolist())) > 10
    assert end.gradient.isfinite().all() and info["energy"].isfinite().all()


@pytest.mark.parametrize(
    ("kernel", "rows"), [(NUTS(), 8), (HMC(), 8), (HMC(), 80)], ids=["NUTS", "HMC", "Newton steps"]
)
def test_the_energy_of_a_normal_posterior(kernel, rows, device):
    """Less its least value, it is half a χ² with two degrees of freedom for each number."""

    def model(data):
        ps.shuffled("y", dist.Normal(data.x @ pyro.sample("w", dist.Normal(torch.zeros(2), 1.0).to_event(1)), 1), data)

    x, y, groups = simulate([1] * rows)
    result = sample(model, on_device(device, x, y, groups), device, [kernel], warmup=100)
    assert ("Newton" in str(result.plan)) == (rows == 80)
    w = np.linalg.solve(x.T @ x + np.eye(2), x.T @ y)
    least = (np.sum((y - x @ w) ** 2) + w @ w + (rows + 2) * np.log(2 * np.pi)) / 2
    statistics = result.to_arviz().sample_stats
    energy = statistics["energy"].to_numpy()
    assert_means(energy - least, 2.0, precision=0.08)
    assert {"diverging", "acceptance_rate", "step_size", "n_steps"} <= set(statistics)
    assert ("tree_depth" in statistics) == isinstance(kernel, NUTS)
    assert np.median(az.bfmi(energy)) > 0.7


@pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")
def test_the_energy_in_two_stages_does_not_follow_the_pairings(device):
    x, y, groups = simulate([4] * 40)
    data = on_device(device, x, np.random.default_rng(0).poisson(np.exp(y / y.std())), groups)
    result = fit(ps.ShuffledRegression(likelihood="poisson"), data, ps.MCMC(60, 40, 2), device)
    assert "two stages" in str(result.plan)
    assert 1.5 < result.history["energy"].mean() < 4.5 and result.history["energy"].std() < 3


def eight_schools(centred, device):
    def model(data):
        mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
        tau = pyro.sample("tau", dist.HalfCauchy(5.0))
        drawn = pyro.sample("theta", dist.Normal(*((mu, tau) if centred else (0.0, 1.0))).expand([8]).to_event(1))
        effects = drawn if centred else mu + tau * drawn
        ps.shuffled("y", dist.Normal(effects[data.extras["school"]], data.x[:, 0]), data)

    errors, effects = np.array([[15.0, 10, 16, 11, 9, 11, 10, 18], [28, 8, -3, 7, -1, 1, 18, 12]])
    data = ps.Data.paired(errors[:, None], effects, extras={"school": np.arange(8)})
    return sample(model, data, device, chains=40, draws=200, warmup=300)


def test_eight_schools_raise_a_finding_in_the_centred_form_and_seldom_diverge_in_the_other(device):
    sound = eight_schools(False, device)
    assert sound.history["divergent"].sum() <= 4
    assert_means(np.log(sound.posterior["tau"]), 0.80, precision=0.05)  # by quadrature
    assert {"divergences", "rhat"} & {finding.code for finding in eight_schools(True, device).diagnose()}


@pytest.mark.parametrize("options", [{"max_depth": 0}, {"target_accept": 1.0}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        NUTS(**options)
