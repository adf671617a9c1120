"""Why a column was not found."""

import difflib
import re
from collections.abc import Hashable, Sequence

from pyro_shuffle.tables.notes import listed


def hint(name: str, header: Sequence[Hashable], top: Sequence[str], header_line: int) -> str:
    """The header that was found, and the likeliest reason that `name` is not in it. `top` is a file's first lines."""
    text = f"Its header reads {listed([cell for cell in header if cell != ''], 12)}."
    word = re.compile(rf"(?:^|[,;|\t])[\s\"]*{re.escape(name)}[\s\"]*(?:$|[,;|\t])", re.IGNORECASE)
    line = next((number for number, line in enumerate(top, 1) if word.search(line)), None)
    if line is not None and any(word.search(str(cell)) for cell in header):
        return f"{text} The lines were not split where they should be. Name the separator with sep=...."
    if line is not None and line != header_line:
        return f"{text} The name is on line {line}. If that is the header, pass skip_rows={line - 1}."
    known = {str(cell).casefold(): cell for cell in header}
    if "," in name and all(part.strip().casefold() in known for part in name.split(",")):
        return "Give each name apart, with no commas between them."
    if top and len(header) == 1 and name in str(header[0]).replace('"', "").split():
        return f"{text} If single spaces separate the cells, pass sep=' '."
    if near := difflib.get_close_matches(name.casefold(), known, 1):
        return f"Did you mean {known[near[0]]!r}? {text}"
    return text
