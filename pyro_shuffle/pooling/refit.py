"""A model's posterior given each of many pairings, by the model's own kernels.

Some *lanes* run side by side, as chains do. They warm up once, on their first pairings. In each *round* after that,
every lane takes a new pairing, sweeps until it has forgotten the last one, and then gives its draws.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.errors import DataError, Finding, FitError
from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.infer.guards import require_finite
from pyro_shuffle.infer.kernel import Info, Kernel, merged
from pyro_shuffle.infer.mcmc.convergence import rhat_and_ess
from pyro_shuffle.infer.mcmc.init import Init, init_note
from pyro_shuffle.infer.mcmc.kernels.hmc import has_many_rows
from pyro_shuffle.infer.mcmc.noiseless import is_noise_due, require_noise
from pyro_shuffle.infer.mcmc.starts import chain_starts
from pyro_shuffle.infer.mcmc.sweep import Sweep
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.pooling.pairings import Tables
from pyro_shuffle.pooling.settling import settled
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_CELLS = 25_000  # lanes times rows in one sweep, above which a wider batch saves no time
_CELLS_OF_SUMS = 200_000
_MOST_LANES = 40
_QUICK_WARMUP = 80  # sweeps, where the posterior given a pairing is nearly Normal
_PILOT = 40  # sweeps after warm-up, which measure the autocorrelation
_FORGETTING = 3  # autocorrelation times, which leave e⁻⁶ of the distance from the last pairing's posterior
_FEWEST_SWEEPS = 8
_MOST_SWEEPS = 100
_MOST_THIN = 8
_STATISTICS = ("divergent", "accept", "energy", "step_size", "n_steps", "tree_depth")
_IMPOSSIBLE = (
    "The linking model drew a pair that the fitted model holds to be impossible, such as a count above its row's "
    "number of trials. Pass linking='joint', or a linking model that knows that limit."
)


class ImpossiblePair(FitError):
    """A pairing gives an input an output that the model rules out."""


class Refits(NamedTuple):
    """D draws for each of M pairings."""

    density: Density
    points: Tensor  # (M, D, P)
    statistics: dict[str, Tensor]  # each (M, D): `divergent`, and what else a Hamiltonian kernel tells of its moves
    steps: list[Step]
    notes: list[str]  # for the plan
    findings: list[Finding]
    modes: Tensor | None  # (M, D): the number of each draw's mode, if there are several


class _Pace(NamedTuple):
    settling: int  # sweeps after a change of pairing
    thin: int  # sweeps for each draw


def refit(
    target: Target,
    engine: Engine,
    tables: Tables,
    each: int,
    generator: Generator,
    *,
    chains: int = 4,
    kernels: Sequence[Kernel] | None = None,
    advance: Callable[[int], object] = lambda pairings: None,
    density: Density | None = None,
    init: Init | None = None,
) -> Refits:
    """`each` draws from the paired `target` for every one of the pairings `tables` (M, N).

    The lanes have `chains` different starts. `advance` is told how many pairings each round has done. The
    target's own `density` may give way to one for which the `tables` hold more.
    """
    plain = Density(target)
    density = density or plain
    cells = _CELLS_OF_SUMS if engine.sweeps_sums(target) else _CELLS
    rounds = math.ceil(len(tables) / min(max(cells // len(target.rows), chains), _MOST_LANES))
    lanes = math.ceil(len(tables) / rounds)
    try:
        searched = _for_starts(plain, density.given(tables[0])[1])
        (starts, _), search = chain_starts(engine, searched, chains, generator, kernels is None, init, pairs_vary=True)
        density.axes = searched.axes
    except DataError as error:  # which blames the output, though another pairing may suit it
        raise ImpossiblePair(_IMPOSSIBLE) from error
    state = State(starts.repeat(lanes, 1)[:lanes], tables[:lanes].contiguous())
    sweep = Sweep(density, engine, state, kernels, search.modes)
    state, pace = _warm_up(sweep, density, engine, state, generator)

    points = state.point.new_empty(len(tables), each, state.point.shape[1])
    statistics = {"divergent": points.new_zeros(len(tables), each, dtype=torch.bool)}
    for done in range(0, len(tables), lanes):
        first = min(done, len(tables) - lanes)  # the last round may repeat a few
        taken = slice(first, first + lanes)
        state = settled(sweep, density, State(state.point, tables[taken].contiguous()), pace.settling, generator)
        if not sweep.is_fused:  # whose Normal noise allows any pair
            _require_possible(density, state)
        state, points[taken], latest = _draws(sweep, density, state, each, pace.thin, generator)
        for name, values in latest.items():
            statistics.setdefault(name, values.new_zeros(len(tables), each))[taken] = values
        advance(min(lanes, len(tables) - done))
    require_finite("given the pairings", points)
    steps = [step for step in sweep.steps() if step.sites != (matching_site(target.name),)]
    note = f"at each new pairing, {pace.settling} sweeps are discarded, and then {pace.thin} made for each draw"
    modes = None
    visits = None
    if search.modes is not None and search.modes.count > 1:
        modes = torch.stack([search.modes.of(own) for own in points])
        visits = modes[: len(tables) // lanes * lanes].unflatten(0, (-1, lanes)).transpose(0, 1).flatten(1)  # by lane
    notes = [note, *sweep.notes(), *init_note(init), *search.notes(visits)]
    return Refits(density, points, statistics, steps, notes, search.chain_findings(visits), modes)


def _draws(
    sweep: Sweep, density: Density, state: State, count: int, thin: int, generator: Generator
) -> tuple[State, Tensor, dict[str, Tensor]]:
    """The last state, `count` draws (lanes, count, P) given each lane's pairing, and their statistics."""
    drawn = []
    infos = []
    for _ in range(count):
        info = Info()
        for _ in range(thin):
            state, latest = sweep(state, generator)
            info = merged(info, latest)
        drawn.append(state.point)
        infos.append(cast(dict[str, Tensor], info))
    points = torch.stack(drawn, 1)
    statistics = {name: torch.stack([info[name] for info in infos], 1) for name in _STATISTICS if name in infos[0]}
    if "energy" in statistics:  # each pairing's density has its own level, so count from that at the draws' mean
        statistics["energy"] += density.gradient(State(points.mean(1), state.matching))[0][:, None]
    return state, points, statistics


