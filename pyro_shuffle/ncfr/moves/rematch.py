"""Moves of output rows to other inputs. Each takes its factors along: many outputs pin them down, so that with the
factors left beside the inputs no move would be accepted.

Where pairs may be false, one scores `(1 − ρ) f + ρ g`. f is the density of the output and its factors at the input,
and g is the mean of f over all the inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.linalg import vecdot
from torch.nn.functional import logsigmoid

from pyro_shuffle.distributions.phantoms import NO_PHANTOM
from pyro_shuffle.ncfr.pair_densities import draw_among, pair_vectors
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.buffet import draw_nonempty, log_nonempty
from pyro_shuffle.ops.cycles import flip_cycles
from pyro_shuffle.ops.groups import Groups, invert
from pyro_shuffle.ops.noise import accepted, bulk_normal, uniform
from pyro_shuffle.ops.permanent import sample_matchings

_POOL = 256  # inputs that one sweep offers to all rows as phantoms
_SUBGROUP_SIZE = 8
_MOST_ROUNDS = 6
_CYCLE_SIZE = 256
_CYCLE_PAIRS = 2_000_000  # of one chain that are scored for cycles
_CYCLE_ROUNDS = 16


class Cut(NamedTuple):
    """Groups cut into subgroups of at most one size."""

    positions: Tensor  # (subgroups, size). A short subgroup repeats its first position.
    real: Tensor  # (subgroups, size): False for those repeats
    is_pair: Tensor  # (subgroups, size, size): whether both positions are real
    stay_put: Tensor  # (size, size): the scores of the other pairs, which keep each repeat in its place

    @classmethod
    def of(cls, groups: Groups, size: int, above: int) -> Cut:
        """Only the subgroups of more than `above` positions."""
        ranks = groups.ranks
        group_sizes = groups.sizes[groups.of_position]
        firsts = ((ranks % size == 0) & (group_sizes > ranks + above)).nonzero()
        steps = torch.arange(size, device=ranks.device)
        real = ranks[firsts] + steps < group_sizes[firsts]
        stay_put = torch.eye(size, dtype=torch.float64, device=ranks.device).log()
        return cls(torch.where(real, firsts + steps, firsts), real, real[..., None] & real[:, None], stay_put)


class Subgroups:
    """The sets of positions within which outputs move.

    Attributes:
        small: subgroups whose matchings can be drawn exactly.
        rounds: how many times a sweep shares the inputs out among those.
        large: subgroups in which outputs move along cycles, if any group is too large to be drawn exactly.
    """

    def __init__(self, groups: Groups) -> None:
        size = min(groups.largest, _SUBGROUP_SIZE)
        self.groups = groups
        self.small = Cut.of(groups, size, 1)
        self.rounds = min(2 * ((groups.largest - 1) // size) + 1, _MOST_ROUNDS)
        self.large: Cut | None = None
        size = min(groups.largest, _CYCLE_SIZE)
        while self.large is None and size > _SUBGROUP_SIZE:
            cut = Cut.of(groups, size, _SUBGROUP_SIZE)
            if cut.positions.numel() * size <= _CYCLE_PAIRS:
                self.large = cut
            size //= 2


def rematch(
    model: Reader,
    subgroups: Subgroups,
    params: Parameters,
    matching: Tensor,
    logits: Tensor | None,
    generator: Generator,
) -> Tensor:
    """New matchings (B, N), drawn with the phantoms summed out. `params.factors` and `params.phantom` move with them.

    `logits` (B, N) are logit ρ, the log odds that each input's pair is false, if any can be.
    """
    old = replace(params)
    input_of = invert(matching)
    by_output = replace(params, factors=params.factors.gather(2, input_of[:, None].expand_as(params.factors)))
    output_vectors, input_vectors = pair_vectors(by_output, model.x, model.y, model.missing)
    if logits is not None:
        real_inputs = input_vectors[:, : model.num_inputs]
        log_g, phantoms = _draw_phantoms(output_vectors, real_inputs, params.phantom.gather(1, input_of), generator)
        log_true = logsigmoid(-logits)
        log_false = logsigmoid(logits)
    chains = torch.arange(len(matching), device=matching.device)[:, None, None]

    def score_pairs(inputs: Tensor, outputs: Tensor) -> Tensor:
        """(B, subgroups, size, size), from `inputs` (subgroups, size) and each chain's `outputs`."""
        log_f = input_vectors[:, inputs] @ output_vectors[chains, outputs].mT
        if logits is None:
            return log_f
        as_true = log_true[:, inputs, None] + log_f
        as_false = log_false[:, inputs, None] + log_g[chains, outputs][..., None, :]
        return as_true.logaddexp(as_false)

    moved = matching
    if len(subgroups.small.positions):
        moved = _draw_matchings(subgroups, score_pairs, matching, generator)
    params.factors = by_output.factors.gather(2, moved[:, None].expand_as(params.factors))
    if logits is not None:
        # A pair is false with the odds ρ g / ((1 − ρ) f).
        log_f = vecdot(output_vectors.take_along_dim(moved[..., None], 1), input_vectors)
        false = uniform(logits, generator) < (logits + log_g.gather(1, moved) - log_f).sigmoid()
        params.phantom = torch.where(false, phantoms.gather(1, moved), NO_PHANTOM)

    phantoms_change_gates = logits is not None and params.gated
    if model.unobserved is None and not phantoms_change_gates:
        return moved
    accept = _correct_for_nonempty_columns(model, old, matching, params, moved, generator)
    return torch.where(accept[:, None], moved, matching)


