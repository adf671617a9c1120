"""Wrong links and strangers' outputs, against enumeration and quadrature."""

import warnings

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from quadrature import REAL, UNIT, Exact, Mismatch, sample
from reference import array, fit, placed
from scipy import optimize, special, stats

import pyro_shuffle as ps
from pyro_shuffle.data.background import background_log_density
from pyro_shuffle.data.locality import local_log_ratio
from pyro_shuffle.distributions.scores import PairScores
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.target import Target

X = np.array([-1.2, 0.3, 0.1, 0.8, -0.7, 0.9, 1.4, 1.1, 1.8, -0.4, -1.0, 0.5])
Y = np.array([-1.0, 2.2, 0.3, 0.6, -0.9, -1.3, 1.6, 0.9, 2.1, -0.2, 1.5, 0.4])
SURE = np.arange(12) % 4 == 2
TABLE = pd.DataFrame({"x": X, "y": Y, "sure": SURE, "site": list("aaabbbbccdde")}, index=list("ABCDEFGHIJKL"))
PRIORS = {"coef": dist.Normal(0.5, 1.0), "intercept": 0.0, "sigma": 0.4}
normal = stats.norm.logpdf


def own_line(data):
    coef = pyro.sample("coef", dist.Normal(0.5, 1.0).expand([1]).to_event(1))
    ps.shuffled("y", dist.Normal(data.x @ coef, 0.4), data)


def posterior(data, own=lambda y, mean: normal(y, mean, 0.4)):
    """The exact posterior, and each pair's chance of being true. Only the background density is the package's."""
    x, y, alone = array(data.rows.x[:, 0]), array(data.rows.y), array(data.rows.outputs.background)
    doubtful = array(data.rows.mismatch.doubtful)

    def parts(i, j, coef, mismatch_rate):
        rate = mismatch_rate * doubtful[i]
        if np.isnan(y[j]) or i >= data.rows.num_inputs:
            return 0 * rate, np.exp(alone[j]) + 0 * rate
        return (1 - rate) * np.exp(own(y[j], coef * x[i])), rate * np.exp(alone[j])

    def program(coef, mismatch_rate):
        prior = normal(coef, 0.5, 1.0) + stats.beta.logpdf(mismatch_rate, 1, 3)
        return prior, lambda i, j: np.log(sum(parts(i, j, coef, mismatch_rate)))

    def right(i, j):
        true, false = parts(i, j, **exact.values)
        return true / (true + false).clip(1e-300)

    groups = array(data.rows.groups.of_input), 81, array(data.rows.groups.of_output)
    exact = Exact(program, *groups, coef=REAL, mismatch_rate=UNIT)
    return exact, exact.links(right)


def table_of(result, rows=TABLE.index):
    """Inputs by outputs, and each output's chance of no partner."""
    found = result.matches()
    assert np.allclose(found.groupby("output")["probability"].sum(), 1, atol=0.02)
    table = found.pivot_table("probability", "input", "output", "sum").reindex(index=rows, columns=rows)
    return table.fillna(0).to_numpy()


def check_linked(model, device):
    data = ps.Data.from_linked(TABLE, "y", ["x"], certain="sure")
    (exact, right), result = posterior(data), sample(model, data, device)
    exact.check_sites(result.posterior)
    np.testing.assert_allclose(table_of(result).diagonal(), right.diagonal(), atol=0.025)
    return result, right


@pytest.mark.parametrize("model", [ps.ShuffledRegression(priors=PRIORS), own_line], ids=["built in", "own"])
def test_a_linked_table(model, device):
    result, right = check_linked(model, device)
    assert (right.diagonal()[SURE] > 1 - 1e-9).all()
    drawn = result.linkages(300)
    kept = (drawn["input"] == drawn["output"]).groupby(drawn["output"]).mean()
    np.testing.assert_allclose(kept, right.diagonal(), atol=4.5 * 0.5 / 300**0.5)
    assert not drawn.dropna().duplicated(["draw", "input"]).any()


