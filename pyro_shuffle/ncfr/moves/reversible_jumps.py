"""Moves of one or two whole factors: births, deaths, splits, merges and rotations.

Each proposes new weights and rates for two slots, and is accepted with their switches and values summed out; those
are then drawn afresh. A draw that leaves a factor with no row is rejected. The factors must fill the first slots, in
an order that is uniformly random. Births and splits add one after the last, and a merge removes the last.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Generator, Tensor
from torch.nn.functional import logsigmoid, normalize, softplus

from pyro_shuffle.ncfr.moves.columns import Rows
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.ops.buffet import draw_new_usage, draw_some, harmonic, inside, log_any, log_intensity, log_used
from pyro_shuffle.ops.noise import bulk_normal, gumbel, normal, uniform

_WIDTHS = 4  # from 1 to 0.03, of a split's new weights around the line through the old ones
_AIMS = 1000  # rows at whose residuals one birth may aim
_RARE = 3.0  # rows; a factor with more is less often offered a death
_LIKENESS = 8.0  # how strongly a merge prefers a partner with parallel loadings


class _Pair:
    """The likelihood of each row under the four settings of two factors' switches."""

    def __init__(self, pair: Parameters, rows: Rows, means: Tensor, pulls: Tensor) -> None:
        loadings, variances = pair.loadings / pair.sigma[:, None], pair.factor_variance
        gram = (loadings @ loadings.mT)[..., None]
        if rows.live is not None:
            gram, pulls = gram * rows.live[:, None, None], pulls * rows.live[:, None]
        variances = variances[..., None]
        self._precisions, self._pulls = gram.diagonal(0, 1, 2).mT + 1 / variances, pulls + means / variances
        self._cross, base = gram[:, 0, 1], means.square() / variances + variances.log()
        alone = (self._pulls.square() / self._precisions - self._precisions.log() - base) / 2
        share = self._cross / self._precisions[:, 0]
        self._after = self._pulls[:, 1] - share * self._pulls[:, 0], self._precisions[:, 1] - share * self._cross
        second = (self._after[0].square() / self._after[1] - self._after[1].log() - base[:, 1]) / 2
        odds, self._used = pair.log_odds(rows.x), pair.usage > 0
        on, off = logsigmoid(odds), logsigmoid(-odds)
        first_on = on[:, 0] + alone[:, 0]
        self._first_on = first_on + off[:, 1], first_on + on[:, 1] + second
        self._first_off = (off[:, 0] + off[:, 1]).expand_as(second), off[:, 0] + on[:, 1] + alone[:, 1]
        self._scores = torch.stack([*self._first_off, *self._first_on])
        self._totals = self._scores.logsumexp(0)
        self.log_likelihood = self._totals.sum(1)
        self._second_odds = None
        if pair.gated:  # the chance that a factor has some row is no longer the one in its rate's prior
            gains = log_used(pair.usage, off.shape[2]) - log_any(odds, off.sum(2))
            # A steep gate can make that chance tiny, and the empty column would then swamp the sum: leave it out.
            self._second_odds = self._scores[1].logaddexp(self._scores[3]) - self._scores[0].logaddexp(self._scores[2])
            gains[:, 1] += log_any(self._second_odds, logsigmoid(-self._second_odds).sum(1))
            self.log_likelihood = self.log_likelihood + torch.where(self._used, gains, 0.0).sum(1)

    def _draw_switches(self, generator: Generator) -> tuple[Tensor, Tensor]:
        if self._second_odds is None:
            chances = (self._scores - self._totals).exp().cumsum(0)
            setting = (uniform(self._totals, generator) * chances[-1] >= chances[:-1]).sum(0)
            return setting >= 2, setting % 2 == 1
        second = draw_some(self._second_odds, generator)
        off, on = torch.where(second, self._scores[1::2], self._scores[::2])
        return uniform(on, generator) < (on - off).sigmoid(), second

    def draw(self, generator: Generator) -> tuple[Tensor, Tensor]:
        """The two factors (B, 2, N), and whether each that has a rate also has a row."""
        (first, second), noise = self._draw_switches(generator), bulk_normal(self._pulls, generator)
        pull, precision = (
            torch.where(first, after, alone[:, 1])
            for after, alone in zip(self._after, (self._pulls, self._precisions), strict=True)
        )
        two = second * (pull / precision + noise[:, 1] * precision.rsqrt())
        pull, precision = self._pulls[:, 0] - self._cross * two, self._precisions[:, 0]
        values = torch.stack([first * (pull / precision + noise[:, 0] * precision.rsqrt()), two], 1)
        return values, ((values != 0).any(2) == self._used).all(1)


