"""Between `Parameters` and the compiled sweep of `ops/factors/`, which serves gates with the usual priors on a CPU."""

from __future__ import annotations

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.buffet import harmonic
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.ops.factors.arrays import SHORTEST, Chain, Design, Priors

_SCALARS = ("slope_variance", "direct_variance", "gate_median", "alpha")  # in the order of `Chain.scalars`
_BY_SLOT = ("usage", "factor_variance", "loading_variance", "gate_variance", "loadings", "factors")
_ALWAYS_DRAWN = {
    *_SCALARS[:3],
    *("factor_variance", "loading_variance", "gate_variance"),
    *("loadings", "slopes", "gate_slopes", "direct", "factor_mean", "baseline"),
}
_MOST_CELLS = 1_000_000  # of x and y, beyond which torch's batched products are quicker
_JUMPS = 2  # births or deaths offered in a pass
_SHEARS = 2


class FusedSweep:
    """Sweeps of all the sites but the matching, given the outputs by input row. Make one by `qualifying`."""

    def __init__(self, model: Reader, priors: Priors) -> None:
        self._model = model
        self.priors = priors
        basis = model.basis
        vectors = basis.vectors.T.contiguous().numpy()
        eigenvalues = basis.eigenvalues.numpy()
        lengths = np.sqrt(eigenvalues @ vectors[:-1] ** 2).clip(min=SHORTEST)
        self.design = Design(vectors, vectors[:-1].astype(np.float32), eigenvalues, lengths, float(len(model.x_unit)))

    @staticmethod
    def qualifying(model: Reader, params: Parameters) -> FusedSweep | None:
        """The sweep, if it has this model's form and priors. `params` gives the values of the sites that are fixed."""
        if not model.x.is_cpu or model.x.numel() + model.y.numel() > _MOST_CELLS or model.has("phantom"):
            return None
        if not model.updated >= _ALWAYS_DRAWN or "concentration" in model.target.sites:
            return None
        if model.columns is None and "sigma" not in model.updated:
            return None
        if model.has("loading_share") or model.is_shared("factor_variance") or not len(model.basis.eigenvalues):
            return None
        priors = _priors(model, params)
        return None if priors is None else FusedSweep(model, priors)

    def __call__(
        self, params: Parameters, y: Tensor, missing: Tensor | None, passes: int, jumps: bool, generator: Generator
    ) -> Tensor:
        """Update `params`, which hold all the slots. Gives each chain's number of births and deaths.

        `y` is (B or 1, q, N), and its `missing` cells (B, q, N) are drawn afresh in each pass. The factors end in the
        first slots, and the empty ones are left to `refresh_empty`.
        """
        from pyro_shuffle.ops.factors.sweep import run

        basis = self._model.basis
        packed = params.packed()
        fields = {name: getattr(packed, name) for name in (*_BY_SLOT, "sigma")} | {
            "num_factors": (packed.usage > 0).sum(1, keepdim=True),
            "scalars": torch.stack([getattr(packed, name) for name in _SCALARS], 1),
            "slopes": basis.coordinates(packed.slopes, packed.factor_mean),
            "gates": basis.coordinates(packed.gate_slopes, packed.usage)[..., :-1],
            "direct": basis.coordinates(packed.direct, packed.baseline),
            "y": y.expand(len(packed.usage), -1, -1),
        }
        arrays = {name: value.numpy().copy() for name, value in fields.items()}
        means, shifts = np.zeros((2, *packed.factors.shape[1:]))
        random = np.random.default_rng(host_seed(generator))
        accepted = []
        for number in range(len(packed.usage)):
            cells = np.flatnonzero([] if missing is None else missing[number].numpy())
            own = {name: value[number] for name, value in arrays.items()}
            chain = Chain(**own, means=means, shifts=shifts, missing=cells)
            accepted.append(run(self.design, self.priors, chain, passes, _JUMPS * jumps, _SHEARS, random))

        new = {name: torch.from_numpy(value) for name, value in arrays.items()}
        for name in (*_BY_SLOT, "sigma"):
            setattr(params, name, new[name])
        for name, value in zip(_SCALARS, new["scalars"].unbind(1), strict=True):
            setattr(params, name, value)
        params.slopes, params.factor_mean = basis.weights(new["slopes"], params.slope_variance, generator)
        params.gate_slopes, _ = basis.weights(pad(new["gates"], (0, 1)), params.gate_variance, generator)
        params.direct, params.baseline = basis.weights(new["direct"], params.direct_variance, generator)
        return torch.tensor(accepted, device=y.device)


def _priors(model: Reader, params: Parameters) -> Priors | None:
    """None if a traced prior is not of a form that the sweep takes."""
    if "alpha" in model.target.sites and "alpha" not in model.updated:
        return None
    one = model.y_unit.new_ones(1)
    curves = [_curves(model, name, one) for name in _SCALARS[:3]]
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
    support = model.priors[name].support
    if hasattr(support, "upper_bound"):
        return None
    floor = getattr(support, "lower_bound", 0.0) + torch.zeros_like(unit)
    u = torch.linspace(-10, 6, 33, dtype=unit.dtype, device=unit.device)[:, None]
    log_values = (floor + unit * u.exp()).log()
    traced = model.log_prior(name, log_values) - log_values + u
    if not traced.isfinite().all():
        return None
    terms = torch.cat([u, u.square(), u.exp(), torch.ones_like(u)], 1).numpy()
    coefficients = np.linalg.lstsq(terms, traced.numpy(), rcond=None)[0]
    if not np.allclose(terms @ coefficients, traced.numpy(), rtol=1e-9, atol=1e-7):
        return None
    return coefficients[:3].T.copy(), (floor / unit).numpy()
