"""Moves of output rows to other inputs. Each takes its factors along: many outputs pin them down, so that with the
factors left beside the inputs no move would be accepted.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Generator, Tensor
from torch.linalg import vecdot
from torch.nn.functional import logsigmoid

from pyro_shuffle.distributions.phantoms import NO_PHANTOM
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.buffet import draw_some, log_any
from pyro_shuffle.ops.groups import Groups, invert
from pyro_shuffle.ops.noise import bulk_normal, uniform
from pyro_shuffle.ops.permanent import sample_matchings

_POOL = 256  # inputs that one sweep offers to all rows as phantoms
_ENTRIES = 4_000_000
_HAND, _DEALS = 8, 6

Mix = Callable[[Tensor, Tensor, Tensor], Tensor]


def pair_vectors(at: Parameters, x: Tensor, y: Tensor, missing: Tensor | None) -> tuple[Tensor, Tensor]:
    """Vectors for the outputs (B, n, D) and for the inputs `x` (B, m, D), whose product is the log density of an output
    and its factors at an input, less a term for the output alone. That of a wholly `missing` output is 0.

    `at.factors` must be those of the outputs `y` (q, n).
    """
    on, precisions = (at.factors != 0).double(), at.sigma.square().reciprocal()[..., None]
    weights, means, linear = on / at.factor_variance[..., None], at.factor_means(x), at.linear_part(x)
    pulls, alone = (y - at.factor_part()) * precisions, torch.zeros_like(means[:, :1])
    outputs, inputs = [at.factors * weights, -weights / 2], [means, means.square()]
    if missing is None:
        outputs, inputs = [*outputs, pulls], [*inputs, linear]
        alone = -precisions.mT @ linear.square() / 2
    else:
        outputs, inputs = [*outputs, pulls * ~missing, -precisions / 2 * ~missing], [*inputs, linear, linear.square()]
    if at.gated:
        odds = at.log_odds(x)
        outputs, inputs = [*outputs, on], [*inputs, odds.nan_to_num(neginf=0.0)]
        alone = alone + logsigmoid(-odds).sum(1, keepdim=True)
    left, right = torch.cat([*outputs, torch.ones_like(on[:, :1])], 1), torch.cat([*inputs, alone], 1)
    return (left if missing is None else left * ~missing.all(-2, keepdim=True)).mT.contiguous(), right.mT.contiguous()


def draw_among(left: Tensor, right: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    """For each output, the log of its densities' sum over all the inputs, and an input drawn in proportion to them."""
    totals, picks = [], []
    for part in left.split(max(1, _ENTRIES // right.shape[:2].numel()), 1):
        scores = part @ right.mT
        top = scores.amax(2, keepdim=True)
        sums = scores.sub_(top).clamp_(min=-60).exp_().cumsum_(2)
        totals.append((sums[..., -1:].log() + top)[..., 0])
        picks.append(torch.searchsorted(sums, uniform(top, generator) * sums[..., -1:])[..., 0])
    return torch.cat(totals, 1), torch.cat(picks, 1)


def _offers(left: Tensor, right: Tensor, held: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    """Each output's log density as a false pair, and the phantom that it would take. It has the phantom `held`.

    A random pool of inputs is summed over. One more stands for the rest: the output's phantom, if that is among them,
    or else a uniform draw. Given the pool and those, the sum is exact.
    """
    count, chains = right.shape[1], torch.arange(len(left), device=left.device)[:, None]
    order = torch.randperm(count, generator=generator, device=left.device)
    total, picks = draw_among(left, right[:, order[:_POOL]], generator)
    picks = order[picks]
    if count > _POOL:
        other = order[_POOL + (uniform(total, generator) * (count - _POOL)).long()]
        other = torch.where((held != NO_PHANTOM) & (invert(order)[held] >= _POOL), held, other)
        rest = vecdot(left, right[chains, other]) + math.log(count - _POOL)
        picks = torch.where(uniform(total, generator) < (rest - total).sigmoid(), other, picks)
        total = total.logaddexp(rest)
    return total - math.log(count), picks


class Hands:
    """Each group cut into hands of a few positions. A short hand repeats its first, which is not `real` again."""

    def __init__(self, groups: Groups) -> None:
        self.groups, size, ranks = groups, min(groups.largest, _HAND), groups.ranks
        firsts = ((ranks % size == 0) & (groups.sizes[groups.of_position] > ranks + 1)).nonzero()
        steps = torch.arange(size, device=ranks.device)
        self.real = ranks[firsts] + steps < groups.sizes[groups.of_position[firsts]]
        self.places, self.deals = firsts + steps * self.real, min(2 * ((groups.largest - 1) // size) + 1, _DEALS)


def _deal(hands: Hands, left: Tensor, right: Tensor, mix: Mix, matching: Tensor, generator: Generator) -> Tensor:
    """Put each group's inputs into its hands at random, and draw each hand's matching exactly.

    Many outputs make the density so sharp that swaps alone would stay caught in wrong cycles of three.
    """
    groups, real, chains = hands.groups, hands.real, torch.arange(len(left), device=left.device)
    free, fixed = real[..., None] & real[:, None], torch.eye(real.shape[1], dtype=left.dtype, device=left.device).log()
    for _ in range(hands.deals):
        inputs = groups.sort_inputs(uniform(left, generator, groups.rows))[hands.places]
        outputs = matching[:, inputs]
        logits = mix(
            right[:, inputs] @ left[chains[:, None, None], outputs].mT, inputs[..., None], outputs[..., None, :]
        )
        drawn = outputs.gather(2, sample_matchings(torch.where(free, logits, fixed), (), generator))
        matching = matching.clone()
        matching[:, inputs] = torch.where(real, drawn, drawn[..., :1])
    return matching


def rematch(
    model: Reader, hands: Hands, at: Parameters, matching: Tensor, logits: Tensor | None, generator: Generator
) -> Tensor:
    """New matchings (B, N), drawn with the phantoms summed out. `at.factors` and `at.phantom` move with them.

    `logits` (B, N) are the log odds that each input's pair is false, if any can be.
    """
    held, old = invert(matching), replace(at)
    by_output = replace(at, factors=at.factors.gather(2, held[:, None].expand_as(at.factors)))
    left, right = pair_vectors(by_output, model.x, model.y, model.missing)
    if logits is not None:
        strays, offered = _offers(left, right[:, : model.inputs_count], at.phantom.gather(1, held), generator)
        true, false = logsigmoid(-logits), logsigmoid(logits)

    def mix(own: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
        if logits is None:
            return own
        return (true[:, inputs] + own).logaddexp(
            false[:, inputs] + strays.gather(1, outputs.flatten(1)).view_as(outputs)
        )

    moved = _deal(hands, left, right, mix, matching, generator) if len(hands.places) else matching
    at.factors = by_output.factors.gather(2, moved[:, None].expand_as(at.factors))
    if logits is not None:
        own = vecdot(left.take_along_dim(moved[..., None], 1), right)
        wrong = uniform(logits, generator) < (logits + strays.gather(1, moved) - own).sigmoid()
        at.phantom = torch.where(wrong, offered.gather(1, moved), NO_PHANTOM)
    if model.dead is None and (logits is None or not at.gated):
        return moved
    return torch.where(_settle(model, old, matching, at, moved, generator)[:, None], moved, matching)


def _log_any(odds: Tensor, which: Tensor) -> Tensor:
    """(B,): the log probability that each of the factors `which` has some row."""
    return torch.where(which, log_any(odds, logsigmoid(-odds).sum(2)), 0.0).sum(1)


def _settle(
    model: Reader, old: Parameters, old_matching: Tensor, at: Parameters, matching: Tensor, generator: Generator
) -> Tensor:
    """Draw the factors of wholly missing outputs, which the moves summed out. Gives the chains that keep their moves.

    The moves ignored that each factor must have some row, and the chance of that. A Metropolis step puts both right.
    """
    x, used = model.inputs_at(at.phantom), at.usage > 0
    odds, before = (
        each.log_odds(inputs).expand_as(at.factors) for each, inputs in ((at, x), (old, model.inputs_at(old.phantom)))
    )
    log_ratio = _log_any(before, used) - _log_any(odds, used)
    if model.dead is not None:
        dead, was_dead = model.dead[matching][:, None], model.dead[old_matching][:, None]
        lonely = used & ~((at.factors != 0) & ~dead).any(2)  # one of the missing outputs must use these
        odds = odds.masked_fill(~dead, -torch.inf)
        log_ratio += _log_any(odds, lonely) - _log_any(before.masked_fill(~was_dead, -torch.inf), lonely)
        on = torch.where(lonely[..., None], draw_some(odds, generator), uniform(odds, generator) < odds.sigmoid())
        drawn = at.factor_means(x) + at.factor_variance.sqrt()[..., None] * bulk_normal(at.factors, generator)
        at.factors = torch.where(dead, drawn * on, at.factors)
    accept = uniform(at.alpha, generator).log() < log_ratio
    at.factors = torch.where(accept[:, None, None], at.factors, old.factors)
    at.phantom = torch.where(accept[:, None], at.phantom, old.phantom)
    return accept
