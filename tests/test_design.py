"""Models that lean on how the parts fit together: sites sized by the data, wrapped programs, and checks that fail."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from reference import fit, simulate

import pyro_shuffle as ps
from pyro_shuffle.diagnostics import chains, diagnosis

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")  # the runs are far too short

SHORT = ps.MCMC(draws=20, warmup=20, chains=2, thin=1)
X, Y, GROUPS = simulate([20] * 4)
AREAS = np.arange(80)[::-1] % 5
RNG = np.random.default_rng(0)
WIDE = 3.0 * (X[:, :1] > 0.3) * RNG.normal(size=6) + 0.2 * RNG.normal(size=(80, 6))


def test_a_site_for_each_group_survives_the_diagnostics(device):
    def model(data):
        level = pyro.sample("level", dist.Normal(0.0, 0.2).expand([data.num_groups]).to_event(1))
        slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
        ps.shuffled("y", dist.Normal(slope * data.x[:, 0] + level[data.groups], 0.8), data)

    result = fit(model, ps.Data(X, Y, GROUPS), SHORT, device)
    assert list(result.shuffle_cost().spread.index) == [*(f"level[{group}]" for group in range(4)), "slope"]
    assert "unchecked" not in [finding.code for finding in result.diagnose()]


@pytest.mark.parametrize("codes", [lambda data: data.extras["area"], lambda data: data.groups])
def test_a_site_sized_by_the_rows_at_hand_is_refused_before_sampling(codes, device, monkeypatch):
    def model(data):
        level = pyro.sample("level", dist.Normal(0.0, 0.2).expand([int(codes(data).max()) + 1]).to_event(1))
        ps.shuffled("y", dist.Normal(level[codes(data)], 1.0), data)

    monkeypatch.setattr(ps.MCMC, "run", None)
    with pytest.raises(ValueError, match=r"'level' has shape \([45],\) on all the rows.*fixed outside the model"):
        fit(model, ps.Data(X, Y, GROUPS, {"area": AREAS}), SHORT, device)


def test_a_check_that_breaks_down_costs_neither_the_fit_nor_the_other_checks(device, monkeypatch, tmp_path):
    monkeypatch.setitem(diagnosis.CHECKS, "misfit", lambda _: [][0])
    result = fit(ps.ShuffledRegression(), ps.Data(X, Y, GROUPS), SHORT, device)
    findings = {finding.code: finding.message for finding in result.diagnose()}
    assert "misfit (IndexError" in findings["unchecked"] and "ess" in findings
    assert ps.load(result.save(tmp_path / "fit.nc")).diagnose() == result.diagnose()


METHODS = {
    "MCMC": SHORT,
    "SVI": ps.SVI(steps=5, draws=10),
    "the paper's births": ps.MCMC(4, 4, 1, [ps.kernels.Factors("prior")]),
}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_wrapping_ncfr_in_a_function_changes_nothing(method, device, monkeypatch, tmp_path):
    monkeypatch.setattr("pyro_shuffle.ncfr.svi._START_SWEEPS", 10)
    ncfr = ps.NCFR(ps.IBP(max_factors=4))

    def wrapped(data):
        return ncfr(data)

    direct, result = (fit(model, ps.Data.paired(X, WIDE), method, device) for model in (ncfr, wrapped))
    np.testing.assert_array_equal(result.posterior["coef"], direct.posterior["coef"])
    loaded = ps.load(result.save(tmp_path / "fit.nc"), wrapped, device)
    np.testing.assert_array_equal(loaded.predict(X), direct.predict(X))


def with_a_site_of_its_own(model):
    def extended(data):
        pyro.sample("mine", dist.Normal(0.0, 1.0))
        model(data)

    return extended


@pytest.mark.parametrize(
    ("model", "y", "expected"),
    [
        (ps.ShuffledRegression(ps.MLP(3), "student_t"), Y, "sigma df"),
        (ps.NCFR(ps.IBP(max_factors=3), priors={"concentration": dist.Gamma(2.0, 2.0)}), WIDE, "alpha concentration"),
    ],
    ids=["network", "NCFR"],
)
def test_chains_are_judged_on_every_site_that_no_order_of_units_changes(model, y, expected, device, monkeypatch):
    monkeypatch.setattr("pyro_shuffle.engines.network._START_STEPS", 10)
    table = {"a": X[:, 0], **{f"y{column}": values for column, values in enumerate(y.reshape(80, -1).T)}}
    targets = list(table)[1:]
    data = ps.Data.from_linked(pd.DataFrame(table), targets if y.ndim == 2 else "y0")
    result = fit(with_a_site_of_its_own(model), data, ps.MCMC(5, 5, 2), device)
    with result.fit.isolated():
        watched = {name.partition("[")[0] for name in chains.watched(result.fit.estimate, result.fit.engine)[0]}
    always = {"mine", "sigma", "mismatch_rate", "prediction", "the log-likelihood"}
    readings = {"num_factors", "coef", "the outputs' covariance", "the main factors' loading"}
    assert watched - readings == always | set(expected.split())
    assert ({"coef", "the outputs' covariance"} <= watched) == isinstance(model, ps.NCFR)


@pytest.mark.parametrize("prior", [dist.Uniform(-1.0, 5.0), lambda: dist.Uniform(torch.tensor(-0.1), 5.0)])
def test_a_scale_cannot_have_a_prior_with_a_negative_bound(prior, device):
    with pytest.raises(ValueError, match="allows negative values"):
        fit(ps.ShuffledRegression(priors={"sigma": prior}), ps.Data(X, Y, GROUPS), SHORT, device)


def test_a_bound_that_follows_another_site_still_compiles(device):
    def above_another_site():
        floor = pyro.sample("floor", dist.Uniform(0.01, 0.1))
        return dist.Uniform(floor, 5.0)

    result = fit(ps.ShuffledRegression(priors={"sigma": above_another_site}), ps.Data.paired(X, Y), SHORT, device)
    assert "compiled graph" in str(result.plan)
    assert (result.posterior["sigma"] > result.posterior["floor"]).all()
