"""What users read from a factor model, in forms that no order, sign or scale of its factors changes."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.ncfr.aligned import Aligned, moments_at
from pyro_shuffle.ncfr.reader import Reader

MAIN_SHARE = 0.05
"""Of the outputs' variance, from which a factor is a main one."""

_ENTRIES = 500  # of the covariance


def readings(model: Reader, points: Tensor, counts: Tensor) -> dict[str, Tensor]:
    """The outputs' covariance given the inputs, and the main factors' aligned loadings, in standard units.

    `points` are (chain, draw, P), with so many `counts` of factors. With many outputs the covariance has only its
    first rows.
    """
    draws = moments_at(model, points.flatten(0, 1))
    loadings = draws.slots.loadings
    outputs = loadings.shape[2]
    some = min(math.ceil(_ENTRIES / outputs), outputs)
    covariance = loadings[..., :some].swapaxes(1, 2) @ (draws.slots.covariance - draws.predictable) @ loadings
    covariance += np.square(draws.sigma[:, :some, None]) * np.eye(some, outputs)

    aligned = Aligned.of_moments(model, draws, len(points), counts.cpu().numpy())
    is_main = aligned.explained.mean(1) >= MAIN_SHARE
    found = {"the outputs' covariance": covariance, "the main factors' loading": aligned.loadings[:, is_main]}
    return {
        name: torch.from_numpy(value).to(points.device).unflatten(0, points.shape[:2]) for name, value in found.items()
    }
