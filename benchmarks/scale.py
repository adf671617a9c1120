"""How time and memory grow with the rows. Each figure comes from a process of its own, on Linux."""

import json
import resource
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from journal import Journal, markdown, options

import pyro_shuffle as ps
from pyro_shuffle.infer.mcmc.kernels.repeats import Repeats
from pyro_shuffle.infer.mcmc.sweep import Sweep

LAYOUTS = ("groups of 8", "one group", "uneven groups")
SWEEPS = 12
SHORT = ps.MCMC(4, 1, chains=2)  # of a fit in two stages
PARTS = ("joint", "default", "rest")


def simulate(rows: int, layout: str) -> ps.Data:
    """Uneven groups have sizes that fall as a power of their rank, from a tenth of the rows to one."""
    rng = np.random.default_rng(0)
    groups = np.arange(rows) // (rows if layout == "one group" else 8)
    if layout == "uneven groups":
        groups = np.sort((rows ** rng.random(rows)).astype(int))
    x = rng.exponential(size=(rows, 5))
    y = rng.normal(x @ np.linspace(1, -0.5, 5), 0.6)
    return ps.Data(x, y[np.lexsort((rng.random(rows), groups))], groups)


def mcmc(rows: int, layout: str) -> dict:
    """The mean time of a sweep of four chains, and the peak memory of a whole fit and of predicting every row.

    A sweep has one turn of draws and swaps here. So short a warm-up would choose their number by chance.
    """
    seconds, sweep = [], Sweep.__call__

    def timed(*arguments: object) -> object:
        start, found = time.process_time(), sweep(*arguments)
        seconds.append(time.process_time() - start)
        return found

    Repeats.observe = lambda *_: None
    Sweep.__call__, data = timed, simulate(rows, layout)
    result = ps.fit(ps.ShuffledRegression(), data, ps.MCMC(SWEEPS, SWEEPS, thin=1), 0, progress=False, linking="joint")
    result.predict(data.x)
    return {
        "sweep": np.mean(seconds[SWEEPS : 2 * SWEEPS]),
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


def two_stages(rows: int, layout: str) -> dict:
    """The time of a short default fit, the mean time of one chain's sweep of its linking model, and the peak memory.

    A draw has fewer sweeps when the rows are many, so the whole fit's time alone would flatter.
    """
    from pyro_shuffle.ops.linking.sweep import Sampler

    ps.fit(ps.ShuffledRegression(), simulate(200, layout), SHORT, 0, progress=False)  # loads the compiled loops
    seconds, counts, run = [], [], Sampler.run

    def timed(sampler: Sampler, values: object, sweeps: int, random: np.random.Generator) -> None:
        start = time.process_time()
        run(sampler, values, sweeps, random)
        if sweeps > 1:
            seconds.append(time.process_time() - start)
            counts.append(sweeps)

    Sampler.run, data = timed, simulate(rows, layout)
    start = time.process_time()
    result = ps.fit(ps.ShuffledRegression(), data, SHORT, 0, progress=False)
    assert result.linking is not None
    return {
        "fit": time.process_time() - start,
        "sweep": sum(seconds) / sum(counts),
        "sweeps": sum(counts),
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


def streamed(rows: int, columns: int) -> dict:
    """The most memory that SSEM allocates. The pages of a mapped file are the system's to drop, and do not count."""
    rng, peak = np.random.default_rng(0), [0.0]

    def watch() -> None:
        while not time.sleep(0.01):
            peak[0] = max(peak[0], int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 2**20)

    with tempfile.TemporaryDirectory() as folder:
        x = np.lib.format.open_memmap(Path(folder, "x.npy"), "w+", np.float32, (rows, columns))
        for part in np.array_split(x, 100):
            part[:] = rng.random(part.shape, np.float32)
        y = rng.permuted(rng.normal(4 * x[:, 0], 0.5).reshape(-1, 8), axis=1).ravel()
        threading.Thread(target=watch, daemon=True).start()
        data = ps.Data(np.load(x.filename, mmap_mode="r"), y, np.arange(rows) // 8)
        result = ps.fit(ps.ShuffledRegression(), data, ps.SSEM(), 0, progress=False)
        return {"file": x.nbytes / 2**30, "peak": peak[0], "slope": float(result.posterior["coef"][0, 0, 0])}


def imports() -> dict:
    steps = {
        "pyro": "import pyro",
        "package": "import pyro_shuffle as ps",
        "names": "[getattr(ps, n) for n in ps.__all__]",
    }
    code = "; ".join(["import time", *(f"{step}; print(time.process_time())" for step in steps.values())])
    ends = np.array(subprocess.check_output([sys.executable, "-c", code]).split(), float)
    return dict(zip(steps, np.diff(ends, prepend=0), strict=True))


def apart(name: str, *arguments: object) -> dict:
    return json.loads(subprocess.check_output([sys.executable, __file__, json.dumps([name, *arguments])]))


def growth(journal: Journal, name: str, sizes: tuple[int, ...]) -> str:
    """The table for the function of that `name`."""
    table = []
    for layout in LAYOUTS:
        work = [(partial(apart, name, rows, layout), rows) for rows in sizes]
        runs = pd.DataFrame([journal.run(one, part=name, layout=layout, rows=rows) for one, rows in work])
        steepest = (runs.filter(["fit", "sweep", "peak"]).pct_change() + 1).max()
        row = {"Layout": layout}
        if "fit" in runs:
            row["Fit, s"] = " / ".join(f"{seconds:.1f}" for seconds in runs["fit"])
        row["ms a sweep"] = " / ".join(f"{1000 * seconds:,.1f}" for seconds in runs["sweep"])
        row["Peak GiB"] = " / ".join(f"{peak:.2f}" for peak in runs["peak"])
        row["Largest step in time"] = f"{steepest.drop('peak').max():.1f}×"
        row["In memory"] = f"{steepest['peak']:.1f}×"
        table.append(row)
    return f"At {' / '.join(f'{rows:,}' for rows in sizes)} rows:\n{markdown(pd.DataFrame(table))}"


def main() -> None:
    parser = options(__doc__, data=False)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    journal = Journal("scale", arguments)
    sizes = (1000, 10_000) if arguments.quick else (10_000, 100_000, 1_000_000)
    if "joint" in arguments.parts:
        print(growth(journal, "mcmc", sizes))
    if "default" in arguments.parts:
        print(growth(journal, "two_stages", sizes))
    if "rest" not in arguments.parts:
        return
    found = journal.run(partial(apart, "streamed", sizes[-1], 500), layout="mapped")
    print(
        "SSEM on a mapped file of {file:.2f} GiB allocates {peak:.2f} GiB; a slope of 4 is {slope:.2f}.".format(**found)
    )
    print(
        "Imports: Pyro {pyro:.2f} s, the package {package:.3f} s more, all its names {names:.2f} s more.".format(
            **imports()
        )
    )


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("["):
        torch.set_num_threads(1), warnings.simplefilter("ignore", ps.FitWarning)
        name, *values = json.loads(sys.argv[1])
        print(json.dumps({"mcmc": mcmc, "two_stages": two_stages, "streamed": streamed}[name](*values)))
    else:
        main()
