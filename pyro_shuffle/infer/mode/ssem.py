"""Sparse stochastic EM: Algorithm 1 of Kohjima's Shuffled Deep Regression, and a faster default."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.infer.engine import Engine, Job
from pyro_shuffle.infer.estimate import Mode, Starts
from pyro_shuffle.infer.guards import require_counts, require_finite
from pyro_shuffle.infer.mode.em import EM
from pyro_shuffle.infer.mode.epochs import AdamState, BestEpochs, CandidateRefresh, SwapRefresh, Trainer, Validation
from pyro_shuffle.infer.mode.m_step import MStep
from pyro_shuffle.infer.mode.outcome import best_start, collapsed, require_global_and_continuous
from pyro_shuffle.infer.plan import Plan, Step, back_end
from pyro_shuffle.infer.search.searcher import NO_SEARCH, at_modes
from pyro_shuffle.infer.starts import first_points
from pyro_shuffle.matching.candidates import CandidateRule, stack_tables
from pyro_shuffle.matching.evidence import judge_candidates
from pyro_shuffle.matching.starts import group_mean_matchings, random_matchings, well_grouped
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.models.regression import ShuffledRegression
from pyro_shuffle.ops.batches import Batcher
from pyro_shuffle.program.density import State
from pyro_shuffle.program.target import Target
from pyro_shuffle.progress import progress_bar
from pyro_shuffle.runtime.checkpoint import Loop
from pyro_shuffle.runtime.ranks import ALONE, Ranks
from pyro_shuffle.runtime.shards import Shard

_STEPS = 1200
_ROUNDS = 3
_HOLD = 0.03
_RATE = 0.03
_REPORTS = 40


@dataclass(frozen=True, eq=False, kw_only=True)
class SSEM:
    """Sparse stochastic EM, which finds a posterior mode with mini-batches and Adam.

    Args:
        epochs: passes over the data. By default, enough for 1,200 steps and at least 20.
        batch_size: rows in a mini-batch. By default from 64 to 1,024, rising with the size of the data.
        learning_rate: Adam's step, in standardised coordinates.
        candidates: "swaps" keeps one matching alive by Metropolis swaps, which suits groups of any size. The
            others are sparse sets: "adjacent" (the likeliest matching and its K - 1 adjacent swaps), a size M,
            an (M, N) table of matchings, or a function `(fn, data)` that returns one.
        refresh: update the candidates every so many epochs.
        start: where the first matchings come from: "means" (a linear fit to the groups' means), "linear" (the
            paper's SLR) or "random". With a table of candidates, they are its first row.
        starts: how many runs go side by side. A network predicts with their average, any other model with the
            best. By default up to 8, or 16 if there are few groups.
        validation: held-out shuffled groups. Each start keeps the epoch that scores best on them.
        patience: stop after this many epochs with no better validation score.
        use_priors: if False, maximise the likelihood alone.
        plain: use Adam as it comes. By default a small model starts from a full M-step and is whitened, the
            step is smaller on many rows and decays, and the last third of the run is averaged.

    Example:
        >>> ps.fit(ps.ShuffledRegression(), data, ps.SSEM(epochs=50), seed=0).predict(x[:3])
    """

    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float = _RATE
    candidates: Any = "swaps"
    refresh: int = 1
    start: str = "means"
    starts: int | None = None
    validation: Data | None = None
    patience: int | None = None
    use_priors: bool = True
    plain: bool = False

    @classmethod
    def paper(cls, validation: Data | None = None, **changes: Any) -> SSEM:
        """The published recipe: maximum likelihood by Adam at 0.001, in batches of 32 rows, for 2,000 epochs.

        The adjacent candidates start from SLR and are refreshed every 100 epochs; the paper does not state
        that interval. With `validation`, the best epoch is kept. `changes` override single settings.
        """
        recipe: dict[str, Any] = {
            "epochs": 2000,
            "batch_size": 32,
            "learning_rate": 0.001,
            "candidates": "adjacent",
            "refresh": 100,
            "start": "linear",
            "starts": 1,
            "use_priors": False,
            "plain": True,
        }
        return cls(validation=validation, **(recipe | changes))

    def __post_init__(self) -> None:
        require_counts(**{n: getattr(self, n) for n in ("epochs", "batch_size", "refresh", "starts", "patience")})
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate is {self.learning_rate!r}. Give a positive number.")
        if self.start not in ("means", "linear", "random"):
            raise ValueError(f"start is {self.start!r}. Choose 'means', 'linear' or 'random'.")
        if self.validation is not None and not isinstance(self.validation, Data):
            raise TypeError(f"validation must be a ps.Data of held-out groups, not {type(self.validation).__name__}.")
        if self.patience is not None and self.validation is None:
            raise ValueError("patience needs held-out groups to watch. Pass validation=ps.Data(...).")
        self.rule()

    def rule(self) -> CandidateRule | None:
        swaps = isinstance(self.candidates, str) and self.candidates == "swaps"
        return None if swaps else CandidateRule(self.candidates)

    def run(self, job: Job) -> Mode:
        """Called by `ps.fit`."""
        require_global_and_continuous(job.target, "SSEM")
        fit = StochasticFit(self, job.target, job.engine, job.generator, ranks=job.loop.ranks)
        fit.train(job.progress, job.loop)
        estimate = fit.estimate()
        size = job.loop.ranks.size
        if size > 1:
            spread = f"the groups were dealt out among {size} ranks, whose gradients were added at each step"
            estimate.plan.notes.append(
                spread
                if fit.shard.ranks.size > 1
                else f"each of {size} ranks fitted all the groups, since they are fewer"
            )
        return estimate


@dataclass
class SearchState:
    """All that passes from one epoch to the next."""

    points: Tensor  # (starts, P): Adam's, or their mean over the last `averaged` epochs
    tables: Tensor  # (starts, M, N): the candidates for this rank's rows
    generator: torch.Generator
    adam: AdamState
    best: BestEpochs | None  # on the validation groups
    averaged: int = 0
    stopped: bool = False  # whether patience has run out
    objectives: list[Tensor] = field(default_factory=list)
    scores: dict[int, Tensor] = field(default_factory=dict)  # on the validation groups, by epoch


class StochasticFit:
    """One run of SSEM on a target."""

    def __init__(
        self,
        settings: SSEM,
        target: Target,
        engine: Engine,
        generator: torch.Generator,
        steps: int = _STEPS,
        ranks: Ranks = ALONE,
    ) -> None:
        self.settings = settings
        self.target = target
        self.engine = engine
        self.rule = settings.rule()
        self._is_fixed = self.rule is not None and self.rule.is_fixed  # whether the candidates never change
        rows = target.rows
        self.shuffled = rows.groups.largest > 1
        points, matchings = first_points(target, self._first_matchings(generator), shrink_jitter=engine.is_identified)
        self._search = NO_SEARCH
        if engine.may_have_modes(target) and not settings.plain and not self._is_fixed:
            points, matchings, self._search = at_modes(target, points, matchings, settings.starts, generator)
        tables = matchings[:, None]
        axes = None
        if engine.is_identified and not settings.plain:
            some, sampled = target.sample()
            m_step = MStep(some, settings.use_priors)
            weights = points.new_ones(1, len(sampled))
            for index, table in enumerate(tables):
                points[index] = m_step.solve(points[index], table[:, sampled], weights)
            axes = m_step.axes
        points, axes = ranks.gather((points, axes))[0]
        self.shard = Shard(target, ranks)
        own = self.shard.target
        self.refresh: SwapRefresh | CandidateRefresh
        if self.rule is None:
            self.refresh = SwapRefresh(own, _ROUNDS, points)
        else:
            self.refresh = CandidateRefresh(own, self.rule)
            tables = stack_tables(
                [self.rule.around(m, target.run(p).pairs) for p, m in zip(points, matchings, strict=True)]
            )
        size = settings.batch_size or max(min(max(len(rows) // 8, 64), 160), min(len(rows) // 75, 1024))
        batcher = Batcher(rows.groups, size, whole=self.shuffled and self.rule is not None)
        self.epochs = settings.epochs or max(20, math.ceil(steps / batcher.count))
        self.batch_size = batcher.size
        # The matchings follow Adam's noise, which must shrink with the standard errors as the rows grow.
        share = engine.step_share(batcher.count)
        self._rate = settings.learning_rate * (1.0 if settings.plain else min(1.0, share))
        if own is not target:
            batcher = Batcher(own.rows.groups, math.ceil(len(own.rows) / batcher.count), batcher.whole)
        self.trainer = Trainer(own, points, batcher, settings.use_priors, axes, self.shard.ranks)
        self.validation = None
        if settings.validation is not None:
            rule = CandidateRule("adjacent") if self._is_fixed else self.rule
            self.validation = Validation(target, settings.validation.rows, rule, points)
        self.state = SearchState(
            points=points,
            tables=self.shard.part(tables),
            generator=self.shard.ranks.stream(generator),
            adam=self.trainer.state,
            best=None if self.validation is None else self.validation.best,
        )

    def _first_matchings(self, generator: torch.Generator) -> Tensor:
        settings = self.settings
        target = self.target
        rows = target.rows
        count = self.engine.search_starts(target)
        count = settings.starts or min(count, max(1, 400_000 // len(rows)) if well_grouped(rows) else count)
        if self.rule is not None and self.rule.is_fixed:  # any other start may lie outside the candidates
            return self.rule.build(target.run(target.first_point(0.0)).pairs)[0].repeat(count, 1)
        if settings.start == "random" or not self.shuffled:
            return random_matchings(rows, count, generator)
        if settings.start == "means":
            return group_mean_matchings(rows, count, generator)
        moments = Moments(*(moment.reshape(-1) for moment in rows.scaling.x))
        flat = replace(rows, x=rows.x.reshape(len(rows), -1), scaling=replace(rows.scaling, x=moments))
        linear = Target.unchecked(ShuffledRegression(), flat)
        search = EM(starts=1, tolerance=0.01, iterations=100)
        return search.search(linear, generator).states.matching.repeat(count, 1)

    def train(self, progress: bool, loop: Loop | None = None) -> None:
        settings = self.settings
        state = self.state
        epochs = self.epochs
        # A network first learns the starting matchings, which a refresh under its random weights would lose.
        hold = 0 if self.engine.is_identified or settings.plain else round(_HOLD * epochs)
        moves = self.shard.target.rows.groups.largest > 1 and not self._is_fixed
        report = max(1, epochs // _REPORTS)
        with (
            progress_bar("SSEM", epochs, "epochs", progress) as bar,
            (loop or Loop()).steps(state, self.target, epochs) as steps,
        ):
            for epoch in steps:
                if state.stopped:  # the loop runs out, so that a checkpoint holds its end
                    continue
                if moves and epoch > hold and epoch % settings.refresh == 0:
                    state.tables = self.refresh(state.adam.points, state.tables, state.generator)
                elapsed = (epoch + 0.5) / epochs
                rate = self._rate * (1 if settings.plain else min(1.0, 0.05 + 1.9 * (1 - elapsed)))
                state.objectives.append(self.trainer.epoch(state.tables, rate, state.generator))
                if settings.plain or elapsed <= 2 / 3:
                    state.points = state.adam.points.clone()
                else:
                    state.averaged += 1
                    state.points = state.points.lerp(state.adam.points, 1 / state.averaged)
                bar.update(epoch + 1 - bar.n)
                reporting = (epoch + 1) % report == 0 or epoch + 1 == epochs
                if self.validation is not None and (reporting or self.rule is not None):
                    state.scores[epoch] = self.validation.update(state.points, epoch)
                if reporting:  # the only place where the loop waits for the device
                    require_finite(f"by epoch {epoch + 1}", state.objectives[-1], state.adam.points)
                    bar.set_postfix(objective=f"{float(state.objectives[-1].max()):.6g}", refresh=False)
                    (state.stopped,) = self.shard.ranks.any(self._out_of_patience(epoch))
        state.tables = self.shard.whole(state.tables[:, :1])

    def _out_of_patience(self, epoch: int) -> bool:
        patience = self.settings.patience
        if patience is None or self.state.best is None:
            return False
        return epoch - int(self.state.best.epochs.max()) >= patience

    def estimate(self) -> Mode:
        settings = self.settings
        target = self.target
        state = self.state
        points = state.points
        objectives = torch.stack(state.objectives)
        notes = [f"{len(objectives)} epochs in batches of {self.batch_size} rows, from start={settings.start!r}"]
        if state.best is not None:
            require_finite("on the validation groups", state.best.scores)
            points = state.best.points
            heights = state.best.scores
            best = int(heights.argmax())
            notes.append(f"kept epoch {int(state.best.epochs[best]) + 1}, the best on the validation groups")
        elif not self.engine.is_identified:
            heights = objectives[-max(1, len(objectives) // 3) :].mean(0)
            best = int(heights.argmax())
        else:
            heights, point, note = best_start(target, points, state.tables[:, 0], settings.use_priors)
            best = int(heights.argmax())
            points[best] = point
            notes.append(note)
        point = points[best]
        predictors = points[best, None] if self.engine.is_identified else points
        if len(predictors) > 1:
            notes.append(f"predict averages {len(points)} networks; posterior and matches use the best of them")

        update = "Metropolis swaps"
        findings = collapsed(target, point) + self._search.point_findings(point)
        if self.rule is not None and self.shuffled:
            run = target.run(point)
            update = f"draws from {self.rule.describe(run.pairs)}, refreshed every {settings.refresh} epoch(s)"
            more, doubts = judge_candidates(run.pairs, self.rule.build(run.pairs))
            notes += more
            findings += doubts
        plan = Plan(
            f"SSEM: a {'posterior mode' if settings.use_priors else 'maximum of the likelihood, with no priors'}"
        )
        plan.steps = [
            Step(
                (matching_site(target.name),),
                update if self.shuffled else "known",
                self.rule is None or not self.shuffled,
            ),
            Step(tuple(target.sites), "Adam on mini-batches", False),
        ]
        plan.notes = [*notes, *self._search.notes(), back_end(self.trainer.compiled, self.refresh.compiled)]
        history = pd.DataFrame({"objective": objectives[:, best].cpu().numpy()}).rename_axis("epoch")
        if state.scores:
            scores = torch.stack(list(state.scores.values()))[:, best].cpu().numpy()
            history["validation"] = pd.Series(scores, index=list(state.scores))
        return Mode(
            target=target,
            points=point[None, None],
            predictors=predictors,
            states=State(point[None], state.tables[best, :1]),
            plan=plan,
            history=history,
            findings=findings,
            starts=Starts(points, heights),
        )
