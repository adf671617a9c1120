"""Nonparametric conditional factor regression (Bargi and colleagues, 2014)."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.distributions.buffet import BuffetUsage, StickBreakingBuffet
from pyro_shuffle.distributions.phantoms import NO_PHANTOM, PhantomOutputs, Phantoms
from pyro_shuffle.distributions.spiked import GatedSwitches, SpikeAndSlab, Switches
from pyro_shuffle.errors import DataError
from pyro_shuffle.models import mismatch
from pyro_shuffle.models.buffets import IBP
from pyro_shuffle.models.primitive import shuffled
from pyro_shuffle.models.priors import COORDINATES, Coordinates, FactorModel, Sites, check_priors, describe
from pyro_shuffle.ops.buffet import gate_gain
from pyro_shuffle.ops.noise import normal

_DEFAULTS = {
    "alpha": "~ Gamma(1, 50)",
    "concentration": "",
    "slope_variance": "~ LogNormal(log(0.1 / inputs), 4)",
    "slopes": "~ Normal(0, sqrt(slope_variance) / sd(x))",
    "factor_mean": "~ Normal(0, 1)",
    "factor_variance": "~ InverseGamma(1, 0.3)",
    "gate_median": "~ LogNormal(log(100 / inputs), 2)",
    "gate_variance": "~ LogNormal(log(gate_median), 1.5)",
    "gate_slopes": "~ Normal(0, sqrt(gate_variance) / sd(x))",
    "loading_variance": "~ InverseGamma(1, 0.05)",
    "loadings": "~ Normal(0, sqrt(loading_variance) sd(y))",
    "direct_variance": "~ LogNormal(log(0.1 / inputs), 4)",
    "direct": "~ Normal(0, sqrt(direct_variance) sd(y) / sd(x))",
    "baseline": "~ Normal(mean(y), 2.5 sd(y))",
    "sigma": "~ floor + Exponential(mean = sd(y)), where the floor rises with the share of tied values",
}
VARIANCES = {"slopes": "slope_variance", "loadings": "loading_variance", "direct": "direct_variance"}
VARIANCES |= {"gate_slopes": "gate_variance"}
_LINKS = {name: mismatch.DEFAULTS[name] for name in (mismatch.RATE, mismatch.COEF)}
GATES = ("gate_slopes", "gate_variance", "gate_median")
_AVERAGED = 500  # fitted rows over which a gated model's slope is averaged
_UNLABELLED = Coordinates(unlabelled=True)
_BY_FACTOR = Coordinates(labels=("factor",), unlabelled=True)


@effectful(type="sticks")
def _sticks() -> int:
    """The number of sticks to which `StickBreaking` has cut the buffet, or 0."""
    return 0


class StickBreaking(Messenger):
    """`model`, whose `NCFR` has a stick-breaking buffet of `slots` factors. Its shared sites are then continuous."""

    def __init__(self, model: Callable[[Data], Any], slots: int) -> None:
        super().__init__()
        self.model = model
        self.slots = slots

    def __call__(self, data: Data) -> Any:
        with self:
            return self.model(data)

    def _pyro_sticks(self, msg: dict[str, Any]) -> None:
        msg.update(value=self.slots, done=True)


def as_given(model: Callable[[Data], Any]) -> Callable[[Data], Any]:
    """The user's model, without any cut of its buffet."""
    return model.model if isinstance(model, StickBreaking) else model


