"""Linear regression on two files, joined by the pairs that a record linker has scored.

Keeping the pairs above a threshold flattens the line, and gives some records two partners. `Data.from_pairs` takes them
all. The model is that of `linear.py`: `ps.shuffled` adds `odds_shift`, `odds_power` and `mismatch_rate`, which learn
how far the linker's odds can be trusted. Here they are three times too sharp.

    python models/linker_pairs.py [--device cuda]
"""

import argparse

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import pyro_shuffle as ps

TRUTH = {"intercept": 1.0, "coef": [2.0, -1.0], "sigma": 0.7}
FEATURES = ["schooling", "illness"]


def model(data):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
    coef = pyro.sample("coef", dist.Normal(0.0, 5.0).expand([data.x.shape[-1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(5.0))
    return ps.shuffled("y", dist.Normal(intercept + data.x @ coef, sigma), data)


def simulate(rows=1000, seed=0):
    """People, their answers, and scored pairs. Each file lacks a tenth of the people; a label is the person's own."""
    random = np.random.default_rng(seed)
    people = pd.DataFrame(random.normal(size=(rows, 2)), columns=FEATURES)
    answers = pd.DataFrame({"income": random.normal(TRUTH["intercept"] + people @ TRUTH["coef"], TRUTH["sigma"])})
    people, answers = (table.sample(frac=0.9, random_state=random) for table in (people, answers))
    both = people.index.intersection(answers.index)
    sides = {"person": people.index, "answer": answers.index}
    pairs = pd.DataFrame({name: [*both, *random.choice(labels, 4 * len(both))] for name, labels in sides.items()})
    pairs = pairs.drop_duplicates()
    similarity = random.normal(2.0 * (pairs["person"] == pairs["answer"]))
    return people, answers, pairs.assign(log_odds=3 * (2 * similarity - 2 - np.log(4)))


def fit(people, answers, pairs, device="cpu", seed=0):
    data = ps.Data.from_pairs(people, answers, pairs, link=("person", "answer"), log_odds="log_odds", target="income")
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def main(device="cpu"):
    people, answers, pairs = simulate()
    result = fit(people, answers, pairs, device)
    print(result.summary(sites=list(TRUTH)).assign(truth=np.hstack(list(TRUTH.values()))).round(2))
    print(result.summary(sites=["odds_shift", "odds_power", "mismatch_rate"]).round(2))
    kept = pairs.query("log_odds > 0")
    x = people.loc[kept["person"]].assign(one=1)
    slopes = np.linalg.lstsq(x, answers.loc[kept["answer"], "income"], rcond=None)[0][:2]
    right = (kept["person"] == kept["answer"]).sum()
    print(f"The {len(kept)} pairs above 0.5, of which {right} are right, give coef = {slopes.round(2)}")
    links = result.linkages().dropna()
    print(f"The best linkage has {len(links)} links, of which {(links['input'] == links['output']).sum()} are right")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
