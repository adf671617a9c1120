"""Several proposals at once for a few numbers, where a batch costs little more than one (Tjelmeland, 2004).

A centre is drawn about the present value, and the proposals about that centre, all with one Normal spread. Given the
centre, the present value and the proposals are exchangeable. So choosing one of them with a chance in proportion to
the density leaves that density invariant.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from pyro_shuffle.ops.noise import normal, uniform

_WIDEST = 2.0  # the spread is multiplied by up to this, or divided, at random


@dataclass
class Tries:
    """Part of a kernel's declared state."""

    covariance: Tensor  # (H, H)
    count: int  # of proposals
    lessons: int = 0

    @classmethod
    def untrained(cls, like: Tensor, size: int, spread: float, count: int) -> Tries:
        return cls(spread**2 * torch.eye(size, dtype=like.dtype, device=like.device), count)

    def propose(self, values: Tensor, generator: Generator) -> Tensor:
        """(chains, 1 + count, H), of which the first are the present `values` (chains, H)."""
        steps = normal(values[:, None].expand(-1, 1 + self.count, -1), generator)
        reach = (math.log(_WIDEST) * (2 * uniform(values[:, :1, None], generator) - 1)).exp()
        steps = reach * steps @ torch.linalg.cholesky_ex(self.covariance).L.T
        return values[:, None] + (steps - steps[:, :1])

    def choose(self, proposals: Tensor, log_prob: Tensor, learn: bool, generator: Generator) -> Tensor:
        """(chains,): each chain's choice, given the log density (chains, 1 + count) of its proposals."""
        log_prob = log_prob.nan_to_num(-math.inf, -math.inf, -math.inf)
        if learn:
            self._learn(proposals - proposals[:, :1], log_prob.softmax(1).nan_to_num(0.0).to(proposals.dtype))
        gumbel = -(-uniform(log_prob, generator).log()).log()
        return (log_prob + gumbel).argmax(1)

    def _learn(self, jumps: Tensor, chances: Tensor) -> None:
        """Follow the jumps. They are twice as variable as a spread that is too narrow, and vanish if it is too wide."""
        expected = torch.einsum("ck,cka,ckb->ab", chances, jumps, jumps) / len(jumps)
        expected = expected.lerp(expected.diagonal().diag(), 0.2)
        self.lessons += 1
        gain = 0.9 if self.count > 4 else 1.5  # with few proposals, a chain often stays put
        self.covariance = self.covariance.lerp(gain * expected, max(0.3 * 0.97**self.lessons, 0.03))


def chosen(values: Tensor, choice: Tensor) -> Tensor:
    """Each chain's `choice` among `values` (chains, 1 + count, ...)."""
    return values[torch.arange(len(choice), device=choice.device), choice]
