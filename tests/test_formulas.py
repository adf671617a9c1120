"""Formulas: their design matrices, what they keep for new rows, their priors, and what they refuse."""

import json

import formulaic
import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from reference import fit

import pyro_shuffle as ps
from pyro_shuffle.data.records import input_view
from pyro_shuffle.saved.formulas import design_entry, design_from
from pyro_shuffle.tables.formulas.expressions import Expression

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": RNG.uniform(20, 70, 120),
        "dose": RNG.integers(1, 5, 120),
        "sex": RNG.choice(["f", "m"], 120),
        "region": RNG.choice(["East", "North", "South"], 120),
        "years": RNG.uniform(1, 9, 120),
    }
)
TABLE["y"] = np.exp(TABLE.age / 40 + (TABLE.sex == "m") * TABLE.dose / 4 + RNG.normal(0, 0.2, 120))


def build(formula, table=TABLE, **options):
    return ps.Data.from_tables(table, formula=formula, paired=True, **options)


def short(model, data, device):
    return fit(model, data, ps.MCMC(400, 150), device)


SIDES = [
    "age + sex * region",
    "age:region + log(years)",
    "sex:region",
    "0 + region + age",
    "region / age - 1",
    "(age + sex + region)**2 - sex:region",
    "poly(age, 3) + I(years**2) + C(dose)",
    "bs(age, df=5):sex + center(years)",
    "scale(age) * exp(years / 9)",
    "cr(age, df=4, constraints='center')",
]


@pytest.mark.parametrize("side", SIDES)
def test_the_design_is_the_parsers_own_on_fitted_and_new_rows(side):
    data = build("y ~ " + side.replace(", constraints='center'", ""))
    theirs = formulaic.model_matrix(side, TABLE)
    columns = [name for name in theirs if name != "Intercept"]
    np.testing.assert_allclose(data.rows.x, theirs[columns], atol=1e-12)
    new = TABLE[5:8].assign(age=[30.0, 41.5, 60.0])
    expected = theirs.model_spec.get_model_matrix(new)[columns]
    np.testing.assert_allclose(input_view(data.rows, new, None).x, expected, atol=1e-12)
    design = data.rows.names.design
    assert design_from(json.loads(json.dumps(design_entry(design)))) == design


def test_columns_are_named_and_a_baseline_can_be_chosen():
    data = build("y ~ sex * region + C(dose)", reference={"region": "South", "dose": 4})
    expected = ["sex=m", "region=East", "region=North", "dose=1", "dose=2", "dose=3"]
    assert list(data.rows.names.x.columns) == [*expected, "sex=m:region=East", "sex=m:region=North"]
    plain = ps.Data.from_tables(TABLE, target="y", features="region", paired=True, reference={"region": "North"})
    assert list(plain.rows.names.x.columns) == ["region=East", "region=South"]


def test_a_dot_stands_for_the_other_columns():
    data = build("y ~ . - sex + offset(log(years)) + (1 | region)")
    assert list(data.rows.names.x.columns) == ["age", "dose"]


def test_nested_groups_are_two_effects():
    groups = build("y ~ (1 | region/sex) + (0 + age || dose)").rows.names.design.groups
    assert [(one.name, len(one.levels), one.columns) for one in groups] == [
        ("region", 3, ["intercept"]),
        ("region:sex", 6, ["intercept"]),
        ("dose", 4, ["age"]),
    ]


@pytest.mark.parametrize("side", ["year + I(year**2) + sex * dose", "0 + sex + sex:dose + age"])
def test_a_fit_agrees_with_least_squares_and_predicts_from_raw_columns(side, device, tmp_path):
    from statsmodels.formula.api import ols

    curve = ((TABLE.age - 45) / 20) ** 2 if "year" in side else 0
    table = TABLE.assign(year=1950 + TABLE.age, y=TABLE.y * np.exp(curve))
    peer = ols(f"np.log(y) ~ {side}", table).fit()
    result = short(ps.ShuffledRegression(), build(f"log(y) ~ {side}", table), device)
    loaded = ps.load(result.save(tmp_path / "fit.nc"))
    table[:9].drop(columns="y").to_csv(tmp_path / "new.csv", index=False)
    expected = peer.get_prediction(table[:9])
    assert (abs(loaded.predict(tmp_path / "new.csv") - expected.predicted_mean) < 0.25 * expected.se_mean).all()
    np.testing.assert_allclose(loaded.predict_log_density(table, table), result.predict_log_density(table, table))


def test_an_offset_agrees_with_statsmodels(device):
    from statsmodels.formula.api import poisson

    table = TABLE.assign(visits=np.random.default_rng(1).poisson(TABLE.years * np.exp(TABLE.age / 50)))
    peer = poisson("visits ~ age", table, exposure=table.years).fit(disp=False)
    data = build("visits ~ age + offset(log(years))", table)
    result = short(ps.ShuffledRegression(likelihood="poisson"), data, device)
    assert (abs(result.summary()["mean"][["intercept", "coef[age]"]].to_numpy() - peer.params) < 0.25 * peer.bse).all()
    single, double = result.predict(pd.DataFrame({"age": 30, "years": [1, 2]}))
    assert double == pytest.approx(2 * single)


