"""Pictures of a fit. Each takes a result and optional matplotlib axes, `ax`, and returns the axes."""

from pyro_shuffle.presentation.pictures.checks import predictive, training
from pyro_shuffle.presentation.pictures.effects import coefficients, curve
from pyro_shuffle.presentation.pictures.factors import factor_mask, loadings, num_factors
from pyro_shuffle.presentation.pictures.matchings import match_uncertainty, matches

__all__ = [
    "coefficients",
    "curve",
    "factor_mask",
    "loadings",
    "match_uncertainty",
    "matches",
    "num_factors",
    "predictive",
    "training",
]
