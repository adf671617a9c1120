"""The pieces of one stochastic EM run: its E-steps, its mini-batch step and its validation score."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.errors import DataError
from pyro_shuffle.infer.mode.background import with_background
from pyro_shuffle.infer.swaps import swapper
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.candidates import CandidateRule, candidate_log_probs, stack_tables
from pyro_shuffle.matching.evidence import log_evidence
from pyro_shuffle.matching.prior import log_normalisers
from pyro_shuffle.models.mismatch import LOCALITY
from pyro_shuffle.ops.batches import Batcher
from pyro_shuffle.ops.candidates import ABSENT, log_share
from pyro_shuffle.ops.noise import gumbel
from pyro_shuffle.ops.sums import index_add
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.isolation import outside_the_model
from pyro_shuffle.program.target import Target
from pyro_shuffle.program.validation import check_support
from pyro_shuffle.runtime.ranks import ALONE, Ranks

_BETAS = (0.9, 0.999)


class SwapRefresh:
    """Keeps one matching alive for each start, by Metropolis swaps under that start's parameters."""

    def __init__(self, target: Target, rounds: int, points: Tensor) -> None:
        self._swapper = swapper(target, points, sparing=True)
        self._rounds = rounds
        self.compiled = self._swapper.compiled

    def __call__(self, points: Tensor, tables: Tensor, generator: torch.Generator) -> Tensor:
        matchings, _ = self._swapper(points, tables[:, 0], self._rounds, generator)
        return matchings[:, None]


class CandidateRefresh:
    """Rebuilds each start's candidates from its parameters."""

    compiled = None

    def __init__(self, target: Target, rule: CandidateRule) -> None:
        self._target = target
        self._rule = rule

    def __call__(self, points: Tensor, tables: Tensor, generator: torch.Generator) -> Tensor:
        return stack_tables([self._rule.build(self._target.run(point).pairs) for point in points])


@dataclass
class AdamState:
    points: Tensor  # (starts, P)
    mean: Tensor  # the running mean of the gradient
    square: Tensor  # and of its square
    steps: int = 0


class Trainer:
    """Adam on mini-batches, for all starts at once. Each step draws its groups' matchings from their candidates.

    With `axes`, Adam works in the coordinates that those columns span. Several `ranks` add up their gradients.
    """

    def __init__(
        self,
        target: Target,
        points: Tensor,
        batcher: Batcher,
        use_priors: bool,
        axes: Tensor | None,
        ranks: Ranks = ALONE,
    ) -> None:
        self._target = target
        self._batcher = batcher
        self._use_priors = use_priors
        self._axes = axes
        self._ranks = ranks
        self._groups = target.sample()[0].run(points[0]).pairs.groups  # with the ties that the scores have
        counts, sizes = zip(*ranks.gather((batcher.count, batcher.size)), strict=True)
        self._idle_steps = max(counts) - batcher.count  # in each epoch, while another rank has more batches
        self._rows_in_step = sum(sizes)
        self._all_batches = batcher.count * ranks.size  # which share the prior among them
        self.state = AdamState(points.clone(), torch.zeros_like(points), torch.zeros_like(points))
        in_dims = (0, 0, None, None, None, 0) if batcher.whole else (0, 0, None, None)
        self.compiled = Compiled(self._loss, in_dims, gradient=True, value=False)

    def _loss(self, point: Tensor, table: Tensor, rows: Tensor, used: Tensor, *choice: Tensor) -> tuple[Tensor, Tensor]:
        run = self._target.run(point, self._target.rows.take(rows))
        if choice:  # the E-step: adding Gumbel noise and taking the largest draws by responsibility
            leaders, noise = choice
            pairs = torch.where(used, run.pairs(table), 0.0)
            best = index_add(noise, -1, leaders, pairs.detach()).argmax(0)
            total = pairs.gather(0, best[leaders][None]).sum()
        else:
            total = torch.where(used, run.pairs(table[0]), 0.0).sum()
        objective = total + run.mode_prior / self._all_batches if self._use_priors else total
        return objective / -self._rows_in_step, total

    @outside_the_model()
    def epoch(self, tables: Tensor, learning_rate: float, generator: torch.Generator) -> Tensor:
        """One pass over the data with candidates `tables` (starts, M, N). Returns each start's log-likelihood."""
        batches = self._batcher.deal(generator)
        table = tables[:, :, batches.rows].movedim(2, 0).contiguous()
        arguments = [table, batches.rows, batches.used]
        if self._batcher.whole:
            noise = gumbel(self.state.points, generator, *table.shape)
            if (real := self._target.rows.real) is not None:
                shares = log_share(self._groups, tables, real, noise.dtype)
                noise = noise + shares[..., self._groups.of_input[batches.rows]].movedim(2, 0)
            arguments += [batches.leaders, noise.masked_fill(table == ABSENT, -torch.inf)]
        totals = []
        for batch in zip(*(argument.unbind() for argument in arguments), strict=True):
            total, gradient = self.compiled(self.state.points, *batch)
            self._adam(gradient, learning_rate)
            totals.append(total)
        for _ in range(self._idle_steps):
            self._adam(torch.zeros_like(self.state.points), learning_rate)
        return self._ranks.sum(torch.stack(totals).sum(0))

    def _adam(self, gradient: Tensor, learning_rate: float) -> None:
        state = self.state
        state.steps += 1
        gradient = self._ranks.sum(gradient)
        if self._axes is not None:
            gradient = gradient @ self._axes
        state.mean.lerp_(gradient, 1 - _BETAS[0])
        state.square.lerp_(gradient * gradient, 1 - _BETAS[1])
        correction = (1 - _BETAS[1] ** state.steps) ** 0.5
        rate = learning_rate * correction / (1 - _BETAS[0] ** state.steps)
        spread = state.square.sqrt().add_(1e-8 * correction)
        if self._axes is None:
            state.points.addcdiv_(state.mean, spread, value=-rate)
        else:
            state.points.addmm_(state.mean / spread, self._axes.T, alpha=-rate)


