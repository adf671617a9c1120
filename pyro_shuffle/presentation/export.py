"""A fit as ArviZ takes it. Only this file knows that ArviZ 0.23 and 1.x differ."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Collection, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro import poutine
from torch import Tensor

from pyro_shuffle.compat import is_deterministic
from pyro_shuffle.data import Data
from pyro_shuffle.data.completions import what_is_unknown
from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.estimate import Mode, Pooled
from pyro_shuffle.matching.limits import BETHE, ON_REQUEST, ONCE
from pyro_shuffle.matching.prior import MatchingPrior
from pyro_shuffle.matching.starts import likeliest_links, random_matchings
from pyro_shuffle.models.primitive import Capture
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.posterior import names, pointwise
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.posterior.predictions import simulations

GROUPS = ("log_likelihood", "posterior_predictive", "prior")
_STATISTICS = {"divergent": "diverging", "accept": "acceptance_rate", "log_likelihood": "conditional_log_likelihood"}
_CELLS, _NANOSECONDS, _PRIOR_DRAWS, _FEWEST = 20_000_000, 20e9, 200, 400
_TWO_STAGES = (
    "The draws are pooled over a linking model's pairings. LOO then scores the fitted model's predictions of a group "
    "that is left out, roughly, since the linking model has seen every group."
)


def _import_arviz() -> Any:
    """As it is imported, ArviZ 0.23 writes the date to the user's cache folder, and fails if it cannot."""
    try:
        return import_module("arviz")
    except OSError:
        from unittest.mock import patch

        with tempfile.TemporaryDirectory() as folder, patch("platformdirs.user_cache_dir", return_value=folder):
            return import_module("arviz")


