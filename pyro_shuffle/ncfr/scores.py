"""Each input row's values of the aligned factors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.phantoms import NO_PHANTOM
from pyro_shuffle.infer.estimate import Chains
from pyro_shuffle.ncfr.aligned import Aligned, chances, moments
from pyro_shuffle.ncfr.alignment import NEARLY_ALL
from pyro_shuffle.ncfr.likelihoods.step import Likelihoods
from pyro_shuffle.ncfr.moves.columns import Observations, draw_columns
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.row_likelihood import with_factors
from pyro_shuffle.ops.buffet import spiked_variance
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.values import evenly
from pyro_shuffle.program.density import State

_MOST_DRAWS = 400  # of every row's factors
_FEWEST_DRAWS = 40
_ENTRIES = 50_000_000  # of those draws, beyond which there are fewer
_FROM_A_GUIDE = 20  # draws of the shared sites


class Scores(NamedTuple):
    """Each (N, K). In a draw that lacks a factor, no row uses it."""

    mean: np.ndarray
    sd: np.ndarray  # NaN for a point estimate
    chance: np.ndarray  # of using the factor


def row_scores(fit: Fit, aligned: Aligned) -> Scores:
    """From the whole states that were kept. Where those are few, Gibbs passes over the factors add more draws."""
    rows = fit.rows.num_inputs
    count = len(aligned.consensus.loadings)
    wanted = int(np.clip(_ENTRIES // (rows * max(count, 1)), _FEWEST_DRAWS, _MOST_DRAWS))
    is_centred = torch.from_numpy(aligned.mean(aligned.usage) >= NEARLY_ALL)  # nothing fixes their level
    draws = 0
    with fit.isolated():
        model = Reader(fit.target)
        generator = fit.generator()
        sums = model.x.new_zeros(3, count, rows)
        for normal, params, matching, passes in _states(fit, model, wanted, generator):
            maps = aligned.consensus.maps(moments(model, params).slots)
            to_values = torch.from_numpy(maps.values).to(sums)
            shares = torch.from_numpy(maps.shares).to(sums)
            for done in range(passes):
                if done:
                    _redraw(normal, params, matching, generator)
                values, variances, on = (part[..., :rows] for part in _of_inputs(model, params))
                scores = to_values @ values
                scores -= scores.mean(2, keepdim=True) * is_centred.to(sums)[:, None]
                squares = scores.square() + to_values.square() @ variances
                sums += torch.stack([scores.sum(0), squares.sum(0), (shares @ on).sum(0)])
                draws += len(scores)
    mean, square, chance = (sums / draws).mT.cpu().numpy()
    sd = np.full_like(mean, np.nan) if fit.is_mode else np.sqrt((square - mean**2).clip(min=0))
    return Scores(mean, sd, chance.clip(0, 1))


def _states(
    fit: Fit, model: Reader, wanted: int, generator: Generator
) -> Iterator[tuple[Reader, Parameters, Tensor, int]]:
    """Batches: the model with Normal outputs, states without their empty slots, matchings, and draws from each."""
    estimate = fit.estimate
    size = model.at_once(model.num_rows)
    if not fit.is_mode and not isinstance(estimate, Chains):  # a guide keeps no states, and its rows are paired
        points = evenly(estimate.predictors, _FROM_A_GUIDE)
        matching = estimate.states.matching[:1]
        y = model.y_or_nan[:, matching[0]]
        for part in points.split(size):
            params = with_factors(model.points.read_shared(part), model.x, y, model.sparse, generator)
            yield model, params, matching.expand(len(part), -1), wanted // len(points)
        return

    chains = len(estimate.points)
    places = torch.arange(len(estimate.states.point), device=model.x.device)
    if len(places) % chains == 0:  # every chain has the same share
        places = evenly(places.view(-1, chains), max(wanted // chains, 1)).flatten()
    passes = 1 if fit.is_mode else max(wanted // len(places), 1)  # a mode holds the factors' posterior means
    for part in places.split(size):
        params = model.points.read(estimate.states.point[part]).trimmed()
        params.factors = params.factors.contiguous()
        state = State(estimate.states.point[part], estimate.states.matching[part])
        normal = model if model.columns is None else Likelihoods(model).as_normal(state, params, generator)
        yield normal, params, state.matching, passes


def _redraw(model: Reader, params: Parameters, matching: Tensor, generator: Generator) -> None:
    seen = model.with_phantoms(params.phantom)
    y, observed = seen.outputs(params, matching, generator)
    is_buffet = model.sparse and model.target.sites["usage"].spiked
    draw_columns(params, Observations.of(params, seen.x, y, observed), model.sparse, generator, nonempty=is_buffet)


def _of_inputs(model: Reader, params: Parameters) -> tuple[Tensor, Tensor, Tensor]:
    """The factors' means, variances and chances of being on, each (B, W, N), given this state.

    The factors of a false pair are somebody else's, so its input has only what its features predict.
    """
    on = (params.factors != 0).double()
    if not params.phantom.numel():
        return params.factors, torch.zeros_like(on), on
    is_false = (params.phantom != NO_PHANTOM)[:, None]
    prior = chances(params, model.x, model.num_rows)
    means = params.factor_means(model.x)
    variances = spiked_variance(prior, means, params.factor_variance[..., None])
    return torch.where(is_false, prior * means, params.factors), variances * is_false, torch.where(is_false, prior, on)
