"""Sparse regression, for many inputs of which few matter, and an output that is shuffled within groups.

The horseshoe prior gives each coefficient a half-Cauchy scale of its own, times one that they share. It pulls
small coefficients to zero and leaves large ones alone. Standardise the inputs first, since it treats them alike.

Its posterior has narrow necks in which HMC diverges. So each half-Cauchy is written as two gamma sites, and
`fit` asks for Gibbs draws, which have no step size.

    python models/sparse.py [--device cuda]
"""

import argparse

import numpy as np
import pyro
import pyro.distributions as dist

import pyro_shuffle as ps

TRUTH = {"intercept": 1.0, "coef": [2.0, -1.5, 1.0] + [0.0] * 12, "sigma": 1.0}


def half_cauchy(name, scale):
    rate = pyro.sample(f"{name}_rate", dist.Gamma(0.5, 1.0))
    return scale * pyro.sample(f"{name}_precision", dist.Gamma(0.5, rate)).rsqrt()


def model(data):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
    overall = half_cauchy("overall", 0.05)  # the smaller, the fewer inputs are expected to matter
    with pyro.plate("inputs", data.x.shape[-1]):
        coef = pyro.sample("coef", dist.Normal(0.0, overall * half_cauchy("local", 1.0)))
    sigma = pyro.deterministic("sigma", pyro.sample("noise_precision", dist.Gamma(1.0, 0.1)).rsqrt())
    return ps.shuffled("y", dist.Normal(intercept + data.x @ coef, sigma), data)


def simulate(rows=160, group_size=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, len(TRUTH["coef"])))
    y = rng.normal(TRUTH["intercept"] + x @ TRUTH["coef"], TRUTH["sigma"])
    groups = np.arange(rows) // group_size
    shuffle = np.lexsort((rng.random(rows), groups))  # by group, and at random within each
    return ps.Data(x, y[shuffle], groups=groups)


def fit(data, device="cpu", seed=0):
    kernels = [
        ps.kernels.Conjugate(["intercept", "coef"]),
        # Gamma sites can share a kernel if they are independent given the rest.
        ps.kernels.Conjugate(["local_precision", "overall_rate", "noise_precision"]),
        ps.kernels.Conjugate(["overall_precision", "local_rate"]),
        ps.kernels.Swaps(),
    ]
    return ps.fit(model, data, method=ps.MCMC(kernels=kernels), seed=seed, device=device, progress=False)


def main(device="cpu"):
    summary = fit(simulate(), device).summary().filter(regex="intercept|coef|sigma", axis=0)
    print(summary.assign(truth=np.hstack(list(TRUTH.values()))).round(2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
