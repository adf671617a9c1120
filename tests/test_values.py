"""Odd cells give the clean table's result where that is plain. Otherwise they stop, and each way out works."""

import ast
import re
import shlex
import warnings

import numpy as np
import pandas as pd
import pytest

import pyro_shuffle as ps
from pyro_shuffle.cli import arguments, commands
from pyro_shuffle.data.records import input_view
from pyro_shuffle.tables import codes

pytestmark = pytest.mark.filterwarnings("error::pyro_shuffle.DataWarning")

ROWS = 60
RNG = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "site": [f"Site {row // 4}" for row in range(ROWS)],
        "age": RNG.integers(20, 70, ROWS),
        "kg": RNG.normal(75, 12, ROWS).round(1),
        "region": RNG.choice(["North", "South"], ROWS),
    }
)
ANSWERS = pd.DataFrame({"site": PEOPLE["site"], "income": RNG.normal(4000, 500, ROWS).round()})
TABLE = PEOPLE.assign(income=ANSWERS["income"])
X = np.c_[PEOPLE["age"], PEOPLE["kg"], PEOPLE["region"] == "South"]


def build(people=PEOPLE, answers=ANSWERS, **options):
    return ps.Data.from_tables(people, answers, **{"by": "site", "target": "income"} | options)


def quietly(call, *arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.DataWarning)
        return call(*arguments, **options)


def changed(frame, name, cells):
    column = frame[name].astype(object)
    column[list(cells)] = list(cells.values())
    return frame.assign(**{name: column.infer_objects()})


def inserted(frame, place, **cells):
    return pd.concat([frame[:place], pd.DataFrame([cells]), frame[place:]], ignore_index=True)


def shape(data):
    return data.rows.num_inputs, data.x.shape[1]


def new_x(data, rows):
    return input_view(data.rows, rows, None).x.numpy()


def keyed(left, right, **options):
    people = pd.DataFrame({"site": left, "age": np.sqrt(np.arange(len(left)) + 2)})
    return build(people, pd.DataFrame({"site": right, "income": np.sqrt(np.arange(len(right)))}), **options)


def partners(data):
    """For each output, the first input with its key."""
    of_input = data.rows.groups.of_input.tolist()
    return [of_input.index(code) for code in data.rows.groups.of_output.tolist()]


