"""Each kernel alone against the exact posterior, and with a planted fault, which the same check must notice."""

import itertools
from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from quadrature import POSITIVE, REAL, Exact, Mismatch, assert_frequencies, matchings, sample, updates
from reference import on_device, placed, seeded
from scipy import stats

import pyro_shuffle as ps
from pyro_shuffle.engines.general import GeneralEngine
from pyro_shuffle.infer.mcmc.kernels import conjugate, discrete, jumps, newton, summation
from pyro_shuffle.infer.mcmc.kernels import matchings as matching_kernels
from pyro_shuffle.infer.mcmc.sweep import Sweep
from pyro_shuffle.kernels import HMC, CandidateMoves, Conjugate, DiscreteGibbs, ExactMatchings, Jumps, Swaps
from pyro_shuffle.matching import exact as exact_sums
from pyro_shuffle.ops import _exchange_numba, _swaps_numba
from pyro_shuffle.ops.groups import Block
from pyro_shuffle.ops.swaps import swap_noise
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.target import Target

GROUPS = np.array([0, 1, 0, 2, 1, 0, 3, 1, 0, 3])
X = np.array([-1.2, 0.3, 0.1, 0.8, -0.7, 0.9, 1.4, 1.1, 1.8, -0.4])
Y = np.array([1.1, -0.2, 2.3, 0.9, 1.7, -0.9, 0.2, 0.6, 0.4, 1.5])
ROWS = np.arange(len(X))
normal = stats.norm.logpdf

MATCHING_KERNELS = {
    "exact": ExactMatchings(),
    "family": Swaps(),
    "table": Swaps(),
    "rounds": Swaps(),
    "candidates": CandidateMoves(),
}


