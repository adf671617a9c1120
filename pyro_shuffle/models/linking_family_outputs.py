"""How the standardised predictors of `FamilyLinkingModel` become a distribution, for each kind of output."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data
from pyro_shuffle.data.background import background_log_density
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.distributions import categories, zeros
from pyro_shuffle.distributions.ranked import Levels, RankedOutputs, Warp
from pyro_shuffle.distributions.trials import SuccessesAndRankedTrials, SuccessesAndTrials
from pyro_shuffle.models.families.base import Likelihood, learned, observed_outputs
from pyro_shuffle.models.families.categories import fitted_categories
from pyro_shuffle.models.families.counts import Binomial
from pyro_shuffle.models.priors import Coordinates, Sites
from pyro_shuffle.ops.linking.warp import WAVES

_WIDEST_UNIT = 2.0  # in log odds: about the spread of a logistic variable, which the outputs of single trials stand for
_NARROWEST_UNIT = 0.1
_DISPERSION = "~ LogNormal(log 0.15, 0.75): about the spread of a row's own eta, over u"
_OF_ZEROS = {
    "zero_level": "~ Normal(logit(share of zeros), 1.5)",
    "zero_scale": "~ HalfNormal(1)",
}
_OF_TRIALS = {
    "trials_scale": "~ HalfNormal(1), if the trials vary",
    "trials_sigma": "~ LogNormal(log 0.8, 0.4), the deviation of that noise",
}
_ZERO = "0 with the log odds zero_level + zero_scale * eta[1]"


class Scale(NamedTuple):
    """The likelihood's E predictors are `centre + standardised @ mixing`."""

    centre: Tensor  # (E,)
    mixing: Tensor  # (E, E)


class OutputModel:
    """The part of the linking model that depends on the family."""

    text: str
    defaults: dict[str, str] = {}
    reported = slice(None)  # the predictors whose slopes the chains are judged by
    few_false = 6.0  # the background fits the outputs at no cost in sites, so the rate's prior leans the other way

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood = likelihood

    @staticmethod
    def is_needed(likelihood: Likelihood, rows: Rows) -> bool:
        """Whether the ranks of these outputs would mislead."""
        raise NotImplementedError

    def scale(self, rows: Rows) -> Scale:
        raise NotImplementedError

    def distribution(self, sites: Sites, eta: Tensor, scale: Scale, data: Data) -> Distribution:
        """Sample its sites, and give the distribution of each row's output. `eta` has the shape (N, E)."""
        raise NotImplementedError


def _dispersion(sites: Sites, scale: Scale) -> Tensor:
    """The spread of a row's own first predictor."""
    typical = scale.centre.new_full((), 0.15)
    return sites("dispersion", (), dist.LogNormal(typical.log(), 0.75)) * scale.mixing[0, 0]


class OfCategories(OutputModel):
    text = "Categorical(log odds against the first category = eta)"

    @staticmethod
    def is_needed(likelihood: Likelihood, rows: Rows) -> bool:
        """Two categories have an order, whichever comes first."""
        return len(fitted_categories(rows).values) > 2

    def scale(self, rows: Rows) -> Scale:
        centre = self.likelihood.eta_moments(rows).mean
        # Each category has an independent effect, so two contrasts with the baseline share half of their variance.
        covariance = (1 + torch.eye(len(centre), dtype=centre.dtype, device=centre.device)) / 2
        return Scale(centre, _WIDEST_UNIT * torch.linalg.cholesky(covariance).T)

    def distribution(self, sites: Sites, eta: Tensor, scale: Scale, data: Data) -> Distribution:
        return categories.Categorical(eta, fitted_categories(data.rows))


