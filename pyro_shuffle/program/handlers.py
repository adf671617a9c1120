"""Pyro handlers that set a model's sites from unconstrained numbers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro.distributions import Delta
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, constraints, transform_to
from torch.overrides import TorchFunctionMode

from pyro_shuffle.compat import is_deterministic, stored_constraint, tree_map_only
from pyro_shuffle.distributions.bounds import base_of, bounded_log_prob
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.distributions.spiked import Spiked
from pyro_shuffle.models.priors import COORDINATES, Coordinates, FactorModel
from pyro_shuffle.program.supports import is_half_line, require_support, support_of, transform_onto

_MARKS = ("labels", "unlabelled", "linear", "factor_model", "linking", "helper", "entries")  # which a `Site` copies


class Site(NamedTuple):
    """A latent site or a `pyro.param`."""

    shape: torch.Size  # of its unconstrained value
    positive: bool = False
    network: bool = False  # whether it holds weights of a network
    labels: tuple[str, ...] = ()
    discrete: torch.dtype | None = None  # the dtype of a discrete site's values
    parameter: bool = False  # whether it is a `pyro.param`, which has no prior
    bounded: bool = False  # whether its support has any edge
    spiked: bool = False  # whether it is either exactly 0 or continuous; it counts as discrete, but is not rounded
    unlabelled: bool = False  # whether it depends on the order, sign or scale of latent factors
    linear: bool = False  # whether the outputs' mean is linear in it
    factor_model: FactorModel | None = None  # on the factors of `NCFR`
    linking: bool = False  # on the coefficients of the built-in linking model
    helper: bool = False  # whether it only serves to build another value
    entries: tuple[Any, ...] = ()  # the names along a dimension whose label is "entry"
    own_layer: bool = False  # whether it holds weights of a network that the user wrote out


class Observation(NamedTuple):
    """An observed site other than that of `shuffled`: a second likelihood."""

    fn: Distribution
    value: Tensor
    scale: Tensor | float
    mask: Tensor | bool | None

    def log_likelihoods(self) -> Tensor:
        """A term for each value that is independent of the others, whether by a plate or by `to_event`."""
        fn = cells(self.fn)
        events = (..., *(None,) * (len(self.fn.event_shape) - len(fn.event_shape)))
        scale, mask = (part[events] if isinstance(part, Tensor) else part for part in (self.scale, self.mask))
        return scale_and_mask(fn.log_prob(self.value), scale, mask)

    def seen(self) -> Tensor:
        """The value, with NaN in place of whatever stands for the entries that are masked out."""
        if not isinstance(self.mask, Tensor) or self.mask.all():
            return self.value
        return torch.where(self.mask[(..., *(None,) * len(self.fn.event_shape))], self.value, torch.nan)

    def simulated(self) -> Tensor:
        """A draw in place of the observed value."""
        batch = self.value.shape[: self.value.dim() - len(self.fn.event_shape)]
        return self.fn.expand(torch.Size(np.broadcast_shapes(batch, self.fn.batch_shape))).sample()


class Substitute(Messenger):
    """Gives each site its value from unconstrained numbers, and collects the log densities.

    The sites in `from_prior` are sampled, or take their means if `means` is set and they enter linearly.
    `modules` holds the parameters of a user's modules, by site name.
    """

    def __init__(
        self,
        sites: dict[str, Site],
        raws: dict[str, Tensor],
        modules: dict[str, Tensor],
        from_prior: Collection[str] = (),
        means: bool = False,
    ) -> None:
        super().__init__()
        self.sites = sites
        self.raws = raws
        self.modules = modules
        self.from_prior = from_prior
        self.means = means
        self.inverses: dict[str, Callable[[Tensor], Tensor]] = {}  # from a continuous site's value to its raw one
        self.values: dict[str, Tensor] = {}
        self.fns: dict[str, Distribution] = {}
        self.terms: dict[str, Tensor] = {}
        self.observed: dict[str, Observation] = {}
        self.site: str | None = None  # the latest that the model has reached
        self.log_spread: Tensor | float = 0.0
        self.log_jacobian: Tensor | float = 0.0
        self._stand_ins = _StandIns({id(tensor): raws[name] for name, tensor in modules.items() if name in raws})
        self._mode: Any = self._stand_ins if modules else nullcontext()

    def __enter__(self) -> Substitute:
        self._mode.__enter__()
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._mode.__exit__(*exception)

    def raw(self, msg: dict[str, Any]) -> Tensor:
        name = msg["name"]
        if name not in self.raws:
            raise ValueError(f"The site {name!r} appears in some runs of the model only. Sample it in every run.")
        return self.raws[name]

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        name = msg["name"]
        fn = msg["fn"]
        if site_is_subsample(msg):
            if fn.subsample_size not in (None, fn.size):
                raise ValueError(f"The plate {name!r} subsamples. Remove that: fit makes its own mini-batches.")
            return
        self.site = name
        if name in self.values or name in self.fns:
            raise ValueError(f"The model has two sites named {name!r}. Rename one.")
        if is_deterministic(msg):
            self.values[name] = msg["value"]
            return
        if msg["value"] is None and isinstance(cells(fn), Delta):  # a derived value, which may bring a factor
            msg["value"] = self.values[name] = cells(fn).v
            self.terms[name] = scale_and_mask(fn.log_prob(msg["value"]), msg["scale"], msg["mask"])
            self.fns[name] = fn
            return
        if name in self.from_prior:
            if self.means and msg["infer"].get(COORDINATES, Coordinates()).linear:
                msg["value"] = fn.mean
            return
        if msg["value"] is None:
            msg["value"] = self.values[name] = self._constrain(self.raw(msg), msg)
        elif msg["is_observed"] and not msg["infer"].get("is_auxiliary"):
            msg["value"] = torch.as_tensor(msg["value"])
            if msg["value"].shape == (*fn.batch_shape, *fn.event_shape):
                self.values[name] = msg["value"]
            # A built-in model's site is a parameter even if it is held fixed, and a reparameterised one is derived.
            if COORDINATES not in msg["infer"] and not isinstance(getattr(fn, "base_dist", fn), Delta):
                self.observed[name] = Observation(fn, msg["value"], msg["scale"], msg["mask"])
        self.fns[name] = fn
        log_prob = bounded_log_prob(fn, msg["value"], is_data=name in self.observed)
        self.terms[name] = scale_and_mask(log_prob, msg["scale"], msg["mask"])
        if msg["mask"] is not None and self.imputes(name) and self.sites[name].discrete is None:
            # Pyro discards the masked entries, and leaves them flat. With a density, they integrate to 1.
            self.log_jacobian = self.log_jacobian + log_prob.masked_fill(torch.as_tensor(msg["mask"]), 0.0).sum()

    def imputes(self, name: str) -> bool:
        """Whether it is the latent site that Pyro makes for an `obs_mask`."""
        stem = name.removesuffix("_unobserved")
        return stem != name and name in self.sites and f"{stem}_observed" in self.observed

    def _pyro_param(self, msg: dict[str, Any]) -> None:
        if msg["value"] is None:
            transform = transform_to(_parameter_constraint(msg))
            msg["value"] = self.values[msg["name"]] = transform(self.raw(msg))

    def _constrain(self, raw: Tensor, msg: dict[str, Any]) -> Tensor:
        """A site's value in the data's units."""
        name = msg["name"]
        support = support_of(msg["fn"])
        coordinates = msg["infer"].get(COORDINATES)
        if (dtype := self.sites[name].discrete) is not None:
            return raw.detach() if self.sites[name].spiked else raw.detach().round().to(dtype)
        if coordinates is not None and coordinates.spread is not None:
            self.log_spread = self.log_spread + coordinates.spread.log().mean() * raw.numel()
        loc, scale = (0.0, 1.0) if coordinates is None else coordinates[:2]
        if base_of(support) is constraints.real:
            self.inverses[name] = lambda value: (value - loc) / scale
            return raw if coordinates is None else loc + scale * raw
        if is_half_line(support) or (
            coordinates is not None and isinstance(base_of(support), constraints.greater_than)
        ):
            bound = base_of(support).lower_bound
            self.log_jacobian = self.log_jacobian + raw.sum()
            self.inverses[name] = lambda value: ((value - bound) / scale).clamp(min=1e-30).log()
            return raw.exp() if coordinates is None else bound + scale * raw.exp()
        transform = transform_onto(support)
        self.inverses[name] = transform.inv
        value = transform(raw)
        self.log_jacobian = self.log_jacobian + transform.log_abs_det_jacobian(raw, value).sum()
        return value


class Start(Substitute):
    """Chooses a first value for each site as it appears, and records the site."""

    def __init__(self, like: Tensor, jitter: float, may_have_modules: bool = True) -> None:
        super().__init__({}, {}, {})
        self._like = like
        self._jitter = jitter
        if may_have_modules:  # looking for their parameters slows every call of torch
            self._mode = self._stand_ins

    def raw(self, msg: dict[str, Any]) -> Tensor:
        name = msg["name"]
        if name not in self.raws:
            raw, self.sites[name] = self._parameter(msg) if msg["type"] == "param" else self._latent(msg)
            self.raws[name] = raw.detach().to(self._like, copy=True)
            if name in self.modules:
                self._stand_ins.values[id(self.modules[name])] = self.raws[name]
        return self.raws[name]

    def _latent(self, msg: dict[str, Any]) -> tuple[Tensor, Site]:
        fn = msg["fn"]
        require_support(msg["name"], fn)
        coordinates = msg["infer"].get(COORDINATES)
        given = coordinates or Coordinates()
        marks = {mark: getattr(given, mark) for mark in _MARKS}
        if fn.support.is_discrete:
            try:
                value = fn.sample()
            except NotImplementedError:
                message = f"The discrete site {msg['name']!r} cannot start, since its distribution has no `sample`."
                raise ValueError(f"{message} Use a subclass that has one.") from None
            return value, Site(
                value.shape, discrete=value.dtype, spiked=isinstance(base_of(fn.support), Spiked), **marks
            )
        transform = transform_onto(support_of(fn))
        # Asking torch's transforms for a shape imports SymPy, which takes longer than a small fit.
        shape = torch.Size(transform.inverse_shape(fn.shape()) if base_of(support_of(fn)).event_dim else fn.shape())
        network = coordinates is not None and coordinates.start is not None
        if network:
            raw = coordinates.start()
        elif coordinates is not None:
            raw = self._jitter * torch.randn(shape)
        else:
            raw = transform.inv(_middle(fn)).nan_to_num(0.0, 0.0, 0.0) + self._jitter * torch.randn(shape)
        support = support_of(fn)
        return raw, Site(
            shape, is_half_line(support), network, bounded=base_of(support) is not constraints.real, **marks
        )

    def _parameter(self, msg: dict[str, Any]) -> tuple[Tensor, Site]:
        name = msg["name"]
        constraint = _parameter_constraint(msg)
        value = msg["args"][1] if len(msg["args"]) > 1 else msg["kwargs"].get("init_tensor")
        if value is None and name not in pyro.get_param_store():
            raise ValueError(f"pyro.param({name!r}) has no first value. Give it one: fit ignores the global store.")
        if value is None:
            value = pyro.get_param_store()[name]
        elif callable(value):
            value = value()
        network = isinstance(value, torch.nn.Parameter) and constraint is constraints.real
        if network:
            self.modules[name] = value
        raw = transform_to(constraint).inv(value)
        return raw, Site(raw.shape, network=network, parameter=True)


class _StandIns(TorchFunctionMode):
    """Replaces a module's parameters wherever they are used, since `pyro.module` ignores what handlers return."""

    def __init__(self, values: dict[int, Tensor]) -> None:
        super().__init__()
        self.values = values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.values:
            return func(*args, **(kwargs or {}))
        if func == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            return func(*args)  # `pyro.module` registers only the parameters for which this is true
        args, kwargs = tree_map_only(
            Tensor,
            lambda tensor: self.values.get(id(tensor), tensor),
            (args, kwargs or {}),
            is_leaf=lambda value: isinstance(value, torch.Size),  # `Tensor.new` reads a plain tuple as data
        )
        return func(*args, **kwargs)


def _middle(fn: Distribution) -> Tensor:
    """The mean of `fn` where it has one, and elsewhere the median of some draws."""
    try:
        mean = fn.mean
    except NotImplementedError:
        mean = torch.full(fn.batch_shape + fn.event_shape, torch.nan)
    if mean.isfinite().all():
        return mean
    try:
        draws = fn.sample(torch.Size([50]))
    except NotImplementedError:  # an improper prior
        return mean
    return torch.where(mean.isfinite(), mean, draws.median(0).values)


def _parameter_constraint(msg: dict[str, Any]) -> constraints.Constraint:
    stored = stored_constraint(pyro.get_param_store(), msg["name"])  # PyroModule puts its constraints there
    return stored or msg["kwargs"].get("constraint", constraints.real)
