"""Distributions of right-censored times, with proportional hazards.

An output is (time, event). With the event 1, `log_prob` is the log density of the time. With 0, it is the log chance of
outliving it. Censoring is taken to say nothing of the lifetime, nor of which input the output belongs to.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_shuffle.distributions.family import Allowed, FamilyDistribution, count_below, pick

_STRETCHES = 24  # of equally many event times, and as many again of equal length, over which survival is summed
_LEAST_HAZARD = 1e-30


class FollowUp(NamedTuple):
    """What the fitted outputs say without their inputs. They have J distinct times of events, and C of censoring."""

    times: Tensor  # (J,) rising
    events: Tensor  # (J,) how many at each
    hazards: Tensor  # (J,) the rise at each of the pooled cumulative hazard, by Fleming and Harrington's rule for ties
    censoring_times: Tensor  # (C + 1,) rising. The last is the end of follow-up.
    censored_by: Tensor  # (C,) the chance of being censored by each, by Kaplan and Meier's estimate

    @classmethod
    def of(cls, y: Tensor) -> FollowUp:
        """For outputs (N, 2), none of them missing."""
        time, event = y.double().unbind(-1)
        ordered = time.sort().values
        times, events = time[event == 1].unique(return_counts=True)
        at_risk = len(time) - torch.searchsorted(ordered, times).double()
        hazards = (at_risk + 1).digamma() - (at_risk - events + 1).digamma()  # 1/n + 1/(n - 1) + ... for the ties
        censoring_times, censored = time[event == 0].unique(return_counts=True)
        later = len(time) - torch.searchsorted(ordered, censoring_times, right=True).double()
        censored_by = 1 - (later / (later + censored)).cumprod(0)
        return cls(times, events.double(), hazards, torch.cat([censoring_times, ordered[-1:]]), censored_by)

    @classmethod
    def endless(cls, like: Tensor) -> FollowUp:
        """For a model that has no outputs to go by, and so simulates whole lifetimes."""
        nothing = like.new_zeros(0)
        return cls(nothing, nothing, nothing, like.new_full((1,), torch.inf), nothing)

    @property
    def end(self) -> Tensor:
        return self.censoring_times[-1]

    def passed(self, time: Tensor) -> Tensor:
        """How many of `times` are at or before each time."""
        return torch.searchsorted(self.times.to(time), time.contiguous(), right=True)


def _has_flag(value: Tensor) -> Tensor:
    return (value[..., 1] == 0) | (value[..., 1] == 1)


def _is_after_zero(value: Tensor) -> Tensor:
    return (value[..., 0] > 0) & _has_flag(value)


def _is_from_zero(value: Tensor) -> Tensor:
    return (value[..., 0] >= 0) & _has_flag(value)


class Lifetimes(FamilyDistribution):
    """The cumulative hazard is exp(eta) times that of a baseline.

    A prediction is of a row that is followed to the end of the fitted follow-up. So `mean` holds the restricted mean
    survival time, and the risk of an event by then. `sample` also censors at random, as the fitted outputs were.
    """

    follow_up: FollowUp
    separated = "rows that are all censored from the others"

    def _lifetime(self, log_baseline: Tensor) -> Tensor:
        """The time at which the baseline's cumulative hazard reaches exp(`log_baseline`). It may be infinite."""
        raise NotImplementedError

    def _censored_at(self, limit: Tensor, sample_shape: tuple[int, ...]) -> Tensor:
        lifetime = self._lifetime((-self._uniform(sample_shape).log()).log() - self.eta).detach()
        return torch.stack([lifetime.minimum(limit), (lifetime <= limit).to(lifetime.dtype)], -1)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        place = count_below(self.follow_up.censored_by, self._uniform(sample_shape))
        return self._censored_at(self.follow_up.censoring_times.to(self.eta)[place], sample_shape)

    def sample_prediction(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self._censored_at(self.follow_up.end.to(self.eta), sample_shape)

    def checked(self, value: Tensor) -> dict[str, Tensor]:
        """The event less the pooled cumulative hazard. It has no unit, and depends little on the censoring."""
        cumulative = pad(self.follow_up.hazards.cumsum(0), (1, 0)).to(value)
        return {"log-rank score": value[..., 1] - cumulative[self.follow_up.passed(value[..., 0])]}

    def extremity(self, value: Tensor) -> Tensor:
        return value[:, 1:].double() / 2


class Weibull(Lifetimes):
    """The cumulative hazard is exp(eta) time^shape."""

    support = Allowed("(time, event), with a time above 0 and an event of 0 or 1", _is_after_zero, event_dim=1)

    def __init__(self, eta: Tensor, shape: Tensor, follow_up: FollowUp) -> None:
        self.power = shape
        self.follow_up = follow_up
        super().__init__(eta, eta.shape, shape.shape, event_shape=(2,))

    def log_prob(self, value: Tensor) -> Tensor:
        log_time = value[..., 0].log()
        log_cumulative = self.eta + self.power * log_time
        return value[..., 1] * (log_cumulative + self.power.log() - log_time) - log_cumulative.exp()

    def _lifetime(self, log_baseline: Tensor) -> Tensor:
        return (log_baseline / self.power).exp()

    @property
    def mean(self) -> Tensor:
        end = self.follow_up.end.to(self.eta)
        eta = self._spread(self.eta)
        at_end = (eta + self.power * end.log()).exp()
        log_share = torch.special.gammainc(self._spread(1 / self.power), at_end).log()  # of the whole mean
        restricted = ((1 + 1 / self.power).lgamma() - eta / self.power + log_share).exp()
        restricted = torch.where(log_share.isfinite(), restricted, end)  # where next to nobody has an event
        return torch.stack([restricted, -(-at_end).expm1()], -1)


class Cox(Lifetimes):
    """The baseline's cumulative hazard rises by `hazards` (..., J) at the fitted times of events, and nowhere else.

    An event is known only to have come since the last of those times, which is exact for times that were rounded. Its
    chance is divided by `spans` (J,), the stretch of time that it stands for, to give a density.
    """

    support = Allowed("(time, event), with a time of 0 or more and an event of 0 or 1", _is_from_zero, event_dim=1)

    def __init__(self, eta: Tensor, hazards: Tensor, spans: Tensor, follow_up: FollowUp) -> None:
        self.follow_up = follow_up
        self._hazards = hazards
        self._spans = spans
        self._cumulative = pad(hazards.cumsum(-1), (1, 0))
        super().__init__(eta, eta.shape, hazards.shape[:-1], event_shape=(2,))

    def log_prob(self, value: Tensor) -> Tensor:
        time = value[..., 0].abs()  # a contiguous copy for the searches, which a compiled graph does not skip
        is_event = value[..., 1] == 1
        place = count_below(self.follow_up.times[:-1], time)
        risk = self.eta.exp()
        outlived = risk * pick(self._cumulative, torch.where(is_event, place, self.follow_up.passed(time)))
        at_event = (risk * pick(self._hazards, place)).clamp(min=_LEAST_HAZARD)
        log_density = (-(-at_event).expm1()).log() - self._spans.log().to(time)[place]
        return torch.where(is_event, log_density, 0.0) - outlived

    def marginal_log_prob(self, value: Tensor) -> Tensor:
        return Cox(value.new_zeros(()), self.follow_up.hazards.to(value), self._spans, self.follow_up).log_prob(value)

    def _lifetime(self, log_baseline: Tensor) -> Tensor:
        place = count_below(self._cumulative, log_baseline.exp()).clamp(min=1) - 1
        return pad(self.follow_up.times, (0, 1), value=torch.inf).to(self.eta)[place]

    @property
    def mean(self) -> Tensor:
        """The area under the survival curve, a stretch of time at a time, with the mean cumulative hazard of each."""
        edges = torch.cat([self.follow_up.times.new_zeros(1), self.follow_up.times, self.follow_up.end[None]])
        areas = pad((self._cumulative * edges.diff().to(self.eta)).cumsum(-1), (1, 0))
        risk = self._spread(self.eta.exp())
        restricted = torch.zeros_like(risk)
        for first, last in _stretches(edges):
            length = (edges[last] - edges[first]).to(risk)
            restricted = restricted + length * (risk * ((areas[..., first] - areas[..., last]) / length)).exp()
        return torch.stack([restricted, -(-risk * self._cumulative[..., -1]).expm1()], -1)


def _stretches(edges: Tensor) -> list[tuple[int, int]]:
    """Pairs of places in the rising `edges` that cover them. None is empty, long, or holds many of them."""
    edges = edges.cpu()
    shares = torch.linspace(0, 1, _STRETCHES + 1, dtype=edges.dtype, device="cpu")
    by_length = torch.searchsorted(edges, shares * edges[-1]).clamp(max=len(edges) - 1)
    places = torch.cat([(shares * (len(edges) - 1)).round().long(), by_length]).unique().tolist()
    return [(first, last) for first, last in itertools.pairwise(places) if edges[last] > edges[first]]
