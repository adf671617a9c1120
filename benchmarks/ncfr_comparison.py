"""The comparison in Bargi and colleagues (2014): NCFR's variants and its baselines, under both training schemes."""

import warnings
from functools import partial
from itertools import product

import matplotlib.pyplot as plt
import multi_output
import numpy as np
import pandas as pd
from journal import Journal, markdown, options
from scipy import stats

import pyro_shuffle as ps

Factors = ps.kernels.Factors
PAPER = partial(ps.NCFR, gates="constant", direct=False)
SCHEMES = ("predict", "impute")  # train and then predict; or include the test rows with their outputs missing
# The births are compared from one factor, since restarts would leave them nothing to do.
VARIANTS = {
    "direct term": (ps.NCFR(gates="constant"), Factors()),
    "no direct term": (PAPER(), Factors()),
    "isotropic": (PAPER(noise="isotropic"), Factors()),
    "alpha fixed at 10": (PAPER(ps.IBP(10)), Factors()),
    "births from the data": (PAPER(), Factors(start=1)),
    "births from the prior": (PAPER(), Factors("prior", start=1)),
    "spike-and-slab births": (PAPER(), Factors("spike_and_slab", start=1)),
    "annealed births": (PAPER(), Factors("annealed", start=1)),
    "no births, K = 25": (PAPER(), Factors("none", start=25)),
    "CFR by MCMC, K = 20": (PAPER(20), Factors()),
    "CFR by EM, K = 20": (PAPER(20), None),
    "full-rank regression": (None, None),
}


def errors(y: np.ndarray, prediction: np.ndarray) -> list[float]:
    return (100 * np.linalg.norm(y - prediction, axis=0) / np.linalg.norm(y, axis=0)).tolist()


def full_rank(split: multi_output.Split) -> dict:
    design, new = (np.c_[x, np.ones(len(x))] for x in (split.x, split.test_x))
    coef = np.linalg.lstsq(design, split.y)[0]
    noise = stats.multivariate_normal(cov=np.cov((split.y - design @ coef).T, ddof=design.shape[1]))
    found = {"train": errors(split.y, design @ coef), "test": errors(split.test_y, new @ coef)}
    return found | {"density": float(noise.logpdf(split.test_y - new @ coef).mean())}


def measure(split: multi_output.Split, variant: str, scheme: str, sweeps: int, device: str) -> dict:
    model, kernel = VARIANTS[variant]
    if model is None:
        return full_rank(split)
    x, y = split.x, split.y
    if scheme == "impute":
        x, y = np.r_[x, split.test_x], np.r_[y, np.full_like(split.test_y, np.nan)]
    method = ps.EM() if kernel is None else ps.MCMC(sweeps // 5, sweeps * 4 // 5, 1, [kernel], thin=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        start = Journal.clock(device)
        result = ps.fit(model, ps.Data.paired(x, y), method, 0, device, progress=False)
        seconds = Journal.clock(device) - start
    prediction = result.impute()[len(split.y) :] if scheme == "impute" else result.predict(split.test_x)
    return {
        "train": errors(split.y, result.predict(split.x)),
        "test": errors(split.test_y, prediction),
        "best": errors(split.test_y, result.predict(split.test_x, best_draw=kernel is not None)),
        "density": float(result.predict_log_density(split.test_x, split.test_y).mean()),
        "factors": float(np.median(result.posterior["num_factors"])),
        "sweep": 1000 * seconds / (sweeps if kernel is not None else result.history.index[-1]),
    }


def draw(runs: pd.DataFrame) -> plt.Figure:
    figure, axes = plt.subplots(1, 4, figsize=(13, 5), sharey=True, layout="constrained", width_ratios=[2, 1, 1, 1])
    for shift, colour, (scheme, some) in zip(
        (-0.2, 0.2), ("#0072B2", "#E69F00"), runs.groupby("scheme", sort=False), strict=False
    ):
        places = np.array([list(VARIANTS).index(name) for name in some["variant"]]) + shift
        style = {"patch_artist": True, "boxprops": {"facecolor": colour}, "medianprops": {"color": "black"}}
        axes[0].boxplot(list(some["test"]), positions=places, widths=0.3, orientation="horizontal", **style)
        for panel, column in zip(axes[1:], ("density", "factors", "sweep"), strict=True):
            panel.plot(some[column], places, "o", color=colour, label=scheme)
    titles = "Test error of each output, %", "Log predictive density of a row", "Factors", "Milliseconds a sweep"
    for panel, title in zip(axes, titles, strict=True):
        panel.set_xlabel(title)
    axes[0].set_yticks(range(len(VARIANTS)), list(VARIANTS))
    axes[0].invert_yaxis()
    axes[3].legend(title="Scheme")
    return figure


def main() -> None:
    arguments = options(__doc__, data=False).parse_args()
    journal, split = Journal("ncfr-comparison", arguments), multi_output.recipe(0)[0]
    for scheme, variant in product(SCHEMES, ["direct term", "full-rank regression"] if arguments.quick else VARIANTS):
        # Rows without outputs tell EM and least squares nothing, so their two schemes are one.
        if scheme == "predict" or VARIANTS[variant][1] is not None:
            work = partial(measure, split, variant, scheme, 10 if arguments.quick else 500, arguments.device)
            journal.run(work, variant=variant, scheme=scheme)
    runs = journal.frame()
    draw(runs).savefig(journal.stem.with_suffix(".png"), dpi=90)
    titles = {"train": "Train", "test": "Test", "best": "Test, best draw", "density": "Log density", "factors": "K"}
    cells = runs[[*titles, "sweep"]].map(lambda value: "" if np.isnan(value).all() else f"{np.median(value):.1f}")
    table = cells.groupby(runs["variant"], sort=False).agg(" / ".join).rename(columns=titles | {"sweep": "ms a sweep"})
    print(markdown(table.reset_index(names="Variant")))


if __name__ == "__main__":
    main()
