"""The sparse E-step as a Pyro guide."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoDelta, init_to_mean
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.grouped import CandidateMatchings
from pyro_shuffle.infer.guards import require_counts
from pyro_shuffle.matching.candidates import CandidateRule, candidate_log_probs
from pyro_shuffle.models.primitive import Capture, groups_plate, matching_site
from pyro_shuffle.program.target import Model


class SparseGuide:
    """A guide that draws each group's matching from a few candidates, in proportion to their likelihoods.

    Under `TraceEnum_ELBO(max_plate_nesting=1)` the candidates are summed over, which is sparse EM with a gradient
    M-step. With `enumerate=False` one is drawn at each step, which is SSEM.

    Args:
        model: a program `model(data)` that calls `ps.shuffled`.
        guide: makes the guide for the other sites from a model that has only those, as an autoguide class does.
            By default `AutoDelta`, started at the priors' means. It is kept as `self.guide`.
        candidates: "adjacent" (the likeliest matching and its K - 1 adjacent swaps), a size M, an (M, N) table
            of matchings, or a function `(fn, data)` that returns one.
        refresh: rebuild the candidates every so many calls, and whenever the data change.
        enumerate: mark the matching for enumeration. Turn it off for `Trace_ELBO`.

    After a call, `self.matchings` is the `CandidateMatchings` distribution that was used.
    """

    def __init__(
        self,
        model: Model,
        guide: Callable[[Model], Callable[[Data], Any]] | None = None,
        *,
        candidates: Any = "adjacent",
        refresh: int = 10,
        enumerate: bool = True,
    ) -> None:
        require_counts(refresh=refresh)
        self._infer = {"enumerate": "parallel"} if enumerate else {}
        self._model = model
        self._rule = CandidateRule(candidates)
        self._refresh = refresh
        self.guide = guide(self._rest) if guide else AutoDelta(self._rest, init_loc_fn=init_to_mean)
        self.matchings: CandidateMatchings | None = None
        self._data: Data | None = None
        self._calls = 0

    def _rest(self, data: Data) -> None:
        with Capture():
            self._model(data)

    def __call__(self, data: Data) -> Tensor:
        trace = poutine.trace(self.guide).get_trace(data)
        # The responsibilities are optimal for these values, so no gradient needs to pass through them.
        with torch.no_grad(), poutine.block(), pyro.validation_enabled(False):
            with poutine.replay(trace=trace), Capture() as capture:
                self._model(data)
            name, scores = capture.call(data)
            if len(scores.fn.batch_shape) > 1:
                raise ValueError("SparseGuide takes one particle at a time. Leave vectorize_particles off.")
            scores = scores.with_averaged_background()
            if self.matchings is None or data is not self._data or self._calls % self._refresh == 0:
                table = self._rule.build(scores, data)
            else:
                table = self.matchings.candidates
            self.matchings = CandidateMatchings(data, table, candidate_log_probs(scores, table))
        self._data = data
        self._calls += 1
        with groups_plate(data.rows):
            return pyro.sample(matching_site(name), self.matchings, infer=dict(self._infer))
