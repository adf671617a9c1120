"""Metropolis-Hastings moves of the factors and the weights under the likelihood itself, proposed by Newton's method.

The working outputs can be several times as precise as the data, and then hold the sweep near where it was. These
moves do not see them. Each expands the cells' log densities to second order, at the state that it leaves.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import softplus

from pyro_shuffle.ncfr.likelihoods.cells import Block, Cells
from pyro_shuffle.ops.buffet import slab_posterior
from pyro_shuffle.ops.noise import accepted, bulk_normal, normal, uniform

_SLOTS = 8  # whose loadings move at once
_INPUTS = 4  # whose direct weights move with them


class _Quadratic(NamedTuple):
    """A row's log-likelihood as a function of one factor's value z, taken as `information z − precision z² / 2`."""

    information: Tensor
    precision: Tensor

    def at(self, values: Tensor) -> Tensor:
        return (self.information - self.precision * values / 2) * values


def move_factors(cells: Cells, slots: Sequence[int], generator: Generator) -> None:
    """Each of `slots` in turn, all rows at once. A draw that leaves a factor with no row is rejected.

    The proposal is the prior times exp(Q), for the quadratic Q at the present value z, over its total Z. With Q' and Z'
    those at the proposed z', and ℓ the row's log-likelihood, the log acceptance ratio is

        ℓ(z') − ℓ(z) + (Q'(z) − log Z') − (Q(z') − log Z)
    """
    params = cells.params
    sparse = cells.model.sparse
    means = params.factor_means(cells.x)
    log_odds = params.log_odds(cells.x)
    in_units = params.loadings[:, list(slots)] * cells.model.y_unit
    loadings = [in_units[..., block.places] for block in cells.blocks]

    def along_factors(etas: list[Tensor]) -> tuple[Tensor, ...]:
        """Each row's ℓ (B, 1, N), and its slope and curvature along each of the factors."""
        parts = []
        for block, own, eta in zip(cells.blocks, loadings, etas, strict=True):
            value, slope, curvature = block.expansion(eta)
            parts.append((value.sum(2)[:, None], own @ slope.mT, own.square() @ curvature.mT))
        return tuple(sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True))

    def moved(turn: int, change: Tensor) -> list[Tensor]:
        return [
            block.eta.addcmul(change, own[:, turn, None]) for block, own in zip(cells.blocks, loadings, strict=True)
        ]

    current = along_factors([block.eta for block in cells.blocks])
    for turn, k in enumerate(slots):
        old = params.factors[:, k]
        variance = params.factor_variance[:, k, None]
        forward = _Quadratic(current[1][:, turn] + current[2][:, turn] * old, current[2][:, turn])
        centre, precision, log_total = slab_posterior(*forward, means[:, k], variance)
        new = centre + bulk_normal(centre, generator) * precision.rsqrt()
        if sparse:
            new = new * (uniform(new, generator) < (log_odds[:, k] + log_total).sigmoid())

        proposed = along_factors(moved(turn, (new - old)[..., None]))
        backward = _Quadratic(proposed[1][:, turn] + proposed[2][:, turn] * new, proposed[2][:, turn])
        _, _, log_total_back = slab_posterior(*backward, means[:, k], variance)
        if sparse:
            log_total, log_total_back = (
                softplus(log_odds[:, k] + one, threshold=40) for one in (log_total, log_total_back)
            )
        log_ratio = (
            (proposed[0] - current[0])[:, 0] + (backward.at(old) - log_total_back) - (forward.at(new) - log_total)
        )
        accept = accepted(log_ratio, generator)
        accept &= (torch.where(accept, new, old) != 0).any(1, keepdim=True)

        etas = moved(turn, torch.where(accept, new - old, 0.0)[..., None])
        for block, eta in zip(cells.blocks, etas, strict=True):
            block.eta = eta
        params.factors[:, k] = torch.where(accept, new, old)
        current = tuple(torch.where(accept[:, None], *pair) for pair in zip(proposed, current, strict=True))


