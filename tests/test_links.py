"""The samplers of links among a linker's candidate pairs, against enumeration."""

import inspect
import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from reference import array, fit, seeded
from scipy import stats

import pyro_shuffle as ps
from pyro_shuffle.data.candidates import Candidates
from pyro_shuffle.infer.mcmc import candidates as in_turn
from pyro_shuffle.matching import links
from pyro_shuffle.matching.links import Calibration, Graph, Offer
from pyro_shuffle.ops import links as loops
from pyro_shuffle.ops.linking import given_links

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")  # the data are tiny

CALIBRATION = Calibration(0.5, 1.2, 0.1)
# Seven outputs in one component, which is more than a block holds; and components that each fit in one.
TANGLED = [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (2, 2), (2, 3), (3, 3), (3, 4), (4, 3), (4, 4), (4, 5), (5, 5)]
TANGLED += [(5, 6), (5, 0), (0, 5), (2, 6), (3, 1), (1, 4)]
APART = [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (2, 2), (2, 3), (3, 0), (4, 4), (5, 4), (6, 5)]


def enumerated(inputs, outputs):
    """(sets, pairs): whether each one-to-one set of links has each pair."""
    sets = [[]]
    for pair, (row, output) in enumerate(zip(inputs, outputs, strict=True)):
        sets += [[*old, pair] for old in sets if row not in inputs[old] and output not in outputs[old]]
    return np.array([np.isin(np.arange(len(inputs)), one) for one in sets], float)


def graph_case(pairs):
    random = np.random.default_rng(0)
    inputs, outputs = np.array(pairs).T
    candidates = Candidates.of(inputs, outputs, random.normal(-0.5, 2, len(pairs)), (7, 7))
    return candidates, np.exp(random.normal(size=len(pairs)))


def worst_error(count=6000):
    """Of the chance of each link and of each two together, in Monte Carlo errors."""
    candidates, ratios = graph_case(TANGLED)
    sets = enumerated(candidates.inputs, candidates.outputs)
    weights = np.exp(sets @ (0.5 + 1.2 * candidates.log_odds + np.log(0.9 * ratios + 0.1)))
    expected = sets.T * (weights / weights.sum()) @ sets

    graph = Graph(candidates)
    assert not graph.sums_exactly
    random = np.random.default_rng(seeded(0))
    held = graph.first_links(CALIBRATION, np.ones(len(ratios), bool), random)
    draws = np.zeros((count, len(ratios)))
    for draw in draws:
        offer = Offer(graph, held, CALIBRATION, random)
        held = offer.pairs[offer.move(CALIBRATION, ratios[offer.pairs], random)]
        draw[held] = 1
    batches = draws.reshape(30, -1, len(ratios))
    means = batches.transpose(0, 2, 1) @ batches / batches.shape[1]
    if means[:, expected == 0].any():
        return math.inf
    errors = np.sqrt(means.var(0, ddof=1) / len(means) + (expected + 1 / count) / count)
    return (np.abs(means.mean(0) - expected) / errors).max()


@pytest.mark.parametrize("left_out", ["draw_blocks", "metropolis", None])
def test_each_move_matches_enumeration(left_out, monkeypatch):
    if left_out:
        monkeypatch.setattr(loops, left_out, lambda *arguments: None)
    assert worst_error() < 4.5


def test_offering_few_of_the_unlikely_pairs_changes_nothing(monkeypatch):
    monkeypatch.setattr(links, "FEW_PAIRS", 0)
    monkeypatch.setattr(links, "_OFFERED", 0.5)
    assert worst_error() < 4.5
    weights = links._weights
    monkeypatch.setattr(links, "_weights", lambda *given: weights(*given[:3], 0.0))
    assert worst_error(1500) > 6


@pytest.mark.parametrize(
    ("move", "other", "right", "wrong"),
    [
        ("metropolis", "draw_blocks", " * (weights[second] if second >= 0 else 1.0)", ""),
        ("draw_blocks", "metropolis", "bit] * weights[edge]", "bit] * min(weights[edge], 1.0)"),
    ],
)
def test_a_planted_bug_in_a_move_fails(move, other, right, wrong, monkeypatch):
    source = inspect.getsource(getattr(loops, move).py_func).replace("@_compiled\n", "")
    assert right in source
    names = dict(vars(loops))
    exec(source.replace(right, wrong), names)
    monkeypatch.setattr(loops, move, names[move])
    monkeypatch.setattr(loops, other, lambda *arguments: None)
    assert worst_error(1500) > 6


def test_the_evidence_of_small_components_is_their_likelihood():
    candidates, ratios = graph_case(APART)
    sets = enumerated(candidates.inputs, candidates.outputs)
    graph = Graph(candidates)
    assert graph.sums_exactly
    offer = Offer(graph, candidates.likeliest, CALIBRATION, np.random.default_rng(0))
    for shift, power, rate in (CALIBRATION, (-2.0, 0.3, 0.0), (30.0, 2.0, 0.5)):
        prior = np.exp(sets @ (shift + power * candidates.log_odds))
        expected = np.log(prior @ np.exp(sets @ np.log((1 - rate) * ratios + rate)) / prior.sum())
        assert offer.evidence(ratios[offer.pairs])(Calibration(shift, power, rate)) == pytest.approx(expected)


