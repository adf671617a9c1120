"""The files that the command `fit` writes, and what it prints of them."""

from __future__ import annotations

import io
import itertools
import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from pyro_shuffle.cli import output
from pyro_shuffle.cli.arguments import in_flags
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.errors import FitError
from pyro_shuffle.posterior import effects, outcomes, ratios
from pyro_shuffle.posterior.raw_columns import inputs_of, places_of
from pyro_shuffle.presentation import answers, factor_tables, privacy, report
from pyro_shuffle.presentation.pictures import gallery, marginal
from pyro_shuffle.progress import working
from pyro_shuffle.result import Result

_USUAL = ("fit.nc", "summary.csv", "matches.csv", "report.html")
_BY_FLAG = {
    "exponentiate": ("ratios.csv",),
    "effects": ("effects.csv", "effects.png", "effects.pdf"),
    "linked_tables": ("linked_tables.csv",),
}
_OF_NCFR = ("factors.csv", "factor_scores.csv")
_WEIGHTS = ("weight_", "bias_", "variance_", "coef", "intercept")  # a network's, which say little alone
_COUNTER = "linked_table"


class File(NamedTuple):
    write: Callable[[Path], Any]
    has_rows: bool  # whether it shows single rows, keys or labels
    printed: str = ""


def file_names(options: Namespace) -> list[str]:
    """Those that this command is to write."""
    asked = [names for flag, names in _BY_FLAG.items() if getattr(options, flag) not in (None, False)]
    if options.model == "ncfr":
        asked.append(_OF_NCFR)
    return [*_USUAL, *itertools.chain(*asked)]


def check(options: Namespace, model: Any, rows: Rows) -> None:
    """Raise now, and not after a long fit."""
    if options.exponentiate and ratios.ratio_of(model, rows) is None:
        raise ValueError(
            "--exponentiate needs --model linear on a log scale: a likelihood with a log or logit link, or a formula "
            "whose left side is log(...). For effects in the target's own units, pass --effects."
        )
    if options.effects is not None and not places_of(inputs_of(rows), options.effects or None):
        raise ValueError("--effects needs a column that varies among the model's terms. Leave it out.")


def publish(result: Result, options: Namespace) -> None:
    files = _usual(result, options)
    asked = file_names(options)
    failures = []
    makers = {"ratios.csv": _ratios, "effects.csv": _effects, "effects.png": _figure, "linked_tables.csv": _linked}
    makers["factors.csv"] = _factors
    for name, make in makers.items():
        try:
            with working(f"Making {name}", result.progress):
                files |= make(result, options) if name in asked else {}
        except Exception as error:  # none of these may cost a finished fit
            failures.append(f"{name} could not be made. {type(error).__name__}: {error}")
    with working("Writing the results", result.progress):
        output.publish(options.out, {name: file.write for name, file in files.items()})
    optional = itertools.chain(*_BY_FLAG.values(), _OF_NCFR)
    if stale := [name for name in optional if name not in files and (options.out / name).exists()]:
        warnings.warn(f"These files in {options.out} are not of this fit: {', '.join(stale)}.", stacklevel=1)
    for file in files.values():
        if file.printed:
            print(f"\n{file.printed}")
    if count := report.false_pairs(result):
        print(f"\n{output.wrapped(count)}")
    print(f"\nWrote {', '.join(files)} to {options.out}")
    print(f"{output.wrapped(_what_to_guard(files, options))}\n")
    print("\n".join(output.wrapped(str(finding)) for finding in result.diagnose()) or "No findings.")
    if failures:
        raise FitError(" ".join([*failures, "The other files were written."]))


def _usual(result: Result, options: Namespace) -> dict[str, File]:
    summary = result.summary(options.prob)
    shown = summary[~summary.index.str.startswith(_WEIGHTS)] if options.model == "mlp" else summary
    heading = result.plan.method + ("" if result.fit.is_mode else f", with {100 * options.prob:g}% intervals")
    return {
        "fit.nc": File(partial(result.save, all_columns=options.all_columns), True),
        "summary.csv": _table(result, summary, heading, shown),
        "matches.csv": File(lambda path: output.write_csv(result.matches(), path), True),
        "report.html": File(
            lambda path: report.write(result, path, options.report_rows, in_flags, options.prob), options.report_rows
        ),
    }


def _ratios(result: Result, options: Namespace) -> dict[str, File]:
    found = answers.ratio_table(result, True, options.prob, most=None)
    if found is None:
        raise ValueError("The model has no coefficient that is a ratio: those of a spline are not. Pass --effects.")
    return {"ratios.csv": _table(result, found.table, found.title, found.table)}


def _effects(result: Result, options: Namespace) -> dict[str, File]:
    table = effects.effects_table(effects.Averages(result.fit), options.effects or None, options.prob, contrasts=True)
    heading = f"Average effects on the {outcomes.scale_name(result.fit, outcomes.response_names(result.fit))}"
    return {"effects.csv": _table(result, table, heading, table)}


def _factors(result: Result, options: Namespace) -> dict[str, File]:
    found = result.factors(options.prob)
    overview = answers.factor_table(result, True, options.prob)
    assert overview is not None
    lines = [] if overview.table is None else [overview.table.to_string(max_rows=40, max_colwidth=40)]
    printed = "\n".join([overview.title, *lines, output.wrapped(" ".join(overview.notes))])
    has_rows = privacy.has_private_categories(result.fit) or bool(privacy.private_factors(result).any())
    return {
        "factors.csv": File(partial(output.write_csv, factor_tables.long_table(found)), has_rows, printed),
        "factor_scores.csv": File(partial(output.write_csv, factor_tables.score_table(found)), True),
    }


def _figure(result: Result, options: Namespace) -> dict[str, File]:
    from matplotlib.figure import Figure

    columns = options.effects or None
    files = {}
    with gallery.plain_style({"pdf.fonttype": 42}):  # journals ask for TrueType
        figure = marginal.effects(result, columns, figure=Figure(), rows=options.report_rows, prob=options.prob)
        for kind, metadata in (("png", None), ("pdf", {"CreationDate": None})):
            drawn = io.BytesIO()
            figure.savefig(drawn, format=kind, dpi=200, metadata=metadata)
            files[f"effects.{kind}"] = File(partial(Path.write_bytes, data=drawn.getvalue()), options.report_rows)
    return files


def _linked(result: Result, options: Namespace) -> dict[str, File]:
    frames = result.linked_tables(options.linked_tables, options.join)
    counter = _COUNTER
    while counter in frames[0].columns:
        counter += "_"
    stacked = pd.concat(dict(enumerate(frames, start=1)), names=[counter]).reset_index(counter)
    return {"linked_tables.csv": File(partial(output.write_csv, stacked), True)}


def _table(result: Result, table: pd.DataFrame, heading: str, shown: pd.DataFrame) -> File:
    text = shown.to_string(max_rows=40, float_format="{:.4g}".format)
    has_rows = privacy.has_private_categories(result.fit)
    return File(partial(output.write_csv, table.reset_index()), has_rows, f"{heading}\n{text}")


def _what_to_guard(files: dict[str, File], options: Namespace) -> str:
    guarded = [name for name, file in files.items() if file.has_rows]
    if options.checkpoint is not None:
        guarded.append(str(options.checkpoint))
    free = ", ".join(name for name, file in files.items() if not file.has_rows)
    text = f"These hold single rows, keys or labels, so guard them as you do the data: {', '.join(guarded)}."
    return f"{text} These hold none: {free}." if free else text
