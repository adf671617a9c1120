"""What a fit returns."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_shuffle.infer import matches
from pyro_shuffle.infer.plan import Estimate, Plan
from pyro_shuffle.infer.point import require_counts
from pyro_shuffle.infer.predict import predict_mean
from pyro_shuffle.infer.target import Target, isolated


class Result:
    """A fitted model.

    Attributes:
        posterior: `{site: array (chain, draw, ...)}`, in the data's units. A point estimate is (1, 1, ...).
        plan: which update ran on which site, and whether it is exact. Print it.
        history: the objective at each epoch or iteration, and the validation score if there is one.
    """

    def __init__(self, target: Target, estimate: Estimate, seed: int) -> None:
        self._target, self._estimate, self._seed = target, estimate, seed
        self.plan: Plan = estimate.plan
        self.history: pd.DataFrame = estimate.history
        with isolated(target.data, seed):
            values = target.run(estimate.points[0, 0]).values
        self.posterior: dict[str, np.ndarray] = {
            name: value.detach().cpu().numpy()[None, None].copy() for name, value in values.items()
        }

    def __repr__(self) -> str:
        return f"{self.plan.method}\n{self.summary().to_string(max_rows=40)}"

    def predict(self, x: Any, extras: Mapping[str, Any] | None = None) -> np.ndarray:
        """The mean output for each row of `x`, in the output's own units: (N,) or (N, q).

        If the model was fitted to a frame, a frame's columns are found by name, and so are any extras in it.
        """
        data = self._target.data._with_inputs(x, extras)
        with isolated(data, self._seed):
            return predict_mean(self._target, self._estimate.predictors, data).cpu().numpy()

    def summary(self) -> pd.DataFrame:
        """A row for each parameter, such as `coef[age]`. For a point estimate, `mean` is the estimate."""
        names = [
            label for name, value in self.posterior.items() for label in self._labels(name, value.shape[2:])
        ]
        means = [value.mean((0, 1), dtype=float).reshape(-1) for value in self.posterior.values()]
        return pd.DataFrame({"mean": np.concatenate([[], *means])}, index=pd.Index(names, name="parameter"))

    def matches(self, top: int = 16) -> pd.DataFrame:
        """The `top` likeliest inputs of each observed output: `group`, `output`, `input` and `probability`.

        Rows go by their pandas labels, or else by position. `input` is missing for "no partner". For a point
        estimate the probabilities take the parameters as known, whatever candidates the fit used.
        """
        require_counts(top=top)
        return matches.match_table(self._target.data, self._pairs, top)

    @cached_property
    def _pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        point = self._estimate.points[0, 0]
        with isolated(self._target.data, self._seed):
            generator = torch.Generator(point.device).manual_seed(self._seed)
            return matches.pairs_at(self._target.run(point), self._estimate.matching, generator)

    def _labels(self, name: str, shape: tuple[int, ...]) -> list[str]:
        if not shape:
            return [name]
        data, site = self._target.data, self._target.sites.get(name)
        columns = {"x": data._x_labels.columns, "y": data._y_labels.columns}
        kinds = site.labels if site is not None and site.labels else _USUAL_LABELS.get(name, ())
        axes = [columns.get(kind) for kind in (*kinds, *[""] * len(shape))[: len(shape)]]
        ranges = [range(n) if a is None or len(a) != n else a for a, n in zip(axes, shape, strict=True)]
        return [f"{name}[{', '.join(map(str, index))}]" for index in itertools.product(*ranges)]


_USUAL_LABELS = {"coef": ("x", "y"), "intercept": ("y",), "sigma": ("y",)}
