"""Features that travel with the outputs, and features with missing values, from the tables to every answer."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import statsmodels.formula.api as smf
from reference import fit

import pyro_shuffle as ps
from pyro_shuffle.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning", "ignore::pyro_shuffle.DataWarning")
SHORT = ps.MCMC(draws=40, warmup=10, chains=2)
LONGER = replace(SHORT, draws=100)
FORMULA = "y ~ age * dose + ward"


def people(count=400, size=3, noise=0.6):
    """The dose follows the age, and works against it, so leaving it out or at random shows in both slopes."""
    random = np.random.default_rng(0)
    table = pd.DataFrame({"site": np.arange(count) // size, "age": random.normal(size=count)})
    table["dose"] = 0.7 * table["age"] + 0.7 * random.normal(size=count)
    table["ward"] = np.array(list("abc"))[np.digitize(table["age"] + 2 * random.normal(size=count), [-1, 1])]
    table["eta"] = table["age"] - table["dose"] + 0.5 * table["age"] * table["dose"] + (table["ward"] == "b")
    table["y"] = table["eta"] + noise * random.normal(size=count)
    table["name"] = [f"person {number}" for number in range(count)]
    return table


def without(table, share, *columns):
    random = np.random.default_rng(1)
    return table.assign(**{name: table[name].mask(random.random(len(table)) < share) for name in columns})


def split(table, *carried):
    outputs = table[["site", "name", "y", *carried]].sample(frac=1, random_state=0)
    return table.drop(columns=["y", "eta", "name", *carried]), outputs


def assert_near(result, estimates, widest):
    """Within three deviations of the true table's estimates. `widest` bounds those, so that the test can fail."""
    summary = result.summary()
    for term, estimate in estimates.items():
        mean, sd = summary.loc[f"coef[{term}]", ["mean", "sd"]]
        assert abs(mean - estimate) < 3 * sd < 3 * widest, (term, estimate, mean, sd)


def least_squares(table, formula=FORMULA):
    params = smf.ols(formula, table).fit().params.drop("Intercept")
    return params.rename(lambda name: name.replace("[T.", "=").replace("]", ""))


@pytest.fixture(scope="module")
def both(device):
    """The dose is in the outputs' table, and it and the ward have gaps."""
    table = people()
    data = ps.Data.from_tables(
        *split(without(table, 0.1, "dose", "ward"), "dose"), "site", formula=FORMULA, impute=True
    )
    return table, fit(ps.ShuffledRegression(), data, LONGER, device)


def test_a_carried_confounder_and_gaps_give_the_true_tables_estimates(both):
    table, result = both
    assert_near(result, least_squares(table).drop(["ward=b", "ward=c"]), 0.1)
    assert_near(result, least_squares(table)[["ward=b", "ward=c"]], 0.2)
    assert "fused" in str(result.linking.plan) or not result.fit.rows.x.is_cpu
    assert not [finding for finding in result.diagnose() if finding.code in ("unchecked", "misfit")]


def test_predictions_and_effects_take_raw_columns(both):
    table, result = both
    assert np.sqrt(np.mean((result.predict(table) - table["eta"]) ** 2)) < 0.2
    coef = result.summary()["mean"]
    slope = coef["coef[age]"] + coef["coef[age:dose]"] * table["dose"].mean()
    assert result.effects().loc["age", "mean"] == pytest.approx(slope, abs=0.02)
    with pytest.raises(ps.DataError, match="needs every input"):
        result.predict(without(table, 0.1, "dose"))


