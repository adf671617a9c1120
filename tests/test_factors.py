"""`result.factors()`: the alignment of draws that are disguised on purpose, and fits to known truths."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import xarray
from factor_fits import fit, target_of
from matplotlib.figure import Figure
from reference import placed
from scipy import special, stats

import pyro_shuffle as ps
from pyro_shuffle.cli.output import write_csv
from pyro_shuffle.ncfr.aligned import is_free_to_rotate
from pyro_shuffle.ncfr.alignment import Consensus, Slots, cosines
from pyro_shuffle.ncfr.reader import Reader
from pyro_shuffle.presentation import answers, factor_tables, privacy
from pyro_shuffle.program.isolation import isolated

SHORT = ps.MCMC(40, 42, 2, thin=1)
LOADINGS = np.random.default_rng(0).normal(size=(5, 30))


def disguised(loadings, usage, maps):
    """Draws of independent factors of variance 1, whose values each draw has multiplied by `maps` (slots, K)."""
    rates = np.where(maps != 0, usage, 0).max(2)
    return Slots(np.linalg.pinv(maps).swapaxes(1, 2) @ loadings, rates, maps @ maps.swapaxes(1, 2))


def scrambles(rng, draws, count):
    gains = rng.lognormal(size=(draws, 1, count)) * rng.choice([-1, 1], (draws, 1, count))
    return np.eye(7)[rng.random((draws, 7)).argsort(1)][..., :count] * gains


def signed(loadings):
    """By falling length, and each with its largest entry positive."""
    loadings = loadings * np.sign(np.take_along_axis(loadings, abs(loadings).argmax(1)[:, None], 1))
    return loadings[np.argsort(-np.square(loadings).sum(1))]


def test_order_sign_and_scale_are_undone_and_only_dense_factors_are_rotated():
    rng = np.random.default_rng(1)
    maps = scrambles(rng, 30, 5)
    maps[..., 3:] = maps[..., 3:] @ rng.normal(size=(30, 2, 2))  # any mixture of the two dense factors
    draws = disguised(LOADINGS, [0.2, 0.5, 0.7, 0.99, 0.99], maps)
    found = Consensus.of(draws, 5)
    _, lengths, axes = np.linalg.svd(LOADINGS[3:], full_matrices=False)
    np.testing.assert_allclose(signed(found.loadings[~found.rotated]), signed(LOADINGS[:3]), atol=1e-5)
    np.testing.assert_allclose(found.loadings[found.rotated], signed(lengths[:, None] * axes), atol=1e-5)
    aligned = found.maps(draws)
    np.testing.assert_allclose(aligned.loadings @ draws.loadings - found.loadings, 0, atol=1e-5)
    # The aligned values times the aligned loadings are still what the factors add to the outputs.
    np.testing.assert_allclose(found.loadings.T @ aligned.values @ maps - LOADINGS.T, 0, atol=1e-5)


def test_varimax_finds_dense_factors_that_move_separate_outputs():
    rng = np.random.default_rng(1)
    blocks = np.kron(np.diag([1.06, 1.03, 1.0]), np.ones(4)) + 0.02 * rng.normal(size=(3, 12))
    blocks[:, 0] = 0.4  # an output that they share, which turns the principal axes away from them
    draws = disguised(blocks, np.ones(3), rng.normal(size=(20, 3, 3)))
    principal = Consensus.of(draws, 3)
    assert abs(cosines(principal.loadings, blocks)).max(1).min() < 0.97
    found = principal.by_varimax()
    np.testing.assert_allclose(signed(found.loadings), signed(blocks), atol=0.03)
    np.testing.assert_allclose(found.maps(draws).loadings @ draws.loadings - found.loadings, 0, atol=1e-5)


def test_the_consensus_has_what_most_chains_share_though_no_draw_has_it_all():
    rng = np.random.default_rng(2)
    chains = []
    for lacking in range(5):  # each chain has a stronger factor of its own in place of one
        own = 9 * np.linalg.qr(np.c_[LOADINGS.T, rng.normal(size=30)])[0][:, 5]
        loadings = np.r_[np.delete(LOADINGS, lacking, 0), [own]]
        chains.append(disguised(loadings, np.full(5, 0.3), scrambles(rng, 10, 5)))
    draws = Slots(*map(np.concatenate, zip(*chains, strict=True)))
    found = Consensus.of(draws, 5)
    np.testing.assert_allclose(signed(found.loadings), signed(LOADINGS), atol=1e-5)
    np.testing.assert_allclose(found.maps(draws).found.mean(0), 0.8)


class Truth:
    """Two factors, each switched by one feature and moved by another. Columns have very different units."""

    def __init__(self, rows=400, dense=False):
        rng = np.random.default_rng(0)
        x = rng.normal(size=(rows, 4))
        self.on = rng.random((rows, 2)) < (1 if dense else special.expit(3 * x[:, :2]))
        self.scores = self.on * (3 + rng.normal(x[:, 2:], 0.3))
        loadings = rng.normal(size=(2, 12)) * [[1.0], [0.5]]
        y = rng.normal(self.scores @ loadings, 0.3)
        self.explained = np.square(loadings) * self.scores.var(0)[:, None] / y.var(0)
        self.standardised = loadings * self.scores.std(0)[:, None] / y.std(0)
        labels = [f"person {row}" for row in range(rows)]
        self.x = pd.DataFrame(x * [100, 1, 1, 0.01] + 7, labels, ["=switch", "other switch", "dose", "other dose"])
        self.y = pd.DataFrame(y * np.logspace(-2, 2, 12), labels).add_prefix("gene ")


def assert_recovered(found, truth, rows=slice(None)):
    """Signs are those of the largest loadings, which the noise can change, so they are read from the fit."""
    found = found.isel(factor=[0, 1])
    signs = np.sign((found["standardised_loading"].data * truth.standardised).sum(1))
    np.testing.assert_allclose(found["standardised_loading"] * signs[:, None], truth.standardised, atol=0.08)
    np.testing.assert_allclose(found["variance_explained_by_target"], truth.explained, atol=0.1)
    np.testing.assert_allclose(found["usage"], truth.on.mean(0), atol=0.04)
    errors = (found["score"].data * signs - truth.scores / truth.scores.std(0))[rows]
    assert np.sqrt(np.square(errors).mean()) < 0.15
    assert abs(found["chance"].data - truth.on)[rows].mean() < 0.03
    assert not found["rotated"].any()
    return found, signs


@pytest.fixture(scope="module")
def truth():
    return Truth()


@pytest.fixture(scope="module")
def gated(truth, device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyro_shuffle.infer.mcmc.record._KEPT_ENTRIES", 1000)  # as in a large fit, few states are kept
        return fit(ps.NCFR(gates="input"), ps.Data.paired(truth.x, truth.y), SHORT, device)


def test_a_gated_truth_is_recovered_under_its_labels_and_units(gated, truth):
    found, signs = assert_recovered(gated.factors(), truth)
    assert [list(found[name].data) for name in ("row", "feature", "target")] == [
        list(labels) for labels in (truth.x.index, truth.x.columns, truth.y.columns)
    ]
    np.testing.assert_allclose(found["loading"] / truth.y.std().to_numpy(), found["standardised_loading"], atol=0.06)
    sd = truth.x.std().to_numpy()
    slopes = found["slope"].data * sd * (signs * truth.scores.std(0))[:, None]
    np.testing.assert_allclose(slopes, np.eye(4)[2:], atol=0.15)
    assert cosines(found["gate"].data * sd, np.eye(4)[:2]).diagonal().min() > 0.97
    # For Normal features, the average slope of the mean is the slope of least squares.
    u = stats.zscore(truth.x.to_numpy())
    effects = np.linalg.lstsq(u, stats.zscore(truth.scores), rcond=None)[0].T
    np.testing.assert_allclose(found["effect"] * signs[:, None], effects, atol=0.12)
    for name in ("loading", "effect", "slope", "gate"):
        assert ((found[f"{name}_lower"] < found[name]) & (found[name] < found[f"{name}_upper"])).all()
    assert (found[["stability", "stability_within", "stability_across"]].to_array() > 0.98).all()
    standardised = (found["score"].data * signs - truth.scores / truth.scores.std(0)) / found["score_sd"].data.clip(
        1e-9
    )
    assert 0.4 < np.median(abs(standardised[truth.on])) < 1.1  # it is 0.67 if the deviations are right


def test_loadings_are_the_same_factors_on_their_own_scale(gated):
    found, plain = gated.factors(rows=False), gated.loadings()
    assert "row" not in found.dims
    np.testing.assert_allclose(plain.response @ plain.input, found["loading"].data.T @ found["slope"].data)
    np.testing.assert_allclose(cosines(plain.response.T, found["loading"].data).diagonal(), 1)
    np.testing.assert_allclose(plain.gate, found["gate"])
    np.testing.assert_allclose((plain.input * gated.fit.rows.scaling.x.sd.cpu().numpy())[:2].std(1), 0.41, atol=0.05)


def test_factors_survive_saving_and_old_files_have_them(gated, tmp_path, device):
    xarray.testing.assert_allclose(ps.load(gated.save(tmp_path / "fit.nc"), device=device).factors(), gated.factors())
    old_fit = ps.load(Path(__file__).parent / "saved" / "v1-gated.nc", device=device)
    old = old_fit.factors()
    assert old.sizes["factor"] == np.quantile(old_fit.posterior["num_factors"], 0.5, method="lower")
    assert all(np.isfinite(old[name]).all() for name in ("variance_explained_total", "loading_lower", "score"))


def test_a_factor_that_one_chain_lacks_is_marked(gated):
    aligned = gated._aligned
    keep = np.ones_like(aligned.found)
    keep[len(keep) // 2 :, 1] = False
    halved = type(aligned)(
        **vars(aligned) | {"found": aligned.found & keep, "loadings": aligned.loadings * keep[..., None]}
    )
    np.testing.assert_allclose(halved.stability[:2], [1, 0.5])
    np.testing.assert_allclose(halved.stability_within[:2], 1)
    np.testing.assert_allclose(halved.stability_across[:2], [1, 0], atol=0.01)
    np.testing.assert_allclose(halved.explained[1], aligned.explained[1] / 2, atol=0.02)


def test_tables_keep_users_text_inert(gated):
    file = io.BytesIO()
    write_csv(factor_tables.long_table(gated.factors(rows=False)), file)
    table = pd.read_csv(io.BytesIO(file.getvalue())).set_index(["factor", "quantity", "column"])
    assert table["mean"][0, "gate", "'=switch"] == pytest.approx(float(gated.factors(rows=False)["gate"][0, 0]))


def test_the_scores_of_shuffled_rows_belong_to_their_inputs(truth, device):
    groups = np.arange(400) // 2
    y = truth.y.to_numpy()[np.arange(400) ^ 1]
    result = fit(ps.NCFR(gates="input"), ps.Data(truth.x, y, groups), SHORT, device)
    best = result.matches(1)
    is_sure = best["probability"].to_numpy()[np.arange(400) ^ 1] > 0.99
    assert is_sure.mean() > 0.7
    assert_recovered(result.factors(), truth, is_sure)


def test_an_input_with_a_wrong_link_does_not_get_the_strangers_scores(device):
    truth = Truth(200, dense=True)
    owners = np.arange(200)
    ends = truth.scores[:, 0].argsort()[[0, -1]]
    owners[ends] = ends[::-1]
    table = truth.x.join(truth.y.iloc[owners].set_axis(truth.x.index))
    found = fit(ps.NCFR(2), ps.Data.from_linked(table, list(truth.y)), SHORT, device).factors()
    fitted = found["score"].data @ found["loading"].data / truth.y.std().to_numpy()
    assert cosines(fitted[ends], stats.zscore(truth.y.to_numpy())[ends]).diagonal().min() > 0.8


@pytest.mark.parametrize(
    ("model", "method"),
    [(ps.NCFR(2), ps.EM(iterations=100)), (ps.NCFR(2), ps.SVI(steps=100, draws=100)), (ps.NCFR(2), SHORT)],
    ids=["EM", "SVI", "MCMC"],
)
def test_dense_factors_are_the_principal_components_of_the_signal(model, method, device):
    truth = Truth(dense=True)
    found = fit(model, ps.Data.paired(truth.x, truth.y), method, device).factors()
    signal = stats.zscore(truth.scores) @ truth.standardised
    scores, lengths, axes = np.linalg.svd(signal / 20, full_matrices=False)
    assert found["rotated"].all() and (found["chance"] > 0.999).all()
    assert abs(cosines(found["standardised_loading"].data, axes[:2]).diagonal()).min() > 0.99
    assert abs(cosines(found["score"].data.T, scores.T[:2]).diagonal()).min() > 0.95
    np.testing.assert_allclose(found["variance_explained"], lengths[:2] ** 2 / 12, atol=0.04)
    np.testing.assert_allclose(found["variance_explained_by_target"].sum("factor"), found["variance_explained_total"])
    assert found["loading_lower"].isnull().all() == isinstance(method, ps.EM)
    assert found["stability_across"].isnull().all() == (method is not SHORT)


@pytest.mark.parametrize(
    ("options", "is_rotated"),
    [
        ({"loadings": "sparse"}, False),
        ({"priors": {"loadings": dist.Laplace(0.0, 1.0)}}, False),
        ({"priors": {"loadings": dist.Normal(0.0, 1.0)}}, True),
    ],
)
def test_factors_that_their_prior_identifies_are_not_rotated(options, is_rotated, truth, device):
    rows = placed(ps.Data.paired(truth.x, truth.y), device).rows
    with isolated(rows, 0):
        assert is_free_to_rotate(Reader(target_of(ps.NCFR(2, **options), rows))) == is_rotated


def test_a_shared_report_hides_a_factor_that_describes_one_row(device):
    truth = Truth(100)
    truth.y.iloc[0] += 8 * truth.y.std() * np.resize([1, 1, -1], 12)
    result = fit(ps.NCFR(gates="input"), ps.Data.paired(truth.x, truth.y), SHORT, device)
    found = result.factors()
    rare = int(abs(found["score"][0]).argmax("factor"))
    assert privacy.private_factors(result)[rare]
    assert [answers.factor_table(result, rows, 0.9).table["targets"].iloc[rare][0] for rows in (True, False)] == [*"g–"]
    assert not ps.plots.loadings(result, rows=False, ax=Figure().subplots()).images[0].get_array()[:, rare].any()
    with pytest.raises(ValueError, match="Under 5 rows use"):
        ps.plots.factor(result, rare, rows=False)


def test_a_fit_with_no_factors_has_an_empty_dataset(device):
    x, y = np.random.default_rng(0).normal(size=(2, 100, 4))
    result = fit(ps.NCFR(ps.IBP(1e-6)), ps.Data.paired(x, y), ps.MCMC(10, 30, 2, thin=1), device)
    found = result.factors()
    assert dict(found.sizes) == {"factor": 0, "target": 4, "feature": 4, "row": 100}
    assert len(factor_tables.long_table(found)) == 4 and factor_tables.score_table(found).empty
    with pytest.raises(ValueError, match="prob is 90"):
        result.factors(90)
    with pytest.raises(ValueError, match="rotation is 'oblique'"):
        result.factors(rotation="oblique")
