"""Families for right-censored times. In both, a coefficient is the log of a hazard ratio."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_shuffle.data import Data
from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.distributions import lifetimes
from pyro_shuffle.distributions.lifetimes import FollowUp
from pyro_shuffle.errors import DataError
from pyro_shuffle.models.families import base
from pyro_shuffle.models.families.base import Family, Predictor
from pyro_shuffle.models.priors import Coordinates, Sites
from pyro_shuffle.tables.cells import ANSWERS

_MOST_KNOTS = 12  # at quantiles of the events, and as many again where censoring is abrupt
_FEW_AT_RISK = 10  # among whom any censoring looks abrupt
_MISFIT = 0.05  # see `_where_censoring_is_abrupt`
_LEVEL, _TREND, _WANDER = 2.5, 2.0, 0.5  # prior deviations of the baseline; the last two for a unit of normal score


def _follow_up(rows: Rows) -> FollowUp:
    y = base.observed_outputs(rows)
    return FollowUp.endless(rows.scaling.y.mean) if y is None else FollowUp.of(y)


class _Survival(Family):
    link = "log"
    ratio = "hazard ratio"
    outputs = "censored"
    has_intercept = False

    def describe_centre(self) -> str:
        return "0"

    def check_targets(self, rows: Rows) -> None:
        if (y := rows.scaling.fitted_y) is None:
            return
        base.require_two_columns(rows, self.name, "time, event")
        self._check_words(rows)
        is_time = torch.tensor([True, False], device=y.device)
        advice = (
            "The event must be 1 if it happened, and 0 if the time is censored. Recode it, and name the time first."
        )
        base.refuse_values(rows, ~is_time & (y != 0) & (y != 1), advice)
        base.refuse_values(
            rows, is_time & (y < 0), "A time cannot be negative. Correct it, or mark the row as missing."
        )
        if not (y[:, 1] == 1).any():
            raise DataError("Every time in y is censored, so there is no hazard to fit. The event is 1 if it happened.")

    @staticmethod
    def _check_words(rows: Rows) -> None:
        if rows.names.encoding is None:
            return
        time, event = base.target_columns(rows)
        if time.levels is not None:
            raise DataError(f"The time {time.name!r} holds words. Give numbers, and name the time before the event.")
        if event.levels is None or event.ordered:
            return
        if [ANSWERS.get(word.lower()) for word in event.levels] != [0, 1]:
            raise DataError(
                f"The event {event.name!r} holds the words {event.levels}, and it is not known which means that it "
                f"happened. Recode it as 0 and 1, or compare it in a formula, as Surv(time, {event.name} == 'word')."
            )

    def eta_moments(self, rows: Rows) -> Moments:
        return base.unit_moments(rows.scaling.y.mean.new_zeros(()))


def _typical_time(rows: Rows) -> Tensor:
    """The log of the events' geometric mean time, and that of the cumulative hazard by then if the hazard is flat."""
    y = base.observed_outputs(rows)
    if y is None:
        return rows.scaling.y.mean.new_zeros(2)
    log_time = y[y[:, 1] == 1, 0].log().mean()
    return torch.stack([log_time, log_time + (y[:, 1].sum() / y[:, 0].sum()).log()])


class Weibull(_Survival):
    """It samples the intercept itself, since the time's unit moves that by an amount that depends on the shape."""

    name = "weibull"
    text = "Weibull(cumulative hazard = exp(intercept + eta) * time^shape), right-censored"
    defaults = {
        "shape": "LogNormal(0, 1)",
        "intercept": "Normal(log(t * events / total time) - shape * log(t) - mean(x) @ coef, 2.5), t a typical time",
    }

    def check_targets(self, rows: Rows) -> None:
        super().check_targets(rows)
        if (y := rows.scaling.fitted_y) is not None:
            advice = (
                "A Weibull time must be above 0. Put half of the time's unit in its place, or use likelihood='cox'."
            )
            base.refuse_values(rows, torch.tensor([True, False], device=y.device) & (y == 0), advice)

    def distribution(self, sites: Sites, predictor: Predictor, data: Data) -> Distribution:
        log_time, log_hazard = base.learned(data.rows, _typical_time).to(data.x)
        shape = sites("shape", (), dist.LogNormal(0 * log_time, 1.0), Coordinates())
        centre = log_hazard - shape * log_time - predictor.centre
        intercept = sites("intercept", (), dist.Normal(centre, 2.5), Coordinates(centre))
        return lifetimes.Weibull(intercept + predictor.eta, shape, base.learned(data.rows, _follow_up))


class _Knots(NamedTuple):
    """P knots among the J distinct times of events. Only the order of the times places them."""

    weights: Tensor  # (J, P) of each knot in the straight line between the two nearest
    prior_root: Tensor  # (P, P) the Cholesky factor of the prior's covariance
    spans: Tensor  # (J,) the time that each stands for, were the pooled hazard flat between knots


