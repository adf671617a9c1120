"""The search itself: many rough climbs from the prior, and a closer look at the hills that they find."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.search import shapes
from pyro_shuffle.infer.search.climbing import Ends, climb, hills
from pyro_shuffle.infer.search.landscapes import FEW_LANES, Bethe, Blur, Landscape, Mixture, Summed, can_sum
from pyro_shuffle.infer.search.modes import WEIGHTY, Modes
from pyro_shuffle.infer.search.space import Space
from pyro_shuffle.infer.swaps import suited_matchings
from pyro_shuffle.matching import limits
from pyro_shuffle.program.isolation import forked_streams
from pyro_shuffle.program.target import Target
from pyro_shuffle.progress import working

_LANES = 47  # searches in a round
_FROM_THE_DATA = 8  # one search in so many first climbs the likelihood alone
_ROUGH_CELLS = 2_500  # pairs that the rough climbs score
_CLOSE_CELLS = 60_000
_CLOSE_CELLS_IF_PAIRED = 500_000
_BETHE_CELLS = 400_000  # for all the peaks together
_SMALL = 12  # numbers, up to which a search affords more rounds and more modes
_SETTLED = 0.85  # the share of a round's searches that must have settled for it to end early
_NEGLIGIBLE = 10.0  # in log mass, below the heaviest mode
_WILD = 1e3  # in log density for each row, below the top: a search that stops there has met an overflow
_OVERFLOW = -1e20  # a log density from which no climb recovers
_RETRIES = 4
_DEEP = 4.0  # a valley, below the lower of its two peaks
_HELD_DOUBT = 2.0  # of a log mass that is conditional on held sites
_SWAYS = 3.0  # standard deviations, by which other pairs may raise a mode
_NEARLY_NORMAL = 1.0  # the roughness up to which jumps to a peak are worth their cost, though no valley parts it


class Search(NamedTuple):
    """What a search found."""

    climbs: int
    modes: Modes | None  # None if the method's own starts all lead to the only mode that matters
    is_home: bool = True  # whether the method's own starts are as good as any
    is_conclusive: bool = True  # False if the highest hills had no peak that could be measured
    countless: Modes | None = None  # some of the modes, if they are too many and too rough to jump between
    held: tuple[str, ...] = ()  # sites that it did not search

    def notes(self, visits: Tensor | None = None) -> list[str]:
        """For the plan. `visits` (chain, draw) are the numbers of the draws' modes."""
        notes = [f"{self.climbs} searches from the prior found no other mode of any weight"] if self.climbs else []
        if self.modes is not None:
            notes = [self.modes.note(visits)]
        if self.countless is not None:
            notes = [f"{self.climbs} searches from the prior found too many modes to weigh"]
        elif not self.is_conclusive:
            notes = [f"{self.climbs} searches from the prior for other modes came to no conclusion"]
        if self.held:
            notes.append(
                f"the search held {', '.join(self.held)} fixed, so only R-hat can show modes that differ there"
            )
        return notes

    def chain_findings(self, visits: Tensor | None) -> list[Finding]:
        """Whether chains with those `visits` have weighed the modes. Without several modes, there are no visits."""
        if self.countless is not None:
            return [self.countless.countless_finding()]
        return [] if self.modes is None or visits is None else self.modes.chain_findings(visits)

    def point_findings(self, point: Tensor) -> list[Finding]:
        """For a method whose answer covers only the mode that `point` (P,) is in."""
        if self.countless is not None:
            return [self.countless.countless_finding()]
        return [] if self.modes is None else self.modes.point_findings(point)


NO_SEARCH = Search(0, None)


def find_modes(target: Target, starts: Tensor, pairs_vary: bool = False) -> Search:
    """Climb from the prior, and from a method's own `starts` (L, P). It leaves the random streams as they were.

    If the `pairs_vary`, the target has only the first of many pairings, so modes that are light here may matter later.
    """
    starts = starts[:FEW_LANES]
    with working("searching for other modes"), forked_streams(starts.device):
        space = Space.of(target)
        if not len(space.moved):
            return NO_SEARCH._replace(held=space.held_sites(target))
        searcher = _Searcher(target, space, starts, pairs_vary)
        if len(space.scales):  # each mode must be weighed at scales of its own
            search = _Searcher(target, space.with_scales(), starts, pairs_vary, searcher.blur()).search()
            if search.is_conclusive:
                return search
        return searcher.search()


