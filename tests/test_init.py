"""`ps.MCMC(init=...)`."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import init_to_median, init_to_sample, init_to_uniform, init_to_value
from reference import fit, simulate

import pyro_shuffle as ps
from pyro_shuffle.infer.mcmc import starts

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")
DATA = ps.Data(*simulate([2] * 20))


class Still(ps.kernels.Kernel):
    def __call__(self, state, generator):
        return state, {}


def bounded(data):
    top = pyro.sample("top", dist.LogNormal(0.0, 1.0))
    slope = pyro.sample("slope", dist.Uniform(0.0, top))
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(2)))
    on = pyro.sample("on", dist.Bernoulli(0.5))
    ps.shuffled("y", dist.Normal(on * slope * data.x @ shares, 1.0), data)


def first_values(model, init, device, sites=("coef", "intercept", "sigma")):
    method = ps.MCMC(1, 0, 2, [Still([*sites, "y_matching"])], init=init)
    return {name: value[:, 0] for name, value in fit(model, DATA, method, device).posterior.items()}


def test_values_are_in_the_datas_units_and_shared_or_for_each_chain(device):
    found = first_values(ps.ShuffledRegression(), {"coef": [[1, 2], [3, 4]], "intercept": np.float32(7)}, device)
    assert np.allclose(found["coef"], [[1, 2], [3, 4]]) and np.allclose(found["intercept"], 7)
    assert (found["sigma"] < 2).all()


@pytest.fixture
def unsearched(monkeypatch):
    """No jump then moves a chain from its start."""
    monkeypatch.setattr(starts, "find_modes", lambda *arguments: starts.NO_SEARCH)


def test_constraints_and_discrete_sites(device, unsearched):
    init = {"slope": 20.0, "top": [30.0, 40.0], "shares": torch.tensor([0.25, 0.75]), "on": [0, 1]}
    for given in (init, init_to_value(values=init)):
        found = first_values(bounded, given, device, init)
        assert all(np.allclose(found[name], value) for name, value in init.items())


@pytest.mark.parametrize("strategy", [init_to_sample, init_to_median(num_samples=2000), init_to_uniform(radius=0.01)])
def test_strategies(device, strategy, unsearched):
    found = first_values(bounded, strategy, device, ["top", "slope", "shares", "on"])
    assert found["top"][0] != found["top"][1] and (found["slope"] < found["top"]).all()
    assert np.allclose(found["top"], 1, atol=0.15) or strategy is init_to_sample


@pytest.mark.parametrize(
    ("init", "error", "words"),
    [
        ({"slop": 1.0}, ValueError, "Did you mean 'slope'"),
        (init_to_value(values={"y": 1.0}), ValueError, "init names 'y'"),
        ({"shares": [0.2, 0.3, 0.5]}, ValueError, r"shape \(3,\).*\(2,\).*\(4, 2\)"),
        ({"top": 1.0, "slope": 2.0}, ValueError, "'slope'.*outside the support"),
        ({"on": 0.5}, ValueError, "outside the support"),
        ({"slope": 0.0}, ValueError, "edge"),
        ({"top": np.nan}, ValueError, "finite"),
        ({"top": "high"}, TypeError, "Give a number"),
        ([1.0, 2.0], TypeError, "by site name"),
    ],
)
def test_bad_values_are_refused(device, init, error, words):
    with pytest.raises(error, match=words):
        fit(bounded, DATA, ps.MCMC(init=init), device)


def test_what_has_a_start_of_its_own_refuses_one(device):
    x, y, _ = simulate([1] * 40)
    with pytest.raises(ValueError, match="init cannot start"):
        fit(ps.NCFR(), ps.Data.paired(x, np.c_[y, x[:, 0] * y]), ps.MCMC(init=init_to_sample), device)
    linked = ps.Data.from_linked(pd.DataFrame({"x": x[:, 0], "y": y}), target="y")
    with pytest.raises(ValueError, match="drawn with the pairs"):
        fit(ps.ShuffledRegression(), linked, ps.MCMC(init={"mismatch_rate": 0.1}), device)


def test_it_is_the_way_out_of_a_start_that_is_not_finite(device):
    def model(data):
        ps.shuffled("y", dist.Normal(0.0, (pyro.sample("w", dist.Normal(0.0, 1.0)) - 1).sqrt()), data)

    assert (fit(model, DATA, ps.MCMC(20, 20, init={"w": 2.0}), device).posterior["w"] > 1).all()
    with pytest.raises(ps.FitError, match="values of init"):
        fit(model, DATA, ps.MCMC(20, 20, init={"w": 0.5}), device)


def test_it_starts_the_second_stage(device):
    class Telling(Still):
        def __call__(self, state, generator):
            raise StopIteration(float(self.density.target.run(state.point[-1]).values["sigma"]))

    method = ps.MCMC(20, kernels=[Telling(["coef", "intercept", "sigma"])], init={"sigma": 0.7})
    with pytest.raises(StopIteration) as told:
        fit(ps.ShuffledRegression(), DATA, method, device, linking="flexible")
    assert told.value.value == pytest.approx(0.7)


def test_a_checkpoint_and_a_saved_fit_know_it(device, tmp_path):
    def run(sigma):
        method = ps.MCMC(10, 10, init={"sigma": sigma})
        return fit(ps.ShuffledRegression(), DATA, method, device, linking="joint", checkpoint=tmp_path / "run")

    result = run(0.7)
    assert np.array_equal(run(0.7).posterior["coef"], result.posterior["coef"])
    with pytest.raises(ValueError, match="init"):
        run(0.8)
    result.save(tmp_path / "fit.nc")
    assert "given values of sigma" in str(ps.load(tmp_path / "fit.nc").plan)
