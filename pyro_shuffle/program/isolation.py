"""Run a model without changing torch's or Pyro's global state."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar

import pyro
import torch

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.threads import TURN

_imposed: ContextVar[torch.device | None] = ContextVar("imposed", default=None)  # as the default, by this module
_lifted: ContextVar[torch.device | None] = ContextVar("lifted", default=None)  # the same, but not for now


@contextmanager
def isolated(rows: Rows, seed: int) -> Iterator[None]:
    """Run models in the data's dtype and on its device, and leave torch's and Pyro's globals as they were.

    Only one thread is inside at a time.
    """
    device = rows.x.device
    with TURN, ExitStack() as stack:
        stack.enter_context(forked_streams(device))
        stack.enter_context(pyro.get_param_store().scope())
        stack.enter_context(pyro.validation_enabled(False))
        stack.enter_context(torch.no_grad())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(rows.x.dtype)
        stack.enter_context(_default_device(device if torch.get_default_device() != device else None))
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def _default_device(device: torch.device | None) -> Iterator[None]:
    with device or nullcontext(), _noting(imposed=device, lifted=None):
        yield


@contextmanager
def _noting(imposed: torch.device | None, lifted: torch.device | None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_imposed.reset, _imposed.set(imposed))
        stack.callback(_lifted.reset, _lifted.set(lifted))
        yield


@contextmanager
def outside_the_model() -> Iterator[None]:
    """For a hot loop that names the device of each tensor that it makes.

    A default device slows every call of torch. Here that of `isolated` holds only `inside_the_model`.
    """
    device = _imposed.get()
    if device is None:
        yield
        return
    device.__exit__(None, None, None)
    try:
        with _noting(imposed=None, lifted=device):
            yield
    finally:
        device.__enter__()


def inside_the_model() -> AbstractContextManager[None]:
    """For a user's code, which may make tensors without naming a device."""
    device = _lifted.get()
    return nullcontext() if device is None else _default_device(device)


def forked_streams(device: torch.device) -> AbstractContextManager[None]:
    """What is drawn inside from torch's global streams leaves their later draws as they were."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def own_stream(rows: Rows, seed: int) -> torch.Generator:
    """A generator for use inside `isolated`. With the same seed as that, it would repeat the model's draws."""
    return torch.Generator(rows.x.device).manual_seed(seed ^ 0x5BD1E995)


def side_stream(device: torch.device, number: int = 0) -> torch.Generator:
    """A generator for checks and probes. It follows from the seed of `isolated`, and leaves the other streams alone."""
    return torch.Generator(device).manual_seed((torch.initial_seed() ^ 0x2545F491) + number)
