"""Effective draws a second of whole fits, and the time of an SSEM epoch, each as a ratio to a peer's in the same run.

Each side runs on one core in a process of its own. For the part "peers" it runs three times: with empty compile caches,
then with warm ones, and then once more in that second process. A short fit's time is the median over five such
processes. The part "noisy" sets fits with much noise and large groups beside the paired line.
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
from typing import NamedTuple

import numpy as np

ENOUGH, SHORT = 2000, 10.0  # effective draws; seconds
PARTS = ["peers", "noisy", "ssem"]


class Case(NamedTuple):
    size: int  # of the groups
    model: str
    form: str | None  # the peer's best form of the permanent, if any can run
    draws: int = 1000  # of each of our four chains
    peers_draws: int = 2200  # of its one chain
    noise: float = 0.5  # over the signal's spread


CASES = {
    "Linear, K = 4": Case(4, "normal", "enumeration"),
    "Linear, K = 8": Case(8, "normal", "subsets"),
    "Poisson, K = 8": Case(8, "poisson", "subsets"),
    "Laplace prior, K = 8": Case(8, "laplace", "subsets"),
    "A user's function, K = 8": Case(8, "own", "pyro"),
}
PAIRED = "Line, paired"
NOISY = {
    "Line, groups of 8": Case(8, "normal", "subsets", peers_draws=1000, noise=1.0),
    "Line, groups of 100": Case(100, "normal", None, noise=1.0),
    "Logistic, groups of 32": Case(32, "bernoulli", "poisson_binomial", noise=1.0),
    "A user's random intercept, groups of 16": Case(16, "intercepts", None, noise=1.0),
}
EVERY = CASES | NOISY | {PAIRED: Case(1, "normal", None, noise=1.0)}


def simulate(
    rows: int, size: int, case: str = "normal", noise: float = 0.5, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Five inputs, and about so many `rows`. Consecutive rows make a group."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows // size * size, 5))
    signal = x @ np.linspace(1, -0.5, 5)
    spread = signal.std()
    if case == "poisson":
        y = rng.poisson(np.exp(1 + signal / 2))
    elif case == "bernoulli":
        y = rng.logistic(signal, noise * spread * 3**0.5 / np.pi) > 0
    elif case == "intercepts":
        y = rng.normal(1 + signal + rng.normal(0, spread / 2, rows // size).repeat(size), noise * spread)
    else:
        y = rng.normal(1 + signal, noise * spread)
    return x, rng.permuted(y.reshape(-1, size), axis=1).ravel().astype(float)


def sampler(side: str, name: str, data_seed: int) -> Callable[[int, int], dict]:
    """Imports what a side needs, and gives its function from a number of draws and a seed to a posterior."""
    size, case, form = EVERY[name][:3]
    x, y = simulate(2000, size, case, EVERY[name].noise, data_seed)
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
        if case == "intercepts":
            tau = pyro.sample("tau", dist.HalfNormal(1.0))
            with pyro.plate("levels", data.num_groups):
                mean = mean + tau * pyro.sample("z", dist.Normal(0.0, 1.0))[data.groups]
        shuffled("y", dist.Normal(mean, pyro.sample("sigma", dist.HalfNormal(2.0))), data)

    def ours(draws: int, seed: int) -> dict:
        priors = {"coef": dist.Laplace(0.0, 1.0)} if case == "laplace" else None
        is_own = case in ("own", "intercepts")
        model = own if is_own else ShuffledRegression("linear", case.replace("laplace", "normal"), priors)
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


def child(side: str, name: str, data_seed: str, *lengths: str) -> None:
    """Time a fit of each length in turn, and print what they found."""
    if hasattr(os, "sched_setaffinity"):  # XLA has no setting for its number of threads
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    warnings.simplefilter("ignore")
    run, timed = sampler(side, name, int(data_seed)), []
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


def in_a_process(side: str, name: str, *lengths: int, data_seed: int = 0, cache: str | None = None) -> list[dict]:
    caches = {"NUMBA_CACHE_DIR": cache, "JAX_COMPILATION_CACHE_DIR": cache} if cache else {}
    settings = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_ENABLE_X64": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "--child", side, name, *map(str, (data_seed, *lengths))]
    return json.loads(subprocess.check_output(command, env=os.environ | caches | settings))


def draws_of(side: str, name: str, quick: bool) -> int:
    if quick:
        return 20
    return EVERY[name].draws if side == "ours" else EVERY[name].peers_draws


def rate(run: dict) -> float:
    return min(run["ess"]) / run["time"]


def gap(ours: dict, peer: dict) -> str:
    """The largest difference between two runs' means, in Monte Carlo errors."""
    a, b = ({key: np.array(value) for key, value in run.items()} for run in (ours, peer))
    errors = (a["mean"] - b["mean"]) / np.sqrt(a["sd"] ** 2 / a["ess"] + b["sd"] ** 2 / b["ess"])
    return f"{abs(errors).max():.1f} s.e."


