"""The draws of a fit's factors, aligned to their consensus, and what they say of each factor."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal
from torch.nn.functional import logsigmoid

from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.ncfr.alignment import Consensus, Slots, cosines
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.row_likelihood import used_slots
from pyro_shuffle.ops.buffet import log_any
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.values import evenly

_CLOSE = 0.9  # the cosine from which two factors count as the same, for stability
_DRAWS = 400  # that are aligned, of all the chains together
_FEWEST_DRAWS = 10  # of each chain
_ROWS = 2000  # over which the factors' moments are taken


class Loadings(NamedTuple):
    """The posterior means of K factors, in the order and with the signs of `Result.factors`.

    Here each factor is scaled to have standard deviation 1 where it is on.

    Attributes:
        response: (q, K): each factor's effect on each output, in that output's units.
        input: (K, d): each factor's slope on each input, in that input's units.
        usage: (K,): the share of rows that use each.
        stability: (K,): the share of draws that have a factor within a cosine of 0.9 of each.
        gate: (K, d): each input's effect on the log odds of using each factor; 0 for constant gates.
    """

    response: np.ndarray
    input: np.ndarray
    usage: np.ndarray
    stability: np.ndarray
    gate: np.ndarray


class Moments(NamedTuple):
    """What the draws imply over the fitted inputs, in standard units. Each field is (draws, slots, ...)."""

    slots: Slots
    slopes: np.ndarray
    gates: np.ndarray
    effects: np.ndarray  # the average slope of a factor's mean, through both its gate and its value
    spreads: np.ndarray  # a factor's standard deviation where it is on
    predictable: np.ndarray  # (draws, slots, slots): the covariance of the factors' means
    output_variances: np.ndarray  # (draws, q)
    sigma: np.ndarray  # (draws, q)


def chances(params: Parameters, x: Tensor, rows: int) -> Tensor:
    """(B, W, n): those of using each factor at the inputs `x`, given that one of `rows` such rows does use it."""
    log_odds = params.log_odds(x).nan_to_num(nan=-math.inf).expand(-1, -1, len(x))
    log_none = logsigmoid(-log_odds).mean(2) * rows
    log_some = log_any(log_odds + math.log(rows / len(x)), log_none)
    return torch.where(params.usage[..., None] > 0, (logsigmoid(log_odds) - log_some[..., None]).exp(), 0.0)


def moments(model: Reader, params: Parameters) -> Moments:
    """Over up to `_ROWS` evenly spaced inputs."""
    x = evenly(model.x[: model.num_inputs], _ROWS)
    on = chances(params, x, model.num_inputs)
    means = params.factor_means(x)
    expected = on * means
    centred = expected - expected.mean(2, keepdim=True)
    predictable = centred @ centred.mT / len(x)
    usage = on.mean(2)
    switching = expected * (1 - on)
    unpredictable = usage * params.factor_variance + (switching * means).mean(2)
    gates = params.gate_slopes if params.gated else torch.zeros_like(params.slopes)

    signal = params.linear_part(x).baddbmm(params.loadings.mT, expected).var(2, correction=0)
    noise = (unpredictable[..., None] * params.loadings.square()).sum(1) + params.sigma.square()
    slots = (params.loadings, usage, predictable + unpredictable.diag_embed())
    rest = (
        params.slopes,
        gates,
        usage[..., None] * params.slopes + switching.mean(2)[..., None] * gates,
        (means.var(2, correction=0) + params.factor_variance).sqrt(),
        predictable,
        signal + noise,
        params.sigma,
    )
    return Moments(Slots(*(part.cpu().numpy() for part in slots)), *(part.cpu().numpy() for part in rest))


def is_free_to_rotate(model: Reader) -> bool:
    """Whether the loadings' prior prefers no direction. A sparse one does, and so identifies even dense factors."""
    if model.has("loading_variance"):  # which only the built-in priors have
        return not model.has("loading_share")
    fn = model.target.run(model.target.first_point(0.5)).fns.get("loadings")
    prior = None if fn is None else cells(fn)
    return isinstance(prior, Normal) and not prior.loc.any() and bool((prior.scale == prior.scale[:1]).all())


def _stacked(parts: list[np.ndarray]) -> np.ndarray:
    """One after another, with empty slots added to those that have fewer than the rest."""
    shape = np.max([part.shape for part in parts], 0)
    padded = [np.pad(part, [(0, 0), *((0, more) for more in (shape - part.shape)[1:])]) for part in parts]
    return np.concatenate(padded)


def moments_at(model: Reader, points: Tensor) -> Moments:
    """Those of the shared `points` (draws, P)."""
    batches = points.split(model.at_once(min(model.num_inputs, _ROWS)))
    parts = [moments(model, used_slots(model.points.read_shared(batch))) for batch in batches]
    slots = Slots(*map(_stacked, map(list, zip(*(part.slots for part in parts), strict=True))))
    return Moments(slots, *map(_stacked, map(list, zip(*(part[1:] for part in parts), strict=True))))


