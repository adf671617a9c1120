"""A formula with random intercepts and slopes, for two tables that share only a coarse key.

Patients of 30 clinics take a dose, and their responses are known only by clinic and week. Each clinic has its own
level and its own slope. The formula builds the Pyro program; `print(model.describe(data))` shows it.

    python models/formula.py [--device cuda]
"""

import argparse

import numpy as np
import pandas as pd
import pyro.distributions as dist

import pyro_shuffle as ps

TRUTH = {
    "coef[log(dose)]": 1.5,
    "intercept": 2.0,
    "sd_clinic[intercept]": 1.0,
    "sd_clinic[log(dose)]": 0.5,
    "sigma": 0.5,
}
FORMULA = "response ~ log(dose) + (1 + log(dose) || clinic)"

model = ps.ShuffledRegression(priors={"coef[log(dose)]": dist.Normal(0.0, 3.0), "sd_clinic": dist.HalfNormal(2.0)})


def simulate(clinics=30, weeks=6, each=3, seed=0):
    rng = np.random.default_rng(seed)
    clinic, week, _ = np.indices((clinics, weeks, each)).reshape(3, -1)
    patients = pd.DataFrame({"clinic": clinic, "week": week, "dose": rng.lognormal(size=len(clinic))})
    level = rng.normal(TRUTH["intercept"], TRUTH["sd_clinic[intercept]"], clinics)
    slope = rng.normal(TRUTH["coef[log(dose)]"], TRUTH["sd_clinic[log(dose)]"], clinics)
    response = rng.normal(level[clinic] + slope[clinic] * np.log(patients["dose"]), TRUTH["sigma"])
    responses = patients[["clinic", "week"]].assign(response=response).sample(frac=1, random_state=seed)
    return ps.Data.from_tables(patients, responses, by=["clinic", "week"], formula=FORMULA)


def fit(data, device="cpu", seed=0):
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def main(device="cpu"):
    result = fit(simulate(), device)
    print(result.summary().assign(truth=pd.Series(TRUTH)).round(2))
    print(result.predict(pd.DataFrame({"dose": 2.0, "clinic": [0, 1, 2]})).round(2), "at a dose of 2, in three clinics")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
