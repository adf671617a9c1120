"""What each command does."""

from __future__ import annotations

import sys
import textwrap
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import pandas as pd

import pyro_shuffle as ps
from pyro_shuffle.cli import output
from pyro_shuffle.cli.arguments import READING, in_flags
from pyro_shuffle.presentation import report
from pyro_shuffle.presentation.privacy import private_features
from pyro_shuffle.tables.encoding import Encoding
from pyro_shuffle.tables.notes import counted
from pyro_shuffle.tables.options import Values
from pyro_shuffle.tables.reading import note_totals, open_new

_FILES = ("fit.nc", "summary.csv", "matches.csv", "report.html")
_METHOD_FLAGS = {
    "mcmc": ("draws", "warmup", "chains", "thin"),
    "ssem": ("epochs",),
    "em": (),
    "svi": ("draws", "steps"),
}


def demo(options: Namespace) -> None:
    from pyro_shuffle.demo import run

    run(options.out, _device(options.device))


def fit(options: Namespace) -> None:
    _check_flags(options)
    output.check(options.out, _FILES, filter(None, (options.inputs, options.outputs, options.checkpoint)))
    device, model = _device(options.device), _model(options)
    method = getattr(ps, options.method.upper())(**_given(options, *_METHOD_FLAGS[options.method]))
    with warnings.catch_warnings(record=True) as caught:  # held back, so that bad input gets one message
        warnings.simplefilter("always", ps.DataWarning)
        data = _data(options)
    if isinstance(model, ps.ShuffledRegression):
        model.likelihood.check_targets(data.rows)
    urgent = [str(warning.message) for warning in caught]
    print(
        f"{data.rows.num_inputs:,} inputs and {data.rows.num_outputs:,} outputs in {counted(data.num_groups, 'group')}."
    )
    print(*(_wrapped(note) + "\n" for note in data.rows.notes if note not in urgent), sep="", end="", flush=True)
    for warning in caught:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)

    if options.checkpoint is not None:
        options.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    settings = _given(options, "linking", "checkpoint")
    result = ps.fit(model, data, method, options.seed, device, sys.stderr.isatty(), **settings)
    summary = result.summary()
    writers = (
        result.save,
        lambda path: output.write_csv(summary.reset_index(), path),
        lambda path: output.write_csv(result.matches(), path),
        lambda path: report.write(result, path, options.report_rows, in_flags),
    )
    output.publish(options.out, dict(zip(_FILES, writers, strict=True)))
    weights = ("weight_", "bias_", "variance_", "coef", "intercept") * (options.model == "mlp")  # not identified
    shown = summary[~summary.index.str.startswith(weights)] if weights else summary
    print(f"\n{result.plan.method}\n{shown.to_string(max_rows=40, float_format='{:.4g}'.format)}")
    if count := report.false_pairs(result):
        print(f"\n{_wrapped(count)}")
    print(f"\nWrote {', '.join(_FILES)} to {options.out}")
    print(f"{_wrapped(_files_with_rows(options, result))}\n")
    print("\n".join(_wrapped(str(finding)) for finding in result.diagnose()) or "No findings.")


def _files_with_rows(options: Namespace, result: ps.Result) -> str:
    has_rows = {
        "fit.nc": True,
        "summary.csv": bool(private_features(result.fit.rows).any()),
        "matches.csv": True,
        "report.html": options.report_rows,
    }
    if options.checkpoint is not None:
        has_rows[str(options.checkpoint)] = True
    guarded = ", ".join(name for name, holds in has_rows.items() if holds)
    free = ", ".join(name for name, holds in has_rows.items() if not holds)
    text = f"These hold single rows, keys or labels, so guard them as you do the data: {guarded}."
    return f"{text} These hold none: {free}." if free else text


