"""Which engine serves a model."""

from __future__ import annotations

from pyro_shuffle.engines.completion import CompletionEngine
from pyro_shuffle.engines.general import GeneralEngine
from pyro_shuffle.engines.groups import GroupEngine
from pyro_shuffle.engines.linking import LinkingEngine
from pyro_shuffle.engines.linking_family import FamilyLinkingEngine
from pyro_shuffle.engines.network import NetworkEngine
from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.infer.mcmc.kernels.group_layout import groupings
from pyro_shuffle.models.completion import is_completion_model
from pyro_shuffle.models.linking_family import SLOPE_COEF
from pyro_shuffle.ncfr.engine import FactorEngine
from pyro_shuffle.program.target import Target


def choose_engine(target: Target) -> Engine:
    """By the marks on the model's sites, which a function that wraps the model passes on."""
    sites = target.sites.values()
    if any(site.factor_model is not None for site in sites):
        return FactorEngine()
    if any(site.network for site in sites):
        return NetworkEngine()
    if any(site.linking for site in sites):
        if is_completion_model(target.sites):
            return CompletionEngine()
        return FamilyLinkingEngine() if SLOPE_COEF in target.sites else LinkingEngine()
    if groupings(target):
        return GroupEngine()
    return GeneralEngine()