def _knots(rows: Rows) -> _Knots:
    """They lie at quantiles of the events, closer together at both ends, where the rows at risk change fastest."""
    from scipy.special import ndtri

    follow_up = base.learned(rows, _follow_up)
    times, events, hazards = (part.cpu().numpy() for part in follow_up[:3])
    quantiles = (events.cumsum() - events / 2) / events.sum()
    scores = ndtri(quantiles)
    count = min(round(events.sum() ** (1 / 3)) + 1, _MOST_KNOTS)
    wanted = (1 - np.cos(np.linspace(0, np.pi, count))) / 2
    regular = np.unique(np.abs(quantiles[:, None] - wanted).argmin(0))
    censoring = _cumulative_censoring(follow_up)
    places = _where_censoring_is_abrupt(regular, scores, events, censoring)
    knots = scores[places]
    weights = np.column_stack([np.interp(scores, knots, unit) for unit in np.eye(len(knots))])

    # A level, a trend, and a random walk that starts from the median event.
    walk = np.minimum.outer(np.abs(knots), np.abs(knots)) * (np.outer(knots, knots) > 0)
    covariance = _LEVEL**2 + _TREND**2 * np.outer(knots, knots) + _WANDER**2 * walk
    # Beside each added knot, a step whose variance is the hazard of censoring there.
    is_added = ~np.isin(places, regular)
    steps = np.append(0.0, np.diff(censoring[places]) * (is_added[1:] | is_added[:-1])).cumsum()
    covariance += np.minimum.outer(steps, steps)

    ends = places[1:] if len(places) > 1 else places
    piece = np.searchsorted(ends, np.arange(len(times)))
    lengths = np.diff(times[ends], prepend=0.0)
    spans = hazards * (np.where(lengths > 0, lengths, 1.0) / np.bincount(piece, hazards))[piece]
    parts = (weights, np.linalg.cholesky(covariance), spans)
    return _Knots(*(torch.tensor(part, device=follow_up.times.device) for part in parts))


def _cumulative_censoring(follow_up: FollowUp) -> np.ndarray:
    """(J,) the cumulative hazard of censoring before each time of an event. It stops rising once few are at risk."""
    ends = follow_up.censoring_times[:-1].cpu().numpy()
    followed = 1 - np.append(0.0, follow_up.censored_by.cpu().numpy())
    cumulative = -np.log(followed[np.searchsorted(ends, follow_up.times.cpu().numpy())])
    at_risk = (follow_up.events / follow_up.hazards).cpu().numpy()
    return cumulative.clip(max=cumulative[at_risk >= _FEW_AT_RISK].max(initial=0.0))


def _where_censoring_is_abrupt(
    places: np.ndarray, scores: np.ndarray, events: np.ndarray, censoring: np.ndarray
) -> np.ndarray:
    """The knots `places`, and more until straight lines between them follow the cumulative hazard of `censoring`.

    When one cohort's follow-up ends, the mean risk of the rows that are left may jump. A line across that jump pulls
    the cohort's coefficient towards 0, by about twice the misfit below, in standard errors.
    """
    for _ in range(_MOST_KNOTS):
        misfits = events * np.square(censoring - np.interp(scores, scores[places], censoring[places]))
        if misfits.sum() / np.sqrt(events.sum()) < _MISFIT:
            break
        piece = np.searchsorted(places, np.arange(len(scores)))
        worst = np.bincount(piece, misfits).argmax()
        places = np.union1d(places, [np.where(piece == worst, misfits / events, 0.0).argmax()])
    return places


class Cox(_Survival):
    """The baseline hazard is that of all the outputs pooled, times a smooth factor.

    The pooled hazard needs no pairs, and holds all that is abrupt. The factor allows for the rows of high risk leaving
    first, and for censoring that takes rows of one kind. So, as in the partial likelihood, only the order of the times
    matters.
    """

    name = "cox"
    text = "Cox(hazard = pooled hazard * exp(baseline at that time + eta - mean(x) @ coef)), right-censored"
    defaults = {"baseline": "a Normal level, trend and random walk, at quantiles of the events and at abrupt censoring"}

    def check_targets(self, rows: Rows) -> None:
        if rows.scaling.fitted_y is None:
            raise DataError("likelihood='cox' takes its baseline from y. To simulate without outputs, use 'weibull'.")
        super().check_targets(rows)

    def distribution(self, sites: Sites, predictor: Predictor, data: Data) -> Distribution:
        follow_up = base.learned(data.rows, _follow_up)
        knots = base.learned(data.rows, _knots)
        root = knots.prior_root.to(data.x)
        prior = dist.MultivariateNormal(root.new_zeros(len(root)), scale_tril=root)
        baseline = sites("baseline", (len(root),), prior, Coordinates(labels=("knot",)))
        hazards = follow_up.hazards.to(root) * (baseline @ knots.weights.to(root).T).exp()
        return lifetimes.Cox(predictor.eta - predictor.centre, hazards, knots.spans, follow_up)
