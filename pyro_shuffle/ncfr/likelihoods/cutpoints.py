"""Moves of the cutpoints of binary and ordinal outputs, with their latent values summed out.

Given those values, a cutpoint could move only as far as the nearest of them.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from pyro_shuffle.ncfr.likelihoods.cells import Block, Cells
from pyro_shuffle.ops.noise import accepted, normal, uniform
from pyro_shuffle.ops.sums import scatter_add

_WIDTH = "category_width"


class _Moves:
    """Each move changes the widths of a block's inner categories, and its predictors."""

    def __init__(self, cells: Cells, block: Block) -> None:
        self.cells = cells
        self.block = block
        self.scores = cells.columns.scores[block.likelihood]
        self.has_widths = len(self.scores.widths) > 0
        self.log_prob = block.log_prob()

    def widths(self) -> Tensor:
        """(B, m, L − 2)."""
        return self.scores.table(self.cells.sites[_WIDTH])

    def _sites(self, widths: Tensor | None) -> dict[str, Tensor]:
        return self.cells.sites if widths is None else self.cells.sites | {_WIDTH: self.scores.flat(widths)}

    def log_prob_at(self, widths: Tensor | None, eta: Tensor) -> Tensor:
        noise = self.cells.noise(self.block.likelihood, self._sites(widths))
        return replace(self.block, noise=noise, eta=eta).log_prob()

    def log_prior_ratios(self, widths: Tensor) -> Tensor:
        """(B, m, L − 2): those of the widths' logarithms, and 0 in the padding."""
        ratios = self.cells.log_prior_ratio(_WIDTH, self.scores.flat(widths))
        return torch.where(self.scores.inner, self.scores.table(ratios), 0.0)

    def take(self, widths: Tensor | None, eta: Tensor) -> None:
        self.cells.sites = self._sites(widths)
        self.block.noise = self.cells.noise(self.block.likelihood, self.cells.sites)
        self.block.eta = eta

    def shift(self, parity: int, generator: Generator) -> None:
        """A random-walk step of every other cutpoint. No category has two of those, so each is accepted by itself.

        The first cutpoint stays at 0, so its step is taken from the baseline and from all the others instead.
        """
        block = self.block
        model = self.cells.model
        params = self.cells.params
        cuts = self.scores.values.shape[1] - 1
        numbers = torch.arange(cuts, device=block.eta.device)
        if self.has_widths and _WIDTH not in model.noise_sites:  # even the first one's step would change a width
            return
        moves = pad(self.scores.inner, (1, 0), value="baseline" in model.updated)
        moves = moves & (numbers % 2 == parity)
        like = block.eta[:, 0, :, None].expand(-1, -1, cuts)
        sizes = self.scores.counts
        steps = moves * normal(like, generator) * 4 ** (1.5 * uniform(like, generator) - 0.5)
        steps = steps * (sizes[:, :-1] + sizes[:, 1:]).rsqrt()

        old_widths = self.widths() if self.has_widths else None
        widths = None if old_widths is None else old_widths + steps.diff()
        log_prob = self.log_prob_at(widths, block.eta - steps[:, None, :, 0])
        by_category = scatter_add(
            like.new_zeros(*like.shape[:2], cuts + 1), 2, block.y.mT, (log_prob - self.log_prob).mT
        )
        if widths is not None and old_widths is not None:  # the step is one of the widths, and not of their logarithms
            jacobians = torch.where(self.scores.inner, (old_widths / widths).log(), 0.0)
            by_category += pad(self.log_prior_ratios(widths) + jacobians, (1, 1))
        log_ratio = by_category[..., :-1] + by_category[..., 1:]
        baseline = params.baseline[:, block.places]
        if "baseline" in model.updated:
            change = baseline.square() - (baseline - steps[..., 0]).square()
            log_ratio[..., 0] += change / (2 * model.mean_variance("baseline"))

        accept = moves & accepted(log_ratio, generator)
        steps = steps * accept
        self.take(None if old_widths is None else old_widths + steps.diff(), block.eta - steps[:, None, :, 0])
        params.baseline = params.baseline.index_copy(1, block.places, baseline - steps[..., 0])
        changed = (pad(accept, (1, 0)) | pad(accept, (0, 1))).gather(2, block.y.mT).mT
        self.log_prob = torch.where(changed, log_prob, self.log_prob)

    def stretch(self, generator: Generator) -> None:
        """Multiply a column's predictors and cutpoints by γ, which is to divide its noise by γ. It must come last.

        The step of log γ is symmetric, so the ratio is that of the densities times γ for each weight.
        """
        block = self.block
        model = self.cells.model
        params = self.cells.params
        has_direct = model.has("direct")
        needed = {"loadings", "baseline"}
        if has_direct:
            needed.add("direct")
        if self.has_widths:
            needed.add(_WIDTH)
        if not needed <= model.updated | model.noise_sites:
            return
        baseline = params.baseline[:, block.places]
        direct = params.direct[:, block.places]
        used = params.usage > 0
        weights = 1 + used.sum(1, keepdim=True) + has_direct * direct.shape[2]
        log_scale = normal(baseline, generator) * 4 ** uniform(baseline, generator) / (model.num_rows + weights).sqrt()
        centre = self.cells.columns.moments.mean[block.places]  # in a unit of 1

        def scaled(scale: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
            loadings = params.loadings[..., block.places] * torch.where(used[..., None], scale[:, None], 1.0)
            widths = self.widths() * scale[..., None] if self.has_widths else None
            return params.loadings.index_copy(2, block.places, loadings), (baseline + centre) * scale - centre, widths

        scale = log_scale.exp()
        loadings, new_baseline, widths = scaled(scale)
        log_ratio = (self.log_prob_at(widths, block.eta * scale[:, None]) - self.log_prob).sum(1) + weights * log_scale
        prior = params.loading_prior
        log_ratio += (prior.log_prob(loadings) - prior.log_prob(params.loadings)).sum(1)[:, block.places]
        log_ratio += (baseline.square() - new_baseline.square()) / (2 * model.mean_variance("baseline"))
        log_ratio += (1 - scale.square()) * direct.square().sum(2) / (2 * params.direct_variance[:, None])
        if widths is not None:
            log_ratio += self.log_prior_ratios(widths).sum(2)

        scale = torch.where(accepted(log_ratio, generator), scale, 1.0)
        params.loadings, new_baseline, widths = scaled(scale)
        params.baseline = params.baseline.index_copy(1, block.places, new_baseline)
        params.direct = params.direct.index_copy(1, block.places, direct * scale[..., None])
        self.take(widths, block.eta * scale[:, None])


def move_cutpoints(cells: Cells, block: Block, generator: Generator) -> None:
    moves = _Moves(cells, block)
    for parity in range(1 + moves.has_widths):
        moves.shift(parity, generator)
    moves.stretch(generator)
