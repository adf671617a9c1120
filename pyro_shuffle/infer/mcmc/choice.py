"""The choice of kernels that suit a model's trace."""

from __future__ import annotations

from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.infer.mcmc.kernels.base import is_normal
from pyro_shuffle.infer.mcmc.kernels.buffet import Buffet, buffets
from pyro_shuffle.infer.mcmc.kernels.carried import CarriedSwaps, latent_site
from pyro_shuffle.infer.mcmc.kernels.conjugate import Conjugate, conjugate_blocks
from pyro_shuffle.infer.mcmc.kernels.discrete import DiscreteGibbs, enumerable
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC
from pyro_shuffle.infer.mcmc.kernels.jumps import Jumps, SummedJumps
from pyro_shuffle.infer.mcmc.kernels.matchings import ExactMatchings, Swaps
from pyro_shuffle.infer.mcmc.kernels.summed import SummedHMC
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.starts import well_grouped
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target


def jump_kernels(target: Target, kind: type[Jumps] = Jumps) -> list[Kernel]:
    """Moves between modes, if the groups are too few to rule all but one out."""
    continuous = target.continuous
    if target.rows.groups.largest == 1 or not continuous or well_grouped(target.rows):
        return []
    return [kind([name for name in continuous if name not in target.per_row])]


def general_kernels(density: Density, state: State, identified: bool = True) -> list[Kernel]:
    """Kernels that see the model only through its trace. A network's sites are not `identified`."""
    target = density.target
    rows = target.rows
    continuous = target.continuous
    kernels: list[Kernel] = []
    if buffets(target):
        kernels.append(Buffet())
    if enumerable(target):
        kernels.append(DiscreteGibbs())
    # A network's linear terms stay with its weights, which they trade off against.
    offered = [name for name in continuous if target.sites[name].positive or identified]
    blocks = conjugate_blocks(density, state, offered)
    rest = [name for name in continuous if all(name not in block.sites for block in blocks)]
    is_summed = bool(rest) and SummedHMC.suits(target)
    if is_summed and identified:
        return [*kernels, SummedHMC(target), *jump_kernels(target, SummedJumps)]
    # Coupled sites mix better when HMC moves them together, and with many rows that costs no more than moving one.
    is_long = len(rows) >= 100 * max(sum(target.sizes), 5)
    if identified and rest and blocks and (len(rest) > 1 or is_long or _scales_effects(target, state, rest[0])):
        blocks = []
        rest = continuous
    if blocks:
        kernels.append(Conjugate.of_blocks(blocks))
    if is_summed:
        return [*kernels, SummedHMC(target, rest)]
    if rest:
        kernels.append(HMC(rest))
    return kernels + matching_kernels(density, state, identified)


def _scales_effects(target: Target, state: State, name: str) -> bool:
    """Whether a site is the scale of other sites, or of their part in the mean, and so more than the noise's."""
    if not target.sites[name].positive:
        return False
    point = state.point[0]
    sample = target.sample()[0]
    before = sample.run(point)
    after = sample.run(point.index_fill(0, target.indices([name]), 0.1))
    others = before.terms.keys() & target.sites.keys() - {name}
    if any(not before.terms[other].equal(after.terms[other]) for other in others):
        return True
    return is_normal(before.fn) and not before.fn.mean.equal(after.fn.mean)


def matching_kernels(density: Density, state: State, identified: bool = True) -> list[Kernel]:
    """Those that move the matching."""
    target = density.target
    if target.rows.groups.largest == 1:
        return []
    kernels = jump_kernels(target) if identified else []
    exact = limits.prefers_exact_draws(target.sample()[0].run(state.point[0]).pairs)
    kernels.append(ExactMatchings() if exact else Swaps())
    if target.has_row_sites and latent_site(target.run(state.point[0])):
        kernels.append(CarriedSwaps())
    return kernels
