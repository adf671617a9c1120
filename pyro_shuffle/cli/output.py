"""Write results so that a failure leaves the earlier ones whole, and a spreadsheet runs none of them."""

import os
import re
import sys
import tempfile
import textwrap
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import pandas as pd

from pyro_shuffle import storage
from pyro_shuffle.cli.arguments import in_flags
from pyro_shuffle.progress import working

# A spreadsheet may also start a cell after a semicolon, a tab or a line break.
_FORMULA = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@])")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")


def has_progress(options: Namespace) -> bool:
    """Whether a person is watching, and wants to see it."""
    return sys.stderr.isatty() and not options.quiet


def wrapped(text: str) -> str:
    """A message in the command line's terms, and in lines that fit a terminal."""
    if not sys.stdout.isatty():
        return in_flags(text)
    return textwrap.fill(in_flags(text), 100, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)


def write_csv(frame: pd.DataFrame, target: Path | IO[bytes]) -> None:
    """UTF-8, with an apostrophe before any text that would start a formula."""
    frame = pd.DataFrame({_inert(name): _inert_column(column) for name, column in frame.items()})
    frame.to_csv(target, index=False, encoding="utf-8", lineterminator="\n")


def _inert_column(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "biuf":
        return column
    codes, values = pd.factorize(column)
    return pd.Series([*map(_inert, values), ""], dtype=object).take(codes).set_axis(column.index)


def _inert(value: Any) -> str:
    text = " / ".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return text if _NUMBER.fullmatch(text) else _FORMULA.sub("'", text)


def check(folder: Path, names: Iterable[str], sources: Iterable[str | Path]) -> None:
    """Raise now, and not after a long fit, if these files cannot be written or would replace what is being read."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise ValueError(f"{nearest} is a file, so it cannot hold the results. Choose another --out.")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ValueError(f"Nothing can be written in {nearest}: {error.strerror}. Choose another --out.") from error
    read = [Path(source) for source in sources if Path(source).exists()]
    for path in (folder / name for name in names):
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a file, so the results cannot replace it. Choose another --out.")
        if path.exists() and any(map(path.samefile, read)):
            raise ValueError(f"The results would replace {path}, which is being read. Choose another --out.")


def publish(folder: Path, writers: Mapping[str, Callable[[Path], Any]]) -> None:
    """Write all the files aside, then move them in. If a move fails, the earlier files come back."""
    current = folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder) as name:
            aside = Path(name)
            for file, write in writers.items():
                current = folder / file
                with working(file):
                    write(aside / file)
                with (aside / file).open("rb+") as written:
                    os.fsync(written.fileno())  # a network's disk may only now say that it is full
            current = folder
            _move_in(aside, folder, writers)
    except OSError as error:
        raise storage.write_failure(current, error) from None


def _move_in(aside: Path, folder: Path, files: Iterable[str]) -> None:
    moves = []
    try:
        for file in files:
            for source, target in ((folder / file, aside / f"{file}.earlier"), (aside / file, folder / file)):
                if source.exists():
                    source.replace(target)
                    moves.append((source, target))
    except BaseException:
        for source, target in reversed(moves):
            target.replace(source)
        raise
