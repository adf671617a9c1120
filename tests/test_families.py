"""The families for trials, categories, shares, zeros and censored times."""

from functools import cache

import family_data
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import statsmodels.api as sm
import torch
from family_data import CASES, COEF, SURVIVAL, build, log_category, log_density, model, tables
from quadrature import REAL, Exact, Mismatch, sample
from reference import array, fit, seeded
from scipy import integrate, stats

import pyro_shuffle as ps
from pyro_shuffle.distributions import lifetimes
from pyro_shuffle.distributions.rising import Rising
from pyro_shuffle.infer.mode.background import with_background
from pyro_shuffle.program.density import Density
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.validation import checked_target

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.DataWarning")
short_chains = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning")
PAIRED_ROWS = 500


@cache
def paired_fit(case, device):
    """It raises if there is a finding."""
    inputs, answers = tables(case, PAIRED_ROWS)
    return inputs, answers, fit(model(case), build(case, inputs, answers, "paired"), ps.MCMC(400, 150), device)


def by_the_standard_package(case, inputs, answers):
    """The estimates and standard errors of the coefficients, and the means of the first rows."""
    from lifelines import CoxPHFitter, WeibullAFTFitter
    from statsmodels.miscmodels.ordinal_model import OrderedModel
    from statsmodels.othermod.betareg import BetaModel

    x = inputs[["a", "b"]].to_numpy()
    design = sm.add_constant(x)
    y = answers.iloc[:, 0].to_numpy()
    if case in SURVIVAL:
        frame = inputs[["a", "b"]].join(answers)
        fitted = (CoxPHFitter if case == "cox" else WeibullAFTFitter)().fit(frame, "time", "event")
        times = np.linspace(0, y.max(), 4001) if case == "weibull" else np.arange(y.max() + 1)
        curves = fitted.predict_survival_function(frame[:5], times.clip(min=1e-9)).to_numpy()
        if case == "cox":
            curves[0] = 1
            return fitted.params_, fitted.standard_errors_, np.column_stack([curves[:-1].sum(0), 1 - curves[-1]])
        # A log hazard ratio is minus the shape times the log time ratio.
        names = [("lambda_", "a"), ("lambda_", "b"), ("rho_", "Intercept")]
        shape = np.exp(fitted.params_[names[2]])
        coef = -shape * fitted.params_[names[:2]].to_numpy()
        jacobian = np.column_stack([-shape * np.eye(2), coef])
        variances = (jacobian @ fitted.variance_matrix_.loc[names, names].to_numpy() @ jacobian.T).diagonal()
        return coef, np.sqrt(variances), np.column_stack([integrate.trapezoid(curves, times, axis=0), 1 - curves[-1]])
    if case == "ordinal":
        fitted = OrderedModel(y, x, distr="logit").fit(method="bfgs", disp=0)
        return fitted.params[:2], fitted.bse[:2], fitted.predict(x[:5]) @ family_data.GRADES
    if case == "categorical":
        fitted = sm.MNLogit(y, design).fit(disp=0)
        return fitted.params[1:].ravel(), fitted.bse[1:].ravel(), fitted.predict(design[:5])
    if case == "zero_inflated_poisson":
        fitted = sm.ZeroInflatedPoisson(y, design).fit(maxiter=200, disp=0)
        return fitted.params[2:], fitted.bse[2:], fitted.predict()[:5]
    if case == "beta":
        fitted = BetaModel(y, design).fit(disp=0)
        return fitted.params[1:3], fitted.bse[1:3], fitted.predict()[:5]
    if case == "hurdle_gamma":
        fitted = sm.GLM(y[y > 0], design[y > 0], sm.families.Gamma(sm.families.links.Log())).fit()
        return fitted.params[1:], fitted.bse[1:], (y > 0).mean() * fitted.predict(design[:5])
    trials = np.full(len(y), 6) if case == "equal_trials" else inputs["n"].to_numpy()
    fitted = sm.GLM(np.column_stack([y, trials - y]), design, sm.families.Binomial()).fit()
    chances = fitted.predict(design[:5])
    means = np.column_stack([chances, np.ones(5)]) if case == "successes_and_trials" else chances * trials[:5]
    return fitted.params[1:], fitted.bse[1:], means


