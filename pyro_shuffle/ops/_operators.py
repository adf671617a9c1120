"""Let a numba loop enter a recorded graph."""

from collections.abc import Callable

import torch


def define_operator(name: str, function: Callable, fake: Callable) -> Callable:
    """A custom operator, because a tracer would freeze the result of a bare numba call.

    ``torch.library.custom_op`` does the same, but its first call takes seconds to import torch's compiler.
    """
    torch.library.define(f"pyro_shuffle::{name}", torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(f"pyro_shuffle::{name}", "default", function)
    torch.library.register_fake(f"pyro_shuffle::{name}", fake)
    return getattr(torch.ops.pyro_shuffle, name).default
