"""A Gaussian process by random features, for a smooth curve of unknown shape through shuffled outputs.

A sum of sines and cosines at random frequencies, with Normal weights, approaches a Gaussian process with a
squared-exponential kernel as the frequencies grow in number. Each row's mean depends on that row alone,
as `ps.shuffled` needs, and the weights get exact Gibbs draws.

The length scale is fixed: choose it by LOO. A shorter one, or more columns, needs more frequencies. Far from the data,
a finite sum repeats itself where the process would forget, so do not extrapolate.

    python models/gaussian_process.py [--device cuda]
"""

import argparse

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy.special import softmax
from scipy.stats import qmc

import pyro_shuffle as ps

COLUMNS, LENGTH, AMPLITUDE, SIGMA = 1, 0.7, 1.5, 0.4
# Drawn once, outside the model, and quasi-randomly. Rare high frequencies matter once there are many rows, so the
# draws are twice as wide as the kernel's spectrum, and importance weights make up for that.
DRAWS = 2 * qmc.MultivariateNormalQMC(np.zeros(COLUMNS), seed=0).random(32).T
FREQUENCIES, SHARES = DRAWS / LENGTH, softmax(-(1 / 2 - 1 / 8) * np.square(DRAWS).sum(0))


def features(x):
    """Two rows' features have an inner product of about exp(-distance² / (2 LENGTH²))."""
    angles, sizes = x @ x.new_tensor(FREQUENCIES), x.new_tensor(SHARES).sqrt()
    return torch.cat([sizes * angles.cos(), sizes * angles.sin()], -1)


def model(data):
    basis = features(data.x)
    weights = pyro.sample("weights", dist.Normal(0.0, AMPLITUDE).expand([basis.shape[-1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
    return ps.shuffled("y", dist.Normal(basis @ weights, sigma), data)


def curve(x):
    return np.sin(2 * x[:, 0]) + x[:, 0] / 2


def simulate(rows=400, group_size=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, (rows, COLUMNS))
    y = rng.normal(curve(x), SIGMA)
    groups = np.arange(rows) // group_size
    shuffle = np.lexsort((rng.random(rows), groups))  # by group, and at random within each
    return ps.Data(x, y[shuffle], groups=groups)


def fit(data, device="cpu", seed=0):
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def main(device="cpu"):
    result = fit(simulate(), device)
    print(result.summary(sites="sigma").assign(truth=SIGMA).round(2))
    x = np.linspace([-3] * COLUMNS, [3] * COLUMNS, 9)
    lower, upper = result.predict_interval(x, noise=False)
    table = {"x": x[:, 0], "mean": result.predict(x), "lower": lower, "upper": upper, "truth": curve(x)}
    print(pd.DataFrame(table).round(2).to_string(index=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
