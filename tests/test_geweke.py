"""Geweke's (2004) test of the kernel for NCFR.

Chains start from exact draws of the prior. Simulating outputs from the sites, and then sweeping the sites given those
outputs, keeps that joint distribution if and only if the sweep keeps the posterior.
"""

from functools import cache

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from factor_fits import OwnOutputs, draws_at, start_at
from factor_prior import Problem, assert_agree, independent
from quadrature import Mismatch
from reference import seeded

from pyro_shuffle.distributions.phantoms import NO_PHANTOM
from pyro_shuffle.ncfr import fused, routing
from pyro_shuffle.ncfr import sweep as torch_sweep
from pyro_shuffle.ncfr.moves import births, buffet, gates, missing, regressions, rematch, rotations, singletons, splits
from pyro_shuffle.ops.buffet import inside
from pyro_shuffle.ops.factors import sweep
from pyro_shuffle.ops.noise import beta
from pyro_shuffle.ops.ridge import Basis
from pyro_shuffle.program.isolation import isolated


def simulate(problem, p, rng):
    means = problem.output_means(p)
    return ~np.isnan(problem.y.T) * (means + p.sigma[..., None] * rng.normal(size=means.shape))


def features(problem, p, y):
    names, values = problem.features(p)
    residual = ~np.isnan(problem.y.T) * (y - problem.output_means(p)) / p.sigma[..., None]
    misfit, pull = np.tanh(residual**2).mean((1, 2)), np.tanh(residual * y).mean((1, 2))
    return [*names, "misfit", "residuals and outputs"], np.c_[values, misfit, pull]


@cache
def under_the_prior(problem, draws):
    rng = np.random.default_rng(1)
    prior = problem.draw(draws, rng)
    names, values = features(problem, prior, simulate(problem, prior, rng))
    return names, independent(values)


def geweke(problem, device, births="data", chains=1500, sweeps=15, is_faulty=False, **options):
    """Raises `Mismatch` if the chains leave the prior. Gives the kernel, and how often each move was accepted.

    A sweep that `is_faulty` is judged as it goes, since most faults show long before the end.
    """
    rng, rows = np.random.default_rng(0), problem.data(device).rows
    names, expected = under_the_prior(problem, 8 * chains)
    p, moves, found = problem.draw(chains, rng), {}, []
    start = features(problem, p, simulate(problem, p, rng))[1]

    def judge(precisions):
        assert_agree(names, np.mean(found, 0), expected, precisions[0])
        # What moves slowly is better judged by its change from the start.
        assert_agree(names, np.mean(found, 0) - start, (0.0, 0.0), precisions[1])

    with isolated(rows, seeded(0)):
        generator = torch.Generator(device).manual_seed(seeded(0))
        kernel = OwnOutputs(births, **options)
        state = start_at(kernel, problem.model(), rows, p)
        kernel._route.captured = None  # a CUDA graph would keep the first outputs
        kernel.kernel_state.passes = 2
        for number in range(sweeps):
            y = simulate(problem, p, rng)
            kernel._model.y = torch.as_tensor(y)
            for cached in ("fixed_y", "summary"):
                vars(kernel._model).pop(cached, None)
            state, info = kernel(state, generator)
            p = draws_at(kernel, state)
            moves = {name: moves.get(name, 0) + float(value.double().mean()) / sweeps for name, value in info.items()}
            if number % 2 == 0:
                found.append(features(problem, p, y)[1])
                if is_faulty:
                    judge((np.inf, np.inf))
    judge((0.02, 0.03))
    return kernel, moves


def assert_noticed(*arguments, match=None, **options):
    with pytest.raises(Mismatch, match=match):
        geweke(*arguments, is_faulty=True, **options)


def make_sweeps(problem, device, count, births="data"):
    """Of a few chains, for what can be seen in each. Gives the last one's statistics."""
    rows = problem.data(device).rows
    with isolated(rows, seeded(0)):
        generator = torch.Generator(device).manual_seed(seeded(0))
        kernel = OwnOutputs(births)
        state = start_at(kernel, problem.model(), rows, problem.draw(50, np.random.default_rng(0)))
        for _ in range(count):
            state, info = kernel(state, generator)
    return info


