"""Regressors: Pyro programs from inputs to the linear predictor `eta`.

Every site is in the data's own units. The moments of x and of eta enter only the default priors and the
sampler's coordinates, so a draw of the sites means the same function on any data.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.data.warps import warped
from pyro_shuffle.errors import DataError
from pyro_shuffle.models.families.base import Predictor
from pyro_shuffle.models.priors import Coordinates, Sites

_WIDTH = 2.5  # prior standard deviation of a standardised coefficient
_SKIP_WIDTH = 0.5  # the same beside a network, whose units can supply a steeper slope
_RATE, _OUTPUT_RATE = 0.2, 2  # of the inverse-gamma variances, before dividing by the number of inputs
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"tanh": torch.tanh, "relu": torch.relu}


class Regressor(Protocol):
    def describe(self) -> dict[str, str]:
        """Each site's default prior, in terms of the centre m and the scale s of eta."""

    def predict(self, sites: Sites, x: Tensor, inputs: Moments, eta: Moments, has_intercept: bool) -> Predictor:
        """Sample the sites, and give eta for each row of x."""


class Linear:
    """`eta = intercept + x @ coef`."""

    def __init__(self, width: float = _WIDTH) -> None:
        self._width = width

    def __repr__(self) -> str:
        return "intercept + x @ coef"

    def describe(self) -> dict[str, str]:
        return {
            "coef": f"~ Normal(0, {self._width} s / sd(x))",
            "intercept": f"~ Normal(m - mean(x) @ coef, {_WIDTH} s)",
        }

    def predict(self, sites: Sites, x: Tensor, inputs: Moments, eta: Moments, has_intercept: bool) -> Predictor:
        _require_table(x)
        slope, at_mean = _slope(sites, x, inputs, eta, self._width)
        return _with_intercept(sites, slope, at_mean, eta, has_intercept)


class MLP:
    """A multi-layer perceptron whose layers' prior variances are sites too, with one for each input.

    Args:
        hidden: the number of units in each hidden layer.
        activation: "tanh" or "relu".
        skip: add `x @ coef` to the network's output.
        standardize: scale the priors and the first weights to the data's columns. Without it the network
            starts as a `torch.nn.Sequential` would on the raw data, as in the paper.
        warp: pull in the long tail of each skewed input before the first layer. The skip takes the inputs as they
            are. Without `standardize` nothing is warped.

    Example:
        >>> ps.ShuffledRegression(ps.MLP(hidden=(32, 32), activation="relu"))
    """

    def __init__(
        self,
        hidden: Sequence[int] | int = (20,),
        *,
        activation: str = "tanh",
        skip: bool = True,
        standardize: bool = True,
        warp: bool = True,
    ) -> None:
        self.hidden = (hidden,) if isinstance(hidden, int) else tuple(hidden)
        if not self.hidden or not all(isinstance(units, int) and units > 0 for units in self.hidden):
            raise ValueError(f"hidden is {hidden!r}. Give each layer's number of units, such as (20,).")
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation is {activation!r}. Choose from {list(_ACTIVATIONS)}, or pass a module.")
        self.activation, self.skip, self.standardize = activation, skip, standardize
        self.warp = warp and standardize

    def __repr__(self) -> str:
        return (
            f"MLP(hidden={self.hidden}, activation={self.activation!r}, skip={self.skip}, "
            f"standardize={self.standardize}, warp={self.warp})"
        )

    def describe(self) -> dict[str, str]:
        variance = f"~ InverseGamma(1, {_RATE} / {{}})"
        lines = {"warp": "= a curve for each skewed input, which keeps mean(x) and sd(x)"} if self.warp else {}
        lines |= {
            "variance_1": variance.format("inputs") + ", one for each input",
            "weight_1": "~ Normal(0, sqrt(variance_1) / sd(x))",
            "bias_1": "~ Normal(-mean(x) @ weight_1, 1)",
        }
        for layer, fan_in in enumerate(self.hidden[:-1], start=2):
            lines[f"variance_{layer}"] = variance.format(fan_in)
            lines[f"weight_{layer}"] = f"~ Normal(0, sqrt(variance_{layer}))"
            lines[f"bias_{layer}"] = "~ Normal(0, 1)"
        lines["variance_out"] = f"~ InverseGamma(1, {_OUTPUT_RATE} / {self.hidden[-1]})"
        lines["weight_out"] = "~ Normal(0, sqrt(variance_out) s)"
        return lines | (Linear(_SKIP_WIDTH).describe() if self.skip else {"intercept": f"~ Normal(m, {_WIDTH} s)"})

    def predict(self, sites: Sites, x: Tensor, inputs: Moments, eta: Moments, has_intercept: bool) -> Predictor:
        _require_table(x)
        if not self.standardize:
            inputs, eta = (Moments(torch.zeros_like(m.mean), torch.ones_like(m.sd)) for m in (inputs, eta))
        # Wide first weights put the units' bends inside the data; torch's own start is nearly linear.
        gain = 3.0 if self.standardize else 1.0
        one = x.new_ones(())
        hidden = warped(x, sites.warp("weight_1")) if self.warp else x
        for layer, units in enumerate(self.hidden, start=1):
            fan_in, first = hidden.shape[-1], layer == 1
            weight = _weight(sites, str(layer), (fan_in, units), 1 / inputs.sd[:, None] if first else one, gain)
            centre = -_times(inputs.mean[None], weight, 2, single=True) if first else 0 * one
            start = partial(_uniform, (units,), 2.0 if self.standardize else 1 / math.sqrt(fan_in))
            bias = sites(f"bias_{layer}", (units,), dist.Normal(centre, one), Coordinates(centre, start=start))
            hidden = _ACTIVATIONS[self.activation](_times(hidden, weight, 2) + bias)
        shape = (self.hidden[-1], *eta.mean.shape)
        output = _times(hidden, _weight(sites, "out", shape, eta.sd), len(shape))
        if not self.skip:
            return _with_intercept(sites, output, torch.zeros_like(eta.mean), eta, has_intercept)
        linear = Linear(_SKIP_WIDTH).predict(sites, x, inputs, eta, has_intercept)
        return linear._replace(eta=linear.eta + output)


