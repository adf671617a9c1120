"""Simulation-based calibration of the joint posterior: draw a truth from the prior, fit its data, and rank it."""

import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pyro.distributions as dist
from journal import Journal, markdown, options
from numpy.typing import ArrayLike
from scipy import special, stats

import pyro_shuffle as ps

LIKELIHOODS = ("normal", "poisson", "bernoulli")
DESIGNS = {"4": [4] * 24, "16": [16] * 14, "64": [64] * 3, "mixed": [1] * 6 + [2, 2, 3, 3, 5, 5, 8, 13, 21, 32]}
BINS = np.array([0, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0001])
METHOD = ps.MCMC(draws=100, warmup=100)


def binned(probabilities: ArrayLike, is_true: ArrayLike, edges: ArrayLike = BINS) -> list[list[float]]:
    """For each bin of probability: the number of pairs, how many are stated to be true, and how many are."""
    weights = (None, probabilities, np.asarray(is_true, float))
    return [np.histogram(probabilities, edges, weights=weight)[0].tolist() for weight in weights]


def largest_gap(runs: list[dict]) -> float:
    """Between stated and observed chances, over the runs' `bins` of at least 1,000 pairs, or else the fullest."""
    pairs, stated, true = np.sum([run["bins"] for run in runs], 0)
    gaps = np.abs(stated - true) / pairs.clip(min=1)
    return gaps[pairs >= min(1000, pairs.max())].max()


def trial(likelihood: str, design: str, seed: int, device: str = "cpu", method: ps.MCMC = METHOD) -> dict:
    """One simulated data set: the truth's place among the draws, and the match probabilities by bin."""
    rng = np.random.default_rng([seed, LIKELIHOODS.index(likelihood), list(DESIGNS).index(design)])
    groups = np.repeat(np.arange(len(DESIGNS[design])), DESIGNS[design])
    x = rng.normal(size=(len(groups), 2)) + rng.normal(size=(groups.max() + 1, 2))[groups] / 2
    width = 0.5 if likelihood == "poisson" else 1.0
    truth = {"coef": rng.normal(0, width, 2), "intercept": rng.normal(0.5, width)}
    priors = {"coef": dist.Normal(0.0, width), "intercept": dist.Normal(0.5, width)}
    eta = truth["intercept"] + x @ truth["coef"]
    if likelihood == "normal":
        truth["sigma"], priors["sigma"] = rng.lognormal(-0.5, 0.4), dist.LogNormal(-0.5, 0.4)
        y = rng.normal(eta, truth["sigma"])
    else:
        y = rng.poisson(np.exp(eta)) if likelihood == "poisson" else rng.binomial(1, special.expit(eta))
    owner = np.lexsort((rng.random(len(y)), groups))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        model = ps.ShuffledRegression(likelihood=likelihood, priors=priors)
        result = ps.fit(model, ps.Data(x, y[owner], groups), method, seed, device, progress=False, linking="joint")
    places = [np.ravel((result.posterior[name] < value).mean((0, 1))) for name, value in truth.items()]
    matches = result.matches()
    bins = binned(matches["probability"], matches["input"] == owner[matches["output"]])
    return {"places": np.concatenate(places).tolist(), "bins": bins}


def assess(trials: list[dict]) -> dict:
    """The smallest p-value of a parameter's ranks, adjusted for their number; coverage; and matches' calibration."""
    places = np.array([one["places"] for one in trials])
    counts = [np.histogram(column, 10, (0, 1))[0] for column in places.T]
    distance = np.abs(places - 0.5)
    covered = np.where(np.isclose(distance, 0.45), 0.5, distance < 0.45)
    return {
        "uniform": min(1.0, len(counts) * min(stats.chisquare(count).pvalue for count in counts)),
        "coverage": covered.mean(0),
        "gap": largest_gap(trials),
    }


def main() -> None:
    parser = options(__doc__, data=False)
    parser.add_argument("--sets", type=int, default=200, help="data sets for each likelihood and design")
    parser.add_argument("--likelihoods", nargs="+", default=LIKELIHOODS, choices=LIKELIHOODS)
    arguments = parser.parse_args()
    journal = Journal("calibration", arguments)
    cells = list(product(arguments.likelihoods, ["4"] if arguments.quick else DESIGNS))
    trials: dict = {cell: [] for cell in cells}
    for seed, cell in product(range(2 if arguments.quick else arguments.sets), cells):
        work = partial(trial, *cell, seed, arguments.device)
        trials[cell].append(journal.run(work, likelihood=cell[0], design=cell[1], seed=seed))
    rows = []
    for (likelihood, design), some in trials.items():
        found = assess(some)
        rows.append(
            {
                "Likelihood": likelihood,
                "K": design,
                "Data sets": len(some),
                "Uniform ranks, p": f"{found['uniform']:.2f}",
                "90% coverage": " / ".join(f"{share:.2f}" for share in found["coverage"]),
                "Largest gap in match probability": f"{found['gap']:.3f}",
            }
        )
    print(markdown(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
