"""Sums and draws over the matchings of groups with tied outputs."""

import itertools
import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from quadrature import REAL, Exact, Mismatch, assert_frequencies, assert_means, matchings, sample, updates
from reference import fit, members, placed, seeded, shuffle
from scipy import optimize, special, stats

import pyro_shuffle as ps
from pyro_shuffle.engine_choice import choose_engine
from pyro_shuffle.infer.mcmc.kernels import jumps
from pyro_shuffle.matching import limits, probabilities
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.ops.ties import sums
from pyro_shuffle.posterior import pointwise
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.target import Target

CPU = torch.device("cpu")
LOGISTIC = ps.ShuffledRegression("linear", "bernoulli", dict.fromkeys(["coef", "intercept"], dist.Normal(0.0, 1.5)))


def tied_groups(*counts):
    """Groups whose values occur so often, with their rows in random order."""
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(len(counts)), [sum(each) for each in counts])
    ranks = np.concatenate([np.repeat(np.arange(len(each)), each) for each in counts])
    order = rng.permutation(len(group))
    return Groups.build(*map(torch.from_numpy, (rng.permutation(group), group[order], ranks[order])))


def log_sum_by_recursion(scores, counts):
    """For one group's scores (D, K, ...), in log space, by a table of how many of each later value have been given."""
    table = np.full([*(count + 1 for count in counts[1:]), *scores.shape[2:]], -np.inf)
    table[(0,) * (len(counts) - 1)] = 0.0
    for first, *others in scores.swapaxes(0, 1):
        new = table + first
        for axis, score in enumerate(others):
            after, before = ((slice(None),) * axis + (part,) for part in (slice(1, None), slice(-1)))
            new[after] = np.logaddexp(new[after], table[before] + score)
        table = new
    return table[(-1,) * (len(counts) - 1)] + special.gammaln(np.add(counts, 1)).sum()


COUNTS = [(1,), (7,), (1, 1), (16, 16), (1, 60), (75, 2), (400, 700), (1, 1, 1, 1), (12, 9, 3), (2, 5, 1, 4, 3)]


@pytest.mark.parametrize(("spread", "shift"), [(0, 0), (0.1, 3), (2, 0), (8, -40), (2, 900), (500, 0), (1e6, 1e7)])
def test_sums_and_marginals_against_a_recursion_in_log_space(spread, shift):
    rng = np.random.default_rng(1)
    groups = tied_groups(*COUNTS)
    scores = spread * rng.normal(size=(9, 5, groups.rows)) + shift * np.arange(5)[:, None]
    log_sums, marginals = (part.numpy() for part in sums.log_sums_and_marginals(groups, torch.from_numpy(scores)))
    for b, (g, counts) in itertools.product((0, 8), enumerate(COUNTS)):
        inputs = np.flatnonzero(groups.of_input == g)
        own = scores[b, : len(counts)][:, inputs]
        expected = log_sum_by_recursion(own, counts)
        rounding = 1e-13 * (abs(own).sum() + len(inputs))
        assert abs(log_sums[b, g] - expected) < rounding
        assert np.allclose(marginals[b][:, inputs].sum(1), np.pad(counts, (0, 5 - len(counts))), atol=rounding)
        fewer = (*counts[:-1], counts[-1] - 1)
        held = own[-1, 0] + log_sum_by_recursion(own[:, 1:], fewer) + math.log(counts[-1])
        assert abs(marginals[b, len(counts) - 1, inputs[0]] - math.exp(held - expected)) < rounding


def test_rare_values_in_a_large_group_far_from_their_fit():
    counts = (20_000, 3, 1)
    groups = tied_groups(counts)
    x = np.random.default_rng(3).normal(size=groups.rows)
    scores = np.stack([0 * x, x + 3, 2 * x + 5])
    log_sums, marginals = sums.log_sums_and_marginals(groups, torch.from_numpy(scores))
    assert float(log_sums) == pytest.approx(log_sum_by_recursion(scores, counts), abs=1e-7)
    np.testing.assert_allclose(marginals.sum(1), counts)


@pytest.mark.parametrize("counts", [(3, 2), (2, 2, 1), (5,)])
def test_forbidden_pairs_and_undefined_scores(counts):
    rng = np.random.default_rng(2)
    groups = tied_groups(counts)
    scores = rng.normal(size=(60, max(len(counts), 2), 5))
    scores[rng.random(scores.shape) < 0.3] = -np.inf
    scores[0, 0, 1] = np.nan
    scores[1, 0] = np.inf
    log_sums, marginals = sums.log_sums_and_marginals(groups, torch.from_numpy(scores))
    assert log_sums[:2].isnan().all() and marginals[:2, 0].isnan().all()
    expected = np.array([log_sum_by_recursion(each[: len(counts)], counts) for each in scores[2:]])
    assert 5 < np.isfinite(expected).sum() < 55
    np.testing.assert_allclose(log_sums[2:, 0], expected, atol=1e-12)
    np.testing.assert_allclose(marginals[2:].sum((1, 2)), 5 * np.isfinite(expected))
    assert not marginals[2:][scores[2:] == -np.inf].any()
    drawn = sums.sample_matchings(groups, torch.from_numpy(scores), torch.Generator().manual_seed(seeded(0)))
    assert groups.is_matching(drawn).all()
    held = np.take_along_axis(scores, groups.ties[drawn][:, None].numpy(), 1)[2:].sum((1, 2))
    assert (np.isfinite(held) == np.isfinite(expected)).all()


