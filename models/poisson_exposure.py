"""Poisson regression with an exposure, for counts that are shuffled within groups.

For example, claims that are known only by branch, from policies that ran for different numbers of years.
The exposure belongs to the input row, so it travels in `extras`, where mini-batches and `predict` find it.

    python models/poisson_exposure.py [--device cuda]
"""

import argparse

import numpy as np
import pyro
import pyro.distributions as dist

import pyro_shuffle as ps

TRUTH = {"intercept": 0.2, "coef": [0.6, -0.3]}


def model(data):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 2.5))
    coef = pyro.sample("coef", dist.Normal(0.0, 1.0).expand([data.x.shape[-1]]).to_event(1))
    yearly_rate = (intercept + data.x @ coef).exp()
    return ps.shuffled("y", dist.Poisson(data.extras["years"] * yearly_rate), data)


def simulate(rows=1000, group_size=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 2))
    years = np.exp(0.5 - 0.4 * x[:, 0] + rng.normal(0, 0.5, rows))  # riskier policies end sooner
    y = rng.poisson(years * np.exp(TRUTH["intercept"] + x @ TRUTH["coef"]))
    groups = np.arange(rows) // group_size
    shuffle = np.lexsort((rng.random(rows), groups))  # by group, and at random within each
    return ps.Data(x, y[shuffle], groups=groups, extras={"years": years})


def fit(data, device="cpu", seed=0):
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def main(device="cpu"):
    result = fit(simulate(), device)
    print(result.summary().assign(truth=np.hstack(list(TRUTH.values()))).round(2))
    one, ten = result.predict(np.zeros((2, 2)), extras={"years": [1.0, 10.0]})
    print(f"Expected count at x = (0, 0): {one:.2f} in one year, {ten:.1f} in ten")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
