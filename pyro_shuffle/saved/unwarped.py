"""The migration for a user's own program around a built-in network, from before networks warped their inputs."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from pyro.poutine.messenger import Messenger

from pyro_shuffle.compat import is_deterministic

_NO_WARP = [[1.0], [0.0], [0.0], [0.0], [1.0]]


def may_predate_warps(sites: Collection[str]) -> bool:
    """Whether a saved posterior with those `sites` has a network's weights, and no warp."""
    return any(name.endswith("weight_1") for name in sites) and not any(name.endswith("warp") for name in sites)


class SkipWarps(Messenger):
    """Networks take their inputs as they are."""

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        if msg["name"].endswith("warp") and is_deterministic(msg):
            msg["value"] = msg["value"].new_tensor(_NO_WARP).expand_as(msg["value"])
            msg["stop"] = True
