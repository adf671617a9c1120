"""Tiny factor models whose priors are written twice: for `ps.NCFR`, and as NumPy draws that share no code with it."""

from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from quadrature import Mismatch
from scipy import special, stats

import pyro_shuffle as ps
from pyro_shuffle.data.layout import Storage, lay_out
from pyro_shuffle.data.mismatch import Mismatch as Links
from pyro_shuffle.data.names import Labels, Names

_FALSE_ALARM = 1e-4  # the chance that a correct sampler fails one call of `assert_agree`


def restaurant(alpha, concentration, rows, slots, rng):
    """(n, rows, slots) matrices by the buffet's story of customers and dishes, and whether each fitted its slots."""
    on, count = np.zeros((len(alpha), rows, slots), bool), np.zeros(len(alpha), int)
    users = np.zeros((len(alpha), slots))
    for row in range(rows):
        more = rng.poisson(alpha * concentration / (concentration + row))
        new = (np.arange(slots) >= count[:, None]) & (np.arange(slots) < (count + more)[:, None])
        on[:, row] = new | (rng.random(new.shape) * (concentration + row)[:, None] < users)
        users += on[:, row]
        count += more
    return np.take_along_axis(on, rng.random((len(on), 1, slots)).argsort(2), 2), count <= slots


def independent(draws):
    """The mean of independent rows, and its standard error."""
    return draws.mean(0), draws.std(0, ddof=1) / np.sqrt(len(draws))


def weighted(draws, log_weights):
    """The same by self-normalised importance sampling."""
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    assert weights @ weights < 1 / 1000, "too few effective draws"
    mean = weights @ draws
    return mean, np.sqrt(weights**2 @ (draws - mean) ** 2)


def assert_agree(names, chains, expected, precision):
    """The chains' own means, (chain, M), agree with a (mean, standard error), and are known to within `precision`."""
    mean, error = independent(chains)
    error = np.hypot(error, expected[1]) + 1e-9
    scores = (mean - expected[0]) / error
    limit = stats.t.isf(_FALSE_ALARM / (2 * len(scores)), len(chains) - 1)
    if wrong := {name: round(float(z), 1) for name, z in zip(names, scores, strict=True) if not abs(z) <= limit}:
        raise Mismatch(f"standard errors from the answer: {wrong}")
    assert error.max() < precision, f"a standard error of {error.max():.3f} would hide a fault"


