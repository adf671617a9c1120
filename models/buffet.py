"""A regression whose rows have hidden yes-or-no traits, of unknown number, that each shift the outputs.

An Indian buffet says which rows have which traits. It has a fixed number of slots, and those that no row uses are
columns of zeros, so the program keeps one shape while the number of traits changes.

A new trait starts with the shift that its empty slot drew from the prior. So this suits traits with few parameters.
For many outputs, use `ps.NCFR`, whose new factors are proposed from the data.

    python models/buffet.py [--device cuda]
"""

import argparse

import numpy as np
import pyro
import pyro.distributions as dist

import pyro_shuffle as ps

SLOTS = 8
TRUTH = {"coef": [1.0, -0.5], "sigma": 0.4}
SHIFTS, USAGE = np.array([[3.0, 0.0], [0.0, -3.0]]), [0.3, 0.2]


def model(data):
    outputs = data.y.shape[-1]
    alpha = pyro.sample("alpha", dist.Gamma(1.0, 10.0))  # the mean number of traits in a row
    traits = pyro.sample("traits", ps.distributions.IndianBuffet(alpha, len(data), SLOTS))
    shifts = pyro.sample("shifts", dist.Normal(0.0, 3.0).expand([SLOTS, outputs]).to_event(2))
    coef = pyro.sample("coef", dist.Normal(0.0, 2.0).expand([outputs]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    return ps.shuffled("y", dist.Normal(data.x * coef + traits @ shifts, sigma).to_event(1), data)


def simulate(rows=100, seed=0):
    """The data, and each row's true shift."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 1))
    shift = (rng.random((rows, len(USAGE))) < USAGE) @ SHIFTS
    return ps.Data.paired(x, rng.normal(x * TRUTH["coef"] + shift, TRUTH["sigma"])), shift


def fit(data, device="cpu", seed=0):
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def num_traits(result):
    """Their number at each draw. `fit` adds the site `traits_usage`: each trait's rate, or 0 for an empty slot."""
    return (result.posterior["traits_usage"] > 0).sum(-1)


def main(device="cpu"):
    result = fit(simulate()[0], device)
    print(result.summary(sites=list(TRUTH)).assign(truth=np.hstack(list(TRUTH.values()))).round(2))
    print(f"The true number of traits, {len(USAGE)}, has probability {np.mean(num_traits(result) == len(USAGE)):.2f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
