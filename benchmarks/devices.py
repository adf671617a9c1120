"""Large fits on a GPU against the same code on that machine's CPU, and float32 against float64 on a CPU."""

import math
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import multi_output
import numpy as np
import pandas as pd
import torch
from journal import markdown, options
from speed import simulate

import pyro_shuffle as ps
from pyro_shuffle.engine_choice import choose_engine
from pyro_shuffle.infer.engine import Job
from pyro_shuffle.infer.fallback import with_fallback
from pyro_shuffle.infer.mcmc.convergence import rhat_and_ess
from pyro_shuffle.infer.mcmc.sampler import Sampler
from pyro_shuffle.infer.mode.ssem import StochasticFit
from pyro_shuffle.infer.plan import back_end
from pyro_shuffle.program.isolation import isolated, own_stream
from pyro_shuffle.program.target import Model, Target
from pyro_shuffle.program.validation import checked_target
from pyro_shuffle.runtime.checkpoint import Loop


def shuffled(rows: int, dtype: torch.dtype = torch.float32) -> ps.Data:
    return ps.Data(*(torch.from_numpy(part).to(dtype) for part in simulate(rows, 8)), np.arange(rows) // 8)


class Timing(NamedTuple):
    seconds: float  # for each step
    plan: list[str]  # what it says of how the steps ran
    ess: float = math.nan  # for each step: that of the slowest of the first few numbers


def now(device: str) -> float:
    """The wall clock, since a CPU has all of its threads, once the device has finished its work."""
    if device != "cpu":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def as_in_a_fit(work: Callable[[Job], Timing], model: Model, data: ps.Data, device: str) -> Timing:
    """A whole fit's set-up and diagnostics would drown the time of its steps."""
    rows = data.rows.to(torch.empty(0, device=device).device)
    with isolated(rows, 0):
        target = checked_target(model, rows)
        job = Job(target, choose_engine(target), own_stream(rows, 0), False, Loop())
        timing, avoided = with_fallback(lambda: work(job))
    return timing._replace(plan=timing.plan + [f"it ran without {path}, since {why}" for path, why in avoided.items()])


def time_draws(model: Model, data: ps.Data, device: str, chains: int, warmup: int, draws: int) -> Timing:
    """Draws of one sweep each, out of 1,000 that are kept. As many come first, in which graphs are captured."""

    def work(job: Job) -> Timing:
        sampler = Sampler(job, chains, 1000, warmup, 1, None)
        points = []
        for step in range(warmup + 2 * draws):
            if step == warmup + draws:
                start = now(device)
            sampler.advance(step)
            points.append(sampler.state.chains.point[:, :7].clone())
        seconds = (now(device) - start) / draws
        ess = rhat_and_ess(torch.stack(points[warmup:], 1).cpu().numpy())[1].min() / (2 * draws)
        return Timing(seconds, [back_end(*sampler.density.compiled), *sampler.sweep.notes()], ess)

    return as_in_a_fit(work, model, data, device)


def time_epochs(data: ps.Data, device: str, epochs: int) -> Timing:
    """Epochs of a network, each after its swaps. Three come first, in which graphs are captured."""

    def work(job: Job) -> Timing:
        search = StochasticFit(ps.SSEM(batch_size=65_536), job.target, job.engine, job.generator)
        state = search.state
        for epoch in range(3 + epochs):
            if epoch == 3:
                start = now(device)
            state.tables = search.refresh(state.adam.points, state.tables, state.generator)
            search.trainer.epoch(state.tables, 1e-3, state.generator)
        return Timing((now(device) - start) / epochs, [back_end(search.trainer.compiled)])

    return as_in_a_fit(work, ps.ShuffledRegression("mlp"), data, device)


def report(name: str, first: Timing, second: Timing) -> float:
    """Print both times and what ran, at once, since a run may be cut short. Gives the ratio of the times."""
    print(f"{name}: {1000 * first.seconds:,.2f} ms and {1000 * second.seconds:,.2f} ms")
    print("".join(f"  - {note}\n" for note in second.plan), end="", flush=True)
    return first.seconds / second.seconds


def verdict(claim: str, is_met: bool, device: str) -> str:
    return f"{claim}: {'not judged on a CPU' if device == 'cpu' else 'met' if is_met else 'MISSED'}"


def targets(device: str, scale: int) -> None:
    """A Normal line in groups of 8. A CPU runs its fused sweep, and a GPU the general kernels."""
    line = ps.ShuffledRegression()
    large = shuffled(1_000_000 // scale)
    on_cpu = time_draws(line, large, "cpu", 4, 20, 50)
    on_device = time_draws(line, large, device, 4, 150, 300 // min(scale, 6))
    speed = report(f"A sweep of {len(large):,} rows, on cpu and on {device}", on_cpu, on_device)
    print(f"  {speed:.1f} times the CPU's sweeps a second, and {speed * on_device.ess / on_cpu.ess:.1f} times its ESS")
    print(verdict("  The target is 20 times", speed >= 20, device))

    small = shuffled(2000 if scale == 1 else 400)
    many, few = (time_draws(line, small, device, chains, 150, 500 // min(scale, 10)) for chains in (256, 4))
    cost = report(f"A sweep of {len(small):,} rows on {device}, for 256 chains and for 4", many, few)
    print(verdict(f"  256 chains take {cost:.1f} times as long. The target is at most 2", cost <= 2, device))


def others(device: str, scale: int) -> None:
    """The other work that a GPU may speed up. A CPU makes few steps, since each is long and none is captured."""
    large = shuffled(1_000_000 // scale)
    linked = shuffled(20_000 // scale, torch.float64)
    split = multi_output.recipe(0, rows=50_000 // scale, outputs=500 // min(scale, 10))[0]
    wide = ps.Data.paired(split.x, split.y)
    draws = 2 if device == "cpu" else 20
    works: dict[str, Callable[[str, int], Timing]] = {
        f"An SSEM epoch of a network on {len(large):,} rows": lambda place, steps: time_epochs(large, place, steps),
        f"A sweep of the linking model on {len(linked):,} rows": (
            lambda place, steps: time_draws(ps.LinkingModel(), linked, place, 4, 5 * steps, steps)
        ),
        f"A sweep of NCFR on {len(wide):,} rows": (
            lambda place, steps: time_draws(ps.NCFR(), wide, place, 1, 2, steps)
        ),
    }
    for name, work in works.items():
        speed = report(f"{name}, on cpu and on {device}", work("cpu", 2), work(device, draws))
        print(f"  {speed:.1f} times the CPU's speed")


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


def precision(rows: int) -> str:
    """The general kernels, which work in the data's precision."""
    method, table = ps.MCMC(100, 150, 1, [ps.kernels.HMC(), ps.kernels.Swaps()], thin=1), []
    for dtype in (torch.float64, torch.float32):
        result = ps.fit(ps.ShuffledRegression(), data := shuffled(rows, dtype), method, 0, progress=False)
        row = {"Precision": str(dtype), **result.history[["accept", "rematched"]].mean().map("{:.3f}".format)}
        sites = result.summary().loc[["coef[0]", "intercept", "sigma"]]
        table.append(row | {name: f"{site['mean']:.4f} ± {site['sd']:.4f}" for name, site in sites.iterrows()})
    return f"{markdown(pd.DataFrame(table))}\nfloat32 moves a log acceptance ratio by {rounding(result, data):.3f}."


def main() -> None:
    arguments = options(__doc__, data=False).parse_args()
    warnings.simplefilter("ignore", ps.FitWarning)
    scale = 100 if arguments.quick else 1
    if arguments.quick or arguments.device != "cpu":
        targets(arguments.device, scale)
        others(arguments.device, scale)
    if arguments.device == "cpu":
        print(precision(1_000_000 // scale))


if __name__ == "__main__":
    main()
