"""The finding `influence`: a few rows, or one group, decide an estimate.

`sensitivity.py` measures what each row does to each estimate, given a matching. Those measures add up over rows, so a
set of rows or a group is judged by their sums. The set decides an estimate in either of two ways:

- The estimate would move by over `_SHIFT` standard errors without it. The error is the model's, or that which the
  scatter of the other rows or groups gives (the sandwich) if that is larger, as it is under heavy tails.
- It holds nearly all of the information on the estimate, because of an extreme value. A wrong matching can hide the
  shift that such a value causes, but not this.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from pyro_shuffle.data.rows import Rows
from pyro_shuffle.diagnostics import extremes
from pyro_shuffle.diagnostics.extremes import Cell
from pyro_shuffle.diagnostics.sensitivity import Sensitivity, sensitivity
from pyro_shuffle.errors import Finding
from pyro_shuffle.posterior.fit import Fit
from pyro_shuffle.tables.notes import counted

_SHIFT = 3.0
_SCALE_CHANGE = 0.35  # in the log of a positive parameter; with many rows, a harmless change is many standard errors
_SHARE_LEFT = 0.1  # of the information, by one row or one group; k rows must leave a k-th of that
_FEWEST_GROUPS = 8
_HEAVY = 3.0  # times the mean survey weight
_NAMED = 3  # rows in a message
_STATES, _VOTES = 3, 2  # a matching is random, so two of three states must agree
_ADVICE = (
    "Look for a slip, such as a lost decimal point or another unit, and correct it. If the data are right, fit again "
    "without that part or with the column transformed, and report both fits."
)


class Verdict(NamedTuple):
    """Some rows that decide an estimate."""

    severity: float  # 1 at the threshold
    inputs: np.ndarray
    group: int | None  # its code, if the rows are a whole group
    cells: list[Cell]  # their extreme values
    effect: str  # what they do to the estimate, as the end of a sentence


def influence_findings(fit: Fit) -> list[Finding]:
    rows = fit.rows
    states = fit.estimate.states
    chosen = np.unique(np.linspace(0, len(states.point) - 1, _STATES).astype(int))
    needed = min(_VOTES, len(chosen))
    measured = False
    verdicts: list[Verdict] = []
    for done, index in enumerate(chosen):
        if len(verdicts) == needed or len(verdicts) + len(chosen) - done < needed:
            break
        found = sensitivity(fit.target, fit.engine, states.point[index], states.matching[index])
        if found is None:
            break
        measured = True
        if (verdict := _judge(rows, found, states.matching[index])) is not None:
            verdicts.append(verdict)
    if len(verdicts) == needed:
        return [_finding(rows, max(verdicts, key=lambda verdict: verdict.severity))]
    return _scale_findings(fit, measured)


def _judge(rows: Rows, found: Sensitivity, matching: torch.Tensor) -> Verdict | None:
    """The gravest case of a few rows; or else of a group."""
    for verdicts in (_of_few_rows(rows, found, matching), _of_groups(rows, found, matching)):
        if (worst := max(verdicts, key=lambda verdict: verdict.severity, default=None)) is not None:
            return worst
    return None


def _of_few_rows(rows: Rows, found: Sensitivity, matching: torch.Tensor) -> Iterator[Verdict]:
    few = extremes.few(rows)
    alone = found.weights == 1  # any other row stands for many
    for estimate, (pulls, shares) in enumerate(zip(found.pulls, found.shares, strict=True)):
        for sizes, least in ((pulls, 1 / 3), (-pulls, 1 / 3), (shares, 1 / 20)):
            members = _leaders(sizes * alone, few, least)
            shift = _shift(pulls, shares, members, found.weights)
            yield from _verdicts(rows, found, matching, estimate, members, shift, _SHARE_LEFT / len(members), None)


def _of_groups(rows: Rows, found: Sensitivity, matching: torch.Tensor) -> Iterator[Verdict]:
    codes = _group_codes(rows)[found.inputs]
    if not _FEWEST_GROUPS <= len(np.unique(codes)) < len(codes):
        return
    for estimate in range(len(found.names)):
        pulls = np.bincount(codes, found.weights * found.pulls[estimate])
        shares = np.bincount(codes, found.weights * found.shares[estimate])
        for group in {int(np.abs(pulls).argmax()), int(shares.argmax())}:
            members = np.flatnonzero(codes == group)
            if found.weights[members].sum() > found.weights.sum() / 4:  # so large a group should matter
                continue
            shift = _shift(pulls, shares, np.array([group]), np.ones_like(pulls))
            yield from _verdicts(rows, found, matching, estimate, members, shift, _SHARE_LEFT, group)


def _leaders(sizes: np.ndarray, most: int, least: float) -> np.ndarray:
    """The places of the largest size, and of up to `most` in all that reach the share `least` of it."""
    top = np.argpartition(-sizes, most - 1)[:most]
    top = top[np.argsort(-sizes[top])]
    return top[: max(int((sizes[top] >= least * sizes[top[0]]).sum()), 1)]


class _Shift(NamedTuple):
    """What leaving out some rows does to an estimate."""

    share: float  # of the information, that goes with them
    size: float  # in the standard errors of the fit to all the rows
    score: float  # in the standard errors of the fit without them


def _shift(pulls: np.ndarray, shares: np.ndarray, members: np.ndarray, weights: np.ndarray) -> _Shift:
    """One Newton step, as in the DFBETAS of least squares."""
    share = float(shares[members].sum())
    rest = float(np.clip(1 - share, _SHARE_LEFT, 1))  # one step says too little beyond this
    size = float(pulls[members].sum()) / rest
    others = np.delete(weights * np.square(pulls + shares * size), members)
    error = max(rest**-0.5, others.sum() ** 0.5 / rest)
    return _Shift(share, abs(size), abs(size) / error)


def _verdicts(
    rows: Rows,
    found: Sensitivity,
    matching: torch.Tensor,
    estimate: int,
    members: np.ndarray,
    shift: _Shift,
    share_left: float,
    group: int | None,
) -> Iterator[Verdict]:
    # The more rows are picked for their pulls, the further they move an estimate in ordinary data.
    moves = shift.score > _SHIFT * (len(members) ** 0.25 if group is None else 1)
    if found.is_positive[estimate]:
        moves = moves and shift.size * found.errors[estimate] > _SCALE_CHANGE
    # A slope also needs the other rows' mean, so however far out some rows lie, they leave their own share of the rows.
    share = shift.share / (1 - found.weights[members].sum() / (found.weights.sum() + 1))
    holds = share > 1 - share_left
    if not (moves or holds):
        return
    name = found.names[estimate]
    inputs = found.inputs[members]
    cells = extremes.cells_of(rows, inputs, matching)
    if holds and cells:  # with no extreme value they are a rare category, whose wide interval is honest
        effect = f"{name}, with {min(shift.share, 0.99):.0%} of the information on it"
        yield Verdict(share_left / max(1 - share, 1e-6) + _SHIFT, inputs, group, cells, effect)
    elif moves:
        effect = f"{name}, which would otherwise differ by about {shift.score:.0f} standard errors or more"
        yield Verdict(shift.score / _SHIFT, inputs, group, cells, effect)


def _group_codes(rows: Rows) -> np.ndarray:
    """Each input's group; in a linked table, its block."""
    if rows.mismatch is not None and rows.mismatch.blocks is not None:
        return rows.mismatch.blocks.cpu().numpy()
    return rows.groups.of_input.cpu().numpy()


