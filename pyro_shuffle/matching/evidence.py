"""The likelihood of the groups with their matchings summed out, and how much of it some candidates hold."""

import torch
from torch import Tensor

from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.errors import Finding
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.candidates import candidate_log_probs
from pyro_shuffle.matching.exact import Matrices
from pyro_shuffle.matching.prior import log_normalisers
from pyro_shuffle.matching.tied import Tied
from pyro_shuffle.ops.permanent import log_permanent
from pyro_shuffle.ops.sums import index_add

_ENOUGH = 0.5  # the share of a group's posterior that its candidates should hold
_MEASURED_GROUPS = 100  # about


def log_evidence(scores: PairScores) -> Tensor:
    """The log-likelihood, for comparing fits. It is exact for small groups or few values, and else Bethe's bound."""
    if limits.can_sum_ties(scores.groups, limits.TIES_REPEATEDLY):
        log_sums = Tied.of(scores).log_sums()
    else:
        log_sums = Matrices.of(scores).log_sums(limits.REPEATEDLY)
    return (log_sums - log_normalisers(scores, limits.REPEATEDLY)).sum()


def judge_candidates(scores: PairScores, table: Tensor) -> tuple[list[str], list[Finding]]:
    """A note for the plan on the mass that the candidates hold, and a finding if that is little."""
    groups = scores.groups
    mass = candidate_mass(scores, table)
    notes = [] if mass is None else [f"the candidates hold a median {mass:.2g} of a group's posterior mass"]
    if mass is not None and mass < _ENOUGH:
        seen = notes[0].capitalize()
    elif groups.sizes[groups.of_input].median() > limits.ONCE:
        seen = f"Most rows are in groups of over {limits.ONCE}, where candidates hold almost none of the posterior mass"
    else:
        return notes, []
    advice = "so slopes come out too steep and the noise too small. Use ps.MCMC(), or ps.SSEM() with its default swaps."
    return notes, [Finding("candidates", f"{seen}, {advice}")]


def candidate_mass(scores: PairScores, table: Tensor) -> float | None:
    """The median share of a group's posterior that its candidates hold, over some groups of 2 to 16 rows."""
    groups = scores.groups
    sizes = [size for size in groups.blocks if 1 < size <= limits.ONCE]
    if not sizes:
        return None
    log_held = candidate_log_probs(scores, table).logsumexp(0)
    # A candidate stands for all the matchings that differ from it only among tied outputs, or among fillers.
    tied = torch.bincount(groups.ties)[groups.ties].to(log_held.dtype)
    log_held = index_add(log_held, 0, groups.of_output, (tied + 1).lgamma() / tied)
    if scores.rows.real is not None:
        fillers = groups.sum((~scores.rows.real).to(log_held.dtype))
        log_held = log_held + (fillers + 1).lgamma()
    matrices = Matrices.of(scores, limits.ONCE).by_size
    log_shares = []
    for size in sizes:
        members = groups.blocks[size].groups
        count = max(1, _MEASURED_GROUPS * len(members) // groups.count)
        log_shares.append(log_held[members[:count]] - log_permanent(matrices[size][:count]))
    return float(torch.cat(log_shares).median().exp().clamp(max=1))
