"""The private names of torch and Pyro that this package uses. A new release of either is most likely to break these."""

from __future__ import annotations

import torch
from torch import Tensor


def is_batched(tensor: Tensor) -> bool:
    """Whether `tensor` stands for a batch under `torch.vmap`, so that its value cannot be read."""
    return torch._C._functorch.is_batchedtensor(tensor)