def switch_off(monkeypatch, *names):
    modules = {"birth_or_death": births, "split_or_merge": splits, "rotate": rotations}
    for name in names:
        monkeypatch.setattr(modules[name], name, lambda model, params, rows, generator: params.alpha < 0)


def in_torch(monkeypatch):
    monkeypatch.setattr(fused, "_MOST_CELLS", 0)
    monkeypatch.setattr(routing, "triton_sweep", lambda *arguments: None)


def repeat_splits(monkeypatch):
    """Few are accepted, so offer several in each sweep."""
    move = splits.split_or_merge
    monkeypatch.setattr(splits, "split_or_merge", lambda *arguments: sum(move(*arguments).double() for _ in range(4)))


HOLES = ((0, 1), (2, 0), (2, 1), (3, 0))  # two cells and a whole row
MOSTLY = tuple((row, column) for row in (0, 2, 3) for column in (0, 1))
LAPLACE = dist.Laplace(0.0, 0.7), lambda rng, shape: rng.laplace(0, 0.7, shape)
GATED = Problem(gated=True)
PROBLEMS = {
    "default": Problem(),
    "isotropic, with no direct term": Problem(isotropic=True, direct=False),
    "two parameters": Problem(concentration=None, slots=7, alpha=0.7),
    "dense": Problem(dense=True, slots=2, isotropic=True),
    "more inputs than rows": Problem(rows=4, inputs=6, outputs=3),
    "missing": Problem(missing=HOLES),
    "dense and missing": Problem(dense=True, slots=2, missing=HOLES),
    "a binding cap": Problem(slots=2, alpha=1.2),
    "one slot": Problem(slots=1, alpha=0.5),
    "a floor on sigma": Problem(floor=True),
    "shuffled": Problem(groups=(0, 1, 0, 0, 1)),
    "shuffled and missing": Problem(groups=(0, 1, 0, 0, 1), missing=HOLES),
    "gates": GATED,
    "gates, with more inputs than rows": Problem(gated=True, rows=4, inputs=6, concentration=None),
    "gates, with more inputs than rows and a floor": Problem(gated=True, rows=4, inputs=6, outputs=3, floor=True),
    "gates, with more factors than one block holds": Problem(gated=True, rows=4, slots=24, alpha=7.0, noise=1.5),
    "gates, in torch": GATED,
    "gates, shuffled and missing": Problem(gated=True, groups=(0, 1, 0, 0, 1), missing=HOLES),
    "gates, and most outputs missing": Problem(gated=True, groups=(0,) * 5, missing=MOSTLY),
    "sparse loadings": Problem(sparse=True, outputs=3),
    "sparse loadings and gates": Problem(sparse=True, gated=True),
    "wrong links": Problem(doubtful=(1, 1, 0, 1, 1), noise=0.4),
    "spare outputs and dense factors": Problem(dense=True, slots=2, groups=(0, 1, 0, 0, 1), fillers=2),
    "everything": Problem(gated=True, groups=(0, 1, 0, 0, 0), doubtful=(1,) * 5, fillers=1, missing=HOLES),
}


@pytest.mark.parametrize("case", PROBLEMS)
def test_the_whole_sweep(case, device, monkeypatch):
    if case in ("everything", "wrong links"):  # as in large data
        monkeypatch.setattr(rematch, "_POOL", 2)
        monkeypatch.setattr(rematch, "_SUBGROUP_SIZE", 3)
    if case == "gates, in torch":
        in_torch(monkeypatch)
    kernel, moves = geweke(PROBLEMS[case], device)
    if case in ("gates", "gates, with more inputs than rows and a floor"):
        assert ("compiled" if device.type == "cpu" else "Triton kernels for every") in kernel.plan_steps()[0].update
    assert set(kernel.density.target.sites) <= set(kernel.sites)
    assert all(rate > 0.01 for rate in moves.values()), moves


def test_gates_in_one_slot(device, monkeypatch):
    in_torch(monkeypatch)
    # Single-row births, which assume constant gates, would leave a bias that takes this many chains to see.
    _, moves = geweke(Problem(gated=True, slots=1, alpha=0.5), device, chains=6000, sweeps=25)
    assert moves["born_or_died"] > 0.05


