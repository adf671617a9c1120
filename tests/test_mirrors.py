"""The sign of a slope beside a random intercept by the shuffling key, against quadrature."""

from functools import cache

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from quadrature import Mismatch, assert_means, sample, updates
from reference import on_device
from scipy import special

import pyro_shuffle as ps
from pyro_shuffle.engines.general import GeneralEngine
from pyro_shuffle.infer.mcmc.kernels.fused_linear import LineSweep
from pyro_shuffle.infer.mcmc.kernels.mirrors import Mirrors

COUNT = 40
NOISE = 0.2
GROUPS = np.arange(COUNT).repeat(2)
_random = np.random.default_rng(0)
X = 3 + _random.normal(size=(COUNT, 2))
Y = X + 4 * _random.normal(size=(COUNT, 1)) + NOISE * _random.normal(size=(COUNT, 2))
PRIORS = {"coef": dist.Normal(-0.5, 1.0), "intercept": dist.Normal(0.0, 1e3), "sd_g": dist.HalfNormal(5.0)}


@cache
def exact():
    """The chance that the slope is positive, and its mean size. A group's differences are independent of its means."""
    slopes = np.linspace(-1.5, 1.5, 600)[:, None]
    tau = np.linspace(1, 10, 200)
    gaps = [np.diff(Y)[:, 0] - sign * slopes * np.diff(X)[:, 0] for sign in (-1, 1)]
    within = special.logsumexp(np.square(gaps) / (-4 * NOISE**2), 0).sum(1, keepdims=True)
    variance = tau**2 + NOISE**2 / 2
    squares = COUNT * (Y.mean(1) - slopes * X.mean(1)).var(1, keepdims=True)
    between = -((COUNT - 1) * np.log(variance) + squares / variance) / 2
    weights = special.softmax(within + between - tau**2 / 50 - (slopes + 0.5) ** 2 / 2).sum(1)
    return weights @ np.c_[slopes > 0, abs(slopes)]


def centred(data):
    coef, intercept, tau = (pyro.sample(name, prior) for name, prior in PRIORS.items())
    pyro.sample("spare", dist.Normal(9.0, 1.0))
    own = pyro.sample("own", dist.Normal(intercept, tau).expand([COUNT]).to_event(1))
    ps.shuffled("y", dist.Normal(coef * data.x[:, 0] + own[data.groups], NOISE), data)


def check(case, device, monkeypatch):
    if case == "own":
        monkeypatch.setattr(GeneralEngine, "may_have_modes", lambda *_: False)  # a search cannot move many levels
        model = centred
        data = on_device(device, X.reshape(-1, 1), Y.ravel(), GROUPS)
    else:
        model = ps.ShuffledRegression(priors=PRIORS | {"sigma": NOISE})
        tables = (pd.DataFrame({name: values.ravel(), "g": GROUPS}) for name, values in (("x", X), ("y", Y)))
        data = ps.Data.from_tables(*tables, by="g", formula="y ~ x + (1 | g)")
    if case == "unfused":
        monkeypatch.setattr(LineSweep, "qualifying", lambda *_: None)
    result = sample(model, data, device, chains=16, warmup=30)
    assert ("fused" in updates(result)["coef"]) == (case != "unfused")
    slopes = result.posterior["coef"].reshape(16, -1)
    assert 0.1 < exact()[0] < 0.9
    assert_means(np.dstack([slopes > 0, abs(slopes)]), exact(), precision=0.08)


@pytest.mark.parametrize("case", ["formula", "unfused", "own"])
def test_each_sign_gets_its_share(case, cpu, monkeypatch):
    check(case, cpu, monkeypatch)


def test_a_wrong_ratio_is_noticed(cpu, monkeypatch):
    monkeypatch.setattr(Mirrors, "_log_prob", lambda self, state: 3 * self.density.log_prob(state))
    with pytest.raises(Mismatch):
        check("formula", cpu, monkeypatch)


def test_misleading_means_do_not_hide_the_slopes_within_groups(cpu):
    rng = np.random.default_rng(1)
    centres = rng.normal(size=(60, 1, 3))
    x = centres + rng.exponential(size=(60, 10, 3))
    slopes = np.array([1, -0.6, 0.3])
    y = (x - 2 * centres) @ slopes + 2 * rng.normal(size=(60, 1)) + 0.3 * rng.normal(size=(60, 10))
    key = np.arange(60).repeat(10)
    inputs = pd.DataFrame(x.reshape(-1, 3), columns=list("abc")).assign(g=key)
    outputs = pd.DataFrame({"y": y.ravel(), "g": key})
    data = ps.Data.from_tables(inputs, outputs, by="g", formula="y ~ a + b + c + (1 | g)")
    result = sample(ps.ShuffledRegression(), data, cpu, chains=8, draws=20, warmup=100)
    assert abs(result.posterior["coef"].mean(1) - slopes).max(1).min() < 0.1
