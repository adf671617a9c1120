"""How often a factor model's pairs are false, and whom their outputs would suit."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Generator, Tensor
from torch.linalg import vecdot
from torch.nn.functional import logsigmoid

from pyro_shuffle.models import mismatch
from pyro_shuffle.ncfr.pair_densities import draw_among, pair_vectors
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ncfr.row_densities import row_log_densities
from pyro_shuffle.ncfr.row_likelihood import used_slots, with_factors
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.noise import accepted, normal, uniform
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.points import concatenated, over_points
from pyro_shuffle.program.target import Run, Target

_STEPS = 3  # for each number, in a sweep
_LARGEST_STEP = 3.0  # a step's standard deviation is log-uniform, from this down to this over √N
PHANTOMS = 6  # weighted draws that sum out each output's phantom
_AIMED = 0.7  # the share of those draws that are aimed
_TEMPER = 0.6  # the power of the density that aims them


def _logits(run: Run) -> Tensor:
    return run.fns["phantom"].logits.double()  # type: ignore[attr-defined]


class Links:
    """The sites that set the chance of a false pair, under any priors. `compiled` gives their density and logits."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.compiled = Compiled(self._density, (0,))
        self.sites = [name for name, site in target.sites.items() if name in mismatch.SITES and site.discrete is None]
        self._places = target.indices(self.sites).tolist()

    def _density(self, point: Tensor) -> tuple[Tensor, Tensor]:
        run = self._target.run(point)
        terms = [run.terms[name].sum(dtype=torch.float64) for name in (*self.sites, "phantom")]
        return torch.stack(terms).sum() + run.log_jacobian, _logits(run)

    def draw(self, points: Tensor, generator: Generator) -> None:
        """Random-walk Metropolis steps of all sizes, given which pairs are false. They write to `points`."""
        current, _ = self.compiled(points)
        finest = len(self._target.rows) ** -0.5
        for _ in range(_STEPS):
            for place in self._places:
                old = points[:, place].clone()
                points[:, place] += _LARGEST_STEP * normal(old, generator) * finest ** uniform(old, generator)
                proposed, _ = self.compiled(points)
                # The proposal is symmetric, so the acceptance ratio is density(new) / density(old).
                accept = accepted(proposed - current, generator)
                points[:, place] = torch.where(accept, points[:, place], old)
                current = torch.where(accept, proposed, current)


def with_false_pairs(model: Reader, points: Tensor, log_true: Tensor, table: Tensor, generator: Generator) -> Tensor:
    """`log((1 − ρ) f + ρ g)` for the pairs in `table`, from `log_true` (E, M, N), their log f at each of `points`."""
    target = model.target
    blank = target.first_point(0.0)

    def logits_at(point: Tensor) -> dict[str, Tensor]:
        return {"logits": _logits(target.run(blank.index_copy(0, target.shared_indices, point)))}

    logits = concatenated(over_points(logits_at, points, len(blank)))["logits"][:, None]
    log_g = _log_false(model, points, generator)[:, table]
    return (logsigmoid(-logits) + log_true).logaddexp(logsigmoid(logits) + log_g)


def _log_false(model: Reader, points: Tensor, generator: Generator) -> Tensor:
    """(E, N): each output's log g, the mean of its density over the inputs, by importance sampling.

    Phantoms are drawn uniformly, or as a draw of the output's factors favours them, and weighted to make up for that.
    """
    count = model.num_inputs
    outputs = model.target.rows.y
    assert outputs is not None
    y = model.y_or_nan
    params = used_slots(model.points.read_shared(points))
    phantom = invert(model.target.rows.groups.any_matching)
    terms = []
    for _ in range(PHANTOMS):
        drawn = with_factors(params, model.x[phantom], y, model.sparse, generator)
        output_vectors, input_vectors = pair_vectors(drawn, model.x[:count], model.y, model.missing)
        log_total, aimed = draw_among(output_vectors * _TEMPER, input_vectors, generator)
        aim_coin, input_coin = uniform(log_total, generator, 2, *log_total.shape)
        phantom = torch.where(aim_coin < _AIMED, aimed, (input_coin * count).long())
        at_phantom = vecdot(output_vectors, input_vectors.take_along_dim(phantom[..., None], 1))
        aimed_over_uniform = (_TEMPER * at_phantom - log_total).exp() * count
        log_f = row_log_densities(model, points, model.x[phantom], outputs, generator)
        terms.append(log_f - (1 - _AIMED + _AIMED * aimed_over_uniform).log())
    return torch.stack(terms).logsumexp(0) - math.log(PHANTOMS)


def owner_log_ratios(model: Reader, point: Tensor, inputs: Tensor, table: Tensor, generator: Generator) -> Tensor:
    """In a linked table: `log(f / g)` for output `table[j, k]`, at input `inputs[k]` against at a phantom.

    Each output keeps the factors that it has at `point`.
    """
    outputs, places = table.unique(return_inverse=True)
    params = model.points.read(point[None])
    params = replace(params, factors=params.factors[..., outputs])
    missing = None if model.missing is None else model.missing[:, outputs]
    output_vectors, input_vectors = pair_vectors(params, model.x, model.y[:, outputs], missing)
    (log_total,), _ = draw_among(output_vectors, input_vectors, generator)
    log_g = log_total - math.log(model.num_rows)
    log_f = torch.stack([vecdot(output_vectors[0, row], input_vectors[0, inputs]) for row in places])
    return log_f - log_g[places]
