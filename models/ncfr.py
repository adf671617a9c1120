"""Many outputs that depend on many inputs through a few hidden factors, whose number is not known.

Non-parametric conditional factor regression (NCFR) gives each factor a regression on the inputs and a loading on
each output. Each row uses only some of the factors, and an Indian buffet prior lets the data say how many there
are. The rows here are paired, and a tenth of the outputs are missing.

    python models/ncfr.py [--device cuda]
"""

import argparse

import numpy as np
import pandas as pd

import pyro_shuffle as ps

INPUTS, OUTPUTS, USAGE, SIGMA = 6, 12, np.array([0.7, 0.5, 0.3]), 0.3

model = ps.NCFR()


def simulate(rows=200, seed=0):
    """The data, and the truth behind them."""
    rng = np.random.default_rng(seed)
    slopes = rng.normal(size=(INPUTS, len(USAGE))) / np.sqrt(INPUTS)
    loadings = rng.normal(size=(len(USAGE), OUTPUTS))
    x = rng.normal(size=(rows, INPUTS))
    factors = (rng.random((rows, len(USAGE))) < USAGE) * rng.normal(1.0 + x @ slopes, 0.5)
    y = rng.normal(factors @ loadings, SIGMA)
    data = ps.Data.paired(x, np.where(rng.random(y.shape) < 0.1, np.nan, y))
    return data, {"loadings": loadings, "coef": (slopes * USAGE) @ loadings, "y": y}


def fit(data, device="cpu", seed=0):
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def compare(result, truth):
    """Each true factor beside the fitted one that is most like it. A factor's order, sign and scale are arbitrary."""
    found = result.loadings()
    true, fitted = (v / np.linalg.norm(v, axis=0) for v in (truth["loadings"].T, found.response))
    cosines = abs(true.T @ fitted)
    table = {"cosine": cosines.max(1), "usage": found.usage[cosines.argmax(1)], "true usage": USAGE}
    return pd.DataFrame(table).rename_axis("factor")


def main(device="cpu"):
    data, truth = simulate()
    result = fit(data, device)
    print(result.summary(sites=["num_factors"]).assign(truth=len(USAGE)).round(2))
    print(compare(result, truth).round(2))
    errors = (result.impute() - truth["y"])[data.y.isnan().numpy()]
    print(f"The missing outputs are imputed to within {errors.std():.2f}. The noise alone is {SIGMA}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
