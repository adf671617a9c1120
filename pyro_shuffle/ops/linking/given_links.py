"""The linking model's sweeps when something else draws the links, and the likelihood ratios that that needs."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops._draws_numba import compiled
from pyro_shuffle.ops.linking.arrays import RATE, TAIL_SCALE, TAIL_SHARE, Outputs, Values, Work
from pyro_shuffle.ops.linking.censored import CensoredSampler
from pyro_shuffle.ops.linking.draws import normal_mass
from pyro_shuffle.ops.linking.scores import piece_of, warp_lines, warped
from pyro_shuffle.ops.linking.sweep import Sampler


@compiled
def _ratios(every: Outputs, values: Values, work: Work, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """The likelihood of each of `outputs` at its entry of `inputs`, over its share of the outputs at large."""
    lines = warp_lines(values.warp)
    share = values.scalars[TAIL_SHARE]
    narrowing = 1 / values.scalars[TAIL_SCALE]
    ratios = np.ones(len(inputs))
    for pair in range(len(inputs)):
        if not every.seen[outputs[pair]]:
            continue
        lower = every.lower[outputs[pair]]
        upper = every.upper[outputs[pair]]
        mean = work.mean[inputs[pair]]
        inverse_sd = work.inverse_sd[inputs[pair]]
        low = (warped(lower, lines) - mean) * inverse_sd
        if lower < upper:
            high = (warped(upper, lines) - mean) * inverse_sd
            mass = (1 - share) * normal_mass(low, high)
            if share:
                mass += share * normal_mass(low * narrowing, high * narrowing)
            ratios[pair] = mass / normal_mass(lower, upper)
        else:
            stretch = lines[2, piece_of(lower)] + lower**2 / 2
            core = math.exp(stretch - low**2 / 2)
            tail = narrowing * math.exp(stretch - (low * narrowing) ** 2 / 2)
            ratios[pair] = inverse_sd * ((1 - share) * core + share * tail)
    return ratios


class _Time:
    """One regression, on the first `count` inputs. Each has the position of its own number, for any output to take."""

    def __init__(self, whole: Sampler, positions: np.ndarray, count: int) -> None:
        every = whole.outputs
        self.every = Outputs(every.starts, every.seen[positions], every.lower[positions], every.upper[positions])
        by_row = ("group", "real", "doubtful", "row_terms", "link_scores")
        inputs = replace(
            whole.inputs,
            noise_terms=whole.inputs.noise_terms[:, :count].copy(),
            single_terms=np.delete(whole.inputs.single_terms, slice(count, len(whole.inputs.group)), 1),
            **{name: getattr(whole.inputs, name)[:count] for name in by_row},
        )
        effects = whole.effects
        if effects is not None:
            effects = replace(
                effects, levels=effects.levels[:, :count].copy(), columns=effects.columns[:, :count].copy()
            )
        outputs = Outputs(np.arange(count + 1), np.zeros(count, bool), np.zeros(count), np.zeros(count))
        self.sampler = Sampler(inputs, outputs, whole.priors, effects)

    def hold(self, table: np.ndarray) -> None:
        held = self.sampler.outputs
        held.seen[:] = self.every.seen[table]
        held.lower[:] = self.every.lower[table]
        held.upper[:] = self.every.upper[table]

    def ratios(self, values: Values, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return _ratios(self.every, values, self.sampler.work, inputs, outputs)


class SamplerGivenLinks:
    """From the sampler of the `whole` rows, of which `count` inputs are real, and whose outputs have `positions`.

    Its `values` are a `Values`, or for a censored output a `BothValues`, with `holder` as their matching.
    """

    def __init__(self, whole: Sampler | CensoredSampler, positions: np.ndarray, count: int) -> None:
        parts = [whole] if isinstance(whole, Sampler) else [whole.event, whole.censoring]
        self.holder = np.arange(count)
        self._times = [_Time(part, positions, count) for part in parts]
        samplers = [time.sampler for time in self._times]
        self._sampler: Any = samplers[0] if len(samplers) == 1 else CensoredSampler(*samplers)

    def start(self, values: Any, matching: np.ndarray, random: Generator) -> None:
        self._hold(matching)
        self._sampler.start(values, random)

    def sweep(self, values: Any, matching: np.ndarray, random: Generator) -> None:
        self._hold(matching)
        self._sampler.run(values, 1, random)

    def prepare(self, values: Any) -> None:
        for time, own in zip(self._times, self._each(values), strict=True):
            time.sampler.prepare(own)

    def ratios(self, values: Any, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """f(y | x) / g(y) for some pairs. `values` must be those of the last sweep, or have been prepared."""
        event, *censoring = self._each(values)
        ratios = self._times[0].ratios(event, inputs, outputs)
        if censoring:
            at_random = censoring[0].scalars[RATE]
            ratios *= (1 - at_random) * self._times[1].ratios(censoring[0], inputs, outputs) + at_random
        return ratios

    def _hold(self, matching: np.ndarray) -> None:
        for time in self._times:
            time.hold(matching[: len(self.holder)])

    def _each(self, values: Any) -> list[Values]:
        return [values] if isinstance(values, Values) else list(values)
