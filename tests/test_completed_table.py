"""What rests on the one completed table that a fit keeps: its priors, its effects and its report."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from reference import fit

import pyro_shuffle as ps
from pyro_shuffle.data.completions import completed
from pyro_shuffle.infer.mcmc.candidates import LinksInTurn
from pyro_shuffle.infer.mcmc.kernels.fused_links import FusedLinks
from pyro_shuffle.pooling.ignoring import ignoring_the_problem
from pyro_shuffle.presentation.privacy import private_features
from pyro_shuffle.program.density import Density
from pyro_shuffle.program.target import Target

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning", "ignore::pyro_shuffle.DataWarning")
SHORT = ps.MCMC(draws=60, warmup=10, chains=2)
LINKED = 150


def people(count=300):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.normal(size=count), "start": random.uniform(0, 100, count)})
    table["dose"] = 0.7 * table["age"] + 0.7 * random.normal(size=count)
    table["end"] = table["start"] + random.uniform(0, 1, count)
    table["y"] = table["age"] * table["dose"] + table["age"] - table["dose"] + 0.5 * random.normal(size=count)
    return table


def from_pairs(table, carried, formula, **options):
    """Half of the inputs have no output. The linker prefers each true pair, but not by much."""
    true = pd.DataFrame({"input": range(LINKED), "output": range(LINKED), "probability": 0.6})
    pairs = pd.concat([true, true.assign(output=np.roll(true["output"], 1), probability=0.4)])
    tables = table[["age", "start"]], table[["y", *carried]][:LINKED]
    return ps.Data.from_pairs(*tables, pairs, ("input", "output"), formula=formula, **options)


@pytest.fixture(scope="module")
def half_linked(device):
    table = people()
    table.loc[[3, 40], "dose"] = np.nan
    return fit(ps.ShuffledRegression(), from_pairs(table, ["dose"], "y ~ age * dose", impute=True), SHORT, device)


def test_effects_average_over_plausible_values_where_an_input_has_no_output(half_linked):
    table = people()
    assert half_linked.effects().loc["age", "mean"] == pytest.approx(1 + table["dose"].mean(), abs=0.3)
    x = half_linked.fit.rows.x[LINKED : len(table)].cpu().numpy()
    assert np.corrcoef(x[:, 0], x[:, 1])[0, 1] == pytest.approx(0.7, abs=0.25)


def test_ignoring_the_problem_takes_each_outputs_own_columns(half_linked):
    expected = smf.ols("y ~ age * dose", people()[:LINKED]).fit()
    fitted = half_linked.fit
    donors = np.zeros(300, int)  # whatever the kept table holds, but for the two cells that were drawn
    doses = people()["dose"][:LINKED].drop([3, 40])
    for row in (3, 40):
        donors[row] = (doses - people()["dose"][row]).abs().idxmin()
    target = replace(fitted.target, rows=completed(fitted.rows, {"dose": donors}))
    found = ignoring_the_problem(replace(fitted, estimate=replace(fitted.estimate, target=target)))["coef"].mean((0, 1))
    assert np.abs(found - expected.params[1:]).max() < 0.05


def test_the_general_kernels_see_the_unlinked_records_too(half_linked):
    """An output with no link still says what its missing cells hold, and so does an input."""
    linker = half_linked.fit.linker
    target = linker.target
    point, matching = (part[-1] for part in linker.estimate.states)
    with linker.isolated():
        kernel = LinksInTurn(Density(target), linker.engine, None)
        point = point[kernel.others]
        found = kernel._given.target.run(point).pairs(kernel._given.tables(matching))
        expected = Target.unchecked(target.program, replace(target.rows, mismatch=None)).run(point).pairs(matching)
    assert torch.allclose(found, expected)


def test_a_term_across_both_tables_is_scaled_as_in_the_true_table(device, unchecked):
    """At an arbitrary pairing, the time from start to end would vary 140 times as much."""
    table = people()
    noise = np.random.default_rng(1).normal(size=len(table))
    table["y"] = 4 * (table["end"] - table["start"]) + table["age"] - table["dose"] + 0.5 * noise
    table["site"] = table.index
    formula = "y ~ I(end - start) + scale(age - dose)"
    data = ps.Data.from_tables(
        table[["site", "age", "start"]], table[["site", "y", "dose", "end"]], "site", formula=formula
    )
    result = fit(ps.ShuffledRegression(), data, SHORT, device)
    expected = smf.ols(formula, table).fit()
    assert np.abs((result.summary(sites="coef")["mean"].to_numpy() - expected.params[1:]) / expected.bse[1:]).max() < 1
    assert np.abs(result.predict(table) - expected.fittedvalues).max() < 0.15


def test_a_rare_category_stays_private_however_often_it_is_drawn():
    table = people().assign(ward=np.where(np.arange(300) < 3, "rare", np.resize(["a", "b"], 300)))
    rows = from_pairs(table, ["ward"], "y ~ age + ward").rows
    drawn = completed(rows, {"ward": np.arange(300) % LINKED})
    assert list(rows.names.x.columns[private_features(drawn)]) == ["ward=rare"]


@pytest.mark.parametrize("is_carried", [True, False])
def test_a_linkers_pairs_are_fitted_without_their_fused_sweep_too(is_carried, device, monkeypatch, unchecked):
    monkeypatch.setattr(FusedLinks, "qualifying", classmethod(lambda kind, density: None))
    table = people()
    formula = "y ~ age * dose" if is_carried else "y ~ age"
    if not is_carried:
        table["y"] = table["age"] + 0.5 * table["dose"]
    result = fit(ps.ShuffledRegression(), from_pairs(table, ["dose"], formula), replace(SHORT, draws=40), device)
    found = result.summary(sites="coef")
    expected = smf.ols(formula, table[:LINKED]).fit().params[1:].to_numpy()
    assert (np.abs(found["mean"] - expected) < 3 * found["sd"]).all() and (found["sd"] < 0.15).all()
