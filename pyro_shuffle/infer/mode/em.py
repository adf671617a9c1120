"""Full-batch EM, with a choice of E-step."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Protocol

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.infer.engine import Job
from pyro_shuffle.infer.estimate import Mode, Starts
from pyro_shuffle.infer.guards import require_counts, require_finite
from pyro_shuffle.infer.mode.m_step import MStep
from pyro_shuffle.infer.mode.outcome import collapsed, require_global_and_continuous, unfinished
from pyro_shuffle.infer.plan import Plan, Step, back_end
from pyro_shuffle.infer.search.searcher import NO_SEARCH, at_modes
from pyro_shuffle.infer.starts import first_points
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.candidates import CandidateRule, candidate_log_probs, stack_tables
from pyro_shuffle.matching.evidence import judge_candidates
from pyro_shuffle.matching.exact import Matrices
from pyro_shuffle.matching.prior import log_normalisers
from pyro_shuffle.matching.starts import group_mean_matchings, well_grouped
from pyro_shuffle.matching.tied import Tied
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.program.density import State
from pyro_shuffle.program.target import Target
from pyro_shuffle.progress import progress_bar


class Expectation(NamedTuple):
    """Input k has output `table[m, k]` with probability `weights[m, k]`."""

    table: Tensor
    weights: Tensor
    log_sum: Tensor  # the log of the total weight of the matchings considered


class Climb(NamedTuple):
    """Where one start ended."""

    point: Tensor
    expectation: Expectation
    objectives: list[float]  # at each iteration
    converged: bool


class EStep(Protocol):
    def __call__(self, scores: PairScores, iteration: int, previous: Expectation | None) -> Expectation: ...


def exact_e_step(scores: PairScores, iteration: int, previous: Expectation | None) -> Expectation:
    if limits.can_sum_ties(scores.groups):
        return Expectation(scores.groups.distinct_pairs(), *Tied.of(scores).marginals())
    weights, log_sum = Matrices.of(scores).marginals()
    return Expectation(scores.groups.all_pairs(), weights, log_sum)


@dataclass
class SparseEStep:
    rule: CandidateRule
    refresh: int

    def __call__(self, scores: PairScores, iteration: int, previous: Expectation | None) -> Expectation:
        of_input = scores.groups.of_input
        table = self.rule.build(scores) if previous is None else previous.table
        if previous is not None and iteration % self.refresh == 0 and not self.rule.is_fixed:
            old, new = stack_tables([table, self.rule.build(scores)])
            old_log_probs = candidate_log_probs(scores, old)
            new_log_probs = candidate_log_probs(scores, new)
            # A group keeps its old set if that holds more mass, so that the objective cannot fall.
            keep = old_log_probs.logsumexp(0) > new_log_probs.logsumexp(0)
            table = torch.where(keep[of_input], old, new)
            log_probs = torch.where(keep, old_log_probs, new_log_probs)
        else:
            log_probs = candidate_log_probs(scores, table)
        return Expectation(table, log_probs.softmax(0)[:, of_input], log_probs.logsumexp(0).sum())


@dataclass(frozen=True, eq=False)
class EM:
    """Full-batch expectation maximisation, which finds a posterior mode. Its objective never falls.

    For a linear Normal model the M-step is weighted least squares, so this is IRLS, the paper's SLR. For
    `NCFR(factors=K)` on paired rows, the factors are integrated out, and only `iterations`, `tolerance` and
    `use_priors` apply.

    Args:
        e_step: "exact" sums over all matchings, in groups of up to 20, or with very few distinct outputs. "sparse"
            sums over a candidate set, and "wta" takes the likeliest matching alone; both overstate slopes when the
            noise is large.
        candidates: for "sparse": "adjacent", a size M, an (M, N) table, or a function `(fn, data)` giving one.
        refresh: rebuild the candidates every so many iterations.
        iterations: the most iterations for each start.
        tolerance: stop once the gain still to come, in log density, is estimated to be below this. For a factor
            model, once 25 iterations gain less than this for each cell of y.
        starts: how many starts to run; the best is kept. By default 1, or 8 if there are few groups; and
            at least one in each mode that a search from the prior finds.
        use_priors: if False, maximise the likelihood alone.

    Example:
        >>> ps.fit(ps.ShuffledRegression(), data, ps.EM("exact"), seed=0).summary()
    """

    e_step: str = "sparse"
    _: KW_ONLY
    candidates: Any = "adjacent"
    refresh: int = 1
    iterations: int = 2000
    tolerance: float = 1e-5
    starts: int | None = None
    use_priors: bool = True

    def __post_init__(self) -> None:
        if self.e_step not in ("exact", "sparse", "wta"):
            raise ValueError(f"e_step is {self.e_step!r}. Choose 'exact', 'sparse' or 'wta'.")
        if self.e_step != "sparse" and not (isinstance(self.candidates, str) and self.candidates == "adjacent"):
            raise ValueError(f"e_step={self.e_step!r} uses no candidates. Leave them out, or choose 'sparse'.")
        CandidateRule(self.candidates)
        require_counts(refresh=self.refresh, iterations=self.iterations, starts=self.starts)

    def run(self, job: Job) -> Mode:
        """Called by `ps.fit`."""
        return self.search(
            job.target, job.generator, job.engine.is_identified, job.progress, job.engine.may_have_modes(job.target)
        )

    def search(
        self,
        target: Target,
        generator: torch.Generator,
        identified: bool = True,
        progress: bool = False,
        widely: bool = False,
    ) -> Mode:
        """The best mode that the starts reach. The density's curvature helps only if the sites are `identified`.

        To search `widely` is to start from the modes that climbs from the prior find.
        """
        require_global_and_continuous(target, "EM")
        rows = target.rows
        groups = rows.groups
        if self.e_step == "exact" and not target.can_sum_ties():
            limits.require_exact(rows, "The exact E-step", "Use ps.SSEM(), which takes any size.")
        rule = CandidateRule(1 if self.e_step == "wta" else self.candidates)
        e_step: EStep = exact_e_step if self.e_step == "exact" else SparseEStep(rule, self.refresh)
        m_step = MStep(target, self.use_priors, use_curvature=identified)
        count = self.starts or (1 if well_grouped(rows) or groups.largest == 1 else 8)
        points, matchings = first_points(target, group_mean_matchings(rows, count, generator), shrink_jitter=identified)
        found = NO_SEARCH
        if widely:
            points, matchings, found = at_modes(target, points, matchings, self.starts, generator)
        with progress_bar("EM", None, "iterations", progress) as bar:
            climbs = [self._climb(target, e_step, m_step, *start, bar) for start in zip(points, matchings, strict=True)]
        point, expectation, objectives, converged = max(climbs, key=lambda climb: climb.objectives[-1])

        run = target.run(point)
        exact = self.e_step == "exact" or groups.largest == 1
        update = "all matchings" if exact else rule.describe(run.pairs)
        plan = Plan(f"EM: a {'posterior mode' if self.use_priors else 'maximum of the likelihood'}")
        plan.steps = [
            Step((matching_site(run.name),), f"E-step over {update}", exact),
            Step(tuple(target.sites), "M-step by L-BFGS", True),
        ]
        plan.notes = [f"{len(objectives)} iterations; best of {len(climbs)} start(s)", back_end(m_step.compiled)]
        notes, findings = ([], []) if exact else judge_candidates(run.pairs, expectation.table)
        plan.notes += notes + found.notes()
        findings += collapsed(target, point) + found.point_findings(point)
        if not converged:
            findings += unfinished(self.iterations)
        heights = point.new_tensor([climb.objectives[-1] for climb in climbs])
        ends = Starts(torch.stack([climb.point for climb in climbs]), heights)
        matching = CandidateRule(1).build(run.pairs)[0] if self.e_step == "exact" else expectation.table[0]
        history = pd.DataFrame({"objective": objectives}).rename_axis("iteration")
        state = State(point[None], matching[None])
        return Mode(
            target=target,
            points=point[None, None],
            predictors=point[None],
            states=state,
            plan=plan,
            history=history,
            findings=findings,
            starts=ends,
        )

    def _climb(self, target: Target, e_step: EStep, m_step: MStep, point: Tensor, matching: Tensor, bar: tqdm) -> Climb:
        # A first fit to the starting matching; its other rows are padding, which lets one graph serve both.
        scores = target.run(point).pairs
        expectation = e_step(scores, 0, None)
        weights = torch.zeros_like(expectation.weights)
        weights[0] = 1
        table = matching.expand_as(weights)
        if m_step.use_curvature:
            point = m_step.solve(point, table, weights)
        else:
            point = m_step.improve(point, table, weights, 30)[0]
        constant = log_normalisers(scores).sum()
        objectives: list[float] = []
        for iteration in range(self.iterations):
            run = target.run(point)
            expectation = e_step(run.pairs, iteration, expectation if iteration else None)
            objective = expectation.log_sum - constant + (run.mode_prior if self.use_priors else 0)
            require_finite(f"at iteration {iteration + 1}", objective, point)
            objectives.append(float(objective))
            bar.update()
            if iteration % self.refresh == 0 and self._converged(objectives[:: self.refresh], point.dtype):
                return Climb(point, expectation, objectives, converged=True)
            if iteration + 1 < self.iterations:
                if iteration & (iteration + 1) == 0:  # at 0, 1, 3, 7, ...
                    m_step.whiten(point, expectation.table, expectation.weights)
                point = m_step.improve(point, expectation.table, expectation.weights, 30)[0]
        return Climb(point, expectation, objectives, converged=False)

    def _converged(self, objectives: list[float], dtype: torch.dtype) -> bool:
        """EM's gains shrink geometrically, so their ratio tells how much is still to come."""
        if len(objectives) < 3:
            return False
        before = objectives[-2] - objectives[-3]
        gain = objectives[-1] - objectives[-2]
        if gain <= torch.finfo(dtype).eps * abs(objectives[-1]):
            return True
        return gain < before and gain * before / (before - gain) < self.tolerance