@pytest.mark.parametrize("prior", [dist.Normal(5.0, 0.01), dist.Laplace(5.0, 0.01), 5.0])
def test_one_terms_prior_can_be_swapped(prior, device):
    table = TABLE.assign(y=TABLE.age / 10 + 5.1 * (TABLE.region != "East") + np.log(TABLE.y))
    model = ps.ShuffledRegression(priors={"coef[region]": prior})
    result = short(model, build("y ~ age + region + sex * dose", table), device)
    found = result.summary()
    np.testing.assert_allclose(found["mean"][["coef[region=North]", "coef[region=South]"]], 5, atol=0.03)
    assert found["mean"]["coef[age]"] == pytest.approx(0.125, abs=0.005)
    assert "coef[sex:dose] ~ Normal(0, 2.5" in " ".join(str(result.plan).split())


def test_an_unknown_term_is_named():
    with pytest.raises(ValueError, match=r"Did you mean 'coef\[region\]'"):
        ps.fit(ps.ShuffledRegression(priors={"coef[regoin]": 0.0}), build("y ~ region"))


def test_a_term_that_the_others_determine_is_a_finding(device):
    with pytest.warns(ps.FitWarning, match=r"'age', 'I\(2 \* age\)' are collinear"):
        short(ps.ShuffledRegression(), build("log(y) ~ age + I(2 * age) + sex * dose"), device)


def test_held_out_rows_with_knots_of_their_own_are_refused():
    training, held_out = (build("y ~ bs(age, df=4)", part) for part in (TABLE[:80], TABLE[80:]))
    with pytest.raises(ps.DataError, match=r"learns bs\(age, df=4\) from each table"):
        ps.fit(ps.ShuffledRegression(), training, ps.SSEM(validation=held_out), progress=False)


def test_ncfr_refuses_what_it_would_ignore():
    with pytest.raises(ps.DataError, match="offsets and group effects"):
        ps.fit(ps.NCFR(), build("y + years ~ age + (1 | region)"))


@pytest.mark.parametrize(
    "term",
    ["open('{path}', 'w')", "I(age.to_csv('{path}'))", "{{open('{path}', 'w')}}", "bs(age, df=open('{path}', 'w'))"],
)
def test_no_formula_runs_code(term, tmp_path):
    text = term.format(path=tmp_path / "made")
    with pytest.raises(ps.DataError, match="formula"):
        build(f"y ~ {text}")
    with pytest.raises(ps.DataError, match="formula"):  # as when it comes from a saved fit
        Expression(text)
    assert not list(tmp_path.iterdir())


GAP = TABLE.assign(age=TABLE.age.mask(TABLE.index == 7))
BAD = {
    "a missing input": (lambda: build("y ~ bs(age, df=4)", GAP), "missing value .* row 7, column 'age'"),
    "a missing level": (lambda: build("y ~ (1 | age)", GAP), "missing value .* row 7, column 'age'"),
    "a log of 0": (lambda: build("y ~ log(dose - 1)"), r"log\(dose - 1\) is not a finite number"),
    "a target's log of 0": (lambda: build("log(dose - 1) ~ age"), "not a finite number"),
    "an unknown column": (lambda: build("y ~ aeg"), "no column 'aeg'.*age"),
    "an unknown function": (lambda: build("y ~ lg(age)"), r"Did you mean log\(\)"),
    "no tilde": (lambda: build("y + age"), "one ~"),
    "a bare power": (lambda: build("y ~ age^2"), r"I\(age\^2\)"),
    "a log of words": (lambda: build("y ~ log(sex)"), "holds categories"),
    "the target twice": (lambda: build("y ~ log(y)"), "both the target and a feature"),
    "also a target": (lambda: build("y ~ age", target="y"), "leave out target"),
    "an unknown baseline": (lambda: build("y ~ region", reference={"region": "West"}), "'West', but 'region' has"),
    "a baseline of numbers": (lambda: build("y ~ age", reference={"age": 30}), "holds numbers"),
    "an unused baseline": (lambda: build("y ~ age", reference={"sex": "m"}), "reference names 'sex'"),
    "a new category": (lambda: input_view(build("y ~ sex").rows, TABLE.assign(sex="x"), None), "new category 'x'"),
    "an array": (lambda: input_view(build("y ~ age").rows, np.ones((2, 1)), None), "must be a frame"),
    "a negative weight": (lambda: build("y ~ age", TABLE.assign(w=TABLE.dose - 2), weights="w"), "negative weight"),
    "levels left out": (lambda: build("region ~ age", levels=["East", "North"]), "each category of 'region' once"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_formulas_are_named(case):
    action, message = BAD[case]
    with pytest.raises(ps.DataError, match=message):
        action()


def test_incomplete_rows_go_only_when_asked():
    with pytest.warns(ps.DataWarning, match="1 row"):
        data = build("y ~ poly(age, 2)", GAP, drop_incomplete=True)
    np.testing.assert_array_equal(data.rows.x, build("y ~ poly(age, 2)", GAP.dropna()).rows.x)
    np.testing.assert_array_equal(data.rows.y, GAP.dropna().y)
