"""Find a linear regression with Normal outputs in any model's trace, whatever its sites are called.

The model is run at a few points, as if it were linear. `LineSweep` then checks that it is.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_shuffle.infer.mcmc.kernels.base import is_normal
from pyro_shuffle.infer.mcmc.kernels.line import Levels, Line
from pyro_shuffle.infer.mcmc.kernels.scales import Scale
from pyro_shuffle.program.target import Run, Target

_MOST_COEFFICIENTS = 100  # each takes a run of the model


class _Probe(NamedTuple):
    """The model at one point, in float64 and in units of the outputs' deviation."""

    run: Run
    mean: Tensor
    log_sigma: float
    residuals: dict[str, Tensor]  # each Normal site's distance from its prior's mean, in deviations


def read_line(target: Target, y: Tensor) -> tuple[Line, Scale] | None:
    """The line and sigma, if the sites are Normal ones, the noise's scale, and perhaps one scale of group effects."""
    run = target.sample()[0].run(target.rows.x.new_zeros(sum(target.sizes)))
    sites = target.sites
    scales = [name for name, site in sites.items() if site.positive and site.shape.numel() == 1 and name in run.fns]
    linear = [name for name in sites if name not in scales]
    if len(scales) > 2 or not all(name in run.fns and is_normal(run.fns[name]) for name in linear):
        return None
    if target.per_row.keys() & sites.keys() or target.observed or target.is_unlabelled:
        return None
    reader = _Reader(target, linear)
    powers = {name: _simple(reader.at(name, 1.0).log_sigma - reader.origin.log_sigma) for name in scales}
    of_noise = [name for name in scales if powers[name]]
    of_effects = [name for name in scales if not powers[name]]
    if len(of_noise) > 1 or len(of_effects) > 1 or not all(map(math.isfinite, powers.values())):
        return None
    line = reader.line_with_levels(y, *of_effects) if of_effects else reader.line(y)
    if line is None:
        return None
    sigma = Scale.fixed(reader.origin.log_sigma)
    for name in of_noise:
        sigma = Scale.of_site(target, name, reader.origin.run, reader.zeros, sigma.shift, powers[name])
    return line, sigma


class _Reader:
    def __init__(self, target: Target, linear: list[str]) -> None:
        self._target = target
        self._linear = linear
        self.zeros = target.rows.x.new_zeros(sum(target.sizes))
        self.origin = self._probe(self.zeros)

    def _probe(self, point: Tensor) -> _Probe:
        run = self._target.run(point)
        scaling = self._target.rows.scaling.y
        mean = run.fn.mean.double() / scaling.sd.double()
        log_sigma = float((run.fn.stddev.reshape(-1)[0].double() / scaling.sd).log())
        residuals = {
            name: ((run.values[name] - run.fns[name].mean) / run.fns[name].stddev).reshape(-1).double()
            for name in self._linear
        }
        return _Probe(run, mean, log_sigma, residuals)

    def at(self, name: str, values: Tensor | float, point: Tensor | None = None) -> _Probe:
        point = (self.zeros if point is None else point).clone()
        point[self._target.indices([name])] = values
        return self._probe(point)

    def _unit_steps(self, names: list[str]) -> list[_Probe] | None:
        """The model with each entry of those sites in turn at 1."""
        index = self._target.indices(names)
        if not 0 < len(index) <= _MOST_COEFFICIENTS:
            return None
        return [self._probe(self.zeros.index_fill(0, place, 1.0)) for place in index]

    def _line(self, y: Tensor, names: list[str], steps: list[_Probe], x: Tensor, offset: Tensor) -> Line | None:
        """`x` is (D, N)."""
        at_origin, *at_steps = (torch.cat([probe.residuals[name] for name in names]) for probe in (self.origin, *steps))
        prior = Line.prior_of(at_origin, torch.stack(at_steps))
        scaling = self._target.rows.scaling.y
        offset = offset - scaling.mean.double() / scaling.sd.double()
        return Line.of(tuple(names), self._target.indices(names), x.T, y, *prior, offset)

    def line(self, y: Tensor) -> Line | None:
        steps = self._unit_steps(self._linear)
        if steps is None:
            return None
        x = torch.stack([step.mean for step in steps]) - self.origin.mean
        return self._line(y, self._linear, steps, x, self.origin.mean)

    def line_with_levels(self, y: Tensor, spread_site: str) -> Line | None:
        """The effects are the site whose prior, or whose part in the mean, follows `spread_site`."""
        wider = self.zeros.index_fill(0, self._target.indices([spread_site]), 1.0)
        at_wider = self._probe(wider)
        scaled = []
        for name in self._linear:
            before = _Slopes.between(self.origin, self.at(name, 1.0), name)
            after = _Slopes.between(at_wider, self.at(name, 1.0, wider), name)
            growth = float((after.mean.abs().max() / before.mean.abs().max()).log())
            power = growth - float((after.residuals[0] / before.residuals[0]).log())
            if abs(power) > 0.1:
                scaled.append((name, before, _simple(growth), _simple(power)))
        if len(scaled) != 1:
            return None
        ((name, slopes, growth, power),) = scaled
        names = [other for other in self._linear if other != name]
        steps = self._unit_steps(names)
        if steps is None:
            return None

        # With each effect at its own number, an input's mean tells its level.
        index = self._target.indices([name])
        numbered = self.at(name, torch.arange(len(index)).to(self.zeros)).mean - self.origin.mean
        level = (numbered / slopes.mean).nan_to_num(0.0, 0.0, 0.0).round().long().clamp(0, len(index) - 1)

        # The effects' prior mean may follow the other sites. The line takes that part.
        centre = -self.origin.residuals[name] / slopes.residuals
        lean = -torch.stack([step.residuals[name] for step in steps]) / slopes.residuals - centre
        x = torch.stack([step.mean for step in steps]) - self.origin.mean + slopes.mean * lean[:, level]
        line = self._line(y, names, steps, x, self.origin.mean + slopes.mean * centre[level])
        if line is None:
            return None
        gain = float(slopes.mean.abs().max())
        log_spread = math.log(gain / float(slopes.residuals[0]))
        spread = Scale.of_site(self._target, spread_site, self.origin.run, self.zeros, log_spread, power)
        weights = slopes.mean / gain
        return replace(line, levels=Levels(name, index, level, weights, centre, lean, spread, gain, growth))


class _Slopes(NamedTuple):
    """What a unit step in all the entries of one site adds."""

    mean: Tensor
    residuals: Tensor

    @classmethod
    def between(cls, start: _Probe, end: _Probe, name: str) -> _Slopes:
        return cls(end.mean - start.mean, end.residuals[name] - start.residuals[name])


def _simple(power: float) -> float:
    """Without the rounding error of the model's arithmetic."""
    return round(power, 3)
