"""The buffet's distributions against enumeration and known moments, and its kernel in a user's own model."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from factor_fits import fit
from factor_prior import assert_agree, restaurant, weighted
from quadrature import Mismatch, matchings, updates
from reference import array, frequency_p_value, on_device
from scipy import integrate, stats

import pyro_shuffle as ps
from pyro_shuffle.distributions import IndianBuffet, StickBreakingBuffet
from pyro_shuffle.distributions.buffet import BuffetUsage
from pyro_shuffle.distributions.spiked import SpikeAndSlab, Switches
from pyro_shuffle.infer.mcmc.kernels import buffet
from pyro_shuffle.kernels import HMC, Buffet, ExactMatchings

CONCENTRATIONS = pytest.mark.parametrize("beta", [1.0, 0.4, 3.0])


def all_matrices(rows, slots):
    return torch.tensor(list(itertools.product([0.0, 1.0], repeat=rows * slots))).view(-1, rows, slots)


def expected_features(alpha, beta, rows):
    return alpha * sum(beta / (beta + i) for i in range(rows))


def assert_moments(**pairs):
    """Each keyword gives independent draws and their known mean."""
    draws = np.stack([values for values, _ in pairs.values()], 1)
    assert_agree(list(pairs), draws, (np.array([mean for _, mean in pairs.values()]), 0.0), precision=0.1)


@CONCENTRATIONS
@pytest.mark.parametrize(("rows", "slots"), [(1, 3), (2, 1), (2, 6), (3, 3)])
def test_probabilities_sum_to_the_chance_that_the_features_fit(rows, slots, beta, defaults):
    total = IndianBuffet(0.8, rows, slots, beta).log_prob(all_matrices(rows, slots)).exp().sum()
    assert float(total) == pytest.approx(stats.poisson.cdf(slots, expected_features(0.8, beta, rows)), rel=1e-10)


@CONCENTRATIONS
def test_draws_and_the_restaurant_both_follow_log_prob(beta, defaults):
    fn, support, n = IndianBuffet(1.1, 3, 2, beta), all_matrices(3, 2), 20_000
    told, fits = restaurant(np.full(n, 1.1), np.full(n, beta), 3, 2, np.random.default_rng(0))
    probabilities = array(fn.log_prob(support).softmax(0))
    for draws in (array(fn.sample((n,))), told[fits]):
        assert frequency_p_value(draws.reshape(-1, 6), array(support.flatten(1)), probabilities) > 1e-4


@CONCENTRATIONS
def test_draws_have_the_known_moments(beta, defaults):
    fn, mean = IndianBuffet(2.0, 10, 35, beta), expected_features(2.0, beta, 10)
    on = array(fn.sample((4000,)))
    count = on.any(1).sum(1)
    assert float(fn.expected_features) == pytest.approx(mean)
    assert_moments(
        count=(count, mean),
        dispersion=((count - mean) ** 2 / mean, 1.0),
        first_row=(on[:, 0].sum(1), 2.0),
        last_row=(on[:, -1].sum(1), 2.0),
        shared=((on[:, 2] * on[:, 7]).sum(1), 2.0 / (1 + beta)),
        singletons=((on.sum(1) == 1).sum(1), 2.0 * 10 * beta / (beta + 9)),
        last_slot=(on[..., -1].any(1), mean / 35),
    )


@CONCENTRATIONS
def test_integrating_the_rate_out_gives_the_buffet(beta, defaults):
    value = torch.tensor([[0.0, 1.0], [0.0, 0.0], [0.0, 1.0]])

    def density(rate):
        usage = torch.tensor([0.0, rate])
        return float((BuffetUsage(0.7, 3, 2, beta).log_prob(usage) + Switches(usage, 3, True).log_prob(value)).exp())

    exact = float(IndianBuffet(0.7, 3, 2, beta).log_prob(value).exp())
    assert integrate.quad(density, 0, 1, epsrel=1e-6)[0] == pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize("nonempty", [False, True])
def test_switches_and_slabs(nonempty, defaults):
    switches, support = Switches(torch.tensor([0.15, 0.0, 0.7]), 3, nonempty), all_matrices(3, 3)
    probabilities = switches.log_prob(support).exp()
    assert float(probabilities.sum()) == pytest.approx(1)
    torch.testing.assert_close(switches.mean, (probabilities[:, None, None] * support).sum(0))
    fn = SpikeAndSlab(switches, torch.arange(9.0).view(3, 3), torch.tensor([0.5, 1.0, 2.0]))
    draws = fn.sample((4000,))
    on, slabs = draws != 0, stats.norm(array(fn.loc), array(fn.scale))
    assert frequency_p_value(array(on.flatten(1)), array(support.flatten(1)), array(probabilities)) > 1e-4
    assert stats.kstest(slabs.cdf(array(draws))[array(on)], "uniform").pvalue > 1e-4
    expected = array(switches.log_prob(on.double())) + (array(on) * slabs.logpdf(array(draws))).sum((1, 2))
    np.testing.assert_allclose(array(fn.log_prob(draws)), expected)


def test_stick_breaking(defaults):
    fn = StickBreakingBuffet(2.0, 4)
    draws = fn.sample((4000,))
    rates = array(draws)
    before = np.c_[np.ones(4000), rates[:, :-1]]
    np.testing.assert_allclose(array(fn.mean), (2 / 3) ** np.arange(1, 5))
    assert_moments(**{f"rate {k}": (rates[:, k], (2 / 3) ** (k + 1)) for k in range(4)})
    assert stats.kstest((rates / before).ravel(), stats.beta(2, 1).cdf).pvalue > 1e-4
    expected = (stats.beta.logpdf(rates / before, 2, 1) - np.log(before)).sum(1)
    np.testing.assert_allclose(array(fn.log_prob(draws)), expected)

    transform, raw = torch.distributions.biject_to(fn.support), torch.randn(4)
    jacobian = torch.autograd.functional.jacobian(transform, raw)
    assert fn.support.check(transform(raw)) and not fn.support.check(transform(raw).flip(0))
    torch.testing.assert_close(transform.log_abs_det_jacobian(raw, transform(raw)), jacobian.slogdet()[1])
    torch.testing.assert_close(transform.inv(transform(raw).clone()), raw)


def test_batches_and_gradients(defaults):
    alpha = torch.tensor([0.5, 2.0], requires_grad=True)
    fn = IndianBuffet(alpha, 4, 12).expand((3, 2))
    value = fn.sample((5,))
    assert value.shape == (5, 3, 2, 4, 12) and fn.log_prob(value).shape == (5, 3, 2)
    (gradient,) = torch.autograd.grad(fn.log_prob(value).mean((0, 1)).sum(), alpha)
    torch.testing.assert_close(gradient, value.any(3).sum(3).double().mean((0, 1)) / alpha - 25 / 12)
    assert StickBreakingBuffet(alpha, 4).expand((3, 2)).rsample().requires_grad


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((1.0, -1, 3), "rows"), ((1.0, 2.5, 3), "rows"), ((1.0, 2, 0), "slots"), ((-1.0, 2, 3), "alpha")],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        IndianBuffet(*arguments, validate_args=True)


X = np.array([-1.2, 0.3, 1.1, 0.8])
Y = np.array([[2.4, 2.0, 0.1], [-0.2, -0.7, 0.4], [-2.3, -1.6, -0.3], [-1.9, -1.1, 0.5]])
GROUPS, SLOTS, BETA = np.array([0, 0, 1, 2]), 3, 1.5


def own_model(by_input):
    def model(data):
        alpha = pyro.sample("alpha", dist.Gamma(4.0, 5.0))
        s = pyro.sample("s", IndianBuffet(alpha, len(data) if by_input else 3, SLOTS, BETA))
        effects = s @ pyro.sample("w", dist.Normal(0.0, 1.5).expand([SLOTS]).to_event(1))
        mean = (effects[:, None] - data.x / 2).expand(-1, 3) if by_input else data.x * effects
        ps.shuffled("y", dist.Normal(mean, 1.2), data)

    return model


def check_own_model(by_input, device):
    def features(alpha, s, w, swapped):
        counts, effects = s.sum(-2), (s @ w[..., None])[..., 0]
        found = {f"K = {k}": (counts > 0).sum(-1) == k for k in range(SLOTS + 1)}
        found |= {f"effect {i}": np.tanh(effects[..., i] / 2) for i in range(3)}
        found |= {f"switches {i}": s[..., i, :].mean(-1) for i in range(3)}
        found |= {"singletons": (counts == 1).mean(-1), "alpha": alpha / (1 + alpha), "swapped": swapped}
        return list(found), np.stack(list(found.values()), -1)

    rng, n = np.random.default_rng(0), 150_000
    alpha = rng.gamma(4, 1 / 5, n)
    s, fits = restaurant(alpha, np.full(n, BETA), 4 if by_input else 3, SLOTS, rng)
    w, swapped = rng.normal(0, 1.5, (n, SLOTS)), rng.random(n) < 0.5
    effects, y = (s @ w[..., None])[..., 0], np.where(swapped[:, None, None], Y[[1, 0, 2, 3]], Y)
    mean = (effects - X / 2)[..., None] if by_input else X[:, None] * effects[:, None]
    names, values = features(alpha, s, w, swapped)
    expected = weighted(values[fits], -np.square((y - mean) / 1.2).sum((1, 2))[fits] / 2)

    result = fit(own_model(by_input), on_device(device, X[:, None], Y, GROUPS), ps.MCMC(40, 30, 128, thin=1), device)
    draws = result.posterior
    found = features(draws["alpha"], draws["s"], draws["w"], matchings(result)[..., 0] == 1)[1]
    assert_agree(names, found.mean(1), expected, precision=0.03)
    return result


@pytest.mark.parametrize("by_input", [True, False], ids=["a row for each input", "a row for each output"])
def test_a_buffet_in_a_users_model(by_input, device):
    result = check_own_model(by_input, device)
    draws = result.posterior
    assert ("a column at a time" if by_input else "an entry at a time") in updates(result)["s"]
    assert ((draws["s_usage"] > 0) == draws["s"].any(2)).all() and "compiled graph" in str(result.plan)
    if by_input:  # a new row uses the features at their rates
        effects = (draws["s_usage"] * draws["w"]).sum(2)
        error = np.sqrt((draws["s_usage"] * (1 - draws["s_usage"]) * draws["w"] ** 2).sum(2).mean() / effects.size)
        np.testing.assert_allclose(result.predict(np.ones((2, 1))), effects.mean() - 0.5, atol=4.5 * error)
    else:
        effects = (draws["s"] @ draws["w"][..., None]).mean((0, 1))[:, 0]
        np.testing.assert_allclose(result.predict(np.ones((2, 1))), [effects] * 2)


def test_a_fault_in_the_buffet_kernel_is_noticed(device, monkeypatch):
    monkeypatch.setattr(buffet, "log_used", lambda usage, rows: 0 * usage)  # as if a new feature could have no user
    with pytest.raises(Mismatch):
        check_own_model(True, device)


def in_a_plate(data):
    with pyro.plate("twice", 2):
        s = pyro.sample("s", IndianBuffet(1.0, 3, 2))
    ps.shuffled("y", dist.Normal(data.x * s.sum((0, 2)), 1.0), data)


REFUSED = {
    "in a plate": (in_a_plate, None, "batched, scaled or masked"),
    "no kernel": (own_model(False), [HMC(), ExactMatchings()], "No kernel updates 's_usage', 's'"),
    "another site": (own_model(False), [Buffet("w")], "'w' is not an IndianBuffet"),
    "the kernel of NCFR": (own_model(False), [ps.kernels.Factors()], "use Buffet"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_sampled_is_named(case, device):
    model, kernels, message = REFUSED[case]
    with pytest.raises(ValueError, match=message):
        fit(model, on_device(device, X[:, None], Y, GROUPS), ps.MCMC(2, 2, 1, kernels), device)
