"""A Pyro program as a function of one flat vector of unconstrained numbers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import pyro
import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, biject_to, constraints, transform_to
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.outputs import pair_log_prob
from pyro_shuffle.models.primitive import Capture
from pyro_shuffle.models.priors import COORDINATES, Coordinates

Model = Callable[[Data], Any]


class Site(NamedTuple):
    """A latent site or a `pyro.param`."""

    shape: torch.Size  # of its unconstrained value
    positive: bool
    network: bool  # whether it holds weights of a network
    labels: tuple[str, ...]


class Run(NamedTuple):
    """One execution of the model."""

    data: Data
    name: str
    fn: Distribution  # what the model passed to `shuffled`
    values: dict[str, Tensor]  # the latent sites, parameters and deterministic sites
    log_prior: Tensor  # in the data's units, with all other observed sites
    log_spread: Tensor | float  # the sum of the log prior deviations of a network's weights

    @property
    def mode_prior(self) -> Tensor:
        """The log prior that a point estimate maximises.

        A network's weights count in units of their prior deviation. In their own units the joint mode would
        shrink weights and variances to zero together, and leave a linear model.
        """
        return self.log_prior + self.log_spread

    def pairs(self, table: Tensor) -> Tensor:
        """The log-likelihood of output `table[..., k]` at each input k."""
        return pair_log_prob(self.fn, self.data, table)


@contextmanager
def isolated(data: Data, seed: int) -> Iterator[None]:
    """Run models in the data's dtype and on its device, and leave torch's and Pyro's globals as they were."""
    device, previous = data._x.device, torch.get_default_dtype()
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(pyro.get_param_store().scope())
        stack.enter_context(pyro.validation_enabled(False))
        stack.enter_context(torch.no_grad())
        stack.callback(torch.set_default_dtype, previous)
        torch.set_default_dtype(data._x.dtype)
        if torch.get_default_device() != device:
            stack.enter_context(device)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            torch.cuda.manual_seed(seed)
        yield


class Target:
    """A model and its data. A *point* is a (P,) vector that fixes every site but the matching.

    Use it inside `isolated`.
    """

    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model, data
        self.sites: dict[str, Site] = {}
        self.modules: dict[str, Tensor] = {}  # the parameters of a user's modules, by site name
        self.first_point(0.0)
        self.sizes = [site.shape.numel() for site in self.sites.values()]
        self.is_network = any(site.network for site in self.sites.values())

    def on(self, data: Data) -> Target:
        """The same model, with the same coordinates and default priors, on other data."""
        other = copy.copy(self)
        other.data = data._to(self.data._x.device, self.data._x.dtype)
        for name in ("_x_moments", "_y_moments", "_extras_moments"):
            setattr(other.data, name, getattr(self.data, name))
        return other

    def first_point(self, jitter: float) -> Tensor:
        """Fresh weights for a network, and the middle of each other prior, moved at random by `jitter`."""
        start = _Start(self, jitter)
        self._execute(start, self.data)
        return torch.cat([self.data._x.new_zeros(0), *(raw.reshape(-1) for raw in start.raws.values())])

    def split(self, point: Tensor) -> dict[str, Tensor]:
        """The unconstrained value of each site."""
        pieces = zip(self.sites.items(), point.split(self.sizes), strict=True)
        return {name: piece.reshape(site.shape) for (name, site), piece in pieces}

    def substitute(self, point: Tensor) -> _Substitute:
        """A handler that fixes the model's sites at `point`."""
        return _Substitute(self, self.split(point))

    def run(self, point: Tensor, data: Data | None = None) -> Run:
        """Execute the model at `point`, on its own data or on a view of other rows."""
        return self._execute(self.substitute(point), self.data if data is None else data)

    def _execute(self, handler: _Substitute, data: Data) -> Run:
        with handler, Capture() as capture:
            self.model(data)
        terms = handler.terms or [data._x.new_zeros(())]
        return Run(data, *capture.call(data), handler.values, sum(terms[1:], terms[0]), handler.log_spread)


class _Substitute(Messenger):
    """Gives each site its value from unconstrained numbers, and collects the log densities."""

    def __init__(self, target: Target, raws: dict[str, Tensor]) -> None:
        super().__init__()
        self.target, self.raws = target, raws
        self.values: dict[str, Tensor] = {}
        self.terms: list[Tensor] = []
        self.log_spread: Tensor | float = 0.0
        self._stand_ins = _StandIns(
            {id(tensor): raws[name] for name, tensor in target.modules.items() if name in raws}
        )
        self._mode: Any = self._stand_ins if target.modules or not raws else nullcontext()

    def __enter__(self) -> _Substitute:
        self._mode.__enter__()
        super().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._mode.__exit__(*exception)

    def raw(self, msg: dict[str, Any]) -> Tensor:
        name = msg["name"]
        if name not in self.raws:
            raise ValueError(
                f"The site {name!r} appears in some runs of the model only. Sample it in every run."
            )
        return self.raws[name]

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        name, fn = msg["name"], msg["fn"]
        if site_is_subsample(msg):
            if fn.subsample_size not in (None, fn.size):
                raise ValueError(
                    f"The plate {name!r} subsamples. Remove that: fit makes its own mini-batches."
                )
            return
        if name in self.values:
            raise ValueError(f"The model has two sites named {name!r}. Rename one.")
        if msg["infer"].get("_deterministic"):
            self.values[name] = msg["value"]
            return
        if msg["value"] is None:
            raw, coordinates = self.raw(msg), msg["infer"].get(COORDINATES)
            msg["value"] = self.values[name] = constrain(raw, fn.support, coordinates)
            if coordinates is not None and coordinates.spread is not None:
                self.log_spread = self.log_spread + coordinates.spread.log().mean() * raw.numel()
        elif msg["is_observed"] and msg["value"].shape == fn.shape() and not msg["infer"].get("is_auxiliary"):
            self.values[name] = msg["value"]
        self.terms.append(scale_and_mask(fn.log_prob(msg["value"]), msg["scale"], msg["mask"]).sum())

    def _pyro_param(self, msg: dict[str, Any]) -> None:
        if msg["value"] is None:
            raw, constraint = self.raw(msg), _parameter_constraint(msg)
            msg["value"] = self.values[msg["name"]] = transform_to(constraint)(raw)


