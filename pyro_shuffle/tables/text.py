"""From a file, compressed or not, to text."""

from __future__ import annotations

import bz2
import gzip
import lzma
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import limits
from pyro_shuffle.tables.notes import Notes
from pyro_shuffle.tables.options import Reading
from pyro_shuffle.tables.sheet import FORMATS, choose, reading_as

_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pyarrow.input_stream(path, compression="zstd"),
}


def read(path: Path, options: Reading, notes: Notes) -> tuple[str, bool]:
    """The text with \\n for every line end, and whether its encoding is in doubt."""
    text, guessed = _decode(path, _content(path, options), options.encoding, notes)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path} has a NUL character in line {line:,}, which text cannot hold. Remove it. {FORMATS}")
    return text, guessed


def _content(path: Path, options: Reading) -> bytes:
    suffix = path.suffix.lower()
    if suffix != ".zip" and suffix not in _OPENERS:
        return path.read_bytes()
    with reading_as(path, f"a {suffix} file"):
        if suffix in _OPENERS:
            return _unpack(path, _OPENERS[suffix](path))
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
            return _unpack(path, archive.open(choose(path, members, options.sheet, "file")))


def _unpack(path: Path, stream: Any) -> bytes:
    content = bytearray()
    with stream:
        while block := stream.read(2**22):
            content += block
            limits.check_file(f"Once unpacked, {path}", len(content), limits.MAX_TEXT_BYTES)
    return bytes(content)


def _decode(path: Path, content: bytes, encoding: str | None, notes: Notes) -> tuple[str, bool]:
    import charset_normalizer

    if encoding is not None:
        try:
            text = content.decode(encoding)
        except (LookupError, UnicodeError) as error:
            raise DataError(f"{path} cannot be read with encoding={encoding!r}: {error}. Name another.") from error
        # One encoding given for two files may be meant for the other, if this one is sound UTF-8.
        as_utf8 = content.decode(errors="replace")
        return text, "\ufffd" not in as_utf8 and as_utf8.removeprefix("\ufeff") != text.removeprefix("\ufeff")
    # The library's score is made for prose. On tables it rejects sound files, and ranks cp1252 above valid UTF-8.
    matches = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1e9)
    found = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    text = str(found)
    if found is None or "\0" in text[:4]:
        raise DataError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. If it is text, name its encoding with "
            f"encoding=..., such as cp1250 or shift_jis. A file in another format must be unpacked, and have that "
            f"format's ending. {FORMATS}"
        )
    letter = None if found.encoding.startswith("utf") else re.search(r"[^\x00-\x7f]", text)
    if letter is None:
        return text, False
    before = re.split(r'[,;\t"\r\n]', text[max(0, letter.start() - 20) : letter.start()])[-1]
    after = re.split(r'[,;\t"\r\n]', text[letter.start() : letter.start() + 20])[0]
    notes.add(
        f"{path} is not UTF-8 and was read as {found.encoding}, which gives {before + after!r}. If those letters "
        "are wrong, pass encoding=..., such as mac_roman or cp1250.",
        urgent=True,
    )
    return text, True
