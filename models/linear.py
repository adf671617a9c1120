"""Linear regression, for a continuous output that is shuffled within groups.

Start here. The model is ordinary Bayesian linear regression until its last line, where `ps.shuffled`
stands in for `pyro.sample(..., obs=y)`. The priors suit inputs and outputs of about unit size.

    python models/linear.py [--device cuda]
"""

import argparse

import numpy as np
import pyro
import pyro.distributions as dist

import pyro_shuffle as ps

TRUTH = {"intercept": 1.0, "coef": [2.0, -1.0, 0.5], "sigma": 1.0}


def model(data):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
    coef = pyro.sample("coef", dist.Normal(0.0, 5.0).expand([data.x.shape[-1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(5.0))
    return ps.shuffled("y", dist.Normal(intercept + data.x @ coef, sigma), data)


def simulate(rows=1000, group_size=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3))
    y = rng.normal(TRUTH["intercept"] + x @ TRUTH["coef"], TRUTH["sigma"])
    groups = np.arange(rows) // group_size
    shuffle = np.lexsort((rng.random(rows), groups))  # by group, and at random within each
    return ps.Data(x, y[shuffle], groups=groups)


def fit(data, device="cpu", seed=0):
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def main(device="cpu"):
    result = fit(simulate(), device)
    print(result.summary().assign(truth=np.hstack(list(TRUTH.values()))).round(2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
