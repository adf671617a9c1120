"""Weibull regression, for right-censored lifetimes that are shuffled within groups.

For example, parts whose times in service are known only by batch, some of which were still working when last
seen. Whether a time is a failure belongs to the output, and is shuffled with it. So it is a second column of y,
not an extra, and one small distribution scores the two columns together.

Censoring must be independent of the lifetime, as usual, and also of which input in the group a part had.
Otherwise a censoring time is evidence about the matching, and `log_prob` must model it too.

    python models/censored.py [--device cuda]
"""

import argparse

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

import pyro_shuffle as ps

TRUTH = {"intercept": 1.0, "coef": [0.8, -0.5], "shape": 2.0}


class CensoredWeibull(dist.TorchDistribution):
    """Over rows (time, failed). If `failed` is 0, the lifetime is known only to exceed `time`.

    Predictions are of whole lifetimes, so their second column is 1.
    """

    arg_constraints = {}
    support = constraints.independent(constraints.nonnegative, 1)

    def __init__(self, scale, shape):
        self.lifetime = dist.Weibull(scale, shape)
        super().__init__(self.lifetime.batch_shape, event_shape=torch.Size([2]))

    def log_prob(self, value):
        time, failed = value.unbind(-1)
        shape = self.lifetime.concentration
        log_cumulative_hazard = shape * (time / self.lifetime.scale).log()
        log_hazard = log_cumulative_hazard + (shape / time).log()
        return failed * log_hazard - log_cumulative_hazard.exp()

    def sample(self, sample_shape=()):
        return as_failures(self.lifetime.sample(sample_shape))

    @property
    def mean(self):
        return as_failures(self.lifetime.mean)


def as_failures(time):
    return torch.stack([time, torch.ones_like(time)], -1)


def model(data):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 2.5))
    coef = pyro.sample("coef", dist.Normal(0.0, 1.0).expand([data.x.shape[-1]]).to_event(1))
    shape = pyro.sample("shape", dist.LogNormal(0.0, 1.0))  # above 1, the risk of failure grows with age
    return ps.shuffled("y", CensoredWeibull((intercept + data.x @ coef).exp(), shape), data)


def simulate(rows=600, group_size=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 2))
    lifetime = np.exp(TRUTH["intercept"] + x @ TRUTH["coef"]) * rng.weibull(TRUTH["shape"], rows)
    last_seen = rng.uniform(1, 8, rows)
    y = np.column_stack([np.minimum(lifetime, last_seen), lifetime <= last_seen])
    groups = np.arange(rows) // group_size
    shuffle = np.lexsort((rng.random(rows), groups))  # by group, and at random within each
    return ps.Data(x, y[shuffle], groups=groups)


def fit(data, device="cpu", seed=0):
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def main(device="cpu"):
    result = fit(simulate(), device)
    print(result.summary().assign(truth=np.hstack(list(TRUTH.values()))).round(2))
    lower, upper = result.predict_interval([[0.0, 0.0]])
    print(f"90% of lifetimes at x = (0, 0) lie between {lower[0, 0]:.1f} and {upper[0, 0]:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
