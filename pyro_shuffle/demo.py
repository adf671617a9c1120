"""Fit a shuffled regression to real data and NCFR to simulated data, and write a report on each."""

from __future__ import annotations

import io
import textwrap
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes

from pyro_shuffle import storage
from pyro_shuffle.data import Data
from pyro_shuffle.errors import FitWarning
from pyro_shuffle.fitting import fit
from pyro_shuffle.infer.mcmc.driver import MCMC
from pyro_shuffle.models.ncfr import NCFR
from pyro_shuffle.models.regression import ShuffledRegression
from pyro_shuffle.presentation.pictures.canvas import BLUE, GREY, ORANGE
from pyro_shuffle.program.target import Model
from pyro_shuffle.result import Result

KEY = ["age", "sex"]
FEATURES = ["bmi", "triglycerides", "hdl"]
TARGET = "progression"
FACTORS = 3
METHOD = MCMC()
JOINED = "Joined at random"
SHUFFLED = "Shuffled regression"
PAIRED = "With the true pairs"
_COLOURS = {JOINED: ORANGE, SHUFFLED: BLUE, PAIRED: GREY}
_NAMES = {"s1": "cholesterol", "s2": "ldl", "s3": "hdl", "s4": "ratio", "s5": "triglycerides", "s6": "glucose"}
_LABELS = {"bmi": "Body mass index", "triglycerides": "Log triglycerides", "hdl": "HDL cholesterol"}


def patients() -> pd.DataFrame:
    """The diabetes study of Efron and colleagues (2004), as scikit-learn ships it."""
    return load_diabetes(as_frame=True, scaled=False).frame.rename(columns=_NAMES | {"target": TARGET})


def data_sets(seed: int = 0) -> dict[str, Data]:
    """What each fit is given. The outcomes are released apart from the measurements, with the key alone."""
    whole = patients()
    measurements = whole.drop(columns=TARGET)
    outcomes = whole[[*KEY, TARGET]].sample(frac=1, random_state=seed, ignore_index=True)
    joined = measurements.sort_values(KEY).assign(**{TARGET: outcomes.sort_values(KEY)[TARGET].to_numpy()})
    return {
        JOINED: Data.paired(joined[FEATURES], joined[TARGET]),
        SHUFFLED: Data.from_tables(measurements, outcomes, by=KEY, target=TARGET, features=FEATURES),
        PAIRED: Data.paired(whole[FEATURES], whole[TARGET]),
    }


def table(slopes: dict[str, pd.DataFrame]) -> str:
    """Each fit's slopes, with their 90% intervals."""
    cells = {
        name: [f"{row.mean:.1f} ({row.lower:.1f} to {row.upper:.1f})" for row in summary.itertuples()]
        for name, summary in slopes.items()
    }
    return pd.DataFrame(cells, index=FEATURES).T.to_string(col_space=20)


def draw(slopes: dict[str, pd.DataFrame]) -> Figure:
    """The same, in one panel for each feature."""
    figure = Figure(figsize=(9, 2.6), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(FEATURES), sharey=True)
    for place, (axes, feature) in enumerate(zip(panels, FEATURES, strict=True)):
        axes.axvline(0, color="0.85", linewidth=1)
        axes.axvline(slopes[PAIRED]["mean"].iloc[place], color=GREY, linewidth=1, linestyle="--")
        for name, colour in _COLOURS.items():
            slope = slopes[name].iloc[place]
            axes.plot([slope["lower"], slope["upper"]], [name, name], color=colour, linewidth=3)
            axes.plot(slope["mean"], name, "o", color=colour, markersize=9)
        axes.set(xlabel=_LABELS[feature], ylim=(2.5, -0.5))
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)
    figure.suptitle("Effects on diabetes progression, from two tables that share only age and sex (90% intervals)")
    return figure


def simulated_factors(rows: int = 300, seed: int = 0) -> Data:
    """Paired rows. Each factor follows two inputs, moves four outputs, and is on in some of the rows."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 2 * FACTORS))
    factors = x @ np.kron(np.eye(FACTORS), [[1.0], [-0.6]]) + 0.5 * rng.normal(size=(rows, FACTORS))
    factors *= rng.random((rows, FACTORS)) < np.linspace(0.7, 0.3, FACTORS)
    y = factors @ np.kron(np.eye(FACTORS), [1.0, 0.8, -0.8, 0.6]) + 0.2 * rng.normal(size=(rows, 4 * FACTORS))
    return Data.paired(pd.DataFrame(x).add_prefix("input "), pd.DataFrame(y).add_prefix("output "))


def posterior(model: Model, data: Data, device: str, progress: bool = False) -> Result:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)
        return fit(model, data, METHOD, seed=0, device=device, progress=progress)


def findings(result: Result) -> str:
    lines = [textwrap.fill(str(finding), 100, subsequent_indent="  ") for finding in result.diagnose()]
    return "\n".join(lines) or "No findings."


def run(out: Path, device: str, progress: bool) -> None:
    path = out / "demo.png"
    out.mkdir(parents=True, exist_ok=True)
    given = data_sets()
    print(
        f"One table has measurements of {len(given[SHUFFLED])} diabetes patients, and another has their outcomes.\n"
        f"The tables share only {' and '.join(KEY)}, which put the patients in {given[SHUFFLED].num_groups} groups.\n",
        flush=True,
    )
    results = {name: posterior(ShuffledRegression(), data, device, progress) for name, data in given.items()}
    slopes = {name: result.summary(sites="coef") for name, result in results.items()}
    print(f"Slopes, with 90% intervals:\n{table(slopes)}\n{findings(results[SHUFFLED])}")
    figure = io.BytesIO()
    draw(slopes).savefig(figure, format="png")
    storage.replace_file(path, figure.getbuffer())
    print(f"Saved {path}\nSaved {results[SHUFFLED].report(out / 'demo-shuffled.html', rows=True)}")

    print(f"\nNCFR on simulated rows, whose {4 * FACTORS} outputs share {FACTORS} sparse factors.", flush=True)
    result = posterior(NCFR(), simulated_factors(), device, progress)
    print(f"Factors found: {len(result.loadings().usage)}.\n{findings(result)}")
    print(f"Saved {result.report(out / 'demo-ncfr.html', rows=True)}")
