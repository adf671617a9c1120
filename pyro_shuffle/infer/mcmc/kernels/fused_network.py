"""Whole sweeps of a network with one tanh layer, a linear skip and Normal outputs. They serve on a CPU."""

from __future__ import annotations

import math
import random

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.infer.mcmc.kernels.adaptation import StepSize, window_ends
from pyro_shuffle.infer.mcmc.kernels.fused_linear import FusedLinear
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.noise import gamma, normal, uniform
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Run

_LEAPFROGS, _ACCEPT = 60, 0.8
_CURVATURE_IN, _CURVATURE_OUT = 0.05, 0.1  # the mean square of a unit's slope and value, less their linear parts
_DIVERGENT = 1000.0


class FusedNetwork(FusedLinear):
    """HMC for the weights with the linear terms integrated out, then conjugate draws of the last layer and variances.

    The mass follows the variances and sigma, which do not move during a trajectory, as in Neal (1996).
    """

    _normal = ("coef", "intercept", "weight_1", "bias_1", "weight_out")
    _others = ("variance_1", "variance_out")

    def _read(self, run: Run, state: State) -> bool:
        from pyro_shuffle.ops._network_numba import BLOCK

        target = self.density.target
        if not super()._read(run, state) or run.values["bias_1"].dim() != 1:
            return False
        inputs, units = len(self._linear) - 1, len(run.values["bias_1"])
        shapes = {"weight_1": (inputs, units), "weight_out": (units,), "variance_1": (inputs,), "variance_out": ()}
        priors = [cells(run.fns[name]) for name in self._others]
        if any(target.sites[name].shape != shape for name, shape in shapes.items()) or any(
            type(prior).__name__ != "InverseGamma" for prior in priors
        ):
            return False
        rows = [target.indices([name]).view(-1, units) for name in ("weight_1", "bias_1", "weight_out")]
        self._weights = torch.cat(rows).T.contiguous()  # (units, inputs + 2)
        self._variances = torch.cat([target.indices([name]) for name in self._others])
        values, self._shape, self._rate = (
            torch.cat([part.reshape(-1) for part in parts]).double()
            for parts in zip(
                *((run.values[n], p.concentration, p.rate) for n, p in zip(self._others, priors, strict=True)),
                strict=True,
            )
        )
        self._log_scale = values.log() - state.point[0, self._variances]
        self._bias_precision = 1 / run.fns["bias_1"].variance[0].double()
        self._padding = (0, -len(self._x) % BLOCK)
        blocks = torch.nn.functional.pad(self._x.T, self._padding).unflatten(1, (-1, BLOCK))
        self._blocks = blocks.transpose(0, 1).float().contiguous().numpy()
        return True

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self._step = StepSize(self._y.new_full((len(state.point),), 0.1), _ACCEPT)
        self._jitter = random.Random(0)

    def _prior(self, point: Tensor) -> Tensor:
        """(chains, inputs + 2): the precisions of a unit's weights."""
        precision = (-point[:, self._variances] - self._log_scale).exp()
        return torch.cat([precision[:, :-1], self._bias_precision.expand(len(point), 1), precision[:, -1:]], 1)

    def _hidden(self, weights: Tensor) -> Tensor:
        return (2 * weights[..., :-1] @ self._x.T).sigmoid_().mul_(2).sub_(1)

    def _means(self, point: Tensor) -> Tensor:
        weights = point[:, self._weights]
        return super()._means(point) + (weights[:, None, :, -1] @ self._hidden(weights))[:, 0]

    def _draw_means(
        self,
        point: np.ndarray,
        matching: np.ndarray,
        log_sigma: np.ndarray,
        relaxation: float,
        random: np.random.Generator,
        generator: Generator,
    ) -> tuple[np.ndarray, np.ndarray, Info]:
        arrays = point, self._arrays[2][matching], np.exp(-2 * log_sigma)[:, None]
        points, y, weight = map(torch.from_numpy, arrays)
        means, info = self._draw_layers(points, y, weight, generator)
        return means.numpy(), (y - means).square().sum(1).numpy(), info

    def _draw_layers(self, point: Tensor, y: Tensor, weight: Tensor, generator: Generator) -> tuple[Tensor, Info]:
        prior = self._prior(point)
        weights, hidden, info = self._trajectory(point[:, self._weights], y, prior, weight[:, 0], generator)

        inputs, cross = len(self._linear), hidden @ self._x
        precision = weight[..., None] * torch.cat(
            [torch.cat([self._gram.expand(len(y), -1, -1), cross.mT], 2), torch.cat([cross, hidden @ hidden.mT], 2)], 1
        )
        precision[:, :inputs, :inputs] += self._precision
        precision.diagonal(0, 1, 2)[:, inputs:] += prior[:, -1:]
        pull = weight * torch.cat([y @ self._x, (y[:, None] @ hidden.mT)[:, 0]], 1)
        pull[:, :inputs] += self._precision @ self._centre
        factor = torch.linalg.cholesky_ex(precision).L
        white = torch.linalg.solve_triangular(factor, pull[..., None], upper=False)
        last = torch.linalg.solve_triangular(factor.mT, white + normal(white, generator), upper=True)[..., 0]
        weights[..., -1] = last[:, inputs:]
        point[:, self._linear], point[:, self._weights] = last[:, :inputs], weights

        squares = weights.square().sum(1)
        rate = self._rate + torch.cat([squares[:, :-2], squares[:, -1:]], 1) / 2
        drawn = gamma((self._shape + weights.shape[1] / 2).expand_as(rate), generator)
        point[:, self._variances] = (rate / drawn).log() - self._log_scale
        return super()._means(point) + (last[:, None, inputs:] @ hidden)[:, 0], info

    def _trajectory(
        self, start: Tensor, y: Tensor, prior: Tensor, weight: Tensor, generator: Generator
    ) -> tuple[Tensor, Tensor, Info]:
        """The weights (chains, units, inputs + 2) after one step of HMC, and their hidden layer."""
        from pyro_shuffle.ops._network_numba import BLOCK, leapfrog

        y = y - self._x @ self._centre
        solver = torch.linalg.inv_ex(self._gram + self._precision / weight[:, None, None]).inverse.contiguous()
        mass = prior.diag_embed()
        mass[:, :-1, :-1] += self._gram * (_CURVATURE_IN * weight / prior[:, -1])[:, None, None]
        mass[:, -1, -1] += _CURVATURE_OUT * len(self._x) * weight
        factor = torch.linalg.cholesky_ex(mass).L
        inverse = torch.cholesky_inverse(factor).contiguous()

        def energy(weights: Tensor, momentum: Tensor) -> tuple[Tensor, Tensor]:
            hidden = self._hidden(weights)
            residual = y - (weights[:, None, :, -1] @ hidden)[:, 0]
            moments = (residual @ self._x)[:, None]
            misfit = residual.square().sum(1) - (moments @ solver * moments).sum((1, 2))
            others = momentum @ inverse * momentum + prior[:, None] * weights.square()
            return (weight * misfit + others.sum((1, 2))) / 2, hidden

        position, momentum = start.clone(), normal(start, generator) @ factor.mT
        before, hidden = energy(position, momentum)
        size = self._step.value * (0.6 + 0.6 * uniform(weight, generator))
        blocks = torch.nn.functional.pad(y, self._padding).unflatten(1, (-1, BLOCK)).float()
        arrays = (part.numpy() for part in (blocks, solver, 1 / weight, position, momentum, prior, inverse, size))
        leapfrog(self._blocks, *arrays, self._jitter.randint(_LEAPFROGS * 2 // 3, _LEAPFROGS * 4 // 3))
        after, moved = energy(position, momentum)
        error = (after - before).nan_to_num(math.inf, math.inf, math.inf)
        chance = (-error).exp().clamp(max=1)
        for chain in (uniform(chance, generator) >= chance).nonzero()[:, 0]:
            position[chain], moved[chain] = start[chain], hidden[chain]
        if self._calls < self.warmup:
            self._step.update(chance)
            if self._calls + 1 in (window_ends(self.warmup)[2], self.warmup):
                self._step.settle()
                self._step.restart()
        return position, moved, {"accept": chance, "divergent": error > _DIVERGENT}

    def _log_prob(self, state: State) -> Tensor:
        point = state.point.double()
        weights, log_variance = point[:, self._weights], point[:, self._variances] + self._log_scale
        variances = (self._shape + weights.shape[1] / 2) * log_variance + self._rate * (-log_variance).exp()
        return super()._log_prob(state) - variances.sum(1) - (self._prior(point) * weights.square().sum(1)).sum(1) / 2

    def _mean_steps(self) -> list[Step]:
        return [
            Step(("weight_1", "bias_1", "weight_out"), f"HMC, about {_LEAPFROGS} leapfrog steps a sweep, fused", True),
            Step(("weight_out", "coef", "intercept"), "conjugate Gibbs (Normal), fused", True),
            Step(self._others, "conjugate Gibbs (gamma), fused", True),
        ]
