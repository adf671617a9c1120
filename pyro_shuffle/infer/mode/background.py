"""The background density of false pairs, for a likelihood that is not a plain density of the outputs' values.

It is the model's own likelihood, averaged over some inputs: `g(y) = mean_m f(y | x_m, θ)`. Whatever f makes of an
output, be it a density, the chance of outliving a censored time or the mass of a zero, g makes the same of it, so their
ratio has no units. θ is chosen once, before the fit, to make g fit the outputs. That needs no matching.
A built-in family may know the outputs' marginal distribution outright, as that of categories is their frequencies.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from pyro_shuffle.data.rows import Outputs
from pyro_shuffle.distributions.family import FamilyDistribution
from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.infer.mode.m_step import MStep
from pyro_shuffle.matching.starts import group_mean_matchings
from pyro_shuffle.program.isolation import isolated, own_stream
from pyro_shuffle.program.target import Run, Target

INPUTS = 256
"""The most inputs over which the likelihood is averaged."""

_ENTRIES = 2_000_000  # cells of pairs that are scored at a time
_FEWEST_OUTPUTS = 500  # that θ is fitted to, however wide they are
_HELD_OUT = 5  # one output in so many
_ROUNDS = 8
_ITERATIONS = 8  # of L-BFGS in a round
_OVERFIT = 2.0  # a fall in the held-out outputs' log density that ends the search
_CONVERGED = 0.05  # a gain in log density that does too
_SEED = 0  # the background belongs to the model and the data, whatever the seed of the fit


def with_background(target: Target) -> Target:
    """The target with a background density on its likelihood's own measure. That is itself, if it already has one."""
    rows = target.rows
    if rows.outputs is None or rows.outputs.background is None:
        return target
    with isolated(rows, _SEED):
        some = target.sample()[0]
        start = some.first_point(0.0)
        run = some.run(start)
        if not run.pairs.needs_averaged_background:
            return target
        fn = of_true_pairs(run.fn)
        if isinstance(fn, FamilyDistribution) and (known := fn.marginal_log_prob(rows.outputs.values)) is not None:
            return _with(target, known if rows.outputs.observed is None else known * ~_is_missing(rows.outputs))
        average = _Average(target)
        point = average.fitted(*_first_guess(target, start[target.shared_indices]))
        everyone = torch.arange(len(rows), device=point.device)
        background = torch.cat([average.log_density(point, part) for part in everyone.split(average.at_once)])
    # An output that the model rules out at every input can still be a stranger's.
    finite = background.isfinite()
    lowest = background[finite].min() if finite.any() else 0.0
    return _with(target, torch.where(finite, background, lowest))


def _with(target: Target, background: Tensor) -> Target:
    rows = target.rows
    assert rows.outputs is not None
    return replace(target, rows=replace(rows, outputs=rows.outputs._replace(background=background.to(rows.x.dtype))))


def _is_missing(outputs: Outputs) -> Tensor:
    assert outputs.observed is not None
    return ~outputs.observed.reshape(len(outputs.values), -1).any(1)


def _run(target: Target, point: Tensor) -> Run:
    """Per-row sites are drawn from their priors, with the same noise each time."""
    has_gradient = torch.is_grad_enabled()
    with isolated(target.rows, _SEED), torch.set_grad_enabled(has_gradient):
        return target.run(point)


def _total(log_densities: Tensor) -> Tensor:
    return torch.where(log_densities.isfinite(), log_densities, 0.0).sum()


class _Search(MStep):
    """Maximises `objective(point, table, barrier)` over the continuous sites. The discrete ones stay as they start."""

    def __init__(self, target: Target, objective: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        super().__init__(target, use_priors=False)
        self.compiled.refusal = "so short a search would not repay a graph"
        self._objective = objective
        continuous = target.indices(target.continuous)
        self._is_free = continuous.new_zeros(sum(target.sizes), dtype=torch.bool).index_fill(0, continuous, True)

    def _loss(self, point: Tensor, table: Tensor, weights: Tensor, barrier: Tensor) -> tuple[Tensor]:
        point = torch.where(self._is_free, point, point.detach())
        return (-self._objective(point, table, barrier) / table.shape[-1],)


def _first_guess(target: Target, start: Tensor) -> tuple[Tensor, Tensor | None]:
    """The mode given a first matching, which finds the slopes' signs; and axes that whiten the sites there."""
    some, inputs = target.sample()
    shared = some.for_new_rows()

    def objective(point: Tensor, matching: Tensor, barrier: Tensor) -> Tensor:
        run = _run(shared, point)
        return _total(run.pairs.if_true(matching)) + run.mode_prior + barrier * run.log_jacobian

    matching = group_mean_matchings(target.rows, 1, own_stream(target.rows, _SEED))[0, inputs]
    search = _Search(shared, objective)
    point = search.solve(start, matching, torch.ones_like(matching))
    return point, search.axes


class _Average:
    """The likelihood averaged over some inputs that are spread through the data."""

    def __init__(self, target: Target) -> None:
        rows = target.rows
        assert rows.y is not None
        inputs = _some(INPUTS, rows.num_inputs, rows.x.device)
        self._target = replace(target.for_new_rows(), rows=rows.take(inputs), is_large=False)
        self.at_once = max(_ENTRIES // (len(inputs) * rows.y[0].numel()), _FEWEST_OUTPUTS)  # outputs

    def log_density(self, point: Tensor, outputs: Tensor) -> Tensor:
        count = len(self._target.rows)
        log_likelihoods = _run(self._target, point).pairs.if_true(outputs[:, None].expand(-1, count))
        return log_likelihoods.logsumexp(1) - math.log(count)

    def fitted(self, point: Tensor, axes: Tensor | None) -> Tensor:
        """The point that fits the outputs best, short of fitting their noise, which would raise the rate."""
        outputs = _some(self.at_once, self._target.rows.num_outputs, point.device)
        is_held_out = torch.arange(len(outputs), device=point.device) % _HELD_OUT == _HELD_OUT - 1
        held_out = outputs[is_held_out]
        training = outputs[~is_held_out]
        search = _Search(self._target, lambda at, table, barrier: _total(self.log_density(at, table)))
        search.use_curvature = False
        search.axes = axes
        best = _total(self.log_density(point, held_out))
        for _ in range(_ROUNDS):
            moved, gain = search.improve(point, training, torch.ones_like(training), _ITERATIONS)
            score = _total(self.log_density(moved, held_out))
            if score < best - _OVERFIT:
                break
            point = moved
            best = best.maximum(score)
            if gain * len(training) / len(self._target.rows) < _CONVERGED:  # `improve` counts the view's rows
                break
        return point


def _some(count: int, among: int, device: torch.device) -> Tensor:
    """Up to `count` row numbers, in an order that has nothing to do with the rows' own."""
    return torch.randperm(among, generator=torch.Generator().manual_seed(_SEED), device="cpu")[:count].to(device)
