"""Pictures of how the outputs depend on the inputs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.posterior import outcomes, summary
from pyro_shuffle.posterior.names import entry
from pyro_shuffle.presentation import privacy, summaries
from pyro_shuffle.presentation.fitted import Fitted, shows_progress
from pyro_shuffle.presentation.pictures import canvas as c
from pyro_shuffle.presentation.pictures import links, marginal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID, _DRAWS, _POINTS = 50, 1000, 1500
_PROBED = 500  # features whose effect is measured, where no coefficients tell it


@shows_progress
def curve(
    result: Fitted,
    feature: Any = None,
    *,
    output: Any = None,
    prob: float = 0.9,
    rows: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """The fitted mean along one feature, with the others at their means, and bands for it and for a new output.

    A point estimate has no band for the mean. Extras are held at their means, or their commonest values if they are
    integers. With one feature and no extras, the data are drawn too, and pairs that are probably false are crosses.
    With a formula, or outputs that are categories, censored times or successes in varying trials, this is `effect`.

    Args:
        feature: a column's name or position. By default, the one that moves the output most.
        output: the same for a column of y.
        prob: the share of the posterior in each band.
        rows: with False, no data are drawn, and the curve stops short of the feature's most extreme values.
    """
    if not has_curve(result):
        return marginal.effect(result, feature, output=output, prob=prob, rows=rows, ax=ax)
    data, tails = result.fit.rows, summary.tails(prob)
    if data.x.dim() != 2:
        shape = tuple(data.x.shape[1:])
        raise c.NotApplicable(f"A curve runs along one column of x, but each input has shape {shape}. Use predict().")
    features, outputs = c.feature_names(data), outcomes.output_names(data)
    offered = [place for place, hidden in enumerate(privacy.private_features(data)) if rows or not hidden]
    if feature is None and not offered:
        raise c.NotApplicable("Every feature is a category that is rare or lies in one group. Pass rows=True.")
    column, which = _strongest(
        result,
        offered if feature is None else [c.position(feature, features, "feature")],
        range(len(outputs)) if output is None else [c.position(output, outputs, "output")],
    )
    seen = data.x[: data.num_inputs, column].cpu().numpy()
    low, high = (seen.min(), seen.max()) if rows else privacy.public_span(seen)
    grid = np.linspace(max(low, seen.min()), min(high, seen.max()), _GRID)  # a model may refuse other values
    x = np.tile(data.scaling.x.mean.cpu().numpy(), (_GRID, 1))
    x[:, column] = grid
    extras = _typical_extras(data, _GRID)

    def band(noise: bool, count: int) -> np.ndarray:
        parts = [
            part.reshape(*part.shape[:2], -1)[..., which] for part in result.fit.row_draws(x, extras, noise, count)
        ]
        return np.quantile(np.concatenate(parts, 1), tails, 0, method="inverted_cdf")

    mean, bands = result.predict(x, extras).reshape(_GRID, -1)[:, which], []
    if not result.fit.is_mode:
        bands.append((band(False, min(_DRAWS, len(result.fit.estimate.predictors))), 0.4, "mean"))
    with suppress(NotImplementedError):  # a likelihood that cannot be sampled
        bands.append((band(True, _DRAWS * int(np.clip(60 // result.fit.target.width, 1, 8))), 0.14, "new output"))

    ax = c.canvas(ax, "Fitted curve", legend=True)
    ax.plot(grid, mean, color=c.BLUE, linewidth=2, label="fit", zorder=3)
    for ends, alpha, name in bands:
        ax.fill_between(grid, *ends, color=c.BLUE, alpha=alpha, linewidth=0, label=f"{name}, {100 * prob:g}%")
    shown, label = c.spaced(len(seen), _POINTS), c.short(features[column], 40)
    if rows and len(features) == 1 and not extras:
        assert data.y is not None
        y = data.y[result.fit.estimate.states.matching[-1]].reshape(len(data), -1)[:, which].cpu().numpy()
        false = _probably_false(result)[shown]
        true, false = shown[~false], shown[false]
        ax.scatter(seen[true], y[true], 7, c.GREY, alpha=0.5, linewidths=0, label="data", rasterized=True)
        if len(false):
            ax.scatter(seen[false], y[false], 12, c.ORANGE, marker="x", linewidths=0.8, rasterized=True)
            label += "\n(a cross is probably a false pair)"
        label += "\n(the data are paired by one fitted matching)" * (data.groups.largest > 1)
    else:
        if rows:
            rug: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "rasterized": True, "alpha": 0.4}
            ax.vlines(seen[shown], 0, 0.025, color=c.GREY, linewidth=0.6, **rug)
        others = len(features) - 1
        label += f"\n(the other {others:,} features at their means)" * (others > 1)
        label += "\n(the other feature at its mean)" * (others == 1)
    ax.set_xlabel(label, **c.PLAIN)
    ax.set_ylabel(c.short(outputs[which], 30), **c.PLAIN)
    c.few_ticks(ax)
    c.add_legend(ax)
    return ax


def has_curve(result: Fitted) -> bool:
    """Whether a column of x can move alone, and the output has a mean to draw."""
    fit = result.fit
    return fit.rows.names.design is None and outcomes.kind(fit) == "numbers" and outcomes.categories(fit) is None


def _probably_false(result: Fitted) -> np.ndarray:
    """(N,): whether the pair that each input has in the last state is more likely false than true."""
    rows, states = result.fit.rows, result.fit.estimate.states
    if rows.mismatch is None:
        return np.zeros(len(rows), bool)
    if links.has_links(rows):
        return np.isin(np.arange(len(rows)), links.doubts(result).query("wrong > 0.5")["input"])
    with result.fit.isolated():
        return (result.fit.target.run(states.point[-1]).pairs.right(states.matching[-1]) < 0.5).cpu().numpy()


def _typical_extras(rows: Rows, count: int) -> dict[str, Tensor]:
    real = {name: value[: rows.num_inputs].cpu() for name, value in rows.extras.items()}
    typical = {name: value.mean(0) if value.is_floating_point() else value.mode(0)[0] for name, value in real.items()}
    return {name: value.expand(count, *value.shape) for name, value in typical.items()}


def _strongest(result: Fitted, features: Sequence[int], outputs: Sequence[int]) -> tuple[int, int]:
    """Of these features and outputs, the pair with the largest effect in standard units."""
    rows = result.fit.rows
    if len(features) == len(outputs) == 1:
        return features[0], outputs[0]
    width = rows.scaling.y.sd.numel()
    is_linear = result.fit.engine.is_identified and summaries.coefficient_units(result) is not None
    if is_linear and result.posterior["coef"][0, 0, 0].size == width:
        effects = summaries.importance(result, "coef").reshape(-1, width)[list(features)]
    else:
        features, seen = features[:_PROBED], rows.x[: rows.num_inputs]
        mean, sd, low, high = (part.cpu().numpy() for part in (*rows.scaling.x, seen.amin(0), seen.amax(0)))
        steps = np.zeros((len(features), len(mean)))
        steps[range(len(features)), features] = sd[list(features)]
        x = np.concatenate([mean[None], mean - steps, mean + steps]).clip(low, high)
        parts = result.fit.row_draws(
            x, _typical_extras(rows, len(x)), False, min(20, len(result.fit.estimate.predictors))
        )
        means = np.concatenate([part.mean(0) for part in parts]).reshape(len(x), -1)
        effects = np.abs(means[1:] - means[0]).reshape(2, -1, width).sum(0) / rows.scaling.y.sd.cpu().numpy()
    row, column = divmod(int(effects[:, list(outputs)].argmax()), len(outputs))
    return features[row], outputs[column]


def coefficients(
    result: Fitted,
    sites: str | Sequence[str] | None = None,
    *,
    prob: float = 0.9,
    top: int = c.TOP,
    standardise: bool = True,
    rows: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Each coefficient's posterior mean, with its central 50% and `prob` intervals.

    Args:
        sites: by default `coef`, or all the identified sites of a model that has none.
        prob: the probability that the wider interval holds.
        top: how many entries to show. If there are more, these are the largest.
        standardise: when `coef` is drawn alone, multiply it by its feature's standard deviation, so that sizes can be
            compared. With several outputs that have a `sigma`, also divide by the output's.
        rows: with False, categories that are rare or lie in one group are left out.

    Example:
        >>> ps.plots.coefficients(result).figure.savefig("coefficients.png")
    """
    tails, chosen = summary.tails(prob), _sites(result, sites)
    require_counts(top=top)
    units = summaries.coefficient_units(result) if chosen == ["coef"] and standardise else None
    allowed = [summaries.allowed_entries(result, site, rows) for site in chosen]
    sizes = [np.ravel(summaries.importance(result, site))[part] for site, part in zip(chosen, allowed, strict=True)]
    starts = np.cumsum([0, *map(len, sizes)])
    if not starts[-1]:
        raise c.NotApplicable("Every entry is of a category that is rare or lies in one group. Pass rows=True.")
    kept, names, columns = summaries.leading(np.concatenate(sizes), top), [], []
    for place in kept:
        index = int(np.searchsorted(starts, place, "right")) - 1
        site, flat = chosen[index], allowed[index][place - starts[index]]
        (labels,), value = summaries.coordinates(result, site, np.array([flat])), result.posterior[site]
        if chosen == ["coef"] and labels and all(isinstance(label, str) for label in labels):
            names.append(" → ".join(c.short(label, 24 // len(labels)) for label in labels))
        else:
            names.append(entry(site, labels))
        draws = value[(..., *np.unravel_index(flat, value.shape[2:]))].ravel().astype(float)
        columns.append(draws * (1 if units is None else units[0].ravel()[flat]))
    values, lines = np.stack(columns, 1), np.arange(len(kept))

    ax = c.canvas(ax, "Coefficients" if chosen == ["coef"] else "Parameters", len(kept), legend=not result.fit.is_mode)
    ax.axvline(0, color="0.7", linewidth=1, zorder=0)
    ax.scatter(values.mean(0), lines, 16, "white" if len(values) > 1 else c.BLUE, edgecolors=c.BLUE, zorder=3)
    if not result.fit.is_mode:
        for ends, width, name in (([0.25, 0.75], 4.0, "50%"), (tails, 1.3, f"{100 * prob:g}%")):
            lower, upper = np.quantile(values, ends, 0)
            ax.hlines(lines, lower, upper, color=c.BLUE, linewidth=width, label=name)
        c.add_legend(ax)
    c.label_rows(ax, c.tick_labels(names, kept, 27))
    c.few_ticks(ax, most=4)
    value_name = "Point estimate" if result.fit.is_mode else "Value"
    ax.set_xlabel(value_name if units is None else f"coef × {units[1]}".replace(" / ", "\n/ "))
    if len(kept) < starts[-1]:
        ax.set_ylabel(c.share(len(kept), starts[-1], "entries"))
    return ax


def _sites(result: Fitted, sites: str | Sequence[str] | None) -> list[str]:
    if sites is not None:
        chosen = [sites] if isinstance(sites, str) else list(sites)
        if not chosen or any(name not in result.posterior for name in chosen):
            raise ValueError(f"sites is {sites!r}, but the posterior has {list(result.posterior)}.")
        return chosen
    readable = summaries.readable_sites(result)
    if "coef" in readable:
        return ["coef"]
    if not result.fit.engine.is_identified or not readable:
        raise c.NotApplicable(
            "This model has no coefficients that mean anything one at a time. See ps.plots.curve, or name some `sites`."
        )
    return readable
