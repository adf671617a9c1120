"""The score of giving an output to an input. Every sampler, sum and diagnostic gets it from here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid

from pyro_shuffle.data.completions import refuse_unknown_features
from pyro_shuffle.data.rows import Outputs, Rows
from pyro_shuffle.distributions.background import WithBackground
from pyro_shuffle.distributions.bounds import bounded_log_prob
from pyro_shuffle.distributions.measures import is_plain
from pyro_shuffle.distributions.mismatch import Mismatched, of_true_pairs
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.distributions.phantoms import PhantomOutputs
from pyro_shuffle.distributions.products import Product, product_of
from pyro_shuffle.ops.batches import spread_rows
from pyro_shuffle.ops.groups import Groups, invert

LogWeight = Callable[[Tensor], Tensor]
"""From a table (..., N) of rows of y, the log prior weight of giving each to the input at its place."""

_AVERAGED = 128  # inputs for each output's background under Pyro's own inference
_IMPOSSIBLE = -1e12  # stands for -inf, whose gradient would be NaN
_LOCAL_RANGE = 60  # of the log ratio between a group's background density and that at large


@dataclass(frozen=True, eq=False)
class PairScores:
    """The log score of each pair of an input and an output, at one value of the model's sites.

    Given those sites, a matching's posterior probability is proportional to `exp(scores(matching).sum())`.

    Each method takes a `table` (..., N) of output numbers, and gives a tensor of that shape. Entry `[..., k]` is about
    output `table[..., k]` at input k. A matching is such a table, and so is `groups.all_pairs()`.
    """

    fn: Distribution  # of each input's output
    rows: Rows
    log_weight: LogWeight | None = None  # None if all of a group's matchings are equally likely
    own_background: Tensor | None = None  # (..., N) by output, in place of the data's estimate
    name: str = "y"  # of the observed site, for messages

    def __call__(self, table: Tensor) -> Tensor:
        """The whole score: the log-likelihood, and the log prior weight."""
        log_likelihood = self.log_likelihood(table)
        return log_likelihood if self.log_weight is None else log_likelihood + self.log_prior_weight(table)

    @property
    def groups(self) -> Groups:
        """Who can match whom. Outputs that it counts as tied have the same score at every input."""
        groups = self.rows.groups
        if self.log_weight is None:
            return groups
        return replace(groups, ties=invert(groups.outputs), most_distinct=groups.largest)

    @property
    def may_be_false(self) -> bool:
        """Whether each pair is a mixture of a true one and a false one."""
        return isinstance(self.fn, Mismatched)

    @property
    def survey_weights(self) -> Tensor | None:
        """(N,) those that multiply the log-likelihoods. None unless the rows have some, and are paired."""
        weights = self.rows.weights
        return None if weights is None or not self.rows.is_paired else self.rows.cast(weights)

    @property
    def has_gaps(self) -> bool:
        """Whether some pairs may not be scored by the model: false pairs, filler inputs or missing outputs."""
        return self.may_be_false or self.rows.real is not None or self._outputs.observed is not None

    @property
    def needs_averaged_background(self) -> bool:
        """Whether a background is in use, and the data's own estimate of it may measure outputs in another way."""
        if isinstance(self.fn, PhantomOutputs) or self.rows.outputs is None:
            return False
        fn = of_true_pairs(self.fn)
        is_in_use = self.may_be_false or self.rows.real is not None
        return is_in_use and not isinstance(fn, WithBackground) and not is_plain(fn)

    def with_averaged_background(self) -> PairScores:
        """If it needs that, the same with `g(y) = mean_k f(y | x_k)` at the sites' present values.

        This is for Pyro's own inference, on whole data. `fit` fixes g beforehand, which costs far less.
        """
        refuse_unknown_features(self.rows)
        self.refuse_candidates()
        if self.rows.weights is not None and not self.rows.is_paired:
            raise ValueError(
                "The data have survey weights, which Pyro's own inference cannot honour while the pairs are in doubt. "
                "Use ps.fit, or build the data without weights=."
            )
        if not self.needs_averaged_background:
            return self
        count = len(self.rows)
        inputs = torch.arange(count, device=self.rows.x.device)
        shifts = inputs if count <= _AVERAGED else spread_rows(_AVERAGED + 1, count, inputs.device)[1:]
        shifts = shifts.reshape(-1, *(1,) * len(of_true_pairs(self.fn).batch_shape))
        # Row m gives output k + shift[m] to input k. Shifted back, it gives each output's score at one input.
        back = (inputs - shifts) % count
        by_output = self._under_model((inputs + shifts) % count, None).take_along_dim(back, -1)
        is_real = back < self.rows.num_inputs
        log_total = torch.where(is_real, by_output, -torch.inf).clamp(min=_IMPOSSIBLE).logsumexp(0)
        return replace(self, own_background=log_total - is_real.sum(0).clamp(min=1).to(log_total.dtype).log())

    def refuse_candidates(self) -> None:
        """For whatever would take any matching of a group to be possible."""
        if self.rows.candidates is not None:
            raise ValueError(
                "The data have a linker's candidate pairs, whose prior only ps.fit with ps.MCMC() knows. Use that in "
                "place of Pyro's own inference or simulation."
            )

    def as_product(self) -> Product | None:
        """The form that fast swaps need, or None if it would leave out any part of a true pair's score.

        Where there are gaps, the caller must deal with those.
        """
        if self.log_weight is not None or self.survey_weights is not None or isinstance(self.fn, PhantomOutputs):
            return None
        return product_of(of_true_pairs(self.fn), self.rows.scaling.y.mean)

    def log_prior_weight(self, table: Tensor) -> Tensor:
        """A matching's prior probability is proportional to the product of its pairs' weights.

        A pair with a filler on either side has weight 1. All the matchings of a group have as many of those.
        """
        rows = self.rows
        if self.log_weight is None:
            return torch.zeros_like(table, dtype=rows.dtype)
        if rows.outputs is not None and rows.outputs.numbers is not None:
            table = rows.outputs.numbers[table]
        log_weights = self.log_weight(table.clamp(0, rows.num_outputs - 1))
        if not isinstance(log_weights, Tensor) or log_weights.shape[-1:] != table.shape[-1:]:
            found = tuple(log_weights.shape) if isinstance(log_weights, Tensor) else type(log_weights).__name__
            raise ValueError(
                f"log_weight was given outputs of shape {tuple(table.shape)} and returned {found}. Return a tensor "
                "with one log weight for each entry."
            )
        is_real = table < rows.num_outputs
        if rows.real is not None:
            is_real = is_real & rows.real
        return torch.where(is_real, log_weights.to(rows.dtype), 0.0)

    def log_likelihood(self, table: Tensor, values: Tensor | None = None) -> Tensor:
        """The log density of each output at its input, whether the pair is true or false.

        `values` stands in for the outputs' own values at `table`. Where the pairs are known, a survey weight multiplies
        each entry. Elsewhere it must not: a heavy row would take the output that suits it best.
        """
        if self.may_be_false:
            return torch.logaddexp(*self._true_and_false(table, values))
        log_prob = self.if_true(table, values)
        weights = self.survey_weights
        return log_prob if weights is None else weights * torch.where(weights > 0, log_prob, 0.0)

    def if_true(self, table: Tensor, values: Tensor | None = None) -> Tensor:
        """`log f(y | x)` under the model's own distribution.

        A missing output scores 0, and an output at a filler input scores its background density.
        """
        log_prob = self._under_model(table, values)
        # A model with phantoms has given its filler inputs a distribution of their own.
        if self.rows.real is None or self.rows.outputs is None or isinstance(self.fn, PhantomOutputs):
            return log_prob
        return torch.where(self.rows.real, log_prob, self.background(table))

    def background(self, table: Tensor) -> Tensor:
        """`log g(y)`: the density of each output if it has no partner."""
        outputs = self._outputs
        fn = of_true_pairs(self.fn)
        if isinstance(fn, WithBackground):
            log_prob = fn.background_log_prob(self.rows.cast(outputs.values)[table])
            return log_prob if outputs.observed is None else torch.where(_observed(outputs, fn)[table], log_prob, 0.0)
        assert outputs.background is not None
        if self.own_background is None:
            at_large = self.rows.cast(outputs.background)[table]
        else:
            by_output, index = torch.broadcast_tensors(self.own_background, table % len(self.rows))
            at_large = by_output.gather(-1, index)
        if outputs.local is None:
            return at_large
        if self.rows.mismatch is None:  # a spare output resembles its group
            return at_large + self.rows.cast(outputs.local)[table]
        locality = self.fn.locality if isinstance(self.fn, Mismatched) else None
        if locality is None:
            return at_large
        local_ratio = self.rows.cast(outputs.local).clamp(-_LOCAL_RANGE, _LOCAL_RANGE).exp()[table]
        return at_large + (1 - locality + locality * local_ratio).log()

    def right(self, table: Tensor) -> Tensor:
        """The probability that each pair is a true one, given its output. It is 1 unless the data allow false ones."""
        if isinstance(self.fn, PhantomOutputs):
            return self.fn.right.to(self.rows.dtype).expand(table.shape)
        if not self.may_be_false:
            return torch.ones_like(table, dtype=self.rows.dtype)
        true, false = self._true_and_false(table)
        return (true - false).sigmoid()

    def _under_model(self, table: Tensor, values: Tensor | None) -> Tensor:
        fn = of_true_pairs(self.fn)
        base = cells(fn)
        outputs = self.rows.outputs
        if values is None:
            values = self.rows.cast(self._outputs.values)[table]
        log_prob = bounded_log_prob(base, values)
        if constraints.is_dependent(type(base).support) and not constraints.is_dependent(base.support):
            # The support varies by row, and log_prob outside it can be finite.
            log_prob = torch.where(base.support.check(values), log_prob, -torch.inf)
        if outputs is not None and outputs.observed is not None:
            log_prob = torch.where(_observed(outputs, base)[table], log_prob, 0.0)
        return log_prob.sum(-1) if len(base.event_shape) < len(fn.event_shape) else log_prob

    def _true_and_false(self, table: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The logs of `(1 - ρ) f(y | x)` and `ρ g(y)`, where ρ is the prior chance that the pair is false."""
        assert isinstance(self.fn, Mismatched) and self.rows.mismatch is not None
        log_prob = self._under_model(table, values)
        background = self.background(table)
        if self.rows.real is not None:
            log_prob = torch.where(self.rows.real, log_prob, background)
        doubtful = self.rows.mismatch.doubtful
        true = torch.where(doubtful, logsigmoid(-self.fn.logits), 0.0) + log_prob
        false = torch.where(doubtful, logsigmoid(self.fn.logits), -torch.inf) + background
        return true, false

    @property
    def _outputs(self) -> Outputs:
        assert self.rows.outputs is not None
        return self.rows.outputs


def _observed(outputs: Outputs, base: Distribution) -> Tensor:
    """Whether each of the values that `base` scores is observed."""
    assert outputs.observed is not None
    if not base.event_shape:
        return outputs.observed
    if outputs.partial:
        raise ValueError(
            f"Some rows of y are missing in part, which {type(base).__name__} cannot score. Use a "
            "distribution with independent cells, or mark those rows missing as a whole."
        )
    return outputs.observed[:, 0]
