"""One sweep of NCFR's kernel, for one chain, against a Gibbs sweep in NumPy that goes row by row."""

import math
from functools import partial
from itertools import product

import multi_output
import numpy as np
import pandas as pd
import torch
from journal import Journal, markdown, options

import pyro_shuffle as ps
from pyro_shuffle.ncfr.engine import FactorEngine
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.validation import checked_target

WARMUP, ROUNDS = 25, 10
# The model's gates, and the kernel's options.
SWEEPS = {
    "default": ("input", {}),
    "constant gates": ("constant", {}),
    "the peer's moves": ("constant", {"births": "none", "rotations": 0}),
}


class RowByRow:
    """The textbook sampler at a fixed number of factors, with no direct term. Only its switches need a loop."""

    def __init__(self, x: np.ndarray, y: np.ndarray, loadings: np.ndarray) -> None:
        self.x, self.y, self.loadings, self.rng = (
            np.c_[x, np.ones(len(x))],
            y,
            loadings.copy(),
            np.random.default_rng(0),
        )
        self.factors = y @ np.linalg.pinv(loadings)
        self.factors *= abs(self.factors) > 0.2
        self.noise, self.variance = np.full(y.shape[1], 0.25), np.ones(len(loadings))
        self.slopes = np.zeros((len(loadings), self.x.shape[1]))

    def sweep(self) -> None:
        x, y, factors, loadings, rng = self.x, self.y, self.factors, self.loadings, self.rng
        weighted, users = loadings / self.noise, (factors != 0).sum(0).tolist()
        strengths, variances = (weighted * loadings).sum(1).tolist(), self.variance.tolist()
        for row, (values, residual) in enumerate(zip(factors, y - factors @ loadings, strict=True)):
            means, coins, noise = self.slopes @ x[row], rng.logistic(size=len(values)), rng.normal(size=len(values))
            for k, (old, mean, coin) in enumerate(zip(values.tolist(), means.tolist(), coins.tolist(), strict=True)):
                others, precision = users[k] - (old != 0), strengths[k] + 1 / variances[k]
                centre = (weighted[k] @ residual + strengths[k] * old + mean / variances[k]) / precision
                odds = (precision * centre**2 - mean**2 / variances[k] - math.log(variances[k] * precision)) / 2
                on = odds + math.log(others / (len(y) - others)) > coin
                values[k] = new = centre + noise[k] / math.sqrt(precision) if on else 0.0
                users[k] = others + bool(on)
                if new != old:
                    residual -= (new - old) * loadings[k]
        for k, values in enumerate(factors.T):
            inputs, seen = x[values != 0], values[values != 0]
            self.slopes[k] = self._draw(inputs.T @ inputs / self.variance[k], seen @ inputs / self.variance[k], 70.0)
            self.variance[k] = (0.3 + np.sum((seen - inputs @ self.slopes[k]) ** 2) / 2) / rng.gamma(1 + len(seen) / 2)
        gram, pulls = factors.T @ factors, y.T @ factors
        for j, variance in enumerate(self.noise):
            loadings[:, j] = self._draw(gram / variance, pulls[j] / variance, 1.0)
        self.noise = (1 + np.sum((y - factors @ loadings) ** 2, 0) / 2) / rng.gamma(1 + len(y) / 2, size=y.shape[1])

    def _draw(self, gram: np.ndarray, pull: np.ndarray, prior: float) -> np.ndarray:
        precision = gram + prior * np.eye(len(gram))
        return np.linalg.solve(precision, pull + np.linalg.cholesky(precision) @ self.rng.normal(size=len(gram)))


def measure(rows: int, chains: int, sweep: str, device: str) -> dict:
    gates, moves = SWEEPS[sweep]
    split, loadings, _ = multi_output.recipe(0, rows=rows)
    peer, data = RowByRow(split.x, split.y, loadings), ps.Data.paired(split.x, split.y).rows.to(torch.device(device))
    with isolated(data, 0):
        target, generator = checked_target(ps.NCFR(gates=gates), data), torch.Generator(device).manual_seed(1)
        density, kernel = ps.kernels.Density(target), ps.kernels.Factors(restarts=2, **moves)
        state = FactorEngine().first_state(density, chains, generator)
        kernel.setup(density, state, WARMUP)
        for _ in range(WARMUP):
            state = kernel(state, generator)[0]
        own, others = [], []
        for _ in range(ROUNDS):  # in turns, so that both meet the same load
            start = Journal.clock(device)
            for _ in range(5):
                state = kernel(state, generator)[0]
            float(state.point[0, 0])  # wait for the device
            middle = Journal.clock(device)
            peer.sweep()
            own.append((middle - start) / 5 / chains)
            others.append(Journal.clock(device) - middle)
        found = target.run(state.point[0]).values
    return {
        "ms a chain": round(1000 * np.median(own), 1),
        "NumPy, ms": round(1000 * np.median(others)),
        "Ratio": round(np.median(others) / np.median(own), 1),
        "Factors": int(found["num_factors"]),
        "sigma": round(float(found["sigma"].mean()), 3),
        "NumPy's sigma": round(float(np.sqrt(peer.noise).mean()), 3),
    }


def main() -> None:
    arguments = options(__doc__, data=False).parse_args()
    journal, rows = Journal("ncfr-speed", arguments), 500 if arguments.quick else 10_000
    for chains, sweep in [(1, "default")] if arguments.quick else product((1, 4), SWEEPS):
        journal.run(partial(measure, rows, chains, sweep, arguments.device), chains=chains, sweep=sweep)
    print(markdown(pd.DataFrame(journal.frame(), dtype=object).drop(columns="seconds")))


if __name__ == "__main__":
    main()
