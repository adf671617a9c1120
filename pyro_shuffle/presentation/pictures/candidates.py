"""Pictures of a linker's candidate pairs: what the fit made of their scores, and how sure the links are."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pyro_shuffle.posterior.matches import observed_rows
from pyro_shuffle.presentation.fitted import Fitted
from pyro_shuffle.presentation.pictures import canvas as c

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 3000
_BINS = 10


def _probabilities(result: Fitted) -> np.ndarray:
    """Each candidate's probability of being a true link."""
    candidates = result.fit.rows.candidates
    assert candidates is not None
    outputs, inputs, probabilities = (part.cpu().numpy() for part in result.fit.pairs)
    is_link = inputs < candidates.num_inputs
    found = np.zeros(len(candidates))
    found[candidates.find(inputs[is_link], outputs[is_link])] = probabilities[is_link]
    return found


def recalibration(result: Fitted, ax: Axes | None) -> Axes:
    """Each pair's probability after the fit against the linker's, with their means in bins."""
    candidates = result.fit.rows.candidates
    assert candidates is not None
    pairs = pd.DataFrame({"linker": 1 / (1 + np.exp(-candidates.log_odds)), "fit": _probabilities(result)})
    visible = pairs[pairs.max(axis=1) > 0.01]
    shown = visible.iloc[c.spaced(len(visible), _POINTS)]
    means = pairs.groupby((pairs["linker"] * _BINS).clip(upper=_BINS - 1).astype(int)).mean()
    ax = c.canvas(ax, "The pairs before and after the fit", legend=True)
    ax.plot([0, 1], [0, 1], color=c.GREY, linewidth=0.8)
    ax.scatter(shown["linker"], shown["fit"], 7, c.BLUE, alpha=0.3, linewidths=0, label="a pair", rasterized=True)
    ax.plot(means["linker"], means["fit"], color=c.ORANGE, marker="o", ms=4, label="their mean")
    ax.set(xlabel="The linker's probability", ylabel="The fit's probability")
    c.add_legend(ax)
    return ax


def certainty(result: Fitted, ax: Axes | None) -> Axes:
    """For each observed output, the probability of its likeliest input."""
    rows = result.fit.rows
    assert rows.candidates is not None
    probabilities = _probabilities(result)
    best = np.zeros(len(rows))
    np.maximum.at(best, rows.candidates.outputs, probabilities)
    best = np.sort(best[observed_rows(rows)])[::-1]
    ranks = c.spaced(len(best), 1000)
    ax = c.canvas(ax, f"About {probabilities.sum():,.0f} links")
    ax.plot(ranks + 1, best[ranks], color=c.BLUE, marker="o" if len(best) < 30 else None, ms=3)
    ax.fill_between(ranks + 1, best[ranks], color=c.BLUE, alpha=0.2, linewidth=0)
    ax.set(
        xlabel=f"{len(best):,} outputs, the surest first", ylabel="Probability of the likeliest input", ylim=(0, 1.01)
    )
    c.few_ticks(ax, integer=True)
    return ax
