"""Random intercepts, for inputs that fall into areas and outputs that are shuffled within groups.

For example, pupils from several neighbourhoods whose marks are known only by class. Each area's effect is drawn
from one distribution, so a small area borrows strength from the others. The area belongs to the input row, so it
travels in `extras`. Areas and groups need not coincide: here they cut across each other.

    python models/random_effects.py [--device cuda]
"""

import argparse

import numpy as np
import pyro
import pyro.distributions as dist

import pyro_shuffle as ps

TRUTH = {"intercept": 1.0, "coef": [2.0, -1.0], "sigma": 0.7, "area_sd": 1.0}
AREAS = 20  # a constant, since the model is also called on rows that do not cover every area


def model(data):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
    coef = pyro.sample("coef", dist.Normal(0.0, 5.0).expand([data.x.shape[-1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(5.0))
    area_sd = pyro.sample("area_sd", dist.HalfNormal(2.0))
    with pyro.plate("areas", AREAS):
        # If the areas barely differ, or have only a few rows each, sample Normal(0, 1) and multiply by area_sd.
        effect = pyro.sample("effect", dist.Normal(0.0, area_sd))
    mean = intercept + effect[data.extras["area"]] + data.x @ coef
    return ps.shuffled("y", dist.Normal(mean, sigma), data)


def true_effects(seed=0):
    return np.random.default_rng([seed, 1]).normal(0, TRUTH["area_sd"], AREAS)


def simulate(rows=600, group_size=4, seed=0):
    rng = np.random.default_rng(seed)
    x, area = rng.normal(size=(rows, 2)), rng.integers(AREAS, size=rows)
    y = rng.normal(TRUTH["intercept"] + true_effects(seed)[area] + x @ TRUTH["coef"], TRUTH["sigma"])
    groups = np.arange(rows) // group_size
    shuffle = np.lexsort((rng.random(rows), groups))  # by group, and at random within each
    return ps.Data(x, y[shuffle], groups=groups, extras={"area": area})


def fit(data, device="cpu", seed=0):
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def main(device="cpu"):
    result = fit(simulate(), device)
    print(result.summary().assign(truth=np.hstack([*TRUTH.values(), true_effects()])).round(2))
    lower, upper = result.predict_interval([[0.0, 0.0]], noise=False, extras={"area": [3]})
    print(f"90% interval for the mean at x = (0, 0) in area 3: {lower[0]:.2f} to {upper[0]:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
