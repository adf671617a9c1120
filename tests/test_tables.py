"""Data from two tables and a key, and from one linked table."""

import json
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import pyro_shuffle as ps
from pyro_shuffle.data.records import input_view, paired_view
from pyro_shuffle.tables import limits

pytestmark = pytest.mark.filterwarnings("error::pyro_shuffle.DataWarning")

PEOPLE = pd.DataFrame(
    {"site": list("abbacb"), "age": [31.5, 42, 23, 54, 35, 46], "region": list("SNNESE")}, index=list("uvwxyz")
)
ANSWERS = pd.DataFrame({"site": list("cbbbaa"), "income": [3.0, 1, 4, 1.5, 5, 9]}, index=range(10, 16))
ENCODED = [[31.5, 0, 1], [42, 1, 0], [23, 1, 0], [54, 0, 0], [35, 0, 1], [46, 0, 0]]
LINKED = PEOPLE.assign(income=ANSWERS["income"].to_numpy(), sure=[True, False] * 3, score=[None, 0.2, 0.9, 0.4, 1, 0.6])


def build(inputs=PEOPLE, outputs=ANSWERS, **options):
    return ps.Data.from_tables(inputs, outputs, **{"by": "site", "target": "income"} | options)


def linked(table=LINKED, **options):
    return ps.Data.from_linked(table, **{"target": "income", "certain": "sure", "scores": "score"} | options)


