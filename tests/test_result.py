"""A result's predictions, summary, matches and plan."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from reference import COEF, FAMILIES, INTERCEPT, estimate, fit, log_density, marginals, members, simulate
from scipy import special, stats

import pyro_shuffle as ps

# Quick, rough fits serve here.
pytestmark = pytest.mark.filterwarnings(r"ignore:\[(misfit|candidates)\]")

X, Y, GROUPS = simulate([4, 1, 3, 2] * 5)
FRAME = pd.DataFrame(X, columns=["age", "dose"], index=[f"in{row}" for row in range(50)])
OFFSET = np.linspace(-0.1, 0.1, 50)


def at_the_truth(data, device, likelihood="normal", **parameters):
    priors = {"coef": COEF, "intercept": INTERCEPT} | FAMILIES[likelihood][1] | parameters
    return fit(ps.ShuffledRegression(likelihood=likelihood, priors=priors), data, ps.EM("wta", starts=1), device)


def as_matrix(matches, rows):
    found = np.zeros((rows, rows))
    found[matches["input"], matches["output"]] = matches["probability"]
    return found


@pytest.fixture(scope="module")
def result(device):
    y = pd.Series(Y, index=[f"out{row}" for row in range(50)], name="response")
    data = ps.Data(FRAME, y, [f"site{group}" for group in GROUPS], {"t": OFFSET})
    return fit(ps.ShuffledRegression(offset="t"), data, ps.EM("exact"), device)


def eta_of(result):
    return estimate(result, "intercept") + X @ estimate(result, "coef") + OFFSET


def test_the_posterior_and_the_summary(result):
    shapes = {name: value.shape for name, value in result.posterior.items()}
    assert shapes == {"coef": (1, 1, 2), "intercept": (1, 1), "sigma": (1, 1)}
    assert list(result.summary().index) == ["coef[age]", "coef[dose]", "intercept", "sigma"]
    assert result.summary()["mean"].tolist() == estimate(result, "coef", "intercept", "sigma").tolist()
    assert "coef[dose]" in repr(result)


def test_the_plan_names_every_site(result):
    assert {site for step in result.plan.steps for site in step.sites} == {*result.posterior, "y_matching"}
    assert "y_matching: E-step over all matchings [exact]" in str(result.plan)


def test_predict_takes_arrays_tensors_and_frames_by_name(result):
    untidy = FRAME.assign(note="text", t=OFFSET)[["note", "dose", "t", "age"]]
    for x, extras in [(X, {"t": OFFSET}), (torch.tensor(X), {"t": OFFSET.tolist()}), (untidy, None)]:
        np.testing.assert_allclose(result.predict(x, extras), eta_of(result), strict=True)
    np.testing.assert_allclose(result.predict(untidy, untidy[["t"]] + 1), eta_of(result) + 1)


@pytest.mark.parametrize("rows", [0, 1, 20_000])
def test_predict_takes_any_number_of_rows(rows, result):
    rows = np.arange(rows) % 50
    np.testing.assert_allclose(result.predict(X[rows], {"t": OFFSET[rows]}), eta_of(result)[rows], strict=True)


@pytest.mark.parametrize(
    ("x", "extras", "message"),
    [
        (X[:, :1], {"t": OFFSET}, r"x has shape \(50, 1\).*\(N, 2\)"),
        (X[0], {"t": [0]}, r"x has shape \(2,\)"),
        (FRAME[["age"]], {"t": OFFSET}, r"lacks the fitted columns \['dose'\]"),
        (FRAME.replace(X[7, 1], np.nan), {"t": OFFSET}, "row 7 .*column 'dose'"),
        (X, None, r"needs extras\['t'\]"),
        (X, {"t": OFFSET[:3]}, r"extras\['t'\] has 3 rows"),
    ],
)
def test_bad_rows_to_predict_are_named(x, extras, message, result):
    with pytest.raises(ps.DataError, match=message):
        result.predict(x, extras)


@pytest.mark.parametrize("likelihood", FAMILIES)
def test_predictions_and_matches_equal_scipy_and_enumeration(likelihood, device):
    x, y, groups = simulate([5, 1, 3, 2, 6], likelihood)
    y[3] = np.nan
    result, eta = at_the_truth(ps.Data(x, y, groups), device, likelihood), INTERCEPT + x @ COEF
    family, parameters = FAMILIES[likelihood]
    np.testing.assert_allclose(result.predict(x), family(eta, **parameters).mean())
    expected = marginals(np.nan_to_num(log_density(likelihood, y, eta[:, None])), groups)
    np.testing.assert_allclose(as_matrix(result.matches(), len(y)), expected * ~np.isnan(y), atol=1e-9)


def test_a_likelihood_with_no_mean_is_sampled(device):
    def model(data):
        ps.shuffled("y", dist.FoldedDistribution(dist.Normal(data.x[:, 0], 1.0)), data)

    predicted = fit(model, ps.Data.paired(X, np.abs(Y)), ps.EM(), device).predict(X)
    np.testing.assert_allclose(predicted, stats.foldnorm(np.abs(X[:, 0])).mean(), atol=4.5 / np.sqrt(4000))


def test_vector_outputs_are_labelled_by_column(device):
    y = pd.DataFrame({"u": Y, "v": X[:, 0] + Y[::-1], "w": Y**2})
    result = fit(ps.ShuffledRegression(), ps.Data.paired(FRAME, y), ps.EM(use_priors=False), device)
    design = np.c_[X, np.ones(50)]
    expected = np.linalg.lstsq(design, y)[0]
    np.testing.assert_allclose(result.predict(FRAME), design @ expected, atol=1e-5)
    means = result.summary()["mean"]
    assert [means["coef[age, v]"], means["intercept[w]"]] == pytest.approx([expected[0, 1], expected[2, 2]], abs=1e-5)


def test_matches_go_by_the_users_labels_with_the_likeliest_first(result):
    expected = marginals(stats.norm.logpdf(Y, eta_of(result)[:, None], estimate(result, "sigma")), GROUPS)
    best = result.matches(top=1)
    assert list(best.columns) == ["group", "output", "input", "probability"]
    assert best["group"].tolist() == [f"site{group}" for group in GROUPS]
    assert best["output"].tolist() == [f"out{row}" for row in range(50)]
    assert best["input"].tolist() == [f"in{row}" for row in expected.argmax(0)]
    np.testing.assert_allclose(best["probability"], expected.max(0))
    assert result.matches().groupby("output")["probability"].is_monotonic_decreasing.all()


def test_a_spare_output_has_no_partner(device):
    # Set 0 has one input for three outputs, set 1 is empty, set 2 has no inputs and set 3 has spare inputs.
    data = ps.Data.from_sets([X[:1], [], [], X[1:4]], [Y[:3], [], Y[3:5], Y[5:6]])
    matches = at_the_truth(data, device, sigma=2.0).matches()
    np.testing.assert_allclose(matches.groupby("output")["probability"].sum(), np.ones(6))
    assert matches.groupby("output")["group"].first().tolist() == [0, 0, 0, 2, 2, 3]
    pairs = stats.norm.logpdf(Y, (INTERCEPT + X @ COEF)[:, None], 2.0)
    partnered = special.softmax(pairs[0, :3] - data.rows.outputs.background[:3].numpy())
    np.testing.assert_allclose(matches[matches["input"].isna()]["probability"], [*(1 - partnered), 1, 1])
    last = matches[matches["output"] == 5].sort_values("input")
    np.testing.assert_allclose(last["probability"], special.softmax(pairs[1:4, 5]))


def test_matches_in_a_large_group_are_sampled(device):
    x, y, groups = simulate([17, 3], sigma=1.0)
    result = at_the_truth(ps.Data(x, y, groups), device, sigma=1.0)
    found = as_matrix(result.matches(top=17), 20)
    pairs = log_density("normal", y, (INTERCEPT + x @ COEF)[:, None], sigma=1.0)
    for rows in members(groups):
        exact = ps.distributions.Matching(torch.tensor(pairs[np.ix_(rows, rows)])).marginals.numpy()
        # 1,000 draws, allowing for an autocorrelation time of 3.
        tolerance = 4.5 * np.sqrt(3 * (exact * (1 - exact) + 1e-3) / 1000) if len(rows) > 16 else 1e-9
        assert (np.abs(found[np.ix_(rows, rows)] - exact) < tolerance).all()
    assert "Metropolis" in str(result.plan)
