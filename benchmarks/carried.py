"""Features that travel with the outputs, or have missing values: does the fit give what the true, whole table would?

    python benchmarks/carried.py

The sets and the measures are those of `real_data.py`. The confounder is the raw feature whose absence would move the
other slopes most. A tenth of the cells of every feature is removed, at random or more often where the output is high.
"""

import warnings
from collections import Counter
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from journal import Journal, markdown, options
from real_data import judged, measures
from real_sets import SETS, Case, mislinked, paired_fit, whole_table

import pyro_shuffle as ps

DESIGNS = {
    "carried": "A confounder in the outputs' file, own keys",
    "carried, linked": "A confounder came with the output, 15% wrong links",
    "missing": "A tenth of the inputs removed, own keys",
    "missing, paired": "A tenth removed where the output is high, paired",
}
REMOVED = 0.1
WRONG = 0.15


def encoded(table: pd.DataFrame, features: list[str]) -> pd.DataFrame:
    """In the order of the fit's own columns."""
    return pd.concat([pd.get_dummies(table[[name]], drop_first=True) for name in features], axis=1).astype(float)


def confounder(table: pd.DataFrame, features: list[str], family: str) -> str:
    def slopes(names: list[str]) -> pd.DataFrame:
        x = encoded(table, names)
        return pd.DataFrame(np.transpose(paired_fit(x, table["outcome"], np.arange(len(x)), family)), x.columns)

    whole = slopes(features)
    moves = {name: (slopes([one for one in features if one != name])[0] - whole[0]) / whole[1] for name in features}
    return max(features, key=lambda name: moves[name].abs().max())


def with_gaps(table: pd.DataFrame, features: list[str], by_output: bool, random: np.random.Generator) -> pd.DataFrame:
    chances = 2 * REMOVED * (table["outcome"].rank() - 0.5) / len(table) if by_output else REMOVED
    return table.assign(**{name: table[name].mask(random.random(len(table)) < chances) for name in features})


def make_data(name: str, design: str, seed: int) -> tuple[ps.Data, Case]:
    random = np.random.default_rng(seed)
    family = SETS.loc[name, "family"]
    features = SETS.loc[name, "features"].split()
    key = SETS.loc[name, "key"].split()
    table = whole_table(name, random)
    for feature in table[features].select_dtypes(exclude="number"):
        table[feature] = table[feature].astype("category").cat.remove_unused_categories()
    is_shuffled = "," not in design
    clusters = table.groupby(key).ngroup().to_numpy() if is_shuffled else np.arange(len(table))
    truth = paired_fit(encoded(table, features), table["outcome"].to_numpy(), clusters, family)
    case = Case(table, None, features, key, family, *truth)

    carried = [confounder(table, features, family)] if design.startswith("carried") else []
    if not carried:
        table = with_gaps(table, features, not is_shuffled, random)
    given = {"target": "outcome", "features": features, "impute": not carried, "as_written": [*features, "outcome"]}
    if is_shuffled:
        outputs = table[[*key, "outcome", *carried]].sample(frac=1, random_state=random)
        return ps.Data.from_tables(table.drop(columns=["outcome", *carried]), outputs, key, **given), case
    if not carried:
        return ps.Data.from_tables(table, paired=True, **given), case
    sources = mislinked(len(table), round(WRONG * len(table)), random)
    linked = table.assign(**{column: table[column].array[sources] for column in ["outcome", *carried]})
    return ps.Data.from_linked(linked, output_columns=carried, **given), case


def fitted(name: str, design: str, chains: int, seed: int, device: str) -> dict:
    data, case = make_data(name, design, seed)
    model = ps.ShuffledRegression(likelihood=case.family)
    return judged(ps.fit(model, data, ps.MCMC(chains=chains), seed, device, progress=False), case)


def main() -> None:
    parser = options(__doc__, data=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--parts", nargs="+", choices=SETS["part"].unique(), default=["core"])
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--sets", nargs="+", choices=SETS.index, metavar="NAME", help="by default, all of the parts")
    parser.add_argument("--chains", type=int, default=2)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    journal = Journal("carried", arguments)
    sets = SETS[SETS["part"].isin(arguments.parts) & (SETS["features"].str.split().str.len() > 1)]
    names = ["ais"] if arguments.quick else arguments.sets or sets.index
    designs = arguments.designs[:1] if arguments.quick else arguments.designs

    for seed, name, design in product(arguments.seeds, names, designs):
        work = partial(fitted, name, design, arguments.chains, seed, arguments.device)
        journal.run(work, name=name, design=design, chains=arguments.chains, seed=seed)

    fits = journal.frame()
    rows = [{"Design": DESIGNS[design], **measures(own)} for design, own in fits.groupby("design")]
    print(f"\n{fits['name'].nunique()} sets. Findings: {dict(Counter(fits['codes'].sum() or []))}\n")
    print(markdown(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
