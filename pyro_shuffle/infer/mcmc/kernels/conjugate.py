"""Gibbs draws for sites whose traced priors are conjugate. Each draw's form is checked against the model."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Generator, Tensor, distributions

from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.errors import FitError
from pyro_shuffle.infer.kernel import Info, Kernel
from pyro_shuffle.infer.mcmc.kernels.base import RELAXATION, checking, continuous_sites, is_normal
from pyro_shuffle.infer.mcmc.kernels.hmc import HMC
from pyro_shuffle.infer.plan import Step
from pyro_shuffle.ops.noise import gamma, normal
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Run

_MAX_PROBES = 4_000_000  # coefficients times rows times chains
_SPREAD = 4.0  # how much wider than the conditional the trial draws of a check are
_REACH = 8.0  # between a gamma site's two gradients: far, so that a tiny rate is not lost in their rounding


class _NormalBlock:
    """Sites with Normal priors that enter every Normal site, and the Normal outputs, linearly."""

    text = "conjugate Gibbs (Normal)"
    relaxed = False

    def __init__(self, density: Density, sites: Sequence[str]) -> None:
        self.sites, self.index, self._target = tuple(sites), density.indices(sites), density.target
        self._linearise = density.compile(self._normal_equations, (0, 0))

    def _residuals(self, point: Tensor, matching: Tensor) -> Tensor:
        run = self._target.run(point)
        outputs, fn = run.rows.outputs, cells(run.fn)
        assert outputs is not None
        residual = (outputs.values[matching] - fn.mean) / fn.stddev
        if outputs.observed is not None:
            residual = residual * outputs.observed[matching]
        if run.rows.real is not None:
            residual = residual * run.rows.real.reshape(-1, *(1,) * (residual.dim() - 1))
        priors = [(run.values[n] - f.mean) / f.stddev for n, f in run.fns.items() if n in run.values and is_normal(f)]
        return torch.cat([part.reshape(-1) for part in (residual, *priors)])

    def _normal_equations(self, point: Tensor, matching: Tensor) -> tuple[Tensor, Tensor]:
        # The residuals are linear in these sites, so a unit step in each gives its column of the design.
        steps = torch.nn.functional.one_hot(self.index, len(point)).to(point.dtype)
        probes = point + torch.cat([torch.zeros_like(steps[:1]), steps])
        residuals = torch.vmap(self._residuals, (0, None))(probes, matching).double()
        design = residuals[1:] - residuals[0]
        return design @ design.T, -(design @ residuals[0])

    def draw(self, state: State, generator: Generator, spread: float = 1) -> tuple[Tensor, Tensor]:
        """New values, and the gain in log density that conjugacy predicts for them. A `spread` is for checks."""
        precision, pull = self._linearise(*state)
        factor = torch.linalg.cholesky_ex(precision).L
        centre = torch.linalg.solve_triangular(factor, pull[..., None], upper=False)
        relaxation = RELAXATION * (self.relaxed and spread == 1)
        noise = spread * (1 - relaxation**2) ** 0.5 * normal(centre, generator) - relaxation * centre
        move = torch.linalg.solve_triangular(factor.mT, centre + noise, upper=True)[..., 0]
        gain = (centre.square() - noise.square()).sum((1, 2)) / 2
        return state.point[:, self.index] + move.to(state.point.dtype), gain


class _GammaBlock:
    """Inverse-gamma variances and gamma precisions or rates, which are independent given the other sites.

    On its logarithm u, such a site has log density `a v - b exp(v)` with v = -u or u. Two gradients give a and b.
    """

    text = "conjugate Gibbs (gamma)"

    def __init__(self, density: Density, sites: Sequence[str], run: Run) -> None:
        self.sites, self.index, self._density = tuple(sites), density.indices(sites), density
        sizes = density.target.sites
        signs = [_gamma_sign(run.fns[name]) for name in sites for _ in range(sizes[name].shape.numel())]
        self._signs = run.log_prior.new_tensor(signs)

    def draw(self, state: State, generator: Generator, spread: float = 1) -> tuple[Tensor, Tensor]:
        shifted = state.point.index_add(1, self.index, self._signs.expand(len(state.point), -1), alpha=_REACH)
        here, there = (
            self._signs * self._density.gradient(State(point, state.matching))[1][:, self.index]
            for point in (state.point, shifted)
        )
        rate = (here - there) / math.expm1(_REACH)  # b exp(v), at the current v
        shape = (here + rate).nan_to_num(1.0).clamp(min=1e-6)
        drawn = gamma(shape, generator)
        move = (drawn / rate).log()
        if spread != 1:
            move = move + ((spread - 1) * (drawn / shape).log()).clamp(-3, 3)
        return state.point[:, self.index] + self._signs * move, (shape * move - rate * move.expm1()).sum(1)


def _gamma_sign(fn: distributions.Distribution) -> float:
    fn = cells(fn)
    if type(fn).__name__ == "InverseGamma":
        return -1.0
    return float(isinstance(fn, distributions.Gamma | distributions.Exponential))


_Block = _NormalBlock | _GammaBlock


def _agrees(density: Density, block: _Block, state: State, values: Tensor, gain: Tensor, leeway: float = 1) -> bool:
    """Whether the model's own change in log density is the one that conjugacy predicts."""
    before = density.log_prob(state)
    after = density.log_prob(State(state.point.index_copy(1, block.index, values), state.matching))
    slack = torch.finfo(values.dtype).eps ** 0.6 * (10 + before.abs() + gain.abs())
    return bool(((after - before - gain).abs() <= leeway * slack.clamp(max=0.05 + 1e-6 * gain.abs())).all())


