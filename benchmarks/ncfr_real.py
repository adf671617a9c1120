"""NCFR with its defaults on seven real data sets: whether its chains agree, and how well it predicts."""

import warnings
from functools import partial
from itertools import combinations, product

import multi_output
import ncfr_weights
import numpy as np
import pandas as pd
from journal import Journal, markdown, options

import pyro_shuffle as ps
from pyro_shuffle.diagnostics.chains import watched
from pyro_shuffle.infer.mcmc.convergence import rhat_and_ess
from pyro_shuffle.ncfr.alignment import cosines
from pyro_shuffle.ncfr.readings import MAIN_SHARE

STEEPNESS = {"constant gates": 0.0, "steep gates": 8.0}  # of the simulated sets
READINGS = {
    "prediction": "Predictions",
    "coef": "coef",
    "the outputs' covariance": "Covariance",
    "the main factors' loading": "Main factors",
    "sigma": "sigma",
}


def ncfr(
    split: multi_output.Split, model: ps.NCFR, method: ps.MCMC, seed: int, device: str, weigh: bool = False
) -> dict:
    start = Journal.clock(device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        result = ps.fit(model, ps.Data.paired(split.x, split.y), method, seed, device, progress=False)
    fit_seconds = Journal.clock(device) - start
    with result.fit.isolated():
        names, draws = watched(result.fit.estimate, result.fit.engine)
    rhat = pd.Series(rhat_and_ess(draws)[0]).groupby([name.partition("[")[0] for name in names])
    lower, upper = result.predict_interval(split.test_x)
    factors = result.factors(rows=False)
    return {
        "fit_seconds": fit_seconds,
        "error": split.error(result.predict(split.test_x)) / split.error(multi_output.ridge(split)),
        "coverage": float(np.mean((lower <= split.test_y) & (split.test_y <= upper))),
        "findings": [finding.code for finding in result.diagnose()],
        "rhat": rhat.max().to_dict(),
        "median_rhat": rhat.median().to_dict(),
        "factors": np.median(result.posterior["num_factors"], 1).tolist(),
        "plan": str(result.plan),
        "shares": factors["variance_explained"].to_numpy().tolist(),
        "loadings": (factors["loading"].to_numpy() / split.y.std(0).clip(min=1e-9) * (split.y.std(0) > 0)).tolist(),
        **(ncfr_weights.study(result, split) if weigh else {}),
    }


def agreement(fits: pd.DataFrame) -> pd.Series:
    """Between seeds on one split: each main factor's cosine with the other fit's factor that is most like it."""
    found = []
    for _, same_split in fits.groupby("split"):
        for pair in combinations(same_split.itertuples(), 2):
            for one, other in (pair, pair[::-1]):
                main = np.array(one.loadings)[np.array(one.shares) >= MAIN_SHARE]
                if len(main):
                    found += list(np.abs(cosines(main, np.array(other.loadings))).max(1))
    return pd.Series(found, dtype=float)


def summaries(runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The tables of accuracy and of agreement."""
    accuracy, chains = [], []
    for name, fits in runs.groupby("data", sort=False):
        counts = np.concatenate(fits["factors"].tolist())
        accuracy.append(
            {
                "Data": name,
                "Fits": len(fits),
                "MSE over ridge's": f"{fits['error'].mean():.3f}",
                "90% coverage": f"{fits['coverage'].mean():.3f}",
                "Factors": f"{counts.min():.0f} to {counts.max():.0f}",
                "Seconds": f"{fits['fit_seconds'].mean():.0f}",
            }
        )
        worst = pd.DataFrame(fits["rhat"].tolist()).reindex(columns=list(READINGS)).max()
        codes = fits["findings"].explode().value_counts(sort=False)
        between = agreement(fits)
        chains.append(
            {
                "Data": name,
                "Findings": ", ".join(f"{code} {count}" for code, count in codes.items()),
                **{label: f"{worst[key]:.2f}" for key, label in READINGS.items()},
                "Least cosine": f"{between.min():.2f}",
                "At 0.95": f"{(between >= 0.95).sum()} of {len(between)}",
            }
        )
    mean = np.exp(np.log(runs.groupby("data")["error"].mean()).mean())
    accuracy.append({"Data": "geometric mean", "MSE over ridge's": f"{mean:.3f}"})
    return pd.DataFrame(accuracy, dtype=object).fillna(""), pd.DataFrame(chains).replace("nan", "")


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--sets", nargs="+", default=multi_output.REAL, choices=[*multi_output.REAL, *STEEPNESS])
    parser.add_argument("--splits", nargs="+", type=int, default=[0])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1], help="of the sampler")
    parser.add_argument("--gates", choices=("input", "constant"), default="input")
    parser.add_argument("--likelihood", choices=("normal", "student_t"), default="normal")
    parser.add_argument("--weigh", action="store_true", help="also try weights on the chains, and study the intervals")
    arguments = parser.parse_args()
    suffix = "-weighed" if arguments.weigh else ""
    journal = Journal(f"ncfr-real-{arguments.gates}-{arguments.likelihood}{suffix}", arguments)
    method = ps.MCMC(10, 20, 2, thin=1) if arguments.quick else ps.MCMC()
    model = ps.NCFR(gates=arguments.gates, likelihood=arguments.likelihood)
    sets = ["steep gates"] if arguments.quick else list(arguments.sets)
    # So that no time includes the loading of compiled code.
    ncfr(multi_output.gated_recipe(0, 0.0), model, ps.MCMC(4, 4, 2), 0, arguments.device)
    for number, seed, name in product(arguments.splits, arguments.seeds, sets):
        if name in STEEPNESS:
            split = multi_output.gated_recipe(number, STEEPNESS[name])
        else:
            split = multi_output.real(arguments.data, name, number)
        work = partial(ncfr, split, model, method, seed, arguments.device, arguments.weigh)
        journal.run(work, data=name, split=number, seed=seed)
    runs = journal.frame()
    runs = runs[runs["data"].isin(sets) & runs["split"].isin(arguments.splits) & runs["seed"].isin(arguments.seeds)]
    tables = summaries(runs) + (ncfr_weights.summaries(runs) if arguments.weigh else ())
    print(*map(markdown, tables), sep="\n\n")


if __name__ == "__main__":
    main()
