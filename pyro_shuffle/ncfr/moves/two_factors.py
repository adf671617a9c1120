"""The Metropolis-Hastings step that births, deaths, splits, merges and rotations share.

Each proposes new weights and rates for two slots, and is accepted with their switches and values summed out; those
are then drawn afresh. A draw that leaves a factor with no row is rejected. The factors must fill the first slots, in
an order that is uniformly random. Births and splits add one after the last, and a merge removes the last.
"""

from __future__ import annotations

import torch
from torch import Generator, Tensor
from torch.nn.functional import logsigmoid

from pyro_shuffle.ncfr.moves.columns import Observations, project
from pyro_shuffle.ncfr.parameters import Parameters
from pyro_shuffle.ops.buffet import draw_nonempty, log_any, log_used
from pyro_shuffle.ops.noise import accepted, bulk_normal, uniform


class PairPosterior:
    """The switches and values of two factors, given their weights and the other factors.

    With r_n the residual without the two, a factor's value has the precision `P = q_kᵀ Ψy⁻¹ q_k + 1 / ψ_k` and the
    information `h = q_kᵀ Ψy⁻¹ r_n + μ_nk / ψ_k`. Switching it on multiplies the row's likelihood by

        exp((h² / P − log P − μ_nk² / ψ_k − log ψ_k) / 2).

    If the first is on, the second has `P_2 − b² / P_1` and `h_2 − b h_1 / P_1` instead, where `b = q_1ᵀ Ψy⁻¹ q_2`.
    """

    def __init__(self, pair: Parameters, rows: Observations, means: Tensor, projections: Tensor) -> None:
        gram = pair.gram()[..., None]
        if rows.observed is not None:
            gram = gram * rows.observed[:, None, None]
            projections = projections * rows.observed[:, None]
        variances = pair.factor_variance[..., None]
        self._pair = pair
        self._used = pair.usage > 0
        self._precision = gram.diagonal(0, 1, 2).mT + 1 / variances
        self._information = projections + means / variances
        self._overlap = gram[:, 0, 1]
        share = self._overlap / self._precision[:, 0]
        self._precision_given_first = self._precision[:, 1] - share * self._overlap
        self._information_given_first = self._information[:, 1] - share * self._information[:, 0]

        prior_terms = means.square() / variances + variances.log()
        alone = _log_gain(self._information, self._precision, prior_terms)
        given_first = _log_gain(self._information_given_first, self._precision_given_first, prior_terms[:, 1])
        self._log_odds = pair.log_odds(rows.x)
        self._log_off = log_off = logsigmoid(-self._log_odds)
        log_on = logsigmoid(self._log_odds)
        first_on = log_on[:, 0] + alone[:, 0]
        neither = (log_off[:, 0] + log_off[:, 1]).expand_as(given_first)
        only_second = log_off[:, 0] + log_on[:, 1] + alone[:, 1]
        only_first = first_on + log_off[:, 1]
        both = first_on + log_on[:, 1] + given_first
        self._scores = torch.stack([neither, only_second, only_first, both])  # at 2 s_1 + s_2
        self._second_log_odds = None
        if pair.gated:
            self._second_log_odds = only_second.logaddexp(both) - neither.logaddexp(only_first)

    def log_likelihood(self) -> Tensor:
        """(B,): `log L`, where `L = Π_n Σ_s P(s) f(r_n | s) / f(r_n | both off)`, over the four settings s of a row."""
        total = self._scores.logsumexp(0).sum(1)
        if self._second_log_odds is None:
            return total
        # A rate's prior holds the factor 1 − (1 − π)^N, and its switches are divided by the chance that some row is
        # on, 1 − Π_n (1 − p_nk). Under constant gates the two cancel.
        log_off = self._log_off
        corrections = log_used(self._pair.usage, log_off.shape[2]) - log_any(self._log_odds, log_off.sum(2))
        # A steep gate can make that chance tiny, and the empty column would then swamp the sum: leave it out.
        corrections[:, 1] += log_any(self._second_log_odds, logsigmoid(-self._second_log_odds).sum(1))
        return total + torch.where(self._used, corrections, 0.0).sum(1)

    def _draw_switches(self, generator: Generator) -> tuple[Tensor, Tensor]:
        if self._second_log_odds is None:
            cumulative = self._scores.softmax(0).cumsum(0)
            setting = (uniform(cumulative[-1], generator) * cumulative[-1] >= cumulative[:-1]).sum(0)
            return setting >= 2, setting % 2 == 1
        second_on = draw_nonempty(self._second_log_odds, generator)
        off, on = torch.where(second_on, self._scores[1::2], self._scores[::2])
        first_on = uniform(on, generator) < (on - off).sigmoid()
        return first_on, second_on

    def draw(self, generator: Generator) -> tuple[Tensor, Tensor]:
        """The two factors (B, 2, N), and whether each that has a rate also has a row."""
        first_on, second_on = self._draw_switches(generator)
        noise = bulk_normal(self._information, generator)
        # Each value is Normal(h / P, 1 / P): the second with the first integrated out, then the first given it.
        information = torch.where(first_on, self._information_given_first, self._information[:, 1])
        precision = torch.where(first_on, self._precision_given_first, self._precision[:, 1])
        second = second_on * (information / precision + noise[:, 1] * precision.rsqrt())
        information = self._information[:, 0] - self._overlap * second
        precision = self._precision[:, 0]
        first = first_on * (information / precision + noise[:, 0] * precision.rsqrt())
        values = torch.stack([first, second], 1)
        return values, ((values != 0).any(2) == self._used).all(1)


