"""A whole fit, to and from a file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle import storage
from pyro_shuffle.compat import tree_map_only
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.diagnostics.diagnosis import Diagnosis
from pyro_shuffle.engine_choice import choose_engine
from pyro_shuffle.errors import DataError, Finding
from pyro_shuffle.infer.estimate import Chains, Draws, Estimate, Mode, Pooled, Starts
from pyro_shuffle.infer.plan import Plan, Step
from pyro_shuffle.matching.counts import PairProbabilities
from pyro_shuffle.pooling.choice import linking_rows, with_mismatch_priors
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.presentation.export import Export
from pyro_shuffle.presentation.fitted import Fitted
from pyro_shuffle.program.density import State
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.target import Model, Target
from pyro_shuffle.saved import points
from pyro_shuffle.saved.data import data_entry, data_from, with_columns_read
from pyro_shuffle.saved.labels import frame_entry, frame_from
from pyro_shuffle.saved.migrated import Migrated
from pyro_shuffle.saved.models import WrongModel, linking_from, model_entry, model_from
from pyro_shuffle.saved.unbounded import BEYOND_BOUNDS, HideBounds
from pyro_shuffle.saved.unwarped import SkipWarps, may_predate_warps

VERSION = 2
_PAIRS = ("outputs", "inputs", "probabilities")
_TABLES = ("checks", "spread", "between_groups")  # cached properties of `Diagnosis`


class Parts(NamedTuple):
    """What a `Result` is made of."""

    fit: Fit
    posterior: dict[str, np.ndarray]
    diagnosis: dict[str, Any]  # the values of the cached properties of `Diagnosis`
    linking: Parts | None


def write(result: Fitted, path: storage.FilePath, all_columns: bool = False) -> None:
    storage.check_writable(path)
    fit = result.fit
    findings = result.diagnose()
    with fit.isolated():
        groups = Export(fit).groups(result.posterior, (), findings)
    rows = fit.rows if all_columns else with_columns_read(fit.rows, fit.spare_columns)
    tree = {
        "release": import_module("pyro_shuffle").__version__,
        "seed": fit.seed,
        "data": data_entry(rows),
        **_stage_entries(result.diagnosis),
        "linking": result.diagnosis.linking and _linking_entries(result.diagnosis.linking),
    }
    storage.write(path, "fit", VERSION, tree, groups)


def _linking_entries(diagnosis: Diagnosis) -> dict[str, Any]:
    """A linking model of the user's may have a background density of its own."""
    outputs = diagnosis.fit.rows.outputs
    assert outputs is not None
    return {**_stage_entries(diagnosis), "background": outputs.background}


def _stage_entries(diagnosis: Diagnosis) -> dict[str, Any]:
    """The entries of one model's fit."""
    fit = diagnosis.fit
    target = fit.target
    estimate = fit.estimate
    plan = estimate.plan
    findings = diagnosis.findings
    with fit.isolated():
        shared = estimate.points.flatten(0, 1)
        shared = shared[:, target.shared_indices] if estimate.with_rows else shared
        ensemble = not torch.equal(estimate.predictors, shared)
        return {
            "model": model_entry(target.program),
            "posterior": diagnosis.posterior,
            "per_row": dict(target.per_row),
            "over_rows": list(target.over_rows),
            "draws": points.points_entry(target, estimate.points, estimate.with_rows, diagnosis.posterior),
            "predictors": points.points_entry(target, estimate.predictors[None], False) if ensemble else None,
            "states": points.points_entry(target, estimate.states.point[None], True),
            "matchings": estimate.states.matching,
            "probes": points.probes(target, estimate.states),
            **_method_entries(estimate),
            "matches": _pairs_entry(fit.known_pairs),
            "history": frame_entry(estimate.history),
            "plan": {
                "method": plan.method,
                "steps": [{"sites": step.sites, "update": step.update, "exact": step.exact} for step in plan.steps],
                "notes": plan.notes,
            },
            "findings": [finding._asdict() for finding in findings],
            # Only what has been worked out: a check that broke down must not stop the save.
            **{name: frame_entry(vars(diagnosis).get(name)) for name in _TABLES},
        }


def _method_entries(estimate: Estimate) -> dict[str, Any]:
    """The entries that only some kinds of estimate have."""
    entries: dict[str, Any] = {"derived": [], "starts": None, "pairs": None, "imputed": None, "traces": None}
    if isinstance(estimate, Mode) and estimate.starts is not None:
        ends = points.points_entry(estimate.target, estimate.starts.points[None], True)
        entries["starts"] = {"points": ends, "heights": estimate.starts.log_densities}
    if isinstance(estimate, Draws):
        entries |= {"pairs": _pairs_entry(estimate.pairs), "imputed": estimate.imputed}
    if isinstance(estimate, Chains):
        entries |= {"traces": estimate.traces, "derived": list(estimate.derived)}
    if isinstance(estimate, Pooled):
        entries["paired_sds"] = estimate.paired_sds
    return entries


def _pairs_entry(pairs: tuple[Tensor, ...] | None) -> dict[str, Tensor] | None:
    return None if pairs is None else dict(zip(_PAIRS, pairs, strict=True))