class Module:
    """`eta = intercept + gain * module(x)`, with a site for each trainable parameter of the module."""

    def __init__(self, module: torch.nn.Module) -> None:
        # Evaluation mode makes each row's output depend on that row alone.
        self.module = copy.deepcopy(module).eval()
        self.trainable = {name: p.detach() for name, p in self.module.named_parameters() if p.requires_grad}

    def __repr__(self) -> str:
        return f"intercept + gain * {type(self.module).__name__}(x)"

    def describe(self) -> dict[str, str]:
        lines = {f"module.{name}": "~ Normal(0, 1)" for name in self.trainable}
        return lines | {"gain": "~ LogNormal(log s, 0.5)", "intercept": f"~ Normal(m, {_WIDTH} s)"}

    def predict(self, sites: Sites, x: Tensor, inputs: Moments, eta: Moments, has_intercept: bool) -> Predictor:
        state = {
            name: value.detach().to(x.device, x.dtype if value.is_floating_point() else value.dtype)
            for name, value in (*self.module.named_parameters(), *self.module.named_buffers())
        }
        prior = dist.Normal(x.new_zeros(()), x.new_ones(()))
        for name, value in self.trainable.items():
            coordinates = Coordinates(start=state[name].clone)
            state[name] = sites(f"module.{name}", tuple(value.shape), prior, coordinates)
        output = torch.func.functional_call(self.module, state, (x,))
        shape = tuple(eta.mean.shape)
        if not shape and output.shape[1:] == (1,):
            output = output[:, 0]
        if shape and output.shape[1:] != shape:
            raise DataError(
                f"The module returns shape {tuple(output.shape)}, but the likelihood takes {shape[0]} columns. Give "
                "its last layer one unit for each."
            )
        gain = sites("gain", shape, dist.LogNormal(eta.sd.log(), 0.5), Coordinates(scale=eta.sd))
        return _with_intercept(sites, gain * output, torch.zeros_like(eta.mean), eta, has_intercept)


def _weight(sites: Sites, layer: str, shape: tuple[int, ...], scale: Tensor, gain: float = 1.0) -> Tensor:
    """A layer's weights and their variance. In the first layer, each input has a variance of its own."""
    fan_in, first, last = shape[0], layer == "1", layer == "out"
    rate, labels = scale.new_full((), (_OUTPUT_RATE if last else _RATE) / fan_in), ("x",) if first else ()
    prior = dist.InverseGamma(torch.ones_like(rate), rate)
    # Fits start well above the rate, or a mode would shrink the units away before they had learned anything.
    variance = sites(f"variance_{layer}", shape[: int(first)], prior, Coordinates(0.0, 5 * rate, labels=labels))
    sd = variance.sqrt()[(..., *(None,) * (len(shape) - first))] * scale
    start = partial(_uniform, shape, gain / math.sqrt(fan_in))
    return sites(f"weight_{layer}", shape, dist.Normal(0.0, sd), Coordinates(0.0, scale, start, labels, sd))


def _slope(sites: Sites, x: Tensor, inputs: Moments, eta: Moments, width: float) -> tuple[Tensor, Tensor]:
    """`x @ coef`, and its value at the mean of x."""
    scale = eta.sd / (inputs.sd[:, None] if eta.sd.dim() else inputs.sd)
    coordinates = Coordinates(scale=scale, labels=("x", "y"))
    coef = sites("coef", tuple(scale.shape), dist.Normal(0.0, width * scale), coordinates)
    return _times(x, coef, scale.dim()), _times(inputs.mean[None], coef, scale.dim(), single=True)


def _with_intercept(sites: Sites, terms: Tensor, at_mean: Tensor, eta: Moments, has_intercept: bool) -> Predictor:
    """`terms`, whose linear part is `at_mean` at the mean of x, plus an intercept if the likelihood leaves it to us."""
    if not has_intercept:
        return Predictor(terms, at_mean)
    centre = eta.mean - at_mean
    coordinates = Coordinates(centre, eta.sd, labels=("y",))
    intercept = sites("intercept", tuple(eta.sd.shape), dist.Normal(centre, _WIDTH * eta.sd), coordinates)
    return Predictor(intercept + terms, at_mean)


def _times(x: Tensor, weight: Tensor, event_dim: int, single: bool = False) -> Tensor:
    """`x @ weight`. Under an outer plate the weight is (..., 1, *event), where the 1 stands for the rows."""
    if weight.dim() == event_dim:
        return (x[0] if single else x) @ weight
    weight = weight.squeeze(-event_dim - 1)
    return x @ weight if event_dim == 2 else (x @ weight[..., None])[..., 0]


def _uniform(shape: tuple[int, ...], bound: float) -> Tensor:
    return bound * (2 * torch.rand(shape) - 1)


def _require_table(x: Tensor) -> None:
    if x.dim() != 2:
        raise DataError(
            f"x has rows of shape {tuple(x.shape[1:])}, but this regressor takes (N, d). Flatten them, pass a "
            "torch.nn.Module as the regressor, or use Data.from_sets if x holds sets."
        )
