"""Check device handling with no GPU.

The data stay on the CPU while torch's default device is `meta`, so a tensor made without `device=` lands
elsewhere, as it would beside CUDA data. A dispatch mode fails when the two meet, and counts host syncs.
"""

from contextlib import contextmanager

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from quadrature import sample
from reference import fit, seeded, simulate
from torch.overrides import TorchFunctionMode

import pyro_shuffle as ps
from pyro_shuffle.compat import DispatchMode
from pyro_shuffle.guides import SparseGuide
from pyro_shuffle.matching.starts import heeding_gaps
from pyro_shuffle.ops import candidates, swaps
from pyro_shuffle.ops.batches import Batcher
from pyro_shuffle.ops.groups import Groups, invert
from pyro_shuffle.program.batching import tensors_among

aten = torch.ops.aten
X, Y, GROUPS = simulate([4, 1, 3, 2] * 5)
DATA = ps.Data(X, Y, GROUPS)
_SYNCS = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.equal,
    aten.allclose,
    aten._unique2,
    aten.masked_select,
    aten.bincount,
}
_COPIES = {torch.Tensor.cpu, torch.Tensor.numpy, torch.Tensor.tolist}


class Watch(DispatchMode):
    def __init__(self):
        super().__init__()
        self.syncs, self.mixed = 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = tensors_among(args, kwargs or {})
        if len({tensor.device for tensor in tensors}) > 1:
            self.mixed.append(func)  # kept, since a caller may catch the error and fall back
            raise AssertionError(f"{func} mixes devices")
        masks = func.overloadpacket is aten.index and any(t.dtype == torch.bool for t in tensors[1:])
        self.syncs += masks or func.overloadpacket in _SYNCS
        return func(*args, **(kwargs or {}))


class CountCopies(TorchFunctionMode):
    """Copies to the host do nothing to a CPU tensor, so they never reach the dispatcher."""

    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.watch.syncs += func in _COPIES
        return func(*args, **(kwargs or {}))


@contextmanager
def watched():
    with pyro.validation_enabled(False), torch.device("meta"), Watch() as watch, CountCopies(watch):
        yield watch
    assert not watch.mixed


@pytest.fixture(autouse=True)
def short_refits(monkeypatch):
    """A check of these short fits samples again on paired rows. A few sweeps show where its tensors are."""
    monkeypatch.setattr("pyro_shuffle.diagnostics.cost._WARMUP", 6)
    monkeypatch.setattr("pyro_shuffle.diagnostics.cost._DRAWS", 4)


def test_the_check_notices_a_stray_tensor_and_each_kind_of_sync():
    values = torch.arange(3.0)
    with pytest.raises(AssertionError, match="mixes devices"), watched():
        values + torch.ones(3)
    with watched() as watch:
        float(values[0]), values.tolist(), values.cpu(), values[values > 0], bool(values.any())
    assert watch.syncs == 5