@pytest.mark.parametrize("case", CASES)
def test_a_paired_fit_agrees_with_statsmodels_or_lifelines(case, device):
    inputs, answers, result = paired_fit(case, device)
    coef, errors, means = by_the_standard_package(case, inputs, answers)
    summary = result.summary(sites="coef")
    noise = 4 / np.sqrt(summary["ess"])
    # A mean differs from a mode by about sd / sqrt(N) for each parameter, and Cox's baseline is smooth.
    np.testing.assert_array_less(abs(summary["mean"] - np.asarray(coef)), (noise + 0.2) * summary["sd"])
    np.testing.assert_array_less(abs(np.log(summary["sd"] / np.asarray(errors))), noise + 0.03)
    spread = result.predict_draws(inputs[:5], 200, noise=False).std(0)
    np.testing.assert_array_less(abs(result.predict(inputs[:5]) - means), 0.6 * spread + 1e-9)
    assert "checked against the eager model" in str(result.plan)


@pytest.mark.parametrize("case", CASES)
def test_draws_and_intervals_agree_with_the_predictions(case, device):
    inputs, answers, result = paired_fit(case, device)
    draws = result.predict_draws(inputs[:5], 2000)
    if case == "categorical":
        draws = draws[..., None] == np.arange(3)
    errors = (draws.std(0) + 0.01) / np.sqrt(len(draws))
    np.testing.assert_array_less(abs(draws.mean(0) - result.predict(inputs[:5])), 4.5 * errors)
    lower, upper = result.predict_interval(inputs[:5], noise=False)
    mean = result.predict(inputs[:5])
    assert ((lower <= mean + 1e-4) & (mean <= upper + 1e-4)).all()  # the mean of a risk near 1 may lie just outside
    if case == "categorical":
        with pytest.raises(ValueError, match="no order"):
            result.predict_interval(inputs[:5])
    elif case != "successes_and_trials":
        lower, upper = (end.reshape(200, -1)[:, 0] for end in result.predict_interval(inputs[:200]))
        y = answers.iloc[:200, 0]
        assert ((y <= upper) & ((lower <= y) | (answers.get("event", y * 0 + 1)[:200] == 0))).mean() > 0.82


@pytest.mark.parametrize("case", CASES)
def test_a_fit_scores_outputs_and_survives_saving(case, device, tmp_path):
    inputs, answers, result = paired_fit(case, device)
    y = answers if answers.shape[1] > 1 else answers["y"]
    scores = result.predict_log_density(inputs, y)
    eta = inputs[["a", "b"]].to_numpy() @ COEF
    if case == "categorical":
        true = [log_category(value, at, -at) for value, at in zip(y, eta, strict=True)]
    else:  # Cox's density is close to that of the Weibull times that were rounded
        values = (y.to_numpy() - [0.5, 0]) / [50, 1] if case == "cox" else y.to_numpy()
        rows = zip(values, eta, inputs["n"], strict=True)
        true = np.array([log_density(case.replace("cox", "weibull"), *row) for row in rows])
        true = true - (np.log(50) * values[:, 1] if case == "cox" else 0)
    assert abs(np.mean(scores - true)) < 0.025  # a fit gains about half its number of parameters, over N

    result.save(tmp_path / "fit.nc")
    loaded = ps.load(tmp_path / "fit.nc", device=device)
    pd.testing.assert_frame_equal(loaded.summary(), result.summary())
    np.testing.assert_allclose(loaded.predict_log_density(inputs[:9], y[:9]), scores[:9], rtol=1e-5)
    exported = loaded.to_arviz()
    assert exported.posterior_predictive["y"].shape[2:] == y.shape
    assert np.isfinite(exported.log_likelihood["y"]).all()


def enumerated(case):
    """A model in which only `coef` is free, six shuffled rows, and their exact posterior."""
    x = np.array([-1.2, 0.1, 0.9, -0.6, 0.4, 1.5])
    trials = np.array([3, 8, 5, 9, 2, 6])
    groups = np.arange(6) // 3
    times = [[0.4, 1], [1.1, 0], [0.9, 1], [0.4, 1], [0.2, 1], [1.7, 1]]
    y, priors = {
        "binomial": ([4, 1, 3, 5, 2, 0], {}),  # some pairs are impossible
        "successes_and_trials": ([[4, 5], [1, 3], [3, 8], [5, 6], [2, 9], [0, 2]], {}),
        "equal_trials": ([4, 1, 3, 5, 2, 2], {}),
        "ordinal": ([3, 1, 5, 5, 2, 2], {"cutpoints": family_data.CUTPOINTS.tolist()}),
        "categorical": ([0, 1, 2, 1, 1, 0], {}),
        "beta": ([0.6, 0.3, 0.7, 0.8, 0.5, 0.4], {"concentration": family_data.CONCENTRATION}),
        "zero_inflated_poisson": ([4, 0, 2, 6, 0, 3], {"intercept": 1, "zero_share": family_data.ZERO_SHARE}),
        "hurdle_gamma": ([1.4, 0, 0.7, 2.1, 0.9, 1.1], {"concentration": 6, "zero_share": family_data.ZERO_SHARE}),
        "weibull": (times, {"shape": family_data.SHAPE}),
        "cox": (times, {"baseline": 0}),
    }[case]
    y = np.array(y, float)
    priors = ({} if case in ("ordinal", "cox") else {"intercept": 0}) | priors | {"coef": dist.Normal(0.5, 0.4)}
    hazards = family_data.pooled_hazards(*y.T) if case == "cox" else None
    centred = x - x.mean() * (case == "cox")

    def program(**coef):
        prior = sum(stats.norm.logpdf(value, 0.5, 0.4) for value in coef.values())
        if case == "categorical":
            return prior, lambda i, j: log_category(y[j], coef["coef_0"] * x[i], coef["coef_1"] * x[i])
        return prior, lambda i, j: log_density(case, y[j], coef["coef_0"] * centred[i], trials[i], hazards)

    sites = dict.fromkeys(["coef_0", "coef_1"][: 1 + (case == "categorical")], REAL)
    return model(case, priors=priors), ps.Data(x, y, groups, {"n": trials}), Exact(program, groups, 61, **sites)


