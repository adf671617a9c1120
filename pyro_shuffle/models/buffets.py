"""The buffet prior of `NCFR`, and the handler that makes the rows of any model's buffet independent."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

import pyro
from pyro.poutine.messenger import Messenger

from pyro_shuffle.data import Data
from pyro_shuffle.distributions.buffet import BuffetUsage, IndianBuffet
from pyro_shuffle.distributions.spiked import Switches
from pyro_shuffle.models.priors import COORDINATES, Coordinates


@dataclass(frozen=True)
class IBP:
    """An Indian buffet prior on which factors each row uses, and so on how many there are.

    Args:
        alpha: the mean number of factors in a row. By default it is learned.
        concentration: the second parameter of the two-parameter buffet. Above 1, it favours more and rarer factors.
        max_factors: the cap on their number. By default twice the number of outputs plus 8, and at most 64.
    """

    alpha: float | None = None
    _: KW_ONLY
    concentration: float = 1.0
    max_factors: int | None = None

    def __post_init__(self) -> None:
        if self.alpha is not None:
            _require_positive("alpha", self.alpha)
        _require_positive("concentration", self.concentration)
        if self.max_factors is not None and not (isinstance(self.max_factors, Integral) and self.max_factors > 0):
            raise ValueError(f"max_factors is {self.max_factors!r}. Give a whole number of 1 or more.")


def _require_positive(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < float("inf")):
        raise ValueError(f"{name} is {value!r}. Give a positive number, or a prior in NCFR(priors=...).")


def usage_site(name: str) -> str:
    return f"{name}_usage"


def with_usage(model: Callable[[Data], Any]) -> Callable[[Data], Any]:
    """The same model, in which each `IndianBuffet` site is drawn given a new site for its features' rates."""
    fitted_rows: dict[str, int] = {}

    def split(data: Data) -> Any:
        with _Usage(data, fitted_rows):
            return model(data)

    return split


class _Usage(Messenger):
    def __init__(self, data: Data, fitted_rows: dict[str, int]) -> None:
        super().__init__()
        self._data = data
        self._fitted_rows = fitted_rows  # each buffet's number of rows when the model first ran

    def _pyro_sample(self, msg: dict[str, Any]) -> None:
        name = msg["name"]
        fn = msg["fn"]
        if not isinstance(fn, IndianBuffet) or msg["value"] is not None:
            return
        if fn.batch_shape or msg["cond_indep_stack"] or msg["mask"] is not None or msg["scale"] != 1:
            raise ValueError(f"The buffet {name!r} is batched, scaled or masked. Sample it alone, outside any plate.")
        rows = self._fitted_rows.setdefault(name, fn.rows)
        marks = {COORDINATES: Coordinates(unlabelled=True)}
        usage = pyro.sample(usage_site(name), BuffetUsage(fn.alpha, rows, fn.slots, fn.concentration), infer=marks)
        # A feature has some row among all the fitted ones, but need have none among a few of them, or new ones.
        follows_data = rows == self._data.rows.groups.rows
        msg["fn"] = Switches(usage, fn.rows, nonempty=self._data.rows.whole or not follows_data)
        msg["infer"] = msg["infer"] | marks
