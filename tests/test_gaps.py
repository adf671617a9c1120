"""Groups whose effects make their means point against the slopes, which the gaps between their outputs still tell."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from reference import fit, on_device, seeded

import pyro_shuffle as ps
from pyro_shuffle.engines.completion import CompletionEngine
from pyro_shuffle.engines.general import GeneralEngine
from pyro_shuffle.matching.gaps import slopes_from_gaps
from pyro_shuffle.models.completion import CompletionModel
from pyro_shuffle.program.density import Density
from pyro_shuffle.program.isolation import isolated, own_stream
from pyro_shuffle.program.target import Target

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")  # the chains are short
SLOPES = np.array([0.6, -0.3])


def misleading(sizes, seed=0):
    """x, each row's true predictor, and the groups. The groups' means follow minus twice the slopes."""
    rng = np.random.default_rng(seed)
    groups = np.arange(len(sizes)).repeat(sizes)
    x = rng.normal(size=(len(groups), 2))
    effects = rng.normal(size=len(sizes)) - 3 * np.bincount(groups, x @ SLOPES) / sizes
    return x, 3 + x @ SLOPES + effects[groups], groups, rng


def shuffled(y, groups, rng):
    return y[np.lexsort((rng.random(len(y)), groups))].astype(float)


def test_the_gaps_tell_the_slopes_whatever_the_units_and_the_incomplete_groups():
    x, eta, groups, rng = misleading(np.arange(120) % 20 + 1)
    y = shuffled(np.exp(rng.normal(eta, 0.2)), groups, rng)
    y[::97] = np.nan
    units = np.array([1e-4, 1e5])
    found = slopes_from_gaps(ps.Data(np.c_[1e9 + x * units, groups / 7], y, groups).rows).numpy()
    assert found[2] == pytest.approx(0, abs=1e-9)
    direction = found[:2] * units
    np.testing.assert_allclose(direction / np.linalg.norm(direction), SLOPES / np.linalg.norm(SLOPES), atol=0.06)


def test_they_tell_nothing_of_a_sign_in_pairs_or_if_only_the_shapes_agree():
    x, eta, groups, rng = misleading(np.full(500, 2))
    assert slopes_from_gaps(ps.Data(x, shuffled(eta, groups, rng), groups).rows) is None
    groups = np.arange(2000) // 10
    skewed = rng.exponential(size=(2000, 3))
    unrelated = skewed[:, 2] + 3 * rng.normal(size=200)[groups]
    assert slopes_from_gaps(ps.Data(skewed[:, :2], unrelated, groups).rows) is None


def test_nor_if_a_binary_output_is_common_where_an_unrelated_input_is():
    rng = np.random.default_rng(0)
    groups = np.arange(2400) // 24
    x, y = rng.normal(size=(2, 2400)) + rng.normal(size=100)[groups] > 0
    assert slopes_from_gaps(ps.Data(1.0 * x[:, None], 1.0 * y, groups).rows) is None


def own_poisson(data):
    coef = pyro.sample("coef", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    with pyro.plate("levels", data.num_groups):
        level = pyro.sample("level", dist.Normal(3.0, 1.0))
    ps.shuffled("y", dist.Poisson((data.x @ coef + level[data.groups]).exp()), data)


def test_a_users_counts_with_an_intercept_for_each_group_find_the_slopes(device, monkeypatch):
    monkeypatch.setattr(GeneralEngine, "may_have_modes", lambda *_: False)  # a search cannot move so many levels
    x, eta, groups, rng = misleading(np.full(80, 16))
    data = on_device(device, x, shuffled(rng.poisson(np.exp(eta)), groups, rng), groups)
    means = fit(own_poisson, data, ps.MCMC(20, 20), device).posterior["coef"].mean(1)
    assert abs(means - SLOPES).max() < 0.05


def two_tables(missing=0):
    x, eta, groups, rng = misleading(np.full(120, 16))
    x[:missing, 1] = np.nan
    inputs = pd.DataFrame(x, columns=["a", "b"]).assign(g=groups)
    outputs = pd.DataFrame({"y": shuffled(rng.normal(eta, 0.25), groups, rng), "g": groups})
    return ps.Data.from_tables(inputs, outputs, by="g", formula="y ~ a + b + (1 | g)", impute=missing > 0)


@pytest.mark.parametrize("linking", ["joint", None])
def test_so_does_a_formula(linking, cpu):
    means = fit(ps.ShuffledRegression(), two_tables(), ps.MCMC(10, 5), cpu, linking=linking).posterior["coef"].mean(1)
    assert abs(means - SLOPES).max() < 0.05


def test_so_does_the_start_of_the_model_that_draws_missing_values(cpu):
    data = two_tables(missing=3)
    model = CompletionModel()
    rows = model.rows(data.rows)
    with isolated(rows, seeded(0)):
        start = CompletionEngine().first_state(Density(Target.unchecked(model, rows)), 2, own_stream(rows, 0), True)
    signal = (rows.x.numpy() @ SLOPES).reshape(-1, 16)
    for y in rows.y[start.matching].numpy().reshape(2, -1, 16):
        assert np.mean([np.corrcoef(pair)[0, 1] for pair in zip(signal, y, strict=True)]) > 0.8
