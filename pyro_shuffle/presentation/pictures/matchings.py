"""Pictures of which input goes with which output."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyro_shuffle.posterior.matches import observed_rows
from pyro_shuffle.presentation.fitted import Fitted, shows_progress
from pyro_shuffle.presentation.pictures import candidates, links
from pyro_shuffle.presentation.pictures import canvas as c

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABELLED, _NUMBERED, _BINS = 16, 6, 50  # rows of a group


@shows_progress
def matches(result: Fitted, group: Any = None, *, ax: Axes | None = None) -> Axes:
    """The probability that each output of one group belongs to each of its inputs.

    Outputs rise in value, and inputs are sorted to follow them, so a sure matching is a diagonal. Rows are named as in
    `result.matches()`. Above 16 rows they are numbered instead, and above 50 they are pooled into 50 bins.

    For a linked table, it names the 15 most doubtful links, and the row that each one's output most likely belongs to.
    For a linker's pairs, it sets each one's probability beside the linker's own.

    Args:
        group: a group's label. By default, the one of median uncertainty. For a linked table it is a block's, and by
            default all the blocks are searched.
    """
    rows = result.fit.rows
    if links.has_links(rows):
        return links.owners(result, group, ax)
    if rows.candidates is not None:
        if group is not None:
            raise ValueError("A linker's pairs have no groups. Leave out `group`.")
        return candidates.recalibration(result, ax)
    if group is None:
        ranked = _uncertainty(result)
        code = int(ranked.index[len(ranked) // 2])
    else:
        _require_shuffled(result)
        code = c.group_code(group, rows.names.groups)
    outputs, inputs, probabilities = (part.cpu().numpy() for part in result.fit.pairs)
    wanted = (rows.groups.of_output.cpu().numpy() == code) & observed_rows(rows)
    by_value = rows.groups.outputs.cpu().numpy()
    shown, keep = by_value[wanted[by_value]], wanted[outputs]
    if not len(shown):
        raise c.NotApplicable(f"Group {rows.names.groups[code]!r} has no observed output. Choose another `group`.")
    # All filler inputs mean the same thing, no partner, and come last.
    columns = np.unique(np.flatnonzero(rows.groups.of_input.cpu().numpy() == code).clip(max=rows.num_inputs))
    if rows.mismatch is not None:
        columns = np.union1d(columns, [rows.num_inputs])
    down, across = pd.Index(shown).get_indexer(outputs[keep]), columns.searchsorted(inputs[keep].clip(max=columns[-1]))
    weights = probabilities[keep]
    centres = np.bincount(across, weights * down, len(columns)) / np.bincount(across, weights, len(columns)).clip(
        1e-300
    )
    order = np.lexsort((centres, columns == rows.num_inputs))
    columns, across = columns[order], order.argsort()[across]
    real = columns[columns < rows.num_inputs]
    height, width, spare = min(len(shown), _BINS), min(len(real), _BINS), len(columns) - len(real)
    table = np.zeros((height, width + spare))
    np.add.at(table, (down * height // len(shown), across * width // max(len(real), 1)), weights)
    table /= np.bincount(np.arange(len(shown)) * height // len(shown))[:, None]

    ax = c.canvas(ax, f"Matches in group {c.short(rows.names.groups[code], 18)}")
    size = max(len(shown), len(columns))
    if size > _LABELLED:
        meaning = "Probability" + f" of each of {width} bins of inputs" * (len(real) > _BINS)
        right = len(real) + spare * max(len(real) / _BINS, 1)
        c.heatmap(ax, table, meaning, 0, table.max(), extent=(0, right, len(shown), 0))
        ax.set_xlabel("Inputs, sorted to follow the outputs" + "\n(the last column is for no partner)" * spare)
        ax.set_ylabel("Outputs, in rising order")
        c.few_ticks(ax, integer=True)
        return ax
    c.heatmap(ax, table, "Probability", 0, 1)
    c.label_rows(ax, c.row_names(shown, rows.names.y.rows))
    names = c.row_names(real, rows.names.x.rows) + ["no partner"] * spare
    turn = 90 * (max(map(len, names)) * len(names) > 24)
    ax.set_xticks(range(len(names)), names, fontsize=c.SMALL, rotation=turn, **c.PLAIN)
    ax.set(xlabel="Input", ylabel="Output, in rising order")
    if size <= _NUMBERED:
        for (row, column), value in np.ndenumerate(table):
            colour = "white" if value > 0.6 else "black"
            ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour, fontsize=c.SMALL)
    return ax


@shows_progress
def match_uncertainty(result: Fitted, *, rows: bool = True, ax: Axes | None = None) -> Axes:
    """For each shuffled group, the share of inputs whose likeliest output is expected to be wrong.

    Beside it is the share for someone who guesses the group's commonest value. Equal outputs count as one value, and
    so does having no output. The least certain group comes first, and up to 15 are named, unless `rows` is False.

    For a linked table, it ranks the links that are not marked as certain by their probability of being wrong.
    For a linker's pairs, it ranks the outputs by the probability of their likeliest input.
    """
    if links.has_links(result.fit.rows):
        return links.ranking(result, ax)
    if result.fit.rows.candidates is not None:
        return candidates.certainty(result, ax)
    table, names = _uncertainty(result), result.fit.rows.names.groups
    ax = c.canvas(ax, "Match uncertainty by group", legend=True)
    meaning = "Expected share of wrong matches"
    if rows and len(table) <= c.TOP:
        ax.barh(range(len(table)), table["fit"], 0.6, color=c.BLUE, label="the fit")
        ax.scatter(table["guess"], range(len(table)), 90, c.ORANGE, marker="|", linewidths=2, label="a guess")
        c.label_rows(ax, c.tick_labels(names[table.index], table.index))
        ax.set(xlabel=meaning, ylabel="Group", xlim=(0, 1.01))
    else:
        ranks = c.spaced(len(table), 1000)
        fit, guess = table.iloc[ranks].to_numpy().T
        ax.plot(ranks + 1, fit, color=c.BLUE, marker="o" if len(table) <= c.TOP else None, ms=3, label="the fit")
        ax.fill_between(ranks + 1, fit, color=c.BLUE, alpha=0.2, linewidth=0)
        ax.scatter(ranks + 1, guess, 5, c.ORANGE, linewidths=0, label="a guess")
        ax.set(xlabel=f"{len(table):,} groups, the least certain first", ylabel=meaning, ylim=(0, 1.01))
        c.few_ticks(ax, integer=True)
    c.add_legend(ax)
    return ax


def _require_shuffled(result: Fitted) -> None:
    if result.fit.rows.groups.largest == 1:
        raise c.NotApplicable("These data are paired, so there are no matches to draw.")


def _uncertainty(result: Fitted) -> pd.DataFrame:
    """By the code of each shuffled group, least certain first: the share wrong under the `fit`, and for a `guess`."""
    _require_shuffled(result)
    rows, groups = result.fit.rows, result.fit.rows.groups
    outputs, inputs, probabilities = (part.cpu().numpy() for part in result.fit.pairs)
    ties, of_input, of_output, sizes = (
        part.cpu().numpy() for part in (groups.ties, groups.of_input, groups.of_output, groups.sizes)
    )
    observed, real = observed_rows(rows), rows.num_inputs
    keep = observed[outputs] & (inputs < real)
    values = pd.Series(probabilities[keep]).groupby([inputs[keep], ties[outputs[keep]]]).sum()
    by_input = values.groupby(level=0).agg(["max", "sum"]).reindex(range(real), fill_value=0.0)
    best, partnered = np.maximum(by_input["max"], 1 - by_input["sum"]), by_input["sum"].groupby(of_input[:real]).mean()
    tied = pd.Series(np.bincount(ties)[ties[observed]]).groupby(of_output[observed])
    guess = np.maximum(partnered * tied.max() / tied.size(), 1 - partnered)
    table = 1 - pd.DataFrame({"fit": best.groupby(of_input[:real]).mean(), "guess": guess}).dropna().clip(upper=1)
    table = table[sizes[table.index] > 1]
    if table.empty:
        raise c.NotApplicable("No shuffled group has both inputs and observed outputs, so there are no matches.")
    return table.sort_values("fit", ascending=False, kind="stable")
