"""The priors as numbers, for the sweeps that do not call the model's distributions."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.models.ncfr import GATES
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.buffet import harmonic
from pyro_shuffle.ops.factors.arrays import Priors

SCALARS = ("slope_variance", "direct_variance", "gate_median", "alpha")
"""In the order of `Chain.scalars`."""

_ALWAYS_DRAWN = {
    *("slope_variance", "direct_variance", "factor_variance", "loading_variance"),
    *("loadings", "slopes", "direct", "factor_mean", "baseline"),
}


def usual_priors(model: Reader, params: Parameters) -> Priors | None:
    """None unless the model is a buffet with a direct term, diagonal noise, and priors of the forms in `Priors`.

    `params` gives the values of the sites that are fixed.
    """
    drawn = _ALWAYS_DRAWN | set(GATES) if params.gated else _ALWAYS_DRAWN
    if not model.sparse or not model.updated >= drawn or "concentration" in model.target.sites:
        return None
    if model.columns is None and "sigma" not in model.updated:
        return None
    if model.has("phantom") or model.has("loading_share") or model.is_shared("factor_variance"):
        return None
    if not len(model.basis.eigenvalues):
        return None
    if "alpha" in model.target.sites and "alpha" not in model.updated:
        return None
    one = model.y_unit.new_ones(1)
    curves = [_curves(model, name, one) for name in SCALARS[:3] if name in drawn]
    # The deviations of working outputs are given.
    sigma = _curves(model, "sigma", model.y_unit) if model.columns is None else (np.zeros((0, 3)), np.zeros(0))
    scalars = [found[0] for found in curves if found is not None and not found[1].any()]
    if sigma is None or len(scalars) < len(curves):
        return None

    def shape_and_rate(name: str) -> list[float]:
        if name not in model.updated:
            return [0.0, 0.0]
        return [float(getattr(model.priors[name], key).reshape(-1)[0]) for key in ("concentration", "rate")]

    alpha_shape, alpha_rate = shape_and_rate("alpha")
    factor_shape, factor_rate = shape_and_rate("factor_variance")
    loading_shape, loading_rate = shape_and_rate("loading_variance")
    return Priors(
        scalars=np.concatenate(scalars),
        sigma=sigma[0],
        floor=sigma[1],
        alpha_shape=alpha_shape,
        alpha_rate=alpha_rate,
        concentration=float(params.concentration[0]),
        harmonic=float(harmonic(model.num_rows, params.concentration[0])),
        factor_shape=factor_shape,
        factor_rate=factor_rate,
        loading_shape=loading_shape,
        loading_rate=loading_rate,
        mean_variance=model.mean_variance("factor_mean"),
        baseline_variance=model.mean_variance("baseline"),
        gate_spread=model.gate_spread,
    )


def _curves(model: Reader, name: str, unit: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
    """The curves of `Priors` for each cell of a site, and its floors, in `unit`s. None if no curve is its prior.

    Log-normal, gamma and exponential priors have one, with or without a floor.
    """
    if hasattr(model.priors[name].support, "upper_bound"):
        return None
    floor = model.floor(name) + torch.zeros_like(unit)
    u = torch.linspace(-10, 6, 33, dtype=unit.dtype, device=unit.device)[:, None]
    log_values = (floor + unit * u.exp()).log()
    traced = model.log_prior(name, log_values) - log_values + u
    if not traced.isfinite().all():
        return None
    terms = torch.cat([u, u.square(), u.exp(), torch.ones_like(u)], 1).cpu().numpy()
    densities = traced.cpu().numpy()
    coefficients = np.linalg.lstsq(terms, densities, rcond=None)[0]
    if not np.allclose(terms @ coefficients, densities, rtol=1e-9, atol=1e-7):
        return None
    return coefficients[:3].T.copy(), (floor / unit).cpu().numpy()
