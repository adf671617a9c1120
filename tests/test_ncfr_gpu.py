"""NCFR's sweep for a GPU, with its Triton kernels under the interpreter and its CUDA graphs simulated.

The kernels give the draws of the torch moves from the same random numbers, so they keep the posterior if those do.
With `--device cuda`, the other tests of NCFR run them on the GPU itself.
"""

import contextlib
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from factor_fits import OwnOutputs, fit, start_at, target_of
from factor_prior import Problem
from reference import seeded
from simulated_gpu import simulated_gpu
from test_geweke import HOLES, PROBLEMS, geweke, simulate
from torch.testing import assert_close

import pyro_shuffle as ps
from pyro_shuffle.kernels import Density, Factors, State
from pyro_shuffle.ncfr import gpu, supplies
from pyro_shuffle.ncfr.moves import births, gates, regressions, scales, two_factors
from pyro_shuffle.ncfr.sweep import Sweep
from pyro_shuffle.ops.lattice import lattice_draw
from pyro_shuffle.ops.noise import accepted
from pyro_shuffle.program import capture
from pyro_shuffle.program.fast_paths import Disqualified
from pyro_shuffle.program.isolation import isolated

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from interpreted_triton import Hazard, interpreted  # noqa: E402

from pyro_shuffle.ncfr.triton_moves import columns, numerics, sweep  # noqa: E402
from pyro_shuffle.ncfr.triton_moves import two_factors as triton_two_factors  # noqa: E402

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def show_every_operation(monkeypatch):
    """Below autograd, the simulated GPU would see a `matmul` or a `reshape`, and not the copies that it makes."""
    monkeypatch.setattr("pyro_shuffle.ncfr.transition.without_autograd", contextlib.nullcontext)


@contextlib.contextmanager
def sampler(problem, chains, seed=0, graphs=False):
    """A kernel on the simulated GPU, past warm-up, and its state: draws of the prior, with their own outputs."""
    rng = np.random.default_rng(seed)
    rows = problem.data(CPU).rows
    drawn = problem.draw(8 * chains, rng)
    drawn = SimpleNamespace(**{name: value[:chains] for name, value in vars(drawn).items()})
    with isolated(rows, 0), simulated_gpu(graphs) as device, interpreted() as interpreter:
        kernel = OwnOutputs()
        state = start_at(kernel, problem.model(), rows, drawn)
        kernel._model.y = torch.as_tensor(simulate(problem, drawn, rng))
        kernel.simulated = device
        kernel.launches = interpreter.launches
        yield kernel, state


def spy_on_densities(monkeypatch, forced):
    """Two draws that agree would hide a small fault in their chances, so note each acceptance ratio and lattice.

    If `forced`, each move of two factors that has some chance is accepted.
    """
    noted = {"torch": defaultdict(list), "Triton": defaultdict(list)}

    def spy_on_tests(name, module, twin):
        def in_torch(log_ratio, generator):
            noted["torch"][name].append(log_ratio.flatten())
            return accepted(log_ratio + 1e9 * (forced and name == "pairs"), generator)

        def in_triton(log_ratio, uniform):
            noted["Triton"][name].append(torch.as_tensor(log_ratio.handle.data).flatten())
            return numerics.accepted(log_ratio + 1e9 * (forced and name == "pairs"), uniform)

        monkeypatch.setattr(module, "accepted", in_torch)
        monkeypatch.setattr(twin, "accepted", in_triton)

    def spy_on_lattices(name, module, *twins):
        def note(side, densities):
            noted[side][name].append(densities - densities.amax(1, keepdim=True))

        def in_torch(log_density, *rest):
            def spied(points):
                note("torch", log_density(points).flatten(1).T)
                return log_density(points)

            return lattice_draw(spied, *rest)

        def in_triton(points, densities, *rest):
            note("Triton", torch.as_tensor(densities.handle.data)[None])
            return numerics.lattice_choice(points, densities, *rest)

        monkeypatch.setattr(module, "lattice_draw", in_torch)
        for twin in twins:
            monkeypatch.setattr(twin, "lattice_choice", in_triton)

    spy_on_tests("gates", gates, sweep.gates)
    spy_on_tests("pairs", two_factors, triton_two_factors)
    spy_on_lattices("gates' variances", gates, sweep.gates, sweep.buffet)
    spy_on_lattices("regressions", regressions, sweep.regressions)
    spy_on_lattices("scales", scales, sweep.scales)
    return noted


