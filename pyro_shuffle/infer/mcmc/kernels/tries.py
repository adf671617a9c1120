"""Several proposals at once for a few numbers, where a batch costs little more than one (Tjelmeland, 2004).

A centre is drawn about the present value, and the proposals about that centre, all with one Normal spread. Given the
centre, the present value and the proposals are exchangeable. So choosing one of them with a chance in proportion to
the density leaves that density invariant.

A standard deviation that may be near 0 has a long flat tail in its logarithm u. So it moves on the scale of its square
root, v = 2 exp(u / 2), where the density is p(u) du/dv = p(u) exp(-u / 2).
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from pyro_shuffle.ops.noise import normal, uniform

_FIRST_SPREAD = 0.1
_WIDEST = 2.0  # the spread is multiplied by up to this, or divided, at random


@dataclass
class Tries:
    """Part of a kernel's declared state."""

    covariance: Tensor  # (H, H)
    rooted: Tensor  # (H,): True for the logarithm of such a deviation
    count: int  # of proposals
    lessons: int = 0

    @classmethod
    def untrained(cls, like: Tensor, rooted: Tensor, count: int) -> Tries:
        return cls(_FIRST_SPREAD**2 * torch.eye(len(rooted), dtype=like.dtype, device=like.device), rooted, count)

    def propose(self, values: Tensor, generator: Generator) -> Tensor:
        """(chains, 1 + count, H), of which the first are the present `values` (chains, H)."""
        steps = normal(values[:, None].expand(-1, 1 + self.count, -1), generator)
        reach = (math.log(_WIDEST) * (2 * uniform(values[:, :1, None], generator) - 1)).exp()
        steps = reach * steps @ torch.linalg.cholesky_ex(self.covariance).L.T
        moved = self._walked(values)[:, None] + (steps - steps[:, :1])
        proposals = torch.where(self.rooted, 2 * (moved / 2).log(), moved)
        # One that went below 0 has no density. It gives way to a copy of the present value, which `choose` passes over.
        is_valid = proposals.isfinite().all(-1, keepdim=True)
        is_valid[:, 0] = False
        return torch.where(is_valid, proposals, values[:, None])

    def _walked(self, values: Tensor) -> Tensor:
        return torch.where(self.rooted, 2 * (values / 2).exp(), values)

    def choose(self, proposals: Tensor, log_prob: Tensor, learn: bool, generator: Generator) -> Tensor:
        """(chains,): each chain's choice, given the log density (chains, 1 + count) of its proposals."""
        is_copy = (proposals == proposals[:, :1]).all(-1)
        is_copy[:, 0] = False
        log_prob = log_prob - (proposals * self.rooted).sum(-1) / 2
        log_prob = log_prob.nan_to_num(-math.inf, -math.inf, -math.inf).masked_fill(is_copy, -math.inf)
        if learn:
            walked = self._walked(proposals)
            self._learn(walked - walked[:, :1], log_prob.softmax(1).nan_to_num(0.0).to(proposals.dtype))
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
