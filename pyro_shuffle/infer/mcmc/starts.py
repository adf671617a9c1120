"""Where chains start."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.errors import DataError, FitError
from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.infer.mcmc.init import Init, with_init
from pyro_shuffle.infer.mcmc.kernels.fused_linear import LineSweep
from pyro_shuffle.infer.mode.m_step import MStep
from pyro_shuffle.infer.search.modes import Modes
from pyro_shuffle.infer.search.searcher import NO_SEARCH, Search, find_modes
from pyro_shuffle.infer.starts import first_points, has_tight_prior, seen_sites
from pyro_shuffle.infer.swaps import suited_matchings
from pyro_shuffle.matching.starts import group_mean_matchings
from pyro_shuffle.models.mismatch import SITES
from pyro_shuffle.ops.noise import normal
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.density import Density, State

_SCATTERED = 4  # chains
_AS_HIGH = 5.0  # in log density


class _ConditionalMode(MStep):
    """The mode of the sites that the likelihood sees. Those above them stay put, since their joint mode can be zero.

    So do all scales if there are as many numbers as outputs. The mode is then a spike at no noise, which holds no mass.
    """

    def __init__(self, density: Density) -> None:
        super().__init__(density.target, True)
        target = density.target
        self._density = density
        seen = seen_sites(target)
        self.free = target.rows.x.new_zeros(sum(target.sizes), dtype=torch.bool)
        self._rates = target.indices([name for name in seen if name in SITES])
        moved = [name for name in seen if name not in (*target.per_row, *SITES)]
        unbounded = [name for name in moved if not target.sites[name].bounded]
        assert target.rows.y is not None
        can_interpolate = len(target.indices(unbounded)) >= target.rows.y.isfinite().sum()
        self.free[target.indices(unbounded if can_interpolate else moved)] = True

    def solve(self, point: Tensor, table: Tensor, weights: Tensor) -> Tensor:
        """The rate of false pairs is freed last. It could otherwise rise to 1 before the slopes found the true ones."""
        if self._density.target.rows.mismatch is None:
            return super().solve(point, table, weights)
        # Far from the outputs every pair seems false, and the density is too flat to lead anywhere. So a second search
        # starts from the fit that takes every pair to be true.
        forced = self._solve_if_true(point, table, weights)
        modes = [super().solve(point, table, weights), super().solve(forced, table, weights)]
        point = max(modes, key=lambda mode: float(self._density.joint(mode, table[0])[0].nan_to_num(-torch.inf)))
        self.whiten(point, table, weights)
        if len(self._rates):
            self.free[self._rates] = True
            self.compiled = Compiled(self._loss, (0, None, None, None), gradient=True)
            point = super().solve(point, table, weights)
        return point

    def _solve_if_true(self, point: Tensor, table: Tensor, weights: Tensor) -> Tensor:
        mixture = self.compiled
        self.compiled = Compiled(self._loss_if_true, (0, None, None, None), gradient=True)
        forced = super().solve(point, table, weights)
        self.compiled = mixture
        return forced

    def _loss_if_true(self, point: Tensor, table: Tensor, weights: Tensor, barrier: Tensor) -> tuple[Tensor]:
        run = self._density.target.run(torch.where(self.free, point, point.detach()))
        total = run.pairs.if_true(table[0]).sum(dtype=torch.float64) + self._density.log_prior(run)
        return (total / -table.shape[-1],)

    def _loss(self, point: Tensor, table: Tensor, weights: Tensor, barrier: Tensor) -> tuple[Tensor]:
        point = torch.where(self.free, point, point.detach())
        return (self._density.joint(point, table[0])[0] / -table.shape[-1],)


def conditional_mode(density: Density, point: Tensor, matching: Tensor) -> Tensor:
    """The mode given `matching`, searched for from `point`."""
    return _ConditionalMode(density).solve(point, matching[None], torch.ones_like(matching[None], dtype=point.dtype))


def near_modes(density: Density, chains: int, generator: Generator, fused: bool = False) -> State:
    """Each chain gets a matching of its own, and a point that is `settled` given that."""
    target = density.target
    state = State(*first_points(target, group_mean_matchings(target.rows, chains, generator)))
    return settled(density, state, generator, fused)


def settled(density: Density, state: State, generator: Generator, fused: bool) -> State:
    """Each chain's point moves near the mode given its matching.

    With `fused`, a model that a fused line describes gets a draw from that, which is far quicker.
    """
    if fused and (kernel := LineSweep.qualifying(density, state)):
        return kernel.settled(state, generator)
    points = state.point.clone()
    matchings = state.matching
    if points.shape[1]:
        mode = _ConditionalMode(density)
        weights = torch.ones_like(matchings[:1], dtype=points.dtype)
        for chain, matching in enumerate(matchings):
            if chain:  # the first chain's axes serve the others
                points[chain] = torch.where(mode.free, points[0], points[chain])
                points[chain] = mode.improve(points[chain], matching[None], weights, 50)[0]
            else:
                points[chain] = mode.solve(points[chain], matching[None], weights)
        if mode.axes is not None:
            density.axes = mode.axes / matchings.shape[1] ** 0.5
            points = _spread(density, State(points, matchings), mode.free, generator)
    state = State(points, matchings)
    require_finite_start(density, state)
    return state


def _spread(density: Density, state: State, free: Tensor, generator: Generator) -> Tensor:
    """The points, moved at random along the density's axes unless that takes them far down."""
    assert density.axes is not None
    points = state.point
    spread = points + free * (normal(points, generator) @ density.axes.T)
    drop = density.log_prob(state) - density.log_prob(State(spread, state.matching))
    return torch.where((drop < 10 + 5 * points.shape[1])[:, None], spread, points)


