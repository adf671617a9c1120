"""Two ranks on loopback give one process's answer, and a job whose rank dies ends with an error.

Run as a program, this file is one rank.
"""

import os
import signal
import socket
import subprocess
import sys
import warnings
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.ops.stats import effective_sample_size

import pyro_shuffle as ps
from pyro_shuffle.infer.mcmc.sweep import Sweep
from pyro_shuffle.infer.mode.epochs import Trainer
from pyro_shuffle.program import compiled
from pyro_shuffle.runtime import ranks

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 2))
GROUPS = RNG.permutation(np.repeat(np.arange(140), [2, 3, 3, 4, 3, 2, 3] * 20))
Y = X @ [2, -1] + 0.7 * RNG.normal(size=400)
DATA = ps.Data(X, np.where(np.arange(400) == 5, np.nan, Y), GROUPS)
# The prior pulls the slopes by many standard errors, so that counting it twice, or losing a shard, would show.
PULLED = ps.ShuffledRegression(priors={"coef": dist.Normal(0.0, 0.2)})


def by_group(data):
    level = pyro.sample("level", dist.Normal(0.0, 0.2).expand([data.num_groups]).to_event(1))
    w = pyro.sample("w", dist.Normal(0.0, 3.0).expand([2]).to_event(1))
    ps.shuffled("y", dist.Normal(data.x @ w + level[data.groups], 0.7), data)


FITS = {
    "mcmc": (PULLED, ps.Data(X, Y, GROUPS), ps.MCMC(400, 120, 3)),
    "swaps": (PULLED, DATA, ps.SSEM(epochs=90, starts=1)),
    "candidates": (by_group, DATA, ps.SSEM(epochs=40, starts=1, candidates="adjacent", refresh=5, batch_size=50)),
}


def interrupted(owner, method, at, action):
    """Make `action` happen at that call of a method."""
    original, calls = getattr(owner, method), iter(range(10**9))

    def counted(*arguments):
        if next(calls) == at:
            action()
        return original(*arguments)

    setattr(owner, method, counted)


def one_rank(folder, rank):
    warnings.simplefilter("ignore", ps.FitWarning)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner in the background ignores it
    for name, case in FITS.items():  # the first starts the process group, from the environment
        ps.fit(*case, seed=None if name == "mcmc" else 1, progress=False).save(folder / f"{name}{rank}.nc")
    if rank:
        interrupted(Trainer, "epoch", 30, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        ps.fit(*FITS["swaps"], seed=1, progress=False, checkpoint=folder / "run.nc")
    ps.fit(*FITS["swaps"], progress=False, checkpoint=folder / "run.nc").save(folder / f"resumed{rank}.nc")

    with pytest.MonkeyPatch.context() as patch:
        if rank:  # a check fails late, on this rank alone
            patch.setattr(compiled, "CHECKED_CALLS", {1, 30})
            patch.setattr(compiled.Compiled, "_matches", lambda self, *_: max(self._calls.values()) < 29)
        short = ps.SSEM(epochs=8, starts=1, plain=True), ps.MCMC(30, 4, 2, [ps.kernels.Swaps(), ps.kernels.HMC()])
        for method, path in zip(short, (None, folder / "failed.nc"), strict=True):
            plan = str(ps.fit(PULLED, DATA, method, seed=1, progress=False, checkpoint=path).plan)
            assert "begun again without compiled graphs" in plan and "ran as a compiled graph" not in plan

    own, short = ps.Data(X, Y + rank, GROUPS), ps.MCMC(20, 20, 2)
    with pytest.raises(ValueError, match="the ranks differed in their data"):
        ps.fit(ps.ShuffledRegression(), own, short, progress=False, distributed=True)
    with pytest.warns(UserWarning, match="Each rank fits alone, since the ranks differed in their data"):
        ps.fit(ps.ShuffledRegression(), own, short, progress=False).save(folder / f"alone{rank}.nc")
    if not rank:  # from then on the ranks do not wait for each other, unless they are told to
        assert "fitted alone" in str(ps.fit(ps.ShuffledRegression(), own, short, progress=False).plan)
    ranks._job().apart, ranks._PATIENCE[None] = "", timedelta(seconds=1)
    for turn in range(2):
        if rank == turn:
            with pytest.warns(UserWarning, match="not every rank called"):
                ps.fit(ps.ShuffledRegression(), own, short, progress=False)
        torch.distributed.barrier()

    if rank:
        interrupted(Sweep, "__call__", 50, lambda: os._exit(9))
    ps.fit(*FITS["mcmc"], progress=False, distributed=True)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    shared |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = []
    try:
        for rank in "01":
            with (folder / f"log{rank}").open("w") as log:
                environment = os.environ | shared | {"RANK": rank}
                processes.append(subprocess.Popen([sys.executable, __file__, folder], stderr=log, env=environment))
        codes = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    logs = [(folder / f"log{rank}").read_text() for rank in "01"]
    assert codes[1] == 9, logs[1]

    def results(name):
        return [ps.load(folder / f"{name}{rank}.nc", by_group if name == "candidates" else None) for rank in "01"]

    return results, codes[0], logs[0]


def variances(result):
    """With their own Monte Carlo errors: over-relaxed draws tell a variance less well than the mean's ESS suggests."""
    draws = np.dstack([result.posterior[site] for site in ("coef", "intercept", "sigma")])
    squares = (draws - draws.mean((0, 1))) ** 2
    ess = effective_sample_size(torch.as_tensor(squares, device="cpu")).numpy()
    return squares.mean((0, 1)), squares.std((0, 1)) / ess**0.5


def test_collectives_run_with_the_datas_gpu_selected(monkeypatch):
    selected, seen = [], []

    @contextmanager
    def select(index):
        selected.append(index)
        yield
        selected.pop()

    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: "gloo")
    for name in ("all_gather_object", "all_reduce"):
        monkeypatch.setattr(torch.distributed, name, lambda *_: seen.append(selected.copy()))
    pair = ranks.Ranks(0, 2, gpu=3)
    pair.gather(1)
    pair.sum(torch.ones(1))
    assert seen == [[3], [3]]


