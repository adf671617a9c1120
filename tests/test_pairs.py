"""A linker's scored pairs: how they are read, and what each part of the package makes of them."""

import signal
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import statsmodels.formula.api as smf
from reference import fit
from scipy.optimize import linear_sum_assignment
from scipy.special import expit

import pyro_shuffle as ps
from pyro_shuffle.cli import main
from pyro_shuffle.infer.mcmc.sampler import Sampler

LINK = ("id_l", "id_r")
SHORT = ps.MCMC(30, 20, chains=2, thin=1)
TINY = ps.MCMC(12, 12, chains=2, thin=1)
short_runs = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")


def files(count=300, seed=0):
    """Two tables that share four fifths of their people, and calibrated scores of the true pairs and of random ones."""
    random = np.random.default_rng(seed)
    people = pd.DataFrame({"x": random.normal(size=count), "clinic": random.choice(list("abcdefgh"), count)})
    people["y"] = random.normal(1 + 2 * people["x"])
    people["id"] = [f"P{number}" for number in range(count)]
    inputs = people[["id", "x", "clinic"]][count // 10 :].reset_index(drop=True)
    outputs = people[["id", "y"]][: -count // 10].sample(frac=1, random_state=random, ignore_index=True)
    outputs["id"] = outputs["id"].str.replace("P", "A")
    true = pd.DataFrame({"id_l": inputs["id"], "id_r": inputs["id"].str.replace("P", "A")})[: -count // 10]
    false = pd.DataFrame(
        {"id_l": random.choice(inputs["id"], 2 * count), "id_r": random.choice(outputs["id"], 2 * count)}
    )
    pairs = pd.concat([true, false]).drop_duplicates(ignore_index=True)
    score = random.normal(2.0 * is_true(pairs["id_l"], pairs["id_r"]))
    pairs["match_probability"] = expit(np.log(len(true) / (len(pairs) - len(true))) + 2 * score - 2)
    return inputs, outputs, pairs


def is_true(inputs, outputs):
    return (inputs.str[1:] == outputs.str[1:]).to_numpy()


def data_of(inputs, outputs, pairs, link=LINK, **options):
    columns = {} if "formula" in options else {"target": "y", "features": "x"}
    return ps.Data.from_pairs(inputs, outputs, pairs, link, **columns | options)


def edges(data):
    found = data.rows.candidates
    return np.column_stack([found.inputs, found.outputs, found.log_odds])


def near(summary, name, truth, widest):
    row = summary.loc[name]
    return abs(row["mean"] - truth) < 4 * row["sd"] < 4 * widest


@pytest.fixture(scope="module")
def default(device):
    return fit(ps.ShuffledRegression(), data_of(*files()), None, device)


@cache
def tiny_fit(linking, device):
    return fit(ps.ShuffledRegression(), data_of(*files(60)), TINY, device, linking=linking)


# Reading


def test_the_three_linkers_formats_give_one_graph(tmp_path):
    inputs, outputs, pairs = files(60)
    expected = edges(data_of(inputs, outputs, pairs))
    chances = pairs["match_probability"]
    assert np.allclose(np.sort(expit(expected[:, 2])), np.sort(chances), atol=1e-5)

    splink = pairs.assign(match_weight=np.log2(chances / (1 - chances))).sample(frac=1, random_state=0)
    splink.to_csv(tmp_path / "splink.csv", index=False, sep=";", decimal=",")
    series = pairs.set_index(list(LINK))["match_probability"].rename(None).rename_axis([None, None])
    rows = [
        pd.Index(table["id"]).get_indexer(pairs[name]) + 1 for table, name in zip((inputs, outputs), LINK, strict=True)
    ]
    fast_link = pd.DataFrame({"inds.a": rows[0], "inds.b": rows[1].astype(float), "posterior": chances})
    for data in (
        data_of(inputs, outputs, tmp_path / "splink.csv", log_odds="match_weight"),
        data_of(inputs.set_index("id"), outputs.set_index("id"), series, None),
        data_of(inputs, outputs, fast_link, ("inds.a", "inds.b"), row_labels="id"),
    ):
        np.testing.assert_allclose(edges(data), expected, atol=1e-9)


def test_extreme_scores_keep_their_order_and_stay_finite(tmp_path):
    inputs, outputs, pairs = files(60)
    pairs = pairs[:7].assign(score=[-np.inf, -996.6, -3, 3, 40, 996.6, np.inf])
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    for source in (pairs, tmp_path / "pairs.csv"):
        data = data_of(inputs, outputs, source, log_odds="score")
        found = edges(data)[:, 2]
        assert len(found) == 6 and (np.diff(found) >= 0).all() and list(found[1:3]) == [-3, 3] and abs(found).max() < 40
        assert "1 pair with a probability of 0" in str(data)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda pairs: pairs.replace({"P9": "P999"}), {}, "'P999', which is no row of inputs, at row 3, column 'id_l'"),
        (lambda pairs: pairs.replace({"A9": None}), {}, "empty, which is no row of outputs"),
        (lambda pairs: pairs.iloc[[0, 1, 2, 1]], {}, r"repeats the pair \('P7', 'A7'\) of row 1 .* at row 3"),
        (lambda pairs: pairs, {"link": LINK[::-1]}, r"swapped.*link=\['id_l', 'id_r'\]"),
        (lambda pairs: pairs, {"link": None}, "with link="),
        (lambda pairs: pairs, {"link": "id_l"}, "two columns"),
        (lambda pairs: pairs, {"probability": "p"}, "no column 'p'"),
        (lambda pairs: pairs, {"probability": "match_probability", "log_odds": "w"}, "Leave one out"),
        (lambda pairs: pairs.assign(match_probability=90), {}, "90, which is no probability"),
        (lambda pairs: pairs.assign(match_probability=np.nan), {}, "missing probability"),
        (lambda pairs: pairs.assign(match_probability=0), {}, "No pair of pairs has a probability above 0"),
        (lambda pairs: pairs, {"log_odds": "match_probability"}, "probabilities, not log odds"),
        (lambda pairs: pairs.set_axis([*LINK, "p"], axis=1), {}, r"pairs has 'id_l', 'id_r', 'p'\.$"),
        (lambda pairs: pairs[:0], {}, "empty"),
    ],
)
def test_bad_pairs_are_refused(change, options, message):
    inputs, outputs, pairs = files(60)
    with pytest.raises(ps.DataError, match=message):
        data_of(inputs, outputs, change(pairs), **options)


