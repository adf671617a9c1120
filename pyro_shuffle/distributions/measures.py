"""Which likelihoods are plain densities or probabilities of the outputs' values.

The background density of false pairs competes with the likelihood, so both must measure outputs alike. The estimate in
`data/background.py` sees only the values. It cannot know that a likelihood gives a probability to some (a censored
time, a hurdle's zero) and a density to others, or that values are only labels. So it serves just the distributions
named here, and the others take `infer/mode/background.py`.
"""

from __future__ import annotations

from typing import Any

import pyro.distributions
import torch
from torch.distributions import Distribution, TransformedDistribution

from pyro_shuffle.distributions.outputs import cells

_NAMES = [
    *("Normal", "StudentT", "Laplace", "Cauchy", "Logistic", "HalfNormal", "HalfCauchy", "Gumbel", "Uniform"),
    *("Gamma", "Exponential", "Beta", "MultivariateNormal", "LowRankMultivariateNormal", "MultivariateStudentT"),
    *("Bernoulli", "Binomial", "BetaBinomial", "Poisson", "NegativeBinomial", "GammaPoisson", "Geometric"),
]
# By `log_prob`, so that a subclass which scores outputs in another way is not taken for its parent.
_PLAIN: set[Any] = {
    getattr(library, name).log_prob
    for library in (torch.distributions, pyro.distributions)
    for name in _NAMES
    if hasattr(library, name)
}


def register_plain(kind: type[Distribution]) -> None:
    """Declare that its `log_prob` is the log density of a number, or the log probability of a count, at every value."""
    _PLAIN.add(kind.log_prob)


def is_plain(fn: Distribution) -> bool:
    fn = cells(fn)
    if type(fn).log_prob is TransformedDistribution.log_prob:  # such as LogNormal and Weibull
        return is_plain(fn.base_dist)
    return type(fn).log_prob in _PLAIN
