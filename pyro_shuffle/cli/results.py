"""The files that the command `fit` writes, and what it prints of them."""

from __future__ import annotations

import io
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
from pyro_shuffle.posterior import effects, outcomes
from pyro_shuffle.posterior.raw_columns import inputs_of, places_of
from pyro_shuffle.presentation import answers, privacy, report
from pyro_shuffle.presentation.pictures import gallery, marginal
from pyro_shuffle.result import Result
from pyro_shuffle.tables.notes import listed

FILES = (
    *("fit.nc", "summary.csv", "matches.csv", "report.html"),
    *("ratios.csv", "effects.csv", "effects.png", "effects.pdf", "linked_tables.csv"),
)
_WEIGHTS = ("weight_", "bias_", "variance_", "coef", "intercept")  # of a network, which are not identified
_COUNTER = "linked_table"


class File(NamedTuple):
    write: Callable[[Path], Any]
    has_rows: bool  # whether it shows single rows, keys or labels
    printed: str = ""


def check_columns(options: Namespace, rows: Rows) -> None:
    """Raise now, and not after a long fit."""
    if options.effects is not None:
        places_of(inputs_of(rows), options.effects)
    assert rows.names.tables is not None
    if absent := [name for name in options.output_columns or () if name not in rows.names.tables.outputs]:
        raise ValueError(
            f"--output-columns names {absent[0]!r}, but the file has {listed(rows.names.tables.outputs, 20)}."
        )


def publish(result: Result, options: Namespace) -> None:
    files = _usual(result, options)
    for subject, make in (("ratios", _ratios), ("effects", _effects), ("figure", _figure), ("linked tables", _linked)):
        try:
            files |= make(result, options)
        except Exception as error:  # none of these may cost a finished fit
            warnings.warn(f"The {subject} could not be made. {type(error).__name__}: {error}", stacklevel=1)
    output.publish(options.out, {name: file.write for name, file in files.items()})
    if stale := [name for name in FILES if name not in files and (options.out / name).exists()]:
        warnings.warn(f"These files in {options.out} are not of this fit: {', '.join(stale)}.", stacklevel=1)
    for file in files.values():
        if file.printed:
            print(f"\n{file.printed}")
    if count := report.false_pairs(result):
        print(f"\n{output.wrapped(count)}")
    print(f"\nWrote {', '.join(files)} to {options.out}")
    print(f"{output.wrapped(_what_to_guard(files, options))}\n")
    print("\n".join(output.wrapped(str(finding)) for finding in result.diagnose()) or "No findings.")


def _usual(result: Result, options: Namespace) -> dict[str, File]:
    summary = result.summary(options.prob)
    shown = summary[~summary.index.str.startswith(_WEIGHTS)] if options.model == "mlp" else summary
    heading = result.plan.method + ("" if result.fit.is_mode else f", with {100 * options.prob:g}% intervals")
    return {
        "fit.nc": File(result.save, True),
        "summary.csv": _table(result, summary, heading, shown),
        "matches.csv": File(lambda path: output.write_csv(result.matches(), path), True),
        "report.html": File(
            lambda path: report.write(result, path, options.report_rows, in_flags, options.prob), options.report_rows
        ),
    }


def _ratios(result: Result, options: Namespace) -> dict[str, File]:
    found = answers.ratio_table(result, True, options.prob, most=None)
    return {} if found is None else {"ratios.csv": _table(result, found.table, found.title, found.table)}


def _effects(result: Result, options: Namespace) -> dict[str, File]:
    if options.effects is None and not answers.are_effects_quick(result.fit):
        warnings.warn("The effects are slow to work out for this fit. To get some, pass --effects COL.", stacklevel=1)
        return {}
    table = effects.effects_table(effects.Averages(result.fit), options.effects, options.prob, contrasts=True)
    if table.empty:
        return {}
    heading = f"Average effects on the {outcomes.scale_name(result.fit, outcomes.response_names(result.fit))}"
    return {"effects.csv": _table(result, table, heading, table)}


def _figure(result: Result, options: Namespace) -> dict[str, File]:
    from matplotlib.figure import Figure

    columns = options.effects
    if columns is None and answers.are_effects_quick(result.fit):
        columns = marginal.quick_columns(result, options.report_rows)
    if not columns:
        return {}
    files = {}
    with gallery.plain_style({"pdf.fonttype": 42}):  # journals ask for TrueType
        figure = marginal.effects(result, columns, figure=Figure(), rows=options.report_rows, prob=options.prob)
        for kind, metadata in (("png", None), ("pdf", {"CreationDate": None})):
            drawn = io.BytesIO()
            figure.savefig(drawn, format=kind, dpi=200, metadata=metadata)
            files[f"effects.{kind}"] = File(partial(Path.write_bytes, data=drawn.getvalue()), options.report_rows)
    return files


def _linked(result: Result, options: Namespace) -> dict[str, File]:
    if options.linked_tables is None:
        return {}
    frames = result.linked_tables(options.linked_tables, options.join, options.output_columns)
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
