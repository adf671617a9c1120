"""A loaded fit is the fit that was saved, and a file that cannot give one says why."""

import dataclasses
import datetime
import decimal
import inspect
import json
import uuid

import h5py
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyro_shuffle as ps
from pyro_shuffle import storage
from pyro_shuffle.data.mismatch import Mismatch
from pyro_shuffle.data.rows import Outputs
from pyro_shuffle.infer.estimate import Mode, Pooled
from pyro_shuffle.models import regressors
from pyro_shuffle.saved.fit import VERSION
from pyro_shuffle.saved.labels import index_entry, index_from
from pyro_shuffle.saved.migrated import Migrated
from pyro_shuffle.saved.models import model_entry, model_from
from pyro_shuffle.saved.unbounded import BEYOND_BOUNDS, HideBounds
from pyro_shuffle.tables.encoding import Column, Encoding

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")  # the runs are far too short

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(36, 2)) * [1, 50] + [0, 900], columns=["âge", "km/h"])
X.index = pd.MultiIndex.from_product([pd.date_range("2020-01-01", periods=12), ["a/1", "é", "c"]], names=["day", None])
Y = (X @ [2, 0.02] + RNG.normal(size=36) / 3).rename("cost/€").mask(np.arange(36) == 4)
WIDE = Y.fillna(18).to_numpy()[:, None] * [1, -2, 3] + RNG.normal(size=(36, 3)) + np.where(np.eye(36, 3), np.nan, 0)
GROUPS = [(i // 3, "x") for i in range(36)]
EXTRAS = {"per/day": RNG.normal(size=36), "area": np.arange(36) % 2}
DATA = ps.Data(X, Y, GROUPS, EXTRAS)
SHORT, QUICK = ps.MCMC(12, 8, 2), ps.SSEM(epochs=3, starts=2)


def own(data, width=5.0, name="w/raw", link=lambda eta: eta):
    w = pyro.sample(name, dist.Normal(0.0, width).expand([2]).to_event(1))
    with pyro.plate("rows", len(data)):
        u = pyro.sample("u", dist.Normal(0.0, 0.1))
    pyro.deterministic("total", w.sum())
    pyro.deterministic("drawn", torch.rand(()))
    ps.shuffled("y", dist.Normal(link(18 + (data.x - data.x.new_tensor([0, 900])) @ w + u), 1.0), data)


def horseshoe(name, shape):
    scale = pyro.sample("tau", dist.HalfCauchy(1.0))
    return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event(1))


def network():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))


def with_module(data):
    module = pyro.module("net", with_module.net)
    ps.shuffled("y", dist.Normal(18 + module(data.x / 900)[:, 0], 2.0), data)


