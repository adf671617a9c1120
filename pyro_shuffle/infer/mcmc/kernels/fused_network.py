"""The fused sweep of a network with one tanh layer, a linear skip and Normal outputs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.warps import warped
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.infer.mcmc.kernels.adaptation import StepSize, window_ends
from pyro_shuffle.infer.mcmc.kernels.base import DIVERGENT
from pyro_shuffle.infer.mcmc.kernels.fused import FusedState, FusedSweep, built_in_sigma, standardised_outputs
from pyro_shuffle.infer.mcmc.kernels.line import Line
from pyro_shuffle.infer.mcmc.kernels.scales import Scale
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.swap_layout import Layout
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Run

_WEIGHTS = ("weight_1", "bias_1", "weight_out")
_VARIANCES = ("variance_1", "variance_out")
_LEGS = 24  # in a sweep
_STAGES = 12  # in a leg, with one gradient each
_ACCEPT = 0.9
_UNMATCHED = 3.0  # the extra curvature of the part of a warped input that the line cannot take up


@dataclass(kw_only=True)
class NetworkState(FusedState):
    step_size: StepSize


class NetworkSweep(FusedSweep):
    """HMC for the weights with the line integrated out, in short legs between which everything else is redrawn.

    The weights are held as (chains, inputs + 2, units): each unit's input weights, its bias, and its output weight.
    """

    kernel_state: NetworkState

    @classmethod
    def qualifying(cls, density: Density, state: State) -> NetworkSweep | None:
        """The sweep, if it describes the model."""
        target = density.target
        point = state.point[0]
        run = target.sample()[0].run(point)
        sigma = built_in_sigma(target, run, point, (*Line.normal_sites, *_WEIGHTS), _VARIANCES)
        line = None if sigma is None else Line.read(target, run, point, standardised_outputs(target))
        if sigma is None or line is None or run.values["bias_1"].dim() != 1:
            return None
        inputs = len(line.index) - 1
        units = len(run.values["bias_1"])
        shapes = {"weight_1": (inputs, units), "weight_out": (units,), "variance_1": (inputs,), "variance_out": ()}
        if any(target.sites[name].shape != shape for name, shape in shapes.items()):
            return None
        if any(type(cells(run.fns[name])).__name__ != "InverseGamma" for name in _VARIANCES):
            return None
        return cls(density, run, point, line, sigma).if_it_agrees(state)

    def __init__(self, density: Density, run: Run, point: Tensor, line: Line, sigma: Scale) -> None:
        """`run` is the model at `point`, from which it reads the priors."""
        super().__init__(density, sigma, line.y)
        target = density.target
        self._line = line
        self._inputs = _unit_inputs(target.rows, run, line)
        units = len(run.values["bias_1"])
        self._weights = torch.cat([target.indices([name]).view(-1, units) for name in _WEIGHTS])
        self._variances = torch.cat([target.indices([name]) for name in _VARIANCES])
        priors: list[Any] = [cells(run.fns[name]) for name in _VARIANCES]
        self._shape = _joined([prior.concentration for prior in priors])
        self._rate = _joined([prior.rate for prior in priors])
        self._log_scale = _joined([run.values[name] for name in _VARIANCES]).log() - point[self._variances]
        self._bias_variance = float(run.fns["bias_1"].variance[0])

    def _first_state(self, chains: int) -> NetworkState:
        return NetworkState(random=np.random.default_rng(), step_size=StepSize(self._line.y.new_full((chains,), 0.1)))

    def _prior_variances(self, point: Tensor) -> np.ndarray:
        """(chains, inputs + 2): those of a unit's weights."""
        return _with_bias((point[:, self._variances] + self._log_scale).exp(), self._bias_variance)

    def _means(self, point: Tensor) -> Tensor:
        weights = point[:, self._weights]
        hidden = (weights[:, :-1].mT @ self._inputs.T).tanh_()
        return self._line.means(point) + (weights[:, -1:] @ hidden)[:, 0]

    def _log_prior(self, point: Tensor) -> Tensor:
        weights = point[:, self._weights]
        log_variance = point[:, self._variances] + self._log_scale
        of_variances = (self._shape + weights.shape[2] / 2) * log_variance + self._rate * (-log_variance).exp()
        of_weights = weights.square().sum(2) / torch.from_numpy(self._prior_variances(point)) / 2
        return self._line.log_prior(point) - of_variances.sum(1) - of_weights.sum(1)

    @cached_property
    def _arrays(self) -> tuple[Any, Layout]:
        """The design and the outputs, as the compiled loop takes them."""
        from pyro_shuffle.ops._network_numba import Design, in_tiles

        line = self._line
        x = line.x.T.contiguous().numpy()
        inputs = self._inputs.T.contiguous().numpy()
        design = Design(
            x=x,
            line_tiles=in_tiles(x, np.float32),
            tiles=in_tiles(inputs, np.float32),
            exact_tiles=in_tiles(inputs, np.float64),
            gram=_felt_gram(self._inputs, line).contiguous().numpy(),
            offset=(line.x @ line.centre).numpy(),
            line_axes=np.ascontiguousarray(line.diagonal_form[: len(x)]),
            line_shares=np.ascontiguousarray(line.diagonal_form[-2]),
            shapes=_with_bias(self._shape, 0.0),
            rates=_with_bias(self._rate, 0.0),
            sigma_prior=self._sigma.prior,
        )
        return design, Layout.of(self._groups, line.y)

    def _move(
        self, point: np.ndarray, matching: Tensor, relaxation: float, generator: Generator
    ) -> tuple[Tensor, np.ndarray, Info]:
        from pyro_shuffle.ops._network_numba import Outcome, Pace, Values, room, sweep

        own = self.kernel_state
        line = self._line
        chains = len(point)
        values = Values(
            weights=point.take(self._weights.numpy(), 1),
            variances=self._prior_variances(torch.from_numpy(point)),
            coefficients=np.empty((chains, len(line.index))),
            log_sigma=self._sigma.read(point),
        )
        sizes = own.step_size.value.numpy()
        fresh = self._fresh_draws(_LEGS, relaxation)
        pace = Pace(sizes, _LEGS, _STAGES, self._rounds, relaxation, fresh)
        before = matching.contiguous().numpy()
        outcome = Outcome(np.empty_like(before), np.empty(chains, np.float32), *np.zeros((3, chains)))
        hidden = room(len(self._y), self._weights.shape[1])
        refused = sweep(values, before, *self._arrays, pace, hidden, outcome, own.random)

        point[:, self._weights.numpy()] = values.weights
        point[:, self._variances.numpy()] = np.log(np.delete(values.variances, -2, 1)) - self._log_scale.numpy()
        point[:, line.index.numpy()] = values.coefficients + line.centre.numpy()
        self._sigma.write(point, values.log_sigma)
        self._count_refusals(refused, relaxation)
        info = Info(accept=torch.from_numpy(outcome.accept), divergent=torch.from_numpy(outcome.error > DIVERGENT))
        self._tune(info["accept"])
        if self._rounds:
            info["rematched"] = torch.from_numpy(outcome.rematched)
        return torch.from_numpy(outcome.matching), outcome.squares, info

    def _tune(self, chance: Tensor) -> None:
        calls = self.kernel_state.calls + 1
        step_size = self.kernel_state.step_size
        if calls <= self.warmup:
            step_size.update(chance, _ACCEPT)
            if calls in (window_ends(self.warmup)[2], self.warmup):
                step_size.settle()
                step_size.restart()

    def _own_steps(self) -> list[Step]:
        return [
            Step(_WEIGHTS, f"HMC, {_LEGS} legs of {_STAGES} steps a sweep, fused", True),
            Step(self._line.sites, "conjugate Gibbs (Normal), fused", True),
            Step(_VARIANCES, "conjugate Gibbs (gamma), fused", True),
        ]

    def _swaps_text(self) -> str:
        return f"Metropolis swaps, {self._rounds} round(s) after each leg, fused"


def _unit_inputs(rows: Rows, run: Run, line: Line) -> Tensor:
    """(N, inputs + 1): the line's standardised columns, as the units see them."""
    if "warp" not in run.values:
        return line.x
    mean, sd = rows.scaling.x
    inputs = line.x.clone()
    inputs[:, :-1] = (warped(rows.x.double(), run.values["warp"].double()) - mean) / sd
    return inputs


def _felt_gram(inputs: Tensor, line: Line) -> Tensor:
    """The products of the units' `inputs`. What lies outside the line's span counts for more, since it is stiffer."""
    left = inputs - line.x @ torch.linalg.solve(line.gram + line.precision, line.x.T @ inputs)
    return inputs.T @ inputs + _UNMATCHED * left.T @ left


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts]).double()


def _with_bias(values: Tensor, of_bias: float) -> np.ndarray:
    """Values (..., inputs + 1) for the variances that are sites, with one for the bias's put in."""
    return np.ascontiguousarray(np.insert(values.numpy(), -1, of_bias, -1))
