"""What each command does."""

from __future__ import annotations

import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import pyro_shuffle as ps
from pyro_shuffle.cli import output, predictions, priors, results
from pyro_shuffle.cli.arguments import READING
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.models.families.base import refuse_words, target_columns
from pyro_shuffle.posterior import outcomes
from pyro_shuffle.presentation import report
from pyro_shuffle.progress import working
from pyro_shuffle.tables import spellings
from pyro_shuffle.tables.encoding import Encoding
from pyro_shuffle.tables.notes import counted, listed
from pyro_shuffle.tables.options import Values
from pyro_shuffle.tables.reading import note_totals, open_new

_METHOD_FLAGS = {
    "mcmc": ("draws", "warmup", "chains", "thin"),
    "ssem": ("epochs",),
    "em": (),
    "svi": ("draws", "steps"),
}


def demo(options: Namespace) -> None:
    from pyro_shuffle.demo import run

    run(options.out, _device(options.device), output.has_progress(options))


def fit(options: Namespace) -> None:
    _check_flags(options)
    given = (options.inputs, options.outputs, options.pairs, options.checkpoint)
    output.check(options.out, results.file_names(options), filter(None, given))
    device = _device(options.device)
    method = getattr(ps, options.method.upper())(**_given(options, *_METHOD_FLAGS[options.method]))
    progress = output.has_progress(options)
    # The warnings are held back, so that bad input gets one message.
    with working("Reading the files", progress), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ps.DataWarning)
        data = _data(options)
    likelihood, reason = _likelihood(options, data.rows)
    model = _model(options, likelihood, data.rows)
    results.check(options, model, data.rows)
    urgent = [str(warning.message) for warning in caught]
    notes = [f"{report.describe_data(data.rows)}.", *(note for note in data.rows.notes if note not in urgent), *reason]
    print("\n".join(map(output.wrapped, notes)), flush=True)
    for warning in caught:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)

    if options.checkpoint is not None:
        options.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    settings = _given(options, "linking", "checkpoint")
    results.publish(ps.fit(model, data, method, options.seed, device, progress, **settings), options)


def predict(options: Namespace) -> None:
    if Path(options.new).suffix == ".nc":
        raise ValueError(f"{options.new} is a saved fit, which goes first: pyro-shuffle predict FIT NEW.")
    path = options.fit / "fit.nc" if options.fit.is_dir() else options.fit
    if options.out is not None:
        if options.out.suffix.lower() in (".xlsx", ".xls", ".parquet", ".tsv", ".nc"):
            raise ValueError(f"--out is {options.out}, but predictions are written as CSV. End the name in .csv.")
        output.check(options.out.parent, [options.out.name], (path, options.new))
    result = ps.load(path, progress=output.has_progress(options))
    rows = result.fit.rows
    recipe = rows.names.encoding or Encoding([], [], [], [])
    values = Values.of(options.na_values, options.as_written)
    with working("Reading the file", result.progress):
        table = open_new("NEW", options.new, recipe, values, _given(options, *READING))
    table.require(values.as_written, "named as written")
    note_totals(table, [table.find(one.name) for one in recipe.features if table.find(one.name) is not None])
    found = [(name, table.text(name, markers=False)) for name in table.require(options.keep, "to keep")]
    if options.mean and result.fit.is_mode:
        raise ValueError("A point estimate has no spread of the mean. Leave out --mean, or fit with --method mcmc.")
    with working("Predicting", result.progress):
        if options.draws is None:
            frame = predictions.intervals(result, table, found, options.prob, options.mean)
            written = f"{len(table):,} predictions, with {100 * options.prob:g}% intervals,"
        else:
            frame = predictions.draws(result, table, found, options.draws, options.mean)
            written = f"{counted(options.draws, 'draw')} for each of {counted(len(table), 'row')}"
    if options.out is None:
        output.write_csv(frame, sys.stdout.buffer)
    else:
        with working("Writing the predictions", result.progress):
            output.publish(options.out.parent, {options.out.name: lambda aside: output.write_csv(frame, aside)})
        print(f"Wrote {written} to {options.out}")
    for finding in result.diagnose():
        print(output.wrapped(str(finding)), file=sys.stderr)


