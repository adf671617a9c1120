"""A shuffled latent layer, and the same model with its shuffle moved to the outputs, which is how `fit` sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.scores import LogWeight
from pyro_shuffle.models.primitive import sample_rows, shuffled


def by_input(model: Callable[[Data], Any]) -> Callable[[Data], Any]:
    """The same joint distribution, with every row left in input order until the site that observes `data.y`.

    Rows are computed independently, so it does not matter at which layer they are shuffled.
    """

    def moved(data: Data) -> Any:
        with _Deferred(data) as deferred:
            value = model(data)
        if deferred.latent is None:
            return value
        if deferred.observed is None:
            raise ValueError(
                f"The model shuffles {deferred.latent!r} but never observes the outputs. End it with "
                "pyro.sample('y', ..., obs=data.y), passing data.y itself."
            )
        name, fn = deferred.observed
        return shuffled(name, fn, data, log_weight=deferred.log_weight)

    return moved


def _unshuffled(
    name: str, fn: Distribution, data: Data, carry: Sequence[Tensor], log_weight: LogWeight | None
) -> tuple[Tensor, ...]:
    return (sample_rows(name, fn), *carry)


class _Deferred(Messenger):
    def __init__(self, data: Data) -> None:
        super().__init__()
        self._data = data
        self.latent: str | None = None
        self.log_weight: LogWeight | None = None
        self.observed: tuple[str, Distribution] | None = None

    def _pyro_shuffled_latent(self, msg: dict[str, Any]) -> None:
        if msg["fn"] is _unshuffled:  # an inner `by_input`, such as that of `marginalize`, has moved it
            return
        name, _, data, _, log_weight = msg["args"]
        if self.latent is not None or data is not self._data:
            raise ValueError("Call ps.shuffled once, on the model's own data. Put all that is shuffled in one site.")
        self.latent = name
        self.log_weight = log_weight
        msg["fn"] = _unshuffled

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        fn = msg["fn"]
        y = self._data.y
        if self.latent is None or y is None or msg["value"] is not y:
            return
        if self.observed is not None or msg["mask"] is not None or msg["scale"] != 1:
            raise ValueError("Observe data.y once, with no scale or mask. To leave an output out, make it NaN.")
        while isinstance(fn, torch.distributions.Independent) and len(fn.event_shape) >= y.dim():
            fn = dist.Independent(fn.base_dist, fn.reinterpreted_batch_ndims - 1)
            fn = fn if fn.reinterpreted_batch_ndims else fn.base_dist
        self.observed = msg["name"], fn
        msg.update(done=True, stop=True)
