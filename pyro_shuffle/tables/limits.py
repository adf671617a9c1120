"""The limits on size. Each is checked before the memory is asked for."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

from pyro_shuffle.errors import DataError

MAX_TEXT_BYTES = 500_000_000
MAX_WORKBOOK_BYTES = 50_000_000
MAX_ROWS = 20_000_000
MAX_CELLS = 250_000_000  # 2 GB in float64
_READING_MEMORY = 4_000_000_000  # about what it takes to read a file at the limit for its format

MAP_IT = "For more, save x with numpy.save and give ps.Data the result of numpy.load(path, mmap_mode='r')."


def memory(root: Path = Path("/")) -> float:
    """The bytes that this process may use: the machine's, or fewer in a container or a batch job."""
    found = [float("inf")]
    if hasattr(os, "sysconf"):
        found.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in _cgroup_limits(root):
        with suppress(OSError, ValueError):  # no such file, or "max"
            found.append(int(file.read_text()))
    return min(found)


def _cgroup_limits(root: Path) -> list[Path]:
    """The files that may hold a limit, for the process's control group and each one above it, in versions 1 and 2."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    files = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                files.append(root / "sys/fs/cgroup" / folder / "memory.max")
            elif "memory" in controllers.split(","):
                files.append(root / "sys/fs/cgroup/memory" / folder / "memory.limit_in_bytes")
    return files


def check_file(what: str, size: int, most: int) -> None:
    """Refuse a file above its format's limit, which shrinks where memory is short."""
    share = min(memory() / _READING_MEMORY, 1)
    if size > share * most:
        reason = "for its format" if share == 1 else f"for its format with {memory() / 1e9:.1f} GB of memory"
        raise DataError(
            f"{what} has {size / 1e6:,.0f} MB, above the limit of {share * most / 1e6:,.0f} MB {reason}. Save the "
            "columns that you need as Parquet."
        )


def check_size(what: str, rows: int, columns: int, advice: str) -> None:
    if rows > MAX_ROWS:
        raise DataError(f"{what} has {rows:,} rows, above the limit of {MAX_ROWS:,}. Fit a sample of the groups.")
    if rows * columns > MAX_CELLS:
        raise DataError(
            f"{what} has {rows:,} rows of {columns:,} values, above the limit of {MAX_CELLS:,} values. {advice}"
        )
    needed = 2 * 8 * rows * columns  # in float64, and one copy
    if needed > 1e6 and needed > memory():
        raise DataError(
            f"{what} has {rows:,} rows of {columns:,} values, which need {needed / 1e9:.1f} GB of memory, and this "
            f"process may use {memory() / 1e9:.1f}. {advice}"
        )
