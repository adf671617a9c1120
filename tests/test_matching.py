import itertools
import math

import numba
import numpy as np
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pyro.distributions import OneOneMatching
from reference import seeded
from scipy.stats import chi2
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from pyro_shuffle import FitWarning
from pyro_shuffle.distributions.matching import Matching
from pyro_shuffle.ops import _lanes, _subsets_numba, _subsets_torch, permanent
from pyro_shuffle.ops.assignment import best_matching, is_feasible
from pyro_shuffle.ops.bethe import bethe_log_permanent_and_marginals

INF = math.inf
# Rows 0 and 1 both need column 0, though no row or column is empty.
INFEASIBLE = [[0.0, -INF, -INF], [0.0, -INF, -INF], [0.0, 0.0, 0.0]]
WIDE = arrays(float, (5, 5), elements=st.floats(-3, 3) | st.floats(-5000, 5000) | st.just(-INF), fill=st.nothing())


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(seeded(0))


@pytest.fixture
def randn(device):
    return lambda *shape: torch.randn(shape, dtype=torch.float64).to(device)


@pytest.fixture(scope="module", params=["dispatched", "torch"])
def solve(request):
    if request.param == "torch":
        return _subsets_torch.log_permanent_and_marginals
    return permanent.log_permanent_and_marginals


def enumerate_scores(logits):
    """Every ordering (K!, K), in lexical order, and its score (..., K!)."""
    size = logits.shape[-1]
    orders = torch.tensor(list(itertools.permutations(range(size))), device=logits.device)
    return orders, logits[..., torch.arange(size, device=logits.device), orders].sum(-1)


def brute_force(logits):
    orders, scores = enumerate_scores(logits)
    probs = scores.softmax(-1).nan_to_num()
    return scores.logsumexp(-1), torch.einsum("...p,pab->...ab", probs, one_hot(orders))


def one_hot(value):
    return torch.nn.functional.one_hot(value, value.shape[-1]).double()


def fits_frequencies(draws, logits):
    """Pearson's test over all orderings, at a false alarm rate of 1e-6."""
    orders, scores = enumerate_scores(logits)
    counts = (draws[:, None] == orders).all(-1).sum(0)
    expected = len(draws) * scores.softmax(-1)
    possible = expected > 0
    assert expected[possible].min() > 5
    statistic = ((counts - expected) ** 2 / expected)[possible].sum().item()
    return counts[possible].sum() == len(draws) and statistic < chi2.isf(1e-6, possible.sum().item() - 1)


def block_diagonal(blocks):
    return torch.block_diag(*blocks.exp()).log()


def approximate(logits):
    with pytest.warns(FitWarning, match="approximate") as caught:
        matching = Matching(logits, approximate=True)
    assert [warning.filename for warning in caught] == [__file__]
    return matching


@pytest.mark.parametrize("size", range(1, 7))
@pytest.mark.parametrize("scale", [1, 300, 1e5])
def test_agrees_with_enumeration(solve, randn, size, scale):
    logits = scale * randn(200, size, size).masked_fill(randn(200, size, size) > 0.8, -INF)
    assert_close(solve(logits), brute_force(logits), rtol=1e-10, atol=1e-9)


@given(WIDE)
def test_generated_logits(solve, device, logits):
    logits = torch.tensor(logits, device=device)[None]
    assert_close(solve(logits), brute_force(logits), rtol=1e-10, atol=1e-9)


@given(WIDE)
def test_distribution_on_all_orderings(device, logits):
    logits = torch.tensor(logits, device=device)
    matching, (orders, scores) = Matching(logits), enumerate_scores(logits)
    assert is_feasible(logits) == (scores.max() > -INF)
    if is_feasible(logits):
        assert_close(matching.log_prob(orders), scores.log_softmax(-1))
        assert_close(matching.log_prob(matching.mode), scores.log_softmax(-1).max())
        assert (matching.log_prob(matching.sample((20,))) > -25).all()
    else:
        assert (matching.log_prob(orders) == -INF).all()


@pytest.mark.parametrize("noise", [1.0, 0.1, 0.003])
def test_back_ends_agree_under_a_poor_fit(randn, monkeypatch, noise):
    monkeypatch.setattr(_subsets_torch, "_MAX_EDGES", 3 * 11 * 2**10)  # chunks of three groups
    logits = -0.5 * ((3 * randn(8, 11, 1) - randn(8, 1, 11)) / noise) ** 2
    uniforms = torch.special.ndtr(randn(20, 8, 11))
    expected = _subsets_numba.log_permanent_and_marginals(logits.numpy(force=True))
    for ours, theirs in zip(_subsets_torch.log_permanent_and_marginals(logits), expected, strict=True):
        np.testing.assert_allclose(ours.cpu(), theirs, rtol=1e-10, atol=1e-8)
    expected = _subsets_numba.sample_matchings(logits.numpy(force=True), uniforms.numpy(force=True))
    np.testing.assert_array_equal(_subsets_torch.sample_matchings(logits, uniforms).cpu(), expected)


