"""Let `pyro.infer.MCMC` drive these kernels."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.completions import refuse_unknown_features
from pyro_shuffle.engine_choice import choose_engine
from pyro_shuffle.errors import FitError
from pyro_shuffle.infer.fallback import with_fallback
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.infer.mcmc.starts import chain_starts
from pyro_shuffle.infer.mcmc.sweep import Sweep, check_kernels
from pyro_shuffle.infer.mode.background import with_background
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.program.density import Density
from pyro_shuffle.program.fast_paths import Attempt, Disqualified, Failures, attempting
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.target import Model
from pyro_shuffle.program.validation import checked_target


class PyroKernel(MCMCKernel):
    """One sweep of `kernels`, as a kernel for `pyro.infer.MCMC(kernel, ...).run(data)`.

    The samples hold every latent site in the data's units, and the matching, which Pyro may return as floats.
    Each chain chooses its own start, and takes its seed from the global random state. If the posterior has modes
    that a chain has not weighed, it ends with a `FitWarning`.

    Args:
        model: a program `model(data)` that calls `ps.shuffled`.
        kernels: as for `ps.MCMC`.
    """

    def __init__(self, model: Model, kernels: Sequence[Kernel] | None = None) -> None:
        check_kernels(kernels)
        self.model = model
        self._kernels = kernels
        self.transforms: dict[str, Any] = {}  # the samples are already constrained

    def setup(self, warmup_steps: int, data: Data) -> None:
        refuse_unknown_features(data.rows)
        self._seed = int(torch.randint(2**62, ()))
        self._rows = data.rows.to(data.rows.x.device)
        self._generator = torch.Generator(self._rows.x.device).manual_seed(self._seed + 1)
        self._warmup = warmup_steps
        self._calls = 0
        self._visits: list[Tensor] = []  # the mode of each draw, if there are several
        self._avoided: Failures = {}
        with isolated(self._rows, self._seed):
            self._target = with_background(checked_target(self.model, self._rows))
            self._target.sample()[0].run(self._target.first_point(0.0)).pairs.refuse_candidates()
            self._warm_up(0)
            self._initial = self._values()

    def _warm_up(self, sweeps: int) -> None:
        """Start the chain afresh and make so many sweeps, without any fast path that fails on the way."""

        def work() -> None:
            engine = choose_engine(self._target)
            density = Density(self._target)
            self._state, self._search = chain_starts(engine, density, 1, self._generator)
            self._sweep = Sweep(density, engine, self._state, self._kernels, self._search.modes)
            self._sweep.setup(self._state, self._warmup)
            for _ in range(sweeps):
                self._state = self._sweep(self._state, self._generator)[0]

        self._avoided = with_fallback(work, avoided=self._avoided)[1]

    @property
    def initial_params(self) -> dict[str, Tensor]:
        return self._initial

    @initial_params.setter
    def initial_params(self, params: dict[str, Tensor]) -> None:
        raise ValueError("PyroKernel chooses its own start. Leave out initial_params.")

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        self._calls += 1
        with isolated(self._rows, self._seed):
            try:
                with attempting(Attempt(self._avoided)):
                    self._state, info = self._sweep(self._state, self._generator)
                if "mode" in info and self._calls > self._warmup:
                    self._visits.append(info["mode"])
            except Disqualified as error:
                if self._calls > self._warmup:  # Pyro has the draws so far, and they cannot be taken back
                    raise FitError(f"{error} Use ps.fit, which then begins again without it.") from error
                self._avoided |= error.failures
                self._warm_up(self._calls)
            return self._values()

    def diagnostics(self) -> dict[str, Any]:
        """Pyro calls it as a chain ends. All chains start in one mode, so R-hat cannot show one that jumps miss."""
        with isolated(self._rows, self._seed):
            findings = self._search.chain_findings(torch.stack(self._visits, 1) if self._visits else None)
        for finding in findings:
            warnings.warn(finding.warning(), stacklevel=2)
        return {"fast paths that failed": dict(self._avoided)} if self._avoided else {}

    def _values(self) -> dict[str, Tensor]:
        run = self._target.run(self._state.point[0])
        return {name: run.values[name] for name in self._target.sites} | {
            matching_site(run.name): self._state.matching[0]
        }
