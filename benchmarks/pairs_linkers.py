"""Are intervals and link probabilities calibrated, whatever the linker's own odds are like? With real outcomes.

    python benchmarks/pairs_linkers.py

Each run draws people from a real data set, which is then the population, and splits them into two overlapping files.
They get made-up identifiers with errors, a Fellegi-Sunter linker scores the pairs, and its odds are distorted.
"""

import warnings
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
from calibration import binned
from journal import Journal, markdown, options
from real_sets import SETS, make_case, paired_fit
from scipy.special import expit

import pyro_shuffle as ps

PEOPLE = 700
FIELDS = {"surname": 200, "first name": 60, "year of birth": 30, "town": 12}  # their numbers of values
LOWEST = -7.0  # log odds of a pair that the linker reports
DISTORTIONS = {
    "calibrated": expit,
    "three times too sharp": lambda log_odds: expit(3 * log_odds),
    "all too high, by 5": lambda log_odds: expit(log_odds + 5),
    "too sharp and too high, rounded to 0.01": lambda log_odds: expit(4 * log_odds + 6).round(2),
}
BINS = [0, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1]
SHORTER = ps.MCMC(chains=2)  # otherwise the default fit
_QUANTILE = 1.645


def link(first: np.ndarray, second: np.ndarray, error: float, random: np.random.Generator) -> pd.DataFrame:
    """Scored pairs of two files' rows, given each row's person. In the second, a share `error` of cells is wrong."""
    share = len(np.intersect1d(first, second)) / (len(first) * len(second))
    log_odds = np.full((len(first), len(second)), np.log(share / (1 - share)))
    for count in FIELDS.values():
        frequencies = 1 / np.arange(3, count + 3)
        frequencies /= frequencies.sum()
        values = random.choice(count, PEOPLE, p=frequencies)
        is_wrong = random.random(len(second)) < error
        written = np.where(is_wrong, random.choice(count, len(second), p=frequencies), values[second])
        log_odds += np.log(error + (1 - error) * (values[first, None] == written) / frequencies[written])
    inputs, outputs = np.nonzero(log_odds > LOWEST)
    return pd.DataFrame({"input": inputs, "output": outputs, "log_odds": log_odds[inputs, outputs]})


def trial(name: str, distortion: str, seed: int, linking: str, device: str) -> dict:
    random = np.random.default_rng(seed)
    population = make_case(name, "linked 0", seed)
    people = population.inputs.sample(PEOPLE, replace=True, random_state=random).reset_index(drop=True)
    x = people[population.features]
    y = people["outcome"].to_numpy()
    first, second = (random.permutation(PEOPLE)[: round(PEOPLE * random.uniform(0.7, 1))] for _ in range(2))
    pairs = link(first, second, random.uniform(0.08, 0.25), random)
    pairs["probability"] = DISTORTIONS[distortion](pairs.pop("log_odds"))

    tables = x.iloc[first].reset_index(drop=True), pd.DataFrame({"outcome": y[second]})
    data = ps.Data.from_pairs(*tables, pairs, ("input", "output"), target="outcome", features=list(x))
    model = ps.ShuffledRegression(likelihood=population.family)
    result = ps.fit(model, data, SHORTER, seed, device, progress=False, linking=linking)

    def estimate(inputs: np.ndarray, outputs: np.ndarray) -> list[list[float]]:
        fitted = paired_fit(x.iloc[inputs], y[outputs], np.arange(len(inputs)), population.family)
        return [part.tolist() for part in fitted]

    both = np.intersect1d(first, second)
    kept = pairs[pairs["probability"] > 0.5]
    found = pairs.merge(result.matches().dropna(), "left", ["input", "output"], suffixes=("_linker", "")).fillna(0)
    found["true"] = first[found["input"]] == second[found["output"]]
    coef = result.posterior["coef"]
    return {
        "population": population.paired.tolist(),
        "true pairs": estimate(both, both),
        "threshold": estimate(first[kept["input"]], second[kept["output"]]),
        "fit": [coef.mean((0, 1)).tolist(), coef.std((0, 1)).tolist()],
        "bins": {
            column: binned(found[column], found["true"], BINS) for column in ("probability", "probability_linker")
        },
        "codes": sorted({finding.code for finding in result.diagnose()}),
    }


def measures(runs: pd.DataFrame) -> dict:
    population = np.concatenate(runs["population"].tolist())
    paired, threshold, fit = (np.concatenate(runs[name].tolist(), 1) for name in ("true pairs", "threshold", "fit"))

    def covers(estimate: np.ndarray, truth: np.ndarray) -> str:
        return f"{(np.abs(estimate[0] - truth) < _QUANTILE * estimate[1]).mean():.2f}"

    return {
        "Runs": len(runs),
        "Slopes": len(population),
        "Covers the population's": covers(fit, population),
        "The same, true pairs": covers(paired, population),
        "The same, pairs above 0.5": covers(threshold, population),
        "Covers the true pairs'": covers(fit, paired[0]),
        "Width": f"{np.median(fit[1] / paired[1]):.2f}",
        "With a finding": int(runs["codes"].map(bool).sum()),
    }


def reliability(runs: pd.DataFrame, column: str) -> dict:
    """In each bin, the mean probability and the share of true links."""
    counts, expected, true = np.sum([bins[column] for bins in runs["bins"]], 0)
    names = [f"{low} to {high}" for low, high in pairwise(BINS)]
    cells = [f"{e / n:.3f}, {t / n:.3f}" if n else "–" for n, e, t in zip(counts, expected, true, strict=True)]
    return dict(zip(names, cells, strict=True))


def main() -> None:
    parser = options(__doc__, data=False)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--linking", choices=("flexible", "joint"), default="flexible")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    journal = Journal(f"pairs_linkers-{arguments.linking}", arguments)
    names = np.random.default_rng(0).permutation(SETS.index)
    for seed in range(1 if arguments.quick else arguments.runs):
        name = str(names[seed % len(names)])
        distortion = list(DISTORTIONS)[(seed + seed // len(names)) % len(DISTORTIONS)]
        work = partial(trial, name, distortion, seed, arguments.linking, arguments.device)
        journal.run(work, name=name, distortion=distortion, seed=seed)

    runs = journal.frame()
    parts = [*runs.groupby("distortion", sort=False), ("all", runs)]
    print(markdown(pd.DataFrame([{"Linker": name, **measures(part)} for name, part in parts])), end="\n\n")
    rows = [{"Linker": name, **reliability(part, "probability")} for name, part in parts]
    rows.append({"Linker": "all, the linkers' own", **reliability(runs, "probability_linker")})
    print(markdown(pd.DataFrame(rows)))
    print(f"\n{runs['name'].nunique()} sets, and a median of {runs['seconds'].median():.1f} s a run")


if __name__ == "__main__":
    main()