@dataclass(frozen=True, eq=False)
class Problem:
    """A model with light-tailed priors, and its data. Draws are in units that standardise x and y."""

    rows: int = 5
    inputs: int = 2
    outputs: int = 2
    slots: int = 5
    alpha: float = 0.9  # its prior mean
    concentration: float | None = 1.0  # None for a prior
    dense: bool = False
    isotropic: bool = False
    direct: bool = True
    floor: bool = False  # keep sigma's default prior, and tie some outputs so that its floor is high
    noise: float = 0.7
    swapped: dict = field(default_factory=dict)  # site: (its prior, a function of (rng, shape) that draws from it)
    missing: tuple = ()  # (row, column) cells
    groups: tuple | None = None
    gated: bool = False
    sparse: bool = False  # loadings
    doubtful: tuple | None = None  # for each row, whether its pair may be false
    fillers: int = 0  # the last rows' inputs are left out

    @cached_property
    def x(self):
        return 3 + np.random.default_rng(1).normal(size=(self.rows, self.inputs)) * (1 + np.arange(self.inputs))

    @property
    def y(self):
        y = self.x[:, :1] + np.random.default_rng(2).normal(size=(self.rows, self.outputs)) / 2
        y = y * (1 + np.arange(self.outputs) / 2) - 1
        if self.floor:
            y[1] = y[0]
        for cell in self.missing:
            y[cell] = np.nan
        return y

    @property
    def units(self):
        return SimpleNamespace(
            x=self.x[: self.rows - self.fillers].std(0), y=np.nanstd(self.y, 0), centre=np.nanmean(self.y, 0)
        )

    def data(self, device):
        x, y = (torch.as_tensor(value, device=device) for value in (self.x, self.y))
        if self.doubtful is None and not self.fillers:
            return ps.Data.paired(x, y) if self.groups is None else ps.Data(x, y, np.array(self.groups))
        real = self.rows - self.fillers
        codes = np.array(self.groups or range(self.rows))
        links, blocks = None, None if self.groups else torch.zeros(real, dtype=torch.long)
        if self.doubtful is not None:
            links = Links(torch.tensor(self.doubtful[:real]).bool(), torch.zeros(real, 0), blocks)
        names = Names(Labels(), Labels(), pd.Index(np.unique(codes)))
        rows = lay_out(x[:real], y, codes[:real], codes, names, Storage(x.dtype, x.device), mismatch=links)
        return ps.Data.from_rows(rows)

    def model(self):
        priors = {
            "slope_variance": dist.LogNormal(-1.0, 0.6),
            "factor_variance": dist.InverseGamma(4.0, 2.0),
            "loading_variance": dist.InverseGamma(3.0, 1.5),
            "baseline": dist.Normal(torch.tensor(self.units.centre), 0.6 * torch.tensor(self.units.y)),
        }
        if not self.floor:
            priors["sigma"] = dist.LogNormal(np.log(self.noise), 0.3)
        if self.direct:
            priors["direct_variance"] = dist.LogNormal(-2.0, 0.6)
        if not self.dense:
            priors["alpha"] = dist.Gamma(4.0, 4 / self.alpha)
            priors["concentration"] = self.concentration or dist.Gamma(4.0, 2.0)
        if self.sparse:
            priors["loading_share"] = dist.Beta(3.0, 3.0)
        if self.gated:
            priors["gate_median"] = dist.LogNormal(0.0, 0.6)
        if self.doubtful is not None:
            priors["mismatch_rate"] = dist.Beta(2.0, 3.0)
        for name, (prior, _) in self.swapped.items():
            priors.pop({"gate_slopes": "gate_median"}.get(name, f"{name[:-1]}_variance"), None)
            priors[name] = prior
        factors = self.slots if self.dense else ps.IBP(max_factors=self.slots)
        noise = "isotropic" if self.isotropic else "diagonal"
        gates, loadings = "input" if self.gated else "constant", "sparse" if self.sparse else "normal"
        return ps.NCFR(factors, noise, gates, self.direct, priors, loadings=loadings)

    def draw(self, n, rng):
        """Up to n draws of the joint prior: those whose factors fit the slots."""
        rows, d, q, slots, units = self.rows, self.inputs, self.outputs, self.slots, self.units
        p = SimpleNamespace(alpha=rng.gamma(4, self.alpha / 4, n))
        p.concentration = np.full(n, self.concentration) if self.concentration else rng.gamma(4, 1 / 2, n)
        on, p.usage = np.ones((n, slots, rows), bool), np.ones((n, slots))
        if not self.dense:
            on, fits = restaurant(p.alpha, p.concentration, rows, slots, rng)
            on, p.alpha, p.concentration, n = on[fits].swapaxes(1, 2), p.alpha[fits], p.concentration[fits], fits.sum()
            users = np.asfortranarray(on).sum(2)
            p.usage = (users > 0) * rng.beta(users.clip(min=1), rows - users + p.concentration[:, None])
        p.slope_variance, p.direct_variance = rng.lognormal(-1, 0.6, n), rng.lognormal(-2, 0.6, n)
        p.factor_variance = np.ones(slots) * 2 / rng.gamma(4, size=(n, 1 if self.isotropic else slots))
        p.loading_variance = 1.5 / rng.gamma(3, size=(n, slots))
        p.loadings = np.sqrt(p.loading_variance)[..., None] * rng.normal(size=(n, slots, q))
        p.loading_share = rng.beta(3, 3, (n, int(self.sparse)))
        if self.sparse:
            p.loadings *= np.where(rng.random(p.loadings.shape) < p.loading_share[..., None], 1, 1 / 30)
        p.slopes = np.sqrt(p.slope_variance)[:, None, None] * rng.normal(size=(n, slots, d))
        p.direct = self.direct * np.sqrt(p.direct_variance)[:, None, None] * rng.normal(size=(n, q, d))
        p.factor_mean, p.baseline = rng.normal(size=(n, slots)), 0.6 * rng.normal(size=(n, q))
        p.sigma = rng.lognormal(np.log(self.noise), 0.3, (n, 1 if self.isotropic else q)) / units.y
        if self.floor:  # one of the pairs of rows is tied
            p.sigma = 0.7 * np.sqrt(2 / (rows * (rows - 1))) + rng.gamma(4, 1 / 6, (n, q))
        p.gate_median, learned = rng.lognormal(0, 0.6, n), self.gated and "gate_slopes" not in self.swapped
        p.gate_variance = learned * p.gate_median[:, None] * rng.lognormal(0, 1.5, (n, slots))
        p.gate_slopes = np.sqrt(p.gate_variance)[..., None] * rng.normal(size=(n, slots, d * self.gated))
        for name, (_, draw) in self.swapped.items():
            unit = {"loadings": units.y, "slopes": 1 / units.x, "gate_slopes": 1 / units.x}.get(name, 1.0)
            setattr(p, name, draw(rng, getattr(p, name).shape) / unit)
        p.mismatch_rate, real = rng.beta(2, 3, n), rows - self.fillers
        wrong = (rng.random((n, rows)) < p.mismatch_rate[:, None] * np.array(self.doubtful or 0)) | (
            np.arange(rows) >= real
        )
        p.phantom = np.where(wrong, rng.integers(real, size=(n, rows)), -1)[:, : rows * self.has_phantoms]
        if self.gated:  # the buffet gave the rates; each factor's switches are redrawn until it has a row
            chances, on = self.chances(p), np.zeros_like(on)
            empty = p.usage > 0
            while empty.any():
                # Rates can be tiny, so draw a row in proportion to its chance, and keep it if it is the first user.
                some = chances[empty]
                drawn, first = rng.random(some.shape) < some, (np.log(some) + rng.gumbel(size=some.shape)).argmax(1)
                drawn[np.arange(len(some)), first] = True
                is_kept = drawn.argmax(1) == first
                on[empty] = drawn & is_kept[:, None]
                empty[empty] = ~is_kept
        p.factors = on * (self.factor_means(p) + np.sqrt(p.factor_variance)[..., None] * rng.normal(size=on.shape))
        p.matching, groups = np.tile(np.arange(rows), (n, 1)), np.array(self.groups or ())
        for label in set(groups):
            p.matching[:, groups == label] = rng.permuted(p.matching[:, groups == label], axis=1)
        return p

    @property
    def has_phantoms(self):
        return self.doubtful is not None or self.fillers > 0

    def sources(self, p):
        """The standardised inputs that the outputs come from: (d, N), or (n, d, N)."""
        x = (self.x - self.x[: self.rows - self.fillers].mean(0)) / self.units.x
        return x[np.where(p.phantom < 0, np.arange(self.rows), p.phantom)].swapaxes(1, 2) if self.has_phantoms else x.T

    def chances(self, p):
        level = special.logit(p.usage) * np.sqrt(1 + 0.39 * self.inputs * p.gate_variance)
        return special.expit(level[..., None] + p.gate_slopes @ self.sources(p))

    def factor_means(self, p):
        return p.slopes @ self.sources(p) + p.factor_mean[..., None]

    def output_means(self, p):
        """(n, q, N), by output row."""
        means = p.direct @ self.sources(p) + p.baseline[..., None] + p.loadings.swapaxes(1, 2) @ p.factors
        return np.take_along_axis(means, p.matching.argsort(1)[:, None], 2) if self.groups else means

    def features(self, p):
        """Names and values (n, M) of bounded functions of the sites that do not depend on the slots' order."""
        found, each, used = self._features(p)
        # Centred, a sum over the factors is not drowned by the noise in their number.
        found |= {name: (used * (value - self._centres[name])).mean(1) for name, value in each.items()}
        return list(found), np.stack(list(found.values()), 1)

    @cached_property
    def _centres(self):
        _, each, used = self._features(self.draw(1000, np.random.default_rng(3)))
        return {name: value[used].mean() for name, value in each.items()}

    def _features(self, p):
        # NumPy is slow over short axes that are contiguous.
        p = SimpleNamespace(**{name: _by_draw(value) for name, value in vars(p).items()})
        on = p.factors != 0
        counts, used = on.sum(2), on.any(2)
        white = on * (p.factors - _by_draw(self.factor_means(p))) / np.sqrt(p.factor_variance)[..., None]
        coef = p.slopes.swapaxes(1, 2) @ (p.usage[..., None] * p.loadings) + p.direct.swapaxes(1, 2)
        each = {
            "singletons": counts == 1,
            "full factors": counts == self.rows,
            "switches": counts / self.rows,
            "first row's switches": on[..., 0],
            "usage": p.usage,
            "usage and switches": p.usage * counts / self.rows,
            "loadings": _size(p.loadings).mean(2),
            "loadings and switches": _size(p.loadings).mean(2) * counts / self.rows,
            "slopes": _size(p.slopes).mean(2),
            "factor_mean": _size(p.factor_mean),
            "factor_variance": _share(p.factor_variance),
            "spread of factor_variance": _size(2 * np.log(p.factor_variance / 0.55)),
            "factors": _size(p.factors).mean(2),
            "factors' noise": _size(white).mean(2),
        }
        found = {
            "coef": np.tanh(coef[:, 0, 0]),
            "size of coef": _size(coef).mean((1, 2)),
            "baseline": np.tanh(p.baseline[:, 0]),
            "size of baseline": _size(p.baseline).mean(1),
            "first sigma": _share(p.sigma[:, 0]),
            "last sigma": _share(p.sigma[:, -1]),
            "first mean": np.tanh(self.output_means(p)[:, 0, 0]),
            "overlap": np.tanh((on[..., 0] & on[..., 1]).sum(1)),
            "parallel loadings": np.tanh(np.square((used * p.loadings[..., 0] * p.loadings[..., 1]).sum(1))),
            "empty slots": (~used * (_size(p.loadings[..., 0]) + _size(p.slopes[..., 0]))).mean(1),
        }
        if "loadings" not in self.swapped:
            each["loading_variance"] = _share(p.loading_variance)
            each["spread of loading_variance"] = _size(2 * np.log(p.loading_variance / 0.55))
            each["scaled loadings"] = _size(p.loadings / np.sqrt(p.loading_variance)[..., None]).mean(2)
        if self.sparse:
            large = abs(p.loadings) > 0.1 * np.sqrt(p.loading_variance)[..., None]
            each["large loadings"] = large.mean(2)
            each["large loadings and their share"] = 4 * (large.mean(2) - 0.5) * (p.loading_share - 0.5)
            found["loading_share"] = p.loading_share[:, 0]
        if "slopes" not in self.swapped:
            found["slope_variance"] = _share(p.slope_variance)
            each["scaled slopes"] = _size(p.slopes / np.sqrt(p.slope_variance)[:, None, None]).mean(2)
        if self.direct:
            found["direct_variance"] = _share(p.direct_variance)
            found["direct"] = _size(p.direct / np.sqrt(p.direct_variance)[:, None, None]).mean((1, 2))
        if not self.dense:
            found |= {f"K = {k}": used.sum(1) == k for k in (0, 1, 2)} | {"K": used.mean(1)}
            found |= {"alpha": _share(p.alpha), "concentration": _share(p.concentration)}
            found["alpha and K"] = _share(p.alpha) * used.mean(1)
        if self.gated:
            each["gates"] = _size(p.gate_slopes).mean(2)
            each["gates and switches"] = np.tanh(((p.gate_slopes @ self.sources(p)) * (on - 0.5)).mean(2))
            each["first gate and switch"] = (on[..., 0] - 0.5) * (self.chances(p)[..., 0] - 0.5) * 4
            found["empty gates"] = (~used * _size(p.gate_slopes[..., 0])).mean(1)
        if self.gated and "gate_slopes" not in self.swapped:
            found["gate_median"] = _share(p.gate_median)
            each["gate_variance over its median"] = _size(np.log(p.gate_variance / p.gate_median[:, None]))
            each["gate_variance"] = _share(p.gate_variance)
            each["scaled gates"] = _size(p.gate_slopes / np.sqrt(p.gate_variance)[..., None]).mean(2)
        if self.has_phantoms:
            found |= {f"false pair {i}": p.phantom[:, i] >= 0 for i in range(self.rows)}
            found |= {f"phantom {i}": (p.phantom == i).mean(1) for i in range(self.rows)}
        if self.doubtful is not None:
            found |= {"mismatch_rate": p.mismatch_rate, "rate and pairs": p.mismatch_rate * (p.phantom >= 0).mean(1)}
        if self.groups:
            found |= {f"link {i}": p.matching[:, i] == i for i in range(self.rows)}
        return found, each, used


def _by_draw(values):
    return np.asfortranarray(values) if isinstance(values, np.ndarray) else values


def _size(values):
    return _share(np.square(values))


def _share(values):
    return values / (1 + values)