def move_weights(cells: Cells, slots: Sequence[int], generator: Generator) -> None:
    """Each output's baseline, its loadings on the first few `slots`, and its direct weights on a few inputs."""
    model = cells.model
    params = cells.params
    chains, _, rows = params.factors.shape
    # Each part is (B, q, n) weights, their prior variances, and their (B, n, N) design.
    parts = {}
    slots = list(slots[:_SLOTS])
    inputs = torch.randperm(len(model.x_unit), generator=generator, device=model.x.device)[:_INPUTS]
    if "baseline" in model.updated:
        variance = params.alpha.new_full((), model.mean_variance("baseline"))
        parts["baseline"] = params.baseline[..., None], variance, params.factors.new_ones(chains, 1, rows)
    if "loadings" in model.updated and slots:
        variances = params.loading_prior.draw_variances(params.loadings, generator)
        parts["loadings"] = params.loadings[:, slots].mT, variances[:, slots].mT, params.factors[:, slots]
    if "direct" in model.updated:
        design = cells.x[..., inputs].mT.expand(chains, -1, -1)
        parts["direct"] = params.direct[..., inputs], params.direct_variance[:, None, None], design
    if not parts:
        return
    weights = torch.cat([values for values, _, _ in parts.values()], 2)
    variances = torch.cat([variance.expand_as(values) for values, variance, _ in parts.values()], 2)
    regression = _Regression(torch.cat([design for _, _, design in parts.values()], 1))
    for block in cells.blocks:
        own = block.places
        weights[:, own] = regression.move(block, model.y_unit[own], weights[:, own], variances[:, own], generator)

    moved = dict(zip(parts, weights.split([design.shape[1] for _, _, design in parts.values()], 2), strict=True))
    if "baseline" in moved:
        params.baseline = moved["baseline"][..., 0]
    if "loadings" in moved:
        params.loadings[:, slots] = moved["loadings"].mT
    if "direct" in moved:
        params.direct = params.direct.index_copy(2, inputs, moved["direct"])


class _Regression:
    """A generalised linear model for each output, on one `design` (B, n, N)."""

    def __init__(self, design: Tensor) -> None:
        self._design = design
        self._products = (design[:, :, None] * design[:, None]).flatten(1, 2)

    def _expand(
        self, block: Block, unit: Tensor, eta: Tensor, weights: Tensor, variances: Tensor
    ) -> tuple[Tensor, ...]:
        """The log posterior, the Cholesky factor R of its curvature, and R⁻¹ times its gradient."""
        value, slope, curvature = block.expansion(eta)
        size = weights.shape[2]
        precision = ((self._products @ curvature) * unit.square()).mT.unflatten(2, (size, size))
        root = torch.linalg.cholesky_ex(precision + variances.reciprocal().diag_embed()).L
        gradient = ((self._design @ slope) * unit).mT - weights / variances
        whitened = torch.linalg.solve_triangular(root, gradient[..., None], upper=False)
        return value.sum(1) - (weights.square() / variances).sum(2) / 2, root, whitened

    def move(self, block: Block, unit: Tensor, weights: Tensor, variances: Tensor, generator: Generator) -> Tensor:
        """Propose `weights + H⁻¹ g + Normal(0, H⁻¹)`, for the gradient g and the curvature H. Gives the new weights."""
        log_old, root, whitened = self._expand(block, unit, block.eta, weights, variances)
        noise = normal(whitened, generator)
        step = torch.linalg.solve_triangular(root.mT, whitened + noise, upper=True)
        eta = block.eta + (step[..., 0] @ self._design).mT * unit
        log_new, back_root, back_whitened = self._expand(block, unit, eta, weights + step[..., 0], variances)
        back_noise = back_root.mT @ step + back_whitened
        log_proposals = (noise.square() - back_noise.square()).sum((2, 3)) / 2
        log_proposals += (back_root.diagonal(0, 2, 3) / root.diagonal(0, 2, 3)).log().sum(2)
        accept = accepted(log_new - log_old + log_proposals, generator)
        block.eta = torch.where(accept[:, None], eta, block.eta)
        return torch.where(accept[..., None], weights + step[..., 0], weights)