class Export:
    """Builds the groups of one fit. Use it inside `isolated`."""

    def __init__(self, fit: Fit) -> None:
        self._target = target = fit.target
        self._estimate = estimate = fit.estimate
        self._rows = fit.rows
        self._engine = fit.engine
        self._generator = fit.generator()
        self._name = target.run(estimate.states.point[0]).name
        self._lead = estimate.points.shape[:2]
        is_mode = isinstance(estimate, Mode)
        self._points = (estimate.points.flatten(0, 1) if is_mode else estimate.predictors).unflatten(0, self._lead)
        if is_mode:
            self._points = self._points[..., target.shared_indices]
        rows, labels = self._rows, self._rows.names.y.rows
        self._output_axes = {"output": range(rows.num_outputs) if labels is None else labels}
        self._output_axes |= names.axes(target, "intercept", rows.scaling.y.mean.shape)
        # Each row of a linked table is a group of its own.
        self._group_names = rows.names.groups if rows.names.blocks is None else self._output_axes["output"]

    def tree(self, posterior: dict[str, np.ndarray], wanted: Collection[str], findings: list[Finding]) -> Any:
        import xarray

        arviz = _import_arviz()
        groups = self.groups(posterior, wanted, findings)
        if arviz.__version__.startswith("0."):
            return arviz.InferenceData(**groups)
        return xarray.DataTree.from_dict(groups)

    def groups(
        self, posterior: dict[str, np.ndarray], wanted: Collection[str], findings: list[Finding]
    ) -> dict[str, Any]:
        """An `xarray.Dataset` for each of ArviZ's groups."""
        groups = {"posterior": self._sites(posterior), **self._given()}
        history = self._estimate.history
        if history.index.names == ["chain", "draw"]:
            columns = {_STATISTICS.get(key, key): history[key].to_numpy().reshape(self._lead) for key in history}
            groups["sample_stats"] = self._sites(columns)
        if "log_likelihood" in wanted:
            groups |= self._log_likelihood()
        if "posterior_predictive" in wanted:
            groups |= self._predictive()
        if "prior" in wanted:
            groups |= self._prior()
        groups["posterior"].attrs |= {
            "inference_library": "pyro-shuffle",
            "plan": str(self._estimate.plan),
            "findings": "\n".join(map(str, findings)),
        }
        return groups

    def _sites(self, values: dict[str, np.ndarray]) -> Any:
        axes = {name: names.axes(self._target, name, value.shape[2:]) for name, value in values.items()}
        return _dataset(
            {name: (value, _draws(*map(range, value.shape[:2])) | axes[name]) for name, value in values.items()}
        )

    def _given(self) -> dict[str, Any]:
        rows, target = self._rows, self._target
        assert rows.y is not None
        count, given, links = rows.num_inputs, rows.names.x.rows, rows.mismatch
        axis, labels = {"input": range(count) if given is None else given}, _coordinate(self._group_names)
        arrays = {"x": (rows.x, axis | names.axes(target, "x" if rows.x.dim() > 2 else "coef", rows.x.shape[1:]))}
        for name, value in rows.extras.items():
            arrays[f"extra_{name}"] = value, axis | names.axes(target, f"extra_{name}", value.shape[1:])
        if links is not None and links.blocks is not None:
            arrays["certain"] = ~links.doubtful, axis
            arrays |= {"scores": (links.scores, axis | {"score": rows.names.scores})} if rows.names.scores else {}
        constant: dict = {name: (value[:count].cpu().numpy(), axes) for name, (value, axes) in arrays.items()}
        constant["input_group"] = labels[rows.groups.of_input[:count].cpu().numpy()], axis
        if links is not None and links.blocks is not None and rows.names.blocks is not None:
            constant["block"] = _coordinate(rows.names.blocks)[links.blocks.cpu().numpy()], axis
        of_output = rows.groups.of_output[: rows.num_outputs].cpu().numpy()
        constant["output_group"] = labels[of_output], {"output": self._output_axes["output"]}
        observed = {self._name: (rows.y[: rows.num_outputs].cpu().numpy(), self._output_axes)}
        given = _dataset(constant)
        if (unknown := what_is_unknown(rows)) is not None:
            given.attrs["note"] = f"x is one drawn table, since {unknown}. The predictive draws take that one."
        return {"observed_data": _dataset(observed), "constant_data": given}

    def _thinned(self, affordable: float) -> tuple[Tensor, dict[str, Sequence[int]]]:
        """About that many of the draws, evenly spaced, and their coordinates."""
        chains, draws = self._lead
        step = min(max(int(chains * draws / max(affordable, 1)), 1), draws)
        return self._points[:, ::step].flatten(0, 1), _draws(range(chains), range(0, draws, step))

    def _log_likelihood(self) -> dict[str, Any]:
        groups = self._rows.groups
        if (unknown := what_is_unknown(self._rows)) is not None:
            _tell(
                f"There is no log_likelihood group, so no LOO: {unknown}, and the model says nothing of those columns. "
                "Compare models on new, complete rows, by predict_log_density."
            )
            return {}
        if self._rows.candidates is not None:
            _tell("There is no log_likelihood group, so no LOO: a linker's pairs have no groups to leave out.")
            return {}
        if groups.largest > BETHE:
            _tell(
                f"There is no log_likelihood group, so no LOO: a group of {groups.largest:,} rows is too large to sum "
                f"its matchings out (the limit is {BETHE}). Compare models by their findings instead."
            )
            return {}
        affordable = min(
            max(_NANOSECONDS / pointwise.cost(self._target, self._engine), _FEWEST), 10 * _CELLS / groups.count
        )
        points, draws = self._thinned(affordable)
        values = pointwise.group_log_likelihoods(self._target, self._engine, points, self._generator).unflatten(
            0, (self._lead[0], -1)
        )
        found = _dataset({self._name: (values.cpu().numpy(), draws | {"group": self._group_names})})
        limits = pointwise.limits(self._target, self._engine)
        found.attrs["method"] = "; ".join(["by group, with the matching summed out", *(limits or ["exact"])])
        if isinstance(self._estimate, Pooled):
            found.attrs["stages"] = _TWO_STAGES
        if limits and (groups.largest > ONCE or not self._engine.sums_row_sites_closely):
            _tell(f"The log-likelihood is approximate: {'; '.join(limits)}. Trust only large differences in LOO.")
        return {"log_likelihood": found}

    def _dealt(self, by_input: Tensor) -> np.ndarray:
        """Simulated outputs (E, N, ...), shuffled afresh as the model says, with NaN where they have no input."""
        rows = self._rows
        if rows.real is not None:
            by_input = by_input.masked_fill(~rows.real.view(-1, *(1,) * (by_input.dim() - 2)), torch.nan)
        if rows.candidates is not None:
            matchings = likeliest_links(rows).expand(len(by_input), -1)
        elif self._target.weighs_pairs:
            prior = MatchingPrior(self._target.run(self._target.first_point(0.0)).pairs)
            matchings = prior.sample((len(by_input),), self._generator)
        else:
            matchings = random_matchings(rows, len(by_input), self._generator)
        held = invert(matchings)[:, : rows.num_outputs]
        return by_input[torch.arange(len(held), device=held.device)[:, None], held].cpu().numpy()

    def _can_deal(self, group: str) -> bool:
        if self._target.weighs_pairs and self._rows.groups.largest > ON_REQUEST:
            _tell(f"There is no {group} group, since a prior with log_weight is drawn in groups of up to {ON_REQUEST}.")
            return False
        return True

    def _predictive(self) -> dict[str, Any]:
        if not self._can_deal("posterior_predictive"):
            return {}
        rows = self._rows
        points, draws = self._thinned(_CELLS / (len(rows) * rows.scaling.y.mean.numel()))
        view = rows.take(torch.arange(len(rows), device=points.device))
        try:
            values = self._dealt(simulations(self._target.for_new_rows(), points, view))
        except NotImplementedError:
            _tell("There is no posterior_predictive group, since the likelihood has no `sample` method.")
            return {}
        values = values.reshape(self._lead[0], -1, *values.shape[1:])
        return {"posterior_predictive": _dataset({self._name: (values, draws | self._output_axes)})}

    def _prior(self) -> dict[str, Any]:
        if not self._can_deal("prior"):
            return {}
        target, rows, sites, outputs = self._target, self._rows, [], []
        if any(site.parameter for site in target.sites.values()):
            _tell("There is no prior group, since the model has parameters that it does not sample.")
            return {}
        size = len(rows) * rows.scaling.y.mean.numel() + sum(target.for_new_rows().sizes)
        data = Data.from_rows(rows)
        for _ in range(max(min(_PRIOR_DRAWS, _CELLS // size), 1)):
            try:
                with poutine.trace() as tracer, Capture() as capture:
                    target.model(data)
                outputs.append(capture.call(data)[1].fn.sample().to(rows.x.dtype))
            except (NotImplementedError, RuntimeError) as error:
                _tell(f"There is no prior group, since the model could not be simulated from its priors ({error!r}).")
                return {}
            nodes = {name: node for name, node in tracer.trace.nodes.items() if node["type"] == "sample"}
            kept = (n for n, node in nodes.items() if n in target.sites or is_deterministic(node))
            sites.append({name: nodes[name]["value"] for name in kept if name not in target.per_row})
        values = {name: torch.stack([one[name] for one in sites]).cpu().numpy()[None] for name in sites[0]}
        simulated = self._dealt(torch.stack(outputs))[None], _draws(range(1), range(len(outputs))) | self._output_axes
        return {"prior": self._sites(values), "prior_predictive": _dataset({self._name: simulated})}


def _tell(message: str) -> None:
    warnings.warn(Finding("approximate", message).warning(), stacklevel=6)


def _draws(chains: Sequence[int], draws: Sequence[int]) -> dict[str, Sequence[int]]:
    return {"chain": chains, "draw": draws}


def _coordinate(labels: Any) -> np.ndarray:
    """Numbers stay numbers, and all else becomes text, which netCDF can hold. Repeated labels give way to positions."""
    index = pd.Index(labels, tupleize_cols=False).to_flat_index()
    if not index.is_unique:
        return np.arange(len(index))
    return index.to_numpy() if index.dtype.kind in "iuf" else np.array(list(map(str, index)), dtype=object)


def _dataset(arrays: dict[str, tuple[np.ndarray, dict[str, Any]]]) -> Any:
    import xarray

    coordinates = {dim: _coordinate(labels) for _, axes in arrays.values() for dim, labels in axes.items()}
    # A site may have the name of a dimension, which then gives way. To netCDF, "/" would mean a group.
    dims = {dim: (f"{dim}_" if dim in arrays else dim).replace("/", "|") for dim in coordinates}
    variables = {name.replace("/", "|"): ([dims[dim] for dim in axes], value) for name, (value, axes) in arrays.items()}
    return xarray.Dataset(variables, {dims[dim]: labels for dim, labels in coordinates.items()})
