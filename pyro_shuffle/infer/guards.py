"""Guards on a method's settings, and on what it computes."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from pyro_shuffle.errors import DataError, FitError
from pyro_shuffle.program.target import Target
from pyro_shuffle.tables import limits


def require_counts(**settings: Any) -> None:
    for name, value in settings.items():
        if value is not None and (not isinstance(value, Integral) or isinstance(value, bool) or value < 1):
            raise ValueError(f"{name} is {value!r}. Give a whole number of 1 or more.")


def require_memory(target: Target, chains: int, draws: int) -> None:
    """Refuse a posterior whose chains, or whose draws, cannot fit in the memory of the data's device."""
    x = target.rows.x
    shared = sum(target.for_new_rows().sizes)
    total = torch.cuda.get_device_properties(x.device).total_memory if x.is_cuda else limits.memory()
    # A sweep holds about 25 numbers for each row of each chain, and 8 for each that the model computes there.
    working = 8 * chains * len(x) * (25 + 8 * target.width)
    kept = 3 * x.element_size() * chains * draws * shared
    if working + kept > total:
        advice = (
            "Lower `draws` or `chains`." if kept > working else "Lower `chains`, or fit by ps.SSEM(), which streams."
        )
        raise DataError(
            f"{chains:,} chain(s) on {len(x):,} rows, with {draws:,} draws of {shared:,} numbers each, need about "
            f"{(working + kept) / 2**30:,.1f} GiB, and the process may use {total / 2**30:,.1f}. {advice}"
        )


def require_finite(when: str, *values: Tensor) -> None:
    if not all(bool(value.isfinite().all()) for value in values):
        raise FitError(
            f"The loss became NaN or infinite {when}, so there is no result. Lower the learning rate, rescale "
            "inputs that are far from 1 in size, and check that the model is defined for all values of its sites."
        )