class NCFR:
    """A Pyro program, `model(data)`, in which many inputs predict many outputs through sparse latent factors.

    Print it to see the model and its priors. It takes paired or shuffled data, with y of shape (N, q).

    Args:
        factors: `ps.IBP()`, the default, which learns their number; or an integer, for that many dense ones (CFR).
        noise: "diagonal" gives each output and each factor its own variance. "isotropic" gives the outputs one, in
            their own units, and the factors another.
        gates: "constant": each factor is used at its own rate, whatever the inputs. "input": each factor's log odds of
            being used are linear in the inputs. The mean of y is then not linear, and `coef` is its average slope.
        direct: add a shrunken linear term beside the factors. Without it, this is the paper's model.
        priors: replacements by site name, as for `ShuffledRegression`.
        correct: if the inputs turn out to decide which factors a row uses, constant gates give a biased regression.
            `fit` then warns, and adds a ridge regression of the residuals to the direct term, unless this is False.
    """

    def __init__(
        self,
        factors: IBP | int | None = None,
        noise: str = "diagonal",
        gates: str = "constant",
        direct: bool = True,
        priors: Mapping[str, Any] | None = None,
        *,
        correct: bool = True,
    ) -> None:
        self._factors = IBP() if factors is None else factors
        if not isinstance(self._factors, IBP) and (
            not isinstance(factors, Integral) or isinstance(factors, bool) or factors < 1
        ):
            raise ValueError(f"factors is {factors!r}. Give a ps.IBP, or a whole number of 1 or more.")
        if noise not in ("diagonal", "isotropic"):
            raise ValueError(f"noise is {noise!r}. Choose 'diagonal' or 'isotropic'.")
        if gates not in ("constant", "input"):
            raise ValueError(f"gates is {gates!r}. Choose 'constant' or 'input'.")
        if gates == "input" and not isinstance(self._factors, IBP):
            raise ValueError("Dense factors are always on, so they have no gates. Use factors=ps.IBP(max_factors=...).")
        self._isotropic = noise == "isotropic"
        self._direct = bool(direct)
        self._gated, self._correct = gates == "input", bool(correct)
        fixed: dict[str, Any] = {}
        absent = ["direct", "direct_variance"] * (not direct) + list(GATES) * (not self._gated)
        if isinstance(self._factors, IBP):
            fixed = {"concentration": self._factors.concentration}
            fixed |= {} if self._factors.alpha is None else {"alpha": self._factors.alpha}
        else:
            absent += ["alpha", "concentration"]
        priors = check_priors(priors, [name for name in _DEFAULTS | _LINKS if name not in absent])
        if "alpha" in fixed and "alpha" in priors:
            raise ValueError("alpha is both fixed by IBP(alpha=...) and in priors. Give one or the other.")
        above = [*VARIANCES.items(), ("gate_slopes", "gate_median"), ("gate_variance", "gate_median")]
        for name, variance in above:
            if name in priors and variance in priors:
                raise ValueError(f"priors replaces {name!r}, so {variance!r} has no effect. Leave it out.")
            absent += [variance] * (name in priors)
        self.priors, self._names = fixed | priors, [name for name in _DEFAULTS if name not in absent]

    def __call__(self, data: Data) -> Tensor | None:
        if data.rows.y is None or data.rows.y.dim() != 2 or data.rows.x.dim() != 2:
            raise DataError(
                "NCFR takes x of shape (N, d) and y of shape (N, q). For one output, use ps.ShuffledRegression or "
                "pass y[:, None]."
                + " To simulate, pass any y of the right shape and use poutine.uncondition."
                * (data.rows.y is None)
            )
        sites, inputs, outputs = (
            Sites(self.priors, data),
            *(m.like(data.x) for m in (data.rows.scaling.x, data.rows.scaling.y)),
        )
        x, right = self._inputs(data)
        x, one, (d,), (q,) = x - inputs.mean, data.x.new_ones(()), inputs.sd.shape, outputs.sd.shape
        sticks = _sticks()
        usage, slots = self._usage(sites, data, q, sticks)

        shrinkage, by_x = dist.LogNormal((0.1 / d * one).log(), 4 * one), ("factor", "x")
        slopes = self._weights(sites, "slopes", (slots, d), 1 / inputs.sd, (), shrinkage, by_x)[0]
        mean = sites("factor_mean", (slots,), dist.Normal(0 * one, one), _BY_FACTOR)
        shape = () if self._isotropic else (slots,)
        variance = sites("factor_variance", shape, dist.InverseGamma(one, 0.3 * one), _BY_FACTOR)
        loc, scale = x @ slopes.T + mean, variance.sqrt()
        # `gradient` and `level` give the line through the mean of each factor, switches included.
        fn, gradient, level = _Normal(loc, scale).to_event(2), slopes, mean
        if usage is not None and self._gated:
            median = one
            if "gate_median" in self._names:
                median = sites("gate_median", (), dist.LogNormal((100 / d * one).log(), 2 * one), _UNLABELLED)
            steepness = dist.LogNormal(median.log(), 1.5 * one)
            gates, spread = self._weights(sites, "gate_slopes", (slots, d), 1 / inputs.sd, (slots,), steepness, by_x)
            gains = one if spread is None else gate_gain(spread * d)
            fn = SpikeAndSlab(GatedSwitches(usage, gains, x @ gates.T, nonempty=data.rows.whole), loc, scale)
            some = data.rows.cast(data.rows.scaling.fitted_x[:: -(-data.rows.num_inputs // _AVERAGED)]) - inputs.mean
            chances = GatedSwitches(usage, gains, some @ gates.T, nonempty=False).mean
            expected = chances * (some @ slopes.T + mean)
            gradient = chances.mean(0)[:, None] * slopes + (expected * (1 - chances)).mean(0)[:, None] * gates
            level = expected.mean(0) - gradient @ some.mean(0)
        elif usage is not None:
            fn = SpikeAndSlab(Switches(usage, len(data), nonempty=data.rows.whole and not sticks), loc, scale)
            gradient, level = usage[:, None] * slopes, usage * mean
        mark = FactorModel(self._gated, self._correct)
        marks = Coordinates(labels=("row", "factor"), unlabelled=True, linear=True, factor_model=mark)
        factors = pyro.sample("factors", fn, infer={COORDINATES: marks})

        spread = dist.InverseGamma(one, 0.05 * one)
        loadings = self._weights(sites, "loadings", (slots, q), outputs.sd, (slots,), spread, ("factor", "y"))[0]
        coordinates = Coordinates(outputs.mean, outputs.sd, labels=("y",), unlabelled=True)
        baseline = sites("baseline", (q,), dist.Normal(outputs.mean, 2.5 * outputs.sd), coordinates)
        predictor, coef = baseline + factors @ loadings, gradient.T @ loadings
        if self._direct:
            unit = outputs.sd / inputs.sd[:, None]
            direct = self._weights(sites, "direct", (d, q), unit, (), shrinkage, ("x", "y"))[0]
            predictor, coef = predictor + x @ direct, coef + direct
        pyro.deterministic("coef", coef)
        pyro.deterministic("intercept", baseline + level @ loadings - inputs.mean @ coef)
        fn = dist.Normal(predictor, self._sigma(sites, data, outputs))
        return shuffled("y", fn if right is None else PhantomOutputs(fn.to_event(1), right), data)

    def _inputs(self, data: Data) -> tuple[Tensor, Tensor | None]:
        """The input that each row's output comes from; and whether that is its own, if it may not be."""
        logits = mismatch.mismatch_logits(data, {n: p for n, p in self.priors.items() if n in _LINKS})
        if data.rows.mismatch is None and data.rows.real is None:
            return data.x, None
        never = data.x.new_full((len(data),), -torch.inf)
        logits = (
            never if logits is None or data.rows.mismatch is None else logits.where(data.rows.mismatch.doubtful, never)
        )
        logits = logits if data.rows.real is None else logits.where(data.rows.real, torch.inf)
        marks = {COORDINATES: Coordinates(unlabelled=True, linear=True)}
        phantom = pyro.sample("phantom", Phantoms(logits, data.rows.num_inputs), infer=marks)
        return torch.where(
            phantom[:, None] == NO_PHANTOM, data.x, data.rows.cast(data.rows.scaling.fitted_x[phantom])
        ), phantom == NO_PHANTOM

    def _usage(self, sites: Sites, data: Data, outputs: int, sticks: int) -> tuple[Tensor | None, int]:
        """Each factor's rate, or None if they are dense, and the number of slots."""
        one, rows = data.x.new_ones(()), data.rows.groups.rows
        if not isinstance(self._factors, IBP):
            pyro.deterministic("num_factors", one.long() * self._factors)
            return None, int(self._factors)
        slots = sticks or self._factors.max_factors or min(2 * outputs + 8, 64)
        alpha = sites("alpha", (), dist.Gamma(one, 50 * one), Coordinates())
        concentration = sites("concentration", (), dist.Gamma(one, one), Coordinates())
        fn = StickBreakingBuffet(alpha, slots) if sticks else BuffetUsage(alpha, rows, slots, concentration)
        usage = pyro.sample("usage", fn, infer={COORDINATES: _BY_FACTOR})
        pyro.deterministic("num_factors", (usage > (1 / rows if sticks else 0)).sum())
        return usage, slots

    def _weights(
        self,
        sites: Sites,
        name: str,
        shape: tuple[int, int],
        unit: Tensor,
        variance_shape: tuple[int, ...],
        variance_prior: dist.Distribution,
        labels: tuple[str, str],
    ) -> tuple[Tensor, Tensor | None]:
        """A matrix with Normal entries, and their variance unless the user replaced their prior."""
        prior = variance = None
        if name not in self.priors:
            variance = sites(VARIANCES[name], variance_shape, variance_prior, _BY_FACTOR)
            prior = dist.Normal(0.0, variance.sqrt()[..., None] * unit)
        return sites(name, shape, prior, Coordinates(scale=unit, labels=labels, unlabelled=True)), variance

    def _sigma(self, sites: Sites, data: Data, outputs: Moments) -> Tensor:
        size, floor = outputs.sd, data.rows.scaling.noise_floor.to(outputs.sd) * outputs.sd
        if self._isotropic:
            size, floor = size.square().mean().sqrt(), floor.square().mean().sqrt()
        return sites("sigma", tuple(size.shape), _AboveFloor(floor, size), Coordinates(scale=size, labels=("y",)))

    def __repr__(self) -> str:
        sparse = isinstance(self._factors, IBP)
        lines = {
            "y": f"~ Normal(baseline + factors @ loadings{' + u @ direct' * self._direct}, sigma)",
            "factors": f"~ {'switches * ' * sparse}Normal(factor_mean + u @ slopes.T, sqrt(factor_variance))",
        }
        if isinstance(self._factors, IBP):
            cap = self._factors.max_factors or "min(2 outputs + 8, 64)"
            lines["switches, usage"] = f"~ IndianBuffet(alpha, concentration), with at most {cap} factors"
        if self._gated:
            gain = "sqrt(1 + 0.39 inputs gate_variance) " * ("gate_variance" in self._names)
            lines["gates"] = f"make the switches' log odds {gain}logit(usage) + u @ gate_slopes.T"
        lines |= {name: _DEFAULTS[name] for name in self._names} | _LINKS
        lines |= {name: describe(prior) for name, prior in self.priors.items()}
        body = "".join(f"  {name:<16} {text}\n" for name, text in lines.items())
        kind = "NCFR" if sparse else f"NCFR with {self._factors} dense factor(s)"
        noise = "isotropic" if self._isotropic else "diagonal"
        line = "coef is the average slope of y" if self._gated else "the mean of y is intercept + x @ coef"
        return f"{kind}, {noise} noise\n{body}  where u = x - mean(x), and {line}"


class _Normal(dist.Normal):
    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        # torch fills a tensor in place, which cannot be batched over posterior draws.
        return self.loc + self.scale * normal(self.loc, None, *self._extended_shape(sample_shape))


class _AboveFloor(dist.TransformedDistribution):
    """`floor` plus an exponential draw whose mean is `size`."""

    def __init__(self, floor: Tensor, size: Tensor) -> None:
        self.floor, self.size = torch.broadcast_tensors(floor, size)
        super().__init__(dist.Exponential(1 / self.size), [dist.transforms.AffineTransform(self.floor, 1.0)])

    def expand(self, batch_shape: tuple[int, ...], _instance: Any = None) -> _AboveFloor:
        return _AboveFloor(self.floor.expand(batch_shape), self.size)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.greater_than(self.floor)
