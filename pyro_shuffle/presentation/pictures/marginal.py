"""Pictures of the average prediction against each of the user's own columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.posterior import outcomes, summary
from pyro_shuffle.posterior.effects import Averages
from pyro_shuffle.posterior.raw_columns import RawColumn
from pyro_shuffle.presentation import privacy
from pyro_shuffle.presentation.answers import BUDGET
from pyro_shuffle.presentation.fitted import Fitted, shows_progress
from pyro_shuffle.presentation.pictures import canvas as c

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import XAxis, YAxis
    from matplotlib.figure import Figure

_GRID = 25  # values of a number
_PANELS = 12  # of one figure
_DRAWS = 500
_RUG = 1500
_PROBES = 8  # draws, from which columns are ranked


@shows_progress
def effect(
    result: Fitted,
    column: Any = None,
    *,
    output: Any = None,
    prob: float = 0.9,
    draws: int = _DRAWS,
    rows: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """The average prediction if every fitted row had one value in a raw column: a band, or points for categories.

    Args:
        column: a name or a position among the raw columns. By default, the one that moves the output most.
        output: a name, such as income or health=good, or a position. By default all of an output's categories, or of
            several outputs the one that moves most.
        prob: the share of the posterior in the band. A point estimate has none.
        draws: the most that are used.
        rows: with False, there is no rug of the data, the curve stops short of the most extreme values, and categories
            that are rare or lie in one group are left out.
    """
    tails = summary.tails(prob)
    require_counts(draws=draws)
    averages = _averages(result, draws)
    (place,) = _strongest(result, 1, rows) if column is None else averages.places([column])
    raw = averages.inputs.column(place)
    offered = _offered_responses(result, averages, output, rows)
    grid = _grid(result, raw, rows)
    values = np.stack([averages.at(place, value) for value in grid], 1)  # (draws, grid, responses)
    shown = _moving_most(result, values, offered)

    has_legend = len(shown) > 1 or not result.fit.is_mode
    ax = c.canvas(ax, f"The effect of {c.short(raw.name, 28)}", legend=has_legend)
    for line, response in enumerate(shown):
        label = f"mean, with {100 * prob:g}% interval"
        if len(shown) > 1:
            label = str(averages.responses[response]).removeprefix(f"{outcomes.output_names(result.fit.rows)[0]}=")
        style = {"color": c.SERIES[line], "label": c.legend_label(label, len(shown))}
        ends = None if result.fit.is_mode else np.quantile(values[..., response], tails, 0)
        if raw.labels is None:
            _draw_band(ax, grid, values[..., response].mean(0), ends, style)
        else:
            shift = 0.6 * (line - (len(shown) - 1) / 2) / len(shown)
            _draw_points(ax, np.arange(len(grid)) + shift, values[..., response].mean(0), ends, style)
    scale = outcomes.scale_name(result.fit, [averages.responses[response] for response in shown])
    scale = c.short(scale[0].upper() + scale[1:], 52)
    if raw.labels is None:
        _label_band(ax, raw, scale, rows)
    else:
        _label_points(ax, raw, grid, scale)
    if has_legend:
        c.add_legend(ax, columns=3)
    return ax


@shows_progress
def effects(
    result: Fitted, columns: Any = None, *, figure: Figure | None = None, rows: bool = True, **options: Any
) -> Figure:
    """One figure, with a panel of `effect` for each of `columns`: by default all, or the 12 that matter most.

    The panels of one output have the same range for it, so that the effects' sizes can be compared.

    Args:
        columns: the raw columns to draw.
        rows: as for `effect`.
        figure: an empty one to draw in. It is resized.
        options: `output`, `prob` and `draws`, as for `effect`.
    """
    places = _strongest(result, _PANELS, rows) if columns is None else _averages(result, 1).places(columns)
    if not places:
        raise ValueError("columns is empty. Name a column, or leave it out.")
    inputs = _averages(result, 1).inputs
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure()
    across = 2 if len(places) == 4 else min(len(places), 3)
    down = math.ceil(len(places) / across)
    figure.set_size_inches(4.2 * across, 3.5 * down)
    figure.set_layout_engine("constrained", w_pad=0.12, h_pad=0.1)
    scales: dict[str, list[XAxis | YAxis]] = {}
    for number, place in enumerate(places, start=1):
        ax = effect(result, inputs.names[place], rows=rows, ax=figure.add_subplot(down, across, number), **options)
        axis = ax.yaxis if inputs.column(place).labels is None else ax.xaxis
        scales.setdefault(axis.get_label_text(), []).append(axis)
    for alike in scales.values():
        ends = [end for axis in alike for end in axis.get_view_interval()]
        for axis in alike:
            axis.axes.set(**{f"{axis.axis_name}lim": (min(ends), max(ends))})
    return figure


def quick_columns(result: Fitted, rows: bool) -> list[Any]:
    """As many of the strongest columns as can be drawn in seconds. There may be none."""
    averages = _averages(result, _DRAWS)
    try:
        places = _strongest(result, min(max(BUDGET // averages.cost(_GRID), 1), _PANELS), rows)
    except c.NotApplicable:
        return []
    return [averages.inputs.names[place] for place in places]


def _strongest(result: Fitted, count: int, rows: bool) -> list[int]:
    """The places of the `count` raw columns that move an output most, in the model's order."""
    averages = _averages(result, _PROBES)
    places = [place for place in averages.places() if len(_grid_or_none(result, averages.inputs.column(place), rows))]
    if not places:
        raise c.NotApplicable("The model has no column that varies" + ("." if rows else " and may be shown."))
    if len(places) <= count:
        return places
    sizes = []
    for place in places:
        raw = averages.inputs.column(place)
        probes = np.quantile(raw.values, [0.05, 0.5, 0.95]) if raw.labels is None else _grid(result, raw, rows)
        means = np.stack([averages.at(place, value).mean(0) for value in probes])
        sizes.append((np.ptp(means, axis=0) / _units(result, means.shape[1])).max())
    return sorted(places[index] for index in np.argsort(sizes)[::-1][:count])


