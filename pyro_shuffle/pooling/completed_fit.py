"""A fit in two stages, where some features travel with the outputs or have missing values.

The completion model draws whole tables, and the user's model is fitted to each. The fit keeps one of them as its rows,
with some draws given that one as its states.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pyro_shuffle.data.completions import completed, rescaled, what_is_unknown
from pyro_shuffle.data.weighting import reweighted
from pyro_shuffle.engine_choice import choose_engine
from pyro_shuffle.errors import FitError
from pyro_shuffle.infer.engine import Job
from pyro_shuffle.infer.estimate import Chains, Pooled
from pyro_shuffle.infer.mcmc.driver import MCMC
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC
from pyro_shuffle.infer.mcmc.sampler import POOLED_DRAWS
from pyro_shuffle.models.completion import CONTEXT_SD
from pyro_shuffle.models.linking import CONTEXT
from pyro_shuffle.pooling import stages
from pyro_shuffle.pooling.completed_density import CompletedDensity, PackedTables
from pyro_shuffle.pooling.completions import drawn_completions, whole_completion
from pyro_shuffle.pooling.directions import group_sites
from pyro_shuffle.pooling.pairings import clusters, paired_target, states_by_draw
from pyro_shuffle.pooling.pooled import EACH, SecondStage
from pyro_shuffle.pooling.refit import ImpossiblePair, Refits, refit
from pyro_shuffle.pooling.sandwich import Adjusted, adjusted
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.values import evenly, site_values
from pyro_shuffle.program.density import State
from pyro_shuffle.program.isolation import isolated, own_stream
from pyro_shuffle.program.links import GivenLinks
from pyro_shuffle.program.points import over_points
from pyro_shuffle.program.target import Target
from pyro_shuffle.progress import progress_bar
from pyro_shuffle.runtime.checkpoint import Loop

_CAUTIOUS = 0.95  # HMC's rate of acceptance under group effects, whose funnel makes longer steps diverge
_ENTRIES = 200_000  # of the tables that are unpacked at once


def fit_completed(method: MCMC, job: Job, linker: Target, seed: int) -> Fit:
    """`job` holds the user's model, and `linker` the completion model. Call it inside `isolated`."""
    engine = choose_engine(linker)
    first = stages.first_stage(replace(method, kernels=None), job, linker, engine)
    rows = job.target.rows
    with isolated(rows, seed + 1):
        job = job._replace(generator=own_stream(rows, seed + 1), loop=Loop(None, job.loop.ranks))
        pooled = _second_stage(method, job, first, states_by_draw(first, stages.pairings_wanted(method, rows)))
    return stages.with_first_stage(pooled, job.engine, Fit(first, engine, seed))


def _second_stage(method: MCMC, job: Job, linking: Chains, states: State) -> Pooled:
    """`states` (M, chains, ...) are the completion model's."""
    linker = linking.target
    flat = State(*(part.flatten(0, 1) for part in states))
    table, donors = whole_completion(linker, flat.point[-1], flat.matching[-1], job.generator)
    rows = rescaled(job.target.rows, donors, table)
    rows = completed(rows, donors)
    target = replace(job.target, rows=rows)
    links = None if rows.candidates is None else GivenLinks(target, reweighted(rows), flat.matching[-1])
    paired = links.target if links else paired_target(target, reweighted(rows), flat.matching[-1], rows.is_linked)
    tables = PackedTables(rows, drawn_completions(linker, flat, job.generator), links)

    draws = method.draws or POOLED_DRAWS
    stage = SecondStage.run(target, paired, linking, states, draws, partial(_refitted, method, job, tables))

    points = stage.points()
    unweighted = CompletedDensity(replace(paired, rows=paired.rows.unweighted()))
    last = evenly(points[-1], EACH)
    return stage.pooled(
        points=stage.schedule.by_chain(points),
        log_likelihoods=stage.schedule.by_chain(_log_likelihoods(unweighted, stage.spread, tables)),
        states=State(last, flat.matching[-1].repeat(len(last), 1)),
        plan=stage.plan("completed tables", _notes(target)),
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
    with progress_bar("Fits", len(tables), "tables", job.progress) as bar:
        options = {
            "chains": method.chains,
            "kernels": method.kernels or [usual],
            "init": method.init,
            "advance": bar.update,
        }
        try:
            refits = refit(paired, job.engine, tables, each, job.generator, density=CompletedDensity(paired), **options)
        except ImpossiblePair as error:
            raise FitError(
                "A drawn table has a row that the model holds to be impossible, such as a count above its number of "
                "trials. Use a likelihood that allows every output at every input, or leave out the features that "
                "are imputed or travel with the outputs."
            ) from error
    return refits, adjusted(refits.density, refits.points, tables, clusters(job.target.rows), refits.modes)


def _log_likelihoods(density: CompletedDensity, spread: Adjusted, tables: PackedTables) -> Tensor:
    """(tables, D): that of each draw, given its own table."""

    def total(packed: Tensor, point: Tensor, place: Tensor) -> dict[str, Tensor]:
        target, table = density.given(packed.index_select(0, place[None])[0])
        return {"": target.run(point).pairs.log_likelihood(table).sum(dtype=torch.float64)}

    points = spread.points
    rows = density.target.rows
    found = []
    for some in torch.arange(len(points), device=points.device).split(max(_ENTRIES // rows.x.numel(), 1)):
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
