"""The linking model for right-censored outputs."""

from functools import cache, partial

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from reference import array
from test_linking_model import FORGETTING, MANY_FALSE, calibration, geweke, qualifies  # noqa: F401 - a fixture

import pyro_shuffle as ps
from pyro_shuffle.distributions.mismatch import Mismatched, of_true_pairs
from pyro_shuffle.distributions.ranked import RankedOutputs, Strangers, Warp
from pyro_shuffle.distributions.ranked_survival import Censoring, RankedSurvival, SurvivalLevels
from pyro_shuffle.infer.mcmc.kernels.fused_linking import FusedLinking
from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._steps_numba import run
from pyro_shuffle.ops.linking import arrays, censored
from pyro_shuffle.program.density import Density
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.validation import checked_target

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning", "ignore::pyro_shuffle.DataWarning")


def follow_up(count, random=None):
    """(count, 2). Early times are rounded up, so that events and censored times are tied, and follow-up ends at 2."""
    random = random or np.random.default_rng(0)
    times = np.stack([random.exponential(1.0, count), random.exponential(1.5, count).clip(max=2)])
    times = np.where(times < 0.3, np.ceil(times * 10) / 10, times)
    return np.column_stack([times.min(0), times[0] <= times[1]])


def test_the_levels_are_kaplan_and_meiers():
    from lifelines import KaplanMeierFitter

    y = follow_up(300)
    levels = SurvivalLevels.of(torch.tensor(y))
    time, event = array(levels.values).T
    curve = KaplanMeierFitter().fit(*y.T).survival_function_at_times(time).to_numpy()
    np.testing.assert_allclose(array(levels.of_event.log_share.exp())[event == 0], curve[event == 0])
    np.testing.assert_allclose(array(torch.special.ndtr(-levels.of_event.cuts)), curve[:-1])
    shares = np.bincount(array(levels.code(torch.tensor(y))).astype(int)) / len(y)
    np.testing.assert_allclose(array((levels.of_event.log_share + levels.of_censoring.log_share).exp()), shares)


def test_the_distribution_draws_what_it_scores(defaults, device):
    levels = SurvivalLevels.of(torch.tensor(follow_up(2000)))
    warp = Warp.of(torch.tensor([0.5, -0.4, 0.3, 0.0, 0.2, -0.3]))
    share, factor, mean, sd, locality = torch.tensor([0.2, 1.6, 0.3, 0.45, 0.6])
    event = RankedOutputs(levels.of_event, warp, mean, sd, (share, factor), Strangers(locality, -mean, sd))
    end = RankedOutputs(levels.of_censoring, warp, -mean, 2 * sd, None, Strangers(locality, mean, 2 * sd))
    fn = RankedSurvival(levels, event, Censoring(end, share))
    order = levels.on_a_line(levels.values).argsort()
    for log_prob, sample in ((fn.log_prob, fn.sample), (fn.background_log_prob, fn.sample_background)):
        cumulative = array(log_prob(levels.values)[order].exp().cumsum(0))
        counts = torch.bincount(levels.code(sample((20_000,))).long(), minlength=len(order))
        assert cumulative[-1] == pytest.approx(1, abs=2e-3)
        assert np.abs(array(counts[order].cumsum(0)) / 20_000 - cumulative).max() < 0.016


def example(layout, formula="Surv(time, event) ~ a + b", y=None):
    random = np.random.default_rng(0)
    site = np.arange(40) // 4
    table = pd.DataFrame({"site": site + 0.5, "a": random.normal(site / 3), "b": random.normal(size=40)})
    table["clinic"] = np.arange(40) % 3
    answers = table[["site"]].copy()
    answers[["time", "event"]] = follow_up(40) if y is None else y
    if layout == "wrong links":
        table = answers.assign(**table, sure=np.arange(40) % 4 == 0, quality=random.normal(size=40))
        return ps.Data.from_linked(table, formula=formula, by="site", certain="sure", scores="quality")
    if layout == "whole groups":
        return ps.Data.from_tables(table, answers, by="site", formula=formula)
    return ps.Data.from_tables(table[6:], answers[:-1], by="site", formula=formula, overlap="partial")


@cache
def large_study():
    return SurvivalLevels.of(torch.tensor(follow_up(100_000), device="cpu"))


