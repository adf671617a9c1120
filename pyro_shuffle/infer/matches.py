"""How likely each input is to be each output's partner."""

from __future__ import annotations

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.infer.target import Run
from pyro_shuffle.ops.groups import Groups, invert
from pyro_shuffle.ops.permanent import log_permanent_and_marginals
from pyro_shuffle.ops.swaps import pairings, swap, swap_noise

EXACT_UP_TO = 16
DRAWS = 1000
_KEPT = 256  # inputs counted for each output
_DENSE, _SPARSE = 16_000_000, 1_000_000  # counts of every pair, and of the commonest


class PairCounts:
    """Running counts of the pairs in a stream of matchings, whose size does not grow with the stream.

    Small groups have a count for every pair. In the others, each output keeps only its commonest inputs.
    """

    def __init__(self, groups: Groups) -> None:
        self._groups, self._places, self.draws = groups, groups.ranks[invert(groups.outputs)], 0
        sizes, counts = groups.sizes.unique(return_counts=True)
        small = (sizes <= _KEPT) & ((counts * sizes.square()).cumsum(0) <= _DENSE)
        widths = (sizes * small)[torch.searchsorted(sizes, groups.sizes)][groups.of_input]
        self._starts, self._small, self._large = (
            widths.cumsum(0) - widths,
            widths.nonzero()[:, 0],
            (widths == 0).nonzero()[:, 0],
        )
        self.is_dense, self._table = not len(self._large), widths.new_zeros(int(widths.sum()), dtype=torch.float32)
        self._codes, self._counts, self._alone = (
            widths.new_zeros(0),
            self._table.new_zeros(0),
            self._table.new_zeros(groups.rows),
        )
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._kept = min(_KEPT, max(1, _SPARSE // max(len(self._large), 1)))

    def add(self, matchings: Tensor, right: Tensor | None = None) -> None:
        """Count matchings (chains, N), each pair by its probability of being `right`."""
        weights = self._table.new_ones(matchings.shape) if right is None else right.float()
        if right is not None:
            self._alone += torch.zeros_like(weights).scatter_(1, matchings, (1 - right).float()).sum(0)
        self.draws += len(matchings)
        small = slice(None) if self.is_dense else self._small
        places = self._places.expand_as(matchings).gather(1, matchings[:, small]).add_(self._starts[small])
        self._table.scatter_add_(0, places.flatten(), weights[:, small].flatten())
        for chain in range(0 if self.is_dense else len(matchings)):
            codes = matchings[chain, self._large] * self._groups.rows + self._large
            self._waiting.append((codes, weights[chain, self._large]))
            if len(self._waiting) >= self._kept:
                self._merge()

    def _merge(self) -> None:
        codes, weights = map(torch.cat, zip((self._codes, self._counts), *self._waiting, strict=True))
        codes, inverse = codes.unique(return_inverse=True)
        counts = weights.new_zeros(len(codes)).index_add(0, inverse, weights)
        keep = top_by_output(codes // self._groups.rows, counts, self._kept)
        self._codes, self._counts, self._waiting = codes[keep], counts[keep], []

    def pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Outputs, inputs and their frequencies. Input N stands for a false pair."""
        self._merge()
        groups, alone, found = self._groups, self._alone.nonzero()[:, 0], self._table.nonzero()[:, 0]
        counts = torch.cat([self._table[found], self._counts, self._alone[alone]])
        inputs = torch.searchsorted(self._starts, found, right=True).sub_(1)
        found = groups.outputs[found.add_((groups.starts[groups.of_input] - self._starts)[inputs])]
        found = torch.cat([found, self._codes // groups.rows, alone])
        inputs = torch.cat([inputs, self._codes % groups.rows, torch.full_like(alone, groups.rows)])
        return found, inputs, counts.double().div_(self.draws)


def top_by_output(outputs: Tensor, weights: Tensor, count: int) -> Tensor:
    """Indices of each output's `count` heaviest entries, by output and then by falling weight."""
    order = weights.argsort(descending=True, stable=True)
    ranked, by_output = outputs[order].sort(stable=True)
    places = torch.arange(len(order), device=order.device) - torch.searchsorted(ranked, ranked)
    return order[by_output][places < count]


def swapped(run: Run, matching: Tensor, rounds: int, generator: torch.Generator) -> Tensor:
    """One matching after some rounds of Metropolis swaps."""
    pairing, uniforms = swap_noise(run.data._groups, 1, rounds, run.log_prior.dtype, generator)
    return swap(run.pairs, matching, pairings(run.data._groups, pairing), uniforms[0])


def pairs_at(run: Run, matching: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Outputs, inputs and their probabilities under one run: exact in small groups, by swaps in the others."""
    groups = run.data._groups
    blocks = {size: block for size, block in groups.blocks.items() if size <= EXACT_UP_TO}
    parts, doubtful = [], run.data._mismatch is not None
    if blocks:
        table = groups.all_pairs(max(blocks))
        pairs, right = run.pairs(table).double(), run.right(table) if doubtful else None
        for block in blocks.values():
            marginals = log_permanent_and_marginals(block.logits(pairs))[1]
            if right is not None:
                alone, marginals = (marginals * (1 - block.logits(right))).sum(1), marginals * block.logits(right)
                parts.append(
                    [block.outputs.flatten(), block.outputs.new_full((alone.numel(),), groups.rows), alone.flatten()]
                )
            found = torch.broadcast_tensors(block.outputs[:, None], block.inputs[..., None], marginals)
            parts.append([part.flatten() for part in found])
    if groups.largest > EXACT_UP_TO:
        counts = PairCounts(groups)
        for draw in range(-DRAWS // 4, DRAWS):
            matching = swapped(run, matching, 8, generator)
            if draw >= 0:
                counts.add(matching[None], run.right(matching[None]) if doubtful else None)
        sampled = counts.pairs()
        large = groups.sizes[groups.of_output[sampled[0]]] > EXACT_UP_TO
        parts.append([part[large] for part in sampled])
    outputs, inputs, probabilities = (torch.cat(column) for column in zip(*parts, strict=True))
    return outputs, inputs, probabilities


def match_table(data: Data, pairs: tuple[Tensor, Tensor, Tensor], top: int) -> pd.DataFrame:
    """The `top` likeliest inputs of each observed output, under the user's labels."""
    outputs, inputs, probabilities = (part.cpu() for part in pairs)
    observed = torch.from_numpy(observed_rows(data))
    # All filler inputs mean the same thing: no partner.
    span = len(data) + 1
    codes, inverse = (outputs * span + inputs.clamp(max=data._num_inputs)).unique(return_inverse=True)
    probabilities = probabilities.new_zeros(len(codes)).index_add(0, inverse, probabilities)
    keep = top_by_output(codes // span, probabilities, top)
    keep = keep[observed[codes[keep] // span] & (probabilities[keep] > 0)]
    output_rows, input_rows = np.divmod(codes[keep].numpy(), span)
    names, codes = data._group_names, data._groups.of_output
    if data._mismatch is not None and data._mismatch.blocks is not None and data._block_names is not None:
        names, codes = data._block_names, data._mismatch.blocks
    return pd.DataFrame(
        {
            "group": names[codes.cpu().numpy()[output_rows]],
            "output": labelled(output_rows, data._y_labels.rows, data._num_outputs),
            "input": labelled(input_rows, data._x_labels.rows, data._num_inputs),
            "probability": probabilities[keep].clamp(max=1).numpy(),
        }
    )


def is_paired(data: Data) -> bool:
    """Whether every output's input is known."""
    return data._groups.largest == 1 and data._mismatch is None


def observed_rows(data: Data) -> np.ndarray:
    """Whether each output has any cell that is not missing."""
    assert data._y is not None
    return ~data._y.isnan().reshape(len(data), -1).all(1).cpu().numpy()


def labelled(rows: np.ndarray, labels: pd.Index | None, count: int) -> pd.Series:
    """The labels of `rows`, or their positions. A row from `count` up is a filler, and has a missing label."""
    names = pd.Series(np.arange(count) if labels is None else labels.to_flat_index())
    if (rows >= count).any() and names.dtype.kind in "iu":
        names = names.astype("Int64")
    return names.reindex(rows).reset_index(drop=True)
