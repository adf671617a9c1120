"""From a second stage's fits, one to each pairing or completed table, to the draws of a `Pooled` estimate."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.infer.estimate import Chains, Pooled
from pyro_shuffle.infer.fallback import Failures, with_fallback
from pyro_shuffle.infer.mcmc.record import divergences
from pyro_shuffle.infer.plan import Plan, Step, back_end
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.pooling.refit import Refits
from pyro_shuffle.pooling.sandwich import Adjusted
from pyro_shuffle.pooling.weighted import Remarks, with_scaled_weights
from pyro_shuffle.posterior.values import evenly, site_values
from pyro_shuffle.program.density import State
from pyro_shuffle.program.target import Target

EACH = 10  # draws for each pairing, which the sandwich needs however few are kept
_COMPARED = 100  # pairings, for the spread that one of them leaves
_KEPT_ENTRIES = 2_000_000  # of values that the model derives for each row


class Schedule(NamedTuple):
    """A chain's draws are those of its pairings in turn, so R-hat and the effective sample size see both stages."""

    pairings: int  # of each chain
    chains: int
    draws: int  # that each chain keeps

    @classmethod
    def of(cls, states: State, draws: int, linking: Chains) -> Schedule:
        """For the `states` (M, chains, ...) that drew the pairings. A first stage that was cut short cuts this one."""
        if any(finding.code == "truncation" for finding in linking.findings):
            draws = min(draws, linking.points.shape[1])
        return cls(states.point.shape[0], states.point.shape[1], draws)

    @property
    def each(self) -> int:
        """The draws that are made given one pairing."""
        return max(math.ceil(self.draws / self.pairings), EACH)

    def pairing_of(self, device: torch.device) -> Tensor:
        """(draws,): the pairing behind each kept draw."""
        return self._kept(device) // self.each

    def by_chain(self, values: Tensor) -> Tensor:
        """(chains, draws, ...): the kept ones of `values` (M * chains, each, ...)."""
        in_turn = values.unflatten(0, (self.pairings, self.chains)).transpose(0, 1).flatten(1, 2)
        return in_turn[:, self._kept(values.device)]

    def _kept(self, device: torch.device) -> Tensor:
        return evenly(torch.arange(self.pairings * self.each, device=device), self.draws)


class SecondStage(NamedTuple):
    """The user's model `target`, fitted as `paired` to each pairing that the `states` (M, chains, ...) drew."""

    target: Target
    paired: Target
    linking: Chains
    states: State
    schedule: Schedule
    refits: Refits
    spread: Adjusted
    remarks: Remarks
    avoided: Failures

    @classmethod
    def run(
        cls,
        target: Target,
        paired: Target,
        linking: Chains,
        states: State,
        draws: int,
        sample: Callable[[int, Target], tuple[Refits, Adjusted]],
    ) -> SecondStage:
        """`sample(each, paired)` makes so many draws given each pairing."""
        schedule = Schedule.of(states, draws, linking)
        sampled, avoided = with_fallback(partial(with_scaled_weights, paired, partial(sample, schedule.each)))
        return cls(target, paired, linking, states, schedule, *sampled, avoided)

    def points(self) -> Tensor:
        """(M * chains, each, P), of `target`. Its sites for false pairs take the values that drew each pairing."""
        target = self.target
        own = self.spread.points
        centre = target.first_point(0.0)
        whole = centre.expand(*own.shape[:2], -1).index_copy(2, target.indices(self.paired.sites), own)
        if not self._borrowed:
            return whole
        run = target.sample()[0].run(centre)
        values = site_values(self.linking.target, self.states.point, with_rows=False)
        for name in self._borrowed:
            value = values[name] if name in values else run.fns[name].sample(self.states.point.shape[:2])
            coordinates = run.inverses[name](value) if name in run.inverses else value
            whole[..., target.indices([name])] = coordinates.reshape(len(own), 1, -1).to(whole.dtype)
        return whole

    def plan(self, units: str, notes: list[str]) -> Plan:
        """`units` is the word for what the first stage drew."""
        pairings, chains, draws = self.schedule
        method = f"MCMC in two stages: {chains} chain(s) of {draws} draws, over {pairings} {units} each"
        plan = Plan(method, [*self._borrowed_steps(), *self.refits.steps])
        plan.notes += [*notes, *self.refits.notes, *self.remarks.notes, self.spread.note]
        plan.notes.append(back_end(*self.refits.density.compiled))
        for path, why in self.avoided.items():
            plan.notes.append(f"the second stage was begun again without {path}, since {why}")
        return plan

    def pooled(
        self, points: Tensor, log_likelihoods: Tensor, states: State, plan: Plan, contexts: Tensor | None
    ) -> Pooled:
        """With the kept `points` (chains, draws, P), and their `log_likelihoods`."""
        target = self.target
        chains, draws = points.shape[:2]
        columns = {
            "pairing": self.schedule.pairing_of(points.device).repeat(chains),
            **{name: self.schedule.by_chain(values) for name, values in self.refits.statistics.items()},
            "log_likelihood": log_likelihoods,
        }
        if self.refits.modes is not None:
            columns["mode"] = self.schedule.by_chain(self.refits.modes)
        index = pd.MultiIndex.from_product([range(chains), range(draws)], names=["chain", "draw"])
        history = pd.DataFrame({name: value.flatten().cpu().numpy() for name, value in columns.items()}, index=index)
        given_pairing = site_values(self.paired, evenly(self.spread.points, _COMPARED), with_rows=False)
        return Pooled(
            target=target,
            points=points,
            with_rows=not (target.per_row or target.over_rows) or chains * draws * len(target.rows) <= _KEPT_ENTRIES,
            predictors=points.flatten(0, 1),
            states=states,
            plan=plan,
            history=history,
            findings=[*self.linking.findings, *self.refits.findings, *self.remarks.findings, *divergences(history)],
            pairs=self.linking.pairs,
            traces={},
            derived={},
            paired_sds={name: value.double().var(1).mean(0).sqrt() for name, value in given_pairing.items()},
            contexts=contexts,
        )

    @property
    def _borrowed(self) -> list[str]:
        return [name for name in self.target.sites if name not in self.paired.sites]

    def _borrowed_steps(self) -> list[Step]:
        """Where the matching and the sites for false pairs come from."""
        if self.target.rows.is_paired:
            return []
        learned = self.linking.target.sites
        shared = tuple(name for name in self._borrowed if name in learned)
        unshared = tuple(name for name in self._borrowed if name not in learned)
        steps = [
            Step(
                (matching_site(self.target.name), *shared), "drawn by the linking model; see result.linking.plan", True
            ),
            Step(unshared, "drawn from the prior, since the linking model does not learn this", True),
        ]
        return [step for step in steps if step.sites]
