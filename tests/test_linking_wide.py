"""The linking model on wide data: coefficients that are drawn one at a time, and categories with many levels."""

import numpy as np
import pytest
import torch
from reference import fit, seeded
from test_linking_model import MANY_FALSE, calibration, geweke, qualifies  # noqa: F401

import pyro_shuffle as ps
from pyro_shuffle.infer.mcmc.kernels import fused_linking
from pyro_shuffle.models.linking_design import linking_design

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning", "ignore::pyro_shuffle.DataWarning")


def leaving_out_the_typical_terms(sampler):
    sampler.inputs.single_terms[:, len(sampler.inputs.group) :] = 0.0


def with_a_narrower_prior(sampler):
    sampler.priors.single_sd[:] *= 0.8


@pytest.mark.parametrize("plant", [None, leaving_out_the_typical_terms, with_a_narrower_prior])
def test_single_draws_keep_the_programs_posterior(calibration, monkeypatch, plant):  # noqa: F811
    """Two terms have both kinds of coefficient, and one has only single ones. The groups differ much in the first."""
    monkeypatch.setattr(fused_linking, "single_columns", lambda design, run: np.array([0, 2, 4, 6, 7, 8, 9]))
    data = calibration.example("partial overlap", 10, 4)
    assert qualifies(ps.LinkingModel(MANY_FALSE), data)
    simulator = calibration.Simulator(data, MANY_FALSE)
    if plant is not None:
        plant(simulator.sampler)
    scores, forgotten = geweke(simulator, 1200)
    assert (max(map(abs, scores.values())) > 4.3) == (plant is not None)
    assert min(forgotten.values()) > 0.03


def test_a_wide_design_keeps_the_columns_that_move_together_in_the_joint_draw():
    random = np.random.default_rng(seeded(0))
    groups = np.arange(600) // 50
    x = random.normal(size=(600, 40))
    x[:, 1] = x[:, 0] + 0.01 * x[:, 1]
    x[:, 2] += 3 * np.linspace(-1, 1, 12)[groups]
    data = ps.Data(x, random.normal(x[:, 3]), groups)
    result = fit(ps.LinkingModel(), data, ps.MCMC(1, 1, 2), "cpu")
    assert "fused" in str(result.plan)
    target = result.fit.target
    design = linking_design(ps.Data.from_rows(target.rows))
    singles = fused_linking.single_columns(design, target.run(target.first_point(0.0)))
    assert set(range(40)) - set(singles) == {0, 1, 2}


@pytest.mark.parametrize(
    ("size", "numbers", "levels", "effects"),
    [(4, 2, 60, [60]), (4, 0, 60, [60]), (4, 2, 50, []), (1, 2, 60, [60])],
)
def test_a_large_category_becomes_an_effect(size, numbers, levels, effects):
    random = np.random.default_rng(0)
    level = random.permutation(240) % levels
    x = np.column_stack([random.normal(size=(240, numbers)), np.eye(levels)[level, 1:]])
    data = ps.Data(x, random.normal(size=240), np.arange(240) // size)
    design = linking_design(ps.Data.from_rows(data.rows.to(torch.device("cpu"))))
    assert [effect.num_levels for effect in design.effects] == effects
    assert all(np.array_equal(effect.level, level) for effect in design.effects)
    assert len(design.slopes) == (numbers if effects else x.shape[1])
    assert qualifies(ps.LinkingModel(), data)


def test_a_large_category_does_not_shrink_the_other_slopes():
    """It would if all the columns shared one scale."""
    random = np.random.default_rng(seeded(0))
    level = random.permutation(1200) % 300
    x = random.normal(size=1200)
    y = random.permuted(random.normal(x + 0.5 * random.normal(size=300)[level], 0.6).reshape(-1, 4), axis=1).ravel()
    data = ps.Data(np.column_stack([x, np.eye(300)[level, 1:]]), y, np.arange(1200) // 4)
    slopes = fit(ps.LinkingModel(), data, ps.MCMC(10, 5, 2), "cpu").posterior["slopes"]
    assert slopes[..., 0].mean() == pytest.approx(1 / y.std(), abs=0.12)
