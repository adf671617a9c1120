"""The likelihood of the groups with their matchings summed out."""

import torch
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.errors import Finding
from pyro_shuffle.matching.candidates import candidate_log_probs
from pyro_shuffle.ops.bethe import bethe_log_permanent_and_marginals
from pyro_shuffle.ops.permanent import log_permanent
from pyro_shuffle.program.target import Run

_QUICK = 12  # the largest group whose permanent is cheap enough to take many times
_MEASURED, _ENOUGH = 16, 0.5  # the largest group whose candidates are weighed, and the mass that they should hold
_MAX_PAIRS = 4_000_000


def can_sum(rows: Rows) -> bool:
    return rows.groups.largest * len(rows) <= _MAX_PAIRS or rows.groups.largest <= _QUICK


def log_evidence(run: Run) -> Tensor:
    """The log-likelihood, for comparing fits. It is exact for small groups, and Bethe's bound for the others."""
    groups = run.rows.groups
    pairs, total = run.pairs(groups.all_pairs()), -groups.log_orderings(run.log_prior.dtype).sum()
    for size, block in groups.blocks.items():
        logits = block.logits(pairs)
        total += (log_permanent(logits) if size <= _QUICK else bethe_log_permanent_and_marginals(logits)[0]).sum()
    return total


def judge_candidates(run: Run, table: Tensor) -> tuple[list[str], list[Finding]]:
    """A note for the plan on the mass that the candidates hold, and a finding if that is little."""
    mass, groups = candidate_mass(run, table), run.rows.groups
    notes = [] if mass is None else [f"the candidates hold a median {mass:.2g} of a group's posterior mass"]
    if mass is not None and mass < _ENOUGH:
        seen = notes[0].capitalize()
    elif groups.sizes[groups.of_input].median() > _MEASURED:
        seen = f"Most rows are in groups of over {_MEASURED}, where candidates hold almost none of the posterior mass"
    else:
        return notes, []
    advice = "so slopes come out too steep and the noise too small. Use ps.MCMC(), or ps.SSEM() with its default swaps."
    return notes, [Finding("candidates", f"{seen}, {advice}")]


def candidate_mass(run: Run, table: Tensor) -> float | None:
    """The median share of a group's posterior that its candidates hold, over some groups of 2 to 16 rows."""
    groups = run.rows.groups
    blocks = {size: block for size, block in groups.blocks.items() if 1 < size <= _MEASURED}
    if not blocks:
        return None
    held = candidate_log_probs(run.fn, run.rows, table).logsumexp(0)
    # A candidate stands for all the matchings that differ from it only among tied rows.
    tied = torch.bincount(groups.ties)[groups.ties].to(held.dtype)
    held = held.index_add(0, groups.of_output, (tied + 1).lgamma() / tied)
    if run.rows.real is not None:
        held = held + (groups.sum((~run.rows.real).to(held.dtype)) + 1).lgamma()
    pairs, shares = run.pairs(groups.all_pairs(max(blocks))), []
    for block in blocks.values():
        some = max(1, 100 * len(block.groups) // groups.count)
        shares.append(held[block.groups[:some]] - log_permanent(block.logits(pairs)[:some]))
    return float(torch.cat(shares).median().exp().clamp(max=1))
