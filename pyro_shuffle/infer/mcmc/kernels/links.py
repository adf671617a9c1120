"""The update of the links among a linker's candidate pairs, and of the sites that recalibrate its odds."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator
from torch.distributions import biject_to

from pyro_shuffle.data import Data
from pyro_shuffle.infer.engine import Lengths
from pyro_shuffle.infer.kernel import Kernel
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.infer.search.searcher import NO_SEARCH
from pyro_shuffle.matching.links import Calibration, Offer, graph_of
from pyro_shuffle.models.completion import is_completion_model
from pyro_shuffle.models.completion_design import completion_design
from pyro_shuffle.models.linking import LEANING
from pyro_shuffle.models.mismatch import POWER
from pyro_shuffle.models.primitive import matching_site
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.links import CALIBRATION_SITES
from pyro_shuffle.program.target import Run, Target

_REACH, _STEP = 30.0, 2.0**-7
_GRID = np.arange(-_REACH, _REACH, _STEP)  # of a site's unconstrained value
_FIRST_WIDTHS = (2.0, 1.0, 6.0)
_MOST_SHRINKS = 50
_LEARNING = 0.08  # the weight of the latest step in the tuning
_JITTER = 0.3
_MANY_PAIRS = 50_000  # offered ones, from which the shift and the rate take turns


@dataclass
class LinksState:
    widths: list[float]  # of the slice steps
    moments: list[float]  # running means of the unconstrained shift s and power p: of s, p, s p and p²
    calls: int = 0


class Moved(NamedTuple):
    links: np.ndarray
    true: np.ndarray  # those of them that are drawn not to be false


class _Dial:
    """One of the calibration's sites. As a table over its unconstrained value, it can have any prior."""

    def __init__(self, target: Target, run: Run, name: str) -> None:
        self.column = int(target.indices([name])) if name in target.sites else None  # in a point
        self.values = [float(run.values[name])]
        self.log_priors = [0.0]
        if self.column is None:
            return
        if target.sites[name].discrete is not None:
            raise ValueError(f"The prior of {name!r} is discrete. Give it a continuous one, or a number.")
        raw = torch.as_tensor(_GRID, device=target.rows.x.device)
        transform = biject_to(run.fns[name].support)
        values = transform(raw)
        log_priors = run.fns[name].log_prob(values) + transform.log_abs_det_jacobian(raw, values)
        self.values = values.tolist()
        self.log_priors = log_priors.nan_to_num(-1e30, neginf=-1e30).tolist()

    def read(self, point: np.ndarray) -> tuple[float, float]:
        """The site's value and its log prior, between the nearest two nodes."""
        if self.column is None:
            return self.values[0], 0.0
        place = (point.item(self.column) + _REACH) / _STEP
        if not 0 <= place < len(self.values) - 1:
            return self.values[0 if place < 0 else -1], -np.inf
        node = int(place)
        share = place - node
        value = (1 - share) * self.values[node] + share * self.values[node + 1]
        return value, (1 - share) * self.log_priors[node] + share * self.log_priors[node + 1]


