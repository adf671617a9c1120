"""What the user says of the columns, and the tables opened for those roles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import keys, reading
from pyro_shuffle.tables.options import Values, names
from pyro_shuffle.tables.table import Table


class Roles(NamedTuple):
    """Each entry is a name, several names or None."""

    target: Any
    features: Any
    by: Any
    extras: Any
    categorical: Any
    row_labels: Any
    drop_incomplete: bool


def open_for(roles: Roles, sources: Mapping[str, Any], values: Values, options: Mapping[str, Any]) -> list[Table]:
    """The inputs' table and the outputs', or one table that holds both."""
    if isinstance(roles.extras, Mapping):
        raise DataError("extras names columns of the inputs' table, such as extras=['years']. Add the values to it.")
    key = keys.spelt(roles.by)
    of_inputs = [*(left for left, _ in key), *names(roles.features), *names(roles.extras), *names(roles.categorical)]
    of_outputs = [*(right for _, right in key), *names(roles.target)]
    wanted = [of_inputs, of_outputs] if len(sources) == 2 else [of_inputs + of_outputs]
    tables = reading.open_tables(sources, values, options, wanted)
    reading.check_columns(tables, values)
    return tables