def at_modes(
    target: Target, points: Tensor, matchings: Tensor, count: int | None, generator: Generator
) -> tuple[Tensor, Tensor, Search]:
    """For a method that seeks one mode: its own starts, or if there are other modes, `count` starts at those.

    By default there are as many as before, and at least one for each mode that may matter. The heaviest comes last.
    """
    search = find_modes(target, points)
    if search.modes is None or search.is_home:
        return points, matchings, search
    weighty = search.modes.weighty()
    count = count or max(len(points), min(len(weighty), FEW_LANES))
    points = search.modes.placed(points[:1].expand(count, -1), weighty.repeat(count)[:count].flip(0))
    return points, suited_matchings(target, points, generator), search


class _Searcher:
    def __init__(
        self, target: Target, space: Space, starts: Tensor, pairs_vary: bool, blur: Blur | None = None
    ) -> None:
        self._target = target
        self._space = space
        self._starts = space.held(starts)
        self._tame = starts[0]
        self._pairs_vary = pairs_vary
        self._blur = blur
        self._is_small = len(space.moved) <= _SMALL
        self._steps = min(80 + 10 * len(space.moved), 200)
        # Below this many nats from the top, no width makes up for a peak's height.
        self._margin = _NEGLIGIBLE + 10 + 3 * len(space.moved)
        largest = target.rows.groups.largest
        self._mixture = Mixture(target, self._tame, _LANES, blur, _ROUGH_CELLS)
        self._rough: Landscape = self._mixture
        if 1 < largest <= limits.IN_SWEEPS and largest * len(target.rows) <= _ROUGH_CELLS:
            self._rough = Summed(target, self._tame, _LANES, blur)
        self._most = 24 if self._is_small and not self._rough.is_slow else 8

    def blur(self) -> Blur | None:
        """For a search in which the scales move. It takes each scaled entry's deviation at the highest hill."""
        scaled = self._space.scaled
        if not len(scaled):
            return None
        ends = self._round(self._starts)
        axes = shapes.widths(self._rough, ends.points[ends.heights.argmax(), None], scaled)[0][0]
        deviations = 1 / torch.linalg.inv(axes).norm(dim=0)  # given all the other entries
        steps = deviations * torch.randn_like(deviations).sign()
        return Blur(self._target.sample()[0], torch.zeros_like(self._tame).index_copy(0, scaled, steps.to(self._tame)))

    def search(self) -> Search:
        return self._search()._replace(held=self._space.held_sites(self._target))

    def _search(self) -> Search:
        ends, tops, numbers = self._rounds()
        count = len(ends.points)
        homes = numbers[: len(self._starts)]
        if not len(tops) or (len(tops) == 1 and (homes == 0).all()):
            return Search(count, None, is_conclusive=bool(len(tops)))
        hits = numbers[numbers >= 0].bincount()
        modes = self._closer_look(ends.take(tops), hits, count)
        if modes is None:
            return Search(count, None, is_conclusive=False)
        # If there is one mode, a start that has climbed high enough is on its slope, however winding the way.
        own = self._rough(torch.cat([modes.centres[:1], ends.points[: len(homes)]]))[0]
        countless = None
        if not modes.is_complete and modes.doubts[0] > _DEEP:  # as a network's are
            countless = modes
            modes = modes.first()
        is_home = modes.count == 1 and bool((own[1:] > own[0] - _NEGLIGIBLE).all())
        return Search(count, None if is_home and len(modes) == 1 else modes, is_home, countless=countless)

    def _rounds(self) -> tuple[Ends, Tensor, Tensor]:
        """All the ends, and their `hills`. More rounds follow while new hills turn up, or few searches reach one."""
        ends = self._round(self._starts)
        rounds = 8 if self._rough.is_exact else 4
        if self._rough.is_slow or not self._is_small:
            rounds = 2
        known = 1
        for done in range(1, rounds + 1):
            gaps = ends.heights.max() - ends.heights
            is_high = self._least_gaps(ends) - 2 * _sampling_error(self._rough, gaps) < self._margin
            tops, numbers = hills(self._rough, ends, self._space.switched, is_high, self._most + 1)
            hits = numbers[numbers >= 0].bincount()
            is_rare = (hits < 2) & (gaps[tops] < _NEGLIGIBLE) & ends.settled[tops]
            found = int(ends.settled[tops].sum())
            if done == rounds or not (found > known or is_rare.any() or _is_rugged(ends, len(self._target.rows))):
                break
            known = max(known, found)
            ends = Ends(*map(torch.cat, zip(ends, self._round(self._starts[:0]), strict=True)))
        return ends, tops, numbers

    def _round(self, given: Tensor) -> Ends:
        landscape = self._rough
        space = self._space
        was_slow = landscape.is_slow
        points, spreads = space.origins(self._target, len(given) + FEW_LANES if was_slow else _LANES)
        points[: len(given)] = given
        spreads[: len(given)] = spreads.amin(0) / 100  # so that they stay on their own hills
        points, spreads = self._tamed(points, spreads)

        def enough(settled: Tensor) -> bool:
            is_done = settled.double().mean() >= _SETTLED and settled[: len(given)].all()
            return bool(is_done) or landscape.is_slow != was_slow

        steps = self._steps // 2 if was_slow else self._steps
        axes = spreads.diag_embed() / 2
        if len(given):  # a prior that conflicts with the data hides their mode from all its own draws
            last = slice(-(len(points) // _FROM_THE_DATA), None)
            likelihood = partial(landscape, prior_weight=0.0)
            points[last] = climb(likelihood, points[last], space.moved, axes[last], steps // 2).points
        ends = climb(landscape, points, space.moved, axes, steps, enough)
        return ends if landscape.is_slow == was_slow else self._round(given)

    def _tamed(self, points: Tensor, spreads: Tensor) -> tuple[Tensor, Tensor]:
        """Draw in the starts that overflow: first in their vaguest entries, so that the others stay spread out."""
        moved = self._space.moved
        for count in range(2 * _RETRIES):
            heights = self._rough(points)[0][:, None]
            is_lost = heights.isinf()
            if count < _RETRIES:
                is_lost = (heights < _OVERFLOW) & (spreads > spreads.amax(1, keepdim=True) / 2)
            if not is_lost.any():
                break
            own = points[:, moved]
            points = points.index_copy(1, moved, torch.where(is_lost, own.lerp(self._tame[moved], 0.8), own))
            spreads = torch.where(is_lost, spreads / 5, spreads)
        return points, spreads

    def _sways(self, points: Tensor, top: Tensor) -> Tensor:
        """(L,): about the standard deviation over pairings of each point's log density, less that of number `top`.

        It is at most that over fresh samples of the rows, which their own differences give.
        """
        if not self._pairs_vary:
            return torch.zeros_like(points[:, 0], dtype=torch.float64)
        scores = self._mixture.by_output(points).double()
        return (scores - scores[top]).norm(dim=1).nan_to_num(0.0, 0.0)

    def _least_gaps(self, ends: Ends) -> Tensor:
        """How far each of the `ends` is below the highest, under the pairs that suit it best."""
        return ends.heights.max() - ends.heights - _SWAYS * self._sways(ends.points, ends.heights.argmax())

    def _close_landscape(self) -> Landscape:
        if self._rough.is_exact:
            return self._rough
        if can_sum(self._target):
            return Summed(self._target, self._tame, FEW_LANES, self._blur)
        cells = _CLOSE_CELLS if self._target.rows.groups.largest > 1 else _CLOSE_CELLS_IF_PAIRED
        return Mixture(self._target, self._tame, FEW_LANES, self._blur, cells)

    def _closer_look(self, tops: Ends, hits: Tensor, searches: int) -> Modes | None:
        """The modes that the rough `tops` lead to. So many `hits` of all the `searches` reached each.

        None if the highest hill is no peak, or is far below a point reached, as where the density has no bound.
        """
        space = self._space
        moved = space.moved
        landscape = self._close_landscape()
        is_crowded = len(tops.points) > self._most
        first = shapes.widths(self._rough, tops.points, moved)[0]
        ends = climb(landscape, tops.points, moved, first, self._steps)
        is_high = ends.settled & (self._least_gaps(ends) < self._margin)
        kept, numbers = hills(landscape, ends, space.switched, is_high, self._most)
        if not len(kept):
            return None
        hits = hits.new_zeros(len(kept)).index_add(0, numbers[numbers >= 0], hits[numbers >= 0])
        centres, heights, _ = ends.take(kept)
        axes, is_peak = shapes.widths(landscape, centres, moved)
        if not (is_peak & (heights > ends.heights.max() - _NEGLIGIBLE) & (heights > heights.max() - 1)).any():
            return None
        centres, heights, axes, hits = (part[is_peak] for part in (centres, heights, axes, hits))

        rough = shapes.roughness(landscape, centres, heights, moved, axes)
        summits, true_heights, errors = self._summits(landscape, centres, heights, axes)
        log_masses = true_heights + torch.linalg.slogdet(axes).logabsdet
        doubts = rough + errors + space.holds_some * _HELD_DOUBT / 2
        order = log_masses.argsort(descending=True, stable=True)
        sways = self._sways(centres, order[0])
        most = log_masses + doubts + _SWAYS * sways
        order = order[most[order] > (log_masses - doubts)[order[0]] - _NEGLIGIBLE]
        heads = self._heads(landscape, centres[order], heights[order], axes[order])
        is_head = heads == torch.arange(len(order), device=order.device)
        is_useful = is_head | (rough[order] + rough[order[heads]] < _NEARLY_NORMAL)
        numbers = heads.unique(return_inverse=True)[1]

        # More modes are likely if a weighty one was reached only once, or if there was no room for them all.
        hits = hits.new_zeros(int(is_head.sum())).index_add(0, numbers, hits[order])
        is_rare = (hits < 2) | (is_crowded and int(is_useful.sum()) >= self._most - 1)
        is_weighty = log_masses[order[is_head]].softmax(0) > WEIGHTY
        order = order[is_useful]
        return Modes(
            target=self._target,
            space=space,
            landscape=landscape,
            centres=summits[order],
            axes=shapes.aligned(self._mixture, centres[order], moved, axes[order]) if len(order) > 1 else axes[order],
            log_masses=log_masses[order],
            doubts=doubts[order],
            sways=sways[order],
            numbers=numbers[is_useful],
            searches=searches,
            is_complete=not (is_rare & is_weighty)[1:].any(),
        )

    def _summits(
        self, landscape: Landscape, centres: Tensor, heights: Tensor, axes: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The peaks and their heights with the matchings summed out as well as can be afforded, and those errors."""
        rows = self._target.rows
        largest = rows.groups.largest
        if landscape.is_exact or largest == 1 or len(centres) * largest * len(rows) > _BETHE_CELLS:
            return centres, landscape.unblurred(centres), _sampling_error(landscape, heights.max() - heights)
        is_free = ~torch.isin(self._space.moved, self._space.scales)  # since Bethe's landscape has no blur
        ends = climb(Bethe(self._target), centres, self._space.moved, axes * is_free[:, None], 10)
        return ends.points, ends.heights, torch.ones_like(heights)

    def _heads(self, landscape: Landscape, centres: Tensor, heights: Tensor, axes: Tensor) -> Tensor:
        """(K,): the heaviest peak of each one's mode. Neither a deep valley nor a discrete site parts the two."""
        moved = self._space.moved
        heads = torch.zeros_like(heights, dtype=torch.long)
        left = torch.arange(len(centres), device=heights.device)
        while len(left) > 1:
            head, others = left[0], left[1:]
            # The first mode has the most at stake. For the others, which may be many, the straight way is enough.
            floors = shapes.valleys(landscape, centres[left], moved, axes[left], is_straight=bool(head > 0))
            is_apart = floors < heights[others].minimum(heights[head]) - _DEEP
            is_apart |= (centres[others] != centres[head])[:, self._space.switched].any(1)
            left = others[is_apart]
            heads[left] = left[:1]
        return heads


def _sampling_error(landscape: Landscape, gaps: Tensor) -> Tensor:
    """That of the `gaps` between heights on a landscape that loses information. A log ratio's variance is twice it."""
    return torch.zeros_like(gaps) if landscape.is_exact else (2 * gaps * landscape.weight).sqrt()


def _is_rugged(ends: Ends, rows: int) -> bool:
    """Whether many searches settled at a height that no other did. By Good and Turing, as many new ones would."""
    heights = ends.heights[ends.settled & (ends.heights > ends.heights.max() - _WILD * rows)]
    is_alone = ((heights[:, None] - heights).abs() < 0.05).sum(1) == 1
    return bool(is_alone.sum() > 0.1 * len(ends.heights))
