"""Random tensors with the dtype and device of another, and by default its shape."""

import torch
from torch import Generator, Tensor


def uniform(like: Tensor, generator: Generator, *shape: int) -> Tensor:
    return torch.rand(shape or like.shape, generator=generator, dtype=like.dtype, device=like.device)


def normal(like: Tensor, generator: Generator, *shape: int) -> Tensor:
    return torch.randn(shape or like.shape, generator=generator, dtype=like.dtype, device=like.device)


def gumbel(like: Tensor, generator: Generator, *shape: int) -> Tensor:
    return -(-uniform(like, generator, *shape).clamp(min=1e-30).log()).log()