def _log_gain(information: Tensor, precision: Tensor, prior_terms: Tensor) -> Tensor:
    return (information.square() / precision - precision.log() - prior_terms) / 2


def _log_likelihood(pair: Parameters, rows: Observations, means: Tensor, projections: Tensor) -> Tensor:
    """`PairPosterior.log_likelihood`, by a compiled loop where there is one."""
    if not rows.fusable:
        return PairPosterior(pair, rows, means, projections).log_likelihood()
    from pyro_shuffle.ops.factors.pairs import pair_log_likelihood

    parts = (means, projections, pair.log_odds(rows.x).expand_as(means), pair.gram(), pair.factor_variance, pair.usage)
    return torch.from_numpy(pair_log_likelihood(*(part.contiguous().numpy() for part in parts), pair.gated))


class PairMove:
    """A move of the slots `first` and `second` (B,) of each chain.

    Attributes:
        old: a copy of the two slots.
        means, projections: (B, 2, N): their part of `rows`.
        others: (B, W, q): all the loadings over sigma, with 0 in the two slots.
    """

    def __init__(self, params: Parameters, rows: Observations, first: Tensor, second: Tensor) -> None:
        self._params = params
        self._rows = rows
        width = params.usage.shape[1]
        second = second.clamp(0, width - 1)
        # A move that cannot be made still needs two slots, in order to keep the batch whole.
        first = torch.where(first == second, (second + 1) % width, first)
        self._slots = torch.stack([first, second], 1)
        self._index = (torch.arange(len(first), device=first.device)[:, None], self._slots)
        self.old = params.take(self._slots)
        self.means = rows.means[self._index]
        self.projections = rows.projections[self._index]
        self.others = params.whitened_loadings()
        self.others.scatter_(1, self._slots[..., None].expand_as(self.old.loadings), 0.0)

    def projections_with_second(self, new: Parameters) -> Tensor:
        """The projections for `new`, in which only the second slot's loadings have changed."""
        second = project(new, new.loadings[:, 1:], self._rows.x, self._rows.y)
        return torch.cat([self.projections[:, :1], second], 1)

    def accept_or_reject(
        self,
        new: Parameters,
        means: Tensor,
        projections: Tensor,
        log_ratio: Tensor,
        possible: Tensor,
        generator: Generator,
    ) -> Tensor:
        """Accept `new`, whose factors have `means` and `projections`, with probability `min(1, R L(new) / L(old))`.

        `log_ratio` is log R: the ratio of the priors, over that of the proposals, times any Jacobian. Gives the chains
        that accepted, which are among those for which the move is `possible`.
        """
        rows = self._rows
        loadings = torch.cat([self.old.loadings, new.loadings], 1) / new.sigma[:, None]
        residual_projections = torch.cat([self.projections, projections], 1)
        residual_projections.baddbmm_(loadings @ self.others.mT, self._params.factors, alpha=-1)
        before, after = residual_projections.split(2, 1)
        log_ratio = log_ratio + _log_likelihood(new, rows, means, after)
        log_ratio = log_ratio - _log_likelihood(self.old, rows, self.means, before)
        accept = possible & accepted(log_ratio, generator)
        if accept.is_cuda or accept.any():  # to ask a GPU would cost a wait
            new.factors, nonempty = PairPosterior(new, rows, means, after).draw(generator)
            accept &= nonempty
            self._params.put(self._slots, new, accept)
            rows.means[self._index] = torch.where(accept[:, None, None], means, self.means)
            rows.projections[self._index] = torch.where(accept[:, None, None], projections, self.projections)
        return accept