def beside_the_paired_line(name: str, data_seed: int, quick: bool) -> dict:
    """Each side's second fit in a process. The paired line takes the middle one of its three later fits."""

    def later_fits(side: str, name: str, count: int = 1) -> list[dict]:
        return in_a_process(side, name, *[draws_of(side, name, quick)] * (1 + count), data_seed=data_seed)[1:]

    return {
        "paired": sorted(later_fits("ours", PAIRED, 3), key=rate)[1],
        "ours": later_fits("ours", name)[0],
        "peer": later_fits("peer", name)[0] if NOISY[name].form else None,
    }


def noisy_row(name: str, runs: list[dict]) -> dict:
    """A cell has a figure for each data set."""

    def each(figure: Callable[[dict], str], needs_peer: bool = False) -> str:
        return "–" if needs_peer and not NOISY[name].form else ", ".join(map(figure, runs))

    return {
        "Fit": name,
        "Seconds": each(lambda run: f"{run['ours']['time']:.1f}"),
        "ESS a second": each(lambda run: f"{rate(run['ours']):.0f}"),
        "Paired line's": each(lambda run: f"{rate(run['paired']):.0f}"),
        "Times slower": each(lambda run: f"{rate(run['paired']) / rate(run['ours']):.1f}"),
        "Over NumPyro's": each(lambda run: f"{rate(run['ours']) / rate(run['peer']):.1f}", needs_peer=True),
        "Means differ by": each(lambda run: gap(run["ours"], run["peer"]), needs_peer=True),
    }


def measure(side: str, name: str, quick: bool) -> dict:
    draws = draws_of(side, name, quick)
    compiles = side == "ours" or CASES[name].form != "pyro"
    with tempfile.TemporaryDirectory() as cache:
        run = partial(in_a_process, side, name, cache=cache)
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
    def times(side: dict) -> str:
        cold = "–" if side["cold"] is None else f"{side['cold']:.1f}"
        return f"{cold} / {side['first']['time']:.1f} / {side['again']['time']:.1f} ({min(side['first']['ess']):,.0f})"

    sds = np.divide(ours["first"]["sd"], peer["first"]["sd"])
    return {
        "Work": name,
        "Ours, s (ESS)": times(ours),
        "Peer, s (ESS)": times(peer),
        "Ratio": f"{rate(ours['first']) / rate(peer['first']):.1f}",
        "Ratio, again": f"{rate(ours['again']) / rate(peer['again']):.1f}",
        "Means differ by": gap(ours["first"], peer["first"]),
        "Sds differ by": f"{abs(sds - 1).max():.0%}",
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
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--cases", nargs="+", default=[*CASES, *NOISY], choices=[*CASES, *NOISY])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1], help="of the noisy data")
    arguments = parser.parse_args()
    quick = arguments.quick
    journal = Journal("speed", arguments)

    def chosen(cases: dict) -> list[str]:
        return [name for name in cases if name in arguments.cases][: 1 if quick else None]

    def with_peer(name: str) -> dict:
        sides = [journal.run(partial(measure, side, name, quick), case=name, side=side) for side in ("ours", "peer")]
        return compare(name, *sides)

    def with_paired(name: str) -> dict:
        work = partial(beside_the_paired_line, name)
        return noisy_row(name, [journal.run(partial(work, n, quick), case=name, data=n) for n in arguments.seeds])

    if "peers" in arguments.parts:
        print(markdown(pd.DataFrame(map(with_peer, chosen(CASES)))))
    if "noisy" in arguments.parts:
        print(markdown(pd.DataFrame(map(with_paired, chosen(NOISY)))))
    if "ssem" in arguments.parts:
        size = 20_000 if quick else 1_000_000
        found = journal.run(partial(epochs, size), case="SSEM")
        ratio = found["ours"] / found["plain"]
        print(f"SSEM epoch, {size:,} rows: {found['ours']:.2f} s, {ratio:.2f} times torch's {found['plain']:.2f} s.")


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
