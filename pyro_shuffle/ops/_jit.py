"""Compile by numba, with a cache on disk wherever one can be kept."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache


def cached_njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`njit(cache=True, **options)`, which itself fails if no folder can be written to, or if the disk is full."""

    def decorate(function: Callable[..., Any]) -> Any:
        compiled = njit(**options)(function)
        with suppress(RuntimeError):  # there is no folder for a cache
            compiled._cache = _OptionalCache(function)  # noqa: SLF001 - numba takes no cache as an argument
        return compiled

    return decorate


class _OptionalCache(FunctionCache):
    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError:
            # numba writes the index first, so it may now point to code that was compiled from an older source.
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()  # noqa: SLF001 - numba gives the index no public name
