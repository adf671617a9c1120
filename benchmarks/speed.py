"""Effective draws a second of whole fits, and the time of an SSEM epoch, each as a ratio to a peer's in the same run.

Each side runs on one core in a process of its own, three times: with empty compile caches, then with warm ones, and
then once more in that second process. A short fit's time is the median over five such processes.
Needs `pip install .[peers]`.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np

ENOUGH, SHORT = 2000, 10.0  # effective draws; seconds
# The group size, the model, the peer's best form of the permanent, and the draws a chain: ours has four, the peer one.
CASES = {
    "Linear, K = 4": (4, "normal", "enumeration", 1000, 2200),
    "Linear, K = 8": (8, "normal", "subsets", 1700, 2200),
    "Poisson, K = 8": (8, "poisson", "subsets", 1000, 2200),
    "Laplace prior, K = 8": (8, "laplace", "subsets", 1000, 2200),
    "A user's function, K = 8": (8, "own", "pyro", 1000, 2200),
}


def simulate(rows: int, size: int, case: str = "normal") -> tuple[np.ndarray, np.ndarray]:
    """Five inputs, and noise of half the signal's spread. Consecutive rows make a group."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 5))
    signal = x @ np.linspace(1, -0.5, 5)
    y = rng.poisson(np.exp(1 + signal / 2)) if case == "poisson" else rng.normal(1 + signal, signal.std() / 2)
    return x, rng.permuted(y.reshape(-1, size), axis=1).ravel().astype(float)