@pytest.mark.parametrize("case", CASES)
def test_a_joint_fit_agrees_with_enumeration(case, device, unchecked):
    program, data, exact = enumerated(case)
    exact.check(sample(program, data, device, chains=24, draws=60, warmup=40), precision=0.04)


def test_enumeration_notices_a_planted_bug(device, monkeypatch):
    """A censored time is scored as an event."""
    right = lifetimes.Weibull.log_prob
    monkeypatch.setattr(lifetimes.Weibull, "log_prob", lambda fn, y: right(fn, y.maximum(y.new_tensor([0, 1]))))
    program, data, exact = enumerated("weibull")
    with pytest.raises(Mismatch):
        exact.check(sample(program, data, device, chains=24, draws=60, warmup=40), precision=0.04)


def log_posteriors(case, inputs, answers, layout, device):
    """At some points of the sampler's own coordinates, less that at the first."""
    rows = build(case, inputs, answers, layout).rows.to(device)
    with isolated(rows, 0):
        target = with_background(checked_target(model(case), rows))
        density = Density(target)
        points = torch.as_tensor(np.random.default_rng(0).normal(0, 0.3, (4, sum(target.sizes)))).to(rows.x)
        values = np.array([float(density.joint(point, rows.groups.any_matching)[0]) for point in points])
    return values[1:] - values[0]


@pytest.mark.parametrize("case", CASES)
def test_units_do_not_matter(case, device):
    inputs, answers = tables(case, 80)
    moved = inputs.assign(a=1000 * inputs["a"] + 5000, b=inputs["b"] / 50 - 1)
    other = answers.copy()
    if case in (*SURVIVAL, "hurdle_gamma", "ordinal", "categorical"):
        first = answers.columns[0]
        other[first] = np.sqrt(answers[first]) if case == "cox" else 365.25 * answers[first]
    expected = log_posteriors(case, inputs, answers, "wrong links", device)
    assert abs(expected).max() > 1
    np.testing.assert_allclose(log_posteriors(case, moved, other, "wrong links", device), expected, atol=0.05)


def assert_near_the_truth(case, result):
    summary = result.summary(sites="coef")
    truth = np.outer(COEF, [1, -1]).ravel() if case == "categorical" else COEF
    np.testing.assert_array_less(abs(summary["mean"] - truth), 4 * summary["sd"])
    assert summary["sd"].max() < (1.5 if case == "categorical" else 0.6)  # the prior's is 2.5
    assert "unchecked" not in [finding.code for finding in result.diagnose()]


# Between them, they meet each family, layout and linking model. benchmarks/families.py has many more.
LAYOUTS = [
    ("binomial", "wrong links", "flexible"),
    ("binomial", "partial overlap", "joint"),
    ("successes_and_trials", "partial overlap", "flexible"),
    ("ordinal", "partial overlap", "flexible"),
    ("categorical", "partial overlap", "joint"),
    ("categorical", "groups", "flexible"),
    ("beta", "wrong links", "joint"),
    ("zero_inflated_poisson", "wrong links", "flexible"),
    ("hurdle_gamma", "partial overlap", "joint"),
    ("weibull", "wrong links", "joint"),
    ("cox", "partial overlap", "flexible"),
]


