"""NCFR's test error on seven real data sets, over that of cross-validated ridge."""

import warnings
from functools import partial
from itertools import product

import multi_output
import numpy as np
from journal import Journal, markdown, options

import pyro_shuffle as ps

SHORT = ps.MCMC(draws=100, warmup=150, chains=2, thin=1)


def ncfr(split: multi_output.Split, device: str, method: ps.MCMC, correct: bool) -> dict:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        result = ps.fit(ps.NCFR(correct=correct), ps.Data.paired(split.x, split.y), method, 0, device, progress=False)
    factors = float(np.median(result.posterior["num_factors"]))
    corrected = not all(step.exact for step in result.plan.steps)
    return {"error": split.error(result.predict(split.test_x)), "factors": factors, "corrected": corrected}


def baseline(method, split: multi_output.Split) -> dict:
    return {"error": split.error(method(split))}


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    arguments = parser.parse_args()
    journal, quick = Journal("ncfr-real", arguments), ps.MCMC(10, 20, 1, thin=1)
    methods = {
        "ridge": partial(baseline, multi_output.ridge),
        "NCFR": partial(ncfr, device=arguments.device, method=quick if arguments.quick else ps.MCMC(), correct=True),
        "correct=False": partial(
            ncfr, device=arguments.device, method=quick if arguments.quick else SHORT, correct=False
        ),
        "PLS": partial(baseline, multi_output.pls),
        "reduced rank": partial(baseline, multi_output.reduced_rank),
    }
    for seed, name in [(0, "digits")] if arguments.quick else product(arguments.seeds, multi_output.REAL):
        split = multi_output.real(arguments.data, name, seed)
        for method, work in methods.items():
            journal.run(partial(work, split), data=name, method=method, seed=seed)
    runs = journal.frame()
    errors = runs.pivot_table("error", "data", "method", sort=False)
    table = errors.drop(columns="ridge").div(errors["ridge"], axis=0)
    table.loc["geometric mean"] = np.exp(np.log(table).mean())
    table, own = table.map("{:.3f}".format), runs[runs["method"] == "NCFR"].groupby("data")
    table["Factors"], table["Seconds"] = (own[key].median().map("{:.0f}".format) for key in ("factors", "seconds"))
    table["Fits corrected"] = own["corrected"].sum().astype(str)
    print(markdown(table.fillna("").reset_index(names="Data")))


if __name__ == "__main__":
    main()
