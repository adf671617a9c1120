"""Refuse outputs that the model fits exactly.

Their density has no bound as the noise shrinks, so there is no posterior. A sampler would take ever smaller steps
towards a noise of zero.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributions import constraints

from pyro_shuffle.distributions.mismatch import of_true_pairs
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.errors import FitError
from pyro_shuffle.infer.mcmc.kernels.summed import SummedHMC
from pyro_shuffle.infer.mcmc.starts import conditional_mode
from pyro_shuffle.matching.exact import cheapest_sums
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.isolation import side_stream
from pyro_shuffle.program.target import Target

# Noise, as a share of the outputs' spread. An exact function that was rounded to seven digits has less than the first.
_NONE, _LITTLE = 1e-6, 1e-2
_FIRST_CHECK = 8  # steps


def is_noise_due(step: int) -> bool:
    """Whether to check at this step. That is ever more seldom, since it runs the model."""
    return step >= _FIRST_CHECK and step.bit_count() == 1


def require_noise(density: Density, state: State, is_fused: bool) -> None:
    """A fused kernel reaches a small noise quickly; for others, a search looks ahead."""
    target = density.target
    bounded = [name for name, site in target.sites.items() if site.bounded]
    if not bounded:  # the noise is fixed
        return
    chain = state.point[:, target.indices(bounded)].amin(1).argmin()  # the one that has the smallest scale
    point = state.point[chain]
    matching = state.matching[chain]
    if not is_fused and SummedHMC.suits(target):  # its warm-up leaves the matching as it began
        matching = cheapest_sums(density.pair_scores(point))[0].draw(side_stream(point.device))
    least = max(_NONE, 10 * torch.finfo(point.dtype).eps)
    noise = _relative_noise(target, point, matching)
    can_search = not (is_fused or target.is_unlabelled or any(site.discrete for site in target.sites.values()))
    if least <= noise.min() < _LITTLE and can_search:
        noise = _relative_noise(target, conditional_mode(density, point, matching), matching)
    if noise.min() >= least:
        return
    column = int(noise.argmin())
    names = target.rows.names.y.columns
    name = "y" if len(noise) == 1 else f"y[{column}]"
    if names is not None and len(names) == len(noise):
        name = repr(names[column])
    raise FitError(
        f"The output {name} is constant, or an exact function of the inputs, in many or all of the rows. Its noise "
        "then shrinks to zero, and there is no posterior. Check that no feature restates it. If it has no noise, "
        "ps.EM() gives the coefficients; or fix the noise at the data's precision, as in priors={'sigma': 0.001}."
    )


def _relative_noise(target: Target, point: Tensor, matching: Tensor) -> Tensor:
    """For each column of y, about the noise's scale over the column's spread. It is infinite for discrete outputs."""
    rows = target.rows
    assert rows.outputs is not None
    some, inputs = target.sample()
    outputs = matching[inputs]
    fn = cells(of_true_pairs(some.run(point).fn))
    if constraints.is_dependent(fn.support) or fn.support.is_discrete:
        return point.new_full((1,), torch.inf)
    y = rows.outputs.values[outputs]
    if rows.outputs.observed is not None:
        y = torch.where(rows.outputs.observed[outputs], y, torch.nan)
    y = y.reshape(len(outputs), -1)
    spread = (y - y.nanmedian(0).values).abs().nanmedian(0).values
    log_spread = torch.where(spread > 0, spread, rows.scaling.y.sd.reshape(-1)).log()
    log_density = fn.log_prob(rows.outputs.values[outputs]).reshape(len(y), -1)
    if fn.event_shape:  # one density for all the columns of a row
        y = y.sum(1, keepdim=True)
        log_density = log_density / len(log_spread)
        log_spread = log_spread.mean()
    # A density is about the inverse of its scale. The median passes over false pairs.
    typical = torch.where(y.isnan(), torch.nan, log_density).nanmedian(0).values
    return (-typical - log_spread).exp().nan_to_num(torch.inf)
