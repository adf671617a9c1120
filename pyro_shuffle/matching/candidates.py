"""Small sets of likely matchings, under the current scores of the pairs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.grouped import checked_candidates
from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.matching.exact import Matrices
from pyro_shuffle.ops import candidates as ops
from pyro_shuffle.ops.candidates import ABSENT
from pyro_shuffle.ops.groups import invert


def sort_keys(scores: PairScores) -> Tensor | None:
    """Numbers for the inputs whose order is that of the likeliest matching, if there are any."""
    product = None if scores.has_gaps else scores.as_product()
    return None if product is None else product.slopes


def candidate_log_probs(scores: PairScores, table: Tensor) -> Tensor:
    """(M, G): each candidate's log weight, and -inf for an absent one.

    This is the sum of its pairs' scores, unless the group has both filler inputs and tied outputs.
    """
    log_probs = scores.groups.sum(torch.where(table == ABSENT, -torch.inf, scores(table)))
    if scores.rows.real is None:
        return log_probs
    return log_probs + ops.log_share(scores.groups, table, scores.rows.real, log_probs.dtype)


def stack_tables(tables: list[Tensor]) -> Tensor:
    """(len(tables), M, N), where the smaller sets are filled up with absent candidates."""
    return torch.nn.utils.rnn.pad_sequence(tables, batch_first=True, padding_value=ABSENT)


class CandidateRule:
    """How a candidate set is made.

    `choice` is "adjacent" (the likeliest matching and its K - 1 adjacent swaps), a size M, an (M, N) table,
    or a function `(fn, data)` that returns one.
    """

    def __init__(self, choice: Any) -> None:
        is_size = isinstance(choice, int | np.integer) and not isinstance(choice, bool) and choice >= 1
        self.size = int(choice) if is_size else None
        self.is_fixed = isinstance(choice, Tensor | np.ndarray | list)
        self._supplied = choice if self.is_fixed or callable(choice) else None
        is_adjacent = isinstance(choice, str) and choice == "adjacent"
        if not (is_size or is_adjacent or self._supplied is not None):
            raise ValueError(
                f"candidates is {choice!r}. Give 'adjacent', a number of candidates, an (M, N) table of "
                "matchings, or a function (fn, data) that returns one."
            )

    def sorts(self, scores: PairScores) -> bool:
        """Whether `build` only sorts, which needs no host and so can be compiled."""
        few = self.size is None or self.size <= scores.groups.most_distinct
        return self._supplied is None and few and sort_keys(scores) is not None

    def describe(self, scores: PairScores) -> str:
        if self._supplied is not None:
            return "the user's candidates"
        best = "the sorted matching" if self.sorts(scores) else "the best assignment (by SciPy, on the host)"
        if self.size == 1:
            return best
        if self.size is None:
            return f"{best} and its {'adjacent' if self.sorts(scores) else 'K - 1 best'} swaps"
        return f"{best} and swaps of it, up to {self.size} candidates"

    def build(self, scores: PairScores, data: Data | None = None) -> Tensor:
        """The (M, N) candidates. A user's function is given `data`, if the scores are of the user's own object."""
        if self._supplied is not None:
            return self._from_user(scores, self._supplied, Data.from_rows(scores.rows) if data is None else data)
        return self._sorted(scores) if self.sorts(scores) else self._assigned(scores)

    def around(self, matching: Tensor, scores: PairScores) -> Tensor:
        """The first candidates: a starting matching and its adjacent swaps, unless the user supplies them."""
        if self._supplied is not None:
            return self.build(scores)
        groups = scores.groups
        size = min(self.size or groups.most_distinct, groups.most_distinct)
        return ops.adjacent_swaps(groups, invert(matching)[groups.outputs], size)

    def _from_user(self, scores: PairScores, supplied: Any, data: Data) -> Tensor:
        groups = scores.groups
        given = supplied if self.is_fixed else supplied(scores.fn, data)
        table = checked_candidates(groups, given)
        values = groups.ties[table]
        if scores.rows.real is not None:  # it does not matter which filler holds which output
            values = values.masked_fill(~scores.rows.real, 0)
        return ops.drop_repeats(groups, table, values)

    def _sorted(self, scores: PairScores) -> Tensor:
        groups = scores.groups
        keys = sort_keys(scores)
        assert keys is not None
        order = groups.sort_inputs(keys)
        if self.size in (None, groups.most_distinct):
            return ops.adjacent_swaps(groups, order, groups.most_distinct)
        gains = ops.adjacent_gains(groups, order, scores)
        return ops.adjacent_swaps(groups, order, self.size or 1, -gains)

    def _assigned(self, scores: PairScores) -> Tensor:
        groups = scores.groups
        real = scores.rows.real
        size = self.size or groups.largest
        groups.check_table(size)
        table = groups.inputs.new_full((size, groups.rows), ABSENT)
        for width, matrices in Matrices.of(scores).by_size.items():
            block = groups.blocks[width]
            output_ties = groups.ties[block.outputs]
            input_ties = torch.arange(width, device=output_ties.device).expand_as(output_ties)
            if real is not None:  # fillers come last in their group, and are interchangeable
                input_ties = input_ties.minimum(real[block.inputs].sum(1, keepdim=True))
            finite = _with_floor(matrices.detach().double())
            found = ops.search(finite, input_ties, output_ties - output_ties[:, :1], self.size or width)
            outputs = block.outputs[:, None].expand_as(found).gather(-1, found.clamp(min=0))
            table[: found.shape[1], block.inputs] = outputs.masked_fill(found == ABSENT, ABSENT).transpose(0, 1)
        return table


def _with_floor(matrices: Tensor) -> Tensor:
    """Impossible pairs get a very low score, so that the caller can name a group with no possible matching."""
    largest = matrices.nan_to_num(0.0, 0.0, 0.0).abs().amax((1, 2), keepdim=True)
    floor = largest * -4 * matrices.shape[-1] - 1e3
    return torch.where(matrices.isfinite(), matrices, floor)
