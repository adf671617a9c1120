"""First matchings, which need no model."""

from __future__ import annotations

import torch
from pyro.distributions import Normal
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.distributions.outputs import over_rows
from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.matching.gaps import slopes_from_gaps
from pyro_shuffle.matching.swaps import swap_in_torch
from pyro_shuffle.ops.batches import CHUNK
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.swaps import swap_noise

_MEANS = 2_000_000  # entries of the groups' mean inputs
_ALIKE = 0.7  # the correlation of two matchings' ranks within groups


def well_grouped(rows: Rows) -> bool:
    """Whether there are enough groups for their means to say roughly where a linear fit lies."""
    return rows.groups.count >= 2 * rows.x[0].numel() + 10


def random_matchings(rows: Rows, count: int, generator: torch.Generator) -> Tensor:
    keys = torch.rand(count, len(rows), generator=generator, dtype=torch.float64, device=rows.x.device)
    return rows.groups.pair(rows.groups.sort_inputs(keys))


def likeliest_links(rows: Rows) -> Tensor:
    """(N,): the matching that has the links which a linker's odds favour."""
    assert rows.candidates is not None
    return torch.as_tensor(rows.candidates.matching(rows.candidates.likeliest), device=rows.x.device)


def group_mean_matchings(rows: Rows, count: int, generator: torch.Generator) -> Tensor:
    """(count, N) matchings, each drawn under its own linear fit to the groups' means.

    The means do not depend on the matching. The slopes are draws from a ridge posterior in mirrored pairs, so
    where the means say little, as with one group, the starts point in all directions and take both signs. Those
    that the gaps between outputs contradict are replaced.
    """
    groups = rows.groups
    assert rows.y is not None
    if groups.largest == 1:
        return groups.any_matching.repeat(count, 1)
    if rows.candidates is not None:
        return likeliest_links(rows).repeat(count, 1)
    options: dict = {"generator": generator, "dtype": rows.x.dtype, "device": rows.x.device}
    y = _standardised(rows.y, rows.scaling.y)
    slopes = _ridge_draws(rows, y, count, options)
    signal = y.new_empty(count, *y.shape)  # a list of pieces would pin each chunk's temporaries in the heap
    for x, part in zip(rows.x.split(CHUNK), signal.split(CHUNK, 1), strict=True):
        part.copy_(_standardised(x, rows.scaling.x) @ slopes)
    spread = signal.square().mean(1, keepdim=True)
    signal = signal * (0.9 / spread.clamp(min=0.9)).sqrt()
    if not well_grouped(rows):  # a strong start, since a flat fit is a stationary point
        signal = signal * (0.6 / spread.clamp(1e-12, 0.6)).sqrt()
    noise = (1 - signal.square().mean(1, keepdim=True)).sqrt()

    # Sorting simulated outputs against the real ones gives nearly a posterior draw at any group size.
    simulated = signal + noise * torch.randn(signal.shape, **options)
    y = torch.where(y.isnan(), torch.randn(y.shape, **options), y)
    direction = torch.linalg.eigh((signal.mT @ signal).mean(0))[1][:, -1]
    matchings = groups.pair(groups.sort_inputs(simulated @ direction), groups.sort_outputs(y @ direction))
    if y.shape[1] == 1:
        return heeding_gaps(rows, matchings)
    centre, scale = rows.scaling.y.like(y)
    pairing, uniforms = swap_noise(groups, count, 30, y.dtype, generator)
    for index in range(count):
        fn = over_rows(Normal(centre + scale * signal[index], scale * noise[index]), rows)
        matchings[index] = swap_in_torch(PairScores(fn, rows), groups, matchings[index], pairing, uniforms[index])
    return matchings


