"""Random tensors with the dtype and device of another, and by default its shape."""

import torch
from torch import Generator, Tensor

from pyro_shuffle.compat import standard_gamma


def uniform(like: Tensor, generator: Generator | None, *shape: int) -> Tensor:
    return torch.rand(shape or like.shape, generator=generator, dtype=like.dtype, device=like.device)


def normal(like: Tensor, generator: Generator | None, *shape: int) -> Tensor:
    return torch.randn(shape or like.shape, generator=generator, dtype=like.dtype, device=like.device)


def gumbel(like: Tensor, generator: Generator | None, *shape: int) -> Tensor:
    return -(-uniform(like, generator, *shape).clamp(min=1e-30).log()).log()


def draw_category(logits: Tensor, generator: Generator) -> Tensor:
    """An index along the last dimension, with chances in proportion to exp(`logits`)."""
    return (logits + gumbel(logits, generator)).argmax(-1)


def accepted(log_ratio: Tensor, generator: Generator) -> Tensor:
    """The Metropolis-Hastings decisions. A ratio that is NaN is rejected."""
    return uniform(log_ratio, generator).log() < log_ratio


def gamma(concentration: Tensor, generator: Generator | None) -> Tensor:
    return standard_gamma(concentration, generator)


def beta(first: Tensor, second: Tensor, generator: Generator | None) -> Tensor:
    draws = gamma(torch.stack(torch.broadcast_tensors(first, second)), generator)
    return draws[0] / draws.sum(0)


def bulk_normal(like: Tensor, generator: Generator | None, *shape: int) -> Tensor:
    """Normal draws of float32 resolution, which a CPU makes several times as fast. They are for large arrays."""
    return torch.randn(shape or like.shape, generator=generator, dtype=torch.float32, device=like.device).to(like.dtype)
