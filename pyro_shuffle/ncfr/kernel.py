"""The kernel for `NCFR`."""

from __future__ import annotations

import torch
from torch import Generator, Tensor

from pyro_shuffle.compat import without_autograd
from pyro_shuffle.errors import FitError
from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.base import Counter, checking
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.models.ncfr import GATES
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.ncfr import start
from pyro_shuffle.ncfr.false_pairs import Links
from pyro_shuffle.ncfr.moves import births, buffet, regressions, rotations, scales, singletons, splits
from pyro_shuffle.ncfr.moves.columns import Observations, draw_columns
from pyro_shuffle.ncfr.moves.gates import draw_gate_median, draw_gates
from pyro_shuffle.ncfr.moves.rematch import Subgroups, rematch
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.buffet import draw_usage
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.fast_paths import disqualify, why_avoided

_BIRTHS = {
    "data": "births aimed at the residuals, deaths, splits and merges",
    "prior": "single-row births from the prior",
    "spike_and_slab": "single-row births from a spike-and-slab proposal",
    "annealed": "single-row births from the prior, annealed in warm-up",
    "none": "no births or deaths, so the number of factors is that of the start",
}
_BETWEEN_RESTARTS = 10
_PATH = "the kernel for NCFR"


class Factors(Kernel):
    """A sweep of `ps.NCFR`: the factors, their number, the matching, and each site whose prior is conjugate.

    A site whose prior was swapped for one that is not is left out of `sites`, and needs a kernel of its own.
    `ps.MCMC()` gives it HMC. The arithmetic is in float64.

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

    kernel_state: Counter

    def __init__(
        self, births: str = "data", *, start: int | None = None, restarts: int = 5, rotations: int = 1
    ) -> None:
        super().__init__()
        if births not in _BIRTHS:
            raise ValueError(f"births is {births!r}. Choose from {list(_BIRTHS)}.")
        require_counts(start=start, restarts=restarts or None, rotations=rotations or None)
        self.births, self.start, self.restarts, self.rotations = births, start, restarts, rotations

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
        self._model = model = Reader(target)
        if self.start is not None and self.start > model.slots:
            raise ValueError(f"start is {self.start}, above the {model.slots} slots. Raise IBP(max_factors=...).")
        if model.has("gate_slopes") and self.births not in ("data", "none"):
            raise ValueError(f"births={self.births!r} needs constant gates. With gates='input', use 'data' or 'none'.")
        density.compiled.append(model.compiled)
        self._matching = [matching_site(target.run(state.point[0]).name)] * (target.rows.groups.largest > 1)
        self._subgroups = Subgroups(target.rows.groups)
        self._updated = [name for name in target.sites if name in model.updated]
        self._links, self._doubts = Links(target) if "phantom" in target.sites else None, []
        if self._links is not None:
            self._doubts = ["phantom", *self._links.sites]
            density.compiled.append(self._links.compiled)
        self.sites = ("factors", *["usage"] * model.sparse, *self._updated, *self._matching, *self._doubts)
        self.kernel_state = Counter()

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        model, before = self._model, state
        restarting = self.kernel_state.calls % _BETWEEN_RESTARTS == 0 and self.kernel_state.calls < self.warmup / 2
        if restarting and self.kernel_state.calls < _BETWEEN_RESTARTS * (self.restarts if self.start is None else 1):
            before = state = self._restart(state, generator)
        whole = model.read(state.point)
        slots = buffet.shuffle_slots(whole, generator)
        # The sweep's one wait for the device. Births fill the last slots, and a scan whose order depends on the state
        # does not keep the posterior, so the order is random.
        turns = torch.randperm(model.slots, generator=generator, device=slots.device)
        most, *order = torch.cat([(whole.usage > 0).sum(1).amax(0, keepdim=True), turns]).tolist()
        if self.births in ("data", "none"):  # only the factors and two spare slots take part
            slots, order = slots[:, : most + 2], [slot for slot in order if slot < most + 2]
        params = whole.take(slots)
        params.factors, matching = params.factors.contiguous(), state.matching
        with without_autograd():  # a sweep is thousands of small operations
            info = self._sweep(model.with_phantoms(params.phantom), params, matching, order, generator)
        if self._matching or self._links:
            logits = None if self._links is None else self._links.compiled(state.point)[1]
            matching = rematch(model, self._subgroups, params, matching, logits, generator)
            if self._matching:
                info["rematched"] = (matching != state.matching).float().mean(1)

        whole = params.within(whole, slots)
        if model.is_shared("factor_variance"):
            whole.factor_variance = params.factor_variance[:, :1].expand_as(whole.usage)
        if model.sparse:
            buffet.refresh_empty(model, whole, generator)
        state = State(model.write(state.point, whole, model.updated, slots), matching)
        if self._links is not None:
            self._links.draw(state.point, generator)
        if checking(self.kernel_state.calls, self.warmup):
            self._check(before, state)
        self.kernel_state.calls += 1
        return state, info

    def _sweep(
        self, model: Reader, params: Parameters, matching: Tensor, order: list[int], generator: Generator
    ) -> Info:
        """All but the pairs."""
        (y, observed), info = model.outputs(params, matching, generator), Info()
        rows = Observations.of(params, model.x, y, observed)
        if params.gated:
            info["gates_moved"] = draw_gates(model, params, generator)
        elif model.sparse:
            params.usage = draw_usage(
                params.factors.sign().abs_().sum(2), model.num_rows, params.concentration[:, None], generator
            )
        if model.sparse:
            info |= self._move_factors(params, rows, generator)
        regression = regressions.factor_regression(model, params)
        draw_columns(params, rows, model.sparse, generator, regression, order=order)
        regressions.draw_slopes(model, params, rows.means, regression, generator)
        if observed is not None:  # rows with no outputs were integrated out above
            y = model.outputs(params, matching, generator)[0]
        regressions.draw_outputs(model, params, y, generator)
        scales.rescale(model, params, generator)
        if model.sparse:
            buffet.draw_parameters(model, params, generator)
        if "gate_median" in model.updated:
            draw_gate_median(model, params, generator)
        return info

    def _move_factors(self, params: Parameters, rows: Observations, generator: Generator) -> Info:
        model, info = self._model, Info()
        if params.usage.shape[1] > 1 and {"loadings", "slopes", "factor_mean"} <= model.updated and self.rotations:
            accepted = [rotations.rotate(model, params, rows, generator) for _ in range(self.rotations)]
            info["rotated"] = torch.stack(accepted).double().sum(0)
        if self.births == "data" and params.usage.shape[1] > 1:
            info["split_or_merged"] = splits.split_or_merge(model, params, rows, generator)
            info["born_or_died"] = births.birth_or_death(model, params, rows, generator)
        elif self.births != "none":
            spike = min(singletons.SPIKES / model.num_rows, 0.5) * (self.births == "spike_and_slab")
            cooling = self.births == "annealed" and self.kernel_state.calls < self.warmup
            penalty = 10 * self.kernel_state.calls / self.warmup if cooling else 0.0
            info["born_or_died"] = singletons.replace_singletons(params, rows, spike, penalty, generator) > 0
        return info

    def _restart(self, state: State, generator: Generator) -> State:
        model = self._model
        params = model.read(state.point)
        y = (
            model.with_phantoms(params.phantom)
            .outputs(params, state.matching, generator)[0]
            .expand(len(state.point), -1, -1)
        )
        if not self.kernel_state.calls:
            y = model.y[:, state.matching].transpose(0, 1)
            if "sigma" in model.updated:
                params.sigma = start.first_sigma(model, y)
        if self.start is None:
            start.restart(model, params, y, generator)
        else:
            start.random_start(model, params, self.start, y, generator)
        if model.sparse:
            buffet.refresh_empty(model, params, generator)
        return start.fit_other_sites(
            model, self.density, State(model.write(state.point, params, model.updated), state.matching)
        )

    def _check(self, before: State, after: State) -> None:
        """The model must be as the updates assume, and its other sites' priors must not feel them."""
        model, chain = self._model, self.kernel_state.calls % len(after.point)
        old, new = (model.target.run(state.point[chain]) for state in (before, after))
        others = [name for name in new.terms if name not in self.sites]
        changed = {name for name in others if not torch.equal(old.terms[name], new.terms[name])}
        if wrong := model.differences(new) | changed:
            disqualify(_PATH, f"the density of {sorted(wrong)} is not what the kernel for NCFR assumes")

    def plan_steps(self) -> list[Step]:
        sparse = self._model.sparse
        steps = [Step(("factors", *["usage"] * sparse), "Gibbs, one factor at a time for all rows at once", True)]
        steps += [Step(("usage",), _BIRTHS[self.births], self.births != "none")] * sparse
        gates = [name for name in self._updated if name in GATES]
        steps += [Step(("usage", *gates), "HMC given the switches, all factors at once", True)] * self._model.has(
            "gate_slopes"
        )
        rest = tuple(name for name in self._updated if name not in gates)
        steps += [Step(rest, "Gibbs, with the wide regressions integrated out", True)]
        steps += [Step(tuple(self._matching), "Gibbs for up to 8 rows at a time, which carry their factors", True)]
        steps += [Step(tuple(self._doubts[:1]), "Gibbs: a false pair's output comes from any of the inputs", True)]
        return [*steps, Step(tuple(self._doubts[1:]), "Metropolis steps", True)]
