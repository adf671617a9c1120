"""Arithmetic of the two-parameter Indian buffet, whose features' rates form a Poisson process on (0, 1).

In the formulas, π is a feature's rate (its `usage`), β the concentration, and N the number of rows.
"""

import torch
from torch import Generator, Tensor
from torch.nn.functional import logsigmoid

from pyro_shuffle.ops.noise import beta, uniform

LOGISTIC_NORMAL = 0.39  # about π / 8: the mean of sigmoid(Normal(m, v)) is close to sigmoid(m / √(1 + 0.39 v))
LOWEST_USAGE = 1e-30
HIGHEST_USAGE = 1 - 2.0**-23
NEGLIGIBLE = 1e-12  # a probability below which 1 − P(no row) has too few digits


def harmonic(rows: int, concentration: Tensor) -> Tensor:
    """`H = Σ_{i<N} β / (β + i)`: the expected number of features that `rows` rows use, over alpha."""
    return concentration * ((concentration + rows).digamma() - concentration.digamma())


def log_intensity(usage: Tensor, alpha: Tensor, concentration: Tensor) -> Tensor:
    """The log of the process's intensity, `λ(π) = αβ (1 − π)^(β − 1) / π`."""
    return (alpha * concentration / usage).log() + torch.special.xlog1py(concentration - 1, -usage)


def log_any(log_odds: Tensor, log_none: Tensor) -> Tensor:
    """The log probability that some row uses a feature, from their `log_odds` (..., N) and that of none doing so.

    Under a steep gate it can be too small to tell from the second. It is then the sum of the odds.
    """
    complement = (-torch.expm1(log_none.clamp(max=-NEGLIGIBLE))).log()
    return torch.where(log_none < -NEGLIGIBLE, complement, log_odds.logsumexp(-1))


def log_nonempty(log_odds: Tensor, which: Tensor) -> Tensor:
    """The log probability that each of the features `which` (..., K) has some row, from `log_odds` (..., K, N)."""
    return torch.where(which, log_any(log_odds, logsigmoid(-log_odds).sum(-1)), 0.0).sum(-1)


def spiked_variance(chance: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """That of a value which has this `mean` and `variance` with some `chance`, and is otherwise 0."""
    return chance * (variance + (1 - chance) * mean.square())


def slab_posterior(
    information: Tensor, precision: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A Normal value's posterior mean and precision, and the log of how much likelier the data are than if it were 0.

    The value z has the prior `mean` and `variance`, and the log-likelihood `information z − precision z² / 2`.
    """
    precision = precision + 1 / variance
    centre = (information + mean / variance) / precision
    log_gain = (centre.square() * precision - mean.square() / variance - (precision * variance).log()) / 2
    return centre, precision, log_gain


def draw_nonempty(log_odds: Tensor, generator: Generator | None) -> Tensor:
    """Switches with `log_odds` (..., N), given that some row's is on. None is on if all their odds are 0.

    The first row that is on is n with probability ∝ `p_n Π_{i<n} (1 − p_i)`. The later rows are independent.
    """
    log_off = logsigmoid(-log_odds)
    log_first = log_off.cumsum(-1) - log_off + logsigmoid(log_odds)
    cumulative = log_first.softmax(-1).cumsum(-1)
    total = cumulative[..., -1:]
    position = (cumulative > uniform(total, generator) * total).cumsum(-1)  # 1 at the first row, and 0 before it
    independent = uniform(log_odds, generator) < log_odds.sigmoid()
    return (position == 1) | ((position > 1) & independent)


def log_used(usage: Tensor, rows: int) -> Tensor:
    """`log(1 − (1 − π)^N)`: the log probability that some row uses each feature. It is 0 for an empty slot."""
    return (-torch.expm1(rows * torch.log1p(-torch.where(usage > 0, usage, 1.0)))).log()


def gate_gain(variance: Tensor) -> Tensor:
    """By how much to multiply a rate's log odds, for it to stay about the mean rate once they vary by `variance`."""
    return (1 + LOGISTIC_NORMAL * variance).sqrt()


def log_placements(count: Tensor, slots: int) -> Tensor:
    """`log((C − K)! / C!)`: minus the log of the number of ways to put K distinct features into C slots."""
    return (slots + 1 - count).lgamma() - torch.full_like(count, slots + 1).lgamma()


def draw_usage(counts: Tensor, rows: int, concentration: Tensor, generator: Generator | None) -> Tensor:
    """Each feature's rate given that m rows use it, `π ~ Beta(m, N − m + β)`; or 0 if none does."""
    drawn = beta(counts.clamp(min=1), rows - counts + concentration, generator)
    return torch.where(counts > 0, inside(drawn), 0.0)


def draw_new_usage(rows: int, concentration: Tensor, generator: Generator | None) -> Tensor:
    """The rate of a feature that some row uses, drawn from the prior, for each entry of `concentration`.

    Its density is `λ(π) (1 − (1 − π)^N) / (αH)`. That is a mixture over the number i of rows before the first user:
    i has weight 1 / (β + i), and then π ~ Beta(1, β + i).
    """
    # The cumulative weight is digamma(β + i) − digamma(β), and exp(digamma(x)) lies between x − ½ and x.
    wanted = torch.lerp(concentration.digamma(), (concentration + rows).digamma(), uniform(concentration, generator))
    before = (wanted.exp() - concentration).floor().clamp(min=0)
    before = (before + ((concentration + before + 1).digamma() <= wanted)).clamp(max=max(rows - 1, 0))
    return inside(-torch.expm1(torch.log1p(-uniform(before, generator)) / (concentration + before)))


def inside(usage: Tensor) -> Tensor:
    """Keep a rate off the ends of (0, 1), even once it is rounded to float32."""
    return usage.clamp(LOWEST_USAGE, HIGHEST_USAGE)