def test_a_fault_in_the_mixture_is_noticed(device, monkeypatch):
    background = PairScores.background
    monkeypatch.setattr(PairScores, "background", lambda self, table: background(self, table) + 0.7)
    with pytest.raises(Mismatch):
        check_linked(own_line, device)


def overlapping():
    """Group b has an output too many, c has one too few, and an output of a is missing."""
    outputs = TABLE.assign(y=TABLE["y"].mask(TABLE.index == "C")).drop("H")
    return ps.Data.from_tables(TABLE.drop("D")[["site", "x"]], outputs[["site", "y"]], "site", "y", overlap="partial")


LAPLACE = ps.Likelihood(lambda eta: dist.Laplace(eta, 0.3))
CASES = {
    "default": ("normal", None),
    "exact draws": ("normal", [ps.kernels.ExactMatchings(), ps.kernels.HMC()]),
    "another likelihood": (LAPLACE, [ps.kernels.Swaps(), ps.kernels.HMC(), ps.kernels.Jumps()]),
}


@pytest.mark.parametrize("case", CASES)
def test_tables_that_overlap_in_part(case, device):
    (likelihood, kernels), data = CASES[case], overlapping()
    priors = {name: prior for name, prior in PRIORS.items() if name != "sigma" or likelihood == "normal"}
    exact, right = posterior(data, *[lambda y, mean: stats.laplace.logpdf(y, mean, 0.3)] * (likelihood is LAPLACE))
    result = sample(ps.ShuffledRegression("linear", likelihood, priors), data, device, kernels, draws=150)
    exact.check(result)
    rows = [TABLE.index.get_indexer(labels.rows) for labels in (data.rows.names.x, data.rows.names.y)]
    np.testing.assert_allclose(table_of(result)[np.ix_(*rows)], right[:11, :11], atol=0.04)
    draws = result.posterior
    np.testing.assert_allclose(draws["no_partner_rate"], 1 - (1 - draws["mismatch_rate"]) * 10 / 11)
    best = result.linkages().set_index("output")["input"]
    assert best.isna().any() and best.dropna().is_unique and "C" not in best.index


def test_marginalize_sums_the_same_mixture(defaults, device):
    data = placed(overlapping(), device)
    exact, values = posterior(data)[0], [(0.9, 0.2), (0.3, 0.6)]
    found, expected = [], []
    for coef, rate in values:
        given = {"coef": torch.tensor([coef]), "mismatch_rate": torch.tensor(rate)}
        found.append(
            float(pyro.poutine.trace(pyro.condition(ps.marginalize(own_line), given)).get_trace(data).log_prob_sum())
        )
        prior, pair = exact._program(coef=coef, mismatch_rate=rate)
        tables = (np.exp([[pair(i, j) for j in outputs] for i in inputs]) for inputs, outputs in exact._groups)
        expected.append(prior + sum(np.log(permanent(table)) for table in tables))
    assert np.diff(found) == pytest.approx(np.diff(expected), abs=1e-6)


def permanent(table):
    return sum(entry * permanent(np.delete(table[1:], j, 1)) for j, entry in enumerate(table[0])) if len(table) else 1


def wrongly_linked(rows=400, seed=0, columns=1, noise=0.3):
    rng = np.random.default_rng(seed)
    x, owner, wrong = rng.normal(size=(rows, columns)), np.arange(rows), np.flatnonzero(rng.random(rows) < 0.2)
    owner[wrong] = np.roll(wrong, 1)
    names = [f"{side}{i}" for side in "xy" for i in range(columns)]
    table = pd.DataFrame(np.c_[x, rng.normal(x, noise)[owner]], columns=names)
    return table.assign(score=rng.normal(1000 - 20 * (owner != np.arange(rows)), 10)), owner