def read(path: storage.FilePath, model: Any, linking: Any, device: torch.device) -> Parts:
    """`model` and `linking` are the user's own code in the fitted model and in its linking model, or None."""
    tree = storage.read(path, "fit", VERSION)
    with _explained(path, "model", model):
        rows = data_from(tree["data"]).to(device)
        parts = _fitted_stage(tree, model_from(tree["model"], model, tree["states"]["sites"]), rows, tree["seed"])
    entry = tree.get("linking")  # version 1 has none
    if entry is None:
        if linking is not None:
            raise DataError(f"{os.fspath(path)!r} was fitted with no linking model. Leave out linking=.")
        return parts
    with _explained(path, "linking", linking):
        with parts.fit.isolated():
            program = with_mismatch_priors(linking_from(entry["model"], linking), parts.fit.target)
        if entry["background"] is not None:
            assert rows.outputs is not None
            background = torch.from_numpy(entry["background"]).to(device)
            rows = replace(rows, outputs=rows.outputs._replace(background=background))
        linker = _stage(entry, program, linking_rows(program, rows.unweighted()), tree["seed"])
    return parts._replace(fit=replace(parts.fit, linking=linker.fit), linking=linker)


@contextmanager
def _explained(path: storage.FilePath, argument: str, given: Any) -> Iterator[None]:
    """Blame a failure on the file, or on the code that was `given` as that `argument` of `ps.load`."""
    name = repr(os.fspath(path))
    what = "model" if argument == "model" else "linking model"
    advice = f"Pass the {what} as it was fitted: ps.load(path, {argument}=...)."
    try:
        yield
    except WrongModel as error:
        raise DataError(f"{name} {error}. {advice}") from None
    except torch.OutOfMemoryError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        if given is not None:
            raise DataError(f"{name} holds a fit on which this {what} fails with {error!r}. {advice}") from error
        raise DataError(f"{name} is damaged ({error!r}). Copy it again from its source.") from error


def _fitted_stage(tree: dict[str, Any], program: Model, rows: Rows, seed: int) -> Parts:
    """If the draws do not suit `program`, they may suit what an earlier release made of it."""
    with suppress(WrongModel):
        return _stage(tree, program, rows, seed)
    if may_predate_warps(tree["posterior"]):
        program = Migrated(program, SkipWarps)
        with suppress(WrongModel):
            return _stage(tree, program, rows, seed)
    parts = _stage(tree, Migrated(program, HideBounds), rows, seed)
    if BEYOND_BOUNDS not in parts.diagnosis["findings"]:
        parts.diagnosis["findings"].insert(0, BEYOND_BOUNDS)
    return parts


def _stage(tree: dict[str, Any], program: Model, rows: Rows, seed: int) -> Parts:
    def tensors(entry: Any) -> Any:
        return tree_map_only(np.ndarray, lambda array: torch.from_numpy(array).to(rows.x.device), entry)

    def pairs(entry: Any) -> Any:
        return entry and PairProbabilities(*(tensors(entry[key]) for key in _PAIRS))

    with isolated(rows, seed):
        target = Target.unchecked(program, rows, tree["per_row"], tree["over_rows"])
        points.check_sites(tree["states"], target)
        moved = points.has_moved(tree["states"], target)
        states = State(points.points_from(tree["states"], target, moved)[0], tensors(tree["matchings"]))
        points.check_probes(tree["probes"], target, states)
        draws, with_rows = points.points_from(tree["draws"], target, moved), tree["draws"]["with_rows"]
        predictors: Tensor = draws.flatten(0, 1)
        if tree["predictors"] is not None:
            predictors = points.points_from(tree["predictors"], target, moved)[0]
        elif with_rows:
            predictors = predictors[:, target.shared_indices]
        ends = tree["starts"]
        starts = ends and Starts(points.points_from(ends["points"], target, moved)[0], tensors(ends["heights"]))
    plan = tree["plan"]
    steps = [Step(tuple(step["sites"]), step["update"], step["exact"]) for step in plan["steps"]]
    common: dict[str, Any] = {
        "target": target,
        "points": draws,
        "with_rows": with_rows,
        "predictors": predictors,
        "states": states,
        "plan": Plan(plan["method"], steps, plan["notes"]),
        "history": frame_from(tree["history"]),
        "findings": [],
    }
    estimate: Estimate
    if tree["pairs"] is None:
        estimate = Mode(**common, starts=starts)
    elif tree["traces"] is None:
        estimate = Draws(**common, pairs=pairs(tree["pairs"]), imputed=tensors(tree["imputed"]))
    else:
        common |= {
            "pairs": pairs(tree["pairs"]),
            "imputed": tensors(tree["imputed"]),
            "traces": tensors(tree["traces"]),
            "derived": {name: tensors(tree["posterior"][name]) for name in tree["derived"]},
        }
        estimate = (
            Pooled(**common, paired_sds=tensors(tree["paired_sds"])) if "paired_sds" in tree else Chains(**common)
        )
    diagnosis: dict[str, Any] = {name: frame_from(tree[name]) for name in _TABLES if tree.get(name) is not None}
    diagnosis["findings"] = [Finding(**finding) for finding in tree["findings"]]
    fit = Fit(estimate, choose_engine(target), seed, pairs(tree["matches"]))
    return Parts(fit, tree["posterior"], diagnosis, None)
