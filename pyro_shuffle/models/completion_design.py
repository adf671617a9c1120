"""The completion model's variables and columns as tensors, built once for each data set."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import Scaling
from pyro_shuffle.distributions.ranked import Levels
from pyro_shuffle.distributions.sequential import Regression, Step, Variable, columns_of
from pyro_shuffle.models.completion_background import fitted_background
from pyro_shuffle.models.completion_rows import entries, raw_features
from pyro_shuffle.models.completion_terms import MOST_FACTORS, STRANGER, Factor, Product, Profile, Term, TermBuilder
from pyro_shuffle.models.linking import LEANING
from pyro_shuffle.models.linking_design import Design, linking_design
from pyro_shuffle.models.linking_terms import Grouping
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.ops.sums import index_add

_ONE = Factor(-1, "one", 0)
_MOST_CONTEXTS = 10  # of the drawn variables
_BINARY_LEANING = 2.0  # such a regression has no warp and no noise
_EACH_EARLIER = 5.0  # variable of the outputs: for its line, its curve, its products and its noise
_DESIGNS: weakref.WeakKeyDictionary[Scaling, CompletionDesign] = weakref.WeakKeyDictionary()


class Equation(NamedTuple):
    """One step's regression. Its design ends `row_terms` and `noise_terms` with zeros, in place of the columns."""

    prefix: str  # of its sites' names
    design: Design
    columns: Tensor  # their places among `CompletionDesign.factors`
    weights: Tensor  # by which they are multiplied
    noise: Tensor  # the places of those that move the noise
    has_strangers: bool  # whether the last of those marks an output with no partner
    is_target: bool


@dataclass(frozen=True, eq=False)
class CompletionDesign:
    """For N rows in G groups. The base begins with the input variables' parts, and goes on with `known`."""

    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    equations: tuple[tuple[Equation, ...], ...]  # for each of the `variables`, one for each step
    shared: Design  # the terms of all that is known of every input
    factors: Tensor  # (D, 3)
    known: Tensor  # (N, ...) the part of each input's base that does not change
    stand_ins: Tensor  # (G, ...) the whole input's part, for the owner of a group's outputs with no partner
    at_large: list[list[Regression]] | None  # for `outputs`, with no input; None if every output has a partner

    @property
    def variables(self) -> tuple[Variable, ...]:
        return self.inputs + self.outputs

    @property
    def has_near_strangers(self) -> bool:
        return self.shared.has_strangers and self.shared.num_groups > 1

    @property
    def leaning(self) -> float:
        """Half the number of sites that the true pairs determine well, roughly.

        The background is fitted beforehand, while true pairs must pay for each such site. That favours high rates of
        false pairs by (1 - rate) to minus this power, so their prior leans the other way.
        """
        own = self.equations[len(self.inputs) :]
        steps = [(earlier, one.design.is_binary) for earlier, equations in enumerate(own) for one in equations]
        return max(
            sum((_BINARY_LEANING if is_binary else LEANING) + _EACH_EARLIER * earlier for earlier, is_binary in steps),
            LEANING,
        )


def completion_design(data: Data) -> CompletionDesign:
    """The design of rows that `completion_rows` made, of which `data` may be a view."""
    scaling = data.rows.scaling
    if scaling not in _DESIGNS:
        _DESIGNS[scaling] = _Builder(data.rows).build()
    return _DESIGNS[scaling]


