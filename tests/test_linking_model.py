"""The linking model's distribution, and its compiled sampler against the Pyro program that it stands for."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.poutine.messenger import Messenger
from reference import array, fit, seeded, simulate
from scipy import stats
from test_device import watched

import pyro_shuffle as ps
from pyro_shuffle.distributions.ranked import Levels, RankedOutputs, Strangers, Warp
from pyro_shuffle.infer.mcmc.convergence import rhat_and_ess
from pyro_shuffle.infer.mcmc.kernels.fused_linking import FusedLinking
from pyro_shuffle.models import linking
from pyro_shuffle.ops._steps_numba import run
from pyro_shuffle.ops.linking import arrays, means
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.validation import checked_target

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning", "ignore::pyro_shuffle.DataWarning")
DESIGNS = ["whole groups", "partial overlap", "wrong links", "binary"]
MANY_FALSE = {"mismatch_rate": dist.Beta(3.0, 6.0)}
FORGETTING = 12  # sweeps, in which the slowest statistic moves clearly
OWN_PRIORS = {
    "sigma": dist.Gamma(4.0, 8.0),
    "intercept": dist.Normal(0.5, 0.3),
    "warp": dist.Normal(0.2, 0.2),
    "tail_share": 0,
    "group_scale": 0.3,
    "mismatch_rate": dist.Uniform(0.2, 0.6),
}


@pytest.fixture
def calibration(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return import_module("linking_calibration")


def geweke(simulator, chains=3000, sweeps=8):
    """For each statistic, its mean change over its standard error; and the share of it that the chains forgot.

    A draw of the sites and the outputs from the model is a draw of the sites from their posterior. So sweeps that
    keep the posterior change the mean of no function of both. That is Geweke's test.
    """
    random = np.random.default_rng(seeded(0))
    sampler = simulator.sampler
    outputs = getattr(sampler, "event", sampler).outputs  # a censored output has two times
    first_term = sampler.inputs.row_terms[:, 0]
    truths = simulator.truths(chains, random)
    vectors = simulator.reader.vectors(torch.stack([truth.point for truth in truths]))
    points = [simulator.reader.points(vectors)]
    of_pairs = np.empty((2, chains, 4))
    for chain, truth in enumerate(truths):
        simulator.observe(truth.scores)
        values = simulator.reader.values(vectors[chain], truth.holder.copy())
        for when in range(2):
            if when:
                sampler.run(values, sweeps, random)
            log_ratios, right = sampler.score(values)
            own = getattr(values, "event", values)
            agreement = np.tanh(outputs.upper) @ first_term[own.holder] * np.sign(own.coef[0])
            true_pairs = right[sampler.inputs.real].sum() if when else (~truth.is_false).sum()
            of_pairs[when, chain] = np.tanh(log_ratios / 3).sum(), np.tanh(log_ratios).sum(), true_pairs, agreement
    points.append(simulator.reader.points(vectors))

    points = torch.stack(points).numpy()
    points = (points - points[0].mean(0)) / points[0].std(0)
    statistics = dict(zip(["fit", "sharp fit", "true pairs", "agreement"], np.moveaxis(of_pairs, 2, 0), strict=True))
    for name in simulator.target.sites:
        entries = points[..., simulator.target.indices([name]).numpy()]
        statistics[f"{name}: first"] = np.tanh(entries[..., 0])
        statistics[f"{name}: size"] = np.tanh(entries**2 / 2).mean(2)
    statistics = {name: pair for name, pair in statistics.items() if pair[0].std() > 1e-9}
    scores = {name: stats.ttest_rel(after, before).statistic for name, (before, after) in statistics.items()}
    forgotten = {name: 1 - np.corrcoef(pair)[0, 1] for name, pair in statistics.items()}
    del forgotten["fit"]  # which the data all but fix, however long a chain runs
    return scores, forgotten


@pytest.mark.parametrize(
    ("design", "priors"),
    [*zip(DESIGNS, [None, MANY_FALSE, MANY_FALSE, None], strict=True), ("partial overlap", OWN_PRIORS)],
    ids=[*DESIGNS, "own priors"],
)
def test_the_sampler_keeps_the_programs_posterior(calibration, design, priors, monkeypatch):
    monkeypatch.setattr("pyro_shuffle.ops.linking.swaps.BATCH", 3)  # so that a group takes more than one
    scores, forgotten = geweke(calibration.Simulator(calibration.example(design, 10, 4), priors), sweeps=FORGETTING)
    assert not {name: score for name, score in scores.items() if not abs(score) < 4.3}
    assert not {name: share for name, share in forgotten.items() if not share > 0.03}


def without_a_jacobian(sampler):
    sampler.priors.tables[arrays.SIGMA] -= arrays.NODES


def doubting_certain_links(sampler):
    sampler.inputs = replace(sampler.inputs, doubtful=np.ones_like(sampler.inputs.doubtful))


def forgetting_where_strangers_live(sampler):
    sampler.inputs = replace(sampler.inputs, known_group=np.zeros_like(sampler.inputs.known_group))


@pytest.mark.parametrize(
    ("design", "priors", "plant", "chains"),
    [
        ("whole groups", None, without_a_jacobian, 3000),
        ("wrong links", MANY_FALSE, doubting_certain_links, 1000),
        ("partial overlap", MANY_FALSE, forgetting_where_strangers_live, 1000),
    ],
)
def test_a_planted_bug_is_noticed(calibration, design, priors, plant, chains):
    simulator = calibration.Simulator(calibration.example(design, 10, 4), priors)
    plant(simulator.sampler)
    assert max(map(abs, geweke(simulator, chains)[0].values())) > 4.3


def test_the_regressions_products_are_those_of_a_dense_covariance(calibration):
    """The rows and the groups fill several blocks, and part of one."""
    simulator = calibration.Simulator(calibration.example("partial overlap", 70, 4), MANY_FALSE)
    random = np.random.default_rng(seeded(0))
    (truth,) = simulator.truths(1, random)
    simulator.observe(truth.scores)
    values = simulator.chain(truth)[1]
    chain = simulator.sampler.prepare(values)
    inputs, work = chain.inputs, chain.work
    work.source[:] = random.integers(4, size=len(work.source))
    run(means.weighing_steps(chain, True))

    group, typical = inputs.group, inputs.typical_terms[inputs.group]
    spread = np.exp(values.group_noise)[group] * (work.source != arrays.NEAR)
    terms = typical + spread[:, None] * (inputs.row_terms - typical)
    counted = work.seen & (work.source != arrays.FAR)
    columns = np.column_stack([work.warped, terms, inputs.group_terms[group]])[counted]
    tail = work.inverse_sd / values.scalars[arrays.TAIL_SCALE]
    variances = np.choose(work.source, [work.inverse_sd, tail, work.stranger_inverse_sd[group], 1]) ** -2
    covariance = np.diag(variances) + values.scalars[arrays.GROUP_SCALE] ** 2 * (group[:, None] == group)
    expected = columns.T @ np.linalg.solve(covariance[counted][:, counted], columns)
    np.testing.assert_allclose(work.products[: len(expected), : len(expected)], expected, atol=1e-8 * expected.max())


def test_the_quick_calibration_runs(calibration, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["linking_calibration", "--out", str(tmp_path), "--quick"])
    calibration.main()
    *_, p_value, coverage, gap, _ = capsys.readouterr().out.splitlines()[-1].split("|")
    assert float(p_value) > 0.001 and float(coverage) > 0.75 and float(gap) < 0.15


@pytest.mark.parametrize("levels", [4, 2000], ids=["tied", "distinct"])
def test_the_outputs_distribution_draws_what_it_scores(defaults, device, levels):
    y = torch.arange(2000).div(2000 // levels, rounding_mode="floor").double()
    warp = Warp.of(torch.tensor([0.5, -0.4, 0.3, 0.0, 0.2, -0.3]))
    share, factor, mean, sd, locality = torch.tensor([0.2, 1.6, 0.3, 0.45, 0.6])
    fn = RankedOutputs(Levels.of(y), warp, mean, sd, (share, factor), Strangers(locality, -mean, sd))
    values = y.unique()
    for log_prob, sample in ((fn.log_prob, fn.sample), (fn.background_log_prob, fn.sample_background)):
        cumulative = array(log_prob(values).exp().cumsum(0))
        draws = np.sort(array(sample((20_000,))))
        assert cumulative[-1] == pytest.approx(1, abs=2e-3)
        assert np.abs(np.searchsorted(draws, array(values), "right") / len(draws) - cumulative).max() < 0.016


def test_the_fused_sampler_and_the_general_kernels_agree(calibration, device):
    """With the sites held that would make HMC slow. Geweke's test covers those."""
    data = calibration.example("partial overlap", 6, 3)
    held = {"group_scale": 0.3, "group_noise_scale": 0.1, "term_scale": 0.4, "tail_scale": 2.0, "stranger_scale": 0.8}
    model = ps.LinkingModel(held | {"sigma": dist.LogNormal(-0.7, 0.3)})
    fused = fit(model, data, ps.MCMC(300, 20, thin=1), "cpu")
    kernels = [ps.kernels.HMC(list(fused.fit.target.sites)), ps.kernels.ExactMatchings()]
    general = fit(model, data, ps.MCMC(60, 100, 16, thin=1, kernels=kernels), device)
    assert "fused" in str(fused.plan) and "fused" not in str(general.plan)

    def summary(result):
        sites = ("slopes", "intercept", "sigma", "mismatch_rate", "tail_share", "warp")
        parts = [*(result.posterior[name] for name in sites), result.history["log_likelihood"].to_numpy()]
        draws = np.concatenate([part.reshape(*result.posterior["sigma"].shape, -1) for part in parts], 2)
        return draws.mean((0, 1)), draws.std((0, 1)), rhat_and_ess(draws)[1]

    (means, sds, sizes), (other_means, other_sds, other_sizes) = summary(fused), summary(general)
    error = np.sqrt(1 / sizes + 1 / other_sizes)
    np.testing.assert_array_less(error, 0.15)
    np.testing.assert_array_less(np.abs(means - other_means), 4.3 * error * sds)
    np.testing.assert_array_less(np.abs(np.log(sds / other_sds)), 4.3 * error)
    ours, theirs = (one.matches().fillna(-1).set_index(["output", "input"])["probability"] for one in (fused, general))
    assert ours.sub(theirs, fill_value=0).abs().max() < 4.3 * 0.5 * error.max()