def sampler(side: str, name: str) -> Callable[[int, int], dict]:
    """Imports what a side needs, and gives its function from a number of draws and a seed to a posterior."""
    size, case, form = CASES[name][:3]
    x, y = simulate(2000, size, case)
    if side == "peer" and form != "pyro":
        from peers import nuts

        return partial(nuts, x, y, size, case, form)
    import numba  # noqa: F401  the package imports it on first use, and the peer's imports are not timed either
    import pyro
    import pyro.distributions as dist
    import scipy.special  # noqa: F401
    import torch

    from pyro_shuffle import MCMC, Data, ShuffledRegression, fit, marginalize, shuffled

    def own(data: Data) -> None:
        coef = pyro.sample("coef", dist.Normal(0.0, 2.5).expand([5]).to_event(1))
        mean = pyro.sample("intercept", dist.Normal(0.0, 5.0)) + data.x @ coef
        shuffled("y", dist.Normal(mean, pyro.sample("sigma", dist.HalfNormal(2.0))), data)

    def ours(draws: int, seed: int) -> dict:
        priors = {"coef": dist.Laplace(0.0, 1.0)} if case == "laplace" else None
        model = own if case == "own" else ShuffledRegression("linear", case.replace("laplace", "normal"), priors)
        data = Data(x, y, np.arange(len(x)) // size)
        return fit(model, data, MCMC(draws), seed, progress=False, linking="joint").posterior  # as the peer's is

    def pyros(draws: int, seed: int) -> dict:
        torch.set_default_dtype(torch.float64), torch.manual_seed(seed), pyro.enable_validation(False)
        means = np.linalg.lstsq(x.reshape(-1, size, 5).mean(1), (y - y.mean()).reshape(-1, size).mean(1))[0]
        start = {"coef": torch.tensor(means), "intercept": torch.tensor(y.mean()), "sigma": torch.tensor(y.std() / 2)}
        kernel = pyro.infer.NUTS(
            marginalize(own), step_size=0.01, init_strategy=pyro.infer.autoguide.init_to_value(values=start)
        )
        mcmc = pyro.infer.MCMC(kernel, draws, 200, disable_progbar=True)
        mcmc.run(Data(x, y, np.arange(len(x)) // size))
        return {site: value.numpy() for site, value in mcmc.get_samples(group_by_chain=True).items()}

    return ours if side == "ours" else pyros


def child(side: str, name: str, *lengths: str) -> None:
    """Time a fit of each length in turn, and print what they found."""
    if hasattr(os, "sched_setaffinity"):  # XLA has no setting for its number of threads
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    warnings.simplefilter("ignore")
    run, timed = sampler(side, name), []
    for seed, draws in enumerate(lengths):
        start = time.process_time()
        timed.append((run(int(draws), seed), time.process_time() - start))
    from pyro_shuffle.infer.mcmc.convergence import rhat_and_ess

    found = []
    for posterior, seconds in timed:
        draws = np.concatenate([np.atleast_3d(posterior[site]) for site in sorted(posterior)], 2).astype(float)
        moments = {"mean": draws.mean((0, 1)), "sd": draws.std((0, 1)), "ess": rhat_and_ess(draws)[1]}
        found.append({"time": seconds} | {key: value.tolist() for key, value in moments.items()})
    print(json.dumps(found))


def measure(side: str, name: str, quick: bool) -> dict:
    draws = 20 if quick else CASES[name][3 + (side == "peer")]
    compiles = side == "ours" or CASES[name][2] != "pyro"
    with tempfile.TemporaryDirectory() as cache:
        caches = {"NUMBA_CACHE_DIR": cache, "JAX_COMPILATION_CACHE_DIR": cache}
        settings = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_ENABLE_X64": "1", "OMP_NUM_THREADS": "1"}

        def run(*lengths: int) -> list[dict]:
            command = [sys.executable, __file__, "--child", side, name, *map(str, lengths)]
            return json.loads(subprocess.check_output(command, env=os.environ | caches | settings))

        while True:
            cold = run(draws if compiles else 4)[0]
            warm = run(*[draws] * (1 + compiles))
            if quick or min(min(one["ess"]) for one in warm) >= ENOUGH:
                break
            draws = draws * 4 // 3
        repeats = [warm, *(run(draws, draws) for _ in range(0 if quick or warm[-1]["time"] > SHORT else 4))]
    first, again = (warm[n] | {"time": float(np.median([one[n]["time"] for one in repeats]))} for n in (0, -1))
    return {"cold": cold["time"] if compiles else None, "first": first, "again": again}


def compare(name: str, ours: dict, peer: dict) -> dict:
    def rate(run: dict) -> float:
        return min(run["ess"]) / run["time"]

    def times(side: dict) -> str:
        cold = "–" if side["cold"] is None else f"{side['cold']:.1f}"
        return f"{cold} / {side['first']['time']:.1f} / {side['again']['time']:.1f} ({min(side['first']['ess']):,.0f})"

    a, b = ({key: np.array(value) for key, value in side["first"].items()} for side in (ours, peer))
    errors = (a["mean"] - b["mean"]) / np.sqrt(a["sd"] ** 2 / a["ess"] + b["sd"] ** 2 / b["ess"])
    return {
        "Work": name,
        "Ours, s (ESS)": times(ours),
        "Peer, s (ESS)": times(peer),
        "Ratio": f"{rate(ours['first']) / rate(peer['first']):.1f}",
        "Ratio, again": f"{rate(ours['again']) / rate(peer['again']):.1f}",
        "Means differ by": f"{abs(errors).max():.1f} s.e.",
        "Sds differ by": f"{abs(a['sd'] / b['sd'] - 1).max():.0%}",
    }


def epochs(rows: int) -> dict:
    """The median time of a default SSEM epoch, and of the same network's on the same rows as if they were paired."""
    import torch

    import pyro_shuffle as ps
    from pyro_shuffle.engines.network import NetworkEngine
    from pyro_shuffle.infer.mode.ssem import StochasticFit
    from pyro_shuffle.program.isolation import isolated
    from pyro_shuffle.program.target import Target

    x, y = map(torch.from_numpy, simulate(rows, 8))
    data = ps.Data(x, y, np.arange(rows) // 8)
    with isolated(data.rows, 0):
        fit = StochasticFit(
            ps.SSEM(),
            Target.unchecked(ps.ShuffledRegression("mlp"), data.rows),
            NetworkEngine(),
            torch.Generator().manual_seed(0),
        )
    layers = torch.nn.Sequential(torch.nn.Linear(5, 20), torch.nn.Tanh(), torch.nn.Linear(20, 1, bias=False)).double()
    skip = torch.nn.Linear(5, 1).double()
    adam = torch.optim.Adam([*layers.parameters(), *skip.parameters()], 0.01, fused=True)

    def ours() -> None:
        with isolated(data.rows, 0):
            state = fit.state
            state.tables = fit.refresh(state.adam.points, state.tables, state.generator)
            fit.trainer.epoch(state.tables, 0.01, state.generator)

    def plain() -> None:
        for batch in torch.randperm(rows).split(fit.batch_size):
            inputs = x[batch]
            adam.zero_grad()
            torch.nn.functional.mse_loss((layers(inputs) + skip(inputs))[:, 0], y[batch]).backward()
            adam.step()

    seconds: dict = {"ours": [], "plain": []}
    for _ in range(6):
        for work in (ours, plain):
            start = time.process_time()
            work()
            seconds[work.__name__].append(time.process_time() - start)
    return {side: float(np.median(found[1:])) for side, found in seconds.items()}


def main() -> None:
    import pandas as pd  # here, so that the peer runs without torch
    from journal import Journal, markdown, options

    parser = options(__doc__, data=False)
    parser.add_argument("--cases", nargs="*", default=list(CASES), choices=list(CASES))
    arguments = parser.parse_args()
    journal, rows = Journal("speed", arguments), []
    for name in arguments.cases[: 1 if arguments.quick else None]:
        sides = [
            journal.run(partial(measure, side, name, arguments.quick), case=name, side=side)
            for side in ("ours", "peer")
        ]
        rows.append(compare(name, *sides))
    print(markdown(pd.DataFrame(rows)))
    size = 20_000 if arguments.quick else 1_000_000
    found = journal.run(partial(epochs, size), case="SSEM")
    ratio = found["ours"] / found["plain"]
    print(f"SSEM epoch, {size:,} rows: {found['ours']:.2f} s, {ratio:.2f} times plain torch's {found['plain']:.2f} s.")


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