def _check_flags(options: Namespace) -> None:
    """Refuse a flag that would be ignored."""
    if options.target is None and options.formula is None:
        raise ValueError("Say what to explain, with --target COL or with --formula 'y ~ x1 + x2'.")
    ncfr, method = options.model == "ncfr", options.method
    for names, applies, where in (
        (("certain", "scores"), options.linked, "only with --linked"),
        (("link", "probability", "log_odds"), options.pairs is not None, "only with --pairs"),
        (("by", "overlap", "date_order", "repeats"), options.pairs is None, "only without --pairs"),
        (("overlap", "repeats"), not (options.linked or options.paired), "only without --linked and --paired"),
        (("by", "mismatch_rate", "linking"), not options.paired, "only without --paired"),
        (("mismatch_rate",), options.overlap != "full", "only without --overlap full"),
        (("factors", "gates", "noise", "direct", "loadings", "column_likelihood"), ncfr, "only with --model ncfr"),
        (("hidden", "activation"), options.model == "mlp", "only with --model mlp"),
        (("offset", "trials"), not ncfr, "only without --model ncfr"),
        (("target", "features"), options.formula is None, "only without --formula, which names those columns"),
        (("join",), options.linked_tables is not None, "only with --linked-tables"),
        (("output_columns",), options.outputs is None, "only with one file"),
        (("trials",), options.likelihood in (None, "binomial"), "only with --likelihood binomial"),
        (("checkpoint",), method in ("mcmc", "ssem"), "only with --method mcmc or ssem"),
        (
            set().union(*_METHOD_FLAGS.values()) - {*_METHOD_FLAGS[method]},
            False,
            f"to other methods than {method}",
        ),
    ):
        if not applies and (given := _given(options, *sorted(names))):
            raise ValueError(f"--{next(iter(given)).replace('_', '-')} applies {where}. Leave it out.")
    if options.factors is not None and options.gates == "input":
        raise ValueError("--factors gives dense factors, which are always on. Leave it out, or leave out --gates.")
    if options.pairs is not None and options.outputs is None:
        raise ValueError("--pairs joins two files. Give INPUTS and OUTPUTS; for one linked file, use --linked.")
    if options.pairs is not None and options.loose_keys:
        raise ValueError("--loose-keys applies only without --pairs. Leave it out.")
    if options.linked and options.outputs is not None:
        raise ValueError("--linked takes one file, whose rows are the links. For two files, give their key with --by.")
    if options.mismatch_rate is not None and not 0 <= options.mismatch_rate < 1:
        raise ValueError(f"--mismatch-rate is {options.mismatch_rate:g}. Give a share between 0 and 1, such as 0.05.")


def _data(options: Namespace) -> ps.Data:
    shared = _given(options, "by", "features", "categorical", "row_labels", "drop_incomplete", "as_written", *READING)
    shared |= _given(options, "loose_keys", "loose_categories", "date_order", "formula", "weights", "levels")
    shared |= _given(options, "impute", "output_columns")
    shared["na_values"] = options.na_values
    shared["extras"] = [
        *(options.extras or ()),
        *(name for name in (options.offset, _trials(options)) if isinstance(name, str)),
    ]
    if options.target is not None:
        shared["target"] = options.target if len(options.target) > 1 or options.model == "ncfr" else options.target[0]
    if options.reference is not None:
        shared["reference"] = dict(options.reference)
        if len(shared["reference"]) < len(options.reference):
            raise ValueError("--reference names a column twice. Give each one baseline.")
    if options.linked:
        data = ps.Data.from_linked(options.inputs, certain=options.certain, scores=options.scores, **shared)
    elif options.pairs is not None:
        shared = {name: value for name, value in shared.items() if name != "loose_keys"}
        shared |= _given(options, "link", "probability", "log_odds")
        data = ps.Data.from_pairs(options.inputs, options.outputs, options.pairs, **shared)
    else:
        overlap = options.overlap if options.mismatch_rate is None else "partial"
        shared |= _given(options, "repeats")
        data = ps.Data.from_tables(options.inputs, options.outputs, overlap=overlap, paired=options.paired, **shared)
    assert data.rows.names.encoding is not None
    if any(column.levels for column in data.rows.names.encoding.extras if column.name == options.offset):
        raise ValueError(f"The offset {options.offset!r} holds text. Name a column of numbers.")
    return data