def test_swapped_sides_are_found_though_both_tables_number_their_rows_alike(tmp_path):
    inputs, outputs, pairs = files()
    people = [table["id"].str[1:] for table in (inputs, outputs)]
    for table, name in zip((inputs, outputs), LINK, strict=True):
        pairs[name] = pd.Index(table["id"]).get_indexer(pairs[name])
        table["id"] = range(len(table))
    noise = outputs.assign(y=np.random.default_rng(0).normal(size=len(outputs)))
    inputs.to_csv(tmp_path / "people.csv", index=False)
    noise.to_csv(tmp_path / "answers.csv", index=False)
    named = pairs.assign(source_dataset_l="people", source_dataset_r="answers")
    for tables, message in (
        ((inputs, outputs, pairs), "follows the features only if"),
        ((inputs.assign(name=people[0]), noise.assign(name=people[1]), pairs), "agree on 'name'"),
        ((tmp_path / "people.csv", tmp_path / "answers.csv", named), "rows of 'answers'"),
    ):
        assert len(data_of(*tables).rows.candidates) == len(pairs)
        with pytest.raises(ps.DataError, match=f"swapped.*{message}"):
            data_of(*tables, link=LINK[::-1])


def numbered_from_one():
    """Files whose labels are their rows' numbers from 1, and in which no pair names a last row."""
    inputs, outputs, pairs = files()
    for table, name in zip((inputs, outputs), LINK, strict=True):
        pairs[name] = pd.Index(table["id"]).get_indexer(pairs[name]) + 1
        table["id"] = range(1, len(table) + 1)
    return inputs, outputs, pairs[pairs[list(LINK)].max(axis=1) < len(inputs)]


