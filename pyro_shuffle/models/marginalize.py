"""Sum a model's matchings out."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import pyro
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.matching import limits
from pyro_shuffle.matching.sites import SummedOutputs
from pyro_shuffle.models.latent import by_input
from pyro_shuffle.models.primitive import groups_plate, observed_outputs


def marginalize(model: Callable[..., Any]) -> Callable[..., Any]:
    """The same model with its matchings summed out exactly, for Pyro's own NUTS, SVI and autoguides.

    The matching's site goes, and the observed site's log probability is each group's marginal likelihood. The
    cost grows as K 2^K with the group size K, which can be 20 at most. Groups can be larger if their outputs have very
    few distinct values, and of any size with two; the sum then has no second derivative. A shuffled latent layer stays
    in input order, and the sum is taken where the model observes `data.y`.

    Args:
        model: a program `model(data)` that calls `ps.shuffled`.

    Returns:
        A program that takes the same data, and has no matching to infer.

    Example:
        >>> kernel = pyro.infer.NUTS(ps.marginalize(ps.ShuffledRegression()))
    """

    @wraps(model, updated=())
    def marginalized(*args: Any, **kwargs: Any) -> Any:
        data = [value for value in (*args, *kwargs.values()) if isinstance(value, Data)]
        with _Marginalize(has_data=len(data) == 1):
            if len(data) != 1:
                return model(*args, **kwargs)
            return by_input(lambda _: model(*args, **kwargs))(data[0])

    return marginalized


class _Marginalize(Messenger):
    def __init__(self, has_data: bool) -> None:
        super().__init__()
        self._has_data = has_data  # if so, `by_input` has moved a latent layer's shuffle to the outputs

    def _pyro_shuffled(self, msg: dict[str, Any]) -> None:
        msg["fn"] = _summed

    def _pyro_shuffled_latent(self, msg: dict[str, Any]) -> None:
        if self._has_data:
            return
        raise ValueError(
            f"The model shuffles the latent site {msg['args'][0]!r}, whose matching can be summed out only if the "
            "model takes one ps.Data as an argument. Pass it the data."
        )


def _summed(name: str, scores: PairScores, data: Data) -> Tensor:
    scores.refuse_candidates()
    advice = "Use ps.fit, or ps.kernels.PyroKernel with pyro.infer.MCMC, which take any size."
    if not limits.can_sum_ties(scores.groups):
        limits.require_exact(data.rows, "marginalize", advice)
    with groups_plate(data.rows):
        return pyro.sample(name, SummedOutputs(scores), obs=observed_outputs(data.rows))
