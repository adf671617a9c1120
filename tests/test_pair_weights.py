"""A prior weight on pairs, against enumeration on every back end."""

import itertools
import warnings
from functools import cache, partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from quadrature import REAL, UNIT, Exact, Mismatch, assert_frequencies, sample, updates
from reference import array, enumerate_group, fit, marginals, members, placed, seeded
from scipy import optimize, special, stats

import pyro_shuffle as ps
from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.kernels import HMC, CandidateMoves, ExactMatchings, Swaps
from pyro_shuffle.matching import limits
from pyro_shuffle.models import ncfr, regression
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.target import Target

GROUPS = np.array([0, 1, 0, 2, 0, 1, 3, 1, 0, 3])
X = np.array([-1.2, 0.3, 0.1, 0.8, -0.7, 0.9, 1.4, -1.1, 1.8, -0.4])
Y = np.array([0.4, -0.9, 0.4, 0.6, 1.6, 1.3, -0.2, 0.2, -1.0, 1.1])  # two outputs of group 0 are tied
INPUT_DAY, OUTPUT_DAY = np.random.default_rng(0).uniform(0, 3, (2, 10))
DATA = ps.Data(X[:, None], Y, GROUPS, extras={"day": INPUT_DAY})
normal = stats.norm.logpdf


def closeness(input_day=INPUT_DAY, output_day=OUTPUT_DAY, rate=1.5):
    """The log weights, inputs by outputs."""
    return -rate * abs(input_day[:, None] - output_day)


def by_day(data, output_day=OUTPUT_DAY, rate=1.5):
    return lambda outputs: -rate * (data.extras["day"] - torch.as_tensor(output_day).to(data.x)[outputs]).abs()


def line(data, output_day=OUTPUT_DAY, weight=by_day):
    w = pyro.sample("w", dist.Normal(0.5, 1.0))
    ps.shuffled("y", dist.Normal(w * data.x[:, 0], 0.8), data, log_weight=weight(data, output_day))


@cache
def posterior():
    return Exact(
        lambda w: (normal(w, 0.5, 1.0), lambda i, j: normal(Y[j], w * X[i], 0.8) + closeness()[i, j]), GROUPS, w=REAL
    )


def scores_at(w, weights=None):
    return normal(Y, w * X[:, None], 0.8) + (closeness() if weights is None else weights)


def log_likelihoods(scores, weights):
    """Each group's, with the matching summed out under the normalised prior."""

    def log_sum(table, rows):
        return special.logsumexp(enumerate_group(table, rows)[1])

    return np.array([log_sum(scores, rows) - log_sum(weights, rows) for rows in members(GROUPS)])


def log_posterior(w):
    return normal(w, 0.5, 1.0) + log_likelihoods(scores_at(w), closeness()).sum()


def quietly(model, data, method, device):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        return fit(model, data, method, device)


# MCMC


class Reshuffle(ps.kernels.Kernel):
    """A user's kernel, which knows only public names."""

    def __call__(self, state, generator):
        groups = self.density.groups
        matchings = []
        for point, matching in zip(state.point, state.matching, strict=True):
            scores = self.density.pair_scores(point)
            proposal = groups.pair(groups.sort_inputs(torch.rand(groups.rows, generator=generator)))
            log_ratio = groups.sum(scores(proposal) - scores(matching))
            accept = torch.rand(groups.count, generator=generator).log() < log_ratio
            matchings.append(torch.where(accept[groups.of_input], proposal, matching))
        return ps.kernels.State(state.point, torch.stack(matchings)), {}


KERNELS = {"exact": ExactMatchings(), "table": Swaps(), "torch": Swaps(), "candidates": CandidateMoves()}


@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_for_the_matching(name, device, monkeypatch):
    if name == "torch":
        monkeypatch.setattr(limits, "SWAP_TABLE", 0)
    posterior().check(sample(line, DATA, device, [KERNELS[name], HMC()], draws=150))


def test_a_users_kernel(device):
    def known(data):
        ps.shuffled("y", dist.Normal(0.3 * data.x[:, 0], 0.8), data, log_weight=by_day(data))

    result = sample(known, DATA, device, [Reshuffle("y_matching")], chains=10, draws=150, warmup=30)
    Exact(lambda: (0.0, lambda i, j: scores_at(0.3)[i, j]), GROUPS).check(result, precision=0.1)


