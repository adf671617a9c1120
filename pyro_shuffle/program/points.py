"""A function of the model over many points, a batch at a time."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from pyro_shuffle.program.batching import batched

_CELLS = 200_000  # points times rows in one call of the model


def over_points(function: Callable[..., Any], points: Tensor, rows: int, *more: Tensor) -> Iterator[dict[str, Tensor]]:
    """`function`, which returns a dictionary of tensors, over `points` (E, P), a stack of results at a time.

    Each of `more` has an entry for each point, which the function gets after it.
    """
    ways: list[Any] = [torch.vmap, batched] if len(points) > 1 else []  # the second takes more models
    size = max(1, _CELLS // max(rows, 1))
    for parts in zip(*(argument.split(size) for argument in (points, *more)), strict=True):
        results = None
        while ways and results is None:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    results = ways[0](function, randomness="different")(*parts)
            except (RuntimeError, ValueError, TypeError, IndexError):  # the model cannot be batched in this way
                del ways[0]
        if results is None:
            each = [function(*arguments) for arguments in zip(*parts, strict=True)]
            results = {key: torch.stack([one[key] for one in each]) for key in each[0]}
        yield results


def concatenated(parts: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The batches of `over_points` as one."""
    batches = list(parts)
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
