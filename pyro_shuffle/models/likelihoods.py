"""Likelihoods: how the regressor's output becomes a distribution over y. Their classes are in `families/`."""

from __future__ import annotations

from typing import Any

from pyro_shuffle.models.families import amounts, categories, counts, survival
from pyro_shuffle.models.families.base import Likelihood

__all__ = ["BUILT_IN", "Likelihood", "chosen_likelihood"]

_FAMILIES = (
    amounts.Normal(),
    amounts.StudentT(),
    counts.Bernoulli(),
    counts.Poisson(),
    counts.NegativeBinomial(),
    amounts.Gamma(),
    counts.Binomial(),
    categories.Ordinal(),
    categories.Categorical(),
    amounts.Beta(),
    counts.ZeroInflatedPoisson(),
    amounts.HurdleGamma(),
    survival.Weibull(),
    survival.Cox(),
)
BUILT_IN: dict[str, Likelihood] = {family.name: family for family in _FAMILIES}


def chosen_likelihood(choice: str | Likelihood, trials: Any = None) -> Likelihood:
    """The likelihood that the arguments `likelihood` and `trials` of a model name."""
    if not isinstance(choice, Likelihood) and not (isinstance(choice, str) and choice in BUILT_IN):
        raise ValueError(f"likelihood is {choice!r}. Choose from {list(BUILT_IN)}, or a ps.Likelihood.")
    likelihood = BUILT_IN[choice] if isinstance(choice, str) else choice
    if trials is None:
        return likelihood
    if not isinstance(likelihood, counts.Binomial):
        raise ValueError(f"trials is for likelihood='binomial', not {choice!r}. Leave it out.")
    return counts.Binomial(trials)
