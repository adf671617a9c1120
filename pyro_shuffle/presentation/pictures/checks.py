"""Pictures of whether the method settled, and whether the model reproduces the data."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyro_shuffle.posterior import outcomes
from pyro_shuffle.presentation import privacy
from pyro_shuffle.presentation.fitted import Fitted, shows_progress
from pyro_shuffle.presentation.pictures import calibration, survival
from pyro_shuffle.presentation.pictures import canvas as c

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_KINDS = ("outputs", "means", "calibration", "statistics")
_BINS, _GROUPS = 30, 300
_SURPRISING, _FAR = 4, 8  # standard deviations; a statistic that is further out than the second is drawn there


def training(result: Fitted, column: str | None = None, *, ax: Axes | None = None) -> Axes:
    """The objective as it was maximised, or for MCMC each chain's log-likelihood after warm-up.

    Args:
        column: another column of `result.history`, such as "validation".
    """
    history, sampled = result.history, result.history.index.nlevels == 2
    column = column or ("log_likelihood" if sampled else "objective")
    if column not in history:
        raise ValueError(f"column is {column!r}, but result.history has {list(history)}.")
    series = history[column].astype(float)
    if sampled:
        values = series.unstack().to_numpy()
        ax = c.canvas(ax, "The chains after warm-up", legend=c.has_legend(values))
        c.draw_chains(ax, values)
    else:
        series = series[np.isfinite(series)]
        if series.empty:
            raise c.NotApplicable(f"The fit recorded no {column}.")
        series = series.iloc[c.spaced(len(series), 2000)]
        ax, label = c.canvas(ax, "Training curve"), str(series.index.name).capitalize()
        ax.plot(series.index, series, color=c.BLUE, linewidth=1.2, marker="o" if len(series) < 30 else None, ms=3)
        late = series.iloc[len(series) // 10 :]
        span = late.max() - late.min()
        if len(series) >= 30 and 0 < 10 * span < late.min() - series.min():  # a poor start would flatten the rest
            ax.set_ylim(late.min() - 2 * span, series.max() + span / 4)
            label += f" (the start, at {series.min():.3g}, is off the scale)"
        ax.set_xlabel(label)
    ax.set_ylabel(column.replace("log_", "log-").replace("_", " ").capitalize(), **c.PLAIN)
    ax.ticklabel_format(axis="y", useOffset=False, style="plain")
    c.few_ticks(ax, integer=True)
    return ax


@shows_progress
def predictive(
    result: Fitted, kind: str = "outputs", *, output: Any = None, rows: bool = True, ax: Axes | None = None
) -> Axes:
    """The data beside simulations from the fit, in ways that no matching can change.

    Args:
        kind: "outputs" for their histogram, or their categories' shares; "means" for each group's mean against its
            prediction; "calibration" for the same in a few bins of groups, which is also what "means" gives for a
            binary output or categories; "statistics" for the checks behind the finding `misfit`, each on the output
            where it does worst. One that is far out but does not fail, being small or one of many, is marked as minor.
            For censored times, the first gives survival curves, and the next two give those by thirds of risk.
        output: a column's name or position, for all but the last kind. By default, the one that the checks doubt most.
        rows: with False, the histogram counts the most extreme outputs in its end bins, rare categories are left
            out, and "means" does not apply.
    """
    if kind not in _KINDS:
        raise ValueError(f"kind is {kind!r}. Choose from {list(_KINDS)}.")
    if kind == "means" and not rows:
        raise c.NotApplicable("kind='means' shows single rows or groups. Pass rows=True.")
    table, names = result.diagnosis.checks, outcomes.output_names(result.fit.rows)
    if table is None:
        raise c.NotApplicable(
            "The outputs cannot be simulated: the likelihood has no `sample`, or every group has more outputs than "
            "inputs. So there are no predictive checks."
        )
    separate = len(names) > 1 and outcomes.kind(result.fit) == "numbers" and "on" not in table  # each column apart
    if kind == "statistics":
        if output is not None:
            raise ValueError("kind='statistics' covers all the outputs. Leave `output` out.")
        return _statistics(table, len(names) if separate else 1, ax)
    worst = int(table["output"].iloc[np.argmax(table["score"].abs() + 1e3 * table["fails"])]) if separate else 0
    which = worst if output is None else c.position(output, names, "output")
    replicates = result.diagnosis.replicates()
    assert replicates is not None
    observed, simulated = replicates.observed[:, which], replicates.simulated[..., which]
    if outcomes.is_censored(result.fit):
        parts = 1 if kind == "outputs" else 3
        whole = replicates.observed, replicates.simulated, replicates.starts
        return survival.curves(*whole, parts, c.short(names[0], 30), rows, ax)
    if outcomes.holds_trials(result.fit):
        names = [f"share of {names[0]}"]
        which = 0
        observed, simulated = (_shares(part) for part in (replicates.observed, replicates.simulated))
    if np.isnan(observed).all():
        raise c.NotApplicable(f"Output {names[which]!r} is missing in all the rows that were checked. Choose another.")
    name = c.short(names[which], 30)
    note = f"\n(the most doubtful of {len(names):,} outputs)" * (output is None and separate)
    labels = outcomes.categories(result.fit, which) or outcomes.binary_categories(result.fit, which)
    if labels is not None:
        hidden = [] if rows else privacy.rare_outcomes(result.fit, which)
        shown = {code: label for code, label in labels.items() if code not in hidden}
        if not shown:
            raise c.NotApplicable("Every category of the output is rare. Pass rows=True.")
        if kind == "outputs":
            return calibration.shares(observed, simulated, shown, name + note, ax)
        if len(labels) > 2:
            return calibration.categories(observed, simulated, replicates.starts, shown, name, ax)
        top = max(labels)
        scale = f"probability of {name}={c.short(labels[top], 14)}"
        observed, simulated = (calibration.indicator(part, top) for part in (observed, simulated))
        return calibration.means(observed, simulated, replicates.starts, scale + note, ax)
    if kind == "calibration":
        return calibration.means(observed, simulated, replicates.starts, name + note, ax)
    if kind == "outputs":
        if not rows:
            span = privacy.public_span(observed[~np.isnan(observed)])
            observed = observed.clip(*span)
            simulated = simulated.clip(*span)
            note += "\n(the end bins hold all that lies beyond them)"
        ax = _histogram(observed, simulated, ax)
        ax.set_xlabel(name + note, **c.PLAIN)
    else:
        is_paired = result.fit.rows.groups.largest == 1
        ax = _means(observed, simulated, replicates.starts, "rows" if is_paired else "group means", ax)
        ax.set_xlabel(f"Predicted {name}{note}", **c.PLAIN)
    c.few_ticks(ax)
    c.add_legend(ax)
    return ax


def _shares(outputs: np.ndarray) -> np.ndarray:
    """Of (successes, trials). It is missing where there are no trials."""
    return outputs[..., 0] / np.where(outputs[..., 1] > 0, outputs[..., 1], np.nan)


def _histogram(observed: np.ndarray, simulated: np.ndarray, ax: Axes | None) -> Axes:
    seen = ~np.isnan(observed)
    observed, simulated = observed[seen], simulated[:, seen]
    ends = np.quantile(simulated, [0.005, 0.995], method="inverted_cdf")
    reach = np.ptp(observed) or 1.0
    low = max(min(ends[0], observed.min()), observed.min() - reach)
    high = min(max(ends[1], observed.max()), observed.max() + reach)
    bins = int(np.clip(2 * len(observed) ** (1 / 3) + 4, 6, _BINS))
    if (observed == observed.round()).all() and high - low < 1e9:  # give each bin as many whole numbers
        step = np.ceil((high - low + 1) / bins)
        edges = np.arange(np.floor(low), high + step + 1e-6, step) - 0.5
    else:
        edges = np.histogram_bin_edges([low, high], bins)
    lower, upper = np.quantile([np.histogram(one, edges)[0] for one in simulated], [0.025, 0.975], 0)
    ax = c.canvas(ax, "Outputs beside simulations", legend=True)
    ax.stairs(np.histogram(observed, edges)[0], edges, color="black", linewidth=1.5, label="observed", zorder=3)
    ax.stairs(upper, edges, baseline=lower, fill=True, color=c.BLUE, alpha=0.3, label="simulated, 95%")
    ax.set(ylabel="Rows", ylim=(0, None))
    ax.locator_params("y", integer=True)
    return ax


def _means(observed: np.ndarray, simulated: np.ndarray, starts: np.ndarray, things: str, ax: Axes | None) -> Axes:
    values = np.concatenate([observed[None], simulated])
    counts = np.add.reduceat(~np.isnan(observed), starts, dtype=int)
    kept = np.flatnonzero(counts)
    kept = kept[c.spaced(len(kept), _GROUPS)]
    means = np.add.reduceat(np.nan_to_num(values), starts, 1)[:, kept] / counts[kept]
    expected, (lower, upper) = means[1:].mean(0), np.quantile(means[1:], [0.025, 0.975], 0)
    ax = c.canvas(ax, f"{things.capitalize()} beside simulations", legend=True)
    ax.scatter(expected, means[0], 9, "black", linewidths=0, label="observed", zorder=3)
    ax.vlines(expected, lower, upper, color=c.BLUE, alpha=0.3, linewidth=1.5, label="simulated, 95%")
    ax.set_ylabel("Observed" + f", in {len(kept)} {things}" * (len(kept) == _GROUPS))
    return ax


def _statistics(table: pd.DataFrame, outputs: int, ax: Axes | None) -> Axes:
    scores, fails = table["score"].to_numpy(float).clip(-_FAR, _FAR), table["fails"].to_numpy(bool)
    ax = c.canvas(ax, "Predictive checks", legend=True)
    ax.axvspan(-2, 2, color="0.92", linewidth=0, zorder=0)
    ax.axvline(0, color="0.7", linewidth=1, zorder=0)
    slight = ~fails & (np.abs(scores) > _SURPRISING)
    ax.scatter(scores[~fails & ~slight], np.flatnonzero(~fails & ~slight), 28, c.BLUE, label="passes")
    if slight.any():
        ax.scatter(scores[slight], np.flatnonzero(slight), 28, "white", edgecolors=c.BLUE, label="minor")
    ax.scatter(scores[fails], np.flatnonzero(fails), 55, c.ORANGE, marker="X", linewidths=0, label="fails")
    c.label_rows(ax, [textwrap.fill(name, 26) for name in table.index])
    for label in ax.get_yticklabels():
        label.set(fontsize=c.SMALL - 0.5, linespacing=1.15)
    ax.set_xticks([-_FAR, -4, 0, 4, _FAR], [f"≤ −{_FAR}", "−4", "0", "4", f"≥ {_FAR}"])
    ax.set_xlim(-_FAR - 1, _FAR + 1)
    ax.set_xlabel("Observed − simulated, in sds" + f"\n(the worst of {outputs:,} outputs)" * (outputs > 1))
    c.add_legend(ax)
    return ax
