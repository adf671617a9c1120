"""The check for censored times: Kaplan and Meier's curves of the data, beside those of simulations."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pyro_shuffle.presentation import privacy
from pyro_shuffle.presentation.pictures import calibration
from pyro_shuffle.presentation.pictures import canvas as c

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TIMES = 100
_PUBLIC_TIMES = 11  # so that no step is one row's time
_AT_RISK = 10  # rows, below which a curve stops
_LABELS = {1: ["observed"], 2: ["low risk", "high risk"], 3: ["low risk", "middle", "high risk"]}


def kaplan_meier(outputs: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """The share that outlives each time of `grid`, for rows (time, event)."""
    time, event = outputs[np.lexsort((-outputs[:, 1], outputs[:, 0]))].T  # at one time, events come before censoring
    survival = np.cumprod(1 - event / np.arange(len(time), 0, -1))
    return np.append(1.0, survival)[np.searchsorted(time, grid, "right")]


def curves(
    observed: np.ndarray, simulated: np.ndarray, starts: np.ndarray, parts: int, name: str, rows: bool, ax: Axes | None
) -> Axes:
    """For outputs (n, 2) and simulations (R, n, 2), in up to `parts` sets of whole groups by their predicted risk."""
    seen = ~np.isnan(observed[:, 0])
    totals = np.add.reduceat(np.nan_to_num(simulated[::2]).sum(0), starts)
    with np.errstate(invalid="ignore", divide="ignore"):
        rates = totals[:, 1] / totals[:, 0]
    bins = calibration.bins_of_rows(rates, seen, starts, parts)
    sets = [bins == number for number in np.unique(bins[bins >= 0])]
    if len(sets) < min(parts, 2):
        raise c.NotApplicable("There are too few rows or groups for these curves.")
    ax = c.canvas(ax, "Survival beside simulations", legend=True)
    for members, label, colour in zip(sets, _LABELS[len(sets)], (c.BLUE, c.GREY, c.ORANGE), strict=False):
        times = np.sort(observed[members, 0])
        end = times[-min(_AT_RISK, len(times) // 2 + 1)]
        grid = np.linspace(0, end, _TIMES) if rows else _round_times(times, end)
        bands = np.quantile([kaplan_meier(one[members], grid) for one in simulated[1::2]], calibration.TAILS, 0)
        ax.plot(grid, kaplan_meier(observed[members], grid), color=colour, linewidth=1.6, label=label, zorder=3)
        ax.fill_between(grid, *bands, color=colour, alpha=0.2, linewidth=0)
    ax.set_xlabel(f"{name}\n(bands hold 95% of the simulations)", **c.PLAIN)
    ax.set(ylabel="Share with no event yet", ylim=(0, 1.02))
    c.few_ticks(ax)
    c.add_legend(ax)
    return ax


def _round_times(times: np.ndarray, end: float) -> np.ndarray:
    grid = np.linspace(0, privacy.public_span(times)[1], _PUBLIC_TIMES)
    return grid[: max(int((grid <= end).sum()), 2)]
