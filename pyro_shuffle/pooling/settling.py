"""Bring chains from the posterior given one pairing to that given the next.

Under a log link, the only row of a category may get an output that is all but impossible at its old coefficient. The
density there is so steep that every proposal overshoots, and the chain would keep its old draw for ever.
"""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.infer.mcmc.sweep import Sweep
from pyro_shuffle.program.density import Density, State

_WATCHED = 8  # sweeps without a move, after which a chain counts as stuck
_RESCUES = 2
_STEPS = 24
_FIRST_STEP = 0.05  # in the standardised coordinates


def settled(sweep: Sweep, density: Density, state: State, sweeps: int, generator: Generator) -> State:
    """The state after so many `sweeps`. A chain that was stuck in them is led uphill, and they are made again."""
    target = density.target
    continuous = target.indices(target.continuous)
    for rescue in range(_RESCUES + 1):
        for step in range(sweeps):
            if step == max(sweeps - _WATCHED, 0):
                before = state.point[:, continuous]
            state = sweep(state, generator)[0]
        if sweep.is_fused or rescue == _RESCUES:
            break
        is_stuck = (state.point[:, continuous] == before).any(1)
        if not is_stuck.any():
            break
        state = _uphill(density, state, is_stuck, continuous)
    return state


def _uphill(density: Density, state: State, chains: Tensor, continuous: Tensor) -> State:
    """Steps along the gradient, whose length does not grow with its size."""
    point = state.point
    log_prob, gradient = density.gradient(state)
    length = point.new_full((len(point), 1), _FIRST_STEP)
    for _ in range(_STEPS):
        direction = torch.nn.functional.normalize(gradient[:, continuous].nan_to_num().clamp(-1e15, 1e15), dim=1)
        tried = point.index_add(1, continuous, length * direction)
        new_log_prob, new_gradient = density.gradient(State(tried, state.matching))
        is_better = chains & (new_log_prob > log_prob)
        point = torch.where(is_better[:, None], tried, point)
        gradient = torch.where(is_better[:, None], new_gradient, gradient)
        log_prob = torch.where(is_better, new_log_prob, log_prob)
        length = length * torch.where(is_better[:, None], 1.5, 0.3)
    return State(point, state.matching)
