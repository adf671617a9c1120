"""Cox regression on a trial that was linked to a register of deaths, with some wrong links.

A wrong link gives a patient somebody else's time and event, which pulls every hazard ratio towards 1. The built-in
family needs no program of your own. To write the likelihood yourself, see censored.py.

    python models/survival.py [--device cuda]
"""

import argparse

import numpy as np
import pandas as pd

import pyro_shuffle as ps

TRUTH = {"coef": [-0.9, 0.08]}
WRONG = 0.2

model = ps.ShuffledRegression(likelihood="cox")


def simulate(rows=800, wrong=WRONG, seed=0):
    rng = np.random.default_rng(seed)
    patients = pd.DataFrame({"treated": rng.integers(0, 2, rows), "age": rng.normal(60, 12, rows)})
    risk = np.exp((patients - [0, 60]) @ TRUTH["coef"])
    lifetime = 600 * (rng.exponential(size=rows) / risk) ** 0.8
    last_seen = rng.uniform(400, 2000, rows)
    register = pd.DataFrame({"days": np.ceil(np.minimum(lifetime, last_seen)), "died": 1 * (lifetime <= last_seen)})
    link = np.arange(rows)
    mixed = rng.permutation(rows)[: round(wrong * rows)]
    link[mixed] = np.roll(mixed, 1)
    return patients.join(register.iloc[link].reset_index(drop=True))


def fit(table, device="cpu", seed=0):
    data = ps.Data.from_linked(table, formula="Surv(days, died) ~ treated + age")
    return ps.fit(model, data, seed=seed, device=device, progress=False)


def main(device="cpu"):
    result = fit(simulate(), device)
    print("Hazard ratios:", result.summary(exponentiate=True).assign(truth=np.exp(TRUTH["coef"])).round(3), sep="\n")
    print(f"Wrong links: {result.posterior['mismatch_rate'].mean():.0%}, and in truth {WRONG:.0%}")
    days, risk = result.predict(pd.DataFrame({"treated": [1], "age": [60]}))[0]
    print(f"By the end of follow-up, a treated patient of 60 has a risk of {risk:.0%}, and lives {days:.0f} days")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args().device)