def heeding_gaps(rows: Rows, matchings: Tensor) -> Tensor:
    """`matchings` (count, N). If the gaps between outputs tell the slopes, those far from their order take it."""
    slopes = slopes_from_gaps(rows)
    if slopes is None:
        return matchings
    groups = rows.groups
    told = groups.pair(groups.sort_inputs(torch.cat([x @ slopes for x in rows.x.split(CHUNK)])))
    ranks = (2 * groups.ranks + 1 - groups.sizes[groups.of_position])[invert(groups.outputs)].double()
    is_alike = ranks[matchings] @ ranks[told] > _ALIKE * ranks.square().sum()
    return torch.where(is_alike[:, None], matchings, told)


def _standardised(values: Tensor, moments: Moments) -> Tensor:
    centre, scale = moments.like(values)
    return ((values - centre) / scale).reshape(len(values), -1)


def _ridge_draws(rows: Rows, y: Tensor, count: int, options: dict) -> Tensor:
    """(count, d, q) slopes from the regression of the groups' mean outputs on their mean inputs."""
    groups = rows.groups

    real = torch.ones_like(groups.of_input, dtype=torch.bool) if rows.real is None else rows.real
    chunks = zip(rows.x.split(CHUNK), groups.of_input.split(CHUNK), real.split(CHUNK), strict=True)
    # Of very many groups, some are enough. An accumulating put, unlike index_add, has one result on a GPU.
    step = max(-(-groups.count * rows.x[0].numel() // _MEANS), 1)
    x = y.new_zeros(-(-groups.count // step), rows.x[0].numel())
    for values, group, used in chunks:
        used = used & (group % step == 0)
        x.index_put_((group // step,), _standardised(values, rows.scaling.x) * used[:, None], accumulate=True)
    targets, seen = (
        y.new_zeros(groups.count, y.shape[1]).index_put_((groups.of_output,), part, accumulate=True)[::step]
        for part in (y.nan_to_num(), (~y.isnan()).to(y.dtype))
    )
    counts = groups.sum(real.long())[::step, None].to(y.dtype)
    inputs = x / counts.clamp(min=1)
    targets = targets / seen.clamp(min=1)
    weights = counts.minimum(seen.mean(1, keepdim=True)).sqrt()
    left, singular, right = torch.linalg.svd(inputs * weights, full_matrices=False)
    targets = targets * weights
    projected = left.mT @ targets

    # The prior and noise variances are those of a grid with the highest marginal likelihood.
    prior = torch.logspace(-1, 1, 5, dtype=x.dtype, device=x.device)[:, None, None] / x.shape[1]
    noise = torch.logspace(-3, 0, 13, dtype=x.dtype, device=x.device)[None, :, None]
    variances = prior * singular.square() + noise
    rest = (targets.square().sum() - projected.square().sum()).clamp(min=0)
    cost = (y.shape[1] * variances.log() + projected.square().sum(1) / variances).sum(-1)
    cost = cost + (y.shape[1] * (len(inputs) - len(singular)) * noise.log() + rest / noise)[..., 0]
    if well_grouped(rows):
        prior_at, noise_at = divmod(int(cost.argmin()), noise.numel())
    else:  # too few means to choose by
        prior_at = 2  # 1 / d
        noise_at = 10  # about 0.3
    prior = prior.flatten()[prior_at]
    noise = noise.flatten()[noise_at]

    # With inputs U S Vᵀ, the posterior's mean is V (p S / (p S² + n)) Uᵀ targets, and along each column of V it keeps
    # the share 1 - p S² / (p S² + n) of the prior's variance.
    shrink = (prior * singular.square() / (prior * singular.square() + noise))[:, None]
    mean = right.mT @ (prior * singular[:, None] / (prior * singular.square() + noise)[:, None] * projected)
    draws = prior.sqrt() * torch.randn((count + 1) // 2, *mean.shape, **options)
    draws = draws - right.mT @ ((1 - (1 - shrink).sqrt()) * (right @ draws))
    if count == 1:
        return mean[None]
    return mean + torch.stack([draws, -draws], 1).flatten(0, 1)[:count]