def test_each_lane_keeps_to_its_own_group(randn):
    logits = randn(43, 4, 4).cpu()  # not a whole number of vectors
    logits[::3] *= 1e4
    logits[1::7, 2, 1], logits[2::5, :2, 1:] = math.nan, -INF
    uniforms = torch.rand(6, 43, 4, dtype=torch.float64)
    expected = _subsets_torch.log_permanent_and_marginals(logits)
    assert_close(permanent.log_permanent_and_marginals(logits), expected, rtol=1e-10, atol=1e-9, equal_nan=True)
    draws = _subsets_numba.sample_matchings(logits.numpy(), uniforms.numpy())
    np.testing.assert_array_equal(draws, _subsets_torch.sample_matchings(logits, uniforms))


def test_the_vector_exp():
    @numba.njit
    def exp(rows):
        for i in range(len(rows)):
            _lanes.store(rows, i, _lanes.exp(_lanes.load(rows, i)))
        return rows

    x = np.r_[np.linspace(-708, 0, 80_000), -np.logspace(-300, 300, 60), -708.1, -1e308, -INF, math.nan]
    expected = np.where(x < -708, 0, np.exp(x))
    np.testing.assert_allclose(exp(x.reshape(-1, _lanes.WIDTH)).ravel(), expected, rtol=1e-15)


def test_closed_forms_at_sixteen(solve, randn):
    rows, columns, blocks = 1000 * randn(16, 1), 1000 * randn(1, 16), randn(4, 4, 4)
    ones = torch.ones_like(rows + columns)
    off_diagonal = ones.clone().fill_diagonal_(0)
    block_log_z, block_marginals = brute_force(blocks)
    cases = [
        (-700 * ones, math.lgamma(17) - 700 * 16, ones / 16),
        (rows + columns, math.lgamma(17) + (rows.sum() + columns.sum()).item(), ones / 16),
        (off_diagonal.log(), math.log(round(math.factorial(16) / math.e)), off_diagonal / 15),
        (block_diagonal(blocks), block_log_z.sum().item(), torch.block_diag(*block_marginals)),
    ]
    for logits, log_z, marginals in cases:
        assert_close(solve(logits[None]), (ones.new_tensor([log_z]), marginals[None]), rtol=1e-12, atol=1e-10)


def test_bad_groups_leave_their_neighbours_alone(solve, randn):
    logits = randn(5, 3, 3)
    logits[0], logits[1, 0], logits[2, 1, 2], logits[3, 0, 0] = (
        logits.new_tensor(INFEASIBLE),
        -INF,
        math.nan,
        INF,
    )
    log_z, marginals = solve(logits)
    assert (log_z[:2] == -INF).all() and (marginals[:2] == 0).all()
    assert log_z[2:4].isnan().all() and marginals[2:4].isnan().all()
    assert_close((log_z[4], marginals[4]), brute_force(logits[4]))
    uniforms = torch.special.ndtr(randn(1, 5, 3))
    for draws in permanent.sample_matchings(logits), _subsets_torch.sample_matchings(logits, uniforms)[0]:
        assert draws[:4].tolist() == [[0, 1, 2]] * 4


def test_finite_masks_act_like_forbidden_pairs(randn):
    logits, mask = 300 * randn(50, 6, 6), (randn(50, 6, 6) > 0).triu(1)
    for function in permanent.log_permanent_and_marginals, bethe_log_permanent_and_marginals:
        assert_close(function(logits.masked_fill(mask, -1e30)), function(logits.masked_fill(mask, -INF)))


@pytest.mark.parametrize("batch", [(), (2, 3), (0,), (2, 0)])
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_shapes_and_types(randn, batch, size, dtype):
    logits = randn(*batch, size, size).to(dtype).mT
    expected = tuple(part.to(dtype) for part in brute_force(logits.double()))
    matching = Matching(logits)
    assert_close((matching.log_partition_function, matching.marginals), expected)
    for ours, theirs in zip(bethe_log_permanent_and_marginals(logits), expected, strict=True):
        assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, dtype, logits.device)
    for shape in (), (5, 2), (0,):
        draws = matching.sample(shape)
        assert (draws.shape, draws.dtype, draws.device) == ((*shape, *batch, size), torch.long, logits.device)
        assert matching.log_prob(draws).shape == (*shape, *batch)
    assert (matching.mode.shape, matching.mode.device) == ((*batch, size), logits.device)


