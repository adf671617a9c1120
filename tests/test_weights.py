"""Survey weights, against weighted least squares and weighted GLMs with robust covariances."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import reference
import statsmodels.api as sm
import statsmodels.formula.api as smf
import torch
from lifelines import CoxPHFitter
from pyro import poutine
from scipy import special, stats

import pyro_shuffle as ps
from pyro_shuffle.pooling import sandwich, weighted

SHORT = ps.MCMC(draws=300, warmup=100)
TWO_STAGES = ps.MCMC(200, chains=2)
TERMS = ["intercept", "coef[x]"]
pytestmark = pytest.mark.filterwarnings(r"ignore:\[(ess|rhat|ecological)\]:pyro_shuffle.FitWarning")


def informative_sample(count=400, seed=0):
    """From a population in which y = x + noise. Large outputs are likelier to be drawn, the more so at a large x."""
    rng = np.random.default_rng(seed)
    x, noise, other = rng.normal(size=(3, 50_000))
    chance = 0.1 + special.expit(2 * noise + other + x * noise)
    chance *= count / chance.sum()
    return pd.DataFrame({"x": x, "y": x + noise, "w": 1 / chance})[rng.random(len(x)) < chance].reset_index(drop=True)


def paired(frame):
    return ps.Data.from_tables(frame, target="y", features=["x"], weights="w", paired=True)


def least_squares(frame):
    return smf.wls("y ~ x", frame, weights=frame.w).fit(cov_type="HC3")


def assert_agrees(result, expected):
    """A mean's Monte Carlo error is about 0.04 deviations here, and a deviation's about 3%."""
    found = result.summary().loc[TERMS]
    np.testing.assert_allclose((found["mean"].to_numpy() - expected.params) / expected.bse, 0, atol=0.25)
    np.testing.assert_allclose(found["sd"], expected.bse, rtol=0.13)


@pytest.fixture(scope="module")
def of_pairs(device):
    return reference.fit(ps.ShuffledRegression(), paired(informative_sample()), SHORT, device)


def test_paired_rows_agree_with_weighted_least_squares(of_pairs):
    assert_agrees(of_pairs, least_squares(informative_sample()))
    assert of_pairs.linking is None
    assert smf.ols("y ~ x", informative_sample()).fit().params["Intercept"] > 0.3


def test_the_weights_scale_changes_nothing(of_pairs, device):
    frame = informative_sample()
    result = reference.fit(ps.ShuffledRegression(), paired(frame.assign(w=1024 * frame.w)), SHORT, device)
    np.testing.assert_allclose(result.posterior["coef"], of_pairs.posterior["coef"])


def test_a_weighted_fit_is_saved_and_shown(of_pairs, tmp_path):
    loaded = ps.load(of_pairs.save(tmp_path / "fit.nc"))
    new = pd.DataFrame({"x": [0.0, 1.0], "y": [0.5, 0.0]})
    np.testing.assert_allclose(loaded.predict(new), of_pairs.predict(new))
    np.testing.assert_allclose(loaded.predict_log_density(new, new), stats.norm.logpdf([0.5, 1]), atol=0.3)
    assert "pseudo-posterior" in loaded.report(tmp_path / "report.html").read_text(encoding="utf-8")


def test_leave_one_out_is_for_the_population(of_pairs):
    frame = informative_sample()
    with pytest.warns(ps.FitWarning, match="multiplied by its mean survey weight"):
        found = of_pairs.to_arviz("log_likelihood")["log_likelihood"]["y"].values.reshape(-1, len(frame))
    draws = {name: value.reshape(-1, 1) for name, value in of_pairs.posterior.items()}
    plain = stats.norm.logpdf(frame.y, draws["intercept"] + draws["coef"] * frame.x.to_numpy(), draws["sigma"])
    np.testing.assert_allclose(found, plain * (frame.w * frame.w.sum() / (frame.w**2).sum()).to_numpy())


def test_misfit_is_judged_on_the_population(of_pairs, device):
    assert not of_pairs.diagnosis.checks["fails"].any()
    frame = informative_sample(800)
    with pytest.warns(ps.FitWarning) as caught:
        reference.fit(ps.ShuffledRegression(), paired(frame.assign(y=np.exp(frame.y / 1.5))), ps.MCMC(100, 50), device)
    assert "misfit" in [getattr(warning.message, "code", "") for warning in caught]


def test_rows_of_weight_zero_count_for_nothing(device):
    frame = informative_sample()
    ignored = frame.assign(y=-frame.y, w=0.0)
    result = reference.fit(
        ps.ShuffledRegression(), paired(pd.concat([frame, ignored], ignore_index=True)), SHORT, device
    )
    assert_agrees(result, least_squares(frame))


def case_control_fit(device):
    rng = np.random.default_rng(0)
    x = rng.normal(size=60_000)
    y = rng.random(len(x)) < special.expit(x - 5)
    chance = np.where(y, 0.4, 0.004)
    frame = pd.DataFrame({"x": x, "y": 1 * y, "w": 1 / chance})[rng.random(len(x)) < chance]
    expected = smf.glm("y ~ x", frame, family=sm.families.Binomial(), var_weights=frame.w).fit(cov_type="HC0")
    return reference.fit(ps.ShuffledRegression(likelihood="bernoulli"), paired(frame), SHORT, device), expected


def test_a_case_control_sample_agrees_with_a_weighted_glm(device):
    assert_agrees(*case_control_fit(device))


@pytest.mark.parametrize("fault", ["no stretch", "one scale"])
def test_a_planted_fault_is_noticed(fault, device, monkeypatch):
    if fault == "no stretch":
        monkeypatch.setattr(sandwich, "_meat", lambda scores, *rest: scores.information)
    else:
        monkeypatch.setattr(weighted, "_TOO_WIDE", 0)
    with pytest.raises(AssertionError):
        assert_agrees(*case_control_fit(device))


def shuffled(frame):
    frame = frame.assign(site=np.arange(len(frame)) // 3)
    outputs = frame[["site", "y"]].sample(frac=1, random_state=0)
    return ps.Data.from_tables(frame.drop(columns="y"), outputs, "site", "y", ["x"], weights="w")


def test_shuffled_rows_give_the_weighted_estimate_of_the_true_pairs(device):
    frame = informative_sample(600)
    result = reference.fit(ps.ShuffledRegression(), shuffled(frame), TWO_STAGES, device)
    expected = least_squares(frame)
    found = result.summary().loc[TERMS]
    assert (np.abs(found["mean"].to_numpy() - expected.params) < 2 * found["sd"].to_numpy()).all()
    assert (found["sd"].to_numpy() > 0.85 * expected.bse).all() and (found["sd"].to_numpy() < 2 * expected.bse).all()
    assert result.linking.fit.rows.weights is None


def line(data):
    """A program of the user's."""
    coef = pyro.sample("coef", dist.Normal(0.0, 5.0).expand([1]).to_event(1))
    mean = pyro.sample("intercept", dist.Normal(0.0, 5.0)) + data.x @ coef
    ps.shuffled("y", dist.Normal(mean, pyro.sample("sigma", dist.HalfNormal(5.0))), data)


