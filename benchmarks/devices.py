"""Large fits on a GPU against the same code on that machine's CPU, and float32 against float64 on either."""

import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch
from journal import markdown, options
from speed import simulate

import pyro_shuffle as ps
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.target import Target


def shuffled(rows: int, dtype: torch.dtype = torch.float32) -> ps.Data:
    return ps.Data(*(torch.from_numpy(part).to(dtype) for part in simulate(rows, 8)), np.arange(rows) // 8)


def factors(rows: int, outputs: int) -> ps.Data:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 70))
    hidden = rng.normal(x @ rng.normal(size=(70, 20)) / 70**0.5, 0.3) * (rng.random((rows, 20)) < 0.5)
    return ps.Data.paired(x, rng.normal(hidden @ rng.normal(size=(20, outputs)), 0.5))


def ratios(device: str, scale: int) -> pd.DataFrame:
    """A step's time is the difference between a longer fit and a shorter one. The CPU has all of its threads."""

    def mcmc(steps: int, chains: int = 4) -> ps.MCMC:
        return ps.MCMC(steps, 10, chains, thin=1)

    large, line = shuffled(1_000_000 // scale), ps.ShuffledRegression()
    works: dict[str, tuple[object, ps.Data, Callable, int]] = {
        "SSEM epoch, network": (
            ps.ShuffledRegression("mlp"),
            large,
            lambda n: ps.SSEM(epochs=n, batch_size=65_536),
            10,
        ),
        "MCMC sweep, linear": (line, large, mcmc, 40),
        "MCMC sweep, linear, 256 chains": (line, shuffled(8000 // scale), partial(mcmc, chains=256), 100),
        "NCFR sweep, 500 outputs": (
            ps.NCFR(gates="constant"),
            factors(100_000 // scale, 500),
            partial(mcmc, chains=1),
            5,
        ),
    }
    rows = []
    for name, (model, data, method, steps) in works.items():
        row, each = {"Work": name, "Rows": f"{len(data):,}"}, {}
        for place in dict.fromkeys(["cpu", device]):
            ends = []
            for count in (2, 2, 2 + steps):  # the first compiles
                result = ps.fit(model, data, method(count), 0, place, progress=False, linking="joint")
                ends.append(time.perf_counter())
            each[place] = (ends[2] - 2 * ends[1] + ends[0]) / steps
            row[place] = f"{1000 * each[place]:,.0f} ms (sigma {result.posterior['sigma'].mean():.3f})"
        rows.append(row | {"Ratio": f"{each['cpu'] / each[device]:.1f}"})
    return pd.DataFrame(rows)


def rounding(result: ps.Result, data: ps.Data) -> float:
    """The root mean square error that float32 makes in the log density ratios of successive draws."""
    points, matching, found = result.fit.estimate.points[0], result.fit.estimate.states.matching, []
    for dtype in (torch.float32, torch.float64):
        same = ps.Data(data.rows.x.to(dtype), data.rows.y.to(dtype), np.arange(len(data)) // 8).rows.to(points.device)
        with isolated(same, 0):
            density = ps.kernels.Density(Target.unchecked(ps.ShuffledRegression(), same))
            states = (ps.kernels.State(point[None].to(dtype), matching[-1:]) for point in points)
            found.append(torch.cat([density.log_prob(state) for state in states]).diff())
    return float((found[0] - found[1]).square().mean().sqrt())


def precision(device: str, rows: int) -> str:
    """The general kernels, which work in the data's precision."""
    method, table = ps.MCMC(100, 150, 1, [ps.kernels.HMC(), ps.kernels.Swaps()], thin=1), []
    for dtype in (torch.float64, torch.float32):
        result = ps.fit(ps.ShuffledRegression(), data := shuffled(rows, dtype), method, 0, device, progress=False)
        row = {"Precision": str(dtype), **result.history[["accept", "rematched"]].mean().map("{:.3f}".format)}
        sites = result.summary().loc[["coef[0]", "intercept", "sigma"]]
        table.append(row | {name: f"{site['mean']:.4f} ± {site['sd']:.4f}" for name, site in sites.iterrows()})
    return f"{markdown(pd.DataFrame(table))}\nfloat32 moves a log acceptance ratio by {rounding(result, data):.3f}."


def main() -> None:
    arguments = options(__doc__, data=False).parse_args()
    warnings.simplefilter("ignore", ps.FitWarning)
    scale = 100 if arguments.quick else 1
    print(precision(arguments.device, 1_000_000 // scale), flush=True)
    if arguments.quick or arguments.device != "cpu":
        print(markdown(ratios(arguments.device, scale)))


if __name__ == "__main__":
    main()
