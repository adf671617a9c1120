"""A column as labels, and the spellings that may or may not be one label: North and north, or 1.1 and 1.10."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.tables import cells
from pyro_shuffle.tables.notes import counted, listed
from pyro_shuffle.tables.table import Table


class Labels(NamedTuple):
    codes: np.ndarray  # for each row, the place of its label, or -1 where it is missing
    labels: np.ndarray  # in order of first appearance

    def renamed(self, labels: Sequence[str | None] | np.ndarray) -> Labels:
        """With a new name for each label. Labels that get one name merge, and None is missing."""
        merged, distinct = pd.factorize(np.array(labels, object))
        return Labels(np.append(merged, -1)[self.codes], distinct)


def written(table: Table, name: Hashable, markers: bool = True) -> Labels:
    """The cells as they are spelt, but for spaces. `markers`, such as NA, are missing."""
    column = table.column(name)
    is_text = column.dtype.kind not in "iufM"
    if column.dtype.kind not in "iu":
        column = table.text(name, markers)
    codes, distinct = pd.factorize(column)
    spell = cells.tidy if is_text else cells.label
    spelt = [spell(str(one)) for one in distinct.tolist()]
    if missing := {cells.label(code) for code in table.values.codes(name)}:
        return Labels(codes, distinct).renamed([None if cells.label(one) in missing else one for one in spelt])
    return Labels(codes, distinct).renamed(spelt)


def read(table: Table, name: Hashable, markers: bool, loose: bool, option: str) -> Labels:
    """The column's labels. Two that look alike are merged if `loose`, and else an error that names that `option`."""
    found = written(table, name, markers)
    if table.is_as_written(name):
        return found
    found = found.renamed([_plain(label) for label in found.labels])
    alike, forms = pd.factorize(np.array([cells.loose(label) for label in found.labels], object))
    if len(forms) == len(found.labels):
        return found.renamed([cells.label(label) for label in found.labels])
    counts = np.bincount(found.codes[found.codes >= 0], minlength=len(found.labels))
    usual = pd.Series(counts).groupby(alike).idxmax().to_numpy()[alike]  # for each label, its commonest spelling
    others = np.flatnonzero(usual != np.arange(len(usual)))
    if not loose:
        odd = others[0]
        more = f" So do {counted(len(others) - 1, 'more spelling')}." if len(others) > 1 else ""
        rest = (
            f". It differs from {found.labels[usual[odd]]!r} only in letter case, accents, spaces, zeros or a final "
            f"stop.{more} If they are the same, pass {option}=True. If they differ, pass as_written={name!r}."
        )
        table.fail(int(np.argmax(found.codes == odd)), name, "{cell}", rest)
    pairs = [f"{found.labels[odd]} as {found.labels[usual[odd]]}" for odd in others]
    table.notes.add(f"In column {name!r} of {table.name}, spellings were merged: {listed(pairs, 3)}.")
    return found.renamed([cells.label(label) for label in found.labels[usual]])


def _plain(spelling: str) -> str:
    """One spelling for what is surely one number, such as 7 and 7.0. Not so 1.1 and 1.10, or 1 and 1.000."""
    label = cells.label(spelling)
    if label != spelling and re.fullmatch(r"[+-]?[0-9]+[.,][0-9]*0", spelling) and not re.search("[.,]00?$", spelling):
        return spelling.replace(",", ".")
    return label


def places(labels: Sequence[str] | np.ndarray, known: Sequence[str]) -> np.ndarray:
    """Each label's place among the `known` ones, or -1. Spelling matters only if it tells known ones apart."""
    exact = {label: place for place, label in enumerate(known)}
    loose = {cells.loose(label): place for label, place in exact.items()}
    if len(loose) == len(exact):
        return np.array([loose.get(cells.loose(label), -1) for label in labels], int)
    return np.array([exact.get(label, exact.get(_plain(label), -1)) for label in labels], int)