with_module.net = network()
LAPLACE = ps.Likelihood(lambda eta, scale: dist.Laplace(eta, scale), {"scale": dist.HalfNormal(5.0)})
SWAPPED = {"coef": dist.Laplace(torch.zeros(2), torch.tensor([3.0, 0.1])).to_event(1), "sigma": 0.4}
SWAPPED["intercept"] = dist.Uniform(-30.1, 40.3)
UNEVEN = ps.Data.from_sets(
    np.split(X.to_numpy(np.float32), 12), [part[i % 2 :] for i, part in enumerate(WIDE.reshape(12, 3, 3))]
)
SINGLE = ps.Data(torch.tensor(X.to_numpy()).float(), torch.arange(36) % 2, np.arange(36) // 18, EXTRAS)
TABLE = X.assign(
    y=Y.fillna(18), kind=list("abé") * 12, block=X["âge"].rank() // 10, score=np.arange(36) % 5, sure=Y > 19
)
LINKED = ps.Data.from_linked(TABLE, "y", ["âge", "kind"], by="block", certain="sure", scores="score")
SEVERAL = ps.Data.from_linked(TABLE, ["y", "score"], ["âge"], by="block")
PARTIAL = ps.Data.from_tables(TABLE[2:], TABLE[:-3], ["block", "kind"], "y", ["âge"], "partial", extras="score")
CASES = {  # the model, the data, the method, and what `load` is given
    "mcmc": (ps.ShuffledRegression(), DATA, SHORT, None),
    "swapped": (ps.ShuffledRegression(priors=SWAPPED, offset="per/day"), DATA, ps.SVI(steps=5, draws=20), None),
    "uneven": (ps.ShuffledRegression(likelihood="student_t"), UNEVEN, ps.EM(starts=1, iterations=2), None),
    "linked": (ps.ShuffledRegression(priors={"mismatch_rate": dist.Beta(1.0, 9.0)}), LINKED, SHORT, None),
    "partial": (ps.ShuffledRegression(), PARTIAL, QUICK, None),
    "float32": (ps.ShuffledRegression(likelihood="bernoulli"), SINGLE, QUICK, None),
    "networks": (ps.ShuffledRegression(ps.MLP((3, 2), activation="relu", skip=False)), DATA, QUICK, None),
    "ncfr": (ps.NCFR(ps.IBP(0.5, max_factors=3)), ps.Data(X, WIDE, GROUPS), ps.MCMC(6, 6, 2), None),
    "gated": (ps.NCFR(ps.IBP(max_factors=2), gates="input"), SEVERAL, ps.MCMC(4, 6, 2), None),
    "truncated": (ps.NCFR(noise="isotropic"), ps.Data.paired(X, WIDE), ps.SVI(steps=3, draws=8), None),
    "dense": (ps.NCFR(2, direct=False), ps.Data.paired(X, np.nan_to_num(WIDE)), ps.EM(starts=1, iterations=3), None),
    "function": (own, DATA, SHORT, own),
    "pyro_module": (with_module, DATA, QUICK, with_module),
    "module": (ps.ShuffledRegression(network()), DATA, QUICK, network()),
    "parts": (model := ps.ShuffledRegression(likelihood=LAPLACE, priors={"coef": horseshoe}), DATA, QUICK, model),
}


@pytest.fixture(scope="module", autouse=True)
def few_draws_of_owners():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyro_shuffle.posterior.owners._MOST_DRAWS", 10)
        yield


@pytest.fixture(scope="module")
def saved(tmp_path_factory, device):
    """A case's fit and its file."""
    done = {}

    def get(case):
        if case not in done:
            result = ps.fit(*CASES[case][:3], seed=1, device=device, progress=False)
            done[case] = result, result.save(tmp_path_factory.mktemp(case) / "fit.nc")
        return done[case]

    return get


def assert_same(loaded, result):
    x, extras = (
        (TABLE if result.fit.rows.names.encoding else X)[:5],
        {name: value[:5] for name, value in EXTRAS.items()},
    )
    calls = [
        lambda r: r.posterior,
        lambda r: r.predict(x, extras),
        lambda r: r.predict_draws(x, 7, extras),
        lambda r: r.impute(),
        lambda r: r.impute(2),
    ]
    for call in calls:
        np.testing.assert_equal(call(loaded), call(result))
    for call in (
        ps.Result.summary,
        ps.Result.matches,
        ps.Result.linkages,
        lambda r: r.linkages(2),
        lambda r: r.history,
    ):
        pd.testing.assert_frame_equal(call(loaded), call(result), check_exact=True)
    assert (loaded.plan, loaded.diagnose(), repr(loaded)) == (result.plan, result.diagnose(), repr(result))
    assert repr(loaded.fit.target.rows) == repr(result.fit.rows)
    assert (loaded.linking is None) == (result.linking is None)
    if result.linking is not None:
        np.testing.assert_equal(loaded.linking.posterior, result.linking.posterior)
        assert repr(loaded.linking) == repr(result.linking)
        assert repr(loaded.shuffle_cost()) == repr(result.shuffle_cost())
    if "usage" in result.posterior:
        np.testing.assert_equal(loaded.loadings().response, result.loadings().response)
        np.testing.assert_equal(loaded.loadings().gate, result.loadings().gate)


@pytest.mark.parametrize("case", CASES)
def test_a_loaded_fit_is_the_original_and_can_be_saved_again(case, saved, device, tmp_path, monkeypatch):
    (result, path), given = saved(case), CASES[case][3]
    monkeypatch.setattr("pyro_shuffle.diagnostics.diagnosis.CHECKS", None)  # none may run again
    state = torch.get_rng_state()
    again = ps.load(path, given, device).save(tmp_path / "again.nc")
    assert_same(ps.load(again, given, device), result)
    assert torch.equal(state, torch.get_rng_state())


def test_a_loaded_fit_reports_and_exports(saved, tmp_path, device):
    result, path = saved("mcmc")
    loaded = ps.load(path, device=device)
    assert loaded.report(tmp_path / "a.html").read_bytes() == result.report(tmp_path / "b.html").read_bytes()
    assert loaded.to_arviz("log_likelihood").log_likelihood.equals(result.to_arviz("log_likelihood").log_likelihood)


def test_arviz_opens_the_file(saved):
    import arviz

    result, path = saved("mcmc")
    tree = arviz.from_netcdf(path)
    np.testing.assert_array_equal(tree.posterior["coef"].sel(feature="km/h"), result.posterior["coef"][..., 1])
    assert list(arviz.summary(tree).index) == list(result.summary().index)
    assert ps.load(path).plan == result.plan  # while ArviZ holds the file open
    assert "w|raw" in arviz.from_netcdf(saved("function")[1]).posterior


def test_arviz_gets_the_users_rows_and_no_fillers(saved):
    partial, linked = (saved(case)[0].to_arviz(()).constant_data for case in ("partial", "linked"))
    assert list(partial["input"].values) == list(map(str, TABLE.index[2:]))
    for name, column in {"block": "block", "certain": "sure"}.items():
        np.testing.assert_array_equal(linked[name].astype(float), TABLE[column])
    assert linked["scores"].dims == ("input", "score")


def test_a_release_with_other_coordinates_reads_the_same_fit(saved, monkeypatch):
    fits, coordinates = [saved(case) for case in ("mcmc", "networks")], regressors.Coordinates

    def others(*arguments, **options):
        old = coordinates(*arguments, **options)
        return old._replace(loc=0.5 * old.loc + 1, scale=3 * old.scale)

    expected = [result.predict(X) for result, _ in fits]
    monkeypatch.setattr(regressors, "Coordinates", others)
    monkeypatch.setattr(regressors, "_WIDTH", 1.0)  # and another default prior
    for (result, path), before in zip(fits, expected, strict=True):
        assert not np.allclose(result.predict(X), before)
        np.testing.assert_allclose(ps.load(path).predict(X), before, rtol=1e-10)


@pytest.mark.parametrize(
    ("case", "model", "message"),
    [
        ("function", None, "your own model, own"),
        ("function", lambda data: own(data, name="v"), r"sites \['w/raw', 'u'\], but this model has \['v', 'u'\]"),
        ("function", lambda data: own(data, width=4.0), "gives 'w/raw' another prior"),
        ("function", lambda data: own(data, link=lambda eta: eta + 0.01), "another likelihood"),
        ("function", lambda data: data.extras["years"], "this model fails with .*years"),
        ("module", None, "your own regressor = Sequential"),
        ("module", nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)), r"'module.0.weight' of shape \(2, 2\)"),
        ("module", nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1)), "another likelihood"),
        ("parts", LAPLACE, r"likelihood = .* and priors\['coef'\] = horseshoe"),
        ("mcmc", ps.ShuffledRegression(likelihood="gamma"), "with `y ~ Normal.*this model has `y ~ Gamma"),
        ("mcmc", own, "loads with no model"),
    ],
)
def test_an_absent_or_different_model_is_refused(case, model, message, saved):
    with pytest.raises(ps.DataError, match=rf"fit\.nc' .*{message}.*ps\.load\(path, model="):
        ps.load(saved(case)[1], model)


