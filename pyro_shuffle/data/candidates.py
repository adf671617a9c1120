"""The pairs that a linker holds to be possible, and how a set of links among them is written as a matching.

Any record may lack a partner, so each has a filler of its own on the other side. With I inputs and J outputs, the
unlinked input i holds the filler output J + i, and the filler input I + j holds the unlinked output j. If i and j are
linked, their fillers hold each other.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_LINEAR = 10.0  # log odds beyond this grow only as their logarithm
_BEND = 5.0
_LARGEST = 745.0  # that a double's probability can have
_CERTAIN = 12.0  # the least that stands for infinity
_SHIFTS = np.arange(5.0)  # among which the prior's centre is sought
_PROPAGATIONS = 12
_TOO_MANY = 1.3  # times the links that one-to-one matchings can hold, from which the probabilities are plainly too high


@dataclass(frozen=True, eq=False)
class Candidates:
    """E pairs, sorted by input and then by output. *Links* are the numbers of some of them that share no record.

    The arrays stay on the host, where the links are drawn.
    """

    inputs: np.ndarray  # (E,)
    outputs: np.ndarray  # (E,)
    log_odds: np.ndarray  # (E,) finite, with the extreme ones drawn in
    num_inputs: int
    num_outputs: int
    usual_shift: float  # the centre of the default prior of `odds_shift`

    @classmethod
    def of(cls, inputs: np.ndarray, outputs: np.ndarray, log_odds: np.ndarray, shape: tuple[int, int]) -> Candidates:
        """From distinct pairs in any order, whose log odds may be +inf."""
        order = np.argsort(inputs * shape[1] + outputs)
        inputs = inputs[order].astype(np.int64)
        outputs = outputs[order].astype(np.int64)
        log_odds = _drawn_in(log_odds[order])
        return cls(inputs, outputs, log_odds, *shape, _usual_shift(inputs, outputs, log_odds))

    def __len__(self) -> int:
        return len(self.inputs)

    @cached_property
    def _codes(self) -> np.ndarray:
        return self.inputs * self.num_outputs + self.outputs

    def matching(self, links: np.ndarray) -> np.ndarray:
        """(I + J,)."""
        inputs = self.inputs[links]
        outputs = self.outputs[links]
        matching = np.concatenate([self.num_outputs + np.arange(self.num_inputs), np.arange(self.num_outputs)])
        matching[inputs] = outputs
        matching[self.num_inputs + outputs] = self.num_outputs + inputs
        return matching

    def links(self, matching: np.ndarray) -> np.ndarray:
        """The inverse of `matching`."""
        inputs = np.flatnonzero(matching[: self.num_inputs] < self.num_outputs)
        return self.find(inputs, matching[inputs])

    def find(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """The numbers of some pairs, which must be candidates."""
        return np.searchsorted(self._codes, inputs * self.num_outputs + outputs)

    @cached_property
    def likeliest(self) -> np.ndarray:
        """The links that an analyst would keep: those likelier than not that are the best of both their records."""
        order = np.argsort(-self.log_odds, kind="stable")
        order = order[self.log_odds[order] >= min(self.log_odds.max() - 1, 0.0)]
        best = [order[np.unique(side[order], return_index=True)[1]] for side in (self.inputs, self.outputs)]
        return np.intersect1d(best[0], best[1])

    @cached_property
    def share_certain(self) -> float:
        """That of the likeliest links whose probability is 1, or clamped near it, and so shows none of their doubt."""
        log_odds = self.log_odds[self.likeliest]
        return float(np.mean((log_odds > _LINEAR) & (log_odds == log_odds.max())))


def _drawn_in(log_odds: np.ndarray) -> np.ndarray:
    """In the same order, but with no value so large that it alone would decide how the odds are recalibrated."""
    is_finite = np.isfinite(log_odds)
    certain = max(log_odds[is_finite].max(initial=0.0) + 2, _CERTAIN)
    size = np.abs(np.where(is_finite, log_odds, certain)).clip(max=_LARGEST)
    return np.sign(log_odds) * (size.clip(max=_LINEAR) + _BEND * np.log1p((size - _LINEAR).clip(min=0) / _BEND))


def _usual_shift(inputs: np.ndarray, outputs: np.ndarray, log_odds: np.ndarray) -> float:
    """The shift at which one-to-one matchings have as many links as the probabilities add up to.

    A linker scores each pair alone, so its odds have already paid for the pair's rivals, and a one-to-one prior makes
    them pay again. The shift undoes that. It is 0 if no pairs compete, or if the probabilities are plainly too high.
    """
    wanted = (1 / (1 + np.exp(-log_odds))).sum()
    counts = [_expected_links(inputs, outputs, np.exp(log_odds + shift)) for shift in _SHIFTS]
    trust = np.interp(wanted / counts[-1], [1.0, _TOO_MANY], [1.0, 0.0])
    return round(float(trust * np.interp(wanted, np.maximum.accumulate(counts), _SHIFTS)), 1)


def _expected_links(inputs: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> float:
    """Roughly, by belief propagation. A message is the chance that a pair's record is free but for that pair."""
    is_free = np.ones(len(weights))
    for _ in range(_PROPAGATIONS):
        for side in (inputs, outputs):
            offers = weights * is_free
            totals = np.bincount(side, offers)
            is_free = 1 / (1 + (totals[side] - offers).clip(min=0))
    return float((totals / (1 + totals)).sum())
