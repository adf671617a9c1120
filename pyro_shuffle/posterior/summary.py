"""The table of means, spreads and intervals."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from pyro_shuffle.infer.estimate import Chains, Estimate, Mode
from pyro_shuffle.infer.mcmc.convergence import rhat_and_ess
from pyro_shuffle.models.group_effects import level_effects
from pyro_shuffle.posterior.names import entries
from pyro_shuffle.program.target import Target


def tails(prob: float) -> list[float]:
    """The quantiles that bound a central interval."""
    if isinstance(prob, str | Sequence):
        raise TypeError(f"prob is {prob!r}. Give a number such as 0.9; to choose sites, write summary(sites=...).")
    if not 0 < prob < 1:
        raise ValueError(f"prob is {prob!r}. Give a number between 0 and 1, such as 0.9.")
    return [(1 - prob) / 2, (1 + prob) / 2]


def left_out(target: Target) -> set[str]:
    """The sites that a summary has only if they are named: parts of latent factors, helpers, and levels' effects.

    A network's warp is fixed by the inputs, and is no estimate.
    """
    marked = {name for name, site in target.sites.items() if site.unlabelled or site.helper}
    return marked | set(level_effects(target.rows)) | ({"warp"} if target.has_built_in_network else set())


def summarise(estimate: Estimate, parts: Sequence[np.ndarray], index: list[str], prob: float = 0.9) -> pd.DataFrame:
    """The table of `Result.summary` for draws (chain, draw, ...) of `estimate`, whose entries `index` names."""
    ends = tails(prob)
    lead = estimate.points.shape[:2]
    is_mode = isinstance(estimate, Mode)
    values = np.concatenate([np.zeros((*lead, 0)), *(part.reshape(*lead, -1) for part in parts)], 2)
    columns = {"mean": values.mean((0, 1))}
    if not is_mode and not index:
        columns |= dict.fromkeys(["sd", "lower", "upper", "ess", "r_hat"], columns["mean"])
    elif not is_mode:
        lower, upper = np.quantile(values, ends, (0, 1))
        rhat, ess = rhat_and_ess(values)
        if not isinstance(estimate, Chains):  # a guide's draws are independent, however poor it is
            rhat = ess = np.full_like(ess, np.nan)
        columns |= {"sd": values.std((0, 1)), "lower": lower, "upper": upper, "ess": ess, "r_hat": rhat}
    return pd.DataFrame(columns, index=pd.Index(index, name="parameter"))


def summarise_sites(estimate: Estimate, posterior: Mapping[str, np.ndarray], prob: float = 0.9) -> pd.DataFrame:
    """The same for whole sites, with a row for each entry."""
    index = [label for name, value in posterior.items() for label in entries(estimate.target, name, value.shape[2:])]
    return summarise(estimate, list(posterior.values()), index, prob)
