"""The zoo's models with latent factors, against the truth that simulated their data."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import pyro_shuffle as ps

FOLDER = Path(__file__).parents[1] / "models"

# The chains are too short for R-hat and the effective sample size.
pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")


@pytest.fixture
def run_script(device, monkeypatch, capsys):
    """Runs a model as a script, with shorter chains. Gives its names and its result."""
    fit = ps.fit

    def run(name, method):
        results = []

        def short_fit(model, data, **options):
            assert options["device"] == str(device)
            results.append(fit(model, data, method, **options))
            return results[-1]

        monkeypatch.setattr(ps, "fit", short_fit)
        monkeypatch.setattr("sys.argv", [name, "--device", str(device)])
        names = runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
        printed = capsys.readouterr().out
        assert all(word in printed for word in ("lower", "upper", "truth"))
        assert not {finding.code for finding in results[0].diagnose()} & {"misfit", "truncation"}
        return SimpleNamespace(**names), results[0]

    return run


def assert_near(draws, truth, sds=4):
    np.testing.assert_array_less(abs(draws.mean((0, 1)) - truth), sds * draws.std((0, 1)))


def assert_usage(found, truth, rows):
    np.testing.assert_array_less(abs(found - truth), 4 * np.sqrt(truth * (1 - truth) / rows))


def test_ncfr_finds_the_factors_and_imputes(run_script):
    program, result = run_script("ncfr", ps.MCMC(draws=60, warmup=62, chains=2, thin=1))
    data, truth = program.simulate()
    assert np.median(result.posterior["num_factors"]) == len(program.USAGE)
    factors = program.compare(result, truth)
    assert factors["cosine"].min() > 0.98
    assert_usage(factors["usage"], program.USAGE, len(data))
    assert_near(result.posterior["sigma"], program.SIGMA, sds=5)
    assert_near(result.posterior["coef"], truth["coef"], sds=5)
    assert np.linalg.norm(result.posterior["coef"].mean((0, 1)) - truth["coef"]) < np.linalg.norm(truth["coef"]) / 3

    errors, missing = result.impute() - truth["y"], data.y.isnan().numpy()
    np.testing.assert_allclose(errors[~missing], 0, atol=1e-6)
    assert 0.8 * program.SIGMA < np.sqrt(np.mean(errors[missing] ** 2)) < 1.3 * program.SIGMA


def test_sparse_ncfr_finds_which_outputs_each_factor_moves(run_script):
    program, result = run_script("ncfr_sparse", ps.MCMC(draws=50, warmup=62, chains=2, thin=1))
    assert_near(result.posterior["loading_share"], np.mean(program.LOADINGS != 0))
    assert (result.posterior["concentration"] == 3).all()
    assert np.median(result.posterior["num_factors"]) - len(program.LOADINGS) in (0, 0.5, 1)
    np.testing.assert_allclose(program.like_the_truth(result), program.LOADINGS, atol=0.25)
    assert_usage(result.loadings().usage[: len(program.LOADINGS)], program.USAGE, len(program.simulate()))
    assert_near(result.posterior["sigma"], program.SIGMA, sds=5)


def test_ncfr_finds_the_factors_behind_outputs_of_several_kinds(run_script):
    program, result = run_script("ncfr_likelihoods", ps.MCMC(draws=30, warmup=42, chains=2, thin=1))
    data, whole = program.simulate()
    assert np.median(result.posterior["num_factors"]) - len(program.LOADINGS) in (0, 0.5, 1)
    assert program.cosines(result).min() > 0.96
    assert_near(np.log(result.posterior["df"]), np.log(program.DF), sds=5)
    assert_near(result.posterior["category_width"], np.tile(np.diff(program.CUTPOINTS), 3), sds=5)
    errors = ((result.impute() - whole) / whole.std()).to_numpy()[data.y.isnan().numpy()]
    assert np.mean(errors**2) < 0.8


def test_shuffled_ncfr_rematches_as_many_rows_as_it_expects(run_script):
    program, result = run_script("shuffled_ncfr", ps.MCMC(draws=50, warmup=42, chains=2, thin=1))
    truth = program.simulate()[1]
    best = program.compare(result, truth)
    chances = best["probability"]
    assert best["right"].mean() > 0.85 and np.median(result.posterior["num_factors"]) == program.FACTORS
    # Errors come in pairs, which doubles their variance.
    assert abs((best["right"] - chances).sum()) < 4 * np.sqrt(2 * (chances * (1 - chances)).sum())
    assert_near(result.posterior["coef"], truth["coef"], sds=5)


def test_a_buffet_in_a_users_model_finds_each_rows_traits(run_script):
    program, result = run_script("buffet", ps.MCMC(draws=60, warmup=440, chains=16))
    posterior, shift = result.posterior, program.simulate()[1]
    # A chain can hold a trait split in two for hundreds of sweeps, so it takes many to find the likeliest number.
    assert np.bincount(program.num_traits(result).ravel()).argmax() == len(program.USAGE)
    for site in ("coef", "sigma"):
        assert_near(posterior[site], program.TRUTH[site])
    errors = (posterior["traits"] @ posterior["shifts"]).mean((0, 1)) - shift
    # Noise can put a row halfway between having a trait and not.
    assert np.mean(abs(errors).max(1) < program.TRUTH["sigma"]) >= 0.95
    # A new row's traits are unknown, so its mean has their average.
    np.testing.assert_allclose(result.predict(np.zeros((1, 1)))[0], shift.mean(0), atol=0.2)
