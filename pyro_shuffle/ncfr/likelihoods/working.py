"""Draws of the working outputs, which are Normal about the predictors with one deviation for each column."""

from __future__ import annotations

import torch
from torch import Generator, Tensor
from torch.nn.functional import softplus

from pyro_shuffle.distributions.noises import Counts, StudentNoise, Thresholds, normal_cdf
from pyro_shuffle.ncfr.likelihoods.cells import Block, Cells
from pyro_shuffle.ncfr.likelihoods.noise_sites import draw_sigma
from pyro_shuffle.ops.noise import accepted, bulk_normal, gamma, uniform

_LOGISTIC_SCALE = 0.6  # at which a logistic distribution is most like the standard Normal


def draw_working_outputs(cells: Cells, block: Block, generator: Generator) -> tuple[Tensor, Tensor]:
    """The outputs (B, N, m), which mean nothing in a missing cell, and their deviations (B, 1, m)."""
    if isinstance(block.noise, StudentNoise):
        return _student(cells, block, block.noise, generator)
    if isinstance(block.noise, Thresholds):
        return block.eta + _truncated_normal(*block.noise.bounds(block.eta, block.y), generator), block.noise.sigma
    if block.offsets is not None:
        return block.eta + block.offsets, block.noise.sigma
    draw_sigma(cells, block, (block.y - block.eta).square(), generator)
    return block.y, block.noise.sigma


def _student(cells: Cells, block: Block, noise: StudentNoise, generator: Generator) -> tuple[Tensor, Tensor]:
    """A residual r is Normal(0, σ² / w), and given it `w ~ Gamma((ν + 1) / 2, (ν + r² / σ²) / 2)`.

    With c the largest w in its column, r is the sum of a Normal(0, σ² / c) and an independent remainder. Given r, that
    first part is `Normal(r w / c, (1 − w / c) σ² / c)`.
    """
    residuals = block.y - block.eta
    squares = residuals.square()
    halves = gamma(((noise.df + 1) / 2).expand_as(squares), generator)
    weights = block.masked(2 * halves / (noise.df + squares / noise.sigma.square()))
    draw_sigma(cells, block, weights * squares, generator)
    largest = weights.amax(1, keepdim=True).clamp(min=1e-6)
    sigma = block.noise.sigma * largest.rsqrt()
    shares = weights / largest
    return block.eta + shares * residuals + (1 - shares).sqrt() * sigma * bulk_normal(shares, generator), sigma


def _truncated_normal(lower: Tensor, upper: Tensor, generator: Generator) -> Tensor:
    """By the inverse of the distribution function, in the tail where that keeps its digits."""
    low = lower.minimum(-upper)
    high = upper.minimum(-lower)
    drawn = torch.special.ndtri(
        normal_cdf(low).lerp(normal_cdf(high), uniform(low, generator)).clamp(1e-300, 1 - 1e-16)
    )
    drawn = drawn.clamp(low, high)
    return torch.where(low == lower, drawn, -drawn)


def draw_log_rates(block: Block, generator: Generator) -> None:
    """A Metropolis-Hastings step for each, from a logistic distribution about its mode, whose tails are the heavier."""
    noise = block.noise
    assert isinstance(noise, Counts) and block.offsets is not None
    precision = noise.sigma.square().reciprocal()
    mode, curvature = noise.laplace(block.eta, block.y)
    scale = _LOGISTIC_SCALE * (curvature + precision).rsqrt()

    def log_weight(log_rate: Tensor) -> Tensor:
        """The log of the posterior over the proposal."""
        standard = ((log_rate - mode) / scale).abs()
        log_posterior = noise.kernel(log_rate, block.y) - (log_rate - block.eta).square() * (precision / 2)
        return log_posterior + standard + 2 * softplus(-standard)

    old = block.eta + block.offsets
    new = mode + scale * uniform(mode, generator).logit()
    accept = accepted(log_weight(new) - log_weight(old), generator)
    block.offsets = block.masked(torch.where(accept, new, old) - block.eta)


def restart_outputs(block: Block) -> tuple[Tensor, Tensor]:
    """Outputs for a restart, and their deviations: the predictors plus Pearson's residuals, on the predictors' scale.

    The working outputs would show a factor that the fit lacks only faintly.
    """
    _, slope, curvature = block.noise.given_predictor().expansion(block.eta, block.y)
    counts = block.counts()[:, None].clamp(min=1)
    sigma = (block.masked(curvature).sum(1, keepdim=True) / counts).clamp(min=1e-6).rsqrt()
    residuals = block.masked(slope * curvature.clamp(min=1e-6).rsqrt())
    spread = (residuals.square().sum(1, keepdim=True) / counts).sqrt().clamp(min=1e-6)
    return block.eta + residuals * (sigma / spread), sigma