class _Start(_Substitute):
    """Chooses a first value for each site as it appears, and records the site in the target."""

    def __init__(self, target: Target, jitter: float) -> None:
        super().__init__(target, {})
        self.jitter = jitter

    def raw(self, msg: dict[str, Any]) -> Tensor:
        name, like = msg["name"], self.target.data._x
        if name not in self.raws:
            raw, site = self._parameter(msg) if msg["type"] == "param" else self._latent(msg)
            self.raws[name] = raw.detach().to(like, copy=True)
            self.target.sites.setdefault(name, site)
            if name in self.target.modules:
                self._stand_ins.values[id(self.target.modules[name])] = self.raws[name]
        return self.raws[name]

    def _latent(self, msg: dict[str, Any]) -> tuple[Tensor, Site]:
        fn, coordinates = msg["fn"], msg["infer"].get(COORDINATES)
        if fn.support.is_discrete:
            raise ValueError(
                f"The site {msg['name']!r} is discrete, and this method updates only continuous sites and the "
                "matching. Sum it out, for example with dist.MixtureSameFamily."
            )
        transform = biject_to(fn.support)
        shape = torch.Size(transform.inverse_shape(fn.shape()))
        network = coordinates is not None and coordinates.start is not None
        if network:
            raw = coordinates.start()
        elif coordinates is not None:
            raw = self.jitter * torch.randn(shape)
        else:
            raw = transform.inv(_middle(fn)).nan_to_num(0.0, 0.0, 0.0) + self.jitter * torch.randn(shape)
        return raw, Site(shape, _is_half_line(fn.support), network, coordinates.labels if coordinates else ())

    def _parameter(self, msg: dict[str, Any]) -> tuple[Tensor, Site]:
        name, constraint = msg["name"], _parameter_constraint(msg)
        value = msg["args"][1] if len(msg["args"]) > 1 else msg["kwargs"].get("init_tensor")
        if value is None and name not in pyro.get_param_store():
            raise ValueError(
                f"pyro.param({name!r}) has no first value. Give it one: fit ignores the global store."
            )
        value = pyro.get_param_store()[name] if value is None else value() if callable(value) else value
        network = isinstance(value, torch.nn.Parameter) and constraint is constraints.real
        if network:
            self.target.modules[name] = value
        raw = transform_to(constraint).inv(value)
        return raw, Site(raw.shape, False, network, ())


class _StandIns(TorchFunctionMode):
    """Replaces a module's parameters wherever they are used, since `pyro.module` ignores what handlers return."""

    def __init__(self, values: dict[int, Tensor]) -> None:
        super().__init__()
        self.values = values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            return func(*args)  # `pyro.module` registers only the parameters for which this is true
        args, kwargs = tree_map_only(Tensor, lambda t: self.values.get(id(t), t), (args, kwargs or {}))
        return func(*args, **kwargs)


def constrain(raw: Tensor, support: constraints.Constraint, coordinates: Coordinates | None) -> Tensor:
    """A site's value, in the data's units, from its unconstrained numbers."""
    if coordinates is not None and _base(support) is constraints.real:
        return coordinates.loc + coordinates.scale * raw
    if coordinates is not None and _is_half_line(support):
        return coordinates.scale * raw.exp()
    return biject_to(support)(raw)


def _base(support: constraints.Constraint) -> constraints.Constraint:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def _is_half_line(support: constraints.Constraint) -> bool:
    support = _base(support)
    bound = getattr(support, "lower_bound", None)
    return isinstance(bound, int | float) and bound == 0 and not hasattr(support, "upper_bound")


def _middle(fn: Distribution) -> Tensor:
    """The mean of `fn` where it has one, and elsewhere the median of some draws."""
    try:
        mean = fn.mean
    except NotImplementedError:
        mean = torch.full(fn.shape(), torch.nan)
    if mean.isfinite().all():
        return mean
    try:
        draws = fn.sample(torch.Size([50]))
    except NotImplementedError:  # an improper prior
        return mean
    return torch.where(mean.isfinite(), mean, draws.median(0).values)


def _parameter_constraint(msg: dict[str, Any]) -> constraints.Constraint:
    stored = pyro.get_param_store()._constraints.get(msg["name"])  # PyroModule puts its constraints there
    return stored or msg["kwargs"].get("constraint", constraints.real)
