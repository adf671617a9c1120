"""What `ps.fit` promises: no side effects, one result for a seed, and no dependence on units."""

import copy
import random
import warnings

import numpy as np
import pyro
import pytest
import torch
from reference import estimate, fit, maximum_likelihood, simulate, theta_of

import pyro_shuffle as ps

X, Y, GROUPS = simulate([4, 1, 3, 2] * 10)
DATA, LINEAR = ps.Data(X, Y, GROUPS), ps.ShuffledRegression()
QUICK = ps.SSEM(epochs=10, starts=2)


@pytest.mark.parametrize(
    ("regressor", "method"),
    [("linear", ps.EM()), ("linear", QUICK), ("mlp", QUICK)],
    ids=["EM", "SSEM", "mlp"],
)
def test_units_do_not_matter(regressor, method, device):
    model, x = ps.ShuffledRegression(regressor), X * [1e6, 1] + [0, 2000]
    before, after = (
        fit(model, DATA, method, device),
        fit(model, ps.Data(x, 1e-3 * Y + 7, GROUPS), method, device),
    )
    np.testing.assert_allclose(estimate(after, "coef") * [1e9, 1e3], estimate(before, "coef"), atol=1e-4)
    np.testing.assert_allclose(estimate(after, "sigma") * 1e3, estimate(before, "sigma"), atol=1e-4)
    np.testing.assert_allclose((after.predict(x) - 7) * 1e3, before.predict(X), atol=1e-4)


@pytest.mark.parametrize("method", [ps.EM("exact"), ps.SSEM(epochs=200, starts=1)], ids=["EM", "SSEM"])
def test_constant_and_repeated_columns_just_work(method, device):
    x = np.c_[X, X[:, 0], np.zeros(100), np.full(100, 0.1), np.full(100, 2024)]
    with pytest.warns(ps.FitWarning, match="are collinear"):
        result = fit(LINEAR, ps.Data(x, Y, GROUPS), method, device)
    theta, errors = maximum_likelihood(X, Y, GROUPS)
    assert np.abs(result.predict(x) - theta[0] - X @ theta[1:3]).mean() < errors[0] / 2
    np.testing.assert_allclose(estimate(result, "coef")[3:] * [1, 1, 2024], 0, atol=0.05)


@pytest.mark.parametrize("method", [ps.EM("exact"), ps.SSEM(epochs=200, starts=1)], ids=["EM", "SSEM"])
def test_single_precision(method, device):
    result = fit(LINEAR, ps.Data(torch.tensor(X).float(), Y, GROUPS), method, device)
    theta, errors = maximum_likelihood(X, Y, GROUPS)
    assert result.posterior["coef"].dtype == result.predict(X).dtype == np.float32
    assert (np.abs(theta_of(result) - theta) < errors / 2).all()


def test_a_single_row(device):
    model = ps.ShuffledRegression(priors={"sigma": 1.0})
    for method in (ps.EM(), QUICK):
        assert fit(model, ps.Data.paired([[1.0]], [3.0]), method, device).predict([[1.0]]) == pytest.approx(3, abs=0.1)


def test_an_exact_fit_is_flagged(device):
    with pytest.warns(ps.FitWarning, match="sigma collapsed to zero"):
        result = fit(LINEAR, ps.Data.paired(X, X @ [1.0, 2.0]), ps.EM(), device)
    np.testing.assert_allclose(estimate(result, "coef"), [1, 2])


def global_state(device):
    return (
        torch.get_rng_state().tolist(),
        torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None,
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
        {name: value.tolist() for name, value in pyro.get_param_store().items()},
        (torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()),
        (pyro.distributions.is_validation_enabled(), torch.distributions.Distribution._validate_args),
        len(pyro.poutine.runtime._PYRO_STACK),
    )


def test_there_are_no_side_effects(device):
    module = torch.nn.Sequential(
        torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout(), torch.nn.Linear(3, 1)
    )
    weights = copy.deepcopy(module.state_dict())
    with pyro.get_param_store().scope():
        pyro.param("coef", torch.ones(7))
        before = global_state(device)
        result = fit(ps.ShuffledRegression(module), DATA, QUICK, device)
        result.predict(X), result.matches()
        with pytest.raises(ps.DataError):
            fit(ps.ShuffledRegression(likelihood="poisson"), DATA, QUICK, device)
        assert global_state(device) == before
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    assert module.training and all(parameter.grad is None for parameter in module.parameters())


@pytest.mark.parametrize("method", [ps.MCMC(5, 12, 2), ps.SVI(steps=5, draws=16)], ids=["MCMC", "SVI"])
def test_a_posterior_has_no_side_effects_and_one_result_for_a_seed(method, device):
    def outcome(seed):
        result = fit(LINEAR, ps.Data(X, Y, GROUPS // 5), method, device, seed)
        return result.posterior["coef"], result.predict_draws(X, 3), result.linkages(20)["input"].to_numpy()

    with pyro.get_param_store().scope(), warnings.catch_warnings(action="ignore", category=ps.FitWarning):
        pyro.param("coef", torch.ones(7))
        before = global_state(device)
        first = outcome(0)
        assert global_state(device) == before
        torch.rand(1), np.random.rand(), random.random()
        for part, again, other in zip(first, outcome(0), outcome(1), strict=True):
            assert np.array_equal(part, again) and not np.array_equal(part, other)


@pytest.mark.filterwarnings(r"ignore:\[misfit\]")  # a few epochs from a random seed may leave one
def test_one_seed_gives_one_result(device):
    model = ps.ShuffledRegression("mlp")
    first = ps.fit(model, DATA, QUICK, None, device, progress=False)
    seed = int(str(first.plan).split("seed ")[1].split(",")[0])
    again, other = (ps.fit(model, DATA, QUICK, value, device, progress=False) for value in (seed, seed + 1))
    np.testing.assert_array_equal(first.predict(X), again.predict(X))
    assert not np.allclose(first.predict(X), other.predict(X))
    assert "warp" in first.posterior and not first.summary().index.str.startswith("warp").any()


@pytest.mark.parametrize("method", [ps.EM("wta"), QUICK], ids=["EM", "SSEM"])
def test_the_progress_bar(method, device, capsys):
    ps.fit(LINEAR, DATA, method, device=device, seed=0)
    assert type(method).__name__ in capsys.readouterr().err
    fit(LINEAR, DATA, method, device)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"data": (X, Y)}, TypeError, "must be a ps.Data"),
        ({"data": ps.Data.paired(X, None)}, ps.DataError, "y is None"),
        ({"data": ps.Data.paired(X[:, None], Y)}, ps.DataError, "x has rows of shape"),
        ({"model": ps.ShuffledRegression}, TypeError, "model must be"),
        ({"method": "ssem"}, TypeError, "method must be"),
        ({"seed": -1}, ValueError, "seed is -1"),
        ({"device": "abacus"}, ValueError, "device='abacus'"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        ps.fit(**{"model": LINEAR, "data": DATA, "method": QUICK} | changes)