def quiet(call, *arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return call(*arguments, **options)


def keyed(left, right, **options):
    inputs = pd.DataFrame({"site": left, "age": np.arange(len(left)) / 2 + 0.1})
    return build(inputs, pd.DataFrame({"site": right, "income": np.sqrt(np.arange(len(right)))}), **options)


def groups(data):
    """The keys of the real inputs, and of the real outputs."""
    codes = data.rows.groups.of_input[: data.rows.num_inputs], data.rows.groups.of_output[: data.rows.num_outputs]
    return [data.rows.names.groups[part.numpy()].tolist() for part in codes]


@pytest.mark.parametrize("wrap", [pd.DataFrame, pl.from_pandas, lambda f: pa.table(f.reset_index(drop=True))])
def test_two_frames(wrap):
    data = build(wrap(PEOPLE), wrap(ANSWERS))
    assert data.x.tolist() == ENCODED and data.y.tolist() == ANSWERS["income"].tolist()
    assert list(data.rows.names.x.columns) == ["age", "region=N", "region=S"]
    assert groups(data) == [list("abbacb"), list("cbbbaa")]
    assert input_view(data.rows, wrap(PEOPLE.iloc[:2, ::-1]), None).x.tolist() == ENCODED[:2]
    assert input_view(data.rows, wrap(PEOPLE[:0]), None).x.shape == (0, 3)
    numeric = ps.Data(wrap(PEOPLE[["age"]]), wrap(ANSWERS)["income"], wrap(PEOPLE)["site"])
    assert input_view(numeric.rows, wrap(PEOPLE), None).x.tolist() == numeric.x.tolist() == [row[:1] for row in ENCODED]


def test_one_table_several_keys_and_several_targets():
    data = build(LINKED.assign(tax=1.0), None, by=["site", "region"], target=["income", "tax"], features="age")
    assert data.y.shape == (6, 2) and data.groups.tolist() == [0, 1, 1, 2, 3, 4]
    assert data.rows.names.groups[1] == ("b", "N")
    assert build(target=["income"]).y.shape == (6, 1)
    assert groups(build(PEOPLE.set_index(["site", PEOPLE.index]))) == groups(build())


def test_keys_match_as_people_expect():
    assert groups(keyed([7, 8, 100000], [" 7", "1e+05", "8.0"])) == [[7, 8, 100000], [7, 100000, 8]]
    assert groups(keyed([7.0, 7.5], ["7,5", "7"])) == [["7", "7.5"], ["7.5", "7"]]
    assert keyed(["Genève", "a b"], ["Gene\u0300ve", "a\u00a0b "]).num_groups == 2
    assert keyed(pd.to_datetime(["2020-01-02", "2020-01-03"]), ["2020-01-03", "2020-01-02"]).num_groups == 2
    assert keyed([2**60, 2**60 + 1], [str(2**60 + 1), str(2**60)]).num_groups == 2


@pytest.mark.parametrize(
    ("left", "right", "overlap", "partial"),
    [
        ("aabb", "aabb", None, False),
        ("aabb", "abb", None, False),
        ("abb", "aabb", None, False),
        ("aab", "abb", None, True),
        ("ab", "ac", None, True),
        ("aab", "abb", "full", False),
        ("aabb", "aabb", "partial", True),
    ],
)
def test_overlap(left, right, overlap, partial):
    data = quiet(keyed, list(left), list(right), overlap=overlap)
    assert (data.rows.mismatch is not None) == partial
    assert f"{'Partial' if partial else 'Full'} overlap is assumed" in str(data)


def test_full_overlap_against_the_sizes_is_warned_of():
    with pytest.warns(ps.DataWarning, match="leave 1 input and 1 output unmatched"):
        keyed(list("aab"), list("abb"), overlap="full")


def test_a_tick_box_with_empty_cells_is_refused_and_one_category_is_warned_of():
    with pytest.raises(ps.DataError, match=r"column 'smoker'.*If an empty cell means no"):
        build(PEOPLE.assign(smoker=["yes", None] * 3))
    with pytest.warns(ps.DataWarning, match="one category 'yes', so it gets no effect"):
        build(PEOPLE.assign(smoker="yes"))


def test_an_extras_codes_can_be_traced_to_its_categories():
    areas = ["A10", "A2", "A1", "A2", "A10", "A1"]
    data = build(PEOPLE.assign(area=areas), extras="area")
    assert data.categories["area"] == ["A1", "A2", "A10"] and "codes from 0 for 'A1', 'A2', 'A10'" in str(data)
    assert [data.categories["area"][code] for code in data.extras["area"]] == areas


def test_a_missing_target_still_counts_as_a_person():
    data = build(PEOPLE.assign(site=list("aaaacb")), ANSWERS.assign(income=[3, None, None, 1.5, 5, 9]))
    assert data.rows.mismatch is not None and "missing in 2 rows" in str(data)


def test_names_and_lone_keys_carry_through(device):
    answers = pd.concat([ANSWERS, pd.DataFrame({"site": ["Total", "Total"], "income": [2.0, 7.0]}, index=[98, 99])])
    with pytest.warns(ps.DataWarning) as caught:
        data = build(outputs=answers)
    assert any("1 key of 4, with 2 rows, found only in outputs: 'Total'" in str(one.message) for one in caught)
    result = quiet(ps.fit, ps.ShuffledRegression(), data, ps.EM(), seed=0, device=device, progress=False)
    assert {"coef[age]", "coef[region=N]"} < set(result.summary().index)
    assert any("Full overlap" in note for note in result.plan.notes)
    matches = result.matches().set_index("output")
    assert matches.loc[10].tolist() == ["c", "y", 1.0]
    assert matches.loc[[98, 99], "input"].isna().all() and matches.loc[
        [98, 99], "probability"
    ].tolist() == pytest.approx([1, 1])
    np.testing.assert_array_equal(result.predict(PEOPLE), result.predict(np.array(ENCODED)))
    with pytest.raises(ps.DataError, match=r"new category 'W' at row 0 \(label 'u'\), column 'region'.*'E', 'N', 'S'"):
        result.predict(PEOPLE.assign(region="W"))


def test_row_labels():
    data = build(PEOPLE.assign(who=list("ABCDEF")), ANSWERS.assign(form=range(6, 0, -1)), row_labels=["who", "form"])
    assert data.x.tolist() == ENCODED
    assert list(data.rows.names.x.rows) == list("ABCDEF") and list(data.rows.names.y.rows) == [6, 5, 4, 3, 2, 1]
    with pytest.warns(ps.DataWarning, match="go by position"):
        assert list(build(PEOPLE.set_axis([0] * 6)).rows.names.x.rows) == list(range(6))


def test_categories_and_extras_are_stored_as_plain_data():
    people = PEOPLE.assign(
        region=pd.Categorical(PEOPLE["region"], list("WSNE")), ward=[10, 9, 9, 10, 9, 9], town=list("qpqpqp"), t=0.5
    )
    data = build(people, categorical="ward", extras=["town", "t"])
    assert list(data.rows.names.x.columns) == ["age", "region=N", "region=E", "ward=10"]
    assert data.extras["town"].tolist() == [1, 0] * 3 and data.extras["town"].dtype == torch.long
    assert json.loads(json.dumps(data.rows.names.encoding))[2] == [
        ["town", ["p", "q"], "", None, False],
        ["t", None, "", [0.5, 0.5], False],
    ]
    new = people.tail(1).assign(ward="10.0")
    assert input_view(data.rows, new, None).x.tolist() == [[46, 0, 1, 1]]
    assert input_view(data.rows, new, None).extras["town"].tolist() == [0]
    assert input_view(data.rows, new, {"town": ["q"]}).extras["town"].tolist() == [1]


def test_identifiers_and_dates_are_no_features_unless_named():
    rng, n = np.random.default_rng(0), 40
    real = {"age": rng.integers(20, 80, n), "wage": rng.choice(90_000, n, replace=False), "paid": rng.random(n) < 0.5}
    other = {
        "n": rng.permutation(n),
        "name": [f"P{row}" for row in range(n)],
        "household_id": rng.integers(0, 9, n),
        "patient": rng.integers(10**7, 10**8, n),
        "day": pd.date_range("2020-01-01", periods=n).strftime("%d.%m.%Y"),
    }
    table = pd.DataFrame(real | other).assign(site="a", income=rng.random(n))
    with pytest.warns(ps.DataWarning) as caught:
        assert list(build(table, None).rows.names.x.columns) == list(real)
    assert all(repr(name) in " ".join(str(one.message) for one in caught) for name in other)
    assert build(table, None, features="n").x[:, 0].tolist() == other["n"].tolist()
    with pytest.raises(ps.DataError, match="40 different texts"):
        build(table, None, features="name")


def test_an_incomplete_input_goes_only_when_asked_and_leaves_its_output():
    people = PEOPLE.assign(age=[31.5, None, 23, 54, 35, 46])
    with pytest.warns(ps.DataWarning, match="1 row of inputs had missing inputs"):
        data = build(people, drop_incomplete=True)
    assert list(data.rows.names.x.rows) == list("uwxyz") and data.rows.num_outputs == 6 and data.rows.mismatch is None
    # With outputs missing too, the output of the dropped input may be forced on another.
    assert quiet(build, people, ANSWERS.drop([11, 12]), drop_incomplete=True).rows.mismatch is not None
    pairs = quiet(build, people, by=None, paired=True, drop_incomplete=True)
    assert pairs.y.tolist() == [3, 4, 1.5, 5, 9] and pairs.num_groups == 5


def test_a_target_of_two_words_needs_a_binary_likelihood(device):
    answers = ANSWERS.assign(income=["yes", "no", "?", "no", "yes", "no"])
    data = build(outputs=answers)
    np.testing.assert_array_equal(data.y, [1, 0, np.nan, 0, 1, 0])
    np.testing.assert_array_equal(paired_view(data.rows, PEOPLE, answers["income"], None).y, data.y)
    options = {"seed": 0, "device": device, "progress": False}
    assert (
        quiet(ps.fit, ps.ShuffledRegression(likelihood="bernoulli"), data, ps.EM(iterations=2, starts=1), **options)
        .predict(PEOPLE)
        .max()
        < 1
    )
    with pytest.raises(ps.DataError, match="likelihood='bernoulli'"):
        ps.fit(ps.ShuffledRegression(), data, ps.EM(iterations=2, starts=1), **options)


def test_a_linked_table():
    data = linked(by="site")
    assert data.x.tolist() == ENCODED and data.num_groups == 6
    doubtful, scores, blocks = data.rows.mismatch
    assert doubtful.tolist() == [False, True] * 3 and data.rows.names.blocks[blocks.numpy()].tolist() == list("abbacb")
    assert scores[1:, 0].tolist() == [0.2, 0.9, 0.4, 1, 0.6] and scores.isfinite().all()
    data = linked(features="age", certain="region=N", scores="site")
    assert data.rows.mismatch.doubtful.tolist() == [True, False, False, True, True, True]
    assert data.rows.names.scores == ["site=b", "site=c"] and not data.rows.mismatch.blocks.any()
    assert linked(LINKED.assign(sure=["Yes", "no"] * 3)).rows.mismatch.doubtful.tolist() == doubtful.tolist()


BAD = {
    "mistyped": (lambda: build(target="incme"), "outputs has no column 'incme'.*Did you mean 'income'"),
    "no target": (lambda: build(target=None), "target="),
    "swapped": (lambda: build(ANSWERS, PEOPLE), "table of features first"),
    "extra among outputs": (lambda: build(outputs=ANSWERS.assign(sex=1), extras="sex"), "shuffled along with"),
    "target as feature": (lambda: build(LINKED, None, features="income"), "both the target and a feature"),
    "missing input": (lambda: build(PEOPLE.replace(23, np.nan)), r"row 2 \(label 'w'\), column 'age'.*drop_incomplete"),
    "missing category": (lambda: build(PEOPLE.replace("E", "NA")), "'NA'.*categorical='region'"),
    "missing key": (lambda: build(outputs=ANSWERS.replace("c", None)), "missing key.*label 10"),
    "missing numeric key": (lambda: keyed(["1", "2", "NA"], [1, 2]), r"missing key \('NA'\)"),
    "stray word": (lambda: build(PEOPLE.assign(age=["1", "2", "old", "4", "5", "6"])), "'old'.*row 2.*'age'"),
    "text target": (lambda: build(outputs=ANSWERS.assign(income="p")), "holds text"),
    "empty target": (lambda: build(outputs=ANSWERS.assign(income=np.nan)), "missing in every row"),
    "named dates": (lambda: build(PEOPLE.assign(day=pd.Timestamp(0)), features="day"), "Convert dates"),
    "no common key": (lambda: keyed([1, 2], [3]), "no key in common: inputs has 1, 2, and outputs has 3"),
    "no features": (lambda: build(PEOPLE[["site"]]), "no column that can serve"),
    "same name twice": (lambda: build(PEOPLE[["site", "age", "age"]]), "2 columns named 'age'"),
    "array": (lambda: build(np.zeros((6, 2))), "must be a path"),
    "lazy": (lambda: build(pl.from_pandas(PEOPLE).lazy()), "Collect it"),
    "no rows": (lambda: build(PEOPLE[:0]), "inputs is empty"),
    "overlap": (lambda: build(overlap="some"), "overlap='some'"),
    "paired lengths": (lambda: build(PEOPLE[:5], by=None, paired=True), "has 5 and outputs has 6"),
    "repeated labels": (lambda: build(row_labels="region"), "repeated label"),
    "certain text": (lambda: linked(certain="region"), "certain='region=TEXT'"),
    "certain count": (lambda: linked(certain="age"), "neither true nor false"),
    "all certain": (lambda: linked(LINKED.assign(sure=1)), "every link"),
    "missing score": (lambda: linked(LINKED.assign(sure=False)), "missing score.*'u'"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_tables_are_named(case):
    call, message = BAD[case]
    with pytest.raises(ps.DataError, match=message):
        call()


def test_limits_on_size(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELLS", 17)
    with pytest.raises(ps.DataError, match=r"6 rows of 3 values.*'region' makes 2"):
        build()
    with pytest.raises(ps.DataError, match="mmap_mode"):
        ps.Data.paired(np.zeros((6, 3)), np.zeros(6))
    with pytest.raises(ps.DataError, match="filler row for each of the 5 outputs"):
        ps.Data.from_sets([np.zeros((1, 3))], [np.zeros(6)])
    monkeypatch.setattr(limits, "MAX_ROWS", 5)
    with pytest.raises(ps.DataError, match="6 rows, above the limit of 5"):
        build()
