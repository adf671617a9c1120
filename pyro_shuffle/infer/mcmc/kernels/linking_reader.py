"""Reads the linking model's priors and data into the compiled sampler's arrays, and carries points to and fro."""

from __future__ import annotations

from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.distributions.ranked import Levels
from pyro_shuffle.infer.mcmc.kernels.base import is_normal
from pyro_shuffle.models import mismatch
from pyro_shuffle.models.linking import AT_RANDOM, BINARY_SIGMA, CENSORING
from pyro_shuffle.models.linking_design import Design
from pyro_shuffle.models.linking_effects import OF_INPUTS
from pyro_shuffle.ops.linking import arrays
from pyro_shuffle.ops.linking.arrays import NODES, Effects, Inputs, Outputs, Priors, Values
from pyro_shuffle.ops.linking.warp import WAVES
from pyro_shuffle.program.target import Run, Target

if TYPE_CHECKING:
    from pyro_shuffle.ops.linking.censored import BothValues

_NO_SINGLES = np.zeros(0, np.int64)
_VALUES = [field.name for field in fields(Values)]
_FIXED = 1e-9  # the prior deviation that holds a fixed vector in place
# Each site's place among the scalars, and the value that stands in where the model has no such site.
_SCALES = {
    "sigma": (arrays.SIGMA, BINARY_SIGMA),
    "group_scale": (arrays.GROUP_SCALE, 0.0),
    "group_noise_scale": (arrays.GROUP_NOISE_SCALE, 0.0),
    "tail_scale": (arrays.TAIL_SCALE, 1.0),
    "stranger_scale": (arrays.STRANGER_SCALE, 1.0),
}
_SHARES = {"tail_share": arrays.TAIL_SHARE, mismatch.LOCALITY: arrays.LOCALITY, mismatch.RATE: arrays.RATE}
_CENSORING_SHARES = {AT_RANDOM: arrays.RATE}


class Unsuited(Exception):
    """The model's sites are not those that the compiled sampler knows."""