@dataclass(frozen=True)
class Aligned:
    """K factors over some draws of each chain, in standard units, with the one that explains most first.

    Each factor's values have variance 1 over the rows. All is 0 in a draw that lacks the factor.
    """

    consensus: Consensus
    chains: int
    x_unit: np.ndarray  # (d,)
    y_unit: np.ndarray  # (q,)
    found: np.ndarray  # (draws, K), chain by chain
    loadings: np.ndarray  # (draws, K, q)
    slopes: np.ndarray  # (draws, K, d)
    gates: np.ndarray  # (draws, K, d)
    effects: np.ndarray  # (draws, K, d)
    usage: np.ndarray  # (draws, K)
    spreads: np.ndarray  # (draws, K): the standard deviation where a factor is on
    predictable: np.ndarray  # (draws, K): the share of a factor's variance that the inputs explain
    output_variances: np.ndarray  # (draws, q), as the model implies them
    total_explained: np.ndarray  # (draws, q): the share of those from all of a draw's factors, aligned or not

    @classmethod
    def of(cls, fit: Fit, counts: np.ndarray, varimax: bool = False) -> Aligned:
        """K is the median of the `counts` of factors in the draws."""
        chains = len(fit.estimate.points)
        by_chain = fit.estimate.predictors.unflatten(0, (chains, -1))
        points = torch.cat([evenly(own, max(_DRAWS // chains, _FEWEST_DRAWS)) for own in by_chain])
        with fit.isolated():
            model = Reader(fit.target)
            return cls.of_moments(model, moments_at(model, points), chains, counts, varimax)

    @classmethod
    def of_moments(
        cls, model: Reader, draws: Moments, chains: int, counts: np.ndarray, varimax: bool = False
    ) -> Aligned:
        """The same, from as many `draws` of each chain, one chain after another."""
        slots = draws.slots
        consensus = Consensus.of(slots, int(np.quantile(counts, 0.5, method="lower")), is_free_to_rotate(model))
        if varimax:
            consensus = consensus.by_varimax()
        explained = np.square(consensus.maps(slots).loadings @ slots.loadings) / draws.output_variances[:, None]
        consensus = consensus.take(np.argsort(-explained.mean((0, 2)), kind="stable"))
        maps = consensus.maps(slots)
        spreads = (np.abs(maps.values) @ draws.spreads[..., None])[..., 0]
        return cls(
            consensus=consensus,
            chains=chains,
            x_unit=model.x_unit.cpu().numpy(),
            y_unit=model.y_unit.cpu().numpy(),
            found=maps.found,
            loadings=maps.loadings @ slots.loadings,
            slopes=maps.values @ draws.slopes,
            gates=maps.shares @ draws.gates * ~consensus.rotated[:, None],
            effects=maps.values @ draws.effects,
            usage=(maps.shares @ slots.usage[..., None])[..., 0],
            spreads=np.where(consensus.rotated, maps.found, spreads),
            predictable=(maps.values @ draws.predictable * maps.values).sum(2),
            output_variances=draws.output_variances,
            total_explained=(slots.covariance @ slots.loadings * slots.loadings).sum(1) / draws.output_variances,
        )

    def mean(self, draws: np.ndarray) -> np.ndarray:
        """That of `draws` (draws, K, ...), over those that have each factor."""
        return (draws.sum(0).T / self.found.sum(0).clip(min=1)).T

    def quantiles(self, draws: np.ndarray, levels: list[float]) -> np.ndarray:
        """(levels, K, ...), over the same draws."""
        ends = np.zeros((len(levels), *draws.shape[1:]))
        for factor in np.flatnonzero(self.found.any(0)):
            ends[:, factor] = np.quantile(draws[self.found[:, factor], factor], levels, axis=0)
        return ends

    @property
    def explained(self) -> np.ndarray:
        """(K, q): the share of each output's variance that each factor gives."""
        return (np.square(self.loadings) / self.output_variances[:, None]).mean(0)

    @property
    def stability(self) -> np.ndarray:
        """(K,): the share of draws that have a factor close to each one's mean."""
        return _are_close(self.loadings, self.mean(self.loadings)).mean(0)

    @property
    def stability_within(self) -> np.ndarray:
        """(K,): the share of the draws with each factor in which it is close to its mean in their own chain."""
        by_chain = self._by_chain(self.loadings)
        return self.mean(_are_close(by_chain, by_chain.sum(1, keepdims=True)).reshape(self.found.shape))

    @property
    def stability_across(self) -> np.ndarray:
        """(K,): the mean cosine between two chains' mean loadings. It is 0 if either mostly lacks the factor."""
        if self.chains < 2:
            return np.full(self.found.shape[1], np.nan)
        has_it = self._by_chain(self.found).mean(1) >= 0.5
        means = (self._by_chain(self.loadings).sum(1) * has_it[..., None]).swapaxes(0, 1)
        first, second = np.triu_indices(self.chains, 1)
        return cosines(means, means)[:, first, second].mean(1)

    def _by_chain(self, draws: np.ndarray) -> np.ndarray:
        return draws.reshape(self.chains, len(draws) // self.chains, *draws.shape[1:])

    def means(self) -> Loadings:
        """In the data's units."""
        spreads = self.mean(self.spreads).clip(min=1e-300)[:, None]
        return Loadings(
            response=(self.mean(self.loadings) * spreads * self.y_unit).T,
            input=self.mean(self.slopes) / spreads / self.x_unit,
            usage=self.usage.mean(0),
            stability=self.stability,
            gate=self.mean(self.gates) / self.x_unit,
        )


def _are_close(draws: np.ndarray, means: np.ndarray) -> np.ndarray:
    return cosines(draws[..., None, :], means[..., None, :])[..., 0, 0] > _CLOSE
