"""The Triton kernels: on the GPU with `--device cuda`, and otherwise under Triton's interpreter."""

import inspect
import math
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from reference import seeded
from test_matching import INF, INFEASIBLE, brute_force
from torch.testing import assert_close

from pyro_shuffle.ops import _backends, _subsets_torch, permanent
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.ops.swaps import swap_noise
from pyro_shuffle.ops.tiled_swaps import LARGEST, TiledSwaps

triton = pytest.importorskip("triton")
kernels = pytest.importorskip("pyro_shuffle.ops._subsets_triton")


@pytest.fixture(scope="module")
def run(device):
    """Call a function where the kernels work. Triton reads its switch on import, hence a new process."""
    if device.type == "cuda":
        yield lambda function, *arguments: function(*arguments)
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            pool.submit(warnings.filterwarnings, "ignore", ".* encountered in ").result()  # NumPy, on log(0) and NaN
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def problem(groups, size, device, samples=3):
    """Logits of three scales with a fifth of the pairs forbidden, and uniforms."""
    torch.manual_seed(seeded(0))
    scale = torch.tensor([1, 300, 1e5]).repeat(groups)[:groups, None, None]
    logits = scale * torch.randn(groups, size, size, dtype=torch.float64)
    logits = logits.masked_fill(torch.rand(logits.shape) < 0.2, -INF)
    return logits.to(device), torch.rand(samples, groups, size, dtype=torch.float64).to(device)


def check_against_reference(run, logits, uniforms):
    found = run(kernels.log_permanent_and_marginals, logits)
    assert_close(found, _subsets_torch.log_permanent_and_marginals(logits), rtol=1e-10, atol=1e-9, equal_nan=True)
    assert_close(run(kernels.sample_matchings, logits, uniforms), _subsets_torch.sample_matchings(logits, uniforms))
    return found


@pytest.mark.parametrize(("groups", "size"), [(33, 1), (70, 2), (1, 3), (33, 4), (9, 7)])
def test_agrees_with_enumeration_and_the_reference(run, device, groups, size):
    logits, uniforms = problem(groups, size, device)
    assert_close(check_against_reference(run, logits, uniforms), brute_force(logits), rtol=1e-10, atol=1e-9)


def test_bad_and_extreme_groups(run, device):
    logits, uniforms = problem(9, 3, device)
    logits[0], logits[1, 0], logits[2, 1, 2], logits[3, 0, 0] = logits.new_tensor(INFEASIBLE), -INF, math.nan, INF
    logits[4], logits[5], logits[6] = -1e30, 1e300, logits[0].clamp(min=-1e30)
    logits[7], logits[7, 2, 2] = -INF, math.nan
    uniforms[0], uniforms[1] = 0.0, 1 - 2**-53
    log_z, marginals = check_against_reference(run, logits, uniforms)
    assert (log_z[:2] == -INF).all() and (marginals[:2] == 0).all() and marginals[[2, 3, 7]].isnan().all()
    assert_close(marginals[4:6], torch.full_like(marginals[4:6], 1 / 3))


@pytest.mark.parametrize(("groups", "samples"), [(0, 2), (2, 0)])
def test_empty_batches(run, device, groups, samples):
    check_against_reference(run, *problem(groups, 2, device, samples))


def test_chunks(run, device):
    setting = "from pyro_shuffle.ops import _subsets_triton; _subsets_triton._MAX_CELLS = {}"
    usual = kernels._MAX_CELLS
    run(exec, setting.format(2 * 2**3), {})
    try:
        check_against_reference(run, *problem(5, 3, device))
    finally:
        run(exec, setting.format(usual), {})


def test_the_kernels_pass_the_check_at_first_use(run, device):
    chosen = (
        f"__import__('pyro_shuffle.ops._backends').ops._backends._tried_triton(__import__('torch').device('{device}'))"
    )
    assert run(eval, f"{chosen}.__name__", {}) == kernels.__name__


def no_compiler(logits):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("planted", "message"),
    [(lambda logits: _subsets_torch.log_permanent_and_marginals(logits.mT), "not close"), (no_compiler, "C compiler")],
)
def test_a_wrong_or_broken_kernel_gives_way_to_the_reference(device, monkeypatch, planted, message):
    monkeypatch.setattr(kernels, "log_permanent_and_marginals", planted)
    monkeypatch.setattr(kernels, "sample_matchings", _subsets_torch.sample_matchings)
    with pytest.warns(RuntimeWarning, match=f"plain torch runs.*{message}"):
        assert _backends._tried_triton.__wrapped__(device) is _subsets_torch


