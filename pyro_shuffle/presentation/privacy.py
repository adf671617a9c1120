"""What a report leaves out so that it can be shared: whatever shows a single row, a key or a row's label."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.plan import Plan
from pyro_shuffle.models.group_effects import column_pairs, groups_of
from pyro_shuffle.posterior import names, outcomes
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.raw_columns import RawColumn, inputs_of
from pyro_shuffle.presentation.fitted import Fitted
from pyro_shuffle.tables.encoding import Encoding
from pyro_shuffle.tables.formulas.design import GroupEffect, Matrix
from pyro_shuffle.tables.formulas.expressions import Expression
from pyro_shuffle.tables.notes import counted

FEWEST = 5  # rows behind a category, or behind either end of an axis


def private_features(rows: Rows) -> np.ndarray:
    """For each column of x, whether it is a category that few rows have, or only one group, or a grouping's level.

    Its name is then a row's value or a key, and its coefficient tells of those rows' outputs.
    """
    encoding = rows.names.encoding
    if encoding is None:
        return np.zeros(rows.x[0].numel(), bool)
    if rows.names.predictors is not None and rows.names.predictors.donors is None:
        return _private_raw_columns(rows, encoding)
    if encoding.design is not None:
        return _private_columns(rows, rows.x, _categories_behind(encoding, encoding.design.matrix))
    behind = [{one.name} if one.levels is not None else set() for one in encoding.features for _ in one.headings]
    return _private_columns(rows, rows.x, behind)


def _private_raw_columns(rows: Rows, encoding: Encoding) -> np.ndarray:
    """For the model that completes the tables, whose x has only the inputs' own columns, with means in their gaps."""
    assert rows.names.x.columns is not None
    behind = {heading: {one.name} for one in encoding.features if one.levels is not None for heading in one.headings}
    return _private_columns(rows, rows.x == 1, [behind.get(heading, set()) for heading in rows.names.x.columns])


def private_factors(result: Fitted) -> np.ndarray:
    """For each of NCFR's factors, whether few rows use it. Its loadings and gate then describe those rows."""
    found = result.factors(rows=False)
    return (found["usage"] * result.fit.rows.num_inputs < FEWEST * found["presence"]).to_numpy()


def private_slopes(rows: Rows, group: GroupEffect) -> np.ndarray:
    """The same for each of the columns that have an effect for every level of a grouping."""
    assert rows.names.encoding is not None
    behind = _categories_behind(rows.names.encoding, group.matrix)
    return _private_columns(
        rows, rows.extras[group.columns_extra], [set(), *behind] if group.matrix.intercept else behind
    )


def _private_columns(rows: Rows, values: Tensor, behind: list[set[Any]]) -> np.ndarray:
    """`behind` has, for each column of `values`, the raw columns whose categories its name holds."""
    private = np.zeros(values.shape[1], bool)
    for place, columns in enumerate(behind):
        if columns:
            holders = (values[: rows.num_inputs, place] != 0).cpu().numpy()
            private[place] = bool(columns & _groupings(rows)) or _is_rare(rows, columns, holders)
    return private


def private_levels(rows: Rows, column: RawColumn) -> np.ndarray:
    """The same for each of a raw column's `labels`. A column of 0 and 1 has nothing private."""
    if column.levels is None:
        return np.zeros(2, bool)
    few = [_is_rare(rows, {column.name}, column.values == code) for code in range(len(column.levels))]
    return np.array(few) | (column.name in _groupings(rows))


def rare_outcomes(fit: Fit, output: int = 0) -> dict[float, str]:
    """Those of an output's `categories` that few rows have. One of only two follows from the other, and never is."""
    assert fit.rows.y is not None
    values = fit.rows.y.reshape(len(fit.rows.y), -1)[:, output]
    labels = outcomes.categories(fit, output) or {}
    return {value: label for value, label in labels.items() if len(labels) > 2 and (values == value).sum() < FEWEST}


def private_responses(fit: Fit) -> list[str]:
    """Those of `outcomes.response_names` that are such categories."""
    if outcomes.categories(fit) is None:
        return []
    outputs = enumerate(outcomes.output_names(fit.rows))
    return [f"{name}={label}" for place, name in outputs for label in rare_outcomes(fit, place).values()]


def has_private_categories(fit: Fit) -> bool:
    """Whether a whole table of estimates or effects would name any of the above."""
    if fit.rows.names.encoding is None:
        return bool(private_responses(fit))
    inputs = inputs_of(fit.rows)
    levels = [private_levels(fit.rows, inputs.column(place)).any() for place in range(len(inputs.names))]
    return bool(_private_headings(fit.rows) or any(levels) or private_responses(fit))


