"""The cost of one gradient for four chains, of a whole fit, and the growth of a process over repeated fits."""

import gc
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from journal import Journal, markdown, options

import pyro_shuffle as ps
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.target import Target


def horseshoe(data: ps.Data) -> None:
    scale = pyro.sample("scale", dist.HalfCauchy(1.0))
    local = pyro.sample("local", dist.HalfCauchy(1.0).expand([5]).to_event(1))
    coef = scale * local * pyro.sample("z", dist.Normal(0.0, 1.0).expand([5]).to_event(1))
    ps.shuffled("y", dist.Normal(data.x @ coef, pyro.sample("sigma", dist.Gamma(2.0, 2.0))), data)


def laplace(data: ps.Data) -> None:
    coef = pyro.sample("coef", dist.Normal(0.0, 2.5).expand([5]).to_event(1))
    ps.shuffled("y", dist.Laplace(data.x @ coef, pyro.sample("scale", dist.HalfNormal(2.0))), data)


# The model, its rows, and whether its outputs are counts.
CASES = {
    "Horseshoe": (horseshoe, 50, False),
    "Poisson": (ps.ShuffledRegression(likelihood="poisson"), 2000, True),
    "Negative binomial": (ps.ShuffledRegression(likelihood="negative_binomial"), 2000, True),
    "Student-t": (ps.ShuffledRegression(likelihood="student_t"), 2000, False),
    "Laplace": (laplace, 2000, False),
    "Network of 20 units, Student-t": (ps.ShuffledRegression("mlp", "student_t"), 200, False),
}


def simulate(rows: int, counts: bool) -> ps.Data:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 5))
    signal = x @ np.linspace(1, -0.5, 5)
    y = rng.poisson(np.exp(1 + signal / 2)) if counts else signal + rng.standard_t(5, rows)
    return ps.Data.paired(x, y.astype(float))


def seconds(work: Callable[[], object], calls: int) -> float:
    start = time.process_time()
    for _ in range(calls):
        work()
    return (time.process_time() - start) / calls


def measure(name: str, draws: int) -> dict:
    model, rows, counts = CASES[name]
    data = simulate(rows, counts)
    with isolated(data.rows, 0):
        target = Target.unchecked(model, data.rows)
        state = State(torch.stack([target.first_point(0.3) for _ in range(4)]), torch.arange(rows).repeat(4, 1))
        Density(target).gradient(state)  # loads the interpreter
        gradient = partial(Density(target).gradient, state)
        first = seconds(gradient, 1)
        later = np.median([seconds(gradient, 40) for _ in range(9)])
    whole = seconds(partial(ps.fit, model, data, ps.MCMC(draws, draws), seed=0, progress=False), 1)
    return {"First call, ms": round(first * 1e3), "Gradient, µs": round(later * 1e6), "Fit, s": round(whole, 1)}


def growth(fits: int) -> dict:
    """Resident memory, as Linux reports it."""
    model, rows, counts = CASES["Student-t"]
    sizes = []
    for seed in range(fits + 2):
        ps.fit(model, simulate(rows, counts), ps.MCMC(4, 8), seed=seed, progress=False)
        gc.collect()
        sizes.append(int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024)
    return {"megabytes": (sizes[-1] - sizes[1]) / fits}


def main() -> None:
    warnings.simplefilter("ignore", ps.FitWarning)
    arguments = options(__doc__, data=False).parse_args()
    journal = Journal("gradients", arguments)
    rows = []
    for name in list(CASES)[: 1 if arguments.quick else None]:
        found = journal.run(partial(measure, name, 10 if arguments.quick else 300), case=name)
        rows.append({"Model": name, "Rows": CASES[name][1], **found})
    print(markdown(pd.DataFrame(rows).drop(columns=["key", "seconds"])))
    if Path("/proc/self/status").exists():
        found = journal.run(partial(growth, 1 if arguments.quick else 12), case="growth")
        print(f"The process grows by {found['megabytes']:.1f} MB a fit.")


if __name__ == "__main__":
    main()
