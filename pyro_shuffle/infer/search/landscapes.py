"""What a search climbs: the log density of a point, with the matching summed out exactly or roughly."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.matching import limits
from pyro_shuffle.matching.exact import Matrices, cheapest_sums
from pyro_shuffle.ops.bethe import bethe_log_permanent_and_marginals
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.target import Run, Target

FEW_LANES = 8
_MOST_FAILURES = 60
_FEWEST_GROUPS = 8  # in a sample, if there are as many
_CELLS_OF_A_ROW = 5  # what it costs to run the model on an input, in scores of pairs


def _log_prior(run: Run) -> Tensor:
    return run.log_prior + run.log_jacobian


class Blur(NamedTuple):
    """Averages the log prior over a `step` (P,) to either side, of about a posterior deviation of each scaled entry.

    A scale then gains nothing by shrinking below what the data can tell apart. So a funnel has no neck, and the peak
    lies near the scale's marginal mode.
    """

    target: Target
    step: Tensor

    def change(self, point: Tensor) -> Tensor:
        """What it adds to the log density at one `point`."""
        below, here, above = (_log_prior(self.target.run(point + sign * self.step)) for sign in (-1, 0, 1))
        return (below + above) / 2 - here


class Landscape(ABC):
    """Called on any number of points (L, P), it gives their log densities in float64, and their gradients.

    Where either is not finite, or the model raises, the log density is -inf and the gradient 0.

    Args:
        target: the model and its rows.
        tame: a point (P,) at which the model is well behaved. It ends each batch, where a graph is checked against the
            model, so that rounding at a wild point cannot discredit the graph.
        lanes: how many points a batch has beside that.
        blur: is needed if the points' scales are to move.
    """

    is_exact = True
    weight = 1.0  # how many rows each one that it sees stands for

    def __init__(self, target: Target, tame: Tensor, lanes: int, blur: Blur | None) -> None:
        self.target = target
        self.lanes = lanes
        self._tame = tame
        self._blur = blur
        self._compiled = Compiled(self._height, (0, None), gradient=True)
        self._is_traced = False
        self._failures = 0  # batches in which the model may have raised

    @abstractmethod
    def _terms(self, point: Tensor) -> tuple[Tensor, ...]:
        """The log prior and the log-likelihood at one point, and anything else that a subclass wants."""

    def _height(self, point: Tensor, prior_weight: Tensor) -> tuple[Tensor, ...]:
        """The blurred log density, the plain one, and the rest of the `_terms`."""
        log_prior, log_likelihood, *others = self._terms(point)
        blurred = log_prior if self._blur is None else log_prior + self._blur.change(point)
        return log_likelihood + prior_weight * blurred, log_likelihood + log_prior, *others

    @property
    def is_slow(self) -> bool:
        """Whether the model runs one point at a time, as it does if it cannot be batched, or where it raises."""
        self._trace()
        return self._is_unbatched or self._failures > _MOST_FAILURES

    @property
    def _is_unbatched(self) -> bool:
        return self._compiled.refusal is not None and not self._compiled.is_batched

    def _trace(self) -> None:
        if not self._is_traced:
            self._is_traced = True
            self._compiled(self._tame.repeat(self.lanes + 1, 1), self._tame.new_ones(()))

    def __call__(self, points: Tensor, prior_weight: float = 1.0) -> tuple[Tensor, Tensor]:
        heights, *_, gradients = self._results(points, prior_weight)
        is_finite = heights.isfinite() & gradients.isfinite().all(1)
        return torch.where(is_finite, heights.double(), -math.inf), torch.where(is_finite[:, None], gradients, 0.0)

    def unblurred(self, points: Tensor) -> Tensor:
        """(L,): the log densities alone, and without any blur."""
        return self._results(points)[1].double().nan_to_num(-math.inf, -math.inf, -math.inf)

    def _results(self, points: Tensor, prior_weight: float = 1.0) -> tuple[Tensor, ...]:
        self._trace()
        batches = [self._batch(some, points.new_full((), prior_weight)) for some in points.split(self.lanes)]
        return batches[0] if len(batches) == 1 else tuple(map(torch.cat, zip(*batches, strict=True)))

    def _batch(self, points: Tensor, prior_weight: Tensor) -> tuple[Tensor, ...]:
        count = len(points)
        padding = 0 if self._is_unbatched else max(self.lanes - count, 0) + 1
        try:
            results = self._compiled(torch.cat([points, self._tame.expand(padding, -1)]), prior_weight)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError, ArithmeticError):  # no chain may ever go where this point is
            self._failures += 1
            if count > 1:
                each = [self._batch(point, prior_weight) for point in points.split(1)]
                return tuple(map(torch.cat, zip(*each, strict=True)))
            return tuple(torch.full_like(result, math.nan) for result in self._compiled(self._tame[None], prior_weight))
        if self._compiled.rejection is not None and results[0].isnan().any():
            self._failures += 1
            self.lanes = min(self.lanes, FEW_LANES)  # since the whole of such a batch runs eagerly
        return tuple(result[:count] for result in results)


class Summed(Landscape):
    """The exact sum over the matchings of small groups, or of those with few distinct outputs."""

    def _terms(self, point: Tensor) -> tuple[Tensor, ...]:
        run = self.target.run(point)
        sums, remainder = cheapest_sums(run.pairs)
        return _log_prior(run), sums.log_total(remainder)


class Mixture(Landscape):
    """Each output is taken to come from any input of its group, as if inputs could be used twice.

    That is each output's true marginal density, so the optimum is consistent, at any size of group and with no
    matching to get stuck in. On paired rows it is the likelihood itself. It scores about so many `cells`, or pairs, and
    takes a sample of the groups, and of a large group's rows, if there are more.
    """

    def __init__(self, target: Target, tame: Tensor, lanes: int, blur: Blur | None, cells: int) -> None:
        super().__init__(target, tame, lanes, blur)
        groups = target.rows.groups
        sizes = groups.sizes
        # Groups that are far larger than most rows' would fill the table with padding.
        chances = torch.where(sizes <= 2 * sizes[groups.of_input].median(), sizes, 0)
        usable = int(chances.count_nonzero())
        side = min(int(chances.max()), math.isqrt(cells // min(usable, _FEWEST_GROUPS)))
        count = min(usable, max(cells // (side * max(side, _CELLS_OF_A_ROW)), 1))
        noise = torch.rand(len(sizes), dtype=torch.float64, device=sizes.device)
        chosen = (noise.log() / chances).topk(count).indices.sort().values
        size = sizes[chosen, None]
        taken = size.clamp(max=side)
        steps = torch.arange(side, device=sizes.device)
        # Within a group the outputs rise, so these are quantiles of them.
        positions = groups.starts[chosen, None] + (2 * steps.minimum(taken - 1) + 1) * size // (2 * taken)
        shuffled = groups.sort_inputs(torch.rand(groups.rows, device=sizes.device))
        self._inputs = shuffled[positions].flatten()
        self._table = groups.outputs[positions].T.repeat_interleave(side, 1)
        self._is_used = steps < taken
        self._weights = (self._is_used * size * len(target.rows) / (taken * size.sum())).T.to(tame.dtype)
        self.is_exact = groups.largest == 1 and count == groups.count
        self.weight = len(target.rows) / int(taken.sum())

    def _terms(self, point: Tensor) -> tuple[Tensor, ...]:
        run = self.target.run_rows(point, self._inputs)
        scores = run.pairs(self._table)
        if len(scores) > 1:
            scores = scores.unflatten(1, self._is_used.shape).masked_fill(~self._is_used, -math.inf).logsumexp(-1)
        return _log_prior(run), (scores * self._weights).sum(dtype=torch.float64), scores

    def by_output(self, points: Tensor) -> Tensor:
        """(L, ...): each output's log density, scaled so that the products of its slopes add up to the information."""
        return (self._results(points)[2] * self._weights.sqrt()).flatten(1)


