"""Rubin's rules, against hand-computed values and statsmodels' own pooling."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from lifelines import CoxPHFitter, WeibullAFTFitter
from lifelines.datasets import load_rossi
from scipy import stats

from pyro_shuffle.posterior.rubin import pool


def numbered(count):
    return [pd.DataFrame({"place": [place]}) for place in range(count)]


def noisy_frames(count=5):
    rng = np.random.default_rng(0)
    x = rng.normal(size=40)
    y = x + rng.normal(size=40)
    return [pd.DataFrame({"x": x, "y": y + rng.normal(size=40) / 2}) for _ in range(count)]


@pytest.mark.parametrize("complete", [10, np.inf])
def test_values_worked_by_hand(complete):
    # W = 2, B = 1 and T = 10/3, so that λ = 0.4 and Rubin's own degrees of freedom are 2 / 0.16.
    found = pool(numbered(3), lambda frame: (1.0 + frame.place[0], 1.0 + frame.place[0], complete), 0.95).iloc[0]
    df = 12.5 if complete == np.inf else 1 / (1 / 12.5 + 1 / (11 / 13 * 10 * 0.6))
    sd = (10 / 3) ** 0.5
    lower, upper = stats.t.interval(0.95, df, 2, sd)
    fmi = (2 / 3 + 2 / (df + 3)) / (2 / 3 + 1)
    assert list(found.index) == ["mean", "sd", "lower", "upper", "df", "p", "fmi"]
    np.testing.assert_allclose(found, [2, sd, lower, upper, df, 2 * stats.t.sf(2 / sd, df), fmi])


def test_means_and_errors_are_those_of_statsmodels():
    frames = noisy_frames()
    fits = [smf.ols("y ~ x", frame).fit() for frame in frames]
    mean, covariance, share = sm.MI._combine(None, [fit.params for fit in fits], [fit.cov_params() for fit in fits])
    found = pool(frames, lambda frame: smf.ols("y ~ x", frame).fit())
    assert list(found.index) == ["Intercept", "x"]
    np.testing.assert_allclose(found["mean"], mean)
    np.testing.assert_allclose(found["sd"], np.diag(covariance) ** 0.5)
    np.testing.assert_allclose(1 / found["df"], share**2 / 4 + 41 / (38 * 39 * (1 - share)))


def test_equal_tables_give_the_one_analysis():
    rossi = load_rossi()
    for fitter in (CoxPHFitter, WeibullAFTFitter):
        found = pool([rossi] * 2, lambda frame, fitter=fitter: fitter().fit(frame, "week", "arrest"))
        own = fitter().fit(rossi, "week", "arrest").summary
        assert list(found.index) == list(own.index)
        np.testing.assert_allclose(found[["mean", "sd"]], own[["coef", "se(coef)"]])
        assert found["df"].between(100, rossi.arrest.sum()).all()


def test_statsmodels_fits_of_other_shapes():
    rossi = load_rossi().assign(grade=lambda frame: frame.prio.clip(upper=2))
    multinomial = smf.mnlogit("grade ~ age", rossi).fit(disp=0)
    found = pool([rossi] * 2, lambda _: multinomial)
    assert found.loc[("age", 1), "sd"] == pytest.approx(multinomial.bse.loc["age", 1])
    hazards = smf.phreg("week ~ age + fin", rossi, status="arrest").fit()
    assert list(pool([rossi] * 2, lambda _: hazards).index) == ["age", "fin"]


def test_terms_are_matched_by_name():
    def analysis(frame):
        order = ["a", "b"] if frame.place[0] else ["b", "a"]
        covariance = pd.DataFrame([[1.0, 0.5], [0.5, 4.0]], ["a", "b"], ["a", "b"])
        return pd.Series({"a": 1.0, "b": 5.0})[order], covariance

    found = pool(numbered(2), analysis)
    assert found["mean"].to_dict() == {"a": 1, "b": 5}
    assert found["sd"].to_dict() == {"a": 1, "b": 2}


def test_a_square_cross_table_has_a_variance_for_each_cell():
    shares = pd.DataFrame([[0.1, 0.9], [0.4, 0.6]], ["f", "m"], ["no", "yes"])
    found = pool(numbered(2), lambda _: (shares, shares**2 / 100))
    assert found.loc[("m", "no"), ["mean", "sd"]].tolist() == pytest.approx([0.4, 0.04])


@pytest.mark.parametrize(
    ("count", "analysis", "message"),
    [
        (1, lambda _: (1.0, 1.0), "at least 2 tables"),
        (2, lambda frame: ({f"term{frame.place[0]}": 1.0}, [1.0]), "only one of them has 'term0', 'term1'"),
        (2, lambda _: ({"a": np.nan}, [1.0]), "gives 'a' the estimate nan"),
        (2, lambda _: ([1.0, 2.0], np.eye(3)), "2 estimates and a covariance of shape"),
        (2, lambda _: (1.0, 1.0, 0), "degrees of freedom"),
        (2, lambda _: smf.ols("y ~ x", noisy_frames()[0]), "returned OLS"),
        (2, "y ~ x", "must be a function"),
    ],
)
def test_a_bad_analysis_is_explained(count, analysis, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pool(numbered(count), analysis)
