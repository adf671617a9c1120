"""Exact posteriors of tiny problems, by enumeration and quadrature, and checks of chains against them."""

import itertools
import warnings
from types import SimpleNamespace

import numpy as np
from reference import array, fit, members
from scipy import special, stats

import pyro_shuffle as ps

# From the real line to a site's range, the derivative of that map, and its inverse.
REAL = (lambda u: u, np.ones_like, lambda value: value)
POSITIVE = (np.exp, np.exp, np.log)
UNIT = (special.expit, lambda u: special.expit(u) * special.expit(-u), special.logit)
_FALSE_ALARM = 1e-4  # the chance that a correct sampler fails one call of `assert_means`


class Mismatch(AssertionError):
    """Draws that are further from the exact answer than Monte Carlo error allows."""


def sample(model, data, device, kernels=None, *, chains=32, draws=100, warmup=60, seed=0):
    """Many short chains on the model's own posterior. R-hat is high in short ones, so the exact answer judges them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        return fit(model, data, ps.MCMC(draws, warmup, chains, kernels, thin=1), device, seed, linking="joint")


def updates(result):
    """What the plan says ran on each site."""
    found = {}
    for step in result.plan.steps:
        for site in step.sites:
            found[site] = f"{found.get(site, '')} {step.update}".strip()
    return found


def matchings(result):
    """(chain, draw, N): the stored matchings."""
    stored = array(result.fit.estimate.states.matching)
    return stored.reshape(-1, len(result.fit.estimate.points), stored.shape[1]).swapaxes(0, 1)


def assert_means(draws, expected, precision=0.03, floor=0.0):
    """`draws` (chain, draw, M) have the means `expected`, and are enough to know them to within `precision`."""
    means = draws.reshape(*draws.shape[:2], -1).mean(1)
    error = np.maximum(means.std(0, ddof=1) / np.sqrt(len(means)), floor)
    limit = stats.t.isf(_FALSE_ALARM / (2 * means.shape[1]), len(means) - 1)
    if not (abs(means.mean(0) - expected) <= limit * error).all():
        raise Mismatch(f"got {means.mean(0)}, not {expected}, with standard errors {error}")
    assert error.max() < precision, f"a standard error of {error.max():.3f} would hide a fault"


def assert_frequencies(events, probabilities, precision=0.03):
    """As `assert_means`. A rare event may be seen in no chain, so the binomial error is a floor."""
    count = events.shape[0] * events.shape[1]
    assert_means(
        events, probabilities, precision, np.sqrt(abs(probabilities * (1 - probabilities)) / count) + 1 / count
    )


class Exact:
    """The posterior of a few scalars and a matching.

    Args:
        program: takes each site's values on a grid, and returns their log prior and a function of an input and
            an output that gives that pair's log-likelihood.
        groups: each input's group, and `output_groups` each output's, if they differ.
        sites: REAL, POSITIVE, UNIT, or a list of a discrete site's values. `w_0` names an element of the site `w`.
    """

    def __init__(self, program, groups, nodes=29, output_groups=None, **sites):
        self.sites, self._program = sites, program
        outputs = np.asarray(groups if output_groups is None else output_groups)
        self._groups = [(rows, np.flatnonzero(outputs == groups[rows[0]])) for rows in members(groups)]
        self._frames = {name: (0.0, 1.0) for name, kind in sites.items() if isinstance(kind, tuple)}
        for _ in range(2 * bool(self._frames)):  # centre and scale the grid
            self._integrate(max(nodes // 2, 15))
            for name in self._frames:
                line = sites[name][2](self.values[name])
                self._frames[name] = self.mean(line), self.mean((line - self.mean(line)) ** 2) ** 0.5
        self._integrate(nodes * 2 // 3, reach=2.7)
        coarse = self.mean(self._features(self.values))
        self._integrate(nodes)
        assert np.allclose(self.mean(self._features(self.values)), coarse, atol=3e-3), "the grid is too coarse"

    def _integrate(self, nodes, reach=3.0):
        axes, steps = [], np.linspace(-reach, reach, nodes)
        for name, kind in self.sites.items():
            if name in self._frames:
                line = self._frames[name][0] + self._frames[name][1] * np.sinh(steps)
                axes.append((kind[0](line), kind[1](line) * np.cosh(steps)))
            else:
                axes.append((np.array(kind), np.ones(len(kind))))
        values, widths = ([part.ravel() for part in np.meshgrid(*(axis[i] for axis in axes))] for i in (0, 1))
        self.values, self._given = dict(zip(self.sites, values, strict=True)), {}
        with np.errstate(all="ignore"):
            total, pair = self._program(**self.values)
            total = np.atleast_1d(total + sum(np.log(width) for width in widths))
            for inputs, outputs in self._groups:
                pairs = {(i, j): pair(i, j) + np.zeros_like(total) for i in inputs for j in outputs}
                orders = [list(zip(inputs, order, strict=True)) for order in itertools.permutations(outputs)]
                scores = np.array([sum(pairs[link] for link in order) for order in orders])
                summed = special.logsumexp(scores, 0)
                total = total + summed
                for order, share in zip(orders, np.nan_to_num(np.exp(scores - summed)), strict=True):
                    for link in order:
                        self._given[link] = self._given.get(link, 0) + share
        self.weights = special.softmax(np.nan_to_num(total, nan=-np.inf, neginf=-np.inf))

    def mean(self, values):
        return self.weights @ values

    def moments(self, name):
        mean = self.mean(self.values[name])
        return SimpleNamespace(mean=mean, sd=self.mean((self.values[name] - mean) ** 2) ** 0.5)

    def links(self, weight=lambda i, j: 1.0):
        """(N, N): the probability that input i has output j, times the mean of `weight(i, j)` when it has."""
        table = np.zeros((sum(len(inputs) for inputs, _ in self._groups),) * 2)
        for link, share in self._given.items():
            table[link] = self.mean(share * weight(*link))
        return table

    def _features(self, values):
        """Bounded functions that feel each site's location and spread, and each pair's dependence."""
        features, odd = [], []
        for name, value in values.items():
            if name in self._frames:
                z = (self.sites[name][2](value) - self._frames[name][0]) / self._frames[name][1]
                odd.append(np.tanh(z / 2))
                features += [odd[-1], np.exp(-z * z / 2)]
            else:
                odd.append(np.where(value == self.sites[name][0], 0.5, -0.5))
                features += [value == choice for choice in self.sites[name]]
        features += [a * b for a, b in itertools.combinations(odd, 2)]
        return np.stack(features, -1) if features else np.zeros((1, 0))

    def check_sites(self, posterior, precision=0.03):
        draws = {}
        for name in self.sites:
            site, index = (name, 0) if name in posterior else name.rsplit("_", 1)
            draws[name] = posterior[site].reshape(*posterior[site].shape[:2], -1)[..., int(index)]
        assert_means(self._features(draws), self.mean(self._features(self.values)), precision, floor=1e-3)

    def check_matchings(self, drawn, precision=0.03):
        """`drawn` is (chain, draw, N)."""
        assert (np.sort(drawn) == np.arange(drawn.shape[2])).all(), "some draws are not one to one"
        inputs, outputs = np.array(list(self._given)).T
        assert_frequencies(drawn[..., inputs] == outputs, self.links()[inputs, outputs], precision)

    def check(self, result, precision=0.03):
        if self.sites:
            self.check_sites(result.posterior, precision)
        self.check_matchings(matchings(result), precision)
