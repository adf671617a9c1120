"""Between a factor model's trace and its `Parameters`, and which of its priors have the form that updates assume."""

from __future__ import annotations

import copy
import math
from functools import cached_property
from itertools import accumulate
from typing import Any

import pyro.distributions as dist
import torch
from torch import Generator, Tensor
from torch.distributions import Distribution

from pyro_shuffle.distributions.buffet import BuffetUsage
from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.mixed import COUNTS, LOG_RATES, NOISE_SITES, Columns, Mixed
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.distributions.phantoms import NO_PHANTOM
from pyro_shuffle.distributions.spiked import GatedSwitches, SpikeAndSlab, Switches
from pyro_shuffle.models.ncfr import VARIANCES
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ops.ridge import Basis
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.target import Run, Target

# The fields of `Parameters` that all rows share.
_NAMES = (
    "usage",
    "loadings",
    "slopes",
    "factor_mean",
    "factor_variance",
    "loading_variance",
    "loading_share",
    "direct",
    "baseline",
    "sigma",
    "gate_slopes",
    "gate_variance",
    "slope_variance",
    "direct_variance",
    "gate_median",
    "alpha",
    "concentration",
)
_ANY_PRIOR = (*NOISE_SITES, "loading_share", "slope_variance", "direct_variance", "gate_median", "concentration")
_CONJUGATE_PRIORS = {
    "alpha": "Gamma",
    "factor_variance": "InverseGamma",
    "loading_variance": "InverseGamma",
    "factor_mean": "Normal",
    "baseline": "Normal",
}
_PROBES = 2  # random points at which the priors are compared with what the updates assume


