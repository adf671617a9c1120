"""How NCFR's kernel reads a model, what makes its chains agree, and how their agreement is judged."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from factor_fits import fit, target_of
from factor_prior import Problem
from scipy import stats

import pyro_shuffle as ps
from pyro_shuffle.diagnostics.chains import chain_findings, watched
from pyro_shuffle.ncfr.moves.missing import draw_given_observed
from pyro_shuffle.ncfr.pace import Pace, affordable_passes
from pyro_shuffle.ncfr.parameters import SHARED
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.usual_priors import usual_priors
from pyro_shuffle.program.isolation import isolated

CPU = torch.device("cpu")


def reader_and_parameters(model, chains=1, **problem):
    data = Problem(**problem).data(CPU)
    with isolated(data.rows, 0):
        target = target_of(model, data.rows)
        reader = Reader(target)
        return reader, reader.points.read(target.first_point(0.5).repeat(chains, 1))


def follows_a_switch():
    return 1.0 + pyro.sample("switch", dist.Bernoulli(1e-6))


READINGS = {
    "the default": (ps.NCFR(), True),
    "constants": (ps.NCFR(2, direct=False, priors={"slope_variance": 0.5}), True),
    "another prior": (ps.NCFR(priors={"sigma": dist.HalfNormal(1.0), "loadings": dist.Laplace(0.0, 1.0)}), True),
    "other coordinates": (ps.NCFR(priors={"direct_variance": dist.Uniform(0.0, 5.0)}), False),
    "one sigma": (ps.NCFR(noise="isotropic"), False),
    "a value that is constant at nearly all points": (ps.NCFR(priors={"slope_variance": follows_a_switch}), False),
}


@pytest.mark.parametrize("case", READINGS)
def test_points_are_read_and_written_as_the_model_has_them(case):
    model, has_layout = READINGS[case]
    rows = Problem(floor=True).data(CPU).rows
    with isolated(rows, 0):
        target = target_of(model, rows)
        points = Reader(target).points
        first, second = (target.first_point(1.0)[None] for _ in range(2))
        expected = vars(points.read_run(target.run(first[0])))
        assert (points._layout is not None) == has_layout
        for found in (points.read(first), points.read(points.write(second, points.read(first), set(target.sites)))):
            for name in (*SHARED, "factors"):
                torch.testing.assert_close(getattr(found, name), expected[name])


def test_the_compiled_sweep_reads_its_priors_from_the_trace():
    priors = {"slope_variance": dist.Gamma(2.0, 3.0), "gate_median": dist.LogNormal(1.0, 0.5)}
    found = usual_priors(*reader_and_parameters(ps.NCFR(priors=priors)))
    np.testing.assert_allclose(found.scalars[[0, 2]], [[2, 0, -3], [4, -2, 0]], atol=1e-5)
    np.testing.assert_allclose(found.sigma, [[4, 0, -6]] * 2, atol=1e-5)


def test_the_compiled_sweep_takes_float32_data():
    problem = Problem()
    rows = ps.Data.paired(torch.tensor(problem.x).float(), torch.tensor(problem.y).float()).rows
    with isolated(rows, 0):
        reader = Reader(target_of(ps.NCFR(), rows))
        found = usual_priors(reader, reader.points.read(reader.target.first_point(0.5)[None]))
    np.testing.assert_allclose(found.sigma, [[4, 0, -6]] * 2, atol=1e-5)


@pytest.mark.parametrize("prior", [dist.HalfCauchy(1.0), dist.Uniform(0.0, 1000.0), dist.InverseGamma(2.0, 1.0)])
def test_the_compiled_sweep_leaves_other_priors_to_torch(prior):
    assert usual_priors(*reader_and_parameters(ps.NCFR(priors={"direct_variance": prior}))) is None


@pytest.mark.parametrize("apart", [0.0, 5.0])
def test_warm_up_adds_passes_only_while_the_chains_disagree(apart):
    reader, params = reader_and_parameters(ps.NCFR(), chains=4)
    rng, pace = np.random.default_rng(0), Pace()
    for calls in range(260):
        pace.calls = calls
        params.alpha = torch.tensor(rng.normal(size=4) + apart * np.arange(4))
        pace.adapt(params, reader.x, 2)
    most = affordable_passes(float((params.usage[0] > 0).sum()), 5, 2, 2)
    assert (pace.passes, pace.is_easy) == ((most, False) if apart else (3, True))


def test_every_chain_gives_a_factor_to_each_output_that_is_mostly_zero():
    # The outputs are uncorrelated, so no direction stands out for a restart to find.
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(400, 2)), rng.normal(size=(400, 6))
    y[:, :3] = 0.3 * y[:, :3] + rng.normal(3, 0.5, (400, 3)) * (rng.random((400, 3)) < 0.2)
    method = ps.MCMC(10, 44, 3, [ps.kernels.Factors(restarts=1)], thin=1)
    result = fit(ps.NCFR(), ps.Data.paired(x, y), method, CPU)
    assert abs(result.posterior["sigma"].mean(1) - [0.3, 0.3, 0.3, 1, 1, 1]).max() < 0.15


def test_the_watched_covariance_is_that_of_outputs_about_their_mean(device):
    rng = np.random.default_rng(0)
    x, loadings = rng.normal(size=(600, 2)), rng.normal(size=5)
    factor = rng.normal(2 + x[:, 0], 0.5) * (rng.random(600) < 0.5)
    y = rng.normal(factor[:, None] * loadings, 0.5)
    result = fit(ps.NCFR(), ps.Data.paired(x, y), ps.MCMC(20, 30, 2, thin=1), device)
    with result.fit.isolated():
        names, draws = watched(result.fit.estimate, result.fit.engine)
    means = {
        start: draws[..., [name.startswith(start) for name in names]].mean((0, 1))
        for start in ("the outputs' covariance", "the main factors")
    }
    expected = np.cov(((y - result.predict(x)) / y.std(0)).T)
    np.testing.assert_allclose(means["the outputs' covariance"].reshape(5, 5), expected, atol=0.1)
    assert abs(stats.pearsonr(means["the main factors"], loadings / y.std(0))[0]) > 0.99


def test_chains_that_differ_only_in_a_detail_raise_ess_alone():
    draws = np.random.default_rng(0).normal(size=(4, 250, 2))
    names = ["coef[0]", "sigma[0]"]
    assert chain_findings(names, draws, ["sigma"]) == []
    draws[0, :, 1] += 10
    (finding,) = chain_findings(names, draws, ["sigma"])
    assert finding.code == "ess" and "sigma[0]" in finding.message
    assert [finding.code for finding in chain_findings(names[::-1], draws, ["sigma"])] == ["modes", "rhat", "ess"]


def test_a_missing_cell_does_not_hold_the_switch_of_a_factor_that_only_it_would_show(device):
    # The two values of the first output lie 15 deviations apart, so a draw in the cell would keep its side for ever.
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(300, 1)), rng.normal(size=(300, 3))
    y[:, 0] = 0.2 * y[:, 0] + 3 * (rng.random(300) < 0.3)
    y[:30, 0] = np.nan
    method = ps.MCMC(60, 44, 1, [ps.kernels.Factors(restarts=1)], thin=1)
    result = fit(ps.NCFR(ps.IBP(max_factors=4)), ps.Data.paired(x, y), method, device)
    assert result.posterior["sigma"][..., 0].mean() < 0.4  # the factor was found
    assert np.std(result.impute()[:30, 0]) < 0.5  # cells that are stuck at 0 or 3 would give 1.4
    assert result.impute()[:30, 0].mean() == pytest.approx(np.nanmean(y[:, 0]), abs=0.25)


def test_a_missing_cell_does_not_hold_a_loading_that_only_it_would_show():
    reader, params = reader_and_parameters(ps.NCFR(ps.IBP(max_factors=1), gates="constant"), 500, missing=((0, 1),))
    params.usage.fill_(0.2)
    params.factors = torch.eye(5, dtype=torch.float64)[:1].repeat(500, 1, 1)  # only the row that lacks output 1
    params.loadings = torch.tensor([1.0, 5.0], dtype=torch.float64).repeat(500, 1, 1)
    params.loading_variance.fill_(1.0)
    params.sigma.fill_(0.01)
    reader.y = (params.linear_part(reader.x) + params.factor_part())[0]
    draw_given_observed(reader, params, torch.arange(5).repeat(500, 1), 1, torch.Generator().manual_seed(0))
    assert stats.kstest(params.loadings[:, 0, 1], "norm").pvalue > 1e-4  # its prior
