"""Whether chains and starts agree, judged on quantities that no label, order or sign of a latent part can change."""

from __future__ import annotations

from collections.abc import Collection
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.infer.estimate import Chains, Mode
from pyro_shuffle.infer.mcmc.convergence import rhat_and_ess
from pyro_shuffle.posterior.names import entries
from pyro_shuffle.posterior.predictions import row_draws
from pyro_shuffle.posterior.values import evenly, site_values
from pyro_shuffle.program.links import CALIBRATION_SITES
from pyro_shuffle.program.points import over_points
from pyro_shuffle.program.target import Target

MAX_RHAT = 1.05
MIN_ESS = 100
_WATCHED = 500  # entries of each site
_TIED = 4.0  # starts whose log densities are this close are about as good as each other


def predictions(target: Target, points: Tensor, rows: int) -> Tensor:
    """(E, rows, ...): the mean output at inputs spread over the data, under each of the shared `points`."""
    some = torch.linspace(0, target.rows.num_inputs - 1, rows, device=points.device).long().unique()
    shared = target.for_new_rows(means=True)
    view = target.rows.take(some)
    try:
        return row_draws(shared, points, view, noise=False)
    except (ValueError, NotImplementedError):
        # With no mean, the likeliest of the outputs' deciles stands in for it.
        values = target.rows.outputs.values  # type: ignore[union-attr]
        deciles = evenly(values.reshape(len(values), -1)[:, 0].argsort(), 11)
        table = deciles[:, None].expand(-1, len(some))
        scores = over_points(
            lambda point: {"": shared.run(point, view).pairs.log_likelihood(table)}, points, table.numel()
        )
        return values[deciles[torch.cat([part[""] for part in scores]).argmax(1)]]


def watched(estimate: Chains, engine: Engine) -> tuple[list[str], np.ndarray]:
    """Names and draws (chain, draw, M). Predictions stand in for a network's weights and for latent factors."""
    target = estimate.target
    lead = estimate.points.shape[:2]
    points = estimate.predictors.unflatten(0, lead)
    sites = site_values(target, points, with_rows=False)
    values = engine.watched(target, sites, torch.Generator(estimate.points.device).manual_seed(0))
    values |= engine.readings(target, points, sites)
    if target.rows.candidates is not None:  # these matter only through the links, which the rest and the traces follow
        values = {name: value for name, value in values.items() if name not in CALIBRATION_SITES}
    if target.is_unlabelled:
        values["prediction"] = predictions(target, estimate.predictors, 20).unflatten(0, lead)
    values |= estimate.traces
    flat = [value[..., None].flatten(2)[..., :_WATCHED].double() for value in values.values()]
    names = [entry for name, value in values.items() for entry in entries(target, name, value.shape[2:], _WATCHED)]
    return names, torch.cat([estimate.points[..., :0].double(), *flat], 2).cpu().numpy()


def chain_findings(names: list[str], draws: np.ndarray, details: Collection[str] = ()) -> list[Finding]:
    """What the chains' agreement and autocorrelation say against `draws` (chain, draw, len(names)).

    The entries of the values named in `details` are judged apart, and raise only `ess`.
    """
    if draws.shape[1] < 4:
        return [Finding("ess", "There are too few draws to judge convergence. Raise `draws`.")]
    is_detail = np.array([name.partition("[")[0] in details for name in names], bool)
    found = _convergence_findings(list(compress(names, ~is_detail)), draws[..., ~is_detail])
    if is_detail.any() and all(finding.code != "ess" for finding in found):
        found += _detail_findings(list(compress(names, is_detail)), draws[..., is_detail])
    return found


