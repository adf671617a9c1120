"""Several threads, and several processes."""

import copy
import multiprocessing
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_shuffle as ps
from pyro_shuffle.models.likelihoods import BUILT_IN

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")
SHORT = ps.MCMC(draws=30, warmup=30, chains=2, thin=1)
X = np.random.default_rng(0).normal(size=(60, 3))
LAYER = torch.nn.Linear(2, 1).double()


def data_with(slopes, dtype=torch.float64):
    x = torch.tensor(X, dtype=dtype)
    return ps.Data(x[:, :2], x @ torch.tensor(slopes, dtype=dtype), np.arange(60) // 3)


def fit(model, data, method=SHORT):
    return ps.fit(model, data, method, seed=0, progress=False)


def with_a_module(data):
    ps.shuffled("y", dist.Normal(pyro.module("layer", LAYER)(data.x)[:, 0], 0.5), data)


def session(slopes, dtype, path):
    """What a user does with one data set, from start to end."""
    result = fit(ps.ShuffledRegression(), data_with(slopes, dtype))
    loaded = ps.load(result.save(path))
    answers = [result.predict(X[:3, :2]) for _ in range(20)]
    return [*answers, loaded.predict_draws(X[:3, :2], 5), result.linkages(2), str(result.diagnose())]


def test_threads_get_what_each_would_get_alone(tmp_path):
    slopes = [[2, -1, 0.3], [-5, 3, 0.3], [0, 1, 1]]
    dtypes = [torch.float64, torch.float32, torch.float64]
    paths = [tmp_path / f"{index}.nc" for index in range(3)]
    alone = list(map(session, slopes, dtypes, paths))
    before = torch.get_default_dtype(), list(warnings.filters), torch.get_rng_state().tolist()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            together = list(pool.map(session, slopes, dtypes, paths))
    finally:
        sys.setswitchinterval(interval)
    for expected, found in zip(alone, together, strict=True):
        assert all(map(np.array_equal, expected, found))
    assert (torch.get_default_dtype(), warnings.filters, torch.get_rng_state().tolist()) == before


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_returns_a_result_while_another_thread_is_fitting():
    arguments = ps.ShuffledRegression(), data_with([2, -1, 0.3])
    with ThreadPoolExecutor(1) as threads:
        busy = threads.submit(fit, *arguments)
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            returned = pool.apply_async(fit, arguments).get(120)
    assert np.array_equal(returned.predict(X[:, :2]), busy.result().predict(X[:, :2]))


@pytest.mark.parametrize("likelihood", BUILT_IN)
def test_a_built_in_model_pickles(likelihood):
    model = ps.ShuffledRegression(likelihood=likelihood, priors={"coef": dist.Laplace(0.0, 1.0)})
    assert repr(pickle.loads(pickle.dumps(model))) == repr(model)


FITS = {
    "linear": (ps.ShuffledRegression(), SHORT),
    "network": (ps.ShuffledRegression("mlp"), ps.SSEM(epochs=2)),
    "factors": (ps.NCFR(ps.IBP(max_factors=3)), ps.MCMC(draws=5, warmup=5, chains=1)),
    "own function": (with_a_module, ps.SSEM(epochs=3)),
}


@pytest.mark.parametrize("case", FITS)
def test_a_result_pickles(case, tmp_path):
    model, method = FITS[case]
    data = ps.Data.paired(X[:, :2], X @ X[:3]) if case == "factors" else data_with([2, -1, 0.3])
    result = fit(model, data, method)
    for again in (pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
        assert np.array_equal(again.predict(X[:, :2]), result.predict(X[:, :2]))
        assert again.matches().equals(result.matches())
        assert repr(again) == repr(result)
    loaded = ps.load(again.save(tmp_path / "fit.nc"), model=model if case == "own function" else None)
    assert np.array_equal(loaded.predict(X[:, :2]), result.predict(X[:, :2]))
    ForkingPickler.dumps(result)
    assert not result.fit.rows.x.is_shared()
