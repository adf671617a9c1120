"""The completion model's compiled moves, against enumeration of its Pyro program and by Geweke's test."""

import itertools

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from reference import frequency_p_value, seeded
from scipy import stats
from scipy.special import ndtr, ndtri, softmax

import pyro_shuffle as ps
from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.infer.mcmc.kernels.fused_completion import FusedCompletion
from pyro_shuffle.models.completion import MISSING, CompletionModel
from pyro_shuffle.models.completion_design import completion_design
from pyro_shuffle.ops.linking import completion, completion_moves
from pyro_shuffle.ops.linking.arrays import LOCALITY
from pyro_shuffle.ops.linking.completion_step import StepSampler
from pyro_shuffle.ops.linking.records import ratios_at
from pyro_shuffle.pooling.choice import WithPriors
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.points import over_points
from pyro_shuffle.program.validation import checked_target

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.DataWarning")
SIZE = 3


def people(count=36):
    """Every drawn column has few values, so that the model is exactly a distribution on those."""
    random = np.random.default_rng(0)
    table = pd.DataFrame({"site": np.arange(count) // SIZE, "age": random.normal(size=count)})
    table["clinic"] = random.choice(list("pqrs"), count)
    table["dose"] = random.permutation(np.arange(count) % 3) * 1.0
    table["ward"] = random.permutation(np.array(list("abc"))[np.arange(count) % 3])
    table["y"] = np.digitize(table["dose"] + (table["ward"] == "b") + random.normal(size=count), [0.5, 1.3, 2.1]) * 1.0
    table.loc[[1, 7, 11, 16, 20, 30], "dose"] = np.nan
    table.loc[[2, 9, 16, 25], "ward"] = None
    table.loc[[13], "y"] = np.nan
    return table


def example(design):
    table = people()
    options = {"formula": "y ~ dose * ward + age", "impute": True}
    if design == "wrong links":
        table["score"] = np.linspace(0, 1, len(table))
        table["checked"] = table.index % 5 == 4
        return ps.Data.from_linked(table, certain="checked", scores="score", output_columns="ward", **options)
    inputs = table[["site", "age", "dose", "clinic"]]
    outputs = table[["site", "ward", "y"]]
    if design == "whole groups":
        return ps.Data.from_tables(inputs, outputs, "site", **options)
    options["formula"] += " + (1 | clinic)"
    return ps.Data.from_tables(inputs.drop([3, 26]), outputs.drop([33]), "site", overlap="partial", **options)


class Case:
    """A data set's model, its kernel, and draws from its priors."""

    def __init__(self, data, count):
        model = CompletionModel()
        self.rows = model.rows(data.rows.to(torch.device("cpu")))
        with isolated(self.rows, seeded(0)):
            program = WithPriors(model, {} if self.rows.mismatch is None else {"mismatch_rate": dist.Beta(4.0, 6.0)})
            self.target = checked_target(program, self.rows)
            run = self.target.run(self.target.first_point(0.0))
            parts = [run.inverses[name](run.fns[name].sample((count,))) for name in self.target.sites]
            self.points = torch.cat([part.reshape(count, -1) for part in parts], 1)
            state = State(self.points[:1], self.rows.groups.any_matching[None])
            self.kernel = FusedCompletion.qualifying(Density(self.target), state)
        assert self.kernel is not None, "the compiled density is not the program's"
        self.design = completion_design(ps.Data.from_rows(self.rows))
        self.sampler = self.kernel.sampler
        self.vectors = self.kernel.reader.vectors(self.points)

    def values(self, draw):
        holder = self.rows.groups.any_matching.argsort().numpy()
        return self.kernel.reader.values(self.vectors[draw], holder)


def enumerated(case, point):
    """The states of the first group, and their probabilities under the program.

    A state is the output of each of its inputs, and the levels of its missing dose and its missing ward.
    """
    dose, ward = case.design.variables[:2]
    assert dose.cells[0] == 1 and ward.cells[0] == 2
    places = case.target.indices([MISSING])[[0, len(dose.cells)]]
    levels = list(itertools.product(range(3), repeat=2))
    middles = [ndtri(one.log_share[:3].exp().cumsum(0).numpy() - 0.01) for one in (dose, ward)]
    points = point.repeat(len(levels), 1)
    points[:, places] = torch.tensor([[middles[0][first], middles[1][second]] for first, second in levels])
    matchings = list(itertools.permutations(range(SIZE)))
    tables = case.rows.groups.any_matching.repeat(len(matchings), 1)
    tables[:, :SIZE] = torch.tensor(matchings)
    with isolated(case.rows, 0):
        (found,) = over_points(lambda at: {"": case.target.run(at).pairs(tables)[:, :SIZE].sum(1)}, points, 1)
    priors = np.array([float(dose.log_share[first] + ward.log_share[second]) for first, second in levels])
    support = np.array([[*matching, *both] for both in levels for matching in matchings])
    return support, softmax((found[""].numpy() + priors[:, None]).ravel())


def visited(case, values, draws=1500, thin=5):
    random = np.random.default_rng(seeded(1))
    weigher = case.sampler.weigher(values)
    states = []
    for _ in range(draws * thin):
        for cells in case.sampler.cells:
            completion_moves.redraw(weigher, cells, values.scores, values.holder, random)
        completion_moves.swap(weigher, values.holder, completion.ROUNDS, random)
        states.append([*values.holder.argsort()[:SIZE], weigher.levels[1, 0], weigher.levels[2, 1]])
    return np.array(states[thin - 1 :: thin])


def moderate_case(design):
    """At parameters under which every move matters, and none is so sharp that the states are slow to forget."""
    case = Case(example(design), 1)
    target = case.target
    with isolated(case.rows, 0):
        point = target.first_point(0.0)
    for name in target.sites:
        if name.endswith(".term_coef"):
            index = target.indices([name])
            point[index] = torch.arange(len(index), dtype=point.dtype).mul(2.3).sin().sign() * 1.2
    case.vectors = case.kernel.reader.vectors(point[None])
    return case, point


@pytest.mark.parametrize("design", ["whole groups", "partial overlap"])
def test_swaps_and_missing_cells_match_enumeration(design):
    case, point = moderate_case(design)
    support, probabilities = enumerated(case, point)
    assert frequency_p_value(visited(case, case.values(0), 1000), support, probabilities) > 1e-4


def test_imputing_without_the_output_fails_that_test(monkeypatch):
    case, point = moderate_case("whole groups")
    monkeypatch.setattr(completion_moves.Weigher, "log_weights", lambda self, inputs, *rest: np.zeros(len(inputs)))
    assert frequency_p_value(visited(case, case.values(0), 600, 3), *enumerated(case, point)) < 1e-6


def test_swapping_as_if_no_pair_were_false_fails_that_test(monkeypatch):
    case, point = moderate_case("partial overlap")
    swap = completion_moves._swap
    monkeypatch.setattr(completion_moves, "_swap", lambda *given: swap(*given[:5], 0 * given[5], *given[6:]))
    assert frequency_p_value(visited(case, case.values(0), 1500, 2), *enumerated(case, point)) < 1e-4


def test_pairs_in_a_large_group_match_enumeration(monkeypatch):
    """Above 8 rows, half of the rounds favour outputs that are near each other."""
    table = people().assign(site=lambda table: table.index // 9).dropna()
    table = table.assign(site=np.arange(len(table)) // 9)
    data = ps.Data.from_tables(table[["site", "age"]], table[["site", "dose", "y"]], "site", "y", ["age", "dose"])
    case = Case(data, 1)
    with isolated(case.rows, 0):
        point = case.target.first_point(0.0).index_fill(0, case.target.indices(["dose.term_coef", "y.term_coef"]), 1.0)
        logs = case.target.run(point).pairs(torch.arange(9)[:, None].expand(-1, len(table)))[:, :9].numpy()
    case.vectors = case.kernel.reader.vectors(point[None])
    matchings = np.array(list(itertools.permutations(range(9))))
    weights = softmax(logs[matchings, np.arange(9)].sum(1))
    exact = np.stack([np.bincount(own, weights) for own in matchings.T])

    values = case.values(0)
    weigher = case.sampler.weigher(values)
    random = np.random.default_rng(seeded(2))
    counts = np.zeros((9, 9))
    draws = 3000
    for _ in range(draws):
        completion_moves.swap(weigher, values.holder, 40, random)
        counts[values.holder[:9], np.arange(9)] += 1
    assert exact.max() > 2 / 9
    assert (np.abs(counts - draws * exact) < 4.5 * np.sqrt(draws * exact * (1 - exact)) + 2).all()


def simulate(case, values, random):
    """Draw the matching and every variable from the model, as the sampler's data. Gives which pairs are true."""
    sampler = case.sampler
    layout = sampler.layout
    sides = sampler.sides
    groups = case.rows.groups
    inputs = np.arange(len(case.rows))
    values.holder[groups.outputs.numpy()] = np.lexsort((random.random(len(inputs)), groups.of_input.numpy()))
    outputs = values.holder.argsort()
    weigher = sampler.weigher(values)
    is_false = ~sides.real | (random.random(len(inputs)) * (1 + weigher.odds) < weigher.odds)
    is_near = random.random(len(inputs)) < values.false_pairs.scalars[LOCALITY] * sides.known_group[sides.group]
    start = 0
    for place, variable in enumerate(case.design.variables):
        is_output = place >= layout.num_inputs
        rows = outputs if is_output else inputs
        owners = np.where(is_false & is_output, len(inputs) + sides.group, inputs)
        steps = np.searchsorted(layout.variable, [place, place + 1])
        shares = variable.log_share[:-1].exp().numpy()
        chances = []
        for level, share in enumerate(shares):
            sampler.levels[:, place] = level
            ratios = ratios_at(layout, weigher.regressions, sampler.levels, owners, outputs, *steps)
            if is_output and sampler.at_large is not None:
                far = ratios_at(layout, sampler.at_large, sampler.levels, inputs, outputs, *steps)
                ratios = np.where(is_false & ~is_near, far, ratios)
            chances.append(share * ratios)
        drawn = (np.cumsum(chances, 0)[:-1] < np.sum(chances, 0) * random.random(len(inputs))).sum(0)
        sampler.levels[rows, place] = drawn
        sampler.levels[variable.entry.numpy() == len(shares), place] = len(shares)
        held = sampler.levels[variable.cells.numpy(), place]
        values.scores[start : start + len(held)] = ndtri(
            shares.cumsum()[held] - shares[held] * random.random(len(held))
        )
        start += len(held)
    return ~is_false


def geweke(case, sweeps=3):
    """Each statistic's mean change over its standard error. A sweep that keeps the posterior changes no mean."""
    random = np.random.default_rng(seeded(3))
    sampler = case.sampler
    of_rows = np.empty((2, len(case.points), 3))
    for draw in range(len(case.points)):
        values = case.values(draw)
        is_true = simulate(case, values, random)
        for when in range(2):
            sampler.run(values, sweeps * when, random)
            log_ratios, right = sampler.score(values)
            true_pairs = right[sampler.sides.real].sum() if when else is_true.sum()
            of_rows[when, draw] = np.tanh(log_ratios / 3).sum(), true_pairs, ndtr(values.scores).mean()
    points = torch.stack([case.points, case.kernel.reader.points(case.vectors)]).numpy()
    points = (points - points[0].mean(0)) / points[0].std(0)
    statistics = dict(zip(["fit", "true pairs", "scores"], np.moveaxis(of_rows, 2, 0), strict=True))
    for name in case.target.sites.keys() - {MISSING}:
        entries = points[..., case.target.indices([name]).numpy()]
        statistics[f"{name}: last"] = np.tanh(entries[..., -1])
        statistics[f"{name}: size"] = np.tanh(entries**2 / 2).mean(2)
    changing = {name: pair for name, pair in statistics.items() if np.ptp(pair[1] - pair[0]) > 1e-9}
    assert statistics.keys() - changing.keys() <= {"true pairs"}
    return {name: stats.ttest_rel(after, before).statistic for name, (before, after) in changing.items()}


@pytest.mark.parametrize("design", ["partial overlap", "wrong links"])
def test_a_whole_sweep_keeps_the_posterior(design):
    scores = geweke(Case(example(design), 600))
    assert not {name: score for name, score in scores.items() if not abs(score) < 4.5}


def test_fitting_the_regressions_to_false_pairs_fails_that_test(monkeypatch):
    fill = StepSampler.fill

    def counting_every_row(self, layout, entries, columns, counted, near):
        fill(self, layout, entries, columns, np.ones_like(counted), near)

    monkeypatch.setattr(StepSampler, "fill", counting_every_row)
    assert max(map(abs, geweke(Case(example("wrong links"), 300)).values())) > 5


def test_the_program_samples_what_it_scores():
    case, point = moderate_case("partial overlap")
    with isolated(case.rows, seeded(4)):
        fn = of_true_pairs(case.target.run(point, case.rows.take(torch.tensor([4]))).fn)
        support = torch.cartesian_prod(*(variable.values for variable in case.design.outputs))
        for sample, log_prob in ((fn.sample, fn.log_prob), (fn.sample_background, fn.background_log_prob)):
            probabilities = (log_prob(support[:, None]) - fn.of_inputs).exp()[:, 0].numpy()
            assert probabilities.sum() == pytest.approx(1, abs=1e-3)
            assert frequency_p_value(sample((5000,))[:, 0].numpy(), support.numpy(), probabilities) > 1e-4
