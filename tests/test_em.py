"""Full-batch EM, against enumeration and least squares written by hand."""

import itertools

import numpy as np
import pytest
from reference import (
    FAMILIES,
    estimate,
    fit,
    log_density,
    marginals,
    maximum_likelihood,
    members,
    simulate,
    summed_likelihood,
    theta_of,
)
from scipy import special, stats

import pyro_shuffle as ps

# These findings are deserved by some of the cases, and are tested in test_findings.py.
pytestmark = pytest.mark.filterwarnings(r"ignore:\[(misfit|candidates)\]")

SIZES = [4, 1, 3, 2] * 15


@pytest.mark.parametrize(
    ("likelihood", "method"),
    [
        *(("normal", ps.EM(e_step)) for e_step in ("exact", "sparse", "wta")),
        ("normal", ps.EM(candidates=9, refresh=3)),
        ("student_t", ps.EM("sparse")),
        ("poisson", ps.EM("wta")),
    ],
    ids=lambda value: getattr(value, "e_step", value),
)
def test_the_objective_never_falls(likelihood, method, device):
    data = ps.Data(*simulate([6, 2, 5] * 10, likelihood))
    objective = fit(ps.ShuffledRegression(likelihood=likelihood), data, method, device).history["objective"]
    assert objective.iloc[-1] > objective.iloc[0]
    assert np.diff(objective).min() > -1e-9


def sparse_weights(pairs, eta, y, groups, swaps):
    """The paper's responsibilities, as `weights[input, output]`."""
    weights = np.zeros(pairs.shape)
    for rows in members(groups):
        inputs, best = rows[eta[rows].argsort()], rows[y[rows].argsort()]
        candidates = np.tile(best, (len(rows) if swaps else 1, 1))
        for place, candidate in enumerate(candidates[1:]):
            candidate[[place, place + 1]] = best[[place + 1, place]]
        np.add.at(weights, (inputs, candidates), special.softmax(pairs[inputs, candidates].sum(1))[:, None])
    return weights


def irls_step(theta, x, y, groups, e_step):
    design = np.c_[np.ones(len(x)), x]
    eta = design @ theta[:-1]
    pairs = stats.norm.logpdf(y, eta[:, None], np.exp(theta[-1]))
    weights = (
        marginals(pairs, groups) if e_step == "exact" else sparse_weights(pairs, eta, y, groups, e_step == "sparse")
    )
    coef = np.linalg.lstsq(design, weights @ y)[0]
    return np.r_[coef, np.log((weights * (y - (design @ coef)[:, None]) ** 2).sum() / len(y)) / 2]


@pytest.mark.parametrize("e_step", ["exact", "sparse", "wta"])
def test_a_linear_normal_model_follows_irls_step_for_step(e_step, device):
    x, y, groups = simulate(SIZES)
    found = []
    for iterations in (1, 2):
        with pytest.warns(ps.FitWarning, match="had not converged"):
            method = ps.EM(e_step, use_priors=False, iterations=iterations)
            found.append(theta_of(fit(ps.ShuffledRegression(), ps.Data(x, y, groups), method, device)))
    assert np.abs(found[1] - found[0]).max() > 1e-3
    np.testing.assert_allclose(found[1], irls_step(found[0], x, y, groups, e_step), atol=1e-6)


@pytest.mark.parametrize("likelihood", FAMILIES)
def test_exact_em_maximises_the_enumerated_likelihood(likelihood, device):
    x, y, groups = simulate(SIZES * 2, likelihood)
    y[::17] = np.nan
    model = ps.ShuffledRegression(likelihood=likelihood)
    result = fit(model, ps.Data(x, y, groups), ps.EM("exact", use_priors=False), device)
    theta, errors = maximum_likelihood(x, y, groups, likelihood)
    found = theta_of(result, likelihood)
    # A gap of 1e-5 in log density, the tolerance, is 0.0045 standard errors.
    assert (np.abs(found - theta) < 0.02 * errors).all()
    assert result.history["objective"].iloc[-1] == pytest.approx(summed_likelihood(x, y, groups, likelihood)(found))


def test_the_plan_reports_the_mass_that_the_candidates_hold(device):
    x, y, groups = simulate([5] * 21, sigma=1.0)
    priors = {"coef": [1.0, -0.6], "intercept": 0.5, "sigma": 1.0}
    y, eta = y.round(), 0.5 + x @ [1.0, -0.6]
    result = fit(ps.ShuffledRegression(priors=priors), ps.Data(x, y, groups), ps.EM("wta"), device)
    pairs, shares = log_density("normal", y, eta[:, None], sigma=1.0), []
    for rows in members(groups):
        scores = pairs[rows, np.array(list(itertools.permutations(rows)))].sum(1)
        shares.append(special.softmax(scores)[np.isclose(scores, scores.max(), rtol=1e-12)].sum())
    assert f"a median {np.median(shares):.2g} of" in str(result.plan)
    assert "[approximate]" in str(result.plan)


def test_a_full_candidate_set_is_exact_with_spare_and_tied_outputs(device):
    x, y, groups = simulate([4] * 40, "poisson")
    data = ps.Data.from_sets([x[rows[:2]] for rows in members(groups)], [y[rows] for rows in members(groups)])
    model = ps.ShuffledRegression(likelihood="poisson")
    exact, sparse = (fit(model, data, method, device) for method in (ps.EM("exact"), ps.EM(candidates=24)))
    np.testing.assert_allclose(estimate(sparse, "coef"), estimate(exact, "coef"), atol=1e-5)
    assert "a median 1 of" in str(sparse.plan)


def test_several_starts_find_the_sign_in_one_group(device):
    rng = np.random.default_rng(0)
    x = rng.exponential(size=60)
    data = ps.Data(x, rng.permutation(1 - 2 * x + 0.05 * rng.normal(size=60)), np.zeros(60))
    result = fit(ps.ShuffledRegression(), data, ps.EM(), device)
    assert estimate(result, "coef") == pytest.approx(-2, abs=4 * 0.05 / np.sqrt(60) / x.std())


def test_the_exact_e_step_refuses_large_groups(device):
    with pytest.raises(ValueError, match="up to 20 rows, and the largest has 21"):
        fit(ps.ShuffledRegression(), ps.Data(*simulate([21])), ps.EM("exact"), device)


@pytest.mark.parametrize(
    "options",
    [
        {"e_step": "soft"},
        {"e_step": "wta", "candidates": 3},
        {"candidates": 0},
        {"refresh": 0.5},
        {"starts": 0},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        ps.EM(**options)
