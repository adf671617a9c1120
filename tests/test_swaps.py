"""The stochastic E-steps against enumeration, and the mini-batches that they run on."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import array, enumerate_group, frequency_p_value, members, on_device, seeded, simulate
from scipy import special, stats

import pyro_shuffle as ps
from pyro_shuffle.infer.mode.epochs import SwapRefresh, Trainer
from pyro_shuffle.matching.candidates import CandidateRule
from pyro_shuffle.ops.batches import Batcher
from pyro_shuffle.ops.swaps import pairings, swap, swap_noise
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.target import Target

X, Y, GROUPS = simulate([4, 1, 3, 2, 5])
PAIRS = stats.norm.logpdf(Y, X[:, :1], 1.2)
SIZES = st.lists(st.integers(1, 12), min_size=1, max_size=12)


def smallest_p_value(draws, pairs):
    found = []
    for rows in members(GROUPS):
        support, scores = enumerate_group(pairs, rows)
        found.append(frequency_p_value(draws[:, rows], support, special.softmax(scores)))
    return min(found)


def chains(device, pairs, spoil=lambda uniforms: uniforms):
    """The ends of 3,000 independent chains that start from the rows' own order."""
    groups, generator = on_device(device, X, Y, GROUPS).rows.groups, torch.Generator(device).manual_seed(seeded(0))
    pairs, rows = torch.tensor(pairs, device=device), torch.arange(len(Y), device=device)
    pairing, uniforms = swap_noise(groups, 3000, 100, torch.float64, generator)
    run = torch.vmap(lambda u: swap(lambda m: pairs[rows, m], rows, pairings(groups, pairing), u))
    return array(run(spoil(uniforms)))


def test_swaps_reach_the_posterior(device):
    assert smallest_p_value(chains(device, PAIRS), PAIRS) > 1e-4


def test_the_check_notices_a_wrong_acceptance_rule(device):
    assert smallest_p_value(chains(device, PAIRS, lambda uniforms: uniforms**1.3), PAIRS) < 1e-8


def test_swaps_leave_an_impossible_start(device):
    pairs = PAIRS.copy()
    rows = [one[0] for one in members(GROUPS) if len(one) > 1]
    pairs[rows, rows] = -np.inf
    assert smallest_p_value(chains(device, pairs), pairs) > 1e-4


@given(SIZES)
def test_pairings_are_disjoint_pairs_within_groups(device, sizes):
    x, y, labels = simulate(sizes)
    uniforms = torch.tensor(np.random.default_rng(0).uniform(size=(50, 2)), device=device)
    partners = array(pairings(on_device(device, x, y, labels).rows.groups, uniforms))
    assert (np.take_along_axis(partners, partners, 1) == np.arange(len(y))).all()
    assert (labels[partners] == labels).all()


@pytest.mark.parametrize("family", [True, False], ids=["an exponential family", "any likelihood"])
def test_the_compiled_refresh_reaches_the_posterior(family, device, monkeypatch):
    if not family:
        monkeypatch.setattr("pyro_shuffle.distributions.products._FAMILIES", {})

    def model(data):
        ps.shuffled("y", dist.Normal(pyro.sample("w", dist.Normal(0.0, 1.0)) * data.x[:, 0], 1.2), data)

    data, generator = on_device(device, X, Y, GROUPS), torch.Generator(device).manual_seed(seeded(0))
    with isolated(data.rows, 0):
        refresh, tables = (
            SwapRefresh(Target.unchecked(model, data.rows), 4, torch.ones(1, 1)),
            torch.arange(len(Y)).repeat(3000, 1, 1),
        )
        for _ in range(25):
            tables = refresh(torch.ones(3000, 1), tables, generator)
    assert refresh.compiled.refusal is None
    assert smallest_p_value(array(tables[:, 0]), PAIRS) > 1e-4


def test_a_step_draws_each_groups_candidate_by_its_responsibility(device, monkeypatch):
    # The gradient for a row's own shift is that row's residual, which gives away the output it drew.
    def model(data):
        shift = pyro.param("shift", torch.zeros(len(Y)))
        ps.shuffled("y", dist.Normal(data.x[:, 0] + shift[data.extras["row"]], 1.2), data)

    data, gradients = on_device(device, X, Y, GROUPS, row=np.arange(len(Y))), []
    monkeypatch.setattr(Trainer, "_adam", lambda self, gradient, rate: gradients.append(gradient))
    with isolated(data.rows, 0):
        target, points = Target.unchecked(model, data.rows), torch.zeros(3000, len(Y))
        table = CandidateRule("adjacent").build(target.run(points[0]).pairs)
        batcher = Batcher(data.rows.groups, 6, whole=True)
        trainer = Trainer(target, points, batcher, False, None)
        trainer.epoch(table.repeat(3000, 1, 1), 0.0, torch.Generator(device).manual_seed(seeded(0)))
    drawn = X[:, 0] - array(sum(gradients)) * batcher.size * 1.2**2
    draws = np.abs(drawn[..., None] - Y).argmin(-1)
    np.testing.assert_allclose(drawn, Y[draws])
    for rows in members(GROUPS):
        support = array(table)[: len(rows), rows]
        assert frequency_p_value(draws[:, rows], support, special.softmax(PAIRS[rows, support].sum(1))) > 1e-4


@given(st.one_of(SIZES, st.integers(1, 9).map(lambda size: [size] * 7)), st.integers(1, 60), st.booleans())
def test_an_epoch_uses_each_row_once_and_keeps_groups_whole(device, sizes, size, whole):
    x, y, labels = simulate(sizes)
    batcher = Batcher(on_device(device, x, y, labels).rows.groups, size, whole)
    rows, used, leaders = map(array, batcher.deal(torch.Generator(device).manual_seed(size)))
    assert sorted(rows[used]) == list(range(len(y)))
    if whole:
        batch = np.nonzero(used)[0]
        places = set(zip(labels[rows[used]], batch, leaders[used], strict=True))
        assert len(places) == len({place[1:] for place in places}) == len(sizes)
