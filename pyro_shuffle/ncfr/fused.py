"""Between `Parameters` and the compiled sweep of `ops/factors/`, which serves gates with the usual priors on a CPU."""

from __future__ import annotations

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.usual_priors import SCALARS, usual_priors
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.ops.factors.arrays import SHORTEST, Chain, Design, Priors

_BY_SLOT = ("usage", "factor_variance", "loading_variance", "gate_variance", "loadings", "factors")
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
        if not model.x.is_cpu or model.x.numel() + model.y.numel() > _MOST_CELLS or not params.gated:
            return None
        priors = usual_priors(model, params)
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
            "scalars": torch.stack([getattr(packed, name) for name in SCALARS], 1),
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
        for name, value in zip(SCALARS, new["scalars"].unbind(1), strict=True):
            setattr(params, name, value)
        params.slopes, params.factor_mean = basis.weights(new["slopes"], params.slope_variance, generator)
        params.gate_slopes, _ = basis.weights(pad(new["gates"], (0, 1)), params.gate_variance, generator)
        params.direct, params.baseline = basis.weights(new["direct"], params.direct_variance, generator)
        return torch.tensor(accepted, device=y.device)
