"""Sum a model's matchings out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.grouped import UniformMatchings
from pyro_shuffle.distributions.outputs import ShuffledOutputs, pair_log_prob
from pyro_shuffle.models.primitive import PLATE
from pyro_shuffle.ops.permanent import MAX_EXACT, log_permanent


def marginalize(model: Callable[..., Any]) -> Callable[..., Any]:
    """The same model with its matchings summed out exactly, for Pyro's own NUTS, SVI and autoguides.

    The matching's site goes, and the observed site's log probability is each group's marginal likelihood. The
    cost grows as K 2^K with the group size K, which can be 20 at most.
    """
    return _Marginalize()(model)


class _Marginalize(Messenger):
    def _pyro_shuffled(self, msg: dict[str, Any]) -> None:
        msg["fn"] = _summed


def _summed(name: str, fn: Distribution, data: Data) -> Tensor:
    if data._groups.largest > MAX_EXACT:
        raise ValueError(
            f"marginalize sums over groups of up to {MAX_EXACT} rows, and the largest has {data._groups.largest}. "
            "Use ps.fit, or ps.kernels.PyroKernel with pyro.infer.MCMC, which take any size."
        )
    observed = None if data._outputs is None else data._cast(data._outputs.values)
    with pyro.plate(PLATE, data.num_groups, dim=-1, device=data._x.device):
        return pyro.sample(name, SummedOutputs(fn, data), obs=observed)


class SummedOutputs(ShuffledOutputs):
    """The outputs under a uniform matching that is not seen."""

    def __init__(self, fn: Distribution, data: Data) -> None:
        super().__init__(fn, data._groups.inputs, data)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        lead = (*sample_shape, *self.batch_shape[:-1])
        return ShuffledOutputs(self.fn, UniformMatchings(self._data).sample(lead), self._data).sample()

    def log_prob(self, value: Tensor) -> Tensor:
        groups, event_dim = self._groups, len(self.event_shape)
        lead = max(len(self.batch_shape), value.dim() - event_dim) - 1
        table = groups.all_pairs().reshape(groups.largest, *(1,) * lead, -1)
        pairs = pair_log_prob(self.fn, self._data, table, self._reorder(value, table)).movedim(0, -2)
        blocks = groups.blocks.values()
        log_sums = torch.cat([log_permanent(block.logits(pairs)) for block in blocks], -1)
        log_sums = log_sums[..., torch.cat([block.groups for block in blocks]).argsort()]
        return self._per_group(log_sums - groups.log_orderings(log_sums.dtype))
