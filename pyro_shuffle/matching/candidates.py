"""Candidate sets for a model's current likelihood."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.grouped import checked_candidates
from pyro_shuffle.distributions.outputs import pair_log_prob
from pyro_shuffle.matching.families import natural
from pyro_shuffle.ops import candidates as ops
from pyro_shuffle.ops.candidates import ABSENT
from pyro_shuffle.ops.groups import invert


def sort_keys(fn: Distribution, rows: Rows) -> Tensor | None:
    """Numbers for the inputs whose order is that of the likeliest matching, if there are any."""
    outputs = rows.outputs
    if outputs is None or outputs.observed is not None or rows.real is not None or fn.event_shape:
        return None
    function = natural(fn)
    return None if function is None else function(fn, rows.scaling.y.mean)[0]


def candidate_log_probs(fn: Distribution, rows: Rows, table: Tensor) -> Tensor:
    """(M, G): each candidate's log weight, and -inf for an absent one.

    This is its log-likelihood, unless the group has both filler inputs and tied outputs.
    """
    log_probs = rows.groups.sum(torch.where(table == ABSENT, -torch.inf, pair_log_prob(fn, rows, table)))
    if rows.real is None:
        return log_probs
    return log_probs + ops.log_share(rows.groups, table, rows.real, log_probs.dtype)


class CandidateRule:
    """How a candidate set is made.

    `choice` is "adjacent" (the likeliest matching and its K - 1 adjacent swaps), a size M, an (M, N) table,
    or a function `(fn, data)` that returns one.
    """

    def __init__(self, choice: Any) -> None:
        self.size: int | None = None
        self._supplied: Callable[[Distribution, Data], Any] | None = None
        self.is_fixed = False
        if isinstance(choice, int | np.integer) and not isinstance(choice, bool) and choice >= 1:
            self.size = int(choice)
        elif callable(choice):
            self._supplied = choice
        elif isinstance(choice, Tensor | np.ndarray | list):
            self._supplied, self.is_fixed = lambda fn, data: choice, True
        elif not (isinstance(choice, str) and choice == "adjacent"):
            raise ValueError(
                f"candidates is {choice!r}. Give 'adjacent', a number of candidates, an (M, N) table of "
                "matchings, or a function (fn, data) that returns one."
            )

    def sorts(self, fn: Distribution, rows: Rows) -> bool:
        """Whether `build` only sorts, which needs no host and so can be compiled."""
        few = self.size is None or self.size <= rows.groups.most_distinct
        return self._supplied is None and few and sort_keys(fn, rows) is not None

    def describe(self, fn: Distribution, rows: Rows) -> str:
        if self._supplied is not None:
            return "the user's candidates"
        best = "the sorted matching" if self.sorts(fn, rows) else "the best assignment (by SciPy, on the host)"
        if self.size == 1:
            return best
        if self.size is None:
            return f"{best} and its {'adjacent' if self.sorts(fn, rows) else 'K - 1 best'} swaps"
        return f"{best} and swaps of it, up to {self.size} candidates"

    def build(self, fn: Distribution, rows: Rows) -> Tensor:
        """The (M, N) candidates under the likelihood `fn`."""
        if self._supplied is not None:
            table = checked_candidates(rows.groups, self._supplied(fn, Data.from_rows(rows)))
            values = rows.groups.ties[table]
            return ops.drop_repeats(rows.groups, table, values if rows.real is None else values * rows.real)
        return self._sorted(fn, rows) if self.sorts(fn, rows) else self._assigned(fn, rows)

    def around(self, matching: Tensor, fn: Distribution, rows: Rows) -> Tensor:
        """The first candidates: a starting matching and its adjacent swaps, unless the user supplies them."""
        if self._supplied is not None:
            return self.build(fn, rows)
        groups = rows.groups
        size = min(self.size or groups.most_distinct, groups.most_distinct)
        return ops.adjacent_swaps(groups, invert(matching)[groups.outputs], size)

    def _sorted(self, fn: Distribution, rows: Rows) -> Tensor:
        groups, keys = rows.groups, sort_keys(fn, rows)
        assert keys is not None
        order = groups.sort_inputs(keys)
        if self.size in (None, groups.most_distinct):
            return ops.adjacent_swaps(groups, order, groups.most_distinct)
        gains = ops.adjacent_gains(groups, order, lambda table: pair_log_prob(fn, rows, table))
        return ops.adjacent_swaps(groups, order, self.size or 1, -gains)

    def _assigned(self, fn: Distribution, rows: Rows) -> Tensor:
        groups = rows.groups
        size = self.size or groups.largest
        groups.check_table(size)
        pairs = pair_log_prob(fn, rows, groups.all_pairs()).detach().double()
        table = groups.inputs.new_full((size, groups.rows), ABSENT)
        for width, block in groups.blocks.items():
            ties = groups.ties[block.outputs]
            places = torch.arange(width, device=ties.device).expand_as(ties)
            if rows.real is not None:  # fillers come last in their group, and are interchangeable
                places = places.minimum(rows.real[block.inputs].sum(1, keepdim=True))
            logits = block.logits(pairs)
            # Impossible pairs stay finite here, so that the caller can name a group with no possible matching.
            floor = logits.nan_to_num(0.0, 0.0, 0.0).abs().amax((1, 2), keepdim=True) * -4 * width - 1e3
            logits = torch.where(logits.isfinite(), logits, floor)
            found = ops.search(logits, places, ties - ties[:, :1], self.size or width)
            outputs = block.outputs[:, None].expand_as(found).gather(-1, found.clamp(min=0))
            table[: found.shape[1], block.inputs] = outputs.masked_fill(found == ABSENT, ABSENT).transpose(0, 1)
        return table
