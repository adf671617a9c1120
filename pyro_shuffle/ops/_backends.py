"""Choose between Triton and plain torch off the CPU. Both choices are exact."""

import functools
import importlib.util
import math
import warnings
from types import ModuleType

import torch

from pyro_shuffle.ops import _subsets_torch


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def warn_of_failed_check(work: str, device: torch.device, error: Exception) -> None:
    warnings.warn(
        f"The Triton code for {work} failed its check on {device}, so plain torch runs there instead. "
        f"It is exact too, but slower. {type(error).__name__}: {error}",
        RuntimeWarning,
        stacklevel=3,
    )


def accelerated(device: torch.device) -> ModuleType:
    """The subset recursion in Triton on CUDA, if Triton is installed, and otherwise the torch reference."""
    return _tried_triton(device) if device.type == "cuda" else _subsets_torch


@functools.cache
def _tried_triton(device: torch.device) -> ModuleType:
    """Compare the kernels with the reference. This waits for the device, so it must precede a CUDA graph's capture."""
    if not has_triton():
        return _subsets_torch
    # Several tiles of sets and of groups, with wide, forbidden, infeasible and NaN logits.
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(35, 5, 5, generator=generator, dtype=torch.float64, device="cpu")
    logits[::4] *= 1000
    logits[1::4, 2, 3], logits[2, :2, 1:], logits[3, 4, 0] = -math.inf, -math.inf, math.nan
    uniforms = torch.rand(4, 35, 5, generator=generator, dtype=torch.float64, device="cpu")
    expected = *_subsets_torch.log_permanent_and_marginals(logits), _subsets_torch.sample_matchings(logits, uniforms)
    logits = logits.to(device)
    uniforms = uniforms.to(device)
    try:
        from pyro_shuffle.ops import _subsets_triton

        found = *_subsets_triton.log_permanent_and_marginals(logits), _subsets_triton.sample_matchings(logits, uniforms)
        torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-9, equal_nan=True, check_device=False)
    except Exception as error:  # Triton also fails without a C compiler, and on old cards
        warn_of_failed_check("permanents", device, error)
        return _subsets_torch
    return _subsets_triton
