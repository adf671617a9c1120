"""Pictures of a linked table: which links are wrong, and whose outputs they hold."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.posterior.matches import observed_rows
from pyro_shuffle.presentation.fitted import Fitted
from pyro_shuffle.presentation.pictures import canvas as c

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def has_links(rows: Rows) -> bool:
    """Whether each output has one input, which may be false. Partly overlapping tables with a unique key count too."""
    return rows.groups.largest == 1 and rows.mismatch is not None


def doubts(result: Fitted) -> pd.DataFrame:
    """By the position of each observed output whose link is not certain, the most doubtful first.

    `input` is the row that it is linked to, and `wrong` the probability that it is not that row's. Of that, `nobody` is
    for no row of the table, and `owned` for its likeliest other row, `owner`. That is -1 if no owner was named.
    """
    rows = result.fit.rows
    assert rows.mismatch is not None
    linked = rows.groups.of_input.argsort()[rows.groups.of_output].cpu().numpy()
    outputs, inputs, probabilities = (part.cpu().numpy() for part in result.fit.pairs)
    own, nobody = inputs == linked[outputs], inputs >= rows.num_inputs
    right, alone = (np.bincount(outputs[part], probabilities[part], len(rows)) for part in (own, nobody))
    table = pd.DataFrame({"input": linked, "wrong": (1 - right).clip(0, 1), "nobody": alone, "owner": -1, "owned": 0.0})
    others = pd.DataFrame({"owner": inputs, "owned": probabilities}, outputs)[~own & ~nobody]
    others = others.sort_values("owned", ascending=False, kind="stable")
    table.update(others[~others.index.duplicated()])
    kept = observed_rows(rows) & rows.mismatch.doubtful.cpu().numpy()[linked] & (linked < rows.num_inputs)
    return table[kept].sort_values(["wrong", "owned"], ascending=False, kind="stable")


def owners(result: Fitted, block: Any, ax: Axes | None) -> Axes:
    """For the most doubtful links of a block, or of all, a bar that shares out the probability of being wrong."""
    rows, table, title = result.fit.rows, doubts(result), "The most doubtful links"
    if block is not None:
        assert rows.mismatch is not None
        labels, codes = rows.names.blocks, rows.mismatch.blocks
        if labels is None or codes is None:
            labels, codes = rows.names.groups, rows.groups.of_input
        table = table[codes.cpu().numpy()[table["input"]] == c.group_code(block, labels)]
        title += f" in {c.short(block, 14)}"
    if table.empty:
        raise c.NotApplicable("Every link here is certain or lacks its output, so none is in doubt.")
    shown = table[: c.TOP]
    lines, left = np.arange(len(shown)), np.zeros(len(shown))
    ax = c.canvas(ax, title, legend=True)
    for width, colour, label in (
        (shown["owned"], c.BLUE, "likeliest"),
        ((shown["wrong"] - shown["owned"] - shown["nobody"]).clip(lower=0), "#9CCBE6", "another"),
        (shown["nobody"], c.ORANGE, "no partner"),
    ):
        ax.barh(lines, width, 0.7, left, color=colour, label=label)
        left = left + width.to_numpy()
    c.label_rows(ax, c.row_names(shown.index, rows.names.y.rows))
    ax.set(xlabel="Probability that the link is wrong,\nby whose output it holds", xlim=(0, 1))
    ax.set_ylabel(c.share(len(shown), len(table), "links", "most doubtful"))
    if (named := shown["owner"].to_numpy() >= 0).any():
        distinct, places = np.unique(shown["owner"][named], return_inverse=True)
        side = ax.secondary_yaxis("right")
        names = np.array(c.row_names(distinct, rows.names.x.rows))[places]
        side.set_yticks(lines[named], names, fontsize=c.SMALL, color=c.BLUE, **c.PLAIN)
        side.set_ylabel("Likeliest owner", color=c.BLUE)
    c.add_legend(ax)
    return ax


def ranking(result: Fitted, ax: Axes | None) -> Axes:
    """Every link's probability of being wrong, beside their mean."""
    wrong = doubts(result)["wrong"].to_numpy()
    if not len(wrong):
        raise c.NotApplicable("Every link is certain or lacks its output, so none is in doubt.")
    ax, ranks = c.canvas(ax, f"About {wrong.sum():,.0f} wrong links", legend=True), c.spaced(len(wrong), 1000)
    ax.plot(ranks + 1, wrong[ranks], color=c.BLUE, marker="o" if len(wrong) < 30 else None, ms=3, label="each link")
    ax.fill_between(ranks + 1, wrong[ranks], color=c.BLUE, alpha=0.2, linewidth=0)
    ax.axhline(wrong.mean(), color=c.ORANGE, linestyle="--", linewidth=1.2, label=f"their mean, {wrong.mean():.2f}")
    ax.set_xlabel(f"{len(wrong):,} uncertain links, the most doubtful first")
    ax.set(ylabel="Probability that the link is wrong", ylim=(0, 1.01))
    c.few_ticks(ax, integer=True)
    c.add_legend(ax)
    return ax
