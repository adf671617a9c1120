"""Rows under one completion: with a value for each input in the columns that are carried or have missing cells."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.scaling import Moments
from pyro_shuffle.tables.predictors import Donors

_FEWEST_PAIRS = 20  # from which the priors' scales can be learned


def completed_inputs(rows: Rows, donors: Donors) -> tuple[Tensor, dict[str, Tensor]]:
    """x, and the extras that change with it, for all the rows. A filler repeats row 0."""
    names = rows.names
    assert names.predictors is not None and names.encoding is not None
    x, extras = names.predictors.encoded(names.encoding, donors)
    source = torch.arange(len(rows), device=rows.x.device)
    source = source * (source < rows.num_inputs)
    padded = {name: torch.tensor(values, device=source.device).to(rows.x)[source] for name, values in extras.items()}
    return torch.tensor(x, device=source.device).to(rows.x)[source], padded


def completed(rows: Rows, donors: Donors) -> Rows:
    """The same whole rows under a completion. The moments on which the priors rest stay as they were."""
    assert rows.names.predictors is not None
    x, extras = completed_inputs(rows, donors)
    count = rows.num_inputs
    fitted_extras = {**rows.scaling.fitted_extras, **{name: values[:count] for name, values in extras.items()}}
    return replace(
        rows,
        x=x,
        extras={**rows.extras, **extras},
        scaling=replace(rows.scaling, fitted_x=x[:count], fitted_extras=fitted_extras),
        names=replace(rows.names, predictors=rows.names.predictors._replace(donors=donors)),
    )


def rescaled(rows: Rows, donors: Donors, table: np.ndarray) -> Rows:
    """The same rows, whose priors and formula rest on the pairs of one completion, where `table` gives the outputs.

    Until then they rest on arbitrary pairs, under which a term such as I(end - start) can have quite another spread.
    """
    names = rows.names
    assert names.predictors is not None and names.encoding is not None
    inputs = np.flatnonzero(table[: rows.num_inputs] < rows.num_outputs)
    if len(inputs) < _FEWEST_PAIRS:
        inputs = np.arange(rows.num_inputs)
    encoding = names.encoding
    if encoding.design is not None:
        raw = {use: values[inputs] for use, values in names.predictors.raw(encoding, donors).items()}
        design = encoding.design.relearned(raw, len(inputs), names.predictors.uncertain(encoding))
        rows = replace(rows, names=replace(names, encoding=encoding._replace(design=design)))
    x, extras = completed_inputs(rows, donors)
    of_extras = {**rows.scaling.extras, **{name: Moments.of(values[inputs]) for name, values in extras.items()}}
    return replace(rows, scaling=replace(rows.scaling, x=Moments.of(x[inputs]), extras=of_extras))


def carried_by(rows: Rows, matching: Tensor) -> Rows:
    """The same completed rows, in which each input has whatever travels with its output under `matching`."""
    predictors = rows.names.predictors
    if predictors is None or predictors.donors is None:
        return rows
    assert rows.names.encoding is not None
    outputs = matching[: rows.num_inputs].cpu().numpy().clip(max=rows.num_outputs)
    donors = dict(predictors.donors)
    for column, values in zip(rows.names.encoding.features, predictors.values, strict=True):
        if column.name in predictors.carried:
            is_given = ~np.isnan(np.append(values, np.nan)[outputs])
            donors[column.name] = np.where(is_given, outputs, donors[column.name])
    return completed(rows, donors)


def refuse_unknown_features(rows: Rows) -> None:
    """For inference that takes x as it stands."""
    if (unknown := what_is_unknown(rows)) is not None:
        raise ValueError(f"In these data {unknown}, so data.x holds arbitrary values there. Only ps.fit draws them.")


def what_is_unknown(rows: Rows) -> str | None:
    """Why each input's features are not all known, as a clause. None if they are."""
    names = rows.names
    return None if names.predictors is None or names.encoding is None else names.predictors.describe(names.encoding)
