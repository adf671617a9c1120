"""A model as the arguments that made it. What is the user's own code is only named, as `{"own": description}`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

import torch

from pyro_shuffle.models import mismatch
from pyro_shuffle.models.buffets import IBP
from pyro_shuffle.models.completion import CompletionModel
from pyro_shuffle.models.likelihoods import Likelihood
from pyro_shuffle.models.linking import LinkingModel
from pyro_shuffle.models.linking_family import FamilyLinkingModel
from pyro_shuffle.models.ncfr import NCFR, StickBreaking, as_given, with_constant_gates
from pyro_shuffle.models.regression import ShuffledRegression
from pyro_shuffle.models.regressors import MLP, Linear, Module
from pyro_shuffle.pooling.choice import WithPriors
from pyro_shuffle.program.target import Model
from pyro_shuffle.saved.migrated import Migrated
from pyro_shuffle.saved.priors import NotStock, prior_entry, prior_from

BuiltIn = ShuffledRegression | NCFR | LinkingModel | FamilyLinkingModel | CompletionModel


class WrongModel(Exception):
    """The model that was passed to `load` is absent, or is not the one that was fitted. The text ends a sentence."""


def model_entry(model: Any) -> dict[str, Any]:
    if isinstance(model, Migrated):
        return model_entry(model.program)
    if isinstance(model, StickBreaking):
        return model_entry(model.model) | {"sticks": model.slots}
    if isinstance(model, WithPriors):
        return model_entry(model.program) | {"mismatch_priors": _priors_entry(model.priors)}
    if type(model) is LinkingModel:
        return {"kind": "LinkingModel", "priors": _priors_entry(model.priors)}
    if type(model) is CompletionModel:
        return {"kind": "CompletionModel", "categories": model.categories, "priors": {}}
    if type(model) is FamilyLinkingModel:
        return {
            "kind": "FamilyLinkingModel",
            "likelihood": model.likelihood.name,
            "trials": model.likelihood.trials,
            "priors": _priors_entry(model.priors),
        }
    if type(model) is ShuffledRegression:
        regressor = model.regressor
        return {
            "kind": "ShuffledRegression",
            "regressor": _regressor_entry(regressor),
            "likelihood": model.likelihood.name or {"own": repr(model.likelihood)},
            "trials": model.likelihood.trials,
            "priors": _priors_entry(model.priors),
            "offset": model.offset,
        }
    if type(model) is NCFR:
        return {
            "kind": "NCFR",
            "factors": asdict(model.factors) if isinstance(model.factors, IBP) else model.factors,
            "noise": model.noise,
            "gates": model.gates,
            "direct": model.direct,
            "likelihoods": model.likelihood if isinstance(model.likelihood, str) else [*model.likelihood.items()],
            "loadings": model.loadings,
            "priors": _priors_entry(model.priors),
            "sticks": 0,
        }
    return _own(as_given(model)) | {"kind": "own", "sticks": 0}


def _own(part: Any) -> dict[str, Any]:
    return {"own": getattr(part, "__name__", type(part).__name__)}


def _regressor_entry(regressor: Any) -> Any:
    if type(regressor) is MLP:
        return {name: getattr(regressor, name) for name in ("hidden", "activation", "skip", "standardize", "warp")}
    return "linear" if isinstance(regressor, Linear) else _own(_given(regressor))


def _given(regressor: Any) -> Any:
    return regressor.module if isinstance(regressor, Module) else regressor


def _priors_entry(priors: Mapping[str, Any]) -> dict[str, Any]:
    entries = {}
    for name, prior in priors.items():
        try:
            entries[name] = prior_entry(prior)
        except NotStock:
            entries[name] = _own(prior)
    return entries


def default_sites(model: Any) -> set[str]:
    """The sites whose priors or formulas are this package's, and so may differ between releases."""
    model = as_given(model)
    if isinstance(model, ShuffledRegression):
        return {*model.defaults, *mismatch.SITES} - {*model.priors, *model.likelihood.priors}
    if isinstance(model, NCFR):
        return model.default_sites()
    if isinstance(model, WithPriors):
        return default_sites(model.program) - {*model.priors}
    if isinstance(model, LinkingModel | FamilyLinkingModel):
        return model.default_sites()
    return {*mismatch.SITES}


