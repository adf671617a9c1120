"""The sites that `shuffled` adds for data whose pairs may be false."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import pyro
import pyro.distributions as dist
from pyro.poutine.runtime import effectful
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.distributions.background import WithBackground
from pyro_shuffle.distributions.categories import Categorical, OverCategories
from pyro_shuffle.distributions.mismatch import Mismatched
from pyro_shuffle.models.priors import Coordinates, Sites
from pyro_shuffle.ops.batches import spread_rows
from pyro_shuffle.ops.buffet import LOGISTIC_NORMAL

RATE, COEF, LOCALITY, UNMATCHED = "mismatch_rate", "mismatch_coef", "mismatch_locality", "no_partner_rate"
SHIFT, POWER = "odds_shift", "odds_power"
SITES = RATE, COEF, LOCALITY, UNMATCHED, SHIFT, POWER
DEFAULTS = {
    RATE: "~ Beta(1, 3), if pairs may be false",
    COEF: "~ Normal(0, 2.5 / sd(scores)), if there are scores",
    LOCALITY: "~ Beta(1, 1), if their groups differ too",
    SHIFT: "~ Normal(0 to 4, 2), for a linker's pairs, whose mismatch_rate is Beta(0.3, 8 to 60)",
    POWER: "~ LogNormal(-0.2, 0.5): a link's log prior weight is odds_shift + odds_power * the linker's log odds",
}
OF_CATEGORIES = {RATE: "~ Beta(1, 3 + the number of coefficients and cutpoints, up to 20), if pairs may be false"}
_REFERENCE_ROWS = 2048
_MOST_LEAN = 20  # many coefficients are held by their priors, and gain less room


@effectful(type="mismatch_priors")
def chosen_priors(priors: Mapping[str, Any]) -> Mapping[str, Any]:
    """`priors` as they are. A handler can read those of one model here, and give them to another."""
    return priors


def mismatch_logits(data: Data, priors: Mapping[str, Any], lean: int = 0) -> Tensor | None:
    """Sample the sites, and give the log odds that each input's pair is false. None if no pair can be."""
    links = data.rows.mismatch
    _check(priors, data)
    if links is None:
        return None
    sites, one = Sites(priors, data), data.x.new_ones(())
    candidates = data.rows.candidates
    if candidates is not None:  # the kernel of the links adds the prior that these give them
        sites(SHIFT, (), dist.Normal(candidates.usual_shift * one, 2 * one))
        sites(POWER, (), dist.LogNormal(-0.2 * one, 0.5 * one))
    if is_zero(priors.get(RATE)):
        pyro.deterministic(RATE, 0 * one)
        return None
    if candidates is not None:
        # Graded odds can show their own doubt. A rate that is free to rise would take up the model's misfit instead.
        share = candidates.share_certain
        return sites(RATE, (), dist.Beta(0.3 * one, one / (share / 8 + (1 - share) / 60))).logit()
    rate = sites(RATE, (), dist.Beta(one, (3 + lean) * one))
    if data.rows.num_inputs < data.rows.groups.rows:  # some outputs are left over, whatever the rate
        forced = 1 - (data.rows.groups.rows - data.rows.num_inputs) / data.rows.num_outputs
        pyro.deterministic(UNMATCHED, 1 - forced * (1 - rate))
    if not links.scores.shape[1]:
        return rate.logit()
    reference = reference_scores(data)
    centre, scale = Moments.of(reference).like(one)
    coef = sites(
        COEF, tuple(scale.shape), dist.Normal(0.0, 2.5 / scale), Coordinates(0.0, 1 / scale, labels=("score",))
    )
    effects, spread = (((scores.to(one) - centre) * coef).sum(-1) for scores in (links.scores, reference))
    return _level(rate, spread) + effects


def mismatched(fn: Distribution, data: Data, priors: Mapping[str, Any]) -> Distribution:
    """`fn`, mixed with the background if the data's pairs may be false."""
    priors = chosen_priors(priors)
    if (logits := mismatch_logits(data, priors, _lean(fn, data))) is None:
        return fn
    if data.rows.outputs is None or data.rows.outputs.local is None or isinstance(fn, WithBackground):
        return Mismatched(fn, logits, data.rows)
    one = data.x.new_ones(())
    if is_zero(priors.get(LOCALITY)):
        return Mismatched(fn, logits, data.rows, pyro.deterministic(LOCALITY, 0 * one))
    return Mismatched(fn, logits, data.rows, Sites(priors, data)(LOCALITY, (), dist.Beta(one, one)))


def _lean(fn: Distribution, data: Data) -> int:
    """What the rate's default prior adds to its second parameter.

    A category cannot look false by itself, so steeper slopes fit as well at a higher rate. Each coefficient and
    cutpoint then has 1 / (1 - rate) times the room under its prior, which would favour high rates by that factor.
    """
    if not isinstance(fn, OverCategories):
        return 0
    cuts = len(fn.categories.labels) - 1
    coefficients = math.prod(data.x.shape[1:]) * (cuts if isinstance(fn, Categorical) else 1)
    return min(coefficients + cuts, _MOST_LEAN)


def reference_scores(data: Data) -> Tensor:
    """The scores of the doubtful links of the whole table, or of some that are spread evenly over them."""
    assert data.rows.scaling.mismatch is not None
    scores = data.rows.scaling.mismatch.scores[data.rows.scaling.mismatch.doubtful]
    if len(scores) <= _REFERENCE_ROWS:
        return scores if len(scores) else data.rows.scaling.mismatch.scores[:1]
    return scores[spread_rows(_REFERENCE_ROWS, len(scores), scores.device)]


def _level(rate: Tensor, effects: Tensor) -> Tensor:
    """What to add to the log odds `effects`, so that the probabilities' mean is `rate`. By Newton's method."""
    wanted = rate.logit()
    width = (1 + LOGISTIC_NORMAL * effects.square().mean(-1, keepdim=True)).sqrt()
    level = wanted * width
    for _ in range(4):
        chances = (level + effects).sigmoid()
        mean = chances.mean(-1, keepdim=True).clamp(1e-12, 1 - 1e-6)
        slope = (chances * (1 - chances)).mean(-1, keepdim=True) / (mean * (1 - mean))
        level = level + (wanted - mean.logit()) / slope.maximum(0.5 / width)
    return level


def is_zero(prior: Any) -> bool:
    return isinstance(prior, Real) and prior == 0


def _check(priors: Mapping[str, Any], data: Data) -> None:
    links, rate = data.rows.scaling.mismatch, priors.get(RATE)
    if links is None and rate is not None and not is_zero(rate):
        raise ValueError(
            f"priors names {RATE!r}, but every pair in these data is taken to be true. Build them with "
            "Data.from_linked, or with Data.from_tables(..., overlap='partial')."
        )
    if COEF in priors and (links is None or not links.scores.shape[1]):
        raise ValueError(f"priors names {COEF!r}, but the data have no scores. Pass Data.from_linked(scores=...).")
    for name in (SHIFT, POWER):
        if name in priors and data.rows.candidates is None:
            raise ValueError(f"priors names {name!r}, but the data have no linker's odds. See Data.from_pairs.")
    top = getattr(rate.support, "upper_bound", 2) if isinstance(rate, Distribution) else 1
    if (isinstance(rate, Real) and not 0 <= float(rate) < 1) or top > 1:
        raise ValueError(f"priors[{RATE!r}] is {rate!r}. Give a number from 0 to below 1, or a prior such as a Beta.")
