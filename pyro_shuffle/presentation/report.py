"""A fit as HTML: a page that stands alone, and a fragment for notebooks. The templates escape every value."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch.distributions import Distribution, Independent

from pyro_shuffle import storage
from pyro_shuffle.data import Data
from pyro_shuffle.data.completions import what_is_unknown
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.diagnostics import cost
from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.models.completion import CompletionModel
from pyro_shuffle.models.linking import LinkingModel
from pyro_shuffle.models.linking_family import FamilyLinkingModel
from pyro_shuffle.models.ncfr import NCFR, as_given
from pyro_shuffle.models.priors import describe
from pyro_shuffle.models.regression import ShuffledRegression
from pyro_shuffle.pooling.choice import WithPriors
from pyro_shuffle.posterior import outcomes
from pyro_shuffle.posterior.matches import observed_rows
from pyro_shuffle.posterior.summary import tails
from pyro_shuffle.presentation import answers, comparisons, privacy, summaries
from pyro_shuffle.presentation.fitted import Fitted
from pyro_shuffle.presentation.pictures import links
from pyro_shuffle.presentation.pictures.gallery import gallery

_BUILT_IN = (ShuffledRegression, NCFR, LinkingModel, FamilyLinkingModel, CompletionModel)
_EACH, _MOST = 20, 80  # rows of a table: for one site, and in all
_CELLS, _ENTRIES = 500_000, 5_000  # of the data and of the posterior, up to which paired spreads are sampled
_NAMED = 4  # outputs in the title
_HEADINGS = {"ess": "ESS", "r_hat": "R-hat", "paired_sd": "paired sd"}
_HEADINGS |= {"ignored_mean": "mean if ignored", "ignored_sd": "sd if ignored", "if_alike": "if groups are alike"}
_FORMATS = {"ess": ",.0f", "r_hat": ".2f", "ratio": ".2f", "sd": ".3g", "paired_sd": ".3g", "ignored_sd": ".3g"}


def write(
    result: Fitted, path: str | os.PathLike[str], rows: bool, reword: Callable[[str], str] = str, prob: float = 0.9
) -> Path:
    """Without `rows`, the page shows no single row, key or row's label. `reword` respells the findings' advice."""
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(path.parent)!r} for the report. Make it first.")
    summary, notes = summaries.brief_summary(result, _EACH, _MOST, rows, prob)
    ratios = answers.ratio_table(result, rows, prob)
    effects = answers.effect_table(result, rows, prob)
    factors = answers.factor_table(result, rows, prob)
    design = result.fit.rows.names.design
    ignoring = comparisons.beside_ignoring(result, summary.index)
    sensitivity = comparisons.between_groups(result, summary.index)
    findings = result.diagnose() if rows else privacy.public_findings(result)
    linking = result.linking
    page = _render(
        "report.html",
        outcome=_outcome(result),
        formula=design and design.formula,
        model=_model(result),
        data=describe_data(result.fit.rows),
        level=f"{100 * prob:g}%",
        has_rows=rows,
        findings=[finding._replace(message=reword(finding.message)) for finding in findings],
        is_mode=result.fit.is_mode,
        summary=_table(summary, prob),
        notes=notes,
        ratios=ratios and _answer(ratios, prob),
        effects=effects and _answer(effects, prob),
        factors=factors and _answer(factors, prob),
        scale=effects
        and effects.table is not None
        and outcomes.scale_name(result.fit, outcomes.response_names(result.fit)),
        unknown=what_is_unknown(result.fit.rows),
        is_weighted=result.fit.rows.weights is not None,
        ignoring=None if ignoring is None else _table(ignoring),
        sensitivity=None if sensitivity is None else _table(sensitivity),
        has_links=links.has_links(result.fit.rows),
        false_pairs=false_pairs(result),
        cost=_cost(result, summary.index),
        pictures=gallery(result, rows, prob, effects is not None and effects.table is not None),
        priors=_priors(result, rows),
        plan=result.plan if rows else privacy.public_plan(result, result.plan),
        linking=linking
        and {
            "priors": _priors(linking, rows),
            "plan": linking.plan if rows else privacy.public_plan(result, linking.plan),
        },
    )
    storage.replace_file(path, page.encode(errors="replace"))
    return path


def fragment(result: Fitted) -> str:
    """The findings and the leading estimates. It runs no model, and draws nothing."""
    summary, notes = summaries.brief_summary(result, _EACH // 2, _MOST // 2)
    return _render("notebook.html", plan=result.plan, findings=result.diagnose(), summary=_table(summary), notes=notes)


@cache
def _environment() -> Any:
    import jinja2

    loader = jinja2.PackageLoader("pyro_shuffle.presentation")
    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.StrictUndefined}
    return jinja2.Environment(loader=loader, autoescape=True, **options)


def _render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def _answer(answer: answers.Answer, prob: float) -> dict[str, Any]:
    return answer._asdict() | {"table": None if answer.table is None else _table(answer.table, prob)}


def _table(frame: pd.DataFrame, prob: float = 0.9) -> dict[str, Any]:
    def cell(column: str, value: float | str) -> str:
        if isinstance(value, str):
            return value if len(value) <= 60 else f"{value[:60]}…"
        spec = ",.0f" if column not in ("r_hat", "ratio") and 1e3 <= abs(value) < 1e7 else _FORMATS.get(column, ".4g")
        return "–" if np.isnan(value) else format(value, spec)

    lower, upper = tails(prob)
    headings = _HEADINGS | {"lower": f"{100 * lower:g}%", "upper": f"{100 * upper:g}%"}
    names = [" → ".join(map(str, name)) if isinstance(name, tuple) else name for name in frame.index]
    cells = [[cell(*item) for item in row.items()] for _, row in frame.iterrows()]
    return {
        "corner": " → ".join(name or "parameter" for name in frame.index.names),
        "headings": [headings.get(column, column) for column in frame],
        "rows": list(zip(names, cells, strict=True)),
    }


def _outcome(result: Fitted) -> str:
    names = [str(name) for name in outcomes.output_names(result.fit.rows)]
    if outcomes.is_censored(result.fit):
        censored = f"unless {names[1]}" if "==" in names[1] else f"where {names[1]} is 0"
        return f"{names[0]}, censored {censored}"
    if outcomes.holds_trials(result.fit):
        return f"{names[0]} out of {names[1]}"
    if len(names) > _NAMED:
        return f"{', '.join(names[: _NAMED - 1])} and {len(names) - _NAMED + 1:,} more outputs"
    return ", ".join(names)


def _model(result: Fitted) -> str:
    likelihood = outcomes.likelihood_of(result.fit)
    return _model_name(result) + ("" if likelihood is None else f" with the likelihood {likelihood.text}")


def _model_name(result: Fitted) -> str:
    program = as_given(result.fit.target.program)
    program = program.program if isinstance(program, WithPriors) else program
    return getattr(program, "__name__", type(program).__name__)


def describe_data(rows: Rows) -> str:
    """Such as "90 rows with 2 features and 1 output, shuffled in 30 groups of 3"."""
    groups = rows.groups
    size = _counted(rows.num_inputs, "row")
    if rows.num_inputs != rows.num_outputs:
        size = f"{_counted(rows.num_inputs, 'input row')} and {_counted(rows.num_outputs, 'output row')}"
    is_survival = rows.names.design is not None and rows.names.design.is_survival
    outputs = "a censored time" if is_survival else _counted(rows.scaling.y.sd.numel(), "output")
    if rows.names.design is not None and rows.names.design.is_binomial:
        outputs = "successes out of trials"
    size += f" with {_counted(rows.x[0].numel(), 'feature')} and {outputs}"
    if rows.weights is not None:
        size += f", weighted by {rows.names.weights}"
    if rows.candidates is not None:
        return f"{size}, joined by {_counted(len(rows.candidates), 'candidate pair')} from a record linker"
    if rows.is_linked:
        assert rows.mismatch is not None
        doubtful = _counted(int(rows.mismatch.doubtful.sum()), "link")
        return f"One linked table of {size}, in which {doubtful} may be wrong"
    if links.has_links(rows):
        return f"{size}, with links that may be wrong"
    if rows.is_paired:
        return f"{size}, paired"
    smallest = int(groups.sizes.min())
    sizes = f"{smallest:,} to {groups.largest:,}" if smallest < groups.largest else f"{smallest:,}"
    overlap = "" if rows.mismatch is None else ", which overlap in part"
    return f"{size}, shuffled in {_counted(groups.count, 'group')} of {sizes}{overlap}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def false_pairs(result: Fitted) -> str:
    """How many links are wrong, or how many outputs have no partner. Empty if there can be none."""
    rows = result.fit.rows
    if links.has_links(rows):
        chances, things = links.doubts(result)["wrong"].to_numpy(), "uncertain links are wrong"
    elif rows.mismatch is not None or rows.real is not None:
        outputs, inputs, probabilities = (part.cpu().numpy() for part in result.fit.pairs)
        chances = np.bincount(outputs, probabilities * (inputs >= rows.num_inputs), len(rows))[observed_rows(rows)]
        things = "outputs have no partner among the inputs"
    else:
        return ""
    return (
        f"About {chances.sum():,.0f} of {len(chances):,} {things}, {(chances >= 0.9).sum():,} with a probability of "
        "0.9 or more. The matches give each one's probability."
    )


def _cost(result: Fitted, shown: pd.Index) -> dict[str, Any] | None:
    """The counts, and the spreads of the entries `shown` if they are quick to sample. None for paired data."""
    target, rows = result.fit.target, result.fit.rows
    if rows.is_paired:
        return None
    counts, table, note = cost.ShuffleCost(None, *cost.reidentification(rows, result.fit.pairs)), None, ""
    entries = sum(result.posterior[name][0, 0].size for name in result.diagnosis.identified)
    if result.fit.is_mode:
        note = "A point estimate has no spread to compare with that of paired data. Fit by ps.MCMC() to get one."
    elif (
        not result.fit.engine.is_identified
        or entries > _ENTRIES
        or len(rows) * (rows.x[0].numel() + target.width) > _CELLS
    ):
        note = "The spreads that paired data would give are slow to sample for this fit. See result.shuffle_cost()."
    else:
        try:
            spread = result.shuffle_cost().spread
        except ValueError as error:  # a site that only the user's own kernel can update
            note = f"The spreads that paired data would give could not be sampled: {error}"
        else:
            assert spread is not None
            spread = spread[~spread.index.duplicated()]
            table = _table(spread.loc[shown.intersection(spread.index, sort=False)])
    return {"counts": counts, "table": table, "note": note}


def _priors(result: Fitted, rows: bool) -> str:
    """A built-in model prints its own. For any other, they are read from its trace."""
    target = result.fit.target
    program = as_given(target.program)
    if isinstance(program, ShuffledRegression) and target.rows.names.design is not None:
        text = _as_laid_out(program.describe(Data.from_rows(target.rows)), target.rows)
        return _clipped((text if rows else privacy.public_text(result, text)).splitlines())
    if isinstance(program.program if isinstance(program, WithPriors) else program, _BUILT_IN):
        return _clipped(_as_laid_out(repr(program), target.rows).splitlines())
    with result.fit.isolated():
        run = target.run(result.fit.estimate.states.point[0])
    lines = []
    for name in target.sites:
        shape = tuple(run.values[name].shape) if name in run.values else ()
        text = "is a parameter, with no prior"
        if name in run.fns and name in target.per_row and not rows:  # its arguments may be the rows' own values
            text = f"~ {_family(run.fns[name])}(...)"
        elif name in run.fns:
            text = " ".join(describe(run.fns[name]).split())
        elif name in target.modules:
            text = "is a parameter of a module"
        lines.append(f"  {name}{f' {shape}' if shape else ''} {text}")
    head = [_model_name(result), f"  {run.name} ~ {_family(of_true_pairs(run.fn))}(...), {_layout(target.rows)}"]
    return _clipped([*head, *lines]) + "\n  where arguments that depend on other sites are shown at one fitted point"


def _layout(rows: Rows) -> str:
    if rows.candidates is not None:
        return "linked one to one among the candidate pairs"
    if links.has_links(rows):
        return "where the link is right"
    return "paired" if rows.is_paired else "shuffled within groups"


def _as_laid_out(model: str, rows: Rows) -> str:
    """A model prints itself without its data, and so as if they were shuffled."""
    if rows.groups.largest > 1 and rows.candidates is None:
        return model
    return re.sub(r"\n +y_matching .*", "", model).replace("shuffled within groups", _layout(rows))


def _family(fn: Distribution) -> str:
    while isinstance(fn, Independent):
        fn = fn.base_dist
    return type(fn).__name__


def _clipped(lines: list[str]) -> str:
    kept = [line if len(line) <= 300 else f"{line[:300]}…" for line in lines[:_MOST]]
    return "\n".join(kept + [f"  and {len(lines) - _MOST:,} more lines"] * (len(lines) > _MOST))
