"""A linking model draws the pairings, and the user's model is fitted to each."""

import itertools
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from quadrature import Mismatch, assert_means
from reference import array, fit, members
from scipy import special, stats
from sklearn.datasets import load_diabetes

import pyro_shuffle as ps
from pyro_shuffle.pooling import refit, sandwich, stages
from pyro_shuffle.pooling.ignoring import ignoring_the_problem

pytestmark = [pytest.mark.usefixtures("unchecked"), pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")]

X = np.array([-1.4, 0.2, 1.1, -0.6, 0.9, -1.0, 0.1, 1.6])
Y = np.array([1.2, -1.9, 0.6, 1.5, -0.2, 2.3, -1.1, 0.4])
GROUPS = np.array([0, 0, 0, 1, 1, 2, 2, 2])
TABLE = pd.DataFrame({"x": X, "y": Y, "key": GROUPS})
SHUFFLED = ps.Data(X[:, None], Y, GROUPS)
SHORT = ps.MCMC(20, 5, 2)
SIGMA, RATE = 0.6, 0.3
FIRST_STAGE = []


def linker(data):
    """It expects a flatter line and more noise than the fitted model does, so the two posteriors differ."""
    slope = pyro.sample("slope", dist.Normal(0.3, 1e-4))
    ps.shuffled("y", dist.Normal(slope * data.x[:, 0], 1.0), data)


def line(data):
    """The fitted model of these tests, as a function, which takes the general kernels."""
    coef = pyro.sample("coef", dist.Normal(0.0, 1.0).expand([1]).to_event(1))
    ps.shuffled("y", dist.Normal(data.x @ coef, SIGMA), data, priors={"mismatch_rate": RATE} if linked(data) else None)


def linked(data):
    return data.rows.mismatch is not None


def features(coef):
    return np.stack([np.tanh(coef), np.exp(-(coef**2)), np.exp(-((coef - 1) ** 2))], -1)


def pooled_features(pairings):
    """The mean of `features` over the conjugate posteriors given `(log weight, x, y)` for each pairing."""
    log_weights, means = [], []
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    for log_weight, x, y in pairings:
        precision = 1 + x @ x / SIGMA**2
        log_weights.append(log_weight)
        means.append(weights @ features(x @ y / SIGMA**2 / precision + nodes / precision**0.5) / weights.sum())
    return special.softmax(log_weights) @ np.array(means)


def shuffles(x, groups):
    """Every pairing of `Y` within `GROUPS` with the inputs `x`, which may be fewer, weighed as `linker` does."""
    choices = [
        itertools.permutations(outputs, len(inputs))
        for inputs, outputs in zip(members(groups), members(GROUPS), strict=True)
    ]
    for orders in itertools.product(*choices):
        y = Y[np.concatenate(orders)]
        yield stats.norm.logpdf(y, 0.3 * x).sum(), x, y


@pytest.fixture
def unspread(monkeypatch):
    """Without the sandwich, the draws given a pairing are the model's own posterior."""
    monkeypatch.setattr(stages, "adjusted", lambda density, points, *rest: sandwich.Adjusted(points, ""))


@pytest.fixture
def one_first_stage(monkeypatch):
    """For fits that differ only in their second."""

    def once(right, *arguments):
        if not FIRST_STAGE:
            FIRST_STAGE.append(right(*arguments))
        return FIRST_STAGE[0]

    monkeypatch.setattr(stages, "first_stage", partial(once, stages.first_stage))


def check_pooled(model, data, pairings, device):
    result = fit(model, data, ps.MCMC(500, 60, 16), device, linking=linker)
    assert_means(features(result.posterior["coef"][..., 0]), pooled_features(pairings), precision=0.02)
    return result


def built_in(**priors):
    intercept = dist.Normal(0.0, 3e-3)
    return ps.ShuffledRegression(
        priors={"coef": dist.Normal(0.0, 1.0), "intercept": intercept, "sigma": SIGMA} | priors
    )


@pytest.mark.parametrize("model", [built_in(), line], ids=["built in", "a function"])
def test_the_draws_are_the_posteriors_given_the_linking_models_pairings(model, device, unspread, one_first_stage):
    check_pooled(model, SHUFFLED, shuffles(X, GROUPS), device)


def test_a_fault_in_the_pooling_is_noticed(device, unspread, one_first_stage, monkeypatch):
    def by_first_pairing(target, engine, tables, *rest, **options):
        return refit.refit(target, engine, tables[:1].expand_as(tables), *rest, **options)

    monkeypatch.setattr(stages, "refit", by_first_pairing)
    with pytest.raises(Mismatch):
        check_pooled(built_in(), SHUFFLED, shuffles(X, GROUPS), device)


@pytest.mark.parametrize("model", [built_in(mismatch_rate=RATE), line], ids=["built in", "a function"])
def test_wrong_links_are_left_out_as_often_as_the_linking_model_doubts_them(model, device, unspread):
    data = ps.Data.from_linked(TABLE, "y", ["x"])
    background = array(data.rows.outputs.background)
    scores = np.stack([np.log(RATE) + background, np.log1p(-RATE) + stats.norm.logpdf(Y, 0.3 * X)])
    masks = np.array(list(itertools.product([False, True], repeat=len(Y))))
    pairings = [(np.where(right, scores[1], scores[0]).sum(), X[right], Y[right]) for right in masks]
    check_pooled(model, data, pairings, device)


@pytest.mark.filterwarnings("ignore::pyro_shuffle.DataWarning")
def test_spare_outputs_are_left_out(device, unspread):
    kept = np.array([0, 1, 3, 4, 5])
    data = ps.Data.from_tables(TABLE.iloc[kept], TABLE, "key", "y", ["x"], overlap="full")
    background = array(
        data.rows.outputs.background + (0 if data.rows.outputs.local is None else data.rows.outputs.local)
    )
    of_value = dict(zip(Y, background, strict=False))
    pairings = [(score - sum(map(of_value.get, y)), x, y) for score, x, y in shuffles(X[kept], GROUPS[kept])]
    check_pooled(built_in(), data, pairings, device)


def alike_rows(likelihood):
    """Groups with levels of their own. The input is constant in each, so every pairing gives the same fit."""
    rng = np.random.default_rng(0)
    groups = np.arange(900) // 6
    x = rng.normal(size=150)[groups]
    eta = 0.7 * x + 1.5 * rng.normal(size=150)[groups]
    y = rng.normal(eta) if likelihood == "normal" else rng.random(900) < special.expit(eta)
    return x, y.astype(float), groups


def clustered(x, y, groups, likelihood):
    """The maximum-likelihood slope, and its standard error by Liang and Zeger's formula."""
    design = np.column_stack([x, np.ones_like(x)])
    coef = np.zeros(2)
    for _ in range(30):
        mean = design @ coef if likelihood == "normal" else special.expit(design @ coef)
        weights = np.ones_like(y) if likelihood == "normal" else mean * (1 - mean)
        bread = np.linalg.inv(design.T * weights @ design)
        coef += bread @ design.T @ (y - mean)
    scores = pd.DataFrame(design * (y - mean)[:, None]).groupby(groups).sum().to_numpy()
    return coef[0], (bread @ scores.T @ scores @ bread)[0, 0] ** 0.5


def check_clustered(likelihood, device):
    x, y, groups = alike_rows(likelihood)
    model = ps.ShuffledRegression(likelihood=likelihood)
    draws = fit(model, ps.Data(x[:, None], y, groups), ps.MCMC(500, 80), device, linking=model).posterior["coef"]
    slope, error = clustered(x, y, groups, likelihood)
    # The Monte Carlo error of the sd is 2%, and the model's own variance counts for 4 groups in 154.
    assert draws.mean() == pytest.approx(slope, abs=0.2 * error)
    if draws.std() != pytest.approx(error, rel=0.1):
        raise Mismatch(f"the sd is {draws.std()}, not {error}")


@pytest.mark.parametrize("likelihood", ["normal", "bernoulli"])
def test_intervals_allow_for_rows_of_a_group_being_alike(likelihood, device):
    check_clustered(likelihood, device)


def test_a_sandwich_over_single_rows_is_noticed(device, monkeypatch):
    monkeypatch.setattr(stages, "clusters", lambda rows: torch.arange(len(rows), device=rows.x.device))
    with pytest.raises(Mismatch):
        check_clustered("normal", device)


LINKED = ps.Data.from_linked(TABLE, "y", ["x"])
OWN_KERNELS = ps.MCMC(20, 20, 2, [ps.kernels.HMC(), ps.kernels.Swaps()])
CHOICES = {  # the model, the data, the method, `linking`, and whether there are two stages
    "the default": (ps.ShuffledRegression(), SHUFFLED, SHORT, None, True),
    "another likelihood": (ps.ShuffledRegression(likelihood="student_t"), LINKED, SHORT, None, True),
    "joint": (ps.ShuffledRegression(), SHUFFLED, SHORT, "joint", False),
    "paired data": (ps.ShuffledRegression(), ps.Data.paired(X[:, None], Y), SHORT, "flexible", False),
    "no wrong links": (ps.ShuffledRegression(priors={"mismatch_rate": 0.0}), LINKED, SHORT, None, False),
    "a function": (line, SHUFFLED, SHORT, None, False),
    "a function that asks": (line, SHUFFLED, SHORT, "flexible", True),
    "a network that asks": (ps.ShuffledRegression(ps.MLP((2,))), SHUFFLED, SHORT, "flexible", True),
    "several outputs": (ps.ShuffledRegression(), ps.Data(X[:, None], np.c_[Y, Y**2], GROUPS), SHORT, None, False),
    "own kernels": (ps.ShuffledRegression(), SHUFFLED, OWN_KERNELS, None, False),
    "a mode": (ps.ShuffledRegression(), SHUFFLED, ps.EM(starts=1, iterations=2), None, False),
}


@pytest.mark.parametrize("case", CHOICES)
def test_which_fits_have_two_stages(case, device):
    model, data, method, linking, expected = CHOICES[case]
    result = fit(model, data, method, device, linking=linking)
    assert (result.linking is not None) == ("two stages" in str(result.plan)) == expected


@pytest.mark.parametrize(
    ("method", "linking", "message"),
    [
        (SHORT, "exact", "Give 'flexible', 'joint', or a program"),
        (SHORT, ps.LinkingModel, "or a program such as ps.LinkingModel()"),
        (ps.SSEM(), "flexible", "only ps.MCMC.* Pass linking='joint'"),
        (OWN_KERNELS, "flexible", "Swaps, which moves the pairs"),
    ],
)
def test_a_linking_that_cannot_be_had_is_refused(method, linking, message):
    with pytest.raises(ValueError, match=message):
        ps.fit(ps.ShuffledRegression(), SHUFFLED, method, linking=linking)


@pytest.mark.parametrize("linking", [None, linker], ids=["built in", "a function"])
def test_a_prior_on_the_rate_reaches_the_linking_model(linking, device):
    model = ps.ShuffledRegression(priors={"mismatch_rate": dist.Uniform(0.31, 0.32)})
    result = fit(model, LINKED, SHORT, device, linking=linking)
    rates = result.linking.posterior["mismatch_rate"]
    assert rates.min() >= 0.31 and rates.max() <= 0.32
    assert np.isclose(result.posterior["mismatch_rate"].reshape(-1, 1), rates.ravel(), 0, 1e-9).any(1).all()


@pytest.mark.parametrize("build", [ps.Data.from_linked, partial(ps.Data.from_tables, by="key")], ids=["linked", "key"])
def test_a_list_of_one_target_is_linked_as_that_target_is(build, device, tmp_path):
    plain, listed = (
        fit(ps.ShuffledRegression(), build(TABLE, target=target, features=["x"]), SHORT, device)
        for target in ("y", ["y"])
    )
    loaded = ps.load(listed.save(tmp_path / "fit.nc"), device=device)
    assert loaded.posterior["coef"].shape == (2, 20, 1, 1)
    np.testing.assert_array_equal(loaded.linking.posterior["slopes"], plain.linking.posterior["slopes"])
    pd.testing.assert_frame_equal(loaded.matches(), plain.matches())


def test_a_pair_that_the_fitted_model_rules_out_stops_the_fit(device):
    def counts(data):
        chance = pyro.sample("chance", dist.Beta(2.0, 2.0))
        ps.shuffled("y", dist.Binomial(data.extras["trials"], chance), data)

    trials = np.tile([2.0, 20.0], 10)
    data = ps.Data(np.tile(X[:5], 4)[:, None], trials / 2, np.arange(20) // 2, {"trials": trials})
    with pytest.raises(ps.FitError, match=r"holds to be impossible.*linking='joint'"):
        fit(counts, data, SHORT, device, linking=linker)


def least_squares(table, columns, y):
    design = np.column_stack([table[columns], np.ones(len(table))])
    coef, squares = np.linalg.lstsq(design, y)[:2]
    return coef[:-1], np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * squares / len(y))[:-1]


def test_a_column_that_the_regression_leaves_out_keeps_its_effect_in_the_linkages(device):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(400, 2)), columns=["x", "other"]).assign(key=np.arange(400) // 4)
    y = rng.normal(table["x"] + 2 * table["other"], 0.5)
    outputs = pd.DataFrame({"key": table["key"], "y": y}).sample(frac=1, random_state=0)
    data = ps.Data.from_tables(table, outputs, "key", "y", ["x"])
    links = fit(ps.ShuffledRegression(), data, ps.MCMC(100), device).linkages(20)
    found = least_squares(table.loc[links["input"]], ["x", "other"], outputs.loc[links["output"], "y"])[0]
    np.testing.assert_allclose(found, [1, 2], atol=0.15)


def test_wrong_links_in_real_data_give_the_slopes_of_the_true_pairs(device):
    table = load_diabetes(as_frame=True, scaled=False).frame
    columns = ["bmi", "bp", "s5"]
    truth, error = least_squares(table, columns, table["target"])
    wrong = np.random.default_rng(0).choice(len(table), 110, replace=False)
    table.loc[wrong, "target"] = np.roll(table.loc[wrong, "target"], 1)
    result = fit(ps.ShuffledRegression(), ps.Data.from_linked(table, "target", columns), None, device)
    summary = result.summary(0.95)
    ignored = least_squares(table, columns, table["target"])[0]
    found = summary["mean"][:3].to_numpy()
    assert (summary["lower"][:3] < truth).all() and (truth < summary["upper"][:3]).all()
    assert np.linalg.norm((found - truth) / error) < np.linalg.norm((ignored - truth) / error) / 1.2
    rate = summary.loc["mismatch_rate"]  # whose prior leans low, and still counts with inputs as weak as these
    assert abs(rate["mean"] - 110 / len(table)) < 3 * rate["sd"] < 110 / len(table)
    np.testing.assert_allclose((ignoring_the_problem(result.fit)["coef"].mean((0, 1)) - ignored) / error, 0, atol=0.25)


def test_to_ignore_a_shuffle_is_to_regress_on_the_groups_means(device):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=300), "key": np.arange(300) // 3})
    table["mean"] = table.groupby("key")["x"].transform("mean")
    y = rng.normal(table["x"] + table["mean"], 0.5)
    result = fit(ps.ShuffledRegression(), ps.Data(table[["x"]], y, table["key"]), SHORT, device)
    (slope,), (error,) = least_squares(table, ["mean"], y)
    assert ignoring_the_problem(result.fit)["coef"].mean() == pytest.approx(slope, abs=0.25 * error)


@pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning", "ignore::pyro_shuffle.DataWarning")
def test_a_category_of_one_row_does_not_spoil_the_other_coefficients(device):
    """Its coefficient must jump whenever its row gets another output."""
    from statsmodels.formula.api import glm
    from statsmodels.genmod.families import Gamma, links

    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": np.arange(200) // 2, "x": rng.normal(size=100).repeat(2), "rare": np.arange(200) < 1})
    table["y"] = rng.exponential(np.exp(table.x / 2))
    table.loc[:1, "y"] = [0.001, 6.0]
    peer = glm("y ~ x", table[2:], family=Gamma(links.Log())).fit()
    data = ps.Data.from_tables(table, by="site", target="y", features=["x", "rare"])
    result = fit(ps.ShuffledRegression(likelihood="gamma"), data, ps.MCMC(200, chains=2), device)
    found = result.summary().loc["coef[x]"]
    assert abs(found["mean"] - peer.params.x) < 0.5 * peer.bse.x
    assert 0.7 < found["sd"] / peer.bse.x < 1.4
