"""The parts of a `Data` that the likelihood reads."""

from typing import NamedTuple

from torch import Tensor


class Outputs(NamedTuple):
    """The outputs as a likelihood needs them."""

    values: Tensor  # (N,) or (N, q); a missing cell holds another output's value, never NaN
    observed: Tensor | None  # shaped like values; None when nothing is missing
    background: Tensor | None  # (N,) log density without a partner; None when every output has one
    partial: bool  # whether some row is missing in part
    local: Tensor | None = None  # (N,) what its group adds to `background`; None if the groups are alike


class Mismatch(NamedTuple):
    """What is known of the pairs that may be false. Each field has an entry for each input row."""

    doubtful: Tensor  # (N,): False where a link is certain
    scores: Tensor  # (N, s): what predicts a wrong link, in its own units; s may be 0
    blocks: Tensor | None  # (N,) for a linked table: codes of the blocks within which links go wrong
