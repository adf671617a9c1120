"""A driver's loop, which can be saved as it runs and resumed."""

from __future__ import annotations

import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from pyro_shuffle import storage
from pyro_shuffle.errors import DataError
from pyro_shuffle.program.fast_paths import Disqualified, Failures, failures
from pyro_shuffle.program.target import Target
from pyro_shuffle.runtime.identity import difference
from pyro_shuffle.runtime.packing import Packer, Unpacker
from pyro_shuffle.runtime.ranks import ALONE, Ranks
from pyro_shuffle.runtime.snapshot import NotYetMade, Snapshots
from pyro_shuffle.runtime.state import layout, restored, saved

_VERSION = 1
# The seconds between saves are a tenth of the time run so far, within these bounds.
_SOONEST = 2.0
_LATEST = 60.0
_SPARING = 20  # but at least this many times as long as a save takes


class Checkpoint:
    """A file that holds one call's progress. Among several ranks, the first reads and writes it for all."""

    def __init__(self, path: storage.FilePath, call: dict[str, Any], seed: int, ranks: Ranks) -> None:
        """`call` is the call's identity. If it has no seed, that of the file takes the place of `seed`."""
        self.path = path
        self.resumed = 0  # the step from which this call went on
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
        self._call = found["call"]
        self.seed = self._call["seed"]
        self.step = found["step"]
        self.state = found["states"] and found["states"][ranks.rank]
        self.avoided: Failures = found.get("avoided", {})  # the fast paths that the saved run does without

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

    def start_again(self, avoided: Failures) -> None:
        """Drop the saved progress, which came from a fast path that has since failed its check."""
        self.avoided = avoided
        self.step = self.resumed = 0
        self.state = None
        self.save(0, None)

    def save(self, step: int, state: dict[str, Any] | None) -> None:
        """A checkpoint is there to protect the fit, so a failure to write it must not end the fit."""
        states = self._ranks.gather(state)
        if self._ranks.rank:
            return
        contents = {"call": self._call, "avoided": self.avoided, "step": step, "states": states}
        try:
            storage.write(self.path, "checkpoint", _VERSION, contents)
        except OSError as error:
            if not self._has_warned:
                message = f"The checkpoint was not saved: {error.strerror or error} The fit goes on, and tries again."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._has_warned = True


class Loop:
    """How a driver's loop runs: with which checkpoint, and among which ranks."""

    def __init__(self, checkpoint: Checkpoint | None = None, ranks: Ranks = ALONE) -> None:
        self.checkpoint = checkpoint
        self.ranks = ranks

    @contextmanager
    def steps(
        self, state: Any, target: Target, total: int, between: int = 1, undeclared: Sequence[Any] = ()
    ) -> Iterator[Iterator[int]]:
        """The numbers of the steps that are left.

        Whatever passes from step to step must be in the declared `state`, or in the attributes of the `undeclared`
        kernels. Several ranks hear from each other every `between` steps.
        """
        between = between if self.ranks.size > 1 else 1
        if self.checkpoint is None:
            yield self._plain(total, between)
            return
        with _held_signals() as signals:
            yield self._saved(self.checkpoint, _Progress(state, undeclared, target.rows.x), total, between, signals)

    def _contact(self, *flags: bool) -> list[bool]:
        """Whether any rank has each flag. All stop here if one has died, or if a fast path has failed on one."""
        failed, *found = self.ranks.any(bool(failures()), *flags)
        if failed:
            raise Disqualified(failures())
        return found

    def _plain(self, total: int, between: int) -> Iterator[int]:
        for step in range(total):
            if self.ranks.size > 1 and step % between == 0:
                self._contact()
            yield step

    def _saved(
        self, file: Checkpoint, progress: _Progress, total: int, between: int, signals: list[int]
    ) -> Iterator[int]:
        began = time.monotonic()
        if self.ranks.any(file.state is not None and file.state["layout"] != progress.layout)[0]:
            raise file.foreign("choice of kernels")
        if not file.step:
            file.save(0, None)  # the seed
        # If a user's kernel made an object after its set-up, the steps up to then are run again to make it.
        step = 0
        while step < file.step:
            if signals:
                raise KeyboardInterrupt
            if step % 10 == 0 and progress.restore(file.state, self.ranks):
                step = file.step
            else:
                yield step
                step += 1
        file.resumed = file.step
        file.state = None
        due = time.monotonic() + _SOONEST
        while True:
            if step % between == 0 or step == total:
                late, stopping = self._contact(time.monotonic() >= due, bool(signals))
                if (late or stopping or step == total) and step > file.step:
                    before = time.monotonic()
                    file.save(step, progress.take())
                    now = time.monotonic()
                    due = now + max(min(max((now - began) / 10, _SOONEST), _LATEST), _SPARING * (now - before))
                if stopping and step < total:
                    raise KeyboardInterrupt
            if step == total:
                return
            yield step
            step += 1


class _Progress:
    """What one rank saves: the declared state, the global random state, and the attributes of a user's kernels."""

    def __init__(self, state: Any, undeclared: Sequence[Any], inputs: torch.Tensor) -> None:
        self._state = (state, random_streams(inputs.device))
        self._snapshots = Snapshots(tuple(undeclared), inputs)
        self._device = inputs.device
        self.layout = layout(state) + self._snapshots.layout

    def take(self) -> dict[str, Any]:
        packer = Packer()
        parts = {"declared": saved(self._state, packer), "attributes": self._snapshots.take(packer)}
        return {"layout": self.layout, **parts, "tensors": packer.packed()}

    def restore(self, taken: dict[str, Any], ranks: Ranks) -> bool:
        """Whether every rank could take its saved state. If not, nothing has changed."""
        unpacker = Unpacker(taken["tensors"], self._device)
        try:
            restore_attributes = self._snapshots.restorer(taken["attributes"], unpacker)
        except NotYetMade:
            restore_attributes = None
        if ranks.any(restore_attributes is None)[0] or restore_attributes is None:
            return False
        restore_attributes()
        restored(self._state, taken["declared"], unpacker)
        return True


def random_streams(device: torch.device) -> list[torch.Generator]:
    """The global generators from which a model on `device` may draw."""
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    return [torch.default_generator]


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
