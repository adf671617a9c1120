"""The kernel for `NCFR`."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch import Generator, Tensor

from pyro_shuffle.compat import without_autograd
from pyro_shuffle.errors import FitError
from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.base import checking
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.infer.swaps import changed_share
from pyro_shuffle.models.ncfr import GATES
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.ncfr import growth, start
from pyro_shuffle.ncfr.false_pairs import Links
from pyro_shuffle.ncfr.fused import FusedSweep
from pyro_shuffle.ncfr.gpu import TritonKernels
from pyro_shuffle.ncfr.likelihoods.step import Likelihoods
from pyro_shuffle.ncfr.moves import births, buffet, regressions, rotations, scales, singletons, splits
from pyro_shuffle.ncfr.moves.columns import Observations, draw_columns
from pyro_shuffle.ncfr.moves.gates import draw_gate_median, draw_gates
from pyro_shuffle.ncfr.moves.missing import draw_given_observed
from pyro_shuffle.ncfr.moves.rematch import Subgroups, rematch
from pyro_shuffle.ncfr.pace import Pace
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.supplies import Pooled
from pyro_shuffle.program.capture import Captured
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
_GROWTHS = 3  # times that factors of single outputs are added, after the restarts
_WORKING_PASSES = 2  # of the compiled sweep, for each draw of working outputs
_SPARE_SLOTS = 2  # one for a split, and one for a birth
_SLOTS_AT_ONCE = 4  # by which a GPU's sweep widens, since each width needs a CUDA graph of its own
_LAST_PENALTY = 10  # on the log acceptance ratio of an annealed birth, as warm-up ends
_PATH = "the kernel for NCFR"

_Order = list[int] | Tensor  # of the slots' turns: on the host for torch's loop, and on the device for Triton's


def _on_host(order: _Order) -> list[int]:
    return order if isinstance(order, list) else order.tolist()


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
        if births not in _BIRTHS:
            raise ValueError(f"births is {births!r}. Choose from {list(_BIRTHS)}.")
        require_counts(start=start, restarts=restarts or None, rotations=rotations or None)
        self.births = births
        self.start = start
        self.restarts = restarts
        self.rotations = rotations

    @property
    def has_single_row_births(self) -> bool:
        """Whether the births are the paper's, which need constant gates."""
        return self.births not in ("data", "none")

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
        params = model.read(state.point)
        self._fused = FusedSweep.qualifying(model, params)
        self._triton = TritonKernels.qualifying(model, params, self.rotations, self.births)
        self.captured = None
        if self._triton is not None and model.columns is None and not self.has_single_row_births:
            self.captured = Captured(self._step, "each sweep of NCFR")
        self._subgroups = Subgroups(target.rows.groups)
        self._links = Links(target) if "phantom" in target.sites else None
        self._likelihoods = None if model.columns is None else Likelihoods(model)
        density.compiled.append(model.compiled)
        if self._links is not None:
            density.compiled.append(self._links.compiled)

        self._factor_sites = ("factors", "usage") if model.sparse else ("factors",)
        self._shared_sites = tuple(name for name in target.sites if name in model.updated)
        self._matching_sites: tuple[str, ...] = ()
        if target.rows.groups.largest > 1:
            self._matching_sites = (matching_site(target.run(state.point[0]).name),)
        link_sites = () if self._links is None else ("phantom", *self._links.sites)
        self.sites = (*self._factor_sites, *self._shared_sites, *self._matching_sites, *link_sites)
        if self._likelihoods is not None:
            self.sites += self._likelihoods.sites
        self.kernel_state = Pace() if self._likelihoods is None else Pace(passes=_WORKING_PASSES)

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        if self._restart_is_due():
            state = self._restart(state, generator)
        elif self._growth_is_due():
            state = self._grow(state, generator)
        most = None
        if self._triton is not None:  # the sweep's one wait for the device comes before its graph
            most = self._model.most_factors(state.point)
            most += -(most + _SPARE_SLOTS) % _SLOTS_AT_ONCE
            if not self._triton.is_trusted(state, self._width(most), self._sweep):
                self._triton = self.captured = None
        step = self.captured or self._step
        with torch.cuda.device_of(state.point):
            point, matching, info = step(state.point, state.matching, most, self._frees_missing_cells(), generator)
        new = State(point, matching)
        if checking(self.kernel_state.calls, self.warmup):
            self._check(state, new)
        self.kernel_state.calls += 1
        return new, info

    def _width(self, most: int) -> int:
        """W: slots enough for whatever one sweep can make of `most` factors, so that leaving out the rest is exact."""
        if self.has_single_row_births or self._fused is not None:
            return self._model.slots
        return min(most + _SPARE_SLOTS, self._model.slots)

    def _choose_slots(self, params: Parameters, most: int | None, generator: Generator) -> tuple[Tensor, _Order, int]:
        """Each chain's slots for the sweep (B, W), with its factors first; the order of their turns; and `most`.

        Births fill the last slots, and a scan whose order depends on the state does not keep the posterior, so the
        order is random. If `most` is known, that order stays on the device.
        """
        slots = buffet.shuffle_slots(params, generator)
        if most is not None:
            width = self._width(most)
            return slots[:, :width], torch.randperm(width, generator=generator, device=slots.device), most
        turns = torch.randperm(self._model.slots, generator=generator, device=slots.device)
        counts = (params.usage > 0).sum(1)
        largest, *order = torch.cat([counts.amax(0, keepdim=True), turns]).tolist()  # the one wait for the device
        width = self._width(largest)
        return slots[:, :width], [slot for slot in order if slot < width], largest

    def _step(
        self, point: Tensor, matching: Tensor, most: int | None, frees_missing_cells: bool, generator: Generator
    ) -> tuple[Tensor, Tensor, Info]:
        """A whole sweep, which gives the new points and matchings. No chain has more than `most` factors."""
        model = self._model
        state = State(point, matching)
        whole = None if self._triton is None else self._triton.sweep
        with nullcontext() if self._triton is None else Pooled(generator, len(point)):
            all_slots = model.read(point) if whole is None else whole.layout.read(point)
            slots, order, most = self._choose_slots(all_slots, most, generator)
            params = all_slots.take(slots)
            params.factors = params.factors.contiguous()
            logits = None if self._links is None else self._links.compiled(point)[1]
            if self._likelihoods is not None:
                working = self._likelihoods.before_sweep(state, params, _on_host(order), logits, generator)
                model = working.model
                matching = working.matching
            with without_autograd():  # a sweep is thousands of small operations
                seen = model.with_phantoms(params.phantom)
                if frees_missing_cells:
                    draw_given_observed(seen, params, matching, most, generator)
                info = self._sweep(seen, params, matching, order, generator, self._triton)

            if self._matching_sites or self._links is not None:
                matching = rematch(model, self._subgroups, params, matching, logits, generator)
            if self._matching_sites:
                info["rematched"] = changed_share(state.matching, matching)

            all_slots = params.within(all_slots, slots)
            if whole is not None:
                whole.refresh_empty(all_slots, generator)
                return whole.layout.write(point, all_slots, slots), matching, info
            if model.is_shared("factor_variance"):
                all_slots.factor_variance = params.factor_variance[:, :1].expand_as(all_slots.usage)
            if model.sparse:
                buffet.refresh_empty(model, all_slots, generator)
        new = State(model.write(point, all_slots, model.updated, slots), matching)
        if self._likelihoods is not None:
            self._likelihoods.after_sweep(working, params, new, generator)
        if self._links is not None:
            self._links.draw(new.point, generator)
        return new.point, new.matching, info

    def _sweep(
        self,
        model: Reader,
        params: Parameters,
        matching: Tensor,
        order: _Order,
        generator: Generator,
        triton: TritonKernels | None,
    ) -> Info:
        """All but the pairs: steps 1 to 6 of "A sweep" in docs/mathematics_ncfr.md."""
        if triton is not None and triton.sweep is not None:
            return triton.sweep(params, matching, torch.as_tensor(order), generator)
        info = Info()
        y, observed = model.outputs(params, matching, generator)
        rows = Observations.of(params, model.x, y, observed)
        if self._fused is not None:
            return self._fused_sweep(self._fused, params, rows, matching, generator)
        if params.gated:
            info["gates_moved"] = draw_gates(model, params, generator)
        elif model.sparse:
            buffet.draw_rates(model, params, generator)
        if model.sparse:
            info |= self._move_factors(params, rows, generator)
        regression = regressions.factor_regression(model, params)
        if triton is None:
            draw_columns(params, rows, model.sparse, generator, regression, order=_on_host(order))
        else:
            triton.draw_columns(model, params, rows, regression, torch.as_tensor(order), generator)
        regressions.draw_slopes(model, params, rows.means, regression, generator)
        if observed is not None:  # rows with no outputs were integrated out above
            y, _ = model.outputs(params, matching, generator)
        regressions.draw_outputs(model, params, y, generator)
        scales.rescale(model, params, generator)
        if model.sparse:
            buffet.draw_parameters(model, params, generator)
        if "gate_median" in model.updated:
            draw_gate_median(model, params, generator)
        return info

    def _fused_sweep(
        self, fused: FusedSweep, params: Parameters, rows: Observations, matching: Tensor, generator: Generator
    ) -> Info:
        """Passes of the compiled sweep, after the moves of two factors unless warm-up found no need of them."""
        model = self._model
        pace = self.kernel_state
        info = Info()
        if not pace.is_easy:
            info = self._move_factors(params, rows, generator)
        elif self.births == "data":
            info["born_or_died"] = torch.zeros_like(params.alpha, dtype=torch.bool)
        missing = None if model.missing is None else model.by_input(model.missing, matching)
        jumps = fused(params, rows.y, missing, pace.passes, self.births == "data", generator)
        if "born_or_died" in info:
            info["born_or_died"] = info["born_or_died"] | (jumps > 0)
        if pace.calls < self.warmup and self._likelihoods is None:  # more passes would see the same working outputs
            pace.adapt(params, model.x, len(model.basis.eigenvalues))
        return info

    def _move_factors(self, params: Parameters, rows: Observations, generator: Generator) -> Info:
        model = self._model
        info = Info()
        has_two_slots = params.usage.shape[1] > 1
        if has_two_slots and self.rotations and {"loadings", "slopes", "factor_mean"} <= model.updated:
            accepted = [rotations.rotate(model, params, rows, generator) for _ in range(self.rotations)]
            info["rotated"] = torch.stack(accepted).double().sum(0)
        if has_two_slots and self.births == "data":
            # The split comes first, since it needs the slots in random order, which a death spoils.
            info["split_or_merged"] = splits.split_or_merge(model, params, rows, generator)
            info["born_or_died"] = births.birth_or_death(model, params, rows, generator)
        elif params.gated and self.births == "data":  # single-row births assume constant gates
            info["born_or_died"] = births.birth_or_death_in_one_slot(model, params, rows, generator)
        elif self.births != "none":
            spike = 0.0
            if self.births == "spike_and_slab":
                spike = min(singletons.SPIKES / model.num_rows, 0.5)
            penalty = 0.0
            if self.births == "annealed" and self.kernel_state.calls < self.warmup:
                penalty = _LAST_PENALTY * self.kernel_state.calls / self.warmup
            info["born_or_died"] = singletons.replace_singletons(params, rows, spike, penalty, generator) > 0
        return info

    def _frees_missing_cells(self) -> bool:
        """Whether the moves with the missing cells summed out are due. The other likelihoods have their own.

        They wait until the start is over. It takes the draws in those cells as data, and would build factors on the
        wild ones that an outlying row gets while little is fitted.
        """
        model = self._model
        if model.missing is None or (model.columns is not None and "normal" not in model.columns.places):
            return False
        return self.kernel_state.calls >= min(self.warmup / 2, (self.restarts + _GROWTHS) * _BETWEEN_RESTARTS)

    def _restart_is_due(self) -> bool:
        return self._is_among_first_turns(self.restarts if self.start is None else 1)

    def _growth_is_due(self) -> bool:
        if self._fused is None or self.start is not None or not self.restarts or self.births == "none":
            return False
        if self._likelihoods is not None:  # a residual that is not Normal is then no sign of a factor
            return False
        return self._is_among_first_turns(self.restarts + _GROWTHS)

    def _is_among_first_turns(self, count: int) -> bool:
        """A turn to rebuild the factors comes every few sweeps, in the first half of warm-up."""
        calls = self.kernel_state.calls
        done, since_last = divmod(calls, _BETWEEN_RESTARTS)
        return since_last == 0 and done < count and calls < self.warmup / 2

    def _grow(self, state: State, generator: Generator) -> State:
        assert self._fused is not None
        model = self._model
        params = model.read(state.point.clone())
        y, _ = model.outputs(params, state.matching, generator)
        growth.add_factors(params, model.x, y, torch.from_numpy(self._fused.priors.floor))
        return State(model.write(state.point, params, model.updated), state.matching)

    def _restart(self, state: State, generator: Generator) -> State:
        model = self._model
        params = model.read(state.point)
        y, _ = model.with_phantoms(params.phantom).outputs(params, state.matching, generator)
        y = y.expand(len(state.point), -1, -1)
        if self.kernel_state.calls == 0:  # nothing is fitted yet, so missing cells stay at their output's mean
            y = model.y[:, state.matching].transpose(0, 1)
            if "sigma" in model.updated:
                params.sigma = start.first_sigma(model, y)
            elif self._likelihoods is not None:
                params.sigma = start.guess_noise(y)
        elif self._likelihoods is not None:
            y, params.sigma = self._likelihoods.restart_outputs(state, params)
        if self.start is None:
            start.restart(model, params, y, generator)
        else:
            start.random_start(model, params, self.start, y, generator)
        if model.sparse:
            buffet.refresh_empty(model, params, generator)
        point = model.write(state.point, params, model.updated)
        return start.fit_other_sites(model, self.density, State(point, state.matching))

    def _check(self, before: State, after: State) -> None:
        """The model must be as the updates assume, and its other sites' priors must not feel them."""
        model = self._model
        chain = self.kernel_state.calls % len(after.point)
        old = model.target.run(before.point[chain])
        new = model.target.run(after.point[chain])
        others = [name for name in new.terms if name not in self.sites]
        changed = {name for name in others if not torch.equal(old.terms[name], new.terms[name])}
        if wrong := model.differences(new) | changed:
            disqualify(_PATH, f"the density of {sorted(wrong)} is not what the kernel for NCFR assumes")

    def plan_steps(self) -> list[Step]:
        gates = tuple(name for name in self._shared_sites if name in GATES)
        rest = tuple(name for name in self._shared_sites if name not in GATES)
        of_factors = "Gibbs, one factor at a time for all rows at once"
        of_gates = "HMC given the switches, all factors at once"
        if self._fused is not None:
            of_factors = (
                f"Gibbs with the values integrated out, in {self.kernel_state.passes} compiled pass(es) a sweep"
            )
            of_gates = "HMC with the switches summed out"
        elif self._triton is not None:
            of_factors += (
                f", with checked Triton kernels for {'this' if self._triton.sweep is None else 'every'} update"
            )
        steps = [Step(self._factor_sites, of_factors, True)]
        if self._model.sparse:
            steps.append(Step(("usage",), _BIRTHS[self.births], self.births != "none"))
        if self._model.has("gate_slopes"):
            steps.append(Step(("usage", *gates), of_gates, True))
        steps.append(Step(rest, "Gibbs, with the wide regressions integrated out", True))
        cycles = "" if self._subgroups.large is None else ", and moves along cycles"
        moves = f"Gibbs for up to 8 rows at a time, which carry their factors{cycles}"
        steps.append(Step(self._matching_sites, moves, True))
        if self._likelihoods is not None:
            steps += self._likelihoods.plan_steps()
        phantoms = () if self._links is None else ("phantom",)
        rates = () if self._links is None else tuple(self._links.sites)
        steps.append(Step(phantoms, "Gibbs: a false pair's output comes from any of the inputs", True))
        steps.append(Step(rates, "Metropolis steps", True))
        return steps
