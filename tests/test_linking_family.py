"""The linking model for categories, trials and outputs with many zeros."""

import numpy as np
import pytest
import torch
from family_data import COEF, CONCENTRATION, ZERO_SHARE, build, log_category, model, tables
from quadrature import REAL, Exact, sample
from reference import array, fit, frequency_p_value
from scipy import special, stats

import pyro_shuffle as ps
from pyro_shuffle.distributions import trials, zeros
from pyro_shuffle.distributions.ranked import Levels, RankedOutputs, Warp
from pyro_shuffle.models.linking_design import linking_design
from pyro_shuffle.pooling.choice import linking_program
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.validation import checked_target

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.FitWarning", "ignore::pyro_shuffle.DataWarning")


def chosen(program, data, linking=None):
    with isolated(data.rows, 0):
        return linking_program(linking, checked_target(program, data.rows), ps.MCMC())[0]


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        *((case, ps.FamilyLinkingModel) for case in ("binomial", "successes_and_trials", "categorical")),
        *((case, ps.FamilyLinkingModel) for case in ("zero_inflated_poisson", "hurdle_gamma")),
        *((case, ps.LinkingModel) for case in ("equal_trials", "ordinal", "beta", "weibull", "cox")),
    ],
)
def test_the_default_suits_the_family(case, kind):
    assert type(chosen(model(case), build(case, *tables(case, 60), "groups"))) is kind


@pytest.mark.parametrize(("case", "change"), [("categorical", lambda y: y % 2), ("hurdle_gamma", lambda y: y + 1)])
def test_ranks_serve_two_categories_and_amounts_with_no_zeros(case, change):
    inputs, answers = tables(case, 60)
    assert type(chosen(model(case), build(case, inputs, change(answers), "groups"))) is ps.LinkingModel


def test_what_it_cannot_serve_is_refused():
    with pytest.raises(ValueError, match="cannot describe categories"):
        chosen(model("categorical"), build("categorical", *tables("categorical", 60), "groups"), ps.LinkingModel())
    with pytest.raises(ValueError, match="serves the others"):
        ps.FamilyLinkingModel("ordinal")


def test_its_distributions_draw_what_they_score(defaults):
    eta, size = torch.tensor([-0.4]), torch.tensor(3.0)
    values = torch.arange(60.0)
    margin = zeros.Margin(values, -values)
    warp = Warp.of(torch.tensor([0.5, -0.4, 0.3, 0.0, 0.2, -0.3]))
    amounts = RankedOutputs(Levels.of(values[1:9].repeat(5)), warp, eta, size / 4, (size / 10, size))
    for fn, support in (
        (trials.Binomial(eta, torch.tensor([7.0]), size), values[:8]),
        (zeros.ZerosAndCounts(eta, eta + 1.5, size, margin), values),
        (zeros.ZerosAndRanks(eta, amounts, margin), values[:9]),
    ):
        chances = array(fn.log_prob(support[:, None]).exp())[:, 0]
        assert chances.sum() == pytest.approx(1)
        assert frequency_p_value(array(fn.sample([5000])), array(support)[:, None], chances) > 1e-4
        assert float(fn.mean) == pytest.approx(chances @ array(support), rel=0.03)


