"""Reads the completion model's priors and data into its compiled sampler, and carries points to and fro."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.distributions.sequential import Regression
from pyro_shuffle.infer.mcmc.kernels.base import is_normal
from pyro_shuffle.infer.mcmc.kernels.linking_reader import Reader, Unsuited, read_effects, read_inputs
from pyro_shuffle.models import mismatch
from pyro_shuffle.models.completion import MISSING
from pyro_shuffle.models.completion_design import CompletionDesign
from pyro_shuffle.ops.linking.arrays import Outputs
from pyro_shuffle.ops.linking.completion import CompletionSampler, CompletionValues
from pyro_shuffle.ops.linking.completion_moves import Cells, Sides
from pyro_shuffle.ops.linking.completion_step import StepSampler
from pyro_shuffle.ops.linking.records import Layout, Regressions, set_warp
from pyro_shuffle.ops.linking.sweep import Sampler
from pyro_shuffle.program.target import Run, Target


class CompletionReader:
    """As `Reader`. A vector is each step's, then that of the false pairs, and last the missing cells' scores."""

    def __init__(self, target: Target, design: CompletionDesign, run: Run) -> None:
        self._target = target
        self._design = design
        self._equations = [equation for own in design.equations for equation in own]
        shared = design.shared
        self._no_terms = replace(
            shared, term=shared.term[:0], term_names=(), context=shared.context[:, :0], effects=(), leans=()
        )
        if MISSING in target.sites and not _is_standard(run, MISSING):
            raise Unsuited

        def entries(prefix: str) -> np.ndarray:
            own = [name for name in target.sites if name.startswith(prefix) and "." not in name[len(prefix) :]]
            return target.indices(own).numpy()

        self._entries = [entries(equation.prefix) for equation in self._equations]
        self._entries += [target.indices(mismatch.SITES).numpy(), target.indices([MISSING]).numpy()]
        both = zip(self._equations, self._entries, strict=False)
        self.readers = [Reader(target, equation.design, run, equation.prefix, own) for equation, own in both]
        self.readers.append(Reader(target, self._no_terms, run, "", self._entries[-2]))
        self._order = np.argsort(np.concatenate(self._entries))
        if len(self._order) != sum(target.sizes):
            raise Unsuited
        self._splits = np.cumsum([reader.size for reader in self.readers])
        self._each_its_own = np.arange(len(target.rows))

    def vectors(self, points: Tensor) -> np.ndarray:
        parts = [reader.vectors(points[:, own]) for reader, own in zip(self.readers, self._entries, strict=False)]
        return np.hstack([*parts, points[:, self._entries[-1]].numpy()])

    def points(self, vectors: np.ndarray) -> Tensor:
        *parts, scores = np.split(vectors, self._splits, 1)
        found = [reader.points(part) for reader, part in zip(self.readers, parts, strict=True)]
        return torch.cat([*found, torch.from_numpy(scores).to(found[0])], 1)[:, self._order]

    def values(self, vector: np.ndarray, holder: np.ndarray) -> CompletionValues:
        *parts, scores = np.split(vector, self._splits)
        found = [reader.values(part, self._each_its_own) for reader, part in zip(self.readers, parts, strict=True)]
        return CompletionValues(found[:-1], found[-1], scores, holder)

    def log_prior(self, vector: np.ndarray) -> float:
        *parts, scores = np.split(vector, self._splits)
        total = sum(reader.log_prior(part) for reader, part in zip(self.readers, parts, strict=True))
        return float(total - scores @ scores / 2)

    def sampler(self) -> CompletionSampler:
        target = self._target
        design = self._design
        count = len(target.rows)
        blank = Outputs(np.arange(count + 1), np.zeros(count, bool), np.zeros(count), np.zeros(count))
        steps = []
        for equation, reader in zip(self._equations, self.readers, strict=False):
            inputs = read_inputs(target, equation.design, reader.priors)
            inputs = replace(inputs, real=np.ones(count, bool), doubtful=np.zeros(count, bool))
            sampler = Sampler(inputs, blank, reader.priors, read_effects(equation.design))
            steps.append(
                StepSampler(sampler, *(part.numpy() for part in (equation.columns, equation.weights, equation.noise)))
            )
        priors = self.readers[-1].priors
        links = read_inputs(target, self._no_terms, priors)

        levels = np.column_stack([one.entry.clamp(max=len(one.values)).numpy() for one in design.variables])
        groups = target.rows.groups
        outputs = groups.outputs[(groups.sizes > 1)[groups.of_position]].numpy()
        sets = groups.of_output.numpy()[outputs]
        orders = np.stack([outputs[np.lexsort((own, sets))] for own in levels[outputs, len(design.inputs) :].T])
        starts = np.cumsum([0, *groups.sizes[groups.sizes > 1].tolist()])
        sides = Sides.converted(links.group, links.real, links.known_group, orders, starts)
        layout = _layout(design)
        at_large = None if design.at_large is None else _fixed(layout, [one for own in design.at_large for one in own])
        return CompletionSampler(layout, sides, levels, _cells(design), steps, Sampler(links, blank, priors), at_large)

    def log_shares(self) -> np.ndarray:
        """By output: the log of what the sampler's ratios leave out of its likelihood."""
        parts = [one.log_share[one.entry.clamp(max=len(one.values))] for one in self._design.outputs]
        return torch.stack(parts).sum(0).numpy()


