"""The engine that serves any Pyro program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

from torch import Generator, Tensor, distributions

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.infer.engine import Engine, Lengths, OwnerScores
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.infer.mcmc.choice import general_kernels, jump_kernels
from pyro_shuffle.infer.mcmc.kernels.fused_linear import LineSweep
from pyro_shuffle.infer.mcmc.kernels.mirrors import Mirror, Mirrors
from pyro_shuffle.infer.mcmc.starts import near_modes
from pyro_shuffle.infer.starts import has_tight_prior
from pyro_shuffle.matching.starts import well_grouped
from pyro_shuffle.models import mismatch
from pyro_shuffle.models.families.amounts import StudentT
from pyro_shuffle.models.likelihoods import BUILT_IN
from pyro_shuffle.models.linking_design import can_link
from pyro_shuffle.models.regression import ShuffledRegression
from pyro_shuffle.posterior import outputs, owners, pointwise
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_BATCHES = 12  # in an epoch, above which Adam's step shrinks
_COEFFICIENTS = ("coef", "intercept")
_LOG_CONCAVE = (
    distributions.Normal,
    distributions.MultivariateNormal,
    distributions.Laplace,
    distributions.HalfNormal,
    distributions.Exponential,
    distributions.Uniform,
)
_LOG_CONCAVE_IF_A_SCALE = (  # which the sampler and the likelihood both see on the log scale
    *_LOG_CONCAVE,
    distributions.HalfCauchy,
    distributions.LogNormal,
    distributions.Gamma,
    distributions.InverseGamma,
    distributions.Beta,
)


class GeneralEngine(Engine):
    def may_have_modes(self, target: Target) -> bool:
        """The modes of networks and of latent features are beyond counting, and mostly mean the same."""
        if not target.sites or target.is_unlabelled or any(site.linking for site in target.sites.values()):
            return False
        return not _is_plain_regression(target)

    def first_state(self, density: Density, chains: int, generator: Generator, fused: bool = False) -> State:
        return near_modes(density, chains, generator, fused)

    def kernels(self, density: Density, state: State) -> list[Kernel]:
        kernel = LineSweep.qualifying(density, state)
        if kernel is None:
            return self.unfused_kernels(density, state)
        target = density.target
        mirror = Mirror.of_line(target, kernel.line)
        return [*jump_kernels(target), *([] if mirror is None else [Mirrors(target, mirror)]), kernel]

    def unfused_kernels(self, density: Density, state: State) -> list[Kernel]:
        return general_kernels(density, state)

    def lengths(self, target: Target, fused: bool, quick: bool) -> Lengths:
        return Lengths(draws=1000, warmup=200 if quick else 400, thin=1 if target.is_unlabelled else None)

    def search_starts(self, target: Target) -> int:
        if target.rows.groups.largest == 1:
            return 1
        return 4 if well_grouped(target.rows) else 16

    def step_share(self, batches: int) -> float:
        return _BATCHES / batches

    def log_densities(self, target: Target, points: Tensor, view: Rows, generator: Generator) -> Tensor:
        if target.has_row_sites:  # each draw has its own
            points = points.repeat(-(-self.predictive_draws // len(points)), 1)
        return outputs.log_densities(target, points, view)

    def pair_tables(self, target: Target, points: Tensor, table: Tensor, generator: Generator) -> Iterator[Tensor]:
        return pointwise.pair_tables(target, points, table)

    def pair_table_cost(self, target: Target, offers: int) -> float:
        draws = pointwise.PRIOR_DRAWS if target.has_row_sites else 1
        return len(target.rows) * offers * 20 * target.width * draws

    def pair_table_limits(self, target: Target) -> list[str]:
        if not target.has_row_sites:
            return []
        draws = pointwise.PRIOR_DRAWS
        return [f"per-row sites are summed out by {draws} draws from their priors, which errs on the low side"]

    def owner_scores(self, target: Target) -> OwnerScores:
        return partial(owners.log_ratios, target)

    def watched(self, target: Target, values: Mapping[str, Tensor], generator: Generator) -> dict[str, Tensor]:
        if not target.is_unlabelled:
            return dict(values)
        hidden = self.hidden(target) | _like_hidden_sites(target)
        return {name: value for name, value in values.items() if name in target.sites and name not in hidden}

    def comparable(self, target: Target, names: list[str]) -> list[str]:
        return [name for name in names if name == "sigma" or not target.is_unlabelled]

    def hidden(self, target: Target) -> set[str]:
        unlabelled = {name for name, site in target.sites.items() if site.unlabelled or site.network or site.helper}
        return {*unlabelled, *target.per_row, *target.modules}

    def misfit_advice(self, target: Target) -> str:
        advice = "Try another likelihood, a transformed y or inputs, or regressor='mlp'."
        if not target.rows.is_paired and not target.has_row_sites:
            if can_link(target.rows.with_flat_outputs()):
                advice = f"Let a flexible model find the pairs, by ps.MCMC() with linking='flexible'. {advice}"
            else:
                advice = f"Fit one target at a time, so that a flexible model can find the pairs. {advice}"
        if target.rows.mismatch is None and not target.rows.is_paired:
            advice += " If some outputs have no partner, build the data by Data.from_tables(..., overlap='partial')."
        return advice


def _is_plain_regression(target: Target) -> bool:
    """Whether it is a built-in generalised linear model with mild priors, which has one mode given the pairs.

    The modes that a shuffle adds are those of `group_mean_matchings` and of `Jumps`.
    """
    model = target.program
    if not isinstance(model, ShuffledRegression):
        return False
    family = type(model.likelihood)
    if family is StudentT or all(family is not type(known) for known in BUILT_IN.values()):
        return False
    priors = {name: prior for name, prior in model.priors.items() if name not in mismatch.SITES and _is_random(prior)}
    for name, prior in priors.items():
        if not isinstance(cells(prior), _LOG_CONCAVE if name in _COEFFICIENTS else _LOG_CONCAVE_IF_A_SCALE):
            return False
    return not (priors.keys() & _COEFFICIENTS and has_tight_prior(target))


def _is_random(prior: object) -> bool:
    return callable(prior) or isinstance(prior, distributions.Distribution)


def _like_hidden_sites(target: Target) -> set[str]:
    """The sites that seem to have an entry for each latent feature or each weight, and so change with their order."""
    features = {site.shape[-1] for site in target.sites.values() if site.spiked}
    features |= {site.shape[-1] for site in target.sites.values() if site.factor_model}
    weights = {site.shape for site in target.sites.values() if site.network and target.has_built_in_network}
    unnamed = {name: site.shape for name, site in target.sites.items() if not site.labels and site.shape}
    return {name for name, shape in unnamed.items() if features & set(shape) or shape in weights}
