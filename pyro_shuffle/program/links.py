"""What a model says of a linker's candidate pairs, and the model once its links are given."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_shuffle.data.rows import Outputs, Rows
from pyro_shuffle.matching.links import Calibration, Offer, as_ratios, graph_of
from pyro_shuffle.models.mismatch import POWER, RATE, SHIFT
from pyro_shuffle.ops.exchange import host_seed
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.program.target import Target

CALIBRATION_SITES = (SHIFT, POWER, RATE)
"""In the order of a `Calibration`."""

_AT_ONCE = 65_536  # pairs
_BETWEEN_DRAWS = 5  # moves


def log_ratios(target: Target, point: Tensor, pairs: np.ndarray) -> Tensor:
    """log f(y | x) - log g(y) for the candidates with those numbers."""
    candidates = target.rows.candidates
    assert candidates is not None
    sides = [torch.as_tensor(side[pairs], device=point.device) for side in (candidates.inputs, candidates.outputs)]
    parts = [point.new_zeros(0)]
    for start in range(0, len(pairs), _AT_ONCE):
        inputs, outputs = (side[start : start + _AT_ONCE] for side in sides)
        scores = target.run_rows(point, inputs).pairs
        parts.append(scores.if_true(outputs) - scores.background(outputs))
    return torch.cat(parts)


def drawn_links(target: Target, point: Tensor, matching: Tensor, count: int, generator: Generator) -> Tensor:
    """(count, N): the `matching` that was drawn with `point`, and then more that go with it."""
    candidates = target.rows.candidates
    assert candidates is not None
    values = target.sample()[0].run(point).values
    calibration = Calibration(*(float(values[name]) for name in CALIBRATION_SITES))
    ratios = as_ratios(log_ratios(target, point, np.arange(len(candidates))).double().cpu().numpy())
    random = np.random.default_rng(host_seed(generator))
    drawn = [matching.cpu().numpy()]
    links = candidates.links(drawn[0])
    while len(drawn) < count:
        for _ in range(_BETWEEN_DRAWS):
            offer = Offer(graph_of(candidates), links, calibration, random)
            links = offer.pairs[offer.move(calibration, ratios[offer.pairs], random)]
        drawn.append(candidates.matching(links))
    return torch.as_tensor(np.stack(drawn), device=matching.device)


class GivenLinks:
    """The model on paired rows, with no site for the links. An input that has no link has a missing output.

    The filler inputs are left out, unless the model has latent values for them. `first` is the pairing from which
    chains start.
    """

    def __init__(self, target: Target, rows: Rows, first: Tensor) -> None:
        assert rows.y is not None and rows.outputs is not None and rows.outputs.observed is not None
        self._rows = rows
        self._count = len(rows) if target.has_row_sites else rows.num_inputs
        inputs = torch.arange(self._count, device=first.device)
        own = self.tables(first) - self._count
        # The rows' own outputs are those of the first pairing. All the others follow them.
        values, observed = (torch.cat([part[own], part]) for part in (rows.outputs.values, rows.outputs.observed))
        paired = replace(
            rows.take(inputs),
            y=rows.y[own],
            outputs=Outputs(values, observed, None, rows.outputs.partial),
            groups=Groups.build(inputs, inputs, inputs),
            real=None,
            mismatch=None,
        )
        self.target = Target.unchecked(target.program, paired, target.per_row, target.over_rows)

    def tables(self, pairings: Tensor) -> Tensor:
        """What stands for `pairings` (..., N), which may also be matchings, in the states of `target`."""
        rows = self._rows
        tables = pairings[..., : self._count].clamp(max=rows.num_outputs)  # the first filler output is a missing one
        tables[..., rows.num_inputs :] = rows.num_outputs
        return tables.add_(self._count)


class GivenMatching:
    """The same for a model that also describes the records with no link, such as their missing cells. All rows stay."""

    def __init__(self, target: Target, rows: Rows, first: Tensor) -> None:
        paired = replace(rows.paired_by(first), mismatch=None)
        self.target = Target.unchecked(target.program, paired, target.per_row, target.over_rows)

    def tables(self, matchings: Tensor) -> Tensor:
        return matchings