def test_the_fast_swaps_of_a_family_step_aside(monkeypatch):
    def back_end(model):
        with isolated(rows := placed(DATA, torch.device("cpu")).rows, 0):
            target = Target.unchecked(model, rows)
            return limits.swap_back_end(target.run(target.first_point(0.0)).pairs, 4)

    assert back_end(partial(line, weight=lambda *_: None)) == "product"
    assert back_end(line) == "table"
    monkeypatch.setattr(limits, "SWAP_TABLE", 0)
    assert back_end(line) == "torch"


def test_fast_swaps_that_do_not_step_aside_are_noticed(monkeypatch):
    as_product = PairScores.as_product
    monkeypatch.setattr(PairScores, "as_product", lambda self: as_product(PairScores(self.fn, self.rows)))
    with pytest.raises(Mismatch):
        posterior().check(sample(line, DATA, "cpu", [Swaps(), HMC()]))


def test_the_fused_line_steps_aside(monkeypatch):
    priors = {"coef": dist.Normal(0.5, 1.0), "intercept": dist.Normal(0.0, 1.0), "sigma": 0.8}
    model = ps.ShuffledRegression(priors=priors)
    assert "fused" in updates(sample(model, DATA, "cpu", chains=2, draws=4, warmup=4))["y_matching"]

    def weighted(name, fn, data, **options):
        return ps.shuffled(name, fn, data, log_weight=by_day(data), **options)

    def program(coef, intercept):
        log_prior = normal(coef, 0.5, 1.0) + normal(intercept)
        return log_prior, lambda i, j: normal(Y[j], intercept + coef * X[i], 0.8) + closeness()[i, j]

    monkeypatch.setattr(regression, "shuffled", weighted)
    result = sample(model, DATA, "cpu")
    assert "fused" not in updates(result)["y_matching"]
    Exact(program, GROUPS, coef=REAL, intercept=REAL).check(result)


@cache
def many_groups():
    """Enough groups of three for HMC to sum the matching out. The days are at random, so they flatten the slope."""
    rng = np.random.default_rng(1)
    groups = np.arange(510) // 3
    x = rng.normal(size=510)
    y = rng.normal(x, 0.8)
    day = rng.normal(0, 3, 510)
    return ps.Data(x[:, None], y, groups, extras={"day": 3 * x}), x, y, groups, day


def test_summed_hmc():
    data, x, y, groups, day = many_groups()

    def model(data):  # not conjugate
        w = pyro.sample("w", dist.Laplace(0.0, 1.0))
        ps.shuffled("y", dist.Normal(w * data.x[:, 0], 0.8), data, log_weight=by_day(data, day))

    result = sample(model, data, "cpu", chains=16, draws=100)
    assert "summed out" in updates(result)["w"]
    weights = closeness(3 * x, day)
    exact = Exact(
        lambda w: (stats.laplace.logpdf(w), lambda i, j: normal(y[j], w * x[i], 0.8) + weights[i, j]),
        groups,
        nodes=121,
        w=REAL,
    )
    exact.check_sites(result.posterior)
    found = result.matches(top=3)
    np.testing.assert_allclose(found["probability"], exact.links()[found["input"], found["output"]], atol=0.08)


def test_carried_swaps(device):
    def model(data):
        w = pyro.sample("w", dist.Normal(0.5, 1.0))
        fn = dist.Normal(w * data.x[:, 0], (0.8**2 - 0.2**2) ** 0.5)
        layer = ps.shuffled("h", fn, data, latent=True, log_weight=by_day(data))
        pyro.sample("y", dist.Normal(layer, 0.2).to_event(1), obs=data.y)

    posterior().check(sample(model, DATA, device, draws=70, warmup=30), precision=0.05)


def test_with_fillers_a_missing_output_and_false_pairs(device):
    inputs = pd.DataFrame({"g": GROUPS, "x": X, "day": INPUT_DAY}).drop(2)
    outputs = pd.DataFrame({"g": GROUPS, "y": np.where(np.arange(10) == 6, np.nan, Y)}).drop(7)
    data = ps.Data.from_tables(inputs, outputs, "g", "y", ["x"], "partial", extras=["day"])
    output_day = np.delete(OUTPUT_DAY, 7)
    x, y, background = (array(part) for part in (data.rows.x[:, 0], data.rows.y, data.rows.outputs.background))
    weights = np.pad(closeness(inputs["day"].to_numpy(), output_day), (0, 1))

    def program(w, mismatch_rate):
        def pair(i, j):
            if i == 9 or np.isnan(y[j]):
                return background[j] + weights[i, j]
            true = (1 - mismatch_rate) * stats.norm.pdf(y[j], w * x[i], 0.8)
            return np.log(true + mismatch_rate * np.exp(background[j])) + weights[i, j]

        return normal(w, 0.5, 1.0) + stats.beta.logpdf(mismatch_rate, 1, 3), pair

    groups = data.rows.groups
    exact = Exact(program, array(groups.of_input), 61, array(groups.of_output), w=REAL, mismatch_rate=UNIT)
    exact.check(sample(partial(line, output_day=output_day), data, device, draws=150))


