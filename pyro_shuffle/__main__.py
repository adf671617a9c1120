"""The `pyro-shuffle` command as a process of its own, which `python -m pyro_shuffle` also starts.

On a small table, much of a command's time would go to Python's housekeeping of the objects that the imports make.
"""

import atexit
import gc
import os
import sys
from contextlib import suppress
from types import ModuleType
from typing import NoReturn

from pyro_shuffle import cli


def run() -> NoReturn:
    """Run the command that the process was given, and exit with its status."""
    statuses: list[int] = []
    atexit.register(_exit_at_once, statuses)  # before the libraries' own handlers, so that it runs after them
    statuses.append(cli.main(load=_load_frozen))
    sys.exit(statuses[0])


def _load_frozen() -> ModuleType:
    """What the imports make is never garbage, so the collector need not search it, then or later."""
    gc.disable()
    try:
        return cli.load_commands()
    finally:
        gc.freeze()
        gc.enable()


def _exit_at_once(statuses: list[int]) -> None:
    """Skip freeing every object, if the command has returned. By then it has closed its files."""
    if statuses:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(statuses[0])


if __name__ == "__main__":
    run()
