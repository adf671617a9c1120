"""Variational inference with any of Pyro's autoguides."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

import pandas as pd
import pyro
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, autoguide
from torch import Tensor

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.engine import Job
from pyro_shuffle.infer.estimate import Draws
from pyro_shuffle.infer.guards import require_counts, require_finite
from pyro_shuffle.infer.mode.outcome import require_global_and_continuous
from pyro_shuffle.infer.plan import Plan, Step, back_end
from pyro_shuffle.infer.svi.whitened import Whitened
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.counts import PairCounts, PairProbabilities
from pyro_shuffle.program.density import State
from pyro_shuffle.program.target import Target
from pyro_shuffle.progress import progress_bar

_FULL_RANK_UP_TO = 64
_PLATES = 10  # dimensions left free: the model's own plates must not be pushed aside by that of the particles
_LINKED = 256  # draws whose matchings are counted


class GuidedModel(Protocol):
    """A Pyro program with one site, `z`, for a guide to fit."""

    centre: Tensor

    def __call__(self) -> None: ...

    def point(self, z: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class SVI:
    """Stochastic variational inference: an autoguide for the continuous sites, and a guide for the matchings.

    The matchings' guide is their exact conditional given the other sites, in groups of up to 10 rows, or if the
    outputs have very few distinct values. Otherwise it is a chain of swaps that lags behind those sites, which makes
    intervals too narrow.

    For `NCFR` on paired rows, a short chain on some of them gives the start and the number of factors. The buffet is
    cut to that many sticks, and each step draws the factors of a mini-batch.

    Args:
        guide: an autoguide class, or any function that makes a guide from a model, such as
            `functools.partial(AutoLowRankMultivariateNormal, rank=3)`. Its model has one site: the continuous
            sites, unconstrained and whitened. By default `AutoMultivariateNormal`, or `AutoNormal` above 64 numbers.
        steps: of Adam.
        learning_rate: Adam's first step, in whitened coordinates. It decays.
        particles: draws from the guide at each step. By default 8, or 2 for `NCFR`.
        draws: how many to take from the fitted guide. By default 2,000, or 500 for `NCFR`.
        batch_size: for `NCFR`, the rows in each step. By default 512.

    Example:
        >>> method = ps.SVI(pyro.infer.autoguide.AutoNormal, steps=2000)  # for ps.fit(model, data, method)
    """

    guide: Callable[..., Any] | None = None
    _: KW_ONLY
    steps: int = 1000
    learning_rate: float = 0.05
    particles: int | None = None
    draws: int | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        require_counts(steps=self.steps, particles=self.particles, draws=self.draws, batch_size=self.batch_size)
        if not self.learning_rate > 0:
            raise ValueError(f"learning_rate is {self.learning_rate!r}. Give a positive number.")
        if self.guide is not None and (isinstance(self.guide, torch.nn.Module) or not callable(self.guide)):
            raise TypeError(
                "guide must make a guide from a model: pass the class, as in guide=AutoNormal, not an instance. To "
                "train a guide that you built, use pyro.infer.SVI on ps.marginalize(model)."
            )

    def run(self, job: Job) -> Draws:
        """Called by `ps.fit`."""
        target = job.target
        require_global_and_continuous(target, "SVI")
        if not target.sites:
            raise ValueError("The model has no continuous site for a guide to fit. Use ps.MCMC().")
        if self.batch_size is not None:
            raise ValueError("batch_size is for ps.NCFR. For mini-batches of a shuffled regression, use ps.SSEM().")
        particles = self.particles or 8
        model = Whitened(target, job.engine, particles, job.generator)
        points, history, step = self.train(model, target, particles, self.draws or 2000, job.progress)

        states, gradients, pairs = _matchings(model, points[:_LINKED], particles)
        plan = Plan(f"SVI: {len(points)} draws from the fitted guide", notes=[back_end(*model.density.compiled)])
        plan.steps = [*(step._replace(exact=model.exact) for step in model.kernel.plan_steps()), step]
        plan.notes += model.search.notes()
        findings = _unconverged(states.point, gradients) + model.search.point_findings(points.mean(0))
        if not model.exact:
            narrow = f"SVI's intervals are too narrow with groups of more than {limits.IN_SVI} rows."
            findings.insert(0, Finding("approximate", f"{narrow} Use ps.MCMC() for them."))
        return Draws(
            target=target,
            points=points[None],
            predictors=points,
            states=states,
            plan=plan,
            history=history,
            findings=findings,
            pairs=pairs,
        )

    def train(
        self, model: GuidedModel, target: Target, particles: int, draws: int, progress: bool
    ) -> tuple[Tensor, pd.DataFrame, Step]:
        """Draws from the fitted guide, the objective at each step, and what ran."""
        small = len(model.centre) <= _FULL_RANK_UP_TO
        guide = (self.guide or (autoguide.AutoMultivariateNormal if small else autoguide.AutoNormal))(model)
        elbo = Trace_ELBO(num_particles=particles, vectorize_particles=True, max_plate_nesting=_PLATES)
        losses = []
        with torch.enable_grad(), progress_bar("SVI", self.steps, "steps", progress) as bar:
            with poutine.trace(param_only=True) as tracer:
                guide()
            parameters = [
                site["value"].unconstrained() if hasattr(site["value"], "unconstrained") else site["value"]
                for site in tracer.trace.nodes.values()
            ]
            adam = torch.optim.Adam(parameters, betas=(0.9, 0.99))
            for step in range(self.steps):
                adam.param_groups[0]["lr"] = self.learning_rate * min(1.0, 0.01 + 1.5 * (1 - step / self.steps))
                adam.zero_grad()
                loss = elbo.differentiable_loss(model, guide)
                loss.backward()
                adam.step()
                losses.append(loss.detach())
                bar.update()
        history = -torch.stack(losses)
        require_finite("during SVI", history)
        with poutine.trace() as tracer, pyro.plate("draws", draws, dim=-1):
            guide()
        points = model.point(tracer.trace.nodes["z"]["value"].detach().expand(draws, -1))
        frame = pd.DataFrame({"objective": history.cpu().numpy()}).rename_axis("step")
        return points, frame, Step(tuple(target.sites), f"{type(guide).__name__}, {self.steps} steps", False)


def _matchings(model: Whitened, points: Tensor, particles: int) -> tuple[State, Tensor, PairProbabilities]:
    """A matching for each of `points`, the log density's gradient there, and how often each pair came up."""
    density = model.density
    counts = PairCounts(density.groups)
    matchings = []
    gradients = []
    for some in points.split(particles):
        padded = torch.cat([some, points[:1].expand(particles - len(some), -1)])
        for _ in range(1 if model.exact else 5):
            state = model.rematch(padded)
        drawn = state.matching[: len(some)]
        right = None
        if density.target.rows.mismatch is not None:
            right = torch.stack([density.pair_scores(point).right(own) for point, own in zip(some, drawn, strict=True)])
        counts.add(drawn, right)
        matchings.append(drawn)
        gradients.append(density.gradient(state)[1][: len(some)])
    return State(points, torch.cat(matchings)), torch.cat(gradients), counts.pairs()


def _unconverged(points: Tensor, gradients: Tensor) -> list[Finding]:
    """At a guide's optimum, each gradient of the log density has mean 0, and covariance -1 with its own coordinate."""
    count = len(points)
    if count < 50 or (points == points[0]).all():  # too few draws to tell, or a guide that is a point
        return []
    for moment in (gradients * points.std(0), gradients * (points - points.mean(0)) + 1):
        if (moment.mean(0).abs() > 0.5 + 4 * moment.std(0) / count**0.5).any():
            message = "The guide has not reached its optimum, so its centre or its spread is wrong. Raise `steps`"
            return [Finding("truncation", f"{message} in ps.SVI, or use ps.MCMC().")]
    return []
