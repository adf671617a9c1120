"""Time and memory of a fit to a million candidate pairs, which form one connected component.

    python benchmarks/pairs_scale.py --records 100000

The time is the processor's, from the frames to `matches()` and `linkages()`. The memory is the process's peak, so each
call makes one run.
"""

import resource
import warnings

import numpy as np
import pandas as pd
from journal import Journal, markdown, options

import pyro_shuffle as ps

SLOPES = np.array([2.0, -1.0, 0.5])
OVERLAP = 0.8


def simulate(records: int, count: int) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Row i of both tables is one person if i is among the first four fifths. The false pairs are random."""
    random = np.random.default_rng(0)
    shared = round(OVERLAP * records)
    x = random.normal(size=(2 * records - shared, len(SLOPES)))
    y = random.normal(x @ SLOPES, 1.5)
    false = random.integers(records, size=(2, count - shared))
    pairs = pd.DataFrame(np.hstack([np.tile(np.arange(shared), (2, 1)), false]).T, columns=["input", "output"])
    pairs = pairs.drop_duplicates()
    score = random.normal(3.0 * ((pairs["input"] == pairs["output"]) & (pairs["input"] < shared)))
    pairs["log_odds"] = np.log(shared / (len(pairs) - shared)) + 3 * score - 4.5
    outputs = pd.DataFrame({"y": np.concatenate([y[:shared], y[records:]])})
    return pd.DataFrame(x[:records], columns=["a", "b", "c"]), outputs, pairs


def trial(records: int, count: int, linking: str, device: str) -> dict:
    data = ps.Data.from_pairs(*simulate(records, count), ("input", "output"), log_odds="log_odds", target="y")
    result = ps.fit(ps.ShuffledRegression(), data, seed=0, device=device, progress=False, linking=linking)
    coef = result.posterior["coef"]
    total = result.matches().dropna()["probability"].sum()
    links = result.linkages().dropna()
    return {
        "largest error in sds": round(float(np.abs((coef.mean((0, 1)) - SLOPES) / coef.std((0, 1))).max()), 1),
        "expected links": round(total),
        "right links": int(((links["input"] == links["output"]) & (links["input"] < OVERLAP * records)).sum()),
        "findings": " ".join(finding.code for finding in result.diagnose()),
        "GiB": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2),
    }


def main() -> None:
    parser = options(__doc__, data=False)
    parser.add_argument("--records", type=int, default=100_000, help="in each table")
    parser.add_argument("--pairs", type=int, default=1_000_000)
    parser.add_argument("--linking", choices=("flexible", "joint"), default="flexible")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ps.FitWarning)
    records, count = (500, 5000) if arguments.quick else (arguments.records, arguments.pairs)
    journal = Journal("pairs_scale", arguments)
    linking = arguments.linking
    journal.run(lambda: trial(records, count, linking, arguments.device), records=records, pairs=count, linking=linking)
    print(markdown(journal.frame().round({"seconds": 0})))


if __name__ == "__main__":
    main()
