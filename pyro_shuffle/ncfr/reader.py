"""Between a factor model's trace and its `Parameters`, and which of its priors have the form that updates assume."""

from __future__ import annotations

import copy
import math
from functools import cached_property

import pyro.distributions as dist
import torch
from torch import Generator, Tensor
from torch.distributions import Distribution

from pyro_shuffle.distributions.buffet import BuffetUsage
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.distributions.phantoms import NO_PHANTOM
from pyro_shuffle.distributions.spiked import GatedSwitches, SpikeAndSlab, Switches
from pyro_shuffle.models.ncfr import VARIANCES
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ops.ridge import Basis
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.target import Run, Target

_SHARED = ("slope_variance", "direct_variance", "gate_median", "alpha", "concentration")
_NAMES = ("usage", "loadings", "slopes", "factor_mean", "factor_variance", "loading_variance", "direct", "baseline")
_NAMES += ("sigma", "gate_slopes", "gate_variance", *_SHARED)  # type: ignore[assignment]
_ANY_PRIOR = ("sigma", "slope_variance", "direct_variance", "gate_median", "concentration")
_FAMILIES = {"alpha": "Gamma", "factor_variance": "InverseGamma", "loading_variance": "InverseGamma"}
_FAMILIES |= {"factor_mean": "Normal", "baseline": "Normal"}


