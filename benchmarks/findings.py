"""How often do findings fire: on fits that deserve none, and on real fits that deserve one?"""

import warnings
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import uci
from journal import Journal, markdown, options
from scipy import special

import pyro_shuffle as ps

KINDS = ("normal", "poisson", "bernoulli", "student_t", "NCFR", "NCFR")


def well_specified(kind: str, seed: int) -> tuple[object, ps.Data]:
    """A model, and data from it whose size, groups and noise vary with the seed."""
    rng = np.random.default_rng(seed)
    rows, size = rng.choice([240, 480]), rng.choice([2, 4, 8] if kind == "normal" else [2, 3, 4])
    x = rng.normal(size=(rows, rng.integers(3, 9) if kind == "NCFR" else rng.integers(1, 5)))
    if kind == "NCFR":
        factors = rng.integers(1, 4)
        hidden = rng.normal(x @ rng.normal(size=(x.shape[1], factors)) / x.shape[1] ** 0.5, 0.5)
        hidden *= rng.random(hidden.shape) < rng.uniform(0.3, 0.7, factors)
        y = rng.normal(hidden @ rng.normal(size=(factors, rng.integers(10, 16))), 0.5)
        return ps.NCFR(), ps.Data.paired(x, y)
    eta = 0.5 + x @ rng.normal(size=x.shape[1]) / x.shape[1] ** 0.5
    y = {
        "normal": lambda: rng.normal(eta, rng.uniform(0.3, 1)),
        "student_t": lambda: eta + 0.5 * rng.standard_t(5, rows),
        "poisson": lambda: rng.poisson(np.exp(eta / 2 + 0.5)),
        "bernoulli": lambda: rng.binomial(1, special.expit(2 * eta - 1)),
    }[kind]()
    y = rng.permuted(y.reshape(-1, size), axis=1).ravel()
    return ps.ShuffledRegression(likelihood=kind), ps.Data(x, y, np.arange(rows) // size)


def codes(model: object, data: ps.Data, seed: int, device: str) -> dict:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        found = ps.fit(model, data, seed=seed, device=device, progress=False, linking="joint").diagnose()
    return {"codes": [finding.code for finding in found], "messages": [finding.message for finding in found]}


def main() -> None:
    parser = options(__doc__, data=False)
    parser.add_argument("--fits", type=int, default=120)
    kinds = [*dict.fromkeys(KINDS), "MPG"]
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds, help="only these of the fits")
    parser.add_argument("--data", type=Path, help="the folder with the data sets' CSV files, for MPG")
    arguments = parser.parse_args()
    if "MPG" in arguments.kinds and arguments.data is None:
        parser.error("MPG needs --data. Give that, or leave MPG out by --kinds.")
    journal, device = Journal("findings", arguments), arguments.device
    regressors = ["linear", "mlp"] if "MPG" in arguments.kinds else []
    for seed, regressor in product(range(1 if arguments.quick else 5), regressors):
        split = uci.split(*uci.load(arguments.data, "mpg_1d"), 16, seed)
        work = partial(codes, ps.ShuffledRegression(regressor), ps.Data.from_sets(*split.train[:2]), seed, device)
        journal.run(work, case=f"MPG-1D at K = 16, {regressor}", seed=seed)
    for seed in range(1 if arguments.quick else arguments.fits):
        kind = KINDS[seed % len(KINDS)]
        if kind in arguments.kinds:
            work = partial(codes, *well_specified(kind, seed), seed, device)
            journal.run(work, case=f"simulated, {kind}", seed=seed)
    rows = [
        {
            "Case": case,
            "Fits": len(found),
            "With a finding": sum(map(bool, found)),
            "Codes": ", ".join(f"{code} {count}" for code, count in Counter(found.sum()).items()),
        }
        for case, found in journal.frame().groupby("case", sort=False)["codes"]
    ]
    print(markdown(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
