"""Formulas as a user of R, lme4 or brms writes them."""

import warnings

import numpy as np
import pandas as pd
import pytest
from reference import fit

import pyro_shuffle as ps
from pyro_shuffle.cli import main
from pyro_shuffle.tables.formulas.expressions import Expression

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": RNG.uniform(20, 70, 120),
        "dose": RNG.choice([-0.5, -0.25, 0.25, 0.5, 10], 120),
        "region": RNG.choice(["East", "North", "South"], 120),
        "time": RNG.exponential(5, 120),
        "status": RNG.integers(1, 3, 120),
        "n": RNG.integers(10, 30, 120),
    }
)
TABLE["k"] = RNG.binomial(TABLE.n, TABLE.age / 200)
TABLE["failed"] = TABLE.n - TABLE.k


def build(formula, table=TABLE, **options):
    return ps.Data.from_tables(table, formula=formula, paired=True, **options)


@pytest.mark.parametrize("left", ["cbind(k, n - k)", "cbind(k, failed)", "k | trials(n)", "cbind(n - failed, failed)"])
def test_successes_and_failures_become_successes_and_trials(left):
    np.testing.assert_array_equal(build(f"{left} ~ age").rows.y, TABLE[["k", "n"]])


def test_the_command_fits_cbind_as_statsmodels_does(tmp_path, device):
    from statsmodels.api import families
    from statsmodels.formula.api import glm

    TABLE.to_csv(tmp_path / "table.csv", index=False)
    words = [str(tmp_path / "table.csv"), "--paired", "--formula", "cbind(k, failed) ~ age", "--out", str(tmp_path)]
    assert main(["fit", *words, "--draws", "300", "--warmup", "150", "--device", str(device)]) == 0
    peer = glm("k + failed ~ age", TABLE, family=families.Binomial()).fit()
    loaded = ps.load(tmp_path / "fit.nc")
    found = loaded.summary().loc[["intercept", "coef[age]"]]
    assert (abs(found["mean"].to_numpy() - peer.params) < 0.3 * peer.bse).all()
    np.testing.assert_allclose(loaded.predict(TABLE[["age"]])[:, 0], peer.predict(TABLE), atol=0.005)


@pytest.mark.parametrize("options", [{}, {"likelihood": "poisson"}, {"likelihood": "binomial", "trials": 40}])
def test_cbind_is_never_fitted_as_two_outputs(options, device):
    with pytest.raises(ps.DataError, match="needs likelihood='binomial' with no other trials"):
        fit(ps.ShuffledRegression(**options), build("cbind(k, n - k) ~ age"), ps.MCMC(), device)


def test_two_columns_that_may_be_failures_or_trials_are_refused(device):
    """statsmodels reads k + failed as failures. Where they outnumber the successes they could pass for trials."""
    with pytest.raises(ps.DataError, match=r"cbind\(k, failed\) for failures, or k \| trials\(failed\)"):
        fit(ps.ShuffledRegression(likelihood="binomial"), build("k + failed ~ age"), ps.MCMC(), device)


@pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")
def test_the_command_warns_once(tmp_path, capsys, device):
    result = fit(ps.ShuffledRegression(), build("time ~ ns(age, 2)"), ps.EM(), device)
    pd.DataFrame({"age": [30, 75]}).to_csv(tmp_path / "new.csv", index=False)
    with warnings.catch_warnings():
        warnings.simplefilter("always", ps.DataWarning)
        assert main(["predict", str(result.save(tmp_path / "fit.nc")), str(tmp_path / "new.csv")]) == 0
    assert capsys.readouterr().err.count("beyond the fitted range") == 1


def test_trials_in_the_inputs_table_get_their_way_out():
    with pytest.raises(ps.DataError, match="extras='n' to the data and trials='n'"):
        ps.Data.from_tables(
            TABLE[["age", "n", "region"]], TABLE[["k", "region"]], "region", formula="k | trials(n) ~ age"
        )


@pytest.mark.parametrize(
    "left", ["Surv(time, status == 2)", "Surv(event = status == 2, time)", "survival::Surv(time = time, status - 1)"]
)
def test_a_censored_time(left):
    np.testing.assert_array_equal(build(f"{left} ~ age").rows.y, np.column_stack([TABLE.time, TABLE.status == 2]))


def test_an_event_of_1_and_2_is_read_as_in_r():
    with pytest.warns(ps.DataWarning, match="2 is taken for the event"):
        data = build("Surv(time, status) ~ age")
    np.testing.assert_array_equal(data.rows.y[:, 1], TABLE.status == 2)
    assert (build("Surv(time, status) ~ age", TABLE.assign(status=1)).rows.y[:, 1] == 1).all()


SAME = {
    "relevel(region, ref = 'South')": [TABLE.region == "East", TABLE.region == "North"],
    "C(region, Treatment(reference='North'))": [TABLE.region == "East", TABLE.region == "South"],
    "relevel(factor(status), '2')": [TABLE.status == 1],
    "C(status, Treatment(2))": [TABLE.status == 1],
    "factor(dose)": [TABLE.dose == dose for dose in (-0.25, 0.25, 0.5, 10)],
    "ifelse(region == 'East', age, 0)": [TABLE.age * (TABLE.region == "East")],
    "I(region %in% c('East', 'South'))": [TABLE.region != "North"],
    "I(!dose %in% c(-0.5, 10) & age != 30)": [~TABLE.dose.isin([-0.5, 10])],
    "I(age * (dose %in% c(10)))": [TABLE.age * (TABLE.dose == 10)],
    "I(!age > 40 | status == 2)": [(TABLE.age <= 40) | (TABLE.status == 2)],
    "stats::poly(age, 2, raw = T)": [TABLE.age, TABLE.age**2],
}


@pytest.mark.parametrize("term", SAME)
def test_a_term_gives_the_columns_that_r_gives(term):
    data = build(f"time ~ {term}")
    np.testing.assert_allclose(data.rows.x, np.column_stack(SAME[term]).astype(float))
    (block,) = data.rows.names.design.matrix.blocks
    assert [Expression(text).text for text in block.variables] == block.variables  # a saved fit reads them again


BAD = {
    "time ~ relevel(region, 'West')": "'West', but 'region' has",
    "time ~ relevel(region, 'East') + age:relevel(region, 'South')": "two baselines",
    "time ~ C(region, Sum)": "must be factor",
    "time ~ C(region, Treatment('East', 2))": "must be factor",
    "time ~ factor(dose, levels = c(10, -1))": "must be factor",
    "time ~ relevel(factor(dose, 1), 10)": "must be factor",
    "time ~ I(age * dose %in% c(1))": "a column before %in%",
    "time ~ I(region %in% c('Eats'))": "one of its categories",
    "time ~ s(age)": r"write ns\(age",
    "Surv(time, status == 2) ~ age + strata(region)": "one baseline hazard",
    "Surv(time, status == 2) ~ age + cluster(region)": "add a group effect",
    "Surv(age, time, status) ~ dose": "all start from 0",
    "Surv(time, time2 = age) ~ dose": "right-censored",
    "time | cens(status) ~ age": r"write Surv\(time, event\)",
    "k / n ~ age": r"cbind\(k, n - k\)",
    "cbind(k, 30 - k) ~ age": "pass trials=30",
    "cbind(k, n, time) ~ age": "several outputs",
}


@pytest.mark.parametrize("formula", BAD)
def test_what_is_lacking_gets_its_way_out(formula):
    with pytest.raises(ps.DataError, match=BAD[formula]):
        build(formula)
