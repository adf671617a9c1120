"""The finding for a buffet that ran out of slots."""

from __future__ import annotations

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.estimate import Estimate
from pyro_shuffle.program.target import Target

TRUNCATED = (
    "The factors filled all {slots} slots of {name!r} in {share:.0%} of the draws, so the cap shaped the result. "
    "Raise it with IBP(max_factors=...), or with the `slots` of your own IndianBuffet."
)


def truncation(target: Target, estimate: Estimate) -> list[Finding]:
    """A finding for each buffet that ran out of slots."""
    shared = target.for_new_rows()
    findings = []
    for name, site in shared.sites.items():
        if site.spiked and (share := float(estimate.predictors[:, shared.indices([name])].all(1).double().mean())):
            message = TRUNCATED.format(slots=site.shape[0], name=name, share=max(share, 0.01))
            findings.append(Finding("truncation", message))
    return findings
