"""What weights on NCFR's chains would gain on held-out rows, and why its intervals cover what they do."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import arviz as az
import multi_output
import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax
from scipy.stats import norm
from sklearn.linear_model import RidgeCV

import pyro_shuffle as ps
from pyro_shuffle.data.records import paired_view
from pyro_shuffle.posterior.values import evenly

DRAWS = 50  # of each chain, for the rows' densities
TAIL = 0.05  # on each side of an interval
PRIOR_ROWS = 10  # for each chain, which pull the regularised weights towards equal ones
RELIABLE = 0.7  # the largest Pareto shape at which a row's leave-one-out density is trusted


class ByChain(NamedTuple):
    """Each chain's draws, as (chain, draw, row, ...)."""

    train_densities: np.ndarray
    test_densities: np.ndarray
    test_means: np.ndarray
    test_outputs: np.ndarray


def by_chain(result: ps.Result, split: multi_output.Split) -> ByChain:
    fit = result.fit
    lead = fit.estimate.points.shape[:2]
    chains = [evenly(points, DRAWS) for points in fit.estimate.predictors.unflatten(0, lead)]

    def densities(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        view = paired_view(fit.rows, x, y, None)
        generator = fit.generator()
        with fit.isolated():
            return np.stack([fit.engine.log_densities(fit.target, points, view, generator).cpu() for points in chains])

    def draws(noise: bool) -> np.ndarray:
        return result.predict_draws(split.test_x, lead.numel(), noise=noise).reshape(*lead, *split.test_y.shape)

    return ByChain(densities(split.x, split.y), densities(split.test_x, split.test_y), draws(False), draws(True))


def leave_one_out(densities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each chain's log density of each row by Pareto-smoothed importance sampling, and its Pareto shape."""
    draws_last = densities.transpose(0, 2, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        log_weights, shapes = az.psislw(-draws_last)
    return logsumexp(log_weights + draws_last, 2), shapes


def best_weights(loss: Callable[[np.ndarray], float], chains: int) -> np.ndarray:
    return softmax(minimize(lambda logits: loss(softmax(logits)), np.zeros(chains)).x)


def mixed(densities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return logsumexp(densities, 0, weights[:, None])


def stacking(densities: np.ndarray, prior_rows: float = 0.0) -> np.ndarray:
    """The weights whose mixture of the chains' log `densities` (chain, row) is highest, under a Dirichlet prior."""

    def loss(weights: np.ndarray) -> float:
        return -mixed(densities, weights).sum() - prior_rows * np.log(weights.clip(min=1e-300)).sum()

    return best_weights(loss, len(densities))


def coverage(ranks: np.ndarray) -> float:
    """The share of the cells inside their intervals, given the share of each one's draws that are below it."""
    return float(np.mean((ranks >= TAIL) & (ranks < 1 - TAIL)))


def weighings(draws: ByChain, split: multi_output.Split) -> dict:
    """For each way to weigh the chains: its weights, and its test figures beside those of equal weights."""
    left_out, shapes = leave_one_out(draws.train_densities)
    densities = logsumexp(draws.test_densities, 1) - np.log(draws.test_densities.shape[1])
    means = draws.test_means.mean(1, dtype=float)
    below = (draws.test_outputs < split.test_y).mean(1)
    equal = np.full(len(means), 1 / len(means))

    def error(weights: np.ndarray) -> float:
        return split.error(np.tensordot(weights, means, 1)) / split.error(means.mean(0))

    def figures(weights: np.ndarray) -> dict:
        ranks = np.tensordot(weights, below, 1)
        return {
            "weights": weights.tolist(),
            "gain": float(np.mean(mixed(densities, weights) - mixed(densities, equal))),
            "error": error(weights),
            "coverage": coverage(ranks),
        }

    ways = {
        "equal": equal,
        "stacking": stacking(left_out),
        "regularised": stacking(left_out, PRIOR_ROWS),
        "best density": stacking(densities),
        "best error": best_weights(lambda weights: 1000 * error(weights), len(means)),
    }
    return {"unreliable": float(np.mean(shapes > RELIABLE))} | {name: figures(way) for name, way in ways.items()}


def untied_coverage(outputs: np.ndarray, split: multi_output.Split) -> float:
    """The expected coverage if each of `outputs` (draw, row, column) were rounded, and ties were broken at random.

    It is rounded to the nearest value that its column takes anywhere in the data.
    """
    covered = []
    for column, observed in enumerate(split.test_y.T):
        values = np.union1d(split.y[:, column], observed)
        edges = np.concatenate([[-np.inf], (values[1:] + values[:-1]) / 2, [np.inf]])
        places = np.searchsorted(values, observed)
        low, high = ((outputs[..., column] < edges[places + side]).mean(0) for side in (0, 1))
        covered.append(coverage(np.linspace(low, high, 200)))
    return float(np.mean(covered))


def calibration(draws: ByChain, split: multi_output.Split) -> dict:
    """The intervals' coverage without ties, their width against the errors, and the coverage of ridge's."""
    outputs = draws.test_outputs.reshape(-1, *split.test_y.shape)
    varying = np.ptp(split.y, axis=0) > 0
    squared_errors = (draws.test_means.mean((0, 1)) - split.test_y) ** 2
    ratios = squared_errors.mean(0)[varying] / outputs.var(0).mean(0)[varying]
    ridge = RidgeCV(multi_output.PENALTIES, store_cv_results=True).fit(split.x, split.y)
    left_out_sd = np.sqrt(ridge.cv_results_[..., ridge.alpha_ == multi_output.PENALTIES].mean(0)[:, 0])
    inside = np.abs(ridge.predict(split.test_x) - split.test_y) <= norm.isf(TAIL) * left_out_sd
    return {
        "untied": untied_coverage(outputs, split),
        "error_over_variance": float(np.median(ratios)),
        "ridge": float(inside.mean()),
    }


def noise(result: ps.Result, draws: ByChain) -> dict:
    """Medians over the outputs: the share of `sigma` that is its floor, and its share of the predictive variance."""
    scaling = result.fit.rows.scaling
    floor = (scaling.noise_floor * scaling.y.sd).cpu().numpy()
    sigma = result.posterior["sigma"].mean((0, 1))
    variance = draws.test_outputs.var((0, 1)).mean(0)
    return {"floor": float(np.median(floor / sigma)), "sigma": float(np.median(sigma**2 / variance))}


def study(result: ps.Result, split: multi_output.Split) -> dict:
    draws = by_chain(result, split)
    return {"weighings": weighings(draws, split), "calibration": calibration(draws, split) | noise(result, draws)}


def summaries(runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The tables of the weights and of the intervals, with means over each data set's fits."""
    weights, intervals = [], []
    for name, fits in runs.groupby("data", sort=False):
        ways = pd.json_normalize(fits["weighings"].tolist()).mean(numeric_only=True)
        found = pd.DataFrame(fits["calibration"].tolist()).mean()
        weights.append(
            {
                "Data": name,
                "Unreliable rows": f"{ways['unreliable']:.0%}",
                "Stacking": f"{ways['stacking.gain']:+.3f} / {ways['stacking.error']:.3f}",
                "Regularised": f"{ways['regularised.gain']:+.3f} / {ways['regularised.error']:.3f}",
                "Best possible": f"{ways['best density.gain']:+.3f} / {ways['best error.error']:.3f}",
            }
        )
        intervals.append(
            {
                "Data": name,
                "90% coverage": f"{fits['coverage'].mean():.3f}",
                "With stacking": f"{ways['stacking.coverage']:.3f}",
                "Ties broken": f"{found['untied']:.3f}",
                "Ridge's": f"{found['ridge']:.3f}",
                "Error over variance": f"{found['error_over_variance']:.2f}",
                "Noise's share": f"{found['sigma']:.2f}",
                "Floor over sigma": f"{found['floor']:.2f}",
            }
        )
    return pd.DataFrame(weights), pd.DataFrame(intervals)
