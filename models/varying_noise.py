"""Regression whose noise depends on the input, for an output that is shuffled within groups.

A second linear predictor gives the log of each row's standard deviation, so predictive intervals widen and
narrow with x. It informs the matching too: an output far from every mean probably came from a noisy input.

    python models/varying_noise.py [--device cuda]
"""

import argparse

import numpy as np
import pyro
import pyro.distributions as dist

import pyro_shuffle as ps

TRUTH = {"intercept": 1.0, "coef": [2.0, -1.0], "sigma": 0.7, "noise_coef": [0.4, -0.6]}


def model(data):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
    coef = pyro.sample("coef", dist.Normal(0.0, 5.0).expand([data.x.shape[-1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(5.0))  # the noise at x = 0
    noise_coef = pyro.sample("noise_coef", dist.Normal(0.0, 1.0).expand([data.x.shape[-1]]).to_event(1))
    return ps.shuffled("y", dist.Normal(intercept + data.x @ coef, sigma * (data.x @ noise_coef).exp()), data)


def simulate(rows=600, group_size=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 2))
    y = rng.normal(TRUTH["intercept"] + x @ TRUTH["coef"], TRUTH["sigma"] * np.exp(x @ TRUTH["noise_coef"]))
    groups = np.arange(rows) // group_size
    shuffle = np.lexsort((rng.random(rows), groups))  # by group, and at random within each
    return ps.Data(x, y[shuffle], groups=groups)


def fit(data, device="cpu", seed=0):
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def main(device="cpu"):
    result = fit(simulate(), device)
    print(result.summary().assign(truth=np.hstack(list(TRUTH.values()))).round(2))
    inputs = [(-1.0, 1.0), (1.0, -1.0)]
    for x, lower, upper in zip(inputs, *result.predict_interval(inputs), strict=True):
        print(f"90% of outputs at x = {x} lie between {lower:.1f} and {upper:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
