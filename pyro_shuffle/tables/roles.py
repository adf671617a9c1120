"""What the user says of the columns, and the tables opened for those roles."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from pyro_shuffle.errors import DataError
from pyro_shuffle.tables import keys, reading
from pyro_shuffle.tables.formulas.syntax import Formula, parse
from pyro_shuffle.tables.options import Values, names
from pyro_shuffle.tables.table import Table


class Roles(NamedTuple):
    """The first six entries are each a name, several names or None."""

    target: Any
    features: Any
    by: Any
    extras: Any
    categorical: Any
    row_labels: Any
    drop_incomplete: bool
    weights: Any = None
    reference: Any = None  # the baseline category of some columns, by name
    levels: Any = None  # the order of the targets' categories
    repeats: Any = None  # how many outputs an input has, or the column that says
    formula: Formula | None = None
    impute: bool = False
    output_columns: Any = None  # of a table that holds both sides: those that came with the target

    def with_formula(self, text: Any) -> Roles:
        """If there is a formula, the target and the features are its raw columns."""
        if text is None:
            return self
        if self.target is not None or self.features is not None:
            raise DataError("The formula names the target and the features, so leave out target=... and features=....")
        formula = parse(text)
        reference = self.reference
        for name, level in formula.baselines if isinstance(reference, Mapping | None) else ():
            reference = {name: level, **(reference or {})}
            if str(reference[name]) != str(level):
                raise DataError(f"Column {name!r} is given two baselines, {level!r} and {reference[name]!r}. Keep one.")
        return self._replace(target=formula.outputs, features=formula.inputs, formula=formula, reference=reference)

    def baselines(self, table: Table) -> dict[Hashable, object]:
        """Those of `reference` whose columns `table` has, as it spells them."""
        found = {table.find(name): level for name, level in (self.reference or {}).items()}
        return {name: level for name, level in found.items() if name is not None}


def open_for(roles: Roles, sources: Mapping[str, Any], values: Values, options: Mapping[str, Any]) -> list[Table]:
    """The inputs' table and the outputs', or one table that holds both."""
    if isinstance(roles.extras, Mapping):
        raise DataError("extras names columns of the inputs' table, such as extras=['years']. Add the values to it.")
    if roles.reference is not None and not isinstance(roles.reference, Mapping):
        raise DataError("reference maps columns to their baselines, such as reference={'region': 'North'}.")
    if roles.weights is not None and not isinstance(roles.weights, str | int):
        raise DataError("weights names a column of the inputs' table, such as weights='w'. Add the values to it.")
    if not isinstance(roles.impute, bool):
        raise DataError(f"impute is {roles.impute!r}. Give True to draw every missing feature, or False.")
    if roles.output_columns is not None and len(sources) == 2:
        raise DataError("output_columns is for data that came in one table. Here each column's side is known.")
    key = keys.spelt(roles.by)
    of_inputs = [*(left for left, _ in key), *names(roles.features), *names(roles.extras), *names(roles.categorical)]
    of_outputs = [*(right for _, right in key), *names(roles.target)]
    wanted = [of_inputs, of_outputs] if len(sources) == 2 else [of_inputs + of_outputs]
    tables = reading.open_tables(sources, values, options, wanted)
    reading.check_columns(tables, values)
    return tables