def _detail_findings(names: list[str], draws: np.ndarray) -> list[Finding]:
    rhat, ess = rhat_and_ess(draws)
    doubtful = (rhat > MAX_RHAT) | (ess < MIN_ESS)
    if not doubtful.any():
        return []
    worst = int(np.argmax(np.where(doubtful, rhat, 0)))
    sites = ", ".join(dict.fromkeys(name.partition("[")[0] for name in compress(names, doubtful)))
    message = (
        f"The chains have not settled {sites}: for {names[worst]} the effective sample size is {ess[worst]:.0f}, and "
        f"R-hat is {min(rhat[worst], 99):.2f}. Do not rely on those, nor on minor factors. Predictions, coef, the "
        "outputs' covariance and the main factors are judged apart. Raise `draws` or `thin` in ps.MCMC."
    )
    return [Finding("ess", message)]


def _convergence_findings(names: list[str], draws: np.ndarray) -> list[Finding]:
    rhat, ess = rhat_and_ess(draws)
    found = []
    if (apart := _settled_apart(draws)) is not None:
        centres = ", ".join(f"{centre:.3g}" for centre in np.median(draws[:8, :, apart], 1))
        message = (
            f"The chains settled on different answers: {names[apart]} stays near {centres} in turn. The posterior has "
            "modes that they do not cross, or a chain is stuck, so the share of draws in each means nothing. Compare "
            "the chains in result.posterior. More chains show more modes; priors that rule some out remove them."
        )
        found.append(Finding("modes", message))
    if (rhat > MAX_RHAT).any():
        worst = int(np.nanargmax(rhat))
        message = (
            f"The chains disagree: R-hat is {min(rhat[worst], 99):.2f} for {names[worst]}, and above {MAX_RHAT} for "
            f"{(rhat > MAX_RHAT).sum()} of {len(names)} quantities. The draws may not represent the posterior yet. "
            "Raise `draws` and `warmup` in ps.MCMC."
        )
        found.append(Finding("rhat", message))
    if (ess < MIN_ESS).any():
        worst = int(np.nanargmin(ess))
        message = (
            f"The effective sample size is {ess[worst]:.0f} for {names[worst]}, and below {MIN_ESS} for "
            f"{(ess < MIN_ESS).sum()} of {len(names)} quantities, so intervals are unreliable. Raise `draws` or `thin` "
            "in ps.MCMC."
        )
        found.append(Finding("ess", message))
    return found


def _settled_apart(draws: np.ndarray) -> int | None:
    """The quantity on which two chains are furthest apart, if their draws do not meet and neither is drifting."""
    half = draws.shape[1] // 2
    if len(draws) < 2 or half < 20:
        return None
    low, high = np.quantile(draws, [0.05, 0.95], axis=1)
    drift = np.abs(np.median(draws[:, :half], 1) - np.median(draws[:, half:], 1))
    steady = drift <= (high - low) / 3
    gap = np.where(steady, low, -np.inf).max(0) - np.where(steady, high, np.inf).min(0)
    gap = gap / draws.std((0, 1)).clip(min=1e-300)
    return int(gap.argmax()) if (gap > 1e-6).any() else None


def start_findings(estimate: Mode, engine: Engine) -> list[Finding]:
    """For a mode: whether other starts did as well with a different answer."""
    if estimate.starts is None or len(estimate.starts.points) < 2:
        return []
    target = estimate.target
    points, scores = estimate.starts
    best = int(scores.argmax())
    means = predictions(target, points, 200).double() / target.rows.scaling.y.sd
    distances = (means - means[best]).flatten(1).square().mean(1).sqrt()
    # A network's predictions average all of its starts, whatever their scores.
    rival = (distances > 0.4) & (scores > scores[best] - _TIED) if engine.is_identified else distances > 0.75
    if not rival.any():
        return []
    message = (
        f"The starts settled on different answers: {int(rival.sum())} of {len(points)} compete with the best, yet "
        f"their predictions differ from its by up to {float(distances[rival].max()):.1f} standard deviations of y. "
        "The data do not choose between them. Fit by ps.MCMC() to see the range, or give priors that rule some out."
    )
    return [Finding("modes", message)]