def test_a_linking_model_of_ones_own_is_passed_again(device, tmp_path):
    result = ps.fit(ps.ShuffledRegression(), DATA, SHORT, seed=1, device=device, progress=False, linking=own)
    path = result.save(tmp_path / "fit.nc")
    assert_same(ps.load(path, device=device, linking=own), result)
    with pytest.raises(ps.DataError, match=r"your own linking model, own.*ps\.load\(path, linking="):
        ps.load(path)
    with pytest.raises(ps.DataError, match=r"gives 'w/raw' another prior.*ps\.load\(path, linking="):
        ps.load(path, linking=lambda data: own(data, width=4.0))


def test_a_linking_fit_saved_alone_keeps_the_prior_that_it_was_given(saved, device, tmp_path):
    linking = saved("linked")[0].linking
    loaded = ps.load(linking.save(tmp_path / "linking.nc"), device=device)
    assert repr(loaded) == repr(linking)
    pd.testing.assert_frame_equal(loaded.linkages(2), linking.linkages(2))
    assert loaded.fit.target.program.priors["mismatch_rate"].concentration0 == 9


def through_a_file(tree, folder):
    storage.write(folder / "tree.nc", "fit", 1, tree)
    return storage.read(folder / "tree.nc", "fit", 1)


def test_stock_priors_need_no_code(tmp_path):
    transforms, one = dist.transforms, torch.ones(2)
    asked = dist.RelaxedBernoulli(one[0], logits=one / 3)
    assert asked.probs is not None
    priors = [
        *(2, 0.5, [1.0, 2], np.arange(20.0), one.double(), np.float32(3), asked),
        *(torch.distributions.StudentT(3.0), dist.Chi2(3.0), dist.Beta(2.0, one), dist.Uniform(-one, 4.0)),
        *(dist.InverseGamma(2.0, 3.0), dist.LogNormal(0.0, 2.0).expand([2]).to_event(1), dist.Gumbel(0.0, 2.0)),
        *(dist.Weibull(1.0, 2.0), dist.Pareto(1.0, 2.0), dist.HalfCauchy(2.0), dist.Dirichlet(one), dist.Delta(one)),
        *(dist.SoftLaplace(0.0, one), dist.AsymmetricLaplace(0.0, 1.0, 2.0), dist.Logistic(0.0, 2.0)),
        dist.MultivariateNormal(one, precision_matrix=torch.eye(2) + 0.5),
        dist.MultivariateStudentT(4.0, one, torch.eye(2)),
        dist.LowRankMultivariateNormal(one, one[:, None], one),
        dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 2.0)),
        dist.Normal(0.0, 1.0).mask(False),
        dist.AffineBeta(2.0, 3.0, -1.0, 4.0),
        dist.MixtureSameFamily(dist.Categorical(logits=one), dist.Normal(one.cumsum(0), 1.0)),
        dist.ImproperUniform(dist.constraints.positive, (), ()),
        dist.ImproperUniform(dist.constraints.interval(-1.0, 2.0), (), (2,)),
        dist.TransformedDistribution(
            dist.Gamma(2.0, one).to_event(1),
            [
                transforms.ExpTransform().inv,
                transforms.ComposeTransform([transforms.AffineTransform(1.0, 2 * one), transforms.SoftplusTransform()]),
                transforms.PowerTransform(2.0),
            ],
        ),
    ]
    entries = [model_entry(ps.ShuffledRegression(priors={"coef": prior})) for prior in priors]
    for prior, entry in zip(priors, through_a_file(entries, tmp_path), strict=True):
        rebuilt = model_from(entry, None).priors["coef"]
        if isinstance(prior, torch.distributions.Distribution):
            assert (type(rebuilt), repr(rebuilt.support)) == (type(prior), repr(prior.support))
            value = torch.full(prior.batch_shape + prior.event_shape, 1.0 if type(prior) is dist.Pareto else 0.5)
            torch.testing.assert_close(rebuilt.log_prob(value), prior.log_prob(value))
        else:
            np.testing.assert_array_equal(rebuilt, prior)


