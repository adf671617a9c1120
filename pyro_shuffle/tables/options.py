"""What the user says of a table, where it cannot say so itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from pyro_shuffle.errors import DataError

_CHOICES = {
    "decimal": (".", ","),
    "quote": ('"', "'", "none"),
    "header": (True, False),
    "date_order": ("dmy", "mdy"),
    "totals": ("drop", "keep"),
}


class Reading(NamedTuple):
    """The options that each table has for itself."""

    encoding: str | None = None
    sep: str | None = None
    decimal: str | None = None
    skip_rows: int | None = None
    sheet: str | int | None = None
    row_names: bool = False
    skip_footer: int | None = None
    header: bool | None = None
    quote: str | None = None
    date_order: str | None = None
    totals: str | None = None

    def check(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value is not None and value not in choices:
                raise DataError(f"{name}={value!r} is unknown. Give {' or '.join(map(repr, choices))}.")
        for name in ("skip_rows", "skip_footer"):
            value = getattr(self, name)
            if value is not None and not (pd.api.types.is_integer(value) and value >= 0):
                raise DataError(f"{name}={value!r} is not a count of lines. Give a whole number from 0.")


class Values(NamedTuple):
    """The options about cells, which all the tables of a call share."""

    na_values: tuple[str, ...] = ()  # "age=99" holds for one column
    as_written: tuple[Any, ...] = ()  # columns whose odd cells are real
    loose_categories: bool = False

    @classmethod
    def of(cls, na_values: Any = None, as_written: Any = None, loose_categories: bool = False) -> Values:
        """From the forms in which a user may give them."""
        if isinstance(na_values, Mapping):
            codes = [f"{column}={code}" for column, codes in na_values.items() for code in names(codes)]
        else:
            codes = [str(code).strip() for code in names(na_values)]
        return cls(tuple(codes), tuple(names(as_written)), loose_categories)

    def codes(self, column: Any) -> list[str]:
        """The codes for a missing value that hold in a column."""
        prefix = f"{column}=".casefold()
        return [code[len(prefix) :] if code.casefold().startswith(prefix) else code for code in self.na_values]


def names(value: Any) -> list[Any]:
    """One name or several, as a list."""
    if value is None:
        return []
    return list(value) if pd.api.types.is_list_like(value) else [value]