@pytest.mark.parametrize("method", [ps.EM("exact"), ps.SSEM(), ps.SVI(steps=200)], ids=lambda m: type(m).__name__)
def test_the_other_methods_find_the_mode(method, device):
    table = wrongly_linked()[0]
    x, y, alone = table["x0"], table["y0"], background_log_density(table["y0"].to_numpy())

    def loss(at):
        mixture = (1 - at[1]) * stats.norm.pdf(y, at[0] * x, 0.4) + at[1] * np.exp(alone)
        return -np.log(mixture).sum() - normal(at[0], 0.5, 1.0) - stats.beta.logpdf(at[1], 1, 3)

    mode = optimize.minimize(loss, [1.0, 0.2], bounds=[(0, 2), (0.01, 0.9)]).x
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)  # sigma is fixed at a wrong value
        result = fit(own_line, ps.Data.from_linked(table, "y0", ["x0"]), method, device)
    np.testing.assert_allclose(result.summary()["mean"], mode, atol=0.015)  # half a posterior deviation


def test_with_scores_the_rate_is_the_mean_over_the_doubtful_links(device):
    table = wrongly_linked()[0].assign(sure=np.arange(400) % 3 == 0)
    data = placed(ps.Data.from_linked(table, "y0", ["x0"], certain="sure", scores=["score"]), device)
    for rate, effect in [(0.05, -0.3), (0.4, 0.8), (0.2, 0.0)]:
        with isolated(data.rows, 0):
            target = Target.unchecked(
                ps.ShuffledRegression(priors={"mismatch_rate": rate, "mismatch_coef": effect}), data.rows
            )
            logits = array(target.run(target.first_point(0.0)).fn.logits)
        assert special.expit(logits)[~table["sure"]].mean() == pytest.approx(rate, abs=1e-4)
        assert np.polyfit(table["score"], logits, 1)[0] == pytest.approx(effect, abs=1e-9)


def test_swapped_rows_get_their_true_owners_and_a_stranger_gets_none(device):
    table, owner = wrongly_linked(150, columns=3, noise=0.05)
    stranger = np.flatnonzero(owner == np.arange(150))[0]
    table.loc[stranger, ["y0", "y1", "y2"]] = [1.5, -1.5, 1.5]
    data = ps.Data.from_linked(table, ["y0", "y1", "y2"], ["x0", "x1", "x2"], scores=["score"])
    result = sample(ps.ShuffledRegression(), data, device, chains=2, draws=40)
    assert result.summary().loc["mismatch_coef[score]", "upper"] < 0
    expected = pd.Series(owner, dtype="Int64").mask(np.arange(150) == stranger)
    for found in (result.matches(top=1), result.linkages()):
        assert found["input"].equals(expected)
    np.testing.assert_allclose(result.predict(table), table[["x0", "x1", "x2"]], atol=0.1)


def test_a_rate_of_zero_gives_the_paired_fit(device):
    model = ps.ShuffledRegression(priors={"mismatch_rate": 0})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        linked, paired = (
            fit(model, data, ps.EM(), device) for data in (ps.Data.from_linked(TABLE, "y", ["x"]), ps.Data.paired(X, Y))
        )
    np.testing.assert_allclose(linked.posterior["coef"], paired.posterior["coef"], rtol=1e-5)
    assert (linked.matches()["probability"] == 1).all()


@pytest.mark.parametrize(
    ("priors", "linked", "message"),
    [
        ({"mismatch_rate": 0.1}, False, "Data.from_linked"),
        ({"mismatch_rate": 5}, True, "from 0 to below 1"),
        ({"mismatch_rate": dist.Exponential(1.0)}, True, "such as a Beta"),
        ({"mismatch_coef": 0.1}, True, "no scores"),
    ],
)
def test_priors_that_do_not_suit_the_data(priors, linked, message, device):
    data = ps.Data.from_linked(TABLE, "y", ["x"]) if linked else ps.Data.paired(X, Y)
    with pytest.raises(ValueError, match=message):
        fit(ps.ShuffledRegression(priors=priors), data, ps.EM(), device)


