"""The `shuffled` primitive, and the handler that reads its distribution."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyro
from pyro.distributions import Independent
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.outputs import over_rows
from pyro_shuffle.distributions.phantoms import PhantomOutputs
from pyro_shuffle.distributions.scores import LogWeight, PairScores
from pyro_shuffle.matching.prior import MatchingPrior
from pyro_shuffle.matching.sites import ShuffledOutputs
from pyro_shuffle.models import mismatch
from pyro_shuffle.models.priors import check_priors
from pyro_shuffle.ops.groups import invert

PLATE = "groups"


def matching_site(name: str) -> str:
    return f"{name}_matching"


def shuffled(
    name: str,
    fn: Distribution,
    data: Data,
    *,
    latent: bool = False,
    carry: Sequence[Tensor] = (),
    priors: Mapping[str, Any] | None = None,
    log_weight: LogWeight | None = None,
) -> Any:
    """Observe the outputs of `data`, each drawn from `fn` at an unknown input of its group.

    This makes two sites in a plate called `groups`, each with one log probability for each group:
    `{name}_matching`, an (N,) vector that gives each input's output and by default is uniform within groups, and
    `{name}`, the outputs. When `data` has no outputs they are sampled.

    For a linked table, or tables that overlap in part, it also samples `mismatch_rate`, the share of the pairs that are
    false. With match scores, `mismatch_coef` holds their effects on the log odds of a wrong link. Where the groups
    differ, `mismatch_locality` is the share of false pairs whose outputs resemble their own group's.

    Args:
        name: the observed site's name.
        fn: the distribution of each input row's output, of shape (N,) or (N, q). Compute it row by row from
            `data.x` and `data.extras`, since `fit` and `predict` call the model on other rows.
        data: the argument that the model was called with.
        latent: shuffle a latent layer in place of the outputs. `fn`, whose first dimension is the rows, is then the
            distribution of a site `name`, in input order. Its value is returned in output order. Go on row by row, and
            end with `pyro.sample("y", ..., obs=data.y)`.
        carry: with `latent`, tensors with a row for each input, to be put in output order too.
        priors: replacements for the priors of those sites, such as `{"mismatch_rate": 0.05}` for a known rate.
        log_weight: a prior on which pairs are likely. It is a function that takes a tensor (..., N) of row numbers of
            `y`, and gives the log weight of pairing each with the input at its place in the last dimension. A
            matching's prior is then proportional to the product of its pairs' weights. `fit` needs them to be finite,
            and not to depend on any site.

    Returns:
        The outputs, in their own order; None at prediction. With `latent`, that value; and with `carry`, a tuple of it
        and those tensors.

    Example:
        >>> def model(data):
        ...     coef = pyro.sample("coef", dist.Normal(0.0, 5.0).expand([2]).to_event(1))
        ...     ps.shuffled("y", dist.Normal(data.x @ coef, 0.5), data)
        >>> ps.fit(model, data, ps.EM("exact"), seed=0).summary()
    """
    if not isinstance(data, Data):
        raise TypeError(f"shuffled takes the model's ps.Data as its third argument, not {type(data).__name__}.")
    if carry and not (latent and all(part.shape[:1] == (len(data),) for part in carry)):
        raise ValueError("carry takes a list of tensors with a row for each input, and needs latent=True.")
    _check_log_weight(log_weight, data.rows)
    if latent:
        if data.rows.mismatch is not None or data.rows.real is not None or priors:
            raise ValueError(
                "With latent=True every output must have a partner, so there are no wrong links or spare outputs, and "
                "no priors for them. Use ps.NCFR for such data, or shuffle the outputs themselves."
            )
        if fn.batch_shape[:1] != (len(data),):
            raise ValueError(
                f"The distribution of {name!r} has batch shape {tuple(fn.batch_shape)}. Give it one value for each "
                f"input row: a first dimension of {len(data)}, computed from data.x and data.extras."
            )
        values = _shuffled_latent(name, fn, data, carry, log_weight)
        return values if carry else values[0]
    if not isinstance(fn, PhantomOutputs):  # else the model has dealt with false pairs itself
        fn = mismatch.mismatched(over_rows(fn, data.rows), data, check_priors(priors, mismatch.DEFAULTS))
    return _shuffled(name, PairScores(fn, data.rows, log_weight, name=name), data)


def _check_log_weight(log_weight: Any, rows: Rows) -> None:
    if log_weight is None:
        return
    if not callable(log_weight):
        raise TypeError(
            f"log_weight must be a function of the outputs' row numbers, not {type(log_weight).__name__}. For example, "
            "lambda outputs: -(data.extras['day'] - output_day[outputs]).abs()."
        )
    if rows.candidates is not None:
        raise ValueError(
            "The linker's odds are already the prior on these pairs, so log_weight would be ignored. Add the weights "
            "to the pairs' log odds instead."
        )
    if rows.is_linked:
        raise ValueError(
            "A linked table has one candidate for each output, so log_weight would change nothing. To say which links "
            "are likelier to be wrong, pass Data.from_linked(scores=...)."
        )


def groups_plate(rows: Rows) -> pyro.plate:
    """It leaves no site of its own in a trace, so a model may have another plate of that name."""
    with pyro.poutine.block():
        return pyro.plate(PLATE, rows.groups.count, dim=-1, device=rows.x.device)


def observed_outputs(rows: Rows) -> Tensor | None:
    """The value of the observed site, or None if the outputs are to be simulated."""
    return None if rows.outputs is None else rows.cast(rows.outputs.values)


@effectful(type="shuffled")
def _shuffled(name: str, scores: PairScores, data: Data) -> Tensor:
    with groups_plate(data.rows):
        matching = pyro.sample(matching_site(name), MatchingPrior(scores))
        return pyro.sample(name, ShuffledOutputs(scores, matching), obs=observed_outputs(data.rows))


class LatentRows(Independent):
    """The distribution of a shuffled latent layer, with one log probability for each input row."""


def sample_rows(name: str, fn: Distribution) -> Tensor:
    return pyro.sample(name, LatentRows(fn, len(fn.batch_shape) - 1))


@effectful(type="shuffled_latent")
def _shuffled_latent(
    name: str, fn: Distribution, data: Data, carry: Sequence[Tensor], log_weight: LogWeight | None
) -> tuple[Tensor, ...]:
    with groups_plate(data.rows):
        matching = pyro.sample(matching_site(name), MatchingPrior(PairScores(fn, data.rows, log_weight)))
    holders = invert(matching.long())
    return tuple(part[holders] for part in (sample_rows(name, fn), *carry))


class Capture(Messenger):
    """Records the arguments of a model's call to `shuffled`, in place of making its sites."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[str, PairScores, Data]] = []

    def _pyro_shuffled(self, msg: dict[str, Any]) -> None:
        self._calls.append(msg["args"])
        msg.update(done=True, stop=True)

    def call(self, data: Data) -> tuple[str, PairScores]:
        """The name and the pairs' scores of the one call, which must have been given `data`."""
        if len(self._calls) != 1:
            raise ValueError(
                f"The model calls ps.shuffled {len(self._calls)} times, but must call it once. For several "
                "outputs, give y several columns and pass one distribution over them."
            )
        name, scores, given = self._calls[0]
        if given is not data:
            raise ValueError("The model passes other data to ps.shuffled. Pass on its own argument, model(data).")
        return name, scores