@pytest.mark.parametrize("case", ["binomial", "categorical", "zero_inflated_poisson"])
def test_its_sampler_agrees_with_enumeration(case, device, unchecked):
    """Only the slopes are free. The columns and the priors' units are the package's, and the likelihoods SciPy's."""
    groups = np.arange(6) // 3
    counts = np.array([3, 8, 5, 9, 2, 6])
    y = np.array([0, 1, 2, 1, 1, 0] if case == "categorical" else [4, 0, 3, 5, 2, 0], float)
    data = ps.Data(np.array([-1.2, 0.1, 0.9, -0.6, 0.4, 1.5]), y, groups, {"n": counts})
    priors = dict.fromkeys(["intercept", "term_coef", "context", "group_effect"], 0)
    priors |= {"slope_scale": 0.4, "term_scale": 1, "group_scale": 1}
    priors |= {} if case == "categorical" else {"dispersion": 0.5}
    priors |= {"zero_level": -1, "zero_scale": 2} if case == "zero_inflated_poisson" else {}
    linking = ps.FamilyLinkingModel(model(case).likelihood, priors)
    centre, mixing = map(array, linking._outputs.scale(data.rows))
    x = array(linking_design(data).row_terms[:, 0])

    def program(**slopes):
        slopes = np.column_stack(list(slopes.values()))

        def pair(i, j):
            eta = (centre + x[i] * slopes @ mixing).T
            if case == "categorical":
                return log_category(y[j], *eta)
            size = (0.5 * mixing[0, 0]) ** -2
            if case == "binomial":
                size = size / (special.expit(centre[0]) * special.expit(-centre[0]))
                return stats.betabinom.logpmf(y[j], counts[i], *(size * special.expit([eta[0], -eta[0]])))
            zero = special.expit(2 * eta[1] - 1)
            return np.log(
                zero * (y[j] == 0) + (1 - zero) * stats.nbinom.pmf(y[j], size, size / (size + np.exp(eta[0])))
            )

        return stats.norm.logpdf(slopes, 0, 0.4).sum(1), pair

    exact = Exact(program, groups, 61, **{f"slope_coef_{place}": REAL for place in range(len(centre))})
    exact.check(sample(linking, data, device, chains=24, draws=100, warmup=40), precision=0.05)


def test_zeros_that_fall_at_random_do_not_bend_a_default_fit(device, unchecked):
    """Ranks alone give the zeros to the lowest rows, and so take the amounts to be far noisier than they are."""
    data = build("hurdle_gamma", *tables("hurdle_gamma", 400), "groups")
    truth = {"coef[a]": COEF[0], "coef[b]": COEF[1], "concentration": CONCENTRATION, "zero_share": ZERO_SHARE}

    def distance(linking):
        summary = fit(model("hurdle_gamma"), data, ps.MCMC(100), device, linking=linking).summary().loc[list(truth)]
        return (abs(summary["mean"] - list(truth.values())) / summary["sd"]).max()

    assert distance(None) < 3 < 4 < distance(ps.LinkingModel())


def test_ranked_trials_draw_what_they_score(defaults):
    counts = torch.tensor([1.0, 2.0, 2.0, 4.0]).repeat(5)
    eta = torch.tensor([-0.4])
    ranked = RankedOutputs(Levels.of(counts), Warp.of(torch.zeros(6)), -eta, torch.tensor(0.7))
    fn = trials.SuccessesAndRankedTrials(trials.SuccessesAndTrials(eta, counts, torch.tensor(3.0)), ranked)
    support = torch.tensor([[successes, count] for count in (1.0, 2.0, 4.0) for successes in range(int(count) + 1)])
    chances = array((fn.log_prob(support) + ranked.log_share(support[:, 1])).exp())
    assert chances.sum() == pytest.approx(1)
    assert frequency_p_value(array(fn.sample([5000]))[:, 0], array(support), chances) > 1e-4


def test_trials_that_follow_the_inputs_help_to_find_the_pairs(device, unchecked):
    """Pairings that ignore that give the large outputs to the wrong inputs, and too high an intercept."""
    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    counts = 1 + rng.poisson(2 * np.exp(1.2 * x))
    successes = rng.binomial(counts, special.expit(0.5 * x))
    peer = sm.GLM(np.c_[successes, counts - successes], sm.add_constant(x), sm.families.Binomial()).fit()
    data = ps.Data(x, np.c_[successes, counts], np.arange(600) // 4)
    result = fit(ps.ShuffledRegression(likelihood="binomial"), data, ps.MCMC(60, 100, 2, thin=1), device)
    found = result.summary().iloc[:2].sort_index(ascending=False)
    assert found.index[0] == "intercept"
    np.testing.assert_array_less(abs(found["mean"] - peer.params), 1.2 * peer.bse)
