"""Sparse stochastic EM: what it converges to, and its settings."""

from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from reference import (
    COEF,
    FAMILIES,
    INTERCEPT,
    estimate,
    fit,
    maximum_likelihood,
    members,
    placed,
    seeded,
    shuffle,
    simulate,
    summed_likelihood,
    theta_of,
)

import pyro_shuffle as ps
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.target import Target

SIZES = [4, 1, 3, 2] * 20
LINEAR = ps.ShuffledRegression()


@cache
def usual_maximum():
    return maximum_likelihood(*simulate(SIZES))


@pytest.mark.parametrize("likelihood", FAMILIES)
def test_each_likelihood_recovers_its_coefficients(likelihood, device):
    x, y, groups = simulate(SIZES * 4, likelihood)
    model = ps.ShuffledRegression(likelihood=likelihood)
    result = fit(model, ps.Data(x, y, groups), ps.SSEM(epochs=80, starts=1), device)
    theta, errors = maximum_likelihood(x, y, groups, likelihood)
    found = theta_of(result, likelihood)
    assert (np.abs(found[:3] - [INTERCEPT, *COEF]) < 4 * errors[:3]).all()
    assert (np.abs(found - theta) < errors / 2).all()
    assert "compiled graph" in str(result.plan)


@pytest.mark.parametrize(
    "options", [{"start": "random"}, {"start": "linear"}, {"candidates": 24, "refresh": 10}], ids=str
)
def test_other_settings_reach_the_same_maximum(options, device):
    x, y, groups = simulate(SIZES)
    result = fit(LINEAR, ps.Data(x, y, groups), ps.SSEM(epochs=200, starts=2, use_priors=False, **options), device)
    theta, errors = usual_maximum()
    assert (np.abs(theta_of(result) - theta) < errors / 2).all()


def test_adjacent_candidates_reach_the_fixed_point_of_sparse_em(device):
    x, y, groups = simulate(SIZES)
    methods = ps.EM(), ps.SSEM(candidates="adjacent", refresh=5, epochs=200, starts=1)
    full, stochastic = (theta_of(fit(LINEAR, ps.Data(x, y, groups), method, device)) for method in methods)
    assert (np.abs(stochastic - full) < usual_maximum()[1] / 2).all()


@pytest.mark.filterwarnings(r"ignore:\[candidates\]")
def test_one_fixed_candidate_is_a_known_pairing(device):
    x, y, groups = simulate([1] * 100)
    order = np.random.default_rng(0).permutation(100)
    method = ps.SSEM(candidates=order.argsort()[None], epochs=100, starts=1, use_priors=False)
    result = fit(LINEAR, ps.Data(x, y[order], np.zeros(100)), method, device)
    theta, errors = maximum_likelihood(x, y, groups)
    assert (np.abs(theta_of(result) - theta) < errors / 4).all()


def test_large_groups(device):
    x, y, groups = simulate([30] * 40, sigma=0.3)
    result = fit(LINEAR, ps.Data(x, y, groups), ps.SSEM(epochs=100, starts=2), device)
    # The regression on the 40 groups' means is a cruder estimate, and has this standard error.
    np.testing.assert_allclose(estimate(result, "coef"), COEF, atol=3 * 0.3 / np.sqrt(40))


def test_one_group_with_skewed_inputs(device):
    rng = np.random.default_rng(0)
    x = rng.exponential(size=80)
    data = ps.Data(x, rng.permutation(1 - 2 * x + 0.1 * rng.normal(size=80)), np.zeros(80))
    result = fit(LINEAR, data, ps.SSEM(epochs=200, starts=4), device)
    assert estimate(result, "coef") == pytest.approx(-2, abs=4 * 0.1 / np.sqrt(80) / x.std())
    assert "best of 4 starts" in str(result.plan)


@pytest.mark.parametrize("smaller", ["xs", "ys"])
def test_sets_whose_two_sizes_differ_are_not_biased(smaller, device):
    x, y, groups = simulate([4] * 500)
    sets = {"xs": [x[rows] for rows in members(groups)], "ys": [y[rows] for rows in members(groups)]}
    sets[smaller] = [one[: 2 + index % 2] for index, one in enumerate(sets[smaller])]
    result = fit(LINEAR, ps.Data.from_sets(**sets), ps.SSEM(epochs=80, starts=1), device)
    # The standard errors with half the rows of the smaller side, which is fewer than there are.
    errors = maximum_likelihood(x, np.where(np.arange(len(y)) % 2, np.nan, y), groups)[1]
    assert (np.abs(theta_of(result) - [INTERCEPT, *COEF, np.log(0.5)]) < 4 * errors).all()


def test_vector_outputs_with_missing_cells_and_an_offset(device):
    rng = np.random.default_rng(0)
    x, offset, groups = rng.normal(size=(600, 2)), rng.normal(size=600), np.arange(600) // 5
    coef, sigma = np.array([[1.0, -20.0, 0.0], [0.5, 10.0, 2.0]]), np.array([0.2, 5.0, 0.5])
    y = 3 + x @ coef + offset[:, None] + sigma * rng.normal(size=(600, 3))
    y[rng.uniform(size=y.shape) < 0.1] = np.nan
    data = ps.Data(x, shuffle(y, groups, rng), groups, {"t": offset})
    result = fit(ps.ShuffledRegression(offset="t"), data, ps.SSEM(epochs=60, starts=1), device)
    # Three outputs almost give the pairing away, so the errors are near those of 540 paired rows.
    assert (np.abs(result.posterior["coef"][0, 0] - coef) < 4.5 * sigma / np.sqrt(540)).all()
    np.testing.assert_allclose(estimate(result, "sigma"), sigma, rtol=4.5 / np.sqrt(2 * 540))


