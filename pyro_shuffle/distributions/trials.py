"""Distributions of successes in some trials, whose number belongs to the input or to the output."""

from __future__ import annotations

import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.nn.functional import softplus

from pyro_shuffle.distributions import measures, products
from pyro_shuffle.distributions.amounts import beta_draws
from pyro_shuffle.distributions.family import Allowed, FamilyDistribution, is_count
from pyro_shuffle.distributions.ranked import RankedOutputs

_SEPARATED = "rows with no successes, or no failures, from the others"


def _log_chance(successes: Tensor, trials: Tensor, eta: Tensor, concentration: Tensor | None) -> Tensor:
    """Binomial, or with a `concentration` beta-binomial. It is finite even for more successes than trials."""
    failures = (trials - successes).clamp(min=0)
    log_ways = (trials + 1).lgamma() - (successes + 1).lgamma() - (failures + 1).lgamma()
    if concentration is None:
        return successes * eta - trials * softplus(eta, threshold=40) + log_ways
    first = concentration * eta.sigmoid()
    second = concentration * (-eta).sigmoid()
    log_norm = concentration.lgamma() - first.lgamma() - second.lgamma() - (trials + concentration).lgamma()
    return (successes + first).lgamma() + (failures + second).lgamma() + log_norm + log_ways


def _draws(trials: Tensor, eta: Tensor, concentration: Tensor | None) -> Tensor:
    eta = eta.detach().expand(trials.shape)
    chance = eta.sigmoid()
    if concentration is not None:
        chance = beta_draws(concentration * chance, concentration * (-eta).sigmoid())
    return torch.binomial(trials + 0 * chance, chance + 0 * trials)  # under vmap, it cannot broadcast them itself


def _extremity(successes: Tensor, trials: Tensor) -> Tensor:
    found = ((successes > 0).double() + (successes >= trials).double()) / 2
    return found.masked_fill((trials == 0) | (successes > trials), torch.nan).reshape(len(found), -1)


class Binomial(FamilyDistribution):
    """Successes in each input's `trials`, with the chance sigmoid(eta).

    With a `concentration`, each row's chance is drawn from a Beta with that mean.
    """

    separated = _SEPARATED

    def __init__(self, eta: Tensor, trials: Tensor, concentration: Tensor | None = None) -> None:
        self.trials = trials
        self.concentration = concentration
        super().__init__(eta, eta.shape, trials.shape, () if concentration is None else concentration.shape)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.trials)

    def log_prob(self, value: Tensor) -> Tensor:
        log_chance = _log_chance(value, self.trials, self.eta, self.concentration)
        return torch.where(value <= self.trials, log_chance, -torch.inf)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return _draws(self._spread(self.trials, sample_shape), self.eta, self.concentration)

    @property
    def mean(self) -> Tensor:
        return self._spread(self.trials * self.eta.sigmoid())

    def extremity(self, value: Tensor) -> Tensor:
        return _extremity(value, self.trials)


class EqualTrialsBinomial(Binomial):
    """All the rows have one number of `trials`, so that any output can go with any input."""

    def __init__(self, eta: Tensor, trials: int) -> None:
        super().__init__(eta, eta.new_full((), trials))
        self._most = trials

    @property
    def support(self) -> constraints.Constraint:
        return Allowed(f"whole numbers from 0 to {self._most}", lambda value: is_count(value) & (value <= self._most))

    def log_prob(self, value: Tensor) -> Tensor:
        return _log_chance(value, self.trials, self.eta, None)

    def product(self, mean: Tensor) -> products.Product:
        eta = self._spread(self.eta).double()
        return products.Product(eta, -self._most * softplus(eta, threshold=40), 0 * mean)


def _is_successes_and_trials(value: Tensor) -> Tensor:
    return is_count(value).all(-1) & (value[..., 0] <= value[..., 1])


class SuccessesAndTrials(FamilyDistribution):
    """Over outputs (successes, trials). It is the chance of the successes, given the trials.

    `sample` takes its trials from `fitted_trials` at random. A prediction is of one trial.
    """

    support = Allowed("(successes, trials): whole numbers, the first no greater", _is_successes_and_trials, event_dim=1)
    separated = _SEPARATED

    def __init__(self, eta: Tensor, fitted_trials: Tensor, concentration: Tensor | None = None) -> None:
        self.fitted_trials = fitted_trials
        self.concentration = concentration
        super().__init__(eta, eta.shape, () if concentration is None else concentration.shape, event_shape=(2,))

    def log_prob(self, value: Tensor) -> Tensor:
        return _log_chance(value[..., 0], value[..., 1], self.eta, self.concentration)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        trials = self._sample_trials(sample_shape)
        return torch.stack([_draws(trials, self.eta, self.concentration), trials], -1)

    def _sample_trials(self, sample_shape: tuple[int, ...]) -> Tensor:
        count = len(self.fitted_trials)
        return self.fitted_trials.to(self.eta)[(self._uniform(sample_shape) * count).long().clamp(max=count - 1)]

    def sample_prediction(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self._of_one_trial((self._uniform(sample_shape) < self.eta.sigmoid()).to(self.eta.dtype))

    @property
    def mean(self) -> Tensor:
        return self.prediction * self.fitted_trials.to(self.eta).mean()

    @property
    def prediction(self) -> Tensor:
        return self._of_one_trial(self._spread(self.eta.sigmoid()))

    def checked(self, value: Tensor) -> dict[str, Tensor]:
        """A row with no trials counts as a half."""
        successes, trials = value.unbind(-1)
        return {"share of successes": torch.where(trials == 0, 0.5, successes / trials)}

    def extremity(self, value: Tensor) -> Tensor:
        return _extremity(*value.unbind(-1))

    @staticmethod
    def _of_one_trial(successes: Tensor) -> Tensor:
        return torch.stack([successes, torch.ones_like(successes)], -1)


class SuccessesAndRankedTrials(SuccessesAndTrials):
    """The trials depend on the input too, as `of_trials` says, and so tell whose output it is.

    Their chance counts over their share of the data, which keeps the measure of `SuccessesAndTrials`.
    """

    def __init__(self, given_trials: SuccessesAndTrials, of_trials: RankedOutputs) -> None:
        super().__init__(given_trials.eta, given_trials.fitted_trials, given_trials.concentration)
        self.of_trials = of_trials

    def log_prob(self, value: Tensor) -> Tensor:
        trials = value[..., 1].abs()  # a contiguous copy for the searches, which a compiled graph does not skip
        return super().log_prob(value) + self.of_trials.log_prob(trials) - self.of_trials.log_share(trials)

    def _sample_trials(self, sample_shape: tuple[int, ...]) -> Tensor:
        return self.of_trials.expand(self.batch_shape).sample(sample_shape)


products.register(EqualTrialsBinomial, EqualTrialsBinomial.product)
measures.register_plain(EqualTrialsBinomial)
measures.register_plain(Binomial)