class OfTrials(OutputModel):
    """Trials that are part of the output have a second predictor.

    Where they follow the inputs, pairings that ignored that would weigh the wrong inputs, and move the intercept.
    """

    text = "BetaBinomial(trials, logits = eta[0], dispersion)"
    defaults = {"dispersion": _DISPERSION}
    reported = slice(1)  # the trials' slopes count only through their products with `trials_scale`

    def __init__(self, likelihood: Likelihood) -> None:
        super().__init__(likelihood)
        if likelihood.trials is None:
            self.text += ", with trials whose normal score is trials_scale * eta[1] + noise"
            self.defaults = self.defaults | _OF_TRIALS

    @staticmethod
    def is_needed(likelihood: Likelihood, rows: Rows) -> bool:
        return likelihood.outputs == "trials"

    def scale(self, rows: Rows) -> Scale:
        centre = self.likelihood.eta_moments(rows).mean.reshape(-1)
        unit = _binomial_unit(rows, self.likelihood.trials)
        if self.likelihood.trials is None and len(learned(rows, _ranked_trials).values) > 1:
            return Scale(torch.cat([centre, 0 * centre]), centre.new_tensor([unit, 1.0]).diag())
        return Scale(centre, centre.new_full((1, 1), unit))

    def distribution(self, sites: Sites, eta: Tensor, scale: Scale, data: Data) -> Distribution:
        assert isinstance(self.likelihood, Binomial)
        # A Beta's log odds have a variance of about 1 / (concentration * p * (1 - p)).
        concentration = (2 + 2 * scale.centre[0].cosh()) / _dispersion(sites, scale).square()
        fn = self.likelihood.of_trials(eta[:, 0], data, concentration)
        if eta.shape[1] == 1:
            return fn
        assert isinstance(fn, SuccessesAndTrials)
        one = data.x.new_ones(())
        mean = sites("trials_scale", (), dist.HalfNormal(one)) * eta[:, 1]
        sigma = sites("trials_sigma", (), dist.LogNormal(math.log(0.8) * one, 0.4))
        levels = learned(data.rows, _ranked_trials)
        return SuccessesAndRankedTrials(fn, RankedOutputs(levels, Warp.of(one.new_zeros(WAVES)), mean, sigma))


def _ranked_trials(rows: Rows) -> Levels:
    y = observed_outputs(rows)
    assert y is not None
    return Levels.of(y[:, 1])


def _binomial_unit(rows: Rows, trials: int | str | None) -> float:
    """About the spread of the rows' log odds. Where the inputs hold the trials, the most go to the most successes."""
    y = rows.scaling.fitted_y
    assert y is not None
    columns = y.reshape(len(y), -1).double().cpu().numpy()
    successes = columns[:, 0]
    if isinstance(trials, str):
        groups = rows.scaling.fitted_groups
        of_inputs = rows.scaling.fitted_extras[trials].double().cpu().numpy()
        counts = np.pad(of_inputs, (0, groups.rows - len(of_inputs)), constant_values=np.nan)
        counts = counts[np.lexsort((counts, groups.of_input.cpu().numpy()))]
        successes = successes[np.lexsort((successes, groups.of_output.cpu().numpy()))]
    else:
        counts = columns[:, 1] if trials is None else np.full(len(y), trials)
    usable = successes <= counts
    if usable.sum() < 2:
        return _WIDEST_UNIT
    log_odds = np.log((successes[usable] + 0.5) / (counts[usable] - successes[usable] + 0.5))
    # Few trials cannot show a wide spread, so the noise of their log odds counts in full.
    spread = np.sqrt(log_odds.var() + 4 / (counts[usable].mean() + 0.5))
    return float(np.clip(1.3 * spread, _NARROWEST_UNIT, _WIDEST_UNIT))


def _outputs(rows: Rows) -> Tensor:
    y = observed_outputs(rows)
    assert y is not None
    return y.flatten()


def _margin(y: Tensor, values: Tensor, log_shares: Tensor) -> zeros.Margin:
    """From the distinct `values` above 0, and their shares of the outputs `y` that are above 0."""
    share = ((y == 0).double().sum(0, keepdim=True) + 0.5) / (len(y) + 1)
    return zeros.Margin(torch.cat([0 * share, values]), torch.cat([share.log(), log_shares + (-share).log1p()]))


