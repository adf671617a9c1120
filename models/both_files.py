"""Linear regression with a predictor in each of two files, one of which has gaps.

A register holds people's ages, some of them missing. A survey holds their dose and their recovery, and the files share
only a clinic. The dose is higher for the old, so leaving it out would hide the effect of age. The model is that of
`linear.py`: the data say which columns travel with the output, and `ps.fit` fits it to many complete tables.

    python models/both_files.py [--device cuda]
"""

import argparse

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import pyro_shuffle as ps

TRUTH = {"intercept": 1.0, "coef": [-1.0, 1.2], "sigma": 0.6}


def model(data):
    intercept = pyro.sample("intercept", dist.Normal(0.0, 5.0))
    coef = pyro.sample("coef", dist.Normal(0.0, 5.0).expand([data.x.shape[-1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(5.0))
    return ps.shuffled("y", dist.Normal(intercept + data.x @ coef, sigma), data)


def simulate(rows=450, seed=0):
    """The register and the survey."""
    rng = np.random.default_rng(seed)
    people = pd.DataFrame({"clinic": np.arange(rows) // 3, "age": rng.normal(size=rows)})
    people["dose"] = rng.normal(0.7 * people["age"], 0.7)
    people["recovery"] = rng.normal(TRUTH["intercept"] + people[["age", "dose"]] @ TRUTH["coef"], TRUTH["sigma"])
    people.loc[rng.random(rows) < 0.1, "age"] = np.nan
    return people[["clinic", "age"]], people[["clinic", "dose", "recovery"]].sample(frac=1, random_state=seed)


def fit(register, survey, device="cpu", seed=0):
    data = ps.Data.from_tables(register, survey, "clinic", "recovery", ["age", "dose"], impute=True)
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def main(device="cpu"):
    result = fit(*simulate(), device)
    print(result.summary().assign(truth=np.hstack(list(TRUTH.values()))).round(2))
    print(result.linked_tables(1)[0].head().round(2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
