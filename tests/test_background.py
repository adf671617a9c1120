"""The background density of false pairs measures outputs as the user's likelihood does, so no answer has a unit."""

import math
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from reference import array, fit, placed
from scipy import special, stats

import pyro_shuffle as ps
from pyro_shuffle.distributions import measures
from pyro_shuffle.infer.mode.background import with_background
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.validation import checked_target

YEARS, DAYS = 1.0, 365.0
LEVEL, SLOPE, SPREAD, WRONG = 0.3, 0.9, 0.3, 0.2
TRUTH = {"level": LEVEL, "slope": SLOPE, "spread": SPREAD}


class Lifetime(dist.TorchDistribution):
    """A log-normal time, in some `unit` to the year. Each subclass records it in its own way, as a user might write."""

    arg_constraints = {}
    support = dist.constraints.nonnegative
    columns = ()

    def __init__(self, centre, spread, unit):
        self.time = dist.LogNormal(centre + math.log(unit), spread)
        self.unit = unit
        super().__init__(self.time.batch_shape, torch.Size(self.columns))

    def sample(self, sample_shape=()):
        return self.record(self.time.sample(sample_shape))

    def log_chance(self, low, high):
        return (self.time.cdf(high) - self.time.cdf(low)).clamp(min=1e-300).log()


class Censored(Lifetime):
    """The time, and whether it ended before the study did."""

    support = dist.constraints.independent(dist.constraints.nonnegative, 1)
    columns = (2,)

    def record(self, time):
        end = self.unit * (1 + 3 * torch.rand_like(time))
        return torch.stack([time.minimum(end), (time < end).to(time)], -1)

    def log_prob(self, value):
        time, ended = value.unbind(-1)
        outlived = torch.special.log_ndtr((self.time.loc - time.log()) / self.time.scale)
        return torch.where(ended == 1, self.time.log_prob(time), outlived)


class Rounded(Lifetime):
    """Rounded up to a quarter of a year."""

    def record(self, time):
        return (time / self.unit * 4).ceil() * self.unit / 4

    def log_prob(self, value):
        return self.log_chance((value - self.unit / 4).clamp(min=1e-9 * self.unit), value)


class ZeroInflated(Lifetime):
    """A quarter of the times are zero."""

    def record(self, time):
        return time * (torch.rand_like(time) > 0.25)

    def log_prob(self, value):
        positive = torch.where(value > 0, value, 1.0)
        return torch.where(value > 0, math.log(0.75) + self.time.log_prob(positive), math.log(0.25))


class TopCoded(Lifetime):
    """Any time over two years is written as two years."""

    def record(self, time):
        return time.clamp(max=2 * self.unit)

    def log_prob(self, value):
        outlived = torch.special.log_ndtr((self.time.loc - value.log()) / self.time.scale)
        return torch.where(value < 2 * self.unit, self.time.log_prob(value), outlived)


KINDS = [Censored, Rounded, ZeroInflated, TopCoded]


