"""`ps.shuffled(..., latent=True)`, against quadrature over a model whose latent layer can be integrated out."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from quadrature import REAL, Exact, Mismatch, sample, updates
from reference import enumerate_group, fit, members, placed
from scipy import special, stats

import pyro_shuffle as ps
from pyro_shuffle.infer.mcmc.kernels.carried import CarriedSwaps

X, GROUPS = np.array([-1.2, 0.1, 0.9, -0.4, 1.4]), np.array([0, 0, 0, 1, 1])
Y = np.array([[0.3, 0.1], [1.6, 1.4], [-1.1, np.nan], [1.3, 1.7], [0.2, 0.1]])
DATA, NOISE, DIRECT = ps.Data(X[:, None], Y, GROUPS), 0.15, torch.tensor([0.0, 0.15])


def model(data):
    w = pyro.sample("w", dist.Normal(0.5, 0.6))
    h, direct = ps.shuffled("h", dist.Normal(w * data.x[:, 0], 0.8), data, latent=True, carry=[data.x * DIRECT.to(w)])
    with pyro.plate("rows", len(data)):
        pyro.sample("y", dist.Normal(h[:, None] + direct, NOISE).to_event(1), obs=data.y)


def integrated(w):
    def pair(i, j):
        seen = ~np.isnan(Y[j])
        left = (Y[j] - X[i] * DIRECT.numpy())[seen] - (w * X[i])[:, None]
        return stats.multivariate_normal(cov=0.8**2 + NOISE**2 * np.eye(seen.sum())).logpdf(left)

    return stats.norm(0.5, 0.6).logpdf(w), pair


def test_the_posterior_against_quadrature(device):
    result, exact = sample(model, DATA, device), Exact(integrated, GROUPS, w=REAL)
    exact.check(result)
    assert "carry h along" in updates(result)["y_matching"] and result.history["carried"].mean() > 0.1
    np.testing.assert_allclose(result.predict([[1.0]])[0], exact.moments("w").mean + DIRECT.numpy(), atol=0.08)


def test_swaps_that_drop_the_values_are_noticed(device, monkeypatch):
    swap = CarriedSwaps._swap_once
    monkeypatch.setattr(CarriedSwaps, "_swap_once", lambda self, point, *rest: (point + 0, swap(self, point, *rest)[1]))
    with pytest.raises(Mismatch):
        Exact(integrated, GROUPS, w=REAL).check(sample(model, DATA, device, draws=40, warmup=20))


def test_marginalize_sums_the_matching_out_of_a_latent_layer(defaults, device):
    h = np.array([0.4, -1.0, 1.3, 0.0, 1.5])  # by input
    given = {"w": torch.tensor(0.7), "h": torch.tensor(h)}
    trace = pyro.poutine.trace(pyro.condition(ps.marginalize(model), given)).get_trace(placed(DATA, device))
    means = h[:, None] + X[:, None] * DIRECT.numpy()
    pairs = np.nansum(stats.norm.logpdf(Y, means[:, None], NOISE), -1)
    totals = [enumerate_group(pairs, rows)[1] for rows in members(GROUPS)]
    expected = stats.norm.logpdf(0.7, 0.5, 0.6) + stats.norm.logpdf(h, 0.7 * X, 0.8).sum()
    expected += sum(special.logsumexp(each, b=1 / len(each)) for each in totals)
    assert not any(name.endswith("_matching") for name in trace.nodes)
    assert float(trace.log_prob_sum()) == pytest.approx(expected)


def test_fit_takes_a_marginalized_latent_layer(device):
    assert (
        "carry h along"
        in updates(sample(ps.marginalize(model), DATA, device, chains=2, draws=2, warmup=2))["y_matching"]
    )


def test_outside_fit_the_values_come_in_output_order():
    def program(data):
        return ps.shuffled("h", dist.Normal(data.x, 1e-3), data, latent=True, carry=[2 * data.x])

    matching = torch.tensor([1, 2, 0, 4, 3])
    h, carried = pyro.poutine.condition(program, {"h_matching": matching})(DATA)
    torch.testing.assert_close(h[matching], DATA.x, atol=0.01, rtol=0)
    torch.testing.assert_close(carried[matching], 2 * DATA.x)


def layer(data, fn=None, **options):
    return ps.shuffled("h", fn or dist.Normal(data.x, 1.0), data, latent=True, **options)


def observing(**options):
    return lambda data: pyro.sample("y", dist.Normal(layer(data, **options).expand(-1, 2), 1).to_event(2), obs=data.y)


REFUSED = {
    "never observes": (lambda data: pyro.sample("y", dist.Normal(layer(data), 1.0), obs=data.y + 0), DATA),
    "once": (lambda data: (layer(data), layer(data)), DATA),
    "one value for each input row": (observing(fn=dist.Normal(torch.zeros(3), 1.0)), DATA),
    "carry": (lambda data: layer(data, carry=[torch.zeros(2)]), DATA),
    "still in input order": (
        lambda data: pyro.sample("y", dist.Normal(layer(data).expand(-1, 2) + data.x, 1).to_event(2), obs=data.y),
        DATA,
    ),
    "a partner": (observing(), ps.Data.from_sets([X[:2, None]], [Y[:3]])),
    "constant bounds": (lambda data: observing(fn=dist.Uniform(data.x, data.x + 1))(data), DATA),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_fitted_is_named(message, device):
    with pytest.raises(ValueError, match=message):
        fit(*REFUSED[message], ps.MCMC(2, 2, 1), device)


def test_a_per_row_site_after_the_shuffle_is_carried_too(device):
    def program(data):
        h, x = layer(data, carry=[data.x])
        with pyro.plate("rows", len(data)):
            noise = pyro.sample("noise", dist.LogNormal(x[:, 0], 0.3))
            pyro.sample("y", dist.Normal(h.expand(-1, 2), noise[:, None]).to_event(1), obs=data.y)

    assert "carry h, noise along" in updates(sample(program, DATA, device, draws=4, warmup=4))["y_matching"]
