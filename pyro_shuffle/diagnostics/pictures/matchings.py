"""Pictures of which input goes with which output."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyro_shuffle.diagnostics.fitted import Fitted
from pyro_shuffle.diagnostics.pictures import canvas as c
from pyro_shuffle.infer.matches import observed_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABELLED, _NUMBERED, _BINS = 16, 6, 50  # rows of a group


def matches(result: Fitted, group: Any = None, *, ax: Axes | None = None) -> Axes:
    """The probability that each output of one group belongs to each of its inputs.

    Outputs rise in value, and inputs are sorted to follow them, so a sure matching is a diagonal. Rows are named as in
    `result.matches()`. Above 16 rows they are numbered instead, and above 50 they are pooled into 50 bins.

    Args:
        group: a group's label. By default, the one of median uncertainty.
    """
    data = result._target.data
    if group is None:
        ranked = _uncertainty(result)
        code = int(ranked.index[len(ranked) // 2])
    else:
        _require_shuffled(result)
        labels = list(data._group_names)
        if group not in labels:
            some = ", ".join(map(repr, labels[:6])) + ", ..." * (len(labels) > 6)
            raise ValueError(f"group is {group!r}. Give one of the groups' labels: {some}")
        code = labels.index(group)
    outputs, inputs, probabilities = (part.cpu().numpy() for part in result._pairs)
    wanted = (data._groups.of_output.cpu().numpy() == code) & observed_rows(data)
    by_value = data._groups.outputs.cpu().numpy()
    rows, keep = by_value[wanted[by_value]], wanted[outputs]
    if not len(rows):
        raise c.NotApplicable(f"Group {data._group_names[code]!r} has no observed output. Choose another `group`.")
    # All filler inputs mean the same thing, no partner, and come last.
    columns = np.unique(np.flatnonzero(data._groups.of_input.cpu().numpy() == code).clip(max=data._num_inputs))
    if data._mismatch is not None:
        columns = np.union1d(columns, [data._num_inputs])
    down, across = pd.Index(rows).get_indexer(outputs[keep]), columns.searchsorted(inputs[keep].clip(max=columns[-1]))
    weights = probabilities[keep]
    centres = np.bincount(across, weights * down, len(columns)) / np.bincount(across, weights, len(columns)).clip(
        1e-300
    )
    order = np.lexsort((centres, columns == data._num_inputs))
    columns, across = columns[order], order.argsort()[across]
    height, width = min(len(rows), _BINS), min(len(columns), _BINS)
    table = np.zeros((height, width))
    np.add.at(table, (down * height // len(rows), across * width // len(columns)), weights)
    table /= np.bincount(np.arange(len(rows)) * height // len(rows))[:, None]

    ax = c.canvas(ax, f"Matches in group {c.short(data._group_names[code], 18)}")
    size = max(len(rows), len(columns))
    if size > _LABELLED:
        meaning = "Probability" + f" of each of {width} bins of inputs" * (size > _BINS)
        c.heatmap(ax, table, meaning, 0, table.max(), extent=(0, len(columns), len(rows), 0))
        ax.set(xlabel="Inputs, sorted to follow the outputs", ylabel="Outputs, in rising order")
        c.few_ticks(ax, integer=True)
        return ax
    c.heatmap(ax, table, "Probability", 0, 1)
    c.label_rows(ax, _row_names(rows, data._y_labels.rows, data._num_outputs))
    names = _row_names(columns, data._x_labels.rows, data._num_inputs)
    ax.set_xticks(range(width), names, fontsize=c.SMALL, rotation=90 * (max(map(len, names)) * width > 24), **c.PLAIN)
    ax.set(xlabel="Input", ylabel="Output, in rising order")
    if size <= _NUMBERED:
        for (row, column), value in np.ndenumerate(table):
            colour = "white" if value > 0.6 else "black"
            ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour, fontsize=c.SMALL)
    return ax


def match_uncertainty(result: Fitted, *, ax: Axes | None = None) -> Axes:
    """For each shuffled group, the share of inputs whose likeliest output is expected to be wrong.

    Beside it is the share for someone who guesses the group's commonest value. Equal outputs count as one value. The
    least certain group comes first, and up to 15 are named.
    """
    table, names = _uncertainty(result), result._target.data._group_names
    ax = c.canvas(ax, "Match uncertainty by group", legend=True)
    meaning = "Expected share of wrong matches"
    if len(table) <= c.TOP:
        ax.barh(range(len(table)), table["fit"], 0.6, color=c.BLUE, label="the fit")
        ax.scatter(table["guess"], range(len(table)), 90, c.ORANGE, marker="|", linewidths=2, label="a guess")
        c.label_rows(ax, c.tick_labels(names[table.index], table.index))
        ax.set(xlabel=meaning, ylabel="Group", xlim=(0, 1.01))
    else:
        ranks = c.spaced(len(table), 1000)
        fit, guess = table.iloc[ranks].to_numpy().T
        ax.plot(ranks + 1, fit, color=c.BLUE, label="the fit")
        ax.fill_between(ranks + 1, fit, color=c.BLUE, alpha=0.2, linewidth=0)
        ax.scatter(ranks + 1, guess, 5, c.ORANGE, linewidths=0, label="a guess")
        ax.set(xlabel=f"{len(table):,} groups, the least certain first", ylabel=meaning, ylim=(0, 1.01))
        c.few_ticks(ax, integer=True)
    c.add_legend(ax)
    return ax


def _require_shuffled(result: Fitted) -> None:
    if result._target.data._groups.largest == 1:
        raise c.NotApplicable("These data are paired, so there are no matches to draw.")


def _uncertainty(result: Fitted) -> pd.DataFrame:
    """By the code of each shuffled group, least certain first: the share wrong under the `fit`, and for a `guess`."""
    _require_shuffled(result)
    data, groups = result._target.data, result._target.data._groups
    outputs, inputs, probabilities = (part.cpu().numpy() for part in result._pairs)
    ties, of_input, of_output, sizes = (
        part.cpu().numpy() for part in (groups.ties, groups.of_input, groups.of_output, groups.sizes)
    )
    best = pd.Series(probabilities).groupby([inputs, ties[outputs]]).sum().groupby(level=0).max()
    best = best.reindex(range(data._num_inputs), fill_value=0.0)
    fit = 1 - best.groupby(of_input[: data._num_inputs]).mean().clip(upper=1)
    guess = 1 - pd.Series(np.bincount(ties)[ties]).groupby(of_output).max() / sizes
    table = pd.DataFrame({"fit": fit, "guess": guess})
    table = table[(sizes > 1) & (np.bincount(of_output, observed_rows(data)) > 0)].dropna()
    if table.empty:
        raise c.NotApplicable("No shuffled group has both inputs and observed outputs, so there are no matches.")
    return table.sort_values("fit", ascending=False, kind="stable")


def _row_names(rows: np.ndarray, labels: pd.Index | None, count: int) -> list[str]:
    names = ["no partner" if row >= count else row if labels is None else labels[row] for row in rows]
    return c.tick_labels(names, rows, 14)
