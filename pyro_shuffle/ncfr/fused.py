"""Between `Parameters` and the compiled sweep of `ops/factors/`, which serves gates with the usual priors on a CPU."""

from __future__ import annotations

import numpy as np
import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from pyro_shuffle.infer.kernel import Info
from pyro_shuffle.ncfr.moves.columns import Observations
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.sweep import Order, Sweep
from pyro_shuffle.ncfr.usual_priors import SCALARS, usual_priors
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.ops.factors.arrays import SHORTEST, Chain, Design, Priors

_BY_SLOT = ("usage", "factor_variance", "loading_variance", "gate_variance", "loadings", "factors")
_MOST_CELLS = 1_000_000  # of x and y, beyond which torch's batched products are quicker
_JUMPS = 2  # births or deaths offered in a pass
_SHEARS = 2


class FusedSweep(Sweep):
    """Passes of compiled code in place of most of `reference`. Make one by `qualifying`."""

    def __init__(self, reference: Sweep, priors: Priors) -> None:
        model = reference.model
        super().__init__(model, reference.options, reference.pace)
        self.priors = priors
        basis = model.basis
        vectors = basis.vectors.T.contiguous().numpy()
        eigenvalues = basis.eigenvalues.numpy()
        lengths = np.sqrt(eigenvalues @ vectors[:-1] ** 2).clip(min=SHORTEST)
        self.design = Design(vectors, vectors[:-1].astype(np.float32), eigenvalues, lengths, float(len(model.x_unit)))

    @staticmethod
    def qualifying(reference: Sweep, params: Parameters) -> FusedSweep | None:
        """The sweep, if it has this model's form and priors. `params` gives the values of the sites that are fixed."""
        model = reference.model
        if not model.x.is_cpu or model.x.numel() + model.y.numel() > _MOST_CELLS or not params.gated:
            return None
        priors = usual_priors(model, params)
        return None if priors is None else FusedSweep(reference, priors)

    def describe_factors(self) -> str:
        return f"Gibbs with the values integrated out, in {self.pace.passes} compiled pass(es) a sweep"

    def describe_gates(self) -> str:
        return "HMC with the switches summed out"

    def width(self, most: int) -> int:
        return self.model.slots

    def __call__(self, model: Reader, params: Parameters, matching: Tensor, order: Order, generator: Generator) -> Info:
        """The moves of two factors come first, unless warm-up found no need of them."""
        pace = self.pace
        info = Info()
        y, observed = model.outputs(params, matching, generator)
        if not pace.is_easy:
            info = self.move_factors(params, Observations.of(params, model.x, y, observed), generator)
        jumped = self._make_passes(params, y, matching, generator) > 0
        if self.options.births == "data":
            info["born_or_died"] = jumped | info.get("born_or_died", jumped)
        if pace.calls < self.options.warmup and model.columns is None:  # more passes would see the same working outputs
            pace.adapt(params, model.x, len(model.basis.eigenvalues))
        return info

    def _missing_places(self, matching: Tensor) -> Tensor:
        """(B, M): those of the missing cells, in each chain's flattened outputs by input row."""
        missing = self.model.missing
        if missing is None:
            return matching[:, :0]
        return self.model.by_input(missing, matching).flatten(1).nonzero()[:, 1].view(len(matching), -1)

    def _make_passes(self, params: Parameters, y: Tensor, matching: Tensor, generator: Generator) -> Tensor:
        """Gives each chain's number of births and deaths. The factors end in the first slots.

        `y` is (B or 1, q, N), and its missing cells are drawn afresh in each pass.
        """
        from pyro_shuffle.ops.factors.sweep import run

        basis = self.model.basis
        packed = params.packed()
        fields = {name: getattr(packed, name) for name in (*_BY_SLOT, "sigma")} | {
            "num_factors": (packed.usage > 0).sum(1, keepdim=True),
            "scalars": torch.stack([getattr(packed, name) for name in SCALARS], 1),
            "slopes": basis.coordinates(packed.slopes, packed.factor_mean),
            "gates": basis.coordinates(packed.gate_slopes, packed.usage)[..., :-1],
            "direct": basis.coordinates(packed.direct, packed.baseline),
            "y": y.expand(len(packed.usage), -1, -1),
            "missing": self._missing_places(matching),
        }
        arrays = {name: value.numpy().copy() for name, value in fields.items()}
        means, shifts = np.zeros((2, *packed.factors.shape))
        chains = Chain(**arrays, means=means, shifts=shifts)
        jumps = _JUMPS if self.options.births == "data" else 0
        random = np.random.default_rng(host_seed(generator))
        accepted = run(self.design, self.priors, chains, self.pace.passes, jumps, _SHEARS, random)

        new = {name: torch.from_numpy(value) for name, value in arrays.items()}
        for name in (*_BY_SLOT, "sigma"):
            setattr(params, name, new[name])
        for name, value in zip(SCALARS, new["scalars"].unbind(1), strict=True):
            setattr(params, name, value)
        params.slopes, params.factor_mean = basis.weights(new["slopes"], params.slope_variance, generator)
        params.gate_slopes, _ = basis.weights(pad(new["gates"], (0, 1)), params.gate_variance, generator)
        params.direct, params.baseline = basis.weights(new["direct"], params.direct_variance, generator)
        return torch.from_numpy(accepted)
