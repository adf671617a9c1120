"""The linking model under a formula's group effects and survey weights."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from test_linking_model import FORGETTING, MANY_FALSE, calibration, geweke, qualifies  # noqa: F401 - a fixture

import pyro_shuffle as ps
from pyro_shuffle.diagnostics import misfit
from pyro_shuffle.models.linking_design import linking_design
from pyro_shuffle.ops._bundles_numba import Stream
from pyro_shuffle.ops._steps_numba import run
from pyro_shuffle.ops.linking import effects as moves
from pyro_shuffle.ops.linking import pairs
from pyro_shuffle.ops.linking.scores import draw_tied_scores

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning", "ignore::pyro_shuffle.DataWarning")
STRONG = {"level_scale": dist.Gamma(3.0, 4.0)}
OWN_LEAN = MANY_FALSE | {"level_lean": dist.Normal(0.4, 0.5)}


def patients(groups=10, size=4, clinics=5):
    random = np.random.default_rng(0)
    site = np.repeat(np.arange(groups), size)
    table = pd.DataFrame({"site": site + 0.5, "district": site // 3, "clinic": random.permutation(len(site)) % clinics})
    return table.assign(age=random.normal(50 + site, 10), dose=table.clinic % 3 * 1.5, y=random.normal(size=len(site)))


def as_data(table, formula, layout="whole groups", **options):
    if layout == "wrong links":
        return ps.Data.from_linked(table, formula=formula, by="site", **options)
    people = table.drop(columns="y")
    answers = table[["site", "y"]]
    if layout == "whole groups":
        return ps.Data.from_tables(people, answers, by="site", formula=formula, **options)
    return ps.Data.from_tables(people[6:], answers[:-1], by="site", formula=formula, overlap="partial", **options)


NESTED = "y ~ age + dose + (1 + age | clinic) + (1 | district)"
BY_THE_KEY = "y ~ age + dose + (1 + age + dose | site)"


@pytest.mark.parametrize(
    ("formula", "layout"),
    [(NESTED, "partial overlap"), (BY_THE_KEY, "whole groups"), ("y ~ age + (1 + age | district)", "wrong links")],
)
def test_the_sampler_keeps_the_programs_posterior(calibration, formula, layout):  # noqa: F811
    priors = {"whole groups": STRONG, "partial overlap": STRONG | MANY_FALSE, "wrong links": OWN_LEAN}[layout]
    data = as_data(patients(), formula, layout)
    assert qualifies(ps.LinkingModel(priors), data)
    scores, forgotten = geweke(calibration.Simulator(data, priors), 2000, FORGETTING)
    assert {"level_scale: size", "level_effect: first", "level_lean: size"} < set(scores)
    assert not {name: score for name, score in scores.items() if not abs(score) < 4.3}
    assert not {name: share for name, share in forgotten.items() if not share > 0.03}


def strangers_without_their_district(effects):
    effects.of_groups[:] = False


def leaning_on_an_unfinished_leader(effects):
    effects.followers[:] = effects.followers[::-1].copy()
    effects.leaders[:] = effects.leaders[::-1].copy()


@pytest.mark.parametrize(
    ("formula", "plant", "chains"),
    [(NESTED, strangers_without_their_district, 2500), (BY_THE_KEY, leaning_on_an_unfinished_leader, 300)],
)
def test_a_planted_bug_is_noticed(calibration, formula, plant, chains):  # noqa: F811
    simulator = calibration.Simulator(as_data(patients(), formula, "partial overlap"), STRONG | MANY_FALSE)
    plant(simulator.sampler.effects)
    assert max(map(abs, geweke(simulator, chains)[0].values())) > 4.3


def without_making_up(step):
    effects = step[1].values.level_effect
    before = effects.copy()
    run([step])
    effects[:] = before


def as_if_nothing_leaned(step):
    loop, chain, effects, *rest = step
    run([(loop, chain, replace(effects, leaders=effects.leaders[:0]), *rest)])


@pytest.mark.parametrize(
    ("move", "plant", "chains"),
    [("", None, 500), ("_shift", without_making_up, 1200), ("_draw_effect", as_if_nothing_leaned, 100)],
)
def test_a_bug_in_one_move_is_noticed(calibration, monkeypatch, move, plant, chains):  # noqa: F811
    """Only the effects' steps run."""
    simulator = calibration.Simulator(as_data(patients(), BY_THE_KEY), STRONG)
    sampler = simulator.sampler

    def only_effects(values, sweeps, random):
        chain, random = sampler.prepare(values), Stream(random)
        run(
            [
                (pairs.compute_ratios, chain, False),
                (pairs.draw_sources, chain, random),
                (draw_tied_scores, chain, random),
            ]
        )
        for step in moves.effect_steps(chain, sampler.effects, random):
            plant(step) if step[0].__name__ == move else run([step])

    monkeypatch.setattr(sampler, "run", only_effects)
    assert (np.nanmax(np.abs(list(geweke(simulator, chains)[0].values()))) > 4.3) == (plant is not None)


@pytest.mark.parametrize(
    ("formula", "layout", "expected"),
    [
        (NESTED, "whole groups", ["1 | clinic", "age | clinic", "1 | district"]),
        ("y ~ age + (1 + age | site)", "wrong links", ["age | site"]),
        ("y ~ age + (0 + age | clinic)", "whole groups", ["1 | clinic", "age | clinic"]),
        ("y ~ age + (1 | clinic) + (0 + age | clinic)", "whole groups", ["1 | clinic", "age | clinic_2"]),
        ("y ~ 1 + (1 | clinic)", "whole groups", ["1 | clinic"]),
    ],
)
def test_a_formulas_groupings_become_effects_and_no_dense_terms(formula, layout, expected):
    data = as_data(patients(), formula, layout)
    design = linking_design(data)
    assert [effect.name for effect in design.effects] == expected
    groupings = {name for group in data.rows.names.design.groups for name in (*group.by, group.level_extra)}
    assert not groupings & set(design.term_names)
    assert qualifies(ps.LinkingModel(), data)


def test_survey_weights_enter_by_their_logarithms():
    table = patients(30).assign(w=np.random.default_rng(1).lognormal(0, 2, 120))
    rows = as_data(table, "y ~ age", weights="w").rows
    for view in (rows, rows.unweighted()):
        design = linking_design(ps.Data.from_rows(view.to(torch.device("cpu"))))
        column = int((design.term == design.term_names.index(rows.names.weights)).nonzero()[0])
        assert np.corrcoef(design.row_terms[:, column], np.log(table.w))[0, 1] == pytest.approx(1)


@pytest.mark.parametrize(("steepness", "copies", "fails"), [(1.0, 3, False), (1.0, 1, True), (0.5, 3, True)])
def test_effects_that_are_shrunk_are_no_misfit(steepness, copies, fails):
    """Each group has an effect of its own, with its conjugate posterior. With 1 copy no allowance can be made."""
    random = np.random.default_rng(0)
    x = random.normal(size=1000)
    y = random.normal(x + random.normal(0, 0.5, 1000))
    effects = random.normal(0.2 * (y - steepness * x), 0.2**0.5, (100, 1000))
    simulated = random.normal(steepness * x + effects.repeat(3, 0))
    replicates = misfit.Replicates(y[:, None], simulated[..., None], x[:, None], np.arange(1000), copies=copies)
    assert misfit.checks(replicates).loc["slope of group means on their predictions", "fails"] == fails
