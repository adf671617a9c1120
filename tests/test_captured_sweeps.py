"""Sweeps on a GPU, or on its stand-in: they replay as they would run, in few launches, and with no wait."""

from contextlib import contextmanager

import pyro
import pyro.distributions as dist
import pytest
import test_latent
import torch
from quadrature import sample
from reference import seeded, simulate
from simulated_gpu import real_or_simulated_gpu, simulated_gpu
from test_device import with_discrete_sites

import pyro_shuffle as ps
from pyro_shuffle.engine_choice import choose_engine
from pyro_shuffle.infer.mcmc.kernels.carried import CarriedSwaps
from pyro_shuffle.infer.mcmc.sweep import Sweep
from pyro_shuffle.infer.search.searcher import find_modes
from pyro_shuffle.infer.starts import first_points
from pyro_shuffle.kernels import HMC, NUTS, CandidateMoves, Conjugate, DiscreteGibbs, ExactMatchings, Jumps, Swaps
from pyro_shuffle.matching.starts import group_mean_matchings
from pyro_shuffle.ops import sums
from pyro_shuffle.program.compiled import Compiled
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.isolation import isolated, own_stream
from pyro_shuffle.program.validation import checked_target

X, Y, GROUPS = simulate([8] * 25)
DATA = ps.Data(X, Y, GROUPS)
SMALL = ps.Data(*simulate([4, 1, 3, 2] * 2))


def two_modes(data):
    ps.shuffled("y", dist.Normal(pyro.sample("w", dist.Normal(0.0, 1.0)) ** 2 * data.x[:, 0], 0.5), data)


@contextmanager
def sweeping(model, data, kernels, warmup, device, graphs=True):
    """A function that makes the next sweep, that sweep, and the stand-in. Without `graphs`, all calls are ordinary."""
    rows = data.rows.to(device)
    with (
        real_or_simulated_gpu(device) as gpu,
        pytest.MonkeyPatch.context() as patch,
        isolated(rows, seeded(0)),
    ):
        if not graphs:
            patch.setattr("pyro_shuffle.program.capture._MOST_GRAPHS", 0)
            patch.setattr("pyro_shuffle.infer.mcmc.captured.can_capture", lambda kernel: False)
        target = checked_target(model, rows)
        generator = own_stream(rows, seeded(0))
        state = State(*first_points(target, group_mean_matchings(rows, 2, generator)))
        modes = find_modes(target, state.point, False).modes if model is two_modes else None
        sweep = Sweep(Density(target), choose_engine(target), state, kernels, modes)
        sweep.setup(state, warmup)

        def advance():
            nonlocal state
            state, info = sweep(state, generator)
            return *state, info

        yield advance, sweep, gpu


# The model, the data, the kernels and the sweeps of warm-up
CASES = {
    "conjugate": (ps.ShuffledRegression(), DATA, None, 4),
    "Newton": (ps.ShuffledRegression(), ps.Data.paired(X, Y), [HMC(max_steps=4)], 100),
    "discrete": (
        with_discrete_sites,
        SMALL,
        [DiscreteGibbs(), Conjugate("w"), HMC(["precision", "shift"]), Swaps()],
        0,
    ),
    "jumps": (ps.ShuffledRegression(), SMALL, [HMC(max_steps=2), Jumps(), CandidateMoves(rounds=1)], 0),
    "exact": (ps.ShuffledRegression(), SMALL, [NUTS(max_depth=1), ExactMatchings()], 0),
    "latent": (test_latent.model, test_latent.DATA, [Conjugate(), CarriedSwaps()], 0),
    "modes": (two_modes, ps.Data.paired(X[:9], 2 * X[:9, 0]), [HMC(max_steps=2)], 4),
    "linking": (ps.LinkingModel(), SMALL, [HMC(max_steps=1), Swaps()], 0),
}


def both_ways(case, device):
    model, data, kernels, warmup = CASES[case]
    found = []
    for graphs in (False, True):
        with sweeping(model, data, kernels, warmup, device, graphs) as (advance, sweep, _):
            found.append([advance() for _ in range(warmup + 14)])
    return *found, sweep


@pytest.mark.parametrize("case", CASES)
def test_replayed_sweeps_give_the_draws_of_ordinary_calls(case, device):
    with torch.device("meta"):  # where a tensor lands if a sweep forgets to name its device
        expected, found, sweep = both_ways(case, device)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9, equal_nan=True)
    assert "ran in checked CUDA graphs" in sweep.notes()[0]
    assert ("Newton" in str(sweep.steps())) == (case == "Newton")
    assert any("NUTS cannot be captured" in note for note in sweep.notes()) == (case == "exact")


