"""Logistic regression, for a yes-or-no output that is shuffled within groups.

A shuffled group of 0s and 1s tells only how many were 1, so this is also the model for label proportions:
votes by precinct, or positive tests by clinic. Give each group that many 1s, in any of its rows.

    python models/logistic.py [--device cuda]
"""

import argparse

import numpy as np
import pyro
import pyro.distributions as dist
from scipy.special import expit

import pyro_shuffle as ps

TRUTH = {"intercept": -0.5, "coef": [1.5, -1.0]}


def model(data):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 2.5))
    coef = pyro.sample("coef", dist.Normal(0.0, 2.5).expand([data.x.shape[-1]]).to_event(1))
    return ps.shuffled("y", dist.Bernoulli(logits=intercept + data.x @ coef), data)


def simulate(rows=2000, group_size=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 2))
    y = rng.binomial(1, expit(TRUTH["intercept"] + x @ TRUTH["coef"]))
    groups = np.arange(rows) // group_size
    shuffle = np.lexsort((rng.random(rows), groups))  # by group, and at random within each
    return ps.Data(x, y[shuffle], groups=groups)


def fit(data, device="cpu", seed=0):
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def main(device="cpu"):
    result = fit(simulate(), device)
    print(result.summary().assign(truth=np.hstack(list(TRUTH.values()))).round(2))
    x = [[1.0, 0.0]]
    lower, upper = result.predict_interval(x, noise=False)
    print(f"P(y = 1) at x = (1, 0): {result.predict(x)[0]:.2f}, with 90% interval {lower[0]:.2f} to {upper[0]:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
