"""What a fit with survey weights assumes, and the data contradict."""

from __future__ import annotations

import numpy as np
import pandas as pd

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.data.weighting import effective_weights
from pyro_shuffle.errors import Finding
from pyro_shuffle.models.group_effects import groups_of

_FEWEST_ROWS = 20  # effective ones
_ROWS_EACH = 5  # for each column of x
_MOST_BETWEEN = 0.1  # variance of the levels' mean weights, over the square of the mean weight
_MOST_SHIFT = 2.0  # standard deviations between a weighted estimate and the unweighted one


def weight_findings(rows: Rows) -> list[Finding]:
    weights = effective_weights(rows)
    if weights is None:
        return []
    findings = []
    worth = float(weights.sum())
    if worth < max(_FEWEST_ROWS, _ROWS_EACH * rows.x[0].numel()) and worth < 0.9 * rows.num_inputs:
        message = (
            f"With their survey weights, the {rows.num_inputs:,} rows are worth only about {worth:,.0f}. A variance "
            "for the design cannot be estimated well from so few, and the intervals are unreliable. Trim the "
            "largest weights, or fit fewer terms."
        )
        findings.append(Finding("approximate", message))
    for group in groups_of(rows):
        levels = rows.extras[group.level_extra][: rows.num_inputs].cpu().numpy()
        if _variance_between(weights[: rows.num_inputs].cpu().numpy(), levels) > _MOST_BETWEEN:
            message = (
                f"The survey weights differ between the levels of {group.name}, but the population of its group "
                "effects counts each level once. If levels were sampled with chances that depend on the output, the "
                "intercept and the effects of whatever describes a level are biased. Compare with a fit that leaves "
                "the group effect out, or add the columns that decided those chances."
            )
            findings.append(Finding("approximate", message))
    return findings


def _variance_between(weights: np.ndarray, levels: np.ndarray) -> float:
    """That of the levels' mean weights, relative to the mean, and less what chance would give."""
    relative = pd.Series(weights / weights.mean())
    by_level = relative.groupby(levels)
    spare = len(levels) - by_level.ngroups
    within = float(np.square(relative - by_level.transform("mean")).sum()) / max(spare, 1)
    return float(relative.var()) - within if spare else 0.0


def unweighted_pairs_findings(rows: Rows, weighted: pd.DataFrame, unweighted: pd.DataFrame) -> list[Finding]:
    """For the summaries of one model's two stages. The first found the pairs without knowing the weights."""
    assert rows.weights is not None
    weights = pd.Series(rows.weights[: rows.num_inputs].cpu().numpy())
    spread_within = weights.groupby(rows.groups.of_input[: rows.num_inputs].cpu().numpy()).std().fillna(0).max()
    shifts = ((weighted["mean"] - unweighted["mean"]).abs() / weighted["sd"]).dropna()
    if not (shifts > _MOST_SHIFT).any() or (rows.mismatch is None and spread_within < 1e-9):
        return []
    worst = shifts.idxmax()
    message = (
        f"The survey weights move {worst} from {unweighted['mean'][worst]:.3g} to {weighted['mean'][worst]:.3g}, so "
        "they tell something of the outputs that the model does not. It found the pairs without them, and the "
        "estimates keep part of the unweighted fit's bias. Pass linking='flexible', with one target, or a linking "
        "model of your own that reads the weights."
    )
    return [Finding("misfit", message)]
