"""The kernel for an Indian buffet in a user's own model."""

from __future__ import annotations

import torch
from torch import Generator, Tensor
from torch.nn.functional import softplus

from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.models.buffets import usage_site
from pyro_shuffle.ops.buffet import draw_new_usage, draw_usage, harmonic, log_intensity, log_used
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_JUMPS = 2  # births or deaths proposed in a sweep


def buffets(target: Target) -> list[str]:
    """The sites that have an `IndianBuffet` prior."""
    return [name for name in target.sites if usage_site(name) in target.sites and target.sites[usage_site(name)].spiked]


class Buffet(Kernel):
    """Updates sites that have an `IndianBuffet` prior: which rows use each feature, the rates, and how many there are.

    If the buffet has a row for each input, a feature's column is drawn for all rows at once. Otherwise its entries
    are flipped one by one. A new feature takes the parameters that its empty slot holds, which the other kernels keep
    drawing from their priors, so births are rare where a feature has many parameters.

    Args:
        sites: by default, every buffet.
    """

    kernel_state: None

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        found = buffets(density.target)
        if wrong := [name for name in self.sites if name not in found and name not in map(usage_site, found)]:
            raise ValueError(f"The site {wrong[0]!r} is not an IndianBuffet. The model's buffets are {found}.")
        names = [name for name in found if not self.sites or {name, usage_site(name)} & set(self.sites)]
        self.sites = (*names, *map(usage_site, names))
        self._updates = [_Update(density, name) for name in names]

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        info = Info()
        for update in self._updates:
            state, info["born_or_died"] = update(state, generator)
        return state, info

    def plan_steps(self) -> list[Step]:
        steps = []
        for update in self._updates:
            how = "a column at a time" if update.by_row else "an entry at a time"
            steps.append(Step((update.name, usage_site(update.name)), f"buffet: {how}, births and deaths", True))
        return steps


class _Update:
    """One buffet. Each of its slots has a column of switches, and a rate of use that is 0 if the slot is empty."""

    def __init__(self, density: Density, name: str) -> None:
        target = density.target
        self.name = name
        self.by_row = name in target.per_row
        self._density = density
        self._usage = density.indices([usage_site(name)])
        self._columns = density.indices([name]).view(-1, len(self._usage)).T.contiguous()  # (slots, rows)
        self._row_terms = density.compile(self._terms, (0, 0))
        self._concentration = density.compile(
            lambda point: (target.run(point).fns[usage_site(name)].concentration + 0 * point[0],),  # type: ignore[attr-defined]
            (0,),
        )

    def _terms(self, point: Tensor, matching: Tensor) -> tuple[Tensor]:
        """Each row's share of the log density. It only shapes proposals."""
        target = self._density.target
        run = target.run(point)
        total = run.pairs(matching)
        for name, dim in target.per_row.items():
            if name != self.name and name in run.fns and len(cells(run.fns[name]).batch_shape) > dim:
                terms = cells(run.fns[name]).log_prob(run.values[name])
                total = total + terms.movedim(dim, 0).reshape(len(total), -1).sum(1)
        return (total,)

    def _logits(self, state: State, column: Tensor, usage: Tensor) -> Tensor:
        """The log odds with which each row is proposed to use a feature."""
        if not self.by_row:
            return usage.logit()[:, None].expand(column.shape)
        on, off = (self._row_terms(state.point.scatter(1, column, value), state.matching)[0] for value in (1.0, 0.0))
        return (usage.logit()[:, None] + (on - off).nan_to_num()).clamp(-80, 80)

    def _accept(
        self, state: State, log_prob: Tensor, point: Tensor, log_ratio: Tensor, generator: Generator
    ) -> tuple[State, Tensor, Tensor]:
        """Accept with chance min(1, p(x') / p(x) times q(x | x') / q(x' | x)), where `log_ratio` is that of q."""
        proposed = self._density.log_prob(State(point, state.matching))
        accept = uniform(log_prob, generator).log() < proposed - log_prob + log_ratio
        state = State(torch.where(accept[:, None], point, state.point), state.matching)
        return state, torch.where(accept, proposed, log_prob), accept

    def __call__(self, state: State, generator: Generator) -> tuple[State, Tensor]:
        (concentration,) = self._concentration(state.point)
        rows = self._columns.shape[1]
        usage = draw_usage(state.point[:, self._columns].sum(2), rows, concentration[:, None], generator)
        state = State(state.point.index_copy(1, self._usage, usage), state.matching)
        log_prob = self._density.log_prob(state)
        order = (uniform(usage, generator) + (usage == 0)).argsort(1)
        for slot in order.T[: int((usage > 0).sum(1).max())]:
            column = self._columns[slot]
            rate = usage.gather(1, slot[:, None])[:, 0]
            allowed = (rate > 0).to(log_prob.dtype).log()  # -∞ in a chain that has no more features
            if self.by_row:
                logits = self._logits(state, column, rate)
                drawn = (uniform(logits, generator) < logits.sigmoid()).to(logits.dtype)
                # The switches z are proposed independently, so log q(z) - log q(z') = Σ (z - z') logits.
                log_ratio = allowed + ((state.point.gather(1, column) - drawn) * logits).sum(1)
                state, log_prob, _ = self._accept(
                    state, log_prob, state.point.scatter(1, column, drawn), log_ratio, generator
                )
                continue
            for entry in column.T[..., None]:
                flipped = state.point.scatter(1, entry, 1 - state.point.gather(1, entry))
                state, log_prob, _ = self._accept(state, log_prob, flipped, allowed, generator)
        jumped = torch.zeros_like(log_prob)
        for _ in range(_JUMPS):
            state, log_prob, accept = self._jump(state, log_prob, concentration, generator)
            jumped += accept / _JUMPS
        return state, jumped

    def _jump(self, state: State, log_prob: Tensor, beta: Tensor, generator: Generator) -> tuple[State, Tensor, Tensor]:
        """Fill an empty slot, or empty a full one."""
        slots, rows = self._columns.shape
        usage = state.point[:, self._usage]
        birth = uniform(beta, generator) < 0.5
        eligible = (usage == 0) == birth[:, None]
        slot = (uniform(usage, generator) + eligible).argmax(1)
        column = self._columns[slot]
        place = self._usage[slot, None]
        rate = torch.where(birth, draw_new_usage(rows, beta, generator), state.point.gather(1, place)[:, 0])
        logits = self._logits(state, column, rate)
        drawn = (uniform(logits, generator) < logits.sigmoid()).to(logits.dtype)
        users = torch.where(birth[:, None], drawn, state.point.gather(1, column))
        # q is the density with which a birth proposes this rate and these users.
        log_proposal = log_intensity(rate, 1 / harmonic(rows, beta), beta) + log_used(rate, rows)
        log_proposal = log_proposal + (users * logits - softplus(logits)).sum(1)
        choices = eligible.sum(1).to(log_prob.dtype)
        # The move picks one of c slots, and its reverse one of S + 1 - c. The ratio of the proposals is therefore
        # c / (S + 1 - c), divided by q for a birth and multiplied by q for a death.
        log_ratio = (choices / (slots + 1 - choices)).log() + torch.where(birth, -log_proposal, log_proposal)
        point = state.point.scatter(1, column, users * birth[:, None]).scatter(1, place, (rate * birth)[:, None])
        return self._accept(state, log_prob, point, log_ratio, generator)