def test_the_background_does_not_overfit_the_outputs_that_it_scores():
    """An estimate with k parameters gains about k / 2 on the truth. A flexible one would gain tens."""
    for truth in (stats.norm(5, 2), stats.lognorm(0.8), stats.nbinom(3, 0.2), stats.bernoulli(0.1)):
        y = truth.rvs(1000, random_state=0).astype(float)
        expected = truth.logpmf(y) if hasattr(truth, "logpmf") else truth.logpdf(y)
        assert -2 < (background_log_density(y) - expected).sum() < 6


def test_the_background_of_rounded_outputs_is_a_density_in_their_units():
    truth = stats.norm(500, 200)
    y = truth.rvs(1000, random_state=0).round(-2)
    assert abs((background_log_density(y) - truth.logpdf(y)).mean()) < 0.02


def test_the_background_of_binary_outputs_that_agree_sums_to_one():
    rng = np.random.default_rng(0)
    y = 1.0 * (rng.normal(size=(600, 1)) + 0.3 * rng.normal(size=(600, 3)) > 0)
    y[:100, 2] = np.nan
    chances = np.exp(background_log_density(y))
    for rows in (slice(100), slice(100, None)):
        assert chances[rows][np.unique(np.nan_to_num(y[rows]), axis=0, return_index=True)[1]].sum() == pytest.approx(1)


def test_a_missing_output_with_no_input_is_imputed_from_all_the_inputs(device):
    inputs = pd.DataFrame({"x": np.linspace(-2, 2, 41), "site": np.arange(41)})
    outputs = pd.DataFrame({"y": [*inputs["x"] + 0.1 * np.sin(np.arange(41) ** 2), np.nan], "site": np.arange(42)})
    with pytest.warns(ps.DataWarning, match="found only in"):
        data = ps.Data.from_tables(inputs, outputs, "site", "y")
    result = sample(ps.ShuffledRegression(), data, device, chains=2, draws=100)
    assert result.impute()[-1] == pytest.approx(0, abs=0.05)
    assert result.impute(200)[:, -1].std() == pytest.approx(inputs["x"].std(), rel=0.2)


def clustered(local, groups=150):
    """Groups of four whose inputs share half of their variance. Three outputs in ten are strangers'."""
    rng, site = np.random.default_rng(0), np.arange(4 * groups) // 4
    centres = rng.normal(size=groups)[site]
    x, other = rng.normal([centres, centres if local else rng.normal(size=len(site))]) / 2**0.5
    mean = np.where(rng.random(len(site)) < 0.3, other, x)
    y = rng.normal(mean, 0.4)
    return ps.Data.from_tables(pd.DataFrame({"site": site, "x": x, "y": y}), None, "site", "y", overlap="partial")


@pytest.mark.parametrize("local", [True, False])
def test_it_learns_whether_strangers_resemble_their_group(local, device):
    summary = sample(ps.ShuffledRegression(), clustered(local), device, chains=4, draws=70, warmup=50).summary()
    truth = pd.Series({"coef[x]": 1.0, "sigma": 0.4, "mismatch_rate": 0.3})
    assert ((summary["mean"] - truth).dropna().abs() < 3 * summary["sd"][truth.index].sort_index()).all()
    assert (summary.loc["mismatch_locality", "mean"] > 0.5) == local


