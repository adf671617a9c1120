"""Data that leave an estimate to a few rows or to the prior alone, and outputs with no noise."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from reference import seeded
from sklearn.datasets import load_wine

import pyro_shuffle as ps
from pyro_shuffle.diagnostics.sensitivity import sensitivity
from pyro_shuffle.pooling.little_noise import has_little_noise

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")
SHORT = ps.MCMC(60, 60, chains=2, thin=1)
BRIEF = ps.MCMC(15, 15, chains=2, thin=1)  # for two stages, of which the first warms up quickly


def fit(data, likelihood="normal", method=None, **priors):
    method = method or (SHORT if data.rows.is_paired else BRIEF)
    model = ps.ShuffledRegression(likelihood=likelihood, priors=priors or None)
    return ps.fit(model, data, method, seeded(0), progress=False)


def found(result, code):
    assert "unchecked" not in [finding.code for finding in result.diagnose()]
    return " ".join(finding.message for finding in result.diagnose() if finding.code == code)


def patients(rows=240):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.uniform(20, 70, rows), "kg": rng.normal(75, 12, rows).round(1)})
    table["cost"] = rng.normal(50 * table.age + 10 * table.kg, 100).round()
    table["ward"] = [f"W{row // 4}" for row in range(rows)]
    return table


def as_data(table, layout="shuffled"):
    columns = {"target": "cost", "features": [name for name in table if name not in ("cost", "ward")]}
    if layout == "paired":
        return ps.Data.paired(table[columns["features"]], table["cost"])
    if layout == "linked":
        return ps.Data.from_linked(table, as_written=["kg", "cost"], **columns)
    return ps.Data.from_tables(table, by="ward", as_written=["kg", "cost"], **columns)


@pytest.mark.parametrize("layout", ["paired", "shuffled", "linked"])
def test_a_lost_decimal_point_is_named(layout):
    table = patients()
    assert not found(fit(as_data(table, layout)), "influence")
    table.loc[7, "kg"] = 7050
    assert "'kg' is 7050 in input row 7" in found(fit(as_data(table, layout)), "influence")


@pytest.mark.parametrize("method", [BRIEF, ps.EM("exact")], ids=["MCMC", "EM"])
def test_a_few_outputs_in_another_unit_are_named(method):
    table = patients()
    table.loc[[5, 90], "cost"] = [310_000, 290_000]
    message = found(fit(as_data(table), method=method), "influence")
    assert "2 rows decide" in message and "310000 in output row 5" in message and "290000 in output row 90" in message


def test_a_group_in_another_unit_is_named():
    table = patients(480).assign(ward=[f"W{row // 16}" for row in range(480)])
    table.loc[table.ward == "W3", "kg"] *= 1000
    assert "the group 'W3'" in found(fit(as_data(table)), "influence")


def test_skewed_columns_and_rare_categories_are_ordinary():
    rng = np.random.default_rng(0)
    x = np.c_[rng.lognormal(0, 1, 400), np.arange(400) < 2]
    assert not found(fit(ps.Data.paired(x, x @ [1.0, 3.0] + rng.standard_t(5, 400))), "influence")


def test_the_largest_residuals_of_normal_noise_are_ordinary():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 2))
    y = rng.permuted(rng.normal(x @ [1.0, -0.5], 0.5).reshape(-1, 4), axis=1).ravel()
    assert not found(fit(ps.Data(x, y, np.arange(120) // 4), method=ps.EM("exact")), "influence")


def shrunken(shape):
    return pyro.sample("spread", dist.HalfNormal(0.25)) * pyro.sample(
        "unit", dist.Normal(0.0, 1.0).expand(shape).to_event(1)
    )


def test_a_scale_times_a_unit_makes_no_row_look_decisive():
    wines = load_wine(as_frame=True).data.sample(96, random_state=0)
    colour = np.log(wines.pop("color_intensity"))
    result = fit(ps.Data.paired((wines - wines.mean()) / wines.std(), colour), coef=shrunken)
    assert not found(result, "influence")
    states = result.fit.estimate.states
    with result.fit.isolated(), torch.no_grad():
        for point, matching in list(zip(*states, strict=True))[::6]:
            assert sensitivity(result.fit.target, result.fit.engine, point, matching).shares.max() < 0.7


def test_a_slip_is_named_under_a_prior_with_a_learned_scale():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 3))
    y = rng.normal(x @ [0.3, -0.2, 0.0], 0.5)
    y[7] = 400.0
    assert "400 in output row 7" in found(fit(ps.Data.paired(x, y), coef=shrunken), "influence")


def test_a_row_beside_a_threshold_is_ordinary():
    def model(data):
        threshold = pyro.sample("threshold", dist.Uniform(0.0, 10.0))
        ps.shuffled("y", dist.Normal(1.5 * (data.x[:, 0] > threshold), 1.0), data)

    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 100)
    data = ps.Data.paired(x[:, None], rng.normal(1.5 * (x > 3.5)))
    assert not found(ps.fit(model, data, SHORT, seeded(0), progress=False), "influence")


def test_pulls_and_shares_are_those_of_least_squares():
    table = patients(60)
    result = fit(as_data(table, "paired"), sigma=100.0)
    states = result.fit.estimate.states
    with result.fit.isolated(), torch.no_grad():
        measured = sensitivity(result.fit.target, result.fit.engine, states.point[0], states.matching[0])
    design = np.c_[table.kg, table.age, np.ones(60)]
    weights = np.linalg.pinv(design)[0]
    place = measured.names.index("coef[kg]")
    np.testing.assert_allclose(measured.shares[place], weights**2 / (weights**2).sum(), atol=0.002)
    # A draw lies about one standard error from the fit in each of the other directions.
    residuals = table.cost - design @ np.linalg.lstsq(design, table.cost)[0]
    assert np.corrcoef(measured.pulls[place], weights * residuals)[0, 1] > 0.9


def test_copies_and_sums_of_columns_are_named():
    table = patients()
    message = found(fit(as_data(table.assign(pounds=(2.2046 * table.kg).round(2)))), "unidentified")
    assert "'kg', 'pounds' are collinear" in message
    summed = as_data(table.assign(sum=table.age + table.kg))
    assert "'age', 'kg', 'sum' are" in found(fit(summed, method=ps.EM("exact")), "unidentified")
    close = table.kg + np.random.default_rng(1).normal(0, 1, len(table))
    assert "collinear" not in found(fit(as_data(table.assign(close=close))), "unidentified")


@pytest.mark.parametrize("has_intercept", [False, True])
def test_indicators_of_every_level_are_collinear_only_beside_an_intercept(has_intercept):
    def model(data):
        levels = pyro.sample("levels", dist.Normal(0.0, 3.0).expand([3]).to_event(1))
        intercept = pyro.sample("intercept", dist.Normal(0.0, 3.0)) if has_intercept else 0.0
        ps.shuffled("y", dist.Normal(intercept + data.x @ levels, 1.0), data)

    x = np.eye(3)[np.arange(60) % 3]
    data = ps.Data.paired(x, np.random.default_rng(0).normal(x @ [0.0, 1.0, 2.0]))
    result = ps.fit(model, data, ps.EM("exact"), seeded(0), progress=False)
    assert ("collinear" in found(result, "unidentified")) == has_intercept


@pytest.mark.parametrize("layout", ["paired", "shuffled"])
def test_separation_is_named(layout):
    table = patients(120)
    split = as_data(table.assign(cost=1.0 * (table.age > 45)), layout)
    assert "'age' separates the 0s from the 1s" in found(fit(split, "bernoulli", ps.EM("exact")), "unidentified")
    blurred = as_data(table.assign(cost=1.0 * (np.random.default_rng(1).normal(table.age, 25) > 45)), layout)
    assert not found(fit(blurred, "bernoulli", ps.EM("exact")), "unidentified")


def test_a_category_with_no_counts_is_named():
    table = patients(120).assign(closed=1.0 * (np.arange(120) < 12))
    table["cost"] = np.random.default_rng(1).poisson(3 * (1 - table.closed))
    assert "'closed' separates" in found(fit(as_data(table), "poisson", ps.EM("exact")), "unidentified")


@pytest.mark.parametrize("likelihood", ["normal", "student_t"])
@pytest.mark.parametrize("layout", ["paired", "shuffled"])
def test_exact_outputs_are_refused_and_the_advice_works(likelihood, layout):
    table = patients(80)
    data = as_data(table.assign(cost=2 * table.age - table.kg), layout)
    with pytest.raises(ps.FitError, match="'cost' is constant, or an exact function"):
        fit(data, likelihood, ps.MCMC())
    if likelihood == "normal":
        for result in (fit(data, method=ps.EM()), fit(data, method=SHORT, sigma=0.001)):
            np.testing.assert_allclose(result.posterior["coef"].mean((0, 1)), [2, -1], atol=1e-3)


def test_an_exact_output_in_single_precision_is_refused():
    table = patients(80)
    with pytest.raises(ps.FitError, match="exact function"):
        fit(as_data(table.assign(cost=(2 * table.age - table.kg).astype("float32"))), method=ps.MCMC())


def test_constant_outputs_are_refused():
    with pytest.raises((ps.DataError, ps.FitError), match=r"constant|same"):
        fit(ps.Data(patients(80)[["age"]], np.full(80, 3.0), np.arange(80) // 4), method=ps.MCMC())


@pytest.mark.parametrize(("layout", "scale"), [("shuffled", 1e-4), ("shuffled", 0.2), ("linked", 0.01)])
def test_little_noise_is_fitted(layout, scale):
    table = patients(80)
    noise = np.random.default_rng(1).normal(0, scale, 80)
    cost = (2 * table.age - table.kg + noise).to_numpy().copy()
    if layout == "linked":
        cost[:12] = np.roll(cost[:12], 1)
    result = fit(as_data(table.assign(cost=cost), layout), method=ps.MCMC(50, 70, chains=2, thin=1))
    assert result.posterior["sigma"].mean() == pytest.approx(noise.std(), rel=0.2)
    assert "less noise than the linking model could resolve" in str(result.plan)


@pytest.mark.parametrize("gaps", [0, 1], ids=["few groups", "no whole group"])
def test_little_noise_that_the_groups_means_cannot_show_is_fitted(gaps, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 2))
    y = rng.permuted(rng.normal(x @ [2, -1], 0.01).reshape(-1, 10), axis=1)
    y[:, :gaps] = np.nan
    data = ps.Data(x, y.ravel(), np.arange(120) // 10)
    assert not has_little_noise(data.rows, ps.ShuffledRegression())
    options = {"seed": 0, "progress": False, "checkpoint": tmp_path / "checkpoint"}
    result, resumed = (ps.fit(ps.ShuffledRegression(), data, ps.MCMC(50, 60, chains=2), **options) for _ in range(2))
    assert result.posterior["sigma"].mean() == pytest.approx(0.01, rel=0.25)
    assert "less noise than the linking model could resolve" in str(result.plan)
    np.testing.assert_array_equal(resumed.posterior["sigma"], result.posterior["sigma"])


def test_exact_group_means_alone_are_not_little_noise():
    table = patients()
    centred = table.cost - table.groupby("ward").cost.transform("mean")
    for cost in (table.cost, centred, 1.0 * (table.age > 60), (table.cost - 3500).clip(lower=0)):
        for layout in ("shuffled", "linked"):
            assert not has_little_noise(as_data(table.assign(cost=cost), layout).rows, ps.ShuffledRegression())


def test_exact_outputs_are_refused_after_a_linking_model_too():
    table = patients(40).assign(ward=np.arange(40) // 2)
    data = as_data(table.assign(cost=2 * table.age - table.kg))
    with pytest.raises(ps.FitError, match="exact function"):
        ps.fit(ps.ShuffledRegression(), data, ps.MCMC(), seeded(0), progress=False, linking="flexible")
