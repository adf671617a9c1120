"""Fit a shuffled regression to real data and NCFR to simulated data, and write a report on each."""

from __future__ import annotations

import io
import textwrap
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression

from pyro_shuffle import storage
from pyro_shuffle.data import Data
from pyro_shuffle.errors import FitWarning
from pyro_shuffle.fitting import fit
from pyro_shuffle.infer.mcmc.driver import MCMC
from pyro_shuffle.infer.mode.ssem import SSEM
from pyro_shuffle.models.ncfr import NCFR
from pyro_shuffle.models.regression import ShuffledRegression
from pyro_shuffle.presentation.pictures.canvas import BLUE, GREY, ORANGE
from pyro_shuffle.program.target import Model
from pyro_shuffle.result import Result

GROUP_SIZE = 4
FOLDS = 5
FACTORS = 3
METHOD = MCMC()
IGNORED = "Ignoring the shuffle"
SHUFFLED = "Shuffled regression"
PAIRED = "With the true pairs"
_COLOURS = {IGNORED: ORANGE, SHUFFLED: BLUE, PAIRED: GREY}


class Comparison(NamedTuple):
    """Each row's output and fold, and each fit's prediction of it from the other folds."""

    y: np.ndarray
    folds: np.ndarray
    predictions: dict[str, np.ndarray]

    def errors(self, name: str) -> np.ndarray:
        """One fit's root mean squared error in each fold."""
        squares = np.square(self.predictions[name] - self.y)
        return np.sqrt(np.bincount(self.folds, squares) / np.bincount(self.folds))


def _shuffle(rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each row's group, and an order of the rows that is random within groups."""
    groups = np.arange(rows) // GROUP_SIZE
    return groups, np.lexsort((rng.random(rows), groups))


def compare(x: np.ndarray, y: np.ndarray, device: str = "cpu", seed: int = 0) -> Comparison:
    """Cross-validate the three linear fits, with each fold's training outputs shuffled afresh."""
    rng = np.random.default_rng(seed)
    folds = rng.permutation(len(y)) % FOLDS
    predictions = {name: np.empty(len(y)) for name in _COLOURS}
    for fold in range(FOLDS):
        test = folds == fold
        train = rng.permutation(np.flatnonzero(folds != fold))
        groups, order = _shuffle(len(train), rng)
        shuffled = train[order]
        data = Data(x[train], y[shuffled], groups)
        with warnings.catch_warnings():  # the fit to all the rows has the same findings, and shows them once
            warnings.simplefilter("ignore", FitWarning)
            result = fit(ShuffledRegression(), data, SSEM(), seed=seed, device=device, progress=False)
        fits = {
            IGNORED: LinearRegression().fit(x[train], y[shuffled]),
            SHUFFLED: result,
            PAIRED: LinearRegression().fit(x[train], y[train]),
        }
        for name, fitted in fits.items():
            predictions[name][test] = fitted.predict(x[test])
    return Comparison(y, folds, predictions)


def table(comparison: Comparison) -> str:
    lines = [f"{'':<22}{'Test RMSE':>10}   Range over folds"]
    for name in comparison.predictions:
        errors = comparison.errors(name)
        lines.append(f"{name:<22}{errors.mean():>10.1f}   {errors.min():.1f} to {errors.max():.1f}")
    return "\n".join(lines)


def draw(comparison: Comparison) -> Figure:
    """Held-out predictions against the truth, in one panel for each fit."""
    figure = Figure(figsize=(9, 3.6), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(_COLOURS), sharex=True, sharey=True)
    for axes, (name, colour) in zip(panels, _COLOURS.items(), strict=True):
        axes.axline((0, 0), slope=1, color="0.7", linewidth=1, zorder=0)
        axes.scatter(comparison.predictions[name], comparison.y, s=9, color=colour, alpha=0.6, linewidths=0)
        axes.set_title(f"{name}\ntest RMSE {comparison.errors(name).mean():.1f}", color=colour, fontsize=11)
        axes.set(xlabel="Predicted", xlim=(0, 360), ylim=(0, 360))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Observed")
    figure.suptitle(f"Diabetes progression, with the training outputs shuffled in groups of {GROUP_SIZE}")
    return figure


def shuffled_diabetes(seed: int = 0) -> Data:
    """All the patients, with their outcomes shuffled within groups."""
    x, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    groups, order = _shuffle(len(y), np.random.default_rng(seed))
    return Data(x, pd.Series(y.to_numpy()[order], name="progression"), groups)


def simulated_factors(rows: int = 300, seed: int = 0) -> Data:
    """Paired rows. Each factor follows two inputs, moves four outputs, and is on in some of the rows."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 2 * FACTORS))
    factors = x @ np.kron(np.eye(FACTORS), [[1.0], [-0.6]]) + 0.5 * rng.normal(size=(rows, FACTORS))
    factors *= rng.random((rows, FACTORS)) < np.linspace(0.7, 0.3, FACTORS)
    y = factors @ np.kron(np.eye(FACTORS), [1.0, 0.8, -0.8, 0.6]) + 0.2 * rng.normal(size=(rows, 4 * FACTORS))
    return Data.paired(pd.DataFrame(x).add_prefix("input "), pd.DataFrame(y).add_prefix("output "))


def posterior(model: Model, data: Data, device: str) -> Result:
    """Fit by MCMC, and print the findings in place of their warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)
        result = fit(model, data, METHOD, seed=0, device=device, progress=False)
    findings = [textwrap.fill(str(finding), 100, subsequent_indent="  ") for finding in result.diagnose()]
    print("\n".join(findings) or "No findings.", flush=True)
    return result


def run(out: Path, device: str) -> None:
    x, y = load_diabetes(return_X_y=True, scaled=False)
    path = out / "demo.png"
    out.mkdir(parents=True, exist_ok=True)
    print(
        f"Diabetes progression in {len(y)} patients, from {x.shape[1]} measurements.\n"
        f"Training outputs are shuffled in groups of {GROUP_SIZE}; errors average {FOLDS} folds.\n",
        flush=True,
    )
    comparison = compare(x, y, device)
    print(table(comparison))
    figure = io.BytesIO()
    draw(comparison).savefig(figure, format="png")
    storage.replace_file(path, figure.getbuffer())
    print(f"Saved {path}\n\nThe posterior from all the patients, shuffled in the same way.", flush=True)
    result = posterior(ShuffledRegression(), shuffled_diabetes(), device)
    print("A misfit is expected here: these outputs are skewed, and the model's noise is Normal.")
    print(f"Saved {result.report(out / 'demo-shuffled.html', rows=True)}")
    print(f"\nNCFR on simulated rows, whose {4 * FACTORS} outputs share {FACTORS} sparse factors.", flush=True)
    result = posterior(NCFR(), simulated_factors(), device)
    print(f"Factors found: {len(result.loadings().usage)}.")
    print(f"Saved {result.report(out / 'demo-ncfr.html', rows=True)}")
