"""What pictures and reports need of a `Result`, which lies above them in the import order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

import numpy as np
import pandas as pd

from pyro_shuffle.diagnostics.cost import ShuffleCost
from pyro_shuffle.diagnostics.diagnosis import Diagnosis
from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.plan import Plan
from pyro_shuffle.ncfr.aligned import Loadings
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.progress import working

if TYPE_CHECKING:
    from xarray import Dataset

Plot = TypeVar("Plot", bound=Callable[..., Any])


class Fitted(Protocol):
    """A `ps.Result`."""

    posterior: dict[str, np.ndarray]
    plan: Plan
    history: pd.DataFrame
    fit: Fit
    diagnosis: Diagnosis
    progress: bool

    @property
    def linking(self) -> Fitted | None: ...

    def predict(self, x: Any, extras: Mapping[str, Any] | None = None) -> np.ndarray: ...

    def factors(self, prob: float = 0.9, *, rows: bool = True) -> Dataset: ...

    def loadings(self) -> Loadings: ...

    def diagnose(self) -> list[Finding]: ...

    def shuffle_cost(self) -> ShuffleCost: ...


def shows_progress(plot: Plot) -> Plot:
    """For a picture that may be slow, whose first argument is the result."""

    @wraps(plot)
    def draw(result: Fitted, *args: Any, **kwargs: Any) -> Any:
        with working("Drawing", result.progress):
            return plot(result, *args, **kwargs)

    return cast(Plot, draw)
