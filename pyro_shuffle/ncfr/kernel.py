"""The kernel for `NCFR`."""

from __future__ import annotations

import torch
from torch import Generator

from pyro_shuffle.errors import FitError
from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.base import checking
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.models.ncfr import GATES
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.ncfr.fused import FusedSweep
from pyro_shuffle.ncfr.options import BIRTHS, SINGLE_ROW_BIRTHS, Options
from pyro_shuffle.ncfr.pace import Pace
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.rebuilds import Rebuilds
from pyro_shuffle.ncfr.routing import Route
from pyro_shuffle.ncfr.sweep import Sweep
from pyro_shuffle.ncfr.transition import Transition
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.fast_paths import disqualify, why_avoided

_WORKING_PASSES = 2  # of the compiled sweep, for each draw of working outputs
_PATH = "the kernel for NCFR"


class Factors(Kernel):
    """A sweep of `ps.NCFR`: the factors, their number, the matching, and each site whose prior is conjugate.

    A site whose prior was swapped for one that is not is left out of `sites`, and needs a kernel of its own.
    `ps.MCMC()` gives it HMC. The arithmetic is in float64.

    With gates and the usual priors, a sweep on a CPU is several passes of compiled code. For Normal outputs, a warm-up
    of 120 sweeps or more raises their number while the chains disagree. If they agree, it leaves out the rotations,
    splits and merges. On a GPU, the usual priors get Triton kernels, and the sweep is replayed as a CUDA graph.

    Args:
        births: how factors come and go. "data" proposes whole factors that look at the residuals, and splits and
            merges. The rest are the paper's, in which a row proposes factors of its own from the prior: "prior";
            "spike_and_slab", which favours one; "annealed", which resists them ever more during warm-up and is
            "prior" after it; and "none", which keeps the number that the start gave.
        start: a number of random factors to start from. By default, warm-up rebuilds the factors `restarts` times
            from the independent components of the outputs.
        restarts: how many times, ten sweeps apart, within the first half of warm-up.
        rotations: proposals in each sweep to rotate two factors.
    """

    kernel_state: Pace

    def __init__(
        self, births: str = "data", *, start: int | None = None, restarts: int = 5, rotations: int = 1
    ) -> None:
        super().__init__()
        if births not in BIRTHS:
            raise ValueError(f"births is {births!r}. Choose from {list(BIRTHS)}.")
        require_counts(start=start, restarts=restarts or None, rotations=rotations or None)
        self.births = births
        self.start = start
        self.restarts = restarts
        self.rotations = rotations

    @property
    def has_single_row_births(self) -> bool:
        """Whether the births are the paper's, which need constant gates."""
        return self.births in SINGLE_ROW_BIRTHS

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        target = density.target
        if not any(site.factor_model for site in target.sites.values()):
            raise ValueError("Factors is the kernel of ps.NCFR. For a buffet in your own model, use Buffet.")
        if (reason := why_avoided(_PATH)) is not None:  # no general kernel can take its place
            raise FitError(
                f"There is no result, since {reason}. Change NCFR only through its arguments, or write your own "
                "model with ps.distributions.IndianBuffet."
            )
        model = Reader(target)
        if self.start is not None and self.start > model.slots:
            raise ValueError(f"start is {self.start}, above the {model.slots} slots. Raise IBP(max_factors=...).")
        if model.has("gate_slopes") and self.has_single_row_births:
            raise ValueError(f"births={self.births!r} needs constant gates. With gates='input', use 'data' or 'none'.")
        self._model = model
        self.kernel_state = Pace() if model.columns is None else Pace(passes=_WORKING_PASSES)
        options = Options(self.births, self.start, self.restarts, self.rotations, warmup)
        self._transition = transition = Transition(model)
        self._route = Route(Sweep(model, options, self.kernel_state), transition, state)
        self.captured = self._route.captured
        is_fused = isinstance(self._route.sweep, FusedSweep)
        self._rebuilds = Rebuilds(model, density, options, transition.likelihoods, is_fused)
        density.compiled.append(model.points.compiled)
        if transition.links is not None:
            density.compiled.append(transition.links.compiled)
        self.sites = tuple(dict.fromkeys(site for step in self.plan_steps() for site in step.sites))

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        calls = self.kernel_state.calls
        state = self._rebuilds(state, calls, generator)
        new, info = self._route(state, self._frees_missing_cells(), generator)
        if checking(calls, self.warmup):
            self._check(state, new)
        self.kernel_state.calls += 1
        return new, info

    def _frees_missing_cells(self) -> bool:
        """Whether the moves with the missing cells summed out are due. The other likelihoods have their own.

        They wait until the start is over. It takes the draws in those cells as data, and would build factors on the
        wild ones that an outlying row gets while little is fitted.
        """
        model = self._model
        if model.missing is None or (model.columns is not None and "normal" not in model.columns.places):
            return False
        return self._rebuilds.are_over(self.kernel_state.calls)

    def _check(self, before: State, after: State) -> None:
        """The model must be as the updates assume, and its other sites' priors must not feel them."""
        target = self._model.target
        chain = self.kernel_state.calls % len(after.point)
        new = target.run(after.point[chain])
        wrong = self._model.assumptions.differences(new)
        if others := [name for name in new.terms if name not in self.sites]:
            old = target.run(before.point[chain])
            wrong |= {name for name in others if not torch.equal(old.terms[name], new.terms[name])}
        if wrong:
            disqualify(_PATH, f"the density of {sorted(wrong)} is not what the kernel for NCFR assumes")

    def plan_steps(self) -> list[Step]:
        model = self._model
        sweep = self._route.sweep
        transition = self._transition
        shared = [name for name in model.target.sites if name in model.updated]
        steps = [Step(("factors", "usage") if model.sparse else ("factors",), sweep.describe_factors(), True)]
        if model.sparse:
            steps.append(Step(("usage",), BIRTHS[self.births], self.births != "none"))
        if model.has("gate_slopes"):
            steps.append(Step(("usage", *(name for name in shared if name in GATES)), sweep.describe_gates(), True))
        rest = tuple(name for name in shared if name not in GATES)
        steps.append(Step(rest, "Gibbs, with the wide regressions integrated out", True))
        if transition.is_shuffled:
            cycles = "" if transition.subgroups.large is None else ", and moves along cycles"
            moves = f"Gibbs for up to 8 rows at a time, which carry their factors{cycles}"
            steps.append(Step((matching_site(model.target.name),), moves, True))
        if transition.likelihoods is not None:
            steps += transition.likelihoods.plan_steps()
        if transition.links is not None:
            steps.append(Step(("phantom",), "Gibbs: a false pair's output comes from any of the inputs", True))
            steps.append(Step(tuple(transition.links.sites), "Metropolis steps", True))
        return steps
