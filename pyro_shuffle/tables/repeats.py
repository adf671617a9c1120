"""Inputs with several outputs each, such as two samples a person. Each input then has a row for each of its outputs."""

from __future__ import annotations

from collections.abc import Hashable
from numbers import Integral
from typing import Any

import numpy as np

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import limits, numbers
from pyro_shuffle.tables.keys import Keys
from pyro_shuffle.tables.table import Table

EXTRA = "repeat_of"
"""The name of the extra that holds each row's input, as a code from 0. The rows of one input follow each other."""

_FEWEST_EACH = 1.4  # outputs for an input, from which the sizes are looked into
_EVENNESS = 0.5  # the variance of the groups' sizes over that of a random sample, below which they are too even
_CHANCE = 1e-4


def column(inputs: Table, repeats: Any) -> list[Hashable]:
    """The column that `repeats` names, if it is not a number."""
    return inputs.require([repeats], "the repeats") if isinstance(repeats, str) else []


def counts(inputs: Table, outputs: Table, repeats: Any) -> np.ndarray:
    """How many outputs each row of `inputs` has."""
    if inputs is outputs:
        raise DataError("repeats is for two tables. In one, each output has a row of inputs already, so leave it out.")
    if isinstance(repeats, str):
        (name,) = column(inputs, repeats)
        advice = "It must hold how many outputs each input has."
        values = numbers.read(inputs, name, advice=advice).values
        inputs.refuse(~(values >= 0) | (values % 1 != 0), name, "{cell}, which is no whole number from 0,", advice)
    elif isinstance(repeats, Integral) and not isinstance(repeats, bool) and int(repeats) >= 1:
        values = np.full(len(inputs), float(repeats))
    else:
        raise DataError(
            f"repeats is {repeats!r}. Give how many outputs each input has, or the column of {inputs.name} that says."
        )
    if not values.any():
        raise DataError(f"Column {repeats!r} of {inputs.name} is 0 in every row. Name another for repeats=....")
    limits.check_size(
        "With its repeats, the inputs' table", int(values.sum()), len(inputs.frame.columns), "Check them."
    )
    inputs.notes.add(f"With repeats={repeats!r}, the {len(inputs):,} inputs have room for {values.sum():,.0f} outputs.")
    return values.astype(np.int64)


def check_sizes(keys: Keys, inputs: Table, outputs: Table) -> None:
    """Stop if the outputs outnumber the inputs more evenly than strangers would.

    If the inputs are a sample of the outputs' people, a group's number of inputs is binomial given that of its outputs.
    """
    from scipy.stats import chi2  # slow to import

    of_inputs, of_outputs = keys.sizes()
    of_inputs = of_inputs[of_outputs > 0]
    of_outputs = of_outputs[of_outputs > 0]
    share = of_inputs.sum() / of_outputs.sum()
    statistic = (np.square(of_inputs - share * of_outputs) / (of_outputs * share * (1 - share))).sum()
    freedom = len(of_outputs) - 1
    if freedom and statistic < _EVENNESS * freedom and chi2.cdf(statistic, freedom) < _CHANCE:
        each = round(1 / share)
        number = f"repeats={each}, or " if each > 1 else ""
        raise DataError(
            f"In nearly every group, {outputs.name} has about {1 / share:.2g} rows for each row of {inputs.name}. If "
            f"an input has several outputs, such as two samples a person, pass {number}repeats='COLUMN' for a column "
            "that counts them. If the spare outputs are other people's, pass overlap='full'."
        )


def note_spare_outputs(keys: Keys, dropped: int, outputs: Table) -> None:
    """Warn if `repeats` leaves too little room in most groups. The outputs of `dropped` inputs need none."""
    of_inputs, of_outputs = keys.sizes()
    spare = (of_outputs - of_inputs)[of_inputs > 0]
    if (spare > 0).sum() - dropped > len(spare) / 2:
        line = (
            f"In most groups {outputs.name} has more rows than repeats makes room for, and the "
            f"{spare.clip(min=0).sum():,} spare ones are taken for other people's. Raise repeats to the most outputs "
            "that an input has, or if they are other people's, pass overlap='full'."
        )
        outputs.notes.add(line, urgent=True)


def may_repeat(keys: Keys) -> bool:
    """Whether the groups that have outputs have many more of them than of inputs."""
    of_inputs, of_outputs = keys.sizes()
    return bool(0 < _FEWEST_EACH * of_inputs[of_outputs > 0].sum() <= of_outputs.sum())
