"""The report stands alone, keeps users' text as text, and is written for every model and method."""

import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from matplotlib import pyplot

import pyro_shuffle as ps
from pyro_shuffle.presentation.pictures import gallery

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")
MARKUP, FOREIGN = "<script>a&b</script>", "収入\x07 $é$"
ALWAYS = {"predictive", "training"}
FACTORS = {"loadings", "factor", "factor_variance"}
CURVES = {"curve", "effect"}
MATCHES = {"matches", "match_uncertainty"}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.pieces = source, [], []
        self.feed(source)
        self.text = "".join(self.pieces)
        self.plots = set(re.findall(r"ps\.plots\.(\w+)\(result", self.text))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.pieces.append(data)

    def after(self, piece, count):
        start = self.pieces.index(piece) + 1
        return self.pieces[start : start + count]


def written(result, folder):
    return Page(result.report(folder / "report.html", rows=True).read_text(encoding="utf-8"))


def rows(size=4, features=2, outputs=(), count=48):
    rng, groups = np.random.default_rng(0), np.arange(count) // size
    x = rng.normal(size=(count, features))
    y = np.multiply.outer(x[:, 0] + 0.3 * rng.normal(size=count), np.ones(outputs))
    y = y + 0.2 * rng.normal(size=y.shape)
    return x, y[np.lexsort((rng.random(count), groups))], groups


@pytest.fixture(scope="module")
def result(device):
    x, y, groups = rows()
    x, y = pd.DataFrame(x, columns=[MARKUP, FOREIGN]), pd.Series(y, name="<b>y</b>")
    data = ps.Data(x, y, [f'"><i>{group}' for group in groups])
    return ps.fit(ps.ShuffledRegression(), data, ps.MCMC(20, 20, 2, thin=1), 0, device, progress=False)


@pytest.fixture(scope="module")
def page(result, tmp_path_factory):
    return written(result, tmp_path_factory.mktemp("report"))


