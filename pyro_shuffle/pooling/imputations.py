"""Pairings for multiple imputation, from any fit. In a linked table, every wrong link gets another output."""

from __future__ import annotations

import torch
from pyro.distributions import constraints
from torch import Generator, Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.mismatch import Mismatched, of_true_pairs
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.infer.estimate import Chains
from pyro_shuffle.ops.noise import gumbel, uniform
from pyro_shuffle.pooling.pairings import deals_wrong_links, drawn_pairings
from pyro_shuffle.pooling.wrong_links import SIMULATIONS, Dealer
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.linkages import draw_linkages
from pyro_shuffle.posterior.matches import observed_rows
from pyro_shuffle.posterior.owners import draw_owners
from pyro_shuffle.program.target import Target

_DONORS = 2000  # outputs among which one is picked for an input whose own is not in the table
_AT_ONCE = 256  # inputs for which they are scored


def imputed_pairings(fit: Fit, count: int) -> Tensor:
    """(count, N): each input's output, or N for none. Each pairing has its own draw of the parameters."""
    fit = fit.linker
    rows = fit.rows
    estimate = fit.estimate
    if rows.is_paired:
        return rows.groups.any_matching.expand(count, -1)
    with fit.isolated():
        generator = fit.generator()
        if rows.candidates is not None and isinstance(estimate, Chains) and deals_wrong_links(estimate):
            return _as_in_the_second_stage(estimate, count, generator)
        if not rows.is_linked:
            return _by_input(draw_linkages(fit.target, fit.engine, estimate.states, count, fit.is_mode, generator))
        if isinstance(estimate, Chains) and deals_wrong_links(estimate):
            return _with_any_equal_donor(rows, _as_in_the_second_stage(estimate, count, generator), generator)
        points = estimate.states.point
        order = uniform(points, generator, len(points)).argsort()
        points = points[order.repeat(-(-count // len(order)))[:count]]
        if _can_deal(fit.target, points[0]):
            tables = torch.stack([_dealt(fit.target, point, generator) for point in points])
            return _with_any_equal_donor(rows, tables, generator)
        tables = _by_input(draw_owners(fit.target, fit.engine, points, generator))
        return torch.stack([_with_donors(fit, *parts, generator) for parts in zip(points, tables, strict=True)])


def _by_input(holders: Tensor) -> Tensor:
    """From each output's input to each input's output. Any number outside the rows stands for none."""
    count = holders.shape[1]
    outputs = torch.arange(count, device=holders.device).expand_as(holders)
    tables = holders.new_full((len(holders), count + 1), count)
    return tables.scatter(1, holders % (count + 1), outputs)[:, :count]


def _as_in_the_second_stage(linking: Chains, count: int, generator: Generator) -> Tensor:
    found: list[Tensor] = []
    while len(found) < count:  # if the chains kept too few states, each serves again with new wrong links
        each = -(-(count - len(found)) // len(linking.points))
        found += drawn_pairings(linking, each, generator).tables.flatten(0, 1)
    return torch.stack(found[:count])


def _can_deal(target: Target, point: Tensor) -> bool:
    """Whether each output is one number, which the model can simulate, and which any input could have."""
    fn = target.run(point).fn
    if not isinstance(fn, Mismatched) or target.rows.scaling.y.mean.numel() > 1:
        return False
    if constraints.is_dependent(type(cells(fn.fn)).support):
        return False
    try:
        fn.fn.sample()
    except NotImplementedError:
        return False
    return True


def _dealt(target: Target, point: Tensor, generator: Generator) -> Tensor:
    rows = target.rows
    assert rows.y is not None
    links = rows.groups.any_matching
    run = target.run(point)
    right = run.pairs.right(links)
    simulated = of_true_pairs(run.fn).sample(torch.Size([SIMULATIONS])).reshape(SIMULATIONS, len(rows))
    return Dealer(rows.y.flatten()).deal(links, uniform(right, generator) >= right, simulated, generator)


def _with_any_equal_donor(rows: Rows, tables: Tensor, generator: Generator) -> Tensor:
    """A borrowed output gives way to any of equal value, or else one row's other columns would stand for them all."""
    assert rows.y is not None
    values = rows.y.reshape(len(rows), -1).nan_to_num(torch.inf)
    _, codes, sizes = values.unique(dim=0, return_inverse=True, return_counts=True)
    own = codes[tables]
    places = (sizes.cumsum(0) - sizes)[own] + (uniform(values.double(), generator, *tables.shape) * sizes[own]).long()
    uses = torch.zeros_like(tables).scatter_add(1, tables, torch.ones_like(tables)).gather(1, tables)
    return torch.where((uses > 1) & (tables != rows.groups.any_matching), codes.argsort()[places], tables)


def _with_donors(fit: Fit, point: Tensor, table: Tensor, generator: Generator) -> Tensor:
    """`table`, in which each input with no output borrows one, with a chance in proportion to f(y | x) / f(y)."""
    rows = fit.rows
    links = rows.groups.any_matching
    observed = torch.as_tensor(observed_rows(rows), device=table.device)
    table = torch.where(observed[links], table, links)  # a missing output stays where it is
    lacking = (table == len(rows)).nonzero()[:, 0]
    if not len(lacking):
        return table
    shuffled = uniform(point, generator, len(rows)).argsort()
    donors = shuffled[observed[shuffled]][:_DONORS]
    owner_scores = fit.engine.owner_scores(fit.target)

    def scores(inputs: Tensor) -> Tensor:
        return owner_scores(point, inputs, donors[:, None].expand(-1, len(inputs)), generator)

    at_large = scores(shuffled[-_AT_ONCE:]).logsumexp(1, keepdim=True)
    for inputs in lacking.split(_AT_ONCE):
        logs = (scores(inputs) - at_large).nan_to_num(-torch.inf, neginf=-torch.inf)
        table[inputs] = donors[(logs + gumbel(logs, generator)).argmax(0)]
    return table
