"""Gibbs draws, with the missing cells summed out, of what the draws in those cells would hold fast.

The rest of the sweep takes those draws as data. Whatever mainly they inform can then move only by about sigma in a
sweep: the switch of a factor that loads on one output, in a row that lacks that output; or the loading of a rare factor
on an output that its rows lack. Each move here picks such a part by a rule that does not depend on that part's value.
"""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.ncfr.moves.regressions import direct_prior, loadings_root
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.buffet import slab_posterior
from pyro_shuffle.ops.noise import bulk_normal, normal, uniform

_ROUNDS = 2  # of each move
_MOST_LEVERAGE = 0.99
_TINY = 1e-12


class _Cells:
    """The observed cells by input row, and the first `count` slots, which hold every chain's factors."""

    def __init__(self, model: Reader, params: Parameters, matching: Tensor, count: int) -> None:
        assert model.missing is not None
        self.model = model
        self.params = params
        self.slots = params.first(count)
        self.missing = model.by_input(model.missing, matching)
        self.weights = ~self.missing / params.sigma.square()[..., None]  # (B, q, N): each cell's precision, or 0
        self.residuals = model.by_input(model.y, matching) - params.linear_part(model.x) - self.slots.factor_part()

    def draw_factors(self, generator: Generator) -> None:
        """Each row draws the switch and value of one factor, of which its missing cells would say much.

        A factor that would be left with no row keeps its old values. Different factors are drawn by different rows.
        """
        slots = self.slots
        means = slots.factor_means(self.model.x)
        variances = slots.factor_variance[..., None].expand_as(means)
        observed = slots.loadings.square() @ self.weights
        whole = slots.whitened_loadings().square().sum(2, keepdim=True)
        used = slots.usage[..., None] > 0
        holds = (whole - observed).clamp(min=_TINY) / (observed + 1 / (variances + means.square())) * used
        log_odds = slots.log_odds(self.model.x).expand_as(means)
        for _ in range(_ROUNDS):
            chosen = _choose(holds, 1, generator)
            pulls = slots.loadings @ (self.weights * self.residuals)
            parts = (slots.factors, means, variances, observed, log_odds, pulls)
            old, mean, variance, from_cells, prior_odds, pull = (part.gather(1, chosen) for part in parts)
            centre, precision, evidence = slab_posterior(pull + from_cells * old, from_cells, mean, variance)
            new = centre + bulk_normal(centre, generator) * precision.rsqrt()
            if self.model.sparse:
                new = new * (uniform(new, generator) < (prior_odds + evidence).sigmoid())
            proposed = slots.factors.scatter(1, chosen, new)
            proposed = torch.where(used & proposed.any(2, keepdim=True), proposed, slots.factors)
            self.residuals -= slots.loadings.mT @ (proposed - slots.factors)
            slots.factors.copy_(proposed)

    def draw_weights(self, generator: Generator) -> None:
        """Each output picks a missing cell of high leverage, and moves along the line that most changes that cell.

        The line is the fit of its loadings and direct term to an output that is 1 in that cell and 0 elsewhere.
        """
        model = self.model
        params = self.params
        slots = self.slots
        factors = slots.factors
        vectors = model.basis.vectors.expand(len(factors), -1, -1)
        noise = params.sigma.square()[..., None]
        prior = direct_prior(model, params)
        absorbed = prior / (prior + noise)
        inverse_prior = torch.where(prior > 0, 1 / prior, 0.0)
        variances = slots.loading_prior.draw_variances(slots.loadings, generator).mT
        coordinates = model.basis.project(factors)
        gram = factors @ factors.mT
        root = loadings_root(gram, coordinates, absorbed, noise, variances)

        squares = factors.square()
        leverages = absorbed @ vectors.square().mT + (1 / (squares.sum(2)[:, None] + noise / variances)) @ squares
        odds = leverages / (1 - leverages.clamp(max=_MOST_LEVERAGE))
        for _ in range(_ROUNDS):
            rows = _choose(odds * self.missing, 2, generator)
            at_rows = vectors.take_along_dim(rows, 1)
            information = (factors.mT.take_along_dim(rows, 1) - (absorbed * at_rows) @ coordinates.mT) / noise
            # On a GPU, `cholesky_solve` would wait for the host.
            whitened = torch.linalg.solve_triangular(root, information[..., None], upper=False)
            of_loadings = torch.linalg.solve_triangular(root.mT, whitened, upper=True)[..., 0]
            of_loadings = of_loadings * ("loadings" in model.updated)
            of_direct = absorbed * (at_rows - of_loadings @ coordinates)
            of_cells = of_loadings @ factors + of_direct @ vectors.mT

            # The log posterior along the line is a parabola, to which the cells and the two priors each add.
            terms = (
                (of_cells, self.weights, self.residuals),
                (of_loadings, 1 / variances, -slots.loadings.mT),
                (of_direct, inverse_prior, -model.basis.coordinates(params.direct, params.baseline)),
            )
            precision = pull = torch.zeros_like(noise)
            for line, weights, gap in terms:
                precision = precision + (line.square() * weights).sum(2, keepdim=True)
                pull = pull + (line * weights * gap).sum(2, keepdim=True)
            steps = (pull + precision.sqrt() * normal(pull, generator)) / precision
            steps = torch.where(precision > 0, steps, 0.0)

            self.residuals -= steps * of_cells
            slots.loadings += (steps * of_loadings).mT
            direct, baseline = model.basis.weights(steps * of_direct, None, None)
            params.direct = params.direct + direct
            params.baseline = params.baseline + baseline


def _choose(weights: Tensor, dim: int, generator: Generator) -> Tensor:
    """One place along `dim`, in proportion to `weights`. If they are all 0, it is the last."""
    totals = weights.cumsum(dim)
    whole = totals.narrow(dim, -1, 1)
    return (totals <= whole * uniform(whole, generator)).sum(dim, keepdim=True).clamp(max=weights.shape[dim] - 1)


def draw_given_observed(model: Reader, params: Parameters, matching: Tensor, count: int, generator: Generator) -> None:
    """Both moves. Every chain's factors must lie in its first `count` slots, and the missing cells be drawn next."""
    cells = _Cells(model, params, matching, max(count, 1))
    cells.draw_factors(generator)
    cells.draw_weights(generator)
