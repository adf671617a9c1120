"""`ps.NCFR` through `ps.fit`: against importance sampling and closed forms on tiny data, and on known truths."""

import itertools
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from factor_fits import fit, target_of
from factor_prior import Problem, assert_agree, weighted
from quadrature import matchings, updates
from reference import placed, seeded
from scipy import special, stats
from test_device import watched
from torch import Tensor

import pyro_shuffle as ps
from pyro_shuffle.distributions.spiked import GatedSwitches
from pyro_shuffle.kernels import Density, Factors
from pyro_shuffle.ncfr.engine import FactorEngine
from pyro_shuffle.ncfr.moves import two_factors
from pyro_shuffle.ncfr.moves.columns import Observations
from pyro_shuffle.posterior.pointwise import group_log_likelihoods
from pyro_shuffle.program.isolation import isolated


def horseshoe(shape):
    local = pyro.sample("local", dist.HalfCauchy(0.7).expand(shape).to_event(2))
    return local * pyro.sample("unit", dist.Normal(0.0, 1.0).expand(shape).to_event(2))


TINY = {"rows": 4, "slots": 3, "alpha": 0.7, "noise": 1.05}
LAPLACE = dist.Laplace(0.0, 0.7), lambda rng, shape: rng.laplace(0, 0.7, shape)
HORSESHOE = horseshoe, lambda rng, shape: 0.7 * rng.standard_cauchy(shape) * rng.normal(size=shape)
PROBLEMS = {
    "missing": Problem(**TINY | {"rows": 5}, missing=((0, 1), (2, 0), (2, 1))),
    "shuffled": Problem(**TINY, groups=(0, 0, 1, 0)),
    "gates": Problem(**TINY, gated=True),
    "overlap": Problem(**TINY, groups=(0, 0, 1, 0), doubtful=(1,) * 4, fillers=1),
    "laplace": Problem(**TINY, swapped={"loadings": LAPLACE}),
    "horseshoe": Problem(**TINY, swapped={"loadings": HORSESHOE}),
}


def sample(problem, device, chains, draws, warmup):
    return fit(problem.model(), problem.data(device), ps.MCMC(draws, warmup, chains, thin=1), device)


def standardised(result, problem):
    """A fit's draws in the form of `Problem.draw`."""
    p = SimpleNamespace(**{name: value.reshape(-1, *value.shape[2:]) for name, value in result.posterior.items()})
    units, p.matching = problem.units, matchings(result).reshape(-1, problem.rows)
    p.factors, p.direct = p.factors.swapaxes(1, 2), (p.direct * units.x[:, None] / units.y).swapaxes(1, 2)
    p.loadings, p.slopes, p.sigma = p.loadings / units.y, p.slopes * units.x, p.sigma / units.y
    p.baseline = (p.baseline - units.centre) / units.y
    p.phantom = getattr(p, "phantom", None)
    if problem.gated:
        p.gate_slopes = p.gate_slopes * units.x
    return p


