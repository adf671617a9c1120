"""The sizes at which one way of handling matchings gives way to another, and the choices that follow from them.

An exact sum over a group of K rows costs K 2^K, so the more often it is needed, the smaller the groups must be.
Tied outputs make it cheaper, and then the limit is on its cost.
"""

from __future__ import annotations

import math
from typing import Literal

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.ops.permanent import MAX_EXACT
from pyro_shuffle.ops.ties import sums

# The largest group that is handled exactly
ON_REQUEST = MAX_EXACT  # where the user asks: ExactMatchings, EM("exact") and marginalize
ONCE = 16  # once for a fit or a draw: matches() at a mode, the pointwise likelihood, the candidates' mass
REPEATEDLY = 12  # comparing starts and epochs, and drawing linkages
IN_SVI = 10  # at each step of SVI
IN_GRADIENTS = 8  # at each gradient of HMC
IN_SWEEPS = 5  # at each sweep of MCMC; beyond this, swaps give more for their cost

# The most that a sum through tied outputs may cost, in nanoseconds for each row. Two values cost 40, at any size.
TIES_ONCE = 10_000
TIES_REPEATEDLY = 1000
TIES_IN_SWEEPS = 12  # times a group's size, since the drag of its matching grows with that

# The largest group that is handled through a table of all its pairs
SWAP_TABLE = 64
BETHE = 256  # for the pointwise likelihood

# The most entries of such a table
TRAJECTORY_ENTRIES = 10_000
GRADIENT_ENTRIES = 400_000
EVIDENCE_ENTRIES = 4_000_000
SWAP_ENTRIES = 20_000_000  # over all chains


def swap_back_end(scores: PairScores, chains: int) -> Literal["product", "table", "torch"]:
    """The quickest way to make swaps that is exact for these scores. The first two are in numba or Triton."""
    groups = scores.groups
    if scores.as_product() is not None and (scores.rows.x.is_cpu or not scores.has_gaps):
        return "product"
    # It is cheaper to score all pairs of small groups once than to ask the model in each round.
    entries = groups.largest * groups.rows
    is_small = groups.largest <= SWAP_TABLE and entries * chains <= SWAP_ENTRIES
    is_mostly_used = entries <= 4 * int(groups.sizes.square().sum())
    return "table" if is_small and is_mostly_used else "torch"


def prefers_exact_draws(scores: PairScores) -> bool:
    """Whether a sweep of MCMC gains more from exact draws than from swaps."""
    return scores.groups.largest <= IN_SWEEPS and scores.rows.x.is_cpu and scores.as_product() is None


def can_sum_ties(groups: Groups, budget: float = math.inf) -> bool:
    """Whether a sum through tied outputs is cheaper than one over matrices, and within the `budget` for each row.

    It runs on the host, so a GPU leaves to it only what matrices cannot do.
    """
    if groups.largest <= (IN_SWEEPS if groups.sizes.is_cpu else ONCE):
        return False
    cost = sums.cost(groups)
    sizes = groups.sizes.double()
    by_matrices = (sizes * (0.15 * 2**sizes + 3 * sizes)).sum() if groups.largest <= ON_REQUEST else math.inf
    return bool(cost < by_matrices) and cost <= budget * groups.rows


def ties_budget_in_sweeps(groups: Groups) -> float:
    """The cost for each row up to which MCMC gains more from sums through tied outputs than from swaps."""
    if not groups.sizes.is_cpu:
        return 0.0
    return min(TIES_IN_SWEEPS * groups.typical_size, TIES_REPEATEDLY)


def can_sum_in_gradients(rows: Rows) -> bool:
    """Whether HMC can afford to sum the matchings out."""
    largest = rows.groups.largest
    return rows.x.is_cpu and largest <= IN_GRADIENTS and largest * len(rows) <= GRADIENT_ENTRIES


def can_sum_in_trajectories(rows: Rows) -> bool:
    """Whether it can even if every sweep takes many gradients. Such a sum about doubles their cost."""
    largest = rows.groups.largest
    return rows.x.is_cpu and largest <= IN_SWEEPS and largest * len(rows) <= TRAJECTORY_ENTRIES


def can_sum(rows: Rows, weighs_pairs: bool) -> bool:
    """Whether `log_evidence` is cheap enough to compare starts and epochs by."""
    largest = rows.groups.largest
    if largest * len(rows) <= EVIDENCE_ENTRIES or largest <= REPEATEDLY:
        return True
    return not weighs_pairs and can_sum_ties(rows.groups, TIES_REPEATEDLY)


def require_exact(rows: Rows, what: str, advice: str) -> None:
    """Raise if the user has asked for exact sums over groups that are too large, and ties cannot give them."""
    largest = rows.groups.largest
    if largest > ON_REQUEST:
        raise ValueError(
            f"{what} takes groups of up to {ON_REQUEST} rows, and the largest has {largest}. Larger ones need outputs "
            f"with very few distinct values, and no prior on pairs. {advice}"
        )
