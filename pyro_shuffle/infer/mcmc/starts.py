"""Where chains start."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.errors import FitError
from pyro_shuffle.infer.mcmc.kernels.fused import FusedSweep
from pyro_shuffle.infer.mcmc.kernels.fused_linear import Line
from pyro_shuffle.infer.mode.m_step import MStep
from pyro_shuffle.infer.starts import first_points
from pyro_shuffle.matching.starts import group_mean_matchings
from pyro_shuffle.models.mismatch import SITES
from pyro_shuffle.ops.noise import normal
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.validation import general_point


class _ConditionalMode(MStep):
    """The mode of the sites that the likelihood sees. Those above them stay put, since their joint mode can be zero."""

    def __init__(self, density: Density) -> None:
        super().__init__(density.target, True)
        target = density.target
        groups = target.rows.groups
        self._density = density
        with torch.enable_grad():
            point = general_point(target, groups.any_matching).requires_grad_()
            total = target.run(point).pairs(groups.any_matching).sum() + 0 * point.sum()
            gradient = torch.autograd.grad(total, point)[0]
        seen = [name for name, part in target.split(gradient).items() if (part != 0).any()]
        self.free = torch.zeros_like(point, dtype=torch.bool)
        self._rates = target.indices([name for name in seen if name in SITES])
        self.free[target.indices([name for name in seen if name not in (*target.per_row, *SITES)])] = True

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
    """Each chain gets a matching of its own, and a point near the mode given that matching.

    With `fused`, a model that a fused line describes gets a draw from that, which is far quicker.
    """
    target = density.target
    points, matchings = first_points(target, group_mean_matchings(target.rows, chains, generator))
    if fused and (kernel := FusedSweep.qualifying(density, State(points, matchings), Line)):
        return kernel.settled(State(points, matchings), generator)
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
            spread = points + mode.free * (normal(points, generator) @ density.axes.T)
            drop = density.log_prob(State(points, matchings)) - density.log_prob(State(spread, matchings))
            points = torch.where((drop < 10 + 5 * points.shape[1])[:, None], spread, points)
    state = State(points, matchings)
    require_finite_start(density, state)
    return state


def require_finite_start(density: Density, state: State) -> None:
    if not all(part.isfinite().all() for part in density.gradient(state)):
        raise FitError(
            "The log density or its gradient is NaN or infinite where the chains start, so there is no result. "
            "Rescale inputs that are far from 1 in size, and check that the model is defined for all values of "
            "its sites."
        )
