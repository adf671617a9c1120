"""The `shuffled` primitive, and the handler that reads its distribution."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyro
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.grouped import UniformMatchings
from pyro_shuffle.distributions.outputs import ShuffledOutputs, over_rows
from pyro_shuffle.distributions.phantoms import Haunted
from pyro_shuffle.models import mismatch
from pyro_shuffle.models.priors import check_priors

PLATE = "groups"


def matching_site(name: str) -> str:
    return f"{name}_matching"


def shuffled(name: str, fn: Distribution, data: Data, *, priors: Mapping[str, Any] | None = None) -> Tensor | None:
    """Observe the outputs of `data`, each drawn from `fn` at an unknown input of its group.

    This makes two sites in a plate called `groups`, each with one log probability for each group:
    `{name}_matching`, an (N,) vector that gives each input's output and is uniform within groups, and
    `{name}`, the outputs. When `data` has no outputs they are sampled.

    For a linked table, or tables that overlap in part, it also samples `mismatch_rate`, the share of the pairs that are
    false. With match scores, `mismatch_coef` holds their effects on the log odds of a wrong link. Where the groups
    differ, `mismatch_locality` is the share of false pairs whose outputs resemble their own group's.

    Args:
        name: the observed site's name.
        fn: the distribution of each input row's output, of shape (N,) or (N, q). Compute it row by row from
            `data.x` and `data.extras`, since `fit` and `predict` call the model on other rows.
        data: the argument that the model was called with.
        priors: replacements for the priors of those sites, such as `{"mismatch_rate": 0.05}` for a known rate.

    Returns:
        The outputs, in their own order; None at prediction.
    """
    if not isinstance(data, Data):
        raise TypeError(f"shuffled takes the model's ps.Data as its third argument, not {type(data).__name__}.")
    if not isinstance(fn, Haunted):  # else the model has dealt with false pairs itself
        fn = mismatch.mismatched(over_rows(fn, data), data, check_priors(priors, mismatch.DEFAULTS))
    return _shuffled(name, fn, data)


@effectful(type="shuffled")
def _shuffled(name: str, fn: Distribution, data: Data) -> Tensor:
    observed = None if data._outputs is None else data._cast(data._outputs.values)
    with pyro.plate(PLATE, data.num_groups, dim=-1, device=data._x.device):
        matching = pyro.sample(matching_site(name), UniformMatchings(data))
        return pyro.sample(name, ShuffledOutputs(fn, matching, data), obs=observed)


class Capture(Messenger):
    """Records the arguments of a model's call to `shuffled`, in place of making its sites."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[str, Distribution, Data]] = []

    def _pyro_shuffled(self, msg: dict[str, Any]) -> None:
        self._calls.append(msg["args"])
        msg.update(done=True, stop=True)

    def call(self, data: Data) -> tuple[str, Distribution]:
        """The name and the distribution of the one call, which must have been given `data`."""
        if len(self._calls) != 1:
            raise ValueError(
                f"The model calls ps.shuffled {len(self._calls)} times, but must call it once. For several "
                "outputs, give y several columns and pass one distribution over them."
            )
        name, fn, given = self._calls[0]
        if given is not data:
            raise ValueError("The model passes other data to ps.shuffled. Pass on its own argument, model(data).")
        return name, fn
