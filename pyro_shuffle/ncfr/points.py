"""Between a factor model's points and its `Parameters`."""

from __future__ import annotations

from itertools import accumulate

import torch
from torch import Tensor

from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.mixed import LOG_RATES, NOISE_SITES
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.ncfr.layout import Layout
from pyro_shuffle.ncfr.parameters import SHARED, Parameters
from pyro_shuffle.ncfr.standardised import Standardised
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.target import Run, Target


class Points:
    """Reads and writes a batch of points (B, P). `run` is the model's at one random `point`.

    Under the usual priors a `Layout` has the fields' places. Under any others, reading runs the model, as `compiled`.
    """

    def __init__(self, target: Target, data: Standardised, point: Tensor, run: Run) -> None:
        self._data = data
        self._sites = target.sites
        self._slots = target.sites["factors"].shape[1]
        extents = zip(target.sites, accumulate(target.sizes), target.sizes, strict=True)
        self._places = {name: slice(end - size, end) for name, end, size in extents}
        self._shared_indices = target.shared_indices
        self._inverses = run.inverses
        self._dimensions = {name: value.dim() for name, value in run.values.items()}
        self._noise_sites = [name for name in NOISE_SITES if name in run.values and data.columns is not None]

        shared = target.for_new_rows(means=True)
        one_row = target.rows.take(target.rows.groups.inputs[:1])

        def fields_and_noise_sites(point: Tensor) -> tuple[Tensor, ...]:
            run = shared.run(point, one_row)
            return *self._fields(run).values(), *(run.values[name].double() for name in self._noise_sites)

        self.compiled = Compiled(fields_and_noise_sites, (0,))
        self._layout = None
        if data.columns is None and "sigma" in run.fns:
            floor = getattr(cells(run.fns["sigma"]).support, "lower_bound", 0.0) / data.y_unit
            self._layout = Layout.qualifying(target, point, self._fields(run), floor)

    def _fields(self, run: Run) -> dict[str, Tensor]:
        """One chain's, in the order of `SHARED`. A site that the model lacks gets a neutral value."""
        data = self._data
        one = data.x.new_ones(())
        direct_unit = data.y_unit / data.x_unit[:, None]
        fields = dict.fromkeys(SHARED, one)
        fields["direct"] = torch.zeros_like(direct_unit)
        fields["gate_variance"] = torch.zeros_like(one)
        fields |= {name: value.double() for name, value in run.values.items() if name in SHARED}
        if "gate_slopes" in run.values:
            fields["gate_slopes"] = fields["gate_slopes"] * data.x_unit
        else:
            fields["gate_slopes"] = fields["slopes"][:, :0]
        fields["loadings"] = fields["loadings"] / data.y_unit
        fields["slopes"] = fields["slopes"] * data.x_unit
        fields["direct"] = (fields["direct"] / direct_unit).T
        if data.columns is not None:
            fields["sigma"] = data.columns.sigma(cells(of_true_pairs(run.fn)).noises, one)
        fields["sigma"] = fields["sigma"] / data.y_unit
        fields["loading_share"] = fields["loading_share"][None][: int("loading_share" in run.values)]
        fields["baseline"] = data.in_standard_units(fields["baseline"])
        for name in ("usage", "factor_variance", "loading_variance", "gate_variance"):
            fields[name] = fields[name].expand(self._slots)
        return fields

    def read(self, points: Tensor) -> Parameters:
        """The fields at whole points. They may share memory with them, so `take` them before any write."""
        if self._layout is None:
            fields = self._from_the_model(self.shared(points))
        else:
            fields = self._layout.read(points, is_whole=True)
        phantom = self._shared_indices[:0].view(len(points), 0)
        if "phantom" in self._places:
            phantom = points[:, self._places["phantom"]].long()
        return Parameters(**fields, factors=self._factors_in(points).mT.double(), phantom=phantom)

    def shared(self, points: Tensor) -> Tensor:
        """Whole points, without their per-row sites."""
        return points.index_select(1, self._shared_indices)

    def read_shared(self, points: Tensor) -> Parameters:
        """The fields at such points, for no rows."""
        fields = self._from_the_model(points) if self._layout is None else self._layout.read(points, is_whole=False)
        return Parameters(**fields, factors=fields["usage"][..., None][..., :0], phantom=points[:, :0].long())

    def _from_the_model(self, points: Tensor) -> dict[str, Tensor]:
        return {name: value.contiguous() for name, value in zip(SHARED, self.compiled(points), strict=False)}

    def read_noise_sites(self, points: Tensor) -> dict[str, Tensor]:
        """The values (B, size) of the likelihoods' shared sites, at points that lack the per-row sites."""
        return dict(zip(self._noise_sites, self.compiled(points)[len(SHARED) :], strict=True))

    def read_log_rates(self, points: Tensor) -> Tensor:
        """(B, N, counts), at whole points."""
        return points[:, self._places[LOG_RATES]].unflatten(1, (self._data.num_rows, -1)).double()

    def read_run(self, run: Run) -> Parameters:
        """The fields of one run, as a batch of one."""
        fields = {name: value[None] for name, value in self._fields(run).items()}
        factors = run.values.get("factors", self._data.x[:0, :1])
        phantom = run.values.get("phantom", self._shared_indices[:0])
        return Parameters(**fields, factors=factors.T.double()[None], phantom=phantom[None])

    def most_factors(self, points: Tensor) -> int:
        """The largest number that a buffet has at any of the points. This waits for the device."""
        if not self._sites["usage"].spiked:
            return self._slots
        return int(points[:, self._places["usage"]].count_nonzero(1).max())

    def write(self, points: Tensor, new: Parameters, names: set[str], slots: Tensor | None = None) -> Tensor:
        """A copy of `points` in which the per-row sites, the usage and the sites `names` have their `new` values.

        The factors go to `slots` (B, W), if they are only some.
        """
        if self._layout is not None and self._layout.sites <= {*names, "usage"}:
            points = self._layout.write(points, vars(new))
        else:
            points = points.clone()
            self.write_sites(points, self._in_units(new, names))
        if slots is None:
            slots = torch.arange(self._slots, device=points.device)[None]
        factors = new.factors.mT.to(points.dtype)
        self._factors_in(points).scatter_(2, slots[:, None].expand_as(factors), factors)
        if "phantom" in self._places:
            points[:, self._places["phantom"]] = new.phantom
        return points

    def _in_units(self, params: Parameters, names: set[str]) -> dict[str, Tensor]:
        """The values of the usage and of the continuous sites among `names`."""
        data = self._data
        values = {name: getattr(params, name) for name in SHARED}
        values["loadings"] = params.loadings * data.y_unit
        values["slopes"] = params.slopes / data.x_unit
        values["direct"] = params.direct.mT * (data.y_unit / data.x_unit[:, None])
        values["sigma"] = params.sigma * data.y_unit
        values["baseline"] = data.in_units(params.baseline)
        if params.gated:
            values["gate_slopes"] = params.gate_slopes / data.x_unit

        found = {"usage": params.usage} if "usage" in self._sites else {}
        for name in names & self._inverses.keys() & values.keys():
            is_repeated = values[name].dim() > 1 + self._dimensions[name]  # the site is one number
            found[name] = values[name][:, 0] if is_repeated else values[name]
        return found

    def write_sites(self, points: Tensor, values: dict[str, Tensor]) -> None:
        """Give sites these values, which are in the data's units."""
        for name, value in values.items():
            raw = self._inverses[name](value) if name in self._inverses else value
            points[:, self._places[name]] = raw.reshape(len(points), -1)

    def _factors_in(self, points: Tensor) -> Tensor:
        """A view (B, N, slots)."""
        return points[:, self._places["factors"]].unflatten(1, (-1, self._slots))
