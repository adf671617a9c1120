"""Group effects with Normal outputs: their variances are drawn with all the coefficients and effects summed out.

Write the coefficients and the z as b ~ Normal(0, I), and the outputs' mean as mean₀ + A T b, where T holds the effects'
covariance roots. With row weights W, r = y - mean₀, LLᵀ = I + TᵀAᵀWAT / σ² and v = L⁻¹TᵀAᵀWr / σ²,

    log p(y | σ, T) = -ΣW log σ - rᵀWr / 2σ² + |v|² / 2 - log|L|,        b | y, σ, T ~ L⁻ᵀ Normal(v, I).

The rows enter only through AᵀWA, AᵀWr and rᵀWr, which change only with the matching.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.base import checking, is_normal
from pyro_shuffle.infer.mcmc.kernels.group_layout import Layout
from pyro_shuffle.infer.mcmc.kernels.tries import Tries, chosen
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.arrow import Arrow, Factor, scaled_vector
from pyro_shuffle.ops.noise import normal
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.fast_paths import disqualify, is_allowed
from pyro_shuffle.program.isolation import side_stream

_PATH = "the draws with Normal group effects summed out"
_WORK = 200_000  # multiplications for one chain's proposals, above which there are fewer
_BATCH = 160  # proposals of all the chains, above which each costs its full time


class _Sums(NamedTuple):
    """Each has a dimension for the chains, which may be 1, and then one of 1 for the proposals."""

    gram: Arrow
    products: Tensor  # AᵀWr
    squares: Tensor  # rᵀWr
    weight: Tensor  # ΣW


class _Marginal(NamedTuple):
    log_prob: Tensor
    factor: Factor
    whitened_mean: Tensor  # v


@dataclass
class NormalGroupsState:
    tries: Tries
    calls: int = 0


class NormalGroups(Kernel):
    """Updates every site. It reads the priors and the coefficients' columns from the trace."""

    kernel_state: NormalGroupsState

    @classmethod
    def qualifying(cls, density: Density, state: State) -> NormalGroups | None:
        """The kernel, if it describes the model."""
        target = density.target
        run = target.sample()[0].run(state.point[0])
        if not (is_allowed(_PATH) and is_normal(run.fn) and not run.fn.event_shape and not target.weighs_pairs):
            return None
        if any(site.discrete is not None for site in target.sites.values()) or run.pairs.may_be_false:
            return None
        linear = [name for name in target.sites if name == "intercept" or name.startswith("coef")]
        layout = Layout(target, linear)
        if not (layout.is_affordable and all(is_normal(run.fns[name]) for name in linear)):
            return None
        kernel = cls(density, state.point[0], layout, linear)
        return kernel if len(kernel._scales) and kernel._agrees(state, 0) else None

    def __init__(self, density: Density, point: Tensor, layout: Layout, linear: list[str]) -> None:
        target = density.target
        super().__init__(list(target.sites))
        self.density = density
        self._layout = layout
        self._summed = (*linear, *(grouping.names.z for grouping in layout.groupings))
        self._scales = target.indices([name for name in target.sites if name not in self._summed])
        self._origin = point.index_fill(0, layout.index, 0.0)
        self._one_row = target.rows.take(target.rows.groups.inputs[:1])
        self._read = density.compile(self._variances, (0,))
        self._read_line(linear)
        self._columns = [target.rows.extras[grouping.group.columns_extra] for grouping in layout.groupings]
        self._ridge = point.new_ones(layout.num_others)
        self._weights = torch.ones_like(self._mean)
        if target.rows.real is not None:
            self._weights = self._weights * target.rows.real
        if target.rows.weights is not None and target.rows.is_paired:
            self._weights = self._weights * target.rows.weights
        self._gram = self._grams(self._weights[None])
        self._last: tuple[Tensor, _Sums] | None = None

    def _read_line(self, linear: list[str]) -> None:
        """The outputs' mean and the priors' standardised residuals are linear in the sites, so unit steps give them."""
        index = self._layout.plain
        means = []
        residuals = []
        for point in (self._origin, *(self._origin.index_fill(0, place, 1.0) for place in index)):
            run = self.density.target.run(point)
            parts = [(run.values[name] - run.fns[name].mean) / run.fns[name].stddev for name in linear]
            residuals.append(torch.cat([point[:0], *(part.reshape(-1) for part in parts)]))
            means.append(run.fn.mean)
        steps = (torch.stack(residuals) - residuals[0])[1:]
        slopes = (torch.stack(means) - means[0])[1:]
        # Those residuals are this line's part of b. They are 0 at `centre`, and `axes` turns them into the sites.
        self._axes = torch.linalg.inv_ex(steps).inverse
        self._centre = -residuals[0] @ self._axes
        self._mean = means[0] + self._centre @ slopes
        self._line = (self._axes @ slopes).T.contiguous()

    def _variances(self, scales: Tensor) -> tuple[Tensor, ...]:
        run = self.density.target.run(self._origin.index_copy(0, self._scales, scales), self._one_row)
        return self.density.log_prior(run), cells(run.fn).stddev[0], *self._layout.scales(run)

    def _grams(self, weights: Tensor) -> Arrow:
        roots = weights.sqrt()[..., None]
        each = [self._layout.gram(root * self._line, [root * columns for columns in self._columns]) for root in roots]
        return Arrow(*(torch.stack(parts)[:, None] for parts in zip(*each, strict=True)))

    def _sums(self, matching: Tensor) -> _Sums:
        if self._last is not None and self._last[0] is matching:
            return self._last[1]
        outputs = self.density.target.rows.outputs
        assert outputs is not None
        weights = self._weights[None]
        gram = self._gram
        if outputs.observed is not None:
            weights = weights * outputs.observed[matching]
            gram = self._grams(weights)
        residuals = outputs.values[matching] - self._mean
        products = self._layout.sums(self._line, self._columns, weights * residuals)
        squares = (weights * residuals.square()).sum(1)
        self._last = (matching, _Sums(gram, products[:, None], squares[:, None], weights.sum(1)[:, None]))
        return self._last[1]

    def _marginal(self, scales: Tensor, sums: _Sums) -> _Marginal:
        """At `scales` (chains, proposals, H)."""
        found = (part.unflatten(0, scales.shape[:2]) for part in self._read(scales.flatten(0, 1)))
        log_prior, sigma, own, others = found
        own = own / sigma[..., None, None]
        others = others / sigma[..., None, None]
        factor = sums.gram.scaled(own, others).factor(self._ridge)
        mean = factor.backward(scaled_vector(sums.products, own, others) / sigma[..., None])
        fit = (mean.square().sum(-1) - sums.squares / sigma.square()) / 2
        return _Marginal(log_prior - sums.weight * sigma.log() + fit - factor.log_determinant, factor, mean)

    def _point(self, scales: Tensor, standard: Tensor) -> Tensor:
        """From the variances' sites, and b."""
        point = self._origin.repeat(len(scales), 1)
        point[:, self._scales] = scales
        point[:, self._layout.index] = standard
        point[:, self._layout.plain] = self._centre + point[:, self._layout.plain] @ self._axes
        return point

    def warms_up_quickly(self) -> bool:
        return True

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        size = len(self._scales)
        work = len(self._layout.index) * len(self._ridge) ** 2
        count = min(max(min(_WORK // max(work, 1), _BATCH // len(state.point)), 2 * size), 4 * size)
        rooted = torch.isin(self._scales, self._layout.deviations)
        self.kernel_state = NormalGroupsState(Tries.untrained(state.point, rooted, count))

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        own = self.kernel_state
        proposals = own.tries.propose(state.point[:, self._scales], generator)
        marginal = self._marginal(proposals, self._sums(state.matching))
        choice = own.tries.choose(proposals, marginal.log_prob, own.calls < self.warmup, generator)
        factor = Factor(*(chosen(part, choice) for part in marginal.factor))
        mean = chosen(marginal.whitened_mean, choice)
        point = self._point(chosen(proposals, choice), factor.forward(mean + normal(mean, generator)))
        moved = State(point, state.matching)
        if checking(own.calls, self.warmup) and not self._agrees(moved, own.calls + 1):
            disqualify(_PATH, "their density differed from the model's in part of the posterior")
        own.calls += 1
        return moved, Info(accept=(choice > 0).to(point.dtype))

    def _agrees(self, state: State, calls: int) -> bool:
        """Whether the model's density is the marginal times the conditional, up to a constant, in the tails too."""
        generator = side_stream(state.point.device, calls)
        gaps = []
        sizes = []
        for reach in (0.0, 1.0):
            scales = state.point[:, self._scales]
            scales = scales + reach * normal(scales, generator) / 2
            marginal = self._marginal(scales[:, None], self._sums(state.matching))
            noise = (1 + 3 * reach) * normal(marginal.whitened_mean, generator)
            point = self._point(scales, marginal.factor.forward(marginal.whitened_mean + noise)[:, 0])
            own = marginal.log_prob + marginal.factor.log_determinant - noise.square().sum(-1) / 2
            model = self.density.log_prob(State(point, state.matching))
            gaps.append(own[:, 0] - model)
            sizes.append(model.abs())
        slack = 1e-7 * (state.matching.shape[1] + sizes[0] + sizes[1]) * (100 if calls else 1)
        return bool(((gaps[1] - gaps[0]).abs() <= slack).all())

    def plan_steps(self) -> list[Step]:
        variances = tuple(name for name in self.sites if name not in self._summed)
        text = f"a choice among {self.kernel_state.tries.count} proposals, with the Normal sites summed out"
        steps = [Step(variances, text, True), Step(self._summed, "conjugate Gibbs (Normal), in one block", True)]
        return [step for step in steps if step.sites]