def test_a_kernel_that_keeps_a_choice_from_its_graph_is_caught(device, monkeypatch):
    move = HMC.repeatable_move

    def forgetful(kernel, state, choice, generator):
        return move(kernel, state, 1 + kernel.kernel_state.calls % 2, generator)

    monkeypatch.setattr(HMC, "repeatable_move", forgetful)
    monkeypatch.setattr("pyro_shuffle.infer.mcmc.kernels.hmc._rounded", lambda steps: 1)
    with real_or_simulated_gpu(device):
        result = sample(ps.ShuffledRegression(), ps.Data.paired(X, Y), device, [HMC()], chains=2, draws=6, warmup=2)
    assert "begun again without CUDA graphs, since a replay of the sweep differed" in str(result.plan)
    assert "but not as a CUDA graph" in str(result.plan) and "ran in checked" not in str(result.plan)


class CountingSwaps(Swaps):
    calls = 0

    def __call__(self, state, generator):
        CountingSwaps.calls += 1
        assert torch.zeros(1).device == state.point.device
        return super().__call__(state, generator)


def test_a_users_subclass_is_called_at_every_sweep_with_the_default_device(device, monkeypatch):
    monkeypatch.setattr(CountingSwaps, "calls", 0)
    kernels = [HMC(max_steps=1), CountingSwaps()]
    with torch.device("meta"), sweeping(ps.ShuffledRegression(), SMALL, kernels, 0, device) as (advance, sweep, _):
        for _ in range(6):
            advance()
    assert CountingSwaps.calls == 6
    assert sweep.notes() == [
        "HMC ran in checked CUDA graphs",
        "CountingSwaps cannot be captured as a CUDA graph, and ran one operation at a time",
    ]


def test_the_plan_says_if_cuda_refuses_the_graphs_or_the_card_is_slow_in_float64():
    with simulated_gpu() as gpu:
        gpu.uncapturable.add(torch.ops.aten.exp)
        gpu.major, gpu.minor = 8, 9
        kernels = [HMC(max_steps=1)]
        plan = str(
            sample(ps.ShuffledRegression(), ps.Data.paired(X, Y), "cpu", kernels, chains=2, draws=4, warmup=2).plan
        )
    assert "but not as a CUDA graph, which is slower, since CUDA refused it" in plan
    assert "the sweep was not captured as a CUDA graph" in plan and "give ps.Data float32 tensors" in plan


# The model, and the most kernels in a sweep with one leapfrog step and for each further step
CEILINGS = {
    "line": (ps.ShuffledRegression(), 280, 64),
    "general": (ps.ShuffledRegression(likelihood="student_t"), 340, 90),
    "network": (ps.ShuffledRegression("mlp"), 1150, 200),
    "linking": (ps.LinkingModel(), 1100, 360),
}


@pytest.mark.parametrize("case", CEILINGS)
def test_a_sweep_is_one_graph_of_few_kernels_and_never_waits(case, monkeypatch):
    model, most_kernels, most_for_a_step = CEILINGS[case]
    found = []
    with sweeping(model, DATA, None, 0, torch.device("cpu")) as (advance, _, gpu):
        for steps, unchecked in ((1, 7), (2, 3)):
            monkeypatch.setattr(HMC, "_choose_steps", lambda kernel, steps=steps: steps)
            for _ in range(unchecked):
                advance()
            with gpu.counting() as counts:
                advance()
            found.append(counts)
    one, two = found
    assert (two.replays, two.waits) == (1, 0) and two.launches <= 12
    assert one.kernels <= most_kernels and two.kernels - one.kernels <= most_for_a_step


ATOMICS = {"aten.index_add", "aten.index_add_", "aten.scatter_add", "aten.scatter_add_"}


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_sums_on_a_gpu_equal_torchs_and_use_no_atomics(dim):
    target, values = torch.randn(2, 4, 4, 4)
    index = torch.randint(2, (3, 4, 3))
    expected = target.index_add(dim, index[0, :, 0], values, alpha=2), target.scatter_add(dim, index, values)
    with simulated_gpu() as gpu, gpu.counting() as counts:
        found = sums.index_add(target, dim, index[0, :, 0], values, 2), sums.scatter_add(target, dim, index, values)
    torch.testing.assert_close(found, expected)
    assert not ATOMICS & counts.operations.keys()


def test_a_models_gradient_uses_no_atomics_on_a_gpu():
    levels = torch.tensor([0, 1, 1, 2, 1])
    points = torch.randn(2, 3, dtype=torch.float64)

    def density(point):
        return (point.gather(0, levels).sin().sum() + point.index_select(0, levels).exp().sum(),)

    with simulated_gpu() as gpu:
        compiled = Compiled(density, (0,), gradient=True)
        for _ in range(3):
            compiled(points)
        with gpu.counting() as counts:
            gradient = compiled(points)[1]
    torch.testing.assert_close(gradient, levels.bincount() * (points.cos() + points.exp()))
    assert counts.replays == 1 and not ATOMICS & counts.operations.keys()