def _categories_behind(encoding: Encoding, matrix: Matrix) -> list[set[Any]]:
    categories = {column.name for column in encoding.features if column.levels is not None}
    used: dict[str, set[Any]] = {}
    for block in matrix.blocks:
        used.setdefault(block.term, set()).update(use.name for text in block.variables for use in Expression(text).uses)
    return [used[term] & categories for term in matrix.terms]


def _groups(rows: Rows) -> np.ndarray:
    """The key of each real input."""
    groups = rows.groups.of_input
    if rows.mismatch is not None and rows.mismatch.blocks is not None:
        groups = rows.mismatch.blocks
    return groups[: rows.num_inputs].cpu().numpy()


def _groupings(rows: Rows) -> set[str]:
    """The columns whose levels have group effects."""
    return {name for group in groups_of(rows) for name in group.by}


def _is_rare(rows: Rows, columns: set[Any], holders: np.ndarray) -> bool:
    """Whether few inputs are `holders`. Where the raw `columns` are drawn, the rows that gave their values count."""
    groups = _groups(rows)
    predictors = rows.names.predictors
    if _are_few(groups, holders):
        return True
    if predictors is None or predictors.donors is None:
        return False
    of_outputs = groups if rows.is_linked else rows.groups.of_output[: rows.num_outputs].cpu().numpy()
    for name in columns & predictors.donors.keys():
        own = of_outputs if name in predictors.carried else groups
        if _are_few(own, np.isin(np.arange(len(own)), predictors.donors[name][holders])):
            return True
    return False


def _are_few(groups: np.ndarray, holders: np.ndarray) -> bool:
    return bool(holders.sum() < FEWEST or np.ptp(groups[holders]) == 0 < np.ptp(groups))


def public_entries(result: Fitted, site: str) -> np.ndarray:
    """The flat positions in a site of the entries that belong to no private feature, and to no rare outcome."""
    shape = result.posterior[site].shape[2:]
    dimensions = list(names.axes(result.fit.target, site, shape))
    public = np.ones(shape, bool)
    if "feature" in dimensions:
        np.moveaxis(public, dimensions.index("feature"), 0)[private_features(result.fit.rows)] = False
    for group in groups_of(result.fit.rows):
        slopes = private_slopes(result.fit.rows, group)
        pairs = np.array([slopes[first] or slopes[second] for first, second in column_pairs(group)], bool)
        for dimension, private in ((f"{group.name}_column", slopes), (f"{group.name}_pair", pairs)):
            if dimension in dimensions:
                np.moveaxis(public, dimensions.index(dimension), 0)[private] = False
        if f"{group.name}_level" in dimensions:
            public[...] = False
    if {"category", "cut"} & {*dimensions}:
        rare = np.isin(list(outcomes.categories(result.fit) or ()), list(rare_outcomes(result.fit)))
        if "category" in dimensions:
            np.moveaxis(public, dimensions.index("category"), 0)[rare[1:]] = False
        else:
            np.moveaxis(public, dimensions.index("cut"), 0)[rare[1:] | rare[:-1]] = False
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
    return [Finding(one.code, public_text(result, one.without_rows or one.message)) for one in result.diagnose()]


def public_text(result: Fitted, text: str) -> str:
    """With "…" for each private category, and for a grouping's level in an entry such as effect_clinic[North]."""
    rows = result.fit.rows
    for heading in sorted(_private_headings(rows), key=len, reverse=True):  # one may be the start of another
        for spelling in (repr(heading), repr(heading)[:66], heading):  # a list cuts long names short
            text = text.replace(spelling, f"{heading.partition('=')[0]}=…")
    for word in rare_outcomes(result.fit).values() if outcomes.words(rows, 0) else ():
        text = re.sub(rf"(?<!\w){re.escape(word)}(?!\w)", "…", text)
    for group in groups_of(rows):
        labels = "|".join(map(re.escape, sorted(group.labels, key=len, reverse=True)))
        text = re.sub(rf"(?<=_{re.escape(group.name)}\[)(?:{labels})(?=[,\]])", "…", text)
    return text


def _private_headings(rows: Rows) -> list[str]:
    columns = rows.names.x.columns
    found = [] if columns is None else [str(columns[place]) for place in np.flatnonzero(private_features(rows))]
    for group in groups_of(rows):
        found += [group.columns[place] for place in np.flatnonzero(private_slopes(rows, group))]
    return found


def public_plan(result: Fitted, plan: Plan) -> Plan:
    """Either stage's plan, without private categories or the notes on the tables, which quote keys, cells and paths."""
    on_tables = result.fit.rows.notes
    notes = [public_text(result, note) for note in plan.notes if note not in on_tables]
    if on_tables:
        notes.append(f"left out here, since they can quote keys and cells: {counted(len(on_tables), 'note')} on tables")
    return replace(plan, notes=notes)