def qualifies(model, data):
    rows = data.rows.to(torch.device("cpu"))
    with isolated(rows, seeded(0)):
        target = checked_target(model, rows)
        state = State(target.first_point(0.3)[None], rows.groups.any_matching[None])
        return FusedLinking.qualifying(Density(target), state) is not None


@pytest.mark.parametrize("design", DESIGNS)
def test_the_model_takes_the_fast_path_also_inside_a_function(calibration, design):
    model = ps.LinkingModel()
    assert qualifies(lambda data: model(data), calibration.example(design, 7, 4))


def test_any_number_of_rows_takes_the_fast_path():
    """The middle one of an odd number of outputs has its score on a knot of the warp."""
    sizes = [*range(1, 26, 2), 2, 40]
    assert [count for count in sizes if not qualifies(ps.LinkingModel(), ps.Data(*simulate([3] * count)))] == []


@pytest.mark.parametrize(
    "priors",
    [
        {"context": dist.Laplace(0.0, 0.1)},
        {"term_coef": dist.Normal(0.1, 1.0)},
        {"group_effect": dist.Normal(0.0, 1.2)},
        {"group_noise": dist.StudentT(30.0)},
        {"sigma": dist.Uniform(0.1, 2.0)},
    ],
    ids=lambda priors: next(iter(priors)),
)
def test_a_prior_that_the_sampler_lacks_leaves_the_fast_path(calibration, priors):
    assert not qualifies(ps.LinkingModel(priors), calibration.example("whole groups", 7, 4))


