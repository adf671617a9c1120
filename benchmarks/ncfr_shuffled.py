"""NCFR on shuffled rows, on a table with swapped samples, and on tables that overlap in part."""

import warnings
from functools import partial
from itertools import product
from pathlib import Path

import multi_output
import numpy as np
import pandas as pd
from journal import Journal, as_table, markdown, options
from scipy.optimize import linear_sum_assignment
from sklearn.linear_model import RidgeCV

import pyro_shuffle as ps

TARGETS = [f"y{column}" for column in range(50)]
SHORT = ps.MCMC(draws=150, warmup=150, thin=1)


def fit(data: ps.Data, method: ps.MCMC, device: str, gates: str) -> ps.Result:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        return ps.fit(ps.NCFR(gates=gates), data, method, 0, device, progress=False)


def shuffle(rows: int, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's group, and each output's true input."""
    groups = np.arange(rows) // size
    return groups, np.lexsort((np.random.default_rng([seed, 1]).random(rows), groups))


def likeliest(result: ps.Result) -> tuple[np.ndarray, np.ndarray]:
    """Each output's likeliest input, or -1 for none, and its probability."""
    best = result.matches(1).sort_values("output")
    return best["input"].fillna(-1).to_numpy(int), best["probability"].to_numpy()


def scores(result: ps.Result, owners: np.ndarray, split: multi_output.Split, coef: np.ndarray) -> dict:
    """The rows that are wrong, against how many the probabilities expect, and the error of the coefficients."""
    inputs, chances = likeliest(result)
    error = np.linalg.norm(result.posterior["coef"].mean((0, 1)) - coef) / multi_output.best_ridge_error(split, coef)
    return {
        "Right": round(float(np.mean(inputs == owners)), 3),
        "Wrong": int(np.sum(inputs != owners)),
        "Expected wrong": round(float(np.sum(1 - chances)), 1),
        "Wrong at over 0.99": int(np.sum((inputs != owners) & (chances > 0.99))),
        "Error over ridge's": round(float(error), 3),
        "Findings": " ".join(finding.code for finding in result.diagnose()),
    }


def grouped(size: int, seed: int, method: ps.MCMC, device: str, gates: str) -> dict:
    split, _, coef = multi_output.recipe(seed)
    groups, owners = shuffle(len(split.x), size, seed)
    return scores(fit(ps.Data(split.x, split.y[owners], groups), method, device, gates), owners, split, coef)


def swapped(percent: int, seed: int, method: ps.MCMC, device: str, gates: str) -> dict:
    split, _, coef = multi_output.recipe(seed)
    rows = np.arange(len(split.x))
    wrong, owners = np.random.default_rng([seed, 1]).choice(rows, len(rows) * percent // 100, False), rows.copy()
    owners[wrong] = np.roll(wrong, 1)
    table = pd.DataFrame(split.x).add_prefix("x").join(pd.DataFrame(split.y[owners], columns=TARGETS))
    result = fit(ps.Data.from_linked(table, TARGETS), method, device, gates)
    inputs = likeliest(result)[0]
    found = {"Owners named": f"{np.sum((inputs == owners)[wrong])} of {len(wrong)}"}
    found["Others accused"] = f"{np.sum((inputs != rows)[owners == rows])} of {len(rows) - len(wrong)}"
    found["Rate"] = round(float(result.posterior["mismatch_rate"].mean()), 3)
    return found | scores(result, owners, split, coef)


def strangers(percent: int, seed: int, method: ps.MCMC, device: str, gates: str) -> dict:
    """In groups of 4, some outputs are those of people who are not among the inputs."""
    split, _, coef = multi_output.recipe(seed, tests=900)
    groups, owners = shuffle(len(split.x), 4, seed)
    strange = np.random.default_rng([seed, 2]).random(len(groups)) < percent / 100
    inputs = pd.DataFrame(split.x).add_prefix("x").assign(plate=groups)
    outputs = pd.DataFrame(np.where(strange[:, None], split.test_y, split.y[owners]), columns=TARGETS)
    data = ps.Data.from_tables(inputs, outputs.assign(plate=groups), "plate", TARGETS, overlap="partial")
    result = fit(data, method, device, gates)
    found = {"Share": round(strange.mean(), 3), "Rate": round(float(result.posterior["mismatch_rate"].mean()), 3)}
    return found | scores(result, np.where(strange, -1, owners), split, coef)


def alternate(x: np.ndarray, y: np.ndarray, groups: np.ndarray, whiten: bool) -> tuple[np.ndarray, RidgeCV]:
    """Ridge and linear assignment in turn, from each input paired with its group's mean output.

    The cost of a pair is its squared residual; with `whiten`, in the metric of the residuals' covariance.
    """
    members, inputs = [np.flatnonzero(groups == group) for group in np.unique(groups)], np.arange(len(x))
    paired = pd.DataFrame(y).groupby(groups).transform("mean").to_numpy()
    for step in range(50):
        model, before = RidgeCV(multi_output.PENALTIES).fit(x, paired), inputs.copy()
        fitted, metric = model.predict(x), np.eye(y.shape[1])
        if whiten:
            metric = np.linalg.cholesky(np.linalg.inv(np.cov((y - fitted[inputs]).T) + 0.01 * y.var(0).mean() * metric))
        for rows in members:
            costs = np.square((y[rows, None] - fitted[rows]) @ metric).sum(2)
            inputs[rows] = rows[linear_sum_assignment(costs)[1]]
        paired = y[inputs.argsort()]
        if step and np.array_equal(inputs, before):
            break
    return inputs, model


def digits(size: int, seed: int, method: ps.MCMC, device: str, gates: str) -> dict:
    split = multi_output.real(Path(), "digits", seed)
    (groups, owners), unit, found = shuffle(len(split.x), size, seed), split.error(multi_output.ridge(split)), {}
    for name, whiten in (("plain", False), ("whitened", True)):
        inputs, model = alternate(split.x, split.y[owners], groups, whiten)
        found[name] = np.mean(inputs == owners), split.error(model.predict(split.test_x)) / unit
    result = fit(ps.Data(split.x, split.y[owners], groups), method, device, gates)
    inputs, chances = likeliest(result)
    found["NCFR"] = np.mean(inputs == owners), split.error(result.predict(split.test_x)) / unit
    table = {name: "{:.3f} / {:.3f}".format(*pair) for name, pair in found.items()}
    return table | {"Expected right": round(float(chances.mean()), 3)}


PARTS = {
    "groups": (grouped, "size", [4, 16, 64, 128]),
    "swapped": (swapped, "percent", [5]),
    "digits": (digits, "size", [4, 8, 32]),
    "strangers": (strangers, "percent", [10]),
}


def main() -> None:
    parser = options(__doc__, data=False)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--values", nargs="+", type=int, help="sizes or percentages, in place of each part's own")
    parser.add_argument("--gates", default="input", choices=["input", "constant"])
    arguments = parser.parse_args()
    journal, method = Journal("ncfr-shuffled", arguments), ps.MCMC(10, 20, 1, thin=1) if arguments.quick else SHORT
    gates = arguments.gates
    for part in arguments.parts:
        work, name, values = PARTS[part]
        values = arguments.values or values
        records = [
            journal.run(
                partial(work, value, seed, method, arguments.device, gates),
                part=part,
                gates=gates,
                **{name: value},
                seed=seed,
            )
            for value, seed in product(values[: 1 if arguments.quick else None], arguments.seeds)
        ]
        print(markdown(as_table(records).drop(columns=["part", "gates"])))


if __name__ == "__main__":
    main()
