"""A fit in two stages: a linking model draws pairings, and the user's model is fitted to each."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.weighting import reweighted
from pyro_shuffle.engine_choice import choose_engine
from pyro_shuffle.infer.engine import Engine, Job, Method
from pyro_shuffle.infer.estimate import Chains, Pooled
from pyro_shuffle.infer.fallback import run_method
from pyro_shuffle.infer.mcmc.driver import MCMC
from pyro_shuffle.infer.mcmc.init import check_init
from pyro_shuffle.infer.mcmc.kernels.base import is_normal
from pyro_shuffle.infer.mcmc.record import affordable_states
from pyro_shuffle.infer.mcmc.sampler import POOLED_DRAWS
from pyro_shuffle.models import mismatch
from pyro_shuffle.models.linking import CONTEXT
from pyro_shuffle.pooling.choice import LITTLE_NOISE, proves_nearly_exact
from pyro_shuffle.pooling.pairings import (
    Pairings,
    clusters,
    deals_wrong_links,
    drawn_pairings,
    paired_target,
    states_by_draw,
)
from pyro_shuffle.pooling.pooled import EACH, SecondStage
from pyro_shuffle.pooling.refit import Refits, check_kernels_leave_the_pairs, refit
from pyro_shuffle.pooling.sandwich import Adjusted, adjusted
from pyro_shuffle.pooling.weighted import NETWORK, fit_paired
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.values import evenly, site_values
from pyro_shuffle.program.density import State
from pyro_shuffle.program.isolation import isolated, own_stream
from pyro_shuffle.program.links import GivenLinks
from pyro_shuffle.program.points import over_points
from pyro_shuffle.program.target import Target
from pyro_shuffle.progress import progress_bar
from pyro_shuffle.runtime.checkpoint import Loop

_PAIRINGS = 100  # of each chain
_FEWEST_PAIRINGS = 40
_FEWEST_LINKAGES = 10  # the same for a linker's pairs, whose fillers double each one's size
_PAIRED_ENTRIES = 20_000_000  # of all the pairings, above which there are fewer
_KEPT_STATES = 50  # of each chain, beside the linking model's own
_TWO_STAGES = (
    "this posterior has two stages: the linking model draws the pairings, the model is fitted to each, and the draws "
    "are pooled. It estimates what the true pairs would give"
)
_OWN_POSTERIOR = ". For the model's own posterior, pass linking='joint'"
_OWN_PAIRS = "survey weights need fixed pairs, so the fitted model first drew them without its weights"
_LOO = "LOO scores the model's predictions of a group that is left out, roughly: the linking model has seen them all"


def fit_in_one_model(method: Method, job: Job, seed: int) -> Fit:
    """The model's own posterior. With survey weights it has none, so it draws any pairs unweighted in a first stage.

    Weighted data come here only if their pairs are certain, or have so little noise that the weights hardly matter.
    """
    target = job.target
    if target.rows.weights is None:
        return Fit(run_method(method, job), job.engine, seed)
    assert isinstance(method, MCMC)
    if target.rows.is_paired:
        return Fit(fit_paired(method, job), job.engine, seed)
    linker = replace(target, rows=target.rows.unweighted())
    first = first_stage(method, job, linker, job.engine)
    fitted = _after_the_first_stage(replace(method, kernels=None), job, Fit(first, job.engine, seed), False)
    fitted.estimate.plan.notes.append(_OWN_PAIRS)
    return fitted


def fit_in_two_stages(method: MCMC, job: Job, linker: Target, seed: int, by_default: bool) -> Fit:
    """`job` holds the user's model, and `linker` the linking model. Call it inside `isolated`.

    A checkpoint and the ranks serve the first stage. Every rank then makes the second whole, from the seed alone.
    If the two stages were chosen `by_default`, and the first shows that they cannot serve, a joint fit takes over.
    """
    target = job.target
    rows = target.rows
    if method.kernels is not None:
        check_kernels_leave_the_pairs(paired_target(target, rows, rows.groups.any_matching), job.engine, method.kernels)
    engine = choose_engine(linker)
    first = first_stage(replace(method, kernels=None), job, linker, engine)
    return _after_the_first_stage(method, job, Fit(first, engine, seed), by_default)


def first_stage(method: MCMC, job: Job, linker: Target, engine: Engine) -> Chains:
    count = pairings_wanted(method, linker.rows)
    if method.init is not None:  # which is for the second stage, but is best refused now
        check_init(method.init, job.target, job.engine, method.chains, mismatch.SITES)
    first = run_method(replace(method, init=None), job._replace(target=linker, engine=engine, pairings=count))
    assert isinstance(first, Chains)
    return first


def _after_the_first_stage(method: MCMC, job: Job, linking: Fit, by_default: bool) -> Fit:
    target = job.target
    rows = target.rows
    seed = linking.seed
    first = linking.estimate
    assert isinstance(first, Chains)
    with isolated(rows, seed + 1):
        job = job._replace(generator=own_stream(rows, seed + 1), loop=Loop(None, job.loop.ranks))
        pairings = drawn_pairings(first, pairings_wanted(method, rows), job.generator)
        if by_default and proves_nearly_exact(target, pairings.tables[-1]):
            joint = fit_in_one_model(method, job, seed)
            joint.estimate.plan.notes.append(LITTLE_NOISE)
            return joint
        pooled = _second_stage(method, job, first, pairings)
    return with_first_stage(pooled, job.engine, linking)


def with_first_stage(pooled: Pooled, engine: Engine, linking: Fit) -> Fit:
    """The finished fit. Its first stage keeps only as many states as any fit does."""
    first = linking.estimate
    assert isinstance(first, Chains)
    states = thinned(states_by_draw(first), affordable_states(first.target, len(first.points)))
    return Fit(pooled, engine, linking.seed, linking=Fit(replace(first, states=states), linking.engine, linking.seed))


def pairings_wanted(method: MCMC, rows: Rows) -> int:
    """From each chain."""
    fewest = _FEWEST_PAIRINGS if rows.candidates is None else _FEWEST_LINKAGES
    usual = min(max(_PAIRED_ENTRIES // (method.chains * len(rows)), fewest), _PAIRINGS)
    return math.ceil(usual * max((method.draws or POOLED_DRAWS) / POOLED_DRAWS, 1))


def _second_stage(method: MCMC, job: Job, linking: Chains, pairings: Pairings) -> Pooled:
    target = job.target
    rows = target.rows
    states, tables = pairings
    count, chains = tables.shape[:2]
    draws = method.draws or POOLED_DRAWS
    if rows.candidates is not None and method.draws is None and count < _FEWEST_PAIRINGS:
        draws = count * EACH
    if rows.candidates is None:
        paired = paired_target(target, reweighted(rows), states.matching[0, 0], deals_wrong_links(linking))
    else:
        given = GivenLinks(target, reweighted(rows), tables[0, 0])
        paired, tables = given.target, given.tables(tables)
    stage = SecondStage.run(target, paired, linking, states, draws, partial(_refitted, method, job, tables))

    points = stage.points()
    kept = stage.schedule.by_chain(points)
    last = State(points[:, -1].unflatten(0, (count, chains)), states.matching)
    return stage.pooled(
        points=kept,
        log_likelihoods=_log_likelihoods(target, kept, states.matching, stage.schedule.pairing_of(points.device)),
        states=thinned(last, min(affordable_states(target, chains), _KEPT_STATES)),
        plan=stage.plan("pairings", _notes(linking, rows)),
        contexts=_contexts(linking.target, states.point),
    )


def _notes(linking: Chains, rows: Rows) -> list[str]:
    notes = [_TWO_STAGES + _OWN_POSTERIOR if rows.weights is None else _TWO_STAGES, _LOO]
    if deals_wrong_links(linking):
        notes.append("the rows whose links are drawn to be wrong get other outputs, as the linking model suggests")
    elif rows.mismatch is not None:
        notes.append("a pair that is drawn to be false is left out of the fit to that pairing")
    return notes


def _contexts(linker: Target, points: Tensor) -> Tensor | None:
    """For `Pooled`, from the linking model's `points` (M, chains, P). None unless it has that site, as a Normal one."""
    if CONTEXT not in linker.sites:
        return None
    prior = linker.sample()[0].run(points[0, 0]).fns[CONTEXT]
    if not is_normal(prior):
        return None
    values = site_values(linker, points.transpose(0, 1), with_rows=False)[CONTEXT] / prior.stddev
    return values.reshape(*values.shape[:2], -1)


