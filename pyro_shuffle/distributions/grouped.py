"""Distributions over the matching of a whole data set.

A value is one (..., N) vector that gives each input's output, and `log_prob` is (..., G), one term for each
group. So the value's last dimension runs over rows where the batch's runs over groups.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from pyro_shuffle.compat import set_batch_shape
from pyro_shuffle.data import Data
from pyro_shuffle.ops.candidates import ABSENT, drop_repeats
from pyro_shuffle.ops.groups import Groups


class GroupedDistribution(TorchDistribution):
    """A distribution whose last batch dimension runs over the groups of a data set."""

    arg_constraints: dict[str, Any] = {}

    def __init__(self, groups: Groups, lead: tuple[int, ...] = (), event: tuple[int, ...] = ()) -> None:
        self._groups = groups
        super().__init__(torch.Size((*lead, groups.count)), torch.Size(event), validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> GroupedDistribution:
        if np.broadcast_shapes(self.batch_shape, batch_shape) != tuple(batch_shape):
            raise ValueError(f"Cannot expand a batch of {tuple(self.batch_shape)} to {tuple(batch_shape)}.")
        expanded = copy.copy(self)
        set_batch_shape(expanded, batch_shape)
        return expanded

    def _rows_shape(self, sample_shape: tuple[int, ...]) -> torch.Size:
        return torch.Size((*sample_shape, *self.batch_shape[:-1], self._groups.rows))

    def _per_group(self, log_prob: Tensor) -> Tensor:
        return log_prob.expand(np.broadcast_shapes(log_prob.shape, self.batch_shape))


class CandidateMatchings(GroupedDistribution):
    """Each group picks one of M candidate matchings, independently of the other groups.

    Args:
        data: the data whose inputs and outputs are matched.
        candidates: (M, N) integers; `candidates[m, k]` is the output of input k under candidate m. A group
            with fewer than M candidates holds -1 in its spare rows. A repeated candidate is dropped.
        logits: (M, G) log weights, up to a constant for each group. Equal by default.

    `enumerate_support` gives the M rows, so that `TraceEnum_ELBO` sums over the candidates exactly.
    """

    support = constraints.nonnegative_integer
    has_enumerate_support = True

    def __init__(self, data: Data, candidates: Any, logits: Tensor | None = None) -> None:
        groups = data.rows.groups
        self.candidates = checked_candidates(groups, candidates)
        present = self.candidates[:, groups.inputs[groups.starts]] != ABSENT
        logits = data.x.new_zeros(present.shape) if logits is None else logits
        if logits.shape != present.shape:
            raise ValueError(f"logits has shape {tuple(logits.shape)}; expected (M, G) = {tuple(present.shape)}.")
        self.logits = logits.masked_fill(~present, -torch.inf).log_softmax(0)
        super().__init__(groups)

    @property
    def probs(self) -> Tensor:
        """(M, G): the probability of each candidate, which EM calls its responsibility."""
        return self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return self._select(self.logits.argmax(0))

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        choice = torch.distributions.Categorical(logits=self.logits.T)
        return self._select(choice.sample(self._rows_shape(sample_shape)[:-1]))

    def log_prob(self, value: Tensor) -> Tensor:
        equal = self._groups.sum((value[..., None, :] != self.candidates).long()) == 0
        return self._per_group(torch.where(equal, self.logits, -torch.inf).max(-2).values)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        values = self.candidates.reshape(-1, *(1,) * (len(self.batch_shape) - 1), self._groups.rows)
        return values.expand(self._rows_shape((len(values),))) if expand else values

    def _select(self, choice: Tensor) -> Tensor:
        rows = torch.arange(self._groups.rows, device=choice.device)
        return self.candidates[choice[..., self._groups.of_input], rows]


def checked_candidates(groups: Groups, candidates: Any) -> Tensor:
    """A user's table of candidates as an (M, N) tensor with no repeats."""
    table = torch.as_tensor(candidates, device=groups.sizes.device)
    if table.dim() != 2 or table.shape[1] != groups.rows or table.is_floating_point() or not len(table):
        raise ValueError(
            f"candidates must be integers of shape (M, {groups.rows}), where row m gives each input's output, "
            f"not {table.dtype} of shape {tuple(table.shape)}."
        )
    table = table.long()
    valid = groups.is_matching(table)
    absent = groups.sum((table != ABSENT).long()) == 0
    absent[0] = False
    if not (valid | absent).all():
        row, group = (~(valid | absent)).nonzero()[0].tolist()
        raise ValueError(
            f"candidates[{row}] does not match the inputs of group {group} one to one with its outputs. Use "
            "row numbers of y; after the first row, -1 throughout a group marks an unused candidate."
        )
    return drop_repeats(groups, table)