class Reader:
    """A factor model as its updates see it.

    Attributes:
        own: the sites whose traced priors are as the updates assume. They leave the others as they are.
        priors: the distribution, cell by cell, of each own site whose prior depends on no other.
        x, y: the standardised inputs (N, d) and outputs (q, N), with 0 in the `missing` cells.
        dead: which outputs are wholly missing, if any is.
    """

    def __init__(self, target: Target) -> None:
        rows, self.target = target.rows, target
        assert rows.outputs is not None
        self.rows, self.inputs_count, observed = len(rows), rows.num_inputs, rows.outputs.observed
        self.x_unit, self.y_unit = rows.scaling.x.sd.double(), rows.scaling.y.sd.double()
        self._x_centre, self._y_centre = rows.scaling.x.mean.double(), rows.scaling.y.mean.double()
        self.x, y = self.inputs(rows.x), self.in_standard_units(rows.outputs.values.double()).T.contiguous()
        self.missing = None if observed is None else ~observed.T.contiguous()
        self.y = y if self.missing is None else y.masked_fill(self.missing, 0.0)
        self.dead = self.missing.all(0) if self.missing is not None and self.missing.all(0).any() else None
        self.sparse, self.slots = "usage" in target.sites, target.sites["factors"].shape[1]
        ends = zip(target.sites, torch.tensor(target.sizes).cumsum(0).tolist(), target.sizes, strict=True)
        self._places = {name: slice(end - size, end) for name, end, size in ends}
        self._shared, row = target.for_new_rows(means=True), rows.take(rows.groups.inputs[:1])
        self._index = target.indices(self._shared.sites)
        self.compiled = Compiled(lambda point: self.values(self._shared.run(point, row)), (0,))

        run = target.run(target.first_point(0.5))
        self._inverses, self._shapes = run.inverses, {name: value.shape for name, value in run.values.items()}
        self.priors = {n: cells(run.fns[n]) for n in (*_ANY_PRIOR, *_FAMILIES) if n in target.sites and n in run.fns}
        self.priors = {name: fn for name, fn in self.priors.items() if _suits(name, fn)}
        self.own = {
            *self.priors,
            *(name for name in VARIANCES if name in target.sites and VARIANCES[name] in run.values),
        }
        self.gate_spread = 1.0  # of the logarithms of the gates' variances
        if self.has("gate_median"):
            self.own, self.gate_spread = self.own | {"gate_variance"}, float(cells(run.fns["gate_variance"]).scale[0])
        for _ in range(2):
            self.own -= self.differences(target.run(target.first_point(0.5)))

    @cached_property
    def basis(self) -> Basis:
        return Basis(self.x[: self.inputs_count])

    @cached_property
    def fixed_y(self) -> Tensor | None:
        """(1, q, N): the outputs by input row, if no sweep changes them or their inputs."""
        groups = self.target.rows.groups
        if groups.largest > 1 or self.missing is not None or self.has("phantom"):
            return None
        return self.y[..., groups.any_matching].view(-1, *self.y.shape[-2:])

    @cached_property
    def summary(self) -> tuple[Tensor, Tensor]:
        assert self.fixed_y is not None
        return summary(self.basis, self.fixed_y, None)

    def outputs(self, at: Parameters, matching: Tensor, generator: Generator) -> tuple[Tensor, Tensor | None]:
        """Each input's outputs, with draws in the missing cells, and `Rows.live`."""
        if self.fixed_y is not None:
            return self.fixed_y, None
        index = matching[:, None].expand(-1, self.y.shape[-2], -1)
        y = self.y.expand_as(index).gather(2, index)
        if self.missing is None:
            return y, None
        missing = self.missing.expand_as(index).gather(2, index)
        live = None if self.dead is None else (~self.dead[matching]).double()
        return torch.where(missing, at.draw_outputs(self.x, generator), y), live

    def sources(self, phantom: Tensor) -> Tensor:
        """(B, N): the input from which each row's output comes."""
        return torch.where(phantom == NO_PHANTOM, torch.arange(self.rows, device=phantom.device), phantom)

    def inputs_at(self, phantom: Tensor) -> Tensor:
        return self.x[self.sources(phantom)] if phantom.numel() else self.x

    def with_phantoms(self, phantom: Tensor) -> Reader:
        """The model as each chain sees it, with its phantoms in `x` and in `basis`."""
        if not phantom.numel():
            return self
        basis, other = self.basis, copy.copy(self)
        other.x, other.basis = self.inputs_at(phantom), basis.at(self.sources(phantom))
        return other

    def has(self, name: str) -> bool:
        return name in self._shapes

    @property
    def y_or_nan(self) -> Tensor:
        return self.y if self.missing is None else self.y.masked_fill(self.missing, torch.nan)

    def inputs(self, x: Tensor) -> Tensor:
        return ((x.double() - self._x_centre) / self.x_unit).T.contiguous().T

    def in_standard_units(self, y: Tensor) -> Tensor:
        return (y - self._y_centre) / self.y_unit

    def in_units(self, y: Tensor) -> Tensor:
        return self._y_centre + y * self.y_unit

    def standardised(self, coef: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
        """Slopes (B, q, d) and means (B, q), from a regression in the data's units."""
        coef = coef.double()
        return (coef * self.x_unit[:, None] / self.y_unit).mT, self.in_standard_units(intercept + self._x_centre @ coef)

    def is_shared(self, name: str) -> bool:
        """Whether a variance is one number for all outputs or all factors."""
        return not self._shapes[name]

    def mean_variance(self, name: str) -> float:
        """The standardised prior variance of `baseline` or `factor_mean`, or 0 if it is not an own site."""
        return self._mean_variances[name] if name in self.own else 0.0

    @cached_property
    def _mean_variances(self) -> dict[str, float]:
        units = {"factor_mean": 1.0, "baseline": self.y_unit}
        return {n: float((self.priors[n].stddev / unit)[0]) ** 2 for n, unit in units.items() if n in self.priors}

    def log_prior(self, name: str, log_value: Tensor) -> Tensor:
        """The log density of the logarithm of a positive own site, in the data's units, cell by cell."""
        fn, value = self.priors[name], log_value.exp()
        return torch.where(fn.support.check(value), fn.log_prob(value) + log_value, -torch.inf)

    def values(self, run: Run) -> tuple[Tensor, ...]:
        """One chain's fields, but for `factors`. A site that the model lacks gets a neutral value."""
        found = {name: value.double() for name, value in run.values.items() if name in _NAMES}
        one, units = self.x.new_ones(()), self.y_unit / self.x_unit[:, None]
        gates = found["gate_slopes"] * self.x_unit if "gate_slopes" in found else found["slopes"][:, :0]
        found = (
            dict.fromkeys(_NAMES, one)
            | {"direct": 0 * units, "gate_variance": 0 * one}
            | found
            | {"gate_slopes": gates}
        )
        found["loadings"], found["slopes"] = found["loadings"] / self.y_unit, found["slopes"] * self.x_unit
        found["direct"], found["sigma"] = (found["direct"] / units).T, found["sigma"] / self.y_unit
        found["baseline"] = self.in_standard_units(found["baseline"])
        for name in ("usage", "factor_variance", "loading_variance", "gate_variance"):
            found[name] = found[name].expand(self.slots)
        return tuple(found[name] for name in _NAMES)

    def read_shared(self, points: Tensor) -> Parameters:
        """The fields at points (B, P) that lack the factors, for no rows."""
        fields = {name: value.contiguous() for name, value in zip(_NAMES, self.compiled(points), strict=True)}
        return Parameters(**fields, factors=fields["usage"][..., None][..., :0], phantom=points[:, :0].long())

    def read(self, points: Tensor) -> Parameters:
        """The fields at whole points. They may share memory with them, so `take` them before any write."""
        at = self.read_shared(points.index_select(1, self._index))
        at.factors = points[:, self._places["factors"]].unflatten(1, (-1, self.slots)).mT.double()
        at.phantom = points[:, self._places.get("phantom", slice(0))].long()
        return at

    def at(self, run: Run) -> Parameters:
        """The fields of one run, as a batch of one."""
        fields = {name: value[None] for name, value in zip(_NAMES, self.values(run), strict=True)}
        factors, phantom = run.values.get("factors", self.x[:0, :1]), run.values.get("phantom", self._index[:0])
        return Parameters(**fields, factors=factors.T.double()[None], phantom=phantom[None])

    def write(self, points: Tensor, new: Parameters, names: set[str], slots: Tensor | None = None) -> Tensor:
        """A copy of `points` in which the per-row sites, the usage and the sites `names` have their `new` values.

        The factors go to `slots` (B, W), if they are only some.
        """
        points, values = points.clone(), {name: getattr(new, name) for name in _NAMES}
        values["loadings"], values["slopes"] = new.loadings * self.y_unit, new.slopes / self.x_unit
        values["direct"], values["sigma"] = (
            new.direct.mT * (self.y_unit / self.x_unit[:, None]),
            new.sigma * self.y_unit,
        )
        values["baseline"] = self.in_units(new.baseline)
        if new.gated:
            values["gate_slopes"] = new.gate_slopes / self.x_unit
        for name in names & self._inverses.keys() & values.keys():
            value = values[name][:, 0] if values[name].dim() > 1 + len(self._shapes[name]) else values[name]
            points[:, self._places[name]] = self._inverses[name](value).reshape(len(points), -1)
        if self.sparse:
            points[:, self._places["usage"]] = self._inverses.get("usage", torch.clone)(new.usage)
        factors, drawn = (
            points[:, self._places["factors"]].unflatten(1, (-1, self.slots)),
            new.factors.mT.to(points.dtype),
        )
        slots = torch.arange(self.slots, device=points.device)[None] if slots is None else slots
        factors.scatter_(2, slots[:, None].expand_as(drawn), drawn)
        points[:, self._places.get("phantom", slice(0))] = new.phantom
        return points

    def differences(self, run: Run) -> set[str]:
        """The sites whose log density in `run` is not what the updates assume. "y" stands for the outputs."""
        at, rows = self.at(run), self.rows
        x = self.inputs_at(at.phantom).view_as(self.x)
        assumed = {name: fn.log_prob(run.values[name]).sum() for name, fn in self.priors.items()}
        log_units = {"loadings": self.y_unit.log(), "slopes": -self.x_unit.log(), "baseline": self.y_unit.log()}
        log_units |= {"direct": self.y_unit.log()[:, None] - self.x_unit.log(), "factor_mean": 0 * at.factor_mean}
        log_units["gate_slopes"] = log_units["slopes"][: at.gate_slopes.shape[2]]
        variances = {name: getattr(at, variance)[0][..., None] for name, variance in VARIANCES.items()}
        variances |= {name: at.alpha.new_tensor(value) for name, value in self._mean_variances.items()}
        for name, variance in variances.items():
            assumed[name] = (_log_normal(getattr(at, name), variance) - log_units[name]).sum()
        assumed["gate_variance"] = (
            dist.LogNormal(at.gate_median.log(), self.gate_spread).log_prob(at.gate_variance).sum()
        )
        loc, scale = at.factor_means(x)[0].T, at.factor_variance[0].sqrt()
        fn = dist.Normal(loc, scale)
        if self.sparse:
            sticks = not self.target.sites["usage"].spiked
            switches = Switches(at.usage[0], rows, nonempty=not sticks)
            if at.gated:
                switches = GatedSwitches(at.usage[0], at.gate_gains[0], x @ at.gate_slopes[0].T, nonempty=True)
            fn = SpikeAndSlab(switches, loc, scale)
            if not sticks:
                assumed["usage"] = BuffetUsage(at.alpha[0], rows, self.slots, at.concentration[0]).log_prob(at.usage[0])
        assumed["factors"] = fn.log_prob(at.factors[0].T).sum()
        matching = run.rows.groups.any_matching
        residuals = self.y[:, matching] - at.linear_part(x) - at.factor_part()
        terms = _log_normal(residuals, at.sigma[..., None].square()) - self.y_unit.log()[:, None]
        assumed["y"] = (terms if self.missing is None else terms * ~self.missing[:, matching]).sum()

        traced = {
            name: term.sum(dtype=torch.float64) for name, term in (run.terms | {"y": run.pairs(matching)}).items()
        }
        slack = torch.finfo(run.rows.x.dtype).eps ** 0.5
        sizes = {name: run.values.get(name, self.y).numel() for name in assumed}
        return {
            name
            for name, value in assumed.items()
            if name in {*self.own, "y", "usage", "factors"}
            and not (value - traced[name]).abs() <= slack * (sizes[name] + value.abs())
        }


def summary(basis: Basis, y: Tensor, ghosts: Tensor | None) -> tuple[Tensor, Tensor]:
    """The coordinates of each output, and its sum of squares."""
    squares = torch.linalg.vector_norm(y, dim=2).square()
    return basis.project(y, ghosts), squares if ghosts is None else squares + ghosts.square().sum(2)


def _suits(name: str, fn: Distribution) -> bool:
    """Whether the updates can take this prior. A variance's must be the same in every slot, since they reorder them."""
    if fn.event_shape or _FAMILIES.get(name, type(fn).__name__) != type(fn).__name__:
        return False
    parameters = (getattr(fn, key) for key in ("concentration", "rate") if _FAMILIES.get(name) == "InverseGamma")
    return all(bool(value.min() == value.max()) for value in parameters)


def _log_normal(values: Tensor, variance: Tensor) -> Tensor:
    return -(values.square() / variance + variance.log() + math.log(2 * math.pi)) / 2