class _Builder:
    def __init__(self, rows: Rows) -> None:
        names = rows.names
        y = rows.scaling.fitted_y
        assert names.encoding is not None and names.predictors is not None and y is not None
        self._rows = rows
        self._y = y
        carried = names.predictors.carried
        formula = names.design
        features = [both for name, both in raw_features(rows).items() if name not in carried]
        features.sort(key=lambda both: np.isnan(both[1]).sum())
        profiles = [Profile.of(column.name, cells, column.levels is not None, formula) for column, cells in features]
        self._known = [profile for profile in profiles if (profile.level < len(profile.values)).all()]
        incomplete = profiles[len(self._known) :]

        self._first_output = len(incomplete)
        self._first_target = len(incomplete) + len(carried)
        self._cells = [cells for _, cells in features[len(self._known) :]]
        self._cells += list(y[: rows.num_outputs].double().cpu().numpy().T)
        self._names = [profile.name for profile in incomplete] + [column.name for column in names.encoding.targets]
        self._profiles = incomplete
        for place, column in enumerate(names.encoding.targets, self._first_output):
            name = column.name if place < self._first_target else None  # a formula's terms never mean a target
            is_category = column.levels is not None and not column.ordered
            self._profiles.append(Profile.of(name, self._cells[place], is_category, None if name is None else formula))
        self._drawn = len(self._profiles)
        self._profiles += self._known
        self._terms = TermBuilder(self._profiles, self._drawn, formula)
        self._shared = self._shared_design()

    def build(self) -> CompletionDesign:
        is_near = self._shared.has_strangers and self._shared.num_groups > 1
        terms = [self._terms.terms(place, place >= self._first_target) for place in range(self._drawn)]
        noise = [self._terms.noise(place) for place in range(self._drawn)]
        for place in range(self._first_output, self._drawn if is_near else 0):
            # Without its input, an output's own columns say more of each other, and leave more noise.
            lines = self._terms.factors(range(self._first_output, place), "line")
            terms[place] += [Term("strangers", [(STRANGER, line) for line in lines], 0.3)][: len(lines)]
            noise[place].append((STRANGER,))
        used = [product for own in terms for term in own for product in term.products]
        products = list(dict.fromkeys([(_ONE,), *used, *(product for own in noise for product in own)]))
        base = sorted({_ONE, *(factor for product in products for factor in product)}, key=self._place_in_base)
        factors = [[base.index(one) for one in (*product, _ONE, _ONE)[:MOST_FACTORS]] for product in products]

        typical = np.column_stack([self._typical(factor) for factor in base])
        of_columns = typical[:, factors].prod(2)
        variables = [self._variable(place, base) for place in range(self._drawn)]
        prefixes = _prefixes(self._names, variables)
        equations = []
        for place, variable in enumerate(variables):
            first = self._equation(place, terms[place], noise[place], products, of_columns)
            own = zip(prefixes[place], variable.steps, strict=True)
            equations.append(tuple(_for_step(first, prefix, step) for prefix, step in own))

        of_inputs = [factor for factor in base if not self._is_output(factor)]
        known = [self._by_row(factor) for factor in of_inputs if not 0 <= factor.variable < self._first_output]
        stand_ins = typical[:, : len(of_inputs)] + np.array([factor == STRANGER for factor in of_inputs])
        design = CompletionDesign(
            inputs=tuple(variables[: self._first_output]),
            outputs=tuple(variables[self._first_output :]),
            equations=tuple(equations),
            shared=self._shared,
            factors=self._tensor(np.array(factors)),
            known=self._tensor(np.pad(np.column_stack(known), ((0, len(self._y) - len(known[0])), (0, 0)), "edge")),
            stand_ins=self._tensor(stand_ins),
            at_large=None,
        )
        return replace(design, at_large=self._at_large(design, products)) if self._shared.has_strangers else design

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), device=self._y.device)

    def _shared_design(self) -> Design:
        """The linking model's own terms. Paired rows are one group, and an offset is left to its raw columns."""
        rows = self._rows
        scaling = rows.scaling
        lines = np.column_stack([np.empty((rows.num_inputs, 0)), *(one.by_row("line") for one in self._known)])
        offset = None if rows.names.design is None else rows.names.design.offset_extra
        groups = scaling.fitted_groups
        if groups.largest == 1 and scaling.mismatch is None:
            zeros = torch.zeros_like(groups.of_input)
            groups = Groups.build(zeros, zeros, groups.inputs)
        scaling = replace(
            scaling,
            fitted_x=self._tensor(lines if lines.size else np.zeros((rows.num_inputs, 1))),
            fitted_y=self._y[:, -1],
            fitted_extras={name: value for name, value in scaling.fitted_extras.items() if name != offset},
            fitted_groups=groups,
        )
        design = linking_design(Data.from_rows(replace(rows, scaling=scaling)))
        return replace(design, has_strangers=scaling.mismatch is not None or rows.num_inputs < len(self._y))

    def _is_output(self, factor: Factor) -> bool:
        return self._first_output <= factor.variable < self._drawn

    def _place_in_base(self, factor: Factor) -> tuple[int, Factor]:
        return 2 if self._is_output(factor) else int(not 0 <= factor.variable < self._drawn), factor

    def _by_row(self, factor: Factor) -> np.ndarray:
        if factor.variable < 0:
            return np.full(self._rows.num_inputs, float(factor == _ONE))
        return self._profiles[factor.variable].by_row(factor.part)[:, factor.column]

    def _groups(self, is_output: bool) -> np.ndarray:
        """The group of each real row of one side."""
        codes = self._shared.group.cpu().numpy()
        if not is_output:
            return codes[: self._rows.num_inputs]
        holders = self._rows.scaling.fitted_groups.any_matching.argsort().cpu().numpy()
        return codes[holders][: self._rows.num_outputs]

    def _typical(self, factor: Factor) -> np.ndarray:
        """(G,) what a new row of each group is expected to have."""
        count = self._shared.num_groups
        if factor.variable < 0:
            return np.full(count, float(factor == _ONE))
        profile = self._profiles[factor.variable]
        seen = profile.level < len(profile.values)
        grouping = Grouping(self._groups(self._is_output(factor))[seen], count)
        return grouping.expected(self._by_row(factor)[seen, None])[:, 0]

    def _variable(self, place: int, base: Sequence[Factor]) -> Variable:
        from scipy.special import ndtri  # slow to import

        profile = self._profiles[place]
        count = len(profile.values)
        entry, marks = entries(self._cells[place], len(self._y), is_drawn=place < self._drawn - 1)
        own = [profile.parts[factor.part][:, factor.column] for factor in base if factor.variable == place]
        order = None
        outcomes = [np.arange(count)][: count - 1]
        if profile.is_category and count > 2:
            order = np.argsort(-profile.shares, kind="stable")
            turn = order.argsort()
            outcomes = [np.where(turn < step, -1, turn == step) for step in range(count - 1)]

        groups = self._tensor(self._groups(place >= self._first_output))
        steps = []
        for outcome in (np.append(one, -1) for one in outcomes):
            by_row = outcome[profile.level]
            steps.append(
                Step(Levels.of(self._tensor(np.where(by_row < 0, np.nan, by_row)), groups), self._tensor(outcome))
            )
        return Variable(
            name=self._names[place],
            values=self._tensor(profile.values),
            marks=self._tensor(marks),
            entry=self._tensor(entry),
            cells=self._tensor(np.flatnonzero(entry > count)),
            cuts=self._tensor(ndtri(profile.shares.cumsum()[:-1])),
            log_share=self._tensor(np.append(np.log(profile.shares), 0.0)),
            base=self._tensor(np.pad(np.column_stack([np.empty((count, 0)), *own]), ((0, 1), (0, 0)))),
            steps=tuple(steps),
            order=None if order is None else self._tensor(order),
        )

    def _equation(
        self, place: int, terms: list[Term], noise: list[Product], products: list[Product], typical: np.ndarray
    ) -> Equation:
        """With no prefix, and with the target's levels. `typical` (G, D) holds the groups' expected columns."""
        shared = self._shared
        columns = np.array([products.index(product) for term in terms for product in term.products], int)
        of_term = np.repeat(np.arange(len(terms)), [len(term.products) for term in terms])
        weights = np.array([self._terms.weight(term) for term in terms])[of_term]
        width = shared.row_terms.shape[1]

        lines = self._terms.factors(range(place)[::-1], "tame", 2)[:_MOST_CONTEXTS]
        context = np.column_stack([typical[:, :0], *map(self._typical, lines)])
        context = context[:, context.any(0)]
        context *= min(np.sqrt(3 / max(shared.context.shape[1] + context.shape[1], 1)), 1.0)

        def joined(old: Tensor, new: np.ndarray) -> Tensor:
            return torch.cat([old, self._tensor(new).to(old)], -1)

        design = replace(
            shared,
            row_terms=joined(shared.row_terms, np.zeros((len(self._y), len(columns)))),
            typical_terms=joined(shared.typical_terms, typical[:, columns] * weights),
            context=joined(shared.context, context),
            noise_terms=joined(shared.noise_terms, np.zeros((len(self._y), len(noise)))),
            term=torch.cat([joined(shared.term[:width], len(shared.term_names) + of_term), shared.term[width:]]),
            term_names=(*shared.term_names, *(term.name for term in terms)),
            term_sizes=joined(shared.term_sizes, np.array([term.expected_size for term in terms])),
        )
        noisy = self._tensor(np.array([products.index(product) for product in noise], int))
        is_target = place == self._drawn - 1
        return Equation(
            "", design, self._tensor(columns), self._tensor(weights), noisy, (STRANGER,) in noise, is_target
        )

    def _at_large(self, design: CompletionDesign, products: list[Product]) -> list[list[Regression]]:
        """Each variable's regressions on the earlier ones of the outputs alone, from all the outputs."""
        is_own = self._tensor(np.array([all(map(self._is_output, product)) for product in products]))
        levels = [variable.entry.clamp(max=len(variable.values)) for variable in design.outputs]
        base = design.stand_ins[:1].expand(len(self._y), -1)
        columns = columns_of(base, design.outputs, levels, design.factors)
        found = []
        for variable, level, equations in zip(
            design.outputs, levels, design.equations[len(design.inputs) :], strict=True
        ):
            own = []
            for step, equation in zip(variable.steps, equations, strict=True):
                width = design.shared.row_terms.shape[1]
                sizes = equation.design.term_sizes[equation.design.term[width : width + len(equation.columns)]]
                spreads = index_add(torch.zeros_like(columns[0]), 0, equation.columns, sizes * equation.weights)
                is_noisy = torch.zeros_like(is_own).index_fill(0, equation.noise, True)
                own.append(fitted_background(step, level, columns, spreads * is_own, is_noisy & is_own))
            found.append(own)
        return found


def _for_step(equation: Equation, prefix: str, step: Step) -> Equation:
    return equation._replace(prefix=prefix, design=replace(equation.design, levels=step.levels))


def _prefixes(names: Iterable[object], variables: Sequence[Variable]) -> list[list[str]]:
    """Such as "age.", or "region.1." and "region.2." for categories."""
    taken: set[str] = set()
    found = []
    for name, variable in zip(names, variables, strict=True):
        count = len(variable.steps)
        own = [f"{name}."] if count == 1 else [f"{name}.{step + 1}." for step in range(count)]
        while taken.intersection(own):
            own = [f"_{prefix}" for prefix in own]
        taken.update(own)
        found.append(own)
    return found
