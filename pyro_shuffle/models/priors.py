"""Sites of the built-in models: their default priors, the user's replacements, and sampler coordinates."""

from __future__ import annotations

import copy
import difflib
import inspect
import weakref
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.mask_messenger import MaskMessenger
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint
from torch.distributions.utils import lazy_property

from pyro_shuffle.compat import active_handlers, is_batched
from pyro_shuffle.data import Data
from pyro_shuffle.errors import DataError

COORDINATES = "pyro_shuffle_coordinates"
"""The key under which a site's `infer` dictionary holds its `Coordinates`."""

_ARGUMENTS = ("name", "shape", "data")


class FactorModel(NamedTuple):
    """Marks the site of `NCFR`'s factors, and tells its engine what the trace cannot."""

    gated: bool  # whether the inputs switch the factors
    default_gates: bool  # whether the user left that open, so that a method that needs constant gates may have them
    normal: bool = True  # whether all the outputs are Normal


class Coordinates(NamedTuple):
    """How a site's value follows from a standardised number u, whatever its prior.

    A real site is `loc + scale * u`, and one with a lower bound is `bound + scale * exp(u)`.
    """

    loc: Tensor | float = 0.0
    scale: Tensor | float = 1.0
    start: Callable[[], Tensor] | None = None  # draws a first u; it marks the weights of a network
    labels: tuple[str, ...] = ()  # what each dimension runs over: "x" or "y" for their columns
    spread: Tensor | None = None  # the default prior's standard deviation, where other sites set it
    unlabelled: bool = False  # whether it depends on the order, sign or scale of latent factors
    linear: bool = False  # whether the outputs' mean is linear in this per-row site, so that its mean can stand in
    linking: bool = False  # marks the coefficients of the built-in linking model
    factor_model: FactorModel | None = None
    helper: bool = False  # whether it only serves to build another value, which is the one to read
    entries: tuple[Any, ...] = ()  # the names along a dimension whose label is "entry"


