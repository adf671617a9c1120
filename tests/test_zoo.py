import ast
import itertools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression

import pyro_shuffle as ps

FOLDER = Path(__file__).parents[1] / "models"


def load(name):
    return SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py")))


# Each regression again, in SciPy: log p(y | eta) and the log prior, at theta = (intercept, *coef[, sigma]).
REFERENCES = {
    "linear": (
        lambda y, eta, theta, extras: stats.norm.logpdf(y, eta, abs(theta[-1])),
        lambda theta: stats.norm.logpdf(theta, 0, 5).sum(),
    ),
    "logistic": (
        lambda y, eta, theta, extras: stats.bernoulli.logpmf(y, special.expit(eta)),
        lambda theta: stats.norm.logpdf(theta, 0, 2.5).sum(),
    ),
    "poisson_exposure": (
        lambda y, eta, theta, extras: stats.poisson.logpmf(y, extras["years"] * np.exp(eta)),
        lambda theta: stats.norm.logpdf(theta, 0, [2.5, 1, 1]).sum(),
    ),
}


def mode_by_enumeration(name, data, start):
    """The posterior mode with every matching listed, and its standard errors from the curvature."""
    log_likelihood, log_prior = REFERENCES[name]
    shape = (data.num_groups, len(data) // data.num_groups)
    x, y = data.x.double().numpy(), data.y.double().numpy().reshape(shape)
    extras = {key: value.double().numpy().reshape(*shape, 1) for key, value in data.extras.items()}
    inputs = np.arange(shape[1])
    matchings = np.array(list(itertools.permutations(inputs)))

    def loss(theta):
        eta = (theta[0] + x @ theta[1 : 1 + x.shape[1]]).reshape(*shape, 1)
        pairs = log_likelihood(y[:, None], eta, theta, extras)
        return -special.logsumexp(pairs[:, inputs, matchings].sum(-1), axis=1).sum() - log_prior(theta)

    mode = optimize.minimize(loss, start, method="BFGS", tol=1e-3).x
    hessian = optimize.approx_fprime(mode, lambda theta: optimize.approx_fprime(theta, loss, 1e-4), 1e-4)
    return mode, np.sqrt(np.linalg.inv(hessian).diagonal())


@pytest.mark.parametrize("name", REFERENCES)
def test_a_regression_agrees_with_enumeration_and_with_the_truth(name, device):
    program = load(name)
    data, truth = program.simulate(), np.hstack(list(program.TRUTH.values()))
    posterior = program.fit(data, device).posterior
    estimate = np.hstack([posterior[site][0, 0] for site in program.TRUTH])
    mode, errors = mode_by_enumeration(name, data, truth)
    np.testing.assert_array_less(errors, abs(truth) / 4)  # so that the bounds below exclude zero
    np.testing.assert_array_less(abs(estimate - mode), 0.05 * errors)
    np.testing.assert_array_less(abs(estimate - truth), 4 * errors)


@pytest.mark.parametrize("name", REFERENCES)
def test_a_regression_runs_as_a_script(name, device, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, "--device", str(device)])
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    assert "coef[1]" in capsys.readouterr().out


def test_the_network_classifies_as_well_as_a_linear_classifier_with_the_true_labels(device):
    program = load("digits_cnn")
    data, images, digits = program.load()
    with torch.random.fork_rng():
        probabilities = program.fit(data, device).predict(images)
    assert probabilities.shape == (len(digits), 10)
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)

    def hits(train):
        classifier = LogisticRegression(max_iter=1000).fit(train.x.flatten(1), train.y.argmax(1))
        return classifier.predict(images.flatten(1)) == digits

    paired = program.load(group_size=1)[0]
    assert torch.equal(paired.x, data.x)
    right = (probabilities.argmax(1) == digits).astype(float)
    over_paired, over_ignored = right - hits(paired), right - hits(data)
    assert over_paired.mean() >= -4 * stats.sem(over_paired)
    assert over_ignored.mean() > 4 * stats.sem(over_ignored)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_a_model_is_listed_and_uses_only_public_names(path):
    assert f"({path.name})" in (FOLDER / "README.md").read_text(encoding="utf-8")
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("pyro_shuffle")
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            assert getattr(node.value, "id", None) != "ps" or node.attr in ps.__all__
