"""Regression on outputs of mixed types, which are shuffled together within groups.

For example, questionnaires that each hold a measurement, a yes or no, and a count. A row of y moves as a whole, so
every column is evidence about the matching, and a precise one helps to fit the vague ones. One small distribution joins
the columns, which are independent given the input. It takes any distributions over single numbers.

A row of y may be missing as a whole, but not in part.

    python models/mixed_outputs.py [--device cuda]
"""

import argparse

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

import pyro_shuffle as ps

TRUTH = {"intercept": [1.0, -0.8, 0.5], "coef": [[2.0, 1.0, 0.3], [-1.0, 1.5, -0.3]], "sigma": 0.7}


class Columns(dist.TorchDistribution):
    """Over rows whose columns each have a distribution of their own."""

    arg_constraints = {}

    def __init__(self, *columns):
        self.columns = columns
        super().__init__(columns[0].batch_shape, event_shape=torch.Size([len(columns)]))

    @constraints.dependent_property
    def support(self):
        return constraints.independent(constraints.stack([column.support for column in self.columns], -1), 1)

    def log_prob(self, value):
        return sum(column.log_prob(cell) for column, cell in zip(self.columns, value.unbind(-1), strict=True))

    def sample(self, sample_shape=()):
        return torch.stack([column.sample(sample_shape) for column in self.columns], -1)

    @property
    def mean(self):
        return torch.stack([column.mean for column in self.columns], -1)


def model(data):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 2.5).expand([3]).to_event(1))
    coef = pyro.sample("coef", dist.Normal(0.0, 2.5).expand([data.x.shape[-1], 3]).to_event(2))
    sigma = pyro.sample("sigma", dist.HalfNormal(5.0))
    level, log_odds, log_rate = (intercept + data.x @ coef).unbind(-1)
    columns = Columns(dist.Normal(level, sigma), dist.Bernoulli(logits=log_odds), dist.Poisson(log_rate.exp()))
    return ps.shuffled("y", columns, data)


def simulate(rows=600, group_size=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 2))
    level, log_odds, log_rate = (TRUTH["intercept"] + x @ TRUTH["coef"]).T
    y = np.column_stack([rng.normal(level, TRUTH["sigma"]), rng.logistic(log_odds) > 0, rng.poisson(np.exp(log_rate))])
    groups = np.arange(rows) // group_size
    shuffle = np.lexsort((rng.random(rows), groups))  # by group, and at random within each
    return ps.Data(x, y[shuffle], groups=groups)


def fit(data, device="cpu", seed=0):
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def main(device="cpu"):
    result = fit(simulate(), device)
    print(result.summary().assign(truth=np.hstack([np.ravel(value) for value in TRUTH.values()])).round(2))
    level, chance, count = result.predict([[0.0, 0.0]])[0]
    print(f"At x = (0, 0), the mean is {level:.2f}, the chance of a yes {chance:.2f}, and the mean count {count:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
