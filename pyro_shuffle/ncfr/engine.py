"""The engine of `NCFR`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Generator, Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.engines.general import GeneralEngine
from pyro_shuffle.infer.engine import Job, Lengths, Method, OwnerScores
from pyro_shuffle.infer.estimate import Estimate
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.infer.mcmc.driver import MCMC
from pyro_shuffle.infer.mode.em import EM
from pyro_shuffle.infer.svi.driver import SVI
from pyro_shuffle.models.ncfr import with_constant_gates
from pyro_shuffle.ncfr.em import fit_dense
from pyro_shuffle.ncfr.false_pairs import PHANTOMS, owner_log_ratios, with_false_pairs
from pyro_shuffle.ncfr.first_matchings import first_matchings
from pyro_shuffle.ncfr.kernel import Factors
from pyro_shuffle.ncfr.likelihoods.step import Likelihoods
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.readings import readings
from pyro_shuffle.ncfr.row_densities import row_log_densities
from pyro_shuffle.ncfr.svi import fit_guide
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.posterior.values import evenly
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target
from pyro_shuffle.program.validation import checked_target

_DENSITY_POINTS = 100  # that are averaged for the density of new outputs
_FIRST_POINTS = 8  # that differ. Each takes a run of the model, and further chains repeat them.


def _needs_constant_gates(method: Method) -> bool:
    kernels = method.kernels if isinstance(method, MCMC) else None
    return any(isinstance(kernel, Factors) and kernel.has_single_row_births for kernel in kernels or ())


def _is_normal(target: Target) -> bool:
    return all(site.factor_model.normal for site in target.sites.values() if site.factor_model)


def _refuse_what_needs_chains(method: Method, target: Target) -> None:
    name = f"ps.{type(method).__name__}()"
    if not _is_normal(target):
        raise ValueError(f"{name} fits NCFR only to Normal outputs. Use ps.MCMC(), or leave out likelihood.")
    if isinstance(method, EM) and "loading_share" in target.run(target.first_point(0.0)).values:
        raise ValueError(f"{name} cannot fit sparse loadings. Use ps.MCMC(), or leave out loadings.")


class FactorEngine(GeneralEngine):
    takes_init = False
    keeps_few_states = True
    sums_row_sites_closely = True
    predictive_draws = 1000
    # How the outputs' variance is shared between the noise and the minor factors.
    details = ("sigma", "num_factors", "alpha", "concentration", "the log-likelihood")

    def fit(self, method: Method, job: Job) -> Estimate:
        if isinstance(method, EM | SVI):
            _refuse_what_needs_chains(method, job.target)
        if isinstance(method, EM):
            return fit_dense(job.target, method.iterations, method.tolerance, method.use_priors, job.generator)
        target = job.target
        marks = [site.factor_model for site in target.sites.values() if site.factor_model]
        if _needs_constant_gates(method) and any(mark.gated and mark.default_gates for mark in marks):
            constant = checked_target(with_constant_gates(target.program), target.rows)
            estimate = self.fit(method, job._replace(target=constant))
            estimate.plan.notes.append("the gates are constant, since this method takes no others")
            return estimate
        return fit_guide(method, job) if isinstance(method, SVI) else method.run(job)

    def first_state(self, density: Density, chains: int, generator: Generator, fused: bool = False) -> State:
        """With factors from their prior, which the kernel rebuilds in warm-up."""
        points = torch.stack([density.target.first_point(0.0) for _ in range(min(chains, _FIRST_POINTS))])
        points = points[torch.arange(chains, device=points.device) % len(points)]
        return State(points, first_matchings(density.target, chains, generator))

    def kernels(self, density: Density, state: State) -> list[Kernel]:
        return [Factors()]

    def lengths(self, target: Target, fused: bool, quick: bool) -> Lengths:
        return Lengths(draws=250, warmup=300, thin=2)  # each draw is large, so keep few

    def log_densities(self, target: Target, points: Tensor, view: Rows, generator: Generator) -> Tensor:
        assert view.y is not None
        model = Reader(target)
        x = model.inputs(view.x)
        parts = evenly(points, _DENSITY_POINTS).split(model.at_once(len(x)))
        return torch.cat([row_log_densities(model, part, x, view.y, generator) for part in parts])

    def pair_tables(self, target: Target, points: Tensor, table: Tensor, generator: Generator) -> Iterator[Tensor]:
        assert target.rows.y is not None
        model = Reader(target)
        x = model.x.repeat(len(table), 1)
        y = target.rows.y[table.flatten()]
        for part in points.split(model.at_once(len(x))):
            found = row_log_densities(model, part, x, y, generator).unflatten(1, table.shape)
            yield with_false_pairs(model, part, found, table, generator) if model.has("phantom") else found

    def pair_table_cost(self, target: Target, offers: int) -> float:
        width: float = offers
        if "phantom" in target.sites:
            width += PHANTOMS + len(target.rows) / 10_000
        return len(target.rows) * width * (100_000 if _is_normal(target) else 250_000)

    def pair_table_limits(self, target: Target) -> list[str]:
        limits = []
        if not _is_normal(target):
            limits.append("each row's factors are summed out by importance sampling")
        elif "usage" in target.sites:
            limits.append("each row's switches are summed out by importance sampling")
        if "phantom" in target.sites:
            limits.append(
                f"the inputs of false pairs are summed out by {PHANTOMS} weighted draws, which errs on the low side"
            )
        return limits

    def owner_scores(self, target: Target) -> OwnerScores:
        model = Reader(target)
        return partial(owner_log_ratios, model) if model.columns is None else Likelihoods(model).owner_log_ratios

    def watched(self, target: Target, values: Mapping[str, Tensor], generator: Generator) -> dict[str, Tensor]:
        # A count that seldom moves would be judged by its rare excursions alone, so it is blurred.
        count = values["num_factors"]
        blurred = count + uniform(count.double(), generator)
        return super().watched(target, values, generator) | {"num_factors": blurred}

    def readings(self, target: Target, points: Tensor, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"coef": values["coef"]} | readings(Reader(target), points, values["num_factors"])

    def comparable(self, target: Target, names: list[str]) -> list[str]:
        return [name for name in names if name in ("sigma", "coef", "intercept")]

    def misfit_advice(self, target: Target) -> str:
        advice = "Try another likelihood for those outputs, or transforming any that are skewed or often tied."
        if "usage" in target.sites and "gate_slopes" not in target.sites:
            advice += " If the inputs may switch the factors on and off, try gates='input'."
        return advice