# Modes, SVI, and questions to a fit


@pytest.fixture(scope="module")
def mode(device):
    return quietly(line, DATA, ps.EM("exact", tolerance=1e-9), device)


@pytest.mark.parametrize("method", [ps.EM("exact"), ps.EM(candidates=24)], ids=["exact", "all candidates"])
def test_em(method, device):
    best = optimize.minimize_scalar(lambda w: -log_posterior(w), (0, 1))
    result = quietly(line, DATA, method, device)
    assert result.posterior["w"].item() == pytest.approx(best.x, abs=5e-3)
    assert result.history["objective"].iloc[-1] == pytest.approx(-best.fun, abs=1e-4)


@cache
def slope_in_many_groups():
    _, x, y, groups, day = many_groups()
    weights = closeness(3 * x, day)
    grid = np.linspace(0.0, 1.2, 31)
    inputs = np.array(members(groups))[:, None]
    outputs = inputs[:, 0, list(itertools.permutations(range(3)))]
    scores = normal(y[outputs], grid[:, None, None, None] * x[inputs], 0.8) + weights[inputs, outputs]
    log_posteriors = special.logsumexp(scores.sum(3), 2).sum(1)  # the prior's normaliser is the same for every slope
    chances = special.softmax(log_posteriors + normal(grid, 0.5, 1.0))
    mean = chances @ grid
    sd = (chances @ (grid - mean) ** 2) ** 0.5
    return mean, sd


@pytest.mark.parametrize(
    "method",
    [ps.SSEM(epochs=150), ps.SSEM(epochs=60, candidates=6, starts=2), ps.SVI(steps=150, learning_rate=0.3, draws=200)],
    ids=["swaps", "candidates", "SVI"],
)
def test_the_stochastic_methods(method, device):
    data, *_, day = many_groups()
    mean, sd = slope_in_many_groups()
    assert 1 - mean > 4 * sd  # without the weights the slope would be near 1
    found = quietly(partial(line, output_day=day), data, method, device).posterior["w"].mean()
    assert abs(found - mean) < sd


@pytest.mark.parametrize("exact", [True, False], ids=["summed", "by swaps"])
def test_matches_and_linkages_at_a_mode(exact, device, monkeypatch):
    if not exact:
        monkeypatch.setattr(limits, "ONCE", 0)
        monkeypatch.setattr(limits, "REPEATEDLY", 0)
        monkeypatch.setattr("pyro_shuffle.matching.probabilities.DRAWS", 400)
    result = quietly(line, DATA, ps.EM("exact"), device)
    expected = marginals(scores_at(result.posterior["w"].item()), GROUPS)
    found = result.matches(top=4)
    np.testing.assert_allclose(
        found["probability"], expected[found["input"], found["output"]], atol=1e-9 if exact else 0.15
    )
    count = 2000 if exact else 60
    inputs = result.linkages(count)["input"].to_numpy().reshape(20, -1, 10)
    assert_frequencies(inputs[:, :, None] == np.arange(10)[:, None], expected.ravel(), precision=0.15)


def test_the_pointwise_likelihood_and_the_predictive_draws(device):
    result = sample(line, DATA, device, chains=8, draws=100, warmup=20)
    tree = result.to_arviz(["log_likelihood", "posterior_predictive"])
    w = result.posterior["w"]
    expected = log_likelihoods(scores_at(w[1, 7]), closeness())
    np.testing.assert_allclose(tree.log_likelihood["y"].sel(chain=1, draw=7), expected)
    drawn = tree.posterior_predictive["y"].values.reshape(-1, 10)
    errors = drawn - w.reshape(-1, 1) * (X @ marginals(closeness(), GROUPS))
    assert (abs(errors.mean(0)) < 4.5 * errors.std(0) / len(errors) ** 0.5).all()


def test_a_shard_knows_outputs_by_their_first_numbers(device):
    rows = placed(DATA, device).rows
    some = torch.as_tensor(np.flatnonzero(GROUPS % 2), device=device)
    with isolated(rows, 0):
        target = Target.unchecked(line, rows).on(rows.shard(some, some))
        table = target.rows.groups.all_pairs()
        found = target.run(torch.tensor([0.3])).pairs(table)
    np.testing.assert_allclose(array(found), scores_at(0.3)[array(some), array(some[table])])


