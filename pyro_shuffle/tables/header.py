"""Why a column was not found."""

import csv
import difflib
import re
from collections.abc import Callable, Hashable, Sequence

from pyro_shuffle.tables.notes import counted, listed


def hint(name: str, header: Sequence[Hashable], top: Sequence[str], lines: Callable[[], list[bytes]]) -> str:
    """The header that was found, and the likeliest reason that `name` is not in it. `top` is a file's first lines."""
    text = f"Its header reads {listed([cell for cell in header if cell != ''], 12)}."
    word = re.compile(rf"(?:^|[,;|\t])[\s\"]*{re.escape(name)}[\s\"]*(?:$|[,;|\t])", re.IGNORECASE)
    line = next((number for number, line in enumerate(top) if word.search(line)), None)
    if line is not None and (ragged := _ragged(lines(), line)):
        return f"{text} {ragged}"
    if line is not None and any(word.search(str(cell)) for cell in header):
        return f"{text} The lines were not split where they should be. Name the separator with sep=...."
    if line:
        return f"{text} The name is on line {line + 1}. If the lines above are titles, pass skip_rows={line}."
    known = {str(cell).casefold(): cell for cell in header}
    if "," in name and all(part.strip().casefold() in known for part in name.split(",")):
        return "Give each name apart, with no commas between them."
    if near := difflib.get_close_matches(name.casefold(), known, 1):
        return f"Did you mean {known[near[0]]!r}? {text}"
    if top and len(header) == 1 and name in top[0].replace('"', "").split():
        return f"{text} If single spaces separate the cells, pass sep=' '."
    titles = " If those are titles, pass skip_rows=...." * bool(top)
    return f"{text} If the column has another name there, rename it.{titles}"


def _ragged(lines: list[bytes], start: int) -> str:
    """Point at a line that is not as wide as the header on line `start`, if there is one."""
    if not lines:
        return ""
    sep = max(";\t|,", key=lines[start].decode().count)
    rows = csv.reader((line.decode().strip(" ") for line in lines[start:]), delimiter=sep)
    try:
        width = len(next(rows))
        odd = [(start + rows.line_num, len(row)) for row in rows if row and len(row) != width]
    except csv.Error:
        return f"Look for a quote that is never closed, above line {start + rows.line_num}."
    if not odd:
        return ""
    number, count = odd[0]
    way = "Mend that line, or remove it if it is a note."
    if count == width + 1 and len(odd) > 1:
        way = "If the rows start with R's row names, pass row_names=True. For decimal commas, pass sep=';'."
    return f"Line {number} has {counted(count, 'cell')}, but the names on line {start + 1} have {width}. {way}"
