"""`marginalize` and `PyroKernel` under Pyro's own inference, and `ps.SVI`, against the exact posterior."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from quadrature import POSITIVE, REAL, Exact, assert_means, sample
from reference import array, enumerate_group, fit, members, on_device, simulate
from scipy import special, stats

import pyro_shuffle as ps

X, Y, GROUPS = simulate([3, 1, 4, 2, 3] * 4)
X, Y = X[:, 0], Y - 0.5
normal = stats.norm.logpdf


def model(data):
    w, sigma = pyro.sample("w", dist.Normal(0.0, 1.0)), pyro.sample("sigma", dist.LogNormal(0.0, 0.5))
    return ps.shuffled("y", dist.Normal(w * data.x[:, 0], sigma), data)


@pytest.fixture
def data(device):
    return on_device(device, X[:, None], Y, GROUPS)


@pytest.fixture(scope="module")
def exact():
    def program(w, sigma):
        return normal(w) + stats.lognorm.logpdf(sigma, 0.5), lambda i, j: normal(Y[j], w * X[i], sigma)

    return Exact(program, GROUPS, w=REAL, sigma=POSITIVE)


def by_group(pairs):
    scores = [enumerate_group(pairs, rows)[1] for rows in members(GROUPS)]
    return [special.logsumexp(score) - np.log(len(score)) for score in scores]


def summed_at(w, sigma):
    return by_group(normal(Y, w * X[:, None], sigma))


def batches(samples, count):
    """One long chain as `count` nearly independent ones."""
    return {name: array(value).reshape(count, -1, *value.shape[1:]) for name, value in samples.items()}


def assert_near(posterior, exact):
    """The posterior is nearly Normal, so a guide can get its moments to a fraction of its deviation."""
    for name in exact.sites:
        moments = exact.moments(name)
        assert abs(posterior[name].mean() - moments.mean) < 0.25 * moments.sd
        assert abs(posterior[name].std() / moments.sd - 1) < 0.2


def test_the_summed_likelihood_and_its_gradient_equal_enumeration(data, defaults):
    w = torch.tensor(0.7, requires_grad=True)
    trace = poutine.trace(poutine.condition(ps.marginalize(model), {"w": w, "sigma": torch.tensor(0.6)})).get_trace(
        data
    )
    trace.compute_log_prob()
    log_prob = trace.nodes["y"]["log_prob"]
    assert "y_matching" not in trace
    np.testing.assert_allclose(array(log_prob), summed_at(0.7, 0.6), atol=1e-10)
    slope = (sum(summed_at(0.7 + 1e-5, 0.6)) - sum(summed_at(0.7 - 1e-5, 0.6))) / 2e-5
    assert torch.autograd.grad(log_prob.sum(), w)[0].item() == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize("particles", [3, 4, 20])  # the last two are the largest size and the number of groups
def test_the_summed_likelihood_under_a_particle_plate(particles, data, defaults):
    with poutine.trace() as tracer, pyro.plate("particles", particles, dim=-2):
        ps.marginalize(model)(data)
    tracer.trace.compute_log_prob()
    nodes = tracer.trace.nodes
    expected = list(map(summed_at, array(nodes["w"]["value"]).ravel(), array(nodes["sigma"]["value"]).ravel()))
    np.testing.assert_allclose(array(nodes["y"]["log_prob"]), expected, atol=1e-8)


def test_the_summed_likelihood_of_vector_outputs_with_missing_cells(device, defaults):
    y = np.c_[Y, np.roll(Y, 1)]
    y[3, 0] = y[7] = np.nan
    fixed = ps.ShuffledRegression(priors={"coef": [[1.0, -0.5]], "intercept": 0.0, "sigma": 0.9})
    trace = poutine.trace(ps.marginalize(fixed)).get_trace(on_device(device, X[:, None], y, GROUPS))
    pairs = np.nansum(normal(y, X[:, None, None] * [1.0, -0.5], 0.9), 2)
    assert trace.log_prob_sum().item() == pytest.approx(sum(by_group(pairs)))


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_of_a_marginalized_model_are_shuffled(parallel, device, defaults):
    x = torch.tensor([[0.0], [10.0], [20.0], [30.0]])
    samples = {"w": torch.tensor([1.0, -1.0]).repeat(100), "sigma": torch.full((200,), 0.01)}
    y = Predictive(ps.marginalize(model), samples, parallel=parallel)(ps.Data(x, None, [0, 1, 0, 0]))["y"]
    inputs = array(y.reshape(200, 4) * samples["w"][:, None] / 10).round()
    assert (inputs[:, 1] == 1).all() and (np.sort(inputs) == np.arange(4)).all()
    counts = np.unique(inputs, axis=0, return_counts=True)[1]
    assert len(counts) == 6 and stats.chisquare(counts).pvalue > 1e-4


def test_marginalize_refuses_a_large_group(defaults):
    with pytest.raises(ValueError, match="largest has 21"):
        ps.marginalize(model)(ps.Data(torch.ones(21, 1), torch.arange(21.0), np.zeros(21)))


def test_nuts_on_a_marginalized_model(data, exact, defaults):
    chain = MCMC(NUTS(ps.marginalize(model), max_tree_depth=2), 160, 30, disable_progbar=True)
    chain.run(data)
    exact.check_sites(batches(chain.get_samples(), 16), precision=0.08)


def test_an_autoguide_on_a_marginalized_model(data, exact, defaults):
    summed = ps.marginalize(model)
    guide, elbo = autoguide.AutoNormal(summed), Trace_ELBO(32, 1, vectorize_particles=True)
    svi = SVI(summed, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.98, "betas": (0.8, 0.99)}), elbo)
    for _ in range(150):
        svi.step(data)
    with pyro.plate("draws", 4000, dim=-2):
        assert_near({name: array(value) for name, value in guide(data).items()}, exact)


def test_fit_takes_a_marginalized_model(data, exact, device):
    exact.check(sample(ps.marginalize(model), data, device, chains=16, draws=60, warmup=30), precision=0.06)


def test_pyros_mcmc_drives_the_kernels(data, exact, defaults):
    chain = MCMC(
        ps.kernels.PyroKernel(model, [ps.kernels.HMC(max_steps=3), ps.kernels.Swaps()]), 400, 60, disable_progbar=True
    )
    chain.run(data)
    samples = batches(chain.get_samples(), 20)
    assert samples.keys() == {"w", "sigma", "y_matching"}
    exact.check_sites(samples, precision=0.05)
    exact.check_matchings(samples["y_matching"], precision=0.05)
    assert chain.diagnostics()["w"]["n_eff"] > 50


GUIDES = {
    "AutoMultivariateNormal": None,
    "AutoLowRankMultivariateNormal": partial(autoguide.AutoLowRankMultivariateNormal, rank=1),
}


@pytest.mark.parametrize("name", GUIDES)
def test_svi_is_near_the_exact_posterior(name, data, exact, device):
    result = fit(model, data, ps.SVI(GUIDES[name], steps=150, particles=40), device)
    assert_near(result.posterior, exact)
    assert result.posterior["w"].shape == (1, 2000) and f"{name}, 150 steps [approximate]" in str(result.plan)
    table = result.matches()
    error = table["probability"] - exact.links()[table["input"], table["output"]]
    assert abs(error).max() < 4.5 * 0.5 / np.sqrt(256)
    assert_means(result.predict_draws([[2.0]], 2000).reshape(50, 40), 2 * result.posterior["w"].mean())


def test_svi_with_a_point_guide_and_one_particle(data, exact, device):
    result = fit(model, data, ps.SVI(autoguide.AutoDelta, steps=100, particles=1, draws=3), device)
    assert abs(result.posterior["w"] - exact.moments("w").mean).max() < exact.moments("w").sd


def test_svi_counts_the_matchings_of_its_own_draws_only(data, device):
    result = fit(model, data, ps.SVI(steps=2, particles=8, draws=3), device)
    np.testing.assert_allclose(3 * result.matches()["probability"], (3 * result.matches()["probability"]).round())


def test_svi_warns_of_large_groups(device):
    with pytest.warns(ps.FitWarning, match="too narrow"):
        result = fit(model, on_device(device, X[:, None], Y, GROUPS // 5), ps.SVI(steps=5, draws=16), device)
    assert not any(step.exact for step in result.plan.steps)


def test_svi_refuses_what_it_cannot_fit(data, device, defaults):
    def coin(data):
        ps.shuffled("y", dist.Normal(data.x[:, 0] * pyro.sample("z", dist.Bernoulli(0.5)), 1.0), data)

    with pytest.raises(ValueError, match="'z' is discrete"):
        fit(coin, data, ps.SVI(), device)
    with pytest.raises(TypeError, match="pass the class"):
        ps.SVI(autoguide.AutoNormal(model))


def test_svi_leaves_a_models_plates_their_dimensions(device):
    def model(data):
        with pyro.plate("inputs", 2):
            w = pyro.sample("w", dist.Normal(0.0, 0.2))
        ps.shuffled("y", dist.Normal(data.x @ w, 1.0), data)

    x, y, _ = simulate([1] * 25)
    result = fit(model, ps.Data.paired(x, y), ps.SVI(steps=300), device)
    covariance = np.linalg.inv(x.T @ x + 25 * np.eye(2))
    errors = (result.posterior["w"].mean((0, 1)) - covariance @ x.T @ y) / covariance.diagonal() ** 0.5
    assert abs(errors).max() < 0.3 and "compiled graph" in str(result.plan)
