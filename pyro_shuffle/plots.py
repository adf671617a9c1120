"""Pictures of a fit. Each takes a result and optional matplotlib axes, `ax`, and returns the axes.

`effects` alone fills a whole figure.
"""

from pyro_shuffle.presentation.pictures.checks import predictive, training
from pyro_shuffle.presentation.pictures.effects import coefficients, curve
from pyro_shuffle.presentation.pictures.factors import (
    factor,
    factor_mask,
    factor_scores,
    factor_variance,
    loadings,
    num_factors,
)
from pyro_shuffle.presentation.pictures.marginal import effect, effects
from pyro_shuffle.presentation.pictures.matchings import match_uncertainty, matches

__all__ = [
    "coefficients",
    "curve",
    "effect",
    "effects",
    "factor",
    "factor_mask",
    "factor_scores",
    "factor_variance",
    "loadings",
    "match_uncertainty",
    "matches",
    "num_factors",
    "predictive",
    "training",
]