class Reader:
    """All of a chain's `Values` but its matching are slices of one vector, which a point determines.

    A site's *coordinate* is its value, or the logarithm of a scale, or the log odds of a share within its bounds.
    Whatever the prior, that is a linear function of the site's part of the point.

    It reads the sites whose names begin with `prefix`. A point here has only their `entries`, by default all.
    The `singles` are the places of the row terms whose coefficients are drawn one at a time, in rising order.
    """

    def __init__(
        self,
        target: Target,
        design: Design,
        run: Run,
        prefix: str = "",
        entries: np.ndarray | None = None,
        singles: np.ndarray = _NO_SINGLES,
    ) -> None:
        self._target = target
        self._run = run
        self._prefix = prefix
        present = {name.removeprefix(prefix): value for name, value in run.values.items() if name.startswith(prefix)}
        shares = _CENSORING_SHARES if prefix == CENSORING else _SHARES
        groups = design.num_groups
        counts = [effect.num_levels for effect in design.effects]
        first_effect = arrays.FIRST_TERM + len(design.term_names)
        sizes = {
            "scalars": first_effect + len(counts),
            "term_coef": len(design.term),
            "intercept": 1,
            "context": design.context.shape[1],
            "group_effect": groups,
            "group_noise": groups,
            "level_effect": sum(counts),
            "level_lean": len(design.leans),
            "noise_coef": design.noise_terms.shape[1] if "noise_coef" in present else 0,
            "warp": WAVES if "warp" in present else 0,
            mismatch.COEF: present[mismatch.COEF].numel() if mismatch.COEF in present else 0,
        }
        ends = np.cumsum(list(sizes.values()))
        self._slices = {name: slice(end - sizes[name], end) for name, end in zip(sizes, ends, strict=True)}
        self.size = int(ends[-1])
        self._constants = np.zeros(self.size)
        self._places = np.full(sum(target.sizes), -1)  # in the vector, of each entry of a point
        self._offsets = np.zeros(len(self._places))  # entry = offset + gain · coordinate
        self._gains = np.ones(len(self._places))

        self._free = np.zeros(sizes["scalars"], bool)
        self._bounds = np.tile([0.0, 1.0], (sizes["scalars"], 1))
        self._tables = np.zeros((sizes["scalars"], len(NODES)))
        for name, (place, absent) in _SCALES.items():
            self._constants[place] = absent
            self._read_scales(name, np.array([place]))
        self._read_scales("term_scale", np.arange(arrays.FIRST_TERM, first_effect))
        self._read_scales("level_scale", np.arange(first_effect, sizes["scalars"]))
        for name, place in shares.items():
            self._read_share(name, place)
        if prefix and "stranger_scale" in present:
            self._constants[arrays.LOCALITY] = 1.0
        # The single coefficients go first.
        order = np.append(singles, np.delete(np.arange(len(design.term)), singles))
        normals = {name: self._read_normal(name, order if name == "term_coef" else None) for name in list(sizes)[1:]}
        if entries is not None:
            self._places = self._places[entries]
            self._offsets = self._offsets[entries]
            self._gains = self._gains[entries]
        if (self._places < 0).any():
            raise Unsuited
        is_share = np.isin(np.arange(sizes["scalars"]), list(shares.values()))
        self._shares = np.flatnonzero(self._free & is_share)
        self._scales = np.flatnonzero(self._free & ~is_share)

        # The sampler holds the coefficients and the groups' effects already multiplied by their scales.
        term = arrays.FIRST_TERM + design.term.numpy()[order]
        self._scale_of = np.full(len(self._constants), -1)
        self._scale_of[self._slices["term_coef"]] = term
        for name, place in (("group_effect", arrays.GROUP_SCALE), ("group_noise", arrays.GROUP_NOISE_SCALE)):
            normals[name] = np.repeat([[0.0], [1.0]], groups, 1)
            if self._constants[place]:
                self._scale_of[self._slices[name]] = place
        normals["level_effect"] = np.repeat([[0.0], [1.0]], sum(counts), 1)
        self._scale_of[self._slices["level_effect"]] = np.repeat(np.arange(first_effect, sizes["scalars"]), counts)
        self._scaled = np.flatnonzero(self._scale_of >= 0)
        if not np.isin(self._scaled, self._places).all():
            raise Unsuited
        self._normals = np.column_stack([np.zeros((2, sizes["scalars"])), *normals.values()])
        first = self._slices["term_coef"].start
        self._singles = slice(first, first + len(singles))
        self._coef = slice(self._singles.stop, self._slices["context"].stop)
        self.priors = Priors.converted(
            coef=self._normals[:, self._coef],
            term=self._scale_of[self._coef].copy(),
            single_sd=self._normals[1, self._singles].copy(),
            single_starts=np.append(0, np.bincount(design.term.numpy()[singles]).cumsum()),
            level_lean=normals["level_lean"],
            noise_coef=normals["noise_coef"],
            warp=normals["warp"],
            mismatch_coef=normals[mismatch.COEF],
            free=self._free,
            bounds=self._bounds,
            tables=self._tables,
            first_effect=first_effect,
        )

    def vectors(self, points: Tensor) -> np.ndarray:
        """(chains, ...): the vector of each point."""
        from scipy.special import expit  # slow to import

        vectors = np.tile(self._constants, (len(points), 1))
        vectors[:, self._places] = (points.numpy() - self._offsets) / self._gains
        low, high = self._bounds[self._shares].T
        vectors[:, self._shares] = low + (high - low) * expit(vectors[:, self._shares])
        vectors[:, self._scales] = np.exp(vectors[:, self._scales])
        vectors[:, self._scaled] *= vectors[:, self._scale_of[self._scaled]]
        return vectors

    def points(self, vectors: np.ndarray) -> Tensor:
        entries = self._offsets + self._gains * self._coordinates(vectors)[:, self._places]
        return torch.from_numpy(np.ascontiguousarray(entries)).to(self._target.rows.x.dtype)

    def values(self, vector: np.ndarray, holder: np.ndarray) -> Values:
        """Views of one chain's vector, so that the sampler's updates change it."""
        parts = {name: vector[self._slices[name]] for name in _VALUES if name in self._slices}
        return Values(**parts, coef=vector[self._coef], single_coef=vector[self._singles], holder=holder)

    def log_prior(self, vector: np.ndarray) -> float:
        """That of the point, up to a constant, as the sampler understands `priors`."""
        from pyro_shuffle.ops.linking.draws import tabulated  # numba is slow to import

        coordinates = self._coordinates(vector[None])[0]
        total = sum(tabulated(self._tables[place], coordinates[place]) for place in np.flatnonzero(self._free))
        places = self._places[self._places >= len(self._free)]
        centres = np.where(self._scale_of[places] < 0, self._normals[0, places], 0.0)
        return float(total - np.square((coordinates[places] - centres) / self._normals[1, places]).sum() / 2)

    def _coordinates(self, vectors: np.ndarray) -> np.ndarray:
        from scipy.special import logit  # slow to import

        coordinates = vectors.copy()
        coordinates[:, self._scaled] /= vectors[:, self._scale_of[self._scaled]]
        coordinates[:, self._scales] = np.log(vectors[:, self._scales])
        low, high = self._bounds[self._shares].T
        coordinates[:, self._shares] = logit((vectors[:, self._shares] - low) / (high - low))
        return coordinates

    def _read_site(self, name: str, places: np.ndarray, at_zero: float, at_one: float) -> bool:
        """Note where a site lies, given its values at the coordinates 0 and 1. False if it is fixed or absent."""
        name = self._prefix + name
        value = self._run.values.get(name)
        if value is None:
            return False
        if value.numel() != len(places):
            raise Unsuited
        self._constants[places] = _numbers(value).ravel()
        if name not in self._target.sites:
            return False
        if name not in self._run.inverses:
            raise Unsuited
        inverse = self._run.inverses[name]
        zero, one = (_numbers(inverse(torch.full_like(value, at))).ravel() for at in (at_zero, at_one))
        entries = self._target.indices([name]).numpy()
        self._places[entries] = places
        self._offsets[entries] = zero
        self._gains[entries] = one - zero
        return True

    def _read_scales(self, name: str, places: np.ndarray) -> None:
        if self._read_site(name, places, 1.0, np.e):
            self._free[places] = True
            self._tables[places] = self._log_prob(name, np.exp(NODES)) + NODES

    def _read_share(self, name: str, place: int) -> None:
        from scipy.special import expit, log_expit  # slow to import

        if self._prefix + name in self._target.sites:
            support = cells(self._run.fns[self._prefix + name]).support
            self._bounds[place] = [float(getattr(support, end, np.nan)) for end in ("lower_bound", "upper_bound")]
        low, high = self._bounds[place]
        if not 0 <= low < high <= 1:
            raise Unsuited
        if self._read_site(name, np.array([place]), (low + high) / 2, low + (high - low) * expit(1)):
            self._free[place] = True
            log_prob = self._log_prob(name, low + (high - low) * expit(NODES))[0]
            self._tables[place] = log_prob + log_expit(NODES) + log_expit(-NODES)

    def _read_normal(self, name: str, order: np.ndarray | None) -> np.ndarray:
        """The means and deviations of a vector's prior. The sampler holds its entries in that `order`."""
        places = np.arange(len(self._constants))[self._slices[name]]
        order = np.arange(len(places)) if order is None else order
        if not self._read_site(name, places[np.argsort(order)], 0.0, 1.0):
            return np.array([self._constants[places], np.full(len(places), _FIXED)])
        fn = self._run.fns[self._prefix + name]
        if not is_normal(fn):
            raise Unsuited
        return np.array([_numbers(fn.mean).ravel(), _numbers(fn.stddev).ravel()])[:, order].copy()

    def _log_prob(self, name: str, grid: np.ndarray) -> np.ndarray:
        """(entries, len(grid)): the prior of each entry of a site."""
        fn = cells(self._run.fns[self._prefix + name])
        if fn.event_shape:
            raise Unsuited
        return _numbers(fn.log_prob(torch.from_numpy(grid)[:, None])).T


