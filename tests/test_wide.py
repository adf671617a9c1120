"""Wide data: coefficients that are drawn one at a time, categories with many levels, and sparse columns."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from quadrature import assert_means, sample
from reference import fit, on_device, seeded
from scipy import special, stats
from test_linking_model import MANY_FALSE, calibration, geweke, qualifies  # noqa: F401

import pyro_shuffle as ps
from pyro_shuffle.infer.mcmc.convergence import rhat_and_ess
from pyro_shuffle.infer.mcmc.kernels import fused_linear, fused_linking
from pyro_shuffle.models.linking_design import linking_design
from pyro_shuffle.ops import _line_numba
from pyro_shuffle.ops._sparse_numba import SparseColumns, add_sparse, sparse_products
from pyro_shuffle.program.graph import record
from pyro_shuffle.program.lowering import lowered
from pyro_shuffle.program.sparse import sparse_product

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
    scores, forgotten = geweke(simulator, 2400 if plant is leaving_out_the_typical_terms else 1200)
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


def test_sparse_products_are_the_dense_ones():
    random = np.random.default_rng(seeded(0))
    x = random.normal(size=(20, 1)) + random.normal(size=(20, 500)) * (random.random((20, 500)) < 0.05)
    values, coefficients, sums = random.normal(size=500), random.normal(size=20), np.empty(20)
    sparse_products(SparseColumns.of(x), values, sums)
    np.testing.assert_allclose(sums, x @ values, atol=1e-10)
    expected = values + coefficients @ x
    add_sparse(SparseColumns.of(x), coefficients, values)
    np.testing.assert_allclose(values, expected, atol=1e-10)


def with_larger_departures(design):
    return design._replace(sparse=design.sparse._replace(departures=1.05 * design.sparse.departures))


def with_stronger_own_priors(design):
    return design._replace(own_priors=3 * design.own_priors)


def with_a_wrong_share(design):
    diagonal = design.diagonal.copy()
    diagonal[-2] = diagonal[-2] ** 4
    return design._replace(diagonal=diagonal)


@pytest.mark.parametrize(
    ("rows", "plant"),
    [(120, None), (120, with_larger_departures), (120, with_stronger_own_priors), (48, None), (48, with_a_wrong_share)],
)
def test_a_line_with_a_category_follows_quadrature(monkeypatch, rows, plant):
    """With 120 rows most draws are of one coefficient at a time. With 48, sigma is drawn with them all summed out."""
    random = np.random.default_rng(seeded(0))
    x = np.column_stack([random.normal(size=rows), np.eye(30)[np.arange(rows) % 30, 1:]])
    y = random.normal(x @ random.normal(0, 0.5, 30), 0.5)
    sweep = _line_numba.sweep

    def three_sweeps(values, before, design, levels, layout, pace, *rest):
        assert len(design.sparse.usual) and design.own_priors.size == 62 * (rows == 120)
        pace = pace._replace(sweeps=3, relaxation=-0.3, fresh=3)
        return sweep(values, before, plant(design) if plant else design, levels, layout, pace, *rest)

    monkeypatch.setattr(_line_numba, "sweep", three_sweeps)
    monkeypatch.setattr(fused_linear, "_MANY_COEFFICIENTS", 0 if rows == 120 else 100)
    data = ps.Data(x, y, np.arange(rows))
    model = ps.ShuffledRegression(priors={"coef": dist.Normal(0.1, 0.5), "sigma": dist.HalfNormal(1.0)})
    result = fit(model, data, ps.MCMC(500, 20, thin=1), "cpu")

    design = np.column_stack([x - x.mean(0), np.ones(rows)])
    centre = np.append(np.full(30, 0.1), y.mean())
    crossed = np.append(np.full(30, 0.5**2), (2.5 * y.std()) ** 2)[:, None] * design.T
    sizes, axes = np.linalg.eigh(design @ crossed)
    along = (y - design @ centre) @ axes
    sigmas = np.linspace(0.001, 3, 1500)
    variances = sizes + sigmas[:, None] ** 2
    weights = special.softmax(-(np.log(variances) + along**2 / variances).sum(1) / 2 - sigmas**2 / 2)
    gains = (crossed @ axes)[:30]
    means = centre[:30] + along / variances @ gains.T
    squares = means**2 + 0.5**2 - 1 / variances @ (gains**2).T
    expected = weights @ np.column_stack([means, squares, sigmas, sigmas**2])

    coef, sigma = result.posterior["coef"], result.posterior["sigma"][..., None]
    draws = np.concatenate([coef, coef**2, sigma, sigma**2], 2)
    errors = (draws.mean((0, 1)) - expected) / draws.std((0, 1)) * np.sqrt(rhat_and_ess(draws)[1].clip(max=2000))
    assert (np.abs(errors).max() > 5) == (plant is not None)


@pytest.mark.parametrize("share", [0.01, 0.5])
def test_a_recorded_product_with_a_sparse_constant_is_the_dense_one(share):
    x = torch.randn(900, 300, dtype=torch.float64) * (torch.rand(900, 300) < share)

    def products(vector, batch):
        means = batch @ x.T
        return x @ vector, means, x @ batch.T, means @ x

    arguments = [torch.randn(shape, dtype=torch.float64) for shape in ((300,), (4, 300))]
    recording = record(products, tuple(map(torch.zeros_like, arguments)))
    nodes = recording.graph.nodes
    constants = {node: getattr(recording.constants, node.target) for node in nodes if node.op == "get_attr"}
    assert sum(sparse_product(node, constants) is not None for node in nodes) == 4 * (share < 0.1)
    torch.testing.assert_close(lowered(recording)(*arguments), products(*arguments))


@pytest.mark.parametrize("kernels", ["fused", "general"])
def test_more_coefficients_than_rows_are_no_exact_function(kernels, device, request):
    if kernels == "general":
        request.getfixturevalue("unfused")
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10, 14))
    y = rng.normal(x @ rng.normal(0, 0.2, 14), 1.0)

    def model(data):
        coef = pyro.sample("coef", dist.Normal(0.0, 0.2).expand([14]).to_event(1))
        ps.shuffled("y", dist.Normal(data.x @ coef, pyro.sample("sigma", dist.HalfNormal(1.0))), data)

    grid = np.linspace(0.005, 5, 500)
    densities = [stats.multivariate_normal.logpdf(y, cov=0.04 * x @ x.T + sigma**2 * np.eye(10)) for sigma in grid]
    draws = sample(model, on_device(device, x, y, np.arange(10)), device, chains=16, warmup=100).posterior["sigma"]
    assert_means(draws, special.softmax(densities - grid**2 / 2) @ grid, precision=0.06)
