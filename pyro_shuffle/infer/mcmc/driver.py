"""The MCMC driver."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.engine import Job
from pyro_shuffle.infer.estimate import Chains
from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.infer.mcmc.init import Init, check_init, check_init_kind, init_note
from pyro_shuffle.infer.mcmc.joining import joined
from pyro_shuffle.infer.mcmc.sampler import Sampler
from pyro_shuffle.infer.mcmc.sweep import check_kernels
from pyro_shuffle.infer.mcmc.truncation import truncation
from pyro_shuffle.infer.plan import Plan, back_end
from pyro_shuffle.matching import agreement
from pyro_shuffle.models.mismatch import SITES
from pyro_shuffle.progress import progress_bar, working

_BETWEEN_CONTACTS = 10  # steps, among several ranks


@dataclass(frozen=True, eq=False)
class MCMC:
    """Markov chain Monte Carlo, whose draws follow the exact posterior. All chains run in one batch.

    Args:
        draws: how many to keep from each chain. By default 1,000; for a network 500, or 250 if its sweep is
            not fused; for `NCFR` 250.
        warmup: sweeps of each chain that tune the kernels and are discarded. By default 400; for a network
            200, or 150 if its sweep is not fused; for `NCFR` 300; for most small models of many small groups 200.
        chains: how many, each from a start of its own.
        kernels: `ps.kernels` to run in turn. Together they must update every site. By default they are chosen
            from the model's trace.
        thin: sweeps for each draw kept. By default up to 8, from the autocorrelation seen in warm-up, but 1 for
            a network or a buffet, and 2 for `NCFR`.
        init: where the chains start. Either values by site name, in the data's units, each with the site's shape or
            with a first dimension for the chains; or a strategy of Pyro's, such as `init_to_median`. Sites that it
            leaves out start as usual. The search for modes also sets out from there. In a fit with a linking
            model, it starts the fitted model.

    In a fit with a linking model, `warmup` and `thin` are that model's, and its chains grow in proportion to `draws`.
    """

    draws: int | None = None
    warmup: int | None = None
    chains: int = 4
    kernels: Sequence[Kernel] | None = None
    _: KW_ONLY
    thin: int | None = None
    init: Init | None = None

    def __post_init__(self) -> None:
        require_counts(draws=self.draws, warmup=self.warmup or None, chains=self.chains, thin=self.thin)
        check_kernels(self.kernels)
        check_init_kind(self.init)

    def run(self, job: Job) -> Chains:
        """Called by `ps.fit`."""
        target = job.target
        loop = job.loop
        findings = []
        if self.init is not None:
            check_init(self.init, target, job.engine, self.chains, () if target.rows.candidates is None else SITES)
        with working("starting the chains"):
            sampler = Sampler(job, self.chains, self.draws, self.warmup, self.thin, self.kernels, self.init)
        total = sampler.warmup + sampler.draws
        kept = sampler.state.record
        try:
            with (
                progress_bar("MCMC", total, "draws", job.progress) as bar,
                loop.steps(sampler.state, target, total, _BETWEEN_CONTACTS, sampler.undeclared) as steps,
            ):
                for step in steps:
                    sampler.advance(step)
                    bar.update(step + 1 - bar.n)
        except KeyboardInterrupt:
            if not kept.count or loop.ranks.size > 1:
                raise
            message = f"Sampling was interrupted: the result holds {kept.count} of {sampler.draws} draws a chain."
            advice = "Repeat the call to resume from the checkpoint." if loop.checkpoint else "Fit again for the rest."
            findings.append(Finding("truncation", f"{message} They are valid, but fewer. {advice}"))

        plan = Plan(f"MCMC: {self.chains} chain(s) of {kept.count} draws", sampler.sweep.steps())
        plan.notes.append(f"{sampler.warmup} sweeps of warm-up, then {sampler.state.thin} for each draw")
        plan.notes.append(back_end(*sampler.density.compiled))
        plan.notes += sampler.sweep.notes()
        if target.modules:
            plan.notes.append("the parameters of the model's modules have Normal(0, 1) priors")
        estimate = sampler.record.estimate(plan, findings)
        if loop.ranks.size > 1:
            estimate = joined(estimate, loop.ranks, self.chains)
        estimate.findings.extend(truncation(target, estimate))
        visits = estimate.visits
        estimate.plan.notes += [*init_note(self.init), *sampler.search.notes(visits)]
        estimate.findings.extend(sampler.search.chain_findings(visits))
        return _with_reproduced_pairs(estimate)


def _with_reproduced_pairs(estimate: Chains) -> Chains:
    """If each chain kept to matchings of its own, the pairs' frequencies overstate their probabilities."""
    target = estimate.target
    groups = target.rows.groups
    matchings = estimate.states.matching.unflatten(0, (-1, len(estimate.points)))
    if target.rows.candidates is not None or not agreement.are_stuck(matchings, groups):
        return estimate
    estimate.plan.notes.append(
        "each chain kept to matchings of its own, so the pairs' probabilities count only what other chains reproduce"
    )
    return replace(estimate, pairs=agreement.reproduced(estimate.pairs, matchings, groups, not target.weighs_pairs))
