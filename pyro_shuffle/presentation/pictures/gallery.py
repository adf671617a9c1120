"""Every picture that applies to a fit, as images to go inside a page."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pyro_shuffle.presentation.fitted import Fitted
from pyro_shuffle.presentation.pictures import checks, effects, factors, links, matchings
from pyro_shuffle.presentation.pictures.canvas import NotApplicable
from pyro_shuffle.threads import TURN

_SIZE = (4.6, 3.9)  # inches; the labels can still be read when this is shrunk to a phone's width
# Text stays text, so a browser draws the scripts that matplotlib's fonts lack. The salt makes the file repeatable.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "pyro-shuffle", "axes.labelsize": 9.5, "font.size": 9.5}
_PLOTS: list[tuple[Callable[..., Any], dict[str, str], str]] = [
    (effects.coefficients, {}, "Each estimate, with its intervals if the fit has a posterior."),
    (effects.curve, {}, "The output along the feature that moves it most."),
    (factors.loadings, {}, "How each factor moves each output."),
    (factors.loadings, {"side": "input"}, "How each feature moves each factor."),
    (factors.factor_mask, {}, "Dark rows use the factor. Pale blue ones are in doubt."),
    (factors.num_factors, {}, "The chains should visit the same values."),
    (matchings.matches, {}, "A group of median uncertainty. A dark diagonal is a sure matching."),
    (matchings.match_uncertainty, {}, "The further below a guess, the more the fit knows of the pairs."),
    (checks.predictive, {}, "The line should stay mostly within the band."),
    (checks.predictive, {"kind": "means"}, "About 19 points in 20 should lie on their bars, with no trend."),
    (checks.predictive, {"kind": "statistics"}, "A check fails if it is both far out and large enough to matter."),
    (checks.training, {}, "It should be level by the end, and any chains should overlap."),
    (checks.training, {"column": "validation"}, "The score on held-out groups."),
]
# A report without rows draws these with `rows=False`, and these as they are. It leaves out any other.
_CAN_HIDE_ROWS = (effects.coefficients, effects.curve, factors.loadings, matchings.match_uncertainty, checks.predictive)
_HAS_NO_ROWS = (factors.num_factors, checks.training)
_FOR_LINKS: dict[Callable[..., Any], str] = {
    matchings.matches: "The links to check first. An owner is a good guess only if its part of the bar is long.",
    matchings.match_uncertainty: "A wrong link whose output suits its row cannot be told from a right one.",
}


class Picture(NamedTuple):
    call: str  # how a user would draw it
    caption: str
    title: str = ""
    source: str = ""  # a data URI; empty if it could not be drawn, and then the caption says why


def gallery(result: Fitted, rows: bool) -> list[Picture]:
    """Drawn without pyplot, and in matplotlib's default style whatever the user's is."""
    from matplotlib import style

    found = []
    with TURN, style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        for plot, options, caption in _PLOTS:
            if "column" in options and options["column"] not in result.history:
                continue
            if links.has_links(result.fit.rows):
                caption = _FOR_LINKS.get(plot, caption)
            name, subject = "result", result
            if plot is checks.predictive and result.linking is not None:  # the model that `misfit` judges
                name, subject = "result.linking", result.linking
                caption += " This checks the linking model."
            arguments = [name, *map(repr, options.values())]
            draw = partial(plot, subject, **options)
            if not rows and plot not in _HAS_NO_ROWS:
                if plot not in _CAN_HIDE_ROWS:
                    continue
                arguments.append("rows=False")
                draw = partial(draw, rows=False)
            call = f"ps.plots.{plot.__name__}({', '.join(arguments)})"
            try:
                found.append(Picture(call, caption, *_image(draw)))
            except NotApplicable:
                continue
            except Exception as error:  # a user's model may refuse a curve's inputs, in any way, and quote the data
                reason = f"{type(error).__name__}: {error}" if rows else f"It raised {type(error).__name__}."
                found.append(Picture(call, reason))
    return found


def _image(draw: Callable[..., Any]) -> tuple[str, str]:
    from matplotlib.figure import Figure

    figure, file = Figure(_SIZE, layout="constrained"), io.BytesIO()
    title = draw(ax=figure.subplots()).get_title()
    figure.savefig(file, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return title, f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
