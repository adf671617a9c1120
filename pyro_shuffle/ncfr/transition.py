"""From one state of the chains to the next: a sweep, with the updates that come before and after it."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.compat import without_autograd
from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.infer.swaps import changed_share
from pyro_shuffle.ncfr.false_pairs import Links
from pyro_shuffle.ncfr.likelihoods.step import Likelihoods
from pyro_shuffle.ncfr.moves.buffet import shuffle_slots
from pyro_shuffle.ncfr.moves.missing import draw_given_observed
from pyro_shuffle.ncfr.moves.rematch import Subgroups, rematch
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.sweep import Order, Sweep, on_host
from pyro_shuffle.program.density import State


class Transition:
    """The same for every kind of sweep.

    Attributes:
        links: the sites that set the chance of a false pair, if any pair can be.
        likelihoods: the updates of outputs that are not Normal, if there are any.
    """

    def __init__(self, model: Reader) -> None:
        target = model.target
        self._model = model
        self.is_shuffled = target.rows.groups.largest > 1
        self.subgroups = Subgroups(target.rows.groups)
        self.links = Links(target) if model.has("phantom") else None
        self.likelihoods = None if model.columns is None else Likelihoods(model)

    def __call__(
        self, sweep: Sweep, state: State, most: int | None, frees_missing_cells: bool, generator: Generator
    ) -> tuple[State, Info]:
        """The next state, and its statistics.

        Args:
            most: a number of factors that no chain exceeds, if one is known. Finding it waits for the device.
            frees_missing_cells: whether to make the moves that have those cells summed out.
        """
        model = self._model
        point, matching = state
        all_slots = model.points.read(point)
        slots, order, most = _choose_slots(sweep, all_slots, most, generator)
        params = all_slots.take(slots)
        params.factors = params.factors.contiguous()
        logits = None if self.links is None else self.links.compiled(point)[1]
        if self.likelihoods is not None:
            working = self.likelihoods.before_sweep(state, params, on_host(order), logits, generator)
            model = working.model
            matching = working.matching
        with without_autograd():  # a sweep is thousands of small operations
            seen = model.with_phantoms(params.phantom)
            if frees_missing_cells:
                draw_given_observed(seen, params, matching, most, generator)
            info = sweep(seen, params, matching, order, generator)
            if self.is_shuffled or self.links is not None:
                matching = rematch(model, self.subgroups, params, matching, logits, generator)
        if self.is_shuffled:
            info["rematched"] = changed_share(state.matching, matching)

        all_slots = params.within(all_slots, slots)
        if model.is_shared("factor_variance"):
            all_slots.factor_variance = params.factor_variance[:, :1].expand_as(all_slots.usage)
        sweep.refresh_empty(all_slots, generator)
        new = State(model.points.write(point, all_slots, model.updated, slots), matching)
        if self.likelihoods is not None:
            self.likelihoods.after_sweep(working, params, new, generator)
        if self.links is not None:
            self.links.draw(new.point, generator)
        return new, info


def _choose_slots(
    sweep: Sweep, params: Parameters, most: int | None, generator: Generator
) -> tuple[Tensor, Order, int]:
    """Each chain's slots for the sweep (B, W), with its factors first; the order of their turns; and `most`.

    Births fill the last slots, and a scan whose order depends on the state does not keep the posterior, so the
    order is random. If `most` is known, that order stays on the device.
    """
    slots = shuffle_slots(params, generator)
    if most is not None:
        width = sweep.width(most)
        return slots[:, :width], torch.randperm(width, generator=generator, device=slots.device), most
    turns = torch.randperm(slots.shape[1], generator=generator, device=slots.device)
    counts = (params.usage > 0).sum(1)
    largest, *order = torch.cat([counts.amax(0, keepdim=True), turns]).tolist()  # the one wait for the device
    width = sweep.width(largest)
    return slots[:, :width], [slot for slot in order if slot < width], largest