def _log_likelihood(pair: Parameters, rows: Rows, means: Tensor, pulls: Tensor) -> Tensor:
    if pair.gated or not rows.fusable:
        return _Pair(pair, rows, means, pulls).log_likelihood
    from pyro_shuffle.ops._factors_numba import pair_log_likelihood

    loadings = pair.loadings / pair.sigma[:, None]
    parts = means, pulls, loadings @ loadings.mT, pair.factor_variance, pair.usage
    return torch.from_numpy(pair_log_likelihood(*(part.contiguous().numpy() for part in parts)))


class _Move:
    """Two slots of each chain, and what is left for them to explain."""

    def __init__(self, at: Parameters, rows: Rows, first: Tensor, second: Tensor) -> None:
        self._at, self._rows, width = at, rows, at.usage.shape[1]
        second = second.clamp(0, width - 1)
        # A move that cannot be made still needs two slots, in order to keep the batch whole.
        self._slots = torch.stack([torch.where(first == second, (second + 1) % width, first), second], 1)
        self.old = at.take(self._slots)
        self._places = torch.arange(len(first), device=first.device)[:, None], self._slots
        self.means, self.pulls = rows.means[self._places], rows.pulls[self._places]
        self.others = at.loadings / at.sigma[:, None]
        self.others.scatter_(1, self._slots[..., None].expand_as(self.old.loadings), 0.0)

    def second_pulls(self, new: Parameters) -> Tensor:
        """The pulls of `new`, in which only the second slot's loadings have changed."""
        return torch.cat([self.pulls[:, :1], self._rows.pulls_of(new, new.loadings[:, 1:])], 1)

    def finish(
        self, new: Parameters, means: Tensor, pulls: Tensor, log_ratio: Tensor, possible: Tensor, generator: Generator
    ) -> Tensor:
        """Accept or reject `new`, whose factors have `means` and `pulls`."""
        loadings = torch.cat([self.old.loadings, new.loadings], 1) / new.sigma[:, None]
        left = torch.cat([self.pulls, pulls], 1).baddbmm_(loadings @ self.others.mT, self._at.factors, alpha=-1)
        before, after = (self.old, self._rows, self.means, left[:, :2]), (new, self._rows, means, left[:, 2:])
        log_ratio = log_ratio + _log_likelihood(*after) - _log_likelihood(*before)
        accept = possible & (uniform(log_ratio, generator).log() < log_ratio)
        if accept.is_cuda or accept.any():
            new.factors, nonempty = _Pair(*after).draw(generator)
            accept &= nonempty
            self._at.put(self._slots, new, accept)
            self._rows.means[self._places] = torch.where(accept[:, None, None], means, self.means)
            self._rows.pulls[self._places] = torch.where(accept[:, None, None], pulls, self.pulls)
        return accept


def _log_aimed(values: Tensor, dots: Tensor, lengths: Tensor, width: Tensor) -> Tensor:
    """The log density, less its 2π, of `values` (B, n) under `width * noise + z * aim`, for each of several aims.

    `dots` holds the products of the values with the aims, and `lengths` the aims' squared lengths.
    """
    variance = width.square()
    squares = (values.square().sum(1, keepdim=True) - dots.square() / (variance + lengths)) / variance
    return -(squares + values.shape[1] * variance.log() + torch.log1p(lengths / variance)) / 2


def _log_prior(values: Tensor, variance: Tensor) -> Tensor:
    return -(values.square() / variance + variance.log()).sum(-1) / 2


def _with_second(pair: Parameters, name: str, where: Tensor, value: Tensor) -> Tensor:
    first, second = getattr(pair, name).unbind(1)
    return torch.stack([first, torch.where(where[:, None], value, second)], 1)


def _pick(logits: Tensor, generator: Generator) -> Tensor:
    return (logits + gumbel(logits, generator)).argmax(-1)


