"""Simulated tables for the families, and their likelihoods in SciPy. Nothing here shares code with the package."""

import numpy as np
import pandas as pd
from scipy import special, stats

import pyro_shuffle as ps

# A binomial's trials belong to the input, or travel with the output, or are the same for all.
CASES = {
    "binomial": {"likelihood": "binomial", "trials": "n"},
    "successes_and_trials": {"likelihood": "binomial"},
    "equal_trials": {"likelihood": "binomial", "trials": 6},
    **{name: {"likelihood": name} for name in ("ordinal", "categorical", "beta", "weibull", "cox")},
    **{name: {"likelihood": name} for name in ("zero_inflated_poisson", "hurdle_gamma")},
}
SURVIVAL = ("weibull", "cox")
CUTPOINTS = np.array([-1.0, 0.2, 1.5])
GRADES = np.array([1.0, 2.0, 3.0, 5.0])
CONCENTRATION, ZERO_SHARE, SHAPE = 6.0, 0.3, 1.4
COEF = np.array([0.9, -0.4])


def model(case, **options):
    return ps.ShuffledRegression(**CASES[case], **options)


def outputs(case, eta, trials, rng):
    """A frame of outputs. The second of a categorical output's log odds is minus the first."""
    count = len(eta)
    is_kept = rng.random(count) > ZERO_SHARE
    if case in SURVIVAL:
        lifetime = (rng.exponential(size=count) / np.exp(eta)) ** (1 / SHAPE)
        last_seen = rng.uniform(0.3, 3, count)
        time = np.minimum(lifetime, last_seen)
        return pd.DataFrame({"time": np.ceil(time * 50) if case == "cox" else time, "event": 1 * (time == lifetime)})
    if case == "successes_and_trials":
        return pd.DataFrame({"y": rng.binomial(trials, special.expit(eta)), "of": trials})
    chance = special.expit(eta)
    draws = {
        "binomial": rng.binomial(trials, chance),
        "equal_trials": rng.binomial(6, chance),
        "ordinal": GRADES[np.searchsorted(CUTPOINTS, eta + rng.logistic(size=count))],
        "categorical": (np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(count, 3))).argmax(1),
        "beta": rng.beta(CONCENTRATION * chance, CONCENTRATION * (1 - chance)).clip(1e-9, 1 - 1e-9),
        "zero_inflated_poisson": rng.poisson(np.exp(1 + eta)) * is_kept,
        "hurdle_gamma": rng.gamma(CONCENTRATION, np.exp(eta) / CONCENTRATION) * is_kept,
    }
    return pd.DataFrame({"y": draws[case]})


def tables(case, count, size=4, clinics=False):
    """Inputs and their own outputs, with a `key` for groups of that size. With `clinics`, there is an offset too."""
    rng = np.random.default_rng(1)
    inputs = pd.DataFrame(rng.normal(size=(count, 2)), columns=["a", "b"])
    inputs = inputs.assign(n=rng.integers(1, 15, count), key=np.arange(count) // size)
    eta = inputs[["a", "b"]].to_numpy() @ COEF
    if clinics:
        inputs = inputs.assign(clinic=rng.integers(0, 8, count), shift=rng.normal(0, 0.3, count))
        eta = eta + rng.normal(0, 0.3, 8)[inputs["clinic"]] + inputs["shift"].to_numpy()
    return inputs, outputs(case, eta, inputs["n"].to_numpy(), rng)


def build(case, inputs, answers, layout, side="a + b"):
    left = "Surv(time, event)" if case in SURVIVAL else "y | trials(of)" if "of" in answers else "y"
    roles = {"formula": f"{left} ~ {side}", "extras": "n" if case == "binomial" else None}
    rng = np.random.default_rng(2)
    inputs = inputs if case == "binomial" else inputs.drop(columns="n")
    if layout == "paired":
        return ps.Data.from_tables(inputs.join(answers), paired=True, **roles)
    if layout == "wrong links":
        order = np.arange(len(inputs))
        wrong = rng.choice(order, len(order) // 6, replace=False)
        order[wrong] = np.roll(wrong, 1)
        return ps.Data.from_linked(inputs.join(answers.iloc[order].reset_index(drop=True)), **roles)
    answers = answers.assign(key=inputs["key"]).sample(frac=1, random_state=0).reset_index(drop=True)
    if layout == "groups":
        return ps.Data.from_tables(inputs, answers, by="key", **roles)
    spared = [table[rng.random(len(table)) > 0.1] for table in (inputs, answers)]
    return ps.Data.from_tables(*spared, by="key", overlap="partial", **roles)


def pooled_hazards(time, event):
    """The times of events, and the rise at each of lifelines' cumulative hazard, which smooths ties."""
    from lifelines import NelsonAalenFitter

    times = np.unique(time[event == 1])
    return times, np.diff(NelsonAalenFitter().fit(time, event).cumulative_hazard_at_times(times), prepend=0)


def log_density(case, y, eta, trials=None, hazards=None):
    """Of the one output `y`, under the parameters that `outputs` uses. Cox's leaves out a term in y alone."""
    chance = special.expit(eta)
    if case == "cox":
        times, rises = hazards
        if not y[1]:
            return -np.exp(eta) * rises[times <= y[0]].sum()
        before, after = (np.exp(-np.exp(eta) * rises[part].sum()) for part in (times < y[0], times <= y[0]))
        return np.log(before - after)
    if case == "weibull":
        lifetime = stats.weibull_min(SHAPE, scale=np.exp(-eta / SHAPE))
        return lifetime.logpdf(y[0]) if y[1] else lifetime.logsf(y[0])
    if case == "successes_and_trials":
        return stats.binom.logpmf(y[0], y[1], chance)
    if case in ("binomial", "equal_trials"):
        return stats.binom.logpmf(y, trials if case == "binomial" else 6, chance)
    if case == "ordinal":
        lower, upper = np.r_[-np.inf, CUTPOINTS, np.inf][GRADES.tolist().index(y) :][:2]
        return np.log(special.expit(upper - eta) - special.expit(lower - eta))
    if case == "beta":
        return stats.beta.logpdf(y, CONCENTRATION * chance, CONCENTRATION * (1 - chance))
    if case == "zero_inflated_poisson":
        return np.log(ZERO_SHARE * (y == 0) + (1 - ZERO_SHARE) * stats.poisson.pmf(y, np.exp(1 + eta)))
    assert case == "hurdle_gamma"
    amount = np.log1p(-ZERO_SHARE) + stats.gamma.logpdf(y, CONCENTRATION, scale=np.exp(eta) / CONCENTRATION)
    return amount if y else np.log(ZERO_SHARE) + 0 * eta


def log_category(y, first, second):
    """For the log odds of the categories 1 and 2 against 0."""
    return special.log_softmax(np.stack([0 * first, first, second]), 0)[int(y)]