@pytest.mark.parametrize("name", ["_forward_layer", "_backward_layer", "_walk_back"])
def test_compiles_for_an_nvidia_card(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(kernels, name)
    kinds = {"sets": "*i32", "draws": "*i64", "count": "i32", "size": "i32", "groups": "i32"}
    signature = {argument: kinds.get(argument, "*fp64") for argument in inspect.signature(kernel.fn).parameters}
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    code = triton.compile(triton.compiler.ASTSource(kernel, signature), target, kernels._OPTIONS).asm
    assert code["cubin"] and "f32" not in code["ttir"]
    assert all(parameter.do_not_specialize for parameter in kernel.params)


def test_large_groups_and_a_cuda_graph(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    for groups, size in (70_000, 8), (300, 16), (3, 20):
        logits = problem(groups, size, device)[0]
        expected = permanent.log_permanent_and_marginals(logits.cpu())
        permanent.log_permanent_and_marginals(slot := torch.zeros_like(logits))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = permanent.log_permanent_and_marginals(slot)
        slot.copy_(logits)
        graph.replay()
        assert_close(found, expected, rtol=1e-10, atol=1e-8, check_device=False)


def swap_problem(sizes, by_table, dtype, device):
    """Swaps in interleaved groups with tied outputs, and their arguments. A table has forbidden and NaN pairs."""
    torch.manual_seed(seeded(0))
    of_input = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    rows = len(of_input)
    groups = Groups.build(of_input[torch.randperm(rows)], of_input[torch.randperm(rows)], torch.randint(50, (rows,)))
    scores = torch.randn(3, rows, dtype=torch.float64)
    values = torch.randn(rows, dtype=torch.float64).to(device)
    if by_table:
        scores = torch.randn(3, groups.largest, rows, dtype=dtype)
        scores = scores.masked_fill(scores < -1.5, -INF).masked_fill(scores > 2.5, math.nan)
        values = None
    matchings = groups.pair(groups.sort_inputs(torch.rand(3, rows)))
    arguments = (scores, matchings, *swap_noise(groups, 3, 6, dtype, torch.default_generator))
    return TiledSwaps(groups.to(device), values), [argument.to(device) for argument in arguments]


@pytest.mark.parametrize(
    ("sizes", "by_table", "dtype"),
    [
        ([8] * 70, False, torch.float32),
        ([1, 2, 3, 7, 30] * 13, True, torch.float64),
        ([5, 1, 64], True, torch.float32),
        ([128, 128, 1, 128, 127, 128], False, torch.float64),  # tiles that are as full as they can be
        ([700, 3], False, torch.float64),
    ],
)
def test_swaps_agree_with_the_reference(run, device, sizes, by_table, dtype):
    tiles, arguments = swap_problem(sizes, by_table, dtype, device)
    moved = run(tiles, *arguments)
    assert torch.equal(moved, tiles.reference(*arguments)) and (moved != arguments[1]).float().mean() > 0.4


@pytest.mark.parametrize("by_table", [False, True])
def test_the_swaps_pass_their_check(run, device, by_table):
    codes = torch.arange(300, device=device) // 7
    groups = Groups.build(codes, codes, codes)
    assert run(TiledSwaps.checked, groups, torch.float32, None if by_table else codes.double()) is not None


def test_wrong_swaps_give_way_to_torch(device, monkeypatch):
    monkeypatch.setattr(TiledSwaps, "__call__", lambda tiles, scores, *rest: tiles.reference(2 * scores, *rest))
    codes = torch.arange(40, device=device) // 4
    with pytest.warns(RuntimeWarning, match="plain torch runs.*differ from the reference"):
        assert TiledSwaps.checked(Groups.build(codes, codes, codes), torch.float64) is None


@pytest.mark.parametrize(("lanes", "by_table", "noise"), [(256, True, "*fp32"), (2 * LARGEST, False, "*fp64")])
def test_the_swaps_compile_for_an_nvidia_card(lanes, by_table, noise, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    swaps = pytest.importorskip("pyro_shuffle.ops._swaps_triton")
    constants = {"LANES": lanes, "BY_TABLE": by_table}
    signature = {"scores": noise, "values": "*fp64", "holders": "*i64", "pairing": noise, "uniforms": noise}
    signature |= {"moved": "*i64"} | dict.fromkeys(["bounds", "outputs", "ranks", "sizes"], "*i32")
    signature |= dict.fromkeys(["tiles", "rows", "width", "rounds"], "i32") | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(swaps._swap_rounds, signature, constants)
    kernel = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32), swaps._options(lanes))
    assert kernel.asm["cubin"] and kernel.metadata.shared <= 48 << 10