def rehearsals(kernel, state, seed):
    """The fields after torch's sweep, and after that with the kernels."""
    check = kernel._route.check
    return [gpu.rehearse(each, state, kernel._model.slots, seed) for each in (check.reference, check.sweep)]


def compare(problem, chains, seed, monkeypatch, forced=False):
    """One sweep with the kernels against one without. Gives its statistics, and the changes in the factors' number."""
    noted = spy_on_densities(monkeypatch, forced)
    with sampler(problem, chains, seed) as (kernel, state):
        before = kernel._model.points.read(state.point).usage.count_nonzero(1)
        expected, found = rehearsals(kernel, state, seed)
    assert_close(found, expected, rtol=1e-7, atol=1e-9)
    for name in noted["Triton"]:
        ours, theirs = (torch.cat(noted[side][name]) for side in ("Triton", "torch"))
        ours = ours[len(ours) - len(theirs) :]  # the gates' first test only gives them their density
        counted = ours.isfinite()  # a move that is not possible has no ratio
        if name == "scales":  # the column update passes over empty slots
            counted &= (found["usage"] > 0).view(-1, 1)
        assert_close(ours[counted], theirs[counted], rtol=1e-7, atol=1e-7, msg=lambda text: f"{name}: {text}")  # noqa: B023
    return found | {"change": found["usage"].count_nonzero(1) - before, "compared": set(noted["Triton"])}


def test_the_kernels_give_torchs_draws_on_several_tiles_and_parts_of_rows(monkeypatch):
    monkeypatch.setattr(columns, "_MOST_IN_ONE_PART", 0)
    monkeypatch.setattr(columns._LINES, "value", 2)
    monkeypatch.setattr(births, "AIMS", 100)
    problem = Problem(gated=True, rows=530, inputs=3, outputs=5, slots=4, alpha=0.4, concentration=1.3, missing=HOLES)
    found = compare(problem, 2, 107, monkeypatch, forced=True)
    # Any seed must agree. This one reaches every branch: a split and a birth in one chain, their reverses in the other.
    assert sorted(found["change"].tolist()) == [-2, 2] and found["rotated"].all() and len(found["compared"]) == 5


def test_the_kernels_give_torchs_draws_for_constant_gates(monkeypatch):
    found = compare(Problem(rows=4, inputs=6, outputs=3, floor=True), 2, 0, monkeypatch, forced=True)
    assert found["born_or_died"].any()


@pytest.mark.parametrize("case", ["gates", "constant gates", "missing"])
def test_the_column_update_is_one_launch_and_serves_other_priors_too(case):
    missing = HOLES if case == "missing" else ()
    problem = Problem(rows=300, alpha=0.4, sparse=True, gated=case == "gates", missing=missing)
    with sampler(problem, 2, seeded(0)) as (kernel, state):
        expected, found = rehearsals(kernel, state, seeded(0))
    assert_close(found, expected, rtol=1e-7, atol=1e-9)
    assert len(kernel.launches) == 1


def no_compiler(*arguments):
    raise RuntimeError("Failed to find C compiler")


def test_a_fit_begins_again_without_kernels_that_are_wrong(monkeypatch):
    monkeypatch.setattr(columns, "sigmoid", lambda log_odds: numerics.sigmoid(log_odds + 1))
    problem = Problem(rows=100, sparse=True, slots=2)
    with simulated_gpu(graphs=False), interpreted():
        result = fit(problem.model(), problem.data(CPU), ps.MCMC(1, 1, 1, [Factors(start=2)], thin=1), CPU)
    assert "begun again without Triton kernels for NCFR, since they gave other values" in str(result.plan)
    assert "checked Triton" not in str(result.plan)


def test_kernels_that_do_not_compile_are_disqualified(monkeypatch):
    monkeypatch.setattr(sweep.gates, "draw_gates", no_compiler)
    with sampler(Problem(gated=True), 1) as (kernel, state), pytest.raises(Disqualified, match="C compiler"):
        kernel(state, torch.Generator())


@triton.jit
def careless(values, read, written):
    tl.store(values + tl.program_id(0) * written, tl.load(values + tl.program_id(0) * read + 1))


@pytest.mark.parametrize(
    ("read", "written", "message"), [(3, 2, "outside"), (-1, 2, "another program's"), (1, 2, "no barrier")]
)
def test_hazards_are_noticed(read, written, message):
    with interpreted(), pytest.raises(Hazard, match=message):
        careless[(2,)](torch.zeros(4), read, written)