class OneValueIsRare(RankedOutputs):
    """It differs only where the first input would hold the greatest output."""

    def log_prob(self, value):
        is_first = torch.arange(self.batch_shape[-1], device=value.device) == 0
        return super().log_prob(value) - 3.0 * (is_first & (value == self.levels.values[-1]))


def with_another_mean(fn, data):
    return RankedOutputs(fn.levels, fn.warp, fn.loc + 0.01 * data.x[:, 0] ** 3, fn.scale, fn.tail), {}


def with_another_site(fn, data):
    pyro.sample("spare", dist.Normal(0.0, 1.0))
    return fn, {}


def with_a_penalty(fn, data):
    pyro.factor("penalty", -0.1 * fn.warp.slopes[0] ** 2)
    return fn, {}


def with_another_density(fn, data):
    return OneValueIsRare(fn.levels, fn.warp, fn.loc, fn.scale, fn.tail), {}


def with_one_unlikely_pair(fn, data):
    greatest = fn.levels.values[-1]
    return fn, {"log_weight": lambda y: -3.0 * ((y == greatest) & (data.extras["is_first"] == 1))}


@pytest.mark.parametrize(
    "change", [with_another_mean, with_another_site, with_a_penalty, with_another_density, with_one_unlikely_pair]
)
def test_a_changed_copy_leaves_the_fast_path(change, monkeypatch):
    """A change to one pair goes unseen at most matchings, so comparing densities is not enough."""

    def last_line(name, fn, data, **options):
        fn, more = change(fn, data)
        return ps.shuffled(name, fn, data, **options, **more)

    x, y, _ = simulate([4] * 8)
    y[3] = y.max() + 1
    data = ps.Data(x, y, np.arange(32) // 4, {"is_first": np.arange(32) == 0})
    assert qualifies(ps.LinkingModel(), data)
    monkeypatch.setattr(linking, "shuffled", last_line)
    assert not qualifies(ps.LinkingModel(), data)


class NoSmallNoise(Messenger):
    """Penalises a noise that no chain starts near, but that the data ask for."""

    def _pyro_post_sample(self, msg):
        if msg["name"] == "sigma":
            pyro.factor("floor", -200 * (0.1 - msg["value"]).clamp(min=0))


def test_a_change_that_shows_only_during_the_run_begins_it_again(monkeypatch):
    monkeypatch.setattr("pyro_shuffle.ops.linking.sweep.SETTLING_STEPS", 0)  # which could reach the change at once
    x = np.random.default_rng(0).normal(size=(60, 1))
    model = ps.LinkingModel({"sigma": dist.LogNormal(0.0, 1.0)})

    def changed(data):
        with NoSmallNoise():
            return model(data)

    data = ps.Data(x, stats.rankdata(x[:, 0]), np.arange(60) // 2)
    assert qualifies(changed, data)
    plan = str(fit(changed, data, ps.MCMC(1, 31, 1, thin=1), "cpu").plan)
    assert "begun again without the linking model's fused sweep" in plan and "HMC" in plan


@pytest.mark.parametrize("design", ["partial overlap", "wrong links", "binary"])
def test_the_general_kernels_stay_on_the_datas_device(calibration, design, monkeypatch, unchecked):
    """They serve on a GPU, where the compiled sampler does not."""
    monkeypatch.setattr(FusedLinking, "qualifying", lambda *_: None)
    data = calibration.example(design, 7, 4)
    with watched():
        result = fit(ps.LinkingModel(), data, ps.MCMC(1, 1, 2, thin=1), "cpu")
    assert "HMC" in str(result.plan)
