"""Tell the user, on standard error, what a slow call is doing.

A method's main loop has a `progress_bar`. Any other work names itself by `working` or `counting`, which show nothing
unless the call has been silent for `DELAY` seconds. A thread then draws one line, which goes when the work ends:

    Writing the report: pictures 3/9 [00:04]

So code that cannot report as it goes, such as a compiler, is covered too.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from tqdm.auto import tqdm

DELAY = 2.0
"""Seconds without a bar, after which the line appears."""

TICK = 0.5
"""Seconds between its updates."""

Item = TypeVar("Item")


@dataclass(eq=False)
class Task:
    """A piece of work under way. If it has a `total`, add to `done` as it goes."""

    text: str
    total: int | None = None
    done: int = 0
    bar: tqdm | None = None

    def __str__(self) -> str:
        return self.text if self.total is None else f"{self.text} {self.done:,}/{self.total:,}"


class _Display:
    """The tasks of one call by the user, outermost first."""

    def __init__(self, is_shown: bool) -> None:
        self._tasks: list[Task] = []
        self._lock = threading.Lock()
        self._line: tqdm | None = None
        self._began = time.monotonic()
        self._silent_since = self._began
        self._ended = threading.Event()
        if is_shown:
            threading.Thread(target=self._tick, name="pyro-shuffle progress", daemon=True).start()

    @contextmanager
    def doing(self, task: Task) -> Iterator[None]:
        with self._lock:
            self._tasks.append(task)
        try:
            yield
        finally:
            with self._lock:
                self._tasks.remove(task)

    def open_bar(self, task: Task, unit: str) -> tqdm:
        with self._lock:
            self._clear()
            task.bar = tqdm(desc=task.text, total=task.total, unit=f" {unit}")
            return task.bar

    def close_bar(self, task: Task, bar: tqdm) -> None:
        with self._lock:
            bar.set_description_str(task.text, refresh=False)
            bar.close()
            task.bar = None
            self._silent_since = time.monotonic()

    def end(self) -> None:
        with self._lock:
            self._ended.set()
            self._clear()

    def _tick(self) -> None:
        while not self._ended.wait(TICK):
            with self._lock:
                if self._tasks and not self._ended.is_set():
                    self._draw()

    def _draw(self) -> None:
        """An open bar stands in for the line."""
        now = time.monotonic()
        innermost = self._tasks[-1]
        for task in reversed(self._tasks):
            if task.bar is not None:
                task.bar.set_description_str(task.text if task is innermost else f"{task.text}, {innermost}")
                return
        if now - self._silent_since < DELAY:
            return
        outermost = self._tasks[0]
        text = str(outermost) if outermost is innermost else f"{outermost}: {innermost}"
        text += f" [{tqdm.format_interval(now - self._began)}]"
        if self._line is None:
            self._line = tqdm(desc=text, bar_format="{desc}", leave=False)
        else:
            self._line.set_description_str(text)

    def _clear(self) -> None:
        if self._line is not None:
            self._line.close()
            self._line = None


_DISPLAY: ContextVar[_Display | None] = ContextVar("display", default=None)


@contextmanager
def _display(is_shown: bool) -> Iterator[_Display]:
    """That of the call under way, or else a new one."""
    if (current := _DISPLAY.get()) is not None:
        yield current
        return
    display = _Display(is_shown)
    token = _DISPLAY.set(display)
    try:
        yield display
    finally:
        _DISPLAY.reset(token)
        display.end()


@contextmanager
def working(text: str, show: bool | None = None, *, total: int | None = None) -> Iterator[Task]:
    """Name the work inside.

    A public call says whether to `show` it, and the package's inner parts leave that out. One public call within
    another adds nothing to the line.
    """
    task = Task(text, total)
    if show is not None and _DISPLAY.get() is not None:
        yield task
        return
    with _display(bool(show)) as display, display.doing(task):
        yield task


def counting(items: Collection[Item], text: str) -> Iterator[Item]:
    """Each of `items`, as a task that counts them."""
    display = _DISPLAY.get() or _Display(is_shown=False)  # a generator must not set its caller's context
    task = Task(text, len(items))
    with display.doing(task):
        for item in items:
            yield item
            task.done += 1


@contextmanager
def progress_bar(text: str, total: int | None, unit: str, show: bool) -> Iterator[tqdm]:
    """A bar that appears at once, and stays on the screen."""
    if not show:
        yield tqdm(total=total, disable=True)
        return
    task = Task(text, total)
    with _display(show) as display, display.doing(task):
        bar = display.open_bar(task, unit)
        try:
            yield bar
        finally:
            display.close_bar(task, bar)
