"""Data with many outputs, simulated and real, and the baselines for them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import train_test_split

REAL = ("yeast", "mice", "nutrimouse", "oes10", "atp1d", "wq", "digits")
PENALTIES = np.logspace(-2, 5, 40)


class Split(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray

    def error(self, prediction: np.ndarray) -> float:
        return float(np.mean((prediction - self.test_y) ** 2))


def recipe(
    seed: int, factors: int = 20, rows: int = 900, tests: int = 100, outputs: int = 50
) -> tuple[Split, np.ndarray, np.ndarray]:
    """70 inputs drive factors that are each on in half of the rows, and those the outputs. Also loadings and slopes."""
    rng = np.random.default_rng(seed)
    x, slopes = rng.normal(size=(rows + tests, 70)), rng.normal(size=(70, factors)) / 70**0.5
    loadings = rng.normal(size=(factors, outputs))
    hidden = rng.normal(x @ slopes, 0.3) * (rng.random((len(x), factors)) < 0.5)
    y = rng.normal(hidden @ loadings, 0.5)
    return Split(x[:rows], y[:rows], x[rows:], y[rows:]), loadings, slopes @ loadings / 2


def gated_recipe(seed: int, steepness: float) -> Split:
    """10 inputs drive 5 factors, and switch them on with log odds of this standard deviation. There are 20 outputs."""
    rng = np.random.default_rng(seed)
    x, (slopes, gates) = rng.normal(size=(3000, 10)), rng.normal(size=(2, 10, 5)) / 10**0.5
    hidden = rng.normal(x @ slopes, 0.3) * (rng.logistic(size=(len(x), 5)) < steepness * x @ gates)
    y = rng.normal(hidden @ rng.normal(size=(5, 20)), 0.5)
    return Split(x[:600], y[:600], x[600:], y[600:])


def real(folder: Path, name: str, seed: int) -> Split:
    """Three quarters to train. Columns are standardised by them, except the pixels that are to be predicted."""
    if name == "digits":
        x, y = np.hsplit(load_digits().data, 2)
    else:
        x, y = (pd.read_csv(folder / f"{name}_{side}.csv").to_numpy(float) for side in "xy")
    x, test_x, y, test_y = train_test_split(x, y, test_size=0.25, random_state=seed)

    def standardised(train: np.ndarray, test: np.ndarray) -> list[np.ndarray]:
        return [(part - train.mean(0)) / np.where(np.ptp(train, axis=0), train.std(0), 1) for part in (train, test)]

    (x, test_x), (y, test_y) = standardised(x, test_x), (y, test_y) if name == "digits" else standardised(y, test_y)
    return Split(x, y, test_x, test_y)


def ridge(split: Split) -> np.ndarray:
    return RidgeCV(PENALTIES).fit(split.x, split.y).predict(split.test_x)


def best_ridge_error(split: Split, coef: np.ndarray) -> float:
    """The distance of ridge's coefficients from the truth, at the penalty that makes it least."""
    x = split.x - split.x.mean(0)
    fits = (np.linalg.solve(x.T @ x + penalty * np.eye(x.shape[1]), x.T @ split.y) for penalty in PENALTIES)
    return min(float(np.linalg.norm(fit - coef)) for fit in fits)
