"""Completed tables from the completion model's chains: each input's output, and its donor in each uncertain column."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.sequential import SequentialOutputs, Variable
from pyro_shuffle.models.completion import MISSING
from pyro_shuffle.models.completion_design import completion_design
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.program.density import State
from pyro_shuffle.program.points import over_points
from pyro_shuffle.program.target import Target
from pyro_shuffle.tables.predictors import Donors


class Completion(NamedTuple):
    table: np.ndarray  # (N,) a pairing: each input's output, or N for none
    donors: Donors


def drawn_completions(target: Target, states: State, generator: Generator) -> list[Completion]:
    """One for each of the completion model's `states`.

    Each pair that may be false is drawn to be so or not. A false one is left out, but in a linked table its row gets a
    simulated output, with the columns that travel with it.
    """
    rows = target.rows
    completer = _Completer(target, np.random.default_rng(host_seed(generator)))
    scores = states.point[:, target.indices([MISSING])].cpu()
    matchings = states.matching.cpu().numpy()
    if rows.mismatch is None:
        return [completer.of_true_pairs(*state) for state in zip(scores, matchings, strict=True)]

    def judged(point: Tensor, matching: Tensor) -> dict[str, Tensor]:
        run = target.run(point)
        found = {"right": run.pairs.right(matching)}
        if rows.is_linked:
            fn = of_true_pairs(run.fn)
            assert isinstance(fn, SequentialOutputs)
            found["simulated"] = torch.stack(fn.sample_levels(fn.true))
        return found

    found: list[Completion] = []
    for part in over_points(judged, states.point, 4 * len(rows), states.matching):
        are_false = (uniform(part["right"], generator) >= part["right"]).cpu().numpy()
        for place, is_false in enumerate(are_false):
            completion = completer.of_true_pairs(scores[len(found)], matchings[len(found)])
            if rows.is_linked:
                completer.replace(completion, is_false, part["simulated"][place].cpu().numpy())
            else:
                completion.table[is_false] = len(rows)
            found.append(completion)
    return found


def whole_completion(target: Target, point: Tensor, matching: Tensor, generator: Generator) -> Completion:
    """One in which every input's values are plausible. An input with no true partner gets simulated carried columns."""
    rows = target.rows
    completer = _Completer(target, np.random.default_rng(host_seed(generator)))
    completion = completer.of_true_pairs(point[target.indices([MISSING])].cpu(), matching.cpu().numpy())
    run = target.run(point)
    right = run.pairs.right(matching)
    is_alone = ((uniform(right, generator) >= right) | (matching >= rows.num_outputs)).cpu().numpy()
    fn = of_true_pairs(run.fn)
    assert isinstance(fn, SequentialOutputs)
    completer.replace_carried(completion, is_alone, torch.stack(fn.sample_levels(fn.true)).cpu().numpy())
    completion.table[is_alone] = len(rows)
    return completion


def completions_of(fit: Fit, count: int) -> list[Completion]:
    """Of a finished fit. Each has its own draw of the completion model's parameters, while there are enough."""
    linker = fit.linker
    states = linker.estimate.states
    with linker.isolated():
        generator = linker.generator()
        order = uniform(states.point, generator, len(states.point)).argsort()
        chosen = order.repeat(-(-count // len(order)))[:count]
        return drawn_completions(linker.target, State(*(part[chosen] for part in states)), generator)


class _Donors:
    """The rows that hold each level of one variable."""

    def __init__(self, variable: Variable) -> None:
        self.count = len(variable.values)
        self.entry = variable.entry.cpu().numpy()
        self.cells = variable.cells.cpu().numpy()
        self.cuts = variable.cuts.cpu().numpy()
        self._order = np.argsort(self.entry, kind="stable")
        self._sizes = np.bincount(self.entry)[: self.count]
        self._starts = self._sizes.cumsum() - self._sizes

    def any_with(self, levels: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return self._order[self._starts[levels] + random.integers(self._sizes[levels])]

    def of_rows(self, scores: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """(N,) each row's donor, given its cells' `scores`. A filler takes any."""
        donors = np.where(self.entry < self.count, np.arange(len(self.entry)), self._order[0])
        donors[self.cells] = self.any_with(np.searchsorted(self.cuts, scores), random)
        return donors

    def ranks(self, levels: np.ndarray) -> np.ndarray:
        return (self._starts[levels] + self._sizes[levels] / 2) / self._sizes.sum()


class _Completer:
    def __init__(self, target: Target, random: np.random.Generator) -> None:
        rows = target.rows
        assert rows.names.predictors is not None and rows.names.encoding is not None
        design = completion_design(Data.from_rows(rows))
        self._random = random
        self._count = rows.num_inputs
        self._sizes = [len(variable.cells) for variable in design.variables]
        self._inputs = [_Donors(variable) for variable in design.inputs]
        outputs = [_Donors(variable) for variable in design.outputs]
        self._carried = outputs[: len(rows.names.predictors.carried)]
        self._targets = outputs[len(self._carried) :]
        self._names: list[Any] = [variable.name for variable in design.variables]
        self._whole = np.flatnonzero(np.all([one.entry < one.count for one in self._targets], 0))
        self._tree: Any = None

    def of_true_pairs(self, scores: Tensor, matching: np.ndarray) -> Completion:
        donors = {}
        columns = [*self._inputs, *self._carried]
        for name, column, own in zip(self._names, columns, scores.split(self._sizes), strict=False):
            found = column.of_rows(own.numpy(), self._random)
            donors[name] = (found[matching] if column in self._carried else found)[: self._count]
        return Completion(np.where(np.arange(len(matching)) < self._count, matching, len(matching)), donors)

    def replace(self, completion: Completion, is_wrong: np.ndarray, simulated: np.ndarray) -> None:
        """Give the wrong links their `simulated` levels (variables, N). A target that is missing stays so."""
        self.replace_carried(completion, is_wrong, simulated)
        wrong = self._whole[is_wrong[self._whole]]
        completion.table[wrong] = self._nearest(simulated[len(self._carried) :, wrong])

    def replace_carried(self, completion: Completion, is_replaced: np.ndarray, simulated: np.ndarray) -> None:
        inputs = np.flatnonzero(is_replaced[: self._count])
        names = self._names[len(self._inputs) :]
        for name, column, levels in zip(names, self._carried, simulated, strict=False):
            completion.donors[name][inputs] = column.any_with(levels[inputs], self._random)

    def _nearest(self, levels: np.ndarray) -> np.ndarray:
        """Outputs whose targets have the `levels`. Several columns, such as a time and its event, stay together."""
        if len(self._targets) == 1:
            return self._targets[0].any_with(levels[0], self._random)
        if self._tree is None:
            from scipy.spatial import KDTree

            self._tree = KDTree(np.column_stack([one.ranks(one.entry[self._whole]) for one in self._targets]))
        wanted = np.column_stack([one.ranks(own) for one, own in zip(self._targets, levels, strict=True)])
        return self._whole[self._tree.query(wanted)[1]]
