"""The pictures show the fit's own numbers, and users' names stay readable text."""

import io
import itertools
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import pyro_shuffle as ps

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")
DOLLARS, LONG = r"from $5 to $\frac", "household income after taxes and transfers, " * 3


def axes():
    return Figure((4.6, 3.9), layout="constrained").subplots()


def texts(labels):
    return [label.get_text() for label in labels]


def artist(ax, label):
    (found,) = (child for child in ax.get_children() if child.get_label() == label)
    return found


def shuffle(y, groups, rng):
    return y[np.lexsort((rng.random(len(y)), groups))]


@pytest.fixture(scope="module")
def frame():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(48, 2)) * [100, 1] + [0, 5], columns=[DOLLARS, LONG])


@pytest.fixture(scope="module")
def linear(frame, device):
    """The first feature has the smaller coefficient and the larger effect."""
    rng, groups = np.random.default_rng(1), np.arange(48) // 4
    y = pd.Series(shuffle(frame.to_numpy() @ [0.03, -1] + 0.4 * rng.normal(size=48), groups, rng), name="$y^$")
    data = ps.Data(frame, y, [f"$_{group}_$" for group in groups])
    return ps.fit(ps.ShuffledRegression(), data, ps.MCMC(50, 30, 2, thin=1), 0, device, progress=False)


@pytest.fixture(scope="module")
def wide(device):
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(400, 200)), columns=[f"{LONG}{i}{LONG}" for i in range(200)])
    data = ps.Data.paired(x, 5 * x.iloc[:, 150] - 3 * x.iloc[:, 7] + rng.normal(size=400))
    return ps.fit(ps.ShuffledRegression(), data, ps.MCMC(10, 10, 1, thin=1), 0, device, progress=False)


@pytest.fixture(scope="module")
def switches():
    return np.random.default_rng(0).random((100, 2)) < [0.7, 0.3]


@pytest.fixture(scope="module")
def factors(switches, device):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(100, 2))
    y = (x + rng.normal(size=(100, 2))) * switches @ np.kron(np.eye(2), np.ones(10)) + 0.05 * rng.normal(size=(100, 20))
    data = ps.Data.paired(x, pd.DataFrame(y).add_prefix(DOLLARS))
    return ps.fit(ps.NCFR(ps.IBP(max_factors=5)), data, ps.MCMC(10, 40, 2, thin=1), 0, device, progress=False)


