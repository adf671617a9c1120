"""The subset recursion in log space and plain torch: any device, differentiable, no host syncs.

Layer n holds the sets of n columns. An edge joins a set to a parent that lacks one of its columns, and
stands for giving that column to row n - 1. Sums are gathers, never atomic scatters, so results repeat.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_MAX_EDGES = 2**25  # over the groups of one chunk; each edge keeps one float64


class _Layer(NamedTuple):
    parent: Tensor  # (sets, n): each edge's position in the layer below
    column: Tensor  # (sets, n)
    by_parent: Tensor  # (parents, K - n + 1): edge numbers
    by_column: Tensor  # (K, edges / K): edge numbers


@functools.cache
def _host_layers(size: int) -> list[list[np.ndarray]]:
    layers = []
    position = np.zeros(2**size, dtype=np.int32)
    for n in range(1, size + 1):
        column = np.fromiter(itertools.combinations(range(size), n), dtype=np.dtype((np.uint8, (n,))))
        bits = 1 << column.astype(np.int64)
        sets = bits.sum(1)
        position[sets] = np.arange(len(sets))
        parent = position[sets[:, None] - bits]
        by_parent = parent.argsort(axis=None, kind="stable").reshape(-1, size - n + 1)
        by_column = column.argsort(axis=None, kind="stable").reshape(size, -1)
        layers.append([table.astype(np.int32) for table in (parent, column, by_parent, by_column)])
    return layers


@functools.cache
def _layers(size: int, device: torch.device) -> list[_Layer]:
    with torch.inference_mode(False):
        return [_Layer(*(torch.from_numpy(t).to(device) for t in layer)) for layer in _host_layers(size)]


def _take(values: Tensor, index: Tensor) -> Tensor:
    return values.index_select(0, index.flatten()).unflatten(0, index.shape)


def _chunk(logits: Tensor) -> int:
    size = logits.shape[-1]
    return max(1, _MAX_EDGES // (size << (size - 1)))


def _forward(logits: Tensor, layers: list[_Layer]) -> tuple[Tensor, list[Tensor]]:
    """The log permanent (G,), and for each layer the probability (sets, n, G) of an edge given its set."""
    table = logits.new_zeros(1, len(logits))
    choices = []
    for row, layer in zip(logits.permute(1, 2, 0).contiguous(), layers, strict=True):
        terms = _take(table, layer.parent) + _take(row, layer.column)
        top = terms.detach().amax(1)
        unreachable = top == -math.inf
        weights = (terms - top.masked_fill(unreachable, 0.0)[:, None]).exp()
        total = weights.sum(1).masked_fill(unreachable, 1.0)
        table = top + total.log()
        choices.append(weights / total[:, None])
    return table[0], choices


def _solve(logits: Tensor, layers: list[_Layer]) -> tuple[Tensor, Tensor]:
    log_z, choices = _forward(logits, layers)
    mass = torch.ones_like(log_z)[None]
    rows = []
    for layer in reversed(layers):
        flow = (mass[:, None] * choices.pop()).flatten(0, 1)
        rows.append(_take(flow, layer.by_column).sum(1))
        mass = _take(flow, layer.by_parent).sum(1)
    return log_z, torch.stack(rows[::-1]).permute(2, 0, 1)


def log_permanent_and_marginals(logits: Tensor) -> tuple[Tensor, Tensor]:
    """(G, K, K) to (G,) and (G, K, K)."""
    layers = _layers(logits.shape[-1], logits.device)
    log_z, marginals = zip(*(_solve(part, layers) for part in logits.split(_chunk(logits))), strict=True)
    return torch.cat(log_z), torch.cat(marginals).contiguous()


def hessian_product(logits: Tensor, direction: Tensor) -> Tensor:
    """The derivative of the marginals along ``direction``. All three are (G, K, K)."""
    # This may run under a torch.func transform, whose tensors must not be cached.
    layers = _layers.__wrapped__(logits.shape[-1], logits.device)
    chunks = zip(logits.split(_chunk(logits)), direction.split(_chunk(logits)), strict=True)
    return torch.cat([torch.func.vjp(lambda x: _solve(x, layers)[1], part)[1](along)[0] for part, along in chunks])


def _walk_back(logits: Tensor, uniforms: Tensor) -> Tensor:
    size = logits.shape[-1]
    device = logits.device
    layers = _layers(size, device)
    log_z, choices = _forward(logits, layers)
    group = torch.arange(len(logits), device=device)
    subset = torch.zeros(uniforms.shape[:-1], dtype=torch.long, device=device)
    columns = []
    for row in reversed(range(size)):
        cumulative = choices.pop()[subset, :, group].cumsum(-1)
        edge = (cumulative[..., :-1] <= uniforms[..., row, None] * cumulative[..., -1:]).sum(-1)
        columns.append(layers[row].column[subset, edge])
        subset = layers[row].parent[subset, edge].long()
    draws = torch.stack(columns[::-1], -1).long()
    return torch.where(log_z.isfinite()[:, None], draws, torch.arange(size, device=device))


def sample_matchings(logits: Tensor, uniforms: Tensor) -> Tensor:
    """(G, K, K) and uniforms (S, G, K) to matchings (S, G, K)."""
    return torch.cat(list(map(_walk_back, logits.split(_chunk(logits)), uniforms.split(_chunk(logits), 1))), 1)
