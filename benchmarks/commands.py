"""The time of `pyro-shuffle fit` and `predict` on a small table, beside that of importing Pyro.

Each is a new process, timed by its user and system seconds. A first round fills the caches, and is not counted.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

COMMANDS = {
    "import pyro": "-c 'import pyro'",
    "pyro-shuffle fit": "-m pyro_shuffle fit inputs.csv outputs.csv --by site --target y --seed 0 --out fit",
    "pyro-shuffle predict": "-m pyro_shuffle predict fit/fit.nc inputs.csv",
}


def write_tables(folder: Path, rows: int) -> None:
    """Two inputs, and outputs that are shuffled in groups of 4."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 2))
    y = rng.normal(x @ [2.0, -1.0], 0.5)
    site = np.arange(rows) // 4
    order = np.lexsort((rng.random(rows), site))
    pd.DataFrame({"site": site, "a": x[:, 0], "b": x[:, 1]}).to_csv(folder / "inputs.csv", index=False)
    pd.DataFrame({"site": site, "y": y[order]}).to_csv(folder / "outputs.csv", index=False)


def seconds(arguments: str, folder: Path) -> float:
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = [sys.executable, *shlex.split(arguments)]
    before = os.times()
    subprocess.run(command, cwd=folder, env=variables, check=True, stdout=subprocess.DEVNULL)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tables(folder, options.rows)
        rounds = [[seconds(arguments, folder) for arguments in COMMANDS.values()] for _ in range(options.rounds + 1)]
    medians = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
    print("| Command | Seconds | Ratio to the import |\n| --- | --- | --- |")
    for command, median in zip(COMMANDS, medians, strict=True):
        print(f"| `{command}` | {median:.1f} | {median / medians[0]:.2f} |")


if __name__ == "__main__":
    main()