def match(kernel, model, data, device, monkeypatch):
    """Matchings (run, draw, N) in independent runs."""
    if kernel != "family":
        monkeypatch.setattr("pyro_shuffle.distributions.products._FAMILIES", {})
    if kernel == "rounds":
        monkeypatch.setattr("pyro_shuffle.matching.limits.SWAP_TABLE", 0)
        # Its chains share their proposals, and where every swap is accepted they move in step. So the Monte Carlo
        # error comes from stretches of time, each across all the chains.
        drawn = matchings(sample(model, data, device, [Swaps()], chains=8, draws=800, warmup=40))
        return drawn.swapaxes(0, 1).reshape(25, -1, drawn.shape[2])
    draws = 1200 if kernel == "candidates" and data.rows.real is not None else 200  # neighbours alone travel slowly
    return matchings(sample(model, data, device, [MATCHING_KERNELS[kernel]], draws=draws, warmup=draws // 5))


def known_line(data):
    ps.shuffled("y", dist.Normal(data.x[:, 0], 0.8), data)


def check_known_line(kernel, device, monkeypatch):
    drawn = match(kernel, known_line, on_device(device, X[:, None], Y, GROUPS), device, monkeypatch)
    Exact(lambda: (0.0, lambda i, j: normal(Y[j], X[i], 0.8)), GROUPS).check_matchings(drawn)


@pytest.mark.parametrize("kernel", MATCHING_KERNELS)
def test_matchings_in_groups_of_mixed_sizes(kernel, device, monkeypatch):
    check_known_line(kernel, device, monkeypatch)


@pytest.mark.parametrize("kernel", MATCHING_KERNELS)
def test_matchings_with_ties_missing_outputs_and_filler_inputs(kernel, device, monkeypatch):
    xs, ys = [X[:5], X[5:7], X[7:]], [[1, 1, 0, 3, np.nan], [0, 2, 5, 2], [4, 1]]
    data = ps.Data.from_sets([x[:, None] for x in xs], ys)
    background, y = data.rows.outputs.background.numpy(), np.r_[np.concatenate(ys), np.nan]

    def model(data):
        ps.shuffled("y", dist.Poisson(data.x[:, 0].exp()), data)

    def pair(i, j):
        return 0.0 if np.isnan(y[j]) else background[j] if i >= len(X) else stats.poisson.logpmf(y[j], np.exp(X[i]))

    inputs, outputs = [0] * 5 + [1] * 2 + [2] * 3 + [1] * 2, [0] * 5 + [1] * 4 + [2] * 3
    exact = Exact(lambda: (0.0, pair), inputs, output_groups=outputs)
    exact.check_matchings(match(kernel, model, data, device, monkeypatch))


@pytest.mark.parametrize("kernel", MATCHING_KERNELS)
def test_matchings_of_vector_outputs_that_rule_some_pairs_out(kernel, device, monkeypatch):
    y = np.c_[Y, np.roll(Y, 3)]
    y[2, 1] = y[4, 0] = np.nan

    def model(data):
        centre = data.x * data.x.new_tensor([1.0, -0.5])
        ps.shuffled("y", dist.Uniform(centre - 2.5 - data.x / 4, centre + 2.6), data)

    def pair(i, j):
        return np.nansum(stats.uniform.logpdf(y[j], X[i] * np.array([1.0, -0.5]) - 2.5 - X[i] / 4, 5.1 + X[i] / 4))

    exact = Exact(lambda: (0.0, pair), GROUPS)
    assert exact.links()[0, 2] == 0
    exact.check_matchings(match(kernel, model, on_device(device, X[:, None], y, GROUPS), device, monkeypatch))


@pytest.mark.parametrize("kernel", MATCHING_KERNELS)
def test_a_fault_in_a_matching_kernel_is_noticed(kernel, device, monkeypatch):
    logits, table, noise = Block.logits, _swaps_numba.swap_table, swap_noise
    if kernel == "exact":  # inputs and outputs confused
        monkeypatch.setattr(Block, "logits", lambda *arguments: logits(*arguments).mT)
    elif kernel == "candidates":  # every draw accepted
        monkeypatch.setattr(matching_kernels, "uniform", lambda like, generator, *shape: like.new_zeros(shape))
    else:  # the wrong temperature
        tiles = _exchange_numba.swap_tiles
        monkeypatch.setattr(_exchange_numba, "swap_tiles", lambda old, slopes, *rest: tiles(old, slopes / 1.5, *rest))
        monkeypatch.setattr(_swaps_numba, "swap_table", lambda pairs, *rest: table(pairs / 1.5, *rest))
        monkeypatch.setattr("pyro_shuffle.infer.swaps.swap_noise", lambda *a: (noise(*a)[0], noise(*a)[1] ** 1.5))
    with pytest.raises(Mismatch):
        check_known_line(kernel, device, monkeypatch)


def line(data):
    w = pyro.sample("w", dist.Normal(0.5, 1.0))
    b = pyro.sample("b", dist.Normal(w / 2, 0.7))
    variance = pyro.sample("variance", dist.InverseGamma(3.0, 2.0))
    ps.shuffled("y", dist.Normal(b + w * data.x[:, 0], variance.sqrt()), data)


@cache
def exact_line(paired):
    def program(w, b, variance):
        prior = normal(w, 0.5, 1) + normal(b, w / 2, 0.7) + stats.invgamma.logpdf(variance, 3, scale=2)
        return prior, lambda i, j: normal(Y[j], b + w * X[i], variance**0.5)

    return Exact(program, ROWS if paired else GROUPS, w=REAL, b=REAL, variance=POSITIVE)


def check_paired_line(kernel, device):
    result = sample(line, on_device(device, X[:, None], Y, ROWS), device, [kernel], draws=150)
    exact_line(True).check(result)
    return updates(result)


def test_hmc_alone(device):
    assert all("HMC" in check for site, check in check_paired_line(HMC(), device).items() if site != "y_matching")


def test_conjugate_draws_alone(device):
    normals, gammas = "conjugate Gibbs (Normal)", "conjugate Gibbs (gamma)"
    assert check_paired_line(Conjugate(), device) == {
        "y_matching": "known",
        "w": normals,
        "b": normals,
        "variance": gammas,
    }


def test_conjugate_draws_of_a_rate_and_of_several_precisions(device):
    def model(data):
        rate = pyro.sample("rate", dist.Exponential(0.5))
        pyro.sample("count", dist.Poisson(3 * rate), obs=torch.tensor(4.0))
        precision = pyro.sample("precision", dist.Gamma(torch.tensor([0.5, 3.0]), rate).to_event(1))
        ps.shuffled("y", dist.Normal(data.x[:, 0], precision[(data.x[:, 0] > 1.5).long()].rsqrt()), data)

    def program(rate, precision_0, precision_1):
        prior = stats.expon.logpdf(rate, scale=2) + stats.poisson.logpmf(4, 3 * rate)
        prior += stats.gamma.logpdf(precision_0, 0.5, scale=1 / rate) + stats.gamma.logpdf(
            precision_1, 3, scale=1 / rate
        )
        return prior, lambda i, j: normal(Y[j], X[i], (precision_1 if X[i] > 1.5 else precision_0) ** -0.5)

    result = sample(model, on_device(device, X[:, None], Y, ROWS), device, [Conjugate("rate"), Conjugate("precision")])
    assert updates(result)["rate"] == updates(result)["precision"] == "conjugate Gibbs (gamma)"
    Exact(program, ROWS, rate=POSITIVE, precision_0=POSITIVE, precision_1=POSITIVE).check(result)


@pytest.mark.parametrize("fault", ["jacobian", "normal", "gamma"])
def test_a_fault_in_a_continuous_kernel_is_noticed(fault, device, monkeypatch):
    noise, gamma = conjugate.normal, torch._standard_gamma
    if fault == "jacobian":
        monkeypatch.setattr(ps.kernels.Density, "log_prior", lambda self, run: run.log_prior)
    elif fault == "normal":
        monkeypatch.setattr(conjugate, "normal", lambda *arguments: 0.85 * noise(*arguments))
    else:
        monkeypatch.setattr(torch, "_standard_gamma", lambda shape, generator=None: gamma(shape + 1, generator))
    with pytest.raises(Mismatch):
        check_paired_line(HMC() if fault == "jacobian" else Conjugate(), device)


class OnlyJumps(ps.kernels.Kernel):
    """A sweep does not count `Jumps` as an update, since it mixes too slowly alone on real problems."""

    def setup(self, density, state, warmup):
        self.jumps = Jumps()
        self.jumps.setup(density, state, warmup)
        self.sites = self.jumps.sites

    def __call__(self, state, generator):
        return self.jumps(state, generator)


def check_jumps(device, draws):
    x, groups = np.c_[X, np.roll(X, 4) - 0.5][:6], np.array([0, 0, 1, 0, 1, 0])

    def model(data):
        w = pyro.sample("w", dist.Normal(torch.tensor([0.3, 0.0]), 0.8).to_event(1))
        ps.shuffled("y", dist.Normal(data.x @ w, pyro.sample("sigma", dist.LogNormal(0.0, 0.3))), data)

    def program(w_0, w_1, sigma):
        prior = normal(w_0, 0.3, 0.8) + normal(w_1, 0, 0.8) + stats.lognorm.logpdf(sigma, 0.3)
        return prior, lambda i, j: normal(Y[j], w_0 * x[i, 0] + w_1 * x[i, 1], sigma)

    data = on_device(device, x, Y[:6], groups)
    result = sample(model, data, device, [OnlyJumps(), ExactMatchings()], chains=64, draws=draws, warmup=draws // 2)
    assert 0.1 < result.history["jumped"].mean() < 0.9
    Exact(program, groups, w_0=REAL, w_1=REAL, sigma=POSITIVE).check(result)


def test_jumps_as_the_only_move_of_the_parameters(device):
    check_jumps(device, 300)


def test_jumps_that_forget_the_old_matching_are_noticed(device, monkeypatch):
    def sort(self, proposal, point, matching):
        run = self.density.target.run(proposal)
        return (run.rows.groups.pair(jumps._order(run)),)

    monkeypatch.setattr(Jumps, "_carried", sort)
    with pytest.raises(Mismatch):
        check_jumps(device, 100)


SHIFTS, SHARES = np.array([0.0, 1.0, -1.5]), np.array([0.5, 0.3, 0.2])


def check_plate(family, device):
    def model(data):
        with pyro.plate("rows", len(data)):
            z = pyro.sample("z", family(torch.tensor(SHARES)))
        shift = torch.tensor(SHIFTS)[z] if z.dim() == 1 else z @ torch.tensor(SHIFTS)
        ps.shuffled("y", dist.Normal(data.x[:, 0] + shift, 0.8), data)

    y = np.where(ROWS == 3, np.nan, Y)
    result = sample(model, on_device(device, X[:, None], y, ROWS), device, [DiscreteGibbs()], warmup=5)
    assert "the whole plate at once" in updates(result)["z"]
    z, weights = result.posterior["z"], SHARES * np.exp(np.nan_to_num(normal((y - X)[:, None], SHIFTS, 0.8)))
    events = z[..., None] == np.arange(3) if z.ndim == 3 else z
    assert_frequencies(events, (weights / weights.sum(1, keepdims=True)).ravel())


@pytest.mark.parametrize("family", [dist.Categorical, dist.OneHotCategorical])
def test_a_plate_of_discrete_sites_at_once(family, device):
    check_plate(family, device)


def check_coupled(device):
    x = np.c_[X, X + np.roll(X, 1) / 3, np.roll(X, 5)] / 3

    def model(data):
        z = pyro.sample("z", dist.Bernoulli(torch.tensor([0.3, 0.5, 0.6])).to_event(1))
        k = pyro.sample("k", dist.Binomial(2, logits=z[0] - z[1]))
        ps.shuffled("y", dist.Normal(data.x @ z + k / 3, 0.8), data)

    def program(z_0, z_1, z_2, k):
        z = np.c_[z_0, z_1, z_2]
        prior = stats.bernoulli.logpmf(z, [0.3, 0.5, 0.6]).sum(1) + stats.binom.logpmf(
            k, 2, 1 / (1 + np.exp(z_1 - z_0))
        )
        return prior, lambda i, j: normal(Y[j], z @ x[i] + k / 3, 0.8)

    result = sample(model, on_device(device, x, Y, ROWS), device, [DiscreteGibbs()], warmup=10)
    assert "one element at a time" in updates(result)["z"]
    Exact(program, ROWS, z_0=[0, 1], z_1=[0, 1], z_2=[0, 1], k=[0, 1, 2]).check(result)


def test_coupled_discrete_sites_in_turn(device):
    check_coupled(device)


@pytest.mark.parametrize("way", ["at once", "in turn"])
def test_a_fault_in_the_discrete_kernel_is_noticed(way, device, monkeypatch):
    noise = discrete.gumbel
    monkeypatch.setattr(discrete, "gumbel", lambda *arguments: 0.7 * noise(*arguments))
    with pytest.raises(Mismatch):
        check_plate(dist.Categorical, device) if way == "at once" else check_coupled(device)


def test_a_discrete_value_at_which_the_density_is_undefined_is_never_drawn(device):
    def model(data):
        with pyro.plate("rows", len(data)):
            z = pyro.sample("z", dist.Categorical(torch.tensor([1e-9, 0.5, 0.5])))
        ps.shuffled("y", dist.Normal(data.x[:, 0], z.to(data.x.dtype)), data)

    result = sample(model, on_device(device, X[:, None], Y, ROWS), device, [DiscreteGibbs()], warmup=5)
    one, two = (stats.norm.pdf(Y, X, scale) for scale in (1, 2))
    assert_frequencies(result.posterior["z"] == 2, two / (one + two))
    assert result.posterior["z"].min() == 1


COMPOSED = {
    "conjugate and exact": [Conjugate(), ExactMatchings()],
    "hmc and candidates": [HMC(), CandidateMoves()],
    "one of each": [Conjugate("variance"), HMC(["b"]), Swaps("y_matching"), Conjugate("w"), Jumps(["w", "b"])],
}


@pytest.mark.parametrize("case", COMPOSED)
def test_kernels_composed(case, device):
    result = sample(line, on_device(device, X[:, None], Y, GROUPS), device, COMPOSED[case], chains=48, draws=200)
    exact_line(False).check(result)
    assert matchings(result).shape == (48, 200, 10) and all(step.exact for step in result.plan.steps)


def check_newton(device, sums):
    """Enough rows for HMC to hand over to Newton steps. Counts keep the density from being quite Normal."""
    rng = np.random.default_rng(0)
    x, groups = rng.normal(size=42), np.arange(42) // 3
    y = rng.permuted(rng.poisson(np.exp(0.5 + 0.7 * x)).reshape(-1, 3), axis=1).ravel()

    def program(coef, intercept):
        prior = stats.norm.logpdf(coef) + stats.norm.logpdf(intercept)
        return prior, lambda i, j: stats.poisson.logpmf(y[j], np.exp(intercept + coef * x[i]))

    model = ps.ShuffledRegression("linear", "poisson", dict.fromkeys(["coef", "intercept"], dist.Normal(0.0, 1.0)))
    data, kernels = on_device(device, x[:, None], y.astype(float), groups), None if sums else [HMC(), Swaps()]
    result = sample(model, data, device, kernels, draws=200, warmup=100)
    assert "Newton" in updates(result)["coef"]
    assert ("summed out" in updates(result)["coef"]) == (sums and data.rows.x.is_cpu)
    Exact(program, groups, 41, coef=REAL, intercept=REAL).check(result)


@pytest.mark.parametrize("sums", [False, True], ids=["given the matching", "with the matching summed out"])
def test_newton_steps_keep_the_posterior(sums, device):
    check_newton(device, sums)


def test_a_fault_in_the_newton_steps_is_noticed(device, monkeypatch):
    noise = newton.normal
    monkeypatch.setattr(newton, "normal", lambda *arguments: 1.4 * noise(*arguments))
    with pytest.raises(Mismatch):
        check_newton(device, False)


@pytest.mark.parametrize("likelihood", ["normal", "poisson", "bernoulli", "negative_binomial", "gamma", "student_t"])
def test_the_summed_density_and_its_gradient_against_enumeration(likelihood):
    y = {"bernoulli": Y > 0.5, "poisson": np.arange(10) % 4, "negative_binomial": np.arange(10) % 4}
    data = placed(ps.Data(X, y.get(likelihood, np.exp(Y)) * 1.0, GROUPS), torch.device("cpu"))
    orders = itertools.product(*(itertools.permutations(np.flatnonzero(g == GROUPS)) for g in range(4)))
    every = torch.tensor([np.concatenate(order)[GROUPS.argsort(kind="stable").argsort()].tolist() for order in orders])
    with isolated(data.rows, 0):
        density = ps.kernels.Density(target := Target.unchecked(ps.ShuffledRegression("linear", likelihood), data.rows))
        point = target.first_point(0.5)[None]
        found = summation.Summation(density).gradient(point)
        values, gradients = density.gradient(ps.kernels.State(point.repeat(len(every), 1), every))
        assert (density.pair_scores(point[0]).as_product() is None) == (likelihood == "student_t")
    torch.testing.assert_close([part[0] for part in found], [values.logsumexp(0), values.softmax(0) @ gradients])


def test_a_fault_in_the_sum_over_matchings_is_noticed(monkeypatch):
    permanent = exact_sums.log_permanent
    monkeypatch.setattr(exact_sums, "log_permanent", lambda logits: permanent(1.5 * logits) / 1.5)
    with pytest.raises(Mismatch):
        check_newton(torch.device("cpu"), True)


def test_the_choices_made_on_the_host_follow_the_seed(device):
    def streams(seed):
        data = on_device(device, X[:, None], Y, GROUPS)
        with isolated(data.rows, 0):
            density = ps.kernels.Density(target := Target.unchecked(line, data.rows))
            state = ps.kernels.State(target.first_point(0.0)[None], data.rows.groups.any_matching[None])
            hmc, jumps = HMC(), Jumps()
            for kernel in (hmc, jumps):
                kernel.setup(density, state, 10)
                kernel(state, torch.Generator(device).manual_seed(seed))
        return hmc.kernel_state.jitter.random(), jumps.kernel_state.choices.random()

    first, again, other = streams(1), streams(1), streams(2)
    assert first == again and first[0] != other[0] and first[1] != other[1]


@pytest.mark.parametrize("prior", [dist.Normal, dist.Laplace], ids=["fused", "general"])
def test_chains_on_paired_rows_each_keep_their_own_pairing(prior, device):
    rows, pairings = on_device(device, X[:, None], Y, ROWS).rows, np.stack([ROWS, np.roll(ROWS, 3)])
    model = ps.ShuffledRegression(priors={"coef": prior(0.0, 1.0), "intercept": dist.Normal(0.0, 1.0), "sigma": 0.8})
    with isolated(rows, 0):
        density = ps.kernels.Density(target := Target.unchecked(model, rows))
        start = torch.as_tensor(pairings).repeat_interleave(100, 0)
        state, generator = ps.kernels.State(torch.zeros(200, 2), start), torch.Generator(device).manual_seed(seeded(0))
        sweep = Sweep(density, GeneralEngine(), state, None)
        sweep.setup(state, 30)
        for _ in range(40):
            state = sweep(state, generator)[0]
        slopes = torch.vmap(lambda point: target.run(point).values["coef"])(state.point).view(2, 100).cpu().numpy()
    assert torch.equal(state.matching, start)
    coef, level = np.mgrid[-3:3:201j, -3:3:201j]
    log_prior = normal(level) + (normal(coef) if prior is dist.Normal else -abs(coef))
    for pairing, found in zip(pairings, slopes, strict=True):
        weights = np.exp(log_prior + normal(Y[pairing], level[..., None] + coef[..., None] * X, 0.8).sum(2))
        assert abs(found.mean() - np.average(coef, weights=weights)) < 4.5 * found.std() / 10
