"""Links among a linker's candidate pairs, given how much likelier each pair makes its output.

With l a pair's log odds and r = f(y | x) / g(y), a set of links has the prior weight Π exp(shift + power · l), and the
likelihood Π ((1 - rate) r + rate).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

from pyro_shuffle.data.candidates import Candidates

FEW_PAIRS = 2000
"""Up to which every pair takes part in every move."""

_OFFERED = 3.0  # times its prior weight: the chance that an unlikely pair takes part in a move
_LEVEL = 0.25  # the step of log odds by which that chance is tabulated
_LOG_WEIGHTS = (-100.0, 100.0)  # with these limits, a product over a block cannot overflow
_LOG_RATIO = 50.0
_QUANTILES = 32
_COOLING = (0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0, 1.0, 1.0, 1.0)


class Calibration(NamedTuple):
    """The values of `odds_shift`, `odds_power` and `mismatch_rate`."""

    shift: float
    power: float
    rate: float

    def likelihoods(self, ratios: np.ndarray) -> np.ndarray:
        """Of links with those `ratios`, whether they are true or false."""
        return (1 - self.rate) * ratios + self.rate


def as_ratios(log_ratios: np.ndarray) -> np.ndarray:
    """An impossible pair has the ratio 0."""
    return np.exp(np.minimum(np.nan_to_num(log_ratios, nan=-np.inf), _LOG_RATIO))


class Graph:
    """The candidates, in blocks of the outputs that compete most keenly for an input."""

    def __init__(self, candidates: Candidates) -> None:
        from pyro_shuffle.ops import links  # numba is slow to import

        self.shape = (candidates.num_inputs, candidates.num_outputs)
        falling = np.argsort(-candidates.log_odds, kind="stable")
        outputs = candidates.outputs[falling]
        _, firsts, owners = np.unique(candidates.inputs[falling], return_index=True, return_inverse=True)
        roots, is_whole = links.join_blocks(outputs, outputs[firsts][owners], candidates.num_outputs)
        self.is_thinned = len(candidates) > FEW_PAIRS
        self.sums_exactly = is_whole and not self.is_thinned  # whether `Offer.evidence` is the likelihood itself

        of_output = np.unique(roots, return_inverse=True)[1]
        slots = pd.Series(of_output).groupby(of_output).cumcount().to_numpy()
        self.pairs = np.argsort(of_output[candidates.outputs], kind="stable")  # the candidate at each place
        self.places = np.argsort(self.pairs)
        outputs = candidates.outputs[self.pairs]
        starts = np.append(0, np.bincount(of_output[outputs], minlength=of_output.max() + 1).cumsum())
        self.edges = links.Edges(candidates.inputs[self.pairs], outputs, of_output[outputs], slots[outputs], starts)
        self.log_odds = candidates.log_odds[self.pairs]
        steps, levels = np.unique(np.round(self.log_odds / _LEVEL), return_inverse=True)
        self.level_odds = steps * _LEVEL
        self.levels = levels.astype(np.int16)
        by_side = (
            pd.Series(candidates.log_odds).groupby(side).max() for side in (candidates.inputs, candidates.outputs)
        )
        self._best_odds = np.quantile(min(by_side, key=len), (np.arange(_QUANTILES) + 0.5) / _QUANTILES)

    def log_share_linked(self, calibration: Calibration) -> float:
        """Roughly, the log share of the records that the prior gives a true link, up to a constant."""
        chances = 1 + np.tanh((calibration.shift + calibration.power * self._best_odds) / 2)
        return math.log(max((1 - calibration.rate) * chances.sum(), 1e-300))

    def first_links(self, calibration: Calibration, is_possible: np.ndarray, random: Generator) -> np.ndarray:
        """About a draw from the prior. The odds begin flat, so that chains do not all make the same early choices."""
        links = np.zeros(0, np.int64)
        for share in _COOLING:
            offer = Offer(self, links, calibration, random)
            cooled = Calibration(share * calibration.shift, share * calibration.power, 0.0)
            links = offer.pairs[offer.move(cooled, is_possible[offer.pairs].astype(float), random)]
        return links


@lru_cache(maxsize=1)
def graph_of(candidates: Candidates) -> Graph:
    return Graph(candidates)


class Offer:
    """The pairs that take part in one move: the links, all the likely pairs, and a random few of the others.

    A pair that is offered with the chance q counts with its weight over q. The offer is then an auxiliary variable,
    which leaves the links' distribution as it is, and spares the model from scoring most pairs.
    """

    def __init__(self, graph: Graph, links: np.ndarray, calibration: Calibration, random: Generator) -> None:
        from pyro_shuffle.ops import links as loops

        self._loops = loops
        is_link = np.zeros(len(graph.pairs), bool)
        is_link[graph.places[links]] = True
        self.pairs = graph.pairs  # their numbers among the candidates
        self._edges = graph.edges
        self._log_odds = graph.log_odds
        self._log_chances = np.zeros(len(graph.pairs))
        if graph.is_thinned:
            log_chances = np.minimum(calibration.shift + calibration.power * graph.level_odds + np.log(_OFFERED), 0.0)
            places = loops.thinned(is_link, graph.levels, np.exp(log_chances), random)
            self.pairs = graph.pairs[places]
            self._edges = loops.subset(graph.edges, places)
            self._log_odds = graph.log_odds[places]
            self._log_chances = log_chances[graph.levels[places]]
            is_link = is_link[places]
        held = np.flatnonzero(is_link)
        self._holdings = loops.Holdings(*(np.full(count, -1) for count in graph.shape))
        self._holdings.of_input[self._edges.inputs[held]] = held
        self._holdings.of_output[self._edges.outputs[held]] = held

    def evidence(self, ratios: np.ndarray) -> Callable[[Calibration], float]:
        """The log-likelihood of a calibration: the sum over the blocks of log p(its outputs | the other blocks' links).

        Each term has its block's own links summed out, and their prior normalised. So the sum is exact where no two
        blocks share an input, and elsewhere it is a composite likelihood. It is 0 if the outputs say nothing.
        """
        loops = self._loops
        places = loops.open_places(self._edges, self._holdings)
        edges = loops.subset(self._edges, places)
        log_odds = self._log_odds[places]
        log_chances = self._log_chances[places]
        ratios = ratios[places]

        @lru_cache(maxsize=1)
        def prior(shift: float, power: float) -> tuple[np.ndarray, float]:
            weights = _weights(shift, power, log_odds, log_chances)
            return weights, loops.log_block_sums(edges, weights)

        def log_likelihood(calibration: Calibration) -> float:
            weights, log_normaliser = prior(calibration.shift, calibration.power)
            return loops.log_block_sums(edges, weights * calibration.likelihoods(ratios)) - log_normaliser

        return log_likelihood

    def move(self, calibration: Calibration, ratios: np.ndarray, random: Generator) -> np.ndarray:
        """Draw each block afresh, and then move links between blocks. Gives the new links' places in `pairs`."""
        weights = _weights(calibration.shift, calibration.power, self._log_odds, self._log_chances)
        weights *= calibration.likelihoods(ratios)
        self._loops.draw_blocks(self._edges, weights, self._holdings, random)
        count = min(len(weights), max(len(weights) // 4, FEW_PAIRS))
        self._loops.metropolis(self._edges, weights, self._holdings, count, random)
        return self._holdings.of_input[self._holdings.of_input >= 0]


def _weights(shift: float, power: float, log_odds: np.ndarray, log_chances: np.ndarray) -> np.ndarray:
    return np.exp((shift + power * log_odds - log_chances).clip(*_LOG_WEIGHTS))
