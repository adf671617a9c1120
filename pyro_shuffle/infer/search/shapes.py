"""The shape of a density about its peaks: their widths, how Normal they are, and the valleys between them."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_shuffle.infer.search.climbing import Evaluate, climb
from pyro_shuffle.infer.search.landscapes import Mixture

_REACH = 0.5  # in deviations, over which a difference is taken
_SHORT_REACH = 0.01
_FIRST_WIDTH = 1e-2
_PASSES = 8
_UNDAMPED = 3
_MOST_BEND = 1e4  # by which one pass changes a variance
_HALVINGS = 8
_LOG_RANGE = 8.0  # either way, within which they look for the length of an axis
_MOST_RISE = 2.0  # in log density, within a deviation of a peak
_PROBES = 16
_STATIONS = 7  # on the way between two peaks
_UNTURNED = 0.01  # the information below which a direction is not turned to match another peak's


def along(points: Tensor, moved: Tensor, steps: Tensor) -> Tensor:
    """(K * S, P): each of `points` (K, P), moved by each of its `steps` (K, S, moved)."""
    repeated = points.repeat_interleave(steps.shape[1], 0)
    return repeated.index_add(1, moved, steps.flatten(0, 1).to(points.dtype))


def root(covariance: Tensor) -> Tensor:
    """A square root (..., M, M) that follows any change of the coordinates' order, signs and units."""
    deviations = covariance.diagonal(dim1=-2, dim2=-1).sqrt()[..., None]
    values, vectors = torch.linalg.eigh((covariance / deviations / deviations.mT).nan_to_num(0.0, 0.0, 0.0))
    return deviations * (vectors * values.clamp(min=1e-14).sqrt()[..., None, :] @ vectors.mT)


def widths(evaluate: Evaluate, points: Tensor, moved: Tensor) -> tuple[Tensor, Tensor]:
    """Laplace's approximation at each of `points`: a root (K, M, M) of its covariance, and whether it is a peak.

    The curvature is the change in the gradient over a deviation, so a kink or a flat top is no obstacle. On a ridge
    that bends within that distance, it is measured far closer in. Where the gradient says nothing, as on the steps
    that a threshold makes, the fall in height serves instead.
    """
    axes, is_peak = _widths_over(_REACH, evaluate, points, moved)
    if not is_peak.all():
        again = ~is_peak
        axes[again], is_peak[again] = _widths_over(_SHORT_REACH, evaluate, points[again], moved)
    if not is_peak.all():
        again = ~is_peak
        axes[again], is_peak[again] = _widths_by_fall(evaluate, points[again], moved, axes[again])
    return axes, is_peak


def _widths_by_fall(evaluate: Evaluate, points: Tensor, moved: Tensor, axes: Tensor) -> tuple[Tensor, Tensor]:
    """Stretch each of the `axes`, by bisection, until the log density falls by a half along it, as a Normal one does.

    The gentler side counts, since a climb often ends at the edge of a cliff.
    """
    heights = evaluate(points)[0][:, None, None]
    logs = torch.zeros_like(axes[:, 0])
    for count in range(1, _HALVINGS + 1):
        steps = (axes * logs.exp()[:, None]).mT
        found = evaluate(along(points, moved, torch.cat([steps, -steps], 1)))[0]
        falls = heights - found.view(len(points), 2, len(moved))
        logs = logs + torch.where(falls.amin(1) < 0.5, 1, -1) * _LOG_RANGE / 2**count
    is_peak = (logs.abs() < _LOG_RANGE - 1).all(1) & (falls > -_MOST_RISE).all(2).all(1)
    stretched = axes * logs.exp()[:, None]
    return root(stretched @ stretched.mT), is_peak


