"""Checks for outputs that are 0 or 1, or categories. One row says little there, so these pool many."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pyro_shuffle.presentation.pictures import canvas as c
from pyro_shuffle.presentation.privacy import FEWEST

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BINS = 10
_ROWS = 30  # that a bin should have
TAILS = [0.025, 0.975]


class Bins(NamedTuple):
    """For each bin of whole groups, the mean of its outputs."""

    observed: np.ndarray
    expected: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def bins_of_rows(ranking: np.ndarray, seen: np.ndarray, starts: np.ndarray, most: int) -> np.ndarray:
    """Each row's bin, or -1 for none. Bins hold whole groups in the order of `ranking`, so no matching changes them."""
    counts = np.add.reduceat(seen, starts, dtype=int)
    order = np.argsort(ranking, kind="stable")
    middles = (counts[order].cumsum() - counts[order] / 2) / counts.sum()
    wanted = min(max(counts.sum() // _ROWS, 2), most)
    of_group = np.empty(len(starts), int)
    of_group[order] = np.minimum(middles * wanted, wanted - 1)
    bins = np.repeat(of_group, np.diff(starts, append=len(seen)))
    return np.where(seen & (np.bincount(bins, seen)[bins] >= FEWEST), bins, -1)


def binned(observed: np.ndarray, simulated: np.ndarray, starts: np.ndarray, most: int = _BINS) -> Bins:
    """Bins of about one size, by the groups' predicted means.

    Half of the simulations rank the groups, and the others judge the bins. If the same did both, their chance errors
    would spread the bins, and a right model would look too steep.
    """
    seen = ~np.isnan(observed)
    sums = np.add.reduceat(np.nan_to_num(simulated[::2]).mean(0), starts)
    bins = bins_of_rows(sums / np.add.reduceat(seen, starts, dtype=int).clip(min=1), seen, starts, most)
    values = np.concatenate([observed[None], simulated[1::2]])
    found = np.array([np.nanmean(values[:, bins == number], 1) for number in np.unique(bins[bins >= 0])]).T
    if found.shape[-1] < 2:
        raise c.NotApplicable("There are too few rows or groups to pool into bins. See kind='outputs'.")
    return Bins(found[0], found[1:].mean(0), *np.quantile(found[1:], TAILS, 0))


def indicator(values: np.ndarray, code: float) -> np.ndarray:
    return np.where(np.isnan(values), np.nan, values == code)


def means(observed: np.ndarray, simulated: np.ndarray, starts: np.ndarray, scale: str, ax: Axes | None) -> Axes:
    """Each bin's mean against its prediction."""
    bins = binned(observed, simulated, starts)
    ax = c.canvas(ax, "Calibration", legend=True)
    ax.scatter(bins.expected, bins.observed, 22, "black", linewidths=0, label="observed", zorder=3)
    ax.vlines(bins.expected, bins.lower, bins.upper, color=c.BLUE, alpha=0.4, linewidth=4, label="simulated, 95%")
    return _labelled(ax, scale)


def categories(
    observed: np.ndarray,
    simulated: np.ndarray,
    starts: np.ndarray,
    labels: dict[float, str],
    name: str,
    ax: Axes | None,
) -> Axes:
    """The same for the share of each of the commonest categories among `labels`, with bins of its own."""
    codes = sorted(sorted(labels, key=lambda code: -(observed == code).sum())[: len(c.SERIES)])
    found = [binned(indicator(observed, code), indicator(simulated, code), starts, _BINS // 2) for code in codes]
    ax = c.canvas(ax, "Calibration", legend=True)
    for code, bins, colour in zip(codes, found, c.SERIES, strict=False):
        label = c.legend_label(labels[code], len(codes))
        ax.scatter(bins.expected, bins.observed, 22, colour, edgecolors="black", linewidths=0.5, label=label, zorder=3)
        ax.vlines(bins.expected, bins.lower, bins.upper, color=colour, alpha=0.35, linewidth=4)
    return _labelled(ax, f"probability, by {name}\n(bars hold 95% of the simulations)")


def _labelled(ax: Axes, scale: str) -> Axes:
    centre = sum(ax.get_xlim()) / 2
    ax.axline((centre, centre), slope=1, color="0.75", linewidth=1, zorder=0)
    ax.set_xlabel(f"Predicted {scale}", **c.PLAIN)
    ax.set_ylabel("Observed, in bins of rows")
    c.few_ticks(ax)
    c.add_legend(ax, columns=3)
    return ax


def shares(observed: np.ndarray, simulated: np.ndarray, labels: dict[float, str], name: str, ax: Axes | None) -> Axes:
    """The share of the rows in each category among `labels`."""
    codes = sorted(sorted(labels, key=lambda code: -(observed == code).sum())[: c.TOP])
    seen = ~np.isnan(observed)
    found = np.stack([(np.concatenate([observed[None], simulated])[:, seen] == code).mean(1) for code in codes], 1)
    lines = np.arange(len(codes))
    ax = c.canvas(ax, "Outputs beside simulations", legend=True)
    ax.scatter(found[0], lines, 22, "black", linewidths=0, label="observed", zorder=3)
    ax.hlines(lines, *np.quantile(found[1:], TAILS, 0), color=c.BLUE, alpha=0.4, linewidth=8, label="simulated, 95%")
    c.label_rows(ax, c.tick_labels([labels[code] for code in codes], lines))
    ax.set_ylabel(name, **c.PLAIN)
    ax.set(xlabel="Share of the rows", xlim=(0, None))
    c.few_ticks(ax)
    c.add_legend(ax)
    return ax
