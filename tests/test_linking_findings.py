"""What a two-stage fit says of its own answer, and what it does with the rows of wrong links."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from reference import array, fit

import pyro_shuffle as ps
from pyro_shuffle.cli.arguments import in_flags
from pyro_shuffle.diagnostics.misfit import rate_findings
from pyro_shuffle.pooling.wrong_links import SIMULATIONS, Dealer

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")


def messages(result):
    return {finding.code: finding.message for finding in result.diagnose()}


def shuffled(x, y, size):
    y = np.random.default_rng(1).permuted(y.reshape(-1, size), axis=1).ravel()
    return ps.Data(x.reshape(len(y), -1), y, np.arange(len(y)) // size)


def schools(between):
    """An input with a weak effect, of which a share of the variance lies between the groups."""
    rng = np.random.default_rng(0)
    x = rng.normal(np.repeat(rng.normal(0, between**0.5, 100), 6), (1 - between) ** 0.5)
    return shuffled(x, rng.normal(0.4 * x), 6)


def test_an_effect_that_rests_on_differences_between_groups_is_ecological(device, tmp_path):
    result = fit(ps.ShuffledRegression(), schools(0.5), None, device)
    assert "coef[0]" in messages(result)["ecological"]
    assert "a finer key in --by" in in_flags(messages(result)["ecological"])
    result.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(
        ps.load(tmp_path / "fit.nc").diagnosis.between_groups, result.diagnosis.between_groups
    )


def test_an_effect_in_random_groups_is_not_ecological(device):
    assert "ecological" not in messages(fit(ps.ShuffledRegression(), schools(0.0), None, device))


def test_the_table_foretells_the_fits_under_other_assumptions(device):
    rng = np.random.default_rng(0)
    level = np.repeat(rng.normal(0, 0.7, 100), 6)
    x = rng.normal(level, 0.7)
    data = shuffled(x, rng.normal(0.2 * x + 0.4 * level), 6)
    table = fit(ps.ShuffledRegression(), data, ps.MCMC(2000), device).diagnosis.between_groups.iloc[0]
    for column, prior in {"lowest": dist.Normal(0.34, 0.17), "if_alike": 0.0}.items():
        linking = ps.LinkingModel({"context": prior})
        mean = fit(ps.ShuffledRegression(), data, None, device, linking=linking).posterior["coef"].mean()
        # The table is a first-order estimate, and each mean has a Monte Carlo error of a tenth of the sd.
        assert mean == pytest.approx(table[column], abs=0.5 * table["sd"])
    assert table["mean"] - table["lowest"] > 0.7 * table["sd"]


def curved():
    rng = np.random.default_rng(0)
    x = rng.gamma(5, size=480)
    return x, 40 * np.exp(-x / 4) * rng.lognormal(0, 0.1, 480)


def test_a_line_through_a_curve_is_a_misfit_only_if_it_finds_the_pairs(device):
    x, y = curved()
    joint = fit(ps.ShuffledRegression(), shuffled(x, y, 16), ps.MCMC(300, 100, thin=1), device, linking="joint")
    assert "--method mcmc with --linking flexible" in in_flags(messages(joint)["misfit"])
    default = fit(ps.ShuffledRegression(), shuffled(x, y, 16), None, device)
    assert "misfit" not in messages(default)
    assert default.posterior["coef"].mean() == pytest.approx(np.polyfit(x, y, 1)[0], rel=0.02)


def test_a_linking_model_that_fails_is_a_misfit(device):
    """Its priors force the wrong sign on the slope, and leave no other term that could make up for it."""
    x, y = curved()
    rising = {"term_coef": dist.Normal(1.0, 0.01), "term_scale": 0.3, "context": 0.0, "group_scale": 0.01}
    result = fit(ps.ShuffledRegression(), shuffled(x, y, 4), ps.MCMC(30, 30), device, linking=ps.LinkingModel(rising))
    assert "This is the linking model" in messages(result)["misfit"]


@pytest.mark.parametrize(
    ("ends", "codes"), [((0.0, 0.3), []), ((0.0, 0.6), ["unidentified"]), ((0.4, 0.6), ["misfit"])]
)
def test_a_rate_that_is_unknown_or_beyond_belief_is_a_finding(ends, codes):
    found = rate_findings(np.linspace(*ends, 100))
    assert [finding.code for finding in found] == codes
    assert all(in_flags(finding.message).endswith("--mismatch-rate 0.1.") for finding in found)


def test_the_chains_agree_from_the_start_on_uneven_noise_in_many_rows(device, unchecked):
    """The noise's Metropolis step hardly moves from a start that is many standard errors off."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(5000, 3)), columns=["a", "b", "c"])
    table["y"] = rng.normal(table["a"], np.exp(0.5 * table["b"] - 0.5))
    result = fit(ps.LinkingModel(), ps.Data.from_linked(table, "y"), ps.MCMC(4, 1), device)
    if "fused" not in str(result.plan):
        pytest.skip("the start is the fused sampler's")
    assert np.abs(result.posterior["noise_coef"] - [0, 0.5, 0]).max() < 0.1
    assert result.posterior["mismatch_rate"].max() < 0.03


