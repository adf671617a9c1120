"""Sums and draws over the matchings of groups with tied outputs."""

import itertools
import math

import numpy as np
import pytest
import torch
from quadrature import assert_frequencies
from reference import seeded
from scipy import special

from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.ops.ties import sums


def tied_groups(*counts):
    """Groups whose values occur so often, with their rows in random order."""
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(len(counts)), [sum(each) for each in counts])
    ranks = np.concatenate([np.repeat(np.arange(len(each)), each) for each in counts])
    order = rng.permutation(len(group))
    return Groups.build(*map(torch.from_numpy, (rng.permutation(group), group[order], ranks[order])))


def log_sum_by_recursion(scores, counts):
    """For one group's scores (D, K), in log space, with a table of how many of each later value have been given."""
    table = np.full([count + 1 for count in counts[1:]], -np.inf)
    table[(0,) * table.ndim] = 0.0
    for first, *others in scores.T:
        new = table + first
        for axis, score in enumerate(others):
            after, before = ((slice(None),) * axis + (part,) for part in (slice(1, None), slice(-1)))
            new[after] = np.logaddexp(new[after], table[before] + score)
        table = new
    return table[(-1,) * table.ndim] + special.gammaln(np.add(counts, 1)).sum()


COUNTS = [(1,), (7,), (1, 1), (16, 16), (1, 60), (75, 2), (900, 1100), (1, 1, 1, 1), (12, 9, 3), (2, 5, 1, 4, 3)]


@pytest.mark.parametrize(("spread", "shift"), [(0, 0), (0.1, 3), (2, 0), (8, -40), (2, 900), (500, 0), (1e6, 1e7)])
def test_sums_and_marginals_against_a_recursion_in_log_space(spread, shift):
    rng = np.random.default_rng(1)
    groups = tied_groups(*COUNTS)
    scores = spread * rng.normal(size=(9, 5, groups.rows)) + shift * np.arange(5)[:, None]
    log_sums, marginals = (part.numpy() for part in sums.log_sums_and_marginals(groups, torch.from_numpy(scores)))
    for b, (g, counts) in itertools.product((0, 8), enumerate(COUNTS)):
        inputs = np.flatnonzero(groups.of_input == g)
        own = scores[b, : len(counts)][:, inputs]
        expected = log_sum_by_recursion(own, counts)
        rounding = 1e-13 * (abs(own).sum() + len(inputs))
        assert abs(log_sums[b, g] - expected) < rounding
        assert np.allclose(marginals[b][:, inputs].sum(1), np.pad(counts, (0, 5 - len(counts))), atol=rounding)
        fewer = (*counts[:-1], counts[-1] - 1)
        held = own[-1, 0] + log_sum_by_recursion(own[:, 1:], fewer) + math.log(counts[-1])
        assert abs(marginals[b, len(counts) - 1, inputs[0]] - math.exp(held - expected)) < rounding


@pytest.mark.parametrize("counts", [(3, 2), (2, 2, 1), (5,)])
def test_forbidden_pairs_and_undefined_scores(counts):
    rng = np.random.default_rng(2)
    groups = tied_groups(counts)
    scores = rng.normal(size=(60, max(len(counts), 2), 5))
    scores[rng.random(scores.shape) < 0.3] = -np.inf
    scores[0, 0, 1] = np.nan
    scores[1, 0] = np.inf
    log_sums, marginals = sums.log_sums_and_marginals(groups, torch.from_numpy(scores))
    assert log_sums[:2].isnan().all() and marginals[:2, 0].isnan().all()
    expected = np.array([log_sum_by_recursion(each[: len(counts)], counts) for each in scores[2:]])
    assert 5 < np.isfinite(expected).sum() < 55
    np.testing.assert_allclose(log_sums[2:, 0], expected, atol=1e-12)
    np.testing.assert_allclose(marginals[2:].sum((1, 2)), 5 * np.isfinite(expected))
    assert not marginals[2:][scores[2:] == -np.inf].any()
    drawn = sums.sample_matchings(groups, torch.from_numpy(scores), torch.Generator().manual_seed(seeded(0)))
    assert groups.is_matching(drawn).all()
    held = np.take_along_axis(scores, groups.ties[drawn][:, None].numpy(), 1)[2:].sum((1, 2))
    assert (np.isfinite(held) == np.isfinite(expected)).all()


@pytest.mark.parametrize("counts", [(2, 2), (1, 2, 1), (4,)])
@pytest.mark.parametrize("shift", [0, 1000])
def test_draws_against_enumeration(counts, shift):
    rng = np.random.default_rng(3)
    groups = tied_groups(counts)
    scores = rng.normal(size=(max(len(counts), 2), 4))
    scores[1, 0] += shift
    scores[0, 1:] += shift
    orders = np.array(list(itertools.permutations(range(4))))
    exact = special.softmax(scores[groups.ties.numpy()[orders], np.arange(4)].sum(1))
    generator = torch.Generator().manual_seed(seeded(0))
    drawn = sums.sample_matchings(groups, torch.from_numpy(scores).expand(20, 1000, -1, -1), generator).numpy()
    assert_frequencies((drawn[:, :, None] == orders).all(3), exact, 0.005)
