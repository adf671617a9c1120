"""Joined tables for later analyses: their columns, their rows, and that they are proper imputations."""

import warnings

import numpy as np
import pandas as pd
import pytest
import reference
import statsmodels.formula.api as smf
from sklearn.datasets import load_diabetes

import pyro_shuffle as ps
from pyro_shuffle import storage
from pyro_shuffle.posterior.rubin import pool
from pyro_shuffle.saved.fit import VERSION
from pyro_shuffle.tables.notes import DataWarning

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")
SHORT = ps.MCMC(draws=100, warmup=100, chains=2)
IN_TWO_STAGES = ps.MCMC(draws=100, chains=2)  # with the linking model's own, shorter warm-up


def people(count=240):
    rng = np.random.default_rng(0)
    age = rng.normal(size=count).round(3)
    return pd.DataFrame({"site": np.arange(count) // 3, "age": age, "score": 2 * age + rng.normal(size=count)})


@pytest.fixture(scope="module")
def from_files(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("tables")
    whole = people(90)
    inputs = whole.drop(columns="score").assign(id=range(90), sex=["f", "F", "m"] * 30, secret="Ada Lovelace")
    inputs = inputs.assign(income=[f"{1000 + row},5" for row in range(90)], note="in")
    outputs = whole[["score"]].assign(site_id=whole.site, owner=range(90), note="out").sample(frac=1, random_state=0)
    inputs.to_csv(folder / "people.csv", sep=";", decimal=",", index=False)
    outputs.to_csv(folder / "answers.csv", index=False)
    files = folder / "people.csv", folder / "answers.csv"
    data = ps.Data.from_tables(*files, {"site": "site_id"}, "score", ["age", "sex"], loose_categories=True)
    return reference.fit(ps.ShuffledRegression(), data, SHORT, device, linking="joint")


def test_each_table_has_every_column_and_pairs_rows_of_one_group(from_files):
    frames = from_files.linked_tables(3)
    expected = ["site", "age", "id", "sex", "secret", "income", "note_input", "score", "owner", "note_output"]
    for frame in frames:
        assert list(frame) == expected
        assert frame.id.tolist() == sorted(frame.owner) == list(range(90))
        assert (frame.owner // 3 == frame.site).all()
        np.testing.assert_allclose(frame.score, people(90).score[frame.owner])
        assert frame.income.tolist() == [1000.5 + row for row in range(90)]
        assert frame.sex.nunique() == 2
    assert not frames[0].equals(frames[1])
    pd.testing.assert_frame_equal(frames[2], from_files.linked_tables(3)[2])


def test_pairs_come_as_often_as_matches_says(from_files):
    frames = from_files.linked_tables(400)  # more than the chains kept
    right = np.mean([frame.owner == frame.id for frame in frames], 0)
    owners = people(90).sample(frac=1, random_state=0).index
    matches = from_files.matches()
    expected = matches[owners[matches.output] == matches.input].set_index("input").probability
    assert np.abs(right - expected.reindex(range(90), fill_value=0)).mean() < 0.05


def test_a_column_that_found_no_pairs_brings_a_warning(from_files):
    frames = from_files.linked_tables(2)
    with pytest.warns(DataWarning, match="uses 'income', which played no part"):
        pool(frames, lambda frame: smf.ols("score ~ age + np.log(income)", frame).fit())
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        pool(frames, lambda frame: smf.ols("score ~ age + sex + site", frame).fit())


def test_columns_that_were_not_read_are_saved_only_on_request(from_files, tmp_path):
    device = from_files.fit.rows.x.device
    expected = from_files.linked_tables(2)[1]
    whole = ps.load(from_files.save(tmp_path / "whole.nc", all_columns=True), device=device)
    pd.testing.assert_frame_equal(whole.linked_tables(2)[1], expected)
    assert b"Lovelace" in contents(tmp_path / "whole.nc")

    loaded = ps.load(whole.save(tmp_path / "fit.nc"), device=device)
    with pytest.warns(DataWarning, match="lack 6 columns.*all_columns=True"):
        pd.testing.assert_frame_equal(loaded.linked_tables(2)[1], expected[["site", "age", "sex", "score"]])
    assert b"Lovelace" not in contents(tmp_path / "fit.nc")
    assert "income" in from_files.fit.rows.auxiliary and list(loaded.fit.rows.auxiliary) == ["site"]


def contents(path):
    return str(storage.read(path, "fit", VERSION)).encode()


def test_no_export_holds_the_tables(from_files, tmp_path):
    exported = from_files.to_arviz(())
    assert "Lovelace" not in str([exported[name].to_dict() for name in ("posterior", "constant_data")])
    assert "Lovelace" not in from_files.report(tmp_path / "report.html", rows=True).read_text(encoding="utf-8")


def test_a_saved_fit_keeps_what_its_formula_and_its_linking_model_read(tmp_path, device):
    whole = people(120).assign(Clinic=np.arange(120) % 8, height=np.random.default_rng(1).normal(size=120))
    outputs = whole[["site", "score"]].assign(remark=np.arange(120) % 2)
    data = ps.Data.from_tables(whole.drop(columns="score"), outputs, "site", formula="Score ~ age + (1 | clinic)")
    result = reference.fit(ps.ShuffledRegression(), data, ps.MCMC(20, chains=2), device)
    loaded = ps.load(result.save(tmp_path / "fit.nc"), device=device)
    with pytest.warns(DataWarning, match="lack 1 column that"):
        pd.testing.assert_frame_equal(loaded.linked_tables(2)[1], result.linked_tables(2)[1].drop(columns="remark"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        result.pool(lambda frame: smf.ols("score ~ age + height + C(Clinic)", frame).fit(), 2)
    with pytest.warns(DataWarning, match="uses 'remark'"):
        result.pool(lambda frame: (pd.crosstab(frame.Clinic, frame.remark),) * 2, 2)


@pytest.mark.filterwarnings("ignore::pyro_shuffle.DataWarning")
def test_the_outputs_of_incomplete_rows_keep_their_places_in_a_saved_table(tmp_path, device):
    whole = people(60)
    whole.loc[0, "age"] = np.nan
    data = ps.Data.from_tables(whole, by="site", target="score", overlap="full", drop_incomplete=True)
    result = reference.fit(ps.ShuffledRegression(), data, SHORT, device, linking="joint")
    loaded = ps.load(result.save(tmp_path / "fit.nc"), device=device)
    pd.testing.assert_frame_equal(loaded.linked_tables(1, "outer")[0], result.linked_tables(1, "outer")[0])


@pytest.mark.filterwarnings("ignore::pyro_shuffle.DataWarning")
def test_real_tables_that_overlap_in_part_give_the_answer_of_their_true_pairs(device, unchecked):
    patients = load_diabetes(as_frame=True, scaled=False).frame
    outputs = patients[["age", "sex", "target"]].sample(frac=0.9, random_state=0)
    inputs = patients.drop(columns="target").sample(frac=0.9, random_state=1)
    data = ps.Data.from_tables(inputs, outputs, ["age", "sex"], "target", ["bmi"])
    result = reference.fit(ps.ShuffledRegression(), data, IN_TWO_STAGES, device)

    def analysis(frame):
        return smf.ols("target ~ bmi + s5", frame).fit()

    found = result.pool(analysis, 40, prob=0.99)
    paired = analysis(patients)
    assert paired.params.between(found["lower"], found["upper"]).all()
    assert found["sd"].between(paired.bse, 3.5 * paired.bse).all()


def test_a_file_without_the_tables_gives_the_encoded_columns(from_files, tmp_path):
    tree = storage.read(from_files.save(tmp_path / "fit.nc"), "fit", VERSION)
    del tree["data"]["tables"]
    storage.write(tmp_path / "bare.nc", "fit", VERSION, tree)
    with pytest.warns(DataWarning, match="saved without its tables"):
        assert list(ps.load(tmp_path / "bare.nc").linked_tables(1)[0]) == ["age", "sex=m", "group", "score"]


def test_rows_with_no_partner(device):
    whole = people(60)
    inputs = whole[["site", "age"]].drop(index=[0, 3])
    outputs = whole[["site", "score"]].drop(index=[6])
    data = ps.Data.from_tables(inputs, outputs, "site", "score", overlap="full")
    result = reference.fit(ps.ShuffledRegression(), data, SHORT, device, linking="joint")
    with pytest.warns(DataWarning, match="on average 57 of the 58 inputs and 59 outputs"):
        (inner,) = result.linked_tables(1)
    assert len(inner) == 57 and not inner.isna().any(axis=None)
    (left,) = result.linked_tables(1, "left")
    assert left.index.equals(inputs.index) and left.site[left.score.isna()].tolist() == [2]
    (outer,) = result.linked_tables(1, "outer")
    assert outer.site[outer.age.isna()].tolist() == [0, 1]
    np.testing.assert_allclose(np.sort(outer.score.dropna()), np.sort(outputs.score))
    with pytest.raises(ValueError, match="how is 'right'"):
        result.linked_tables(1, "right")


def test_arrays_make_columns_of_their_own(device):
    whole = people(60)
    data = ps.Data(whole[["age"]].to_numpy(), whole.score.to_numpy(), whole.site + 10, {"height": np.arange(60.0)})
    (frame,) = reference.fit(ps.ShuffledRegression(), data, SHORT, device, linking="joint").linked_tables(1)
    assert list(frame) == ["x0", "height", "group", "y"]
    np.testing.assert_allclose(
        frame.groupby("group").y.sum()[whole.site.unique() + 10], whole.groupby("site").score.sum()
    )


@pytest.mark.parametrize(
    ("linking", "targets"), [("flexible", "score"), ("joint", "score"), ("joint", ["score", "second"])]
)
def test_wrong_links_get_other_outputs_and_the_slope_is_that_of_the_true_pairs(linking, targets, device, unchecked):
    whole = people(600)
    whole["second"] = np.random.default_rng(1).normal(size=600) - whole.age
    whole["owner"] = range(600)
    table = whole.copy()
    moving = ["score", "second", "owner"]
    table.loc[:179, moving] = whole.loc[:179, moving].sample(frac=1, random_state=0).to_numpy()
    data = ps.Data.from_linked(table, target=targets, features=["age"])
    method = SHORT if linking == "joint" else IN_TWO_STAGES
    result = reference.fit(ps.ShuffledRegression(), data, method, device, linking=linking)
    frames = result.linked_tables(20, output_columns="owner")
    for frame in frames:
        assert frame.age.equals(whole.age)
        np.testing.assert_allclose(frame.score, whole.score[frame.owner])
    found = pool(frames, lambda frame: smf.ols("score ~ age", frame).fit()).loc["age"]
    paired = smf.ols("score ~ age", whole).fit()
    assert abs(found["mean"] - paired.params["age"]) < 3 * found["sd"] * found["fmi"] ** 0.5
    assert paired.bse["age"] < found["sd"] < 2 * paired.bse["age"]
    assert smf.ols("score ~ age", table).fit().params["age"] < found["mean"] - 6 * found["sd"]
    with pytest.raises(ps.DataError, match="output_columns names 'age'"):
        result.linked_tables(1, output_columns="age")


def test_a_point_estimate_is_no_proper_imputation(device):
    data = ps.Data.from_tables(people(60), by="site", target="score")
    result = reference.fit(ps.ShuffledRegression(), data, ps.EM(), device)
    with pytest.warns(DataWarning, match="too narrow"):
        assert list(result.linked_tables(2)[0]) == ["site", "age", "score"]


def test_paired_rows_stay_as_they_are(device):
    whole = people(30).set_axis([f"person {row}" for row in range(30)])
    data = ps.Data.from_tables(whole, target="score", features=["age"], paired=True)
    result = reference.fit(ps.ShuffledRegression(), data, SHORT, device)
    pd.testing.assert_frame_equal(result.linked_tables(2)[1], whole)
