"""Pictures of latent factors. They are numbered as in `result.factors()`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.ncfr.engine import FactorEngine
from pyro_shuffle.posterior import outcomes
from pyro_shuffle.presentation import privacy
from pyro_shuffle.presentation.fitted import Fitted
from pyro_shuffle.presentation.pictures import canvas as c
from pyro_shuffle.presentation.summaries import leading

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from xarray import Dataset

_ROWS = 200
_POINTS = 2000
_AGREED = 0.9  # the stability across chains from which a factor is drawn as reproduced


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
        rows: with False, categories that are rare or lie in one group are left out, and factors that few rows use
            are blank.
    """
    if side not in ("response", "input", "gate"):
        raise ValueError(f"side is {side!r}. Choose 'response', 'input' or 'gate'.")
    require_counts(top=top)
    _factors(result)
    found, data = result.loadings(), result.fit.rows
    if side == "response":
        values, names = found.response / outcomes.predictor_units(result.fit)[:, None], outcomes.output_names(data)
        title, things, meaning = "Loadings on the outputs", "outputs", "sd of the output per sd of the factor"
    elif side == "gate":
        if "gate_slopes" not in result.posterior:
            raise c.NotApplicable("These gates are constant. Fit ps.NCFR(gates='input') for ones that the inputs move.")
        values, names = (found.gate * data.scaling.x.sd.cpu().numpy()).T, c.feature_names(data)
        title, things, meaning = "Gates of the factors", "features", "log odds of use per sd of the feature"
    else:
        values, names = (found.input * data.scaling.x.sd.cpu().numpy()).T, c.feature_names(data)
        title, things, meaning = "Slopes of the factors", "features", "sd of the factor per sd of the feature"
    if side != "response":
        public = _allowed_features(result, rows)
        values = values[public]
        names = [names[place] for place in public]
    if not rows:
        values = np.where(privacy.private_factors(result), 0.0, values)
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


def factor_variance(result: Fitted, *, ax: Axes | None = None) -> Axes:
    """The share of the outputs' variance that each factor explains, and whether the chains agree on that factor."""
    found = _factors(result)
    shown = found.isel(factor=slice(c.TOP))
    agreement = shown["stability_across"].to_numpy()
    is_judged = not np.isnan(agreement).all()
    kinds = {"": (np.isnan(agreement), c.BLUE)}
    if is_judged:
        kinds = {"chains agree": (agreement >= _AGREED, c.BLUE), "chains differ": (agreement < _AGREED, "0.7")}

    ax = c.canvas(ax, "Variance explained", len(agreement), legend=is_judged)
    percentages = 100 * shown["variance_explained"].to_numpy()
    for label, (members, colour) in kinds.items():
        if members.any():
            bars = ax.barh(np.flatnonzero(members), percentages[members], 0.7, color=colour, label=label)
            if is_judged:
                ax.bar_label(bars, [f"{value:.2f}" for value in agreement[members]], padding=2, fontsize=c.SMALL)
    if is_judged:
        c.add_legend(ax)
    rotated = shown["rotated"].to_numpy()
    c.label_rows(ax, [f"{factor} (rotated)" if turned else str(factor) for factor, turned in enumerate(rotated)])
    ax.set_xlim(0, 1.15 * percentages.max() or 1.0)
    ax.set_ylabel(c.share(len(rotated), found.sizes["factor"], "factors", "strongest"))
    ax.set_xlabel("% of the outputs' variance" + ("\nwith the cosine between chains" if is_judged else ""))
    return ax