@pytest.fixture
def undrawn(monkeypatch):
    """The pictures are made but not rendered, which is most of a report's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *arguments, **options: None)


def test_findings_come_first_and_the_rest_follows_in_order(result, page):
    sections = [attributes["id"] for tag, attributes in page.tags if tag == "h2"]
    assert sections == ["findings", "estimates", "effects", "ignoring", "cost", "pictures", "priors", "plan", "linking"]
    assert result.diagnose()
    for finding in result.diagnose():
        assert page.text.index(finding.message) < page.text.index("Estimates")
    for line in f"{ps.ShuffledRegression()}\n{result.plan}".splitlines():
        assert line in page.pieces


def test_the_numbers_are_those_of_the_result(result, page):
    name, cost = f"coef[{MARKUP}]", result.shuffle_cost()
    assert list(map(float, page.after(name, 6))) == pytest.approx(list(result.summary().loc[name]), rel=0.01, abs=0.5)
    assert list(map(float, page.after(name, 4))) == pytest.approx(list(result.summary().loc[name])[:4], rel=0.01)
    assert f"About {cost.reidentified:.0f} of 48 rows" in page.text
    assert f"{cost.spread['paired_sd'][name]:.3g}" in page.pieces


def test_the_page_needs_nothing_else(page):
    links = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    assert len(links) == 10 and all(link.startswith("data:image/svg+xml;base64,") for link in links)
    assert "url(" not in page.source and "@import" not in page.source
    assert page.plots == ALWAYS | MATCHES | CURVES | {"coefficients"}


def test_users_text_stays_text_in_the_page_and_its_pictures(page):
    assert not {"script", "b", "i"} & {tag for tag, _ in page.tags}
    assert f"coef[{FOREIGN}]" in page.pieces
    sources = [attributes["src"].split(",")[1] for tag, attributes in page.tags if tag == "img"]
    words = {text for source in sources for text in ElementTree.fromstring(base64.b64decode(source)).itertext()}
    assert {MARKUP, "収入 $é$", "<b>y</b>"} <= words


def test_a_report_is_repeatable_and_leaves_global_state_alone(result, page, tmp_path):
    with matplotlib.rc_context({"font.size": 30, "axes.facecolor": "black"}):
        before = matplotlib.rcParams.copy(), pyplot.get_fignums(), torch.get_rng_state().tolist()
        again = written(result, tmp_path)
        assert before == (matplotlib.rcParams.copy(), pyplot.get_fignums(), torch.get_rng_state().tolist())
    assert again.source == page.source


def test_a_missing_folder_is_named(result, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        result.report(str(tmp_path / "absent" / "report.html"))


def test_a_notebook_shows_findings_and_estimates_without_running_the_model(result, monkeypatch):
    monkeypatch.setattr(type(result.fit.target.program), "__call__", None)
    shown = Page(result._repr_html_())
    assert all(finding.message in shown.text for finding in result.diagnose())
    assert float(*shown.after(f"coef[{MARKUP}]", 1)) == pytest.approx(result.posterior["coef"][..., 0].mean(), rel=1e-3)
    assert not {"script", "style", "img"} & {tag for tag, _ in shown.tags}


def counts(data):
    w = pyro.sample("w", dist.Laplace(0.0, 2.0).expand([2]).to_event(1))
    shift = pyro.param("shift", torch.zeros(()))
    ps.shuffled("visits", dist.Poisson(data.extras["years"] * (data.x @ w + shift).exp()), data)


def test_a_users_function_has_its_priors_read_from_the_trace(undrawn, device, tmp_path):
    x, y, groups = rows()
    data = ps.Data(x, np.exp(y).round(), groups, {"years": np.linspace(1, 2, 48)})
    page = written(ps.fit(counts, data, ps.EM(), 0, device, progress=False), tmp_path)
    assert "w (2,) ~ Laplace(loc: [0, 0], scale: [2, 2])" in page.text
    assert "visits ~ Poisson" in page.text and "shift is a parameter, with no prior" in page.text
    assert page.plots == ALWAYS | MATCHES | CURVES | {"coefficients"} and "could not be drawn" not in page.text


def images():
    x, y, groups = rows(features=4)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 1), torch.nn.Flatten(0))
    return ps.ShuffledRegression(module), ps.Data(x.reshape(-1, 2, 2), y, groups), ps.SSEM(epochs=3, starts=1)


def network():
    method = ps.SSEM(epochs=3, starts=1, validation=ps.Data(*rows()))
    return ps.ShuffledRegression("mlp"), ps.Data(*rows()), method


def missing():
    x, y, groups = rows(outputs=3)
    y[::5, 1], y[:4] = np.nan, np.nan
    return ps.ShuffledRegression(), ps.Data(x, y, groups), ps.EM()


def dense():
    return ps.NCFR(1), ps.Data(*rows(1, outputs=3)), ps.EM()


def sparse():
    return ps.NCFR(ps.IBP(max_factors=3)), ps.Data(*rows(1, outputs=4)), ps.SVI(steps=10, draws=20)


@pytest.mark.parametrize(
    ("case", "plots", "phrase"),
    [
        (images, MATCHES, "weights are not identified"),
        (network, MATCHES | CURVES, "'validation'"),
        (missing, MATCHES | CURVES | {"coefficients"}, "A point estimate has no spread"),
        (dense, CURVES | FACTORS | {"coefficients"}, "these data are paired"),
        (sparse, CURVES | FACTORS | {"coefficients", "factor_mask", "num_factors"}, "IndianBuffet"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_kind_of_fit_gets_the_pictures_that_apply(undrawn, device, tmp_path, case, plots, phrase):
    page = written(ps.fit(*case(), 0, device, progress=False), tmp_path)
    assert "could not be drawn" not in page.text
    assert page.plots - {"factor_scores"} == ALWAYS | plots and phrase in page.text


@pytest.mark.parametrize(
    ("likelihood", "left", "title", "ratios"),
    [
        ("bernoulli", "sick", "sick", "Odds ratios"),
        ("ordinal", "grade", "grade", "Odds ratios"),
        ("categorical", "grade", "grade", "Odds ratios"),
        ("binomial", "grade | trials(tries)", "grade out of tries", "Odds ratios"),
        ("hurdle_gamma", "grade", "grade", "Ratios of means"),
        ("cox", "Surv(time, sick)", "time, censored where sick is 0", "Hazard ratios"),
        ("weibull", "Surv(time, sick == 1)", "time, censored unless sick == 1", "Hazard ratios"),
        ("normal", "log(time)", "log(time)", "Ratios of geometric means"),
    ],
)
def test_a_linked_table_has_a_whole_report_in_each_family(undrawn, device, tmp_path, likelihood, left, title, ratios):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=90), "tries": rng.integers(2, 6, 90), "time": rng.exponential(size=90)})
    table["grade"] = np.digitize(2 * table["x"] + rng.logistic(size=90), [-1, 1])
    data = ps.Data.from_linked(table.assign(sick=1 * (table["grade"] > 0)), formula=f"{left} ~ x")
    result = ps.fit(ps.ShuffledRegression(likelihood=likelihood), data, ps.EM(), 0, device, progress=False)
    page = Page(result.report(tmp_path / "report.html").read_text("utf-8"))
    assert f"A model of {title}" in page.pieces and ratios in page.pieces and "Average effects" in page.pieces
    assert "One linked table" in page.text and "shuffled" not in page.text and "could not be" not in page.text
    assert {"effect", "coefficients", "predictive"} <= page.plots
    assert ("'calibration'" in page.text) == (likelihood not in ("normal", "hurdle_gamma"))


def test_a_guides_draws_get_no_rhat_or_ess(device):
    result = ps.fit(ps.ShuffledRegression(), ps.Data(*rows()), ps.SVI(steps=10, draws=20), 0, device, progress=False)
    mean, *_, ess, rhat = Page(result._repr_html_()).after("sigma", 6)
    assert float(mean) == pytest.approx(result.summary()["mean"]["sigma"], rel=1e-3)
    assert ess == rhat == "–"


def test_a_picture_that_fails_is_explained_and_the_rest_is_written(result, tmp_path, monkeypatch):
    def curve(result, ax):
        raise IndexError("no such <row>")

    monkeypatch.setattr(gallery, "_PLOTS", [(curve, {}, "")])
    assert "could not be drawn. IndexError: no such <row>" in written(result, tmp_path).text


def test_many_coefficients_give_a_short_table_of_the_largest(undrawn, device, tmp_path):
    x, y, _ = rows(1, features=200, count=400)
    x[:, 0] *= 1e6  # its coefficient is now the smallest, and its effect still the largest
    data = ps.Data.paired(x[:, ::-1].copy(), y)
    result = ps.fit(ps.ShuffledRegression(), data, ps.MCMC(10, 10, 1, thin=1), 0, device, progress=False)
    page = written(result, tmp_path)
    names = [piece for piece in page.pieces if piece.startswith("coef[")]
    assert len(names) == 20 and names[0] == "coef[199]"
    assert "20 largest in standard units of its 200 entries" in page.text
    assert result._repr_html_().count("<tr>") == 13


@pytest.mark.parametrize("gates", ["constant", "input"])
def test_a_factor_models_misfit_suggests_gates_only_if_it_has_none(device, gates):
    x, y, _ = rows(1, outputs=3, count=200)
    model, data = ps.NCFR(ps.IBP(max_factors=3), gates=gates), ps.Data.paired(x, y.clip(min=0))
    result = ps.fit(model, data, ps.MCMC(10, 10, 1, thin=1), 0, device, progress=False)
    (message,) = (finding.message for finding in result.diagnose() if "often tied" in finding.message)
    assert message in Page(result._repr_html_()).text and ("gates='input'" in message) == (gates == "constant")


def test_the_fit_that_ignores_the_shuffle_stands_beside_the_estimate(result, page):
    x, y, groups = rows()
    means = pd.DataFrame(x).groupby(groups).transform("mean")
    slope = np.linalg.lstsq(means.assign(one=1.0), y)[0][0]
    section = page.pieces[page.pieces.index("If the shuffle is ignored") :]
    start = section.index(f"coef[{MARKUP}]") + 1
    mean, _, ignored, sd = map(float, section[start : start + 4])
    assert mean == pytest.approx(result.summary()["mean"].iloc[0], rel=1e-3)
    assert ignored == pytest.approx(slope, abs=0.25 * sd)
    assert "ps.plots.predictive(result.linking" in page.text


def test_the_sensitivity_to_the_groups_stands_beside_the_estimate(device, tmp_path, undrawn):
    x, y, groups = rows(features=1, count=120)
    result = ps.fit(ps.ShuffledRegression(), ps.Data(x + groups[:, None] / 10, y, groups), None, 0, device, False)
    page = written(result, tmp_path)
    section = page.pieces[page.pieces.index("If the groups differ in other ways") :]
    start = section.index("coef[0]") + 1
    shown = list(map(float, section[start : start + 5]))
    np.testing.assert_allclose(shown, result.diagnosis.between_groups.loc["coef[0]"], rtol=0.01)
