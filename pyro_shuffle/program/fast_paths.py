"""How a fast path reports that it disagrees with the model.

A fast path keeps its own form of the density: a compiled graph, a fused sweep, a conjugate draw. It has a name, asks
`is_allowed(name)` at set-up, compares itself with the model as it runs, and calls `disqualify` if they differ. It never
falls back by itself, since all that it has given may be wrong. `infer/fallback.py` begins the fit again without it.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from pyro_shuffle.errors import FitError

Failures = dict[str, str]
"""For each fast path that failed, by its name, what the check found."""


class Disqualified(FitError):
    """A fast path failed its check, so the work that used it cannot be kept."""

    def __init__(self, failures: Failures) -> None:
        found = "; ".join(f"{path}: {reason}" for path, reason in failures.items())
        super().__init__(f"A fast path failed its check against the model ({found}).")
        self.failures = failures


@dataclass
class Attempt:
    """One try at a piece of work."""

    avoided: Failures  # in the earlier tries
    stops_at_once: bool = True  # False among several ranks, which must all stop at the same step
    failed: Failures = field(default_factory=dict)
    has_warned: bool = False  # that the model runs slowly


_attempt: ContextVar[Attempt | None] = ContextVar("attempt", default=None)


@contextmanager
def attempting(attempt: Attempt) -> Iterator[None]:
    token = _attempt.set(attempt)
    try:
        yield
    finally:
        _attempt.reset(token)


def is_supervised() -> bool:
    """Whether the work in hand will be done again if a fast path fails."""
    return _attempt.get() is not None


def why_avoided(path: str) -> str | None:
    """What the check of this fast path found in an earlier try, if it failed."""
    attempt = _attempt.get()
    return None if attempt is None else attempt.avoided.get(path)


def is_allowed(path: str) -> bool:
    return why_avoided(path) is None


def disqualify(path: str, reason: str) -> None:
    """Report a failed check. This raises, except among several ranks: there the caller goes on until they next meet."""
    attempt = _attempt.get()
    if attempt is not None:
        attempt.failed.setdefault(path, reason)
    if attempt is None or attempt.stops_at_once:
        raise Disqualified({path: reason})


def warn_of_slowness(message: str) -> None:
    """Say at once, but only once in a try, that the work will be slow."""
    attempt = _attempt.get() or Attempt({})
    if not attempt.has_warned:
        attempt.has_warned = True
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def failures() -> Failures:
    """Those that this process has met in the present try."""
    attempt = _attempt.get()
    return {} if attempt is None else attempt.failed
