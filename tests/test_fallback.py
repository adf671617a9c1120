"""A fast path that fails its check, however late, leaves nothing in the result."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC
from reference import fit, on_device, simulate

import pyro_shuffle as ps
from pyro_shuffle.infer.mcmc.kernels import discrete
from pyro_shuffle.program import compiled

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")  # the runs are far too short

X, Y, GROUPS = simulate([3] * 8)
AGAIN = "the fit was begun again without"


def line(data):
    w = pyro.sample("w", dist.Laplace(0.0, 2.0).expand([2]).to_event(1))
    ps.shuffled("y", dist.Normal(data.x @ w, 1.0), data)


def plant(monkeypatch, after):
    """Each graph is right for so many calls. It then runs at a shifted point, until the check four calls later."""
    trace = compiled.Compiled._trace

    def drifting(self, arguments):
        graph, calls = trace(self, arguments), iter(range(10**9))
        return lambda point, *rest: graph(point + 0.3 * (next(calls) >= after), *rest)

    monkeypatch.setattr(compiled.Compiled, "_trace", drifting)
    monkeypatch.setattr(compiled, "CHECKED_CALLS", {1, 2, after + 4})


METHODS = {
    "MCMC": (ps.MCMC(30, 5, 1, [ps.kernels.HMC(max_steps=1), ps.kernels.ExactMatchings()], thin=1), 50),
    "SSEM": (ps.SSEM(epochs=40, starts=1, plain=True), 20),
    "EM": (ps.EM("exact", starts=1, iterations=4), 4),
    "SVI": (ps.SVI(steps=20, draws=10, particles=1), 10),
}


@pytest.mark.parametrize("name", METHODS)
def test_a_graph_that_fails_late_gives_the_fit_of_the_eager_model(name, device, monkeypatch):
    method, after = METHODS[name]
    data = on_device(device, X, Y, GROUPS)
    with monkeypatch.context() as patch:
        patch.setattr(compiled, "why_avoided", lambda path: "no graphs")
        eager = fit(line, data, method, device)
    plant(monkeypatch, after)
    result = fit(line, data, method, device)
    np.testing.assert_equal(result.posterior, eager.posterior)
    assert f"{AGAIN} compiled graphs" in str(result.plan) and "ran eagerly" in str(result.plan)

    monkeypatch.setattr(compiled, "is_supervised", lambda: False)  # the earlier results are kept
    if device.type == "cpu":  # a sweep's CUDA graph would notice too
        assert not np.array_equal(fit(line, data, method, device).posterior["w"], eager.posterior["w"])


def outliers(data):
    with pyro.plate("rows", len(data)):
        z = pyro.sample("z", dist.Bernoulli(0.2))
    ps.shuffled("y", dist.Normal(data.x[:, 0], 1 + z), data)


def fail_at(monkeypatch, check):
    checks = iter(range(10**9))
    monkeypatch.setattr(discrete._Update, "agrees", lambda *_: next(checks) != check)


def test_a_plate_that_proves_coupled_after_warm_up_is_drawn_in_turn_from_the_start(device, monkeypatch):
    data, method = on_device(device, X[:6], Y[:6], np.arange(6)), ps.MCMC(8, 2, 2, thin=1)
    with monkeypatch.context() as patch:
        patch.setattr(discrete._Update, "_find_owners", lambda *_: None)
        in_turn = fit(outliers, data, method, device)
    fail_at(monkeypatch, 3)
    result = fit(outliers, data, method, device)
    np.testing.assert_equal(result.posterior, in_turn.posterior)
    assert f"{AGAIN} the joint draw of 'z'" in str(result.plan) and "one element at a time" in str(result.plan)


def test_pyros_driver_warms_up_again_or_stops(monkeypatch):
    def run(check):
        fail_at(monkeypatch, check)
        chain = MCMC(ps.kernels.PyroKernel(outliers), num_samples=3, warmup_steps=2, disable_progbar=True)
        with torch.random.fork_rng([]):
            chain.run(ps.Data.paired(X[:6], Y[:6]))
        return chain

    assert "the joint draw of 'z'" in run(1).kernel.diagnostics()["fast paths that failed"]
    with pytest.raises(ps.FitError, match=r"Use ps\.fit"):
        run(3)
