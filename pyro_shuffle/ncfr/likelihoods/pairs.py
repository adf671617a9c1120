"""Moves of outputs to other inputs under the likelihood itself. An output takes its factors and its offsets along.

The sweep's own moves take the working outputs along too. Those remember the direct term of the input that they were
drawn at, and where that term is large they would hold a wrong pair for ever.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Generator, Tensor
from torch.nn.functional import logsigmoid

from pyro_shuffle.distributions.phantoms import NO_PHANTOM
from pyro_shuffle.ncfr.likelihoods.cells import Cells, rows_at
from pyro_shuffle.ops.buffet import log_nonempty
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.ops.noise import accepted, uniform

_REFERENCE = 1024  # inputs over which the density of an output with no partner is averaged, to name its owner
_ENTRIES = 500_000  # that are held at once


def _log_densities(cells: Cells, x: Tensor, etas: list[Tensor]) -> Tensor:
    """(B, N): that of each row's output and factors if its input were `x`, less a term that is free of x."""
    params = cells.params
    on = params.factors != 0
    terms = (params.factors - params.factor_means(x)).square_().mul_(on).div_(-2 * params.factor_variance[..., None])
    if params.gated:
        log_odds = params.log_odds(x)
        terms += logsigmoid(torch.where(on, log_odds, -log_odds))
    return terms.sum(1) + sum(block.kernel(eta).sum(2) for block, eta in zip(cells.blocks, etas, strict=True))


def _log_ratios(cells: Cells, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Those at the inputs `x` against the present ones, and the predictors there."""
    etas = cells.predictors(x)
    present = _log_densities(cells, cells.x, [block.eta for block in cells.blocks])
    return _log_densities(cells, x, etas) - present, etas


def _take_predictors(cells: Cells, etas: list[Tensor], accept: Tensor) -> None:
    for block, eta in zip(cells.blocks, etas, strict=True):
        block.eta = torch.where(accept[..., None], eta, block.eta)


def swap_outputs(cells: Cells, groups: Groups, generator: Generator) -> None:
    """Pair each group's inputs at random, and offer each pair a swap. Phantoms stay with their input rows."""
    positions = torch.arange(groups.rows, device=cells.matching.device)
    other_rank = groups.ranks ^ 1
    has_partner = other_rank < groups.sizes[groups.of_position]
    others = torch.where(has_partner, positions - groups.ranks + other_rank, positions)
    inputs = groups.sort_inputs(uniform(cells.model.x, generator, groups.rows))
    partners = torch.empty_like(inputs).index_copy_(0, inputs, inputs[others])

    log_ratios, etas = _log_ratios(cells, cells.x[..., partners, :])
    accept = accepted(log_ratios + log_ratios[:, partners], generator)[:, positions.minimum(partners)]
    _take_predictors(cells, etas, accept)
    sources = torch.where(accept, partners, positions)
    for block in cells.blocks:
        block.map_rows(partial(rows_at, rows=sources))
    cells.matching = cells.matching.gather(1, sources)
    cells.params.factors = cells.params.factors.take_along_dim(sources[:, None], 2)


def move_phantoms(cells: Cells, logits: Tensor, generator: Generator) -> None:
    """Offer each pair to be true, or with the same chance to have a uniform phantom. It is false at log odds `logits`.

    Under gates, each factor's switches are divided by the chance A_k that it has some row. The rows' steps ignore that,
    so they stand or fall together by a last one with the ratio `Π_k A_k(old) / A_k(new)`.
    """
    model = cells.model
    params = cells.params
    coin, place = uniform(logits, generator, 2, *logits.shape)
    phantom = torch.where(coin < 0.5, NO_PHANTOM, (place * model.num_inputs).long())

    def log_prior(phantom: Tensor) -> Tensor:
        return logsigmoid(torch.where(phantom == NO_PHANTOM, -logits, logits))

    def log_divisor(phantom: Tensor) -> Tensor:
        return log_nonempty(params.log_odds(model.inputs_at(phantom)), params.usage > 0)

    log_ratios, etas = _log_ratios(cells, model.inputs_at(phantom))
    accept = accepted(log_ratios + log_prior(phantom) - log_prior(params.phantom), generator)
    if params.gated:
        log_ratio = log_divisor(params.phantom) - log_divisor(torch.where(accept, phantom, params.phantom))
        accept &= accepted(log_ratio, generator)[:, None]
    _take_predictors(cells, etas, accept)
    params.phantom = torch.where(accept, phantom, params.phantom)


def owner_log_ratios(cells: Cells, inputs: Tensor, table: Tensor, generator: Generator) -> Tensor:
    """In one chain of a linked table: `log(f / g)` for output `table[j, k]` and its factors, at input `inputs[k]`.

    g is the mean of f over the inputs, or over a random part of many. Any log rates are summed out.
    """
    model = cells.model
    count = model.num_inputs
    size = max(1, _ENTRIES // (len(model.y_unit) + cells.params.usage.shape[1]))

    def log_f(outputs: Tensor, x: Tensor) -> Tensor:
        blocks = [replace(block, noise=block.noise.given_predictor(), offsets=None) for block in cells.blocks]
        for block in blocks:
            block.map_rows(lambda values: values[:, outputs])
        some = replace(cells, params=replace(cells.params, factors=cells.params.factors[..., outputs]), blocks=blocks)
        return _log_densities(some, x, some.predictors(x))

    reference = model.x[torch.randperm(count, generator=generator, device=inputs.device)[:_REFERENCE], None]
    distinct, places = table.unique(return_inverse=True)
    totals = [log_f(distinct, part).logsumexp(0) for part in reference.split(max(1, size // len(distinct)))]
    log_g = torch.stack(totals).logsumexp(0) - math.log(len(reference))
    parts = zip(table.flatten().split(size), inputs.repeat(len(table)).split(size), strict=True)
    found = torch.cat([log_f(outputs, model.x[own])[0] for outputs, own in parts]).view(table.shape)
    return (found - log_g[places]).clamp(max=math.log(count))  # g has f as one term
