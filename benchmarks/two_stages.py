"""What two stages cost: wider intervals where the plain model is true, and time. Also the rate on real linked records.

python benchmarks/two_stages.py --lifem lifem.csv
"""

import resource
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from journal import Journal, markdown, options
from scipy import special

import pyro_shuffle as ps

COEF = np.array([1.0, -0.5])
SIZES = (4, 8, 16)
NOISES = (0.5, 1.0)
PARTS = ("plain", "time", "wide", "lifem")
TABLES = ("2,000 rows, 3 columns", "and 500 levels", "or `(1 \\| level)`", "40 rows, 60 columns")
DESIGNS = ("Paired", "Groups of 4", "10% wrong links", "Groups of 4, joint")
POSTLINK = ["57.8 (1.6)", "−43.8 (18.2)", "114.9 (45.7)", "−57.1 (30.5)", "–"]


def plain_data(rows: int, size: int, noise: float, seed: int) -> ps.Data:
    """A straight line with Normal noise, in one Normal and one skewed input, shuffled within random groups."""
    random = np.random.default_rng(seed)
    x = np.column_stack([random.normal(size=rows), random.exponential(size=rows)])
    y = random.permuted(random.normal(x @ COEF, noise).reshape(-1, size), axis=1).ravel()
    return ps.Data(x, y, np.arange(rows) // size)


def intervals(data: ps.Data, linking: str, seed: int, device: str) -> dict:
    result = ps.fit(ps.ShuffledRegression(), data, None, seed, device, progress=False, linking=linking)
    table = result.summary().loc[["coef[0]", "coef[1]", "sigma"]]
    found = {column: table[column].tolist() for column in ("mean", "lower", "upper")}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return found | {"codes": [finding.code for finding in result.diagnose()], "GiB": peak}


def plain_table(journal: Journal, sets: int, device: str) -> pd.DataFrame:
    runs = []
    for number, size, linking in product(range(sets), SIZES, ("flexible", "joint")):
        noise = NOISES[number % len(NOISES)]
        seed = 100 * number + size
        work = partial(intervals, plain_data(480, size, noise, seed), linking, seed, device)
        run = journal.run(work, number=number, size=size, linking=linking)
        truth = np.array([*COEF, noise])
        covered = (run["lower"] < truth) & (truth < run["upper"])
        width = np.log(np.subtract(run["upper"], run["lower"]))
        runs.append((size, linking, covered[:2].mean(), covered[2], width[:2].mean(), bool(run["codes"])))
    columns = ["K", "linking", "Slopes covered", "Sigma covered", "Width", "With a finding"]
    table = pd.DataFrame(runs, columns=columns).groupby(["K", "linking"]).mean()
    table["Width"] = np.exp(table["Width"] - table["Width"].xs("joint", level="linking"))
    return table.round(2).reset_index()


def time_table(journal: Journal, sizes: list[int], device: str) -> pd.DataFrame:
    intervals(plain_data(64, 8, 1.0, 0), "flexible", 0, device)  # loads the compiled loops
    runs = [journal.run(partial(intervals, plain_data(n, 8, 1.0, 0), "flexible", 0, device), rows=n) for n in sizes]
    rows = [(run["key"]["rows"], f"{run['seconds']:.1f}", f"{run['GiB']:.2f}", " ".join(run["codes"])) for run in runs]
    return pd.DataFrame(rows, columns=["Rows", "Seconds", "Peak GiB", "Findings"])


def wide_data(table: str, design: str) -> ps.Data:
    """Three columns have slopes. The levels' effects have a deviation of 0.5, and the noise one of 0.6."""
    random = np.random.default_rng(0)
    rows, columns = (40, 60) if table == TABLES[3] else (2000, 3)
    inputs = pd.DataFrame(random.normal(size=(rows, columns))).add_prefix("x")
    y = random.normal(inputs.iloc[:, :3] @ [1.0, -0.5, 0.3], 0.6)
    if table in TABLES[1:3]:
        level = random.permutation(rows) % 500
        inputs["level"] = [f"level {code}" for code in level]
        y += random.normal(0, 0.5, 500)[level]
    terms = (
        {"formula": "y ~ x0 + x1 + x2 + (1 | level)"} if table == TABLES[2] else {"target": "y", "features": [*inputs]}
    )
    if design == "10% wrong links":
        y[: rows // 10] = np.roll(y[: rows // 10], 1)
        return ps.Data.from_linked(inputs.assign(y=y), **terms)
    size = 1 if design == "Paired" else 4
    key = np.arange(rows) // size
    outputs = pd.DataFrame({"key": key, "y": random.permuted(y.reshape(-1, size), axis=1).ravel()})
    return ps.Data.from_tables(inputs.assign(key=key), outputs, by="key", **terms)


def wide_fit(data: ps.Data, linking: str | None, device: str) -> dict:
    result = ps.fit(ps.ShuffledRegression(), data, None, 0, device, progress=False, linking=linking)
    slopes = result.posterior["coef"][..., :3].mean((0, 1))
    return {"slopes": slopes.tolist(), "codes": [finding.code for finding in result.diagnose()]}


def wide_table(journal: Journal, tables: tuple[str, ...], device: str) -> pd.DataFrame:
    """Seconds of a default fit, and its ratio to that of the first table."""
    for table, design in product(tables[-2:], DESIGNS[1:3]):  # loads the compiled loops
        ps.fit(ps.ShuffledRegression(), wide_data(table, design), ps.MCMC(1, 1, 1), 0, device, progress=False)
    cells = {}
    for design, table in product(DESIGNS, tables):
        data = wide_data(table, design)
        linking = "joint" if design.endswith("joint") else None
        run = journal.run(partial(wide_fit, data, linking, device), table=table, design=design)
        if table == tables[0]:
            plain = run["seconds"]
        ratio = "" if table == tables[0] else f" ({run['seconds'] / plain:.1f}×)"
        cells[table, design] = " ".join([f"{run['seconds']:.1f}{ratio}", *run["codes"]])
    return pd.DataFrame(
        [[table, *(cells[table, design] for design in DESIGNS)] for table in tables], columns=["", *DESIGNS]
    )


def rate_at_postlinks_bound(scores: np.ndarray, coef: np.ndarray) -> float:
    """postlink bounds the mean log odds of a wrong link by logit(0.05). This is the mean chance at that bound."""
    effects = (scores - scores.mean(0)) @ coef
    return float(special.expit(special.logit(0.05) + effects).mean())


def lifem_table(path: Path, device: str) -> pd.DataFrame:
    table = pd.read_csv(path)
    powers = {f"yob^{power}": table["unit_yob"] ** power for power in (1, 2, 3)}
    table = table[["age_at_death", "commf", "comml"]].assign(sure=table["hndlnk"].str.startswith("Hand"), **powers)
    data = ps.Data.from_linked(table, "age_at_death", list(powers), certain="sure", scores=["commf", "comml"])
    scores = table.loc[~table["sure"], ["commf", "comml"]].to_numpy()
    result = ps.fit(ps.ShuffledRegression(), data, ps.MCMC(4000), 0, device, progress=False)

    # The bound is a statement about the draws, so it is applied by keeping those that meet it.
    rates = result.posterior["mismatch_rate"].ravel()
    limits = [rate_at_postlinks_bound(scores, coef) for coef in result.posterior["mismatch_coef"].reshape(-1, 2)]
    coef = result.posterior["coef"].reshape(len(rates), -1)
    draws = np.column_stack([result.posterior["intercept"].ravel(), coef, rates])
    columns = {"No bound": draws, "postlink's bound": draws[rates <= limits]}
    found = {name: [f"{one.mean():.3g} ({one.std():.3g})" for one in part.T] for name, part in columns.items()}
    for seed in range(3):
        default = ps.fit(ps.ShuffledRegression(), data, None, seed, device, progress=False)
        rate = default.summary().loc["mismatch_rate"]
        codes = [finding.code for finding in default.diagnose()]
        print(f"Default fit: a rate of {rate['mean']:.2f} ({rate['lower']:.3f} to {rate['upper']:.2f}); {codes}")
    return pd.DataFrame({"": ["intercept", *powers, "mismatch_rate"], "postlink": POSTLINK, **found})


def main() -> None:
    parser = options(__doc__, data=False)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--sets", type=int, default=20, help="simulated data sets for each size of group")
    parser.add_argument("--lifem", type=Path, help="lifem.csv, from the R package pldamixture")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    journal = Journal("two_stages", arguments)
    device = arguments.device
    if "time" in arguments.parts:
        print(markdown(time_table(journal, [1200] if arguments.quick else [40, 1200, 100_000], device)))
    if "wide" in arguments.parts:
        print(markdown(wide_table(journal, TABLES[3:] if arguments.quick else TABLES, device)))
    if "plain" in arguments.parts:
        print(markdown(plain_table(journal, 1 if arguments.quick else arguments.sets, device)))
    if "lifem" in arguments.parts and arguments.lifem:
        print(markdown(lifem_table(arguments.lifem, device)))


if __name__ == "__main__":
    main()