def _draw_phantoms(
    output_vectors: Tensor, input_vectors: Tensor, current: Tensor, generator: Generator
) -> tuple[Tensor, Tensor]:
    """Each output's log g, and the phantom that it would take as a false pair. It now has the phantom `current`.

    A random pool of the M inputs is summed over. One more, j, stands for the rest: the output's phantom, if that is
    among them, or else a uniform draw. Given the pool and those, the sum is exact:

        g = (Σ_{i in pool} f_i + (M − pool size) f_j) / M
    """
    count = input_vectors.shape[1]
    order = torch.randperm(count, generator=generator, device=current.device)
    log_total, drawn = draw_among(output_vectors, input_vectors[:, order[:_POOL]], generator)
    phantoms = order[drawn]
    if count > _POOL:
        chains = torch.arange(len(current), device=current.device)[:, None]
        outsider = order[_POOL + (uniform(log_total, generator) * (count - _POOL)).long()]
        current_is_outside = (current != NO_PHANTOM) & (invert(order)[current] >= _POOL)
        outsider = torch.where(current_is_outside, current, outsider)
        log_rest = vecdot(output_vectors, input_vectors[chains, outsider]) + math.log(count - _POOL)
        phantoms = torch.where(uniform(log_total, generator) < (log_rest - log_total).sigmoid(), outsider, phantoms)
        log_total = log_total.logaddexp(log_rest)
    return log_total - math.log(count), phantoms


def _draw_matchings(
    subgroups: Subgroups,
    score_pairs: Callable[[Tensor, Tensor], Tensor],
    matching: Tensor,
    generator: Generator,
) -> Tensor:
    """Put each group's inputs into its subgroups at random, and draw each subgroup's matching exactly.

    Many outputs make the density so sharp that swaps alone would stay caught in wrong cycles of three. A long wrong
    cycle seldom falls into one small subgroup, so large groups also move along cycles.
    """
    groups = subgroups.groups

    def moved(matching: Tensor, cut: Cut, draw: Callable[[Tensor], Tensor]) -> Tensor:
        inputs = groups.sort_inputs(uniform(cut.stay_put, generator, groups.rows))[cut.positions]
        outputs = matching[:, inputs]
        scores = torch.where(cut.is_pair, score_pairs(inputs, outputs), cut.stay_put)
        drawn = outputs.gather(2, draw(scores))
        matching = matching.clone()
        matching[:, inputs] = torch.where(cut.real, drawn, drawn[..., :1])
        return matching

    if subgroups.large is not None:
        matching = moved(matching, subgroups.large, lambda scores: flip_cycles(scores, _CYCLE_ROUNDS, generator))
    for _ in range(subgroups.rounds):
        matching = moved(matching, subgroups.small, lambda scores: sample_matchings(scores, (), generator))
    return matching


def _correct_for_nonempty_columns(
    model: Reader, old: Parameters, old_matching: Tensor, params: Parameters, matching: Tensor, generator: Generator
) -> Tensor:
    """Draw the factors of wholly missing outputs, which the moves summed out. Gives the chains that keep their moves.

    The moves ignored that each factor must have some row, and that its switches are divided by the chance A_k of
    that. A Metropolis step puts both right. With U_k the chance that some wholly missing output uses factor k, its
    ratio is

        Π_k A_k(old) / A_k(new)  ·  Π_{k that no observed output uses} U_k(new) / U_k(old)
    """
    x = model.inputs_at(params.phantom)
    used = params.usage > 0
    log_odds = params.log_odds(x).expand_as(params.factors)
    old_log_odds = old.log_odds(model.inputs_at(old.phantom)).expand_as(params.factors)
    log_ratio = log_nonempty(old_log_odds, used) - log_nonempty(log_odds, used)
    if model.unobserved is not None:
        unobserved = model.unobserved[matching][:, None]
        was_unobserved = model.unobserved[old_matching][:, None]
        needs_row = used & ~((params.factors != 0) & ~unobserved).any(2)
        log_odds = log_odds.masked_fill(~unobserved, -torch.inf)
        old_log_odds = old_log_odds.masked_fill(~was_unobserved, -torch.inf)
        log_ratio += log_nonempty(log_odds, needs_row) - log_nonempty(old_log_odds, needs_row)

        nonempty = draw_nonempty(log_odds, generator)
        independent = uniform(log_odds, generator) < log_odds.sigmoid()
        on = torch.where(needs_row[..., None], nonempty, independent)
        noise = params.factor_variance.sqrt()[..., None] * bulk_normal(params.factors, generator)
        params.factors = torch.where(unobserved, (params.factor_means(x) + noise) * on, params.factors)
    accept = accepted(log_ratio, generator)
    params.factors = torch.where(accept[:, None, None], params.factors, old.factors)
    params.phantom = torch.where(accept[:, None], params.phantom, old.phantom)
    return accept
