"""A factor model's posterior as SVI sees it: the shared sites only, with gradients from mini-batches of rows."""

from __future__ import annotations

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Generator, Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.errors import DataError, Finding
from pyro_shuffle.infer.engine import Engine, Job
from pyro_shuffle.infer.estimate import Draws
from pyro_shuffle.infer.mcmc.sweep import Sweep
from pyro_shuffle.infer.mcmc.truncation import TRUNCATED
from pyro_shuffle.infer.plan import Plan, Step, back_end
from pyro_shuffle.infer.svi.driver import SVI
from pyro_shuffle.matching.counts import PairCounts
from pyro_shuffle.models.ncfr import StickBreaking
from pyro_shuffle.ncfr import start
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.row_likelihood import with_factors
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Model, Target
from pyro_shuffle.program.validation import checked_target

START_ROWS = 2000
_START_SWEEPS = 120
_BOUNDED_DEVIATION = 0.2  # a guess at the posterior's, for rates and variances on their unbounded scale
_LEAST_INFORMATION = 0.01  # that a row is taken to have about a gate's log odds
_STICK_RATIO = 0.998  # the sticks must fall strictly, so each first rate is shrunk by this more than the last
_IMPUTED = 32  # draws that are averaged for the missing cells


def fit_guide(settings: SVI, job: Job) -> Draws:
    """SVI for a factor model."""
    particles = settings.particles or 2
    size = settings.batch_size or 512
    model = Batched(job.target, job.engine, particles, size, job.generator)
    target = model.target
    slots = model.reader.slots
    points, history, step = settings.train(model, target.for_new_rows(), particles, settings.draws or 500, job.progress)
    state, imputed = model.complete(points)
    counts = PairCounts(target.rows.groups)
    counts.add(state.matching)
    local = Step(("factors",), f"Gibbs passes over mini-batches of {min(size, len(target.rows))} rows", False)
    plan = Plan(f"SVI: {len(points)} draws from the fitted guide", [local, step], [back_end(model.compiled)])
    if model.reader.sparse:
        plan.notes.append(f"the buffet was cut to the {slots} factor(s) of a chain on up to {START_ROWS:,} rows")
    findings = []
    if model.filled:
        findings.append(Finding("truncation", TRUNCATED.format(slots=slots, name="usage", share=1)))
    return Draws(
        target=target,
        points=points[None],
        with_rows=False,
        predictors=points,
        states=state,
        plan=plan,
        history=history,
        findings=findings,
        pairs=counts.pairs(),
        imputed=imputed,
    )


