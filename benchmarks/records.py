"""Coverage of 90% intervals when two tables overlap in part or links are wrong."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from calibration import binned, largest_gap
from journal import Journal, markdown, options

import pyro_shuffle as ps

TRUTH = pd.Series({"coef[age]": 1.0, "coef[dose]": -0.5, "intercept": 2.0, "sigma": 0.5})
METHOD = ps.MCMC(draws=300, warmup=150, chains=2, thin=1)
SIZES = [1] * 40 + [2] * 30 + [3] * 20 + [5] * 12 + [10] * 6 + [20, 30, 60, 200]
# The share of outputs that are strangers', the overlap that is assumed, and the share of age's variance between groups.
TABLES = [
    (0.0, None, 0.0),
    (0.0, "partial", 0.0),
    (0.1, "partial", 0.0),
    (0.3, "partial", 0.0),
    (0.3, "partial", 0.5),
    (0.1, "full", 0.0),
    (0.3, "full", 0.0),
]


def people(rng: np.random.Generator, ages: np.ndarray, spread: float = 1.0) -> pd.DataFrame:
    table = pd.DataFrame({"age": rng.normal(ages, spread), "dose": rng.exponential(size=len(ages))})
    return table.assign(y=rng.normal(table @ TRUTH.to_numpy()[:2] + TRUTH["intercept"], TRUTH["sigma"]))


def fitted(data: ps.Data, seed: int, device: str) -> tuple[ps.Result, dict]:
    result = ps.fit(ps.ShuffledRegression(), data, METHOD, seed, device, progress=False, linking="joint")
    table = result.summary().reindex([*TRUTH.index, "mismatch_rate"])
    return result, {column: table[column].tolist() for column in ("mean", "lower", "upper")}


def two_tables(strangers: float, overlap: str | None, between: float, seed: int, device: str) -> dict:
    """A tenth of the outputs are absent. A stranger comes from the same site, and takes an output's place."""
    rng = np.random.default_rng(seed)
    site = np.repeat([f"site {i}" for i in range(len(SIZES))], SIZES)
    ages, spread = np.repeat(rng.normal(0, between**0.5, len(SIZES)), SIZES), (1 - between) ** 0.5
    inputs, others = people(rng, ages, spread).assign(site=site), people(rng, ages, spread)
    outputs = inputs[["site"]].assign(y=inputs.pop("y").mask(rng.random(len(site)) < strangers, others["y"]))
    outputs = outputs[rng.random(len(site)) >= 0.1].sample(frac=1, random_state=seed)
    return fitted(ps.Data.from_tables(inputs, outputs, "site", "y", overlap=overlap), seed, device)[1]


def linked(scored: bool, seed: int, device: str) -> dict:
    """A fifth of 1,000 links are dealt out among themselves. With scores, the wrong ones tend to score lower."""
    rng = np.random.default_rng(seed)
    table, wrong = people(rng, np.zeros(1000)), rng.random(1000) < 0.2
    table.loc[wrong, "y"] = np.roll(table.loc[wrong, "y"], 1)
    table["score"] = rng.normal(-1.5 * wrong)
    data = ps.Data.from_linked(table, "y", ["age", "dose"], scores=["score"] if scored else None)
    (result, found), design = fitted(data, seed, device), np.c_[table[["age", "dose"]], np.ones(1000)]
    outputs, inputs, chances = (part.cpu().numpy() for part in result.fit.estimate.pairs)  # matches(), less the owners
    doubt = 1 - np.bincount(outputs, chances * (outputs == inputs)).clip(max=1)
    return found | {"bins": binned(doubt, wrong), "least squares": np.linalg.lstsq(design, table["y"])[0][0]}


def assess(runs: list[dict]) -> dict:
    mean, lower, upper = (np.array([run[key] for run in runs]) for key in ("mean", "lower", "upper"))
    covered = ((lower[:, :4] < TRUTH.to_numpy()) & (TRUTH.to_numpy() < upper[:, :4])).mean(0)
    return {
        "Sets": len(runs),
        "Coverage": " / ".join(f"{share:.2f}" for share in covered),
        "Slope": f"{mean[:, 0].mean():.3f}",
        "Width": f"{(upper - lower)[:, 0].mean():.3f}",
        "Rate": f"{mean[:, 4].mean():.3f}".replace("nan", "–"),
    }


def main() -> None:
    parser = options(__doc__, data=False)
    parser.add_argument("--sets", type=int, default=100, help="data sets for each design; a fifth for forced matching")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    journal, device, runs = Journal("records", arguments), arguments.device, {}
    for seed in range(1 if arguments.quick else arguments.sets):
        for case in TABLES[2:3] if arguments.quick else TABLES:
            if case[1] != "full" or seed % 5 == 0:
                runs.setdefault(case, []).append(
                    journal.run(partial(two_tables, *case, seed, device), case=str(case), seed=seed)
                )
        for scored in (True,) if arguments.quick else (False, True):
            runs.setdefault(scored, []).append(
                journal.run(partial(linked, scored, seed, device), scored=scored, seed=seed)
            )
    headings = ("Strangers", "overlap", "Between groups")
    tables = [dict(zip(headings, map(str, case), strict=True)) | assess(runs[case]) for case in TABLES if case in runs]
    links = []
    for scored in runs.keys() & {False, True}:
        squares = [run["least squares"] for run in runs[scored]]
        links.append(
            {
                "Scores": scored,
                **assess(runs[scored]),
                "Least squares": f"{np.mean(squares):.3f}",
                "Gap": f"{largest_gap(runs[scored]):.3f}",
            }
        )
    for table in (tables, links):
        print(markdown(pd.DataFrame(table)), end="\n\n")


if __name__ == "__main__":
    main()