SHAPES = np.array([2.0, 3.0, 5.0, 8.0, 12.0])
SWAPPED = {
    "weights": {"loadings": LAPLACE, "slopes": LAPLACE},
    "gates": {"gate_slopes": LAPLACE},
    "means": {"factor_mean": (dist.Normal(0.5, 0.5), lambda rng, shape: rng.normal(0.5, 0.5, shape))},
    "a prior for each slot": {
        "factor_variance": (
            dist.InverseGamma(torch.tensor(SHAPES), 2.0),
            lambda rng, shape: 2 / rng.gamma(SHAPES, size=shape),
        )
    },
}


@pytest.mark.parametrize("case", SWAPPED)
def test_the_sweep_around_sites_that_it_leaves_to_other_kernels(case, device):
    kernel, _ = geweke(Problem(swapped=SWAPPED[case], gated=case == "gates"), device)
    assert kernel.density.target.sites.keys() - set(kernel.sites) == SWAPPED[case].keys()


FEW_FACTORS = Problem(concentration=2.0, alpha=0.7)
MOVES = {"birth_or_death": "born_or_died", "split_or_merge": "split_or_merged", "rotate": "rotated"}


@pytest.mark.parametrize("move", MOVES)
def test_each_move_of_whole_factors_alone(move, device, monkeypatch):
    in_torch(monkeypatch)
    repeat_splits(monkeypatch)
    switch_off(monkeypatch, *MOVES.keys() - {move})
    _, moves = geweke(FEW_FACTORS, device, rotations=3 if move == "rotate" else 0)
    assert moves[MOVES[move]] > 0.05


@pytest.mark.parametrize("case", ["everything", "dense and missing", "a fault"])
def test_the_moves_with_missing_cells_summed_out_alone(case, device, monkeypatch):
    in_torch(monkeypatch)
    monkeypatch.setattr(torch_sweep.Sweep, "__call__", lambda *arguments: {})
    if case != "a fault":
        geweke(PROBLEMS[case], device, sweeps=7)
        return
    monkeypatch.setattr(missing, "normal", lambda like, generator: 0 * like)
    assert_noticed(PROBLEMS["missing"], device, sweeps=3)


SINGLE_ROWS = [
    ("prior", "default"),
    ("prior", "a binding cap"),
    ("spike_and_slab", "two parameters"),
    ("spike_and_slab", "a binding cap"),
    ("annealed", "missing"),
]


@pytest.mark.parametrize(("births", "case"), SINGLE_ROWS)
def test_the_papers_births(births, case, device):
    assert geweke(PROBLEMS[case], device, births, rotations=0)[1]["born_or_died"] > 0.02


def test_the_gates_update_leaves_the_empty_slots_with_their_prior(device, monkeypatch):
    # Births inherit those gates. Moving them would be a bias too small for the tests above.
    in_torch(monkeypatch)
    draw = torch_sweep.draw_gates
    kept = []

    def spy(model, params, generator):
        before = params.gate_variance.clone()
        empty = params.usage == 0
        moved = draw(model, params, generator)
        kept.append(empty.any() and torch.allclose(params.gate_variance[empty], before[empty]))
        return moved

    monkeypatch.setattr(torch_sweep, "draw_gates", spy)
    make_sweeps(PROBLEMS["gates"], device, 7)
    assert kept and all(kept)


def test_no_births(device):
    # The rest of that sweep is the one that is tested above with rotations alone.
    assert "born_or_died" not in make_sweeps(PROBLEMS["default"], device, 3, "none")


def test_the_order_of_the_columns_does_not_depend_on_which_were_just_born(device, monkeypatch):
    # Births fill the last slots. A scan that always ended on them would be biased, by too little for the tests above.
    in_torch(monkeypatch)
    draw = torch_sweep.draw_columns
    orders = []

    def spy(*arguments, order):
        orders.append(order)
        return draw(*arguments, order=order)

    monkeypatch.setattr(torch_sweep, "draw_columns", spy)
    make_sweeps(Problem(slots=3), device, 15)
    assert all(sorted(order) == [0, 1, 2] for order in orders) and len({order[-1] for order in orders}) > 1