class CensoredReader:
    """As `Reader`, for the two regressions of a censored output. A vector is the event's, and then the censoring's."""

    def __init__(self, target: Target, design: Design, run: Run, singles: np.ndarray) -> None:
        self._of_censoring = target.indices([name for name in target.sites if name.startswith(CENSORING)]).numpy()
        self._of_event = np.setdiff1d(np.arange(sum(target.sizes)), self._of_censoring)
        self._order = np.argsort(np.append(self._of_event, self._of_censoring))
        self.event = Reader(target, design, run, "", self._of_event, singles)
        self.censoring = Reader(target, design, run, CENSORING, self._of_censoring, singles)
        self._split = self.event.size

    def vectors(self, points: Tensor) -> np.ndarray:
        of_event = self.event.vectors(points[:, self._of_event])
        return np.hstack([of_event, self.censoring.vectors(points[:, self._of_censoring])])

    def points(self, vectors: np.ndarray) -> Tensor:
        parts = [self.event.points(vectors[:, : self._split]), self.censoring.points(vectors[:, self._split :])]
        return torch.cat(parts, 1)[:, self._order]

    def values(self, vector: np.ndarray, holder: np.ndarray) -> BothValues:
        from pyro_shuffle.ops.linking.censored import BothValues  # numba is slow to import

        event = self.event.values(vector[: self._split], holder)
        return BothValues(event, self.censoring.values(vector[self._split :], holder))

    def log_prior(self, vector: np.ndarray) -> float:
        return self.event.log_prior(vector[: self._split]) + self.censoring.log_prior(vector[self._split :])