def simulator_of(calibration, data, priors):  # noqa: F811
    class Simulator(calibration.Simulator):
        """Its outputs are the codes of a very large study, whose curves are then all but the true ones."""

        levels = large_study()

        def __init__(self):
            self.rows = data.rows.to(torch.device("cpu"))
            with isolated(self.rows, 0):
                self.target = checked_target(ps.LinkingModel(priors), self.rows)
                point = self.target.first_point(0.0)
                self.run = self.target.run(point)
                kernel = FusedLinking(Density(self.target), point)
            self.reader = kernel.reader
            self.sampler = kernel.sampler

        def _outputs(self, point):
            mixture = self.target.run(point).fn
            fn = of_true_pairs(mixture)
            fn.levels = self.levels
            fn.event.levels = self.levels.of_event
            fn.censoring.fn.levels = self.levels.of_censoring
            chances = torch.zeros_like(fn.event.loc)
            if isinstance(mixture, Mismatched):
                chances = chances + mixture.logits.sigmoid() * self.rows.mismatch.doubtful
            is_false = (torch.rand_like(chances) < chances) | (torch.arange(len(self.rows)) >= self.rows.num_inputs)
            outputs = torch.where(is_false[:, None], fn.sample_background(), fn.sample())
            return {"scores": self.levels.code(outputs).long(), "is_false": is_false}

        def observe(self, codes):
            times = (self.sampler.event, self.levels.of_event), (self.sampler.censoring, self.levels.of_censoring)
            for sampler, levels in times:
                sampler.outputs.lower[:] = levels.lower.numpy()[codes] * sampler.outputs.seen
                sampler.outputs.upper[:] = levels.upper.numpy()[codes] * sampler.outputs.seen

    return Simulator()


STRONG = {"censoring_sigma": dist.Gamma(4.0, 10.0), "censoring_term_scale": dist.Gamma(4.0, 8.0)}


@pytest.mark.parametrize("layout", ["whole groups", "partial overlap", "wrong links"])
def test_the_sampler_keeps_the_programs_posterior(calibration, layout):  # noqa: F811
    priors = STRONG if layout == "whole groups" else STRONG | MANY_FALSE
    data = example(layout)
    assert qualifies(ps.LinkingModel(priors), data)
    scores, forgotten = geweke(simulator_of(calibration, data, priors), 1500, FORGETTING)
    assert {"censoring_at_random: first", "censoring_warp: size"} < set(scores)
    assert not {name: score for name, score in scores.items() if not abs(score) < 4.3}
    assert not {name: share for name, share in forgotten.items() if not share > 0.03}


def test_a_planted_bug_is_noticed(calibration):  # noqa: F811
    """An event is taken to say nothing of when follow-up would have ended."""
    simulator = simulator_of(calibration, example("whole groups"), STRONG)
    outputs = simulator.sampler.censoring.outputs

    def observe(right, codes):
        right(codes)
        outputs.lower[outputs.upper > 20] = -30.0

    simulator.observe = partial(observe, simulator.observe)
    assert max(map(abs, geweke(simulator, 300)[0].values())) > 4.3


@pytest.mark.parametrize("bug", [None, "swaps ignore the censoring", "the share at random has a wrong Jacobian"])
def test_a_bug_in_one_move_is_noticed(calibration, monkeypatch, bug):  # noqa: F811
    """Only the sources and the swaps run."""
    simulator = simulator_of(calibration, example("whole groups"), STRONG)
    sampler = simulator.sampler
    if bug == "the share at random has a wrong Jacobian":
        sampler.censoring.priors.tables[arrays.RATE] += 2 * arrays.NODES

    def only_pairs(values, sweeps, random):
        event, censoring = sampler._prepared(values)
        run(censored.source_steps(event, censoring, Stream(random)))
        if bug == "swaps ignore the censoring":
            censoring.work.source[:] = arrays.FAR
        run(censored.swap_steps(event, censoring, 4, Stream(random)))

    monkeypatch.setattr(sampler, "run", only_pairs)
    assert (np.nanmax(np.abs(list(geweke(simulator, 500)[0].values()))) > 4.3) == (bug is not None)


@pytest.mark.parametrize("end", [np.inf, 0.9], ids=["nobody censored", "one end of follow-up"])
def test_censoring_that_says_nothing_has_no_regression(end):
    times = np.random.default_rng(0).exponential(size=40)
    data = example("wrong links", y=np.column_stack([times.clip(max=end), times < end]))
    assert SurvivalLevels.of(data.y).of_censoring is None
    assert qualifies(ps.LinkingModel(), data)
