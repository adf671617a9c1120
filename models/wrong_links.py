"""Linear regression on one linked table, in which some rows hold someone else's output.

For example, people joined to their incomes by name. Wrong links flatten a least-squares line by about their share.
The model is that of `linear.py`: `Data.from_linked` makes `ps.shuffled` add `mismatch_rate`, and `mismatch_coef` for
the linker's score. Links that were checked are marked as certain. The same model takes `Data.from_tables`.

    python models/wrong_links.py [--device cuda]
"""

import argparse

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import pyro_shuffle as ps

TRUTH = {"intercept": 1.0, "coef": [2.0, -1.0], "sigma": 0.7, "mismatch_rate": 0.2, "mismatch_coef": [-1.5]}


def model(data):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
    coef = pyro.sample("coef", dist.Normal(0.0, 5.0).expand([data.x.shape[-1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(5.0))
    priors = {"mismatch_rate": dist.Beta(2.0, 8.0)}  # or a number, if the rate is known
    return ps.shuffled("y", dist.Normal(intercept + data.x @ coef, sigma), data, priors=priors)


def simulate(rows=1000, seed=0):
    """The table, and the row that each of its incomes belongs to."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["schooling", "illness"])
    income = rng.normal(TRUTH["intercept"] + table @ TRUTH["coef"], TRUTH["sigma"])
    checked = rng.random(rows) < 0.05
    wrong = ~checked & (rng.random(rows) < TRUTH["mismatch_rate"])
    owner = np.arange(rows)
    owner[wrong] = np.roll(owner[wrong], 1)
    score = rng.normal(TRUTH["mismatch_coef"][0] * wrong)  # that shift is then its effect on the log odds
    return table.assign(income=income[owner], checked=checked, score=score), owner


def fit(table, device="cpu", seed=0):
    data = ps.Data.from_linked(table, target="income", certain="checked", scores="score")
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def link_probabilities(result, table):
    """For each row, the probability that its link is right."""
    own = result.matches().query("output == input").set_index("output")["probability"]
    return own.reindex(table.index, fill_value=0.0)


def main(device="cpu"):
    table, owner = simulate()
    result = fit(table, device)
    print(result.summary().assign(truth=np.hstack(list(TRUTH.values()))).round(2))
    slopes = np.linalg.lstsq(table[["schooling", "illness"]].assign(one=1), table["income"], rcond=None)[0][:2]
    print(f"Least squares gives coef = {slopes.round(2)}")
    doubted, wrong = link_probabilities(result, table) < 0.1, owner != table.index
    print(f"{doubted.sum()} links are doubted at over 0.9, and {(doubted & wrong).sum()} of those are wrong")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