def test_labels_are_not_mistaken_for_positions():
    inputs, outputs, pairs = numbered_from_one()
    expected = edges(data_of(inputs, outputs, pairs))
    link = ["id1", "id2"]
    pairs = pairs.set_axis([*link, "probability"], axis=1)
    with pytest.raises(ps.DataError, match="'id1' of pairs seems to hold the labels in 'id' of inputs"):
        data_of(inputs, outputs, pairs, link)
    with pytest.raises(ps.DataError, match="the labels in 'key' of outputs"):
        data_of(inputs, outputs.rename(columns={"id": "key"}), pairs, link, row_labels="id")
    bare = inputs.drop(columns="id"), outputs.drop(columns="id")
    with pytest.raises(ps.DataError, match=r"no positions from 0.*one row earlier"):
        data_of(*bare, pairs, link)
    with pytest.warns(ps.DataWarning, match="no pair names a first row"):
        data_of(bare[0], bare[1].assign(y=np.sin(outputs["y"] * 1000)), pairs, link)
    series = pairs.set_index(link)["probability"].rename_axis(["id_1", "id_2"])
    from_zero = pairs.assign(id1=pairs["id1"] - 1, id2=pairs["id2"] - 1)
    for source, columns in ((series, None), (from_zero, link)):
        np.testing.assert_array_equal(edges(data_of(inputs, outputs, source, columns)), expected)


def test_an_index_of_pairs_is_not_mistaken_for_labels():
    inputs, outputs, pairs = numbered_from_one()
    series = pd.Series(pairs["match_probability"].to_numpy(), pd.MultiIndex.from_arrays(pairs[list(LINK)].T.values - 1))
    np.testing.assert_array_equal(edges(data_of(inputs, outputs, series, None)), edges(data_of(inputs, outputs, pairs)))
    with pytest.raises(ps.DataError, match="by the tables' index"):
        data_of(inputs.assign(id=inputs.index[::-1]), outputs.assign(id=outputs.index), series, None, row_labels="id")


def test_pairs_are_read_as_r_and_pandas_write_them(tmp_path):
    inputs, outputs, pairs = numbered_from_one()
    expected = edges(data_of(inputs, outputs, pairs))
    series = pairs.set_index(list(LINK))["match_probability"].rename(None)
    series.to_csv(tmp_path / "series.csv")
    written = pairs.assign(id_l=pairs["id_l"].astype(str).replace("100", "1e+02"), id_r=pairs["id_r"].astype(float))
    written.to_csv(tmp_path / "numbers.csv", index=False)
    weights = np.log2(series / (1 - series)).reset_index(name="match_weight")
    for source in (series, series.reset_index(), tmp_path / "series.csv", tmp_path / "numbers.csv", weights):
        np.testing.assert_allclose(edges(data_of(inputs, outputs, source)), expected, atol=1e-9)
    rounded, exact = (edges(data_of(inputs, outputs, pairs.assign(match_probability=one))) for one in (1 + 3e-16, 1))
    np.testing.assert_array_equal(rounded, exact)
    with pytest.raises(ps.DataError, match="lost its leading zeros"):
        data_of(inputs.assign(id=inputs["id"].astype(str).str.zfill(5)), outputs, pairs)


def test_the_pairs_of_a_dropped_input_go_with_it():
    inputs, outputs, pairs = files(60)
    expected = edges(data_of(inputs.drop(3), outputs, pairs[pairs["id_l"] != inputs["id"][3]]))
    inputs.loc[3, "x"] = np.nan
    with pytest.raises(ps.DataError, match=r"drop_incomplete=True.*impute=True"):
        data_of(inputs, outputs, pairs)
    with pytest.warns(ps.DataWarning, match="1 row"):
        np.testing.assert_array_equal(edges(data_of(inputs, outputs, pairs, drop_incomplete=True)), expected)


# Fitting


def test_the_default_fit_finds_the_slope_and_calibrated_links(default):
    assert near(default.summary(), "coef[x]", 2, 0.1) and near(default.summary(), "sigma", 1, 0.08)
    matches = default.matches()
    np.testing.assert_allclose(matches.groupby("output")["probability"].sum(), 1)
    links = matches.dropna()
    assert links.groupby("input")["probability"].sum().max() <= 1 + 1e-9
    found = files()[2].merge(links, "left", left_on=list(LINK), right_on=["input", "output"])
    assert found["probability"].count() == len(links)
    chances = found["probability"].fillna(0).to_numpy()
    truth = is_true(found["id_l"], found["id_r"])
    bins = np.digitize(chances, [0.1, 0.5, 0.9])
    gaps, variances = np.bincount(bins, truth - chances), np.bincount(bins, chances * (1 - chances))
    np.testing.assert_array_less(abs(gaps), 4 * np.sqrt(variances))
    assert np.square(truth - chances).sum() < 0.6 * np.square(truth - found["match_probability"]).sum()


