"""Inputs that have several outputs each."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from reference import fit
from test_linking_model import MANY_FALSE, calibration, geweke  # noqa: F401 - a fixture

import pyro_shuffle as ps
from pyro_shuffle.cli import main
from pyro_shuffle.engine_choice import choose_engine
from pyro_shuffle.models.linking_design import linking_design
from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._steps_numba import Sweeps
from pyro_shuffle.ops.linking import repeats
from pyro_shuffle.pooling.pairings import clusters, paired_target
from pyro_shuffle.pooling.refit import refit
from pyro_shuffle.pooling.sandwich import adjusted
from pyro_shuffle.posterior.values import site_values
from pyro_shuffle.program.isolation import isolated, own_stream
from pyro_shuffle.program.validation import checked_target

SHORT = ps.MCMC(400, chains=2)
ALIKE = {"level_scale": dist.Gamma(6.0, 6.0), "sigma": dist.Gamma(6.0, 15.0)}


def tables(people=300, size=3, each=2, own=0.0, noise=0.5):
    """Each person has an effect of the spread `own`."""
    rng = np.random.default_rng(0)
    inputs = pd.DataFrame({"id": np.arange(people) + 1000, "site": np.arange(people) // size, "n": each})
    inputs["x"] = rng.normal(size=people)
    true = inputs.assign(mean=rng.normal(2 * inputs.x, own)).loc[inputs.index.repeat(each)]
    true["y"] = rng.normal(true["mean"], noise)
    return inputs, true.sample(frac=1, random_state=0).reset_index(drop=True)


def build(inputs, true, **options):
    return ps.Data.from_tables(inputs, true[["site", "y"]], "site", "y", "x", **options)


@pytest.mark.parametrize(("own", "noise"), [(0.0, 0.5), (2.0, 0.2)])
def test_the_answer_is_that_of_the_true_pairs(own, noise, device, tmp_path):
    from statsmodels.formula.api import ols

    inputs, true = tables(own=own, noise=noise)
    result = fit(ps.ShuffledRegression(), build(inputs, true, repeats=2, row_labels="id"), SHORT, device)
    result = ps.load(result.save(tmp_path / "fit.nc", all_columns=True))
    peer = ols("y ~ x", true).fit(cov_type="cluster", cov_kwds={"groups": true.id})
    found = result.summary()
    assert abs(found["mean"]["coef[x]"] - peer.params.x) < 1.5 * found["sd"]["coef[x]"]
    assert 0.85 < found["sd"]["coef[x]"] / peer.bse.x < 1.8
    assert found["mean"]["sigma"] == pytest.approx(np.sqrt(peer.scale), rel=0.07)

    matches = result.matches()
    assert not matches.duplicated(["output", "input"]).any()
    np.testing.assert_allclose(matches.groupby("input").probability.sum(), 2, atol=0.02)
    best = matches.groupby("output").head(1)
    assert (best.input.to_numpy() == true.id[best.output]).mean() == pytest.approx(best.probability.mean(), abs=0.07)
    assert (result.linked_tables(1)[0].groupby("id").size() == 2).all()


def test_a_column_counts_each_inputs_outputs():
    inputs, true = tables(60, each=np.arange(60) % 4)
    data = ps.Data.from_tables(inputs.drop(columns="id"), true[["site", "y"]], "site", "y", repeats="n")
    np.testing.assert_allclose(data.x[:, 0], np.repeat(inputs.x, inputs.n), rtol=1e-6)
    assert data.x.shape == (90, 1) and data.rows.mismatch is None
    assert data.extras["repeat_of"].bincount().tolist() == [1, 2, 3] * 15


@pytest.mark.parametrize("lost", [0, 30])
def test_sizes_that_suggest_repeats_stop_the_fit(lost):
    inputs, true = tables()
    with pytest.raises(ps.DataError, match=r"pass repeats=2.*overlap='full'"):
        build(inputs, true[lost:])
    assert build(inputs, true, overlap="full").rows.num_inputs == 300


def test_too_few_repeats_get_a_warning():
    with pytest.warns(ps.DataWarning, match="the 60 spare ones are taken for other people's"):
        build(*tables(60, each=3), repeats=2)


@pytest.mark.filterwarnings("ignore::pyro_shuffle.DataWarning")
@pytest.mark.parametrize("size", [2, 6, 50])
def test_a_sample_of_the_people_does_not(size):
    inputs, true = tables(600, size, each=1)
    assert build(inputs.sample(frac=0.5, random_state=0), true).rows.num_inputs == 300


@pytest.mark.parametrize(
    ("options", "message"),
    [({"repeats": 0}, "repeats is 0"), ({"repeats": "x"}, "no whole number"), ({"repeats": "m"}, "no column 'm'")],
)
def test_bad_repeats_are_named(options, message):
    with pytest.raises(ps.DataError, match=message):
        build(*tables(), **options)


def test_the_command_advises_and_takes_the_flag(tmp_path, capsys):
    inputs, true = tables(90)
    inputs[["site", "x"]].to_csv(tmp_path / "people.csv", index=False)
    true[["site", "y"]].to_csv(tmp_path / "samples.csv", index=False)
    command = ["fit", str(tmp_path / "people.csv"), str(tmp_path / "samples.csv"), "--by", "site", "--target", "y"]
    command += ["--out", str(tmp_path / "fit"), "--method", "em"]
    assert main(command) != 0
    assert "--repeats 2" in capsys.readouterr().err
    assert main([*command, "--repeats", "2"]) == 0


def simulator_for(calibration, layout):  # noqa: F811
    inputs, true = tables(24, 4, each=np.where(np.arange(24) % 4, 2, 1))
    if layout == "full":
        return calibration.Simulator(build(inputs, true, repeats="n"), ALIKE)
    return calibration.Simulator(build(inputs[2:], true[3:], repeats="n", overlap="partial"), ALIKE | MANY_FALSE)


@pytest.mark.parametrize("layout", ["full", "partial"])
def test_the_sampler_keeps_the_programs_posterior(calibration, layout):  # noqa: F811
    simulator = simulator_for(calibration, layout)
    assert simulator.sampler.effects.repeated == 0
    scores = geweke(simulator, 2000)[0]
    assert not {name: score for name, score in scores.items() if not abs(score) < 4.3}


@pytest.mark.parametrize("planted", [False, True])
def test_trades_alone_keep_it_unless_a_bug_is_planted(calibration, planted):  # noqa: F811
    simulator = simulator_for(calibration, "full")
    sampler = simulator.sampler
    run = sampler.run
    trades = Sweeps(repeats.trade_steps)
    place = sampler.priors.first_effect

    def only_trades(values, sweeps, random):
        run(values, 1, random)  # which draws the sources and the tied scores
        factor = 2.0 if planted else 1.0  # the effects' prior is taken to be too wide
        values.scalars[place] *= factor
        trades(sweeps, sampler.chain(values), sampler.effects, Stream(random))
        values.scalars[place] /= factor

    sampler.run = only_trades
    assert (max(map(abs, geweke(simulator, 2000)[0].values())) > 4.3) == planted


def test_an_inputs_outputs_count_as_alike_however_few_the_groups(device):
    """With one group the groups' scores say nothing, and the model's own variance is four times too small."""
    from statsmodels.formula.api import ols

    inputs, true = tables(150, size=150, each=4, own=2.0, noise=0.2)
    true = true.sort_values("id")
    rows = build(inputs, true, repeats=4).rows.to(torch.device(device))
    with isolated(rows, 0):
        pairing = torch.arange(len(rows), device=rows.x.device)
        target = paired_target(checked_target(ps.ShuffledRegression(), rows), rows, pairing)
        refits = refit(target, choose_engine(target), pairing.expand(4, -1), 250, own_stream(rows, 0))
        points = adjusted(refits.density, refits.points, pairing.expand(4, -1), clusters(rows)).points
    found = site_values(target, points, with_rows=False)
    peer = ols("y ~ x", true).fit(cov_type="cluster", cov_kwds={"groups": true.id})
    np.testing.assert_allclose([float(found[name].std()) for name in ("intercept", "coef")], peer.bse, rtol=0.15)


def test_draws_whose_deviation_is_all_but_zero_do_not_upset_the_sandwich(device):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=400), "y": rng.normal(size=400), "ward": np.arange(400) // 8})
    rows = ps.Data.from_tables(frame, formula="y ~ x + (1 | ward)", paired=True).rows.to(torch.device(device))
    with isolated(rows, 0):
        pairing = torch.arange(len(rows), device=rows.x.device)
        target = paired_target(checked_target(ps.ShuffledRegression(), rows), rows, pairing)
        refits = refit(target, choose_engine(target), pairing.expand(4, -1), 250, own_stream(rows, 0))
        smallest_last = refits.points[..., target.indices(["sd_ward"])].argsort(1, descending=True)
        before = refits.points.take_along_dim(smallest_last, 1)
        after = adjusted(refits.density, before, pairing.expand(4, -1), clusters(rows)).points
    growth = (after.std((0, 1)) / before.std((0, 1)))[target.indices(["coef", "intercept", "sigma"])]
    np.testing.assert_allclose(growth.cpu(), 1, atol=0.22)  # a sandwich of 50 clusters errs by about 0.1


@pytest.mark.filterwarnings("error::pyro_shuffle.DataWarning")  # a person has several rows
@pytest.mark.parametrize(("level", "expected"), [("id", [60]), ("ward", [7, 60])])
def test_a_formulas_group_effects_join_those_of_the_inputs(level, expected):
    inputs, true = tables(60)
    inputs["ward"] = inputs.id % 7
    data = ps.Data.from_tables(inputs, true[["site", "y"]], "site", formula=f"y ~ x + (1 | {level})", repeats=2)
    assert [effect.num_levels for effect in linking_design(data).effects] == expected
