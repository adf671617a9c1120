"""Other sources for the draws of `torch.rand` and `torch.randn`, which inside them are float64 whatever is asked."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor
from torch.overrides import TorchFunctionMode

_Draw = Callable[..., Tensor]
_BLOCK = 2**15  # numbers for each chain
_LARGEST_BLOCK = 2**22
_PERIOD = 100_003  # a prime


class _Supply(TorchFunctionMode, ABC):
    def __init__(self, generator: Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.rand and func is not torch.randn:
            return func(*args, **(kwargs or {}))
        (shape,) = args
        return self._take(func, math.prod(shape)).view(shape)

    def _fresh(self, draw: _Draw, count: int) -> Tensor:
        return draw(count, generator=self._generator, dtype=torch.float64, device=self._generator.device)

    @abstractmethod
    def _take(self, draw: _Draw, count: int) -> Tensor:
        """The next `count` numbers of that kind, which the caller may overwrite."""


class Pooled(_Supply):
    """Small draws are cut from large ones, so that they cost no launch each."""

    def __init__(self, generator: Generator, chains: int) -> None:
        super().__init__(generator)
        self._block = min(_BLOCK * chains, _LARGEST_BLOCK)
        self._left: dict[_Draw, Tensor] = {}

    def _take(self, draw: _Draw, count: int) -> Tensor:
        if count > self._block // 2:
            return self._fresh(draw, count)
        left = self._left.get(draw)
        if left is None or len(left) < count:
            left = self._fresh(draw, self._block)
        self._left[draw] = left[count + count % 2 :]  # Triton compiles anew for an address that is not a multiple of 16
        return left[:count]


class Dealt(_Supply):
    """Two fixed cycles of numbers, which do not depend on how the draws are cut up. They serve only for comparisons."""

    def __init__(self, generator: Generator) -> None:
        super().__init__(generator)
        self._cycles: dict[_Draw, Tensor] = {torch.rand: self._fresh(torch.rand, _PERIOD)}
        self._cycles[torch.randn] = self._fresh(torch.randn, _PERIOD)
        self._dealt = dict.fromkeys(self._cycles, 0)

    def _take(self, draw: _Draw, count: int) -> Tensor:
        cycle = self._cycles[draw]
        first = self._dealt[draw]
        self._dealt[draw] += count
        return cycle[torch.arange(first, first + count, device=cycle.device) % _PERIOD]
