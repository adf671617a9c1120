"""What the shuffle cost the analyst, and what it hid of the rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Generator

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.diagnostics.chains import predictions
from pyro_shuffle.errors import Finding
from pyro_shuffle.infer.engine import Engine
from pyro_shuffle.infer.estimate import Estimate
from pyro_shuffle.infer.fallback import with_fallback
from pyro_shuffle.infer.mcmc.sweep import Sweep
from pyro_shuffle.matching.counts import PairProbabilities
from pyro_shuffle.models import mismatch
from pyro_shuffle.ops.groups import invert
from pyro_shuffle.ops.noise import uniform
from pyro_shuffle.posterior.matches import observed_rows
from pyro_shuffle.posterior.values import evenly, site_values
from pyro_shuffle.program.density import Density, State
from pyro_shuffle.program.target import Target

_MATCHINGS = 3
_CHAINS = 4
_WARMUP = 80
_DRAWS = 80
_SURE = 0.9
_ADVICE = (
    "The groups are too few, too large or too alike to say more, however long the chains. Report the "
    "whole posterior and not its mean. Finer groups, some known pairs or priors on the signs would narrow it."
)
VAGUE_NETWORK = Finding("unidentified", f"The draws of the network differ about as much as the outputs do. {_ADVICE}")


@dataclass(frozen=True)
class ShuffleCost:
    """What was lost with the pairs. Print it.

    A row is re-identified if its likeliest output value, given the model, is its own. The counts assume that the
    model is right and that nothing else is known, so for privacy they are a floor, and no guarantee.

    Attributes:
        spread: by parameter: the posterior `sd`, the `paired_sd` that the true pairs would give, and their `ratio`,
            which Monte Carlo error moves by about 5%. It is None for a point estimate.
        rows: the number of input rows.
        reidentified: how many of them can be expected to be re-identified.
        by_chance: the same for someone who guesses the commonest value of each row's group.
        sure: how many are re-identified with a probability of 0.9 or more.
    """

    spread: pd.DataFrame | None
    rows: int
    reidentified: float
    by_chance: float
    sure: int

    def __repr__(self) -> str:
        text = (
            f"About {self.reidentified:,.0f} of {self.rows:,} rows can be re-identified, against {self.by_chance:,.0f} "
            f"by chance, and {self.sure:,} with a probability of {_SURE} or more."
        )
        return (
            text
            if self.spread is None
            else f"{self.spread.to_string(max_rows=40, float_format='{:.3g}'.format)}\n{text}"
        )


def reidentification(rows: Rows, pairs: PairProbabilities) -> tuple[int, float, float, int]:
    """The counts of `ShuffleCost`. Outputs of one group that are equal count as one value."""
    outputs, inputs, probabilities = (part.cpu().numpy() for part in pairs)
    groups = rows.groups
    ties, of_output, of_input = (part.cpu().numpy() for part in (groups.ties, groups.of_output, groups.of_input))
    observed = observed_rows(rows)
    count = rows.num_inputs
    keep = observed[outputs] & (inputs < count)
    best = pd.Series(probabilities[keep]).groupby([inputs[keep], ties[outputs[keep]]]).sum().groupby(level=0).max()
    commonest = np.zeros(groups.count)
    np.maximum.at(commonest, of_output[observed], np.bincount(ties)[ties[observed]])
    if rows.mismatch is not None:  # a guess is right only for a true pair within the group
        within = of_input[inputs[keep]] == of_output[outputs[keep]]
        commonest *= probabilities[keep][within].sum() / probabilities[observed[outputs]].sum()
    return (
        count,
        float(best.sum()),
        float((commonest / np.bincount(of_input))[of_input[:count]].sum()),
        int((best >= _SURE).sum()),
    )


def identified_sites(target: Target, engine: Engine, posterior: Mapping[str, np.ndarray]) -> list[str]:
    """The sites whose spread means something: not weights, labels, fixed values or values of rows."""
    names = [name for name in posterior if name not in (*target.per_row, *target.over_rows, *mismatch.SITES)]
    names = engine.comparable(target, names)
    return [name for name in names if posterior[name].dtype.kind == "f" and np.ptp(posterior[name], axis=(0, 1)).any()]


def paired_sds(
    target: Target, engine: Engine, states: State, names: list[str], generator: Generator
) -> dict[str, np.ndarray]:
    """Each site's posterior deviation if the pairs were known: that given a posterior matching, averaged over a few."""
    variances = []
    count = _MATCHINGS if len(target.rows) < 50_000 else 1  # many rows leave all matchings alike
    for index in evenly(torch.arange(len(states.point), device=states.point.device), count).tolist():
        paired = target.on(_with_true_pairs(target, State(*(part[index] for part in states)), generator))
        start = State(*(part[index].repeat(_CHAINS, 1) for part in states))
        points = with_fallback(partial(_paired_draws, paired, engine, start, generator))[0]
        values = site_values(paired, points, with_rows=False)
        variances.append({name: values[name].double().var((0, 1)) for name in names})
    return {name: torch.stack([one[name] for one in variances]).mean(0).sqrt().cpu().numpy() for name in names}


