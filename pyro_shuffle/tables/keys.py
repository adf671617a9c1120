"""Which rows share a key, and what that says of the overlap of two tables."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import cells
from pyro_shuffle.tables.notes import Notes, counted, listed
from pyro_shuffle.tables.table import Table, as_index


class Keys(NamedTuple):
    codes: list[np.ndarray]  # for each table, its rows' keys as codes from 0, in order of first appearance
    labels: pd.Index

    def of(self, *rows: np.ndarray) -> Keys:
        """The keys of some rows of each table."""
        parts = [codes[kept] for codes, kept in zip(self.codes, rows, strict=True)]
        codes, used = pd.factorize(np.concatenate(parts))
        return Keys(np.split(codes, np.cumsum([len(part) for part in parts[:-1]], dtype=int)), self.labels[used])

    def sizes(self) -> list[np.ndarray]:
        return [np.bincount(codes, minlength=len(self.labels)) for codes in self.codes]


def shared(tables: Sequence[Table], by: Sequence[Hashable], loose: bool) -> Keys:
    """Code the rows of all `tables` by the columns `by`. With none, all the rows share one key."""
    codes = np.zeros(sum(map(len, tables)), np.int64)
    parts = [_column(tables, name, loose) for name in by]
    for part, labels in parts:
        codes = pd.factorize(codes * len(labels) + part)[0]
    first = np.unique(codes, return_index=True)[1]
    columns = [labels[part[first]] for part, labels in parts] or [pd.Index(["all"])]
    labels = columns[0] if len(columns) == 1 else pd.MultiIndex.from_arrays(columns).to_flat_index()
    return Keys(np.split(codes, np.cumsum([len(table) for table in tables[:-1]], dtype=int)), labels)


def _column(tables: Sequence[Table], name: Hashable, loose: bool) -> tuple[np.ndarray, pd.Index]:
    rows, spellings, start, notes = [], [], 0, tables[0].notes
    for table in tables:
        (own,) = table.require([name], "the key")
        codes, labels = table.labelled(own, markers=False)
        markers = pd.Series(labels, dtype=object).str.lower().isin(cells.MISSING).to_numpy()
        if markers.any() and table.kind(own) != "text":
            codes = np.where(markers[codes], -1, codes)
        elif markers.any():  # NA may be Namibia
            notes.add(
                f"In column {own!r} of {table.name}, {listed(labels[markers])} was taken as a key like any other. If "
                "it marks a missing key, fill those rows in or remove them.",
                urgent=True,
            )
        advice = "A row without a key belongs to no group. Fill it in, or remove a row of totals, units or notes."
        table.refuse(codes < 0, own, "a missing key ({cell})", advice)
        rows.append(codes + start)
        spellings.append(labels)
        start += len(labels)
    codes, labels = pd.factorize(np.concatenate(spellings))
    alike = pd.factorize(np.array([cells.loose(label) for label in labels], object))[0]
    if len(unclear := np.flatnonzero(np.bincount(alike) > 1)):
        examples = "; ".join(" and ".join(map(repr, labels[alike == code][:3])) for code in unclear[:3])
        outcome = "taken as one" if loose else "kept apart. If they are the same, pass loose_keys=True"
        notes.add(
            f"Keys in column {name!r} differ only in letter case, accents, spaces or leading zeros "
            f"({counted(len(unclear), 'case')}: {examples}). They were {outcome}.",
            urgent=not loose,
        )
        if loose:
            codes, labels = alike[codes], labels[np.unique(alike, return_index=True)[1]]
    return codes[np.concatenate(rows)], as_index(labels)


def report(keys: Keys, inputs: Table, outputs: Table) -> None:
    """Note the keys that one table lacks, and refuse tables that share none."""
    sizes, notes = keys.sizes(), inputs.notes
    if not (sizes[0] * sizes[1]).any():
        examples = [listed(keys.labels[size > 0], 3) for size in sizes]
        doubts = " ".join(line for line in notes.urgent if not line.startswith("Left out"))
        raise DataError(
            f"The tables have no key in common: {inputs.name} has {examples[0]}, and {outputs.name} has {examples[1]}. "
            + (doubts or "Check that by=... names the same kind of key in both.")
        )
    fates = "Those inputs have no output, and say nothing of the effects.", "Those outputs have no partner."
    for table, own, other, fate in zip((inputs, outputs), sizes, sizes[::-1], fates, strict=True):
        if (alone := other == 0).any():
            notes.add(
                f"{counted(alone.sum(), 'key')} of {(own > 0).sum():,}, with {counted(own[alone].sum(), 'row')}, found "
                f"only in {table.name}: {listed(keys.labels[alone])}. {fate}",
                urgent=True,
            )


def judge(keys: Keys, overlap: str | None, dropped: int, notes: Notes) -> bool:
    """Whether outputs may be strangers to the inputs, with a note why. The outputs of `dropped` inputs are strangers.

    A row with a missing target counts, since its person is in the table.
    """
    spare = np.subtract(*keys.sizes())
    inputs, outputs = int(spare.clip(min=0).sum()), int(-spare.clip(max=0).sum())
    partial = overlap == "partial" or (overlap is None and inputs > 0 and outputs + dropped > 0)
    reason = "as asked"
    if overlap is None and (inputs or outputs):
        reason = f"since the groups' sizes leave {counted(inputs, 'input')} and {counted(outputs, 'output')} unmatched"
        reason += f", and {counted(dropped, 'input')} went as incomplete" * (dropped > 0)
    elif overlap is None:
        reason = "since every group has as many inputs as outputs"
    if overlap == "full" and inputs > 0 and outputs > 0:
        notes.add(
            f"overlap='full' was asked for, but the groups' sizes leave {counted(inputs, 'input')} and "
            f"{counted(outputs, 'output')} unmatched, so each table holds people whom the other lacks. Forced "
            "matches shrink the effects. Leave overlap unset to learn how many there are.",
            urgent=True,
        )
    if partial:
        notes.add(f"Partial overlap is assumed, {reason}: any output may lack its input, at the rate mismatch_rate.")
    else:
        notes.add(
            f"Full overlap is assumed, {reason}: every row of a group's smaller side has a partner. If both tables "
            "may hold people whom the other lacks, pass overlap='partial'."
        )
    return partial