def test_validation_groups_need_no_site_that_the_training_groups_lack(device):
    table = wrongly_linked()[0].rename(columns={"x0": "x", "y0": "y"}).assign(site=np.arange(400) // 4)
    full, partial = (ps.Data.from_tables(table, None, "site", "y", ["x"], kind) for kind in ("full", "partial"))
    method = ps.SSEM(epochs=5, validation=clustered(True))
    with pytest.raises(ps.DataError, match="the same overlap="):
        fit(ps.ShuffledRegression(), full, method, device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        assert "mismatch_locality" not in fit(ps.ShuffledRegression(), partial, method, device).posterior


def test_the_local_background_is_a_density_and_exists_only_where_groups_differ():
    data = clustered(True)
    x, y, groups = array(data.rows.x), (array(data.rows.y) > 0.5) * 1.0, array(data.rows.groups.of_input)
    ratio = local_log_ratio(x, y, groups, groups)
    chances = pd.Series(np.exp(ratio + background_log_density(y))).groupby([groups, y]).mean().unstack().dropna()
    assert ratio.mean() > 0.02 and len(chances) > 50
    np.testing.assert_allclose(chances.sum(axis=1), 1, atol=1e-6)
    assert local_log_ratio(np.random.default_rng(0).permutation(x), y, groups, groups) is None


def test_outputs_that_only_the_background_allows_are_reported(device):
    rng = np.random.default_rng(0)
    mean = special.expit((x := rng.normal(size=200)) / 2)
    table = pd.DataFrame({"x": x, "y": np.r_[0.0, 0.0, rng.beta(60 * mean, 60 * (1 - mean))[2:]]})
    shares = ps.Likelihood(lambda eta: dist.Beta(60 * eta.sigmoid(), 60 * (-eta).sigmoid()), link="logit")
    result = sample(
        ps.ShuffledRegression("linear", shares), ps.Data.from_linked(table, "y"), device, chains=2, draws=20
    )
    assert any("no chance to 2 of 200 outputs, such as 0.0" in finding.message for finding in result.diagnose())


def test_a_background_that_takes_over_is_reported(device):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=300), "y": rng.lognormal(size=300)})
    with pytest.warns(ps.FitWarning) as caught:
        fit(ps.ShuffledRegression(), ps.Data.from_linked(table, "y"), ps.EM(), device)
    assert any("of the doubtful pairs to be false" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("seed", range(3))
def test_chains_find_a_sharp_line_from_where_every_link_seems_wrong(seed, device):
    def sharp(data):
        ps.shuffled("y", dist.Normal(pyro.sample("slope", dist.Normal(0.0, 5.0)) * data.x[:, 0], 0.05), data)

    x = np.r_[np.linspace(-2, -1, 15), np.linspace(1, 2, 15)]
    y = np.random.default_rng(0).normal(2 * x, 0.05)
    y[[5, 9, 20]] = 0.0  # the wrong links, which a flat line fits
    data = ps.Data.from_linked(pd.DataFrame({"x": x, "y": y}), "y")
    slopes = sample(sharp, data, device, chains=4, draws=10, warmup=20, seed=seed).posterior["slope"]
    assert abs(slopes - 2).max() < 0.1  # over ten standard errors; the other mode is near 0


@pytest.mark.parametrize("form", ["clamped weights", "odds", "probabilities"])
def test_extreme_scores_do_not_drown_the_others(form, device, monkeypatch):
    monkeypatch.setattr("pyro_shuffle.posterior.owners._MOST_DRAWS", 2)  # they do not affect a link's own probability
    rng = np.random.default_rng(0)
    is_wrong = rng.random(800) < 0.2
    weight = rng.normal(np.where(is_wrong, 4.0, 12.0), 3.0)
    sure = ~is_wrong & (rng.random(800) < 0.06)
    extreme = np.where(sure, 996.6, weight)
    score = {"clamped weights": extreme, "odds": 2 ** np.minimum(extreme, 60), "probabilities": 1 / (1 + 2**-extreme)}
    table = pd.DataFrame({"x": rng.normal(size=800), "score": score[form]})
    table["y"] = rng.normal(np.where(is_wrong, rng.permutation(table.x), table.x), 0.7)
    data = ps.Data.from_linked(table, "y", "x", scores="score", as_written="score")
    assert "counts by its ranks" in str(data)
    result = fit(ps.ShuffledRegression(), data, ps.EM(), device)
    right = result.matches().query("input == output").set_index("output").probability.reindex(table.index, fill_value=0)
    assert right[is_wrong].mean() < 0.45  # without the scores it is 0.65
