"""A factor model's posterior as SVI sees it: the shared sites only, with gradients from mini-batches of rows."""

from __future__ import annotations

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Generator, Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.errors import DataError
from pyro_shuffle.infer.mcmc.starts import first_state
from pyro_shuffle.infer.mcmc.sweep import Sweep
from pyro_shuffle.models.ncfr import NCFR
from pyro_shuffle.ncfr import start
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.row_likelihood import with_factors
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target
from pyro_shuffle.program.validation import check_model

START_ROWS, _START_SWEEPS = 2000, 120
_IMPUTED = 32  # draws that are averaged for the missing cells


class Batched:
    """A Pyro program with one site, `z`: the shared sites less their start, in rough posterior deviations.

    A short chain on some of the rows gives that start and the number of factors. The buffet is then cut to that many
    sticks. Each step draws the factors of a mini-batch given `z`, so that by Fisher's identity its gradient is
    nearly unbiased for that with the factors summed out.
    """

    def __init__(self, target: Target, particles: int, batch_size: int, generator: Generator) -> None:
        if target.data._groups.largest > 1 or "phantom" in target.sites:
            raise DataError("SVI fits a factor model only to paired rows. Use ps.MCMC() for shuffled or linked ones.")
        if getattr(target.program, "_gated", False):
            raise ValueError("SVI cannot fit gates='input'. Use ps.MCMC(), or constant gates.")
        self._particles, self._generator, self._size = particles, generator, min(batch_size, len(target.data))
        program, self.centre, self.filled = _start(target, generator)
        self.target = Target(program, target.data)
        check_model(self.target)
        self.reader, self._shared = Reader(self.target), self.target.for_new_rows()
        self._outputs = target.data._groups.any_matching
        self._y = self.reader.y_or_nan[:, self._outputs]
        sites = self._shared.sites
        if discrete := [name for name, site in sites.items() if site.discrete is not None]:
            raise ValueError(f"The site {discrete[0]!r} is discrete, which SVI cannot update. Use ps.MCMC().")
        self._unit = torch.full_like(self.centre, min(len(target.data), START_ROWS) ** -0.5)
        self._unit[self._shared.indices([n for n, site in sites.items() if site.bounded and n != "sigma"])] = 0.2
        self.compiled = Compiled(self._joint, (0, 0, None), gradient=True)

    def point(self, z: Tensor) -> Tensor:
        return self.centre + z * self._unit

    def _joint(self, point: Tensor, factors: Tensor, rows: Tensor) -> tuple[Tensor]:
        handler = self._shared.substitute(point)
        handler.from_prior, handler.sites, handler.raws["factors"] = (), self.target.sites, factors
        run = self.target.execute(handler, self.target.data._take(rows))
        local, scale = run.terms["factors"], len(self._outputs) / len(rows)
        return (run.log_prior + run.log_jacobian + (scale - 1) * local + scale * run.pairs(self._outputs[rows]).sum(),)

    def __call__(self) -> None:
        z = pyro.sample("z", dist.Normal(torch.zeros_like(self.centre), 1.0).to_event(1).mask(False))
        if z.numel() != self._particles * len(self.centre):  # the guide is looking the model over
            return
        points, total = self.point(z).reshape(self._particles, -1), len(self._outputs)
        with torch.no_grad(), poutine.block():
            rows = (uniform(self._y, self._generator, self._size) * total).long()
            rows = rows if self._size < total else torch.arange(total, device=rows.device)
            at = self.reader.read_shared(points.detach())
            at = with_factors(at, self.reader.x[rows], self._y[:, rows], self.reader.sparse, self._generator)
            log_prob, gradient = self.compiled(points.detach(), at.factors.mT.to(points.dtype).contiguous(), rows)
        value = log_prob + (gradient * (points - points.detach())).sum(1)
        pyro.factor("posterior", value.reshape(z.shape[:-1]))

    def whole(self, points: Tensor) -> tuple[State, Tensor | None]:
        """The first of `points` with the factors of every row, and the posterior means of the missing cells."""
        model, generator = self.reader, self._generator
        at = with_factors(model.read_shared(points[:1]), model.x, self._y, model.sparse, generator)
        point = points.new_zeros(1, sum(self.target.sizes)).index_copy(
            1, self.target.indices(self._shared.sites), points[:1]
        )
        state = State(model.write(point, at, set()), self._outputs[None])
        if model.missing is None:
            return state, None
        rows, total = self._y.isnan().any(0), torch.zeros_like(self._y)
        for one in points[:_IMPUTED, None]:
            at = with_factors(model.read_shared(one), model.x[rows], self._y[:, rows], model.sparse, generator)
            total[:, self._outputs[rows]] += (at.linear_part(model.x[rows]) + at.factor_part())[0]
        return state, model.in_units(total.T / len(points[:_IMPUTED]))[model.missing.T].to(points.dtype)


def _start(target: Target, generator: Generator) -> tuple[NCFR, Tensor, bool]:
    """The truncated model, the start of its shared sites, and whether the factors filled all the slots."""
    data, program = target.data, target.program
    assert data._y is not None and isinstance(program, NCFR)
    rows = torch.randperm(len(data), generator=generator, device=data._x.device)[:START_ROWS]
    y = data._y[data._groups.any_matching[rows]]
    y = torch.where(y.isnan().all(0), data._y_moments.mean.to(y), y)
    some = Target(program, Data.paired(data._x[rows], y, {name: value[rows] for name, value in data._extras.items()}))
    check_model(some)
    density = Density(some)
    state = first_state(density, 1, generator)
    sweep = Sweep(density, state, None)
    sweep.setup(state, _START_SWEEPS)
    for _ in range(_START_SWEEPS):
        state = sweep(state, generator)[0]
    filled = False
    if "usage" in some.sites:
        at = Reader(some).read(state.point)
        filled = bool(at.usage.all())
        at = at.take(at.usage.argsort(1, descending=True)[:, : max(int((at.usage > 0).sum()), 1)])
        at.usage = at.usage.clamp(min=0.1 / len(data)) * 0.998 ** torch.arange(1, at.usage.shape[1] + 1)
        program = program._truncated(at.usage.shape[1])
        some = Target(program, some.data)
        check_model(some)
        model = Reader(some)
        point = model.write(some.first_point(0.0)[None], at, set(some.sites))
        state = start.settle(model, Density(some), State(point, state.matching))
    return program, state.point[0, some.indices(some.for_new_rows().sites)], filled
