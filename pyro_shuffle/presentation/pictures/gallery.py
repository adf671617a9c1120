"""Every picture that applies to a fit, as images to go inside a page."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from pyro_shuffle.posterior import outcomes
from pyro_shuffle.presentation.fitted import Fitted
from pyro_shuffle.presentation.pictures import checks, effects, factors, links, marginal, matchings
from pyro_shuffle.presentation.pictures.canvas import NotApplicable
from pyro_shuffle.progress import counting
from pyro_shuffle.threads import TURN

_SIZE = (4.6, 3.9)  # inches; the labels can still be read when this is shrunk to a phone's width
# Text stays text, so a browser draws the scripts that matplotlib's fonts lack. The salt makes the file repeatable.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "pyro-shuffle", "axes.labelsize": 9.5, "font.size": 9.5}
_OF_EFFECT = "The average prediction if every row had one value in this column."
_Plot = tuple[Callable[..., Any], dict[str, Any], str]  # with its arguments and its caption
_PLOTS: list[_Plot] = [
    (effects.coefficients, {}, "Each estimate, with its intervals if the fit has a posterior."),
    (effects.curve, {}, "The output along the feature that moves it most."),
    (factors.factor_variance, {}, "Read only the factors that independent chains reproduce."),
    (factors.loadings, {}, "How each factor moves each output."),
    (factors.loadings, {"side": "input"}, "How each feature moves each factor."),
    (factors.loadings, {"side": "gate"}, "How each feature changes the odds that a row uses each factor."),
    (factors.factor, {"number": 0}, "The loadings of the factor that explains most."),
    (
        factors.factor,
        {"number": 0, "side": "input"},
        "The features' effects on it, through both its slope and its gate.",
    ),
    (factors.factor_scores, {}, "A row that does not use a sparse factor has a score of 0."),
    (factors.factor_mask, {}, "Dark rows use the factor. Pale blue ones are in doubt."),
    (factors.num_factors, {}, "The chains should visit the same values."),
    (matchings.matches, {}, "A group of median uncertainty. A dark diagonal is a sure matching."),
    (matchings.match_uncertainty, {}, "The further below a guess, the more the fit knows of the pairs."),
    (checks.predictive, {}, "The data should lie mostly within the simulations' range."),
    (checks.predictive, {"kind": "means"}, "About 19 points in 20 should lie on their bars, with no trend."),
    (checks.predictive, {"kind": "calibration"}, "Rows are pooled by their predictions. The data should follow them."),
    (checks.predictive, {"kind": "statistics"}, "A check fails if it is both far out and large enough to matter."),
    (checks.training, {}, "It should be level by the end, and any chains should overlap."),
    (checks.training, {"column": "validation"}, "The score on held-out groups."),
]
# A report without rows draws these with `rows=False`, and these as they are. It leaves out any other.
_HAS_INTERVALS = (effects.coefficients, effects.curve, marginal.effect, factors.factor)
_CAN_HIDE_ROWS = (*_HAS_INTERVALS, factors.loadings, matchings.match_uncertainty, checks.predictive)
_HAS_NO_ROWS = (factors.factor_variance, factors.num_factors, checks.training)
_FOR_LINKS: dict[Callable[..., Any], str] = {
    matchings.matches: "The links to check first. An owner is a good guess only if its part of the bar is long.",
    matchings.match_uncertainty: "A wrong link whose output suits its row cannot be told from a right one.",
}
_FOR_CANDIDATES: dict[Callable[..., Any], str] = {
    matchings.matches: "A pair leaves the diagonal if its output suits its input, or does not, or if it has rivals.",
    matchings.match_uncertainty: "Where the line is neither high nor low, the output's partner is in doubt.",
}


class Picture(NamedTuple):
    call: str  # how a user would draw it
    caption: str
    title: str = ""
    source: str = ""  # a data URI; empty if it could not be drawn, and then the caption says why


def gallery(result: Fitted, rows: bool, prob: float = 0.9, with_effects: bool = True) -> list[Picture]:
    """Drawn without pyplot, and in matplotlib's default style whatever the user's is."""
    found = []
    columns = marginal.quick_columns(result, rows) if with_effects else []
    plots: list[_Plot] = [(marginal.effect, {"column": column}, _OF_EFFECT) for column in columns]
    with plain_style():
        for plot, options, caption in counting(plots + _PLOTS, "pictures"):
            if not _applies(result, plot, options) or not (rows or plot in _HAS_NO_ROWS + _CAN_HIDE_ROWS):
                continue
            if links.has_links(result.fit.rows):
                caption = _FOR_LINKS.get(plot, caption)
            elif result.fit.rows.candidates is not None:
                caption = _FOR_CANDIDATES.get(plot, caption)
            name, subject = "result", result
            if plot is checks.predictive and result.linking is not None and _is_of_linking(result, options):
                name, subject = "result.linking", result.linking
                caption += " This checks the linking model."
            keywords: dict[str, Any] = {}
            if plot in _HAS_INTERVALS and prob != 0.9:
                keywords["prob"] = prob
            if not rows and plot in _CAN_HIDE_ROWS:
                keywords["rows"] = False
            arguments = [name, *map(repr, options.values()), *(f"{key}={value}" for key, value in keywords.items())]
            call = f"ps.plots.{plot.__name__}({', '.join(arguments)})"
            try:
                found.append(Picture(call, caption, *_image(partial(plot, subject, **options, **keywords))))
            except NotApplicable:
                continue
            except Exception as error:  # a user's model may refuse a curve's inputs, in any way, and quote the data
                reason = f"{type(error).__name__}: {error}" if rows else f"It raised {type(error).__name__}."
                found.append(Picture(call, reason))
    return found


@contextmanager
def plain_style(changes: dict[str, Any] | None = None) -> Iterator[None]:
    """matplotlib's defaults, for one thread at a time."""
    from matplotlib import style

    with TURN, style.context(["default", _STYLE, changes or {}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def _applies(result: Fitted, plot: Callable[..., Any], options: dict[str, Any]) -> bool:
    """False for a picture that would repeat another."""
    if plot is checks.training:
        return "column" not in options or options["column"] in result.history
    if plot is effects.curve:
        return effects.has_curve(result)
    if options.get("kind") in ("means", "calibration"):
        return (options["kind"] == "calibration") == _is_coarse(result)
    return True


def _is_coarse(result: Fitted) -> bool:
    """Whether single outputs say too little to be drawn against their predictions."""
    fit = result.fit
    if outcomes.kind(fit) != "numbers" or outcomes.categories(fit) is not None:
        return True
    return all(outcomes.is_binary(fit.rows, output) for output in range(fit.rows.scaling.y.mean.numel()))


def _is_of_linking(result: Fitted, options: dict[str, Any]) -> bool:
    """The finding `misfit` judges the linking model. But a reader wants the fitted model's own calibration."""
    return options.get("kind") == "statistics" or not _is_coarse(result)


def _image(draw: Callable[..., Any]) -> tuple[str, str]:
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    figure = Figure(_SIZE, dpi=150, layout="constrained")
    canvas = FigureCanvasSVG(figure)
    file = io.BytesIO()
    title = draw(ax=figure.subplots()).get_title()
    canvas.print_svg(file, metadata={"Date": None, "Creator": None})  # `savefig` would draw it twice
    return title, f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
