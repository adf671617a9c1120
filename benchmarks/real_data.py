"""Does the default fit give the answer that the true pairs would? On real regressions, whose pairs are then lost.

    python benchmarks/real_data.py

Errors and widths are in standard errors of the paired estimate. Coverage is the share of paired estimates within 1.645
posterior deviations of the posterior mean. The interval score is that interval's width, plus 20 times the distance by
which it misses, so that neither a wide nor a wrong answer can win.
"""

import warnings
from collections import Counter
from functools import partial
from itertools import product

import pandas as pd
from journal import Journal, markdown, options
from real_sets import SETS, Case, make_case

import pyro_shuffle as ps

# The heading of each design.
DESIGNS = {
    "own": "Own keys",
    "eights": "Random groups of 8",
    "linked 0": "Linked, 0% wrong",
    "linked 0.15": "Linked, 15% wrong",
    "linked 0.3": "Linked, 30% wrong",
    "partial": "Own keys, a fifth of each table removed",
    "discrete": "Binary and count outputs, own keys",
}
COMPARED = ("own", "linked 0.15", "partial", "discrete")  # the designs that are also fitted with linking="joint"
JOINT = ps.MCMC(200, 200, chains=2, thin=1)  # the default length takes minutes under partial overlap
_QUANTILE = 1.645


def case_data(case: Case, design: str) -> ps.Data:
    if case.outputs is None:
        return ps.Data.from_linked(case.inputs, "outcome", case.features)
    overlap = "partial" if design == "partial" else None
    return ps.Data.from_tables(case.inputs, case.outputs, case.key, "outcome", case.features, overlap=overlap)


def fitted(case: Case, design: str, linking: str, seed: int, device: str) -> dict:
    model = ps.ShuffledRegression(likelihood=case.family)
    method, choice = (None, None) if linking == "default" else (JOINT, linking)
    result = ps.fit(model, case_data(case, design), method, seed, device, progress=False, linking=choice)
    return judged(result, case)


def judged(result: ps.Result, case: Case) -> dict:
    """A fit's errors and deviations, in standard errors of the estimate from the true pairs."""
    coef = result.posterior["coef"]
    rate = result.posterior.get("mismatch_rate")
    return {
        "error": ((coef.mean((0, 1)) - case.paired) / case.error).tolist(),
        "sd": (coef.std((0, 1)) / case.error).tolist(),
        "codes": sorted({finding.code for finding in result.diagnose()}),
        "rate": None if rate is None else float(rate.mean()),
    }


def measures(fits: pd.DataFrame) -> dict:
    coefficients = fits[["error", "sd"]].explode(["error", "sd"]).astype(float)
    error = coefficients["error"].abs()
    half = _QUANTILE * coefficients["sd"]
    is_far = (error > 3 * coefficients["sd"]).groupby(level=0).any()
    is_warned = fits["codes"].map(bool)
    return {
        "Fits": len(fits),
        "Coverage": f"{(error < half).mean():.2f}",
        "Interval score": f"{(2 * half + 20 * (error - half).clip(lower=0)).mean():.1f}",
        "With a finding": f"{is_warned.mean():.2f}",
        "Three sds off (with a finding)": f"{is_far.sum()} ({(is_far & is_warned).sum()})",
        "Rate": f"{fits['rate'].astype(float).mean():.2f}".replace("nan", "–"),
        "Seconds": f"{fits['seconds'].median():.1f}",
    }


def summary(fits: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for design, linking in product(DESIGNS, ("default", "joint")):
        chosen = fits[(fits["design"] == design) & (fits["linking"] == linking)]
        if len(chosen):
            rows.append({"Design": DESIGNS[design], "linking": linking, **measures(chosen)})
    if len(defaults := fits[fits["linking"] == "default"]):
        rows.append({"Design": "All", "linking": "default", **measures(defaults), "Rate": "–"})
    return pd.DataFrame(rows)


def main() -> None:
    parser = options(__doc__, data=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--parts", nargs="+", choices=SETS["part"].unique(), default=SETS["part"].unique())
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--linking", nargs="+", choices=("default", "joint"), default=["default", "joint"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    journal = Journal("real_data", arguments)
    sets = SETS.loc[["mpg"]] if arguments.quick else SETS[SETS["part"].isin(arguments.parts)]
    seeds = arguments.seeds[:1] if arguments.quick else arguments.seeds

    for seed, design, linking, name in product(seeds, arguments.designs, arguments.linking, sets.index):
        if (sets.loc[name, "family"] != "normal") != (design == "discrete"):
            continue
        if linking == "default" or (design in COMPARED and not arguments.quick):
            case = make_case(name, "own" if design == "discrete" else design, seed)
            work = partial(fitted, case, design, linking, seed, arguments.device)
            journal.run(work, name=name, design=design, linking=linking, seed=seed)

    fits = journal.frame()
    for part, chosen in fits.groupby(fits["name"].map(SETS["part"]), sort=False):
        codes = Counter(chosen.loc[chosen["linking"] == "default", "codes"].sum() or [])
        print(f"\n{part}: {chosen['name'].nunique()} sets. Findings of the default: {dict(codes)}\n")
        print(markdown(summary(chosen)))


if __name__ == "__main__":
    main()
