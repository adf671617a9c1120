"""The Bayesian network under the default ps.MCMC, beside the best published test errors."""

import warnings
from collections import Counter
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import uci
from journal import Journal, markdown, options

import pyro_shuffle as ps

ROWS = ("train and validation", "train")


def measure(split: uci.Split, rows: str, units: int, method: ps.MCMC, seed: int, device: str) -> dict:
    sets = split.train if rows == "train" else split.train.join(split.validation)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        data = ps.Data.from_sets(sets.x, sets.y)
        result = ps.fit(ps.ShuffledRegression(ps.MLP(units)), data, method, seed, device, progress=False)
    lower, upper = result.predict_interval(split.test_x)
    return {
        "error": split.error(result.predict(split.test_x)),
        "coverage": float(np.mean((lower <= split.test_y) & (split.test_y <= upper))),
        "codes": [finding.code for finding in result.diagnose()],
        "findings": [str(finding) for finding in result.diagnose()],
    }


def report(runs: pd.DataFrame) -> str:
    parts = []
    for (rows, units), some in runs.groupby(["rows", "units"], sort=False):
        table, over_sdr = [], []
        for name, cells in some.groupby("data", sort=False):
            row = {"Data": uci.TITLES_AND_AIRFOIL[name]}
            for size, error in cells.groupby("size")["error"].mean().items():
                place = uci.SIZES.index(size)
                row[f"K = {size}"] = f"{error:.2f} ({uci.BEST_PUBLISHED[name][place]:.2f})"
                over_sdr += [error / uci.PUBLISHED["SDR"][name][place]] if name in uci.TITLES else []
            coverage = cells.groupby("size")["coverage"].mean()
            row["90% coverage"] = f"{coverage.min():.2f} to {coverage.max():.2f}"
            row["Chains disagree"] = f"{sum('rhat' in codes for codes in cells['codes'])} of {len(cells)}"
            table.append(row | {"Seconds a fit": f"{cells['seconds'].mean():.0f}"})
        ratio = f"Geometric mean over the published SDR: {np.exp(np.mean(np.log(over_sdr))):.3f}.\n" if over_sdr else ""
        parts.append(
            f"{units} units, fitted to {rows}: mean test MSE, with the best published in brackets.\n\n"
            f"{markdown(pd.DataFrame(table))}\n\n{ratio}"
            f"Findings in {len(some)} fits: {dict(Counter(some['codes'].sum()))}."
        )
    return "\n\n".join(parts)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--rows", nargs="+", default=ROWS, choices=ROWS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--sets", nargs="+", default=uci.TITLES_AND_AIRFOIL, choices=uci.TITLES_AND_AIRFOIL)
    parser.add_argument("--units", type=int, default=ps.MLP().hidden[0])
    parser.add_argument("--length", nargs=2, type=int, default=(), metavar=("DRAWS", "WARMUP"), help="not the default")
    arguments = parser.parse_args()
    journal = Journal("network", arguments)
    cells, method = (
        product(arguments.rows, arguments.seeds, arguments.sets, uci.SIZES),
        ps.MCMC(*arguments.length),
    )
    if arguments.quick:
        cells, method = [(ROWS[0], 0, "mpg", 4)], ps.MCMC(draws=20, warmup=20)
    for rows, seed, name, size in cells:
        split = uci.split(*uci.load(arguments.data, name), size, seed)
        work = partial(measure, split, rows, arguments.units, method, seed, arguments.device)
        journal.run(work, rows=rows, units=arguments.units, data=name, size=size, seed=seed)
    print(report(journal.frame()))


if __name__ == "__main__":
    main()
