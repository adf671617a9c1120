"""Hidden factors behind outputs of several kinds: counts, ratings, yes-or-no answers and measurements with outliers.

Each column has its own likelihood, and all share the factors. The loadings are on the scale of each column's link:
the log of a count's rate, or the probit of a rating. Predictions and imputed cells are on the outputs' own scale.

    python models/ncfr_likelihoods.py [--device cuda]
"""

import argparse

import numpy as np
import pandas as pd

import pyro_shuffle as ps

KINDS = {
    "visits": "negative_binomial",
    "events": "poisson",
    "rating": "ordinal",
    "flag": "bernoulli",
    "lab": "student_t",
}
LIKELIHOODS = {f"{name}{copy}": kind for name, kind in KINDS.items() for copy in (1, 2, 3)}
LOADINGS = np.array([[1.0, 0.0, 0.6] * 5, [0.0, 0.9, -0.6] * 5])
DF, SIGMA, CUTPOINTS = 3.0, 0.3, np.array([0.0, 0.7, 1.5])

model = ps.NCFR(likelihood=LIKELIHOODS)


def simulate(rows=250, seed=0):
    """The data, with one cell in twenty missing, and the whole of y."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3))
    factors = (rng.logistic(size=(rows, 2)) < x[:, :2] - 0.5) * rng.normal(2.0 + 0.3 * x[:, 1:], 0.4)
    draw = {
        "negative_binomial": lambda eta: rng.negative_binomial(3, 3 / (3 + np.exp(1 + eta))),
        "poisson": lambda eta: rng.poisson(np.exp(1 + eta)),
        "ordinal": lambda eta: 1 + np.searchsorted(CUTPOINTS, rng.normal(eta + 0.3)),
        "bernoulli": lambda eta: rng.normal(eta - 0.5) > 0,
        "student_t": lambda eta: eta + SIGMA * rng.standard_t(DF, rows),
    }
    columns = zip(LIKELIHOODS.items(), (factors @ LOADINGS).T, strict=True)
    y = pd.DataFrame({name: draw[kind](eta) for (name, kind), eta in columns}, dtype=float)
    return ps.Data.paired(x, y.mask(rng.random(y.shape) < 0.05)), y


def fit(data, device="cpu", seed=0):
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def cosines(result):
    """Between each true factor's loadings and those of the nearest fitted one."""
    fitted = result.loadings().response
    return (abs(LOADINGS @ fitted) / np.outer(np.linalg.norm(LOADINGS, axis=1), np.linalg.norm(fitted, axis=0))).max(1)


def main(device="cpu"):
    result = fit(simulate()[0], device)
    truth = [len(LOADINGS), *[DF] * 3, *np.tile(np.diff(CUTPOINTS), 3)]
    print(result.summary(sites=["num_factors", "df", "category_width"]).assign(truth=truth).round(2).to_string())
    print("Cosines between the true and the fitted loadings:", cosines(result).round(3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
