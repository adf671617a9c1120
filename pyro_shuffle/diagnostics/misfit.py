"""Posterior predictive checks on statistics that are the same under every matching.

A matching can hide a wrong model: it pairs the outputs so that the residuals look well. It cannot change the outputs'
distribution, or their sums within groups. Those are compared with the same statistics of simulated outputs.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Generator
from torch.distributions import Distribution, constraints

from pyro_shuffle.distributions.family import FamilyDistribution
from pyro_shuffle.distributions.mismatch import Mismatched, of_true_pairs
from pyro_shuffle.distributions.outputs import cells
from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.models.mismatch import RATE
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.posterior.predictions import simulations
from pyro_shuffle.posterior.values import evenly
from pyro_shuffle.program.target import Target

_CELLS, _MOST_CELLS = 30_000, 4_000_000  # of y that are checked; of all the replicates
_REPLICATES = 300
_CHANCE = 0.0005  # of a false alarm in each tail; the test of the whole shape, which sees most, gets six shares
_MOST_FALSE = 0.4  # share of the doubtful pairs
_WIDEST_RATE = 0.45  # of that share's 90% interval
# For each statistic, the smallest departure that matters. Enough rows make any departure surprising.
_MATTERS = {
    "standardised mean": 0.1,
    "standardised log variance": 0.2,
    "skewness": 0.3,
    "log kurtosis": 0.3,
    "share at the commonest value": 0.1,  # above what rounding gives
    "distance from the expected quantiles": 0.05,
    "slope of group means on their predictions": 0.08,
    "curvature of group means in their predictions": 0.1,
    "trend of group means along the inputs": 0.1,
}


class Replicates(NamedTuple):
    """Some whole groups' outputs, beside simulations of them from the fit."""

    observed: np.ndarray  # (n, q), with NaN where missing
    simulated: np.ndarray  # (R, n, q), in a random order within groups, with NaN in the same cells
    x: np.ndarray  # (n, d): those groups' inputs, standardised
    starts: np.ndarray  # (G,): each group's first row
    # Where a family's outputs are no measurements: named numbers (1 + R, n) to check instead, the observed first
    stand_ins: dict[str, np.ndarray] | None = None
    copies: int = 1  # successive simulations that share one draw of the parameters