@pytest.mark.parametrize("births", ["data", "prior"])
def test_the_papers_printed_odds_are_noticed(births, device, monkeypatch):
    def printed(counts, rows, concentration, generator):
        drawn = beta(counts.clamp(min=1), (rows - counts).clamp(min=1e-3), generator)
        return torch.where(counts > 0, inside(drawn), 0.0)

    in_torch(monkeypatch)
    monkeypatch.setattr(buffet, "draw_usage", printed)
    assert_noticed(PROBLEMS["default"], device, births, sweeps=7, match="switches")


@pytest.mark.parametrize("fault", ["gates that may leave no row", "no augmented rows", "a pool of phantoms alone"])
def test_faults_of_gates_and_phantoms_are_noticed(fault, device, monkeypatch):
    if fault == "no augmented rows":
        monkeypatch.setattr(Basis, "project", lambda basis, values, augmented=None: values @ basis.vectors)
    elif fault == "a pool of phantoms alone":
        draw = rematch._draw_phantoms
        monkeypatch.setattr(rematch, "_POOL", 1)

        def forgetful(output_vectors, input_vectors, current, generator):
            return draw(output_vectors, input_vectors, torch.full_like(current, NO_PHANTOM), generator)

        monkeypatch.setattr(rematch, "_draw_phantoms", forgetful)
    else:
        in_torch(monkeypatch)
        monkeypatch.setattr(gates, "log_any", lambda odds, none: 0 * none)
    assert_noticed(PROBLEMS["gates" if "gates" in fault else "wrong links"], device, sweeps=7)


def test_the_shears_of_the_compiled_sweep(monkeypatch):
    # The other moves would hide a fault in these, unless they are many and act on common factors with little noise.
    monkeypatch.setattr(fused, "_SHEARS", 10)
    problem = Problem(gated=True, slots=6, alpha=2.0, concentration=0.3, noise=0.15)
    geweke(problem, torch.device("cpu"), sweeps=9, rotations=0)


# Each spoils a number that only some of the compiled moves read.
COMPILED_FAULTS = {
    "a birth's turn of its gate": lambda design, priors: (design._replace(lengths=design.lengths / 4), priors),
    "the gates' gain": lambda design, priors: (design._replace(inputs=0.0), priors),
    "the baseline's prior": lambda design, priors: (design, priors._replace(baseline_variance=0.5)),
    "sigma's Jacobian": lambda design, priors: (design, priors._replace(sigma=priors.sigma + np.eye(3)[0])),
}


@pytest.mark.parametrize("fault", COMPILED_FAULTS)
def test_faults_of_the_compiled_sweep_are_noticed(fault, monkeypatch):
    run = sweep.run
    monkeypatch.setattr(sweep, "run", lambda design, priors, *rest: run(*COMPILED_FAULTS[fault](design, priors), *rest))
    assert_noticed(PROBLEMS["gates"], torch.device("cpu"), sweeps=7)


@pytest.mark.parametrize("fault", ["variances without halves", "a split's Jacobian", "annealing throughout"])
def test_other_faults_are_noticed(fault, device, monkeypatch):
    in_torch(monkeypatch)
    draw_variance = regressions.draw_variance
    log_intensity = splits.log_intensity
    replace_singletons = singletons.replace_singletons

    def without_halves(model, name, count, squares, generator):
        return draw_variance(model, name, 2 * count, 2 * squares, generator)

    def always_penalised(params, rows, spike, penalty, generator):
        return replace_singletons(params, rows, spike, 0.5, generator)

    if fault == "variances without halves":
        monkeypatch.setattr(regressions, "draw_variance", without_halves)
    elif fault == "a split's Jacobian":
        repeat_splits(monkeypatch)
        switch_off(monkeypatch, "birth_or_death")
        monkeypatch.setattr(splits, "log_intensity", lambda *arguments: log_intensity(*arguments) + 0.5)
    else:
        monkeypatch.setattr(singletons, "replace_singletons", always_penalised)
    assert_noticed(PROBLEMS["default"], device, "annealed" if fault == "annealing throughout" else "data")
