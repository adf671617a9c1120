"""The `pyro-shuffle` command. Torch is imported only once the arguments have been parsed."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from pyro_shuffle.cli.arguments import in_flags, parse
from pyro_shuffle.errors import FitError, FitWarning


def load_commands() -> ModuleType:
    """Import what the commands need, which takes seconds."""
    from pyro_shuffle.cli import commands

    return commands


def main(argv: Sequence[str] | None = None, load: Callable[[], ModuleType] = load_commands) -> int:
    """Run a command. The status is 0 for success, 2 for bad input and 1 for a fit that broke down."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    options = parse(argv)
    try:
        commands = load()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FitWarning)  # findings are printed last
            warnings.showwarning = partial(_show, set())
            getattr(commands, options.command)(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as head, has seen enough
        _discard_output()
        return 1
    except OSError as error:
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        return _fail(2, f"{error.filename}: {error.strerror}." if error.filename else error.strerror or str(error))
    except ValueError as error:
        return _fail(2, str(error))
    except (FitError, MemoryError) as error:
        return _fail(1, str(error) or "Memory ran out. Use fewer rows, features or chains.")
    except KeyboardInterrupt:
        return _fail(130, "Interrupted.")
    return 0


def _discard_output() -> None:
    """Standard output takes no more, and Python would report that again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _show(shown: set[str], message: Warning | str, *_: Any, **__: Any) -> None:
    """Each warning once, though a command may read a table several times."""
    from tqdm import tqdm

    if str(message) not in shown:
        shown.add(str(message))
        tqdm.write(f"warning: {in_flags(str(message))}", file=sys.stderr)  # above any line of progress


def _fail(status: int, message: str) -> int:
    print(f"pyro-shuffle: error: {in_flags(message)}", file=sys.stderr)
    return status