@pytest.mark.parametrize("count", [None, 3, 500])
def test_linkages_are_one_to_one_among_the_candidates(default, count):
    links = default.linkages(count).dropna()
    assert not links.duplicated(["draw", "input"]).any() and not links.duplicated(["draw", "output"]).any()
    assert len(links.merge(files()[2], left_on=["input", "output"], right_on=list(LINK))) == len(links)
    assert is_true(links["input"], links["output"]).mean() > 0.8
    if count == 500:  # more than the fit keeps
        shares = links.groupby(["input", "output"]).size() / count
        chances = default.matches().dropna().set_index(["input", "output"])["probability"]
        assert shares.sub(chances, fill_value=0).abs().mean() < 0.03


def test_the_best_linkage_has_the_most_right_in_expectation(default):
    chances = default.matches().fillna({"input": "nobody"}).set_index(["output", "input"])["probability"]
    table = chances.unstack(fill_value=0.0)
    gains = np.hstack([table.drop(columns="nobody"), np.diag(table["nobody"])])
    best = default.linkages().fillna({"input": "nobody"}).set_index(["output", "input"]).index
    assert chances.reindex(best).sum() == pytest.approx(gains[linear_sum_assignment(gains, True)].sum(), abs=1e-4)


@pytest.mark.parametrize(
    "distort",
    [lambda odds: expit(30 * odds + 40), lambda odds: (odds > -1).astype(float)],
    ids=["sharp and high", "only 0 and 1"],
)
@short_runs
def test_overconfident_odds_do_not_flatten_the_slope(distort, device):
    inputs, outputs, pairs = files(600)
    chances = pairs["match_probability"]
    pairs["match_probability"] = distort(np.log(chances / (1 - chances)))
    data = data_of(inputs, outputs, pairs)
    assert near(fit(ps.ShuffledRegression(), data, SHORT, device).summary(), "coef[x]", 2, 0.08)
    kept = pairs[pairs["match_probability"] > 0.5].merge(inputs, left_on="id_l", right_on="id")
    assert smf.ols("y ~ x", kept.merge(outputs, left_on="id_r", right_on="id")).fit().params["x"] < 1.6


@short_runs
def test_true_pairs_that_look_false_still_count(device):
    """Three far-out inputs with ordinary outputs hold the true pairs' line down. Without them it is far steeper."""
    inputs, outputs, pairs = files()
    far = pairs[is_true(pairs["id_l"], pairs["id_r"])].nlargest(3, "match_probability")
    inputs.loc[inputs["id"].isin(far["id_l"]), "x"] = 12.0
    pairs.loc[far.index, "match_probability"] = 1.0
    true = pairs[is_true(pairs["id_l"], pairs["id_r"])].merge(inputs, left_on="id_l", right_on="id")
    expected = smf.ols("y ~ x", true.merge(outputs, left_on="id_r", right_on="id")).fit().params["x"]
    result = fit(ps.ShuffledRegression(), data_of(inputs, outputs, pairs), ps.MCMC(40, chains=2), device)
    pooled = result.pool(lambda frame: smf.ols("y ~ x", frame).fit(cov_type="HC3"), how="inner")
    assert expected < 1 and near(result.summary(), "coef[x]", expected, 0.6) and near(pooled, "x", expected, 0.6)


def test_later_analyses_take_the_links(default):
    with pytest.warns(ps.DataWarning, match="only the rows with a partner"):
        (table,) = default.linked_tables(1)
    assert is_true(table["id_input"], table["id_output"]).mean() > 0.75
    pooled = default.pool(lambda frame: smf.ols("y ~ x", frame).fit(), how="inner").loc["x"]
    own = default.summary().loc["coef[x]"]
    assert abs(pooled["mean"] - own["mean"]) < own["sd"] and 0.7 < pooled["sd"] / own["sd"] < 1.4
    assert default.effects().loc["x", "mean"] == pytest.approx(own["mean"], abs=0.02)


