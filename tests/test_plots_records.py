"""Pictures and reports of linked tables, and of tables that overlap in part."""

import io

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from matplotlib.figure import Figure

import pyro_shuffle as ps

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning", "ignore::pyro_shuffle.DataWarning")


def axes():
    return Figure((4.6, 3.9), layout="constrained").subplots()


def texts(labels):
    return [label.get_text() for label in labels]


def line(data):
    coef = pyro.sample("coef", dist.Normal(0.0, 5.0).expand([1]).to_event(1))
    ps.shuffled("income", dist.Normal(data.x @ coef, 0.05), data)


def fit(data, device):
    return ps.fit(line, data, ps.MCMC(20, 30, 2, thin=1), 0, device, progress=False)


def people(count):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.permutation(np.linspace(-2, 2, count))}, [rf"$\p{row}$" for row in range(count)])
    return table.assign(income=rng.normal(2 * table["age"], 0.05))


@pytest.fixture(scope="module")
def table():
    """Rows 0 and 1 hold each other's output, and so do 40 and 41. Row 2 has none, and ten links are certain."""
    table = people(60).assign(town=["north"] * 30 + ["south"] * 30, sure=np.arange(60) // 10 == 1)
    table.iloc[[0, 1, 40, 41, 2], 1] = [*table["income"].iloc[[1, 0, 41, 40]], np.nan]
    return table


@pytest.fixture(scope="module")
def linked(table, device):
    return fit(ps.Data.from_linked(table, "income", by="town", certain="sure"), device)


@pytest.fixture(scope="module")
def wrong(linked, table):
    own = linked.matches().query("output == input").set_index("output")["probability"]
    return 1 - own.reindex(table.dropna().query("not sure").index, fill_value=0)


@pytest.fixture(scope="module")
def overlapping(device):
    """Site 0 has 70 people, and the others 5. Each table lacks some, and site 9 has outputs alone."""
    table = people(100).assign(site=np.r_[np.zeros(70, int), 1 + np.arange(30) // 5])
    inputs, outputs = table[np.arange(100) % 7 != 1], table[np.arange(100) % 9 != 0]
    outputs = pd.concat([outputs, pd.DataFrame({"site": 9, "income": [0.5]}, ["far"])]).rename("answer {}".format)
    return fit(ps.Data.from_tables(inputs[["site", "age"]], outputs[["site", "income"]], "site", "income"), device)


def test_uncertain_links_are_ranked_by_their_probability_of_being_wrong(linked, wrong):
    ax = ps.plots.match_uncertainty(linked, ax=axes())
    np.testing.assert_allclose(ax.lines[0].get_ydata(), wrong.sort_values(ascending=False), atol=1e-6)
    assert ax.get_xlabel().startswith("49 uncertain links")


@pytest.mark.parametrize(("block", "planted"), [(None, {0: 1, 1: 0, 40: 41, 41: 40}), ("south", {40: 41, 41: 40})])
def test_the_wrong_links_come_first_and_name_their_owners(linked, table, wrong, block, planted):
    ax = ps.plots.matches(linked, block, ax=axes())
    ax.figure.savefig(io.BytesIO())  # mathtext would refuse these names
    names, owners = texts(ax.get_yticklabels()), texts(ax.child_axes[0].get_yticklabels())
    assert set(zip(names[: len(planted)], owners, strict=False)) == {
        (table.index[row], table.index[owner]) for row, owner in planted.items()
    }
    widths = np.reshape([bar.get_width() for bar in ax.patches], (3, 15))
    np.testing.assert_allclose(widths.sum(0), wrong[names], atol=1e-6)
    first = linked.matches().set_index("output").loc[[names[0]]]
    assert widths[0, 0] == pytest.approx(first["probability"][first["input"] == owners[0]].sum())
    assert widths[2, 0] == pytest.approx(first["probability"][first["input"].isna()].sum())
    page, box = ax.figure.bbox.padded(1), ax.get_tightbbox()
    assert page.contains(*box.min) and page.contains(*box.max)


def test_an_unknown_block_is_named(linked):
    with pytest.raises(ValueError, match=r"group is 'west'.*'north', 'south'"):
        ps.plots.matches(linked, "west")


def test_the_curve_crosses_the_wrong_links(linked, table):
    crosses = ps.plots.curve(linked, ax=axes()).collections[-1].get_offsets()
    np.testing.assert_allclose(crosses, table.iloc[[0, 1, 40, 41], :2])


def test_two_tables_with_a_unique_key_are_drawn_as_links(device):
    table = people(30).assign(key=np.arange(30))
    table.iloc[5, 1] += 3
    inputs, outputs = table[["key", "age"]][1:], table[["key", "income"]][-2::-1]
    ax = ps.plots.matches(fit(ps.Data.from_tables(inputs, outputs, "key", "income"), device), ax=axes())
    assert texts(ax.get_yticklabels())[0] == table.index[5] and "of 28 links" in ax.get_ylabel()


@pytest.mark.parametrize("site", [0, 1, 9])
def test_having_no_partner_has_a_column_of_its_own(overlapping, site):
    ax, expected = ps.plots.matches(overlapping, site, ax=axes()), overlapping.matches(100).query("group == @site")
    drawn, count = ax.images[0].get_array(), expected["output"].nunique()
    pooled = np.bincount(np.arange(count) * len(drawn) // count)
    np.testing.assert_allclose(drawn.sum(1), 1, atol=1e-5)
    assert drawn[:, -1] @ pooled == pytest.approx(expected["probability"][expected["input"].isna()].sum())
    assert "no partner" in ax.get_xlabel() + texts(ax.get_xticklabels())[-1]


def test_having_no_output_is_an_answer_in_a_groups_uncertainty(overlapping):
    ax = ps.plots.match_uncertainty(overlapping, ax=axes())
    drawn = dict(zip(texts(ax.get_yticklabels()), (bar.get_width() for bar in ax.patches), strict=True))
    by_input = overlapping.matches(100).query("group == 0").groupby("input")["probability"].agg(["max", "sum"])
    doubt = 1 - np.maximum(by_input["max"], 1 - by_input["sum"])
    assert drawn["0"] == pytest.approx(doubt.sum() / 60, abs=1e-6) and "9" not in drawn


def test_the_reports_count_the_false_pairs(linked, wrong, overlapping, tmp_path, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *arguments, **options: None)
    path = tmp_path / "report.html"
    links, strangers = (result.report(path, rows=True).read_text("utf-8") for result in (linked, overlapping))
    assert f"About {wrong.sum():.0f} of 49 uncertain links are wrong, 4 with" in links
    assert "re-identified" not in links and "income ~ Normal(...), where the link is right" in links
    alone = overlapping.matches(100).query("input.isna()")["probability"].sum()
    assert f"About {alone:.0f} of 89 outputs have no partner" in strangers
    assert "85 input rows and 89 output rows" in strangers
    for page in (links, strangers):
        assert page.count("<img") == 9 and page.count("ps.plots.effect(") == 1 and "could not be drawn" not in page