# For each fault: the table, and how many inputs and which columns each of the two ways out leaves.
STOPS = {
    "codes": (changed(TABLE, "age", {3: 999, 40: 998}), (58, 3), (60, 3)),
    "codes in two columns": (changed(changed(TABLE, "age", {3: -9}), "kg", {5: -200, 6: -200}), (57, 3), (60, 3)),
    "a code in the target": (changed(TABLE, "income", {7: 99999}), (60, 3), (60, 3)),
    "totals": (
        inserted(TABLE, 0, site="Total", region="North", **TABLE[["age", "kg", "income"]].sum()),
        (60, 3),
        (61, 3),
    ),
    "categories": (changed(TABLE, "region", {9: "north."}), (60, 3), (60, 4)),
    "keys": (changed(TABLE, "site", {9: "SITE 02"}), (60, 3), (60, 3)),
    "a code in the key": (changed(TABLE.assign(site=TABLE.index // 4), "site", {9: 999}), (59, 3), (60, 3)),
    "the key NA": (changed(TABLE, "site", {9: "NA"}), (59, 3), (60, 3)),
}


def advised(message):
    """The keyword arguments of each sentence that advises some."""
    pattern = r"(\w+)=(True|'[^']*'|\[.*?\])"
    found = [re.findall(pattern, sentence) for sentence in re.split(r"\. (?=[A-Z])", message)]
    return [{name: ast.literal_eval(value) for name, value in pairs} for pairs in found if pairs]


@pytest.mark.parametrize("way_in", ["frame", "file", "linked"])
@pytest.mark.parametrize("fault", STOPS)
def test_both_ways_out_of_a_stop_work(fault, way_in, tmp_path):
    table, *shapes = STOPS[fault]
    table.to_csv(tmp_path / "table.csv", index=False)
    call = ps.Data.from_linked if way_in == "linked" else ps.Data.from_tables
    source = tmp_path / "table.csv" if way_in == "file" else table
    with pytest.raises(ps.DataError, match=r"at row \d+") as stop:
        call(source, by="site", target="income")
    ways = advised(str(stop.value))
    first, second = (quietly(call, source, by="site", target="income", **way) for way in ways)
    assert [shape(first), shape(second)] == shapes
    assert first.x.abs().max() < 200 and first.y.nan_to_num().max() < 9000
    if "key" in fault:
        groups = [len(data.rows.names.blocks) if way_in == "linked" else data.num_groups for data in (first, second)]
        assert groups == [15, 16]


@pytest.mark.parametrize("fault", STOPS)
def test_the_command_line_names_flags_that_work(fault, tmp_path):
    table, *shapes = STOPS[fault]
    table.to_csv(tmp_path / "table.csv", index=False)
    line = ["fit", str(tmp_path / "table.csv"), "--by", "site", "--target", "income", "--out", "unused"]
    with pytest.raises(ps.DataError) as stop:
        commands._data(arguments.parse(line))
    ways = re.findall(r"pass (--.*?)(?:\. |\.$| to leave)", arguments.in_flags(str(stop.value)))
    given = [arguments.parse([*line, *shlex.split(way.replace(" and ", " "))]) for way in ways]
    assert [shape(quietly(commands._data, options)) for options in given] == shapes


AGES = PEOPLE["age"].to_numpy(float)
COUNTS = np.r_[np.zeros(30), np.ones(15), 2, 2, 2, 2, 3, 3, 4, 5]


@pytest.mark.parametrize(
    ("rest", "odd"),
    [
        (AGES, [999]),
        (AGES, [997, 998, 999]),
        (AGES, [-9]),
        (AGES, [-1]),
        (AGES, [-99, 9999]),
        (AGES, [99, 99, 99]),
        (AGES, [999.9]),
        (AGES, [9.96921e36]),
        (AGES - 40, [-200]),
        (AGES - 40, [-9999]),
        (AGES * 1000, [-9, -9, -8]),
        (AGES * 1000, [999999]),
        (np.r_[AGES, 7050], [999, 999]),
        (AGES[:3], [999] * 50),
        (np.ones(20), [999] * 5),
        (COUNTS, [99]),
        (np.tile([1, 2], 20), [9]),
        (np.tile([1, 2, 3, 4, 5], 12), [9, 9]),
    ],
)
def test_codes_are_found(rest, odd):
    assert codes.find(np.r_[rest, odd, np.nan]) == sorted(set(odd))


@pytest.mark.parametrize(
    "values",
    [
        np.r_[AGES + 28, 99],
        np.r_[AGES * 14, 999],
        np.r_[AGES, np.arange(300, 601, 30), 991, 999],
        np.r_[COUNTS, 9],
        np.r_[COUNTS, -1, -1],
        np.r_[AGES - 26, -9],
        AGES * 0,
    ],
)
def test_values_near_the_rest_are_real(values):
    assert codes.find(values) == []


def test_a_code_in_an_extra_or_a_score_stops_too():
    table = changed(TABLE, "age", {3: 999})
    with pytest.raises(ps.DataError, match="999"):
        build(table, None, extras="age")
    with pytest.raises(ps.DataError, match="999"):
        ps.Data.from_linked(table, "income", scores="age")


def test_an_option_for_a_column_that_is_not_there_is_refused():
    for options in ({"as_written": "agee"}, {"na_values": {"agee": 99}}):
        with pytest.raises(ps.DataError, match="Did you mean 'age'"):
            build(**options)


SUMS = PEOPLE[["age", "kg"]].sum()
SUBTOTALS = pd.concat(
    [
        inserted(part, 4, site=f"{site} Total", **part[["age", "kg"]].sum())
        for site, part in PEOPLE.groupby("site", sort=False)
    ],
    ignore_index=True,
)
TOTALS = {
    "last": inserted(PEOPLE, ROWS, site="Total", **SUMS),
    "in the middle, with no label": inserted(PEOPLE, 30, **SUMS),
    "in another language": inserted(PEOPLE, 0, site="Yhteensä", **SUMS),
    "out of date": inserted(PEOPLE, 30, site="TOTAL:", **SUMS * 0.9),
    "a word among numbers": inserted(PEOPLE, ROWS, age="Sum", kg=SUMS["kg"]),
    "means": inserted(PEOPLE, 17, site="Average", **(SUMS / ROWS).round(1)),
    "sums and means": inserted(inserted(PEOPLE, ROWS, site="Mean", **SUMS / ROWS), ROWS, site="Sum", **SUMS),
    "subtotals": SUBTOTALS,
    "subtotals and a grand total": inserted(SUBTOTALS, len(SUBTOTALS), site="Grand Total", **SUMS),
    "in the index": pd.concat([PEOPLE, pd.DataFrame([SUMS * 0.9], ["Total"])]),
}


@pytest.mark.parametrize("case", TOTALS)
def test_totals_stop_wherever_they_stand_and_can_be_dropped(case):
    with pytest.raises(ps.DataError, match="totals at row"):
        build(TOTALS[case], drop_incomplete=True)
    np.testing.assert_allclose(build(TOTALS[case], totals="drop").x, X, rtol=1e-6)


def test_a_category_named_total_or_average_is_no_total():
    people = PEOPLE.assign(region=np.resize(["Total", "Partial", "Average", "All"], ROWS))
    assert build(people).x.shape == (ROWS, 5)


@pytest.mark.parametrize(
    ("one", "other"),
    [("007", "7"), ("Paris", "PARIS"), ("Köln", "Koln"), ("St", "St."), ("S01", "S1"), ("1.1", "1.10"), ("O'N", "O’N")],
)
def test_keys_that_look_alike_match_between_tables_and_stop_within_one(one, other):
    assert partners(keyed([one, "x"], ["x", other])) == [1, 0]
    with pytest.raises(ps.DataError, match=f"{other}.*row 1.*{one}"):
        keyed([one, other], [one, one])
    assert partners(keyed([one, other], [other, one], as_written="site")) == [1, 0]
    assert keyed([one, other], [other, one], loose_keys=True).num_groups == 1


@pytest.mark.parametrize(("one", "other"), [("1.01", "1.1"), ("10", "1"), ("1 11", "11 1"), ("か", "が"), ("-1", "1")])
def test_keys_that_differ_stay_apart(one, other):
    assert partners(keyed([one, other], [other, one])) == [1, 0]


def test_keys_that_a_spreadsheet_rounded_stop():
    with pytest.raises(ps.DataError, match=r"'1.23457E\+11', whose last digits"):
        keyed(["1.23457E+11", "1.23457E+11", "5"], [123456789012, 123456789013, 5])


def test_a_key_with_its_thousands_set_apart():
    assert partners(keyed([1200, 12, 950], ["950", "1,200", "12"])) == [2, 0, 1]


@pytest.mark.parametrize(
    "form",
    [
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%Y/%m/%d",
        "%d %b %Y",
        "%B %d, %Y",
        "%Y%m%d",
        "%Y-%m-%dT00:00:00.000Z",
        "%m/%d/%Y 12:00:00 AM",
        "%A, %B %d, %Y",
    ],
)
def test_dates_match_in_any_unambiguous_spelling(form):
    days = pd.to_datetime(["2021-03-04", "2021-04-03", "1950-01-17"])
    for own in (days, days.strftime("%Y-%m-%d")):
        assert partners(keyed(own, days[::-1].strftime(form))) == [2, 1, 0]


@pytest.mark.parametrize("form", ["%b %Y", "%m/%Y", "%Y-%m-01"])
def test_months_match_in_any_spelling(form):
    months = pd.to_datetime(["2021-03-01", "2021-04-01", "2020-03-01"])
    assert partners(keyed(months.strftime("%Y-%m"), months[::-1].strftime(form))) == [2, 1, 0]


def test_ambiguous_dates_ask_for_their_order():
    days = ["2021-03-04", "2021-04-03"]
    slashes = ["03/04/2021", "04/03/2021"]
    with pytest.raises(ps.DataError, match=r"'03/04/2021'.*two ways.*date_order='dmy'"):
        keyed(days, slashes)
    assert partners(keyed(days, slashes, date_order="dmy")) == [1, 0]
    assert partners(keyed(days, slashes, date_order="mdy")) == [0, 1]
    assert partners(keyed(slashes, ["4/3/2021", "3/4/2021"])) == [1, 0]


@pytest.mark.parametrize("by", [{"site": "site_id"}, "site=site_id", [{"site": "site_id"}]])
def test_a_key_under_two_names(by):
    answers = ANSWERS.rename(columns={"site": "site_id"})
    assert partners(build(answers=answers, by=by)) == partners(build())
    with pytest.raises(ps.DataError, match="by='site=NAME'"):
        build(answers=answers)


@pytest.mark.parametrize(
    "form", ["{}%", "{} %", "${}", "{} €", "CHF {}", "{} kg", "{}kg/m2", "{} °C", "{} years", "{} g/100ml"]
)
def test_numbers_with_one_unit_are_read(form):
    people = PEOPLE.assign(kg=[form.format(value) for value in PEOPLE["kg"]])
    np.testing.assert_allclose(build(people).x, X, rtol=1e-6)


def test_amounts_keep_their_sign_and_their_thousands():
    frame = pd.DataFrame({"a": ["$1,200", "-$950", "$-3", "0"], "b": ["1.200,50 €", "-7,25 €", "NA", "3 €"]})
    found = quietly(ps.read_table, frame)
    np.testing.assert_array_equal(found, [[1200, 1200.5], [-950, -7.25], [-3, np.nan], [0, 3]])


def test_money_as_accountants_write_it():
    frame = pd.DataFrame({"a": ["$  1,200.50", "($950.00)", "$ (3.25)", "$ -"], "b": ["₹12,34,567", "₹5", "₹0", "₹7"]})
    np.testing.assert_array_equal(quietly(ps.read_table, frame), [[1200.5, 1234567], [-950, 5], [-3.25, 0], [0, 7]])


def test_leading_zeros_make_codes_unless_the_name_is_a_measure():
    found = ps.read_table(pd.DataFrame({"age": ["007", "042"], "district": ["007", "042"]}))
    assert found.to_dict("list") == {"age": [7, 42], "district": ["007", "042"]}


@pytest.mark.parametrize("cells", [{5: "154 lb"}, {row: f"{row + 130} lb" for row in range(25)}, {5: "71"}])
def test_mixed_units_stop_and_are_never_dropped_as_text(cells):
    people = changed(PEOPLE.assign(kg=[f"{value} kg" for value in PEOPLE["kg"]]), "kg", cells)
    with pytest.raises(ps.DataError, match="not a number in 'kg'"):
        build(people)


def test_bands_and_ordinals_are_categories():
    for levels in (
        ["<=20", "20-40", ">40"],
        ["50-", "55-", "60-"],
        ["0", "1", "2+"],
        ["4th", "5th", "6th"],
        ["6 months", "1 year", "2 weeks"],
    ):
        assert sorted(build(PEOPLE.assign(region=levels * 20)).categories["region"]) == sorted(levels)


def test_years_and_amounts_are_features_but_identifiers_and_scores_are_not():
    order = np.random.default_rng(0).permutation(ROWS)
    real = {"year": 1950 + order, "yearID": 1900 + order, "day": order, "amount_paid": order**2, "score": order * 1.5}
    other = {
        "hhid": order // 2,
        "PatientNo": order // 2,
        "respondent": order**3,
        "zip": 10115 + 7000 * (order % 5),
        "visit": 20210301 + order % 28,
        "match_probability": order / ROWS,
        "name_similarity": order / ROWS,
        "gamma_surname": order % 3,
    }
    with pytest.warns(ps.DataWarning, match="Left out"):
        data = ps.Data.from_linked(pd.DataFrame(real | other).assign(income=ANSWERS["income"]), "income")
    assert list(data.rows.names.x.columns) == list(real)


def test_new_rows_are_held_to_the_fitted_units_codes_and_spellings(tmp_path):
    people = PEOPLE.assign(kg=[f"{value}%" for value in PEOPLE["kg"]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        result = ps.fit(ps.ShuffledRegression(), build(people), ps.EM(iterations=2, starts=1), 0, progress=False)
    result = ps.load(result.save(tmp_path / "fit.nc"))
    for rows in (people, PEOPLE, people.assign(region=people["region"].str.upper())):
        np.testing.assert_array_equal(result.predict(rows[:2]), result.predict(X[:2]))
    for name, cell, value in [
        ("age", 999, 999),
        ("age", -9, -9),
        ("kg", "70 lb", 70),
        ("kg", 0.7, 0.7),
        ("age", "30%", 30),
    ]:
        row = people[:1].assign(**{name: cell})
        with pytest.raises(ps.DataError, match=rf"{cell}.*ps.read_table\(..., as_written='{name}'\)") as stop:
            result.predict(row)
        assert arguments.in_flags(str(stop.value)).endswith(f"pass --as-written {name}.")
        x = np.where(np.array(["age", "kg", "region"]) == name, value, X[:1])
        assert result.predict(quietly(ps.read_table, row, as_written=name)) == result.predict(x)
    with pytest.warns(ps.DataWarning, match="totals"):
        result.predict(inserted(PEOPLE, ROWS, site="Total", region="North", **SUMS))


def test_categories_kept_as_written_stay_apart_in_new_rows():
    people = PEOPLE.assign(region=np.resize(["1.1", "1.10", "2"], ROWS))
    data = build(people, categorical="region", as_written="region")
    assert new_x(data, people[:3])[:, 2:].tolist() == [[0, 0], [1, 0], [0, 1]]


def test_read_table_loses_nothing_that_a_fit_would_stop_at():
    frame = pd.DataFrame({"key": np.resize(["1.1", "1.10"], ROWS), "age": changed(PEOPLE, "age", {3: 999})["age"]})
    with pytest.warns(ps.DataWarning) as caught:
        assert ps.read_table(frame).to_dict("list") == frame.to_dict("list")
    assert "1.1 and 1.10" in str(caught[0].message) and "age=999" in str(caught[1].message)


def test_unused_columns_are_kept_as_auxiliary_and_never_stop_or_warn(tmp_path):
    people = changed(changed(PEOPLE, "kg", {1: 999, 2: "heavy"}), "region", {0: PEOPLE["region"][0].upper()}).assign(
        age=PEOPLE["age"].mask(PEOPLE.index == 59),
        person_id=range(ROWS),
        name=[f"P{row}" for row in range(ROWS)],
        day=pd.Timestamp(0),
        rent=np.resize(["1,100", "950"], ROWS),
        lists=[[row % 2] for row in range(ROWS)],
    )
    with pytest.warns(ps.DataWarning, match="1 row of inputs had missing inputs"):
        data = build(people.drop(columns="lists"), features="age", drop_incomplete=True)
    found = data.rows.auxiliary
    assert list(found) == ["site", "kg", "region"] and data.rows.key_columns == ("site",)
    np.testing.assert_array_equal(found["kg"], PEOPLE["kg"].mask(PEOPLE.index.isin([1, 2]))[:59])
    assert found["region"].dtype == "category" and found["region"].tolist() == PEOPLE["region"].tolist()[:59]
    assert build(people.assign(age=PEOPLE["age"]), features="age").x.shape == (ROWS, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        result = ps.fit(ps.ShuffledRegression(), data, ps.EM(iterations=2, starts=1), 0, progress=False)
    loaded = ps.load(result.save(tmp_path / "fit.nc", all_columns=True)).fit.rows
    pd.testing.assert_frame_equal(loaded.auxiliary, found)
    assert loaded.key_columns == ("site",)


def test_one_table_gives_only_its_key_as_auxiliary():
    for data in (build(TABLE, None, by="kg", features="age"), ps.Data.from_linked(TABLE, "income", "age", by="kg")):
        assert data.rows.auxiliary.to_dict("list") == {"kg": TABLE["kg"].tolist()}
