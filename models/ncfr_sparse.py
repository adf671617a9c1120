"""Hidden factors that are each used by few rows, and that each move only a few of the outputs.

The two-parameter buffet, with a concentration above 1, expects more and rarer factors. Sparse loadings have a
spike-and-slab prior, which holds most of them near zero and learns the share that are not, `loading_share`.
At the default length, `fit` may warn of `rhat` or `ess`. Pass `method=ps.MCMC(draws=1000)` for longer chains.

    python models/ncfr_sparse.py [--device cuda]
"""

import argparse

import numpy as np
import pandas as pd

import pyro_shuffle as ps

INPUTS, USAGE, SIGMA = 4, 0.12, 0.3
LOADINGS = np.kron(np.eye(4), [1.5, -1.0, 1.0])  # four factors, each with three of the twelve outputs

model = ps.NCFR(ps.IBP(concentration=3.0, max_factors=10), loadings="sparse")


def simulate(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    slopes = rng.normal(0.0, 0.3, size=(INPUTS, len(LOADINGS)))
    x = rng.normal(size=(rows, INPUTS))
    factors = (rng.random((rows, len(LOADINGS))) < USAGE) * rng.normal(2.0 + x @ slopes, 0.5)
    return ps.Data.paired(x, rng.normal(factors @ LOADINGS, SIGMA))


def fit(data, device="cpu", seed=0):
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def like_the_truth(result):
    """The fitted loadings, (factors, outputs). Their order, signs and scales are arbitrary, so copy the truth's."""
    fitted = result.loadings().response.T
    nearest = fitted[abs(LOADINGS @ fitted.T / np.linalg.norm(fitted, axis=1)).argmax(1)]
    return nearest * ((LOADINGS**2).sum(1) / (LOADINGS * nearest).sum(1))[:, None]


def main(device="cpu"):
    result = fit(simulate(), device)
    print(result.summary(sites=["num_factors"]).assign(truth=len(LOADINGS)).round(2))
    tables = {"loadings": pd.DataFrame(like_the_truth(result).T), "truth": pd.DataFrame(LOADINGS.T)}
    print(pd.concat(tables, axis=1).rename_axis("output").round(2) + 0.0)  # adding 0 drops the sign of -0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
