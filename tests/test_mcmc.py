"""`ps.MCMC` with the kernels that it picks: whole models against the exact posterior, and what it refuses."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from quadrature import POSITIVE, REAL, UNIT, Exact, assert_frequencies, assert_means, sample, updates
from reference import FAMILIES, fit, log_density, on_device, shuffle
from scipy import special, stats

import pyro_shuffle as ps
from pyro_shuffle.kernels import HMC, Conjugate, DiscreteGibbs, ExactMatchings, Jumps, Kernel, State, Swaps

GROUPS = np.array([0, 1, 0, 2, 1, 0, 3, 1, 4, 3, 5, 4])
X = np.array([-1.2, 0.3, 0.1, 0.8, -0.7, 0.9, 1.4, 1.1, 1.8, -0.4, -1.0, 0.5]) + 0.5
Y = np.array([1.6, 0.2, -0.3, 1.9, 1.7, 0.9, 0.2, 0.6, 0.8, 2.5, -0.6, 2.1])
ROWS = np.arange(len(X))
normal = stats.norm.logpdf


@pytest.fixture
def data(device):
    return on_device(device, X[:, None], Y, GROUPS)


@pytest.mark.parametrize(("likelihood", "fused"), [*((name, False) for name in FAMILIES), ("normal", True)])
def test_each_likelihood_under_its_default_priors(likelihood, fused, device, request):
    if not fused:
        request.getfixturevalue("unfused")
    family, usual = FAMILIES[likelihood]
    rng = np.random.default_rng(1)
    y = shuffle(family(0.8 * X - 0.3, **usual).rvs(len(X), random_state=rng).astype(float), GROUPS, rng)
    link = ps.ShuffledRegression(likelihood=likelihood).likelihood.link
    centre = {"identity": float, "log": np.log, "logit": special.logit}[link](y.mean())
    scale = y.std() if link == "identity" else 1.0
    own_priors = {"sigma": stats.expon(scale=y.std()), "concentration": stats.lognorm(2, scale=3)}

    def program(coef, level, **own):
        prior = normal(coef, 0, 2.5 * scale / X.std()) + normal(level, centre, 2.5 * scale)
        prior += sum(own_priors[name].logpdf(value) for name, value in own.items())
        return prior, lambda i, j: log_density(likelihood, y[j], level + coef * (X[i] - X.mean()), **own)

    model = ps.ShuffledRegression(likelihood=likelihood, priors={"df": 3.0} if "df" in usual else None)
    result = sample(model, on_device(device, X[:, None], y, GROUPS), device, draws=150)
    result.posterior["level"] = result.posterior["intercept"] + X.mean() * result.posterior["coef"][..., 0]
    Exact(program, GROUPS, coef=REAL, level=REAL, **dict.fromkeys(usual.keys() - {"df"}, POSITIVE)).check(result)
    assert ("conjugate" in updates(result)["coef"]) == (likelihood == "normal")
    assert ("fused" in updates(result)["coef"]) == (fused and device.type == "cpu")
    assert "compiled graph" in str(result.plan)


def test_a_laplace_prior_replaces_the_conjugate_draw(data, device):
    priors = {"coef": dist.Laplace(0.0, 0.2), "intercept": dist.Normal(1.0, 0.5), "sigma": 0.7}

    def program(coef, intercept):
        prior = stats.laplace.logpdf(coef, 0, 0.2) + normal(intercept, 1, 0.5)
        return prior, lambda i, j: normal(Y[j], intercept + coef * X[i], 0.7)

    result = sample(ps.ShuffledRegression(priors=priors), data, device, draws=200)
    Exact(program, GROUPS, 101, coef=REAL, intercept=REAL).check(result)
    assert "HMC" in updates(result)["coef"] and "conjugate" not in updates(result)["coef"]


def test_a_horseshoe_prior(data, device):
    def horseshoe(shape):
        local = pyro.sample("local", dist.HalfCauchy(0.3).expand(shape).to_event(1))
        return local * pyro.sample("unit", dist.Normal(0.0, 1.0).expand(shape).to_event(1))

    def program(coef):
        prior = np.log(special.hyperu(1, 1, (coef / 0.3) ** 2 / 2))  # the local scale, integrated out
        return prior, lambda i, j: normal(Y[j], 0.5 + coef * X[i], 1.2)

    # The density has a pole at zero, which this map of the real line flattens.
    cube = (lambda u: u**3, lambda u: 3 * u**2, np.cbrt)
    model = ps.ShuffledRegression(priors={"coef": horseshoe, "intercept": 0.5, "sigma": 1.2})
    Exact(program, GROUPS, 200, coef=cube).check(sample(model, data, device, draws=150))


def test_bounded_and_simplex_priors(data, device):
    def model(data):
        top = pyro.sample("top", dist.Pareto(1.0, 4.0))
        sigma = pyro.sample("sigma", dist.Uniform(top / 4, top))
        shares = pyro.sample("shares", dist.Dirichlet(torch.tensor([2.0, 1.0, 3.0])))
        ps.shuffled("y", dist.Normal(0.5 + 2 * shares[0] * data.x[:, 0], sigma), data)

    def program(top, place, shares_0):
        prior = stats.pareto.logpdf(top, 4) + stats.beta.logpdf(shares_0, 2, 4)
        return prior, lambda i, j: normal(Y[j], 0.5 + 2 * shares_0 * X[i], top * (1 + 3 * place) / 4)

    result = sample(model, data, device, [HMC(max_steps=6), ExactMatchings()], draws=150)
    draws = result.posterior
    draws["place"] = (4 * draws["sigma"] / draws["top"] - 1) / 3
    above_one = (lambda u: 1 + np.exp(u), np.exp, lambda value: np.log(value - 1))
    Exact(program, GROUPS, top=above_one, place=UNIT, shares_0=UNIT).check(result)
    assert_means(draws["shares"][..., 1] / (1 - draws["shares"][..., 0]), 1 / 4)


def test_a_hierarchical_model(device, unfused):
    def model(data):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        variance = pyro.sample("variance", dist.InverseGamma(2.0, 1.0))
        with pyro.plate("areas", 2):
            effect = pyro.sample("effect", dist.Normal(0.0, variance.sqrt()))
        ps.shuffled("y", dist.Normal(w * data.x[:, 0] + effect[data.extras["area"]], 0.7), data)

    def program(w, effect_0, effect_1):
        prior = normal(w) - 3 * np.log(1 + (effect_0**2 + effect_1**2) / 2)  # the variance, integrated out
        return prior, lambda i, j: normal(Y[j], w * X[i] + (effect_1 if i % 2 else effect_0), 0.7)

    result = sample(model, on_device(device, X[:, None], Y, GROUPS, area=ROWS % 2), device, draws=150)
    exact = Exact(program, GROUPS, w=REAL, effect_0=REAL, effect_1=REAL)
    exact.check(result)
    rate = 1 + (exact.values["effect_0"] ** 2 + exact.values["effect_1"] ** 2) / 2
    assert_means(1 / result.posterior["variance"], exact.mean(3 / rate))
    assert all("conjugate" in updates(result)[site] for site in ("w", "effect", "variance"))


def test_a_mixture_with_an_assignment_for_each_row(data, device):
    def model(data):
        w, share = pyro.sample("w", dist.Normal(1.0, 0.5)), pyro.sample("share", dist.Beta(2.0, 4.0))
        with pyro.plate("rows", len(data)):
            stray = pyro.sample("stray", dist.Bernoulli(share))
        ps.shuffled("y", dist.Normal((1 - stray) * w * data.x[:, 0], 0.6 + stray), data)

    def parts(i, j, w, share):
        return (1 - share) * stats.norm.pdf(Y[j], w * X[i], 0.6), share * stats.norm.pdf(Y[j], 0, 1.6)

    def program(w, share):
        return normal(w, 1, 0.5) + stats.beta.logpdf(share, 2, 4), lambda i, j: np.log(sum(parts(i, j, w, share)))

    result, exact = sample(model, data, device, draws=200), Exact(program, GROUPS, w=REAL, share=UNIT)
    exact.check(result)
    strays = exact.links(lambda i, j: parts(i, j, **exact.values)[1] / sum(parts(i, j, **exact.values)))
    assert_frequencies(result.posterior["stray"], strays.sum(1))
    assert "the whole plate at once" in updates(result)["stray"]

    # A new row has an assignment of its own.
    w, share = result.posterior["w"].ravel(), result.posterior["share"].ravel()
    error = 2 * np.sqrt(np.mean(w**2 * share * (1 - share)) / len(w))
    np.testing.assert_allclose(result.predict(np.full((5, 1), 2.0)), np.mean(2 * w * (1 - share)), atol=4.5 * error)
    new = result.predict_draws(np.full((2, 1), 100.0), 3000) < 10
    assert stats.binomtest(int(new.sum()), new.size, share.mean()).pvalue > 1e-4
    assert stats.binomtest(int(new.all(1).sum()), len(new), np.mean(share**2)).pvalue > 1e-4


def test_a_spike_and_slab_prior(device):
    x = np.c_[X, np.roll(X, 3)]

    def model(data):
        on = pyro.sample("on", dist.Bernoulli(0.3).expand([2]).to_event(1))
        slab = pyro.sample("slab", dist.Normal(0.0, 0.5).expand([2]).to_event(1))
        ps.shuffled("y", dist.Normal(0.6 + data.x @ (on * slab), 1.0), data)

    def program(on_0, on_1, slab_0, slab_1):
        prior = (on_0 + on_1) * special.logit(0.3) + normal(slab_0, 0, 0.5) + normal(slab_1, 0, 0.5)
        return prior, lambda i, j: normal(Y[j], 0.6 + on_0 * slab_0 * x[i, 0] + on_1 * slab_1 * x[i, 1])

    result = sample(model, on_device(device, x, Y, GROUPS), device, draws=200)
    Exact(program, GROUPS, 41, on_0=[0, 1], on_1=[0, 1], slab_0=REAL, slab_1=REAL).check(result)
    assert "one element at a time" in updates(result)["on"]


def test_a_prior_that_is_a_mixture(data, device):
    def model(data):
        parts = dist.Normal(0.0, torch.tensor([0.3, 1.0]))
        w = pyro.sample("w", dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.8, 0.2])), parts))
        ps.shuffled("y", dist.Normal(w * data.x[:, 0], 1.5), data)

    def program(w):
        prior = np.log(0.8 * stats.norm.pdf(w, 0, 0.3) + 0.2 * stats.norm.pdf(w))
        return prior, lambda i, j: normal(Y[j], w * X[i], 1.5)

    Exact(program, GROUPS, w=REAL).check(sample(model, data, device))


def test_vector_outputs_with_missing_cells_and_a_filler_input(device):
    y = np.c_[Y, np.roll(Y, 1) - X][:8]
    y[1, 0] = y[5, 1] = np.nan
    data = ps.Data.from_sets([X[:3, None], X[3:5, None], X[5:7, None]], [y[:3], y[3:6], y[6:]])
    background = data.rows.outputs.background.numpy()

    def program(coef_0, coef_1):
        def pair(i, j):
            return background[j] if i == 7 else np.nansum(normal(y[j], np.c_[coef_0, coef_1] * X[i], [0.8, 1.2]), 1)

        return normal(coef_0) + normal(coef_1), pair

    model = ps.ShuffledRegression(priors={"coef": dist.Normal(0.0, 1.0), "intercept": 0.0, "sigma": [0.8, 1.2]})
    result = sample(model, data, device)
    inputs, outputs = [0, 0, 0, 1, 1, 2, 2, 1], [0, 0, 0, 1, 1, 1, 2, 2]
    Exact(program, inputs, output_groups=outputs, coef_0=REAL, coef_1=REAL).check(result)
    assert "conjugate" in updates(result)["coef"] and result.posterior["coef"].shape == (32, 100, 1, 2)


def test_every_chain_visits_both_signs_in_one_symmetric_group(device):
    rng = np.random.default_rng(0)
    x = np.outer([1, -1], rng.normal(size=30)).reshape(-1, 1)
    y = rng.permutation(2 * x[:, 0] + 0.2 * rng.normal(size=60))
    model = ps.ShuffledRegression(priors={"sigma": 0.2})
    coef = sample(model, on_device(device, x, y, np.zeros(60)), device, chains=16, draws=200).posterior["coef"][..., 0]
    assert (np.diff(coef > 0).sum(1) >= 10).all() and abs(abs(coef) - 2).max() < 0.25
    assert_means(coef > 0, 0.5, precision=0.05)


NOT_LINEAR = {
    "clamp": (lambda w: w.clamp(max=1.0), lambda w: w.clip(max=1.0)),
    "nonlinear": (lambda w: w + w**3 / 50, lambda w: w + w**3 / 50),
}


@pytest.mark.parametrize("case", NOT_LINEAR)
def test_a_normal_site_that_is_not_conjugate_gets_hmc(case, data, device):
    def model(data):
        w = pyro.sample("w", dist.Normal(0.0, 0.7))
        ps.shuffled("y", dist.Normal(NOT_LINEAR[case][0](w) * data.x[:, 0], 1.0), data)

    def program(w):
        return normal(w, 0, 0.7), lambda i, j: normal(Y[j], NOT_LINEAR[case][1](w) * X[i])

    result = sample(model, data, device, [Conjugate(), Swaps()])
    Exact(program, GROUPS, 201, w=REAL).check(result)
    assert (
        "HMC" in updates(result)["w"] and "no closed form" in str(result.plan) and "conjugate" not in str(result.plan)
    )


class Move(Kernel):
    """Puts every chain at w = `place` on one call. It is not a valid kernel."""

    def __init__(self, call, place):
        super().__init__("w")
        self.left, self.place = call, place

    def __call__(self, state, generator):
        self.left -= 1
        return (State(torch.full_like(state.point, self.place), state.matching) if self.left == -1 else state), {}


def test_a_clamp_that_is_met_after_set_up(data, device):
    def model(data):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        ps.shuffled("y", dist.Normal(w.clamp(max=8.0) * data.x[:, 0], 1.0), data)

    for call in (10, 100):  # in warm-up, and after it
        result = sample(model, data, device, [Move(call, 9.0), Conjugate(), Swaps()], chains=2, draws=45)
        assert "HMC" in updates(result)["w"] and "conjugate" not in updates(result)["w"]
        assert "begun again without conjugate Gibbs (Normal)" in str(result.plan)


def test_a_clamp_that_draws_rarely_reach_is_noticed(device):
    # The clamp is 3.5 deviations below the mode, but the wide prior puts most of the posterior beyond it.
    edge = X @ Y / (X @ X) - 3.5 / np.sqrt(X @ X)

    def model(data):
        w = pyro.sample("w", dist.Normal(0.0, 1000.0))
        ps.shuffled("y", dist.Normal(w.clamp(min=edge) * data.x[:, 0], 1.0), data)

    result = sample(model, on_device(device, X[:, None], Y, ROWS), device, chains=4, draws=1, warmup=100)
    assert "HMC" in updates(result)["w"]


def test_a_gamma_prior_that_is_not_conjugate_gets_hmc(data, device):
    def model(data):
        ps.shuffled("y", dist.Normal(data.x[:, 0], pyro.sample("sigma", dist.InverseGamma(3.0, 2.0))), data)

    assert "HMC" in updates(sample(model, data, device, chains=2, draws=5, warmup=5))["sigma"]


def test_a_variance_comes_back_from_far_in_its_tail_in_single_precision(device):
    def model(data):
        w = pyro.sample("w", dist.InverseGamma(0.5, 1.0).expand([50]).to_event(1))
        pyro.sample("seen", dist.Normal(0.0, w.sqrt()).to_event(1), obs=torch.ones(50))
        ps.shuffled("y", dist.Normal(data.x[:, 0], 1.0), data)

    data = on_device(device, X[:, None].astype("float32"), Y.astype("float32"), ROWS)
    result = sample(model, data, device, [Move(25, 18.0), Conjugate()], chains=4, draws=10, warmup=20)
    assert "conjugate" in updates(result)["w"]
    assert stats.kstest(1.5 / result.posterior["w"].ravel(), "expon").pvalue > 1e-4


def test_discrete_sites_whose_dependence_is_hidden_at_the_start(device):
    def model(data):
        gate = pyro.sample("gate", dist.Bernoulli(1e-6))
        z = pyro.sample("z", dist.Bernoulli(0.5).expand([2]).to_event(1))
        pyro.factor("boost", gate * (np.log(1e6) + 2 * z[0] * z[1] - z[0]))
        ps.shuffled("y", dist.Normal(data.x[:, 0], 1.0), data)

    def program(gate, z_0, z_1):
        return gate * (2 * z_0 * z_1 - z_0), lambda i, j: 0.0

    result = sample(model, on_device(device, X[:, None], Y, ROWS), device)
    Exact(program, ROWS, gate=[0, 1], z_0=[0, 1], z_1=[0, 1]).check(result)


def with_site(site):
    def model(data):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        ps.shuffled("y", dist.Normal(w * data.x[:, 0] + site(), 1.0), data)

    return model


def count_of_a_count():
    return pyro.sample("k", dist.Binomial(pyro.sample("n", dist.Binomial(3, 0.5)), 0.5))


class Nothing(Kernel):
    def __call__(self, state, generator):
        return state, {}


COIN = with_site(lambda: pyro.sample("z", dist.Bernoulli(0.5)))
LINEAR = ps.ShuffledRegression()
REFUSED = {
    "no kernel for a site": (LINEAR, [HMC(["coef", "intercept"]), Swaps()], "No kernel updates 'sigma'"),
    "no kernel for the matching": (LINEAR, [HMC()], "No kernel updates 'y_matching'"),
    "no kernel for a discrete site": (COIN, [HMC(), Swaps()], "No kernel updates 'z'"),
    "jumps alone": (LINEAR, [Jumps(), Swaps()], "No kernel updates 'coef', 'intercept', 'sigma'"),
    "a misspelt site": (LINEAR, [HMC(["coeff"]), HMC(), Swaps()], "no latent site 'coeff'"),
    "a misspelt discrete site": (COIN, [DiscreteGibbs("zz"), HMC(), Swaps()], "no latent site 'zz'"),
    "a misspelt site of one's own kernel": (LINEAR, [Nothing("coeff"), HMC(), Swaps()], "no latent site 'coeff'"),
    "a misspelt matching": (LINEAR, [HMC(), Swaps("y")], "updates the site 'y_matching'"),
    "hmc on a discrete site": (COIN, [HMC(["w", "z"]), Swaps()], "cannot update the discrete site 'z'"),
    "an unbounded count": (with_site(lambda: pyro.sample("k", dist.Poisson(2.0))), None, "'k' has no finite list"),
    "values that depend on a site": (with_site(count_of_a_count), None, "values of the site 'k' depend"),
    "a parameter": (with_site(lambda: pyro.param("b", torch.tensor(0.0))), None, r"pyro.param\('b'\) has no prior"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_sampled_is_named(case, data, device):
    model, kernels, message = REFUSED[case]
    with pytest.raises(ValueError, match=message):
        sample(model, data, device, kernels, chains=2, draws=5, warmup=40)


def test_exact_matchings_refuse_a_large_group(device):
    data = on_device(device, np.arange(21.0)[:, None], np.arange(21.0), np.zeros(21))
    with pytest.raises(ValueError, match="largest has 21"):
        sample(LINEAR, data, device, [HMC(), ExactMatchings()], chains=1)


@pytest.mark.parametrize("options", [{"draws": 0}, {"warmup": -1}, {"chains": 1.5}, {"thin": 0}, {"kernels": HMC()}])
def test_bad_settings_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        ps.MCMC(**options)


class RandomWalk(Kernel):
    def __call__(self, state, generator):
        index, like = self.density.indices(self.sites), state.point
        step = torch.randn(len(like), len(index), generator=generator).to(like)
        proposal = State(like.index_add(1, index, step / 2), state.matching)
        gain = self.density.log_prob(proposal) - self.density.log_prob(state)
        accept = torch.rand(len(like), generator=generator).log() < gain
        return State(torch.where(accept[:, None], proposal.point, like), state.matching), {"walked": accept}


def test_a_users_own_kernel(data, device):
    def program(w):
        return normal(w), lambda i, j: normal(Y[j], w * X[i])

    kernel = RandomWalk("w")
    result = sample(with_site(float), data, device, [kernel, Swaps()], draws=200)
    Exact(program, GROUPS, w=REAL).check(result)
    assert updates(result)["w"] == "RandomWalk" and 0.2 < result.history["walked"].mean() < 0.8
    assert vars(kernel) == {"sites": ("w",)}


@pytest.mark.parametrize("way", ["regressor", "pyro.module"])
def test_a_module_gets_standard_normal_priors(way, data, device):
    module = torch.nn.Linear(1, 1, bias=False).to(device, torch.float64)
    torch.nn.init.constant_(module.weight, 0.1)

    def own(data):
        ps.shuffled("y", dist.Normal(pyro.module("module", module)(data.x)[:, 0], 3.0), data)

    def program(weight):
        return normal(weight), lambda i, j: normal(Y[j], weight * X[i], 3.0)

    built_in = ps.ShuffledRegression(module, priors={"gain": 1.0, "intercept": 0.0, "sigma": 3.0})
    result = sample(built_in if way == "regressor" else own, data, device, chains=16, draws=80, warmup=40)
    (weight,) = (value for name, value in result.posterior.items() if name.endswith("weight"))
    Exact(program, GROUPS, weight=REAL).check_sites({"weight": weight})
    assert module.weight.item() == 0.1 and module.weight.grad is None


def test_a_network_with_no_information_returns_its_prior(device):
    data = on_device(device, X[:, None], Y, ROWS)
    model, variances = ps.ShuffledRegression(ps.MLP(2), priors={"sigma": 1e4}), ["variance_1", "variance_out"]
    kernels = [Conjugate(variances), HMC(["weight_1", "bias_1", "weight_out", "coef", "intercept"], max_steps=8)]
    result = sample(model, data, device, kernels, draws=100)
    assert "conjugate Gibbs (gamma)" in updates(result)["variance_1"] and "HMC" in updates(result)["weight_1"]
    draws = result.posterior
    assert_means(np.exp(-0.2 / draws["variance_1"]), 0.5, precision=0.05)  # the CDF of InverseGamma(1, 0.2)
    assert_means((draws["coef"] * X.std() / Y.std() / 0.5) ** 2 < 1, stats.chi2.cdf(1, 1), precision=0.05)


def test_a_model_that_cannot_be_compiled_gives_the_same_posterior(data, device, unfused):
    def model(data):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        ps.shuffled("y", dist.Normal((w if w > 0.7 else w + 0) * data.x[:, 0], 1.0), data)

    def program(w):
        return normal(w), lambda i, j: normal(Y[j], w * X[i])

    result = sample(model, data, device, [RandomWalk("w"), Swaps()], chains=8, draws=60, warmup=10)
    Exact(program, GROUPS, w=REAL).check(result, precision=0.1)
    assert "ran eagerly" in str(result.plan)
    assert "HMC" in updates(sample(model, data, device, chains=1, draws=2, warmup=2))["w"]


def regression_data(rows=60, width=3):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, width))
    return ps.Data(x, rng.permuted(rng.normal(x[:, 0], 0.5).reshape(-1, 2), axis=1).ravel(), np.arange(rows) // 2)


@pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")
def test_a_vector_prior_with_no_mean_can_start(device):
    model = ps.ShuffledRegression(priors={"coef": dist.Cauchy(0.0, 1.0), "sigma": dist.HalfCauchy(2.5)})
    assert "HalfCauchy(scale: 2.5)" in str(model)
    result = fit(model, regression_data(), ps.MCMC(50, 50, thin=1), device, linking="joint")
    summary = result.summary(sites="coef")
    assert (abs(summary["mean"] - [1, 0, 0]) < 4 * summary["sd"]).all()


@pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")
def test_chains_do_not_start_where_rounding_makes_a_mode(device):
    model = ps.ShuffledRegression(likelihood="student_t", priors={"df": dist.Pareto(1.0, 0.5)})
    result = fit(model, regression_data(), ps.MCMC(50, 50, thin=1), device, linking="joint")
    assert np.median(result.posterior["df"], 1).max() < 1e6  # the prior's mass beyond that is 0.001
    lower, upper = result.predict_interval(np.zeros((1, 3)))
    assert 0.6 < (upper - lower)[0] / (2 * 1.645 * 0.5) < 1.6
