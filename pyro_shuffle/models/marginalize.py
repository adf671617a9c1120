"""Sum a model's matchings out."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions.grouped import UniformMatchings
from pyro_shuffle.distributions.outputs import ShuffledOutputs, pair_log_prob
from pyro_shuffle.models.latent import by_input
from pyro_shuffle.models.primitive import PLATE
from pyro_shuffle.ops.permanent import MAX_EXACT, log_permanent


def marginalize(model: Callable[..., Any]) -> Callable[..., Any]:
    """The same model with its matchings summed out exactly, for Pyro's own NUTS, SVI and autoguides.

    The matching's site goes, and the observed site's log probability is each group's marginal likelihood. The
    cost grows as K 2^K with the group size K, which can be 20 at most. A shuffled latent layer stays in input order,
    and the sum is taken where the model observes `data.y`.
    """
    summed = _Marginalize()

    @wraps(model, updated=())
    def marginalized(*args: Any, **kwargs: Any) -> Any:
        data = [value for value in (*args, *kwargs.values()) if isinstance(value, Data)]
        with summed:
            if len(data) != 1:
                return model(*args, **kwargs)
            return by_input(lambda _: model(*args, **kwargs))(data[0])

    return marginalized


class _Marginalize(Messenger):
    def _pyro_shuffled(self, msg: dict[str, Any]) -> None:
        msg["fn"] = _summed

    def _pyro_shuffled_latent(self, msg: dict[str, Any]) -> None:
        raise ValueError(
            f"The model shuffles the latent site {msg['args'][0]!r}, whose matching can be summed out only if the "
            "model takes one ps.Data as an argument. Pass it the data."
        )


def _summed(name: str, fn: Distribution, data: Data) -> Tensor:
    if data.rows.groups.largest > MAX_EXACT:
        raise ValueError(
            f"marginalize sums over groups of up to {MAX_EXACT} rows, and the largest has {data.rows.groups.largest}. "
            "Use ps.fit, or ps.kernels.PyroKernel with pyro.infer.MCMC, which take any size."
        )
    observed = None if data.rows.outputs is None else data.rows.cast(data.rows.outputs.values)
    with pyro.plate(PLATE, data.rows.groups.count, dim=-1, device=data.rows.x.device):
        return pyro.sample(name, SummedOutputs(fn, data.rows), obs=observed)


class SummedOutputs(ShuffledOutputs):
    """The outputs under a uniform matching that is not seen."""

    def __init__(self, fn: Distribution, rows: Rows) -> None:
        super().__init__(fn, rows.groups.inputs, rows)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        lead = (*sample_shape, *self.batch_shape[:-1])
        return ShuffledOutputs(self.fn, UniformMatchings(self._rows).sample(lead), self._rows).sample()

    def log_prob(self, value: Tensor) -> Tensor:
        groups, event_dim = self._groups, len(self.event_shape)
        lead = max(len(self.batch_shape), value.dim() - event_dim) - 1
        table = groups.all_pairs().reshape(groups.largest, *(1,) * lead, -1)
        pairs = pair_log_prob(self.fn, self._rows, table, self._reorder(value, table)).movedim(0, -2)
        blocks = groups.blocks.values()
        log_sums = torch.cat([log_permanent(block.logits(pairs)) for block in blocks], -1)
        log_sums = log_sums[..., torch.cat([block.groups for block in blocks]).argsort()]
        return self._per_group(log_sums - groups.log_orderings(log_sums.dtype))