@dataclass
class BestEpochs:
    """For each start."""

    points: Tensor
    scores: Tensor
    epochs: Tensor


class Validation:
    """Scores points on held-out shuffled groups, and remembers each start's best.

    The score is the log-likelihood summed over the groups' candidates under `rule`, or over all matchings.
    """

    def __init__(self, target: Target, rows: Rows, rule: CandidateRule | None, points: Tensor) -> None:
        fitted = target.rows
        if (
            rows.y is None
            or fitted.y is None
            or ((rows.x.shape[1:], rows.y.shape[1:]) != (fitted.x.shape[1:], fitted.y.shape[1:]))
        ):
            raise DataError(
                f"validation is {rows!r}, but the training data are {fitted!r}. Give both the same columns."
            )
        names = [labels.columns for labels in (rows.names.x, fitted.names.x)]
        if names[0] is not None and names[1] is not None and not names[0].equals(names[1]):
            raise DataError(f"validation has the columns {list(names[0])}. Give it {list(names[1])}, in that order.")
        learned = [{} if each.names.design is None else each.names.design.states for each in (rows, fitted)]
        if learned[0] != learned[1]:
            raise DataError(
                f"The formula learns {', '.join(learned[0] | learned[1])} from each table, so validation's columns "
                "mean something else than the training data's. Add those columns to the table before you split it."
            )
        scores = [None if each.mismatch is None else each.mismatch.scores.shape[1] for each in (rows, fitted)]
        if scores[0] not in (None, scores[1]):
            raise DataError(
                "validation allows false pairs in a way that the training data do not. Build both with the same "
                "overlap= or scores=."
            )
        if rows.mismatch is not None and LOCALITY not in target.sites and rows.outputs is not None:
            rows = replace(rows, outputs=rows.outputs._replace(local=None))
        self._target = with_background(target.on(rows))
        self._rule = rule
        run = self._target.run(points[0])
        check_support(run, "validation's y")
        if rule is None and not limits.can_sum(run.rows, target.weighs_pairs):
            raise ValueError("The validation groups are too large to sum over. Use fewer, or no validation.")
        self._compiled = Compiled(self._score, (0,)) if rule is not None and rule.sorts(run.pairs) else None
        lowest = points.new_full((len(points),), -torch.inf)
        self.best = BestEpochs(points.clone(), lowest, torch.zeros_like(lowest, dtype=torch.long))

    def _score(self, point: Tensor) -> tuple[Tensor]:
        scores = self._target.run(point).pairs
        if self._rule is None:
            return (log_evidence(scores),)
        log_probs = candidate_log_probs(scores, self._rule.build(scores))
        return ((log_probs.logsumexp(0) - log_normalisers(scores, limits.REPEATEDLY)).sum(),)

    def update(self, points: Tensor, epoch: int) -> Tensor:
        scores = self._compiled(points)[0] if self._compiled else torch.stack([self._score(p)[0] for p in points])
        best = self.best
        better = scores > best.scores
        best.points = torch.where(better[:, None], points, best.points)
        best.scores = torch.where(better, scores, best.scores)
        best.epochs = best.epochs.masked_fill(better, epoch)
        return scores
