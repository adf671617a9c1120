"""`ps.shuffled` as a Pyro program, under Pyro's own handlers."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive
from reference import array, enumerate_group, frequency_p_value, members, on_device, simulate
from scipy import special, stats

import pyro_shuffle as ps

pytestmark = pytest.mark.usefixtures("defaults")
X, Y, GROUPS = simulate([3, 1, 4, 2])


def model(data):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    return ps.shuffled("y", dist.Normal((data.x * w).sum(-1), 0.7), data)


def sites(program, data):
    trace = poutine.trace(program).get_trace(data)
    trace.compute_log_prob()
    return trace.nodes


@pytest.mark.parametrize("missing", [[], [0, 5]])
def test_the_trace_has_one_log_prob_for_each_group(missing, device):
    y = Y.copy()
    y[missing] = np.nan
    nodes = sites(model, on_device(device, X, y, GROUPS))
    matching, rows = array(nodes["y_matching"]["value"]), members(GROUPS)
    assert sorted(matching) == list(range(10)) and (GROUPS[matching] == GROUPS).all()
    assert nodes["y"]["is_observed"] and not nodes["y_matching"]["is_observed"]
    assert [frame.name for frame in nodes["y"]["cond_indep_stack"]] == ["groups"]
    each = stats.norm.logpdf(y[matching], X @ array(nodes["w"]["value"]), 0.7)
    np.testing.assert_allclose(array(nodes["y"]["log_prob"]), [np.nansum(each[r]) for r in rows])
    np.testing.assert_allclose(array(nodes["y_matching"]["log_prob"]), [-math.lgamma(len(r) + 1) for r in rows])


def test_conditioning_on_every_matching_sums_to_the_permanent(device):
    x, y, groups = simulate([4])
    pairs = stats.norm.logpdf(y, x.sum(1)[:, None], 0.7)
    matchings, scores = enumerate_group(pairs, np.arange(4))
    data, found = on_device(device, x, y, groups), []
    for matching in matchings:
        nodes = sites(poutine.condition(model, {"w": torch.ones(2), "y_matching": torch.tensor(matching)}), data)
        found.append(float(nodes["y"]["log_prob"] + nodes["y_matching"]["log_prob"]))
    np.testing.assert_allclose(found, scores - np.log(24))


@pytest.mark.parametrize(("matching", "valid"), [([1, 0, 3, 3], [True, False]), ([2, 1, 0, 3], [False, False])])
def test_a_matching_must_be_one_to_one_within_groups(matching, valid, device):
    data = on_device(device, X[:4], Y[:4], [0, 0, 1, 1])
    prior = sites(model, data)["y_matching"]["fn"]
    assert prior.log_prob(torch.tensor(matching)).isfinite().tolist() == valid


def test_the_prior_over_matchings_is_uniform(device):
    draws = array(sites(model, on_device(device, X, Y, GROUPS))["y_matching"]["fn"].sample((3000,)))
    for rows in members(GROUPS):
        support = enumerate_group(np.zeros((10, 10)), rows)[0]
        assert frequency_p_value(draws[:, rows], support, np.full(len(support), 1 / len(support))) > 1e-4


@pytest.mark.parametrize("how", ["no outputs", "uncondition", "serial", "parallel"])
def test_simulated_outputs_follow_their_matching(how, device):
    if how == "no outputs":
        data, program = ps.Data(torch.tensor(X), None, GROUPS), model
    else:
        data, program = on_device(device, X, Y, GROUPS), poutine.uncondition(model)
    if how in ("serial", "parallel"):
        draws = Predictive(program, num_samples=100, parallel=how == "parallel")(data)
    else:
        traces = [poutine.trace(program).get_trace(data).nodes for _ in range(100)]
        draws = {name: torch.stack([t[name]["value"] for t in traces]) for name in ("w", "y", "y_matching")}
    assert draws["y"].shape == draws["y_matching"].shape == (100, 10)
    residuals = array(draws["y"].gather(1, draws["y_matching"])) - array(draws["w"]).reshape(100, 2) @ X.T
    assert stats.kstest(residuals.ravel() / 0.7, "norm").pvalue > 1e-4


def test_outputs_can_be_given_by_condition(device):
    fixed = {"w": torch.ones(2), "y_matching": torch.arange(10)}
    given = sites(poutine.condition(model, fixed | {"y": torch.tensor(Y)}), ps.Data(torch.tensor(X), None, GROUPS))
    observed = sites(poutine.condition(model, fixed), on_device(device, X, Y, GROUPS))
    torch.testing.assert_close(given["y"]["log_prob"], observed["y"]["log_prob"])


def test_missing_cells_of_a_vector_output_are_left_out(device):
    y = np.stack([Y, Y[::-1]], 1)
    y[2, 0] = y[4, 0] = y[4, 1] = np.nan
    nodes = sites(lambda d: ps.shuffled("y", dist.Normal(d.x, 1.0), d), on_device(device, X, y, GROUPS))
    each = stats.norm.logpdf(y[array(nodes["y_matching"]["value"])], X)
    np.testing.assert_allclose(array(nodes["y"]["log_prob"]), [np.nansum(each[r]) for r in members(GROUPS)])


def test_a_joint_distribution_scores_whole_rows_only(device):
    covariance = [[1.0, 0.5], [0.5, 2.0]]

    def joint(data):
        ps.shuffled("y", dist.MultivariateNormal(data.x, torch.tensor(covariance)), data)

    y = X[::-1].copy()
    y[3] = np.nan
    nodes = sites(joint, on_device(device, X, y, GROUPS))
    each = stats.multivariate_normal(cov=covariance).logpdf(y[array(nodes["y_matching"]["value"])] - X)
    assert float(nodes["y"]["log_prob_sum"]) == pytest.approx(np.nansum(each))
    y[3, 0] = 1.0
    with pytest.raises(ValueError, match="missing in part"):
        sites(joint, on_device(device, X, y, GROUPS))


def test_a_set_with_spare_inputs_averages_over_their_choices():
    data = ps.Data.from_sets([torch.tensor(X[:3])], [torch.tensor(Y[:1])])
    site = sites(poutine.condition(model, {"w": torch.ones(2)}), data)["y"]
    matchings = torch.tensor(enumerate_group(np.zeros((3, 3)), np.arange(3))[0])
    found = array(type(site["fn"])(site["fn"].scores, matchings).log_prob(site["value"]))
    expected = stats.norm.pdf(Y[0], X[:3].sum(1), 0.7).mean()
    assert np.exp(special.logsumexp(found)) / 6 == pytest.approx(expected)


@pytest.mark.parametrize("program", [model, ps.ShuffledRegression(), ps.ShuffledRegression("mlp", "student_t")])
def test_render_model(program, device):
    source = pyro.render_model(program, (on_device(device, X, Y, GROUPS),), render_distributions=True).source
    assert "y_matching -> y" in source and "cluster_groups" in source
    assert ("w -> y" if program is model else "coef -> y") in source


@pytest.mark.parametrize("shape", [(10, 1), (9,), (10, 2)])
def test_a_distribution_of_the_wrong_shape_is_refused(shape, device):
    with pytest.raises(ValueError, match=r"has shape \(10,\)"):
        ps.shuffled("y", dist.Normal(torch.zeros(shape), 1.0), on_device(device, X, Y, GROUPS))


def test_arguments_of_the_wrong_kind_are_refused(device):
    data = on_device(device, X, Y, GROUPS)
    with pytest.raises(TypeError, match="third argument"):
        ps.shuffled("y", dist.Normal(0.0, 1.0), data.y)
    with pytest.raises(TypeError, match="takes a distribution"):
        ps.shuffled("y", data.y, data)
