"""What a report leaves out so that it can be shared: whatever shows a single row, a key or a row's label."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.plan import Plan
from pyro_shuffle.posterior import names
from pyro_shuffle.presentation.fitted import Fitted
from pyro_shuffle.tables.notes import counted

FEWEST = 5  # rows behind a category, or behind either end of an axis


def private_features(rows: Rows) -> np.ndarray:
    """For each column of x, whether it is a category that few rows have, or only one group.

    Its name is then a row's value or a key, and its coefficient tells of those rows' outputs.
    """
    private = np.zeros(rows.x[0].numel(), bool)
    encoding = rows.names.encoding
    if encoding is None:
        return private
    groups = rows.groups.of_input
    if rows.mismatch is not None and rows.mismatch.blocks is not None:
        groups = rows.mismatch.blocks
    groups = groups[: rows.num_inputs]
    has_keys = bool(groups.min() < groups.max())
    is_category = [column.levels is not None for column in encoding.features for _ in column.headings]
    for place in np.flatnonzero(is_category):
        holders = groups[rows.x[: rows.num_inputs, place] != 0]
        private[place] = len(holders) < FEWEST or (has_keys and bool(holders.min() == holders.max()))
    return private


def public_entries(result: Fitted, site: str) -> np.ndarray:
    """The flat positions in a site of the entries that belong to no private feature."""
    shape = result.posterior[site].shape[2:]
    dimensions = list(names.axes(result.fit.target, site, shape))
    public = np.ones(shape, bool)
    if "feature" in dimensions:
        np.moveaxis(public, dimensions.index("feature"), 0)[private_features(result.fit.rows)] = False
    return np.flatnonzero(public)


def public_span(values: np.ndarray) -> tuple[float, float]:
    """Round ends for an axis, which the few most extreme values do not move."""
    ordered = np.sort(values)
    skipped = min(FEWEST - 1, (len(ordered) - 1) // 2)
    low = float(ordered[skipped])
    high = float(ordered[-1 - skipped])
    if low == high:
        return float(np.floor(low)), float(np.floor(low)) + 1
    step = 10 ** np.floor(np.log10((high - low) / 3))
    return float(step * np.floor(low / step)), float(step * np.ceil(high / step))


def public_findings(result: Fitted) -> list[Finding]:
    """The findings, worded without rows, keys and the names of private features."""
    rows = result.fit.rows
    columns = rows.names.x.columns
    headings = [] if columns is None else [str(columns[place]) for place in np.flatnonzero(private_features(rows))]
    headings.sort(key=len, reverse=True)  # one may be the start of another
    found = []
    for finding in result.diagnose():
        message = finding.without_rows or finding.message
        for heading in headings:
            for spelling in (repr(heading), repr(heading)[:66], heading):  # a list cuts long names short
                message = message.replace(spelling, f"{heading.partition('=')[0]}=…")
        found.append(Finding(finding.code, message))
    return found


def public_plan(result: Fitted) -> Plan:
    """The plan without the notes on the user's tables, which quote keys, cells and the files' paths."""
    on_tables = result.fit.rows.notes
    notes = [note for note in result.plan.notes if note not in on_tables]
    if on_tables:
        notes.append(f"left out here, since they can quote keys and cells: {counted(len(on_tables), 'note')} on tables")
    return replace(result.plan, notes=notes)