@pytest.mark.filterwarnings(r"ignore:\[misfit\]:pyro_shuffle.FitWarning")
def test_heavy_rows_keep_their_own_slope_under_a_users_program(device, tmp_path):
    """Only the weights tell the strata apart. Pairs that were found with one slope for both would give about 0.6."""
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 600))
    is_heavy = rng.random(600) < 0.3
    frame = pd.DataFrame({"x": x, "y": np.where(is_heavy, 0, 2) * x + noise, "w": np.where(is_heavy, 12.0, 1.0)})
    result = reference.fit(line, shuffled(frame), TWO_STAGES, device)
    found = result.summary().filter(like="coef", axis=0).iloc[0]
    assert abs(found["mean"] - least_squares(frame).params["x"]) < 1.5 * found["sd"] < 0.25
    loaded = ps.load(result.save(tmp_path / "fit.nc"), line)
    pd.testing.assert_frame_equal(loaded.summary(), result.summary())
    assert loaded.linking.fit.rows.weights is None


def test_pairs_that_would_be_found_without_the_weights_are_refused(device):
    frame = informative_sample(60)
    with pytest.raises(ValueError, match="which linking='joint' cannot honour"):
        reference.fit(ps.ShuffledRegression(), shuffled(frame), SHORT, device, linking="joint")
    several = ps.Data.from_linked(frame.assign(z=frame.y**2), ["y", "z"], ["x"], weights="w")
    with pytest.raises(ValueError, match="Fit each output alone"):
        reference.fit(ps.ShuffledRegression(), several, SHORT, device)


def test_a_model_that_is_its_own_linking_model_is_told_of_the_bias(device):
    model = ps.ShuffledRegression()
    with pytest.warns(ps.FitWarning, match="found the pairs without them"):
        reference.fit(model, shuffled(informative_sample()), ps.MCMC(100, 100, chains=2), device, linking=model)


