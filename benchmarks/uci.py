"""The regression data sets of Kohjima (2024), and the splits that reproduce its least-squares column."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

TITLES = {"mpg_1d": "MPG-1D", "mpg": "MPG", "abalone": "Abalone", "boston": "Boston", "concrete": "Concrete"}
TITLES_AND_AIRFOIL = TITLES | {"airfoil": "Airfoil"}
SIZES = (2, 4, 8, 16)

# Table 6 of the paper: mean test MSE at each of SIZES.
PUBLISHED = {
    "LR": {
        "mpg_1d": (23.97, 23.98, 23.98, 23.95),
        "mpg": (11.92, 11.93, 11.93, 11.87),
        "abalone": (4.99, 4.99, 4.99, 4.99),
        "boston": (23.86, 23.88, 23.80, 24.14),
        "concrete": (119.06, 119.06, 119.06, 119.06),
    },
    "DR": {
        "mpg_1d": (17.57, 17.67, 17.92, 17.64),
        "mpg": (7.69, 7.74, 7.65, 8.12),
        "abalone": (4.81, 4.81, 4.81, 4.79),
        "boston": (11.01, 11.17, 10.93, 10.89),
        "concrete": (82.61, 82.40, 82.24, 94.69),
    },
    "SLR": {
        "mpg_1d": (24.79, 23.89, 24.36, 24.81),
        "mpg": (12.31, 13.24, 14.78, 24.60),
        "abalone": (4.98, 5.03, 5.26, 5.84),
        "boston": (33.68, 24.60, 26.65, 50.86),
        "concrete": (139.79, 120.10, 129.14, 150.94),
    },
    "SDR": {
        "mpg_1d": (17.34, 17.96, 17.82, 17.99),
        "mpg": (9.53, 10.44, 11.51, 21.40),
        "abalone": (4.92, 4.79, 4.98, 5.35),
        "boston": (11.68, 12.36, 18.71, 48.57),
        "concrete": (107.20, 111.24, 126.46, 156.73),
    },
}

# The lowest figure in each cell of that table and of Table 3 in Gaussian Processes for Shuffled Regression (2025).
BEST_PUBLISHED = PUBLISHED["SDR"] | {
    "mpg": (7.60, 8.47, 9.05, 10.65),
    "boston": (11.19, 11.44, 17.11, 39.11),
    "concrete": (45.05, 58.57, 68.19, 137.26),
    "airfoil": (9.05, 14.11, 17.21, 22.44),
}


class Sets(NamedTuple):
    """n groups of K rows."""

    x: np.ndarray  # (n, K, d)
    y: np.ndarray  # (n, K), shuffled
    truth: np.ndarray  # (n, K), in the order of x

    def join(self, other: "Sets") -> "Sets":
        return Sets(*map(np.concatenate, zip(self, other, strict=True)))

    def first(self, count: int) -> "Sets":
        return Sets(*(part[:count] for part in self))

    def paired(self) -> tuple[np.ndarray, np.ndarray]:
        return self.x.reshape(self.truth.size, -1), self.truth.ravel()


class Split(NamedTuple):
    train: Sets
    validation: Sets
    test_x: np.ndarray
    test_y: np.ndarray

    def error(self, prediction: np.ndarray) -> float:
        return float(np.mean((prediction - self.test_y) ** 2))


def load(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Standardised inputs and raw outputs, from a CSV file whose last column is the output."""
    frame = pd.read_csv(folder / ("auto_mpg.csv" if "mpg" in name else f"{name}.csv")).dropna()
    frame = frame[1:] if name == "concrete" else frame  # the paper's figures need this
    y = frame.pop(frame.columns[-1]).to_numpy(float)
    x = pd.get_dummies(frame["horsepower"].to_frame() if name == "mpg_1d" else frame).to_numpy(float)
    return (x - x.mean(axis=0)) / x.std(axis=0), y


def split(x: np.ndarray, y: np.ndarray, size: int, seed: int) -> Split:
    """60% to train, 20% to validate and 20% to test. Rows that do not fill a group of `size` are left out."""
    seen, test = train_test_split(np.arange(len(y)), test_size=0.2, random_state=seed)
    shuffler, parts = np.random.RandomState(seed), []
    for rows in train_test_split(seen, test_size=0.25, random_state=seed):
        grid = rows[: len(rows) - len(rows) % size].reshape(-1, size)
        parts.append(Sets(x[grid], np.array([shuffler.permutation(group) for group in y[grid]]), y[grid]))
    return Split(*parts, x[test], y[test])
