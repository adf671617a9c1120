"""The modes that a search has found, and what is to be said of them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.search.landscapes import Landscape
from pyro_shuffle.infer.search.space import Space
from pyro_shuffle.ops.sums import index_add
from pyro_shuffle.program.target import Target

WEIGHTY = 0.02  # the share of the posterior from which a mode must be accounted for
_EVEN = 0.2  # of the chances, which is spread evenly in case the masses are wrong
_TAILS = 20.0  # the degrees of freedom of the Student densities that say which mode a point is in
_OTHER_SETTING = 100.0  # the log density that a point loses for each discrete entry that is not a mode's
_ERROR = 0.1  # of a mode's share of the draws, above which it is not weighed
_EXPECTED = 20  # draws that a mode is due, from which having none is a fault
_LEFT_OUT = 0.1  # the share of the posterior in other modes, from which one mode is a poor answer
_LISTED = 6
_REMEDY = "Priors or constraints that leave one mode, such as an order among a mixture's components, remove the others."


@dataclass(frozen=True, eq=False)
class Modes:
    """K peaks of a posterior, the heaviest first, each with Laplace's approximation in the space's moved entries."""

    target: Target
    space: Space
    landscape: Landscape  # on which they lie
    centres: Tensor  # (K, P)
    axes: Tensor  # (K, M, M): roots of the covariances, whose columns correspond
    log_masses: Tensor  # (K,), up to a constant
    doubts: Tensor  # (K,): by how much each of those may be wrong
    sways: Tensor  # (K,): their standard deviations about the first, where the pairs vary; else 0
    numbers: Tensor  # (K,): that of the mode that each peak belongs to. Deep valleys part the modes
    searches: int
    is_complete: bool  # False if the searches suggest that there are more

    def __len__(self) -> int:
        return len(self.centres)

    @cached_property
    def count(self) -> int:
        """That of the modes."""
        return int(self.numbers.max()) + 1

    @cached_property
    def heads(self) -> Tensor:
        """(count,): the heaviest peak of each mode."""
        return (self.numbers == self.numbers.unique()[:, None]).int().argmax(1)

    @cached_property
    def log_chances(self) -> Tensor:
        """(K,): those with which to propose each peak."""
        masses = ((self.log_masses - self.log_masses[0]) / (1 + self.sways)).softmax(0)
        return ((1 - _EVEN) * masses + _EVEN / len(self)).log()

    @cached_property
    def log_volumes(self) -> Tensor:
        return torch.linalg.slogdet(self.axes).logabsdet

    @cached_property
    def inverses(self) -> Tensor:
        return torch.linalg.inv(self.axes)

    def shares(self, generous: bool = False) -> Tensor:
        """(count,): of the posterior, by Laplace's approximation; or if `generous`, the most that each may be."""
        masses = self.log_masses.softmax(0)
        if generous:
            masses = (masses.log() + self.doubts + self.doubts[0]).exp().clamp(max=1)
        return index_add(masses.new_zeros(self.count), 0, self.numbers, masses)

    def first(self) -> Modes:
        """The heaviest peak alone."""
        each = ("centres", "axes", "log_masses", "doubts", "sways", "numbers")
        return replace(self, is_complete=True, **{name: getattr(self, name)[:1] for name in each})

    def weighty(self) -> Tensor:
        """The main peak of each mode that may matter, the heaviest first."""
        return self.heads[self.shares(generous=True) >= WEIGHTY]

    def placed(self, points: Tensor, peaks: Tensor) -> Tensor:
        """`points` (L, P), each moved to the centre of one of the `peaks` (L,). They keep their held entries."""
        own = torch.cat([self.space.moved, self.space.switched])
        return points.index_copy(1, own, self.centres[peaks][:, own])

    def whitened(self, points: Tensor) -> Tensor:
        """(L, K, M): each of `points` along each peak's axes."""
        offsets = (points[:, None] - self.centres)[..., self.space.moved].double()
        return (self.inverses @ offsets.permute(1, 2, 0)).permute(2, 0, 1)

    def log_belonging(self, points: Tensor) -> Tensor:
        """(L, K): the log of a chance that each of `points` belongs to each peak."""
        distances = self.whitened(points).square().sum(2)
        scores = -(_TAILS + len(self.space.moved)) / 2 * (distances / _TAILS).log1p()
        if len(self.space.switched):
            scores = scores - _OTHER_SETTING * (points[:, None] != self.centres)[..., self.space.switched].sum(2)
        return (scores + (self.log_chances - self.log_volumes)).nan_to_num(-1e30, neginf=-1e30).log_softmax(1)

    def of(self, points: Tensor) -> Tensor:
        """(L,): the number of the mode that each of `points` is in."""
        return self.numbers[self.log_belonging(points).argmax(1)]

    # What is said of them

    def note(self, visits: Tensor | None = None) -> str:
        """For the plan. `visits` (chain, draw) are the numbers of the draws' modes."""
        opening = f"{self.searches} searches from the prior found"
        if self.count == 1:
            return f"{opening} one mode of any weight"
        note = f"{opening} {self._places()}. Laplace's approximation gives them {_percentages(self.shares())}"
        if self.sways.any():
            note += " under the first pairs"
        if visits is None:
            return note
        drawn = visits.flatten().bincount(minlength=self.count) / visits.numel()
        moves = int((visits[:, 1:] != visits[:, :-1]).sum())
        return f"{note}; the draws give {_percentages(drawn)}, and change mode {moves:,} times"

    def chain_findings(self, visits: Tensor) -> list[Finding]:
        """Whether chains with those `visits` have weighed the modes."""
        is_in = visits[..., None] == torch.arange(self.count, device=visits.device)
        drawn = is_in.double().mean((0, 1))
        entries = (is_in[:, 1:] != is_in[:, :-1]).sum((0, 1)) / 2
        # The standard error of the share p of a chain with two states that makes n round trips is p (1 - p) √(2 / n).
        is_unsure = drawn * (1 - drawn) * (2 / entries.clamp(min=0.5)).sqrt() > _ERROR
        is_missed = (drawn == 0) & (self.shares(generous=True) >= max(WEIGHTY, _EXPECTED / visits.numel()))
        if not (is_unsure | is_missed).any():
            return self._incomplete()
        message = (
            f"The posterior has {self._places()}. The chains seldom or never moved between them, so their shares of "
            f"the draws, {_percentages(drawn)}, mean little. A rough estimate is {_percentages(self.shares())}. "
            f"result.history['mode'] gives each draw's mode. {_REMEDY}"
        )
        return [Finding("modes", message)]

    def point_findings(self, point: Tensor) -> list[Finding]:
        """For a method whose answer covers only the mode that `point` (P,) is in."""
        own = int(self.of(point[None]))
        if self.shares()[own] > 1 - _LEFT_OUT:
            return self._incomplete()
        message = (
            f"The posterior has {self._places()}. They hold about {_percentages(self.shares())} of it, and this fit "
            f"describes only number {own + 1}. Fit by ps.MCMC(), which weighs them. {_REMEDY}"
        )
        return [Finding("modes", message)]

    def countless_finding(self) -> Finding:
        """For a fit that has made no attempt to visit them."""
        message = (
            f"The posterior has at least {self._places()}: too many to weigh, so the fit describes only a few. If "
            "they differ only in the order or signs of like parts, as a network's units do, predictions are sound and "
            f"the sites' own summaries are not. {_REMEDY}"
        )
        return Finding("modes", message)

    def _incomplete(self) -> list[Finding]:
        if self.is_complete:
            return []
        message = (
            f"The posterior has at least {self._places()}. After {self.searches} searches from the prior, new ones "
            f"were still turning up, so the fit may leave some out. Name any that you know in ps.MCMC(init=...). "
            f"{_REMEDY}"
        )
        return [Finding("modes", message)]

    def _places(self) -> str:
        """The modes, by the entry on which the first and the next differ most."""
        centres = self.centres[self.heads[:_LISTED]]
        deviations = self.axes[self.heads[:2]].norm(dim=2).sum(0).to(centres)
        gaps = (centres[1] - centres[0]).abs() / torch.full_like(centres[0], 1e-9).index_copy(
            0, self.space.moved, deviations
        )
        parts = self.target.split(gaps)
        name = max(parts, key=lambda name: float(parts[name].max()))
        values = torch.stack([self.target.sample()[0].run(centre).values[name] for centre in centres]).double()
        entry = int((values[1] - values[0]).abs().argmax())
        index = [int(place) for place in np.unravel_index(entry, values.shape[1:])]
        listed = [f"{value:.3g}" for value in values.reshape(len(values), -1)[:, entry].tolist()]
        return f"{self.count} modes, with {name}{index or ''} near {_listed(listed, self.count)}"


def _percentages(shares: Tensor) -> str:
    return _listed([f"{100 * share:.{1 if share < 0.1 else 0}f}%" for share in shares[:_LISTED].tolist()], len(shares))


def _listed(items: list[str], count: int) -> str:
    """The first `items` of so many."""
    return f"{', '.join(items)} and so on" if count > len(items) else f"{', '.join(items[:-1])} and {items[-1]}"
