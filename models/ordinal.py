"""Ordered logistic regression, for a grade or a rating that is shuffled within groups.

Each row has a hidden score, and its grade is the number of cutpoints below that. The first cutpoint is 0, and the rest
follow at positive gaps. `ps.ShuffledRegression(likelihood="ordinal")` is the same model, ready made.

    python models/ordinal.py [--device cuda]
"""

import argparse

import numpy as np
import pyro
import pyro.distributions as dist
from torch.nn.functional import pad

import pyro_shuffle as ps

TRUTH = {"intercept": 1.5, "coef": [2.0, -1.2], "gaps": [1.4, 1.8]}
GRADES = 4


def model(data):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
    coef = pyro.sample("coef", dist.Normal(0.0, 2.5).expand([data.x.shape[-1]]).to_event(1))
    gaps = pyro.sample("gaps", dist.LogNormal(0.0, 1.0).expand([GRADES - 2]).to_event(1))
    cutpoints = pad(gaps.cumsum(-1), (1, 0))
    at_most = (cutpoints - (intercept + data.x @ coef)[:, None]).sigmoid()
    chances = pad(at_most, (0, 1), value=1.0) - pad(at_most, (1, 0))
    return ps.shuffled("y", dist.Categorical(chances), data)


def simulate(rows=1200, group_size=3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 2))
    score = TRUTH["intercept"] + x @ TRUTH["coef"] + rng.logistic(size=rows)
    y = np.searchsorted(np.cumsum([0, *TRUTH["gaps"]]), score)
    groups = np.arange(rows) // group_size
    shuffle = np.lexsort((rng.random(rows), groups))  # by group, and at random within each
    return ps.Data(x, y[shuffle], groups=groups)


def fit(data, device="cpu", seed=0):
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def main(device="cpu"):
    result = fit(simulate(), device)
    print(result.summary().assign(truth=np.hstack(list(TRUTH.values()))).round(2))
    print("Each grade's chance at x = (1, 0):", result.predict_categories([[1.0, 0.0]]).round(2), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
