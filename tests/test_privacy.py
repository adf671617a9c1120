"""By default a report shows no single row, key or label, in its text or its pictures."""

import base64
import html
import re

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from matplotlib.figure import Figure

import pyro_shuffle as ps

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning", "ignore::pyro_shuffle.DataWarning")
SHORT = ps.MCMC(20, 30, 2, thin=1)


def people():
    """Every key and label says "Secret". One person alone is the mayor, and one weight is mistyped."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"kg": rng.normal(75, 12, 80).round(1)}, [f"Secret-person-{row}" for row in range(80)])
    table["job"] = ["Secret mayor", *rng.choice(["clerk", "nurse"], 79)]
    table["job"] = pd.Categorical(table["job"], ["clerk", "nurse", "Secret mayor"])
    table["site"] = [f"Secret-site-{row // 8}" for row in range(80)]
    table["income"] = rng.normal(10 * table["kg"], 20).round()
    table.loc["Secret-person-7", "kg"] = 7057.0
    return table


def shown(result, folder, **options):
    """The page's text, with that of its pictures."""
    page = result.report(folder / "report.html", **options).read_text("utf-8")
    pictures = [base64.b64decode(code).decode() for code in re.findall(r'base64,([^"]+)', page)]
    text = html.unescape(re.sub(r'base64,[^"]+', "", page))
    assert "could not be drawn" not in text
    return "\n".join([text, *(word for picture in pictures for word in re.findall(r">([^<]+)</text>", picture))])


def two_tables():
    table = people()
    outputs = table[["site", "income"]][:-8]  # so that a note names the last key
    data = ps.Data.from_tables(table.drop(columns="income"), outputs, "site", "income", as_written="kg")
    return ps.ShuffledRegression(), data, SHORT


def linked():
    return ps.ShuffledRegression(), ps.Data.from_linked(people(), "income", by="site", as_written="kg"), SHORT


def factors_with_the_key_as_a_feature():
    table = people().assign(rent=lambda table: table["income"] / 3 + np.arange(80) % 7)
    data = ps.Data.from_tables(table, target=["income", "rent"], by="site", features=["kg", "site"], as_written="kg")
    return ps.NCFR(1), data, SHORT


@pytest.mark.parametrize("case", [two_tables, linked, factors_with_the_key_as_a_feature])
def test_only_a_report_with_rows_names_anyone(case, device, tmp_path):
    result = ps.fit(*case(), 0, device, progress=False)
    default = shown(result, tmp_path)
    assert "Secret" not in default and "7057" not in default
    assert "coef[kg" in default and "The column 'kg' is extreme there" in default
    assert ("coef[job=nurse]" in default) == (case is not factors_with_the_key_as_a_feature)
    full = shown(result, tmp_path, rows=True)
    assert "'kg' is 7057 in input row 7 (label 'Secret-person-7')" in full and "=Secret" in full


def test_a_formulas_levels_and_rare_slopes_are_private(device, tmp_path):
    table = people().drop("Secret-person-7").assign(ward=[f"Secret-ward-{row % 6}" for row in range(79)])
    data = ps.Data.from_tables(table, by="site", formula="income ~ kg * job + (1 + job | ward)")
    result = ps.fit(ps.ShuffledRegression(), data, SHORT, 0, device, progress=False)
    default = shown(result, tmp_path)
    assert "Secret" not in default and "z_ward" not in default[: default.index('id="plan"')].partition("Estimates")[2]
    assert "sd_ward[job=nurse]" in default and "nurse against clerk" in default and "coef[kg:job]" in default
    assert "sd_ward[job=Secret mayor]" in result.summary().index


def test_a_finding_about_a_rare_category_does_not_name_it(tmp_path, monkeypatch):
    monkeypatch.setattr("pyro_shuffle.presentation.report.gallery", lambda *_: [])
    table = people().drop("Secret-person-7").assign(income=lambda table: 1.0 * (np.arange(79) % 2 == 0))
    data = ps.Data.from_tables(table.drop(columns="site"), target="income", paired=True)
    result = ps.fit(ps.ShuffledRegression(likelihood="bernoulli"), data, ps.EM(), 0, progress=False)
    assert "'job=Secret mayor' separates" in shown(result, tmp_path, rows=True)
    default = shown(result, tmp_path)
    assert "job=… separates" in default and "Secret" not in default


def test_pictures_without_rows_draw_no_points_and_no_extreme_value(device):
    table = people()
    table.loc["Secret-person-9", "income"] = 90_000
    data = ps.Data.paired(table[["kg"]], table["income"])
    result = ps.fit(ps.ShuffledRegression(likelihood="student_t"), data, ps.EM(), 0, device, progress=False)
    curve = ps.plots.curve(result, rows=False, ax=Figure().subplots())
    assert curve.get_xlim()[1] < 110 and "data" not in curve.get_legend_handles_labels()[1]
    histogram = ps.plots.predictive(result, rows=False, ax=Figure().subplots())
    assert histogram.get_xlim()[1] < 1200 and histogram.patches[0].get_data().values.sum() == 80
    with pytest.raises(ValueError, match="single rows"):
        ps.plots.predictive(result, "means", rows=False)


def test_a_prior_that_is_centred_on_the_rows_is_not_printed(tmp_path, monkeypatch):
    def measured_with_error(data):
        with pyro.plate("rows", len(data)):
            true = pyro.sample("true", dist.Normal(data.x[:, 0], 1.0))
        ps.shuffled("y", dist.Normal(true * pyro.sample("w", dist.Normal(10.0, 1.0)), 20.0), data)

    monkeypatch.setattr("pyro_shuffle.presentation.report.gallery", lambda *_: [])
    table = people()[8:].copy()
    table.iloc[0, 0] = 81.2345
    data = ps.Data.paired(table[["kg"]], table["income"])
    result = ps.fit(measured_with_error, data, ps.MCMC(4, 4, 1, thin=1), 0, progress=False)
    assert "81.2345" in shown(result, tmp_path, rows=True)
    default = shown(result, tmp_path)
    assert "81.2345" not in default and "true (72,) ~ Normal(...)" in default