@short_runs
def test_a_saved_fit_gives_the_same_answers(device, tmp_path):
    result = tiny_fit("flexible", device)
    loaded = ps.load(result.save(tmp_path / "fit.nc"))
    pd.testing.assert_frame_equal(loaded.matches(), result.matches())
    pd.testing.assert_frame_equal(loaded.linkages(30), result.linkages(30))  # more than the fit keeps
    np.testing.assert_allclose(loaded.predict([[1.0]]), result.predict([[1.0]]))


def test_the_report_is_private_and_the_export_has_no_loo(default, tmp_path):
    page = default.report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert "candidate pairs from a record linker" in page and "mean if ignored" in page
    assert "It raised" not in page and "shuffled within groups" not in page and "ps.plots.matches" not in page
    assert "About" in ps.plots.match_uncertainty(default).get_title()
    assert len(ps.plots.matches(default).collections[0].get_offsets()) > 200
    with pytest.warns(ps.FitWarning, match="no LOO"):
        tree = default.to_arviz(["log_likelihood", "posterior_predictive"])
    simulated = tree["posterior_predictive"]["y"].mean(["chain", "draw"]).to_pandas()
    assert simulated.corr(tree["observed_data"]["y"].to_pandas()) > 0.5


def _outcomes(eta, random):
    time = np.exp(eta) * random.weibull(2, len(eta))
    return {
        "bernoulli": {"y": random.binomial(1, expit(2 * eta))},
        "poisson": {"y": random.poisson(np.exp(1 + eta))},
        "binomial": {"y": random.binomial(9, expit(eta)), "n": 9},
        "categorical": {"y": (np.outer(eta, [0, 2, -2]) + random.gumbel(size=(len(eta), 3))).argmax(1)},
        "weibull": {"y": time.clip(max=2), "n": (time < 2).astype(int)},
        "cox": {"y": time.clip(max=2), "n": (time < 2).astype(int)},
    }


@short_runs
@pytest.mark.parametrize(
    ("likelihood", "linking"),
    [
        ("bernoulli", "flexible"),
        ("poisson", "joint"),
        ("binomial", "flexible"),
        ("categorical", "joint"),
        ("weibull", "joint"),
        ("cox", "flexible"),
    ],
)
def test_other_likelihoods_give_what_the_true_pairs_do(likelihood, linking, device):
    inputs, outputs, pairs = files()
    random = np.random.default_rng(1)
    x = outputs["id"].str.replace("A", "P").map(inputs.set_index("id")["x"])
    columns = _outcomes(x.fillna(pd.Series(random.normal(size=len(x)))).to_numpy(), random)[likelihood]
    outputs = outputs.assign(**columns)
    target = list(columns) if len(columns) > 1 else "y"
    model = ps.ShuffledRegression(likelihood=likelihood)
    paired = ps.Data.from_tables(outputs.assign(x=x).dropna(), target=target, features="x", paired=True)
    expected = fit(model, paired, ps.EM(), device).posterior["coef"].ravel()
    result = fit(model, data_of(inputs, outputs, pairs, target=target), SHORT, device, linking=linking)
    summary = result.summary(sites="coef")
    assert (abs(summary["mean"] - expected) < 3 * summary["sd"]).all() and (summary["sd"] < abs(expected) / 3).all()
    assert "unchecked" not in [finding.code for finding in result.diagnose()]


def overdispersed(data):
    coef = pyro.sample("coef", dist.Normal(data.x.new_zeros(()), 5.0))
    own = pyro.sample("own", dist.Normal(data.x.new_zeros(len(data)), 0.3).to_event(1))
    return ps.shuffled("y", dist.Normal(1 + coef * data.x[:, 0] + own, 0.95), data)


@short_runs
@pytest.mark.parametrize("case", ["group effects", "weights", "a value for each row", "missing outputs"])
def test_other_models_and_data_find_the_slope(case, device):
    inputs, outputs, pairs = files()
    model, options, name = ps.ShuffledRegression(), {}, "coef[x]"
    if case == "group effects":
        options["formula"] = "y ~ x + (1 | clinic)"
    elif case == "weights":
        inputs["w"] = np.random.default_rng(0).uniform(1, 3, len(inputs))
        options["weights"] = "w"
    elif case == "a value for each row":
        model, name = overdispersed, "coef"
    else:
        outputs.loc[::5, "y"] = np.nan
    result = fit(model, data_of(inputs, outputs, pairs, **options), SHORT, device)
    assert near(result.summary(sites="coef"), name, 2, 0.12)
    assert "unchecked" not in [finding.code for finding in result.diagnose()]


