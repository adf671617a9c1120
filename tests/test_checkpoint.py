"""A run that stops and is repeated gives the draws of one that never stopped."""

import dataclasses
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_shuffle as ps
from pyro_shuffle import storage
from pyro_shuffle.diagnostics.diagnosis import Diagnosis
from pyro_shuffle.infer.mcmc.kernels import conjugate
from pyro_shuffle.infer.mcmc.sweep import Sweep
from pyro_shuffle.infer.mode.epochs import Trainer
from pyro_shuffle.infer.mode.ssem import StochasticFit
from pyro_shuffle.runtime import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")  # the runs are far too short

RNG = np.random.default_rng(0)
X = RNG.normal(size=(48, 2))
Y = X @ [2, -1] + RNG.normal(size=48) / 2
GROUPS = np.arange(48) // 3
DATA, FEW = ps.Data(X, Y, GROUPS), ps.Data(X, Y, GROUPS // 8)
WIDE = ps.Data(X, np.where(np.eye(48, 3), np.nan, Y[:, None] * [1, 2, -1] + RNG.normal(size=(48, 3))), GROUPS)
LINKED = ps.Data.from_linked(pd.DataFrame({"a": X[:, 0], "y": Y}), "y")
SEVERAL = ps.Data.from_linked(pd.DataFrame({"a": X[:, 0], "y": Y, "z": X[:, 1]}), ["y", "z"])
MANY = ps.Data(np.tile(X[:, 0], 2), np.tile(Y, 2), np.arange(96) // 3)
LINEAR = ps.ShuffledRegression()


@dataclasses.dataclass
class Tally:
    accepted: torch.Tensor


class Walk(ps.kernels.Kernel):
    """A random walk that keeps its state in every usual way."""

    def setup(self, density, state, warmup):
        self.sites, self.calls, self.tallies = ("coef", "intercept", "sigma"), 0, []
        self.scales, self.random, self.numpy = torch.full((2, 1), 0.1), random.Random(1), np.random.default_rng(1)
        self.view, self.counts = self.scales[1], np.zeros(2)

    def __call__(self, state, generator):
        self.calls += 1
        self.noise = torch.randn(state.point.shape[::-1], generator=generator).T + getattr(self, "noise", 0) / 9
        self.view *= 1.01
        size = self.scales * (self.random.random() + self.numpy.random() + torch.rand(()) + self.counts[0] / 99)
        proposal = state._replace(point=state.point + size * self.noise * (1 + len(self.tallies) / 99))
        accept = self.density.log_prob(proposal) - self.density.log_prob(state) > -1
        self.counts += accept.cpu().numpy()
        self.tallies.append(Tally(accept))
        return state._replace(point=torch.where(accept[:, None], proposal.point, state.point)), {}


def mixture(data):
    with pyro.plate("rows", len(data)):
        outlier = pyro.sample("outlier", dist.Bernoulli(0.1))
    w = pyro.sample("w", dist.Normal(0.0, 3.0).expand([2]).to_event(1))
    ps.shuffled("y", dist.Normal(data.x @ w, 0.5 + 3 * outlier), data)


class Untrained(StochasticFit):
    """A network's start, with no epochs that would count as steps."""

    def train(self, progress):
        pass


def chains(kernels=None):
    return ps.MCMC(10, 30, 2, kernels)


HELD = {"validation": ps.Data(X[:12], -Y[:12], GROUPS[:12]), "patience": 20}
CASES = {
    "fused": (LINEAR, DATA, ps.MCMC(10, 100, 2)),
    "jumps": (LINEAR, FEW, chains()),
    "general": (ps.ShuffledRegression(likelihood="student_t"), LINKED, chains([ps.kernels.HMC(max_steps=4)])),
    "nuts": (LINEAR, DATA, chains([ps.kernels.NUTS(max_depth=3), ps.kernels.Swaps()])),
    "summed": (ps.ShuffledRegression(likelihood="student_t"), MANY, chains()),
    "network": (ps.ShuffledRegression(ps.MLP(2)), DATA, chains()),
    "discrete": (mixture, DATA, chains()),
    "factors": (ps.NCFR(ps.IBP(max_factors=3)), WIDE, ps.MCMC(4, 24, 2, thin=1)),
    "likelihoods": (ps.NCFR(1, likelihood={0: "student_t"}, loadings="sparse"), WIDE, ps.MCMC(4, 24, 2, thin=1)),
    "gated": (ps.NCFR(ps.IBP(max_factors=2), gates="input"), SEVERAL, ps.MCMC(4, 24, 2, thin=1)),
    "own": (LINEAR, DATA, chains([Walk(), ps.kernels.Swaps()])),
    "swaps": (ps.ShuffledRegression(ps.MLP(3)), DATA, ps.SSEM(epochs=30, starts=2)),
    "candidates": (LINEAR, DATA, ps.SSEM.paper(epochs=40, refresh=7, start="means", learning_rate=0.05, **HELD)),
}


@pytest.fixture
def run(monkeypatch, device):
    """Fits, with Ctrl-C during step number `stop`, and gives the result and the number of steps that it took.

    The fit is joint unless `linking` says otherwise, so that each of the model's own kernels has its state saved.
    """
    monkeypatch.setattr(Diagnosis, "findings", property(lambda self: self.fit.estimate.findings))  # to save time
    monkeypatch.setattr("pyro_shuffle.engines.network.StochasticFit", Untrained)
    steps = []

    def counted(step):
        def wrapper(*arguments):
            steps[0] += 1
            if steps[0] == steps[1]:
                signal.raise_signal(signal.SIGINT)
            return step(*arguments)

        return wrapper

    monkeypatch.setattr(Sweep, "__call__", counted(Sweep.__call__))
    monkeypatch.setattr(Trainer, "epoch", counted(Trainer.epoch))

    def fit(case, stop=None, linking="joint", **options):
        steps[:] = 0, stop
        try:
            return ps.fit(*case, device=device, progress=False, linking=linking, **options), steps[0]
        except KeyboardInterrupt:
            return None, steps[0]

    return fit


def assert_same(resumed, whole):
    np.testing.assert_equal(resumed.posterior, whole.posterior)
    np.testing.assert_equal(resumed.impute(), whole.impute())
    pd.testing.assert_frame_equal(resumed.history, whole.history, check_exact=True)
    pd.testing.assert_frame_equal(resumed.matches(), whole.matches(), check_exact=True)
    assert resumed.plan.steps == whole.plan.steps
    # A plan tells of the CUDA graphs of its own process.
    again, once = ([note for note in fit.plan.notes if "CUDA graph" not in note] for fit in (resumed, whole))
    assert [note for note in again if "resumed" not in note] == once


@pytest.mark.parametrize("name", CASES)
def test_an_interrupted_run_resumes_to_the_same_draws(name, run, tmp_path):
    case, path = CASES[name], tmp_path / "run.nc"
    assert run(case, 13, checkpoint=path) == (None, 13)  # with no seed, and in warm-up
    whole, total = run(case, seed=storage.read(path, "checkpoint", 1)["call"]["seed"])
    partial, middle = run(case, total - 13 - 3, checkpoint=path)
    resumed, rest = run(case, checkpoint=path)
    assert_same(resumed, whole)
    assert middle == total - 16 or name == "fused"  # whose draws take several sweeps
    assert rest <= 3 or name == "fused"
    if isinstance(case[2], ps.MCMC):
        assert "resume from the checkpoint" in partial.diagnose()[0].message


@pytest.mark.parametrize("data", [DATA, LINKED], ids=["shuffled", "linked"])
def test_the_default_fit_resumes_from_either_of_its_stages(data, run, tmp_path):
    case, path = (LINEAR, data, chains()), tmp_path / "run.nc"
    first_stage = 40
    whole, total = run(case, linking=None, seed=1)
    assert whole.linking is not None and total > first_stage + 5
    assert run(case, 13, linking=None, seed=1, checkpoint=path) == (None, 13)
    run(case, first_stage - 13 + 5, linking=None, seed=1, checkpoint=path)
    resumed, steps = run(case, linking=None, seed=1, checkpoint=path)
    assert_same(resumed, whole)
    assert steps == total - first_stage
    with pytest.raises(ps.DataError, match="from a fit that differs"):
        run(case, seed=1, checkpoint=path)


@pytest.mark.parametrize("stop", [32, 50], ids=["before the check", "in the second try"])
def test_a_checkpoint_keeps_no_draws_of_a_fast_path_that_failed(stop, run, tmp_path, monkeypatch):
    failing = 35  # after warm-up
    monkeypatch.setattr(conjugate, "checking", lambda calls, warmup: calls + 1 == failing)
    monkeypatch.setattr(conjugate.Conjugate, "_passes", lambda self, block, *_: "Normal" not in block.text)
    case, path = (LINEAR, DATA, chains([ps.kernels.Conjugate(), ps.kernels.Swaps()])), tmp_path / "run.nc"
    whole, total = run(case, seed=1)
    assert total == failing + 40 and "begun again without conjugate Gibbs (Normal)" in str(whole.plan)
    run(case, stop, seed=1, checkpoint=path)
    resumed, steps = run(case, seed=1, checkpoint=path)
    assert_same(resumed, whole)
    assert steps == total - stop


class Wrapping(ps.kernels.HMC):
    """A built-in kernel's subclass, with state of its own, and an object that only a call can make."""

    def __call__(self, state, generator):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls == 5:
            self.coin = random.Random(2)
        if self.calls > 5 and self.coin.random() < 0.5:
            state = super().__call__(state, generator)[0]
        return super().__call__(state, generator)


def test_a_subclass_resumes_by_running_again_until_it_has_made_its_objects(run, tmp_path):
    case, path = (LINEAR, DATA, chains([Wrapping(max_steps=3), ps.kernels.Swaps()])), tmp_path / "run.nc"
    whole, total = run(case, seed=1)
    run(case, 25, seed=1, checkpoint=path)
    resumed, steps = run(case, seed=1, checkpoint=path)
    assert_same(resumed, whole)
    assert steps == 10 + total - 25


def test_a_finished_run_is_not_run_again(run, tmp_path):
    case, path = CASES["jumps"], tmp_path / "run.nc"
    first = run(case, checkpoint=path)[0]
    again, steps = run(case, checkpoint=path)
    assert_same(again, first)
    assert steps == 0


def test_another_calls_checkpoint_is_refused_and_left_alone(run, tmp_path):
    path, method = tmp_path / "run.nc", chains([ps.kernels.Swaps(), ps.kernels.HMC(max_steps=3)])
    run((LINEAR, DATA, method), 2, seed=1, checkpoint=path)
    before = path.read_bytes()
    for case, seed, name in [
        ((LINEAR, ps.Data(X, Y + np.eye(48)[7] / 1e9, GROUPS), method), 1, "data"),
        ((LINEAR, FEW, method), 1, "data"),
        ((ps.ShuffledRegression(priors={"sigma": dist.HalfNormal(2.0)}), DATA, method), 1, "model"),
        ((LINEAR, DATA, dataclasses.replace(method, draws=11)), 1, "setting `draws`"),
        ((LINEAR, DATA, chains([ps.kernels.Swaps(), ps.kernels.HMC(max_steps=4)])), 1, "setting `kernels`"),
        ((LINEAR, DATA, ps.SSEM()), 1, "method"),
        ((LINEAR, DATA, method), 2, "seed"),
    ]:
        with pytest.raises(ps.DataError, match=rf"run\.nc' is from a fit that differs in its {name}\."):
            run(case, seed=seed, checkpoint=path)
    assert path.read_bytes() == before
    path.write_bytes(before[:-9])
    with pytest.raises(ps.DataError, match="truncated"):
        run((LINEAR, DATA, method), checkpoint=path)
    assert path.read_bytes() == before[:-9]


def test_what_cannot_be_saved_is_refused_at_once(run, tmp_path):
    for method in (ps.EM(), ps.SVI()):
        with pytest.raises(ValueError, match=r"checkpoint is for ps\.MCMC"):
            run((LINEAR, DATA, method), checkpoint=tmp_path / "run.nc")
    with pytest.raises(FileNotFoundError, match="no folder"):
        run(CASES["fused"], checkpoint=tmp_path / "absent" / "run.nc")
    kernel = Walk()
    kernel.counter = itertools.count()
    with pytest.raises(TypeError, match=r"holds count\(0\)"):
        run((LINEAR, DATA, chains([kernel, ps.kernels.Swaps()])), checkpoint=tmp_path / "run.nc")


def killable(path):
    """Saves at every step, and hangs after the twentieth."""
    checkpoint._SOONEST = checkpoint._LATEST = checkpoint._SPARING = 0
    save = checkpoint.Checkpoint.save

    def hang(self, step, state):
        save(self, step, state)
        if step == 20:
            print("saved", flush=True)
            time.sleep(600)

    checkpoint.Checkpoint.save = hang
    ps.fit(*CASES["discrete"], seed=3, progress=False, checkpoint=path)


def test_a_killed_process_resumes(run, tmp_path, device):
    if device.type != "cpu":
        pytest.skip("the child runs on the CPU")
    path, places = tmp_path / "run.nc", os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [sys.executable, "-c", f"import test_checkpoint; test_checkpoint.killable({str(path)!r})"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": places}) as child:
        try:
            assert child.stdout.readline().strip() == b"saved"
        finally:
            child.kill()
    (resumed, steps), (whole, total) = run(CASES["discrete"], checkpoint=path), run(CASES["discrete"], seed=3)
    assert_same(resumed, whole)
    assert steps == total - 20
