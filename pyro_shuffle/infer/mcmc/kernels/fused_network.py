"""A network with one tanh layer and a linear skip, as the regressor of a fused sweep."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.infer.mcmc.kernels.adaptation import StepSize, window_ends
from pyro_shuffle.infer.mcmc.kernels.base import DIVERGENT
from pyro_shuffle.infer.mcmc.kernels.line import Line
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.ops.noise import gamma, normal, uniform
from pyro_shuffle.program.target import Run, Target

_WEIGHTS = ("weight_1", "bias_1", "weight_out")
_LEAPFROGS = 60
_ACCEPT = 0.8
_CURVATURE_IN = 0.05  # the mean square of a unit's slope, less its linear part
_CURVATURE_OUT = 0.1  # and of its value


@dataclass
class NetworkState:
    step_size: StepSize
    jitter: random.Random  # of the number of leapfrog steps. The first call seeds it
    calls: int = 0


class Network:
    """HMC for the weights with the line integrated out, then conjugate draws of the last layer and the variances.

    The mass follows the variances and sigma, which do not move during a trajectory, as in Neal (1996). The weights
    are held as (chains, units, inputs + 2): each unit's input weights, its bias, and its output weight.
    """

    normal_sites: ClassVar[tuple[str, ...]] = (*Line.normal_sites, *_WEIGHTS)
    other_sites: ClassVar[tuple[str, ...]] = ("variance_1", "variance_out")

    @classmethod
    def read(cls, target: Target, run: Run, point: Tensor, y: Tensor) -> Network | None:
        line = Line.read(target, run, point, y)
        if line is None or run.values["bias_1"].dim() != 1:
            return None
        inputs = len(line.index) - 1
        units = len(run.values["bias_1"])
        shapes = {"weight_1": (inputs, units), "weight_out": (units,), "variance_1": (inputs,), "variance_out": ()}
        if any(target.sites[name].shape != shape for name, shape in shapes.items()):
            return None
        if any(type(cells(run.fns[name])).__name__ != "InverseGamma" for name in cls.other_sites):
            return None
        return cls(target, run, point, line)

    def __init__(self, target: Target, run: Run, point: Tensor, line: Line) -> None:
        self._line = line
        units = len(run.values["bias_1"])
        self._weights = torch.cat([target.indices([name]).view(-1, units) for name in _WEIGHTS]).T.contiguous()
        self._variances = torch.cat([target.indices([name]) for name in self.other_sites])
        priors: list[Any] = [cells(run.fns[name]) for name in self.other_sites]
        self._shape = _joined([prior.concentration for prior in priors])
        self._rate = _joined([prior.rate for prior in priors])
        self._log_scale = _joined([run.values[name] for name in self.other_sites]).log() - point[self._variances]
        self._bias_precision = 1 / run.fns["bias_1"].variance[0].double()
        self._x_blocks = _in_blocks(line.x.T).transpose(0, 1).contiguous().numpy()

    def setup(self, chains: int, warmup: int) -> NetworkState:
        self._warmup = warmup
        self._state = NetworkState(StepSize(self._line.y.new_full((chains,), 0.1)), random.Random())
        return self._state

    def _prior_precisions(self, point: Tensor) -> Tensor:
        """(chains, inputs + 2): those of a unit's weights."""
        precision = (-point[:, self._variances] - self._log_scale).exp()
        return torch.cat([precision[:, :-1], self._bias_precision.expand(len(point), 1), precision[:, -1:]], 1)

    def _hidden(self, weights: Tensor) -> Tensor:
        """(chains, units, N), by tanh(a) = 2 sigmoid(2 a) - 1, which is faster."""
        return (2 * weights[..., :-1] @ self._line.x.T).sigmoid_().mul_(2).sub_(1)

    def means(self, point: Tensor) -> Tensor:
        weights = point[:, self._weights]
        return self._line.means(point) + (weights[:, None, :, -1] @ self._hidden(weights))[:, 0]

    def log_prior(self, point: Tensor) -> Tensor:
        weights = point[:, self._weights]
        log_variance = point[:, self._variances] + self._log_scale
        of_variances = (self._shape + weights.shape[1] / 2) * log_variance + self._rate * (-log_variance).exp()
        of_weights = self._prior_precisions(point) * weights.square().sum(1) / 2
        return self._line.log_prior(point) - of_variances.sum(1) - of_weights.sum(1)

    def draw(
        self,
        point: np.ndarray,
        matching: np.ndarray,
        log_sigma: np.ndarray,
        relaxation: float,
        random: np.random.Generator,
        generator: Generator,
    ) -> tuple[np.ndarray, np.ndarray, Info]:
        points = torch.from_numpy(point)
        y = torch.from_numpy(self._line.y.numpy()[matching])
        noise_precision = torch.from_numpy(np.exp(-2 * log_sigma))
        prior = self._prior_precisions(points)
        weights, hidden, info = self._trajectory(points[:, self._weights], y, prior, noise_precision, generator)
        coefficients, output_weights = self._draw_last_layer(hidden, y, prior, noise_precision[:, None], generator)
        weights[..., -1] = output_weights
        points[:, self._line.index] = coefficients
        points[:, self._weights] = weights
        points[:, self._variances] = self._draw_log_variances(weights, generator) - self._log_scale
        means = self._line.means(points) + (output_weights[:, None] @ hidden)[:, 0]
        return means.numpy(), (y - means).square().sum(1).numpy(), info

    def _draw_last_layer(
        self, hidden: Tensor, y: Tensor, prior: Tensor, noise_precision: Tensor, generator: Generator
    ) -> tuple[Tensor, Tensor]:
        """The line's coefficients and the output weights: a Normal regression on the inputs and the hidden layer."""
        line = self._line
        inputs = len(line.index)
        cross = hidden @ line.x
        upper = torch.cat([line.gram.expand(len(y), -1, -1), cross.mT], 2)
        lower = torch.cat([cross, hidden @ hidden.mT], 2)
        precision = noise_precision[..., None] * torch.cat([upper, lower], 1)
        precision[:, :inputs, :inputs] += line.precision
        precision.diagonal(0, 1, 2)[:, inputs:] += prior[:, -1:]
        pull = noise_precision * torch.cat([y @ line.x, (y[:, None] @ hidden.mT)[:, 0]], 1)
        pull[:, :inputs] += line.precision @ line.centre
        factor = torch.linalg.cholesky_ex(precision).L
        white = torch.linalg.solve_triangular(factor, pull[..., None], upper=False)
        drawn = torch.linalg.solve_triangular(factor.mT, white + normal(white, generator), upper=True)[..., 0]
        return drawn[:, :inputs], drawn[:, inputs:]

    def _draw_log_variances(self, weights: Tensor, generator: Generator) -> Tensor:
        """Each variance is InverseGamma(shape + units / 2, rate + Σ w² / 2), over the weights w that it governs."""
        squares = weights.square().sum(1)
        rate = self._rate + torch.cat([squares[:, :-2], squares[:, -1:]], 1) / 2
        return (rate / gamma((self._shape + weights.shape[1] / 2).expand_as(rate), generator)).log()

    def _trajectory(
        self, start: Tensor, y: Tensor, prior: Tensor, noise_precision: Tensor, generator: Generator
    ) -> tuple[Tensor, Tensor, Info]:
        """The weights after one step of HMC, and their hidden layer."""
        from pyro_shuffle.ops._network_numba import leapfrog

        line = self._line
        own = self._state
        if not own.calls:
            own.jitter.seed(host_seed(generator))
        y = y - line.x @ line.centre
        solver = torch.linalg.inv_ex(line.gram + line.precision / noise_precision[:, None, None]).inverse.contiguous()
        mass = prior.diag_embed()
        mass[:, :-1, :-1] += line.gram * (_CURVATURE_IN * noise_precision / prior[:, -1])[:, None, None]
        mass[:, -1, -1] += _CURVATURE_OUT * len(line.x) * noise_precision
        factor = torch.linalg.cholesky_ex(mass).L
        inverse_mass = torch.cholesky_inverse(factor).contiguous()

        def energy(weights: Tensor, momentum: Tensor) -> tuple[Tensor, Tensor]:
            # With the line integrated out, residuals r have the misfit rᵀr - rᵀx (xᵀx + σ² precision)⁻¹ xᵀr.
            hidden = self._hidden(weights)
            residual = y - (weights[:, None, :, -1] @ hidden)[:, 0]
            moments = (residual @ line.x)[:, None]
            misfit = residual.square().sum(1) - (moments @ solver * moments).sum((1, 2))
            others = momentum @ inverse_mass * momentum + prior[:, None] * weights.square()
            return (noise_precision * misfit + others.sum((1, 2))) / 2, hidden

        position = start.clone()
        momentum = normal(start, generator) @ factor.mT
        before, old_hidden = energy(position, momentum)
        size = own.step_size.value * (0.6 + 0.6 * uniform(noise_precision, generator))
        steps = own.jitter.randint(_LEAPFROGS * 2 // 3, _LEAPFROGS * 4 // 3)
        given = (_in_blocks(y), solver, 1 / noise_precision, position, momentum, prior, inverse_mass, size)
        leapfrog(self._x_blocks, *(part.numpy() for part in given), steps)  # moves `position` and `momentum`
        after, hidden = energy(position, momentum)

        # Accept with chance min(1, exp(H - H')).
        error = (after - before).nan_to_num(math.inf, math.inf, math.inf)
        chance = (-error).exp().clamp(max=1)
        for chain in (uniform(chance, generator) >= chance).nonzero()[:, 0]:
            position[chain] = start[chain]
            hidden[chain] = old_hidden[chain]

        own.calls += 1
        if own.calls <= self._warmup:
            own.step_size.update(chance, _ACCEPT)
            if own.calls in (window_ends(self._warmup)[2], self._warmup):
                own.step_size.settle()
                own.step_size.restart()
        return position, hidden, Info(accept=chance, divergent=error > DIVERGENT)

    def plan_steps(self) -> list[Step]:
        return [
            Step(_WEIGHTS, f"HMC, about {_LEAPFROGS} leapfrog steps a sweep, fused", True),
            Step(("weight_out", "coef", "intercept"), "conjugate Gibbs (Normal), fused", True),
            Step(self.other_sites, "conjugate Gibbs (gamma), fused", True),
        ]


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts]).double()


def _in_blocks(values: Tensor) -> Tensor:
    """(..., N) as the compiled loop takes it: in float32, and in whole blocks of rows that are padded with zeros."""
    from pyro_shuffle.ops._network_numba import BLOCK

    return torch.nn.functional.pad(values, (0, -values.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK)).float()
