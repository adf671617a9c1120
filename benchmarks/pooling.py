"""Do the intervals of `result.pool` cover what the same analysis gives on the true pairs of real data?

    python benchmarks/pooling.py

It takes every third of the core sets in `real_sets.csv`. One analysis is the set's own regression. The other is a
cross-table, of the outcome and the first feature, each cut at its mean.
"""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from journal import Journal, markdown, options
from real_data import case_data
from real_sets import SETS, Case, glm, make_case

import pyro_shuffle as ps

DESIGNS = {"own": "Own keys", "linked 0.15": "Linked, 15% wrong"}


def regression(case: Case, frame: pd.DataFrame):
    model = glm(frame[case.features], frame["outcome"], case.family)
    if not case.key:
        return model.fit(cov_type="HC0")
    return model.fit(cov_type="cluster", cov_kwds={"groups": frame.groupby(case.key).ngroup()})


def cross_table(case: Case, frame: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """The share of high outcomes among the rows with a low feature, and among those with a high one."""
    is_high = frame > frame.mean()
    by_feature = is_high["outcome"].groupby(is_high[case.features[0]])
    shares = by_feature.mean()
    return shares, shares * (1 - shares) / by_feature.size()


def trial(name: str, design: str, device: str) -> dict:
    case = make_case(name, design, seed=0)
    model = ps.ShuffledRegression(likelihood=case.family)
    result = ps.fit(model, case_data(case, design), ps.MCMC(400, 200, chains=2), 0, device, progress=False)
    columns = [case.features[0], "outcome"]
    slopes = result.pool(partial(regression, case)).iloc[1:]
    cells = result.pool(lambda frame: cross_table(case, frame[columns]))
    true_pairs = make_case(name, "linked 0", seed=0).inputs  # one seed gives the same rows under every design
    shares = cross_table(case, true_pairs[columns])[0]
    return {
        "slopes": ((slopes["lower"] <= case.paired) & (case.paired <= slopes["upper"])).tolist(),
        "cells": shares.between(cells["lower"], cells["upper"]).tolist(),
        "widths": (slopes["sd"] / case.error).tolist(),
    }


def main() -> None:
    arguments = options(__doc__, data=False).parse_args()
    journal = Journal("pooling", arguments)
    warnings.simplefilter("ignore")
    names = SETS.index[SETS["part"] == "core"][::3]
    for name in names[:1] if arguments.quick else names:
        for design in DESIGNS:
            journal.run(partial(trial, name, design, arguments.device), name=name, design=design)
    lines = []
    for design, runs in journal.frame().groupby("design", sort=False):
        slopes, cells, widths = (np.concatenate(runs[part].tolist()) for part in ("slopes", "cells", "widths"))
        covered = {"Slopes": f"{slopes.sum()} of {len(slopes)}", "Cells": f"{cells.sum()} of {len(cells)}"}
        lines.append({"Pairs": DESIGNS[design], **covered, "Width": f"{np.median(widths):.2f}"})
    print(markdown(pd.DataFrame(lines)))


if __name__ == "__main__":
    main()