@pytest.mark.parametrize("case", PROBLEMS)
def test_the_posterior_against_importance_sampling(case, device, monkeypatch):
    problem, chains = PROBLEMS[case], 96
    y, prior = ((problem.y - problem.units.centre) / problem.units.y).T, problem.draw(120_000, np.random.default_rng(0))
    means, sigma = problem.output_means(prior), prior.sigma[..., None]
    logs = -np.nansum(np.square((y - means) / sigma) / 2 + np.log(sigma), (1, 2))
    kept = logs > logs.max() - 14
    names, values = problem.features(SimpleNamespace(**{name: value[kept] for name, value in vars(prior).items()}))

    monkeypatch.setattr("pyro_shuffle.ncfr.start._ADAM_STEPS", 10)
    result = sample(problem, device, chains=chains, draws=30, warmup=30)
    draws = standardised(result, problem)
    found = problem.features(draws)[1].reshape(chains, 30, -1).mean(1)
    assert_agree(names, found, weighted(values, logs[kept]), precision=0.03)
    assert all(step.exact for step in result.plan.steps)
    assert [site for site, text in updates(result).items() if "HMC" in text and "switches" not in text] == {
        "laplace": ["loadings"],
        "horseshoe": ["local", "unit"],
    }.get(case, [])
    if problem.has_phantoms:  # a pair counts in matches() when it is in the matching and is true
        table, true = result.matches().fillna({"input": -1}), draws.phantom < 0
        holders = np.take_along_axis(np.where(true, np.arange(4), -1), draws.matching.argsort(1), 1)
        np.testing.assert_allclose(table.groupby("output")["probability"].sum(), 1, atol=1e-5)
        for _, output, given, probability in table.itertuples(index=False):
            assert probability == pytest.approx((holders[:, output] == given).mean(), abs=1e-5)
    if problem.missing:
        cells = problem.output_means(draws).mean(0).T * problem.units.y + problem.units.centre
        np.testing.assert_allclose(result.impute(), np.where(np.isnan(problem.y), cells, problem.y))
        copies = result.impute(3)
        assert ((copies == problem.y) == ~np.isnan(problem.y)).all() and np.isfinite(copies).all()


def enumerated(result, x, y, centre):
    """Under each draw of a model of three slots: the density of each row of `y`, (draws, N), and its mean."""
    p = SimpleNamespace(**{name: value.reshape(-1, *value.shape[2:]) for name, value in result.posterior.items()})
    u, usage = x - centre, getattr(p, "usage", np.ones_like(p.factor_mean))[:, None]
    if hasattr(p, "gate_slopes"):
        level = special.logit(usage) * np.sqrt(1 + 0.39 * x.shape[1] * p.gate_variance[:, None])
        usage = special.expit(level + u @ p.gate_slopes.swapaxes(1, 2))
    density, mean = np.zeros((len(usage), len(x))), 0.0
    for on in np.array(list(itertools.product([0, 1], repeat=3))):
        chance, loadings = np.where(on, usage, 1 - usage).prod(2) * np.ones(len(x)), on[:, None] * p.loadings
        means = p.baseline[:, None] + u @ p.direct + (p.factor_mean[:, None] + u @ p.slopes.swapaxes(1, 2)) @ loadings
        covariance = loadings.swapaxes(1, 2) * p.factor_variance[:, None] @ loadings + p.sigma[:, None] ** 2 * np.eye(3)
        mean += chance[..., None] * means
        for row, seen in enumerate(~np.isnan(y)):
            left, part = (y[row] - means[:, row])[:, seen], covariance[:, seen][..., seen]
            squares = (left * np.linalg.solve(part, left[..., None])[..., 0]).sum(1)
            density[:, row] += chance[:, row] * np.exp(-squares / 2) / np.sqrt(np.linalg.det(2 * np.pi * part))
    return density, mean


