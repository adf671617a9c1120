"""Nonparametric conditional factor regression (Bargi and colleagues, 2014)."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor

from pyro_shuffle.data import Data
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.distributions.buffet import BuffetUsage, StickBreakingBuffet
from pyro_shuffle.distributions.mixed import LOG_RATES, NOISE_SITES, Mixed
from pyro_shuffle.distributions.phantoms import NO_PHANTOM, PhantomOutputs, Phantoms
from pyro_shuffle.distributions.simple import AboveFloor, BatchableNormal, SparseNormal
from pyro_shuffle.distributions.spiked import GatedSwitches, SpikeAndSlab, Switches
from pyro_shuffle.errors import DataError
from pyro_shuffle.models import mismatch
from pyro_shuffle.models import ncfr_likelihoods as likelihoods
from pyro_shuffle.models.buffets import IBP
from pyro_shuffle.models.primitive import shuffled
from pyro_shuffle.models.priors import COORDINATES, Coordinates, FactorModel, Sites, check_priors, check_share, describe
from pyro_shuffle.models.terms import require_plain_formula
from pyro_shuffle.ops.buffet import gate_gain

_FLOOR = "where the floor rises with the share of tied values"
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
    "loading_share": "~ Beta(1, 2)",
    "loadings": "~ Normal(0, sqrt(loading_variance) sd(y))",
    "direct_variance": "~ LogNormal(log(0.1 / inputs), 4)",
    "direct": "~ Normal(0, sqrt(direct_variance) sd(y) / sd(x))",
    "baseline": "~ Normal(mean(y), 2.5 sd(y))",
    "sigma": f"~ floor + Gamma(4, 6 / sd(y)), {_FLOOR}",
    **likelihoods.DEFAULTS,
}
_SPARSE = " with the chance loading_share, and otherwise 30 times as narrow"
# The site that holds the prior variance of each matrix of weights.
VARIANCES = {
    "slopes": "slope_variance",
    "loadings": "loading_variance",
    "direct": "direct_variance",
    "gate_slopes": "gate_variance",
}
# Each site, and one that only its default prior uses.
_HYPERPARAMETERS = (*VARIANCES.items(), ("gate_slopes", "gate_median"), ("gate_variance", "gate_median"))
_LINKS = {name: mismatch.DEFAULTS[name] for name in (mismatch.RATE, mismatch.COEF)}
GATES = ("gate_slopes", "gate_variance", "gate_median")
# Of sigma's prior. It vanishes at the floor, since a factor that takes all of one output's noise holds a chain fast.
_NOISE_SHAPE = 4.0
_NOISE_MEAN = 2 / 3
_MOST_SLOTS = 64  # by default
_AVERAGED = 500  # fitted rows over which a gated model's slope is averaged
_UNLABELLED = Coordinates(unlabelled=True)
_BY_FACTOR = Coordinates(labels=("factor",), unlabelled=True)


class _Handled(Messenger):
    """`model`, which runs under this handler."""

    def __init__(self, model: Callable[[Data], Any]) -> None:
        super().__init__()
        self.model = model

    def __call__(self, data: Data) -> Any:
        with self:
            return self.model(data)


@effectful(type="sticks")
def _sticks() -> int:
    """The number of sticks to which `StickBreaking` has cut the buffet, or 0."""
    return 0


class StickBreaking(_Handled):
    """`model`, whose `NCFR` has a stick-breaking buffet of `slots` factors. Its shared sites are then continuous."""

    def __init__(self, model: Callable[[Data], Any], slots: int) -> None:
        super().__init__(model)
        self.slots = slots

    def _pyro_sticks(self, msg: dict[str, Any]) -> None:
        msg.update(value=self.slots, done=True)


@effectful(type="constant_gates")
def _defaults_to_constant_gates() -> bool:
    return False


class _ConstantGates(_Handled):
    def _pyro_constant_gates(self, msg: dict[str, Any]) -> None:
        msg.update(value=True, done=True)


def with_constant_gates(model: Callable[[Data], Any]) -> Callable[[Data], Any]:
    """`model`, in which an `NCFR` whose gates were left to the default has constant ones."""
    return _constant_copy(model) if isinstance(model, NCFR) else _ConstantGates(model)


def _constant_copy(model: NCFR) -> NCFR:
    other = copy.copy(model)
    if model.default_gates:
        other.gates = "constant"
        other.default_gates = False
    return other


def as_given(model: Callable[[Data], Any]) -> Callable[[Data], Any]:
    """The user's model, without the handlers that a method put around it."""
    return as_given(model.model) if isinstance(model, _Handled) else model