def _widths_over(reach: float, evaluate: Evaluate, points: Tensor, moved: Tensor) -> tuple[Tensor, Tensor]:
    """Each pass takes the deviations from the last."""
    size = len(moved)
    axes = torch.full_like(points[:, moved], _FIRST_WIDTH, dtype=torch.float64).diag_embed()
    is_peak = torch.zeros_like(points[:, 0], dtype=torch.bool)
    left = torch.arange(len(points), device=points.device)
    for count in range(_PASSES):
        own = axes[left]
        heights, gradients = evaluate(along(points[left], moved, reach * torch.cat([own.mT, -own.mT], 1)))
        ahead, behind = gradients[:, moved].double().view(len(left), 2, size, size).unbind(1)
        bends = ((behind - ahead) @ own / (2 * reach)).nan_to_num(0.0).clamp(-1e12, 1e12)
        is_inside = heights.view(len(left), 2, size).isfinite().all(1)
        bends = (bends + bends.mT) / 2 * (is_inside[:, None] & is_inside[..., None])
        values, vectors = torch.linalg.eigh(bends + (_MOST_BEND * ~is_inside).diag_embed())
        is_peak[left] = ((values > 0.1) & (values < 10)).all(1)
        factors = values.abs().clamp(1 / _MOST_BEND, _MOST_BEND) ** (-0.5 if count < _UNDAMPED else -0.25)
        own = own @ vectors * factors[:, None]
        axes[left] = root(own @ own.mT)
        left = left[(values.abs().log().abs() > 0.2).any(1)]
        if not len(left):
            break
    return axes, is_peak


def roughness(evaluate: Evaluate, points: Tensor, heights: Tensor, moved: Tensor, axes: Tensor) -> Tensor:
    """(K,): by how much each peak's log density typically differs from that of Laplace's approximation."""
    noise = torch.randn(_PROBES, len(moved), dtype=axes.dtype, device=axes.device)
    found = evaluate(along(points, moved, noise @ axes.mT))[0].view(len(points), -1)
    errors = found - (heights[:, None] - noise.square().sum(1) / 2)
    return errors.abs().median(1).values.clamp(max=len(moved))


def valleys(evaluate: Evaluate, points: Tensor, moved: Tensor, axes: Tensor, is_straight: bool) -> Tensor:
    """(K - 1,): the lowest log density on a good way from the first peak to each other.

    Unless it `is_straight`, each station on the straight way climbs as far as it can across that way.
    """
    chords = (points[1:] - points[0])[:, moved].double()
    inverses = torch.linalg.inv(axes)
    precisions = inverses.mT @ inverses
    between = root(torch.linalg.inv((precisions[1:] + precisions[0]) / 2))
    ahead = torch.nn.functional.normalize(torch.linalg.solve(between, chords), dim=1)[..., None]
    across = (between - between @ ahead @ ahead.mT).repeat_interleave(_STATIONS, 0)
    shares = torch.linspace(0, 1, _STATIONS + 2, dtype=chords.dtype, device=chords.device)[1:-1, None]
    stations = along(points[:1].expand_as(points[1:]), moved, shares * chords[:, None])
    return climb(evaluate, stations, moved, across, 0 if is_straight else 30).heights.view(-1, _STATIONS).amin(1)


def aligned(mixture: Mixture, points: Tensor, moved: Tensor, axes: Tensor) -> Tensor:
    """Each peak's `axes`, turned so that a step along one changes each output's density as at the first peak.

    Where two peaks are images under a symmetry, such as a change of sign or of labels, the map from one set of axes to
    the other is then that symmetry. So it also fits what Laplace's approximation misses, and the matching.
    """
    found = mixture.by_output(along(points, moved, _REACH * torch.cat([axes.mT, -axes.mT], 1)))
    ahead, behind = found.double().unflatten(0, (len(points), 2, len(moved))).unbind(1)
    slopes = ((ahead - behind) / (2 * _REACH)).nan_to_num(0.0, 0.0, 0.0).clamp(-1e6, 1e6)
    unturned = _UNTURNED * torch.eye(len(moved), dtype=axes.dtype, device=axes.device)
    left, _, right = torch.linalg.svd(slopes @ slopes[0].T + unturned)  # Procrustes' problem
    return axes @ left @ right