def test_a_subclass_of_a_stock_prior_is_the_users_own():
    class Normal(dist.Normal):
        pass

    entry = model_entry(ps.NCFR(priors={"slopes": Normal(0.0, 1.0).expand([2]).to_event(1)}))
    assert entry["priors"] == {"slopes": {"own": "Independent"}}


@pytest.mark.parametrize("name", ["os.system", "torch.load", "torch.kl_divergence", "pyro.transforms.Planar"])
def test_a_file_can_name_only_stock_classes(name, saved, tmp_path):
    tree = storage.read(saved("swapped")[1], "fit", VERSION)
    tree["model"]["priors"]["coef"] = {"class": name, "arguments": {}}
    storage.write(tmp_path / "fit.nc", "fit", 1, tree)
    with pytest.raises(ps.DataError, match="no distribution, transform or constraint"):
        ps.load(tmp_path / "fit.nc")


def test_labels_of_every_usual_kind_survive(tmp_path):
    days = pd.date_range("2021-03-27", periods=3, freq="25h")
    mixed = ["é/ü", 2**70, 1.5, np.nan, None, True, (1, ("a", days[0])), days[1].date(), datetime.time(3), b"\0", pd.NA]
    mixed += [days[2].to_pydatetime(), decimal.Decimal("1.10"), uuid.UUID(int=5), {"$array": "x"}.popitem()]
    indexes = [
        *(pd.RangeIndex(5, 0, -2, name=("a", 1)), pd.Index(np.arange(30, dtype="uint8")), pd.Index([True, False])),
        *(pd.Index(["a", None, "🙂"], name="n/m"), pd.Index(["a"], dtype="string"), pd.Index([1, None], dtype="Int64")),
        *(days, days.tz_localize("Europe/Paris"), days.tz_localize("UTC"), days.tz_localize("+05:30"), days - days[0]),
        *(
            days.insert(0, pd.NaT).as_unit("s"),
            days.to_period("M"),
            pd.interval_range(0, 3),
            pd.Index([], dtype=object),
        ),
        *(pd.CategoricalIndex(["b", "a"], ["b", "c", "a"], True), pd.Index(pd.cut([1, 5], 2)), X.index[::-2]),
        *(pd.Index(mixed, dtype=object, tupleize_cols=False), X.index.to_flat_index(), pd.Index(days.date)),
    ]
    for index, entry in zip(indexes, through_a_file(list(map(index_entry, indexes)), tmp_path), strict=True):
        found = index_from(entry)
        assert (type(found), found.dtype, found.names) == (type(index), index.dtype, index.names)
        assert list(map(repr, found)) == list(map(repr, index))
    with pytest.warns(UserWarning, match="complex are saved as their text"):
        assert list(index_from(index_entry(pd.Index([1j, "a"])))) == ["1j", "a"]