@pytest.mark.parametrize("counts", [(2, 2), (1, 2, 1), (4,)])
@pytest.mark.parametrize("shift", [0, 1000])
def test_draws_against_enumeration(counts, shift):
    rng = np.random.default_rng(3)
    groups = tied_groups(counts)
    scores = rng.normal(size=(max(len(counts), 2), 4))
    scores[1, 0] += shift
    scores[0, 1:] += shift
    orders = np.array(list(itertools.permutations(range(4))))
    exact = special.softmax(scores[groups.ties.numpy()[orders], np.arange(4)].sum(1))
    generator = torch.Generator().manual_seed(seeded(0))
    drawn = sums.sample_matchings(groups, torch.from_numpy(scores).expand(20, 1000, -1, -1), generator).numpy()
    assert_frequencies((drawn[:, :, None] == orders).all(3), exact, 0.005)


def binary_data(sizes, missing=0):
    """The first group's outputs are all 0, and so many of the last are `missing`."""
    rng = np.random.default_rng(4)
    groups = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=len(groups))
    y = shuffle((1.5 * x + rng.logistic(size=len(x)) > 0) * (groups > 0) * 1.0, groups, rng)
    y[len(y) - missing :] = np.nan
    return x, y, groups


def group_log_likelihoods(logits, y, groups):
    """(G, ...), from the `logits` (N, ...)."""
    scores = np.stack([special.log_expit(-logits), special.log_expit(logits), 0 * logits])
    found = []
    for rows in members(groups):
        counts = [(y[rows] == 0).sum(), (y[rows] == 1).sum(), np.isnan(y[rows]).sum()]
        found.append(log_sum_by_recursion(scores[:, rows], counts) - special.gammaln(len(rows) + 1))
    return np.array(found)


def check_logistic():
    """So few groups leave the slope's sign open."""
    x, y, groups = binary_data([2, 40, 25, 12], missing=2)

    def program(coef, intercept):
        prior = stats.norm.logpdf([coef, intercept], scale=1.5).sum(0)
        return prior + group_log_likelihoods(intercept + coef * x[:, None], y, groups).sum(0), None

    result = sample(LOGISTIC, ps.Data(x[:, None], y, groups), CPU, draws=80, warmup=40)
    assert updates(result)["coef"].count("with the matching summed out") == 2
    Exact(program, [], 61, coef=REAL, intercept=REAL).check_sites(result.posterior)
    # The matchings suit the slopes: under any density of b, the mean of b d(log density)/db is -1.
    coef = result.posterior["coef"]
    residuals = y[matchings(result)] - special.expit(result.posterior["intercept"][..., None] + coef * x)
    assert_means(coef[..., 0] * (np.nansum(residuals * x, 2) - coef[..., 0] / 1.5**2), -1.0, precision=2.0)


def test_a_logistic_regression_against_quadrature():
    check_logistic()


def test_a_jump_that_keeps_its_matching_is_noticed(monkeypatch):
    monkeypatch.setattr(jumps.SummedJumps, "__call__", jumps.Jumps.__call__)
    with pytest.raises(Mismatch):
        check_logistic()


def test_a_users_model_with_a_discrete_site_and_two_modes():
    x, y, groups = binary_data([1, *[11] * 12])

    def model(data):
        z = pyro.sample("z", dist.Bernoulli(0.4))
        w = pyro.sample("w", dist.Normal(0.3, 1.0))
        ps.shuffled("y", dist.Bernoulli(logits=w**2 * data.x[:, 0] + 0.2 * z), data)

    def program(z, w):
        prior = stats.bernoulli.logpmf(z, 0.4) + stats.norm.logpdf(w, 0.3)
        return prior + group_log_likelihoods(w**2 * x[:, None] + 0.2 * z, y, groups).sum(0), None

    result = sample(model, ps.Data(x[:, None], y, groups), CPU, chains=16, draws=60, warmup=30)
    assert "with the matching summed out" in updates(result)["w"]
    Exact(program, [], 121, z=[0, 1], w=REAL).check_sites(result.posterior, precision=0.07)


