"""Reproduce Table 6 of Shuffled Deep Regression, and set the default SSEM beside it."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import recipes
import uci
from journal import Journal, markdown, options

METHODS = ("LR", "DR", "SLR", "SDR", "default", "default, train only")


def measure(method: str, splits: list[uci.Split], seeds: list[int], epochs: int, device: str) -> dict:
    if method == "LR":
        return {"errors": [recipes.least_squares(split) for split in splits]}
    if method == "DR":
        return {"errors": recipes.paired_networks(splits, epochs)}
    fit = {
        "SLR": recipes.slr,
        "SDR": partial(recipes.sdr, epochs=epochs),
        "default": recipes.default,
        "default, train only": partial(recipes.default, with_validation=False),
    }[method]
    pairs = zip(splits, seeds, strict=True)
    return {"errors": [split.error(fit(split, seed, device).predict(split.test_x)) for split, seed in pairs]}


def report(runs: pd.DataFrame) -> str:
    runs = runs.assign(error=runs["errors"].map(np.mean))
    means = runs.pivot_table("error", ["data", "size"], "method", sort=False)
    methods = [method for method in METHODS if method in means]

    def published(method: str, name: str, size: int) -> float:
        return uci.PUBLISHED[method][name][uci.SIZES.index(size)]

    rows = []
    for (name, size), cell in means.iterrows():
        row = {"Data": uci.TITLES[name], "K": size}
        for method in methods:
            beside = f" ({published(method, name, size):.2f})" if method in uci.PUBLISHED else ""
            row[method] = f"{cell[method]:.2f}{beside}"
        rows.append(row)
    ratios = means.div([published("SDR", *cell) for cell in means.index], axis=0)
    seconds = runs.groupby("method")["seconds"].sum()
    totals = [
        {
            "Method": method,
            "Geometric mean over the published SDR": f"{np.exp(np.log(ratios[method]).mean()):.3f}",
            "Worst cell": f"{ratios[method].max():.2f}",
            "Seconds": f"{seconds[method]:.0f}",
            "Time over SDR's": f"{seconds[method] / seconds.get('SDR', np.nan):.3f}",
        }
        for method in methods
    ]
    tables = "\n\n".join(markdown(pd.DataFrame(table)) for table in (rows, totals))
    return f"Mean test MSE, with the published figure in brackets.\n\n{tables}"


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    arguments = parser.parse_args()
    journal = Journal("table6", arguments)
    names, sizes, seeds, epochs = list(uci.TITLES), uci.SIZES, list(range(5)), 2000
    if arguments.quick:
        names, sizes, seeds, epochs = ["mpg_1d", "mpg"], (4,), [0], 300
    for name, size, method in product(names, sizes, arguments.methods):
        x, y = uci.load(arguments.data, name)
        for batch in [seeds] if method in ("LR", "DR") else [[seed] for seed in seeds]:
            splits = [uci.split(x, y, size, seed) for seed in batch]
            work = partial(measure, method, splits, batch, epochs, arguments.device)
            journal.run(work, data=name, size=size, method=method, seeds=batch)
    print(report(journal.frame()))


if __name__ == "__main__":
    main()
