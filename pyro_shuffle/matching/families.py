"""Likelihoods whose swaps need only two numbers for each input: exponential families with one dispersion."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pyro.distributions
import torch
from torch import Generator, Tensor, distributions
from torch.distributions import Distribution
from torch.nn.functional import softplus

from pyro_shuffle.distributions.mismatch import Mismatched, of_true_pairs
from pyro_shuffle.models.likelihoods import _LogPoisson
from pyro_shuffle.ops.exchange import Exchange, Gaps, host_seed
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.target import CHUNK, Run, Target

_STEEPEST = 1e100
Natural = Callable[[Any, Tensor], tuple[Tensor, Tensor]]


def _normal(fn: Any, centre: Tensor) -> tuple[Tensor, Tensor]:
    away = fn.loc.double() - centre
    slope = away / fn.scale[..., :1].double().square()
    return slope, slope * away / -2


def _poisson(fn: Any, centre: Tensor) -> tuple[Tensor, Tensor]:
    return fn.rate.double().log(), -fn.rate.double()


def _bernoulli(fn: Any, centre: Tensor) -> tuple[Tensor, Tensor]:
    return fn.logits.double(), -softplus(fn.logits.double(), threshold=40)


def _negative_binomial(fn: Any, centre: Tensor) -> tuple[Tensor, Tensor]:
    slope, level = _bernoulli(fn, centre)
    return slope + level, fn.total_count * level


def _gamma(fn: Any, centre: Tensor) -> tuple[Tensor, Tensor]:
    return -fn.rate.double(), fn.concentration * fn.rate.double().log()


# By their `log_prob`: the slope and level of `ops.exchange`, and the parameter that all rows must share.
_FAMILIES: dict[Any, tuple[Natural, str | None]] = {
    distributions.Normal.log_prob: (_normal, "scale"),
    distributions.Poisson.log_prob: (_poisson, None),
    pyro.distributions.Poisson.log_prob: (_poisson, None),  # Pyro overrides torch's
    _LogPoisson.log_prob: (lambda fn, centre: (fn.log_rate.double(), -fn.rate.double()), None),
    distributions.Bernoulli.log_prob: (_bernoulli, None),
    distributions.NegativeBinomial.log_prob: (_negative_binomial, "total_count"),
    distributions.Gamma.log_prob: (_gamma, "concentration"),
}


def natural(fn: Distribution) -> Natural | None:
    """The function that gives the slopes and levels of `fn`. An output's likeliest input rises with the slope."""
    function, shared = _FAMILIES.get(type(fn).log_prob, (None, None))
    # A parameter that was broadcast over the rows is the same for all of them, whatever its value.
    return function if shared is None or getattr(fn, shared).stride(-1) == 0 else None


class FamilySwaps:
    """Swaps for a model in one of those families, on a CPU. The model runs on a bounded number of rows at a time.

    Where pairs may be false, each is first drawn to be true or not, and only the true ones weigh on the swaps.
    """

    def __init__(self, target: Target, function: Natural, is_normal: bool) -> None:
        self._target, self._natural, rows = target, function, target.rows
        assert rows.outputs is not None
        self._centre = rows.scaling.y.mean.double() * is_normal
        self.values = rows.outputs.values.double() - self._centre
        self._exchange = Exchange(rows.groups, self.values)
        self.has_gaps = rows.outputs.observed is not None or rows.outputs.background is not None
        self._chunked = len(rows) > CHUNK and not target.has_row_sites
        self.compiled = Compiled(self._read, (0, 0, None) if self._chunked else (0, 0))

    @classmethod
    def qualifying(cls, target: Target, point: Tensor) -> FamilySwaps | None:
        fn = of_true_pairs(target.sample()[0].run(point).fn)
        function = natural(fn) if point.is_cpu and not fn.event_shape else None
        return None if function is None else cls(target, function, function is _normal)

    def slopes_and_levels(self, fn: Distribution) -> list[Tensor]:
        """By input, for outputs that are centred as `values` are."""
        return [part.clamp(-_STEEPEST, _STEEPEST) for part in self._natural(fn, self._centre)]

    def _read(self, point: Tensor, matching: Tensor, chunk: Tensor | None = None) -> tuple[Tensor, ...]:
        """By input: its slope; and with gaps its level, the chance that its pair counts, and its output's `alone`."""
        run: Run = self._target.run(point, None if chunk is None else self._target.rows.take(chunk))
        fn, rows, outputs = of_true_pairs(run.fn), run.rows, run.rows.outputs
        assert outputs is not None
        slopes, levels = self.slopes_and_levels(fn)
        if not self.has_gaps:
            return (slopes,)
        chances, alone = run.right(matching), torch.zeros_like(levels)
        if outputs.observed is not None:
            chances = chances * outputs.observed[matching]
        if rows.real is not None and outputs.background is not None:
            rest = fn.log_prob(outputs.values[matching]) - self.values[matching] * slopes - levels
            alone = (
                run.fn.background(matching) if isinstance(run.fn, Mismatched) else outputs.background[matching]
            ) - rest
        return slopes, levels, chances, alone

    def __call__(self, points: Tensor, matching: Tensor, rounds: int, generator: Generator) -> tuple[Tensor, Tensor]:
        """New matchings, and the share of each that changed."""
        count = matching.shape[1]
        if self._chunked:  # the last chunk overlaps the one before, so that one graph takes them all
            parts: list[Tensor] = []
            for start in (*range(0, count - CHUNK, CHUNK), count - CHUNK):
                rows = slice(start, start + CHUNK)
                found = self.compiled(points, matching[:, rows], torch.arange(start, start + CHUNK))
                parts = parts or [part.new_empty(matching.shape) for part in found]
                for whole, part in zip(parts, found, strict=True):
                    whole[:, rows] = part
        else:
            parts = list(self.compiled(points, matching))
        gaps = None
        if self.has_gaps:
            (_, levels, chances, alone), real = parts, self._target.rows.real
            counts = (uniform(chances, generator) < chances).double()
            gaps = Gaps(levels if real is None else levels.masked_fill(~real, torch.nan), counts, alone)
        return self._exchange(parts[0].contiguous().numpy(), matching, rounds, host_seed(generator), gaps)
