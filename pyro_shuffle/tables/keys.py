"""Which rows share a key, and what that says of the overlap of two tables."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import cells, dates, numbers, spellings
from pyro_shuffle.tables.codes import check_key
from pyro_shuffle.tables.notes import Notes, counted, listed
from pyro_shuffle.tables.options import names
from pyro_shuffle.tables.spellings import Labels
from pyro_shuffle.tables.table import Table, as_index

_THOUSANDS = "[1-9][0-9]{0,2}(?:[., '][0-9]{3})+"
_ROUNDED = r"[1-9](?:[.,][0-9]{1,5})?E\+(?:1[1-9]|[2-9][0-9])"  # how a spreadsheet saves a number of 12 digits or more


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


def columns(by: Any, inputs: Table, outputs: Table) -> list[tuple[Hashable, Hashable]]:
    """Each of the key's columns, under its names in the two tables."""
    found = []
    for left, right in spelt(by):
        if inputs.find(f"{left}={right}") is not None:  # a name with = in it
            left = right = f"{left}={right}"
        if inputs is outputs and left != right:
            raise DataError(
                f"by=... gives the key {left!r} a second name, {right!r}, but there is one table. Give one."
            )
        for table, name in ((inputs, left), (outputs, right)):
            if table.find(name) is None and inputs is not outputs and left == right:
                both = f"NAME={name}" if table is inputs else f"{name}=NAME"
                raise DataError(
                    f"{table.name} has no column {name!r} (the key). {table.hint(name)} If the key has another name "
                    f"there, pass by={both!r}."
                )
        found.append((inputs.require([left], "the key")[0], outputs.require([right], "the key")[0]))
    return found


def spelt(by: Any) -> list[tuple[Any, Any]]:
    """The pairs of names in `by`: a name, "site=site_id", {"site": "site_id"}, or a list of those."""
    found: list[tuple[Any, Any]] = []
    for one in [by] if isinstance(by, Mapping) else names(by):
        if isinstance(one, Mapping):
            found += one.items()
        elif isinstance(one, str) and "=" in one:
            left, right = one.split("=", 1)
            found.append((left, right))
        else:
            found.append((one, one))
    return found


def check_cells(table: Table, key: Sequence[Hashable], may_drop: bool) -> None:
    """Stop at keys that would put strangers in one group: codes for a missing value, and rounded numbers."""
    for name in key:
        if table.is_as_written(name) or table.kind(name) != "numbers":
            continue
        if table.column(name).dtype.kind not in "biuf":
            advice = f"Save the column as text from its source. If the keys are whole, pass as_written={name!r}."
            problem = "the key {cell}, whose last digits a spreadsheet has rounded away,"
            table.refuse(cells.fits(table.text(name), _ROUNDED), name, problem, advice)
        values = np.empty(0)
        with suppress(DataError):  # a key needs no decimal mark
            values = numbers.readable(table, name).values
        check_key(table, name, values, may_drop)


def drop_missing(table: Table, key: Sequence[Hashable], allowed: bool) -> int:
    """Leave out the rows that lack a key, if that is `allowed`, and count them."""
    kept = np.ones(len(table), bool)
    for name in key:
        missing = spellings.written(table, name, markers=not table.is_as_written(name)).codes < 0
        kept &= ~missing
        if missing.any() and not allowed:
            advice = (
                "A row without a key belongs to no group. Fill it in, or pass drop_incomplete=True to leave it out."
            )
            if missing.mean() > 0.3:
                advice += " If an empty cell repeats the one above it, as with merged cells, fill the column down."
            if table.text(name, markers=False)[missing].notna().any():  # NA may be Namibia
                advice += f" If it is a key like any other, pass as_written={name!r}."
            table.refuse(missing, name, "a missing key ({cell})", advice)
    if kept.all():
        return 0
    if not kept.any():
        raise DataError(f"Every row of {table.name} lacks a key in {listed(key)}. Choose another for by=....")
    table.notes.add(f"{counted((~kept).sum(), 'row')} of {table.name} had no key, and went unused.", urgent=True)
    table.keep(kept)
    return int((~kept).sum())


def shared(tables: Sequence[Table], by: Sequence[Sequence[Hashable]], loose: bool) -> Keys:
    """Code the rows of all `tables` by the columns `by`, each with a name for each table. No key may be missing.

    With no columns, all the rows share one key.
    """
    codes = np.zeros(sum(map(len, tables)), np.int64)
    parts = [_column(tables, own_names[: len(tables)], loose) for own_names in by]
    for part, labels in parts:
        codes = pd.factorize(codes * len(labels) + part)[0]
    first = np.unique(codes, return_index=True)[1]
    found = [labels[part[first]] for part, labels in parts] or [pd.Index(["all"])]
    labels = found[0] if len(found) == 1 else pd.MultiIndex.from_arrays(found).to_flat_index()
    return Keys(np.split(codes, np.cumsum([len(table) for table in tables[:-1]], dtype=int)), labels)