def _is_standard(run: Run, name: str) -> bool:
    """Whether a site is standard Normal, and its own coordinate."""
    fn = run.fns[name]
    ones = torch.ones_like(run.values[name])
    return is_normal(fn) and bool(((fn.mean == 0) & (fn.stddev == 1) & (run.inverses[name](ones) == 1)).all())


def _cells(design: CompletionDesign) -> list[Cells]:
    found = []
    start = 0
    for place, variable in enumerate(design.variables):
        if count := len(variable.cells):
            found.append(Cells(place, variable.cells.numpy(), slice(start, start + count), variable.cuts.numpy()))
            start += count
    return found


def _layout(design: CompletionDesign) -> Layout:
    from scipy.special import ndtr  # slow to import

    owners = len(design.known) + len(design.stand_ins)
    filled_by = [place for place, one in enumerate(design.variables) for _ in range(one.base.shape[1])]
    tables = [column for variable in design.variables for column in variable.base.numpy().T]
    starts = np.cumsum([0, *map(len, tables)])[:-1]
    first_known = design.stand_ins.shape[1] - design.known.shape[1]
    of_known = np.full(design.known.shape[1], first_known)
    base = np.zeros((owners, len(filled_by) + len(of_known)))
    base[: len(design.known), first_known : design.stand_ins.shape[1]] = design.known.numpy()
    base[len(design.known) :, : design.stand_ins.shape[1]] = design.stand_ins.numpy()

    steps = [(place, step) for place, variable in enumerate(design.variables) for step in variable.steps]
    seen = np.concatenate([step.outcome.numpy() >= 0 for _, step in steps])
    lower = np.concatenate([step.levels.lower[step.outcome].numpy() for _, step in steps]) * seen
    upper = np.concatenate([step.levels.upper[step.outcome].numpy() for _, step in steps]) * seen
    return Layout.converted(
        base=base,
        tables=np.concatenate([np.zeros(0), *tables]),
        table_starts=np.insert(starts, of_known, 0),
        filled_by=np.insert(filled_by, of_known, -1),
        factors=design.factors.numpy(),
        num_inputs=len(design.inputs),
        variable=np.array([place for place, _ in steps]),
        first_entry=np.cumsum([0, *(len(step.outcome) for _, step in steps)]),
        seen=seen,
        lower=lower,
        upper=upper,
        at_large=np.where(lower < upper, ndtr(upper) - ndtr(lower), np.exp(-(lower**2) / 2)),
    )


def _fixed(layout: Layout, given: list[Regression]) -> Regressions:
    """With the last steps as `given`, the same for every owner."""
    regressions = Regressions.empty(layout)
    for step, one in enumerate(given, len(layout.variable) - len(given)):
        regressions.mean[step] = float(one.mean)
        regressions.spread[step] = float(one.spread)
        regressions.inverse_sd[step] = 1 / float(one.sd)
        regressions.coef[step] = one.coef.numpy()
        regressions.noise_coef[step] = one.noise_coef.numpy()
        regressions.tail[step] = (0.0, 1.0) if one.tail is None else [float(part) for part in one.tail]
        set_warp(layout, regressions, step, torch.stack(list(one.warp)).double().numpy())
    return regressions
