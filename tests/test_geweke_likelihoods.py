"""Geweke's test of NCFR's kernel for outputs that are not Normal. They are simulated here, by NumPy alone."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from factor_fits import OwnOutputs, draws_at, start_at
from factor_prior import Problem, assert_agree, independent
from quadrature import Mismatch
from reference import array, seeded
from scipy import special

import pyro_shuffle as ps
from pyro_shuffle.ncfr.likelihoods import cutpoints, newton, working
from pyro_shuffle.ncfr.likelihoods.cells import Block
from pyro_shuffle.program.isolation import isolated

COUNTS = ("poisson", "negative_binomial")
CODES = {"bernoulli": [0, 1, 1, 0, 1], "ordinal": [1, 2, 4, 7, 2]} | dict.fromkeys(COUNTS, (0, 3, 1, 6, 2))
MEDIANS = {"sigma": 0.6, "df": 3.0, "dispersion": 0.5, "category_width": 0.8}  # of log-Normal priors
SPREAD = 0.5


@dataclass(frozen=True, eq=False)
class Outputs(Problem):
    kinds: tuple = ()

    @property
    def y(self):
        y = super().y
        for column, kind in enumerate(self.kinds):
            if kind in CODES:  # odd columns have a category fewer
                y[:, column] = np.minimum(CODES[kind], 4 if column % 2 else 7) + 0 * y[:, column]
        return y

    def having(self, *kinds):
        return [column for column, kind in enumerate(self.kinds) if kind in kinds]

    def categories(self, column):
        return np.unique(self.y[~np.isnan(self.y[:, column]), column])

    @property
    def units(self):
        units = super().units
        for column, (kind, y) in enumerate(zip(self.kinds, self.y.T, strict=True)):
            y = y[~np.isnan(y)]
            if kind == "student_t":
                y = y.clip(*np.quantile(y, [0.02, 0.98]))
                units.centre[column], units.y[column] = y.mean(), y.std()
            elif kind != "normal":
                units.centre[column] = np.log(y.mean()) if kind in COUNTS else special.ndtri(np.mean(y > y.min()))
                units.y[column] = 1
        return units

    @property
    def sizes(self):
        sizes = {
            "sigma": len(self.having("normal", "student_t", "poisson")),
            "df": len(self.having("student_t")),
            "dispersion": len(self.having("negative_binomial")),
            "category_width": sum(len(self.categories(column)) - 2 for column in self.having("ordinal")),
        }
        return {name: size for name, size in sizes.items() if size}

    def model(self):
        normal = super().model()
        priors = {name: prior for name, prior in normal.priors.items() if name != "sigma"}
        priors |= {name: dist.LogNormal(np.log(MEDIANS[name]), SPREAD) for name in self.sizes}
        options = {"likelihood": dict(enumerate(self.kinds)), "loadings": normal.loadings}
        return ps.NCFR(normal.factors, "diagonal", normal.gates, self.direct, priors, **options)

    def eta(self, p):
        """(n, N, q), by output row."""
        return self.units.centre + self.units.y * self.output_means(p).swapaxes(1, 2)

    def scales(self, p):
        scales = np.ones((len(p.alpha), 1, self.outputs))
        if "sigma" in p.sites:
            scales[:, 0, self.having("normal", "student_t", "poisson")] = p.sites["sigma"]
        for dispersion, column in zip(p.sites.get("dispersion", np.zeros(0)).T, self.having(COUNTS[1]), strict=True):
            scales[:, 0, column] = np.sqrt(0.2 * np.log(1 + dispersion + 1 / (1 + np.nanmean(self.y[:, column]))))
        return scales

    def draw(self, n, rng):
        p = super().draw(n, rng)
        n = len(p.alpha)
        p.sites = {name: rng.lognormal(np.log(MEDIANS[name]), SPREAD, (n, size)) for name, size in self.sizes.items()}
        p.sigma = np.ones((n, self.outputs))
        p.log_rates = rng.normal(self.eta(p), self.scales(p))[..., self.having(*COUNTS)]  # by output row
        return p

    def simulate(self, p, rng):
        eta, scales = self.eta(p), self.scales(p)
        y = rng.normal(eta, scales)
        left = {name: list(values.T[..., None]) for name, values in p.sites.items()}
        rates = list(np.exp(p.log_rates.clip(max=30)).transpose(2, 0, 1))
        for column, kind in enumerate(self.kinds):
            if kind == "student_t":
                noise = rng.standard_t(left["df"].pop(0), eta.shape[:2])
                y[..., column] = eta[..., column] + scales[..., column] * noise
            elif kind == "poisson":
                y[..., column] = rng.poisson(rates.pop(0))
            elif kind == "negative_binomial":
                shape = 1 / left["dispersion"].pop(0)
                y[..., column] = rng.negative_binomial(shape, shape / (shape + rates.pop(0)))
            elif kind != "normal":
                values = self.categories(column)
                cuts = np.cumsum([0 * eta[:, :1, 0], *(left["category_width"].pop(0) for _ in values[2:])], 0)
                y[..., column] = values[(y[..., column] > cuts).sum(0)]
        return y

    def joint_features(self, p, y):
        names, values = self.features(p)
        seen = ~np.isnan(self.y)
        eta = (self.eta(p) - self.units.centre) / self.units.y
        outputs = np.tanh((y - np.nanmean(self.y, 0)) / np.nanstd(self.y, 0))
        gaps = seen * np.square(outputs - np.tanh(eta))
        found = {f"fit of output {column}": gaps[..., column].mean(1) for column in range(self.outputs)}
        found |= {
            f"size of predictor {column}": np.tanh(eta[..., column] ** 2).mean(1) for column in range(self.outputs)
        }
        for name, site in p.sites.items():
            white = np.log(site / MEDIANS[name]) / SPREAD
            found |= {f"{name} {entry}": np.tanh(one) for entry, one in enumerate(white.T)}
            found[f"spread of {name}"] = np.tanh(white**2).mean(1)
            found[f"{name} and the fit"] = np.tanh(white[:, 0]) * gaps[..., 0].mean(1)
        if counts := self.having(*COUNTS):
            offsets = (p.log_rates - self.eta(p)[..., counts]) / self.scales(p)[..., counts]
            found["offsets"] = np.tanh(offsets**2).mean((1, 2))
            found["offsets and outputs"] = (np.tanh(offsets) * (seen * outputs)[..., counts]).mean((1, 2))
        return [*names, *found], np.c_[values, np.stack(list(found.values()), 1)]


@cache
def under_the_prior(problem, draws):
    rng = np.random.default_rng(seeded(1))
    prior = problem.draw(draws, rng)
    names, values = problem.joint_features(prior, problem.simulate(prior, rng))
    return names, independent(values)


def geweke(problem, device, chains=1200, sweeps=11, is_faulty=False):
    """As in `test_geweke.py`."""
    rng, rows = np.random.default_rng(seeded(0)), problem.data(device).rows
    names, expected = under_the_prior(problem, 8 * chains)
    p, found = problem.draw(chains, rng), []
    start = problem.joint_features(p, problem.simulate(p, rng))[1]

    def judge(precisions):
        assert_agree(names, np.mean(found, 0), expected, precisions[0])
        assert_agree(names, np.mean(found, 0) - start, (0.0, 0.0), precisions[1])

    with isolated(rows, seeded(0)):
        generator = torch.Generator(device).manual_seed(seeded(0))
        kernel = OwnOutputs()
        state = start_at(kernel, problem.model(), rows, p)
        model = kernel._model
        target = model.target
        assert set(target.sites) <= set(kernel.sites)
        assert not model.assumptions.differences(target.run(target.first_point(0.5)))
        sites = dict(p.sites)
        if "log_rates" in target.sites:
            sites["log_rates"] = np.take_along_axis(p.log_rates, p.matching[..., None], 1)
        model.points.write_sites(state.point, {name: torch.as_tensor(value) for name, value in sites.items()})
        for sweep in range(sweeps):
            y = problem.simulate(p, rng)
            kernel._transition.likelihoods.y = torch.as_tensor(y)
            state, _ = kernel(state, generator)
            p = draws_at(kernel, state)
            p.sigma = np.ones_like(p.sigma)
            sites = model.points.read_noise_sites(model.points.shared(state.point))
            p.sites = {name: array(value) for name, value in sites.items()}
            by_input = array(model.points.read_log_rates(state.point)) if "log_rates" in target.sites else y[..., :0]
            p.log_rates = np.take_along_axis(by_input, p.matching.argsort(1)[..., None], 1)
            if sweep % 2 == 0:
                found.append(problem.joint_features(p, y)[1])
                if is_faulty:
                    judge((np.inf, np.inf))
        # The sweep does not fit their deviations, so it would hardly show working outputs with the wrong ones.
        params = model.points.read(state.point)
        outputs = array(kernel._transition.likelihoods.as_normal(state, params, generator).y)
        residuals = ((outputs - problem.output_means(p)) / array(params.sigma)[..., None])[:, ~np.isnan(problem.y.T)]
        moments = np.c_[residuals.mean(1), np.square(residuals).mean(1)]
        assert_agree(["working residuals", "their squares"], moments, (np.array([0, 1]), 0.0), precision=0.025)
    judge((0.025, 0.035))


HOLES = ((0, 1), (4, 0), (4, 1))  # a cell and, with two outputs, a whole row
GROUPS = (0, 1, 0, 0, 1)
EACH = ("negative_binomial", "normal", "ordinal", "poisson", "bernoulli", "student_t")
PROBLEMS = {
    "student_t": Outputs(kinds=("student_t",) * 2, gated=True, groups=GROUPS, missing=HOLES),
    "bernoulli": Outputs(kinds=("bernoulli",) * 2, doubtful=(1, 1, 0, 1, 1), gated=True),
    "ordinal": Outputs(kinds=("ordinal",) * 2, groups=GROUPS, sparse=True),
    "poisson": Outputs(kinds=("poisson",) * 2, groups=GROUPS, missing=HOLES),
    "negative_binomial": Outputs(kinds=("negative_binomial",) * 2, dense=True, slots=2, groups=GROUPS, fillers=1),
    "mixed": Outputs(kinds=EACH, outputs=6, gated=True, groups=GROUPS, doubtful=(1,) * 5, missing=HOLES),
}


@pytest.mark.parametrize("case", PROBLEMS)
def test_each_likelihood(case, device):
    geweke(PROBLEMS[case], device)


def _leave_the_log_rates(monkeypatch):
    def map_rows(block, function):
        block.y, block.eta, block.seen = map(function, (block.y, block.eta, block.seen))

    monkeypatch.setattr(Block, "map_rows", map_rows)


FAULTS = {
    "student_t": lambda patch: patch.setattr(working, "bulk_normal", lambda like, generator: 0 * like),
    "ordinal": lambda patch: patch.setattr(cutpoints._Moves, "log_prior_ratios", lambda moves, widths: 0 * widths),
    "poisson": _leave_the_log_rates,
    "negative_binomial": lambda patch: patch.setattr(newton._Quadratic, "at", lambda quadratic, values: 0 * values),
}


@pytest.mark.parametrize("case", FAULTS)
def test_planted_faults_are_noticed(case, device, monkeypatch):
    FAULTS[case](monkeypatch)
    with pytest.raises(Mismatch):
        geweke(PROBLEMS[case], device, sweeps={"student_t": 3, "poisson": 15}.get(case, 11), is_faulty=True)