class Batched:
    """A Pyro program with one site, `z`: the shared sites less their start, in rough posterior deviations.

    A short chain on some of the rows gives that start and the number of factors. The buffet is then cut to that many
    sticks. Each step draws the factors of a mini-batch given `z`, so that by Fisher's identity its gradient is
    nearly unbiased for that with the factors summed out.
    """

    def __init__(self, target: Target, engine: Engine, particles: int, batch_size: int, generator: Generator) -> None:
        if target.rows.groups.largest > 1 or "phantom" in target.sites:
            raise DataError("SVI fits a factor model only to paired rows. Use ps.MCMC() for shuffled or linked ones.")
        self._particles = particles
        self._generator = generator
        self._size = min(batch_size, len(target.rows))
        program, self.centre, self.filled = _start(target, engine, generator)
        self.target = checked_target(program, target.rows)
        self.reader = Reader(self.target)
        self._shared = self.target.for_new_rows()
        self._outputs = target.rows.groups.any_matching
        self._y = self.reader.y_or_nan[:, self._outputs]
        sites = self._shared.sites
        if discrete := [name for name, site in sites.items() if site.discrete is not None]:
            raise ValueError(f"The site {discrete[0]!r} is discrete, which SVI cannot update. Use ps.MCMC().")
        bounded = [name for name, site in sites.items() if site.bounded and name != "sigma"]
        self._unit = torch.full_like(self.centre, min(len(target.rows), START_ROWS) ** -0.5)
        self._unit[self._shared.indices(bounded)] = _BOUNDED_DEVIATION
        if "gate_slopes" in sites:
            self._unit[self._shared.indices(["gate_slopes"])] *= self._gate_deviations()
        self.compiled = Compiled(self._joint, (0, 0, None), gradient=True)

    def _gate_deviations(self) -> Tensor:
        """Those of the gates' slopes, times √N. Only rows in doubt inform a gate, and a steep one leaves few."""
        params = self.reader.points.read_shared(self.centre[None])
        chances = params.log_odds(self.reader.x[:START_ROWS]).sigmoid()[0]
        information = (chances * (1 - chances)).mean(1).clamp(min=_LEAST_INFORMATION)
        return information.rsqrt().repeat_interleave(self.reader.x.shape[1]).to(self.centre)

    def point(self, z: Tensor) -> Tensor:
        return self.centre + z * self._unit

    def _joint(self, point: Tensor, factors: Tensor, rows: Tensor) -> tuple[Tensor]:
        """The log joint density, in which the terms of the mini-batch `rows` are scaled up to stand for all rows."""
        handler = self._shared.substitute(point)
        handler.from_prior = ()
        handler.sites = self.target.sites
        handler.raws["factors"] = factors
        run = self.target.execute(handler, self.target.rows.take(rows))
        scale = len(self._outputs) / len(rows)
        total = run.log_prior + run.log_jacobian + (scale - 1) * run.terms["factors"]  # the prior has them once
        return (total + scale * run.pairs(self._outputs[rows]).sum(),)

    def __call__(self) -> None:
        z = pyro.sample("z", dist.Normal(torch.zeros_like(self.centre), 1.0).to_event(1).mask(False))
        if z.numel() != self._particles * len(self.centre):  # the guide is looking the model over
            return
        model = self.reader
        points = self.point(z).reshape(self._particles, -1)
        total = len(self._outputs)
        with torch.no_grad(), poutine.block():
            rows = (uniform(self._y, self._generator, self._size) * total).long()
            if self._size == total:
                rows = torch.arange(total, device=rows.device)
            params = model.points.read_shared(points.detach())
            params = with_factors(params, model.x[rows], self._y[:, rows], model.sparse, self._generator)
            factors = params.factors.mT.to(points.dtype).contiguous()
            log_prob, gradient = self.compiled(points.detach(), factors, rows)
        surrogate = log_prob + (gradient * (points - points.detach())).sum(1)  # it has that value and that gradient
        pyro.factor("posterior", surrogate.reshape(z.shape[:-1]))

    def complete(self, points: Tensor) -> tuple[State, Tensor | None]:
        """The first of `points` with the factors of every row, and the posterior means of the missing cells."""
        model = self.reader
        params = with_factors(model.points.read_shared(points[:1]), model.x, self._y, model.sparse, self._generator)
        point = points.new_zeros(1, sum(self.target.sizes))
        point = point.index_copy(1, self.target.indices(self._shared.sites), points[:1])
        state = State(model.points.write(point, params, set()), self._outputs[None])
        if model.missing is None:
            return state, None

        incomplete = self._y.isnan().any(0)
        x = model.x[incomplete]
        y = self._y[:, incomplete]
        averaged = points[:_IMPUTED]
        total = torch.zeros_like(self._y)
        for one in averaged:
            params = with_factors(model.points.read_shared(one[None]), x, y, model.sparse, self._generator)
            total[:, self._outputs[incomplete]] += (params.linear_part(x) + params.factor_part())[0]
        return state, model.in_units(total.T / len(averaged))[model.missing.T].to(points.dtype)


def _start(target: Target, engine: Engine, generator: Generator) -> tuple[Model, Tensor, bool]:
    """The truncated model, the start of its shared sites, and whether the factors filled all the slots."""
    rows = target.rows
    program = target.program
    assert rows.y is not None
    subset = torch.randperm(len(rows), generator=generator, device=rows.x.device)[:START_ROWS]
    y = rows.y[rows.groups.any_matching[subset]]
    y = torch.where(y.isnan().all(0), rows.scaling.y.mean.to(y), y)  # each output needs some value
    extras = {name: value[subset] for name, value in rows.extras.items()}
    small = checked_target(program, Data.paired(rows.x[subset], y, extras).rows)
    density = Density(small)
    state = engine.first_state(density, 1, generator)
    sweep = Sweep(density, engine, state, None)
    sweep.setup(state, _START_SWEEPS)
    for _ in range(_START_SWEEPS):
        state = sweep(state, generator)[0]
    if "usage" not in small.sites:
        return program, state.point[0, small.shared_indices], False

    params = Reader(small).points.read(state.point)
    filled = bool(params.usage.all())
    sticks = max(int((params.usage > 0).sum()), 1)
    params = params.take(params.usage.argsort(1, descending=True)[:, :sticks])
    params.usage = params.usage.clamp(min=0.1 / len(rows)) * _STICK_RATIO ** torch.arange(1, sticks + 1)
    program = StickBreaking(program, sticks)
    small = checked_target(program, small.rows)
    model = Reader(small)
    point = model.points.write(small.first_point(0.0)[None], params, set(small.sites))
    state = start.fit_other_sites(model, Density(small), State(point, state.matching))
    return program, state.point[0, small.shared_indices], filled
