"""Two assays of the same samples, whose labels were mixed up within each plate.

One assay gives the inputs and the other many outputs. The outputs alone show each sample's factors, and the factors
say which inputs of its plate a sample fits. `ps.NCFR` infers the matching, the factors and the regression together.

    python models/shuffled_ncfr.py [--device cuda]
"""

import argparse

import numpy as np

import pyro_shuffle as ps

INPUTS, OUTPUTS, FACTORS, USAGE, SIGMA, PLATE = 8, 20, 6, 0.6, 0.3, 6

model = ps.NCFR()


def simulate(rows=300, seed=0):
    """The data, and the truth behind them."""
    rng = np.random.default_rng(seed)
    slopes, loadings = rng.normal(size=(INPUTS, FACTORS)) / np.sqrt(INPUTS), rng.normal(size=(FACTORS, OUTPUTS))
    x, plates = rng.normal(size=(rows, INPUTS)), np.arange(rows) // PLATE
    factors = (rng.random((rows, FACTORS)) < USAGE) * rng.normal(x @ slopes, 0.2)
    owners = np.lexsort((rng.random(rows), plates))
    y = rng.normal(factors @ loadings, SIGMA)[owners]
    return ps.Data(x, y, groups=plates), {"coef": USAGE * slopes @ loadings, "owners": owners}


def fit(data, device="cpu", seed=0):
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def compare(result, truth):
    """Each output's likeliest input, its probability, and whether it is the right one."""
    best = result.matches(top=1)
    return best.assign(right=best["input"] == truth["owners"][best["output"]])


def main(device="cpu"):
    data, truth = simulate()
    result = fit(data, device)
    print(result.summary(sites=["num_factors"]).assign(truth=FACTORS).round(2))
    right, expected = compare(result, truth)[["right", "probability"]].mean()
    print(f"{right:.0%} of the rows are re-matched. The fit expects {expected:.0%}, and chance gives {1 / PLATE:.0%}.")
    error = np.linalg.norm(result.posterior["coef"].mean((0, 1)) - truth["coef"]) / np.linalg.norm(truth["coef"])
    print(f"The coefficients are off by {error:.0%} of their size.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