def check_priors(priors: Mapping[str, Any] | None, names: Collection[str]) -> dict[str, Any]:
    """The user's priors, once each is known to name a site and to be of a usable kind."""
    if priors is not None and not isinstance(priors, Mapping):
        raise TypeError("priors must map site names to priors, such as priors={'coef': dist.Laplace(0., 1.)}.")
    for name, prior in (priors or {}).items():
        if name not in names:
            near = difflib.get_close_matches(str(name), names, 1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise ValueError(f"priors names {name!r}, but the model's sites are {list(names)}.{hint}")
        if _is_function(prior):
            _function_arguments(name, prior)
        elif not isinstance(prior, Distribution | Tensor) and not (
            np.asarray(prior).dtype.kind in "iuf" and np.isfinite(prior).all()
        ):
            raise TypeError(f"priors[{name!r}] is {prior!r}. Give a distribution, a number or a function.")
    return dict(priors or {})


def check_share(priors: Mapping[str, Any], name: str) -> None:
    """Raise if the prior of a site that is a share allows values outside (0, 1)."""
    share = priors.get(name)
    top = getattr(share.support, "upper_bound", 2) if isinstance(share, Distribution) else 1
    if (isinstance(share, Real) and not 0 < float(share) < 1) or top > 1:
        raise ValueError(f"priors[{name!r}] is {share!r}. Give a number between 0 and 1, or a Beta prior.")


def describe(prior: Any) -> str:
    """A user's prior, as it follows the site's name in `print(model)`."""
    if isinstance(prior, Distribution):
        return f"~ {_written(prior)}"
    if _is_function(prior):
        return f"~ {getattr(prior, '__name__', type(prior).__name__)}(...)"
    return f"= {prior!r} (fixed)"


def _written(prior: Distribution) -> str:
    """A distribution with its parameters, some of which its own `repr` leaves out."""
    if isinstance(prior, torch.distributions.Independent):
        return _written(prior.base_dist)
    names = [name for name in prior.arg_constraints if not isinstance(getattr(type(prior), name, None), lazy_property)]
    if not names or len(names) < len(prior.arg_constraints):
        return repr(prior)
    values = {name: getattr(prior, name).detach().cpu().numpy() for name in names}
    options: dict = {"threshold": 6, "separator": ", ", "formatter": {"all": "{:g}".format}}
    return f"{type(prior).__name__}({', '.join(f'{n}: {np.array2string(v, **options)}' for n, v in values.items())})"


class Sites:
    """Samples a built-in model's sites, each from the user's prior if there is one."""

    def __init__(self, priors: Mapping[str, Any], data: Data) -> None:
        self._priors, self._data, self._like = priors, data, data.x

    def __call__(
        self,
        name: str,
        shape: tuple[int, ...],
        default: Distribution | None,
        coordinates: Coordinates | None = None,
    ) -> Tensor:
        if coordinates is not None and name in self._priors:
            coordinates = coordinates._replace(spread=None)
        infer = {} if coordinates is None else {COORDINATES: coordinates}
        if name not in self._priors:
            assert default is not None
            if self._data.rows.scaling.fitted_y is None:
                default = _Unscaled(default, 0)
            return _sample(name, default, shape, infer)
        positive = default is not None and _has_lower_bound(default.support)
        prior = self._priors[name]
        if _is_function(prior):
            offered = {"name": name, "shape": torch.Size(shape), "data": self._data}
            with _Watch(name, infer) as watch:
                prior = prior(**{key: offered[key] for key in _function_arguments(name, prior)})
            if prior is None:
                raise TypeError(f"The function in priors[{name!r}] returned None. Return the site's value.")
            if not isinstance(prior, Distribution):
                return self._record(name, prior, shape) if not watch.seen else _broadcast(name, prior, shape)
        if not isinstance(prior, Distribution):
            if positive and not (np.asarray(prior.cpu() if isinstance(prior, Tensor) else prior) > 0).all():
                raise ValueError(f"priors[{name!r}] fixes it at {prior!r}, but it must be positive.")
            return self._record(name, prior, shape)
        if positive and _allows_negatives(prior):
            raise ValueError(f"priors[{name!r}] allows negative values. Use a positive one, such as HalfNormal.")
        own = (*prior.batch_shape, *prior.event_shape)
        check_shape(name, own, shape)
        return _sample(name, moved_to(prior, self._like), shape, infer)

    def warp(self, weights: str) -> Tensor:
        """The site that holds the fitted inputs' warp, so that a draw of the `weights` means one function on any data.

        Data with no outputs was not fitted. If the weights can only have come from a posterior, so must the warp.
        """
        scaling = self._data.rows.scaling
        shape = tuple(scaling.warp.shape)
        if "warp" in self._priors or (scaling.fitted_y is None and weights not in self._priors):
            return self("warp", shape, dist.Delta(scaling.warp.to(self._like)))
        return self._record("warp", scaling.warp, shape)

    def _record(self, name: str, value: Any, shape: tuple[int, ...]) -> Tensor:
        value = torch.as_tensor(value, dtype=self._like.dtype, device=self._like.device)
        return pyro.deterministic(name, _broadcast(name, value, shape), event_dim=len(shape))


class _Unscaled(dist.Independent):
    """A default prior on data with no outputs. It can score a given value, but a draw would be from another prior."""

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        if not _is_rehearsal():
            raise DataError(
                "The built-in models scale their default priors by the outputs, but y is None, so these would not be "
                "the priors of a fit. Use ps.prior_predictive(model, data) on data with outputs, or give every site "
                "a prior or a value."
            )
        return self.base_dist.sample(sample_shape)

    rsample = sample


def _is_rehearsal() -> bool:
    """Whether Pyro is running the model only to learn its sites' shapes, as `Predictive` does at first."""
    kinds = {type(handler) for handler in active_handlers(pyro.poutine.runtime)}
    # Pyro 1.9.1 shows it only by a mask, without the handler that sets the posterior's values.
    return InitMessenger in kinds or (MaskMessenger in kinds and ConditionMessenger not in kinds)


class _Watch(Messenger):
    """Notices whether a prior function samples the site itself, and lends it the coordinates if so."""

    def __init__(self, name: str, infer: dict[str, Any]) -> None:
        super().__init__()
        self.name, self.infer, self.seen = name, infer, False

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        if msg["name"] == self.name:
            self.seen = True
            msg["infer"].update(self.infer)


def _sample(name: str, prior: Distribution, shape: tuple[int, ...], infer: dict[str, Any]) -> Tensor:
    value = pyro.sample(name, _independent(prior, shape), infer=infer)
    # A parallel Predictive passes posterior draws as (draws, *shape), with no dimension for the rows.
    return value[:, None] if value.dim() == len(shape) + 1 else value


def _is_function(prior: Any) -> bool:
    return callable(prior) and not isinstance(prior, Distribution)


def _function_arguments(name: str, function: Callable[..., Any]) -> list[str]:
    wanted = []
    for key, parameter in inspect.signature(function).parameters.items():
        if key in _ARGUMENTS:
            wanted.append(key)
        elif parameter.default is parameter.empty and parameter.kind not in (
            parameter.VAR_POSITIONAL,
            parameter.VAR_KEYWORD,
        ):
            raise TypeError(
                f"The function in priors[{name!r}] needs an argument {key!r}. It may take any of "
                f"{', '.join(_ARGUMENTS)}, by those names, and returns the site's value."
            )
    return wanted


def _lower_bound(support: Any) -> Any:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return getattr(support, "lower_bound", None)


def _has_lower_bound(support: Any) -> bool:
    return _lower_bound(support) is not None


def _allows_negatives(prior: Distribution) -> bool:
    bound = _lower_bound(prior.support)
    if isinstance(bound, Tensor):
        # A bound may depend on other sites, and a compiled run cannot read it. The checks before a fit are eager.
        return not is_batched(bound) and bool((bound < 0).any())
    return bound is None or bound < 0


def check_shape(name: str, own: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
        raise ValueError(f"priors[{name!r}] has shape {own}, which does not broadcast to the site's {shape}.")


def _broadcast(name: str, value: Tensor, shape: tuple[int, ...]) -> Tensor:
    lead = max(value.dim() - len(shape), 0)
    if lead < 2:  # two or more are the sample dimensions of an outer plate
        lead = 0
    check_shape(name, tuple(value.shape[lead:]), shape)
    return value.expand((*value.shape[:lead], *shape))


def _independent(prior: Distribution, shape: tuple[int, ...]) -> Distribution:
    """`prior` broadcast to the site's shape, as one event. Sample dimensions on the left are kept."""
    batch = shape[: len(shape) - len(prior.event_shape)]
    prior = prior.expand(np.broadcast_shapes(prior.batch_shape, batch))
    return dist.Independent(prior, len(batch)) if batch or not callable(prior) else prior


def moved_to(value: Any, like: Tensor, copies: dict[int, Any] | None = None) -> Any:
    """A copy of a distribution with its tensors in the dtype and on the device of `like`."""
    copies = {} if copies is None else copies  # by the original's id, since a transform and its inverse hold each other
    if isinstance(value, Tensor):
        return value.to(like.device, like.dtype if value.is_floating_point() else value.dtype)
    if isinstance(value, Distribution | Transform | Constraint):
        if id(value) not in copies:
            copies[id(value)] = moved = copy.copy(value)
            vars(moved).update({key: moved_to(item, like, copies) for key, item in vars(value).items()})
        return copies[id(value)]
    if type(value) in (list, tuple):
        return type(value)(moved_to(item, like, copies) for item in value)
    return None if isinstance(value, weakref.ref) else value
