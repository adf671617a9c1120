"""A recorded graph must equal the function that it records, and an untraceable model must still fit."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from reference import estimate, fit, on_device, simulate

import pyro_shuffle as ps
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.graph import record
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.target import Target

X, Y, GROUPS = simulate([4, 1, 3, 2])
COUNTS, UNIT = np.arange(10.0) % 3, np.linspace(0.05, 0.95, 10)


def mixture(eta, s):
    return dist.MixtureSameFamily(
        dist.Categorical(logits=torch.zeros(10, 2)), dist.Normal(torch.stack([eta, -eta], -1), s)
    )


LIKELIHOODS = {
    "Normal": (dist.Normal, Y),
    "Laplace": (dist.Laplace, Y),
    "Cauchy": (dist.Cauchy, Y),
    "Gumbel": (dist.Gumbel, Y),
    "StudentT": (lambda eta, s: dist.StudentT(1 + s, eta, s), Y),
    "VonMises": (dist.VonMises, UNIT),
    "LogNormal": (dist.LogNormal, UNIT),
    "Weibull": (lambda eta, s: dist.Weibull(eta.exp(), s), UNIT),
    "Gamma": (lambda eta, s: dist.Gamma(s, eta.exp()), UNIT),
    "Beta": (lambda eta, s: dist.Beta(s, eta.exp()), UNIT),
    "Bernoulli": (lambda eta, s: dist.Bernoulli(eta.sigmoid()), COUNTS % 2),
    "Binomial": (lambda eta, s: dist.Binomial(3, logits=eta), COUNTS),
    "Poisson": (lambda eta, s: dist.Poisson(eta.exp()), COUNTS),
    "NegativeBinomial": (lambda eta, s: dist.NegativeBinomial(s, logits=eta), COUNTS),
    "ZeroInflatedPoisson": (lambda eta, s: dist.ZeroInflatedPoisson(eta.exp(), gate_logits=s), COUNTS),
    "Categorical": (lambda eta, s: dist.Categorical(logits=eta[:, None] * torch.arange(3)), COUNTS),
    "Mixture": (mixture, Y),
    "MultivariateNormal": (
        lambda eta, s: dist.MultivariateNormal(torch.stack([eta, -eta], -1), s * torch.eye(2) + 0.3),
        X,
    ),
}


def into_a_buffer(a, b):
    out = torch.zeros(3, 2)
    out[:, 0] = a[:, 1]
    out[1] += b
    return out * a


def onto_a_result(a, b):
    out = a * 1
    kept = out + 0
    out += b
    out.mul_(out)
    return out - kept


def under_a_view(a, b):
    out = a + b
    view = out.T
    out.exp_()
    return view.T + a


def after_its_use(a, b):
    constant = torch.ones(2)
    first = a * constant
    constant += 1
    return first + a * constant + b


def through_a_constants_view(a, b):
    constant = torch.ones(2)
    first = a * constant
    constant[0] = 5
    return first + a * constant + b


def twice_the_same(a, b):
    first, second = a + b, a + b
    first.sin_()
    return first * second


def strided(a, b):
    return a.T.clone().T.reshape(-1).view(3, 2) + a.T.contiguous().view(3, 2) + b.expand(3, 2).reshape(2, 3).T


def mixed_types(a, b):
    return (a > 0) * 1 + (a > 0) * 1.0 + (a * 3).long() / 1 + a.div(1, rounding_mode="floor") + (1 - b) + b.float() ** 1


def several_results(a, b):
    values, order = a.sort(0)
    return values * order + a.max(1, keepdim=True).values + torch.cat(b.split(1)[::-1])


FUNCTIONS = [
    into_a_buffer,
    onto_a_result,
    under_a_view,
    after_its_use,
    through_a_constants_view,
    twice_the_same,
    strided,
    mixed_types,
    several_results,
]


@pytest.mark.usefixtures("defaults")
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_graph_equals_its_function_at_other_arguments(function):
    graph = record(lambda *arguments: (function(*arguments),), (torch.randn(3, 2), torch.randn(2))).in_torch
    for _ in range(2):
        a, b = torch.randn(3, 2), torch.randn(2)
        torch.testing.assert_close(graph(a.clone(), b.clone())[0], function(a, b))


def compare(model, y, device):
    """Check the compiled log joint and its gradient against plain autograd, at fresh points and matchings."""
    data = on_device(device, X, y, GROUPS)
    with isolated(data.rows, 0):
        target = Target.unchecked(model, data.rows)

        def log_joint(point, matching):
            run = target.run(point)
            return (run.log_prior + run.pairs(matching).sum(),)

        compiled = Compiled(log_joint, (0, 0), gradient=True)
        for _ in range(3):
            points = torch.stack([target.first_point(0.3) for _ in range(2)])
            matchings = data.rows.groups.pair(data.rows.groups.sort_inputs(torch.rand(2, 10)))
            values, gradients = compiled(points, matchings)
        for point, matching, value, gradient in zip(points, matchings, values, gradients, strict=True):
            with torch.enable_grad():
                point = point.clone().requires_grad_()
                (expected,) = log_joint(point, matching)
                torch.testing.assert_close((value, gradient), (expected, *torch.autograd.grad(expected, point)))
    return compiled.refusal


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_many_distributions_compile(name, device):
    likelihood, y = LIKELIHOODS[name]

    def model(data):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        ps.shuffled("y", likelihood(data.x @ w, pyro.sample("s", dist.Gamma(2.0, 2.0))), data)

    assert compare(model, y, device) is None


@pytest.mark.parametrize("through_a_view", [False, True])
def test_a_model_that_writes_in_place(through_a_view, device):
    def model(data):
        share = pyro.sample("share", dist.Dirichlet(torch.ones(2)))
        eta = (data.x * share).sum(-1)
        eta += pyro.sample("b", dist.Uniform(-1.0, 1.0))
        (eta[:3] if through_a_view else eta).mul_(2)
        ps.shuffled("y", dist.Normal(eta.relu_(), 1.0), data)

    # The gradient of a write through a view depends on strides, so that model may run eagerly.
    assert compare(model, Y, device) is None or through_a_view


def test_a_convolutional_module_compiles(device):
    layers = (
        torch.nn.Unflatten(1, (1, 2)),
        torch.nn.Conv1d(1, 3, 2),
        torch.nn.ReLU(inplace=True),
        torch.nn.Flatten(),
    )
    assert compare(ps.ShuffledRegression(torch.nn.Sequential(*layers, torch.nn.Linear(3, 1))), Y, device) is None


@pytest.mark.usefixtures("defaults")
def test_a_graph_that_goes_stale_is_dropped():
    state = {"factor": 2.0}
    compiled = Compiled(lambda point: (state["factor"] * point,), (0,))
    compiled(torch.ones(1, 2))
    state["factor"] = 3.0
    assert compiled(torch.ones(1, 2))[0].tolist() == [[3, 3]] and "different values" in compiled.refusal


@pytest.mark.parametrize(
    ("method", "tolerance"),
    [(ps.EM("exact"), 1e-5), (ps.SSEM(epochs=10, starts=1), 1e-5)],
    ids=["EM", "SSEM"],
)
@pytest.mark.filterwarnings(r"ignore:\[modes\]")  # w and -w fit alike
def test_an_untraceable_model_runs_eagerly_to_the_same_result(method, tolerance, device):
    def model(data, absolute):
        w = pyro.sample("w", dist.Normal(0.5, 1.0))
        ps.shuffled("y", dist.Normal(absolute(w) * data.x[:, 0], 1.0), data)

    data = ps.Data(*simulate([3] * 15))
    traced = fit(lambda d: model(d, torch.abs), data, method, device)
    eager = fit(lambda d: model(d, lambda w: w if w > 0 else -w), data, method, device)
    assert "compiled graph" in str(traced.plan) and "ran eagerly" in str(eager.plan)
    assert estimate(eager, "w") == pytest.approx(estimate(traced, "w"), abs=tolerance)


def test_large_arguments_go_one_chain_at_a_time(monkeypatch):
    monkeypatch.setattr("pyro_shuffle.program.compiled._LARGE", 10)
    points, weights = torch.arange(15.0).view(3, 5), torch.linspace(1, 2, 5)
    compiled = Compiled(lambda point, weight: ((weight * point**2).sum(),), (0, None), gradient=True)
    torch.testing.assert_close(compiled(points, weights), (points**2 @ weights, 2 * weights * points))
    assert [key[0][0] for key in compiled._graphs] == [(1, 5)]


def test_another_dtype_gets_a_graph_of_its_own():
    compiled = Compiled(lambda point, factor: (point * factor,), (0, None))
    for factor in torch.tensor(2), torch.tensor(2.5):
        assert compiled(torch.ones(1, 1), factor)[0].item() == factor and compiled.refusal is None


def test_a_graph_is_kept_if_only_rounding_at_a_kink_separates_it_from_the_model():
    def refusal(gap):
        compiled = Compiled(lambda point: ((point - 1 - offset).abs().sum(),), (0,), gradient=True)
        offset = torch.tensor(gap, dtype=torch.float64)
        compiled(torch.full((2, 1), 2.0, dtype=torch.float64))
        offset = -offset  # the graph keeps the old one
        compiled(torch.ones(2, 1, dtype=torch.float64))
        return compiled.refusal

    assert refusal(1e-15) is None
    assert "different values" in refusal(1e-3)