def test_a_saved_fit_needs_the_same_weights(mode, tmp_path):
    mode.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(ps.load(tmp_path / "fit.nc", line).matches(), mode.matches())
    with pytest.raises(ValueError, match="another prior"):
        ps.load(tmp_path / "fit.nc", partial(line, output_day=OUTPUT_DAY + 1))


# Pyro's own handlers


def learned(data):
    rate = pyro.sample("rate", dist.Exponential(1.0))
    line(data, weight=partial(by_day, rate=rate))


def test_marginalize_normalises_weights_that_depend_on_a_site(defaults, device):
    rates = torch.tensor([[0.4], [2.5]])  # two particles
    given = {"w": torch.tensor(0.7), "rate": rates}
    trace = pyro.poutine.trace(pyro.condition(ps.marginalize(learned), given)).get_trace(placed(DATA, device))
    trace.compute_log_prob()
    for rate, found in zip(array(rates)[:, 0], array(trace.nodes["y"]["log_prob"]), strict=True):
        weights = closeness(rate=rate)
        np.testing.assert_allclose(found, log_likelihoods(scores_at(0.7, weights=weights), weights))


def test_the_matchings_site_has_the_weighted_prior(defaults, device):
    torch.manual_seed(seeded(0))
    site = pyro.poutine.trace(line).get_trace(placed(DATA, device)).nodes["y_matching"]
    drawn = array(site["value"])
    for rows, found in zip(members(GROUPS), array(site["fn"].log_prob(site["value"])), strict=True):
        total = special.logsumexp(enumerate_group(closeness(), rows)[1])
        assert found == pytest.approx(closeness()[rows, drawn[rows]].sum() - total)
    draws = array(site["fn"].sample((20, 200)))
    assert_frequencies(draws[..., None] == np.arange(10), marginals(closeness(), GROUPS).ravel())


def test_large_groups_are_fitted_but_not_simulated(device):
    x = np.linspace(-2, 2, 30)
    data = ps.Data(x[:, None], x[::-1].copy(), np.zeros(30), extras={"day": np.arange(30.0)})
    model = partial(line, output_day=np.arange(30.0))
    result = sample(model, data, device, chains=2, draws=30)
    assert result.posterior["w"].max() < 0  # only the days tell the slope's sign
    with pytest.warns(ps.FitWarning, match="no posterior_predictive group"):
        result.to_arviz("posterior_predictive")
    with pytest.raises(ValueError, match="groups of up to 20"):
        model(data)


# What is refused


def rarely(data):
    on = pyro.sample("on", dist.Bernoulli(1e-9))
    line(data, weight=partial(by_day, rate=1 + on))


def branching(data):
    line(data, weight=partial(by_day, rate=2.0 if pyro.sample("s", dist.Normal(0.0, 1.0)) > 9 else 1.0))


LINKED = ps.Data.from_linked(pd.DataFrame({"x": X, "y": Y, "day": INPUT_DAY}), "y", ["x"], extras=["day"])
REFUSED = {
    "a site": (learned, DATA, "depends on a site"),
    "a rare discrete site": (rarely, DATA, "depends on a site"),
    "a branch": (branching, DATA, "branches on a site"),
    "-inf": (partial(line, output_day=np.r_[OUTPUT_DAY[:9], np.inf]), DATA, "row 9 of y, but must be finite"),
    "a tensor": (partial(line, weight=lambda *_: torch.zeros(10, 10)), DATA, "must be a function"),
    "a total": (partial(line, weight=lambda *_: torch.sum), DATA, "one log weight for each entry"),
    "a linked table": (line, LINKED, "from_linked"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_honoured_is_refused(case, device):
    model, data, message = REFUSED[case]
    with pytest.raises((ValueError, TypeError), match=message):
        fit(model, data, ps.MCMC(2, 2, 1), device)


def test_validation_groups_are_refused(device):
    with pytest.raises(ValueError, match="Leave out validation"):
        fit(line, DATA, ps.SSEM(validation=ps.Data(X[:, None], -Y, GROUPS, extras={"day": INPUT_DAY})), device)


def test_ncfr_refuses_them(device, monkeypatch):
    monkeypatch.setattr(ncfr, "shuffled", lambda name, fn, data: ps.shuffled(name, fn, data, log_weight=by_day(data)))
    data = ps.Data(X[:, None], np.c_[Y, X], GROUPS, extras={"day": INPUT_DAY})
    with pytest.raises(ValueError, match="NCFR's own moves"):
        fit(ps.NCFR(2), data, ps.MCMC(2, 2, 1), device)
