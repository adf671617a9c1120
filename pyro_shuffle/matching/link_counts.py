"""Running counts of the links in a stream of matchings, with one count for each of a linker's candidate pairs."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_shuffle.data.candidates import Candidates
from pyro_shuffle.matching.counts import PairProbabilities, Tallies
from pyro_shuffle.ops.sums import index_add


class LinkCounts:
    """As `PairCounts`. It keeps every pair, however many inputs an output has had."""

    is_dense = True

    def __init__(self, candidates: Candidates, device: torch.device) -> None:
        self._candidates = candidates
        self._device = device
        table = torch.zeros(len(candidates), dtype=torch.float64, device="cpu")
        self.state = Tallies(table, table[:0].long(), table[:0].clone(), table[:0].clone())

    def add(self, matchings: Tensor, right: Tensor | None = None) -> None:
        """Count matchings (chains, N), each link by its probability of being `right`."""
        candidates = self._candidates
        table = self.state.table.numpy()
        for chain, matching in enumerate(matchings.cpu().numpy()):
            links = candidates.links(matching)
            table[links] += 1.0 if right is None else right[chain].cpu().numpy()[candidates.inputs[links]]
        self.state.draws += len(matchings)

    def pairs(self) -> PairProbabilities:
        """How often each pair was a true link, and how often each output had none."""
        candidates = self._candidates
        seen = self.state.table.nonzero()[:, 0]
        outputs, inputs = (torch.from_numpy(side)[seen] for side in (candidates.outputs, candidates.inputs))
        linked = self.state.table[seen] / self.state.draws
        alone = 1 - index_add(linked.new_zeros(candidates.num_outputs), 0, outputs, linked)
        spare = (alone > 1e-12).nonzero()[:, 0]
        nobody = torch.full_like(spare, candidates.num_inputs + candidates.num_outputs)
        parts = torch.cat([outputs, spare]), torch.cat([inputs, nobody]), torch.cat([linked, alone[spare]])
        return PairProbabilities(*(part.to(self._device) for part in parts))
