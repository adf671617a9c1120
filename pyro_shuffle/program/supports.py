"""The map from unconstrained numbers to the values that a site can take."""

from __future__ import annotations

import math
from typing import Any

import torch
from pyro.distributions import Empirical, constraints
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to
from torch.distributions.transforms import ComposeTransform, IndependentTransform
from torch.distributions.utils import tril_matrix_to_vec, vec_to_tril_matrix

from pyro_shuffle.distributions.bounds import base_of, hides_bounds
from pyro_shuffle.distributions.outputs import cells


def support_of(fn: Distribution) -> constraints.Constraint:
    """The support of `fn`, or a wider one where its own has no transform."""
    scalar = cells(fn)
    if hides_bounds(scalar) and all(step.bijective and step.event_dim == 0 for step in scalar.transforms):
        inner = support_of(cells(scalar.base_dist))
        if not inner.is_discrete and inner.event_dim == 0:
            return _Image(ComposeTransform([transform_onto(inner), *scalar.transforms]))
    support: Any = fn.support
    if isinstance(base_of(support), torch.distributions.constraints.MixtureSameFamilyConstraint):
        shared = base_of(support).base_constraint
        if not any(isinstance(bound, Tensor) for bound in vars(base_of(shared)).values()):
            events = support.event_dim - shared.event_dim
            return constraints.independent(shared, events) if events else shared
    if isinstance(scalar, torch.distributions.GeneralizedPareto):  # its upper bound is usually infinite
        return constraints.greater_than(scalar.loc)
    return support


def is_half_line(support: constraints.Constraint) -> bool:
    support = base_of(support)
    bound = getattr(support, "lower_bound", None)
    return isinstance(bound, int | float) and bound == 0 and not hasattr(support, "upper_bound")


def transform_onto(support: constraints.Constraint) -> Transform:
    """`biject_to`, which lacks some supports."""
    base = base_of(support)
    if isinstance(base, _Image):
        return base.transform
    for known, kind in ((constraints.positive_definite, _PositiveDefinite), (constraints.sphere, _Sphere)):
        if isinstance(base, type(known)):
            return IndependentTransform(kind(), support.event_dim - base.event_dim)
    return biject_to(support)


def require_support(name: str, fn: Distribution) -> None:
    """Raise unless a sampler can move a latent site with this distribution."""
    family = type(cells(fn)).__name__
    if isinstance(cells(fn), Empirical):
        raise ValueError(f"The site {name!r} is Empirical, which has no density. Sample an index from a Categorical.")
    try:
        support = support_of(fn)
    except NotImplementedError:
        raise ValueError(
            f"The site {name!r} has the distribution {family}, which does not say what values it takes. Use a subclass "
            "with a `support`, such as constraints.real."
        ) from None
    try:
        if not support.is_discrete:
            transform_onto(support)
    except NotImplementedError:
        raise ValueError(
            f"The site {name!r} has the distribution {family}, and there is no transform onto its support, {support}. "
            "Build the value from sites with plain supports, or register one with torch.distributions.biject_to."
        ) from None


class _Image(constraints.Constraint):
    """The values that `transform` gives, entry by entry. A shifted Exponential has such a support."""

    def __init__(self, transform: Transform) -> None:
        self.transform = transform


class _PositiveDefinite(Transform):
    """`L @ L.T`, where the vector fills the lower triangle of L, with the diagonal on the log scale."""

    domain = constraints.real_vector
    codomain = constraints.positive_definite
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        lower = vec_to_tril_matrix(x)
        root = lower.tril(-1) + lower.diagonal(0, -2, -1).exp().diag_embed()
        return root @ root.mT

    def _inverse(self, y: Tensor) -> Tensor:
        root = torch.linalg.cholesky(y)
        return tril_matrix_to_vec(root.tril(-1) + root.diagonal(0, -2, -1).log().diag_embed())

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        # That of L to L L' is 2^d Π L_ii^(d - i), for i from 0, and the exponential adds one to each power.
        size = y.shape[-1]
        powers = torch.arange(size + 1, 1, -1, dtype=x.dtype, device=x.device)
        return size * math.log(2) + (powers * vec_to_tril_matrix(x).diagonal(0, -2, -1)).sum(-1)

    def inverse_shape(self, shape: Any) -> Any:
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)


class _Sphere(Transform):
    """A vector's direction. Its length is free, so it is given a density of its own, which keeps it near 1."""

    domain = constraints.real_vector
    codomain = constraints.sphere

    def _call(self, x: Tensor) -> Tensor:
        return x / x.norm(dim=-1, keepdim=True)

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.where(y.norm(dim=-1, keepdim=True) > 0, y, y.shape[-1] ** -0.5)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -8 * x.norm(dim=-1).log().square() - x.shape[-1] * x.norm(dim=-1).log()