def _trials(options: Namespace) -> int | str | None:
    return int(options.trials) if options.trials and options.trials.isdecimal() else options.trials


def _likelihood(options: Namespace, rows: Rows) -> tuple[Any, list[str]]:
    """The one that was asked for, or else the one that the target calls for, with a note that says so."""
    if options.model == "ncfr":
        return _likelihoods_by_column(options, rows)
    if options.likelihood is not None:
        return options.likelihood, []
    names = outcomes.output_names(rows)
    if rows.names.design is not None and rows.names.design.is_survival:
        raise ValueError("A censored time needs its likelihood. Pass --likelihood weibull or --likelihood cox.")
    binary = [name for place, name in enumerate(names) if outcomes.is_binary(rows, place)]
    if options.trials is not None:
        chosen, reason = "binomial", "--trials is given"
    elif rows.names.design is not None and rows.names.design.is_binomial:
        chosen, reason = "binomial", "the formula gives the trials"
    elif len(binary) == len(names):
        chosen, reason = "bernoulli", "the target is 0 or 1"
    elif options.levels is not None:
        chosen, reason = "ordinal", "--levels is given"
    elif binary:
        raise ValueError(
            f"The target {binary[0]!r} is 0 or 1, and the others are not. Fit each alone, or pass --likelihood: "
            "weibull or cox for a time and its event, or normal to take them all as measurements."
        )
    else:
        return "normal", []
    return chosen, [f"The likelihood is {chosen}, since {reason}. For another, pass --likelihood."]


def _likelihoods_by_column(options: Namespace, rows: Rows) -> tuple[str | dict[Any, str], list[str]]:
    """NCFR's. A target has the one named for it, or else --likelihood, or else the one that it calls for."""
    names = outcomes.output_names(rows)
    named: dict[int, str] = {}
    for given, likelihood in options.column_likelihood or ():
        (place,) = spellings.places([given], list(map(str, names)))
        if place < 0:
            raise ValueError(f"--column-likelihood names {given!r}, but the targets are {listed(names, 8)}.")
        if place in named:
            raise ValueError("--column-likelihood names a column twice. Give each one likelihood.")
        named[place] = likelihood
    chosen = {}
    guessed: dict[str, list[Any]] = {"bernoulli": [], "ordinal": [], "normal": []}
    for place, (name, column) in enumerate(zip(names, target_columns(rows), strict=True)):
        chosen[name] = named.get(place, options.likelihood)
        if chosen[name] is None:
            chosen[name] = "bernoulli" if outcomes.is_binary(rows, place) else "ordinal" if column.ordered else "normal"
            guessed[chosen[name]].append(name)
    notes = [
        f"The likelihood of {listed(guessed[likelihood], 8)} is {likelihood}, since {reason}. For another, pass "
        "--likelihood or --column-likelihood."
        for likelihood, reason in (("bernoulli", "the values are 0 or 1"), ("ordinal", "the words have an order"))
        if guessed[likelihood]
    ]
    first, *others = set(chosen.values())
    if first == "normal" and not others:
        refuse_words(rows)
    return chosen if others else first, notes


def _model(options: Namespace, likelihood: Any, rows: Rows) -> Any:
    given = priors.parse(options.prior)
    if options.mismatch_rate is not None and "mismatch_rate" in given:
        raise ValueError("--mismatch-rate fixes the rate that --prior gives a prior. Keep one.")
    given |= _given(options, "mismatch_rate")
    if options.model == "ncfr":
        settings = _given(options, "factors", "gates", "noise", "direct", "loadings")
        return ps.NCFR(priors=given, likelihood=likelihood, **settings)
    regressor = ps.MLP(**_given(options, "hidden", "activation")) if options.model == "mlp" else options.model
    model = ps.ShuffledRegression(regressor, likelihood, given, options.offset, trials=_trials(options))
    model.likelihood.check_targets(rows)
    return model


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
