"""When warm-up rebuilds the factors, and from which outputs."""

from __future__ import annotations

from torch import Generator

from pyro_shuffle.ncfr import growth, start
from pyro_shuffle.ncfr.likelihoods.step import Likelihoods
from pyro_shuffle.ncfr.moves.buffet import refresh_empty
from pyro_shuffle.ncfr.options import Options
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.program.density import Density, State

_BETWEEN_TURNS = 10  # sweeps
_GROWTHS = 3  # times that factors of single outputs are added, after the restarts


class Rebuilds:
    """A turn comes every few sweeps, in the first half of warm-up. The first turns are restarts.

    For the compiled sweep, which `is_fused`, the next ones add factors of single outputs.
    """

    def __init__(
        self, model: Reader, density: Density, options: Options, likelihoods: Likelihoods | None, is_fused: bool
    ) -> None:
        self._model = model
        self._density = density
        self._options = options
        self._likelihoods = likelihoods
        self._restarts = options.restarts if options.start is None else 1
        may_add = options.start is None and options.restarts > 0 and options.births != "none"
        # Under another likelihood, a residual that is not Normal is no sign of a factor.
        self._growths = _GROWTHS if is_fused and may_add and likelihoods is None else 0

    def are_over(self, calls: int) -> bool:
        return calls >= min(self._options.warmup / 2, (self._options.restarts + _GROWTHS) * _BETWEEN_TURNS)

    def __call__(self, state: State, calls: int, generator: Generator) -> State:
        """The state from which the sweep goes on, after so many `calls`."""
        turn, since_last = divmod(calls, _BETWEEN_TURNS)
        if since_last or self.are_over(calls):
            return state
        if turn < self._restarts:
            return self._restart(state, turn == 0, generator)
        return self._grow(state, generator) if turn < self._restarts + self._growths else state

    def _grow(self, state: State, generator: Generator) -> State:
        model = self._model
        params = model.points.read(state.point.clone())
        y, _ = model.outputs(params, state.matching, generator)
        growth.add_factors(params, model.x, y, model.floor("sigma") / model.y_unit)
        return State(model.points.write(state.point, params, model.updated), state.matching)

    def _restart(self, state: State, is_first: bool, generator: Generator) -> State:
        model = self._model
        params = model.points.read(state.point)
        y, _ = model.with_phantoms(params.phantom).outputs(params, state.matching, generator)
        y = y.expand(len(state.point), -1, -1)
        if is_first:  # nothing is fitted yet, so missing cells stay at their output's mean
            y = model.y[:, state.matching].transpose(0, 1)
            if "sigma" in model.updated:
                params.sigma = start.first_sigma(model, y)
            elif self._likelihoods is not None:
                params.sigma = start.guess_noise(y)
        elif self._likelihoods is not None:
            y, params.sigma = self._likelihoods.restart_outputs(state, params)
        if self._options.start is None:
            start.restart(model, params, y, generator)
        else:
            start.random_start(model, params, self._options.start, y, generator)
        if model.sparse:
            refresh_empty(model, params, generator)
        point = model.points.write(state.point, params, model.updated)
        return start.fit_other_sites(model, self._density, State(point, state.matching))
