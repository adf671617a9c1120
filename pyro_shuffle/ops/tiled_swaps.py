"""The swaps of `ops.swaps` for a GPU, with all their rounds in one Triton kernel, and the reference that checks it."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_shuffle.ops._backends import has_triton, warn_of_failed_check
from pyro_shuffle.ops.groups import Groups, invert
from pyro_shuffle.ops.swaps import pairings, swap

LARGEST = 2048
"""The largest group that it takes. A tile of twice as many positions fits in one block of threads."""

_FEWEST_LANES = 256
_CHECKED_ROUNDS = 4


class TiledSwaps:
    """Swaps within `groups`, which are cut into tiles of whole groups.

    The scores are a table (chains, K, N) for `groups.all_pairs()`. Or, if the outputs have `values` (N,), they are
    float64 slopes (chains, N) by input, and a pair scores its slope times its value.
    """

    def __init__(self, groups: Groups, values: Tensor | None = None) -> None:
        self._groups = groups
        self._by_table = values is None
        self._values = groups.outputs.new_zeros(groups.rows).double() if values is None else values.contiguous()
        self._lanes = max(1 << (2 * groups.largest - 1).bit_length(), _FEWEST_LANES)
        # A tile has the groups that start within so many positions, which leaves room for the last one's end.
        marks = torch.arange(0, groups.rows, self._lanes - groups.largest + 1, device=groups.starts.device)
        end = marks.new_full((1,), groups.rows)
        bounds = torch.cat([groups.starts, end])[torch.searchsorted(groups.starts, torch.cat([marks, end]))]
        parts = (bounds, groups.outputs, groups.ranks, groups.sizes[groups.of_position])
        self._layout = tuple(part.int().contiguous() for part in parts)

    @classmethod
    def checked(cls, groups: Groups, dtype: torch.dtype, values: Tensor | None = None) -> TiledSwaps | None:
        """None unless the kernel runs here, with noise of that `dtype`, and agrees with the reference."""
        if groups.largest > LARGEST or not has_triton():
            return None
        generator = torch.Generator(groups.starts.device).manual_seed(0)

        def whole(*shape: int) -> Tensor:
            return torch.randint(4, shape, generator=generator, device=generator.device).double()

        # Gains are whole numbers and thresholds lie between those, so no rounding can tip a decision.
        trial = cls(groups, None if values is None else whole(groups.rows))
        scores = whole(2, groups.largest, groups.rows).to(dtype) if values is None else whole(2, groups.rows)
        pairing = ((whole(_CHECKED_ROUNDS, 2) + 0.618) / 4).to(dtype)
        uniforms = (-0.5 - whole(2, _CHECKED_ROUNDS, groups.rows)).exp().to(dtype)
        arguments = (scores, groups.any_matching.expand(2, -1), pairing, uniforms)
        try:
            if not torch.equal(trial(*arguments), trial.reference(*arguments)):
                raise ArithmeticError("its matchings differ from the reference's")
        except Exception as error:  # Triton also fails without a C compiler, and on old cards
            warn_of_failed_check("swaps", generator.device, error)
            return None
        return cls(groups, values)

    def __call__(self, scores: Tensor, matchings: Tensor, pairing: Tensor, uniforms: Tensor) -> Tensor:
        """New matchings (chains, N), given the noise of `swap_noise`."""
        from pyro_shuffle.ops._swaps_triton import swap_rounds

        scores, holders, pairing, uniforms = map(Tensor.contiguous, (scores, invert(matchings), pairing, uniforms))
        return swap_rounds(scores, self._values, holders, pairing, uniforms, self._layout, self._lanes)

    def reference(self, scores: Tensor, matchings: Tensor, pairing: Tensor, uniforms: Tensor) -> Tensor:
        """The same in plain torch."""
        groups = self._groups
        positions = invert(groups.outputs)
        ranks = groups.ranks[positions]

        def score(table: Tensor) -> Tensor:
            return scores.gather(1, ranks[table][:, None])[:, 0] if self._by_table else scores * self._values[table]

        partners = pairings(groups, pairing)
        # The kernel takes a pair's uniform from its lower position.
        lower = positions.minimum(positions[partners])
        by_output = uniforms.gather(2, lower.expand_as(uniforms))
        return swap(score, matchings, partners[:, None].expand(-1, *matchings.shape), by_output.transpose(0, 1))
