"""With groups of one, a fit is ordinary regression, and a swapped prior acts as theory says."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
from reference import estimate, fit, maximum_likelihood, simulate
from scipy import optimize
from sklearn import linear_model

import pyro_shuffle as ps

# Strong priors and fixed sites are chosen to disagree with the data.
pytestmark = pytest.mark.filterwarnings(r"ignore:\[(misfit)\]")

X, Y, _ = simulate([1] * 100)
CENTRED = X - X.mean(0)
FLAT = dist.Normal(0.0, 1e6)
ERROR = 0.5 / np.sqrt(100)  # of a coefficient

# Each method, and how near it must come, in standard errors.
METHODS = {"EM": (ps.EM, {}, 1e-3), "SSEM": (ps.SSEM, {"epochs": 150}, 0.1)}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("likelihood", "regression"),
    [
        ("normal", linear_model.LinearRegression()),
        ("bernoulli", linear_model.LogisticRegression(C=1e12, tol=1e-10)),
        ("poisson", linear_model.PoissonRegressor(alpha=0, tol=1e-10)),
    ],
    ids=["least squares", "logistic", "poisson"],
)
def test_groups_of_one_give_ordinary_regression(likelihood, regression, method, device):
    x, y, groups = simulate([1] * 200, likelihood)
    kind, options, tolerance = METHODS[method]
    model = ps.ShuffledRegression(likelihood=likelihood)
    result = fit(model, ps.Data.paired(x, y), kind(use_priors=False, **options), device)
    regression.fit(x, y)
    difference = estimate(result, "intercept", "coef") - np.r_[regression.intercept_, regression.coef_.ravel()]
    assert (np.abs(difference) < tolerance * maximum_likelihood(x, y, groups, likelihood)[1][:3]).all()


def fitted(priors, method, device, **changes):
    kind, options, tolerance = METHODS[method]
    model = ps.ShuffledRegression(priors={"sigma": 0.5, "intercept": FLAT} | priors)
    return fit(model, ps.Data.paired(X, Y), kind(**options | changes), device), tolerance * ERROR


@pytest.mark.parametrize("method", METHODS)
def test_a_normal_prior_is_ridge(method, device):
    result, tolerance = fitted({"coef": dist.Normal(0.0, 0.05)}, method, device)
    expected = np.linalg.solve(CENTRED.T @ CENTRED + (0.5 / 0.05) ** 2 * np.eye(2), CENTRED.T @ Y)
    np.testing.assert_allclose(estimate(result, "coef"), expected, atol=tolerance)


@pytest.mark.parametrize("method", METHODS)
def test_a_laplace_prior_is_the_lasso(method, device):
    # Adam hops to and fro across the kink, which leaves a zero off until its steps are small.
    step = {"learning_rate": 0.003, "epochs": 750} if method == "SSEM" else {}
    result, tolerance = fitted({"coef": dist.Laplace(0.0, 0.5**2 / 100 / 0.7)}, method, device, **step)
    expected = linear_model.Lasso(alpha=0.7, tol=1e-12).fit(X, Y).coef_
    assert expected[0] > 0 and expected[1] == 0
    np.testing.assert_allclose(estimate(result, "coef"), expected, atol=tolerance)


@pytest.mark.parametrize("alpha", [0.05, 0.4])
def test_em_solves_a_lasso_with_many_correlated_columns(alpha, device):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 12)) + rng.normal(size=(100, 1))
    y = x[:, :4] @ [1.0, -1.0, 0.5, 0.2] + 0.5 * rng.normal(size=100)
    priors = {"sigma": 0.5, "intercept": FLAT, "coef": dist.Laplace(0.0, 0.5**2 / 100 / alpha)}
    result = fit(ps.ShuffledRegression(priors=priors), ps.Data.paired(x, y), ps.EM(), device)
    expected = linear_model.Lasso(alpha=alpha, tol=1e-12).fit(x, y).coef_
    np.testing.assert_allclose(estimate(result, "coef"), expected, atol=0.01 * ERROR)


def test_a_positive_prior_is_non_negative_least_squares(device):
    with pytest.warns(ps.FitWarning, match="coef collapsed to zero"):
        result, tolerance = fitted({"coef": dist.HalfNormal(1e6)}, "EM", device)
    np.testing.assert_allclose(estimate(result, "coef"), optimize.nnls(CENTRED, Y - Y.mean())[0], atol=tolerance)


def test_a_fixed_site_stays_fixed_and_the_rest_adapt(device):
    result, tolerance = fitted({"coef": FLAT, "intercept": 2.0}, "EM", device)
    assert estimate(result, "intercept", "sigma").tolist() == [2.0, 0.5]
    np.testing.assert_allclose(estimate(result, "coef"), np.linalg.lstsq(X, Y - 2)[0], atol=tolerance)


def test_the_mode_of_a_scale_is_taken_in_its_own_units(device):
    # With a Gamma(a, b) prior the mode solves b s^3 + (N - a + 1) s^2 = RSS, with no Jacobian term.
    result, tolerance = fitted({"coef": FLAT, "sigma": dist.Gamma(30.0, 10.0)}, "EM", device)
    squares = np.linalg.lstsq(CENTRED, Y - Y.mean())[1][0]
    expected = optimize.brentq(lambda s: 10 * s**3 + 71 * s**2 - squares, 0, 10)
    assert estimate(result, "sigma") == pytest.approx(expected, abs=tolerance)


def test_a_prior_function_with_sites_of_its_own(device):
    def hierarchical(name, shape):
        variance = pyro.sample("variance", dist.InverseGamma(3.0, 0.1))
        return pyro.sample(name, dist.Normal(0.0, variance.sqrt()).expand(shape).to_event(1))

    result, tolerance = fitted({"coef": hierarchical}, "EM", device)
    coef, variance = estimate(result, "coef"), estimate(result, "variance")[0]
    ridge = np.linalg.solve(CENTRED.T @ CENTRED + 0.25 / variance * np.eye(2), CENTRED.T @ Y)
    np.testing.assert_allclose(coef, ridge, atol=tolerance)
    assert variance == pytest.approx((0.1 + coef @ coef / 2) / (3 + 1 + 1), rel=1e-4)
