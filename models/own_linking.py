"""A linking model of your own, for what you know of the outputs but do not want in the regression.

For example, each day's takings at a market stall, known only by a batch of days from all over the year. The question is
a plain one: how do takings fall with the price? But they also follow the week, which tells one day's takings from
another's. The built-in linking model takes smooth curves in `day`, so it cannot see 52 cycles. This one can.

It only draws the pairings. The regression is fitted to each, and the draws are pooled, so the summary is that of
the regression, and `result.linking` holds the linking model's own fit.

    python models/own_linking.py [--device cuda]
"""

import argparse
import math

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyro_shuffle as ps

WEEKLY = 2.0  # the height of the week's cycle
NOISE = 0.3
TRUTH = {
    "coef": -1.0,
    "intercept": 3.0,
    "sigma": math.sqrt(NOISE**2 + WEEKLY**2 / 2),
}  # to the regression, both are noise


def linking_model(data):
    angle = 2 * math.pi * data.extras["day"] / 7
    terms = torch.stack([data.x[:, 0], angle.sin(), angle.cos()], -1)
    level = pyro.sample("level", dist.Normal(0.0, 5.0))
    weights = pyro.sample("weights", dist.Normal(0.0, 3.0).expand([3]).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(2.0))
    return ps.shuffled("y", dist.Normal(level + terms @ weights, noise), data)


def simulate(days=364, group_size=4, seed=0):
    """The data, and the day to which each output belongs."""
    rng = np.random.default_rng(seed)
    day = rng.permutation(days).astype(float)
    price = rng.normal(size=days)
    takings = rng.normal(TRUTH["intercept"] + TRUTH["coef"] * price + WEEKLY * np.sin(2 * np.pi * day / 7), NOISE)
    groups = np.arange(days) // group_size
    owner = np.lexsort((rng.random(days), groups))  # by group, and at random within each
    return ps.Data(price[:, None], takings[owner], groups=groups, extras={"day": day}), owner


def fit(data, device="cpu", seed=0):
    return ps.fit(ps.ShuffledRegression(), data, seed=seed, device=device, progress=False, linking=linking_model)


def main(device="cpu"):
    data, owner = simulate()
    result = fit(data, device)
    print(result.summary().assign(truth=list(TRUTH.values())).round(2))
    print(result.linking.summary().round(2))
    linkage = result.linkages()
    right = np.mean(owner[linkage["output"]] == linkage["input"])
    print(f"The likeliest linkage gives {right:.0%} of the takings their own day")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
