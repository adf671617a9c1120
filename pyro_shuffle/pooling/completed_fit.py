"""A fit in two stages, where some features travel with the outputs or have missing values.

The completion model draws whole tables, and the user's model is fitted to each. The fit keeps one of them as its rows,
with some draws given that one as its states.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_shuffle.data.completions import completed, rescaled, what_is_unknown
from pyro_shuffle.data.weighting import reweighted
from pyro_shuffle.engine_choice import choose_engine
from pyro_shuffle.errors import FitError
from pyro_shuffle.infer.engine import Job
from pyro_shuffle.infer.estimate import Chains, Pooled
from pyro_shuffle.infer.fallback import with_fallback
from pyro_shuffle.infer.mcmc.driver import MCMC
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC
from pyro_shuffle.infer.mcmc.record import affordable_states, divergences
from pyro_shuffle.infer.mcmc.sampler import POOLED_DRAWS
from pyro_shuffle.infer.plan import Plan, back_end
from pyro_shuffle.models.completion import CONTEXT_SD
from pyro_shuffle.models.linking import CONTEXT
from pyro_shuffle.pooling import stages
from pyro_shuffle.pooling.completed_density import CompletedDensity, PackedTables
from pyro_shuffle.pooling.completions import drawn_completions, whole_completion
from pyro_shuffle.pooling.directions import group_sites
from pyro_shuffle.pooling.pairings import clusters, paired_target
from pyro_shuffle.pooling.refit import ImpossiblePair, Refits, refit
from pyro_shuffle.pooling.sandwich import Adjusted, adjusted
from pyro_shuffle.pooling.weighted import with_scaled_weights
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.values import evenly, over_points, site_values
from pyro_shuffle.program.density import State
from pyro_shuffle.program.isolation import isolated, own_stream
from pyro_shuffle.program.links import GivenLinks
from pyro_shuffle.program.target import Target
from pyro_shuffle.runtime.checkpoint import Loop

_COMPARED = 100  # completions, for the spread that one of them leaves
_CAUTIOUS = 0.95  # HMC's rate of acceptance under group effects, whose funnel makes longer steps diverge
_KEPT_ENTRIES = 2_000_000  # of values that the model derives for each row


def fit_completed(method: MCMC, job: Job, linker: Target, seed: int) -> Fit:
    """`job` holds the user's model, and `linker` the completion model. Call it inside `isolated`."""
    engine = choose_engine(linker)
    first = stages.first_stage(replace(method, kernels=None), job, linker, engine)
    rows = job.target.rows
    by_draw = State(*(part.unflatten(0, (-1, method.chains)) for part in first.states))
    with isolated(rows, seed + 1):
        job = job._replace(generator=own_stream(rows, seed + 1), loop=Loop(None, job.loop.ranks))
        states = State(*(evenly(part, stages.pairings_wanted(method, rows)) for part in by_draw))
        pooled = _second_stage(method, job, first, states)
    first = replace(first, states=stages.thinned(by_draw, affordable_states(linker, method.chains)))
    return Fit(pooled, job.engine, seed, linking=Fit(first, engine, seed))