def model(kind, unit, data):
    level = pyro.sample("level", dist.Normal(0.0, 2.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    spread = pyro.sample("spread", dist.LogNormal(-1.0, 1.0))
    ps.shuffled("y", kind(level + slope * data.x[:, 0], spread, unit), data)


def records(kind, unit, rows):
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.manual_seed(0)
        x = torch.randn(rows, dtype=torch.float64)
        return x.numpy(), kind(LEVEL + SLOPE * x, SPREAD, unit).sample().numpy()


def linked(kind, unit, rows=600):
    x, y = records(kind, unit, rows)
    wrong = round(WRONG * rows)
    y[:wrong] = np.roll(y[:wrong], 1, 0)
    outputs = pd.DataFrame(y).add_prefix("y")
    return ps.Data.from_linked(outputs.assign(x=x), list(outputs) if kind.columns else "y0", ["x"])


def with_spare_outputs(kind, unit, rows=240):
    """Groups of four outputs and three inputs."""
    x, y = records(kind, unit, rows)
    groups = np.arange(rows) // 4
    outputs = pd.DataFrame(y).add_prefix("y")
    inputs = pd.DataFrame({"x": x, "group": groups})[np.arange(rows) % 4 > 0]
    return ps.Data.from_tables(inputs, outputs.assign(group=groups), "group", list(outputs) if kind.columns else "y0")


def mode(kind, unit, data, device):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        return fit(partial(model, kind, unit), data, ps.EM("exact"), device)


def background_of(program, data):
    rows = data.rows.to(data.rows.x.device)
    with isolated(rows, 0):
        return array(with_background(checked_target(program, rows)).rows.outputs.background)


@pytest.mark.parametrize("kind", KINDS)
def test_a_linked_table_gives_one_answer_in_days_and_years(kind, device):
    years, days = (mode(kind, unit, linked(kind, unit), device).posterior for unit in (YEARS, DAYS))
    for name in [*TRUTH, "mismatch_rate"]:
        np.testing.assert_allclose(days[name], years[name], atol=2e-3)
    assert days["mismatch_rate"].item() == pytest.approx(WRONG, abs=0.08)  # 3 standard errors
    assert days["slope"].item() == pytest.approx(SLOPE, abs=0.08)


@pytest.mark.parametrize("kind", [Censored, Rounded])
def test_the_background_is_near_the_outputs_true_distribution(kind):
    data = linked(kind, DAYS)
    at_large = kind(torch.tensor(LEVEL, dtype=torch.float64), math.hypot(SLOPE, SPREAD), DAYS)
    error = background_of(partial(model, kind, DAYS), data) - array(at_large.log_prob(data.rows.y))
    assert abs(error.mean()) < 0.03
    assert np.median(np.abs(error)) < 0.1


def test_spare_outputs_are_chosen_alike_in_days_and_years_and_after_saving(device, tmp_path):
    years, days = (mode(Censored, unit, with_spare_outputs(Censored, unit), device) for unit in (YEARS, DAYS))
    days.save(tmp_path / "fit.nc")
    loaded = ps.load(tmp_path / "fit.nc", partial(model, Censored, DAYS))
    expected, *others = (
        result.matches().fillna(-1).set_index(["output", "input"])["probability"] for result in (years, days, loaded)
    )
    for found in others:
        assert found.sub(expected, fill_value=0).abs().max() < 2e-3
    assert "likelihood averaged" in str(days.plan)


def test_a_linking_model_of_ones_own_has_its_own_background_also_after_saving(device, tmp_path):
    def line(data):
        ps.shuffled("y", dist.Normal(pyro.sample("slope", dist.Normal(0.0, 500.0)) * data.x[:, 0], 500.0), data)

    linker = partial(model, TopCoded, DAYS)
    data = linked(TopCoded, DAYS, rows=150)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        result = fit(line, data, ps.MCMC(10, 20, 1, thin=1), device, linking=linker)
    loaded = ps.load(result.save(tmp_path / "fit.nc"), line, linking=linker)
    for found in (result, loaded):
        np.testing.assert_allclose(array(found.linking.fit.rows.outputs.background), background_of(linker, data), 1e-3)
        np.testing.assert_allclose(array(found.fit.rows.outputs.background), array(data.rows.outputs.background))


def test_pyros_own_inference_averages_the_likelihood_too(defaults, device):
    """Its log density against the mixture written out, with the average over the table's own inputs."""
    data = placed(linked(Censored, DAYS, rows=30), device)
    values = {name: torch.tensor(value) for name, value in (TRUTH | {"mismatch_rate": WRONG}).items()}
    program = poutine.condition(ps.marginalize(partial(model, Censored, DAYS)), values)
    found = poutine.trace(program).get_trace(data).log_prob_sum(lambda name, site: name == "y")

    time, ended = array(data.rows.y).T[..., None]
    lifetime = stats.lognorm(SPREAD, scale=DAYS * np.exp(LEVEL + SLOPE * array(data.rows.x[:, 0])))
    pairs = np.where(ended == 1, lifetime.logpdf(time), lifetime.logsf(time))  # outputs by inputs
    background = special.logsumexp(pairs, 1) - np.log(len(pairs))
    expected = np.logaddexp(np.log(1 - WRONG) + pairs.diagonal(), np.log(WRONG) + background).sum()
    assert found.item() == pytest.approx(expected)


def test_only_a_known_log_prob_counts_as_plain():
    class Renamed(dist.Normal):
        pass

    class Tobit(dist.Normal):
        def log_prob(self, value):
            return torch.where(value > 0, super().log_prob(value), self.cdf(value).log())

    plain = [Renamed(0.0, 1.0), dist.Weibull(1.0, 2.0), dist.Poisson(torch.ones(2)).to_event(1)]
    mixed = [Tobit(0.0, 1.0), dist.Categorical(torch.ones(3)), Censored(torch.zeros(()), 1.0, YEARS)]
    mixed.append(dist.TransformedDistribution(Tobit(0.0, 1.0), [dist.transforms.AffineTransform(0.0, 2.0)]))
    assert all(map(measures.is_plain, plain))
    assert not any(map(measures.is_plain, mixed))


def test_the_estimate_from_the_values_alone_would_depend_on_the_unit(device, monkeypatch):
    monkeypatch.setattr(measures, "_PLAIN", {Rounded.log_prob})
    years, days = (mode(Rounded, unit, linked(Rounded, unit), device).posterior for unit in (YEARS, DAYS))
    assert abs(years["mismatch_rate"] - days["mismatch_rate"]).item() > 0.1