class LinkKernel(Kernel):
    """A whole sweep: the calibration and the links given the model's other sites, and then those given the true links.

    A subclass scores the pairs and updates the other sites. The links are drawn on the host.
    """

    kernel_state: LinksState

    search = NO_SEARCH
    """For the modes of the model given the first links. `first_state` may make one."""

    def __init__(self, density: Density, given: Target) -> None:
        """`given` is the model without the sites of the calibration."""
        target = density.target
        super().__init__([*target.sites, matching_site(target.name)])
        assert target.rows.candidates is not None
        self.density = density
        self.candidates = target.rows.candidates
        self.graph = graph_of(self.candidates)
        self._leaning = LEANING if any(site.linking for site in target.sites.values()) else 0.0
        if is_completion_model(target.sites):
            self._leaning = completion_design(Data.from_rows(target.rows)).leaning
        self.others = target.indices(given.sites)
        some = target.sample()[0]
        runs = [some.run(some.first_point(jitter)) for jitter in (0.0, _JITTER)]
        self._dials, again = ([_Dial(target, run, name) for name in CALIBRATION_SITES] for run in runs)
        are_alike = list(map(vars, self._dials)) == list(map(vars, again))
        if not are_alike or target.sites.keys() - {*given.sites, *CALIBRATION_SITES}:
            raise ValueError(
                f"With a linker's pairs, the priors of {', '.join(CALIBRATION_SITES)} cannot rest on other sites. Give "
                "each a number, or a distribution with fixed parameters."
            )

    @abstractmethod
    def first_state(self, chains: int, generator: Generator) -> State:
        """Where the chains start."""

    @abstractmethod
    def lengths(self) -> Lengths:
        """The default size of a run."""

    @property
    def parts(self) -> list[Kernel]:
        """The kernels that it calls, once it is set up."""
        return []

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self.kernel_state = LinksState(list(_FIRST_WIDTHS), [0.0] * 4)

    def calibration(self, point: np.ndarray) -> Calibration:
        return Calibration(*[dial.read(point)[0] for dial in self._dials])

    def starts(self, chains: int, is_possible: np.ndarray, random: np.random.Generator) -> State:
        """Points near the middle of the priors, each with links that ignore the outputs."""
        target = self.density.target
        points = torch.stack([target.first_point(_JITTER) for _ in range(chains)])
        calibrations = map(self.calibration, points.cpu().numpy())
        links = [self.graph.first_links(calibration, is_possible, random) for calibration in calibrations]
        return State(points, self.matchings(links))

    def matchings(self, links: list[np.ndarray]) -> torch.Tensor:
        matchings = np.stack([self.candidates.matching(own) for own in links])
        return torch.as_tensor(matchings, device=self.density.target.rows.x.device)

    def move(
        self,
        point: np.ndarray,
        links: np.ndarray,
        ratios_of: Callable[[np.ndarray], np.ndarray],
        random: np.random.Generator,
    ) -> Moved:
        """For one chain. The calibration changes in `point`. `ratios_of` gives f(y | x) / g(y) for some candidates."""
        offer = Offer(self.graph, links, self.calibration(point), random)
        ratios = ratios_of(offer.pairs)
        free = [place for place, dial in enumerate(self._dials) if dial.column is not None]
        if free:
            if len(ratios) > _MANY_PAIRS and len(free) > 2:
                del free[int(random.choice(3, p=(0.25, 0.0, 0.75)))]
            self._recalibrate(point, free, offer.evidence(ratios), random)
        calibration = self.calibration(point)
        places = offer.move(calibration, ratios, random)
        is_true = random.random(len(places)) * calibration.likelihoods(ratios[places]) >= calibration.rate
        return Moved(offer.pairs[places], offer.pairs[places[is_true]])

    def _recalibrate(
        self, point: np.ndarray, free: list[int], evidence: Callable[[Calibration], float], random: np.random.Generator
    ) -> None:
        """A slice step for each `free` site, with the links summed out, by shrinking a window placed at random."""
        own = self.kernel_state

        def log_density() -> float:
            values, log_priors = zip(*[dial.read(point) for dial in self._dials], strict=True)
            calibration = Calibration(*values)
            leaning = self._leaning and self._leaning * self.graph.log_share_linked(calibration)
            return evidence(calibration) + sum(log_priors) + leaning

        now = log_density()
        for place in free:
            columns, direction = self._direction(place)
            old = point[columns]
            height = now - random.standard_exponential()
            left = -own.widths[place] * random.random()
            right = left + own.widths[place]
            for _ in range(_MOST_SHRINKS):
                step = random.uniform(left, right)
                point[columns] = old + step * direction
                if (new := log_density()) > height:
                    now = new
                    break
                left, right = (step, right) if step < 0 else (left, step)
            else:
                point[columns] = old
            if own.calls < self.warmup:
                own.widths[place] += _LEARNING * (6 * abs(step) - own.widths[place])
        shift, power = (dial.column for dial in self._dials[:2])
        if own.calls < self.warmup and shift is not None and power is not None:
            latest = (point[shift], point[power], point[shift] * point[power], point[power] ** 2)
            share = _LEARNING / 4 if any(own.moments) else 1.0
            own.moments = [
                float(mean + share * (value - mean)) for mean, value in zip(own.moments, latest, strict=True)
            ]

    def _direction(self, place: int) -> tuple[list[int], np.ndarray]:
        """The columns that a site's step moves, and how far. The shift follows the power, as it did in warm-up."""
        columns = [dial.column for dial in (self._dials[place], self._dials[0]) if dial.column is not None]
        if CALIBRATION_SITES[place] != POWER or len(columns) == 1:
            return columns[:1], np.ones(1)
        shift, power, product, square = self.kernel_state.moments
        return columns, np.array([1.0, (product - shift * power) / (square - power**2 + 1e-6)])

    def plan_steps(self) -> list[Step]:
        free = tuple(name for name in CALIBRATION_SITES if name in self.sites)
        how = "the links summed out" if self.graph.sums_exactly else "a composite likelihood over blocks of outputs"
        return [
            Step(self.sites[-1:], "Gibbs draws by blocks of outputs, and moves that add, drop, shift and swap", True),
            Step(free, f"slice steps, with {how}", self.graph.sums_exactly),
        ]
