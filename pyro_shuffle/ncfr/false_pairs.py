"""How often a factor model's pairs are false, and whom their outputs would suit."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Generator, Tensor
from torch.nn.functional import logsigmoid

from pyro_shuffle.models import mismatch
from pyro_shuffle.ncfr.moves.rematch import draw_among, pair_vectors
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.row_likelihood import rows_log_likelihood, used_slots, with_factors
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.noise import normal, uniform
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.target import Run, Target

_STEPS = 3
PHANTOMS = 6  # weighted draws that sum out each output's phantom
_AIMED, _TEMPER = 0.7, 0.6  # the share of those draws that are aimed, and the power of the density that aims them


def _logits(run: Run) -> Tensor:
    return run.fns["phantom"].logits.double()  # type: ignore[attr-defined]


class Links:
    """The sites that set the chance of a false pair, under any priors. `compiled` gives their density and logits."""

    def __init__(self, target: Target) -> None:
        self._target, self.compiled = target, Compiled(self._density, (0,))
        self.sites = [name for name, site in target.sites.items() if name in mismatch.SITES and site.discrete is None]
        self._places = target.indices(self.sites).tolist()

    def _density(self, point: Tensor) -> tuple[Tensor, Tensor]:
        run = self._target.run(point)
        terms = [run.terms[name].sum(dtype=torch.float64) for name in (*self.sites, "phantom")]
        return torch.stack(terms).sum() + run.log_jacobian, _logits(run)

    def draw(self, points: Tensor, generator: Generator) -> None:
        """Random-walk Metropolis steps of all sizes, given which pairs are false. They write to `points`."""
        current, fine = self.compiled(points)[0], len(self._target.rows) ** -0.5
        for place in self._places * _STEPS:
            old = points[:, place].clone()
            points[:, place] += 3 * normal(old, generator) * fine ** uniform(old, generator)
            proposed = self.compiled(points)[0]
            accept = uniform(current, generator).log() < proposed - current
            points[:, place], current = (
                torch.where(accept, points[:, place], old),
                torch.where(accept, proposed, current),
            )


def with_false_pairs(model: Reader, points: Tensor, own: Tensor, table: Tensor, generator: Generator) -> Tensor:
    """`own` (E, M, N), the log densities of the true pairs in `table`, mixed with those of false ones.

    Phantoms are drawn uniformly, or as a draw of the output's factors favours them, and weighted to make up for that.
    """
    groups, count, y, mixed = model.target.rows.groups, model.inputs_count, model.y_or_nan, []
    blank, places = model.target.first_point(0.0), model.target.shared_indices
    for point, true in zip(points, own, strict=True):
        logits = _logits(model.target.run(blank.index_copy(0, places, point)))
        at, phantom, terms = used_slots(model.read_shared(point[None])), invert(groups.any_matching), []
        for _ in range(PHANTOMS):
            drawn = with_factors(at, model.x[phantom], y, model.sparse, generator)
            left, right = pair_vectors(drawn, model.x[:count], model.y, model.missing)
            total, aimed = (part[0] for part in draw_among(left * _TEMPER, right, generator))
            coins = uniform(total, generator, 2, len(total))
            phantom = torch.where(coins[0] < _AIMED, aimed, (coins[1] * count).long())
            favour = (_TEMPER * torch.linalg.vecdot(left[0], right[0, phantom]) - total).exp() * count
            found = rows_log_likelihood(at, model.x[phantom], y, model.sparse, generator)[0]
            terms.append(found - (1 - _AIMED + _AIMED * favour).log())
        false = torch.stack(terms).logsumexp(0) - math.log(PHANTOMS)
        mixed.append((logsigmoid(-logits) + true).logaddexp(logsigmoid(logits) + false[table]))
    return torch.stack(mixed)


def owner_log_ratios(model: Reader, point: Tensor, inputs: Tensor, table: Tensor, generator: Generator) -> Tensor:
    """In a linked table: how much likelier output `table[j, k]` is at input `inputs[k]` than at a phantom.

    The outputs must be among `inputs`, which rise. Each keeps the factors that it has at `point`.
    """
    at = model.read(point[None])
    at = replace(at, factors=at.factors[..., inputs])
    left, right = pair_vectors(
        at, model.x, model.y[:, inputs], None if model.missing is None else model.missing[:, inputs]
    )
    at_large, places = (
        draw_among(left, right, generator)[0][0] - math.log(model.rows),
        torch.searchsorted(inputs, table),
    )
    return torch.stack([torch.linalg.vecdot(left[0, row], right[0, inputs]) for row in places]) - at_large[places]
