"""The posterior as a guide sees it: one site, which is roughly standard normal."""

from __future__ import annotations

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Generator, Tensor

from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.infer.mcmc.kernels.matchings import ExactMatchings, Swaps
from pyro_shuffle.infer.mcmc.starts import chain_starts
from pyro_shuffle.matching import limits
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target


class Whitened:
    """The posterior as a Pyro program with one site, `z`, which is roughly standard normal given the matching."""

    def __init__(self, target: Target, engine: Engine, particles: int, generator: Generator) -> None:
        self.density = Density(target)
        self._generator = generator
        count = max(particles, 4) if engine.is_identified else 1
        first, self.search = chain_starts(engine, self.density, count, generator)
        # If there are several modes, the first start is in the heaviest.
        best = int(self.density.log_prob(first).argmax()) if self.search.is_home else 0
        self.centre = first.point[best]
        self._state = State(*(part[best].repeat(particles, 1) for part in first))
        self.exact = target.rows.groups.largest <= limits.IN_SVI or target.can_sum_ties(limits.TIES_REPEATEDLY)
        self.kernel = ExactMatchings() if self.exact else Swaps()
        self.kernel.setup(self.density, self._state, 0)

    def point(self, z: Tensor) -> Tensor:
        axes = self.density.axes
        return self.centre + (z / self._state.matching.shape[1] ** 0.5 if axes is None else z @ axes.T)

    def rematch(self, points: Tensor) -> State:
        self._state = self.kernel(State(points, self._state.matching), self._generator)[0]
        return self._state

    def __call__(self) -> None:
        z = pyro.sample("z", dist.Normal(torch.zeros_like(self.centre), 1.0).to_event(1).mask(False))
        if z.numel() != self._state.point.numel():  # the guide is looking the model over
            return
        points = self.point(z).reshape(self._state.point.shape)
        # By Fisher's identity, the gradient at a drawn matching is unbiased for that with matchings summed out.
        with torch.no_grad(), poutine.block():
            log_prob, gradient = self.density.gradient(self.rematch(points.detach()))
        value = log_prob.to(z.dtype) + (gradient * (points - points.detach())).sum(1)
        pyro.factor("posterior", value.reshape(z.shape[:-1]))