def test_float32_log_prob_survives_a_large_offset(randn):
    logits = (randn(5, 5) - 1e5).float()
    orders, scores = enumerate_scores(logits.double())
    assert_close(Matching(logits).log_prob(orders), scores.log_softmax(-1).float())


def test_agrees_with_pyro(randn):
    logits = randn(5, 5)
    ours, theirs = Matching(logits), OneOneMatching(logits.cpu())
    orders = theirs.enumerate_support()
    assert_close(ours.log_prob(orders).cpu(), theirs.log_prob(orders))


def test_derivatives(randn):
    logits = randn(2, 3, 3).requires_grad_()
    mask = torch.zeros_like(logits)
    mask[0, 1, 2] = mask[0, 0, 0] = -INF
    assert torch.autograd.gradcheck(lambda x: permanent.log_permanent(x + mask), logits)
    assert torch.autograd.gradgradcheck(lambda x: permanent.log_permanent(x + mask) ** 2, logits)
    assert torch.autograd.gradcheck(lambda x: Matching(x + mask).marginals, logits)
    value = Matching(logits + mask).mode
    assert torch.autograd.gradcheck(lambda x: Matching(x + mask).log_prob(value), logits)
    assert not any(part.requires_grad for part in permanent.log_permanent_and_marginals(logits))


def test_function_transforms(randn):
    logits = randn(4, 3, 4)
    expected = brute_force(logits.movedim(1, 0))[1]
    assert_close(torch.vmap(torch.func.grad(permanent.log_permanent), in_dims=1)(logits), expected)
    expected = torch.func.hessian(lambda x: enumerate_scores(x)[1].logsumexp(-1))(logits[:, 0])
    assert_close(torch.func.hessian(permanent.log_permanent)(logits[:, 0]), expected)
    assert_close(torch.func.jacrev(lambda x: permanent.differentiable(x)[1])(logits[:, 0]), expected)


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_traced_graph_follows_new_inputs(randn, mode):
    step = torch.vmap(torch.func.grad_and_value(lambda x: permanent.log_permanent(x).sum()))
    graph = make_fx(step, tracing_mode=mode)(randn(2, 3, 4, 4))
    logits = 500 * randn(2, 3, 4, 4)
    log_z, marginals = brute_force(logits)
    assert_close(graph(logits), (marginals, log_z.sum(-1)))


def test_traced_sampler_follows_new_inputs(randn):
    graph = make_fx(lambda x: permanent.sample_matchings(x))(randn(3, 5, 5))
    logits = 1e6 * randn(3, 5, 5)
    assert_close(graph(logits), best_matching(logits))


def test_sample_frequencies(randn):
    logits = 0.5 * randn(2, 5, 5)
    logits[1, 0, 3] = logits[1, 2, 2] = -INF
    logits[1] += 1000 * (randn(5, 1) + randn(1, 5))
    draws = Matching(logits).sample((40_000,))
    assert fits_frequencies(draws[:, 0], logits[0]) and fits_frequencies(draws[:, 1], logits[1])


def test_frequency_test_catches_transposed_logits(randn):
    logits = 0.5 * randn(5, 5)
    assert not fits_frequencies(Matching(logits.mT).sample((40_000,)), logits)


def test_generator_decides_the_draws(randn, device):
    logits, state = randn(4, 6, 6), torch.get_rng_state()
    first, again, other = (
        permanent.sample_matchings(logits, (5,), torch.Generator(device).manual_seed(seeded(seed)))
        for seed in (1, 1, 2)
    )
    assert first.equal(again) and not first.equal(other) and state.equal(torch.get_rng_state())


def test_inside_a_plate(randn):
    logits = randn(6, 6)

    def model():
        with pyro.plate("groups", 30):
            pyro.sample("matching", Matching(logits, approximate=True))

    site = pyro.poutine.trace(model).get_trace().nodes["matching"]
    assert site["value"].shape == (30, 6) and len(site["value"].unique(dim=0)) > 1
    assert site["fn"].is_exact and not site["fn"].has_enumerate_support
    assert_close(site["fn"].log_prob(site["value"]), Matching(logits).log_prob(site["value"].double()))


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor, lambda x: np.array(x[::-1])[::-1]])
def test_accepts_integers_and_arrays(convert):
    matching = Matching(convert([[0, 9, 0], [0, 0, 9], [9, 0, 0]]))
    assert matching.mode.tolist() == matching.marginals.argmax(-1).tolist() == [1, 2, 0]