def _agrees_widely(density: Density, block: _Block, state: State, generator: Generator) -> bool:
    """Whether that holds in the tails too. Draws seldom reach a clamp there, yet most mass can lie beyond it."""
    return _agrees(density, block, state, *block.draw(state, generator, _SPREAD))


def conjugate_blocks(density: Density, state: State, names: Sequence[str]) -> list[_Block]:
    """Blocks of those of `names` whose priors have a conjugate family, and whose draws agree with the model."""
    target = density.target
    run, generator = target.run(state.point[0]), torch.Generator(state.point.device).manual_seed(0)
    names = [name for name in names if name in run.fns and not target.sites[name].network]

    def qualifies(block: _Block) -> bool:
        try:
            return all(_agrees_widely(density, block, state, generator) for _ in range(2))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # the probes are batched, which a model that branches on its sites does not allow
            return False

    def largest(build: type, sites: list[str], *arguments: Run) -> list[_Block]:
        """The block of all the sites if it qualifies, or else of those that can join one by one."""
        if not sites or qualifies(block := build(density, sites, *arguments)):
            return [block] if sites else []
        found: list[_Block] = []
        for name in sites if len(sites) > 1 else ():
            if qualifies(block := build(density, [*(found[0].sites if found else ()), name], *arguments)):
                found = [block]
        return found

    linear = [name for name in names if is_normal(run.fn) and is_normal(run.fns[name])]
    if len(target.indices(linear)) * state.matching.numel() > _MAX_PROBES:
        linear = []
    return largest(_NormalBlock, linear) + largest(_GammaBlock, [n for n in names if _gamma_sign(run.fns[n])], run)


class Conjugate(Kernel):
    """Exact Gibbs draws for sites whose priors, as traced, are conjugate.

    Two cases qualify: Normal priors on sites that enter a Normal likelihood linearly, and gamma or inverse-gamma
    priors on precisions, rates and variances. The kernel compares its own log density with the model's at set-up
    and as it runs. A site that fails the comparison gets HMC, and `result.plan` says so. Sites of
    one family are drawn as one block, so give those that depend on each other non-linearly separate kernels.

    Args:
        sites: by default, all the continuous ones.
    """

    _found: list[_Block] | None = None

    def setup(self, density: Density, state: State, warmup: int) -> None:
        super().setup(density, state, warmup)
        self.sites, self._calls = continuous_sites(self, density), 0
        self._blocks = conjugate_blocks(density, state, self.sites) if self._found is None else list(self._found)
        self._general: list[HMC] = []
        self._fall_back([n for n in self.sites if all(n not in block.sites for block in self._blocks)], state)

    def _fall_back(self, sites: Sequence[str], state: State) -> None:
        if sites:
            self._general.append(HMC(sites))
            self._general[-1].setup(self.density, state, self.warmup - self._calls)

    def __call__(self, state: State, generator: Generator) -> tuple[State, Info]:
        info: Info = {}
        early = self._calls < 0.9 * self.warmup
        leeway = 1 if early else 5  # so that rounding which only just passed in warm-up does not end the fit
        for block in list(self._blocks):
            if isinstance(block, _NormalBlock):
                block.relaxed = self.density.target.rows.groups.largest > 2 and self._calls > 3
            values, gain = block.draw(state, generator)
            if not checking(self._calls, self.warmup) or (
                _agrees(self.density, block, state, values, gain, leeway)
                and (not early or _agrees_widely(self.density, block, state, generator))
            ):
                state = State(state.point.index_copy(1, block.index, values), state.matching)
            elif early:
                self._blocks.remove(block)
                self._fall_back(block.sites, state)
            else:
                raise FitError(
                    f"The sites {list(block.sites)} looked conjugate in warm-up, but are not so everywhere in the "
                    "posterior. Pass kernels=[ps.kernels.Swaps(), ps.kernels.HMC()] to ps.MCMC."
                )
        self._calls += 1
        for kernel in self._general:
            state, latest = kernel(state, generator)
            info = latest | {"divergent": latest["divergent"] | info.get("divergent", False)}
        return state, info

    def plan_steps(self) -> list[Step]:
        general = [step for kernel in self._general for step in kernel.plan_steps()]
        return [Step(block.sites, block.text, True) for block in self._blocks] + [
            step._replace(update=f"{step.update}, since the model's density has no closed form in them")
            for step in general
        ]