def read_inputs(target: Target, design: Design, priors: Priors, singles: np.ndarray = _NO_SINGLES) -> Inputs:
    rows = target.rows
    count = len(rows)
    noise_terms = _numbers(design.noise_terms)[:, : priors.noise_coef.shape[1]]
    with_ones = np.column_stack([np.ones(count), noise_terms])[: rows.num_inputs]
    link_scores = np.zeros((count, 0))
    reference = np.zeros((0, 0))
    if rows.mismatch is not None and priors.mismatch_coef.size:
        uncentred = mismatch.reference_scores(Data.from_rows(rows))
        centre = Moments.of(uncentred).mean
        link_scores = _numbers(rows.mismatch.scores - centre)
        reference = _numbers(uncentred - centre)
    group_terms = [_numbers(design.group_terms), np.ones(design.num_groups), _numbers(design.context)]
    row_terms = _numbers(design.row_terms)
    typical_terms = _numbers(design.typical_terms)
    return Inputs.converted(
        group=design.group.numpy(),
        real=np.arange(count) < rows.num_inputs,
        doubtful=np.zeros(count, bool) if rows.mismatch is None else rows.mismatch.doubtful.numpy(),
        row_terms=np.delete(row_terms, singles, 1) if len(singles) else row_terms,
        typical_terms=np.delete(typical_terms, singles, 1),
        group_terms=np.column_stack(group_terms),
        single_terms=np.hstack([row_terms.T[singles], typical_terms.T[singles]]),
        known_group=design.known_group.numpy(),
        noise_terms=noise_terms.T,
        noise_gram=with_ones.T @ with_ones / len(with_ones),
        link_scores=link_scores,
        reference_scores=reference,
    )


def read_effects(design: Design) -> Effects | None:
    if not design.effects:
        return None
    by_row = [design.group if effect.of_groups else slice(None) for effect in design.effects]
    followers = [len(design.effects) if lean.follower is None else lean.follower for lean in design.leans]
    return Effects.converted(
        levels=np.stack([effect.level[rows].numpy() for effect, rows in zip(design.effects, by_row, strict=True)]),
        columns=np.stack([effect.column[rows].numpy() for effect, rows in zip(design.effects, by_row, strict=True)]),
        starts=np.cumsum([0, *(effect.num_levels for effect in design.effects)]),
        of_groups=np.array([effect.of_groups for effect in design.effects]),
        followers=np.array(followers, np.int64),
        leaders=np.array([lean.leader for lean in design.leans], np.int64),
        repeated=next((place for place, effect in enumerate(design.effects) if effect.name == OF_INPUTS), -1),
    )


def read_outputs(target: Target, design: Design, levels: Levels) -> tuple[Outputs, np.ndarray]:
    """The outputs by position, and the log share of each one's value, which is 0 if it is missing."""
    rows = target.rows
    assert rows.y is not None
    y = rows.y[rows.groups.outputs]
    seen = ~y.isnan().reshape(len(y), -1).any(1)
    level = levels.index(y.nan_to_num() if design.survival is None else design.survival.code(y.nan_to_num()))
    lower, upper, log_share = (_numbers(part[level] * seen) for part in (levels.lower, levels.upper, levels.log_share))
    return Outputs.converted(np.append(rows.groups.starts.numpy(), len(y)), seen.numpy(), lower, upper), log_share


def _numbers(value: Any) -> np.ndarray:
    return value.detach().double().numpy()