def test_a_file_that_is_no_fit_is_a_clear_error(saved, tmp_path):
    result, source = saved("mcmc")
    whole, path = source.read_bytes(), tmp_path / "bad.nc"

    def refused(message):
        with pytest.raises(ps.DataError, match=rf"(?=.*bad\.nc).*{message}"):
            ps.load(path)

    refused("There is no file")
    place = whole.index(result.posterior["sigma"].tobytes())
    for content in (b"", b"x,y\n1,2\n", whole[:100], whole[:-1], whole[:place] + bytes(8) + whole[place + 8 :]):
        path.write_bytes(content)
        refused("truncated or damaged")
    result.to_arviz(()).to_netcdf(path, engine="h5netcdf")
    refused("not a fit of pyro-shuffle")
    storage.write(path, "fit", 1, {"seed": 0})
    refused("damaged")
    path.write_bytes(whole)
    with h5py.File(path, "a") as file:
        file.attrs["format_version"] = VERSION + 1
    refused("newer pyro-shuffle.*Upgrade")


def test_a_failed_save_leaves_the_old_file_whole(saved, tmp_path, monkeypatch):
    result, path = saved("mcmc")[0], tmp_path / "fit.nc"
    with pytest.raises(FileNotFoundError, match="no folder"):
        result.save(tmp_path / "absent" / "fit.nc")
    path.write_bytes(b"earlier")
    monkeypatch.setattr(json, "dumps", lambda *_, **__: 1 / 0)  # the last step, when the arrays are already written
    with pytest.raises(ZeroDivisionError):
        result.save(path)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("fit.nc", b"earlier")]


def fields_of(kind):
    return [field.name for field in dataclasses.fields(kind)]


