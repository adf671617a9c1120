"""The tables that the command `predict` writes."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from pyro_shuffle.posterior import outcomes, summary
from pyro_shuffle.result import Result
from pyro_shuffle.tables import limits
from pyro_shuffle.tables.table import Table

Columns = list[tuple[Any, Any]]  # each one's name and values


def intervals(result: Result, table: Table, kept: Columns, prob: float, of_mean: bool) -> pd.DataFrame:
    """For each output its prediction and an interval. Categories get their probabilities, and intervals for those."""
    fit = result.fit
    ends = ["", "_lower", "_upper"]
    if outcomes.categories(fit) is None:
        parts = [result.predict(table), *result.predict_interval(table, prob, noise=not of_mean)]
    else:
        chunks = outcomes.category_draws(fit, table, None)
        parts = list(np.hstack([[one.mean(0), *np.quantile(one, summary.tails(prob), 0)] for one in chunks]))
        ends = ends[:1] if fit.is_mode else ends
    found = [
        (f"{name}{end}", part.reshape(len(table), -1)[:, place])
        for place, name in enumerate(_names(result))
        for end, part in zip(ends, parts, strict=False)
    ]
    return _frame(kept + found)


def draws(result: Result, table: Table, kept: Columns, count: int, of_mean: bool) -> pd.DataFrame:
    """A line for each draw of each row. Both are numbered from 0."""
    fit = result.fit
    limits.check_size("The table of draws", count * len(table), 3, "Ask for fewer --draws, or predict fewer rows.")
    has_categories = outcomes.categories(fit) is not None
    if of_mean and has_categories:
        drawn = np.concatenate(list(outcomes.category_draws(fit, table, None, count)), 1)
    else:
        drawn = result.predict_draws(table, count, noise=not of_mean)
    names = outcomes.output_names(fit.rows) if has_categories and not of_mean else _names(result)
    rows = np.tile(np.arange(len(table)), count)
    found: Columns = [("draw", np.repeat(np.arange(count), len(table))), ("row", rows)]
    found += [(name, values.to_numpy()[rows]) for name, values in kept]
    for place, name in enumerate(names):
        values = pd.Series(drawn.reshape(len(rows), -1)[:, place])
        labels = None if of_mean else outcomes.categories(fit, place) or outcomes.binary_categories(fit, place)
        if (
            labels is None
            and not of_mean
            and not outcomes.is_censored(fit)
            and (words := outcomes.words(fit.rows, place))
        ):
            labels = {float(code): word for code, word in enumerate(words)}
        is_named = labels is not None and values.isin(labels).all()
        found.append((name, values.map(labels) if is_named else values))
    return _frame(found)


def _names(result: Result) -> list[Any]:
    names = outcomes.response_names(result.fit)
    if result.fit.rows.names.y.columns is not None:
        return names
    return ["y"] if len(names) == 1 else [name.replace("[", "").replace("]", "") for name in names]


def _frame(columns: Columns) -> pd.DataFrame:
    headings = pd.Index([name for name, _ in columns])
    if headings.has_duplicates:
        raise ValueError(f"Two columns would be named {headings[headings.duplicated()][0]!r}. Rename one.")
    return pd.DataFrame(dict(columns))
