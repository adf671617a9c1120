"""Robust regression, for a continuous output with outliers that is shuffled within groups.

Under Normal noise a few wild outputs inflate `sigma`, which blurs every group's matching and widens every
interval. Student-t noise leaves them in its tails. The data choose the degrees of freedom: near 1 the tails
are very heavy, and beyond 30 they are almost Normal.

    python models/robust.py [--device cuda]
"""

import argparse

import numpy as np
import pyro
import pyro.distributions as dist

import pyro_shuffle as ps

TRUTH = {"intercept": 1.0, "coef": [2.0, -1.0], "sigma": 0.5, "extra_df": 1.0}


def model(data):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
    coef = pyro.sample("coef", dist.Normal(0.0, 5.0).expand([data.x.shape[-1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(5.0))
    df = 1 + pyro.sample("extra_df", dist.Gamma(2.0, 0.1))  # above 1, so that there is a mean to predict
    return ps.shuffled("y", dist.StudentT(df, intercept + data.x @ coef, sigma), data)


def simulate(rows=600, group_size=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 2))
    y = TRUTH["intercept"] + x @ TRUTH["coef"] + TRUTH["sigma"] * rng.standard_t(1 + TRUTH["extra_df"], rows)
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