def birth_or_death(model: Reader, at: Parameters, rows: Rows, generator: Generator) -> Tensor:
    """Add a factor with a rate from the prior and loadings aimed at a row's residual, or remove one.

    Rare factors are the ones that come and go, so a death favours them. That spoils the order of the slots.
    """
    count, coins = (at.usage > 0).sum(1), uniform(at.alpha, generator, 3, len(at.alpha))
    birth, size = coins[0] < 0.5, rows.x.shape[-2]
    larger, chains = count + birth, torch.arange(len(count), device=count.device)
    frailty = (at.usage > 0) / (size * at.usage + _RARE)
    second = torch.where(birth, count, _pick(frailty.log(), generator)).clamp(max=frailty.shape[1] - 1)
    others = frailty.scatter(1, second[:, None], 0.0)
    move = _Move(at, rows, (uniform(others, generator) + (others > 0)).argmax(1), second)
    old, new = move.old, replace(move.old)
    usage = torch.where(birth, draw_new_usage(size, at.concentration, generator), old.usage[:, 1])
    new.usage = torch.stack([old.usage[:, 0], usage * birth], 1)
    # The rate's proposal is its prior given that some row uses the factor.
    expected, picked = at.alpha * harmonic(size, at.concentration), 1 / (1 + others.sum(1) * (size * usage + _RARE))
    log_ratio = (expected * picked / -torch.expm1(size * torch.log1p(-usage))).log()
    if "loadings" in model.own:
        # Aim at what the first slot's mean leaves, since its values are about to be redrawn.
        # Rows at a fixed stride from a random first one are enough to aim at.
        stride = -(-size // _AIMS)
        some = (torch.arange(0, size, stride, device=count.device) + (coins[2, 0] * size).long()) % size
        residual = torch.baddbmm(rows.target(at, some), move.others.mT, at.factors[..., some], alpha=-1)
        residual -= (old.loadings[:, 0] * old.usage[:, :1] / at.sigma)[..., None] * move.means[:, :1, some]
        residual = residual if rows.live is None else residual * rows.live[:, None, some]
        lengths = residual.square().sum(1)
        logits = (lengths + 1e-9).log().mul(2).log_softmax(1)
        aim = residual[chains, :, _pick(logits, generator)]
        aimed = (normal(aim, generator) + normal(count.double(), generator)[:, None] * aim) * at.sigma
        new.loadings = _with_second(old, "loadings", birth & (coins[1] < 0.5), aimed)
        white = new.loadings[:, 1] / at.sigma
        density = (logits + _log_aimed(white, (white[:, None] @ residual)[:, 0], lengths, aim.new_ones(()))).logsumexp(
            1
        )
        gain = density - _log_prior(white, old.loading_variance[:, 1:] / at.sigma.square())
        log_ratio = log_ratio - softplus(gain, threshold=40) + math.log(2)
        _redraw_on_death(new, "loadings", birth, old.loading_variance[:, 1:], generator)
    possible = (larger > 0) & (larger <= model.slots)
    log_ratio = torch.where(birth, log_ratio, -log_ratio)
    return move.finish(new, move.means, move.second_pulls(new), log_ratio, possible, generator)


def _redraw_on_death(new: Parameters, name: str, birth: Tensor, variance: Tensor, generator: Generator) -> None:
    """An emptied slot must hold a draw from the prior."""
    drawn = variance.sqrt() * normal(getattr(new, name)[:, 1], generator)
    setattr(new, name, _with_second(new, name, ~birth, drawn))


def split_or_merge(model: Reader, at: Parameters, rows: Rows, generator: Generator) -> Tensor:
    """Share a factor's rate with a new factor that resembles it, or hand one's rate over to another."""
    count, coins = (at.usage > 0).sum(1), uniform(at.alpha, generator, 3, len(at.alpha))
    split, chains = coins[0] < 0.5, torch.arange(len(count), device=count.device)
    larger, directions = count + split, normalize(at.loadings / at.sigma[:, None], dim=2)

    def partners(loadings: Tensor) -> Tensor:
        likeness = (directions @ normalize(loadings / at.sigma, dim=1)[..., None])[..., 0].square()
        beyond = torch.arange(directions.shape[1], device=count.device) >= (larger - 1).clamp(min=1)[:, None]
        return (_LIKENESS * likeness).masked_fill(beyond, -torch.inf).log_softmax(1)

    last = (larger - 1).clamp(0, directions.shape[1] - 1)
    first = torch.where(split, (coins[1] * count).long(), _pick(partners(at.loadings[chains, last]), generator))
    move = _Move(at, rows, first, last)
    old, new = move.old, replace(move.old)
    total = -torch.log1p(-old.usage).sum(1, keepdim=True)  # rates add as -log(1 - rate)
    shares = total * torch.stack([coins[2], 1 - coins[2]], 1)
    parts, whole = torch.where(split[:, None], inside(-torch.expm1(-shares)), old.usage), -torch.expm1(-total)
    new.usage = torch.where(split[:, None], parts, torch.cat([inside(whole), 0 * whole], 1))
    buffet = at.alpha[:, None], at.concentration[:, None]
    log_ratio = log_intensity(parts, *buffet).sum(1) + (total.log() - log_intensity(whole, *buffet))[:, 0]

    widths = torch.logspace(0, -1.5, _WIDTHS, dtype=total.dtype, device=total.device)
    for name, variance in (("loadings", old.loading_variance[:, 1:]), ("slopes", at.slope_variance[:, None])):
        if name in model.own:
            aim, spreads = getattr(old, name)[:, 0], widths * variance.sqrt()
            spread = spreads[chains, _pick(torch.zeros_like(spreads), generator), None]
            drawn = spread * normal(aim, generator) + normal(spread, generator) * aim
            setattr(new, name, _with_second(old, name, split, drawn))
            values = getattr(new, name)[:, 1]
            dots, lengths = ((aim * other).sum(1, keepdim=True) for other in (values, aim))
            density = _log_aimed(values, dots, lengths, spreads).logsumexp(1) - math.log(_WIDTHS)
            log_ratio = log_ratio + _log_prior(values, variance) - density
            if name == "loadings":
                chosen = values
            _redraw_on_death(new, name, split, variance, generator)
    chosen = chosen if "loadings" in model.own else old.loadings[:, 1]
    log_ratio = log_ratio + partners(chosen)[chains, first] + ((larger - 1).double() / larger).log()
    possible = (larger > 1) & (larger <= model.slots)
    means = torch.cat([move.means[:, :1], new.slopes[:, 1:] @ rows.x.mT + new.factor_mean[:, 1:, None]], 1)
    return move.finish(
        new, means, move.second_pulls(new), torch.where(split, log_ratio, -log_ratio), possible, generator
    )


def rotate(model: Reader, at: Parameters, rows: Rows, generator: Generator) -> Tensor:
    """Rotate or shear two factors' regressions, and their loadings the opposite way."""
    count, coins = (at.usage > 0).sum(1), uniform(at.alpha, generator, 4, len(at.alpha))
    first = (coins[0] * count).long()
    move = _Move(at, rows, first, (first + 1 + (coins[1] * (count - 1)).long()) % count.clamp(min=1))
    angle, turn = normal(at.alpha, generator) * 0.02 ** coins[2], coins[3] < 0.5
    cos, sin = torch.where(turn, angle.cos(), 1.0), torch.where(turn, angle.sin(), angle)
    matrix = torch.stack([cos, sin, -sin * turn, cos], 1).view(-1, 2, 2)
    opposite = torch.stack([cos, sin * turn, -sin, cos], 1).view(-1, 2, 2)  # its inverse, transposed
    old = move.old
    new = replace(old, loadings=opposite @ old.loadings, slopes=matrix @ old.slopes)
    new.factor_mean = (matrix @ old.factor_mean[..., None])[..., 0]

    def log_prior(pair: Parameters) -> Tensor:
        weights = _log_prior(pair.loadings, pair.loading_variance[..., None])
        weights = weights + _log_prior(pair.slopes, at.slope_variance[:, None, None])
        return (weights - pair.factor_mean.square() / (2 * model.mean_variance("factor_mean"))).sum(1)

    return move.finish(
        new, matrix @ move.means, opposite @ move.pulls, log_prior(new) - log_prior(old), count > 1, generator
    )
