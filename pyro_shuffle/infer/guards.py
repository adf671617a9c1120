"""Guards on a method's settings, and on what it computes."""

from numbers import Integral
from typing import Any

from torch import Tensor

from pyro_shuffle.errors import FitError


def require_counts(**settings: Any) -> None:
    for name, value in settings.items():
        if value is not None and (not isinstance(value, Integral) or isinstance(value, bool) or value < 1):
            raise ValueError(f"{name} is {value!r}. Give a whole number of 1 or more.")


def require_finite(when: str, *values: Tensor) -> None:
    if not all(bool(value.isfinite().all()) for value in values):
        raise FitError(
            f"The loss became NaN or infinite {when}, so there is no result. Lower the learning rate, rescale "
            "inputs that are far from 1 in size, and check that the model is defined for all values of its sites."
        )