@pytest.mark.parametrize("constant", [10, 100])
def test_groups_whose_outputs_are_all_equal_give_the_slope_of_the_true_pairs(constant, device, unchecked):
    """Each such value is rare, and a density at it would have no bound as its group's spread shrank."""
    rng = np.random.default_rng(0)
    x = rng.normal(np.repeat(rng.normal(size=100), 6))
    y = rng.normal(x).reshape(100, 6)
    y[:constant] = y[:constant].mean(1, keepdims=True)
    result = fit(ps.ShuffledRegression(), shuffled(x, y.ravel(), 6), ps.MCMC(200, chains=2), device)
    slopes = result.posterior["coef"]
    assert abs(slopes.mean() - np.polyfit(x, y.ravel(), 1)[0]) < 2 * slopes.std() < 0.12
    assert "begun again" not in str(result.linking.plan)


@pytest.mark.parametrize("seed", range(8))
def test_the_chains_show_both_signs_if_every_group_has_the_same_inputs(seed, unchecked):
    """One pair of chains in ten finds a curve through the eight inputs, whose slope is small."""
    x = np.tile(np.linspace(-1, 1, 8), 20)
    data = shuffled(x, np.random.default_rng(0).normal(2 * x, 0.3), 8)
    slopes = fit(ps.LinkingModel(), data, ps.MCMC(4, 4, 6), "cpu", seed).posterior["slopes"].mean((1, 2))
    assert slopes.min() < -0.5 and slopes.max() > 0.5


def test_the_sign_stays_open_in_many_rows_whatever_the_first_matching(monkeypatch, unchecked):
    """Means that were weighted by the inputs' noise would follow that matching, and seem to settle the sign."""
    mirrored = []
    monkeypatch.setattr("pyro_shuffle.ops.linking.sweep.Sampler.mirror", lambda *given: mirrored.append(given))
    x = np.tile(np.linspace(-1, 1, 8), 400)
    fit(ps.LinkingModel(), shuffled(x, np.random.default_rng(0).normal(x, 0.3), 8), ps.MCMC(1, 1), "cpu")
    assert len(mirrored) == 2


def dealt(shift, device):
    """The outputs before and after half of the rows are dealt. Those rows hold each other's, moved by `shift`."""
    rng = np.random.default_rng(0)
    mean = rng.normal(size=600)
    y = rng.normal(mean, 0.3)
    y[:300] = np.roll(y[:300], 1) + shift
    y[7] = np.nan
    rows = torch.arange(600, device=device)
    simulated = torch.tensor(rng.normal(mean, 0.3, (SIMULATIONS, 600)), device=device)
    generator = torch.Generator(device).manual_seed(0)
    table = array(Dealer(torch.tensor(y, device=device)).deal(rows, rows < 300, simulated, generator))
    assert (table[300:] == np.arange(300, 600)).all() and table[7] == 7
    return table, y[table] - mean


def test_wrong_rows_exchange_their_outputs(device):
    table, residuals = dealt(0.0, device)
    assert sorted(table) == list(range(600))
    assert np.nanstd(residuals[:300]) == pytest.approx(0.3, rel=0.2)


def test_the_outputs_of_strangers_who_differ_are_not_dealt(device):
    residuals = dealt(0.5, device)[1]
    assert abs(np.nanmean(residuals[:300])) < 4.5 * 0.3 / 300**0.5


def test_a_row_of_high_leverage_that_looks_like_a_wrong_link_keeps_its_weight(device, unchecked):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": np.append(rng.normal(size=297), [7.0, 7.5, 8.0])})
    table["y"] = rng.normal(np.tanh(table["x"]), 0.2)
    table.loc[297:, "y"] = -0.5
    result = fit(ps.ShuffledRegression(), ps.Data.from_linked(table, "y"), None, device)
    slopes = [np.polyfit(*part.to_numpy().T, 1)[0] for part in (table, table[:297])]
    assert slopes[0] - 0.05 < result.posterior["coef"].mean() < np.mean(slopes)
