"""Which linking model serves each family, and when the outputs have too little noise for one."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import pyro_shuffle as ps
from pyro_shuffle.models.linking_family import FamilyLinkingModel
from pyro_shuffle.pooling.choice import LITTLE_NOISE, linking_program, proves_nearly_exact
from pyro_shuffle.program.isolation import isolated
from pyro_shuffle.program.validation import checked_target

pytestmark = pytest.mark.filterwarnings("ignore::pyro_shuffle.DataWarning")
ROWS = 240


def study(noise):
    """Each output follows `eta`, with that much noise on the scale of its link."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(ROWS, 2)), columns=["x", "exposure"])
    table = table.assign(site=np.arange(ROWS) // 3, clinic=np.arange(ROWS) % 8, trials=random.integers(5, 9, ROWS))
    eta = random.normal(0.7 * table["x"], noise)
    life = np.exp(-(eta + table["exposure"]) / 3)
    return table.assign(
        y=eta,
        amount=np.exp(eta),
        exposed=np.exp(eta + table["exposure"]),
        spent=np.exp(eta) * (random.random(ROWS) < 0.9),
        share=expit(eta),
        votes=np.round(100_000 * expit(eta)),
        by_clinic=eta + random.normal(size=8)[table["clinic"]] * (1 + table["x"]),
        time=life.clip(upper=1.7),
        event=1.0 * (life < 1.7),
        grade=np.digitize(eta, [-0.5, 0.5]),
        hits=random.binomial(5, expit(eta)),
    )


def target_of(formula, noise=1.0, **options):
    table = study(noise)
    people = table[["site", "x", "exposure", "clinic", "trials"]]
    answers = table.drop(columns=["x", "exposure", "clinic"])
    extras = {"extras": "trials"} if options.get("trials") == "trials" else {}
    if isinstance(formula, str):
        data = ps.Data.from_tables(people, answers.drop(columns="trials"), by="site", formula=formula, **extras)
    else:
        data = ps.Data.from_tables(people, answers, "site", formula, ["x"], **extras)
    rows = data.rows.to(torch.device("cpu"))
    with isolated(rows, 0):
        return checked_target(ps.ShuffledRegression(**options), rows)


def chosen(target, linking=None):
    with isolated(target.rows, 0):
        return linking_program(linking, target, ps.MCMC())


@pytest.mark.parametrize(
    ("formula", "options", "expected"),
    [
        ("grade ~ x", {"likelihood": "categorical"}, FamilyLinkingModel),
        ("hits ~ x", {"likelihood": "binomial", "trials": "trials"}, FamilyLinkingModel),
        (["hits", "trials"], {"likelihood": "binomial"}, FamilyLinkingModel),
        ("hits ~ x", {"likelihood": "binomial", "trials": 5}, ps.LinkingModel),
        ("grade ~ x", {"likelihood": "ordinal"}, ps.LinkingModel),
        ("Surv(time, event) ~ x", {"likelihood": "cox"}, ps.LinkingModel),
    ],
)
def test_each_family_gets_a_linking_model_that_can_describe_it(formula, options, expected):
    target = target_of(formula, **options)
    assert type(chosen(target)[0]) is type(chosen(target, "flexible")[0]) is expected
    if expected is FamilyLinkingModel:
        with pytest.raises(ValueError, match=r"ranks, which cannot describe.*linking='flexible'"):
            chosen(target, ps.LinkingModel())


@pytest.mark.parametrize(
    ("targets", "options"),
    [(["time", "event"], {}), (["hits", "grade"], {"likelihood": "binomial", "trials": "trials"})],
)
def test_several_outputs_are_not_taken_for_the_parts_of_one(targets, options):
    target = target_of(targets, **options)
    program, notes = chosen(target)
    assert program is None and "one output a row" in notes[0]
    with pytest.raises(ps.DataError, match="one output for each row"):
        chosen(target, "flexible")


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("log(amount) ~ x", {}),
        ("exposed ~ x + offset(exposure)", {"likelihood": "gamma"}),
        ("spent ~ x", {"likelihood": "hurdle_gamma"}),
        ("share ~ x", {"likelihood": "beta"}),
        ("votes ~ x", {"likelihood": "binomial", "trials": 100_000}),
        ("Surv(time, event) ~ x + offset(exposure)", {"likelihood": "weibull"}),
        ("by_clinic ~ x + (1 + x | clinic)", {}),
    ],
)
@pytest.mark.parametrize("noise", [0.003, 0.3])
def test_little_noise_is_judged_on_the_models_own_scale(formula, options, noise):
    target = target_of(formula, noise, **options)
    is_little = noise < 0.01
    assert proves_nearly_exact(target, torch.arange(ROWS)[None]) == is_little
    if "|" not in formula:  # the groups' means cannot show that beforehand
        assert (chosen(target)[1] == [LITTLE_NOISE]) == is_little


@pytest.mark.parametrize("likelihood", ["ordinal", "poisson"])
def test_grades_and_small_counts_never_have_little_noise(likelihood):
    target = target_of("grade ~ x", 0.0, likelihood=likelihood)
    assert type(chosen(target)[0]) is ps.LinkingModel
    assert not proves_nearly_exact(target, torch.arange(ROWS)[None])
