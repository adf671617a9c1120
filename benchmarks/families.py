"""How often each family's 90% intervals cover the true coefficients, in shuffled groups and with wrong links."""

import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from journal import Journal, markdown, options
from scipy import special

import pyro_shuffle as ps

FAMILIES = ("binomial", "ordinal", "categorical", "beta", "zero_inflated_poisson", "hurdle_gamma", "weibull", "cox")
DESIGNS = ("groups of 4", "20% wrong links")
LINKINGS = ("default", "joint")
ROWS = 800
FEATURES = 8  # half as many for categories, which have two coefficients for each
METHOD = ps.MCMC(draws=400)


def simulate(family: str, rng: np.random.Generator) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
    """The inputs, their own outputs, and the true coefficients."""
    shape = (FEATURES // 2, 2) if family == "categorical" else (FEATURES,)
    spread = {"ordinal": 2.0, "categorical": 2.0, "zero_inflated_poisson": 0.7}.get(family, 1.0)  # of the predictor
    coef = rng.normal(0, spread / np.sqrt(shape[0]), shape)
    x = rng.normal(size=(ROWS, shape[0]))
    eta = x @ coef
    inputs = pd.DataFrame(x).add_prefix("x")
    if family == "binomial":
        inputs["trials"] = rng.integers(5, 21, ROWS)
        y = rng.binomial(inputs["trials"], special.expit(eta - 0.3))
    elif family == "ordinal":
        y = 1 + np.searchsorted([-2.5, -0.7, 0.7, 2.5], eta + rng.logistic(size=ROWS))
    elif family == "categorical":
        y = (np.column_stack([np.zeros(ROWS), eta]) + rng.gumbel(size=(ROWS, 3))).argmax(1)
    elif family == "beta":
        y = rng.beta(10 * special.expit(eta), 10 * special.expit(-eta)).clip(1e-12, 1 - 1e-12)
    elif family == "zero_inflated_poisson":
        y = rng.poisson(np.exp(1.2 + eta)) * (rng.random(ROWS) > 0.25)
    elif family == "hurdle_gamma":
        y = rng.gamma(3, np.exp(eta) / 3) * (rng.random(ROWS) > 0.25)
    else:
        cumulative = rng.exponential(size=ROWS) / np.exp(eta)
        # Cox's baseline hazard rises and then falls, which no Weibull does, and its times are whole days.
        lifetime = 365 * np.sqrt(cumulative if family == "weibull" else np.expm1(cumulative.clip(max=100)))
        last_seen = rng.uniform(100, 1200, ROWS)
        if family == "cox":
            lifetime = np.ceil(lifetime)
            last_seen = np.ceil(last_seen)
        return inputs, pd.DataFrame({"time": np.minimum(lifetime, last_seen), "event": lifetime <= last_seen}) * 1, coef
    return inputs, pd.DataFrame({"y": y}), coef


def trial(family: str, design: str, linking: str, seed: int, device: str) -> dict:
    """Both linkings see the same data."""
    rng = np.random.default_rng([seed, FAMILIES.index(family), DESIGNS.index(design)])
    inputs, outputs, coef = simulate(family, rng)
    trials = "trials" if family == "binomial" else None
    roles = {
        "target": "y" if "y" in outputs else ["time", "event"],
        "features": [name for name in inputs if name != "trials"],
        "extras": trials,
    }
    data = lose_pairs(inputs, outputs, design, rng, **roles)
    model = ps.ShuffledRegression(likelihood=family, trials=trials)
    return judged(model, data, coef.ravel(), linking, seed, device)


def lose_pairs(
    inputs: pd.DataFrame, outputs: pd.DataFrame, design: str, rng: np.random.Generator, **roles: object
) -> ps.Data:
    count = len(inputs)
    if design == "groups of 4":
        key = np.arange(count) // 4
        shuffled = outputs.iloc[np.lexsort((rng.random(count), key))]
        return ps.Data.from_tables(inputs.assign(key=key), shuffled.assign(key=key), by="key", **roles)
    order = np.arange(count)
    wrong = rng.choice(count, count // 5, replace=False)
    order[wrong] = np.roll(wrong, 1)
    return ps.Data.from_linked(inputs.join(outputs.iloc[order].reset_index(drop=True)), **roles)


def judged(
    model: ps.ShuffledRegression, data: ps.Data, truth: np.ndarray, linking: str, seed: int, device: str
) -> dict:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.FitWarning)
        result = ps.fit(model, data, METHOD, seed, device, False, linking=None if linking == "default" else linking)
    summary = result.summary(sites="coef")
    return {
        "truth": truth.tolist(),
        **{name: summary[name].tolist() for name in ("mean", "sd", "lower", "upper")},
        "stages": 1 if result.linking is None else 2,
        "findings": [finding.code for finding in result.diagnose()],
        "messages": [finding.message for finding in result.diagnose()],
    }


def assess(runs: pd.DataFrame) -> dict:
    names = ("truth", "mean", "sd", "lower", "upper")
    truth, mean, sd, lower, upper = (np.concatenate(runs[name].tolist()) for name in names)
    return {
        "Fits": len(runs),
        "Intervals": len(truth),
        "90% coverage": f"{((lower <= truth) & (truth <= upper)).mean():.2f}",
        "Error over sd": f"{np.sqrt(np.square((mean - truth) / sd).mean()):.2f}",
        "Estimate over truth": f"{mean @ truth / (truth @ truth):.2f}",
        "Fits with a finding": int(runs["findings"].map(bool).sum()),
        "Seconds": f"{runs['seconds'].median():.0f}",
    }


def table(runs: pd.DataFrame) -> pd.DataFrame:
    rows = [
        {"Family": family, "Design": design, "Linking": linking, **assess(some)}
        for (family, design, linking), some in runs.groupby(["family", "design", "linking"], sort=False)
    ]
    rows += [
        {"Family": "all", "Design": design, "Linking": linking, **assess(some)}
        for (design, linking), some in runs.groupby(["design", "linking"], sort=False)
    ]
    return pd.DataFrame(rows)


def main() -> None:
    parser = options(__doc__, data=False)
    parser.add_argument("--sets", type=int, default=3, help="data sets for each family and design")
    parser.add_argument("--families", nargs="+", default=FAMILIES, choices=FAMILIES)
    parser.add_argument("--linkings", nargs="+", default=LINKINGS, choices=LINKINGS)
    arguments = parser.parse_args()
    journal = Journal("families", arguments)
    cells = list(product(arguments.families, DESIGNS, arguments.linkings))
    if arguments.quick:
        cells = [(arguments.families[-1], design, "joint") for design in DESIGNS]
    for seed in range(1 if arguments.quick else arguments.sets):
        for family, design, linking in cells:
            work = partial(trial, family, design, linking, seed, arguments.device)
            journal.run(work, family=family, design=design, linking=linking, seed=seed)
        journal.stem.with_suffix(".md").write_text(markdown(table(journal.frame())) + "\n")
    print(journal.stem.with_suffix(".md").read_text())


if __name__ == "__main__":
    main()