def test_outputs_that_say_nothing_give_no_evidence_on_any_graph():
    candidates, ratios = graph_case(TANGLED)
    offer = Offer(Graph(candidates), candidates.likeliest, CALIBRATION, np.random.default_rng(0))
    assert offer.evidence(np.ones(len(ratios)))(Calibration(3.0, 0.2, 0.3)) == pytest.approx(0, abs=1e-12)


def line(data):
    coef = pyro.sample("coef", dist.Normal(data.x.new_tensor(1.0), 0.4))
    priors = {"odds_shift": dist.Normal(0.0, 1.5), "odds_power": dist.LogNormal(0.0, 0.5)}
    priors["mismatch_rate"] = dist.Beta(2.0, 8.0)
    return ps.shuffled("y", dist.Normal(coef * data.x[:, 0], 0.5), data, priors=priors)


def errors_of_a_fit(device, draws):
    """Of the sites' means and the links' probabilities, against enumeration on a grid, in Monte Carlo errors."""
    x = np.array([-1.5, -0.4, 0.3, 1.1, 2.0, -2.0, 0.9])
    y = np.array([-0.2, -1.7, 0.6, 2.5, 1.6, -1.9])
    inputs, outputs = np.array(APART).T
    log_odds = np.random.default_rng(1).normal(0.5, 1.5, len(APART))
    pairs = pd.DataFrame({"input": inputs, "output": outputs, "score": log_odds})
    tables = pd.DataFrame({"x": x}), pd.DataFrame({"y": y})
    data = ps.Data.from_pairs(*tables, pairs, ("input", "output"), log_odds="score", target="y")

    def nodes(prior, count):
        return prior.ppf((np.arange(count) + 0.5) / count)

    coef, shift, power, rate = np.meshgrid(
        nodes(stats.norm(1, 0.4), 24),
        nodes(stats.norm(0, 1.5), 24),
        nodes(stats.lognorm(0.5), 16),
        nodes(stats.beta(2, 8), 12),
        sparse=True,
    )
    sets = enumerated(inputs, outputs)
    background = np.exp(array(data.rows.outputs.background))[outputs]
    true = (1 - rate[..., None]) * stats.norm.pdf(y[outputs], coef[..., None] * x[inputs], 0.5) / background
    prior = np.exp((shift[..., None] + power[..., None] * log_odds) @ sets.T)
    joint = prior / prior.sum(-1, keepdims=True) * np.exp(np.log(true + rate[..., None]) @ sets.T)
    joint /= joint.sum()
    means = [(joint.sum(-1) * site).sum() for site in (coef, shift, power, rate)]
    chances = (joint @ sets * true / (true + rate[..., None])).sum((0, 1, 2, 3))

    result = fit(line, data, ps.MCMC(draws, 50, thin=1), device)
    assert all(step.exact for step in result.plan.steps)
    summary = result.summary().loc[["coef", "odds_shift", "odds_power", "mismatch_rate"]]
    found = pairs.merge(result.matches().dropna(), "left")["probability"].fillna(0)
    of_sites = (summary["mean"] - means) / (summary["sd"] / np.sqrt(summary["ess"]))
    return np.abs([*of_sites, *(found - chances) / np.sqrt(chances * (1 - chances) / (2 * draws))])


@pytest.mark.parametrize("scored_together", [100, 0])
def test_a_fit_matches_enumeration(scored_together, device, monkeypatch):
    monkeypatch.setattr(in_turn, "_SCORED_TOGETHER", scored_together)
    assert errors_of_a_fit(device, 500 if scored_together else 150).max() < 4.5


def test_a_fit_without_the_normaliser_of_the_prior_fails(device, monkeypatch):
    def unnormalised(offer, ratios):
        def log_sum(calibration):
            weights = np.exp(calibration.shift + calibration.power * offer._log_odds)
            return loops.log_block_sums(offer._edges, weights * calibration.likelihoods(ratios))

        return log_sum

    monkeypatch.setattr(Offer, "evidence", unnormalised)
    assert errors_of_a_fit(device, 40).max() > 6


def twins(count=40):
    """Each two inputs have two outputs, and the linker cannot tell them apart."""
    random = np.random.default_rng(0)
    x = random.normal(size=count)
    inputs = np.repeat(np.arange(count), 2)
    pairs = pd.DataFrame({"input": inputs, "output": inputs ^ np.tile([0, 1], count), "probability": 0.8})
    tables = pd.DataFrame({"x": x}), pd.DataFrame({"y": random.normal(x, 0.7).round(1)})
    return ps.Data.from_pairs(*tables, pairs, ("input", "output"), target="y")


def test_the_fused_sweep_agrees_with_the_general_one_and_a_planted_bug_does_not(cpu, monkeypatch):
    model = ps.LinkingModel(priors={"odds_power": 1.0})
    sites = ["slopes", "sigma", "intercept", "odds_shift", "mismatch_rate"]
    general = fit(model, twins(), ps.MCMC(120, 60, thin=1, kernels=[ps.kernels.HMC(max_steps=8)]), cpu).summary(
        sites=sites
    )

    def worst(draws):
        result = fit(model, twins(), ps.MCMC(draws), cpu)
        assert "fused" in str(result.plan)
        fused = result.summary(sites=sites)
        variances = sum(summary["sd"] ** 2 / summary["ess"] for summary in (fused, general))
        return ((fused["mean"] - general["mean"]).abs() / np.sqrt(variances)).max()

    assert worst(100) < 4.5
    hold = given_links._Time.hold
    monkeypatch.setattr(given_links._Time, "hold", lambda time, table: hold(time, table[::-1]))
    assert worst(40) > 6
