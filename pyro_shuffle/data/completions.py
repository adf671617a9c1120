"""Rows under one completion: with a value for each input in the columns that are carried or have missing cells."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.tables.predictors import Donors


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


def refuse_unknown_features(rows: Rows) -> None:
    """For inference that takes x as it stands."""
    if (unknown := what_is_unknown(rows)) is not None:
        raise ValueError(f"In these data {unknown}, so data.x holds arbitrary values there. Only ps.fit draws them.")


def what_is_unknown(rows: Rows) -> str | None:
    """Why each input's features are not all known, as a clause. None if they are."""
    names = rows.names
    return None if names.predictors is None or names.encoding is None else names.predictors.describe(names.encoding)