class Bethe:
    """Bethe's approximation to the sum over the matchings of large groups. It is close, but costs a lot.

    It is called as a `Landscape` is.
    """

    def __init__(self, target: Target) -> None:
        self._target = target

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        heights, gradients = zip(*map(self._at, points), strict=True)
        return torch.stack(heights).nan_to_num(-math.inf, -math.inf, -math.inf), torch.stack(gradients).nan_to_num()

    def _at(self, point: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            run = self._target.run(point)
            expected = _log_prior(run)  # by Fisher's identity, it has the sum's gradient
            height = expected.detach().double()
            for matrices in Matrices.of(run.pairs).by_size.values():
                log_sums, chances = bethe_log_permanent_and_marginals(matrices)
                height = height + log_sums.sum(dtype=torch.float64)
                expected = expected + (chances * torch.where(matrices.isfinite(), matrices, 0.0)).sum()
            return height, torch.autograd.grad(expected, point)[0]


def can_sum(target: Target) -> bool:
    """Whether a search, and a jump in each sweep, can afford to sum the matchings out."""
    largest = target.rows.groups.largest
    if 1 < largest <= limits.IN_SVI and largest * len(target.rows) <= limits.GRADIENT_ENTRIES:
        return True
    groups = target.rows.groups
    is_small = groups.most_distinct * len(target.rows) <= limits.GRADIENT_ENTRIES
    return is_small and target.can_sum_ties(limits.ties_budget_in_sweeps(groups))
