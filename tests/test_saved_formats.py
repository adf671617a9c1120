"""Files of every format version still open, whole. They are never rewritten once their version is released.

`python tests/test_saved_formats.py` adds the files that the present version lacks.
"""

import json
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from test_saving import CASES, EXTRAS, TABLE, X

import pyro_shuffle as ps
from pyro_shuffle.saved.fit import VERSION

FOLDER = Path(__file__).parent / "saved"


def survey():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.arange(90), "site": np.arange(90) // 3, "clinic": np.arange(90) % 6})
    table = table.assign(age=rng.uniform(20, 70, 90), sex=rng.choice(["f", "m"], 90), w=rng.uniform(1, 3, 90))
    table = table.assign(y=np.exp(rng.normal(table.age / 20, 0.4)), died=rng.random(90) < 0.7)
    return table.assign(grade=pd.cut(np.log(table.y), 3, labels=["low", "middle", "high"]))


def with_formulas():
    """Each case's likelihood and data."""
    table = survey()
    people = table[["site", "clinic", "age", "sex", "w"]]
    scored = pd.DataFrame({"left": np.tile(np.arange(90), 2), "right": np.r_[np.arange(90), np.roll(np.arange(90), 1)]})
    scored["match_probability"] = np.repeat([0.9, 0.3], 90)
    with_gaps = people.drop(columns="sex").assign(age=people.age.mask(people.index % 15 == 0))
    build = partial(ps.Data.from_tables, by="site")
    return {
        "formula": (
            "normal",
            build(people, table[["site", "y"]], formula="log(y) ~ ns(age, df=2) + (1 + sex | clinic)"),
        ),
        "survival": ("cox", ps.Data.from_linked(table, formula="Surv(y, died) ~ age * sex")),
        "weighted": ("ordinal", build(people, table[["site", "grade"]], formula="grade ~ age", weights="w")),
        "pairs": (
            "normal",
            ps.Data.from_pairs(people, table[["y"]], scored, link=("left", "right"), formula="log(y) ~ age"),
        ),
        "completed": (
            "normal",
            build(with_gaps, table[["site", "sex", "y"]], formula="log(y) ~ age + sex + (1 | clinic)", impute=True),
        ),
        "repeats": ("gamma", build(people[::3], table[["site", "y"]], formula="y ~ age", repeats=3)),
    }


def with_likelihoods():
    table = survey()[:40]
    table = table.assign(visits=table.y.round(), events=table.clinic)
    kinds = {
        "y": "student_t",
        "died": "bernoulli",
        "grade": "ordinal",
        "visits": "negative_binomial",
        "events": "poisson",
    }
    data = ps.Data.from_tables(table[["site", "age"]], table[["site", *kinds]], by="site", target=list(kinds))
    return ps.NCFR(ps.IBP(max_factors=2), likelihood=kinds, loadings="sparse"), data


def answers(result):
    x = (TABLE if result.fit.rows.names.encoding else X)[:3]
    extras = {name: value[:3] for name, value in EXTRAS.items()}
    if result.fit.rows.names.design is not None or "df" in result.posterior:
        x = survey()[:3]
        extras = None
    matches = result.matches()
    return {
        "numbers": {
            "predict": result.predict(x, extras).tolist(),
            "summary": result.summary()["mean"][:8].tolist(),
            "matches": matches["probability"][:3].tolist(),
        },
        "text": {
            "labels": [str(label) for label in matches.iloc[0, :3]],
            "findings": list(map(str, result.diagnose())),
            "plan": str(result.plan),
        },
    }


def test_the_current_version_has_files():
    assert list(FOLDER.glob(f"v{VERSION}-*.nc"))


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.nc")), ids=lambda path: path.stem)
def test_an_earlier_file_gives_its_answers(path, device):
    result, expected = ps.load(path, device=device), json.loads(path.with_suffix(".json").read_text())
    found = answers(result)
    assert found["text"] == expected["text"]
    for name, numbers in expected["numbers"].items():
        np.testing.assert_allclose(found["numbers"][name], numbers, rtol=1e-8, err_msg=name)
    assert len(result.linkages(2)) == 2 * len(result.linkages())
    if result.fit.rows.names.predictors is None:
        assert not np.isnan(result.impute()).any()
    if result.fit.rows.names.design is not None:
        assert not result.linked_tables(1)[0].empty


def test_a_network_from_before_warps_opens_with_the_model_that_fitted_it():
    assert "warp=False" in repr(ps.load(FOLDER / "v1-networks.nc", model=CASES["networks"][0]).fit.target.program)


def test_the_factors_of_a_fit_that_the_first_release_corrected_by_ridge():
    result = ps.load(FOLDER / "v1-corrected.nc")
    np.testing.assert_allclose(result.loadings().response[:, 0], [2.07, -2.06, 0.99, 4.11], atol=0.02)  # as it gave
    assert result.factors()["chance"].shape == (150, 1)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ps.FitWarning)
    FOLDER.mkdir(exist_ok=True)
    cases = {case: CASES[case][:3] for case in ("mcmc", "linked", "networks", "gated")}
    for case, (likelihood, data) in with_formulas().items():
        cases[case] = (ps.ShuffledRegression(likelihood=likelihood), data, ps.MCMC(20, 30, chains=2))
    cases["likelihoods"] = (*with_likelihoods(), ps.MCMC(4, 10, chains=1))
    for case, arguments in cases.items():
        if (FOLDER / f"v{VERSION}-{case}.nc").exists():
            continue
        fitted = ps.fit(*arguments, seed=1, progress=False)
        (FOLDER / f"v{VERSION}-{case}.json").write_text(json.dumps(answers(fitted), indent=1) + "\n")
        fitted.save(FOLDER / f"v{VERSION}-{case}.nc")
