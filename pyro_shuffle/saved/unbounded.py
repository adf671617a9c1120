"""The migration for fits whose draws lie beyond a bound of their model, which release 0.1.0 did not enforce.

Those are the bounds of `distributions/bounds.py`. Such a fit opens with the model that it really sampled.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pyro.poutine.messenger import Messenger

from pyro_shuffle.distributions.bounds import has_unenforced_bounds
from pyro_shuffle.errors import Finding

BEYOND_BOUNDS = Finding(
    "misfit",
    "Some draws lie beyond a bound of one of the model's distributions, which the release that made this fit ignored. "
    "They are not the model's posterior. Fit it again.",
)


class HideBounds(Messenger):
    """Each density's formula goes on beyond those bounds.

    A masked distribution is taken at its word, even if nothing is masked.
    """

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        if hasattr(msg["fn"], "mask") and has_unenforced_bounds(msg["fn"], msg["is_observed"]):
            msg["fn"] = msg["fn"].mask(True)

    def _pyro_shuffled(self, msg: dict[str, Any]) -> None:
        name, scores, data = msg["args"]
        if has_unenforced_bounds(scores.fn):
            msg["args"] = (name, replace(scores, fn=scores.fn.mask(True)), data)
