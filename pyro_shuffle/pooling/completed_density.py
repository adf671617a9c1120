"""The density of a model whose chains each have their own completed table.

In the place of its matching, a chain's state holds a *packed* table (N, W): each input's output, its x, and any offset.
Compiled graphs then take those as an argument, so one graph serves every completion.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pyro_shuffle.data.completions import completed_inputs
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.pooling.completions import Completion
from pyro_shuffle.program.density import Density
from pyro_shuffle.program.links import GivenLinks
from pyro_shuffle.program.target import Target


class PackedTables:
    """The packed tables of some completions. They are made on demand, since all of them would fill the memory.

    For a linker's pairs, `links` says how the paired target numbers its rows.
    """

    def __init__(self, rows: Rows, completions: Sequence[Completion], links: GivenLinks | None = None) -> None:
        self._links = links
        self._rows = rows
        self._completions = completions

    def __len__(self) -> int:
        return len(self._completions)

    def __getitem__(self, index: int | slice | Tensor) -> Tensor:
        if not isinstance(index, int):
            places = range(len(self))[index] if isinstance(index, slice) else index.tolist()
            return torch.stack([self[place] for place in places])
        table, donors = self._completions[index]
        x, extras = completed_inputs(self._rows, donors)
        outputs = torch.as_tensor(table, device=x.device)
        if self._links is not None:
            outputs = self._links.tables(outputs)
        # A row's number needs more digits than float32 has.
        return torch.column_stack([outputs.double(), *(part[: len(outputs)] for part in (x, *extras.values()))])


class CompletedDensity(Density):
    """Only kernels that ask for nothing but its values and gradients can serve, as `HMC` does."""

    def given(self, matching: Tensor) -> tuple[Target, Tensor]:
        rows = self.target.rows
        width = rows.x.shape[1]
        design = rows.names.design
        extras = dict(rows.extras)
        if design is not None and design.offset_extra is not None:
            extras[design.offset_extra] = matching[:, 1 + width].to(rows.x.dtype)
        completed = replace(rows, x=matching[:, 1 : 1 + width].to(rows.x.dtype), extras=extras)
        return replace(self.target, rows=completed), matching[:, 0].long()

    def joint(self, point: Tensor, matching: Tensor) -> tuple[Tensor]:
        target, table = self.given(matching)
        run = target.run(point)
        return (run.pairs(table).sum(dtype=torch.float64) + self.log_prior(run),)
