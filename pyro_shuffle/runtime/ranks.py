"""The processes of a `torch.distributed` job that share one fit."""

from __future__ import annotations

import atexit
import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from pyro_shuffle.compat import default_store, tree_map_only
from pyro_shuffle.errors import FitError
from pyro_shuffle.runtime.identity import difference

_PATIENCE = {None: timedelta(seconds=60), True: timedelta(minutes=30)}  # for the other ranks to call `fit`


@dataclass(frozen=True)
class Ranks:
    """This process and its partners. By default it has none, and each method does nothing."""

    rank: int = 0
    size: int = 1
    gpu: int = -1  # the index of the one that holds the data, if any does

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, with its tensors on the default device."""
        if self.size == 1:
            return [value]
        found: list[Any] = [None] * self.size
        with _contact(), torch.cuda.device(self.gpu), torch.device("cpu"):  # NCCL sends from the current GPU
            distributed.all_gather_object(found, tree_map_only(Tensor, Tensor.cpu, value))
        return tree_map_only(Tensor, lambda tensor: tensor.to(torch.get_default_device()), found)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        with _contact(), torch.cuda.device(self.gpu):
            total = tensor.to("cuda" if distributed.get_backend() == "nccl" else tensor.device, copy=True).contiguous()
            distributed.all_reduce(total)
        return total.to(tensor.device)

    def stream(self, generator: torch.Generator) -> torch.Generator:
        """A stream for this rank's own work. `generator` stays the same on all."""
        if self.size == 1:
            return generator
        return torch.Generator(generator.device).manual_seed(generator.initial_seed() + 1 + self.rank)

    def any(self, *flags: bool) -> list[bool]:
        return list(flags) if self.size == 1 else self.sum(torch.tensor(flags, dtype=torch.int32)).bool().tolist()


ALONE = Ranks()


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise FitError(
            f"Another rank of the job has died or stopped answering, so there is no result ({str(error)[:200]}). See "
            "its own output for the cause. With checkpoint=..., running the job again resumes it."
        ) from error


class _Job:
    """The ranks meet in the job's key-value store, so one that never comes leaves no collective half done."""

    def __init__(self) -> None:
        self.fits = 0
        self.apart = ""  # why the ranks once had to fit alone
        self._found: Any = None

    def store(self, patience: timedelta) -> tuple[Any, int, int]:
        if distributed.is_initialized():
            store = default_store()
            rank = distributed.get_rank()
            size = distributed.get_world_size()
        else:
            store, rank, size = self._found = self._found or next(distributed.rendezvous("env://", timeout=patience))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return distributed.PrefixStore(f"pyro_shuffle/{attempt}/{self.fits}", store), rank, size


_job = cache(_Job)


def job_size() -> int:
    if not distributed.is_available():
        return 1
    if distributed.is_initialized():
        return distributed.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if {"WORLD_SIZE", "RANK", "MASTER_ADDR"} <= os.environ.keys() else 1


def meet(identity: Callable[[], dict[str, Any]], device: torch.device, wanted: bool | None) -> tuple[Ranks, list[str]]:
    """The ranks that share this fit, which is all if they made the same call; and else a note for the plan."""
    if wanted is False or job_size() == 1:
        return ALONE, []
    job = _job()
    if wanted is None and job.apart:  # from then on they need not fit equally often
        return ALONE, [f"this rank fitted alone, since in an earlier fit {job.apart}"]
    job.fits += 1
    call = json.dumps(identity())
    patience = _PATIENCE[wanted]
    verdict = f"not every rank called ps.fit within {patience.seconds} seconds"
    with suppress(distributed.DistError):  # the store itself may never have been opened
        store, rank, size = job.store(patience)
        store.set(str(rank), call)
        with suppress(distributed.DistStoreError):
            store.wait([str(other) for other in range(size)], patience)
            first, *others = (json.loads(store.get(str(other))) for other in range(size))
            names = [name for other in others if (name := difference(first, other))]
            verdict = f"the ranks differed in their {names[0]}" if names else "same"
        verdict = store.compare_set("verdict", "", verdict).decode()  # the first one written holds for all
    if verdict == "same":
        if not distributed.is_initialized():
            backend = "nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
            atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
        return Ranks(rank, size, device.index if device.type == "cuda" else -1), []
    if wanted:
        raise ValueError(f"distributed=True, but {verdict}. Make the same call on every rank, with all of the data.")
    job.apart = verdict
    warnings.warn(
        f"Each rank fits alone, since {verdict}. If that is meant, pass distributed=False. To share one fit, make "
        "the same call on every rank, with all of the data.",
        stacklevel=3,
    )
    return ALONE, [f"this rank fitted alone, since {verdict}"]
