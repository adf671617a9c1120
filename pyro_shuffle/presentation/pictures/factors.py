"""Pictures of latent factors. They are numbered as in `result.loadings()`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.ncfr.alignment import Loadings, match
from pyro_shuffle.ncfr.engine import FactorEngine
from pyro_shuffle.posterior import outcomes
from pyro_shuffle.posterior.values import evenly, site_values
from pyro_shuffle.presentation import privacy
from pyro_shuffle.presentation.fitted import Fitted
from pyro_shuffle.presentation.pictures import canvas as c
from pyro_shuffle.presentation.summaries import leading

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ROWS, _STATES = 200, 40


def num_factors(result: Fitted, *, ax: Axes | None = None) -> Axes:
    """The number of factors, K, at each draw of each chain, with its histogram on the right."""
    counts = result.posterior.get("num_factors")
    if counts is None or counts.ndim != 2:
        raise c.NotApplicable("This model has no site `num_factors`. ps.NCFR has one.")
    if result.fit.is_mode or (isinstance(result.fit.engine, FactorEngine) and "usage" not in result.posterior):
        raise c.NotApplicable(f"The number of factors is fixed at {counts.flat[0]}. Fit ps.NCFR() to learn it.")
    from matplotlib.ticker import MaxNLocator

    ax, draws = c.canvas(ax, "Number of factors", legend=c.has_legend(counts)), counts.shape[1]
    # Chains that agree would hide each other, so each is raised or lowered a little.
    c.draw_chains(ax, counts + 0.2 * ((np.arange(len(counts)) + 0.5) / len(counts) - 0.5)[:, None])
    values, tally = np.unique(counts, return_counts=True)
    shares, edge = tally / counts.size, 1.04 * draws
    bars = ax.barh(values, 0.25 * draws * shares / shares.max(), 0.6, left=edge, color="0.6")
    if np.ptp(values) < c.TOP:
        ax.bar_label(bars, [f"{s:.0%}" if s >= 0.005 else "<1%" for s in shares], padding=2, fontsize=c.SMALL)
    ax.axvline(edge, color=c.GREY, linewidth=0.8)
    ax.set_xticks([t for t in MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]).tick_values(0, draws) if t <= draws])
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlim=(0, 1.5 * draws), ylim=(max(values[0] - 1.2, -0.5), values[-1] + 1.2), ylabel="K")
    ax.set_xlabel("Draw, and the share of draws at each K")
    return ax


def loadings(
    result: Fitted, side: str = "response", *, top: int = c.TOP, rows: bool = True, ax: Axes | None = None
) -> Axes:
    """The aligned loadings, in standard deviations so that they can be compared.

    Args:
        side: "response" for each factor's effect on each output, "input" for its slope on each feature, or "gate"
            for each feature's effect on whether it is used.
        top: how many outputs or features to show. If there are more, these have the largest loadings.
        rows: with False, categories that are rare or lie in one group are left out.
    """
    if side not in ("response", "input", "gate"):
        raise ValueError(f"side is {side!r}. Choose 'response', 'input' or 'gate'.")
    require_counts(top=top)
    found, data = _aligned(result), result.fit.rows
    if side == "response":
        values, names = found.response / data.scaling.y.sd.cpu().numpy()[:, None], outcomes.output_names(data)
        title, things, meaning = "Loadings on the outputs", "outputs", "sd of the output per sd of the factor"
    elif side == "gate":
        if "gate_slopes" not in result.posterior:
            raise c.NotApplicable("These gates are constant. Fit ps.NCFR(gates='input') for ones that the inputs move.")
        values, names = (found.gate * data.scaling.x.sd.cpu().numpy()).T, c.feature_names(data)
        title, things, meaning = "Gates of the factors", "features", "log odds of use per sd of the feature"
    else:
        values, names = (found.input * data.scaling.x.sd.cpu().numpy()).T, c.feature_names(data)
        title, things, meaning = "Slopes of the factors", "features", "sd of the factor per sd of the feature"
    if side != "response" and not rows:
        public = np.flatnonzero(~privacy.private_features(data))
        if not len(public):
            raise c.NotApplicable("Every feature is a category that is rare or lies in one group. Pass rows=True.")
        values = values[public]
        names = [names[place] for place in public]
    values = values[:, : c.TOP]
    # Each factor's largest loading counts as 1, so that a strong factor's rows do not crowd out the others'.
    sizes = np.abs(values) / np.abs(values).max(0).clip(min=1e-300)
    shown = leading(sizes.max(1), top)
    if len(shown) < len(values):
        shown = shown[np.argsort(sizes[shown].argmax(1), kind="stable")]

    ax, limit = c.canvas(ax, title, len(shown)), np.abs(values).max() or 1.0
    c.heatmap(ax, values[shown], meaning, -limit, limit)
    c.label_rows(ax, c.tick_labels([names[row] for row in shown], shown))
    ax.set_ylabel(c.share(len(shown), len(values), things, "most loaded"))
    _label_factors(ax, len(found.usage))
    return ax


def factor_mask(result: Fitted, *, ax: Axes | None = None) -> Axes:
    """How often each input row uses each factor, over the draws whose per-row values were kept.

    Up to 200 evenly spaced rows are shown, sorted by the factors that they use.
    """
    found, target = _aligned(result), result.fit.target
    if "usage" not in result.posterior:
        raise c.NotApplicable("These factors are dense: every row uses them all. Fit ps.NCFR() for sparse ones.")
    rows, points = target.rows, evenly(result.fit.estimate.states.point, _STATES)
    shown, unit = c.spaced(rows.num_inputs, _ROWS), rows.scaling.y.sd.cpu().numpy()
    with result.fit.isolated():
        shared = site_values(target, points[None][..., target.shared_indices], with_rows=False)
    on = np.stack([(target.split(point)["factors"] != 0).cpu().numpy()[shown] for point in points])
    drawn = (shared["loadings"] * (shared["usage"] > 0)[..., None])[0].cpu().numpy()
    slots = np.abs(match(found.response.T / unit, drawn / unit))  # (draws, K, slots)
    mask = (on @ slots.swapaxes(1, 2)).mean(0)[:, : c.TOP]

    ax = c.canvas(ax, "Which rows use which factors")
    meaning = f"Share of {len(points)} draws" if len(points) > 1 else "Used in one draw"
    c.heatmap(ax, mask[np.lexsort((mask <= 0.5).T[::-1])], meaning, 0, 1)
    ax.set_yticks([])
    some = f"{len(shown)} of " * (len(shown) < rows.num_inputs)
    ax.set_ylabel(f"{some}{rows.num_inputs:,} rows, sorted by use")
    _label_factors(ax, len(found.usage))
    return ax


def _aligned(result: Fitted) -> Loadings:
    if not isinstance(result.fit.engine, FactorEngine):
        raise c.NotApplicable("Only ps.NCFR has factors. For this model, see ps.plots.coefficients or ps.plots.curve.")
    found = result.loadings()
    if not len(found.usage):
        raise c.NotApplicable("The fit found no factors, so there are none to draw. See ps.plots.coefficients.")
    return found


def _label_factors(ax: Axes, count: int) -> None:
    shown = min(count, c.TOP)
    ax.set_xticks(range(0, shown, 1 if shown <= 10 else 2))
    ax.tick_params("x", labelsize=c.SMALL)
    ax.set_xlabel(c.share(shown, count, "factors", "strongest"))
