"""Test error with input-dependent gates, over that of cross-validated ridge, on real and on simulated data."""

import warnings
from functools import partial
from itertools import product

import multi_output
import numpy as np
from journal import Journal, markdown, options

import pyro_shuffle as ps

STEEPNESS = {"constant gates": 0.0, "steep gates": 8.0}


def ncfr(gates: str, method: ps.MCMC, device: str, split: multi_output.Split) -> dict:
    model, data = ps.NCFR(gates=gates), ps.Data.paired(split.x, split.y)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        result = ps.fit(model, data, method, 0, device, progress=False)
    factors, codes = float(np.median(result.posterior["num_factors"])), [finding.code for finding in result.diagnose()]
    return {"error": split.error(result.predict(split.test_x)), "factors": factors, "findings": codes}


def baseline(method, split: multi_output.Split) -> dict:
    return {"error": split.error(method(split))}


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    parser.add_argument("--sets", nargs="+", default=multi_output.REAL, choices=[*multi_output.REAL, *STEEPNESS])
    arguments = parser.parse_args()
    journal, method = Journal("ncfr-gates", arguments), ps.MCMC(10, 20, 1, thin=1) if arguments.quick else ps.MCMC()
    sets = ["steep gates"] if arguments.quick else list(arguments.sets)
    for seed, name in product([0] if arguments.quick else arguments.seeds, sets):
        methods = {
            "ridge": partial(baseline, multi_output.ridge),
            "gates": partial(ncfr, "input", method, arguments.device),
            "forest": partial(baseline, multi_output.forest),
        }
        if name in STEEPNESS:
            split = multi_output.gated_recipe(seed, STEEPNESS[name])
            methods["no gates"] = partial(ncfr, "constant", method, arguments.device)
        else:
            split = multi_output.real(arguments.data, name, seed)
        for label, work in methods.items():
            journal.run(partial(work, split), data=name, method=label, seed=seed)
    runs = journal.frame()
    runs = runs[runs["data"].isin(sets) & runs["seed"].isin(arguments.seeds)]
    errors = runs.pivot_table("error", "data", "method", sort=False)
    table = errors.drop(columns="ridge").div(errors["ridge"], axis=0)
    table.loc["geometric mean"] = np.exp(np.log(table).mean())
    table, own = table.map("{:.3f}".format), runs[runs["method"] == "gates"].groupby("data")
    table["Factors"], table["Seconds"] = (own[key].median().map("{:.0f}".format) for key in ("factors", "seconds"))
    print(markdown(table.fillna("").reset_index(names="Data")))


if __name__ == "__main__":
    main()
