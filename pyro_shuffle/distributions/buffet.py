"""The Indian buffet process (Griffiths and Ghahramani, 2011), in a fixed number of slots."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Transform, biject_to, transform_to
from torch.distributions.constraints import Constraint
from torch.distributions.utils import broadcast_all

from pyro_shuffle.distributions.spiked import Spiked, Switches
from pyro_shuffle.ops.buffet import draw_new_usage, harmonic, log_intensity, log_placements, log_used
from pyro_shuffle.ops.noise import gumbel, uniform


def _require_size(name: str, size: Any, least: int) -> None:
    if not isinstance(size, Integral) or size < least:
        raise ValueError(f"{name} is {size!r}. Give a whole number of 1 or more.")


class _Buffet(TorchDistribution):
    arg_constraints = {"alpha": constraints.positive, "concentration": constraints.positive}

    def __init__(
        self,
        alpha: Tensor | float,
        rows: int,
        slots: int,
        concentration: Tensor | float = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        _require_size("rows", rows, least=0)  # a view of the data may have no rows
        _require_size("slots", slots, least=1)
        self.alpha, self.concentration = broadcast_all(alpha, concentration)
        self.rows = int(rows)
        self.slots = int(slots)
        event = (self.rows, self.slots)[-self.support.event_dim :]
        super().__init__(self.alpha.shape, torch.Size(event), validate_args)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> _Buffet:
        return type(self)(self.alpha.expand(batch_shape), self.rows, self.slots, self.concentration, False)

    @property
    def expected_features(self) -> Tensor:
        """The mean of the Poisson number of features, before the cap."""
        return self.alpha * harmonic(self.rows, self.concentration)

    def _draw_usage(self, sample_shape: tuple[int, ...]) -> Tensor:
        """A Poisson number of rates, cut off at the cap, in random slots."""
        shape = (*sample_shape, *self.batch_shape)
        like = self.alpha.detach()
        counts = torch.arange(self.slots + 1, dtype=like.dtype, device=like.device)
        logits = counts * self.expected_features.detach().log()[..., None] - (counts + 1).lgamma()
        count = (logits + gumbel(like, None, *shape, self.slots + 1)).argmax(-1, keepdim=True)
        filled = uniform(like, None, *shape, self.slots).argsort(-1) < count
        return filled * draw_new_usage(self.rows, self.concentration.detach()[..., None].expand(filled.shape), None)


class IndianBuffet(_Buffet):
    """A binary (rows, slots) matrix: which of an unbounded set of features each row uses.

    A row uses Poisson(`alpha`) features. Those that any row uses fill random slots, and the other columns are zero.
    With K of them, of which the k-th has m_k users among N rows, the probability is
    `(αβ)^K exp(-αH) (slots - K)! / slots! · Π_k B(m_k, N - m_k + β)`, where `H = Σ_{i<N} β / (β + i)`.
    That sums to the probability that K fits in the slots, on which `sample` conditions. Allow enough of them.

    Under `ps.fit`, a site `name` with this distribution gains a site `name_usage`: each feature's rate, or 0 for an
    empty slot. New rows use the features at those rates.

    Args:
        alpha: the mean number of features in a row.
        rows: N. For one row for each input, pass `len(data)`.
        slots: the most features that there can be.
        concentration: β of the two-parameter buffet. Above 1 the rows share less, so that there are more features.
    """

    support = constraints.independent(constraints.boolean, 2)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return Switches(self._draw_usage(sample_shape), self.rows, nonempty=True).sample()

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        counts = value.to(self.alpha.dtype).sum(-2)
        beta = self.concentration[..., None]
        used = (counts > 0).to(counts.dtype)
        each = counts.clamp(min=1).lgamma() + (self.rows - counts + beta).lgamma() - (self.rows + beta).lgamma()
        each = each + (self.alpha[..., None] * beta).log()
        return (used * each).sum(-1) + log_placements(used.sum(-1), self.slots) - self.expected_features


class BuffetUsage(_Buffet):
    """The rate of each feature of an `IndianBuffet`, or 0 for an empty slot. `Switches` then gives the matrix.

    With K rates π_k, the density is `exp(-αH) (slots - K)! / slots! · Π_k λ(π_k) (1 - (1 - π_k)^N)`, where
    `λ(π) = αβ (1 - π)^(β - 1) / π`.
    """

    support = constraints.independent(Spiked(), 1)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self._draw_usage(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        used = (value > 0).to(value.dtype)
        safe = torch.where(value > 0, value, 0.5)  # any rate keeps an empty slot's unused term finite
        each = log_intensity(safe, self.alpha[..., None], self.concentration[..., None]) + log_used(safe, self.rows)
        return (used * each).sum(-1) + log_placements(used.sum(-1), self.slots) - self.expected_features


class _Falling(Constraint):
    """Vectors that fall from below 1 to above 0."""

    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return (value.diff() <= 0).all(-1) & (value[..., 0] <= 1) & (value[..., -1] > 0)


class _BreakSticks(Transform):
    """`y_k = Π_{j ≤ k} sigmoid(x_j)`."""

    domain = constraints.real_vector
    codomain = _Falling()
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        return torch.nn.functional.logsigmoid(x).cumsum(-1).exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.nn.functional.pad(y, (1, 0), value=1.0).log().diff().exp().logit(torch.finfo(y.dtype).eps)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (torch.nn.functional.logsigmoid(x).cumsum(-1) + torch.nn.functional.logsigmoid(-x)).sum(-1)


for _registry in (biject_to, transform_to):
    _registry.register(_Falling, lambda constraint: _BreakSticks())


class StickBreakingBuffet(TorchDistribution):
    """The rates of a buffet's `slots` commonest features, in falling order (Teh, Görür and Ghahramani, 2007).

    Each is the one before times a Beta(`alpha`, 1) draw, and rows use the features independently at those rates. The
    distribution is continuous and has `rsample`, so HMC and autoguides take it. The features that it leaves out
    number `alpha * (alpha / (1 + alpha)) ** slots` in a row, on average.

    Args:
        alpha: the mean number of features in a row.
        slots: the number of features that are kept.
    """

    arg_constraints = {"alpha": constraints.positive}
    support = _Falling()
    has_rsample = True

    def __init__(self, alpha: Tensor | float, slots: int, validate_args: bool | None = None) -> None:
        _require_size("slots", slots, least=1)
        (self.alpha,) = broadcast_all(alpha)
        self.slots = int(slots)
        super().__init__(self.alpha.shape, torch.Size([slots]), validate_args)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> StickBreakingBuffet:
        return StickBreakingBuffet(self.alpha.expand(batch_shape), self.slots, False)

    @property
    def mean(self) -> Tensor:
        return (self.alpha / (1 + self.alpha))[..., None] ** torch.arange(1, self.slots + 1, device=self.alpha.device)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        logs = torch.log1p(-uniform(self.alpha, None, *self.shape(torch.Size(sample_shape)))) / self.alpha[..., None]
        return logs.cumsum(-1).exp().clamp(min=torch.finfo(logs.dtype).tiny)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return self.slots * self.alpha.log() + self.alpha * value[..., -1].log() - value.log().sum(-1)