class Reader:
    """A factor model as its updates see it.

    Attributes:
        updated: the sites whose traced priors are as the updates assume. They leave the others as they are.
        priors: the float64 distribution, cell by cell, of each such site whose prior depends on no other site.
        columns: the outputs' likelihoods, or None if all are Normal.
        noise_sites: those likelihoods' sites whose priors are in `priors`. They are not among `updated`.
        x, y: the standardised inputs (N, d) and outputs (q, N), with 0 in the `missing` cells. Outputs that are not
            Normal have only a rough guess at their predictors here, until `with_outputs`.
        unobserved: which outputs are wholly missing, if any is.
        num_rows, num_inputs: N, and how many of those rows are not fillers.
        gate_spread: the prior standard deviation of the logarithms of the gates' variances.
    """

    def __init__(self, target: Target) -> None:
        rows = target.rows
        assert rows.outputs is not None
        self.target = target
        self.num_rows = len(rows)
        self.num_inputs = rows.num_inputs
        self.sparse = "usage" in target.sites
        self.slots = target.sites["factors"].shape[1]

        run = target.run(target.first_point(0.5))
        fn = cells(of_true_pairs(run.fn))
        self.columns = fn.columns if isinstance(fn, Mixed) else None
        outputs = rows.scaling.y if self.columns is None else self.columns.moments
        y = rows.outputs.values.double()
        if self.columns is not None:
            y = self.columns.rough_predictors(y)

        self.x_unit = rows.scaling.x.sd.double()
        self.y_unit = outputs.sd.double()
        self._x_centre = rows.scaling.x.mean.double()
        self._y_centre = outputs.mean.double()
        self.x = self.inputs(rows.x)
        self.y = self.in_standard_units(y).T.contiguous()
        self.missing: Tensor | None = None
        self.unobserved: Tensor | None = None
        if rows.outputs.observed is not None:
            self.missing = ~rows.outputs.observed.T.contiguous()
            self.y = self.y.masked_fill(self.missing, 0.0)
            if self.missing.all(0).any():
                self.unobserved = self.missing.all(0)

        extents = zip(target.sites, accumulate(target.sizes), target.sizes, strict=True)
        self._places = {name: slice(end - size, end) for name, end, size in extents}
        shared = target.for_new_rows(means=True)
        one_row = rows.take(rows.groups.inputs[:1])
        self.shared_indices = target.indices(shared.sites)
        self.compiled = Compiled(lambda point: self._fields(shared.run(point, one_row)), (0,))
        self._noise_names = [name for name in NOISE_SITES if name in run.values]
        self.compiled_noise = Compiled(lambda point: self._noise_values(shared.run(point, one_row)), (0,))

        self._inverses = run.inverses
        self._shapes = {name: value.shape for name, value in run.values.items()}
        sampled = [name for name in (*_ANY_PRIOR, *_CONJUGATE_PRIORS) if name in target.sites and name in run.fns]
        priors = {name: cells(run.fns[name]) for name in sampled}
        self.priors = {name: _in_double(fn) for name, fn in priors.items() if _suits(name, fn)}
        weights = [name for name, variance in VARIANCES.items() if name in target.sites and variance in run.values]
        self.updated = {*self.priors, *weights}
        self.noise_sites: set[str] = set()
        self.gate_spread = 1.0
        if self.has("gate_median"):
            self.updated.add("gate_variance")
            self.gate_spread = float(cells(run.fns["gate_variance"]).scale[0])
        for _ in range(_PROBES):
            self.updated -= self.differences(target.run(target.first_point(0.5)))
        if self.columns is not None:
            self.noise_sites = self.updated & NOISE_SITES.keys()
            self.updated -= self.noise_sites

    @cached_property
    def basis(self) -> Basis:
        return Basis(self.x[: self.num_inputs])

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

    def outputs(self, params: Parameters, matching: Tensor, generator: Generator) -> tuple[Tensor, Tensor | None]:
        """Each input's outputs, with draws in the missing cells, and `Observations.observed`."""
        if self.fixed_y is not None:
            return self.fixed_y, None
        y = self.by_input(self.y, matching)
        if self.missing is None:
            return y, None
        missing = self.by_input(self.missing, matching)
        observed = None if self.unobserved is None else (~self.unobserved[matching]).double()
        return torch.where(missing, params.draw_outputs(self.x, generator), y), observed

    @staticmethod
    def by_input(values: Tensor, matching: Tensor) -> Tensor:
        """(B, q, N): each input's part of `values`, which are (q, N) or (B, q, N) by output."""
        index = matching[:, None].expand(-1, values.shape[-2], -1)
        return values.expand_as(index).gather(2, index)

    def sources(self, phantom: Tensor) -> Tensor:
        """(B, N): the input from which each row's output comes."""
        return torch.where(phantom == NO_PHANTOM, torch.arange(self.num_rows, device=phantom.device), phantom)

    def inputs_at(self, phantom: Tensor) -> Tensor:
        return self.x[self.sources(phantom)] if phantom.numel() else self.x

    def with_phantoms(self, phantom: Tensor) -> Reader:
        """The model as each chain sees it, with its phantoms in `x` and in `basis`."""
        if not phantom.numel():
            return self
        basis = self.basis.for_rows(self.sources(phantom))
        other = copy.copy(self)
        other.x = self.inputs_at(phantom)
        other.basis = basis
        return other

    def with_outputs(self, y: Tensor) -> Reader:
        """The model with each chain's own standardised outputs (B, q, N)."""
        other = copy.copy(self)
        other.basis = self.basis
        other.y = y if self.missing is None else y.masked_fill(self.missing, 0.0)
        for name in ("fixed_y", "summary"):
            vars(other).pop(name, None)
        return other

    def has(self, name: str) -> bool:
        return name in self._shapes

    @property
    def y_or_nan(self) -> Tensor:
        return self.y if self.missing is None else self.y.masked_fill(self.missing, torch.nan)

    def inputs(self, x: Tensor) -> Tensor:
        """Standardised, and stored by columns."""
        return ((x.double() - self._x_centre) / self.x_unit).T.contiguous().T

    def in_standard_units(self, y: Tensor) -> Tensor:
        return (y - self._y_centre) / self.y_unit

    def in_units(self, y: Tensor) -> Tensor:
        return self._y_centre + y * self.y_unit

    def is_shared(self, name: str) -> bool:
        """Whether a variance is one number for all outputs or all factors."""
        return not self._shapes[name]

    def mean_variance(self, name: str) -> float:
        """The standardised prior variance of `baseline` or `factor_mean`, or 0 if it is not among `updated`."""
        return self._mean_variances[name] if name in self.updated else 0.0

    @cached_property
    def _mean_variances(self) -> dict[str, float]:
        units = {"factor_mean": 1.0, "baseline": self.y_unit}
        return {
            name: float((self.priors[name].stddev / unit)[0]) ** 2
            for name, unit in units.items()
            if name in self.priors
        }

    def log_prior(self, name: str, log_value: Tensor) -> Tensor:
        """The log density of the logarithm of a positive site in `priors`, in the data's units, cell by cell."""
        fn = self.priors[name]
        value = log_value.exp()
        return torch.where(fn.support.check(value), fn.log_prob(value) + log_value, -torch.inf)

    def _fields(self, run: Run) -> tuple[Tensor, ...]:
        """One chain's shared fields, in the order of `_NAMES`. A site that the model lacks gets a neutral value."""
        one = self.x.new_ones(())
        direct_unit = self.y_unit / self.x_unit[:, None]
        fields = dict.fromkeys(_NAMES, one)
        fields["direct"] = torch.zeros_like(direct_unit)
        fields["gate_variance"] = torch.zeros_like(one)
        fields |= {name: value.double() for name, value in run.values.items() if name in _NAMES}
        if "gate_slopes" in run.values:
            fields["gate_slopes"] = fields["gate_slopes"] * self.x_unit
        else:
            fields["gate_slopes"] = fields["slopes"][:, :0]
        fields["loadings"] = fields["loadings"] / self.y_unit
        fields["slopes"] = fields["slopes"] * self.x_unit
        fields["direct"] = (fields["direct"] / direct_unit).T
        if self.columns is not None:
            fields["sigma"] = self.columns.sigma(cells(of_true_pairs(run.fn)).noises, one)
        fields["sigma"] = fields["sigma"] / self.y_unit
        fields["loading_share"] = fields["loading_share"][None][: int("loading_share" in run.values)]
        fields["baseline"] = self.in_standard_units(fields["baseline"])
        for name in ("usage", "factor_variance", "loading_variance", "gate_variance"):
            fields[name] = fields[name].expand(self.slots)
        return tuple(fields[name] for name in _NAMES)

    def _noise_values(self, run: Run) -> tuple[Tensor, ...]:
        return tuple(run.values[name].double() for name in self._noise_names)

    def read_noise_sites(self, points: Tensor) -> dict[str, Tensor]:
        """The values (B, size) of the likelihoods' shared sites, at points that lack the per-row sites."""
        return dict(zip(self._noise_names, self.compiled_noise(points), strict=True)) if self._noise_names else {}

    def read_log_rates(self, points: Tensor) -> Tensor:
        """(B, N, counts), at whole points."""
        return points[:, self._places[LOG_RATES]].unflatten(1, (self.num_rows, -1)).double()

    def write_sites(self, points: Tensor, values: dict[str, Tensor]) -> None:
        """Give continuous sites these values, which are in the data's units."""
        for name, value in values.items():
            points[:, self._places[name]] = self._inverses[name](value).flatten(1)

    def read_shared(self, points: Tensor) -> Parameters:
        """The fields at points (B, P) that lack the factors, for no rows."""
        fields = {name: value.contiguous() for name, value in zip(_NAMES, self.compiled(points), strict=True)}
        return Parameters(**fields, factors=fields["usage"][..., None][..., :0], phantom=points[:, :0].long())

    def read(self, points: Tensor) -> Parameters:
        """The fields at whole points. They may share memory with them, so `take` them before any write."""
        params = self.read_shared(points.index_select(1, self.shared_indices))
        params.factors = self.factors_in(points).mT.double()
        params.phantom = points[:, self._places.get("phantom", slice(0))].long()
        return params

    def factors_in(self, points: Tensor) -> Tensor:
        """A view (B, N, slots)."""
        return points[:, self._places["factors"]].unflatten(1, (-1, self.slots))

    def most_factors(self, points: Tensor) -> int:
        """The largest number that a buffet has at any of the points. This waits for the device."""
        if not self.target.sites["usage"].spiked:
            return self.slots
        return int(points[:, self._places["usage"]].count_nonzero(1).max())

    def read_run(self, run: Run) -> Parameters:
        """The fields of one run, as a batch of one."""
        fields = {name: value[None] for name, value in zip(_NAMES, self._fields(run), strict=True)}
        factors = run.values.get("factors", self.x[:0, :1])
        phantom = run.values.get("phantom", self.shared_indices[:0])
        return Parameters(**fields, factors=factors.T.double()[None], phantom=phantom[None])

    def write(self, points: Tensor, new: Parameters, names: set[str], slots: Tensor | None = None) -> Tensor:
        """A copy of `points` in which the per-row sites, the usage and the sites `names` have their `new` values.

        The factors go to `slots` (B, W), if they are only some.
        """
        values = {name: getattr(new, name) for name in _NAMES}
        values["loadings"] = new.loadings * self.y_unit
        values["slopes"] = new.slopes / self.x_unit
        values["direct"] = new.direct.mT * (self.y_unit / self.x_unit[:, None])
        values["sigma"] = new.sigma * self.y_unit
        values["baseline"] = self.in_units(new.baseline)
        if new.gated:
            values["gate_slopes"] = new.gate_slopes / self.x_unit

        points = points.clone()
        for name in names & self._inverses.keys() & values.keys():
            value = values[name]
            if value.dim() > 1 + len(self._shapes[name]):  # one number, which the field repeats
                value = value[:, 0]
            points[:, self._places[name]] = self._inverses[name](value).reshape(len(points), -1)
        if self.sparse:
            points[:, self._places["usage"]] = self._inverses.get("usage", torch.clone)(new.usage)
        if slots is None:
            slots = torch.arange(self.slots, device=points.device)[None]
        self.write_factors(points, new.factors, slots)
        points[:, self._places.get("phantom", slice(0))] = new.phantom
        return points

    def write_factors(self, points: Tensor, factors: Tensor, slots: Tensor) -> None:
        """Put `factors` (B, W, N) into `slots` (B or 1, W) of `points`."""
        values = factors.mT.to(points.dtype)
        self.factors_in(points).scatter_(2, slots[:, None].expand_as(values), values)

    def differences(self, run: Run) -> set[str]:
        """The sites whose log density in `run` is not what the updates assume. "y" stands for the outputs."""
        params = self.read_run(run)
        x = self.inputs_at(params.phantom).view_as(self.x)
        matching = run.rows.groups.any_matching
        assumed = {name: fn.log_prob(run.values[name]).sum() for name, fn in self.priors.items()}
        assumed |= self._assumed_for_weights(params)
        assumed |= self._assumed_for_factors(params, x)
        if self.columns is None:
            assumed["y"] = self._assumed_for_outputs(params, x, matching)
        else:
            assumed |= self._assumed_for_likelihoods(self.columns, run, params, x)
        traced = run.terms | {"y": run.pairs(matching)}

        tolerance = torch.finfo(run.rows.x.dtype).eps ** 0.5
        different = set()
        for name in assumed.keys() & {*self.updated, *self.noise_sites, "y", "usage", "factors", LOG_RATES}:
            size = run.values.get(name, self.y).numel()
            gap = (assumed[name] - traced[name].sum(dtype=torch.float64)).abs()
            if not gap <= tolerance * (size + assumed[name].abs()):  # so that NaN counts as different
                different.add(name)
        return different

    def _assumed_for_weights(self, params: Parameters) -> dict[str, Tensor]:
        """In standard units the weights and means are centred Normals, and the gates' variances are log-Normal."""
        log_x_unit = self.x_unit.log()
        log_y_unit = self.y_unit.log()
        log_units = {
            "loadings": log_y_unit,
            "slopes": -log_x_unit,
            "gate_slopes": -log_x_unit[: params.gate_slopes.shape[2]],
            "direct": log_y_unit[:, None] - log_x_unit,
            "baseline": log_y_unit,
            "factor_mean": torch.zeros_like(params.factor_mean),
        }
        variances = {name: getattr(params, variance)[0][..., None] for name, variance in VARIANCES.items()}
        variances |= {name: params.alpha.new_tensor(value) for name, value in self._mean_variances.items()}
        assumed = {
            name: (_log_normal(getattr(params, name), variance) - log_units[name]).sum()
            for name, variance in variances.items()
        }
        loadings = params.loading_prior.log_prob(params.loadings) - math.log(2 * math.pi) / 2
        assumed["loadings"] = (loadings - log_y_unit).sum()
        gate_prior = dist.LogNormal(params.gate_median.log(), self.gate_spread)
        return assumed | {"gate_variance": gate_prior.log_prob(params.gate_variance).sum()}

    def _assumed_for_factors(self, params: Parameters, x: Tensor) -> dict[str, Tensor]:
        loc = params.factor_means(x)[0].T
        scale = params.factor_variance[0].sqrt()
        factors = params.factors[0].T
        if not self.sparse:
            return {"factors": dist.Normal(loc, scale).log_prob(factors).sum()}
        usage = params.usage[0]
        sticks = not self.target.sites["usage"].spiked
        switches = Switches(usage, self.num_rows, nonempty=not sticks)
        if params.gated:
            switches = GatedSwitches(usage, params.gate_gains[0], x @ params.gate_slopes[0].T, nonempty=not sticks)
        assumed = {"factors": SpikeAndSlab(switches, loc, scale).log_prob(factors).sum()}
        if not sticks:
            buffet = BuffetUsage(params.alpha[0], self.num_rows, self.slots, params.concentration[0])
            assumed["usage"] = buffet.log_prob(usage)
        return assumed

    def _assumed_for_outputs(self, params: Parameters, x: Tensor, matching: Tensor) -> Tensor:
        residuals = self.y[:, matching] - params.linear_part(x) - params.factor_part()
        terms = _log_normal(residuals, params.sigma[..., None].square()) - self.y_unit.log()[:, None]
        if self.missing is not None:
            terms = terms * ~self.missing[:, matching]
        return terms.sum()

    def _assumed_for_likelihoods(self, columns: Columns, run: Run, params: Parameters, x: Tensor) -> dict[str, Tensor]:
        assert run.rows.outputs is not None
        matching = run.rows.groups.any_matching
        eta = self.in_units((params.linear_part(x) + params.factor_part())[0].T)
        sites = dict(zip(self._noise_names, self._noise_values(run), strict=True))
        noises = {name: columns.noise(name, sites) for name in columns.places}
        assumed = {}
        log_rates = run.values.get(LOG_RATES)
        if log_rates is not None:
            log_rates = log_rates.double()
            counts = columns.index(columns.having(COUNTS))
            variances = columns.sigma(noises, eta)[counts].square()
            assumed[LOG_RATES] = _log_normal(log_rates - eta[:, counts], variances).sum()
        terms = columns.log_prob(noises, eta, log_rates, run.rows.outputs.values.double()[matching])
        if self.missing is not None:
            terms = terms.masked_fill(self.missing.T[matching], 0.0)
        return assumed | {"y": terms.sum()}


