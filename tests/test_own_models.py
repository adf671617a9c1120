"""Fitting a user's own Pyro function, and refusing those that would be fitted wrongly."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions import constraints
from pyro.nn import PyroModule, PyroParam, PyroSample
from reference import COEF, estimate, fit, maximum_likelihood, seeded, shuffle, simulate

import pyro_shuffle as ps

X, Y, GROUPS = simulate([4, 1, 3, 2] * 10)
DATA = ps.Data(X, Y, GROUPS)
SSEM = ps.SSEM(epochs=200, starts=1)


@pytest.fixture(scope="module")
def maximum():
    return maximum_likelihood(X, Y, GROUPS)


def sampled(data):
    w = pyro.sample("w", dist.Normal(0.0, 1e5).expand([2]).to_event(1))
    b = pyro.sample("b", dist.Normal(0.0, 1e7))
    ps.shuffled("y", dist.Normal(b + data.x @ w, pyro.sample("s", dist.HalfCauchy(10.0))), data)


def parameters(data):
    with pyro.plate("columns", 2):
        w = pyro.sample("w", dist.Normal(0.0, 100.0))
    s = pyro.param("s", lambda: torch.tensor(1.0), constraint=constraints.positive)
    ps.shuffled("outputs", dist.Normal(pyro.param("b", torch.tensor(0.0)) + data.x @ w, s), data)


class Registered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(2, 1)

    def forward(self, data):
        pyro.module("line", self.line)
        s = pyro.sample("s", dist.HalfCauchy(10.0))
        ps.shuffled("y", dist.Normal(self.line(data.x)[:, 0], s), data)


class Declared(PyroModule):
    def __init__(self):
        super().__init__()
        self.line = PyroModule[torch.nn.Linear](2, 1)
        self.line.bias = PyroSample(lambda self: dist.Normal(0.0, 100.0).expand([1]).to_event(1))
        self.s = PyroParam(torch.tensor(1.0), constraint=constraints.positive)

    def forward(self, data):
        ps.shuffled("y", dist.Normal(self.line(data.x)[:, 0], self.s), data)


def require_maximum(result, x, maximum, tolerance):
    theta, errors = maximum
    assert np.abs(result.predict(x) - theta[0] - X @ theta[1:3]).mean() < tolerance * errors[0]
    assert abs(np.log(estimate(result, "s")[0]) - theta[3]) < tolerance * errors[3]


@pytest.mark.parametrize(("method", "tolerance"), [(ps.EM("exact"), 0.05), (SSEM, 0.5)], ids=["EM", "SSEM"])
@pytest.mark.parametrize("build", [lambda: parameters, Registered, Declared], ids=["param", "module", "PyroModule"])
def test_parameters_and_modules_are_fitted_and_left_alone(build, method, tolerance, maximum, device):
    torch.manual_seed(seeded(0))
    model = build()
    owned = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
    before, names = [parameter.detach().clone() for parameter in owned], set(pyro.get_param_store())
    result = fit(model, DATA, method, device)
    require_maximum(result, X, maximum, tolerance)
    assert len(result.summary()) == 4 and "compiled graph" in str(result.plan)
    torch.testing.assert_close(owned, before, rtol=0, atol=0)
    assert set(pyro.get_param_store()) == names


@pytest.mark.parametrize(("method", "tolerance"), [(ps.EM("exact"), 0.05), (SSEM, 0.5)], ids=["EM", "SSEM"])
def test_awkward_units_reach_the_same_mode(method, tolerance, maximum, device):
    x = X * [1e6, 1] + [0, 2000]
    require_maximum(fit(sampled, ps.Data(x, Y, GROUPS), method, device), x, maximum, tolerance)


def test_an_exposure_and_an_area_code_follow_their_rows(device):
    def model(data):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        area = pyro.sample("area", dist.Normal(0.0, 2.0).expand([3]).to_event(1))
        ps.shuffled("y", dist.Poisson(data.extras["years"] * (area[data.extras["area"]] + data.x @ w).exp()), data)

    rng = np.random.default_rng(0)
    extras, truth = (
        {"years": rng.uniform(5, 20, 100), "area": rng.integers(3, size=100)},
        np.r_[COEF, 0, 1, -1],
    )
    design = np.c_[X, np.eye(3)[extras["area"]]]
    rate = extras["years"] * np.exp(design @ truth)
    data = ps.Data(X, shuffle(rng.poisson(rate), GROUPS, rng), GROUPS, extras)
    errors = np.sqrt(np.diag(np.linalg.inv(design.T * rate @ design)))  # of paired rows, so a little small
    assert (np.abs(estimate(fit(model, data, SSEM, device), "w", "area") - truth) < 5 * errors).all()


def test_a_support_that_varies_by_row(device):
    def model(data):
        ps.shuffled("y", dist.Binomial(data.extras["trials"], pyro.sample("p", dist.Beta(1.0, 1.0))), data)

    trials, y = np.array([2.0, 9, 5, 1]), np.array([7.0, 1, 0, 4])
    for method, tolerance in ((ps.EM(), 1e-5), (ps.SSEM(epochs=100, starts=2), 0.02)):
        result = fit(model, ps.Data(X[:4], y, [0, 0, 1, 1], {"trials": trials}), method, device)
        assert estimate(result, "p") == pytest.approx(y.sum() / trials.sum(), abs=tolerance)
        assert result.matches()["input"].tolist() == [1, 0, 3, 2]
    with pytest.raises(ps.DataError, match=r"y has 7.0 at row 0, and no matching"):
        fit(model, ps.Data(X[:4], y, [1, 0, 0, 1], {"trials": trials}), ps.EM(), device)


def weight():
    return pyro.sample("w", dist.Normal(0.0, 1.0))


def observe(mean, data, name="y"):
    return ps.shuffled(name, dist.Normal(mean, 1.0), data)


def line(data):
    observe(weight() * data.x[:, 0], data)


def row_effects(data):
    observe(pyro.sample("u", dist.Normal(0.0, 1.0).expand([len(data)]).to_event(1)), data)


def subsampled(data):
    with pyro.plate("some", 10, subsample_size=2):
        weight()
    observe(0.0, data)


REFUSED = {
    "no call": (lambda d: weight(), "0 times"),
    "two calls": (lambda d: (observe(weight(), d), observe(0.0, d, "z")), "2 times"),
    "other data": (lambda d: observe(weight(), DATA), "passes other data"),
    "closed-over rows": (lambda d: observe(weight() * torch.tensor(X[:, 0]), d), "subset of the rows"),
    "row numbers": (
        lambda d: observe(weight() * torch.arange(len(d)) / 100, d),
        "changes with the other rows",
    ),
    "centring": (
        lambda d: observe(weight() * (d.x[:, 0] - d.x[:, 0].mean()), d),
        "changes with the other rows",
    ),
    "dropout": (
        lambda d: observe(weight() * torch.dropout(d.x[:, 0], 0.5, True), d),
        "changes with the other rows",
    ),
    "row effects": (row_effects, "'u' is a latent site with one value for each row, which SSEM cannot update"),
    "prior from x": (
        lambda d: observe(pyro.sample("w", dist.Normal(0.0, d.x.std())), d),
        "other sites change",
    ),
    "discrete site": (lambda d: observe(pyro.sample("z", dist.Bernoulli(0.5)), d), "'z' is discrete"),
    "same name twice": (lambda d: observe(weight() + weight(), d), "two sites named 'w'"),
    "no first value": (lambda d: observe(pyro.param("w"), d), "no first value"),
    "subsampling": (subsampled, "'some' subsamples"),
    "column of means": (lambda d: observe(weight() * d.x[:, :1], d), "squeeze"),
    "known matching": (poutine.condition(line, {"y_matching": torch.arange(100)}), "conditions or hides"),
    "scaled": (poutine.scale(line, scale=2.0), "scaled or masked"),
    "masked": (poutine.mask(line, mask=False), "scaled or masked"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_model_that_would_be_fitted_wrongly_is_refused(case, device):
    model, message = REFUSED[case]
    with pytest.raises(ValueError, match=message):
        fit(model, DATA, SSEM, device)


@pytest.mark.filterwarnings(r"ignore:\[misfit\]")
def test_a_conditioned_site_and_a_factor_are_honoured(device):
    def penalised(data):
        w = weight()
        pyro.factor("penalty", -20 * w**2)
        observe(pyro.sample("b", dist.Normal(0.0, 1.0)) + w * data.x[:, 0], data)

    result = fit(poutine.condition(penalised, {"b": torch.tensor(2.0)}), ps.Data.paired(X, Y), ps.EM(), device)
    expected = X[:, 0] @ (Y - 2) / (X[:, 0] @ X[:, 0] + 41)
    assert result.summary()["mean"].to_dict() == pytest.approx({"w": expected, "b": 2.0})