@pytest.mark.parametrize("kind", ["sparse", "dense", "gated"])
def test_predictions_and_their_densities_against_enumeration(kind, device):
    problem = Problem(rows=6, outputs=3, slots=3, dense=kind == "dense", gated=kind == "gated")
    result = sample(problem, device, chains=10, draws=10, warmup=10)
    x, y = problem.x[:4] + 0.3, problem.y[:4] - 0.2
    y[1, 0] = y[2, 1:] = y[3] = np.nan
    density, mean = enumerated(result, x, y, problem.x.mean(0))
    # The switches are summed by 3,200 weighted draws, whose standard error is under 0.02.
    tolerance = 1e-8 if problem.dense else 0.09
    np.testing.assert_allclose(result.predict_log_density(x, y), np.log(density.mean(0)), atol=tolerance)
    np.testing.assert_allclose(result.predict(x), mean.mean(0))
    # The line has the average slope and the average level of the predictions at the fitted inputs.
    intercept, coef = (result.posterior[name].mean((0, 1)) for name in ("intercept", "coef"))
    slopes = [(result.predict(problem.x + step) - result.predict(problem.x - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
    np.testing.assert_allclose(coef, np.mean(slopes, 1), atol=1e-6)
    np.testing.assert_allclose(intercept + problem.x.mean(0) @ coef, result.predict(problem.x).mean(0))


def test_the_likelihood_of_groups_with_false_pairs_against_enumeration(device):
    problem = Problem(outputs=3, slots=3, gated=True, groups=(0, 1, 2, 1, 2), doubtful=(1, 1, 0, 1, 1), fillers=1)
    result = sample(problem, device, chains=10, draws=20, warmup=10)
    x, y, rate = problem.x[:4], problem.y, result.posterior["mismatch_rate"].reshape(-1, 1, 1)
    true = enumerated(result, x.repeat(5, 0), np.tile(y, (4, 1)), x.mean(0))[0].reshape(-1, 4, 5)
    false, rate = true.mean(1, keepdims=True), rate * np.array(problem.doubtful[:4])[:, None]
    pair = np.concatenate([(1 - rate) * true + rate * false, false], 1)
    twos = [(pair[:, a, a] * pair[:, b, b] + pair[:, a, b] * pair[:, b, a]) / 2 for a, b in ((1, 3), (2, 4))]
    with isolated(result.fit.rows, 0):
        found = (
            group_log_likelihoods(
                result.fit.target, result.fit.engine, result.fit.estimate.predictors, result.fit.generator()
            )
            .cpu()
            .numpy()
        )
    expected = np.stack([pair[:, 0, 0], *twos], 1)
    units = (expected + expected.mean(0)) / 2  # so that the few draws with a high likelihood do not set the error
    assert_agree(range(3), (np.exp(found) - expected) / units, (0.0, 0.0), precision=0.06)


@pytest.mark.parametrize(("inputs", "options"), [(2, {}), (14, {"noise": "isotropic", "direct": False})])
def test_em_finds_a_maximum_of_the_marginal_likelihood(inputs, options, device):
    x, y, _ = simulate(12, inputs, 4, 1, rate=1.0)
    model, u = ps.NCFR(1, **options), stats.zscore(x)
    result = fit(model, ps.Data.paired(x, y), ps.EM(use_priors=False, tolerance=1e-7), device)
    assert not result.diagnose() and "compiled graph" in str(result.plan)
    found = {"direct_variance": 0.0} | {name: value[0, 0] for name, value in result.posterior.items()}

    def marginal(loadings, sigma, factor_variance, slope_variance, direct_variance, **_):
        """The log density of all of y as one Normal vector, and the posterior mean of the regression."""
        shared, units = loadings.T @ loadings, np.diag(y.var(0))
        regression = np.kron(1 + slope_variance * u @ u.T, shared) + np.kron(2.5**2 + direct_variance * u @ u.T, units)
        covariance = regression + np.kron(np.eye(12), factor_variance * shared + sigma**2 * np.eye(4))
        centred = (y - y.mean(0)).ravel()
        fitted = y.mean(0) + (regression @ np.linalg.solve(covariance, centred)).reshape(y.shape)
        return stats.multivariate_normal(cov=covariance).logpdf(centred), fitted

    best, fitted = marginal(**found)
    assert result.history["objective"].iloc[-1] == pytest.approx(best, abs=1e-5)
    np.testing.assert_allclose(result.predict(x), fitted, atol=1e-5)
    for name, gain in itertools.product(["loadings", "factor_variance", "slope_variance", "sigma"], [0.95, 1.05]):
        assert marginal(**found | {name: gain * found[name]})[0] < best + 1e-3


def simulate(rows, inputs, outputs, count, rate=0.5, gated=False, seed=0):
    """x, y and the truth. With `gated`, a factor is on where an input is positive."""
    rng = np.random.default_rng(seed)
    x, loadings = rng.normal(size=(rows, inputs)), rng.normal(size=(count, outputs))
    slopes = np.linalg.qr(rng.normal(size=(inputs, count)))[0].T
    on = x[:, :count] > 0 if gated else rng.random((rows, count)) < rate
    factors = on * (2 * gated + x @ slopes.T + 0.3 * rng.normal(size=on.shape))
    y = factors @ loadings + 0.3 * rng.normal(size=(rows, outputs))
    return x, y, SimpleNamespace(loadings=loadings, slopes=slopes, coef=rate * slopes.T @ loadings)


def run(model, x, y, method, device):
    return fit(model, ps.Data.paired(x, y), method, device)


def cosines(first, second):
    return first @ second.T / np.outer(*(np.linalg.norm(part, axis=1) for part in (first, second)))


SHORT = ps.MCMC(30, 42, 2, thin=1)


@pytest.mark.parametrize("method", [SHORT, ps.SVI(steps=150, batch_size=200, draws=200)], ids=["MCMC", "SVI"])
def test_a_small_truth_is_recovered(method, device):
    x, y, truth = simulate(900, 4, 12, 3)
    result = run(ps.NCFR(), x[:600], y[:600], method, device)
    found, draws = result.loadings(), result.posterior
    assert np.median(draws["num_factors"]) in (3, 4) and not result.fit.estimate.findings
    likeness = cosines(truth.loadings, found.response.T[:3])
    order = abs(likeness).argmax(1)
    assert (abs(likeness).max(1) > 0.98).all() and (found.stability[:3] > 0.9).all()
    assert (cosines(truth.slopes, found.input[order]) * likeness[:, order]).diagonal().min() > 0.95
    assert abs(found.usage[:3] - 0.5).max() < 0.12 and abs(draws["sigma"].mean() - 0.3) < 0.03
    assert np.linalg.norm(draws["coef"].mean((0, 1)) - truth.coef) < 0.2 * np.linalg.norm(truth.coef)
    lower, upper = result.predict_interval(x[600:])
    assert 0.85 < ((lower < y[600:]) & (y[600:] < upper)).mean() < 0.95


def test_noise_has_no_factors_and_a_full_buffet_is_reported(device):
    x, y, _ = simulate(300, 3, 8, 3)
    noise = np.random.default_rng(1).normal(size=y.shape)
    found = run(ps.NCFR(), x, noise, SHORT, device).loadings()
    assert len(found.usage) <= 1 and found.response.shape == (8, len(found.usage))
    full = run(ps.NCFR(ps.IBP(max_factors=2)), x, y, ps.MCMC(5, 10, 2), device)
    assert any("filled all 2 slots" in finding.message for finding in full.diagnose())


def test_the_default_has_gates_wherever_they_can_run(device, tmp_path):
    model = ps.NCFR(priors={"loadings": horseshoe})
    assert (model.gates, ps.NCFR(2).gates) == ("input", "constant")
    assert "gate_slopes" in fit(ps.NCFR(), SHUFFLED, FEW, device).posterior
    kernels = [Factors("prior"), ps.kernels.HMC(["local", "unit"])]
    result = fit(model, PAIRED, ps.MCMC(2, 2, 1, kernels), device)
    assert "gate_slopes" not in result.posterior and "the gates are constant" in str(result.plan)
    loaded = ps.load(result.save(tmp_path / "fit.nc"), model, device)
    np.testing.assert_array_equal(loaded.predict(X), result.predict(X))


def test_gates_are_recovered_and_beat_any_line(device):
    x, y, truth = simulate(700, 4, 8, 2, gated=True)
    result = run(ps.NCFR(), x[:400], y[:400], SHORT, device)
    found, line = result.loadings(), np.c_[x, np.ones(700)]
    order = abs(cosines(truth.loadings, found.response.T)).argmax(1)
    assert cosines(np.eye(4)[:2], found.gate[order]).diagonal().min() > 0.98
    assert abs(found.usage[order] - (x[:400, :2] > 0).mean(0)).max() < 0.03
    best = line[400:] @ np.linalg.lstsq(line[400:], y[400:], rcond=None)[0]
    assert np.square(result.predict(x[400:]) - y[400:]).mean() < 0.5 * np.square(best - y[400:]).mean()
    assert all(step.exact for step in result.plan.steps)


def test_swapped_samples_get_their_owners_and_a_stranger_none(device, tmp_path):
    x, y, _ = simulate(241, 8, 14, 7, rate=1.0)
    owners, targets = np.r_[1, 2, 0, 4, 3, 240, 6:240], [f"y{column}" for column in range(14)]
    table = pd.DataFrame(x[:240]).add_prefix("x").join(pd.DataFrame(y[owners], columns=targets))
    table["score"] = np.random.default_rng(0).normal(2.0 * (owners != np.arange(240)))
    data = ps.Data.from_linked(table, targets, scores=["score"])
    result = fit(ps.NCFR(7, priors={"mismatch_rate": dist.Beta(1.0, 9.0)}), data, SHORT, device)
    best = result.matches(1)["input"].fillna(240).to_numpy()
    assert (best != np.arange(240))[:6].all() and (best != owners).sum() <= 1
    assert 0.01 < result.posterior["mismatch_rate"].mean() < 0.06 and result.posterior["mismatch_coef"].mean() > 0.5
    assert (result.linkages(5)["input"].fillna(240).to_numpy().reshape(5, -1) == owners).mean() > 0.97
    result.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(ps.load(tmp_path / "fit.nc", device=device).matches(), result.matches())


def test_ragged_groups_are_rematched(device):
    x, y, _ = simulate(260, 8, 14, 7, rate=1.0)
    whole = y.copy()
    y[::9, 3], cuts = np.nan, [*range(4, 200, 4), 212, 224, 236, 248]
    inputs, outputs = np.split(np.arange(260), cuts), [rows[::-1] for rows in np.split(np.arange(260), cuts)]
    inputs[0], inputs[-1], outputs[1] = inputs[0][1:], inputs[-1][2:], outputs[1][1:]
    result = fit(ps.NCFR(7), ps.Data.from_sets([x[r] for r in inputs], [y[r] for r in outputs]), SHORT, device)
    owners = pd.Index(np.concatenate(inputs)).get_indexer(np.concatenate(outputs))
    right = result.matches(1)["input"].fillna(-1).to_numpy() == owners
    assert right.mean() > 0.96 and right[owners < 0].all()
    missing = np.isnan(y[np.concatenate(outputs)])
    assert np.std((result.impute() - whole[np.concatenate(outputs)])[missing]) < 0.6


@pytest.mark.parametrize("level", [0.0, -900.0], ids=["moderate", "too rare for floating point"])
def test_gated_switches_sum_to_one_and_draw_what_they_score(level, device):
    shifts = level + torch.tensor([[1.0], [-0.5], [0.2]], dtype=torch.float64, device=device)
    fn = GatedSwitches(shifts.new_tensor([0.3]), shifts.new_tensor([1.5]), shifts, nonempty=True)
    values = shifts.new_tensor(list(itertools.product([0, 1], repeat=3)))[..., None]
    chances = fn.log_prob(values).exp()
    assert chances[0] == 0 and float(chances.sum()) == pytest.approx(1)
    torch.testing.assert_close(fn.mean[:, 0], chances @ values[..., 0])
    with torch.random.fork_rng():
        torch.manual_seed(seeded(0))
        shares = (fn.sample((10_000, 1)) == values).all(2).double().mean(0)[:, 0]
    assert (shares - chances).abs().max() < 0.02  # four standard errors


@pytest.mark.parametrize(("case", "waits"), [("gates", 1), ("shuffled", 1), ("overlap", 3)])
def test_a_sweep_stays_on_the_datas_device_and_seldom_waits_for_it(case, waits, monkeypatch):
    data, generator = placed(PROBLEMS[case].data("cpu"), torch.device("cpu")), torch.Generator().manual_seed(seeded(0))
    monkeypatch.setattr(
        Tensor, "is_cuda", property(lambda tensor: tensor.dtype == torch.bool)
    )  # skip a CPU's shortcuts
    monkeypatch.setattr(Observations, "fusable", False)
    monkeypatch.setattr("pyro_shuffle.ncfr.fused._MOST_CELLS", 0)
    with isolated(data.rows, 0):
        target, kernel = target_of(PROBLEMS[case].model(), data.rows), Factors()
        state = FactorEngine().first_state(density := Density(target), 2, generator)
        kernel.setup(density, state, 2)
        for _ in range(4):
            state = kernel(state, generator)[0]
    with watched() as watch:
        kernel(state, generator)
    assert 1 <= watch.syncs <= waits


@pytest.mark.parametrize("case", ["constant gates", "gates", "phantoms"])
def test_the_compiled_loops_give_the_draws_of_plain_torch(case, monkeypatch):
    x, y, _ = simulate(801, 6, 8, 3)  # several tiles of rows, and a part of one
    table = pd.DataFrame(x).add_prefix("x").join(pd.DataFrame(y).add_prefix("y"))
    data = ps.Data.from_linked(table, list(table)[6:]) if case == "phantoms" else ps.Data.paired(x, y)
    model = ps.NCFR(ps.IBP(max_factors=3), gates="input" if case == "gates" else "constant")
    data, ends = placed(data, torch.device("cpu")), []
    likelihood = two_factors._log_likelihood

    def compared(*arguments):
        found = likelihood(*arguments)
        torch.testing.assert_close(found, two_factors.PairPosterior(*arguments).log_likelihood(), rtol=1e-10, atol=1e-7)
        return found

    monkeypatch.setattr(two_factors, "_log_likelihood", compared)
    monkeypatch.setattr("pyro_shuffle.ncfr.fused._MOST_CELLS", 0)
    for fusable in (True, False):
        monkeypatch.setattr(Observations, "fusable", fusable)
        with isolated(data.rows, 0):
            target, kernel, generator = (
                target_of(model, data.rows),
                Factors(),
                torch.Generator().manual_seed(seeded(0)),
            )
            state = FactorEngine().first_state(density := Density(target), 2, generator)
            kernel.setup(density, state, 2)
            for _ in range(4):
                state = kernel(state, generator)[0]
        ends.append(state.point)
    torch.testing.assert_close(*ends, rtol=1e-6, atol=1e-6)


def test_units_and_precision_do_not_matter_and_one_seed_gives_one_result(device):
    x, y, _ = simulate(200, 3, 6, 2)
    y[::7, 2] = np.nan
    x_unit, y_unit, method = np.array([1e6, 1, 1e-3]), np.logspace(-3, 4, 6), ps.MCMC(30, 20, 2, thin=1)
    cases = [(x, y), (x, y), (x * x_unit + 2000, y * y_unit - 50), (torch.tensor(x).float(), torch.tensor(y).float())]
    plain, again, other, single = (run(ps.NCFR(), *case, method, device).posterior for case in cases)
    assert all(np.array_equal(plain[name], again[name]) for name in plain) and single["coef"].dtype == np.float32
    # Rounding can part two chains, so these are compared as posteriors.
    for coef, sigma in [
        (other["coef"] * x_unit[:, None] / y_unit, other["sigma"] / y_unit),
        (single["coef"], single["sigma"]),
    ]:
        for draws, own in ((coef, plain["coef"]), (sigma, plain["sigma"])):
            assert (abs(draws.mean((0, 1)) - own.mean((0, 1))) < 2.5 * own.std((0, 1))).all()


X, Y, _ = simulate(12, 2, 3, 1)
PAIRED, SHUFFLED = ps.Data.paired(X, Y), ps.Data(X, Y, np.arange(12) // 2)
FEW = ps.MCMC(2, 2, 1)


class Clamped(ps.NCFR):
    def _sigma(self, *arguments):
        return super()._sigma(*arguments).clamp(min=5.0)


BAD_SETTINGS = {
    "factors is 0": lambda: ps.NCFR(0),
    "factors is True": lambda: ps.NCFR(True),
    "noise is 'full'": lambda: ps.NCFR(noise="full"),
    "they have no gates": lambda: ps.NCFR(2, gates="input"),
    "priors names 'gate_slopes'": lambda: ps.NCFR(gates="constant", priors={"gate_slopes": 0.0}),
    "'gate_median' has no effect": lambda: ps.NCFR(gates="input", priors={"gate_variance": 1.0, "gate_median": 1.0}),
    "gates is 'other'": lambda: ps.NCFR(gates="other"),
    "Did you mean 'loadings'": lambda: ps.NCFR(priors={"loading": 1.0}),
    "priors names 'alpha'": lambda: ps.NCFR(2, priors={"alpha": 1.0}),
    "priors names 'direct'": lambda: ps.NCFR(direct=False, priors={"direct": 0.0}),
    "alpha is both fixed": lambda: ps.NCFR(ps.IBP(1.0), priors={"alpha": dist.Gamma(1.0, 1.0)}),
    "has no effect": lambda: ps.NCFR(priors={"loadings": LAPLACE[0], "loading_variance": 1.0}),
    "alpha is -1": lambda: ps.IBP(-1),
    "concentration is 0": lambda: ps.IBP(concentration=0),
    "max_factors is 0": lambda: ps.IBP(max_factors=0),
    "births is 'all'": lambda: Factors("all"),
    "restarts is -1": lambda: Factors(restarts=-1),
}
REFUSED = {
    "For one output": (ps.NCFR(), ps.Data.paired(X, Y[:, 0]), FEW),
    "for shuffled or linked ones": (ps.NCFR(), Problem(doubtful=(1,) * 5).data("cpu"), ps.SVI()),
    "needs constant gates": (ps.NCFR(gates="input"), PAIRED, ps.MCMC(kernels=[Factors("prior")])),
    "every pair in these data": (ps.NCFR(priors={"mismatch_rate": 0.1}), PAIRED, FEW),
    "above the 14 slots": (ps.NCFR(), PAIRED, ps.MCMC(kernels=[Factors(start=15)])),
    "No kernel updates 'loadings'": (ps.NCFR(priors={"loadings": LAPLACE[0]}), PAIRED, ps.MCMC(kernels=[Factors()])),
    "cannot learn the number": (ps.NCFR(), PAIRED, ps.EM()),
    "EM fits a factor model only to paired": (ps.NCFR(1), SHUFFLED, ps.EM()),
    "needs its default prior": (ps.NCFR(1, priors={"slopes": LAPLACE[0]}), PAIRED, ps.EM()),
    "SVI fits a factor model only to paired": (ps.NCFR(), SHUFFLED, ps.SVI()),
    "not what the kernel for NCFR assumes": (Clamped(), PAIRED, FEW),
}


@pytest.mark.parametrize("message", BAD_SETTINGS)
def test_bad_settings_are_named(message):
    with pytest.raises(ValueError, match=message):
        BAD_SETTINGS[message]()


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_fitted_is_named(message, device):
    with pytest.raises((ValueError, ps.FitError), match=message):
        fit(*REFUSED[message], device)


AWKWARD = {
    "one output": (X, Y[:, :1]),
    "constant columns": (np.c_[X, np.ones(12)], np.c_[Y, np.zeros(12)]),
    "no varying input": (np.ones((12, 1)), Y),
    "two rows": (X[:2], Y[:2]),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_data_give_finite_answers(case, device):
    x, y = AWKWARD[case]
    result = run(ps.NCFR(), x, y, ps.MCMC(4, 8, 2), device)
    assert all(
        np.isfinite(part).all() for part in (result.predict(x), result.predict_log_density(x, y), *result.loadings())
    )


def test_factors_with_normal_tails_are_found_and_a_constant_output_stays_constant(device):
    rng = np.random.default_rng(0)
    x, loadings = rng.normal(size=(400, 2)), rng.normal(size=(3, 10))
    y = rng.normal((rng.normal(3, 0.2, (400, 3)) * (rng.random((400, 3)) < 0.21)) @ loadings, 0.5)
    result = run(ps.NCFR(), x, np.c_[y, np.full(400, 5.0)], ps.MCMC(20, 42, 2, thin=1), device)
    found = result.loadings().response[:10, :3]
    assert abs(cosines(loadings, found.T)).max(1).min() > 0.98
    np.testing.assert_allclose(result.predict(x)[:, -1], 5.0, atol=0.01)
