"""Small sets of likely matchings.

A set is an (M, N) table whose rows are matchings, with the best first. A group that has fewer than M
candidates holds ABSENT in its spare rows. Matchings that differ only among tied rows count as one.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pyro_shuffle.ops.assignment import best_matching
from pyro_shuffle.ops.groups import MAX_TABLE, Groups, invert

ABSENT = -1
_CHUNK = 4_000_000  # neighbours scored at a time


def adjacent_swaps(groups: Groups, order: Tensor, size: int, costs: Tensor | None = None) -> Tensor:
    """The matching that pairs `order` (the input at each position) with the sorted outputs, and its swaps.

    A swap exchanges neighbours that differ in value. `costs[p]` ranks the swap of positions p and p + 1,
    and each group keeps its `size - 1` cheapest.
    """
    groups.check_table(size)
    rows = groups.rows
    outputs = groups.outputs
    group = groups.of_position
    positions = torch.arange(rows, device=order.device)
    values = groups.ties[outputs]
    allowed = (group == group.roll(-1)) & (values != values.roll(-1)) & (positions < rows - 1)
    keys = torch.where(allowed, 0.0 if costs is None else costs.nan_to_num(), torch.inf)
    by_cost = groups.sort_inputs(keys[invert(groups.inputs)])
    slot = 1 + groups.ranks[invert(by_cost)][groups.inputs]
    slot = torch.where(allowed, slot, size)

    slots = torch.arange(size, device=order.device)[:, None]
    table = torch.where(slots == slot, outputs.roll(-1), outputs)
    table = torch.where(slots == slot.roll(1), outputs.roll(1), table)
    table = torch.where(slots <= groups.sum(allowed[invert(groups.inputs)].long())[group], table, ABSENT)
    return groups.pair(order, table)


def adjacent_gains(groups: Groups, order: Tensor, score: Callable[[Tensor], Tensor]) -> Tensor:
    """The gain in `score` from swapping each position with the next. It means nothing at a group's last one."""
    shifted = torch.stack([groups.outputs, groups.outputs.roll(-1), groups.outputs.roll(1)])
    own, later, earlier = score(groups.pair(order, shifted))[:, order]
    return later - own + (earlier - own).roll(-1)


def search(logits: Tensor, input_ties: Tensor, output_ties: Tensor, size: int) -> Tensor:
    """(g, size, K): the best assignment for `logits` (g, K, K), then the best matchings found by swaps.

    Up to K candidates come from single swaps of the best. A larger set is grown by swapping its members
    until it stops improving. The ties, (g, K), are codes below K that interchangeable rows share.
    """
    count, width = logits.shape[:2]
    neighbours = (size if size > width else 1) * width * width
    if neighbours > MAX_TABLE // 8:
        raise ValueError(
            f"Searching for {size:,} candidates in a group of {width:,} rows is too large. Ask for fewer, or "
            "use the default ps.SSEM(), which keeps its matchings alive by swaps."
        )
    # A matching's fingerprint is the sum of its pairs' codes, which tied rows share.
    generator = torch.Generator(logits.device).manual_seed(0)
    codes = torch.randint(2**48, (width, width), generator=generator, device=logits.device)
    codes = codes[input_ties[:, :, None], output_ties[:, None, :]]
    step = max(1, _CHUNK // neighbours)
    return torch.cat([_grow(logits[i : i + step], codes[i : i + step], size) for i in range(0, count, step)])


def _grow(logits: Tensor, codes: Tensor, size: int) -> Tensor:
    width = logits.shape[-1]
    pool = best_matching(logits)[:, None]
    alive = torch.ones_like(pool[..., 0], dtype=torch.bool)
    first, second = torch.triu_indices(width, width, 1, device=logits.device)
    first, second = (torch.cat([end.new_zeros(1), end]) for end in (first, second))  # (0, 0) is no swap
    group = torch.arange(len(logits), device=logits.device)[:, None, None]
    steps = torch.arange(width, device=logits.device)

    def totals(values: Tensor) -> Tensor:
        own = values[group, steps, pool]
        crossed = values[group, first, pool[..., second]] + values[group, second, pool[..., first]]
        return own.sum(-1, keepdim=True) + (crossed - (own[..., first] + own[..., second]))

    best = None
    for _ in range(size if size > width else 1):
        scores = totals(logits).masked_fill(~alive[..., None], -torch.inf).flatten(1)
        by_score = scores.argsort(dim=1, descending=True, stable=True)
        prints, order = totals(codes).flatten(1).gather(1, by_score).sort(dim=1, stable=True)
        order = by_score.gather(1, order)
        repeats = torch.zeros_like(scores, dtype=torch.bool)
        repeats.scatter_(1, order[:, 1:], prints[:, 1:] == prints[:, :-1])
        scores, kept = scores.masked_fill(repeats, -torch.inf).sort(dim=1, descending=True, stable=True)
        scores = scores[:, :size]
        kept = kept[:, :size]
        a, b = (end[kept % len(first)][..., None] for end in (first, second))
        parents = pool[group[..., 0], kept // len(first)]
        pool = parents.scatter(-1, a, parents.gather(-1, b)).scatter(-1, b, parents.gather(-1, a))
        alive = scores > -torch.inf
        if best is not None and best.shape == scores.shape and torch.allclose(best, scores, 1e-12, 1e-9):
            break
        best = scores
    pool = pool.masked_fill(~alive[..., None], ABSENT)
    return torch.nn.functional.pad(pool, (0, 0, 0, size - pool.shape[1]), value=ABSENT)


def drop_repeats(groups: Groups, table: Tensor, values: Tensor | None = None) -> Tensor:
    """Mark as absent each candidate that an earlier row of `table` already holds for its group.

    Candidates are compared by `values`, which is shaped like `table`, or else by their outputs.
    """
    values = torch.where(table == ABSENT, ABSENT, table if values is None else values)
    table = table.clone()
    for row in range(1, len(table)):
        repeated = (groups.sum((values[:row] != values[row]).long()) == 0).any(0)
        table[row] = table[row].masked_fill(repeated[groups.of_input], ABSENT)
    return table


def log_share(groups: Groups, table: Tensor, real: Tensor, dtype: torch.dtype) -> Tensor:
    """(..., G): the log of how many matchings each candidate stands for, over the most that one could.

    Permuting tied outputs, or the inputs that are not `real`, changes nothing. But the two kinds of move
    coincide where c such inputs hold equal outputs, which leaves c! times fewer distinct matchings.
    """
    values = groups.ties[table]
    filler = (~real & (table != ABSENT)).to(dtype)
    counts = torch.zeros_like(filler).scatter_add(-1, values, filler).gather(-1, values).clamp(min=1)
    return -groups.sum(filler * (counts + 1).lgamma() / counts)
