"""The built-in model as a Pyro program: its likelihoods, regressors and priors."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive
from reference import FAMILIES, array, log_density, members, on_device, simulate
from scipy import stats

import pyro_shuffle as ps
from pyro_shuffle.data.warps import warped

pytestmark = pytest.mark.usefixtures("defaults")
X, Y, GROUPS = simulate([3, 1, 4, 2])
Y3 = np.stack([Y, 10 * Y[::-1], Y**2], 1)


def traced(model, data):
    trace = poutine.trace(model).get_trace(data)
    trace.compute_log_prob()
    samples = {name: node for name, node in trace.nodes.items() if node["type"] == "sample" and name != "groups"}
    return tuple({name: array(node[key]) for name, node in samples.items()} for key in ("value", "log_prob"))


def horseshoe(name, shape):
    spread = pyro.sample("tau", dist.HalfCauchy(1.0))
    local = pyro.sample("local", dist.HalfCauchy(1.0).expand(shape).to_event(len(shape)))
    return pyro.sample(name, dist.Normal(0.0, spread * local).to_event(len(shape)))


@pytest.mark.parametrize("columns", [None, 3])
@pytest.mark.parametrize("likelihood", FAMILIES)
def test_each_likelihood_equals_scipy(likelihood, columns, device):
    x, y, groups = simulate([3, 1, 4, 2], likelihood)
    y = y if columns is None else np.stack([y, y[::-1], np.roll(y, 1)], 1)
    offset = np.linspace(-1, 1, 10)
    model = ps.ShuffledRegression(likelihood=likelihood, priors={"coef": dist.Normal(0.0, 0.5)}, offset="t")
    values, log_probs = traced(model, on_device(device, x, y, groups, t=offset))
    assert values["coef"].shape == (2, *y.shape[1:]) and values["intercept"].shape == y.shape[1:]
    eta = ((values["intercept"] + x @ values["coef"]).T + offset).T
    own = {name: values[name] for name in FAMILIES[likelihood][1]}
    each = log_density(likelihood, y[values["y_matching"]], eta, **own)
    np.testing.assert_allclose(log_probs["y"], [each[rows].sum() for rows in members(groups)], rtol=1e-7)


def test_the_default_priors_are_those_printed(device):
    x = X * [1, 100] + [5, -300]
    values, log_probs = traced(ps.ShuffledRegression(), on_device(device, x, Y, GROUPS))
    s, centre = Y.std(), Y.mean() - x.mean(0) @ values["coef"]
    assert log_probs["coef"] == pytest.approx(stats.norm.logpdf(values["coef"], 0, 2.5 * s / x.std(0)).sum())
    assert log_probs["intercept"] == pytest.approx(stats.norm.logpdf(values["intercept"], centre, 2.5 * s))
    assert log_probs["sigma"] == pytest.approx(stats.expon.logpdf(values["sigma"], scale=s))


def regressors():
    return {
        "linear": "linear",
        "mlp": "mlp",
        "deep": ps.MLP((4, 5), activation="relu", skip=False),
        "module": torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)),
    }


@pytest.mark.parametrize("regressor", ["linear", "mlp", "deep", "module"])
def test_print_lists_every_site(regressor, device):
    model = ps.ShuffledRegression(regressors()[regressor], "student_t", {"df": 4, "sigma": dist.HalfNormal(2.0)})
    lines = {line.split()[0]: line for line in str(model).splitlines()}
    assert set(traced(model, on_device(device, X, Y, GROUPS))[0]) <= set(lines)
    assert "= 4 (fixed)" in lines["df"] and "HalfNormal" in lines["sigma"]


@pytest.mark.parametrize("y", [Y, Y3], ids=["scalar", "vector"])
@pytest.mark.parametrize("regressor", ["linear", "mlp", "deep"])
def test_predictive_is_the_same_in_series_and_in_parallel(regressor, y, device):
    model = poutine.uncondition(
        ps.ShuffledRegression(regressors()[regressor], priors={"sigma": dist.LogNormal(-20, 1)})
    )
    data = on_device(device, X, y, GROUPS)
    draws = Predictive(model, num_samples=7, parallel=True)(data)
    assert draws["y"].shape == (7, *y.shape)
    shapes = {name: value.shape for name, value in traced(model, data)[0].items() if name != "y"}
    posterior = {name: draws[name].reshape(7, *shape) for name, shape in shapes.items()}
    for parallel in (False, True):
        again = Predictive(model, posterior, parallel=parallel)(data)["y"]
        torch.testing.assert_close(again, draws["y"], atol=1e-5, rtol=0)


def test_the_model_simulates_from_posterior_samples_without_outputs():
    coef, data = torch.randn(5, 2), ps.Data(torch.tensor(X), None, GROUPS)
    posterior = {"coef": coef, "intercept": torch.arange(5.0), "sigma": torch.full((5,), 1e-9)}
    draws = Predictive(ps.ShuffledRegression(), posterior)(data)
    expected = torch.arange(5.0)[:, None] + coef @ data.x.T
    torch.testing.assert_close(draws["y"].gather(1, draws["y_matching"]), expected)


def test_the_mlp_computes_what_its_sites_say(device):
    x = np.c_[X[:, 0], [0, 1, 2, 3, 4, 6, 9, 15, 30, 100]]
    values, log_probs = traced(ps.ShuffledRegression(ps.MLP(3, activation="tanh")), on_device(device, x, Y, GROUPS))
    slope, shift, gain, origin, width = values["warp"]
    assert gain[1] > 0
    hidden = np.tanh(
        (slope * x + shift + gain * np.arcsinh((x - origin) / width)) @ values["weight_1"] + values["bias_1"]
    )
    eta = values["intercept"] + x @ values["coef"] + hidden @ values["weight_out"]
    expected = stats.norm.logpdf(Y[values["y_matching"]], eta, values["sigma"]).sum()
    assert log_probs["y"].sum() == pytest.approx(expected)


def test_a_warp_straightens_only_skewed_inputs_whatever_their_units(device):
    z = stats.norm.ppf(np.arange(0.5, 200) / 200)
    x = np.c_[np.exp(z), 7 - 1000 * np.exp(z), z, z > 1, np.ones(200)]
    warp = traced(ps.ShuffledRegression("mlp"), on_device(device, x, z, np.arange(200)))[0]["warp"]
    bent = warped(torch.tensor(x), torch.tensor(warp)).numpy()
    assert np.corrcoef(bent[:, 0], z)[0, 1] > 0.99 > 0.9 > np.corrcoef(x[:, 0], z)[0, 1]
    np.testing.assert_allclose(bent[:, 1], 7 - 1000 * bent[:, 0])
    np.testing.assert_array_equal(bent[:, 2:], x[:, 2:])
    np.testing.assert_allclose([bent.mean(0), bent.std(0)], [x.mean(0), x.std(0)])


def test_a_networks_draws_mean_one_function_on_any_data():
    model = ps.ShuffledRegression(ps.MLP(3), priors={"sigma": 1e-9})
    x = np.exp(np.linspace(0, 6, 40))[:, None]
    draws = Predictive(poutine.uncondition(model), num_samples=2)(ps.Data.paired(x, np.log(x[:, 0])))
    names = ("warp", "variance_1", "weight_1", "bias_1", "variance_out", "weight_out", "coef", "intercept")
    posterior = {name: draws[name][:, 0] for name in names}
    few = ps.Data(x[:3], None, np.arange(3))
    torch.testing.assert_close(Predictive(model, posterior)(few)["y"], draws["y"][:, :3], atol=1e-6, rtol=0)
    del posterior["warp"]
    with pytest.raises(ps.DataError, match="a prior or a value"):
        Predictive(model, posterior)(few)


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        (lambda: dist.Laplace(0.0, 2.0), stats.laplace(0, 2)),
        (lambda: torch.distributions.Laplace(0.0, 2.0), stats.laplace(0, 2)),
        (lambda: dist.Normal(torch.tensor([1.0, 5.0]), 2.0), stats.norm([1, 5], 2)),
        (lambda: dist.Normal(torch.zeros(2), 2.0).to_event(1), stats.norm(0, 2)),
        (lambda: dist.Normal(torch.zeros(1, dtype=torch.float32, device="cpu"), 2.0), stats.norm(0, 2)),
        (lambda: torch.distributions.MultivariateNormal(torch.zeros(2), 4 * torch.eye(2)), stats.norm(0, 2)),
        (lambda: dist.LogNormal(0.0, 1.0), stats.lognorm(1)),
        (lambda: dist.Uniform(-1.0, 3.0), stats.uniform(-1, 4)),
        (lambda: lambda: dist.Laplace(0.0, 2.0), stats.laplace(0, 2)),
    ],
)
def test_a_distribution_replaces_a_prior(prior, expected, device):
    values, log_probs = traced(ps.ShuffledRegression(priors={"coef": prior()}), on_device(device, X, Y, GROUPS))
    assert values["coef"].shape == (2,)
    assert log_probs["coef"] == pytest.approx(expected.logpdf(values["coef"]).sum())


@pytest.mark.parametrize("value", [2, 2.0, [2, 2], np.array([2.0, 2.0]), torch.tensor(2.0), lambda: 2.0])
def test_a_number_fixes_a_site(value, device):
    values, log_probs = traced(ps.ShuffledRegression(priors={"coef": value}), on_device(device, X, Y, GROUPS))
    assert values["coef"].tolist() == [2, 2] and log_probs["coef"].sum() == 0


def test_a_function_samples_a_site(device):
    values, log_probs = traced(ps.ShuffledRegression(priors={"coef": horseshoe}), on_device(device, X, Y, GROUPS))
    expected = stats.norm.logpdf(values["coef"], 0, values["tau"] * values["local"]).sum()
    assert log_probs["coef"] == pytest.approx(expected)


def test_a_function_can_build_a_site_from_others(device):
    def non_centred(shape):
        return 3 * pyro.sample("z", dist.Normal(0.0, 1.0).expand(shape).to_event(1))

    values, _ = traced(ps.ShuffledRegression(priors={"coef": non_centred}), on_device(device, X, Y, GROUPS))
    np.testing.assert_allclose(values["coef"], 3 * values["z"])


def test_a_likelihood_of_ones_own(device):
    laplace = ps.Likelihood(lambda eta, scale: dist.Laplace(eta, scale), priors={"scale": dist.HalfNormal(5.0)})
    model = ps.ShuffledRegression(likelihood=laplace, priors={"scale": dist.Exponential(2.0)})
    values, log_probs = traced(model, on_device(device, X, Y3, GROUPS))
    eta = values["intercept"] + X @ values["coef"]
    expected = stats.laplace.logpdf(Y3[values["y_matching"]], eta, values["scale"]).sum()
    assert log_probs["y"].sum() == pytest.approx(expected)
    assert log_probs["scale"] == pytest.approx(stats.expon.logpdf(values["scale"], scale=0.5).sum())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"priors": {"coeff": 1.0}}, ValueError, "Did you mean 'coef'"),
        ({"priors": {"sigma": 1.0}, "likelihood": "poisson"}, ValueError, "priors names 'sigma'"),
        ({"priors": {"coef": "normal"}}, TypeError, "Give a distribution"),
        ({"priors": {"coef": np.nan}}, TypeError, "Give a distribution"),
        ({"priors": {"coef": dist.Normal}}, TypeError, "needs an argument"),
        ({"priors": {"coef": lambda: None}}, TypeError, "returned None"),
        ({"priors": {"coef": [1, 2, 3]}}, ValueError, "does not broadcast"),
        ({"priors": {"coef": dist.Normal(torch.zeros(3), 1.0)}}, ValueError, "does not broadcast"),
        ({"priors": {"sigma": 0}}, ValueError, "must be positive"),
        ({"priors": {"sigma": dist.Normal(0.0, 1.0)}}, ValueError, "allows negative"),
        ({"priors": {"sigma": dist.Uniform(-1.0, 1.0)}}, ValueError, "allows negative"),
        ({"priors": dist.Normal(0.0, 1.0)}, TypeError, "must map site names"),
        ({"likelihood": "gaussian"}, ValueError, "Choose from"),
        ({"regressor": "forest"}, ValueError, "regressor is 'forest'"),
        ({"offset": Y}, TypeError, "name of an extra"),
        ({"offset": "years"}, ps.DataError, r"extras\['years'\]"),
        ({"offset": "wide"}, ps.DataError, r"offset extras\['wide'\] has shape"),
    ],
)
def test_bad_settings_are_refused(options, error, message, device):
    with pytest.raises(error, match=message):
        ps.ShuffledRegression(**options)(on_device(device, X, Y, GROUPS, wide=X))
