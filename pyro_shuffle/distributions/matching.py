"""A distribution over the one-to-one matchings of K rows to K columns."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.utils import lazy_property

from pyro_shuffle.compat import copy_validation
from pyro_shuffle.errors import FitWarning
from pyro_shuffle.ops import permanent
from pyro_shuffle.ops.assignment import best_matching, is_feasible
from pyro_shuffle.ops.bethe import bethe_log_permanent_and_marginals
from pyro_shuffle.ops.permanent import MAX_EXACT

_BETHE_ITERATIONS = 200
_SWEEPS_PER_ROW = 30  # how often, on average, an approximate draw tries each pair of rows


class _Permutation(constraints.Constraint):
    """Vectors that hold each of 0, ..., K - 1 once."""

    is_discrete = True
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return (value.sort(-1).values == torch.arange(value.shape[-1], device=value.device)).all(-1)


class _LogWeights(constraints.Constraint):
    """Matrices with no NaN or +inf. Unlike ``constraints.independent``, this takes an empty batch."""

    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return (value < math.inf).flatten(-2).all(-1)


permutation = _Permutation()


class Matching(TorchDistribution):
    """A random one-to-one matching of K rows to K columns.

    A value is a long tensor (..., K), in which ``value[..., a]`` is the column matched to row ``a``::

        log_prob(value) = sum_a logits[..., a, value[..., a]] - log permanent(exp(logits))

    Up to K = 20 everything is exact, at a cost of K 2^K, whatever ``approximate`` says. ``mode`` is exact at
    any size. The support is not declared enumerable, because NUTS would then sum over all K! values unasked.

    Args:
        logits: (..., K, K), the log weight of each pair; -inf forbids a pair. A tensor, array or nested list.
        approximate: allow K > 20, with a ``FitWarning``. The normaliser and the marginals are then Bethe's,
            and a draw ends a finite chain of Metropolis swaps from the mode. That chain can stay too near
            the mode, and cannot reach a matching that forbidden pairs cut off from it.
        validate_args: whether to reject NaN and +inf in ``logits``, and non-permutations in ``log_prob``.

    Example:
        >>> matching = ps.distributions.Matching(torch.tensor([[2.0, 0.0], [0.0, 1.0]]))
        >>> matching.sample(), matching.marginals
    """

    arg_constraints = {"logits": _LogWeights()}
    support = permutation
    has_enumerate_support = False

    def __init__(self, logits: Any, *, approximate: bool = False, validate_args: bool | None = None) -> None:
        if not isinstance(logits, Tensor):
            logits = torch.tensor(logits.copy() if isinstance(logits, np.ndarray) else logits)
        size = permanent.check_square(logits)
        self.logits: Tensor = logits if logits.is_floating_point() else logits.to(torch.get_default_dtype())
        self.approximate = approximate
        validate = self._validate_args if validate_args is None else validate_args
        if validate and not _are_log_weights(self.logits):
            raise ValueError("logits holds NaN or +inf. Use finite values, and -inf to forbid a pair.")
        super().__init__(logits.shape[:-2], logits.shape[-1:], validate_args=False)  # not a second pass
        self._validate_args: bool = validate
        if approximate and not self.is_exact:
            warnings.warn(
                f"Matching is approximate at K = {size} (the exact limit is {MAX_EXACT}): it uses the Bethe "
                "normaliser and marginals, and draws by Metropolis swaps from the mode.",
                FitWarning,
                stacklevel=3,  # past Pyro's metaclass
            )

    def expand(self, batch_shape: Sequence[int], _instance: "Matching | None" = None) -> "Matching":
        new = self._get_checked_instance(Matching, _instance)
        new.logits = self.logits.expand(*batch_shape, -1, -1)
        new.approximate = self.approximate
        super(Matching, new).__init__(new.logits.shape[:-2], self.event_shape, validate_args=False)
        copy_validation(self, new)
        return new

    @property
    def is_exact(self) -> bool:
        """Whether K is small enough for the normaliser, the marginals and the draws to be exact."""
        return self.event_shape[0] <= MAX_EXACT

    @lazy_property
    def mode(self) -> Tensor:
        """The likeliest matching, (..., K). Found on the host."""
        return best_matching(self.logits)

    @lazy_property
    def log_partition_function(self) -> Tensor:
        """The log permanent of ``exp(logits)``, (...); -inf if no matching is feasible.

        Its gradient is ``marginals``. Bethe's value is low by up to ``K log(2) / 2``, and has no second
        derivative here.
        """
        return self._sums[0].to(self.logits.dtype)

    @lazy_property
    def marginals(self) -> Tensor:
        """The probability that row ``a`` is matched to column ``b``, (..., K, K). Differentiable if exact."""
        return self._sums[1].to(self.logits.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log probability of each matching. Without validation, a non-permutation gets -inf."""
        value = torch.as_tensor(value, device=self.logits.device)
        if value.shape[-1:] != self.event_shape:
            raise ValueError(f"value must have shape (..., {self.event_shape[0]}), not {tuple(value.shape)}.")
        if self._validate_args:
            self._validate_sample(value)
        valid = permutation.check(value)
        score = _chosen(self.logits, torch.where(valid[..., None], value, 0).long()).double().sum(-1)
        possible = valid & (score != -math.inf)
        return torch.where(possible, score - self._sums[0], -math.inf).to(self.logits.dtype)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Independent draws, long `(*sample_shape, ..., K)`. Infeasible logits raise ``ValueError``."""
        if not self.is_exact:
            self._require_approximate()
            return _swap_chain(self.logits.detach(), self.mode.expand(*sample_shape, *self.mode.shape))
        draws = permanent.sample_matchings(self.logits, sample_shape)
        if not (_chosen(self.logits, draws).isfinite().all() & _are_log_weights(self.logits)):
            best_matching(self.logits)  # raises, and names the matrix at fault
        return draws

    @lazy_property
    def _sums(self) -> tuple[Tensor, Tensor]:
        # In float64, since log_prob is a small difference between this and a score that may be large.
        logits = self.logits.double()
        if self.is_exact:
            return permanent.differentiable(logits)
        self._require_approximate()
        log_z, probs = bethe_log_permanent_and_marginals(logits, _BETHE_ITERATIONS)
        infeasible = ~is_feasible(self.logits)
        log_z = log_z.masked_fill(infeasible, -math.inf)
        probs = probs.masked_fill(infeasible[..., None, None], 0.0)
        finite = logits.nan_to_num(neginf=0.0)
        return log_z + (probs * (finite - finite.detach())).sum((-2, -1)), probs

    def _require_approximate(self) -> None:
        if not self.approximate:
            raise ValueError(
                f"Matching is exact only up to K = {MAX_EXACT}, and logits has K = {self.event_shape[0]}. "
                "Pass approximate=True to use an approximation, or use .mode, which is exact at any size."
            )


def _are_log_weights(logits: Tensor) -> Tensor | bool:
    """Whether there is no NaN or +inf. The maximum, which keeps NaN, is the quickest way to tell."""
    return logits.numel() == 0 or logits.detach().max() < math.inf


def _row_starts(logits: Tensor) -> Tensor:
    """Where each row begins in the flattened logits, (..., K)."""
    return torch.arange(0, logits.numel(), logits.shape[-1], device=logits.device).reshape(logits.shape[:-1])


def _chosen(logits: Tensor, value: Tensor) -> Tensor:
    """``logits[..., a, value[..., a]]``, with the batch dimensions broadcast."""
    return logits.reshape(-1)[_row_starts(logits) + value]


def _swap_chain(logits: Tensor, start: Tensor) -> Tensor:
    """Run one chain from each start. A sweep pairs the rows at random and offers each pair a swap."""
    size = logits.shape[-1]
    device = logits.device
    flat = logits.double().reshape(-1)
    half = size // 2
    starts = _row_starts(logits).expand(start.shape)
    value = start.clone(memory_format=torch.contiguous_format)
    for _ in range(_SWEEPS_PER_ROW * size):
        rows = torch.rand(value.shape, device=device).argsort(-1)[..., : 2 * half]
        at = starts.gather(-1, rows)
        held = value.gather(-1, rows)
        offered = held.roll(half, -1)
        gain = flat[at + offered] - flat[at + held]
        # Barker's rule: accepting every tie would fix the parity of the result when logits are equal.
        probability = (gain[..., :half] + gain[..., half:]).sigmoid()
        accept = (torch.rand_like(probability) < probability).tile(2)
        value.scatter_(-1, rows, torch.where(accept, offered, held))
    return value
