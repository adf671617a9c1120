"""Candidate sets, their distribution and their guide, against enumeration."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, TraceEnum_ELBO
from reference import (
    FAMILIES,
    array,
    enumerate_group,
    frequency_p_value,
    log_density,
    maximum_likelihood,
    members,
    on_device,
    simulate,
    summed_likelihood,
)
from scipy import special, stats

import pyro_shuffle as ps
from pyro_shuffle.distributions import CandidateMatchings
from pyro_shuffle.guides import SparseGuide
from pyro_shuffle.matching.candidates import CandidateRule
from pyro_shuffle.models.primitive import Capture

pytestmark = pytest.mark.usefixtures("defaults")
SIZES = [5, 1, 4, 2, 5, 3, 5, 4]
CASES = [*FAMILIES, "rounded", "varying noise", "varying dispersion", "vector", "missing"]


def problem(case, device):
    """A model with no free sites, its data, `pairs[input, output]` by SciPy, the outputs and the groups."""
    x, y, groups = simulate(SIZES, {"varying dispersion": "gamma"}.get(case, case if case in FAMILIES else "normal"))
    offset = np.random.default_rng(1).normal(size=len(x))
    eta = (x @ [0.8, -0.3] + 0.2 + offset)[:, None]
    if case == "varying noise":
        pairs = stats.norm.logpdf(y, x[:, :1], np.exp(x[:, 1:]))

        def model(data):
            ps.shuffled("y", dist.Normal(data.x[:, 0], data.x[:, 1].exp()), data)
    elif case == "varying dispersion":
        pairs = stats.gamma.logpdf(y, np.exp(x[:, :1]), scale=np.exp(x[:, 1:]))

        def model(data):
            ps.shuffled("y", dist.Gamma(data.x[:, 0].exp(), (-data.x[:, 1]).exp()), data)
    elif case == "vector":
        y = np.stack([y, offset], 1)
        pairs = stats.norm.logpdf(y, x[:, None]).sum(-1)

        def model(data):
            ps.shuffled("y", dist.Normal(data.x, 1.0), data)
    else:
        y = y.round() if case == "rounded" else y
        y = np.where(offset > 0.4, np.nan, y) if case == "missing" else y
        likelihood = case if case in FAMILIES else "normal"
        pairs = np.nan_to_num(log_density(likelihood, y, eta))
        priors = {"coef": [0.8, -0.3], "intercept": 0.2} | FAMILIES[likelihood][1]
        model = ps.ShuffledRegression(likelihood=likelihood, priors=priors, offset="t")
    return model, on_device(device, x, y, groups, t=offset), pairs, np.nan_to_num(y, nan=1e9), groups


def matchings_of(model, data, candidates="adjacent"):
    guide = SparseGuide(model, lambda rest: lambda data: None, candidates=candidates)
    guide(data)
    return guide.matchings


def held(table, rows):
    """The candidates that one group holds, and which rows of the table they are."""
    present = table[:, rows[0]] >= 0
    assert (table[~present][:, rows] == -1).all()
    return table[present][:, rows], present


@pytest.mark.parametrize("size", ["adjacent", 1, 2, 3, 7, 120])
@pytest.mark.parametrize("case", CASES)
def test_candidates_hold_the_mode_and_no_repeats(case, size, device):
    model, data, pairs, y, groups = problem(case, device)
    matchings = matchings_of(model, data, size)
    table = array(matchings.candidates)
    for group, rows in enumerate(members(groups)):
        everything, scores = enumerate_group(pairs, rows)
        candidates, present = held(table, rows)
        own = pairs[rows, candidates].sum(1)
        assert (np.sort(candidates) == rows).all()
        assert own[0] == pytest.approx(scores.max())
        assert pairs[rows, array(matchings.mode)[rows]].sum() == pytest.approx(scores.max())
        assert len(np.unique(y[candidates], axis=0)) == len(candidates)
        np.testing.assert_allclose(array(matchings.probs)[present, group], special.softmax(own), atol=1e-9)
        distinct = np.unique(y[everything], axis=0, return_index=True)[1]
        if size != "adjacent" and size > len(rows):  # a grown set is the M best
            np.testing.assert_allclose(np.sort(own), np.sort(scores[distinct])[-size:], rtol=1e-7)
        elif size != "adjacent":
            assert min(size, len(np.unique(y[rows], axis=0))) <= len(candidates) <= size


@pytest.mark.parametrize("case", CASES)
def test_sorting_is_used_exactly_where_it_is_valid(case, device):
    model, data, *_ = problem(case, device)
    with Capture() as capture:
        model(data)
    valid = case in ("normal", "bernoulli", "poisson", "negative_binomial", "gamma", "rounded")
    assert CandidateRule("adjacent").sorts(capture.call(data)[1]) == valid


@pytest.mark.parametrize("size", ["adjacent", 2])
@pytest.mark.parametrize("case", ["normal", "rounded", "bernoulli", "poisson"])
def test_adjacent_candidates_are_the_papers(case, size, device):
    model, data, pairs, y, groups = problem(case, device)
    table = array(matchings_of(model, data, size).candidates)
    slope = pairs[:, y.argmax()] - pairs[:, y.argmin()]  # rises with eta
    for rows in members(groups):
        inputs, outputs = rows[slope[rows].argsort()], rows[y[rows].argsort()]
        expected = [outputs]
        for place in np.flatnonzero(np.diff(y[outputs])):
            expected.append(outputs.copy())
            expected[-1][[place, place + 1]] = outputs[[place + 1, place]]
        expected = sorted(expected, key=lambda matching: -pairs[inputs, matching].sum())
        expected = expected if size == "adjacent" else expected[:size]
        assert sorted(y[held(table, inputs)[0]].tolist()) == sorted(y[np.array(expected)].tolist())


@pytest.mark.parametrize("likelihood", ["normal", "poisson"])
def test_a_full_set_gives_exact_marginals_in_padded_groups(likelihood):
    x = simulate([9])[0]
    ys = [[1.0, 0.0], [0.0, 0.0, 0.0, 2.0, 1.0], [3.0, 1.0, 1.0, 1.0]]
    ys = [np.array(one) + (likelihood == "normal") * np.linspace(0, 0.5, len(one)) for one in ys]
    data = ps.Data.from_sets([torch.tensor(part) for part in np.split(x, [5, 7])], ys)
    priors = {"coef": [0.8, -0.3], "intercept": 0.2} | FAMILIES[likelihood][1]
    matchings = matchings_of(ps.ShuffledRegression(likelihood=likelihood, priors=priors), data, 120)
    y, table = array(data.y), array(matchings.candidates)
    pairs = np.tile(array(data.rows.outputs.background), (len(y), 1))
    pairs[:9] = np.nan_to_num(log_density(likelihood, y, (x @ [0.8, -0.3] + 0.2)[:, None]))
    y, of_output = np.nan_to_num(y, nan=9.0), array(data.rows.groups.of_output)
    for group, rows in enumerate(members(array(data.groups))):
        everything, scores = enumerate_group(pairs, rows, np.flatnonzero(of_output == group))
        candidates, present = held(table, rows)
        real = rows < 9
        assert pairs[rows, candidates[0]].sum() == pytest.approx(scores.max())
        assert len(np.unique(y[candidates[:, real]], axis=0)) == len(candidates)
        found = array(matchings.probs)[present, group] @ y[candidates[:, real]]
        np.testing.assert_allclose(found, special.softmax(scores) @ y[everything[:, real]])


TABLE = [[0, 1, 2, 3, 4], [1, 0, 2, 4, 3], [2, 1, 0, -1, -1], [1, 0, 2, 3, 4]]


@pytest.fixture
def small(device):
    x, y, _ = simulate([5])
    return on_device(device, x, y, [0, 0, 0, 1, 1])


@pytest.mark.parametrize("candidates", [TABLE, np.array(TABLE), lambda fn, data: torch.tensor(TABLE)])
def test_a_users_candidates_are_kept_without_their_repeats(candidates, small):
    model = ps.ShuffledRegression(priors={"coef": 1, "intercept": 0, "sigma": 1})
    assert matchings_of(model, small, candidates).candidates.tolist() == [*TABLE[:3], [-1] * 5]


def test_a_users_candidates_count_tied_outputs_once(device):
    data = on_device(device, np.arange(3.0), np.array([1.0, 1.0, 0.0]), [0, 0, 0])
    model = ps.ShuffledRegression(priors={"coef": 1, "intercept": 0, "sigma": 1})
    found = matchings_of(model, data, [[0, 1, 2], [1, 0, 2], [2, 1, 0]]).candidates
    assert found.tolist() == [[0, 1, 2], [-1] * 3, [2, 1, 0]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[0, 1, 2, 3]], r"shape \(M, 5\)"),
        ([[0.0, 1, 2, 3, 4]], "must be integers"),
        ([[0, 1, 2, 3, 4], [0, 1, 2, 3, 3]], r"candidates\[1\] .* group 1"),
        ([[3, 1, 2, 0, 4]], r"candidates\[0\] .* group 0"),
        ([[0, 1, 2, -1, -1]], r"candidates\[0\] .* group 1"),
        ([[0, 1, 2, 3, 5]], r"candidates\[0\] .* group 1"),
    ],
)
def test_bad_candidates_are_refused(table, message, small):
    with pytest.raises(ValueError, match=message):
        CandidateMatchings(small, table)


def test_groups_draw_their_candidates_independently(small):
    first, second = [0.5, 0.2, 0.3], [0.9, 0.1]
    matchings = CandidateMatchings(small, TABLE[:3], torch.tensor([first, [*second, 7.0]]).T.log() + 3)
    support = np.array([a[:3] + b[3:] for a in TABLE[:3] for b in TABLE[:2]])
    expected = np.outer(first, second).ravel()
    assert frequency_p_value(array(matchings.sample((5000,))), support, expected) > 1e-4
    np.testing.assert_allclose(array(matchings.log_prob(torch.tensor(support)).sum(-1).exp()), expected)
    assert matchings.log_prob(torch.tensor([0, 2, 1, 3, 4])).isfinite().tolist() == [False, True]
    assert matchings.expand((7, 2)).sample((3,)).shape == (3, 7, 5)


def with_parameters(data):
    theta = pyro.param("theta", torch.tensor([0.2, 0.7, -0.3, -0.2]))
    ps.shuffled("y", dist.Normal(theta[0] + data.x @ theta[1:3], theta[3].exp()), data)


@pytest.mark.parametrize("sizes", [[3, 3, 3], [4, 1, 2, 3, 4], [1, 1], [4]], ids=str)
def test_the_enumerated_elbo_of_a_full_set_is_the_likelihood(sizes, device):
    x, y, groups = simulate(sizes)
    guide = SparseGuide(with_parameters, lambda rest: lambda data: None, candidates=24)
    loss = TraceEnum_ELBO(max_plate_nesting=1).differentiable_loss(
        with_parameters, guide, on_device(device, x, y, groups)
    )
    total, theta = summed_likelihood(x, y, groups), pyro.param("theta").unconstrained()
    assert -loss.item() == pytest.approx(total(array(theta)))
    slopes = [(total(array(theta) + step) - total(array(theta) - step)) / 2e-6 for step in 1e-6 * np.eye(4)]
    np.testing.assert_allclose(array(torch.autograd.grad(-loss, theta)[0]), slopes, atol=1e-6)


@pytest.mark.parametrize("elbo", [Trace_ELBO(), TraceEnum_ELBO(max_plate_nesting=1)], ids=["drawn", "summed"])
def test_the_elbo_of_a_sparse_set_is_the_mass_it_holds_plus_the_prior(elbo, device):
    x, y, groups = simulate(SIZES)
    model, data = (
        ps.ShuffledRegression(priors={"intercept": 0.0, "sigma": 0.8}),
        on_device(device, x, y, groups),
    )
    guide = SparseGuide(model)
    guide(data)
    pyro.get_param_store()["AutoDelta.coef"] = guide.guide.coef = torch.tensor([0.9, -0.5])
    loss, coef = elbo.loss(model, guide, data), np.array([0.9, -0.5])
    pairs, table = stats.norm.logpdf(y, (x @ coef)[:, None], 0.8), array(guide.matchings.candidates)
    expected = stats.norm.logpdf(coef, 0, 2.5 * y.std() / x.std(0)).sum()
    for rows in members(groups):
        expected += special.logsumexp(pairs[rows, held(table, rows)[0]].sum(1)) - math.lgamma(len(rows) + 1)
    assert -loss == pytest.approx(expected)


@pytest.mark.parametrize("elbo", [Trace_ELBO(), TraceEnum_ELBO(max_plate_nesting=1)], ids=["drawn", "summed"])
def test_pyros_svi_finds_the_maximum(elbo, device):
    x, y, groups = simulate([2, 1, 2] * 30)  # in pairs, the adjacent candidates are all there are
    model, data = ps.ShuffledRegression(), on_device(device, x, y, groups)
    guide = SparseGuide(model, enumerate=isinstance(elbo, TraceEnum_ELBO))
    svi = SVI(
        model,
        guide,
        pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.98, "clip_norm": 1e3, "betas": (0.7, 0.9)}),
        elbo,
    )
    for _ in range(170):
        svi.step(data)
    found = {name: array(value) for name, value in guide.guide.median().items()}
    theta, errors = maximum_likelihood(x, y, groups)
    assert (np.abs(np.r_[found["intercept"], found["coef"], np.log(found["sigma"])] - theta) < errors / 2).all()


def test_the_guide_refreshes_on_schedule_and_for_new_data(small, device):
    calls = []

    def candidates(fn, data):
        calls.append(data)
        return TABLE

    guide = SparseGuide(ps.ShuffledRegression(), candidates=candidates, refresh=3)
    other = on_device(device, small.x, small.y, small.groups)
    for data in [small] * 4 + [other]:
        poutine.trace(guide).get_trace(data)
    assert calls == [small, small, other]