class _Factors(NamedTuple):
    """The factors' distribution, and the line `level + u @ gradient.T` through their means, switches included."""

    fn: dist.Distribution
    gradient: Tensor
    level: Tensor


class NCFR:
    """A Pyro program, `model(data)`, in which many inputs predict many outputs through sparse latent factors.

    Print it to see the model and its priors. It takes paired or shuffled data, with y of shape (N, q). Each argument
    is kept as an attribute of the same name.

    Args:
        factors: `ps.IBP()`, the default, which learns their number; or an integer, for that many dense ones (CFR).
        noise: "diagonal" gives each output and each factor its own variance. "isotropic" gives the outputs one, in
            their own units, and the factors another.
        gates: "input": each factor's log odds of being used are linear in the inputs. The mean of y is then not
            linear, and `coef` is its average slope. "constant": each factor is used at its own rate, as in the paper.
            The default is "input", but for dense factors and under the paper's birth proposals.
        direct: add a shrunken linear term beside the factors. Without it, this is the paper's model.
        priors: replacements by site name, as for `ShuffledRegression`.
        likelihood: "normal", "student_t", "bernoulli", "ordinal", "poisson" or "negative_binomial"; or
            `{column: name}`, where a column that is not named is Normal. Binary and ordinal outputs have a probit
            link. A count's log rate has Normal noise of its own. `coef` and the loadings are on the link's scale.
        loadings: "normal", or "sparse" for a spike-and-slab prior under which a factor moves only some outputs.
    """

    def __init__(
        self,
        factors: IBP | int | None = None,
        noise: str = "diagonal",
        gates: str | None = None,
        direct: bool = True,
        priors: Mapping[str, Any] | None = None,
        *,
        likelihood: str | Mapping[Any, str] = "normal",
        loadings: str = "normal",
    ) -> None:
        if factors is None:
            factors = IBP()
        is_count = isinstance(factors, Integral) and not isinstance(factors, bool) and int(factors) >= 1
        if not isinstance(factors, IBP) and not is_count:
            raise ValueError(f"factors is {factors!r}. Give a ps.IBP, or a whole number of 1 or more.")
        if noise not in ("diagonal", "isotropic"):
            raise ValueError(f"noise is {noise!r}. Choose 'diagonal' or 'isotropic'.")
        if gates not in ("constant", "input", None):
            raise ValueError(f"gates is {gates!r}. Choose 'constant' or 'input'.")
        if gates == "input" and not isinstance(factors, IBP):
            raise ValueError("Dense factors are always on, so they have no gates. Use factors=ps.IBP(max_factors=...).")
        if loadings not in ("normal", "sparse"):
            raise ValueError(f"loadings is {loadings!r}. Choose 'normal' or 'sparse'.")
        self.likelihood = likelihoods.checked_choice(likelihood)
        if noise == "isotropic" and likelihoods.named_in(likelihood) != ["normal"]:
            raise ValueError("noise='isotropic' is for Normal outputs. Leave it out, or leave out likelihood.")
        self.loadings = loadings
        self.factors: IBP | int = factors
        self.noise = noise
        self.gates = gates or ("input" if isinstance(factors, IBP) else "constant")
        self.direct = bool(direct)
        self.priors = check_priors(priors, [*self._possible_sites(), *_LINKS])
        self.default_gates = gates is None and not self.priors.keys() & GATES  # so a method may make them constant
        if "alpha" in self.priors and isinstance(factors, IBP) and factors.alpha is not None:
            raise ValueError("alpha is both fixed by IBP(alpha=...) and in priors. Give one or the other.")
        if loadings == "sparse" and "loadings" in self.priors:
            raise ValueError("priors replaces 'loadings', so loadings='sparse' has no effect. Give one or the other.")
        check_share(self.priors, "loading_share")
        for name, hyperparameter in _HYPERPARAMETERS:
            if name in self.priors and hyperparameter in self.priors:
                raise ValueError(f"priors replaces {name!r}, so {hyperparameter!r} has no effect. Leave it out.")

    def _possible_sites(self) -> list[str]:
        """Those of `_DEFAULTS` that these settings have."""
        absent = NOISE_SITES.keys() - likelihoods.possible_sites(self.likelihood)
        if self.loadings != "sparse":
            absent |= {"loading_share"}
        if not self.direct:
            absent |= {"direct", "direct_variance"}
        if self.gates == "constant":
            absent |= {*GATES}
        if not isinstance(self.factors, IBP):
            absent |= {"alpha", "concentration"}
        return [name for name in _DEFAULTS if name not in absent]

    def _site_names(self) -> list[str]:
        """The same, without the hyperparameters of replaced priors."""
        unused = {hyperparameter for name, hyperparameter in _HYPERPARAMETERS if name in self.priors}
        return [name for name in self._possible_sites() if name not in unused]

    def _replaced_priors(self) -> dict[str, Any]:
        """`priors`, and the numbers that the buffet fixes."""
        fixed = {}
        if isinstance(self.factors, IBP):
            fixed["concentration"] = self.factors.concentration
            if self.factors.alpha is not None:
                fixed["alpha"] = self.factors.alpha
        return fixed | self.priors

    def default_sites(self) -> set[str]:
        """The sites whose priors or formulas are this package's, and not the user's."""
        implied = {"usage", "factors", "phantom", LOG_RATES, "num_factors", "coef", "intercept"}
        return {*self._site_names(), *implied, *mismatch.SITES} - {*self._replaced_priors()}

    def __call__(self, data: Data) -> Tensor | None:
        if self.default_gates and _defaults_to_constant_gates():
            return NCFR.__call__(_constant_copy(self), data)
        require_plain_formula(data.rows, "NCFR")
        _require_matrices(data)
        sites = Sites(self._replaced_priors(), data)
        inputs = data.rows.scaling.x.like(data.x)
        columns = likelihoods.columns_of(self.likelihood, data.rows)
        outputs = (data.rows.scaling.y if columns is None else columns.moments).like(data.x)
        (d,) = inputs.sd.shape
        (q,) = outputs.sd.shape
        one = data.x.new_ones(())
        x, true_pairs = self._inputs(data)
        u = x - inputs.mean
        usage, slots = self._usage(sites, data, q)

        shrinkage = dist.LogNormal((0.1 / d * one).log(), 4 * one)
        slopes, _ = self._weights(sites, "slopes", (slots, d), 1 / inputs.sd, (), shrinkage, ("factor", "x"))
        prior = self._factor_prior(sites, data, u, usage, slopes)
        mark = FactorModel(gated=self.gates == "input", default_gates=self.default_gates, normal=columns is None)
        coordinates = Coordinates(labels=("row", "factor"), unlabelled=True, linear=True, factor_model=mark)
        factors = pyro.sample("factors", prior.fn, infer={COORDINATES: coordinates})

        spread = dist.InverseGamma(one, 0.05 * one)
        loadings, _ = self._weights(sites, "loadings", (slots, q), outputs.sd, (slots,), spread, ("factor", "y"))
        coordinates = Coordinates(outputs.mean, outputs.sd, labels=("y",), unlabelled=True)
        baseline = sites("baseline", (q,), dist.Normal(outputs.mean, 2.5 * outputs.sd), coordinates)
        linear = baseline
        coef = prior.gradient.T @ loadings
        if self.direct:
            unit = outputs.sd / inputs.sd[:, None]
            direct, _ = self._weights(sites, "direct", (d, q), unit, (), shrinkage, ("x", "y"))
            linear = linear + u @ direct
            coef = coef + direct
        pyro.deterministic("coef", coef)
        pyro.deterministic("intercept", baseline + prior.level @ loadings - inputs.mean @ coef)
        eta = linear + factors @ loadings
        fn: dist.TorchDistribution
        if columns is None:
            fn = dist.Normal(eta, self._sigma(sites, data, outputs))
        else:
            likelihoods.refuse_unused_priors(columns, self.priors)
            noises = likelihoods.sample_noises(sites, columns, data.rows, data.x)
            log_rates = likelihoods.sample_log_rates(columns, noises, eta)
            fn = Mixed(columns, noises, eta, log_rates, linear, loadings, prior.fn)
        return shuffled("y", fn if true_pairs is None else PhantomOutputs(fn.to_event(1), true_pairs), data)

    def _inputs(self, data: Data) -> tuple[Tensor, Tensor | None]:
        """The input that each row's output comes from; and which pairs are true, if any may be false."""
        rows = data.rows
        logits = mismatch.mismatch_logits(data, {name: self.priors[name] for name in self.priors if name in _LINKS})
        if rows.candidates is not None:
            raise ValueError("ps.NCFR cannot fit a linker's candidate pairs. Use ps.ShuffledRegression.")
        if rows.mismatch is None and rows.real is None:
            return data.x, None
        log_odds = data.x.new_full((len(data),), -torch.inf)
        if logits is not None and rows.mismatch is not None:
            log_odds = logits.where(rows.mismatch.doubtful, log_odds)
        if rows.real is not None:  # a filler row always has a phantom
            log_odds = log_odds.where(rows.real, torch.inf)
        marks = {COORDINATES: Coordinates(unlabelled=True, linear=True)}
        phantom = pyro.sample("phantom", Phantoms(log_odds, rows.num_inputs), infer=marks)
        true_pairs = phantom == NO_PHANTOM
        return torch.where(true_pairs[:, None], data.x, rows.cast(rows.scaling.fitted_x[phantom])), true_pairs

    def _usage(self, sites: Sites, data: Data, outputs: int) -> tuple[Tensor | None, int]:
        """Each factor's rate, or None if they are dense, and the number of slots."""
        one = data.x.new_ones(())
        if not isinstance(self.factors, IBP):
            pyro.deterministic("num_factors", one.long() * self.factors)
            return None, int(self.factors)
        rows = data.rows.groups.rows
        sticks = _sticks()
        slots = sticks or self.factors.max_factors or min(2 * outputs + 8, _MOST_SLOTS)
        alpha = sites("alpha", (), dist.Gamma(one, 50 * one), Coordinates())
        concentration = sites("concentration", (), dist.Gamma(one, one), Coordinates())
        fn = StickBreakingBuffet(alpha, slots) if sticks else BuffetUsage(alpha, rows, slots, concentration)
        usage = pyro.sample("usage", fn, infer={COORDINATES: _BY_FACTOR})
        least_rate = 1 / rows if sticks else 0  # no stick is empty, so count those that some row should use
        pyro.deterministic("num_factors", (usage > least_rate).sum())
        return usage, slots

    def _factor_prior(self, sites: Sites, data: Data, u: Tensor, usage: Tensor | None, slopes: Tensor) -> _Factors:
        """That of the rows whose centred inputs are `u`."""
        slots = len(slopes)
        one = u.new_ones(())
        mean = sites("factor_mean", (slots,), dist.Normal(0 * one, one), _BY_FACTOR)
        shape = () if self.noise == "isotropic" else (slots,)
        variance = sites("factor_variance", shape, dist.InverseGamma(one, 0.3 * one), _BY_FACTOR)
        loc = u @ slopes.T + mean
        scale = variance.sqrt()
        if usage is None:
            return _Factors(BatchableNormal(loc, scale).to_event(2), slopes, mean)
        if self.gates == "constant":
            switches = Switches(usage, len(data), nonempty=data.rows.whole and not _sticks())
            return _Factors(SpikeAndSlab(switches, loc, scale), usage[:, None] * slopes, usage * mean)

        inputs = data.rows.scaling.x.like(data.x)
        gates, gains = self._gate_weights(sites, inputs, slots)
        switches = GatedSwitches(usage, gains, u @ gates.T, nonempty=data.rows.whole and not _sticks())
        # A factor's mean is p μ, with p its chance of being on. Its gradient, p slopes + p (1 − p) μ gates, is
        # averaged over some of the fitted rows.
        stride = math.ceil(data.rows.num_inputs / _AVERAGED)
        some = data.rows.cast(data.rows.scaling.fitted_x[::stride]) - inputs.mean
        chances = GatedSwitches(usage, gains, some @ gates.T, nonempty=False).mean
        expected = chances * (some @ slopes.T + mean)
        gradient = chances.mean(0)[:, None] * slopes + (expected * (1 - chances)).mean(0)[:, None] * gates
        level = expected.mean(0) - gradient @ some.mean(0)
        return _Factors(SpikeAndSlab(switches, loc, scale), gradient, level)

    def _gate_weights(self, sites: Sites, inputs: Moments, slots: int) -> tuple[Tensor, Tensor]:
        """The gates' slopes, and the gains by which they multiply the rates' log odds."""
        (d,) = inputs.sd.shape
        one = inputs.sd.new_ones(())
        median = one
        if "gate_median" in self._site_names():
            median = sites("gate_median", (), dist.LogNormal((100 / d * one).log(), 2 * one), _UNLABELLED)
        spread = dist.LogNormal(median.log(), 1.5 * one)
        unit = 1 / inputs.sd
        gates, variance = self._weights(sites, "gate_slopes", (slots, d), unit, (slots,), spread, ("factor", "x"))
        return gates, one if variance is None else gate_gain(variance * d)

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
            scale = variance.sqrt()[..., None] * unit
            prior = dist.Normal(0.0, scale)
            if name == "loadings" and self.loadings == "sparse":
                one = unit.new_ones(())
                prior = SparseNormal(sites("loading_share", (), dist.Beta(one, 2 * one), Coordinates()), scale)
        return sites(name, shape, prior, Coordinates(scale=unit, labels=labels, unlabelled=True)), variance

    def _sigma(self, sites: Sites, data: Data, outputs: Moments) -> Tensor:
        size = outputs.sd
        floor = data.rows.scaling.noise_floor.to(size) * size
        if self.noise == "isotropic":
            size = size.square().mean().sqrt()
            floor = floor.square().mean().sqrt()
        prior = AboveFloor(floor, _NOISE_MEAN * size, _NOISE_SHAPE)
        return sites("sigma", tuple(size.shape), prior, Coordinates(scale=size, labels=("y",)))

    def __repr__(self) -> str:
        names = self._site_names()
        direct = " + u @ direct" if self.direct else ""
        lines = likelihoods.describe(self.likelihood, f"baseline + factors @ loadings{direct}")
        slab = "Normal(factor_mean + u @ slopes.T, sqrt(factor_variance))"
        if isinstance(self.factors, IBP):
            kind = "NCFR"
            cap = self.factors.max_factors or f"min(2 outputs + 8, {_MOST_SLOTS})"
            lines["factors"] = f"~ switches * {slab}"
            lines["switches, usage"] = f"~ IndianBuffet(alpha, concentration), with at most {cap} factors"
        else:
            kind = f"NCFR with {self.factors} dense factor(s)"
            lines["factors"] = f"~ {slab}"
        predicted = "eta" if "eta" in lines else "y"
        meaning = f"the mean of {predicted} is intercept + x @ coef"
        if self.gates == "input":
            meaning = f"coef is the average slope of {predicted}"
            gain = "sqrt(1 + 0.39 inputs gate_variance) " if "gate_variance" in names else ""
            lines["gates"] = f"make the switches' log odds {gain}logit(usage) + u @ gate_slopes.T"
        lines |= {name: _DEFAULTS[name] for name in names} | _LINKS
        if "sigma" in lines and likelihoods.named_in(self.likelihood) != ["normal"]:
            lines["sigma"] = f"~ floor + Exponential(mean = sd(y)), {_FLOOR}"
            lines["sigma"] += likelihoods.sigma_floor_note(self.likelihood)
        if self.loadings == "sparse":
            lines["loadings"] += _SPARSE
        lines |= {name: describe(prior) for name, prior in self._replaced_priors().items()}
        body = "".join(f"  {name:<16} {text}\n" for name, text in lines.items())
        return f"{kind}, {self.noise} noise\n{body}  where u = x - mean(x), and {meaning}"


def _require_matrices(data: Data) -> None:
    rows = data.rows
    if rows.y is not None and rows.y.dim() == 2 and rows.x.dim() == 2:
        return
    message = (
        "NCFR takes x of shape (N, d) and y of shape (N, q). For one output, use ps.ShuffledRegression or "
        "pass y[:, None]."
    )
    if rows.y is None:
        message += (
            " Its priors are scaled by y, so to simulate from them, pass data with outputs to ps.prior_predictive."
        )
    raise DataError(message)
