"""Index arithmetic for flat rows that fall into groups of any sizes."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.ops.sums import index_add

MAX_TABLE = 200_000_000
"""The most entries that one (M, N) table of outputs may have."""


class Block(NamedTuple):
    """All g groups of one size K, as dense arrays."""

    groups: Tensor  # (g,)
    inputs: Tensor  # (g, K)
    outputs: Tensor  # (g, K)

    def logits(self, pairs: Tensor) -> Tensor:
        """Cut (..., g, K, K), inputs by outputs, from values laid out like `Groups.all_pairs`."""
        pairs = pairs[..., : self.inputs.shape[1], :]
        taken = pairs.gather(-1, self.inputs.flatten().expand(*pairs.shape[:-1], -1))  # far quicker than indexing
        return taken.unflatten(-1, self.inputs.shape).movedim(-3, -1)

    def outputs_at(self, columns: Tensor) -> Tensor:
        """The outputs that `columns` (..., g, K) of the logits stand for."""
        return self.outputs.expand_as(columns).gather(-1, columns)


@dataclass(frozen=True)
class Groups:
    """N inputs and N outputs in G groups. A group has as many of one as of the other.

    A *matching* is an (N,) vector that gives each input's output. A *position* indexes the rows once they
    are sorted by group, so a group owns the positions from its start to its start plus its size.

    A kernel gets it as `density.groups`. `of_input` and `of_output` give each row's group, `sizes` the groups' sizes,
    `count` is G, and `rows` is N.
    """

    of_input: Tensor  # (N,) each input's group
    of_output: Tensor  # (N,) each output's group
    of_position: Tensor  # (N,) each position's group
    sizes: Tensor  # (G,)
    starts: Tensor  # (G,) each group's first position
    inputs: Tensor  # (N,) the input at each position
    outputs: Tensor  # (N,) the output at each position; within a group they rise in value
    ties: Tensor  # (N,) by output: a code that the equal outputs of one group share
    largest: int  # the size of the largest group
    most_distinct: int  # the most distinct values in one group

    @classmethod
    def build(cls, of_input: Tensor, of_output: Tensor, ranks: Tensor) -> Groups:
        """`ranks` (N,) are integers from 0 that order the outputs' values and are equal for equal values."""
        sizes = torch.bincount(of_input)
        span = int(ranks.max()) + 1
        distinct, ties = torch.unique(of_output * span + ranks, return_inverse=True)
        of_position, inputs = of_input.sort(stable=True)
        return cls(
            of_input=of_input,
            of_output=of_output,
            of_position=of_position,
            sizes=sizes,
            starts=sizes.cumsum(0) - sizes,
            inputs=inputs,
            outputs=ties.argsort(stable=True),
            ties=ties,
            largest=int(sizes.max()),
            most_distinct=int(torch.bincount(distinct // span).max()),
        )

    def to(self, device: torch.device) -> Groups:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved: dict = {name: value.to(device) for name, value in values.items() if isinstance(value, Tensor)}
        return replace(self, **moved)

    @property
    def count(self) -> int:
        return len(self.sizes)

    @property
    def rows(self) -> int:
        return len(self.inputs)

    @property
    def typical_size(self) -> float:
        """The mean, over the rows, of the size of each one's group."""
        return float(self.sizes.square().sum()) / self.rows

    @property
    def ranks(self) -> Tensor:
        """Each position's place in its group, from 0."""
        return torch.arange(self.rows, device=self.starts.device) - self.starts[self.of_position]

    @property
    def any_matching(self) -> Tensor:
        """One valid matching, which for paired data is the only one."""
        return self.pair(self.inputs)

    def sum(self, values: Tensor) -> Tensor:
        """Add values by input, (..., N), into (..., G)."""
        return index_add(values.new_zeros((*values.shape[:-1], self.count)), -1, self.of_input, values)

    def sort_inputs(self, keys: Tensor) -> Tensor:
        """The input at each position when each group's inputs rise in `keys` (..., N)."""
        return self._sort_within(self.of_input, keys)

    def sort_outputs(self, keys: Tensor) -> Tensor:
        """The output at each position when each group's outputs rise in `keys` (..., N)."""
        return self._sort_within(self.of_output, keys)

    def _sort_within(self, group: Tensor, keys: Tensor) -> Tensor:
        order = keys.argsort(dim=-1, stable=True)
        return order if self.count == 1 else order.gather(-1, group[order].argsort(dim=-1, stable=True))

    def pair(self, inputs: Tensor, outputs: Tensor | None = None) -> Tensor:
        """The matching that joins the input and the output at each position."""
        inputs, outputs = torch.broadcast_tensors(inputs, self.outputs if outputs is None else outputs)
        return torch.zeros_like(inputs).scatter(-1, inputs, outputs)

    def is_matching(self, table: Tensor) -> Tensor:
        """(..., G): whether `table` (..., N) gives the inputs of each group its outputs, one to one."""
        outputs = table.clamp(0, self.rows - 1)
        at_home = (outputs == table) & (self.of_output[outputs] == self.of_input)
        uses = torch.zeros_like(table).scatter_add(-1, outputs, at_home.long())
        return self.sum((~at_home | (uses.gather(-1, outputs) != 1)).long()) == 0

    def all_pairs(self, width: int | None = None) -> Tensor:
        """(width, N): row j holds the j-th output of each input's group, or its last if it has fewer."""
        width = self.largest if width is None else width
        self.check_table(width)
        steps = torch.arange(width, device=self.starts.device)[:, None]
        return self.outputs[self.starts[self.of_input] + steps.minimum(self.sizes[self.of_input] - 1)]

    @cached_property
    def value_counts(self) -> Tensor:
        """(G, D): how many of a group's outputs have each of its distinct values, then zeros. D is at least 2."""
        codes = self.ties[self.outputs]
        width = max(self.most_distinct, 2)
        cells = self.of_position * width + codes - codes[self.starts][self.of_position]
        return torch.bincount(cells, minlength=self.count * width).view(self.count, width)

    def distinct_pairs(self) -> Tensor:
        """(D, N): row j holds an output with the j-th distinct value of each input's group, or else its last output."""
        counts = self.value_counts
        steps = (counts.cumsum(1) - counts).minimum(self.sizes[:, None] - 1)
        return self.outputs[self.starts + steps.T][:, self.of_input]

    def check_table(self, width: int) -> None:
        if width * self.rows > MAX_TABLE:
            raise ValueError(
                f"This needs a table of {width:,} outputs for each of {self.rows:,} rows, above the limit of "
                f"{MAX_TABLE:,} entries. Use the default ps.SSEM(), whose swaps need no such table."
            )

    @cached_property
    def blocks(self) -> dict[int, Block]:
        """The groups by size, smallest first."""
        blocks = {}
        for size in self.sizes.unique().tolist():
            members = (self.sizes == size).nonzero()[:, 0]
            positions = self.starts[members, None] + torch.arange(size, device=members.device)
            blocks[size] = Block(members, self.inputs[positions], self.outputs[positions])
        return blocks


def invert(permutation: Tensor) -> Tensor:
    """The inverse of permutations (..., N): for a matching, each output's input."""
    steps = torch.arange(permutation.shape[-1], device=permutation.device).expand_as(permutation)
    return torch.zeros_like(permutation).scatter(-1, permutation, steps)