def model_from(entry: dict[str, Any], given: Any, sites: Collection[str] = ()) -> Model:
    """The saved model. `given` is None, the whole model as it was fitted, or its one part that is the user's own.

    The saved `sites` tell which gates an `NCFR` in it had by default.
    """
    is_whole = isinstance(given, NCFR) or (entry["kind"] == "own" and given is not None)
    if is_whole and "factors" in sites and "gate_slopes" not in sites:
        given = with_constant_gates(given)
    if entry["kind"] == "own":
        if given is None:
            raise WrongModel(f"was fitted with your own model, {entry['own']}, whose code it does not hold")
        model = given
    else:
        model = _built_in(entry, _own_parts(entry, given))
        if isinstance(given, ShuffledRegression) and _predates_warps(entry):
            given = _without_warp(given)
        if isinstance(given, BuiltIn):
            for saved, passed in zip_longest(repr(model).splitlines(), repr(given).splitlines(), fillvalue=""):
                if saved != passed:
                    saved, passed = (" ".join(line.split()) for line in (saved, passed))
                    raise WrongModel(f"was fitted with `{saved}`, where this model has `{passed}`")
    if priors := entry.get("mismatch_priors"):
        if any(isinstance(prior, dict) and "own" in prior for prior in priors.values()):
            raise WrongModel("holds a linking model with another model's prior function, and loads only with that fit")
        model = WithPriors(model, {name: prior_from(prior) for name, prior in priors.items()})
    return StickBreaking(model, entry["sticks"]) if entry.get("sticks") else model


def _predates_warps(entry: dict[str, Any]) -> bool:
    regressor = entry.get("regressor")
    return isinstance(regressor, dict) and "hidden" in regressor and "warp" not in regressor


def _without_warp(model: ShuffledRegression) -> ShuffledRegression:
    if type(model.regressor) is not MLP:
        return model
    regressor = MLP(**(_regressor_entry(model.regressor) | {"warp": False}))
    return ShuffledRegression(regressor, model.likelihood, model.priors, model.offset)


def linking_from(entry: dict[str, Any], given: Any) -> Model:
    """The saved linking model, without the priors that the fitted model gave it. `given` is as for `model_from`."""
    if entry["kind"] == "own" and given is None:
        raise WrongModel(f"was fitted with your own linking model, {entry['own']}, whose code it does not hold")
    return model_from(entry | {"mismatch_priors": None}, given)


def _own_parts(entry: dict[str, Any], given: Any) -> dict[str, Any]:
    """The user's own regressor, likelihood and priors, by the argument that takes each."""
    parts = {key: entry.get(key) for key in ("regressor", "likelihood")}
    parts |= {f"priors[{name!r}]": prior for name, prior in entry["priors"].items()}
    wanted = {place: part["own"] for place, part in parts.items() if isinstance(part, dict) and "own" in part}
    offered: dict[str, Any] = {}
    if isinstance(given, BuiltIn) and not isinstance(given, CompletionModel):
        offered = {f"priors[{name!r}]": prior for name, prior in given.priors.items()}
        if isinstance(given, ShuffledRegression):
            offered |= {"regressor": _given(given.regressor), "likelihood": given.likelihood}
    elif given is not None and not wanted:
        raise WrongModel(
            f"was fitted with a built-in {entry['kind']}, which loads with no model, and not with this one"
        )
    elif len(wanted) == 1:
        offered = dict.fromkeys(wanted, given)
    kinds: dict[str, Any] = {"regressor": torch.nn.Module | MLP, "likelihood": Likelihood}
    if any(offered.get(place) is None or not isinstance(offered[place], kinds.get(place, object)) for place in wanted):
        listed = " and ".join(f"{place} = {name}" for place, name in wanted.items())
        raise WrongModel(f"was fitted with a {entry['kind']} with your own {listed}, whose code it does not hold")
    return {place: offered[place] for place in wanted}


def _built_in(entry: dict[str, Any], own: dict[str, Any]) -> BuiltIn:
    priors = {
        name: own[place] if (place := f"priors[{name!r}]") in own else prior_from(prior)
        for name, prior in entry["priors"].items()
    }
    if entry["kind"] == "CompletionModel":
        return CompletionModel(entry["categories"])
    if entry["kind"] == "LinkingModel":
        return LinkingModel(priors)
    if entry["kind"] == "FamilyLinkingModel":
        return FamilyLinkingModel(entry["likelihood"], priors, trials=entry["trials"])
    if entry["kind"] == "NCFR":
        factors = IBP(**entry["factors"]) if isinstance(entry["factors"], dict) else entry["factors"]
        chosen = entry.get("likelihoods", "normal")
        options: dict[str, Any] = {"likelihood": chosen if isinstance(chosen, str) else dict(chosen)}
        options["loadings"] = entry.get("loadings", "normal")
        return NCFR(factors, entry["noise"], entry["gates"], entry["direct"], priors, **options)
    regressor = own.get("regressor", entry["regressor"])
    if isinstance(regressor, dict):
        arguments: dict[str, Any] = {"warp": False} | regressor  # the first files name none
        regressor = MLP(**arguments)
    likelihood = own.get("likelihood", entry["likelihood"])
    return ShuffledRegression(regressor, likelihood, priors, entry["offset"], trials=entry.get("trials"))