def _column(tables: Sequence[Table], own_names: Sequence[Hashable], loose: bool) -> tuple[np.ndarray, pd.Index]:
    """One column's code for each row of all the tables, and the codes' labels."""
    sides = list(zip(tables, own_names, strict=True))
    if any(table.is_as_written(name) for table, name in sides):
        keys = [spellings.written(table, name, markers=False) for table, name in sides]
        keys = dates.in_one_spelling(tables, own_names, keys)
    else:
        keys = [_without_thousands(table, name, loose, sides) for table, name in sides]
        keys = dates.in_one_spelling(tables, own_names, keys)
        if len(keys) == 2:
            keys[1] = _respelt(keys[1], keys[0], tables[1], own_names[1])
    codes, labels = pd.factorize(np.concatenate([key.labels for key in keys]))
    starts = np.cumsum([0, *(len(key.labels) for key in keys[:-1])])
    rows = np.concatenate([key.codes + start for key, start in zip(keys, starts, strict=True)])
    return codes[rows], as_index(labels)


def _without_thousands(table: Table, name: Hashable, loose: bool, sides: list[tuple[Table, Hashable]]) -> Labels:
    """A table's keys. 1,200 is 1200 if another table has that key, and only whole numbers."""
    if table.column(name).dtype.kind not in "iufM" and len(sides) == 2:
        other, other_name = sides[1] if table is sides[0][0] else sides[0]
        written = spellings.written(table, name, markers=False)
        grouped = cells.fits(pd.Series(written.labels, dtype="string[pyarrow]"), _THOUSANDS)
        if grouped.any():
            theirs = set(spellings.written(other, other_name, markers=False).labels)
            bare = np.array([re.sub("[., ']", "", label) for label in written.labels], object)
            if all(label.isdigit() for label in theirs) and theirs.intersection(bare[grouped]):
                return written.renamed(np.where(grouped, bare, written.labels))
    return spellings.read(table, name, False, loose, "loose_keys")


def _respelt(keys: Labels, others: Labels, table: Table, name: Hashable) -> Labels:
    """`keys` in the spelling of `others`, where the two differ only in case, accents, spaces, zeros or a final stop."""
    lone = np.flatnonzero(pd.Index(others.labels, object).get_indexer(pd.Index(keys.labels, object)) < 0)
    if not len(lone):
        return keys
    places = spellings.places(keys.labels[lone], list(others.labels))
    changed = lone[places >= 0]
    labels = keys.labels.copy()
    labels[changed] = others.labels[places[places >= 0]]
    if len(changed):
        table.notes.add(
            f"{counted(len(changed), 'key')} of {table.name} matched in spite of their spelling, such as "
            f"{keys.labels[changed[0]]!r} and {labels[changed[0]]!r}. To keep them apart, pass as_written={name!r}."
        )
    return keys.renamed(labels)


def report(keys: Keys, inputs: Table, outputs: Table, by: Sequence[tuple[Hashable, Hashable]]) -> None:
    """Note the keys that one table lacks, and refuse tables that share none."""
    sizes, notes = keys.sizes(), inputs.notes
    if not (sizes[0] * sizes[1]).any():
        examples = [listed(keys.labels[size > 0], 3) for size in sizes]
        doubts = " ".join(line for line in notes.urgent if not line.startswith("Left out"))
        for table, own_names in zip((inputs, outputs), zip(*by, strict=True), strict=False):
            if labelled := [name for name in own_names if str(name) in table.sheet.labelled]:
                doubts = f"For the numbers behind the labels of {table.name}, pass as_written={labelled[0]!r}."
        raise DataError(
            f"The tables have no key in common: {inputs.name} has {examples[0]}, and {outputs.name} has {examples[1]}. "
            + (doubts or "Check that by=... names the same kind of key in both, and that dates are written as dates.")
        )
    _check_letters(keys, inputs, outputs)
    fates = "Those inputs have no output, and say nothing of the effects.", "Those outputs have no partner."
    for table, own, other, fate in zip((inputs, outputs), sizes, sizes[::-1], fates, strict=True):
        if (alone := other == 0).any():
            notes.add(
                f"{counted(alone.sum(), 'key')} of {(own > 0).sum():,}, with {counted(own[alone].sum(), 'row')}, found "
                f"only in {table.name}: {listed(keys.labels[alone])}. {fate}",
                urgent=True,
            )


def _check_letters(keys: Keys, inputs: Table, outputs: Table) -> None:
    """Stop if a guess at a file's encoding may be why keys with accents found no partner."""
    guessed = [table for table in (inputs, outputs) if table.sheet.guessed_encoding]
    sizes = keys.sizes()
    if len(guessed) == 1:
        lone = [[key for key in keys.labels[size == 0] if not str(key).isascii()] for size in sizes[::-1]]
        if all(lone):
            raise DataError(
                f"{guessed[0].name} may have been read in the wrong encoding: only {inputs.name} has the "
                f"key {listed(lone[0], 2)}, and only {outputs.name} has {listed(lone[1], 2)}. Name each file's "
                "encoding with encoding=..., such as utf-8, cp1252, mac_roman or cp1250."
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