def own_model(data):
    w = pyro.sample("w", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    ps.shuffled("y", dist.Laplace(data.x @ w, pyro.param("b", torch.tensor(1.0)).abs()), data)


FITS = {
    "exact": (
        ps.ShuffledRegression(priors={"coef": dist.Normal(0.0, 1.0), "sigma": 0.5}),
        ps.EM("exact", tolerance=1, starts=1),
    ),
    "assignment": (
        ps.ShuffledRegression(likelihood="student_t"),
        ps.EM(candidates=6, tolerance=10, starts=1),
    ),
    "swaps": (own_model, ps.SSEM(epochs=3, starts=2)),
    "paper": (ps.ShuffledRegression("mlp"), ps.SSEM.paper(DATA, epochs=3, refresh=1)),
    "module": (ps.ShuffledRegression(torch.nn.Linear(2, 1)), ps.SSEM(epochs=3, starts=1, validation=DATA)),
}


@pytest.mark.parametrize("case", FITS)
@pytest.mark.filterwarnings(r"ignore:\[misfit\]", r"ignore:\[modes\]")  # three epochs leave the starts apart
def test_a_fit_stays_on_the_datas_device(case):
    model, method = FITS[case]
    with watched():
        data = ps.Data.from_sets([X[:4], X[4:6], X[6:11]], [Y[:3], Y[3:7], Y[7:12]]) if case == "swaps" else DATA
        result = fit(model, data, method, "cpu")
        assert np.isfinite(result.predict(X)).all() and len(result.matches())
    assert "compiled graph" in str(result.plan)


@pytest.mark.parametrize("options", [{}, {"candidates": "adjacent", "validation": DATA}], ids=["swaps", "adjacent"])
def test_ssem_does_not_sync_at_each_step(options, monkeypatch):
    # Both runs make the same number of progress reports, and check their graphs as often.
    monkeypatch.setattr("pyro_shuffle.infer.mode.ssem._REPORTS", 2)
    monkeypatch.setattr("pyro_shuffle.matching.limits.swap_back_end", lambda *_: "torch")  # the others are compiled
    counts = []
    for epochs in (4, 12):
        method = ps.SSEM(epochs=epochs, batch_size=25, starts=1, plain=True, **options)
        with watched() as watch:
            fit(ps.ShuffledRegression(), DATA, method, "cpu")
        counts.append(watch.syncs)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("size", [1, 4, 25])
def test_modes_are_found_and_weighed_on_the_datas_device(size):
    def model(data):
        ps.shuffled("y", dist.Normal(pyro.sample("w", dist.Normal(0.0, 1.0)) ** 2 * data.x[:, 0], 0.5), data)

    data = ps.Data(X, 2 * X[:, 0] + X[:, 1] / 2, np.arange(len(X)) // size)
    with watched():
        result = sample(model, data, "cpu", chains=2, draws=5, warmup=5)
    assert "jumps between 2 peaks" in str(result.plan)


def with_discrete_sites(data):
    w = pyro.sample("w", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    precision, on = (
        pyro.sample("precision", dist.Gamma(2.0, 1.0)),
        pyro.sample("on", dist.Bernoulli(0.5).expand([2]).to_event(1)),
    )
    with pyro.plate("rows", len(data)):
        z = pyro.sample("z", dist.Bernoulli(0.2))
    shift = pyro.sample("shift", dist.Laplace(0.0, 1.0))
    ps.shuffled("y", dist.Normal(data.x @ (on * w) + z * shift, precision.rsqrt()), data)


def test_mcmc_stays_on_the_datas_device_and_does_not_sync_at_each_sweep(monkeypatch):
    # The swaps that a GPU runs. Exact draws and the table of swaps are the CPU's own loops.
    monkeypatch.setattr("pyro_shuffle.matching.limits.SWAP_TABLE", 0)
    monkeypatch.setattr("pyro_shuffle.distributions.products._FAMILIES", {})
    counts = []

    class Count(ps.kernels.Kernel):
        def __call__(self, state, generator):
            counts.append(watch.syncs)
            return state, {}

    names = ["DiscreteGibbs", "Conjugate", "Jumps", "Swaps", "CandidateMoves"]
    kernels = [Count(), *(getattr(ps.kernels, name)() for name in names)]
    with watched() as watch:
        result = sample(with_discrete_sites, DATA, "cpu", kernels, chains=2, draws=12, warmup=12)
        assert np.isfinite(result.predict_interval(X[:2])).all() and len(result.matches())
        assert len(result.linkages()) == 50 and len(result.linkages(30)) == 1500
    assert all(text in str(result.plan) for text in ("compiled graph", "(Normal)", "(gamma)", "HMC", "at once"))
    # A graph is checked against the model on its 64th call, so a few sweeps may sync.
    assert np.count_nonzero(np.diff(counts[12:])) <= 4


def test_a_start_from_the_gaps_stays_on_the_datas_device():
    x = np.random.default_rng(0).normal(size=(400, 1))
    rows = ps.Data(x, x[:, 0], np.arange(400) // 8).rows
    backwards = rows.groups.pair(rows.groups.sort_inputs(-rows.x[:, 0]))
    with watched():
        found = heeding_gaps(rows, backwards[None])
    assert found[0].tolist() == list(range(400))


def test_svi_stays_on_the_datas_device():
    with watched():
        result = fit(ps.ShuffledRegression(), DATA, ps.SVI(steps=3, draws=8), "cpu")
        assert np.isfinite(result.predict(X)).all() and len(result.linkages(2))


WIDE = np.c_[Y, X @ [[1.0, -2.0], [0.5, 1.0]] * (Y > 0.5)[:, None] + np.sin(np.arange(100)).reshape(50, 2) / 9]
HOLES = np.where(np.arange(150).reshape(50, 3) % 17 < 3, np.nan, WIDE)
SHORT = ps.MCMC(3, 4, 2)
FACTOR_FITS = {
    "MCMC": (ps.NCFR(), ps.Data.paired(X, HOLES), SHORT),
    "shuffled": (
        ps.NCFR(priors={"concentration": dist.Gamma(2.0, 2.0)}),
        ps.Data(X, HOLES, GROUPS),
        ps.MCMC(3, 4, 2, [ps.kernels.Factors("spike_and_slab", start=2)]),
    ),
    "likelihoods": (ps.NCFR(likelihood="student_t", loadings="sparse"), ps.Data.paired(X, HOLES), SHORT),
    "SVI": (ps.NCFR(), ps.Data.paired(X, HOLES), ps.SVI(steps=3, draws=8, batch_size=16)),
    "EM": (ps.NCFR(1), ps.Data.paired(X, WIDE), ps.EM(tolerance=10)),
}


@pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")
@pytest.mark.parametrize("case", FACTOR_FITS)
def test_ncfr_stays_on_the_datas_device(case, monkeypatch):
    monkeypatch.setattr("pyro_shuffle.ncfr.svi._START_SWEEPS", 4)
    with watched():
        result = fit(*FACTOR_FITS[case], "cpu")
        found = [result.predict(X), result.predict_log_density(X[:4], HOLES[:4]), result.impute(), result.impute(2)]
        assert all(np.isfinite(part).all() for part in [*found, *result.predict_interval(X[:2]), *result.loadings()])


def test_the_model_and_the_guide_follow_the_data_outside_fit():
    model = ps.ShuffledRegression("mlp", "student_t", priors={"coef": dist.Laplace(0.0, 1.0), "sigma": 1.0})
    fixed = ps.ShuffledRegression(priors={"coef": 1.0, "intercept": 0.0, "sigma": 1.0})
    with watched():
        assert pyro.poutine.trace(model).get_trace(DATA).log_prob_sum().isfinite()
        guide = SparseGuide(fixed, lambda rest: lambda data: None, candidates=3)
        matching = guide(DATA)
        assert guide.matchings.log_prob(matching).isfinite().all()


def test_buffets_follow_their_arguments_outside_fit():
    alpha = torch.tensor(1.5)
    with watched():
        for fn in (ps.distributions.IndianBuffet(alpha, 4, 6), ps.distributions.StickBreakingBuffet(alpha, 3)):
            assert fn.log_prob(fn.sample((2,))).isfinite().all()
        for model in (ps.NCFR(), ps.NCFR(2, "isotropic")):
            assert pyro.poutine.trace(model).get_trace(FACTOR_FITS["MCMC"][1]).log_prob_sum().isfinite()


def test_ops_follow_their_arguments_without_syncing():
    groups, generator = DATA.rows.groups, torch.Generator().manual_seed(seeded(0))
    keys, real = torch.randn(50, dtype=torch.float64), torch.arange(50) < 45
    with watched() as watch:
        order = groups.sort_inputs(keys)
        table = candidates.adjacent_swaps(groups, order, 3, keys)
        pairing, uniforms = swaps.swap_noise(groups, 1, 2, keys.dtype, generator)
        results = [
            candidates.drop_repeats(groups, table),
            candidates.log_share(groups, table, real, keys.dtype),
            candidates.adjacent_swaps(groups, order, 4),
            swaps.swap(lambda m: keys * keys[m], table[0], swaps.pairings(groups, pairing), uniforms[0]),
            groups.is_matching(invert(table[0])),
            groups.all_pairs(),
            *Batcher(groups, 16, whole=True).deal(generator),
            *Batcher(groups, 16, whole=False).deal(generator),
        ]
    assert watch.syncs == 0 and {result.device.type for result in results} == {"cpu"}


def test_ops_that_use_the_host_follow_their_arguments():
    codes, logits = torch.arange(8) // 4, torch.randn(2, 4, 4, dtype=torch.float64)
    ties = torch.arange(4).expand(2, 4)
    with watched():
        block = Groups.build(codes, codes, ties.flatten()).blocks[4]
        results = [*block, candidates.search(logits, ties, ties, 9)]
    assert {result.device.type for result in results} == {"cpu"}
