"""A driver's loop, which can be saved as it runs and resumed."""

from __future__ import annotations

import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from pyro_shuffle import storage
from pyro_shuffle.errors import DataError
from pyro_shuffle.program.target import Target
from pyro_shuffle.runtime.identity import difference
from pyro_shuffle.runtime.ranks import ALONE, Ranks
from pyro_shuffle.runtime.snapshot import Snapshots, Unlike

_VERSION = 1
_SOONEST, _LATEST = 2.0, 60.0  # seconds between saves, which are otherwise a tenth of the time run so far
_SPARING = 20  # but at least this many times as long as a save takes


class Checkpoint:
    """A file that holds one call's progress. Among several ranks, the first reads and writes it for all."""

    def __init__(self, path: storage.FilePath, call: dict[str, Any], seed: int, ranks: Ranks) -> None:
        """`call` is the call's identity. If it has no seed, that of the file takes the place of `seed`."""
        self.path = path
        self.resumed = 0
        self._ranks = ranks
        self._has_warned = False
        call = {"release": import_module("pyro_shuffle").__version__, "number of ranks": ranks.size, **call}
        found: Any = None
        if not ranks.rank:
            try:
                found = self._opened(call, seed)
            except (DataError, OSError) as error:
                found = error
        if isinstance(found := ranks.gather(found)[0], Exception):
            raise found
        self._call, self.step, states = found["call"], found["step"], found["states"]
        self.seed, self.state = self._call["seed"], states and states[ranks.rank]

    def _opened(self, call: dict[str, Any], seed: int) -> dict[str, Any]:
        if not storage.check_writable(self.path).exists() or not os.path.getsize(self.path):
            return {"call": call | {"seed": seed}, "step": 0, "states": None}
        found = storage.read(self.path, "checkpoint", _VERSION)
        seed = found["call"]["seed"] if call["seed"] is None else seed
        if name := difference(call | {"seed": seed}, found["call"]):
            raise self.foreign(name)
        return found

    def foreign(self, name: str) -> DataError:
        return DataError(
            f"The checkpoint {os.fspath(self.path)!r} is from a fit that differs in its {name}. Repeat that call to "
            "resume it. To start afresh, give another path, or delete the file."
        )

    def save(self, step: int, state: dict[str, Any] | None) -> None:
        """A checkpoint is there to protect the fit, so a failure to write it must not end the fit."""
        states = self._ranks.gather(state)
        if self._ranks.rank:
            return
        try:
            storage.write(self.path, "checkpoint", _VERSION, {"call": self._call, "step": step, "states": states})
        except OSError as error:
            if not self._has_warned:
                message = f"The checkpoint was not saved: {error.strerror or error} The fit goes on, and tries again."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._has_warned = True


class Loop:
    """How a driver's loop runs: with which checkpoint, and among which ranks."""

    def __init__(self, checkpoint: Checkpoint | None = None, ranks: Ranks = ALONE) -> None:
        self.checkpoint, self.ranks = checkpoint, ranks

    @contextmanager
    def steps(self, driver: Any, target: Target, total: int, between: int = 1) -> Iterator[Iterator[int]]:
        """The numbers of the steps that are left. Whatever passes from step to step must be held by `driver`.

        Several ranks hear from each other every `between` steps.
        """
        between = between if self.ranks.size > 1 else 1
        if self.checkpoint is None:
            yield self._plain(total, between)
            return
        device = target.rows.x.device
        streams = [
            torch.default_generator,
            *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else []),
        ]
        with _held_signals() as signals:
            yield self._saved(self.checkpoint, Snapshots((driver, streams), target.rows.x), total, between, signals)

    def _plain(self, total: int, between: int) -> Iterator[int]:
        for step in range(total):
            if step % between == 0:
                self.ranks.any(False)  # which fails if one has died
            yield step

    def _saved(
        self, file: Checkpoint, snapshots: Snapshots, total: int, between: int, signals: list[int]
    ) -> Iterator[int]:
        step, began, layout = 0, time.monotonic(), snapshots.layout
        if self.ranks.any(file.state is not None and file.state["layout"] != layout)[0]:
            raise file.foreign("choice of kernels")
        if not file.step:
            file.save(0, None)  # the seed
        # If a kernel fell back to another, the steps up to then are run again, since only they can make it.
        while step < file.step:
            if signals:
                raise KeyboardInterrupt
            if step % 10 == 0 and self._restored(snapshots, file.state):
                step = file.step
            else:
                yield step
                step += 1
        file.resumed, file.state, due = file.step, None, time.monotonic() + _SOONEST
        while True:
            if step % between == 0 or step == total:
                late, stopping = self.ranks.any(time.monotonic() >= due, bool(signals))
                if (late or stopping or step == total) and step > file.step:
                    before = time.monotonic()
                    file.save(step, snapshots.take() | {"layout": layout})
                    now = time.monotonic()
                    due = now + max(min(max((now - began) / 10, _SOONEST), _LATEST), _SPARING * (now - before))
                if stopping and step < total:
                    raise KeyboardInterrupt
            if step == total:
                return
            yield step
            step += 1

    def _restored(self, snapshots: Snapshots, state: dict[str, Any]) -> bool:
        try:
            restore = snapshots.restorer(state)
        except Unlike:
            restore = None
        if self.ranks.any(restore is None)[0] or restore is None:
            return False
        restore()
        return True


@contextmanager
def _held_signals() -> Iterator[list[int]]:
    """Ctrl-C, or a scheduler's SIGTERM, waits for the step to end. A second one does not wait."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    main = threading.current_thread() is threading.main_thread()
    held = {number: handler for number, handler in usual.items() if main and signal.getsignal(number) is handler}
    signals: list[int] = []

    def note(number: Any, _: Any) -> None:
        signals.append(number)
        signal.signal(number, held[number])

    for number in held:
        signal.signal(number, note)
    try:
        yield signals
    finally:
        for number, handler in held.items():
            signal.signal(number, handler)
        if signal.SIGTERM in signals:
            signal.raise_signal(signal.SIGTERM)
    if signals:  # it came during the last step
        raise KeyboardInterrupt