def test_ties_and_matrices_agree_on_strangers_fillers_and_missing_outputs(monkeypatch):
    x, y, groups = binary_data([3, 12, 13, 11], missing=1)
    inputs = pd.DataFrame({"x": x, "key": groups}).drop([4, 5])
    outputs = pd.DataFrame({"y": y, "key": groups}).drop([20, 21, 22])
    rows = placed(ps.Data.from_tables(inputs, outputs, by="key", target="y", overlap="partial"), CPU).rows

    def answers():
        with isolated(rows, 0):
            target = Target.unchecked(LOGISTIC, rows)
            point = target.first_point(1.0)
            pairs = probabilities.pair_probabilities(target.run(point).pairs, rows.groups.any_matching, None)
            table = torch.zeros(len(rows), len(rows) + 1).index_put((pairs.outputs, pairs.inputs), pairs.probabilities)
            return table, pointwise.group_log_likelihoods(target, choose_engine(target), point[None], None)

    assert limits.can_sum_ties(rows.groups, limits.TIES_ONCE) and rows.real is not None
    by_ties = answers()
    monkeypatch.setattr(limits, "can_sum_ties", lambda *arguments: False)
    torch.testing.assert_close(by_ties, answers(), rtol=1e-10, atol=1e-12)


def test_exact_em_its_matches_and_its_log_likelihood_in_large_groups(device):
    x, y, groups = binary_data([3, 270, *[22] * 11])
    x = x + groups / 6

    def log_likelihoods(theta):
        return group_log_likelihoods(theta[0] + theta[1] * x, y, groups)

    result = fit(LOGISTIC, ps.Data(x[:, None], y, groups), ps.EM("exact", tolerance=1e-8), device)
    found = np.array([result.posterior[name].item() for name in ("intercept", "coef")])
    mode = optimize.minimize(lambda theta: theta @ theta / 4.5 - log_likelihoods(theta).sum(), found).x
    np.testing.assert_allclose(found, mode, atol=2e-3)
    exported = result.to_arviz(["log_likelihood"]).log_likelihood
    assert exported.attrs["method"].endswith("exact")
    np.testing.assert_allclose(exported["y"].values.ravel(), log_likelihoods(found), rtol=1e-9)
    matches = result.matches(256).query("group != 1")
    np.testing.assert_allclose(matches.groupby("input").probability.sum(), 1)


def test_marginalize_takes_large_groups_of_the_datas_own_outputs(defaults):
    x, y, groups = binary_data([3, 50, 30], missing=1)
    w = torch.tensor(0.7, requires_grad=True)

    def model(data):
        ps.shuffled("y", dist.Bernoulli(logits=w * data.x[:, 0]), data)

    data = placed(ps.Data(x[:, None], y, groups), w.device)
    site = pyro.poutine.trace(ps.marginalize(model)).get_trace(data).nodes["y"]
    log_prob = site["fn"].log_prob(site["value"])
    (slope,) = torch.autograd.grad(log_prob.sum(), w, create_graph=True)
    below, here, above = group_log_likelihoods(x[:, None] * [0.6999, 0.7, 0.7001], y, groups).T
    np.testing.assert_allclose(log_prob.tolist(), here)
    assert slope.item() == pytest.approx((above - below).sum() / 2e-4, rel=1e-5)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(slope, w)
    with pytest.raises(ValueError, match="cannot score other outputs"):
        site["fn"].log_prob(site["value"].roll(1))


@pytest.mark.parametrize(
    ("case", "is_summed"),
    [("network", True), ("group effects", True), ("a prior on pairs", False), ("many values", False)],
)
def test_which_models_have_the_matching_summed_out(case, is_summed):
    x, y, groups = binary_data([24] * 4)
    frame = pd.DataFrame({"x": x, "y": y, "key": groups, "level": np.arange(96) % 5, "count": np.arange(96) % 12})

    def weighted(data):
        fn = dist.Bernoulli(logits=pyro.sample("w", dist.Normal(0.0, 1.0)) * data.x[:, 0])
        ps.shuffled("y", fn, data, log_weight=lambda outputs: outputs * data.x[:, 0] / 100)

    model, formula = {
        "network": (ps.ShuffledRegression(ps.MLP(2), "bernoulli"), "y ~ x"),
        "group effects": (LOGISTIC, "y ~ x + (1 | level)"),
        "a prior on pairs": (weighted, "y ~ x"),
        "many values": (ps.ShuffledRegression("linear", "poisson"), "count ~ x"),
    }[case]
    rows = placed(ps.Data.from_tables(frame, formula=formula, by="key"), CPU).rows
    with isolated(rows, 0):
        target = Target.unchecked(model, rows)
        state = ps.kernels.State(target.first_point(0.1)[None], rows.groups.any_matching[None])
        kernels = choose_engine(target).kernels(ps.kernels.Density(target), state)
    names = [type(kernel).__name__ for kernel in kernels]
    assert ("SummedHMC" in names) == is_summed and ("Swaps" in names) != is_summed
