"""Simulated data, and answers by enumeration and SciPy that share no code with the package."""

import itertools

import numpy as np
import torch
from scipy import optimize, special, stats

import pyro_shuffle as ps


class Frozen:
    """As `dist(*arguments, **options)` in SciPy, which takes longer to make than most of its answers do."""

    def __init__(self, dist, *arguments, **options):
        self.dist = dist
        self._arguments = arguments
        self._options = options

    def rvs(self, size, random_state):
        return self.dist.rvs(*self._arguments, **self._options, size=size, random_state=random_state)

    def __getattr__(self, name):
        return lambda *at: getattr(self.dist, name)(*at, *self._arguments, **self._options)


# Each built-in likelihood as a SciPy distribution, and true values for its own parameters.
FAMILIES = {
    "normal": (lambda eta, sigma: Frozen(stats.norm, eta, sigma), {"sigma": 0.5}),
    "student_t": (lambda eta, sigma, df: Frozen(stats.t, df, eta, sigma), {"sigma": 0.4, "df": 3.0}),
    "bernoulli": (lambda eta: Frozen(stats.bernoulli, special.expit(eta)), {}),
    "poisson": (lambda eta: Frozen(stats.poisson, np.exp(eta)), {}),
    "negative_binomial": (
        lambda eta, concentration: Frozen(stats.nbinom, concentration, 1 / (1 + np.exp(eta) / concentration)),
        {"concentration": 4.0},
    ),
    "gamma": (
        lambda eta, concentration: Frozen(stats.gamma, concentration, scale=np.exp(eta) / concentration),
        {"concentration": 5.0},
    ),
}
SEED_OFFSET = 0
INTERCEPT, COEF = 0.5, np.array([1.0, -0.6])


def seeded(seed):
    """A sampler's seed, moved by pytest's --seed."""
    return seed + SEED_OFFSET


def fit(model, data, method, device, seed=0, **options):
    return ps.fit(model, data, method, seed=seeded(seed), device=device, progress=False, **options)


def estimate(result, *names):
    """The named sites of a point estimate, as one flat vector."""
    return np.concatenate([result.posterior[name].ravel() for name in names])


def array(tensor):
    return tensor.detach().cpu().numpy()


def log_density(likelihood, y, eta, **parameters):
    family, usual = FAMILIES[likelihood]
    frozen = family(eta, **(usual | parameters))
    return frozen.logpmf(y) if hasattr(frozen.dist, "logpmf") else frozen.logpdf(y)


def shuffle(y, groups, rng):
    y = y.copy()
    for rows in members(groups):
        y[rows] = y[rng.permutation(rows)]
    return y


def simulate(sizes, likelihood="normal", seed=0, **parameters):
    """x, y and group labels. Groups are interleaved, and y is shuffled within them."""
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = rng.normal(size=(len(groups), len(COEF)))
    family, usual = FAMILIES[likelihood]
    y = family(INTERCEPT + x @ COEF, **(usual | parameters)).rvs(len(x), random_state=rng).astype(float)
    return x, shuffle(y, groups, rng), groups


def on_device(device, x, y, groups, **extras):
    x, y = (torch.as_tensor(value, device=device) for value in (x, y))
    return ps.Data(x, y, groups, extras)


def members(groups):
    """The rows of each group, in order of first appearance."""
    groups = np.asarray(groups)
    return [np.flatnonzero(groups == label) for label in dict.fromkeys(groups.tolist())]


def enumerate_group(pairs, inputs, outputs=None):
    """A group's K! matchings, as the outputs of its inputs, and their sums of `pairs[input, output]`."""
    matchings = np.array(list(itertools.permutations(inputs if outputs is None else outputs)))
    return matchings, pairs[inputs, matchings].sum(1)


def marginals(pairs, groups):
    """The probability that each input has each output."""
    total = np.zeros(pairs.shape)
    for rows in members(groups):
        matchings, scores = enumerate_group(pairs, rows)
        np.add.at(total, (rows, matchings), special.softmax(scores)[:, None])
    return total


def summed_likelihood(x, y, groups, likelihood="normal"):
    """The log-likelihood over all matchings, as a function of (intercept, coef, log parameters)."""
    by_size = {}
    for rows in members(groups):
        by_size.setdefault(len(rows), []).append(rows)
    blocks = [(np.array(block), np.array(list(itertools.permutations(range(size))))) for size, block in by_size.items()]
    names = list(FAMILIES[likelihood][1])

    def total(theta):
        eta = theta[0] + x @ theta[1 : 1 + x.shape[1]]
        parameters = dict(zip(names, np.exp(theta[1 + x.shape[1] :]), strict=True))
        value = 0.0
        for rows, orders in blocks:
            pairs = log_density(likelihood, y[rows][:, None], eta[rows][..., None], **parameters)
            scores = np.nan_to_num(pairs, neginf=-np.inf)[:, np.arange(rows.shape[1]), orders].sum(-1)
            value += (special.logsumexp(scores, 1) - np.log(len(orders))).sum()
        return value

    return total


def maximum_likelihood(x, y, groups, likelihood="normal"):
    """The maximum of `summed_likelihood` nearest the truth, and its standard errors."""
    total = summed_likelihood(x, y, groups, likelihood)
    truth = np.r_[INTERCEPT, COEF, np.log(list(FAMILIES[likelihood][1].values()))]
    theta = optimize.minimize(lambda at: -total(at), truth, method="BFGS", options={"gtol": 1e-4}).x
    steps = 1e-3 * np.eye(len(theta))
    hessian = np.empty_like(steps)
    for (i, a), (j, b) in itertools.combinations_with_replacement(enumerate(steps), 2):
        corners = total(theta + a + b) - total(theta + a - b) - total(theta - a + b) + total(theta - a - b)
        hessian[i, j] = hessian[j, i] = corners / 4e-6
    return theta, np.sqrt(np.diag(np.linalg.inv(-hessian)))


def theta_of(result, likelihood="normal"):
    """A linear fit in the coordinates of `summed_likelihood`."""
    own = [np.log(estimate(result, name)) for name in FAMILIES[likelihood][1]]
    return np.concatenate([estimate(result, "intercept", "coef"), *own])


def frequency_p_value(draws, support, probabilities):
    """A chi-squared test that the rows of `draws` follow `probabilities` over the rows of `support`."""
    counts = (draws[:, None] == support).all(-1).sum(0)
    assert counts.sum() == len(draws), "some draws lie outside the support"
    expected = len(draws) * np.asarray(probabilities)
    assert not counts[expected == 0].any(), "some draws have probability zero"
    order = np.argsort(expected)
    pooled = np.searchsorted(expected[order].cumsum(), 10) + 1  # rare outcomes share a cell
    counts, expected = (np.r_[v[order[:pooled]].sum(), v[order[pooled:]]] for v in (counts, expected))
    return stats.chi2.sf(((counts - expected) ** 2 / expected).sum(), max(len(counts) - 1, 1))


def placed(data, device):
    """The data as `fit` takes them: on the device, in a fixed precision."""
    return ps.Data.from_rows(data.rows.to(device))
