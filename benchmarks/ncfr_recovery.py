"""Does NCFR find the factors that simulated the data, and do chains from far-apart starts agree without restarts?"""

import warnings
from functools import partial

import multi_output
import numpy as np
from journal import Journal, as_table, markdown, options

import pyro_shuffle as ps
from pyro_shuffle.ncfr import alignment

RECOVERY = [(20, 0), (3, 0), (40, 0), (0, 0), (8, 0), *((20, seed) for seed in range(1, 5))]
STARTS = [(start, rotations) for start in (1, 60) for rotations in (1, 10)]


def measure(factors: int, seed: int, method: ps.MCMC, device: str, gates: str = "input") -> dict:
    split, loadings, coef = multi_output.recipe(seed, factors, tests=300)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ps.FitWarning)
        result = ps.fit(ps.NCFR(gates=gates), ps.Data.paired(split.x, split.y), method, seed, device, progress=False)
    found, (lower, upper) = result.loadings().response, result.predict_interval(split.test_x)
    cosines = alignment.cosines(loadings, found.T)
    error = np.linalg.norm(result.posterior["coef"].mean((0, 1)) - coef) / multi_output.best_ridge_error(split, coef)
    return {
        "Median K": int(np.median(result.posterior["num_factors"])),
        "Recovered": int((np.abs(cosines).max(1, initial=0) > 0.95).sum()),
        "Error over ridge's": round(float(error), 3) if factors else "",  # the best ridge is 0, which is the truth
        "90% coverage": round(float(np.mean((lower <= split.test_y) & (split.test_y <= upper))), 3),
        "Warnings": sum(warning.category is ps.FitWarning for warning in caught),
    }


def main() -> None:
    parser = options(__doc__, data=False)
    parser.add_argument("--parts", nargs="+", default=["recovery", "mixing"], choices=["recovery", "mixing"])
    arguments = parser.parse_args()
    journal, quick, device = Journal("ncfr-recovery", arguments), arguments.quick, arguments.device
    if "recovery" in arguments.parts:
        method, cases = (ps.MCMC(10, 30, 1), [(3, 0)]) if quick else (ps.MCMC(), RECOVERY)
        records = [journal.run(partial(measure, k, s, method, device), factors=k, seed=s) for k, s in cases]
        print(markdown(as_table(records)))
    if "mixing" in arguments.parts:
        records = []
        for start, rotations in STARTS[:1] if quick else STARTS:
            kernels = [ps.kernels.Factors(start=start, rotations=rotations)]
            method = ps.MCMC(10, 30, 1, kernels) if quick else ps.MCMC(250, 3500, 1, kernels)
            work = partial(measure, 20, 0, method, device, "constant")
            records.append(journal.run(work, start=start, rotations=rotations))
        print(markdown(as_table(records)))


if __name__ == "__main__":
    main()
