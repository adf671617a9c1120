"""Whole passes over the sites, given Normal outputs."""

import numpy as np
from numpy.random import Generator

from pyro_shuffle.ops.factors.arrays import Chain, Design, Priors
from pyro_shuffle.ops.factors.births import birth_or_death
from pyro_shuffle.ops.factors.numerics import compiled, product, set_scaled
from pyro_shuffle.ops.factors.regressions import draw_buffet, draw_outputs, draw_slopes, rescale
from pyro_shuffle.ops.factors.rows import draw_rows
from pyro_shuffle.ops.factors.shears import shear


@compiled
def _at_rows(coordinates: np.ndarray, vectors: np.ndarray, values: np.ndarray) -> None:
    """Set the first rows of `values` to the functions with these `coordinates`."""
    if len(coordinates):
        found = product(coordinates, vectors)
        for k in range(len(found)):
            set_scaled(values[k], 1.0, found[k])


@compiled
def _residuals(design: Design, chain: Chain, random: Generator) -> np.ndarray:
    """(q, N), over sigma. The missing cells are drawn first."""
    count = max(chain.num_factors[0], 1)
    residuals = product(chain.direct, design.vectors)
    factor_part = product(chain.loadings[:count].T, chain.factors[:count])
    outputs, rows = residuals.shape
    y = chain.y
    for place in chain.missing:
        i = place // rows
        n = place - i * rows
        y[i, n] = residuals[i, n] + factor_part[i, n] + chain.sigma[i] * random.standard_normal()
    for i in range(outputs):
        weight = 1 / chain.sigma[i]
        for n in range(rows):
            residuals[i, n] = weight * (y[i, n] - residuals[i, n] - factor_part[i, n])
    return residuals


@compiled
def _one_of(chains: Chain, number: int) -> Chain:
    return Chain(
        chains.num_factors[number],
        chains.scalars[number],
        chains.usage[number],
        chains.factor_variance[number],
        chains.loading_variance[number],
        chains.gate_variance[number],
        chains.loadings[number],
        chains.slopes[number],
        chains.gates[number],
        chains.factors[number],
        chains.means[number],
        chains.shifts[number],
        chains.direct[number],
        chains.sigma[number],
        chains.y[number],
        chains.missing[number],
    )


@compiled
def run(
    design: Design, priors: Priors, chains: Chain, passes: int, jumps: int, shears: int, random: Generator
) -> np.ndarray:
    """Make so many `passes`, each with so many `jumps` and `shears`. Gives each chain's number of births and deaths."""
    accepted = np.zeros(len(chains.y))
    for number in range(len(accepted)):
        chain = _one_of(chains, number)
        _at_rows(chain.gates[: chain.num_factors[0]], design.vectors[:-1], chain.shifts)
        y_coordinates = product(chain.y, design.vectors.T)
        for _ in range(passes):
            _at_rows(chain.slopes[: chain.num_factors[0]], design.vectors, chain.means)
            residuals = _residuals(design, chain, random)
            if len(chain.missing):
                y_coordinates = product(chain.y, design.vectors.T)
            for _ in range(jumps):
                accepted[number] += birth_or_death(design, priors, chain, residuals, random)
            if chain.num_factors[0]:
                for _ in range(shears):
                    shear(design, priors, chain, int(random.random() * chain.num_factors[0]), residuals, random)
                draw_rows(design, priors, chain, residuals, random)
            draw_slopes(design, priors, chain, random)
            draw_outputs(design, priors, chain, y_coordinates, random)
            rescale(design, priors, chain, random)
            draw_buffet(priors, chain, random)
    return accepted
