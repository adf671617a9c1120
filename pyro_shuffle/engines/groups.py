"""The engine of a regression with a formula's group effects."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from pyro import poutine
from torch import Generator, Tensor

from pyro_shuffle.engines.general import GeneralEngine
from pyro_shuffle.infer.engine import Job, Lengths, Method
from pyro_shuffle.infer.estimate import Estimate
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.infer.mcmc.choice import general_kernels, matching_kernels
from pyro_shuffle.infer.mcmc.kernels.base import is_normal
from pyro_shuffle.infer.mcmc.kernels.group_effects import GroupEffects
from pyro_shuffle.infer.mcmc.kernels.group_layout import groupings
from pyro_shuffle.infer.mcmc.kernels.jumps import carried_by_rank
from pyro_shuffle.infer.mcmc.kernels.mirrors import Mirror, Mirrors, SummedMirrors
from pyro_shuffle.infer.mcmc.kernels.normal_groups import NormalGroups
from pyro_shuffle.infer.mcmc.kernels.summed import SummedHMC
from pyro_shuffle.infer.mcmc.starts import near_modes, settled
from pyro_shuffle.infer.mode.em import EM
from pyro_shuffle.infer.mode.ssem import SSEM
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.gaps import slopes_from_gaps
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_JITTER = 0.3
_MOST_THIN = 8


class GroupEngine(GeneralEngine):
    def fit(self, method: Method, job: Job) -> Estimate:
        if isinstance(method, EM | SSEM):
            raise ValueError(
                f"ps.{type(method).__name__}() finds a mode, which says nothing true of a group effect's spread. "
                "Fit by ps.MCMC(), or make the grouping an ordinary term, as C(clinic)."
            )
        return super().fit(method, job)

    def may_have_modes(self, target: Target) -> bool:
        return False

    def first_state(self, density: Density, chains: int, generator: Generator, fused: bool = False) -> State:
        """The other sites start as they would with no group effects, and those start small and at random.

        If the effects take up the groups' means, those may mislead. So every other chain takes the opposite slopes,
        unless the gaps between outputs tell the sign. Then the effects are fitted, lest the first swaps lose it.
        """
        target = density.target
        centre = target.first_point(0.0)
        values = target.sample()[0].run(centre).values
        held = {name: values[name] for grouping in groupings(target) for name in grouping.names if name in target.sites}
        plain = Target.unchecked(poutine.condition(target.program, held), target.rows)
        start = near_modes(Density(plain), chains, generator, fused)
        points = torch.stack([target.first_point(_JITTER) for _ in range(chains)])
        points = points.index_copy(1, target.indices(plain.sites), start.point)
        matchings = start.matching.clone()
        if slopes_from_gaps(target.rows) is not None:
            return settled(density, State(points, matchings), generator, fused)
        if (mirror := Mirror.of_formula(target)) is not None:
            for chain in range(1, chains, 2):
                image = mirror.image(points[chain, None])[0]
                matchings[chain] = carried_by_rank(target, image, points[chain], matchings[chain])
                points[chain] = image
        return State(points, matchings)

    def unfused_kernels(self, density: Density, state: State) -> list[Kernel]:
        kernel: Kernel | None = NormalGroups.qualifying(density, state)
        if kernel is None and not _gains_from_summing(density.target):
            kernel = GroupEffects.qualifying(density)
        kernels = general_kernels(density, state) if kernel is None else [kernel, *matching_kernels(density, state)]
        mirror = Mirror.of_formula(density.target)
        if mirror is None:
            return kernels
        kind = SummedMirrors if any(isinstance(each, SummedHMC) for each in kernels) else Mirrors
        return [*kernels, kind(density.target, mirror)]

    def lengths(self, target: Target, fused: bool, quick: bool) -> Lengths:
        """Unless fused, the variances move by a random walk, which needs sweeps in proportion to their number."""
        if fused:
            return super().lengths(target, fused, quick)
        if target.rows.groups.largest > 1:
            return Lengths(draws=1000, warmup=300, thin=None)
        names = [name for grouping in groupings(target) for name in (grouping.names.sd, grouping.names.partial)]
        variances = len(target.indices(names))
        if quick:
            return Lengths(draws=1000, warmup=100, thin=min(max(variances // 2 + 1, 2), _MOST_THIN))
        return Lengths(draws=1000, warmup=300, thin=min(max(variances, 1), _MOST_THIN))

    def sweeps_sums(self, target: Target) -> bool:
        return is_normal(target.sample()[0].run(target.first_point(0.0)).fn)

    def watched(self, target: Target, values: Mapping[str, Tensor], generator: Generator) -> dict[str, Tensor]:
        helpers = {name for name, site in target.sites.items() if site.helper}
        return {name: value for name, value in values.items() if name not in helpers}

    def comparable(self, target: Target, names: list[str]) -> list[str]:
        hidden = self.hidden(target)
        return [name for name in names if name not in hidden]

    def hidden(self, target: Target) -> set[str]:
        return super().hidden(target) | {grouping.names.effect for grouping in groupings(target)}


def _gains_from_summing(target: Target) -> bool:
    """Whether plain HMC with the matching summed out is likely to beat `GroupEffects`, which cannot sum it out.

    The matching's drag grows with a group's size, and the plain trajectories with the root of a level's rows.
    """
    groups = target.rows.groups
    if target.has_row_sites or not target.can_sum_ties(limits.ties_budget_in_sweeps(groups)):
        return False
    return all(groups.rows / len(grouping.places) <= groups.typical_size**2 for grouping in groupings(target))
