"""Matching in groups so large that a chain keeps the matching that it first fits."""

import itertools

import numpy as np
import pytest
import torch
from reference import fit, placed, seeded
from torch.nn.functional import one_hot

import pyro_shuffle as ps
from pyro_shuffle.matching import agreement
from pyro_shuffle.matching.counts import PairCounts
from pyro_shuffle.ncfr.first_matchings import first_matchings
from pyro_shuffle.ops import cycles
from pyro_shuffle.ops.groups import Groups
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.ops.permanent import sample_matchings
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.validation import checked_target

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")

SIZE, COUNT = 8, 250


def posterior_draws(sharpness, count, device):
    """Groups, and exact draws (count, N) from one posterior over their matchings. Half of the groups are near sure."""
    generator = torch.Generator(device).manual_seed(seeded(0))
    codes = torch.arange(SIZE * COUNT, device=device)
    logits = sharpness * torch.randn(COUNT, SIZE, SIZE, generator=generator, dtype=torch.float64, device=device)
    logits[::2] += 12 * torch.eye(SIZE, device=device)
    drawn = sample_matchings(logits, (count,), generator) + codes[::SIZE, None]
    return Groups.build(codes // SIZE, codes // SIZE, codes), drawn.flatten(1)


def best_guesses(pairs, truth):
    """For each output's likeliest input: its probability, and whether it is the true one."""
    table = torch.zeros(len(truth), len(truth), dtype=torch.float64, device=truth.device)
    table[pairs.outputs, pairs.inputs] = pairs.probabilities
    torch.testing.assert_close(table.sum(1), torch.ones_like(table[0]))
    chances, inputs = table.max(1)
    return chances, (truth[inputs] == torch.arange(len(truth), device=truth.device)).double()


@pytest.mark.parametrize("chains", [2, 4])
def test_frozen_chains_give_calibrated_probabilities(chains, device):
    groups, (truth, *frozen) = posterior_draws(0.5, chains + 1, device)
    matchings = torch.stack(frozen).expand(6, -1, -1)
    counts = PairCounts(groups)
    counts.add(matchings[0])
    assert agreement.are_stuck(matchings, groups)
    doubtful = groups.of_output % 2 == 1
    error = 4 * (2 * 0.2 * 0.8 / 1000) ** 0.5  # two estimates from 1,000 outputs each
    chances, right = best_guesses(counts.pairs(), truth)
    assert (chances - right)[doubtful].mean() > 2 * error
    chances, right = best_guesses(agreement.reproduced(counts.pairs(), matchings, groups, True), truth)
    assert (chances - right).mean() < error / 2
    if chains == 4:  # two chains cannot tell a sure pair from a coincidence, and claim too little
        assert abs((chances - right)[doubtful].mean()) < error and chances[~doubtful].mean() > 0.93


@pytest.mark.parametrize("draws", [2, 20])
def test_chains_that_mix_are_left_alone(draws, device):
    groups, drawn = posterior_draws(2.0, 4 * draws, device)
    assert not agreement.are_stuck(drawn.view(draws, 4, -1), groups)


@pytest.mark.parametrize("modes", [[0, 0, 0, 1], [0, 0, 1, 1], [0, 0, 1, 2]])
def test_chains_that_share_a_mode_keep_their_frequencies(modes, device):
    # A calibration would spread the second mode over all the pairs, or bring a shared one down to the rest.
    groups, drawn = posterior_draws(0.5, 3, device)
    assert not agreement.are_stuck(drawn[modes].expand(6, -1, -1), groups)


def cycle_errors(device):
    """How far the pairs' frequencies after the move lie from the exact ones, in standard errors."""
    generator = torch.Generator(device).manual_seed(seeded(0))
    logits = 1.5 * torch.randn(5, 5, generator=generator, dtype=torch.float64, device=device)
    logits[0, 1] = -torch.inf
    orders = torch.tensor(list(itertools.permutations(range(5))), device=device)
    chances = logits[torch.arange(5, device=device), orders].sum(1).softmax(0)
    exact = torch.einsum("p,pij->ij", chances, one_hot(orders).double())
    starts = orders[torch.multinomial(chances, 20_000, True, generator=generator)]
    tables = logits.expand(len(starts), 5, 5).gather(2, starts[:, None].expand(-1, 5, -1))
    ends = starts.gather(1, cycles.flip_cycles(tables, 10, generator))
    assert (ends != starts).any(1).double().mean() > 0.1
    return ((one_hot(ends, 5).double().mean(0) - exact) / (exact * (1 - exact) / len(ends) + 1e-8).sqrt()).abs().max()


def test_moves_along_cycles_keep_the_exact_distribution(device, monkeypatch):
    assert cycle_errors(device) < 4.5
    monkeypatch.setattr(cycles, "uniform", lambda *arguments: uniform(*arguments) ** 1.5)  # a planted fault
    assert cycle_errors(device) > 4.5


def test_one_move_undoes_a_wrong_cycle_of_any_length(device):
    logits = 30 * torch.eye(50, dtype=torch.float64, device=device).roll(1, 1)
    assert cycles.flip_cycles(logits, 1, torch.Generator(device).manual_seed(0)).tolist() == [*range(1, 50), 0]


def shuffled(signal):
    """Six uneven groups for 20 inputs, a few missing cells, and each output's true input."""
    rng = np.random.default_rng(seeded(0))
    groups = np.repeat(np.arange(6), [48, 48, 48, 47, 40, 9])
    x = rng.normal(size=(240, 20))
    factors = rng.normal(signal * x @ np.linalg.qr(rng.normal(size=(20, 10)))[0], 0.3)
    y = rng.normal(factors @ rng.normal(size=(10, 30)), 0.2)
    y[rng.random(y.shape) < 0.002] = np.nan
    owners = np.lexsort((rng.random(240), groups))
    return ps.Data(x, y[owners], groups), owners


def test_message_passing_finds_the_pairs_that_the_groups_means_cannot(device):
    data, owners = shuffled(1.0)
    rows = placed(data, device).rows
    with isolated(rows, 0):
        starts = first_matchings(checked_target(ps.NCFR(10), rows), 2, torch.Generator(device).manual_seed(0))
    assert rows.groups.is_matching(starts).all()
    assert (owners[starts.cpu().numpy()] == np.arange(240)).mean() > 0.7
    best = fit(ps.NCFR(10), data, ps.MCMC(20, 40, 2, thin=1), device).matches(1)
    assert (best["input"] == owners).mean() > 0.95


def test_a_fit_that_cannot_find_the_pairs_does_not_claim_them(device, monkeypatch):
    monkeypatch.setattr(ps.Result, "diagnose", lambda _: [])  # its paired spreads take longer than the fit
    data, _ = shuffled(0.0)
    result = fit(
        ps.NCFR(10, priors={"slope_variance": 1.0, "factor_variance": 0.05}), data, ps.MCMC(20, 40, thin=1), device
    )
    assert "other chains reproduce" in str(result.plan)
    assert result.matches(1)["probability"].sum() < 20  # chance gives 6, and the chains' own counts over 60
    np.testing.assert_allclose(result.matches().groupby("output")["probability"].sum(), 1)
