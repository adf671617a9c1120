"""Compile by numba, with a cache on disk wherever one can be kept, and say so while it takes."""

import gc
import hashlib
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba import config, types
from numba.core import event
from numba.core.caching import CompileResultCacheImpl, FunctionCache, IndexDataCacheFile
from numba.core.registry import CPUDispatcher

from pyro_shuffle.progress import working

_COMPILING = "compiling for the first use, which can take a minute"
_FOLDER = Path(__file__).parent
_IMPORT = re.compile(r"^from pyro_shuffle\.ops([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def cached_njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`njit(cache=True, **options)`, which itself fails if no folder can be written to, or if the disk is full."""

    def decorate(function: Callable[..., Any]) -> Any:
        return function if config.DISABLE_JIT else _EntryLoop(function, options)

    return decorate


class _Loop(CPUDispatcher):
    def __init__(self, function: Callable[..., Any], options: dict[str, Any], store: type[FunctionCache]) -> None:
        super().__init__(function, targetoptions={"nopython": True, "no_cfunc_wrapper": True, **options})
        with suppress(RuntimeError):  # there is no folder for a cache
            self._cache = store(function)


class _EntryLoop(_Loop):
    """A loop that Python can call. Compiled code calls a twin with no wrapper for Python, which is slow to compile."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(function, options, _OptionalCache)
        self._twin = _Loop(function, options | {"no_cpython_wrapper": True}, _TwinCache)

    @property
    def _numba_type_(self) -> types.Dispatcher:
        """What compiled code sees. A loop that Python has called is compiled already."""
        return types.Dispatcher(self if self.overloads else self._twin)


def _imported(path: Path) -> list[Path]:
    """The files of this folder that one of them imports."""
    found = []
    for module, names in _IMPORT.findall(path.read_text(encoding="utf-8")):
        place = _FOLDER.joinpath(*module.split("."))
        found += [place.with_suffix(".py"), *(place / f"{name}.py" for name in re.findall(r"\w+", names))]
    return [file for file in found if file.is_file()]


@cache
def _stamp(path: Path) -> str:
    """A digest of a file, and of all that it imports from this folder. numba would look at the file alone."""
    return hashlib.sha256(path.read_bytes() + "".join(map(_stamp, _imported(path))).encode()).hexdigest()


class _Index(IndexDataCacheFile):
    """numba unpickles an index before it looks at the stamp, and an old one may name a type that is gone."""

    def __init__(self, folder: str, name: str, stamp: str) -> None:
        super().__init__(folder, name, stamp)
        self._version: Any = (self._version, stamp)  # which it looks at first


class _OptionalCache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = _stamp(Path(function.__code__.co_filename))
        self._cache_file = _Index(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError:
            # numba writes the index first, so it may now point to code that was compiled from an older source.
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()  # noqa: SLF001 - numba gives the index no public name


class _TwinFiles(CompileResultCacheImpl):
    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}.twin"


class _TwinCache(_OptionalCache):
    """Files of its own: numba's key leaves out the options, and Python must never be handed a twin."""

    _impl_class = _TwinFiles


class _WhileCompiling(event.Listener):
    """Tells the user. It also pauses the garbage collector, which would search all of torch's objects many times."""

    def __init__(self) -> None:
        self._open: list[ExitStack] = []  # compiles nest, and numba runs them in one thread at a time

    def on_start(self, compile_event: event.Event) -> None:
        stack = ExitStack()
        self._open.append(stack)
        if isinstance(compile_event.data["dispatcher"], _Loop):
            stack.enter_context(working(_COMPILING))
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)

    def on_end(self, compile_event: event.Event) -> None:
        if self._open:  # or this module was imported during another library's compile
            self._open.pop().close()


event.register("numba:compile", _WhileCompiling())