def test_errors(randn):
    for shape in (3,), (3, 4), (0, 0):
        with pytest.raises(ValueError, match="must be square"):
            Matching(randn(*shape))
    for bad in math.nan, INF:
        logits = randn(3, 3).fill_diagonal_(bad)
        with pytest.raises(ValueError, match=r"NaN or \+inf"):
            Matching(logits, validate_args=True)
        with pytest.raises(ValueError, match=r"NaN or \+inf"):
            Matching(logits, validate_args=False).sample()
    logits = randn(2, 3, 3)
    logits[1] = logits.new_tensor(INFEASIBLE)
    with pytest.raises(ValueError, match=r"logits\[1\] has no feasible matching"):
        Matching(logits).sample()
    with pytest.raises(ValueError, match="support"):
        Matching(logits[0], validate_args=True).log_prob([0, 0, 1])
    with pytest.raises(ValueError, match="must have shape"):
        Matching(logits[0]).log_prob([0, 1])
    values = [[0, 0, 1], [0, 1, 7], [-1, 0, 1], [0, 1.5, 2]]
    assert (Matching(logits[0], validate_args=False).log_prob(values) == -INF).all()


def test_above_the_limit_only_the_mode_is_free(randn):
    blocks = randn(7, 3, 3)
    matching = Matching(block_diagonal(blocks))
    assert not matching.is_exact
    assert_close(matching.mode.view(7, 3) % 3, best_matching(blocks))
    for use in (
        matching.sample,
        lambda: matching.marginals,
        lambda: matching.log_partition_function,
        lambda: matching.log_prob(matching.mode),
    ):
        with pytest.raises(ValueError, match="approximate=True"):
            use()
    with pytest.raises(ValueError, match="K <= 20"):
        permanent.log_permanent(matching.logits)


@pytest.mark.parametrize("noise", [0.5, 0.1, 0.01])
def test_bethe_keeps_its_bounds(randn, noise):
    logits = -0.5 * ((2 * randn(30, 10, 1) - randn(30, 1, 10)) / noise) ** 2
    log_z, marginals = permanent.log_permanent_and_marginals(logits)
    estimate, beliefs = bethe_log_permanent_and_marginals(logits)
    assert (estimate < log_z + 0.05).all() and (estimate > log_z - 5 * math.log(2) - 0.05).all()
    assert (beliefs - marginals).abs().sum(-1).mean() / 2 < 0.2


def test_bethe_closed_form_and_bad_groups(randn):
    logits = 1000 * (randn(3, 16, 1) + randn(3, 1, 16))
    expected = logits[0].trace() + 16 * (math.log(16) + 15 * math.log(15 / 16))
    logits[1, :, 3], logits[2, 0, 0] = -INF, math.nan
    log_z, marginals = bethe_log_permanent_and_marginals(logits)
    assert_close(log_z, expected + logits.new_tensor([0, -INF, math.nan]), equal_nan=True)
    assert_close(marginals[0], torch.full_like(logits[0], 1 / 16))
    assert (marginals[1] == 0).all()


def test_approximate_against_exact_blocks(randn):
    blocks = randn(3, 7, 7)
    log_z, marginals = permanent.log_permanent_and_marginals(blocks)
    marginals = torch.block_diag(*marginals)
    logits = block_diagonal(blocks).requires_grad_()
    matching = approximate(logits)
    assert not matching.expand((2,)).is_exact
    assert 0 < log_z.sum() - matching.log_partition_function < 21 * math.log(2) / 2
    assert_close(matching.marginals, marginals, rtol=0, atol=0.1)
    (gradient,) = torch.autograd.grad(matching.log_prob(matching.mode), logits)
    assert_close(gradient, one_hot(matching.mode) - matching.marginals)

    direction = 1e-5 * randn(21, 21)
    change = approximate(logits + direction).log_partition_function - matching.log_partition_function
    assert_close(change, (direction * matching.marginals).sum(), rtol=0, atol=1e-8)

    error = one_hot(matching.sample((1000,))).mean(0) - marginals
    assert (error.abs() <= 5 * (marginals * (1 - marginals) / 1000).sqrt()).all()


def test_approximate_draws_reach_both_parities(randn):
    draws = approximate(0 * randn(22, 22)).sample((100,))
    assert abs(one_hot(draws).det().mean()) < 0.5


def test_approximate_detects_infeasible_logits(randn):
    logits = randn(21, 21)
    logits[:2, 1:] = -INF
    matching = approximate(logits)
    assert matching.log_partition_function == -INF
    with pytest.raises(ValueError, match="no feasible matching"):
        matching.sample()