def _scale_findings(fit: Fit, measured: bool) -> list[Finding]:
    """The default priors take their scale from each column's spread, so an extreme value acts through them too.

    A feature's narrows its coefficient's prior, even if the likelihood sets its row aside. An output's only widens
    priors, so it counts only where the rows' effects could not be `measured`.
    """
    if not any("x" in site.labels for site in fit.target.sites.values()):
        return []
    cells = extremes.dominant_cells(fit.rows, with_outputs=not measured)
    if not cells:
        return []
    effect = f"the scale that the model assumes for {cells[0].column!r}, with over 99% of that column's variance"
    return [_finding(fit.rows, Verdict(1.0, np.array([cell.row for cell in cells]), None, cells, effect))]


def _finding(rows: Rows, verdict: Verdict) -> Finding:
    cells = verdict.cells
    if verdict.group is not None:
        labels = rows.names.groups if rows.names.blocks is None else rows.names.blocks
        subject = "One group decides"
        details = [f"the group {labels.tolist()[verdict.group]!r}", *(cell.describe(rows) for cell in cells[:1])]
    else:
        count = len(cells) or len(verdict.inputs)
        subject = "One row decides" if count == 1 else f"{counted(count, 'row')} decide"
        details = [cell.describe(rows) for cell in cells[:_NAMED]]
        details = details or [f"input {rows.names.x.place([row])}" for row in verdict.inputs[:_NAMED].tolist()]
        if count > _NAMED:
            details.append(f"and {count - _NAMED} more")
    seen = f"{subject} {verdict.effect}"
    column = f" The column {cells[0].column!r} is extreme there." if cells else ""
    if rows.weights is not None and (weight := float(rows.weights[verdict.inputs].mean())) > _HEAVY:
        seen += f", with a survey weight {weight:.0f} times the mean"
    return Finding("influence", f"{seen}: {'; '.join(details)}. {_ADVICE}", f"{seen}.{column} {_ADVICE}")
