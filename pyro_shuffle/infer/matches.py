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


def pair_counts(groups: Groups) -> DenseCounts | PairCounts:
    """Running counts of the pairs in a stream of matchings, whose size does not grow with the stream."""
    dense = groups.largest <= _KEPT and groups.largest * groups.rows <= 16_000_000
    return DenseCounts(groups) if dense else PairCounts(groups)


class DenseCounts:
    """Counts of every pair, for small groups."""

    is_cheap = True

    def __init__(self, groups: Groups) -> None:
        self._groups, self._places, self.draws = groups, groups.ranks[invert(groups.outputs)], 0
        self._counts = groups.inputs.new_zeros(groups.largest, groups.rows, dtype=torch.int32)

    def add(self, matchings: Tensor) -> None:
        """Count matchings (chains, N)."""
        self._counts.scatter_add_(0, self._places[matchings], torch.ones_like(matchings, dtype=torch.int32))
        self.draws += len(matchings)

    def pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Outputs, inputs and their frequencies."""
        groups, (places, inputs) = self._groups, self._counts.nonzero(as_tuple=True)
        outputs = groups.outputs[groups.starts[groups.of_input[inputs]] + places]
        return outputs, inputs, self._counts[places, inputs].double() / self.draws


class PairCounts:
    """Counts of each output's commonest inputs only, for large groups."""

    is_cheap = False

    def __init__(self, groups: Groups) -> None:
        self._rows, self.draws = groups.rows, 0
        self._waiting: list[Tensor] = []
        self._codes, self._counts = groups.inputs.new_zeros(0), groups.inputs.new_zeros(0)
        self._kept = min(_KEPT, max(32, 8_000_000 // groups.rows))

    def add(self, matchings: Tensor) -> None:
        """Count matchings (chains, N)."""
        self._waiting.append((matchings * self._rows + torch.arange(self._rows, device=matchings.device)).flatten())
        self.draws += len(matchings)
        if len(self._waiting) * len(matchings) >= self._kept:
            self._merge()

    def _merge(self) -> None:
        fresh = torch.cat([self._codes[:0], *self._waiting])
        codes, inverse = torch.cat([self._codes, fresh]).unique(return_inverse=True)
        counts = torch.zeros_like(codes).index_add(0, inverse, torch.cat([self._counts, torch.ones_like(fresh)]))
        keep = top_by_output(codes // self._rows, counts, self._kept)
        self._codes, self._counts, self._waiting = codes[keep], counts[keep], []

    def pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Outputs, inputs and their frequencies."""
        self._merge()
        return self._codes // self._rows, self._codes % self._rows, self._counts.double() / self.draws


def top_by_output(outputs: Tensor, weights: Tensor, count: int) -> Tensor:
    """Indices of each output's `count` heaviest entries, by output and then by falling weight."""
    order = weights.argsort(descending=True, stable=True)
    ranked, by_output = outputs[order].sort(stable=True)
    places = torch.arange(len(order), device=order.device) - torch.searchsorted(ranked, ranked)
    return order[by_output][places < count]


def pairs_at(run: Run, matching: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Outputs, inputs and their probabilities under one run: exact in small groups, by swaps in the others."""
    groups = run.data._groups
    blocks = {size: block for size, block in groups.blocks.items() if size <= EXACT_UP_TO}
    parts = []
    if blocks:
        pairs = run.pairs(groups.all_pairs(max(blocks))).double()
        for block in blocks.values():
            marginals = log_permanent_and_marginals(block.logits(pairs))[1]
            found = torch.broadcast_tensors(block.outputs[:, None], block.inputs[..., None], marginals)
            parts.append([part.flatten() for part in found])
    if groups.largest > EXACT_UP_TO:
        counts = pair_counts(groups)
        for draw in range(-DRAWS // 4, DRAWS):
            pairing, uniforms = swap_noise(groups, 1, 8, run.log_prior.dtype, generator)
            matching = swap(run.pairs, matching, pairings(groups, pairing), uniforms[0])
            if draw >= 0:
                counts.add(matching[None])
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
    codes, inverse = (outputs * len(data) + inputs.clamp(max=data._num_inputs)).unique(return_inverse=True)
    probabilities = probabilities.new_zeros(len(codes)).index_add(0, inverse, probabilities)
    keep = top_by_output(codes // len(data), probabilities, top)
    keep = keep[observed[codes[keep] // len(data)] & (probabilities[keep] > 0)]
    output_rows, input_rows = np.divmod(codes[keep].numpy(), len(data))
    return pd.DataFrame(
        {
            "group": data._group_names[data._groups.of_output.cpu().numpy()[output_rows]],
            "output": labelled(output_rows, data._y_labels.rows, data._num_outputs),
            "input": labelled(input_rows, data._x_labels.rows, data._num_inputs),
            "probability": probabilities[keep].clamp(max=1).numpy(),
        }
    )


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