@short_chains
@pytest.mark.parametrize(("case", "layout", "linking"), LAYOUTS)
def test_pairs_in_doubt(case, layout, linking, device, tmp_path):
    inputs, answers = tables(case, 300, size=3)
    data = build(case, inputs, answers, layout)
    is_fused = linking == "flexible" and case in ("ordinal", "cox") and device.type == "cpu"
    method = ps.MCMC(40, chains=2) if is_fused else ps.MCMC(40, 80, thin=1)
    result = fit(model(case), data, method, device, linking=linking)
    assert (result.linking is None) == (linking == "joint")
    assert_near_the_truth(case, result)
    result.save(tmp_path / "fit.nc")
    loaded = ps.load(tmp_path / "fit.nc", device=device)
    np.testing.assert_allclose(loaded.predict(inputs[:3]), result.predict(inputs[:3]), rtol=1e-5)
    pd.testing.assert_frame_equal(loaded.linkages(2), result.linkages(2))
    assert np.isfinite(loaded.to_arviz("log_likelihood").log_likelihood["y"]).all()


@short_chains
@pytest.mark.parametrize("case", ["ordinal", "cox"])
def test_a_formula_may_have_offsets_and_group_effects(case, device):
    inputs, answers = tables(case, 300, clinics=True)
    data = build(case, inputs, answers, "paired", "a + b + offset(shift) + (1 | clinic)")
    result = fit(model(case), data, ps.MCMC(100, 100, thin=1), device)
    assert_near_the_truth(case, result)
    # The offset moves a prediction as far as the same change in a term does.
    row = inputs[:1]
    step = 0.5 / result.summary().loc["coef[a]", "mean"]
    moved = result.predict(row.assign(shift=row["shift"] + 0.5)) - result.predict(row)
    np.testing.assert_allclose(result.predict(row.assign(a=row["a"] + step)) - result.predict(row), moved, rtol=0.1)


METHODS = {"EM": ps.EM("exact"), "SSEM": ps.SSEM(), "SVI": ps.SVI()}


@pytest.mark.parametrize(("case", "method"), [("ordinal", "EM"), ("cox", "SVI"), ("weibull", "SSEM")])
def test_the_other_methods_find_the_same_estimate(case, method, device):
    inputs, answers, exact = paired_fit(case, device)
    result = fit(model(case), build(case, inputs, answers, "paired"), METHODS[method], device)
    summary = exact.summary(sites="coef")
    np.testing.assert_array_less(abs(result.summary(sites="coef")["mean"] - summary["mean"]), 0.5 * summary["sd"])


TIMES = [[1.0, 1], [2.0, 0], [3.0, 1], [4.0, 1]]
BAD_TARGETS = [
    ({"likelihood": "binomial"}, [1, 2, 0, 3], "two columns of y"),
    ({"likelihood": "binomial"}, [[1, 4], [5, 2], [0, 3], [3, 3]], "all the trials, not the failures"),
    ({"likelihood": "binomial"}, [[1, 4], [1, np.nan], [0, 3], [3, 3]], "missing value beside a known one"),
    ({"likelihood": "binomial", "trials": 3}, [0.5, 2, 0, 3], "whole numbers"),
    ({"likelihood": "binomial", "trials": 2}, [1, 2, 0, 3], "more successes than trials"),
    ({"likelihood": "binomial", "trials": "n"}, [1, 5, 0, 3], "No input that it could belong to"),
    ({"likelihood": "binomial", "trials": "size"}, [1, 2, 0, 3], "names an extra"),
    ({"likelihood": "ordinal"}, [2, 2, 2, 2], "1 distinct value"),
    ({"likelihood": "categorical"}, TIMES, "one column of categories"),
    ({"likelihood": "beta"}, [0.2, 0.5, 1.0, 0.3], "never gives exactly 0 or 1"),
    ({"likelihood": "beta"}, [20, 50, 10, 30], "Divide percentages"),
    ({"likelihood": "zero_inflated_poisson"}, [0, 1.5, 2, 3], "1.5"),
    ({"likelihood": "hurdle_gamma"}, [0, -1, 2, 3], "0 or more"),
    ({"likelihood": "hurdle_gamma"}, [0, 0, 0, 0], "no amount to fit"),
    ({"likelihood": "weibull"}, [1, 2, 3, 4], r"target=\[time, event\]"),
    ({"likelihood": "weibull"}, [[0.0, 1], *TIMES[1:]], "above 0"),
    ({"likelihood": "cox"}, np.fliplr(TIMES).copy(), "name the time first"),
    ({"likelihood": "cox"}, np.multiply(TIMES, [1, 0]), "Every time in y is censored"),
    ({"likelihood": "cox"}, np.multiply(TIMES, [-1, 1]), "cannot be negative"),
]


