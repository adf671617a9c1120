"""The joint distribution of a row's variables, as a sequence of ranked regressions: each on those before it.

The variables are the inputs that have missing cells, then the columns that travel with the output, and last the output.
A variable's *level* is a place among its V distinct values, or V where it has none. Every density here is a *ratio*:
that of some levels, over the product of their shares among all the rows.

A regression sees the earlier variables through *columns*. Each is a product of three entries of the row's *base*, which
holds functions of single variables: first those that an input gives, and then those that an output gives.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from pyro.distributions import constraints
from torch import Tensor

from pyro_shuffle.distributions.background import WithBackground
from pyro_shuffle.distributions.ranked import Levels, RankedOutputs, Warp, log_mixture


class Step(NamedTuple):
    """What one regression explains. Categories with no order take one for each but the last: is it this one?"""

    levels: Levels  # of the outcome, whose values are codes from 0
    outcome: Tensor  # (V + 1,) that code at each level of the variable; -1 where the step does not apply


class Variable(NamedTuple):
    """Each row has an *entry*: its level, or V + 1 + m if it holds the m-th of the `cells` whose levels are drawn."""

    name: Any
    values: Tensor  # (V,) rising
    marks: Tensor  # a number for each entry: the values, and then larger ones
    entry: Tensor  # (N,)
    cells: Tensor  # their rows
    cuts: Tensor  # (V - 1,) a missing cell's level is the number of these below its normal score
    log_share: Tensor  # (V + 1,) of each level, and 0
    base: Tensor  # (V + 1, W) its part of the base at each level, and zeros
    steps: tuple[Step, ...]
    order: Tensor | None  # the categories in the order of the steps, if there are several steps

    def levels(self, scores: Tensor) -> Tensor:
        """The level of each entry, given the normal scores of the cells."""
        known = torch.arange(len(self.values) + 1, device=scores.device)
        return torch.cat([known, torch.searchsorted(self.cuts.to(scores), scores.clone())])


class Regression(NamedTuple):
    """The warped score is about Normal(mean + spread · columns · coef, sd · exp(columns · noise_coef))."""

    mean: Tensor  # (N,), or one for all the rows
    spread: Tensor
    sd: Tensor
    coef: Tensor  # (D,)
    noise_coef: Tensor  # (D,)
    warp: Warp
    tail: tuple[Tensor, Tensor] | None

    def at(self, step: Step, columns: Tensor) -> RankedOutputs:
        mean = self.mean + self.spread * (columns @ self.coef)
        return RankedOutputs(step.levels, self.warp, mean, self.sd * (columns @ self.noise_coef).exp(), self.tail)


class Source(NamedTuple):
    """What an output is drawn from: an input, its group, or the outputs at large."""

    base: Tensor  # (N, ...) the input's part
    regressions: Sequence[Sequence[Regression]]  # for each variable of the outputs, one for each step


def columns_of(base: Tensor, variables: Sequence[Variable], levels: Sequence[Tensor], factors: Tensor) -> Tensor:
    """(..., N, D), from an input's `base` and the `levels` (..., N) of the first few of the outputs' `variables`."""
    shape = levels[0].shape if levels else base.shape[:-1]
    parts = [variable.base.to(base)[level] for variable, level in zip(variables, levels, strict=False)]
    rest = sum(variable.base.shape[1] for variable in variables[len(levels) :])
    whole = torch.cat([base.expand(*shape, -1), *parts, torch.zeros(*shape, rest).to(base)], -1)
    return whole[..., factors[:, 0]] * whole[..., factors[:, 1]] * whole[..., factors[:, 2]]


def log_ratio(variable: Variable, regressions: Sequence[Regression], level: Tensor, columns: Tensor) -> Tensor:
    total = torch.zeros_like(columns[..., 0])
    for step, regression in zip(variable.steps, regressions, strict=True):
        fn = regression.at(step, columns)
        outcome = step.outcome[level]
        code = outcome.clamp(min=0).to(columns.dtype)
        total = total + torch.where(outcome >= 0, fn.log_prob(code) - fn.log_share(code), 0.0)
    return total


class SequentialOutputs(WithBackground):
    """A distribution on rows of the `variables`' values, in which a missing cell is given by its mark.

    Args:
        variables: those of the outputs.
        levels: for each, the level of every entry.
        factors: (D, 3) the places in the base of each column's factors.
        true: the source of a true pair's output.
        at_large: that of any output at random. None if every output has a partner.
        near: the chance that an output with no partner is like those of its group, and the source of such a one.
        of_inputs: (N,) the log ratio of each input's own variables. It is added to both densities, whatever the output.
    """

    arg_constraints: dict[str, Any] = {}
    support = constraints.real_vector

    def __init__(
        self,
        variables: Sequence[Variable],
        levels: Sequence[Tensor],
        factors: Tensor,
        true: Source,
        at_large: Source | None,
        near: tuple[Tensor, Source] | None,
        of_inputs: Tensor,
    ) -> None:
        self.variables = variables
        self.levels = levels
        self.factors = factors
        self.true = true
        self.at_large = at_large
        self.near = near
        self.of_inputs = of_inputs
        super().__init__(of_inputs.shape, torch.Size([len(variables)]), validate_args=False)

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> SequentialOutputs:
        parts = (self.variables, self.levels, self.factors, self.true, self.at_large, self.near)
        return SequentialOutputs(*parts, self.of_inputs.expand(batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        levels, log_share = self._read(value)
        return self.of_inputs + log_share + self._log_ratio(self.true, levels)

    def background_log_prob(self, value: Tensor) -> Tensor:
        assert self.at_large is not None
        levels, log_share = self._read(value)
        found = self._log_ratio(self.at_large, levels)
        if self.near is not None:
            found = log_mixture(self.near[0], self._log_ratio(self.near[1], levels), found)
        return self.of_inputs + log_share + found

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self._values(self.sample_levels(self.true, sample_shape))

    def sample_background(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        assert self.at_large is not None
        values = self._values(self.sample_levels(self.at_large, sample_shape))
        if self.near is None:
            return values
        is_near = torch.rand_like(values[..., 0]) < self.near[0]
        return torch.where(is_near[..., None], self._values(self.sample_levels(self.near[1], sample_shape)), values)

    def sample_levels(self, source: Source, sample_shape: tuple[int, ...] = ()) -> list[Tensor]:
        """Those of each variable in turn, (..., N)."""
        base = source.base.expand(*sample_shape, *self.batch_shape, -1)
        levels: list[Tensor] = []
        for variable, regressions in zip(self.variables, source.regressions, strict=True):
            columns = columns_of(base, self.variables, levels, self.factors)
            both = zip(variable.steps, regressions, strict=True)
            outcomes = [regression.at(step, columns).sample().long() for step, regression in both]
            if variable.order is not None:
                misses = (1 - torch.stack(outcomes)).cumprod(0).sum(0)
                levels.append(variable.order[misses])
            else:
                levels.append(outcomes[0] if outcomes else torch.zeros_like(columns[..., 0]).long())
        return levels

    def _values(self, levels: list[Tensor]) -> Tensor:
        both = zip(self.variables, levels, strict=True)
        return torch.stack([variable.values.to(self.of_inputs)[level] for variable, level in both], -1)

    def _read(self, value: Tensor) -> tuple[list[Tensor], Tensor]:
        """The level of each variable; and the log share of the cells that are not missing."""
        levels = []
        log_share = torch.zeros_like(value[..., 0])
        for variable, of_entries, cell in zip(self.variables, self.levels, value.unbind(-1), strict=True):
            entry = torch.searchsorted(variable.marks[:-1].to(cell), cell.contiguous())
            levels.append(of_entries[entry])
            log_share = log_share + variable.log_share.to(cell)[entry.clamp(max=len(variable.values))]
        return levels, log_share

    def _log_ratio(self, source: Source, levels: list[Tensor]) -> Tensor:
        columns = columns_of(source.base, self.variables, levels, self.factors)
        parts = zip(self.variables, source.regressions, levels, strict=True)
        return torch.stack([log_ratio(*part, columns) for part in parts]).sum(0)