class _WithZeros(OutputModel):
    """Ranks would give the zeros to the inputs whose other outputs are lowest. Here a second predictor places them."""

    @staticmethod
    def is_needed(likelihood: Likelihood, rows: Rows) -> bool:
        y = _outputs(rows)
        return bool((y == 0).any()) and len(y.unique()) > 2

    @staticmethod
    def zero_log_odds(sites: Sites, eta: Tensor, margin: zeros.Margin) -> Tensor:
        """Its scale may vanish, since the fitted families give every row the same chance of a zero."""
        typical = margin.log_shares[0].exp().logit().to(eta)
        level = sites("zero_level", (), dist.Normal(typical, 1.5), Coordinates(typical))
        return level + sites("zero_scale", (), dist.HalfNormal(torch.ones_like(typical))) * eta[:, 1]


def _ranked_amounts(rows: Rows) -> tuple[Levels, zeros.Margin]:
    y = _outputs(rows)
    levels = Levels.of(y[y > 0])
    return levels, _margin(y, levels.values, levels.log_share)


class OfAmounts(_WithZeros):
    text = f"{_ZERO}, else an amount whose warped normal score is eta[0] + noise"
    defaults = _OF_ZEROS | {
        "sigma": "~ HalfNormal(1), the noise's deviation",
        "tail_share": "~ Beta(2, 10), the share of rows whose noise is tail_scale times as wide",
        "tail_scale": "~ LogNormal(log(2.2), 0.3)",
        "warp": "~ Normal(0, 0.4)",
    }
    few_false = 10.0

    def scale(self, rows: Rows) -> Scale:
        ones = _outputs(rows).new_ones(2)
        return Scale(0 * ones, ones.diag())

    def distribution(self, sites: Sites, eta: Tensor, scale: Scale, data: Data) -> Distribution:
        levels, margin = learned(data.rows, _ranked_amounts)
        one = data.x.new_ones(())
        sigma = sites("sigma", (), dist.HalfNormal(one))
        share = sites("tail_share", (), dist.Beta(2 * one, 10 * one))
        factor = sites("tail_scale", (), dist.LogNormal(math.log(2.2) * one, 0.3))
        warp = Warp.of(sites("warp", (WAVES,), dist.Normal(0 * one, 0.4)))
        amounts = RankedOutputs(levels, warp, eta[:, 0], sigma, (share, factor))
        return zeros.ZerosAndRanks(self.zero_log_odds(sites, eta, margin), amounts, margin)


def _margin_of_counts(rows: Rows) -> zeros.Margin:
    y = _outputs(rows)
    counts = y[y > 0].cpu().numpy()
    values, first = np.unique(counts, return_index=True)
    return _margin(y, y.new_tensor(values), y.new_tensor(background_log_density(counts - 1)[first]))


class OfCounts(_WithZeros):
    text = f"{_ZERO}, else NegativeBinomial(mean = exp(eta[0]), dispersion)"
    defaults = _OF_ZEROS | {"dispersion": _DISPERSION}

    def scale(self, rows: Rows) -> Scale:
        y = _outputs(rows)
        logs = y[y > 0].log()
        # Small counts cannot show a wide spread, so the noise of their logarithms counts in full.
        unit = (logs.var(correction=0) + (-logs.mean()).exp()).sqrt().clamp(_NARROWEST_UNIT, _WIDEST_UNIT)
        centre = torch.stack([logs.mean(), 0 * unit])
        return Scale(centre, torch.stack([unit, torch.ones_like(unit)]).diag())

    def distribution(self, sites: Sites, eta: Tensor, scale: Scale, data: Data) -> Distribution:
        concentration = _dispersion(sites, scale) ** -2
        margin = learned(data.rows, _margin_of_counts)
        return zeros.ZerosAndCounts(self.zero_log_odds(sites, eta, margin), eta[:, 0], concentration, margin)


BY_FAMILY: dict[str | None, type[OutputModel]] = {
    "binomial": OfTrials,
    "categorical": OfCategories,
    "hurdle_gamma": OfAmounts,
    "zero_inflated_poisson": OfCounts,
}