def test_the_papers_recipe():
    validation = ps.Data(*simulate([2]))
    recipe = ps.SSEM.paper(validation=validation)
    assert (recipe.epochs, recipe.batch_size, recipe.learning_rate) == (2000, 32, 0.001)
    assert (recipe.candidates, recipe.refresh, recipe.start, recipe.starts) == ("adjacent", 100, "linear", 1)
    assert recipe.plain and not recipe.use_priors and recipe.validation is validation
    assert ps.SSEM.paper(epochs=5).epochs == 5


@pytest.mark.filterwarnings(r"ignore:\[misfit\]")
def test_the_papers_optimiser_is_torchs_adam(device):
    def model(data):
        ps.shuffled("y", dist.Normal(data.x @ pyro.param("w", torch.zeros(2)), 1.0), data)

    x, y, _ = simulate([1] * 32)
    w = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    adam = torch.optim.Adam([w], lr=0.001)
    for _ in range(50):
        adam.zero_grad()
        ((torch.tensor(y) - torch.tensor(x) @ w).square().mean() / 2).backward()
        adam.step()
    result = fit(model, ps.Data.paired(x, y), ps.SSEM.paper(epochs=50), device)
    np.testing.assert_allclose(estimate(result, "w"), w.detach(), rtol=1e-6)


@pytest.mark.parametrize("candidates", ["swaps", "adjacent"])
def test_early_stopping_keeps_the_best_epoch(candidates, device):
    held_out = simulate([2] * 20, seed=1)  # in pairs, the adjacent candidates are all there are
    method = ps.SSEM.paper(
        ps.Data(*held_out), epochs=400, learning_rate=0.05, patience=20, candidates=candidates, refresh=1
    )
    result = fit(LINEAR, ps.Data(*simulate([4] * 16)), method, device)
    scores = result.history["validation"]
    assert scores.idxmax() + 20 < len(scores) < 400
    assert summed_likelihood(*held_out)(theta_of(result)) == pytest.approx(scores.max())
    assert f"kept epoch {scores.idxmax() + 1}," in str(result.plan)


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        (ps.Data.paired(np.ones((3, 5)), [0, 1, 2]), "same columns"),
        (ps.Data.paired(np.ones((3, 2)), None), "validation is"),
        (ps.Data.paired(np.ones((3, 2)), [0, 1, -2]), "validation's y .* row 2"),
    ],
)
def test_bad_validation_data_are_refused(validation, message, device):
    model, data = ps.ShuffledRegression(likelihood="poisson"), ps.Data(*simulate([2] * 5, "poisson"))
    with pytest.raises(ps.DataError, match=message):
        fit(model, data, ps.SSEM(validation=validation, start="random", starts=1, plain=True), device)


@pytest.mark.parametrize("regressor", ["mlp", "module"])
def test_a_network_learns_a_curve_that_no_line_can(regressor, device):
    rng = np.random.default_rng(0)
    x, groups = rng.uniform(-2, 2, size=(400, 1)), np.arange(400) // 4
    data = ps.Data(x, shuffle(x[:, 0] ** 2 + 0.2 * rng.normal(size=400), groups, rng), groups)
    if regressor == "module":
        torch.manual_seed(seeded(0))
        regressor = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    result = fit(ps.ShuffledRegression(regressor), data, ps.SSEM(epochs=100, starts=2), device)
    grid = np.linspace(-1.9, 1.9, 50)
    assert np.mean((result.predict(grid) - grid**2) ** 2) < 0.1 * np.var(grid**2)


def test_a_loss_that_turns_nan_is_an_error(device):
    def model(data):  # the outputs are negative, which pulls w below zero
        ps.shuffled("y", dist.Normal(pyro.param("w", torch.tensor(0.1)).sqrt(), 1.0), data)

    x, y, groups = simulate(SIZES)
    with pytest.raises(ps.FitError, match="NaN"):
        fit(model, ps.Data(x, y - 10, groups), ps.SSEM(epochs=20, starts=1, plain=True), device)


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 0},
        {"batch_size": 2.5},
        {"learning_rate": float("nan")},
        {"start": "zero"},
        {"starts": True},
        {"candidates": "all"},
        {"patience": 5},
        {"validation": np.ones(3)},
    ],
    ids=str,
)
def test_bad_settings_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        ps.SSEM(**options)


def test_the_rows_that_stand_for_a_large_data_set_hold_its_rare_categories():
    x = np.zeros((100_000, 5))
    x[np.arange(5) * 7 + 3, np.arange(5)] = [1, 1, 1, -1, -1]
    data = placed(ps.Data.paired(x, np.sin(np.arange(len(x)))), torch.device("cpu"))
    with isolated(data.rows, 0):
        some = Target.unchecked(ps.ShuffledRegression(), data.rows).sample()[0].rows
    assert len(some) < 20_000 and (some.x.std(0) > 0).all()


def test_on_many_rows_it_ends_within_a_standard_error_of_the_mode(device):
    rng, rows = np.random.default_rng(0), 60_000
    x = rng.normal(size=(rows, 8))
    y = rng.permuted(rng.normal(x.mean(1) * 3, 0.7).reshape(-1, 3), axis=1).ravel()
    data, model = ps.Data(x, y, np.arange(rows) // 3), ps.ShuffledRegression()
    found, mode = (
        fit(model, data, method, device).posterior["coef"] for method in (ps.SSEM(), ps.EM(e_step="exact", starts=1))
    )
    assert np.sqrt(np.square(found - mode).mean()) < 0.7 / rows**0.5  # that of paired rows, which is smaller
