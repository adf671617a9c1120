"""A whole fit, to and from a file."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pyro_shuffle import storage
from pyro_shuffle.errors import DataError, Finding
from pyro_shuffle.infer.estimate import Estimate
from pyro_shuffle.infer.plan import Plan, Step
from pyro_shuffle.presentation.export import Export
from pyro_shuffle.presentation.fitted import Fitted
from pyro_shuffle.program.density import State
from pyro_shuffle.program.isolation import isolated, own_stream
from pyro_shuffle.program.target import Target
from pyro_shuffle.saved import points
from pyro_shuffle.saved.data import data_entry, data_from
from pyro_shuffle.saved.labels import frame_entry, frame_from
from pyro_shuffle.saved.models import WrongModel, model_entry, model_from

VERSION = 1
_PAIRS = ("outputs", "inputs", "probabilities")


class Parts(NamedTuple):
    """What a `Result` is made of."""

    target: Target
    estimate: Estimate
    seed: int
    posterior: dict[str, np.ndarray]
    diagnosis: dict[str, Any]  # the values of the cached properties of `Diagnosis`
    pairs: Any  # and of `Result._pairs`, or None


def write(result: Fitted, path: storage.FilePath) -> None:
    storage.check_writable(path)
    target, estimate, findings = result._target, result._estimate, result.diagnose()
    plan, rivals = result.plan, estimate.rivals
    with isolated(target.data, result._seed):
        export = Export(target, estimate, own_stream(target.data, result._seed))
        groups = export.groups(result.posterior, (), findings)
        shared = estimate.points.flatten(0, 1)
        shared = shared[:, target.indices(target.for_new_rows().sites)] if estimate.with_rows else shared
        ensemble = not torch.equal(estimate.predictors, shared)
        tree = {
            "release": import_module("pyro_shuffle").__version__,
            "seed": result._seed,
            "model": model_entry(target.program),
            "data": data_entry(target.data),
            "posterior": result.posterior,
            "per_row": target.per_row,
            "over_rows": target.over_rows,
            "derived": list(estimate.derived or ()),
            "draws": points.points_entry(target, estimate.points, estimate.with_rows, result.posterior),
            "predictors": points.points_entry(target, estimate.predictors[None], False) if ensemble else None,
            "states": points.points_entry(target, estimate.states.point[None], True),
            "matchings": estimate.states.matching,
            "probes": points.probes(target, estimate.states),
            "starts": rivals and {"points": points.points_entry(target, rivals[0][None], True), "heights": rivals[1]},
            "pairs": _pairs_entry(estimate.pairs),
            "matches": _pairs_entry(vars(result).get("_pairs")),
            "imputed": estimate.imputed,
            "traces": estimate.traces,
            "history": frame_entry(result.history),
            "plan": {
                "method": plan.method,
                "steps": [{"sites": step.sites, "update": step.update, "exact": step.exact} for step in plan.steps],
                "notes": plan.notes,
            },
            "findings": [{"code": finding.code, "message": finding.message} for finding in findings],
            "checks": frame_entry(result._diagnosis.checks),
            "spread": frame_entry(vars(result._diagnosis).get("spread")),
        }
    storage.write(path, "fit", VERSION, tree, groups)


def _pairs_entry(pairs: tuple[Tensor, ...] | None) -> dict[str, Tensor] | None:
    return None if pairs is None else dict(zip(_PAIRS, pairs, strict=True))


def read(path: storage.FilePath, model: Any, device: torch.device) -> Parts:
    tree, name = storage.read(path, "fit", VERSION), repr(os.fspath(path))
    advice = "Pass the model as it was fitted: ps.load(path, model=...)."
    try:
        return _parts(tree, model, device)
    except WrongModel as error:
        raise DataError(f"{name} {error}. {advice}") from None
    except torch.OutOfMemoryError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        if model is not None:
            raise DataError(f"{name} holds a fit on which this model fails with {error!r}. {advice}") from error
        raise DataError(f"{name} is damaged ({error!r}). Copy it again from its source.") from error


def _parts(tree: dict[str, Any], model: Any, device: torch.device) -> Parts:
    def tensors(entry: Any) -> Any:
        return tree_map_only(np.ndarray, lambda array: torch.from_numpy(array).to(device), entry)

    def pairs(entry: Any) -> Any:
        return entry and tuple(tensors(entry[key]) for key in _PAIRS)

    data, program = data_from(tree["data"])._to(device), model_from(tree["model"], model)
    with isolated(data, tree["seed"]):
        target = Target(program, data)
        target.per_row, target.over_rows = tree["per_row"], tree["over_rows"]
        points.check_sites(tree["states"], target)
        moved = points.has_moved(tree["states"], target)
        states = State(points.points_from(tree["states"], target, moved)[0], tensors(tree["matchings"]))
        points.check_probes(tree["probes"], target, states)
        draws, with_rows = points.points_from(tree["draws"], target, moved), tree["draws"]["with_rows"]
        predictors: Tensor = draws.flatten(0, 1)
        if tree["predictors"] is not None:
            predictors = points.points_from(tree["predictors"], target, moved)[0]
        elif with_rows:
            predictors = predictors[:, target.indices(target.for_new_rows().sites)]
        starts, plan = tree["starts"], tree["plan"]
        rivals = starts and (points.points_from(starts["points"], target, moved)[0], tensors(starts["heights"]))
    steps = [Step(tuple(step["sites"]), step["update"], step["exact"]) for step in plan["steps"]]
    estimate = Estimate(
        draws,
        predictors,
        states,
        Plan(plan["method"], steps, plan["notes"]),
        frame_from(tree["history"]),
        findings=[],
        pairs=pairs(tree["pairs"]),
        with_rows=with_rows,
        imputed=tensors(tree["imputed"]),
        traces=tensors(tree["traces"]),
        derived={name: tensors(tree["posterior"][name]) for name in tree["derived"]},
        rivals=rivals,
    )
    findings = [Finding(finding["code"], finding["message"]) for finding in tree["findings"]]
    diagnosis = {"findings": findings, "checks": frame_from(tree["checks"])}
    diagnosis |= {} if tree["spread"] is None else {"spread": frame_from(tree["spread"])}
    return Parts(target, estimate, tree["seed"], tree["posterior"], diagnosis, pairs(tree["matches"]))