def replicate(
    target: Target, engine: Engine, points: torch.Tensor, matching: torch.Tensor, generator: Generator
) -> Replicates | None:
    """None if every group has outputs that the model does not explain, or if the likelihood cannot be sampled.

    That includes one whose samples never vary in a column, such as a censoring flag: it leaves out how y was observed.
    """
    rows, groups = target.rows, target.rows.groups
    assert rows.y is not None
    width = rows.y[0].numel()
    order = uniform(points, generator, groups.count).argsort()
    if rows.real is not None:
        order = order[(groups.sum((~rows.real).long()) == 0)[order]]
    if not len(order):
        return None
    before = groups.sizes[order].cumsum(0) - groups.sizes[order]
    chosen = torch.zeros_like(groups.sizes, dtype=torch.bool).index_fill(
        0, order[before < max(_CELLS // width, 500)], True
    )
    kept = chosen[groups.of_position]
    inputs, outputs, group = groups.inputs[kept], groups.outputs[kept], groups.of_position[kept]
    if (step := len(inputs) // max(_CELLS // width, 500)) > 2:  # of a huge group, some pairs of a posterior `matching`
        inputs, outputs, group = inputs[::step], matching[inputs[::step]], group[::step].contiguous()
    count = max(min(_REPLICATES, _MOST_CELLS // (len(inputs) * width)), 20)
    points = evenly(points, min(count, engine.check_points))
    copies = -(-count // len(points))
    if target.has_row_sites:  # each replicate needs its own per-row sites
        points, copies = points.repeat(copies, 1), 1
    try:
        drawn = simulations(target.for_new_rows(), points, rows.take(inputs), copies)
    except (NotImplementedError, ValueError):
        return None
    observed, drawn = rows.y[outputs].reshape(len(inputs), -1), drawn.reshape(len(drawn), len(inputs), -1)
    fn = of_true_pairs(target.for_new_rows().run(points[0], rows.take(inputs[:2])).fn)
    is_stuck = (drawn == drawn[0, 0]).all((0, 1)) & (rows.scaling.y.mean != drawn[0, 0])
    if not isinstance(fn, FamilyDistribution) and len(is_stuck) > 1 and is_stuck.any():
        return None
    if observed.isnan().any():
        keys = group + uniform(group.double(), generator, *drawn.shape[:2])
        drawn = drawn.gather(1, keys.argsort(1)[..., None].expand_as(drawn)).masked_fill(observed.isnan(), torch.nan)
    x = ((rows.x[inputs] - rows.scaling.x.mean) / rows.scaling.x.sd).flatten(1)
    starts = torch.searchsorted(group, group.unique())
    parts = (part.cpu().numpy() for part in (observed.double(), drawn.double(), x, starts))
    return Replicates._make([*parts, _stand_ins(fn, torch.cat([observed[None], drawn])), copies])


def _stand_ins(fn: Distribution, y: torch.Tensor) -> dict[str, np.ndarray] | None:
    """For outputs (1 + R, n, q)."""
    if not isinstance(fn, FamilyDistribution):
        return None
    found = fn.checked((y if fn.event_shape else y[..., 0]).nan_to_num())
    if found is None:
        return None
    return {name: part.double().masked_fill(y.isnan().any(-1), torch.nan).cpu().numpy() for name, part in found.items()}


def statistics(replicates: Replicates) -> dict[str, np.ndarray]:
    """Each statistic, (1 + R, q): of the observed outputs first, and then of each replicate."""
    y = np.concatenate([replicates.observed[None], replicates.simulated])
    seen, commonest = ~np.isnan(y[0]), pd.DataFrame(y[0]).mode().reindex([0]).to_numpy()[0]
    counts, ties = seen.sum(0), y == commonest
    y = np.where(seen, y, 0.0)
    y = (y - y[0].sum(0) / counts) * seen
    y /= np.sqrt(np.square(y[0]).sum(0) / counts).clip(min=1e-300)
    mean = y.sum(1) / counts
    centred = (y - mean[:, None]) * seen
    squares = np.square(centred)
    variance = squares.sum(1) / counts
    found = {
        "standardised mean": mean,
        "standardised log variance": np.log(variance),
        "skewness": np.einsum("rnq,rnq->rq", squares, centred) / counts / variance**1.5,
        "log kurtosis": np.log(np.einsum("rnq,rnq->rq", squares, squares) / counts / variance**2),
        "share at the commonest value": ties.sum(1) / counts * (ties[0].sum(0) >= 5),
    }
    # As in the Shapiro-Francia test. Missing cells sort last, and then count as 0.
    ordered = np.nan_to_num(np.sort(np.where(seen, centred / np.sqrt(variance[:, None]), np.nan), 1))
    found["distance from the expected quantiles"] = np.sqrt(np.square(ordered - ordered[1:].mean(0)).sum(1) / counts)
    if len(replicates.starts) < 5:
        return found

    # Sums are weighted so that each group's has about the variance of one row.
    weights = np.sqrt(np.add.reduceat(seen, replicates.starts, 0, dtype=float))
    sums = np.add.reduceat(centred, replicates.starts, 1) / weights.clip(min=1)
    expected = sums[1:].mean(0)
    residuals, energy = sums - expected, np.square(expected).sum(0)
    # Each replicate is compared with the mean of the others, as the data are.
    own = np.square(residuals).sum(1) / (len(y) - 2) * (np.arange(len(y)) > 0)[:, None]
    excess = (residuals * expected).sum(1) - own
    excess[0] -= excess[0].clip(0, _doubt(residuals[1:], replicates.copies))
    found["slope of group means on their predictions"] = 1 + excess / energy
    curve = np.square(expected / weights.clip(min=1)) * weights
    for axis in (weights, expected):
        curve = curve - axis * (curve * axis).sum(0) / np.square(axis).sum(0)
    curve /= np.sqrt(np.square(curve).mean(0))
    found["curvature of group means in their predictions"] = (residuals * curve).mean(1)
    sizes = np.diff(replicates.starts, append=len(seen))
    if replicates.x.shape[1] < len(sizes) / 2:
        axes = np.linalg.qr(np.add.reduceat(replicates.x, replicates.starts, 0) / np.sqrt(sizes)[:, None])[0]
        found["trend of group means along the inputs"] = np.sqrt(np.square(axes.T @ residuals).sum(1) / len(sizes))
    return found


def _doubt(residuals: np.ndarray, copies: int) -> np.ndarray | float:
    """The posterior variances of the groups' predictions, summed, from the simulations' `residuals` (R, G, q).

    An effect that is shrunk follows its own rows only part of the way. So under a true model the observed residuals
    rise with the predictions, and the sum of their products is expected to be up to this much.
    """
    if copies < 2:
        return 0.0
    by_draw = residuals.reshape(-1, copies, *residuals.shape[1:])
    products = np.square(by_draw.sum(1)) - np.square(by_draw).sum(1)
    return (products.mean(0).sum(0) / (copies * (copies - 1))).clip(min=0)


def checks(replicates: Replicates) -> pd.DataFrame:
    """A row for each statistic, for the output on which it is most surprising. `on` names any stand-in."""
    from scipy.special import ndtri

    if replicates.stand_ins is not None:
        y = np.stack(list(replicates.stand_ins.values()), -1)
        table = checks(Replicates(y[0], y[1:], replicates.x, replicates.starts, copies=replicates.copies))
        return table.assign(output=0, on=np.array(list(replicates.stand_ins))[table["output"]])
    rows, varies = {}, pd.DataFrame(replicates.observed).nunique().to_numpy() > 1
    with np.errstate(all="ignore"):
        for name, values in statistics(replicates).items():
            observed, (low, centre, high) = values[0], np.quantile(values[1:], [0.005, 0.5, 0.995], 0)
            is_distance, above = name.startswith(("distance", "trend")), observed > centre
            away = np.log(values / centre) if name.startswith("distance") else values - centre
            side = (away[1:] > 0) == above  # some statistics are skewed, so take the spread on the observed side
            spread = np.sqrt(np.where(side, np.square(away[1:]), 0).sum(0) / side.sum(0).clip(min=1))
            scores = np.nan_to_num(away[0] / spread.clip(min=1e-9)).clip(-99, 99)
            # With many outputs, the most extreme of their statistics must be further out still.
            limit = -ndtri(_CHANCE * (6 if name.startswith("distance") else 1) / len(observed) ** 2)
            fails = (np.abs(scores) > limit) & ((observed < low) | (observed > high))
            fails &= (np.abs(observed - centre) > _MATTERS[name]) & (above | (not is_distance))
            fails, scores = fails & varies, scores * varies
            worst = int(np.argmax(np.abs(scores) + 1e12 * fails))
            lower, upper = np.quantile(values[1:, worst], [0.025, 0.975])
            rows[name] = worst, observed[worst], lower, upper, scores[worst], fails[worst]
    return pd.DataFrame.from_dict(rows, "index", columns=["output", "observed", "lower", "upper", "score", "fails"])


def rate_findings(draws: np.ndarray) -> list[Finding]:
    """The background can explain any outputs, so it takes over from a model that does not."""
    rate = draws.mean()
    lower, upper = np.quantile(draws, [0.05, 0.95])
    advice = (
        "Add what else is known of the rows to the inputs' table, or give the rate that you believe, such as "
        "priors={'mismatch_rate': 0.1}."
    )
    if rate < _MOST_FALSE:
        message = (
            f"The data cannot tell how many of the doubtful pairs are false: from {lower:.0%} to {upper:.0%}. "
            f"The inputs say too little for a false pair to look unlike a true one. {advice}"
        )
        return [Finding("unidentified", message)] if upper - lower > _WIDEST_RATE else []
    message = (
        f"The model takes {rate:.0%} of the doubtful pairs to be false. If that is more than you can believe, "
        "it does not fit the true pairs either, or the inputs say too little to tell them apart, and the slopes are "
        f"too steep. {advice}"
    )
    return [Finding("misfit", message)]


def impossible_findings(target: Target, point: torch.Tensor, matching: torch.Tensor) -> list[Finding]:
    """Where pairs may be false, an output on the edge of the support passes for a stranger's, with no error."""
    some, sampled = target.sample()
    fn, rows = (run := some.run(point)).fn, run.rows
    if not isinstance(fn, Mismatched) or constraints.is_dependent(type(cells(fn.fn)).support):
        return []
    outputs = matching[sampled][~run.pairs.if_true(matching[sampled]).isfinite()]
    if not len(outputs):
        return []
    assert rows.y is not None
    seen = f"The likelihood gives no chance to {len(outputs):,} of {len(sampled):,} outputs"
    rest = (
        f"so they count as false pairs and raise {RATE}. If they are ordinary values, use a likelihood that allows "
        "them."
    )
    return [Finding("misfit", f"{seen}, such as {rows.y[outputs[0]].tolist()}, {rest}", f"{seen}, {rest}")]


def misfit_findings(target: Target, engine: Engine, table: pd.DataFrame) -> list[Finding]:
    failed = table[table["fails"]].sort_values("score", key=np.abs, ascending=False)
    if not len(failed):
        return []
    columns, several = target.rows.names.y.columns, target.rows.scaling.y.mean.numel() > 1

    def subject(row: Any) -> str:
        if "on" in table:
            return f" for the {row.on}"
        return f" for output {row.output if columns is None else columns[row.output]!r}" if several else ""

    seen = [
        f"the {row.Index} is {row.observed:.2f}"
        + subject(row)
        + f", where simulations give {row.lower:.2f} to {row.upper:.2f}"
        for row in failed[:2].itertuples()
    ]
    stake = "With shuffled rows, a wrong model gives confident wrong slopes and matches."
    if target.rows.is_linked:
        stake = "With links in doubt, a wrong model gives confident wrong slopes and matches."
    elif target.rows.is_paired:
        stake = "Its intervals may be wrong."
    advice = engine.misfit_advice(target)
    message = (
        f"The model does not reproduce the outputs, whatever their matching: {'; and '.join(seen)}. {stake} {advice}"
    )
    return [Finding("misfit", message)]
