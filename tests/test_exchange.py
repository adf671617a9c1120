"""The vectorised swaps against exact marginals, for every family that takes them and with every kind of gap."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from quadrature import Mismatch, assert_frequencies
from reference import placed, seeded
from scipy import stats
from simulated_gpu import simulated_gpu

import pyro_shuffle as ps
from pyro_shuffle.distributions import products
from pyro_shuffle.infer.swaps import swapper
from pyro_shuffle.matching import limits, probabilities
from pyro_shuffle.ops import _exchange_numba
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.target import Target

FAMILIES = {
    "normal": lambda eta: dist.Normal(eta + 1000, 0.8),
    "poisson": lambda eta: dist.Poisson((eta + 1).exp()),
    "bernoulli": lambda eta: dist.Bernoulli(logits=2 * eta),
    "negative binomial": lambda eta: dist.NegativeBinomial(torch.tensor(3.0), logits=eta),
    "gamma": lambda eta: dist.Gamma(2.0, eta.exp()),
}
SIZES = {"many alike": [2] * 9 + [4] * 11 + [1], "one long": [16, 3]}


def simulate(family, sizes, gaps):
    with torch.random.fork_rng([]):
        torch.manual_seed(seeded(0))
        xs = [torch.randn(size, 1, dtype=torch.float64) for size in sizes]
        ys = [FAMILIES[family](x[:, 0]).sample() for x in xs]
    if gaps:  # some groups lose an input, and others an output
        xs, ys = (
            [one[int(i % 2 == side and len(one) > 1) :] for i, one in enumerate(sets)]
            for side, sets in enumerate((xs, ys))
        )
    return placed(ps.Data.from_sets(xs, ys), torch.device("cpu"))


def check(family, sizes, gaps, place=nullcontext):
    data = simulate(family, sizes, gaps)
    with isolated(data.rows, 0):
        target = Target.unchecked(lambda data: ps.shuffled("y", FAMILIES[family](data.x[:, 0]), data), data.rows)
        point, generator = target.first_point(0.0), torch.Generator().manual_seed(seeded(0))
        assert limits.swap_back_end(target.run(point).pairs, 32) == "product"
        with place():
            swaps, drawn = swapper(target, point[None]), [data.rows.groups.any_matching.repeat(32, 1)]
            for _ in range(160):
                drawn.append(swaps(point.expand(32, -1), drawn[-1], 8, generator)[0])
        outputs, inputs, exact = probabilities.pair_probabilities(target.run(point).pairs, drawn[0][0], generator)
    assert_frequencies((torch.stack(drawn[20:], 1)[..., inputs] == outputs).numpy(), exact.numpy())
    return swaps


@pytest.mark.parametrize("gaps", [False, True], ids=["complete", "gaps"])
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("family", FAMILIES)
def test_swaps_follow_the_exact_marginals(family, sizes, gaps):
    check(family, SIZES[sizes], gaps)


@pytest.mark.parametrize(("family", "gaps"), [("normal", False), ("poisson", True)], ids=["product", "table"])
def test_a_gpus_swaps_follow_the_exact_marginals(family, gaps):
    pytest.importorskip("triton")
    assert "Triton" in check(family, SIZES["many alike"], gaps, partial(simulated_gpu, graphs=False)).launches


def test_a_wrong_level_is_noticed(monkeypatch):
    monkeypatch.setattr(products, "_FAMILIES", {})
    products.register(dist.Poisson, lambda fn, mean: products.Product(fn.rate.log(), 0 * fn.rate, 0 * mean))
    with pytest.raises(Mismatch):
        check("poisson", SIZES["many alike"], True)


def test_a_likelihood_whose_dispersion_varies_does_not_qualify():
    assert products.product_of(dist.Normal(torch.zeros(3), torch.tensor([1.0, 2.0, 3.0])), torch.zeros(())) is None
    assert products.product_of(dist.Laplace(torch.zeros(3), 1.0), torch.zeros(())) is None


def test_the_thresholds_are_independent_logs_of_uniform_draws():
    draws = np.stack([_exchange_numba.thresholds(_exchange_numba.new_stream(seed), 400_000) for seed in (0, 1)])
    kept = np.isfinite(draws).all(0)
    assert stats.binomtest(int(kept.sum()), len(kept), (15 / 16) ** 2).pvalue > 1e-4
    first, second = -draws[:, kept].astype(float)
    assert stats.kstest(first, "expon").pvalue > 1e-4
    assert (
        abs(np.corrcoef([first, second, np.roll(first, 1), np.roll(first, 8)]) - np.eye(4)).max()
        < 4.5 / len(first) ** 0.5
    )