def test_geweke_with_the_gpus_layout_random_numbers_and_widths(monkeypatch):
    # The interpreter is far too slow for thousands of chains, so the torch moves stand in for their kernels.
    monkeypatch.setattr(sweep.TritonSweep, "__call__", Sweep.__call__)
    monkeypatch.setattr(sweep.TritonSweep, "refresh_empty", Sweep.refresh_empty)
    monkeypatch.setattr(gpu, "_CHECKED_CALLS", ())
    monkeypatch.setattr(supplies, "_BLOCK", 64)
    with simulated_gpu(graphs=False):
        kernel, _ = geweke(replace(PROBLEMS["gates"], slots=6, floor=True), CPU, sweeps=7)
    assert "Triton kernels for every update" in kernel.plan_steps()[0].update


def test_a_sweep_is_replayed_as_one_graph_after_one_wait(monkeypatch):
    monkeypatch.setattr(gpu, "_CHECKED_CALLS", ())
    monkeypatch.setattr(capture, "CHECKED_CALLS", ())
    generator = torch.Generator().manual_seed(seeded(0))
    with sampler(replace(PROBLEMS["gates, shuffled and missing"], slots=2), 1, graphs=True) as (kernel, state):
        for _ in range(2):  # the second records the graph, and compares it with the sweep
            state = kernel(state, generator)[0]
        with kernel.simulated.counting() as counts:
            kernel(state, generator)
    assert "replayed as a checked CUDA graph, in 2 of 3 calls" in kernel.captured.note()
    assert (counts.replays, counts.waits) == (1, 1) and counts.launches < 15


def dry_sweep(monkeypatch, rows, inputs, outputs, factors, dtype=torch.float64, group_size=1):
    """The counts and the Triton launches of a sweep of the default model, in four chains."""
    monkeypatch.setattr(gpu, "_CHECKED_CALLS", ())
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(rows, size, dtype=dtype, generator=generator) for size in (inputs, outputs))
    data = ps.Data(x, y, np.arange(rows) // group_size)
    with isolated(data.rows, 0), simulated_gpu(graphs=False) as device, interpreted(dry=True) as interpreter:
        target = target_of(ps.NCFR(), data.rows)
        state = State(target.first_point(0.0).repeat(4, 1), torch.arange(rows).repeat(4, 1))
        usage = target.indices(["usage"])
        state.point[:, usage] = 0.0
        state.point[:, usage[:factors]] = 0.5
        kernel = Factors()
        kernel.setup(Density(target), state, 0)
        kernel.kernel_state.calls = 5
        kernel(state, generator)  # which fills some caches
        interpreter.launches.clear()
        with device.counting() as counts:
            kernel(state, generator)
    return counts, interpreter.launches


@pytest.mark.parametrize(
    ("rows", "dtype", "group_size"), [(900, torch.float32, 1), (2100, torch.float64, 1), (900, torch.float32, 8)]
)
def test_a_default_sweep_has_under_300_launches(rows, dtype, group_size, monkeypatch):
    counts, launches = dry_sweep(monkeypatch, rows, 70, 50, 20, dtype, group_size)
    print(f"{rows} rows in {dtype}, groups of {group_size}: {counts.kernels} operations, {len(launches)} Triton's")
    assert counts.kernels < 300 and counts.waits == 1
    assert counts.operations["interpreted_triton.launch"] == len(launches) > 0
    assert not [name for name in counts.operations if "index_add" in name or "scatter_add" in name]


def test_the_kernels_compile_for_an_nvidia_card(monkeypatch, tmp_path):
    # The later stages take ten seconds in all, so only the column update goes through those.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    backend = triton.compiler.make_backend(target)
    launches = {kernel.fn: (kernel, *rest) for kernel, *rest in dry_sweep(monkeypatch, 20, 2, 2, 1)[1]}
    for kernel, arguments, options in launches.values():
        bind = triton.runtime.jit.create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *signature = kernel._pack_args(backend, options, *bind(*arguments, **options))
        source = triton.compiler.ASTSource(kernel, *signature)
        context = triton._C.libtriton.ir.context()
        triton._C.libtriton.ir.load_dialects(context)
        backend.load_dialects(context)
        code = source.make_ir(target, options, backend.get_codegen_implementation(options), {}, context)
        assert code.verify()
        if kernel.fn.__name__ == "_take_turns":
            code = triton.compile(source, target, vars(options)).asm
            assert code["cubin"] and "f32" not in code["ttir"]
    assert len(launches) > 20
