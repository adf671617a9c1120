"""The finding `ecological`: an estimate rests on differences between groups, and moves with what is assumed of them.

The linking model's site `context` lets the slope between groups differ from that within them. The data say little about
it, so its prior is an assumption. How the estimates vary with it from one pairing to the next tells what another would
give, without another fit: moving a Normal prior's mean by m moves a posterior mean by Cov(estimate, site) m / sd².
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd

from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.estimate import Pooled
from pyro_shuffle.posterior.names import entries

_MOVED = 2.0  # prior deviations by which the assumption is moved either way
_MOST_MOVE = 0.7  # posterior deviations by which an estimate may follow
_MOST_CORRECTION = 1.0  # posterior deviations between an estimate and that for groups that are alike
_FEWEST_PAIRINGS = 10  # for each entry of `context`
_FEWEST_IN_ALL = 100


def between_groups(estimate: Pooled, posterior: Mapping[str, np.ndarray]) -> pd.DataFrame | None:
    """The table of `Diagnosis.between_groups` for the sites of `posterior`. None if there are too few pairings."""
    if estimate.contexts is None or not posterior:
        return None
    contexts = estimate.contexts.double().cpu().numpy()
    chains, pairings, count = contexts.shape
    if chains * pairings < max(_FEWEST_IN_ALL, _FEWEST_PAIRINGS * count):
        return None
    contexts = contexts[:, estimate.history["pairing"].to_numpy()[: estimate.points.shape[1]]].reshape(-1, count)
    draws = np.column_stack([value.reshape(len(contexts), -1) for value in posterior.values()])
    mean = draws.mean(0)
    centre = contexts.mean(0)
    if_alike = mean - centre @ np.linalg.lstsq(contexts - centre, draws - mean)[0]
    move = _MOVED * _covariance_norms(contexts - centre, draws - mean, 2 * chains)
    index = [label for name, value in posterior.items() for label in entries(estimate.target, name, value.shape[2:])]
    columns = {"mean": mean, "sd": draws.std(0), "if_alike": if_alike, "lowest": mean - move, "highest": mean + move}
    return pd.DataFrame(columns, pd.Index(index, name="parameter"))


def _covariance_norms(contexts: np.ndarray, draws: np.ndarray, parts: int) -> np.ndarray:
    """The length of each column's covariance with `contexts`. Products across `parts` leave Monte Carlo error out."""
    pieces = zip(np.array_split(contexts, parts), np.array_split(draws, parts), strict=True)
    covariances = np.stack([left.T @ right / len(left) for left, right in pieces])
    across = np.square(covariances.sum(0)).sum(0) - np.square(covariances).sum((0, 1))
    return np.sqrt(across.clip(min=0) / (parts * (parts - 1)))


def ecological_findings(table: pd.DataFrame | None) -> list[Finding]:
    if table is None:
        return []
    moves = (table["highest"] - table["mean"]) / _MOST_MOVE
    corrections = (table["if_alike"] - table["mean"]).abs() / _MOST_CORRECTION
    severity = (np.maximum(moves, corrections) / table["sd"]).fillna(0).to_numpy()
    if not (severity > 1).any():
        return []
    worst = table.iloc[int(severity.argmax())]
    others = int((severity > 1).sum()) - 1
    seen = (
        f"The estimate of {worst.name}, {worst['mean']:.3g} (sd {worst['sd']:.2g}), rests on differences between "
        f"groups. It would be {worst['if_alike']:.3g} if groups differed only by the columns given, and from "
        f"{worst['lowest']:.3g} to {worst['highest']:.3g} if they differed more than is usual in other ways."
    )
    seen += f" {others} more move{'s' * (others == 1)} likewise." * bool(others)
    advice = (
        "What holds between groups need not hold within them, so report that range too. To narrow it, add columns that "
        "describe the groups to the inputs' table, where they need not be among features=..., or give a finer key in "
        "by=... if the tables share one."
    )
    return [Finding("ecological", f"{seen} {advice}")]