def _refitted(method: MCMC, job: Job, tables: Tensor, each: int, paired: Target) -> tuple[Refits, Adjusted]:
    tables = tables.flatten(0, 1)
    with progress_bar("Fits", len(tables), "pairings", job.progress) as bar:
        options = {"chains": method.chains, "kernels": method.kernels, "init": method.init, "advance": bar.update}
        refits = refit(paired, job.engine, tables, each, job.generator, **options)
    if not job.engine.is_identified:
        return refits, Adjusted.not_at_all(refits.points, NETWORK)
    return refits, adjusted(refits.density, refits.points, tables, clusters(job.target.rows), refits.modes)


def _log_likelihoods(target: Target, points: Tensor, matchings: Tensor, pairing_of: Tensor) -> Tensor:
    """For the draws `points` (chains, draws, P), of which the d-th goes with `matchings[pairing_of[d]]`."""
    # Small results that were kept would lie among the large temporaries, and stop the allocator from reusing those.
    log_likelihoods: list[float] = []
    for own_points, own_matchings in zip(points, matchings.unbind(1), strict=True):
        function = partial(_log_likelihood, target, own_matchings)
        for part in over_points(function, own_points, len(target.rows), pairing_of):
            log_likelihoods += part["total"].tolist()
    return torch.tensor(log_likelihoods, dtype=torch.float64)


def _log_likelihood(target: Target, matchings: Tensor, point: Tensor, pairing: Tensor) -> dict[str, Tensor]:
    matching = matchings.index_select(0, pairing[None])[0]
    return {"total": target.run(point).pairs.log_likelihood(matching).sum(dtype=torch.float64)}


def thinned(states: State, count: int) -> State:
    """Up to `count` for each chain of `states` (M, chains, ...), laid out as `Chains` holds them."""
    return State(*(evenly(part, count).flatten(0, 1) for part in states))