@pytest.mark.parametrize(("options", "y", "message"), BAD_TARGETS)
def test_a_bad_target_is_refused(options, y, message):
    data = ps.Data(np.arange(4.0), np.array(y, float), [0, 0, 1, 1], {"n": [2, 4, 9, 9]})
    with pytest.raises(ps.DataError, match=message):
        ps.fit(ps.ShuffledRegression(**options), data, seed=seeded(0), progress=False)


WORDS = pd.DataFrame({"a": np.arange(6.0), "grade": ["low", "mid", "top"] * 2, "state": ["dead", "alive"] * 3})


@pytest.mark.parametrize(
    ("likelihood", "formula", "message"),
    [
        ("ordinal", "grade ~ a", "order is not known"),
        ("beta", "grade ~ a", "holds the words"),
        ("cox", "Surv(a, state) ~ grade", "not known which means"),
        ("weibull", "Surv(a + 1, a > 2) ~ 0 + grade", "sets a level of its own"),
        ("binomial", "Surv(a, a > 2) ~ grade", "needs likelihood='weibull' or 'cox'"),
    ],
)
def test_a_bad_formula_is_refused(likelihood, formula, message):
    data = ps.Data.from_tables(WORDS, formula=formula, paired=True)
    with pytest.raises(ps.DataError, match=message):
        ps.fit(ps.ShuffledRegression(likelihood=likelihood), data, progress=False)


def test_words_are_refused_without_a_formula_too():
    data = ps.Data.from_tables(WORDS, target="grade", features=["a"], paired=True)
    with pytest.raises(ps.DataError, match=r"levels=\[\.\.\.\]"):
        ps.fit(model("ordinal"), data, progress=False)


def test_the_advice_for_words_works():
    for likelihood, roles, values in (
        ("ordinal", {"formula": "grade ~ a", "levels": ["top", "mid", "low"]}, [2, 1, 0] * 2),
        ("cox", {"formula": "Surv(a, state == 'dead') ~ grade"}, [1, 0] * 3),
        ("bernoulli", {"formula": "I(grade == 'top') ~ a"}, [0, 0, 1] * 2),
    ):
        data = ps.Data.from_tables(WORDS, paired=True, **roles)
        ps.ShuffledRegression(likelihood=likelihood).likelihood.check_targets(data.rows)
        assert data.y.reshape(6, -1)[:, -1].tolist() == values


def test_the_cutpoints_prior_is_a_density_on_rising_vectors(defaults):
    prior = Rising(dist.Normal(0.0, 1.0).expand([3]).to_event(1), torch.tensor([-1.0, 0.0, 0.5]))
    transform = torch.distributions.biject_to(prior.support)
    proposal = dist.Normal(0.0, 1.5).expand([3]).to_event(1)
    free = proposal.sample([40_000])
    cuts = transform(free)
    weights = array((prior.log_prob(cuts) + transform.log_abs_det_jacobian(free, cuts) - proposal.log_prob(free)).exp())
    for values, expected in ((weights, 1), (weights * array(cuts)[:, 2], 1.5 / np.sqrt(np.pi))):
        assert abs(values.mean() - expected) < 4.5 * stats.sem(values) < 0.1


def test_cox_follows_the_partial_likelihood_when_one_cohorts_follow_up_ends_early(device, unchecked):
    """The mean risk of the rows that are left then jumps. Knots at quantiles alone would miss that."""
    from statsmodels.duration.hazard_regression import PHReg

    rng = np.random.default_rng(0)
    cohort = np.arange(4000) % 2.0
    lifetime = rng.exponential(size=4000) / 4**cohort
    end = np.where(cohort == 1, 0.2, 2.0)
    y = np.column_stack([np.minimum(lifetime, end), lifetime < end])
    peer = PHReg(y[:, 0], cohort[:, None], y[:, 1]).fit()
    data = ps.Data(cohort[:, None], y, np.arange(4000))
    draws = sample(model("cox"), data, device, chains=2, draws=150, warmup=100).posterior["coef"]
    assert abs(draws.mean() - peer.params[0]) < 0.45 * peer.bse[0]
    assert draws.std() == pytest.approx(peer.bse[0], rel=0.3)


def test_the_rates_prior_offsets_the_room_that_categories_gain_at_a_high_rate():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["a", "b"]).assign(y=np.arange(30) % 3)
    data = ps.Data.from_linked(table, "y")
    for likelihood, unknowns in [("poisson", 0), ("ordinal", 2 + 2), ("categorical", 4 + 2)]:
        trace = pyro.poutine.trace(ps.ShuffledRegression(likelihood=likelihood)).get_trace(data)
        assert float(trace.nodes["mismatch_rate"]["fn"].mean) == pytest.approx(1 / (4 + unknowns))