def _second_stage(method: MCMC, job: Job, linking: Chains, states: State) -> Pooled:
    """`states` (M, chains, ...) are the completion model's."""
    linker = linking.target
    count, chains = states.point.shape[:2]
    flat = State(*(part.flatten(0, 1) for part in states))
    table, donors = whole_completion(linker, flat.point[-1], flat.matching[-1], job.generator)
    rows = rescaled(job.target.rows, donors, table)
    rows = completed(rows, donors)
    target = replace(job.target, rows=rows)
    links = None if rows.candidates is None else GivenLinks(target, reweighted(rows), flat.matching[-1])
    paired = links.target if links else paired_target(target, reweighted(rows), flat.matching[-1], rows.is_linked)
    tables = PackedTables(rows, drawn_completions(linker, flat, job.generator), links)

    draws = method.draws or POOLED_DRAWS
    if any(finding.code == "truncation" for finding in linking.findings):
        draws = min(draws, linking.points.shape[1])
    each = max(math.ceil(draws / count), stages.EACH)
    (refits, spread, remarks), avoided = with_fallback(
        partial(with_scaled_weights, paired, partial(_refitted, method, job, tables, each))
    )

    given_table = site_values(paired, evenly(spread.points, _COMPARED), with_rows=False)
    own_points = spread.points.unflatten(0, (count, chains))
    points = stages.with_linking_sites(target, paired, own_points, linking, states)
    kept = evenly(torch.arange(count * each, device=points.device), draws)

    def by_chain(values: Tensor) -> Tensor:
        """From (M, chains, D, ...). A chain's draws are those of its tables in turn."""
        return values.transpose(0, 1).flatten(1, 2)[:, kept]

    log_likelihoods = _log_likelihoods(CompletedDensity(replace(paired, rows=paired.rows.unweighted())), spread, tables)
    columns = {
        "pairing": (kept // each).repeat(chains),
        "divergent": by_chain(refits.divergent.unflatten(0, (count, chains))),
        "log_likelihood": by_chain(log_likelihoods.unflatten(0, (count, chains))),
    }
    index = pd.MultiIndex.from_product([range(chains), range(len(kept))], names=["chain", "draw"])
    history = pd.DataFrame({name: value.flatten().cpu().numpy() for name, value in columns.items()}, index=index)

    method_text = f"MCMC in two stages: {chains} chain(s) of {draws} draws, over {count} completed tables each"
    plan = Plan(method_text, refits.steps)
    if not rows.is_paired:
        plan.steps[:0] = stages.borrowed_steps(target, paired, linker)
    plan.notes += [*_notes(target), refits.note, *remarks.notes, spread.note, back_end(*refits.density.compiled)]
    plan.notes += [f"the second stage was begun again without {path}, since {why}" for path, why in avoided.items()]
    last = evenly(points[-1, -1], stages.EACH)
    return Pooled(
        target=target,
        points=by_chain(points),
        with_rows=not (target.per_row or target.over_rows) or chains * draws * len(rows) <= _KEPT_ENTRIES,
        predictors=by_chain(points).flatten(0, 1),
        states=State(last, flat.matching[-1].repeat(len(last), 1)),
        plan=plan,
        history=history,
        findings=[*linking.findings, *remarks.findings, *divergences(history)],
        pairs=linking.pairs,
        traces={},
        derived={},
        paired_sds={name: value.double().var(1).mean(0).sqrt() for name, value in given_table.items()},
        contexts=_contexts(linker, states.point),
    )


def _notes(target: Target) -> list[str]:
    rows = target.rows
    notes = [
        f"this posterior has two stages, since {what_is_unknown(rows)}: a flexible model draws complete tables, the "
        "model is fitted to each, and the draws are pooled. It estimates what the true, complete table would give",
        "effects, pictures and checks of the rows take one of those tables, and result.linking says how it was drawn",
    ]
    if rows.is_linked:
        notes.append("a row whose link is drawn to be wrong gets a simulated output, with all that travels with it")
    elif rows.mismatch is not None:
        notes.append("a pair that is drawn to be false is left out of the fit to that table")
    if target.per_row or target.over_rows:
        notes.append(f"{', '.join([*target.per_row, *target.over_rows])} take that one table too")
    return notes


def _refitted(method: MCMC, job: Job, tables: PackedTables, each: int, paired: Target) -> tuple[Refits, Adjusted]:
    usual = HMC(target_accept=_CAUTIOUS) if group_sites(paired) else HMC()
    with tqdm(total=len(tables), desc="Fits", unit=" tables", disable=not job.progress) as bar:
        options = {"chains": method.chains, "kernels": method.kernels or [usual], "advance": bar.update}
        try:
            refits = refit(paired, job.engine, tables, each, job.generator, density=CompletedDensity(paired), **options)
        except ImpossiblePair as error:
            raise FitError(
                "A drawn table has a row that the model holds to be impossible, such as a count above its number of "
                "trials. Use a likelihood that allows every output at every input, or leave out the features that "
                "are imputed or travel with the outputs."
            ) from error
    return refits, adjusted(refits.density, refits.points, tables, clusters(job.target.rows))


def _log_likelihoods(density: CompletedDensity, spread: Adjusted, tables: PackedTables) -> Tensor:
    """(tables, D): that of each draw, given its own table."""

    def total(packed: Tensor, point: Tensor, place: Tensor) -> dict[str, Tensor]:
        target, table = density.given(packed.index_select(0, place[None])[0])
        return {"": target.run(point).pairs.log_likelihood(table).sum(dtype=torch.float64)}

    points = spread.points
    rows = density.target.rows
    found = []
    for some in torch.arange(len(points), device=points.device).split(max(_KEPT_ENTRIES // (10 * rows.x.numel()), 1)):
        places = (some - some[0]).repeat_interleave(points.shape[1])
        parts = over_points(partial(total, tables[some]), points[some].flatten(0, 1), len(rows), places)
        found += [part[""] for part in parts]
    return torch.cat(found).view(points.shape[:2])


def _contexts(linker: Target, points: Tensor) -> Tensor | None:
    """For `Pooled`, from the completion model's `points` (M, chains, P)."""
    assert linker.rows.names.y.columns is not None
    of_outputs = tuple(f"{name}." for name in linker.rows.names.y.columns)
    names = [name for name in linker.sites if name.startswith(of_outputs) and name.endswith(f".{CONTEXT}")]
    if not names:
        return None
    values = site_values(linker, points.transpose(0, 1), with_rows=False)
    return torch.cat([values[name] for name in names], 2) / CONTEXT_SD
