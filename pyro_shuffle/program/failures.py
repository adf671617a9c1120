"""What it means when a model raises: a point to reject, a bug to show, or a reason why it cannot be compiled."""

from __future__ import annotations

import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.program.handlers import Substitute

_BAD_VALUE = re.compile(
    r"Expected (parameter|value argument) "  # a distribution's own checks
    r"|math domain error|cannot convert float"
)
_BAD_INDEX = re.compile(r"index -?\d+ (is out of bounds|out of range) for|index out of range in self")
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(torch.__file__).parents[1]), str(Path(__file__).parents[1]))


def is_rejection(error: Exception, point: Tensor) -> bool:
    """Whether `error` says only that the model has no density at `point`. Any other is a bug, and must be seen."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return False
    return is_bad_value(error) or not point.isfinite().all()


def is_bad_value(error: Exception) -> bool:
    """Whether it is one that sound code raises when its numbers are out of range."""
    is_numerical = isinstance(error, torch.linalg.LinAlgError | ArithmeticError)
    return is_numerical or is_bad_index(error) or bool(_BAD_VALUE.search(str(error)))


@contextmanager
def unless_undefined() -> Iterator[None]:
    """Leave the block if it probes the model at a point that has no density."""
    try:
        yield
    except Exception as error:
        if not is_bad_value(error):
            raise


def is_bad_index(error: Exception) -> bool:
    return bool(_BAD_INDEX.search(str(error)))


def first_line(error: Exception) -> str:
    return str(error).strip().split("\n")[0][:160] or type(error).__name__


def why_not_compiled(error: Exception) -> str:
    """The reason in a few words, with the site and the line of the model at which `error` was raised."""
    text = first_line(error)
    if re.search(r"data-dependent control flow|\.item\(\)|control flow depend", text):
        text = "its control flow depends on a sampled value"
    elif "autograd.Function" in text:
        text = "it calls an autograd.Function that torch.vmap cannot batch"
    elif "dynamic shape" in text:
        text = "a shape depends on a sampled value"
    frames = list(traceback.walk_tb(error.__traceback__))
    places = [_site([frame for frame, _ in frames]), _line(frames)]
    return ", ".join([text, *filter(None, places)])


def _site(frames: list[FrameType]) -> str | None:
    owners = [frame.f_locals.get("self") for frame in frames]
    family = next((f" ({type(owner).__name__})" for owner in owners if isinstance(owner, Distribution)), "")
    handlers = [value for frame in frames for value in frame.f_locals.values() if isinstance(value, Substitute)]
    if handlers:
        handler = handlers[0]
        if handler.site is None:
            return f"before its first site{family}"
        return f"{'at' if any(owner is handler for owner in owners) else 'after'} the site {handler.site!r}{family}"
    for owner in owners:
        if isinstance(owner, PairScores):
            return f"at the site {owner.name!r}{family}"
    return None


def _line(frames: list[tuple[FrameType, int]]) -> str | None:
    """The innermost line of the user's own code."""
    own = [(frame.f_code.co_filename, line) for frame, line in frames]
    own = [(file, line) for file, line in own if not file.startswith((*_LIBRARIES, "<frozen", "<string", "<eval"))]
    return f"in line {own[-1][1]} of {Path(own[-1][0]).name}" if own else None