def test_nothing_has_gained_a_field_that_is_not_saved():
    """If this fails, save the new field in `pyro_shuffle/saved`, with a default for older files. Then list it here."""
    result = ps.fit(ps.ShuffledRegression(), DATA, QUICK, seed=0, progress=False)
    stored = "x y extras groups mismatch outputs scaling names notes auxiliary key_columns candidates"
    rebuilt = "group_codes num_group_codes real num_inputs num_outputs whole fitted_rows mapped follows_default_dtype"
    estimate = "target points with_rows predictors states plan history findings"
    for found, known in [
        (fields_of(DATA.rows), f"{stored} {rebuilt}"),
        (fields_of(DATA.rows.scaling), "x y extras fitted_x fitted_y fitted_extras fitted_groups mismatch"),
        (fields_of(DATA.rows.names), "x y groups blocks scores encoding weights tables predictors"),
        (Encoding._fields, "features targets extras na_values commas design"),
        (Column._fields, "name levels unit span ordered"),
        (Outputs._fields + Mismatch._fields, "values observed partial background local numbers doubtful scores blocks"),
        (fields_of(Mode), f"{estimate} starts"),
        (fields_of(Pooled), f"{estimate} pairs imputed traces derived paired_sds contexts"),  # as `between_groups`
        (inspect.signature(ps.LinkingModel).parameters, "priors"),
        (
            fields_of(result.fit.target),
            "program rows per_row over_rows model name sites modules is_large weighs_pairs from_prior means observed",
        ),
        (vars(result.plan), "method steps notes"),
        (inspect.signature(ps.ShuffledRegression).parameters, "regressor likelihood priors offset trials"),
        (inspect.signature(ps.NCFR).parameters, "factors noise gates direct priors likelihood loadings"),
        (inspect.signature(ps.MLP).parameters, "hidden activation skip standardize warp"),
    ]:
        assert set(found) == set(known.split())


def test_a_function_around_a_network_from_before_warps_opens_unwarped(tmp_path):
    def around(network):
        return lambda data: ps.ShuffledRegression(network)(data)

    x = np.random.default_rng(0).lognormal(size=(60, 2))
    data = ps.Data(x, np.log(x).sum(1), np.arange(60) // 2)
    result = ps.fit(around(ps.MLP(3, warp=False)), data, ps.SSEM(epochs=3, starts=1), 0, progress=False)
    loaded = ps.load(result.save(tmp_path / "old.nc"), around(ps.MLP(3)))
    again = ps.load(loaded.save(tmp_path / "again.nc"), around(ps.MLP(3)))
    for opened in (loaded, again):
        np.testing.assert_allclose(opened.predict(2 * x), result.predict(2 * x))


@pytest.mark.parametrize("bounded", ["prior", "second site", "likelihood"])
def test_a_fit_beyond_bounds_that_were_ignored_opens_and_says_so(bounded, tmp_path):
    def above(bound):
        return dist.TransformedDistribution(dist.Exponential(1.0), dist.transforms.AffineTransform(bound, 1.0))

    def model(data):
        w = pyro.sample("w", above(2.0) if bounded == "prior" else dist.Normal(1.0, 0.1))
        if bounded == "second site":
            pyro.sample("audit", dist.Pareto(w.abs(), 1.0), obs=torch.tensor(0.1))
        mean = w * data.x[:, 0]
        ps.shuffled("y", above(mean) if bounded == "likelihood" else dist.Normal(mean, 0.5), data)

    x = np.linspace(-2, 2, 20)[:, None]
    data = ps.Data(x, x[:, 0] + np.resize([0.3, -0.3], 20), np.arange(20) // 2)
    old = ps.fit(Migrated(model, HideBounds), data, SHORT, seed=0, progress=False)
    old.save(tmp_path / "fit.nc")
    ps.load(tmp_path / "fit.nc", model=model).save(tmp_path / "again.nc")
    loaded = ps.load(tmp_path / "again.nc", model=model)
    assert loaded.diagnose() == [BEYOND_BOUNDS, *old.diagnose()]
    np.testing.assert_array_equal(loaded.predict(x), old.predict(x))
