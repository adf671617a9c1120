"""The log density of any rows' outputs given the shared sites, under whichever likelihoods the model has."""

from __future__ import annotations

from torch import Generator, Tensor

from pyro_shuffle.ncfr.likelihoods.density import summed_log_likelihood
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.row_likelihood import rows_log_likelihood, used_slots


def row_log_densities(model: Reader, points: Tensor, x: Tensor, y: Tensor, generator: Generator) -> Tensor:
    """(E, n) at the shared `points`, for outputs (n, q) in their own units or NaN.

    The inputs are standardised, and are (n, d) or each point's own (E, n, d).
    """
    params = model.points.read_shared(points)
    y = y.double()
    columns = model.columns
    if columns is None:
        found = rows_log_likelihood(params, x, model.in_standard_units(y).T, model.sparse, generator)
        return found - (~y.isnan()).double() @ model.y_unit.log()
    sites = {name: value[:, None] for name, value in model.points.read_noise_sites(points).items()}
    noises = {name: columns.noise(name, sites).given_predictor() for name in columns.places}
    return summed_log_likelihood(used_slots(params), columns, noises, x, y, model.sparse, generator)