@pytest.mark.filterwarnings(r"ignore:\[misfit\]:pyro_shuffle.FitWarning")
def test_group_effects_agree_with_the_closed_form_at_the_fitted_deviations(device):
    rng = np.random.default_rng(0)
    clinic = np.arange(1000) // 5
    x = rng.normal(size=1000)
    w = np.exp(rng.normal(size=1000) / 2)
    noise = rng.normal(size=1000) * (0.3 + np.abs(x))
    frame = pd.DataFrame({"x": x, "y": x + rng.normal(size=200)[clinic] + noise, "w": w, "clinic": clinic})
    data = ps.Data.from_tables(frame, formula="y ~ x + (1 | clinic)", weights="w", paired=True)
    result = reference.fit(ps.ShuffledRegression(), data, ps.MCMC(500, 100), device)

    between = result.posterior["sd_clinic"].mean() ** 2 * (clinic[:, None] == clinic)
    within = result.posterior["sigma"].mean() ** 2 * (w**2).sum() / (w * w.sum())
    design = sm.add_constant(x)
    scaled = np.linalg.solve(between + np.diag(within), design)
    estimator = np.linalg.solve(design.T @ scaled, scaled.T)
    errors = np.sqrt(np.diag(estimator @ (between + np.diag(noise**2)) @ estimator.T))
    assert_agrees(result, SimpleNamespace(params=estimator @ frame.y, bse=errors))
    by_clinic = np.bincount(clinic, estimator[1] * (frame.y - design @ (estimator @ frame.y)))
    assert result.posterior["coef"].std() == pytest.approx(np.linalg.norm(by_clinic), rel=0.09)
    assert errors[1] > 1.25 * np.linalg.inv(design.T @ scaled)[1, 1] ** 0.5


@pytest.mark.filterwarnings(r"ignore:\[misfit\]:pyro_shuffle.FitWarning")
def test_a_cox_model_agrees_with_lifelines(device):
    frame = informative_sample()
    time = -stats.norm.logcdf(frame.y - frame.x) / np.exp(frame.x / 2)
    frame = frame.assign(time=time.clip(upper=1.5), event=1 * (time < 1.5)).drop(columns="y")
    expected = CoxPHFitter().fit(frame, "time", "event", weights_col="w", robust=True).summary.loc["x"]
    data = ps.Data.from_tables(frame, target=["time", "event"], features=["x"], weights="w", paired=True)
    found = reference.fit(ps.ShuffledRegression(likelihood="cox"), data, SHORT, device).summary().loc["coef[x]"]
    assert found["mean"] == pytest.approx(expected["coef"], abs=0.4 * expected["se(coef)"])
    assert 0.9 < found["sd"] / expected["se(coef)"] < 1.35  # lifelines makes no allowance for leverage


@pytest.mark.parametrize("method", [ps.SVI(), ps.SSEM(), ps.EM()], ids=lambda method: type(method).__name__)
def test_other_methods_refuse_weights(method, device):
    with pytest.raises(ValueError, match=rf"survey weights, which ps.{type(method).__name__}"):
        reference.fit(ps.ShuffledRegression(), paired(informative_sample(50)), method, device)


def test_a_model_with_a_value_for_each_row_refuses_weights(device):
    frame = informative_sample(50)
    data = ps.Data.from_tables(frame.assign(z=frame.y**2), target=["y", "z"], weights="w", paired=True)
    with pytest.raises(ValueError, match="latent value for each row"):
        reference.fit(ps.NCFR(), data, SHORT, device)


def test_pyros_own_inference_weights_known_pairs_and_refuses_others():
    frame = informative_sample(60)

    def model(data):
        ps.shuffled("y", dist.Normal(data.x[:, 0], 1.0), data)

    expected = (frame.w / frame.w.mean() * stats.norm.logpdf(frame.y, frame.x)).sum()
    torch.testing.assert_close(
        float(poutine.trace(model).get_trace(paired(frame)).log_prob_sum()), expected, rtol=1e-5, atol=0
    )
    with pytest.raises(ValueError, match="Pyro's own inference cannot honour"):
        poutine.trace(model).get_trace(shuffled(frame)).log_prob_sum()


def test_few_effective_rows_and_too_few_draws_are_findings(device):
    frame = informative_sample(60)
    frame.loc[0, "w"] *= 40
    with pytest.warns(ps.FitWarning) as caught:
        reference.fit(ps.ShuffledRegression(), paired(frame), ps.MCMC(12, 50, chains=2), device)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "are worth only about" in messages and "allow only roughly for the survey weights" in messages
