"""The commands' flags."""

import argparse
import ast
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from pyro_shuffle import __version__

LIKELIHOODS = (
    *("normal", "student_t", "bernoulli", "poisson", "negative_binomial", "gamma", "binomial", "ordinal"),
    *("categorical", "beta", "zero_inflated_poisson", "hurdle_gamma", "weibull", "cox"),
)
READING = ("encoding", "sep", "decimal", "skip_rows", "sheet", "row_names", "skip_footer", "header", "quote", "totals")
_KEYWORDS = "|".join(READING) + (
    "|na_values|target|by|features|overlap|paired|certain|categorical|row_labels|drop_incomplete|loose_keys"
    "|impute|loose_categories|as_written|date_order|likelihood|linking|checkpoint|formula"
    "|weights|repeats|reference|levels|trials|link|probability|log_odds|extras"
)
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_PHRASES: dict[str, Any] = {
    r"read the rows with ps\.read_table\(\.\.\., (--as-written .*?)\)(?=\.(?: |$))": r"pass \1",
    r"use Data\.from_linked": "use --linked",
    r"build the data by Data\.from_tables\(\.\.\., (--overlap partial)\)": r"pass \1",
    r"priors=\{'mismatch_rate': ([\d.]+)\}": r"--mismatch-rate \1",
    rf"reference=\{{({_QUOTED}): ({_QUOTED})\}}": lambda found: f"--reference {found[1][1:-1]}={found[2][1:-1]}",
    r"levels=(\{.*?\}|\[\.\.\.\])": "--levels LOWEST ... HIGHEST",
    r"target=\[(\w+), (\w+)\]": r"--target \1 \2",
    r"(?:--extras |extras=)\S+ to the data and (--trials \S+) to the model": r"\1",
    r"\btrials=(?=[:. ])": "--trials",
    r"ask linked_tables for how='(\w+)'": r"pass --join \1",
    r"\boutput_columns\b": "--output-columns",
    r"(?<=[Pp]ass )rows=True": "--report-rows",
    r"^priors names": "--prior names",
    r"give \{column: name\}": "pass --column-likelihood",
    r"^likelihood has": "The likelihoods include",
    r"(?<=leave out )(likelihood|loadings)(?=\.)": r"--\1",
    r"\b(noise|loadings)='(\w+)'": r"--\1 \2",
    r"Repeat that call": "Repeat that command",
    r"regressor='mlp'": "--model mlp",
    r"gates=['\"](input|constant)['\"]": r"--gates \1",
    r"`(draws|warmup|chains|thin|epochs|steps)`(?: in ps\.\w+(?:\(\))?)?": r"--\1",
    r"\bps\.(MCMC|SSEM|EM|SVI)\(\)": lambda found: f"--method {found[1].lower()}",
}
_EXAMPLES = """examples:
  pyro-shuffle fit people.csv answers.csv --by site --target income --out fit
  pyro-shuffle fit linked.xlsx --linked --target income --scores similarity --out fit
  pyro-shuffle fit people.csv answers.csv --by site --formula "smokes ~ age * sex + (1 | clinic)" \\
      --exponentiate --effects --prob 0.95 --out fit
  pyro-shuffle fit people.csv answers.csv --pairs splink.csv --link id_r id_l --target income --out fit
  pyro-shuffle predict fit/fit.nc new.csv --out predictions.csv

The exit status is 2 for bad input, and 1 for a fit or a result that broke down."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"pyro-shuffle: error: {message}. See {self.prog} --help.\n")


def in_flags(message: str) -> str:
    """Respell the keyword arguments that a message advises as flags: `decimal=','` becomes `--decimal ,`."""

    def flag(found: re.Match[str]) -> str:
        name = f"--{found[1].replace('_', '-')}"
        if found[1] == "header":
            return f"{name} {'yes' if found[2] == 'True' else 'no'}"
        if found[2] in ("...", "True"):
            return name
        given = ast.literal_eval(found[2])
        if isinstance(given, tuple):  # one for each file
            return " ".join(f"{name} {value}" for value in given)
        values = [str(value) for value in given] if isinstance(given, list) else [str(given)]
        if any(value.startswith("-") for value in values):
            return " ".join(f"{name}={shlex.quote(value)}" for value in values)
        return f"{name} {shlex.join(values)}"

    value = rf"\.\.\.|True|False|[1-9]\d*|0|\(\d+, \d+\)|{_QUOTED}|\[{_QUOTED}(?:, {_QUOTED})*\]"
    message = re.sub(rf"""(?<![\w'"(\[])({_KEYWORDS})=({value})""", flag, message)
    for python, flags in _PHRASES.items():
        message = re.sub(python, flags, message)
    return message


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    about = "Bayesian regression for tables whose rows are linked only by a coarse key, or with some links wrong."
    parser = _Parser(prog="pyro-shuffle", description=about, epilog=_EXAMPLES)
    parser.add_argument("--version", action="version", version=f"pyro-shuffle {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, text, add in (
        ("demo", "fit two examples, and write a report on each", _demo),
        ("fit", "fit a model, and write its estimates, matches and report", _fit),
        ("predict", "write each target's mean and interval for new rows", _predict),
    ):
        epilog = None if name == "demo" else _EXAMPLES
        command = commands.add_parser(name, help=text, description=f"{text.capitalize()}.", epilog=epilog)
        command.add_argument("--quiet", action="store_true", help="show no progress, even in a terminal")
        add(command)
    return parser.parse_args(argv)


def _demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="the folder for the figure and reports")
    parser.add_argument("--device", default="cpu", metavar="D", help="cpu (the default) or cuda")


def _fit(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s INPUTS [OUTPUTS] (--target COL... | --formula F) [--by COL...] [options] --out DIR"
    parser.add_argument(
        "inputs", metavar="INPUTS", help="a CSV, Excel, Parquet, Stata, SPSS, SAS or R file of features"
    )
    parser.add_argument("outputs", metavar="OUTPUTS", nargs="?", help="the file with the target, if INPUTS lacks it")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the results")

    group = parser.add_argument_group("results")
    _prob(group)
    text = "let report.html and the figure show single rows, keys and labels, such as likely matches"
    group.add_argument("--report-rows", action="store_true", help=text)
    group.add_argument("--exponentiate", action="store_true", help="write odds, rate or hazard ratios to ratios.csv")
    text = "write average effects to effects.csv, and their figure to effects.png and .pdf (default: of every column)"
    group.add_argument("--effects", nargs="*", action="extend", metavar="COL", help=text)
    text = "write N drawn joins of the files to linked_tables.csv, for other analyses"
    group.add_argument("--linked-tables", type=positive, metavar="N", help=text)
    text = "with --linked-tables: whether to keep no row that lacks a partner (the default), such inputs, or all"
    group.add_argument("--join", choices=("inner", "left", "outer"), help=text)
    text = "keep in fit.nc the files' columns that the fit did not read, for later analyses in Python"
    group.add_argument("--all-columns", action="store_true", help=text)

    group = parser.add_argument_group("columns")
    text = 'in place of --target and --features, such as "log(income) ~ bs(age, df=4) + sex * region + (1 | clinic)"'
    group.add_argument("--formula", metavar="F", help=text)
    for name, text in {
        "target": "what to explain",
        "by": "the key: rows that share it are shuffled; site=site_id if it has two names; with "
        "--linked, the blocks within which links go wrong",
        "features": "columns of either file (default: all of INPUTS with no other use, except identifiers and dates)",
        "output-columns": "with one file: its columns that came with the target, and travel with it",
        "categorical": "take these as categories, even if they hold numbers",
        "extras": "columns of INPUTS to keep with the fit, but not as features",
        "row-labels": "the column that names the rows in matches.csv, or one for each file (default: positions from 0)",
    }.items():
        group.add_argument(f"--{name}", nargs="+", action="extend", metavar="COL", help=text)
    group.add_argument(
        "--repeats",
        metavar="N|COL",
        type=lambda text: int(text) if text.isdecimal() else text,
        help="how many outputs each input has, or the column of INPUTS that says",
    )
    group.add_argument("--weights", metavar="COL", help="the column of INPUTS that holds survey weights")
    text = "a column's baseline category (default: the first)"
    group.add_argument("--reference", nargs="+", action="extend", type=baseline, metavar="COL=LEVEL", help=text)
    text = "the targets' categories, from lowest to highest"
    group.add_argument("--levels", nargs="+", action="extend", metavar="LEVEL", help=text)
    group.add_argument(
        "--drop-incomplete", action="store_true", help="leave out inputs that lack a value, and rows that lack a key"
    )
    text = "draw the features' missing values with the rest of the fit"
    group.add_argument("--impute", action="store_true", help=text)
    text = "merge categories that differ only in case, accents, spaces, zeros or a final stop"
    group.add_argument("--loose-categories", action="store_true", help=text)

    group = parser.add_argument_group("how the rows are linked")
    kind = group.add_mutually_exclusive_group()
    kind.add_argument("--paired", action="store_true", help="nothing is shuffled: rows go by position")
    kind.add_argument("--linked", action="store_true", help="one linked file, in which most links are right")
    kind.add_argument("--pairs", metavar="FILE", help="a record linker's scored pairs of the two files' rows")
    text = "with --pairs: its columns that name a row of INPUTS and a row of OUTPUTS, by their --row-labels"
    group.add_argument("--link", nargs=2, metavar=("INPUT", "OUTPUT"), help=text)
    score = group.add_mutually_exclusive_group()
    text = "with --pairs: its column of probabilities (default: match_probability, posterior or probability)"
    score.add_argument("--probability", metavar="COL", help=text)
    score.add_argument(
        "--log-odds", metavar="COL", help="with --pairs: its column of log odds, or Splink's match_weight"
    )
    group.add_argument(
        "--overlap",
        choices=("full", "partial"),
        help="partial: some outputs' people are not in INPUTS (default: judged)",
    )
    text = "merge a file's keys that differ only in case, accents, spaces, zeros or a final stop"
    group.add_argument("--loose-keys", action="store_true", help=text)
    text = "dmy or mdy: how to read a key such as 03/04/2021 (twice: for each file)"
    group.add_argument("--date-order", action="append", type=lambda value: value or None, metavar="ORDER", help=text)
    group.add_argument("--certain", metavar="COL[=TEXT]", help="with --linked: marks the links known to be right")
    group.add_argument("--scores", nargs="+", action="extend", metavar="COL", help="with --linked: match scores")
    group.add_argument("--mismatch-rate", type=float, metavar="P", help="a known share of wrong links or strangers")
    text = "flexible: a flexible model draws the pairs (default for --model linear); joint: the fitted model finds them"
    group.add_argument("--linking", choices=("flexible", "joint"), help=text)

    group = parser.add_argument_group("model")
    group.add_argument("--model", choices=("linear", "mlp", "ncfr"), default="linear", help="default: linear")
    text = f"{', '.join(LIKELIHOODS)} (default: bernoulli for a 0/1 target, and normal for other numbers)"
    group.add_argument("--likelihood", choices=LIKELIHOODS, metavar="NAME", help=text)
    group.add_argument("--trials", metavar="N|COL", help="binomial: their number, or its column of INPUTS")
    group.add_argument("--offset", metavar="COL", help="added to the linear predictor, such as a log exposure")
    text = "replace a prior, as in 'coef[age]=Normal(0, 2)', or fix a site, as in sigma=1"
    group.add_argument("--prior", nargs="+", action="extend", default=[], metavar="SITE=PRIOR", help=text)
    text = "mlp: the units of each hidden layer (default: 20)"
    group.add_argument("--hidden", nargs="+", type=positive, metavar="N", help=text)
    group.add_argument("--activation", choices=("tanh", "relu"), help="mlp: default: tanh")
    group.add_argument("--factors", type=int, metavar="N", help="ncfr: a fixed number of factors (default: learned)")
    text = "ncfr: whether inputs switch the factors on (default: input, unless --factors is given)"
    group.add_argument("--gates", choices=("input", "constant"), help=text)
    group.add_argument(
        "--noise", choices=("diagonal", "isotropic"), help="ncfr: a noise for each target, or one for all"
    )
    text = "ncfr: whether inputs also act on the targets directly (default: yes)"
    group.add_argument("--direct", type=yes_or_no, metavar="yes|no", help=text)
    text = "ncfr: with sparse, a factor moves only some targets (default: normal)"
    group.add_argument("--loadings", choices=("normal", "sparse"), help=text)
    text = "ncfr: the likelihoods of single targets, as in visits=poisson"
    group.add_argument(
        "--column-likelihood", nargs="+", action="extend", type=column_and_name, metavar="COL=NAME", help=text
    )

    group = parser.add_argument_group("method")
    group.add_argument("--method", choices=("mcmc", "ssem", "em", "svi"), default="mcmc", help="default: mcmc")
    for name, text in {
        "draws": "mcmc, svi: draws to keep (from each chain)",
        "warmup": "mcmc: sweeps to discard",
        "chains": "mcmc: how many (default: 4)",
        "thin": "mcmc: sweeps for each draw kept",
        "epochs": "ssem: passes over the data",
        "steps": "svi: gradient steps",
        "seed": "one seed gives one result (default: drawn afresh)",
    }.items():
        group.add_argument(f"--{name}", type=int, metavar="N", help=text)
    group.add_argument("--device", default="cpu", metavar="D", help="cpu (the default) or cuda")
    group.add_argument(
        "--checkpoint", type=Path, metavar="FILE", help="mcmc, ssem: save progress here, and resume from it"
    )
    _reading(parser, "Give a flag twice for a value for each file; '' leaves one file's as it is.")


def _predict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("fit", type=Path, metavar="FIT", help="the fit.nc that fit wrote, or its folder")
    parser.add_argument("new", metavar="NEW", help="a file with the fitted columns, as they were before any formula")
    parser.add_argument("--out", type=Path, metavar="FILE", help="a CSV file (default: standard output)")
    kind = parser.add_mutually_exclusive_group()
    _prob(kind)
    kind.add_argument("--draws", type=positive, metavar="N", help="write N draws for each row, in place of an interval")
    parser.add_argument(
        "--mean", action="store_true", help="the interval or draws are of the mean, not of a new output"
    )
    parser.add_argument("--keep", nargs="+", action="extend", default=[], metavar="COL", help="columns of NEW to copy")
    _reading(parser, None)


def _prob(group: Any) -> None:
    text = "the probability of each interval (default: 0.9)"
    group.add_argument("--prob", type=probability, default=0.9, metavar="P", help=text)


def _reading(parser: argparse.ArgumentParser, about: str | None) -> None:
    group = parser.add_argument_group("reading files", about)
    for name, metavar, text in (
        ("encoding", "NAME", "such as mac_roman or cp1250 (default: UTF-8, UTF-16 or Windows-1252)"),
        ("sep", "CHAR", "what separates the cells, such as ';', tab or space"),
        ("decimal", "CHAR", "the decimal mark, where 1.100 could mean either"),
        ("sheet", "NAME", "a workbook's sheet (default: the one with the named columns), or a file in a zip archive"),
        ("quote", "CHAR", "the character around quoted cells, or none"),
        ("totals", "WHAT", "drop to leave rows of totals out, or keep if such rows are real"),
    ):
        group.add_argument(f"--{name}", action="append", type=lambda value: value or None, metavar=metavar, help=text)
    group.add_argument("--skip-rows", action="append", type=count, metavar="N", help="lines above the header")
    group.add_argument("--skip-footer", action="append", type=count, metavar="N", help="lines of notes at the end")
    text = "whether there is a header; without one the columns are V1, V2 and so on"
    group.add_argument("--header", action="append", type=yes_or_no, metavar="yes|no", help=text)
    group.add_argument("--row-names", action="store_true", help="rows start with a name that has no cell in the header")
    text = "further codes for a missing value, such as -200, or age=99 for one column"
    group.add_argument("--na-values", nargs="+", action="extend", default=[], metavar="CODE", help=text)
    text = "columns whose odd cells are real: a far-out 999, labels that look alike, or the key NA"
    group.add_argument("--as-written", nargs="+", action="extend", metavar="COL", help=text)


def yes_or_no(value: str) -> bool | None:
    if value not in ("yes", "no", ""):
        raise argparse.ArgumentTypeError("give yes or no")
    return value == "yes" if value else None


def probability(value: str) -> float:
    if not 0 < float(value) < 1:
        raise argparse.ArgumentTypeError("give a number between 0 and 1, such as 0.95")
    return float(value)


def positive(value: str) -> int:
    if not value.isdecimal() or not int(value):
        raise argparse.ArgumentTypeError("give a whole number from 1")
    return int(value)


def baseline(value: str) -> tuple[str, str]:
    column, _, level = value.partition("=")
    if not (column and level):
        raise argparse.ArgumentTypeError("give a column and its baseline, such as region=North")
    return column, level


def column_and_name(value: str) -> tuple[str, str]:
    column, _, name = value.rpartition("=")
    if not column or name not in LIKELIHOODS:
        raise argparse.ArgumentTypeError(f"{value!r} is not a column and a likelihood, such as visits=poisson")
    return column, name


def count(value: str) -> int | None:
    return int(value) if value else None