def test_spread_chains_give_one_process_posterior(job):
    first, second = job[0]("mcmc")
    np.testing.assert_equal(first.posterior, second.posterior)
    assert first.posterior["coef"].shape == (3, 400, 2)
    assert "the chains were spread over 2 rank" in str(second.linking.plan)
    assert abs(np.corrcoef(first.posterior["sigma"][:, 20:])[np.triu_indices(3, 1)]).max() < 0.3
    alone = ps.fit(*FITS["mcmc"], seed=2, progress=False)
    found, expected = first.summary(), alone.summary()
    error = expected["sd"] * (1 / found["ess"] + 1 / expected["ess"]) ** 0.5
    assert (abs(found["mean"] - expected["mean"]) < 4.5 * error).all()
    (variance, noise), (wanted, other) = variances(first), variances(alone)
    np.testing.assert_array_less(abs(variance - wanted), 4.5 * np.hypot(noise, other))
    pairs = [r.matches().set_index(["output", "input"])["probability"] for r in (first, alone)]
    assert pairs[0].groupby("output").sum().to_numpy() == pytest.approx(1)
    assert pairs[0].sub(pairs[1], fill_value=0).abs().mean() < 0.5 * (2 / 1200 * 4) ** 0.5
    assert first.history.index.equals(alone.history.index)


@pytest.mark.parametrize(("name", "site"), [("swaps", "coef"), ("candidates", "w")])
def test_sharded_groups_give_one_process_mode(name, site, job):
    first, second = job[0](name)
    np.testing.assert_equal(first.posterior, second.posterior)
    assert "dealt out among 2 ranks" in str(second.plan)
    alone = ps.fit(*FITS[name], seed=2, progress=False)
    # A slope's posterior deviation is 0.045, and a prior that counts twice moves it by 0.07.
    np.testing.assert_allclose(first.posterior[site], alone.posterior[site], atol=0.045)
    np.testing.assert_allclose(*(r.history["objective"][-10:].mean() for r in (first, alone)), rtol=0.03)
    assert first.fit.target.rows.groups.is_matching(first.fit.estimate.states.matching).all()


def test_a_job_resumes_from_one_file(job):
    for resumed, whole in zip(job[0]("resumed"), job[0]("swaps"), strict=True):
        assert "resumed from a checkpoint after 31 steps" in str(resumed.plan)
        np.testing.assert_equal(resumed.posterior, whole.posterior)
        pd.testing.assert_frame_equal(resumed.history, whole.history, check_exact=True)


def test_ranks_with_their_own_data_get_their_own_fits(job):
    for rank, result in enumerate(job[0]("alone")):
        assert "this rank fitted alone" in str(result.plan)
        assert result.posterior["intercept"].shape == (2, 20)
        assert result.posterior["intercept"].mean() == pytest.approx(rank, abs=0.2)


def test_the_job_ends_with_an_error_when_a_rank_dies(job):
    assert job[1] == 1
    assert "FitError: Another rank of the job has died" in job[2]


if __name__ == "__main__":
    one_rank(Path(sys.argv[1]), int(os.environ["RANK"]))