@short_runs
def test_a_joint_fit_with_the_wrong_likelihood_is_found_out(device):
    inputs, outputs, pairs = files(600)
    data = data_of(inputs, outputs.assign(y=np.exp(outputs["y"] / 2)), pairs)
    result = fit(ps.ShuffledRegression(), data, SHORT, device, linking="joint")
    assert "misfit" in [finding.code for finding in result.diagnose()]


@short_runs
@pytest.mark.parametrize("linking", ["flexible", "joint"])
def test_an_interrupted_fit_resumes_to_the_same_draws(linking, device, tmp_path, monkeypatch):
    inputs, outputs, pairs = files(60)
    case = ps.ShuffledRegression(), data_of(inputs, outputs, pairs), TINY, device
    options = {"linking": linking, "checkpoint": tmp_path / "run"}
    whole = tiny_fit(linking, device)
    advance = Sampler.advance

    def interrupted(sampler, step):
        if step == 7:
            signal.raise_signal(signal.SIGINT)
        advance(sampler, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sampler, "advance", interrupted)
        fit(*case, **options)
    with pytest.raises(ValueError, match="data"):
        fit(case[0], data_of(inputs, outputs, pairs[1:]), *case[2:], **options)
    resumed = fit(*case, **options)
    assert "resumed" in str(resumed.plan)
    np.testing.assert_equal(resumed.posterior, whole.posterior)
    pd.testing.assert_frame_equal(resumed.matches(), whole.matches(), check_exact=True)


def test_what_would_ignore_the_pairs_is_refused(device):
    data = data_of(*files(60))
    model = ps.ShuffledRegression()

    def weighted(data):
        ps.shuffled("y", dist.Normal(data.x[:, 0], 1.0), data, log_weight=lambda outputs: 0.0 * outputs)

    def layered(data):
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        ps.shuffled("y", dist.Normal(data.x[:, 0], 1.0), data, priors={"odds_shift": dist.Normal(shift, 1.0)})

    for method in (ps.SVI(), ps.EM(), ps.SSEM()):
        with pytest.raises(ValueError, match="cannot draw links"):
            fit(model, data, method, device)
    for program, message in ((weighted, "already the prior"), (layered, "cannot rest on other sites")):
        with pytest.raises(ValueError, match=message):
            fit(program, data, None, device)
    inputs, outputs, pairs = files(60)
    with pytest.raises(ValueError, match="NCFR cannot fit"):
        fit(ps.NCFR(), data_of(inputs, outputs.assign(z=outputs["y"] ** 2), pairs, target=["y", "z"]), None, device)
    with pytest.raises(ValueError, match="update of its own"):
        fit(model, data, ps.MCMC(kernels=[ps.kernels.HMC(), ps.kernels.Swaps()]), device)
    for run in (
        model,
        ps.marginalize(model),
        pyro.infer.MCMC(ps.kernels.PyroKernel(model), 2, disable_progbar=True).run,
    ):
        with pytest.raises(ValueError, match="candidate pairs"):
            run(data)
    with pytest.raises(ValueError, match="no linker's odds"):
        fit(ps.ShuffledRegression(priors={"odds_shift": 1.0}), ps.Data.paired([[0.0], [1.0]], [0, 1]), None, device)


def test_the_command_line(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for table, name in zip(files(), ("people", "answers", "pairs"), strict=True):
        table.to_csv(f"{name}.csv", index=False)
    command = "fit people.csv answers.csv --pairs pairs.csv --target y --features x --out fit"
    command += " --draws 40 --thin 1 --chains 2"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        assert main([*command.split(), "--link", "id_r", "id_l"]) == 2
        assert "--link id_l id_r" in " ".join(capsys.readouterr().err.split())
        assert main([*command.split(), "--link", *LINK, "--by", "clinic"]) == 2
        assert main([*command.split(), "--link", *LINK, "--seed", "0"]) == 0
    assert near(pd.read_csv("fit/summary.csv", index_col=0), "coef[x]", 2, 0.1)
    sure = pd.read_csv("fit/matches.csv").dropna().query("probability > 0.9")
    assert len(sure) > 50 and is_true(sure["input"], sure["output"]).mean() > 0.9