def chain_starts(
    engine: Engine,
    density: Density,
    chains: int,
    generator: Generator,
    fused: bool = False,
    init: Init | None = None,
    pairs_vary: bool = False,
) -> tuple[State, Search]:
    """Where the chains start, and what a search for other modes found.

    They take the values of `init`. Without it they are shared out among the modes that may matter. `fused` is that of
    `Engine.first_state`, and `pairs_vary` that of `find_modes`.
    """
    target = density.target
    if init is None:
        state = engine.first_state(density, chains, generator, fused)
    else:
        state = _from_init(engine, density, chains, generator, fused, init)
    if not engine.may_have_modes(target):
        return state, NO_SEARCH
    if LineSweep.built_in(density, state) and not has_tight_prior(target):
        return state, NO_SEARCH
    search = find_modes(target, state.point, pairs_vary)
    if search.modes is not None and not search.is_home:
        at_modes = _at_modes(density, search.modes, state, generator)
        state = at_modes if init is None else state
    # A held discrete site starts from a draw of its prior in each chain, so it is apart already.
    may_hide_modes = any(target.sites[name].discrete is None for name in search.held) or not search.is_conclusive
    if may_hide_modes and init is None and (search.modes is None or search.modes.count == 1):
        state = _scattered(density, state, generator)
    return state, search


def _from_init(engine: Engine, density: Density, chains: int, generator: Generator, fused: bool, init: Init) -> State:
    target = density.target
    try:
        points = engine.first_state(density, chains, generator, fused).point
    except (DataError, FitError):  # the given values may be the way out
        points = target.first_point(0.0).repeat(chains, 1)
    state = _with_matchings(density, with_init(init, target, points), generator)
    if not _can_start(density, state).all():
        raise FitError(
            "The log density or its gradient is NaN or infinite at the values of init, so the chains cannot start "
            "there. Give values under which the outputs are possible, or leave init out."
        )
    return state


def _with_matchings(density: Density, points: Tensor, generator: Generator) -> State:
    return State(points, suited_matchings(density.target, points, generator))


def _at_modes(density: Density, modes: Modes, usual: State, generator: Generator) -> State:
    """A chain near each weighty mode in turn. The density's axes become those of the first."""
    weighty = modes.weighty()
    peaks = weighty.repeat(len(usual.point))[: len(usual.point)]
    state = _with_matchings(density, modes.placed(usual.point, peaks), generator)
    mode = _ConditionalMode(density)
    mode.whiten(state.point[0], state.matching[:1], torch.ones_like(state.matching[:1], dtype=state.point.dtype))
    if mode.axes is not None:
        density.axes = mode.axes / state.matching.shape[1] ** 0.5
        state = State(_spread(density, state, mode.free, generator), state.matching)
    return _if_sound(density, state, usual)


def _scattered(density: Density, usual: State, generator: Generator) -> State:
    """Where a search cannot tell: the later chains climb from elsewhere, and stay there if it is as high.

    The odd ones set out from the mirror image of the chain before, so that a free sign takes both values.
    """
    target = density.target
    mode = _ConditionalMode(density)
    if density.axes is not None:
        mode.axes = density.axes * usual.matching.shape[1] ** 0.5
    signed = target.indices([name for name, site in target.sites.items() if not site.bounded and site.discrete is None])
    middle = target.first_point(0.0)
    weights = torch.ones_like(usual.matching[:1], dtype=middle.dtype)
    points = usual.point.clone()
    for chain in range(1, min(len(points), _SCATTERED)):
        matching = usual.matching[chain]
        elsewhere = 2 * middle - points[chain - 1] if chain % 2 else target.first_point(1.0)
        origins = (points[chain], points[chain].index_copy(0, signed, elsewhere[signed]))
        near, far = (mode.improve(origin, matching[None], weights, 100)[0] for origin in origins)
        if density.joint(far, matching)[0] > density.joint(near, matching)[0] - _AS_HIGH:
            points[chain] = far
    if density.axes is not None:
        spread = _spread(density, State(points, usual.matching), mode.free, generator)
        points = torch.where((points == usual.point).all(1, keepdim=True), points, spread)
    return _if_sound(density, State(points, usual.matching), usual)


def _if_sound(density: Density, state: State, usual: State) -> State:
    """Each chain's `state` if it can start there, and otherwise its `usual` one."""
    is_sound = _can_start(density, state)[:, None]
    return State(*(torch.where(is_sound, new, old) for new, old in zip(state, usual, strict=True)))


def _can_start(density: Density, state: State) -> Tensor:
    """(chains,): whether the log density and its gradient are finite."""
    log_prob, gradient = density.gradient(state)
    return log_prob.isfinite() & gradient.isfinite().all(1)


def require_finite_start(density: Density, state: State) -> None:
    if not _can_start(density, state).all():
        raise FitError(
            "The log density or its gradient is NaN or infinite where the chains start, so there is no result. "
            "Rescale inputs that are far from 1 in size, and check that the model is defined for all values of "
            "its sites."
        )
