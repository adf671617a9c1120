"""Values by their ranks."""

import torch
from torch import Tensor


def normal_scores(values: Tensor) -> Tensor:
    """The standard Normal's quantile at each value's rank along the first dimension. Ties share their mean rank."""
    columns = values.movedim(0, -1).contiguous()
    ordered = columns.sort().values
    ranks = torch.searchsorted(ordered, columns) + torch.searchsorted(ordered, columns, right=True)
    return torch.special.ndtri(ranks.movedim(-1, 0).double() / (2 * len(values)))
