"""Two files of one health survey that share only a block, with two of the predictors in the outputs' file.

    python benchmarks/brfss.py --data FOLDER

The folder holds brfss_first.csv and brfss_second.csv: 3,200 people of the CDC's Behavioral Risk Factor Surveillance
System of 2001, as Farley and Gutman split them for their package GFS. `true_row` gives the true pairs, and no fit sees
it. The columns are used as they stand, though WEIGHT and ALCDAY hold the survey's codes.
"""

import warnings
from functools import partial
from pathlib import Path

import pandas as pd
from journal import Journal, markdown, options
from real_sets import paired_fit

import pyro_shuffle as ps

INPUTS = ["WEIGHT", "PHYSHLTH", "MENTHLTH", "AGE"]
CARRIED = ["ALCDAY", "ASTHMA"]
LINKAGES = 200


def fitted(folder: Path, features: list[str], seed: int, device: str, quick: bool) -> dict:
    first = pd.read_csv(folder / "brfss_first.csv")
    second = pd.read_csv(folder / "brfss_second.csv")
    true_row = first.pop("true_row").to_numpy()
    joined = first.join(second.drop(columns="block").iloc[true_row].reset_index(drop=True))
    paired, errors = paired_fit(joined[features], joined["GENHLTH"].to_numpy(), joined["block"].to_numpy(), "normal")

    data = ps.Data.from_tables(first, second, "block", "GENHLTH", features, as_written="WEIGHT")
    method = ps.MCMC(draws=100, chains=2) if quick else None
    result = ps.fit(ps.ShuffledRegression(), data, method, seed, device, progress=False)
    summary = result.summary(sites="coef")
    drawn = result.linkages(LINKAGES)
    right = (true_row[drawn["input"]] == drawn["output"]).groupby(drawn["draw"]).sum()
    best = result.linkages()
    return {
        "paired": paired.tolist(),
        "paired_error": errors.tolist(),
        **{name: summary[name].tolist() for name in ("mean", "lower", "upper")},
        "right": right.mean(),
        "right_sd": right.std(),
        "best": int((true_row[best["input"]] == best["output"]).sum()),
        "by_chance": first["block"].nunique(),
        "codes": sorted({finding.code for finding in result.diagnose()}),
    }


def main() -> None:
    arguments = options(__doc__).parse_args()
    warnings.simplefilter("ignore", UserWarning)
    journal = Journal("brfss", arguments)
    for features in (INPUTS + CARRIED, INPUTS):
        work = partial(fitted, arguments.data, features, 0, arguments.device, arguments.quick)
        found = journal.run(work, features=features)
        table = pd.DataFrame({name: found[name] for name in ("paired", "paired_error", "mean", "lower", "upper")})
        covers = table["paired"].between(table["lower"], table["upper"])
        print(markdown(pd.DataFrame({"term": features}).join(table.map("{:.3g}".format)).assign(covers=covers)))
        print(
            f"Links right: {found['right']:,.0f} (sd {found['right_sd']:.0f}) in a draw, {found['best']:,} in the best "
            f"linkage, {found['by_chance']:,} by chance. Findings: {found['codes']}. {found['seconds']:.0f} s.\n"
        )


if __name__ == "__main__":
    main()
