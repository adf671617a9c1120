"""Arithmetic of the two-parameter Indian buffet, whose features' rates form a Poisson process on (0, 1)."""

import torch
from torch import Generator, Tensor
from torch.nn.functional import logsigmoid

from pyro_shuffle.ops.noise import beta, uniform


def harmonic(rows: int, concentration: Tensor) -> Tensor:
    """The expected number of features that `rows` rows use, over alpha. It is H_N at a concentration of 1."""
    return concentration * ((concentration + rows).digamma() - concentration.digamma())


def log_intensity(usage: Tensor, alpha: Tensor, concentration: Tensor) -> Tensor:
    """The log rate of that process at `usage`."""
    return (alpha * concentration / usage).log() + torch.special.xlog1py(concentration - 1, -usage)


def log_any(odds: Tensor, log_none: Tensor) -> Tensor:
    """The log probability that some row uses a feature, from their log `odds` (..., N) and that of none doing so.

    Under a steep gate it can be too small to tell from the second.
    """
    return torch.where(log_none < -1e-12, (-torch.expm1(log_none.clamp(max=-1e-12))).log(), odds.logsumexp(-1))


def draw_some(odds: Tensor, generator: Generator | None) -> Tensor:
    """Switches with log `odds` (..., N), given that some row's is on. None is on if all their odds are 0."""
    off = logsigmoid(-odds)
    reached = (off.cumsum(-1) - off + logsigmoid(odds)).softmax(-1).cumsum(-1)  # by the first user
    past = (reached > uniform(reached[..., -1:], generator) * reached[..., -1:]).cumsum(-1)
    return (past == 1) | ((past > 1) & (uniform(odds, generator) < odds.sigmoid()))


def log_used(usage: Tensor, rows: int) -> Tensor:
    """The log probability that at least one of `rows` uses each feature, or 0 for an empty slot."""
    return (-torch.expm1(rows * torch.log1p(-torch.where(usage > 0, usage, 1.0)))).log()


def gate_gain(variance: Tensor) -> Tensor:
    """By how much to multiply a rate's log odds, for it to stay about the mean rate once they vary by `variance`."""
    return (1 + 0.39 * variance).sqrt()


def log_placements(count: Tensor, slots: int) -> Tensor:
    """Minus the log of the number of ways to put `count` distinct features into slots."""
    return (slots + 1 - count).lgamma() - torch.full_like(count, slots + 1).lgamma()


def draw_usage(counts: Tensor, rows: int, concentration: Tensor, generator: Generator | None) -> Tensor:
    """Each feature's rate given how many rows use it, or 0 if none does."""
    return torch.where(counts > 0, inside(beta(counts.clamp(min=1), rows - counts + concentration, generator)), 0.0)


def draw_new_usage(rows: int, concentration: Tensor, generator: Generator | None) -> Tensor:
    """The rate of a feature that some row uses, drawn from the prior, for each entry of `concentration`."""
    # Row i + 1 is its first user with weight 1 / (concentration + i). Bisect the cumulative weight.
    wanted = uniform(concentration, generator) * harmonic(rows, concentration) / concentration
    low, high = torch.zeros_like(wanted), torch.full_like(wanted, rows)
    wanted = wanted + concentration.digamma()
    for _ in range(rows.bit_length()):
        middle = ((low + high) / 2).floor()
        below = (concentration + middle).digamma() <= wanted
        low, high = torch.where(below, middle, low), torch.where(below, high, middle)
    return inside(beta(torch.ones_like(low), concentration + low, generator))


def inside(usage: Tensor) -> Tensor:
    """Keep a rate off the ends of (0, 1), even once it is rounded to float32."""
    return usage.clamp(1e-30, 1 - 2.0**-23)