def summary(basis: Basis, y: Tensor, augmented: Tensor | None) -> tuple[Tensor, Tensor]:
    """The coordinates of each output, and its sum of squares, with its values at any `augmented` rows."""
    squares = torch.linalg.vector_norm(y, dim=2).square()
    if augmented is not None:
        squares = squares + augmented.square().sum(2)
    return basis.project(y, augmented), squares


def _suits(name: str, fn: Distribution) -> bool:
    """Whether the updates can take this prior. A variance's must be the same in every slot, since they reorder them."""
    if fn.event_shape:
        return False
    if name in _ANY_PRIOR:
        return True
    family = _CONJUGATE_PRIORS[name]
    if type(fn).__name__ != family:
        return False
    if family == "InverseGamma":
        parameters = (getattr(fn, key) for key in ("concentration", "rate"))
        return all(bool(value.min() == value.max()) for value in parameters)
    return True


def _in_double(fn: Distribution) -> Any:
    """A copy with float64 parameters. Torch's gamma distribution would round its values to its parameters' dtype."""
    other = copy.copy(fn)
    for name, value in vars(fn).items():
        if isinstance(value, Distribution):
            vars(other)[name] = _in_double(value)
        elif isinstance(value, Tensor) and value.is_floating_point():
            vars(other)[name] = value.double()
    return other


def _log_normal(values: Tensor, variance: Tensor) -> Tensor:
    return -(values.square() / variance + variance.log() + math.log(2 * math.pi)) / 2
