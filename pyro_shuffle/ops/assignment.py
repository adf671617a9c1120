"""The single best matching, by SciPy's linear assignment. This runs on the host, so it syncs a GPU."""

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.ops.permanent import check_square


def best_matching(logits: Tensor) -> Tensor:
    """Maximise ``sum_a logits[..., a, value[..., a]]``. The value is long (..., K), on ``logits``' device.

    ``logits`` is (..., K, K), for any K, and -inf forbids a pair. Each matrix is copied to the host and
    solved by ``scipy.optimize.linear_sum_assignment``. NaN, +inf or infeasibility raises ``ValueError``.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    check_square(logits)
    matrices = logits.double().numpy(force=True)
    if not (matrices < np.inf).all():
        raise ValueError("logits holds NaN or +inf. Use finite values, and -inf to forbid a pair.")
    columns = np.empty(matrices.shape[:-1], dtype=np.int64)
    for index in np.ndindex(matrices.shape[:-2]):
        try:
            columns[index] = linear_sum_assignment(matrices[index], maximize=True)[1]
        except ValueError:
            name = f"logits{list(index)}" if index else "logits"
            raise ValueError(f"{name} has no feasible matching: each one uses a pair that is -inf.") from None
    return torch.from_numpy(columns).to(logits.device)


def is_feasible(logits: Tensor) -> Tensor:
    """Whether some matching avoids every -inf: bool (...). Solved on the host."""
    forbidden = logits.detach() == -np.inf
    fewest = best_matching(-forbidden.double())
    return ~forbidden.gather(-1, fewest[..., None]).any(-2).squeeze(-1)
