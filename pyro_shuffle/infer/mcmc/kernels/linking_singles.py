"""Which of the linking model's coefficients its compiled sampler draws one at a time. Any choice is exact."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn.functional import normalize

from pyro_shuffle.models.linking_design import Design
from pyro_shuffle.program.target import Run

_FEW_FEATURES = 32
_CHEAP = 500_000  # multiplications in a joint draw
_ALIKE = 0.5  # correlation
_CLUSTERED = 16.0  # variance of a column's means by level, over what chance would give


def single_columns(design: Design, run: Run) -> np.ndarray:
    """Places among the row terms: none if a joint draw is cheap, and none that would move slowly without another."""
    columns = design.row_terms
    rows, width = columns.shape
    is_narrow = len(design.slopes) <= _FEW_FEATURES or (rows + width) * width**2 <= _CHEAP
    # A single coefficient's step moves the groups' effects too.
    has_no_effects = any(name.endswith("group_scale") and not value.any() for name, value in run.values.items())
    if is_narrow or has_no_effects:
        return np.zeros(0, np.int64)

    units = normalize(columns, dim=0)
    of_groups = normalize(torch.cat([design.group_terms, design.context], 1)[design.group], dim=0)
    correlations = torch.cat([(units.T @ units).fill_diagonal_(0), of_groups.T @ units])
    is_single = correlations.abs().amax(0) < _ALIKE
    for level in (design.group, *(effect.level for effect in design.effects if not effect.of_groups)):
        sizes = torch.bincount(level).clamp(min=1)
        sums = units.new_zeros(len(sizes), width).index_add_(0, level, units)
        is_single &= (sums.square() / sizes[:, None]).mean(0) * rows < _CLUSTERED
    return np.flatnonzero(is_single.numpy())