def predict(options: Namespace) -> None:
    if Path(options.new).suffix == ".nc":
        raise ValueError(f"{options.new} is a saved fit, which goes first: pyro-shuffle predict FIT NEW.")
    path = options.fit / "fit.nc" if options.fit.is_dir() else options.fit
    if options.out is not None:
        if options.out.suffix.lower() in (".xlsx", ".xls", ".parquet", ".tsv", ".nc"):
            raise ValueError(f"--out is {options.out}, but predictions are written as CSV. End the name in .csv.")
        output.check(options.out.parent, [options.out.name], (path, options.new))
    result = ps.load(path)
    rows = result.fit.rows
    recipe = rows.names.encoding or Encoding([], [], [], [])
    values = Values.of(options.na_values, options.as_written)
    table = open_new("NEW", options.new, recipe, values, _given(options, *READING))
    table.require(values.as_written, "named as written")
    note_totals(table, [table.find(one.name) for one in recipe.features if table.find(one.name) is not None])
    found = [(name, table.text(name, markers=False)) for name in table.require(options.keep, "to keep")]
    if options.mean and result.fit.is_mode:
        raise ValueError("A point estimate has no interval for the mean. Leave out --mean, or fit with --method mcmc.")
    ends = result.predict_interval(table, options.prob, noise=not options.mean)
    parts = [part.reshape(len(table), -1) for part in (result.predict(table), *ends)]
    names, width = rows.names.y.columns, parts[0].shape[1]
    if names is None:
        names = ["y"] if width == 1 else [f"y{place}" for place in range(width)]
    for place, name in enumerate(names):
        found += [(f"{name}{end}", part[:, place]) for end, part in zip(("", "_lower", "_upper"), parts, strict=True)]
    if (headings := pd.Index([name for name, _ in found])).has_duplicates:
        raise ValueError(f"Two columns would be named {headings[headings.duplicated()][0]!r}. Rename one.")
    frame = pd.DataFrame(dict(found))
    if options.out is None:
        output.write_csv(frame, sys.stdout.buffer)
    else:
        output.publish(options.out.parent, {options.out.name: lambda aside: output.write_csv(frame, aside)})
        print(f"Wrote {len(frame):,} predictions, with {100 * options.prob:g}% intervals, to {options.out}")
    for finding in result.diagnose():
        print(_wrapped(str(finding)), file=sys.stderr)


def _check_flags(options: Namespace) -> None:
    """Refuse a flag that would be ignored."""
    ncfr, method = options.model == "ncfr", options.method
    for names, applies, where in (
        (("certain", "scores"), options.linked, "only with --linked"),
        (("overlap",), not (options.linked or options.paired), "only without --linked and --paired"),
        (("by", "mismatch_rate", "linking"), not options.paired, "only without --paired"),
        (("mismatch_rate",), options.overlap != "full", "only without --overlap full"),
        (("factors", "gates"), ncfr, "only with --model ncfr"),
        (("offset",), not ncfr, "only without --model ncfr"),
        (("checkpoint",), method in ("mcmc", "ssem"), "only with --method mcmc or ssem"),
        (
            set().union(*_METHOD_FLAGS.values()) - {*_METHOD_FLAGS[method]},
            False,
            f"to other methods than {method}",
        ),
    ):
        if not applies and (given := _given(options, *sorted(names))):
            raise ValueError(f"--{next(iter(given)).replace('_', '-')} applies {where}. Leave it out.")
    if ncfr and options.likelihood != "normal":
        raise ValueError("--model ncfr has a normal likelihood. Leave out --likelihood, or choose another --model.")
    if options.linked and options.outputs is not None:
        raise ValueError("--linked takes one file, whose rows are the links. For two files, give their key with --by.")
    if options.mismatch_rate is not None and not 0 <= options.mismatch_rate < 1:
        raise ValueError(f"--mismatch-rate is {options.mismatch_rate:g}. Give a share between 0 and 1, such as 0.05.")


def _data(options: Namespace) -> ps.Data:
    shared = _given(options, "by", "features", "categorical", "row_labels", "drop_incomplete", "as_written", *READING)
    shared |= _given(options, "loose_keys", "loose_categories", "date_order")
    shared |= {
        "target": options.target if len(options.target) > 1 or options.model == "ncfr" else options.target[0],
        "extras": [*(options.extras or ()), *filter(None, [options.offset])],
        "na_values": options.na_values,
    }
    if options.linked:
        data = ps.Data.from_linked(options.inputs, certain=options.certain, scores=options.scores, **shared)
    else:
        overlap = options.overlap if options.mismatch_rate is None else "partial"
        data = ps.Data.from_tables(options.inputs, options.outputs, overlap=overlap, paired=options.paired, **shared)
    assert data.rows.names.encoding is not None
    if any(column.levels for column in data.rows.names.encoding.extras if column.name == options.offset):
        raise ValueError(f"The offset {options.offset!r} holds text. Name a column of numbers.")
    return data


def _model(options: Namespace) -> Any:
    priors = _given(options, "mismatch_rate") or None
    if options.model == "ncfr":
        return ps.NCFR(priors=priors, **_given(options, "factors", "gates"))
    return ps.ShuffledRegression(options.model, options.likelihood, priors, options.offset)


def _device(name: str) -> str:
    import torch

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if name != "cpu" else 0)]
    known = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name in known:
        return name
    if not name.startswith("cuda"):
        raise ValueError(f"--device {name} is not supported. Use {' or '.join(known)}.")
    reason = "torch finds no GPU" if torch.backends.cuda.is_built() else "this build of torch has no CUDA"
    raise ValueError(f"--device {name} is not available{'' if gpus else f': {reason}'}. Use {' or '.join(known)}.")


def _given(options: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _wrapped(text: str) -> str:
    if not sys.stdout.isatty():
        return in_flags(text)
    return textwrap.fill(in_flags(text), 100, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)