def _for_starts(density: Density, table: Tensor) -> Density:
    """A false pair may be impossible, as a count above its trials is. If so, leave out those that `table` undoes."""
    target = density.target
    rows = target.rows
    outputs = rows.outputs
    matching = rows.groups.any_matching
    if outputs is None or outputs.observed is None:
        return density
    if target.run(target.first_point(0.0)).pairs(matching).isfinite().all():
        return density
    observed = outputs.observed.index_fill(0, matching[table != matching], False)
    return Density(replace(target, rows=replace(rows, outputs=outputs._replace(observed=observed))))


def _require_possible(density: Density, state: State) -> None:
    """A chain cannot move where the density is 0, so its draws would be those of an earlier pairing."""
    if not density.gradient(state)[0].isfinite().all():
        raise ImpossiblePair(_IMPOSSIBLE)


def _warm_up(sweep: Sweep, density: Density, engine: Engine, state: State, generator: Generator) -> tuple[State, _Pace]:
    target = density.target
    warmup = engine.lengths(target, sweep.is_fused, sweep.is_quick).warmup
    if engine.is_identified and (sweep.is_fused or has_many_rows(state.point.shape[1], len(target.rows))):
        warmup = min(warmup, _QUICK_WARMUP)
    sweep.setup(state, warmup)
    pilot = []
    for step in range(warmup + _PILOT):
        if is_noise_due(step) and state.matching.dim() == 2:  # else the chains differ in their inputs too
            require_noise(density, state, sweep.is_fused)
        state = sweep(state, generator)[0]
        pilot.append(state.point)
    time = _autocorrelation_time(torch.stack(pilot[warmup:], 1))
    settling = min(max(math.ceil(_FORGETTING * time), _FEWEST_SWEEPS), _MOST_SWEEPS)
    return state, _Pace(settling, min(max(round(time / 2), 1), _MOST_THIN))


def _autocorrelation_time(draws: Tensor) -> float:
    """That of the slowest coordinate of `draws` (lanes, sweeps, P), each lane about its own mean."""
    centred = (draws - draws.mean(1, keepdim=True)).cpu().numpy()
    sizes = np.nan_to_num(rhat_and_ess(centred)[1], nan=math.inf)
    return draws.shape[0] * draws.shape[1] / float(sizes.min(initial=math.inf))


def check_kernels_leave_the_pairs(target: Target, engine: Engine, kernels: Sequence[Kernel]) -> None:
    """Raise now, and not after the linking model has run, if a user's kernels cannot fit the paired `target`."""
    density = Density(target)
    state = State(target.first_point(0.0)[None], target.rows.groups.any_matching[None])
    sweep = Sweep(density, engine, state, kernels)
    sweep.setup(state, 0)
    for kernel in sweep.kernels:
        if matching_site(target.name) in kernel.sites:
            raise ValueError(
                f"kernels has {type(kernel).__name__}, which moves the pairs, but the linking model draws them. Leave "
                "it out, or pass linking='joint'."
            )