def factor(
    result: Fitted,
    number: int = 0,
    side: str = "response",
    *,
    prob: float = 0.9,
    top: int = c.TOP,
    rows: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """One factor's largest entries with their intervals, in standard deviations.

    Args:
        number: the factor, as in `result.factors()`.
        side: "response" for its loadings on the outputs, or "input" for the features' average effects on it.
        top: how many outputs or features to show.
        rows: with False, categories that are rare or lie in one group are left out, and a factor that few rows use
            is refused.
    """
    if side not in ("response", "input"):
        raise ValueError(f"side is {side!r}. Choose 'response' or 'input'.")
    require_counts(top=top)
    data = result.fit.rows
    found = _one_factor(_factors(result, prob), number, "number")
    if not rows and privacy.private_factors(result)[number]:
        raise c.NotApplicable(f"Under {privacy.FEWEST} rows use factor {number}, so it describes them. Pass rows=True.")
    name = "loading" if side == "response" else "effect"
    values = np.stack([found[name + suffix] for suffix in ("", "_lower", "_upper")])
    if side == "response":
        names = outcomes.output_names(data)
        values *= np.divide(found["standardised_loading"].data, values[0], np.ones(len(names)), where=values[0] != 0)
        allowed = np.arange(len(names))
        title, things, meaning = f"What factor {number} moves", "outputs", "sd of the output per sd of the factor"
    else:
        names = c.feature_names(data)
        allowed = _allowed_features(result, rows)
        title, things, meaning = f"What moves factor {number}", "features", "sd of the factor per sd of the feature"
    shown = allowed[leading(np.abs(values[0, allowed]), top)]
    shown = shown[np.argsort(-values[0, shown])]

    ax = c.canvas(ax, title, len(shown))
    mean, lower, upper = values[:, shown]
    ax.axvline(0, color=c.GREY, linewidth=0.8)
    ax.hlines(range(len(shown)), lower, upper, color=c.BLUE, linewidth=1.2, label="interval")
    ax.plot(mean, range(len(shown)), "o", color=c.BLUE, markersize=4, label="mean")
    c.label_rows(ax, c.tick_labels([names[place] for place in shown], shown))
    c.few_ticks(ax)
    ax.set_ylabel(c.share(len(shown), len(names), things))
    ax.set_xlabel(meaning + ("" if result.fit.is_mode else f"\nwith {100 * prob:g}% intervals"))
    return ax


def factor_scores(result: Fitted, first: int = 0, second: int = 1, *, ax: Axes | None = None) -> Axes:
    """Each input row's mean scores on two factors, for up to 2,000 evenly spaced rows."""
    if _factors(result).sizes["factor"] < 2:
        raise c.NotApplicable("The fit found one factor, and this picture needs two. See result.factors().score.")
    found = result.factors().isel(row=c.spaced(result.fit.rows.num_inputs, _POINTS))
    across = _one_factor(found, first, "first")
    upward = _one_factor(found, second, "second")
    ax = c.canvas(ax, "The rows' scores")
    ax.scatter(across["score"], upward["score"], 10, c.BLUE, alpha=0.5, linewidths=0, rasterized=True)
    c.few_ticks(ax)
    ax.set_xlabel(f"Factor {first} ({float(across['variance_explained']):.0%} of the variance)")
    ax.set_ylabel(f"Factor {second} ({float(upward['variance_explained']):.0%})")
    return ax


def factor_mask(result: Fitted, *, ax: Axes | None = None) -> Axes:
    """Each input row's chance of using each factor.

    Up to 200 evenly spaced rows are shown, sorted by the factors that they use.
    """
    count = _factors(result).sizes["factor"]
    if "usage" not in result.posterior:
        raise c.NotApplicable("These factors are dense: every row uses them all. Fit ps.NCFR() for sparse ones.")
    total = result.fit.rows.num_inputs
    mask = result.factors()["chance"].to_numpy()[c.spaced(total, _ROWS), : c.TOP]

    ax = c.canvas(ax, "Which rows use which factors")
    c.heatmap(ax, mask[np.lexsort((mask <= 0.5).T[::-1])], "Chance of use", 0, 1)
    ax.set_yticks([])
    some = f"{len(mask)} of " if len(mask) < total else ""
    ax.set_ylabel(f"{some}{total:,} rows, sorted by use")
    _label_factors(ax, count)
    return ax


def _factors(result: Fitted, prob: float = 0.9) -> Dataset:
    """Without the rows. It raises if there is nothing to draw."""
    if not isinstance(result.fit.engine, FactorEngine):
        raise c.NotApplicable("Only ps.NCFR has factors. For this model, see ps.plots.coefficients or ps.plots.curve.")
    found = result.factors(prob, rows=False)
    if not found.sizes["factor"]:
        raise c.NotApplicable("The fit found no factors, so there are none to draw. See ps.plots.coefficients.")
    return found


def _one_factor(found: Dataset, number: int, argument: str) -> Dataset:
    return found.isel(factor=c.position(number, list(range(found.sizes["factor"])), argument))


def _allowed_features(result: Fitted, rows: bool) -> np.ndarray:
    allowed = np.flatnonzero(rows | ~privacy.private_features(result.fit.rows))
    if not len(allowed):
        raise c.NotApplicable("Every feature is a category that is rare or lies in one group. Pass rows=True.")
    return allowed


def _label_factors(ax: Axes, count: int) -> None:
    shown = min(count, c.TOP)
    ax.set_xticks(range(0, shown, 1 if shown <= 10 else 2))
    ax.tick_params("x", labelsize=c.SMALL)
    ax.set_xlabel(c.share(shown, count, "factors", "strongest"))