def _averages(result: Fitted, draws: int) -> Averages:
    if result.fit.rows.x.dim() != 2:
        raise c.NotApplicable("An effect is that of one column of x, and these inputs have no columns. Use predict().")
    return Averages(result.fit, draws)


def _offered_responses(result: Fitted, averages: Averages, output: Any, rows: bool) -> list[int]:
    if output is not None:
        return [c.position(output, averages.responses, "output")]
    if outcomes.is_censored(result.fit):
        return [0]
    hidden = [] if rows else privacy.private_responses(result.fit)
    offered = [place for place, name in enumerate(averages.responses) if name not in hidden]
    if not offered:
        raise c.NotApplicable("Every category of the output is rare. Pass rows=True.")
    return offered


def _moving_most(result: Fitted, values: np.ndarray, offered: Sequence[int]) -> list[int]:
    """Categories share a scale, so several can be drawn. Outputs do not."""
    count = 1 if outcomes.categories(result.fit) is None else len(c.SERIES)
    moves = (np.ptp(values.mean(0), axis=0) / _units(result, values.shape[2]))[offered]
    return sorted(offered[index] for index in np.argsort(-moves, kind="stable")[:count])


def _units(result: Fitted, responses: int) -> np.ndarray:
    spreads = result.fit.rows.scaling.y.sd.cpu().numpy().reshape(-1)
    return spreads if len(spreads) == responses else np.ones(responses)


def _grid(result: Fitted, raw: RawColumn, rows: bool) -> np.ndarray:
    grid = _grid_or_none(result, raw, rows)
    if not len(grid):
        raise c.NotApplicable(f"Too few rows or groups have other values of {raw.name!r} to show it. Pass rows=True.")
    return grid


def _grid_or_none(result: Fitted, raw: RawColumn, rows: bool) -> np.ndarray:
    """The values at which to draw a column. It is empty if under two of them may be shown."""
    if raw.labels is not None:
        codes = np.arange(len(raw.labels))
        codes = codes if rows else codes[~privacy.private_levels(result.fit.rows, raw)]
        commonest = np.argsort(-np.bincount(raw.values.astype(int), minlength=len(raw.labels))[codes], kind="stable")
        return np.sort(codes[commonest[: c.TOP]]) if len(codes) > 1 else codes[:0]
    low = raw.values.min()
    high = raw.values.max()
    if not rows:
        low, high = np.clip(privacy.public_span(raw.values), low, high)
    if low == high:
        return np.zeros(0)
    if high - low < _GRID and not (raw.values % 1).any():
        return np.arange(np.floor(low), np.ceil(high) + 1)
    return np.linspace(low, high, 3 * _GRID if raw.has_steps else _GRID)


def _draw_band(ax: Axes, grid: np.ndarray, mean: np.ndarray, ends: np.ndarray | None, style: dict[str, Any]) -> None:
    ax.plot(grid, mean, linewidth=2, zorder=3, **style)
    if ends is not None:
        ax.fill_between(grid, *ends, color=style["color"], alpha=0.22, linewidth=0)


def _draw_points(ax: Axes, lines: np.ndarray, mean: np.ndarray, ends: np.ndarray | None, style: dict[str, Any]) -> None:
    ax.plot(mean, lines, "o", markersize=5, zorder=3, **style)
    if ends is not None:
        ax.hlines(lines, *ends, color=style["color"], linewidth=1.8)


def _label_band(ax: Axes, raw: RawColumn, scale: str, rows: bool) -> None:
    if rows:
        rug: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "rasterized": True, "alpha": 0.4}
        ax.vlines(raw.values[c.spaced(len(raw.values), _RUG)], 0, 0.025, color=c.GREY, linewidth=0.6, **rug)
    ax.set_xlabel(c.short(raw.name, 40), **c.PLAIN)
    ax.set_ylabel(scale, **c.PLAIN)
    c.few_ticks(ax, integer=not (raw.values % 1).any())


def _label_points(ax: Axes, raw: RawColumn, codes: np.ndarray, scale: str) -> None:
    assert raw.labels is not None
    c.label_rows(ax, c.tick_labels([raw.labels[code] for code in codes], codes))
    left_out = f" ({len(codes)} of {len(raw.labels):,})" if len(codes) < len(raw.labels) else ""
    ax.set_ylabel(c.short(raw.name, 30) + left_out, **c.PLAIN)
    ax.set_xlabel(scale, **c.PLAIN)
    c.few_ticks(ax)