def test_importing_the_package_imports_no_drawing_library():
    code = (
        "import sys, pyro_shuffle; pyro_shuffle.plots.curve; sys.exit(bool({'matplotlib', 'jinja2'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_curve_is_the_prediction_along_the_strongest_feature(linear, frame):
    ax = ps.plots.curve(linear, prob=0.8, ax=axes())
    grid, mean = artist(ax, "fit").get_data()
    x = pd.DataFrame({DOLLARS: grid, LONG: frame[LONG].mean()})
    assert (grid[0], grid[-1]) == (frame[DOLLARS].min(), frame[DOLLARS].max())
    np.testing.assert_allclose(mean, linear.predict(x))
    for label, noise, tolerance in (("mean, 80%", False, 1e-9), ("new output, 80%", True, 0.1)):
        corners = artist(ax, label).get_paths()[0].vertices
        drawn = pd.Series(corners[:, 1]).groupby(corners[:, 0]).agg(["min", "max"]).to_numpy().T
        np.testing.assert_allclose(drawn, linear.predict_interval(x, 0.8, noise), atol=tolerance)
    assert ax.get_xlabel().startswith(DOLLARS)


@pytest.mark.parametrize("feature", [LONG, 1], ids=["name", "position"])
def test_a_feature_can_be_chosen(linear, frame, feature):
    assert artist(ps.plots.curve(linear, feature, ax=axes()), "fit").get_xdata()[0] == frame[LONG].min()


@pytest.mark.parametrize("standardise", [True, False])
def test_coefficient_intervals_are_those_of_the_summary(linear, frame, standardise):
    ax = ps.plots.coefficients(linear, standardise=standardise, ax=axes())
    expected = linear.summary(sites="coef")[["lower", "upper"]].to_numpy()
    unit = frame.std(ddof=0).to_numpy()[:, None] if standardise else 1
    np.testing.assert_allclose(np.array(artist(ax, "90%").get_segments())[..., 0], expected * unit)
    assert texts(ax.get_yticklabels())[0] == DOLLARS


def test_of_many_coefficients_the_largest_are_shown_under_distinct_names(wide):
    ax = ps.plots.coefficients(wide, ax=axes())
    names = texts(ax.get_yticklabels())
    assert names[0].endswith("#150") and names[1].endswith("#7") and len(set(names)) == 15
    assert "15 largest of 200" in ax.get_ylabel()


def test_a_network_is_drawn_along_the_feature_that_matters_and_has_no_coefficients(device):
    x = np.random.default_rng(0).normal(size=(100, 3))
    data = ps.Data.paired(x, 3 * np.abs(x[:, 2]))
    result = ps.fit(ps.ShuffledRegression("mlp"), data, ps.SSEM(epochs=60, starts=1), 0, device, progress=False)
    assert ps.plots.curve(result, ax=axes()).get_xlabel().startswith("x[2]")
    np.testing.assert_array_equal(
        ps.plots.training(result, ax=axes()).lines[0].get_ydata(), result.history["objective"]
    )
    with pytest.raises(ValueError, match="no coefficients"):
        ps.plots.coefficients(result)


def drawn_matches(ax):
    return pd.DataFrame(ax.images[0].get_array(), texts(ax.get_yticklabels()), texts(ax.get_xticklabels()))


def test_match_probabilities_are_those_of_the_table(linear):
    drawn = drawn_matches(ps.plots.matches(linear, "$_3_$", ax=axes()))
    expected = linear.matches().query("group == '$_3_$'")
    for row in expected.itertuples():
        assert drawn.loc[str(row.output), str(row.input)] == pytest.approx(row.probability)
    assert drawn.to_numpy().sum() == pytest.approx(4)


def test_match_uncertainty_adds_up_to_the_cost_of_the_shuffle(linear):
    ax, cost = ps.plots.match_uncertainty(linear, ax=axes()), linear.shuffle_cost()
    wrong = [bar.get_width() for bar in ax.patches]
    assert wrong == sorted(wrong, reverse=True)
    assert 48 - 4 * sum(wrong) == pytest.approx(cost.reidentified)
    assert 48 - 4 * artist(ax, "a guess").get_offsets()[:, 0].sum() == pytest.approx(cost.by_chance)


def test_ragged_and_large_groups(device):
    rng = np.random.default_rng(0)
    xs = [rng.normal(size=(size, 1)) for size in (2, 4, 70, 3)]
    ys = [2 * x[:, 0] + 0.3 * rng.normal(size=len(x)) for x in xs]
    ys[0], ys[1] = np.append(ys[0], [5.0, 6.0]), ys[1][:2]
    data = ps.Data.from_sets(xs, ys)
    result = ps.fit(ps.ShuffledRegression(), data, ps.MCMC(20, 20, 1, thin=1), 0, device, progress=False)
    spare, lacking = (drawn_matches(ps.plots.matches(result, group, ax=axes())) for group in (0, 1))
    assert spare.columns[-1] == "no partner" and spare["no partner"].sum() == pytest.approx(2)
    assert lacking.shape == (2, 4)
    pooled = ps.plots.matches(result, 2, ax=axes()).images[0].get_array()
    assert pooled.shape == (50, 50)
    np.testing.assert_allclose(pooled.sum(1), 1)
    assert len(ps.plots.match_uncertainty(result, ax=axes()).patches) == 4


def test_each_chain_has_its_line(linear):
    drawn = [line.get_ydata() for line in ps.plots.training(linear, ax=axes()).lines]
    np.testing.assert_array_equal(np.concatenate(drawn), linear.history["log_likelihood"])


def test_predictive_checks_show_the_data_and_the_scores(linear):
    y = linear.fit.target.rows.y.cpu().numpy()
    counts, edges, _ = artist(ps.plots.predictive(linear, ax=axes()), "observed").get_data()
    assert counts.sum() == 48 and np.array_equal(counts, np.histogram(y, edges)[0])
    means = artist(ps.plots.predictive(linear, "means", ax=axes()), "observed").get_offsets()[:, 1]
    np.testing.assert_allclose(means, y.reshape(12, 4).mean(1))
    scores = artist(ps.plots.predictive(linear, "statistics", ax=axes()), "passes").get_offsets()[:, 0]
    np.testing.assert_allclose(scores, linear.diagnosis.checks["score"])


def test_a_failed_check_is_marked(device):
    rng = np.random.default_rng(0)
    data = ps.Data.paired(rng.normal(size=(200, 1)), rng.lognormal(size=200))
    result = ps.fit(ps.ShuffledRegression(), data, ps.EM(), 0, device, progress=False)
    ax = ps.plots.predictive(result, "statistics", ax=axes())
    assert "skewness" in [texts(ax.get_yticklabels())[int(row)] for row in artist(ax, "fails").get_offsets()[:, 1]]


def test_the_number_of_factors_has_a_trace_and_a_histogram(factors):
    ax, counts = ps.plots.num_factors(factors, ax=axes()), factors.posterior["num_factors"]
    np.testing.assert_array_equal(artist(ax, "chain 1").get_ydata().round(), counts[1])
    widths, tally = np.array([bar.get_width() for bar in ax.patches]), np.unique(counts, return_counts=True)[1]
    np.testing.assert_allclose(widths / widths.sum(), tally / counts.size)


def test_loadings_are_standardised_and_named(factors):
    ax, data = ps.plots.loadings(factors, ax=axes()), factors.fit.target.rows
    rows = [int(name.removeprefix(DOLLARS)) for name in texts(ax.get_yticklabels())]
    expected = factors.loadings().response / data.y.cpu().numpy().std(0)[:, None]
    np.testing.assert_allclose(ax.images[0].get_array(), expected[rows])
    assert "15 most loaded of 20" in ax.get_ylabel()
    slopes = ps.plots.loadings(factors, "input", ax=axes()).images[0].get_array()
    np.testing.assert_allclose(slopes.T, factors.loadings().input * data.x.cpu().numpy().std(0))


def test_a_factors_picture_has_its_intervals_and_the_bars_its_variance(factors):
    found = factors.factors(0.5)
    ax = ps.plots.factor(factors, 1, "input", prob=0.5, ax=axes())
    ends = np.array(artist(ax, "interval").get_segments())[..., 0]
    expected = found.isel(factor=1).sortby("effect", ascending=False)
    np.testing.assert_allclose(ends.T, [expected["effect_lower"], expected["effect_upper"]])
    means = artist(ps.plots.factor(factors, top=20, ax=axes()), "mean").get_xdata()
    np.testing.assert_allclose(means[::-1], np.sort(found["standardised_loading"][0]))
    bars = sorted(ps.plots.factor_variance(factors, ax=axes()).patches, key=lambda bar: bar.get_y())
    np.testing.assert_allclose([bar.get_width() for bar in bars], 100 * found["variance_explained"])


def test_the_mask_recovers_the_switches_in_the_order_of_the_loadings(factors, switches):
    mask = ps.plots.factor_mask(factors, ax=axes()).images[0].get_array()
    blocks = np.abs(factors.loadings().response).argmax(0)[:2] // 10
    np.testing.assert_allclose(mask.mean(0)[:2], switches.mean(0)[blocks], atol=0.08)


@pytest.mark.parametrize(
    ("fit", "plot"),
    [("linear", name) for name in ("curve", "coefficients", "matches", "match_uncertainty", "predictive", "training")]
    + [("wide", "curve"), ("wide", "coefficients")]
    + [("factors", name) for name in ("coefficients", "loadings", "factor_mask", "num_factors")]
    + [("factors", name) for name in ("factor", "factor_scores", "factor_variance")],
)
def test_awkward_names_leave_a_readable_layout(request, fit, plot):
    result, before, ax = request.getfixturevalue(fit), matplotlib.rcParams.copy(), axes()
    assert getattr(ps.plots, plot)(result, ax=ax) is ax
    ax.figure.savefig(io.BytesIO())  # mathtext would refuse these names
    page, box = ax.figure.bbox.padded(1), ax.get_tightbbox()
    assert page.contains(*box.min) and page.contains(*box.max)
    assert ax.get_position().width > 0.35 and ax.get_position().height > 0.45
    for labels in (ax.get_xticklabels(), ax.get_yticklabels()):
        boxes = [label.get_window_extent() for label in labels]
        assert not any(one.overlaps(other) for one, other in itertools.pairwise(boxes))
    assert matplotlib.rcParams.copy() == before


def test_without_axes_a_pyplot_figure_is_made(linear):
    ax = ps.plots.training(linear)
    assert pyplot.gcf() is ax.figure
    pyplot.close(ax.figure)


@pytest.mark.parametrize(
    ("fit", "plot", "options", "message"),
    [
        ("wide", "matches", {}, "are paired"),
        ("wide", "match_uncertainty", {}, "are paired"),
        ("linear", "loadings", {}, "Only ps.NCFR"),
        ("linear", "factor_mask", {}, "Only ps.NCFR"),
        ("linear", "num_factors", {}, "no site `num_factors`"),
        ("linear", "curve", {"feature": "age"}, "feature is 'age'"),
        ("linear", "curve", {"output": 1}, "output is 1"),
        ("linear", "curve", {"prob": 90}, "prob is 90"),
        ("linear", "coefficients", {"sites": "w"}, "sites is 'w'"),
        ("linear", "coefficients", {"top": 0}, "top"),
        ("linear", "matches", {"group": "north"}, "group is 'north'"),
        ("linear", "predictive", {"kind": "qq"}, "kind is 'qq'"),
        ("linear", "training", {"column": "validation"}, "column is 'validation'"),
        ("factors", "factor", {"number": 9}, "number is 9"),
        ("factors", "factor_scores", {"second": -1}, "second is -1"),
        ("linear", "factor_variance", {}, "Only ps.NCFR"),
        ("factors", "loadings", {"side": "left"}, "side is 'left'"),
    ],
)
def test_a_plot_that_does_not_apply_says_why_and_opens_no_figure(request, fit, plot, options, message):
    before = pyplot.get_fignums()
    with pytest.raises(ValueError, match=message):
        getattr(ps.plots, plot)(request.getfixturevalue(fit), **options)
    assert pyplot.get_fignums() == before