def _paired_draws(paired: Target, engine: Engine, state: State, generator: Generator) -> torch.Tensor:
    """(chain, draw, P): a short run's draws of the shared sites."""
    sweep = Sweep(Density(paired), engine, state, None)
    warmup = 4 if sweep.is_fused and engine.is_identified else _WARMUP
    sweep.setup(state, warmup)
    shared = paired.shared_indices
    points = []
    for _ in range(warmup + _DRAWS):
        state = sweep(state, generator)[0]
        points.append(state.point[:, shared])
    return torch.stack(points[warmup:], 1)


def _with_true_pairs(target: Target, state: State, generator: Generator) -> Rows:
    """The data paired by a matching. Where pairs may be false, some are drawn to be, and lose their outputs."""
    rows = target.rows.paired_by(state.matching)
    if rows.mismatch is None or rows.outputs is None:
        return rows
    outputs = rows.outputs
    assert outputs.background is not None
    right = target.run(state.point).pairs.right(state.matching)[invert(state.matching)]
    kept = uniform(right, generator) < right
    kept = kept.view(-1, *(1,) * (outputs.values.dim() - 1)).expand_as(outputs.values)
    observed = kept if outputs.observed is None else kept & outputs.observed
    return replace(
        rows,
        outputs=outputs._replace(observed=observed, background=torch.zeros_like(outputs.background)),
        mismatch=rows.mismatch._replace(doubtful=torch.zeros_like(rows.mismatch.doubtful)),
    )


def may_be_unidentified(estimate: Estimate, engine: Engine) -> bool:
    """A cheap first test: the shuffle can have left something undetermined only if predictions vary widely."""
    target = estimate.target
    if target.rows.is_paired or len(estimate.predictors) < 20:
        return False
    means = predictions(target, evenly(estimate.predictors, 100), 100).double() / target.rows.scaling.y.sd
    variance = float(means.var(0).mean())
    if any(
        name in target.per_row and not site.linear for name, site in target.sites.items()
    ):  # take out their prior's share
        repeated = predictions(target, estimate.predictors[:1].expand(100, -1), 100) / target.rows.scaling.y.sd
        variance -= float(repeated.var(0).mean())
    if not engine.is_identified:
        return variance > 0.4
    # Paired rows would leave a variance of about the noise's over their number, for each parameter.
    noise = max(1 - float(means.var(1).nan_to_num().mean()), 0.02)
    return variance > max(0.03, 20 * noise / len(target.rows))


def unidentified_findings(spread: pd.DataFrame, summary: pd.DataFrame) -> list[Finding]:
    """`summary` holds the ends of 90% intervals."""
    summary = summary.loc[spread.index]
    signless = spread[(spread["ratio"] > 5) & (summary["lower"] < 0) & (summary["upper"] > 0)]
    lost = pd.concat([signless, spread[spread["ratio"] > 15]]).sort_values("ratio", ascending=False)
    if not len(lost):
        return []
    worst = lost.index[0]
    names = list(dict.fromkeys(lost.index))
    listed = ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)
    message = (
        f"The shuffle leaves {listed} undetermined: the 90% interval of {worst} is {summary['lower'][worst]:.3g} to "
        f"{summary['upper'][worst]:.3g}, {spread['ratio'][worst]:.0f} times as wide as the true pairs would give. "
        f"{_ADVICE}"
    )
    return [Finding("unidentified", message)]
