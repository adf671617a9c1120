"""The step before a sweep, which turns the outputs into Normal ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from pyro_shuffle.compat import without_autograd
from pyro_shuffle.distributions.mixed import CATEGORIES, COUNTS, LOG_RATES
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ncfr.likelihoods import newton, noise_sites, pairs, working
from pyro_shuffle.ncfr.likelihoods.cells import Block, Cells, predictors, rows_at
from pyro_shuffle.ncfr.likelihoods.cutpoints import move_cutpoints
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.noise import bulk_normal
from pyro_shuffle.program.density import State

_WALKED = {"student_t": "df", "poisson": "sigma", "negative_binomial": "dispersion"}
_MOST_SWAPS = 3  # rounds in a sweep


class Working(NamedTuple):
    """What the step hands to the sweep."""

    model: Reader  # whose `y` holds the working outputs
    cells: Cells

    @property
    def matching(self) -> Tensor:
        return self.cells.matching


class Likelihoods:
    """The updates that know the outputs' own likelihoods.

    Attributes:
        sites: those that only these update.
        y: (N, q): the outputs, with any allowed value in a missing cell.
    """

    def __init__(self, model: Reader) -> None:
        outputs = model.target.rows.outputs
        assert model.columns is not None and outputs is not None
        self._model = model
        self._columns = model.columns
        self._seen = outputs.observed
        self.y = outputs.values.double()
        self.sites = tuple(name for name in model.target.sites if name in (*model.noise_sites, LOG_RATES))

    def _cells(self, state: State, params: Parameters) -> Cells:
        model = self._model
        columns = self._columns
        sites = model.points.read_noise_sites(model.points.shared(state.point))
        cells = Cells(model, columns, params, state.matching, sites, [])
        for (name, places), eta in zip(columns.places.items(), cells.predictors(cells.x), strict=True):
            y = rows_at(columns.coded(name, self.y), state.matching)
            seen = None if self._seen is None else rows_at(columns.part(name, self._seen), state.matching)
            block = Block(name, places, cells.noise(name, sites), y, seen, eta)
            if name in COUNTS:
                log_rates = model.points.read_log_rates(state.point).index_select(2, columns.entries(COUNTS, name))
                block.offsets = block.masked(log_rates - eta)
            cells.blocks.append(block)
        return cells

    def before_sweep(
        self, state: State, params: Parameters, slots: Sequence[int], logits: Tensor | None, generator: Generator
    ) -> Working:
        """It changes `params`, and leaves the deviations of the working outputs in their `sigma`.

        Args:
            slots: those of `params`, in random order.
            logits: the log odds that each input's pair is false, if any can be.
        """
        model = self._model
        cells = self._cells(state, params)
        is_used = params.usage.any(0).tolist()
        slots = [slot for slot in slots if is_used[slot]]
        with without_autograd():
            for block in cells.blocks:
                self._update_own_sites(cells, block, generator)
            if any(block.likelihood in _WALKED for block in cells.blocks):  # probit latents hardly hold factors back
                newton.move_factors(cells, slots, generator)
            newton.move_weights(cells, slots, generator)
            if model.has("direct"):
                groups = model.target.rows.groups
                for _ in range(min(groups.largest - 1, _MOST_SWAPS)):
                    pairs.swap_outputs(cells, groups, generator)
                if logits is not None:
                    pairs.move_phantoms(cells, logits, generator)
            return self._working(cells, generator)

    def as_normal(self, state: State, params: Parameters, generator: Generator) -> Reader:
        """The model with working outputs that are drawn at this state. Their deviations replace `params.sigma`."""
        return self._working(self._cells(state, params), generator).model

    def owner_log_ratios(self, point: Tensor, inputs: Tensor, table: Tensor, generator: Generator) -> Tensor:
        """The `OwnerScores` of a linked table."""
        state = State(point[None], self._model.target.rows.groups.any_matching[None])
        params = self._model.points.read(state.point)
        params = params.take((params.usage[0] > 0).nonzero().T)
        return pairs.owner_log_ratios(self._cells(state, params), inputs, table, generator)

    def _working(self, cells: Cells, generator: Generator) -> Working:
        parts = [working.draw_working_outputs(cells, block, generator) for block in cells.blocks]
        y, cells.params.sigma = self._joined(parts)
        by_output = y.take_along_dim(invert(cells.matching)[:, None], 2)
        return Working(self._model.with_outputs(by_output), cells)

    @staticmethod
    def _update_own_sites(cells: Cells, block: Block, generator: Generator) -> None:
        if block.likelihood in CATEGORIES:
            move_cutpoints(cells, block, generator)
        if block.likelihood in COUNTS:
            working.draw_log_rates(block, generator)
        if block.likelihood == "poisson":  # given the log rates, which suits large counts; the walk suits small ones
            assert block.offsets is not None
            noise_sites.draw_sigma(cells, block, block.offsets.square(), generator)
        if block.likelihood in _WALKED:
            noise_sites.walk(cells, block, _WALKED[block.likelihood], generator)

    def _joined(self, parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """The blocks' outputs (B, q, N) and deviations (B, q), in standard units."""
        y = self._model.in_standard_units(self._columns.joined([outputs for outputs, _ in parts]))
        sigma = self._columns.joined([sigma.expand_as(outputs[:, :1]) for outputs, sigma in parts])
        return y.mT.contiguous(), sigma[:, 0] / self._model.y_unit

    def after_sweep(self, done: Working, params: Parameters, new: State, generator: Generator) -> None:
        """Write the likelihoods' sites to `new.point`. Each log rate goes where the sweep has taken its output."""
        model = self._model
        cells = done.cells
        values = {name: cells.sites[name] for name in model.noise_sites}
        if LOG_RATES in self.sites:
            places = self._columns.index(self._columns.having(COUNTS))
            log_rates = rows_at(model.in_units(done.model.y.mT).index_select(2, places), new.matching)
            if self._seen is not None:  # those of missing cells were summed out
                eta = predictors(model, params, model.inputs_at(params.phantom))
                drawn = eta + params.sigma[:, None] * bulk_normal(eta, generator)  # a log rate's unit is 1
                log_rates = torch.where(self._seen[:, places][new.matching], log_rates, drawn.index_select(2, places))
            values[LOG_RATES] = log_rates
        model.points.write_sites(new.point, values)

    def restart_outputs(self, state: State, params: Parameters) -> tuple[Tensor, Tensor]:
        """By input row (B, q, N), with their deviations (B, q)."""
        return self._joined([working.restart_outputs(block) for block in self._cells(state, params).blocks])

    def plan_steps(self) -> list[Step]:
        return [Step(self.sites, "Metropolis steps, and then Normal working outputs for the rest of the sweep", True)]
