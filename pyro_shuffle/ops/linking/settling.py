"""Brings the noise near its mode at a chain's start. Its Metropolis step is seldom accepted from far away."""

import numpy as np

from pyro_shuffle.ops.linking.arrays import NEAR, NODES, SIGMA, TAIL, TAIL_SCALE, Chain

_LONGEST = 0.3  # of a step, as the root mean square change in the rows' log deviations


def settle_noise(chain: Chain) -> None:
    """A step of Fisher scoring for log sigma and `noise_coef`, given the `work` that a sweep left."""
    inputs = chain.inputs
    priors = chain.priors
    values = chain.values
    work = chain.work
    if not len(values.noise_coef) and not priors.free[SIGMA]:
        return
    rows = np.flatnonzero(work.seen & (work.source < NEAR))
    residuals = (work.warped[rows] - work.mean[rows]) * work.inverse_sd[rows]
    residuals /= np.where(work.source[rows] == TAIL, values.scalars[TAIL_SCALE], 1.0)
    terms = np.vstack([np.ones(len(rows)), inputs.noise_terms[:, rows]])

    slopes = np.gradient(priors.tables[SIGMA], NODES)
    at = np.log(values.scalars[SIGMA])
    centre, sd = priors.noise_coef
    pulls = np.append(np.interp(at, NODES, slopes), (centre - values.noise_coef) / sd**2)
    precisions = np.append(max(-np.interp(at, NODES, np.gradient(slopes, NODES)), 1.0), 1 / sd**2)
    gradient = terms @ (residuals**2 - 1) + pulls
    information = 2 * terms @ terms.T + np.diag(precisions)

    free = slice(0 if priors.free[SIGMA] else 1, None)
    step = np.zeros(len(gradient))
    step[free] = np.linalg.solve(information[free, free], gradient[free])
    step /= max(np.sqrt(abs(step @ inputs.noise_gram @ step)) / _LONGEST, 1.0)
    if np.isfinite(step).all():
        values.scalars[SIGMA] *= np.exp(step[0])
        values.noise_coef[:] += step[1:]