def test_the_carried_column_helps_to_find_the_pairs(both):
    _, result = both
    best = result.linkages()
    assert (best["input"] == best["output"]).mean() > 0.55  # a third by chance
    drawn = result.linkages(300)  # more than the chains kept
    assert not drawn.duplicated(["draw", "input"]).any() and (drawn["input"] // 3 == drawn["output"] // 3).all()
    right = result.matches().query("input == output")["probability"].sum() / len(best)
    assert (drawn["input"] == drawn["output"]).mean() == pytest.approx(right, abs=0.02)
    assert np.allclose(result.matches().groupby("output")["probability"].sum(), 1)


def test_linked_tables_are_complete_and_keep_what_was_given(both):
    table, result = both
    given = without(table, 0.1, "dose", "ward")
    first, second = result.linked_tables(2)
    assert not first.isna().any().any() and sorted(first["name"]) == sorted(table["name"])
    assert first["ward"][given["ward"].notna()].equals(given["ward"].dropna())
    assert (first["ward"] != second["ward"]).any()
    of_outputs = given.set_index("name").loc[first["name"]].reset_index()
    assert np.array_equal(first["y"], of_outputs["y"])
    assert np.array_equal(first["dose"][of_outputs["dose"].notna()], of_outputs["dose"].dropna())
    pooled = result.pool(lambda frame: smf.ols(FORMULA, frame).fit(), n=20)
    assert pooled.loc["dose", "mean"] == pytest.approx(result.summary().loc["coef[dose]", "mean"], abs=0.05)


def test_a_saved_fit_answers_as_before(both, tmp_path):
    table, result = both
    loaded = ps.load(result.save(tmp_path / "fit.nc"))
    assert np.allclose(loaded.predict(table), result.predict(table))
    assert np.allclose(loaded.effects(), result.effects())
    if result.fit.rows.x.is_cpu:
        columns = ["age", "dose", "ward", "y"]
        assert loaded.linked_tables(1)[0][columns].equals(result.linked_tables(1)[0][columns])


def test_the_report_and_arviz_say_what_was_drawn(both, tmp_path):
    _, result = both
    page = result.report(tmp_path / "report.html").read_text()
    assert "travels with the outputs" in page and "It raised" not in page
    with pytest.warns(ps.FitWarning, match="no LOO"):
        exported = result.to_arviz(["log_likelihood"])
    assert not hasattr(exported, "log_likelihood") and "one drawn table" in exported.constant_data.attrs["note"]
    with pytest.raises(ValueError, match="linked_tables"):
        result.impute()


@pytest.mark.parametrize("columns", [{"formula": "y ~ age + ward"}, {"target": "y", "features": ["age", "ward"]}])
def test_the_report_takes_a_category_that_travels_and_hides_a_rare_one(columns, device, tmp_path):
    table = people(90)
    table.loc[:1, "ward"] = "quarantine"
    data = ps.Data.from_tables(*split(table, "ward"), "site", **columns)
    result = fit(ps.ShuffledRegression(), data, ps.MCMC(draws=10, warmup=2, chains=2), device)
    page = result.report(tmp_path / "report.html").read_text()
    assert "ward=b" in page and "quarantine" not in page and "It raised" not in page


def test_imputation_keeps_a_curve_and_follows_the_output(device, unchecked):
    """Ages go missing where the output is high, which biases a fit to the complete rows."""
    random = np.random.default_rng(2)
    table = people(600).assign(y=lambda table: table["age"] ** 2 + table["dose"] + random.normal(size=600))
    is_gone = (table["y"] > 0.8) & (random.random(600) < 0.6)
    formula = "y ~ age + I(age^2) + dose"
    gappy = table.assign(age=table["age"].mask(is_gone))
    data = ps.Data.from_tables(gappy, paired=True, formula=formula, impute=True)
    result = fit(ps.ShuffledRegression(), data, LONGER, device)
    whole = smf.ols(formula.replace("^", "**"), table).fit().params.drop("Intercept")
    assert_near(result, whole.set_axis([name[5:-1] for name in result.summary(sites="coef").index]), 0.11)


def test_wrong_links_no_longer_weaken_a_column_that_came_with_the_output(device, unchecked):
    table = people(600, noise=0.4)
    linked = table.copy()
    for name in ("y", "dose", "name"):
        linked.loc[:149, name] = np.roll(table[name][:150], 1)
    data = ps.Data.from_linked(linked, "y", ["age", "dose"], output_columns=["dose", "name"])
    result = fit(ps.ShuffledRegression(), data, LONGER, device)
    true = least_squares(table, "y ~ age + dose")
    assert abs(least_squares(linked, "y ~ age + dose")["age"] - true["age"]) > 0.35
    assert_near(result, true, 0.1)
    assert result.posterior["mismatch_rate"].mean() == pytest.approx(0.25, abs=0.1)
    (frame,) = result.linked_tables(1)
    assert np.array_equal(frame["y"], linked.set_index("name").loc[frame["name"], "y"])
    assert (frame["dose"] != linked["dose"]).mean() == pytest.approx(0.25, abs=0.15)


def test_columns_that_only_agree_with_each_other_do_not_vouch_for_a_link(device, unchecked):
    """The output nearly restates the dose, in true pairs and in false ones."""
    random = np.random.default_rng(3)
    table = people(600).assign(dose=lambda table: table["age"] + 0.3 * random.normal(size=600))
    table["y"] = table["dose"] + 0.2 * random.normal(size=600)
    table.loc[:179, "age"] = np.roll(table["age"][:180], 1)
    data = ps.Data.from_linked(table, "y", ["age", "dose"], output_columns="dose")
    assert fit(ps.ShuffledRegression(), data, SHORT, device).posterior["mismatch_rate"].mean() == pytest.approx(
        0.3, abs=0.07
    )


def test_counts_with_a_carried_exposure_weights_and_strangers(device, unchecked):
    random = np.random.default_rng(4)
    table = people(450).assign(years=random.uniform(1, 9, 450), weight=random.uniform(1, 3, 450))
    table["y"] = random.poisson(table["years"] * np.exp(0.6 * table["age"] - 0.5 * table["dose"]))
    inputs, outputs = split(table, "dose", "years")
    options = {"formula": "y ~ age + dose + offset(log(years))", "weights": "weight", "overlap": "partial"}
    data = ps.Data.from_tables(inputs.sample(frac=0.95, random_state=0), outputs[20:], "site", **options)
    result = fit(ps.ShuffledRegression(likelihood="poisson"), data, SHORT, device)
    assert_near(result, {"age": 0.6, "dose": -0.5}, 0.09)
    (frame,) = result.linked_tables(1, how="outer")
    assert frame["dose"].isna().equals(frame["y"].isna()) and frame["y"].count() == len(outputs) - 20


@pytest.mark.parametrize("likelihood", ["weibull", "categorical"])
def test_outputs_that_are_no_single_number(device, likelihood, unchecked):
    random = np.random.default_rng(5)
    table = people(360)
    eta = (table["age"] - table["dose"]).to_numpy()
    times = np.c_[np.exp(eta) * random.weibull(2, 360), random.uniform(0, 5, 360)]
    kinds = (np.c_[0 * eta, 2 * eta, -eta] + random.gumbel(size=(360, 3))).argmax(1)
    table = table.assign(time=times.min(1), event=1 - times.argmin(1), kind=kinds)
    options = {"target": ["time", "event"] if likelihood == "weibull" else "kind", "features": ["age", "dose"]}
    model = ps.ShuffledRegression(likelihood=likelihood)
    whole = fit(model, ps.Data.from_tables(table, paired=True, **options), replace(LONGER, warmup=100), device)
    data = ps.Data.from_tables(*split(table, "dose", "time", "event", "kind"), "site", **options)
    found, true = (result.summary(sites="coef") for result in (fit(model, data, SHORT, device), whole))
    assert ((found["mean"] - true["mean"]).abs() < 3 * found["sd"]).all()
    assert (found["sd"] < 2.5 * true["sd"]).all()


def test_a_linkers_pairs_with_a_carried_column_and_gaps(device, tmp_path):
    """Each input has three candidates that the linker cannot tell apart."""
    table = people(300)
    inputs, outputs = split(without(table, 0.1, "age"), "dose")
    pairs = pd.merge(inputs["site"].reset_index(), outputs["site"].reset_index(), on="site").assign(probability=0.33)
    options = {"formula": "y ~ age * dose", "impute": True}
    data = ps.Data.from_pairs(inputs[["age"]], outputs[["y", "dose"]], pairs, ("index_x", "index_y"), **options)
    result = fit(ps.ShuffledRegression(), data, SHORT, device)
    assert_near(result, least_squares(table, options["formula"]), 0.15)
    assert "unchecked" not in [finding.code for finding in result.diagnose()]
    assert "fused" in str(result.linking.plan) or device.type != "cpu"
    loaded = ps.load(result.save(tmp_path / "fit.nc"))
    (frame,) = loaded.linked_tables(1, how="inner")
    assert not frame.isna().any().any() and frame["y"].is_unique and len(frame) > 200


def test_a_program_of_ones_own_resumes_from_a_checkpoint(device, tmp_path, unchecked):
    def program(data):
        coef = pyro.sample("coef", dist.Normal(0.0, 3.0).expand([2]).to_event(1))
        level = pyro.sample("level", dist.Normal(0.0, 3.0))
        ps.shuffled("y", dist.Normal(level + data.x @ coef, pyro.sample("sigma", dist.HalfNormal(3.0))), data)

    table = people(240)
    data = ps.Data.from_tables(*split(table, "dose"), "site", "y", ["age", "dose"])
    method = replace(SHORT, kernels=[ps.kernels.HMC(target_accept=0.9)])
    first, second = (fit(program, data, method, device, checkpoint=tmp_path / "run") for _ in range(2))
    assert "resumed" in str(second.plan) and np.array_equal(first.posterior["coef"], second.posterior["coef"])
    draws = first.posterior["coef"].reshape(-1, 2)
    assert (np.abs(draws.mean(0) - least_squares(table, "y ~ age + dose")) < 3 * draws.std(0)).all()
    assert (draws.std(0) < 0.25).all()


def test_between_paired_tables_a_columns_side_makes_no_difference():
    table = people(30)
    whole = ps.Data.from_tables(table, paired=True, formula=FORMULA)
    apart = ps.Data.from_tables(table[["age"]], table[["y", "dose", "ward"]], paired=True, formula=FORMULA)
    assert apart.rows.names.predictors is None and apart.x.equal(whole.x)
    assert ps.Data.from_tables(table, paired=True, formula=FORMULA, impute=True).rows.names.predictors is None


def test_a_carried_column_is_read_as_its_own_file_has_it(tmp_path):
    inputs, outputs = split(people(30), "dose")
    outputs.assign(dose=outputs["dose"].round(2).mask(outputs.index == 3, -99)).to_csv(
        tmp_path / "b.csv", sep=";", decimal=",", index=False
    )
    given = (inputs, tmp_path / "b.csv", "site", "y", ["age", "dose"])
    with pytest.raises(ps.DataError, match=r"b\.csv has '-99,0', which lies far"):
        ps.Data.from_tables(*given)
    predictors = ps.Data.from_tables(*given, na_values=-99, impute=True).rows.names.predictors
    assert np.allclose(predictors.values[1], outputs["dose"].round(2).mask(outputs.index == 3), equal_nan=True)


def build(table=None, carried=("dose",), **options):
    inputs, outputs = split(people(60) if table is None else table, *carried)
    return ps.Data.from_tables(inputs, outputs, "site", **({"formula": FORMULA} | options))


BAD_DATA = {
    "a gap in an input": (lambda: build(without(people(60), 0.1, "age")), "inputs has a missing value.*impute=True"),
    "a gap in an output": (lambda: build(without(people(60), 0.1, "dose")), "outputs has a missing value.*impute=True"),
    "nothing but gaps": (lambda: build(without(people(60), 1.0, "dose"), impute=True), "missing in every row"),
    "no logarithm": (lambda: build(formula="y ~ age + log(dose)"), r"outputs has .* log\(dose\) is not a finite"),
    "a carried grouping": (lambda: build(carried=["ward"], formula="y ~ age + (1 | ward)"), "cannot be a grouping"),
    "a carried slope": (lambda: build(formula="y ~ dose + (dose | ward)"), "cannot be a slope that varies"),
    "a carried extra": (lambda: build(extras="dose"), "cannot be an extra"),
    "an imputed grouping": (
        lambda: build(without(people(60), 0.1, "ward"), formula="y ~ age + (1 | ward)", impute=True),
        "has missing values.*drop_incomplete",
    ),
    "many categories": (lambda: build(categorical="dose"), "may have up to 20"),
    "sides that are known": (lambda: build(output_columns="dose"), "came in one table"),
    "no such column": (lambda: ps.Data.from_linked(people(60), "y", "age", output_columns="does"), "no column 'does'"),
    "impute is a name": (lambda: build(impute="age"), "Give True"),
}


@pytest.mark.parametrize(("make", "message"), BAD_DATA.values(), ids=list(BAD_DATA))
def test_bad_data_are_refused(make, message):
    with pytest.raises(ps.DataError, match=message):
        make()


BAD_FITS = {
    "joint": ({"linking": "joint"}, "linking='joint' nothing"),
    "own linking": ({"linking": ps.LinkingModel()}, "leave out linking="),
    "a mode": ({"method": ps.EM()}, r"fit by ps\.MCMC"),
    "kernels": ({"method": ps.MCMC(kernels=[ps.kernels.Swaps()])}, "leave the others out"),
    "a network": ({"model": ps.ShuffledRegression("mlp")}, "cannot serve a network"),
}


@pytest.mark.parametrize(("options", "message"), BAD_FITS.values(), ids=list(BAD_FITS))
def test_what_cannot_draw_the_values_is_refused(options, message):
    with pytest.raises(ValueError, match=f"'dose' travels with the outputs.*{message}"):
        ps.fit(**{"model": ps.ShuffledRegression(), "data": build(formula="y ~ age + dose")} | options)


def test_pyros_own_inference_is_refused():
    model = ps.ShuffledRegression()
    with pytest.raises(ValueError, match=r"Only ps\.fit draws them"):
        pyro.poutine.trace(model).get_trace(build()).log_prob_sum()
    with pytest.raises(ValueError, match=r"Only ps\.fit draws them"):
        ps.kernels.PyroKernel(model).setup(0, build())


def test_the_command_line(tmp_path, capsys):
    without(people(45), 0.1, "age").to_csv(tmp_path / "linked.csv", index=False)
    command = [
        "fit",
        str(tmp_path / "linked.csv"),
        "--linked",
        "--formula",
        "y ~ age + dose",
        "--out",
        str(tmp_path / "fit"),
    ]
    assert main(command) == 2
    assert "--impute" in capsys.readouterr().err
    flags = [
        "--impute",
        "--output-columns",
        "dose",
        "--effects",
        "--linked-tables",
        "2",
        "--draws",
        "10",
        "--chains",
        "2",
    ]
    assert main(command + flags) == 0
    assert "travel with the outputs: 'dose'" in capsys.readouterr().out
    assert not pd.read_csv(tmp_path / "fit" / "linked_tables.csv")["age"].hasnans
